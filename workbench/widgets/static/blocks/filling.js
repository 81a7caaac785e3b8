// A button that makes the screen fill the window. As a popover it escapes the notebook's clipping with no move.

import { html } from "../dom.js";

/** @import { BlockType } from "../types" */

/** @type {BlockType<"fill_window">} */
export function fill_window() {
  const label = "Fill the window";
  const element = html("button", { class: "wb-button wb-local wb-fill-window" }, label);
  /** @type {(() => void) | null} */
  let leave = null;

  function enter(/** @type {HTMLElement} */ screen) {
    const [place, stop] = [screen.parentElement, new AbortController()];
    place?.style.setProperty("min-height", `${screen.offsetHeight}px`); // so the notebook does not scroll away
    Object.assign(screen, { popover: "manual", tabIndex: -1 });
    screen.dataset.lmSuppressShortcuts = "true"; // "dd" would delete a cell that cannot be seen
    screen.showPopover();
    element.textContent = "Back to the notebook (Esc)";
    element.focus();
    leave = () => {
      stop.abort();
      leave = null;
      for (const name of ["popover", "tabindex", "data-lm-suppress-shortcuts"]) screen.removeAttribute(name);
      place?.style.removeProperty("min-height");
      element.textContent = label;
    };
    const keydown = (/** @type {KeyboardEvent} */ event) => {
      const clearsFilter = event.target instanceof HTMLInputElement && event.target.type === "search" && event.target.value;
      if (!screen.isConnected) return leave?.();
      if (event.key !== "Escape" || clearsFilter) return;
      event.stopPropagation(); // the tree would drop its pick
      leave?.();
      element.focus();
    };
    const focusin = (/** @type {FocusEvent} */ { target }) => {
      if (!(target instanceof Node) || screen.contains(target)) return;
      if (screen.isConnected && target.contains(screen)) screen.focus(); // the notebook focuses a clicked cell
      else leave?.(); // what has the focus has to be seen
    };
    window.addEventListener("keydown", keydown, { capture: true, signal: stop.signal });
    screen.addEventListener("wb-closed", () => leave?.(), { signal: stop.signal }); // this button is then inert
    window.addEventListener("focusin", focusin, { signal: stop.signal });
  }

  element.addEventListener("click", () => {
    const screen = element.closest(".wb-screen");
    if (leave) leave();
    else if (screen instanceof HTMLElement) enter(screen);
  });
  return { element, update() {} };
}
