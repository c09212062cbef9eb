"""A replay: a saved run scored again into a new one, with no call to the policy."""

import contextlib
import itertools
import os
import threading
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Awaitable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import ValidationError

from vfnb.engine.inheritance import Inheritance
from vfnb.engine.launch import Launch
from vfnb.engine.resume import SavedEpisodes
from vfnb.engine.runner import Abandoned
from vfnb.engine.scheduler import EpisodeSource, Scheduler
from vfnb.engine.settings import replayed_config
from vfnb.models.model import sharing_connections
from vfnb.records.config import explain
from vfnb.records.episode import Episode, RunRef, slot_of
from vfnb.records.errors import ConfigError
from vfnb.records.state import restore_state
from vfnb.records.task_data import FRAMEWORK_FIELDS, RowData, prompt_identity, to_json
from vfnb.records.trace import INHERITED, Trace, has_whole_transcript, new_id
from vfnb.rollout.context import EnvSpec, RunContext
from vfnb.rollout.rescoring import Assigned, agent_tasks, cannot_rebuild, rescore_episode, update_roles
from vfnb.rollout.rollout import AgentTask
from vfnb.scoring.scorer import put_back, scores_of, unfinished
from vfnb.scoring.signal import as_signals
from vfnb.store import layout
from vfnb.store.foreign_folder import plugged_rewards
from vfnb.store.foreign_rows import UNKNOWN_TASK_IDX
from vfnb.store.reader import Entry, Row
from vfnb.store.saved_run import SavedRun
from vfnb.store.writer import RunWriter, run_path
from vfnb.support.text import count
from vfnb.tasks.selection import AnyTask
from vfnb.tasks.task import Task, copy_with, task_record
from vfnb.tasks.taskset import Taskset, whole_number

Only = Literal["all", "unscored"]
Tasks = Literal["saved", "current"]


def match_tasks(
    saved: dict[str, Row], taskset: Taskset, abandoned: threading.Event, *, use_edited: bool
) -> tuple[dict[str, AnyTask], int]:
    """The Env's own task for each saved hash, since it holds values that JSON changed; else one built from the record.

    Also counts the saved tasks of which the Env holds an edited copy: the same prompt with other fields.
    """
    if not saved:
        return {}, 0
    tasks: dict[str, AnyTask] = {}
    others: list[AnyTask] = []
    for task in taskset if taskset.bounded else taskset.take(1 + max(data.get("idx", 0) for data in saved.values())):
        if abandoned.is_set():
            raise Abandoned
        if task.hash in saved:
            tasks.setdefault(task.hash, task)
        else:
            others.append(task)
        if len(tasks) == len(saved):
            return tasks, 0
    by_prompt: defaultdict[str, dict[str, AnyTask]] = defaultdict(dict)
    for task in others:
        by_prompt[prompt_identity(to_json(task.data))].setdefault(task.hash, task)
    unmatched = {key: prompt_identity(data) for key, data in saved.items() if key not in tasks}
    claims = Counter(unmatched.values())
    model_task = next(iter(taskset), None) or Task(RowData())
    for key, prompt in unmatched.items():
        copies = list(by_prompt[prompt].values())
        if use_edited and (len(copies) != 1 or claims[prompt] != 1):
            fault = "several tasks share its prompt" if copies else "this Env has no task with its prompt"
            raise ConfigError(
                f"Saved task {saved[key].get('idx')} has no current form: {fault}. Leave it out with run.filter."
            )
        tasks[key] = copies[0] if use_edited else _rebuild(model_task, saved[key], key)
    return tasks, sum(bool(by_prompt[prompt]) for prompt in unmatched.values())


def with_omitted_nulls(saved: dict[str, Row]) -> dict[str, Row]:
    """verifiers leaves out a field that is None, and a reward may ask for it. The other tasks show what there was."""
    nulls = {name: None for data in saved.values() for name in data if name not in FRAMEWORK_FIELDS}
    return {key: nulls | data for key, data in saved.items()}


def _rebuild(model_task: AnyTask, data: Row, saved_hash: str) -> AnyTask:
    kind = RowData if type(model_task) is Task else type(model_task.data)
    try:
        return copy_with(model_task, kind.model_validate(data), saved_hash)
    except ValidationError as error:
        raise ConfigError(
            f"Saved task {data.get('idx')} does not fit this Env's {kind.__name__}: {explain(error)}. "
            "Replay with the Env that made the run."
        ) from None


@dataclass
class ReplayRequest:
    """The arguments of `Env.replay`, checked."""

    source: SavedRun
    rewards: Any
    only: Only
    tasks: Tasks
    repeats: int
    concurrency: int
    name: str | None
    output_dir: str | os.PathLike[str] | None

    def __post_init__(self) -> None:
        if self.only not in ("all", "unscored"):
            raise ConfigError(f'only must be "all" or "unscored", not {self.only!r}.')
        if self.tasks not in ("saved", "current"):
            raise ConfigError(f'tasks must be "saved" or "current", not {self.tasks!r}.')
        self.repeats = whole_number(self.repeats, "repeats", least=1)
        if self.only == "unscored" and (self.tasks == "current" or self.rewards is not None or self.repeats > 1):
            raise ConfigError(
                'only="unscored" cannot be combined with rewards=, tasks="current" or repeats=: it copies the scores '
                "that there are, so the run would mix two ways of scoring."
            )
        self.concurrency = whole_number(self.concurrency, "concurrency", least=1)

    def prepare(self, env_spec: EnvSpec, taskset: Taskset, abandoned: threading.Event) -> Launch:
        scoring = env_spec if self.rewards is None else env_spec.with_rewards(as_signals(self.rewards, "reward"))
        context = RunContext(scoring.for_taskset(taskset))
        context.check()
        saved_tasks: dict[str, Row] = {}
        entries = self.source.collect(lambda row, entry: _note_task(row, entry, saved_tasks))
        if not entries:
            raise ConfigError(f"{self.source.path} has no episodes to replay.")
        # Repeats are not rollouts, so scoring afresh starts from one copy of each transcript.
        copies = self.source.manifest().repeats if self.only == "unscored" else 1
        if self.only == "all":
            entries = [next(same) for _, same in itertools.groupby(entries, lambda entry: entry.slot[:3])]
        if self.source.foreign:
            saved_tasks = with_omitted_nulls(saved_tasks)
        tasks, edited = match_tasks(saved_tasks, taskset, abandoned, use_edited=self.tasks == "current")
        for task in tasks.values():
            context.setups.of(task).scorer.check(task.data)
        writer = self._begin(context, len(entries) * self.repeats, copies * self.repeats)
        run = RunRef(id=writer.manifest.id, name=writer.manifest.name)
        scheduler = Scheduler(
            ReplayedEpisodes(self.source, entries, tasks, context, self.only, self.repeats, run), self.concurrency
        )
        if edited and self.tasks == "saved":
            scheduler.notify(
                f"This Env has other fields for {count(edited, 'saved task')} with the same prompt. The saved fields "
                'were used; pass tasks="current" to use the Env\'s.'
            )
        for text in env_spec.redefinitions() if self.rewards is None else ():
            scheduler.notify(text)
        return Launch.of(scheduler, writer)

    def _begin(self, context: RunContext, rows: int, repeats: int) -> RunWriter:
        source, source_folder = self.source.path, self.source.path.parent
        usual = "runs" if self.source.foreign else source_folder
        output_dir = usual if self.output_dir is None else self.output_dir
        path = run_path(output_dir, self.name, *source.name.split("--")[:2], "replay")
        if path == source or (self.source.foreign and path.is_relative_to(source)):
            raise ConfigError(
                "A replay makes a new run and leaves its source untouched. Choose another name or output_dir."
            )
        config = self.source.settings()
        if output_dir is source_folder:
            # As the user wrote it, so that a run that is shared does not name a folder of this machine.
            output_dir = config.get("output_dir", output_dir)
        settings = replayed_config(config, context, str(output_dir), path.name)
        writer = RunWriter(path)
        try:
            before = self.source.manifest()
            planned = max(rows, self.source.planned() // before.repeats * repeats)
            manifest = layout.Manifest(
                name=path.name, source=source.name, planned=planned, repeats=repeats, caveats=before.caveats
            )
            SavedEpisodes(writer, manifest.id).refuse_if_any()
            writer.rewrite(kept=())
            writer.begin(manifest, settings)
        except BaseException:
            writer.close(tidy=True)
            raise
        return writer


def _note_task(row: Row, entry: Entry, tasks: dict[str, Row]) -> Entry:
    if entry.task_idx != UNKNOWN_TASK_IDX:
        tasks.setdefault(entry.slot.hash, row["task"]["data"])
    return entry


def _give_task(episode: Episode, task: AnyTask, assigned: Assigned) -> None:
    """The Env's task holds values that JSON changed, and may be a corrected one."""
    is_corrected = task.hash != slot_of(episode).hash
    if is_corrected:
        episode.task = task_record(task)
    episode.task.data = task.data
    for trace, agent_task in assigned:
        if trace.task.origin is None:
            trace.task = episode.task
        elif agent_task and is_corrected and trace.task.origin == "derived":
            trace.task = task_record(agent_task.task).model_copy(update={"origin": "derived"})


@dataclass
class ReplayedEpisodes(EpisodeSource):
    """The source of a replay's episodes: those of a saved run, each scored again."""

    source: SavedRun
    entries: list[Entry]
    tasks: dict[str, AnyTask]
    context: RunContext
    only: Only
    repeats: int
    run: RunRef
    _carried: Counter[str] = field(default_factory=Counter)

    def __post_init__(self) -> None:
        self.owed = len(self.entries) * self.repeats
        self._unfinished: set[str] = set()
        self._inheritance = Inheritance(self.context, plugged_rewards(self.source.settings()), self._carried)

    @contextlib.asynccontextmanager
    async def serving(self, scheduler: Scheduler) -> AsyncIterator[Iterator[tuple[Episode, Awaitable[None]]]]:
        async with contextlib.AsyncExitStack() as stack:
            entries, load = stack.enter_context(self.source.snapshot())
            await stack.enter_async_context(sharing_connections())
            await self.context.open(stack, scheduler.notify, to_play=False)
            # A live source may have grown or been compacted since it was checked.
            current = {entry.slot: entry for entry in entries}
            copies = itertools.product(self.entries, range(self.repeats))
            yield (self._work(load(current[entry.slot]), repeat) for entry, repeat in copies if entry.slot in current)
        for name, traces in self._carried.items():
            scheduler.notify(
                f"The reward {name} was not worked out again for {count(traces, 'trace')}: old scores carried over."
            )
        for text in self._inheritance.notices():
            scheduler.notify(text)

    def review(self, episode: Episode) -> bool:
        """One that a stop cut short may still hold the source's scores, and the source has its transcript."""
        return episode.id not in self._unfinished

    def _work(self, episode: Episode, repeat: int) -> tuple[Episode, Awaitable[None]]:
        if self.only == "all":
            episode.repeat = repeat if self.repeats > 1 else None
        if repeat:
            episode.id = new_id()
            for trace in episode.traces:
                trace.id = new_id()
        self._unfinished.add(episode.id)
        episode.run = self.run
        return episode, self._rescore(episode)

    async def _rescore(self, episode: Episode) -> None:
        if slot_of(episode).hash in self.tasks:
            await self._rescore_episode(self.tasks[slot_of(episode).hash], episode)
        self._unfinished.discard(episode.id)

    async def _rescore_episode(self, task: AnyTask, episode: Episode) -> None:
        finalizer = self.context.finalizer
        if task.hash == slot_of(episode).hash and task.data.idx != episode.task.data.idx:
            task = task.with_data(idx=episode.task.data.idx)
        assigned = list(agent_tasks(self.context, task, episode))
        _give_task(episode, task, assigned)
        update_roles(self.context, episode)
        is_final = episode.finalized or (
            finalizer.version and any(INHERITED in item.signals for item in episode.traces)
        )
        if self.only == "unscored" and is_final and episode.status != "unscored":
            is_current = all(item.task_setup.scorer.is_current(trace) for trace, item in assigned if item)
            if not is_current or episode.finalized != finalizer.version:
                for trace in episode.traces:
                    self._mark_carried(trace, list(trace.rewards))
            return
        if episode.finalized and not finalizer.version:
            self.context.warn("The run's flow had a finalize and this Env's has none, so what that gave is left out.")
        await rescore_episode(self.context, task, episode, self._rescore_any, assigned)

    async def _rescore_any(self, context: RunContext, agent_task: AgentTask | None, trace: Trace) -> None:
        if agent_task is None:
            context.warn(cannot_rebuild(trace))
            self._mark_carried(trace, list(trace.rewards))
        elif has_whole_transcript(trace):
            rescore = self._rescore_inherited if INHERITED in trace.signals else self._rescore_trace
            await rescore(agent_task, trace)

    async def _rescore_trace(self, agent_task: AgentTask, trace: Trace) -> None:
        task_setup, scorer = agent_task.task_setup, agent_task.task_setup.scorer
        scorer.reweight(trace)
        if self.only == "unscored" and trace.status != "unscored":
            stale = [trace.signals[key] for key in scorer.outdated(trace) if key in trace.signals]
            self._mark_carried(trace, [name for run in stale for name in run.rewards])
            trace.state = restore_state(task_setup.for_role(trace.agent.name).state_type, trace.saved_state)
            return
        if trace.timing.scoring.start and len(trace.rewards) > sum(len(run.rewards) for run in trace.signals.values()):
            self._settle_hook_rewards(trace)
        failed = unfinished(trace)
        at_risk = [key for key, bound in scorer.signals.items() if bound.reaches_state or bound.arguments.uses_sandbox]
        before = {key: scores_of(trace, key) for key in at_risk if key in trace.signals and key not in failed}
        keys = list(trace.signals) if self.only == "all" else [*failed, *scorer.outdated(trace)]
        grader = self.context.agent_context(trace.agent.name).grader
        for key in before.keys() & await grader.regrade(task_setup, agent_task.task, trace, keys):
            put_back(trace, key, before[key])
            self._mark_carried(trace, before[key].run.rewards)
            scorer.settle(trace)

    async def _rescore_inherited(self, agent_task: AgentTask, trace: Trace) -> None:
        # What verifiers' finalize gave cannot be told from the rest, so none of it may be there when ours runs.
        only_missing = self.only == "unscored" and not self.context.flow._judges_attempts
        if only_missing and trace.status != "unscored":
            self._mark_carried(trace, trace.signals[INHERITED].rewards)
            self._inheritance.hide_state(agent_task, trace)
        else:
            await self._inheritance.rescore(agent_task, trace, only_missing=only_missing)

    def _settle_hook_rewards(self, trace: Trace) -> None:
        """Hooks and flows are not run again, so what they recorded is carried over, unless rewards are replaced."""
        owned = {name for run in trace.signals.values() for name in run.rewards}
        from_hooks = [name for name in trace.rewards if name not in owned]
        if self.context.env_spec.replace_rewards and trace.task.origin != "flow":
            trace.rewards = {name: reward for name, reward in trace.rewards.items() if name in owned}
        else:
            self._mark_carried(trace, from_hooks)

    def _mark_carried(self, trace: Trace, names: list[str]) -> None:
        for name in names:
            if old := trace.rewards.get(name):
                trace.rewards[name] = old.model_copy(update={"carried_over": True})
                self._carried[name] += 1
