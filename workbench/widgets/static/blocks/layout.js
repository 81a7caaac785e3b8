// Lists of blocks, and the blocks that hold text or other blocks.

import { html } from "../dom.js";

/**
 * @typedef {{element: HTMLElement, update: (block: any) => void}} Drawn
 * @typedef {(context: Context) => Drawn} BlockType
 * @typedef {object} Context
 * @property {Record<string, BlockType>} types
 * @property {(trait: string) => any} get
 * @property {(trait: string, value: any) => void} set
 * @property {(action: any[]) => void} act
 */

/**
 * Keeps a container's children in step with a list of blocks. Elements are reused, so focus and drags survive.
 * @param {HTMLElement} container @param {Context} context @returns {(blocks: any[]) => void}
 */
export function blockList(container, context) {
  /** @type {Map<string, Drawn>} */
  let known = new Map();
  return (blocks) => {
    const next = new Map();
    for (const block of blocks) {
      let key = `${block.type}:${block.trait ?? ""}`;
      while (next.has(key)) key += "+";
      const drawn = known.get(key) ?? context.types[block.type](context);
      next.set(key, drawn);
      drawn.update(block);
    }
    for (const [key, { element }] of known) if (!next.has(key)) element.remove();
    [...next.values()].forEach(({ element }, index) => {
      if (container.children[index] !== element) container.insertBefore(element, container.children[index] ?? null);
    });
    known = next;
  };
}

/** Calls `draw` only when the block differs from the last one. @param {(block: any) => void} draw */
export function whenChanged(draw) {
  let last = "";
  return (/** @type {any} */ block) => {
    if (last !== (last = JSON.stringify(block))) draw(block);
  };
}

/** @param {string} className @returns {BlockType} */
const group = (className) => (context) => {
  const element = html("div", { class: className });
  const show = blockList(element, context);
  return { element, update: ({ blocks, hidden }) => (element.hidden = Boolean(hidden)) || show(blocks) };
};

/** @type {BlockType} */
function details(context) {
  const title = html("summary");
  const body = html("div", { class: "wb-stack" });
  const show = blockList(body, context);
  return {
    element: html("details", {}, title, body),
    update(block) {
      title.textContent = block.title;
      show(block.blocks);
    },
  };
}

/** @type {BlockType} */
function text() {
  const element = html("p");
  const update = whenChanged((block) => {
    element.textContent = block.text;
    element.className = `wb-${block.tone || "text"}`;
  });
  return { element, update };
}

/** @type {BlockType} */
function facts() {
  const element = html("dl", { class: "wb-facts" });
  const fact = (/** @type {string[]} */ [label, value]) => html("div", {}, html("dt", {}, label), html("dd", {}, value));
  return { element, update: whenChanged(({ items }) => element.replaceChildren(...items.map(fact))) };
}

/** @type {BlockType} */
function code() {
  const source = html("code");
  const copy = html("button", { class: "wb-button wb-local" }, "Copy");
  copy.addEventListener("click", async () => {
    try {
      await navigator.clipboard.writeText(source.textContent);
    } catch {
      getSelection()?.selectAllChildren(source); // a page that is not served securely has no clipboard API
      document.execCommand("copy");
    }
    copy.textContent = "Copied";
    setTimeout(() => (copy.textContent = "Copy"), 1200);
  });
  const update = whenChanged((block) => {
    source.textContent = block.text || block.placeholder;
    source.classList.toggle("wb-muted", !block.text);
    copy.disabled = !block.text;
  });
  return { element: html("div", { class: "wb-code" }, source, copy), update };
}

export const LAYOUTS = { row: group("wb-row"), stack: group("wb-stack"), details, text, facts, code };
