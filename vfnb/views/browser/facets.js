/** The filters above the list: a histogram for a column of numbers, and counts of the values of any other. */

import { colourOf } from "./colours.js";
import { button, fill, plain, set, tag } from "./dom.js";

/**
 * @typedef {import("./rows.js").Column} Column
 * @typedef {import("./rows.js").Filter} Filter
 * @typedef {import("./rows.js").Value} Value
 * @typedef {(column: Column, filter: Filter | null) => void} OnFilter
 */

const BINS = 20;
const FEW_BINS = 6;
const MOST_NUMBERS_LISTED = 8;
const MOST_VALUES_LISTED = 60;

export class Facets {
  node = tag("div", "facets");
  /** @type {Map<Column, Histogram | ValueList>} */
  #facets = new Map();

  /** @param {OnFilter} onFilter */
  constructor(onFilter) {
    this.onFilter = onFilter;
  }

  /**
   * Choose the facets. Those that stay keep their elements, so that a live run does not spoil a click or a drag.
   * @param {import("./rows.js").Rows} rows
   * @param {Map<Column, Filter>} filters
   */
  arrange(rows, filters) {
    /** @type {Map<Column, Histogram | ValueList>} */
    const facets = new Map();
    const [main] = rows.ofKind("score", "metric");
    const others = ["score", "metric", "facet", "number"].flatMap((kind) => rows.ofKind(kind));
    const first = ["score:b", "change:b − a", "facet:change", "facet:status", "facet:group", "facet:prompts"];
    const ordered = [
      main,
      ...first.map((key) => rows.columns.get(key)),
      ...rows.ofKind("label", "metric"),
      ...rows.ofKind("field"),
      ...others,
    ];
    for (const column of new Set(ordered)) {
      if (!column) continue;
      const totals = tally(column, rows.listed, null, 0);
      const distinct = totals.reduce((found, total) => found + Number(total > 0), 0);
      const isScore = !["facet", "field", "label"].includes(column.kind);
      const isHistogram = column.isNumeric && (isScore || distinct > MOST_NUMBERS_LISTED);
      const repeats = distinct <= Math.max(MOST_NUMBERS_LISTED, rows.get("key:task").values.length / 2);
      const isWorthIt =
        distinct > 1 && (isHistogram || ["facet", "label"].includes(column.kind) || (repeats && column.longest <= 80));
      const isCopy = isScore && main && column !== main && rows.about.sides === 1 && isSame(column, main);
      if (column.values.length < 2 || isCopy || !(isWorthIt || column === main || filters.has(column))) continue;
      const Kind = isHistogram ? Histogram : ValueList;
      const old = this.#facets.get(column);
      const facet = old instanceof Kind ? old : new Kind(column, this.onFilter);
      facet.node.classList.toggle("vf-telling", tellsTheReward(column));
      facet.arrange(totals);
      facets.set(column, facet);
    }
    this.#facets = facets;
    arrangeChildren(
      this.node,
      [...facets.values()].map((facet) => facet.node),
    );
  }

  /**
   * @param {Uint32Array} listed
   * @param {Map<Column, Filter>} filters
   * @param {Uint16Array} failures
   */
  draw(listed, filters, failures) {
    const positions = [...filters.keys()];
    for (const [column, facet] of this.#facets) {
      facet.draw(tally(column, listed, failures, positions.indexOf(column) + 1), filters.get(column));
    }
  }
}

/**
 * Whether it is hidden from someone who labels without seeing rewards.
 * @param {Column} column
 */
export function tellsTheReward(column) {
  return ["score", "metric"].includes(column.kind) || column.key === "facet:group";
}

/**
 * Whether two columns hold the same numbers, as a run's only reward and its total do.
 * @param {Column} one
 * @param {Column} other
 */
export function isSame(one, other) {
  return one.codes.every((code, row) => Object.is(one.numbers[code], other.number(row)));
}

/**
 * How many rows have each code, of those that fail no filter but the one at `own`.
 * @param {Column} column
 * @param {Uint32Array} listed
 * @param {Uint16Array | null} failures
 * @param {number} own
 */
function tally({ codes, values }, listed, failures, own) {
  const counts = new Uint32Array(values.length);
  for (let at = 0; at < listed.length; at++) {
    const failure = failures ? failures[listed[at]] : 0;
    if (!failure || failure === own) counts[codes[listed[at]]]++;
  }
  return counts;
}

/**
 * @param {HTMLElement} parent
 * @param {HTMLElement[]} nodes
 */
function arrangeChildren(parent, nodes) {
  if (nodes.length !== parent.children.length || nodes.some((node, at) => node !== parent.children[at])) {
    fill(parent, ...nodes);
  }
}

/**
 * A filter in words.
 * @param {Column} column
 * @param {Filter} filter
 */
export function filterInWords(column, filter) {
  if ("values" in filter) return filter.values.map((value) => labelOf(column, value)).join(" or ");
  const inside = column.numbers.filter((number) => number >= filter.low && number < filter.high);
  const ends = inside.length ? [inside.reduce((a, b) => Math.min(a, b)), inside.reduce((a, b) => Math.max(a, b))] : [];
  return [...new Set(ends.map(plain))].join(" to ") || "a range with nothing in it";
}

/**
 * @param {Column} column
 * @param {Value} value
 */
function labelOf(column, value) {
  return String(value) || (column.name === "error" ? "no error" : "(none)");
}

class Histogram {
  #bars = set(tag("div", "bars"), { title: "Drag to choose a range" });
  #ends = tag("div", "ends");
  #low = 0;
  #width = 1;
  #tallest = 1;
  /** @type {number[]} */
  #chosen = [];

  /**
   * @param {Column} column
   * @param {OnFilter} onFilter
   */
  constructor(column, onFilter) {
    this.column = column;
    this.node = tag("div", "facet histogram", tag("div", "role", column.name), this.#bars, this.#ends);
    set(this.node, { role: "group", ariaLabel: column.name });
    const choose = (/** @type {number} */ from, /** @type {number} */ to) => {
      const last = this.#bars.children.length - 1;
      const edge = (/** @type {number} */ bin) => this.#low + (bin - 1e-9) * this.#width;
      const high = Math.max(from, to) === last ? Number.MAX_VALUE : edge(Math.max(from, to) + 1);
      onFilter(column, { low: Math.min(from, to) ? edge(Math.min(from, to)) : -Number.MAX_VALUE, high });
    };
    this.#bars.onpointerdown = (down) => {
      const from = this.#binAt(down);
      const wasAlone = this.#chosen.length === 1 && this.#chosen[0] === from;
      let to = from;
      this.#bars.setPointerCapture(down.pointerId);
      if (wasAlone) onFilter(column, null);
      else choose(from, from);
      this.#bars.onpointermove = (move) => {
        if (this.#binAt(move) === to) return;
        to = this.#binAt(move);
        choose(from, to);
      };
    };
    this.#bars.onlostpointercapture = () => {
      this.#bars.onpointermove = null;
    };
  }

  /** @param {Uint32Array} totals */
  arrange(totals) {
    const { column } = this;
    const isShare = column.kind === "score" && column.low >= 0 && column.high <= 1;
    const [low, high] = isShare ? [0, 1] : [column.low, column.high];
    const isEachABin = column.isWhole && high - low < BINS;
    const bins = isEachABin || high === low ? high - low + 1 : BINS;
    this.#low = low;
    this.#width = isEachABin || high === low ? 1 : (high - low) / BINS;
    if (bins !== this.#bars.children.length) {
      fill(this.#bars, ...Array.from({ length: bins }, () => tag("div", "", tag("i"), tag("b"))));
    }
    const binned = this.#binned(totals);
    this.#tallest = Math.max(1, ...binned);
    binned.forEach((total, bin) => {
      const bar = /** @type {HTMLElement} */ (this.#bars.children[bin]);
      const hue = column.kind === "score" ? colourOf(column, low + ((high - low) * bin) / (bins - 1 || 1)) : "";
      bar.style.setProperty("--all", this.#height(total));
      bar.style.setProperty("--hue", hue || "var(--blue)");
    });
    const labels = bins <= FEW_BINS ? binned.map((_, bin) => low + bin) : [low, high];
    this.#bars.classList.toggle("vf-few", bins <= FEW_BINS);
    fill(this.#ends, ...labels.map((label) => tag("span", "", plain(label))));
  }

  /**
   * @param {Uint32Array} counts
   * @param {Filter | undefined} filter
   */
  draw(counts, filter) {
    this.#chosen = [];
    this.#binned(counts).forEach((number, bin) => {
      const bar = /** @type {HTMLElement} */ (this.#bars.children[bin]);
      const middle = this.#low + (bin + 0.5) * this.#width;
      const isChosen = filter !== undefined && "low" in filter && middle >= filter.low && middle < filter.high;
      if (isChosen) this.#chosen.push(bin);
      bar.className = filter ? (isChosen ? "vf-chosen" : "vf-passed-over") : "";
      bar.title = `${plain(number)} from ${plain(this.#low + bin * this.#width)}. Drag to choose a range.`;
      bar.style.setProperty("--share", this.#height(number));
    });
  }

  /** @param {Uint32Array} counts */
  #binned(counts) {
    /** @type {number[]} */
    const bins = new Array(this.#bars.children.length).fill(0);
    for (let code = 1; code < counts.length; code++) {
      const bin = Math.floor((this.column.numbers[code] - this.#low) / this.#width + 1e-9);
      bins[Math.min(bins.length - 1, bin)] += counts[code];
    }
    return bins;
  }

  /** @param {number} number */
  #height(number) {
    return `${number && Math.max(5, (100 * number) / this.#tallest)}%`;
  }

  /** @param {PointerEvent} event */
  #binAt(event) {
    const { left, width } = this.#bars.getBoundingClientRect();
    const bins = this.#bars.children.length;
    return Math.max(0, Math.min(bins - 1, Math.floor(((event.clientX - left) / width) * bins)));
  }
}

class ValueList {
  #list = tag("div", "values");
  #title = tag("div", "role");
  /** @type {Map<Value, HTMLButtonElement>} */
  #buttons = new Map();
  /** @type {Value[]} */
  #chosen = [];
  #most = 1;

  /**
   * @param {Column} column
   * @param {OnFilter} onFilter
   */
  constructor(column, onFilter) {
    this.column = column;
    this.onFilter = onFilter;
    this.node = set(tag("div", "facet", this.#title, this.#list), { role: "group", ariaLabel: column.name });
  }

  /** @param {Uint32Array} totals */
  arrange(totals) {
    const { column } = this;
    const order = (/** @type {number} */ code) => (column.isNumeric ? column.numbers[code] : -totals[code]);
    const codes = [...totals.keys()].filter((code) => totals[code]).sort((a, b) => order(a) - order(b));
    const present = new Set([...codes.map((code) => column.values[code]), ...this.#chosen]);
    // Values keep their places while a run goes on, so that none moves under the pointer.
    const known = [...this.#buttons.keys()].filter((value) => present.has(value));
    const values = [...new Set([...known, ...present])].slice(0, MOST_VALUES_LISTED);
    this.#buttons = new Map(values.map((value) => [value, this.#buttons.get(value) ?? this.#button(value)]));
    this.#most = totals.reduce((most, total) => Math.max(most, total), 1);
    const more = present.size > values.length ? ` ${values.length} of ${plain(present.size)}` : ` ${present.size}`;
    fill(this.#title, column.name, present.size > 3 && tag("span", "dim", `${more} values`));
    arrangeChildren(this.#list, [...this.#buttons.values()]);
  }

  /**
   * @param {Uint32Array} counts
   * @param {Filter | undefined} filter
   */
  draw(counts, filter) {
    this.#chosen = filter && "values" in filter ? filter.values : [];
    for (const [value, node] of this.#buttons) {
      const number = counts[value === "" ? 0 : (this.column.index.get(value) ?? -1)] ?? 0;
      node.ariaPressed = String(this.#chosen.includes(value));
      node.style.setProperty("--share", `${(100 * number) / this.#most}%`);
      /** @type {Element} */ (node.lastChild).textContent = ` ${plain(number)}`;
    }
  }

  /** @param {Value} value */
  #button(value) {
    const press = () => {
      const others = this.#chosen.filter((other) => other !== value);
      const values = others.length < this.#chosen.length ? others : [...others, value];
      this.onFilter(this.column, values.length ? { values } : null);
    };
    const label = labelOf(this.column, value);
    const isStatus = this.column.key.startsWith("facet:status");
    const node = button(isStatus && value ? label : "", press, tag("span", "", label), tag("span", "dim"));
    return set(node, { title: label });
  }
}
