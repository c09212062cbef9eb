"""What the audit and the validation share: the marks that an attempt earned, and the pass over the tasks."""

import math
import threading
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Mapping
from pathlib import Path
from statistics import fmean

from vfnb.checks.reference import Reference
from vfnb.engine.scheduler import Subscriber, run_all
from vfnb.engine.unsaved import UnsavedRun
from vfnb.records.episode import Episode
from vfnb.records.errors import ConfigError
from vfnb.rollout.context import EnvSpec
from vfnb.rollout.task_setup import TaskSetup
from vfnb.support.concurrency import in_thread, interruptible
from vfnb.support.text import figure
from vfnb.tasks.selection import AnyTask
from vfnb.tasks.task import task_record
from vfnb.tasks.taskset import Taskset, whole_number
from vfnb.views.live.progress import CheckProgress, guarded, plain_renderer

TOLERANCE = 1e-9


class Marks:
    """What one attempt earned from each reward, or why it has no score. `total` is then NaN."""

    def __init__(self, episode: Episode, *, with_rivals: bool = False) -> None:
        """`with_rivals` takes the mean over all who followed the script, so that one side's forfeit wins nothing."""
        kept = [trace for trace in episode.counted_traces if trace.dropped is None]
        self.total = episode.reward
        if with_rivals and kept and len(episode.traces) > 1 and not math.isnan(self.total):
            players = (one for one in episode.traces if one.status == "scored" and not one.agent.model_digest)
            kept = [one for one in players if one.rewards.keys() == kept[0].rewards.keys()] or kept
            self.total = min(self.total, fmean(trace.reward for trace in kept))
        given = [(name, reward) for trace in kept for name, reward in trace.rewards.items() if reward]
        self.is_scored = not math.isnan(self.total)
        self.weights = {name: reward.weight for name, reward in given}
        self.heaviest = max([0.0, *self.weights.values()])
        self.scores = {name: fmean(reward.score for other, reward in given if other == name) for name in self.weights}
        errors = [*(error for trace in episode.traces for error in trace.errors), *episode.errors]
        # A metric that fails costs no score.
        causes = [error for error in errors if not error.retried and not (error.signal or "").startswith("metric/")]
        self.error = causes[-1] if causes and episode.status in ("unscored", "failed") else None
        self.is_timeout = episode.is_timeout or any(trace.is_timeout for trace in episode.traces)
        self.dropped = next((trace.dropped for trace in episode.traces if trace.dropped is not None), None)

    @property
    def why_unscored(self) -> str:
        if self.error:
            return self.error.message
        return "no reward applied" if self.dropped is None else f"it was dropped: {self.dropped}"

    def main(self, other_weights: Iterable[float] = ()) -> list[str]:
        """The rewards that weigh more than half as much as the heaviest. The others only shape."""
        heaviest = max([self.heaviest, *other_weights])
        return [name for name, weight in self.weights.items() if weight > heaviest / 2]

    def full(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if self.scores[name] >= 1 - TOLERANCE]

    def value(self, name: str) -> float:
        """What a reward adds to the total."""
        return self.scores.get(name, 0.0) * self.weights.get(name, 0.0)

    def listed(self, names: Iterable[str]) -> str:
        return ", ".join(f"{figure(self.scores[name])} from {name}" for name in names)


def rewards_tool_use(env_spec: EnvSpec, task_setup: TaskSetup, *, replies_suffice: bool = False) -> bool:
    """Whether a right reply might go unpaid only because no tool was called.

    A reward that takes the trace may read only the reply from it. `replies_suffice` says that this has been seen: on
    some task, a reply alone was paid.
    """
    if not any(task_setup.for_role(role).toolbox.sources for role in env_spec.flow.roles or ["agent"]):
        return False
    arguments = [bound.arguments for bound in task_setup.scorer.rewards]
    names = {name for one in arguments for name in one.names}
    sees_trace = "trace" in names or any(one.takes_all for one in arguments)
    return bool(names & {"state", "runtime", "deployment"}) or (sees_trace and not replies_suffice)


async def load_tasks(taskset: Taskset, n: int | None, unsaved: UnsavedRun, reference: Reference) -> list[AnyTask]:
    """The first `n` tasks, each known to supply what its signals and hooks and the reference ask for."""
    if n is None and not taskset.bounded:
        raise ConfigError("The taskset is infinite. Say how many tasks to check, with n=.")
    tasks: list[AnyTask] = []
    abandoned = threading.Event()

    def load() -> None:
        for task in taskset if n is None else taskset.take(whole_number(n, "n", least=1)):
            if abandoned.is_set():
                return
            unsaved.task_setup(task)
            tasks.append(task)

    try:
        with interruptible():
            await in_thread(load)
    finally:
        abandoned.set()
    if not tasks:
        raise ConfigError("There are no tasks to check: the taskset, or this selection of it, is empty.")
    reference.check(tasks)
    return tasks


async def sweep(
    tasks: Mapping[int, AnyTask], work: Callable[[int], Awaitable[None]], concurrency: int, *subscribers: Subscriber
) -> None:
    """Do the work for the task at each position. To the scheduler, each is an episode with no traces."""
    jobs = ((Episode(task=task_record(task)), work(at)) for at, task in tasks.items())
    await run_all(jobs, len(tasks), concurrency, subscribers)


def displays(
    title: str, outcomes: Counter[str], path: Path | None, note: str | None = None, *, progress: bool
) -> list[Subscriber]:
    def make() -> CheckProgress:
        return CheckProgress(title, outcomes, path, note, plain_renderer(title))

    return [guarded("check", make)] if progress else []
