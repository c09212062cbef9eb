"""A run's plan of episodes, and the interface of whatever plays them."""

import contextlib
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from vfnb.models.journal import SlotJournal
from vfnb.models.model import Model
from vfnb.records.config import RetryConfig
from vfnb.records.episode import Episode, Slot
from vfnb.records.errors import ConfigError, EndpointError
from vfnb.rollout.context import RunContext
from vfnb.rollout.episode import play
from vfnb.rollout.rescoring import rescore_episode
from vfnb.support.text import count
from vfnb.tasks.selection import AnyTask
from vfnb.tasks.taskset import Taskset

_IDENTITY = frozenset({"id", "env", "run", "task", "occurrence", "rollout", "repeat"})


class Abandoned(Exception):
    """The caller was interrupted while the run was being prepared."""


@dataclass
class Plan:
    """The episodes that a run is to have: `rollouts` for each task."""

    tasks: list[AnyTask]
    rollouts: int

    def __len__(self) -> int:
        return len(self.tasks) * self.rollouts

    def __iter__(self) -> Iterator[tuple[AnyTask, Slot]]:
        """Task by task, so that a run that is stopped early has whole groups."""
        seen: dict[str, int] = {}
        for task in self.tasks:
            occurrence = seen[task.hash] = seen.get(task.hash, -1) + 1
            for rollout in range(self.rollouts):
                yield task, Slot(task.hash, occurrence, rollout)


def make_plan(taskset: Taskset, n: int | None, rollouts: int, context: RunContext, abandoned: threading.Event) -> Plan:
    if n is None and not taskset.bounded:
        raise ConfigError("The taskset is infinite. Say how many tasks to run, with n=.")
    plan = Plan([], rollouts)
    for task in taskset if n is None else taskset.take(n):
        if abandoned.is_set():
            raise Abandoned
        prompt = task.data.prompt
        # Another flow may open the conversation itself.
        if context.flow.scores_a_reply and not (prompt.strip() if isinstance(prompt, str) else prompt):
            raise ConfigError(
                f"Task {task.data.idx} has an empty prompt. Fill it in, or leave such tasks out with "
                "env.tasks = env.tasks.filter(lambda task: task.data.prompt_text.strip())."
            )
        context.check_task(task)
        plan.tasks.append(task)
    if not plan.tasks:
        raise ConfigError("There are no tasks to run: the taskset, or this selection of it, is empty.")
    return plan


class Notify(Protocol):
    """Tells the user something, once."""

    def __call__(self, text: str, is_warning: bool = True) -> None: ...


@dataclass
class PreparedRun:
    """A run that has passed its checks, and has no folder yet. Its `context` is not open."""

    context: RunContext
    plan: Plan
    model: Model
    sampling: Mapping[str, Any] | None
    retries: RetryConfig
    concurrency: int
    path: Path
    config: dict[str, Any]
    """What its folder will hold as its settings."""


class EpisodeRunner(ABC):
    """Makes one run's episodes, here or elsewhere. The run keeps the plan, budget, breaker, directory and display."""

    fatal: EndpointError | None = None
    """Set it, before `play` returns, when the model's endpoint will answer no more. The run then halts."""
    can_rescore = False
    """Otherwise what a resume finds unscored is scored in the run's own process."""

    @abstractmethod
    async def open(self, stack: contextlib.AsyncExitStack, notify: Notify, *, to_play: bool) -> None:
        """Get ready, on the run's loop, for as long as `stack` lasts. Without `to_play` there is only scoring to do."""

    @abstractmethod
    async def play(self, task: AnyTask, journal: SlotJournal) -> bytes | None:
        """Fill the journal's episode in, in place: the display watches it. An exception halts the run.

        A stop cancels this, twice if it lingers. The episode is then recorded only if it `is_whole`.
        It may return the episode's row, to save the run from writing that again.
        """

    async def rescore(self, task: AnyTask, journal: SlotJournal) -> None:
        """Give a saved episode the scores that it lacks, in place."""
        raise NotImplementedError

    def give_up(self, role: str, error: EndpointError) -> None:
        """The run's breaker has found this role's endpoint dead."""
        self.fatal = self.fatal or error


class LocalRunner(EpisodeRunner):
    """Makes episodes in this process."""

    can_rescore = True

    def __init__(self, prepared: PreparedRun) -> None:
        self._prepared, self._context = prepared, prepared.context

    async def open(self, stack: contextlib.AsyncExitStack, notify: Notify, *, to_play: bool) -> None:
        await self._context.open(stack, notify, to_play=to_play)
        for connection in self._context.connections.values():
            allowed = connection.backend.max_in_flight
            if allowed is not None and allowed < min(self._prepared.concurrency, len(self._prepared.plan)):
                notify(
                    f"The open-file limit allows only {count(allowed, 'request')} at once. Raise it with `ulimit -n` "
                    "before starting Python.",
                    is_warning=False,
                )

    async def play(self, task: AnyTask, journal: SlotJournal) -> None:
        with journal:
            await play(self._context, task, journal.episode, self._prepared.retries)
        if not journal.episode.ok:
            self.fatal = self.fatal or self._context.fatal

    async def rescore(self, task: AnyTask, journal: SlotJournal) -> None:
        with journal:
            await rescore_episode(self._context, task, journal.episode)

    def give_up(self, role: str, error: EndpointError) -> None:
        super().give_up(role, error)
        if connection := self._context.agent_context(role).connection:
            connection.fatal = error


class Executor(ABC):
    """What `executor=` takes. It holds only settings, so that any number of runs can use it."""

    @abstractmethod
    def _runner(self, prepared: PreparedRun) -> EpisodeRunner:
        """Raise ConfigError for what cannot run there. It may block, and comes before the run's directory is made."""


def fill(episode: Episode, source: Episode) -> None:
    """Give an episode all that another holds, but for its identity and place in the run."""
    vars(episode).update({name: value for name, value in vars(source).items() if name not in _IDENTITY})
