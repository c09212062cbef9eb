"""The one mean: over tasks, of each task's scored rollouts."""

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass

from vfnb.analysis.intervals import UNDEFINED, mean_of, standard_error, t_interval, wilson_interval
from vfnb.analysis.repeats import Outcome
from vfnb.records.trace import STATUSES
from vfnb.support.shown import Shown
from vfnb.support.text import count, figure

TaskId = tuple[str, int]
"""A task's hash and occurrence."""


@dataclass(frozen=True, repr=False)
class Summary(Shown):
    """A mean reward, its uncertainty, and what it left out. Whatever is undefined is NaN."""

    mean: float
    stderr: float
    """Taken over tasks, since rollouts of one task are not independent."""
    interval: tuple[float, float]
    """95%: Wilson's if every reward is 0 or 1, else Student's."""
    scored: int
    unscored: int
    failed: int
    dropped: int
    tasks: int
    """How many tasks the mean is over."""
    skipped: int = 0
    """Episodes to which the chosen reward or role does not apply."""
    owed: int = 0
    """Episodes that were planned and have not been made."""
    missing: float | None = None
    """What the missing part of an unscored or failed episode's reward was counted as, if it was."""
    unscored_repeats: int = 0
    """After `replay(repeats=k)`: repeats that gave no score, of episodes that count by their other repeats."""
    bounds: tuple[float, float] = UNDEFINED
    """The mean with each missing reward at the lowest, and at the highest, value that the run has seen for it.

    Rewards that scored keep their values. What an outage cost is left out, as it is from the mean.
    """

    @property
    def _caution(self) -> str:
        """The bounds in words, if they reach past the interval."""
        low, high = (self.mean, self.mean) if math.isnan(self.interval[0]) else self.interval
        if not (self.bounds[0] < low - 1e-9 or self.bounds[1] > high + 1e-9):
            return ""
        return f"{figure(self.bounds[0])} to {figure(self.bounds[1])} with the missing rewards"

    @property
    def left_out(self) -> str:
        """Such as `2 unscored, 1 failed`; empty if nothing was."""
        counts = {"unscored": self.unscored, "failed": self.failed, "dropped": self.dropped}
        counts |= {"skipped": self.skipped, "not run": self.owed}
        counted = "" if self.missing is None else f" (as {self.missing:g})"
        suffixes = {"unscored": counted, "failed": counted}
        parts = [f"{number:,} {name}{suffixes.get(name, '')}" for name, number in counts.items() if number]
        return ", ".join(parts + [count(self.unscored_repeats, "unscored repeat")] * bool(self.unscored_repeats))

    @property
    def headline(self) -> str:
        """Such as `mean reward 0.500 (95% interval 0.202 to 0.798)`."""
        if math.isnan(self.mean):
            return "no mean reward"
        low, high = self.interval
        interval = "" if math.isnan(low) else f" (95% interval {figure(low)} to {figure(high)})"
        return f"mean reward {figure(self.mean)}{interval}" + (self._caution and f", but {self._caution}")

    def __repr__(self) -> str:
        left_out = f", {self.left_out}" if self.left_out else ""
        return f"<Summary: {self.headline} over {count(self.tasks, 'task')}; {self.scored:,} scored{left_out}>"


class Tally:
    """Running totals by task. The live display and `Run.summary` both use it, so they cannot disagree."""

    def __init__(self, scores: Iterable[Outcome] = (), missing: float | None = None) -> None:
        self.statuses: Counter[str] = Counter()
        self.totals: dict[TaskId, tuple[float, int]] = {}
        self.unscored_repeats = 0
        self._missing = missing
        self._sum_of_means = 0.0
        self._binary = True
        self._unknown: dict[TaskId, list[tuple[float, float]]] = {}
        """The bounds of each episode that is left out for an unknown cause."""
        for score in scores:
            self.add(score.slot[:2], score.status, score.reward, 0.0 if missing is None else score.known)
            self.unscored_repeats += score.unscored_repeats
            if score.bounds and missing is None:
                self._unknown.setdefault(score.slot[:2], []).append(score.bounds)

    def add(self, task: TaskId, status: str, reward: float, known: float = 0.0) -> None:
        """`known` is the total of those rewards that scored, in an episode that did not."""
        self.statuses[status] += 1
        if status != "scored":
            if self._missing is None or status not in ("unscored", "failed"):
                return
            reward = known + self._missing
        total, rollouts = self.totals.get(task, (0.0, 0))
        self.totals[task] = total + reward, rollouts + 1
        self._sum_of_means += (total + reward) / (rollouts + 1) - (total / rollouts if rollouts else 0.0)
        self._binary = self._binary and reward in (0.0, 1.0)

    @property
    def running_mean(self) -> float:
        """In constant time, for a display."""
        return self._sum_of_means / len(self.totals) if self.totals else math.nan

    def task_means(self) -> dict[TaskId, float]:
        return {task: total / rollouts for task, (total, rollouts) in self.totals.items()}

    def task_bounds(self) -> dict[TaskId, tuple[float, float]]:
        """The least and the most that each task's mean could be."""
        bounds = {task: (mean, mean) for task, mean in self.task_means().items()}
        for task, unknown in self._unknown.items():
            total, rollouts = self.totals.get(task, (0.0, 0))
            lows, highs = zip(*unknown, strict=True)
            rollouts += len(unknown)
            bounds[task] = (total + sum(lows)) / rollouts, (total + sum(highs)) / rollouts
        return bounds

    def summary(self, planned: int = 0, clusters: Mapping[TaskId, Hashable] | None = None) -> Summary:
        means = [total / rollouts for total, rollouts in self.totals.values()]
        mean = mean_of(means)
        stderr, units = standard_error(means, None if clusters is None else [clusters[task] for task in self.totals])
        if self._binary:
            interval = wilson_interval(mean, stderr, units, sum(rollouts for _, rollouts in self.totals.values()))
        else:
            interval = t_interval(mean, stderr, units)
        scored, unscored, failed, dropped = (self.statuses[name] for name in STATUSES)
        owed = max(0, planned - self.statuses.total())
        bounds = mean, mean
        if self._unknown:
            lows, highs = zip(*self.task_bounds().values(), strict=True)
            bounds = mean_of(lows), mean_of(highs)
        return Summary(
            mean,
            stderr,
            interval,
            scored,
            unscored,
            failed,
            dropped,
            len(means),
            self.statuses["skipped"],
            owed,
            self._missing,
            self.unscored_repeats,
            bounds,
        )
