"""The Model that users hold, and the connections that a run opens to it."""

import asyncio
import contextlib
import copy
import functools
import hashlib
import os
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, Self, get_args
from urllib.parse import urlsplit

from vfnb.models.address import Address, public_url
from vfnb.models.connection import Backend, Connection, EndpointLimit, FunctionBackend, Pace, Prices, parameter_names
from vfnb.models.dialects import DialectName, client_class
from vfnb.models.dialects.base import OPENAI
from vfnb.records.config import RetryConfig, as_config, merge_sampling
from vfnb.records.errors import ConfigError
from vfnb.records.messages import Tool
from vfnb.support.fingerprint import Depth, fingerprint, own_changes
from vfnb.support.notebook import Shown
from vfnb.support.text import printable

PLACES = {"local": "on this machine", "function": "from a function", "transformers": "in memory"}
DECISIVE = ("dialect", "tokens", "tokenizer", "weights")
"""The keys of `describe_model`, besides the name, kind and code, that decide what a reply is."""


@dataclass
class ModelSpec:
    """A Model's settings, apart from its name and sampling."""

    address: Address
    client: Any
    tokens: bool
    tokenizer: str | None
    stream: bool
    timeout: float
    retries: RetryConfig
    pace: Pace | None
    prices: Prices | None
    kind: str = "endpoint"
    """Or one of `PLACES`."""
    function: Callable[..., Any] | None = None
    weights: Any = None
    """The `InMemory` of `from_transformers`."""
    named: bool = True
    """False for a function model that was given no name, and so is known by its code."""


class Model(Shown):
    """A model behind an OpenAI-compatible or Anthropic endpoint. See also `Model.local` and `Model.from_function`.

    >>> Model("gpt-6-luna")  # OPENAI_API_KEY, and OPENAI_BASE_URL if it is set
    >>> Model("claude-sonnet-5-6")  # ANTHROPIC_API_KEY
    >>> Model("Qwen/Qwen3-8B", base_url="http://localhost:8000/v1", sampling={"temperature": 0.7})

    Args:
        base_url: Another server. It gets a key only if you name one with `api_key` or `api_key_var`.
        api_key_var: The name of the environment variable that holds the key, read when a run starts.
        headers: Sent with each request. As with a key, their values are never saved or shown.
        headers_from_env: Header names to the variables that hold their values, read when a run starts.
            They override `headers`, whatever the letter case.
        sampling: Sent with each request: temperature, max_tokens, and any other key that the server takes.
        client: Your own `AsyncOpenAI` or `AsyncAzureOpenAI`, or a function that makes one.
        dialect: The API that the endpoint speaks, found out if you leave it out. Write `sampling` in chat
            completions' terms for all of them.
        stream: Ask for replies as streams, for an endpoint that drops a long silent call. Each is read to its end.
        timeout: Seconds of silence after which a call is given up and retried; 0 means never.
        retries: A number or a RetryConfig, in place of the automatic retries of a failed call.
        requests_per_minute: Spaces out the calls of all the runs that use this Model in this process.
        prices: Per million tokens, as `{"input": 0.4, "output": 1.6}`, where the endpoint reports no cost.
        tokens: Keep token ids and logprobs, from the chat route of vLLM, SGLang or llama-server.
        tokenizer: For `dialect="vllm_tokens"`, which tokenises here and always keeps tokens: the hub id or folder
            that has the tokenizer and chat template, if not `name`.
    """

    def __init__(
        self,
        name: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        api_key_var: str | None = None,
        headers: Mapping[str, str] | None = None,
        headers_from_env: Mapping[str, str] | None = None,
        sampling: Mapping[str, Any] | None = None,
        client: Any = None,
        dialect: DialectName | None = None,
        stream: bool = False,
        timeout: float = 3600.0,
        retries: int | RetryConfig | Mapping[str, Any] | None = None,
        requests_per_minute: float | None = None,
        prices: Prices | Mapping[str, float] | None = None,
        tokens: bool = False,
        tokenizer: str | os.PathLike[str] | None = None,
    ) -> None:
        if not isinstance(name, str) or not name:
            raise ConfigError(
                "A Model needs a name, as its provider or server gives it. For a function use from_function."
            )
        if dialect not in (None, *get_args(DialectName)):
            raise ConfigError(f"dialect must be one of {', '.join(get_args(DialectName))}, not {dialect!r}.")
        # Only chat completions gives token ids.
        dialect = dialect or ("chat_completions" if tokens else None)
        is_for_claude = client is None and is_claude(name)
        address = Address(
            dialect, base_url, api_key, api_key_var, dict(headers or {}), dict(headers_from_env or {}), is_for_claude
        )
        if client is not None and (base_url or api_key or api_key_var or address.vendor != OPENAI):
            raise ConfigError("A client has its own base_url and key, and speaks OpenAI's dialects. Set them on it.")
        if not (isinstance(timeout, Real) and timeout >= 0):
            raise ConfigError(f"timeout is a number of seconds, or 0 for no limit, not {timeout!r}.")
        if requests_per_minute is not None and not (isinstance(requests_per_minute, Real) and requests_per_minute > 0):
            raise ConfigError(f"requests_per_minute is a number above 0, not {requests_per_minute!r}.")
        _check_token_settings(address.dialect, tokens, tokenizer, stream, base_url)
        self.name: str = name
        self.sampling: dict[str, Any] = merge_sampling(sampling)
        self._spec: ModelSpec = ModelSpec(
            address,
            client=client,
            tokens=tokens,
            tokenizer=None if tokenizer is None else os.fspath(tokenizer),
            stream=stream,
            timeout=timeout,
            retries=as_config(RetryConfig, retries, "retries"),
            pace=Pace(requests_per_minute) if requests_per_minute else None,
            prices=None if prices is None else as_config(Prices, prices, "prices"),
        )

    @classmethod
    def local(
        cls,
        name: str | os.PathLike[str] = "HuggingFaceTB/SmolLM2-135M-Instruct",
        *,
        sampling: Mapping[str, Any] | None = None,
        tokens: bool = True,
    ) -> Self:
        """A Llama-architecture model from the Hugging Face hub or a folder, run on this CPU with no key or server.

        The first run downloads it and converts it to 8-bit weights. Replies stop at 256 tokens unless `sampling`
        sets max_tokens. Traces keep token ids and logprobs, marked as quantised, unless `tokens` is false.
        Needs the `local` extra.
        """
        model = cls(os.fspath(name), sampling=sampling)
        spec_of(model).kind, spec_of(model).tokens = "local", tokens
        return model

    @classmethod
    def from_transformers(
        cls,
        model: Any,
        tokenizer: Any,
        *,
        name: str | None = None,
        sampling: Mapping[str, Any] | None = None,
        batch_size: int = 16,
    ) -> Self:
        """A transformers causal language model in memory, such as one in training. Calls use its current weights.

        Traces keep token ids and logprobs, taken before temperature, top-k and top-p. Up to `batch_size` calls are
        generated together, in eval mode; the model's mode and the tokenizer are left as they were. Replies stop at 256
        tokens unless `sampling` sets max_tokens.

        >>> Model.from_transformers(trainer.model, trainer.processing_class, sampling={"max_tokens": 64})
        """
        from vfnb.models.local.in_memory import InMemory

        weights = InMemory(model, tokenizer, name, batch_size)
        made = cls(weights.name, sampling=sampling)
        spec_of(made).kind, spec_of(made).weights, spec_of(made).tokens = "transformers", weights, True
        return made

    @classmethod
    def from_function(cls, fn: Callable[..., Any], *, name: str | None = None) -> Self:
        """A model whose replies come from `fn(messages)`, sync or async, as text or an AssistantMessage.

        `fn` may also ask for `tools` and `sampling` by name. A resume takes an edited function for another
        model, unless you give it a `name`.

        >>> Model.from_function(lambda messages: messages[-1].text[::-1])
        """
        if not callable(fn) or parameter_names(fn) == []:
            raise ConfigError("Model.from_function takes a function of the messages, such as lambda messages: '42'.")
        inner = fn.func if isinstance(fn, functools.partial) else fn
        model = cls(name or getattr(inner, "__name__", type(inner).__name__).strip("<>"))
        spec_of(model).kind, spec_of(model).function, spec_of(model).named = "function", fn, name is not None
        return model

    def __vfnb_fingerprint__(self) -> object:
        described = describe_model(self)
        return self.name, self.sampling, described.get("base_url") or described.get("weights"), self._spec.function

    def __repr__(self) -> str:
        settings = "".join(f", {key}={value!r}" for key, value in self.sampling.items())
        place = PLACES.get(self._spec.kind) or f"at {describe_model(self)['base_url'] or 'your client'}"
        return printable(f"<Model {self.name} {place}{settings}>")


def is_claude(name: str) -> bool:
    return name.startswith("claude-")


def spec_of(model: Model) -> ModelSpec:
    return model._spec


def describe_model(model: Model) -> dict[str, Any]:
    """What may be saved and shown: never a key or a header's value."""
    spec = spec_of(model)
    described: dict[str, Any] = {"name": model.name, "kind": spec.kind}
    if spec.function is not None and not spec.named:
        described["code"] = fingerprint(spec.function, Depth.CODE)
    described |= {key: value for key, value in (("tokens", spec.tokens), ("tokenizer", spec.tokenizer)) if value}
    if spec.weights is not None:
        described["weights"] = spec.weights.digest()
    if spec.kind != "endpoint":
        return described
    address = spec.address
    client = None if callable(spec.client) else spec.client
    url = address.url() if spec.client is None else getattr(client, "base_url", None)
    return described | {
        "base_url": public_url(str(url)) if url else None,
        "dialect": address.dialect,
        "api_key_var": address.api_key_var,
        "header_names": sorted(address.headers),
        "headers_from_env": dict(address.headers_from_env),
    }


def model_digest(described: Mapping[str, Any]) -> str:
    """Equal for two models, as `describe_model` gives them, that a resume takes for the same."""
    usual = {} if "kind" in described else {"kind": "endpoint", "dialect": "chat_completions"}
    parts = [described.get(key, usual.get(key)) for key in ("name", "kind", "code", *DECISIVE)]
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:12]


def check_keys(model: Model) -> None:
    """Raise ConfigError now for a missing key or variable, before a run's folder is made."""
    spec = spec_of(model)
    if spec.kind == "endpoint":
        spec.address.own_headers()
        if spec.client is None:
            spec.address.key()


def renamed_model(model: Model, name: str) -> Model:
    if spec_of(model).kind != "endpoint" and name != model.name:
        raise ConfigError(f"A role asks for {name!r} at the run's endpoint, but {model.name} has no endpoint.")
    other = copy.copy(model)
    if name != model.name:
        other.name, other._spec = name, replace(spec_of(model), prices=None)
    return other


def url_of(model: Model) -> str | None:
    """Where a model is served, without credentials or query. A factory is asked for a client, to find that out."""
    spec = spec_of(model)
    if spec.kind != "endpoint":
        return None
    if spec.client is None:
        return public_url(spec.address.url())
    client = spec.client() if callable(spec.client) else spec.client
    return public_url(str(getattr(client, "base_url", "")))


def with_pace(model: Model, pace: Pace | None) -> Model:
    other = copy.copy(model)
    other._spec = replace(spec_of(model), pace=pace)
    return other


class EndpointLimits:
    """A limit for each endpoint, shared by all the connections that one loop opens inside `applied`."""

    def __init__(self, most: int) -> None:
        self._most, self._limits = most, dict[str, EndpointLimit]()
        self.loop = asyncio.get_running_loop()

    def at(self, url: str | None) -> EndpointLimit:
        """A model with no URL gets a limit of its own."""
        limit = EndpointLimit(self._most)
        # A server's dialects differ in whether their base URL has the version.
        return limit if url is None else self._limits.setdefault(url.lower().removesuffix("/v1"), limit)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        token = _limits.set(self)
        try:
            yield
        finally:
            _limits.reset(token)


_limits: ContextVar[EndpointLimits | None] = ContextVar("endpoint_limits", default=None)


def _limit_for(model: Model) -> EndpointLimit | None:
    limits = _limits.get()
    # A sync reward may call a judge through vf.wait, which is another loop.
    if limits and limits.loop is asyncio.get_running_loop() and (url := url_of(model)):
        return limits.at(url)
    return None


@contextlib.asynccontextmanager
async def open_connection(model: Model, tools: Sequence[Tool], sampling: dict[str, Any]) -> AsyncIterator[Connection]:
    """Connections belong to a loop, so each run opens its own."""
    spec = spec_of(model)
    async with contextlib.aclosing(_new_backend(model.name, spec)) as backend:
        await backend.open(tools, sampling)
        connection = Connection(model.name, backend, spec.retries, spec.prices, spec.pace, _limit_for(model))
        connection.identity = model_digest(describe_model(model))
        yield connection


@contextlib.asynccontextmanager
async def _open_judge(model: Model, sampling: dict[str, Any]) -> AsyncIterator[Connection]:
    """As in its reward's version, a judge is another at another address, or if its function reads other values."""
    async with open_connection(model, (), sampling) as connection:
        with own_changes(spec_of(model).function) as version:
            connection.identity += f"{describe_model(model).get('base_url')}{version}"
            yield connection


def _new_backend(name: str, spec: ModelSpec) -> Backend:
    """Each kind is imported only when it is used, since they bring aiohttp, tokenizers and the like."""
    if spec.function is not None:
        return FunctionBackend(spec.function)
    if spec.kind != "endpoint":
        from vfnb.models.local.backend import LocalBackend

        return LocalBackend(name, spec.weights and spec.weights.load, tokens=spec.tokens)
    address, timeout = spec.address, spec.timeout or None
    host = "" if spec.client else urlsplit(address.url()).hostname or ""
    if spec.tokens or address.dialect == "vllm_tokens":
        from vfnb.models import tokens

        if address.dialect == "vllm_tokens":
            return tokens.VllmTokensBackend(name, address, spec.tokenizer, timeout)
        return tokens.ChatTokensBackend(client_class(address.dialect)(name, host), address, spec.client, False, timeout)
    from vfnb.models.http import HttpBackend

    return HttpBackend(client_class(address.dialect)(name, host), address, spec.client, spec.stream, timeout)


def checked_model(model: object) -> Model:
    if not isinstance(model, Model):
        name = repr(model) if isinstance(model, str) else "name"
        raise ConfigError(
            f"model must be a vf.Model, not a {type(model).__name__}. Use vf.Model({name}), "
            "vf.Model(name, client=client), vf.Model.local() or vf.Model.from_function(fn)."
        )
    return model


def _check_token_settings(dialect: str, tokens: bool, tokenizer: object, stream: bool, base_url: str | None) -> None:
    is_tokenised_here = dialect == "vllm_tokens"
    if tokenizer is not None and not (is_tokenised_here and isinstance(tokenizer, str | os.PathLike)):
        raise ConfigError('tokenizer is a hub id or a folder, for dialect="vllm_tokens". See also from_transformers.')
    if is_tokenised_here and not base_url:
        raise ConfigError('dialect="vllm_tokens" needs the base_url of a vLLM server, and takes no client.')
    if tokens and not is_tokenised_here and dialect != "chat_completions":
        raise ConfigError(f"The {dialect} dialect gives no token ids. Use chat_completions, or leave tokens= out.")
    if stream and (tokens or is_tokenised_here):
        raise ConfigError("Token ids are read from whole replies. Leave stream= out.")


@dataclass
class _Shared:
    """The connections that are open inside one `sharing_connections` block."""

    stack: contextlib.AsyncExitStack
    loop: asyncio.AbstractEventLoop
    opening: asyncio.Lock
    open: dict[Model, Connection]


_shared: ContextVar[_Shared | None] = ContextVar("shared_connections", default=None)


@contextlib.asynccontextmanager
async def sharing_connections() -> AsyncIterator[None]:
    """Inside it, `connect` opens each Model once, so that its calls share a pool, a throttle and what was learnt."""
    async with contextlib.AsyncExitStack() as stack:
        stack.callback(_shared.reset, _shared.set(_Shared(stack, asyncio.get_running_loop(), asyncio.Lock(), {})))
        yield


def revive_shared() -> None:
    """Try those endpoints again that were given up on. A run does not, but a server outlasts an outage."""
    if shared := _shared.get():
        for connection in shared.open.values():
            connection.fatal = None


@contextlib.asynccontextmanager
async def connect(model: Model, sampling: dict[str, Any]) -> AsyncIterator[Connection]:
    shared = _shared.get()
    # A sync reward may call a judge through vf.wait, which is another loop.
    if shared and shared.loop is asyncio.get_running_loop():
        async with shared.opening:
            if model not in shared.open:
                shared.open[model] = await shared.stack.enter_async_context(_open_judge(model, sampling))
        yield shared.open[model]
    else:
        async with _open_judge(model, sampling) as connection:
            yield connection
