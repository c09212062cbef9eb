"""The backend for a model behind an HTTP endpoint: making a request, and reading the reply or the failure."""

import email.utils
import json
import re
import time
from collections.abc import Iterator, Mapping
from typing import Any

import pydantic_core
import yarl

from vfnb.models import ollama
from vfnb.models.address import Address, public_url
from vfnb.models.connection import Backend, Crowded, current_conversation, is_transient_status
from vfnb.models.dialects import responses
from vfnb.models.dialects.base import DialectClient, Json, plain_name
from vfnb.models.transport import Answer, ClientTransport, PooledTransport
from vfnb.records.calls import Request, Response
from vfnb.records.errors import ContextLengthError, EndpointError, ProviderError
from vfnb.records.messages import AssistantMessage, Message
from vfnb.support.jsonable import jsonable
from vfnb.support.keys import redact
from vfnb.support.text import one_line

LONGEST_RETRY_AFTER = 15 * 60

_STREAM_START = re.compile(rb"(\xef\xbb\xbf)?\s*(data|event|id|retry|):")
_TOOL_NAME_FIELD = re.compile(r"(function|tool_?use|input\[\d+\])\.name", re.IGNORECASE)
_CONTEXT = re.compile(
    r"context[ _-](length|window|size|limit)|maximum (model|prompt|input) length|max_model_len|max_seq_len"
    r"|(prompt|input|request|conversation) (is |was )?too long|too many (input )?tokens|exceed_context_size"
    r"|input token count.*exceeds|reduce the length of the messages|`?inputs`? tokens \+ `?max_new_tokens"
    r"|input length.{0,40}exceeds|range of input length|exceeded model token limit",
    re.IGNORECASE,
)
# A server's own failure may speak of the context too, so there only an error code says that the request is too long.
_CONTEXT_CODE = re.compile(r'"(code|type)": ?"(context_length_exceeded|exceed_context_size_error)"')
# For an error with no status: words that say that the request passed a limit, and do not merely name the limit.
_OVERFLOW = re.compile(
    r"maximum (context|model|prompt|input) length|exceeds? the (\w+ ){0,2}context|(prompt|input) (is )?too long",
    re.IGNORECASE,
)
# Where Ollama, llama.cpp, Groq and vLLM begin to quote the model or the request, which may speak of anything.
_QUOTATION = re.compile(r"""raw='|Failed to parse input at pos|["'](failed_generation|input)["']:""")
_QUOTA = re.compile(
    r"insufficient[ _](quota|credits?|balance|funds)|billing_(hard_limit|not_active|error)|credit balance"
    r"|budget has been exceeded|spend(ing)? limit|reached your specified .*usage limits"
    # Google says this for a per-minute limit as well, and then names the time to wait.
    r"|exceeded your current quota(?!(?s:.*)retry ?(in|delay))",
    re.IGNORECASE,
)
_UNKNOWN_MODEL = re.compile(
    r"model_not_found|invalid[ _]model|(unknown|no such) model|not a valid model"
    r"|\bmodel\b\s*\S*\s*(does not exist|(was |is )?not found)",
    re.IGNORECASE,
)
_WANTS_RESPONSES = re.compile(r"(use|only supported in|only available in) (the )?/?v1/responses", re.IGNORECASE)
# OpenRouter holds credit back for each request under way.
_CREDIT_HELD = re.compile(r"in[ _-]flight", re.IGNORECASE)
_VENDORS_HOSTS = ("api.openai.com", "api.anthropic.com")
_BAD_KEY = re.compile(r"(invalid|incorrect)[ _]api[ _]key|api key not valid", re.IGNORECASE)
_ONE_REQUEST = re.compile(r"moderat|flagged|content[ _](policy|filter)|safety", re.IGNORECASE)
_STATUS_OF_TYPE = {
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
    "overloaded_error": 529,
    "authentication_error": 401,
    "permission_error": 403,
    "not_found_error": 404,
}
# The Responses API's codes for a request that can never succeed.
_HOPELESS_CODE = re.compile(r"invalid_\w+|\w*image\w*|\w+_policy(_violation)?|data_residency_mismatch")


class HttpBackend(Backend):
    """The backend for an endpoint. It makes single attempts, and gives each failure a type and, if it can, a fix."""

    def __init__(
        self, dialect: DialectClient, address: Address, client: Any, stream: bool, silence_seconds: float | None
    ) -> None:
        self.endpoint = dialect.path
        self._dialect, self._address, self._stream = dialect, address, stream
        self._route = address.route(dialect.path) if client is None else dialect.path
        self._has_answered = False
        self._responses = responses.Client(dialect.model, dialect.host)
        self._responses_route = self._responses.path if client else address.route(self._responses.path)
        # Whether the requests with tools (True), and those with none (False), have been sent on to /responses.
        self._moved: set[bool] = set()
        self._ollama = ollama.CutCheck(self._send_beside) if client is None else None
        if client is None:
            self._transport: PooledTransport | ClientTransport = PooledTransport(address, dialect, silence_seconds)
            self.max_in_flight = self._transport.max_connections
        else:
            self._transport = ClientTransport(client, address)
        self._sends_session = yarl.URL(self._transport.url).host not in _VENDORS_HOSTS

    def endpoint_for(self, request: Request) -> str | None:
        return self._responses.path if bool(request.tools) in self._moved else self.endpoint

    async def aclose(self) -> None:
        await self._transport.aclose()

    async def complete(self, request: Request) -> Response:
        return (await self._exchange(request))[0]

    async def _exchange(self, request: Request) -> tuple[Response, Json]:
        conversation = current_conversation.get()
        # A router keeps a conversation on the server that has its cache by this.
        headers = {"x-session-id": conversation.id} if conversation.id and self._sends_session else None
        while True:
            is_moved = bool(request.tools) in self._moved
            dialect, route = (self._responses, self._responses_route) if is_moved else (self._dialect, self._route)
            body = dialect.encode(request, self._stream, conversation)
            answer = await self._transport.send(route, body, headers)
            if answer.status == 200:
                response, payload = self._read(answer, dialect)
                if self._ollama and payload.get("system_fingerprint") == ollama.FINGERPRINT:
                    await self._ollama.check(body, response)
                return response, payload
            refusal = self._classify(answer.status, answer.body[:20_000].decode(errors="replace"), answer)
            if is_moved:
                refusal.args = (f"{refusal} This was at /responses, to which its chat completions referred.",)
            refusal.should_retry = _should_retry(answer)
            if dialect.path == "/chat/completions" and _WANTS_RESPONSES.search(str(refusal)):
                if self._address.chosen_dialect:
                    fix = 'Leave dialect= and tokens= out, or set dialect="responses".'
                    raise EndpointError(f"{refusal} {fix}", answer.status)
                self._moved.add(bool(request.tools))
                continue
            if answer.status not in (400, 422):
                raise refusal
            # The model may have called a tool by a name that the endpoint does not take back.
            renamed = [_with_plain_names(message) for message in request.messages]
            if _TOOL_NAME_FIELD.search(str(refusal)) and renamed != request.messages:
                request = request.model_copy(update={"messages": renamed})
            elif not dialect.adapt(body, refusal):
                raise refusal

    async def _send_beside(self, path: str, body: Json | None) -> Answer:
        """To a route that the server offers beside its /v1."""
        return await self._transport.send(self._address.route(path, at_root=True), body)

    def _read(self, answer: Answer, dialect: DialectClient) -> tuple[Response, Json]:
        try:
            # Told by the body, since some servers ignore `stream` or mislabel what they send.
            if _STREAM_START.match(answer.body):
                payload = dialect.assemble(self._checked(event, answer) for event in _parse_events(answer.body))
            else:
                payload = parse_reply(answer.body)
            response = dialect.decode(self._checked(payload, answer))
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise self._malformed(answer, error) from None
        self._has_answered = True
        return response, payload

    def _checked(self, payload: Json, answer: Answer) -> Json:
        """Raise the error, if any, that is inside a 200 response or an event of a stream."""
        if not (payload.get("error") or payload.get("type") == "error" or payload.get("object") == "error"):
            return payload
        error = payload.get("error") or payload
        fields = error if isinstance(error, dict) else {}
        codes = [str(fields.get(key)) for key in ("code", "status", "status_code", "type")]
        numeric = [int(code) for code in codes if re.fullmatch(r"[45]\d\d", code)]
        named = [_STATUS_OF_TYPE[code] for code in codes if code in _STATUS_OF_TYPE]
        text = json.dumps({"error": error})
        is_hopeless = any(map(_HOPELESS_CODE.fullmatch, codes)) or _OVERFLOW.search(_unquoted(text))
        status = next(iter([*numeric, *named]), 400 if is_hopeless else 502)
        raise self._classify(status, text, answer)

    def _malformed(self, answer: Answer, error: Exception) -> ProviderError:
        start = one_line(redact(answer.body[:2000].decode(errors="replace")), 200)
        if not self._has_answered and re.match(r"<(!doctype )?html", start, re.IGNORECASE) and len(answer.body) > 2000:
            return EndpointError(f"{self._transport.url} is a web page, not an API. base_url usually ends in /v1.", 502)
        return ProviderError(f"{self._transport.url} sent a malformed reply ({type(error).__name__}): {start}", 502)

    def _classify(self, status: int, text: str, answer: Answer) -> ProviderError:
        if 300 <= status < 400:
            target = public_url(answer.headers.get("location", "")).removeprefix("://")
            return EndpointError(f"{self._transport.url} redirects to {target}. Set base_url to that.", status)
        said = f"{self._transport.url} answered {status}: {one_line(redact(_message_in(text)), 600).rstrip('.')}."
        text, retry_after = _unquoted(text), _retry_after(answer.headers)
        if status == 402 and _CREDIT_HELD.search(text):
            return ProviderError(said, 429, retry_after)
        if status == 402 or _QUOTA.search(text):
            return EndpointError(f"{said} The quota or credit is spent; top it up.", status)
        if retry_after is not None and retry_after > LONGEST_RETRY_AFTER:
            return EndpointError(f"{said} Its Retry-After asks for a wait of {retry_after / 3600:.1f} hours.", status)
        # OpenAI's 429 for a request that alone is more than a minute's tokens. No wait helps.
        if status == 429 and "request too large for" in text.lower():
            return ProviderError(said, 413)
        # llama.cpp's slots share one cache. When that fills, it ends every request under way, however short.
        if "context size has been exceeded" in text.lower():
            why = "Requests that ran together filled the server's cache: lower concurrency=, or give it more context."
            return Crowded(f"{said} {why}", status)
        if _CONTEXT_CODE.search(text) or (not is_transient_status(status) and _CONTEXT.search(text)):
            return ContextLengthError(said, status)
        if _should_retry(answer):
            return ProviderError(said, status, retry_after)
        first_contact = not self._has_answered and not _ONE_REQUEST.search(text)
        if status == 401 or (status == 403 and first_contact) or (status == 400 and _BAD_KEY.search(text)):
            fix = (
                "Check the key, and that it may use this model. OPENAI_API_KEY and ANTHROPIC_API_KEY go only to their "
                "own hosts; for another, pass api_key= or api_key_var= to vf.Model."
            )
        elif status == 407:
            fix = "The proxy wants a user name and password: put them in the proxy variable's URL."
        elif first_contact and (status in (404, 405) or (status in (400, 422) and _UNKNOWN_MODEL.search(text))):
            fix = (
                f"Check the model's name, {self._dialect.model!r}, against the server's /models, "
                "base_url (it usually ends in /v1), and the dialect."
            )
        else:
            return ProviderError(said, status, retry_after)
        return EndpointError(f"{said} {fix}", status)


def _with_plain_names(message: Message) -> Message:
    if not isinstance(message, AssistantMessage) or not message.tool_calls:
        return message
    calls = [call.model_copy(update={"name": plain_name(call.name)}) for call in message.tool_calls]
    return message.model_copy(update={"tool_calls": calls})


def parse_reply(document: bytes) -> Any:
    try:
        return pydantic_core.from_json(document)
    except ValueError:
        # A reply cut inside a character has a lone surrogate or broken UTF-8, and is still worth keeping.
        return jsonable(json.loads(document.decode("utf-8-sig", errors="replace"), strict=False))


def _parse_events(stream: bytes) -> Iterator[Json]:
    data: list[bytes] = []
    for line in [*stream.removeprefix(b"\xef\xbb\xbf").splitlines(), b""]:
        if line.startswith(b"data:"):
            data.append(line[5:])
        elif not line and data:
            document, data = b"\n".join(data).strip(), []
            if document and document != b"[DONE]":
                yield parse_reply(document)


def _unquoted(text: str) -> str:
    return _QUOTATION.split(text, maxsplit=1)[0]


def _message_in(text: str) -> str:
    try:
        found: Any = json.loads(text)
    except (ValueError, RecursionError):
        return text or "(no text)"
    found = found[0] if isinstance(found, list) and found else found
    match found:
        # OpenRouter has one message for every upstream error, and the provider's own body beside it.
        case {"error": {"message": str(message), "metadata": {"raw": str(raw)}}}:
            return f"{message}: {_message_in(raw)}"
    for key in ("error", "message", "detail"):
        if isinstance(found, dict) and found.get(key):
            found = found[key]
    return found if isinstance(found, str) else text


def _should_retry(answer: Answer) -> bool | None:
    return {"true": True, "false": False}.get(answer.headers.get("x-should-retry", ""))


def _retry_after(headers: Mapping[str, str]) -> float | None:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        if re.fullmatch(r"\d*\.?\d+", headers.get(name, "")):
            return float(headers[name]) * unit
    date = email.utils.parsedate_tz(headers.get("retry-after", ""))
    return max(0.0, email.utils.mktime_tz(date) - time.time()) if date else None
