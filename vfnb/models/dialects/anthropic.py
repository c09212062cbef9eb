"""Anthropic's Messages API."""

from collections.abc import Iterable

from vfnb.models.dialects.anthropic_history import THINKING_TYPES, encode_conversation, text_of
from vfnb.models.dialects.anthropic_stream import assemble_message
from vfnb.models.dialects.base import Dialect, Json, broken_off, finish_reason
from vfnb.models.dialects.sampling import anthropic_settings, drop_tool_settings
from vfnb.models.dialects.usage import anthropic_usage
from vfnb.records.calls import Request, Response
from vfnb.records.messages import AssistantMessage, Tool, ToolCall

# The version after this one refuses temperature, top_p and top_k.
_VERSION = "2023-06-01"
# A refusal here is a classifier cutting the reply short, like OpenAI's content filter.
_CUT = ("max_tokens", "model_context_window_exceeded", "refusal")
_BROKEN_OFF = ("pause_turn", "schema_enforcement_failed")


class AnthropicDialect(Dialect):
    path = "/messages"

    def headers(self, api_key: str | None) -> dict[str, str]:
        headers = {"anthropic-version": _VERSION} | ({"x-api-key": api_key} if api_key else {})
        # Anthropic reads either header, but the servers that imitate it may read only one.
        return headers if self.host == "api.anthropic.com" else headers | super().headers(api_key)

    def encode(self, request: Request, stream: bool) -> Json:
        body = {"model": self.model, **encode_conversation(request.messages), **anthropic_settings(request.sampling)}
        if request.tools:
            body["tools"] = [_tool(tool) for tool in request.tools]
        else:
            drop_tool_settings(body)
        if stream:
            body["stream"] = True
        return body

    def decode(self, payload: Json) -> Response:
        reason, blocks = payload.get("stop_reason"), payload["content"]
        if reason in _BROKEN_OFF:
            raise broken_off(f"stop_reason {reason!r}")
        calls = [_read_call(block) for block in blocks if block["type"] == "tool_use"]
        thoughts = (block["thinking"] for block in blocks if block["type"] == "thinking")
        message = AssistantMessage(
            content=text_of(blocks) or (payload.get("stop_details") or {}).get("explanation"),
            reasoning_content="\n\n".join(filter(None, thoughts)) or None,
            tool_calls=calls or None,
            provider_state=_state(blocks),
        )
        usage = anthropic_usage(payload.get("usage"))
        return Response(message=message, finish_reason=finish_reason(reason in _CUT, bool(calls)), usage=usage)

    def assemble(self, events: Iterable[Json]) -> Json:
        return assemble_message(events)


def _tool(tool: Tool) -> Json:
    return {"name": tool.name, "description": tool.description, "input_schema": {"type": "object", **tool.parameters}}


def _read_call(block: Json) -> ToolCall:
    return ToolCall.model_validate({"id": block.get("id") or "", "name": block["name"], "arguments": block["input"]})


def _state(blocks: list[Json]) -> list[Json] | None:
    """Every block of a reply that has thinking, since that must go back in its place among the others."""
    if not any(block["type"] in THINKING_TYPES for block in blocks):
        return None
    return [{key: value for key, value in block.items() if value is not None} for block in blocks]
