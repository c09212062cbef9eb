"""A Harbor task's folder: its `task.toml`, and the copying of its files into a sandbox."""

import asyncio
import hashlib
import io
import tarfile
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, ValidationError, model_validator

import vfnb as vf

_MEGABYTES = {"K": 1 / 1024, "M": 1, "G": 1024}

_UNPACK = 'mkdir -p -- "$1" && exec tar -xf - -C "$1"'


class Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_empty_unknowns(cls, table: Any) -> Any:
        """Harbor's own writer spells out what a task does not use, as in `mcp_servers = []`."""
        if not isinstance(table, dict):
            return table
        return {key: value for key, value in table.items() if key in cls.model_fields or value not in ([], {})}


class Phase(Table):
    network_mode: Literal["public", "no-network", "allowlist"] | None = None
    allowed_hosts: list[str] = Field(default_factory=list)

    @model_validator(mode="after")
    def _check_hosts(self) -> Self:
        if self.allowed_hosts and self.network_mode != "allowlist":
            raise ValueError('allowed_hosts needs network_mode = "allowlist"')
        if any("/" in host for host in self.allowed_hosts):
            raise ValueError("allowed_hosts can name hosts, but not ranges of addresses")
        return self

    @property
    def network(self) -> vf.NetworkPolicy | None:
        if self.network_mode is None:
            return None
        hosts = [f"[{host}]" if ":" in host else host for host in self.allowed_hosts]
        return vf.NetworkPolicy(allow=["*"] if self.network_mode == "public" else hosts)


class Healthcheck(Table):
    command: str
    interval_sec: float = 5
    timeout_sec: PositiveFloat = 30
    start_period_sec: float = 0
    start_interval_sec: float = 5
    retries: int = 3


class Machine(Phase):
    docker_image: str | None = None
    build_timeout_sec: PositiveFloat = 600
    os: Literal["linux", "Linux"] = "linux"
    cpus: PositiveFloat | None = None
    memory_mb: PositiveFloat | None = None
    storage_mb: PositiveFloat | None = None
    gpus: int = Field(default=0, ge=0)
    workdir: str | None = None
    env: dict[str, str] = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _accept_old_keys(cls, table: Any) -> Any:
        if not isinstance(table, dict):
            return table
        table = dict(table)
        if isinstance(table.get("allow_internet"), bool):
            table.setdefault("network_mode", "public" if table.pop("allow_internet") else "no-network")
        for key in ("memory", "storage"):
            if isinstance(size := table.get(key), str) and (unit := _MEGABYTES.get(size[-1:].upper())):
                megabytes = float(table.pop(key)[:-1]) * unit
                if table.setdefault(f"{key}_mb", megabytes) != megabytes:
                    raise ValueError(f"{key} and {key}_mb disagree")
        return table

    @property
    def resources(self) -> vf.Resources:
        memory, disk = (size and size / 1024 for size in (self.memory_mb, self.storage_mb))
        return vf.Resources(cpu=self.cpus, memory=memory, disk=disk, gpu=str(self.gpus) if self.gpus else None)


class Environment(Machine):
    healthcheck: Healthcheck | None = None


class Agent(Phase):
    timeout_sec: PositiveFloat | None = None
    user: str | int | None = None


class Collect(Table):
    command: str
    service: Literal["main"] = "main"
    timeout_sec: PositiveFloat = 60


class Verifier(Phase):
    timeout_sec: PositiveFloat = 600
    env: dict[str, str] = Field(default_factory=dict)
    environment_mode: Literal["shared", "separate"] | None = None
    environment: Machine | None = None
    collect: list[Collect] = Field(default_factory=list)

    @model_validator(mode="after")
    def _check_mode(self) -> Self:
        if self.environment and self.environment_mode == "shared":
            raise ValueError('an environment of its own needs environment_mode = "separate"')
        return self

    @property
    def is_separate(self) -> bool:
        return self.environment_mode == "separate" or self.environment is not None


class Solution(Table):
    env: dict[str, str] = Field(default_factory=dict)


class Artifact(Table):
    source: str
    destination: str | None = None
    exclude: list[str] = Field(default_factory=list)
    service: Literal["main"] = "main"

    @model_validator(mode="wrap")
    @classmethod
    def _accept_path(cls, value: Any, handler: Any) -> Any:
        return handler({"source": value} if isinstance(value, str) else value)


class Spec(Table):
    schema_version: str | None = None
    version: str | None = None
    source: str | None = None
    task: dict[str, Any] = Field(default_factory=dict)
    metadata: dict[str, Any] = Field(default_factory=dict)
    environment: Environment = Environment()
    agent: Agent = Agent()
    verifier: Verifier = Verifier()
    solution: Solution = Solution()
    artifacts: list[Artifact] = Field(default_factory=list)


def read_spec(file: Path, ignore: Sequence[str]) -> Spec:
    try:
        document = tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise vf.ConfigError(f"{file} cannot be read: {error}") from None
    for key in ignore:
        _remove(document, key.split("."))
    try:
        return Spec.model_validate(document)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(part for part in first["loc"] if isinstance(part, str))
        why = "vfnb has nothing that does this" if first["type"] == "extra_forbidden" else first["msg"]
        raise refusal(file, key, why.removeprefix("Value error, ")) from None


def refusal(file: Path, key: str, why: str) -> vf.ConfigError:
    return vf.ConfigError(
        f'{file}: {key} cannot be honoured: {why}. Choose other tasks with tasks=, or pass ignore=["{key}"] to run '
        "without it."
    )


def _remove(value: Any, path: list[str]) -> None:
    if isinstance(value, list):
        for item in value:
            _remove(item, path)
    elif isinstance(value, dict) and len(path) == 1:
        value.pop(path[0], None)
    elif isinstance(value, dict):
        _remove(value.get(path[0]), path[1:])


async def upload(folder: Path, runtime: vf.Runtime, target: str) -> None:
    packed = await asyncio.to_thread(_pack, folder)
    result = await runtime.run(["sh", "-c", _UNPACK, "sh", target], stdin=packed)
    if result.exit_code:
        raise OSError(f"could not copy {folder.name}/ to {target}: {result.stderr.strip()[-300:]}")


def digest(folder: Path) -> str:
    """Of all that decides a score, so that a resume does not reuse the episodes of a task that has changed."""
    total = hashlib.sha256()
    for path in [folder / "task.toml", *_contents(folder / "environment"), *_contents(folder / "tests")]:
        total.update(ascii(path.relative_to(folder).as_posix()).encode())
        if path.is_symlink():
            total.update(bytes(path.readlink()))
        elif path.is_file():
            with path.open("rb") as file:
                total.update(hashlib.file_digest(file, "sha256").digest())
    return total.hexdigest()[:16]


def _contents(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if "__pycache__" not in path.relative_to(folder).parts)


def _pack(folder: Path) -> bytes:
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        for path in _contents(folder):
            archive.add(path, path.relative_to(folder).as_posix(), recursive=False, filter=_unowned)
    return packed.getvalue()


def _unowned(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    member.mode |= 0o700 if member.isdir() else 0o600
    return member
