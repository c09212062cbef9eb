"""The trace's tools as an MCP server. It keeps no sessions, since the URL already names the trace."""

import asyncio
import re

from vfnb.agents.proxy.front import Refusal
from vfnb.agents.proxy.session import ProxySession
from vfnb.models.dialects.base import Json
from vfnb.records.messages import ContentPart, TextContentPart, ToolCall
from vfnb.support.text import keep_ends
from vfnb.support.version import __version__
from vfnb.tools.bench import ToolFailure

_VERSIONS = ("2025-03-26", "2025-06-18", "2025-11-25")
_NO_METHOD, _BAD_PARAMS, _INTERNAL = -32601, -32602, -32603


async def answer(session: ProxySession, message: Json) -> Json | None:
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
        tools = session.setting.tool_session.definitions
        return {"tools": [{"name": t.name, "description": t.description, "inputSchema": t.parameters} for t in tools]}
    if method == "tools/call":
        call = ToolCall(name=params["name"], arguments=params.get("arguments") or "{}")
        content = await asyncio.shield(session.start_tool(call))
        parts = [TextContentPart(text=str(content))] if isinstance(content, str) else content
        limit = session.setting.agent_context.role.harness.max_tool_result_characters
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
