"""Posts a request: through aiohttp's connection pool, or through the user's own client."""

import asyncio
import base64
import contextlib
import inspect
import json
import os
import socket
import ssl
import sys
import time
import urllib.request
import weakref
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

import aiohttp
import httpx
import pydantic_core
import yarl

from vfnb.models.dialects.base import Dialect, Json
from vfnb.models.http.address import Address, public_url
from vfnb.records.errors import ConfigError, ProviderError
from vfnb.support.jsonable import jsonable
from vfnb.support.text import remember
from vfnb.support.version import __version__

MAX_RESPONSE_BYTES = 128 * 2**20

_CONNECT_SECONDS = 15.0
# Shorter than the 5 s after which uvicorn, and so vLLM, closes an idle connection.
_KEEP_ALIVE_SECONDS = 4.0
# Left for the run's files, worker processes and the user's own code.
_SPARE_FILES = 32
# A used connection that breaks this soon was already closing, as llama-server's are after each stream. One that breaks
# later may have had a generation under way.
_CLOSING_SECONDS = 2.0

_reused_at: ContextVar[float | None] = ContextVar("reused_at", default=None)


class WasClosing(httpx.ReadError):
    """A kept connection broke as soon as it was used again, with no answer begun."""


class _Pool(aiohttp.TCPConnector):
    """Notes in `_reused_at` when the calling task was given a connection that had served before."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._have_served: weakref.WeakSet[Any] = weakref.WeakSet()

    async def connect(self, *arguments: Any, **options: Any) -> aiohttp.connector.Connection:
        _reused_at.set(None)
        connection = await super().connect(*arguments, **options)
        if connection.protocol in self._have_served:
            _reused_at.set(time.monotonic())
        else:
            self._have_served.add(connection.protocol)
        return connection


class PooledTransport(httpx.AsyncBaseTransport):
    """Sends requests to one URL. It belongs to the loop that it was made on."""

    def __init__(self, url: str, silence_seconds: float | None) -> None:
        self._url = yarl.URL(url)
        self.proxy = _proxy_for(self._url)
        self.max_connections = _connections_allowed()
        uses_tls = self._url.scheme == "https" or (self.proxy or "").startswith("https")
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

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        headers, payload = request.headers.multi_items(), aiohttp.BytesPayload(request.content)
        try:
            # A redirect is not followed, since it could carry the key to a host that the user did not name.
            async with self._session.request(
                request.method, self._url, data=payload, headers=headers, proxy=self.proxy, allow_redirects=False
            ) as response:
                _reused_at.set(None)
                body = await _read(response)
        except (aiohttp.ClientError, OSError) as error:
            raise _as_httpx_error(error) from error
        # aiohttp has already decompressed the body.
        kept = [(name, value) for name, value in response.raw_headers if name.lower() != b"content-encoding"]
        return httpx.Response(response.status, headers=kept, stream=httpx.ByteStream(body))

    async def aclose(self) -> None:
        await self._session.close()


async def _read(response: aiohttp.ClientResponse) -> bytes:
    chunks, size = [], 0
    while chunk := await response.content.readany():
        chunks.append(chunk)
        size += len(chunk)
        if size > MAX_RESPONSE_BYTES:
            raise ProviderError(f"the response is larger than {MAX_RESPONSE_BYTES // 2**20} MB; set max_tokens")
    return b"".join(chunks)


def _as_httpx_error(error: Exception) -> httpx.TransportError:
    if isinstance(error, aiohttp.ClientHttpProxyError):
        return httpx.ProxyError(f"the proxy answered {error.status} {error.message}")
    if isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError):
        cause = getattr(error, "os_error", None)
        if isinstance(cause, OSError) and not isinstance(cause, ssl.SSLError | socket.gaierror) and cause.errno:
            return httpx.ConnectError(os.strerror(cause.errno))
        return httpx.ConnectError(str(cause or "no answer in time"))
    if isinstance(error, TimeoutError):
        return httpx.ReadTimeout("the server was silent for too long")
    # The text of a ClientResponseError holds the URL, with any credentials in it.
    text = error.message if isinstance(error, aiohttp.ClientResponseError) else str(error)
    reused_at = _reused_at.get()
    is_hang_up = isinstance(error, aiohttp.ServerDisconnectedError | OSError)
    was_closing = is_hang_up and reused_at is not None and time.monotonic() - reused_at < _CLOSING_SECONDS
    return (WasClosing if was_closing else httpx.ReadError)(text or type(error).__name__)


def _proxy_for(url: yarl.URL) -> str | None:
    """Looked up once: aiohttp's `trust_env` would do it for each request, and send ~/.netrc passwords too."""
    proxies = urllib.request.getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    if (
        not proxy
        or urllib.request.proxy_bypass(f"{url.host}:{url.port}")
        or urllib.request.proxy_bypass(url.host or "")
    ):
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
    context = httpx.create_ssl_context()
    context.load_default_certs()
    return context


def _probing_socket(address: Any) -> socket.socket:
    """A socket with TCP keep-alive, so that a router does not forget it during a long silent generation."""
    connection = socket.socket(*address[:3])
    idle = getattr(socket, "TCP_KEEPIDLE", None) or getattr(socket, "TCP_KEEPALIVE", None)
    with contextlib.suppress(OSError):
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option in (idle, getattr(socket, "TCP_KEEPINTVL", None)):
            if option is not None:
                connection.setsockopt(socket.IPPROTO_TCP, option, 30)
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


class Answer(NamedTuple):
    status: int
    headers: Mapping[str, str]
    body: bytes


class Wire(ABC):
    """A failure to get an answer is an `httpx.TransportError`."""

    url: str
    """Safe to show."""
    has_key = True
    proxy: str | None = None
    max_connections: int | None = None

    @abstractmethod
    async def post(self, body: Json) -> Answer: ...

    @abstractmethod
    async def aclose(self) -> None: ...


class TransportWire(Wire):
    def __init__(
        self, address: Address, dialect: Dialect, silence_seconds: float | None, route: tuple[str, str] | None = None
    ) -> None:
        """`route` is a method and a URL, in place of the dialect's."""
        self._method, url = route or ("POST", address.route(dialect.path))
        target = httpx.URL(url)
        key, own_headers = address.key(), address.own_headers()
        self.url = public_url(address.url())
        self.has_key = bool(key or own_headers or target.userinfo)
        self._target = target.copy_with(userinfo=b"")
        headers = {"content-type": "application/json", "user-agent": f"vfnb/{__version__}"}
        self._headers = httpx.Headers(headers | _basic_auth(target) | dialect.headers(key) | own_headers)
        self._transport = PooledTransport(str(self._target), silence_seconds)
        self.proxy = self._transport.proxy and public_url(self._transport.proxy)
        self.max_connections = self._transport.max_connections

    async def post(self, body: Json) -> Answer:
        content = httpx.ByteStream(_encode(body) if body else b"")
        request = httpx.Request(self._method, self._target, headers=self._headers, stream=content)
        request.read()
        response = await self._transport.handle_async_request(request)
        return Answer(response.status_code, response.headers, b"".join(response.stream))  # type: ignore[arg-type]

    async def aclose(self) -> None:
        await self._transport.aclose()


def _basic_auth(url: httpx.URL) -> dict[str, str]:
    if not url.userinfo:
        return {}
    value = "Basic " + base64.b64encode(f"{url.username}:{url.password}".encode()).decode()
    remember(value)
    return {"authorization": value}


def _encode(body: Json) -> bytes:
    try:
        return pydantic_core.to_json(body)
    except ValueError:
        return json.dumps(jsonable(body)).encode()


_home_loops: "weakref.WeakKeyDictionary[Any, weakref.ref[asyncio.AbstractEventLoop]]" = weakref.WeakKeyDictionary()


class ClientWire(Wire):
    """Keeps the client's own URL, key, proxy and timeout. Retrying stays with vfnb, so that every attempt is seen."""

    def __init__(self, client_or_factory: Any, address: Address, path: str) -> None:
        self._owned = callable(client_or_factory)
        self._client = client = client_or_factory() if self._owned else client_or_factory
        _check_client(client)
        if not self._owned:
            _claim_for_this_loop(client)
        self.url = public_url(str(client.base_url))
        remember(client.api_key if isinstance(client.api_key, str) else None)
        remember(*getattr(client, "_custom_headers", {}).values())
        unretried = client.with_options(max_retries=0)
        resource = unretried.responses if path == "/responses" else unretried.chat.completions
        self._create = resource.with_streaming_response.create
        self._headers = address.own_headers()

    async def post(self, body: Json) -> Answer:
        import openai

        rest = json.loads(_encode(body))
        named = {name: rest.pop(name) for name in ("model", "messages", "input", "stream") if name in rest}
        try:
            async with self._create(**named, extra_body=rest, extra_headers=self._headers) as response:
                return Answer(response.status_code, response.headers, await response.read())
        except openai.APIStatusError as error:
            return Answer(error.status_code, error.response.headers, error.response.content)
        except Exception as error:
            raise _from_client_error(error, isinstance(error, openai.APIConnectionError)) from error

    async def aclose(self) -> None:
        if self._owned:
            await self._client.close()


def _from_client_error(error: Exception, wrapped: bool) -> Exception:
    # Matched by name, because openai's releases sit on either httpx or httpx2.
    cause = error.__cause__ if wrapped and error.__cause__ else error
    kinds = {kind.__name__ for kind in type(cause).__mro__}
    text = str(cause) or type(cause).__name__
    if kinds & {"ConnectError", "ConnectTimeout"}:
        return httpx.ConnectError(text)
    if "TimeoutException" in kinds:
        return httpx.ReadTimeout(text)
    return httpx.ReadError(text) if wrapped or "RequestError" in kinds else RuntimeError(f"the client raised {error!r}")


def _check_client(client: Any) -> None:
    if not hasattr(client, "chat") or not inspect.iscoroutinefunction(getattr(client, "close", None)):
        raise ConfigError(
            f"client must be an openai.AsyncOpenAI or AsyncAzureOpenAI, or a function that makes one, "
            f"not {type(client).__name__}."
        )


def _claim_for_this_loop(client: Any) -> None:
    loop = asyncio.get_running_loop()
    if _home_loops.setdefault(client, weakref.ref(loop))() is not loop:
        raise ConfigError(
            "This client's connections belong to another event loop: `await`, vf.wait and asyncio.run each use "
            "their own. Pass a factory instead: vf.Model(name, client=lambda: AsyncOpenAI(...))."
        )
