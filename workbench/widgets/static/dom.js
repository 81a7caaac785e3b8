// Building elements. Strings only ever become text nodes or attribute values, never markup.

import { onKernelGone, recoverFromSlowStart, writeSavedView } from "./jupyterlab.js";

/** @import { ComponentTraits, Model } from "./types" */

const SVG = "http://www.w3.org/2000/svg";
const GONE = "The kernel has restarted or stopped. Run the cells again, down to this one.";
const ASK_PICK = "wb-ask-pick";
export const PICKED = "wb-picked";
const pickedAt = /** @type {WeakMap<object, number>} */ (new WeakMap()); // by the model of a tree

/** @typedef {Node | string | null | false | 0 | undefined} Child */

/**
 * @template {Element} E
 * @param {E} element
 * @param {Record<string, any>} attributes a function is a listener; null and false are left out
 * @param {Child[]} children
 */
function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else if (value !== null && value !== undefined && value !== false) element.setAttribute(name, value);
  }
  for (const child of children) if (child) element.append(child);
  return element;
}

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag @param {Record<string, unknown>} attributes @param {...Child} children
 */
export function html(tag, attributes = {}, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

/** @param {string} tag @param {Record<string, unknown>} attributes @param {...Child} children */
export function svg(tag, attributes = {}, ...children) {
  return fill(document.createElementNS(SVG, tag), attributes, children);
}

/** A widget's outermost element. Only saving and running keys reach the notebook, and MathJax leaves its text alone. */
export function root(/** @type {string} */ className) {
  const element = html("div", {
    class: `wb ${className} tex2jax_ignore mathjax_ignore`,
    "data-lm-suppress-shortcuts": "true",
    keydown: (/** @type {KeyboardEvent} */ event) => event.stopPropagation(),
  });
  element.addEventListener("keydown", (event) => passToNotebook(event, element), { capture: true });
  return element;
}

/** Presses the key again outside the widget, where shortcuts work. @param {KeyboardEvent} event @param {HTMLElement} element */
function passToNotebook(event, element) {
  const command = event.ctrlKey || event.metaKey;
  const runs = event.key === "Enter" && (event.shiftKey || command || event.altKey);
  if (!runs && !(command && event.key.toLowerCase() === "s")) return;
  event.stopPropagation();
  event.preventDefault();
  const cell = /** @type {HTMLElement | null} */ (element.closest(".jp-Cell"));
  if (runs) cell?.focus({ preventScroll: true }); // JupyterLab runs the cell that has the focus
  (cell ?? element.parentElement)?.dispatchEvent(new KeyboardEvent("keydown", event));
}

/**
 * Follows the model's traits and the kernel's state until the view is removed.
 * @param {Model<ComponentTraits>} model @param {HTMLElement} element @param {Record<string, Function>} listeners
 * @returns {() => void} stops listening
 */
export function listen(model, element, listeners) {
  let isGone = false;
  const showStatus = () => {
    const { busy, closed } = isGone ? { busy: false, closed: GONE } : model.get("_status");
    element.classList.toggle("wb-busy", Boolean(busy));
    element.classList.toggle("wb-closed", Boolean(closed));
    element.classList.toggle("wb-gone", isGone);
    if (closed) element.dispatchEvent(new Event("wb-closed", { bubbles: true }));
    element.inert = Boolean(closed);
    element.dataset.closed = closed ?? "";
  };
  showStatus();
  recoverFromSlowStart(model);
  const stopWatching = onKernelGone(model, element, () => ((isGone = true), showStatus()));
  // ipywidgets does not apply classes that came after a slow start, and the layout rests on them.
  const addClasses = () => element.parentElement?.classList.add(...model.get("_dom_classes"));
  addClasses();
  const own = { "change:_status": showStatus, "change:_dom_classes": addClasses, "change:_saved_view": () => writeSavedView(model) };
  const all = [...Object.entries(listeners), ...Object.entries(own)];
  writeSavedView(model);
  for (const [event, listener] of all) model.on(event, listener);
  const tellPick = (/** @type {Event} */ event) => {
    const [asked, at] = [/** @type {CustomEvent} */ (event).detail, pickedAt.get(model) ?? 0];
    const names = model.get("selected");
    if (names && asked.id === model.get("_pick_id") && at >= asked.at) Object.assign(asked, { names, at });
  };
  document.addEventListener(ASK_PICK, tellPick);
  return () => {
    stopWatching();
    document.removeEventListener(ASK_PICK, tellPick);
    all.forEach(([event, listener]) => model.off(event, listener));
  };
}

/** Sets a trait to what the user entered. @param {Model<any>} model @param {string} trait @param {unknown} value */
export function store(model, trait, value) {
  if (trait === "selected") pickedAt.set(model, performance.now());
  model.set(trait, value);
  model.save_changes();
  if (trait === "selected") document.dispatchEvent(new CustomEvent(PICKED, { detail: model.get("_pick_id") }));
}

/**
 * What a panel's tree shows as picked; of several trees, the one last used. Each widget runs its own copy of this file.
 * @param {Model<ComponentTraits>} model @returns {string[] | null}
 */
export function pickOnScreen(model) {
  const detail = { id: model.get("_pick_id"), at: 0, names: null };
  document.dispatchEvent(new CustomEvent(ASK_PICK, { detail }));
  return detail.names;
}

/** A saved notebook may show a widget whose kernel has gone. @param {Model<{}>} model @param {object} message */
export function send(model, message) {
  try {
    model.send(message);
    return true;
  } catch {
    return false;
  }
}

/** Makes a node like another, keeping its nodes where their kinds agree. @param {ChildNode} old @param {Node} fresh */
export function patch(old, fresh) {
  if (old.nodeName !== fresh.nodeName || !(old instanceof Element && fresh instanceof Element)) return old.replaceWith(fresh);
  for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  const children = [...fresh.childNodes];
  while (old.childNodes.length > children.length) old.lastChild?.remove();
  children.forEach((child, n) => {
    if (!old.childNodes[n]) old.append(child);
    else if (!old.childNodes[n].isEqualNode(child)) patch(old.childNodes[n], child);
  });
}
