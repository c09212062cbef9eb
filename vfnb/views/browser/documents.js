/** The transcripts and their search: from the snapshot where it has them, and else from the kernel. */

/**
 * @typedef {import("./rows.js").Rows} Rows
 * @typedef {{version: number, markup: string[], texts: string[]}} Saved
 */

/** @type {Record<string, string>} */
const ESCAPED = { amp: "&", lt: "<", gt: ">", quot: '"', "#x27": "'" };

export class Documents {
  /** @type {import("./panel.js").Link | null} */
  link = null;
  /** @type {Map<number, Saved>} */
  #saved = new Map();
  /** @type {Map<string, string>} */
  #lowered = new Map();

  /** @param {Rows} rows */
  constructor(rows) {
    this.rows = rows;
  }

  /**
   * @param {import("./rows.js").Message} message The snapshot's rows.
   * @param {string[]} lines Its documents.
   */
  load(message, lines) {
    const part = message.columns.find(({ kind, name }) => kind === "key" && name === "version");
    const versions = new Map(message.rows.map((row, at) => [row, Number(part?.values[part.codes[at] - 1])]));
    /** @type {string[]} */
    const pieces = [];
    const piece = (/** @type {string | number} */ given) =>
      typeof given === "number" ? pieces[given] : pieces[pieces.push(given) - 1];
    for (const line of lines) {
      const [number, markup, texts] = JSON.parse(line);
      const version = versions.get(this.rowOf(number)) ?? 0;
      this.#saved.set(number, { version, markup: markup.map(piece), texts: texts.map(piece) });
    }
  }

  /** @param {number} number */
  rowOf(number) {
    return Math.floor(number / this.rows.about.sides);
  }

  /**
   * The numbers of a row's documents.
   * @param {number} row
   */
  of(row) {
    if (this.rows.about.sides === 1) return [row];
    return [2 * row, 2 * row + 1].filter((number) => this.statusOf(number));
  }

  /**
   * The numbers of all documents of this one's task: those of run `a`, and then those of `b`.
   * @param {number} number
   */
  ofTask(number) {
    const { sides } = this.rows.about;
    const numbers = [...this.rows.siblings(this.rowOf(number))].flatMap((row) => this.of(row));
    return numbers.sort((a, b) => (a % sides) - (b % sides));
  }

  /** @param {number} number */
  statusOf(number) {
    const key = this.rows.about.sides === 1 ? "facet:status" : `facet:status in ${"ab"[number % 2]}`;
    return String(this.rows.get(key).value(this.rowOf(number)));
  }

  /** @param {number} number */
  versionOf(number) {
    return this.rows.get("key:version").number(this.rowOf(number));
  }

  /** How many listed rows can be read without a kernel. */
  get savedRows() {
    const rows = new Set([...this.#saved.keys()].map((number) => this.rowOf(number)));
    const listed = this.rows.get("key:listed");
    return [...rows].filter((row) => listed.number(row) && this.of(row).every((number) => this.#current(number)))
      .length;
  }

  /**
   * Its HTML, or null if neither the snapshot nor a kernel has it.
   * @param {number} number
   * @returns {Promise<string | null>}
   */
  async markup(number) {
    return this.#current(number)?.markup.join("") ?? (await this.link?.ask("document", { number })) ?? null;
  }

  /**
   * The rows with this text, of those that changed after version `since`. It may give earlier ones too.
   * @param {string} text
   * @param {number} since
   * @returns {Promise<number[]>}
   */
  async search(text, since) {
    if (this.link && this.savedRows < this.rows.about.total) return this.link.ask("search", { text, since });
    const wanted = text.toLowerCase();
    const has = (/** @type {string} */ piece) => this.#lower(piece).includes(wanted);
    const numbers = [...this.#saved.keys()].filter((number) => this.#current(number)?.texts.some(has));
    return numbers.map((number) => this.rowOf(number));
  }

  /** @param {number} number */
  #current(number) {
    const saved = this.#saved.get(number);
    return saved?.version === this.versionOf(number) ? saved : undefined;
  }

  /** @param {string} piece */
  #lower(piece) {
    const lowered =
      this.#lowered.get(piece) ?? piece.replace(/&(\w+|#x27);/g, (_, name) => ESCAPED[name]).toLowerCase();
    this.#lowered.set(piece, lowered);
    return lowered;
  }
}
