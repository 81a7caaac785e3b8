// After a reload, ipywidgets looks for an output's model every 100 ms for two seconds, and not once more at the end.
// If the models arrive in that last pause, it says "model not found" for good. They are there, so we draw it again.

/** @import { Model } from "./types" */

const WIDGET = "application/vnd.jupyter.widget-view+json";
const DELAYS = [200, 3000]; // ms; the second is for a page that is still being laid out

/** @param {any} manager JupyterLab's widget manager */
function drawMissed(manager) {
  for (const saved of /** @type {NodeListOf<HTMLElement>} */ (document.querySelectorAll(".wb-saved[data-widget]"))) {
    const [id, output] = [saved.dataset.widget, saved.closest(".jp-OutputArea-child")?.nextElementSibling];
    const failed = output?.querySelector(":scope > .jp-OutputArea-output.jupyter-widgets");
    if (!failed || failed.children.length || !manager.has_model(id)) continue;
    for (const { outputs } of manager.context.model?.cells ?? []) {
      for (let index = 0; index < (outputs?.length ?? 0); index++) {
        if (outputs.get(index).data[WIDGET]?.model_id !== id) continue;
        failed.classList.remove("jupyter-widgets"); // the mark of a failure, which each of our widgets looks for
        outputs.set(index, outputs.get(index).toJSON());
      }
    }
  }
}

/** anywidget calls this for each model, whether or not it gets a view. @param {{model: Model<{}>}} widget */
export function initialize({ model }) {
  const manager = /** @type {any} */ (model).widget_manager;
  if (manager?.context) for (const delay of DELAYS) setTimeout(() => drawMissed(manager), delay);
}
