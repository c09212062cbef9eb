"""The mean reward over tasks, with its interval and bounds, whole or split by a field."""

import functools
import math
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import TYPE_CHECKING, Any

from vfnb.analysis.outcomes import (
    Measure,
    Outcome,
    by_role,
    collated,
    planned_episodes,
    scores_with_fields,
)
from vfnb.records.trace import checked_number
from vfnb.store.saved_run import SavedRun
from vfnb.support.notebook import Shown
from vfnb.support.text import count, figure, printable, signed

if TYPE_CHECKING:
    import pandas as pd

Z = NormalDist().inv_cdf(0.975)
UNDEFINED = (math.nan, math.nan)

TaskId = tuple[str, int]
"""A task's hash and occurrence."""


def mean_of(values: Sequence[float]) -> float:
    return math.fsum(values) / len(values) if values else math.nan


def standard_error(values: Sequence[float], clusters: Sequence[Hashable] | None = None) -> tuple[float, int]:
    """The error of the mean, and the number of independent units that it rests on. NaN for fewer than two."""
    mean = mean_of(values)
    deviations = [value - mean for value in values]
    if clusters is not None:
        deviations = [math.fsum(part) for part in collated(zip(clusters, deviations, strict=True)).values()]
    units = len(deviations)
    if units < 2:
        return math.nan, units
    return math.sqrt(units / (units - 1) * math.fsum(item * item for item in deviations)) / len(values), units


def t_interval(mean: float, stderr: float, units: int) -> tuple[float, float]:
    if units < 2:
        return UNDEFINED
    margin = t_quantile(units - 1) * stderr
    return mean - margin, mean + margin


def wilson_interval(share: float, stderr: float, units: int, trials: int) -> tuple[float, float]:
    """The 95% interval of a share. Correlated trials count as the number of independent ones that give `stderr`."""
    if units < 2:
        return UNDEFINED
    size, z = float(units), Z
    if trials > units and 0 < share < 1:
        size = min(float(trials), max(size, share * (1 - share) / stderr**2)) if stderr else float(trials)
        z = t_quantile(units - 1)
    centre = (share + z * z / (2 * size)) / (1 + z * z / size)
    margin = z * math.sqrt(share * (1 - share) / size + z * z / (4 * size * size)) / (1 + z * z / size)
    return (0.0 if share == 0 else centre - margin), (1.0 if share == 1 else centre + margin)


@functools.cache
def t_quantile(freedom: int) -> float:
    """The 97.5% point of Student's t. Worked out here because scipy would double the size of an install."""
    if freedom > 200:
        return Z + (Z**3 + Z) / (4 * freedom) + (5 * Z**5 + 16 * Z**3 + 3 * Z) / (96 * freedom**2)
    low, high = Z, 13.0
    for _ in range(45):
        middle = (low + high) / 2
        low, high = (middle, high) if _central_probability(middle, freedom) < 0.95 else (low, middle)
    return high


def _central_probability(t: float, freedom: int) -> float:
    """P(|T| < t), by the finite series that holds for a whole number of degrees of freedom."""
    angle = math.atan(t / math.sqrt(freedom))
    is_odd = freedom % 2 == 1
    term, total = math.cos(angle) if is_odd else 1.0, 0.0
    for power in range(int(is_odd), freedom - 1, 2):
        total += term
        term *= math.cos(angle) ** 2 * (power + 1) / (power + 2)
    return 2 / math.pi * (angle + math.sin(angle) * total) if is_odd else math.sin(angle) * total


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
    of: str = "reward"
    """What the mean is of: the reward, or the name of a metric or of labels."""
    labelled: int = 0
    """With `labels=`: how many the estimate rests on."""
    bias: float = math.nan
    """With `labels=`: the reward's mean minus this one. `bias_interval` is its 95% interval."""
    bias_interval: tuple[float, float] = UNDEFINED

    @property
    def left_out(self) -> str:
        """Such as `2 unscored, 1 failed`; empty if nothing was."""
        counted = "" if self.missing is None else f" (as {self.missing:g})"
        counts = {
            f"unscored{counted}": self.unscored,
            f"failed{counted}": self.failed,
            "dropped": self.dropped,
            "skipped": self.skipped,
            "not run": self.owed,
        }
        parts = [f"{number:,} {name}" for name, number in counts.items() if number]
        return ", ".join(parts + [count(self.unscored_repeats, "unscored repeat")] * bool(self.unscored_repeats))

    @property
    def headline(self) -> str:
        """Such as `mean reward 0.500 (95% interval 0.202 to 0.798)`."""
        if math.isnan(self.mean):
            return f"no mean {self.of}"
        interval = interval_in_words(self.interval)
        caution = bounds_in_words(self)
        if self.labelled:
            return f"mean {self.of} {figure(self.mean)}{interval} from {count(self.labelled, 'label')}"
        return f"mean {self.of} {figure(self.mean)}{interval}" + (caution and f", but {caution}")

    def __repr__(self) -> str:
        details = "; ".join(filter(None, [counts_in_words(self), bias_in_words(self)]))
        return printable(f"<Summary: {self.headline} over {count(self.tasks, 'task')}; {details}>")


def bias_in_words(summary: Summary) -> str:
    """Such as `the reward's bias is -0.180 (95% interval -0.250 to -0.110)`; empty if there are no labels."""
    if math.isnan(summary.bias):
        return ""
    return f"the reward's bias is {signed(summary.bias)}{interval_in_words(summary.bias_interval, show=signed)}"


def interval_in_words(
    interval: tuple[float, float], around: str = " (95% interval {})", show: Callable[[float], str] = figure
) -> str:
    """Such as `0.2 to 0.8`, set in the text `around` it; empty where the interval is undefined."""
    return "" if math.isnan(interval[0]) else around.format(" to ".join(map(show, interval)))


def counts_in_words(summary: Summary) -> str:
    """Such as `8 scored, 1 failed`."""
    return ", ".join(filter(None, [f"{summary.scored:,} scored", summary.left_out]))


def bounds_in_words(summary: Summary) -> str:
    """Such as `0.1 to 0.9 with the missing rewards`; empty unless the bounds reach past the interval."""
    low, high = (summary.mean, summary.mean) if math.isnan(summary.interval[0]) else summary.interval
    least, most = summary.bounds
    if least < low - 1e-9 or most > high + 1e-9:
        return f"{figure(least)} to {figure(most)} with the missing rewards"
    return ""


class Tally:
    """Running totals by task. The live display and `Run.summary` both use it, so they cannot disagree."""

    def __init__(self, scores: Iterable[Outcome] = (), missing: float | None = None, of: str = "reward") -> None:
        self._of = of
        self.statuses: Counter[str] = Counter()
        self.totals: dict[TaskId, tuple[float, int]] = {}
        self.unscored_repeats = 0
        self._missing = None if missing is None else checked_number(missing, "missing", 0.0)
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
        """Count an episode. If it has no score, `known` is the total of those of its rewards that did score."""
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
        """The mean so far, in constant time, for a display."""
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

    def summary(self, clusters: Mapping[TaskId, Hashable], planned: int = 0) -> Summary:
        """`clusters` are `SavedRun.clusters()`, unless the user chose others."""
        means = [total / rollouts for total, rollouts in self.totals.values()]
        mean = mean_of(means)
        # A task that is not listed is a cluster of its own.
        stderr, units = standard_error(means, [clusters.get(task, task) for task in self.totals] if clusters else None)
        if self._binary:
            interval = wilson_interval(mean, stderr, units, sum(rollouts for _, rollouts in self.totals.values()))
        else:
            interval = t_interval(mean, stderr, units)
        bounds = mean, mean
        if self._unknown:
            lows, highs = zip(*self.task_bounds().values(), strict=True)
            bounds = mean_of(lows), mean_of(highs)
        return Summary(
            mean=mean,
            stderr=stderr,
            interval=interval,
            scored=self.statuses["scored"],
            unscored=self.statuses["unscored"],
            failed=self.statuses["failed"],
            dropped=self.statuses["dropped"],
            tasks=len(means),
            skipped=self.statuses["skipped"],
            owed=max(0, planned - self.statuses.total()),
            missing=self._missing,
            unscored_repeats=self.unscored_repeats,
            bounds=bounds,
            of=self._of,
        )


def summarise(run: SavedRun, measure: Measure, missing: float | None = None, cluster: str | None = None) -> Summary:
    planned = planned_episodes(run)
    if cluster is not None:
        parts, clusters = split_by(run, measure, None, cluster)
        return Tally(parts.get(None, ()), missing, measure.noun).summary(clusters, planned)
    if not measure.is_in_index(run) or any(entry.slot.repeat for entry in run.entries()):
        return Tally(measure.scores(run), missing, measure.noun).summary(run.clusters(), planned)
    # The usual case goes straight from the index, with no second copy of it.
    tally = Tally(missing=missing)
    for entry in run.entries():
        tally.add(entry.slot[:2], entry.status, entry.reward)
    return tally.summary(run.clusters(), planned)


def summaries_by(
    run: SavedRun, by: str, measure: Measure, missing: float | None = None, cluster: str | None = None
) -> dict[Hashable, Summary]:
    """A summary for each value of a task field, in order, or for each role. Tasks without the field come last."""
    if by == "agent":
        return {role: summarise(run, each, missing, cluster) for role, each in by_role(run, measure).items()}
    parts, clusters = split_by(run, measure, by, cluster)
    return {
        value: Tally(parts[value], missing, measure.noun).summary(clusters)
        for value in sorted(parts, key=natural_order)
    }


def split_by(
    run: SavedRun, measure: Measure, by: str | None, cluster: str | None
) -> tuple[dict[Hashable, list[Outcome]], dict[TaskId, Hashable]]:
    """The outcomes for each value of the field `by`, and the cluster of each task that has one."""
    found = scores_with_fields(run, measure, [by, cluster], lambda row: None)
    parts = collated((part, score) for score, ((part, _), _) in found)
    clusters = {score.slot[:2]: group for score, ((_, group), _) in found if group is not None}
    return parts, run.clusters() | clusters


def summary_frame(summaries: dict[Hashable, Summary], by: str) -> "pd.DataFrame":
    """A row for each summary. The columns after `dropped` are there only when they have something to say."""
    import pandas as pd

    records = [
        (one.mean, one.stderr, *one.interval, one.tasks, one.scored, one.unscored, one.failed, one.dropped)
        for one in summaries.values()
    ]
    index = pd.Index(list(summaries), name=by, dtype=object if None in summaries else None)
    columns = ["mean", "stderr", "low", "high", "tasks", "scored", "unscored", "failed", "dropped"]
    frame = pd.DataFrame(records, index=index, columns=columns)
    for name in ("skipped", "unscored_repeats"):
        if any(getattr(one, name) for one in summaries.values()):
            frame[name] = [getattr(one, name) for one in summaries.values()]
    if any(one.bounds != (one.mean, one.mean) and not math.isnan(one.bounds[0]) for one in summaries.values()):
        frame[["bound_low", "bound_high"]] = [one.bounds for one in summaries.values()]
    if any(one.labelled for one in summaries.values()):
        frame["labelled"] = [one.labelled for one in summaries.values()]
        frame[["bias", "bias_low", "bias_high"]] = [(one.bias, *one.bias_interval) for one in summaries.values()]
    return frame


def natural_order(value: Any) -> tuple[int, float, list[Any]]:
    """Numbers, then text with `level 2` before `level 10`, then None."""
    number = as_number(value)
    if number is not None:
        return 0, number, []
    runs = re.split(r"([0-9]+(?:\.[0-9]+)?)", str(value))
    return 2 if value is None else 1, 0.0, [float(run) if place % 2 else run for place, run in enumerate(runs)]


def as_number(value: Any) -> float | None:
    """The value as a finite number, which may be held as text; else None."""
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if math.isfinite(number) else None
