/** What the list shows of the rows that pass the filters: its columns, its order, and its rows or tasks. */

import { colourOf, scoreChip } from "./colours.js";
import { plain, set, tag } from "./dom.js";
import { isSame, tellsTheReward } from "./facets.js";
import { taskMeans } from "./statistics.js";

/**
 * @typedef {import("./rows.js").Rows} Rows
 * @typedef {import("./rows.js").Column} Column
 */

const COLOURED = ["score", "metric", "change"];
const MOST_SQUARES = 16;

export class Listing {
  isGrouped = false;
  isBlind = false;
  /** @type {{column: Column, descends: boolean} | null} */
  order = null;
  /** @type {Column[]} */
  #columns = [];
  /** @type {Uint32Array} */
  #matches = new Uint32Array(0);
  /** @type {Uint16Array} */
  #failures = new Uint16Array(0);
  /** @type {Map<Column, Float64Array>} */
  #means = new Map();

  /**
   * @param {Rows} rows
   * @param {() => void} onSort
   * @param {(row: number) => void} onTask
   */
  constructor(rows, onSort, onTask) {
    this.rows = rows;
    this.onSort = onSort;
    this.onTask = onTask;
  }

  /** Choose the columns. One that is the same in every row is left out, unless it is a score, a text or a field. */
  arrange() {
    const { rows } = this;
    const [main] = rows.ofKind("score");
    const labels = rows.ofKind("label");
    // Labels come straight after the episode's place, where the one who gives them is looking.
    const columns = new Set([...rows.ofKind("place"), ...labels, ...rows.columns.values()]);
    this.#columns = [...columns].filter((column) => {
      if (column.kind === "key" || column.key.startsWith("facet:status") || column.values.length < 2)
        return column === main;
      if (column.kind === "score") return column === main || rows.about.sides > 1 || !isSame(column, main);
      const first = column.codes[rows.listed[0]];
      const varies = () => rows.listed.some((row) => column.codes[row] !== first);
      return ["metric", "change", "label", "text", "field"].includes(column.kind) || column.name === "task" || varies();
    });
  }

  /** How many different scores and metrics it shows. */
  get scores() {
    return this.#columns.filter((column) => COLOURED.includes(column.kind)).length;
  }

  /**
   * The rows to list, in order. When they are grouped, each task has its first.
   * @param {Uint32Array} matches
   * @param {Uint16Array} failures
   */
  items(matches, failures) {
    const { order } = this;
    this.#matches = matches;
    this.#failures = failures;
    this.#means.clear();
    const byMean = this.isGrouped && order && this.#isAveraged(order.column);
    const sorted = order && !byMean ? order.column.sorted(matches, order.descends) : matches;
    if (!this.isGrouped) return sorted;
    const tasks = this.rows.get("key:task");
    const seen = new Uint32Array(tasks.values.length);
    const firsts = sorted.filter((row) => !seen[tasks.codes[row]]++);
    if (!byMean) return firsts;
    const sign = order.descends ? -1 : 1;
    const keys = this.#meansOf(order.column).map((mean) => (Number.isNaN(mean) ? Infinity : sign * mean));
    return Uint32Array.from([...firsts].sort((a, b) => keys[tasks.codes[a]] - keys[tasks.codes[b]] || 0));
  }

  /** @returns {import("./table.js").Heading[]} */
  get headings() {
    const columns = this.#columns.filter(
      (column) => !(this.isGrouped && column.key === "place:repeat") && !(this.isBlind && tellsTheReward(column)),
    );
    return columns.map((column) => {
      const isSquares = this.isGrouped && column.kind === "place" && column.name === "rollout";
      const isNumeric = column.isNumeric && !isSquares;
      const { order } = this;
      const sort = () => {
        const isSorted = this.order?.column === column;
        this.order = isSorted && this.order?.descends ? null : { column, descends: isSorted };
        this.onSort();
      };
      const squares = Math.min(MOST_SQUARES, column.values.length - 1);
      return {
        label: isSquares ? "rollouts" : column.name,
        width: isSquares ? `${Math.max(76, 20 + 11 * squares)}px` : widthOf(column, this.rows.ofKind("text").length),
        isNumeric,
        order: order?.column === column ? (order.descends ? "descending" : "ascending") : null,
        sort,
        cell: (row) => (isSquares ? this.#squares(row) : this.#cell(column, row)),
      };
    });
  }

  /**
   * @param {Column} column
   * @param {number} row
   */
  #cell(column, row) {
    const { rows } = this;
    const isMean = this.isGrouped && this.#isAveraged(column);
    const number = isMean ? this.#meansOf(column)[rows.get("key:task").codes[row]] : column.number(row);
    if (COLOURED.includes(column.kind)) {
      const key = rows.about.sides > 1 ? `facet:status in ${column.name}` : column.name === "reward" && "facet:status";
      return scoreChip(column, number, key && !isMean ? String(rows.get(key).value(row)) : "");
    }
    const value = column.value(row);
    if (column.kind === "place" && column.name === "task" && rows.ofKind("place").length > 1) {
      const onmousedown = () => this.onTask(row);
      return set(tag("span", "link", String(value)), { title: "List only this task", onmousedown });
    }
    if (isMean) return Number.isNaN(number) ? "" : plain(Number(number.toFixed(number < 1 ? 6 : 1)));
    if (typeof value === "number") return column.kind === "number" ? plain(value) : String(value);
    return set(tag("span", column.name.startsWith("reply") ? "ending" : "", tag("bdi", "", value)), { title: value });
  }

  /**
   * A square for each rollout of the row's task. Those that the filters leave out are faint.
   * @param {number} row
   */
  #squares(row) {
    const { rows } = this;
    const [column] = [...rows.ofKind("change"), ...rows.ofKind("score")];
    const siblings = rows.siblings(row);
    const squares = Array.from(siblings.subarray(0, MOST_SQUARES), (other) => {
      const isListed = rows.get("key:listed").number(other) && !this.#failures[other];
      const square = tag("i", isListed ? "square" : "square passed-over");
      if (column.codes[other]) square.style.background = colourOf(column, column.number(other));
      return square;
    });
    return tag("span", "", ...squares, siblings.length > MOST_SQUARES && "…");
  }

  /** @param {Column} column */
  #isAveraged(column) {
    return COLOURED.includes(column.kind) || column.kind === "number" || column.name === "tool errors";
  }

  /** @param {Column} column */
  #meansOf(column) {
    const means = this.#means.get(column) ?? taskMeans(this.rows, this.#matches, column).all;
    this.#means.set(column, means);
    return means;
  }
}

/**
 * @param {Column} column
 * @param {number} texts How many columns of text share the room.
 */
function widthOf(column, texts) {
  const heading = Math.min(20, column.name.length) * 7 + 15;
  if (COLOURED.includes(column.kind)) return `${Math.max(heading, column.name === "reward" ? 72 : 62)}px`;
  const digits = plain(Math.max(column.high, -column.low)).length + (column.isWhole ? 0 : 2);
  if (column.isNumeric) return `${Math.max(heading, 8 * Math.min(14, digits) + 14)}px`;
  if (column.kind === "text")
    return `minmax(${Math.max(heading, Math.min(texts > 1 ? 130 : 260, 7 * column.longest + 20))}px, 1fr)`;
  return `${Math.max(heading, Math.min(170, 7 * column.longest + 20))}px`;
}
