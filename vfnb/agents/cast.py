"""The agents of one run: their connections, tools and worker processes."""

import contextlib
import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any

from vfnb.agents.config import capped_sampling, saved_settings
from vfnb.agents.finale import FlowFinalizer
from vfnb.agents.flow import flow_name, has_hook
from vfnb.agents.grading import Grader
from vfnb.agents.kits import TaskSetups
from vfnb.agents.recipe import EnvSpec
from vfnb.agents.role import Role
from vfnb.agents.sandboxing import plan_sandbox
from vfnb.agents.seat import AgentContext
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


class RunContext:
    """`model` and `sampling` are the run's. With no model, no agent speaks, not even one with a model of its own."""

    def __init__(
        self,
        env_spec: EnvSpec,
        setups: TaskSetups,
        model: Model | None = None,
        sampling: Mapping[str, Any] | None = None,
    ) -> None:
        self.env_spec, self.setups, self.flow = env_spec, setups, env_spec.flow
        self.finalizer = FlowFinalizer(env_spec.flow)
        self.role_names = list(env_spec.flow.roles)
        """Empty for a flow that declares none, and may use any."""
        self.connections: dict[Model, Connection] = {}
        self.warn: Callable[[str], None] = lambda text: None
        self.grader_type = Grader
        self._model, self._sampling = model, sampling
        self._renamed: dict[tuple[Model, str], Model] = {}
        self._agent_contexts: dict[str, AgentContext] = {}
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

    def role_settings(self, name: str) -> tuple[Role, Model | None, dict[str, Any]]:
        """A role's settings, its model, and the sampling that it sends."""
        role = self.setups.role(name)
        model = self._model and (role.model or self._model)
        if model and role.model_name:
            model = self._renamed.setdefault((model, role.model_name), renamed_model(model, role.model_name))
        layers = [model.sampling if model else None, None if role.model else self._sampling, role.sampling]
        return role, model, capped_sampling(role, merge_sampling(*layers))

    def check(self) -> None:
        """Raise ConfigError for a missing key, before a run's folder is made."""
        self.flow._check_keys()
        for name in self.role_names or ["agent"]:
            if model := self.role_settings(name)[1]:
                check_keys(model)

    def check_task(self, task: AnyTask) -> None:
        """Raise ConfigError if no episode can be made of one of the Env's tasks."""
        task._check_playable()
        task_setup = self.setups.of(task)
        task_setup.check(task.data)
        for name in self.role_names or ["agent"]:
            task_setup.for_role(name).adapter.check(task)
            if plan := plan_sandbox(task_setup, task, self.setups.role(name), name):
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
            for task_setup in self.setups.all():
                await self._host.start(task_setup.for_role(name).toolbox)
        await self.connect(stack)

    async def connect(self, stack: contextlib.AsyncExitStack) -> None:
        """Open those of its roles' models that are not open yet."""
        for name in [] if self._agent_contexts and self.connections else self.role_names or ["agent"]:
            _, model, sampling = self.role_settings(name)
            if model and model not in self.connections:
                tools = [
                    tool for task_setup in self.setups.all() for tool in task_setup.for_role(name).toolbox.definitions
                ]
                self.connections[model] = await stack.enter_async_context(open_connection(model, tools, sampling))

    def recast(self, model: Model, sampling: Mapping[str, Any]) -> "RunContext":
        """The same tools and flow with other settings. It shares its connections only if the model is the same."""
        if model is self._model and sampling == self._sampling:
            return self
        other = copy.copy(self)
        other._model, other._sampling, other._agent_contexts = model, sampling, {}
        if model is not self._model:
            other.connections, other._renamed = {}, {}
        return other

    def agent_context(self, name: str) -> AgentContext:
        if name not in self._agent_contexts:
            role, model, sampling = self.role_settings(name)
            config = {"model": model.name, "sampling": sampling} if model else {}
            record = TraceAgent(config=config | saved_settings(role), name=name, trainable=role.trainable)
            connection = self.connections.get(model) if model else None
            grader = self.grader_type(role, self.setups, self._pool, keeps_weights="weight" in self.flow_words)
            self._agent_contexts[name] = AgentContext(role, connection, sampling, record, grader, self._host, self.warn)
        return self._agent_contexts[name]

    async def _stop_flow(self) -> None:
        try:
            await call_user(self.flow.stop, is_async(self.flow.stop))
        except Exception as error:
            note_user_error(error)
            self.warn(f"{flow_name(self.flow)}.stop failed: {describe(error)}")
