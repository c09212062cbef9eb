"""A fork: an episode that is played again from a journal of its own replies, up to the place where it is left."""

from collections.abc import Mapping
from typing import TypeVar, cast

from vfnb.models.journal import SlotJournal, judge_replies, replies_of
from vfnb.records.calls import ModelCall, Request, Response
from vfnb.records.episode import Episode
from vfnb.records.errors import TaskError
from vfnb.records.messages import AssistantMessage, Message
from vfnb.records.trace import Trace

MessageT = TypeVar("MessageT", bound=Message)


class Fork(SlotJournal):
    """The journal of a fork. `source.traces[target]` keeps its nodes before `end`, with `edits`.

    From there on, every agent asks its model. That may be another model, so replies go by their place in a trace and
    not by their request.
    """

    def __init__(self, episode: Episode, source: Episode, target: int, end: int, edits: Mapping[int, Message]) -> None:
        super().__init__(episode, judge_replies(source))
        self.has_replies = True
        self.traces, self.target, self.end, self.edits = source.traces, target, end, edits
        self.is_reached = False
        self.drift: list[int] = []
        """Nodes that came out otherwise this time, and were given their saved text."""
        self._following: dict[int, SavedTrace] = {}

    def follow(self, position: int, trace: Trace) -> "SavedTrace | None":
        """The saved trace that a new one is to follow, if any."""
        if self.is_reached or position >= len(self.traces) or self.traces[position].agent.name != trace.agent.name:
            return None
        return self._following.setdefault(id(trace.calls), SavedTrace(self, position, trace))

    async def take(self, model: str, request: Request, calls: list[ModelCall]) -> Response | None:
        saved = self._following.get(id(calls))
        return saved.next_reply() if saved else await super().take(model, request, calls)


class SavedTrace:
    """A saved trace that a new one follows until the fork is reached.

    Its replies come without their tokens, which this episode's model did not sample, so the new trace has no copies.
    """

    def __init__(self, fork: Fork, position: int, trace: Trace) -> None:
        self._fork, self._trace, saved = fork, trace, fork.traces[position]
        self._is_target = position == fork.target
        self._nodes = [(number, node) for number, node in enumerate(saved.nodes) if node.copy_of is None]
        self._replies = {reply.call.node: reply for reply in replies_of(saved)}
        self._edits = fork.edits if self._is_target else {}
        self._end = sum(number < fork.end or not self._is_target for number, _ in self._nodes)

    def as_saved(self, message: MessageT, position: int) -> MessageT:
        """The saved or edited message that stands for this one, which is to be the new trace's node `position`."""
        if not self._covers(position):
            return message
        number, node = self._nodes[position]
        if node.message.role != message.role or node.is_summary:
            self._part(number)
            return message
        if number not in self._edits and node.message != message:
            self._fork.drift.append(number)
        self._fork.is_reached |= node.sampled and number in self._edits and position + 1 == self._end
        return cast(MessageT, self._edits.get(number, node.message))

    def next_reply(self) -> Response | None:
        """With its call put on the new trace. None once the model must be asked."""
        position = len(self._trace.nodes)
        if not self._covers(position):
            self._fork.is_reached |= self._is_target
            return None
        number, node = self._nodes[position]
        saved = self._replies.get(number)
        message = self._edits.get(number, saved.message if saved else node.message)
        if not node.sampled or not isinstance(message, AssistantMessage):
            self._part(number)
            return None
        call = ModelCall(finish_reason="tool_calls" if message.tool_calls else "stop")
        if saved and number not in self._edits:
            call = saved.call.model_copy(deep=True)
        self._trace.calls.append(call)
        return Response(message=message.model_copy(deep=True), finish_reason=call.finish_reason, usage=call.usage)

    def _covers(self, position: int) -> bool:
        return position < self._end and (self._is_target or not self._fork.is_reached)

    def _part(self, number: int) -> None:
        if self._is_target:
            raise TaskError(f"the saved conversation cannot be followed: it went another way at message {number}")
        self._end = 0
