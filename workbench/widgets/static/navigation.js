// The screen's two rows of tabs: groups, and the tools of the open group.

import { html, listen, root, store } from "./dom.js";
import { tabList } from "./tab_list.js";

/** @import { Model, NavigationTraits, ToolGroup } from "./types" */

/** @param {{model: Model<NavigationTraits>, el: HTMLElement}} view */
function render({ model, el }) {
  const element = root("wb-navigation");
  const groups = model.get("_groups");
  const lastOpen = new Map(groups.map((group) => [group.name, group.tools[0]]));
  const problem = html("p", { class: "wb-warning", role: "alert" });
  const panelId = `wb-tool-${Math.random().toString(36).slice(2)}`;
  const open = (/** @type {string | undefined} */ title) => {
    problem.textContent = "";
    store(model, "tab", title);
  };

  /** The names under a group's own are short cuts for the mouse. The keyboard has the second row. */
  const groupTab = (/** @type {ToolGroup} */ { name, tools, everyday }) => {
    const click = (/** @type {Event} */ { target }) =>
      open(/** @type {HTMLElement} */ (target).dataset.tool ?? lastOpen.get(name));
    const caption = html("small", {}, ...everyday.map((tool) => html("span", { "data-tool": tool }, tool)));
    const about = { "aria-label": name, title: tools.join(", "), "aria-controls": panelId };
    return html("button", { role: "tab", click, ...about }, name, caption);
  };
  const toolTab = (/** @type {string} */ title) =>
    html("button", { role: "tab", click: () => open(title), "aria-controls": panelId }, title);

  const first = tabList({ class: "wb-tabs wb-groups", "aria-label": "Groups of tools" });
  const second = tabList({ class: "wb-tool-row" });
  first.element.append(...groups.map(groupTab));
  element.append(first.element, second.element, problem);
  el.append(element);

  /** @type {ToolGroup | undefined} */
  let shown;
  function draw() {
    const title = model.get("tab");
    const group = groups.find(({ tools }) => tools.includes(title)) ?? groups[0];
    lastOpen.set(group.name, title);
    if (shown !== (shown = group)) second.element.replaceChildren(...group.tools.map(toolTab));
    second.element.ariaLabel = `${group.name} tools`;
    second.element.hidden = group.tools.length === 1 && title === group.name;
    first.choose(groups.indexOf(group));
    second.choose(group.tools.indexOf(title));
    // The panel's frame is an ipywidgets box, which Python cannot give a role.
    const frame = el.closest(".wb-screen")?.querySelector(".wb-holder");
    if (frame) Object.assign(frame, { id: panelId, role: "tabpanel", ariaLabel: title });
  }

  draw();
  const placed = new ResizeObserver(draw); // a view is drawn before it is put into the page
  placed.observe(element);
  const stop = listen(model, element, {
    "change:tab": draw,
    "msg:custom": (/** @type {{text?: string}} */ { text }) => (problem.textContent = text ?? ""),
  });
  return () => {
    placed.disconnect();
    stop();
  };
}

export default { render };
