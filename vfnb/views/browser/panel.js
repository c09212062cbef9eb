/** The browser's half of a panel: the element that holds its view, and its link to the kernel. See panel.py. */

import { tag } from "./dom.js";

/**
 * @typedef {object} Model What is used of ipywidgets' WidgetModel.
 * @property {(name: string) => any} get
 * @property {(content: object) => void} send
 * @property {(event: string, listener: (...given: any[]) => void) => void} on
 * @property {(event: string, listener: (...given: any[]) => void) => void} off
 * @property {{get_model: (id: string) => Promise<Model>}} widget_manager
 * @property {boolean} [comm_live]
 * @property {{jsServicesComm?: {isDisposed: boolean}}} [comm]
 */

/**
 * @typedef {object} View
 * @property {HTMLElement} node
 * @property {boolean} isReady Whether it can stand in for the saved copy.
 * @property {(link: Link | null) => void} connect Called when a kernel comes or goes.
 * @property {(state: any) => void} [draw] Called when the kernel changes the state.
 * @property {(data: string) => Promise<void>} [load] Called with the data of each new saved copy.
 */

const CHECK_MILLISECONDS = 300;

/** Calls of a panel's actions in the kernel. */
export class Link {
  /** @type {Map<string, {resolve: (data: Blob) => void, reject: (error: Error) => void}>} */
  #waiting = new Map();

  /** @param {Model} model */
  constructor(model) {
    this.model = model;
    model.on("msg:custom", this.#receive);
  }

  /**
   * @param {string} action
   * @param {object} given
   */
  tell(action, given = {}) {
    this.model.send({ action, arguments: given });
  }

  /**
   * @param {string} action
   * @param {object} given
   * @returns {Promise<any>}
   */
  async ask(action, given) {
    const id = Math.random().toString(36);
    /** @type {Promise<Blob>} */
    const answer = new Promise((resolve, reject) => this.#waiting.set(id, { resolve, reject }));
    this.model.send({ action, arguments: given, id });
    return JSON.parse(await unzip(await answer));
  }

  close() {
    this.model.off("msg:custom", this.#receive);
    for (const { reject } of this.#waiting.values()) reject(new Error("The kernel is gone."));
  }

  #receive = (/** @type {{id: string, error?: string}} */ message, /** @type {BlobPart[]} */ buffers) => {
    const request = this.#waiting.get(message.id);
    this.#waiting.delete(message.id);
    if (message.error) request?.reject(new Error(message.error));
    else request?.resolve(new Blob(buffers));
  };
}

/** @param {Blob} data */
export function unzip(data) {
  return new Response(data.stream().pipeThrough(new DecompressionStream("gzip"))).text();
}

/**
 * Make each element of this name show a view, wherever and whenever a notebook puts it on the page.
 * @param {string} name
 * @param {new () => View} Kind
 * @param {string} sheets
 */
export function define(name, Kind, sheets) {
  if (customElements.get(name)) return;
  class Host extends HTMLElement {
    #view = new Kind();
    #cover = tag("style");
    #timer = 0;
    /** @type {Link | null} */
    #link = null;
    /** @type {Element | null} */
    #copy = null;

    connectedCallback() {
      if (!this.contains(this.#cover)) {
        this.innerHTML = sheets;
        this.append(this.#cover, this.#view.node);
        this.#view.node.classList.add("vf", "tex2jax_ignore", "mathjax_ignore");
        // Keys pressed here are not the notebook's commands, by which "x" would cut the cell.
        this.setAttribute("data-lm-suppress-shortcuts", "true");
        this.addEventListener("keydown", (event) => event.stopPropagation());
      }
      // No event tells of every way in which a kernel ends, so the model is asked. That sends nothing.
      this.#timer = setInterval(this.#check, CHECK_MILLISECONDS);
      addEventListener("vfnb-model", this.#check);
      this.#check();
    }

    disconnectedCallback() {
      clearInterval(this.#timer);
      removeEventListener("vfnb-model", this.#check);
      this.#use(undefined);
    }

    #check = () => {
      const key = this.dataset.key ?? "";
      if (!this.#copy?.isConnected) {
        this.#copy = document.querySelector(`[data-copy="${key}"]`);
        const data = this.#copy?.getAttribute("data-saved");
        if (data) this.#view.load?.(data).then(this.#show);
      }
      const model = globalThis.vfnbModels?.get(key);
      this.#use(model?.comm && model.comm_live !== false && !model.comm.jsServicesComm?.isDisposed ? model : undefined);
      this.#show();
    };

    /** @param {Model | undefined} model */
    #use(model) {
      if (model === this.#link?.model) return;
      this.#link?.model.off("change:state", this.#draw);
      this.#link?.close();
      this.#link = model ? new Link(model) : null;
      model?.on("change:state", this.#draw);
      this.#view.connect(this.#link);
      this.#draw();
    }

    #draw = () => {
      if (this.#link) this.#view.draw?.(this.#link.model.get("state"));
    };

    #show = () => {
      const rule = this.#view.isReady ? `[data-copy="${this.dataset.key}"] { display: none }` : "";
      if (this.#cover.textContent !== rule) this.#cover.textContent = rule;
      this.style.display = this.#view.isReady ? "block" : "none";
    };
  }
  customElements.define(name, Host);
}
