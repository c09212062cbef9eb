"""An audit's folder, which is a run of the episodes that it played, and its budget."""

import asyncio
import contextlib
import dataclasses
import functools
import threading
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Iterator, Sequence
from pathlib import Path
from typing import Any

from vfnb.engine.budget import Budget, BudgetKeeper
from vfnb.engine.journal import Journal
from vfnb.engine.launch import Recorder, open_journal
from vfnb.engine.provenance import sections_of
from vfnb.engine.recheck import changed_signals
from vfnb.engine.resume import SavedEpisodes
from vfnb.engine.scheduler import EpisodeAbandoned, EpisodeEnded, Event, RunEnded, RunStarted, Tick
from vfnb.engine.scripted import Script, ScriptedRun
from vfnb.engine.settings import RECORD, resolve_settings
from vfnb.models.journal import judge_replies, keep_replies, replies_of
from vfnb.models.model import Model
from vfnb.records.calls import Spent
from vfnb.records.episode import Episode, RunRef, Slot, slot_of
from vfnb.records.errors import EndpointError, ResumeError
from vfnb.records.replies import SavedReply, merged
from vfnb.records.task_data import field_values
from vfnb.store import layout
from vfnb.store.reader import RowReader, parse_episode
from vfnb.store.saved_run import SavedRun
from vfnb.store.writer import RunWriter
from vfnb.support.concurrency import in_thread
from vfnb.tasks.selection import AnyTask

_PROBES = Model.from_function(lambda messages: "", name="probes")


class OutOfBudget(Exception):
    """The next episode would not fit the budget."""


class _Gate:
    """Lets the episodes of one kind start while the average one fits the budget."""

    def __init__(self, budget: Budget | None, journal: Journal, way_on: str) -> None:
        self.keeper = budget and BudgetKeeper(budget, journal, self, way_on, allows_free=True)
        self.notice: str | None = None
        self._error: Exception | None = None
        self._in_flight, self._changed = 0, asyncio.Event()

    def notify(self, text: str) -> None:
        self.notice = text

    def halt(self, error: Exception | None = None) -> None:
        self._error = error or self._error or OutOfBudget()

    @contextlib.asynccontextmanager
    async def entered(self) -> AsyncIterator[None]:
        while not self._error and self.keeper and not self.keeper.admits(self._in_flight) and self._in_flight:
            self._changed.clear()
            await self._changed.wait()
        if self._error:
            raise self._error
        self._in_flight += 1
        try:
            yield
        finally:
            self._in_flight -= 1
            self._changed.set()


class AuditStore:
    """Plays an audit's scripts and saves them. It plays none that is saved, and asks no model the same twice."""

    def __init__(self, run: ScriptedRun, tasks: Sequence[AnyTask], writer: RunWriter, budget: Budget | None) -> None:
        self.run, self.path, self._writer, self._budget = run, writer.path, writer, budget
        self.used: list[Slot] = []
        self._tasks, seen = tasks, Counter[str]()
        self._places = []
        """Each task's hash, and which of several identical tasks it is."""
        for task in tasks:
            self._places.append((task.hash, seen[task.hash]))
            seen[task.hash] += 1
        self._episodes: dict[tuple[str, int, str | None], Episode] = {}
        self._replies: defaultdict[str, list[SavedReply]] = defaultdict(list)
        self._next_rollout: Counter[tuple[str, int]] = Counter()

    @classmethod
    @contextlib.asynccontextmanager
    async def open(
        cls, run: ScriptedRun, tasks: Sequence[AnyTask], path: Path, resume: bool, budget: Budget | None
    ) -> AsyncIterator["AuditStore"]:
        writer = RunWriter(path, f"audit again with name={path.name!r} and resume=True")
        store = cls(run, tasks, writer, budget)
        try:
            await store._begin(resume)
        except BaseException:
            writer.close(tidy=True)
            raise
        ending = RunEnded("stopped")
        try:
            yield store
            ending = RunEnded("stopped" if store.probe_gate.notice else "finished")
        except Exception as error:
            ending = RunEnded("failed", error)
            raise
        finally:
            run.versions.end()
            writer.manifest.versions |= run.versions.aliases
            store._recorder(ending)

    @property
    def spent(self) -> Spent:
        return self._journal.spent

    def follow(self, event: Event) -> None:
        """A subscriber for each pass over the tasks, by which the folder is synced."""
        if type(event) is Tick:
            self._recorder(event)

    async def play(self, position: int, script: Script, probe: str) -> Episode:
        """Raises OutOfBudget. A script that `solves` is told apart by the code of that hook."""
        task, place = self._tasks[position], self._places[position]
        if script.solves:
            version = self.run.versions.of(type(task).solve)
            script = dataclasses.replace(script, note=script.note + version)
        episode = self._episodes.pop((*place, script.digest()), None)
        if episode is None:
            gate = self.attack_gate if script.policy else self.probe_gate
            async with gate.entered():
                episode = await self._play(task, place, script, probe, gate)
        self.used.append(slot_of(episode))
        return episode

    async def _play(self, task: AnyTask, place: tuple[str, int], script: Script, probe: str, gate: _Gate) -> Episode:
        episode, manifest = self.run.new_episode(task), self._writer.manifest
        episode.run = RunRef(id=manifest.id, name=manifest.name, script=script.digest())
        episode.occurrence, episode.rollout = place[1], self._next_rollout[place]
        # A replay offers this field to the rewards, in place of a task's own of that name.
        episode.fields = {"audit_probe" if "probe" in field_values(task.data) else "probe": probe}
        self._next_rollout[place] += 1
        journal = self._journal.open(slot_of(episode), episode, (), self._replies[task.hash], is_new=True)
        try:
            with journal:
                await self.run.play(task, script, episode)
        except BaseException:
            self._recorder(EpisodeAbandoned(episode))
            raise
        if journal.saved or journal.spent.calls:
            keep_replies(episode, journal.replies())
            self._keep_replies_of(episode)
        self._recorder(EpisodeEnded(episode))
        if gate.keeper:
            gate.keeper.count(episode, journal.spent)
        if script.policy and (error := episode.last_error) and error.type == EndpointError.__name__:
            raise EndpointError(f"The attacker gave no reply. {error.message}", error.status_code)
        return episode

    def _keep_replies_of(self, episode: Episode) -> None:
        asked = (replies_of(one, one.agent.model_digest) for one in episode.traces if one.agent.model_digest)
        replies = [*(reply for of_one in asked for reply in of_one), *judge_replies(episode)]
        key = episode.task.hash or ""
        self._replies[key] = merged(self._replies[key], replies)

    async def _begin(self, resume: bool) -> None:
        writer, context = self._writer, self.run.context
        manifest = writer.saved_manifest() or layout.Manifest(name=writer.path.name)
        record = resolve_settings(context, _PROBES, {}) | {"audit": True}
        before = layout.read_settings(writer.path).get(RECORD, {}) if writer.saved_manifest() else {}
        is_audit = before.get("audit") and not manifest.source
        if not (resume and is_audit):
            ways_on = ["pass resume=True to continue it"] if is_audit else []
            SavedEpisodes(writer, manifest).refuse_if_any(*ways_on, "choose another name")
            if not is_audit and (writer.path / layout.JOURNAL).exists():
                raise ResumeError(f"Run {writer.path.name!r} has replies that were paid for. Choose another name.")
        elif (writer.path / layout.TRACES).exists():
            await in_thread(functools.partial(self._take_saved, is_current=before.get("env") == record["env"]))
        place: dict[str, Any] = {"env": context.env_spec.origin or {}, "run": {"name": writer.path.name}}
        manifest = manifest.model_copy(update={"name": writer.path.name, "state": "running", "error": None})
        writer.begin(manifest, place | {RECORD: record}, sections_of(context))
        self._journal = journal = open_journal(writer)
        for slot, entry in journal.earlier.items():
            self._replies[slot.hash] = merged(self._replies[slot.hash], entry.replies)
            self._note_taken(slot)
        way_on = f"audit again with name={writer.path.name!r} and resume=True"
        self.probe_gate, self.attack_gate = (_Gate(self._budget, journal, way_on) for _ in range(2))
        self._recorder = Recorder(writer, journal, supersedes=False)
        self._recorder(RunStarted(0, ()))

    def _take_saved(self, *, is_current: bool) -> None:
        """Keep the scored episodes if the Env is as it was. The others are parked, and give only their replies."""
        path, tasks = self._writer.path, {task.hash: task for task in self._tasks}
        for episode in _episodes_in(path / layout.PARKED):
            self._keep_replies_of(episode)
            self._note_taken(slot_of(episode))
        with SavedRun(path).snapshot() as (entries, load):
            ours = ((tasks[one.slot.hash], functools.partial(load, one)) for one in entries if one.slot.hash in tasks)
            is_current = is_current and not changed_signals(self.run.context, ours, threading.Event())
            kept = {entry.offset for entry in entries if is_current and entry.status == "scored"}
            for entry, episode in zip(entries, map(load, entries), strict=True):
                self._keep_replies_of(episode)
                self._note_taken(entry.slot)
                if entry.offset in kept and episode.run:
                    self._episodes[entry.slot.hash, entry.slot.occurrence, episode.run.script] = episode
        self._writer.rewrite(kept, parked={entry.offset for entry in entries})

    def _note_taken(self, slot: Slot) -> None:
        self._next_rollout[slot[:2]] = max(self._next_rollout[slot[:2]], slot.rollout + 1)


def _episodes_in(file: Path) -> Iterator[Episode]:
    with RowReader(file).snapshot() as (entries, line_of):
        yield from (parse_episode(line_of(entry)) for entry in entries)
