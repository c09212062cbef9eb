"""verifiers' settings for a sandbox."""

from typing import Any, Literal

from pydantic import ConfigDict, Field, field_validator, model_validator

from vfnb.loading.settings import runtime_from
from vfnb.records.config import BaseConfig, as_config
from vfnb.records.task_data import NetworkPolicy, ScoringPolicy

ARTIFACTS_DIR = "/logs/artifacts"

_IMAGE = "python:3.11-slim"


class RuntimeConfig(BaseConfig):
    """A role's sandbox, with the keys of `vfnb.RuntimeConfig`. With no `type` it isolates. Its network is open."""

    model_config = ConfigDict(extra="allow")

    type: Any = None

    @model_validator(mode="before")
    @classmethod
    def _accept_type(cls, value: Any) -> Any:
        return {"type": value} if isinstance(value, str | type) else value

    def _gives_way_to(self, other: BaseConfig) -> bool:
        """Another type takes none of this one's settings."""
        kind = getattr(other, "type", None)
        return bool(kind and self.type not in (None, kind))

    def _table(self, label: str) -> dict[str, Any]:
        """In vfnb's keys, with verifiers' defaults."""
        table = runtime_from(self.model_dump(), label)
        return ({"image": _IMAGE} if self.type == "docker" else {}) | table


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

    def _table(self, label: str) -> dict[str, Any]:
        # What a config laid over this one is still text.
        return runtime_from(self.model_dump(warnings=False), label)


class CustomRuntimeConfig(RuntimeConfig):
    """A `vfnb.Runtime` of your own, as `module:Class` or `file.py:Class`."""

    type: Literal["custom"] = "custom"
    import_path: str


class DeploymentConfig(BaseConfig):
    """`trust_compose` lets a task's Compose file use privileged options and mount this machine's folders."""

    mode: Literal["colocated"] = "colocated"
    trust_compose: bool = False


class ScoringConfig(ScoringPolicy):
    """Where a task is scored; see `vfnb.ScoringPolicy`. Its `runtime` may be a DockerConfig or the like."""

    @field_validator("runtime", mode="before")
    @classmethod
    def _read_runtime(cls, value: Any) -> Any:
        return value and as_config(RuntimeConfig, value, "scoring.runtime")._table("scoring.runtime")
