"""Check reference answers. One that cannot be read is the data set's fault, so it raises and never scores 0."""

import reprlib
from decimal import Decimal
from numbers import Rational, Real


def references(answer: object) -> list[object]:
    """The right answers: the members of a collection, or the one value."""
    is_array = getattr(answer, "ndim", 0) == 1  # list columns of Parquet files arrive as arrays
    answers = list(answer) if isinstance(answer, list | tuple | set | frozenset) or is_array else [answer]  # type: ignore[call-overload]
    if not answers:
        raise unreadable(answer, "is empty", "Give at least one right answer")
    for one in answers:
        _check(one)
    return answers


def is_boolean(answer: object) -> bool:
    return isinstance(answer, bool) or getattr(getattr(answer, "dtype", None), "kind", None) == "b"


def unreadable(answer: object, cause: str, fix: str) -> ValueError:
    return ValueError(f"The reference answer {reprlib.repr(answer)} {cause}. {fix}.")


def _check(answer: object) -> None:
    if answer is None or (isinstance(answer, str) and not answer.strip()):
        raise unreadable(answer, "is missing", "Fill it in or drop the task, and check that answer= names its column")
    if isinstance(answer, str | Rational) or is_boolean(answer):
        return
    if not isinstance(answer, Real | Decimal):
        raise unreadable(answer, f"is a {type(answer).__name__}", "Give text, a number or a list of them")
    if not Decimal(str(answer)).is_finite():
        raise unreadable(answer, "is missing or not finite", "Fill it in or drop the task")
