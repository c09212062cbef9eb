"""An agent's settings: its harness, skills, limits, timeouts and role."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from pydantic import Field, field_validator, model_serializer, model_validator

from vfnb.models.model import Model, checked_model
from vfnb.records.config import BaseConfig, RetryConfig, merge_sampling, overlaid
from vfnb.records.errors import ConfigError
from vfnb.records.task_data import Artifact, SandboxData, ScoringPolicy, TaskData
from vfnb.records.trace import LIMITS
from vfnb.runtimes.base import Runtime
from vfnb.runtimes.config import RuntimeConfig
from vfnb.support.concurrency import in_thread
from vfnb.support.fingerprint import as_version
from vfnb.support.keys import remember
from vfnb.support.text import did_you_mean

_MAX_BYTES = 64 * 2**20

HARNESSES = ["chat", "bash", "python", "command", "mini-swe-agent"]
_USUAL_SCORING = ScoringPolicy()
DEFAULT_AGENT_SECONDS = 4 * 3600.0


class Skill:
    """A folder of instructions and scripts that is copied into the agent's sandbox."""

    def __init__(self, folder: Any) -> None:
        if not isinstance(folder, str | os.PathLike):
            raise ConfigError(f"A skill is the path of a folder on this machine, not {folder!r}.")
        given = Path(os.path.abspath(Path(folder).expanduser()))
        self.name, self.folder = given.name, given.resolve()

    def files(self) -> list[Path]:
        """Raises ConfigError for anything that cannot be copied as it is."""
        if not self.folder.is_dir():
            raise ConfigError(f"The skill {self.folder} is not a folder.")
        found = list(self._walk(self.folder))
        if sum(file.stat().st_size for file in found) > _MAX_BYTES:
            raise ConfigError(f"The skill {self.folder} is over {_MAX_BYTES >> 20} MiB. Mount it in the runtime.")
        return found

    def digest(self) -> str:
        entries = (os.fsencode(path) + b"\0" + hashlib.sha256(data).digest() for path, data, _ in self.read())
        return hashlib.sha256(b"".join(entries)).hexdigest()[:8]

    def read(self) -> list[tuple[str, bytes, bool]]:
        return [
            (file.relative_to(self.folder).as_posix(), file.read_bytes(), bool(file.stat().st_mode & 0o100))
            for file in self.files()
        ]

    def _walk(self, folder: Path) -> Iterator[Path]:
        for path in sorted(folder.iterdir()):
            if path.name in (".git", "__pycache__"):
                continue
            if path.is_dir() and not path.is_symlink():
                yield from self._walk(path)
            elif path.is_file() and path.resolve().is_relative_to(self.folder):
                yield path
            else:
                raise ConfigError(
                    f"{path} is neither a file nor a link to one inside the skill's folder. Put a copy in its place."
                )


def skills_of(own: Iterable[Path], data: TaskData) -> list[Skill]:
    by_name: dict[str, Skill] = {}
    for skill in map(Skill, [*own, *((data.skills or ()) if isinstance(data, SandboxData) else ())]):
        if by_name.setdefault(skill.name, skill).folder != skill.folder:
            raise ConfigError(f"Two skills are called {skill.name!r}. Rename one of the folders.")
    return list(by_name.values())


async def copy_skills(config: "HarnessConfig", data: TaskData, runtime: Runtime) -> None:
    for skill in skills_of(config.skills, data):
        folder = f"{own_folder(runtime)}/skills/{skill.name}"
        files = await in_thread(skill.read)
        for path, content, _ in files:
            await runtime.write(f"{folder}/{path}", content)
        if programs := [f"{folder}/{path}" for path, _, is_program in files if is_program]:
            await runtime.run(["chmod", "+x", "--", *programs])


def own_folder(runtime: Runtime) -> str:
    """Where a harness keeps its files: out of the workspace, unless nothing else is removed with the sandbox."""
    return "/tmp/.harness" if runtime.isolates else f"{runtime.workdir}/.harness"


class CompactionConfig(BaseConfig):
    """When the conversation grows too long, the model summarises it and goes on from the prompt and that summary."""

    summarize_at_tokens: int | None = Field(default=None, ge=1)
    """Unset, it happens only when the server says that the context is full."""
    prompt: str = (
        "Your context is about to be cleared. Write down all that you need in order to go on: what you have done and "
        "found, what you were last asked, and what is left. Call no tool."
    )


class HarnessConfig(BaseConfig):
    """The loop around the model. A name, or a `vf.Harness` class or instance, can stand for the whole config.

    `chat` runs the model's tool calls, and ends on a reply that has none. `bash` and `python` add tools that work in a
    sandbox. `command` and `mini-swe-agent` run an agent program there.

    >>> HarnessConfig(id="bash", tool_timeout=60)
    >>> HarnessConfig(command=["my-agent", "--url", "{endpoint}", "{prompt}"], env={"MY_KEY": "{secret}"})
    """

    id: str = "chat"
    tool_timeout: float = Field(default=600.0, ge=0)
    """Seconds for one tool call; 0 means no limit."""
    max_tool_result_characters: int = Field(default=100_000, ge=2)
    """A longer result keeps its start and end."""
    parallel_tools: bool = True
    """Run the calls of one reply at once. Those that use the state still run in order."""
    compaction: CompactionConfig | None = None
    edit: bool = True
    """Whether `bash` comes with its `edit` tool."""
    disabled_tools: list[str] = Field(default_factory=list)
    """Tools of the harness's own to leave out."""
    skills: list[Path] = Field(default_factory=list)
    """Folders of this machine to copy into the sandbox."""
    env: dict[str, str] = Field(default_factory=dict, repr=False)
    """Variables for the harness's commands. Only a digest of each value is saved."""
    forward_env: list[str] = Field(default_factory=list)
    """Variables of this machine to pass on. The model can read them."""
    command: list[str] | None = Field(default=None, min_length=1)
    """The program to run. It and `env` may hold {prompt}, {endpoint}, {secret} and other placeholders."""
    install: str | None = None
    """A shell command that installs the program, run while the network is still open."""
    program: Any = Field(default=None, exclude=True)
    """Your own `vf.Harness`, when one was given in place of this config."""

    @model_validator(mode="wrap")
    @classmethod
    def _accept_shorthand(cls, value: Any, handler: Any) -> Any:
        if hasattr(value, "_as_config"):
            return (value() if isinstance(value, type) else value)._as_config()
        value = {"id": value} if isinstance(value, str) else value
        if isinstance(value, dict) and value.get("command") and "id" not in value:
            value = value | {"id": "command"}
        return handler(value)

    @field_validator("id")
    @classmethod
    def _check_id(cls, value: str) -> str:
        if value == "null":
            return "chat"
        if value not in HARNESSES and cls is HarnessConfig:
            hint = did_you_mean(value, HARNESSES) or f" Use {', '.join(HARNESSES)} or a vf.Harness class."
            raise ValueError(f"there is no harness {value!r}.{hint}")
        return value

    @field_validator("env", "forward_env")
    @classmethod
    def _check_names(cls, value: Any) -> Any:
        for name in value:
            if not (name.isascii() and name.isidentifier()):
                raise ValueError(f"{name!r} cannot be a variable's name. Use letters, digits and underscores")
        return value

    @field_validator("program")
    @classmethod
    def _check_program(cls, value: Any) -> Any:
        if value is not None:
            raise ValueError("pass your vf.Harness as the harness itself, as in harness=MyHarness(config)")
        return value

    @model_serializer(mode="wrap")
    def _for_saving(self, handler: Any) -> Any:
        """What is saved shows a change to a resume, and holds nothing that could be a key."""
        dumped = handler(self)
        dumped |= {name: self._saved(name) for name in ("env", "skills", "command", "install") if dumped.get(name)}
        return dumped | ({} if self.program is None else {"program": as_version(self.program._version())})

    def _saved(self, name: str) -> Any:
        if name == "env":
            return {key: _digest(value) for key, value in self.env.items()}
        if name == "skills":
            return [f"{skill.name}@{skill.digest()}" for skill in map(Skill, self.skills)]
        digest = _digest(repr(getattr(self, name)))
        return [self.command[0], digest] if name == "command" and self.command else digest

    def _gives_way_to(self, other: BaseConfig) -> bool:
        """Another harness takes none of this one's settings."""
        if isinstance(other, HarnessConfig) and "id" in other.model_fields_set and self.id not in ("chat", other.id):
            return True
        return bool(getattr(other, "program", None))


def harness_variables(config: HarnessConfig) -> dict[str, str]:
    if missing := [name for name in config.forward_env if name not in os.environ]:
        raise ConfigError(f"The harness's forward_env names {', '.join(missing)}, which is not set.")
    forwarded = {name: os.environ[name] for name in config.forward_env}
    remember(*forwarded.values())
    return forwarded | config.env


def _digest(text: str) -> str:
    return "sha256:" + hashlib.sha256(text.encode(errors="replace")).hexdigest()[:8]


class TimeoutConfig(BaseConfig):
    """Seconds for each stage; 0 means no limit. Unset, the task's value holds, else 4 hours for `rollout`."""

    setup: float | None = Field(default=None, ge=0)
    rollout: float | None = Field(default=None, ge=0)
    """The agent's own work: model and tool calls. A task calls it `agent`."""
    finalize: float | None = Field(default=None, ge=0)
    scoring: float | None = Field(default=None, ge=0)


def stage_seconds(timeout: TimeoutConfig, stage: str, data: TaskData) -> float | None:
    own: float | None = timeout.rollout if stage == "agent" else getattr(timeout, stage)
    if own is None and data.timeout:
        own = getattr(data.timeout, stage)
    return DEFAULT_AGENT_SECONDS if own is None and stage == "agent" else own or None


class AgentConfig(BaseConfig):
    """Limits and settings for an agent. A dict of the same keys works too.

    Limits are tested before each model call, so a token limit can be passed by one turn. Reaching one ends the
    attempt as truncated, with the limit's name as its stop condition, and what there is gets scored.

    >>> vf.Env(rows, tools=[search], agent=AgentConfig(max_turns=8, timeout={"rollout": 300}))
    """

    harness: HarnessConfig = HarnessConfig()
    max_turns: int | None = Field(default=None, ge=1)
    max_input_tokens: int | None = Field(default=None, ge=1)
    """Counts history once, not again with each turn."""
    max_output_tokens: int | None = Field(default=None, ge=1)
    max_total_tokens: int | None = Field(default=None, ge=1)
    max_turn_tokens: int | None = Field(default=None, ge=1)
    """Caps each reply, and ends the attempt after one that reaches the cap."""
    timeout: TimeoutConfig = TimeoutConfig()
    retries: RetryConfig = RetryConfig()
    """For a failed attempt, which starts afresh, and for failed scoring, which keeps the transcript."""
    runtime: RuntimeConfig = RuntimeConfig()
    """The sandbox, if the harness, a tool, a hook or a signal asks for one."""
    scoring: ScoringPolicy | None = None
    """Laid over the task's."""
    artifacts: list[Artifact] = Field(default_factory=list)
    """What isolated scoring takes from the agent's sandbox, beside the task's own."""
    trust_compose: bool = False
    """Let a task's Compose file use privileged options and mount this machine's folders."""


def saved_settings(config: AgentConfig) -> dict[str, Any]:
    """What differs from the defaults, in a form that verifiers' reader takes: it refuses a timeout of 0."""
    record = config.model_dump(exclude_defaults=True, include={"harness", *LIMITS})
    timeouts = {stage: seconds for stage, seconds in config.timeout if seconds}
    return record | {"harness": {"id": config.harness.id, **record.get("harness", {})}, "timeout": timeouts}


def capped_sampling(config: AgentConfig, sampling: dict[str, Any]) -> dict[str, Any]:
    cap = config.max_turn_tokens
    return sampling | {"max_tokens": min(cap, sampling.get("max_tokens", cap))} if cap else sampling


class Role(AgentConfig):
    """One agent of a Flow: its model and prompt, beside the limits of an AgentConfig.

    What it leaves unset comes from the run and the Env.

    >>> class Review(vf.Flow):
    ...     author = vf.Role(max_turns=4)
    ...     critic = vf.Role(model=stronger_model, system_prompt="Find the flaw.", trainable=False)
    """

    model: Model | None = None
    model_name: str | None = None
    """Instead, another model at the run's own endpoint."""
    sampling: dict[str, Any] | None = None
    """Laid over the run's. With a `model` of its own, it is laid over that model's alone."""
    system_prompt: str | None = None
    tools: list[Any] | None = None
    """In place of those that come with the task."""
    trainable: bool = True
    """False leaves its traces out of the episode's reward."""

    @field_validator("model", mode="before")
    @classmethod
    def _check_model(cls, value: Any) -> Any:
        return value if value is None else checked_model(value)

    @field_validator("sampling")
    @classmethod
    def _check_sampling(cls, value: dict[str, Any] | None) -> dict[str, Any] | None:
        merge_sampling(value)
        return value

    def __vfnb_fingerprint__(self) -> object:
        """A resume compares a role's settings one by one, so code that names it need count only whom it asks."""
        return self.model and self.model.name


def scoring_policy(data: TaskData, role: Role) -> ScoringPolicy:
    own = (data.scoring if isinstance(data, SandboxData) else None) or _USUAL_SCORING
    return own if role.scoring is None else overlaid(own, role.scoring)
