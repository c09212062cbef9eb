"""Read a mathematical expression, and compare it with a reference.

Lists, tuples, intervals, names and units are compared by their parts. Only values that differ as text and are not
plain numbers go to sympy, in a worker process.
"""

import functools
import logging
import re
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from typing import Any, NamedTuple

from vfnb.scoring.graders import numerals, reader
from vfnb.scoring.graders.reader import (
    ALTERNATIVE,
    DENIAL,
    DOUBT,
    FONT,
    HEDGE,
    LONGEST,
    Declaration,
    NoAnswer,
    unreadable,
)

Algebra = Callable[[str, str], bool]
"""Says whether a reference's value equals a reply's."""

_DIGITS = 3_000  # Two exact numbers are equal if their difference is zero to this many digits.
_FUNCTIONS = r"(?:arc)?(?:sin|cos|tan|cot|csc)h?|log|ln|exp|sqrt|pi|gcd|lcm"
_FORMULA = re.compile(
    r"\$\$?[^$]+\$\$?(?!\d)|\\\(.+?\\\)|\\\[.+?\\\]"  # between delimiters
    rf"|\\(?:text|mbox|math|begin|end)\w*\{{[^{{}}]*\}}|\\\w+|\b(?:{_FUNCTIONS})\b",
    re.DOTALL,
)
# An English word, unlike the `ab` of `ab + 1` or the name in `area = 5`.
_WORD = re.compile(r"(?<![\w^{])(?:[A-Za-z]{4,}+|[Aa] (?=[a-z]{3})|[A-Za-z]{2,3}(?= [\w#]|\W*\Z))(?! ?=)")
_COMMENT = re.compile(r"(?:, | \()(?!and\b)(?=[a-z]{2,}[ .])| (?:when|at|in|is) ")  # "$5$, attained at $x = 2$"
_OPTION = re.compile(r"(?:\\\w+\{ ?)?\(([A-J])\)(?: ?\})?(?>(?:\\?[ ,;]|\.?\Z)+)(?![-+*/=^,(]|.*\([A-J]\))")  # (C) 12
# "for all real x" only says what a variable ranges over, unlike "for all odd n". It ends where another answer starts.
_RANGE = re.compile(
    r"""
    (?<=[^ ,(])[ ,(]*
    (?: \bfor\ (?:all|every|any|some|each)\b | \\forall | \b(?:where|with)\ (?=.*\b(?:is|are|in)\b)
      | (?:[,(]|\bfor)\ ?[a-z]\ ?\\in\ ?(?:\\mathbb\ ?)?\{?[ZRNQ]\b )
    (?:(?!\b(?:odd|even|prime|if|not|maybe)\b|,\ ?\d)[^=])*? (?=\Z|\bor\b|(?:[,;]|\band\b)[^,;=]*=)
    """,
    re.VERBOSE,
)
_SPELLINGS = {
    re.compile(r"\\leq(?:slant)?(?![a-z])|<="): r"\\le ",
    re.compile(r"\\geq(?:slant)?(?![a-z])|>="): r"\\ge ",
    re.compile(r"\\mid\b|\\middle ?\|"): "|",
    re.compile(r"\A\{([a-z] ?\|.*)\}\Z"): r"\\{\1\\}",  # {x | x > 0}
    re.compile(r"\A\\langle(.*)\\rangle\Z"): r"(\1)",
    re.compile(r"(?<![^|:]) *([a-z]) *\\neq?(?![a-z]) *([^, ]+?)(?= *(?:\\\})?\Z)"): r"\1<\2 or \1>\2",  # x \ne 5
    re.compile(r"\\varnothing|\\\{ *\\\}"): r"\\emptyset",
    re.compile(r"(?<![^(\[, ])\+ *\\infty|\binfinity\b"): r"\\infty",
    re.compile(r"\A(?:\\mathbb ?\{R\}|[Aa]ll real numbers)\Z"): r"(-\\infty,\\infty)",
    re.compile(r"(?:√|(?<!\\)sqrt) ?(\d+|[A-Za-z]|\([^()]*\)|\{[^{}]*\})"): r"\\sqrt{\1}",
    re.compile(rf"(?<![\\A-Za-z])({_FUNCTIONS})(?![A-Za-z])"): r"\\\1",
    re.compile(r"\A(-?\d\.\d+|1)[eE]\+?(-?)0*(\d+)\Z"): r"\1 \\cdot 10^{\2\3}",  # 1.5e3, but 2e-1 is about e
    re.compile(r"(?<=\d) *(?:\^ ?|\\text)?(\{ *)?(?:st|nd|rd|th)\b(?(1) *\})"): "",  # 7^{th}
    # "The minimum is 5", or "She wins if and only if n > 2".
    re.compile(r"\A(?:\\approx|approximately)|\A[A-Z][a-z]+ (?:[^=,]*? )??(?:is|are|only if):? +(?![a-z]{2})"): "",
    re.compile(r" +"): " ",
    _RANGE: " ",
}

_BRACKET = r"(?P<open>\\\{|[(\[{]|\\begin\b)|(?P<close>\\\}|[)\]}]|\\end\b)"
_SEPARATOR = r"[,;]|\b(?:and|or)\b|\\cup(?![a-z])"
_RELATION = r"[<>]|\\[lg]e(?![a-z])"
_SYMBOL = r"(?:[A-Za-z]|\\(?!pi|infty|log)[a-zA-Z]+)(?: ?_ ?(?:\w|\\[a-z]+|\{[^{}]*\}))?"  # x, \alpha, n_{max}
# A symbol, `\angle ABC`, "maximum" or `f'(x)`.
_NAME = re.compile(rf"(?:\\angle ?)?(?:{_SYMBOL}|[A-Z]{{2,4}}|[A-Za-z ]{{4,}})(?:'| ?\^\{{-1\}})? ?(?:\([\w ,]+\))?")
_NAMED = re.compile(r"([^=<>]+?) ?(?:=|\\in\b|\\approx|(?<=[a-z]{3}) ?:) ?(.+)")  # x = 3, x \in [0, 1], Ann: 3
_ESTIMATE = re.compile(r"\\approx ?(-?\d*\.?\d+) ?(.*)")  # \approx 2.5 cm
_LINES = re.compile(r"(?:\\\{ ?)?\\begin\{(?:aligned|align\*?|cases|array\}\{[lrc]+)\}(.*)\\end\{[a-z*]+\}")
_MATRIX = re.compile(r"(?:\\begin\{[pb]matrix\}|[(\[] ?\\begin\{array\}\{[lrc]+\})([^=]*?)\\end\{\w+\} ?[)\]]?")
_SET = re.compile(r"\\\{(?: ?[a-z] ?(?:\\in ?\\mathbb ?\{?R\}? ?)?[|:])?(.*)\\\}")  # \{1, 2\} or \{x | x < 4\}
_THOUSANDS = re.compile(r"([^,(\[\d]*)([1-9]\d{0,2}(?:[, ]\d{3})+)(?!\d)([^,]*)")  # 1,000 is no list
# Words that end a value. They are surely no variables if they are in \text, long, or a common abbreviation.
_UNIT_START = re.compile(r"(?<=[\w})\]!])(?: ?(?:\\text|°)| [A-Za-z])|(?<=\d)[A-Za-z]{2}")
_UNIT = re.compile(r"(?>(?: ?(?:\\text\{[^{}]*+\}|[A-Za-z]++\.?|°)(?: ?\^(?:\d|\{-?\d\}))?(?: ?/| ?\\cdot)?)+)")
_SURE_UNIT = re.compile(r" ?(?:\\text|°|[A-Za-z]{4}|[ckm]m\b|kg|ft|lb|mph|min|sec|[Dd]ay|deg|sq )")
# As algebra, "seat" would be "east", 4:30 would be 2:15, 1:2:3 would be 1:3:2, and 52_8 would be 52.
_TEXT_ONLY = re.compile(
    r"(?<![\\A-Za-z{])[A-Za-z]{4,}|\A[A-Z]{2,}\Z|'|\A\d\d?:\d\d\b|:.*:|\A\(?\d[\dA-F.]*\)? ?_|\b(?i:or|not|no|yes)\b"
)
# "No" or "No, there is none", but not "No, yes".
_VERDICT = re.compile(r"(yes|no|true|false) ?(?:\Z|[,.;:!(](?!.*\b(?:yes|no\W*\Z|true\W*\Z|false\W*\Z)))", re.I)

# 0.1\overline{6}
_REPEATING = re.compile(r"(?<![\d.])(\d*)\.(\d*)\\(?:overline|bar) ?(?:\{(\d+)\}|(\d))")
# A number that is no script and no argument, unlike those in `\log_2(8)` and `\frac 1 2`.
_FREE = r"(?<![\w^.])(?<!frac )(?<!sqrt )(?<!binom )(?<![_^] )"
# The parser adds neighbouring numbers, as if they were a mixed fraction: 2(3) and "2 3" would be 5.
_PRODUCT = re.compile(rf"({_FREE}\d+|\)) ?(?=[(\[]|\{{\d|\\binom|(?<=\))(?:\\frac|\d))")
_NEIGHBOURS = re.compile(rf"{_FREE}[\d.]+ \d")
# The parser takes `n(n+1)` for a call of the function n.
_CALL = re.compile(r"(?<![\\A-Za-z_^])([a-eik-z]{1,2}) ?(?=\()(?<!ln)")
_TRIGONOMETRY = re.compile(r"\\(?:sin|cos|tan|cot|sec|csc)")


class Expressions:
    """Mathematical expressions, as a kind of answer. If a reference in `right` is in words, so may the answer be."""

    name = "an expression"
    mention = re.compile(r"[\d\\^$=π∞]|\b[a-z] ?[-+*/<>] ?[a-z]\b")

    def __init__(self, right: list[str]) -> None:
        self.words = any(re.fullmatch(r"[A-Za-z]{2}[A-Za-z ,.'-]*|\(?[A-J]\)?", one) for one in right)

    def declared(self, declaration: Declaration) -> str | None:
        if len(declaration.text) > LONGEST:
            raise NoAnswer(f"the {declaration.form} holds more than {LONGEST:,} characters")
        is_box = declaration.form == "box"
        text = numerals.with_unit(declaration) if is_box else reader.claim(declaration).strip("*").rstrip(".,(* ")
        if option := _OPTION.match(text):
            text = option[1] if self.words else text[option.end() :]
        if is_box:
            return text or None
        masked = _masked(text)
        if not re.search(r"\w", text) or (_WORD.match(masked) and not self.words):
            return None
        # A comment that hedges, or gives another number, stays and spoils the answer.
        comment = _COMMENT.search(masked)
        remark = text[comment.start() :] if comment else ""
        is_rival = HEDGE.search(remark) or (re.search(r"\d", remark) and remark.count("=") != 1)
        return text if is_rival else text.removesuffix(remark)

    def undeclared(self, text: str) -> str | None:
        """A text that is all mathematics; or what the closing sentence ends on after "is", opens with or counts."""
        if len(text) <= LONGEST and "\n" not in text and not _WORD.search(_masked(text)):
            return text or None
        in_words = self.words and not self.mention.search(text)
        clause = reader.conclusion(text, reader.Texts.mention if in_words else self.mention)
        ending = clause[reader.skip(numerals.UP_TO_VERB, _masked(clause)) :]
        found = self.declared(Declaration("phrase", ending)) or self.declared(Declaration("phrase", clause))
        quantity = None if found else numerals.Numbers().undeclared(clause)
        # The question said again, as in "Write 3/20 as a decimal", would equal its answer.
        return quantity.written if quantity and (quantity.amount.denominator == 1 or "=" in clause) else found


def normalised(expression: str) -> str:
    """An expression without fonts, spacing or delimiters, and with one spelling for each sign."""
    text = " ".join(FONT.sub(_without_font, reader.plain(expression, keep_fonts=True)).split()).strip(" .")
    if DOUBT.search(text) or (DENIAL.search(text) and not _VERDICT.match(text)):
        return text
    for word, scale in (numerals.SCALES | {"dozen": 12}).items():
        text = text.replace(f" {word}", rf" \cdot {scale}")
    for pattern, replacement in _SPELLINGS.items():
        text = pattern.sub(replacement, text)
    return text.strip(" .,")


@functools.lru_cache(maxsize=4096)
def reference_expression(text: str) -> str:
    """The normalised expression that a reference is or declares."""
    expression, masked = text, _masked(text[:LONGEST])
    is_prose = len(_WORD.findall(masked)) > 3 and (". " in masked or not Expressions.mention.search(text))
    if len(text) > LONGEST or reader.declarations(text) or (is_prose and not _VERDICT.match(text)):
        try:
            kind = Expressions([] if re.search(r"\d", reader.boxed(text) or text) else ["words"])
            found, _ = reader.read(text, kind, fallback=False)
        except NoAnswer:
            raise unreadable(text, "is no single expression", r"Give the answer alone, or in \boxed{}") from None
        # One number may be boxed in two forms.
        amounts = [getattr(numerals.bare_quantity(one), "amount", one) for one in found]
        expression = ", ".join(dict(zip(amounts, found, strict=True)).values())
    # Some data sets escape every backslash twice.
    expression = normalised(expression if "\\begin" in expression else expression.replace("\\\\", "\\"))
    braces = expression.replace("\\{", "").replace("\\}", "")
    is_cut_short = braces.count("{") != braces.count("}") or expression.endswith((*"=^_/\\", "\\frac", " +", " -"))
    if is_cut_short or not re.search(r"\w", expression):
        raise unreadable(text, "cannot be read as mathematics", "Write it in LaTeX, or use vf.graders.exact")
    return expression


def _masked(text: str) -> str:
    """The text with `#` for each character of its formulas and commands, which leaves its prose."""
    return _FORMULA.sub(lambda found: "#" * len(found[0]), text)


def _without_font(found: re.Match[str]) -> str:
    """The content of a font command. A short unit keeps one, or the m of `5\\text{m}` would be a variable."""
    content = FONT.sub(r"\1", found[1]).strip()
    follows_value = re.search(r"(?:[\d})/°]|\\pi|\\cdot) *\Z", found.string[: found.start()][-8:])
    is_short = re.fullmatch(rf"(?!(?:[ei]|or|and|to|if|for|not|{_FUNCTIONS})\Z)[A-Za-z]{{1,3}}(?:[/^].*)?", content)
    return rf"\text{{{content}}}" if follows_value and is_short else f" {content} "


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
        return bool(given_verdict and given_verdict[1].lower() == verdict[1].lower() and not ALTERNATIVE.search(given))
    wanted, offered = _items(right), _items(given)
    names = [item.name for item in offered if item.name]
    is_point = len(wanted) == 1 < len(offered) and _members(wanted[0].values[0]) and not re.search(_RELATION, right)
    has_distinct_names = len({_variable(item.name) for item in wanted} - {""}) == len(wanted) > 1
    # The order of `(1, 2)` and of `x = 1, y = 2` counts, however the reply writes it.
    if (is_point or (has_distinct_names and len(names) < 2)) and not re.search(r"\\\{|\bor\b", given):
        names = [member for name in names for member in _members(name) or [name]]
        order = _members(wanted[0].name) or [item.name for item in wanted]
        is_in_order = len(names) < 2 or names in (sorted(set(names)), order)
        return is_in_order and _same_value(_as_tuple(wanted), _as_tuple(offered), algebra)
    if not wanted or len(wanted) != len(offered):
        return False
    for item in wanted:
        match = next((other for other in offered if _same_item(item, other, algebra)), None)
        if match is None:
            return False
        offered.remove(match)
    return True


def _items(text: str) -> list[Item]:
    """The members of a list, a set or a union, with each solved inequality as an interval."""
    if lines := _LINES.fullmatch(text):
        text = lines[1].replace("&", "").replace("\\\\", ",")
    if grouped := _THOUSANDS.fullmatch(text):
        text = grouped[1] + grouped[2].replace(",", "").replace(" ", "") + grouped[3]
    found = []
    for part in _split(text, _SEPARATOR):
        named = _NAMED.match(part)
        has_name = named and all(map(_NAME.fullmatch, _members(named[1]) or [named[1]]))
        name, value = named.groups() if named and has_name else ("", part)
        inner = _SET.fullmatch(value) if _members(value) else None
        for member in _split(inner[1], _SEPARATOR) if inner else [value]:
            signed = [member.replace("\\pm", sign) for sign in "+-"] if member.count("\\pm") == 1 else [member]
            found += [_item(name, one.removeprefix("+").strip(), part) for one in signed]
    return found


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
    return Item(name, _split(re.sub(r"\\approx[^,]*\Z", "", value), "=") or [value], whole)


def _as_tuple(found: list[Item]) -> str:
    return "=".join(found[0].values) if len(found) == 1 else f"({','.join('='.join(item.values) for item in found)})"


def _variable(name: str) -> str:
    """What tells one name from another. `x_1` and `x_2` are roots, in any order; `n_{max}` is `n`; `f(t)` is `f`."""
    return re.sub(r"\\angle|(?<=\Ax)_\d|_\D.*|(?<=\w)\([a-z,]+\)", "", _key(name)).lower()


def _same_item(right: Item, given: Item, algebra: Algebra) -> bool:
    if _estimates_differ(right.whole, given.whole):
        return False
    has_variables = _variables(" ".join(right.values))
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


def _estimates_differ(right: str, given: str) -> bool:
    r"""Whether the decimals after `\approx`, in one unit, are further apart than the shorter one's last place."""
    one, other = _ESTIMATE.search(right), _ESTIMATE.search(given)
    if not (one and other and _key(one[2]) == _key(other[2])):
        return False
    numbers = [Decimal(found[1]).normalize() for found in (one, other)]
    last_place = max(int(number.as_tuple().exponent) for number in numbers)
    return abs(numbers[0] - numbers[1]) > Decimal(10) ** last_place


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
    if _key(right) == _key(given) or re.match(r"\d\d?:\d\d|[A-Za-z]{4}", right):  # a time, or words
        return _key(right) == _key(given)
    right, right_unit = _without_unit(right, letter_is_unit=False)
    given, given_unit = _without_unit(given, letter_is_unit=not _variables(right))
    if right_unit and given_unit and right_unit != given_unit:
        return False
    spellings = {(right, given)}
    if right.endswith("%") or given.endswith("%"):
        spellings.add((right.rstrip("% "), given.rstrip("% ")))
    return any(_same_amount(*pair, algebra) for pair in spellings)


def _same_amount(right: str, given: str, algebra: Algebra) -> bool:
    if _key(right) == _key(given) or _TEXT_ONLY.search(right) or _TEXT_ONLY.search(given):
        return _key(right) == _key(given)
    one, other = (numerals.quantity_of(numerals.NUMERAL.fullmatch(text)) for text in (right, given))
    # Two plain numbers need no algebra, unless one may be the other rounded.
    is_plain = not set("e%") & set(right + given)
    if one and other and is_plain and (one.amount == other.amount or "." not in right + given):
        return one.amount == other.amount
    return algebra(right, given)


def _without_unit(text: str, *, letter_is_unit: bool) -> tuple[str, str]:
    """A value, and its unit if that is a known one. Bare letters, as in `5 m` or `2 ab`, may be variables."""
    for start in _UNIT_START.finditer(text[:200]):
        value, tail = text[: start.start()], text[start.start() :]
        words = re.sub(r"\\text|\\cdot|[{}]", " ", tail).strip()
        unit = numerals.unit_of(words)
        is_letter_unit = letter_is_unit and unit and tail[0] == " " and tail[1] not in "kn"
        if _UNIT.fullmatch(tail) and (_SURE_UNIT.match(tail) or is_letter_unit):
            is_angle = "°" in tail and _TRIGONOMETRY.search(text)
            return (text, "") if is_angle or HEDGE.search(words) or numerals.ARITHMETIC.search(words) else (value, unit)
    return text, ""


def _variables(text: str) -> set[str]:
    return set(re.findall(r"\\[A-Za-z]+|([A-Za-z])", text)) - {""}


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


def check(right: list[str], given: list[str]) -> bool:
    """Whether the given expressions are a right one. With none, it works out the references, which may be slow."""
    if not given:
        for value in (value for one in right for item in _items(one) for value in item.values):
            _same(value, "1")
        return False
    return any_equal(right, given, _same)


def _same(right: str, given: str) -> bool:
    """Whether two values, or two equations, are equal. What the parser does not know equals nothing."""
    from math_verify import verify
    from sympy import Eq, Expr  # type: ignore[import-untyped]

    # A closing constant is written in either case. Any other letter's case counts: R is not r.
    gold, target = (_parse(re.sub(r"\+ ?C\Z", "+c", text)) for text in (right, given))
    if gold is None or target is None or isinstance(gold, Eq) != isinstance(target, Eq):
        return False
    try:
        if isinstance(gold, Eq):
            ratio = ((gold.lhs - gold.rhs) / (target.lhs - target.rhs)).doit().simplify()
            return bool(ratio.is_number and ratio.is_finite and ratio.is_nonzero)
        if isinstance(gold, Expr) and isinstance(target, Expr) and not (gold.is_Matrix or target.is_Matrix):
            if gold.is_number and target.is_number:
                return _same_number(gold.doit(), target.doit(), right, given)
            if _differ_somewhere(gold.doit(), target.doit()):
                return False
    except (ArithmeticError, AttributeError, NotImplementedError, TypeError, ValueError):
        return False
    # math-verify's own timeouts are off: they would report a slow comparison as a wrong answer.
    return bool(verify(gold, target, timeout_seconds=None))


@functools.cache
def warm_up() -> None:
    """Import sympy and the parser, which takes seconds."""
    logging.getLogger("math_verify").setLevel(logging.ERROR)
    _same("(x+1)^2", "x^2+2x+1")


def _same_number(gold: Any, target: Any, right: str, given: str) -> bool:
    """Exact numbers must be equal. A decimal may be the other number rounded, if it has enough digits."""
    if not (gold.is_finite and target.is_finite):
        return bool(gold == target and gold.is_extended_real)
    if not _is_nonzero(gold - target):
        return True
    error, size = abs((gold - target).evalf(30)), abs(gold.evalf(30))
    decimals = [max(map(len, re.findall(r"\.(\d+)", text)), default=0) for text in (right, given)]
    places = min(filter(None, decimals), default=0)
    # A reference such as 1.25 is likely to be exact, and a reply in decimals could have been rounded as it was.
    is_rounded_reference = gold.is_Rational and gold.q > 20 and not decimals[1] and size * 10**places >= 100
    has_enough_digits = (places >= 2 and is_rounded_reference) or (places >= 6 and error <= size / 1000)
    # The last digit of a printed float may be off.
    return bool(has_enough_digits and (error * 10**places <= 0.5 or error <= size * 1e-15))


def _differ_somewhere(gold: Any, target: Any) -> bool:
    """Whether they differ at one point. This is quicker than algebra, and sees a difference however small."""
    variables = sorted(gold.free_symbols | target.free_symbols, key=str)
    difference = (gold - target).subs({variable: 3 + 2 * index for index, variable in enumerate(variables)})
    return bool(difference.is_number and difference.is_finite and _is_nonzero(difference))


def _is_nonzero(number: Any) -> bool:
    """Whether a number is surely not zero. A zero that sympy cannot prove is tiny, with no significant digits."""
    parts = number.evalf(15, maxn=_DIGITS).as_real_imag()
    return any(part != 0 and (part.is_comparable or abs(part) * 10 ** (_DIGITS // 2) > 1) for part in parts)


@functools.lru_cache(maxsize=1024)
def _parse(text: str) -> Any:
    from latex2sympy2_extended import NormalizationConfig, latex2sympy  # type: ignore[import-untyped]
    from latex2sympy2_extended.latex2sympy2 import ConversionConfig  # type: ignore[import-untyped]
    from sympy import Float, I, Rational, Symbol

    if _NEIGHBOURS.search(text):
        return None
    text = re.sub(r"([\d.]+) ?°", r"\\frac{\1\\pi}{180}" if _TRIGONOMETRY.search(text) else r"\1", text)
    text = _REPEATING.sub(_as_fraction, text)
    text = _CALL.sub(r"\1 \\cdot ", _PRODUCT.sub(r"\1 \\cdot ", text)).replace("%", r"/100")
    try:
        parsed = latex2sympy(
            text,
            normalization_config=NormalizationConfig(malformed_operators=True, nits=True, boxed="none"),
            conversion_config=ConversionConfig(lowercase_symbols=False),
        )
        exact = {decimal: Rational(str(decimal)) for decimal in parsed.atoms(Float)}
        imaginary = {symbol: I for symbol in parsed.free_symbols if isinstance(symbol, Symbol) and symbol.name == "i"}
        return parsed.xreplace(exact | imaginary) if exact or imaginary else parsed
    except Exception:  # The parser raises nothing more specific.
        return None


def _as_fraction(found: re.Match[str]) -> str:
    whole, fixed, cycle = found[1], found[2], found[3] or found[4]
    value = Fraction(f"0{whole}.{fixed}0") + Fraction(int(cycle), (10 ** len(cycle) - 1) * 10 ** len(fixed))
    return rf"\frac{{{value.numerator}}}{{{value.denominator}}}"
