// What a widget takes from JupyterLab and Notebook 7, through their widget manager. Elsewhere each does nothing.

/** @import { ComponentTraits, Model } from "./types" */

const ENDED = ["restarting", "autorestarting", "terminating", "dead"];

/**
 * ipywidgets notices only a restart that the user asked for, and not a crash or a shutdown.
 * @param {Model<{}>} model @param {HTMLElement} element @param {() => void} gone @returns {() => void} stops watching
 */
export function onKernelGone(model, element, gone) {
  const kernel = /** @type {any} */ (model).widget_manager?.kernel;
  const onStatus = (/** @type {unknown} */ _, /** @type {string} */ status) => ENDED.includes(status) && gone();
  kernel?.statusChanged?.connect(onStatus);
  kernel?.disposed?.connect(gone);
  const restored = setTimeout(() => element.closest(".jupyter-widgets-disconnected") && gone()); // from saved state
  return () => {
    clearTimeout(restored);
    kernel?.statusChanged?.disconnect(onStatus);
    kernel?.disposed?.disconnect(gone);
  };
}

/** Brings the notebook's static view up to date, if the kernel could not. @param {Model<ComponentTraits>} model */
export function writeSavedView(model) {
  const { id, data } = model.get("_saved_view");
  for (const { outputs } of (id && /** @type {any} */ (model).widget_manager?.context?.model?.cells) || []) {
    for (let index = 0; index < (outputs?.length ?? 0); index++) {
      const old = outputs.get(index);
      if (old.metadata.workbench === id && old.data["text/html"] !== data["text/html"]) {
        outputs.set(index, { output_type: "display_data", data, metadata: { workbench: id } });
      }
    }
  }
}

/**
 * anywidget 0.11 gives a module two seconds to load. In a busier browser, as while training takes every core, it still
 * draws the widget, but drops all of Python's messages from then on. This hands them to ipywidgets itself.
 * @param {Model<{}>} model
 */
export function recoverFromSlowStart(model) {
  const widget = /** @type {any} */ (model).set({}); // Backbone returns the model that anywidget's proxy hides
  widget?._handle_comm_msg?.({ content: { data: { method: "none" } } })?.catch(() => {
    const plain = Object.getPrototypeOf(Object.getPrototypeOf(widget));
    widget.comm?.on_msg(plain._handle_comm_msg.bind(widget));
    widget.comm?.send({ method: "request_state" }, {});
  });
}
