// The pixels of a tensor's heat map. The kinds of cell and the order of the buffers are those of picturing.py.

import { AXES } from "./viewport.js";

/** @import { Viewport } from "./viewport.js" */
/** @typedef {{window: number[], step: number[], limit: number, spots: number[][], buffers: Uint8Array[]}} Cells */

export const KINDS = { ordinary: 0, zero: 1, outlier: 2, infinite: 3, nan: 4 };
export const STRIP = 26; // pixels for the norms, above and to the right
export const COLORS = { negative: [43, 135, 196], positive: [213, 94, 0], magnitude: [0, 158, 115], infinite: [204, 121, 167] };
export const FAINTEST = 0.2; // the opacity of the smallest value, so that only zeros are blank

/** @param {Cells} cells */
export const isPooled = ({ step }) => step[0] * step[1] > 1;

/**
 * One pixel for each cell. The sign of the largest of many values is noise, so a cell of many shows only magnitude.
 * @param {Cells} cells @param {boolean} showsZeros @param {number[]} ink the color of text
 */
export function bitmap(cells, showsZeros, ink) {
  const [height, width] = AXES.map((axis) => Math.ceil((cells.window[2 * axis + 1] - cells.window[2 * axis]) / cells.step[axis]));
  const [shades, kinds, zeros] = cells.buffers;
  const image = new ImageData(width, height);
  for (let n = 0; n < width * height; n++) {
    const shade = (shades[n] << 24) >> 24;
    let color = isPooled(cells) ? COLORS.magnitude : shade < 0 ? COLORS.negative : COLORS.positive;
    let strength = (Math.abs(shade) / 127) ** (isPooled(cells) ? 2 : 1);
    if (showsZeros) [color, strength] = [COLORS.negative, 1 - zeros[n] / 255];
    if (kinds[n] > KINDS.outlier) [color, strength] = [kinds[n] === KINDS.nan ? ink : COLORS.infinite, 1];
    image.data.set(color, 4 * n);
    image.data[4 * n + 3] = kinds[n] === KINDS.zero ? 0 : 255 * (FAINTEST + (1 - FAINTEST) * strength);
  }
  const canvas = Object.assign(document.createElement("canvas"), { width, height });
  canvas.getContext("2d")?.putImageData(image, 0, 0);
  return canvas;
}

/**
 * The cells may be those of an earlier view, and are then stretched to where they belong.
 * @param {CanvasRenderingContext2D} pen with its origin at the corner of the map @param {Viewport} view
 * @param {Cells} cells @param {HTMLCanvasElement} pixels @param {number[] | null} cursor a window @param {string} ink
 */
export function paint(pen, view, cells, pixels, cursor, ink) {
  const [height, width] = view.pixels;
  /** The pixel at which a cell begins. */
  const edge = (/** @type {number} */ axis, /** @type {number} */ cell) => view.pixel(axis, cells.window[2 * axis] + cell * cells.step[axis]);
  const within = (/** @type {number[]} */ [x, y, w, h], /** @type {() => void} */ draw) => {
    pen.save();
    pen.beginPath();
    pen.rect(x, y, w, h);
    pen.clip();
    pen.beginPath();
    draw();
    pen.restore();
  };
  Object.assign(pen, { fillStyle: ink, strokeStyle: ink, imageSmoothingEnabled: false });
  const [, kinds, , rowNorms, columnNorms] = cells.buffers;
  const bar = (/** @type {number} */ norm) => (norm / 255) * (STRIP - 4);
  pen.globalAlpha = 0.45;
  within([width, 0, STRIP, height], () => {
    rowNorms.forEach((norm, n) => pen.rect(width + 3, edge(0, n), bar(norm), edge(0, n + 1) - edge(0, n)));
    pen.fill();
  });
  within([0, -STRIP, width, STRIP], () => {
    columnNorms.forEach((norm, n) => pen.rect(edge(1, n), -3, edge(1, n + 1) - edge(1, n), -bar(norm)));
    pen.fill();
  });
  pen.strokeRect(0.5, 0.5, width - 1, height - 1);
  pen.globalAlpha = 1;
  within([0, 0, width, height], () => {
    pen.drawImage(pixels, edge(1, 0), edge(0, 0), edge(1, pixels.width) - edge(1, 0), edge(0, pixels.height) - edge(0, 0));
    // One cell is too small to notice. The listed spots get a mark, and so do all in view if they are few.
    const marked = [];
    for (let n = 0; n < kinds.length && marked.length <= 60; n++) {
      const [row, column] = [Math.floor(n / pixels.width), n % pixels.width];
      if (kinds[n] >= KINDS.outlier) marked.push([edge(0, row + 0.5), edge(1, column + 0.5), kinds[n]]);
    }
    const listed = cells.spots.map(([row, column, kind]) => [view.pixel(0, row + 0.5), view.pixel(1, column + 0.5), kind]);
    pen.lineWidth = 1.5;
    for (const [y, x, kind] of marked.length > 60 ? listed : marked) {
      if (kind > KINDS.outlier) pen.rect(x - 7, y - 7, 14, 14);
      if (kind !== KINDS.outlier) continue;
      pen.moveTo(x + 8, y);
      pen.arc(x, y, 8, 0, 2 * Math.PI);
    }
    pen.stroke();
    if (!cursor) return;
    const [top, bottom, left, right] = cursor.map((index, n) => view.pixel(n >> 1, index));
    Object.assign(pen, { lineWidth: 1, globalAlpha: 0.6 });
    pen.strokeRect(left, -1, right - left, height + 2);
    pen.strokeRect(-1, top, width + 2, bottom - top);
  });
}
