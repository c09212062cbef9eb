"""A program's requests, turned into one trace under the run's rules."""

import asyncio
import dataclasses
import time
from collections import Counter
from typing import Any

from vfnb.agents.controls import Controls
from vfnb.agents.drivers import Setting
from vfnb.agents.proxy.front import Asked, Reply
from vfnb.agents.proxy.history import History, Place, call_key
from vfnb.agents.rules import ModelSession, give_distinct_ids
from vfnb.models.dialects.base import finish_reason
from vfnb.records.calls import ModelCall, Request, Response, Usage
from vfnb.records.graph import path_to
from vfnb.records.messages import AssistantMessage, Content, Message, ToolCall, ToolMessage
from vfnb.records.tokens import with_past
from vfnb.records.trace import add_history, add_message
from vfnb.tools.bench import ToolFailure

_NO_USAGE = Usage(prompt_tokens=0, completion_tokens=0)


class ProxyRecorder(ModelSession):
    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        self._history = History()
        # Intercepts wait, and name nodes by number, so only the model calls themselves overlap.
        self._pen = asyncio.Condition()
        self._in_flight = 0
        self._claimed: set[int] = set()
        self._tool_turn = asyncio.Lock()
        self._cleared: Counter[tuple[str, str]] = Counter()

    @property
    def turns(self) -> int:
        return self._tally.turns

    async def is_over(self) -> bool:
        return await self._is_over()

    async def turn(self, asked: Asked) -> Reply | None:
        """None if the attempt is over, and the program must not go on."""
        if asked.left_out:
            self._agent_context.warn(
                f"The agent program set {', '.join(asked.left_out)}, which the model was not sent."
            )
        async with self._pen:
            await self._pen.wait_for(self._has_room)
            request, place, leaf = await self._take_in(asked.request)
            if await self._is_over():
                return None
            if self._controls and await self._controls.stops(self._task, self._trace, "request", request):
                return None
            self._in_flight += 1
        try:
            response, call = await self._complete(request, leaf)
        except BaseException:
            async with self._pen:
                self._land()
            raise
        async with self._pen:
            self._land()
            reply = await self._commit(request, response, call, place, leaf)
        if reply and not asked.takes_reasoning:
            return dataclasses.replace(reply, message=reply.message.model_copy(update={"reasoning_content": None}))
        return reply

    async def run_tool(self, call: ToolCall) -> Content:
        """One of the Env's own tools, which the program has called."""
        config, trace, key = self._agent_context.role.harness, self._trace, call_key(call.name, call.arguments)
        if self._cleared[key]:
            self._cleared[key] -= 1
        elif self._controls:
            # The program has renamed the tool, or calls it of its own accord, so no intercept has seen this yet.
            request = Request(messages=trace.messages, tools=trace.tools, sampling=self._agent_context.sampling)
            gated = await self._controls.gate(self._task, trace, request, call, len(trace.nodes))
            if isinstance(gated, ToolMessage):
                return ToolFailure(gated.text)
            call = gated
        if config.parallel_tools and not self._tool_session.is_ordered(call):
            return await self._tool_session.run(call, trace, config.tool_timeout or None)
        async with self._tool_turn:
            return await self._tool_session.run(call, trace, config.tool_timeout or None)

    async def _complete(self, request: Request, leaf: int) -> tuple[Response, ModelCall]:
        if self._connection.backend.extends_tokens:
            request = with_past(request, self._trace.nodes, leaf)
        calls = self._trace.calls
        first = len(calls)
        response = await self._connection.complete(request, calls)
        # Calls overlap, but each is claimed as it succeeds, so there is only one such.
        call = next(
            call for call in calls[first:] if call.time.end and not call.error and id(call) not in self._claimed
        )
        self._claimed.add(id(call))
        return response, call

    def _has_room(self) -> bool:
        """A request that could pass `max_turns` waits to see whether those before it succeed."""
        limit = self._agent_context.role.max_turns
        return not (limit and self._in_flight and self._tally.turns + self._in_flight >= limit)

    def _land(self) -> None:
        self._in_flight -= 1
        self._pen.notify_all()

    async def _take_in(self, asked: Request) -> tuple[Request, Place, int]:
        trace, tools, sampling = self._trace, asked.tools, self._sampling(asked)
        place, known = self._history.follow(asked.messages, tools)
        sent = asked.messages[len(known) :]
        new = self._history.restored(known, sent)
        first_node, first_rewrite = len(trace.nodes), len(trace.request_rewrites)
        if self._controls and new:
            request = Request(messages=[*known, *new], tools=tools, sampling=sampling)
            new = await self._intercepted(self._controls, request, len(new))
        rewrites = trace.request_rewrites[first_rewrite:]
        leaf = add_history(trace, [*known, *new], tools)
        assert leaf is not None
        # A changed message may have turned out the same as one that was already there.
        nodes = dict(enumerate(path_to(trace.nodes, leaf)[len(known) :], first_node))
        for rewrite in rewrites:
            rewrite.node = nodes.get(rewrite.node, rewrite.node)
        for as_sent, as_seen in zip(sent, new, strict=True):
            place = place.add(as_sent, as_seen, place.usage)
        trace.tools = list({tool.name: tool for tool in [*trace.tools, *tools]}.values())
        return Request(messages=[*known, *new], tools=tools, sampling=sampling), place, leaf

    async def _intercepted(self, controls: Controls, request: Request, new: int) -> list[Message]:
        messages, trace = request.messages, self._trace
        for node, position in enumerate(range(len(messages) - new, len(messages)), len(trace.nodes)):
            if isinstance(message := messages[position], ToolMessage):
                messages[position] = await controls.rewrite_result(self._task, trace, message, node)
        return await controls.rewrite_request(self._task, trace, request, new)

    def _sampling(self, asked: Request) -> dict[str, Any]:
        own = self._agent_context.sampling
        sampling = own | asked.sampling
        if "stop" in own and "stop" in asked.sampling:
            stops = [own["stop"]] if isinstance(own["stop"], str) else own["stop"]
            sampling["stop"] = [*stops, *(stop for stop in asked.sampling["stop"] if stop not in stops)]
        if not asked.tools:
            sampling.pop("tool_choice", None)
            sampling.pop("parallel_tool_calls", None)
        return sampling

    async def _commit(
        self, request: Request, response: Response, call: ModelCall, place: Place, leaf: int
    ) -> Reply | None:
        trace, controls = self._trace, self._controls
        self._check_usage(response.usage, place.usage)
        give_distinct_ids(response.message, len(trace.nodes))
        try:
            if controls:
                response = await controls.rewrite_response(self._task, trace, response)
        finally:
            # The reply is paid for, so it is recorded even if an intercept fails on it.
            call.node = node = self._record_reply(response, leaf)
            self._tally.last = place.usage
            self._tally.add(response.usage)
        message = response.message
        if controls:
            await controls.stops(self._task, trace, "response", response)
        if cap := self._agent_context.role.max_turn_tokens:
            self._stop_if_capped(response, cap)
        if controls and message.tool_calls and trace.stop_condition is None:
            message = await self._gated(controls, request, message, node)
        if trace.stop_condition is not None:
            return None
        receipt = self._history.add_reply(place, message, response.message, response.usage)
        reason = finish_reason(response.finish_reason == "length", bool(message.tool_calls))
        usage, name = response.usage or _NO_USAGE, self._connection.name
        return Reply(message, reason, usage, name, f"{trace.id[:16]}{node}", receipt, int(time.time()))

    async def _gated(
        self, controls: Controls, request: Request, reply: AssistantMessage, node: int
    ) -> AssistantMessage:
        """The reply with the calls that the program is to run. It cannot be told to skip one, so a block stops it."""
        trace, calls = self._trace, []
        request = request.model_copy(update={"messages": [*request.messages, reply]})
        for position, call in enumerate(reply.tool_calls or (), node + 1):
            gated = await controls.gate(self._task, trace, request, call, position)
            if isinstance(gated, ToolMessage):
                block = trace.request_rewrites[-1]
                block.node = add_message(trace, gated, parent=node)
                trace.stop(block.handler)
                return reply
            calls.append(gated)
        self._cleared.update(call_key(call.name, call.arguments) for call in calls)
        return reply.model_copy(update={"tool_calls": calls})
