"""Numbers as a kind of answer: their spellings, their units, and what stands around one in a sentence."""

import re
from collections import Counter
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

from vfnb.scoring.graders.reader import (
    HEDGE,
    LONGEST,
    Declaration,
    NoAnswer,
    any_of,
    claim,
    conclusion,
    plain,
    quoted,
    read,
    skip,
)

MAX_DIGITS = 1_000  # Of exponents too, since exact arithmetic on 1e999999999 would never end.

_UNIT_NAMES = """
    mm millimeter millimetre, cm centimeter centimetre, m meter metre, km kilometer kilometre, nm, inch inches in,
    ft foot feet, yd yard, mi mile, acre, hectare, mg milligram, g gram, kg kilogram, lb pound, oz ounce, ton tonne,
    ml milliliter millilitre, l liter litre, gal gallon, quart, pint, cup, ms millisecond, s sec second, min minute,
    h hr hour, day, week, month, yr year, deg degree, rad radian, celsius, fahrenheit, k kelvin, dollar, cent, euro,
    j joule, kj, cal calorie, kcal, ev, mev, w watt, kw, kwh, v volt, n newton, pa, kpa, atm, hz, khz, mhz, mol mole
"""
_UNITS = {name: names.split()[0] for names in _UNIT_NAMES.split(",") for name in names.split()}
_SHORTHAND = {"mph": "mi/h", "kph": "km/h", "°c": "celsius", "°f": "fahrenheit", "°": " deg "}
# "square cm" or `s^{-2}`. The "in" of "in total" is no inch.
_UNIT_AND_POWER = re.compile(r"(square |sq |cubic )?(in [a-z]|[a-z]+|/)(?: *\^[ {]*(-?\d))?")
SCALES = {"hundred": 10**2, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
# Words that change the value of the number beside them.
ARITHMETIC = any_of(
    r"plus|minus|pi|squared|cubed|factorial|twice|multiple|root|sqrt|log|ln|sin|cos|\w+illion"
    "|half|halves|thirds?|(?:four|fif|ten|hundred|thousand)ths?"
)
_DECIMAL = r"(?:(?:[1-9][0-9]{0,2}(?:,[0-9]{3})+(?![0-9])|[0-9]++)(?:\.[0-9]++)?|\.[0-9]++)"
_ARGUMENT = rf"\{{\ ?-?{_DECIMAL}\ ?\}}|[0-9]"
NUMERAL = re.compile(
    rf"""
    (?P<sign>(?<![\w)}}])[-+]|\A-\ +|\b(?:negative|minus)\ )?
    (?: (?:(?P<whole>[0-9]++)(?:\ ?(?=\\frac)|\ (?=[0-9]{{1,2}}/)))?                                  # 1 1/2
        (?: \\frac\ ?(?P<top>{_ARGUMENT})\ ?(?P<bottom>{_ARGUMENT})
          | (?<![0-9.])(?P<digits>{_DECIMAL})(?:\ ?/\ ?(?P<divisor>-?{_DECIMAL}))? ) )
    (?: (?:e|\ ?(?:\\cdot|[x*])\ ?10\^)(?P<exponent>[-+]?[0-9]++|\{{[-+]?[0-9]++\}}) )?                  # 3e8
    (?:\ (?P<scale>{"|".join(SCALES)})\b)?(?P<percent>\ ?%)?
    """,
    re.IGNORECASE | re.VERBOSE,
)
_ONLY_WORDS = re.compile(r"""(?>(?:[^\W\d_]|[-/'](?=[A-Za-z])|(?<=[a-z]) ?\^\{?-?\d\}?|[ ,.:°¢"*}])*)""")  # km/h, cm^2
_GLUED = re.compile(r"(?!(?:st|nd|rd|th|[ap]m)\b)[A-Za-z]| [ix-z]\b| and\b|[-/][b-z]\b|\.\.")  # 5k, 2 x, 2 and up
# Left sides that give no one result: `2x = 6`, `x + 1 = 6`, `x >= 6`, `x = 1, x = 2` and `1 + 1 = 2 or 1 + 2 = 3`.
_UNSOLVED = re.compile(
    r"\A\d+ and |\d[a-z]\b|\b[a-z] ?[-+*/^] ?\d|\d ?[-+*/] ?[a-z]\b|[<>!]|\\[lgn]e|=.*(?:(?:,|and) [a-z] ?\Z| or )"
)
_ASIDE = re.compile(r" \([^()]*\)(?! ?[-+*/=\d])")  # 18 (9 * 2)
_CIRCUMSTANCE = re.compile(r"(?:(?<=[a-z]) in| for| after) (?:the |all )?\d+ [a-z ]+\.?\Z")  # $64 for 16 glasses
_APPROXIMATION = re.compile(r"(?<=[\d}]),? ?(?:\\approx|or about).*")  # 1/3, or about 0.33
_ITS_SUM = re.compile(r"\A([\d,.]+) = [\d.]+(?: ?(?:[-+*/x]|\\cdot) ?[\d.]+)+\Z")  # 18 = 9 * 2
_BEFORE_NUMBER = re.compile(r'\A(?:\([A-J]\)|\\approx|["* ])+')  # (B) 18
_BOLD = re.compile(r"\*\*([^*]+)\*\*(?! and \W*\d)")
UP_TO_VERB = re.compile(r".*\b(?:is|are|was|were|be|equals|get|obtain|gives)\b:?", re.DOTALL)


def unit_of(words: str) -> str:
    """One spelling of the known unit that a text starts with, such as `h^-1 km^1`; empty if there is none."""
    text = re.sub(r"(?:°|degrees?) *(?=(?:c|f|celsius|fahrenheit)\b)(.)\w*", r"°\1", words.lower())
    for short, long in _SHORTHAND.items():
        text = text.replace(short, long)
    powers: Counter[str] = Counter()
    sign = 1
    for shape, word, exponent in _UNIT_AND_POWER.findall(text):
        unit = _UNITS.get(word) or _UNITS.get(word.removesuffix("s"))
        if word in ("/", "per") and powers:
            sign = -1
        elif unit:
            powers[unit] += sign * int(exponent or {"": 1, "cubic ": 3}.get(shape, 2))
        else:
            break
    return " ".join(f"{unit}^{exponent}" for unit, exponent in sorted(powers.items()))


def with_unit(box: Declaration) -> str:
    r"""A box's content with the unit that follows the box, as in `\boxed{5} cm`."""
    found = re.match(r"[$\\)\]]* ((?!in\b)(?:square |cubic )?[a-z]{2,}(?:(?:/| per )[a-z]+)?[²³]?)(?![\w^])", box.after)
    return f"{box.text} {found[1]}" if found and box.text[-1:].isdigit() and unit_of(found[1]) else box.text


class Quantity(NamedTuple):
    """A number. `unit` is `%`, a result of `unit_of`, or empty."""

    amount: Fraction
    unit: str = ""
    written: str = ""

    def __str__(self) -> str:
        return self.written

    def is_close(self, right: "Quantity", absolute: Fraction | int = 0, relative: Fraction | int = 0) -> bool:
        if self.unit and right.unit and self.unit != right.unit:
            return False
        amounts = [self.amount]
        # Only a proportion may stand for a percentage, or "1800%" would be a second guess at 18.
        if self.unit == "%" and not right.unit and abs(right.amount) <= 1:
            amounts.append(self.amount / 100)
        if right.unit == "%" and not self.unit and abs(self.amount) <= 1:
            amounts.append(self.amount * 100)
        limit = max(absolute, relative and relative * abs(right.amount))
        return any(abs(amount - right.amount) <= limit for amount in amounts) if limit else right.amount in amounts


class Numbers:
    """Numbers, as a kind of answer."""

    name = "one number"
    mention = re.compile(r"[\d½⅓⅔¼¾]")

    def declared(self, declaration: Declaration) -> Quantity | None:
        """One number with only words after it, or several ways to write one: "0.5, or 50%"."""
        if declaration.text.isdecimal() and not declaration.after:
            return quantity_of(NUMERAL.match(declaration.text))  # the usual case, spared the other patterns
        text = plain(with_unit(declaration) if declaration.form == "box" else _emphasised(claim(declaration)))
        text = _APPROXIMATION.sub("", _BEFORE_NUMBER.sub("", text))
        text = _ITS_SUM.sub(r"\1", text)
        if not (NUMERAL.match(text) or text.partition(" ")[2].startswith("=")):
            return None
        offered = [bare_quantity(part) for part in _CIRCUMSTANCE.sub("", text).split(" or ")]
        if None in offered:
            raise NoAnswer(f"not {self.name} {declaration.where}: {quoted(declaration.text)}")
        return in_currency(only([quantity for quantity in offered if quantity]), declaration.text)

    def undeclared(self, text: str) -> Quantity | None:
        """The closing sentence's only number, its only bold one, or the one that it ends on after "is" or "="."""
        clause = plain(_emphasised(conclusion(text, self.mention)))
        ending = clause[skip(UP_TO_VERB, clause) :].strip()
        is_stated = NUMERAL.match(ending) or "=" in ending
        return bare_quantity(_CIRCUMSTANCE.sub("", ending) if is_stated else clause)


def number(text: str | None, *, require_box: bool = False) -> int | float | None:
    """The number that a reply gives as its final answer, read as `graders.number` reads it.

    The result is an int if the number is whole, else a float; `50%` is 50. It is None if the reply has no number,
    hedges among several or ends in an expression. To compare without float error, use `graders.number`.

    >>> number("The answer is $1,250, since 5 * 250 = 1250 for 5 days.")
    1250
    """
    try:
        amount = only(read(text, Numbers(), require_box=require_box)[0]).amount
    except NoAnswer:
        return None
    return round(amount) if amount.denominator == 1 or abs(amount) > 10**308 else float(amount)


def bare_quantity(text: str) -> Quantity | None:
    """The value of a text that is one number among words, after at most a name or a sum and "="."""
    left, _, text = plain(text if len(text) <= LONGEST else "").replace("\\approx", "=").rpartition("=")
    found = NUMERAL.search(text.strip())
    quantity = quantity_of(found)
    if not (found and quantity) or _UNSOLVED.search(left) or (left and found.start()):
        return None
    before, after = found.string[: found.start()], found.string[found.end() :]
    unit = unit_of(after)
    neighbours = " ".join(before.split()[-2:] + after.split()[:1])
    is_glued = re.search(r"[A-Za-z:]\Z", before) or (_GLUED.match(after) and unit in ("", "k^1", "n^1"))
    is_in_words = _ONLY_WORDS.fullmatch(before) and _ONLY_WORDS.fullmatch(after)
    if is_glued or not is_in_words or HEDGE.search(text) or ARITHMETIC.search(neighbours):
        return None
    return Quantity(quantity.amount, unit, found[0] + after.rstrip(".")) if unit and not quantity.unit else quantity


def quantity_of(found: re.Match[str] | None) -> Quantity | None:
    """The value of a match of `NUMERAL`; None if it is too long or divides by zero."""
    if found is None or len(found[0]) > MAX_DIGITS:
        return None
    exponent = int((found["exponent"] or "0").strip("{}"))
    parts = found["whole"] or "0", found["top"] or found["digits"], found["bottom"] or found["divisor"] or "1"
    whole, top, bottom = (Fraction(Decimal(part.strip("{} ").replace(",", ""))) for part in parts)
    if bottom == 0 or abs(exponent) > MAX_DIGITS:
        return None
    amount = (whole + top / bottom) * Fraction(10) ** exponent * SCALES.get((found["scale"] or "").lower(), 1)
    return Quantity(amount if found["sign"] in (None, "+") else -amount, "%" if found["percent"] else "", found[0])


def in_currency(quantity: Quantity, written: str) -> Quantity:
    """With the unit of the sign that its text opens with. A second `$` would make the first a delimiter."""
    sign = re.match(r"[*\\]*([$€])[^$]*\Z", written)
    if sign is None or quantity.unit:
        return quantity
    return Quantity(quantity.amount, unit_of("dollar" if sign[1] == "$" else "euro"), quantity.written)


def only(offered: list[Quantity]) -> Quantity:
    """The one number that all of these are."""
    if not all(other.is_close(offered[0]) for other in offered):
        raise NoAnswer(f"several numbers: {quoted(*offered)}")
    return offered[0]


def _emphasised(sentence: str) -> str:
    """A sentence without its asides in brackets, or its only bold number. One that hedges is left whole."""
    if HEDGE.search(sentence):
        return sentence
    sentence = sentence.removesuffix("!")
    bold = [part for part in _BOLD.findall(sentence) if Numbers.mention.search(part)]
    return bold[0] if len(bold) == 1 else _ASIDE.sub("", sentence)
