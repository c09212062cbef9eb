"""An MCP server for our tools, over HTTP or stdio."""

import asyncio
import contextlib
import re
import secrets
import socket
import sys
import warnings
from dataclasses import dataclass, field
from typing import Any

import uvicorn
from mcp import MCPError, types
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from mcp.server.transport_security import TransportSecuritySettings
from mcp_types.version import HANDSHAKE_PROTOCOL_VERSIONS
from starlette.datastructures import Headers
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from vfnb.records.errors import ConfigError, ToolsetError, VfnbWarning
from vfnb.records.messages import ToolCall
from vfnb.records.state import combine_states
from vfnb.records.task_data import TaskData, TraceTask
from vfnb.records.trace import Trace
from vfnb.support.concurrency import kernel_version, wait
from vfnb.support.keys import redact
from vfnb.support.version import __version__
from vfnb.tools.function import MCP_OUTAGE, mcp_blocks
from vfnb.tools.service import Service
from vfnb.tools.toolbox import Toolbox, ToolFailure, ToolHost, ToolSession

_SESSION_HEADER = "mcp-session-id"
_ONLY_THIS_MACHINE = TransportSecuritySettings(
    allowed_hosts=["127.0.0.1:*", "localhost:*"], allowed_origins=["http://127.0.0.1:*", "http://localhost:*"]
)


@dataclass
class McpSession:
    """One client session's trace and tools, as an episode would have."""

    trace: Trace
    tool_session: ToolSession | None = None
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)


class McpHandler:
    """The handler of MCP requests from any number of sessions, whatever carries them."""

    def __init__(self, tools: Any, task: TaskData | None) -> None:
        if not isinstance(task, TaskData | None):
            raise ConfigError(f"task must be a TaskData, such as env.tasks[0].data, not {type(task).__name__}.")
        self.toolbox, self.host = Toolbox(tools if isinstance(tools, list | tuple) else [tools]), ToolHost()
        self.server = Server("vfnb", version=__version__, on_list_tools=self._list, on_call_tool=self._call)
        self._task = task or TaskData()
        self._state_type = combine_states(self.toolbox.state_types)
        self._sessions: dict[str | None, McpSession] = {}

    async def end(self, name: str | None) -> None:
        if (session := self._sessions.pop(name, None)) and session.tool_session:
            try:
                await session.tool_session.close()
            except ToolsetError as fault:
                warnings.warn(str(fault), VfnbWarning, stacklevel=1)

    async def _list(self, context: Any, _: Any) -> types.ListToolsResult:
        try:
            _, tool_session = await self._open(context)
        except ToolsetError as error:
            raise MCPError(types.INTERNAL_ERROR, redact(str(error))) from None
        tools = [
            types.Tool(name=tool.name, description=tool.description, input_schema=tool.parameters)
            for tool in tool_session.definitions
        ]
        return types.ListToolsResult(tools=tools)

    async def _call(self, context: Any, request: types.CallToolRequestParams) -> types.CallToolResult:
        call = ToolCall.model_validate({"name": request.name, "arguments": request.arguments})
        try:
            session, tool_session = await self._open(context)
            async with session.turn if tool_session.is_ordered(call) else contextlib.nullcontext():
                content = await tool_session.run(call, session.trace, None)
        except ToolsetError as error:
            raise MCPError(types.INTERNAL_ERROR, redact(str(error))) from None
        meta = {MCP_OUTAGE: True} if isinstance(content, ToolFailure) and content.is_outage else None
        blocks: Any = list(mcp_blocks(content))
        return types.CallToolResult(content=blocks, is_error=isinstance(content, ToolFailure), _meta=meta)

    async def _open(self, context: Any) -> tuple[McpSession, ToolSession]:
        name = context.request.headers[_SESSION_HEADER] if context.request else None
        if name not in self._sessions:
            task = TraceTask(type="Task", data=self._task)
            self._sessions[name] = McpSession(Trace(task=task, state=self._state_type()))
        session = self._sessions[name]
        if session.tool_session is None:
            async with session.turn:
                session.tool_session = session.tool_session or await self.host.open(self.toolbox, session.trace)
        return session, session.tool_session


def serve_stdio(tools: Any, task: TaskData | None) -> None:
    async def serve() -> None:
        handler = McpHandler(tools, task)
        # From here on, what a tool prints goes to stderr and cannot be taken for a message.
        async with stdio_server() as (source, sink), contextlib.aclosing(handler.host):
            with contextlib.redirect_stdout(sys.stderr):
                await handler.host.start(handler.toolbox)
                await handler.server.run(source, sink, handler.server.create_initialization_options())

    if kernel_version():
        raise ConfigError(
            "A notebook has no standard input to serve on. Use vf.MCPServer.serve, or put this in a script."
        )
    asyncio.run(serve())


class Listener(Service):
    """The HTTP server, on loopback, that passes requests to a handler."""

    def __init__(self, handler: McpHandler, listening: socket.socket, path: str) -> None:
        super().__init__("The MCP server")
        self._handler, self._socket, self._path = handler, listening, path
        self.url = f"http://127.0.0.1:{listening.getsockname()[1]}{path}"
        self.task.add_done_callback(lambda _: listening.close())
        self._sessions = StreamableHTTPSessionManager(
            handler.server, json_response=True, security_settings=_ONLY_THIS_MACHINE, session_idle_timeout=None
        )

    async def _serve(self) -> None:
        web = uvicorn.Server(
            uvicorn.Config(
                self._handle,
                timeout_graceful_shutdown=1,
                timeout_keep_alive=75,
                interface="asgi3",
                lifespan="off",
                ws="none",
                log_config=None,
            )
        )
        async with contextlib.aclosing(self._handler.host), asyncio.TaskGroup() as group, self._sessions.run():
            group.create_task(web.serve([self._socket]))
            await self._until_stopped()
            web.should_exit = True

    async def _handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        version = headers.get("mcp-protocol-version")
        if not secrets.compare_digest(scope["path"].rstrip("/").encode(), self._path.rstrip("/").encode()):
            respond: ASGIApp = Response(status_code=404)
        elif self.is_over:
            respond = Response(status_code=503)
        elif scope["method"] == "GET":  # A stream for what the server sends unasked, which is nothing.
            respond = Response(status_code=405, headers={"Allow": "POST, DELETE"})
        elif version is None or version in HANDSHAKE_PROTOCOL_VERSIONS:
            if scope["method"] == "DELETE":
                await self._handler.end(headers.get(_SESSION_HEADER))
            respond = self._sessions.handle_request
        else:
            # Later versions have no sessions to keep a state in. A client that is told so falls back.
            data = {"supported": list(HANDSHAKE_PROTOCOL_VERSIONS), "requested": version}
            error = {
                "code": types.UNSUPPORTED_PROTOCOL_VERSION,
                "message": "Unsupported protocol version",
                "data": data,
            }
            respond = JSONResponse({"jsonrpc": "2.0", "id": None, "error": error}, 400)
        await respond(scope, receive, send)


def listen(tools: Any, port: int, path: str | None, task: TaskData | None) -> Listener:
    async def start(path: str) -> Listener:
        try:
            await handler.host.start(handler.toolbox)
            listener = Listener(handler, listening, path)
            await listener.ready(None)
        except BaseException:
            listening.close()
            await handler.host.aclose()
            raise
        return listener

    path = f"/{secrets.token_urlsafe(16)}/mcp" if path is None else path
    if not isinstance(path, str) or not re.fullmatch(r"/[A-Za-z0-9_./-]*", path):
        raise ConfigError(f"path must look like '/mcp', not {path!r}.")
    handler = McpHandler(tools, task)
    try:
        listening = socket.create_server(("127.0.0.1", port))
    except (OSError, OverflowError, TypeError) as error:
        raise ConfigError(f"Port {port!r} cannot be used ({error}). Leave port= out to get a free one.") from None
    return wait(start(path))
