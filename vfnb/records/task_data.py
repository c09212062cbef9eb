"""A task's frozen data, what it asks of a sandbox, and its identity."""

import hashlib
import json
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, PlainSerializer, PlainValidator, field_validator, model_validator

from vfnb.records.config import BaseConfig, RetryConfig
from vfnb.records.errors import ConfigError
from vfnb.records.images import SCALARS, restore_images, save_images, without_image_bytes
from vfnb.records.messages import Message, SystemMessage, UserMessage, parse_prompt
from vfnb.support.images import is_pil_image
from vfnb.support.jsonable import jsonable

INJECTED_NAMES = ("reply", "trace", "task", "state", "runtime", "deployment")
"""What a signal can ask for besides the task's fields."""

# verifiers reads these as sandbox settings, so a saved task must not use them for anything else.
SANDBOX_FIELDS = frozenset(
    ["image", "workdir", "agent_user", "scoring", "network", "skills", "artifacts", "artifact_max_bytes", "resources"]
)

_CONTAINERS = frozenset({list, dict, set})
_canonical_json = json.JSONEncoder(sort_keys=True, separators=(",", ":")).encode


class _Frozen(BaseConfig):
    """Settings that cannot be changed once made, since they are part of a task's identity."""

    model_config = ConfigDict(frozen=True)


class NetworkPolicy(_Frozen):
    """The hosts that a sandbox may reach once its setup is done. A rule is a host glob, with optional scheme and port.

    >>> NetworkPolicy(allow=["*.python.org", "https://example.com:8443"])
    >>> NetworkPolicy(block=["example.com"])  # everything else
    >>> NetworkPolicy(allow=[])  # nothing
    """

    allow: list[str] = Field(default_factory=lambda: ["*"])
    block: list[str] = Field(default_factory=list)

    @model_validator(mode="before")
    @classmethod
    def _normalise(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        allow, block = values.get("allow", ["*"]), values.get("block", [])
        if not isinstance(allow, list | tuple) or not isinstance(block, list | tuple):
            return values
        if not allow or "*" in block:
            return values | {"allow": [], "block": ["*"]}
        if block and "*" not in allow:
            raise ValueError("give either the hosts to allow or the hosts to block, not both")
        return values


class Resources(_Frozen):
    """Cores, and gigabytes of memory and disk."""

    cpu: float | None = Field(default=None, gt=0)
    memory: float | None = Field(default=None, gt=0)
    disk: float | None = Field(default=None, gt=0)
    gpu: str | None = None


class Artifact(_Frozen):
    """A file or folder that isolated scoring takes from the agent's sandbox, to the same path in a fresh one."""

    source: str
    destination: str | None = None
    """Has no effect. verifiers keeps a copy under this name in the run's folder, and vfnb keeps none."""
    exclude: list[str] = Field(default_factory=list)
    required: bool = True
    """If it is missing, the episode is unscored. With False, the grader finds it missing."""

    @model_validator(mode="before")
    @classmethod
    def _accept_path(cls, value: Any) -> Any:
        return {"source": value} if isinstance(value, str) else value


class ScoringPolicy(_Frozen):
    """Where a task is scored: `shared`, in the agent's sandbox, or `isolated`, in a fresh one with its artifacts."""

    mode: Literal["shared", "isolated"] = "shared"
    runtime: dict[str, Any] | None = None
    """Settings for the fresh sandbox, laid over the agent's."""
    env: dict[str, str] | None = None
    """Variables for the grader. A whole value `${NAME}` or `${NAME:-default}` is read from this machine."""
    network: NetworkPolicy | None = None
    retries: RetryConfig = RetryConfig(max_retries=2)
    """For a fresh sandbox that fails."""
    skip_on_truncated: bool = False
    skip_on_timeout: bool = False

    @model_validator(mode="before")
    @classmethod
    def _accept_mode(cls, value: Any) -> Any:
        return {"mode": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _check_runtime(self) -> "ScoringPolicy":
        if self.runtime is not None and self.mode == "shared":
            raise ValueError('a runtime of its own needs mode="isolated"')
        return self


class TaskTimeout(BaseModel):
    """Seconds that each stage of this task may take; 0 means no limit. The agent's own setting wins."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    setup: float | None = Field(default=None, ge=0)
    agent: float | None = Field(default=None, ge=0)
    finalize: float | None = Field(default=None, ge=0)
    scoring: float | None = Field(default=None, ge=0)


class TaskData(BaseModel):
    """What a task is made of. Subclass it to add fields; each reaches signals under its name.

    >>> class SumData(TaskData):
    ...     answer: int
    """

    model_config = ConfigDict(frozen=True, extra="forbid", arbitrary_types_allowed=True)

    idx: int | None = None
    """The position in the taskset, before any selection. The taskset sets it."""
    id: str | None = None
    name: str | None = None
    description: str | None = None
    prompt: str | list[Message] | None = None
    system_prompt: str | None = None
    timeout: TaskTimeout | None = None

    _DESCRIBES_SANDBOX: ClassVar[bool] = False
    _KEEPS_SYSTEM_MESSAGE: ClassVar[bool] = False
    """As in verifiers, a system prompt goes before the prompt's own system message, and does not replace it."""

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        for name in cls.model_fields:
            if name in INJECTED_NAMES or (name in SANDBOX_FIELDS and not cls._DESCRIBES_SANDBOX):
                other_way = "" if name in INJECTED_NAMES else ", or subclass vf.SandboxData if it is about the sandbox"
                raise ConfigError(
                    f"{cls.__name__}.{name}: the name is reserved. Call the field task_{name}{other_way}."
                )

    @field_validator("prompt", mode="before")
    @classmethod
    def _parse_chat(cls, value: Any) -> Any:
        return value if type(value) is str else parse_prompt(value)

    @model_validator(mode="before")
    @classmethod
    def _open_saved_images(cls, values: Any) -> Any:
        is_nested = type(values) is dict and not _CONTAINERS.isdisjoint(map(type, values.values()))
        return restore_images(values) if is_nested else values

    @property
    def prompt_text(self) -> str:
        """The prompt as text; a chat prompt's messages are joined by blank lines."""
        if isinstance(self.prompt, list):
            return "\n\n".join(message.text for message in self.prompt)
        return self.prompt or ""

    def __getitem__(self, name: str) -> Any:
        return field_values(self)[name]


class SandboxData(TaskData):
    """The data of a task that has its own needs of a sandbox. What it leaves unset comes from the agent's settings.

    >>> SandboxData(prompt="Fix /app/main.py.", workdir="/app", scoring="isolated", artifacts=["/app/main.py"])
    """

    _DESCRIBES_SANDBOX: ClassVar[bool] = True

    image: str | None = None
    workdir: str | None = None
    agent_user: str | None = None
    resources: Resources | None = None
    network: NetworkPolicy | None = None
    scoring: ScoringPolicy | None = None
    artifacts: list[Artifact] | None = None
    artifact_max_bytes: int | None = Field(default=None, gt=0)
    """32 MiB unless it is set."""
    skills: list[Any] | None = None
    """Folders of this machine to copy in for an agent program."""


class RowData(TaskData):
    """The data of a task that came from a row, or from a saved run: any field is allowed."""

    model_config = ConfigDict(extra="allow")


FRAMEWORK_FIELDS = frozenset(TaskData.model_fields) | SANDBOX_FIELDS


def field_values(data: BaseModel) -> dict[str, Any]:
    """Every field by name. Unlike `getattr`, this never mistakes a field such as `schema` for a method."""
    return data.__dict__ | (data.__pydantic_extra__ or {})


def with_episode_fields(data: TaskData, fields: Mapping[str, Any] | None) -> TaskData:
    """What a signal sees of an imported episode: its task's data, with its own columns where the task has no value."""
    if not fields:
        return data
    values = field_values(data)
    return data.model_copy(update={name: value for name, value in fields.items() if values.get(name) is None})


def own_copy(value: Any, depth: int = 20) -> Any:
    """Lists, dicts, sets and PIL images copied all the way down. Other objects may be large or impossible to copy."""
    kind = type(value)
    if kind is list and depth:
        return [own_copy(item, depth - 1) for item in value]
    if kind is dict and depth:
        return {key: own_copy(item, depth - 1) for key, item in value.items()}
    return value.copy() if kind is set or is_pil_image(value) else value


def private_copy(data: TaskData) -> TaskData:
    """A task's rollouts share its data, so `task.items.pop()` in one must not reach the next, or the record."""
    values = field_values(data)
    if SCALARS.issuperset(map(type, values.values())):
        return data
    mutable = [name for name, value in values.items() if type(value) in _CONTAINERS or is_pil_image(value)]
    return data.model_copy(update={name: own_copy(values[name]) for name in mutable}) if mutable else data


def to_json(data: TaskData) -> dict[str, Any]:
    """The data as it is saved. The author's own fields stay even when None, so that a replay can pass them on."""
    values = field_values(data)
    if type(data) is not RowData:
        # A subclass may exclude fields or serialise them its own way.
        nulls = {name: None for name, value in values.items() if value is None}
        values = nulls | data.model_dump(exclude_none=True, warnings=False)
        if isinstance(data, SandboxData):
            values |= _sandbox_settings(data)
    if not SCALARS.issuperset(map(type, values.values())):
        values = save_images(values, data.prompt)
    return {
        name: value if type(value) is str and value.isascii() else jsonable(value)
        for name, value in values.items()
        if value is not None or name not in FRAMEWORK_FIELDS
    }


def _sandbox_settings(data: SandboxData) -> dict[str, Any]:
    """Without our defaults, which are no part of a task's identity. An empty policy is an open network, not none."""
    parts = {"scoring", "network", "resources", "artifacts", "skills"}
    bare = SandboxData.model_construct(**{name: getattr(data, name) for name in parts})
    dumped = bare.model_dump(include=parts, exclude_defaults=True, warnings=False)
    return {name: value if value or name == "network" else None for name, value in dumped.items()}


def content_hash(saved: Mapping[str, Any]) -> str:
    """A task's identity: SHA-256 of what its author set. Saved runs depend on it, so it must never change."""
    authored = {name: value for name, value in saved.items() if value is not None and name != "idx"}
    if authored.get("timeout") == {}:
        del authored["timeout"]
    return hashlib.sha256(_identity(authored).encode()).hexdigest()


def prompt_identity(saved: Mapping[str, Any]) -> str:
    """Equal for two tasks that put the same thing to the model."""
    return _identity([saved.get("system_prompt"), saved.get("prompt")])


def _identity(saved: Any) -> str:
    text = _canonical_json(saved)
    return _canonical_json(without_image_bytes(saved)) if '"digest":' in text else text


def opening_messages(data: TaskData, system_prompt: str | None) -> list[Message]:
    """The conversation before the first reply. `system_prompt`, if given, replaces the task's own."""
    prompt = data.prompt
    messages: list[Message] = [UserMessage(content=prompt)] if isinstance(prompt, str) else list(prompt or ())
    system = data.system_prompt if system_prompt is None else system_prompt
    if system is None:
        return messages
    if messages and isinstance(messages[0], SystemMessage) and not data._KEEPS_SYSTEM_MESSAGE:
        del messages[0]
    return [SystemMessage(content=system), *messages] if system else messages


def _read_data(value: Any) -> TaskData:
    if isinstance(value, TaskData):
        return value
    if isinstance(value, dict) and isinstance(timeout := value.get("timeout"), dict):
        # An author's unknown stage is a mistake, but a saved one comes from a later release.
        value = value | {"timeout": {stage: timeout[stage] for stage in TaskTimeout.model_fields if stage in timeout}}
    return RowData.model_validate(value)


class TraceTask(BaseModel):
    """The task that an episode or trace was given."""

    type: str
    data: Annotated[TaskData, PlainValidator(_read_data), PlainSerializer(to_json)]
    key: str | None = None
    """The durable id: `hash`, unless the Task overrides it."""
    hash: str | None = None
    origin: Literal["derived", "flow"] | None = None
    """On a trace: `derived` for a changed copy of the episode's task, and `flow` for one that the flow made itself."""
    config: dict[str, Any] | None = None
    """The settings of a task that the flow made, with which a replay makes it again."""
    is_inexact: bool | None = None
    """True where the flow gave it a value that JSON changes, so that a replay cannot make it again."""
