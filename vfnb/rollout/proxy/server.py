"""The proxy's HTTP server, on loopback: model requests in each dialect, and the rollout's tools over MCP."""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator
from functools import partial
from typing import Any

from aiohttp import web
from pydantic import ValidationError

from vfnb.models.dialects import servers_by_route
from vfnb.models.dialects.base import Asked, DialectServer, Json, Refusal, Reply
from vfnb.records.config import explain
from vfnb.records.errors import HarnessError, describe
from vfnb.records.messages import SystemMessage, ToolCall
from vfnb.rollout.harnesses.chat import size_in_tokens
from vfnb.rollout.proxy.session import ProxySession
from vfnb.support.jsonable import jsonable
from vfnb.support.keys import redact
from vfnb.support.text import one_line
from vfnb.support.version import __version__
from vfnb.tools.function import mcp_blocks
from vfnb.tools.toolbox import ToolFailure

_VERSIONS = ("2025-03-26", "2025-06-18", "2025-11-25")
_NO_METHOD, _BAD_PARAMS, _INTERNAL = -32601, -32602, -32603

MAX_REQUEST_BYTES = 32 * 2**20
KEEP_ALIVE_SECONDS = 5.0

_FRONTS = servers_by_route()


@contextlib.asynccontextmanager
async def serving(session: ProxySession) -> AsyncIterator[str]:
    """Serve one rollout, on a port of its own. Gives the address, with no path."""
    application = web.Application(client_max_size=MAX_REQUEST_BYTES)
    application.router.add_post("/mcp/{secret}", partial(_handle_mcp, session))
    application.router.add_route("*", "/{path:(?!mcp/).*}", partial(_handle, session))
    runner = web.AppRunner(application, access_log=None, shutdown_timeout=0.1, handler_cancellation=True)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=2048).start()
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        await asyncio.shield(runner.cleanup())


async def _handle_mcp(session: ProxySession, request: web.Request) -> web.StreamResponse:
    if not session.is_known_by(request.match_info["secret"]):
        return web.Response(status=404)
    try:
        message = await _read(request)
    except Refusal as refusal:
        return web.Response(status=refusal.status, text=str(refusal))
    if "id" not in message or "method" not in message:  # A notification.
        return web.Response(status=202)
    answer = {"jsonrpc": "2.0", "id": message["id"]}
    try:
        answer |= await _mcp_outcome(session, message["method"], message.get("params") or {})
    except Refusal as refusal:
        answer["error"] = {"code": _INTERNAL, "message": str(refusal)}
    except (ValueError, LookupError, TypeError, AttributeError):
        answer["error"] = {"code": _BAD_PARAMS, "message": "Invalid params"}
    return web.json_response(answer)


async def _mcp_outcome(session: ProxySession, method: str, params: Json) -> Json:
    if method == "initialize":
        version = params["protocolVersion"] if params["protocolVersion"] in _VERSIONS else _VERSIONS[-1]
        server = {"name": "vfnb", "version": __version__}
        return {"result": {"protocolVersion": version, "capabilities": {"tools": {}}, "serverInfo": server}}
    if method == "tools/list":
        tools = [
            {"name": tool.name, "description": tool.description, "inputSchema": tool.parameters}
            for tool in session.rollout.tools.definitions
        ]
        return {"result": {"tools": tools}}
    if method == "tools/call":
        call = ToolCall(name=params["name"], arguments=params.get("arguments") or "{}")
        content = await asyncio.shield(session.start(partial(session.recorder.run_tool, call)))
        blocks = list(mcp_blocks(content, session.rollout.agent.role.harness.max_tool_result_characters))
        return {"result": {"content": blocks, "isError": isinstance(content, ToolFailure)}}
    return {"result": {}} if method == "ping" else {"error": {"code": _NO_METHOD, "message": "Method not found"}}


async def _handle(session: ProxySession, request: web.Request) -> web.StreamResponse:
    # Anthropic's SDK adds /v1 to its base URL and OpenAI's does not, so that one endpoint must do for both.
    path = "/v1" + request.path.removeprefix("/v1").removeprefix("/v1").rstrip("/")
    front = _FRONTS.get(path) or _FRONTS["/v1/chat/completions"]
    keys = request.headers.get("Authorization", "").partition(" ")[2], request.headers.get("x-api-key", "")
    try:
        if not session.is_known_by(*keys):
            raise Refusal("The API key is not that of this attempt.", 401)
        if (request.method, path) == ("GET", "/v1/models"):
            return web.json_response(_models(session.recorder.connection.name))
        if request.method != "POST" or path not in _FRONTS:
            raise Refusal(f"There is no such route. POST to {', '.join(_FRONTS)}, or GET /v1/models.", 404)
        if path.endswith("count_tokens"):
            asked = _parse(front, await _read(request)).request
            tools = SystemMessage(content="".join(tool.model_dump_json() for tool in asked.tools))
            return web.json_response({"input_tokens": max(1, size_in_tokens([tools, *asked.messages], None))})
        return await _take_turn(request, session, front)
    except Refusal as refusal:
        # Whatever is worth trying again has been, by the model's own connection.
        return web.json_response(front.error(refusal), status=refusal.status, headers={"x-should-retry": "false"})


async def _take_turn(request: web.Request, session: ProxySession, front: DialectServer) -> web.StreamResponse:
    try:
        body = await _read(request)
        asked = _parse(front, body)
    except Refusal as refusal:
        session.require_open()
        session.pending = HarnessError(f"A request of the program's was refused: {refusal}")
        raise
    identity = front.routes[0].encode() + await request.read()
    with session.answering(asked, identity, request.headers) as turn:
        if body.get("stream"):
            return await _stream(request, front, turn)
        await asyncio.wait([turn])
        return web.json_response(front.render(turn.result()))


async def _stream(request: web.Request, front: DialectServer, turn: "asyncio.Task[Reply]") -> web.StreamResponse:
    """The reply goes out only once it is whole, since an intercept may change it."""
    await asyncio.wait([turn], timeout=KEEP_ALIVE_SECONDS)
    if turn.done():
        turn.result()  # Until the headers have gone, an error can have its own status.
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})
    try:
        await response.prepare(request)
        while not turn.done():
            await response.write(front.keep_alive)
            await asyncio.wait([turn], timeout=KEEP_ALIVE_SECONDS)
        try:
            events = b"".join(front.stream(turn.result()))
        except Refusal as refusal:
            events = front.error_event(refusal)
        await response.write_eof(events)
    except ConnectionError:
        raise asyncio.CancelledError from None  # As for any client that hangs up; aiohttp would log the error.
    return response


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


def _models(name: str) -> Json:
    """In a form that both OpenAI's and Anthropic's clients read."""
    model = {"id": name, "object": "model", "created": 0, "owned_by": "vfnb"}
    model |= {"type": "model", "display_name": name, "created_at": "1970-01-01T00:00:00Z"}
    return {"object": "list", "data": [model], "has_more": False, "first_id": name, "last_id": name}
