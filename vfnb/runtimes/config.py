"""`RuntimeConfig`: which backend makes a sandbox, its limits, and the check that the backend can honour them."""

import builtins
import functools
import posixpath
import re
from pathlib import Path
from typing import Annotated, Any, Self, cast

from pydantic import AfterValidator, Field, field_serializer, field_validator, model_validator

from vfnb.records.config import BaseConfig, as_config
from vfnb.records.errors import ConfigError, describe
from vfnb.records.task_data import NetworkPolicy, Resources
from vfnb.runtimes.backends import BUILT_IN
from vfnb.runtimes.base import Runtime, policies_for
from vfnb.runtimes.network import is_open
from vfnb.support.importing import import_object

GIGABYTE = 1 << 30
DEFAULT_MEMORY = 2.0
DEFAULT_PROCESSES = 512
OPT_IN = 'To run model-written code on this machine with no isolation, pass runtime="subprocess".'


def _inside(path: str) -> str:
    if not path.startswith("/") or "\0" in path:
        raise ValueError(f"{path!r} must be an absolute path in the sandbox, such as /app")
    return "/" + posixpath.normpath(path).lstrip("/")


class Mount(BaseConfig):
    """A file or folder of this machine, seen in the sandbox. As text: `source[:target][:ro|:rw]`."""

    source: str
    target: str
    read_only: bool = True

    @model_validator(mode="before")
    @classmethod
    def _accept_text(cls, value: Any) -> Any:
        if isinstance(value, Path):
            value = {"source": value}
        elif isinstance(value, str):
            parts = re.fullmatch(r"([^:]+)(?::([^:]*))??(?::(ro|rw))?", value)
            if not parts:
                raise ValueError(f"write {value!r} as source[:target][:ro|:rw], or as a dict")
            value = {"source": parts[1], "target": parts[2], "read_only": parts[3] != "rw"}
        if isinstance(value, dict) and isinstance(value.get("source"), str | Path):
            source = str(Path(value["source"]).expanduser().absolute())
            value = value | {"source": source, "target": _inside(str(value.get("target") or source))}
            if value["target"] == "/":
                raise ValueError("a mount cannot replace /")
        return value


class RuntimeConfig(BaseConfig):
    """The sandbox that an episode gets. A type's name or a Runtime class can stand for the whole config.

    >>> RuntimeConfig(memory=4, allow=["example.org", "*.example.net"])
    >>> RuntimeConfig(type="docker", image="python:3.12-slim")
    """

    type: str | builtins.type[Runtime] | None = None
    """bubblewrap, docker, subprocess, or your own class or its `module:Class`. By default, one that isolates."""
    image: str | None = None
    """For docker. A task's own image wins."""
    workdir: Annotated[str, AfterValidator(_inside)] | None = None
    """Where commands start: by default the image's, or else /workspace."""
    user: str | None = None
    """For docker: who runs the commands, if not the image's user."""
    cpu: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    """Cores."""
    memory: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    """Gigabytes. bubblewrap and docker take 2 by default."""
    disk: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    """Gigabytes. bubblewrap takes 1 by default."""
    gpu: str | None = Field(default=None, coerce_numbers_to_str=True)
    """For docker: a count, or "all"."""
    max_processes: int | None = Field(default=None, gt=0)
    """Processes and threads at once. bubblewrap and docker take 512 by default."""
    max_output: int = Field(default=10_000_000, gt=0)
    """Bytes on one stream at which a command is killed."""
    command_timeout: float = Field(default=3600, gt=0, allow_inf_nan=False)
    """Seconds for a command that names no timeout of its own."""
    mounts: list[Mount] = Field(default_factory=list)
    """Paths of this machine to show inside, each `source[:target][:rw]`. Read-only by default."""
    allow: list[str] | None = None
    """Hosts that can be reached after setup. `["*"]` is every public one."""
    block: list[str] | None = None
    """Hosts that cannot be reached after setup, with their subdomains. Every other public one can."""

    @model_validator(mode="wrap")
    @classmethod
    def _accept_type(cls, value: Any, handler: Any) -> Any:
        return handler({"type": value} if isinstance(value, str | type) else value)

    @field_validator("type", mode="before")
    @classmethod
    def _check_type(cls, value: Any) -> Any:
        if isinstance(value, str) and value not in BUILT_IN and not {".", ":"} & set(value):
            raise ValueError(
                f"vfnb has no {value} runtime. Use one of {', '.join(BUILT_IN)}. Any other is left to a class of your "
                "own: subclass vf.Runtime, and pass the class as the type."
            )
        return value

    @model_validator(mode="after")
    def _check_rules(self) -> Self:
        policies_for(self, isolates=False)
        return self

    @field_serializer("type", when_used="json")
    def _name_class(self, value: Any) -> str | None:
        return f"{value.__module__}:{value.__qualname__}" if isinstance(value, type) else value

    def make(self) -> Runtime:
        """A sandbox that has not started yet. Use it with `async with`."""
        check_runtime(self)
        return backend_of(self)(self)

    def refuse(self, *names: str) -> None:
        """For a backend's `check`: raise ConfigError if one of these settings is given."""
        if given := [name for name in names if getattr(self, name)]:
            other = "docker" if {"image", "user", "gpu"} & set(given) else "bubblewrap"
            raise ConfigError(
                f"The {backend_name(self)} runtime cannot honour {', '.join(given)}, which the task or the runtime's "
                f'config sets. Leave that out, or use runtime="{other}".'
            )


def check_runtime(config: RuntimeConfig, *others: NetworkPolicy | None) -> None:
    """Raise ConfigError unless the backend works on this machine and can honour these settings and policies."""
    backend = backend_of(config)
    if backend.spawn is Runtime.spawn:
        raise ConfigError(f"{backend.__name__} needs a method `async def spawn(self, argv, env)`.")
    policies = policies_for(config, *others, isolates=backend.isolates)
    if backend.restrict is Runtime.restrict and not all(map(is_open, policies)):
        fix = 'Give it a `restrict` method, or set allow=["*"]' if backend.isolates else "Use bubblewrap or docker"
        raise ConfigError(f"The {backend_name(config)} runtime cannot enforce a network policy. {fix}.")
    for mount in config.mounts:
        if not Path(mount.source).exists():
            raise ConfigError(f"Cannot mount {mount.source}: it does not exist.")
    backend.check(config)


def backend_name(config: RuntimeConfig) -> str:
    kind = config.type or _default_type(config)
    return kind if isinstance(kind, str) else kind.__name__


def backend_of(config: RuntimeConfig) -> builtins.type[Runtime]:
    kind = config.type or _default_type(config)
    if not isinstance(kind, str):
        return kind
    if kind in BUILT_IN:
        return cast(builtins.type[Runtime], _imported(f"vfnb.runtimes.backends.{kind}:{BUILT_IN[kind]}", None))
    try:
        file = Path(kind.rpartition(":")[0]).expanduser()
        found = _imported(kind, file.stat().st_mtime_ns if file.suffix == ".py" and file.exists() else None)
    except Exception as error:
        raise ConfigError(f"Could not import the runtime {kind!r}: {describe(error)}") from error
    if not (isinstance(found, type) and issubclass(found, Runtime)):
        raise ConfigError(f"{kind!r} is not a subclass of vf.Runtime.")
    return found


def runtime_for_task(
    config: RuntimeConfig,
    *,
    image: str | None = None,
    workdir: str | None = None,
    resources: Resources | None = None,
    user: str | None = None,
) -> RuntimeConfig:
    """This config for one task. Its image and user always apply; the rest only where nothing is set here."""
    offered = {"workdir": workdir, **dict(resources or ())}
    changes = {name: value for name, value in offered.items() if getattr(config, name) is None}
    changes = {name: value for name, value in (changes | {"image": image, "user": user}).items() if value}
    return as_config(
        type(config), {name: getattr(config, name) for name in config.model_fields_set} | changes, "The task's sandbox"
    )


@functools.lru_cache(maxsize=32)
def _imported(spec: str, edited: int | None) -> Any:
    """`edited` is in the cache's key, so that a file is imported again once it has changed."""
    return import_object(spec)


def _default_type(config: RuntimeConfig) -> str:
    if config.image:
        return "docker"
    problems = []
    for kind in ("bubblewrap", "docker"):
        problems.append(_imported(f"vfnb.runtimes.backends.{kind}:problem", None)())
        if not problems[-1]:
            return kind
    raise ConfigError(f"No sandbox works on this machine. {' '.join(problems)} {OPT_IN}")
