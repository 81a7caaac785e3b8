// Histograms, line charts and pictures of a matrix.

import { html, svg } from "../dom.js";
import { short } from "../format.js";
import { whenChanged } from "./layout.js";
import { RATE_PLOT } from "./rate_plot.js";

/** @import { BlockType, Blocks, Update } from "../types" */

/**
 * A figure that draws at its real width, so that text is never stretched.
 * @template {{label: string}} Fields
 * @param {number} height @param {(block: Fields, width: number) => Node[]} draw
 */
export function chart(height, draw) {
  const caption = html("figcaption");
  const picture = svg("svg", { height, width: "100%", role: "img" });
  const element = html("figure", { class: "wb-chart" }, caption, picture);
  let block = /** @type {Fields | null} */ (null);
  let width = 0;
  const points = () => [...picture.querySelectorAll("circle")];
  function redraw() {
    if (!block || !width) return;
    const focused = points().findIndex((point) => point === document.activeElement);
    picture.replaceChildren(...draw(block, width));
    points()[focused]?.focus();
  }
  new ResizeObserver(([{ contentRect }]) => width !== (width = contentRect.width) && redraw()).observe(element);
  const update = whenChanged((/** @type {Fields} */ current) => {
    block = current;
    caption.textContent = block.label;
    picture.setAttribute("aria-label", block.label);
    redraw();
  });
  return { element, update };
}

/** Round values between two ends. */
export function ticks(/** @type {number} */ low, /** @type {number} */ high, /** @type {number} */ most, least = 0) {
  const rough = (high - low) / most;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = Math.max(least, [1, 2, 5, 10].map((n) => n * power).find((n) => n >= rough) ?? rough);
  const first = Math.ceil(low / step - 1e-9);
  return Array.from({ length: Math.floor(high / step + 1e-9) - first + 1 }, (_, n) => (first + n) * step);
}

/** @param {string} text @param {number} x @param {number} y */
export const label = (text, x, y, anchor = "middle") => svg("text", { x, y, "text-anchor": anchor }, text);

/** @type {BlockType<"histogram">} */
function histogram() {
  const floor = 96;
  return chart(floor + 18, ({ counts, marked, log, grid, units, range: [low, high] }, width) => {
    const step = width / counts.length;
    const lift = log ? Math.log1p : Number;
    const scale = (floor - 2) / (lift(Math.max(...counts)) || 1);
    const outline = (/** @type {number[]} */ values) =>
      values.map((count, n) => (count > 0 ? `M${n * step} ${floor}v${-lift(count) * scale}h${step * 0.88}V${floor}z` : "")).join("");
    const shift = units ? 0.56 : 0; // a unit's number is under the middle of its bar
    const x = (/** @type {number} */ value) => ((value - shift - low) / (high - low)) * width;
    const marks = ticks(low, high, width / 60, units || grid.length ? 1 : 0).filter((value) => x(value) > 14 && x(value) < width - 14);
    const thickness = Math.min(1.2, width / 6 / grid.length); // a fine grid must not hide the bars
    return [
      svg("path", { d: outline(counts), class: "wb-fill" }),
      svg("path", { d: outline(marked ?? []), class: "wb-fill wb-marked" }),
      svg("path", { d: grid.map((v) => `M${x(v)} 0V${floor}`).join(""), class: "wb-levels", "stroke-width": thickness }),
      svg("path", { d: `M0 ${floor}H${width}${marks.map((v) => `M${x(v)} ${floor}v4`).join("")}`, class: "wb-axis" }),
      ...marks.map((value) => label(short(value), x(value), floor + 15)),
    ];
  });
}

/** The ends of some values, widened if they are the same. @param {number[]} values */
export function extent(values) {
  const [low, high] = [Math.min(...values), Math.max(...values)];
  const margin = low < high ? 0 : Math.abs(low) * 0.1 || 1;
  return [low - margin, high + margin];
}

/** @type {BlockType<"lines">} */
function lines(context) {
  const [left, top, floor] = [46, 10, 104];
  const drawn = chart(floor + 32, (/** @type {Blocks["lines"]} */ { series, log, x_label, action, marks }, width) => {
    const lift = (/** @type {number} */ value) => (log ? Math.log10(value) : value);
    const points = series.map(({ x, y }) =>
      y.flatMap((value, n) => (value !== null && Number.isFinite(lift(value)) ? [[x[n], lift(value), n, value]] : [])),
    );
    if (!points.flat().length) return [];
    const [[x0, x1], [y0, y1]] = [0, 1].map((axis) => extent(points.flat().map((p) => p[axis])));
    const x = (/** @type {number} */ value) => left + 8 + ((value - x0) / (x1 - x0)) * (width - left - 24);
    const y = (/** @type {number} */ value) => floor - 6 - ((value - y0) / (y1 - y0)) * (floor - 6 - top);
    const decades = log ? ticks(y0, y1, 4, 1) : [];
    const levels = !log ? ticks(y0, y1, 4) : decades.length > 1 ? decades : [y0, y1];
    const whole = points.flat().every(([at]) => Number.isInteger(at));
    const nodes = [
      svg("path", { d: levels.map((level) => `M${left} ${y(level)}H${width}`).join(""), class: "wb-grid" }),
      ...levels.map((level) => label(log ? short(10 ** level, 2) : short(level, 4), left - 4, y(level) + 4, "end")),
      ...ticks(x0, x1, width / 60, whole ? 1 : 0).map((value) => label(short(value), x(value), floor + 13)),
      label(x_label, (left + width) / 2, floor + 28),
    ];
    for (const [at, text] of marks.filter(([at]) => x0 <= at && at <= x1)) {
      const mark = { d: `M${x(at)} ${top - 6}V${floor}`, class: "wb-axis wb-mark", "stroke-dasharray": "2 3" };
      nodes.push(svg("path", mark, svg("title", {}, `${x_label} ${at}: ${text}`)));
    }
    series.forEach(({ name, dashed, chosen, marker }, index) => {
      const style = `color: var(--wb-color-${index % 6})`;
      const d = marker ? [] : points[index].map(([a, b], n) => `${n ? "L" : "M"}${x(a)} ${y(b)}`);
      nodes.push(svg("path", { d: d.join(""), class: "wb-line", style, "stroke-dasharray": dashed && "5 4" }));
      for (const [a, b, n, value] of points[index]) {
        if (n !== chosen && (dashed || (points[index].length > 60 && !action))) continue;
        const about = `${name}${marker ? "" : `: ${short(value, 4)}`} at ${short(a)}`;
        const pick = () => action && context.act([action, index, n]);
        const keydown = (/** @type {KeyboardEvent} */ { key }) => (key === "Enter" || key === " ") && pick();
        const active = action ? { click: pick, keydown, tabindex: 0, role: "button", "aria-label": about } : {};
        const r = n === chosen ? 6 : action ? 4 : 2.5;
        nodes.push(svg("circle", { cx: x(a), cy: y(b), r, style, ...active }, svg("title", {}, about)));
      }
    });
    return nodes;
  });
  const legend = html("div", { class: "wb-legend" });
  const key = (/** @type {{name: string}} */ { name }, /** @type {number} */ n) =>
    html("span", { style: `--wb-key: var(--wb-color-${n % 6})` }, name);
  drawn.element.append(legend);
  /** @type {Update<"lines">} */
  const update = whenChanged((block) => {
    drawn.update(block);
    legend.replaceChildren(...(block.series.length > 1 ? block.series.map(key) : []));
  });
  return { element: drawn.element, update };
}

/** @type {BlockType<"image">} */
function image() {
  const caption = html("figcaption");
  const canvas = html("canvas", { role: "img" });
  /** @type {Update<"image">} */
  const update = whenChanged(({ pixels, shape: [height, width], label: about }) => {
    const shades = atob(pixels);
    const picture = new ImageData(width, height);
    for (let n = 0; n < shades.length; n++) picture.data.set([43, 135, 196, shades.charCodeAt(n)], 4 * n);
    Object.assign(canvas, { width, height });
    canvas.getContext("2d")?.putImageData(picture, 0, 0);
    canvas.style.aspectRatio = String(Math.min(Math.max(width / height, 2.5), 24));
    canvas.setAttribute("aria-label", about);
    caption.textContent = about;
  });
  return { element: html("figure", { class: "wb-chart" }, canvas, caption), update };
}

export const CHARTS = { ...RATE_PLOT, histogram, lines, image };
