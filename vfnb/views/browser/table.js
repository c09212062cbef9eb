/** The list. It scrolls through any number of rows, and draws only those in view. */

import { button, fill, set, tag } from "./dom.js";

/**
 * @typedef {object} Heading
 * @property {string} label
 * @property {string} width A grid track.
 * @property {boolean} isNumeric
 * @property {"ascending" | "descending" | null} order
 * @property {() => void} sort
 * @property {(row: number) => import("./dom.js").Child} cell
 */

const ROW_HEIGHT = 27;
// Browsers cap an element's height, so a longer list scrolls faster than the pointer.
const TALLEST = 10_000_000;

export class Table {
  /** @type {Uint32Array} */
  items = new Uint32Array(0);
  /** @type {Heading[]} */
  #headings = [];
  #drawnHeadings = "";
  #head = set(tag("div", "row heading"), { role: "row" });
  #body = tag("div", "rows");
  node = set(tag("div", "list", this.#head, this.#body), { role: "grid", tabIndex: 0, onscroll: () => this.draw() });

  /**
   * @param {(row: number, isSecond: boolean) => void} onOpen
   * @param {(row: number) => string} stateOf `open`, `second` or nothing.
   */
  constructor(onOpen, stateOf) {
    this.onOpen = onOpen;
    this.stateOf = stateOf;
    new ResizeObserver(() => this.draw()).observe(this.node);
  }

  /** How many rows are in view. */
  get page() {
    return Math.max(1, Math.floor(this.node.clientHeight / ROW_HEIGHT) - 1);
  }

  /**
   * @param {Heading[]} headings
   * @param {Uint32Array} items
   * @param {boolean} keepsPlace Whether the row at the top stays there, however many come in above it.
   */
  update(headings, items, keepsPlace) {
    const top = this.#top;
    const before = Math.floor(top / ROW_HEIGHT);
    const after = keepsPlace && top ? items.indexOf(this.items[before]) : before;
    this.items = items;
    this.#headings = headings;
    this.#drawHeadings();
    this.node.ariaRowCount = String(items.length);
    this.#body.style.height = `${Math.min(TALLEST, items.length * ROW_HEIGHT)}px`;
    if (!keepsPlace) this.#top = 0;
    else if (after >= 0 && after !== before) this.#top = top + (after - before) * ROW_HEIGHT;
    this.draw();
  }

  /** @param {number} position */
  reveal(position) {
    const [start, room] = [position * ROW_HEIGHT, this.node.clientHeight - 2 * ROW_HEIGHT];
    if (position >= 0 && room > 0) this.#top = Math.min(start, Math.max(this.#top, start - room));
    this.draw();
  }

  draw() {
    const [top, scrolled] = [this.#top, this.node.scrollTop];
    const first = Math.floor(top / ROW_HEIGHT);
    const drawn = Array.from(this.items.subarray(first, first + this.page + 2), (row, at) => {
      const cells = this.#headings.map(({ cell, isNumeric }) =>
        set(tag("div", isNumeric ? "numeric" : "", cell(row)), { role: "gridcell" }),
      );
      const state = this.stateOf(row);
      const node = tag("div", `row ${state}`, ...cells);
      node.style.top = `${scrolled + (first + at) * ROW_HEIGHT - top}px`;
      // Not on a click, which a live run could spoil by drawing the row again between press and release.
      const onmousedown = (/** @type {MouseEvent} */ event) => {
        if (event.button) return;
        event.preventDefault();
        this.node.focus({ preventScroll: true });
        this.onOpen(row, event.shiftKey);
      };
      return set(node, { role: "row", ariaSelected: String(state === "open"), onmousedown });
    });
    fill(this.#body, ...drawn);
  }

  #drawHeadings() {
    this.node.style.setProperty("--columns", this.#headings.map(({ width }) => width).join(" "));
    const drawn = JSON.stringify(this.#headings.map(({ label, order }) => [label, order]));
    if (drawn === this.#drawnHeadings) return;
    this.#drawnHeadings = drawn;
    const cells = this.#headings.map(({ label, order, isNumeric }, at) => {
      const sort = () => {
        this.#headings[at].sort();
        this.node.focus({ preventScroll: true });
      };
      const node = button(isNumeric ? "numeric" : "", sort, label);
      return set(node, { role: "columnheader", ariaSort: order, title: `Sort by ${label}` });
    });
    fill(this.#head, ...cells);
  }

  /** Pixels of the full list for each one scrolled. */
  get #scale() {
    const [full, room] = [this.items.length * ROW_HEIGHT, this.node.clientHeight - ROW_HEIGHT];
    return full > TALLEST ? (full - room) / (TALLEST - room) : 1;
  }

  get #top() {
    return Math.max(0, this.node.scrollTop * this.#scale);
  }

  set #top(pixels) {
    this.node.scrollTop = pixels / this.#scale;
  }
}
