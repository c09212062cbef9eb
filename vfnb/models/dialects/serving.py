"""What a dialect implements in order to answer requests, as the proxy does, and the parts that they share."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from vfnb.models.dialects.base import Json
from vfnb.records.calls import FinishReason, Request, Usage
from vfnb.records.messages import AssistantMessage, Content, ContentPart, Message, Tool

RECEIPT = "vfnb-"
"""Starts what a program is given in place of a signature. The signed state itself stays on the trace."""

# The run's sampling takes the place of the first line. The rest do not bear on the reply.
_SET_ASIDE = frozenset(
    "model temperature top_p top_k seed max_tokens max_completion_tokens max_output_tokens frequency_penalty "  # noqa: SIM905
    "presence_penalty reasoning reasoning_effort thinking verbosity "
    "stream stream_options user metadata store service_tier safety_identifier prompt_cache_key "
    "prompt_cache_retention cache_control".split()
)
_USUAL = {"tool_choice": "auto", "parallel_tool_calls": True, "response_format": {"type": "text"}, "stop": []}


class Refusal(Exception):
    """An HTTP error for the program."""

    def __init__(self, message: str, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code = status, code


def cannot_carry(what: str, advice: str = "") -> Refusal:
    return Refusal(f"vfnb cannot pass {what} on to the model. {advice}".strip())


@dataclass
class Asked:
    """The request's `sampling` is only what the program's parsing depends on, in chat completions' form."""

    request: Request
    left_out: list[str] = field(default_factory=list)
    takes_reasoning: bool = True


@dataclass(frozen=True)
class Reply:
    message: AssistantMessage
    finish_reason: FinishReason
    usage: Usage
    model: str
    id: str
    receipt: str
    created: int


class Front(ABC):
    """`parse` need not check shapes: the server takes KeyError, TypeError and the like for a malformed request."""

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


def server_event(payload: Json) -> bytes:
    name = f"event: {payload['type']}\n" if "type" in payload else ""
    return f"{name}data: {json.dumps(payload)}\n\n".encode()


def asked(body: Json, read: Iterable[str], messages: list[Message], tools: list[Tool], **shaping: Any) -> Asked:
    """`read` are the keys of the body that have been dealt with."""
    if not messages:
        raise Refusal("The request has no messages.")
    sampling = {name: value for name, value in shaping.items() if value not in (None, _USUAL[name])}
    known = _SET_ASIDE.union(read)
    left_out = [name for name, value in body.items() if value and name not in known]
    if any(tool.get("function", tool).get("strict") for tool in body.get("tools") or ()):
        left_out.append("a tool's strict")
    return Asked(Request(messages=messages, tools=tools, sampling=sampling), left_out)


def refuse_keys(body: Json, *names: str, advice: str = "") -> None:
    for name in names:
        if body.get(name):
            raise cannot_carry(name, advice)


def function_tool(kind: Any, described: Json, schema_key: str = "parameters") -> Tool:
    if kind != "function":
        raise cannot_carry(f"a tool of type {kind!r}", "Offer only functions that the program runs itself.")
    description, schema = described.get("description") or "", described.get(schema_key) or {}
    return Tool(name=described["name"], description=description, parameters=schema)


def content_of(parts: list[ContentPart]) -> Content:
    """Programs switch between text and a list of one text, which must not count as an edit."""
    if not parts:
        return ""
    return parts[0].text if len(parts) == 1 and parts[0].type == "text" else parts


def receipt_state(signature: Any) -> list[Json] | None:
    if not signature:
        return None
    if not signature.startswith(RECEIPT):
        raise cannot_carry("signed reasoning that came from elsewhere")
    return [{"receipt": signature}]
