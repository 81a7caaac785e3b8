// What a model's list has beyond any tree: Tree or Flow, the choice of bars, and a note on them.

import { html, patch, send } from "../dom.js";

export class ViewControls {
  /** @param {import("../tree.js").Tree} tree */
  constructor(tree) {
    this.tree = tree;
    const mode = (/** @type {"tree" | "flow"} */ value, /** @type {string} */ label, /** @type {string} */ title) =>
      html("button", { class: "wb-button wb-local", value, title, click: () => tree.save("mode", value) }, label);
    this.modes = [mode("tree", "Tree", "Layers as they are nested"), mode("flow", "Flow", "Calls in the order of the run")];
    const options = (tree.named.measures ?? []).map(([value, label]) => html("option", { value }, label));
    this.measure = html("select", { "aria-label": "Show", change: () => tree.save("show", this.measure.value) }, ...options);
    const modes = html("span", { class: "wb-modes", role: "group", "aria-label": "View" }, ...this.modes);
    this.elements = options.length ? [modes, html("label", { class: "wb-show" }, "Show", this.measure)] : [];
    this.isMeasuring = false;
    this.note = html("div", { class: "wb-note", click: (/** @type {Event} */ event) => this.onNoteClick(event) });
  }

  /** @param {Event} event */
  onNoteClick({ target }) {
    if (!(target instanceof HTMLButtonElement) || this.isMeasuring) return;
    this.isMeasuring = send(this.tree.model, { type: "measure" });
    this.update();
  }

  update() {
    const { model, rows, named } = this.tree;
    if (!this.elements.length) return;
    const [mode, show] = [model.get("mode"), model.get("show")];
    for (const button of this.modes) button.setAttribute("aria-pressed", String(button.value === mode));
    this.measure.value = show ?? "";
    const isBehind = this.isMeasuring || named.shows !== show || (mode === "flow" && rows === named);
    const { text = "", code = "", is_old = false, repeats = false } = isBehind ? { text: "Waiting for Python…" } : (rows.note ?? {});
    const parts = [
      text && html("span", {}, text),
      code && html("code", {}, code),
      (repeats || this.isMeasuring) && html("button", { class: "wb-button", "aria-disabled": this.isMeasuring && "true" }, "Measure again"),
    ];
    patch(this.note, html("div", { class: code || is_old ? "wb-note wb-warning" : "wb-note wb-muted" }, ...parts));
  }
}
