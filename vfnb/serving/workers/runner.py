"""A run's side of its workers: hands episodes out, follows them, and replaces a worker that dies."""

import asyncio
import contextlib
import itertools
import math
import os
import sys
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Coroutine, Iterable
from dataclasses import dataclass, field
from typing import Any, Protocol

from vfnb.engine.runner import EpisodeRunner, Notify, PreparedRun, fill
from vfnb.records import errors
from vfnb.records.calls import Usage, sum_usage
from vfnb.records.episode import Episode, to_row
from vfnb.records.errors import EndpointError, EnvError, StorageError, VfnbError, capture_error
from vfnb.serving.deltas import Assembly
from vfnb.serving.workers.shipping import Shipment
from vfnb.serving.workers.worker import Line, frame, unframe
from vfnb.store.reader import parse_episode
from vfnb.support.concurrency import is_being_cancelled
from vfnb.support.version import __version__
from vfnb.tasks.selection import AnyTask

DEATHS_ALONE = 2

_FAILED_STARTS = 3
_WAIT_FOR_THE_REST_SECONDS = 10.0
_SLOW_START_SECONDS = 60.0
_GOODBYE_SECONDS = 4.0
_PLACE = {"id", "env", "run", "occurrence", "rollout"}


@dataclass(eq=False, kw_only=True)
class Suspect:
    deaths: int = 0
    deaths_alone: int = 0
    company: float = math.inf
    """How many episodes its worker may have at once."""

    def lose_worker(self, held: int) -> None:
        """`held` is how many episodes the worker had."""
        self.deaths += 1
        self.deaths_alone += held == 1
        # One death is most often the machine's doing, so it slows nothing down.
        if self.deaths > 1:
            self.company = max(1, held // 4)

    @property
    def is_guilty(self) -> bool:
        return self.deaths_alone >= DEATHS_ALONE


def room_among(suspects: Iterable[Suspect]) -> float:
    return min((suspect.company for suspect in suspects), default=math.inf)


class Link(Line, Protocol):
    """`receive` raises EOFError once the worker is dead, with the cause as its text."""

    def close(self) -> None:
        """The worker gets a few seconds, in the background, to clean up."""


class WorkerLauncher(ABC):
    """Where one run's workers are started."""

    @abstractmethod
    async def open(self, stack: contextlib.AsyncExitStack, most: int) -> int:
        """Returns how many workers to start."""

    @abstractmethod
    async def start(self) -> Link: ...


@dataclass(eq=False)
class _Ticket(Suspect):
    """An episode that is owed, through all its tries."""

    number: int
    episode: Episode
    request: bytes
    is_new: bool
    ran_to_end: asyncio.Future[bool]
    worker: "_Worker | None" = None
    assembly: Assembly | None = None
    whole: bytes = b""
    """Its transcript as it was before scoring. It is parsed only if no better comes."""
    lost_usage: Usage | None = None
    spare: tuple[bytes, Usage | None] | None = None
    """Those two from an earlier try, for a stop that comes before this one has got as far."""
    row: bytes | None = None
    """The worker's own, if nothing has been added to the episode here."""
    is_cancelled: bool = False


@dataclass(eq=False)
class _Worker:
    link: Link
    tickets: dict[int, _Ticket] = field(default_factory=dict)
    gone: asyncio.Event = field(default_factory=asyncio.Event)


class WorkerRunner(EpisodeRunner):
    can_rescore = True

    def __init__(self, order: PreparedRun, site: WorkerLauncher) -> None:
        self._shipment, self._site = Shipment(order), site
        self._most = min(order.concurrency, len(order.plan))
        self._numbers = itertools.count()
        self._ready: list[_Worker] = []
        self._waiting: list[_Ticket] = []
        self._suspects: set[_Ticket] = set()
        self._chores: set[asyncio.Task[None]] = set()
        self._pace_queues: defaultdict[int, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._dead_roles: dict[str, bytes] = {}
        self._fault: Exception | None = None
        self._news = asyncio.Event()
        self._has_worked = self._is_closing = False

    async def open(self, stack: contextlib.AsyncExitStack, notify: Notify, *, to_play: bool) -> None:
        self._notify = notify
        self._setting = {"version": __version__, "path": list(map(os.path.abspath, sys.path)), "to_play": to_play}
        size = await self._site.open(stack, self._most)
        stack.push_async_callback(self._close)
        for _ in range(size):
            self._begin(self._keep_one_worker())
        if not await self._gather(1, _SLOW_START_SECONDS):
            notify("No worker has started yet. A cluster may have no room for one.", is_warning=False)
            await self._gather(1, None)
        # Or else the first to start would be given every episode.
        await self._gather(size, _WAIT_FOR_THE_REST_SECONDS)

    async def play(self, task: AnyTask, episode: Episode) -> bytes | None:
        # Until a worker says so, what is shown of it is never taken for whole.
        episode.flow_is_running = True
        return await self._see_through("play", task, episode, episode.model_dump(include=_PLACE))

    async def rescore(self, task: AnyTask, episode: Episode) -> None:
        await self._see_through("rescore", task, episode, to_row(episode).decode())

    def give_up(self, role: str, error: EndpointError) -> None:
        super().give_up(role, error)
        if role not in self._dead_roles:
            self._dead_roles[role] = frame("give_up", detail=(role, str(error), error.status_code))
            for worker in self._ready:
                worker.link.send(self._dead_roles[role])

    async def _gather(self, size: int, seconds: float | None) -> bool:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while len(self._ready) < size and not self._fault:
                    await self._news.wait()
                    self._news.clear()
        if self._fault:
            raise self._fault
        return len(self._ready) >= size

    async def _see_through(self, kind: str, task: AnyTask, episode: Episode, detail: Any) -> bytes | None:
        number, done = next(self._numbers), asyncio.get_running_loop().create_future()
        request = frame(kind, number, detail, self._shipment.tasks[id(task)])
        ticket = _Ticket(number, episode, request, kind == "play", done)
        self._waiting.append(ticket)
        self._hand_out()
        while not done.done():
            try:
                await asyncio.shield(done)
            except asyncio.CancelledError:
                self._cancel(ticket)
        if not done.result():
            raise asyncio.CancelledError if ticket.is_cancelled or not self._fault else self._fault
        return ticket.row

    def _cancel(self, ticket: _Ticket) -> None:
        if not ticket.is_cancelled and not ticket.ran_to_end.done():
            ticket.is_cancelled = True
            if ticket.worker:
                ticket.worker.link.send(frame("cancel", ticket.number))
            else:
                self._waiting.remove(ticket)
                self._settle(ticket, b"", ran_to_end=False)

    def _hand_out(self) -> None:
        waiting, self._waiting, free = self._waiting, [], list(self._ready)
        for ticket in waiting:
            if self._fault or self._is_closing:
                self._settle(ticket, b"", ran_to_end=False)
                continue
            worker = min(free, key=lambda worker: self._load(worker, ticket), default=None)
            if worker and not self._load(worker, ticket)[0]:
                ticket.worker, worker.tickets[ticket.number] = worker, ticket
                worker.link.send(ticket.request)
                continue
            self._waiting.append(ticket)
            if worker:
                free.remove(worker)  # It gets nothing more until it has room for this one.

    def _load(self, worker: _Worker, ticket: _Ticket) -> tuple[bool, int]:
        """Whether the worker is too full for the ticket, and how many it has."""
        room = room_among(suspect for suspect in self._suspects if suspect is ticket or suspect.worker is worker)
        return len(worker.tickets) >= room, len(worker.tickets)

    def _settle(self, ticket: _Ticket, row: bytes, *, ran_to_end: bool) -> None:
        episode = ticket.episode
        if ticket.worker:
            del ticket.worker.tickets[ticket.number]
        self._suspects.discard(ticket)
        if not row and not ticket.whole and ticket.spare and not ran_to_end:
            ticket.whole, ticket.lost_usage = ticket.spare
        if row or ticket.whole:
            try:
                fill(episode, parse_episode(row or ticket.whole))
                ticket.row = row if row and not ticket.lost_usage else None
            except StorageError:
                _fail(episode, "its worker sent a record that cannot be read; was a trace's field set by hand?")
        if ticket.lost_usage:
            episode.retry_usage = sum_usage([episode.retry_usage, ticket.lost_usage])
        self._has_worked = self._has_worked or episode.ok
        ticket.ran_to_end.set_result(ran_to_end)

    def _begin(self, chore: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(chore)
        self._chores.add(task)
        task.add_done_callback(self._end_chore)

    def _end_chore(self, task: asyncio.Task[None]) -> None:
        self._chores.discard(task)
        if not task.cancelled() and isinstance(error := task.exception(), Exception):
            self._break_off(error)

    def _break_off(self, error: Exception) -> None:
        self._fault = self._fault or error
        self._news.set()
        self._hand_out()

    async def _keep_one_worker(self) -> None:
        failed_starts = 0
        while not (self._fault or self._is_closing):
            worker, cause = _Worker(await self._site.start()), "the run lost track of it"
            try:
                await self._follow(worker)
            except EOFError as error:
                cause = str(error)
                failed_starts = 0 if worker in self._ready else failed_starts + 1
            finally:
                worker.link.close()
                worker.gone.set()
                self._bury(worker, cause)
            if failed_starts == _FAILED_STARTS:
                raise VfnbError(f"A worker died {failed_starts} times as it started: {cause}.")

    async def _follow(self, worker: _Worker) -> None:
        link = worker.link
        link.send(frame("hello", 0, self._setting | {"has_worked": self._has_worked}, self._shipment.private))
        link.send(self._shipment.cargo)
        while True:
            kind, number, detail, body = unframe(await link.receive())
            if kind == "bye":
                return
            if kind in ("whole", "ended", "delta"):
                if ticket := worker.tickets.get(number):
                    self._hear_of(ticket, kind, detail, body)
            elif kind == "turn":
                self._begin(self._grant_turn(link, number, detail))
            elif kind == "notice":
                self._notify(detail)
            elif kind == "give_up":
                self.give_up(detail[0], EndpointError(*detail[1:]))
            elif kind == "fault":
                self._break_off(_raised_again(*detail))
            elif kind == "ready":
                for message in self._dead_roles.values():
                    link.send(message)
                self._ready.append(worker)
                self._news.set()
                self._hand_out()

    def _hear_of(self, ticket: _Ticket, kind: str, detail: Any, body: bytes) -> None:
        if kind == "whole":
            ticket.whole = body
        elif kind == "ended":
            self._settle(ticket, body, ran_to_end=detail)
            if self._waiting:
                self._hand_out()
        else:
            # Live turns are only for show, and a fault in them must cost no episode.
            with contextlib.suppress(ValueError, KeyError):
                ticket.assembly = ticket.assembly or Assembly()
                ticket.assembly.apply(detail)
                ticket.episode.traces = ticket.assembly.live_traces()

    async def _grant_turn(self, link: Link, number: int, place: int) -> None:
        async with self._pace_queues[place]:
            await self._shipment.paces[place].turn()
        link.send(frame("turn", number))

    def _bury(self, worker: _Worker, cause: str) -> None:
        if worker in self._ready:
            self._ready.remove(worker)
        tickets, again = list(worker.tickets.values()), []
        for ticket in tickets:
            ticket.lose_worker(len(tickets))
            if ticket.is_cancelled or self._is_closing or self._fault:
                self._settle(ticket, b"", ran_to_end=False)
            elif ticket.is_guilty:
                self._blame(ticket, cause)
            else:
                self._try_again(ticket)
                again.append(ticket)
        if again:
            self._notify(f"A worker died ({cause}). It is replaced, and its episodes run again.", is_warning=False)
        self._waiting[:0] = again
        self._hand_out()

    def _try_again(self, ticket: _Ticket) -> None:
        if ticket.deaths > 1:
            self._suspects.add(ticket)
        ticket.worker = ticket.assembly = None
        if ticket.is_new:
            used = [ticket.episode.usage]
            ticket.spare = (ticket.whole, ticket.lost_usage) if ticket.whole else ticket.spare
            with contextlib.suppress(StorageError):
                used += [parse_episode(ticket.whole).usage] if ticket.whole else []
            most = max(filter(None, used), key=lambda usage: usage.total_tokens, default=None)
            ticket.lost_usage = sum_usage([ticket.lost_usage, most])
            ticket.episode.traces, ticket.whole = [], b""

    def _blame(self, ticket: _Ticket, cause: str) -> None:
        self._settle(ticket, b"", ran_to_end=True)
        what = f"it killed its worker {DEATHS_ALONE} times, alone on it ({cause})"
        if ticket.is_new:
            _fail(ticket.episode, what)
        self._notify(f"An episode {'failed' if ticket.is_new else 'stays unscored'}: {what}.")

    async def _close(self) -> None:
        self._is_closing = True
        answering = [worker for worker in self._ready if not worker.tickets]
        for worker in self._ready:
            worker.link.send(frame("close"))
            for ticket in list(worker.tickets.values()):
                self._settle(ticket, b"", ran_to_end=False)
        self._hand_out()
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_GOODBYE_SECONDS if is_being_cancelled() else None):
                    for worker in answering:
                        await worker.gone.wait()
        finally:
            for chore in self._chores:
                chore.cancel()
            await asyncio.gather(*self._chores, return_exceptions=True)


def _fail(episode: Episode, why: str) -> None:
    for trace in episode.traces:
        trace.errors = [error for error in trace.errors if error.retried or error.stage != "finalize"]
    episode.errors.append(capture_error(EnvError(why), EnvError, stage="flow"))
    episode.ok = episode.flow_is_running = False


def _raised_again(kind: str, text: str, traceback: str | None) -> Exception:
    error: Exception = vars(errors).get(kind, VfnbError)(text)
    if traceback:
        error.add_note(traceback)
    return error
