"""Worker processes, and the channel to each."""

import asyncio
import atexit
import contextlib
import faulthandler
import functools
import os
import pickle
import signal
import socket
import struct
import subprocess
import sys
import threading
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import IO, Any, Self, cast

from vfnb.support import process_worker
from vfnb.support.concurrency import in_thread
from vfnb.support.pickling import dump
from vfnb.support.process_worker import die_with, kill_with_children

_LONGEST_TIMER = 10**6

_LENGTH = struct.Struct("<Q")
# The parent's sys.path comes first, since that may be how it found vfnb.
_PROGRAM = "import sys; sys.path[:] = sys.argv[5:]; from vfnb.support.processes import _main; _main(*sys.argv[1:5])"


class WorkerFailure(Exception):
    """The call raised in its worker, or the worker died."""

    def __init__(self, description: str, traceback: str | None = None, kind: str = "") -> None:
        super().__init__(description)
        self.traceback = traceback
        self.kind = kind


def pack(value: object) -> bytes:
    """Pickle a value, with any functions and classes from cells that it needs."""
    return dump(value, copies_decorated=True)


class _Worker:
    def __init__(self) -> None:
        # -P keeps the script's folder off sys.path; a new session keeps Ctrl-C for the parent to handle.
        self._process = subprocess.Popen(
            [sys.executable, "-P", str(Path(process_worker.__file__))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        self._requests = cast(IO[bytes], self._process.stdin)
        self._answers = cast(IO[bytes], self._process.stdout)
        self._has_paths = False

    def load(self, call: bytes) -> Any:
        """Have the worker unpickle a call, which may import large packages."""
        if not self._has_paths:
            process_worker.send(self._requests, pickle.dumps(sys.path))
            self._has_paths = True
        return self.exchange(call)

    def exchange(self, message: bytes) -> Any:
        try:
            process_worker.send(self._requests, message)
            succeeded, value = pickle.loads(process_worker.receive(self._answers))
        except (EOFError, OSError, ValueError):
            raise WorkerFailure(f"its worker process died with exit status {self._process.wait()}") from None
        if not succeeded:
            raise WorkerFailure(*value)
        return value

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    @property
    def status(self) -> int | None:
        """The exit status, or minus the signal that ended the process."""
        return self._process.poll()

    def kill(self) -> None:
        if self.alive:
            process_worker.kill_with_children(self._process.pid)
        self._process.wait()
        for pipe in (self._requests, self._answers):
            with contextlib.suppress(OSError):
                pipe.close()


def cores() -> int:
    return (len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()) or 1


class ProcessPool:
    """Worker processes for one run, started as they are needed."""

    def __init__(self) -> None:
        self._places = asyncio.Semaphore(cores())
        self._idle: list[_Worker] = []

    async def call(self, call: bytes, timeout: float | None) -> Any:
        """Run a packed callable. The timeout covers neither the wait for a worker nor that worker's start."""
        async with self._places:
            worker = self._idle.pop() if self._idle else _Worker()
            reusable = False
            try:
                await in_thread(lambda: worker.load(call))
                async with asyncio.timeout(timeout):
                    result = await in_thread(lambda: worker.exchange(b"go"))
                reusable = True
                return result
            except WorkerFailure:
                reusable = worker.alive
                raise
            finally:
                if reusable:
                    self._idle.append(worker)
                else:
                    worker.kill()

    def close(self) -> None:
        while self._idle:
            self._idle.pop().kill()


class _SharedWorkers:
    """Workers that stay for the life of the process, for calls whose imports take seconds."""

    def __init__(self) -> None:
        self.reset()
        atexit.register(self._close)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self.reset)

    def reset(self) -> None:
        self.places = threading.Semaphore(cores())
        self.idle: list[_Worker] = []

    def take(self) -> _Worker:
        with contextlib.suppress(IndexError):
            while not (worker := self.idle.pop()).alive:
                worker.kill()
            return worker
        return _Worker()

    def _close(self) -> None:
        while self.idle:
            self.idle.pop().kill()


_shared = _SharedWorkers()


def call_in_shared_worker(call: Callable[[], Any], timeout: float, prepare: Callable[[], Any] = tuple) -> Any:
    """Run a call in a shared worker, and block until it ends. Any thread may do so.

    `timeout` is the CPU time of the call itself, so a busy machine does not use it up; 0 means none. Past it, this
    raises TimeoutError. A call that raises or kills its worker raises WorkerFailure, and a worker that cannot start
    or load the call raises RuntimeError. `prepare` runs first and is not timed, for imports that take seconds.
    """
    packed = pack(_TimedCall(call, timeout, prepare))
    with _shared.places:
        try:
            return _call_once(packed, timeout)
        except WorkerFailure as failure:
            if failure.kind:
                raise
        # The worker may have been killed from outside, and a call that really kills it will do so again.
        return _call_once(packed, timeout)


def _call_once(packed: bytes, timeout: float) -> Any:
    worker, is_loaded = _shared.take(), False
    try:
        worker.load(packed)
        is_loaded = True
        result = worker.exchange(b"go")
    except BaseException as error:
        worker.kill()
        if not isinstance(error, WorkerFailure):
            raise
        if not is_loaded:
            raise RuntimeError(f"A worker process could not start: {error}") from error
        if worker.status == -getattr(signal, "SIGPROF", signal.NSIG):
            raise TimeoutError(f"the comparison took longer than {timeout:g} s") from None
        raise
    _shared.idle.append(worker)
    return result


class _TimedCall:
    """A call that ends its own process once it has used `seconds` of CPU time."""

    def __init__(self, call: Callable[[], Any], seconds: float, prepare: Callable[[], Any]) -> None:
        self.call, self.seconds, self.prepare = call, min(seconds or _LONGEST_TIMER, _LONGEST_TIMER), prepare

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self.prepare()

    def __call__(self) -> Any:
        with contextlib.ExitStack() as timer:
            if hasattr(signal, "setitimer"):
                # With no handler the signal ends the process, even in the middle of one long operation in C.
                signal.signal(signal.SIGPROF, signal.SIG_DFL)
                signal.setitimer(signal.ITIMER_PROF, self.seconds)
                timer.callback(signal.setitimer, signal.ITIMER_PROF, 0)
            else:  # Windows can only limit the time on the clock.
                faulthandler.dump_traceback_later(self.seconds, exit=True)
                timer.callback(faulthandler.cancel_dump_traceback_later)
            return self.call()


class Channel:
    """Whole messages, in order, both ways. It belongs to one event loop."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        writer.transport.set_write_buffer_limits(0)

    @classmethod
    async def over(cls, end: socket.socket) -> Self:
        return cls(*await asyncio.open_connection(sock=end, limit=2**20))

    def send(self, message: bytes) -> None:
        """Never blocks or raises: `receive` tells of a peer that is gone."""
        if not self._writer.is_closing():
            self._writer.write(_LENGTH.pack(len(message)) + message)

    async def drain(self) -> None:
        """Wait until what was sent would arrive even if this process died."""
        with contextlib.suppress(OSError):
            await self._writer.drain()

    async def receive(self) -> bytes:
        """Raises EOFError once the peer is gone."""
        try:
            return await self._reader.readexactly(_LENGTH.unpack(await self._reader.readexactly(_LENGTH.size))[0])
        except OSError:
            raise EOFError from None

    def close(self) -> None:
        self._writer.transport.abort()


class Child:
    """A process that runs `await main(channel)`. `main` must be importable by its name."""

    channel: Channel

    def __init__(self, process: "subprocess.Popen[bytes]") -> None:
        self.pid = process.pid
        self._process = process
        # A thread in the child could not do this while a call into C holds the interpreter's lock.
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", f"read line; kill -s KILL -- -{process.pid}"],
            stdin=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    @classmethod
    async def start(cls, main: Callable[[Channel], Awaitable[None]], env: Mapping[str, str] | None = None) -> Self:
        """Returns at once; messages wait until the child has started up."""
        ours, theirs = socket.socketpair()
        with theirs:
            arguments = [main.__module__, main.__qualname__, str(theirs.fileno()), str(os.getpid())]
            # A new session keeps Ctrl-C for the parent to handle.
            process = subprocess.Popen(
                [sys.executable, "-P", "-c", _PROGRAM, *arguments, *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=env,
                start_new_session=True,
            )
        child = cls(process)
        try:
            child.channel = await Channel.over(ours)
        except BaseException:
            child._reap(0)
            raise
        return child

    async def wait(self) -> int:
        """The exit status, negative for a signal. Unlike the channel's end, no forked process can hold it back."""
        while (status := self._process.poll()) is None:
            await asyncio.sleep(0.05)
        return status

    def close(self, grace: float = 0.0) -> None:
        """Close the channel, and kill the child's process group: now, or in the background after `grace` seconds."""
        self.channel.close()
        if grace:
            threading.Thread(target=self._reap, args=(grace,), daemon=True).start()
        else:
            self._reap(0)

    def _reap(self, grace: float) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(grace)
        if self._guard.returncode is None:
            kill_with_children(self.pid)
            with self._guard:
                self._guard.kill()
        self._process.wait()


def _main(module: str, name: str, descriptor: str, parent: str) -> None:
    # The guard learns nothing while a process that the parent forked still holds its pipe.
    threading.Thread(target=die_with, args=(int(parent),), daemon=True).start()
    end = socket.socket(fileno=int(descriptor))
    end.set_inheritable(False)
    __import__(module)
    main: Any = functools.reduce(getattr, name.split("."), sys.modules[module])

    async def serve() -> None:
        channel = await Channel.over(end)
        with contextlib.suppress(EOFError):
            await main(channel)
        await channel.drain()

    asyncio.run(serve())
