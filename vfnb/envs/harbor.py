"""Local folders in Harbor's task format: an adapter for tasks that bring their own sandbox and tests.

In order: the tables of `task.toml`, what a task does in its sandbox, and `load`.
"""

import asyncio
import hashlib
import io
import os
import re
import tarfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    Field,
    FiniteFloat,
    PositiveFloat,
    TypeAdapter,
    ValidationError,
    model_validator,
)

import vfnb as vf
from vfnb.records.config import read_document
from vfnb.runtimes.process import KILLED
from vfnb.support.keys import redact, remember

COMPOSE_FILE = "environment/docker-compose.yaml"
_SCORES = TypeAdapter(dict[str, FiniteFloat])
_REWARDS = "/logs/verifier"
_TEMPLATE = re.compile(r"\$\{(\w+)(?::-(.*))?\}", re.DOTALL)
# The agent may have locked these folders, or put links in their place.
_CLEAR = (
    'for path; do [ -L "$path" ] || chmod -R u+rwx "$path" 2>/dev/null; rm -rf "$path" 2>/dev/null; '
    'mkdir -p "$path" && [ ! -L "$path" ] && [ -z "$(ls -A "$path" 2>&1)" ] || exit 1; done'
)
_MEGABYTES = {"K": 1 / 1024, "M": 1, "G": 1024}
_UNPACK = 'mkdir -p -- "$1" && exec tar -xf - -C "$1"'
_CANARY = re.compile(r"\A(?:\s*(?:<!--.*canary.*-->|#.*canary.*)\n)+", re.IGNORECASE)
_USE_SYSTEM = "pass use_system=True to run it on bubblewrap's system as it is, with nothing built or installed"


class Table(BaseModel, extra="forbid"):
    """A table of `task.toml`. A key that vfnb cannot honour is an error."""

    @model_validator(mode="before")
    @classmethod
    def _drop_empty_unknowns(cls, table: Any) -> Any:
        """Harbor's own writer spells out what a task does not use, as in `mcp_servers = []`."""
        if not isinstance(table, dict):
            return table
        return {key: value for key, value in table.items() if key in cls.model_fields or value not in ([], {})}


class Phase(Table):
    """A table with network settings."""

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
    """A command that has to succeed before the agent starts."""

    command: str
    interval_sec: float = 5
    timeout_sec: PositiveFloat = 30
    start_period_sec: float = 0
    start_interval_sec: float = 5
    retries: int = 3


class Machine(Phase):
    """A sandbox's image, resources and variables."""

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
    """The agent's sandbox."""

    healthcheck: Healthcheck | None = None


class Agent(Phase):
    """The agent's time limit and user."""

    timeout_sec: PositiveFloat | None = None
    user: str | int | None = None


class Collect(Table):
    """A command that gathers artifacts for the verifier."""

    command: str
    service: Literal["main"] = "main"
    timeout_sec: PositiveFloat = 60


class Verifier(Phase):
    """How and where the tests run."""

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
    """The variables of `solve.sh`."""

    env: dict[str, str] = Field(default_factory=dict)


class Artifact(Table):
    """A file or folder that goes to a separate verifier."""

    source: str
    destination: str | None = None
    exclude: list[str] = Field(default_factory=list)
    service: Literal["main"] = "main"


class Spec(Table):
    """A whole `task.toml`."""

    schema_version: str | None = None
    version: str | None = None
    source: str | None = None
    task: dict[str, Any] = Field(default_factory=dict)
    metadata: dict[str, Any] = Field(default_factory=dict)
    environment: Environment = Environment()
    agent: Agent = Agent()
    verifier: Verifier = Verifier()
    solution: Solution = Solution()
    artifacts: list[
        Annotated[Artifact, BeforeValidator(lambda item: {"source": item} if type(item) is str else item)]
    ] = Field(default_factory=list)


def read_spec(file: Path, ignore: Sequence[str]) -> Spec:
    document = read_document(file, "The task")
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


class HarborData(vf.SandboxData):
    """A task's needs, and a digest of the files that decide its score."""

    digest: str = ""
    category: str | None = None
    difficulty: str | None = None
    # Neither is saved: a moved folder is the same task, and task.toml may hold a key.
    folder: Path = Field(default=Path(), exclude=True, repr=False)
    spec: Spec = Field(default=Spec(), exclude=True, repr=False)


class HarborConfig(vf.TaskConfig):
    """The settings of `load` that a task reads as it runs."""

    reward_key: str = "reward"
    keep_processes: bool = False
    forward_env: list[str] = Field(default_factory=list)


class HarborTask(vf.Task[HarborData, vf.State, HarborConfig]):
    """A task folder, set up in a sandbox and scored by its `tests/test.sh`."""

    NEEDS_CONTAINER = True

    def runtime_env(self) -> Mapping[str, str]:
        return self.variables(self.data.spec.environment.env)

    def deployment_spec(self) -> Any:
        return vf.ComposeSpec(self.data.folder, COMPOSE_FILE) if (self.data.folder / COMPOSE_FILE).is_file() else None

    async def setup(self, runtime: vf.Runtime) -> None:
        await runtime.run(["mkdir", "-p", "/logs/agent", "/logs/artifacts", _REWARDS])
        files = self.data.folder / "environment"
        if files.is_dir() and not any((files / name).exists() for name in ("Dockerfile", "docker-compose.yaml")):
            await upload(files, runtime, runtime.workdir)
        if check := self.data.spec.environment.healthcheck:
            await wait_until_healthy(runtime, check)

    async def finalize(self, runtime: vf.Runtime) -> None:
        for hook in self.data.spec.verifier.collect:
            result = await runtime.run(["sh", "-c", hook.command], timeout=hook.timeout_sec)
            if result.exit_code:
                raise RuntimeError(f"`{hook.command}` ended with status {result.exit_code}: {result.stderr[-300:]}")

    async def stage_verifier(self, runtime: vf.Runtime) -> None:
        await self.end_processes(runtime)
        if (await runtime.run(["sh", "-c", _CLEAR, "sh", _REWARDS, "/tests"])).exit_code:
            raise OSError(f"{_REWARDS} and /tests could not be emptied")
        await upload(self.data.folder / "tests", runtime, "/tests")

    @vf.reward
    async def solved(self, runtime: vf.Runtime, trace: vf.Trace) -> float:
        verifier = self.data.spec.verifier
        variables = self.variables((verifier.environment.env if verifier.environment else {}) | verifier.env)
        result = await runtime.run(["bash", "/tests/test.sh"], variables, timeout=verifier.timeout_sec, max_output=4000)
        trace.info["test_output"] = redact(result.stdout + result.stderr)
        if result.timed_out:
            return vf.Score(0, f"tests/test.sh ran for more than {verifier.timeout_sec:g} s")
        if result.exit_code == KILLED:
            return vf.Score(0, "tests/test.sh was killed: for too much memory or output, or by the code under test")
        await self.end_processes(runtime)
        scores = await read_scores(runtime)
        key = self.config.reward_key
        if key not in scores:
            found = (
                f"only {', '.join(scores)}; choose one with reward_key=" if scores else "no reward.txt or reward.json"
            )
            raise RuntimeError(f"tests/test.sh ended with status {result.exit_code} and wrote {found}")
        trace.record_metrics({name: score for name, score in scores.items() if name != key})
        return vf.Score(scores[key], f"tests/test.sh wrote {scores[key]:g}, and ended with status {result.exit_code}")

    async def end_processes(self, runtime: vf.Runtime) -> None:
        """What the agent left running could write a reward."""
        if not self.config.keep_processes:
            await runtime.kill_processes()

    def variables(self, templates: Mapping[str, str]) -> dict[str, str]:
        return {name: self.expanded(value) for name, value in templates.items()}

    def expanded(self, value: str) -> str:
        """A task gets only those variables of this machine that the user has named."""
        if not (match := _TEMPLATE.fullmatch(value)):
            return value
        name, default = match.groups()
        if name in self.config.forward_env and (found := os.environ.get(name)):
            remember(found)
            return found
        if default is None:
            raise vf.ConfigError(
                f'{self.data.name} asks for the variable {name}. Set it, and pass forward_env=["{name}"].'
            )
        return default


class HarborTaskWithSolution(HarborTask):
    """A task with a `solution/solve.sh`, which `validate` runs."""

    async def solve(self, runtime: vf.Runtime) -> None:
        spec = self.data.spec
        await upload(self.data.folder / "solution", runtime, "/solution")
        await runtime.run(
            ["bash", "/solution/solve.sh"], self.variables(spec.solution.env), timeout=spec.agent.timeout_sec
        )


async def wait_until_healthy(runtime: vf.Runtime, check: Healthcheck) -> None:
    grace_ends, failures = time.monotonic() + check.start_period_sec, 0
    while (await runtime.run(["sh", "-c", check.command], timeout=check.timeout_sec)).exit_code:
        is_starting = time.monotonic() < grace_ends
        failures += not is_starting
        if not is_starting and failures >= check.retries:
            raise RuntimeError(f"the healthcheck `{check.command}` failed {failures} times")
        await asyncio.sleep(check.start_interval_sec if is_starting else check.interval_sec)


async def read_scores(runtime: vf.Runtime) -> dict[str, float]:
    text, table = [await read_if_there(runtime, f"{_REWARDS}/reward.{kind}") for kind in ("txt", "json")]
    try:
        scores = {} if table is None else _SCORES.validate_json(table, strict=True)
        plain = {} if text is None else _SCORES.validate_python({"reward": float(text)})
    except ValueError:
        raise RuntimeError(
            "the reward is unreadable: reward.txt must hold a finite number, and reward.json an object of them"
        ) from None
    # Code under test could write the one file that the tests do not.
    if plain | scores != scores | plain:
        raise RuntimeError("the reward is unreadable: reward.txt and reward.json disagree")
    return plain | scores


async def read_if_there(runtime: vf.Runtime, path: str) -> bytes | None:
    try:
        return await runtime.read(path, max_bytes=1 << 20)
    except FileNotFoundError:
        return None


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


def task_folders(path: str | Path | None, names: list[str] | None) -> list[Path]:
    if path is None:
        raise vf.ConfigError('Give the folder of the tasks, as in vf.load("harbor", path="tasks").')
    root = Path(path).expanduser().resolve()
    found = {file.parent for file in root.rglob("task.toml")}
    # A task's own files may include another task.toml.
    folders = sorted(folder for folder in found if found.isdisjoint(folder.parents))
    if not folders:
        raise vf.ConfigError(f"There is no task.toml in or below {root}.")
    if unknown := sorted(set(names or ()) - {folder.name for folder in folders}):
        raise vf.ConfigError(f"There is no task folder called {unknown[0]!r} in {root}.")
    return [folder for folder in folders if names is None or folder.name in names]


def as_task(folder: Path, config: HarborConfig, use_system: bool, ignore: list[str]) -> HarborTask:
    spec = read_spec(folder / "task.toml", ignore)
    for needed in ("instruction.md", "tests/test.sh"):
        if not (folder / needed).is_file():
            raise vf.ConfigError(f"{folder} has no {needed}.")
    if spec.artifacts and not spec.verifier.is_separate:
        raise refusal(folder / "task.toml", "artifacts", "they can go to a separate verifier, but are not downloaded")
    environment, instruction = spec.environment, (folder / "instruction.md").read_text(encoding="utf-8-sig")
    network = environment.network or vf.NetworkPolicy()
    data = HarborData(
        name=str(spec.task.get("name") or folder.name),
        prompt=_CANARY.sub("", instruction).strip(),
        image=image_of(folder, spec, use_system),
        workdir=environment.workdir or usual_workdir(folder, spec, use_system),
        agent_user=None if spec.agent.user is None else str(spec.agent.user),
        resources=environment.resources,
        network=spec.agent.network or network,
        scoring=scoring_of(folder, spec, network, use_system),
        artifacts=[vf.Artifact(source=item.source, exclude=item.exclude, required=False) for item in spec.artifacts],
        timeout=vf.TaskTimeout(setup=environment.build_timeout_sec, agent=spec.agent.timeout_sec),
        digest=digest(folder),
        folder=folder,
        spec=spec,
        **{key: str(spec.metadata[key]) for key in ("category", "difficulty") if key in spec.metadata},
    )
    task = (HarborTaskWithSolution if (folder / "solution/solve.sh").is_file() else HarborTask)(data, config)
    # A missing variable must show before the agent is paid for.
    for table in filter(None, (environment, spec.verifier, spec.verifier.environment)):
        task.variables(table.env)  # type: ignore[attr-defined]
    return task


def image_of(folder: Path, spec: Spec, use_system: bool) -> str | None:
    has_services = (folder / COMPOSE_FILE).is_file()
    if use_system and has_services:
        raise vf.ConfigError(f"{folder} has Compose services, which need Docker. Leave use_system or this task out.")
    if (
        not (use_system or spec.environment.docker_image or has_services)
        and (folder / "environment/Dockerfile").exists()
    ):
        raise vf.ConfigError(
            f"{folder} has only a Dockerfile, which vfnb does not build. Run `docker build -t NAME environment` "
            f'there and put docker_image = "NAME" under [environment] in task.toml, or {_USE_SYSTEM}.'
        )
    return None if use_system else spec.environment.docker_image


def usual_workdir(folder: Path, spec: Spec, use_system: bool) -> str | None:
    dockerfile = folder / "environment/Dockerfile"
    text = dockerfile.read_text(encoding="utf-8", errors="replace") if dockerfile.is_file() else ""
    if named := re.findall(r"^WORKDIR\s+(/[\w./-]*)\s*$", text, re.MULTILINE):
        return str(named[-1])
    has_image = spec.environment.docker_image or (folder / COMPOSE_FILE).is_file()
    return None if has_image and not use_system else "/app"


def scoring_of(folder: Path, spec: Spec, network: vf.NetworkPolicy, use_system: bool) -> vf.ScoringPolicy:
    verifier, own = spec.verifier, spec.verifier.environment
    if not verifier.is_separate:
        return vf.ScoringPolicy(network=verifier.network or network)
    has_own_image = own and own.docker_image not in (None, spec.environment.docker_image)
    if not use_system and (has_own_image or (folder / "tests/Dockerfile").exists()):
        raise vf.ConfigError(f"{folder}: the verifier cannot have an image of its own. Leave it out, or {_USE_SYSTEM}.")
    if own is None:
        return vf.ScoringPolicy(mode="isolated", network=verifier.network or network)
    runtime = {name: value for name, value in (*own.resources, ("workdir", own.workdir)) if value}
    network = verifier.network or own.network or vf.NetworkPolicy()
    return vf.ScoringPolicy(mode="isolated", runtime=runtime, network=network)


def load(
    *,
    path: str | Path | None = None,
    tasks: list[str] | None = None,
    use_system: bool = False,
    reward_key: str = "reward",
    keep_processes: bool = False,
    forward_env: list[str] | None = None,
    ignore: list[str] | None = None,
) -> vf.Env:
    """An agent with a shell works on each task. The reward is what the task's `tests/test.sh` writes.

    Args:
        path: One task's folder, or a folder with tasks anywhere below it.
        tasks: The names of the task folders to load. By default, all.
        use_system: Run under bubblewrap, on this machine's programs, whatever image or Dockerfile a task has.
        reward_key: The entry of `reward.json` that is the reward. The others become metrics.
        keep_processes: Leave the agent's processes running for the tests, as a task that asks for a server needs.
            They could then write the reward themselves.
        forward_env: Variables of this machine that a task may read as `${NAME}`.
        ignore: Keys of `task.toml` to run without, such as "verifier.user".
    """
    config = HarborConfig(reward_key=reward_key, keep_processes=keep_processes, forward_env=forward_env or [])
    loaded = [as_task(folder, config, use_system, ignore or []) for folder in task_folders(path, tasks)]
    agent = {"harness": "bash"} | ({"runtime": "bubblewrap"} if use_system else {})
    return vf.Env(loaded, agent=agent, name="harbor")
