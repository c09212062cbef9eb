"""Two ways to post a body: through an httpx transport, or through the user's own openai client."""

import asyncio
import base64
import inspect
import json
import weakref
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

import httpx
import pydantic_core

from vfnb.models.dialects.base import Dialect, Json
from vfnb.models.http.address import Address, public_url
from vfnb.models.http.transport import PooledTransport
from vfnb.records.errors import ConfigError
from vfnb.support.jsonable import jsonable
from vfnb.support.secrets import remember
from vfnb.support.version import __version__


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
