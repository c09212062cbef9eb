"""The chat harness, which asks the model, runs its tool calls and asks again. Other harnesses build on it."""

from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, Any

from vfnb.models.dialects.base import Conversation
from vfnb.records.calls import ModelCall, Request, Response, Usage
from vfnb.records.errors import ConfigError, ContextLengthError
from vfnb.records.graph import TokenResponse, record_sampled, with_past
from vfnb.records.messages import AssistantMessage, Message, SystemMessage, ToolCall, ToolMessage, UserMessage
from vfnb.records.trace import add_history, add_message
from vfnb.rollout.config import CompactionConfig, HarnessConfig, harness_variables, skills_of
from vfnb.support.text import keep_ends

if TYPE_CHECKING:
    from vfnb.rollout.rollout import Rollout
    from vfnb.runtimes.base import Runtime
    from vfnb.tasks.selection import AnyTask

_CHARACTERS_PER_TOKEN = 4
_SHORTENED_RESULT = 1000


class ModelSession:
    """What the chat loop and the proxy share: limits, stops, and the recording of replies.

    It counts turns and tokens as it goes, since counting the graph again each turn would be quadratic.
    """

    def __init__(self, rollout: "Rollout") -> None:
        assert rollout.agent.connection is not None
        self._agent_context, self.connection = rollout.agent, rollout.agent.connection
        self._trace, self._task = rollout.trace, rollout.task
        self._controls = rollout.task_setup.controls if rollout.task_setup.controls.all else None
        self._tool_session, self._forked_from, self._clock = rollout.tools, rollout.forked_from, rollout.clock
        self.turns = 0
        self._input_tokens = 0
        self._output_tokens = 0
        self._last_usage: Usage | None = None

    def _goes_on(self, request: Request) -> bool:
        """Writing a prompt to the cache costs extra, so a first request with no tools is taken to be the only one."""
        return bool(self.turns or (request.tools and self._agent_context.role.max_turns != 1))

    async def is_over(self) -> bool:
        if self.turns:
            role = self._agent_context.role
            for name, limit, used in (
                ("max_turns", role.max_turns, self.turns),
                ("max_input_tokens", role.max_input_tokens, self._input_tokens),
                ("max_output_tokens", role.max_output_tokens, self._output_tokens),
                ("max_total_tokens", role.max_total_tokens, self._input_tokens + self._output_tokens),
            ):
                if limit is not None and used >= limit:
                    self._trace.stop(name)
        if self._controls:
            await self._controls.stops(self._task, self._trace, "trace")
        return self._trace.stop_condition is not None

    async def _accept(self, response: Response, call: ModelCall, parent: int | None) -> tuple[Response, int]:
        """Record a reply as the intercepts leave it, and test what may stop on it. Returns it with its node."""
        trace, controls = self._trace, self._controls
        give_distinct_ids(response.message, len(trace.nodes))
        if call.time.start < trace.timing.start:
            self._clock.count_saved(call.time)
        try:
            if controls:
                response = await controls.rewrite_response(self._task, trace, response)
            if self._forked_from:
                response.message = self._forked_from.as_saved(response.message, len(trace.nodes))
        finally:
            # The reply is paid for, so it is recorded even if an intercept fails on it.
            call.node = node = self._record_reply(response, parent)
            self.turns += 1
        if controls:
            await controls.stops(self._task, trace, "response", response)
        if cap := self._agent_context.role.max_turn_tokens:
            cut_at_cap = response.finish_reason == "length" and cap == self._agent_context.sampling.get("max_tokens")
            if response.usage.completion_tokens >= cap if response.usage else cut_at_cap:
                trace.stop("max_turn_tokens")
        return response, node

    def _record_reply(self, response: Response, parent: int | None) -> int:
        """Count a reply's tokens, and add it to the graph.

        Only a reply as the model gave it is a TokenResponse: not one that was rewritten, or that a fork kept.
        """
        if response.usage:
            counted = self._last_usage.total_tokens if self._last_usage else 0
            self._input_tokens += max(0, response.usage.input_tokens - counted)
            self._output_tokens += response.usage.completion_tokens
            self._last_usage = response.usage
        if type(response) is TokenResponse:
            if response.tokens:
                return record_sampled(self._trace.nodes, response.message, response.tokens, parent)
            self._agent_context.warn(
                "The server did not report every token of some replies, so those are saved without tokens."
            )
        return add_message(self._trace, response.message, sampled=True, parent=parent)

    def _check_usage(self, usage: Usage | None, before: Usage | None) -> None:
        """Raises ContextLengthError for a reply to a prompt that the server cut."""
        role, warn = self._agent_context.role, self._agent_context.warn
        if usage is None:
            if role.max_input_tokens or role.max_output_tokens or role.max_total_tokens:
                warn("The model reports no token counts, so the agent's token limits cannot be applied.")
        elif before and usage.input_tokens < before.input_tokens:
            self._trace.info["prompt_cut_by_server"] = True
            text = (
                "A conversation grew but its reported prompt tokens fell: the server is cutting the prompt, so the "
                "model does not see all of it. Raise the server's context size (num_ctx in Ollama)."
            )
            warn(text)
            # A chat template may drop earlier reasoning, which makes the prompt shorter too.
            replies = self._trace.assistant_messages
            if not any(item.reasoning_content or item.provider_state or "</think>" in item.text for item in replies):
                raise ContextLengthError(text)


def give_distinct_ids(reply: AssistantMessage, node: int) -> None:
    """Some servers send no ids, or the same one twice, and then results cannot be told apart."""
    seen = {""}
    for position, call in enumerate(reply.tool_calls or ()):
        if call.id in seen:
            call.id = f"call_{node}_{position}"
        seen.add(call.id)


def size_in_tokens(messages: list[Message], last: Usage | None) -> int:
    """The server's count up to the last reply, and an estimate for what it has not counted."""
    counted = 1 + max((i for i, message in enumerate(messages) if message.role == "assistant"), default=-1)
    unseen = messages[counted if last else 0 :]
    calls = (call for item in unseen if isinstance(item, AssistantMessage) for call in item.tool_calls or ())
    characters = sum(len(message.text) for message in unseen) + sum(len(call.arguments) for call in calls)
    return (last.total_tokens if last else 0) + characters // _CHARACTERS_PER_TOKEN


def shortened(messages: list[Message]) -> list[Message]:
    """A conversation that has overflowed must shrink before it can be summarised."""
    return [
        message.model_copy(update={"content": keep_ends(message.text, _SHORTENED_RESULT)})
        if isinstance(message, ToolMessage) and len(message.text) > _SHORTENED_RESULT
        else message
        for message in messages
    ]


def split_off_unanswered(messages: list[Message]) -> tuple[list[Message], list[Message]]:
    """The user's latest words are put to the model as they are, after the summary."""
    end = len(messages)
    while end and messages[end - 1].role == "user":
        end -= 1
    return messages[:end], messages[end:]


class ChatSession(ModelSession):
    """One trace's exchange with its model. A `briefing` goes at the start of its system prompt."""

    def __init__(self, rollout: "Rollout", briefing: str = "") -> None:
        super().__init__(rollout)
        self._briefing = briefing
        self._opening: list[Message] = []
        self._messages: list[Message] = []
        self._leaf: int | None = None

    async def carry_on(self, new: list[Message]) -> None:
        """Add the messages, and go on until the model replies with no tool call or something stops it."""
        if self._messages and await self.is_over():
            return
        if self._briefing and not self._messages:
            text = self._briefing
            if new and new[0].role == "system":
                text, new = f"{text}\n\n{new[0].text}", new[1:]
            new = [SystemMessage(content=text), *new]
        await self._take_in(new)
        if not self._opening:
            self._opening = self._messages.copy()
            if await self.is_over():
                return
        while reply := await self._next_reply():
            if not reply.tool_calls or self._trace.stop_condition is not None:
                return
            await self._take_in(await self._run_tools(reply.tool_calls))
            if await self.is_over():
                return

    async def _take_in(self, new: list[Message]) -> None:
        trace = self._trace
        if self._controls:
            new = await self._controls.rewrite_request(self._task, trace, self._request(*new), len(new))
        if self._forked_from:
            new = [self._forked_from.as_saved(message, node) for node, message in enumerate(new, len(trace.nodes))]
        if self._leaf is None:
            self._leaf = add_history(trace, new, self._tool_session.definitions)
        else:
            for message in new:
                self._leaf = add_message(trace, message, parent=self._leaf)
        self._messages += new

    async def _next_reply(self) -> AssistantMessage | None:
        policy = self._agent_context.role.harness.compaction
        limit = policy and policy.summarize_at_tokens
        is_long = limit and self.turns and size_in_tokens(self._messages, self._last_usage) >= limit
        if is_long and not await self._compact(overflowed=False):
            return None
        may_compact = policy is not None and not is_long
        while True:
            if self._controls and await self._controls.stops(self._task, self._trace, "request", self._request()):
                return None
            try:
                return await self._reply()
            except ContextLengthError:
                if not self.turns:
                    raise
            if not may_compact:
                self._trace.stop("context_length")
                return None
            may_compact = False
            if not await self._compact(overflowed=True):
                return None

    async def _reply(self) -> AssistantMessage:
        response = await self._complete()
        response, self._leaf = await self._accept(response, self._trace.calls[-1], self._leaf)
        self._messages.append(response.message)
        return response.message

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

    def _answer(self, calls: list[ToolCall]) -> Awaitable[list[ToolMessage]]:
        config = self._agent_context.role.harness
        return self._tool_session.answer(
            calls, self._trace, config.tool_timeout or None, config.max_tool_result_characters, config.parallel_tools
        )

    async def _compact(self, *, overflowed: bool) -> bool:
        """Have the model summarise the conversation, and start a branch from that. Returns whether it can go on."""
        earlier, unanswered = split_off_unanswered(self._messages)
        summary = None if overflowed and not unanswered else await self._summarise(earlier)
        if summary is None:
            self._last_usage = None
            summary = await self._summarise(shortened(earlier))
        if not summary:
            self._trace.stop("compaction_failed")
            return False
        self._last_usage = None
        notes = UserMessage(content=f"Your context was cleared. Go on from the notes that you made:\n\n{summary}")
        self._branch([*self._opening, notes, *unanswered])
        return True

    async def _summarise(self, messages: list[Message]) -> str | None:
        """None if they do not fit the context."""
        trace, policy = self._trace, self._agent_context.role.harness.compaction or CompactionConfig()
        self._branch([*messages, UserMessage(content=policy.prompt)])
        try:
            response = await self._complete()
        except ContextLengthError:
            return None
        # The summary is the harness's doing, so it costs the agent tokens but no turn.
        trace.calls[-1].node = self._record_reply(response, self._leaf)
        trace.nodes[-1].is_summary = True
        return response.message.text.strip()

    def _branch(self, messages: list[Message]) -> None:
        self._messages = messages
        self._leaf = add_history(self._trace, messages, self._tool_session.definitions)

    def _request(self, *new: Message) -> Request:
        messages = [*self._messages, *new] if new else self._messages
        return Request(messages=messages, tools=self._tool_session.definitions, sampling=self._agent_context.sampling)

    async def _complete(self) -> Response:
        request = self._request()
        if self.connection.backend.extends_tokens:
            request = with_past(request, self._trace.nodes, self._leaf)
        conversation = Conversation(self._trace.id, self._goes_on(request))
        response = await self.connection.complete(request, self._trace.calls, conversation)
        self._check_usage(response.usage, self._last_usage)
        return response


HarnessSession = Callable[[list[Message]], Awaitable[None]]
"""One rollout's use of a harness. Each call gives the agent messages, and lets it work until it replies or is stopped.

One that holds something open adds to `Rollout.clean_ups`.
"""


class HarnessAdapter:
    """One role's harness, for a whole run."""

    needs_runtime = False
    """Whether it needs a sandbox even if none of its `tools` asks for `runtime`."""
    tools: Sequence[Any] = ()
    """Added to the task's."""
    unused: Sequence[str] = ("edit", "disabled_tools", "skills", "env", "forward_env", "command", "install")
    """Settings that it would have to ignore."""

    def __init__(self, config: HarnessConfig) -> None:
        self.config = config
        usual = HarnessConfig()
        if given := [name for name in self.unused if getattr(config, name) != getattr(usual, name)]:
            raise ConfigError(f"The {config.id} harness has no use for {', '.join(given)}. Leave that out.")

    def check(self, task: "AnyTask") -> None:
        """Raise ConfigError before any model call."""
        skills = skills_of(self.config.skills, task.data)
        if skills and "skills" in self.unused:
            raise ConfigError(f'The task has skills, which the {self.config.id} harness cannot use. Try "bash".')
        for skill in skills:
            skill.files()
        if self.config.env or self.config.forward_env:
            harness_variables(self.config)

    def check_tools(self) -> None:
        """Called if the agent has tools. Raise ConfigError if they could not reach it."""

    async def set_up(self, task: "AnyTask", runtime: "Runtime") -> None:
        """After the task's setup, while the network is still open."""

    def session(self, rollout: "Rollout") -> HarnessSession:
        return ChatSession(rollout).carry_on
