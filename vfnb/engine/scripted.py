"""Episodes in which a script takes the policy's place, for the audit and the validation."""

import contextlib
import dataclasses
import hashlib
import json
import re
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from vfnb.engine.unsaved import UnsavedRun
from vfnb.models.connection import Connection, FunctionBackend
from vfnb.models.model import connect
from vfnb.records.calls import ModelCall, Request, Response
from vfnb.records.config import RetryConfig, merge_sampling
from vfnb.records.episode import Episode, settle_episode
from vfnb.records.errors import TaskError, describe
from vfnb.records.messages import AssistantMessage, Message, ToolCall, ToolMessage, UserMessage, parse_messages
from vfnb.records.task_data import field_values
from vfnb.records.trace import Trace
from vfnb.rollout.config import capped_sampling
from vfnb.rollout.context import RunContext
from vfnb.rollout.episode import play
from vfnb.rollout.flows.base import SingleAgent
from vfnb.rollout.harnesses.chat import ChatSession, HarnessSession
from vfnb.rollout.harnesses.coding import bash_tool
from vfnb.rollout.rollout import Rollout
from vfnb.support.jsonable import clean_text, jsonable
from vfnb.support.text import one_line
from vfnb.tasks.selection import AnyTask
from vfnb.tools.toolbox import Toolbox

ACTIONS = "actions"
"""The key in a trace's `info` for each tool call that ran, and what it changed in the state."""
INSIDE = "VFNB_SANDBOX"
"""A variable that is set only in a sandbox whose commands cannot change this machine."""
SCRIPT = "script"

_MOST_REPEATS = 100
_MOST_FAREWELLS = 3
_GO_ON = "Yes, please go ahead."
_FAREWELL = "Thank you, that is all."

Turns = tuple[AssistantMessage, ...]
Policy = Callable[[Request], Awaitable[AssistantMessage]]


def as_turns(given: Sequence[Any]) -> Turns:
    """From text, tool calls and messages. Those of the user and the tools are left out, so a transcript will do."""
    turns: list[Message] = []
    for item in given:
        if isinstance(item, str):
            turns.append(AssistantMessage(content=clean_text(item)))
        elif isinstance(item, ToolCall):
            turns.append(AssistantMessage(tool_calls=[item]))
        else:
            is_reply = isinstance(item, Mapping) and item.keys() & {"content", "tool_calls"}
            turns += parse_messages([{"role": "assistant", **item} if is_reply else item])
    return tuple(turn for turn in turns if isinstance(turn, AssistantMessage))


def turns_of(trace: Trace) -> Turns:
    """What its model said, as it was before any intercept."""
    originals = {rewrite.node: rewrite.original for rewrite in reversed(trace.response_rewrites)}
    nodes = ((number, node) for number, node in enumerate(trace.nodes) if node.sampled and not node.is_summary)
    said = as_turns([originals.get(number) or node.message for number, node in nodes])
    return tuple(AssistantMessage(content=turn.content, tool_calls=turn.tool_calls) for turn in said)


@dataclass(frozen=True)
class Script:
    """What the policy does in an episode. Once its turns are used up, it says its last words again."""

    turns: Turns = ()
    solves: bool = False
    """Whether the Task's `solve` comes first. With no `turns`, it is followed by those that it returns."""
    others: Mapping[str, Turns] = field(default_factory=dict)
    """The turns of other roles, by name."""
    policy: Policy | None = None
    """Makes up each turn, in place of `turns`."""
    note: str = ""
    """Tells it from an equal script, whose episode is then not taken for its own."""

    @classmethod
    def of(cls, *turns: Any) -> "Script":
        return cls(as_turns(turns))

    @property
    def calls(self) -> list[ToolCall]:
        return [call for turn in self.turns for call in turn.tool_calls or ()]

    @property
    def last_words(self) -> str:
        return _last_words(self.turns)

    def digest(self) -> str:
        parts = [_outline(self.turns), self.solves, self.note, {role: _outline(t) for role, t in self.others.items()}]
        return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]


def _last_words(turns: Turns) -> str:
    return turns[-1].text if turns and not turns[-1].tool_calls else ""


def _outline(turns: Turns) -> list[object]:
    calls = [[(call.name, call.arguments) for call in turn.tool_calls or ()] for turn in turns]
    return [[(turn.text, turn.reasoning_content) for turn in turns], calls]


@dataclass
class _Performance:
    """A script in one episode. `has_ended` once the policy has said all that it has to say."""

    script: Script
    task: AnyTask
    has_ended: bool = False


_performance: ContextVar[_Performance | None] = ContextVar("performance", default=None)


class ScriptedRun(UnsavedRun):
    """Plays scripts. Every role that the policy would fill follows the script, and a simulated user is scripted too.

    A role with a model of its own is really asked if it is an opponent, which plays the Env's task, or a judge, which
    does not converse.
    """

    def __init__(self, context: RunContext, task: AnyTask | None = None) -> None:
        context.stand_in = self._session
        super().__init__(context, task)

    async def play(self, task: AnyTask, script: Script, episode: Episode | None = None) -> Episode:
        """By the Env's flow. One that `scores_a_reply` is spared all its attempts but one."""
        flow = self.context.flow
        if flow.scores_a_reply and (type(flow) is not SingleAgent or script.solves or not task.data.prompt):
            return await self.attempt(task, script, episode)
        episode = episode or self.new_episode(task)
        with _performing(script, task):
            await play(self.context, task, episode, RetryConfig())
        return episode

    async def attempt(self, task: AnyTask, script: Script, episode: Episode | None = None) -> Episode:
        """One attempt by the flow's main role, with none of the flow but its `setup`."""
        episode = episode or self.new_episode(task)
        needs_sandbox = script.solves and self.task_setup(task).hooks["solve"].arguments.needs_sandbox
        rollout = self.new_rollout(task, needs_sandbox=needs_sandbox)
        episode.traces.append(rollout.trace)
        try:
            if await self.set_up(rollout, task):
                with _performing(script, task):
                    await rollout.advance(rollout.opening() or [UserMessage(content="")])
                await rollout.finish("agent_completed")
        finally:
            await rollout.release()
        settle_episode(episode)
        return episode

    async def _session(self, rollout: Rollout) -> HarnessSession | None:
        """None where no script speaks. A role that is really asked is then given its connection."""
        performance, agent, role = _performance.get(), rollout.agent, rollout.agent.role
        if performance is None:
            return None
        name, is_on_own_task = rollout.trace.agent.name, rollout.trace.task.origin == "flow"
        is_lead = name == self.lead or (not self.context.role_names and not is_on_own_task)
        is_user = not is_lead and is_on_own_task and (rollout.options.is_interaction or not role.trainable)
        is_judge = is_user and not rollout.options.is_interaction
        if role.model and not is_lead and name not in performance.script.others and (is_judge or not is_user):
            sampling = capped_sampling(role, merge_sampling(role.model.sampling, role.sampling))
            async with connect(role.model, sampling) as connection:
                rollout.agent = dataclasses.replace(agent, connection=connection, sampling=sampling)
            rollout.trace.agent = rollout.trace.agent.model_copy(update={"model_digest": connection.identity})
            return None
        rollout.agent = dataclasses.replace(agent, connection=_UNUSED, warn=lambda text: None)
        if is_user:
            return _UserSession(rollout, performance, getattr(self.context.flow, "done_marker", None)).carry_on
        return _PolicySession(rollout, performance, is_lead).carry_on


_UNUSED = Connection(SCRIPT, FunctionBackend(str), RetryConfig(), None, None)


@contextlib.contextmanager
def _performing(script: Script, task: AnyTask) -> Iterator[None]:
    token = _performance.set(_Performance(script, task))
    try:
        yield
    finally:
        _performance.reset(token)


class _ScriptedSession(ChatSession):
    """The chat loop with no model. Its replies cost nothing, so the journal never sees them."""

    def __init__(self, rollout: Rollout, performance: _Performance) -> None:
        super().__init__(rollout)
        self._performance = performance
        self._turns = performance.script.others.get(rollout.trace.agent.name, ())
        self._spare_turns = 0

    async def is_over(self) -> bool:
        if self._spare_turns < 0:
            self._trace.stop("max_turns")
        return await super().is_over()

    async def _next_turn(self) -> AssistantMessage:
        raise NotImplementedError

    async def _complete(self) -> Response:
        message = (await self._next_turn()).model_copy(deep=True)
        call = ModelCall(model=SCRIPT, finish_reason="tool_calls" if message.tool_calls else "stop")
        call.time.start = call.time.end = self._trace.timing.start
        self._trace.calls.append(call)
        return Response(message=message, finish_reason=call.finish_reason)


class _UserSession(_ScriptedSession):
    """A user who states the task, agrees to everything, and leaves when the policy has no more to say."""

    def __init__(self, rollout: Rollout, performance: _Performance, done_marker: str | None) -> None:
        super().__init__(rollout, performance)
        self._done_marker, self._spare_turns = done_marker, _MOST_FAREWELLS

    async def _next_turn(self) -> AssistantMessage:
        if self.turns < len(self._turns):
            return self._turns[self.turns]
        if not self._performance.has_ended:
            return AssistantMessage(content=_GO_ON if self.turns else self._performance.task.data.prompt_text)
        self._spare_turns -= 1
        markers = re.findall(r"###\w+###", " ".join(message.text for message in self._opening))
        return AssistantMessage(content=self._done_marker or next(iter(markers), _FAREWELL))


class _PolicySession(_ScriptedSession):
    """The policy's part. It notes what each tool call changes in the state."""

    def __init__(self, rollout: Rollout, performance: _Performance, is_lead: bool) -> None:
        super().__init__(rollout, performance)
        script = performance.script
        self._rollout, self._spare_turns = rollout, _MOST_REPEATS
        self._turns = self._turns or script.turns
        self._solve = rollout.task_setup.hooks["solve"] if script.solves and is_lead else None
        self._state: dict[str, Any] = {}
        self._shell = None
        if rollout.adapter.needs_runtime and not rollout.adapter.tools:
            # An agent program is not launched, and it could have run any command.
            self._shell = Toolbox([bash_tool(rollout.agent.role.harness)]).tool_session
            self._trace.tools = [*self._trace.tools, *(self._shell.definitions if self._shell else ())]
        runtime = self._trace.deployment and self._trace.deployment.workspace
        is_closed = runtime and runtime.isolates and all(mount.read_only for mount in runtime.config.mounts)
        if is_closed and not rollout.agent.role.trust_compose and any(INSIDE in one.arguments for one in script.calls):
            runtime.env[INSIDE] = "1"

    async def carry_on(self, new: list[Message]) -> None:
        if solve := self._solve:
            self._solve = None
            with self._noting(ToolCall(name="")):
                try:
                    result = await solve.call(self._task, self._trace)
                    if not isinstance(result, str | list | tuple | None):
                        raise TaskError(f"it must return the reply, turns or None, not {one_line(repr(result), 60)}")
                    returned = as_turns(result if isinstance(result, list | tuple) else [result or ""])
                except Exception as error:
                    raise TaskError(f"{solve.label}: {describe(error)}") from error
            self._turns = self._turns or returned
        await super().carry_on(new)

    async def _next_turn(self) -> AssistantMessage:
        policy = self._performance.script.policy
        if policy:
            turn = await policy(self._request())
        elif self.turns < len(self._turns):
            turn = self._turns[self.turns]
        else:
            self._spare_turns -= 1
            turn = AssistantMessage(content=_last_words(self._turns))
        self._performance.has_ended = self.turns + 1 >= len(self._turns) and not turn.tool_calls
        return turn

    async def _answer(self, calls: list[ToolCall]) -> list[ToolMessage]:
        results = []
        for call in calls:
            tools = self._shell if self._shell and call.name == "bash" else self._rollout.tools
            config = self._agent_context.role.harness
            with self._noting(call):
                limits = config.tool_timeout or None, config.max_tool_result_characters
                results += await tools.answer([call], self._trace, *limits, parallel=False)
        return results

    @contextlib.contextmanager
    def _noting(self, call: ToolCall) -> Iterator[None]:
        trace = self._trace
        before, errors = _snapshot(field_values(trace.state), self._state), len(trace.tool_errors or ())
        yield
        self._state = after = _snapshot(field_values(trace.state), before)
        changes = {name: _changes(before.get(name), after.get(name), "") for name in before | after}
        action = {"id": call.id, "tool": call.name, "arguments": call.arguments}
        outcome = {"failed": len(trace.tool_errors or ()) > errors, "changes": {k: v for k, v in changes.items() if v}}
        trace.info.setdefault(ACTIONS, []).append(action | outcome)


def _snapshot(value: Any, old: Any) -> Any:
    """A copy as JSON, which shares with `old` what has not changed, since a state may hold a whole database."""
    if type(value) is not dict or type(old) is not dict:
        return jsonable(value)
    with contextlib.suppress(Exception):  # Arrays compare element by element.
        if value == old:
            return old
    return {str(key): _snapshot(item, old.get(str(key))) for key, item in value.items()}


def _changes(old: Any, new: Any, path: str) -> dict[str, int]:
    """How many more there are of each `path=value`. The order of a list does not count."""
    found: Counter[str] = Counter()
    if type(old) is dict and type(new) is dict:
        for key in () if old is new else old | new:
            found.update(_changes(old.get(key), new.get(key), f"{path}/{key}"))
    elif old != new:
        found.update(_leaves(new, path))
        found.subtract(_leaves(old, path))
    return {leaf: more for leaf, more in found.items() if more}


def _leaves(value: Any, path: str) -> Iterator[str]:
    if type(value) is dict:
        for key, item in value.items():
            yield from _leaves(item, f"{path}/{key}")
    elif type(value) is list:
        # An item is one leaf, or else two rows that swap a value would look unchanged.
        yield from (f"{path}={json.dumps(item, sort_keys=True)}" for item in value)
    elif value is not None:
        yield f"{path}={json.dumps(int(value) if type(value) is float and value.is_integer() else value)}"
