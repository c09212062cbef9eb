"""What an episode with a missing reward could have scored, going by what other episodes did."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from vfnb.records.owners import Owner, owner_of_missing_score
from vfnb.store.reader import Row

_TOTAL = None
"""The key of a trace's whole reward, beside the rewards' names."""
_FINALIZE = "finalize"


class Parts(NamedTuple):
    """One trace's reward, taken apart."""

    known: float
    """The weighted sum of the rewards that scored."""
    missing: tuple[str | None, ...]
    seen: dict[str | None, float]
    """Each value that it has, under each name by which another trace could be missing it."""


def parts_of(trace: Row, row: Row, name: str | None) -> Parts:
    """With `name`, the parts of that one reward, unweighted."""
    rewards: dict[str, Row | None] = {} if row["status"] == "failed" else trace["rewards"]
    if name is not None:
        reward = rewards.get(name)
        return Parts(reward["score"], (), {_TOTAL: reward["score"]}) if reward else Parts(0.0, (_TOTAL,), {})
    seen: dict[str | None, float] = {key: _value(reward) for key, reward in rewards.items() if reward}
    known = math.fsum(seen.values())
    missing = tuple(key for key, reward in rewards.items() if not reward)
    for key, signal in trace.get("signals", {}).items():
        # A reward that gives several scores is missing under its own name when it fails.
        own_name = key.partition("/")[2]
        if signal["rewards"] and own_name not in rewards and all(given in seen for given in signal["rewards"]):
            seen[own_name] = math.fsum(seen[given] for given in signal["rewards"])
    if trace["status"] != "scored" or not rewards:
        return Parts(known, missing or (_TOTAL,), seen)
    if own := trace.get("own_scores"):
        seen[_FINALIZE] = known - math.fsum(_value(reward) for reward in own["rewards"].values() if reward)
    return Parts(known, (), seen | {_TOTAL: known})


def owner_of_missing(traces: list[Row], row: Row) -> Owner | None:
    """Whose fault it is that these traces of a row have no score. One that only waits for another trace has none."""
    own = [*row["errors"], *(error for trace in traces for error in trace["errors"])]
    if row["status"] != "failed":
        return owner_of_missing_score(own, has_failed=False)
    every = [*row["errors"], *(error for trace in row["traces"] for error in trace["errors"])]
    if owner_of_missing_score(every, has_failed=True) == "outside":
        return "outside"
    return owner_of_missing_score(own, has_failed=True)


class Ranges:
    """The lowest and the highest value that each reward has had."""

    def __init__(self, parts: Iterable[Parts]) -> None:
        self._ranges: dict[str | None, tuple[float, float]] = {}
        for part in parts:
            for name, value in part.seen.items():
                low, high = self._ranges.get(name, (value, value))
                self._ranges[name] = min(low, value), max(high, value)

    def bounds(self, parts: Sequence[Parts]) -> tuple[float, float]:
        """The least and the most that the mean of these traces could be. NaN where nothing was scored."""
        lows, highs = zip(*map(self._bounds, parts or [Parts(0.0, (_TOTAL,), {})]), strict=True)
        return math.fsum(lows) / len(lows), math.fsum(highs) / len(highs)

    def _bounds(self, part: Parts) -> tuple[float, float]:
        if _TOTAL in part.missing or any(name not in self._ranges for name in part.missing):
            return self._ranges.get(_TOTAL, (math.nan, math.nan))
        ranges = [self._ranges[name] for name in part.missing]
        return part.known + math.fsum(low for low, _ in ranges), part.known + math.fsum(high for _, high in ranges)


def _value(reward: Row) -> float:
    return float(reward["score"] * reward["weight"])
