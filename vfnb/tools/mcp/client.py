"""A connection to an MCP server, and its tools as ours."""

import asyncio
import contextlib
import functools
import io
import os
import re
import signal
import tempfile
from collections.abc import AsyncIterator
from typing import IO, TYPE_CHECKING, Any, TextIO, cast
from urllib.parse import urlsplit

import anyio
import httpx2
from mcp import Client, MCPError, types
from mcp.client.stdio import StdioServerParameters, stdio_client
from mcp.client.streamable_http import streamable_http_client

from vfnb.models.dialects.base import plain_name
from vfnb.records.errors import ToolError, ToolsetError, describe
from vfnb.records.messages import Content, Tool
from vfnb.records.trace import Trace
from vfnb.support.text import on_offer, printable
from vfnb.tools.function import LiveTool, mcp_content, parse_arguments, with_items
from vfnb.tools.service import Service

if TYPE_CHECKING:
    from vfnb.tools.mcp.config import McpSpec

# The SDK does not say which process it started, so a shell that turns into the server writes that down first.
_WRITE_PID = ["/bin/sh", "-c", 'echo $$ >&2; exec "$@"', "sh"] if os.name == "posix" else []
_LOG_TAIL = 1_500
_ADVICE = {401: ": check headers=", 403: ": check headers=", 404: ": check the URL, which often ends in /mcp"}
_LOOPBACK = re.compile(r"localhost|127\.[\d.]+|::1")
# Reading them takes longer than all the rest of a session.
_certificates = functools.cache(httpx2.create_ssl_context)

_PROBE_SECONDS = 10.0
_HURRIED_SECONDS = 0.5
_GOODBYE_SECONDS = 5.0


class McpClient(Service):
    """A session with an MCP server, over a command's standard input and output or over streamable HTTP."""

    _status = 200

    def __init__(self, server: "McpSpec", launches: asyncio.Semaphore) -> None:
        super().__init__(f"The MCP server {server.label}")
        self._server, self._launches = server, launches
        # The command's standard error: a file while it runs, and afterwards the end of that, in memory.
        self._log: IO[bytes] = io.BytesIO()
        # The SDK cleans up after its own kind of cancellation, and not always after asyncio's.
        self._scope = anyio.CancelScope()

    def stop(self, *, in_a_hurry: bool = False) -> None:
        self._stopping.set()
        grace = _HURRIED_SECONDS if in_a_hurry else _GOODBYE_SECONDS
        self.task.get_loop().call_later(grace if self._was_ready else 0, self._give_up)

    def stopping_fault(self) -> None:
        """No result depends on how a connection ends."""

    async def _serve(self) -> None:
        transport = self._over_http(self._server.url) if self._server.url else self._over_stdio()
        self._client = Client(transport, cache=None, validate_tool_results=False)
        with self._scope:
            async with contextlib.AsyncExitStack() as stack:
                async with contextlib.nullcontext() if self._server.url else self._launches:
                    late = asyncio.get_running_loop().call_later(self._server.start_timeout, self._time_out)
                    try:
                        await stack.enter_async_context(self._client)
                        self.tools = await self._chosen_tools()
                    finally:
                        late.cancel()
                await self._until_stopped()

    @contextlib.asynccontextmanager
    async def _over_http(self, url: str) -> AsyncIterator[Any]:
        client = httpx2.AsyncClient(
            headers=self._server.headers,
            timeout=httpx2.Timeout(30, read=None),
            limits=httpx2.Limits(max_connections=None),
            verify=_certificates(),
            trust_env=not _LOOPBACK.fullmatch(urlsplit(url).hostname or ""),
            event_hooks={"response": [self._note_status]},
        )
        async with (
            client,
            streamable_http_client(
                url, http_client=client, max_sse_event_size=None, keep_open_on_network_error=True
            ) as streams,
        ):
            yield streams

    async def _note_status(self, response: httpx2.Response) -> None:
        if response.request.method == "POST":
            self._status = response.status_code

    @contextlib.asynccontextmanager
    async def _over_stdio(self) -> AsyncIterator[Any]:
        program, *arguments = [*_WRITE_PID, *self._server.command]
        parameters = StdioServerParameters(command=program, args=arguments, env=self._server.env, cwd=self._server.cwd)
        # A kernel's stderr is no file, and a server's chatter does not belong in a notebook.
        with tempfile.TemporaryFile("a+b", buffering=0) as self._log:
            try:
                async with stdio_client(parameters, cast(TextIO, self._log)) as (source, sink):
                    inlet, outlet = anyio.create_memory_object_stream[Any]()
                    async with inlet, outlet, anyio.create_task_group() as group:
                        group.start_soon(self._relay, source, inlet)
                        yield outlet, sink
                        group.cancel_scope.cancel()
            finally:
                self._kill()
                self._log = io.BytesIO(self._log_tail())

    async def _relay(self, source: Any, inlet: Any) -> None:
        """Passes messages on, to see at once when the server exits."""
        with inlet, contextlib.suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
            async for message in source:
                await inlet.send(message)
            if self._was_ready:
                self.stop()

    def _log_tail(self) -> bytes:
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - 8 * _LOG_TAIL))
        return self._log.read()

    async def _chosen_tools(self) -> list[LiveTool]:
        # A list that has no end runs into the start's timeout.
        page = await self._client.list_tools()
        listed = list(page.tools)
        while page.next_cursor:
            page = await self._client.list_tools(cursor=page.next_cursor)
            listed += page.tools
        names, only = [tool.name for tool in listed], self._server.only
        for name in only or ():
            if name not in names:
                raise ToolsetError(f"it has no tool {name!r}.{on_offer(name, names)}")
        chosen = [tool for tool in listed if only is None or tool.name in only]
        if not chosen:
            raise ToolsetError("it offers no tools")
        only_reads = all(tool.annotations and tool.annotations.read_only_hint for tool in chosen)
        return [self._live_tool(tool, is_ordered=not only_reads) for tool in chosen]

    def _live_tool(self, tool: types.Tool, *, is_ordered: bool) -> LiveTool:
        # MCP allows longer names than endpoints do, and dots in them.
        name = plain_name(f"{self._server.prefix}_{tool.name}" if self._server.prefix else tool.name)
        parameters = with_items({"properties": {}} | tool.input_schema)
        definition = Tool(name=name, description=(tool.description or "").strip(), parameters=parameters)
        call = functools.partial(self._call, tool.name)
        return LiveTool(definition, call, is_ordered, self._server.is_native, probe=self._probe)

    async def _call(self, name: str, arguments: str, trace: Trace) -> Content:
        values = parse_arguments(arguments)
        try:
            # What the SDK cannot encode would end the connection for every episode.
            types.CallToolRequestParams(name=name, arguments=values).model_dump_json()
        except (ValueError, RecursionError):
            raise ToolError("the arguments hold text that is not valid Unicode, or are nested too deeply") from None
        if self.is_over:
            raise self._lost("has stopped")
        try:
            result = await self._client.call_tool(name, values)
        except Exception as error:
            if isinstance(error, MCPError) and error.code == types.INVALID_PARAMS:
                raise ToolError(self._server.without_keys(error.message)) from None
            fault = self._lost(f"failed during a call to {name}: {_reason(error)}")
            with contextlib.suppress(ToolsetError):
                await self._probe()
            raise fault from None
        return mcp_content(result, self._server.without_keys)

    async def _probe(self) -> None:
        """Give up on a server that does not answer, so that later episodes start it again."""
        try:
            async with asyncio.timeout(_PROBE_SECONDS):
                if not self.is_over:
                    await self._client.list_tools()
                    return
        except Exception:
            self.stop(in_a_hurry=True)
        raise self._lost("has stopped answering")

    def _time_out(self) -> None:
        self._fault = ToolsetError(f"no answer in {self._server.start_timeout:g} seconds (start_timeout=)")
        self.stop()

    def _give_up(self) -> None:
        self._kill()
        self._scope.cancel()

    def _kill(self) -> None:
        """End a command's server, and whatever it started."""
        if _WRITE_PID and not isinstance(self._log, io.BytesIO):
            with contextlib.suppress(ValueError, OSError):
                os.killpg(int(os.pread(self._log.fileno(), 32, 0).partition(b"\n")[0]), signal.SIGKILL)

    def _failure(self, what: str) -> ToolsetError:
        return self._lost(f"{what}: {_reason(self._fault) if self._fault else 'it was stopped'}")

    def _lost(self, what: str) -> ToolsetError:
        """It has no cause, whose traceback could hold a header."""
        message = f"{self.label} {self._server.hidden(what).rstrip('.')}."
        if self._status >= 400:
            message += f" It answered HTTP {self._status}{_ADVICE.get(self._status, '')}."
        log = self._server.hidden(self._log_tail().decode(errors="replace"))
        if words := re.sub(r"^\d+\n", "", log).strip()[-_LOG_TAIL:]:
            message += f"\nIts standard error ended with:\n{printable(words)}"
        return ToolsetError(message)


def _reason(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return str(error) if isinstance(error, MCPError | ToolsetError) else describe(error)
