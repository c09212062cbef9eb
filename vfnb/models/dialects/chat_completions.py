"""OpenAI's chat completions API, with the additions of the servers that imitate it."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from vfnb.models.dialects.base import (
    EPHEMERAL,
    SHAPING,
    Asked,
    Conversation,
    DialectClient,
    DialectServer,
    Json,
    Reply,
    arguments_text,
    asked,
    assistant_message,
    broken_off,
    cannot_carry,
    finish_reason,
    function_tool,
    parse_object,
    read_content,
    read_openai_usage,
    refuse_keys,
    rejects,
    server_event,
    stop_strings,
    text_in,
    user_or_system_message,
    write_openai_usage,
)
from vfnb.records.calls import Request, Response
from vfnb.records.errors import ProviderError
from vfnb.records.messages import AssistantMessage, Content, Message, Tool, ToolMessage

_STATE_TYPE = "chat_completions"
_REASONING_KEYS = ("reasoning_content", "reasoning")
# OpenRouter's details and Gemini's signatures, which must go back as they came.
_OPAQUE_KEYS = ("reasoning_details", "extra_content")
_DETAIL_TEXT_KEYS = {"reasoning.text": "text", "reasoning.summary": "summary"}
_USAGE_KEYS = ("prompt_tokens", "completion_tokens")
_CUT = ("length", "max_tokens", "model_length", "content_filter", "repetition")
_BROKEN_OFF = ("error", "abort", "insufficient_system_resource")
# DeepSeek and Kimi want the field even on a turn with no reasoning. Their words for that, and what each will take.
_WANTS_REASONING = {"must be passed back": "", "reasoning_content is missing": " "}
_WITH_USAGE = {"include_usage": True}


class Client(DialectClient):
    """A chat completions client, which learns from an endpoint's refusals which variant of the API it speaks."""

    path = "/chat/completions"

    # What has been learnt. Reasoning goes back under the name that the server gave it.
    _reasoning_key = _REASONING_KEYS[0]
    _refused_keys: frozenset[str] = frozenset()
    _stand_in_for_reasoning: str | None = None
    _images_stay_in_results = False

    def _body(self, request: Request, stream: bool, conversation: Conversation) -> Json:
        body = {"messages": self.encode_messages(request), **request.sampling}
        # Some servers silently ignore the newer name, but those that dislike the older one say so.
        if "max_tokens" in body and (self.host == "api.openai.com" or "max_tokens" in self._refused_keys):
            body["max_completion_tokens"] = body.pop("max_tokens")
        # OpenRouter passes this on to Anthropic, which caches nothing unasked.
        if self.host == "openrouter.ai" and "claude" in self.model and (conversation.goes_on or conversation.marks):
            body.setdefault("cache_control", EPHEMERAL)
        if stream and "stream_options" not in self._refused_keys:
            body.setdefault("stream_options", _WITH_USAGE)
        return body

    def _tool(self, tool: Tool) -> Json:
        return {"type": "function", "function": super()._tool(tool)}

    def encode_messages(self, request: Request) -> list[Json]:
        encoded: list[Json] = []
        for message in request.messages:
            if message.role == "tool":
                self._add_result(encoded, message)
            elif message.role == "assistant":
                encoded.append(self._reply(message, bool(request.tools)))
            else:
                encoded.append({"role": message.role, "content": _write_content(message.content)})
        return encoded

    def _add_result(self, encoded: list[Json], message: ToolMessage) -> None:
        """A tool message takes only text. Its images go in a user message, after the last result of that turn."""
        content = _write_content(message.content)
        images = encoded.pop()["content"] if encoded and isinstance(encoded[-1], _MovedImages) else []
        if not isinstance(content, str) and not self._images_stay_in_results:
            found = [part for part in content if part["type"] == "image_url"]
            content = message.text
            if found:
                content = f"{content}\n[The images are in the next user message.]".lstrip("\n")
                images += [{"type": "text", "text": f"Images from tool call {message.tool_call_id}:"}, *found]
        encoded.append({"role": "tool", "tool_call_id": message.tool_call_id, "content": content})
        if images:
            encoded.append(_MovedImages(role="user", content=images))

    def _reply(self, message: AssistantMessage, has_tools: bool) -> Json:
        encoded = _write_reply(message, arguments_text)
        state: Json = {}
        if message.provider_state:
            state = next((item for item in message.provider_state if item.get("type") == _STATE_TYPE), {})
            _restore_state(encoded, state)
        # Only a tool loop needs earlier reasoning. Elsewhere servers ignore it or refuse it.
        in_state = "thinking" in state or "reasoning_details" in state
        if message.reasoning_content and (has_tools or message.tool_calls) and not in_state:
            encoded[self._reasoning_key] = message.reasoning_content
        if self._stand_in_for_reasoning is not None:
            encoded["reasoning_content"] = message.reasoning_content or self._stand_in_for_reasoning
        for key in self._refused_keys:
            encoded.pop(key, None)
        return encoded

    def adapt(self, refused: Json, error: ProviderError) -> bool:
        said, messages = str(error), refused["messages"]
        replies = [message for message in messages if message["role"] == "assistant"]
        sent_back = [key for key in (*_REASONING_KEYS, *_OPAQUE_KEYS) if any(key in reply for reply in replies)]
        unwanted = [key for key in sent_back if rejects(error, key)]
        stand_ins = [text for words, text in _WANTS_REASONING.items() if words in said]
        prefers_newer_cap = "max_completion_tokens" in said and "instead" in said
        if "max_tokens" in refused and (prefers_newer_cap or rejects(error, "max_tokens")):
            self._refused_keys |= {"max_tokens"}
        # By identity, so that options from the user's own sampling are never withdrawn.
        elif refused.get("stream_options") is _WITH_USAGE and rejects(error, "stream_options"):
            self._refused_keys |= {"stream_options"}
        elif unwanted:
            self._refused_keys |= {unwanted[0]}
        elif stand_ins and "reasoning_content" not in self._refused_keys:
            self._stand_in_for_reasoning = stand_ins[0]
            return any("reasoning_content" not in reply for reply in replies)
        # Mistral allows no user message there, and takes the images in the result itself.
        elif "role 'user' after role 'tool'" in said and any(isinstance(item, _MovedImages) for item in messages):
            self._images_stay_in_results = True
        else:
            return False
        return True

    def decode(self, payload: Json) -> Response:
        choice = payload["choices"][0]
        reason, error = choice.get("finish_reason"), choice.get("error")
        # Ollama answers 200 with no reason when it gives up part way. Some other servers never give one.
        if error or reason in _BROKEN_OFF or (not reason and payload.get("system_fingerprint") == "fp_ollama"):
            raise broken_off(error or f"finish_reason {reason!r}")
        # Gemini writes "content_filter: RECITATION", and may then send no message.
        is_cut = reason != "stop" and str(reason).partition(":")[0] in _CUT
        message = self._message((choice.get("message") or {}) if is_cut else choice["message"])
        usage = read_openai_usage(payload.get("usage"), *_USAGE_KEYS)
        return Response(message=message, finish_reason=finish_reason(is_cut, bool(message.tool_calls)), usage=usage)

    def _message(self, raw: Json) -> AssistantMessage:
        content, state = raw.get("content"), _read_state(raw)
        thoughts = [text_in(part["thinking"]) for part in state.get("thinking", ())]
        thoughts += [detail.get("text") or detail.get("summary") for detail in state.get("reasoning_details", ())]
        for key in _REASONING_KEYS:
            if raw.get(key) and isinstance(raw[key], str):
                self._reasoning_key, thoughts = key, [raw[key]]
        text = text_in(content) if isinstance(content, list) else content
        kept = [{"type": _STATE_TYPE, **state}] if state else []
        return assistant_message(text or raw.get("refusal"), thoughts, raw.get("tool_calls"), kept)

    def assemble(self, events: Iterable[Json]) -> Json:
        pieces: dict[str, list[Any]] = {}
        reason = usage = fingerprint = None
        for event in events:
            usage, fingerprint = event.get("usage") or usage, event.get("system_fingerprint") or fingerprint
            for choice in event.get("choices") or ():
                if choice.get("error"):
                    raise broken_off(choice["error"])
                reason = choice.get("finish_reason") or reason
                for key, value in (choice.get("delta") or {}).items():
                    if value:
                        pieces.setdefault(key, []).append(value)
        if reason is None:
            raise broken_off("the stream ended before the reply did")
        message = {key: join(pieces[key]) for key, join in _JOINS.items() if key in pieces}
        choice = {"message": message, "finish_reason": reason}
        return {"choices": [choice], "usage": usage, "system_fingerprint": fingerprint}


class _MovedImages(Json):
    """A user message of our own making, which holds the images of tool results."""


def _write_content(content: Content) -> str | list[Json]:
    return content if isinstance(content, str) else [part.model_dump(exclude_none=True) for part in content]


def _write_reply(message: AssistantMessage, write_arguments: Callable[[str], str]) -> Json:
    encoded: Json = {"role": "assistant", "content": message.content or (None if message.tool_calls else "")}
    for call in message.tool_calls or ():
        function = {"name": call.name, "arguments": write_arguments(call.arguments)}
        encoded.setdefault("tool_calls", []).append({"id": call.id, "type": "function", "function": function})
    return encoded


def _read_state(raw: Json) -> Json:
    """What must go back as it came, Mistral's thinking parts included."""
    state = {key: raw[key] for key in _OPAQUE_KEYS if raw.get(key)}
    if thinking := _thinking_parts(raw.get("content")):
        state["thinking"] = thinking
    extras = [call.get("extra_content") for call in raw.get("tool_calls") or ()]
    if any(extras):
        state["call_extra_content"] = extras
    return state


def _restore_state(encoded: Json, state: Json) -> None:
    if "thinking" in state:
        text = [{"type": "text", "text": encoded["content"]}] if encoded["content"] else []
        encoded["content"] = [*state["thinking"], *text]
    encoded.update({key: state[key] for key in _OPAQUE_KEYS if key in state})
    for call, extra in zip(encoded.get("tool_calls", ()), state.get("call_extra_content", ()), strict=False):
        if extra:
            call["extra_content"] = extra


def _thinking_parts(content: Any) -> list[Json]:
    return [part for part in content if part["type"] == "thinking"] if isinstance(content, list) else []


def _join_calls(deltas: list[list[Json]]) -> list[Json]:
    calls: list[Json] = []
    open_calls: dict[int | None, Json] = {}
    for piece in (piece | (piece.get("function") or {}) for delta in deltas for piece in delta):
        call = open_calls.get(piece.get("index"))
        if call is None or _begins_another(piece, call):
            call = open_calls[piece.get("index")] = {"id": "", "name": "", "extra_content": None, "pieces": []}
            calls.append(call)
        call.update({key: piece[key] for key in ("id", "name", "extra_content") if piece.get(key) and not call[key]})
        if piece.get("arguments") not in (None, ""):
            call["pieces"].append(piece["arguments"])
    return [call | {"arguments": _joined_arguments(call)} for call in calls]


def _begins_another(piece: Json, call: Json) -> bool:
    """Gemini gives parallel calls no index and Ollama has given them all the same, so the index is not enough."""
    if not (call["name"] and piece.get("name")):
        return False
    if call["id"] and piece.get("id") and piece["id"] != call["id"]:
        return True
    if not str(piece.get("arguments")).startswith("{"):
        return False
    arguments = _joined_arguments(call)
    return not isinstance(arguments, str) or parse_object(arguments) is not None


def _joined_arguments(call: Json) -> Any:
    """A lone piece may be an object, and not text."""
    return call["pieces"][0] if len(call["pieces"]) == 1 else "".join(call["pieces"])


def _join_details(deltas: list[list[Json]]) -> list[Json]:
    """A signature covers a whole block, so its pieces must be joined. OpenRouter may give every block index 0."""
    blocks: list[Json] = []
    for piece in (piece for delta in deltas for piece in delta):
        key = _DETAIL_TEXT_KEYS.get(piece.get("type", ""))
        same_type = blocks and piece.get("type") == blocks[-1].get("type")
        if key and same_type and piece.get("index") == blocks[-1].get("index") and not blocks[-1].get("signature"):
            blocks[-1] = _merged([blocks[-1], piece]) | {key: (blocks[-1].get(key) or "") + (piece.get(key) or "")}
        else:
            blocks.append(piece)
    return blocks


def _join_content(deltas: list[Any]) -> str | list[Json]:
    text = "".join(map(text_in, deltas))
    parts = [part for delta in deltas for part in _thinking_parts(delta)]
    if not parts:
        return text
    thought = {"type": "text", "text": "".join(text_in(part["thinking"]) for part in parts)}
    return [_merged(parts) | {"thinking": [thought]}, {"type": "text", "text": text}]


def _join_text(deltas: list[Any]) -> str:
    return "".join(delta for delta in deltas if isinstance(delta, str))


def _merged(pieces: list[Json]) -> Json:
    return pieces[0] | {key: value for piece in pieces for key, value in piece.items() if value}


# How each field of a streamed message is put together from its deltas.
_JOINS: dict[str, Callable[[list[Any]], Any]] = {
    "content": _join_content,
    "tool_calls": _join_calls,
    "reasoning_details": _join_details,
    "extra_content": lambda deltas: deltas[-1],
    **dict.fromkeys(("refusal", *_REASONING_KEYS), _join_text),
}


class Server(DialectServer):
    """The proxy's side of chat completions."""

    routes = ("/v1/chat/completions",)

    def parse(self, body: Json) -> Asked:
        if body.get("n") not in (None, 1):
            raise cannot_carry("n above 1", "Send one request for each reply.")
        refuse_keys(body, "functions", "function_call", advice="Use tools.")
        refuse_keys(body, "audio", "logprobs", "top_logprobs")
        if body.get("web_search_options") is not None:
            raise cannot_carry("web_search_options")
        return asked(
            body,
            [self._message(item) for item in body["messages"]],
            [function_tool(tool["type"], tool.get("function", {})) for tool in body.get("tools") or ()],
            read=("messages", "tools", "n", "modalities", *SHAPING),
            stop=stop_strings(body.get("stop")),
            tool_choice=body.get("tool_choice"),
            parallel_tool_calls=body.get("parallel_tool_calls"),
            response_format=body.get("response_format"),
        )

    def _message(self, item: Json) -> Message:
        if item["role"] not in ("tool", "assistant"):
            return user_or_system_message(item["role"], item.get("content"))
        content = read_content(item.get("content"))
        if item["role"] == "tool":
            return ToolMessage(tool_call_id=item["tool_call_id"], content=content)
        text = content if isinstance(content, str) else "".join(part.model_dump()["text"] for part in content)
        reasoning = item.get("reasoning_content") or item.get("reasoning")
        return assistant_message(text, [reasoning], item.get("tool_calls"), [])

    def render(self, reply: Reply) -> Json:
        said = _write_reply(reply.message, str)
        if reply.message.reasoning_content:
            said["reasoning_content"] = reply.message.reasoning_content
        return {
            "id": f"chatcmpl-{reply.id}",
            "object": "chat.completion",
            "created": reply.created,
            "model": reply.model,
            "choices": [{"index": 0, "message": said, "finish_reason": reply.finish_reason}],
            "usage": write_openai_usage(reply.usage, *_USAGE_KEYS),
        }

    def stream(self, reply: Reply) -> Iterator[bytes]:
        head: Json = self.render(reply) | {"object": "chat.completion.chunk"}
        said, usage = head.pop("choices")[0]["message"], head.pop("usage")
        for position, call in enumerate(said.get("tool_calls", ())):
            call["index"] = position
        yield server_event(head | {"choices": [{"index": 0, "delta": said, "finish_reason": None}]})
        last = {"index": 0, "delta": {}, "finish_reason": reply.finish_reason}
        yield server_event(head | {"choices": [last], "usage": usage})
        yield b"data: [DONE]\n\n"
