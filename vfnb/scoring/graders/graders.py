"""The graders that compare a reply's final answer with a reference."""

import functools
import importlib.util
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Mapping
from decimal import Decimal
from fractions import Fraction
from math import isfinite
from numbers import Real
from typing import Any, TypeVar, cast

from vfnb.records.trace import Score
from vfnb.scoring.graders import expressions, json_values, numerals, reader
from vfnb.scoring.graders.reader import (
    DEFAULT_LETTERS,
    LONGEST,
    Kind,
    NoAnswer,
    declarations,
    quoted,
    read,
    references,
    unreadable,
)
from vfnb.scoring.graders.thinking import without_thinking
from vfnb.support.importing import require

T = TypeVar("T")

_MAX_LAYERS = 6
_SHORT_REFERENCE = 20
_LONGEST_READING = 60
_READING = re.compile(r"read “(.*?)” (?:in the |after “|with no declaration)")
# One layer of decoration: emphasis, quotes, the delimiters of mathematics, a font, or a full stop.
_DECORATED = re.compile(
    r"""([*`"'$])(.+)\1|[“‘«](.+)[”’»]|\\[(\[](.+)\\[)\]]|\\(?:text|textbf|mathrm|mathbf)\{(.+)\}|(.*[^.])[.。]""", re.S
)
# Chinese and Japanese have no spaces, so each character counts as a word.
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
_SIGNED_NUMBER = r"(?<![\w.])-?(?:\d++(?>(?:[.,]\d++)*)|\.\d++)"
_OPTION_AND_TEXT = re.compile(r"(?:option |choice )?[(\[]?([a-z])(?:[.):\]]{0,2}|[.):\]] .*)", re.I)


def exact(reply: str | None, answer: object, *, case_sensitive: bool = False, strict: bool = False) -> Score:
    """1 if the final answer is the reference text, else 0. This is never a substring match.

    The final answer is the last one declared outside thinking, in a box, in an `<answer>` tag or after `####`,
    `Answer:` or `the answer is`; or else the whole reply. Surrounding white space never counts. Nor do a closing full
    stop, quotes, bold or `$…$` around the reply's answer, the brackets of `(A)`, or letter case unless
    `case_sensitive`. With `strict`, all of those count. Answers offered as alternatives score 0.

    `answer` may be a list of right answers. One that is missing or empty raises ValueError.

    >>> exact("So the answer is **Paris**.", "paris").value, exact("It is Paris", "Paris").value
    (1.0, 0.0)
    """
    right = _reference_texts(answer)
    same = str.__eq__ if strict else functools.partial(_same_text, case_sensitive=case_sensitive)
    return _grade_text(reply, right, same)


def number(
    reply: str | None,
    answer: object,
    *,
    tolerance: float = 0.0,
    rel_tolerance: float = 0.0,
    require_box: bool = False,
) -> Score:
    r"""1 if the reply's final number equals the reference, else 0.

    The final number is the last one declared, as for `exact`, or else the one that the closing sentence arrives at.
    With `require_box` only `\boxed{…}` counts. A hedge (`41 or 42`, a bound) or an expression (`6*7`) scores 0.

    It reads `-$1,250.50`, `1/2`, `1\frac{1}{2}`, `3e8`, `3 \times 10^8` and `2 million`. A unit may be left out, but
    `5 cm` is not `5 km`; `50%` equals both 50 and 0.5. The comparison is exact, unless the error is within `tolerance`
    or within `rel_tolerance` times the reference.

    `answer` is a number, its text, a worked solution that declares it (`#### 18`), or a list of right answers. One
    that is missing or is not a single number raises ValueError.

    >>> number("So she makes **$18** every day.", "9 * 2 = 18\n#### 18").value, number("maybe 41, or 42", 42).value
    (1.0, 0.0)
    """
    limits = _allowance("tolerance", tolerance), _allowance("rel_tolerance", rel_tolerance)
    right = [meaning for one in references(answer) for meaning in _reference_numbers(one)]

    def is_right(offered: list[numerals.Quantity]) -> bool:
        return any(all(given.is_close(one, *limits) for given in offered) for one in right)

    return _grade(reply, numerals.Numbers(), is_right, require_box)


def choice(reply: str | None, answer: object, *, letters: str = DEFAULT_LETTERS, require_box: bool = False) -> Score:
    """1 if the reply picks the option with the reference's letter, else 0.

    The pick is the last one declared, as for `exact`, or else a letter that opens the reply (`b) Paris`) or that its
    last paragraph puts forward (`I pick B`). An option's text alone is no pick, and several picks score 0.

    `answer` is one of `letters`, or a list of which any one is right. Anything else raises ValueError, including an
    index, which could count from 0 or from 1.

    >>> choice("A is tempting, but the answer is (C).", "C").value, choice("B or C", "C").value
    (1.0, 0.0)
    """
    kind = reader.Letters(letters)
    right = [{_reference_letter(one, kind.letters)} for one in references(answer)]
    return _grade(reply, kind, lambda picks: set(picks) in right, require_box)


def math(reply: str | None, answer: object, *, require_box: bool = False, timeout: float = 10.0) -> Score:
    r"""1 if the reply's final expression equals the reference, else 0.

    The final expression is the last one declared, as for `number`; or else the one that the last sentence with any
    mathematics arrives at. With `require_box` only `\boxed{…}` counts. Boxes in one sentence are one list of answers.

    Lists and sets match in any order, tuples in theirs, and an inequality matches its interval. A name (`x = 3`) or a
    unit may be left out, but must not be another one.

    `answer` is an expression, a solution that boxes or declares it, or a list of right answers. Algebra runs in a
    worker process. A reply that needs more than `timeout` seconds of CPU time scores 0; a reference that does raises
    ValueError. It needs the `math` extra.

    >>> math(r"So $\boxed{0.5}$.", r"\frac{1}{2}").value, math(r"\boxed{(3, \pi)}", "3").value
    (1.0, 0.0)
    """
    _check_math_is_installed()
    _check_timeout(timeout)
    written = (f"{Decimal(str(one)):f}" if isinstance(one, float | Decimal) else str(one) for one in references(answer))
    right = [expressions.reference_expression(text.strip()) for text in written]

    def is_right(offered: list[str]) -> bool:
        given = [expressions.normalised(one) for one in dict.fromkeys(offered)]
        unsettled = []

        def put_off(*values: str) -> bool:
            unsettled.append(values)
            return False

        # Text and plain numbers mostly settle it, with no worker.
        if expressions.any_equal(right, given, put_off):
            return True
        return bool(unsettled) and _in_worker(expressions.check, right, given, timeout, expressions.warm_up)

    return _grade(reply, expressions.Expressions(right), is_right, require_box)


def regex(reply: str | None, answer: object, *, case_sensitive: bool = False, timeout: float = 10.0) -> Score:
    r"""1 if the whole final answer matches the regular expression `answer`, or any of a list of them, else 0.

    The final answer is as for `exact`. A pattern that does not compile raises ValueError. Some patterns backtrack
    without end, so the match runs in a worker process, and scores 0 after `timeout` seconds of CPU time.

    >>> regex("<answer>Colour</answer>", "colou?r").value, regex("not a colour", "colou?r").value
    (1.0, 0.0)
    """
    _check_timeout(timeout)
    sources = [one if isinstance(one, str) else re.escape(str(one)) for one in references(answer)]
    try:
        patterns = [re.compile(source, 0 if case_sensitive else re.IGNORECASE) for source in sources]
    except re.error as error:
        raise unreadable(answer, f"is no regular expression ({error})", "Escape its special characters") from None

    def is_right(offered: list[str]) -> bool:
        # The pattern may take in a label, as `Answer: \d+` does.
        labelled = [] if reader.boxed(reply) or reader.tag(reply) else [without_thinking(reply) or ""]
        spellings = [*layers(offered[0]), *labelled]
        return len(set(offered)) == 1 and _in_worker(_any_match, patterns, spellings, timeout)

    return _grade(reply, reader.Texts(sources), is_right)


def json_schema(reply: str | None, answer: object, *, timeout: float = 10.0) -> Score:
    """1 if the reply's last JSON object or array fits the schema `answer`, else 0.

    A reply that is nothing but a JSON number or string counts too. `answer` is a dict, its JSON text, or a list of
    schemas of which any will do. One that is no valid schema, or has a misspelt keyword or a `$ref` to another
    document, raises ValueError. The formats `date`, `email`, `ipv4`, `ipv6` and `uuid` are checked. `timeout` is as
    for `regex`. It needs the `schema` extra.

    >>> json_schema('Here: {"age": 7}', {"type": "object", "required": ["age"]}).value
    1.0
    """
    _check_timeout(timeout)
    right = json_values.reference_schemas(answer)
    try:
        given = json_values.offered(reply)
        misfit = _in_worker(json_values.misfit, right, given, timeout, json_values.library)
    except NoAnswer as why:
        return Score(0, str(why))
    return Score(misfit is None, f"read {quoted(given)} as JSON: {misfit or 'it fits'}")


def similarity(reply: str | None, answer: object) -> Score:
    """From 0 to 1: the F1 overlap of the final answer's words with the reference's, or the best of a list.

    The final answer is as for `exact`. Letter case, punctuation and word order do not count, and extra words lower the
    score. Against a reference of up to 20 words, a denial or an "or" that the reference lacks scores 0.

    >>> similarity("Red fox", "red hen").value
    0.5
    """
    right = _reference_texts(answer)
    if not all(map(_words, right)):
        raise unreadable(answer, "has no words", "Use vf.graders.exact")
    return _grade_text(reply, right, _overlap)


def _grade(reply: str | None, kind: Kind[T], score: Callable[[list[T]], float], require_box: bool = False) -> Score:
    """The score for all the answers that a reply offers, with what was read."""
    try:
        offered, where = read(reply, kind, require_box=require_box)
        return Score(score(offered), f"read {quoted(*offered)} {where}")
    except NoAnswer as why:
        return Score(0, str(why))


def answer_read(reasons: Mapping[str, str | None], reply: str) -> tuple[str | None, str | None]:
    """The reward among these that is a grader, and the answer that its reason says it read.

    If none is, the answer is what the reply declares, or a short reply itself.
    """
    for name, reason in reasons.items():
        if found := _READING.match(reason or ""):
            # One that was cut short may differ from another in what was cut.
            return name, None if found[1].endswith("…") else found[1]
    text = without_thinking(reply) or ""
    declared = declarations(text)
    answer = (declared[-1].text if declared else text).strip()
    return None, answer if 0 < len(answer) <= _LONGEST_READING and "\n" not in answer else None


def _grade_text(reply: str | None, right: list[str], compare: Callable[[str, str], float]) -> Score:
    if without_thinking(reply) in right:
        return Score(1, "the whole reply is the reference")

    def score(offered: list[str]) -> float:
        return max(min(compare(given, one) for given in offered) for one in right)

    return _grade(reply, reader.Texts(right), score)


def _reference_texts(answer: object) -> list[str]:
    """The right answers. Their quotes and marks stay, as they may be the point."""
    texts = []
    for one in references(answer):
        text = reader.boxed(str(one)) or reader.tag(str(one)) or without_thinking(str(one))
        if text is None:
            raise unreadable(one, "has no final answer", "Give the answer alone, or a list of right answers")
        # A column of integers with one gap in it is read as floats.
        texts += [text] if isinstance(one, str) else [text, text.removesuffix(".0")]
    return texts


def _words(text: str) -> Counter[str]:
    """A text's words. A number keeps its sign and point, `C++` its marks, and a letter its accents."""
    text = _comparable(text, False)
    marks = "".join(sorted(character for character in set(text) if unicodedata.category(character)[0] == "M"))
    letter = rf"(?![{_UNSPACED}])[\w{marks}]"
    return Counter(re.findall(rf"[{_UNSPACED}]|{_SIGNED_NUMBER}(?!{letter})|(?>(?:{letter})+)(?:[+#]++(?!\w))?", text))


def _comparable(text: str, case_sensitive: bool) -> str:
    text = re.sub(r"\A\(([A-Za-z])\)\Z", r"\1", text).replace("−", "-").replace("’", "'")
    text = text if case_sensitive else text.casefold()
    # Composing takes quadratic time on long runs of combining marks.
    return unicodedata.normalize("NFC", text) if len(text) <= LONGEST else text


def layers(text: str) -> list[str]:
    """The text, and what is left as each layer of decoration comes off it."""
    found = [text]
    while len(found) <= _MAX_LAYERS and (decorated := _DECORATED.fullmatch(found[-1])):
        found.append(decorated[decorated.lastindex or 0].strip())
    return found


def _same_text(given: str, right: str, *, case_sensitive: bool) -> bool:
    spellings = layers(right)[:2] if right.startswith("\\text{") or right.endswith((".", "。")) else [right]
    wanted = {_comparable(text, case_sensitive) for text in spellings}
    return any(_comparable(text, case_sensitive) in wanted for text in layers(given))


def _overlap(given: str, right: str) -> float:
    """The F1 of two texts' words. Only in a short reference is a "not" or an "or" sure to bear on the whole."""
    given_words, right_words = _words(given), _words(right)
    denies = bool(reader.DENIAL.search(given)) != bool(reader.DENIAL.search(right))
    hedges = reader.ALTERNATIVE.search(given) and not reader.ALTERNATIVE.search(right)
    if (denies or hedges) and right_words.total() <= _SHORT_REFERENCE:
        return 0.0
    return 2 * (given_words & right_words).total() / (given_words.total() + right_words.total())


def _reference_letter(answer: object, letters: str) -> str:
    bare = _OPTION_AND_TEXT.fullmatch(reader.plain(str(answer)))
    letter = bare[1].upper() if bare else reader.choice(str(answer), letters)
    if letter is None or letter not in letters:
        fix = "Name every option in letters=. An index may count from 0 or 1, so convert it: 'ABCD'[index]"
        raise unreadable(answer, f"is not one of the letters {letters}", fix)
    return letter


def _reference_numbers(answer: object) -> list[numerals.Quantity]:
    """The numbers that one reference stands for. The float 1/3 also means a third."""
    quantity = _written_number(str(answer))
    if isinstance(answer, float) and float(quantity.amount.limit_denominator(10_000)) == answer:
        return [quantity, numerals.Quantity(quantity.amount.limit_denominator(10_000))]
    return [quantity]


@functools.lru_cache(maxsize=4096)
def _written_number(answer: str) -> numerals.Quantity:
    quantity = None if "\n" in answer.strip() else numerals.bare_quantity(answer)
    try:
        if quantity:
            return numerals.in_currency(quantity, answer)
        return numerals.only(read(answer, numerals.Numbers(), fallback=False)[0])
    except NoAnswer:
        cause = "is not one plain number" if numerals.Numbers.mention.search(answer) else "has no number in it"
        fix = "Check that answer= names a column of numbers, or of solutions that end in '#### 18' or a box"
        raise unreadable(answer, cause, fix) from None


def _allowance(name: str, value: object) -> Fraction | int:
    """A tolerance as a fraction. A float means the decimal that it prints as: 0.1, not its binary neighbour."""
    if value is True or not isinstance(value, float | Real | Decimal) or not isfinite(value) or value < 0:
        raise ValueError(f"{name} must be a finite number, 0 or more, not {value!r}.")
    return Fraction(str(value)) if value else 0


def _in_worker(
    check: Callable[..., T], right: Any, given: Any, timeout: float, prepare: Callable[[], Any] = tuple
) -> T:
    """The result of `check(right, given)`. If it fails the reply is to blame, unless it also fails with nothing given.

    A thread would not do: these checks hold the interpreter's lock, so a slow one would freeze the kernel.
    """
    from vfnb.support.processes import WorkerFailure, call_in_shared_worker

    try:
        return cast(T, call_in_shared_worker(functools.partial(check, right, given), timeout, prepare))
    except (TimeoutError, WorkerFailure) as error:
        try:
            call_in_shared_worker(functools.partial(check, right, []), timeout, prepare)
        except (TimeoutError, WorkerFailure) as cause:
            raise unreadable(right, f"cannot be checked ({cause})", "Simplify it, or raise timeout=") from None
        raise NoAnswer(f"the answer could not be checked: {str(error)[:160]}") from None


def _check_timeout(timeout: object) -> None:
    if not isinstance(timeout, int | float) or not timeout > 0:
        raise ValueError(f"timeout must be a number of seconds above 0, not {timeout!r}.")


def _any_match(patterns: list[re.Pattern[str]], spellings: list[str]) -> bool:
    return any(pattern.fullmatch(text) for pattern in patterns for text in spellings)


def _check_math_is_installed() -> None:
    # Only the workers import it.
    if importlib.util.find_spec("math_verify") is None:
        require("math_verify", extra="math", purpose="vf.graders.math")


math.__vfnb_check__ = _check_math_is_installed  # type: ignore[attr-defined]
json_schema.__vfnb_check__ = json_values.library  # type: ignore[attr-defined]
