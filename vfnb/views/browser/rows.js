/** The explorer's rows, held by column, and how they are filtered and sorted. See source.py and snapshot.py. */

/**
 * @typedef {object} About
 * @property {string} title
 * @property {string} aside
 * @property {string} noun
 * @property {number} total How many rows are listed, with those that a snapshot leaves out.
 * @property {number} sides
 * @property {string} [state]
 * @property {number} [planned]
 * @property {string} [note]
 * @property {boolean} [hasMore]
 * @property {boolean} [isRescored]
 * @property {boolean} [canLabel]
 * @property {Record<string, Filter>} [filters] Those that it opens with.
 */

/**
 * @typedef {string | number} Value
 * @typedef {{kind: string, name: string, values: Value[], codes: number[]}} Part
 * @typedef {{about: About, version: number, rows: number[], columns: Part[], quantiles: number[], headline?: string}} Message
 * @typedef {{values: Value[]} | {low: number, high: number}} Filter `high` is left out, and no value is "".
 * @typedef {{filters: Record<string, Filter>, text: string, open: number[], from?: string}} Choice What the user chose.
 */

// More digits than these are an id, which a number could not hold exactly.
const NUMERAL = /^\s*[-+]?(\d{1,15}(\.\d*)?|\.\d+)(e[-+]?\d+)?\s*$/i;
const SEVERAL = 0xffff;

/** Each row holds a code, which is a place among the distinct values. Code 0 is no value. */
export class Column {
  /** @type {Value[]} */
  values = [""];
  numbers = [Number.NaN];
  codes = new Uint32Array(0);
  /** Numbers held as text count, since a CSV file's fields stay text. */
  isNumeric = true;
  isWhole = true;
  low = Infinity;
  high = -Infinity;
  longest = 0;
  /** @type {Map<Value, number>} */
  index = new Map();
  /** @type {Uint32Array} */
  #ranks = new Uint32Array(0);

  /**
   * @param {string} kind
   * @param {string} name
   */
  constructor(kind, name) {
    this.kind = kind;
    this.name = name;
    this.key = `${kind}:${name}`;
  }

  /** Forget every value, so that one which no row has any more does not stretch a scale. */
  clear() {
    Object.assign(this, new Column(this.kind, this.name));
    this.#ranks = new Uint32Array(0);
  }

  /** @param {Value} value */
  add(value) {
    const known = this.index.get(value);
    if (known) return known;
    const number = typeof value === "number" || NUMERAL.test(value) ? Number(value) : Number.NaN;
    this.isNumeric &&= Number.isFinite(number);
    this.isWhole &&= Number.isInteger(number);
    this.low = Math.min(this.low, number);
    this.high = Math.max(this.high, number);
    this.longest = Math.max(this.longest, typeof value === "string" ? value.length : 6);
    this.index.set(value, this.values.length);
    this.numbers.push(number);
    return this.values.push(value) - 1;
  }

  /** @param {number} row */
  number(row) {
    return this.numbers[this.codes[row]];
  }

  /** @param {number} row */
  value(row) {
    return this.values[this.codes[row]];
  }

  /** Each code's place in ascending order, from 1. */
  get ranks() {
    if (this.#ranks.length !== this.values.length) {
      const { numbers } = this;
      const texts = this.isNumeric ? [] : this.values.map((value) => String(value).toLowerCase());
      const codes = Array.from({ length: numbers.length - 1 }, (_, at) => at + 1);
      codes.sort(this.isNumeric ? (a, b) => numbers[a] - numbers[b] : (a, b) => (texts[a] < texts[b] ? -1 : 1));
      this.#ranks = new Uint32Array(numbers.length);
      for (let at = 0; at < codes.length; at++) this.#ranks[codes[at]] = at + 1;
    }
    return this.#ranks;
  }

  /**
   * The rows in this column's order. Equal ones stay as they came, and those with no value come last.
   * @param {Uint32Array} rows
   * @param {boolean} descends
   */
  sorted(rows, descends = false) {
    const size = this.values.length;
    const keys = this.ranks.map((rank) => (rank ? (descends ? size - rank : rank) : size));
    const starts = new Uint32Array(size + 2);
    const { codes } = this;
    for (let at = 0; at < rows.length; at++) starts[keys[codes[rows[at]]] + 1]++;
    for (let key = 1; key < starts.length; key++) starts[key] += starts[key - 1];
    const result = new Uint32Array(rows.length);
    for (let at = 0; at < rows.length; at++) result[starts[keys[codes[rows[at]]]]++] = rows[at];
    return result;
  }

  /**
   * Whether each code passes.
   * @param {Filter} filter
   */
  passes(filter) {
    if ("low" in filter)
      return Uint8Array.from(this.numbers, (number) => Number(number >= filter.low && number < filter.high));
    const passes = new Uint8Array(this.values.length);
    for (const value of filter.values) passes[value === "" ? 0 : (this.index.get(value) ?? -1)] = 1;
    return passes;
  }
}

export class Rows {
  /** @type {Map<string, Column>} */
  columns = new Map();
  /** @type {About} */
  about = { title: "", aside: "", noun: "row", total: 0, sides: 1 };
  /** @type {number[]} */
  quantiles = [];
  /** The kernel's version, up to which every row is here. */
  version = 0;
  size = 0;
  /**
   * Those that are listed, in their default order.
   * @type {Uint32Array}
   */
  listed = new Uint32Array(0);
  /** @type {Uint32Array} */
  #byTask = new Uint32Array(0);
  #taskStarts = new Uint32Array(0);

  /**
   * A column by `kind:name`. One that is missing reads as empty.
   * @param {string} key
   */
  get(key) {
    const column = this.columns.get(key) ?? new Column("", "");
    if (column.codes.length < this.size) column.codes = new Uint32Array(this.size);
    return column;
  }

  /** @param {string[]} kinds */
  ofKind(...kinds) {
    return [...this.columns.values()].filter((column) => kinds.includes(column.kind));
  }

  /**
   * Take in rows, unless a later version of one is here already.
   * @param {Message} message
   */
  merge({ about, version, rows, columns, quantiles }) {
    const isLatest = version >= this.version;
    if (isLatest) Object.assign(this, { about, version, quantiles });
    if (!rows.length) return;
    const parts = new Map(columns.map((part) => [`${part.kind}:${part.name}`, part]));
    this.size = rows.reduce((size, row) => Math.max(size, row + 1), this.size);
    for (const column of isLatest && rows.length === this.size ? this.columns.values() : []) {
      column.clear();
      if (!parts.has(column.key)) this.columns.delete(column.key);
    }
    // The kernel's order wins, since a column may first appear in the middle of a run.
    const ordered = [...parts].map(([key, part]) => [key, this.columns.get(key) ?? new Column(part.kind, part.name)]);
    this.columns = new Map([.../** @type {[string, Column][]} */ (ordered), ...this.columns]);
    for (const column of this.columns.values()) {
      const codes = new Uint32Array(this.size);
      codes.set(column.codes);
      column.codes = codes;
    }
    const held = this.get("key:version");
    const given = /** @type {Part} */ (parts.get("key:version"));
    const isNew = rows.map((row, at) => !(held.number(row) > Number(given.values[given.codes[at] - 1])));
    for (const [key, column] of this.columns) {
      const part = parts.get(key);
      const codes = [0, ...(part?.values ?? []).map((value) => column.add(value))];
      for (let at = 0; at < rows.length; at++) if (isNew[at]) column.codes[rows[at]] = codes[part?.codes[at] ?? 0];
    }
    this.#arrange();
  }

  /**
   * All rows of this row's task, listed or not.
   * @param {number} row
   */
  siblings(row) {
    const { codes } = this.get("key:task");
    const start = this.#taskStarts[codes[row]];
    let end = start;
    while (end < this.#byTask.length && codes[this.#byTask[end]] === codes[row]) end++;
    return this.#byTask.subarray(start, end);
  }

  /**
   * For each row, 0 if it passes every filter, or else 1 more than the position of the only one that it fails.
   * A facet counts the rows that fail no other filter than its own.
   * @param {Map<Column, Filter>} filters
   * @param {Uint8Array | null} hits
   */
  failures(filters, hits) {
    const failed = new Uint16Array(this.size);
    if (hits) for (let row = 0; row < this.size; row++) failed[row] = hits[row] ? 0 : SEVERAL;
    let position = 0;
    for (const [column, filter] of filters) {
      const passes = column.passes(filter);
      const { codes } = column;
      position++;
      for (let row = 0; row < this.size; row++) if (!passes[codes[row]]) failed[row] = failed[row] ? SEVERAL : position;
    }
    return failed;
  }

  #arrange() {
    const listed = this.get("key:listed");
    /** @type {Uint32Array} */
    let rows = new Uint32Array(this.size).map((_, row) => row).filter((row) => listed.codes[row]);
    for (const column of this.ofKind("place").reverse()) rows = column.sorted(rows);
    this.listed = rows.filter((row) => listed.number(row));
    const task = this.get("key:task");
    this.#byTask = task.sorted(rows);
    this.#taskStarts = new Uint32Array(task.values.length);
    for (let at = rows.length - 1; at >= 0; at--) this.#taskStarts[task.codes[this.#byTask[at]]] = at;
  }
}
