"""Reduce Unicode, Markdown and LaTeX to one plain spelling, and name units of measure."""

import re
from collections import Counter

_COMMANDS = (
    "∞infty ∪cup ∩cap ∈in ≤le ⩽le ≥ge ⩾ge ≠ne ≈approx ±pm ×cdot ·cdot ⋅cdot ÷div ∀forall ∅emptyset ∠angle πpi αalpha "
    "βbeta γgamma θtheta λlambda μmu φphi ωomega ⌊lfloor ⌋rfloor ⌈lceil ⌉rceil ½frac12 ⅓frac13 ⅔frac23 ¼frac14 ¾frac34"
)
_CHARACTERS = str.maketrans(
    {chr(code + 0xFEE0): chr(code) for code in range(0x21, 0x7F)}  # full-width forms
    | dict(zip("−–∣⁄’。€£¥₹", "--|/'.$$$$", strict=True))
    | {pair[0]: f"\\{pair[1:]} " for pair in _COMMANDS.split()}
    | {"℃": "°C", "ℝ": r"\mathbb{R}", "\u200b": ""}
)
_SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻ⁿ", "0123456789-n")
_RULES = [
    (re.compile(old), new)
    for old, new in [
        (r"<<[^<>\n]*+>>", ""),  # GSM8K's calculator notes
        (r"(?<=\d)(?:,\\! ?|\{,\}|\\,|[\u00a0\u2009\u202f])(?=\d{3}(?!\d))", ""),
        (r"(?<=\d) ?\*\* ?(?=\d)|(?<=[a-z)])\*\*(?=\d)", "^"),
        (
            r"\\?\$(?: (?=\d))?|\*\*|__|`|(?<!\\)\\[()\[\]!]|\\(?:left|right)\b\.?|\\(?:[bB]igg?[lr]?|displaystyle)\b",
            "",
        ),
        (r"\^ ?(?:\\circ|\{ ?\\circ ?\})|\\degree", "°"),
        (r"\\[dtc](?=frac|binom)", r"\\"),
        (r"\\times(?![a-z])", r"\\cdot "),
        (r"\\%|\bper ?cent\b", "%"),
        (r"(?:(?<!\\)\\[ ,;:]|\\q?quad|[~\s])+", " "),
    ]
]
FONT = re.compile(r"\\(?:text[a-z]{0,6}|math(?:rm|bf|it)|mbox|operatorname|boldsymbol) ?\{((?:[^{}]|\{[^{}]*+\})*+)\}")

_SPELLINGS = """
    mm millimeter millimetre, cm centimeter centimetre, m meter metre, km kilometer kilometre, nm, inch inches in,
    ft foot feet, yd yard, mi mile, acre, hectare, mg milligram, g gram, kg kilogram, lb pound, oz ounce, ton tonne,
    ml milliliter millilitre, l liter litre, gal gallon, quart, pint, cup, ms millisecond, s sec second, min minute,
    h hr hour, day, week, month, yr year, deg degree, rad radian, celsius, fahrenheit, k kelvin, dollar, cent, euro,
    j joule, kj, cal calorie, kcal, ev, mev, w watt, kw, kwh, v volt, n newton, pa, kpa, atm, hz, khz, mhz, mol mole
"""
_UNITS = {name: names.split()[0] for names in _SPELLINGS.split(",") for name in names.split()}
_SHORTHAND = {"mph": "mi / h", "kph": "km / h", "°c": "celsius", "°f": "fahrenheit", "°": "deg"}
_POWERS = {"square": 2, "sq": 2, "cubic": 3}

SCALES = {"hundred": 10**2, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
NOT_A_UNIT = r"\b(?:plus|minus|pi|squared|cubed|factorial|half|halves|thirds?|(?:four|fif|ten|hundred|thousand)ths?)\b"
"""Words after a number that change its value."""


def plain(text: str, *, keep_fonts: bool = False) -> str:
    """A text on one line, without decoration, delimiters or signs of currency."""
    if not text.isascii():
        text = re.sub("[⁰¹²³⁴⁵⁶⁷⁸⁹⁻ⁿ]+", lambda run: f"^{{{run[0].translate(_SUPERSCRIPTS)}}}", text)
        text = text.translate(_CHARACTERS)
    if not keep_fonts:
        text = FONT.sub(r" \1 ", FONT.sub(r" \1 ", text))
    for pattern, replacement in _RULES:
        text = pattern.sub(replacement, text)
    return text.strip()


def unit_of(words: str) -> str:
    """One spelling of the known unit that a text starts with, such as `h^-1 km^1`; empty if there is none."""
    text = re.sub(r"(?:°|\bdegrees?) *(?=(?:c|f|celsius|fahrenheit)\b)(.)\w*", r"°\1", words.lower())
    text = re.sub(r"°[cf]?|\b[mk]ph\b", lambda short: f" {_SHORTHAND[short[0]]} ", text)
    powers: Counter[str] = Counter()
    sign, power = 1, 1
    for word, exponent in re.findall(r"(in [a-z]|[a-z]+|/)(?: *\^[ {]*(-?\d))?", text):
        unit = _UNITS.get(word) or _UNITS.get(word.removesuffix("s"))
        if word in ("/", "per") and powers:
            sign = -1
        elif unit:
            powers[unit] += sign * power * int(exponent or 1)
        elif word not in _POWERS:
            break
        power = _POWERS.get(word, 1)
    return " ".join(f"{unit}^{exponent}" for unit, exponent in sorted(powers.items()))


def with_unit(boxed: str, after: str) -> str:
    r"""A box's content with the unit that follows the box, as in `\boxed{5} cm`."""
    found = re.match(
        r"(?:\$|\\[)\]])? ((?!in\b)(?:square |cubic )?[A-Za-z]{2,}(?:(?:/| per )[a-z]+)?[²³]?)(?![\w^])", after
    )
    return f"{boxed} {found[1]}" if found and boxed[-1:].isdigit() and unit_of(found[1]) else boxed
