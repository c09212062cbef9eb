"""One rollout's tools, ready to be called, and the record of the calls that fail."""

import asyncio
from collections import Counter
from collections.abc import Iterable, Sequence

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
from vfnb.records.messages import Content, TextContentPart, Tool, ToolCall, ToolMessage
from vfnb.records.trace import Trace
from vfnb.support.concurrency import is_being_cancelled
from vfnb.support.jsonable import clean_text
from vfnb.support.text import keep_ends, redact
from vfnb.tools.function import LiveTool
from vfnb.tools.service import Service, stop_all


class ToolFailure(str):
    """A result that tells the model why its call failed."""


class ToolSession:
    def __init__(self, tools: Iterable[LiveTool], services: Sequence[Service] = ()) -> None:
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
        """One call's whole result. What goes wrong with the call is a Mistake, after which the model may try again."""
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
        if self._services:
            services, self._services = self._services, ()
            if faults := await stop_all(services):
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
    return ToolFailure(f"Error: {redact(clean_text(text))}")


def repeated_name(definitions: Iterable[Tool]) -> str | None:
    return next((name for name, times in Counter(tool.name for tool in definitions).items() if times > 1), None)


def _message(call: ToolCall, content: Content, max_characters: int) -> ToolMessage:
    if isinstance(content, str):
        content = keep_ends(str(content), max_characters)
    else:
        content = [
            TextContentPart(text=keep_ends(part.text, max_characters)) if part.type == "text" else part
            for part in content
        ]
    return ToolMessage(tool_call_id=call.id, name=call.name, content=content)
