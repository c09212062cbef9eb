"""Read the number that a reply gives, exactly, and compare it with a reference."""

import functools
import re
from decimal import Decimal
from fractions import Fraction
from numbers import Rational, Real
from typing import NamedTuple

from vfnb.scoring.answers.declarations import LONGEST, Declaration, skip
from vfnb.scoring.answers.markup import NOT_A_UNIT, SCALES, plain, unit_of, with_unit
from vfnb.scoring.answers.reader import DENIAL, HEDGE, NoAnswer, closing_sentence, quoted, read
from vfnb.scoring.answers.references import is_boolean, unreadable

# Bounds both digits and exponents, since exact arithmetic on 1e999999999 would never end.
_MAX_DIGITS = 1_000
_MAX_FLOAT = 10**308

_DECIMAL = r"(?:(?:[1-9][0-9]{0,2}(?:,[0-9]{3})+(?![0-9])|[0-9]++)(?:\.[0-9]++)?|\.[0-9]++)"
_ARGUMENT = rf"\{{\ ?-?{_DECIMAL}\ ?\}}|[0-9]"
NUMERAL = re.compile(
    rf"""
    (?P<sign>(?<![\w)}}%-])[-+]|(?:^|(?<=[=:]\ )|(?<=\bis\ ))-\ |\bnegative\ |(?<!\d\ )\bminus\ )?
    (?:
        (?:(?P<whole>[0-9]++)\ ?)?\\frac\ ?(?P<top>{_ARGUMENT})\ ?(?P<bottom>{_ARGUMENT})
        | (?P<units>[0-9]++)\ (?P<part>[0-9]{{1,2}})/(?P<parts>[0-9]{{1,3}})(?![0-9])
        | (?<![0-9.])(?P<digits>{_DECIMAL})
          (?:
              e(?P<exponent>[-+]?[0-9]++)
              | \ ?(?:\\cdot|[x*])\ ?10\^(?P<power>[-+]?[0-9]++|\{{[-+]?[0-9]++\}}|\([-+]?[0-9]++\))
              | \ ?/\ ?(?P<divisor>-?{_DECIMAL})
          )?
    )
    (?P<scales>(?:\ (?:{"|".join(SCALES)})\b){{0,2}})(?P<percent>\ ?%)?
    """,
    re.IGNORECASE | re.VERBOSE,
)
_DIGIT = re.compile(r"[\d½⅓⅔¼¾]")
_WORDS = re.compile(r"(?:[^\W\d_]|(?<=[a-z]) ?\^\{?-?\d\}?|[ /°¢'-])*+")
_OPERATOR_BEFORE = re.compile(
    r"(?:[-+^√<>/]|[\w)}] ?\*|\\(?!approx)[A-Za-z]+|\}\{|\b(?:sqrt|log|ln|sin|cos|root of|by|times|plus|minus|\d x"
    r"|over|under|above|below|twice|nearly|almost))[ ({]{0,3}\Z|(?:[A-Za-z_]\(?|\d:)\Z"
)
_OPERATOR_AFTER = re.compile(
    r"[(_]|[.:]\d|\.\.\.|! ?[/=+]| ?\)? ?(?:[+^√<>]|\\(?!approx)[A-Za-z]|[-*/] ?(?:[\d(\\]|[b-z]\b)|[ix-z]\b)"
    rf"| (?:and a )?{NOT_A_UNIT}| times \d"
)
_LIST_GOES_ON = re.compile(r"\)?(?: ?[a-z°]+\b)?(?:,? (?:and|to) | ?[,;/|&] ?(?! ?\d+ \w+ \w)| )(?:[a-z] ?= ?)?-?\d")
# A name or a sum of numbers before "=". `2x = 6` is still to be solved, and `>=` is a bound.
_LEFT_SIDE = re.compile(r"(?!.*(?:\d[a-z]\b|\b[a-z]\^|\b[a-z] ?[-+*/] ?\d|\d ?[-+*/] ?[a-z]\b|[<>!]=))[^;]*=")
_ASIDE = re.compile(
    r"\A.*\b(?:so|therefore|thus|hence)\b|\A(?:since|after) .*, |\((?=[^()]*[a-z]{3})[^()]*\)|(?<=[a-z])\^\{?\d", re.I
)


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
    verbatim = False

    def declared(self, declaration: Declaration) -> Quantity | None:
        is_first_step = declaration.text == "1." and declaration.after.startswith(" ") and declaration.form == "label"
        if is_first_step or not _DIGIT.search(declaration.text):
            return None
        if not declaration.is_wrapped:
            return _opening(declaration.text)
        quantity = bare_quantity(with_unit(declaration.text, declaration.after))
        if quantity is None and declaration.form == "box":
            raise NoAnswer(f"not one plain number: {quoted(declaration.text)}")
        return quantity

    def undeclared(self, text: str) -> Quantity | None:
        """The closing sentence's only number, its only bold one, or its last if that comes after "is" or "="."""
        sentence = closing_sentence(text, _DIGIT)
        bold = [part for part in sentence.split("**")[1:-1:2] if _DIGIT.search(part)]
        clause = _ASIDE.sub("", plain(sentence)).removeprefix("- ")
        numerals = list(NUMERAL.finditer(plain(bold[0]) if len(bold) == 1 else clause))
        if not numerals or re.search(r"\bor\b|=\Z", clause, re.I):
            return None
        before = clause[: clause.rfind(numerals[-1][0])]
        is_result = re.search(r"(?:=|\\approx|:|\b(?:is|are|was|were|be|equals)) ?\Z", before)
        is_unsolved = before.rstrip().endswith("=") and not _LEFT_SIDE.match(before.rpartition(", ")[2])
        if is_unsolved or re.search(DENIAL, before, re.I):
            return None
        return quantity_of(numerals[-1]) if is_result or len({found[0] for found in numerals}) == 1 else None


def number(text: str | None, *, require_box: bool = False) -> int | float | None:
    """The number that a reply gives as its final answer, read as `graders.number` reads it.

    The result is an int if the number is whole, else a float; `50%` is 50. It is None if the reply has no number,
    hedges among several or ends in an expression. To compare without float error, use `graders.number`.

    >>> number("The answer is $1,250, since 5 * 250 = 1250 for 5 days.")
    1250
    """
    try:
        amount = _only(read(text, Numbers(), require_box=require_box)[0]).amount
    except NoAnswer:
        return None
    return round(amount) if amount.denominator == 1 or abs(amount) > _MAX_FLOAT else float(amount)


def bare_quantity(text: str) -> Quantity | None:
    """The value of a text that is one number, with at most a name or a sum before it and a unit after it."""
    text = re.sub(r"(?<=[\d}]) ?\\approx.*", "", plain(text)) if len(text) <= LONGEST else ""
    start = skip(_LEFT_SIDE, text)
    found = NUMERAL.search(text, start)
    if found is None or HEDGE.search(text) or re.search(r", |\band\b|\bto\b", text):
        return None
    around = text[start : found.start()].removeprefix("\\approx").strip('(*{:" '), text[found.end() :].rstrip('.)}*"')
    return quantity_of(found) if all(map(_WORDS.fullmatch, around)) else None


def quantity_of(found: re.Match[str]) -> Quantity | None:
    """The value of a match of `NUMERAL`; None where it has none, or is only part of an expression."""
    before, after = found.string[max(found.start() - 12, 0) : found.start()], found.string[found.end() :][:40]
    words = after[: skip(_WORDS, after)].rstrip()
    unit = "%" if found["percent"] else words and unit_of(words)
    is_glued = re.match(r"(?!(?:st|nd|rd|th|[ap]m)\b)[A-Za-z]", after) and (not unit or after[0] in "kn")
    if (is_glued and after[:2] not in ("kg", "km")) or _OPERATOR_BEFORE.search(before) or _OPERATOR_AFTER.match(after):
        return None
    exponent = (found["exponent"] or found["power"] or "0").strip("{}()")
    if len(found[0]) > _MAX_DIGITS or abs(int(exponent)) > _MAX_DIGITS:
        return None
    denominator = _decimal(found["bottom"] or found["parts"] or found["divisor"] or "1")
    if denominator == 0:
        return None
    amount = _decimal(found["top"] or found["part"] or found["digits"]) / denominator * Fraction(10) ** int(exponent)
    amount += _decimal(found["whole"] or found["units"] or "0")
    for scale in found["scales"].lower().split():
        amount *= SCALES.get(scale, 1)
    written = found[0] + words if unit and unit != "%" else found[0]
    return Quantity(amount if found["sign"] in (None, "+") else -amount, unit, written)


def meanings(answer: object) -> list[Quantity]:
    """The numbers that one reference stands for. The float 1/3 also means a third."""
    if isinstance(answer, str):
        return [_written(answer)]
    amount = exact_value(answer)
    if amount is None:
        raise unreadable(answer, "is not a number that can be compared", "Give a number, or use graders.exact")
    if isinstance(answer, float) and float(amount.limit_denominator(10_000)) == answer:
        return [Quantity(amount), Quantity(amount.limit_denominator(10_000))]
    return [Quantity(amount)]


def exact_value(value: object) -> Fraction | None:
    """A finite number as a fraction. A float means the decimal that it prints as: 0.1, not its binary neighbour."""
    if is_boolean(value) or not isinstance(value, Real | Decimal):
        return None
    if isinstance(value, Rational):
        return Fraction(int(value.numerator), int(value.denominator))
    decimal = Decimal(str(value))
    return Fraction(decimal) if decimal.is_finite() and abs(decimal.adjusted()) <= _MAX_DIGITS else None


def _opening(statement: str) -> Quantity | None:
    """The number that a statement opens with, or the result of its opening sum. None if it opens with words."""
    if statement.isascii() and statement.isdecimal() and len(statement) <= _MAX_DIGITS:
        return Quantity(Fraction(int(statement)), "", statement)  # the usual case, spared every pattern
    text = re.sub(r'\A(?:\([A-J]\)|\\approx|[(*"= ])+', "", plain(statement))
    first = NUMERAL.match(text)
    if first is None and re.match(r"[A-Za-z]{2,}\b(?! ?=)", text):
        return None
    clause = re.split(r"[,;] | \(|\b(?:and|since|because|as|which|when|if|for)\b", text, maxsplit=1)[0]
    result = NUMERAL.search(text, skip(_LEFT_SIDE, clause)) if _LEFT_SIDE.match(clause) else None
    is_left_side = first and re.match(" ?=", text[first.end() :])
    for found in (result, first) if is_left_side else (first, result):
        if found and (quantity := quantity_of(found)):
            if not _LIST_GOES_ON.match(text, found.end()):
                return quantity
            break
    if re.match(r"[aI] [a-z]{2}", text):
        return None
    raise NoAnswer(f"not one plain number: {quoted(statement)}")


@functools.lru_cache(maxsize=4096)
def _written(answer: str) -> Quantity:
    quantity = None if "\n" in answer.strip() else bare_quantity(answer)
    try:
        return quantity or _only(read(answer, Numbers(), fallback=False)[0])
    except NoAnswer:
        cause = "is not one plain number" if _DIGIT.search(answer) else "has no number in it"
        fix = "Check that answer= names a column of numbers, or of solutions that end in '#### 18' or a box"
        raise unreadable(answer, cause, fix) from None


def _only(offered: list[Quantity]) -> Quantity:
    if not all(other.is_close(offered[0]) for other in offered):
        raise NoAnswer("several numbers")
    return offered[0]


@functools.lru_cache(maxsize=256)
def _decimal(digits: str) -> Fraction:
    return Fraction(Decimal(digits.strip("{} ").replace(",", "")))
