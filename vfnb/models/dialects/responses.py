"""OpenAI's Responses API, as a client and as a server. Each request carries the whole conversation."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from vfnb.models.dialects.base import (
    Dialect,
    Json,
    arguments_text,
    broken_off,
    drop_tool_settings,
    finish_reason,
    openai_usage,
    rejects,
    responses_settings,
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
from vfnb.records.errors import ProviderError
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

_OWN_TYPES = ("reasoning", "message", "function_call")

_ENCRYPTED_REASONING = "reasoning.encrypted_content"
_LAST_EVENTS = {f"response.{status}": status for status in ("completed", "incomplete", "failed")}

_READ = ("input", "instructions", "tools", "tool_choice", "parallel_tool_calls", "text", "include")


def encode_input(messages: list[Message], stored: bool) -> list[Json]:
    items: list[Json] = []
    for message in messages:
        if message.role == "assistant":
            items += _reply(message, stored)
        elif message.role == "tool":
            output = _content(message.content)
            items.append({"type": "function_call_output", "call_id": message.tool_call_id, "output": output})
        else:
            items.append({"type": "message", "role": message.role, "content": _content(message.content)})
    return items


def output_text(items: list[Json]) -> str:
    """What the model said in these output items, refusals included."""
    return "\n\n".join(filter(None, (_text(item) for item in items if item.get("type") == "message")))


def _text(item: Json) -> str:
    return "".join(part.get("text") or part.get("refusal") or "" for part in item.get("content", ()))


def _content(content: Content) -> str | list[Json]:
    return content if isinstance(content, str) else [_part(part) for part in content]


def _part(part: ContentPart) -> Json:
    if part.type == "text":
        return {"type": "input_text", "text": part.text}
    return {"type": "input_image", "image_url": part.image_url.url, "detail": part.image_url.detail or "auto"}


def _reply(message: AssistantMessage, stored: bool) -> list[Json]:
    """Reasoning is accepted only with the very items that followed it, so an edited message goes without it."""
    items = list(message.provider_state or ())
    if not _describes(items, message):
        said = [_said(message.content)] if message.content else []
        return said + [_call(call) for call in message.tool_calls or ()]
    # A reply that was cut while reasoning has nothing after it.
    while items and items[-1]["type"] == "reasoning":
        items.pop()
    calls = iter(message.tool_calls or ())
    items = [item | _call(next(calls)) if item["type"] == "function_call" else item for item in items]
    reasoning = (item for item in items if item["type"] == "reasoning")
    if stored or all(item.get("encrypted_content") or item.get("content") for item in reasoning):
        return items
    return [_detached(item) for item in items if item["type"] != "reasoning"]


def _describes(items: list[Json], message: AssistantMessage) -> bool:
    """Whether these are this dialect's items, and the message still says what they do."""
    kinds = [item.get("type") for item in items]
    return (
        any(kind in _OWN_TYPES for kind in kinds)
        and kinds.count("function_call") == len(message.tool_calls or ())
        and output_text(items) == message.text
    )


def _detached(item: Json) -> Json:
    """The item without its id, by which the server would look for reasoning that it did not keep."""
    if item["type"] == "message":
        return _said(_text(item)) | ({"phase": item["phase"]} if "phase" in item else {})
    return {key: value for key, value in item.items() if key != "id"}


def _said(text: str) -> Json:
    return {"type": "message", "role": "assistant", "content": text}


def _call(call: ToolCall) -> Json:
    return {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": arguments_text(call.arguments)}


class ResponsesDialect(Dialect):
    path = "/responses"

    def __init__(self, model: str, host: str) -> None:
        super().__init__(model, host)
        self._encrypts_reasoning = True
        self._caps: set[int] = set()

    def encode(self, request: Request, stream: bool) -> Json:
        body = {"model": self.model, "store": False, **responses_settings(request.sampling)}
        body["input"] = encode_input(request.messages, stored=bool(body["store"]))
        include = [name for name in body.pop("include", ()) if name != _ENCRYPTED_REASONING]
        if self._encrypts_reasoning:
            include.append(_ENCRYPTED_REASONING)
        if include:
            body["include"] = include
        if "max_output_tokens" in body:
            self._caps.add(body["max_output_tokens"])
        if request.tools:
            body["tools"] = [_tool(tool) for tool in request.tools]
        else:
            drop_tool_settings(body)
        if stream:
            body["stream"] = True
        return body

    def adapt(self, refused: Json, error: ProviderError) -> bool:
        # A model that does not reason may refuse to be asked for its reasoning.
        names = ("encrypted content", _ENCRYPTED_REASONING, "include")
        if _ENCRYPTED_REASONING in refused.get("include", ()) and any(rejects(error, name) for name in names):
            self._encrypts_reasoning = False
            return True
        return False

    def decode(self, payload: Json) -> Response:
        status = payload.get("status") or "completed"
        if status not in ("completed", "incomplete"):
            raise broken_off(f"status {status!r}")
        message = _message([_without_nulls(item) for item in payload["output"]])
        usage = openai_usage(payload.get("usage"), "input_tokens", "output_tokens")
        # llama.cpp calls every response completed, and has no field in which to say otherwise.
        at_cap = "incomplete_details" not in payload and usage is not None and usage.completion_tokens in self._caps
        reason = finish_reason(status == "incomplete" or at_cap, bool(message.tool_calls))
        return Response(message=message, finish_reason=reason, usage=usage)

    def assemble(self, events: Iterable[Json]) -> Json:
        """The last event holds the whole response, so the deltas are not needed."""
        items = []
        for event in events:
            kind = event.get("type")
            if kind == "response.output_item.done":
                items.append(event["item"])
            elif kind in _LAST_EVENTS:
                # Some gateways leave out of the last event the items that they have already sent.
                response = event["response"]
                return {"status": _LAST_EVENTS[kind], **response, "output": response.get("output") or items}
        raise stream_cut()


def _tool(tool: Tool) -> Json:
    # Left unsaid, `strict` is on, and makes every optional parameter required.
    described = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", **described, "strict": False}


def _without_nulls(item: Json) -> Json:
    """A field that may be null in an output item may not be when the item is sent back."""
    cleaned = {key: value for key, value in item.items() if value is not None}
    if "content" in cleaned and item["type"] == "message":
        cleaned["content"] = [_without_nulls(part) for part in item["content"]]
    return cleaned


def _message(items: list[Json]) -> AssistantMessage:
    calls = [
        ToolCall.model_validate({"id": item.get("call_id", ""), "name": item["name"], "arguments": item["arguments"]})
        for item in items
        if item["type"] == "function_call"
    ]
    is_plain = all(item["type"] in ("message", "function_call") and "phase" not in item for item in items)
    return AssistantMessage(
        content=output_text(items) or None,
        reasoning_content=_readable(items) or None,
        tool_calls=calls or None,
        provider_state=None if is_plain else items,
    )


def _readable(items: list[Json]) -> str:
    """Open models give their reasoning itself, and OpenAI's a summary of it."""
    reasoning = (item.get("content") or item.get("summary", ()) for item in items if item["type"] == "reasoning")
    return "\n\n".join(part["text"] for parts in reasoning for part in parts)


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
            yield server_event({"type": f"response.{kind}", "sequence_number": number, **fields})

    def error_event(self, refusal: Refusal) -> bytes:
        # The API has the fields at the top, but the official SDK raises only for an `error` object.
        error = self.error(refusal)
        return server_event(error["error"] | {"type": "error", "sequence_number": 0} | error)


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
