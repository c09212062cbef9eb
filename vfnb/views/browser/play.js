/** The panel of `Env.play`: the board, a box for the reply and a form for each tool. */

import { button, fill, redraw, set, tag } from "./dom.js";

/**
 * @typedef {{name: string, hint: string, choices: [string, string][] | null}} Field
 * @typedef {{name: string, description: string, fields: Field[]}} Form
 * @typedef {object} State
 * @property {string} html
 * @property {number} game Changes with each new episode.
 * @property {number} task
 * @property {boolean} isOn
 * @property {[string, number][]} waiting The label and the position of each trace whose turn it is.
 * @property {number | null} chosen
 * @property {number | null} turn Changes with each turn, so that a second click does not take the next one.
 * @property {Form[]} forms
 * @property {string} problem
 */

/**
 * What has been typed in each game. A notebook makes the panel anew when its cell is moved.
 * @type {Map<string, string>}
 */
const drafts = new Map();

export class Play {
  isReady = false;
  /** @type {import("./panel.js").Link | null} */
  #link = null;
  /** @type {State | null} */
  #state = null;
  #board = tag("div");
  #who = set(tag("select"), {
    ariaLabel: "Trace",
    onchange: () => this.#link?.tell("choose", { position: Number(this.#who.value) }),
  });
  #howMany = tag("span", "dim");
  #choice = tag("div", "controls", this.#who, this.#howMany);
  #tool = set(tag("select"), { ariaLabel: "Tool", onchange: () => this.#drawForm() });
  #call = button("button primary right", () => this.#sendCall(), "Call tool");
  #form = tag("div", "form");
  #calling = tag("div", "calling", tag("div", "controls", this.#tool, this.#call), this.#form);
  #text = textBox("Your reply. Enter sends it, and Shift+Enter starts a new line.", () => this.#sendReply());
  #reply = button("button primary", () => this.#sendReply(), "Send reply");
  #moves = tag("div", "card moves", this.#choice, this.#calling, tag("div", "controls", this.#text, this.#reply));
  #problem = set(tag("div", "note failed"), { role: "alert" });
  #stop = button("button", () => this.#link?.tell("stop"), "Stop");
  #number = set(tag("input"), { type: "number", min: "0", onchange: () => this.#restart(this.#number.valueAsNumber) });
  node = tag(
    "div",
    "play",
    this.#board,
    this.#moves,
    this.#problem,
    tag(
      "div",
      "controls",
      button("button", () => this.#restart(this.#state?.task ?? 0), "Restart"),
      this.#stop,
      tag("label", "right dim", "Task ", this.#number),
      button("button", () => this.#restart((this.#state?.task ?? 0) + 1), "Next task"),
    ),
  );

  /** @param {import("./panel.js").Link | null} link */
  connect(link) {
    this.#link = link;
    this.isReady = Boolean(link);
    this.#text.oninput = () => drafts.set(this.#draftKey, this.#text.value);
  }

  /** @param {State} state */
  draw(state) {
    const before = this.#state;
    const isNewGame = state.game !== before?.game;
    this.#state = state;
    if (isNewGame) {
      this.#text.value = drafts.get(this.#draftKey) ?? "";
      fill(this.#board);
    }
    if (isNewGame || state.html !== before?.html) redraw(this.#board, state.html);
    if (isNewGame || state.problem) this.#number.value = String(state.task);
    if (JSON.stringify(state.forms) !== JSON.stringify(before?.forms)) {
      fill(this.#tool, ...state.forms.map((form) => new Option(form.name)));
      this.#drawForm();
    } else if (isNewGame) this.#drawForm();
    fill(this.#who, ...state.waiting.map(([label, at]) => new Option(label, String(at), false, at === state.chosen)));
    fill(this.#howMany, `${state.waiting.length} are waiting for you; answer in any order.`);
    fill(this.#problem, state.problem);
    this.#problem.hidden = !state.problem;
    this.#choice.hidden = state.waiting.length < 2;
    this.#calling.hidden = !state.forms.length;
    this.#moves.hidden = this.#stop.disabled = !state.isOn;
    this.#reply.disabled = this.#call.disabled = state.turn === null;
  }

  #drawForm() {
    const form = this.#state?.forms[this.#tool.selectedIndex];
    const rows = (form?.fields ?? []).map(({ name, hint, choices }) => {
      const menu = choices && tag("select", "", ...choices.map(([label, value]) => new Option(label, value)));
      const input = menu ?? textBox(hint, () => this.#sendCall());
      return tag("label", "controls", name && tag("code", "", name), input, menu && tag("span", "dim", hint));
    });
    fill(this.#form, tag("pre", "dim", form?.description), ...rows);
  }

  #sendReply() {
    // Sending nothing is refused, or a double click would end the attempt.
    if (this.#reply.disabled || !this.#text.value) return;
    this.#link?.tell("reply", { turn: this.#state?.turn, text: this.#text.value });
    this.#text.value = "";
    drafts.delete(this.#draftKey);
  }

  get #draftKey() {
    return `${this.#link?.model.get("key")} ${this.#state?.game}`;
  }

  #sendCall() {
    /** @type {NodeListOf<HTMLTextAreaElement | HTMLSelectElement>} */
    const inputs = this.#form.querySelectorAll("textarea, select");
    const values = Array.from(inputs, (input) => input.value);
    if (!this.#call.disabled)
      this.#link?.tell("call", { turn: this.#state?.turn, tool: this.#tool.selectedIndex, values });
  }

  /** @param {number} task */
  #restart(task) {
    this.#link?.tell("restart", { task });
  }
}

/**
 * @param {string} placeholder
 * @param {() => void} send
 */
function textBox(placeholder, send) {
  const onkeydown = (/** @type {KeyboardEvent} */ event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    send();
  };
  return set(tag("textarea"), { placeholder, rows: 1, onkeydown });
}
