"""What every dialect implements, and the translations that several of them share."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

import pydantic_core

from vfnb.records.calls import FinishReason, Request, Response, Usage
from vfnb.records.errors import ProviderError
from vfnb.records.messages import AssistantMessage, Message

_NAME_FIELD = re.compile(r"(function|tool_?use|input\[\d+\])\.name", re.IGNORECASE)


# Anthropic requires a cap. This one leaves room for thinking, and its SDK allows it without streaming.
ANTHROPIC_MAX_TOKENS = 16_384

_ANTHROPIC_CHOICES = {"auto": "auto", "none": "none", "required": "any"}

Json = dict[str, Any]

_COMPLAINT = r"(unsupported|not (supported|permitted|allowed)|unknown|unrecognized|unexpected|extra_forbidden)"


def parse_object(text: str) -> Json | None:
    try:
        value = pydantic_core.from_json(text, allow_inf_nan=False)
    except (ValueError, TypeError):
        return None
    return value if isinstance(value, dict) else None


def arguments_object(arguments: str) -> Json:
    if (parsed := parse_object(arguments)) is not None:
        return parsed
    return {"invalid_arguments": arguments} if arguments.strip() else {}


def arguments_text(arguments: str) -> str:
    """Sound arguments stay byte for byte as they were, which keeps the server's prompt cache valid."""
    return arguments if parse_object(arguments) is not None else json.dumps(arguments_object(arguments))


def plain_name(name: str) -> str:
    """The nearest name that every endpoint takes."""
    return re.sub(r"[^A-Za-z0-9_-]", "_", name)[:64] or "_"


def with_plain_names(request: Request, refusal: ProviderError) -> Request | None:
    """The request to send in its place, or None if such a name is not why it was refused."""
    if not _NAME_FIELD.search(str(refusal)):
        return None
    messages = [_renamed(message) for message in request.messages]
    return None if messages == request.messages else request.model_copy(update={"messages": messages})


def _renamed(message: Message) -> Message:
    if not isinstance(message, AssistantMessage) or not message.tool_calls:
        return message
    calls = [call.model_copy(update={"name": plain_name(call.name)}) for call in message.tool_calls]
    return message.model_copy(update={"tool_calls": calls})


def drop_tool_settings(body: Json) -> None:
    """Servers refuse them in a request with no tools, and a run's sampling also reaches the roles that have none."""
    body.pop("tool_choice", None)
    body.pop("parallel_tool_calls", None)


def responses_settings(sampling: Json) -> Json:
    settings = dict(sampling)
    if "max_tokens" in settings:
        settings["max_output_tokens"] = settings.pop("max_tokens")
    if "reasoning_effort" in settings:
        _nest(settings, "reasoning", effort=settings.pop("reasoning_effort"))
    if "verbosity" in settings:
        _nest(settings, "text", verbosity=settings.pop("verbosity"))
    if "response_format" in settings:
        _nest(settings, "text", format=_flat(settings.pop("response_format")))
    if "tool_choice" in settings:
        choice = settings["tool_choice"] = _flat(settings["tool_choice"])
        if _kind(choice) == "allowed_tools":
            settings["tool_choice"] = choice | {"tools": [_flat(tool) for tool in choice["tools"]]}
    return settings


def anthropic_settings(sampling: Json) -> Json:
    settings = dict(sampling)
    # A thinking budget is spent out of the cap, and must be below it.
    budget = settings["thinking"].get("budget_tokens", 0) if _kind(settings.get("thinking")) else 0
    settings.setdefault("max_tokens", ANTHROPIC_MAX_TOKENS + budget)
    if "stop" in settings:
        stop = settings.pop("stop")
        settings["stop_sequences"] = [*settings.get("stop_sequences", ()), *([stop] if isinstance(stop, str) else stop)]
    if "reasoning_effort" in settings:
        _nest(settings, "output_config", effort=settings.pop("reasoning_effort"))
    if _kind(settings.get("response_format")) == "json_schema":
        schema = _flat(settings.pop("response_format")).get("schema")
        _nest(settings, "output_config", format={"type": "json_schema", "schema": schema})
    if "tool_choice" in settings:
        settings["tool_choice"] = _anthropic_choice(settings["tool_choice"])
    if not settings.pop("parallel_tool_calls", True):
        choice = settings.get("tool_choice", {"type": "auto"})
        if _kind(choice) not in (None, "none"):
            settings["tool_choice"] = choice | {"disable_parallel_tool_use": True}
    return settings


def _anthropic_choice(choice: Any) -> Any:
    if isinstance(choice, str):
        return {"type": _ANTHROPIC_CHOICES.get(choice, choice)}
    return _flat(choice) | {"type": "tool"} if _kind(choice) == "function" else choice


def _nest(settings: Json, key: str, **values: Any) -> None:
    # A new dict, because the one that is there is shared by every request of the run.
    settings[key] = {**settings.get(key, {}), **values}


def _kind(value: Any) -> Any:
    return value.get("type") if isinstance(value, dict) else None


def _flat(value: Any) -> Any:
    """`{"type": "x", "x": {...}}` as `{"type": "x", ...}`."""
    kind = _kind(value)
    return {"type": kind, **value[kind]} if kind and isinstance(value.get(kind), dict) else value


def openai_usage(usage: Json | None, input_key: str, output_key: str) -> Usage | None:
    """OpenAI's two dialects count alike, under different names. Their input includes cache reads."""
    # No prompt has 0 tokens: that is how some servers say that they did not count.
    if not usage or not usage.get(input_key) or usage.get(output_key) is None:
        return None
    read, written = usage[input_key], usage[output_key]
    cached = (usage.get(f"{input_key}_details") or {}).get("cached_tokens")
    reasoning = (usage.get(f"{output_key}_details") or {}).get("reasoning_tokens")
    # Gemini and xAI bill reasoning, and count it in the total, but leave it out of the completion.
    unlisted = (usage.get("total_tokens") or 0) - read - written
    if unlisted > 0 and unlisted != cached and reasoning in (None, unlisted):
        written, reasoning = written + unlisted, unlisted
    return Usage(
        prompt_tokens=max(0, read - (cached or 0)),
        completion_tokens=written,
        cached_input_tokens=cached,
        reasoning_tokens=reasoning,
        cost=_cost(usage.get("cost")),
    )


def anthropic_usage(usage: Json | None) -> Usage | None:
    """Anthropic's input leaves out both cache reads and cache writes."""
    if not usage or usage.get("input_tokens") is None or usage.get("output_tokens") is None:
        return None
    counted = Usage(
        prompt_tokens=usage["input_tokens"] + (usage.get("cache_creation_input_tokens") or 0),
        completion_tokens=usage["output_tokens"],
        cached_input_tokens=usage.get("cache_read_input_tokens"),
        reasoning_tokens=(usage.get("output_tokens_details") or {}).get("thinking_tokens"),
        cost=_cost(usage.get("cost")),
    )
    return counted if counted.input_tokens else None


def _cost(value: Any) -> float | None:
    return value if isinstance(value, int | float) else None


class Dialect(ABC):
    """Translates requests and replies for one run.

    `decode` and `assemble` need not check shapes: the caller treats KeyError, TypeError and the like as a
    malformed reply, and retries.
    """

    path: str

    def __init__(self, model: str, host: str) -> None:
        self.model = model
        self.host = host

    def headers(self, api_key: str | None) -> dict[str, str]:
        return {"authorization": f"Bearer {api_key}"} if api_key else {}

    @abstractmethod
    def encode(self, request: Request, stream: bool) -> Json:
        """The request's body."""

    @abstractmethod
    def decode(self, payload: Json) -> Response:
        """The reply in a whole response body."""

    @abstractmethod
    def assemble(self, events: Iterable[Json]) -> Json:
        """The body that a stream of events adds up to. A stream that stops short is a ProviderError."""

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


def finish_reason(cut: bool, called_tools: bool) -> FinishReason:
    """Told from the message, since some servers say "stop" after a tool call."""
    return "length" if cut else "tool_calls" if called_tools else "stop"


def stream_cut() -> ProviderError:
    return ProviderError("the stream ended before the reply did", 502)


def broken_off(why: object) -> ProviderError:
    return ProviderError(f"the server broke the reply off: {why}", 502)
