"""The two classes that every dialect implements, and the translations that dialects share."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import pydantic_core

from vfnb.records.calls import CacheWriteUsage, FinishReason, Request, Response, Usage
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
    UserMessage,
)

Json = dict[str, Any]

RECEIPT = "vfnb-"
"""Starts what a program is given in place of a signature. The signed state itself stays on the trace."""

_COMPLAINT = r"(unsupported|not (supported|permitted|allowed)|unknown|unrecognized|unexpected|extra_forbidden)"

# The run's sampling takes the place of the first two lines. The rest do not bear on the reply.
_SET_ASIDE = frozenset(
    "model temperature top_p top_k seed max_tokens max_completion_tokens max_output_tokens frequency_penalty "  # noqa: SIM905
    "presence_penalty reasoning reasoning_effort thinking verbosity "
    "stream stream_options user metadata store service_tier safety_identifier prompt_cache_key "
    "prompt_cache_retention cache_control".split()
)
# The settings that shape a reply, and the value of each that changes nothing.
SHAPING = {"tool_choice": "auto", "parallel_tool_calls": True, "response_format": {"type": "text"}, "stop": []}


class Vendor(NamedTuple):
    """An API's default endpoint, and the environment variables that its own SDK reads."""

    url: str
    url_variable: str
    key_variable: str
    version: str = ""
    """The end of a base URL that the SDK adds by itself, and so users leave out."""


OPENAI: Vendor = Vendor("https://api.openai.com/v1", "OPENAI_BASE_URL", "OPENAI_API_KEY")


EPHEMERAL = {"type": "ephemeral"}


class CacheMark(NamedTuple):
    """A place up to which a prompt is to be cached."""

    message: int | None
    """None for the tools."""
    position: int
    """Of the block in that message, or of the tool. -1 is the last."""
    control: Json


class Conversation(NamedTuple):
    """What a provider's cache needs to know of the conversation that a request belongs to."""

    id: str | None = None
    goes_on: bool = False
    """Whether a later request is likely to start as this one does."""
    marks: Sequence[CacheMark] = ()
    """An agent program's own."""


NO_CONVERSATION = Conversation()


@dataclass
class DialectClient(ABC):
    """The calling side of an API: writes one run's requests, and reads the replies.

    `decode` and `assemble` need not check shapes: the caller treats KeyError, TypeError and the like as a
    malformed reply, and retries.
    """

    path: ClassVar[str]
    vendor = OPENAI

    model: str = ""
    host: str = ""

    def headers(self, api_key: str | None) -> dict[str, str]:
        return {"authorization": f"Bearer {api_key}"} if api_key else {}

    def encode(self, request: Request, stream: bool, conversation: Conversation = NO_CONVERSATION) -> Json:
        body = {"model": self.model, **self._body(request, stream, conversation)}
        if body.get("cache_control") is False:
            del body["cache_control"]
        if request.tools:
            body["tools"] = self._tools(request, conversation)
        else:
            # Servers refuse these with no tools, and a run's sampling also reaches the roles that have none.
            body.pop("tool_choice", None)
            body.pop("parallel_tool_calls", None)
        if stream:
            body["stream"] = True
        return body

    @abstractmethod
    def _body(self, request: Request, stream: bool, conversation: Conversation) -> Json:
        """The messages and the sampling, which comes in chat completions' terms."""

    def _tools(self, request: Request, conversation: Conversation) -> list[Json]:
        return [self._tool(tool) for tool in request.tools]

    def _tool(self, tool: Tool) -> Json:
        return {"name": tool.name, "description": tool.description, "parameters": tool.parameters}

    @abstractmethod
    def decode(self, payload: Json) -> Response:
        """The reply in a whole response body."""

    def assemble(self, events: Iterable[Json]) -> Json:
        """The body that a stream of events adds up to. A stream that stops short is a ProviderError."""
        raise ValueError("no stream was asked for")

    def adapt(self, refused: Json, error: ProviderError) -> bool:
        """Learn from a refusal. True means that `encode` now gives another body, which is worth sending.

        The answer depends on the refused body and not on what is already known: the requests that were in flight
        when the first refusal came are refused too.
        """
        return False


def rejects(error: ProviderError, key: str) -> bool:
    """Whether the server says that it does not take `key`. The two must be close, as some servers quote the request."""
    name = rf"\b{re.escape(key)}\b"
    return bool(re.search(rf"{_COMPLAINT}.{{0,60}}{name}|{name}.{{0,40}}{_COMPLAINT}", str(error), re.IGNORECASE))


def broken_off(why: object) -> ProviderError:
    return ProviderError(f"the server broke the reply off: {why}", 502)


class Refusal(Exception):
    """An HTTP error that the proxy sends to an agent program."""

    def __init__(self, message: str, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code = status, code


def cannot_carry(what: str, advice: str = "") -> Refusal:
    return Refusal(f"vfnb cannot pass {what} on to the model. {advice}".strip())


@dataclass
class Asked:
    """A program's request, parsed, and the names of the settings that were left out of it.

    The request's `sampling` is only what the program's parsing depends on, in chat completions' form.
    """

    request: Request
    left_out: list[str]
    takes_reasoning: bool
    cache_marks: Sequence[CacheMark] = ()


@dataclass(frozen=True)
class Reply:
    """A model's reply, with the identifiers that a response to a program needs."""

    message: AssistantMessage
    finish_reason: FinishReason
    usage: Usage
    model: str
    id: str
    receipt: str
    created: int


class DialectServer(ABC):
    """The answering side of an API: reads an agent program's requests, and writes the replies. It has no state.

    `parse` need not check shapes: the proxy takes KeyError, TypeError and the like for a malformed request.
    """

    routes: tuple[str, ...]
    keep_alive = b": waiting\n\n"

    @abstractmethod
    def parse(self, body: Json) -> Asked:
        """Raises Refusal for what cannot be carried."""

    @abstractmethod
    def render(self, reply: Reply) -> Json:
        """The whole response body."""

    @abstractmethod
    def stream(self, reply: Reply) -> Iterator[bytes]:
        """The same as server-sent events."""

    def error(self, refusal: Refusal) -> Json:
        kind = "invalid_request_error" if refusal.status < 500 else "server_error"
        return {"error": {"message": str(refusal), "type": kind, "param": None, "code": refusal.code}}

    def error_event(self, refusal: Refusal) -> bytes:
        return server_event(self.error(refusal))


def read_content(content: Any) -> Content:
    if isinstance(content, str):
        return content
    parts = [_read_part(part) for part in content or ()]
    # Programs switch between text and a list of one text, which must not count as an edit.
    if len(parts) == 1 and parts[0].type == "text":
        return parts[0].text
    return parts or ""


def _read_part(part: Json) -> ContentPart:
    """Text or an image, in any of the APIs. Their types do not clash, so one reader serves them all."""
    match part:
        case {"type": "text" | "input_text" | "output_text"}:
            return TextContentPart(text=part["text"])
        case {"type": "image_url", "image_url": image} if image:
            return ImageUrlContentPart(image_url=image)
        case {"type": "input_image", "image_url": url} if url:
            return ImageUrlContentPart(image_url=ImageUrlSource(url=url, detail=part.get("detail")))
        case {"type": "image", "source": {"type": "url" | "base64"} as source}:
            url = source.get("url") or f"data:{source['media_type']};base64,{source['data']}"
            return ImageUrlContentPart(image_url=ImageUrlSource(url=url))
    raise cannot_carry(f"content of type {part['type']!r}", "Send text, and images by URL or as base64.")


def user_or_system_message(role: str, content: Any) -> Message:
    if role not in ("user", "system", "developer"):
        raise cannot_carry(f"a message with the role {role!r}")
    return (UserMessage if role == "user" else SystemMessage)(content=read_content(content))


def asked(
    body: Json,
    messages: list[Message],
    tools: list[Tool],
    *,
    read: Iterable[str],
    takes_reasoning: bool = True,
    **shaping: Any,
) -> Asked:
    """`read` are the keys of the body that have been dealt with."""
    if not messages:
        raise Refusal("The request has no messages.")
    sampling = {name: value for name, value in shaping.items() if value not in (None, SHAPING[name])}
    known = _SET_ASIDE.union(read)
    left_out = [name for name, value in body.items() if value and name not in known]
    if any(tool.get("function", tool).get("strict") for tool in body.get("tools") or ()):
        left_out.append("a tool's strict")
    return Asked(Request(messages=messages, tools=tools, sampling=sampling), left_out, takes_reasoning)


def refuse_keys(body: Json, *names: str, advice: str = "") -> None:
    for name in names:
        if body.get(name):
            raise cannot_carry(name, advice)


def function_tool(
    kind: Any, described: Json, schema_key: str = "parameters", also: tuple[str | None, ...] = ()
) -> Tool:
    if kind not in ("function", *also):
        raise cannot_carry(f"a tool of type {kind!r}", "Offer only functions that the program runs itself.")
    description, schema = described.get("description") or "", described.get(schema_key) or {}
    return Tool(name=described["name"], description=description, parameters=schema)


def receipt_state(signatures: Iterable[Any]) -> list[Json]:
    """The last receipt that a program has sent back, as a message's `provider_state`."""
    given = list(filter(None, signatures))
    if not all(signature.startswith(RECEIPT) for signature in given):
        raise cannot_carry("signed reasoning that came from elsewhere")
    return [{"receipt": signature} for signature in given[-1:]]


def server_event(payload: Json) -> bytes:
    name = f"event: {payload['type']}\n" if "type" in payload else ""
    return f"{name}data: {json.dumps(payload)}\n\n".encode()


def assistant_message(text: str | None, thoughts: Iterable[Any], calls: Any, state: list[Json]) -> AssistantMessage:
    return AssistantMessage(
        content=text or None,
        reasoning_content="\n\n".join(filter(None, thoughts)) or None,
        tool_calls=calls or None,
        provider_state=state or None,
    )


def finish_reason(cut: bool, called_tools: bool) -> FinishReason:
    """Told from the message, since some servers say "stop" after a tool call."""
    if cut:
        return "length"
    return "tool_calls" if called_tools else "stop"


def stop_strings(stop: Any) -> list[str]:
    return [stop] if isinstance(stop, str) else list(stop or ())


def parse_object(text: str) -> Json | None:
    try:
        value = pydantic_core.from_json(text, allow_inf_nan=False)
    except (ValueError, TypeError):
        return None
    return value if isinstance(value, dict) else None


def arguments_object(arguments: str) -> Json:
    parsed = parse_object(arguments)
    if parsed is not None:
        return parsed
    return {"invalid_arguments": arguments} if arguments.strip() else {}


def arguments_text(arguments: str) -> str:
    """Sound arguments stay byte for byte as they were, which keeps the server's prompt cache valid."""
    return arguments if parse_object(arguments) is not None else json.dumps(arguments_object(arguments))


def plain_name(name: str) -> str:
    """The nearest name of a tool that every endpoint takes."""
    return re.sub(r"[^A-Za-z0-9_-]", "_", name)[:64] or "_"


def text_in(parts: Any) -> str:
    """The text of an OpenAI message's content, refusals included."""
    if isinstance(parts, str):
        return parts
    return "".join(part.get("text") or part.get("refusal") or "" for part in parts)


def without_nulls(fields: Json) -> Json:
    return {key: value for key, value in fields.items() if value is not None}


def nest(settings: Json, key: str, **values: Any) -> None:
    # A new dict, because the one that is there is shared by every request of the run.
    settings[key] = {**settings.get(key, {}), **values}


def type_of(value: Any) -> Any:
    return value.get("type") if isinstance(value, dict) else None


def of_type(items: Iterable[Json], *types: str) -> list[Json]:
    return [item for item in items if item.get("type") in types]


def flat(value: Any) -> Any:
    """`{"type": "x", "x": {...}}` as `{"type": "x", ...}`."""
    kind = type_of(value)
    return {"type": kind, **value[kind]} if kind and isinstance(value.get(kind), dict) else value


def read_openai_usage(usage: Json | None, input_key: str, output_key: str) -> Usage | None:
    """OpenAI's two dialects count alike, under different names. Their input includes cache reads."""
    # No prompt has 0 tokens: that is how some servers say that they did not count.
    if not usage or not usage.get(input_key) or usage.get(output_key) is None:
        return None
    read, written = usage[input_key], usage[output_key]
    details = usage.get(f"{input_key}_details") or {}
    cached = details.get("cached_tokens")
    reasoning = (usage.get(f"{output_key}_details") or {}).get("reasoning_tokens")
    # Gemini and xAI bill reasoning, and count it in the total, but leave it out of the completion.
    unlisted = (usage.get("total_tokens") or 0) - read - written
    if unlisted > 0 and unlisted != cached and reasoning in (None, unlisted):
        written, reasoning = written + unlisted, unlisted
    counted = Usage(
        prompt_tokens=max(0, read - (cached or 0)),
        completion_tokens=written,
        cached_input_tokens=cached,
        reasoning_tokens=reasoning,
        cost=reported_cost(usage),
    )
    return with_cache_writes(counted, details.get("cache_write_tokens"))


def with_cache_writes(usage: Usage, written: int | None, for_an_hour: int | None = None) -> Usage:
    if not written:
        return usage
    written = max(0, min(written, usage.prompt_tokens))
    return CacheWriteUsage(**dict(usage), written=written, written_for_an_hour=max(0, min(for_an_hour or 0, written)))


def write_openai_usage(usage: Usage, input_key: str, output_key: str) -> Json:
    return {
        input_key: usage.input_tokens,
        output_key: usage.completion_tokens,
        "total_tokens": usage.total_tokens,
        f"{input_key}_details": {"cached_tokens": usage.cached_input_tokens or 0},
        f"{output_key}_details": {"reasoning_tokens": usage.reasoning_tokens or 0},
    }


def reported_cost(usage: Json) -> float | None:
    """With the user's own key for the provider, OpenRouter's `cost` is only its fee."""
    cost = _price(usage.get("cost"))
    if cost is None or not usage.get("is_byok"):
        return cost
    upstream = _price((usage.get("cost_details") or {}).get("upstream_inference_cost"))
    return None if upstream is None else cost + upstream


def _price(cost: object) -> float | None:
    """None for what is no price, such as NaN, or so large that a sum of them could overflow."""
    return cost if isinstance(cost, int | float) and 0 <= cost < 1e100 else None
