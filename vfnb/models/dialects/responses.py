"""OpenAI's Responses API, used without its stored state: each request carries the whole conversation."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from vfnb.models.dialects.base import (
    Asked,
    Conversation,
    DialectClient,
    DialectServer,
    Json,
    Refusal,
    Reply,
    arguments_text,
    asked,
    assistant_message,
    broken_off,
    cannot_carry,
    finish_reason,
    flat,
    function_tool,
    nest,
    of_type,
    read_content,
    read_openai_usage,
    receipt_state,
    refuse_keys,
    rejects,
    server_event,
    text_in,
    type_of,
    user_or_system_message,
    without_nulls,
    write_openai_usage,
)
from vfnb.records.calls import Request, Response
from vfnb.records.errors import ProviderError
from vfnb.records.messages import (
    AssistantMessage,
    ContentPart,
    Message,
    SystemMessage,
    Tool,
    ToolCall,
    ToolMessage,
    UserMessage,
)

_ENCRYPTED_REASONING = "reasoning.encrypted_content"
_LAST_EVENTS = {f"response.{status}": status for status in ("completed", "incomplete", "failed")}
_USAGE_KEYS = ("input_tokens", "output_tokens")
_NESTED_SETTINGS = {
    "reasoning_effort": ("reasoning", "effort"),
    "verbosity": ("text", "verbosity"),
    "response_format": ("text", "format"),
}


class Client(DialectClient):
    """A client of the Responses API."""

    path = "/responses"

    _encrypts_reasoning = True
    _caps: frozenset[int] = frozenset()

    def _body(self, request: Request, stream: bool, conversation: Conversation) -> Json:
        body = {"store": False, **_write_sampling(request.sampling)}
        body["input"] = [item for message in request.messages for item in _write_message(message, body["store"])]
        include = [name for name in body.pop("include", ()) if name != _ENCRYPTED_REASONING]
        if self._encrypts_reasoning:
            include.append(_ENCRYPTED_REASONING)
        if include:
            body["include"] = include
        if "max_output_tokens" in body and body["max_output_tokens"] not in self._caps:
            self._caps |= {body["max_output_tokens"]}
        return body

    def _tool(self, tool: Tool) -> Json:
        # Left unsaid, `strict` is on, and makes every optional parameter required.
        return {"type": "function", **super()._tool(tool), "strict": False}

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
        # A field that may be null in an output item may not be when the item is sent back.
        items = [without_nulls(item) for item in payload["output"]]
        for item in items:
            if item["type"] == "message" and "content" in item:
                item["content"] = [without_nulls(part) for part in item["content"]]
        is_plain = all(item["type"] in ("message", "function_call") and "phase" not in item for item in items)
        message = _read_reply(items, _output_text(items), [] if is_plain else items)
        usage = read_openai_usage(payload.get("usage"), *_USAGE_KEYS)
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
        raise broken_off("the stream ended before the reply did")


def _write_sampling(sampling: Json) -> Json:
    settings = dict(sampling)
    if "max_tokens" in settings:
        settings["max_output_tokens"] = settings.pop("max_tokens")
    for key, (section, name) in _NESTED_SETTINGS.items():
        if key in settings:
            nest(settings, section, **{name: flat(settings.pop(key))})
    if "tool_choice" in settings:
        choice = settings["tool_choice"] = flat(settings["tool_choice"])
        if type_of(choice) == "allowed_tools":
            settings["tool_choice"] = choice | {"tools": [flat(tool) for tool in choice["tools"]]}
    return settings


def _write_message(message: Message, stored: bool) -> list[Json]:
    if message.role == "assistant":
        return _write_reply(message, stored)
    content = message.content if isinstance(message.content, str) else [_write_part(part) for part in message.content]
    if message.role == "tool":
        return [{"type": "function_call_output", "call_id": message.tool_call_id, "output": content}]
    return [{"type": "message", "role": message.role, "content": content}]


def _write_part(part: ContentPart) -> Json:
    if part.type == "text":
        return {"type": "input_text", "text": part.text}
    return {"type": "input_image", "image_url": part.image_url.url, "detail": part.image_url.detail or "auto"}


def _write_reply(message: AssistantMessage, stored: bool) -> list[Json]:
    """Reasoning is accepted only with the very items that followed it, so an edited message goes without it."""
    items = list(message.provider_state or ())
    calls = [_write_call(call) | {"arguments": arguments_text(call.arguments)} for call in message.tool_calls or ()]
    kinds = [item.get("type") for item in items]
    is_ours = any(kind in ("reasoning", "message", "function_call") for kind in kinds)
    if not (is_ours and kinds.count("function_call") == len(calls) and _output_text(items) == message.text):
        return [_assistant_item(message.content), *calls] if message.content else calls
    # A reply that was cut while reasoning has nothing after it.
    while items and items[-1]["type"] == "reasoning":
        items.pop()
    items = [item | calls.pop(0) if item["type"] == "function_call" else item for item in items]
    if stored or all(item.get("encrypted_content") or item.get("content") for item in of_type(items, "reasoning")):
        return items
    return [_detached(item) for item in items if item["type"] != "reasoning"]


def _detached(item: Json) -> Json:
    """The item without its id, by which the server would look for reasoning that it did not keep."""
    if item["type"] == "message":
        return _assistant_item(_output_text([item])) | without_nulls({"phase": item.get("phase")})
    return {key: value for key, value in item.items() if key != "id"}


def _assistant_item(text: str) -> Json:
    return {"type": "message", "role": "assistant", "content": text}


def _write_call(call: ToolCall) -> Json:
    return {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": call.arguments}


def _output_text(items: list[Json]) -> str:
    return "\n\n".join(filter(None, (text_in(item.get("content", ())) for item in of_type(items, "message"))))


def _read_reply(items: list[Json], text: str, state: list[Json]) -> AssistantMessage:
    # Open models give their reasoning itself, and OpenAI's a summary of it.
    reasoning = [item.get("content") or item.get("summary") or () for item in of_type(items, "reasoning")]
    thoughts = [part["text"] for parts in reasoning for part in parts]
    calls = of_type(items, "function_call")
    read = [ToolCall(id=call.get("call_id") or "", name=call["name"], arguments=call["arguments"]) for call in calls]
    return assistant_message(text, thoughts, read, state)


class Server(DialectServer):
    """The proxy's side of the Responses API."""

    routes = ("/v1/responses",)

    def parse(self, body: Json) -> Asked:
        advice = "Send the whole conversation as input each time."
        refuse_keys(body, "previous_response_id", "conversation", "prompt", advice=advice)
        refuse_keys(body, "background", "top_logprobs")
        items = [{"role": "user", "content": body["input"]}] if isinstance(body["input"], str) else body["input"]
        messages: list[Message] = [SystemMessage(content=body["instructions"])] if body.get("instructions") else []
        for is_reply, group in itertools.groupby(items, _is_from_the_model):
            run = list(group)
            messages += [self._reply(run)] if is_reply else map(self._message, run)
        return asked(
            body,
            messages,
            [function_tool(tool["type"], tool) for tool in body.get("tools") or ()],
            read=("input", "instructions", "tools", "tool_choice", "parallel_tool_calls", "text", "include"),
            tool_choice=_nested(body.get("tool_choice")),
            parallel_tool_calls=body.get("parallel_tool_calls"),
            response_format=_nested((body.get("text") or {}).get("format")),
        )

    def _message(self, item: Json) -> Message:
        kind = item.get("type") or "message"
        if kind == "function_call_output":
            return ToolMessage(tool_call_id=item["call_id"], content=read_content(item["output"]))
        if kind != "message":
            raise cannot_carry(f"an input item of type {kind!r}")
        return user_or_system_message(item["role"], item["content"])

    def _reply(self, items: list[Json]) -> AssistantMessage:
        said = [item["content"] for item in items if item.get("type") not in ("reasoning", "function_call")]
        text = "\n\n".join(UserMessage(content=read_content(content)).text for content in said)
        state = receipt_state(item.get("encrypted_content") for item in of_type(items, "reasoning"))
        return _read_reply(items, text, state)

    def render(self, reply: Reply) -> Json:
        is_cut = reply.finish_reason == "length"
        return {
            "id": f"resp_{reply.id}",
            "object": "response",
            "created_at": reply.created,
            "model": reply.model,
            "status": "incomplete" if is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "error": None,
            "output": list(_output_items(reply)),
            "parallel_tool_calls": True,
            "tool_choice": "auto",
            "tools": [],
            "usage": write_openai_usage(reply.usage, *_USAGE_KEYS),
        }

    def stream(self, reply: Reply) -> Iterator[bytes]:
        for number, (kind, fields) in enumerate(_events(self.render(reply))):
            yield server_event({"type": f"response.{kind}", "sequence_number": number, **fields})

    def error_event(self, refusal: Refusal) -> bytes:
        # The API has the fields at the top, but the official SDK raises only for an `error` object.
        error = self.error(refusal)
        return server_event(error["error"] | {"type": "error", "sequence_number": 0} | error)


def _is_from_the_model(item: Json) -> bool:
    return item.get("role") == "assistant" or item.get("type") in ("reasoning", "function_call")


def _nested(value: Any) -> Any:
    """`{"type": "x", ...}` as `{"type": "x", "x": {...}}`, for the types that chat completions writes so."""
    if not isinstance(value, dict) or value["type"] not in ("function", "allowed_tools", "json_schema"):
        return value
    inner = {key: item for key, item in value.items() if key != "type"}
    if value["type"] == "allowed_tools":
        inner["tools"] = [_nested(tool) for tool in inner["tools"]]
    return {"type": value["type"], value["type"]: inner}


def _output_items(reply: Reply) -> Iterator[Json]:
    message, done = reply.message, {"status": "completed"}
    if message.reasoning_content:
        summary = [{"type": "summary_text", "text": message.reasoning_content}]
        yield {"type": "reasoning", "id": f"rs_{reply.id}", "summary": summary, "encrypted_content": reply.receipt}
    if message.content or not message.tool_calls:
        content = [{"type": "output_text", "text": message.text, "annotations": []}]
        yield {"type": "message", "id": f"msg_{reply.id}", "role": "assistant", "content": content} | done
    for position, call in enumerate(message.tool_calls or ()):
        yield _write_call(call) | {"id": f"fc_{reply.id}_{position}"} | done


def _events(response: Json) -> Iterator[tuple[str, Json]]:
    begun: Json = response | {"status": "in_progress", "output": [], "usage": None, "incomplete_details": None}
    yield "created", {"response": begun}
    yield "in_progress", {"response": begun}
    for index, item in enumerate(response["output"]):
        empty = {key: type(item[key])() for key in ("summary", "content", "arguments") if key in item}
        yield "output_item.added", {"output_index": index, "item": item | empty | {"status": "in_progress"}}
        for kind, fields in _item_events(item):
            yield kind, {"output_index": index, "item_id": item["id"], **fields}
        yield "output_item.done", {"output_index": index, "item": item}
    yield response["status"], {"response": response}


def _item_events(item: Json) -> Iterator[tuple[str, Json]]:
    if item["type"] == "function_call":
        yield "function_call_arguments.delta", {"delta": item["arguments"]}
        yield "function_call_arguments.done", {"arguments": item["arguments"], "name": item["name"]}
        return
    if item["type"] == "message":
        key, holder, text = "content", "content_part", "output_text"
    else:
        key, holder, text = "summary", "reasoning_summary_part", "reasoning_summary_text"
    part, place = item[key][0], {f"{key}_index": 0}
    yield f"{holder}.added", {**place, "part": part | {"text": ""}}
    yield f"{text}.delta", {**place, "delta": part["text"], "logprobs": []}
    yield f"{text}.done", {**place, "text": part["text"], "logprobs": []}
    yield f"{holder}.done", {**place, "part": part}
