"""A task's rollouts as a group: pass@k, advantages, and which tasks teach anything."""

import math
import statistics
import warnings
from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING, Literal, get_args

from vfnb.analysis import rows
from vfnb.analysis.outcomes import Measure, Outcome, grouped, is_right, training_rewards
from vfnb.analysis.summary import TaskId, mean_of
from vfnb.records.errors import ConfigError, VfnbWarning
from vfnb.records.task_data import RowData, prompt_identity
from vfnb.records.trace import checked_number
from vfnb.store.saved_run import SavedRun
from vfnb.support.notebook import Shown
from vfnb.support.text import count
from vfnb.tasks.taskset import Taskset, whole_number

if TYPE_CHECKING:
    import pandas as pd

Kind = Literal["mixed", "always_right", "always_wrong", "too_few"]


def scored_by_task(scores: Iterable[Outcome]) -> dict[TaskId, list[float]]:
    tasks = grouped(scores, lambda score: score.slot[:2])
    return {task: [score.reward for score in group if score.status == "scored"] for task, group in tasks.items()}


def pass_chances(groups: Iterable[list[float]], k: int, threshold: float, *, every: bool) -> list[float]:
    """For each task with at least k scored rollouts, the unbiased chance that any, or every, one of k is right."""
    counts = ((len(group), sum(is_right(reward, threshold) for reward in group)) for group in groups if len(group) >= k)
    return [
        math.comb(right, k) / math.comb(size, k) if every else 1 - math.comb(size - right, k) / math.comb(size, k)
        for size, right in counts
    ]


def pass_rate(run: SavedRun, k: int, measure: Measure, threshold: float, *, every: bool) -> float:
    scores = [score for score in measure.scores(run) if score.status != "skipped"]
    groups = scored_by_task(scores)
    chances = pass_chances(groups.values(), whole_number(k, "k", least=1), threshold, every=every)
    unknown = sum(score.owner == "unknown" for score in scores)
    if len(chances) < len(groups) and any(groups.values()):
        lacking = f"{len(groups) - len(chances):,} of {count(len(groups), 'task')}"
        warnings.warn(
            f"Left out {lacking}, for having fewer than {count(k, 'scored rollout')}.", VfnbWarning, stacklevel=3
        )
    elif chances and unknown:
        text = f"Left out {count(unknown, 'rollout')} with no score, which may be the wrong ones. See run.errors."
        warnings.warn(text, VfnbWarning, stacklevel=3)
    return mean_of(chances)


def advantages(run: SavedRun, measure: Measure, *, normalize: bool) -> "pd.DataFrame":
    import pandas as pd

    found = measure.scores_with(run, lambda row: row["id"])
    records = []
    for group in grouped(found, lambda item: item[0].slot[:2]).values():
        rewards = training_rewards([score for score, _ in group])
        baseline, gains = group_advantages(rewards, normalize=normalize)
        for (score, episode_id), reward, gain in zip(group, rewards, gains, strict=True):
            records.append((episode_id, score.task_idx, score.slot.rollout, reward, baseline, gain, score.status))
    columns = ["episode_id", "task_idx", "rollout", "reward", "baseline", "advantage", "status"]
    return pd.DataFrame(records, columns=columns)


def group_advantages(rewards: list[float], *, normalize: bool) -> tuple[float, list[float]]:
    """A group's baseline, and each reward's advantage over it. A NaN reward takes no part, and gets NaN."""
    counted = [reward for reward in rewards if not math.isnan(reward)]
    if is_flat(counted):
        return counted[0], [reward if math.isnan(reward) else 0.0 for reward in rewards]
    baseline = mean_of(counted)
    scale = statistics.stdev(counted) if normalize and counted else 1.0
    return baseline, [(reward - baseline) / scale for reward in rewards]


def is_flat(group: list[float]) -> bool:
    return bool(group) and max(group) - min(group) <= 1e-12 * max(1.0, abs(group[0]))


class Groups(Shown):
    """Tasks by how their rollouts went. In RL only the mixed ones teach the model to be right.

    The shares are of the tasks with at least two scored rollouts, and NaN if there are none.

    Attributes:
        always_right: The share of tasks whose scored rollouts all reach `threshold`; `always_wrong` if none does.
        mixed: The share with both right and wrong rollouts.
        flat: The share whose rollouts all have the same reward, and so no advantage, whatever the threshold.
        counts: Tasks of each kind. `too_few` have fewer than two scored rollouts.
    """

    def __init__(self, run: SavedRun, measure: Measure, threshold: float, source: Taskset | None) -> None:
        found = measure.scores_with(run, lambda row: row["task"])
        self.threshold = threshold
        self._source, self._clusters = source, run.clusters()
        self._records = {score.slot[:2]: task for score, task in found}
        self._rewards = scored_by_task(score for score, _ in found)
        self._kinds = {task: self._kind(group) for task, group in self._rewards.items()}
        self.counts: dict[str, int] = dict.fromkeys(get_args(Kind), 0) | Counter(self._kinds.values())
        judged = (len(self._kinds) - self.counts["too_few"]) or math.nan
        self.always_right = self.counts["always_right"] / judged
        self.always_wrong = self.counts["always_wrong"] / judged
        self.mixed = self.counts["mixed"] / judged
        self.flat = sum(len(group) > 1 and is_flat(group) for group in self._rewards.values()) / judged

    def taskset(self, kind: Kind = "mixed", *, low: float | None = None, high: float | None = None) -> Taskset:
        """Those tasks, ready for another Env.

        They are the Env's own if the run was made in this process, and else plain tasks with the saved fields.
        A prompt of an imported training run is given once if its group qualifies at any step.

        Args:
            low, high: In place of a kind, the tasks whose share of right rollouts lies in this band, ends included.
        """
        if kind not in get_args(Kind):
            raise ConfigError(f"kind must be one of {', '.join(get_args(Kind))}, not {kind!r}.")
        if low is None and high is None:
            tasks = [task for task, found in self._kinds.items() if found == kind]
        elif kind == "mixed":
            tasks = self._in_band(
                checked_number(low or 0, "low", 0.2), checked_number(1 if high is None else high, "high", 0.8)
            )
        else:
            raise ConfigError(f"Give a kind such as {kind!r}, or else low= and high=.")
        alike = grouped(
            tasks, lambda task: (self._clusters.get(task, task), prompt_identity(self._records[task]["data"]))
        )
        chosen = {task: self._records[task]["data"] for task, *_ in alike.values()}
        if self._source is not None:
            wanted = {(task[0], data.get("idx")) for task, data in chosen.items()}
            source = self._source
            if not source.bounded:
                source = source.take(1 + max((data["idx"] for data in chosen.values()), default=-1))
            own = source.filter(lambda task: (task.hash, task.data.idx) in wanted)
            if len(own) == len(chosen):
                return own
        return Taskset.from_rows([RowData.model_validate(data) for data in chosen.values()])

    def to_frame(self) -> "pd.DataFrame":
        """A row per task: its kind, how many rollouts were scored and right, and its mean reward."""
        import pandas as pd

        records = []
        for task, group in self._rewards.items():
            data, right = self._records[task]["data"], sum(is_right(reward, self.threshold) for reward in group)
            identity = data.get("idx"), self._records[task].get("key")
            records.append((*identity, self._kinds[task], len(group), right, mean_of(group), rows.prompt_text(data)))
        return pd.DataFrame(records, columns=["task_idx", "task_key", "kind", "scored", "right", "reward", "prompt"])

    def _in_band(self, low: float, high: float) -> list[TaskId]:
        if not 0 <= low <= high <= 1:
            raise ConfigError(
                f"low and high are shares of right rollouts, in order, such as 0.2 and 0.8; not {low:g} and {high:g}."
            )
        judged = {task: group for task, group in self._rewards.items() if len(group) > 1}
        shares = {task: mean_of([is_right(one, self.threshold) for one in group]) for task, group in judged.items()}
        return [task for task, share in shares.items() if low - 1e-9 <= share <= high + 1e-9]

    def _kind(self, group: list[float]) -> Kind:
        right = sum(is_right(reward, self.threshold) for reward in group)
        if len(group) < 2:
            return "too_few"
        if 0 < right < len(group):
            return "mixed"
        return "always_right" if right else "always_wrong"

    def __repr__(self) -> str:
        kinds = ", ".join(f"{tasks:,} {kind.replace('_', ' ')}" for kind, tasks in self.counts.items() if tasks)
        return f"<Groups at threshold {self.threshold:g}: {kinds or 'no tasks'}>"
