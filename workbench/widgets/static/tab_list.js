// A row of tabs with one tab stop, as in the WAI-ARIA pattern: the arrows, Home and End open another.

import { html } from "./dom.js";

/** Its children are buttons with the role "tab". @param {Record<string, unknown>} attributes */
export function tabList(attributes) {
  const keydown = (/** @type {KeyboardEvent} */ event) => {
    const index = [...tabs].findIndex((tab) => tab === event.target);
    const to = { ArrowLeft: index - 1, ArrowRight: index + 1, Home: 0, End: -1 }[event.key];
    if (to === undefined || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    const next = tabs[(to + tabs.length) % tabs.length];
    next.focus();
    next.click();
  };
  const element = html("div", { role: "tablist", keydown, ...attributes });
  const tabs = element.getElementsByTagName("button");
  const choose = (/** @type {number} */ chosen) =>
    [...tabs].forEach((tab, index) => {
      tab.ariaSelected = String(index === chosen);
      tab.tabIndex = index === chosen ? 0 : -1;
    });
  return { element, choose };
}
