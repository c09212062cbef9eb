"""The tools that an agent is given, and the host that starts and stops them during a run."""

import asyncio
import functools
import os
import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, cast

from vfnb.records.errors import ConfigError, ToolsetError, VfnbWarning
from vfnb.records.messages import Tool
from vfnb.records.state import State, combine_states
from vfnb.records.trace import Trace
from vfnb.support.concurrency import in_thread
from vfnb.support.fingerprint import Depth, fingerprint
from vfnb.tools.function import FunctionTool, LiveTool
from vfnb.tools.session import Service, ServiceSource, ToolSession, stop_all
from vfnb.tools.toolset import Toolset, options_of
from vfnb.tools.toolset_service import ToolsetPlan

_NO_TOOLS = ToolSession(())


class Toolbox:
    """An agent's tools, checked: functions, Toolset classes or instances, and MCP servers."""

    def __init__(self, items: Iterable[Any]) -> None:
        self.parts = [_part(item) for item in items]
        functions = [part for part in self.parts if isinstance(part, FunctionTool)]
        plans = [part for part in self.parts if isinstance(part, ToolsetPlan)]
        known = [
            tool for part in self.parts for tool in ([part] if isinstance(part, FunctionTool) else part.known_tools)
        ]
        self.definitions = [tool.definition for tool in known]
        """Those that are known without asking a server."""
        if repeated := _repeated_name(self.definitions):
            raise ConfigError(f"Two tools are called {repeated!r}. Rename one, or give its toolset a TOOL_PREFIX.")
        self.sources: list[Any] = [*(tool.function for tool in functions), *(plan.kind for plan in plans)]
        declared = [*(plan.state_type for plan in plans), *(kind for tool in known for kind in tool.state_types)]
        self.state_types = [kind for kind in dict.fromkeys(declared) if kind is not State]
        combine_states(self.state_types)
        self.needs_runtime = any(tool.uses_runtime for tool in known)
        self.tool_session = _NO_TOOLS if not self.parts else None
        """Plain functions keep nothing for an episode, so one session serves them all."""
        if functions and len(functions) == len(self.parts):
            self.tool_session = ToolSession(functions)

    def describe(self) -> dict[str, dict[str, Any]]:
        """What a resume compares: by tool, and by server for the tools that only a server knows."""
        described, servers = {}, []
        for part in self.parts:
            if isinstance(part, FunctionTool):
                code, data = (fingerprint(part.function, depth).digest for depth in (Depth.CODE, Depth.EVERYTHING))
                described[part.name] = part.describe(code, data)
            elif part.known_tools:
                described |= part.describe()
            else:
                servers.append(part.describe())
        return described | {f"MCP server {number}": server for number, server in enumerate(servers, 1)}


def _repeated_name(definitions: Iterable[Tool]) -> str | None:
    return next((name for name, times in Counter(tool.name for tool in definitions).items() if times > 1), None)


def _part(item: Any) -> FunctionTool | ServiceSource:
    # An MCPServer can serve a Toolbox, so this module does not know its class.
    if hasattr(type(item), "__vfnb_source__"):
        return cast(ServiceSource, item.__vfnb_source__())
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
        self._shared: dict[int, tuple[ServiceSource, Service]] = {}
        self._running: dict[Service, None] = {}
        self._is_closed = False
        # Hundreds of programs that start at once would all miss their deadline.
        self._launches = asyncio.Semaphore(max(8, os.cpu_count() or 1))

    async def start(self, toolbox: Toolbox) -> None:
        """Start what all episodes share, and try out the rest, so that a mistake shows before any model call."""
        if toolbox.tool_session:
            return
        try:
            tool_session = await self._gather(toolbox, None)
        except ToolsetError as error:
            raise ConfigError(str(error)) from error.__cause__
        await tool_session.close()

    async def open(self, toolbox: Toolbox, trace: Trace) -> ToolSession:
        """The trace's tools. Raises ToolsetError if any cannot be started."""
        return toolbox.tool_session or await self._gather(toolbox, trace)

    async def aclose(self) -> None:
        """Stop whatever is still running."""
        self._is_closed = True
        if self._running:
            for fault in await stop_all(list(self._running)):
                warnings.warn(str(fault), VfnbWarning, stacklevel=2)

    async def _gather(self, toolbox: Toolbox, trace: Trace | None) -> ToolSession:
        """With no trace, it is a trial that leaves out each episode's own toolsets."""
        tools: list[LiveTool] = []
        own: list[Service] = []
        try:
            for part in toolbox.parts:
                if isinstance(part, FunctionTool):
                    tools.append(part)
                elif isinstance(part, ToolsetPlan) and not part.shared and trace is None:
                    await in_thread(part.try_copying)
                    tools += part.known_tools
                else:
                    tools += await self._tools_of(part, trace, own)
            if repeated := _repeated_name(tool.definition for tool in tools):
                raise ToolsetError(
                    f"Two tools are called {repeated!r}. Give the MCPServer a prefix=, or leave one out with tools=."
                )
        except BaseException:
            await stop_all(own)
            raise
        return ToolSession(tools, own)

    async def _tools_of(self, source: ServiceSource, trace: Trace | None, own: list[Service]) -> Sequence[LiveTool]:
        await source.prepare()
        if source.shared:
            if source.key not in self._shared or self._shared[source.key][1].is_over:
                self._shared[source.key] = source, self._launch(source, None)
            service = self._shared[source.key][1]
        else:
            service = self._launch(source, trace)
            own.append(service)
        await service.ready()
        if trace is not None:
            await service.welcome(trace)
        return service.tools

    def _launch(self, source: ServiceSource, trace: Trace | None) -> Service:
        if self._is_closed:
            raise ToolsetError("The run has ended, and its tools with it.")
        service = source.launch(trace, self._launches)
        self._running[service] = None
        service.task.add_done_callback(lambda _: self._running.pop(service))
        return service
