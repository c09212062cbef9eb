"""One attempt at an HTTP endpoint."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import urlsplit

import httpx
import pydantic_core

from vfnb.models.connection import Backend
from vfnb.models.dialects.anthropic import AnthropicDialect
from vfnb.models.dialects.base import Dialect, Json, with_plain_names
from vfnb.models.dialects.chat import ChatDialect
from vfnb.models.dialects.responses import ResponsesDialect
from vfnb.models.http.address import Address
from vfnb.models.http.failures import Diagnosis
from vfnb.models.http.transport import Answer, ClientWire, TransportWire, Wire
from vfnb.records.calls import Request, Response
from vfnb.records.errors import ProviderError
from vfnb.records.messages import Tool
from vfnb.support.jsonable import jsonable

DIALECTS: dict[str, type[Dialect]] = {
    "chat_completions": ChatDialect,
    "responses": ResponsesDialect,
    "anthropic_messages": AnthropicDialect,
}

_STREAM_START = re.compile(rb"(\xef\xbb\xbf)?\s*(data|event|id|retry|):")


class HttpBackend(Backend):
    def __init__(
        self,
        name: str,
        address: Address,
        client: Any,
        stream: bool,
        silence_seconds: float | None,
        dialect: type[Dialect] | None = None,
    ) -> None:
        self._address = address
        self._client = client
        self._stream = stream
        self._silence_seconds = silence_seconds
        host = "" if client else urlsplit(address.url()).hostname or ""
        self._dialect = (dialect or DIALECTS[address.dialect])(name, host)
        self._wire: Wire | None = None
        self.endpoint = self._dialect.path

    async def open(self, tools: Sequence[Tool], sampling: dict[str, Any]) -> None:
        self._wire = self._new_wire()
        self._diagnosis = Diagnosis(self._wire, self._dialect.model)
        self.max_in_flight = self._wire.max_connections

    async def aclose(self) -> None:
        if self._wire:
            await self._wire.aclose()

    async def complete(self, request: Request) -> Response:
        assert self._wire is not None
        while True:
            body = self._dialect.encode(request, self._stream)
            try:
                answer = await self._wire.post(body)
            except httpx.TransportError as error:
                raise self._diagnosis.no_answer(error) from None
            if answer.status == 200:
                return self._read(answer)
            refusal = self._diagnosis.refusal(answer)
            if answer.status not in (400, 422):
                raise refusal
            if renamed := with_plain_names(request, refusal):
                request = renamed
            elif not self._dialect.adapt(body, refusal):
                raise refusal

    def _new_wire(self) -> Wire:
        if self._client is None:
            return TransportWire(self._address, self._dialect, self._silence_seconds)
        return ClientWire(self._client, self._address, self._dialect.path)

    def _read(self, answer: Answer) -> Response:
        try:
            # Told by the body, since some servers ignore `stream` or mislabel what they send.
            if _STREAM_START.match(answer.body):
                payload = self._dialect.assemble(self._checked(event, answer) for event in _events(answer.body))
            else:
                payload = _parse(answer.body)
            response = self._dialect.decode(self._checked(payload, answer))
        except ProviderError:
            raise
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise self._diagnosis.malformed(answer, error) from None
        self._diagnosis.has_answered = True
        return response

    def _checked(self, payload: Json, answer: Answer) -> Json:
        if payload.get("error") or payload.get("type") == "error" or payload.get("object") == "error":
            raise self._diagnosis.embedded(payload.get("error") or payload, answer)
        return payload


def _parse(document: bytes) -> Any:
    try:
        return pydantic_core.from_json(document)
    except ValueError:
        # A reply cut inside a character has a lone surrogate or broken UTF-8, and is still worth keeping.
        return jsonable(json.loads(document.decode("utf-8-sig", errors="replace"), strict=False))


def _events(stream: bytes) -> Iterator[Json]:
    """The JSON payloads of server-sent events."""
    data: list[bytes] = []
    for line in [*stream.removeprefix(b"\xef\xbb\xbf").splitlines(), b""]:
        if line.startswith(b"data:"):
            data.append(line[5:])
        elif not line and data:
            document, data = b"\n".join(data).strip(), []
            if document and document != b"[DONE]":
                yield _parse(document)
