"""An episode in which a person plays the model's part."""

import asyncio
import contextlib
import copy
import dataclasses
from collections.abc import Awaitable, Callable
from typing import Any

from vfnb.engine.unsaved import UnsavedRun
from vfnb.models.connection import Connection, FunctionBackend
from vfnb.models.model import Model, checked_model, open_connection
from vfnb.records.calls import ModelCall, Request, Response
from vfnb.records.config import RetryConfig
from vfnb.records.episode import Episode
from vfnb.records.errors import ConfigError
from vfnb.records.messages import AssistantMessage, Message, Tool
from vfnb.records.trace import TIMED_STAGES, Trace
from vfnb.rollout.config import Role
from vfnb.rollout.context import EnvSpec, RunContext
from vfnb.rollout.flows.base import FlowFinalizer
from vfnb.support.text import did_you_mean
from vfnb.tasks.selection import AnyTask
from vfnb.tasks.taskset import Taskset

_NAME = "you"
_POLL_SECONDS = 0.01

Ask = Callable[[list[ModelCall], list[Tool]], Awaitable[AssistantMessage]]


@dataclasses.dataclass(eq=False)
class Turn:
    """A model call that waits for the person. `position` is its trace's, in the episode."""

    position: int
    trace: Trace
    tools: list[Tool]
    answer: asyncio.Future[AssistantMessage]


class Game(UnsavedRun):
    """An episode played by a person. Making one checks the arguments; all else happens on one event loop."""

    def __init__(
        self, env_spec: EnvSpec, taskset: Taskset, task: AnyTask, role: str | None, model: Model | None
    ) -> None:
        self.role = _role_to_take(env_spec, role, model)
        """None means every role that has no model of its own."""
        super().__init__(_ContextWithPerson(env_spec, taskset, self.role, model, self._ask))
        self._context.check_task(task)
        self._context.check()
        self.task = task
        self.episode: Episode | None = None
        self.notes: list[str] = []
        self.fault: Exception | None = None
        """What kept the episode from beginning."""
        self.is_finished = False
        self.latest: Trace | None = None
        """The trace that the person answered last."""
        self._turns: list[Turn] = []
        self._is_over = False

    @property
    def waiting(self) -> list[Turn]:
        return sorted((turn for turn in self._turns if not turn.answer.done()), key=lambda turn: turn.position)

    @property
    def is_running_a_call(self) -> bool:
        """Whether the person's last move was a tool call whose trace has not come back yet."""
        trace = self.latest
        return trace is not None and _is_mid_turn(trace) and all(turn.trace is not trace for turn in self.waiting)

    async def run(self) -> None:
        try:
            async with self.opened():
                self.episode, work = self.begin(self.task)
                await work
                self.is_finished = True
            if self.latest is None and self.episode.ok:
                self.warn(f"The episode ended with no turn for you. Its roles: {', '.join(self.episode.by_agent)}.")
        except Exception as error:
            self.fault = error
        finally:
            self._is_over = True

    def warn(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    async def settle(self) -> None:
        """Wait until it is over, or nothing more can happen without the person."""
        await asyncio.sleep(_POLL_SECONDS)
        while not self._is_over:
            asking = {turn.trace.id for turn in self.waiting}
            traces = self.episode.traces if self.episode else []
            if asking and not any(_is_busy(trace) for trace in traces if trace.id not in asking):
                return
            await asyncio.sleep(_POLL_SECONDS)

    def turn_of(self, trace: int | str | None) -> Turn:
        """By its trace's position or role; by default, the first."""
        if self.fault:
            raise self.fault
        if not self.waiting:
            raise ConfigError("This episode is over. Begin another with restart().")
        for turn in self.waiting:
            if trace in (None, turn.position, turn.trace.agent.name):
                return turn
        listed = ", ".join(f"{turn.position} ({turn.trace.agent.name})" for turn in self.waiting)
        raise ConfigError(f"It is not the turn of trace {trace!r}. Waiting for you: {listed}.")

    def answer(self, turn: Turn, message: AssistantMessage) -> None:
        # At once, not when the trace wakes: a redraw in between would offer only the other traces' turns.
        self.latest = turn.trace
        turn.answer.set_result(message)

    async def _ask(self, calls: list[ModelCall], tools: list[Tool]) -> AssistantMessage:
        assert self.episode is not None
        position, trace = next(item for item in enumerate(self.episode.traces) if item[1].calls is calls)
        turn = Turn(position, trace, tools, asyncio.get_running_loop().create_future())
        self._turns.append(turn)
        try:
            return await turn.answer
        finally:
            self.latest = trace
            self._turns.remove(turn)


def _is_busy(trace: Trace) -> bool:
    """Not so between the turns of an interaction, when it may be waiting for another trace."""
    spans = (getattr(trace.timing, stage) for stage in TIMED_STAGES)
    return _is_mid_turn(trace) or (not trace.is_completed and any(span.start and not span.end for span in spans))


def _is_mid_turn(trace: Trace) -> bool:
    last = trace.nodes[-1].message if trace.nodes else None
    has_replied = last is None or (isinstance(last, AssistantMessage) and not last.tool_calls)
    return not (has_replied or trace.stop_condition or trace.is_completed)


def _role_to_take(env_spec: EnvSpec, role: str | None, model: Model | None) -> str | None:
    roles = env_spec.flow.roles
    if role is not None and (not isinstance(role, str) or (roles and role not in roles)):
        hint = did_you_mean(str(role), roles) or (f" It has: {', '.join(roles)}." if roles else "")
        raise ConfigError(f"The flow has no role {role!r}.{hint}")
    free = [name for name, settings in roles.items() if settings.model is None]
    if role is None and model is None:
        if roles and not free:
            raise ConfigError(f"Every role has a model of its own. Take one with role=: {', '.join(roles)}.")
        return None
    if role is None:
        role = env_spec.flow.headline or next((name for name, settings in roles.items() if settings.trainable), None)
        if role is None:
            raise ConfigError("model= plays the roles that you do not, so say which is yours, with role=.")
    others = [name for name in free if name != role]
    if model is None and (others or not roles):
        raise ConfigError(
            f"Nobody plays {', '.join(others) or 'the other roles'}. Pass model=, or leave role= out to play them all."
        )
    if model is not None:
        checked_model(model)
        if roles and not others:
            raise ConfigError(
                f"You play {role}, and no role is left for model=. To watch a model play, use env.debug(model)."
            )
    return role


class _ContextWithPerson(RunContext):
    """A RunContext in which a person fills some roles. They may think at leisure, so those timeouts are off."""

    def __init__(self, env_spec: EnvSpec, taskset: Taskset, role: str | None, model: Model | None, ask: Ask) -> None:
        self._stand_in = Model.from_function(lambda messages: "", name=_NAME)
        super().__init__(env_spec.for_taskset(taskset), model or self._stand_in)
        self._role, self._person = role, _Person(ask)
        if self.flow.episode_timeout:
            self.flow = copy.copy(self.flow)
            self.flow.episode_timeout = None
            self.finalizer = FlowFinalizer(self.flow)

    def role_settings(self, name: str) -> tuple[Role, Model | None, dict[str, Any]]:
        role, model, sampling = super().role_settings(name)
        if not self._is_person(name):
            return role, model, sampling
        untimed = role.timeout.model_copy(update={"rollout": 0})
        return role.model_copy(update={"timeout": untimed}), self._stand_in, {}

    async def open(self, stack: contextlib.AsyncExitStack, warn: Callable[[str], None], *, to_play: bool) -> None:
        await super().open(stack, warn, to_play=to_play)
        self.connections[self._stand_in] = self._person
        # A flow that names no roles has only `agent` connected, and here that may be the person.
        if not self.role_names and self._model and self._model not in self.connections:
            self.connections[self._model] = await stack.enter_async_context(open_connection(self._model, (), {}))

    def _is_person(self, name: str) -> bool:
        return name == self._role if self._role else self.env_spec.role(name).model is None


class _Person(Connection):
    """A connection that asks the person. It tells which trace is asking by the list that the call is recorded in."""

    def __init__(self, ask: Ask) -> None:
        super().__init__(_NAME, FunctionBackend(ask), RetryConfig(), None, None)
        self._ask_person = ask

    async def complete(self, request: Request, calls: list[ModelCall]) -> Response:
        async def reply(messages: list[Message]) -> AssistantMessage:
            return await self._ask_person(calls, request.tools)

        return await Connection(_NAME, FunctionBackend(reply), RetryConfig(), None, None).complete(request, calls)
