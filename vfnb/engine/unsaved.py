"""Episodes that are not saved: for the checks, and for debugging, playing and forking."""

import asyncio
import contextlib
import copy
import dataclasses
import numbers
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from typing import Any, Self

from vfnb.engine.replay import match_tasks
from vfnb.models.connection import Connection, FunctionBackend
from vfnb.models.dialects.base import NO_CONVERSATION, Conversation
from vfnb.models.model import Model, checked_model, open_connection, sharing_connections
from vfnb.records.calls import ModelCall, Request, Response
from vfnb.records.config import RetryConfig
from vfnb.records.episode import EnvRef, Episode, slot_of
from vfnb.records.errors import ConfigError, EnvError, TaskError, notify
from vfnb.records.messages import AssistantMessage, Message, Tool, parse_messages
from vfnb.records.task_data import to_json
from vfnb.records.trace import TIMED_STAGES, Trace
from vfnb.rollout.agent import Agents, EpisodeContext
from vfnb.rollout.config import Role, stage_seconds
from vfnb.rollout.context import EnvSpec, RunContext
from vfnb.rollout.episode import play
from vfnb.rollout.flows.base import Flow, FlowFinalizer, flow_name, has_hook
from vfnb.rollout.fork import Fork
from vfnb.rollout.grading import run_stage
from vfnb.rollout.rollout import AgentTask, Rollout, RolloutOptions
from vfnb.rollout.task_setup import TaskSetup
from vfnb.runtimes.process import ProgramResult
from vfnb.support.concurrency import call_user, in_thread, interruptible, is_async
from vfnb.support.text import count, on_offer, one_line
from vfnb.tasks.selection import AnyTask
from vfnb.tasks.task import task_record
from vfnb.tasks.taskset import Taskset, whole_number

_NAME = "you"
_POLL_SECONDS = 0.01

Ask = Callable[[list[ModelCall], list[Tool]], Awaitable[AssistantMessage]]


class UnsavedRun:
    """Makes single episodes of an Env, with no folder and no scheduler. `show` gets each of its `notes` once."""

    def __init__(self, context: RunContext, task: AnyTask | None = None, show: Callable[[str], None] = notify) -> None:
        if task is not None:
            context.check_task(task)
        context.check()
        self.context, self.versions = context, context.versions
        self._show = show
        self.notes: list[str] = []
        self.lead = _lead_role(context.flow) or "agent"

    @classmethod
    def open(
        cls,
        env_spec: EnvSpec,
        taskset: Taskset,
        model: Model | None = None,
        sampling: Mapping[str, Any] | None = None,
        task: AnyTask | None = None,
    ) -> contextlib.AbstractAsyncContextManager[Self]:
        """With no `model`, no agent speaks. The tools of `task` are started now, and checked against the model."""
        return cls(RunContext(env_spec.for_taskset(taskset), model, sampling), task).opened()

    @contextlib.asynccontextmanager
    async def opened(self) -> AsyncIterator[Self]:
        async with sharing_connections(), contextlib.AsyncExitStack() as stack:
            await self.context.open(stack, self.warn, to_play=True)
            yield self

    def task_setup(self, task: AnyTask) -> TaskSetup:
        """Raises ConfigError if no episode can be made of the task."""
        self.context.check_task(task)
        self.versions.cover_new_tasks()
        return self.context.setups.of(task)

    def begin(self, task: AnyTask) -> tuple[Episode, Awaitable[None]]:
        """An episode of the Env's flow, and the work that fills it in."""
        episode = self.new_episode(task)
        return episode, play(self.context, task, episode, RetryConfig())

    async def fork(self, task: AnyTask, source: Episode, target: int, end: int, edits: Mapping[int, Message]) -> Fork:
        """The fork, once its episode has been played."""
        fork = Fork(self.new_episode(task), source, target, end, edits)
        with fork, interruptible():
            await play(self.context, task, fork.episode, RetryConfig(), fork)
        return fork

    async def untouched(self, task: AnyTask) -> Episode:
        """An episode in which no agent speaks. The run must have no model."""
        episode, work = self.begin(task)
        await work
        return episode

    async def shell(self, task: AnyTask, argv: list[str], timeout: float | None) -> ProgramResult:
        """Run a command where the agent would start."""
        rollout = self.new_rollout(task, needs_sandbox=True)
        try:
            if not await self.set_up(rollout, task):
                error = rollout.trace.errors[-1]
                raise TaskError(
                    "\n\n".join(filter(None, [f"The task's setup failed: {error.message}", error.traceback]))
                )
            result: ProgramResult = await rollout.trace.deployment.workspace.run(argv, timeout=timeout)
            return result
        finally:
            await rollout.release()

    async def own_check(self, task: AnyTask, validate: bool = True) -> tuple[Trace, bool | None]:
        """Run the task's `setup`, then its own `validate`. What goes wrong is on the trace."""
        agent_context, task_setup = self.context.agent_context(self.lead), self.task_setup(task)
        hook = task_setup.hooks.get("validate") if validate else None
        rollout = self.new_rollout(task, needs_sandbox=bool(hook and hook.arguments.needs_sandbox))
        verdict: bool | None = None

        async def check() -> None:
            nonlocal verdict
            result = await hook.call(rollout.task, rollout.trace) if hook else None
            if result is not None and type(result).__name__ not in ("bool", "bool_"):
                raise TaskError(f"it must return True, False or None, not {one_line(repr(result), 60)}")
            verdict = None if result is None else bool(result)

        try:
            if await self.set_up(rollout, task) and hook:
                seconds = stage_seconds(agent_context.role.timeout, "scoring", task.data)
                await run_stage(rollout.trace, "scoring", seconds, check, TaskError, hook.label)
        finally:
            await rollout.release()
        return rollout.trace, verdict

    def warn(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)
            self._show(text)

    async def set_up(self, rollout: Rollout, task: AnyTask) -> bool:
        """All that comes before an agent's first turn in a run: the flow's `setup`, then the attempt's own."""
        flow = self.context.flow

        async def set_up_flow() -> None:
            await call_user(
                flow.setup, is_async(flow.setup), Agents(EpisodeContext(self.context, task, self.new_episode(task)))
            )

        if has_hook(flow, "setup") and not await run_stage(
            rollout.trace, "setup", None, set_up_flow, EnvError, flow_name(flow)
        ):
            return False
        return await rollout.set_up()

    def new_rollout(self, task: AnyTask, *, needs_sandbox: bool) -> Rollout:
        """For the flow's main role."""
        agent_context, options = self.context.agent_context(self.lead), RolloutOptions(needs_sandbox=needs_sandbox)
        return Rollout(
            agent_context, AgentTask(task, self.task_setup(task), task_record(task)), agent_context.record, [], options
        )

    def new_episode(self, task: AnyTask) -> Episode:
        self.task_setup(task)
        return Episode(env=EnvRef(id=self.context.env_spec.name), task=task_record(task))


async def run_in_task(
    env_spec: EnvSpec, taskset: Taskset, i: int, command: str | Sequence[str], timeout: float | None
) -> ProgramResult:
    task = await in_thread(lambda: task_at(taskset, i))
    async with UnsavedRun.open(env_spec, taskset, task=task) as unsaved:
        with interruptible():
            return await unsaved.shell(
                task, ["sh", "-c", command] if isinstance(command, str) else list(command), timeout
            )


def task_at(taskset: Taskset, i: Any) -> AnyTask:
    if isinstance(i, bool) or not isinstance(i, numbers.Integral):
        raise ConfigError(f"i is a task's position, such as 0, not {one_line(repr(i), 60)}.")
    try:
        return taskset[int(i)]
    except IndexError as error:
        if str(error).startswith("There is no task"):
            raise ConfigError(str(error)) from None
        raise


async def fork_episode(
    env_spec: EnvSpec,
    taskset: Taskset,
    source: Any,
    model: Model,
    sampling: Mapping[str, Any] | None,
    turn: int | None,
    edits: Mapping[int, Any] | None,
    trace: int | str | None,
) -> Episode:
    if isinstance(source, Trace) and source.task.origin is None:
        source = Episode(task=source.task, traces=[source])
    if not isinstance(source, Episode):
        raise ConfigError(f"fork takes an episode, such as run[0], not a {type(source).__name__}.")
    target = _choose(source, trace)
    end, changed = _plan(source.traces[target], turn, edits or {})
    saved = {slot_of(source).hash: to_json(source.task.data)}
    tasks, _ = await in_thread(lambda: match_tasks(saved, taskset, threading.Event(), use_edited=False))
    task = tasks[slot_of(source).hash]
    async with UnsavedRun.open(env_spec, taskset, checked_model(model), sampling, task) as unsaved:
        fork = await unsaved.fork(task, source, target, end, changed)
        if fork.drift:
            unsaved.warn(
                f"{count(len(fork.drift), 'message')} before the fork came out differently this time. The model was "
                "shown the saved text, but the state is that of this time."
            )
    episode = fork.episode
    episode.rollout = source.rollout
    if fork.target < len(episode.traces):
        origin = {"trace": source.traces[fork.target].id, "messages_kept": fork.end, "edited": sorted(fork.edits)}
        episode.traces[fork.target].info["forked_from"] = origin
    return episode


def _choose(episode: Episode, wanted: int | str | None) -> int:
    if wanted is None:
        matches = [i for i, trace in enumerate(episode.traces) if any(trace is item for item in episode.counted_traces)]
    else:
        matches = [i for i, trace in enumerate(episode.traces) if wanted in (i, trace.agent.name)]
    if len(matches) != 1:
        listed = ", ".join(f"{position} ({trace.agent.name})" for position, trace in enumerate(episode.traces))
        raise ConfigError(
            f"Say which one trace to fork, by position or role, with trace=. There are: {listed or 'none'}."
        )
    return matches[0]


def _plan(trace: Trace, turn: int | None, edits: Mapping[int, Any]) -> tuple[int, dict[int, Message]]:
    """How many of its nodes are kept, and the edited ones."""
    nodes = trace.nodes
    replies = [index for index, node in enumerate(nodes) if node.sampled]
    if not isinstance(edits, Mapping) or any(type(index) is not int or not 0 <= index < len(nodes) for index in edits):
        raise ConfigError(f'edit maps a message\'s number, 0 to {len(nodes) - 1}, to its new text, as in {{0: "Hi"}}.')
    if copies := [index for index in edits if nodes[index].copy_of is not None]:
        raise ConfigError(f"Message {copies[0]} only repeats message {nodes[copies[0]].copy_of}. Edit that one.")
    if turn is None and not edits:
        raise ConfigError("Say where to fork: turn= is how many replies to keep, and edit= changes messages.")
    if turn is None:
        end = max(edits) + 1
    elif whole_number(turn, "turn", least=0) > len(replies):
        raise ConfigError(f"turn={turn} is past the end: the trace has {count(len(replies), 'turn')}.")
    else:
        end = replies[turn] if turn < len(replies) else len(nodes)
    if edits and max(edits) >= end:
        raise ConfigError(f"Message {max(edits)} comes after turn {turn}, so it is not kept. Leave turn= out.")
    return end, {index: _edited(nodes[index].message, new, index) for index, new in edits.items()}


def _edited(old: Message, new: Any, index: int) -> Message:
    if isinstance(new, str):
        return AssistantMessage(content=new) if old.role == "assistant" else old.model_copy(update={"content": new})
    [message] = parse_messages([new])
    if message.role != old.role:
        raise ConfigError(f"Message {index} is the {old.role}'s, and cannot be replaced by the {message.role}'s.")
    return message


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
        super().__init__(
            _ContextWithPerson(env_spec, taskset, self.role, model, self._ask), task, show=lambda text: None
        )
        self.task = task
        self.episode: Episode | None = None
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

    async def settle(self) -> None:
        """Wait until it is over, or nothing more can happen without the person."""
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            asking = {turn.trace.id for turn in self.waiting}
            traces = self.episode.traces if self.episode else []
            if self._is_over or (asking and not any(_is_busy(trace) for trace in traces if trace.id not in asking)):
                return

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


def _lead_role(flow: Flow) -> str | None:
    return flow.headline or next((name for name, role in flow.roles.items() if role.trainable), None)


def _role_to_take(env_spec: EnvSpec, role: str | None, model: Model | None) -> str | None:
    roles = env_spec.flow.roles
    if role is not None and (not isinstance(role, str) or (roles and role not in roles)):
        raise ConfigError(f"The flow has no role {role!r}.{on_offer(role, roles)}")
    free = [name for name, settings in roles.items() if settings.model is None]
    if role is None and model is None:
        if roles and not free:
            raise ConfigError(f"Every role has a model of its own. Take one with role=: {', '.join(roles)}.")
        return None
    if role is None:
        role = _lead_role(env_spec.flow)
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
        is_person = name == self._role if self._role else self.env_spec.role(name).model is None
        if not is_person:
            return role, model, sampling
        untimed = role.timeout.model_copy(update={"rollout": 0})
        return role.model_copy(update={"timeout": untimed}), self._stand_in, {}

    async def open(self, stack: contextlib.AsyncExitStack, warn: Callable[[str], None], *, to_play: bool) -> None:
        await super().open(stack, warn, to_play=to_play)
        self.connections[self._stand_in] = self._person
        # A flow that names no roles has only `agent` connected, and here that may be the person.
        if not self.role_names and self._model and self._model not in self.connections:
            self.connections[self._model] = await stack.enter_async_context(open_connection(self._model, (), {}))


class _Person(Connection):
    """A connection that asks the person. It tells which trace is asking by the list that the call is recorded in."""

    def __init__(self, ask: Ask) -> None:
        super().__init__(_NAME, FunctionBackend(ask), RetryConfig(), None, None)
        self._ask_person = ask

    async def complete(
        self, request: Request, calls: list[ModelCall], conversation: Conversation = NO_CONVERSATION
    ) -> Response:
        async def reply(messages: list[Message]) -> AssistantMessage:
            return await self._ask_person(calls, request.tools)

        return await Connection(_NAME, FunctionBackend(reply), RetryConfig(), None, None).complete(request, calls)
