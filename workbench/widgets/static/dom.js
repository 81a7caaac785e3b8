// Building elements. Strings only ever become text nodes or attribute values, never markup.

/** @import { ComponentTraits, Model } from "./types" */

const SVG = "http://www.w3.org/2000/svg";
const BEFORE_ACTION = "wb-before-action";
const entered = /** @type {WeakMap<object, Set<string>>} */ (new WeakMap()); // by model, since the last action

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

/** A widget's outermost element. Its keys do not reach the notebook, and MathJax leaves its text alone. */
export function root(/** @type {string} */ className) {
  return html("div", {
    class: `wb ${className} tex2jax_ignore mathjax_ignore`,
    "data-lm-suppress-shortcuts": "true",
    keydown: (/** @type {KeyboardEvent} */ event) => event.stopPropagation(),
  });
}

/**
 * Follows the model's traits and the kernel's state until the view is removed.
 * @param {Model<ComponentTraits>} model @param {HTMLElement} element @param {Record<string, Function>} listeners
 * @returns {() => void} stops listening
 */
export function listen(model, element, listeners) {
  const showStatus = () => {
    const { busy, closed } = model.get("_status");
    element.classList.toggle("wb-busy", Boolean(busy));
    element.classList.toggle("wb-closed", Boolean(closed));
    element.inert = Boolean(closed);
    element.dataset.closed = closed ?? "";
  };
  showStatus();
  const all = Object.entries({ ...listeners, "change:_status": showStatus });
  for (const [event, listener] of all) model.on(event, listener);
  const sendEntered = () => {
    const values = [...(entered.get(model) ?? [])].map((trait) => [trait, model.get(/** @type {any} */ (trait))]);
    if (entered.delete(model)) send(model, { type: "entered", values: Object.fromEntries(values) });
  };
  document.addEventListener(BEFORE_ACTION, sendEntered);
  return () => {
    document.removeEventListener(BEFORE_ACTION, sendEntered);
    all.forEach(([event, listener]) => model.off(event, listener));
  };
}

/** Sets a trait to what the user entered. @param {Model<any>} model @param {string} trait @param {unknown} value */
export function store(model, trait, value) {
  entered.set(model, (entered.get(model) ?? new Set()).add(trait));
  model.set(trait, value);
  model.save_changes();
}

/**
 * ipywidgets holds back a widget's updates until the kernel has answered the one before, and a message overtakes them.
 * So every view, the tree included, first sends what was entered as a message too.
 * @param {Model<{}>} model @param {object} message
 */
export function sendAction(model, message) {
  document.dispatchEvent(new Event(BEFORE_ACTION));
  return send(model, { type: "action", ...message });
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
