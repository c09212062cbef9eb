"""A run's calls to one model: throttled, retried and recorded."""

import asyncio
import time

from vfnb.models.backend import Backend, Crowded, ReplyTooLong, Unreachable
from vfnb.models.prices import Prices
from vfnb.models.retries import CallRetries
from vfnb.models.throttle import Pace, Throttle
from vfnb.records.calls import ModelCall, Request, Response, Span
from vfnb.records.config import RetryConfig
from vfnb.records.errors import EndpointError, ProviderError, capture_error, describe

MAX_REPLY_CHARACTERS = 16_000_000


class Connection:
    """Belongs to one event loop. Once `fatal` is set, no further call is made."""

    def __init__(
        self, name: str, backend: Backend, retries: RetryConfig, prices: Prices | None, pace: Pace | None
    ) -> None:
        self.name = name
        self.backend = backend
        self.successes = 0
        self.fatal: EndpointError | None = None
        self._retries = retries
        self._prices = prices
        self._throttle = Throttle(pace)

    async def complete(self, request: Request, calls: list[ModelCall]) -> Response:
        """Get a reply. Every attempt is appended to `calls`, so the last one there is the one that succeeded."""
        retries = None
        while True:
            await self._throttle.acquire()
            try:
                return await self._attempt(request, calls)
            except ProviderError as error:
                if self.fatal:
                    raise
                retries = retries or CallRetries(self._retries)
                wait = retries.wait_after(error, calls[-1].error or capture_error(error, ProviderError), self.successes)
                if wait is None:
                    raise self._given_up(error) from error.__cause__
            finally:
                self._throttle.release()
            await asyncio.sleep(wait)

    async def _attempt(self, request: Request, calls: list[ModelCall]) -> Response:
        if self.fatal:
            raise EndpointError(str(self.fatal), self.fatal.status_code)
        span = Span(start=time.time())
        call = ModelCall(model=self.name, sampling=request.sampling, endpoint=self.backend.endpoint, time=span)
        calls.append(call)
        try:
            response = await self._ask(request, call)
        except ProviderError as error:
            call.error = capture_error(error, ProviderError, stage="agent")
            if error.status_code == 429 or isinstance(error, Crowded):
                self._throttle.note_rate_limit()
            raise
        finally:
            span.end = time.time()
        self.successes += 1
        self._throttle.note_success()
        return response

    async def _ask(self, request: Request, call: ModelCall) -> Response:
        try:
            response = await self.backend.complete(request)
        except ProviderError:
            raise
        except Exception as error:
            raise ProviderError(f"model {self.name}: {describe(error)}") from error
        call.finish_reason, call.usage = response.finish_reason, response.usage
        if self._prices and call.usage and call.usage.cost is None:
            call.usage.cost = self._prices._cost(call.usage)
        message = response.message
        size = len(message.content or "") + len(message.reasoning_content or "")
        if size + sum(len(item.arguments) for item in message.tool_calls or ()) > MAX_REPLY_CHARACTERS:
            raise ReplyTooLong(f"the reply is longer than {MAX_REPLY_CHARACTERS:,} characters; set max_tokens")
        return response

    def _given_up(self, error: ProviderError) -> ProviderError:
        if isinstance(error, Unreachable):
            error = EndpointError(str(error), error.status_code)
        elif (
            error.status_code == 429 and "max_retries" not in self._retries.model_fields_set and not self._retries.rules
        ):
            fix = (
                "" if isinstance(error, EndpointError) else " The limit did not lift. Wait, or set requests_per_minute."
            )
            error = EndpointError(f"{error}{fix}", 429)
        if isinstance(error, EndpointError):
            self.fatal = error
        return error
