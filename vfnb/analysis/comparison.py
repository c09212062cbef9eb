"""Two runs, paired by task."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from vfnb.analysis import rows
from vfnb.analysis.outcomes import Measure, TaskField, planned_episodes
from vfnb.analysis.summary import (
    SUMMARY_COLUMNS,
    Summary,
    Tally,
    checked_missing,
    mean_of,
    rare_columns,
    standard_error,
    summary_cells,
    t_interval,
)
from vfnb.records.errors import ConfigError
from vfnb.store.reader import Row
from vfnb.store.saved_run import SavedRun
from vfnb.support.notebook import Shown, view
from vfnb.support.text import count, figure, printable

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

_TIE = 1e-9


@dataclass(frozen=True)
class TaskResult:
    task_idx: int
    task_key: str
    prompt: str
    cluster: Hashable
    mean: float
    bounds: tuple[float, float] | None


class Side:
    """One run's mean reward for each task, by what tasks are paired on."""

    def __init__(self, run: SavedRun, measure: Measure, on: str, missing: float | None, cluster: str | None) -> None:
        pair_of, cluster_of = TaskField(on), None if cluster is None else TaskField(cluster)
        weights: dict[str, float] = {}

        def read(row: Row) -> tuple[Hashable, Hashable, str, str]:
            for trace in rows.traces_of(row, measure.agent) if measure.reward is None else ():
                weights.update((name, reward["weight"]) for name, reward in trace["rewards"].items() if reward)
            task = row["task"]
            return pair_of(row), cluster_of and cluster_of(row), task.get("key"), rows.prompt_text(task["data"])

        found = measure.scores_with(run, read)
        for field in filter(None, (pair_of, cluster_of)):
            field.check()
        tally = Tally((score for score, _ in found), checked_missing(missing))
        self.name = run.path.name
        facts = run.facts()
        self.model = facts.get("model")
        sampling = sorted((facts.get("sampling") or {}).items())
        self.settings = {
            "model": str(self.model or ""),
            "system prompt": (facts.get("env") or {}).get("system_prompt") or "",
            "sampling": ", ".join(f"{key}={value}" for key, value in sampling if value is not None),
            "rewards": ", ".join(name + f" × {weight:g}" * (weight != 1) for name, weight in sorted(weights.items())),
        }
        self.summary: Summary = tally.summary(planned_episodes(run))
        self.tasks: dict[Hashable, TaskResult] = {}
        means, bounds = tally.task_means(), tally.task_bounds()
        for task, (score, (value, group, key, prompt)) in {item[0].slot[:2]: item for item in found}.items():
            pair = value, score.slot.occurrence
            if value is None or pair in self.tasks:
                fault = "lacks it" if value is None else f"shares {value!r} with another"
                raise ConfigError(f"Tasks cannot be paired on {on!r}: in {self.name}, task {score.task_idx} {fault}.")
            self.tasks[pair] = TaskResult(
                score.task_idx,
                key,
                prompt,
                pair if group is None else group,
                means.get(task, math.nan),
                bounds.get(task),
            )


class Comparison(Shown):
    """`b` minus `a`, over the tasks that both have scored. Pairing cancels out how hard each task is.

    Attributes:
        difference: The mean of the tasks' differences, with its `stderr` and 95% `interval`.
        bounds: The least and the most that the difference could be, given each run's `Summary.bounds`.
        wins: Tasks where `b` is ahead; likewise `losses` and `ties`.
        paired: How many tasks were compared.
        only_a: Tasks left out because only `a` has them; likewise `only_b`.
        unscored: Tasks left out because one side, or both, has no score for them.
        a: The Summary of that whole run; likewise `b`.
        names: Those of the two runs.
    """

    def __init__(self, a: Side, b: Side, label: str) -> None:
        shared = [(a.tasks[pair], b.tasks[pair]) for pair in a.tasks if pair in b.tasks]
        self._pairs = [(old, new) for old, new in shared if not math.isnan(new.mean - old.mean)]
        self._label = label
        self._changes = {name: (old, b.settings[name]) for name, old in a.settings.items() if old != b.settings[name]}
        differences = [new.mean - old.mean for old, new in self._pairs]
        self.names = a.name, b.name
        self.a, self.b = a.summary, b.summary
        self.difference = mean_of(differences)
        self.stderr, units = standard_error(differences, [old.cluster for old, _ in self._pairs])
        self.interval = t_interval(self.difference, self.stderr, units)
        self.paired = len(differences)
        self.wins = sum(difference > _TIE for difference in differences)
        self.losses = sum(difference < -_TIE for difference in differences)
        self.ties = self.paired - self.wins - self.losses
        self.only_a, self.only_b = len(a.tasks) - len(shared), len(b.tasks) - len(shared)
        self.unscored = len(shared) - self.paired
        self.bounds, self._widest = _extremes(shared)

    @property
    def _verdict(self) -> str:
        """A winner only if it would win whatever the missing rewards had been."""
        low, high = self.interval
        if not (low > 0 or high < 0):
            return "no clear difference" if self.paired else "nothing paired"
        if low > 0 and self._widest[0] > 0:
            return "b is ahead"
        return "a is ahead" if high < 0 and self._widest[1] < 0 else "missing rewards could overturn it"

    @property
    def _caution(self) -> str:
        """The bounds in words, if they are more than the difference itself."""
        if not any(abs(bound - self.difference) > _TIE for bound in self.bounds):
            return ""
        return f"{signed(self.bounds[0])} to {signed(self.bounds[1])} with the missing rewards"

    @property
    def tasks(self) -> "pd.DataFrame":
        """A row per paired task, those that changed most first."""
        import pandas as pd

        records = [
            (old.task_idx, old.task_key, old.mean, new.mean, new.mean - old.mean, old.prompt)
            for old, new in self._ranked()
        ]
        return pd.DataFrame(records, columns=["task_idx", "task_key", "a", "b", "difference", "prompt"])

    @property
    def left_out(self) -> str:
        """Such as `3 tasks only in a`; empty if every task was compared."""
        reasons = {"only in a": self.only_a, "only in b": self.only_b, "with no score on one side": self.unscored}
        return ", ".join(f"{count(tasks, 'task')} {reason}" for reason, tasks in reasons.items() if tasks)

    def plot(self, *, ax: "Axes | None" = None) -> "Axes":
        """Each task's mean reward in `b` against that in `a`."""
        drawn: Axes = view("plots.draw.draw_versus")(ax, self)
        return drawn

    def _ranked(self) -> list[tuple[TaskResult, TaskResult]]:
        return sorted(self._pairs, key=lambda pair: -round(abs(pair[1].mean - pair[0].mean), 9))

    def __repr__(self) -> str:
        low, high = map(signed, self.interval)
        outcome = f"b - a = {signed(self.difference)} (95% interval {low} to {high}) over {count(self.paired, 'task')}"
        outcome += self._caution and f", but {self._caution}"
        left_out = f"; left out {self.left_out}" if self.left_out else ""
        return printable(f"<Comparison: {outcome}; {self.wins:,} wins, {self.losses:,} losses{left_out}>")


def _extremes(pairs: list[tuple[TaskResult, TaskResult]]) -> tuple[tuple[float, float], tuple[float, float]]:
    """The difference with every missing reward against `b` and then for it, and the far ends of their intervals."""
    lows, highs, clusters = [], [], []
    for old, new in pairs:
        if old.bounds and new.bounds:
            lows.append(new.bounds[0] - old.bounds[1])
            highs.append(new.bounds[1] - old.bounds[0])
            clusters.append(old.cluster)
    least, most = (t_interval(mean_of(ends), *standard_error(ends, clusters)) for ends in (lows, highs))
    return (mean_of(lows), mean_of(highs)), (least[0], most[1])


def signed(value: float) -> str:
    return f"+{figure(value)}" if value > 0 else figure(value)


def table(sides: Sequence[Side], label: str) -> "pd.DataFrame":
    """A row per run, each compared with the first."""
    import pandas as pd

    records = []
    comparisons = [Comparison(sides[0], side, label) for side in sides]
    for side, versus in zip(sides, comparisons, strict=True):
        paired = versus.difference, versus.stderr, *versus.interval, versus.wins, versus.losses, versus.paired
        records.append((side.name, side.model, *summary_cells(side.summary), *paired))
    differences = ["difference", "difference_stderr", "difference_low", "difference_high", "wins", "losses", "paired"]
    frame = pd.DataFrame(records, columns=["run", "model", *SUMMARY_COLUMNS, *differences])
    frame = frame.assign(**rare_columns([side.summary for side in sides]))
    if any(versus._caution for versus in comparisons[1:]):
        # The first row compares a run with itself.
        frame[["difference_bound_low", "difference_bound_high"]] = [(0.0, 0.0), *(v.bounds for v in comparisons[1:])]
    return frame
