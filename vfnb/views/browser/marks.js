/** Marks in a transcript: the hits of a search, and the first difference between two. */

import { tag } from "./dom.js";

const MOST_HITS = 500;

/**
 * Mark each hit, and unfold what hides it. Text whose rendering lacks a hit, as `\boxed` would, is shown as written.
 * @param {HTMLElement} root
 * @param {string} text
 */
export function markHits(root, text) {
  const pattern = new RegExp(text.replace(/[\\^$.*+?()[\]{}|/]/g, "\\$&"), "giu");
  const hitsIn = (/** @type {Element} */ node) => [...(node.textContent ?? "").matchAll(pattern)];
  /** @type {HTMLElement[]} */
  const marks = [];
  for (const part of root.querySelectorAll(".vf-text, .vf-note, td > pre")) {
    const [rich, raw] = [part.querySelector(".vf-rich"), part.querySelector(".vf-raw") ?? part];
    if (rich && hitsIn(rich).length < hitsIn(raw).length) part.classList.add("vf-as-written");
    const shown = rich && !part.closest(".vf-as-written") ? rich : raw;
    const hits = hitsIn(shown).slice(0, MOST_HITS - marks.length);
    const made = hits.reverse().map((hit) => mark(shown, hit.index, hit.index + hit[0].length, "hit"));
    marks.push(...made.reverse().flatMap((pieces) => pieces.slice(0, 1)));
  }
  marks.forEach(unfold);
  return marks;
}

/**
 * Mark where two transcripts first differ. Gives the two marks, or null if they are the same.
 * @param {HTMLElement[]} roots
 */
export function markDifference(roots) {
  const parts = roots.map((root) => [...root.querySelectorAll(".vf-msg :is(.vf-text, img)")]);
  const written = (/** @type {Element | undefined} */ part) =>
    part?.querySelector(".vf-raw")?.textContent ?? part?.getAttribute("src");
  const longer = parts[0].length > parts[1].length ? parts[0] : parts[1];
  const at = longer.findIndex((_, at) => written(parts[0][at]) !== written(parts[1][at]));
  if (at < 0) return null;
  const pair = parts.map((list) => /** @type {Element | undefined} */ (list[at]));
  const shownOf = (/** @type {Element | undefined} */ part) =>
    part?.querySelector(part.closest(".vf-as-written") ? ".vf-raw" : ".vf-rich, .vf-raw");
  const isRich = pair.map((part) => Boolean(part?.querySelector(".vf-rich")));
  if (isRich[0] !== isRich[1] || shownOf(pair[0])?.textContent === shownOf(pair[1])?.textContent) {
    for (const part of pair) part?.classList.add("vf-as-written");
  }
  const texts = pair.map((part) => shownOf(part)?.textContent ?? "");
  let same = 0;
  while (same < texts[0].length && texts[0][same] === texts[1][same]) same++;
  let start = same;
  while (start > 0 && same - start < 20 && /\S/.test(texts[0][start - 1])) start--;
  return pair.map((part, side) => {
    const flag = tag("div", "flag", part ? "First difference" : "Ends here, where the other goes on");
    const shown = shownOf(part);
    const end = same + (/^\s*\S{0,30}/u.exec(texts[side].slice(same))?.[0].length ?? 0);
    const [first] = shown ? mark(shown, start, end, "differs") : [];
    if (part) part.before(flag);
    else (parts[side].at(-1)?.closest(".vf-msg") ?? roots[side]).append(flag);
    unfold(first ?? flag);
    return first ?? flag;
  });
}

/**
 * Wrap these characters of an element's text, which may run over several text nodes.
 * @param {Element} root
 * @param {number} start
 * @param {number} end
 * @param {string} kind
 */
function mark(root, start, end, kind) {
  const walker = document.createTreeWalker(root, NodeFilter.SHOW_TEXT);
  const ranges = [];
  for (let offset = 0; offset < end && walker.nextNode(); ) {
    const node = /** @type {Text} */ (walker.currentNode);
    if (offset + node.length > start && node.length) {
      const range = new Range();
      range.setStart(node, Math.max(0, start - offset));
      range.setEnd(node, Math.min(node.length, end - offset));
      ranges.push(range);
    }
    offset += node.length;
  }
  return ranges.map((range) => {
    const node = tag("mark", kind);
    range.surroundContents(node);
    return node;
  });
}

/** @param {Element} node */
function unfold(node) {
  for (let fold = node.closest("details"); fold; fold = fold.parentElement?.closest("details") ?? null)
    fold.open = true;
  /** @type {HTMLInputElement | null | undefined} */
  const more = node.closest(".vf-long")?.querySelector(".vf-more input");
  if (more) more.checked = true;
}
