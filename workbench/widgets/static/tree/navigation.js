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
  if (!tree.lines.ranked && (target.closest(".wb-twisty") || (event.detail === 2 && !target.closest(".wb-box")))) {
    tree.setOpen(row, !tree.lines.isOpen(tree.rows, row));
  } else if (event.shiftKey) {
    pickRange(tree, !(event.ctrlKey || event.metaKey || target.closest(".wb-box")));
  } else {
    pickOne(tree, !(event.ctrlKey || event.metaKey || target.closest(".wb-box")));
  }
}

/** @param {Tree} tree @param {KeyboardEvent} event */
export function onKey(tree, event) {
  tree.settleCursor();
  const { rows, lines, cursor } = tree;
  const line = Math.max(lines.list.indexOf(cursor), 0);
  const page = Math.floor(tree.viewport.clientHeight / ROW_HEIGHT) - 1;
  const isOpen = lines.showsInside(rows, cursor);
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
    else if (!lines.ranked) tree.setOpen(cursor, true);
  } else if (event.key === "ArrowLeft") {
    if (isOpen) tree.setOpen(cursor, false);
    else if (rows.parents[cursor] > 0 && !lines.ranked) tree.moveTo(rows.parents[cursor]);
  } else if (event.key === " " || event.key === "Enter") {
    pickOne(tree, event.key === "Enter");
  } else if (event.key === "a" && (event.ctrlKey || event.metaKey)) {
    if (lines.kept) tree.filter.pickMatches();
    else tree.pick([0], { only: true });
  } else if (event.key === "b" && !(event.ctrlKey || event.metaKey)) {
    tree.pickInEveryBlock();
  } else if (event.key === "Escape") {
    tree.clearPick();
  } else if (event.key === "/") {
    tree.filter.input.focus();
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
  const covered = range.filter((row) => tree.lines.ranked || row === last || tree.rows.ends[row] <= last);
  tree.pick(covered.flatMap((row) => tree.standsFor(row)), { only });
}
