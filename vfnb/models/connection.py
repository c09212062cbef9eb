"""A run's calls to one model: the backend that makes them, and their throttling, retries and records."""

import asyncio
import contextlib
import inspect
import math
import random
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from pydantic import Field

from vfnb.models.dialects.base import NO_CONVERSATION, Conversation
from vfnb.models.journal import journal_for_a_stray_call, slot_journal
from vfnb.records.calls import CacheWriteUsage, ModelCall, Request, Response, Span, Usage
from vfnb.records.config import BaseConfig, RetryConfig, grant_retry, rule_for
from vfnb.records.errors import (
    ContextLengthError,
    EndpointError,
    Error,
    ProviderError,
    capture_error,
    describe,
    note_user_error,
)
from vfnb.records.messages import AssistantMessage, Tool
from vfnb.support.concurrency import call_user, is_async
from vfnb.support.jsonable import clean_text

# A call is retried more patiently while others succeed: the endpoint is then flaky, not down.
MAX_RETRIES = 20
MAX_RETRIES_IN_AN_OUTAGE = 8
MAX_RETRIES_BEFORE_FIRST_CONTACT = 3
# Long enough for a per-minute limit to reset, twice.
RATE_LIMIT_PATIENCE_SECONDS = 120.0

# Not the module's generator: that would disturb a user's seeded sequence.
_jitter = random.Random()

# Each 429 takes one place away and each success gives a share back. Against a fixed limit that settles with about
# one call in nine refused, while a rarer, random 429 costs no throughput.
_GAIN = 0.125
# A long run of successes means that the limit has lifted, so recovery speeds up.
_GAIN_PER_SUCCESS_IN_A_ROW = 0.01

MAX_REPLY_CHARACTERS = 16_000_000

# What Anthropic charges to write a token to its cache, for 5 minutes and for an hour, in input prices.
_CACHE_WRITE, _CACHE_WRITE_FOR_AN_HOUR = 1.25, 2.0

current_conversation: ContextVar[Conversation] = ContextVar("current_conversation", default=NO_CONVERSATION)
"""That of the request that a backend is being asked."""


class Unreachable(ProviderError):
    """A failure to connect to the endpoint."""


class StaleConnection(ProviderError):
    """A kept connection that the server was closing, so that it most likely never read the request."""


class ReplyTooLong(ProviderError):
    """A reply that is longer than can be kept."""

    stop_condition = "reply_too_long"


class Crowded(ProviderError):
    """A request that the server dropped because of the others that it was working on."""


class Backend(ABC):
    """One run's link to a model. It is opened, used and closed on one event loop."""

    endpoint: str | None = None
    """The route that calls go to, if they go over HTTP."""
    max_in_flight: int | None = None
    """How many calls the open-file limit allows at once, where it matters."""
    extends_tokens = False
    """Whether it can go on from a conversation's stored tokens, which it is then given in a TokenRequest."""

    async def open(self, tools: Sequence[Tool], sampling: dict[str, Any]) -> None:  # noqa: B027
        """Get ready, and raise ConfigError if requests with these tools or settings could not be honoured."""

    def endpoint_for(self, request: Request) -> str | None:
        return self.endpoint

    @abstractmethod
    async def complete(self, request: Request) -> Response:
        """Make one attempt. Failure is a ProviderError; retrying is the caller's job."""

    async def aclose(self) -> None:  # noqa: B027
        """Release what `open` took."""


class FunctionBackend(Backend):
    """The backend for `Model.from_function`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._on_loop = is_async(function)
        self._wanted = [name for name in (parameter_names(function) or [])[1:] if name in ("tools", "sampling")]

    async def complete(self, request: Request) -> Response:
        if self._on_loop:
            await asyncio.sleep(0)  # A function that never waits would otherwise starve timeouts and interrupts.
        extras = {name: getattr(request, name).copy() for name in self._wanted}
        message = _as_message(await call_user(self._function, self._on_loop, request.messages.copy(), **extras))
        return Response(message=message, finish_reason="tool_calls" if message.tool_calls else "stop")


def parameter_names(function: Callable[..., Any]) -> list[str] | None:
    """None for a built-in that has no signature."""
    try:
        return list(inspect.signature(function).parameters)
    except (TypeError, ValueError):
        return None


def _as_message(result: Any) -> AssistantMessage:
    if isinstance(result, str):
        return AssistantMessage(content=clean_text(result))
    if isinstance(result, AssistantMessage):
        # The function may hand out one object again and again.
        return result.model_copy(deep=True)
    if isinstance(result, dict) and result.keys() & {"content", "tool_calls"}:
        return AssistantMessage.model_validate(result)
    raise TypeError(f"the model's function must return text or a vf.AssistantMessage, not {type(result).__name__}")


class Prices(BaseConfig):
    """Prices per million tokens, for an endpoint that does not report cost.

    Cache reads default to the input price, and cache writes to 1.25 times that. A write for an hour costs 1.6 writes.

    >>> Prices(input=0.40, output=1.60, cached_input=0.10)
    """

    input: float = Field(ge=0, allow_inf_nan=False)
    output: float = Field(ge=0, allow_inf_nan=False)
    cached_input: float | None = Field(default=None, ge=0, allow_inf_nan=False)
    cache_write: float | None = Field(default=None, ge=0, allow_inf_nan=False)


def _cost(usage: Usage, prices: Prices) -> float:
    cached = (usage.cached_input_tokens or 0) * (prices.input if prices.cached_input is None else prices.cached_input)
    cost = usage.prompt_tokens * prices.input + cached + usage.completion_tokens * prices.output
    if type(usage) is CacheWriteUsage:
        write = prices.input * _CACHE_WRITE if prices.cache_write is None else prices.cache_write
        cost += usage.written * (write - prices.input)
        cost += usage.written_for_an_hour * write * (_CACHE_WRITE_FOR_AN_HOUR / _CACHE_WRITE - 1)
    return cost / 1e6


def _is_a_count(usage: Usage) -> bool:
    """What no server can have counted is as good as no count, and would overflow a sum or a frame."""
    cached, reasoning = usage.cached_input_tokens or 0, usage.reasoning_tokens or 0
    # One negative count, or one of over 40 bits, shows in all of them put together.
    return 0 <= usage.prompt_tokens | usage.completion_tokens | cached | reasoning < 2**40


def back_off(failures: int, first: float = 0.1, longest: float = 8.0) -> float:
    """Seconds to wait after that many failures in a row."""
    return min(longest, first * 2.0 ** min(failures - 1, 30)) * _jitter.uniform(0.5, 1.5)


def is_transient_status(status: int) -> bool:
    return status in (408, 409, 425, 429) or status >= 500


@dataclass
class CallRetries:
    """The retries of one call."""

    config: RetryConfig
    _used: dict[int | None, int] = field(default_factory=dict)
    # An outage lasts until any call succeeds. By the count of successes: when it began, and its errors' statuses.
    _outages: dict[int, tuple[float, list[int | None]]] = field(default_factory=dict)
    _met_a_stale_connection: bool = False

    def wait_after(self, error: ProviderError, record: Error, successes: int) -> float | None:
        """Seconds until the next attempt, or None to give up. `successes` counts the endpoint's, by any call."""
        if isinstance(error, StaleConnection) and not self._met_a_stale_connection:
            self._met_a_stale_connection = True
            return 0.0
        began, statuses = self._outages.setdefault(successes, (time.monotonic(), []))
        statuses.append(error.status_code)
        if not self._allowed(error, record, began, statuses, successes):
            return None
        return (error.retry_after or 0.0) + back_off(len(statuses))

    def _allowed(
        self, error: ProviderError, record: Error, began: float, statuses: list[int | None], successes: int
    ) -> bool:
        if rule_for(self.config, record) is not None:
            return grant_retry(self.config, record, self._used)
        may_pass = is_transient_status(error.status_code or 0) if error.should_retry is None else error.should_retry
        if isinstance(error, EndpointError | ContextLengthError) or not may_pass:
            return False
        if "max_retries" in self.config.model_fields_set:
            return grant_retry(self.config, record, self._used)
        if error.status_code == 429:
            return len(statuses) <= 3 or time.monotonic() - began < RATE_LIMIT_PATIENCE_SECONDS
        never_reached = isinstance(error, Unreachable) and successes == 0
        in_a_row = MAX_RETRIES_BEFORE_FIRST_CONTACT if never_reached else MAX_RETRIES_IN_AN_OUTAGE
        faults = sum(status != 429 for _, outage in self._outages.values() for status in outage)
        return faults <= MAX_RETRIES and len(statuses) - statuses.count(429) <= in_a_row


class Pace:
    """Even spacing for a requests-per-minute cap, shared by all runs of one Model."""

    def __init__(self, requests_per_minute: float) -> None:
        self.interval = 60.0 / requests_per_minute
        self._next = 0.0

    async def turn(self) -> None:
        while time.monotonic() < self._next:
            await asyncio.sleep(self._next - time.monotonic())
        self._next = time.monotonic() + self.interval


class Throttle:
    """A limit on calls in flight that falls under 429s and recovers by itself."""

    def __init__(self, pace: Pace | None) -> None:
        self._pace = pace
        self._limit = math.inf
        self._in_flight = 0
        self._successes_in_a_row = 0
        # The first call in the queue holds the lock while it waits, which keeps the others in order.
        self._queue = asyncio.Lock()
        self._released = asyncio.Event()

    async def acquire(self) -> None:
        if self._limit == math.inf and not self._pace:  # Nothing has ever had to wait.
            self._in_flight += 1
            return
        async with self._queue:
            while self._in_flight + 1 > self._limit:
                self._released.clear()
                await self._released.wait()
            if self._pace:
                await self._pace.turn()
        self._in_flight += 1

    def release(self) -> None:
        self._in_flight -= 1
        self._released.set()

    def note_success(self) -> None:
        self._successes_in_a_row += 1
        self._limit += min(1.0, _GAIN + _GAIN_PER_SUCCESS_IN_A_ROW * self._successes_in_a_row)

    def note_rate_limit(self) -> None:
        """Call it before `release`."""
        self._successes_in_a_row = 0
        self._limit = max(1.0, min(self._limit, self._in_flight + 1.0) - 1)


class EndpointLimit:
    """The calls in flight and the pace that several runs share at one endpoint."""

    def __init__(self, most: int) -> None:
        self.places, self.queue = asyncio.Semaphore(most), asyncio.Lock()
        self.pace: Pace | None = None

    def keep_to(self, pace: Pace | None) -> None:
        """The slowest pace of the endpoint's models holds for all of them."""
        if pace and (self.pace is None or pace.interval > self.pace.interval):
            self.pace = pace


class SharedThrottle(Throttle):
    """A Throttle that also keeps to its endpoint's limit. 429s stay its own, since providers count them by model."""

    def __init__(self, pace: Pace | None, shared: EndpointLimit) -> None:
        shared.keep_to(pace)
        super().__init__(None if pace is shared.pace else pace)
        self._shared = shared

    async def acquire(self) -> None:
        await super().acquire()
        with contextlib.ExitStack() as if_cancelled:
            if_cancelled.callback(super().release)
            await self._shared.places.acquire()
            if_cancelled.callback(self._shared.places.release)
            if self._shared.pace:
                async with self._shared.queue:
                    await self._shared.pace.turn()
            if_cancelled.pop_all()

    def release(self) -> None:
        self._shared.places.release()
        super().release()


class Connection:
    """A backend with throttling, retries and a record of each attempt. It belongs to one event loop.

    Once `fatal` is set, no further call is made. Saved replies are given only where `identity` is the same.
    """

    def __init__(
        self,
        name: str,
        backend: Backend,
        retries: RetryConfig,
        prices: Prices | None,
        pace: Pace | None,
        limit: EndpointLimit | None = None,
    ) -> None:
        self.name = self.identity = name
        self.backend = backend
        self.successes = 0
        self.fatal: EndpointError | None = None
        self._retries = retries
        self._prices = prices
        self._throttle = SharedThrottle(pace, limit) if limit else Throttle(pace)

    async def complete(
        self, request: Request, calls: list[ModelCall], conversation: Conversation = NO_CONVERSATION
    ) -> Response:
        """Get a reply, from the journal if it has one. Every attempt is appended to `calls`, the good one last."""
        journal = slot_journal.get()
        if journal and journal.has_replies and (saved := await journal.take(self.identity, request, calls)):
            return saved
        current_conversation.set(conversation)
        retries = CallRetries(self._retries)
        while True:
            await self._throttle.acquire()
            try:
                return await self._attempt(request, calls)
            except ProviderError as error:
                if self.fatal:
                    raise
                wait = retries.wait_after(error, calls[-1].error or capture_error(error, ProviderError), self.successes)
                if wait is None:
                    raise self._given_up(error) from error.__cause__
            finally:
                self._throttle.release()
            await asyncio.sleep(wait)

    async def _attempt(self, request: Request, calls: list[ModelCall]) -> Response:
        if self.fatal:
            raise EndpointError(str(self.fatal), self.fatal.status_code)
        call = ModelCall(
            model=self.name, sampling=request.sampling, endpoint=self.backend.endpoint, time=Span(start=time.time())
        )
        calls.append(call)
        try:
            response = await self._ask(request, calls, call)
        except ProviderError as error:
            call.error = capture_error(error, ProviderError, stage="agent")
            if error.status_code == 429 or isinstance(error, Crowded):
                self._throttle.note_rate_limit()
            raise
        finally:
            call.time.end = call.time.end or time.time()
        self.successes += 1
        self._throttle.note_success()
        return response

    async def _ask(self, request: Request, calls: list[ModelCall], call: ModelCall) -> Response:
        try:
            response = await self.backend.complete(request)
        except ProviderError:
            raise
        except Exception as error:
            note_user_error(error)
            raise ProviderError(f"model {self.name}: {describe(error)}") from error
        finally:
            call.endpoint = self.backend.endpoint_for(request)
        if response.usage and not _is_a_count(response.usage):
            response.usage = None
        if self._prices and response.usage and response.usage.cost is None:
            response.usage.cost = _cost(response.usage, self._prices)
        if type(response.usage) is CacheWriteUsage:
            response.usage = Usage(**dict(response.usage))
        call.finish_reason, call.usage = response.finish_reason, response.usage
        call.time.end, message = time.time(), response.message
        size = len(message.content or "") + len(message.reasoning_content or "")
        is_too_long = size + sum(len(item.arguments) for item in message.tool_calls or ()) > MAX_REPLY_CHARACTERS
        if journal := slot_journal.get() or journal_for_a_stray_call():
            journal.add(self.identity, request, calls, call, None if is_too_long else response)
        if is_too_long:
            raise ReplyTooLong(f"the reply is longer than {MAX_REPLY_CHARACTERS:,} characters; set max_tokens")
        return response

    def _given_up(self, error: ProviderError) -> ProviderError:
        has_own_retries = "max_retries" in self._retries.model_fields_set or self._retries.rules
        if isinstance(error, Unreachable):
            error = EndpointError(str(error), error.status_code)
        elif error.status_code == 429 and not has_own_retries and not isinstance(error, EndpointError):
            error = EndpointError(f"{error} The limit did not lift. Wait, or set requests_per_minute.", 429)
        if isinstance(error, EndpointError):
            self.fatal = error
        return error
