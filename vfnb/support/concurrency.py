"""Threads for sync user code, the background event loop, and the cycle collector's pace during a run."""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import functools
import gc
import importlib.util
import inspect
import os
import queue
import sys
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, TypeVar

from vfnb.support.notebook import running_shell

T = TypeVar("T")

_IDLE_SECONDS = 10.0
_PATIENCE_SECONDS = 0.002

# A signal's handler runs only when the main thread wakes, so waits wake this often.
HEARTBEAT_SECONDS = 0.1
_CLEAN_UP_SECONDS = 5.0

caller_is_blocked: contextvars.ContextVar[bool] = contextvars.ContextVar("caller_is_blocked", default=False)
"""True inside `wait`, where the kernel cannot handle a click."""

_waiting_thread: contextvars.ContextVar[threading.Thread | None] = contextvars.ContextVar("waiting", default=None)

_lock = threading.Lock()
_loops: dict[int, asyncio.AbstractEventLoop] = {}

_MOST = 50_000
_users = 0
_before = _ours = gc.get_threshold()


class _Pool:
    """Daemon threads, made as they are needed, so that a call which never returns blocks nothing."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._idle = 0

    def start(self, job: Callable[[], None]) -> None:
        with self._lock:
            grow = self._idle == 0
            self._idle -= not grow
        self._jobs.put(job)
        if grow:
            threading.Thread(target=self._serve, name="vfnb-worker", daemon=True).start()

    def _serve(self) -> None:
        while True:
            try:
                self._jobs.get(timeout=_IDLE_SECONDS)()
            except queue.Empty:
                with self._lock:
                    if self._idle:
                        self._idle -= 1
                        return
            else:
                with self._lock:
                    self._idle += 1


class _Batch:
    """The calls made in one turn of a loop.

    Most rewards and tools take microseconds, less than waking a thread does, so one thread works through the
    batch. Whatever it has not reached after 2 ms gets a thread of its own.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.waiting: deque[tuple[asyncio.Future[Any], contextvars.Context, Callable[[], Any]]] = deque()
        self._finished: deque[tuple[asyncio.Future[Any], Any, BaseException | None]] = deque()
        self._loop_was_woken = False
        loop.call_soon(self._begin)

    def _begin(self) -> None:
        _open.batch = None
        if len(self.waiting) > 1:
            self.loop.call_later(_PATIENCE_SECONDS, self._spread)
        _pool.start(self._work)

    def _spread(self) -> None:
        for _ in range(len(self.waiting)):
            if self.waiting:
                _pool.start(self._work)

    def _work(self) -> None:
        while True:
            try:
                future, context, call = self.waiting.popleft()
            except IndexError:
                return
            try:
                self._finished.append((future, None if future.cancelled() else context.run(call), None))
            except BaseException as error:
                self._finished.append((future, None, error))
            if not self._loop_was_woken:
                self._loop_was_woken = True
                with contextlib.suppress(RuntimeError):  # The loop closed while abandoned work ran on.
                    self.loop.call_soon_threadsafe(self._hand_back)

    def _hand_back(self) -> None:
        self._loop_was_woken = False
        while self._finished:
            future, result, error = self._finished.popleft()
            if future.done():
                continue
            if error is None:
                future.set_result(result)
            elif isinstance(error, StopIteration | SystemExit | KeyboardInterrupt):
                # A future refuses the first, and the others would take the event loop down with them.
                wrapper = RuntimeError(f"the function raised {error!r}")
                wrapper.__cause__ = error
                future.set_exception(wrapper)
            else:
                future.set_exception(error)


_pool = _Pool()
_open = threading.local()
if hasattr(os, "register_at_fork"):
    # A forked process has none of the threads.
    os.register_at_fork(after_in_child=functools.partial(_Pool.__init__, _pool))


def in_thread(call: Callable[[], T]) -> "asyncio.Future[T]":
    """Run `call` in a thread. Cancelling the future abandons the call, since a thread cannot be killed."""
    loop = asyncio.get_running_loop()
    batch: _Batch | None = getattr(_open, "batch", None)
    if batch is None or batch.loop is not loop:
        batch = _open.batch = _Batch(loop)
    future: asyncio.Future[T] = loop.create_future()
    batch.waiting.append((future, contextvars.copy_context(), call))
    return future


def is_async(function: Callable[..., Any]) -> bool:
    """Whether calling it gives a coroutine, as far as that shows without calling it."""
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


async def call_user(function: Callable[..., Any], on_loop: bool, /, *args: Any, **kwargs: Any) -> Any:
    """Call sync or async user code without blocking the loop. `on_loop` is `is_async(function)`, worked out once."""
    result = function(*args, **kwargs) if on_loop else await in_thread(functools.partial(function, *args, **kwargs))
    # A lambda or a sync decorator around a coroutine function also gives an awaitable.
    return await result if hasattr(result, "__await__") else result


def background_loop() -> asyncio.AbstractEventLoop:
    """The loop that `Env.start` and `wait` share. A forked process gets its own."""
    with _lock:
        if os.getpid() not in _loops:
            loop = _loops[os.getpid()] = asyncio.new_event_loop()
            threading.Thread(target=_run_for_ever, args=(loop,), name="vfnb-loop", daemon=True).start()
        return _loops[os.getpid()]


def _run_for_ever(loop: asyncio.AbstractEventLoop) -> None:
    while True:
        # asyncio lets these two escape from a task, which would strand every other run on this loop.
        with contextlib.suppress(SystemExit, KeyboardInterrupt):
            loop.run_forever()


def running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Keep the loop waking, since a kernel's interrupt arrives only then."""
    loop = asyncio.get_running_loop()
    timer: asyncio.TimerHandle

    def beat() -> None:
        nonlocal timer
        timer = loop.call_later(HEARTBEAT_SECONDS, beat)

    timer = loop.call_later(HEARTBEAT_SECONDS, beat)
    try:
        yield
    except asyncio.CancelledError as interrupt:
        if "_render_traceback_" not in vars(interrupt):
            show_briefly(interrupt, "Interrupted.")
        raise
    finally:
        timer.cancel()


def is_being_cancelled() -> bool:
    """Tells a real cancellation from a CancelledError that user code let out."""
    task = asyncio.current_task()
    return task is not None and task.cancelling() > 0


def wait(awaitable: Awaitable[T]) -> T:
    """Block until an awaitable is done, and return its result. Works in a script and in a kernel.

    An interrupt cancels the work and lets it clean up before KeyboardInterrupt is raised.

    >>> run = vf.wait(env.run(model))
    """
    if not inspect.isawaitable(awaitable):
        raise TypeError(f"vf.wait takes something to await, such as env.run(model), not {type(awaitable).__name__}.")
    loop = background_loop()
    if running_loop() is loop:
        if inspect.iscoroutine(awaitable):
            awaitable.close()
        raise RuntimeError("vf.wait inside an async function would block the loop that it waits for. Use await.")
    settled: concurrent.futures.Future[T] = concurrent.futures.Future()

    caller = threading.current_thread()

    async def work() -> None:
        caller_is_blocked.set(True)
        _waiting_thread.set(caller)
        try:
            settled.set_result(await awaitable)
        except BaseException as error:
            settled.set_exception(error)

    task = asyncio.run_coroutine_threadsafe(work(), loop)
    try:
        while not concurrent.futures.wait([settled], HEARTBEAT_SECONDS).done:
            pass
    except KeyboardInterrupt as interrupt:
        task.cancel()
        concurrent.futures.wait([settled], _CLEAN_UP_SECONDS)
        # What was cancelled may have said where its results are.
        cause = settled.exception() if settled.done() else None
        show_briefly(interrupt, *getattr(cause, "_render_traceback_", lambda: ["Interrupted."])())
        raise
    return settled.result()


def show_briefly(
    interrupt: BaseException, text: str = "Interrupted. Episodes that had finished are in env.last_run."
) -> None:
    """Have IPython print one line for an interrupt. Its traceback says nothing, and takes half a second to draw."""
    vars(interrupt)["_render_traceback_"] = lambda: [text]


def cells_run() -> int | None:
    """A count that stays the same while the user waits for this task. None in the background, where nobody does."""
    if running_loop() is _loops.get(os.getpid(), False) and not caller_is_blocked.get():
        return None
    return int(getattr(running_shell(), "execution_count", 0))


def is_called_from_a_thread() -> bool:
    """Whether this task works for neither the main thread nor the background loop."""
    thread = _waiting_thread.get() or threading.current_thread()
    return thread is not threading.main_thread() and thread.name != "vfnb-loop"


def kernel_version() -> tuple[int, ...] | None:
    shell = running_shell()
    if getattr(shell, "kernel", None) is None or "ipykernel" not in sys.modules:
        return None
    return tuple(sys.modules["ipykernel"].version_info[:2])


def allow_nested_asyncio() -> None:
    """Let third-party code call `asyncio.run` in a cell, by patching asyncio. vfnb itself never needs this.

    Uses nest-asyncio2 if it is installed. Otherwise it uses nest-asyncio, or raises RuntimeError where that
    would break the kernel.
    """
    if importlib.util.find_spec("nest_asyncio2"):
        importlib.import_module("nest_asyncio2").apply()
        return
    if sys.version_info >= (3, 14):
        harm = "breaks asyncio.timeout on Python 3.14"
    elif (kernel_version() or (0,)) >= (7,):
        harm = "makes ipykernel 7 lose cells that are queued behind a nested asyncio.run"
    else:
        importlib.import_module("nest_asyncio").apply()
        return
    raise RuntimeError(
        f"nest-asyncio {harm}, so nothing was patched. Run `pip install nest-asyncio2` and call this again, "
        "or use vf.wait(coroutine), which needs no patch."
    )


@contextlib.contextmanager
def collecting_less_often(objects: int = _MOST) -> Iterator[None]:
    """Raise the first threshold to this many objects. One that the user sets meanwhile is left alone."""
    global _users, _before, _ours
    with _lock:
        now = gc.get_threshold()
        if not _users or now != _ours:
            _before = now
        # 0 means that the user has switched collection off.
        _ours = (now[0] and max(now[0], min(objects, _MOST)), now[1], now[2])
        gc.set_threshold(*_ours)
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users and gc.get_threshold() == _ours:
                gc.set_threshold(*_before)
