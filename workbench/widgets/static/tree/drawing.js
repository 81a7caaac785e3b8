// The elements of a tree's heading and rows.

import { html } from "../dom.js";
import { percent, short } from "../format.js";
import { at } from "./rows.js";

/** @import { Cell, Column, Badge, ShownColumn } from "../types" */

export const ROW_HEIGHT = 22;
const NAME_WIDTH = 150;

/** The columns that fit, each with its place among the late ones. @param {Column[]} columns @param {number} width */
export function fitting(columns, width) {
  let late = 0;
  let kept = columns.map((column) => ({ ...column, late: column.texts ? -1 : late++ }));
  while (kept.reduce((sum, column) => sum + column.width, NAME_WIDTH) > width) {
    const spare = Math.max(...kept.map((column) => column.spare));
    if (spare <= 0) break;
    kept = kept.filter((column) => column.spare !== spare);
  }
  return kept;
}

/** @param {Column} column @param {string} text @param {number | null} share */
function cell(column, text, share = null) {
  const style = `width: ${column.width}px; --wb-share: ${100 * Math.min((share ?? 0) / column.full_bar, 1)}%`;
  return html("span", { class: column.right ? "wb-cell wb-right" : "wb-cell", style, title: text }, text);
}

/** @param {string} title @param {Column[]} columns */
export function headings(title, columns) {
  return [html("span", { class: "wb-label" }, title), ...columns.map((column) => cell(column, column.title))];
}

/**
 * One cell for all the rows that a line stands for.
 * @param {ShownColumn} column @param {number[]} twins @param {Map<number, Cell[]>} lateCells
 */
function merged(column, twins, lateCells) {
  const { texts, shares, late } = column;
  /** @type {Cell[]} */
  const cells = texts
    ? twins.map((row) => [at(texts, row), shares?.[row] ?? null])
    : twins.map((row) => lateCells.get(row)?.[late]).filter((each) => each !== undefined);
  if (!cells.length) return cell(column, "");
  if (cells.every(([text]) => text === cells[0][0])) return cell(column, cells[0][0], cells[0][1]);
  const mean = cells.reduce((sum, [, share]) => sum + (share ?? 0), 0) / cells.length;
  // Without shares there is nothing to average, and a text such as "NaN/Inf" has no place in a mean.
  if (!cells.every(([text, share]) => text === "" || (share !== null && text.endsWith("%")))) {
    return cell(column, "varies", mean);
  }
  const isSmall = mean < 0.0995 && cells.some(([text]) => /[.e]/.test(text));
  return cell(column, `~${isSmall ? `${short(100 * mean, 2)}%` : percent(mean)}`, mean);
}

/**
 * @param {import("./rows.js").Rows} rows
 * @param {{row: number, twins: number[], run: number, open: boolean, checked: string, lit: string | null}} line
 * @param {ShownColumn[]} columns @param {Map<number, Cell[]>} lateCells
 */
export function rowElement(rows, { row, twins, run, open, checked, lit }, columns, lateCells) {
  const hasChildren = rows.ends[row] > row + 1;
  const last = row + (run - 1) * (rows.ends[row] - row);
  const label = at(rows.labels, row) + (run > 1 ? ` … ${at(rows.labels, last)}` : "");
  const marks = [...new Set(twins.map((twin) => rows.marks.indices[twin]))].flatMap((index) => rows.marks.values[index]);
  const tint = marks.find(([, , , tints]) => tints);
  const badge = (/** @type {Badge} */ [symbol, meaning, colour]) =>
    html("span", { class: "wb-mark", style: `color: var(--wb-colour-${colour})`, title: meaning, role: "img", "aria-label": meaning }, symbol);
  const name = html(
    "span",
    { class: "wb-label", style: `padding-left: ${12 * (rows.depths[row] - 1)}px` },
    html("span", { class: "wb-twisty" }),
    html("span", { class: "wb-box" }),
    html("span", { class: rows.isTensor(row) ? "wb-name wb-muted" : "wb-name", title: rows.names[row] }, label),
    run > 1 && html("span", { class: "wb-count" }, `×${run}`),
    ...marks.slice(0, 3).map(badge),
  );
  const attributes = {
    role: "treeitem",
    "aria-level": rows.depths[row],
    "aria-checked": checked,
    "aria-expanded": hasChildren && String(open),
    "data-name": rows.names[row],
    "data-lit": lit,
    style: tint && `--wb-tint: var(--wb-colour-${tint[2]})`,
  };
  return html("div", attributes, name, ...columns.map((column) => merged(column, twins, lateCells)));
}
