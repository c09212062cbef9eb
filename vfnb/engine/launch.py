"""A run: from the arguments of `Env.run`, to a scheduler that makes the episodes which are owed and saves them."""

import asyncio
import concurrent.futures
import contextlib
import functools
import os
import threading
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable, Generator, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, TypeVar

from vfnb.engine.budget import Budget, BudgetKeeper
from vfnb.engine.journal import Journal, saved_replies
from vfnb.engine.provenance import sections_of
from vfnb.engine.resume import Resume, ResumeState, SavedEpisodes, adopt_versions
from vfnb.engine.reuse import ReusedRun
from vfnb.engine.runner import EpisodeRunner, Executor, LocalRunner, PreparedRun, make_plan
from vfnb.engine.scheduler import (
    EpisodeAbandoned,
    EpisodeEnded,
    EpisodeSource,
    Event,
    Notice,
    RunEnded,
    RunStarted,
    Scheduler,
    Tick,
    Work,
)
from vfnb.engine.settings import (
    RECORD,
    in_words,
    model_keys,
    resolve_settings,
    saved_model_digest,
    task_keys,
    with_unselected_hooks,
)
from vfnb.models.journal import judge_replies
from vfnb.models.model import Model, checked_model, sharing_connections
from vfnb.records.calls import Spent
from vfnb.records.config import RetryConfig, as_config, merge_sampling
from vfnb.records.episode import EnvRef, Episode, RunRef, Slot, slot_of, to_row
from vfnb.records.errors import (
    REFUSED_REQUEST,
    ConfigError,
    EndpointError,
    Error,
    ProviderError,
    StorageError,
    VfnbError,
    VfnbWarning,
    describe,
    notify,
)
from vfnb.records.trace import Trace
from vfnb.rollout.config import capped_sampling
from vfnb.rollout.context import EnvSpec, RunContext
from vfnb.store import layout
from vfnb.store.journal import Spending, spent_on
from vfnb.store.saved_run import SavedRun, is_run
from vfnb.store.writer import RunWriter, refuse_if_foreign, run_path
from vfnb.support.concurrency import in_thread
from vfnb.support.jsonable import jsonable
from vfnb.support.keys import redact, without_keys
from vfnb.support.text import count, short_path
from vfnb.tasks.selection import AnyTask
from vfnb.tasks.task import task_record
from vfnb.tasks.taskset import Taskset, whole_number

_SYNC_SECONDS = 1.0
_TASKS_LOST_TO_THE_SERVER = 5
_TASKS_REFUSED_BEFORE_ANY_REPLY = 20

# An endpoint that is down will answer nothing more; one that refuses new calls still owes the ones in flight.
_PATIENCE_WITH_A_DEAD_ENDPOINT = 2.0
_STILL_ANSWERING = (400, 402, 429)

_in_background: dict[Path, tuple["Launch", object]] = {}
"""The runs that `Env.start` has under way, by folder, each with its settings and slots."""


@dataclass
class Recorder:
    """Writes a run's events to its folder. With `supersedes`, rows replace earlier ones, and the file is compacted."""

    writer: RunWriter
    journal: Journal
    supersedes: bool
    _appended: bool = False
    _unsynced: bool = False
    _synced_at: float = field(default_factory=time.monotonic)
    _syncing: asyncio.Future[None] | None = None

    def __call__(self, event: Event) -> None:
        if type(event) is EpisodeEnded:
            self._appended = self._unsynced = True
            has_row = False
            try:
                self.writer.append(event.row or to_row(event.episode))
                has_row = True
            finally:
                self.journal.close(event.episode, has_row=has_row)
        elif type(event) is EpisodeAbandoned:
            self.journal.close(event.episode, has_row=False)
        elif type(event) is Tick:
            self._sync_now_and_then()
        elif type(event) is RunStarted:
            self.journal.start()
        elif type(event) is Notice and event.text not in self.writer.manifest.notes:
            self.writer.manifest.notes.append(event.text)
        elif type(event) is RunEnded:
            self._finish(event)

    def _sync_now_and_then(self) -> None:
        if self._syncing and self._syncing.done():
            finished, self._syncing = self._syncing, None
            finished.result()
        if self.journal.fault:
            with self.writer.explained():
                raise self.journal.fault
        is_due = self._syncing is None and time.monotonic() - self._synced_at > _SYNC_SECONDS
        if is_due and (self._unsynced or self.journal.file.is_unsynced):
            self._unsynced = self.journal.file.is_unsynced = False
            self._synced_at, self._syncing = time.monotonic(), in_thread(self.writer.sync)

    def _finish(self, event: RunEnded) -> None:
        if self._syncing and not self._syncing.cancel():
            self._syncing.exception()  # Marks it as seen; `finish` syncs again.
        self.journal.end()
        manifest, error = self.writer.manifest, event.error
        manifest.state = event.state
        if error:
            manifest.error = redact(str(error) if isinstance(error, VfnbError) else describe(error))
        self.writer.finish(compact=self.supersedes and self._appended)


def warn_of_notices(event: Event) -> None:
    if type(event) is Notice and event.is_warning:
        # The user's filter may make warnings errors, but episodes in flight are paid for. The run saves the text.
        with contextlib.suppress(VfnbWarning):
            notify(event.text)


def warn_of_failure(event: Event) -> None:
    """For a background run with no display, whose error would otherwise be seen only by awaiting it."""
    if type(event) is RunEnded and event.error:
        warn_of_notices(Notice(f"A background run failed: {describe(event.error)}"))


class Launch:
    """A run that is ready to start: its scheduler, and its folder, which is locked."""

    def __init__(
        self, source: EpisodeSource, concurrency: int, writer: RunWriter, journal: Journal, *, supersedes: bool
    ) -> None:
        self.source, self.manifest = source, writer.manifest
        self.scheduler = Scheduler(source, concurrency)
        self.scheduler.subscribers += [Recorder(writer, journal, supersedes), warn_of_notices, self._explain_stall]
        self.saved = SavedRun(writer.path, writer.manifest, writer.unsaved)
        self._has_explained = False

    def _explain_stall(self, event: Event) -> None:
        """An episode that is cut off while it retries leaves no row, and so no error to say why the run stood still."""
        if type(event) is EpisodeAbandoned and not self._has_explained:
            failures = [trace.calls[-1].error for trace in event.episode.traces if trace.calls]
            if (failure := next(filter(None, failures), None)) and not self.scheduler.has_failed:
                self._has_explained = True
                self.scheduler.notify(f"When it stopped, calls to the model were failing: {failure.message}", False)

    def discard(self) -> None:
        for subscriber in self.scheduler.subscribers:
            subscriber(RunEnded("stopped" if self.scheduler.unstarted else "finished"))


class Discardable(Protocol):
    """What holds locked folders until it is run or discarded."""

    def discard(self) -> None: ...


Ready = TypeVar("Ready", bound=Discardable)


def open_journal(writer: RunWriter) -> Journal:
    """Call it once the run's rows are in order."""
    with writer.explained():
        return Journal(writer.path, Spending.of(SavedRun(writer.path, writer.manifest)))


async def prepare_off_loop(prepare: Callable[[threading.Event], Ready]) -> Ready:
    """Loading tasks or reading a large run can take minutes, and an interrupt must not wait for it."""
    abandoned = threading.Event()
    ready: concurrent.futures.Future[Ready] = concurrent.futures.Future()
    try:
        await in_thread(lambda: ready.set_result(prepare(abandoned)))
    except asyncio.CancelledError:
        abandoned.set()
        ready.add_done_callback(lambda _: ready.result().discard())
        raise
    return ready.result()


def checked_tags(tags: object) -> dict[str, Any]:
    """The tags as they are saved, which is without any key."""
    if tags is None:
        return {}
    if not (isinstance(tags, Mapping) and all(isinstance(name, str) for name in tags)):
        raise ConfigError(f'tags must be a dict of names and values, as in {{"step": 200}}, not {type(tags).__name__}.')

    def as_saved(value: Any) -> Any:
        if isinstance(value, dict):
            return {without_keys(name): as_saved(item) for name, item in value.items()}
        if isinstance(value, list):
            return [as_saved(item) for item in value]
        return without_keys(value) if isinstance(value, str) else value

    return dict(as_saved(jsonable(tags)))


@dataclass
class RunRequest:
    """The arguments of `Env.run`, checked."""

    model: Model
    n: int | None
    rollouts: int
    concurrency: int
    sampling: Mapping[str, Any] | None
    name: str | None
    output_dir: str | os.PathLike[str]
    resume: Resume
    retries: Any
    budget: Any
    executor: Executor | None = None
    reuse: Any = None
    tags: Any = None
    by_command: bool = field(default=False, kw_only=True)
    """Whether the Env is just what its config makes. In Python it may have been changed after it was loaded."""

    def __post_init__(self) -> None:
        checked_model(self.model)
        if self.resume not in (True, False, "force"):
            raise ConfigError(f'resume must be True, False or "force", not {self.resume!r}. The run goes in name=.')
        if self.resume and self.name is None:
            raise ConfigError('resume=True needs a name, by which to find the run again: name="baseline".')
        if not isinstance(self.executor, Executor | None):
            raise ConfigError(
                "executor must be vf.Processes(2), vf.Ray() or, for an env server, vf.Remote(server.address); "
                f"not {self.executor!r}."
            )
        self.reuse = None if self.reuse is None else SavedRun.of(self.reuse)
        self.tags = checked_tags(self.tags)
        self.n = None if self.n is None else whole_number(self.n, "n", least=1)
        self.rollouts = whole_number(self.rollouts, "rollouts", least=1)
        self.concurrency = whole_number(self.concurrency, "concurrency", least=1)
        self.retries = as_config(RetryConfig, self.retries, "retries")
        self.budget = None if self.budget is None else as_config(Budget, self.budget, "budget")

    def prepare(self, env_spec: EnvSpec, taskset: Taskset, abandoned: threading.Event) -> Launch:
        """Check everything, then take the run's directory. No model is called."""
        return self.launch(self.resolve(env_spec, taskset, abandoned), abandoned)

    def prepare_in_background(self, env_spec: EnvSpec, taskset: Taskset) -> tuple[Launch, bool]:
        """As `prepare`, but gives this very run if it is under way already. Also gives whether it is new."""
        prepared = self.resolve(env_spec, taskset, threading.Event())
        wanted = prepared.config, [slot for _, slot in prepared.plan]
        launch, running = _in_background.get(prepared.path, (None, None))
        if launch and running == wanted:
            self._tag(launch.manifest)
            return launch, False
        if launch:
            raise StorageError(
                f"The run {prepared.path.name!r} is still going, with other settings or code. Stop it first, with its "
                "Stop button or run.stop(), or choose another name."
            )
        launch = self.launch(prepared, threading.Event())

        def forget(event: Event) -> None:
            if type(event) is RunEnded:
                _in_background.pop(prepared.path, None)

        _in_background[prepared.path] = launch, wanted
        launch.scheduler.subscribers.insert(0, forget)
        return launch, True

    def resolve(self, env_spec: EnvSpec, taskset: Taskset, abandoned: threading.Event) -> PreparedRun:
        """Check all that can be checked without touching the disk."""
        path = run_path(self.output_dir, self.name, env_spec.name, self.model.name.rpartition("/")[2])
        if self.resume:
            adopt_versions(path)
        context = RunContext(env_spec.for_taskset(taskset), self.model, self.sampling)
        plan = make_plan(taskset, self.n, self.rollouts, context, abandoned)
        context.check()
        sampling = merge_sampling(self.model.sampling, self.sampling)
        about_model, model_gaps = model_keys(self.model)
        about_tasks, selection, task_gaps = task_keys(env_spec, taskset, self.n, plan.tasks)
        record = resolve_settings(context, self.model, capped_sampling(env_spec.agent, sampling)) | selection
        config = {
            **about_tasks,
            **about_model,
            "sampling": sampling,
            "num_rollouts": self.rollouts,
            "max_concurrent": self.concurrency,
            "retries": self.retries.model_dump(exclude_unset=True) or None,
            "budget": self.budget and self.budget.model_dump(),
            "output_dir": os.fspath(self.output_dir),
            "run": {"name": path.name},
            RECORD: record | {"by_command": self.by_command, "unsaved": task_gaps | model_gaps},
        }
        return PreparedRun(
            context, plan, self.model, self.sampling, self.retries, self.concurrency, path, jsonable(config)
        )

    def runner(self, prepared: PreparedRun) -> EpisodeRunner:
        return self.executor._runner(prepared) if self.executor else LocalRunner(prepared)

    def launch(self, prepared: PreparedRun, abandoned: threading.Event) -> Launch:
        context, runner = prepared.context, self.runner(prepared)
        writer = RunWriter(prepared.path)
        try:
            manifest = writer.saved_manifest() or layout.Manifest(name=writer.path.name)
            context.setups.count_edits(manifest.edits)
            found, before = ResumeState(), {}
            if any(item.name != layout.LOCK for item in writer.path.iterdir()):
                found = SavedEpisodes(writer, manifest).resume(prepared, self.resume, abandoned)
                before = layout.read_settings(writer.path).get(RECORD, {})
            reused = self._reused_run(prepared, manifest, found)
            manifest.caveats = list(dict.fromkeys([*manifest.caveats, *found.caveats, *found.moves]))
            manifest.versions |= context.versions.aliases
            self._tag(manifest)
            fresh: dict[str, Any] = {"name": writer.path.name, "state": "running", "error": None, "notes": []}
            fresh |= {"planned": len(prepared.plan), "is_resumed": bool(manifest.source)}
            settings = prepared.config | {RECORD: with_unselected_hooks(before, prepared.config[RECORD])}
            writer.begin(manifest.model_copy(update=fresh), settings, sections_of(context))
            journal = open_journal(writer)
        except BaseException:
            writer.close(tidy=True)
            raise
        source = NewEpisodes(prepared, runner, found, self.budget, writer.manifest, journal, reused, before)
        launch = Launch(source, self.concurrency, writer, journal, supersedes=bool(found.failed or found.to_rescore))
        for text in [*found.caveats, *found.warnings, *context.env_spec.redefinitions()]:
            launch.scheduler.notify(text)
        for text in [*found.moves, *found.notes]:
            launch.scheduler.notify(text, is_warning=False)
        return launch

    def _tag(self, manifest: layout.Manifest) -> None:
        manifest.tags = {name: value for name, value in (manifest.tags | self.tags).items() if value is not None}

    def _reused_run(self, prepared: PreparedRun, manifest: layout.Manifest, found: ResumeState) -> ReusedRun | None:
        """The run that `reuse` names, or else that an earlier start drew on. What is to be said goes in `found`."""
        source, owes = self.reuse, len(found.reused) + len(found.to_rescore) < len(prepared.plan)
        if source and source.path != prepared.path:
            manifest.reuse = os.path.relpath(source.path, prepared.path)
        elif owes and (earlier := manifest.reuse or (manifest.source and os.path.join("..", manifest.source))):
            path = (prepared.path / earlier).resolve()
            source = SavedRun.open(path) if is_run(path) else None
            if manifest.reuse and not source:
                found.warnings.append(f"{short_path(path)} is gone, so its replies cannot be reused. See reuse=.")
        if not (source and owes) or source.path == prepared.path:
            return None
        reused = ReusedRun(source, prepared)
        found.warnings += [f"No reply of {name} is reused, since {why}." for name, why in reused.other_models.items()]
        return reused

    def check_folder(self, prepared: PreparedRun) -> None:
        """Raise what `launch` would about the executor and the run's folder, and leave its rows as they are."""
        self.runner(prepared)
        refuse_if_foreign(prepared.path)
        if (prepared.path / layout.TRACES).exists():
            with contextlib.closing(RunWriter(prepared.path)) as writer:
                manifest = writer.saved_manifest() or layout.Manifest(name=writer.path.name)
                SavedEpisodes(writer, manifest).check(prepared.config[RECORD], self.resume)


@dataclass
class Breaker:
    """Finds a dead endpoint, by counting the different tasks that have failed since it last gave a reply."""

    _successes: int = 0
    _failed_tasks: set[tuple[str, int]] = field(default_factory=set)

    def check(self, slot: Slot, error: Error | None, successes: int) -> EndpointError | None:
        if error is None or error.type != ProviderError.__name__ or error.status_code is None:
            return None
        refused = error.status_code in REFUSED_REQUEST
        if refused and successes:
            return None
        if successes != self._successes:
            self._successes, self._failed_tasks = successes, set()
        self._failed_tasks.add(slot[:2])
        if len(self._failed_tasks) < (_TASKS_REFUSED_BEFORE_ANY_REPLY if refused else _TASKS_LOST_TO_THE_SERVER):
            return None
        fix = "Check the sampling settings and the dialect." if refused else "Check the server."
        message = f"{len(self._failed_tasks)} tasks in a row failed. The last: {error.message} {fix}"
        return EndpointError(message, error.status_code)


@dataclass
class JudgeBreaker:
    """Finds a signal whose judge has only ever been refused, before more is spent on episodes that it cannot score."""

    _have_scored: set[str] = field(default_factory=set)
    _refused_tasks: defaultdict[str, set[tuple[str, int]]] = field(default_factory=lambda: defaultdict(set))

    def check(self, episode: Episode) -> EndpointError | None:
        for trace in episode.traces:
            failures = {error.signal: error for error in trace.errors if error.signal and not error.retried}
            # A judge scores an empty reply with no call, which shows nothing of its endpoint.
            if "judge_calls" in trace.info or episode.other_replies:
                self._have_scored |= trace.signals.keys() - failures.keys()
            for key, error in failures.items():
                if key in self._have_scored or key not in trace.signals:
                    continue
                if error.type == EndpointError.__name__:
                    return EndpointError(f"A judge has given no reply. {error.message}", error.status_code)
                if error.type == ProviderError.__name__ and error.status_code in REFUSED_REQUEST:
                    self._refused_tasks[key].add(slot_of(episode)[:2])
                if len(self._refused_tasks[key]) >= _TASKS_REFUSED_BEFORE_ANY_REPLY:
                    message = f"A judge has given no reply. {error.message} Check its sampling settings."
                    return EndpointError(message, error.status_code)
        return None


@dataclass
class NewEpisodes(EpisodeSource):
    """The source of a run's episodes: those that it owes, made by `runner`."""

    prepared: PreparedRun
    runner: EpisodeRunner
    found: ResumeState
    budget: Budget | None
    manifest: layout.Manifest
    journal: Journal
    reused_run: ReusedRun | None
    saved_record: dict[str, Any]
    """That of the start before this one."""

    def __post_init__(self) -> None:
        self.spent = self.journal.spent
        self._keepers: dict[bool, BudgetKeeper] = {}
        """One for the episodes that are only scored again, which cost far less, and one for the rest."""
        self.context, self.plan = self.prepared.context, self.prepared.plan
        self._rescorer = self.runner if self.runner.can_rescore else LocalRunner(self.prepared)
        self.reused = list(self.found.reused.values())
        self.owed = len(self.plan) - len(self.reused)
        self.to_play = self.owed - len(self.found.to_rescore)
        self._saved_before = len(self.reused) + len(self.found.to_rescore)
        self._breakers: defaultdict[Model, Breaker] = defaultdict(Breaker)
        self._judge_breaker = JudgeBreaker()
        self._replies: Counter[str] = Counter()
        self._failed = 0
        self._finished = 0
        self.how_to_resume = f"run again with name={self.prepared.path.name!r} and resume=True"

    @contextlib.asynccontextmanager
    async def serving(self, scheduler: Scheduler) -> AsyncIterator[Iterator[Work]]:
        self._scheduler = scheduler
        if self.budget:
            keeper = functools.partial(BudgetKeeper, self.budget, self.journal, scheduler, self.how_to_resume)
            self._keepers = {True: keeper(knows_earlier=True), False: keeper(may_be_free=not self.found.has_judges)}
            self.journal.on_close = self._count
        async with sharing_connections(), contextlib.AsyncExitStack() as stack:
            stack.callback(self._say_what_went_wrong)
            if self.found.to_rescore and self._rescorer is not self.runner:
                await self._rescorer.open(stack, scheduler.notify, to_play=False)
            if self.to_play or (self.owed and self._rescorer is self.runner):
                await self.runner.open(stack, scheduler.notify, to_play=self.to_play > 0)
            yield stack.enter_context(contextlib.closing(self._work()))

    def admits(self, in_flight: int) -> bool:
        # Those that are only to be scored again come first.
        return not self._keepers or self._keepers[self._scheduler.unstarted <= self.to_play].admits(in_flight)

    def review(self, episode: Episode) -> bool:
        # An episode that an earlier start scored shows that its judges answer.
        if not self.reused and (refusal := self._judge_breaker.check(episode)) and self._scheduler.unstarted:
            way_on = f"The policy's replies are saved; mend the judge, and {self.how_to_resume}."
            self._scheduler.halt(EndpointError(f"{refusal} {way_on}", refusal.status_code), None)
        if slot_of(episode) in self.found.to_rescore:
            return True
        self._replies.update(_replies(episode))
        if episode.ok:
            self._explain_missing_rewards(episode)
        if episode.ok or episode.status != "failed":
            self._finished += 1
            return True
        self._failed += 1
        self._last_failure = episode.last_error
        for trace in episode.traces:
            if trace.status == "failed" and self._scheduler.unstarted and not self.runner.fatal:
                self._check_endpoint(slot_of(episode), trace)
        fatal = self.runner.fatal
        if fatal is None:
            return True
        way_on = f" Finished episodes are saved; {self.how_to_resume}." if self.reused or self._finished else ""
        patience = None if fatal.status_code in _STILL_ANSWERING else _PATIENCE_WITH_A_DEAD_ENDPOINT
        self._scheduler.halt(EndpointError(f"{fatal}{way_on}", fatal.status_code), patience)
        # Only the endpoint is at fault, so an episode that it never spoke in is simply still owed.
        return any(trace.num_turns for trace in episode.traces)

    def _check_endpoint(self, slot: Slot, trace: Trace) -> None:
        model = self.context.role_settings(trace.agent.name)[1]
        if model is None:
            return
        replies = self._replies + Counter(
            name for live in self._scheduler.in_flight.values() for name in _replies(live)
        )
        successes = sum(n for name, n in replies.items() if self.context.role_settings(name)[1] is model)
        # What an earlier start saved also shows that the endpoint takes these requests.
        if fatal := self._breakers[model].check(slot, trace.last_error, self._saved_before + successes):
            self.runner.give_up(trace.agent.name, fatal)

    def _explain_missing_rewards(self, episode: Episode) -> None:
        for trace in episode.traces:
            if not trace.rewards and trace.agent.trainable and trace.dropped is None and episode.status == "unscored":
                cause = "no reward applied to them. A replay or resume with one scores them"
                if stop := trace.info.get("scoring_skipped"):
                    cause = f"the stop {stop} skips scoring"
                elif len(episode.traces) > 1:
                    cause = (
                        f"no reward applied to the role {trace.agent.name}. If it is only a helper, set trainable=False"
                    )
                self._scheduler.notify(f"Some episodes are unscored because {cause}.", is_warning=False)

    def _count(self, episode: Episode, paid: Spent) -> None:
        self._keepers[slot_of(episode) not in self.found.to_rescore].count(episode, paid)

    def _say_what_went_wrong(self) -> None:
        if self._failed and not self._finished and not self.runner.fatal:
            which = "new episode" if self._saved_before else "episode"
            self._scheduler.notify(
                f"No {which} finished: {count(self._failed, 'episode')} failed. {self._last_failure}"
            )
        self.manifest.versions |= self.context.versions.aliases
        for key, names in self.context.versions.edited.items():
            kind, what = key.partition("/")[0], ", ".join(names) or "Something"
            if key in self.context.versions.table("functions"):
                continue  # A function Model is the same for as long as its code is.
            change = f"{what}, which the {in_words(key)} reads, changed during the run. Unless it did that itself,"
            if kind in ("reward", "metric"):
                self.manifest.edits[key] = self.manifest.edits.get(key, 0) + 1
                text = f"{change} its scores come from two versions. To score them all again, {self.how_to_resume}."
            else:
                text = f"{change} the episodes come from two versions. Run under another name with reuse= to be sure."
                self.manifest.caveats.append(text)
            self._scheduler.notify(text)

    def _work(self) -> Generator[Work, None, None]:
        found, open_journal = self.found, self.journal.open
        env, run = EnvRef(id=self.context.env_spec.name), RunRef(id=self.manifest.id, name=self.manifest.name)
        with contextlib.ExitStack() as stack:
            reused_for = stack.enter_context(self.reused_run.opened()) if self.reused_run else lambda slot: ()
            if found.to_rescore or found.failed:
                entries, load = stack.enter_context(SavedRun(self.prepared.path, self.manifest).snapshot())
                rows = {entry.slot: entry for entry in entries}
            for task, slot in (item for item in self.plan if item[1] in found.to_rescore) if found.to_rescore else ():
                episode = load(rows[slot])
                episode.spent = spent_on(episode)
                journal = open_journal(slot, episode, (), judge_replies(episode), is_new=False)
                yield episode, self._rescorer.rescore(task, journal)
            for task, slot in self._owed_slots():
                record, (_, occurrence, rollout, _) = task_record(task), slot
                episode = Episode(env=env, run=run, task=record, occurrence=occurrence, rollout=rollout, spent=Spent())
                in_row = []
                if slot in found.failed:
                    failed = load(rows[slot])
                    episode.spent = spent_on(failed)
                    in_row = saved_replies(failed, functools.partial(saved_model_digest, self.saved_record))
                journal = open_journal(
                    slot, episode, reused_for(slot), in_row, is_new=True, from_scratch=slot in found.from_scratch
                )
                yield episode, self.runner.play(task, journal)

    def _owed_slots(self) -> Iterator[tuple[AnyTask, Slot]]:
        """Those that failed before come last, so that a few hopeless tasks cannot stop the run again and again."""
        present = {*self.found.reused, *self.found.to_rescore, *self.found.failed}
        yield from (item for item in self.plan if item[1] not in present)
        yield from (item for item in self.plan if item[1] in self.found.failed)


def _replies(episode: Episode) -> list[str]:
    return [trace.agent.name for trace in episode.traces for call in trace.calls if call.node is not None]
