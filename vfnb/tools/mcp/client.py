"""A connection to an MCP server, and its tools as ours."""

import asyncio
import contextlib
import functools
import ipaddress
import os
import re
import signal
import tempfile
from collections.abc import AsyncIterator, Callable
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
from vfnb.support.text import did_you_mean, printable
from vfnb.tools.function import LiveTool, mcp_content, parse_arguments, with_items
from vfnb.tools.session import Service

if TYPE_CHECKING:
    from vfnb.tools.mcp.config import McpSpec

# The SDK does not say which process it started, so a shell that turns into the server writes that down first.
_WRITE_PID = ["/bin/sh", "-c", 'echo $$ >&2; exec "$@"', "sh"] if os.name == "posix" else []
_LOG_TAIL = 1_500
_ADVICE = {401: "check headers=", 403: "check headers=", 404: "check the URL, which often ends in /mcp"}
# Reading them takes longer than all the rest of a session.
_certificates = functools.cache(httpx2.create_ssl_context)

_PROBE_SECONDS = 10.0
_HURRIED_SECONDS = 0.5
_GOODBYE_SECONDS = 5.0
_MAX_PAGES = 1_000


class Stdio:
    """The transport to a server that is a command: its process, and the end of its standard error."""

    def __init__(self, server: "McpSpec", on_exit: Callable[[], None]) -> None:
        self._server, self._on_exit = server, on_exit
        self._log: IO[bytes] | None = None
        self._last_words = b""

    @contextlib.asynccontextmanager
    async def connect(self) -> AsyncIterator[Any]:
        program, *arguments = [*_WRITE_PID, *self._server.command]
        folder = self._server.cwd and os.fspath(self._server.cwd)
        parameters = StdioServerParameters(command=program, args=arguments, env=self._server.env, cwd=folder)
        # A kernel's stderr is no file, and a server's chatter does not belong in a notebook.
        with tempfile.TemporaryFile("a+b", buffering=0) as self._log:
            try:
                async with stdio_client(parameters, cast(TextIO, self._log)) as (source, sink):
                    inlet, outlet = anyio.create_memory_object_stream[Any]()
                    with inlet, outlet:
                        async with anyio.create_task_group() as group:
                            group.start_soon(self._relay, source, inlet)
                            yield outlet, sink
                            group.cancel_scope.cancel()
            finally:
                self.kill()
                self._last_words, self._log = self._tail(), None

    def kill(self) -> None:
        """End the server and whatever it started."""
        if self._log and _WRITE_PID:
            with contextlib.suppress(ValueError, OSError):
                os.killpg(int(os.pread(self._log.fileno(), 32, 0).partition(b"\n")[0]), signal.SIGKILL)

    def clue(self) -> str:
        text = self._server.hidden(self._tail().decode(errors="replace"))
        words = re.sub(r"^\d+\n", "", text).strip()[-_LOG_TAIL:]
        return f"\nIts standard error ended with:\n{printable(words)}" if words else ""

    def _tail(self) -> bytes:
        if self._log is None:
            return self._last_words
        self._log.seek(max(0, os.fstat(self._log.fileno()).st_size - 8 * _LOG_TAIL))
        return self._log.read()

    async def _relay(self, source: Any, inlet: Any) -> None:
        """Passes messages on, to see at once when they end."""
        with inlet, contextlib.suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
            async for message in source:
                await inlet.send(message)
            self._on_exit()


class Http:
    """The transport to a server at a URL, by streamable HTTP."""

    def __init__(self, server: "McpSpec") -> None:
        self._server = server
        self._status = 200

    @contextlib.asynccontextmanager
    async def connect(self) -> AsyncIterator[Any]:
        url = self._server.url or ""
        client = httpx2.AsyncClient(
            headers=self._server.headers,
            timeout=httpx2.Timeout(30, read=None),
            limits=httpx2.Limits(max_connections=None),
            verify=_certificates(),
            trust_env=not _is_loopback(urlsplit(url).hostname or ""),
            event_hooks={"response": [self._note]},
        )
        options: dict[str, Any] = {"max_sse_event_size": None, "keep_open_on_network_error": True}
        async with client, streamable_http_client(url, http_client=client, **options) as streams:
            yield streams

    def kill(self) -> None:
        """The server is not ours."""

    def clue(self) -> str:
        advice = f": {_ADVICE[self._status]}" if self._status in _ADVICE else ""
        return f" It answered HTTP {self._status}{advice}." if self._status >= 400 else ""

    async def _note(self, response: httpx2.Response) -> None:
        if response.request.method == "POST":
            self._status = response.status_code


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class McpClient(Service):
    """A session with an MCP server, as a service."""

    def __init__(self, server: "McpSpec", launches: asyncio.Semaphore) -> None:
        super().__init__(f"The MCP server {server.label}")
        self._server, self._launches = server, launches
        self._transport = Http(server) if server.url else Stdio(server, self._exited)
        # The SDK cleans up after its own kind of cancellation, and not always after asyncio's.
        self._scope = anyio.CancelScope()
        self._client: Client

    async def call(self, name: str, arguments: dict[str, Any]) -> Content:
        if self.is_over:
            raise self._lost("has stopped")
        try:
            result = await self._client.call_tool(name, arguments)
        except Exception as error:
            if isinstance(error, MCPError) and error.code == types.INVALID_PARAMS:
                raise ToolError(self._server.without_keys(error.message)) from None
            fault = self._lost(f"failed during a call to {name}: {_reason(error)}")
            with contextlib.suppress(ToolsetError):
                await self.probe()
            raise fault from None
        return mcp_content(result, self._server.without_keys)

    async def probe(self) -> None:
        """Give up on a server that does not answer, so that later episodes start it again."""
        try:
            async with asyncio.timeout(_PROBE_SECONDS):
                if not self.is_over:
                    await self._client.list_tools()
                    return
        except Exception:
            self.stop()
            self.hurry()
        raise self._lost("has stopped answering")

    def stop(self) -> None:
        super().stop()
        self._give_up_in(_GOODBYE_SECONDS)

    def hurry(self) -> None:
        self._give_up_in(_HURRIED_SECONDS)

    def stopping_fault(self) -> None:
        """No result depends on how a connection ends."""

    async def _serve(self) -> None:
        client = Client(self._transport.connect(), cache=None, validate_tool_results=False)
        with self._scope:
            async with contextlib.AsyncExitStack() as stack:
                async with contextlib.nullcontext() if self._server.url else self._launches:
                    limit = self._server.start_timeout
                    late = asyncio.get_running_loop().call_later(limit, self._time_out)
                    try:
                        self._client = await stack.enter_async_context(client)
                        self.tools = self._choose(await self._listed())
                    finally:
                        late.cancel()
                await self._until_stopped()

    async def _listed(self) -> list[types.Tool]:
        tools, cursor = [], None
        for _ in range(_MAX_PAGES):
            page = await self._client.list_tools(cursor=cursor)
            tools += page.tools
            if not (cursor := page.next_cursor):
                return tools
        raise ToolsetError("its list of tools has no end")

    def _choose(self, listed: list[types.Tool]) -> list[LiveTool]:
        names, only = [tool.name for tool in listed], self._server.only
        for name in only or ():
            if name not in names:
                raise ToolsetError(f"it has no tool {name!r}.{did_you_mean(name, names)} It has: {', '.join(names)}")
        chosen = [tool for tool in listed if only is None or tool.name in only]
        if not chosen:
            raise ToolsetError("it offers no tools")
        only_reads = all(tool.annotations and tool.annotations.read_only_hint for tool in chosen)
        return [_RemoteTool(self, tool, self._server, not only_reads) for tool in chosen]

    def _exited(self) -> None:
        if self.was_ready:
            self.stop()

    def _time_out(self) -> None:
        self._fault = ToolsetError(f"no answer in {self._server.start_timeout:g} seconds (start_timeout=)")
        self.stop()

    def _abandon_start(self) -> None:
        self._give_up()

    def _give_up_in(self, seconds: float) -> None:
        if not self.task.done():
            timer = self.task.get_loop().call_later(seconds, self._give_up)
            self.task.add_done_callback(lambda _: timer.cancel())

    def _give_up(self) -> None:
        self._transport.kill()
        self._scope.cancel()

    def _failure(self, what: str) -> ToolsetError:
        return self._lost(f"{what}: {_reason(self._fault) if self._fault else 'it was stopped'}")

    def _lost(self, what: str) -> ToolsetError:
        """It has no cause, whose traceback could hold a header."""
        return ToolsetError(f"{self.label} {self._server.hidden(what).rstrip('.')}.{self._transport.clue()}")


class _RemoteTool(LiveTool):
    """A tool that an MCP server offers."""

    def __init__(self, session: McpClient, tool: types.Tool, server: "McpSpec", is_ordered: bool) -> None:
        prefix, self.has_outages = server.prefix, server.is_native
        self._session, self._name, self.is_ordered = session, tool.name, is_ordered
        # MCP allows longer names than endpoints do, and dots in them.
        name = plain_name(f"{prefix}_{tool.name}" if prefix else tool.name)
        parameters = with_items({"properties": {}} | tool.input_schema)
        self.definition = Tool(name=name, description=(tool.description or "").strip(), parameters=parameters)

    async def call(self, arguments: str, trace: Trace) -> Content:
        values = parse_arguments(arguments)
        try:
            # What the SDK cannot encode would end the connection for every episode.
            types.CallToolRequestParams(name=self._name, arguments=values).model_dump_json()
        except (ValueError, RecursionError):
            raise ToolError("the arguments hold text that is not valid Unicode, or are nested too deeply") from None
        return await self._session.call(self._name, values)

    async def check_after_timeout(self) -> None:
        await self._session.probe()


def _reason(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return str(error) if isinstance(error, MCPError | ToolsetError) else describe(error)
