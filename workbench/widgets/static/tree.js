// A tree's view. Only the rows in view exist as elements.

import { html, listen, patch, root, send, store } from "./dom.js";
import { recoverFromSlowStart } from "./jupyterlab.js";
import { initialize } from "./reloading.js";
import { ViewControls } from "./tree/controls.js";
import { ROW_HEIGHT, fitting, headings, rowElement, scaled } from "./tree/drawing.js";
import { Filter } from "./tree/filter.js";
import { Lanes } from "./tree/lanes.js";
import { Lines } from "./tree/lines.js";
import { onClick, onKey } from "./tree/navigation.js";
import { Picks } from "./tree/picks.js";
import { Rows } from "./tree/rows.js";

/** @import { Cell, Model, Order, RowData, ShownColumn, TreeMessage, TreeTraits } from "./types" */

const MARGIN = 8; // rows drawn beyond each edge
const TWINS_ASKED = 64;
const NAME_WIDTH = { tree: 150, long: 230 }; // the least room for names, before columns give way

export class Tree {
  /** @param {Model<TreeTraits>} model @param {HTMLElement} element */
  constructor(model, element) {
    this.model = model;
    this.id = `wb-${Math.random().toString(36).slice(2)}`;
    const data = /** @type {RowData} */ (JSON.parse(model.get("_rows")));
    /** Picks are rows of `named`, the tree. `rows` are those that are listed: the same, or the flow. */
    this.rows = this.named = new Rows(data);
    this.flow = data.flow ? new Rows(data.flow) : null;
    this.linesOf = { tree: new Lines(), flow: new Lines() };
    this.lines = this.linesOf.tree;
    this.lanes = /** @type {Lanes | null} */ (null);
    this.order = /** @type {Order | null} */ (null);
    this.columns = /** @type {ShownColumn[]} */ ([]);
    this.picks = this.lit = new Picks(this.named, []);
    this.cursor = 1;
    this.anchor = /** @type {number | null} */ (null);
    this.lateCells = /** @type {Map<number, Cell[]>} */ (new Map());
    this.asked = /** @type {Set<number>} */ (new Set());
    this.askedOf = -1; // the version of the rows that `asked` belongs to
    this.width = 0;

    const tool = (/** @type {string} */ label, /** @type {string} */ title, /** @type {Function} */ click) =>
      html("button", { class: "wb-button wb-local", title, click }, label);
    this.filter = new Filter(this);
    this.controls = new ViewControls(this);
    this.fold = tool("Fold repeats", "Show a run of like blocks as one row", () => this.save("fold_repeats", !this.lines.folds));
    this.everyBlock = tool("In every block", "Pick the same layer in every block (B)", () => this.pickInEveryBlock());
    this.clear = tool("Clear", "Pick nothing (Esc)", () => this.clearPick());
    this.count = html("span", { class: "wb-muted", role: "status" });
    this.error = html("p", { class: "wb-warning", role: "alert" });
    this.head = html("div", { class: "wb-head", click: (/** @type {Event} */ event) => this.sortBy(event) });
    this.window = html("div");
    this.canvas = html("div", { class: "wb-canvas" }, this.window);
    this.viewport = html(
      "div",
      {
        class: "wb-viewport",
        role: "tree",
        tabindex: 0,
        "aria-multiselectable": "true",
        scroll: () => this.draw(),
        click: (/** @type {MouseEvent} */ event) => onClick(this, event),
        keydown: (/** @type {KeyboardEvent} */ event) => onKey(this, event),
      },
      this.canvas,
    );
    const [top, bottom] = [[this.filter.input, ...this.controls.elements], [this.count, this.fold, this.everyBlock, this.clear]];
    const bar = (/** @type {HTMLElement[]} */ parts) => html("div", { class: "wb-tools" }, ...parts);
    element.append(bar(top), this.error, this.controls.note, this.head, this.viewport, bar(bottom));
    this.lines.open(this.named);
    this.readState();
  }

  /** @template {keyof TreeTraits} Name @param {Name} trait @param {TreeTraits[Name]} value */
  save(trait, value) {
    store(this.model, trait, value);
  }

  readRows() {
    const [old, data] = [this.named, /** @type {RowData} */ (JSON.parse(this.model.get("_rows")))];
    this.named = new Rows(data);
    this.flow = data.flow ? new Rows(data.flow) : null;
    if (!old.hasNamesOf(this.named)) this.lateCells.clear();
    if (old.heldBack) this.linesOf.tree.open(this.named);
    this.readState();
  }

  readState() {
    const { model, rows: old, lines: oldLines } = this;
    const flow = model.get("mode") === "flow" ? this.flow : null;
    [this.rows, this.lines] = flow ? [flow, this.linesOf.flow] : [this.named, this.linesOf.tree];
    if (flow) this.lines.open(flow);
    if (!old.hasNamesOf(this.rows)) [this.cursor, this.anchor] = [this.rows.find([old.names[this.cursor]])[0] ?? 1, null];
    // Python ranks the list that it last sent, and this view may have gone back to the tree since.
    const oldOrder = this.order;
    this.order = this.flow && !flow ? null : JSON.parse(model.get("_order"));
    this.lines.ranked = this.order?.rows ?? null;
    this.lines.folds = model.get("fold_repeats");
    this.fold.setAttribute("aria-pressed", String(this.lines.folds));
    this.viewport.setAttribute("aria-label", `${this.rows.title} tree`);
    this.viewport.classList.toggle("wb-ranked", Boolean(this.order));
    this.controls.update();
    this.readPicks();
    this.filter.read();
    if (this.lines === oldLines && this.order?.title === oldOrder?.title && this.order?.ascending === oldOrder?.ascending) return;
    this.viewport.scrollTop = 0;
    if (!this.order) this.revealPick();
    this.draw();
  }

  readPicks() {
    const roots = this.named.find(this.model.get("selected"));
    this.picks = new Picks(this.named, roots);
    this.lit = new Picks(this.named, this.named.find(this.model.get("highlighted")));
    this.showCount(roots.length);
  }

  /** Opens the way to the first picked row, and moves there. */
  revealPick() {
    const { rows, named } = this;
    const [root] = named.find(this.model.get("selected").slice(0, 1));
    const layer = root && rows.layers && named.isTensor(root) ? named.parents[root] : root;
    const first = layer && (rows.layers?.findIndex((each) => each >= layer && each < named.ends[layer]) ?? layer);
    if (!(first > 0)) return;
    for (let row = rows.parents[first]; row > 0; row = rows.parents[row]) this.lines.setOpen(rows, row, true);
    this.relist();
    this.moveTo(first);
  }

  showProblem() {
    this.error.textContent = this.filter.current?.problem || this.model.get("_error");
  }

  /** Largest first, then smallest first, then not at all. @param {Event} event */
  sortBy({ target }) {
    const title = /** @type {HTMLElement} */ (target).dataset.sort;
    if (title === undefined) return;
    const [isSame, ascending] = [this.model.get("sort") === title, this.model.get("ascending")];
    this.model.set("ascending", isSame && !ascending);
    this.save("sort", isSame && ascending ? "" : title);
  }

  /** @param {number} count */
  showCount(count) {
    const lit = this.model.get("highlighted").length;
    const picked = count ? `${count.toLocaleString("en")} picked` : "Nothing picked";
    this.count.textContent = count && lit ? `${picked}, ${lit.toLocaleString("en")} related` : picked;
    this.count.title = count && lit ? "Orange rows share channels with the pick, or are pointed out by the open tab" : "";
    this.everyBlock.disabled = this.clear.disabled = !count;
  }

  /** @param {TreeMessage} message */
  receive(message) {
    if (message.type === "matches") {
      this.filter.receive(message);
    } else if (message.type === "measured") {
      this.controls.isMeasuring = false;
      this.controls.update();
    } else if (message.type === "cells" && message.version >= this.model.get("_version")) {
      for (const [row, cells] of message.cells) this.lateCells.set(row, cells);
      this.draw();
    }
  }

  /** The layers that a click on this row picks: its twins in folded blocks, or only the matches under it. */
  standsFor(/** @type {number} */ row) {
    const { rows, lines } = this;
    const matches = () => lines.matches.filter((match) => match > row && match < rows.ends[row]);
    return rows.layersOf(lines.kept?.[row] === 1 ? matches() : lines.twins(rows, row));
  }

  /** No rows, as from a click on a function, leave the pick as it is. @param {number[]} rows @param {{only?: boolean, on?: boolean}} how */
  pick(rows, { only = false, on = true }) {
    if (!rows.length) return this.draw();
    if (only) this.picks.flags.fill(0);
    this.picks.set(rows, on);
    const names = this.picks.roots().map((row) => this.named.names[row]);
    this.showCount(names.length);
    this.picking = true;
    this.save("selected", names);
    this.picking = false;
    this.draw();
  }

  clearPick() {
    this.pick([0], { on: false });
  }

  pickInEveryBlock() {
    this.pick(this.named.inEveryBlock(this.picks.roots()), {});
  }

  /** @param {number} row @param {boolean} open */
  setOpen(row, open) {
    this.lines.setOpen(this.rows, row, open);
    this.relist();
  }

  /** Keys act only on a row that is listed. @param {boolean} toFirstMatch even if the cursor is on one */
  settleCursor(toFirstMatch = false) {
    const { list, kept } = this.lines;
    if (list.length && (toFirstMatch || !list.includes(this.cursor))) this.moveTo(list.find((row) => kept?.[row] === 2) ?? list[0]);
  }

  /** @param {number} row */
  moveTo(row) {
    const top = this.lines.list.indexOf((this.cursor = row)) * ROW_HEIGHT;
    const { scrollTop, clientHeight } = this.viewport;
    if (top >= 0) this.viewport.scrollTop = Math.min(Math.max(scrollTop, top + ROW_HEIGHT - clientHeight), top);
    this.draw();
  }

  relist() {
    const { rows, lines } = this;
    lines.rebuild(rows);
    this.lanes = rows.sources && !lines.ranked ? new Lanes(rows, lines) : null;
    this.canvas.style.height = `${lines.list.length * ROW_HEIGHT}px`;
    const why = this.filter.isWaiting ? "Waiting for Python…" : lines.kept ? "Nothing matches." : "Nothing is here.";
    this.canvas.dataset.empty = lines.list.length ? "" : why;
    this.width = 0;
    this.draw();
  }

  /** @param {number} width */
  fitColumns(width) {
    const { rows, lines, lanes } = this;
    const room = width - (lanes?.width ?? 0) - (lanes || lines.ranked ? NAME_WIDTH.long : NAME_WIDTH.tree);
    const closed = lines.list.filter((row) => !lines.showsInside(rows, row));
    const columns = rows.columns.map((column) => (column.title === this.order?.title ? { ...column, spare: 0 } : column));
    this.columns = fitting(columns, room).map((column) => scaled(column, closed));
    patch(this.head, html("div", { class: "wb-head", style: `width: ${width}px` }, ...headings(rows.title, this.columns, this.order)));
  }

  draw() {
    const { rows, lines, lanes, viewport } = this;
    if (!viewport.clientWidth) return;
    if (this.width !== viewport.clientWidth) this.fitColumns((this.width = viewport.clientWidth));
    const first = Math.max(Math.floor(viewport.scrollTop / ROW_HEIGHT) - MARGIN, 0);
    const shown = lines.list.slice(first, first + Math.ceil(viewport.clientHeight / ROW_HEIGHT) + 2 * MARGIN);
    const inView = /** @type {number[]} */ ([]);
    const elements = shown.map((row, n) => {
      const twins = lines.twins(rows, row);
      const layers = rows.layersOf(twins);
      const line = {
        row,
        twins,
        run: lines.run(rows, row),
        open: lines.showsInside(rows, row),
        checked: layers.length ? this.picks.state(layers) : null,
        lit: { true: "whole", mixed: "part", false: null }[this.lit.state(layers)],
        isRanked: Boolean(lines.ranked),
        lanes: lanes?.element(first + n, ROW_HEIGHT, layers.length > 0),
        fedBy: lanes?.fed[first + n]?.map((source) => rows.names[lines.list[source]]) ?? [],
      };
      const element = rowElement(rows, line, this.columns, this.lateCells);
      if (row === this.cursor) element.id = this.id;
      inView.push(...twins.slice(0, TWINS_ASKED));
      return element;
    });
    this.window.style.transform = `translateY(${first * ROW_HEIGHT}px)`;
    // An element that is replaced between the press and the release of a button would swallow the click.
    elements.forEach((element, n) => {
      const old = this.window.children[n];
      if (!old) this.window.append(element);
      else if (!old.isEqualNode(element)) patch(old, element);
    });
    while (this.window.children.length > elements.length) this.window.lastChild?.remove();
    viewport.setAttribute("aria-activedescendant", this.id);
    this.askForCells(inView);
  }

  /** @param {number[]} inView */
  askForCells(inView) {
    const version = this.model.get("_version");
    if (this.askedOf !== version) this.asked.clear();
    this.askedOf = version;
    if (this.rows.columns.every((column) => column.texts) || inView.every((row) => this.asked.has(row))) return;
    clearTimeout(this.asking);
    this.asking = setTimeout(() => {
      const missing = inView.filter((row) => !this.asked.has(row));
      for (const row of missing) this.asked.add(row);
      send(this.model, { type: "cells", version, rows: missing, in_view: inView });
    }, 20);
  }
}

/** The rows come in an update, which a widget that was slow to load has missed. @param {Model<TreeTraits>} model */
function lateRows(model) {
  recoverFromSlowStart(model);
  return new Promise((resolve) => {
    const arrived = () => (model.off("change:_rows", arrived), resolve(null));
    model.on("change:_rows", arrived);
  });
}

/** @param {{model: Model<TreeTraits>, el: HTMLElement}} view */
async function render({ model, el }) {
  if (!model.get("_rows")) await lateRows(model);
  const element = root("wb-tree");
  el.append(element);
  const tree = new Tree(model, element);
  const sizes = new ResizeObserver(() => tree.draw());
  sizes.observe(tree.viewport);
  const stop = listen(model, element, {
    "change:_rows": () => tree.readRows(),
    // After the rows that came in the same update.
    "change:_order": () => queueMicrotask(() => tree.readState()),
    "change:_version": () => tree.draw(),
    "change:_error": () => tree.showProblem(),
    "change:filter": () => tree.filter.read(),
    "change:fold_repeats": () => tree.readState(),
    "change:mode": () => queueMicrotask(() => tree.readState()),
    "change:show": () => tree.controls.update(),
    "change:selected": () => tree.picking || (tree.readPicks(), tree.revealPick(), tree.draw()),
    "change:highlighted": () => (tree.readPicks(), tree.draw()),
    "msg:custom": (/** @type {TreeMessage} */ message) => tree.receive(message),
  });
  send(model, { type: "shown" });
  return () => {
    sizes.disconnect();
    stop();
  };
}

export default { initialize, render };
