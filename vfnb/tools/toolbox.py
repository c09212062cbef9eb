"""An agent's tools: checked in a `Toolbox`, started by a `ToolHost`, and called through a `ToolSession`."""

import asyncio
import contextlib
import functools
import os
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, cast

from vfnb.records.errors import (
    ConfigError,
    Error,
    Owner,
    SandboxError,
    ToolError,
    ToolsetError,
    VfnbWarning,
    describe,
    is_connection_error,
    is_timeout,
    note_user_error,
    savable,
    user_traceback,
)
from vfnb.records.messages import Content, TextContentPart, Tool, ToolCall, ToolMessage
from vfnb.records.state import State, combine_states
from vfnb.records.trace import Trace
from vfnb.support.concurrency import in_thread, is_being_cancelled
from vfnb.support.fingerprint import Depth, fingerprint
from vfnb.support.importing import require
from vfnb.support.jsonable import clean_text
from vfnb.support.keys import without_keys
from vfnb.support.text import keep_ends
from vfnb.tools.function import FunctionTool, LiveTool
from vfnb.tools.service import Service
from vfnb.tools.toolset import Toolset, options_of
from vfnb.tools.toolset_service import ToolsetPlan, ToolsetService

if TYPE_CHECKING:
    from vfnb.tools.mcp.config import McpSpec

MCP_SERVER = "MCP server"


class Toolbox:
    """An agent's tools, checked: functions, Toolset classes or instances, and MCP servers."""

    def __init__(self, items: Iterable[Any]) -> None:
        self.parts = [_part(item) for item in items]
        functions = [part for part in self.parts if isinstance(part, FunctionTool)]
        plans = [part for part in self.parts if isinstance(part, ToolsetPlan)]
        known: list[FunctionTool] = []
        for part in self.parts:
            if isinstance(part, FunctionTool):
                known.append(part)
            elif isinstance(part, ToolsetPlan):
                known += part.methods.values()
        self.definitions = [tool.live.definition for tool in known]
        """Those that are known without asking a server."""
        _check_names(self.definitions, ConfigError)
        self.sources: list[Any] = [*(tool.function for tool in functions), *(plan.kind for plan in plans)]
        declared = [*(plan.state_type for plan in plans), *(tool.state_type for tool in known)]
        self.state_types = [kind for kind in dict.fromkeys(declared) if kind is not State]
        combine_states(self.state_types)
        self.in_sandbox = {tool.live.definition.name for tool in known if tool.live.uses_runtime}
        self.needs_runtime = bool(self.in_sandbox)
        self.tool_session = ToolSession(tool.live for tool in functions) if len(functions) == len(self.parts) else None
        """Plain functions keep nothing for an episode, so one session serves them all."""

    def names_by_source(self) -> Iterator[tuple[Any, list[str]]]:
        """Each function and Toolset class, with the names of its tools."""
        for part in self.parts:
            if isinstance(part, FunctionTool):
                yield part.function, [part.name]
            elif isinstance(part, ToolsetPlan):
                yield part.kind, [tool.name for tool in part.methods.values()]

    def describe(self) -> dict[str, dict[str, Any]]:
        """What a resume compares: by tool, and by server for the tools that only a server knows."""
        described, servers = {}, []
        for part in self.parts:
            if isinstance(part, FunctionTool):
                code, data = (fingerprint(part.function, depth) for depth in (Depth.CODE, Depth.EVERYTHING))
                described[part.name] = part.describe(code, data)
            elif isinstance(part, ToolsetPlan):
                described |= part.describe()
            else:
                servers.append(part.describe())
        return described | {f"{MCP_SERVER} {number}": server for number, server in enumerate(servers, 1)}


def _check_names(definitions: Iterable[Tool], error: type[Exception]) -> None:
    for name, times in Counter(tool.name for tool in definitions).items():
        if times > 1:
            raise error(
                f"Two tools are called {name!r}. Rename one, or give its toolset a TOOL_PREFIX, "
                "or its MCPServer a prefix= or tools=."
            )


def _part(item: Any) -> "FunctionTool | ToolsetPlan | McpSpec":
    # An MCPServer can serve a Toolbox, so this module does not know its class.
    if hasattr(type(item), "__vfnb_source__"):
        return cast("McpSpec", item.__vfnb_source__())
    if isinstance(item, Toolset) or (isinstance(item, type) and issubclass(item, Toolset)):
        return ToolsetPlan(item)
    owner = getattr(item.func if isinstance(item, functools.partial) else item, "__self__", None)
    if isinstance(owner, Toolset):
        raise ConfigError(f"Pass the whole {type(owner).__name__} as a tool, not a method, so that it gets set up.")
    kind = item if isinstance(item, type) else type(item)
    if any(map(options_of, vars(kind).values())) and (kind is item or not callable(item)):
        raise ConfigError(f"{kind.__name__} has @vf.tool methods, so write it as class {kind.__name__}(vf.Toolset).")
    return FunctionTool(item)


class ToolHost:
    """The owner of a run's services, which gives each rollout its session. Any task of one event loop may use it."""

    def __init__(self) -> None:
        self._shared: dict[int, tuple[object, Service]] = {}
        self._running: dict[Service, None] = {}
        self._is_closed = False
        # Hundreds of programs that start at once would all miss their deadline.
        self._launches = asyncio.Semaphore(max(8, os.cpu_count() or 1))

    async def start(self, toolbox: Toolbox) -> None:
        """Start what all episodes share, and try out the rest, so that a mistake shows before any model call."""
        try:
            tool_session = await self.open(toolbox, None)
        except ToolsetError as error:
            raise ConfigError(str(error)) from error.__cause__
        await tool_session.close()

    async def open(self, toolbox: Toolbox, trace: Trace | None) -> "ToolSession":
        """The trace's tools. Raises ToolsetError if any cannot be started.

        With no trace, it is a trial that does not start each episode's own toolsets.
        """
        if toolbox.tool_session:
            return toolbox.tool_session
        tools: list[LiveTool] = []
        own: list[Service] = []
        try:
            for part in toolbox.parts:
                if isinstance(part, FunctionTool):
                    tools.append(part.live)
                elif isinstance(part, ToolsetPlan) and not part.shared and trace is None:
                    await in_thread(part.try_copying)
                    tools += [tool.live for tool in part.methods.values()]
                else:
                    service = await self._service_for(part, trace, own)
                    await service.ready(trace)
                    tools += service.tools
            _check_names((tool.definition for tool in tools), ToolsetError)
        except BaseException:
            await stop_all(own)
            raise
        return ToolSession(tools, own)

    async def aclose(self) -> None:
        self._is_closed = True
        for fault in await stop_all(list(self._running)):
            warnings.warn(str(fault), VfnbWarning, stacklevel=2)

    async def _service_for(self, source: "ToolsetPlan | McpSpec", trace: Trace | None, own: list[Service]) -> Service:
        """The run's service if it is shared and still up. Else a new one, which is added to `own` unless shared."""
        if not isinstance(source, ToolsetPlan):
            # In a thread, because the first time takes most of a second.
            await in_thread(lambda: require("mcp.client.client", extra="mcp", purpose="MCP"))
        key = id(source.source if isinstance(source, ToolsetPlan) else source)
        if key in self._shared and not self._shared[key][1].is_over:
            return self._shared[key][1]
        if self._is_closed:
            raise ToolsetError("The run has ended, and its tools with it.")
        service = ToolsetService(source, trace) if isinstance(source, ToolsetPlan) else source.launch(self._launches)
        self._running[service] = None
        service.task.add_done_callback(lambda _: self._running.pop(service))
        if source.shared:
            # The source is kept, so that nothing else gets its id.
            self._shared[key] = source, service
        else:
            own.append(service)
        return service


async def stop_all(services: Sequence[Service]) -> list[ToolsetError]:
    """Stop them, last first, and return what went wrong. If this is cancelled, they still stop."""
    try:
        if not is_being_cancelled():
            for service in reversed(services):
                service.stop()
                await asyncio.wait([service.task])
    finally:
        for service in services:
            service.stop(in_a_hurry=True)
    if running := [service.task for service in services if not service.task.done()]:
        await asyncio.wait(running)
    return [fault for service in services if (fault := service.stopping_fault())]


class ToolFailure(str):
    """A result that tells the model why its call failed."""

    is_outage = False


class ToolSession:
    """The tools of one rollout: it runs a turn's calls, and records those that fail."""

    def __init__(self, tools: Iterable[LiveTool], services: Sequence[Service] = ()) -> None:
        """`services` are those that end with the trace."""
        self._tools = {tool.definition.name: tool for tool in tools}
        self._services = services
        self.definitions = [tool.definition for tool in self._tools.values()]

    async def answer(
        self, calls: Sequence[ToolCall], trace: Trace, timeout: float | None, max_characters: int, parallel: bool
    ) -> list[ToolMessage]:
        """The results of one turn's calls, in the calls' order. Raises ToolsetError for a fault that is no call's."""
        if len(calls) == 1 or not parallel or all(map(self.is_ordered, calls)):
            return [_message(call, await self.run(call, trace, timeout), max_characters) for call in calls]
        turn = asyncio.Lock()

        async def answer_one(call: ToolCall) -> ToolMessage:
            async with turn if self.is_ordered(call) else contextlib.nullcontext():
                return _message(call, await self.run(call, trace, timeout), max_characters)

        try:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(answer_one(call)) for call in calls]
        except BaseExceptionGroup as faults:
            raise faults.exceptions[0] from faults.exceptions[0].__cause__
        return [task.result() for task in tasks]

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
                if tool.probe:
                    await tool.probe()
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
        if faults := await stop_all(self._services):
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
    kind, text = ToolError if raised is None else type(raised), without_keys(clean_text(text))
    record = Error(type=kind.__name__, message=savable(text), stage="tool", signal=f"tool/{call.name}", owner=owner)
    if trace.tool_errors is not None:
        # A model can repeat one failing call hundreds of times.
        is_first = all((earlier.signal, earlier.type) != (record.signal, record.type) for earlier in trace.tool_errors)
        if raised is not None and is_first:
            record.traceback = savable(user_traceback(raised))
        trace.tool_errors.append(record)
    failure = ToolFailure(f"Error: {text}")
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
