"""One rollout's tools, ready to be called, and the services behind them that are started and stopped."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any

from vfnb.records.errors import (
    Error,
    Owner,
    SandboxError,
    ToolError,
    ToolsetError,
    describe,
    is_connection_error,
    is_timeout,
    note_user_error,
    savable,
    user_traceback,
)
from vfnb.records.messages import Content, TextContentPart, ToolCall, ToolMessage
from vfnb.records.trace import Trace
from vfnb.support.concurrency import is_being_cancelled
from vfnb.support.jsonable import clean_text
from vfnb.support.text import keep_ends, redact
from vfnb.tools.function import FunctionTool, LiveTool


class ToolFailure(str):
    """A result that tells the model why its call failed."""

    is_outage = False


class ToolSession:
    """The tools of one rollout: it runs a turn's calls, and records those that fail."""

    def __init__(self, tools: Iterable[LiveTool], services: Sequence["Service"] = ()) -> None:
        """`services` are those that end with the trace."""
        self._tools = {tool.definition.name: tool for tool in tools}
        self._services = services
        self.definitions = [tool.definition for tool in self._tools.values()]

    async def answer(
        self, calls: Sequence[ToolCall], trace: Trace, timeout: float | None, max_characters: int, parallel: bool
    ) -> list[ToolMessage]:
        """The results of one turn's calls, in the calls' order. Raises ToolsetError for a fault that is no call's."""
        if len(calls) == 1:
            return [_message(calls[0], await self.run(calls[0], trace, timeout), max_characters)]
        results: dict[int, Content] = {}

        async def in_turn(positions: Iterable[int]) -> None:
            for position in positions:
                results[position] = await self.run(calls[position], trace, timeout)

        free = [position for position, call in enumerate(calls) if parallel and not self.is_ordered(call)]
        ordered = [position for position in range(len(calls)) if position not in free]
        if not free:
            await in_turn(ordered)
        else:
            try:
                async with asyncio.TaskGroup() as group:
                    for positions in (ordered, *([position] for position in free)):
                        group.create_task(in_turn(positions))
            except BaseExceptionGroup as faults:
                raise faults.exceptions[0] from faults.exceptions[0].__cause__
        return [_message(call, results[position], max_characters) for position, call in enumerate(calls)]

    def is_ordered(self, call: ToolCall) -> bool:
        return call.name in self._tools and self._tools[call.name].is_ordered

    def waits_on_backend(self, call: ToolCall) -> bool:
        """Whether it would be an outage if this call gave no answer in time."""
        tool = self._tools.get(call.name)
        return tool is not None and tool.has_outages and not tool.uses_runtime

    async def run(self, call: ToolCall, trace: Trace, timeout: float | None) -> Content:
        """One call's whole result. A fault of the call is a ToolFailure, after which the model may try again."""
        tool = self._tools.get(call.name)
        if tool is None:
            names = ", ".join(self._tools) or "none"
            return _failed(call, trace, f"there is no tool called {call.name!r}. The tools are: {names}.", "policy")
        limit = (timeout if tool.timeout is None else tool.timeout) or None
        deadline = asyncio.timeout(limit)
        try:
            async with deadline:
                content = await tool.call(call.arguments, trace)
        except (ToolsetError, SandboxError):
            raise
        except ToolError as error:
            return _failed(call, trace, str(error), "policy")
        except asyncio.CancelledError as error:
            if is_being_cancelled():
                raise
            return _failed(call, trace, f"something that {call.name} was waiting for was cancelled.", "unknown", error)
        except (Exception, SystemExit) as error:
            if deadline.expired():
                await tool.check_after_timeout()
                text = f"{call.name} took longer than {limit:g} seconds."
            else:
                note_user_error(error)
                text = describe(error)
            return _failed(call, trace, text, self._owner_of(call, error), error)
        for earlier in trace.tool_errors or ():
            if earlier.owner == "outside" and earlier.signal == f"tool/{call.name}":
                earlier.retried = True
        return content

    def _owner_of(self, call: ToolCall, error: BaseException) -> Owner:
        if self._tools[call.name].has_outages and is_connection_error(error):
            return "outside"
        if is_timeout(error):
            return "outside" if self.waits_on_backend(call) else "policy"
        # A bad argument and a bug in the tool look alike.
        return "unknown"

    async def close(self) -> None:
        """End what belongs to this trace. Raises ToolsetError if a teardown fails, once all have ended."""
        services, self._services = self._services, ()
        if services and (faults := await stop_all(services)):
            raise faults[0]


def standing_outage(trace: Trace) -> Error | None:
    """The error that fails an attempt, if a tool's backend was down and no later call of that tool got through."""
    for error in trace.tool_errors or ():
        if error.owner == "outside" and not error.retried:
            message = f"The tool {(error.signal or '').removeprefix('tool/')} was down: {error.message}"
            return Error(type=ToolsetError.__name__, message=message, stage="agent", owner="outside")
    return None


def _failed(call: ToolCall, trace: Trace, text: str, owner: Owner, raised: BaseException | None = None) -> ToolFailure:
    """Record a call's error, and word it for the model."""
    kind = ToolError if raised is None else type(raised)
    record = Error(type=kind.__name__, message=savable(text), stage="tool", signal=f"tool/{call.name}", owner=owner)
    if trace.tool_errors is not None:
        # A model can repeat one failing call hundreds of times.
        is_first = all((earlier.signal, earlier.type) != (record.signal, record.type) for earlier in trace.tool_errors)
        if raised is not None and is_first:
            record.traceback = savable(user_traceback(raised))
        trace.tool_errors.append(record)
    failure = ToolFailure(f"Error: {redact(clean_text(text))}")
    failure.is_outage = owner == "outside"
    return failure


def _message(call: ToolCall, content: Content, max_characters: int) -> ToolMessage:
    if isinstance(content, str):
        content = keep_ends(str(content), max_characters)
    else:
        content = [
            TextContentPart(text=keep_ends(part.text, max_characters)) if part.type == "text" else part
            for part in content
        ]
    return ToolMessage(tool_call_id=call.id, name=call.name, content=content)


class ServiceSource(ABC):
    """Tools that need a Service to be started: a toolset's or an MCP server's."""

    shared: bool
    """Whether one service is for a whole run. Otherwise each rollout has its own."""
    known_tools: Sequence[FunctionTool] = ()
    """Those that are known before it starts."""

    @property
    def key(self) -> int:
        """The same for sources that share one service."""
        return id(self)

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """What a resume compares."""

    async def prepare(self) -> None:  # noqa: B027
        """Do what would block `launch`."""

    @abstractmethod
    def launch(self, trace: Trace | None, launches: asyncio.Semaphore) -> "Service":
        """`trace` is None if it is shared. `launches` limits how many programs start at once."""


class Service(ABC):
    """A running source of tools. One task starts and stops it, as the contexts that it enters may require."""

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
