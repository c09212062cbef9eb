"""Sending a request: through aiohttp's connection pool, or through the user's own OpenAI client."""

import asyncio
import contextlib
import functools
import inspect
import ipaddress
import json
import os
import re
import socket
import ssl
import sys
import time
import urllib.request
import weakref
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

import aiohttp
import certifi
import pydantic_core
import truststore
import yarl

from vfnb.models.address import Address, public_url
from vfnb.models.connection import StaleConnection, Unreachable
from vfnb.models.dialects.base import DialectClient, Json
from vfnb.records.errors import ConfigError, EndpointError, ProviderError, describe
from vfnb.support.jsonable import jsonable
from vfnb.support.keys import remember
from vfnb.support.version import __version__

_MAX_MEGABYTES = 128

_CONNECT_SECONDS = 15.0
# Shorter than the 5 s after which uvicorn, and so vLLM, closes an idle connection.
_KEEP_ALIVE_SECONDS = 4.0
# Left for the run's files, worker processes and the user's own code.
_SPARE_FILES = 32
# A used connection that breaks this soon was already closing, as llama-server's are after each stream. One that breaks
# later may have had a generation under way.
_CLOSING_SECONDS = 2.0

_reused_at: ContextVar[float | None] = ContextVar("reused_at", default=None)
_have_served: "weakref.WeakSet[Any]" = weakref.WeakSet()
_home_loops: "weakref.WeakKeyDictionary[Any, weakref.ref[asyncio.AbstractEventLoop]]" = weakref.WeakKeyDictionary()


class Answer(NamedTuple):
    """An HTTP response, read to its end."""

    status: int
    headers: Mapping[str, str]
    body: bytes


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

    async def send(self, route: str, body: Json | None, headers: Mapping[str, str] | None = None) -> Answer:
        """POST the body to the URL `route`, or GET it if there is no body. The user's headers win over these."""
        headers = {**headers, **self._headers} if headers else self._headers
        method, payload = ("GET", None) if body is None else ("POST", aiohttp.BytesPayload(_encode(body)))
        url, chunks, size = self._target(route), [], 0
        try:
            # A redirect is not followed, since it could carry the key to a host that the user did not name.
            async with self._session.request(
                method, url, data=payload, headers=headers, proxy=self._proxy, allow_redirects=False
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
    if any(_is_in_range(url.host or "", entry.strip(" []")) for entry in proxies.get("no", "").split(",")):
        return None
    parsed = yarl.URL(proxy if "://" in proxy else f"http://{proxy}")
    remember(parsed.password)
    if parsed.scheme not in ("http", "https"):
        raise ConfigError(
            f"The proxy variables name a {parsed.scheme} proxy, and only HTTP proxies are built in. Add {url.host} "
            "to NO_PROXY, or pass client=lambda: openai.AsyncOpenAI(...) to vf.Model."
        )
    return str(parsed)


def _is_in_range(host: str, network: str) -> bool:
    try:
        return ipaddress.ip_address(host) in ipaddress.ip_network(network, strict=False)
    except ValueError:
        return False


def _tls_context() -> ssl.SSLContext:
    for variable in ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"):
        if bundle := os.environ.get(variable):
            try:
                return ssl.create_default_context(cafile=bundle, capath=os.environ.get("SSL_CERT_DIR") or None)
            except OSError as error:
                raise ConfigError(f"{variable} names {bundle}, which is not a certificate file: {error}") from None
    # On Linux, OpenSSL reads the system's store itself. truststore would read it again for each connection, in 20 ms.
    context = (
        ssl.create_default_context() if sys.platform == "linux" else truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    )
    # A slim container may have no store.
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

    async def send(self, route: str, body: Json | None, headers: Mapping[str, str] | None = None) -> Answer:
        """`route` is a dialect's path."""
        import openai

        resource = self._unretried.responses if route == "/responses" else self._unretried.chat.completions
        rest = json.loads(_encode(body))
        # `stream` stays in the rest, so that the client reads a stream to its end too, and wraps any failure in it.
        named = {name: rest.pop(name) for name in ("model", "messages", "input") if name in rest}
        headers = {**(headers or {}), **self._headers}
        try:
            response = await resource.with_raw_response.create(**named, extra_body=rest, extra_headers=headers)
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
    # The second is how truststore puts it.
    if "CERTIFICATE_VERIFY_FAILED" in cause or "SSLCertVerificationError" in cause:
        return EndpointError(f"The certificate of {where} is not trusted: {cause}. Set SSL_CERT_FILE to its CA's.", 503)
    fix = "Check that the server is running, base_url, and any proxy variables."
    return Unreachable(f"Cannot connect to {where}: {cause}. {fix}", 503)


def _encode(body: Json | None) -> bytes:
    try:
        return pydantic_core.to_json(body)
    except ValueError:
        return json.dumps(jsonable(body)).encode()
