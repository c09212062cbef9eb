"""EnvSpec, an Env's settings at one moment, and RunContext, which all the episodes of one run share."""

import contextlib
import copy
import functools
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import FunctionType
from typing import TYPE_CHECKING, Any

from vfnb.models.connection import Connection
from vfnb.models.model import Model, check_keys, open_connection, renamed_model
from vfnb.records.config import as_config, merge_sampling, overlaid
from vfnb.records.episode import Episode
from vfnb.records.errors import ConfigError, EndpointError
from vfnb.records.trace import TraceAgent
from vfnb.rollout.config import AgentConfig, Role, capped_sampling, saved_settings
from vfnb.rollout.flows.base import (
    Flow,
    FlowFinalizer,
    FunctionFlow,
    SingleAgent,
    as_flow,
    flow_name,
    has_hook,
    hook_code,
)
from vfnb.rollout.grading import Grader, clean_up
from vfnb.rollout.sandbox import SandboxPlan
from vfnb.rollout.task_setup import TaskSetups
from vfnb.rollout.versions import Versions
from vfnb.scoring.plugged import SignalSettings, read_signal_settings
from vfnb.scoring.signal import Signal, as_signals
from vfnb.support.concurrency import call_user, is_async
from vfnb.support.fingerprint import Depth, fingerprint
from vfnb.support.keys import hide_variables
from vfnb.support.processes import ProcessPool
from vfnb.tasks.selection import AnyTask
from vfnb.tasks.taskset import Taskset
from vfnb.tools.toolbox import Toolbox, ToolHost

if TYPE_CHECKING:
    from vfnb.env import Env
    from vfnb.rollout.harnesses.chat import HarnessSession
    from vfnb.rollout.rollout import Rollout

StandIn = Callable[["Rollout"], Awaitable["HarnessSession | None"]]
"""May give a session to take the place of a rollout's model and harness."""


@dataclass
class EnvSpec:
    """All of an Env that decides how an episode goes, apart from its tasks and the model."""

    name: str
    rewards: Sequence[Signal] = ()
    metrics: Sequence[Signal] = ()
    controls: Sequence[Signal] = ()
    tools: Sequence[Any] = ()
    system_prompt: str | None = None
    agent: AgentConfig = field(default_factory=AgentConfig)
    flow: Flow = field(default_factory=SingleAgent)
    settings: SignalSettings = field(default_factory=SignalSettings)
    origin: dict[str, Any] | None = None
    """The config from which `vf.load` made the Env, if it did."""
    taskset_tools: Sequence[Any] = ()
    taskset_settings: SignalSettings = field(default_factory=SignalSettings)
    """For tasks that were not handed their taskset's config."""
    replace_rewards: bool = False
    """Whether `rewards` stand in for all others, those of tasks and configs too."""

    @property
    def functions(self) -> list[Signal]:
        return [*self.metrics, *self.rewards, *self.controls]

    @property
    def all_tools(self) -> list[Any]:
        return [*self.tools, *self.taskset_tools]

    @functools.cached_property
    def toolbox(self) -> Toolbox:
        return Toolbox(self.tools)

    def role(self, name: str) -> Role:
        return overlaid(overlaid(Role(), self.agent), self.flow.roles.get(name) or Role())

    def for_taskset(self, taskset: Taskset) -> "EnvSpec":
        config = getattr(taskset, "config", None)
        if not config:
            return self
        return replace(self, taskset_tools=list(taskset._tools()), taskset_settings=config.task)

    def redefinitions(self) -> list[str]:
        """Warnings about functions and classes whose cell was edited and run again after the Env took them."""
        signals = (signal.function for signal in self.functions)
        flow = hook_code(self.flow, "run") if isinstance(self.flow, FunctionFlow) else type(self.flow)
        return [
            f"{source.__name__} has been defined again since this Env was made, and the Env still has the old one. "
            "Run the cell that makes the Env again."
            for source in (*signals, *self.toolbox.sources, flow)
            if _was_redefined(source)
        ]


def env_spec_of(env: "Env") -> EnvSpec:
    if env.system_prompt is not None and not isinstance(env.system_prompt, str):
        raise ConfigError(f"system_prompt must be text, not {type(env.system_prompt).__name__}.")
    if isinstance(env.agent, Role):
        raise ConfigError("agent= takes the limits for every role. A vf.Role goes in a flow.")
    spec = EnvSpec(
        env.name,
        rewards=as_signals(env.rewards, "reward"),
        metrics=as_signals(env.metrics, "metric"),
        controls=[*as_signals(env.stops, "stop"), *as_signals(env.intercepts, "intercept")],
        tools=list(env.tools) if isinstance(env.tools, Iterable) else [env.tools],
        system_prompt=env.system_prompt,
        agent=as_config(AgentConfig, env.agent, "agent").model_copy(deep=True),
        flow=as_flow(env.flow),
        settings=SignalSettings() if env.config is None else read_signal_settings(env.config),
        origin=env._origin,
    )
    _ = spec.toolbox  # Raises now for a bad tool.
    return spec


def _was_redefined(source: Any) -> bool:
    if not isinstance(source, FunctionType | type) or source.__qualname__ != source.__name__:
        return False
    members = [source] if isinstance(source, FunctionType) else vars(source).values()
    functions = (getattr(member, "__wrapped__", member) if member is not source else member for member in members)
    scope = next((item.__globals__ for item in functions if isinstance(item, FunctionType)), {})
    latest = scope.get(source.__name__)
    latest = latest.function if isinstance(latest, Signal) else latest
    if latest is source or type(latest) is not type(source) or hasattr(latest, "__wrapped__"):
        return False
    return fingerprint(latest, Depth.CODE) != fingerprint(source, Depth.CODE)


@dataclass
class AgentContext:
    """What the agents of one role share during a run. With no `connection`, they never speak."""

    role: Role
    connection: Connection | None
    sampling: dict[str, Any]
    record: TraceAgent
    grader: Grader
    host: ToolHost
    warn: Callable[[str], None]
    stand_in: StandIn | None = None


class RunContext:
    """What all the episodes of one run share: its task setups, model connections, tools and worker processes.

    `model` and `sampling` are the run's. With no model, no agent speaks, not even one with a model of its own.
    """

    def __init__(
        self, env_spec: EnvSpec, model: Model | None = None, sampling: Mapping[str, Any] | None = None
    ) -> None:
        self.env_spec, self.flow = env_spec, env_spec.flow
        self.setups = TaskSetups(env_spec)
        self.finalizer = FlowFinalizer(env_spec.flow)
        self.role_names = list(env_spec.flow.roles)
        """Empty for a flow that declares none, and may use any."""
        self.connections: dict[Model, Connection] = {}
        self.warn: Callable[[str], None] = lambda text: None
        self.grader_type = Grader
        self.stand_in: StandIn | None = None
        self.watches_versions = True
        """False, for one, in a worker, whose copies of the Env's functions end with it."""
        self._model, self._sampling = model, sampling
        self._renamed: dict[tuple[Model, str], Model] = {}
        self._agent_contexts: dict[str, AgentContext] = {}
        self._pool, self._host = ProcessPool(), ToolHost()

    @functools.cached_property
    def versions(self) -> Versions:
        """Taken on first use, which must come once the tasks are checked and before any of their code runs."""
        return Versions(self)

    @property
    def fatal(self) -> EndpointError | None:
        return next((connection.fatal for connection in self.connections.values() if connection.fatal), None)

    def flow_touched(self, episode: Episode) -> Collection[str]:
        """`episode.flow_touched`. Where that was not recorded, a user's own flow may have done any of it."""
        if episode.flow_touched is not None:
            return episode.flow_touched
        if type(self.flow) is SingleAgent:
            return ()
        is_bundled = str(getattr(hook_code(self.flow, "run"), "__module__", "")).startswith("vfnb.")
        return () if is_bundled else ("rewards", "metrics", "weights", "trainable")

    def flow_read(self, episode: Episode, key: str) -> bool:
        """Whether the course of an episode may have depended on this signal's score."""
        return ("rewards" if key.startswith("reward/") else "metrics") in self.flow_touched(episode)

    def role_settings(self, name: str) -> tuple[Role, Model | None, dict[str, Any]]:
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
        task._check_playable()
        task_setup = self.setups.of(task)
        task_setup.check(task.data)
        for name in self.role_names or ["agent"]:
            task_setup.for_role(name).adapter.check(task)
            for_agent = task_setup.for_role(name).needs_sandbox
            if for_agent or task_setup.scores_in_sandbox:
                SandboxPlan(task, self.setups.role(name), is_for_agent=for_agent).check()

    async def open(self, stack: contextlib.AsyncExitStack, warn: Callable[[str], None], *, to_play: bool) -> None:
        """Get ready to score and, if `to_play`, to make episodes, for as long as `stack` lasts."""
        self.warn = warn
        hide_variables()
        stack.callback(self._pool.close)
        if self.watches_versions:
            self.versions.begin()
            stack.callback(self.versions.end)
        if has_hook(self.flow, "start"):
            await call_user(self.flow.start, is_async(self.flow.start))
        if has_hook(self.flow, "stop"):
            stop = functools.partial(call_user, self.flow.stop, is_async(self.flow.stop))
            stack.push_async_callback(clean_up, stop, f"{flow_name(self.flow)}.stop", warn)
        if not to_play:
            return
        stack.push_async_callback(self._host.aclose)
        for name in self.role_names or ["agent"]:
            for task_setup in self.setups.all():
                await self._host.start(task_setup.for_role(name).toolbox)
        await self.connect(stack)

    async def connect(self, stack: contextlib.AsyncExitStack) -> None:
        for name in [] if self._agent_contexts and self.connections else self.role_names or ["agent"]:
            _, model, sampling = self.role_settings(name)
            if model and model not in self.connections:
                tools = [
                    tool for task_setup in self.setups.all() for tool in task_setup.for_role(name).toolbox.definitions
                ]
                self.connections[model] = await stack.enter_async_context(open_connection(model, tools, sampling))

    def with_model(self, model: Model, sampling: Mapping[str, Any]) -> "RunContext":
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
            record.model_digest = connection.identity if connection else None
            grader = self.grader_type(role, self.setups, self._pool)
            self._agent_contexts[name] = AgentContext(
                role, connection, sampling, record, grader, self._host, self.warn, self.stand_in
            )
        return self._agent_contexts[name]
