"""An agent's time: its clock, and whether it used that up or was kept waiting by its endpoint or a tool's backend."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass

from vfnb.records.calls import Span
from vfnb.records.graph import MessageNode
from vfnb.records.messages import AssistantMessage, ToolCall
from vfnb.records.trace import Trace

_SHARE_LOST = 0.1
"""A time limit was unfair if more than this share of it went to waiting."""
_OVERHEAD_SECONDS = 0.01
"""A shorter delay before a call is the harness's own work."""


@dataclass(slots=True)
class AgentClock:
    """The seconds that an agent has worked before its present turn, and the deadline of that turn."""

    spent: float = 0.0
    deadline: asyncio.Timeout | None = None
    _counted_until: float = 0.0

    def count_saved(self, call: Span) -> None:
        """A saved reply takes the time that it once took, or an episode would gain time by being resumed."""
        seconds = max(0.0, call.end - max(call.start, self._counted_until))  # A program's calls may overlap.
        self.spent, self._counted_until = self.spent + seconds, max(call.end, self._counted_until)
        if self.deadline and (when := self.deadline.when()):
            with contextlib.suppress(RuntimeError):  # It has passed already.
                self.deadline.reschedule(when - seconds)


def endpoint_stall(trace: Trace, limit: float) -> str | None:
    """How the endpoint was to blame for an attempt that has just run out of time, if it was."""
    answered = [call for call in trace.calls if call.node is not None]
    if not answered:
        return "the model never replied"
    ended = [call for call in trace.calls if call.error or call.node is not None]
    if ended[-1].error:
        return "the model's calls were failing"
    # Failed tries, back-off and rate limits all lie between a request being ready and its last try.
    delays = (call.time.start - _asked_at(trace, trace.nodes[call.node or 0]) for call in answered)
    lost = sum(delay for delay in delays if delay > _OVERHEAD_SECONDS)
    if not trace.nodes[-1].sampled:
        lost += _overdue(trace, max(call.time.duration for call in answered))
    return f"the endpoint kept it waiting for {lost:.3g} s" if lost > _SHARE_LOST * limit else None


def tool_stall(trace: Trace, limit: float, waits_on_backend: Callable[[ToolCall], bool]) -> str | None:
    """The same for the tools that were running when the time ran out."""
    reply = trace.nodes[-1].message
    calls = reply.tool_calls if isinstance(reply, AssistantMessage) else None
    if not calls or not all(map(waits_on_backend, calls)):
        return None
    results = (node for node in trace.nodes if node.message.role == "tool")
    longest = max((node.timestamp - _asked_at(trace, node) for node in results), default=0.0)
    names = " or ".join(dict.fromkeys(call.name for call in calls))
    return f"the tool {names} gave no answer" if _overdue(trace, longest) > _SHARE_LOST * limit else None


def _overdue(trace: Trace, longest: float) -> float:
    """By how much the wait since the last message has passed the longest one that ended."""
    return max(0.0, time.time() - trace.nodes[-1].timestamp - longest)


def _asked_at(trace: Trace, answer: MessageNode) -> float:
    return answer.timestamp if answer.parent is None else trace.nodes[answer.parent].timestamp
