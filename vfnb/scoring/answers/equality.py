"""Compare two normalised expressions by their parts: lists, tuples, intervals, names and units.

Only values that differ as text, and are not plain numbers, need algebra.
"""

import re
from collections.abc import Callable
from typing import NamedTuple

from vfnb.scoring.answers.markup import NOT_A_UNIT, SCALES, unit_of
from vfnb.scoring.answers.numerals import NUMERAL, quantity_of
from vfnb.scoring.answers.reader import DOUBT, HEDGE

Algebra = Callable[[str, str], bool]
"""Says whether a reference's value equals a reply's."""

_SCALES = SCALES | {"dozen": 12}
_BRACKET = r"(?P<open>\\\{|[(\[{]|\\begin\b)|(?P<close>\\\}|[)\]}]|\\end\b)"
_SEPARATOR = r"[,;]|\b(?:and|or)\b|\\cup(?![a-z])"
_RELATION = r"[<>]|\\[lg]e(?![a-z])"
_SYMBOL = r"(?:[A-Za-z]|\\(?!pi|infty)[a-zA-Z]+)(?: ?_ ?(?:\w|\\[a-z]+|\{[^{}]*\}))?"
_NAME = re.compile(rf"(?:\\angle ?)?(?:{_SYMBOL}|[A-Z]{{2,4}}|[A-Za-z ]{{4,}})(?:'| ?\^\{{-1\}})? ?(?:\([\w ,]+\))?")
_LINES = re.compile(r"(?:\\\{ ?)?\\begin\{(?:aligned|align\*?|cases|gathered|array\}\{[lrc]+)\}(.*)\\end\{[a-z*]+\}")
_MATRIX = re.compile(
    r"(?:\\begin\{[pb]matrix\}|[(\[] ?\\begin\{(?:matrix|array\}\{[lrc]+)\})([^=]*?)\\end\{\w+\} ?[)\]]?"
)
_SET = re.compile(r"\\\{(?: ?[a-z] ?(?:\\in ?\\mathbb ?\{?R\}? ?)?[|:])?(.*)\\\}")
_THOUSANDS = re.compile(r"([^,(\[\d]*)([1-9]\d{0,2}(?:[, ]\d{3})+)(?!\d)([^,]*)")
_UNIT = re.compile(
    r"(?: ?(?:\\text\{[^{}]*+(?:\{.{1,3}\})?\}|[A-Za-z]++\.?|°)(?: ?\^(?:\d|\{-?\d\}))?(?: ?/| ?\\cdot)?)++"
)
# As algebra, "seat" would be "east", 4:30 would be 2:15, 1:2:3 would be 1:3:2, and 52_8 would be 52.
_TEXT_ONLY = re.compile(
    r"(?<![\\A-Za-z{])[A-Za-z]{4,}|\A[A-Z]{2,}\Z|'|\A\d\d?:\d\d\b|:.*:|\A\(?\d[\dA-F.]*\)? ?_|\b(?i:or|not|no|yes)\b"
)
_VERDICT = re.compile(
    rf"(yes|no|true|false) ?(?:\Z|[,.;:!(](?!.*(?:\b(?:yes|or)\b|{DOUBT}|\b(?:no|true|false)\W*\Z)))", re.I
)


class Item(NamedTuple):
    """One member of a list of answers: `x = 1 + 2 = 3` has the name `x` and two values."""

    name: str
    values: list[str]
    whole: str


def any_equal(right: list[str], given: list[str], algebra: Algebra) -> bool:
    """Whether a reply's expressions are one of the references: each in its own form, or together as one list."""
    readings = [given, [", ".join(given)]] if len(given) > 1 else [given]
    return any(all(_equal(one, text, algebra) for text in reading) for one in right for reading in readings)


def _equal(right: str, given: str, algebra: Algebra) -> bool:
    if _key(right) == _key(given):
        return True
    verdict, given_verdict = _VERDICT.match(right), _VERDICT.match(given)
    if verdict and not re.search(r"\d", right):
        return given_verdict is not None and given_verdict[1].lower() == verdict[1].lower()
    wanted, offered = items(right), items(given)
    names = [item.name for item in offered if item.name]
    is_point = len(wanted) == 1 < len(offered) and _members(wanted[0].values[0]) and not re.search(_RELATION, right)
    # The order of `(1, 2)` and of `x = 1, y = 2` counts, however the reply writes it.
    if (is_point or (_are_distinct(wanted) and len(names) < 2)) and not re.search(r"\\\{|\bor\b", given):
        names = [member for name in names for member in _members(name) or [name]]
        order = _members(wanted[0].name) or [item.name for item in wanted]
        if len(names) > 1 and names not in (sorted(set(names)), order):
            return False
        return _same_value(_as_tuple(wanted), _as_tuple(offered), algebra)
    if not wanted or len(wanted) != len(offered):
        return False
    for item in wanted:
        match = next((other for other in offered if _same_item(item, other, algebra)), None)
        if match is None:
            return False
        offered.remove(match)
    return True


def items(text: str) -> list[Item]:
    """The members of a list, a set or a union, with each solved inequality as an interval."""
    if lines := _LINES.fullmatch(text):
        text = lines[1].replace("&", "").replace("\\\\", ",")
    if grouped := _THOUSANDS.fullmatch(text):
        text = grouped[1] + re.sub("[, ]", "", grouped[2]) + grouped[3]
    found = []
    for part in _split(text, _SEPARATOR):
        name, value = _named(part)
        inner = _SET.fullmatch(value) if _members(value) else None
        for member in _split(inner[1], _SEPARATOR) if inner else [value]:
            signed = [member.replace("\\pm", sign) for sign in "+-"] if member.count("\\pm") == 1 else [member]
            found += [_item(name, re.sub(r"\A\+ ?", "", one), part) for one in signed]
    return found


def _named(text: str) -> tuple[str, str]:
    """`x = 3`, `x \\in [0, 1]` and `Ann: 3`, as a name and the rest."""
    found = re.match(r"([^=<>]+?) ?(?:=|\\in\b|\\approx|(?<=[a-z]{3}) ?:) ?(.+)", text)
    if found and all(_NAME.fullmatch(name) for name in _members(found[1]) or [found[1]]):
        return found[1], found[2]
    return "", text


def _item(name: str, value: str, whole: str) -> Item:
    """A matrix becomes a tuple, and `0 < x \\le 5` becomes `(0,5]`. An inequality that is still to be solved stays."""
    matrix = _MATRIX.fullmatch(value)
    if matrix and "\\end" not in matrix[1]:
        rows = [row.replace("&", ",") for row in matrix[1].split("\\\\") if row.strip()]
        value = f"({','.join(f'({row})' if ',' in row and len(rows) > 1 else row for row in rows)})"
    sides, signs = _split(value, _RELATION), re.findall(_RELATION, value)
    if signs and set(signs) <= {">", "\\ge"}:
        sides, signs = sides[::-1], ["<" if sign == ">" else "\\le" for sign in reversed(signs)]
    is_name = [bool(_NAME.fullmatch(side)) for side in sides]
    if is_name == [True, False]:
        sides, signs = ["-\\infty", *sides], ["<", *signs]
    elif is_name == [False, True]:
        sides, signs = [*sides, "\\infty"], [*signs, "<"]
    if len(sides) == 3 == len(signs) + 1 and set(signs) <= {"<", "\\le"} and _NAME.fullmatch(sides[1]):
        opener, closer = "(" if signs[0] == "<" else "[", ")" if signs[1] == "<" else "]"
        return Item(sides[1], [f"{opener}{sides[0]},{sides[2]}{closer}"], whole)
    value = r"(-\infty,\infty)" if re.fullmatch(r"\\mathbb ?\{R\}|[Aa]ll real numbers", value) else value
    return Item(name, _split(value.partition("\\approx")[0], "=") or [value], whole)


def _as_tuple(found: list[Item]) -> str:
    return "=".join(found[0].values) if len(found) == 1 else f"({','.join('='.join(item.values) for item in found)})"


def _are_distinct(found: list[Item]) -> bool:
    return len({_variable(item.name) for item in found} - {""}) == len(found) > 1


def _variable(name: str) -> str:
    """What tells one name from another. `x_1` and `x_2` are roots, in any order; `n_{max}` is `n`; `f(t)` is `f`."""
    return re.sub(r"\\angle|(?<=\Ax)_\d|_\D.*|(?<=\w)\([a-z,]+\)", "", _key(name)).lower()


def _same_item(right: Item, given: Item, algebra: Algebra) -> bool:
    has_variables = re.search(r"[A-Za-z]", re.sub(r"\\[A-Za-z]+", "", "".join(right.values)))
    short, long = sorted((_variable(right.name), _variable(given.name)), key=len)
    if (right.name or len(right.values) == 1 or not has_variables) and long.startswith(short):
        values = [_renamed(value, given.name, right.name) for value in given.values]
        # The question may have asked for `a + b`, but `2x = 6` is still to be solved.
        if len(values) > 1 and not (right.name or given.name or re.search(r"(?<![_{])\d", values[0])):
            values = values[1:]
        if all(any(_same_value(one, value, algebra) for one in right.values) for value in values):
            return True
    # An equation between variables, such as a line's, has many forms.
    is_equation = has_variables and right.whole.count("=") == given.whole.count("=") == 1
    return bool(is_equation) and _same_amount(right.whole, given.whole, algebra)


def _renamed(value: str, name: str, right_name: str) -> str:
    """The body of `f(x)` in the variable of the reference's `f(t)`."""
    old, new = (re.search(r"\(([a-z])\)", one) for one in (name, right_name))
    tokens = re.findall(r"\\[A-Za-z]+|.", value)
    if not (old and new) or new[1] in tokens:
        return value
    return "".join(new[1] if token == old[1] else token for token in tokens)


def _same_value(right: str, given: str, algebra: Algebra) -> bool:
    wanted, offered = _members(right), _members(given)
    if len(wanted) > 1 or len(offered) > 1:
        # The brackets of a pair may be an interval's.
        brackets_count = len(wanted) == 2 or "\\" in (right[0], given[0])
        if len(wanted) != len(offered) or (brackets_count and (right[0], right[-1]) != (given[0], given[-1])):
            return False
        return all(_same_value(one, other, algebra) for one, other in zip(wanted, offered, strict=True))
    if _key(right) == _key(given) or re.match(r"\d\d?:\d\d|[A-Za-z]{4}", right):
        return _key(right) == _key(given)
    right, right_unit = _without_unit(right, letter_is_unit=False)
    given, given_unit = _without_unit(given, letter_is_unit=not re.search(r"(?<![\\A-Za-z])[a-z]", right))
    if (right_unit == "deg^1") != (given_unit == "deg^1") and "\\pi" in (given if right_unit == "deg^1" else right):
        right, given = (one if "\\pi" in one else rf"({one})\cdot\pi/180" for one in (right, given))
    elif right_unit and given_unit and right_unit != given_unit:
        return False
    is_percentage = right.endswith("%") or given.endswith("%")
    return _same_amount(right, given, algebra) or (
        is_percentage and _same_amount(right.rstrip("% "), given.rstrip("% "), algebra)
    )


def _same_amount(right: str, given: str, algebra: Algebra) -> bool:
    if _key(right) == _key(given) or _TEXT_ONLY.search(right) or _TEXT_ONLY.search(given):
        return _key(right) == _key(given)
    numerals = [NUMERAL.fullmatch(text) for text in (right, given) if not re.search("[e%]", text)]
    amounts = [quantity.amount for found in numerals if found and (quantity := quantity_of(found))]
    if len(amounts) == 2 and (amounts[0] == amounts[1] or "." not in right + given):
        return amounts[0] == amounts[1]
    return algebra(right, given)


def _without_unit(text: str, *, letter_is_unit: bool) -> tuple[str, str]:
    """A value, and its unit if that is a known one. Bare letters, as in `5 m` or `2 ab`, may be variables."""
    for start in re.finditer(r"(?<=[\w})\]!])(?: ?(?:\\text|°)| [A-Za-z])|(?<=\d)[A-Za-z]{2}", text[:200]):
        value, tail = text[: start.start()], text[start.start() :]
        words = re.sub(r"\\text|\\cdot|[{}]", " ", tail).strip()
        unit = unit_of(words)
        is_sure = re.match(r" ?(?:\\text|°|[A-Za-z]{4}|[ckm]m\b|kg|ft|lb|mph|min|sec|[Dd]ay|deg|sq )", tail)
        if _UNIT.fullmatch(tail) and (is_sure or (unit and letter_is_unit and re.match(" [^kn]", tail))):
            if HEDGE.search(words) or re.search(NOT_A_UNIT, words) or re.search(r"\\(?:sin|cos|tan).*°", text):
                break
            scales = [_SCALES.get(word.removesuffix("s")) for word in words.lower().split()]
            return r"\cdot ".join([f"({value})", *(str(scale) for scale in scales if scale)]) if any(
                scales
            ) else value, unit
    return text, ""


def _key(text: str) -> str:
    """The text without what does not count: spaces, idle braces, the capitals of words and an option's brackets."""
    text = re.sub(r"(?<!\d) | (?!\d)|\\text\{([^{}]*)\}|(?<=[_^])\{(\w)\}|\A\(([A-Z])\)\Z", r"\1\2\3", text)
    return text.casefold().replace(".", "") if re.fullmatch(r"(?:\d\d?:\d\d)?[A-Za-z.,']{2,}", text) else text


def _split(text: str, separator: str) -> list[str]:
    """The parts of a text between the separators that are outside all brackets."""
    parts, start, depth = [], 0, 0
    for mark in re.finditer(f"{_BRACKET}|{separator}", text):
        depth += bool(mark["open"]) - bool(mark["close"])
        if depth < 0:
            return []
        if depth == 0 and not mark["close"]:
            parts.append(text[start : mark.start()])
            start = mark.end()
    return [part.strip() for part in [*parts, text[start:]] if part.strip()]


def _members(text: str) -> list[str]:
    """What is between the commas of a text that is all in one pair of brackets; otherwise nothing."""
    found = re.fullmatch(r"(?:[(\[]|\\\{)(.*?)(?:[)\]]|\\\})", text)
    return _split(found[1], "[,;]") if found else []
