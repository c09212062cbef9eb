"""A fork's saved replies. They are played again, so that tools and flows rebuild their state with no model call."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from vfnb.records.calls import ModelCall, Response
from vfnb.records.errors import TaskError
from vfnb.records.messages import AssistantMessage, Message
from vfnb.records.trace import Trace


@dataclass
class Fork:
    """Where a saved episode is to be left: `traces[target]` keeps its nodes before `end`, with `edits`.

    From there on, every agent asks its model.
    """

    traces: list[Trace]
    target: int
    end: int
    edits: Mapping[int, Message]
    is_reached: bool = False
    drift: list[int] = field(default_factory=list)
    """Nodes that came out otherwise this time, and were given their saved text."""

    def saved_replies(self, position: int, role: str) -> "SavedReplies | None":
        matches = position < len(self.traces) and self.traces[position].agent.name == role
        return SavedReplies(self, position) if matches and not self.is_reached else None


class SavedReplies:
    """One saved trace's replies, given in place of the model's until the fork is reached.

    They come without their tokens, which this episode's model did not sample, so the new trace has no copied nodes.
    """

    def __init__(self, fork: Fork, position: int) -> None:
        self._fork = fork
        self._saved = fork.traces[position]
        self._is_target = position == fork.target
        nodes = self._saved.nodes
        self._saved_numbers = [number for number, node in enumerate(nodes) if node.copy_of is None]
        edits = fork.edits.items() if self._is_target else ()
        self._edits = {self._saved_numbers.index(number): message for number, message in edits}
        self._end = sum(number < fork.end or not self._is_target for number in self._saved_numbers)

    def input(self, message: Message, node: int) -> Message:
        if not self._covers(node):
            return message
        saved = self._saved.nodes[self._saved_numbers[node]]
        if saved.sampled or saved.message.role != message.role:
            self._part(node)
            return message
        if node not in self._edits and saved.message != message:
            self._fork.drift.append(self._saved_numbers[node])
        return self._edits.get(node, saved.message)

    def reply(self, trace: Trace, *, is_summary: bool) -> Response | None:
        """The saved reply that comes next, with its call put on the trace; None once the model must be asked."""
        node = len(trace.nodes)
        if not self._covers(node):
            self._fork.is_reached |= self._is_target
            return None
        number = self._saved_numbers[node]
        saved = self._saved.nodes[number]
        message = self._edits.get(node, saved.message)
        if not isinstance(message, AssistantMessage) or not saved.sampled or bool(saved.is_summary) != is_summary:
            self._part(node)
            return None
        call = next((call for call in self._saved.calls if call.node == number), ModelCall())
        if node in self._edits:
            call = ModelCall(finish_reason="tool_calls" if message.tool_calls else "stop")
            self._fork.is_reached |= node + 1 == self._end
        trace.calls.append(call.model_copy(deep=True))
        return Response(message=message.model_copy(deep=True), finish_reason=call.finish_reason, usage=call.usage)

    def as_it_came(self, response: Response, node: int) -> Response | None:
        """A saved reply as it was before any intercept; None for one that was edited."""
        rewrites = (item for item in self._saved.response_rewrites if item.node == self._saved_numbers[node])
        originals = (item.original for item in rewrites if item.original)
        return (
            None if node in self._edits else response.model_copy(update={"message": next(originals, response.message)})
        )

    def _covers(self, node: int) -> bool:
        return node < self._end and (self._is_target or not self._fork.is_reached)

    def _part(self, node: int) -> None:
        if self._is_target:
            raise TaskError(
                f"the saved conversation cannot be followed: it went another way at message {self._saved_numbers[node]}"
            )
        self._end = 0
