"""One trace's place at the proxy: the work in hand, and what has gone wrong."""

import asyncio
import contextvars
import secrets
from collections.abc import Coroutine
from typing import Any, TypeVar

from vfnb.agents.drivers import Setting
from vfnb.agents.proxy.front import Asked, Refusal, Reply
from vfnb.agents.proxy.ledger import ProxyRecorder
from vfnb.agents.proxy.repeats import Repeats
from vfnb.records.errors import ContextLengthError, EndpointError, HarnessError, ProviderError, RolloutError
from vfnb.records.messages import Content, ToolCall
from vfnb.records.owners import REFUSED_REQUEST

T = TypeVar("T")

# The words that programs look for before they compact, in OpenAI's errors and in Anthropic's.
_TOO_LONG = "The prompt is too long for this model's maximum context length"


class ProxySession:
    def __init__(self, setting: Setting) -> None:
        self.setting = setting
        self.secret = f"sk-{secrets.token_urlsafe(24)}"
        self.recorder, self.repeats = ProxyRecorder(setting), Repeats()
        self.ended = asyncio.Event()
        """Set once the program must not go on."""
        self.fault: BaseException | None = None
        """What fails the trace, whatever the program does."""
        self.pending: RolloutError | None = None
        """What fails the trace if the program ends now: its latest request was refused, or has no reply yet."""
        self._context: contextvars.Context | None = None
        self._work: set[asyncio.Task[Any]] = set()

    def open(self) -> None:
        # The server's own context is that of whichever episode started it.
        self._context = contextvars.copy_context()

    async def close(self) -> None:
        """Refuse requests, and drop those in hand."""
        self._context = None
        for task in self._work:
            task.cancel()
        await asyncio.gather(*self._work, return_exceptions=True)

    def require_open(self) -> None:
        if self._context is None or self.ended.is_set():
            raise self._over()

    def note_refusal(self, refusal: Refusal) -> None:
        if self._context is not None and not self.ended.is_set():
            self.pending = HarnessError(f"A request of the program's was refused: {refusal}")

    def start_turn(self, asked: Asked) -> "asyncio.Task[Reply]":
        self.require_open()
        return self._start(self._turn(asked))

    def start_tool(self, call: ToolCall) -> "asyncio.Task[Content]":
        self.require_open()
        return self._start(self._tool(call))

    def _start(self, work: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
        """In a task of its own, which outlives a client that hangs up."""
        task = asyncio.create_task(work, context=self._context and self._context.copy())
        self._work.add(task)
        task.add_done_callback(self._forget)
        return task

    def _forget(self, task: "asyncio.Task[Any]") -> None:
        self._work.discard(task)
        if not task.cancelled():
            task.exception()
        elif self._context is not None:
            self._end(HarnessError("something that a request was waiting for was cancelled"))

    async def _turn(self, asked: Asked) -> Reply:
        self.pending = unanswered = HarnessError("The program ended before its last request had been answered.")
        try:
            reply = await self.recorder.turn(asked)
        except ContextLengthError as error:
            self.pending = error
            raise Refusal(f"{_TOO_LONG}: {error}", code="context_length_exceeded") from None
        except ProviderError as error:
            # Another request may suit the model better. Anything else has been retried already.
            if error.status_code not in REFUSED_REQUEST or isinstance(error, EndpointError):
                raise self._end(error) from None
            self.pending = error
            raise Refusal(str(error)) from None
        except (Exception, SystemExit) as error:
            raise self._end(error) from None
        if reply is None:
            raise self._end(None)
        if self.pending is unanswered:
            self.pending = None
        return reply

    async def _tool(self, call: ToolCall) -> Content:
        try:
            return await self.recorder.run_tool(call)
        except (Exception, SystemExit) as error:
            raise self._end(error) from None

    def _end(self, fault: BaseException | None) -> Refusal:
        self.fault = self.fault or fault
        self.ended.set()
        return self._over()

    def _over(self) -> Refusal:
        # The reason is left out: it may name a stop, or quote a task's code.
        return Refusal("This attempt is over.", code="attempt_over")
