// The lanes in the margin of the flow, as in a graph of git commits. A result keeps one lane until its last use.

import { svg } from "../dom.js";

/** @import { Rows } from "./rows.js" */
/** @typedef {{lane: number, from: number[], through: number[], goesOn: boolean}} Stop `lane` is -1 where lanes only pass */

const WIDEST = 100; // pixels: past this, lanes move closer together
const GAP = 11;
const MOST_HIDDEN_SOURCES = 16;

/**
 * For each line, the lines that feed it, or null if it is open. What is not listed passes its sources on.
 * @param {Rows} rows @param {import("./lines.js").Lines} lines
 */
function sourcesOfLines(rows, lines) {
  const lineOf = new Int32Array(rows.length).fill(-1);
  const fed = lines.list.map((row, line) => {
    if (lines.showsInside(rows, row)) return null;
    lineOf.fill(line, row, row + lines.run(rows, row) * (rows.ends[row] - row));
    return /** @type {number[]} */ ([]);
  });
  const passed = /** @type {number[][]} */ ([]);
  rows.sources?.forEach((sources, row) => {
    const found = sources.flatMap((source) => (lineOf[source] < 0 ? passed[source] : lineOf[source]));
    const own = fed[lineOf[row]];
    passed[row] = own ? [] : nearest(found, fed);
    for (const line of own ? found : []) if (line !== lineOf[row] && !own?.includes(line)) own?.push(line);
  });
  return fed;
}

/** Those that feed none of the others: a hidden residual stream would otherwise bring every layer before it. */
function nearest(/** @type {number[]} */ found, /** @type {(number[] | null)[]} */ fed) {
  if (found.length < 2) return found;
  const first = found.reduce((a, b) => Math.min(a, b));
  const behind = new Set(found.flatMap((line) => fed[line] ?? []));
  for (const line of behind) if (line > first) for (const source of fed[line] ?? []) behind.add(source);
  return [...new Set(found)].filter((line) => !behind.has(line)).slice(-MOST_HIDDEN_SOURCES);
}

export class Lanes {
  /** @param {Rows} rows @param {import("./lines.js").Lines} lines */
  constructor(rows, lines) {
    this.fed = sourcesOfLines(rows, lines);
    const lastUse = new Int32Array(this.fed.length);
    this.fed.forEach((sources, line) => sources?.forEach((source) => (lastUse[source] = line)));
    const held = /** @type {number[]} */ ([]); // by lane, the line whose result it carries, or -1
    /** @type {Stop[]} */
    this.stops = this.fed.map((sources, line) => {
      const from = (sources ?? []).map((source) => held.indexOf(source));
      const ending = from.filter((lane) => lastUse[held[lane]] === line);
      for (const lane of ending) held[lane] = -1;
      const through = held.flatMap((source, lane) => (source < 0 ? [] : lane));
      if (!sources) return { lane: -1, from, through, goesOn: false };
      const lane = ending.length ? Math.min(...ending) : [...held, -1].indexOf(-1);
      held[lane] = lastUse[line] ? line : -1;
      return { lane, from, through, goesOn: lastUse[line] > 0 };
    });
    this.gap = Math.min(GAP, WIDEST / held.length);
    this.width = Math.ceil((held.length - 1) * this.gap) + 16;
  }

  /** @param {number} line @param {number} height @param {boolean} isLayer a filled dot, where a function has a ring */
  element(line, height, isLayer) {
    const { lane, from, through, goesOn } = this.stops[line];
    const x = (/** @type {number} */ each) => 9 + Math.round(each * this.gap * 2) / 2;
    const color = (/** @type {number} */ each) => `var(--wb-color-${each % 6})`;
    const path = (/** @type {number} */ each, /** @type {string} */ d) => svg("path", { d, stroke: color(each) });
    const middle = height / 2;
    const joins = from.map((each) => {
      const bend = Math.sign(lane - each) * Math.min(this.gap, 8);
      return path(each, `M${x(each)} 0Q${x(each)} ${middle} ${x(each) + bend} ${middle}H${x(lane)}`);
    });
    return svg(
      "svg",
      { class: "wb-lanes", width: this.width, height, "aria-hidden": "true" },
      ...through.map((each) => path(each, `M${x(each)} 0V${height}`)),
      ...joins,
      goesOn && path(lane, `M${x(lane)} ${middle}V${height}`),
      lane >= 0 && svg("circle", { cx: x(lane), cy: middle, r: 3, stroke: color(lane), fill: isLayer ? color(lane) : "var(--wb-paper)" }),
    );
  }
}
