"""The interface of every sandbox. A backend gives `setup`, `spawn` and `teardown`; the rest is built on those."""

import asyncio
import functools
import hashlib
import os
import posixpath
import re
import secrets
import tomllib
import weakref
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, ClassVar, Self

from vfnb.records.errors import ConfigError, SandboxError, VfnbError, describe
from vfnb.records.task_data import NetworkPolicy
from vfnb.runtimes.network import Tunnels, is_open, parse_rule
from vfnb.runtimes.process import KILLED, Capture, Lifetime, ProgramResult, RuntimeProcess, Spawned, settle

if TYPE_CHECKING:
    from vfnb.runtimes.config import RuntimeConfig

Variables = Mapping[str, str] | None
StrPath = str | os.PathLike[str]

MAX_READ = 1 << 30
_GRACE_SECONDS = 0.8
_MISSING = 44
_READ = (
    f'[ -e "$1" ] || exit {_MISSING}; [ -f "$1" ] || {{ echo not a regular file >&2; exit 1; }}; '
    'exec head -c "$2" < "$1"'
)
_WRITE = (
    '[ -f "$1" ] || [ ! -e "$1" ] || { echo not a regular file >&2; exit 1; }; '
    'mkdir -p -- "$(dirname -- "$1")" && exec cat > "$1"'
)
_LOG = 'mkdir -p -- "$(dirname -- "$1")" && exec > "$1" 2>&1 < /dev/null && shift && exec "$@"'

_METADATA = re.compile(r"^# /// script\r?\n((?:#(?: .*)?\r?\n)*?)# ///\r?$", re.MULTILINE)
_ACTIVATE = 'export VIRTUAL_ENV="${1%/bin/*}" PATH="${1%/*}:$PATH"; exec "$@"'
_INSTALL = 'uv sync --quiet --no-config --script "$1" >&2 && uv python find --no-config --script "$1"'


class Runtime:
    """A sandbox. Hooks, signals and harnesses get one by asking for `runtime`.

    >>> await runtime.write("hello.py", "print('hello')")
    >>> (await runtime.run(["python3", "hello.py"], timeout=10)).stdout

    For a backend of your own, write `setup`, `spawn` and `teardown`, and pass the class as `RuntimeConfig(type=...)`.
    """

    isolates: ClassVar[bool] = False
    """Whether commands are kept from this machine's files and network."""

    def __init__(self, config: "RuntimeConfig") -> None:
        self.config = config
        self.name = f"vfnb-{secrets.token_hex(6)}"
        self.workdir = config.workdir or "/workspace"
        """Where commands start, and what relative paths are relative to."""
        self.env: dict[str, str] = {}
        """Variables for every command. They are never recorded."""
        self._lifetime = Lifetime()
        self._tunnels = Tunnels(self.exec, self._lifetime)
        self._script_pythons: dict[str, str] = {}
        self._processes: weakref.WeakSet[RuntimeProcess] = weakref.WeakSet()

    @property
    def type(self) -> str:
        """The backend's name."""
        kind = self.config.type or type(self).__name__.removesuffix("Runtime").lower()
        return kind if isinstance(kind, str) else kind.__name__

    def __repr__(self) -> str:
        return f"<Runtime {self.type} {self.name}>"

    @classmethod
    def check(cls, config: "RuntimeConfig") -> None:
        """Raise ConfigError for a setting that this backend cannot honour.

        By default it refuses an image, a user, mounts and every limit but those on time and output.
        """
        config.refuse("image", "user", "cpu", "memory", "disk", "gpu", "max_processes", "mounts")

    async def setup(self) -> None:
        """For a backend: create the sandbox and its `workdir`."""

    async def spawn(self, argv: list[str], env: dict[str, str]) -> Spawned:
        """For a backend: start a command in `workdir`, as an `asyncio.subprocess.Process` with three pipes."""
        raise NotImplementedError

    async def teardown(self) -> None:
        """For a backend: remove the sandbox. It is called once, also after a `setup` that failed or was cancelled."""

    async def restrict(self, policies: list[NetworkPolicy]) -> None:
        """For a backend: from now on, let through only what every policy allows. Without it, policies are refused."""
        raise NotImplementedError

    async def start(self) -> None:
        """Create the sandbox. If that fails or is cancelled, nothing is left behind."""
        if self._lifetime.stopping:
            raise SandboxError("The sandbox has been stopped, and cannot start again.")
        self._lifetime.starting = self._lifetime.starting or asyncio.create_task(self.setup())
        try:
            await asyncio.wait([self._lifetime.starting])
            if self._lifetime.stopping:
                raise SandboxError("The sandbox was stopped as it started.")
            self._lifetime.starting.result()
        except BaseException as error:
            await self.stop()
            if isinstance(error, Exception) and not isinstance(error, VfnbError):
                raise SandboxError(f"The {self.type} sandbox could not start: {describe(error)}") from error
            raise

    async def stop(self) -> None:
        """End every process and remove the sandbox. It can be called again, and a cancel does not cut it short."""
        self._lifetime.stopping = self._lifetime.stopping or asyncio.create_task(self._shut_down())
        await wait_for_stop(self._lifetime.stopping)

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.stop()

    async def alive(self) -> bool:
        """Whether it still runs commands."""
        try:
            return (await self.run(["sh", "-c", ":"], timeout=30)).exit_code == 0
        except SandboxError:
            return False

    async def exec(self, argv: Sequence[StrPath], env: Variables = None) -> RuntimeProcess:
        """Start a command, and stream to and from it. No limit on time or output applies."""
        self._lifetime.require_running()
        words, variables = _checked(argv, self.env | dict(env or {}))
        try:
            process = RuntimeProcess(await self.spawn(words, variables))
        except OSError as error:
            raise SandboxError(f"Could not start {words[0]}: {describe(error)}") from error
        self._processes.add(process)
        if self._lifetime.stopping:
            await process.kill()
        return process

    async def run(
        self,
        argv: Sequence[StrPath],
        env: Variables = None,
        *,
        stdin: bytes | str | None = None,
        timeout: float | None = None,
        max_output: int | None = None,
    ) -> ProgramResult:
        """Run a command to its end. What it leaves in the background goes on.

        Args:
            timeout: Seconds until it is killed; by default the config's `command_timeout`. `math.inf` is no limit.
            max_output: Bytes to keep of each stream, half from each end. A command is killed only when it
                also passes the config's `max_output`.
        """
        keep = self.config.max_output if max_output is None else max_output
        code, out, err, timed_out, truncated = await self._communicate(argv, env, stdin, timeout, keep)
        return ProgramResult(code, out.decode(errors="replace"), err.decode(errors="replace"), timed_out, truncated)

    async def run_background(
        self, argv: Sequence[StrPath], env: Variables = None, log: StrPath | None = None
    ) -> RuntimeProcess:
        """Start a command and leave it running. Its output goes to the file `log` in the sandbox, or nowhere."""
        words, _ = _checked(argv, {})
        process = await self.exec(["sh", "-c", _LOG, "sh", log or "/dev/null", *words], env)
        self._lifetime.create_task(_discard_output(process))
        return process

    async def read(self, path: StrPath, max_bytes: int | None = None) -> bytes:
        """A file's content.

        Raises FileNotFoundError if there is none, and another OSError if it is not a regular file or is larger
        than `max_bytes`, which is 1 GiB by default.
        """
        limit = MAX_READ if max_bytes is None else max_bytes
        data = await self._read(self._absolute(path), limit + 1)
        if len(data) > limit:
            raise OSError(f"{os.fspath(path)} is larger than {limit:,} bytes.")
        return data

    async def write(self, path: StrPath, data: bytes | str) -> None:
        """Create or replace a file, and make its folders. Raises OSError if the sandbox's own user could not."""
        await self._write(self._absolute(path), data.encode() if isinstance(data, str) else data)

    async def prepare_uv_script(
        self, script: str | bytes, env: Variables = None, *, activate: bool = True
    ) -> list[str]:
        """Install what a PEP 723 script's source asks for, and give the command that runs it with no network.

        With `activate`, the script's child processes find its environment first on PATH.
        """
        source = script if isinstance(script, str) else script.decode()
        digest = hashlib.sha256(source.encode()).hexdigest()[:16]
        path = f"/tmp/vfnb-scripts/{digest}.py" if self.isolates else posixpath.join(self.workdir, f".{digest}.py")
        # Written each time, since an agent may have changed it.
        await self.write(path, source)
        if not _needs_uv(source):
            return ["python3", path]
        # Two calls at once may both install, which uv's own lock makes safe.
        if path not in self._script_pythons:
            result = await self.run(["sh", "-c", _INSTALL, "sh", path], env, max_output=2000)
            if result.exit_code:
                raise SandboxError(
                    "uv could not install the script's dependencies. It has to be on this machine (pip install uv) "
                    "or in the image, and needs an open network: call prepare_uv_script in the task's setup.\n"
                    f"{result.stderr.strip()}"
                )
            self._script_pythons[path] = result.stdout.strip()
        argv = [self._script_pythons[path], path]
        return ["sh", "-c", _ACTIVATE, "sh", *argv] if activate else argv

    async def run_uv_script(
        self, script: str | bytes, args: Sequence[str] | None = None, env: Variables = None
    ) -> ProgramResult:
        """Run a PEP 723 script's source. One with dependencies has to be prepared while the network is open."""
        return await self.run([*await self.prepare_uv_script(script, env), *(args or ())], env)

    async def set_network(self, policies: Iterable[NetworkPolicy | None] | NetworkPolicy | None = None) -> None:
        """End the open network of setup: let through only what these policies and the config's own all allow.

        With no policy in either place, a runtime that isolates has no network.
        """
        self._lifetime.require_running()
        given = [policies] if policies is None or isinstance(policies, NetworkPolicy) else policies
        in_force = policies_for(self.config, *given, isolates=self.isolates)
        if type(self).restrict is not Runtime.restrict:
            await self.restrict(in_force)
        elif not all(map(is_open, in_force)):
            raise SandboxError(f"The {self.type} runtime cannot enforce a network policy.")

    async def host_url(self, url: str) -> str:
        """Make one server on this machine's loopback reachable inside, whatever the policy; gives its URL there."""
        self._lifetime.require_running()
        return await self._tunnels.inward(url) if self.isolates else url

    async def expose(self, port: int) -> int:
        """A port on this machine's 127.0.0.1 that leads to `port` inside."""
        self._lifetime.require_running()
        return await self._tunnels.outward(port) if self.isolates else port

    async def kill_processes(self) -> None:
        """End all that earlier commands left running. Files stay.

        A backend whose commands can outlive the process that `spawn` gave extends this.
        """
        self._lifetime.require_running()
        for process in await self._kill_commands():
            await process.wait()

    async def _kill_commands(self) -> list[RuntimeProcess]:
        running = [process for process in list(self._processes) if await process.poll() is None]
        for process in running:
            await process.kill()
        return running

    async def _read(self, path: str, at_most: int) -> bytes:
        argv = ["sh", "-c", _READ, "sh", path, str(at_most)]
        code, out, err, _, _ = await self._communicate(argv, None, None, None, max(at_most, 4096))
        if code == _MISSING:
            raise FileNotFoundError(2, "No such file or directory", path)
        if code:
            raise OSError(f"Could not read {path}: {err.decode(errors='replace').strip()}")
        return out

    async def _write(self, path: str, data: bytes) -> None:
        result = await self.run(["sh", "-c", _WRITE, "sh", path], stdin=data)
        if result.exit_code:
            raise OSError(f"Could not write {path}: {result.stderr.strip()}")

    async def _communicate(
        self, argv: Sequence[StrPath], env: Variables, stdin: bytes | str | None, timeout: float | None, keep: int
    ) -> tuple[int, bytes, bytes, bool, bool]:
        """The fields of a ProgramResult, with the output still as bytes."""
        seconds = self.config.command_timeout if timeout is None else timeout
        if not seconds > 0 or keep < 0:
            raise ConfigError("timeout must be above 0, and max_output 0 or more.")
        fatal = max(keep, self.config.max_output)
        process = await self.exec(argv, env)
        out, err = captures = [Capture(keep), Capture(keep)]

        async def feed() -> None:
            await process.write(stdin.encode() if isinstance(stdin, str) else stdin or b"")
            await process.close_stdin()

        async def read(stream: AsyncIterator[bytes], capture: Capture) -> None:
            # It goes on after the command has ended, so that a child in the background meets no closed pipe.
            async for chunk in stream:
                capture.add(chunk)
                if capture.seen - len(chunk) <= fatal < capture.seen:
                    await process.kill()
                if has_returned and capture.seen > fatal:
                    return  # A child that never stops printing now blocks.

        has_returned = False
        readers = [self._lifetime.create_task(read(*pair)) for pair in ((process.stdout, out), (process.stderr, err))]
        feeder = self._lifetime.create_task(feed())
        exited = self._lifetime.create_task(process.wait())
        try:
            await asyncio.wait([exited], timeout=seconds)
            timed_out = not exited.done()
            if timed_out:
                await process.kill()
                await asyncio.wait([exited], timeout=10)
            await settle(readers, captures)
        finally:
            has_returned = True
            feeder.cancel()
            if exited.cancel():
                await process.kill()
            await process.close_stdin()
        self._lifetime.require_running()
        code = exited.result() if exited.done() else KILLED
        for reader in readers:
            if reader.done() and (error := reader.exception()):
                raise SandboxError(f"The command's output was lost: {describe(error)}") from error
        seen = max(out.seen, err.seen)
        # Whether it exited just before the kill arrived must not decide its result.
        return KILLED if timed_out or seen > fatal else code, bytes(out), bytes(err), timed_out, seen > keep

    def _absolute(self, path: StrPath) -> str:
        self._lifetime.require_running()  # Until then the working folder may not be known.
        if "\0" in os.fspath(path):
            raise OSError("A path cannot hold a null byte.")
        return posixpath.join(self.workdir, path)

    async def _shut_down(self) -> None:
        if not self._lifetime.starting:
            return
        self._lifetime.starting.cancel()
        await asyncio.gather(self._lifetime.starting, return_exceptions=True)
        await self._kill_commands()
        self._tunnels.close()
        try:
            await self.teardown()
        finally:
            for task in self._lifetime.tasks:
                task.cancel()
            await asyncio.gather(*self._lifetime.tasks, return_exceptions=True)


def policies_for(config: "RuntimeConfig", *others: NetworkPolicy | None, isolates: bool) -> list[NetworkPolicy]:
    """The policies that apply after setup. Where none is named, a sandbox that isolates has no network.

    Raises ConfigError for a rule that cannot be read.
    """
    rules = {name: value for name, value in (("allow", config.allow), ("block", config.block)) if value is not None}
    named = [policy for policy in others if policy is not None]
    if rules:
        named.append(NetworkPolicy(**rules))
    for rule in (rule for policy in named for rule in policy.allow + policy.block):
        parse_rule(rule)
    return named or ([NetworkPolicy(allow=[])] if isolates else [])


async def link_port(client: Runtime, server: Runtime, port: int) -> None:
    """Make a port of one sandbox appear in another. None opens on this machine, where another rollout could find it."""
    near, far = (runtime._tunnels for runtime in (client, server))
    await near.listen(functools.partial(far.forward, port), port)


async def stop_all(runtimes: list[Runtime | None]) -> None:
    stops = [asyncio.create_task(runtime.stop()) for runtime in runtimes if runtime]
    await asyncio.gather(*stops, return_exceptions=True)
    await asyncio.gather(*stops)  # Raises the first failure.


async def wait_for_stop(stopping: "asyncio.Task[None]") -> None:
    """Wait for a stop. If the wait is cancelled, the stop gets a moment more, and then goes on alone."""
    try:
        await asyncio.shield(stopping)
    except asyncio.CancelledError:
        await asyncio.wait([stopping], timeout=_GRACE_SECONDS)
        raise


async def _discard_output(process: RuntimeProcess) -> None:
    await process.close_stdin()
    for stream in (process.stdout, process.stderr):
        async for _ in stream:
            pass
    await process.wait()


def _checked(argv: Sequence[StrPath], env: dict[str, str]) -> tuple[list[str], dict[str, str]]:
    if isinstance(argv, str | bytes) or not argv:
        raise ConfigError('A command is a list of words, such as ["ls", "-l"] or ["sh", "-c", "ls | wc -l"].')
    words = [os.fspath(word) if isinstance(word, os.PathLike) else word for word in argv]
    for word in words:
        if not isinstance(word, str) or "\0" in word:
            raise ConfigError(f"Each word of a command must be text with no null byte, not {word!r:.80}.")
    for name, value in env.items():
        if not (isinstance(name, str) and name.isascii() and name.isidentifier()):
            raise ConfigError(f"{name!r} cannot be a variable's name. Use letters, digits and underscores.")
        if not isinstance(value, str) or "\0" in value:
            raise ConfigError(f"The variable {name} must be text with no null byte.")
    return words, env


def _needs_uv(source: str) -> bool:
    block = _METADATA.search(source)
    try:
        metadata = tomllib.loads(re.sub(r"(?m)^# ?", "", block[1])) if block else {}
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"The script's `# /// script` block is not TOML: {error}") from None
    return bool(metadata.get("dependencies") or metadata.get("requires-python"))
