"""A command in a sandbox: its streams while it runs, and its result."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Any, Protocol

CHUNK = 1 << 16
KILLED = 137
_POLL_SECONDS = 0.02


class Pipe:
    def __init__(self, fd: int) -> None:
        os.set_blocking(fd, False)
        self._fd = fd
        self._loop = asyncio.get_running_loop()
        self._unsent = bytearray()
        self._lock = asyncio.Lock()
        self._waiter: asyncio.Future[None] | None = None

    @property
    def closed(self) -> bool:
        return self._fd < 0

    async def read(self, n: int) -> bytes:
        async with self._lock:
            # Always through the loop, so that endless output cannot hold it.
            while await self._ready(writing=False):
                with contextlib.suppress(BlockingIOError):
                    if data := os.read(self._fd, n):
                        return data
                    self.close()
            return b""

    def write(self, data: bytes) -> None:
        self._unsent += data

    async def drain(self) -> None:
        async with self._lock:
            while self._unsent:
                try:
                    if self.closed:
                        raise BrokenPipeError
                    del self._unsent[: os.write(self._fd, self._unsent)]
                except BlockingIOError:
                    await self._ready(writing=True)
                except BrokenPipeError:
                    self._unsent.clear()
                    raise

    def close(self) -> None:
        if self.closed:
            return
        if self._waiter:
            self._unwatch()
            self._wake()
        fd, self._fd = self._fd, -1
        os.close(fd)

    async def _ready(self, *, writing: bool) -> bool:
        if self.closed:
            return False
        self._waiter = self._loop.create_future()
        (self._loop.add_writer if writing else self._loop.add_reader)(self._fd, self._wake)
        try:
            await self._waiter
        finally:
            self._waiter = None
            if not self.closed:
                self._unwatch()
        return not self.closed

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def _unwatch(self) -> None:
        self._loop.remove_reader(self._fd)
        self._loop.remove_writer(self._fd)

    def __del__(self) -> None:
        if not self.closed:
            os.close(self._fd)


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


class Reader(Protocol):
    async def read(self, n: int, /) -> bytes: ...


class Writer(Protocol):
    def write(self, data: bytes, /) -> None: ...
    async def drain(self) -> None: ...
    def close(self) -> None: ...


class Spawned(Protocol):
    """The part of `asyncio.subprocess.Process` that a backend has to give."""

    @property
    def stdin(self) -> Any: ...
    @property
    def stdout(self) -> Any: ...
    @property
    def stderr(self) -> Any: ...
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
        self._kill()

    def _kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            self._spawned.kill()


class Capture:
    """The first and last bytes of a stream. `overflow` is called once more than `fatal` bytes have passed."""

    def __init__(self, keep: int, fatal: int, overflow: Callable[[], None]) -> None:
        self.seen = 0
        self._keep, self._fatal, self._overflow = keep, fatal, overflow
        self._kept: bytearray | None = bytearray()

    @property
    def truncated(self) -> bool:
        return self.seen > self._keep

    async def fill(self, stream: AsyncIterator[bytes]) -> None:
        async for chunk in stream:
            before, self.seen = self.seen, self.seen + len(chunk)
            if self._kept is not None:
                self._kept += chunk
                if len(self._kept) > 2 * self._keep:
                    self._drop_middle(self._kept)
            if before <= self._fatal < self.seen:
                self._overflow()
            if self._kept is None and self.seen > self._fatal:
                return  # A child in the background that never stops printing now blocks.

    def take(self) -> bytes:
        """What was kept. Later output is read and dropped, so that a background child meets no closed pipe."""
        kept, self._kept = self._kept or bytearray(), None
        if self.truncated:
            self._drop_middle(kept)
            middle = self._keep // 2
            kept[middle:middle] = b"\n[... %d bytes left out ...]\n" % (self.seen - self._keep)
        return bytes(kept)

    def _drop_middle(self, kept: bytearray) -> None:
        start = self._keep // 2
        del kept[start : start + len(kept) - self._keep]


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


async def _chunks(reader: Reader) -> AsyncIterator[bytes]:
    while chunk := await reader.read(CHUNK):
        yield chunk


def _as_in_a_shell(code: int) -> int:
    return 128 - code if code < 0 else code
