"""From the arguments of `Env.run` to a scheduler that saves what it makes."""

import asyncio
import concurrent.futures
import contextlib
import os
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from vfnb.engine.episodes import NewEpisodes
from vfnb.engine.resume import Resume, ResumeState, SavedEpisodes
from vfnb.engine.runner import Budget, EpisodeRunner, Executor, LocalRunner, PreparedRun, make_plan
from vfnb.engine.scheduler import EpisodeEnded, Event, Notice, RunEnded, Scheduler, Tick
from vfnb.engine.settings import MOVED, RECORD, model_keys, resolve_settings, task_keys
from vfnb.models.model import Model, checked_model
from vfnb.records.config import RetryConfig, as_config, merge_sampling
from vfnb.records.episode import to_row
from vfnb.records.errors import ConfigError, VfnbError, VfnbWarning, describe, notify
from vfnb.rollout.config import capped_sampling
from vfnb.rollout.context import EnvSpec, RunContext
from vfnb.store import layout
from vfnb.store.saved_run import SavedRun
from vfnb.store.writer import RunWriter, refuse_if_foreign, run_path
from vfnb.support.concurrency import in_thread
from vfnb.support.jsonable import jsonable
from vfnb.support.text import redact
from vfnb.tasks.taskset import Taskset, whole_number

_SYNC_SECONDS = 1.0


class Recorder:
    """Writes a run's events to its folder. With `supersedes`, rows replace earlier ones, and the file is compacted."""

    def __init__(self, writer: RunWriter, *, supersedes: bool) -> None:
        self._writer = writer
        self._supersedes = supersedes
        self._appended = False
        self._unsynced = False
        self._synced_at = time.monotonic()
        self._syncing: asyncio.Future[None] | None = None

    def __call__(self, event: Event) -> None:
        if type(event) is EpisodeEnded:
            self._appended = self._unsynced = True
            self._writer.append(event.row or to_row(event.episode))
        elif type(event) is Tick:
            self._sync_now_and_then()
        elif type(event) is Notice and event.text not in self._writer.manifest.notes:
            self._writer.manifest.notes.append(event.text)
        elif type(event) is RunEnded:
            self._finish(event)

    def _sync_now_and_then(self) -> None:
        if self._syncing and self._syncing.done():
            finished, self._syncing = self._syncing, None
            finished.result()
        if self._unsynced and self._syncing is None and time.monotonic() - self._synced_at > _SYNC_SECONDS:
            self._unsynced, self._synced_at = False, time.monotonic()
            self._syncing = in_thread(self._writer.sync)

    def _finish(self, event: RunEnded) -> None:
        if self._syncing and not self._syncing.cancel():
            self._syncing.exception()  # Marks it as seen; `finish` syncs again.
        manifest, error = self._writer.manifest, event.error
        manifest.state = event.state
        if error:
            manifest.error = redact(str(error) if isinstance(error, VfnbError) else describe(error))
        self._writer.finish(compact=self._supersedes and self._appended)


def warn_of_notices(event: Event) -> None:
    if type(event) is Notice and event.is_warning:
        _warn(event.text)


def warn_of_failure(event: Event) -> None:
    """For a background run with no display, whose error would otherwise be seen only by awaiting it."""
    if type(event) is RunEnded and event.error:
        _warn(f"A background run failed: {describe(event.error)}")


def _warn(text: str) -> None:
    # The user's filter may make warnings errors, but episodes in flight are paid for. The text is saved with the run.
    with contextlib.suppress(VfnbWarning):
        notify(text)


@dataclass
class Launch:
    """A run that is ready to start: its scheduler, and its folder, which is locked."""

    scheduler: Scheduler
    saved: SavedRun

    @classmethod
    def of(cls, scheduler: Scheduler, writer: RunWriter, *, supersedes: bool = False) -> "Launch":
        scheduler.subscribers += [Recorder(writer, supersedes=supersedes), warn_of_notices]
        return cls(scheduler, SavedRun(writer.path, writer.manifest, writer.unsaved))

    def discard(self) -> None:
        for subscriber in self.scheduler.subscribers:
            subscriber(RunEnded("stopped"))


async def prepare_off_loop(prepare: Callable[[threading.Event], Launch]) -> Launch:
    """Loading tasks or reading a large run can take minutes, and an interrupt must not wait for it."""
    abandoned = threading.Event()
    ready: concurrent.futures.Future[Launch] = concurrent.futures.Future()
    try:
        await in_thread(lambda: ready.set_result(prepare(abandoned)))
    except asyncio.CancelledError:
        abandoned.set()
        ready.add_done_callback(lambda _: ready.result().discard())
        raise
    return ready.result()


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
        self.n = None if self.n is None else whole_number(self.n, "n", least=1)
        self.rollouts = whole_number(self.rollouts, "rollouts", least=1)
        self.concurrency = whole_number(self.concurrency, "concurrency", least=1)
        self.retries = as_config(RetryConfig, self.retries, "retries")
        self.budget = None if self.budget is None else as_config(Budget, self.budget, "budget")

    def prepare(self, env_spec: EnvSpec, taskset: Taskset, abandoned: threading.Event) -> Launch:
        """Check everything, then take the run's directory. No model is called."""
        return self.launch(self.resolve(env_spec, taskset, abandoned), abandoned)

    def resolve(self, env_spec: EnvSpec, taskset: Taskset, abandoned: threading.Event) -> PreparedRun:
        """Check all that can be checked without touching the disk."""
        context = RunContext(env_spec.for_taskset(taskset), self.model, self.sampling)
        plan = make_plan(taskset, self.n, self.rollouts, context, abandoned)
        context.check()
        path = run_path(self.output_dir, self.name, env_spec.name, self.model.name.rpartition("/")[2])
        sampling = merge_sampling(self.model.sampling, self.sampling)
        about_model, model_gaps = model_keys(self.model)
        about_tasks, task_record, task_gaps = task_keys(env_spec, taskset, self.n, plan.tasks)
        record = resolve_settings(context, self.model, capped_sampling(env_spec.agent, sampling)) | task_record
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
        """Raises ConfigError for what cannot run on the executor."""
        return self.executor._runner(prepared) if self.executor else LocalRunner(prepared)

    def launch(self, prepared: PreparedRun, abandoned: threading.Event) -> Launch:
        context, plan, settings, runner = prepared.context, prepared.plan, prepared.config, self.runner(prepared)
        writer = RunWriter(prepared.path)
        try:
            manifest = writer.saved_manifest() or layout.Manifest(name=writer.path.name)
            context.setups.count_edits(manifest.edits)
            found = ResumeState()
            if any(item.name != layout.LOCK for item in writer.path.iterdir()):
                found = SavedEpisodes(writer, manifest.id).resume(prepared, self.resume, abandoned)
            manifest.caveats += found.caveats
            fresh = {"name": writer.path.name, "state": "running", "planned": len(plan), "error": None, "notes": []}
            writer.begin(manifest.model_copy(update=fresh), settings)
        except BaseException:
            writer.close(tidy=True)
            raise
        source = NewEpisodes(prepared, runner, found, self.budget, writer.manifest, writer.path)
        scheduler = Scheduler(source, self.concurrency)
        for text in [*found.caveats, *found.warnings, *context.env_spec.redefinitions()]:
            scheduler.notify(text, is_warning=not text.startswith(MOVED))
        for text in found.notes:
            scheduler.notify(text, is_warning=False)
        return Launch.of(scheduler, writer, supersedes=bool(found.failed or found.to_rescore))

    def check_folder(self, prepared: PreparedRun) -> None:
        """Raise what `launch` would about the executor and the run's folder, and leave its rows as they are."""
        self.runner(prepared)
        refuse_if_foreign(prepared.path)
        if (prepared.path / layout.TRACES).exists():
            with contextlib.closing(RunWriter(prepared.path)) as writer:
                manifest = writer.saved_manifest() or layout.Manifest(name=writer.path.name)
                SavedEpisodes(writer, manifest.id).check(prepared.config[RECORD], self.resume)
