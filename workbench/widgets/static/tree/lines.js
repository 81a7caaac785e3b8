// Which rows are listed: what is expanded, filtered, folded and ranked.

export class Lines {
  constructor() {
    /** By name, so that it survives an edit. @type {Map<string, boolean>} */
    this.expanded = new Map();
    /** The listed rows. @type {number[]} */
    this.list = [];
    /** While filtering: 1 on the way to a match, 2 on a match and under it. @type {Uint8Array | null} */
    this.kept = null;
    this.matches = /** @type {number[]} */ ([]);
    this.folds = false;
    /** While sorting: the rows to list, flat. @type {number[] | null} */
    this.ranked = null;
  }

  /** Opens whole levels, as long as the list stays short. @param {import("./rows.js").Rows} rows */
  open(rows) {
    const open = (/** @type {number} */ row) => this.expanded.has(rows.names[row]) || this.expanded.set(rows.names[row], true);
    if (rows.opened) return rows.opened.forEach(open);
    let level = rows.children(0);
    for (let count = level.length; ; ) {
      const parents = level.filter((row) => rows.children(row).some((child) => !rows.isTensor(child)));
      level = parents.flatMap((row) => rows.children(row));
      if (!level.length || (count + level.length > 24 && count > 6)) return;
      count += level.length;
      parents.forEach(open);
    }
  }

  /** @param {import("./rows.js").Rows} rows @param {number[] | null} matches */
  filter(rows, matches) {
    this.matches = matches ?? [];
    this.closedInFilter = new Set();
    const kept = (this.kept = matches && new Uint8Array(rows.length));
    for (const match of this.matches) {
      kept?.fill(2, match, rows.ends[match]);
      for (let row = rows.parents[match]; kept && row >= 0 && !kept[row]; row = rows.parents[row]) kept[row] = 1;
    }
  }

  /** @param {import("./rows.js").Rows} rows @param {number} row */
  isOpen(rows, row) {
    return this.kept?.[row] === 1 ? !this.closedInFilter?.has(row) : Boolean(this.expanded.get(rows.names[row]));
  }

  /** Whether the rows under it are listed. @param {import("./rows.js").Rows} rows @param {number} row */
  showsInside(rows, row) {
    return !this.ranked && rows.hasChildren(row) && this.isOpen(rows, row);
  }

  /** @param {import("./rows.js").Rows} rows @param {number} row @param {boolean} open */
  setOpen(rows, row, open) {
    if (this.kept?.[row] === 1) this.closedInFilter?.[open ? "delete" : "add"](row);
    else this.expanded.set(rows.names[row], open);
  }

  /** How many siblings this row stands for. @param {import("./rows.js").Rows} rows @param {number} row */
  run(rows, row) {
    return this.folds && !this.kept && !this.ranked && !rows.heldBack && rows.runs[row] > (/^\d+$/.test(rows.names[row].split(".").pop() ?? "") ? 1 : 2)
      ? rows.runs[row]
      : 1;
  }

  /** A listed row, with the rows in folded blocks that it stands for. */
  twins(/** @type {import("./rows.js").Rows} */ rows, /** @type {number} */ row) {
    let found = [row];
    for (let block = row; this.folds && block > 0; block = rows.parents[block]) {
      const [count, size, first] = [this.run(rows, block), rows.ends[block] - block, found];
      if (count > 1) found = Array.from({ length: count }, (_, n) => first.map((each) => each + n * size)).flat();
    }
    return found;
  }

  /** @param {import("./rows.js").Rows} rows */
  rebuild(rows) {
    const list = (this.list = this.ranked?.filter((row) => !this.kept || this.kept[row]) ?? []);
    const visit = (/** @type {number} */ parent) => {
      for (let row = parent + 1; row < rows.ends[parent]; row += this.run(rows, row) * (rows.ends[row] - row)) {
        if (this.kept && !this.kept[row]) continue;
        list.push(row);
        if (rows.ends[row] > row + 1 && this.isOpen(rows, row)) visit(row);
      }
    };
    if (!this.ranked) visit(0);
  }
}
