// The rows of a tree, in tree order, and questions about their structure. Row 0 is the root.

/** @import { Column, Interned, Badge } from "../types" */

/** @template Value @param {Interned<Value>} interned @param {number} row */
export const at = ({ values, indices }, row) => values[indices[row]];

export class Rows {
  /** @param {string} json see `TreeView.show_rows` */
  constructor(json) {
    const data = JSON.parse(json);
    this.title = /** @type {string} */ (data.title);
    this.parents = /** @type {number[]} */ (data.parents);
    this.labels = /** @type {Interned<string>} */ (data.labels);
    this.marks = /** @type {Interned<Badge[]>} */ (data.marks);
    this.columns = /** @type {Column[]} */ (data.columns);
    this.tensors = /** @type {string} */ (data.tensors);
    this.length = this.parents.length;
    this.depths = new Uint8Array(this.length);
    /** The row after each row's last descendant. */
    this.ends = Int32Array.from(this.parents, (_, row) => row + 1);
    this.names = [""];
    /** Made on first use. @type {Map<string, number> | undefined} */
    this.byName = undefined;
    for (let row = 1; row < this.length; row++) {
      const parent = this.parents[row];
      this.depths[row] = this.depths[parent] + 1;
      this.names.push(parent ? `${this.names[parent]}.${at(this.labels, row)}` : at(this.labels, row));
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

  /** The rows whose name, or first column, has this text or matches this glob. @param {string} query */
  matching(query) {
    const found = [];
    const isGlob = /[*?]/.test(query);
    const escaped = query.replace(/[.+^${}()|[\]\\]/g, "\\$&").replace(/\*+/g, ".*").replaceAll("?", ".");
    const pattern = isGlob ? new RegExp(`^${escaped}$`) : new RegExp(escaped, "i");
    const types = this.columns[0]?.texts;
    const typeMatches = types?.values.map((type) => !isGlob && pattern.test(type));
    for (let row = 1; row < this.length; row++) {
      if ((types && typeMatches?.[types.indices[row]]) || pattern.test(this.names[row])) {
        found.push(row);
        row = this.ends[row] - 1; // what is under a match comes with it
      }
    }
    return found;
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
