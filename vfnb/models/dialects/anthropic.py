"""Anthropic's Messages API, as a client and as a server."""

import base64
import itertools
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any
from urllib.parse import unquote_to_bytes

from vfnb.models.dialects.base import (
    Dialect,
    Json,
    anthropic_settings,
    anthropic_usage,
    arguments_object,
    broken_off,
    drop_tool_settings,
    finish_reason,
    parse_object,
    stream_cut,
)
from vfnb.models.dialects.serving import (
    Asked,
    Front,
    Refusal,
    Reply,
    asked,
    cannot_carry,
    content_of,
    function_tool,
    receipt_state,
    refuse_keys,
    server_event,
)
from vfnb.records.calls import Request, Response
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

THINKING_TYPES = ("thinking", "redacted_thinking")

_DELTA_FIELDS = {
    "text_delta": "text",
    "thinking_delta": "thinking",
    "signature_delta": "signature",
    "input_json_delta": "partial_json",
}

# The version after this one refuses temperature, top_p and top_k.
_VERSION = "2023-06-01"
# A refusal here is a classifier cutting the reply short, like OpenAI's content filter.
_CUT = ("max_tokens", "model_context_window_exceeded", "refusal")
_BROKEN_OFF = ("pause_turn", "schema_enforcement_failed")

_READ = ("messages", "system", "tools", "tool_choice", "stop_sequences", "output_config", "output_format")
_CHOICES = {"auto": "auto", "none": "none", "any": "required"}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_ERRORS = {401: "authentication_error", 404: "not_found_error", 413: "request_too_large", 429: "rate_limit_error"}


def encode_conversation(messages: list[Message]) -> Json:
    opening = list(itertools.takewhile(lambda message: message.role == "system", messages))
    system = [block for message in opening for block in _blocks(message)]
    turns: list[Json] = []
    for message in messages[len(opening) :]:
        role, blocks = "user" if message.role == "tool" else message.role, _blocks(message)
        # The results of one turn's calls must be in one message, and no message may be empty.
        if turns and turns[-1]["role"] == role:
            turns[-1]["content"] += blocks
        elif blocks or role == "user":
            turns.append({"role": role, "content": blocks})
    return {"system": system, "messages": turns} if system else {"messages": turns}


def text_of(blocks: list[Json]) -> str:
    return "".join(block["text"] for block in blocks if block.get("type") == "text")


def _blocks(message: Message) -> list[Json]:
    if message.role == "assistant":
        return _reply(message)
    if message.role == "tool":
        content = message.content if isinstance(message.content, str) else _parts(message.content)
        return [{"type": "tool_result", "tool_use_id": message.tool_call_id, "content": content}]
    return _parts(message.content)


def _parts(content: Content) -> list[Json]:
    blocks = [{"type": "text", "text": content}] if isinstance(content, str) else [_part(part) for part in content]
    return _without_blanks(blocks)


def _without_blanks(blocks: list[Json]) -> list[Json]:
    """A text block of only white space is refused, even one that the model wrote."""
    return [block for block in blocks if block["type"] != "text" or block["text"].strip()]


def _part(part: ContentPart) -> Json:
    if part.type == "text":
        return {"type": "text", "text": part.text}
    return {"type": "image", "source": _image_source(part.image_url.url)}


def _image_source(url: str) -> Json:
    if url[:5].lower() != "data:":
        return {"type": "url", "url": url}
    header, _, data = url[5:].partition(",")
    media_type, *options = header.lower().split(";")
    if "base64" not in options:
        data = base64.b64encode(unquote_to_bytes(data)).decode()
    return {"type": "base64", "media_type": "image/jpeg" if media_type == "image/jpg" else media_type, "data": data}


def _reply(message: AssistantMessage) -> list[Json]:
    state = message.provider_state or []
    thinking = [block for block in state if block.get("type") in THINKING_TYPES]
    calls = [_call(call) for call in message.tool_calls or ()]
    uses = sum(block.get("type") == "tool_use" for block in state)
    if thinking and text_of(state) == message.text and uses == len(calls):
        remaining = iter(calls)
        blocks = [block | next(remaining) if block["type"] == "tool_use" else block for block in state]
    else:
        blocks = [*thinking, {"type": "text", "text": message.text}, *calls]
    blocks = _without_blanks(blocks)
    # A reply that was cut while thinking ends in a block that may be unsigned, and no message may end in thinking.
    while blocks and blocks[-1]["type"] in THINKING_TYPES:
        blocks.pop()
    return blocks


def _call(call: ToolCall) -> Json:
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments_object(call.arguments)}


def assemble_message(events: Iterable[Json]) -> Json:
    message: Json = {}
    usage: Json = {}
    blocks: dict[int, Json] = {}
    deltas: dict[int, list[Json]] = {}
    for event in events:
        match event.get("type"):
            case "message_start":
                # Its output count is only that of the first tokens.
                usage = {**(event["message"].get("usage") or {}), "output_tokens": None}
            case "content_block_start":
                blocks[event["index"]], deltas[event["index"]] = event["content_block"], []
            case "content_block_delta":
                deltas[event["index"]].append(event["delta"])
            case "message_delta":
                message |= _given(event["delta"])
                usage |= _given(event.get("usage") or {})
    if "stop_reason" not in message:
        raise stream_cut()
    return message | {"content": [_whole(blocks[index], deltas[index]) for index in sorted(blocks)], "usage": usage}


def _given(fields: Json) -> Json:
    return {key: value for key, value in fields.items() if value is not None}


def _whole(block: Json, deltas: list[Json]) -> Json:
    pieces: dict[str, list[str]] = defaultdict(list)
    for delta in deltas:
        if name := _DELTA_FIELDS.get(delta["type"]):
            pieces[name].append(delta[name])
    whole = block | {name: (block.get(name) or "") + "".join(parts) for name, parts in pieces.items()}
    if arguments := whole.pop("partial_json", ""):
        # Broken arguments stay text, so that the model is told what was wrong with them.
        parsed = parse_object(arguments)
        whole["input"] = arguments if parsed is None else parsed
    elif whole["type"] == "tool_use":
        whole.setdefault("input", {})
    return whole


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


class AnthropicFront(Front):
    keep_alive = server_event({"type": "ping"})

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
        yield server_event({"type": "message_start", "message": begun})
        for index, block in enumerate(whole["content"]):
            empty = {key: type(block[key])() for key in ("text", "thinking", "signature", "input") if key in block}
            yield server_event({"type": "content_block_start", "index": index, "content_block": block | empty})
            for key in empty:
                delta = {"type": f"{key}_delta", key: block[key]}
                if key == "input":
                    delta = {"type": "input_json_delta", "partial_json": json.dumps(block[key])}
                yield server_event({"type": "content_block_delta", "index": index, "delta": delta})
            yield server_event({"type": "content_block_stop", "index": index})
        ending = {"stop_reason": whole["stop_reason"], "stop_sequence": None}
        yield server_event({"type": "message_delta", "delta": ending, "usage": whole["usage"]})
        yield server_event({"type": "message_stop"})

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
