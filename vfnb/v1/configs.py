"""verifiers' config classes. What cannot be honoured is refused only when the Env is made, after overrides."""

import os
from typing import Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, SerializeAsAny, field_serializer, field_validator, model_validator

from vfnb.loading.settings import Retries, runtime_from
from vfnb.records.config import BaseConfig, RetryConfig, as_config
from vfnb.records.task_data import NetworkPolicy, ScoringPolicy
from vfnb.rollout.config import TimeoutConfig

ARTIFACTS_DIR = "/logs/artifacts"

_IMAGE = "python:3.11-slim"


class SamplingConfig(BaseConfig):
    """Sampling settings, which are sent with each request. Any other key is passed on too."""

    model_config = ConfigDict(extra="allow")

    temperature: float | None = None
    top_p: float | None = None
    reasoning_effort: str | None = None
    max_tokens: int | None = None


class BaseClientConfig(BaseConfig):
    """An endpoint. There is no default one, and it gets a key only from the variable that you name."""

    base_url: str | None = None
    api_key_var: str | None = None
    headers: dict[str, str | None] = Field(default_factory=dict, repr=False)
    headers_from_env: dict[str, str] = Field(default_factory=dict)
    timeout: dict[str, float | None] = Field(default_factory=dict)

    @field_serializer("headers")
    def _only_the_names(self, headers: dict[str, str | None]) -> dict[str, None]:
        return dict.fromkeys(headers)


class EvalClientConfig(BaseClientConfig):
    """A role's own endpoint. With `type="train"` it is vLLM's token route, and the prompt is tokenised here."""

    type: str = "eval"
    renderer_model_name: str | None = None


class _Choice(BaseConfig):
    """The settings of one of several kinds, which the field `_KEY` names. That name alone may stand for them."""

    model_config = ConfigDict(extra="allow")

    _KEY: ClassVar[str]

    @model_validator(mode="before")
    @classmethod
    def _accept_name(cls, value: Any) -> Any:
        return {cls._KEY: value} if isinstance(value, str | type) else value

    def _gives_way_to(self, other: BaseConfig) -> bool:
        """Another kind takes none of this one's settings."""
        kind = getattr(other, self._KEY, None)
        return bool(kind and getattr(self, self._KEY) not in (None, "", kind))


class HarnessConfig(_Choice):
    """The loop around the model: `null`, `bash`, another of `vfnb.HarnessConfig`'s, or a package with a Harness.

    With no `id` it is the package's own Harness, else `bash` if its tasks use a runtime, else `null`.
    """

    _KEY = "id"

    id: str = ""
    env: dict[str, str] = Field(default_factory=dict, repr=False)
    forward_env: list[str] = Field(default_factory=list)
    mcp_header_env: dict[str, dict[str, str]] = Field(default_factory=dict)
    tool_timeout: float = Field(default=600.0, gt=0)
    disabled_tools: list[str] | None = None
    dialect: str = "auto"
    skills: list[Any] = Field(default_factory=list)

    @field_validator("forward_env", "disabled_tools", "skills", mode="before")
    @classmethod
    def _accept_one(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @property
    def resolved_env(self) -> dict[str, str]:
        """`env`, laid over those of `forward_env` that are set."""
        return {name: os.environ[name] for name in self.forward_env if name in os.environ} | self.env


class RuntimeConfig(_Choice):
    """A role's sandbox, with the keys of `vfnb.RuntimeConfig`. With no `type` it isolates. Its network is open."""

    _KEY = "type"

    type: Any = None


class SubprocessConfig(RuntimeConfig):
    """A scratch folder on this machine, with no isolation."""

    type: Literal["subprocess"] = "subprocess"


class BindMount(BaseConfig):
    """A file or folder of this machine, for `DockerConfig.mounts`."""

    source: str
    read_only: bool = True


class DockerConfig(RuntimeConfig):
    """A container. `mounts` is by the path inside, `memory` and `disk` are gigabytes, and `allow` and `block` hosts."""

    type: Literal["docker"] = "docker"
    image: str = _IMAGE
    workdir: str | None = None
    cpu: float | None = None
    memory: float | None = None
    gpu: str | None = None
    disk: float | None = None
    mounts: dict[str, BindMount] = Field(default_factory=dict)
    allow: list[str] = Field(default_factory=lambda: NetworkPolicy().allow)
    block: list[str] = Field(default_factory=list)


class CustomRuntimeConfig(RuntimeConfig):
    """A `vfnb.Runtime` of your own, as `module:Class` or `file.py:Class`."""

    type: Literal["custom"] = "custom"
    import_path: str


class DeploymentConfig(BaseConfig):
    """How a task's services run. `trust_compose` lets its Compose file be privileged and mount host folders."""

    mode: Literal["colocated"] = "colocated"
    trust_compose: bool = False


class ScoringConfig(ScoringPolicy):
    """Where a task is scored; see `vfnb.ScoringPolicy`. Its `runtime` may be a DockerConfig or the like."""

    @field_validator("runtime", mode="before")
    @classmethod
    def _read_runtime(cls, value: Any) -> Any:
        return value and runtime_table(as_config(RuntimeConfig, value, "scoring.runtime"), "scoring.runtime")


class AgentConfig(BaseConfig):
    """One role of an EnvConfig. What it leaves unset comes from the run; see `vfnb.Role` for the limits."""

    harness: SerializeAsAny[HarnessConfig] | None = None
    runtime: SerializeAsAny[RuntimeConfig] = RuntimeConfig()
    scoring: dict[str, Any] = Field(default_factory=dict)
    """What is set here, or in a ScoringConfig, is laid over the task's."""
    deployment: dict[str, Any] = Field(default_factory=dict)
    model: Any = None
    """A model's name, at the run's endpoint or at `client`; or a `vfnb.Model`."""
    client: EvalClientConfig | None = None
    sampling: SamplingConfig | None = None
    max_turns: int | None = None
    max_input_tokens: int | None = None
    max_output_tokens: int | None = None
    max_total_tokens: int | None = None
    max_turn_tokens: int | None = None
    timeout: TimeoutConfig = TimeoutConfig()
    retries: Retries = RetryConfig()
    network_notice: bool = True

    @field_validator("scoring", "deployment", mode="before")
    @classmethod
    def _accept_config(cls, value: Any) -> Any:
        is_config = isinstance(value, BaseModel)
        return {name: getattr(value, name) for name in value.model_fields_set} if is_config else value


def what_is_set(config: BaseModel) -> dict[str, Any]:
    """The settings that were chosen, header values too, as nested dicts. A subclass's own defaults count."""
    base = next(kind for kind in type(config).__mro__ if kind.__module__.startswith("vfnb."))
    usual = {name: field.get_default(call_default_factory=True) for name, field in base.model_fields.items()}  # type: ignore[attr-defined]
    return {
        name: what_is_set(value) if isinstance(value, BaseConfig) else value
        for name, value in config
        if name in config.model_fields_set or value != usual.get(name)
        if name in usual or name not in type(config).model_fields
    }


def names_harness(config: AgentConfig) -> bool:
    return bool(config.harness and (config.harness.id or getattr(config.harness, "command", None)))


def runtime_table(config: RuntimeConfig, label: str) -> dict[str, Any]:
    """A sandbox's settings in vfnb's keys, with verifiers' defaults."""
    # What another config laid over this one is still text, which a dump would warn of.
    table = runtime_from(config.model_dump(warnings=False), label)
    return {"image": _IMAGE} | table if config.type == "docker" else table
