/** The transcripts beside the list: one, or two side by side, each under a strip of its task's rollouts. */

import { scoreChip } from "./colours.js";
import { button, count, fill, redraw, set, tag } from "./dom.js";
import { markDifference, markHits } from "./marks.js";

/** @typedef {import("./documents.js").Documents} Documents */

const PATIENCE_MILLISECONDS = 400;

export class Reader {
  node = tag("div", "reader");
  /** @type {HTMLElement[]} */
  #hits = [];
  #hit = 0;
  #text = "";
  #turn = 0;
  #drawn = "";
  /** What it has to say of the hits or of a pair. */
  note = tag("span", "right dim");

  /**
   * @param {Documents} documents
   * @param {(side: number, number: number) => void} onOpen
   */
  constructor(documents, onOpen) {
    this.documents = documents;
    this.panes = [0, 1].map((side) => new Pane(documents, (number) => onOpen(side, number)));
    fill(this.node, ...this.panes.map((pane) => pane.node));
  }

  /**
   * Show these documents. One that has only grown or ended keeps its place and what was unfolded.
   * @param {number[]} numbers
   * @param {string} text What was searched for.
   * @param {boolean} isRaw
   */
  async show(numbers, text, isRaw) {
    const { documents } = this;
    for (const [side, pane] of this.panes.entries()) pane.drawStrip(numbers[side], side);
    const versions = numbers.map((number) => documents.versionOf(number));
    const drawn = JSON.stringify([numbers, versions, text, isRaw, Boolean(documents.link)]);
    if (drawn === this.#drawn) return;
    this.#drawn = drawn;
    const turn = ++this.#turn;
    const panes = this.panes.slice(0, numbers.length);
    const isNew = panes.map((pane, side) => pane.number !== numbers[side]);
    const timer = setTimeout(() => {
      for (const [side, pane] of panes.entries()) {
        if (isNew[side] && turn === this.#turn) pane.say("Waiting for the kernel, which may be running a cell.");
      }
    }, PATIENCE_MILLISECONDS);
    const found = await Promise.all(numbers.map((number) => documents.markup(number).catch((error) => error)));
    clearTimeout(timer);
    if (turn !== this.#turn) return;
    this.node.classList.toggle("vf-as-written", isRaw);
    if (!numbers.length) this.panes[0].say("Nothing matches.");
    for (const [side, pane] of panes.entries()) pane.draw(numbers[side], found[side]);
    if (numbers.length < 2) this.panes[1].say("");
    const pages = panes.map((pane) => pane.page);
    const isPair = numbers.length === 2 && panes.every((pane) => pane.number !== null);
    const marks = isPair ? markDifference(pages) : [];
    const isNewSearch = text !== this.#text;
    this.#text = text;
    this.#hits = text ? pages.flatMap((page) => markHits(page, text)) : [];
    this.#hit = 0;
    fill(this.note, !marks && "These two have the same messages.");
    if (isNew.includes(true) && marks?.length) marks.forEach(bringIntoView);
    if (this.#hits.length) this.#goToHit(isNewSearch || isNew.includes(true));
  }

  /** @param {number} step */
  nextHit(step) {
    if (!this.#hits.length) return;
    this.#hits[this.#hit].classList.remove("vf-current");
    this.#hit = (this.#hit + step + this.#hits.length) % this.#hits.length;
    this.#goToHit(true);
  }

  /** @param {boolean} scrolls */
  #goToHit(scrolls) {
    const hit = this.#hits[this.#hit];
    hit.classList.add("vf-current");
    const label = `${this.#hit + 1} of ${count(this.#hits.length, "hit")} ↓`;
    fill(
      this.note,
      set(
        button("button", () => this.nextHit(1), label),
        { title: "Next hit (Enter)" },
      ),
    );
    if (scrolls) bringIntoView(hit);
  }
}

/**
 * Only its own pane scrolls, where `scrollIntoView` would move the notebook too.
 * @param {HTMLElement} node
 */
function bringIntoView(node) {
  const page = /** @type {HTMLElement} */ (node.closest(".vf-page"));
  const offset = node.getBoundingClientRect().top - page.getBoundingClientRect().top;
  if (offset < 0 || offset > 0.7 * page.clientHeight) page.scrollTop += offset - page.clientHeight / 3;
}

class Pane {
  /** @type {number | null} */
  number = null;
  #strip = set(tag("div", "strip"), { role: "group", ariaLabel: "Rollouts" });
  #drawnStrip = "";
  page = set(tag("div", "page"), { tabIndex: 0 });
  node = tag("div", "pane", this.#strip, this.page);

  /**
   * @param {Documents} documents
   * @param {(number: number) => void} onOpen
   */
  constructor(documents, onOpen) {
    this.documents = documents;
    this.onOpen = onOpen;
  }

  /** @param {string} text */
  say(text) {
    this.number = null;
    fill(this.page, tag("div", "empty", text));
  }

  /**
   * @param {number} number
   * @param {string | Error | null} found
   */
  draw(number, found) {
    const { page } = this;
    if (found instanceof Error) return this.say(found.message);
    if (found === null) return this.say("This one is not in the saved copy. Run the cell again to read it.");
    const isSame = number === this.number;
    const top = isSame ? page.scrollTop : 0;
    const follows = top > 0 && top + page.clientHeight >= page.scrollHeight - 4;
    if (!isSame) fill(page);
    redraw(page, found);
    page.scrollTop = follows && this.documents.statusOf(number) === "running" ? page.scrollHeight : top;
    this.number = number;
  }

  /**
   * @param {number | undefined} open
   * @param {number} side
   */
  drawStrip(open, side) {
    const { documents } = this;
    const { rows } = documents;
    this.node.hidden = open === undefined && side > 0;
    const numbers = open === undefined ? [] : documents.ofTask(open);
    const drawn = JSON.stringify([open, numbers.map((number) => documents.versionOf(number))]);
    if (drawn === this.#drawnStrip) return;
    this.#drawnStrip = drawn;
    const isPaired = rows.about.sides === 2;
    const places = rows.ofKind("place");
    const chips = numbers.map((number) => {
      const row = documents.rowOf(number);
      const place = places.slice(places.length > 1 ? 1 : 0).map((column) => column.value(row));
      const score = rows.ofKind("score")[isPaired ? number % 2 : 0];
      const chip = score && scoreChip(score, score.number(row), documents.statusOf(number));
      const name = (isPaired ? `${"ab"[number % 2]} ` : "") + place.join(".");
      const node = button("", () => this.onOpen(number), tag("span", "dim", name), " ", chip);
      return set(node, { ariaPressed: String(number === open) });
    });
    const label = places.length > 1 ? "Rollouts" : "Same prompt";
    fill(this.#strip, ...(numbers.length > 1 ? [tag("span", "role", label), ...chips] : []));
    const pressed = chips.find((chip) => chip.ariaPressed === "true");
    this.#strip.scrollTop = (pressed?.offsetTop ?? 0) - this.#strip.clientHeight / 2;
  }
}
