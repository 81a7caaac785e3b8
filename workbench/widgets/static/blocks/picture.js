// A tensor as a heat map. It asks Python for the cells in view, and for the exact value under the cursor.

import { html } from "../dom.js";
import { short } from "../format.js";
import { COLORS, FAINTEST, KINDS, STRIP, bitmap, isPooled, paint } from "../picture/painting.js";
import { AXES, Viewport } from "../picture/viewport.js";
import { whenChanged } from "./layout.js";

/** @import { Context, Drawn } from "../types" */
/** @import { Cells } from "../picture/painting.js" */
/** @typedef {{name: string, label: string, size: number[], serial: number, close_up: boolean}} Picture as picturing.py sends it */

const CELL = 2; // pixels at the least
const HINT = "Drag to pan. Click, then scroll to zoom. Keys: arrows, + and −, 0 for all, N for the next outlier.";
/** @type {Record<string, number[]>} */
const ARROWS = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] };

/**
 * One question is on its way at a time, and the next is about what is wanted by then.
 * @param {() => object | null} wanted @param {(question: any) => Promise<void>} ask
 */
function whenFree(wanted, ask) {
  let [isWaiting, last] = [false, ""];
  return async function request() {
    const question = wanted();
    if (isWaiting || last === (last = JSON.stringify(question)) || !question) return;
    isWaiting = true;
    await ask(question);
    isWaiting = false;
    request();
  };
}

/** @param {Context} context @returns {Drawn<Picture>} */
function picture(context) {
  let [view, serial, subject, showsZeros, spot] = [new Viewport([1, 1]), 0, "", false, -1];
  let cells = /** @type {Cells | null} */ (null);
  let pixels = /** @type {HTMLCanvasElement | null} */ (null);
  let cursor = /** @type {number[] | null} */ (null); // an index
  let grip = /** @type {number[] | null} */ (null); // the pixel that a drag was last at
  let inkUsed = "";

  const canvas = html("canvas", { tabindex: 0, role: "application", "aria-roledescription": "heat map" });
  const [caption, legend] = [html("figcaption"), html("div", { class: "wb-picture-key" })];
  const [value, about] = [html("b"), html("span", { class: "wb-muted" }, HINT)];
  const button = (/** @type {string} */ text, /** @type {() => void} */ click, label = text) =>
    html("button", { class: "wb-button wb-local", click, "aria-label": label }, text);
  const next = button("Largest", jump);
  const zeros = button("Zeros", () => {
    zeros.ariaPressed = String((showsZeros = !showsZeros));
    pixels = null;
    refresh();
  });
  const zooms = [button("−", () => zoom(0.5), "Zoom out"), button("+", () => zoom(2), "Zoom in"), button("All", () => zoom(0))];
  const tools = html("div", { class: "wb-row" }, caption, html("span", { class: "wb-picture-tools" }, next, zeros, ...zooms));
  const readout = html("p", { class: "wb-readout", "aria-live": "polite" }, value, " ", about);
  const element = html("figure", { class: "wb-picture" }, tools, readout, canvas, legend);
  zeros.ariaPressed = "false";

  const say = (/** @type {string[]} */ [exact, more]) => ([value.textContent, about.textContent] = [exact, exact && more ? `· ${more}` : more]);
  const ask = (/** @type {object} */ question) =>
    context.ask(question).catch((error) => (say(["", error.message ?? String(error)]), { answer: null, buffers: [] }));
  const wantedCells = () => ({ serial, window: view.window, cells: view.pixels.map((length) => Math.ceil(length / CELL)) });
  const fetchCells = whenFree(
    () => (element.clientWidth ? wantedCells() : null),
    async (question) => {
      element.dataset.reading = "";
      const { answer, buffers } = await ask(question);
      delete element.dataset.reading;
      if (!answer || question.serial !== serial) return;
      cells = { ...answer, buffers: buffers.map((each) => new Uint8Array(each.buffer, each.byteOffset, each.byteLength)) };
      pixels = null;
      refresh();
    },
  );
  const fetchValue = whenFree(
    () => (cursor && cells ? { serial, window: underCursor() } : null),
    async (question) => {
      const { answer } = await ask(question);
      if (answer && cursor && question.serial === serial) say(answer);
    },
  );

  /** How many values a cell of the present view has along each axis. */
  function steps() {
    const { window, cells: most } = wantedCells();
    return AXES.map((axis) => Math.ceil((window[2 * axis + 1] - window[2 * axis]) / most[axis]));
  }

  function underCursor() {
    const [at, step] = [cursor, steps()];
    return at && AXES.flatMap((axis) => [0, 1].map((end) => (Math.floor(at[axis] / step[axis]) + end) * step[axis]));
  }

  function refresh() {
    const [above, ratio] = [view.size[0] > 1 ? STRIP : 0, window.devicePixelRatio];
    const tallest = Math.max(element.closest(".wb-screen:popover-open") ? Math.round(window.innerHeight / 2) : 0, 220);
    view.pixels = [Math.min(Math.max(24 * view.size[0], 40), tallest), Math.max(element.clientWidth - above, 1)];
    canvas.style.height = `${view.pixels[0] + above}px`;
    Object.assign(canvas, { width: element.clientWidth * ratio, height: (view.pixels[0] + above) * ratio });
    const [pen, ink] = [canvas.getContext("2d"), getComputedStyle(canvas).color];
    if (pen && cells) {
      if (!pixels || inkUsed !== ink) {
        pen.fillStyle = inkUsed = ink;
        pen.fillRect(0, 0, 1, 1);
        pixels = bitmap(cells, showsZeros, [...pen.getImageData(0, 0, 1, 1).data.slice(0, 3)]);
        pen.clearRect(0, 0, 1, 1);
        explain(cells);
      }
      pen.setTransform(ratio, 0, 0, ratio, 0, above * ratio);
      paint(pen, view, cells, pixels, underCursor(), ink);
    }
    element.dataset.window = cells?.window.join(" ") ?? "";
    fetchCells();
    fetchValue();
  }

  function explain(/** @type {Cells} */ shown) {
    const tint = (/** @type {number[]} */ color, opacity = 1) => `rgb(${color.join(" ")} / ${opacity})`;
    const swatch = (/** @type {string} */ fill, name = "") => html("i", { style: `background: ${fill}`, class: name });
    const ramp = (/** @type {string[]} */ ...stops) => swatch(`linear-gradient(to right, ${stops.join()})`, "wb-ramp");
    const rising = (/** @type {number[]} */ color) => [tint(color, FAINTEST), tint(color)];
    const [limit, has] = [short(shown.limit, 2), new Set(shown.spots.map(([, , kind]) => kind))];
    const [top, bottom, left, right] = shown.window;
    const scale = showsZeros
      ? ["mostly zero", ramp(...rising(COLORS.negative)), "dense"]
      : isPooled(shown)
        ? ["0", ramp(...rising(COLORS.magnitude)), `${limit}, the largest |value| of ${shown.step.join("×")}`]
        : [`−${limit}`, ramp(...rising(COLORS.negative).reverse(), ...rising(COLORS.positive)), limit];
    const keys = [
      scale,
      [swatch("none"), "zero"],
      has.has(KINDS.outlier) && [swatch("none", "wb-ring"), "outlier"],
      has.has(KINDS.nan) && [swatch("currentColor"), "NaN"],
      has.has(KINDS.infinite) && [swatch(tint(COLORS.infinite)), "Inf"],
      [view.size[0] > 1 ? `rows ${top}–${bottom - 1}, columns ${left}–${right - 1}; bars are their norms` : `${left}–${right - 1}`],
    ];
    legend.replaceChildren(...keys.flatMap((key) => (key ? [html("span", {}, ...key)] : [])));
    next.textContent = next.ariaLabel = shown.spots.some(([, , kind]) => kind) ? "Next outlier" : "Largest";
    next.disabled = !shown.spots.length;
  }

  /** About a pixel, or else the cursor, or else the middle. @param {number} factor @param {number[]} [at] */
  function zoom(factor, at) {
    const middle = (/** @type {number} */ axis) => (cursor ? view.pixel(axis, cursor[axis] + 0.5) : view.pixels[axis] / 2);
    view.zoom(factor, at ?? AXES.map(middle));
    refresh();
  }

  function jump() {
    if (!cells?.spots.length) return;
    spot = (spot + 1) % cells.spots.length;
    view.closeUp((cursor = cells.spots[spot].slice(0, 2)));
    refresh();
  }

  const moveCursor = (/** @type {number[]} */ to) => (cursor = AXES.map((axis) => Math.max(0, Math.min(Math.floor(to[axis]), view.size[axis] - 1))));
  const pixelOf = (/** @type {MouseEvent} */ event) => [event.offsetY - (view.size[0] > 1 ? STRIP : 0), event.offsetX];
  canvas.addEventListener("pointerdown", (event) => {
    if (event.button) return;
    grip = pixelOf(event);
    canvas.setPointerCapture(event.pointerId);
  });
  canvas.addEventListener("lostpointercapture", () => (grip = null));
  canvas.addEventListener("pointermove", (event) => {
    const [at, from] = [pixelOf(event), grip];
    if (from) view.pan(AXES.map((axis) => from[axis] - at[axis]));
    grip &&= at;
    moveCursor(AXES.map((axis) => view.index(axis, Math.max(0, Math.min(at[axis], view.pixels[axis] - 0.5)))));
    refresh();
  });
  canvas.addEventListener("dblclick", (event) => zoom(event.shiftKey ? 0.25 : 4, pixelOf(event)));
  const wheel = (/** @type {WheelEvent} */ event) => {
    if (!event.ctrlKey && document.activeElement !== canvas) return; // the page is being scrolled
    event.preventDefault();
    zoom(2 ** (-event.deltaY / (event.deltaMode ? 6 : 200)), pixelOf(event));
  };
  canvas.addEventListener("wheel", wheel, { passive: false });
  canvas.addEventListener("keydown", (event) => {
    /** @type {Record<string, () => void>} */
    const keys = { "+": () => zoom(2), "=": () => zoom(2), "-": () => zoom(0.5), 0: () => zoom(0), n: jump, N: jump };
    const arrow = ARROWS[event.key];
    if (event.ctrlKey || event.metaKey || event.altKey || !(arrow || keys[event.key])) return;
    event.preventDefault();
    if (!arrow) return keys[event.key]();
    const [from, step] = [cursor ?? AXES.map((axis) => view.start(axis)), steps()];
    const stride = (/** @type {number} */ axis) => (event.shiftKey ? Math.ceil(view.span(axis) / 2) : cursor ? step[axis] : 0);
    view.reveal(moveCursor(AXES.map((axis) => from[axis] + arrow[axis] * stride(axis))));
    refresh();
  });

  let width = 0;
  new ResizeObserver(([{ contentRect }]) => width !== (width = contentRect.width) && requestAnimationFrame(refresh)).observe(element);
  const theme = new MutationObserver(() => (element.isConnected ? requestAnimationFrame(refresh) : theme.disconnect()));
  theme.observe(document.body, { attributeFilter: ["data-jp-theme-name"] });

  const update = whenChanged((/** @type {Picture} */ block) => {
    serial = block.serial;
    // After an edit the same tensor keeps its view, and its old picture until the new one comes.
    if (subject !== (subject = `${block.name} ${block.label} ${block.close_up}`)) {
      [view, cells, cursor, spot] = [new Viewport(block.size), null, null, -1];
      if (block.close_up) view.closeUp([0, 0]);
      legend.replaceChildren();
      say(["", HINT]);
    }
    caption.textContent = block.label;
    canvas.ariaLabel = `${block.name}, ${block.label}. ${HINT}`;
    refresh();
  });
  return { element, update };
}

export const PICTURES = { picture };
