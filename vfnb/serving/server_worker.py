"""What an env server's worker does: each request brings a task and a model, and gets a stream of deltas."""

import asyncio
import contextlib
import copy
import logging
import pickle
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any

from vfnb.agents.cast import RunContext
from vfnb.agents.kits import EnvAdditions, TaskSetup
from vfnb.agents.play import play
from vfnb.agents.recipe import EnvSpec
from vfnb.engine.settings import Settings, resolve_settings
from vfnb.models.connections import revive_shared, sharing_connections
from vfnb.models.model import Model, describe_model
from vfnb.models.throttle import Pace
from vfnb.records.config import RetryConfig
from vfnb.records.episode import EnvRef, Episode, awaits_only_scoring
from vfnb.records.errors import VfnbError, describe
from vfnb.serving.deltas import Delta, DeltaSender
from vfnb.serving.episode_worker import wind_down
from vfnb.serving.guards import Endpoints
from vfnb.serving.protocol import CANCELLED, RunRequest, pack_delta, refusal, reply
from vfnb.serving.shipping import load_env
from vfnb.support.children import Channel
from vfnb.support.fingerprint import fingerprint
from vfnb.support.jsonable import clean_text
from vfnb.support.pickling import load
from vfnb.support.secrets import redact
from vfnb.tasks.selection import AnyTask
from vfnb.tasks.task import task_record

_IDLE_LINES = 4
_UNSCORED = "unscored: a reward gave no score"


@dataclass
class Stock:
    """What every worker gets, as one pickle."""

    env_spec: EnvSpec
    added: EnvAdditions
    models: list[Model]
    samples: list[AnyTask]
    shared: list[Any]
    """The classes and configs that requests' tasks refer to by position."""


@dataclass(eq=False)
class _Line:
    """The connections for one endpoint and model. A trainer moves on to new ones, so idle lines are closed."""

    model: Model
    context: RunContext
    stack: contextlib.AsyncExitStack = field(default_factory=contextlib.AsyncExitStack)
    opening: asyncio.Lock = field(default_factory=asyncio.Lock)
    warnings: dict[str, None] = field(default_factory=dict)
    users: int = 0

    @property
    def is_dead(self) -> bool:
        return self.context.fatal is not None


def describe_env(context: RunContext, task_setup: TaskSetup, model: Model) -> Settings:
    """As a run would save it if all its tasks were of this kit's kind."""
    narrow = copy.copy(context)
    narrow.setups = copy.copy(context.setups)
    narrow.setups._by_settings = {key: item for key, item in context.setups._by_settings.items() if item is task_setup}
    roles = {name: function_digest(role.model) for name, role in context.flow.roles.items()}
    return resolve_settings(narrow, model, {}) | {"role_functions": roles, "function": function_digest(model)}


def function_digest(model: Model | None) -> str | None:
    """A resume goes by a function Model's code or name. A server's copy must also read the same values."""
    return fingerprint(model._function).digest if model and model._function else None


class _Worker:
    def __init__(self, channel: Channel, stock: Stock) -> None:
        self._channel, self._stock = channel, stock
        self._endpoints = Endpoints(stock.models)
        self._base = RunContext(stock.env_spec, stock.env_spec.setups_with(stock.added))
        self._descriptions: dict[TaskSetup, Settings] = {}
        self._functions = {model.name: function_digest(model) for model in stock.models if model._function}
        self._lines: dict[str, _Line] = {}
        self._in_flight: dict[int, asyncio.Task[bytes]] = {}

    async def open(self, stack: contextlib.AsyncExitStack) -> None:
        """Tools and the flow start once, whichever models come."""
        for task in self._stock.samples:
            self._describe(task)
        await stack.enter_async_context(sharing_connections())
        await self._base.open(stack, lambda text: None, to_play=True)
        stack.push_async_callback(self._close)

    async def listen(self) -> None:
        while True:
            order, number, work = pickle.loads(await self._channel.receive())
            if order == "run":
                self._start(number, work)
            elif number in self._in_flight:
                self._in_flight[number].cancel()

    def _start(self, number: int, work: bytes) -> None:
        def report(done: "asyncio.Task[bytes]") -> None:
            del self._in_flight[number]
            error = CANCELLED if done.cancelled() else done.exception()
            self._channel.send(pickle.dumps((number, None, False, refusal(error) if error else done.result())))

        self._in_flight[number] = asyncio.create_task(self._answer(number, work))
        self._in_flight[number].add_done_callback(report)

    async def _answer(self, number: int, work: bytes) -> bytes:
        method, request, task = load(work, self._stock.shared.__getitem__)
        description = self._describe(task)
        async with self._line_for(request) as line:
            context = line.context = line.context.recast(line.model, self._endpoints.sampling_for(request))
            context.check_task(task)
            if method == "describe":
                context.check()
                client = describe_model(line.model)
                name = client.pop("name")
                function = self._functions.get(name) if line.model._function else None
                return reply(settings=description | {"model": name, "client": client, "function": function})
            async with line.opening:
                await context.connect(line.stack)
            return await self._play(number, request, task, context, line)

    async def _play(self, number: int, request: RunRequest, task: AnyTask, context: RunContext, line: _Line) -> bytes:
        def send(delta: Delta) -> None:
            self._channel.send(pickle.dumps((number, delta["trace"], "discard" in delta, pack_delta(delta))))

        revive_shared()
        episode = Episode(env=EnvRef(id=context.env_spec.name), task=task_record(task))
        sender, outcome = DeltaSender(episode, send), {}
        try:
            with sender.ticking():
                await play(context, task, episode, request.vfnb.retries if request.vfnb else RetryConfig())
        except asyncio.CancelledError:
            if not (request.vfnb and awaits_only_scoring(episode)):
                raise
            outcome = {"success": False, "error": CANCELLED}
        if request.vfnb is None:
            _drop_the_unscored(episode)
            return reply(**sender.finish())
        fatal = context.fatal and (clean_text(str(context.fatal)), context.fatal.status_code)
        return reply(**sender.finish(), **outcome, vfnb={"fatal": fatal, "warnings": list(line.warnings)})

    def _describe(self, task: AnyTask) -> Settings:
        """Taken before any episode of its kind can have changed what its code reads."""
        if (task_setup := self._base.setups.of(task)) not in self._descriptions:
            self._descriptions[task_setup] = describe_env(self._base, task_setup, Model.from_function(str, name="any"))
        return self._descriptions[task_setup]

    @contextlib.asynccontextmanager
    async def _line_for(self, request: RunRequest) -> AsyncIterator[_Line]:
        key = repr((request.client, request.model, request.vfnb and request.vfnb.model))
        line = self._lines.pop(key, None) or self._new_line(self._endpoints.model_for(request))
        self._lines[key] = line
        line.users += 1
        try:
            yield line
        finally:
            line.users -= 1
            # An endpoint that was given up on may be back for the next request.
            if line.is_dead and self._lines.get(key) is line:
                del self._lines[key]
            idle = [name for name, other in reversed(self._lines.items()) if not other.users]
            spent = [self._lines.pop(name) for name in idle[_IDLE_LINES:]]
            for other in spent + [line] * (line.is_dead and not line.users):
                await asyncio.shield(other.stack.aclose())

    def _new_line(self, model: Model) -> _Line:
        line = _Line(model, self._base.recast(model, {}))
        line.context.warn = lambda text: line.warnings.setdefault(redact(clean_text(text)))
        return line

    async def _close(self) -> None:
        await wind_down(self._in_flight.values())
        for line in list(self._lines.values()):
            await line.stack.aclose()


def _drop_the_unscored(episode: Episode) -> None:
    """verifiers adds up whatever rewards there are, so a missing one would be trained on as a zero."""
    for trace in episode.traces:
        if trace.ok and trace.agent.trainable and trace.status == "unscored":
            trace.drop(_UNSCORED)


async def main(channel: Channel) -> None:
    """It answers the stock with an empty message once it is ready, or else with why it is not."""
    packed, modules = pickle.loads(await channel.receive())
    async with contextlib.AsyncExitStack() as stack:
        try:
            paces: dict[tuple[int, float], Pace] = {}
            warn = logging.getLogger("vfnb.serve").warning
            worker = _Worker(channel, load_env(packed, modules, lambda cap: paces.setdefault(cap, Pace(cap[1])), warn))
            await worker.open(stack)
        except Exception as error:
            channel.send(clean_text(redact(str(error) if isinstance(error, VfnbError) else describe(error))).encode())
            return
        channel.send(b"")
        await worker.listen()
