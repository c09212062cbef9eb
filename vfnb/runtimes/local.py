"""Runtimes on this machine: the client of the supervisor process, and the subprocess runtime."""

import asyncio
import atexit
import contextlib
import errno
import itertools
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from vfnb.records.errors import ConfigError, SandboxError
from vfnb.runtimes.base import Runtime
from vfnb.runtimes.process import KILLED, Pipe, Spawned
from vfnb.runtimes.supervisor.channel import Channel, Message
from vfnb.support.concurrency import in_thread
from vfnb.support.text import redact

if TYPE_CHECKING:
    from vfnb.runtimes.config import RuntimeConfig

SECONDS = 0.5
"""After this, a spare's keeper removes it."""

_lock = threading.Lock()
_waiting: list[tuple[Message, Channel, float]] = []

T = TypeVar("T")

_BOOT = (
    "import sys; sys.path.append(sys.argv[1]); from vfnb.runtimes.supervisor.main import main; "
    "main(int(sys.argv[2]), int(sys.argv[3]))"
)
# Symbols are bound once, and not again in every fork.
_AS_IN_A_SANDBOX = {"LANG": "C.UTF-8", "LD_BIND_NOW": "1"}
_SMALL_FILE = 1 << 18
_VERDICT_SECONDS = 5

_SECRET_NAME = re.compile(r"KEY|TOKEN|SECRET|PASSW|CREDENTIAL|COOKIE|AUTH(?!OR_)|(^|_)(PASS|PAT)$", re.IGNORECASE)
_URL_WITH_LOGIN = re.compile(r"://[^/@\s]+@")


def add(spec: Message, channel: Channel) -> None:
    with _lock:
        _waiting.append((spec, channel, time.monotonic() + SECONDS))


def take(spec: Message) -> Channel | None:
    """One that was built from this spec. Its keeper may just have given up."""
    with _lock:
        for spare in list(_waiting):
            built_from, channel, expiry = spare
            if time.monotonic() > expiry:
                _waiting.remove(spare)
                channel.socket.close()
            elif built_from == spec:
                _waiting.remove(spare)
                return channel
    return None


@atexit.register
def _close_all() -> None:
    with _lock:
        while _waiting:
            _waiting.pop()[1].socket.close()


def _leave_to_parent() -> None:
    global _lock
    _lock = threading.Lock()
    _close_all()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_to_parent)


class _Forker:
    """The process that forks keepers. It starts on first use and ends with this one."""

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
        threading.Thread(target=process.wait, name="vfnb-keepers", daemon=True).start()
        return ours


def _pair() -> tuple[socket.socket, socket.socket]:
    pair = socket.socketpair()
    for end in pair:
        end.setblocking(True)  # Whatever socket.setdefaulttimeout has said.
    return pair


_forkers: dict[str | None, _Forker] = {}
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forkers.clear)


class _Command:
    stdin: Pipe
    stdout: Pipe
    stderr: Pipe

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


class KeptRuntime(Runtime):
    def __init__(self, config: "RuntimeConfig") -> None:
        super().__init__(config)
        self._channel: Channel | None = None
        self._ids = itertools.count()
        self._replies: dict[int, asyncio.Future[Message]] = {}
        self._commands: dict[int, _Command] = {}
        self._pipes: list[Pipe] = []
        # One request at a time, so that neither side can fill the socket and block the other.
        self._turn = asyncio.Lock()
        self._gone = asyncio.Event()
        self._cause = "its keeper process ended"
        self._spec: Message = {}
        self._may_be_spared = False

    async def _build(self, spec: Message, python: str | None = None) -> None:
        self._spec = spec | {"workdir": self.workdir}
        if spare := take(self._spec):
            with contextlib.suppress(SandboxError):
                return await self._begin(spare, {"do": "claim"})
            self._gone, self._replies = asyncio.Event(), {}
        return await self._begin(Channel(_forkers.setdefault(python, _Forker(python)).connect()), self._spec)

    async def _begin(self, channel: Channel, request: Message) -> None:
        self._channel = channel
        asyncio.get_running_loop().add_reader(channel.socket, self._hear, channel)
        await self._ask(request)

    async def spawn(self, argv: list[str], env: dict[str, str]) -> Spawned:
        return await self._spawn(argv, env, warm=False)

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
        command.stdin, command.stdout, command.stderr = pipes = [Pipe(fd) for fd in fds]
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
        """Building a sandbox costs as much as grading a short program in it."""
        if not self._may_be_spared or self._gone.is_set() or self._replies:
            return False
        loop, number = asyncio.get_running_loop(), next(self._ids)
        future = self._replies[number] = loop.create_future()
        try:
            channel.send({"do": "spare", "id": number, "seconds": SECONDS})
            reply = await asyncio.wait_for(future, _VERDICT_SECONDS)
        except (OSError, TimeoutError):
            return False
        if "error" in reply or self._gone.is_set():
            return False
        loop.remove_reader(channel.socket)
        self._gone.set()
        add(self._spec, channel)
        return True

    async def alive(self) -> bool:
        return bool(self._channel and not self._stopping and not self._gone.is_set())

    async def kill_processes(self) -> None:
        self._require_running()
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
            if self._gone.is_set() or self._stopping:
                raise SandboxError(self._obituary())
            future = self._replies[request["id"]] = asyncio.get_running_loop().create_future()
            self._tell(request)
            try:
                reply = await future
            except asyncio.CancelledError:
                if future.done() and not future.cancelled():
                    _close(future.result())
                raise
        if "lost" in reply:
            raise SandboxError(self._obituary())
        if "error" in reply:
            _close(reply)
            raise OSError(*reply["error"])
        return list(reply["fds"])

    def _tell(self, message: Message) -> None:
        if self._channel and not self._stopping:
            with contextlib.suppress(OSError):  # The reader is about to find that the keeper has gone.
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
            elif (future := self._replies.pop(message["id"])).cancelled():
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
            command.end(KILLED, None if self._stopping else self._obituary())

    def _obituary(self) -> str:
        return "The sandbox has been stopped." if self._stopping else f"The {self.type} sandbox failed: {self._cause}"


async def _off_the_loop(work: Callable[[], T], size: int) -> T:
    # Shielded, since the work also closes its file.
    return work() if size <= _SMALL_FILE else await asyncio.shield(in_thread(work))


def _close(message: Message) -> None:
    for fd in message["fds"]:
        os.close(fd)


class SubprocessRuntime(KeptRuntime):
    @classmethod
    def check(cls, config: "RuntimeConfig") -> None:
        if os.name != "posix":
            raise ConfigError("The subprocess runtime needs Linux or macOS. On Windows, use WSL or docker.")
        super().check(config)

    async def setup(self) -> None:
        self.workdir = os.path.join(os.path.realpath(tempfile.gettempdir()), self.name)
        await self._build({})

    async def spawn(self, argv: list[str], env: dict[str, str]) -> Spawned:
        inherited = {name: value for name, value in os.environ.items() if not _is_secret(name, value)}
        return await super().spawn(argv, inherited | env)


def _is_secret(name: str, value: str) -> bool:
    # A placeholder key such as "local" may well be a word in one of these.
    if name in ("PATH", "HOME"):
        return False
    return bool(_SECRET_NAME.search(name) or _URL_WITH_LOGIN.search(value) or redact(value) != value)
