// Blocks that edit a trait or call an action.

import { html } from "../dom.js";
import { parseNumber, percent, short } from "../format.js";
import { tabList } from "../tab_list.js";
import { whenChanged } from "./layout.js";

/** @import { BlockType, Blocks, Context, Drawn, Field, Update } from "../types" */

/**
 * An input with its label, tied to a trait.
 * @template {Field} Fields
 * @param {Context} context @param {HTMLInputElement | HTMLSelectElement} input
 * @param {(block: Fields) => unknown} read the value that was entered, or undefined if it is not valid
 * @param {(value: any, block: Fields) => void} write
 * @returns {Drawn<Fields>}
 */
function field(context, input, read, write, event = "change") {
  const label = html("span");
  /** @type {Fields} */
  let block;
  input.addEventListener(event, () => {
    const value = read(block);
    if (value !== undefined) context.set(block.trait, value);
  });
  const show = whenChanged((/** @type {[unknown, Fields]} */ [value, current]) => {
    label.textContent = current.label;
    input.setAttribute("aria-label", current.label);
    if ("placeholder" in input) input.placeholder = current.placeholder ?? "";
    write(value, current);
  });
  const update = (/** @type {Fields} */ current) => show([context.get(current.trait), (block = current)]);
  return { element: html("label", { class: "wb-field" }, label, input), update };
}

/** @param {HTMLInputElement} input @param {{whole?: boolean, optional?: boolean}} rules */
function readNumber(input, { whole, optional }) {
  const value = optional && !input.value.trim() ? null : parseNumber(input.value);
  const valid = value === null || (whole ? Number.isSafeInteger(value) : !Number.isNaN(value));
  input.setCustomValidity(valid ? "" : `Type a ${whole ? "whole number" : "number, such as 0.5 or 1e-3"}.`);
  return valid ? value : undefined;
}

/** @param {HTMLInputElement} input @param {number | null} value */
function writeNumber(input, value, digits = 12) {
  if (value === null || parseNumber(input.value) !== value) {
    input.value = value === null ? "" : Number.isInteger(value) ? String(value) : short(value, digits);
  }
  input.setCustomValidity("");
}

const numberInput = () => html("input", { type: "text", class: "wb-number", inputmode: "decimal", spellcheck: "false" });

/** @type {BlockType<"number">} */
function number(context) {
  const input = numberInput();
  return field(context, input, (block) => readNumber(input, block), (value) => writeNumber(input, value ?? null));
}

/** @type {BlockType<"editable">} */
function editable(context) {
  const element = numberInput();
  /** @type {Blocks["editable"]} */
  let block;
  /** @type {Blocks["editable"] | null} */
  let typedInto = null; // a drawing that comes meanwhile may put another row here
  let waiting = 0;
  const write = () => {
    element.classList.toggle("wb-waiting", waiting > 0);
    element.disabled = Boolean(block.disabled);
    if (typedInto || waiting) return;
    const isSelected = document.activeElement === element && element.selectionStart !== element.selectionEnd;
    element.setAttribute("aria-label", block.label);
    writeNumber(element, block.value, (block.value ?? 0) > 0.9 ? 6 : 3); // a beta of 0.9999 is not 1
    if (isSelected) element.select(); // a schedule moves the value just as the user is about to type over it
  };
  element.addEventListener("input", () => (typedInto ??= block));
  element.addEventListener("blur", () => element.validity.valid && ((typedInto = null), write()));
  element.addEventListener("change", async () => {
    const [value, { action, label }] = [readNumber(element, {}), typedInto ?? block];
    if (value === undefined) return void element.reportValidity();
    [typedInto, waiting] = [null, waiting + 1];
    write();
    await context.act([...action, value], { label });
    waiting -= 1;
    write();
  });
  /** @type {Update<"editable">} */
  const update = whenChanged((current) => {
    block = current;
    write();
  });
  return { element, update };
}

/** @type {BlockType<"entry">} */
function entry(context) {
  const input = html("input", { type: "text", spellcheck: "false" });
  const drawn = field(context, input, () => input.value, (value) => (input.value = value ?? ""));
  drawn.element.classList.add("wb-entry");
  return drawn;
}

/** @type {BlockType<"checkbox">} */
function checkbox(context) {
  const input = html("input", { type: "checkbox" });
  const drawn = field(context, input, () => input.checked, (value) => (input.checked = value));
  drawn.element.classList.add("wb-checkbox");
  return drawn;
}

/** @type {BlockType<"choice">} */
function choice(context) {
  const select = html("select");
  const write = (/** @type {unknown} */ value, /** @type {Blocks["choice"]} */ { options }) => {
    select.replaceChildren(...options.map(([, label]) => html("option", {}, label)));
    select.selectedIndex = options.findIndex(([each]) => each === value);
  };
  return field(context, select, (block) => block.options[select.selectedIndex][0], write);
}

/** @type {BlockType<"slider">} */
function slider(context) {
  const input = html("input", { type: "range" });
  const readout = html("output");
  const write = (/** @type {number} */ value, /** @type {Blocks["slider"]} */ block) => {
    [input.min, input.max, input.step] = block.range.map(String);
    input.value = String(value);
    readout.textContent = block.percent ? percent(value) : short(value);
    input.setAttribute("aria-valuetext", readout.textContent);
  };
  const drawn = field(context, input, () => Number(input.value), write, "input");
  drawn.element.append(readout);
  drawn.element.classList.add("wb-slider");
  return drawn;
}

/** @type {BlockType<"button">} */
function button(context) {
  /** @type {Blocks["button"]} */
  let shown;
  // A double click on Apply must not cut twice, while one on Undo should go back two steps.
  const click = () => shown.disabled || context.act(shown.action, { label: shown.label, once: shown.primary });
  const element = html("button", { click });
  /** @type {Update<"button">} */
  const update = whenChanged((block) => {
    shown = block;
    element.className = `wb-button${block.primary ? " wb-primary" : ""}`;
    element.textContent = block.label;
    element.title = block.hint;
    element.ariaDisabled = String(block.disabled); // a really disabled button would lose the keyboard's focus
  });
  return { element, update };
}

/** @type {BlockType<"tabs">} */
function tabs(context) {
  const { element, choose } = tabList({ class: "wb-tabs" });
  const build = whenChanged((/** @type {Blocks["tabs"]} */ { trait, options }) => {
    const tab = (/** @type {string} */ name) => html("button", { role: "tab", click: () => context.set(trait, name) }, name);
    element.replaceChildren(...options.map(tab));
  });
  const update = (/** @type {Blocks["tabs"]} */ block) => {
    build(block);
    choose(block.options.indexOf(context.get(block.trait)));
  };
  return { element, update };
}

export const CONTROLS = { number, editable, entry, checkbox, choice, slider, button, tabs };
