// A tree's view. Only the rows in view exist as elements.

import { html, listen, patch, root, send, store } from "./dom.js";
import { ROW_HEIGHT, fitting, headings, rowElement } from "./tree/drawing.js";
import { Lines } from "./tree/lines.js";
import { onClick, onKey } from "./tree/navigation.js";
import { Picks } from "./tree/picks.js";
import { Rows } from "./tree/rows.js";

/** @import { Cell, Model, TreeMessage, TreeTraits } from "./types" */

const MARGIN = 8; // rows drawn beyond each edge
const TWINS_ASKED = 64;
const ASKS_PYTHON = /^(re|kind|class|before):/;

export class Tree {
  /** @param {Model<TreeTraits>} model @param {HTMLElement} element */
  constructor(model, element) {
    this.model = model;
    this.id = `wb-${Math.random().toString(36).slice(2)}`;
    this.lines = new Lines();
    this.cursor = 1;
    this.anchor = /** @type {number | null} */ (null);
    this.lateCells = /** @type {Map<number, Cell[]>} */ (new Map());
    this.asked = /** @type {Set<number>} */ (new Set());
    this.askedOf = -1; // the version of the rows that `asked` belongs to
    this.width = 0;

    const tool = (/** @type {string} */ label, /** @type {string} */ title, /** @type {Function} */ click) =>
      html("button", { class: "wb-button wb-local", title, click }, label);
    this.search = html("input", {
      type: "search",
      placeholder: "Filter: name, type, glob or re:",
      "aria-label": "Filter",
      title: "Enter picks all that match",
      spellcheck: "false",
      input: () => this.save("filter", this.search.value),
      keydown: (/** @type {KeyboardEvent} */ { key }) => {
        if (key === "Enter") this.pickAll();
        if (key === "ArrowDown") this.viewport.focus();
      },
    });
    this.fold = tool("Fold repeats", "Show a run of like blocks as one row", () => this.save("fold_repeats", !this.lines.folds));
    this.everyBlock = tool("In every block", "Pick the same layer in every block (B)", () => this.pickInEveryBlock());
    this.clear = tool("Clear", "Pick nothing (Esc)", () => this.pick([], { only: true }));
    this.count = html("span", { class: "wb-muted", role: "status" });
    this.error = html("p", { class: "wb-warning", role: "alert" });
    this.head = html("div", { class: "wb-head", "aria-hidden": "true" });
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
    const [top, bottom] = [[this.search, this.fold], [this.count, this.everyBlock, this.clear]];
    const bar = (/** @type {HTMLElement[]} */ parts) => html("div", { class: "wb-tools" }, ...parts);
    element.append(bar(top), this.error, this.head, this.viewport, bar(bottom));

    this.rows = new Rows(model.get("_rows"));
    this.picks = new Picks(this.rows, []);
    this.lit = new Picks(this.rows, []);
    this.lines.open(this.rows);
    this.readState();
  }

  /** @template {keyof TreeTraits} Name @param {Name} trait @param {TreeTraits[Name]} value */
  save(trait, value) {
    store(this.model, trait, value);
  }

  readRows() {
    const [old, cursor] = [this.rows, this.rows.names[this.cursor]];
    this.rows = new Rows(this.model.get("_rows"));
    if (old.length !== this.rows.length || old.names.some((name, row) => name !== this.rows.names[row])) {
      this.lateCells.clear();
      this.cursor = this.rows.find([cursor])[0] ?? 1;
      this.anchor = null;
    }
    this.readState();
  }

  readState() {
    this.width = 0;
    this.viewport.setAttribute("aria-label", `${this.rows.title} tree`);
    this.lit = new Picks(this.rows, this.rows.find(this.model.get("highlighted")));
    this.readPicks();
    this.readFilter();
  }

  /** @param {boolean} reveal whether to open the way to the first of them */
  readPicks(reveal = false) {
    const roots = this.rows.find(this.model.get("selected"));
    this.picks = new Picks(this.rows, roots);
    this.showCount(roots.length);
    if (!reveal || !roots[0]) return;
    for (let row = this.rows.parents[roots[0]]; row > 0; row = this.rows.parents[row]) this.lines.setOpen(this.rows, row, true);
    this.lines.rebuild(this.rows);
    this.canvas.style.height = `${this.lines.list.length * ROW_HEIGHT}px`;
    this.moveTo(roots[0]);
  }

  /** @param {number} count */
  showCount(count) {
    const lit = this.model.get("highlighted").length;
    const picked = count ? `${count.toLocaleString("en")} picked` : "Nothing picked";
    this.count.textContent = count && lit ? `${picked}, ${lit.toLocaleString("en")} marked` : picked;
    this.count.title = count && lit ? "Orange rows share channels with the pick, or are pointed out by the open tab" : "";
    this.everyBlock.disabled = this.clear.disabled = !count;
  }

  readFilter() {
    if (document.activeElement !== this.search) this.search.value = this.model.get("filter");
    const query = this.search.value.trim();
    this.lines.folds = this.model.get("fold_repeats");
    this.fold.setAttribute("aria-pressed", String(this.lines.folds));
    this.error.textContent = "";
    clearTimeout(this.typing);
    if (ASKS_PYTHON.test(query)) this.typing = setTimeout(() => send(this.model, { type: "match", query }), 150);
    const ended = Boolean(this.lines.kept) && !query;
    this.lines.filter(this.rows, !query ? null : ASKS_PYTHON.test(query) ? [] : this.rows.matching(query));
    if (ended) this.readPicks(true); // what was found through the filter stays in view
    this.relist();
  }

  /** @param {TreeMessage} message */
  receive(message) {
    if (message.type === "matches" && message.query === this.search.value.trim()) {
      this.lines.filter(this.rows, this.rows.find(message.names));
      this.relist();
    } else if (message.type === "cells" && message.version >= this.model.get("_version")) {
      for (const [row, cells] of message.cells) this.lateCells.set(row, cells);
      this.draw();
    }
  }

  /** The rows that a click on this one picks: its twins in folded blocks, or only the matches under it. */
  standsFor(/** @type {number} */ row) {
    if (this.lines.kept?.[row] !== 1) return this.lines.twins(this.rows, row);
    return this.lines.matches.filter((match) => match > row && match < this.rows.ends[row]);
  }

  /** @param {number[]} rows @param {{only?: boolean, on?: boolean}} how */
  pick(rows, { only = false, on = true }) {
    if (only) this.picks.flags.fill(0);
    this.picks.set(rows, on);
    const names = this.picks.roots().map((row) => this.rows.names[row]);
    this.showCount(names.length);
    this.picking = true;
    this.save("selected", names);
    this.picking = false;
    this.draw();
  }

  pickAll() {
    this.pick(this.lines.kept ? this.lines.matches : [0], { only: true });
  }

  pickInEveryBlock() {
    this.pick(this.rows.inEveryBlock(this.picks.roots()), {});
  }

  /** @param {number} row @param {boolean} open */
  setOpen(row, open) {
    this.lines.setOpen(this.rows, row, open);
    this.relist();
  }

  /** @param {number} row */
  moveTo(row) {
    const top = this.lines.list.indexOf((this.cursor = row)) * ROW_HEIGHT;
    const { scrollTop, clientHeight } = this.viewport;
    if (top >= 0) this.viewport.scrollTop = Math.min(Math.max(scrollTop, top + ROW_HEIGHT - clientHeight), top);
    this.draw();
  }

  relist() {
    this.lines.rebuild(this.rows);
    this.canvas.style.height = `${this.lines.list.length * ROW_HEIGHT}px`;
    this.canvas.dataset.empty = this.lines.list.length ? "" : this.lines.kept ? "Nothing matches." : "Nothing is here.";
    this.draw();
  }

  draw() {
    const { rows, lines, viewport } = this;
    if (!viewport.clientWidth) return;
    if (this.width !== viewport.clientWidth) {
      this.columns = fitting(rows.columns, (this.width = viewport.clientWidth));
      this.head.replaceChildren(...headings(rows.title, this.columns));
      this.head.style.width = `${this.width}px`;
    }
    const first = Math.max(Math.floor(viewport.scrollTop / ROW_HEIGHT) - MARGIN, 0);
    const shown = lines.list.slice(first, first + Math.ceil(viewport.clientHeight / ROW_HEIGHT) + 2 * MARGIN);
    const inView = /** @type {number[]} */ ([]);
    const elements = shown.map((row) => {
      const twins = lines.twins(rows, row);
      const lit = { true: "whole", mixed: "part", false: null }[this.lit.state(twins)];
      const line = { row, twins, run: lines.run(rows, row), open: lines.isOpen(rows, row), checked: this.picks.state(twins), lit };
      const element = rowElement(rows, line, this.columns ?? [], this.lateCells);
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

/** @param {{model: Model<TreeTraits>, el: HTMLElement}} view */
function render({ model, el }) {
  const element = root("wb-tree");
  el.append(element);
  const tree = new Tree(model, element);
  const sizes = new ResizeObserver(() => tree.draw());
  sizes.observe(tree.viewport);
  const stop = listen(model, element, {
    "change:_rows": () => tree.readRows(),
    "change:_version": () => tree.draw(),
    "change:_error": () => (tree.error.textContent = model.get("_error")),
    "change:filter": () => tree.readFilter(),
    "change:fold_repeats": () => tree.readFilter(),
    "change:selected": () => tree.picking || (tree.readPicks(true), tree.draw()),
    "change:highlighted": () => {
      tree.lit = new Picks(tree.rows, tree.rows.find(model.get("highlighted")));
      tree.showCount(model.get("selected").length);
      tree.draw();
    },
    "msg:custom": (/** @type {TreeMessage} */ message) => tree.receive(message),
  });
  send(model, { type: "shown" });
  return () => {
    sizes.disconnect();
    stop();
  };
}

export default { render };
