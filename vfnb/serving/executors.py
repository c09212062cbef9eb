"""`vf.Processes` and `vf.Ray`: a run's episodes as jobs of a worker pool, and the worker that plays them."""

import asyncio
import contextlib
import functools
import time
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from vfnb.engine.journal import saved_replies
from vfnb.engine.runner import EpisodeRunner, Executor, Notify, PreparedRun, fill
from vfnb.engine.scheduler import SCORING_GRACE_SECONDS
from vfnb.models.journal import SlotJournal
from vfnb.records.config import RetryConfig
from vfnb.records.episode import Episode, awaits_only_scoring, to_row
from vfnb.records.errors import ConfigError, EndpointError, EnvError, StorageError, TaskError, capture_error, owned_by
from vfnb.records.replies import JournalEntry, merged, read_entry
from vfnb.records.state import save_state
from vfnb.records.trace import has_whole_transcript
from vfnb.rollout.context import RunContext
from vfnb.rollout.episode import play
from vfnb.rollout.flows.base import FlowFinalizer
from vfnb.rollout.grading import Grader
from vfnb.rollout.rescoring import rescore_episode
from vfnb.scoring.scorer import Scorer
from vfnb.serving.pool import GRACE_SECONDS, Job, Launch, Message, Worker, WorkerPool, freeze_seconds
from vfnb.serving.protocol import Assembly, DeltaSender
from vfnb.serving.ray import RayLauncher
from vfnb.serving.shipping import Cargo, Shipment
from vfnb.store.reader import parse_episode
from vfnb.support.pickling import load
from vfnb.support.processes import Child, cores
from vfnb.tasks.selection import AnyTask
from vfnb.tasks.task import task_record
from vfnb.tasks.taskset import whole_number

_WAIT_FOR_THE_REST_SECONDS = 10.0
_SLOW_START_SECONDS = 60.0
# Each live update costs the run's one process about as much as a whole short episode.
_LIVE_SECONDS = 0.5
_PLACE = {"id", "env", "run", "occurrence", "rollout"}


@dataclass(frozen=True)
class Processes(Executor):
    """An executor that makes a run's episodes in worker processes on this machine, by default one for each core.

    It pays when rewards or tools keep a core busy. Each worker gets its own copy of the Env and of all that its
    functions use, so what they change stays there. `concurrency` and rate limits hold for the whole run.

    >>> run = await env.run(model, executor=vf.Processes(4))
    """

    workers: int | None = None

    def __post_init__(self) -> None:
        if self.workers is not None:
            whole_number(self.workers, "workers", least=1)

    def _runner(self, prepared: PreparedRun) -> EpisodeRunner:
        return WorkerRunner(prepared, self._open)

    async def _open(self, stack: contextlib.AsyncExitStack) -> tuple[int, Launch]:
        return self.workers or cores(), functools.partial(Child.start, RunWorker.main, GRACE_SECONDS)


@dataclass(frozen=True)
class Ray(Executor):
    """An executor that makes a run's episodes in Ray actors. Otherwise as `vf.Processes`. Needs the `ray` extra.

    >>> run = await env.run(model, executor=vf.Ray("10.0.0.1:6379", workers=32), concurrency=1024)

    Args:
        address: An existing cluster's. By default, the one that you have joined with `ray.init`, else the one in
            RAY_ADDRESS, else a private one on this machine that lasts for the run.
        workers: By default, one for each of the cluster's CPUs.
        options: Ray's actor options for each worker, such as `{"num_cpus": 4}`.
    """

    address: str | None = None
    workers: int | None = field(default=None, kw_only=True)
    options: Mapping[str, Any] | None = field(default=None, kw_only=True, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.address, str | None):
            raise ConfigError(f'address must be text such as "10.0.0.1:6379", not {self.address!r}. Is it workers=?')
        if self.workers is not None:
            whole_number(self.workers, "workers", least=1)

    def _runner(self, prepared: PreparedRun) -> EpisodeRunner:
        launcher = RayLauncher(RunWorker.main, self.address, self.workers, self.options or {})
        return WorkerRunner(prepared, launcher.open)


@dataclass
class RunCargo(Cargo):
    """What every worker of a run is sent."""

    sampling: Mapping[str, Any] | None
    retries: RetryConfig
    scorers: list[Scorer]
    """For the samples. They carry the run's own versions of the signals, by which a resume goes."""
    finalizer_version: str | None


def ship(prepared: PreparedRun) -> Shipment:
    context, tasks = prepared.context, prepared.plan.tasks
    samples = {context.setups.of(task): task for task in tasks}
    cargo = RunCargo(
        context.env_spec,
        [prepared.model],
        list(samples.values()),
        {},
        prepared.sampling,
        prepared.retries,
        [setup.scorer for setup in samples],
        context.finalizer.version,
    )
    return Shipment(cargo, tasks, copies_weights=False)


@dataclass(eq=False, kw_only=True)
class _EpisodeJob(Job):
    """An episode to play or to score again, which is filled in from what its worker sends."""

    journal: SlotJournal
    is_new: bool
    runner: "WorkerRunner"
    outcome: asyncio.Future[tuple[str, bytes]] = field(default_factory=asyncio.Future)
    """How it ended, and the worker's own row if nothing has been added to the episode here."""
    assembly: Assembly = field(default_factory=Assembly)
    transcript: bytes = b""
    """Its row as it was before scoring. It is parsed only if no better comes."""
    earlier_try: bytes = b""
    """The same from an earlier try, for a stop that comes before this one has got as far."""

    def __post_init__(self) -> None:
        self.episode = self.journal.episode
        self._address()

    def _address(self) -> None:
        """Say what to play or to score, and with which saved replies."""
        episode, journal = self.episode, self.journal
        sent = episode.model_dump(include=_PLACE) if self.is_new else to_row(episode)
        self.detail = self.is_new, sent, journal.spent, journal.replies(with_unused=True)

    def update(self, message: Message) -> None:
        if message.kind == "transcript":
            self.transcript = message.body
        elif message.kind == "journal":
            self.journal.absorb(read_entry(message.body))
        elif message.kind == "give_up":
            self.runner.give_up(message.detail[0], EndpointError(*message.detail[1:]))
        else:
            # Live turns are only for show, and a fault in them must cost no episode.
            with contextlib.suppress(ValueError, KeyError):
                self.assembly.apply(message.detail)
                self.episode.traces = self.assembly.live_traces()

    def restart(self) -> None:
        self.assembly = Assembly()
        with contextlib.suppress(StorageError):
            # Its last replies may have come only with that.
            last = parse_episode(self.transcript) if self.transcript else None
            if last and last.spent and last.spent.calls > self.journal.spent.calls:
                known = self.journal.replies(with_unused=True)
                replies = merged(known, saved_replies(last, lambda role: ""))[len(known) :]
                self.journal.absorb(JournalEntry(last.spent, replies))
        if self.is_new:
            self.episode.traces, self.transcript, self.earlier_try = [], b"", self.transcript or self.earlier_try
        self._address()

    def end(self, message: Message) -> None:
        kind, _, why, row = message
        if kind == "dropped":
            self.transcript = self.transcript or self.earlier_try
        if row or self.transcript:
            try:
                fill(self.episode, parse_episode(row or self.transcript))
            except StorageError:
                row = b""
                self._record_error("its worker sent a record that cannot be read; was a trace's field set by hand?")
        if not row:
            self.journal.adopt()
        if kind == "failed":
            if self.is_new:
                self._record_error(why)
            self.runner.pool.notify(f"An episode {'failed' if self.is_new else 'stays unscored'}: {why}.")
        self.outcome.set_result((kind, row))

    def _record_error(self, why: str) -> None:
        for trace in self.episode.traces:
            trace.errors = [error for error in trace.errors if error.retried or error.stage != "finalize"]
        self.episode.errors.append(capture_error(EnvError(why), EnvError, stage="flow"))
        self.episode.ok = self.episode.flow_is_running = False


class WorkerRunner(EpisodeRunner):
    """The episode runner that hands a run's episodes to a pool of workers."""

    can_rescore = True

    def __init__(
        self, prepared: PreparedRun, get_ready: Callable[[contextlib.AsyncExitStack], Awaitable[tuple[int, Launch]]]
    ) -> None:
        """`get_ready` gives the number of workers, and what starts one for as long as its stack lasts."""
        self._shipment = ship(prepared)
        self._get_ready, self._most = get_ready, min(prepared.concurrency, len(prepared.plan))

    async def open(self, stack: contextlib.AsyncExitStack, notify: Notify, *, to_play: bool) -> None:
        size, launch = await self._get_ready(stack)
        pool = self.pool = WorkerPool(self._shipment, launch, notify)
        pool.settings |= {"to_play": to_play, "has_worked": False}
        stack.push_async_callback(pool.aclose, waits_for_busy=False)
        pool.grow(min(size, self._most))
        if not await pool.wait_for(1, _SLOW_START_SECONDS):
            notify("No worker has started yet. A cluster may have no room for one.", is_warning=False)
            await pool.wait_for(1)
        # Or else the first to start would be given every episode.
        await pool.wait_for(pool.size, _WAIT_FOR_THE_REST_SECONDS)

    async def play(self, task: AnyTask, journal: SlotJournal) -> bytes | None:
        # Until a worker says so, what is shown of it is never taken for whole.
        journal.episode.flow_is_running = True
        return await self._run(task, journal, is_new=True)

    async def rescore(self, task: AnyTask, journal: SlotJournal) -> None:
        await self._run(task, journal, is_new=False)

    def give_up(self, role: str, error: EndpointError) -> None:
        if self.fatal is None:
            self.fatal = error
            for worker in self.pool.workers:
                worker.send("give_up", 0, (role, str(error), error.status_code))

    async def _run(self, task: AnyTask, journal: SlotJournal, *, is_new: bool) -> bytes | None:
        pool, body = self.pool, self._shipment.tasks[id(task)]
        job = _EpisodeJob(detail=None, body=body, journal=journal, is_new=is_new, runner=self)
        pool.submit(job)
        while not job.outcome.done():
            try:
                await asyncio.shield(job.outcome)
            except asyncio.CancelledError:
                pool.cancel(job)
        pool.settings["has_worked"] |= journal.episode.ok
        kind, row = job.outcome.result()
        if kind != "dropped":
            return row or None
        if pool.fault and not job.is_cancelled:
            raise pool.fault
        raise asyncio.CancelledError


class RunWorker(Worker):
    """A worker of a run, in a process or a Ray actor. It takes pickled tasks, and sends episodes back as JSON."""

    async def open(self, stack: contextlib.AsyncExitStack, cargo: RunCargo, settings: dict[str, Any]) -> None:
        self._cargo = cargo
        self._episodes: dict[int, Episode] = {}
        context = self.context = RunContext(cargo.env_spec, cargo.models[0], cargo.sampling)
        for task, scorer in zip(cargo.samples, cargo.scorers, strict=True):
            context.setups.of(task).scorer = scorer
        context.finalizer = _SendingFinalizer(context.flow)
        context.finalizer.version = cargo.finalizer_version
        context.grader_type, context.watches_versions = _SendingGrader, False
        await context.open(stack, self.warn, to_play=settings["to_play"])
        # A replacement must be as patient with a blip as those that have seen the endpoint work.
        for connection in context.connections.values():
            connection.successes += settings["has_worked"]

    def start(self, message: Message) -> Coroutine[None, None, None]:
        task, (is_new, sent, spent, saved) = load(message.body, self._cargo.shared.__getitem__), message.detail
        self.watchdog.allow(freeze_seconds(self.context, task))
        episode = Episode(task=task_record(task), **sent) if is_new else parse_episode(sent)
        self._episodes[message.number], episode.spent = episode, spent
        journal = self.journals.open[message.number] = SlotJournal(episode, saved, keeps_unused=not is_new)
        return self._play(message.number, task, journal) if is_new else self._rescore(task, journal)

    def on_message(self, message: Message) -> None:
        kind, number, detail, _ = message
        if kind == "cancel" and number in self._episodes and awaits_only_scoring(self._episodes[number]):
            self.loop.call_later(SCORING_GRACE_SECONDS, self.in_flight[number].cancel)
        elif kind == "give_up" and (connection := self.context.agent_context(detail[0]).connection):
            connection.fatal = connection.fatal or EndpointError(*detail[1:])
        else:
            super().on_message(message)

    def report(self, number: int, work: "asyncio.Task[None]") -> None:
        episode = self._episodes.pop(number)
        try:
            self.close_journal(number)
            for role in episode.by_agent:
                connection = self.context.agent_context(role).connection
                if connection and connection.fatal:
                    self.send("give_up", number, (role, str(connection.fatal), connection.fatal.status_code))
            if work.cancelled():
                self.send("dropped", number, None, to_row(episode) if awaits_only_scoring(episode) else b"")
            else:
                work.result()
                self.send("ended", number, None, to_row(episode))
        except Exception as error:
            self.report_fault(error)
            self.send("dropped", number)

    async def _play(self, number: int, task: AnyTask, journal: SlotJournal) -> None:
        episode = journal.episode
        _playing.set((self, number, episode))
        sender = DeltaSender(episode, functools.partial(self.send, "delta", number))
        with journal:
            await sender.follow(play(self.context, task, episode, self._cargo.retries), _LIVE_SECONDS)

    async def _rescore(self, task: AnyTask, journal: SlotJournal) -> None:
        with journal:
            await rescore_episode(self.context, task, journal.episode)


_playing: ContextVar[tuple[RunWorker, int, Episode] | None] = ContextVar("playing", default=None)
"""The worker, the job's number and the episode that the current task is playing."""


async def _send_transcript(worker: RunWorker, number: int, episode: Episode) -> None:
    """Scoring may hold the interpreter's lock through a stop, so the run gets a whole transcript before it begins."""
    worker.send("transcript", number, None, to_row(episode))
    await worker.channel.drain()


class _SendingGrader(Grader):
    """A grader that first sends the run a lone trace, as a stop at this point would leave it."""

    async def grade(self, task_setup: Any, task_copy: Any, trace: Any, plan: Any, on_score: Any = None) -> list[str]:
        playing = _playing.get()
        if playing and not playing[2].flow_is_running and not has_whole_transcript(trace):
            worker, number, episode = playing
            copy = trace.model_copy(update={"saved_state": save_state(trace.state), "is_completed": True})
            cause = owned_by("outside", TaskError("the run stopped before it was scored"))
            copy.errors, timing = [*trace.errors, capture_error(cause, TaskError, stage="finalize")], trace.timing
            copy.timing = type(timing)(timing.start, timing.setup, timing.agent)
            copy.timing.finalize.start = copy.timing.finalize.end = time.time()
            if len(episode.traces) == 1 and episode.traces[0] is trace:
                await _send_transcript(worker, number, episode.model_copy(update={"traces": [copy]}))
        return await super().grade(task_setup, task_copy, trace, plan, on_score)


class _SendingFinalizer(FlowFinalizer):
    """A flow's finalizer that first sends the run the episode, as a stop at this point would leave it."""

    async def run(self, task: AnyTask, episode: Episode) -> None:
        playing = _playing.get()
        if playing and playing[2] is episode and awaits_only_scoring(episode):
            copy = episode.model_copy(update={"traces": [trace.model_copy() for trace in episode.traces]})
            self.withhold(copy)
            try:
                await _send_transcript(*playing[:2], copy)
            except asyncio.CancelledError:
                self.withhold(episode)
                raise
        await super().run(task, episode)
