"""Settings under verifiers' keys. One that cannot be honoured is refused only when the Env is made, after overrides."""

import os
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, SerializeAsAny, field_serializer, field_validator, model_validator

from vfnb.loading.settings import retries_from, role_from
from vfnb.records.config import BaseConfig, RetryConfig
from vfnb.records.errors import ConfigError
from vfnb.rollout.config import HARNESSES, Role, TimeoutConfig
from vfnb.v1.runtimes import RuntimeConfig

_LONGEST_TOOL_RESULT = 20_000


class SamplingConfig(BaseConfig):
    """Sent with each request. Any other key is passed on too."""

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

    def __repr__(self) -> str:
        shown = self.model_fields_set - {"headers"}
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in self if name in shown)})"


class EvalClientConfig(BaseClientConfig):
    """A role's own endpoint. With `type="train"` it is vLLM's token route, and the prompt is tokenised here."""

    type: str = "eval"
    renderer_model_name: str | None = None


class HarnessConfig(BaseConfig):
    """The loop around the model: `null`, `bash`, another of `vfnb.HarnessConfig`'s, or a package with a Harness.

    With no `id` it is the package's own Harness, else `bash` if its tasks use a runtime, else `null`.
    """

    model_config = ConfigDict(extra="allow")

    id: str = ""
    env: dict[str, str] = Field(default_factory=dict, repr=False)
    forward_env: list[str] = Field(default_factory=list)
    mcp_header_env: dict[str, dict[str, str]] = Field(default_factory=dict)
    tool_timeout: float = Field(default=600.0, gt=0)
    disabled_tools: list[str] | None = None
    dialect: str = "auto"
    skills: list[Any] = Field(default_factory=list)

    @model_validator(mode="before")
    @classmethod
    def _accept_id(cls, value: Any) -> Any:
        return {"id": value} if isinstance(value, str) else value

    @field_validator("forward_env", "disabled_tools", "skills", mode="before")
    @classmethod
    def _accept_one(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @property
    def resolved_env(self) -> dict[str, str]:
        """`env`, laid over those of `forward_env` that are set."""
        return {name: os.environ[name] for name in self.forward_env if name in os.environ} | self.env

    def __repr__(self) -> str:
        shown = self.model_fields_set - {"env"}
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in self if name in shown)})"

    def _gives_way_to(self, other: BaseConfig) -> bool:
        """Another harness takes none of this one's settings."""
        name = getattr(other, "id", "")
        return bool(name and self.id not in ("", name))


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
    retries: RetryConfig = RetryConfig()
    network_notice: bool = True

    @field_validator("retries", mode="before")
    @classmethod
    def _read_retries(cls, value: Any) -> RetryConfig:
        return retries_from(value, "retries")

    @field_validator("scoring", "deployment", mode="before")
    @classmethod
    def _accept_config(cls, value: Any) -> Any:
        is_config = isinstance(value, BaseModel)
        return {name: getattr(value, name) for name in value.model_fields_set} if is_config else value

    @property
    def _names_harness(self) -> bool:
        return bool(self.harness and (self.harness.id or getattr(self.harness, "command", None)))

    def _role(self, label: str, default_harness: Any = "null") -> Role:
        """`default_harness` is an id or a Harness class."""
        table = what_is_set(self)
        table["runtime"] = {"allow": ["*"]} | self.runtime._table(f"{label}.runtime")
        table["harness"] = harness = self._harness(default_harness)
        if table["runtime"].get("type") == "subprocess" and getattr(harness, "NEEDS_CONTAINER", False):
            raise ConfigError(f"{type(harness).__name__} needs a runtime that isolates, and {label}'s is subprocess.")
        return role_from(table, label)

    def _harness(self, default: Any) -> Any:
        from vfnb.v1.loaders import harness_class

        config = self.harness or HarnessConfig()
        kind = (config.id or "command") if self._names_harness else default
        if kind in ("null", *HARNESSES):
            own = {"parallel_tools": False, "max_tool_result_characters": _LONGEST_TOOL_RESULT}
            return own | what_is_set(config) | {"id": kind}
        return (harness_class(kind) if isinstance(kind, str) else kind)(config)


class TaskMatchConfig(BaseConfig):
    """Tasks by position (`3`, `"10:20"`), id, key or name."""

    idx: list[int | str] | int | str = Field(default_factory=list)
    ids: list[str] = Field(default_factory=list)
    keys: list[str] = Field(default_factory=list)
    names: list[str] = Field(default_factory=list)

    @property
    def empty(self) -> bool:
        """Whether it names no task, so that `select` passes over it."""
        return all(value == [] for _, value in self)


class SelectConfig(BaseConfig):
    """For `Taskset.select`, which applies these in their order."""

    include: TaskMatchConfig = TaskMatchConfig()
    exclude: TaskMatchConfig = TaskMatchConfig()
    shuffle: bool = False
    seed: int = 0
    skip: int = Field(default=0, ge=0)
    limit: int | None = Field(default=None, ge=1)


def what_is_set(config: BaseModel) -> dict[str, Any]:
    """As nested dicts, with header values, which a dump leaves out. A subclass's own defaults count as set."""
    base = next(kind for kind in type(config).__mro__ if kind.__module__.startswith("vfnb."))
    usual = {name: field.get_default(call_default_factory=True) for name, field in base.model_fields.items()}  # type: ignore[attr-defined]
    return {
        name: what_is_set(value) if isinstance(value, BaseConfig) else value
        for name, value in config
        if name in config.model_fields_set or value != usual.get(name)
        if name in usual or name not in type(config).model_fields
    }
