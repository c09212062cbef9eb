"""verifiers' Env, which is a `vfnb.Flow`; its built-in Envs; and the loading of one from a config."""

import asyncio
import functools
import re
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any, Generic, cast

from pydantic import Field, SerializeAsAny, field_validator, model_validator
from typing_extensions import TypeVar

from vfnb.loading.settings import (
    COMMON_KEYS,
    EVERY_ROLE,
    JudgeTaskConfig,
    Retries,
    ScoreConfig,
    agentic_judge,
    apply_common,
    as_table,
    from_text,
)
from vfnb.records.config import BaseConfig, RetryConfig, as_config, generic_argument, overlaid
from vfnb.records.episode import Episode
from vfnb.records.errors import ConfigError
from vfnb.rollout.config import Role
from vfnb.rollout.flows import bundled
from vfnb.rollout.flows.base import Flow
from vfnb.support.fingerprint import Depth, fingerprint
from vfnb.tasks.selection import AnyTask
from vfnb.v1.agent import Agent, Harness, harness_config_type, role_of
from vfnb.v1.configs import AgentConfig, HarnessConfig, names_harness, what_is_set
from vfnb.v1.decorators import takes_runtime
from vfnb.v1.judge import check_endpoints, judge_class
from vfnb.v1.plugins import exported, find_plugin, narrowed, refusal, the_one
from vfnb.v1.task import (
    Task,
    TaskData,
    Taskset,
    TasksetConfig,
    class_uses_runtime,
    import_taskset,
    load_taskset,
    resolve_taskset_config,
    task_uses_runtime,
    taskset_source,
)


class EnvTimeoutConfig(BaseConfig):
    """Time limits, in seconds, for an episode's agents, and for `finalize`."""

    episode: float | None = None
    finalize: float | None = None


class EnvConfig(BaseConfig):
    """An Env's settings. Subclass it to add some; each field whose default is an AgentConfig is a role."""

    id: str = ""
    taskset: SerializeAsAny[TasksetConfig] = TasksetConfig()
    timeout: EnvTimeoutConfig = EnvTimeoutConfig()
    retries: Retries = RetryConfig()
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
        return resolve_taskset_config(value) if isinstance(value, Mapping) and value.get("id") else value


class SingleAgentEnvConfig(EnvConfig):
    """The settings of an Env with one role, `agent`."""

    agent: AgentConfig = AgentConfig()


ConfigT = TypeVar("ConfigT", bound=EnvConfig, default=EnvConfig)


class Env(Flow, Generic[ConfigT]):
    """What verifiers calls an Env is a `vfnb.Flow`: write `async def run(self, task, agents)`.

    Its roles are the AgentConfig fields of its config. One agent is at work at a time, unless `max_concurrent_agents`
    says otherwise. Run it with `vfnb.load`, or as `vfnb.Env(tasks, flow=MyEnv(config))`.
    """

    _agent_type = Agent
    _usual_harness = "null"

    def __init__(self, config: ConfigT | Mapping[str, Any] | None = None) -> None:
        self.config: ConfigT = as_config(self.config_type(), config, "env")  # type: ignore[assignment]
        listed = {name: value for name, value in self.config if isinstance(value, AgentConfig)}
        if not listed:
            raise ConfigError(
                f"{type(self).__name__} has no role. Give its config a field such as "
                "`solver: vf.AgentConfig = vf.AgentConfig()`, or derive from vf.SingleAgentEnv."
            )
        unnamed = next((name for name, value in listed.items() if not names_harness(value)), None)
        found = _declared_harness(self.config.taskset, self.taskset) if unnamed and self.config.taskset.id else None
        harness = found or self._usual_harness
        if unnamed and harness == "null" and self.config.taskset.id:
            self.taskset._role_without_shell = unnamed
        self._roles = {name: role_of(value, f"env.{name}", harness) for name, value in listed.items()}
        apply_common(self, common_settings(self.config))

    @classmethod
    def config_type(cls) -> type[EnvConfig]:
        """The class in its brackets."""
        return generic_argument(cls, EnvConfig)

    @functools.cached_property
    def taskset(self) -> Taskset[Any, Any]:
        """The one that `config.taskset` describes."""
        return load_taskset(self.config.taskset)

    @property
    def roles(self) -> dict[str, Role]:
        return self._roles

    def _refuse_to_drive(self, *args: Any, **kwargs: Any) -> Any:
        """Not supported."""
        raise refusal(
            "Driving an Env with serving, slots, run_slot or run_episode",
            "Run it with `await vfnb.load(id).run(model)`.",
        )

    serving = slots = run_slot = run_episode = _refuse_to_drive

    def _version(self, hook: str, depth: Depth, ignored: tuple[type, ...] = ()) -> str | None:
        """The code reads its settings through `config`, which is not followed at every depth."""
        own = {name: value for name, value in self.config if name not in (*COMMON_KEYS, *self._roles)}
        code = super()._version(hook, depth, ignored)
        return code and fingerprint([code, type(self).__name__, own])

    def _check_keys(self) -> None:
        settings = [value for name, value in self.config if name != "taskset"]
        members = [value for name, value in vars(self).items() if name != "config"]
        check_endpoints([*settings, *members, *vars(type(self)).values()])


class SingleAgentEnv(Env[SingleAgentEnvConfig]):
    """One attempt by one agent: the Env of a package that exports none."""

    @property
    def scores_a_reply(self) -> bool:  # type: ignore[override]
        return type(self).run is SingleAgentEnv.run

    async def run(self, task: AnyTask, agents: Any) -> Any:
        await agents.agent.run(task)


class BestOfNEnvConfig(SingleAgentEnvConfig):
    """The settings of `best-of-n`. `threshold` is the reward that counts as a pass."""

    n: int = Field(default=4, ge=1)
    threshold: float = 1.0


class BestOfNEnv(Env[BestOfNEnvConfig]):
    """The Env `best-of-n`: `n` attempts at each task; see `vfnb.BestOfN`."""

    scores_a_reply = True
    _judges_attempts = False

    async def run(self, task: AnyTask, agents: Any) -> Any:
        await asyncio.gather(*(agents.agent.run(task) for _ in range(self.config.n)))

    async def finalize(self, task: AnyTask, episode: Episode) -> Any:
        await bundled.BestOfN(self.config.n, threshold=self.config.threshold).finalize(task, episode)


class UserSimEnvConfig(EnvConfig):
    """The settings of `user-sim`.

    `persona` is the user's system prompt, with `{scenario}` for the task's prompt and `{done}` for the marker.
    """

    assistant: AgentConfig = AgentConfig()
    user: AgentConfig = AgentConfig(harness=HarnessConfig(id="null"), max_turns=8)
    persona: str = bundled.SimulatedUser().persona
    done_marker: str = Field(default="###DONE###", min_length=1)


class UserSimEnv(Env[UserSimEnvConfig]):
    """The Env `user-sim`: a model plays the user. Unlike in `vfnb.SimulatedUser`, signals see no task prompt."""

    headline = "assistant"
    _judges_attempts = False

    async def setup(self, agents: Any) -> Any:
        agents.user.trainable = False

    async def run(self, task: AnyTask, agents: Any) -> Any:
        values = {"scenario": task.data.prompt_text, "done": self.config.done_marker}
        persona = re.sub(r"\{(scenario|done)\}", lambda match: values[match[1]], self.config.persona)
        part, job = Task(TaskData(idx=task.data.idx, system_prompt=persona)), task.with_data(prompt=None)
        async with agents.user.interaction(part) as user, agents.assistant.interaction(job) as chat:
            heard = "Hello! How can I help you today?"
            while not (said := await user.turn(heard)).terminated and said.last_reply != values["done"]:
                if (answer := await chat.turn(said.last_reply)).terminated:
                    break
                heard = answer.last_reply

    async def finalize(self, task: AnyTask, episode: Episode) -> Any:
        turns = sum(trace.num_turns for trace in episode.by_agent["user"])
        for trace in episode.by_agent["assistant"]:
            trace.record_metric("user_turns", turns)


class AgenticJudgeEnvConfig(EnvConfig):
    """The settings of `agentic-judge`. The judge has the run's model unless you name another."""

    solver: AgentConfig = AgentConfig()
    judge: AgentConfig = AgentConfig(harness=HarnessConfig(id="bash"))
    task: JudgeTaskConfig = JudgeTaskConfig()
    score: ScoreConfig = ScoreConfig()


class AgenticJudgeEnv(Env[AgenticJudgeEnvConfig]):
    """The Env `agentic-judge`: an agent inspects the solver's sandbox; see `vfnb.AgenticJudge`."""

    headline = "solver"
    _usual_harness = "bash"

    def __init__(self, config: Any = None) -> None:
        super().__init__(config)
        self._flow = agentic_judge(self.roles["solver"], self.roles["judge"], self.config.task, self.config.score)
        self._roles = self._flow.roles

    async def run(self, task: AnyTask, agents: Any) -> Any:
        await self._flow.run(task, agents)

    async def finalize(self, task: AnyTask, episode: Episode) -> Any:
        await self._flow.finalize(task, episode)


_ENVS: dict[str, Any] = {
    "single-agent": SingleAgentEnv,
    "best-of-n": BestOfNEnv,
    "user-sim": UserSimEnv,
    "agentic-judge": AgenticJudgeEnv,
}


def import_environment(env_id: str) -> ModuleType:
    """The module that defines the Env with this id."""
    return sys.modules[find_plugin(env_id, Env, _ENVS).__module__]


def load_environment(config: EnvConfig) -> Env[Any]:
    """The Env that the config names. To run one, use `vfnb.load`."""
    kind = _env_class(taskset_source(config.taskset)[0], config.id)
    return kind(narrowed(config, kind.config_type()))


def environment_class(taskset_id: str, env_id: str = "") -> type[Env[Any]]:
    """The Env that `env_id` names, else the one that the taskset's package exports, else SingleAgentEnv."""
    return find_plugin(env_id, Env, _ENVS) if env_id else _env_class(import_taskset(taskset_id), "")


def env_config_type(taskset_id: str, env_id: str = "") -> type[EnvConfig]:
    """The config class of `environment_class`."""
    return environment_class(taskset_id, env_id).config_type()


def resolve_env_config(data: Mapping[str, Any] | EnvConfig | None) -> EnvConfig:
    """An `env` table, checked against the config classes of the Env and the taskset that it names."""
    if isinstance(data, EnvConfig):
        return data
    table = as_table(data, "env")
    taskset = as_table(table.get("taskset"), "env.taskset")
    if not taskset.get("id"):
        raise ConfigError("Name the environment: env.taskset.id is not set.")
    return cast(EnvConfig, configured_env(import_taskset(taskset["id"]), taskset, table)[1])


def configured_env(module: ModuleType, taskset: Mapping[str, Any], table: dict[str, Any]) -> tuple[Any, Any]:
    kind = _env_class(module, table.get("id") or "")
    values = {key: value for key, value in table.items() if key != "taskset" and (key != "id" or value)}
    values = from_text(kind.config_type(), values) | {"taskset": resolve_taskset_config(taskset, module)}
    return kind, as_config(kind.config_type(), values, "env")


def _env_class(module: ModuleType, env_id: str) -> type[Env[Any]]:
    if env_id:
        return find_plugin(env_id, Env, _ENVS)
    return the_one(module, Env) if exported(module, Env) else SingleAgentEnv


def common_settings(config: EnvConfig) -> dict[str, Any]:
    return dict(config) | {"timeout": what_is_set(config.timeout)}


def default_harness_id(taskset_id: str) -> str:
    """The taskset's id if its package exports a Harness, else `bash` if its tasks use a runtime, else `null`."""
    if not taskset_id:
        return "null"
    config = resolve_taskset_config({"id": taskset_id})
    found = _declared_harness(config, load_taskset(config)) or "null"
    return found if isinstance(found, str) else taskset_id


def default_agent_harness(taskset_id: str) -> HarnessConfig:
    """The config of that harness."""
    name = default_harness_id(taskset_id)
    return harness_config_type(name)(id=name)


def _declared_harness(config: TasksetConfig, taskset: Taskset[Any, Any]) -> Any:
    """A Harness class, `bash` or None. The first task is loaded only where no class or signature settles it."""
    module, signals = taskset_source(config)[0], config.task
    if exported(module, Harness):
        return the_one(module, Harness)
    plugged = [entry.fn for entry in (*signals.rewards.values(), *signals.metrics.values())]
    plugged += [judge_class(entry.id).score for entry in signals.judges]
    if class_uses_runtime(cast(Any, taskset.task_type())) or any(map(takes_runtime, plugged)):
        return "bash"
    try:
        first = next(iter(taskset))
    except Exception:
        # A replay may not need the data set. A run loads it again, and checks each task against this choice.
        return None
    return "bash" if task_uses_runtime(first) else None
