/** The explorer: its state, and how that follows the mouse, the keys, the kernel and the snapshot. */

import { Documents } from "./documents.js";
import { button, count, fill, plain, set, tag, toggle } from "./dom.js";
import { Facets, filterInWords } from "./facets.js";
import { Labelling } from "./labelling.js";
import { Listing } from "./listing.js";
import { overview } from "./overview.js";
import { unzip } from "./panel.js";
import { Reader } from "./reader.js";
import { Rows } from "./rows.js";
import { Table } from "./table.js";

/**
 * @typedef {import("./rows.js").Column} Column
 * @typedef {import("./rows.js").Filter} Filter
 * @typedef {import("./rows.js").Message} Message
 * @typedef {import("./rows.js").Choice} Choice
 */

const POLL_MILLISECONDS = 700;
const SLOWEST_POLL_MILLISECONDS = 30_000;
const TYPING_MILLISECONDS = 200;
const KEYS = "↑ ↓ move · ← → rollouts · Shift+click sets beside · / search";

export class Explorer {
  isReady = false;
  #rows = new Rows();
  #documents = new Documents(this.#rows);
  /** @type {Map<Column, Filter>} */
  #filters = new Map();
  /** @type {Uint32Array} */
  #matches = new Uint32Array(0);
  /**
   * The documents that are open: none, one, or two side by side.
   * @type {number[]}
   */
  #open = [];
  /** @type {{text: string, version: number, hits: Uint8Array | null}} */
  #found = { text: "", version: 0, hits: null };
  #isSearching = false;
  #isPolling = false;
  #pollsAgain = false;
  #timers = { poll: 0, typing: 0 };
  #quiet = POLL_MILLISECONDS;
  #headline = "";
  #problem = "";
  #id = Math.random().toString(36);
  /** The choice that the kernel has, as JSON. */
  #told = "";
  /**
   * A choice from the kernel or another view of this explorer, until there are rows to apply it to.
   * @type {Choice | null}
   */
  #given = null;
  #cells = 0;
  #lastPosition = 0;
  #hidesRewards = false;

  #listing = new Listing(
    this.#rows,
    () => this.#filter(),
    (row) => this.#chooseTask(row),
  );
  #table = new Table(
    (row, isSecond) => this.#openRow(row, isSecond),
    (row) => this.#stateOf(row),
  );
  #facets = new Facets((column, filter) => this.#setFilter(column, filter));
  #reader = new Reader(this.#documents, (side, number) => this.#openDocument(side, number));
  #title = tag("div", "head");
  #search = set(tag("input"), { type: "search", spellcheck: false, oninput: () => this.#onTyping() });
  #group = toggle("Group by task", (isOn) => {
    this.#listing.isGrouped = isOn;
    this.#filter();
  });
  #pair = toggle("Side by side", (isOn) => this.#setPair(isOn));
  #raw = toggle("Raw", () => this.#drawReader());
  #labelling = new Labelling(this.#documents, {
    onLabel: (value) => this.#label(value),
    onBlind: (isOn) => {
      this.#hidesRewards = isOn;
      this.#filter(true);
      this.#table.node.focus({ preventScroll: true });
    },
    onSaved: (error) => (error ? this.#complain(error) : this.#poll()),
  });
  #labels = toggle("Label", () => {
    this.#filter(true);
    this.#table.node.focus({ preventScroll: true });
  });
  #full = button(
    "button wide-only",
    () => (document.fullscreenElement ? document.exitFullscreen() : this.node.requestFullscreen()),
    "Full screen",
  );
  #score = set(tag("select"), { ariaLabel: "The score to average", onchange: () => this.#filter(true) });
  #figures = set(tag("div"), { role: "status" });
  #chips = tag("div", "chips");
  #divider = set(tag("div", "divider"), { onpointerdown: (event) => this.#dragDivider(event) });
  #main = tag("div", "main", this.#table.node, this.#divider, this.#reader.node);
  #footer = tag("span");
  #more = button("button", () => this.#poll(true), "Read more tasks");
  node = tag(
    "div",
    "explorer",
    tag(
      "div",
      "toolbar",
      this.#title,
      tag("div", "controls", this.#search, this.#group, this.#pair, this.#raw, this.#labels, this.#full),
    ),
    tag("div", "overview", tag("div", "figures", this.#figures, this.#score), this.#facets.node),
    tag("div", "filters", this.#chips, this.#reader.note),
    this.#labelling.node,
    this.#main,
    tag("div", "footer", this.#footer, this.#more, tag("span", "right wide-only", KEYS)),
  );

  constructor() {
    this.#full.hidden = !document.fullscreenEnabled;
    this.node.tabIndex = -1;
    this.node.onkeydown = (event) => this.#onKey(event);
    // Another process may have resumed the run.
    this.node.onpointerenter = () => this.#poll();
  }

  /** @param {import("./panel.js").Link | null} link */
  connect(link) {
    this.#documents.link = link;
    this.#told = "";
    this.#given = link?.model.get("state").choice ?? null;
    // A search of a partial snapshot is made again by a kernel that comes.
    if (link) this.#found.version = -1;
    if (this.isReady) this.#onRows();
    this.#poll();
  }

  /**
   * All views of one explorer show the same choice, since Python has only one `selection`.
   * @param {{choice?: Choice, cells?: number}} state `cells` counts the cells after which the run had changed.
   */
  draw({ choice, cells = 0 }) {
    if (choice && choice.from !== this.#id && cells === this.#cells) {
      this.#given = choice;
      if (this.isReady) this.#onRows();
    }
    if (cells !== this.#cells) this.#poll();
    this.#cells = cells;
  }

  /** @param {string} data */
  async load(data) {
    const text = atob(data);
    const bytes = new Uint8Array(text.length).map((_, at) => text.charCodeAt(at));
    const [first, ...lines] = (await unzip(new Blob([bytes]))).split("\n");
    /** @type {Message} */
    const message = JSON.parse(first);
    this.#headline = message.headline ?? "";
    this.#rows.merge(message);
    this.#documents.load(message, lines);
    if (!this.#documents.link) this.#found.version = -1;
    this.#onRows();
  }

  /** Ask the kernel for what has changed, and go on asking while the run goes on. */
  async #poll(more = false) {
    const { link } = this.#documents;
    this.#pollsAgain = this.#isPolling;
    if (!link || (this.#isPolling && !more)) return;
    clearTimeout(this.#timers.poll);
    this.#isPolling = true;
    this.#more.disabled = more;
    const [began, before] = [performance.now(), JSON.stringify(this.#rows.about)];
    try {
      /** @type {Message} */
      const message = await link.ask("rows", { since: this.#rows.version, more });
      this.#rows.merge(message);
      const hasChanged = message.rows.length > 0 || JSON.stringify(message.about) !== before;
      this.#quiet = hasChanged ? POLL_MILLISECONDS : Math.min(SLOWEST_POLL_MILLISECONDS, this.#quiet * 1.05);
      if (hasChanged) this.#onRows();
    } catch (error) {
      this.#complain(error);
    }
    this.#isPolling = this.#more.disabled = false;
    // A large run is asked less often, so that watching it takes little from it.
    const wait = Math.min(SLOWEST_POLL_MILLISECONDS, Math.max(this.#quiet, 5 * (performance.now() - began)));
    if (this.#pollsAgain) this.#poll();
    else if (this.#rows.about.state === "running") this.#timers.poll = setTimeout(() => this.#poll(), wait);
  }

  /** @param {unknown} error */
  #complain(error) {
    this.#problem = this.#documents.link && error instanceof Error ? error.message : "";
    this.#drawChips();
  }

  #onRows() {
    const rows = this.#rows;
    const { filters, sides, noun } = rows.about;
    if (!this.isReady) {
      this.#given ??= { filters: filters ?? {}, text: "", open: [] };
      this.#pair.ariaPressed = String(sides > 1);
      this.#search.placeholder = noun === "task" ? "Search prompts and fields" : "Search transcripts";
      this.#group.hidden = noun === "task";
    }
    this.isReady = true;
    if (this.#given) this.#take(this.#given);
    for (const column of this.#filters.keys()) if (!rows.columns.has(column.key)) this.#filters.delete(column);
    const names = sides > 1 ? [] : rows.ofKind("score", "metric").map((column) => column.name);
    if (String(names) !== String(Array.from(this.#score.options, (option) => option.value))) {
      const chosen = this.#score.value;
      fill(this.#score, ...names.map((name) => new Option(`mean of ${name}`, name, false, name === chosen)));
    }
    this.#listing.arrange();
    this.#score.hidden = noun === "task" || sides > 1 || this.#listing.scores < 2;
    this.#facets.arrange(rows, this.#filters);
    this.#filter(true);
    this.#find();
  }

  /** @param {Choice} choice */
  #take({ filters, text, open }) {
    const rows = this.#rows;
    const chosen = Object.entries(filters);
    // A first snapshot may lack a column or a row, and the kernel's answer will have it.
    const isKnown =
      chosen.every(([key]) => rows.columns.has(key)) && open.every((one) => this.#documents.versionOf(one));
    if (!isKnown && !rows.version && this.#documents.link) return;
    this.#given = null;
    this.#told = JSON.stringify({ filters, text, open });
    this.#filters = new Map(chosen.map(([key, filter]) => [rows.get(key), filter]));
    this.#search.value = text;
    this.#open = open.filter((one) => this.#documents.versionOf(one));
    if (open.length) this.#pair.ariaPressed = String(open.length > 1);
    requestAnimationFrame(() => this.#table.reveal(this.#position()));
  }

  /** @param {number | null} value */
  #label(value) {
    if (!this.#open.length) return;
    this.#problem = "";
    this.#labelling.give(this.#documents.rowOf(this.#open[0]), value);
    if (value !== null) this.#move(1);
    this.#table.node.focus({ preventScroll: true });
  }

  /** @param {number} step */
  #move(step) {
    const { items } = this.#table;
    // A row that has left the list, as a labelled one does under a filter, is followed by the one in its place.
    const from = this.#position() < 0 ? this.#lastPosition - Number(step > 0) : this.#position();
    this.#lastPosition = Math.max(0, Math.min(items.length - 1, from + step));
    this.#openRow(items[this.#lastPosition], false);
    this.#table.reveal(this.#lastPosition);
  }

  /**
   * @param {Column} column
   * @param {Filter | null} filter
   */
  #setFilter(column, filter) {
    this.#problem = "";
    if (filter) this.#filters.set(column, filter);
    else this.#filters.delete(column);
    this.#filter();
  }

  /** @param {number} row */
  #chooseTask(row) {
    const task = this.#rows.get("place:task");
    this.#setFilter(task, this.#filters.has(task) ? null : { values: [task.value(row)] });
  }

  #onTyping() {
    clearTimeout(this.#timers.typing);
    this.#timers.typing = setTimeout(() => this.#find(), this.#search.value ? TYPING_MILLISECONDS : 0);
  }

  /** Bring the hits up to date with the text and the rows. Only one search is under way at a time. */
  async #find() {
    const [rows, before] = [this.#rows, this.#found];
    const text = this.#text;
    const { version } = rows;
    if (this.#isSearching || (text === before.text && (!text || version === before.version))) return;
    const since = text === before.text ? Math.max(0, before.version) : 0;
    const versions = rows.get("key:version");
    const hits = new Uint8Array(rows.size).map((_, row) =>
      versions.number(row) <= since ? (before.hits?.[row] ?? 0) : 0,
    );
    this.#isSearching = true;
    this.#drawChips();
    try {
      for (const row of text ? await this.#documents.search(text, since) : []) hits[row] = 1;
    } catch (error) {
      this.#complain(error);
    }
    this.#isSearching = false;
    this.#found = { text, version, hits: text ? hits : null };
    this.#filter(text === before.text);
    this.#find();
  }

  /**
   * Work out what is listed, and draw all that follows from it.
   * @param {boolean} keepsPlace True where the rows have changed, and not what the user asked for.
   */
  #filter(keepsPlace = false) {
    const rows = this.#rows;
    const isLabelling = Boolean(this.#documents.link && rows.about.canLabel) && this.#labels.ariaPressed === "true";
    this.#labelling.node.hidden = !isLabelling;
    this.#listing.isBlind = this.node.classList.toggle("vf-blind", isLabelling && this.#hidesRewards);
    const failures = rows.failures(this.#filters, this.#found.hits);
    this.#matches = rows.listed.filter((row) => !failures[row]);
    const items = this.#listing.items(this.#matches, failures);
    this.#table.update(this.#listing.headings, items, keepsPlace);
    this.#facets.draw(rows.listed, this.#filters, failures);
    const score = rows.ofKind("score", "metric")[Math.max(0, this.#score.selectedIndex)];
    fill(this.#figures, ...overview(rows, this.#matches, score));
    this.#drawChips();
    this.#drawWords();
    const row = this.#documents.rowOf(this.#open[0]);
    if (this.#open.length && this.#position() >= 0) this.#lastPosition = this.#position();
    if (this.#open.length && (keepsPlace || (this.#matches.includes(row) && !this.#listing.order))) {
      if (!keepsPlace) this.#table.reveal(this.#position());
      this.#drawReader();
    } else this.#openRow(items[0], false);
  }

  /**
   * @param {number | undefined} row
   * @param {boolean} isSecond
   */
  #openRow(row, isSecond) {
    const numbers = row === undefined ? [] : this.#documents.of(row);
    if (isSecond && this.#open.length) {
      this.#pair.ariaPressed = "true";
      this.#open = [this.#open[0], ...numbers.slice(-1)];
    } else this.#open = this.#pair.ariaPressed === "true" ? this.#withPartner(numbers) : numbers.slice(-1);
    this.#drawReader();
  }

  /**
   * @param {number} side
   * @param {number} number
   */
  #openDocument(side, number) {
    this.#open[side] = number;
    this.#table.reveal(this.#position());
    this.#drawReader();
  }

  /** @param {boolean} isOn */
  #setPair(isOn) {
    const both = this.#rows.about.sides > 1 && this.#open.length;
    const numbers = both ? this.#documents.of(this.#documents.rowOf(this.#open[0])) : this.#open;
    this.#open = isOn ? this.#withPartner(numbers) : this.#open.slice(0, 1);
    this.#drawReader();
  }

  /**
   * A document beside the rollout of its task whose score is furthest from its own, or else beside the next row.
   * @param {number[]} numbers
   */
  #withPartner(numbers) {
    if (numbers.length !== 1 || this.#rows.about.sides > 1) return numbers;
    const [row, score, { items }] = [numbers[0], this.#rows.get("score:reward"), this.#table];
    const distance = (/** @type {number} */ other) => Math.abs(score.number(other) - score.number(row)) || 0;
    const others = [...this.#rows.siblings(row)].filter((other) => other !== row);
    const [partner = items[(items.indexOf(row) + 1) % items.length]] = others.sort((a, b) => distance(b) - distance(a));
    return partner === undefined || partner === row ? numbers : [row, partner];
  }

  /** @param {number} row */
  #stateOf(row) {
    const tasks = this.#rows.get("key:task").codes;
    const open = this.#open.map((number) => this.#documents.rowOf(number));
    const at = open.findIndex((other) => (this.#listing.isGrouped ? tasks[other] === tasks[row] : other === row));
    return ["open", "second"][at] ?? "";
  }

  /** Where the open row, or else its task, is in the list; -1 if neither is. */
  #position() {
    const [row, tasks, { items }] = [
      this.#documents.rowOf(this.#open[0]),
      this.#rows.get("key:task").codes,
      this.#table,
    ];
    return items.includes(row) ? items.indexOf(row) : items.findIndex((other) => tasks[other] === tasks[row]);
  }

  /** @param {KeyboardEvent} event */
  #onKey(event) {
    const target = /** @type {HTMLElement} */ (event.target);
    if (event.ctrlKey || event.metaKey || event.altKey || target.matches("select, .vf-labelling input")) return;
    const { page } = this.#table;
    const move = (/** @type {number} */ step) => () => this.#move(step);
    /** @type {Record<string, () => void>} */
    const keys = { ArrowDown: move(1), ArrowUp: move(-1) };
    if (target === this.#search || !target.closest("button, summary, input")) {
      keys.Enter = () => this.#reader.nextHit(event.shiftKey ? -1 : 1);
    }
    if (target !== this.#search) {
      Object.assign(keys, {
        ArrowRight: () => this.#step(1),
        ArrowLeft: () => this.#step(-1),
        j: move(1),
        k: move(-1),
      });
      keys["/"] = () => this.#search.select();
    }
    if (target !== this.#search && !this.#labelling.node.hidden && !event.repeat) {
      for (const digit of "0123456789") keys[digit] = () => this.#label(Number(digit));
      keys.Delete = keys.Backspace = () => this.#label(null);
    }
    // In a transcript these scroll it.
    if (target === this.#table.node) {
      Object.assign(keys, { PageDown: move(page), PageUp: move(-page), End: move(Infinity), Home: move(-Infinity) });
    }
    if (!keys[event.key]) return;
    event.preventDefault();
    // The focus must not be on something that is about to be drawn again.
    if (target !== this.#search && target !== this.#table.node) this.#table.node.focus({ preventScroll: true });
    keys[event.key]();
  }

  /**
   * Go to another rollout of the task, in the last pane.
   * @param {number} step
   */
  #step(step) {
    const side = this.#open.length - 1;
    if (side < 0) return;
    const numbers = this.#documents.ofTask(this.#open[side]);
    this.#openDocument(side, numbers[(numbers.indexOf(this.#open[side]) + step + numbers.length) % numbers.length]);
  }

  /** @param {PointerEvent} down */
  #dragDivider(down) {
    down.preventDefault();
    this.#divider.setPointerCapture(down.pointerId);
    this.#divider.onpointermove = (move) => {
      const { left, width } = this.#main.getBoundingClientRect();
      const share = Math.max(10, Math.min(85, (100 * (move.clientX - left)) / width));
      if (move.buttons) this.#main.style.setProperty("--list", `${share}%`);
    };
  }

  #drawReader() {
    this.#main.classList.toggle("vf-paired", this.#open.length > 1);
    this.#table.draw();
    this.#reader.show([...this.#open], this.#found.text, this.#raw.ariaPressed === "true");
    const filters = Object.fromEntries([...this.#filters].map(([column, filter]) => [column.key, filter]));
    const choice = { filters, text: this.#text, open: this.#open };
    if (this.#given || JSON.stringify(choice) === this.#told) return;
    this.#told = JSON.stringify(choice);
    this.#documents.link?.tell("choose", { choice: { ...choice, from: this.#id } });
  }

  get #text() {
    return this.#search.value.trim() && this.#search.value;
  }

  #drawChips() {
    const chip = (/** @type {string} */ name, /** @type {string} */ text, /** @type {() => void} */ remove) =>
      set(button("chip", remove, tag("span", "dim", `${name} `), text, " ×"), { title: "Remove this filter" });
    const chips = [...this.#filters].map(([column, filter]) =>
      chip(column.name, filterInWords(column, filter), () => this.#setFilter(column, null)),
    );
    const clear = () => {
      this.#search.value = "";
      this.#find();
    };
    const nodes = [
      ...chips,
      ...(this.#found.text ? [chip("text", this.#found.text, clear)] : []),
      tag(
        "span",
        "dim",
        this.#isSearching
          ? "Searching…"
          : !chips.length && !this.#found.text && "Click a value or drag over a histogram to filter.",
      ),
      tag("span", "failed caution", this.#problem),
    ];
    if (nodes.map((node) => node.textContent).join("") !== this.#chips.textContent) fill(this.#chips, ...nodes);
  }

  #drawWords() {
    const { about, listed } = this.#rows;
    const { link, savedRows } = this.#documents;
    const isRunning = about.state === "running";
    const state = isRunning && !link ? "saved while running" : about.state !== "finished" && about.state;
    const planned = about.planned && about.state !== "finished" && `${plain(about.planned)} planned`;
    const aside = [about.aside, planned, about.hasMore && `the first ${plain(about.total)}`]
      .filter(Boolean)
      .join(" · ");
    fill(
      this.#title,
      tag("b", "", about.title),
      state && tag("span", `pill ${isRunning && !link ? "stopped" : state}`, state),
      about.isRescored && tag("span", "pill", "the same replies, scored again"),
      tag("span", "dim", aside),
    );
    this.#labels.hidden = !(link && about.canLabel);
    this.#labelling.draw();
    this.#more.hidden = !(link && about.hasMore);
    const lacksRows = listed.length < about.total;
    const isPartial = lacksRows || (!link && savedRows < about.total);
    this.#footer.className = isPartial ? "vf-caution" : "";
    const code = (/** @type {string} */ text) => tag("code", "", text);
    if (link && lacksRows) fill(this.#footer, `Only the first ${plain(listed.length)} so far. Waiting for the kernel.`);
    else if (link && about.noun === "task") {
      fill(this.#footer, "In Python, ", code("explorer.selection"), " is a Taskset of those listed, ready to run.");
    } else if (link) {
      const what = about.sides > 1 ? " is a view of b with those listed, and " : " is a Run of those listed, and ";
      fill(this.#footer, "In Python, ", code("explorer.selection"), what, code("explorer.episode"), " the open one.");
    } else if (isPartial) {
      const rows = `${lacksRows ? `${plain(listed.length)} of ` : "all "}${count(about.total, about.noun)}`;
      const whole = lacksRows && this.#headline ? ` In all: ${this.#headline}.` : "";
      fill(
        this.#footer,
        `A partial saved copy, with no kernel. It lists ${rows}, and opens and searches ${plain(savedRows)}.${whole}`,
      );
    } else fill(this.#footer, "A whole saved copy, with no kernel.");
  }
}
