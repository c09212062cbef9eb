"""A replay: a saved run scored again into a new one, with no call to the policy."""

import contextlib
import functools
import itertools
import os
import threading
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NoReturn

from pydantic import ValidationError

from vfnb.engine.budget import Budget, BudgetKeeper
from vfnb.engine.journal import Journal
from vfnb.engine.launch import Launch, open_journal
from vfnb.engine.provenance import SCORING, sections_of
from vfnb.engine.recheck import changed_signals
from vfnb.engine.resume import SavedEpisodes, adopt_versions
from vfnb.engine.runner import Abandoned
from vfnb.engine.scheduler import EpisodeSource, Scheduler, Work
from vfnb.engine.settings import RECORD, in_words, replayed_config, scoring_differences
from vfnb.models.journal import SlotJournal, judge_replies
from vfnb.models.model import sharing_connections
from vfnb.records.calls import Spent
from vfnb.records.config import as_config, explain
from vfnb.records.episode import Episode, RunRef, Slot
from vfnb.records.errors import ConfigError, ResumeError
from vfnb.records.state import State, StateNotSaved, restore_state
from vfnb.records.task_data import FRAMEWORK_FIELDS, RowData, prompt_identity, to_json, with_episode_fields
from vfnb.records.trace import INHERITED, Reward, SignalRun, Trace, has_whole_transcript, new_id
from vfnb.rollout.context import EnvSpec, RunContext
from vfnb.rollout.flows.base import SingleAgent
from vfnb.rollout.grading import TaskCopy
from vfnb.rollout.rescoring import Assigned, agent_tasks, cannot_rebuild, rescore_episode, update_roles
from vfnb.rollout.rollout import AgentTask
from vfnb.scoring.scorer import BoundSignal, forget, put_back, scores_of, unfinished
from vfnb.scoring.signal import as_signals
from vfnb.store import layout
from vfnb.store.foreign_folder import plugged_rewards
from vfnb.store.foreign_rows import UNKNOWN_TASK_IDX, WEIGHTS_FOLDED_IN
from vfnb.store.journal import spent_on
from vfnb.store.labels import copy_labels
from vfnb.store.reader import Entry, Row
from vfnb.store.saved_run import SavedRun
from vfnb.store.source import read_sections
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
    budget: Any = None
    resume: bool = False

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
        self.budget = None if self.budget is None else as_config(Budget, self.budget, "budget")
        if self.resume not in (True, False) or (self.resume and self.name is None):
            raise ConfigError('A replay is resumed with resume=True and its name, such as name="rescored".')

    def prepare(self, env_spec: EnvSpec, taskset: Taskset, abandoned: threading.Event) -> Launch:
        if self.rewards is not None:
            env_spec = replace(env_spec, rewards=as_signals(self.rewards, "reward"), replace_rewards=True)
        path = self._path()
        if self.resume:
            adopt_versions(path)
        context = RunContext(env_spec.for_taskset(taskset))
        context.check()
        saved_tasks: dict[str, Row] = {}
        fields: dict[str, Row] = {}
        entries = self.source.collect(lambda row, entry: _note_task(row, entry, saved_tasks, fields))
        if not entries:
            raise ConfigError(f"{self.source.path} has no episodes to replay.")
        # Repeats are not rollouts, so scoring afresh starts from one copy of each transcript.
        copies = self.source.manifest().repeats if self.only == "unscored" else 1
        if self.only == "all":
            entries = [next(same) for _, same in itertools.groupby(entries, lambda entry: entry.slot[:3])]
        if self.source.foreign:
            saved_tasks = with_omitted_nulls(saved_tasks)
        tasks, edited = match_tasks(saved_tasks, taskset, abandoned, use_edited=self.tasks == "current")
        for digest, task in tasks.items():
            context.setups.of(task).scorer.check(with_episode_fields(task.data, fields.get(digest)))
        source = self.source.manifest()
        planned = max(len(entries), self.source.planned() // source.repeats * copies) * self.repeats
        manifest = layout.Manifest(name=path.name, source=self.source.path.name, caveats=source.caveats)
        manifest.planned, manifest.repeats = planned, copies * self.repeats
        writer = RunWriter(path)
        try:
            self._begin(writer, manifest, context, tasks, abandoned)
            journal = open_journal(writer)
            episodes = ReplayedEpisodes(self, entries, tasks, context, SavedRun(path, writer.manifest), journal)
        except BaseException:
            writer.close(tidy=True)
            raise
        launch = Launch(episodes, self.concurrency, writer, journal, supersedes=bool(episodes.unscored))
        if edited and self.tasks == "saved":
            launch.scheduler.notify(
                f"This Env has other fields for {count(edited, 'saved task')} with the same prompt. The saved fields "
                'were used; pass tasks="current" to use the Env\'s.'
            )
        for text in env_spec.redefinitions() if self.rewards is None else ():
            launch.scheduler.notify(text)
        return launch

    def _output_dir(self) -> str | os.PathLike[str]:
        usual = "runs" if self.source.foreign else self.source.path.parent
        return usual if self.output_dir is None else self.output_dir

    def _path(self) -> Path:
        source = self.source.path
        path = run_path(self._output_dir(), self.name, *source.name.split("--")[:2], "replay")
        if path == source or (self.source.foreign and path.is_relative_to(source)):
            raise ConfigError(
                "A replay makes a new run and leaves its source untouched. Choose another name or output_dir."
            )
        return path

    def _begin(
        self,
        writer: RunWriter,
        manifest: layout.Manifest,
        context: RunContext,
        tasks: dict[str, AnyTask],
        abandoned: threading.Event,
    ) -> None:
        config, output_dir = self.source.settings(), self._output_dir()
        if self.output_dir is None and not self.source.foreign:
            # As the user wrote it, so that a run that is shared does not name a folder of this machine.
            output_dir = config.get("output_dir", output_dir)
        settings = replayed_config(config, context, str(output_dir), writer.path.name)
        settings[RECORD].pop("scan", None)
        settings[RECORD]["replay"] = {"source": self.source.manifest().id, "only": self.only, "tasks": self.tasks}
        earlier, saved = writer.saved_manifest(), SavedRun(writer.path, manifest)
        if not (self.resume and earlier):
            SavedEpisodes(writer, manifest).refuse_if_any("choose another name", "pass resume=True to continue it")
        elif saved.entries():
            if changes := self._differences(saved, earlier, manifest, settings[RECORD]) or [
                f"the {in_words(key)} now gives other scores" for key in _recheck(saved, context, tasks, abandoned)
            ]:
                listed = "".join(f"\n  {change}" for change in changes)
                raise ResumeError(
                    f"Replay {writer.path.name!r} cannot be resumed, because its settings differ:{listed}\n"
                    "Restore them, or replay under another name."
                )
            manifest.id, manifest.created, manifest.versions = earlier.id, earlier.created, earlier.versions
        writer.rewrite(kept={entry.offset for entry in saved.entries()})
        manifest.versions |= context.versions.aliases
        played_by = {
            title: one for title, one in read_sections(self.source.path).items() if not title.startswith(SCORING)
        }
        writer.begin(manifest, settings, played_by | sections_of(context, only_scoring=True))
        copy_labels(self.source, writer.path)

    def _differences(self, saved: SavedRun, earlier: layout.Manifest, now: layout.Manifest, record: Row) -> list[str]:
        before = saved.settings().get(RECORD, {})
        if earlier.source != now.source or earlier.is_resumed or "signals" not in before.get("env", {}):
            return [f"it is not a replay of {now.source!r} alone"]
        old = before.get("replay", record["replay"]) | {"repeats": earlier.repeats}
        new = record["replay"] | {"repeats": now.repeats}
        if self.source.foreign or not (self.source.path / layout.MANIFEST).exists():
            new["source"] = old["source"]  # It has no id of its own.
        lines = [f"{key}: was {old.get(key)}, now {value}" for key, value in new.items() if old.get(key) != value]
        return lines + scoring_differences(before, record)


def _recheck(saved: SavedRun, context: RunContext, tasks: dict[str, AnyTask], abandoned: threading.Event) -> list[str]:
    by_hash = {task.hash: task for task in tasks.values()}
    with saved.snapshot() as (entries, load):
        known = (entry for entry in entries if entry.slot.hash in by_hash)
        episodes = ((by_hash[entry.slot.hash], functools.partial(load, entry)) for entry in known)
        return sorted(changed_signals(context, episodes, abandoned))


def _note_task(row: Row, entry: Entry, tasks: dict[str, Row], fields: dict[str, Row]) -> Entry:
    """Keeps the fields of one episode of each task, since all have the same names."""
    if entry.task_idx != UNKNOWN_TASK_IDX:
        tasks.setdefault(entry.slot.hash, row["task"]["data"])
    if "fields" in row:
        fields.setdefault(entry.slot.hash, row["fields"])
    return entry


def _give_task(episode: Episode, task: AnyTask, assigned: Assigned) -> None:
    """The Env's task holds values that JSON changed, and may be a corrected one."""
    is_corrected = task.hash != episode.task.hash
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

    request: ReplayRequest
    entries: list[Entry]
    tasks: dict[str, AnyTask]
    context: RunContext
    saved: SavedRun
    """The replay's own folder, which has rows if it is resumed."""
    journal: Journal

    def __post_init__(self) -> None:
        rows = {entry.slot: entry for entry in self.saved.entries()}
        self.unscored = {slot: entry for slot, entry in rows.items() if entry.status == "unscored"}
        self.reused = [entry for slot, entry in rows.items() if slot not in self.unscored]
        self._done = rows.keys() - self.unscored.keys()
        self.owed = sum(1 for _ in self._copies()) if self._done else len(self.entries) * self.request.repeats
        self.spent = self.journal.spent
        self._manifest = self.saved.writers_manifest or self.saved.manifest()
        self._run = RunRef(id=self._manifest.id, name=self._manifest.name)
        self._unfinished: set[str] = set()
        self._keeper: BudgetKeeper | None = None
        self._inheritance = Inheritance(self.context, plugged_rewards(self.request.source.settings()))

    def _copies(self) -> Iterator[tuple[Slot, Slot]]:
        """The source's slot and the replay's, for each that is owed."""
        for entry, repeat in itertools.product(self.entries, range(self.request.repeats)):
            slot, task = entry.slot, self.tasks.get(entry.slot.hash)
            own = slot
            if repeat or slot.repeat or (task and task.hash != slot.hash):
                own = Slot(
                    task.hash if task else slot.hash, *slot[1:3], repeat if self.request.only == "all" else slot.repeat
                )
            if not self._done or own not in self._done:
                yield slot, own

    @contextlib.asynccontextmanager
    async def serving(self, scheduler: Scheduler) -> AsyncIterator[Iterator[Work]]:
        if budget := self.request.budget:
            way_on = f"replay again with the same settings, name={self.saved.path.name!r} and resume=True"
            self._keeper = BudgetKeeper(budget, self.journal, scheduler, way_on, knows_earlier=True)
            self.journal.on_close = self._keeper.count
        async with sharing_connections(), contextlib.AsyncExitStack() as stack:
            entries, load = stack.enter_context(self.request.source.snapshot())
            self._load_own = stack.enter_context(self.saved.snapshot())[1]
            stack.callback(lambda: self._manifest.versions.update(self.context.versions.aliases))
            await self.context.open(stack, scheduler.notify, to_play=False)
            # A live source may have grown or been compacted since it was checked.
            current = {entry.slot: entry for entry in entries}
            yield (self._work(load(current[slot]), own) for slot, own in self._copies() if slot in current)
        for text in self._inheritance.notices():
            scheduler.notify(text)

    def admits(self, in_flight: int) -> bool:
        return self._keeper is None or self._keeper.admits(in_flight)

    def review(self, episode: Episode) -> bool:
        """One that a stop cut short may still hold the source's scores, and the source has its transcript."""
        return episode.id not in self._unfinished

    def _work(self, episode: Episode, slot: Slot) -> Work:
        if self.request.only == "all" and (self.request.repeats > 1 or episode.repeat is not None):
            episode.repeat = slot.repeat if self.request.repeats > 1 else None
            if slot.repeat:
                episode.id = new_id()
                for trace in episode.traces:
                    trace.id = new_id()
        self._unfinished.add(episode.id)
        # Repeats are there to ask the same question again.
        reused = judge_replies(episode) if self.request.repeats == 1 else []
        for reply in reused:
            reply.is_reused = True
        earlier = self._load_own(self.unscored[slot]) if self.unscored and slot in self.unscored else None
        episode.run, episode.spent = self._run, spent_on(earlier) if earlier else Spent()
        own = judge_replies(earlier) if earlier else []
        journal = self.journal.open(slot, episode, reused, own, is_new=False)
        return episode, self._rescore(journal)

    async def _rescore(self, journal: SlotJournal) -> None:
        episode = journal.episode
        if (task := self.tasks.get(episode.task.hash or "")) is not None:
            with journal:
                await self._rescore_episode(task, episode)
        self._unfinished.discard(episode.id)

    async def _rescore_episode(self, task: AnyTask, episode: Episode) -> None:
        finalizer = self.context.finalizer
        if task.hash == episode.task.hash and task.data.idx != episode.task.data.idx:
            task = task.with_data(idx=episode.task.data.idx)
        assigned = list(agent_tasks(self.context, task, episode))
        _give_task(episode, task, assigned)
        update_roles(self.context, episode)
        is_final = episode.finalized or (finalizer.version and any(INHERITED in one.signals for one in episode.traces))
        if self.request.only == "unscored" and is_final and episode.status != "unscored":
            is_current = all(item.task_setup.scorer.is_current(trace) for trace, item in assigned if item)
            if not is_current or episode.finalized != finalizer.version:
                for trace in episode.traces:
                    self._inheritance.mark_carried(trace, trace.rewards)
            return
        if episode.finalized and not finalizer.version:
            self.context.warn("The run's flow had a finalize and this Env's has none, so what that gave is left out.")
        await rescore_episode(self.context, task, episode, self._rescore_any, assigned)

    async def _rescore_any(self, context: RunContext, agent_task: AgentTask | None, trace: Trace) -> None:
        if agent_task is None:
            context.warn(cannot_rebuild(trace))
            self._inheritance.mark_carried(trace, trace.rewards)
        elif has_whole_transcript(trace):
            if INHERITED in trace.signals:
                await self._inheritance.rescore(agent_task, trace, only_missing=self.request.only == "unscored")
            else:
                await self._rescore_trace(agent_task, trace)

    async def _rescore_trace(self, agent_task: AgentTask, trace: Trace) -> None:
        task_setup, scorer = agent_task.task_setup, agent_task.task_setup.scorer
        scorer.reweight(trace)
        if self.request.only == "unscored" and trace.status != "unscored":
            stale = [trace.signals[key] for key in scorer.outdated(trace) if key in trace.signals]
            self._inheritance.mark_carried(trace, [name for run in stale for name in run.rewards])
            trace.state = restore_state(task_setup.for_role(trace.agent.name).state_type, trace.saved_state)
            return
        if trace.timing.scoring.start and len(trace.rewards) > sum(len(run.rewards) for run in trace.signals.values()):
            # Hooks and flows are not run again, so what they recorded is carried over, unless rewards are replaced.
            owned = {name for run in trace.signals.values() for name in run.rewards}
            if self._inheritance.is_replaced(trace):
                trace.rewards = {name: reward for name, reward in trace.rewards.items() if name in owned}
            self._inheritance.mark_carried(trace, [name for name in trace.rewards if name not in owned])
        failed = unfinished(trace)
        at_risk = scorer.needing_an_episode
        before = {key: scores_of(trace, key) for key in at_risk if key in trace.signals and key not in failed}
        keys = list(trace.signals) if self.request.only == "all" else [*failed, *scorer.outdated(trace)]
        grader = self.context.agent_context(trace.agent.name).grader
        for key in before.keys() & await grader.regrade(task_setup, agent_task.task, trace, keys):
            put_back(trace, key, before[key])
            self._inheritance.mark_carried(trace, before[key].run.rewards)
            scorer.settle(trace)


@dataclass
class Inheritance:
    """Carries over the scores that a replay cannot work out, and scores again a trace that verifiers made.

    Such a trace names its scores, but not the signals behind them, and has no state.
    `plugged` names the rewards that the source's config added. `carried` counts traces by reward.
    """

    context: RunContext
    plugged: set[str]
    carried: Counter[str] = field(default_factory=Counter)
    _left_out: Counter[str] = field(default_factory=Counter)
    _carried_metrics: Counter[str] = field(default_factory=Counter)

    def notices(self) -> Iterator[str]:
        for name, traces in self.carried.items():
            yield f"The reward {name} was not worked out again for {count(traces, 'trace')}: old scores carried over."
        for name, traces in self._carried_metrics.items():
            yield f"The metric {name} was not worked out again for {count(traces, 'trace')}: old values carried over."
        if self._left_out:
            yield (
                f"This Env does not give {', '.join(self._left_out)}, which the source has: left out of the total. "
                "To replace the rewards on purpose, pass rewards=."
            )

    def mark_carried(self, trace: Trace, names: Iterable[str]) -> None:
        for name in names:
            if old := trace.rewards.get(name):
                trace.rewards[name] = old.model_copy(update={"carried_over": True})
                self.carried[name] += 1

    async def rescore(self, agent_task: AgentTask, trace: Trace, *, only_missing: bool) -> None:
        # What verifiers' finalize gave cannot be told from the rest, so none of it may be there when ours runs.
        only_missing = only_missing and not self.context.flow._judges_attempts
        _hide_state(agent_task, trace)
        if only_missing and trace.status != "unscored":
            self.mark_carried(trace, trace.signals[INHERITED].rewards)
            return
        lacks_sandbox = not trace.timing.scoring.start and agent_task.task_setup.finalizes_in_sandbox
        if "scoring_skipped" in trace.info or lacks_sandbox:
            return
        scorer = agent_task.task_setup.scorer
        changing = ("rewards", "metrics", "signals", "errors", "info")
        old = trace.model_copy(update={name: getattr(trace, name).copy() for name in changing})
        missing = {name for name, reward in old.rewards.items() if reward is None}
        mends = only_missing and bool(missing) and missing <= {bound.signal.name for bound in scorer.rewards}
        _clear(trace, old, {bound.signal.name for bound in scorer.metrics})
        spared = [bound for bound in scorer.signals.values() if mends and _old_score(old, bound) is not None]
        for bound in spared:
            trace.signals[bound.key] = SignalRun(bound.version, bound.signal.weight)
        task_copy = TaskCopy(agent_task.task, trace)
        try:
            offline = await self.context.agent_context(trace.agent.name).grader.grade(
                agent_task.task_setup, task_copy, trace, plan=None
            )
        finally:
            task_copy.end()
            trace.saved_state = None
        self._carry(agent_task, trace, old, [*spared, *(scorer.signals[key] for key in offline)], mends=mends)

    def _carry(self, agent_task: AgentTask, trace: Trace, old: Trace, idle: list[BoundSignal], *, mends: bool) -> None:
        """Give back the old scores of the signals that did not run, and those that came from something else."""
        scorer, theirs = agent_task.task_setup.scorer, trace.signals[INHERITED]
        is_its_package = type(agent_task.task).__name__ == trace.task.type != "Task"
        named = {bound.signal.name for bound in scorer.rewards} | trace.rewards.keys()
        unclaimed = [name for name in old.signals[INHERITED].rewards if name not in named]
        fresh_metrics = {name for key, run in trace.signals.items() if key != INHERITED for name in run.metrics}
        theirs.metrics = [name for name in theirs.metrics if name not in fresh_metrics]
        keeps_all = mends or self._has_other_source(agent_task, trace, old, is_its_package)
        for bound in idle:
            is_reward, name = bound.signal.kind == "reward", bound.signal.name
            # A method that gave a dict left its scores under other names.
            others = set(unclaimed) - self.plugged if is_reward else theirs.metrics
            if _old_score(old, bound) is not None:
                _excuse(trace, bound)
                self._carry_signal(trace, old, bound)
            elif is_reward and name in old.rewards:
                trace.dropped, theirs.dropped = old.dropped, old.signals[INHERITED].dropped
            elif is_its_package and bound.signal.takes_self and others:
                _excuse(trace, bound)
                keeps_all |= is_reward
                self._carried_metrics.update(() if is_reward else [name])
        is_replaced = self.is_replaced(trace)
        for name in unclaimed:
            if keeps_all or (name in self.plugged and is_its_package and not is_replaced):
                self._carry_reward(trace, name, old.rewards[name])
            elif not is_replaced:
                self._left_out[name] += 1
        if trace.timing.scoring.start:
            scorer.settle(trace)
            _restore_context(trace, old)

    def _carry_signal(self, trace: Trace, old: Trace, bound: BoundSignal) -> None:
        name = bound.signal.name
        if bound.signal.kind == "metric":
            trace.metrics[name] = old.metrics[name]
            trace.signals[INHERITED].metrics.append(name)
            self._carried_metrics[name] += 1
        elif reward := old.rewards[name]:
            weight = reward.weight if old.signals[INHERITED].version == WEIGHTS_FOLDED_IN else bound.signal.weight
            self._carry_reward(trace, name, Reward(score=reward.score, weight=weight))

    def _carry_reward(self, trace: Trace, name: str, reward: Reward | None) -> None:
        trace.rewards[name] = reward and Reward(score=reward.score, weight=reward.weight, carried_over=True)
        trace.signals[INHERITED].rewards.append(name)
        self.carried.update([name] if reward else [])

    def is_replaced(self, trace: Trace) -> bool:
        return self.context.env_spec.replace_rewards and trace.task.origin != "flow"

    def _has_other_source(self, agent_task: AgentTask, trace: Trace, old: Trace, is_its_package: bool) -> bool:
        """Whether a reward that no signal gives comes from this Env's hooks or flow, and is not a renamed one."""
        if self.is_replaced(trace) or self.context.flow._judges_attempts:
            return False
        if not agent_task.task_setup.scorer.rewards:
            return True
        task_setup, saved_names = agent_task.task_setup, old.signals[INHERITED].rewards
        has_own_code = bool(task_setup.hooks) or type(self.context.flow) is not SingleAgent
        has_new_name = any(name not in saved_names for name in trace.rewards)
        return is_its_package and has_own_code and not has_new_name


def _old_score(old: Trace, bound: BoundSignal) -> Reward | float | None:
    return (old.rewards if bound.signal.kind == "reward" else old.metrics).get(bound.signal.name)


def _clear(trace: Trace, old: Trace, due_metrics: set[str]) -> None:
    """Take every reward off, so that none can be doubled. Other metrics stay, since a reward may read them."""
    theirs = old.signals[INHERITED]
    forget(trace, list(trace.signals))
    trace.rewards, trace.errors = {}, [error for error in trace.errors if error.retried]
    trace.metrics = {name: old.metrics[name] for name in theirs.metrics if name not in due_metrics}
    trace.signals[INHERITED] = SignalRun(theirs.version, metrics=list(trace.metrics))
    trace.is_timeout = trace.stop_condition == "agent_timeout"
    trace.info.pop("judge_calls", None)


def _excuse(trace: Trace, bound: BoundSignal) -> None:
    forget(trace, [bound.key])
    trace.signals[bound.key] = SignalRun(bound.version, bound.signal.weight)


def _restore_context(trace: Trace, old: Trace) -> None:
    """What went with the rewards that were carried over: their judges' calls, and why they are not all there."""
    theirs = trace.signals[INHERITED]
    saved_calls = old.info.get("judge_calls")
    calls = [call for call in saved_calls or () if isinstance(call, dict) and call.get("name") in theirs.rewards]
    if calls:
        trace.info["judge_calls"] = [*calls, *trace.info.get("judge_calls", ())]
    # Some releases saved no null for a reward that failed, so the others may be only a part of the total.
    is_partial = theirs.rewards and not old.ok and all(old.rewards.values())
    if is_partial or any(trace.rewards[name] is None for name in theirs.rewards):
        trace.errors += [error for error in old.errors if not error.retried]
        trace.dropped, theirs.dropped = old.dropped, old.signals[INHERITED].dropped
        trace.ok = trace.dropped is not None


def _hide_state(agent_task: AgentTask, trace: Trace) -> None:
    """Any use of it raises, since a default would pass for what the rollout did."""
    state = agent_task.task_setup.for_role(trace.agent.name).state_type.model_construct()
    state.__dict__.clear()
    object.__setattr__(state, "__class__", _unknown(type(state)))
    trace.state = state


@functools.lru_cache(maxsize=64)
def _unknown(kind: type[State]) -> type[State]:
    def refuse(self: State, name: str = "…", *_: Any) -> NoReturn:
        raise StateNotSaved(name)

    def __getattribute__(self: State, name: str) -> Any:
        return object.__getattribute__(self, name) if name.startswith("__") else refuse(self, name)

    uses = dict.fromkeys(["__getitem__", "__setitem__", "__setattr__", "__contains__", "__iter__"], refuse)
    return type(kind.__name__, (kind,), {**uses, "__getattribute__": __getattribute__, "__module__": kind.__module__})
