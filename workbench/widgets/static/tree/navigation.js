// What the mouse and the keyboard do in a tree, as in a file manager.

import { ROW_HEIGHT } from "./drawing.js";

/** @typedef {import("../tree.js").Tree} Tree */

/** @param {Tree} tree @param {MouseEvent} event */
export function onClick(tree, event) {
  const target = /** @type {HTMLElement} */ (event.target);
  const line = Math.floor((event.clientY - tree.canvas.getBoundingClientRect().top) / ROW_HEIGHT);
  const row = tree.lines.list[line];
  if (row === undefined) return;
  tree.cursor = row;
  if (target.closest(".wb-twisty") || (event.detail === 2 && !target.closest(".wb-box"))) {
    tree.setOpen(row, !tree.lines.isOpen(tree.rows, row));
  } else if (event.shiftKey) {
    pickRange(tree, !(event.ctrlKey || event.metaKey || target.closest(".wb-box")));
  } else {
    pickOne(tree, !(event.ctrlKey || event.metaKey || target.closest(".wb-box")));
  }
}

/** @param {Tree} tree @param {KeyboardEvent} event */
export function onKey(tree, event) {
  const { rows, lines, cursor } = tree;
  const line = Math.max(lines.list.indexOf(cursor), 0);
  const page = Math.floor(tree.viewport.clientHeight / ROW_HEIGHT) - 1;
  const isOpen = rows.ends[cursor] > cursor + 1 && lines.isOpen(rows, cursor);
  const moves = { ArrowUp: line - 1, ArrowDown: line + 1, PageUp: line - page, PageDown: line + page, Home: 0, End: Infinity };
  const move = (/** @type {number} */ to) => tree.moveTo(lines.list[Math.max(Math.min(to, lines.list.length - 1), 0)]);
  if (!lines.list.length) return;
  if (event.key in moves) {
    if (event.shiftKey && tree.anchor === null) tree.anchor = cursor;
    move(moves[/** @type {keyof moves} */ (event.key)]);
    if (event.shiftKey) pickRange(tree, true);
    else tree.anchor = null;
  } else if (event.key === "ArrowRight") {
    if (isOpen) move(line + 1);
    else tree.setOpen(cursor, true);
  } else if (event.key === "ArrowLeft") {
    if (isOpen) tree.setOpen(cursor, false);
    else if (rows.parents[cursor] > 0) tree.moveTo(rows.parents[cursor]);
  } else if (event.key === " " || event.key === "Enter") {
    pickOne(tree, event.key === "Enter");
  } else if (event.key === "a" && (event.ctrlKey || event.metaKey)) {
    tree.pickAll();
  } else if (event.key === "b" && !(event.ctrlKey || event.metaKey)) {
    tree.pickInEveryBlock();
  } else if (event.key === "Escape") {
    tree.pick([], { only: true });
  } else if (event.key === "/") {
    tree.search.focus();
  } else {
    return;
  }
  event.preventDefault();
}

/** @param {Tree} tree @param {boolean} only or else toggle it */
function pickOne(tree, only) {
  const rows = tree.standsFor(tree.cursor);
  tree.anchor = tree.cursor;
  tree.pick(rows, { only, on: only || tree.picks.state(rows) !== "true" });
}

/** @param {Tree} tree @param {boolean} only or else add it */
function pickRange(tree, only) {
  const { list } = tree.lines;
  const [from, to] = [list.indexOf(tree.anchor ?? tree.cursor), list.indexOf(tree.cursor)];
  const range = list.slice(Math.min(from < 0 ? to : from, to), Math.max(from, to) + 1);
  // A parent that the range only passes through must not bring in its children beyond the end.
  const last = range[range.length - 1];
  const covered = range.filter((row) => row === last || tree.rows.ends[row] <= last);
  tree.pick(covered.flatMap((row) => tree.standsFor(row)), { only });
}
