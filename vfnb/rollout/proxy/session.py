"""One rollout's session at the proxy, which records a program's requests as a trace under the run's limits."""

import asyncio
import contextlib
import contextvars
import hashlib
import json
import secrets
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

from vfnb.models.dialects.base import (
    RECEIPT,
    Asked,
    CacheMark,
    Conversation,
    Refusal,
    Reply,
    arguments_object,
    finish_reason,
)
from vfnb.records.calls import ModelCall, Request, Response, Usage
from vfnb.records.errors import (
    REFUSED_REQUEST,
    ContextLengthError,
    EndpointError,
    HarnessError,
    ProviderError,
    RolloutError,
)
from vfnb.records.graph import path_to, with_past
from vfnb.records.messages import AssistantMessage, Content, Message, Tool, ToolCall, ToolMessage
from vfnb.records.trace import add_history, add_message
from vfnb.rollout.controls import Controls
from vfnb.rollout.harnesses.chat import ModelSession
from vfnb.tools.toolbox import ToolFailure

if TYPE_CHECKING:
    from vfnb.rollout.rollout import Rollout

_KEPT = 1024
_GRACE_SECONDS = 0.5

T = TypeVar("T")


@dataclass(eq=False)
class HistoryNode:
    """The end of a known conversation: its last message as the model has `seen` it, and its last call's `usage`."""

    seen: Message | None = None
    usage: Usage | None = None
    following: dict[Hashable, list["HistoryNode"]] = field(default_factory=dict)

    def add(self, sent: Message, seen: Message, usage: Usage | None) -> "HistoryNode":
        place = HistoryNode(seen, usage)
        # A program that is resumed from the trace sends what was seen.
        for key in {_key(sent), _key(seen)}:
            self.following.setdefault(key, []).append(place)
        return place


@dataclass
class History:
    """The conversations that a program has sent, as a tree, to tell what is new in its next request."""

    _roots: dict[str, HistoryNode] = field(default_factory=dict)
    _by_receipt: dict[str, AssistantMessage] = field(default_factory=dict)
    _by_calls: dict[Hashable, AssistantMessage] = field(default_factory=dict)

    def follow(self, messages: Sequence[Message], tools: Sequence[Tool]) -> tuple[HistoryNode, list[Message]]:
        """How far the conversation is known, and that part as it was seen."""
        place = self._roots.setdefault(repr(tools), HistoryNode())
        seen: list[Message] = []
        for message in messages:
            if not (candidates := place.following.get(_key(message))):
                break
            # The same request may have had the same reply twice, with other reasoning.
            place = max(reversed(candidates), key=lambda candidate: self._likeness(candidate.seen, message))
            assert place.seen is not None
            seen.append(place.seen)
        return place, seen

    def restored(self, known: list[Message], new: Sequence[Message]) -> list[Message]:
        """The new messages with what was lost put back: a reply's state, and the name of a result's tool."""
        messages = [*known]
        for message in new:
            if isinstance(message, ToolMessage):
                calls = (call for earlier in reversed(messages) for call in earlier.get("tool_calls", ()))
                name = next((call.name for call in calls if call.id == message.tool_call_id), None)
                message = message.model_copy(update={"name": name})
            elif isinstance(message, AssistantMessage):
                signed = self._signed(message)
                with_state = message.model_copy(update={"provider_state": signed and signed.provider_state})
                message = self._by_calls.get(_key(message), with_state)
            messages.append(message)
        return messages[len(known) :]

    def add_reply(self, place: HistoryNode, sent: AssistantMessage, seen: AssistantMessage, usage: Usage | None) -> str:
        place.add(sent, seen, usage or place.usage)
        receipt = f"{RECEIPT}{len(self._by_receipt)}"
        self._by_receipt[receipt] = seen
        if sent.tool_calls:
            self._by_calls[_key(sent)] = seen
        return receipt

    def _signed(self, message: AssistantMessage) -> AssistantMessage | None:
        return self._by_receipt.get(message.provider_state[0]["receipt"]) if message.provider_state else None

    def _likeness(self, seen: Message | None, sent: Message) -> tuple[bool, bool]:
        if not (isinstance(seen, AssistantMessage) and isinstance(sent, AssistantMessage)):
            return False, False
        return seen is self._signed(sent), seen.reasoning_content == sent.reasoning_content


def call_key(name: str, arguments: str) -> tuple[str, str]:
    """The same however a program writes the JSON out again. JavaScript turns 1.0 into 1."""
    text = json.dumps(arguments_object(arguments), sort_keys=True)
    return name, json.dumps(json.loads(text, parse_float=_number))


def _number(text: str) -> float:
    return int(value) if (value := float(text)).is_integer() else value


def _key(message: Message) -> Hashable:
    if isinstance(message, AssistantMessage):
        calls = tuple((call.id, call_key(call.name, call.arguments)) for call in message.tool_calls or ())
        return message.text.strip(), calls
    content = message.content if isinstance(message.content, str) else (repr(message.content),)
    return message.role, content, message.get("tool_call_id")


@dataclass(eq=False)
class _Entry:
    """A request that was received, and the work that answers it."""

    digest: bytes
    key: str | None
    turn: "asyncio.Task[Reply]"
    clients: int = 0
    """Those that wait for the reply or have got it."""


def _has_failed(turn: "asyncio.Task[Reply]") -> bool:
    return turn.done() and (turn.cancelled() or turn.exception() is not None)


class ProxyRecorder(ModelSession):
    """Answers a program's model and tool calls, and records them on the trace."""

    def __init__(self, rollout: "Rollout") -> None:
        super().__init__(rollout)
        self._history = History()
        # Intercepts wait, and name nodes by number, so only the model calls themselves overlap.
        self._recording = asyncio.Condition()
        self._in_flight = 0
        self._claimed: set[int] = set()
        self._tool_turn = asyncio.Lock()
        self._cleared: Counter[tuple[str, str]] = Counter()

    async def turn(self, asked: Asked) -> Reply | None:
        """None if the attempt is over, and the program must not go on."""
        if asked.left_out:
            self._agent_context.warn(
                f"The agent program set {', '.join(asked.left_out)}, which the model was not sent."
            )
        async with self._recording:
            await self._recording.wait_for(self._has_room)
            request, place, leaf = await self._take_in(asked.request)
            if await self.is_over():
                return None
            if self._controls and await self._controls.stops(self._task, self._trace, "request", request):
                return None
            self._in_flight += 1
        try:
            response, call = await self._complete(request, leaf, asked.cache_marks)
            async with self._recording:
                return await self._commit(asked, request, response, call, place, leaf)
        finally:
            async with self._recording:
                self._in_flight -= 1
                self._recording.notify_all()

    async def run_tool(self, call: ToolCall) -> Content:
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
        may_overlap = config.parallel_tools and not self._tool_session.is_ordered(call)
        async with contextlib.nullcontext() if may_overlap else self._tool_turn:
            return await self._tool_session.run(call, trace, config.tool_timeout or None)

    async def _complete(self, request: Request, leaf: int, marks: Sequence[CacheMark]) -> tuple[Response, ModelCall]:
        if self.connection.backend.extends_tokens:
            request = with_past(request, self._trace.nodes, leaf)
        calls = self._trace.calls
        response = await self.connection.complete(
            request, calls, Conversation(self._trace.id, self._goes_on(request), marks)
        )
        # Calls overlap, but each is claimed as it succeeds, so there is only one such.
        call = next(
            call for call in reversed(calls) if call.time.end and not call.error and id(call) not in self._claimed
        )
        self._claimed.add(id(call))
        return response, call

    def _has_room(self) -> bool:
        """A request that could pass `max_turns` waits to see whether those before it succeed."""
        limit = self._agent_context.role.max_turns
        return not (limit and self._in_flight and self.turns + self._in_flight >= limit)

    async def _take_in(self, asked: Request) -> tuple[Request, HistoryNode, int]:
        trace, tools, sampling = self._trace, asked.tools, self._sampling(asked)
        place, known = self._history.follow(asked.messages, tools)
        sent = asked.messages[len(known) :]
        new = self._history.restored(known, sent)
        first_node, first_rewrite = len(trace.nodes), len(trace.request_rewrites)
        if self._controls and new:
            for i, message in enumerate(new):
                if isinstance(message, ToolMessage):
                    new[i] = await self._controls.rewrite_result(self._task, trace, message, first_node + i)
            request = Request(messages=[*known, *new], tools=tools, sampling=sampling)
            new = await self._controls.rewrite_request(self._task, trace, request, len(new))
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
        self, asked: Asked, request: Request, response: Response, call: ModelCall, place: HistoryNode, leaf: int
    ) -> Reply | None:
        trace, controls = self._trace, self._controls
        self._check_usage(response.usage, place.usage)
        self._last_usage = place.usage
        response, node = await self._accept(response, call, leaf)
        message = response.message
        if controls and message.tool_calls and trace.stop_condition is None:
            message = await self._gated(controls, request, message, node)
        if trace.stop_condition is not None:
            return None
        receipt = self._history.add_reply(place, message, response.message, response.usage)
        if not asked.takes_reasoning:
            message = message.model_copy(update={"reasoning_content": None})
        reason = finish_reason(response.finish_reason == "length", bool(message.tool_calls))
        usage = response.usage or Usage(prompt_tokens=0, completion_tokens=0)
        return Reply(message, reason, usage, self.connection.name, f"{trace.id[:16]}{node}", receipt, int(time.time()))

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


class ProxySession:
    """One rollout's place at the proxy: its secret, its requests in hand, and what has ended it."""

    def __init__(self, rollout: "Rollout") -> None:
        self.rollout = rollout
        self.secret = f"sk-{secrets.token_urlsafe(24)}"
        self.recorder = ProxyRecorder(rollout)
        self._entries: list[_Entry] = []
        self.pending: RolloutError | None = None
        """What fails the trace if the program ends now: its latest request was refused, or has no reply yet."""
        self._fault: BaseException | None = None
        self._closed = asyncio.Event()
        self._work: list[asyncio.Task[Any]] = []

    async def serve(self, program: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
        """Answer a program until it ends, or has to. Raises what fails the trace whatever the program did."""
        # The server's own context is that of the first turn, and an interaction's later ones may have another.
        self._context = contextvars.copy_context()
        self._closed.clear()
        running = asyncio.create_task(program)
        running.add_done_callback(lambda _: self._closed.set())
        try:
            await self._closed.wait()
        finally:
            self._closed.set()
            for task in (running, *self._work):
                task.cancel()
            await asyncio.gather(*self._work, return_exceptions=True)
            await asyncio.wait([running], timeout=_GRACE_SECONDS)
        if self._fault:
            raise self._fault
        return running

    def is_known_by(self, *keys: str) -> bool:
        return any(key.isascii() and secrets.compare_digest(key, self.secret) for key in keys)

    def require_open(self) -> None:
        if self._closed.is_set():
            raise self._end(None)

    def start(self, answer: Callable[[], Awaitable[T]]) -> "asyncio.Task[T]":
        """Answer in a task of its own, which outlives a client that hangs up. A failure comes out as a Refusal."""
        self.require_open()
        task = asyncio.create_task(self._guarded(answer), context=self._context.copy())
        self._work.append(task)
        return task

    @contextlib.contextmanager
    def answering(self, asked: Asked, body: bytes, headers: Mapping[str, str]) -> Iterator["asyncio.Task[Reply]"]:
        """The turn that answers a request. One that is sent again gets the first copy's, so that it is paid for once.

        If the block ends in an exception, the client did not get the reply.
        """
        self.require_open()
        digest, key = hashlib.sha256(body).digest(), headers.get("Idempotency-Key")
        self._entries = [entry for entry in self._entries[-_KEPT:] if not _has_failed(entry.turn)]
        entry = self._earlier(digest, key, is_retry=headers.get("X-Stainless-Retry-Count", "0") != "0")
        if entry is None:
            self._entries.append(entry := _Entry(digest, key, self.start(lambda: self._turn(asked))))
        if entry.digest != digest:
            raise Refusal("This Idempotency-Key has already been used for another request.")
        entry.clients += 1
        try:
            yield entry.turn
        except BaseException:
            entry.clients -= 1
            raise

    def _earlier(self, digest: bytes, key: str | None, *, is_retry: bool) -> _Entry | None:
        if key:
            return next((entry for entry in self._entries if entry.key == key), None)
        same = [entry for entry in reversed(self._entries) if entry.digest == digest]
        abandoned = next((entry for entry in same if not entry.clients), None)
        return abandoned or (same[0] if same and is_retry else None)

    async def _turn(self, asked: Asked) -> Reply:
        self.pending = unanswered = HarnessError("The program ended before its last request had been answered.")
        try:
            reply = await self.recorder.turn(asked)
        except ContextLengthError as error:
            self.pending = error
            # These are the words that programs look for before they compact, in OpenAI's errors and in Anthropic's.
            raise Refusal(
                f"The prompt is too long for this model's maximum context length: {error}",
                code="context_length_exceeded",
            ) from None
        except ProviderError as error:
            # Another request may suit the model better. Anything else has been retried already.
            if error.status_code not in REFUSED_REQUEST or isinstance(error, EndpointError):
                raise
            self.pending = error
            raise Refusal(str(error)) from None
        if reply is None:
            raise self._end(None)
        if self.pending is unanswered:
            self.pending = None
        return reply

    async def _guarded(self, answer: Callable[[], Awaitable[T]]) -> T:
        try:
            return await answer()
        except Refusal:
            raise
        except asyncio.CancelledError:
            self.require_open()
            raise self._end(HarnessError("something that a request was waiting for was cancelled")) from None
        except (Exception, SystemExit) as error:
            raise self._end(error) from None

    def _end(self, fault: BaseException | None) -> Refusal:
        self._fault = self._fault or fault
        self._closed.set()
        # The reason is left out: it may name a stop, or quote a task's code.
        return Refusal("This attempt is over.", code="attempt_over")
