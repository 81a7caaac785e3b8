// The search box. Plain text is looked for here. Patterns go to Python, so that they match as `wb.select` does.

import { html, send } from "../dom.js";
import { Picks } from "./picks.js";

const IS_PATTERN = /^(re|kind|class|before):|[*?[]/;

export class Filter {
  /** @param {import("../tree.js").Tree} tree */
  constructor(tree) {
    this.tree = tree;
    /** @type {{query: string, names: string[], problem: string} | null} */
    this.answer = null;
    this.picksOnAnswer = false; // Enter came before the matches
    this.input = html("input", {
      type: "search",
      placeholder: "Filter: name, type, glob or re:",
      "aria-label": "Filter",
      title: "Enter picks all that match",
      spellcheck: "false",
      input: () => {
        this.picksOnAnswer = false;
        tree.save("filter", this.input.value);
      },
      blur: () => (this.picksOnAnswer = false),
      keydown: (/** @type {KeyboardEvent} */ event) => {
        if (event.key === "Enter" && this.query) this.pickMatches();
        if (event.key !== "ArrowDown") return;
        event.preventDefault();
        tree.viewport.focus();
        tree.settleCursor(Boolean(this.query));
      },
    });
  }

  get query() {
    return this.input.value.trim();
  }

  /** Python's answer, if it is for the text that is in the box. */
  get current() {
    return this.answer?.query === this.query ? this.answer : null;
  }

  get isWaiting() {
    return Boolean(this.query) && (IS_PATTERN.test(this.query) ? !this.current : Boolean(this.tree.named.heldBack));
  }

  /** Takes the text from the trait, and asks again, since the rows may be new. */
  read() {
    const { model } = this.tree;
    if (document.activeElement !== this.input) this.input.value = model.get("filter");
    const { query } = this;
    clearTimeout(this.typing);
    if (IS_PATTERN.test(query)) this.typing = setTimeout(() => send(model, { type: "match", query }), 150);
    this.apply();
  }

  /** @param {{query: string, names: string[], problem: string}} answer */
  receive(answer) {
    if (answer.query !== this.query) return;
    this.answer = answer;
    this.apply();
  }

  apply() {
    const { tree, query } = this;
    const ended = Boolean(tree.lines.kept) && !query;
    tree.lines.filter(tree.rows, !query ? null : IS_PATTERN.test(query) ? this.listedMatches() : tree.rows.matching(query));
    tree.showProblem();
    tree.relist();
    if (ended) tree.revealPick(); // what was found through the filter stays in view
    if (this.picksOnAnswer) this.pickMatches();
  }

  /** The listed rows for Python's answer. The flow has no tensors, so there a layer stands for them. */
  listedMatches() {
    const { rows, named } = this.tree;
    const found = named.find(this.current?.names ?? []);
    if (rows === named) return found;
    const matched = new Picks(named, found);
    return rows.topmost((row) => {
      const state = matched.state(rows.layersOf([row]));
      return state === "true" || (state === "mixed" && rows.ends[row] === row + 1);
    });
  }

  /** With no match the pick stays, since an empty one would mean the whole model. */
  pickMatches() {
    const { tree } = this;
    if ((this.picksOnAnswer = this.isWaiting)) return;
    const found = this.current ? tree.named.find(this.current.names) : tree.rows.layersOf(tree.lines.matches);
    tree.pick(found, { only: true });
  }
}
