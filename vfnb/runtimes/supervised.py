"""The base of the runtimes on this machine, which have a supervisor process run their commands.

This is the client's side; `supervisor/` is the other. A spare is a sandbox that its commands left unchanged, which
waits a moment to be used again.
"""

import asyncio
import atexit
import contextlib
import errno
import itertools
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from vfnb.records.errors import SandboxError
from vfnb.runtimes.base import Runtime
from vfnb.runtimes.process import KILLED, Spawned
from vfnb.runtimes.supervisor.channel import Channel, Message
from vfnb.support.concurrency import in_thread

if TYPE_CHECKING:
    from vfnb.runtimes.config import RuntimeConfig

T = TypeVar("T")

_BOOT = (
    "import sys; sys.path.append(sys.argv[1]); from vfnb.runtimes.supervisor.main import main; "
    "main(int(sys.argv[2]), int(sys.argv[3]))"
)
# Symbols are bound once, and not again in every fork.
_AS_IN_A_SANDBOX = {"LANG": "C.UTF-8", "LD_BIND_NOW": "1"}
_SPARE_SECONDS = 0.5
_SMALL_FILE = 1 << 18
_VERDICT_SECONDS = 5


class _Spares:
    """The spare sandboxes of this process, each with its spec and the time at which its supervisor removes it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.waiting: list[tuple[Message, Channel, float]] = []

    def add(self, spec: Message, channel: Channel) -> None:
        with self._lock:
            self.waiting.append((spec, channel, time.monotonic() + _SPARE_SECONDS))

    def take(self, spec: Message) -> Channel | None:
        """One that was built from this spec. Its supervisor may just have given up."""
        with self._lock:
            for spare in list(self.waiting):
                built_from, channel, expiry = spare
                if time.monotonic() > expiry:
                    self.waiting.remove(spare)
                    channel.socket.close()
                elif built_from == spec:
                    self.waiting.remove(spare)
                    return channel
        return None

    def close(self) -> None:
        with self._lock:
            while self.waiting:
                self.waiting.pop()[1].socket.close()

    def leave_to_parent(self) -> None:
        """In a forked child, where another thread may have held the lock."""
        self._lock = threading.Lock()
        self.close()


class _ForkServer:
    """The process that forks supervisors. It starts on first use and ends with this one."""

    def __init__(self, python: str | None) -> None:
        self._python = python
        self._lock = threading.Lock()
        self._control: socket.socket | None = None

    def connect(self) -> socket.socket:
        ours, theirs = _pair()
        with theirs, self._lock:
            if self._control:
                with contextlib.suppress(ConnectionError):
                    socket.send_fds(self._control, [b"."], [theirs.fileno()])
                    return ours
                self._control.close()
            self._control = self._start()
            socket.send_fds(self._control, [b"."], [theirs.fileno()])
        return ours

    def _start(self) -> socket.socket:
        ours, theirs = _pair()
        arguments = [str(Path(__file__).parents[2]), str(theirs.fileno()), str(os.getpid())]
        libraries = {name: value for name, value in os.environ.items() if name.endswith("LD_LIBRARY_PATH")}
        with theirs:
            process = subprocess.Popen(
                [self._python or sys.executable, "-I", "-S", "-B", "-X", "utf8", "-c", _BOOT, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                cwd="/",
                env=_AS_IN_A_SANDBOX if self._python else libraries,
                start_new_session=True,
            )
        threading.Thread(target=process.wait, name="vfnb-supervisors", daemon=True).start()
        return ours


def _pair() -> tuple[socket.socket, socket.socket]:
    pair = socket.socketpair()
    for end in pair:
        end.setblocking(True)  # Whatever socket.setdefaulttimeout has said.
    return pair


_spares = _Spares()
_fork_servers: dict[str | None, _ForkServer] = {}
atexit.register(_spares.close)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_spares.leave_to_parent)
    os.register_at_fork(after_in_child=_fork_servers.clear)


class _Pipe:
    """One end of a pipe, with the methods of asyncio's streams, whose transports cost a command a quarter more CPU."""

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
        watch = self._loop.add_writer if writing else self._loop.add_reader
        watch(self._fd, self._wake)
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


class _Command:
    """A command that a supervisor runs, with the interface of an asyncio process."""

    stdin: _Pipe
    stdout: _Pipe
    stderr: _Pipe

    def __init__(self, send_signal: Callable[[int], None]) -> None:
        self.returncode: int | None = None
        self._send_signal = send_signal
        self._ended = asyncio.Event()
        self._loss: str | None = None

    def end(self, code: int, loss: str | None = None) -> None:
        self.returncode, self._loss = code, loss
        self._ended.set()

    async def wait(self) -> int:
        await self._ended.wait()
        if self._loss or self.returncode is None:
            raise SandboxError(self._loss)
        return self.returncode

    def terminate(self) -> None:
        self._send_signal(signal.SIGTERM)

    def kill(self) -> None:
        self._send_signal(signal.SIGKILL)


class SupervisedRuntime(Runtime):
    """A runtime whose supervisor process runs its commands and opens its files. Its `setup` calls `_build`."""

    def __init__(self, config: "RuntimeConfig") -> None:
        super().__init__(config)
        self._channel: Channel | None = None
        self._ids = itertools.count()
        self._replies: dict[int, asyncio.Future[Message]] = {}
        self._commands: dict[int, _Command] = {}
        self._pipes: list[_Pipe] = []
        # One request at a time, so that neither side can fill the socket and block the other.
        self._turn = asyncio.Lock()
        self._gone = asyncio.Event()
        self._cause = "its supervisor process ended"
        self._spec: Message = {}
        self._may_be_spared = False

    async def _build(self, spec: Message, python: str | None = None) -> None:
        self._spec = spec | {"workdir": self.workdir}
        if spare := _spares.take(self._spec):
            with contextlib.suppress(SandboxError):
                return await self._begin(spare, {"do": "claim"})
            self._gone, self._replies = asyncio.Event(), {}
        server = _fork_servers.setdefault(python, _ForkServer(python))
        return await self._begin(Channel(server.connect()), self._spec)

    async def _begin(self, channel: Channel, request: Message) -> None:
        self._channel = channel
        asyncio.get_running_loop().add_reader(channel.socket, self._hear, channel)
        await self._ask(request)

    async def _spawn(self, argv: list[str], env: dict[str, str], *, warm: bool) -> Spawned:
        number = next(self._ids)
        command = _Command(lambda signal: self._tell({"do": "signal", "id": number, "number": signal}))
        self._commands[number] = command
        try:
            fds = await self._ask({"do": "spawn", "id": number, "argv": argv, "env": env, "warm": warm})
        except BaseException:
            command.kill()
            self._commands.pop(number, None)
            raise
        command.stdin, command.stdout, command.stderr = pipes = [_Pipe(fd) for fd in fds]
        self._pipes = [pipe for pipe in self._pipes if not pipe.closed] + pipes
        return command

    async def teardown(self) -> None:
        if self._channel and not await self._became_spare(self._channel):
            with contextlib.suppress(OSError):
                self._channel.socket.shutdown(socket.SHUT_WR)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(60):
                    await self._gone.wait()
            self._hang_up(self._channel)
        for pipe in self._pipes:
            pipe.close()

    async def _became_spare(self, channel: Channel) -> bool:
        """Offer the sandbox as a spare, since building one costs as much as grading a short program in it."""
        if not self._may_be_spared or self._gone.is_set() or self._replies:
            return False
        loop, number = asyncio.get_running_loop(), next(self._ids)
        future = self._replies[number] = loop.create_future()
        try:
            channel.send({"do": "spare", "id": number, "seconds": _SPARE_SECONDS})
            reply = await asyncio.wait_for(future, _VERDICT_SECONDS)
        except (OSError, TimeoutError):
            return False
        if "error" in reply or self._gone.is_set():
            return False
        loop.remove_reader(channel.socket)
        self._gone.set()
        _spares.add(self._spec, channel)
        return True

    async def alive(self) -> bool:
        return bool(self._channel and not self._lifetime.stopping and not self._gone.is_set())

    async def kill_processes(self) -> None:
        self._lifetime.require_running()
        try:
            await self._ask({"do": "clear"})
        except OSError as error:
            raise SandboxError(f"{error.strerror}.") from None

    async def _read(self, path: str, at_most: int) -> bytes:
        fd = await self._open(path, write=False)

        def read() -> bytes:
            with open(fd, "rb") as file:
                return file.read(size)

        # By its size at this moment, since a sparse file can be vast and another can keep growing.
        size = os.fstat(fd).st_size
        if size >= at_most:
            os.close(fd)
            raise OSError(f"{path} is larger than {at_most - 1:,} bytes.")
        return await _off_the_loop(read, size)

    async def _write(self, path: str, data: bytes) -> None:
        fd = await self._open(path, write=True)

        def write() -> None:
            with open(fd, "wb") as file:
                file.write(data)

        await _off_the_loop(write, len(data))

    async def _open(self, path: str, *, write: bool) -> int:
        try:
            return (await self._ask({"do": "open", "path": path, "write": write}))[0]
        except OSError as error:
            if error.errno == errno.EMFILE:
                raise SandboxError(f"{error.strerror}.") from None
            raise OSError(error.errno, error.strerror, path) from None

    async def _ask(self, request: Message) -> list[int]:
        request = {"id": next(self._ids)} | request
        async with self._turn:
            if self._gone.is_set() or self._lifetime.stopping:
                raise SandboxError(self._why_gone())
            future = self._replies[request["id"]] = asyncio.get_running_loop().create_future()
            self._tell(request)
            try:
                reply = await future
            except asyncio.CancelledError:
                if future.done() and not future.cancelled():
                    _close(future.result())
                raise
        if "lost" in reply:
            raise SandboxError(self._why_gone())
        if "error" in reply:
            _close(reply)
            raise OSError(*reply["error"])
        return list(reply["fds"])

    def _tell(self, message: Message) -> None:
        if self._channel and not self._lifetime.stopping:
            with contextlib.suppress(OSError):  # The reader is about to find that the supervisor has gone.
                self._channel.send(message)

    def _hear(self, channel: Channel) -> None:
        try:
            messages = channel.receive()
        except EOFError:
            self._hang_up(channel)
            return
        for message in messages:
            if "fatal" in message:
                self._cause = message["fatal"]
            elif "exited" in message:
                if command := self._commands.pop(message["exited"], None):
                    command.end(message["code"])
            else:
                future = self._replies.pop(message["id"])
                if future.cancelled():
                    _close(message)
                else:
                    future.set_result(message)

    def _hang_up(self, channel: Channel) -> None:
        if self._gone.is_set():
            return
        self._gone.set()
        asyncio.get_running_loop().remove_reader(channel.socket)
        channel.socket.close()
        for future in self._replies.values():
            if not future.cancelled():
                future.set_result({"lost": True, "fds": []})
        for command in self._commands.values():
            command.end(KILLED, None if self._lifetime.stopping else self._why_gone())

    def _why_gone(self) -> str:
        return (
            "The sandbox has been stopped."
            if self._lifetime.stopping
            else f"The {self.type} sandbox failed: {self._cause}"
        )


async def _off_the_loop(work: Callable[[], T], size: int) -> T:
    # Shielded, since the work also closes its file.
    return work() if size <= _SMALL_FILE else await asyncio.shield(in_thread(work))


def _close(message: Message) -> None:
    for fd in message["fds"]:
        os.close(fd)
