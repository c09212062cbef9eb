/** The figures of the listed rows: their mean with its interval, and what it leaves out. */

import { count, figure, plain, signed, tag } from "./dom.js";
import { bounds, difference, estimate } from "./statistics.js";

/** @typedef {import("./rows.js").Rows} Rows */

/**
 * @param {Rows} rows
 * @param {Uint32Array} matches
 * @param {import("./rows.js").Column | undefined} column The score to average.
 */
export function overview(rows, matches, column) {
  const { noun, sides, note, total } = rows.about;
  const all = rows.listed.length;
  const size = matches.length === all ? count(all, noun) : `${plain(matches.length)} of ${count(all, noun)}`;
  const partial = all < total && tag("div", "caution", `only the first ${plain(all)} of ${plain(total)}`);
  if (noun === "task") return [tag("b", "", size), partial, ...lengths(rows, matches)];
  if (!column) return [tag("b", "", size)];
  const word = sides > 1 ? signed : figure;
  const { mean, interval, tasks } = sides > 1 ? difference(rows, matches) : estimate(rows, matches, column);
  const label = sides > 1 ? " b − a" : ` mean ${column.name}`;
  const over = `over ${count(tasks, sides > 1 ? "paired task" : "task")}`;
  const sideMeans = sides > 1 ? rows.ofKind("score") : [];
  const [least, most] = column.name === "reward" ? bounds(rows, matches) : [];
  const [low, high] = interval.length ? interval : [mean, mean];
  const caution = `${figure(least ?? 0)} to ${figure(most ?? 0)} with the missing rewards`;
  return [
    tag("div", "", tag("b", "", word(mean)), tag("span", "dim", label)),
    interval.length > 0 && tag("div", "dim", `95% interval ${interval.map(word).join(" to ")}`),
    (least < low - 1e-9 || most > high + 1e-9) && tag("div", "caution", caution),
    sides > 1 &&
      tag(
        "div",
        "dim",
        sideMeans.map((side) => `${side.name} ${figure(estimate(rows, matches, side).mean)}`).join(" · "),
      ),
    tag("div", "dim", over),
    tag("div", "", size),
    sides > 1 &&
      matches.length < all &&
      tag("div", "dim", `b − a of all is ${signed(difference(rows, rows.listed).mean)}`),
    partial,
    leftOut(rows, matches, column),
    note && tag("div", "caution", note),
  ];
}

/**
 * @param {Rows} rows
 * @param {Uint32Array} matches
 * @param {import("./rows.js").Column} column
 */
function leftOut(rows, matches, column) {
  if (rows.about.sides > 1) {
    const { codes } = rows.get("change:b − a");
    const lacking = matches.reduce((total, row) => total + Number(!codes[row]), 0);
    return lacking > 0 && tag("div", "caution", `${plain(lacking)} with no score on one side`);
  }
  const status = rows.get("facet:status");
  const counts = new Uint32Array(status.values.length);
  const failed = status.index.get("failed");
  for (const row of matches) if (!column.codes[row] || status.codes[row] === failed) counts[status.codes[row]]++;
  const parts = status.values.flatMap((name, code) =>
    counts[code] ? [`${plain(counts[code])} ${name === "scored" ? "without it" : name}`] : [],
  );
  return parts.length > 0 && tag("div", "caution", `leaves out ${parts.join(", ")}`);
}

/**
 * @param {Rows} rows
 * @param {Uint32Array} matches
 */
function lengths(rows, matches) {
  if (!matches.length) return [];
  const length = rows.get("metric:prompt length");
  const sorted = length.sorted(matches);
  const [median, longest] = [sorted[(sorted.length - 1) >> 1], sorted[sorted.length - 1]].map((row) =>
    length.number(row),
  );
  const kinds = rows.get("facet:prompts");
  const [duplicate, empty] = ["duplicate", "empty"].map(
    (kind) => matches.filter((row) => kinds.value(row) === kind).length,
  );
  return [
    tag("div", "dim", `median prompt ${count(median, "character")}`),
    tag("div", "dim", `longest ${plain(longest)}`),
    tag("div", duplicate + empty ? "caution" : "dim", `${plain(duplicate)} duplicate, ${plain(empty)} empty`),
  ];
}
