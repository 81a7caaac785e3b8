// The rows of a tree, in tree order, and questions about their structure. Row 0 is the root.

/** @import { Interned, RowData } from "../types" */

/** @template Value @param {Interned<Value>} interned @param {number} row */
export const at = ({ values, indices }, row) => values[indices[row]];

export class Rows {
  /** @param {RowData} data see `TreeView.show_rows` */
  constructor(data) {
    this.title = data.title;
    this.parents = data.parents;
    this.labels = data.labels;
    this.marks = data.marks;
    this.columns = data.columns;
    this.tensors = data.tensors;
    this.measures = data.measures;
    this.shows = data.shows;
    this.note = data.note;
    this.heldBack = data.held_back;
    this.layers = data.layers;
    this.sources = data.sources;
    this.sideInputs = data.side_inputs;
    this.opened = data.opened;
    this.length = this.parents.length;
    this.depths = new Uint8Array(this.length);
    /** The row after each row's last descendant. */
    this.ends = Int32Array.from(this.parents, (_, row) => row + 1);
    this.names = data.names ?? [""];
    /** Made on first use. @type {Map<string, number> | undefined} */
    this.byName = undefined;
    for (let row = 1; row < this.length; row++) {
      const parent = this.parents[row];
      this.depths[row] = this.depths[parent] + 1;
      if (!data.names) this.names.push(parent ? `${this.names[parent]}.${at(this.labels, row)}` : at(this.labels, row));
    }
    for (let row = this.length - 1; row > 0; row--) {
      this.ends[this.parents[row]] = Math.max(this.ends[this.parents[row]], this.ends[row]);
    }
  }

  /** The rows of those names that exist. @param {Iterable<string>} names */
  find(names) {
    const found = [];
    for (const name of names) {
      this.byName ??= new Map(this.names.map((each, row) => [each, row]));
      if (this.byName.has(name)) found.push(/** @type {number} */ (this.byName.get(name)));
    }
    return found;
  }

  /** @param {Rows} other */
  hasNamesOf(other) {
    return this === other || (this.length === other.length && this.names.every((name, row) => name === other.names[row]));
  }

  /** @param {number} row */
  children(row) {
    const found = [];
    for (let child = row + 1; child < this.ends[row]; child = this.ends[child]) found.push(child);
    return found;
  }

  /** @param {number} row */
  isTensor(row) {
    return this.tensors[row] === "1";
  }

  /** @param {number} row */
  hasChildren(row) {
    return this.ends[row] > row + 1 || Boolean(this.heldBack?.[row]);
  }

  /** What a pick of these rows means in the tree. A function of the flow is no layer. @param {number[]} rows */
  layersOf(rows) {
    const { layers } = this;
    return layers ? rows.map((row) => layers[row]).filter((layer) => layer >= 0) : rows;
  }

  /** The rows that pass a test, without those under them, which come with them. @param {(row: number) => unknown} test */
  topmost(test) {
    const found = [];
    for (let row = 1; row < this.length; row++) {
      if (!test(row)) continue;
      found.push(row);
      row = this.ends[row] - 1;
    }
    return found;
  }

  /** The rows whose name or first column has this text. A numbered name is whole: conv2 finds neither conv21 nor Conv2d. */
  matching(/** @type {string} */ query) {
    const escaped = query.replace(/[.*+?^${}()|[\]\\]/g, "\\$&");
    const isName = /\d$/.test(query) && this.names.some((name) => name === query || name.endsWith(`.${query}`));
    const pattern = new RegExp(isName ? `(?<![^.])${escaped}(?![^.#])` : escaped, "i");
    const types = this.columns[0]?.texts;
    const typeMatches = types?.values.map((type) => !isName && pattern.test(type));
    return this.topmost((row) => (types && typeMatches?.[types.indices[row]]) || pattern.test(this.names[row]));
  }

  /** The rows whose names differ from these only in the numbers of their blocks. @param {number[]} rows */
  inEveryBlock(rows) {
    const blank = (/** @type {string} */ label) => label.replace(/\d+[a-z]?$/, "#");
    const blanked = this.labels.values.map(blank);
    const found = new Set(rows);
    const done = new Set();
    for (const row of rows) {
      const path = /** @type {string[]} */ ([]);
      for (let each = row; each > 0; each = this.parents[each]) path.unshift(at(this.labels, each));
      // The layer's own number stays, as in conv2 or mlp.0, unless it is the only one: then it is the block's.
      const keepsLast = path.slice(0, -1).some((label) => blank(label) !== label);
      const wanted = path.map((label, depth) => (keepsLast && depth === path.length - 1 ? label : blank(label)));
      if (done.size === done.add(wanted.join(".")).size) continue;
      let level = [0];
      wanted.forEach((label, depth) => {
        const texts = keepsLast && depth === path.length - 1 ? this.labels.values : blanked;
        level = level.flatMap((parent) => this.children(parent).filter((c) => texts[this.labels.indices[c]] === label));
      });
      for (const each of level) found.add(each);
    }
    return [...found];
  }

  /** For each row, how many siblings in a run from it have the same layers under the same names. */
  get runs() {
    if (this.knownRuns) return this.knownRuns;
    const runs = (this.knownRuns = new Int32Array(this.length).fill(1));
    const stems = this.labels.values.map((label) => label.replace(/\d+$/, ""));
    const types = this.columns[0]?.texts?.indices ?? [];
    const { indices } = this.labels;
    for (let row = this.length - 1; row > 0; row--) {
      const size = this.ends[row] - row;
      const next = row + size;
      let same = this.parents[next] === this.parents[row] && this.ends[next] - next === size;
      same &&= stems[indices[row]] === stems[indices[next]];
      for (let n = 0; same && n < size; n++) {
        same = types[row + n] === types[next + n] && (n === 0 || indices[row + n] === indices[next + n]);
      }
      if (same) runs[row] = runs[next] + 1;
    }
    return runs;
  }
}
