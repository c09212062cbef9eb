/** The live card of a run, a check or a prompt search. */

import { button, redraw, tag } from "./dom.js";

/** @typedef {{html?: string, isOver?: boolean, actions: string[]}} State */

export class Progress {
  isReady = false;
  #isOver = false;
  /** @type {import("./panel.js").Link | null} */
  #link = null;
  #card = tag("div");
  #stop = button("button apart", () => this.#link?.tell("stop"), "Stop");
  node = tag("div", "", this.#card, this.#stop);

  /** @param {import("./panel.js").Link | null} link */
  connect(link) {
    this.#link = link;
    // The last card needs no kernel, and is newer than the saved copy of a page that was reloaded.
    this.isReady = this.#isOver;
  }

  /** @param {State} state */
  draw(state) {
    this.isReady = Boolean(state.html);
    this.#isOver = Boolean(state.isOver);
    redraw(this.#card, state.html ?? "");
    this.#stop.hidden = this.#isOver || !state.actions.includes("stop");
  }
}
