// The elements of a tree's heading and rows.

import { html } from "../dom.js";
import { percent, short } from "../format.js";
import { at } from "./rows.js";

/** @import { Cell, Column, Badge, Line, Order, ShownColumn } from "../types" */

export const ROW_HEIGHT = 22;

/** The columns that fit, each with its place among the late ones. @param {Column[]} columns @param {number} width */
export function fitting(columns, width) {
  let late = 0;
  let kept = columns.map((column) => ({ ...column, late: column.texts ? -1 : late++ }));
  while (kept.reduce((sum, column) => sum + column.width, 0) > width) {
    const spare = Math.max(...kept.map((column) => column.spare));
    if (spare <= 0) break;
    kept = kept.filter((column) => column.spare !== spare);
  }
  return kept;
}

/** A column whose bars are full at the largest of these rows, unless it has a scale. @param {ShownColumn} column @param {number[]} rows */
export function scaled(column, rows) {
  const { shares, full_bar } = column;
  return { ...column, scale: full_bar ?? (rows.reduce((most, row) => Math.max(most, shares?.[row] ?? 0), 0) || 1) };
}

/** @param {ShownColumn} column @param {string} text @param {number | null} share */
function cell(column, text, share = null) {
  const style = `width: ${column.width}px; --wb-share: ${100 * Math.min((share ?? 0) / (column.scale ?? 1), 1)}%`;
  return html("span", { class: cellClass(column), style, title: text }, text);
}

const cellClass = (/** @type {Column} */ { right, is_old }) => `wb-cell${right ? " wb-right" : ""}${is_old ? " wb-old" : ""}`;

/** @param {string} title @param {Column[]} columns @param {Order | null} order */
export function headings(title, columns, order) {
  const heading = (/** @type {Column} */ column) => {
    const attributes = { class: cellClass(column), style: `width: ${column.width}px` };
    const text = column.title + (column.is_old ? " (old)" : "");
    if (!column.values) return html("span", attributes, text);
    const way = order?.title !== column.title ? "" : order.ascending ? "smallest" : "largest";
    const label = way ? `Sorted by ${column.title}, ${way} first` : `Sort by ${column.title}`;
    const arrow = { "": "", smallest: "↑", largest: "↓" }[way];
    return html("button", { ...attributes, "data-sort": column.title, title: label, "aria-label": label }, arrow + text);
  };
  return [html("span", { class: "wb-label" }, title), ...columns.map(heading)];
}

/**
 * One cell for all the rows that a line stands for.
 * @param {ShownColumn} column @param {number[]} twins @param {Map<number, Cell[]>} lateCells @param {boolean} open
 */
function merged(column, twins, lateCells, open) {
  const { texts, late } = column;
  const shares = open && column.full_bar === null ? null : column.shares; // its bar would dwarf those of its parts
  /** @type {Cell[]} */
  const cells = texts
    ? twins.map((row) => [at(texts, row), shares?.[row] ?? null])
    : twins.map((row) => lateCells.get(row)?.[late]).filter((each) => each !== undefined);
  if (!cells.length) return cell(column, "");
  if (cells.every(([text]) => text === cells[0][0])) return cell(column, cells[0][0], cells[0][1]);
  if (column.full_bar === null && twins.every((row) => column.shares?.[row] !== null)) {
    const middle = twins.map((row, n) => [column.shares?.[row] ?? 0, n]).sort((a, b) => a[0] - b[0])[twins.length >> 1][1];
    return cell(column, `~${cells[middle][0]}`, cells[middle][1]);
  }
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
 * @param {Line} line @param {ShownColumn[]} columns @param {Map<number, Cell[]>} lateCells
 */
export function rowElement(rows, { row, twins, run, open, checked, lit, isRanked, lanes, fedBy }, columns, lateCells) {
  const last = row + (run - 1) * (rows.ends[row] - row);
  const label = isRanked ? rows.names[row] : at(rows.labels, row) + (run > 1 ? ` … ${at(rows.labels, last)}` : "");
  const depth = isRanked ? 1 : rows.depths[row];
  const sides = (!open && !isRanked && rows.sideInputs?.[row]) || [];
  const [types] = rows.columns;
  // A number alone says nothing, so where the first column has given way, its text comes here.
  const type = lanes && types.texts && columns[0]?.title !== types.title && /^\d+$/.test(label) && at(types.texts, row);
  const aside = [type, sides.length && `+ ${sides.length > 3 ? `${sides.length} inputs` : sides.join(", ")}`].filter(Boolean).join(" ");
  const inputs = fedBy.length || sides.length ? `From ${[...fedBy, ...sides].join(", ")}` : null;
  const marks = [...new Set(twins.map((twin) => rows.marks.indices[twin]))].flatMap((index) => rows.marks.values[index]);
  const tint = marks.find(([, , , tints]) => tints);
  const badge = (/** @type {Badge} */ [symbol, meaning, color]) =>
    html("span", { class: "wb-mark", style: `color: var(--wb-color-${color})`, title: meaning, role: "img", "aria-label": meaning }, symbol);
  const name = html(
    "span",
    { class: "wb-label", style: `padding-left: ${(lanes ? 8 : 12) * (depth - 1)}px`, title: rows.names[row] + (inputs ? `\n${inputs}` : "") },
    !isRanked && html("span", { class: "wb-twisty" }),
    html("span", { class: checked ? "wb-box" : "wb-no-box" }),
    html("span", { class: rows.isTensor(row) && !isRanked ? "wb-name wb-muted" : "wb-name" }, isRanked ? html("bdi", {}, label) : label),
    run > 1 && html("span", { class: "wb-count" }, `×${run}`),
    ...marks.slice(0, 5).map(badge),
    aside && html("span", { class: "wb-sides" }, aside),
  );
  const attributes = {
    role: "treeitem",
    "aria-level": depth,
    "aria-checked": checked,
    "aria-expanded": !isRanked && rows.hasChildren(row) && String(open),
    "aria-description": inputs,
    "data-name": rows.names[row],
    "data-lit": lit,
    style: tint && `--wb-tint: var(--wb-color-${tint[2]})`,
  };
  return html("div", attributes, lanes, name, ...columns.map((column) => merged(column, twins, lateCells, open)));
}
