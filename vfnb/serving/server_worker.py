"""The env server's worker, and the rules for which tasks and endpoints a request may use."""

import asyncio
import contextlib
import copy
import itertools
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from vfnb.analysis.outcomes import grouped
from vfnb.engine.settings import Settings, resolve_settings
from vfnb.models.address import Address, public_url
from vfnb.models.journal import SlotJournal
from vfnb.models.model import Model, describe_model, revive_shared, spec_of
from vfnb.records.config import RetryConfig, merge_sampling
from vfnb.records.episode import EnvRef, Episode, awaits_only_scoring
from vfnb.records.errors import ConfigError
from vfnb.records.replies import joined, read_entry
from vfnb.records.task_data import FRAMEWORK_FIELDS, SANDBOX_FIELDS, RowData, content_hash, to_json
from vfnb.rollout.context import EnvSpec, RunContext
from vfnb.rollout.episode import play
from vfnb.rollout.task_setup import TaskSetup
from vfnb.rollout.versions import Part
from vfnb.serving.pool import Message, Worker, freeze_seconds
from vfnb.serving.protocol import (
    CANCELLED,
    Client,
    Delta,
    DeltaSender,
    RunRequest,
    is_loopback,
    pack_delta,
    refusal,
    reply,
)
from vfnb.serving.shipping import Cargo
from vfnb.store.foreign_rows import authored
from vfnb.support.concurrency import in_thread
from vfnb.support.fingerprint import as_version, fingerprint, note_own_changes
from vfnb.support.jsonable import clean_text
from vfnb.support.keys import redact
from vfnb.support.pickling import dump, load
from vfnb.support.text import one_line
from vfnb.tasks.selection import AnyTask
from vfnb.tasks.task import Task, TaskConfig, copy_with, task_record
from vfnb.tasks.taskset import Taskset

_OF_AN_ENDLESS_TASKSET = 100

# Any other header might route the call, and its key, elsewhere: Host does, and so do gateways' own.
_HARMLESS_HEADERS = frozenset({"x-data-parallel-rank", "x-request-id", "x-session-id"})
_OF_THE_RENDERER = frozenset({"name", "tool_parser", "reasoning_parser", "image_cache_max"})
_TRAIN = "vllm_tokens"

_IDLE_MODELS = 4


class Catalogue:
    """The tasks that a server can play: it finds the one for a request's data, or makes one from the data.

    A taskset written for verifiers names its classes, and is loaded only for a task that data alone must not make.
    Any other may hold several classes, and values that JSON changes, so its own tasks are used wherever they match.
    """

    def __init__(self, taskset: Taskset, context: RunContext) -> None:
        self._taskset: Any = taskset
        self._declared: Any = getattr(taskset, "task_type", lambda: None)()
        self._own = None if self._declared else self._load()
        self._loading = asyncio.Lock()
        loaded = itertools.chain.from_iterable((self._own or {}).values())
        self.samples = list({(context.setups.of(task), type(task.data)): task for task in loaded}.values())
        """One of each class and config, unless they are declared."""
        kinds = [(type(task), type(task.data), task.config) for task in self.samples]
        if self._declared:
            kinds.append((self._declared, self._declared.data_type(), self._taskset.config.task))
        self.shared: list[Any] = [*itertools.chain.from_iterable(kinds)]
        """The classes and configs that its tasks have in common."""

    def _load(self) -> dict[str, list[AnyTask]]:
        tasks = itertools.islice(self._taskset, None if self._taskset.bounded else _OF_AN_ENDLESS_TASKSET)
        return grouped(tasks, lambda task: task.hash)

    async def pack(self, request: RunRequest) -> bytes:

        def refer(value: Any) -> int | None:
            return self.shared.index(value) if isinstance(value, type | TaskConfig) and value in self.shared else None

        task = await self._find(request.task_data, request.vfnb is None or request.vfnb.is_exact)
        return dump((request.model_copy(update={"task_data": {}}), task), refer)

    async def _find(self, sent: dict[str, Any], is_exact: bool) -> AnyTask:
        # An author's field is passed on even when it is None.
        fields = dict.fromkeys(sent.keys() - FRAMEWORK_FIELDS) | authored(sent)
        if not self._declared and (own := await self._match(_hash_of(fields), fields)):
            return own
        made = self._make(fields) if is_exact else None
        if made and not _reaches_this_machine(made):
            return made
        if own := await self._match(made.hash if made else _hash_of(fields), fields):
            return own
        raise ConfigError(
            "This task is not one of the server's own. It must be if it has sandbox settings, or if data cannot make "
            "it: it has an excluded field, attributes besides its data or a value that JSON changes, or the taskset "
            "has several classes or configs of task. Add it to the server's tasks."
        )

    def _make(self, fields: dict[str, Any]) -> AnyTask | None:
        """The task, if data is enough."""
        is_plain = len(self.samples) == 1 and vars(self.samples[0]).keys() <= {"data", "config", "_hash"}
        if not (self._declared or is_plain):
            return None
        data_type: Any = self._declared.data_type() if self._declared else type(self.samples[0].data)
        if any(field.exclude for field in data_type.model_fields.values()):
            return None
        data = data_type.model_validate(fields)
        if self._declared:
            return self._declared(data, self._taskset.config.task)  # type: ignore[no-any-return]
        return copy_with(self.samples[0], data)

    async def _match(self, digest: str, fields: dict[str, Any]) -> AnyTask | None:
        async with self._loading:
            if self._own is None:
                self._own = await in_thread(self._load)
        twins, position = self._own.get(digest, []), fields.get("idx")
        task = next((task for task in twins if task.data.idx == position), twins[0] if twins else None)
        return task if task is None or position in (None, task.data.idx) else task.with_data(idx=position)


def _hash_of(fields: dict[str, Any]) -> str:
    return content_hash(to_json(RowData.model_validate(fields)))


def _reaches_this_machine(task: AnyTask) -> bool:
    """Sandbox settings can name folders to copy or mount, and variables to pass in."""
    kind = type(task)
    has_hooks = kind.runtime_env is not Task.runtime_env or kind.deployment_spec is not Task.deployment_spec
    return has_hooks or not SANDBOX_FIELDS.isdisjoint(to_json(task.data))


class Endpoints:
    """The endpoints that requests may use. With no model, any on loopback is allowed, and gets no key."""

    def __init__(self, models: Sequence[Model]) -> None:
        self._at_url = [(_place(spec_of(model).address.url()), model) for model in models if has_url(model)]
        self._by_name = {model.name: model for model in models if not has_url(model)}

    def sampling_for(self, request: RunRequest) -> dict[str, Any]:
        """vfnb's client records the sampling that it sent, so nothing is added to that."""
        allowed = None if request.vfnb else self._allowed(request)
        given = {key: value for key, value in request.sampling.items() if value is not None}
        if options := _template_options(request.client):
            given["chat_template_kwargs"] = options | given.get("chat_template_kwargs", {})
        return merge_sampling(allowed.sampling if allowed else None, given)

    def model_for(self, request: RunRequest) -> Model:
        allowed, client = self._allowed(request), request.client
        if not has_url(allowed):
            model = copy.copy(allowed)
            model.sampling = {}
            return model
        address = spec_of(allowed).address
        options = options_of(allowed) | _asked_for(request, allowed)
        if options["dialect"] == _TRAIN:
            options["tokenizer"] = self._tokenizer(options["tokenizer"] or request.model)
        if (silence := client.timeout.get("read")) is not None:
            options["timeout"] = silence
        headers = _headers(client, address) | address.own_headers()
        # An empty key stands for none, where None would let a vendor's variable be read.
        model = Model(request.model, base_url=address.url(), api_key=address.key() or "", headers=headers, **options)
        spec_of(model).pace = spec_of(allowed).pace
        return model

    def _tokenizer(self, name: str) -> str:
        """Refuses an unknown tokenizer, which would be fetched with our hub token and run beside the keys."""
        known = {spec_of(model).tokenizer or model.name for _, model in self._at_url}
        if known and name not in known:
            raise ConfigError(
                f"This server does not allow the tokenizer {one_line(name)!r}. Its operator can name it, with "
                "vfnb serve --client.renderer-model-name, or as the name of a Model in env.serve."
            )
        return name

    def _allowed(self, request: RunRequest) -> Model:
        url = request.client.base_url
        if there := [model for place, model in self._at_url if url and place == _place(url)]:
            return next((model for model in there if model.name == request.model), there[0])
        if (model := self._by_name.get(request.model)) and not (url and request.vfnb):
            return model
        if url and not self._at_url and not self._by_name and _is_loopback(url):
            return Model(request.model, base_url=url, api_key="")
        allowed = [*(public_url(spec_of(model).address.url()) for _, model in self._at_url), *self._by_name]
        raise ConfigError(
            f"This server does not allow {one_line(public_url(url) if url else request.model)}. It allows "
            f"{', '.join(allowed) or 'only endpoints on loopback'}. Its operator can add an endpoint, with "
            "vfnb serve --allow URL or another Model in env.serve."
        )


def has_url(model: Model) -> bool:
    spec = spec_of(model)
    return spec.kind == "endpoint" and spec.client is None


def options_of(model: Model) -> dict[str, Any]:
    """A Model's options that hold no secret, as `Model` takes them."""
    spec = spec_of(model)
    return {
        "dialect": spec.address.portable_dialect,
        "stream": spec.stream,
        "timeout": spec.timeout,
        "retries": spec.retries.model_dump(exclude_unset=True),
        "prices": spec.prices and spec.prices.model_dump(),
        "tokens": spec.tokens,
        "tokenizer": spec.tokenizer,
    }


def _asked_for(request: RunRequest, allowed: Model) -> dict[str, Any]:
    client = request.client
    if request.vfnb:
        return {key: request.vfnb.model[key] for key in options_of(allowed) if key in request.vfnb.model}
    if client.type == "eval":
        return {"dialect": "chat_completions", "tokenizer": None} if spec_of(allowed).address.dialect == _TRAIN else {}
    return {"dialect": _TRAIN, "stream": False, "tokenizer": client.renderer_model_name or spec_of(allowed).tokenizer}


def _template_options(client: Client) -> dict[str, Any]:
    """verifiers has a renderer for each family of models. Here the model's own chat template gets its options."""
    options = {key: value for key, value in (client.renderer or {}).items() if value is not None}
    if options.pop("thinking_retention", "all") != "all":
        raise ConfigError("Later turns keep all earlier thinking, so renderer.thinking_retention must be all or unset.")
    return {key: value for key, value in options.items() if key not in _OF_THE_RENDERER}


def _headers(client: Client, address: Address) -> dict[str, str]:
    """The request's headers that are passed on. One that the operator sets stays the operator's."""
    set_here = {name.lower() for name in (*address.headers, *address.headers_from_env)}
    for name in (*client.headers_from_env, *client.headers):
        is_harmless = name.lower() in _HARMLESS_HEADERS and name not in client.headers_from_env
        if not (is_harmless or name.lower() in set_here):
            raise ConfigError(
                f"A request cannot set the header {one_line(name)!r}. It may give "
                f"{', '.join(sorted(_HARMLESS_HEADERS))}, and none from the server's variables. The server's operator "
                "can set any for the endpoint."
            )
    return {name.lower(): value for name, value in client.headers.items()}


def _place(url: str) -> tuple[object, ...]:
    """A key by which to look a URL up. Calls go to the operator's own spelling of the URL."""
    parts = urlsplit(url.strip())
    return parts.scheme, parts.hostname, parts.port or (443 if parts.scheme == "https" else 80), parts.path.rstrip("/")


def _is_loopback(url: str) -> bool:
    parts = urlsplit(url.strip())
    # Parsers disagree about what a URL with a user or a backslash names.
    return "@" not in parts.netloc and "\\" not in url and is_loopback(parts.hostname)


@dataclass(eq=False)
class _Connections:
    """The connections for one endpoint and model. A trainer moves on to new ones, so idle ones are closed."""

    key: str
    model: Model
    context: RunContext
    stack: contextlib.AsyncExitStack = field(default_factory=contextlib.AsyncExitStack)
    opening: asyncio.Lock = field(default_factory=asyncio.Lock)
    warnings: dict[str, None] = field(default_factory=dict)
    users: int = 0


def describe_env(env_spec: EnvSpec, task: AnyTask, model: Model) -> Settings:
    """The settings that a run would save if all its tasks were of this one's kind."""
    context = RunContext(env_spec)
    context.setups.of(task)
    roles = {name: function_digest(role.model) for name, role in context.flow.roles.items()}
    return resolve_settings(context, model, {}) | {"role_functions": roles, "function": function_digest(model)}


def digests_of(env_spec: EnvSpec, task: AnyTask) -> dict[Part, str]:
    context = RunContext(env_spec)
    context.setups.of(task)
    return context.versions.digests


def function_digest(model: Model | None) -> str | None:
    """A resume goes by a function Model's code or name. A server's copy must also read the same values."""
    function = model and spec_of(model).function
    return as_version(fingerprint(function)) if function else None


class ServerWorker(Worker):
    """A worker of an env server. It takes a request and its task, and sends the protocol's payloads back."""

    async def open(self, stack: contextlib.AsyncExitStack, cargo: Cargo, settings: dict[str, Any]) -> None:
        """Tools and the flow start once, whichever models come."""
        self._shared, self._endpoints, self.context = cargo.shared, Endpoints(cargo.models), RunContext(cargo.env_spec)
        self._functions = {model.name: function_digest(model) for model in cargo.models if spec_of(model).function}
        self._descriptions: dict[TaskSetup, Settings] = {}
        self._held: list[_Connections] = []
        self.context.watches_versions = False
        for task, digests in zip(cargo.samples, settings["digests"], strict=True):
            # Its code and values have been checked to be the server's. Only counters and caches start afresh here.
            if not self.has_own_values:
                own = digests_of(cargo.env_spec, task)
                note_own_changes(digests, {part: own[part] for part in own.keys() & digests.keys()})
            self._describe(task)
        await self.context.open(stack, lambda text: None, to_play=True)
        stack.push_async_callback(self._close)

    def report(self, number: int, work: "asyncio.Task[bytes]") -> None:
        self.close_journal(number)
        error = CANCELLED if work.cancelled() else work.exception()
        self.send("ended", number, None, refusal(error) if error else work.result())

    async def start(self, message: Message) -> bytes:
        request, task = load(message.body, self._shared.__getitem__)
        description = self._describe(task)
        self.watchdog.allow(freeze_seconds(self.context, task))
        async with self._connections_for(request) as held:
            context = held.context = held.context.with_model(held.model, self._endpoints.sampling_for(request))
            context.check_task(task)
            if message.detail[0] == "describe":
                context.check()
                client = describe_model(held.model)
                name = client.pop("name")
                function = self._functions.get(name) if spec_of(held.model).function else None
                return reply(settings=description | {"model": name, "client": client, "function": function})
            async with held.opening:
                await context.connect(held.stack)
            return await self._play(message, request, task, context, held)

    async def _play(
        self, message: Message, request: RunRequest, task: AnyTask, context: RunContext, held: _Connections
    ) -> bytes:
        number, (_, later_entries) = message.number, message.detail

        def send(delta: Delta) -> None:
            self.send("delta", number, delta["trace"], pack_delta(delta))

        revive_shared()
        episode = Episode(env=EnvRef(id=context.env_spec.name), task=task_record(task))
        sender, outcome = DeltaSender(episode, send), {}
        retries, journal = request.vfnb.retries if request.vfnb else RetryConfig(), None
        if request.vfnb and request.vfnb.journal:
            saved = joined(map(read_entry, [request.vfnb.journal, *later_entries]))
            episode.spent = saved.spent
            journal = self.journals.open[number] = SlotJournal(episode, saved.replies)
        try:
            with journal or contextlib.nullcontext():
                await sender.follow(play(context, task, episode, retries))
        except asyncio.CancelledError:
            if not (request.vfnb and awaits_only_scoring(episode)):
                raise
            outcome = {"success": False, "error": CANCELLED}
        if request.vfnb is None:
            _drop_the_unscored(episode)
            return reply(**sender.finish())
        fatal = context.fatal and (clean_text(str(context.fatal)), context.fatal.status_code)
        return reply(**sender.finish(), **outcome, vfnb={"fatal": fatal, "warnings": list(held.warnings)})

    def _describe(self, task: AnyTask) -> Settings:
        """The Env's settings for this kind of task, taken before an episode can have changed what its code reads."""
        setup = self.context.setups.of(task)
        if setup not in self._descriptions:
            self._descriptions[setup] = describe_env(self.context.env_spec, task, Model.from_function(str, name="any"))
        return self._descriptions[setup]

    @contextlib.asynccontextmanager
    async def _connections_for(self, request: RunRequest) -> AsyncIterator[_Connections]:
        key = repr((request.client, request.model, request.vfnb and request.vfnb.model))
        # An endpoint that was given up on may be back for the next request.
        held = next((other for other in self._held if other.key == key and not other.context.fatal), None)
        if held is None:
            model = self._endpoints.model_for(request)
            held = _Connections(key, model, self.context.with_model(model, {}))
            held.context.warn = lambda text: held.warnings.setdefault(redact(clean_text(text)))
            self._held.append(held)
        held.users += 1
        try:
            yield held
        finally:
            held.users -= 1
            idle = [other for other in self._held if not other.users]
            if len(idle) > _IDLE_MODELS:
                self._held.remove(idle[0])
                await asyncio.shield(idle[0].stack.aclose())

    async def _close(self) -> None:
        while self._held:
            await self._held.pop().stack.aclose()


def _drop_the_unscored(episode: Episode) -> None:
    """verifiers adds up whatever rewards there are, so a missing one would be trained on as a zero."""
    for trace in episode.traces:
        if trace.ok and trace.agent.trainable and trace.status == "unscored":
            trace.drop("unscored: a reward gave no score")
