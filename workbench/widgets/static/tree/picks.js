// Which rows are picked. A row with rows under it is picked as far as they are.

export class Picks {
  /** @param {import("./rows.js").Rows} rows @param {number[]} roots */
  constructor(rows, roots) {
    this.rows = rows;
    this.flags = new Uint8Array(rows.length);
    /** How many leaves lie before each row, and how many picked ones. */
    this.leaves = new Int32Array(rows.length + 1);
    this.picked = new Int32Array(rows.length + 1);
    this.set(roots, true);
  }

  /** @param {number[]} roots @param {boolean} on */
  set(roots, on) {
    const { ends, length } = this.rows;
    for (const row of roots) this.flags.fill(Number(on), row, ends[row]);
    for (let row = 0; row < length; row++) {
      const isLeaf = Number(ends[row] === row + 1);
      this.leaves[row + 1] = this.leaves[row] + isLeaf;
      this.picked[row + 1] = this.picked[row] + (isLeaf & this.flags[row]);
    }
  }

  /** The value of aria-checked for some rows together. @param {number[]} roots */
  state(roots) {
    let [leaves, picked] = [0, 0];
    for (const row of roots) {
      leaves += this.leaves[this.rows.ends[row]] - this.leaves[row];
      picked += this.picked[this.rows.ends[row]] - this.picked[row];
    }
    return picked === 0 ? "false" : picked === leaves ? "true" : "mixed";
  }

  /** The fewest rows that cover what is picked. */
  roots() {
    const found = [];
    for (let row = 0; row < this.rows.length; ) {
      const state = this.state([row]);
      if (state === "true") found.push(row);
      row = state === "mixed" ? row + 1 : this.rows.ends[row];
    }
    return found;
  }
}
