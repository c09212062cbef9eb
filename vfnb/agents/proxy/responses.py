"""The Responses API, as a server that keeps no state."""

import itertools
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
    ToolCall,
    ToolMessage,
    UserMessage,
)

_READ = ("input", "instructions", "tools", "tool_choice", "parallel_tool_calls", "text", "include")


class ResponsesFront(Front):
    def parse(self, body: Json) -> Asked:
        advice = "Send the whole conversation as input each time."
        refuse_keys(body, "previous_response_id", "conversation", "prompt", advice=advice)
        refuse_keys(body, "background", "top_logprobs")
        items = [{"role": "user", "content": body["input"]}] if isinstance(body["input"], str) else body["input"]
        messages: list[Message] = [SystemMessage(content=body["instructions"])] if body.get("instructions") else []
        for is_reply, group in itertools.groupby(items, _is_the_models):
            run = list(group)
            messages += [_read_reply(run)] if is_reply else map(_read_message, run)
        return asked(
            body,
            _READ,
            messages,
            [function_tool(tool["type"], tool) for tool in body.get("tools") or ()],
            tool_choice=_choice(body.get("tool_choice")),
            parallel_tool_calls=body.get("parallel_tool_calls"),
            response_format=_nested((body.get("text") or {}).get("format"), "json_schema"),
        )

    def render(self, reply: Reply) -> Json:
        usage, is_cut = reply.usage, reply.finish_reason == "length"
        return {
            "id": f"resp_{reply.id}",
            "object": "response",
            "created_at": reply.created,
            "model": reply.model,
            "status": "incomplete" if is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "error": None,
            "output": list(_items(reply)),
            "parallel_tool_calls": True,
            "tool_choice": "auto",
            "tools": [],
            "usage": {
                "input_tokens": usage.input_tokens,
                "output_tokens": usage.completion_tokens,
                "total_tokens": usage.total_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_input_tokens or 0},
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens or 0},
            },
        }

    def stream(self, reply: Reply) -> Iterator[bytes]:
        for number, (kind, fields) in enumerate(_events(self.render(reply))):
            yield event({"type": f"response.{kind}", "sequence_number": number, **fields})

    def error_event(self, refusal: Refusal) -> bytes:
        # The API has the fields at the top, but the official SDK raises only for an `error` object.
        error = self.error(refusal)
        return event(error["error"] | {"type": "error", "sequence_number": 0} | error)


def _is_the_models(item: Json) -> bool:
    return item.get("role") == "assistant" or item.get("type") in ("reasoning", "function_call")


def _read_message(item: Json) -> Message:
    kind = item.get("type") or "message"
    if kind == "function_call_output":
        return ToolMessage(tool_call_id=item["call_id"], content=_read_content(item["output"]))
    if kind != "message":
        raise cannot_carry(f"an input item of type {kind!r}")
    if item["role"] not in ("user", "system", "developer"):
        raise cannot_carry(f"a message with the role {item['role']!r}")
    content = _read_content(item["content"])
    return UserMessage(content=content) if item["role"] == "user" else SystemMessage(content=content)


def _read_reply(items: list[Json]) -> AssistantMessage:
    texts, thoughts, calls, state = [], [], [], None
    for item in items:
        if item.get("type") == "function_call":
            calls.append(ToolCall(id=item["call_id"], name=item["name"], arguments=item["arguments"]))
        elif item.get("type") == "reasoning":
            thoughts += [part["text"] for part in item.get("content") or item.get("summary") or ()]
            state = receipt_state(item.get("encrypted_content")) or state
        else:
            texts.append(UserMessage(content=_read_content(item["content"])).text)
    return AssistantMessage(
        content="\n\n".join(texts) or None,
        reasoning_content="\n\n".join(thoughts) or None,
        tool_calls=calls or None,
        provider_state=state,
    )


def _read_content(content: Any) -> Content:
    return content if isinstance(content, str) else content_of([_read_part(part) for part in content])


def _read_part(part: Json) -> ContentPart:
    if part["type"] in ("input_text", "output_text"):
        return TextContentPart(text=part["text"])
    if part["type"] == "input_image" and part.get("image_url"):
        return ImageUrlContentPart(image_url=ImageUrlSource(url=part["image_url"], detail=part.get("detail")))
    raise cannot_carry(f"content of type {part['type']!r}", "Send text, and images by URL.")


def _choice(choice: Any) -> Any:
    if isinstance(choice, dict) and choice["type"] == "allowed_tools":
        return _nested(choice | {"tools": [_nested(tool, "function") for tool in choice["tools"]]}, "allowed_tools")
    return _nested(choice, "function")


def _nested(value: Any, kind: str) -> Any:
    """`{"type": "x", ...}` as `{"type": "x", "x": {...}}`."""
    if isinstance(value, dict) and value["type"] == kind:
        return {"type": kind, kind: {key: item for key, item in value.items() if key != "type"}}
    return value


def _items(reply: Reply) -> Iterator[Json]:
    message, done = reply.message, {"status": "completed"}
    if message.reasoning_content:
        summary = [{"type": "summary_text", "text": message.reasoning_content}]
        yield {"type": "reasoning", "id": f"rs_{reply.id}", "summary": summary, "encrypted_content": reply.receipt}
    if message.content or not message.tool_calls:
        content = [{"type": "output_text", "text": message.text, "annotations": []}]
        yield {"type": "message", "id": f"msg_{reply.id}", "role": "assistant", "content": content} | done
    for position, call in enumerate(message.tool_calls or ()):
        called = {"call_id": call.id, "name": call.name, "arguments": call.arguments}
        yield {"type": "function_call", "id": f"fc_{reply.id}_{position}"} | called | done


def _events(response: Json) -> Iterator[tuple[str, Json]]:
    begun: Json = response | {"status": "in_progress", "output": [], "usage": None, "incomplete_details": None}
    yield "created", {"response": begun}
    yield "in_progress", {"response": begun}
    for index, item in enumerate(response["output"]):
        empty = {key: type(item[key])() for key in ("summary", "content", "arguments") if key in item}
        yield "output_item.added", {"output_index": index, "item": item | empty | {"status": "in_progress"}}
        for kind, fields in _filling(item):
            yield kind, {"output_index": index, "item_id": item["id"], **fields}
        yield "output_item.done", {"output_index": index, "item": item}
    yield response["status"], {"response": response}


def _filling(item: Json) -> Iterator[tuple[str, Json]]:
    if item["type"] == "function_call":
        yield "function_call_arguments.delta", {"delta": item["arguments"]}
        yield "function_call_arguments.done", {"arguments": item["arguments"], "name": item["name"]}
        return
    place: Json
    if item["type"] == "message":
        part, holder, text, place = item["content"][0], "content_part", "output_text", {"content_index": 0}
    else:
        part, holder, text = item["summary"][0], "reasoning_summary_part", "reasoning_summary_text"
        place = {"summary_index": 0}
    yield f"{holder}.added", place | {"part": part | {"text": ""}}
    yield f"{text}.delta", place | {"delta": part["text"], "logprobs": []}
    yield f"{text}.done", place | {"text": part["text"], "logprobs": []}
    yield f"{holder}.done", place | {"part": part}
