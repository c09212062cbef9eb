"""The bubblewrap runtime: a sandbox of Linux namespaces, with no image, daemon or privileges."""

import asyncio
import functools
import itertools
import os
import re
import shutil
import socket
import sys
import time
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath
from typing import Any

from vfnb.records.errors import ConfigError, SandboxError
from vfnb.records.task_data import NetworkPolicy
from vfnb.runtimes.config import DEFAULT_MEMORY, DEFAULT_PROCESSES, GIGABYTE, OPT_IN, Mount, RuntimeConfig
from vfnb.runtimes.network import Egress, Handler, Stream, Tunnels
from vfnb.runtimes.process import Spawned
from vfnb.runtimes.supervised import SupervisedRuntime
from vfnb.runtimes.supervisor.main import FORKABLE, Message

HOME = "/home/sandbox"
_TOOLS = "/etc/vfnb/bin"
_SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

# Mounted even where they are links, since a command could point a link at a loader of its own.
_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib64")
# The rest of /etc stays out: pip.conf, npmrc and their like hold tokens.
_SETTINGS = (
    "alternatives",
    "ld.so.cache",
    "ssl/certs",
    "pki/tls/certs",
    "pki/ca-trust",
    "ca-certificates/extracted",
    "fonts",
    "java-*-openjdk",
)
_COPIED = ("/etc/os-release", "/etc/protocols", "/etc/services")
_OWN = {
    "/etc/passwd": f"sandbox:x:1000:1000::{HOME}:/bin/sh\nnobody:x:65534:65534::/:/bin/false\n",
    "/etc/group": "sandbox:x:1000:\nnogroup:x:65534:\n",
    "/etc/hosts": "127.0.0.1 localhost sandbox\n::1 localhost\n",
    "/etc/nsswitch.conf": "passwd: files\ngroup: files\nhosts: files\n",
}
_NEEDED = {Path(root, name) for root in ("/", "/usr", "/usr/local") for name in ("", "bin", "sbin", "lib", "lib64")}

_DEFAULT_DISK = 1.0
_NAMESPACES = ("--unshare-pid", "--unshare-net", "--unshare-ipc", "--unshare-uts", "--hostname", "sandbox")
# No signal from inside reaches a first process, and one that ignores SIGCHLD leaves no zombies. It ends with its
# input, which the supervisor holds; --die-with-parent would follow a thread, and fail once that has changed user.
_FIRST_PROCESS = ("--new-session", "--as-pid-1", "--chdir", "/", "--", "/usr/bin/env", "--ignore-signal=CHLD", "cat")
_VARIABLES = {"PATH": f"{_SYSTEM_PATH}:{_TOOLS}:{HOME}/.local/bin", "HOME": HOME, "USER": "sandbox", "LANG": "C.UTF-8"}
_RETRY_SECONDS = 10

_next_core = itertools.count()
_programs: dict[str, str] = {}
_verdicts: dict[str, tuple[float, str | None]] = {}
# By bwrap's path. Where the system's Python runs the supervisor, a sandbox's first Python program can be a fork of it.
_system_pythons: dict[str | None, str | None] = {}


class _Sockets(Tunnels):
    """Tunnels over sockets that the supervisor opens in the sandbox's network, so that no relay has to run inside."""

    ask_supervisor: Callable[[Message], Awaitable[list[int]]]

    async def listen(self, handler: Handler, port: int = 0) -> int:
        sock = await self._socket()
        sock.bind(("127.0.0.1", port))
        return await self._serve(handler, sock=sock)

    async def dial(self, port: int) -> Stream:
        with await self._socket() as sock:
            await asyncio.get_running_loop().sock_connect(sock, ("127.0.0.1", port))
            return await asyncio.open_connection(sock=sock.dup())

    async def _socket(self) -> socket.socket:
        sock = socket.socket(fileno=(await self.ask_supervisor({"do": "socket"}))[0])
        sock.setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return sock


class BubblewrapRuntime(SupervisedRuntime):
    """A sandbox with its own processes, network and files, beside this machine's /usr, which is read-only."""

    isolates = True

    def __init__(self, config: RuntimeConfig) -> None:
        super().__init__(config)
        self._tunnels = _Sockets(self.exec, self._lifetime)
        self._tunnels.ask_supervisor = self._ask
        self._egress = Egress([NetworkPolicy(allow=["*", *(config.allow or ())])])
        self._system_python = _system_pythons.get(_program())
        alters_system = any(_within(mount.target, _SYSTEM) for mount in config.mounts)
        self._may_fork = bool(self._system_python) and not alters_system

    @classmethod
    def check(cls, config: RuntimeConfig) -> None:
        config.refuse("image", "user", "gpu")
        if found := problem():
            raise ConfigError(f'{found} Or use runtime="docker". {OPT_IN}')
        workdir = config.workdir or "/workspace"
        is_mounted = _within(workdir, [mount.target for mount in config.mounts])
        if not is_mounted and _within(workdir, [*_SYSTEM, "/etc", "/proc", "/dev"]):
            raise ConfigError(
                f"Under bubblewrap, {workdir} is part of the read-only system. Use a workdir such as /app."
            )
        if config.cpu and not config.cpu.is_integer():
            raise ConfigError(f"bubblewrap gives whole cores, so it cannot honour cpu={config.cpu}. Round it up.")

    async def setup(self) -> None:
        config = self.config
        arguments, contents = _mount_plan(self.workdir, config.mounts)
        cores = sorted(os.sched_getaffinity(0))
        limits = {
            "memory": int((config.memory or DEFAULT_MEMORY) * GIGABYTE),
            "disk": max(int((config.disk or _DEFAULT_DISK) * GIGABYTE), 1),
            "processes": config.max_processes or DEFAULT_PROCESSES,
            "cores": [cores[next(_next_core) % len(cores)] for _ in cores[: int(config.cpu or 0)]],
        }
        spec = {"bwrap": [_program(), *_NAMESPACES, *arguments, *_FIRST_PROCESS]} | contents | limits
        await self._build(spec, self._system_python)

    async def spawn(self, argv: list[str], env: dict[str, str]) -> Spawned:
        # A variable of the caller's could choose another Python, or change how it starts.
        warm = self._may_fork and tuple(argv[: len(FORKABLE)]) == FORKABLE and not env
        self._may_fork = False
        # A mount's source could be replaced, and a spare would still show the old one.
        self._may_be_spared = warm and not self.config.mounts
        is_closed = any(not policy.allow for policy in self._egress.policies)
        proxy = {} if warm and is_closed else await self._egress.variables(self._tunnels)
        return await self._spawn(argv, _VARIABLES | proxy | env, warm=warm)

    async def restrict(self, policies: list[NetworkPolicy]) -> None:
        self._egress.restrict(policies)


def problem() -> str | None:
    if sys.platform != "linux":
        return "bubblewrap needs Linux."
    program = _program()
    if not program:
        return "bubblewrap is not installed: `apt install bubblewrap`, or `conda install -c conda-forge bubblewrap`."
    when, verdict = _verdicts.get(program, (None, None))
    if when is None or (verdict and time.monotonic() > when + _RETRY_SECONDS):
        # In a thread, since this one may be running a loop.
        with ThreadPoolExecutor(1) as pool:
            verdict = pool.submit(lambda: asyncio.run(_try_it())).result()
        _verdicts[program] = time.monotonic(), verdict
    return verdict


async def _try_it() -> str | None:
    system = os.uname()
    release = tuple(map(int, re.findall(r"\d+", system.release)[:2]))
    # Older kernels count a user's processes across all sandboxes.
    if release < (5, 14) or system.machine not in ("x86_64", "aarch64"):
        return "The bubblewrap runtime needs Linux 5.14 or later, on x86-64 or 64-bit Arm."
    # A minimal system Python lacks modules that a supervisor needs, and then this one has to do.
    for python in dict.fromkeys([system_python(), None]):
        _system_pythons[_program()] = python
        try:
            async with asyncio.timeout(60), BubblewrapRuntime(RuntimeConfig(type="bubblewrap")) as runtime:
                result = await runtime.run(["python3", "-c", ""])
            if not result.exit_code:
                return None
            complaint = result.stderr.strip() or f"python3 exited with {result.exit_code}"
        except (SandboxError, TimeoutError) as error:
            complaint = str(error).removeprefix("The bubblewrap sandbox failed: ") or "it did not start in a minute"
    return (
        f"bubblewrap does not work here ({complaint}). It needs unprivileged user namespaces, which containers "
        "and Ubuntu's AppArmor settings often forbid; see docs/sandboxes.md."
    )


def _program() -> str | None:
    path = os.pathsep.join([os.environ.get("PATH", os.defpath), os.path.dirname(sys.executable)])
    if path not in _programs and (found := shutil.which("bwrap", path=path)):
        _programs[path] = os.path.abspath(found)
    return _programs.get(path)


def _mount_plan(workdir: str, mounts: list[Mount]) -> tuple[list[str], dict[str, Any]]:
    """bwrap's arguments, and the files and folders that the supervisor adds."""
    system, python_mounts, files = _system()
    mounts = [*python_mounts, *mounts, *(extra for mount in mounts for extra in _interpreter_of(mount))]
    # Unlike os.getcwd, the link still reads once the folder has been deleted.
    hidden = _private_folders(os.path.expanduser("~"), os.readlink("/proc/self/cwd"))
    arguments = [*system, *(word for folder in hidden for word in ("--tmpfs", folder))]
    for mount in sorted(mounts, key=lambda mount: mount.target.count("/")):
        arguments += _bind(mount)
    targets = {mount.target for mount in mounts}
    arguments += [word for folder in hidden if folder not in targets for word in ("--remount-ro", folder)]
    needed = (workdir, HOME, "/tmp", "/var/tmp", *map(os.path.dirname, targets))
    folders = sorted({folder for path in needed for folder in (path, *_parents(path))})
    return arguments, {"files": files, "folders": folders}


def system_python() -> str | None:
    """The sandbox's `python3`, if it can run a supervisor and no command can change it, even on a writable mount."""
    found = shutil.which("python3", path=_SYSTEM_PATH)
    if not (found and _within(os.path.realpath(found), _SYSTEM)):
        return None
    python = Path(found).resolve()
    version, facts = re.fullmatch(r"python3\.(\d+)", python.name), python.stat()
    return found if version and int(version[1]) >= 11 and facts.st_uid == 0 and not facts.st_mode & 0o022 else None


def find_uv() -> str | None:
    """Beside this Python first, since its venv may not be activated."""
    return shutil.which("uv", path=os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")]))


@functools.cache
def _system() -> tuple[list[str], list[Mount], dict[str, str]]:
    settings = [str(path) for name in _SETTINGS for path in Path("/etc").glob(name)]
    arguments = ["--proc", "/proc", "--dev", "/dev", "--tmpfs", "/etc", "--dir", _TOOLS]
    for path in filter(os.path.exists, (*_SYSTEM, *settings)):
        arguments += _bind(Mount(source=path, target=path))
    if uv := find_uv():
        arguments += ["--ro-bind-try", uv, f"{_TOOLS}/uv"]
    python, mounts = shutil.which("python3", path=_SYSTEM_PATH), []
    if not (python and _within(os.path.realpath(python), _SYSTEM)):
        python, mounts = str(Path(sys.executable).resolve()), _installation(Path(sys.executable).resolve())
    for name in ("python", "python3"):
        arguments += ["--symlink", python, f"{_TOOLS}/{name}"]
    copied = {path: Path(path).read_text("utf-8", "replace") for path in _COPIED if os.access(path, os.R_OK)}
    return arguments, mounts, _OWN | copied


def _bind(mount: Mount) -> list[str]:
    # Left to itself, bwrap makes the parents for its own user alone.
    parents = [word for parent in _parents(mount.target)[-2::-1] for word in ("--dir", parent)]
    return [*parents, "--ro-bind" if mount.read_only else "--bind", mount.source, mount.target]


def _interpreter_of(mount: Mount) -> list[Mount]:
    """A venv runs only beside the Python that it links to, under each name that the links use."""
    link = Path(mount.source, "bin", "python")
    # A sandbox could have written the links in a folder that is not read-only, and they would choose what is shown.
    if not (mount.read_only and Path(mount.source, "pyvenv.cfg").is_file() and link.exists()):
        return []
    found: dict[str, Mount] = {}
    while link.is_symlink():
        link = Path(os.path.normpath(link.parent / link.readlink()))
        if not link.is_relative_to(mount.source):
            found |= {part.target: part for part in _installation(link)}
    return list(found.values())


def _installation(python: Path) -> list[Mount]:
    prefix = python.parent.parent
    if _within(python, _SYSTEM):
        return []
    # Only these parts: the prefix may be conda's root or ~/.local, which hold much else.
    parts = [prefix / "bin", prefix / "lib"] if any(prefix.glob("lib/python3*/os.py")) else [python]
    return [Mount(source=str(part), target=str(part)) for part in parts]


@functools.lru_cache(maxsize=8)
def _private_folders(*paths: str) -> list[str]:
    """The user's home and working folder, where they lie within the system, as /usr/src/app does."""
    folders = {Path(path).resolve() for path in paths}
    inside = {folder for folder in folders - _NEEDED if _within(folder, _SYSTEM) and folder.is_dir()}
    return sorted(str(folder) for folder in inside if not inside & set(folder.parents))


@functools.lru_cache(maxsize=256)
def _parents(path: str) -> list[str]:
    return [str(parent) for parent in PurePosixPath(path).parents]


def _within(path: str | Path, roots: Iterable[str]) -> bool:
    return any(f"{path}/".startswith(f"{root}/") for root in roots)
