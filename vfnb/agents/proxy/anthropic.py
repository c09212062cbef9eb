"""Anthropic's Messages API, as a server."""

import itertools
import json
from collections.abc import Iterator
from typing import Any

from vfnb.agents.proxy.front import (
    Asked,
    Front,
    Refusal,
    Reply,
    asked,
    cannot_carry,
    content_of,
    event,
    function_tool,
    receipt_state,
    refuse_keys,
)
from vfnb.models.dialects.arguments import arguments_object
from vfnb.models.dialects.base import Json
from vfnb.records.messages import (
    AssistantMessage,
    Content,
    ContentPart,
    ImageUrlContentPart,
    ImageUrlSource,
    Message,
    SystemMessage,
    TextContentPart,
    Tool,
    ToolCall,
    ToolMessage,
    UserMessage,
)

_READ = ("messages", "system", "tools", "tool_choice", "stop_sequences", "output_config", "output_format")
_CHOICES = {"auto": "auto", "none": "none", "any": "required"}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_ERRORS = {401: "authentication_error", 404: "not_found_error", 413: "request_too_large", 429: "rate_limit_error"}


class AnthropicFront(Front):
    keep_alive = event({"type": "ping"})

    def parse(self, body: Json) -> Asked:
        refuse_keys(body, "mcp_servers", "container", advice="Offer only tools that the program runs itself.")
        messages: list[Message] = [SystemMessage(content=_content(body["system"]))] if body.get("system") else []
        messages += [message for item in body["messages"] for message in _messages(item)]
        choice = body.get("tool_choice") or {"type": "auto"}
        form = (body.get("output_config") or {}).get("format") or body.get("output_format")
        parsed = asked(
            body,
            _READ,
            messages,
            [_read_tool(tool) for tool in body.get("tools") or ()],
            tool_choice=_CHOICES.get(choice["type"]) or {"type": "function", "function": {"name": choice["name"]}},
            parallel_tool_calls=not choice.get("disable_parallel_tool_use"),
            response_format=form
            and {"type": "json_schema", "json_schema": {"name": "reply", "schema": form["schema"]}},
            stop=list(body.get("stop_sequences") or ()),
        )
        # A program that asked for no thinking may take the first block for the text.
        parsed.takes_reasoning = (body.get("thinking") or {"type": "disabled"})["type"] != "disabled"
        return parsed

    def render(self, reply: Reply) -> Json:
        usage = reply.usage
        return {
            "id": f"msg_{reply.id}",
            "type": "message",
            "role": "assistant",
            "model": reply.model,
            "content": list(_reply_blocks(reply)),
            "stop_reason": _STOP_REASONS[reply.finish_reason],
            "stop_sequence": None,
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "output_tokens": usage.completion_tokens,
                "cache_read_input_tokens": usage.cached_input_tokens or 0,
                "cache_creation_input_tokens": 0,
            },
        }

    def stream(self, reply: Reply) -> Iterator[bytes]:
        whole = self.render(reply)
        begun: Json = whole | {"content": [], "stop_reason": None, "usage": whole["usage"] | {"output_tokens": 0}}
        yield event({"type": "message_start", "message": begun})
        for index, block in enumerate(whole["content"]):
            empty = {key: type(block[key])() for key in ("text", "thinking", "signature", "input") if key in block}
            yield event({"type": "content_block_start", "index": index, "content_block": block | empty})
            for key in empty:
                delta = {"type": f"{key}_delta", key: block[key]}
                if key == "input":
                    delta = {"type": "input_json_delta", "partial_json": json.dumps(block[key])}
                yield event({"type": "content_block_delta", "index": index, "delta": delta})
            yield event({"type": "content_block_stop", "index": index})
        ending = {"stop_reason": whole["stop_reason"], "stop_sequence": None}
        yield event({"type": "message_delta", "delta": ending, "usage": whole["usage"]})
        yield event({"type": "message_stop"})

    def error(self, refusal: Refusal) -> Json:
        kind = _ERRORS.get(refusal.status, "invalid_request_error" if refusal.status < 500 else "api_error")
        return {"type": "error", "error": {"type": kind, "message": str(refusal)}}


def _read_tool(tool: Json) -> Tool:
    kind = tool.get("type")
    return function_tool("function" if kind in (None, "custom") else kind, tool, "input_schema")


def _messages(item: Json) -> Iterator[Message]:
    role, content = item["role"], item["content"]
    blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
    if role == "assistant":
        yield _read_reply(blocks)
    elif role == "system":
        yield SystemMessage(content=_content(blocks))
    elif role != "user":
        raise cannot_carry(f"a message with the role {role!r}")
    else:
        for is_result, group in itertools.groupby(blocks, lambda block: block["type"] == "tool_result"):
            if is_result:
                yield from map(_result, group)
            else:
                yield UserMessage(content=_content(group))


def _result(block: Json) -> ToolMessage:
    content = _content(block.get("content"))
    # Our messages have no such flag, and the model must still learn that its call failed.
    if block.get("is_error") and isinstance(content, str) and "error" not in content[:30].lower():
        content = f"Error: {content}"
    return ToolMessage(tool_call_id=block["tool_use_id"], content=content)


def _read_reply(blocks: list[Json]) -> AssistantMessage:
    texts, thoughts, calls, state = [], [], [], None
    for block in blocks:
        if block["type"] == "text":
            texts.append(block["text"])
        elif block["type"] == "thinking":
            thoughts.append(block["thinking"])
            state = receipt_state(block.get("signature")) or state
        elif block["type"] == "tool_use":
            calls.append(ToolCall(id=block["id"], name=block["name"], arguments=block["input"]))
        else:
            raise cannot_carry(f"content of type {block['type']!r}")
    return AssistantMessage(
        content="".join(texts) or None,
        reasoning_content="\n\n".join(thoughts) or None,
        tool_calls=calls or None,
        provider_state=state,
    )


def _content(content: Any) -> Content:
    return content if isinstance(content, str) else content_of([_read_part(block) for block in content or ()])


def _read_part(block: Json) -> ContentPart:
    if block["type"] == "text":
        return TextContentPart(text=block["text"])
    if block["type"] == "image" and (source := block["source"])["type"] in ("url", "base64"):
        url = source.get("url") or f"data:{source['media_type']};base64,{source['data']}"
        return ImageUrlContentPart(image_url=ImageUrlSource(url=url))
    raise cannot_carry(f"content of type {block['type']!r}", "Send text, and images by URL or as base64.")


def _reply_blocks(reply: Reply) -> Iterator[Json]:
    message = reply.message
    if message.reasoning_content:
        yield {"type": "thinking", "thinking": message.reasoning_content, "signature": reply.receipt}
    if message.content or not message.tool_calls:
        yield {"type": "text", "text": message.text}
    for call in message.tool_calls or ():
        yield {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments_object(call.arguments)}
