"""A source of tools that has to be started and stopped, such as a toolset or an MCP server."""

import asyncio
import contextvars
import queue
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

from vfnb.records.errors import ToolsetError, describe
from vfnb.records.trace import Trace
from vfnb.tools.function import LiveTool


class OwnThread:
    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = queue.SimpleQueue()
        self._last: Future[Any] | None = None

    @property
    def is_busy(self) -> bool:
        return self._last is not None and not self._last.done()

    def submit(self, call: Callable[[], Any]) -> Future[Any]:
        if self._last is None:
            threading.Thread(target=self._serve, name="vfnb-toolset", daemon=True).start()
        context = contextvars.copy_context()
        self._last = Future()
        self._jobs.put((self._last, lambda: context.run(call)))
        return self._last

    async def run(self, call: Callable[[], Any]) -> Any:
        """Cancelling abandons the call, and the thread stays busy until it returns."""
        return await asyncio.wrap_future(self.submit(call))

    def close(self) -> None:
        self._jobs.put(None)

    def _serve(self) -> None:
        for future, call in iter(self._jobs.get, None):
            if not future.set_running_or_notify_cancel():
                continue
            try:
                future.set_result(call())
            except (StopIteration, SystemExit, KeyboardInterrupt) as error:
                # A future refuses the first, and the others would take the event loop down with them.
                wrapper = RuntimeError(f"the function raised {error!r}")
                wrapper.__cause__ = error
                future.set_exception(wrapper)
            except BaseException as error:
                future.set_exception(error)


class Service(ABC):
    def __init__(self, label: str) -> None:
        self.label = label
        self.tools: Sequence[LiveTool] = ()
        self.was_ready = False
        self._fault: BaseException | None = None
        self._settled, self._stopping = asyncio.Event(), asyncio.Event()
        self.task = asyncio.get_running_loop().create_task(self._live(), name=label)
        self.task.add_done_callback(lambda _: self._settled.set())

    @property
    def is_over(self) -> bool:
        return self._stopping.is_set() or self.task.done()

    async def ready(self) -> None:
        await self._settled.wait()
        if not self.was_ready:
            raise self._failure("could not start")

    async def welcome(self, trace: Trace) -> None:  # noqa: B027
        """Prepare for an episode."""

    def stop(self) -> None:
        """Begin to stop, without waiting."""
        if not self._stopping.is_set():
            self._stopping.set()
            if not self.was_ready:
                self._abandon_start()

    def hurry(self) -> None:  # noqa: B027
        """An interrupt is waiting for it to stop."""

    def stopping_fault(self) -> ToolsetError | None:
        return self._failure("failed as it stopped") if self.was_ready and self._fault else None

    @abstractmethod
    async def _serve(self) -> None:
        """Start, await `_until_stopped`, and clean up."""

    async def _until_stopped(self) -> None:
        self.was_ready = True
        self._settled.set()
        await self._stopping.wait()

    def _abandon_start(self) -> None:
        self.task.cancel()

    def _failure(self, what: str) -> ToolsetError:
        error = ToolsetError(f"{self.label} {what}: {describe(self._fault) if self._fault else 'it was stopped'}")
        error.__cause__ = self._fault
        return error

    async def _live(self) -> None:
        try:
            await self._serve()
        except (Exception, SystemExit) as error:
            self._fault = error


async def stop_all(services: Sequence[Service]) -> list[ToolsetError]:
    """Stop them, last first, and return what went wrong. If this is cancelled, they still stop."""
    caller = asyncio.current_task()
    try:
        if caller is None or not caller.cancelling():
            for service in reversed(services):
                service.stop()
                await asyncio.wait([service.task])
    finally:
        for service in services:
            service.stop()
            service.hurry()
    if running := [service.task for service in services if not service.task.done()]:
        await asyncio.wait(running)
    return [fault for service in services if (fault := service.stopping_fault())]
