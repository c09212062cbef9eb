"""OpenAI's chat completions API, as a client and as a server."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from vfnb.models.dialects.base import (
    Dialect,
    Json,
    arguments_text,
    broken_off,
    drop_tool_settings,
    finish_reason,
    openai_usage,
    parse_object,
    rejects,
    stream_cut,
)
from vfnb.models.dialects.serving import (
    Asked,
    Front,
    Reply,
    asked,
    cannot_carry,
    content_of,
    function_tool,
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
    Message,
    SystemMessage,
    TextContentPart,
    Tool,
    ToolCall,
    ToolMessage,
    UserMessage,
)

REASONING_KEYS = ("reasoning_content", "reasoning")
STATE_TYPE = "chat_completions"
"""Marks this dialect's item in a message's `provider_state`."""

_IMAGES_FOLLOW = "[The images are in the next user message.]"

_DETAIL_TEXT_KEYS = {"reasoning.text": "text", "reasoning.summary": "summary"}

_CUT = ("length", "max_tokens", "model_length", "content_filter", "repetition")
_BROKEN_OFF = ("error", "abort", "insufficient_system_resource")
_WITH_USAGE = {"include_usage": True}

_READ = ("messages", "tools", "n", "modalities", "tool_choice", "parallel_tool_calls", "response_format", "stop")


class _MovedImages(Json):
    """A user message of our own making, which holds the images of tool results."""


class ChatHistory:
    def __init__(self) -> None:
        self.reasoning_key = REASONING_KEYS[0]
        """Reasoning goes back under the name that the server gave it."""
        self._refused_keys: set[str] = set()
        self._needs_reasoning = False
        self._images_stay_in_results = False

    def encode(self, request: Request) -> list[Json]:
        encoded: list[Json] = []
        images: list[Json] = []
        for message in request.messages:
            if message.role == "tool":
                encoded.append(self._result(message, images))
                continue
            # Nothing may come between the results of one turn, so their images wait for the last of them.
            if images:
                encoded.append(_MovedImages(role="user", content=images))
                images = []
            if message.role == "assistant":
                encoded.append(self._reply(message, bool(request.tools)))
            else:
                encoded.append({"role": message.role, "content": _content(message.content)})
        if images:
            encoded.append(_MovedImages(role="user", content=images))
        return encoded

    def adapt(self, refused: list[Json], error: ProviderError) -> bool:
        replies = [message for message in refused if message["role"] == "assistant"]
        for key in (*REASONING_KEYS, "reasoning_details", "extra_content"):
            if any(key in reply for reply in replies) and rejects(error, key):
                self._refused_keys.add(key)
                return True
        # DeepSeek wants the field even on a turn in which it did not reason.
        if "must be passed back" in str(error) and "reasoning_content" not in self._refused_keys:
            self._needs_reasoning = True
            return any("reasoning_content" not in reply for reply in replies)
        # Mistral allows no user message there, and takes the images in the result itself.
        if "role 'user' after role 'tool'" in str(error) and any(isinstance(item, _MovedImages) for item in refused):
            self._images_stay_in_results = True
            return True
        return False

    def _result(self, message: ToolMessage, images: list[Json]) -> Json:
        """A tool message takes only text, so its images are moved to `images`."""
        content = _content(message.content)
        if not isinstance(content, str) and not self._images_stay_in_results:
            found = [part for part in content if part["type"] == "image_url"]
            content = f"{message.text}\n{_IMAGES_FOLLOW}".lstrip("\n") if found else message.text
            if found:
                images += [{"type": "text", "text": f"Images from tool call {message.tool_call_id}:"}, *found]
        return {"role": "tool", "tool_call_id": message.tool_call_id, "content": content}

    def _reply(self, message: AssistantMessage, has_tools: bool) -> Json:
        encoded: Json = {"role": "assistant", "content": message.content or (None if message.tool_calls else "")}
        if message.tool_calls:
            encoded["tool_calls"] = [_call(call) for call in message.tool_calls]
        state = next((item for item in message.provider_state or () if item.get("type") == STATE_TYPE), {})
        _restore(encoded, state)
        # Only a tool loop needs earlier reasoning. Elsewhere servers ignore it or refuse it.
        in_state = "thinking" in state or "reasoning_details" in state
        if message.reasoning_content and (has_tools or message.tool_calls) and not in_state:
            encoded[self.reasoning_key] = message.reasoning_content
        if self._needs_reasoning:
            encoded["reasoning_content"] = message.reasoning_content or ""
        for key in self._refused_keys:
            encoded.pop(key, None)
        return encoded


def _content(content: Content) -> str | list[Json]:
    return content if isinstance(content, str) else [part.model_dump(exclude_none=True) for part in content]


def _call(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": arguments_text(call.arguments)}
    return {"id": call.id, "type": "function", "function": function}


def _restore(encoded: Json, state: Json) -> None:
    if "thinking" in state:
        text = [{"type": "text", "text": encoded["content"]}] if encoded["content"] else []
        encoded["content"] = [*state["thinking"], *text]
    for key in ("reasoning_details", "extra_content"):
        if key in state:
            encoded[key] = state[key]
    for call, extra in zip(encoded.get("tool_calls", ()), state.get("call_extra_content", ()), strict=False):
        if extra:
            call["extra_content"] = extra


def assemble_chat(events: Iterable[Json]) -> Json:
    draft = _Draft()
    reason = usage = None
    for event in events:
        usage = event.get("usage") or usage
        for choice in event.get("choices") or ():
            if choice.get("error"):
                raise broken_off(choice["error"])
            reason = choice.get("finish_reason") or reason
            draft.add(choice.get("delta") or {})
    if reason is None:
        raise stream_cut()
    return {"choices": [{"message": draft.message(), "finish_reason": reason}], "usage": usage}


@dataclass
class _Call:
    id: str = ""
    name: str = ""
    pieces: list[Any] = field(default_factory=list)
    extra_content: Any = None

    def add(self, piece: Json, function: Json) -> None:
        self.id = self.id or piece.get("id") or ""
        self.name = self.name or function.get("name") or ""
        self.extra_content = piece.get("extra_content") or self.extra_content
        if function.get("arguments") not in (None, ""):
            self.pieces.append(function["arguments"])

    def is_ended_by(self, piece: Json, function: Json) -> bool:
        """Gemini gives parallel calls no index and Ollama has given them all the same, so the index is not enough."""
        if not (self.name and function.get("name")):
            return False
        if self.id and piece.get("id") and piece["id"] != self.id:
            return True
        if not str(function.get("arguments")).startswith("{"):
            return False
        arguments = self._arguments()
        return not isinstance(arguments, str) or parse_object(arguments) is not None

    def whole(self) -> Json:
        function = {"name": self.name, "arguments": self._arguments()}
        return {"id": self.id, "function": function, "extra_content": self.extra_content}

    def _arguments(self) -> Any:
        return self.pieces[0] if len(self.pieces) == 1 else "".join(self.pieces)


class _Draft:
    def __init__(self) -> None:
        self._texts: dict[str, list[str]] = {key: [] for key in ("content", "refusal", *REASONING_KEYS)}
        self._calls: list[_Call] = []
        self._open_calls: dict[int | None, _Call] = {}
        self._details: list[list[Json]] = []
        self._thinking: list[Json] = []
        self._extra_content: Any = None

    def add(self, delta: Json) -> None:
        for key, value in delta.items():
            if not value:
                continue
            if key in self._texts and isinstance(value, str):
                self._texts[key].append(value)
            elif key == "content":
                self._add_parts(value)
            elif key == "tool_calls":
                self._add_calls(value)
            elif key == "reasoning_details":
                self._add_details(value)
            elif key == "extra_content":
                self._extra_content = value

    def message(self) -> Json:
        message: Json = {key: "".join(pieces) for key, pieces in self._texts.items()}
        if self._thinking:
            message["content"] = [_whole_thinking(self._thinking), {"type": "text", "text": message["content"]}]
        return message | {
            "tool_calls": [call.whole() for call in self._calls],
            "reasoning_details": [_whole_detail(pieces) for pieces in self._details],
            "extra_content": self._extra_content,
        }

    def _add_parts(self, parts: list[Json]) -> None:
        for part in parts:
            if part["type"] == "thinking":
                self._thinking.append(part)
            else:
                self._texts["content"].append(part.get("text") or "")

    def _add_calls(self, pieces: list[Json]) -> None:
        for piece in pieces:
            index, function = piece.get("index"), piece.get("function") or {}
            call = self._open_calls.get(index)
            if call is None or call.is_ended_by(piece, function):
                call = self._open_calls[index] = _Call()
                self._calls.append(call)
            call.add(piece, function)

    def _add_details(self, pieces: list[Json]) -> None:
        for piece in pieces:
            if self._details and _continues(self._details[-1][-1], piece):
                self._details[-1].append(piece)
            else:
                self._details.append([piece])


def _continues(last: Json, piece: Json) -> bool:
    """A signature covers a whole block, so its pieces must be joined. OpenRouter may give every block index 0."""
    same_block = piece.get("type") == last.get("type") and piece.get("index") == last.get("index")
    return same_block and piece.get("type") in _DETAIL_TEXT_KEYS and not last.get("signature")


def _whole_detail(pieces: list[Json]) -> Json:
    if len(pieces) == 1:
        return pieces[0]
    key = _DETAIL_TEXT_KEYS[pieces[0]["type"]]
    return _merged(pieces) | {key: "".join(piece.get(key) or "" for piece in pieces)}


def _whole_thinking(parts: list[Json]) -> Json:
    text = "".join(inner.get("text") or "" for part in parts for inner in part["thinking"])
    return _merged(parts) | {"thinking": [{"type": "text", "text": text}]}


def _merged(pieces: list[Json]) -> Json:
    """Each field's last value that is not empty."""
    return pieces[0] | {key: value for piece in pieces for key, value in piece.items() if value}


class ChatDialect(Dialect):
    path = "/chat/completions"

    def __init__(self, model: str, host: str) -> None:
        super().__init__(model, host)
        # Some servers silently ignore the newer name, but those that dislike the older one say so.
        self._cap_key = "max_completion_tokens" if host == "api.openai.com" else "max_tokens"
        self._takes_stream_options = True
        self._history = ChatHistory()

    def encode(self, request: Request, stream: bool) -> Json:
        body = {"model": self.model, "messages": self._history.encode(request), **request.sampling}
        if "max_tokens" in body:
            body[self._cap_key] = body.pop("max_tokens")
        if request.tools:
            body["tools"] = [_tool(tool) for tool in request.tools]
        elif request.sampling:
            drop_tool_settings(body)
        if stream:
            body["stream"] = True
            if self._takes_stream_options:
                body.setdefault("stream_options", _WITH_USAGE)
        return body

    def adapt(self, refused: Json, error: ProviderError) -> bool:
        if "max_tokens" in refused and (rejects(error, "max_tokens") or _prefers_newer_cap(error)):
            self._cap_key = "max_completion_tokens"
            return True
        # By identity, so that options from the user's own sampling are never withdrawn.
        if refused.get("stream_options") is _WITH_USAGE and rejects(error, "stream_options"):
            self._takes_stream_options = False
            return True
        return self._history.adapt(refused["messages"], error)

    def decode(self, payload: Json) -> Response:
        if not payload.get("choices"):
            raise ProviderError("the reply has no choices", 502)
        choice = payload["choices"][0]
        reason, error = choice.get("finish_reason"), choice.get("error")
        # Ollama answers 200 with no reason when it gives up part way. Some other servers never give one.
        if error or reason in _BROKEN_OFF or (not reason and payload.get("system_fingerprint") == "fp_ollama"):
            raise broken_off(error or f"finish_reason {reason!r}")
        # Gemini writes "content_filter: RECITATION", and may then send no message.
        is_cut = reason != "stop" and str(reason).partition(":")[0] in _CUT
        message = self._message((choice.get("message") or {}) if is_cut else choice["message"])
        return Response(
            message=message,
            finish_reason=finish_reason(is_cut, bool(message.tool_calls)),
            usage=openai_usage(payload.get("usage"), "prompt_tokens", "completion_tokens"),
        )

    def assemble(self, events: Iterable[Json]) -> Json:
        return assemble_chat(events)

    def _message(self, raw: Json) -> AssistantMessage:
        content, thinking = raw.get("content"), []
        if isinstance(content, list):
            thinking = [part for part in content if part["type"] == "thinking"]
            content = _text(content)
        reasoning = None
        for key in REASONING_KEYS:
            if raw.get(key) and isinstance(raw[key], str):
                self._history.reasoning_key, reasoning = key, raw[key]
        state = _state(raw, thinking)
        return AssistantMessage(
            content=content or raw.get("refusal") or None,
            reasoning_content=reasoning or (_readable(state) if state else None),
            tool_calls=raw.get("tool_calls") or None,
            provider_state=[{"type": STATE_TYPE, **state}] if state else None,
        )


def _prefers_newer_cap(error: ProviderError) -> bool:
    return "max_completion_tokens" in str(error) and "instead" in str(error)


def _tool(tool: Tool) -> Json:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": function}


def _state(raw: Json, thinking: list[Json]) -> Json:
    """What must go back as it came: Mistral's thinking parts, OpenRouter's details and Gemini's signatures."""
    state: Json = {"thinking": thinking} if thinking else {}
    for key in ("reasoning_details", "extra_content"):
        if raw.get(key):
            state[key] = raw[key]
    if raw.get("tool_calls"):
        extras = [call.get("extra_content") for call in raw["tool_calls"]]
        if any(extras):
            state["call_extra_content"] = extras
    return state


def _readable(state: Json) -> str | None:
    texts = [_text(part["thinking"]) for part in state.get("thinking", ())]
    texts += [detail.get("text") or detail.get("summary") for detail in state.get("reasoning_details", ())]
    return "\n\n".join(filter(None, texts)) or None


def _text(parts: Any) -> str:
    if isinstance(parts, str):
        return parts
    return "".join(part.get("text") or part.get("refusal") or "" for part in parts)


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
        yield server_event(head | {"choices": [{"index": 0, "delta": said, "finish_reason": None}]})
        last = {"index": 0, "delta": {}, "finish_reason": reply.finish_reason}
        yield server_event(head | {"choices": [last], "usage": _usage(reply)})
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
