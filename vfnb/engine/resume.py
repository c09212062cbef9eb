"""Works out what a saved run still owes, and puts its files in order."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from vfnb.engine.recheck import SavedEpisode, changed_signals
from vfnb.engine.runner import Abandoned, Plan, PreparedRun
from vfnb.engine.settings import RECORD, Settings, class_differences, differences, doubts, in_words, moves
from vfnb.models.journal import judge_replies, keep_replies
from vfnb.records.episode import Episode, Slot, fault_owner, to_row
from vfnb.records.errors import ConfigError, ResumeError, StorageError
from vfnb.records.state import restore_state
from vfnb.records.task_data import prompt_identity, to_json
from vfnb.records.trace import Trace
from vfnb.rollout.context import RunContext
from vfnb.rollout.flows.base import flow_name, judge_was_down
from vfnb.rollout.rescoring import agent_tasks, owes_scores, update_roles
from vfnb.rollout.rollout import AgentTask
from vfnb.scoring.scorer import BoundSignal, lost_state_read_by, unfinished
from vfnb.store import layout
from vfnb.store.reader import Entry, RowReader, parse_episode, parse_row
from vfnb.store.saved_run import SavedRun, describe_damage
from vfnb.store.writer import RunWriter, release_rescued, rescued_rows
from vfnb.support.concurrency import wait
from vfnb.support.fingerprint import aliases
from vfnb.support.text import count, short_path
from vfnb.tasks.selection import AnyTask

Resume = bool | Literal["force"]
LineOf = Callable[[Entry], bytes]


@dataclass
class ResumeState:
    """What a resume found saved. Every other slot of the plan is owed."""

    reused: dict[Slot, Entry] = field(default_factory=dict)
    to_rescore: set[Slot] = field(default_factory=set)
    failed: set[Slot] = field(default_factory=set)
    from_scratch: set[Slot] = field(default_factory=set)
    """Those of the failed that are to have another try, and not their saved replies."""
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    caveats: list[str] = field(default_factory=list)
    """Warnings that stay with the run."""
    moves: list[str] = field(default_factory=list)
    """Notes that stay with the run."""
    has_judges: bool = False
    """Whether scoring has ever called a model."""
    suspect: int = 0
    """Episodes that scoring alone cannot finish, and whose fault may be the policy's."""


def adopt_versions(path: Path) -> None:
    """Learn which digests stood for which versions in a saved run. Call it before this start takes its own."""
    if (path / layout.MANIFEST).exists():
        aliases.update(layout.read_manifest(path).versions)


class SavedEpisodes:
    """Everything that a run's directory holds, and anything that its disk would not take."""

    def __init__(self, writer: RunWriter, manifest: layout.Manifest) -> None:
        self._writer, self._edits = writer, manifest.edits
        self._run_id = run_id = manifest.id
        self._is_forced = False
        self._moves: list[str] = []
        place = short_path(writer.path)
        self._with_reuse = f"run under another name with reuse={place!r}, which pays only for requests that differ"
        self._current = RowReader(writer.path / layout.TRACES, rescued_rows(run_id))
        self._parked = RowReader(writer.path / layout.PARKED)

    def refuse_if_any(self, *ways_on: str) -> None:
        if rows := self._count_rows():
            path = self._writer.path
            ways = [*ways_on, f"read it with vf.open_run({str(path)!r})"]
            raise ResumeError(f"Run {path.name!r} already has {count(rows, 'episode')}. Either {', or '.join(ways)}.")

    def check(self, now: Settings, resume: Resume) -> list[str]:
        """Refuse to mix unlike episodes. Returns caveats about what is let through."""
        path, manifest = self._writer.path, self._writer.saved_manifest()
        if not resume:
            self.refuse_if_any("pass resume=True to continue it", self._with_reuse)
        if manifest and manifest.repeats > 1:
            raise ResumeError(f"Run {path.name!r} is a replay with repeats. Resume its source, {manifest.source!r}.")
        if resume and manifest and manifest.source and manifest.state != "finished" and not manifest.is_resumed:
            raise ResumeError(
                f"Run {path.name!r} is a replay of {manifest.source!r} that has not finished, and a run would ask the "
                f"model for the rest. Finish it with env.replay(source, name={path.name!r}, resume=True)."
            )
        if manifest is None and self._count_rows():
            SavedRun.open(path)  # Raises for rows that neither vfnb nor verifiers wrote.
        if all(entry.status == "failed" for entry in [*self._parked.entries(), *self._current.entries()]):
            return []
        before = layout.read_settings(path).get(RECORD, {})
        changes = differences(before, now) if before else [f"everything may: {layout.SETTINGS} is missing"]
        self._moves = list(moves(before, now))
        return self._unless_forced(changes, resume)

    def resume(self, prepared: PreparedRun, resume: Resume, abandoned: threading.Event) -> ResumeState:
        """Check that the run can go on, and put its files in order for that."""
        caveats = self.check(prepared.config[RECORD], resume)
        before = layout.read_settings(self._writer.path).get(RECORD, {})
        caveats += doubts(before, prepared.config[RECORD], prepared.context.flow)
        # Without an edit that may have mended what failed, the saved replies would only fail again.
        survey = _Survey(prepared.context, self._with_reuse, resume == "force", rolls_again=not self._is_forced)
        caveats += self._put_in_order(prepared, before, survey, resume, abandoned)
        if survey.found.suspect and survey.force and survey.rolls_again:
            caveats.append(
                f"Resumed by force, so {count(survey.found.suspect, 'episode')} that the policy may have broken got "
                "another try, which can flatter the mean."
            )
        survey.found.caveats, survey.found.moves = caveats, self._moves
        return survey.found

    def _unless_forced(self, changes: list[str], resume: Resume) -> list[str]:
        """Refuse these changes, or give the caveat for going on in spite of them."""
        if not changes:
            return []
        if resume != "force":
            listed = "".join(f"\n  {change}" for change in changes)
            raise ResumeError(
                f"Run {self._writer.path.name!r} cannot be resumed, because its settings differ:{listed}\n"
                f'Restore them, or {self._with_reuse}. To mix the episodes all the same, pass resume="force".'
            )
        self._is_forced = True
        return [f"Resumed by force, so its episodes were made with different settings: {'; '.join(changes)}."]

    def _recheck(
        self, context: RunContext, saved: Iterable[SavedEpisode], resume: Resume, abandoned: threading.Event
    ) -> list[str]:
        """Give a new version to each quick signal whose scores have changed. Returns caveats."""
        changed = changed_signals(context, saved, abandoned)
        signals = (bound for setup in context.setups.all() for bound in setup.scorer.signals.values())
        # What it reads may be what an episode left behind, and then only playing that again gives the right score.
        leaves_things = any([context.versions.tools, *map(context.versions.table, ("hooks", "more"))])
        unsure = changed & {one.key for one in signals if leaves_things or one.reaches_state or one.has_changed_itself}
        caveats = self._unless_forced(
            [f"the {in_words(key)} now gives saved episodes other scores" for key in sorted(unsure)], resume
        )
        self._edits.update({key: self._edits.get(key, 0) + 1 for key in changed - unsure})
        context.setups.count_edits(self._edits)
        return caveats

    def _count_rows(self) -> int:
        return len(self._current.entries()) + len(self._current.damaged_lines) + len(self._parked.entries())

    def _put_in_order(
        self, prepared: PreparedRun, before: Settings, survey: "_Survey", resume: Resume, abandoned: threading.Event
    ) -> list[str]:
        """Leave `traces.jsonl` with one row for each slot that has any, and no score from another version.

        Returns caveats.
        """
        plan, now = prepared.plan, prepared.config[RECORD]
        with contextlib.ExitStack() as reading:
            current, current_line = reading.enter_context(self._current.snapshot())
            parked, parked_line = reading.enter_context(self._parked.snapshot())
            sources = {entry.slot: (entry, parked_line) for entry in parked}
            sources |= {entry.slot: (entry, current_line) for entry in current}
            saved = ((task, functools.partial(_load, *sources[slot])) for task, slot in plan if slot in sources)
            caveats = self._recheck(survey.context, saved, resume, abandoned)
            for task, slot in plan:
                if abandoned.is_set():
                    raise Abandoned
                if slot in sources:
                    entry, line_of = sources.pop(slot)
                    survey.take(task, entry, line_of, in_place=line_of is current_line and entry.offset >= 0)
            changes = [line for types in sorted(survey.retyped) for line in class_differences(before, now, *types)]
            caveats += self._unless_forced(changes, resume)
            if edited := _count_edited(plan, survey.found, sources.values()):
                survey.found.warnings.append(
                    f"{count(edited, 'task')} will be run again: the prompt is saved, but with other fields. To keep "
                    f"those replies instead, stop, and {self._with_reuse}."
                )
            left_out = [entry for entry, line_of in sources.values() if line_of is current_line]
            self._writer.park(current_line(entry) for entry in left_out if entry.offset < 0)
            if not self._is_tidy(survey, current, current_line):
                to_park = {entry.offset for entry in left_out}
                self._writer.rewrite(survey.kept, to_park, survey.added_rows(), reading.close)
        release_rescued(self._run_id)
        self._annotate(survey, sum(entry.status != "failed" for entry, _ in sources.values()))
        return caveats

    def _is_tidy(self, survey: "_Survey", current: list[Entry], line_of: LineOf) -> bool:
        file = self._current.file
        size = file.stat().st_size if file.exists() else 0
        if survey.added or sum(entry.length for entry in current if entry.offset in survey.kept) != size:
            return False
        return not current or line_of(max(current, key=lambda entry: entry.offset)).endswith(b"\n")

    def _annotate(self, survey: "_Survey", parked: int) -> None:
        found = survey.found
        if lines := self._current.damaged_lines:
            found.warnings.append(describe_damage(self._writer.path, lines))
        if survey.unreadable:
            found.warnings.append(f"{count(survey.unreadable, 'damaged row')} went to {layout.SET_ASIDE}.")
        if survey.changed:
            found.notes.append(f"Scored again, because they changed: {', '.join(sorted(survey.changed))}.")
        if survey.beyond_scoring:
            found.notes.append(
                f"{count(survey.beyond_scoring, 'episode')} with a missing score will be run again, on the saved "
                "replies: it needs the agent's sandbox, which is gone, or the flow went on without it."
            )
        if found.suspect and not survey.force:
            found.notes.append(
                f"{count(found.suspect, 'episode')} with no score will not be run again: the policy may have caused "
                'the error, and another try would flatter the mean. See run.errors; resume="force" runs them again.'
            )
        if parked:
            found.notes.append(
                f"{count(parked, 'saved episode')} outside this selection of tasks and rollouts: kept in "
                f"{layout.PARKED}, and used again by a resume that selects them."
            )


@dataclass
class _Survey:
    """Sorts saved episodes into those to keep, to score again and to play again."""

    context: RunContext
    with_reuse: str
    force: bool
    """Whether episodes that the policy may have broken are played again."""
    rolls_again: bool
    found: ResumeState = field(default_factory=ResumeState)
    kept: set[int] = field(default_factory=set)
    added: list[tuple[AnyTask, Entry, LineOf, bool]] = field(default_factory=list)
    changed: set[str] = field(default_factory=set)
    retyped: set[tuple[str, str]] = field(default_factory=set)
    """The old and the new class of the tasks whose episodes are kept, where they differ."""
    unreadable: int = 0
    beyond_scoring: int = 0
    _tried: set[str] = field(default_factory=set)

    def take(self, task: AnyTask, entry: Entry, line_of: LineOf, *, in_place: bool) -> None:
        try:
            episode = parse_episode(line_of(entry))
        except StorageError:
            self.unreadable += 1
            return
        is_kept = self.context.flow.complete(episode)
        if type(is_kept).__name__ not in ("bool", "bool_"):
            raise ConfigError(
                f"{flow_name(self.context.flow)}.complete must be sync and return True or False, not {is_kept!r}."
            )
        is_stuck = is_kept and not self._can_be_finished(task, episode)
        if not is_kept and fault_owner(episode) != "outside" and not judge_was_down(episode):
            self.found.from_scratch.add(entry.slot)
        if is_stuck and self._is_suspect(task, episode):
            self.found.suspect += 1
            is_kept = not self.force
            if self.force and self.rolls_again:
                self.found.from_scratch.add(entry.slot)
        elif is_stuck and episode.status != "failed":
            self.beyond_scoring += 1
            is_kept = False
        self.found.has_judges |= bool(episode.other_replies) or any(trace.extra_usage for trace in episode.traces)
        if is_kept and episode.task.type != (task_type := self.context.setups.of(task).task_type):
            self.retyped.add((episode.task.type, task_type))
        is_revised = self._revise(task, episode, is_kept)
        if is_revised or not in_place:
            self.added.append((task, entry, line_of, is_kept))
        else:
            self.kept.add(entry.offset)
        is_owed = episode.finalized != self.context.finalizer.version or any(map(owes_scores, episode.traces))
        if not is_kept:
            self.found.failed.add(entry.slot)
        elif episode.status != "failed" and is_owed and (is_revised or not is_stuck):
            self.found.to_rescore.add(entry.slot)
        else:
            self.found.reused[entry.slot] = entry._replace(status=episode.status, reward=episode.reward)

    def added_rows(self) -> Iterator[bytes]:
        """Made again as they are written, so that a large run is never held in memory."""
        for task, entry, line_of, is_kept in self.added:
            line = line_of(entry)
            episode = parse_episode(line)
            yield to_row(episode) if self._revise(task, episode, is_kept) else line.rstrip(b"\r\n") + b"\n"

    def _revise(self, task: AnyTask, episode: Episode, is_kept: bool) -> bool:
        """Bring the task's position up to date, and take out the scores of changed signals."""
        revised: bool = episode.task.data.idx != task.data.idx
        if revised:
            for record in [episode.task, *(trace.task for trace in episode.traces if trace.task.origin != "flow")]:
                record.data = record.data.model_copy(update={"idx": task.data.idx})
        revised |= update_roles(self.context, episode)
        finalizer = self.context.finalizer
        scored = [
            (trace, agent_task, agent_task.task_setup.scorer)
            for trace, agent_task in agent_tasks(self.context, task, episode)
            if agent_task and trace.timing.scoring.start
        ]
        is_finalized = episode.finalized == finalizer.version or episode.status == "failed"
        if is_finalized and all(scorer.is_current(trace) for trace, _, scorer in scored):
            return revised
        if episode.finalized and not is_finalized:
            self.changed.add("the flow's finalize")
        judged = judge_replies(episode)
        finalizer.undo(episode)
        for trace, agent_task, scorer in scored:
            if is_kept and episode.status != "failed":
                self._check_can_rescore(episode, trace, agent_task)
            if keys := scorer.outdated(trace):
                scorer.mark_outdated(trace, keys)
                self.changed.update(key.replace("/", " ", 1) for key in keys if key in scorer.signals)
            scorer.reweight(trace)
        finalizer.withhold(episode)
        keep_replies(episode, judged)
        return True

    def _can_be_finished(self, task: AnyTask, episode: Episode) -> bool:
        if episode.status == "failed":
            return False
        if not any(map(owes_scores, episode.traces)):
            return True
        for trace, agent_task in agent_tasks(self.context, task, episode):
            is_lost = (
                trace.workspace and owes_scores(trace) and not (agent_task and agent_task.task_setup.can_finish(trace))
            )
            if is_lost or any(self.context.flow_read(episode, key) for key in unfinished(trace)):
                return False
        return True

    def _is_suspect(self, task: AnyTask, episode: Episode) -> bool:
        """Whether the policy may have caused its fault. An edit to the signal that failed says that it did not."""
        if fault_owner(episode) != "unknown":
            return False
        return episode.status == "failed" or not any(
            agent_task and set(unfinished(trace)) & set(agent_task.task_setup.scorer.outdated(trace))
            for trace, agent_task in agent_tasks(self.context, task, episode)
        )

    def _check_can_rescore(self, episode: Episode, trace: Trace, agent_task: AgentTask) -> None:
        scorer = agent_task.task_setup.scorer
        outdated = scorer.outdated(trace)
        for key in [*outdated, *scorer.reweighted(trace)]:
            obstacle = None
            if self.context.flow_read(episode, key):
                read = "may have read" if episode.flow_touched is None else "read"
                obstacle = f"the flow's run {read} its old score (a comparison in finalize can be made again)"
            elif key in outdated and key in scorer.signals:
                obstacle = self._obstacle(scorer.signals[key], trace, agent_task)
            if obstacle:
                raise ResumeError(
                    f"The {key.replace('/', ' ', 1)} has changed, and the saved episodes cannot be scored again: "
                    f"{obstacle}. Nothing was changed. To resume, undo the edit, or go back to the Python and the "
                    f"libraries that it had. Or {self.with_reuse}."
                )

    def _obstacle(self, bound: BoundSignal, trace: Trace, agent_task: AgentTask) -> str | None:
        """What keeps a signal from running on a saved trace. Where state was lost, it is tried once to find out."""
        if trace.workspace and bound.arguments.uses_sandbox:
            return "it needs the agent's sandbox, which is gone"
        has_lost_state = trace.saved_state is not None and trace.saved_state.lost
        if not (has_lost_state and bound.reaches_state) or bound.is_built_in or bound.key in self._tried:
            return None
        self._tried.add(bound.key)
        state = restore_state(agent_task.task_setup.for_role(trace.agent.name).state_type, trace.saved_state)
        scratch = trace.model_copy(deep=True, update={"state": state})
        return wait(lost_state_read_by(bound, agent_task.task, scratch))


def _load(entry: Entry, line_of: LineOf) -> Episode:
    return parse_episode(line_of(entry))


def _count_edited(plan: Plan, found: ResumeState, left_out: Iterable[tuple[Entry, LineOf]]) -> int:
    """Tasks that are owed although a task with the same prompt has been paid for."""
    planned = {task.hash for task in plan.tasks}
    others = {entry.slot.hash: (entry, line_of) for entry, line_of in left_out if entry.slot.hash not in planned}
    prompts = {prompt_identity(parse_row(line_of(entry))["task"]["data"]) for entry, line_of in others.values()}
    present = {slot.hash for slot in (*found.reused, *found.to_rescore)}
    owed = (task for task in plan.tasks if prompts and task.hash not in present)
    return sum(prompt_identity(to_json(task.data)) in prompts for task in owed)
