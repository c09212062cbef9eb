"""Anthropic's Messages API."""

import base64
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from urllib.parse import unquote_to_bytes

from vfnb.models.dialects.base import (
    EPHEMERAL,
    Asked,
    CacheMark,
    Conversation,
    DialectClient,
    DialectServer,
    Json,
    Refusal,
    Reply,
    Vendor,
    arguments_object,
    asked,
    assistant_message,
    broken_off,
    cannot_carry,
    finish_reason,
    flat,
    function_tool,
    nest,
    of_type,
    parse_object,
    read_content,
    receipt_state,
    refuse_keys,
    rejects,
    reported_cost,
    server_event,
    stop_strings,
    type_of,
    user_or_system_message,
    with_cache_writes,
    without_nulls,
)
from vfnb.records.calls import Request, Response, Usage
from vfnb.records.errors import ProviderError
from vfnb.records.messages import (
    AssistantMessage,
    Content,
    ContentPart,
    Message,
    Tool,
    ToolCall,
    ToolMessage,
)

# The API requires a cap. This one leaves room for thinking, and Anthropic's SDK allows it without streaming.
_MAX_TOKENS = 16_384
_THINKING_TYPES = ("thinking", "redacted_thinking")
_BAD_SIGNATURE = re.compile(r"messages\.(\d+)\.content\.\d+: Invalid `(signature|data)` in `\w*thinking` block")
_BOUNDS = frozenset(
    "minimum maximum exclusiveMinimum exclusiveMaximum multipleOf minLength maxLength minItems maxItems "  # noqa: SIM905
    "uniqueItems".split()
)
_DELTA_FIELDS = {
    "text_delta": "text",
    "thinking_delta": "thinking",
    "signature_delta": "signature",
    "input_json_delta": "partial_json",
}
# A refusal here is a classifier cutting the reply short, like OpenAI's content filter.
_CUT = ("max_tokens", "model_context_window_exceeded", "refusal")
_CHOICES = {"auto": "auto", "none": "none", "any": "required"}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_ERRORS = {401: "authentication_error", 404: "not_found_error", 413: "request_too_large", 429: "rate_limit_error"}


class Client(DialectClient):
    """A client of the Messages API."""

    path = "/messages"
    vendor = Vendor("https://api.anthropic.com/v1", "ANTHROPIC_BASE_URL", "ANTHROPIC_API_KEY", version="/v1")

    _takes_marks = True

    def __init__(self, model: str = "", host: str = "") -> None:
        super().__init__(model, host)
        self._stale_thinking: set[int] = set()

    def headers(self, api_key: str | None) -> dict[str, str]:
        # The version after this one refuses temperature, top_p and top_k.
        headers = {"anthropic-version": "2023-06-01"} | ({"x-api-key": api_key} if api_key else {})
        # Anthropic reads either header, but the servers that imitate it may read only one.
        return headers if self.host == "api.anthropic.com" else headers | super().headers(api_key)

    def _body(self, request: Request, stream: bool, conversation: Conversation) -> Json:
        written = [_write_message(message) for message in request.messages]
        if self._stale_thinking:
            written = [[block for block in blocks if not self._is_stale(block)] for blocks in written]
        for mark in self._marks(request, conversation):
            if mark.message is not None:
                _put_mark(written[mark.message], mark)
        opening = len(list(itertools.takewhile(lambda message: message.role == "system", request.messages)))
        system = [block for blocks in written[:opening] for block in blocks]
        turns: list[Json] = []
        for message, blocks in zip(request.messages[opening:], written[opening:], strict=True):
            role = "user" if message.role == "tool" else message.role
            # The results of one turn's calls must be in one message, and no message may be empty.
            if turns and turns[-1]["role"] == role:
                turns[-1]["content"] += blocks
            elif blocks or role == "user":
                turns.append({"role": role, "content": blocks})
        return without_nulls({"system": system or None, "messages": turns}) | _write_sampling(request.sampling)

    def _marks(self, request: Request, conversation: Conversation) -> Sequence[CacheMark]:
        if not self._takes_marks or "cache_control" in request.sampling:
            return ()
        if conversation.marks or not conversation.goes_on:
            return conversation.marks
        # The cache is searched only 20 blocks back from a mark, so the end of the request before gets one too.
        ends = [i - 1 for i, message in enumerate(request.messages) if i and message.role == "assistant"]
        return [CacheMark(end, -1, EPHEMERAL) for end in (*ends[-1:], len(request.messages) - 1)]

    def _tools(self, request: Request, conversation: Conversation) -> list[Json]:
        tools = super()._tools(request, conversation)
        for mark in self._marks(request, conversation):
            if mark.message is None:
                _put_mark(tools, mark)
        return tools

    def _is_stale(self, block: Json) -> bool:
        return block["type"] in _THINKING_TYPES and _signature(block) in self._stale_thinking

    def adapt(self, refused: Json, error: ProviderError) -> bool:
        # A signature covers all that came before it. So after a compaction or a rewrite, no later one holds either.
        if found := _BAD_SIGNATURE.search(str(error)):
            blocks = [block for turn in refused["messages"][int(found[1]) :] for block in turn["content"]]
            stale = {_signature(block) for block in of_type(blocks, *_THINKING_TYPES)}
            self._stale_thinking |= stale
            return bool(stale)
        if rejects(error, "cache_control"):
            self._takes_marks = False
            blocks = [block for turn in refused["messages"] for block in turn["content"]]
            return any("cache_control" in item for item in (*blocks, *refused.get("tools", ())))
        return False

    def _tool(self, tool: Tool) -> Json:
        schema = {"type": "object", **tool.parameters}
        return {"name": tool.name, "description": tool.description, "input_schema": schema}

    def decode(self, payload: Json) -> Response:
        reason, blocks = payload.get("stop_reason"), payload["content"]
        if reason in ("pause_turn", "schema_enforcement_failed"):
            raise broken_off(f"stop_reason {reason!r}")
        # Thinking must go back in its place among the other blocks, so a reply that has some keeps them all.
        has_thinking = any(block["type"] in _THINKING_TYPES for block in blocks)
        text = _text(blocks) or (payload.get("stop_details") or {}).get("explanation")
        message = _read_reply(blocks, text, [without_nulls(block) for block in blocks if has_thinking])
        ending = finish_reason(reason in _CUT, bool(message.tool_calls))
        return Response(message=message, finish_reason=ending, usage=_read_usage(payload.get("usage")))

    def assemble(self, events: Iterable[Json]) -> Json:
        message: Json = {}
        usage: Json = {}
        blocks: dict[int, tuple[Json, list[Json]]] = {}
        for event in events:
            match event.get("type"):
                case "message_start":
                    # Its output count is only that of the first tokens.
                    usage = {**(event["message"].get("usage") or {}), "output_tokens": None}
                case "content_block_start":
                    blocks[event["index"]] = event["content_block"], []
                case "content_block_delta":
                    blocks[event["index"]][1].append(event["delta"])
                case "message_delta":
                    message |= without_nulls(event["delta"])
                    usage |= without_nulls(event.get("usage") or {})
        if "stop_reason" not in message:
            raise broken_off("the stream ended before the reply did")
        return message | {"content": [_join_block(*blocks[index]) for index in sorted(blocks)], "usage": usage}


def _signature(thinking: Json) -> int:
    """A hash, since signatures are long and a run may meet many."""
    return hash(thinking.get("signature") or thinking.get("data"))


def _put_mark(items: list[Json], mark: CacheMark) -> None:
    position = min(mark.position, len(items) - 1)
    if items and items[position].get("type") not in _THINKING_TYPES:
        # A new dict, because a reply's blocks are those of its trace.
        items[position] = items[position] | {"cache_control": mark.control}


def _join_block(start: Json, deltas: list[Json]) -> Json:
    block = dict(start)
    for kind, name in _DELTA_FIELDS.items():
        if pieces := [delta[name] for delta in deltas if delta["type"] == kind]:
            block[name] = (block.get(name) or "") + "".join(pieces)
    if arguments := block.pop("partial_json", ""):
        # Broken arguments stay text, so that the model is told what was wrong with them.
        parsed = parse_object(arguments)
        block["input"] = arguments if parsed is None else parsed
    elif block["type"] == "tool_use":
        block.setdefault("input", {})
    return block


def _write_sampling(sampling: Json) -> Json:
    settings = dict(sampling)
    # A thinking budget is spent out of the cap, and must be below it.
    budget = settings["thinking"].get("budget_tokens", 0) if type_of(settings.get("thinking")) else 0
    settings.setdefault("max_tokens", _MAX_TOKENS + budget)
    if "stop" in settings:
        settings["stop_sequences"] = [*settings.get("stop_sequences", ()), *stop_strings(settings.pop("stop"))]
    if "reasoning_effort" in settings:
        nest(settings, "output_config", effort=settings.pop("reasoning_effort"))
    if type_of(settings.get("response_format")) == "json_schema":
        schema = json.loads(
            json.dumps(flat(settings.pop("response_format")).get("schema")), object_hook=_bounds_in_words
        )
        nest(settings, "output_config", format={"type": "json_schema", "schema": schema})
    choice = settings.get("tool_choice")
    if isinstance(choice, str):
        settings["tool_choice"] = {"type": "any" if choice == "required" else choice}
    elif type_of(choice) == "function":
        settings["tool_choice"] = flat(choice) | {"type": "tool"}
    if not settings.pop("parallel_tool_calls", True):
        choice = settings.get("tool_choice", {"type": "auto"})
        if type_of(choice) not in (None, "none"):
            settings["tool_choice"] = choice | {"disable_parallel_tool_use": True}
    return settings


def _bounds_in_words(schema: Json) -> Json:
    """Anthropic refuses a schema with bounds. As in its SDK, they go in the description."""
    bounds = {key: value for key, value in schema.items() if key in _BOUNDS and isinstance(value, int | float)}
    if not bounds or "type" not in schema:
        return schema
    description = f"{schema.get('description', '')} {json.dumps(bounds)}".strip()
    return {key: value for key, value in schema.items() if key not in bounds} | {"description": description}


def _write_message(message: Message) -> list[Json]:
    if message.role == "assistant":
        return _write_reply(message)
    if message.role == "tool":
        content = message.content if isinstance(message.content, str) else _write_content(message.content)
        return [{"type": "tool_result", "tool_use_id": message.tool_call_id, "content": content}]
    return _write_content(message.content)


def _write_content(content: Content) -> list[Json]:
    blocks = [{"type": "text", "text": content}] if isinstance(content, str) else map(_write_part, content)
    return _without_blanks(blocks)


def _write_part(part: ContentPart) -> Json:
    if part.type == "text":
        return {"type": "text", "text": part.text}
    url = part.image_url.url
    if url[:5].lower() != "data:":
        return {"type": "image", "source": {"type": "url", "url": url}}
    header, _, data = url[5:].partition(",")
    media_type, *options = header.lower().replace("image/jpg", "image/jpeg").split(";")
    if "base64" not in options:
        data = base64.b64encode(unquote_to_bytes(data)).decode()
    return {"type": "image", "source": {"type": "base64", "media_type": media_type, "data": data}}


def _write_reply(message: AssistantMessage) -> list[Json]:
    state = message.provider_state or []
    thinking, calls = of_type(state, *_THINKING_TYPES), _write_calls(message)
    if thinking and _text(state) == message.text and len(of_type(state, "tool_use")) == len(calls):
        blocks = [block | calls.pop(0) if block["type"] == "tool_use" else block for block in state]
    else:
        blocks = [*thinking, {"type": "text", "text": message.text}, *calls]
    blocks = _without_blanks(blocks)
    # A reply that was cut while thinking ends in a block that may be unsigned, and no message may end in thinking.
    while blocks and blocks[-1]["type"] in _THINKING_TYPES:
        blocks.pop()
    return blocks


def _write_calls(message: AssistantMessage) -> list[Json]:
    return [
        {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments_object(call.arguments)}
        for call in message.tool_calls or ()
    ]


def _without_blanks(blocks: Iterable[Json]) -> list[Json]:
    """A text block of only white space is refused, even one that the model wrote."""
    return [block for block in blocks if block["type"] != "text" or block["text"].strip()]


def _text(blocks: list[Json]) -> str:
    return "".join(block["text"] for block in of_type(blocks, "text"))


def _read_reply(blocks: list[Json], text: str | None, state: list[Json]) -> AssistantMessage:
    thoughts = [block["thinking"] for block in of_type(blocks, "thinking")]
    calls = [
        ToolCall(id=block.get("id") or "", name=block["name"], arguments=block["input"])
        for block in of_type(blocks, "tool_use")
    ]
    return assistant_message(text, thoughts, calls, state)


def _read_usage(usage: Json | None) -> Usage | None:
    """Anthropic's input leaves out both cache reads and cache writes."""
    if not usage or usage.get("input_tokens") is None or usage.get("output_tokens") is None:
        return None
    counted = Usage(
        prompt_tokens=usage["input_tokens"] + (usage.get("cache_creation_input_tokens") or 0),
        completion_tokens=usage["output_tokens"],
        cached_input_tokens=usage.get("cache_read_input_tokens"),
        reasoning_tokens=(usage.get("output_tokens_details") or {}).get("thinking_tokens"),
        cost=reported_cost(usage),
    )
    for_an_hour = (usage.get("cache_creation") or {}).get("ephemeral_1h_input_tokens")
    counted = with_cache_writes(counted, usage.get("cache_creation_input_tokens"), for_an_hour)
    return counted if counted.input_tokens else None


class Server(DialectServer):
    """The proxy's side of the Messages API."""

    routes = ("/v1/messages", "/v1/messages/count_tokens")
    keep_alive = server_event({"type": "ping"})

    def parse(self, body: Json) -> Asked:
        refuse_keys(body, "mcp_servers", "container", advice="Offer only tools that the program runs itself.")
        system = [{"role": "system", "content": body["system"]}] if body.get("system") else []
        choice = body.get("tool_choice") or {"type": "auto"}
        form = (body.get("output_config") or {}).get("format") or body.get("output_format")
        schema = form and {"type": "json_schema", "json_schema": {"name": "reply", "schema": form["schema"]}}
        read = [pair for item in [*system, *body["messages"]] for pair in self._messages(item)]
        parsed = asked(
            body,
            [message for message, _ in read],
            [
                function_tool(tool.get("type"), tool, "input_schema", (None, "custom"))
                for tool in body.get("tools") or ()
            ],
            read=("messages", "system", "tools", "tool_choice", "stop_sequences", "output_config", "output_format"),
            # A program that asked for no thinking may take the first block for the text.
            takes_reasoning=(body.get("thinking") or {"type": "disabled"})["type"] != "disabled",
            tool_choice=_CHOICES.get(choice["type"]) or {"type": "function", "function": {"name": choice["name"]}},
            parallel_tool_calls=not choice.get("disable_parallel_tool_use"),
            response_format=schema,
            stop=list(body.get("stop_sequences") or ()),
        )
        marked = [(None, body.get("tools") or []), *enumerate(blocks for _, blocks in read), (len(read) - 1, [body])]
        parsed.cache_marks = [
            CacheMark(index, -1 if item is items[-1] else position, item["cache_control"])
            for index, items in marked
            for position, item in enumerate(items)
            if item.get("cache_control")
        ]
        return parsed

    def _messages(self, item: Json) -> Iterator[tuple[Message, list[Json]]]:
        """Each with the blocks that it was read from."""
        role, content = item["role"], item["content"]
        blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
        if role == "assistant":
            for block in blocks:
                if block["type"] not in ("text", "thinking", "tool_use"):
                    raise cannot_carry(f"content of type {block['type']!r}")
            state = receipt_state(block.get("signature") for block in of_type(blocks, "thinking"))
            yield _read_reply(blocks, _text(blocks), state), blocks
        else:
            for is_result, group in itertools.groupby(blocks, lambda block: block["type"] == "tool_result"):
                alike = list(group)
                if is_result:
                    yield from ((self._result(block), [block]) for block in alike)
                else:
                    yield user_or_system_message(role, alike), alike

    def _result(self, block: Json) -> ToolMessage:
        content = read_content(block.get("content"))
        # Our messages have no such flag, and the model must still learn that its call failed.
        if block.get("is_error") and isinstance(content, str) and "error" not in content[:30].lower():
            content = f"Error: {content}"
        return ToolMessage(tool_call_id=block["tool_use_id"], content=content)

    def render(self, reply: Reply) -> Json:
        message, usage = reply.message, reply.usage
        blocks: list[Json] = []
        if message.reasoning_content:
            blocks.append({"type": "thinking", "thinking": message.reasoning_content, "signature": reply.receipt})
        if message.content or not message.tool_calls:
            blocks.append({"type": "text", "text": message.text})
        return {
            "id": f"msg_{reply.id}",
            "type": "message",
            "role": "assistant",
            "model": reply.model,
            "content": blocks + _write_calls(message),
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
