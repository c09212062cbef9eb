"""The tools that an agent is given, and the host that starts and stops them during a run."""

import asyncio
import functools
import os
import warnings
from collections.abc import Iterable
from typing import Any

from vfnb.records.errors import ConfigError, ToolsetError, VfnbWarning
from vfnb.records.state import State, combine_states
from vfnb.records.trace import Trace
from vfnb.support.concurrency import in_thread
from vfnb.support.fingerprint import Depth, fingerprint
from vfnb.support.importing import require
from vfnb.tools.function import FunctionTool, LiveTool
from vfnb.tools.mcp.config import MCPServer, mcp_spec_of
from vfnb.tools.service import Service, stop_all
from vfnb.tools.session import ToolSession, repeated_name
from vfnb.tools.toolset import Toolset, options_of
from vfnb.tools.toolset_service import ToolsetPlan, ToolsetService

Part = FunctionTool | ToolsetPlan | MCPServer


class Toolbox:
    """`items` are functions, Toolset classes or instances, and MCP servers."""

    def __init__(self, items: Iterable[Any]) -> None:
        self.parts = [_part(item) for item in items]
        functions = [part for part in self.parts if isinstance(part, FunctionTool)]
        plans = [part for part in self.parts if isinstance(part, ToolsetPlan)]
        known = [tool for part in self.parts for tool in _known_tools(part)]
        self.definitions = [tool.definition for tool in known]
        """Those that are known without asking a server."""
        if repeated := repeated_name(self.definitions):
            raise ConfigError(f"Two tools are called {repeated!r}. Rename one, or give its toolset a TOOL_PREFIX.")
        self.sources: list[Any] = [*(tool.function for tool in functions), *(plan.kind for plan in plans)]
        declared = [*(plan.state_type for plan in plans), *(kind for tool in known for kind in tool.state_types)]
        self.state_types = [kind for kind in dict.fromkeys(declared) if kind is not State]
        combine_states(self.state_types)
        self.needs_runtime = any(tool.uses_runtime for tool in known)
        self.tool_session = ToolSession(functions) if len(functions) == len(self.parts) else None
        """Plain functions keep nothing for an episode, so one bench serves them all."""

    def describe(self) -> dict[str, dict[str, Any]]:
        """What a resume compares: by tool, and by server for the tools that only a server knows."""
        described = {}
        for part in self.parts:
            if isinstance(part, FunctionTool):
                code, data = (fingerprint(part.function, depth).digest for depth in (Depth.CODE, Depth.EVERYTHING))
                described[part.name] = _described(part, {"code": code, "data": data})
            elif isinstance(part, ToolsetPlan):
                described |= {
                    method.tool.name: _described(method.tool, part.versions(method)) for method in part.methods
                }
        servers = (part for part in self.parts if isinstance(part, MCPServer))
        return described | {
            f"MCP server {number}": mcp_spec_of(server).describe() for number, server in enumerate(servers, 1)
        }


def _part(item: Any) -> Part:
    if isinstance(item, MCPServer):
        return item
    if isinstance(item, Toolset) or (isinstance(item, type) and issubclass(item, Toolset)):
        return ToolsetPlan(item)
    owner = getattr(item.func if isinstance(item, functools.partial) else item, "__self__", None)
    if isinstance(owner, Toolset):
        raise ConfigError(f"Pass the whole {type(owner).__name__} as a tool, not a method, so that it gets set up.")
    kind = item if isinstance(item, type) else type(item)
    if any(map(options_of, vars(kind).values())) and (kind is item or not callable(item)):
        raise ConfigError(f"{kind.__name__} has @vf.tool methods, so write it as class {kind.__name__}(vf.Toolset).")
    return FunctionTool(item)


def _known_tools(part: Part) -> list[FunctionTool]:
    if isinstance(part, ToolsetPlan):
        return [method.tool for method in part.methods]
    return [part] if isinstance(part, FunctionTool) else []


def _described(tool: FunctionTool, versions: dict[str, str]) -> dict[str, Any]:
    return tool.definition.model_dump(exclude={"name", "type"}) | versions


class ToolHost:
    """One for each run. Its methods may be called from any task of one event loop."""

    def __init__(self) -> None:
        self._shared: dict[int, tuple[object, Service]] = {}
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
                elif isinstance(part, ToolsetPlan) and not part.is_shared and trace is None:
                    await in_thread(part.try_copying)
                    tools += [method.tool for method in part.methods]
                else:
                    tools += await self._tools_of(part, trace, own)
            if repeated := repeated_name(tool.definition for tool in tools):
                raise ToolsetError(
                    f"Two tools are called {repeated!r}. Give the MCPServer a prefix=, or leave one out with tools=."
                )
        except BaseException:
            await stop_all(own)
            raise
        return ToolSession(tools, own)

    async def _tools_of(self, part: ToolsetPlan | MCPServer, trace: Trace | None, own: list[Service]) -> list[LiveTool]:
        source, is_shared = (
            (part.source, part.is_shared) if isinstance(part, ToolsetPlan) else (part, mcp_spec_of(part).shared)
        )
        if isinstance(part, MCPServer):
            await _import_mcp()
        if not is_shared:
            own.append(service := self._launch(part, trace))
        else:
            if id(source) not in self._shared or self._shared[id(source)][1].is_over:
                self._shared[id(source)] = source, self._launch(part, None)
            service = self._shared[id(source)][1]
        await service.ready()
        if trace is not None:
            await service.welcome(trace)
        return list(service.tools)

    def _launch(self, part: ToolsetPlan | MCPServer, trace: Trace | None) -> Service:
        if self._is_closed:
            raise ToolsetError("The run has ended, and its tools with it.")
        service: Service
        if isinstance(part, ToolsetPlan):
            service = ToolsetService(part, trace)
        else:
            from vfnb.tools.mcp.client import MCPSession

            service = MCPSession(mcp_spec_of(part), self._launches)
        self._running[service] = None
        service.task.add_done_callback(lambda _: self._running.pop(service))
        return service


async def _import_mcp() -> None:
    """In a thread, because the first time takes most of a second."""
    await in_thread(lambda: require("mcp.client.client", extra="mcp", purpose="MCP"))
