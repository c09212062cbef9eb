"""The agents of one run: their connections, tools and worker processes."""

import contextlib
import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any

from vfnb.agents.config import capped_sampling, saved_settings
from vfnb.agents.finale import Finale
from vfnb.agents.flow import flow_name, has_hook
from vfnb.agents.grading import Grading
from vfnb.agents.kits import Kits
from vfnb.agents.recipe import Recipe
from vfnb.agents.role import Role
from vfnb.agents.sandboxing import plan_sandbox
from vfnb.agents.seat import Seat
from vfnb.models.connection import Connection
from vfnb.models.model import Model, check_keys, open_connection, renamed_model
from vfnb.records.config import merge_sampling
from vfnb.records.errors import EndpointError, describe, note_user_error
from vfnb.records.trace import TraceAgent
from vfnb.support.fingerprint import Depth
from vfnb.support.processes import ProcessPool
from vfnb.support.threads import call_user, is_async
from vfnb.tasks.selection import AnyTask
from vfnb.tools.host import ToolHost


class Cast:
    """`model` and `sampling` are the run's. With no model, no agent speaks, not even one with a model of its own."""

    def __init__(
        self, recipe: Recipe, kits: Kits, model: Model | None = None, sampling: Mapping[str, Any] | None = None
    ) -> None:
        self.recipe, self.kits, self.flow = recipe, kits, recipe.flow
        self.finale = Finale(recipe.flow)
        self.role_names = list(recipe.flow.roles)
        """Empty for a flow that declares none, and may use any."""
        self.connections: dict[Model, Connection] = {}
        self.warn: Callable[[str], None] = lambda text: None
        self.grading_type = Grading
        self._model, self._sampling = model, sampling
        self._renamed: dict[tuple[Model, str], Model] = {}
        self._seats: dict[str, Seat] = {}
        self._pool, self._host = ProcessPool(), ToolHost()

    @property
    def fatal(self) -> EndpointError | None:
        return next((connection.fatal for connection in self.connections.values() if connection.fatal), None)

    @functools.cached_property
    def flow_words(self) -> frozenset[str]:
        """The names in the code that plays an episode."""
        hooks = (hook for hook in ("setup", "run") if has_hook(self.flow, hook))
        return frozenset().union(*(self.flow._fingerprint(hook, Depth.CODE).words for hook in hooks))

    def flow_reads(self, key: str) -> bool:
        """Whether the course of an episode may have depended on this signal's score."""
        return bool(self.flow_words & ({"reward", "rewards"} if key.startswith("reward/") else {"metrics"}))

    def casting(self, name: str) -> tuple[Role, Model | None, dict[str, Any]]:
        """A role's settings, its model, and the sampling that it sends."""
        role = self.kits.role(name)
        model = self._model and (role.model or self._model)
        if model and role.model_name:
            model = self._renamed.setdefault((model, role.model_name), renamed_model(model, role.model_name))
        layers = [model.sampling if model else None, None if role.model else self._sampling, role.sampling]
        return role, model, capped_sampling(role, merge_sampling(*layers))

    def check(self) -> None:
        """Raise ConfigError for a missing key, before a run's folder is made."""
        self.flow._check_keys()
        for name in self.role_names or ["agent"]:
            if model := self.casting(name)[1]:
                check_keys(model)

    def check_task(self, task: AnyTask) -> None:
        """Raise ConfigError if no episode can be made of one of the Env's tasks."""
        task._check_playable()
        kit = self.kits.of(task)
        kit.check(task.data)
        for name in self.role_names or ["agent"]:
            kit.equipment(name).driver.check(task)
            if plan := plan_sandbox(kit, task, self.kits.role(name), name):
                plan.check()

    async def open(self, stack: contextlib.AsyncExitStack, warn: Callable[[str], None], *, to_play: bool) -> None:
        """Get ready to score and, if `to_play`, to make episodes, for as long as `stack` lasts."""
        self.warn = warn
        stack.callback(self._pool.close)
        if has_hook(self.flow, "start"):
            await call_user(self.flow.start, is_async(self.flow.start))
        if has_hook(self.flow, "stop"):
            stack.push_async_callback(self._stop_flow)
        if not to_play:
            return
        stack.push_async_callback(self._host.aclose)
        for name in self.role_names or ["agent"]:
            for kit in self.kits.all():
                await self._host.start(kit.equipment(name).toolbox)
        await self.connect(stack)

    async def connect(self, stack: contextlib.AsyncExitStack) -> None:
        """Open those of its roles' models that are not open yet."""
        for name in [] if self._seats and self.connections else self.role_names or ["agent"]:
            _, model, sampling = self.casting(name)
            if model and model not in self.connections:
                tools = [tool for kit in self.kits.all() for tool in kit.equipment(name).toolbox.definitions]
                self.connections[model] = await stack.enter_async_context(open_connection(model, tools, sampling))

    def recast(self, model: Model, sampling: Mapping[str, Any]) -> "Cast":
        """The same tools and flow with other settings. It shares its connections only if the model is the same."""
        if model is self._model and sampling == self._sampling:
            return self
        other = copy.copy(self)
        other._model, other._sampling, other._seats = model, sampling, {}
        if model is not self._model:
            other.connections, other._renamed = {}, {}
        return other

    def seat(self, name: str) -> Seat:
        if name not in self._seats:
            role, model, sampling = self.casting(name)
            config = {"model": model.name, "sampling": sampling} if model else {}
            record = TraceAgent(config=config | saved_settings(role), name=name, trainable=role.trainable)
            connection = self.connections.get(model) if model else None
            grading = self.grading_type(role, self.kits, self._pool, keeps_weights="weight" in self.flow_words)
            self._seats[name] = Seat(role, connection, sampling, record, grading, self._host, self.warn)
        return self._seats[name]

    async def _stop_flow(self) -> None:
        try:
            await call_user(self.flow.stop, is_async(self.flow.stop))
        except Exception as error:
            note_user_error(error)
            self.warn(f"{flow_name(self.flow)}.stop failed: {describe(error)}")
