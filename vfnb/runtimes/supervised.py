"""The base of the runtimes on this machine, which have a supervisor process run their commands.

This is the client's side; `supervisor/` is the other. A spare is a sandbox that its commands left unchanged, which
waits a moment to be used again.
"""

import asyncio
import atexit
import contextlib
import errno
import functools
import io
import itertools
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path

from vfnb.records.errors import SandboxError
from vfnb.runtimes.base import Runtime
from vfnb.runtimes.config import RuntimeConfig
from vfnb.runtimes.process import KILLED, Spawned
from vfnb.runtimes.supervisor.main import Channel, Message
from vfnb.support.concurrency import in_thread

_BOOT = (
    "import sys; sys.path.append(sys.argv[1]); from vfnb.runtimes.supervisor.main import main; "
    "main(int(sys.argv[2]), int(sys.argv[3]))"
)
# Symbols are bound once, and not again in every fork.
_AS_IN_A_SANDBOX = {"LANG": "C.UTF-8", "LD_BIND_NOW": "1"}
_SPARE_SECONDS = 0.5
_SMALL_FILE = 1 << 18

_fork_servers: dict[str | None, socket.socket] = {}
_lock = threading.Lock()
# Each spare's spec, and the time at which its supervisor removes it. Whichever thread pops one owns it.
_spares: dict[Channel, tuple[Message, float]] = {}


@atexit.register
def _close_spares() -> None:
    while _spares:
        _spares.popitem()[0].socket.close()


def _new_supervisor(python: str | None) -> Channel:
    """Have this Python's fork server fork one. A fork server starts on first use, and ends with this process."""
    ours, theirs = socket.socketpair()
    with theirs, _lock:
        if python in _fork_servers:
            with contextlib.suppress(ConnectionError):
                socket.send_fds(_fork_servers[python], [b"."], [theirs.fileno()])
                return Channel(ours)
            _fork_servers.pop(python).close()
        _fork_servers[python] = _start_fork_server(python)
        socket.send_fds(_fork_servers[python], [b"."], [theirs.fileno()])
    return Channel(ours)


def _start_fork_server(python: str | None) -> socket.socket:
    ours, theirs = socket.socketpair()
    arguments = [str(Path(__file__).parents[2]), str(theirs.fileno()), str(os.getpid())]
    libraries = {name: value for name, value in os.environ.items() if name.endswith("LD_LIBRARY_PATH")}
    with theirs:
        process = subprocess.Popen(
            [python or sys.executable, "-I", "-S", "-B", "-X", "utf8", "-c", _BOOT, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            cwd="/",
            env=_AS_IN_A_SANDBOX if python else libraries,
            start_new_session=True,
        )
    threading.Thread(target=process.wait, name="vfnb-supervisors", daemon=True).start()
    return ours


# A forked child leaves all these to its parent, and must not start with the lock held by a thread that it lacks.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
    os.register_at_fork(after_in_child=_close_spares)
    os.register_at_fork(after_in_child=_fork_servers.clear)


class _Pipe:
    """One end of a pipe, with the methods of asyncio's streams, whose transports cost a command a quarter more CPU."""

    def __init__(self, fd: int, mode: str) -> None:
        os.set_blocking(fd, False)
        self.file = io.FileIO(fd, mode)
        loop = asyncio.get_running_loop()
        self._watch = loop.add_reader if mode == "r" else loop.add_writer
        self._unwatch = loop.remove_reader if mode == "r" else loop.remove_writer
        self._unsent = bytearray()
        self._woken = asyncio.Event()

    async def read(self, n: int) -> bytes:
        data = None
        while data is None:
            # Always through the loop, so that endless output cannot hold it.
            await self._wait()
            data = b"" if self.file.closed else self.file.read(n)
        if not data:
            self.close()
        return data

    def write(self, data: bytes) -> None:
        self._unsent += data

    async def drain(self) -> None:
        with contextlib.suppress(BrokenPipeError):
            while self._unsent and not self.file.closed:
                del self._unsent[: self.file.write(self._unsent) or 0]
                if self._unsent:
                    await self._wait()
        self._unsent.clear()  # Nobody will read what is left.

    def close(self) -> None:
        if not self.file.closed:
            self._wake()
            self.file.close()

    async def _wait(self) -> None:
        if not self.file.closed:
            self._woken.clear()
            self._watch(self.file.fileno(), self._wake)
            await self._woken.wait()

    def _wake(self) -> None:
        self._unwatch(self.file.fileno())
        self._woken.set()


class _Command:
    """A command that a supervisor runs, with the interface of an asyncio process."""

    stdin: _Pipe
    stdout: _Pipe
    stderr: _Pipe

    def __init__(self, send_signal: Callable[[int], None]) -> None:
        self.returncode: int | None = None
        self.terminate = functools.partial(send_signal, signal.SIGTERM)
        self.kill = functools.partial(send_signal, signal.SIGKILL)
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


class SupervisedRuntime(Runtime):
    """A runtime whose supervisor process runs its commands and opens its files. Its `setup` calls `_build`."""

    _channel: Channel

    def __init__(self, config: RuntimeConfig) -> None:
        super().__init__(config)
        self._ids = itertools.count()
        self._commands: dict[int, _Command] = {}
        self._pipes: list[_Pipe] = []
        # One request at a time, so that neither side can fill the socket and block the other.
        self._turn = asyncio.Lock()
        # The supervisor answers in order. There can be several, since a request may have been cancelled.
        self._replies: deque[asyncio.Future[Message]] = deque()
        self._disconnected = asyncio.Event()
        self._disconnected.set()
        self._cause = "its supervisor process ended"
        self._may_be_spared = False

    async def _build(self, spec: Message, python: str | None = None) -> None:
        """Claim a spare that was built from the same spec, or else have a new supervisor build the sandbox."""
        self._spec = spec | {"workdir": self.workdir}
        for spare, (built_from, expiry) in _spares.copy().items():
            if time.monotonic() > expiry and _spares.pop(spare, None) is not None:
                spare.socket.close()
            elif built_from == self._spec and _spares.pop(spare, None) is not None:
                with contextlib.suppress(SandboxError):  # Its supervisor may just have given up.
                    return await self._begin(spare, {"do": "claim"})
                self._hang_up()
        return await self._begin(_new_supervisor(python), self._spec)

    async def _begin(self, channel: Channel, request: Message) -> None:
        self._channel = channel
        self._disconnected.clear()
        asyncio.get_running_loop().add_reader(channel.socket, self._hear)
        await self._ask(request)

    async def _spawn(self, argv: list[str], env: dict[str, str], *, warm: bool) -> Spawned:
        number = next(self._ids)
        command = self._commands[number] = _Command(functools.partial(self._signal, number))
        try:
            fds = await self._ask({"do": "spawn", "id": number, "argv": argv, "env": env, "warm": warm})
        except BaseException:
            command.kill()
            self._commands.pop(number, None)
            raise
        command.stdin, command.stdout, command.stderr = pipes = list(map(_Pipe, fds, "wrr"))
        self._pipes = [pipe for pipe in self._pipes if not pipe.file.closed] + pipes
        return command

    async def teardown(self) -> None:
        """First offer it as a spare, since building one costs as much as grading a short program in it."""
        if self._may_be_spared:
            with contextlib.suppress(OSError, SandboxError):  # The supervisor refuses a changed one.
                async with asyncio.timeout(5):
                    await self._ask({"do": "spare", "seconds": _SPARE_SECONDS})
                if not self._disconnected.is_set():
                    self._disconnected.set()
                    asyncio.get_running_loop().remove_reader(self._channel.socket)
                    _spares[self._channel] = self._spec, time.monotonic() + _SPARE_SECONDS
        if not self._disconnected.is_set():
            with contextlib.suppress(OSError):  # TimeoutError is one.
                self._channel.socket.shutdown(socket.SHUT_WR)
                async with asyncio.timeout(60):
                    await self._disconnected.wait()
            self._hang_up()
        for pipe in self._pipes:
            pipe.close()

    async def alive(self) -> bool:
        return not (self._lifetime.stopping or self._disconnected.is_set())

    async def kill_processes(self) -> None:
        self._lifetime.require_running()
        try:
            await self._ask({"do": "clear"})
        except OSError as error:
            raise SandboxError(f"{error.strerror}.") from None

    async def _read(self, path: str, at_most: int) -> bytes:
        with open(await self._open(path, write=False), "rb") as file:
            # By its size at this moment, since a sparse file can be vast and another can keep growing.
            size = os.fstat(file.fileno()).st_size
            if size >= at_most:
                raise OSError(f"{path} is larger than {at_most - 1:,} bytes.")
            return file.read(size) if size <= _SMALL_FILE else await in_thread(functools.partial(file.read, size))

    async def _write(self, path: str, data: bytes) -> None:
        with open(await self._open(path, write=True), "wb") as file:
            if len(data) <= _SMALL_FILE:
                file.write(data)
            else:
                await in_thread(functools.partial(file.write, data))

    async def _open(self, path: str, *, write: bool) -> int:
        try:
            return (await self._ask({"do": "open", "path": path, "write": write}))[0]
        except OSError as error:
            if error.errno == errno.EMFILE:
                raise SandboxError(f"{error.strerror}.") from None
            raise OSError(error.errno, error.strerror, path) from None

    async def _ask(self, request: Message) -> list[int]:
        """The descriptors that the supervisor answers with. Raises OSError if it refuses."""
        async with self._turn:
            if self._disconnected.is_set() or (self._lifetime.stopping and request.get("do") != "spare"):
                raise SandboxError(self._why_gone())
            self._send(request)
            answered = asyncio.get_running_loop().create_future()
            self._replies.append(answered)
            try:
                reply = await asyncio.shield(answered)
            except asyncio.CancelledError:
                answered.add_done_callback(_close_descriptors)
                raise
        if "lost" in reply:
            raise SandboxError(self._why_gone())
        if "error" in reply:
            _close_descriptors(answered)
            raise OSError(*reply["error"])
        return list(reply["fds"])

    def _signal(self, command: int, number: int) -> None:
        if not self._lifetime.stopping:
            self._send({"do": "signal", "id": command, "number": number})

    def _send(self, message: Message) -> None:
        with contextlib.suppress(OSError):  # The reader is about to find that the supervisor has gone.
            self._channel.send(message)

    def _hear(self) -> None:
        try:
            for message in self._channel.receive():
                if "fatal" in message:
                    self._cause = message["fatal"]
                elif "exited" not in message:
                    self._replies.popleft().set_result(message)
                elif command := self._commands.pop(message["exited"], None):
                    command.end(message["code"])
        except ConnectionError:
            self._hang_up()

    def _hang_up(self) -> None:
        if self._disconnected.is_set():
            return
        self._disconnected.set()
        asyncio.get_running_loop().remove_reader(self._channel.socket)
        self._channel.socket.close()
        while self._replies:
            self._replies.popleft().set_result({"lost": True, "fds": []})
        for command in self._commands.values():
            command.end(KILLED, None if self._lifetime.stopping else self._why_gone())

    def _why_gone(self) -> str:
        return (
            "The sandbox has been stopped."
            if self._lifetime.stopping
            else f"The {self.type} sandbox failed: {self._cause}"
        )


def _close_descriptors(answered: "asyncio.Future[Message]") -> None:
    for fd in answered.result()["fds"]:
        os.close(fd)
