"""The commands and background tasks of a running sandbox: their streams, results and lifetime."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Coroutine
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from vfnb.records.errors import ConfigError, SandboxError

T = TypeVar("T")

CHUNK = 1 << 16
KILLED = 137
LOG_TAIL = 2000
_POLL_SECONDS = 0.02


@dataclass(frozen=True)
class ProgramResult:
    """How a command ended. A signal gives an `exit_code` of 128 plus its number, as in a shell.

    `timed_out` says that it was killed at its time limit, and `truncated` that the middle of its output is left out.
    """

    exit_code: int
    stdout: str = ""
    stderr: str = ""
    timed_out: bool = False
    truncated: bool = False


class Spawned(Protocol):
    """The part of `asyncio.subprocess.Process` that a backend has to give."""

    stdin: Any
    stdout: Any
    stderr: Any

    @property
    def returncode(self) -> int | None: ...
    async def wait(self) -> int: ...
    def terminate(self) -> None: ...
    def kill(self) -> None: ...


class RuntimeProcess:
    """A running command. `stdout` and `stderr` yield bytes; read both, or it may block on a full pipe."""

    def __init__(self, spawned: Spawned) -> None:
        self._spawned = spawned
        self.stdout = _chunks(spawned.stdout)
        self.stderr = _chunks(spawned.stderr)

    async def write(self, data: bytes) -> None:
        """Send to its standard input. What a command that has closed it would not read is dropped."""
        with contextlib.suppress(ConnectionError):
            self._spawned.stdin.write(data)
            await self._spawned.stdin.drain()

    async def close_stdin(self) -> None:
        """Tell it that no more input follows."""
        self._spawned.stdin.close()

    async def wait(self) -> int:
        """Its exit code, once it has one."""
        if not isinstance(self._spawned, asyncio.subprocess.Process):
            return _as_in_a_shell(await self._spawned.wait())
        # asyncio also waits for the pipes, which a child left in the background keeps open.
        while self._spawned.returncode is None:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(5 * _POLL_SECONDS):
                    await self._spawned.wait()
        return _as_in_a_shell(self._spawned.returncode)

    async def poll(self) -> int | None:
        """Its exit code, or None while it runs."""
        code = self._spawned.returncode
        return None if code is None else _as_in_a_shell(code)

    async def terminate(self) -> None:
        """Ask it to end."""
        with contextlib.suppress(ProcessLookupError):
            self._spawned.terminate()

    async def kill(self) -> None:
        """End it."""
        with contextlib.suppress(ProcessLookupError):
            self._spawned.kill()


class Capture:
    """The first and last bytes of a stream, `keep` in all."""

    def __init__(self, keep: int) -> None:
        self.seen = 0
        self._keep = keep
        self._head = bytearray()
        self._tail = bytearray()

    def add(self, chunk: bytes) -> None:
        self.seen += len(chunk)
        room = self._keep // 2 - len(self._head)
        self._head += chunk[:room]
        self._tail += chunk[room:]
        del self._tail[: max(0, len(self._head) + len(self._tail) - self._keep)]

    def __bytes__(self) -> bytes:
        note = b"\n[... %d bytes left out ...]\n" % (self.seen - self._keep) if self.seen > self._keep else b""
        return b"".join([self._head, note, self._tail])


async def settle(readers: "list[asyncio.Task[None]]", captures: list[Capture]) -> None:
    """Wait for the output of a command that has exited, but not for a child that still holds its pipes."""
    quiet = 0
    # Counted in turns of the loop and not in seconds, so that a busy loop loses no output.
    for _ in range(50):
        if quiet == 4 or all(reader.done() for reader in readers):
            return
        before = sum(capture.seen for capture in captures)
        await asyncio.wait(readers, timeout=_POLL_SECONDS)
        quiet = quiet + 1 if before == sum(capture.seen for capture in captures) else 0


async def _chunks(reader: asyncio.StreamReader) -> AsyncIterator[bytes]:
    while chunk := await reader.read(CHUNK):
        yield chunk


def _as_in_a_shell(code: int) -> int:
    return 128 - code if code < 0 else code


def with_output(message: str, output: str) -> str:
    """An error's message, followed by the end of what a program printed."""
    output = output.strip()[-LOG_TAIL:]
    return f"{message} The end of its output:\n{output}" if output else message


@dataclass
class Lifetime:
    """Whether a sandbox has started or stopped, and the background tasks that end with it."""

    starting: asyncio.Task[None] | None = None
    stopping: asyncio.Task[None] | None = None
    tasks: set[asyncio.Task[Any]] = field(default_factory=set)

    def require_running(self) -> None:
        if self.stopping:
            raise SandboxError("The sandbox has been stopped.")
        if not self.starting:
            raise SandboxError("The sandbox has not started. Use `async with config.make() as runtime`.")
        if self.starting.get_loop() is not asyncio.get_running_loop():
            raise ConfigError("A sandbox belongs to the event loop that started it. Await it in an `async def`.")

    def create_task(self, work: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
        task = asyncio.create_task(work)
        self.tasks.add(task)
        task.add_done_callback(self._forget)
        return task

    def _forget(self, task: "asyncio.Task[Any]") -> None:
        self.tasks.discard(task)
        if not task.cancelled():
            task.exception()  # So that asyncio does not log it.
