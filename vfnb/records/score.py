"""A score, with the reason for it."""

import math
import numbers
from typing import Any, Self

from vfnb.records.errors import savable
from vfnb.support.text import one_line


class Score(float):
    """A score that says why. A reward or metric may return it, and `run.rewards` shows its `reason`.

    It is a float, so it compares and adds as one. Arithmetic gives a plain float, without the reason.

    >>> def brief(reply): return vf.Score(len(reply) < 400, f"{len(reply)} characters")
    """

    __slots__ = ("reason",)
    reason: str

    def __new__(cls, value: float, reason: str) -> Self:
        score = super().__new__(cls, as_score(value))
        score.reason = str(reason)
        return score

    @property
    def value(self) -> float:
        """The number alone."""
        return float(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Score, (self.value, self.reason)

    def __str__(self) -> str:
        return str(self.value)

    def __repr__(self) -> str:
        return f"Score({self.value}, {self.reason!r})"


def reason_of(value: object) -> str | None:
    """The reason of what a signal returned, ready to be saved."""
    return savable(value.reason) if isinstance(value, Score) else None


def as_score(value: Any) -> float:
    """A number or bool as a finite float. Anything else raises, numeric text included."""
    if type(value) not in (float, int, bool):
        if getattr(value, "shape", None) == () and hasattr(value, "item"):
            value = value.item()
        if not isinstance(value, numbers.Number) or isinstance(value, complex):
            raise TypeError(f"a score must be a number or a bool, not {one_line(repr(value), 60)}")
    score = float(value)
    # Beyond this a weighted sum or a variance could overflow, and a row with an infinite reward cannot be saved.
    if not -1e100 <= score <= 1e100:
        raise ValueError(f"a score must be {'within ±1e100' if math.isfinite(score) else 'finite'}, not {score}")
    return score
