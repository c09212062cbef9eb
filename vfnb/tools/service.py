"""The base class of tools that have to be started and stopped: a toolset's and an MCP server's."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Sequence

from vfnb.records.errors import ToolsetError, describe
from vfnb.records.trace import Trace
from vfnb.tools.function import LiveTool


class Service(ABC):
    """A running source of tools. One task starts and stops it, as the contexts that it enters may require."""

    tools: Sequence[LiveTool] = ()
    _was_ready = False
    _fault: BaseException | None = None

    def __init__(self, label: str) -> None:
        self.label = label
        self._settled, self._stopping = asyncio.Event(), asyncio.Event()
        self.task = asyncio.create_task(self._live(), name=label)
        self.task.add_done_callback(lambda _: self._settled.set())

    @property
    def is_over(self) -> bool:
        return self._stopping.is_set() or self.task.done()

    async def ready(self, trace: Trace | None) -> None:
        """Wait until it can serve this trace. Raises ToolsetError if it cannot."""
        await self._settled.wait()
        if not self._was_ready:
            raise self._failure("could not start")

    def stop(self, *, in_a_hurry: bool = False) -> None:
        """Begin to stop, without waiting."""
        if not (self._was_ready or self.is_over):
            self.task.cancel()
        self._stopping.set()

    def stopping_fault(self) -> ToolsetError | None:
        return self._failure("failed as it stopped") if self._was_ready and self._fault else None

    @abstractmethod
    async def _serve(self) -> None:
        """Start, await `_until_stopped`, and clean up."""

    async def _until_stopped(self) -> None:
        self._was_ready = True
        self._settled.set()
        await self._stopping.wait()

    def _failure(self, what: str) -> ToolsetError:
        error = ToolsetError(f"{self.label} {what}: {describe(self._fault) if self._fault else 'it was stopped'}")
        error.__cause__ = self._fault
        return error

    async def _live(self) -> None:
        try:
            await self._serve()
        except (Exception, SystemExit) as error:
            self._fault = error
