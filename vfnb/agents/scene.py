"""One episode while its flow runs."""

import asyncio
import contextlib
import copy
from collections.abc import Iterator, Mapping
from typing import Any

from vfnb.agents.agent import Agent
from vfnb.agents.attempt import AgentTask, Rollout
from vfnb.agents.cast import RunContext
from vfnb.agents.interaction import Interaction
from vfnb.agents.recipe import EnvSpec
from vfnb.agents.rescoring import survives_saving
from vfnb.agents.tape import Fork
from vfnb.models.model import Model
from vfnb.records.episode import Episode
from vfnb.records.errors import ConfigError, notify
from vfnb.records.task_data import RowData, TaskData, private_copy
from vfnb.support.jsonable import jsonable
from vfnb.support.text import did_you_mean
from vfnb.tasks.selection import AnyTask
from vfnb.tasks.task import Task, task_record
from vfnb.tasks.taskset import Taskset

_UNLIMITED = contextlib.nullcontext()


class Agents:
    """An episode's agents, by role: `agents.judge` or `agents["judge"]`."""

    def __init__(self, _episode_context: "EpisodeContext") -> None:
        self._episode_context = _episode_context
        self._made: dict[str, Agent] = {}

    def __getitem__(self, name: str) -> Agent:
        if name not in self._made:
            context = self._episode_context.context
            if context.role_names and name not in context.role_names:
                hint = did_you_mean(name, context.role_names) or f" It has: {', '.join(context.role_names)}."
                raise UnknownRole(f"The flow has no role {name!r}.{hint}")
            self._made[name] = (context.flow._agent_type or Agent)._in(
                self._episode_context, context.agent_context(name)
            )
        return self._made[name]

    def __getattr__(self, name: str) -> Agent:
        if name.startswith("_"):
            raise AttributeError(name)
        return self[name]

    def __iter__(self) -> Iterator[Agent]:
        return (self[name] for name in self._episode_context.context.role_names or list(self._made))


class UnknownRole(AttributeError):
    """A flow asked for a role that it does not declare."""


class EpisodeContext:
    def __init__(self, context: RunContext, task: AnyTask, episode: Episode, fork: Fork | None = None) -> None:
        self.context, self.episode = context, episode
        self.lent_task = lend(task)
        self.open_interactions: list[Interaction] = []
        limit = context.flow.max_concurrent_agents
        self.gate: contextlib.AbstractAsyncContextManager[Any] = asyncio.Semaphore(limit) if limit else _UNLIMITED
        self._task, self._fork = task, fork
        self._workers: list[asyncio.Task[Any] | None] = []
        self._has_ended = False

    @property
    def agents(self) -> Agents:
        """Made afresh and not kept, so that an episode leaves no cycle for the garbage collector."""
        return Agents(self)

    def assign(self, given: Any) -> AgentTask:
        """Work out whether a flow's task is the episode's own, a changed copy of it, or one that it made itself."""
        task, setups = as_task(given), self.context.setups
        if task is self.lent_task and task.data is self._task.data:
            return AgentTask(self._task, setups.of(self._task), self.episode.task)
        task = task.with_data()
        record = task_record(task)
        if task._is_from_env:
            task_setup = setups.of(task)
            record.origin = None if record.hash == self.episode.task.hash else "derived"
        else:
            task_setup = setups.of_outsider(task)
            task._check_playable()
            task_setup.check(task.data)
            record.origin = "flow"
            record.config = jsonable(task.config.model_dump(exclude_defaults=True, warnings=False)) or None
        if record.origin and task_setup.scorer.signals:
            record.is_inexact = not survives_saving(task, self._task if task._is_from_env else None) or None
        return AgentTask(task, task_setup, record)

    def join(self, rollout: Rollout) -> None:
        if self._has_ended:
            raise ConfigError("This agent's episode has ended. A flow must await all that it starts.")
        if self._fork:
            rollout.tape = self._fork.tape(len(self.episode.traces), rollout.trace.agent.name)
        self.episode.traces.append(rollout.trace)

    @contextlib.contextmanager
    def at_work(self) -> Iterator[None]:
        worker = asyncio.current_task()
        self._workers.append(worker)
        try:
            yield
        finally:
            self._workers.remove(worker)

    async def end(self, *, in_good_order: bool) -> None:
        """Stop the agents that the flow left at work, and close the interactions that it left open."""
        self._has_ended = True
        if workers := {worker for worker in self._workers if worker}:
            for worker in workers:
                worker.cancel()
            await asyncio.wait(workers)
        for interaction in list(self.open_interactions):
            await (interaction.close() if in_good_order else interaction._release())


def lend(task: AnyTask) -> AnyTask:
    """A copy for one episode's flow, so that nothing that it changes reaches another."""
    lent = copy.copy(task)
    lent.data, lent._is_from_env = private_copy(task.data), True
    return lent


def as_task(given: Any) -> AnyTask:
    if isinstance(given, Task):
        return given
    if isinstance(given, TaskData):
        return Task(given)
    if isinstance(given, Mapping):
        return Taskset.from_rows([given])[0].with_data(idx=None)
    if given is None or isinstance(given, str | list):
        return Task(RowData(prompt=given))
    hint = " Is an `await` missing?" if hasattr(given, "__await__") else ""
    raise ConfigError(f"A task is a Task, a prompt, a list of messages or a dict, not a {type(given).__name__}.{hint}")


async def lone_episode(env_spec: EnvSpec, model: Model, given: Any, stack: contextlib.AsyncExitStack) -> EpisodeContext:
    """For an agent that is used outside any run."""
    task, context = as_task(given), RunContext(env_spec, env_spec.setups(None), model)
    context.check_task(task)
    context.check()
    await context.open(stack, notify, to_play=True)
    return EpisodeContext(context, task, Episode(task=task_record(task)))
