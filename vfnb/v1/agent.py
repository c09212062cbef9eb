"""verifiers' Agent and Harness, and the `vfnb.Role` that an AgentConfig stands for."""

import sys
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any, Generic

from typing_extensions import TypeVar

from vfnb.loading.settings import from_text, refuse_unknown, role_from
from vfnb.models.model import Model
from vfnb.records.config import as_config, generic_argument, overlaid
from vfnb.records.errors import ConfigError, VfnbWarning
from vfnb.records.task_data import TaskData
from vfnb.records.trace import Trace
from vfnb.rollout import agent
from vfnb.rollout import config as native
from vfnb.rollout.harnesses import program
from vfnb.rollout.rollout import Rollout
from vfnb.rollout.sandbox import OnScore
from vfnb.runtimes.base import Runtime
from vfnb.scoring.signal import signals_of
from vfnb.support.fingerprint import Depth, fingerprint
from vfnb.tasks.task import Task, is_from_env, mark_from_env
from vfnb.v1.configs import AgentConfig, HarnessConfig, names_harness, runtime_table, what_is_set
from vfnb.v1.plugins import find_plugin, refusal
from vfnb.v1.task import no_harness_named, task_uses_runtime

OnTrace = Callable[[Trace], object]
ConfigT = TypeVar("ConfigT", bound=HarnessConfig, default=HarnessConfig)

_BUILT_IN_HARNESSES = ("null", *native.HARNESSES)
_HARNESS_DEFAULTS = {"parallel_tools": False, "max_tool_result_characters": 20_000}


class Agent(agent.Agent):
    """`vfnb.Agent`, made from an AgentConfig that names its `model` and `client`. An Env gets one for each role."""

    _on_trace: OnTrace | None = None

    def __init__(self, config: AgentConfig) -> None:
        self._config = as_config(AgentConfig, config, "config")
        role = role_of(self._config, "config")
        if not isinstance(role.model, Model):
            raise ConfigError("An Agent of your own needs a `model` in its config, and a `client` with its base_url.")
        super().__init__(**{name: getattr(role, name) for name in role.model_fields_set})

    @property
    def config(self) -> AgentConfig:
        """Its role's settings, with the name of the model that fills it."""
        if self._episode_context is None or "_config" in vars(self):
            return self._config
        own: AgentConfig = getattr(vars(self._episode_context.context.flow)["config"], self.name)
        return own.model_copy(update={"model": self._agent_context.record.config.get("model")})

    async def run(
        self,
        task: Any,
        *,
        runtime: Runtime | None = None,
        on_score: OnScore | None = None,
        on_trace: OnTrace | None = None,
        tools: Any = None,
        collect_artifacts: bool = False,
    ) -> Trace:
        """Attempt the task and score it; see `vfnb.Agent.run`. `on_trace` gets each trace as it begins."""
        if collect_artifacts:
            advice = "Read the files in the Task's finalize, or declare its `artifacts` for isolated scoring."
            raise refusal("An Agent's argument `collect_artifacts`", advice)
        self._check_harness(task, shares_runtime=bool(runtime or on_score))
        return await agent.Agent.run(
            self._with(on_trace, tools), self._recognised(task), runtime=runtime, on_score=on_score
        )

    def interaction(
        self,
        task: Any = None,
        *,
        hide_prompt: bool = False,
        runtime: Runtime | None = None,
        on_trace: OnTrace | None = None,
        tools: Any = None,
    ) -> agent.Interaction:
        """A conversation in which you are the user; see `vfnb.Agent.interaction`."""
        self._check_harness(task, shares_runtime=bool(runtime))
        chat = agent.Agent.interaction(
            self._with(on_trace, tools), self._recognised(task), hide_prompt=hide_prompt, runtime=runtime
        )
        vars(chat).update(send=_refuse_steering, steer=_refuse_steering)
        return chat

    async def __aenter__(self) -> "Agent":
        return self

    async def __aexit__(self, *_: object) -> None:
        pass

    def _check_harness(self, task: Any, *, shares_runtime: bool) -> None:
        """In verifiers it would have a shell. Without one it could only score 0, through no fault of the model's."""
        if self._episode_context is None or self._agent_context.role.harness.id != "chat":
            return
        uses_runtime = shares_runtime or (isinstance(task, Task) and task_uses_runtime(task))
        if uses_runtime and not names_harness(self.config):
            raise no_harness_named("This attempt", self.name)

    def _with(self, on_trace: OnTrace | None, tools: Any) -> "Agent":
        """This agent, with the options of one call."""
        if tools:
            raise refusal("An Agent's argument `tools`", "List them in the Task's or the Taskset's `toolsets`.")
        if on_trace is None:
            return self
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _on_trace=on_trace)
        return twin

    def _recognised(self, task: Any) -> Any:
        """A task that is built anew from the episode's class and config is still the Env's, with its shared tools."""
        own = self._episode_context and self._episode_context.flow_task
        if own and isinstance(task, Task) and not is_from_env(task) and type(task) is type(own):
            task = task.with_data()
            if task.config is own.config:
                mark_from_env(task)
        return task

    async def _on_its_own(self, task: Any, stack: Any) -> tuple[agent.Agent, Any]:
        own, config = self, self._config
        if not names_harness(config) and isinstance(task, Task) and task_uses_runtime(task):
            own = Agent(overlaid(config, AgentConfig(harness=HarnessConfig(id="bash"))))
        native_agent, task = await agent.Agent._on_its_own(own, task, stack)
        twin = object.__new__(type(self))
        vars(twin).update(vars(self) | vars(native_agent))
        return twin, task

    def _begin(self, *args: Any, **kwargs: Any) -> Rollout:
        rollout = super()._begin(*args, **kwargs)
        if self._on_trace:
            self._on_trace(rollout.trace)
        return rollout


def _refuse_steering(*args: Any, **kwargs: Any) -> None:
    raise refusal("Interaction.send or steer", "An agent takes messages only between its turns: send them with `turn`.")


def make_agent(config: AgentConfig) -> Agent:
    """An Agent from its config."""
    return Agent(config)


def role_of(config: AgentConfig, label: str, default_harness: Any = "null") -> native.Role:
    table = what_is_set(config)
    table["runtime"] = {"allow": ["*"]} | runtime_table(config.runtime, f"{label}.runtime")
    settings = config.harness or HarnessConfig()
    kind = (settings.id or "command") if names_harness(config) else default_harness
    if kind in _BUILT_IN_HARNESSES:
        table["harness"] = _HARNESS_DEFAULTS | what_is_set(settings) | {"id": kind}
    else:
        table["harness"] = harness = (_harness_class(kind) if isinstance(kind, str) else kind)(settings)
        if table["runtime"].get("type") == "subprocess" and harness.NEEDS_CONTAINER:
            raise ConfigError(f"{type(harness).__name__} needs a runtime that isolates, and {label}'s is subprocess.")
    return role_from(table, label)


class Harness(program.Harness[Any], Generic[ConfigT]):
    """`vfnb.Harness` with verifiers' config and defaults. One in a package's `__all__` is that package's default."""

    NEEDS_CONTAINER = True
    EXECUTES_CODE = True
    SUPPORTS_TOOL_INTERCEPTION = False

    def resolve_text_prompt(self, task: TaskData) -> tuple[str | None, str | None]:
        """As `resolve_prompt`, for a program that takes only text."""
        system, prompt = self.resolve_prompt(task)
        if isinstance(prompt, list):
            raise ConfigError(f"{type(self).__name__} takes a text prompt, and this task's is a list of messages.")
        return system, prompt

    @classmethod
    def _checked_config(cls, config: Any) -> Any:
        kind, label = generic_argument(cls, HarnessConfig), f"{cls.__name__}'s config"
        table = dict(config or {})
        if isinstance(config, HarnessConfig) and not isinstance(config, kind):
            table = {name: table[name] for name in config.model_fields_set}
        refuse_unknown(table, kind.model_fields, label)
        return as_config(kind, from_text(kind, table), label)

    def _as_config(self) -> native.HarnessConfig:
        kind, own = type(self), self.config
        if hasattr(kind, "session"):
            raise refusal(f"{kind.__name__}.session", "Write `launch`, and `resume` for later turns.")
        if own.mcp_header_env:
            raise refusal("A harness's mcp_header_env", "Leave it out.")
        if names := [signal.name for signal in signals_of(kind)]:
            warnings.warn(f"A harness's metrics are not run: {', '.join(names)}.", VfnbWarning, stacklevel=1)
        shared = {name: getattr(own, name) for name in ("env", "forward_env", "tool_timeout", "skills")}
        checked = as_config(native.HarnessConfig, shared, f"{kind.__name__}'s config")
        return checked.model_copy(update={"id": kind.__name__, "program": self})

    def _version(self, depth: Depth = Depth.CONSTANTS) -> str:
        """A setting of the author's may have the name of one of vfnb's, which the base class leaves out."""
        own = self.config.model_dump(mode="json", exclude={"id", "env", "skills", "tool_timeout"})
        return fingerprint([super()._version(depth), own])


def import_harness(harness_id: str) -> ModuleType:
    """The module that defines a package's Harness."""
    return sys.modules[_harness_class(harness_id).__module__]


def load_harness(config: HarnessConfig) -> Harness[Any]:
    """The Harness of the package that `config.id` names, with that config."""
    return _harness_class(config.id)(config)


def harness_config_type(harness_id: str) -> type[HarnessConfig]:
    """The config class of that harness."""
    if harness_id in _BUILT_IN_HARNESSES:
        return HarnessConfig
    return generic_argument(_harness_class(harness_id), HarnessConfig)


def _harness_class(harness_id: str) -> type[Harness[Any]]:
    if harness_id in _BUILT_IN_HARNESSES:
        raise ConfigError(f"The harness {harness_id!r} is built in, and has no class. Name it in a role's config.")
    return find_plugin(harness_id, Harness, dict.fromkeys(_BUILT_IN_HARNESSES, Harness))
