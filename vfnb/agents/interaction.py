"""A conversation in which the caller is the user."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self

from vfnb.agents.attempt import Rollout, RolloutOptions
from vfnb.records.errors import ConfigError
from vfnb.records.messages import AssistantMessage, Message, UserMessage, parse_messages
from vfnb.records.trace import Trace
from vfnb.support.loops import interruptible
from vfnb.support.text import one_line

if TYPE_CHECKING:
    from vfnb.agents.agent import Agent
    from vfnb.agents.scene import EpisodeContext


@dataclass(frozen=True, repr=False)
class Segment:
    """What an agent did in one turn of an Interaction: its replies, and the results of the tools that it called."""

    messages: list[Message]
    terminated: bool = False
    """A limit, a stop or a failure ended the attempt, and the agent did not answer."""
    failed: bool = False
    """It ended through no fault of the agent's, such as an outage. The episode is then failed, so nobody has won."""

    @property
    def last_reply(self) -> str:
        """The text of its last message, stripped; empty if there is none."""
        return next((message.text.strip() for message in reversed(self.messages) if message.role == "assistant"), "")

    def __repr__(self) -> str:
        return "<Segment: terminated>" if self.terminated else f"<Segment: '{one_line(self.last_reply, 2000)}'>"


class Interaction:
    """Get one from `Agent.interaction`. Outside an `async with`, as across cells, the first `turn` opens it."""

    _rollout: Rollout | None = None

    def __init__(self, _agent: "Agent", _task: Any, _options: RolloutOptions, _hide_prompt: bool) -> None:
        self._agent, self._task, self._options, self._hide_prompt = _agent, _task, _options, _hide_prompt
        self._stack = contextlib.AsyncExitStack()
        self._lock = asyncio.Lock()
        self._has_begun = self._is_over = self._is_closed = False

    @property
    def trace(self) -> Trace:
        """The attempt so far, with its `state`; once it is closed, with its rewards."""
        if self._rollout is None:
            raise ConfigError("This interaction has not begun. Enter it with `async with`, or take a turn.")
        return self._rollout.trace

    async def turn(self, message: Any = None) -> Segment:
        """Send text or messages, and let the agent work until it replies. A task's prompt is sent by a bare `turn()`.

        Check `.terminated` on the result: after such a turn, another one raises.
        """
        async with self._alone():
            rollout = await self._open()
            trace = rollout.trace
            if self._is_closed or self._is_over:
                why = trace.last_error or "a turn was cancelled" if rollout.has_failed else trace.stop_condition
                raise ConfigError(f"The conversation is over ({why}). Stop when a turn's `.terminated` is true.")
            messages = self._to_send(rollout, message)
            if not self._has_begun:
                messages = self._agent._first_messages(messages)
            self._has_begun, before = True, len(trace.nodes)
            if trace.stop_condition is None:
                with self._episode_context.at_work():
                    try:
                        async with self._episode_context.gate:
                            await rollout.advance(messages)
                    except asyncio.CancelledError:
                        # The turn is half done, so what there is must not be scored as if it were whole.
                        self._is_over = rollout.has_failed = True
                        raise
            produced = [
                node.message
                for node in trace.nodes[before:]
                if (node.sampled and not node.is_summary)
                or (node.message.role == "tool" and node.copy_of is None and node.message not in messages)
            ]
            replies = [item for item in produced if isinstance(item, AssistantMessage)]
            # What it said beside a tool call, just before it was stopped, is no answer.
            is_cut_short = bool(replies and replies[-1].tool_calls and trace.stop_condition)
            self._is_over = rollout.has_failed or not replies or is_cut_short
            return Segment([], terminated=True, failed=rollout.has_failed) if self._is_over else Segment(produced)

    async def close(self) -> Trace:
        """End the conversation and score it. Closing it again does nothing."""
        async with self._alone():
            rollout = await self._open()
            if not self._is_closed:
                try:
                    await rollout.finish("user_closed")
                finally:
                    await self._release()
            return rollout.trace

    async def __aenter__(self) -> Self:
        async with self._lock:
            await self._open()
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        await (self.close() if error is None else self._release())

    @contextlib.asynccontextmanager
    async def _alone(self) -> AsyncIterator[None]:
        async with self._lock:
            with contextlib.nullcontext() if self._agent._episode_context else interruptible():
                yield

    async def _open(self) -> Rollout:
        if self._rollout is None:
            agent, task = self._agent, self._task
            try:
                if agent._episode_context is None:
                    agent, task = await agent._on_its_own(task, self._stack)
                assert agent._episode_context is not None
                self._episode_context: EpisodeContext = agent._episode_context
                self._rollout = agent._begin(
                    self._episode_context, self._episode_context.assign(task), [], self._options
                )
                self._episode_context.open_interactions.append(self)
                await self._rollout.set_up()
            except BaseException:
                await self._release()
                raise
            if self._rollout.has_failed:
                await self._release()
                raise SetupFailed(str(self.trace.last_error))
        return self._rollout

    async def _release(self) -> None:
        """Without `close` before it, the trace stays unfinished and counts as failed."""
        if self._rollout and not self._is_closed:
            self._is_closed = True
            self._episode_context.open_interactions.remove(self)
            await self._rollout.release()
        await self._stack.aclose()

    def _to_send(self, rollout: Rollout, message: Any) -> list[Message]:
        opening = [] if self._has_begun else rollout.opening(with_prompt=not self._hide_prompt)
        if any(item.role != "system" for item in opening):
            if message is not None:
                raise ConfigError(
                    "The task's prompt opens this conversation, so begin with a bare turn(). To open it yourself, "
                    "use agent.interaction(task, hide_prompt=True)."
                )
            return opening
        if isinstance(message, str):
            return [*opening, UserMessage(content=message)]
        if message is None or message == []:
            raise ConfigError("This turn needs a message. A bare turn() only gets the reply to a task's prompt.")
        if isinstance(message, Segment):
            raise ConfigError("turn takes text or messages. To pass a Segment on, send its .last_reply.")
        return [*opening, *parse_messages(message if isinstance(message, list | tuple) else [message])]


class SetupFailed(RuntimeError):
    """The task's setup failed, so there is no conversation. The cause is on the trace."""
