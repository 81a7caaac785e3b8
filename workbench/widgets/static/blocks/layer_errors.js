// Each layer's error as a bar on a logarithmic axis. The chart is one stop for Tab, however many layers it has.

import { html, svg } from "../dom.js";
import { short } from "../format.js";
import { whenChanged } from "./layout.js";

/** @import { Context, Drawn } from "../types" */
/**
 * @typedef {object} Errors as panels/compare.py sends them
 * @property {string} label @property {string[]} paths @property {(number | null)[]} errors @property {string[]} kinds
 * @property {string[]} texts @property {number[]} picked @property {string | null} action
 */

const [LEFT, TOP, FLOOR] = [46, 8, 118];
/** @type {Record<string, [string, string]>} */
const LOOKS = { agrees: ["within rounding", "0"], differs: ["differs", "1"], nan: ["NaN or infinite", "3"] };
const HINT = "Click a bar to pick its layer, or use the arrow keys and Enter.";

/** @param {Context} context @returns {Drawn<Errors>} */
function layer_errors(context) {
  let block = /** @type {Errors | null} */ (null);
  let [at, step] = [-1, 1];
  const cursor = svg("rect", { y: 0, height: FLOOR + 5, class: "wb-cursor" });

  /** @param {Errors} block @param {number} width */
  function shapes({ errors, kinds, picked }, width) {
    const logs = errors.flatMap((error) => (error ? [Math.log10(error)] : []));
    const high = logs.length ? Math.ceil(logs.reduce((a, b) => Math.max(a, b))) : 0;
    // At least two levels are labeled, or the axis would read as a linear one.
    const low = logs.length ? Math.min(Math.floor(logs.reduce((a, b) => Math.min(a, b)) - 0.2), high - 2) : -6;
    const y = (/** @type {number} */ log) => FLOOR - ((log - low) / (high - low)) * (FLOOR - TOP);
    step = (width - LEFT) / errors.length;
    const bar = (/** @type {number} */ n, /** @type {number} */ top, /** @type {number} */ bottom, share = 0.85) =>
      `M${LEFT + n * step} ${top}h${Math.max(step * share, 1)}V${bottom}H${LEFT + n * step}z`;
    // An error of 0 is a stub under the axis, and a layer that was not compared is a gap.
    const shape = (/** @type {number | null} */ error, /** @type {number} */ n) =>
      kinds[n] === "nan" ? bar(n, 0, FLOOR) : error ? bar(n, y(Math.log10(error)), FLOOR) : error === 0 ? bar(n, FLOOR, FLOOR + 3) : "";
    const stride = Math.ceil((high - low) / 4);
    const levels = Array.from({ length: Math.floor((high - low) / stride) + 1 }, (_, n) => high - n * stride).filter((log) => log > low);
    const text = (/** @type {number} */ log) => (log >= -4 && log < 3 ? `${Number(`1e${log + 2}`)}%` : short(10 ** log));
    point(at);
    return [
      svg("path", { d: picked.map((n) => bar(n, 0, FLOOR + 5, 1)).join(""), class: "wb-picked" }),
      svg("path", { d: levels.map((log) => `M${LEFT} ${y(log)}H${width}`).join(""), class: "wb-grid" }),
      ...levels.map((log) => svg("text", { x: LEFT - 4, y: y(log) + 4, "text-anchor": "end" }, text(log))),
      svg("text", { x: LEFT - 4, y: FLOOR + 5, "text-anchor": "end" }, "0"),
      ...Object.entries(LOOKS).map(([kind, [, color]]) =>
        svg("path", { d: errors.map((error, n) => (kinds[n] === kind ? shape(error, n) : "")).join(""), fill: `var(--wb-color-${color})` }),
      ),
      cursor,
    ];
  }

  const [legend, readout] = [html("div", { class: "wb-legend" }), html("p", { class: "wb-readout", "aria-live": "polite" })];
  const [caption, picture] = [html("figcaption"), svg("svg", { height: FLOOR + 8, width: "100%", role: "application", tabindex: 0 })];
  const element = html("figure", { class: "wb-chart wb-errors" }, caption, picture, legend, readout);
  const redraw = () => block && element.clientWidth && picture.replaceChildren(...shapes(block, element.clientWidth));
  new ResizeObserver(redraw).observe(picture);

  function point(/** @type {number} */ index) {
    at = Math.min(index, (block?.paths.length ?? 0) - 1);
    cursor.setAttribute("x", String(LEFT + at * step));
    cursor.setAttribute("width", String(at < 0 ? 0 : Math.max(step, 1)));
    readout.textContent = block?.texts[at] ?? (block?.action ? HINT : "");
    readout.classList.toggle("wb-muted", at < 0);
  }
  const pick = () => block?.action && at >= 0 && context.act([block.action, block.paths[at]]);
  const follow = (/** @type {MouseEvent} */ event) =>
    point(Math.max(0, Math.floor((event.clientX - picture.getBoundingClientRect().left - LEFT) / step)));
  picture.addEventListener("pointermove", follow);
  picture.addEventListener("click", (event) => (follow(event), pick()));
  picture.addEventListener("keydown", (event) => {
    /** @type {Record<string, number>} */
    const moves = { ArrowLeft: at - 1, ArrowRight: at + 1, PageUp: at - 10, PageDown: at + 10, Home: 0, End: Infinity };
    if (event.key in moves) point(Math.max(moves[event.key], 0));
    else if (event.key === "Enter" && !event.shiftKey && !event.ctrlKey) pick();
    else return;
    event.preventDefault();
  });
  return {
    element,
    update: whenChanged((current) => {
      block = current;
      caption.textContent = picture.ariaLabel = current.label;
      element.classList.toggle("wb-old", !current.action);
      const keys = Object.entries(LOOKS).filter(([kind]) => current.kinds.includes(kind));
      legend.replaceChildren(...keys.map(([, [name, color]]) => html("span", { style: `--wb-key: var(--wb-color-${color})` }, name)));
      redraw();
    }),
  };
}

export const ERRORS = { layer_errors };
