"""What a worker does for a run, in a process or a Ray actor: it takes tasks, and sends episodes back as JSON."""

import asyncio
import concurrent.futures
import contextlib
import functools
import itertools
import json
import os
import sys
import time
import traceback
from collections.abc import Iterable
from contextvars import ContextVar
from typing import Any, Protocol

from vfnb.engine.scheduler import SCORING_GRACE_SECONDS
from vfnb.models.connection import Pace
from vfnb.models.model import sharing_connections
from vfnb.records.episode import Episode, awaits_only_scoring, to_row
from vfnb.records.errors import ConfigError, EndpointError, TaskError, VfnbError, capture_error, describe, owned_by
from vfnb.records.state import save_state
from vfnb.records.trace import has_whole_transcript
from vfnb.rollout.context import RunContext
from vfnb.rollout.episode import play
from vfnb.rollout.flows.base import Flow, FlowFinalizer
from vfnb.rollout.grading import Grader
from vfnb.rollout.rescoring import rescore_episode
from vfnb.serving.deltas import DeltaSender
from vfnb.serving.workers.shipping import unpack, unpack_task
from vfnb.store.reader import parse_episode
from vfnb.support.text import redact
from vfnb.support.version import __version__
from vfnb.tasks.selection import AnyTask
from vfnb.tasks.task import task_record

_CLEAN_UP_SECONDS = 3.0
# Each live update costs the run's one process about as much as a whole short episode.
_LIVE_SECONDS = 0.5


class Line(Protocol):
    """One end of the connection between a run and a worker; see `Channel`."""

    def send(self, message: bytes) -> None: ...
    async def drain(self) -> None: ...
    async def receive(self) -> bytes: ...


def frame(kind: str, number: int = 0, detail: Any = None, body: bytes = b"") -> bytes:
    return json.dumps((kind, number, detail)).encode() + b"\n" + body


def unframe(message: bytes) -> tuple[str, int, Any, bytes]:
    head, _, body = message.partition(b"\n")
    kind, number, detail = json.loads(head.decode())
    return kind, number, detail, body


async def wind_down(in_flight: Iterable[asyncio.Task[Any]]) -> None:
    """Cancel a worker's episodes, and give them a moment to clean up."""
    if tasks := list(in_flight):
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks, timeout=_CLEAN_UP_SECONDS)


_current: ContextVar[tuple[Line, int, Episode] | None] = ContextVar("current_episode", default=None)


async def _deposit(line: Line, number: int, episode: Episode) -> None:
    """Scoring may hold the interpreter's lock through a stop, so the run gets a whole transcript before it begins."""
    line.send(frame("whole", number, body=to_row(episode)))
    await line.drain()


class _DepositingGrading(Grader):
    async def grade(self, task_setup: Any, task_copy: Any, trace: Any, plan: Any, on_score: Any = None) -> list[str]:
        if (current := _current.get()) and not current[2].flow_is_running and not has_whole_transcript(trace):
            line, number, episode = current
            copy = trace.model_copy(update={"saved_state": save_state(trace.state), "is_completed": True})
            cause = owned_by("outside", TaskError("the run stopped before it was scored"))
            stopped = capture_error(cause, TaskError, stage="finalize")
            copy.errors, timing = [*trace.errors, stopped], trace.timing
            copy.timing = type(timing)(timing.start, timing.setup, timing.agent)
            copy.timing.finalize.start = copy.timing.finalize.end = time.time()
            if len(episode.traces) == 1 and episode.traces[0] is trace:
                await _deposit(line, number, episode.model_copy(update={"traces": [copy]}))
        return await super().grade(task_setup, task_copy, trace, plan, on_score)


class _DepositingFinale(FlowFinalizer):
    def __init__(self, flow: Flow, version: str | None) -> None:
        self._flow, self.version = flow, version

    async def run(self, task: AnyTask, episode: Episode) -> None:
        if (current := _current.get()) and current[2] is episode and awaits_only_scoring(episode):
            copy = episode.model_copy(update={"traces": [trace.model_copy() for trace in episode.traces]})
            self.withhold(copy)
            try:
                await _deposit(*current[:2], copy)
            except asyncio.CancelledError:
                self.withhold(episode)
                raise
        await super().run(task, episode)


class _RunsPace(Pace):
    """Each turn comes from the run's own Pace, so that a cap holds for all workers together."""

    def __init__(self, worker: "_Worker", place: int, requests_per_minute: float) -> None:
        super().__init__(requests_per_minute)
        self._worker, self._place = worker, place

    async def turn(self) -> None:
        await asyncio.wrap_future(self._worker.ask_for_turn(self._place))

    def __reduce__(self) -> tuple[Any, ...]:
        # A reward with process=True takes its own copy of a judge's cap along, as it does from the run's process.
        return Pace, (60.0 / self.interval,)


class _Worker:
    def __init__(self, line: Line) -> None:
        self._line, self._loop = line, asyncio.get_running_loop()
        self._closing = asyncio.Event()
        self._in_flight: dict[int, tuple[asyncio.Task[None], Episode]] = {}
        self._turns: dict[int, concurrent.futures.Future[None]] = {}
        self._numbers = itertools.count()

    def ask_for_turn(self, place: int) -> concurrent.futures.Future[None]:
        """From any thread, since a sync reward may call a judge on another loop."""
        number = next(self._numbers)
        turn = self._turns[number] = concurrent.futures.Future()
        self._loop.call_soon_threadsafe(self._line.send, frame("turn", number, place))
        return turn

    async def serve(self, setting: dict[str, Any], private: bytes, cargo: bytes) -> None:
        async with contextlib.AsyncExitStack() as stack:
            await stack.enter_async_context(sharing_connections())
            stack.callback(asyncio.create_task(self._listen()).cancel)
            self._set_up(setting, private, cargo)
            await self._context.open(stack, self._warn, to_play=setting["to_play"])
            # A replacement must be as patient with a blip as those that have seen the endpoint work.
            for connection in self._context.connections.values():
                connection.successes += setting["has_worked"]
            self._line.send(frame("ready"))
            await self._closing.wait()
            await wind_down(task for task, _ in self._in_flight.values())

    def _set_up(self, setting: dict[str, Any], private: bytes, packed: bytes) -> None:
        if setting["version"] != __version__:
            raise ConfigError(f"A worker has vfnb {__version__}, and the run has {setting['version']}. Install one.")
        sys.path += [folder for folder in setting["path"] if folder not in sys.path and os.path.exists(folder)]
        cargo = self._cargo = unpack(private, packed, functools.partial(_RunsPace, self), self._warn)
        context = self._context = RunContext(cargo.env_spec, cargo.model, cargo.sampling)
        for task, scorer in cargo.scorers:
            context.setups.of(task).scorer = scorer
        context.finalizer, context.grader_type = (
            _DepositingFinale(context.flow, cargo.finale_version),
            _DepositingGrading,
        )

    def _warn(self, text: str) -> None:
        self._loop.call_soon_threadsafe(self._line.send, frame("notice", detail=text))

    async def _listen(self) -> None:
        try:
            while True:
                self._obey(*unframe(await self._line.receive()))
        except EOFError:
            pass
        except Exception as error:
            self._line.send(_fault(error))
        finally:
            self._closing.set()

    def _obey(self, kind: str, number: int, detail: Any, body: bytes) -> None:
        if kind in ("play", "rescore"):
            task = unpack_task(body, self._cargo)
            episode = Episode(task=task_record(task), **detail) if kind == "play" else parse_episode(detail.encode())
            making = (
                self._play(number, task, episode) if kind == "play" else rescore_episode(self._context, task, episode)
            )
            work = asyncio.create_task(making)
            self._in_flight[number] = work, episode
            work.add_done_callback(lambda _: self._report(number))
        elif kind == "cancel" and number in self._in_flight:
            work, episode = self._in_flight[number]
            self._loop.call_later(SCORING_GRACE_SECONDS if awaits_only_scoring(episode) else 0, work.cancel)
        elif kind == "turn":
            with contextlib.suppress(concurrent.futures.InvalidStateError):
                self._turns.pop(number).set_result(None)
        elif kind == "give_up" and (connection := self._context.agent_context(detail[0]).connection):
            connection.fatal = connection.fatal or EndpointError(*detail[1:])
        elif kind == "close":
            self._closing.set()

    async def _play(self, number: int, task: AnyTask, episode: Episode) -> None:
        _current.set((self._line, number, episode))
        with DeltaSender(episode, lambda delta: self._line.send(frame("delta", number, delta))).ticking(_LIVE_SECONDS):
            await play(self._context, task, episode, self._cargo.retries)

    def _report(self, number: int) -> None:
        work, episode = self._in_flight.pop(number)
        if self._context.fatal:
            for role in {trace.agent.name for trace in episode.traces}:
                if (connection := self._context.agent_context(role).connection) and (fatal := connection.fatal):
                    self._line.send(frame("give_up", detail=(role, str(fatal), fatal.status_code)))
        try:
            if not work.cancelled():
                work.result()
            row = to_row(episode) if awaits_only_scoring(episode) or not work.cancelled() else b""
            self._line.send(frame("ended", number, not work.cancelled(), row))
        except Exception as error:
            self._line.send(_fault(error))
            self._line.send(frame("ended", number, False))


def _fault(error: BaseException) -> bytes:
    if isinstance(error, VfnbError):
        return frame("fault", detail=(type(error).__name__, redact(str(error)), None))
    lines = "".join(traceback.format_exception(error))
    return frame("fault", detail=("", redact(f"A worker failed: {describe(error)}"), redact(lines)))


async def work(line: Line) -> None:
    """A worker's whole life."""
    *_, setting, private = unframe(await line.receive())
    cargo = await line.receive()
    try:
        await _Worker(line).serve(setting, private, cargo)
    except Exception as error:
        line.send(_fault(error))
    await asyncio.sleep(0)  # The last notices are on their way through the loop.
    line.send(frame("bye"))
