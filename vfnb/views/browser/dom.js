/** Elements and the wording of figures. Text given here is always set as text. */

/** @typedef {Node | string | false | null | undefined} Child */

/**
 * @template {keyof HTMLElementTagNameMap} K
 * @param {K} name
 * @param {string} classes Each gets `vf-` in front.
 * @param {Child[]} children
 */
export function tag(name, classes = "", ...children) {
  const node = document.createElement(name);
  if (classes) node.className = classes.replace(/\S+/g, "vf-$&");
  return fill(node, ...children);
}

/**
 * @template {HTMLElement} E
 * @param {E} node
 * @param {Child[]} children
 */
export function fill(node, ...children) {
  node.replaceChildren(...children.flatMap((child) => (child ? [child] : [])));
  return node;
}

/**
 * @template {HTMLElement} E
 * @param {E} node
 * @param {NoInfer<Partial<E>>} properties
 * @returns {E}
 */
export function set(node, properties) {
  return Object.assign(node, properties);
}

/**
 * @param {string} classes
 * @param {(event: MouseEvent) => void} action
 * @param {Child[]} label
 */
export function button(classes, action, ...label) {
  return set(tag("button", classes, ...label), { type: "button", onclick: action });
}

/**
 * A button that stays pressed or not.
 * @param {string} label
 * @param {(isOn: boolean) => void} action
 */
export function toggle(label, action) {
  const press = () => {
    node.ariaPressed = String(node.ariaPressed !== "true");
    action(node.ariaPressed === "true");
  };
  const node = set(button("button", press, label), { ariaPressed: "false" });
  return node;
}

/**
 * Show the kernel's HTML in place of an earlier form of it, with the same parts unfolded.
 * @param {HTMLElement} node
 * @param {string} markup
 */
export function redraw(node, markup) {
  const before = folds(node);
  node.innerHTML = markup;
  for (const [name, fold] of folds(node)) {
    const old = before.get(name);
    if (fold instanceof HTMLDetailsElement && old instanceof HTMLDetailsElement) fold.open = old.open;
    if (fold instanceof HTMLInputElement && old instanceof HTMLInputElement) fold.checked = old.checked;
  }
}

/**
 * Each part that can be unfolded, by its label and which of those with that label it is.
 * @param {HTMLElement} node
 */
function folds(node) {
  /** @type {Map<string, Element>} */
  const found = new Map();
  /** @type {Map<string, number>} */
  const seen = new Map();
  for (const fold of node.querySelectorAll("details, input")) {
    const label = (fold.firstElementChild ?? fold.nextElementSibling)?.textContent ?? "";
    seen.set(label, (seen.get(label) ?? 0) + 1);
    found.set(`${label} ${seen.get(label)}`, fold);
  }
  return found;
}

const EVERYDAY = new Intl.NumberFormat("en", { maximumFractionDigits: 3 });

/**
 * A score, as Python's `figure` words it.
 * @param {number} value
 */
export function figure(value) {
  const size = Math.abs(value);
  if (Number.isNaN(value)) return "–";
  if (size >= 1e9 || (size > 0 && size < 0.01)) return String(Number(value.toPrecision(3)));
  const digits = size < 10 ? 3 : 1;
  // Only sixteenths lie exactly halfway, and Python rounds those to the even digit.
  const scaled = value * 10 ** digits;
  const isHalfway = Number.isInteger(value * 16) && Math.abs(scaled % 1) === 0.5;
  const text = (isHalfway ? (2 * Math.round(scaled / 2)) / 10 ** digits : value).toFixed(digits);
  return text.replace(/\B(?=(\d{3})+\.)/g, ",");
}

/** @param {number} value */
export function signed(value) {
  return (value > 0 ? "+" : "") + figure(value);
}

/**
 * Any other number, with no needless digits.
 * @param {number} value
 */
export function plain(value) {
  return Math.abs(value) < 0.1 ? String(Number(value.toPrecision(3))) : EVERYDAY.format(value);
}

/**
 * @param {number} number
 * @param {string} noun
 */
export function count(number, noun) {
  return `${plain(number)} ${noun}${number === 1 ? "" : "s"}`;
}
