"""The chat harness: ask the model, run the tools that it calls, ask again."""

from vfnb.agents import compaction
from vfnb.agents.config import CompactionConfig
from vfnb.agents.drivers import Setting
from vfnb.agents.rules import ModelSession, give_distinct_ids
from vfnb.records.calls import Request, Response
from vfnb.records.errors import ContextLengthError
from vfnb.records.messages import AssistantMessage, Message, ToolCall, ToolMessage, UserMessage
from vfnb.records.tokens import with_past
from vfnb.records.trace import add_history, add_message


class ChatSession(ModelSession):
    """One trace's exchange with its model."""

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        self._opening: list[Message] = []
        self._messages: list[Message] = []
        self._leaf: int | None = None

    async def carry_on(self, new: list[Message]) -> None:
        """Add the messages, and go on until the model replies with no tool call or something stops it."""
        if self._messages and await self._is_over():
            return
        await self._take_in(new)
        if not self._opening:
            self._opening = self._messages.copy()
            if await self._is_over():
                return
        while reply := await self._next_reply():
            if not reply.tool_calls or self._trace.stop_condition is not None:
                return
            await self._take_in(await self._run_tools(reply.tool_calls))
            if await self._is_over():
                return

    async def aclose(self) -> None:
        """It holds nothing."""

    async def _take_in(self, new: list[Message]) -> None:
        trace = self._trace
        if self._controls:
            new = await self._controls.rewrite_request(self._task, trace, self._request(*new), len(new))
        if self._tape:
            new = self._tape.inputs(new, len(trace.nodes))
        if self._leaf is None:
            self._leaf = add_history(trace, new, self._tool_session.definitions)
        else:
            for message in new:
                self._leaf = add_message(trace, message, parent=self._leaf)
        self._messages += new

    async def _next_reply(self) -> AssistantMessage | None:
        policy = self._agent_context.role.harness.compaction
        limit = policy and policy.summarize_at_tokens
        is_long = limit and self._tally.turns and compaction.size_in_tokens(self._messages, self._tally.last) >= limit
        if is_long and not await self._compact(overflowed=False):
            return None
        may_compact = policy is not None and not is_long
        while True:
            if self._controls and await self._controls.stops(self._task, self._trace, "request", self._request()):
                return None
            try:
                return await self._reply()
            except ContextLengthError:
                if not self._tally.turns:
                    raise
            if not may_compact:
                self._trace.stop("context_length")
                return None
            may_compact = False
            if not await self._compact(overflowed=True):
                return None

    async def _reply(self) -> AssistantMessage:
        trace, controls = self._trace, self._controls
        saved = self._tape and self._tape.reply(trace, is_summary=False)
        response = saved or await self._complete()
        if response.message.tool_calls:
            give_distinct_ids(response.message, len(trace.nodes))
        try:
            if controls and not saved:
                response = await controls.rewrite_response(self._task, trace, response)
            elif controls and self._tape and (original := self._tape.as_it_came(response, len(trace.nodes))):
                # For what the intercepts do to the state. The conversation keeps the saved text.
                await controls.rewrite_response(self._task, trace, original)
        finally:
            # The reply is paid for, so it is recorded even if an intercept fails on it.
            self._commit(response)
        if controls:
            await controls.stops(self._task, trace, "response", response)
        if cap := self._agent_context.role.max_turn_tokens:
            self._stop_if_capped(response, cap)
        return response.message

    def _commit(self, response: Response) -> None:
        trace = self._trace
        self._messages.append(response.message)
        trace.calls[-1].node = self._leaf = self._record_reply(response, self._leaf)
        self._tally.add(response.usage)

    async def _run_tools(self, calls: list[ToolCall]) -> list[Message]:
        trace, controls, first = self._trace, self._controls, len(self._trace.nodes)
        if controls is None:
            return [*await self._answer(calls)]
        request = self._request()
        gated = [await controls.gate(self._task, trace, request, call, first + i) for i, call in enumerate(calls)]
        answers = iter(await self._answer([item for item in gated if isinstance(item, ToolCall)]))
        results: list[Message] = []
        for position, (call, item) in enumerate(zip(calls, gated, strict=True)):
            if isinstance(item, ToolCall):
                # The model is answered under the name that it called.
                answer = next(answers).model_copy(update={"name": call.name})
                item = await controls.rewrite_result(self._task, trace, answer, first + position)
            results.append(item)
        return results

    async def _answer(self, calls: list[ToolCall]) -> list[ToolMessage]:
        config = self._agent_context.role.harness
        limits = config.tool_timeout or None, config.max_tool_result_characters, config.parallel_tools
        return await self._tool_session.answer(calls, self._trace, *limits) if calls else []

    async def _compact(self, *, overflowed: bool) -> bool:
        """Have the model summarise the conversation, and start a branch from that. Returns whether it can go on."""
        earlier, unanswered = compaction.split_off_unanswered(self._messages)
        summary = None if overflowed and not unanswered else await self._summarise(earlier)
        if summary is None:
            self._tally.last = None
            summary = await self._summarise(compaction.shortened(earlier))
        if not summary:
            self._trace.stop("compaction_failed")
            return False
        self._tally.last = None
        self._branch([*self._opening, compaction.handover(summary), *unanswered])
        return True

    async def _summarise(self, messages: list[Message]) -> str | None:
        """None if they do not fit the context."""
        trace, policy = self._trace, self._agent_context.role.harness.compaction or CompactionConfig()
        self._branch([*messages, UserMessage(content=policy.prompt)])
        try:
            saved = self._tape and self._tape.reply(trace, is_summary=True)
            response = saved or await self._complete()
        except ContextLengthError:
            return None
        self._commit(response)
        trace.nodes[-1].is_summary = True
        # The summary is the harness's doing, so it costs the agent tokens but no turn.
        self._tally.turns -= 1
        return response.message.text.strip()

    def _branch(self, messages: list[Message]) -> None:
        self._messages = messages
        self._leaf = add_history(self._trace, messages, self._tool_session.definitions)

    def _request(self, *new: Message) -> Request:
        messages = [*self._messages, *new] if new else self._messages
        return Request(messages=messages, tools=self._tool_session.definitions, sampling=self._agent_context.sampling)

    async def _complete(self) -> Response:
        request = self._request()
        if self._connection.backend.extends_tokens:
            request = with_past(request, self._trace.nodes, self._leaf)
        response = await self._connection.complete(request, self._trace.calls)
        self._check_usage(response.usage, self._tally.last)
        return response
