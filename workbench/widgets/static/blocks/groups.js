// The cells of the table of param groups.

import { html } from "../dom.js";

/** @import { BlockType, Blocks } from "../types" */

/** @type {BlockType<"group_name">} */
function group_name(context) {
  /** @type {Blocks["group_name"]} */
  let block;
  const name = html("bdi");
  const pick = () => context.act(block.action, { label: block.name });
  const element = html("button", { class: "wb-group", click: pick }, html("span", {}, name));
  queueMicrotask(() =>
    element.closest("tr")?.addEventListener("click", ({ target }) => {
      if (target instanceof Element && !target.closest("input, button")) pick();
    }),
  );
  return {
    element,
    update(current) {
      block = current;
      element.ariaPressed = String(block.picked);
      element.style.setProperty("--wb-key", block.color === null ? "transparent" : `var(--wb-color-${block.color})`);
      element.title = `Pick the layers of ${block.name}`;
      if (name.textContent !== block.name) name.textContent = block.name;
    },
  };
}

/** @type {BlockType<"group_options">} */
function group_options(context) {
  const element = html("input", { type: "text", class: "wb-options", spellcheck: "false" });
  /** @type {Blocks["group_options"]} */
  let block;
  /** @type {Blocks["group_options"] | null} */
  let typedInto = null; // a drawing that comes meanwhile may put another row here
  let waiting = 0;
  const write = () => {
    if (typedInto || waiting) return;
    element.setAttribute("aria-label", block.label);
    element.value = block.text;
    element.disabled = Boolean(block.disabled);
    element.title = block.text || "Such as betas=(0.9, 0.95), eps=1e-6";
  };
  element.addEventListener("input", () => (typedInto ??= block));
  element.addEventListener("blur", () => ((typedInto = null), write()));
  element.addEventListener("change", async () => {
    const { action, label } = typedInto ?? block;
    [typedInto, waiting] = [null, waiting + 1];
    await context.act([...action, element.value], { label });
    waiting -= 1;
    write();
  });
  return { element, update: (current) => ((block = current), write()) };
}

export const GROUPS = { group_name, group_options };
