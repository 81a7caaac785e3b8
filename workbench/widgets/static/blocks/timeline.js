// A run as a heat map of layer against step, under the curve of a metric. It is one stop for Tab.

import { html, svg } from "../dom.js";
import { short } from "../format.js";
import { extent, label, ticks } from "./charts.js";
import { whenChanged } from "./layout.js";

/** @import { Context, Drawn } from "../types" */
/**
 * @typedef {object} Run as timeline_view.py sends it
 * @property {string[]} view @property {string} label @property {string} axis @property {string[]} steps
 * @property {number} rows @property {string} codes @property {string[]} palette @property {number[]} shades
 * @property {[number, number, string, string][]} bands @property {string[]} scale @property {string[][]} marks
 * @property {number[] | null} ring @property {string} pooling @property {[number, number | null][]} curve
 */

const [CURVE, AXIS, LINE, LETTER] = [64, 20, 12, 6.6]; // pixels
const HINT = "Click a cell for that diff, or a name for those layers alone. Keys: arrows, Page Up and Down, Home, End, Enter.";

/** @param {Run} run */
function bitmap({ codes, palette, rows, steps }) {
  const colors = palette.map((color) => [1, 3, 5, 7].map((at) => parseInt(color.slice(at, at + 2) || "ff", 16)));
  const [cells, picture] = [atob(codes), new ImageData(steps.length, rows)];
  for (let n = 0; n < cells.length; n++) picture.data.set(colors[cells.charCodeAt(n)], 4 * n);
  return picture;
}

/** The metric, with a mark on the top edge where it is NaN. @param {Run} run @param {(column: number) => number} x @param {number} top */
function curveOf({ curve }, x, top) {
  const known = curve.flatMap(([, value]) => (value === null ? [] : [value]));
  const [low, high] = known.length ? extent(known) : [0, 1];
  const y = (/** @type {number} */ value) => top - 10 - ((value - low) / (high - low)) * (top - 18);
  const line = curve.map(([at, value], n) => (value === null ? "" : `${n && curve[n - 1][1] !== null ? "L" : "M"}${x(at)} ${y(value)}`));
  const dots = curve.map(([at, value]) => (value !== null && curve.length <= 60 ? `M${x(at)} ${y(value)}h0` : ""));
  return [
    ...(known.length ? [low, high] : []).map((value) => label(short(value), x(0) - 6, y(value) + 4, "end")),
    svg("path", { d: line.join(""), class: "wb-line" }),
    svg("path", { d: dots.join(""), class: "wb-line wb-dots" }),
    svg("path", { d: curve.map(([at, value]) => (value === null ? `M${x(at)} 2v8` : "")).join(""), class: "wb-line wb-nan" }),
  ];
}

/** @param {Context} context @returns {Drawn<Run>} */
export function timeline(context) {
  let run = /** @type {Run | null} */ (null);
  let at = /** @type {number[] | null} */ (null); // a row and a column
  let [left, top, down, across] = [0, 0, 1, 1];
  let [isAsking, asked] = [false, ""];

  const canvas = html("canvas");
  const picture = svg("svg", { width: "100%", role: "application", tabindex: 0, "aria-roledescription": "heat map" });
  const [cursor, guides] = [svg("rect", { class: "wb-cursor" }), svg("path", { class: "wb-guides" })];
  const [name, about] = [html("b"), html("span", { class: "wb-muted" }, HINT)];
  const [key, readout] = [html("div", { class: "wb-key" }), html("p", { class: "wb-readout", "aria-live": "polite" }, name, " ", about)];
  const element = html("figure", { class: "wb-chart wb-timeline" }, key, readout, html("div", { class: "wb-map" }, canvas, picture));

  /** A band's label is left out if it would run into the one above. @param {Run} run */
  function names({ bands }) {
    let last = -Infinity;
    return bands.flatMap(([start, stop, text, path]) => {
      const [middle, room] = [top + ((start + stop) / 2) * down, Math.floor((left - 8) / LETTER)];
      if (middle - last < LINE) return [];
      last = middle;
      const node = label(text.length > room ? `…${text.slice(1 - room)}` : text, left - 6, middle + 4, "end");
      node.classList.add("wb-band");
      node.append(svg("title", {}, path));
      node.addEventListener("click", () => context.set("layers", path));
      return [node];
    });
  }

  function layOut() {
    const width = element.clientWidth;
    if (!run || !width) return;
    const { rows, steps, bands, curve, axis, ring } = run;
    left = Math.round(Math.min(Math.max(70, ...bands.map(([, , text]) => 8 + LETTER * text.length)), width * 0.34));
    [top, down, across] = [curve.length ? CURVE : 2, Math.min(Math.max(Math.floor(480 / rows), 2), 18), (width - left - 1) / steps.length];
    const [x, floor] = [(/** @type {number} */ column) => left + column * across, top + rows * down];
    Object.assign(canvas.style, { left: `${left}px`, top: `${top}px`, width: `${width - left - 1}px`, height: `${rows * down}px` });
    const room = 24 + LETTER * Math.max(...steps.map((text) => text.length));
    const half = (/** @type {number} */ column) => (steps[column].length * LETTER) / 2;
    const marked = steps.length > 1 ? ticks(0, steps.length - 1, (width - left) / room, 1) : [0];
    picture.setAttribute("height", String(floor + AXIS));
    picture.replaceChildren(
      ...curveOf(run, x, top),
      ...names(run),
      svg("path", { d: bands.map(([start]) => `M${left - 4} ${top + start * down}h4`).join(""), class: "wb-axis" }),
      svg("path", { d: marked.map((column) => `M${x(column + 0.5)} ${floor}v4`).join(""), class: "wb-axis" }),
      ...marked.map((column) => label(steps[column], Math.min(x(column + 0.5), width - half(column) - 2), floor + 15)),
      label(axis, left - 8 - half(0), floor + 15, "end"),
      ...(ring ? [svg("circle", { cx: x(ring[1] + 0.5), cy: top + (ring[0] + 0.5) * down, r: 10, class: "wb-first-nan" })] : []),
      guides,
      cursor,
    );
    point(at);
  }

  function point(/** @type {number[] | null} */ to) {
    if (!run) return;
    const sizes = [run.rows, run.steps.length];
    at = to && to.map((index, axis) => Math.max(0, Math.min(Math.floor(index), sizes[axis] - 1)));
    element.dataset.cell = at?.join(" ") ?? "";
    if (!at) return void ([name.textContent, about.textContent] = ["", HINT]);
    const [x, y] = [left + at[1] * across, top + at[0] * down];
    for (const [field, value] of Object.entries({ x: x - 1, y: y - 1, width: across + 2, height: down + 2 })) cursor.setAttribute(field, String(value));
    guides.setAttribute("d", `M${left} ${y + down / 2}H${x - 1}M${x + across / 2} 0V${y - 1}`);
    describe();
  }

  /** One question is on its way at a time, and the next is about where the cursor is by then. */
  async function describe() {
    const question = { view: run?.view, cell: at };
    if (!at || isAsking || asked === (asked = JSON.stringify([question, context.get("metric")]))) return;
    isAsking = true;
    const { answer } = await context.ask(question).catch((error) => ({ answer: ["", error.message ?? String(error)] }));
    if (at) [name.textContent, about.textContent] = answer;
    isAsking = false;
    describe();
  }

  /** The diff opens under the map, which may be past the edge of the window. */
  async function open() {
    if (!run || !at) return;
    await context.act(["open_diff", run.view, ...at]);
    element.closest(".wb-panel")?.querySelector(".wb-code")?.scrollIntoView({ block: "nearest", behavior: "smooth" });
  }

  /** @returns {boolean} whether the pointer is over the cells or the curve */
  function follow(/** @type {MouseEvent} */ event) {
    const box = picture.getBoundingClientRect();
    const cell = [(event.clientY - box.top - top) / down, (event.clientX - box.left - left) / across];
    if (cell[1] >= 0) point(cell);
    return cell[1] >= 0;
  }
  picture.addEventListener("pointermove", follow);
  picture.addEventListener("click", (event) => follow(event) && open());
  picture.addEventListener("keydown", (event) => {
    const [[row, column], stride] = [at ?? [0, 0], event.shiftKey ? 10 : 1];
    /** @type {Record<string, number[]>} */
    const moves = {
      ArrowUp: [row - stride, column],
      ArrowDown: [row + stride, column],
      ArrowLeft: [row, column - stride],
      ArrowRight: [row, column + stride],
      PageUp: [row - 20, column],
      PageDown: [row + 20, column],
      Home: [row, 0],
      End: [row, Infinity],
    };
    if (event.key in moves) point(moves[event.key]);
    else if (event.key === "Enter") open();
    else return;
    event.preventDefault();
  });
  new ResizeObserver(() => requestAnimationFrame(layOut)).observe(element);

  const update = whenChanged((/** @type {Run} */ block) => {
    if (block.view[1] !== run?.view[1]) [at, asked] = [null, ""];
    run = block;
    Object.assign(canvas, { width: block.steps.length, height: block.rows });
    canvas.getContext("2d")?.putImageData(bitmap(block), 0, 0);
    picture.ariaLabel = `Each layer's ${block.label}, by ${block.axis}. ${HINT}`;
    const swatch = (/** @type {string} */ fill, kind = "") => html("i", { style: `background: ${fill}`, class: kind });
    const ramp = swatch(`linear-gradient(to right, ${block.palette.slice(...block.shades).join()})`, "wb-ramp");
    key.replaceChildren(
      ...(block.scale.length ? [html("span", {}, block.scale[0], ramp, block.scale[2])] : []),
      ...block.marks.map(([text, color]) => html("span", {}, swatch(color), text)),
      block.pooling,
    );
    layOut();
  });
  return { element, update };
}
