"""Whoever makes a run's episodes: a task goes in, and an episode is filled in as it goes on."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from vfnb.agents.cast import RunContext
from vfnb.engine.plan import Plan
from vfnb.models.model import Model
from vfnb.records.config import RetryConfig
from vfnb.records.episode import Episode
from vfnb.records.errors import EndpointError
from vfnb.tasks.selection import AnyTask

_IDENTITY = frozenset({"id", "env", "run", "task", "occurrence", "rollout", "repeat"})


class Notify(Protocol):
    def __call__(self, text: str, is_warning: bool = True) -> None: ...


@dataclass
class Order:
    """What a run asks for. Its `context` has passed its checks, and is not open."""

    context: RunContext
    plan: Plan
    model: Model
    sampling: Mapping[str, Any] | None
    retries: RetryConfig
    concurrency: int = 64


class EpisodeRunner(ABC):
    """Makes one run's episodes outside this process. The run keeps the plan, budget, breaker, directory and display."""

    fatal: EndpointError | None = None
    """Set it, before `play` returns, when the model's endpoint will answer no more. The run then halts."""
    can_rescore = False
    """Otherwise what a resume finds unscored is scored in the run's own process."""

    @abstractmethod
    async def open(self, stack: contextlib.AsyncExitStack, notify: Notify, *, to_play: bool) -> None:
        """Get ready, on the run's loop, for as long as `stack` lasts. Without `to_play` there is only scoring to do."""

    @abstractmethod
    async def play(self, task: AnyTask, episode: Episode) -> bytes | None:
        """Fill `episode` in, in place: the display watches it. An exception halts the run, and leaves it owed.

        A stop cancels this, twice if it lingers. The episode is then recorded only if it `is_whole`.
        It may return the episode's row, to save the run from writing that again.
        """

    async def rescore(self, task: AnyTask, episode: Episode) -> None:
        """Give a saved episode the scores that it lacks, in place."""
        raise NotImplementedError

    def give_up(self, role: str, error: EndpointError) -> None:
        """The run's breaker has found this role's endpoint dead."""
        self.fatal = self.fatal or error


class Executor(ABC):
    """What `executor=` takes. It holds only settings, so that any number of runs can use it."""

    @abstractmethod
    def _runner(self, order: Order) -> EpisodeRunner:
        """Raise ConfigError for what cannot run there. It may block, and comes before the run's directory is made."""


def fill(episode: Episode, source: Episode) -> None:
    """Give an episode all that another holds, but for its identity and place in the run."""
    vars(episode).update({name: value for name, value in vars(source).items() if name not in _IDENTITY})
