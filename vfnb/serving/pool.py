"""The supervised pool of episode workers that executors and the env server share, and the workers' end of it.

The pool sends its settings and keys, the Env, and then `run`, `cancel`, `turn` and `close`. A worker sends `ready`,
`turn`, `notice`, `fault` and `bye`, and for each job `ended` or `dropped`. Any other kind reports a job's progress.
"""

import asyncio
import concurrent.futures
import contextlib
import faulthandler
import functools
import itertools
import math
import os
import pickle
import sys
import threading
import time
import traceback
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from vfnb.engine.runner import Notify
from vfnb.models.connection import Pace
from vfnb.models.journal import JournalFlusher
from vfnb.models.model import sharing_connections
from vfnb.records import errors
from vfnb.records.errors import ConfigError, VfnbError, describe
from vfnb.records.replies import JournalEntry, as_json
from vfnb.rollout.config import DEFAULT_AGENT_SECONDS, stage_seconds
from vfnb.rollout.context import RunContext
from vfnb.serving.shipping import Shipment, unpack
from vfnb.support.concurrency import is_being_cancelled
from vfnb.support.fingerprint import aliases
from vfnb.support.keys import redact
from vfnb.support.processes import Channel
from vfnb.support.version import __version__
from vfnb.tasks.selection import AnyTask

Launch = Callable[[], Awaitable[Channel]]

GRACE_SECONDS = 5.0
"""How long a worker has to end by itself once its channel is closed."""

_DEATHS_ALONE = 2
_FAILED_STARTS = 3
_GROW_AT = 0.9
_RESTART_SECONDS = 1.0
_CLEAN_UP_SECONDS = 3.0
_GOODBYE_SECONDS = 4.0
# See `freeze_seconds` and `_Watchdog`.
_UNLIMITED_STAGE_SECONDS = 600.0
_FREEZE_MARGIN_SECONDS = 8.0
_BLOCKED_LOOP_FACTOR = 10


class Message(NamedTuple):
    """What a pool and a worker send each other. It is pickled, so `detail` holds nothing from the user's code."""

    kind: str
    number: int = 0
    detail: Any = None
    body: bytes = b""


@dataclass(eq=False, kw_only=True)
class Job(ABC):
    """One episode that is asked of a pool, through all its tries."""

    detail: Any
    body: bytes
    number: int = field(default_factory=itertools.count().__next__)
    worker: "WorkerHandle | None" = None
    is_cancelled: bool = False
    deaths: int = 0
    deaths_alone: int = 0
    batch_limit: float = math.inf
    """How many jobs its worker may have at once. It falls with each death, to find which job is the cause."""

    @abstractmethod
    def update(self, message: Message) -> None:
        """Take its worker's report of progress."""

    @abstractmethod
    def restart(self) -> None:
        """Forget the progress so far: its worker died, and it will run again."""

    @abstractmethod
    def end(self, message: Message) -> None:
        """Take its one last message, which is of one of three kinds.

        `ended` has its worker's result. `failed` says why it is given up: it keeps killing its worker. `dropped` means
        that it was cancelled, or that the pool has a fault or is closing.
        """


@dataclass(eq=False)
class WorkerHandle:
    """A worker as its pool sees it."""

    channel: Channel
    supervisor: Any = field(default_factory=asyncio.current_task)
    jobs: dict[int, Job] = field(default_factory=dict)
    suspects: set[Job] = field(default_factory=set)

    def send(self, *message: Any) -> None:
        self.channel.send(pickle.dumps(Message(*message)))

    def load(self, job: Job, limit: float) -> tuple[bool, int]:
        """Whether it is too full for the job, and how many it has."""
        room = min(limit, job.batch_limit, *(suspect.batch_limit for suspect in self.suspects))
        return len(self.jobs) >= room, len(self.jobs)


class WorkerPool:
    """Workers that are given jobs, least busy first, and replaced when they die. Their jobs then run again.

    Each has at most `concurrency` jobs. While there are fewer than `most`, one is added whenever they have nine tenths
    of `multiplex` jobs each.
    """

    def __init__(
        self,
        shipment: Shipment,
        launch: Launch,
        notify: Notify,
        *,
        most: int = 0,
        multiplex: float = math.inf,
        concurrency: int | None = None,
    ) -> None:
        self._shipment, self._launch, self.notify = shipment, launch, notify
        self._most = most
        self._concurrency = concurrency or math.inf
        self._multiplex = min(multiplex, self._concurrency)
        self.recovers = False
        """Whether it keeps trying to start workers after a fault. Otherwise the first fault ends it."""
        self.settings: dict[str, Any] = {"version": __version__, "path": list(map(os.path.abspath, sys.path))}
        self.settings["aliases"] = dict(aliases)
        """What each new worker is told."""
        self.size = 0
        self.workers: list[WorkerHandle] = []
        """Those that are ready."""
        self._queue: dict[Job, None] = {}
        self.fault: Exception | None = None
        self.is_closing = False
        self._tasks: set[asyncio.Task[None]] = set()
        self._pace_queues: defaultdict[int, asyncio.Lock] = defaultdict(asyncio.Lock)

    def grow(self, workers: int) -> None:
        self.size += workers
        for _ in range(workers):
            self._begin(self._supervise())

    async def wait_for(self, workers: int, seconds: float = math.inf) -> bool:
        """Whether this many got ready in time. Raises the pool's fault."""
        deadline = time.monotonic() + seconds
        while len(self.workers) < workers and not self.fault and time.monotonic() < deadline:
            await asyncio.sleep(0.01)
        if self.fault:
            raise self.fault
        return len(self.workers) >= workers

    def submit(self, job: Job) -> None:
        self._queue[job] = None
        self._dispatch()
        if self.size < self._most:
            jobs = len(self._queue) + sum(len(worker.jobs) for worker in self.workers)
            if jobs >= _GROW_AT * self.size * self._multiplex:
                self.grow(1)

    def cancel(self, job: Job) -> None:
        was_cancelled, job.is_cancelled = job.is_cancelled, True
        if job in self._queue:
            del self._queue[job]
            job.end(Message("dropped"))
        elif job.worker and not was_cancelled:
            job.worker.send("cancel", job.number)

    async def aclose(self, *, waits_for_busy: bool) -> None:
        """Drop all jobs, and wait for the workers to clean up. After a stop, that wait is short."""
        self.is_closing = True
        awaited = [worker.supervisor for worker in self.workers if waits_for_busy or not worker.jobs]
        for worker in self.workers:
            worker.send("close")
            while worker.jobs:
                worker.jobs.popitem()[1].end(Message("dropped"))
        self._dispatch()
        try:
            if awaited:
                await asyncio.wait(awaited, timeout=_GOODBYE_SECONDS if is_being_cancelled() else None)
        finally:
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)

    def _on_fault(self, error: Exception) -> None:
        if self.recovers:
            self.notify(f"A worker could not start: {error}")
        self.fault = error if self.recovers else self.fault or error
        self._dispatch()

    @property
    def _is_refusing(self) -> bool:
        return self.is_closing or (self.fault is not None and not (self.recovers and self.workers))

    def _dispatch(self) -> None:
        while self._is_refusing and self._queue:
            self._queue.popitem()[0].end(Message("dropped"))
        # A burst waits for the workers that it has started, or the first would get it all.
        limit = self._multiplex if len(self.workers) < self.size and not self.fault else self._concurrency
        free = list(self.workers)
        for job in itertools.takewhile(lambda _: free, list(self._queue)):
            worker = min(free, key=lambda worker: worker.load(job, limit))
            if worker.load(job, limit)[0]:
                free.remove(worker)  # It gets nothing more until it has room for this one.
                continue
            del self._queue[job]
            job.worker, worker.jobs[job.number] = worker, job
            if job.batch_limit < math.inf:
                worker.suspects.add(job)
            worker.send("run", job.number, job.detail, job.body)

    def _begin(self, work: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _supervise(self) -> None:
        failed_starts = 0
        while not self.is_closing and (self.recovers or not self.fault):
            await asyncio.sleep(_RESTART_SECONDS if self.fault else 0)
            try:
                await self._run_worker()
                failed_starts = 0
            except (EOFError, OSError) as error:
                failed_starts += 1
                if failed_starts >= _FAILED_STARTS:
                    self._on_fault(VfnbError(f"A worker died {failed_starts} times as it started: {error}."))
            except Exception as error:
                self._on_fault(error)

    async def _run_worker(self) -> None:
        """One worker's whole life. Raises EOFError or OSError if it dies before it is ready."""
        worker, cause = WorkerHandle(await self._launch()), "it ended"
        try:
            worker.channel.send(pickle.dumps(self.settings | {"private": self._shipment.private}))
            worker.channel.send(self._shipment.cargo)
            while (message := pickle.loads(await worker.channel.receive())).kind != "bye":
                self._on_message(worker, message)
        except EOFError as error:
            if worker not in self.workers:
                raise
            cause = str(error)
        finally:
            worker.channel.close()
            self._remove(worker, cause)

    def _on_message(self, worker: WorkerHandle, message: Message) -> None:
        kind, number, detail, _ = message
        if kind == "ready":
            self.workers.append(worker)
            self.fault = None if self.recovers else self.fault
            self._dispatch()
        elif kind == "turn":
            self._begin(self._grant_turn(worker, number, detail))
        elif kind == "notice":
            self.notify(detail)
        elif kind == "fault":
            self._on_fault(detail)
        elif kind == "died":  # From whatever carries a worker's messages, when that outlives the worker.
            raise EOFError(detail)
        elif kind in ("ended", "dropped") and number in worker.jobs:
            job = worker.jobs.pop(number)
            worker.suspects.discard(job)
            job.end(message)
            self._dispatch()
        elif number in worker.jobs:
            worker.jobs[number].update(message)

    async def _grant_turn(self, worker: WorkerHandle, number: int, key: int) -> None:
        async with self._pace_queues[key]:
            await self._shipment.kept_back[key].turn()
        worker.send("turn", number)

    def _remove(self, worker: WorkerHandle, cause: str) -> None:
        """Queue a dead worker's jobs again. One that is to blame is found by running them in ever smaller batches."""
        self.workers = [other for other in self.workers if other is not worker]
        again = []
        for job in worker.jobs.values():
            job.deaths += 1
            job.deaths_alone += len(worker.jobs) == 1
            # One death is most often the machine's doing, so it slows nothing down.
            if job.deaths > 1:
                job.batch_limit = max(1, len(worker.jobs) // 4)
            if job.is_cancelled or self._is_refusing:
                job.end(Message("dropped"))
            elif job.deaths_alone >= _DEATHS_ALONE:
                job.end(Message("failed", detail=f"it killed its worker {_DEATHS_ALONE} times, alone on it ({cause})"))
            else:
                job.restart()
                again.append(job)
        if again:
            self.notify(f"A worker died ({cause}). It is replaced, and its episodes run again.", is_warning=False)
        self._queue = dict.fromkeys(again) | self._queue
        self._dispatch()


class Worker(ABC):
    """The program of a pool's worker: it loads the Env, and runs any number of jobs at once on its event loop."""

    def __init__(self, channel: Channel) -> None:
        self.channel, self.loop = channel, asyncio.get_running_loop()
        self.in_flight: dict[int, asyncio.Task[Any]] = {}
        self._closing = asyncio.Event()
        self.has_own_values = False
        """Whether a value of the user's modules differs from the sender's, and could not be replaced."""
        self.turns: dict[int, concurrent.futures.Future[None]] = {}
        """Those under a rate limit that it has asked the pool for."""
        self.journals: JournalFlusher[int] = JournalFlusher(self._post)
        self._entries: deque[tuple[int, bytes]] = deque()

    @classmethod
    async def main(cls, channel: Channel) -> None:
        worker = cls(channel)
        try:
            await worker.serve(pickle.loads(await channel.receive()), await channel.receive())
        except Exception as error:
            worker.report_fault(error)
        await asyncio.sleep(0)  # The last notices are on their way through the loop.
        worker.send("bye")

    @abstractmethod
    async def open(self, stack: contextlib.AsyncExitStack, cargo: Any, settings: dict[str, Any]) -> None:
        """Get ready to play what was shipped, for as long as `stack` lasts."""

    @abstractmethod
    def start(self, message: Message) -> Coroutine[None, None, Any]:
        """The work of one job. It must give the `watchdog` its limit before it runs any of the user's code."""

    @abstractmethod
    def report(self, number: int, work: "asyncio.Task[Any]") -> None:
        """Send the last message for a job whose work is done or cancelled."""

    async def serve(self, settings: dict[str, Any], cargo: bytes) -> None:
        if settings["version"] != __version__:
            raise ConfigError(f"A worker has vfnb {__version__}, and the run has {settings['version']}. Install one.")
        sys.path += [folder for folder in settings["path"] if folder not in sys.path and os.path.exists(folder)]
        aliases.update(settings["aliases"])
        async with contextlib.AsyncExitStack() as stack:
            self.journals.start()
            stack.callback(self.journals.stop)
            await stack.enter_async_context(sharing_connections())
            stack.callback(asyncio.create_task(self._listen()).cancel)
            warnings: list[str] = []
            unpacked = unpack(settings["private"], cargo, functools.partial(_PoolPace, self), warnings.append)
            self.has_own_values = bool(warnings)
            for text in warnings:
                self.warn(text)
            await self.open(stack, unpacked, settings)
            self.watchdog = _Watchdog(self.loop)
            stack.callback(self.watchdog.stop)
            self.send("ready")
            await self._closing.wait()
            for work in self.in_flight.values():
                work.cancel()
            if self.in_flight:
                await asyncio.wait(self.in_flight.values(), timeout=_CLEAN_UP_SECONDS)

    def send(self, *message: Any) -> None:
        self.channel.send(pickle.dumps(Message(*message)))

    def close_journal(self, number: int) -> None:
        """Before a job's last message. Unless its episode went well, that may not be saved, so its entries are sent."""
        with self.journals.lock:
            if number in self.journals.open and not self.journals.open[number].episode.ok:
                self.journals.flush(number)
            self.journals.open.pop(number, None)
        self._send_entries()

    def _post(self, entries: dict[int, JournalEntry]) -> None:
        self._entries += [(number, as_json(entry)) for number, entry in entries.items()]
        self.loop.call_soon_threadsafe(self._send_entries)

    def _send_entries(self) -> None:
        while self._entries:
            number, entry = self._entries.popleft()
            self.send("journal", number, None, entry)

    def warn(self, text: str) -> None:
        self.loop.call_soon_threadsafe(self.send, "notice", 0, text)

    def report_fault(self, error: BaseException) -> None:
        if isinstance(error, VfnbError):
            self.send("fault", 0, vars(errors).get(type(error).__name__, VfnbError)(redact(str(error))))
        else:
            lines = "".join(traceback.format_exception(error))
            self.send("fault", 0, VfnbError(redact(f"A worker failed: {describe(error)}\n\n{lines}")))

    def on_message(self, message: Message) -> None:
        kind, number = message[:2]
        if kind == "run":
            self.in_flight[number] = asyncio.create_task(self.start(message))
            self.in_flight[number].add_done_callback(lambda _: self.report(number, self.in_flight.pop(number)))
        elif kind == "cancel" and number in self.in_flight:
            self.in_flight[number].cancel()
        elif kind == "turn":
            with contextlib.suppress(concurrent.futures.InvalidStateError):
                self.turns.pop(number).set_result(None)
        elif kind == "close":
            self._closing.set()

    async def _listen(self) -> None:
        try:
            while True:
                self.on_message(pickle.loads(await self.channel.receive()))
        except Exception as error:
            self.report_fault(error)
        finally:
            self._closing.set()


class _PoolPace(Pace):
    """A rate limit whose turns come from the pool's own Pace, so that it holds for all workers together."""

    def __init__(self, worker: Worker, key: int, requests_per_minute: float) -> None:
        super().__init__(requests_per_minute)
        self._worker, self._key = worker, key

    async def turn(self) -> None:
        """On any loop, since a sync reward may call a judge on another."""
        granted: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._worker.turns[id(granted)] = granted
        self._worker.loop.call_soon_threadsafe(self._worker.send, "turn", id(granted), self._key)
        await asyncio.wrap_future(granted)

    def __reduce__(self) -> tuple[Any, ...]:
        # A reward with process=True takes its own copy of a judge's cap along, as it does from the run's process.
        return Pace, (60.0 / self.interval,)


def freeze_seconds(context: RunContext, task: AnyTask) -> float:
    """How long one call may hold the interpreter's lock: longer than any stage of this task's episode may take."""
    setup = context.setups.of(task)
    stages = ["agent", "scoring", *(stage for stage in ("setup", "finalize") if stage in setup.hooks)]
    roles = map(context.setups.role, context.role_names or ["agent"])
    limits = [stage_seconds(role.timeout, stage, task.data) for role in roles for stage in stages]
    if not context.flow.scores_a_reply:
        limits.append(None)  # A flow's own code has no limit.
    seconds = [limit if limit and limit != DEFAULT_AGENT_SECONDS else _UNLIMITED_STAGE_SECONDS for limit in limits]
    seconds += [bound.signal.timeout or 0 for bound in setup.scorer.signals.values()]
    return max(seconds) + _FREEZE_MARGIN_SECONDS


class _Watchdog:
    """Ends this process if it freezes, so that the pool replaces it. The standard error shows where it was.

    faulthandler's timer runs in C and needs no lock. A Python thread winds it up again, which it can do beside any
    amount of Python code, but not beside one call that holds the interpreter's lock. It also stops once the event
    loop has been blocked for ten times as long.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop, self._seconds = loop, 0.0
        self._seconds_blocked = 0
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._keep_winding, name="vfnb-watchdog", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join()
        faulthandler.cancel_dump_traceback_later()

    def allow(self, seconds: float) -> None:
        """Raise the limit to this. There is none until the first call."""
        if seconds > self._seconds:
            self._seconds = seconds
            self._wind()

    def _wind(self) -> None:
        faulthandler.dump_traceback_later(min(self._seconds, 10**6), file=2, exit=True)

    def _keep_winding(self) -> None:
        while not self._stopping.wait(1):
            if self._seconds_blocked < (_BLOCKED_LOOP_FACTOR - 1) * self._seconds:
                self._wind()
            self._seconds_blocked += 1
            self._loop.call_soon_threadsafe(setattr, self, "_seconds_blocked", 0)
