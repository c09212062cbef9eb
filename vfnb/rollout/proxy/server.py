"""The proxy's HTTP server, on loopback: model requests in each dialect, and the rollout's tools over MCP."""

import asyncio
import contextlib
import json
import re
import socket
from collections.abc import AsyncIterator
from typing import Any

from aiohttp import web
from pydantic import ValidationError

from vfnb.models.dialects import servers_by_route
from vfnb.models.dialects.base import Asked, DialectServer, Json, Refusal, Reply
from vfnb.records.config import explain
from vfnb.records.errors import describe
from vfnb.records.messages import ContentPart, SystemMessage, TextContentPart, ToolCall
from vfnb.rollout.harnesses.chat import size_in_tokens
from vfnb.rollout.proxy.session import ProxySession
from vfnb.support.jsonable import jsonable
from vfnb.support.text import keep_ends, one_line, redact
from vfnb.support.version import __version__
from vfnb.tools.toolbox import ToolFailure

_VERSIONS = ("2025-03-26", "2025-06-18", "2025-11-25")
_NO_METHOD, _BAD_PARAMS, _INTERNAL = -32601, -32602, -32603

MAX_REQUEST_BYTES = 32 * 2**20
KEEP_ALIVE_SECONDS = 5.0

_FRONTS = servers_by_route()
_running: dict[object, "_Server"] = {}


async def _answer_mcp(session: ProxySession, message: Json) -> Json | None:
    """None for a notification."""
    if "id" not in message or "method" not in message:
        return None
    try:
        result = await _result(session, message["method"], message.get("params") or {})
        outcome = _error(_NO_METHOD, "Method not found") if result is None else {"result": result}
    except Refusal as refusal:
        outcome = _error(_INTERNAL, str(refusal))
    except (ValueError, LookupError, TypeError, AttributeError):
        outcome = _error(_BAD_PARAMS, "Invalid params")
    return {"jsonrpc": "2.0", "id": message["id"], **outcome}


async def _result(session: ProxySession, method: str, params: Json) -> Json | None:
    if method == "initialize":
        version = params["protocolVersion"] if params["protocolVersion"] in _VERSIONS else _VERSIONS[-1]
        server = {"name": "vfnb", "version": __version__}
        return {"protocolVersion": version, "capabilities": {"tools": {}}, "serverInfo": server}
    if method == "tools/list":
        tools = session.rollout.tools.definitions
        return {"tools": [{"name": t.name, "description": t.description, "inputSchema": t.parameters} for t in tools]}
    if method == "tools/call":
        call = ToolCall(name=params["name"], arguments=params.get("arguments") or "{}")
        content = await asyncio.shield(session.start_tool(call))
        parts = [TextContentPart(text=str(content))] if isinstance(content, str) else content
        limit = session.rollout.agent.role.harness.max_tool_result_characters
        return {"content": [_block(part, limit) for part in parts], "isError": isinstance(content, ToolFailure)}
    return {} if method == "ping" else None


def _error(code: int, message: str) -> Json:
    return {"error": {"code": code, "message": message}}


def _block(part: ContentPart, limit: int) -> Json:
    if part.type == "text":
        return {"type": "text", "text": keep_ends(part.text, limit)}
    if inline := re.fullmatch(r"data:([^;,]+);base64,(.*)", part.image_url.url, re.DOTALL):
        return {"type": "image", "mimeType": inline[1], "data": inline[2]}
    return {"type": "resource_link", "name": "image", "uri": part.image_url.url}


@contextlib.asynccontextmanager
async def serving(session: ProxySession) -> AsyncIterator[str]:
    """Gives the server's address, with no path."""
    run = session.rollout.agent.host
    server = _running.get(run) or _running.setdefault(run, _Server())
    server.sessions[session.secret] = session
    try:
        await asyncio.shield(server.starting)
        yield server.url
    finally:
        del server.sessions[session.secret]
        if not server.sessions:
            del _running[run]
            await asyncio.shield(server.stop())


class _Server:
    """The HTTP server on loopback that the proxy sessions of one event loop share."""

    def __init__(self) -> None:
        self.sessions: dict[str, ProxySession] = {}
        self._socket = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._socket.getsockname()[1]}"
        application = web.Application(client_max_size=MAX_REQUEST_BYTES)
        application.router.add_route("*", "/mcp/{secret}", self._handle_mcp)
        application.router.add_route("*", "/{path:.*}", self._handle)
        self._runner = web.AppRunner(application, access_log=None, shutdown_timeout=0.1, handler_cancellation=True)
        self.starting = asyncio.create_task(self._start())

    async def stop(self) -> None:
        with self._socket:
            await self.starting
            await self._runner.cleanup()

    async def _start(self) -> None:
        await self._runner.setup()
        await web.SockSite(self._runner, self._socket, backlog=2048).start()

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        # Anthropic's SDK adds /v1 to its base URL and OpenAI's does not, so that one endpoint must do for both.
        path = "/v1" + request.path.removeprefix("/v1").removeprefix("/v1").rstrip("/")
        front = _FRONTS.get(path) or _FRONTS["/v1/chat/completions"]
        try:
            session = self._session(request)
            if (request.method, path) == ("GET", "/v1/models"):
                return web.json_response(_models(session.rollout.connection.name))
            if request.method != "POST" or path not in _FRONTS:
                raise Refusal(f"There is no such route. POST to {', '.join(_FRONTS)}, or GET /v1/models.", 404)
            if path.endswith("count_tokens"):
                return web.json_response({"input_tokens": _estimate(_parse(front, await _read(request)))})
            return await _take_turn(request, session, front)
        except Refusal as refusal:
            # Whatever is worth trying again has been, by the model's own connection.
            return web.json_response(front.error(refusal), status=refusal.status, headers={"x-should-retry": "false"})

    def _session(self, request: web.Request) -> ProxySession:
        for secret in (request.headers.get("Authorization", "").partition(" ")[2], request.headers.get("x-api-key")):
            if secret in self.sessions:
                return self.sessions[secret]
        raise Refusal("The API key is not that of an attempt which is under way.", 401)

    async def _handle_mcp(self, request: web.Request) -> web.StreamResponse:
        if (session := self.sessions.get(request.match_info["secret"])) is None:
            return web.Response(status=404)
        if request.method != "POST":
            return web.Response(status=405, headers={"Allow": "POST"})
        try:
            answer = await _answer_mcp(session, await _read(request))
        except Refusal as refusal:
            return web.Response(status=refusal.status, text=str(refusal))
        return web.json_response(answer) if answer else web.Response(status=202)


async def _take_turn(request: web.Request, session: ProxySession, front: DialectServer) -> web.StreamResponse:
    try:
        body = await _read(request)
        asked = _parse(front, body)
    except Refusal as refusal:
        session.note_refusal(refusal)
        raise
    session.require_open()
    identity = front.routes[0].encode() + await request.read()
    with session.repeats.serving(identity, request.headers, lambda: session.start_turn(asked)) as turn:
        if body.get("stream"):
            return await _stream(request, front, turn)
        await asyncio.wait([turn])
        return web.json_response(front.render(_outcome(turn)))


async def _stream(request: web.Request, front: DialectServer, turn: "asyncio.Task[Reply]") -> web.StreamResponse:
    """The reply goes out only once it is whole, since an intercept may change it."""
    await asyncio.wait([turn], timeout=KEEP_ALIVE_SECONDS)
    if turn.done():
        _outcome(turn)  # Until the headers have gone, an error can have its own status.
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})
    try:
        await response.prepare(request)
        while not turn.done():
            await response.write(front.keep_alive)
            await asyncio.wait([turn], timeout=KEEP_ALIVE_SECONDS)
        try:
            events = b"".join(front.stream(_outcome(turn)))
        except Refusal as refusal:
            events = front.error_event(refusal)
        await response.write_eof(events)
    except ConnectionError:
        raise asyncio.CancelledError from None  # As for any client that hangs up; aiohttp would log the error.
    return response


def _outcome(turn: "asyncio.Task[Reply]") -> Reply:
    if turn.cancelled():
        raise Refusal("This attempt is over.", code="attempt_over")
    return turn.result()


async def _read(request: web.Request) -> Json:
    try:
        # A program that cuts a command's output inside a character sends a lone surrogate, which cannot be saved.
        body: Any = jsonable(json.loads((await request.read()).decode(errors="replace")))
    except web.HTTPRequestEntityTooLarge:
        raise Refusal(f"The request is over {MAX_REQUEST_BYTES >> 20} MiB.", 413) from None
    except (ValueError, RecursionError):
        body = None
    if not isinstance(body, dict):
        raise Refusal("The request is not a JSON object.")
    return body


def _parse(front: DialectServer, body: Json) -> Asked:
    try:
        return front.parse(body)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        fault = explain(error) if isinstance(error, ValidationError) else describe(error)
        raise Refusal(f"The request is malformed ({one_line(redact(fault), 300)}).") from None


def _estimate(asked: Asked) -> int:
    tools = SystemMessage(content="".join(tool.model_dump_json() for tool in asked.request.tools))
    return max(1, size_in_tokens([tools, *asked.request.messages], None))


def _models(name: str) -> Json:
    """In a form that both OpenAI's and Anthropic's clients read."""
    model = {"id": name, "object": "model", "created": 0, "owned_by": "vfnb"}
    model |= {"type": "model", "display_name": name, "created_at": "1970-01-01T00:00:00Z"}
    return {"object": "list", "data": [model], "has_more": False, "first_id": name, "last_id": name}
