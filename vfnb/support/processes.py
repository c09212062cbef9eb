"""Child processes and the channel to them: for single calls that may have to be killed, and for episode workers."""

import asyncio
import atexit
import contextlib
import faulthandler
import functools
import inspect
import os
import pickle
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator
from typing import IO, Any, Self, cast

from vfnb.support.concurrency import in_thread
from vfnb.support.pickling import dump

# Every message on a channel is its length and then its bytes.
_LENGTH = struct.Struct("<Q")
# The parent's sys.path comes first, since that may be how it found vfnb.
_PROGRAM = "import pickle, sys; sys.path[:] = sys.argv[2:]; pickle.loads(bytes.fromhex(sys.argv[1]))()  # vfnb worker"
BUFFER_BYTES = 2**20
_LONGEST_TIMER = 10**6
_POLL_SECONDS = 0.05
_STOPPED_SECONDS = 5.0


def cores() -> int:
    return (len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()) or 1


def _spawn(main: Callable[[], None], **options: Any) -> "subprocess.Popen[bytes]":
    """Start a Python that runs `main`, which must be importable by its name, and that dies with this one."""
    entry = pickle.dumps(functools.partial(_run_child, main, os.getpid())).hex()
    # -P keeps the working folder off sys.path; a new session keeps Ctrl-C for the parent to handle.
    command = [sys.executable, "-P", "-c", _PROGRAM, entry, *map(str, sys.path)]
    return subprocess.Popen(command, start_new_session=True, **options)


def _run_child(main: Callable[[], None], parent: int) -> None:
    del sys.argv[1:]
    threading.Thread(target=_die_with, args=(parent,), daemon=True).start()
    with contextlib.suppress(EOFError, BrokenPipeError):
        main()


def _die_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    _kill_group(os.getpid())


def _kill_group(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        if hasattr(os, "killpg"):
            os.killpg(pid, signal.SIGKILL)
        else:
            os.kill(pid, signal.SIGTERM)


class Channel:
    """A socket that carries whole messages, in order, both ways. It belongs to one event loop."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        writer.transport.set_write_buffer_limits(0)

    def send(self, message: bytes) -> None:
        """Never blocks or raises: `receive` tells of a peer that is gone."""
        if not self._writer.is_closing():
            self._writer.write(_LENGTH.pack(len(message)) + message)

    async def drain(self) -> None:
        """Wait until what was sent would arrive even if this process died."""
        with contextlib.suppress(OSError):
            await self._writer.drain()

    async def receive(self) -> bytes:
        try:
            return await self._reader.readexactly(_LENGTH.unpack(await self._reader.readexactly(_LENGTH.size))[0])
        except (OSError, EOFError):
            raise EOFError("the connection to it was lost") from None

    def close(self) -> None:
        self._writer.transport.abort()


class Child(Channel):
    """The channel to a process that runs `await main(channel)`. A process that stays stopped is killed."""

    def __init__(
        self,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        process: "subprocess.Popen[bytes]",
        grace: float,
    ) -> None:
        super().__init__(reader, writer)
        self.process, self._grace = process, grace
        # `_die_with` cannot run while a call into C holds the interpreter's lock. This shell can.
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", f"read line; kill -s KILL -- -{self.process.pid}"],
            stdin=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self.ended = asyncio.create_task(self._watch())

    @classmethod
    async def start(cls, main: Callable[[Channel], Awaitable[None]], grace: float) -> Self:
        """Start the process; messages wait for it. After `close` it has `grace` seconds to end by itself."""
        ours, theirs = socket.socketpair()
        with ours, theirs:
            entry = functools.partial(_serve_channel, main, theirs.fileno())
            process = _spawn(entry, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()])
            return cls(*await asyncio.open_connection(sock=ours.dup(), limit=BUFFER_BYTES), process, grace)

    async def receive(self) -> bytes:
        try:
            return await super().receive()
        except EOFError:
            await asyncio.wait([self.ended], timeout=1)
            _kill_group(self.process.pid)
            raise EOFError(await asyncio.shield(self.ended)) from None

    def close(self) -> None:
        super().close()
        threading.Thread(target=self._reap, daemon=True).start()

    async def _watch(self) -> str:
        """Wait for the process to end, and say how it did."""
        # Polls are counted, not timed, so that a job that is suspended as a whole loses no child.
        polls_stopped = 0
        while self.process.poll() is None and polls_stopped < _STOPPED_SECONDS / _POLL_SECONDS:
            await asyncio.sleep(_POLL_SECONDS)
            polls_stopped = polls_stopped + 1 if _is_stopped(self.process.pid) else 0
        status = self.process.returncode
        # What it forked would hold its channel open.
        _kill_group(self.process.pid)
        if status is None:
            return "it was stopped, and stayed so"
        if status == 1:
            return "exit status 1, as when it freezes"
        return f"exit status {status}" if status >= 0 else signal.Signals(-status).name

    def _reap(self) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(self._grace)
        _kill_group(self.process.pid)
        with self._guard:
            self._guard.kill()
        self.process.wait()


def _is_stopped(pid: int) -> bool:
    try:
        return hasattr(os, "waitid") and os.waitid(os.P_PID, pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT) is not None
    except ChildProcessError:
        return False


def _serve_channel(main: Callable[[Channel], Awaitable[None]], descriptor: int) -> None:
    async def serve() -> None:
        channel = Channel(*await asyncio.open_connection(sock=socket.socket(fileno=descriptor), limit=BUFFER_BYTES))
        await main(channel)
        await channel.drain()

    os.set_inheritable(descriptor, False)
    asyncio.run(serve())


class WorkerFailure(Exception):
    """A call raised in its worker process, or the worker died. `kind` is the exception's type, or empty for a death."""

    def __init__(self, description: str, traceback: str | None = None, kind: str = "") -> None:
        super().__init__(description)
        self.traceback, self.kind = traceback, kind


def pack(value: object) -> bytes:
    return dump(value, copies_decorated=True)


class _CallWorker:
    """A process that makes one call at a time. It blocks and uses pipes, so any thread and Windows can use it."""

    def __init__(self) -> None:
        self.process = _spawn(_serve_calls, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._requests, self._answers = cast(IO[bytes], self.process.stdin), cast(IO[bytes], self.process.stdout)

    def ask(self, packed: list[bytes] | None = None) -> Any:
        """Have it load some packed calls, and make all but the last. Asked again with none, it makes the last."""
        try:
            _send(self._requests, packed)
            succeeded, value = pickle.load(self._answers)
        except (EOFError, OSError, ValueError):
            raise WorkerFailure(f"its worker process died with exit status {self.process.wait()}") from None
        if not succeeded:
            raise WorkerFailure(*value)
        return value

    def kill(self) -> None:
        with contextlib.suppress(OSError), self.process:
            if self.process.poll() is None:
                _kill_group(self.process.pid)


def _send(pipe: IO[bytes], value: object) -> None:
    """Nothing is written if the value cannot be pickled."""
    pipe.write(pickle.dumps(value))
    pipe.flush()


def _serve_calls() -> None:
    # A call may print or read, so the messages move off the standard streams.
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    while True:
        *preparations, packed = pickle.load(requests)
        try:
            for prepare in preparations:
                pickle.loads(prepare)()
            call = pickle.loads(packed)
            _send(answers, (True, None))
            pickle.load(requests)
            _send(answers, outcome_of(call))
        except BaseException as error:
            _send(answers, _failure(error))


def outcome_of(call: Callable[[], Any]) -> tuple[bool, Any]:
    """True and its result, awaited if need be; or False and the arguments of a WorkerFailure."""
    try:
        result = call()
        return True, asyncio.run(asyncio.wait_for(result, None)) if inspect.isawaitable(result) else result
    except BaseException as error:
        return _failure(error)


def _failure(error: BaseException) -> tuple[bool, Any]:
    kind, frames = type(error), error.__traceback__ and error.__traceback__.tb_next
    return False, (f"{kind.__name__}: {error}", "".join(traceback.format_exception(kind, error, frames)), kind.__name__)


class ProcessPool(contextlib.ExitStack):
    """Call workers that are started as they are needed, and used again. `close` kills them.

    Every run has one, so it holds nothing until its first call.
    """

    @functools.cached_property
    def idle(self) -> list[_CallWorker]:
        return []

    @functools.cached_property
    def _places(self) -> asyncio.Semaphore:
        return asyncio.Semaphore(cores())

    async def call(self, call: bytes, timeout: float | None) -> Any:
        """Run a packed callable. The timeout covers neither the wait for a worker nor that worker's start."""
        async with self._places:
            with self.borrow() as worker:
                await in_thread(lambda: worker.ask([call]))
                async with asyncio.timeout(timeout):
                    return await in_thread(worker.ask)

    @contextlib.contextmanager
    def borrow(self) -> Iterator[_CallWorker]:
        """A live worker, which is killed if its call is abandoned. A dead one is let go when it next comes up."""
        worker = self._take()
        try:
            yield worker
        except BaseException as error:
            if not isinstance(error, WorkerFailure):
                worker.kill()
            raise
        finally:
            self.idle.append(worker)

    def _take(self) -> _CallWorker:
        with contextlib.suppress(IndexError):
            while (worker := self.idle.pop()).process.poll() is not None:
                worker.kill()
            return worker
        worker = _CallWorker()
        self.callback(worker.kill)
        return worker


# These workers stay for the life of the process, since their imports take seconds. A fork gets its own.
_shared = ProcessPool()
_shared_places: defaultdict[int, threading.Semaphore] = defaultdict(functools.partial(threading.Semaphore, cores()))
atexit.register(_shared.close)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_shared.idle.clear)


def call_in_shared_worker(
    call: Callable[[], Any], timeout: float, prepare: Callable[[], Any] = tuple, *, is_retry: bool = False
) -> Any:
    """Run a call in a shared worker, and block until it ends. Any thread may do so.

    `timeout` is the CPU time of the call itself, so a busy machine does not use it up; 0 means none. Past it, this
    raises TimeoutError. A call that raises or kills its worker raises WorkerFailure, and a worker that cannot start
    or load the call raises RuntimeError. `prepare` runs first and is not timed, for imports that take seconds.
    """
    packed = [pack(prepare), pack(functools.partial(_timed, call, min(timeout or _LONGEST_TIMER, _LONGEST_TIMER)))]
    with _shared_places[os.getpid()], _shared.borrow() as worker:
        try:
            worker.ask(packed)
        except WorkerFailure as error:
            raise RuntimeError(f"A worker process could not start: {error}") from error
        try:
            return worker.ask()
        except WorkerFailure as failure:
            if worker.process.poll() == -getattr(signal, "SIGPROF", signal.NSIG):
                raise TimeoutError(f"the comparison took longer than {timeout:g} s") from None
            if failure.kind or is_retry:
                raise
    # The worker may have been killed from outside, and a call that really kills it will do so again.
    return call_in_shared_worker(call, timeout, prepare, is_retry=True)


def _timed(call: Callable[[], Any], seconds: float) -> Any:
    """Make the call, and end this process if it uses `seconds` of CPU time."""
    with contextlib.ExitStack() as timer:
        if hasattr(signal, "setitimer"):
            # With no handler the signal ends the process, even in the middle of one long operation in C.
            signal.signal(signal.SIGPROF, signal.SIG_DFL)
            signal.setitimer(signal.ITIMER_PROF, seconds)
            timer.callback(signal.setitimer, signal.ITIMER_PROF, 0)
        else:  # Windows can only limit the time on the clock.
            faulthandler.dump_traceback_later(seconds, exit=True)
            timer.callback(faulthandler.cancel_dump_traceback_later)
        return call()
