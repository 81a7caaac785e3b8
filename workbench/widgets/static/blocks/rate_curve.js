// The loss against the learning rate. A click anywhere, or the arrow keys and Enter, choose a rate.

import { svg } from "../dom.js";
import { short } from "../format.js";
import { chart, extent, label, ticks } from "./charts.js";

/** @import { BlockType, Blocks } from "../types" */

const [LEFT, TOP, FLOOR] = [46, 18, 132];
/** @type {Record<string, number>} in decades */
const KEY_STEPS = { ArrowLeft: -0.1, ArrowDown: -0.1, ArrowRight: 0.1, ArrowUp: 0.1, PageDown: -1, PageUp: 1 };

/** @type {BlockType<"rate_curve">} */
export function rate_curve(context) {
  const cursor = svg("g", { class: "wb-cursor" });
  let rate = 0; // under the cursor
  let action = /** @type {string | null} */ (null);
  let pointAt = (/** @type {number} */ wanted) => void wanted;
  let rateAt = (/** @type {number} */ pixel) => pixel;

  const drawn = chart(FLOOR + 32, (/** @type {Blocks["rate_curve"]} */ block, width) => {
    const { rates, losses, smoothed, suggestion, current } = block;
    const [lowest, highest] = [rates[0], rates[rates.length - 1]];
    const [[x0, x1], [y0, y1]] = [[lowest, highest].map(Math.log10), extent(block.range)];
    const span = width - LEFT - 16;
    const x = (/** @type {number} */ value) => LEFT + ((Math.log10(value) - x0) / (x1 - x0)) * span;
    const y = (/** @type {number} */ value) => FLOOR - Math.min(1, Math.max(0, (value - y0) / (y1 - y0))) * (FLOOR - TOP);
    const path = (/** @type {number[]} */ values) => values.map((v, n) => `${n ? "L" : "M"}${x(rates[n])} ${y(v)}`).join("");
    const upright = (/** @type {number} */ at) => `M${x(at)} ${TOP}V${FLOOR}`;
    const beside = (/** @type {string} */ text, /** @type {number} */ at, /** @type {number} */ level) =>
      x(at) > LEFT + 110 ? label(text, x(at) - 8, level, "end") : label(text, x(at) + 8, level, "start");

    action = block.action;
    rateAt = (pixel) => 10 ** (x0 + ((pixel - LEFT) / span) * (x1 - x0));
    pointAt = (wanted) => {
      rate = Number(Math.min(highest, Math.max(lowest, wanted)).toPrecision(2));
      cursor.replaceChildren(svg("path", { d: upright(rate), class: "wb-axis" }), beside(`set ${short(rate)}`, rate, TOP - 6));
      const values = { min: lowest, max: highest, now: rate, text: short(rate) };
      for (const [name, value] of Object.entries(values)) picture.setAttribute(`aria-value${name}`, String(value));
    };
    pointAt(rate || suggestion || current);

    const levels = ticks(y0, y1, 6);
    const nodes = [
      svg("path", { d: levels.map((level) => `M${LEFT} ${y(level)}H${width}`).join(""), class: "wb-grid" }),
      ...levels.map((level) => label(short(level, 4), LEFT - 4, y(level) + 4, "end")),
      ...ticks(x0, x1, width / 44, 1).map((power) => label(short(10 ** power, 1), x(10 ** power), FLOOR + 13)),
      label("base learning rate", (LEFT + width) / 2, FLOOR + 28),
      svg("path", { d: path(losses), class: "wb-line", style: "color: var(--wb-color-0); opacity: 0.25; stroke-width: 1" }),
      svg("path", { d: path(smoothed), class: "wb-line", style: "color: var(--wb-color-0)" }),
    ];
    if (current >= lowest && current <= highest) {
      nodes.push(svg("path", { d: upright(current), class: "wb-axis", "stroke-dasharray": "4 3" }));
      nodes.push(beside(`now ${short(current, 2)}`, current, FLOOR - 4));
    }
    if (suggestion) {
      const distances = rates.map((each) => Math.abs(Math.log(each / suggestion)));
      const level = y(smoothed[distances.indexOf(Math.min(...distances))]);
      const about = svg("title", {}, `Suggested: ${short(suggestion)}`);
      nodes.push(svg("circle", { cx: x(suggestion), cy: level, r: 5, style: "color: var(--wb-color-1)" }, about));
    }
    return [...nodes, cursor];
  });

  const picture = /** @type {SVGSVGElement} */ (drawn.element.querySelector("svg"));
  const follow = (/** @type {MouseEvent} */ event) => pointAt(rateAt(event.clientX - picture.getBoundingClientRect().left));
  const choose = () => action && context.act([action, rate], { label: "Set the rate" });
  drawn.element.classList.add("wb-rate-curve");
  picture.setAttribute("role", "slider");
  picture.setAttribute("tabindex", "0");
  picture.addEventListener("pointermove", follow);
  picture.addEventListener("click", (event) => (follow(event), choose()));
  picture.addEventListener("keydown", (event) => {
    if (event.key in KEY_STEPS) pointAt(rate * 10 ** KEY_STEPS[event.key]);
    else if (event.key === "Enter" || event.key === " ") choose();
    else return;
    event.preventDefault();
  });
  return drawn;
}
