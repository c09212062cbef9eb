"""The container runtime, through the docker or podman command."""

import asyncio
import contextlib
import csv
import functools
import io
import json
import shlex
import shutil
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from vfnb.records.errors import ConfigError, SandboxError
from vfnb.records.task_data import NetworkPolicy
from vfnb.runtimes.base import Runtime
from vfnb.runtimes.config import DEFAULT_MEMORY, DEFAULT_PROCESSES, GIGABYTE, Mount, RuntimeConfig
from vfnb.runtimes.network import Egress
from vfnb.runtimes.process import Lifetime, RuntimeProcess, Spawned

_DOCKER_LIMITS = {"memory": "MemoryLimit", "max_processes": "PidsLimit", "cpu": "CpuCfsQuota"}
_PODMAN_LIMITS = {"memory": "memory", "max_processes": "pids", "cpu": "cpu"}

DEFAULT_IMAGE = "docker.io/library/python:3.12-slim"

# The container ends with its input, and so with this process. As PID 1 the shell outlives `kill -9 -1`.
_HOLD = "pwd; until cat > /dev/null; do :; done"
# Variables arrive on the first line of input: on a command line, any user of this machine could read them.
_ENTER = (
    '[ -d "$1" ] || mkdir -p "$1"; cd "$1" || exit; shift; '
    'echo $$; IFS= read -r vfnb || exit; vfnb_break="\n"; eval "$vfnb"; exec "$@"'
)
# An engine starts nothing in a folder that is gone, and a command may have removed the working one.
_EXEC = ("exec", "--workdir=/")
_SIGNAL = 'kill -s "$1" -- "-$2" || kill -s "$1" "$2" || :'
_KILL_ALL = "kill -s KILL -- -1 || :"
MAKE_WORKDIR = '[ -d "$1" ] || { mkdir -p "$1" && chmod 777 "$1"; }'


@dataclass(frozen=True)
class Engine:
    """The docker or podman command of this machine."""

    program: str
    is_podman: bool
    limits: frozenset[str]
    """The settings that it enforces. Given another, an engine may only print a warning."""

    async def start(self, *arguments: str, **options: Any) -> asyncio.subprocess.Process:
        pipe = asyncio.subprocess.PIPE
        # A new session keeps Ctrl-C for us to handle.
        return await asyncio.create_subprocess_exec(
            self.program, *arguments, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True, **options
        )

    async def call(self, *arguments: str, timeout: float = 120) -> str:
        """The command's output. Raises SandboxError if it fails."""
        process = await self.start(*arguments)
        try:
            async with asyncio.timeout(timeout):
                out, err = await process.communicate(b"")
        except TimeoutError:
            raise SandboxError(f"`{self.program} {arguments[0]}` gave no answer in {timeout:g} seconds.") from None
        finally:
            await end(process)
        if process.returncode:
            raise SandboxError(f"`{self.program} {arguments[0]}` failed: {err.decode(errors='replace').strip()}")
        return out.decode(errors="replace")


async def end(process: asyncio.subprocess.Process) -> None:
    if process.returncode is None:
        with contextlib.suppress(ProcessLookupError, TimeoutError):
            process.kill()
            await asyncio.wait_for(process.wait(), 0.5)


def find_engine() -> Engine:
    """The first of docker and podman that answers. Raises ConfigError if neither does."""
    return _first_that_answers(*filter(None, map(shutil.which, ("docker", "podman"))))


@functools.cache
def _first_that_answers(*programs: str) -> Engine:
    complaints = []
    for program in programs:
        try:
            return _describe(program)
        except (OSError, ValueError, subprocess.TimeoutExpired) as error:
            complaints.append(f"No engine answers `{program} info` ({error}); start one.")
    raise ConfigError(" ".join(complaints) or "Neither docker nor podman is installed.")


def _describe(program: str) -> Engine:
    done = subprocess.run(
        [program, "info", "--format", "{{json .}}"], stdin=subprocess.DEVNULL, capture_output=True, timeout=20
    )
    if done.returncode:
        raise ValueError(done.stderr.decode(errors="replace").strip()[:300] or f"exit code {done.returncode}")
    info = json.loads(done.stdout)
    if errors := info.get("ServerErrors"):
        raise ValueError(errors[0])
    if "host" in info:
        controllers = info["host"].get("cgroupControllers") or ()
        return Engine(program, True, frozenset(name for name, key in _PODMAN_LIMITS.items() if key in controllers))
    limits = {name for name, key in _DOCKER_LIMITS.items() if info.get(key)}
    on_xfs = ["Backing Filesystem", "xfs"] in (info.get("DriverStatus") or ())
    if info.get("Driver") in ("btrfs", "zfs") or (info.get("Driver") == "overlay2" and on_xfs):
        limits.add("disk")
    return Engine(program, False, frozenset(limits))


class _Exec:
    """A command in a container. Signals go to its process there, which killing `docker exec` would leave running."""

    def __init__(
        self, runtime: Runtime, lifetime: Lifetime, client: asyncio.subprocess.Process, signal: Callable[[str], None]
    ) -> None:
        self._runtime, self._lifetime, self._client = runtime, lifetime, client
        self.stdin, self.stdout, self.stderr = client.stdin, client.stdout, client.stderr
        self.terminate = functools.partial(signal, "TERM")
        self.kill = functools.partial(signal, "KILL")

    @property
    def returncode(self) -> int | None:
        return self._client.returncode

    async def wait(self) -> int:
        code = await RuntimeProcess(self._client).wait()
        # The docker command's own failure looks like the command's.
        if code and not self._lifetime.stopping and not await self._runtime.alive():
            raise SandboxError("The container has ended, or its engine has.")
        return code


class DockerRuntime(Runtime):
    """A container, which lasts as long as this process holds its input open."""

    isolates = True

    def __init__(self, config: RuntimeConfig) -> None:
        super().__init__(config)
        self.engine = find_engine()
        self.container = self.name
        self._holder: asyncio.subprocess.Process | None = None
        self._egress = Egress([NetworkPolicy(allow=[])])
        self._proxy_variables: dict[str, str] = {}

    @classmethod
    def check(cls, config: RuntimeConfig) -> None:
        engine = find_engine()
        wanted = {"memory", "max_processes"} | {name for name in ("cpu", "disk") if getattr(config, name)}
        if unenforced := sorted(wanted - engine.limits):
            raise ConfigError(
                f"This machine's container engine cannot enforce {', '.join(unenforced)}. A disk limit needs Docker on "
                "btrfs, zfs or XFS with project quotas, so leave it out; the others need cgroups."
            )
        if config.gpu and config.gpu != "all" and (engine.is_podman or not config.gpu.isdecimal()):
            raise ConfigError(
                f'Cannot give gpu={config.gpu!r}. No engine chooses a GPU by model: use "all", or under Docker a count.'
            )
        if (config.image or "").startswith("-"):
            raise ConfigError(f"{config.image!r} is not an image's name.")

    async def setup(self) -> None:
        self._holder = await self.engine.start("run", *self._options(), self.config.image or DEFAULT_IMAGE, "-c", _HOLD)
        assert self._holder.stdout and self._holder.stderr
        complaints = self._lifetime.create_task(self._holder.stderr.read())
        start = (await self._holder.stdout.readline()).decode().strip()
        if not start:
            raise SandboxError(f"The container did not start: {(await complaints).decode(errors='replace')[-2000:]}")
        if not self.config.workdir and start != "/":
            self.workdir = start
        await self._as_root(MAKE_WORKDIR, self.workdir)

    async def spawn(self, argv: list[str], env: dict[str, str]) -> Spawned:
        options = ["--interactive", *([f"--user={self.config.user}"] if self.config.user else [])]
        if self.engine.is_podman:
            options.append("--detach-keys=")  # It looks for Ctrl-P Ctrl-Q even in input that is no terminal's.
        command = ["sh", "-c", _ENTER, "sh", self.workdir, *argv]
        client = await self.engine.start(*_EXEC, *options, self.container, *command)
        assert client.stdin and client.stdout and client.stderr
        try:
            line = (await client.stdout.readline()).strip()
            if not line.isdigit():
                said = line + await client.stderr.read(2000)
                raise SandboxError(f"The container ran no command: {said.decode(errors='replace').strip()}")
        except BaseException:
            client.stdin.close()
            await end(client)
            raise
        exports = "".join(
            f"export {name}={shlex.quote(value)};" for name, value in (self._proxy_variables | env).items()
        )
        client.stdin.write(exports.replace("\n", "'\"$vfnb_break\"'").encode(errors="surrogateescape") + b"\n")
        return _Exec(self, self._lifetime, client, functools.partial(self._signal, client, int(line)))

    async def teardown(self) -> None:
        if not self._holder:
            return
        self._let_go()
        # First the command that may still be pulling the image, so that it creates nothing after the removal.
        await end(self._holder)
        with contextlib.suppress(SandboxError):  # It may have removed itself already.
            await self.engine.call("rm", "--force", "--volumes", self.container)

    async def alive(self) -> bool:
        if self._lifetime.starting and not self._lifetime.stopping:
            with contextlib.suppress(SandboxError):
                state = await self.engine.call("inspect", "--format", "{{.State.Running}}", self.container)
                return state.strip() == "true"
        return False

    async def restrict(self, policies: list[NetworkPolicy]) -> None:
        for network in await self._networks():
            await self.engine.call("network", "disconnect", "--force", network, self.container)
        if left := await self._networks():
            raise SandboxError(f"The container is still on the network {left[0]}, so no policy can be enforced.")
        self._egress.restrict(policies)
        if all(policy.allow for policy in policies):
            self._proxy_variables = await self._egress.variables(self._tunnels)

    async def kill_processes(self) -> None:
        self._lifetime.require_running()
        await self._as_root(_KILL_ALL)
        await super().kill_processes()
        await self._tunnels.revive()

    def _signal(self, client: asyncio.subprocess.Process, pid: int, name: str) -> None:
        if client.returncode is not None:
            return
        if self._lifetime.stopping:
            client.kill()
        else:
            self._lifetime.create_task(self._signal_inside(name, pid))

    async def _signal_inside(self, name: str, pid: int) -> None:
        try:
            await self._as_root(_SIGNAL, name, str(pid))
        except SandboxError:
            self._let_go()  # Rather no container than a command that cannot be ended.

    def _let_go(self) -> None:
        if self._holder and self._holder.stdin:
            self._holder.stdin.close()

    async def _as_root(self, script: str, *arguments: str) -> None:
        await self.engine.call(*_EXEC, "--user=0", self.container, "sh", "-c", script, "sh", *arguments)

    async def _networks(self) -> list[str]:
        listed = await self.engine.call("inspect", "--format", "{{json .NetworkSettings.Networks}}", self.container)
        return list(json.loads(listed) or ())

    def _options(self) -> list[str]:
        config = self.config
        memory = int((config.memory or DEFAULT_MEMORY) * GIGABYTE)
        settings = {
            "name": self.container,
            "entrypoint": "sh",
            "network": "bridge",
            "log-driver": "none",
            "security-opt": "no-new-privileges",
            "cap-drop": "NET_RAW",
            "memory": memory,
            "memory-swap": memory,
            "pids-limit": config.max_processes or DEFAULT_PROCESSES,
            "cpus": config.cpu and round(config.cpu, 9),  # Docker refuses more places.
            "gpus": config.gpu,
            "storage-opt": config.disk and f"size={int(config.disk * GIGABYTE)}",
            # podman would otherwise copy this machine's proxy variables, with any password in them.
            "http-proxy": self.engine.is_podman and "false",
        }
        options = [f"--{name}={value}" for name, value in settings.items() if value]
        return ["--rm", "--interactive", "--no-healthcheck", *options, *map(_mount_option, config.mounts)]


def _mount_option(mount: Mount) -> str:
    fields = ["type=bind", f"source={mount.source}", f"target={mount.target}", *["readonly"] * mount.read_only]
    row = io.StringIO()
    csv.writer(row, lineterminator="").writerow(fields)
    return f"--mount={row.getvalue()}"


def problem() -> str | None:
    try:
        find_engine()
    except ConfigError as error:
        return str(error)
    return None
