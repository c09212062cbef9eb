"""The backend for a model behind an HTTP endpoint: posting a request, and reading the reply or the failure.

A request goes through aiohttp's connection pool, or through the user's own OpenAI client.
"""

import asyncio
import contextlib
import email.utils
import functools
import inspect
import json
import os
import re
import socket
import ssl
import sys
import time
import urllib.request
import weakref
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

import aiohttp
import certifi
import pydantic_core
import yarl

from vfnb.models.address import Address, public_url
from vfnb.models.connection import Backend, Crowded, StaleConnection, Unreachable, is_transient_status
from vfnb.models.dialects.base import DialectClient, Json, plain_name
from vfnb.records.calls import Request, Response
from vfnb.records.errors import ConfigError, ContextLengthError, EndpointError, ProviderError, describe
from vfnb.records.messages import AssistantMessage, Message
from vfnb.support.jsonable import jsonable
from vfnb.support.keys import redact, remember
from vfnb.support.text import one_line
from vfnb.support.version import __version__

LONGEST_RETRY_AFTER = 15 * 60
_MAX_MEGABYTES = 128

_CONNECT_SECONDS = 15.0
# Shorter than the 5 s after which uvicorn, and so vLLM, closes an idle connection.
_KEEP_ALIVE_SECONDS = 4.0
# Left for the run's files, worker processes and the user's own code.
_SPARE_FILES = 32
# A used connection that breaks this soon was already closing, as llama-server's are after each stream. One that breaks
# later may have had a generation under way.
_CLOSING_SECONDS = 2.0

_STREAM_START = re.compile(rb"(\xef\xbb\xbf)?\s*(data|event|id|retry|):")
_TOOL_NAME_FIELD = re.compile(r"(function|tool_?use|input\[\d+\])\.name", re.IGNORECASE)
_CONTEXT = re.compile(
    r"context[ _-](length|window|size|limit)|maximum (model|prompt|input) length|max_model_len|max_seq_len"
    r"|(prompt|input|request|conversation) (is |was )?too long|too many (input )?tokens|exceed_context_size"
    r"|input token count.*exceeds|reduce the length of the messages|`?inputs`? tokens \+ `?max_new_tokens",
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

_reused_at: ContextVar[float | None] = ContextVar("reused_at", default=None)
_have_served: "weakref.WeakSet[Any]" = weakref.WeakSet()
_home_loops: "weakref.WeakKeyDictionary[Any, weakref.ref[asyncio.AbstractEventLoop]]" = weakref.WeakKeyDictionary()


class Answer(NamedTuple):
    """An HTTP response, read to its end."""

    status: int
    headers: Mapping[str, str]
    body: bytes


class HttpBackend(Backend):
    """The backend for an endpoint. It makes single attempts, and gives each failure a type and, if it can, a fix."""

    def __init__(
        self, dialect: DialectClient, address: Address, client: Any, stream: bool, silence_seconds: float | None
    ) -> None:
        self.endpoint = dialect.path
        self._dialect, self._address, self._stream = dialect, address, stream
        self._route = address.route(dialect.path) if client is None else dialect.path
        self._has_answered = False
        if client is None:
            self._transport: PooledTransport | ClientTransport = PooledTransport(address, dialect, silence_seconds)
            self.max_in_flight = self._transport.max_connections
        else:
            self._transport = ClientTransport(client, address)

    async def aclose(self) -> None:
        await self._transport.aclose()

    async def complete(self, request: Request) -> Response:
        return (await self._exchange(request))[0]

    async def _exchange(self, request: Request) -> tuple[Response, Json]:
        while True:
            body = self._dialect.encode(request, self._stream)
            answer = await self._transport.send(self._route, body)
            if answer.status == 200:
                return self._read(answer)
            refusal = self._classify(answer.status, answer.body[:20_000].decode(errors="replace"), answer)
            if answer.status not in (400, 422):
                raise refusal
            # The model may have called a tool by a name that the endpoint does not take back.
            renamed = [_with_plain_names(message) for message in request.messages]
            if _TOOL_NAME_FIELD.search(str(refusal)) and renamed != request.messages:
                request = request.model_copy(update={"messages": renamed})
            elif not self._dialect.adapt(body, refusal):
                raise refusal

    def _read(self, answer: Answer) -> tuple[Response, Json]:
        try:
            # Told by the body, since some servers ignore `stream` or mislabel what they send.
            if _STREAM_START.match(answer.body):
                payload = self._dialect.assemble(self._checked(event, answer) for event in _parse_events(answer.body))
            else:
                payload = parse_reply(answer.body)
            response = self._dialect.decode(self._checked(payload, answer))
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
    for key in ("error", "message", "detail"):
        if isinstance(found, dict) and found.get(key):
            found = found[key]
    return found if isinstance(found, str) else text


def _retry_after(headers: Mapping[str, str]) -> float | None:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        if re.fullmatch(r"\d*\.?\d+", headers.get(name, "")):
            return float(headers[name]) * unit
    date = email.utils.parsedate_tz(headers.get("retry-after", ""))
    return max(0.0, email.utils.mktime_tz(date) - time.time()) if date else None


class PooledTransport:
    """A pool of aiohttp connections to one server. It belongs to the event loop that it was made on."""

    def __init__(self, address: Address, dialect: DialectClient, silence_seconds: float | None) -> None:
        url = yarl.URL(address.url())
        self.url = public_url(address.url())
        self.max_connections = _connections_allowed()
        self._proxy = _proxy_for(url)
        headers = {"content-type": "application/json", "user-agent": f"vfnb/{__version__}"}
        if url.user or url.password:
            headers["authorization"] = aiohttp.encode_basic_auth(url.user or "", url.password or "")
            remember(headers["authorization"])
        # Given with each request, since aiohttp would send a session's default headers to the proxy too.
        self._headers = headers | dialect.headers(address.key()) | address.own_headers()
        self._target = functools.cache(lambda route: yarl.URL(route).with_user(None))
        uses_tls = url.scheme == "https" or (self._proxy or "").startswith("https")
        connector = _Pool(
            limit=self.max_connections or 0,
            ssl=_tls_context() if uses_tls else True,
            keepalive_timeout=_KEEP_ALIVE_SECONDS,
            socket_factory=_probing_socket,
        )
        self._session = aiohttp.ClientSession(
            connector=connector,
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_SECONDS, sock_read=silence_seconds),
            max_line_size=2**16,
            max_field_size=2**16,
        )

    async def send(self, route: str, body: Json | None) -> Answer:
        """POST the body to the URL `route`, or GET it if there is no body."""
        method, payload = ("GET", None) if body is None else ("POST", aiohttp.BytesPayload(_encode(body)))
        url, chunks, size = self._target(route), [], 0
        try:
            # A redirect is not followed, since it could carry the key to a host that the user did not name.
            async with self._session.request(
                method, url, data=payload, headers=self._headers, proxy=self._proxy, allow_redirects=False
            ) as response:
                _reused_at.set(None)
                async for chunk in response.content.iter_any():
                    chunks.append(chunk)
                    size += len(chunk)
                    if size > _MAX_MEGABYTES * 2**20:
                        raise ProviderError(f"the response is larger than {_MAX_MEGABYTES} MB; set max_tokens")
        except (aiohttp.ClientError, OSError) as error:
            raise self._no_answer(error) from None
        return Answer(response.status, response.headers, b"".join(chunks))

    def _no_answer(self, error: Exception) -> ProviderError:
        where = f"{self.url} through the proxy {public_url(self._proxy)}" if self._proxy else self.url
        # The text of a ClientResponseError holds the URL, with any credentials in it.
        if isinstance(error, aiohttp.ClientResponseError):
            cause = f"{error.status} {error.message}"
        else:
            # That of a timeout holds its query, where an escaped key would not be recognised and hidden.
            cause = re.sub(r"\?\S+", "", describe(getattr(error, "os_error", error)))
        if isinstance(
            error, aiohttp.ClientHttpProxyError | aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError
        ):
            return _cannot_connect(where, cause)
        if isinstance(error, TimeoutError):
            return ProviderError(f"{where}: the server was silent for too long", 504)
        is_hang_up = isinstance(error, aiohttp.ServerDisconnectedError | OSError)
        reused_at = _reused_at.get()
        was_closing = is_hang_up and reused_at is not None and time.monotonic() - reused_at < _CLOSING_SECONDS
        kind = StaleConnection if was_closing else ProviderError
        return kind(f"{where}: the connection broke: {cause}", 503)

    async def aclose(self) -> None:
        await self._session.close()


class _Pool(aiohttp.TCPConnector):
    """A connection pool that notes in `_reused_at` when a task was given a connection that had served before."""

    async def connect(self, *arguments: Any, **options: Any) -> aiohttp.connector.Connection:
        _reused_at.set(None)
        connection = await super().connect(*arguments, **options)
        if connection.protocol in _have_served:
            _reused_at.set(time.monotonic())
        _have_served.add(connection.protocol)
        return connection


def _proxy_for(url: yarl.URL) -> str | None:
    """Looked up once: aiohttp's `trust_env` would do it for each request, and send ~/.netrc passwords too."""
    proxies = urllib.request.getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    if not proxy or any(map(urllib.request.proxy_bypass, (f"{url.host}:{url.port}", url.host or ""))):
        return None
    parsed = yarl.URL(proxy if "://" in proxy else f"http://{proxy}")
    remember(parsed.password)
    if parsed.scheme not in ("http", "https"):
        raise ConfigError(
            f"The proxy variables name a {parsed.scheme} proxy, and only HTTP proxies are built in. Add {url.host} "
            "to NO_PROXY, or pass client=lambda: openai.AsyncOpenAI(...) to vf.Model."
        )
    return str(parsed)


def _tls_context() -> ssl.SSLContext:
    for variable in ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"):
        if bundle := os.environ.get(variable):
            try:
                return ssl.create_default_context(cafile=bundle, capath=os.environ.get("SSL_CERT_DIR") or None)
            except OSError as error:
                raise ConfigError(f"{variable} names {bundle}, which is not a certificate file: {error}") from None
    context = ssl.create_default_context()
    # Some builds of Python, as on macOS, find no certificates of the system's.
    context.load_verify_locations(certifi.where())
    return context


def _probing_socket(address: Any) -> socket.socket:
    """A socket with TCP keep-alive, so that a router does not forget it during a long silent generation."""
    connection = socket.socket(*address[:3])
    with contextlib.suppress(OSError):
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        # Each system has some of these.
        for name in ("TCP_KEEPIDLE", "TCP_KEEPALIVE", "TCP_KEEPINTVL"):
            if hasattr(socket, name):
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), 30)
    return connection


def _connections_allowed() -> int | None:
    """What the open-file limit leaves for connections; None where there is no such limit."""
    if sys.platform == "win32":
        return None
    import resource

    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if limit == resource.RLIM_INFINITY:
        return None
    in_use = len(os.listdir("/dev/fd")) if os.path.isdir("/dev/fd") else _SPARE_FILES
    return max(1, limit - in_use - _SPARE_FILES)


class ClientTransport:
    """A transport over the user's OpenAI client, which keeps its URL, key, proxy and timeout.

    Retrying stays with vfnb, so that every attempt is seen.
    """

    def __init__(self, client_or_factory: Any, address: Address) -> None:
        self._owned = callable(client_or_factory)
        client = client_or_factory() if self._owned else client_or_factory
        if not hasattr(client, "chat") or not inspect.iscoroutinefunction(getattr(client, "close", None)):
            raise ConfigError(
                f"client must be an openai.AsyncOpenAI or AsyncAzureOpenAI, or a function that makes one, "
                f"not {type(client).__name__}."
            )
        loop = asyncio.get_running_loop()
        if not self._owned and _home_loops.setdefault(client, weakref.ref(loop))() is not loop:
            raise ConfigError(
                "This client's connections belong to another event loop: `await`, vf.wait and asyncio.run each use "
                "their own. Pass a factory instead: vf.Model(name, client=lambda: AsyncOpenAI(...))."
            )
        self.url = public_url(str(client.base_url))
        remember(client.api_key if isinstance(client.api_key, str) else None)
        remember(*getattr(client, "_custom_headers", {}).values())
        self._client, self._unretried = client, client.with_options(max_retries=0)
        self._headers = address.own_headers()

    async def send(self, route: str, body: Json | None) -> Answer:
        """`route` is a dialect's path."""
        import openai

        resource = self._unretried.responses if route == "/responses" else self._unretried.chat.completions
        rest = json.loads(_encode(body))
        # `stream` stays in the rest, so that the client reads a stream to its end too, and wraps any failure in it.
        named = {name: rest.pop(name) for name in ("model", "messages", "input") if name in rest}
        try:
            response = await resource.with_raw_response.create(**named, extra_body=rest, extra_headers=self._headers)
        except openai.APIStatusError as error:
            return Answer(error.status_code, error.response.headers, error.response.content)
        except openai.APIConnectionError as error:
            cause = describe(error.__cause__ or error)
            # Matched by name, because openai's releases sit on either httpx or httpx2.
            if cause.startswith(("ConnectError", "ConnectTimeout")):
                raise _cannot_connect(self.url, cause) from None
            status = 504 if isinstance(error, openai.APITimeoutError) else 503
            raise ProviderError(f"{self.url}: the connection broke: {cause}", status) from None
        return Answer(response.status_code, response.headers, response.content)

    async def aclose(self) -> None:
        if self._owned:
            await self._client.close()


def _cannot_connect(where: str, cause: str) -> ProviderError:
    if "CERTIFICATE_VERIFY_FAILED" in cause:
        return EndpointError(f"The certificate of {where} is not trusted: {cause}. Set SSL_CERT_FILE to its CA's.", 503)
    fix = "Check that the server is running, base_url, and any proxy variables."
    return Unreachable(f"Cannot connect to {where}: {cause}. {fix}", 503)


def _encode(body: Json | None) -> bytes:
    try:
        return pydantic_core.to_json(body)
    except ValueError:
        return json.dumps(jsonable(body)).encode()
