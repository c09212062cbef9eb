"""What both checks share: going over an Env's tasks, and what each attempt earned."""

import asyncio
import math
import threading
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from statistics import fmean
from typing import TypeVar

from vfnb.engine.unsaved import UnsavedRun
from vfnb.records.episode import Episode
from vfnb.records.errors import ConfigError, Error
from vfnb.rollout.context import EnvSpec
from vfnb.rollout.task_setup import TaskSetup
from vfnb.support.concurrency import HEARTBEAT_SECONDS, in_thread
from vfnb.support.text import figure
from vfnb.tasks.selection import AnyTask
from vfnb.tasks.taskset import Taskset

TOLERANCE = 1e-9
NO_REPLY_IS_SCORED = "a single reply is not what this flow scores, as in a game (if it is, set scores_a_reply)"
NEEDS_TOOLS = "the reward looks at what the tools did, which a reply alone cannot show"

T = TypeVar("T")

_CANCEL_SECONDS = 0.4


@dataclass(frozen=True)
class Marks:
    total: float = math.nan
    """NaN unless the attempt was scored."""
    scores: dict[str, float] = field(default_factory=dict)
    weights: dict[str, float] = field(default_factory=dict)
    error: Error | None = None
    is_timeout: bool = False
    dropped: str | None = None

    @classmethod
    def of(cls, episode: Episode) -> "Marks":
        scores: defaultdict[str, list[float]] = defaultdict(list)
        weights = {}
        for trace in episode.counted_traces:
            for name, reward in trace.rewards.items():
                if reward and trace.dropped is None:
                    scores[name].append(reward.score)
                    weights[name] = reward.weight
        means = {name: fmean(values) for name, values in scores.items()}
        if episode.status == "scored":
            return cls(episode.reward, means, weights)
        errors = [*(error for trace in episode.traces for error in trace.errors), *episode.errors]
        # A metric that fails costs no score.
        causes = [error for error in errors if not error.retried and not (error.signal or "").startswith("metric/")]
        is_timeout = episode.is_timeout or any(trace.is_timeout for trace in episode.traces)
        dropped = next((trace.dropped for trace in episode.traces if trace.dropped is not None), None)
        error = causes[-1] if causes and episode.status != "dropped" else None
        return cls(math.nan, means, weights, error, is_timeout, dropped)

    @property
    def is_scored(self) -> bool:
        return not math.isnan(self.total)

    @property
    def why_unscored(self) -> str:
        if self.error:
            return self.error.message
        return "no reward applied" if self.dropped is None else f"it was dropped: {self.dropped}"

    @property
    def heaviest(self) -> float:
        return max([0.0, *self.weights.values()])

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


def rewards_tool_use(env_spec: EnvSpec, task_setup: TaskSetup) -> bool:
    """Whether a right reply might go unpaid only because no tool was called."""
    has_tools = any(task_setup.for_role(role).toolbox.sources for role in env_spec.flow.roles or ["agent"])
    return has_tools and any(bound.reaches_state for bound in task_setup.scorer.signals.values())


async def load_tasks(taskset: Taskset, n: int | None, unsaved: UnsavedRun) -> list[AnyTask]:
    """The first `n` tasks, each known to supply what its signals and hooks ask for."""
    if n is None and not taskset.bounded:
        raise ConfigError("The taskset is infinite. Say how many tasks to check, with n=.")
    tasks: list[AnyTask] = []
    abandoned = threading.Event()

    def load() -> None:
        for task in taskset if n is None else taskset.take(n):
            if abandoned.is_set():
                return
            unsaved.task_setup(task)
            tasks.append(task)

    try:
        await _watch([in_thread(load)], lambda: None)
    finally:
        abandoned.set()
    if not tasks:
        raise ConfigError("There are no tasks to check: the taskset, or this selection of it, is empty.")
    return tasks


async def sweep(
    items: Iterable[T], work: Callable[[T], Awaitable[None]], concurrency: int, tick: Callable[[], None]
) -> None:
    """Do the work for each item. The first exception stops the rest, and is raised."""
    queued = list(items)
    waiting = iter(queued)

    async def worker() -> None:
        for item in waiting:
            await work(item)
            # Work that never waits would otherwise keep an interrupt and the display out.
            await asyncio.sleep(0)

    await _watch([asyncio.create_task(worker()) for _ in range(min(concurrency, len(queued)))], tick)


async def _watch(workers: Iterable["asyncio.Future[None]"], tick: Callable[[], None]) -> None:
    pending = set(workers)
    try:
        while pending:
            done, pending = await asyncio.wait(pending, timeout=HEARTBEAT_SECONDS, return_when=asyncio.FIRST_EXCEPTION)
            if errors := [error for worker in done if (error := worker.exception())]:
                raise errors[0]
            tick()
    except asyncio.CancelledError as interrupt:
        # IPython prints this in place of a traceback that says nothing.
        vars(interrupt)["_render_traceback_"] = lambda: ["Interrupted."]
        raise
    finally:
        for worker in pending:
            worker.cancel()
        if pending:
            await asyncio.wait(pending, timeout=_CANCEL_SECONDS)
