"""The scheduler, which keeps episodes in flight, and the events that it publishes."""

import asyncio
import atexit
import contextlib
import contextvars
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from vfnb.records.calls import Spent
from vfnb.records.episode import Episode, awaits_only_scoring
from vfnb.records.errors import TaskError
from vfnb.store.layout import RunState
from vfnb.store.reader import Entry
from vfnb.support.concurrency import (
    HEARTBEAT_SECONDS,
    background_loop,
    collecting_less_often,
    in_thread,
    running_loop,
    show_briefly,
)

# With the heartbeat, these two keep an interrupt under a second.
SCORING_GRACE_SECONDS = 0.2
_CANCEL_SECONDS = 0.3
_STOP_SECONDS = 5.0
# Started all at once, a thousand episodes would move in step: the CPU busy while no request is out, then idle.
STARTS_PER_TURN = 16
_OBJECTS_PER_EPISODE = 750

Work = tuple[Episode, Awaitable[bytes | None]]
"""An episode, and what fills it in. That may give the episode's row, if it has it already."""


@dataclass(slots=True)
class RunStarted:
    """The first event of a run."""

    owed: int
    reused: Sequence[Entry]
    """Episodes that a resume found finished."""
    spent: Spent = field(default_factory=Spent)
    """Live: all that the run has paid for, but for the episodes in flight."""


@dataclass(slots=True)
class EpisodeStarted:
    """The event of an episode beginning."""

    episode: Episode
    """Live: its traces grow as the episode goes on."""


@dataclass(slots=True)
class EpisodeEnded:
    """The event of an episode that is to be saved and counted."""

    episode: Episode
    row: bytes | None = None
    """The episode as it is to be saved, where a worker has written that already."""


@dataclass(slots=True)
class EpisodeAbandoned:
    """The event of an episode that was cut off with no whole transcript, and is still owed."""

    episode: Episode


@dataclass(slots=True)
class Notice:
    """The event of something to tell the user."""

    text: str
    is_warning: bool = True


@dataclass(slots=True)
class Tick:
    """The event that comes about ten times a second."""


@dataclass(slots=True)
class RunEnded:
    """The last event of a run."""

    state: RunState
    error: BaseException | None = None


Event = RunStarted | EpisodeStarted | EpisodeEnded | EpisodeAbandoned | Notice | Tick | RunEnded
Subscriber = Callable[[Event], None]
"""Called on the run's loop. An exception from one stops the run."""


class EpisodeSource(ABC):
    """Where episodes come from and how they are made."""

    owed: int
    reused: Sequence[Entry] = ()
    spent = Spent()

    @abstractmethod
    def serving(self, scheduler: "Scheduler") -> contextlib.AbstractAsyncContextManager[Iterator[Work]]:
        """While open, gives each owed episode with the work that fills it in."""

    def admits(self, in_flight: int) -> bool:
        return True

    def review(self, episode: Episode) -> bool:
        """See an episode that has ended. Returns whether it is worth recording."""
        return True


class Scheduler:
    """Keeps up to `concurrency` episodes of a source in flight, and publishes what happens to its subscribers."""

    def __init__(self, source: EpisodeSource, concurrency: int) -> None:
        self.subscribers: list[Subscriber] = []
        self.ended = threading.Event()
        self.concurrency = concurrency
        self.is_in_background = False
        self.dispatch: Callable[[], None] | None = None
        """For schedulers that share limits: it is called when an episode could start, and chooses by `start_next`."""
        self._source = source
        self._context: contextvars.Context | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._driver: asyncio.Task[None] | None = None
        self._work: Iterator[Work] = iter(())
        self.in_flight: dict[asyncio.Future[bytes | None], Episode] = {}
        self.unstarted = source.owed
        self.recorded = 0
        self._halted = False
        self._error: Exception | None = None
        self._deadline: float | None = None
        self._stopping = False
        self._ramp: asyncio.Handle | None = None
        self._notices: dict[str, Notice] = {}

    async def run(self) -> None:
        """Returns when the work is done or stopped. Raises what halted it; a cancel stops it first."""
        self._loop, self._idle = asyncio.get_running_loop(), asyncio.Event()
        self._publish(RunStarted(self._source.owed, self._source.reused, self._source.spent))
        for notice in list(self._notices.values()):
            self._publish(notice)
        self._driver = asyncio.create_task(self._drive())
        try:
            with collecting_less_often(_OBJECTS_PER_EPISODE * min(self.concurrency, self.unstarted)):
                while not self._driver.done():
                    await asyncio.wait([self._driver], timeout=HEARTBEAT_SECONDS)
                    self._publish(Tick())
                    if self._stopping or (self._deadline is not None and time.monotonic() > self._deadline):
                        self._cut_off()
        except asyncio.CancelledError as interrupt:
            show_briefly(interrupt)
            self._cut_off()
            await asyncio.wait([self._driver], timeout=_STOP_SECONDS)
            raise
        finally:
            self._end()
        if self._error:
            raise self._error

    def start(self) -> None:
        """Run on the background loop."""
        self.is_in_background = True
        atexit.register(self.stop)
        future = asyncio.run_coroutine_threadsafe(self.run(), background_loop())
        future.add_done_callback(lambda _: atexit.unregister(self.stop))

    async def wait(self) -> None:
        """From any loop. Raises what halted the run; a cancel stops it first."""
        try:
            while not self.ended.is_set():
                await asyncio.sleep(HEARTBEAT_SECONDS / 5)
        except asyncio.CancelledError as interrupt:
            show_briefly(interrupt)
            await in_thread(self.stop)
            raise
        if self._error:
            raise self._error

    def stop(self) -> None:
        """From any thread. From another than the run's own, it returns once the run has ended."""
        loop = self._loop
        if loop is None:
            self._stopping = True
        elif running_loop() is loop:
            self._cut_off()
            return
        else:
            with contextlib.suppress(RuntimeError):
                loop.call_soon_threadsafe(self._cut_off)
        self.ended.wait(_STOP_SECONDS)

    @property
    def has_failed(self) -> bool:
        return self._error is not None

    @property
    def is_ready(self) -> bool:
        """Whether its source has opened, and the run has not ended."""
        return self._context is not None

    @property
    def has_more(self) -> bool:
        """Whether it is still to start an episode."""
        return bool(self.unstarted) and not (self._halted or self._stopping)

    def start_next(self) -> None:
        """For `dispatch`. The episode gets its own run's context variables, whichever run's callback this is in."""
        assert self._context
        try:
            self._context.run(self._start)
        except Exception as error:
            self.halt(error)

    def halt(self, error: Exception | None = None, patience: float | None = None) -> None:
        """Start no more episodes. Those in flight get `patience` seconds, or as long as they need."""
        if not self._halted or (error and not self._error):
            self._halted = True
            self._error = error
            self._deadline = None if patience is None else time.monotonic() + patience
            if error and patience is None and self.in_flight:
                self.notify("Stopping once the episodes in flight have ended.", is_warning=False)
            if self.dispatch and self.is_ready:
                self._end_if_idle()

    def notify(self, text: str, is_warning: bool = True) -> None:
        if text not in self._notices:
            self._notices[text] = Notice(text, is_warning)
            if self._loop:
                self._publish(self._notices[text])

    def _cut_off(self) -> None:
        self._stopping = True
        if self._driver and not self._driver.cancelling() and not self._idle.is_set():
            self._driver.cancel()
            for task, episode in self.in_flight.items():
                if not awaits_only_scoring(episode):
                    task.cancel()

    async def _drive(self) -> None:
        try:
            async with self._source.serving(self) as self._work:
                try:
                    self._context = contextvars.copy_context()
                    self._fill()
                    await self._idle.wait()
                finally:
                    await self._wind_down()
        except Exception as error:
            self.halt(error)

    def _fill(self) -> None:
        self._ramp = None
        try:
            if self.dispatch:
                self.dispatch()
            else:
                self._start_some()
        except Exception as error:
            self.halt(error)
        self._end_if_idle()

    def _start_some(self) -> None:
        for _ in range(STARTS_PER_TURN):
            in_flight = len(self.in_flight)
            if not (in_flight < self.concurrency and self.has_more and self._source.admits(in_flight)):
                return
            self._start()
        self._ramp = asyncio.get_running_loop().call_soon(self._fill)

    def _start(self) -> None:
        episode, work = next(self._work)
        self.unstarted -= 1
        task = asyncio.ensure_future(work)
        self.in_flight[task] = episode
        task.add_done_callback(self._on_done)
        self._publish(EpisodeStarted(episode))

    def _end_if_idle(self) -> None:
        if not (self.in_flight or self._stopping or (self.dispatch and self.has_more)):
            self._idle.set()

    def _on_done(self, task: asyncio.Future[bytes | None]) -> None:
        error = None if task.cancelled() else task.exception()
        if isinstance(error, Exception):
            self.halt(error)
        if (episode := self.in_flight.pop(task, None)) is not None:
            ran_to_end = not task.cancelled() and error is None
            self._conclude(episode, ran_to_end=ran_to_end, row=task.result() if ran_to_end else None)
            if self._ramp is None:
                self._fill()

    def _conclude(self, episode: Episode, *, ran_to_end: bool, row: bytes | None = None) -> None:
        # A whole transcript is paid for, so it is kept even if its scoring was cut short.
        if (ran_to_end or awaits_only_scoring(episode)) and self._source.review(episode):
            self.recorded += 1
            self._publish(EpisodeEnded(episode, row))
        else:
            self._publish(EpisodeAbandoned(episode))

    async def _wind_down(self) -> None:
        if self.in_flight:
            await asyncio.wait(self.in_flight, timeout=SCORING_GRACE_SECONDS)
        for task in self.in_flight:
            task.cancel()
        if self.in_flight:
            await asyncio.wait(self.in_flight, timeout=_CANCEL_SECONDS)

    def _end(self) -> None:
        # What is left has ignored its cancellation.
        while self.in_flight:
            self._conclude(self.in_flight.popitem()[1], ran_to_end=False)
        self._stopping, self._work = True, iter(())
        state: RunState = "failed" if self._error else "finished" if self.recorded == self._source.owed else "stopped"
        ending = RunEnded(state, self._error)
        for subscriber in self.subscribers:
            try:
                subscriber(ending)
            except Exception as raised:
                self._error, ending = raised, RunEnded("failed", raised)
        # A Run keeps its scheduler, and must not keep the plan alive with it.
        self.subscribers, self.dispatch, self._context = [], None, None
        del self._source
        self.ended.set()

    def _publish(self, event: Event) -> None:
        for subscriber in self.subscribers:
            try:
                subscriber(event)
            except Exception as error:
                self.halt(error)


class _GivenWork(EpisodeSource):
    """A source whose caller makes the work and keeps the results."""

    def __init__(self, work: Iterator[Work], owed: int) -> None:
        self._work, self.owed = work, owed

    def serving(self, scheduler: Scheduler) -> contextlib.AbstractAsyncContextManager[Iterator[Work]]:
        return contextlib.nullcontext(self._work)


async def run_all(work: Iterator[Work], owed: int, concurrency: int, subscribers: Iterable[Subscriber] = ()) -> None:
    """Schedule work that is no part of a saved run, such as a check. Returns only if all of it was done."""
    scheduler = Scheduler(_GivenWork(work, owed), concurrency)
    scheduler.subscribers += subscribers
    try:
        await scheduler.run()
    except asyncio.CancelledError as interrupt:
        show_briefly(interrupt, "Interrupted.")
        raise
    if scheduler.recorded != owed:
        raise TaskError("A function of yours raised CancelledError, so a task has no result.")
