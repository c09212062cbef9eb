"""What a run's tools need started, and stopped again."""

import asyncio
import os
import warnings

from vfnb.records.errors import ConfigError, ToolsetError, VfnbWarning
from vfnb.records.trace import Trace
from vfnb.support.extras import require
from vfnb.support.threads import in_thread
from vfnb.tools.bench import ToolSession, repeated_name
from vfnb.tools.function_tool import FunctionTool
from vfnb.tools.live_tool import LiveTool
from vfnb.tools.mcp_client import MCPServer
from vfnb.tools.service import Service, stop_all
from vfnb.tools.toolbox import Toolbox
from vfnb.tools.toolset_plan import ToolsetPlan
from vfnb.tools.toolset_service import ToolsetService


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
        source, is_shared = (part.source, part.is_shared) if isinstance(part, ToolsetPlan) else (part, part._shared)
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
            from vfnb.tools.mcp_session import MCPSession

            service = MCPSession(part, self._launches)
        self._running[service] = None
        service.task.add_done_callback(lambda _: self._running.pop(service))
        return service


async def _import_mcp() -> None:
    """In a thread, because the first time takes most of a second."""
    await in_thread(lambda: require("mcp.client.client", extra="mcp", purpose="MCP"))
