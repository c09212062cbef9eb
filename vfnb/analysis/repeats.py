"""A replay with `repeats` has several rows for each episode. They become one score before any statistic."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeVar

from vfnb.analysis.missing import Parts
from vfnb.records.episode import Slot
from vfnb.records.owners import Owner
from vfnb.store import layout
from vfnb.store.saved_run import SavedRun

T = TypeVar("T")

_PRECEDENCE = ("scored", "failed", "unscored", "dropped", "skipped")


class Outcome(NamedTuple):
    slot: Slot
    task_idx: int
    status: str
    """An episode's status, or `skipped` where the chosen reward or role does not apply."""
    reward: float
    unscored_repeats: int = 0
    """Repeats that gave no score, where others did."""
    parts: tuple[Parts, ...] = ()
    """What each of its traces did and did not score. It may be empty where no score of the run is missing."""
    owner: Owner | None = None
    """Whose fault it is that there is no score."""
    bounds: tuple[float, float] | None = None
    """The least and the most that it could have scored, where the owner is unknown."""

    @property
    def known(self) -> float:
        """The total of those rewards that did score."""
        return math.fsum(part.known for part in self.parts) / len(self.parts) if self.parts else 0.0


def repeats_of(run: SavedRun) -> int:
    if (run.path / layout.MANIFEST).exists():
        return run.manifest().repeats
    return max(run.manifest().repeats, 1 + max((entry.slot.repeat for entry in run.entries()), default=0))


def planned_episodes(run: SavedRun) -> int:
    return run.planned() // run.manifest().repeats


def by_episode(items: Iterable[T], slot_of: Callable[[T], Slot]) -> list[list[T]]:
    """Each episode's repeats, together."""
    groups: dict[tuple[str, int, int], list[T]] = {}
    for item in items:
        groups.setdefault(slot_of(item)[:3], []).append(item)
    return list(groups.values())


def average(repeats: Sequence[Outcome]) -> Outcome:
    """The mean of those that are scored, under the first one's slot."""
    first = repeats[0]
    if len(repeats) == 1:
        return first
    rewards = [score.reward for score in repeats if score.status == "scored"]
    if not rewards:
        return min(repeats, key=lambda score: _PRECEDENCE.index(score.status))._replace(slot=first.slot)
    parts = tuple(part for score in repeats if score.status == "scored" for part in score.parts)
    return Outcome(first.slot, first.task_idx, "scored", steady_mean(rewards), len(repeats) - len(rewards), parts)


def steady_mean(values: Sequence[float]) -> float:
    """The mean of equal values is exactly that value, which a sum and a division do not promise."""
    low = min(values)
    return low + math.fsum(value - low for value in values) / len(values)


def averaged(scores: list[Outcome]) -> list[Outcome]:
    if not any(score.slot.repeat for score in scores):
        return scores
    return [average(group) for group in by_episode(scores, lambda score: score.slot)]


def averaged_with(found: list[tuple[Outcome, T]]) -> list[tuple[Outcome, T]]:
    """What stands beside a score is taken from the first repeat, so it must not depend on the scoring."""
    if not any(score.slot.repeat for score, _ in found):
        return found
    groups = by_episode(found, lambda item: item[0].slot)
    return [(average([score for score, _ in group]), group[0][1]) for group in groups]
