// Tables, bars and heat maps.

import { html } from "../dom.js";
import { percent } from "../format.js";
import { GROUPS } from "./groups.js";
import { blockList, breakable, whenChanged } from "./layout.js";

/** @import { BlockType, Update } from "../types" */

/**
 * Grows or shrinks a list of parts to a length.
 * @template {{element: HTMLElement}} Part
 * @param {Part[]} parts @param {HTMLElement} parent @param {number} length @param {() => Part} make
 */
function resize(parts, parent, length, make) {
  while (parts.length > length) parts.pop()?.element.remove();
  while (parts.length < length) parent.append((parts[parts.length] = make()).element);
}

/** @param {HTMLElement} element @param {string} text */
function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/** @param {string} className @param {HTMLElement} caption @param {HTMLElement} body */
function figure(className, caption, body) {
  return html("figure", { class: className }, caption, html("div", { class: "wb-scroll" }, body));
}

/** Unlike scrollIntoView, it leaves the notebook where it is. @param {HTMLElement} row @param {HTMLElement} box */
function keepInView(row, box, margin = 0) {
  const [inner, outer] = [row.getBoundingClientRect(), box.getBoundingClientRect()];
  box.scrollTop += Math.min(Math.max(inner.bottom - outer.bottom, 0), inner.top - outer.top - margin);
}

/** @type {BlockType<"table">} */
function table(context) {
  const [caption, head, body] = [html("figcaption"), html("tr"), html("tbody")];
  const grid = html("table", {}, html("thead", {}, head), body);
  const rows = /** @type {{element: HTMLElement, cells: ReturnType<typeof newCell>[]}[]} */ ([]);
  const newCell = () => {
    const element = html("td");
    return { element, show: blockList(element, context) };
  };
  /** @type {Update<"table">} */
  const update = whenChanged((block) => {
    const side = (/** @type {number} */ column) => (column < block.left ? "wb-left" : "");
    caption.textContent = block.label;
    grid.setAttribute("aria-label", block.label);
    head.replaceChildren(...block.headings.map((text, n) => html("th", { class: side(n) }, text)));
    resize(rows, body, block.rows.length, () => ({ element: html("tr"), cells: [] }));
    rows.forEach(({ element, cells }, index) => {
      element.ariaCurrent = index === block.current ? "true" : null;
      resize(cells, element, block.rows[index].length, newCell);
      block.rows[index].forEach((cell, column) => {
        cells[column].element.className = side(column);
        cells[column].show([cell && typeof cell === "object" ? cell : { type: "text", text: String(cell ?? "") }]);
      });
    });
    const [current, box] = [rows[block.current ?? -1]?.element, grid.parentElement];
    if (current && box) requestAnimationFrame(() => keepInView(current, box, head.offsetHeight));
  });
  return { element: figure("wb-table", caption, grid), update };
}

/** @type {BlockType<"bars">} */
function bars() {
  const [caption, list] = [html("figcaption"), html("div", { role: "list" })];
  const rows = /** @type {ReturnType<typeof newRow>[]} */ ([]);
  const newRow = () => {
    const [name, now, next, value] = [html("bdi"), html("i"), html("i", { class: "wb-marked" }), html("span")];
    const parts = [html("span", { class: "wb-name" }, name), html("span", { class: "wb-track" }, next, now), value];
    return { element: html("div", { role: "listitem" }, ...parts), name, now, next, value };
  };
  /** @type {Update<"bars">} */
  const update = whenChanged(({ labels, shares, after, texts, label }) => {
    caption.textContent = label;
    const longest = Math.max(0, ...(texts ?? []).map((text) => text.length));
    list.style.setProperty("--wb-text-width", `${longest}ch`);
    list.style.setProperty("--wb-name-width", `${Math.max(10, ...labels.map((name) => name.length))}ch`);
    resize(rows, list, labels.length, newRow);
    rows.forEach(({ element, name, now, next, value }, n) => {
      const moved = after && percent(after[n]) !== percent(shares[n]);
      if (name.textContent !== labels[n]) name.replaceChildren(...breakable(labels[n]));
      element.title = labels[n];
      now.style.transform = `scaleX(${Math.min(shares[n], after?.[n] ?? 1)})`;
      next.style.transform = `scaleX(${after ? Math.max(shares[n], after[n]) : 0})`;
      setText(value, texts?.[n] ?? percent(shares[n]) + (moved ? ` → ${percent(after[n])}` : ""));
    });
  });
  return { element: figure("wb-bars", caption, list), update };
}

/** @type {BlockType<"heat_map">} */
function heat_map(context) {
  const [caption, grid] = [html("figcaption"), html("table")];
  /** @type {Update<"heat_map">} */
  const update = whenChanged(({ rows, columns, shades, texts, chosen, label, action }) => {
    const focused = [...grid.querySelectorAll("button")].findIndex((button) => button === document.activeElement);
    const cell = (/** @type {number} */ row, /** @type {number} */ column) => {
      const shade = shades[row][column];
      const look = {
        class: shade === null ? "wb-locked" : null,
        style: `--wb-shade: ${Math.round(100 * (shade ?? 0))}%`,
        "aria-label": `${rows[row]}, ${columns[column]}: ${texts[row][column]}`,
      };
      if (!action || shade === null) return html("td", {}, html("span", look, texts[row][column]));
      const pressed = chosen.some(([r, c]) => r === row && c === column);
      const click = () => context.act([action, row, column]);
      return html("td", {}, html("button", { ...look, "aria-pressed": String(pressed), click }, texts[row][column]));
    };
    const line = (/** @type {string} */ name, /** @type {number} */ row) =>
      html("tr", {}, html("td", { class: "wb-left" }, ...breakable(name)), ...columns.map((_, column) => cell(row, column)));
    const headings = ["", ...columns].map((text) => html("th", {}, text));
    caption.textContent = label;
    grid.replaceChildren(html("thead", {}, html("tr", {}, ...headings)), html("tbody", {}, ...rows.map(line)));
    grid.querySelectorAll("button")[focused]?.focus();
  });
  return { element: figure("wb-table wb-heat", caption, grid), update };
}

export const GRIDS = { ...GROUPS, table, bars, heat_map };
