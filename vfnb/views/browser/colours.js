/** How a score is shown: its figure, on a colour for where it lies in its column. */

import { figure, plain, signed, tag } from "./dom.js";

/** @typedef {import("./rows.js").Column} Column */

/**
 * Red to green for a score, on a scale that always holds 0 and 1, so that a run of zeros is not half green.
 * @param {Column} column
 * @param {number} value
 */
export function colourOf(column, value) {
  const [low, high] = [Math.min(0, column.low), Math.max(column.high > 0 ? 1 : 0, column.high)];
  const share = high > low ? (value - low) / (high - low) : 0;
  const mix = (/** @type {string} */ from, /** @type {string} */ to, /** @type {number} */ amount) =>
    `color-mix(in oklab, ${to} ${Math.round(100 * amount)}%, ${from})`;
  if (column.kind === "change") {
    return mix(
      "transparent",
      value > 0 ? "var(--blue)" : "var(--violet)",
      Math.abs(value) / Math.max(high, -low, 1e-9),
    );
  }
  if (column.kind !== "score") return mix("transparent", "var(--blue)", share);
  return share < 0.5
    ? mix("var(--red)", "var(--amber)", 2 * share)
    : mix("var(--amber)", "var(--green)", 2 * share - 1);
}

/**
 * A score in colour, or else the status that says why there is none.
 * @param {Column} column
 * @param {number} value
 * @param {string} status
 */
export function scoreChip(column, value, status = "") {
  if (Number.isNaN(value)) return tag("span", status ? `status ${status}` : "dim", status || "–");
  const word = column.kind === "change" ? signed : column.kind === "metric" && column.isWhole ? plain : figure;
  const chip = tag("span", "value", word(value));
  chip.style.setProperty("--hue", colourOf(column, value));
  return chip;
}
