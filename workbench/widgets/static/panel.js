// A panel's view: it draws the blocks that Python sends, and sends back form values and actions.

import { html, listen, root, send, sendAction, store } from "./dom.js";
import { CHARTS } from "./blocks/charts.js";
import { CONTROLS } from "./blocks/controls.js";
import { GRIDS } from "./blocks/grids.js";
import { LAYOUTS, blockList } from "./blocks/layout.js";

/** @import { Context, Model, PanelMessage, PanelTraits } from "./types" */

/**
 * Replaces everything that follows a slider by its value at the slider's position.
 * @param {any} value @param {(trait: string) => number} get @returns {any}
 */
function resolve(value, get) {
  if (value === null || typeof value !== "object") return value;
  if (Array.isArray(value)) return value.map((item) => resolve(item, get));
  if (!("follows" in value)) {
    return Object.fromEntries(Object.entries(value).map(([key, item]) => [key, resolve(item, get)]));
  }
  const distances = value.positions.map((/** @type {number} */ at) => Math.abs(at - get(value.follows)));
  return resolve(value.values[distances.indexOf(Math.min(...distances))], get);
}

/** @param {{model: Model<PanelTraits>, el: HTMLElement}} view */
function render({ model, el }) {
  const element = root("wb-panel");
  const content = html("div", { class: "wb-stack wb-content" });
  const message = html("div", { class: "wb-message", role: "status" });
  const meter = html("progress");
  const progressText = html("span");
  element.append(content, html("div", { class: "wb-progress" }, meter, progressText), message);
  el.append(element);

  let drawing = { revision: -1, blocks: [{ type: "text", text: "Reading the model…", tone: "muted" }] };
  let waiting = false;

  /** @type {Context} */
  const context = {
    types: { ...LAYOUTS, ...CONTROLS, ...CHARTS, ...GRIDS },
    get(trait) {
      const [name, key] = trait.split(".");
      return key === undefined ? model.get(name) : model.get(name)[key];
    },
    set(trait, value) {
      const [name, key] = trait.split(".");
      store(model, name, key === undefined ? value : { ...model.get(name), [key]: value });
    },
    act(action) {
      const invalid = [...element.querySelectorAll("input")].find((input) => input.offsetParent && !input.validity.valid);
      if (invalid) invalid.reportValidity();
      else if (!waiting) setWaiting(sendAction(model, { action, revision: drawing.revision }));
    },
  };
  const showBlocks = blockList(content, context);
  const draw = () => showBlocks(resolve(drawing.blocks, context.get));

  function setWaiting(/** @type {boolean} */ value) {
    waiting = value;
    element.setAttribute("aria-busy", String(value));
    meter.removeAttribute("value");
    progressText.textContent = "Working. Interrupt the kernel to stop.";
  }

  function readDrawing() {
    if (model.get("_drawing")) drawing = JSON.parse(model.get("_drawing"));
    draw();
  }

  function showMessage() {
    const { tone, text, notes = [], retry } = model.get("_message");
    const dismiss = () => message.replaceChildren();
    message.dataset.tone = tone ?? "";
    message.setAttribute("role", tone === "error" ? "alert" : "status");
    if (!text) return dismiss();
    const list = notes.length && html("ul", {}, ...notes.map((note) => html("li", {}, note)));
    const again = retry && html("button", { class: "wb-button", click: () => context.act(retry.action) }, retry.label);
    message.replaceChildren(
      html("div", {}, html("p", {}, text), list, again),
      html("button", { class: "wb-dismiss", "aria-label": "Dismiss", click: dismiss }, "×"),
    );
  }

  function receive(/** @type {PanelMessage} */ received) {
    if (received.type === "done") return setWaiting(false);
    if (received.share !== null) meter.value = received.share;
    if (received.text) progressText.textContent = `${received.text} Interrupt the kernel to stop.`;
  }

  readDrawing();
  showMessage();
  const stop = listen(model, element, {
    "change:_drawing": readDrawing,
    "change:_message": showMessage,
    change: draw,
    "msg:custom": receive,
  });
  const announce = setTimeout(() => send(model, { type: "shown" }), 40); // after the tree has asked for its rows
  return () => {
    clearTimeout(announce);
    stop();
  };
}

export default { render };
