// A panel's clicks and questions, from their message to Python's answer.

import { pickOnScreen, send } from "./dom.js";

/** @import { Action, Answer, Drawing, Model, PanelReply, PanelTraits } from "./types" */

export class Requests {
  /** @param {Model<PanelTraits>} model */
  constructor(model) {
    this.model = model;
    this.entered = /** @type {Set<string>} */ (new Set()); // the fields that the user has set since the last click
    this.clicks = /** @type {Map<string, string>} */ (new Map()); // those with no answer yet, and what each asked for
    this.resolvers = /** @type {Map<string, (reply: PanelReply, buffers: DataView[]) => void>} */ (new Map());
  }

  get waiting() {
    return this.clicks.size;
  }

  /**
   * The click carries the pick and the form: ipywidgets holds back updates of traits, and a message overtakes them.
   * @param {Action} action @param {string} label @param {Drawing} drawing
   * @param {boolean} once give null, and send nothing, if the last click was the same and has no answer yet
   */
  click(action, label, drawing, once) {
    const form = Object.fromEntries(drawing.fields.map((name) => [name, this.model.get(name)]));
    const shown = { action, form, pick: pickOnScreen(this.model) ?? drawing.pick };
    if (once && [...this.clicks.values()].at(-1) === JSON.stringify(shown)) return null;
    const order = { revision: drawing.revision, entered: [...this.entered], unanswered: [...this.clicks.keys()] };
    const id = newId();
    this.entered.clear();
    this.clicks.set(id, JSON.stringify(shown));
    return this.request({ type: "action", id, label, ...shown, ...order });
  }

  /** @param {unknown} question @returns {Promise<Answer>} */
  async ask(question) {
    const { reply, buffers } = await this.request({ type: "ask", id: newId(), question });
    if (reply.error) throw new Error(reply.error);
    return { answer: reply.answer, buffers };
  }

  /** @param {{id: string, [field: string]: unknown}} message @returns {Promise<{reply: PanelReply, buffers: DataView[]}>} */
  request(message) {
    return new Promise((resolve) => {
      this.resolvers.set(message.id, (reply, buffers) => resolve({ reply, buffers }));
      if (!send(this.model, message)) this.receive({ type: "done", id: message.id, error: "The kernel has gone." }, []);
    });
  }

  /** @param {PanelReply} reply @param {DataView[]} buffers */
  receive(reply, buffers) {
    this.clicks.delete(reply.id);
    this.resolvers.get(reply.id)?.(reply, buffers);
    this.resolvers.delete(reply.id);
  }
}

/** Other views of the same panel hear the answers too. */
function newId() {
  return Math.random().toString(36).slice(2);
}
