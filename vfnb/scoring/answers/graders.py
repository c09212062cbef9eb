"""The graders that compare a reply's final answer with a reference."""

import functools
import importlib.util
import re
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from typing import Any, TypeVar, cast

from vfnb.records.trace import Score
from vfnb.scoring.answers import algebra, equality, expressions, json_values, numerals, schemas, texts
from vfnb.scoring.answers.declarations import boxed, tag
from vfnb.scoring.answers.letters import DEFAULT_LETTERS, Letters
from vfnb.scoring.answers.reader import Kind, NoAnswer, quoted, read
from vfnb.scoring.answers.references import references, unreadable
from vfnb.scoring.answers.thinking import without_thinking
from vfnb.support.importing import require

T = TypeVar("T")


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
    right = texts.reference_texts(answer)
    same = str.__eq__ if strict else functools.partial(texts.same, case_sensitive=case_sensitive)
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

    The final number is the last one declared outside thinking, in a box, in an `<answer>` tag or after `####`,
    `Answer:` or `the answer is`; or else the one that the last sentence with a number arrives at. With `require_box`
    only `\boxed{…}` counts. A hedge (`41 or 42`, a list, a bound) scores 0, and so does an expression (`2\pi`, `6*7`).

    It reads `-$1,250.50`, `1/2`, `1\frac{1}{2}`, `3e8`, `3 \times 10^8` and `2 million`. A unit may be left out, but
    `5 cm` is not `5 km`; `50%` equals both 50 and 0.5. The comparison is exact, unless the error is within `tolerance`
    or within `rel_tolerance` times the reference.

    `answer` is a number, its text, a worked solution that declares it (`#### 18`), or a list of right answers. One
    that is missing or is not a single number raises ValueError.

    >>> number("So she makes **$18** every day.", "9 * 2 = 18\n#### 18").value, number("maybe 41, or 42", 42).value
    (1.0, 0.0)
    """
    limits = _allowance("tolerance", tolerance), _allowance("rel_tolerance", rel_tolerance)
    right = [meaning for one in references(answer) for meaning in numerals.meanings(one)]

    def is_right(offered: list[numerals.Quantity]) -> bool:
        return any(all(given.is_close(one, *limits) for given in offered) for one in right)

    return _grade(reply, numerals.Numbers(), is_right, require_box)


def choice(reply: str | None, answer: object, *, letters: str = DEFAULT_LETTERS, require_box: bool = False) -> Score:
    """1 if the reply picks the option with the reference's letter, else 0.

    The pick is the last one declared outside thinking, in a box, in an `<answer>` tag or after `Answer:` or `the
    answer is`; or else a letter that opens the reply (`B`, `b) Paris`) or that its last paragraph puts forward (`B is
    correct`, `I pick B`). The words "A" and "I" are not picks, nor is an option's text alone. Several picks score 0.

    `answer` is one of `letters`, or a list of which any one is right. Anything else raises ValueError, including an
    index, which could count from 0 or from 1.

    >>> choice("A is tempting, but the answer is (C).", "C").value, choice("B or C", "C").value
    (1.0, 0.0)
    """
    kind = Letters(letters)
    right = [{kind.reference(one)} for one in references(answer)]
    return _grade(reply, kind, lambda picks: set(picks) in right, require_box)


def math(reply: str | None, answer: object, *, require_box: bool = False, timeout: float = 10.0) -> Score:
    r"""1 if the reply's final expression equals the reference, else 0.

    The final expression is the last one declared, as for `number`; or else the one that the last sentence with any
    mathematics arrives at. With `require_box` only `\boxed{…}` counts. Boxes side by side are one list of answers.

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
        if equality.any_equal(right, given, put_off):
            return True
        return bool(unsettled) and _in_worker(algebra.check, right, given, timeout, algebra.warm_up)

    has_words = any(re.fullmatch(r"[A-Za-z]{2}[A-Za-z ,.'-]*|\(?[A-J]\)?", one) for one in right)
    return _grade(reply, expressions.Expressions(words=has_words), is_right, require_box)


def regex(reply: str | None, answer: object, *, case_sensitive: bool = False, timeout: float = 10.0) -> Score:
    r"""1 if the whole final answer matches the regular expression `answer`, or any of a list of them, else 0.

    The final answer is as for `exact`. A pattern that does not compile raises ValueError. Some patterns backtrack
    without end, so the match runs in a worker process, and scores 0 after `timeout` seconds of CPU time.

    >>> regex("<answer>Colour</answer>", "colou?r").value, regex("not a colour", "colou?r").value
    (1.0, 0.0)
    """
    _check_timeout(timeout)
    sources = [one if isinstance(one, str) else re.escape(str(one)) for one in references(answer)]
    patterns = [_compiled(source, case_sensitive) for source in sources]

    def is_right(offered: list[str]) -> bool:
        # The pattern may take in a label, as `Answer: \d+` does.
        labelled = [] if boxed(reply) or tag(reply) else [without_thinking(reply) or ""]
        spellings = [*texts.layers(offered[0]), *labelled]
        return len(set(offered)) == 1 and _in_worker(_any_match, patterns, spellings, timeout)

    return _grade(reply, texts.Texts(sources), is_right)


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
    right = schemas.reference_schemas(answer)
    try:
        given = json_values.offered(reply)
        misfit = _in_worker(schemas.misfit, right, given, timeout, schemas.library)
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
    right = texts.reference_texts(answer)
    if not all(map(texts.words, right)):
        raise unreadable(answer, "has no words", "Use vf.graders.exact")
    return _grade_text(reply, right, texts.overlap)


def _grade(reply: str | None, kind: Kind[T], score: Callable[[list[T]], float], require_box: bool = False) -> Score:
    """The score for all the answers that a reply offers, with what was read."""
    try:
        offered, where = read(reply, kind, require_box=require_box)
        return Score(score(offered), f"read {quoted(*offered)} {where}")
    except NoAnswer as why:
        return Score(0, str(why))


def _grade_text(reply: str | None, right: list[str], compare: Callable[[str, str], float]) -> Score:
    if without_thinking(reply) in right:
        return Score(1, "the whole reply is the reference")

    def score(offered: list[str]) -> float:
        return max(min(compare(given, one) for given in offered) for one in right)

    return _grade(reply, texts.Texts(right), score)


def _allowance(name: str, value: object) -> Fraction | int:
    amount = 0 if value == 0 else numerals.exact_value(value)
    if amount is None or amount < 0:
        raise ValueError(f"{name} must be a finite number, 0 or more, not {value!r}.")
    return amount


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
        failure = str(error)
    try:
        call_in_shared_worker(functools.partial(check, right, []), timeout, prepare)
    except (TimeoutError, WorkerFailure) as error:
        raise unreadable(right, f"cannot be checked ({error})", "Simplify it, or raise timeout=") from None
    raise NoAnswer(f"the answer could not be checked: {failure[:160]}")


def _check_timeout(timeout: object) -> None:
    if not isinstance(timeout, int | float) or not timeout > 0:
        raise ValueError(f"timeout must be a number of seconds above 0, not {timeout!r}.")


def _any_match(patterns: list[re.Pattern[str]], spellings: list[str]) -> bool:
    return any(pattern.fullmatch(text) for pattern in patterns for text in spellings)


def _compiled(pattern: str, case_sensitive: bool) -> re.Pattern[str]:
    try:
        return re.compile(pattern, 0 if case_sensitive else re.IGNORECASE)
    except re.error as error:
        raise unreadable(pattern, f"is no regular expression ({error})", "Escape its special characters") from None


def _check_math_is_installed() -> None:
    # Only the workers import it.
    if importlib.util.find_spec("math_verify") is None:
        require("math_verify", extra="math", purpose="vf.graders.math")


math.__vfnb_check__ = _check_math_is_installed  # type: ignore[attr-defined]
json_schema.__vfnb_check__ = schemas.library  # type: ignore[attr-defined]
