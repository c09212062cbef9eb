"""Chat completions, as a server."""

from collections.abc import Iterator
from typing import Any

from vfnb.agents.proxy.front import (
    Asked,
    Front,
    Reply,
    asked,
    cannot_carry,
    content_of,
    event,
    function_tool,
    refuse_keys,
)
from vfnb.models.dialects.base import Json
from vfnb.records.messages import (
    AssistantMessage,
    Content,
    ContentPart,
    ImageUrlContentPart,
    Message,
    SystemMessage,
    TextContentPart,
    ToolMessage,
    UserMessage,
)

_READ = ("messages", "tools", "n", "modalities", "tool_choice", "parallel_tool_calls", "response_format", "stop")


class ChatFront(Front):
    def parse(self, body: Json) -> Asked:
        if body.get("n") not in (None, 1):
            raise cannot_carry("n above 1", "Send one request for each reply.")
        refuse_keys(body, "functions", "function_call", advice="Use tools.")
        refuse_keys(body, "audio", "logprobs", "top_logprobs")
        if body.get("web_search_options") is not None:
            raise cannot_carry("web_search_options")
        stop = body.get("stop")
        return asked(
            body,
            _READ,
            [_message(item) for item in body["messages"]],
            [function_tool(tool["type"], tool.get("function", {})) for tool in body.get("tools") or ()],
            stop=[stop] if isinstance(stop, str) else stop and list(stop),
            **{name: body.get(name) for name in ("tool_choice", "parallel_tool_calls", "response_format")},
        )

    def render(self, reply: Reply) -> Json:
        choice = {"index": 0, "message": _said(reply.message), "finish_reason": reply.finish_reason}
        return _head(reply, "chat.completion") | {"choices": [choice], "usage": _usage(reply)}

    def stream(self, reply: Reply) -> Iterator[bytes]:
        head, said = _head(reply, "chat.completion.chunk"), _said(reply.message)
        for position, call in enumerate(said.get("tool_calls", ())):
            call["index"] = position
        yield event(head | {"choices": [{"index": 0, "delta": said, "finish_reason": None}]})
        last = {"index": 0, "delta": {}, "finish_reason": reply.finish_reason}
        yield event(head | {"choices": [last], "usage": _usage(reply)})
        yield b"data: [DONE]\n\n"


def _message(item: Json) -> Message:
    role, content = item["role"], _read_content(item.get("content"))
    if role in ("system", "developer"):
        return SystemMessage(content=content)
    if role == "user":
        return UserMessage(content=content)
    if role == "tool":
        return ToolMessage(tool_call_id=item["tool_call_id"], content=content)
    if role != "assistant":
        raise cannot_carry(f"a message with the role {role!r}")
    text = content if isinstance(content, str) else "".join(part.model_dump()["text"] for part in content)
    reasoning = item.get("reasoning_content") or item.get("reasoning")
    return AssistantMessage(
        content=text or None, reasoning_content=reasoning, tool_calls=item.get("tool_calls") or None
    )


def _read_content(content: Any) -> Content:
    return content if isinstance(content, str) else content_of([_part(part) for part in content or ()])


def _part(part: Json) -> ContentPart:
    if part["type"] == "text":
        return TextContentPart(text=part["text"])
    if part["type"] == "image_url":
        return ImageUrlContentPart(image_url=part["image_url"])
    raise cannot_carry(f"content of type {part['type']!r}")


def _head(reply: Reply, kind: str) -> Json:
    return {"id": f"chatcmpl-{reply.id}", "object": kind, "created": reply.created, "model": reply.model}


def _said(message: AssistantMessage) -> Json:
    said: Json = {"role": "assistant", "content": message.content or (None if message.tool_calls else "")}
    if message.reasoning_content:
        said["reasoning_content"] = message.reasoning_content
    if message.tool_calls:
        said["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in message.tool_calls
        ]
    return said


def _usage(reply: Reply) -> Json:
    usage = reply.usage
    return {
        "prompt_tokens": usage.input_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.total_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_input_tokens or 0},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens or 0},
    }
