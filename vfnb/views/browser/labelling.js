/** The bar for labelling: one key labels the open episode, and the explorer moves on. */

import { button, fill, plain, set, tag, toggle } from "./dom.js";

export class Labelling {
  /** Labels are sent one at a time, so that a correction cannot overtake what it corrects. */
  #queue = Promise.resolve();
  #unsaved = 0;
  #name = set(tag("input"), { value: "label", ariaLabel: "Name of the labels", oninput: () => this.draw() });
  #progress = tag("span", "right");

  /**
   * @param {import("./documents.js").Documents} documents
   * @param {object} explorer
   * @param {(value: number | null) => void} explorer.onLabel
   * @param {(isOn: boolean) => void} explorer.onBlind
   * @param {(error?: unknown) => void} explorer.onSaved
   */
  constructor(documents, { onLabel, onBlind, onSaved }) {
    this.documents = documents;
    this.onSaved = onSaved;
    const key = (/** @type {string} */ name, /** @type {string} */ text, /** @type {number | null} */ value) =>
      button("button", () => onLabel(value), tag("code", "", name), ` ${text}`);
    const keys = [key("0", "wrong", 0), key("1", "right", 1), key("Del", "none", null)];
    const others = tag("span", "dim wide-only", "2 to 9 are grades");
    this.node = tag(
      "div",
      "labelling controls",
      this.#name,
      ...keys,
      others,
      toggle("Hide rewards", onBlind),
      this.#progress,
    );
    this.node.hidden = true;
  }

  /**
   * @param {number} row
   * @param {number | null} value
   */
  give(row, value) {
    const [{ link }, name] = [this.documents, this.#name.value.trim()];
    this.#unsaved++;
    this.draw();
    this.#queue = this.#queue.then(async () => {
      const error = await link?.ask("label", { row, name, value }).catch((error) => error);
      this.#unsaved--;
      this.onSaved(error);
      this.draw();
    });
  }

  draw() {
    if (this.node.hidden) return;
    const { rows } = this.documents;
    const { codes } = rows.get(`label:${this.#name.value.trim()}`);
    const done = rows.listed.reduce((total, row) => total + Number(codes[row] > 0), 0);
    const unsaved = this.#unsaved > 0 && tag("span", "caution", `${this.#unsaved} not saved yet · `);
    fill(this.#progress, unsaved, `${plain(done)} of ${plain(rows.listed.length)} labelled`);
  }
}
