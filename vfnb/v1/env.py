"""verifiers' Env, which is a `vfnb.Flow`."""

import functools
from collections.abc import Mapping
from typing import Any, Generic, cast

from pydantic import Field, SerializeAsAny, field_validator, model_validator
from typing_extensions import TypeVar

from vfnb.loading.settings import COMMON_KEYS, EVERY_ROLE, apply_common, from_text, retries_from
from vfnb.records.config import BaseConfig, RetryConfig, as_config, generic_argument, overlaid
from vfnb.records.errors import ConfigError
from vfnb.rollout.config import Role
from vfnb.rollout.flows.base import Flow, flow_name
from vfnb.support.fingerprint import Depth, fingerprint
from vfnb.tasks.selection import AnyTask
from vfnb.v1 import needs
from vfnb.v1.agent import ARTIFACTS_ADVICE, STEERING_ADVICE, Agent
from vfnb.v1.configs import AgentConfig, what_is_set
from vfnb.v1.judge import check_judges_of
from vfnb.v1.task import DEFER_ADVICE, Task, check_class
from vfnb.v1.taskset import Taskset, TasksetConfig
from vfnb.v1.unsupported import refusal

_RUNNING = "Run it with `await vfnb.load(id).run(model)`."
_MISSING = {"collect_artifacts=": ARTIFACTS_ADVICE, "steer": STEERING_ADVICE, "defer_scoring": DEFER_ADVICE}


class EnvTimeoutConfig(BaseConfig):
    """Seconds for an episode's agents, and for `finalize`."""

    episode: float | None = None
    finalize: float | None = None


class EnvConfig(BaseConfig):
    """An Env's settings. Subclass it to add some; each field whose default is an AgentConfig is a role."""

    id: str = ""
    taskset: SerializeAsAny[TasksetConfig] = TasksetConfig()
    timeout: EnvTimeoutConfig = EnvTimeoutConfig()
    retries: RetryConfig = RetryConfig()
    max_concurrent_agents: int | None = Field(default=1, ge=1)
    interception: dict[str, Any] = Field(default_factory=dict)

    @property
    def env_id(self) -> str:
        """`<env id>+<taskset id>`, or the one that is set."""
        return "+".join(filter(None, [self.id, self.taskset.id]))

    @model_validator(mode="before")
    @classmethod
    def _lay_over_role_defaults(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        values = dict(values)
        for_all = values.pop(EVERY_ROLE, None)
        for name, field in cls.model_fields.items():
            if isinstance(role := field.default, AgentConfig):
                for table in (values.get(name), for_all):
                    if isinstance(table, Mapping):
                        values[name] = role = overlaid(role, as_config(type(role), from_text(type(role), table), name))
        return values

    @field_validator("taskset", mode="before")
    @classmethod
    def _find_taskset(cls, value: Any) -> Any:
        from vfnb.v1.loaders import resolve_taskset_config

        return resolve_taskset_config(value) if isinstance(value, Mapping) and value.get("id") else value

    @field_validator("retries", mode="before")
    @classmethod
    def _read_retries(cls, value: Any) -> RetryConfig:
        return retries_from(value, "retries")


class SingleAgentEnvConfig(EnvConfig):
    """The one role, `agent`."""

    agent: AgentConfig = AgentConfig()


ConfigT = TypeVar("ConfigT", bound=EnvConfig, default=EnvConfig)


class Env(Flow, Generic[ConfigT]):
    """What verifiers calls an Env is a `vfnb.Flow`: write `async def run(self, task, agents)`.

    Its roles are the AgentConfig fields of its config. One agent is at work at a time, unless `max_concurrent_agents`
    says otherwise. Run it with `vfnb.load`, or as `vfnb.Env(tasks, flow=MyEnv(config))`.
    """

    _agent_type = Agent

    def __init__(self, config: ConfigT | Mapping[str, Any] | None = None) -> None:
        self.config: ConfigT = as_config(self.config_type(), config, "env")  # type: ignore[assignment]
        listed = {name: value for name, value in self.config if isinstance(value, AgentConfig)}
        if not listed:
            raise ConfigError(
                f"{type(self).__name__} has no role. Give its config a field such as "
                "`solver: vf.AgentConfig = vf.AgentConfig()`, or derive from vf.SingleAgentEnv."
            )
        harness = self._default_harness()
        self._roles = {name: value._role(f"env.{name}", harness) for name, value in listed.items()}
        unnamed = (name for name, value in listed.items() if not value._names_harness)
        self._role_without_shell = next(unnamed, None) if harness == "null" else None
        apply_common(self, self._common_settings())

    @classmethod
    def config_type(cls) -> type[EnvConfig]:
        """The class in its brackets."""
        return generic_argument(cls, EnvConfig)

    @functools.cached_property
    def taskset(self) -> Taskset[Any, Any]:
        """The one that `config.taskset` describes."""
        from vfnb.v1.loaders import load_taskset

        taskset = load_taskset(self.config.taskset)
        taskset._role_without_shell = self._role_without_shell
        return taskset

    @property
    def roles(self) -> dict[str, Role]:
        return self._roles

    def _refuse_to_drive(self, *args: Any, **kwargs: Any) -> Any:
        """Not supported."""
        raise refusal("Driving an Env with serving, slots, run_slot or run_episode", _RUNNING)

    serving = slots = run_slot = run_episode = _refuse_to_drive

    def _default_harness(self) -> Any:
        from vfnb.v1.loaders import default_harness

        return default_harness(self.config.taskset, type(self))

    def _common_settings(self) -> dict[str, Any]:
        config = self.config
        chosen = {"timeout": what_is_set(config.timeout), "retries": config.retries}
        return chosen | {"max_concurrent_agents": config.max_concurrent_agents, "interception": config.interception}

    def _version(self, hook: str, depth: Depth) -> str | None:
        """The code reads its settings through `config`, which is not followed at every depth."""
        own = {name: value for name, value in self.config if name not in (*COMMON_KEYS, *self._roles)}
        code = super()._version(hook, depth)
        return code and fingerprint([code, type(self).__name__, own]).digest

    def _check_keys(self) -> None:
        functions = list(needs.own_functions(type(self)))
        for word in sorted(needs.words_in(functions) & _MISSING.keys()):
            raise refusal(f"`{word}`, which {flow_name(self)} uses,", _MISSING[word])
        named = needs.globals_read(functions)
        for kind in (item for item in named if isinstance(item, type) and issubclass(item, Task)):
            check_class(cast(Any, kind))
        check_judges_of(type(self))
        settings = [value for name, value in self.config if name != "taskset"]
        needs.check_endpoints([*settings, *(value for name, value in vars(self).items() if name != "config")])


class SingleAgentEnv(Env[SingleAgentEnvConfig]):
    """One attempt by one agent: the Env of a package that exports none."""

    @property
    def scores_a_reply(self) -> bool:  # type: ignore[override]
        return type(self).run is SingleAgentEnv.run

    async def run(self, task: AnyTask, agents: Any) -> Any:
        await agents.agent.run(task)
