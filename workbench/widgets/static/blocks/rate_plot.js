// Learning rates on a log scale. Each point is a slider, for the mouse and for the keyboard.

import { html, svg } from "../dom.js";
import { short } from "../format.js";
import { whenChanged } from "./layout.js";

/** @import { BlockType, Blocks } from "../types" */

const [LEFT, TOP, FLOOR, HEIGHT] = [40, 14, 96, 126];
const DECADES = /** @type {Record<string, number>} */ ({ ArrowUp: 0.1, ArrowDown: -0.1, PageUp: 1, PageDown: -1 });
const PAUSE = 500; // milliseconds after the last key, so that a run of presses is one step of Undo

/** @param {string} text @param {number} x @param {number} y */
const label = (text, x, y, anchor = "middle") => svg("text", { x, y, "text-anchor": anchor }, text);

/** @type {BlockType<"rate_plot">} */
function rate_plot(context) {
  const [caption, back, front] = [html("figcaption"), svg("g"), svg("g")];
  const picture = svg("svg", { height: HEIGHT, width: "100%", role: "group" }, back, front);
  const element = html("figure", { class: "wb-chart wb-rates" }, caption, picture);
  /** @type {Blocks["rate_plot"]} */
  let block;
  /** @typedef {{groups: string[], rate: number, wholeRule: boolean}} Move */
  const moved = /** @type {Map<string, Move>} */ (new Map()); // by a point's first group, until Python has answered
  let unsent = /** @type {Move | null} */ (null);
  let [width, active, timer, low, high] = [0, 0, 0, 0, 1];

  const rateOf = (/** @type {number} */ n) => moved.get(block.points[n].groups[0])?.rate ?? block.rates[n];
  const x = (/** @type {number} */ n) => LEFT + ((n + 0.5) * (width - LEFT)) / block.points.length;
  const y = (/** @type {number} */ rate) => Math.min(Math.max(FLOOR - ((Math.log10(rate) - low) / (high - low)) * (FLOOR - TOP), 5), FLOOR);

  /** @param {number} n @param {number} exponent @param {boolean} wholeRule */
  function move(n, exponent, wholeRule) {
    const { groups } = block.points[n];
    unsent = { groups, rate: Number((10 ** exponent).toPrecision(2)), wholeRule };
    moved.set(groups[0], unsent);
    draw();
  }

  async function finish(keep = true) {
    clearTimeout(timer);
    const last = unsent;
    unsent = null;
    if (!last) return;
    if (keep && block.action) await context.act([block.action, last.groups, last.rate, last.wholeRule], { label: `Rate of ${last.groups[0]}` });
    if (moved.get(last.groups[0]) === last) moved.delete(last.groups[0]);
    draw();
  }

  /** @param {number} n */
  function handle(n) {
    const exponent = () => (rateOf(n) > 0 ? Math.log10(rateOf(n)) : low);
    let start = /** @type {{at: number, exponent: number} | null} */ (null);
    const release = (/** @type {boolean} */ keep) => ((start = null), finish(keep));
    const circle = svg("circle", {
      pointerdown(/** @type {PointerEvent} */ event) {
        if (!block.action || event.button) return;
        circle.setPointerCapture(event.pointerId);
        start = { at: event.clientY, exponent: exponent() };
      },
      pointermove(/** @type {PointerEvent} */ { clientY, shiftKey }) {
        if (!start || (!unsent && Math.abs(start.at - clientY) < 3)) return;
        move(n, start.exponent + ((start.at - clientY) / (FLOOR - TOP)) * (high - low), shiftKey);
      },
      pointerup: () => release(true),
      pointercancel: () => release(false),
      mousedown: (/** @type {MouseEvent} */ event) => {
        // With Shift, JupyterLab would select cells, and the browser text.
        event.preventDefault();
        event.stopPropagation();
        circle.focus({ preventScroll: true });
      },
      focus: () => ((active = n), draw()),
      blur: () => start || finish(),
      keydown(/** @type {KeyboardEvent} */ event) {
        const to = { ArrowLeft: n - 1, ArrowRight: n + 1, Home: 0, End: block.points.length - 1 }[event.key];
        if (to !== undefined) /** @type {SVGElement | undefined} */ (front.children[to])?.focus();
        else if (event.key === "Enter" || event.key === "Escape") release(event.key === "Enter");
        else if (event.key in DECADES) {
          move(n, exponent() + DECADES[event.key], event.shiftKey);
          clearTimeout(timer);
          timer = setTimeout(finish, PAUSE);
        } else return;
        event.preventDefault();
      },
    });
    return circle;
  }

  function axes() {
    const { points } = block;
    const step = Math.ceil((high - low) / 5);
    const decades = Array.from({ length: Math.floor((Math.floor(high) - Math.ceil(low)) / step) + 1 }, (_, n) => 10 ** (Math.ceil(low) + n * step));
    const nodes = [
      svg("path", { d: decades.map((rate) => `M${LEFT} ${y(rate)}H${width}`).join(""), class: "wb-grid" }),
      ...decades.map((rate) => label(short(rate, 1), LEFT - 4, y(rate) + 4, "end")),
    ];
    const room = (width - LEFT) / points.length;
    const starts = points.flatMap(({ line }, n) => (line === points[n - 1]?.line ? [] : [n]));
    starts.forEach((first, index) => {
      const run = points.slice(first, starts[index + 1]).map((_, n) => first + n);
      const [name, letters] = [points[first].line, Math.floor((run.length * room) / 5.6)];
      const shown = name.length <= letters ? name : letters > 2 ? `${name.slice(0, letters - 1)}…` : "";
      nodes.push(label(shown, (x(first) + x(first + run.length - 1)) / 2, FLOOR + 27));
      const deep = run.filter((n) => points[n].depth !== null);
      nodes.push(svg("path", { d: deep.map((n, k) => `${k ? "L" : "M"}${x(n)} ${y(rateOf(n))}`).join(""), class: "wb-line" }));
      nodes.push(...deep.filter((n) => (n - first) % Math.ceil(20 / room) === 0).map((n) => label(String(points[n].depth), x(n), FLOOR + 14)));
    });
    return nodes;
  }

  function draw() {
    if (!block || !width) return;
    const { points, action } = block;
    const exponents = block.rates.filter((rate) => rate > 0).map(Math.log10);
    if (!unsent) [low, high] = exponents.length ? [Math.min(...exponents) - 0.55, Math.max(...exponents) + 0.55] : [-6, -2];
    back.replaceChildren(...axes());
    while (front.children.length > points.length) front.lastChild?.remove();
    while (front.children.length < points.length) front.append(handle(front.children.length));
    points.forEach(({ groups, color, typed }, n) => {
      const [circle, rate, name] = [front.children[n], rateOf(n), groups.join(" and ")];
      const look = { cx: x(n), cy: y(rate), r: 4, class: typed ? "wb-typed" : "", style: `color: var(--wb-${color === null ? "muted" : `color-${color}`})` };
      const slider = { role: "slider", tabindex: n === Math.min(active, points.length - 1) ? 0 : -1, "aria-label": `Point of ${name}` };
      const value = { "aria-orientation": "vertical", "aria-valuenow": rate, "aria-valuemax": Math.max(rate, 10 ** high), "aria-valuetext": short(rate) };
      for (const [key, each] of Object.entries(action ? { ...look, ...slider, ...value } : look)) circle.setAttribute(key, String(each));
      if (!action) for (const key of Object.keys({ ...slider, ...value })) circle.removeAttribute(key);
      const about = `${name}: ${short(rate)}${typed ? ", set by hand" : ""}`;
      if (circle.textContent !== about) circle.replaceChildren(svg("title", {}, about));
      const side = n < points.length / 2 ? 1 : -1;
      if (moved.has(groups[0])) back.append(label(short(rate), x(n) + 9 * side, Math.max(y(rate) - 5, 10), side > 0 ? "start" : "end"));
    });
  }

  new ResizeObserver(([{ contentRect }]) => width !== (width = contentRect.width) && draw()).observe(element);
  const update = whenChanged((/** @type {Blocks["rate_plot"]} */ current) => {
    block = current;
    caption.textContent = block.label;
    picture.setAttribute("aria-label", block.label);
    draw();
  });
  return { element, update };
}

export const RATE_PLOT = { rate_plot };
