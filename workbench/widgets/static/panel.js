// A panel's view: it draws the blocks that Python sends, and sends back form values and actions.

import { initialize } from "./reloading.js";
import { Requests } from "./requests.js";
import { PICKED, html, listen, root, send, store } from "./dom.js";
import { CHARTS } from "./blocks/charts.js";
import { rate_curve } from "./blocks/rate_curve.js";
import { CONTROLS } from "./blocks/controls.js";
import { GRIDS } from "./blocks/grids.js";
import { ERRORS } from "./blocks/layer_errors.js";
import { PICTURES } from "./blocks/picture.js";
import { timeline } from "./blocks/timeline.js";
import { LAYOUTS, blockList } from "./blocks/layout.js";

/** @import { Context, Drawing, Model, PanelMessage, PanelTraits } from "./types" */

const STOP = "Interrupt the kernel to stop.";
const BEHIND = "This preview is of the earlier pick or settings until the cell ends. A click uses the new ones.";
const INPUTS = ["pointerdown", "keydown"];

/** @param {Element} element */
function focusOn(element) {
  if (!(element instanceof HTMLElement || element instanceof SVGElement)) return;
  if (element.tabIndex < 0) element.tabIndex = -1;
  element.focus({ preventScroll: true });
}

/** If the change removes what has the focus, the nearest element around it takes it. @param {HTMLElement} box @param {() => void} change */
function keepingFocus(box, change) {
  const around = [];
  for (let each = document.activeElement; each && box.contains(each); each = each.parentElement) around.push(each);
  change();
  const nearest = around.find((each) => each.isConnected && !each.closest("[hidden]"));
  if (nearest && !box.contains(document.activeElement)) focusOn(nearest);
}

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
  const behind = html("p", { class: "wb-warning wb-behind", role: "status" });
  element.append(content, behind, html("div", { class: "wb-progress" }, meter, progressText), message);
  el.append(element);

  /** @type {Drawing} */
  let drawing = { revision: -1, pick: null, fields: [], live: [], blocks: [{ type: "text", text: "Reading the model…", tone: "muted" }] };
  const requests = new Requests(model);
  /** @type {Element | null} */
  let clicked = null;

  /** @type {Context} */
  const context = {
    types: { ...LAYOUTS, ...CONTROLS, ...CHARTS, rate_curve, timeline, ...GRIDS, ...ERRORS, ...PICTURES },
    get(trait) {
      const [name, key] = trait.split(".");
      return key === undefined ? model.get(name) : model.get(name)[key];
    },
    set(trait, value) {
      const [name, key] = trait.split(".");
      requests.entered.add(name);
      if (!drawing.live.includes(name)) showBehind(true);
      store(model, name, key === undefined ? value : { ...model.get(name), [key]: value });
    },
    async act(action, { label = "", once = false } = {}) {
      const invalid = [...element.querySelectorAll("input")].find((input) => input.offsetParent && !input.validity.valid);
      if (invalid) return void invalid.reportValidity();
      const answered = requests.click(action, label, drawing, once);
      if (!answered) return showWaiting(`${label} is already under way.`);
      if (content.contains(document.activeElement)) clicked = document.activeElement;
      if (requests.waiting === 1) dismiss();
      hasMovedOn = false;
      showWaiting();
      await answered;
      showWaiting();
    },
    ask: (question) => requests.ask(question),
  };
  const showBlocks = blockList(content, context);
  const draw = () => keepingFocus(content, () => showBlocks(resolve(drawing.blocks, context.get)));

  function showWaiting(note = "") {
    const clicks = requests.waiting > 1 ? `${requests.waiting} clicks` : "the click";
    const text = model.get("_status").busy ? `A cell is running, so ${clicks} must wait.` : `Working on ${clicks}. ${STOP}`;
    element.setAttribute("aria-busy", String(requests.waiting > 0));
    meter.removeAttribute("value");
    progressText.textContent = `${note} ${text}`.trim();
  }

  /** While a cell runs, Python cannot draw for what the user has just changed. @param {boolean} isChanged */
  function showBehind(isChanged) {
    behind.textContent = isChanged && model.get("_status").busy && drawing.pick ? BEHIND : "";
  }

  let hasMovedOn = false; // picked while a click waited: that pick would clear the click's message at once
  function notePick(/** @type {Event} */ event) {
    if (/** @type {CustomEvent} */ (event).detail !== model.get("_pick_id")) return;
    hasMovedOn = requests.waiting > 0;
    showBehind(true);
  }

  function readDrawing() {
    showBehind(false);
    if (model.get("_drawing")) drawing = JSON.parse(model.get("_drawing"));
    draw();
  }

  function dismiss() {
    const hadFocus = message.contains(document.activeElement);
    message.replaceChildren();
    if (hadFocus) focusOn(clicked?.isConnected ? clicked : content);
  }

  let isUnread = false; // an error stays until the user has done something since
  const noteInput = () => (isUnread = false);

  function showMessage() {
    const { tone, text, notes = [], retry } = model.get("_message");
    if (!text && isUnread) return message.querySelector(".wb-button")?.remove();
    const earlier = text || requests.waiting ? model.get("_earlier_failures") : [];
    const hasFailed = tone === "error" || earlier.length > 0;
    isUnread = hasFailed || (hasMovedOn && Boolean(text));
    dismiss();
    message.dataset.tone = earlier.length ? "error" : (tone ?? "");
    message.setAttribute("role", hasFailed ? "alert" : "status");
    if (!text && !earlier.length) return;
    const list = notes.length && html("ul", {}, ...notes.map((note) => html("li", {}, note)));
    const again = retry && html("button", { class: "wb-button", click: () => context.act(retry.action, retry) }, retry.label);
    message.replaceChildren(
      html("div", {}, ...[...earlier, text].map((line) => line && html("p", {}, line)), list, again),
      html("button", { class: "wb-dismiss", "aria-label": "Dismiss", click: dismiss }, "×"),
    );
  }

  /** @param {PanelMessage} received @param {DataView[]} buffers */
  function receive(received, buffers) {
    if (received.type !== "progress") return requests.receive(received, buffers);
    if (received.share !== null) meter.value = received.share;
    if (received.text) progressText.textContent = `${received.text} ${STOP}`;
  }

  readDrawing();
  showMessage();
  const stop = listen(model, element, {
    "change:_drawing"() {
      readDrawing();
      if (!isUnread && message.dataset.tone === "done" && !model.get("_message").text) dismiss();
    },
    "change:_message": showMessage,
    "change:_earlier_failures": () => (noteInput(), showMessage()),
    "change:_status": () => (showBehind(false), showWaiting()),
    change: draw,
    "msg:custom": receive,
  });
  const announce = setTimeout(() => send(model, { type: "shown" }), 40); // after the tree has asked for its rows
  for (const input of INPUTS) document.addEventListener(input, noteInput, true);
  document.addEventListener(PICKED, notePick);
  return () => {
    document.removeEventListener(PICKED, notePick);
    for (const input of INPUTS) document.removeEventListener(input, noteInput, true);
    clearTimeout(announce);
    stop();
  };
}

export default { initialize, render };
