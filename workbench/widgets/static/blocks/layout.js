// Lists of blocks, and the blocks that hold text or other blocks.

import { html } from "../dom.js";
import { fill_window } from "./filling.js";

/** @import { Block, BlockType, Context, Drawn, Update } from "../types" */

/**
 * Keeps a container's children in step with a list of blocks. Elements are reused, so focus and drags survive.
 * @param {HTMLElement} container @param {Context} context @returns {(blocks: Block[]) => void}
 */
export function blockList(container, context) {
  /** @type {Map<string, Drawn<Block>>} */
  let known = new Map();
  return (blocks) => {
    /** @type {typeof known} */
    const next = new Map();
    for (const block of blocks) {
      let key = `${block.type}:${block.trait ?? ""}`;
      while (next.has(key)) key += "+";
      const drawn = known.get(key) ?? context.types[block.type](context);
      next.set(key, drawn);
      drawn.update(block);
    }
    for (const [key, { element }] of known) if (!next.has(key)) element.remove();
    [...next.values()].forEach(({ element }, index) => {
      if (container.children[index] !== element) container.insertBefore(element, container.children[index] ?? null);
    });
    known = next;
  };
}

/**
 * Calls `draw` only when the block differs from the last one.
 * @template Fields
 * @param {(block: Fields) => void} draw @returns {(block: Fields) => void}
 */
export function whenChanged(draw) {
  let last = "";
  return (block) => {
    if (last !== (last = JSON.stringify(block))) draw(block);
  };
}

/** @param {string} className @returns {BlockType<"group">} */
const group = (className) => (context) => {
  const element = html("div", { class: className });
  const show = blockList(element, context);
  return { element, update: ({ blocks, hidden }) => (element.hidden = Boolean(hidden)) || show(blocks) };
};

/** @type {BlockType<"details">} */
function details(context) {
  const title = html("summary");
  const body = html("div", { class: "wb-stack" });
  const show = blockList(body, context);
  return {
    element: html("details", {}, title, body),
    update(block) {
      title.textContent = block.title;
      show(block.blocks);
    },
  };
}

const DOTTED_NAME = /^[a-z_]\S{23,}$/i; // long enough to squeeze the other columns of a table

/** A dotted name that may wrap after each dot. */
export const breakable = (/** @type {string} */ name) => name.split(/(?<=\.)/).flatMap((part) => [part, html("wbr")]);

/** @type {BlockType<"text">} */
function text() {
  const element = html("p");
  /** @type {Update<"text">} */
  const update = whenChanged((block) => {
    element.replaceChildren(...(DOTTED_NAME.test(block.text) ? breakable(block.text) : [block.text]));
    element.className = `wb-${block.tone || "text"}`;
  });
  return { element, update };
}

/** @type {BlockType<"facts">} */
function facts() {
  const element = html("dl", { class: "wb-facts" });
  const fact = (/** @type {string[]} */ [label, value]) => html("div", {}, html("dt", {}, label), html("dd", {}, value));
  return { element, update: whenChanged(({ items }) => element.replaceChildren(...items.map(fact))) };
}

/** @type {BlockType<"code">} */
function code() {
  const source = html("code");
  const copy = html("button", { class: "wb-button wb-local" }, "Copy");
  copy.addEventListener("click", async () => {
    try {
      await navigator.clipboard.writeText(source.textContent ?? "");
    } catch {
      getSelection()?.selectAllChildren(source); // a page that is not served securely has no clipboard API
      document.execCommand("copy");
    }
    copy.textContent = "Copied";
    setTimeout(() => (copy.textContent = "Copy"), 1200);
  });
  /** @type {Update<"code">} */
  const update = whenChanged((block) => {
    source.textContent = block.text || block.placeholder;
    source.classList.toggle("wb-muted", !block.text);
    copy.disabled = !block.text;
  });
  return { element: html("div", { class: "wb-code" }, source, copy), update };
}

export const LAYOUTS = { row: group("wb-row"), stack: group("wb-stack"), details, text, facts, code, fill_window };
