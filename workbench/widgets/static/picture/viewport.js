// Which part of a matrix is in view. Every pair is [rows, columns], or [y, x] in pixels.

const CLOSEST = 32; // pixels for each value
export const AXES = [0, 1];

export class Viewport {
  /** @param {number[]} size */
  constructor(size) {
    this.size = size;
    this.pixels = [1, 1];
    this.center = size.map((length) => length / 2);
    /** Pixels for each value. An axis that would not fill the picture is stretched, so 0 shows it all. */
    this.scale = 0;
  }

  get widest() {
    return Math.min(...AXES.map((axis) => this.pixels[axis] / this.size[axis]));
  }

  /** How many values are in view. @param {number} axis */
  span(axis) {
    return Math.min(this.size[axis], this.pixels[axis] / this.scale);
  }

  /** @param {number} axis */
  start(axis) {
    return Math.max(0, Math.min(this.center[axis] - this.span(axis) / 2, this.size[axis] - this.span(axis)));
  }

  /** The top, bottom, left and right of the values in view. */
  get window() {
    const end = (/** @type {number} */ axis) => Math.min(Math.ceil(this.start(axis) + this.span(axis)), this.size[axis]);
    return AXES.flatMap((axis) => [Math.floor(this.start(axis)), end(axis)]);
  }

  /** @param {number} axis @param {number} index */
  pixel(axis, index) {
    return ((index - this.start(axis)) / this.span(axis)) * this.pixels[axis];
  }

  /** @param {number} axis @param {number} pixel */
  index(axis, pixel) {
    return this.start(axis) + (pixel / this.pixels[axis]) * this.span(axis);
  }

  /** @param {number[]} pixels */
  pan(pixels) {
    this.center = AXES.map((axis) => this.index(axis, this.pixels[axis] / 2 + pixels[axis]));
  }

  /** What is at the pixel `about` stays there. @param {number} factor @param {number[]} about */
  zoom(factor, about) {
    const held = AXES.map((axis) => this.index(axis, about[axis]));
    const scale = Math.min(Math.max(this.scale, this.widest) * factor, CLOSEST);
    this.scale = scale > this.widest * 1.001 ? scale : 0;
    this.center = AXES.map((axis) => held[axis] + (0.5 - about[axis] / this.pixels[axis]) * this.span(axis));
  }

  /** Close enough to tell values apart. @param {number[]} index */
  closeUp(index) {
    this.scale = Math.max(this.scale, 10);
    this.center = index.map((each) => each + 0.5);
  }

  /** Pans as little as brings this into view. @param {number[]} index */
  reveal(index) {
    const past = (/** @type {number} */ axis) => Math.max(this.pixel(axis, index[axis] + 1) - this.pixels[axis], 0);
    this.pan(AXES.map((axis) => Math.min(this.pixel(axis, index[axis]), past(axis))));
  }
}
