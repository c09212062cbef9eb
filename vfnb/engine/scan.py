"""A scan: a copy of a saved run, with the answer to each question added as a metric.

Its folder is named by the questions, so asking them again goes on where it stopped, and two versions never mix.
"""

import asyncio
import contextlib
import hashlib
import itertools
import threading
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from vfnb.engine.budget import Budget, BudgetKeeper
from vfnb.engine.journal import Journal
from vfnb.engine.launch import Launch, open_journal
from vfnb.engine.recheck import QUICK_SECONDS
from vfnb.engine.runner import Abandoned
from vfnb.engine.scheduler import EpisodeSource, Scheduler, Work
from vfnb.engine.settings import RECORD
from vfnb.models.journal import SlotJournal
from vfnb.models.model import Model, checked_model, sharing_connections
from vfnb.records.calls import Spent
from vfnb.records.config import as_config
from vfnb.records.episode import Episode, RunRef, Slot
from vfnb.records.errors import ConfigError, EndpointError, Error, ProviderError, VfnbError
from vfnb.records.replies import SavedReply
from vfnb.records.state import State, restore_state
from vfnb.records.task_data import RowData, with_episode_fields
from vfnb.records.trace import INHERITED, SCANS, Trace, has_whole_transcript
from vfnb.scoring.judges.question import Question
from vfnb.scoring.scorer import Scorer
from vfnb.scoring.signal import as_signals
from vfnb.store import layout
from vfnb.store.journal import spent_on
from vfnb.store.labels import copy_labels
from vfnb.store.reader import Entry, Row, parse_episode
from vfnb.store.saved_run import SavedRun, is_run
from vfnb.store.source import read_sections
from vfnb.store.writer import RunWriter, run_path
from vfnb.support.processes import ProcessPool
from vfnb.support.text import count, one_line

MARK = "--scan-"

_CONCURRENCY = 64
_EPISODES_RECHECKED = 20
_FAILURES_BEFORE_ANY_ANSWER = 20
_WAY_ON = "run the same scan again"

Lines = Callable[[Slot], bytes | None]


class ScanRequest:
    """The arguments of `Run.scan`, checked."""

    def __init__(self, source: SavedRun, questions: Any, model: Model | None, budget: Any) -> None:
        if not isinstance(questions, Mapping) or not questions or not all(isinstance(key, str) for key in questions):
            raise ConfigError('scan takes questions by name, as in {"gave_up": "Does the model give up?"}.')
        self.source, self.budget = source, None if budget is None else as_config(Budget, budget, "budget")
        self.texts = {name: question for name, question in questions.items() if isinstance(question, str)}
        if self.texts and model is None:
            raise ConfigError(f"The question {next(iter(self.texts))!r} is text, so give the model= that answers it.")
        if self.texts and source.manifest().repeats > 1:
            raise ConfigError(
                "Each transcript is in this run several times, and would be paid for so. Scan its source."
            )
        asked = {name: Question(checked_model(model), text, name) for name, text in self.texts.items()}
        self.scorer = Scorer([], as_signals({**questions, **asked}, "metric"), None)

    def prepare(self, abandoned: threading.Event) -> Launch:
        source = self.source
        entries = self._checked_entries()
        path = next(path for path in self._paths() if self._still_holds(SavedRun(path), abandoned))
        writer = RunWriter(path)
        try:
            theirs, saved = source.manifest(), SavedRun(path)
            fresh = layout.Manifest(name=path.name, source=source.path.name, repeats=theirs.repeats)
            manifest = (writer.saved_manifest() or fresh).model_copy(update={"state": "running", "error": None})
            slots = {entry.slot for entry in (*entries, *saved.entries())}
            manifest.planned, manifest.caveats, manifest.notes = max(len(slots), source.planned()), theirs.caveats, []
            settings = source.settings() | {"run": {"name": path.name}}
            facts = {key: source.facts().get(key) for key in ("env", "model")}
            questions = {bound.signal.name: self.texts.get(bound.signal.name) for bound in self.scorer.metrics}
            settings[RECORD] = settings.get(RECORD, {}) | facts | {"scan": questions}
            writer.rewrite(kept={entry.offset for entry in saved.entries()})
            writer.begin(manifest, settings, read_sections(source.path))
            copy_labels(source, path)
            journal = open_journal(writer)
            episodes = ScannedEpisodes(self, entries, SavedRun(path, manifest), journal)
        except BaseException:
            writer.close(tidy=True)
            raise
        return Launch(episodes, _CONCURRENCY, writer, journal, supersedes=episodes.supersedes)

    def _checked_entries(self) -> list[Entry]:
        """Raises ConfigError, before anything is paid for, if a function cannot be called or a name is taken."""
        names = {bound.signal.name for bound in self.scorer.metrics}
        taken: set[str] = set()
        shapes: dict[frozenset[str], tuple[Row, Row]] = {}

        def read(row: Row, entry: Entry) -> Entry:
            data, fields = row["task"]["data"], row.get("fields", {})
            shapes.setdefault(frozenset(data).union(fields), (data, fields))
            for trace in row["traces"]:
                taken.update(names.intersection(trace["metrics"]).difference(trace["info"].get(SCANS, ())))
            return entry

        entries = self.source.collect(read)
        if not entries:
            raise ConfigError(f"{self.source.path.name} has no episodes to scan.")
        if taken:
            raise ConfigError(f"This run has a metric {min(taken)!r} already. Give the question another name.")
        for data, fields in shapes.values():
            self.scorer.check(with_episode_fields(RowData.model_validate(data), fields))
        return entries

    def _paths(self) -> Iterator[Path]:
        source = self.source.path
        versions = sorted((bound.key, bound.version) for bound in self.scorer.metrics)
        # A run that was deleted and made again under its name is another run. Only vfnb's own have a lasting id.
        identity = source.name, (source / layout.MANIFEST).exists() and self.source.manifest().id
        for attempt in itertools.count():
            digest = hashlib.sha256(ascii((identity, versions, attempt)).encode()).hexdigest()[:8]
            yield run_path("runs" if self.source.foreign else source.parent, f"{self.stem}{digest}")

    @property
    def stem(self) -> str:
        """How the folders of all scans of this run begin."""
        return self.source.path.name.partition(MARK)[0] + MARK

    def may_reuse(self, path: Path) -> bool:
        """Whether it is a scan of this run, or asked a model the same of another, such as a replay or a new import."""
        if MARK not in path.name or not is_run(path):
            return False
        if path.name.startswith(self.stem):
            return True
        judges = [bound.signal.name for bound in self.scorer.metrics if hasattr(bound.signal.function, "model")]
        with contextlib.suppress(VfnbError):
            theirs = {text or name for name, text in SavedRun(path).facts().get("scan", {}).items()}
            return any(self.texts.get(name, name) in theirs for name in judges)
        return False

    def _still_holds(self, saved: SavedRun, abandoned: threading.Event) -> bool:
        """Whether the quick functions give their saved answers again, which covers the files that they read."""
        if abandoned.is_set():
            raise Abandoned
        functions = [bound.signal for bound in self.scorer.metrics if not bound.is_built_in]
        with saved.snapshot() as (entries, load), contextlib.closing(ProcessPool()) as pool:
            for episode in map(load, entries[:: 1 + len(entries) // _EPISODES_RECHECKED] if functions else ()):
                for trace in episode.counted_traces:
                    answers = {name: trace.metrics[name] for name in trace.info.get(SCANS, ())}
                    quick = {one["question"] for one in trace.info.get(SCANS, {}).values() if one["is_quick"]}
                    scorer = Scorer([], [signal for signal in functions if signal.name in quick], None)
                    # A function may ask a judge, whose replies are saved.
                    with SlotJournal(episode, episode.other_replies or ()):
                        asyncio.run(_ask(scorer, episode, trace, pool))
                    if any(answers.get(name) not in (None, value) for name, value in trace.metrics.items()):
                        return False
        return True


async def _ask(scorer: Scorer, episode: Episode, trace: Trace, pool: ProcessPool) -> None:
    """Leave the questions' signals and errors, and no others, on a trace. Questions may change it, so give a copy."""
    trace.metrics = {name: value for name, value in trace.metrics.items() if name not in trace.info.get(SCANS, ())}
    trace.signals, trace.errors, trace.state = {}, [], restore_state(State, trace.saved_state)
    trace.task.data = with_episode_fields(trace.task.data, episode.fields)
    await scorer.score(None, trace, pool, None)


class ScannedEpisodes(EpisodeSource):
    """The source of a scan's episodes: those of a saved run that have no answers yet, or have changed since."""

    def __init__(self, request: ScanRequest, entries: list[Entry], saved: SavedRun, journal: Journal) -> None:
        self._request, self._saved, self._journal, self.spent = request, saved, journal, journal.spent
        self._manifest = saved.writers_manifest or saved.manifest()
        self._names = {bound.signal.name for bound in request.scorer.metrics}
        wanted = {entry.slot for entry in entries}
        with request.source.reader.lines() as line_of:

            def is_done(row: Row, entry: Entry) -> bool:
                if entry.slot not in wanted:
                    return True
                is_current = row["run"].get("source_row") == _digest(line_of(entry.slot) or b"")
                return is_current and not any(map(self._lacks_an_answer, row["traces"]))

            rows = dict(saved.collect(lambda row, entry: (entry, is_done(row, entry))))
        self.reused = [entry for entry, done in rows.items() if done]
        done = {entry.slot for entry in self.reused}
        self._owed = [entry.slot for entry in entries if entry.slot not in done]
        self.owed, self.supersedes = len(self._owed), len(self.reused) < len(rows)
        self._keeper: BudgetKeeper | None = None
        self._unfinished: set[str] = set()
        self._answered: set[str] = set()
        self._failures: Counter[str] = Counter()
        self._first_failures: dict[str, Error] = {}

    def _lacks_an_answer(self, trace: Row) -> bool:
        answers = trace["info"].get(SCANS, {}).items()
        return any(answer["question"] in self._names and trace["metrics"][name] is None for name, answer in answers)

    @contextlib.asynccontextmanager
    async def serving(self, scheduler: Scheduler) -> AsyncIterator[Iterator[Work]]:
        self._scheduler, request = scheduler, self._request
        if request.budget:
            self._keeper = BudgetKeeper(request.budget, self._journal, scheduler, _WAY_ON, knows_earlier=True)
            self._journal.on_close = self._keeper.count
        others = [path for path in self._saved.path.parent.iterdir() if path != self._saved.path]
        runs = [request.source, self._saved, *map(SavedRun, filter(request.may_reuse, others))]
        async with sharing_connections(), contextlib.AsyncExitStack() as stack:
            self._pool = stack.enter_context(contextlib.closing(ProcessPool()))
            source, own, *earlier = (stack.enter_context(run.reader.lines()) for run in runs)
            stack.callback(self._say_what_failed)
            yield (self._work(slot, source, own, earlier) for slot in self._owed)

    def admits(self, in_flight: int) -> bool:
        return self._keeper is None or self._keeper.admits(in_flight)

    def review(self, episode: Episode) -> bool:
        """One that a stop cut short has no answers yet."""
        return episode.id not in self._unfinished

    def _work(self, slot: Slot, source: Lines, own: Lines, earlier: Sequence[Lines]) -> Work:
        line, before = source(slot), own(slot)
        if line is None:
            raise ConfigError(f"{self._request.source.path.name} has lost episodes since the scan began; {_WAY_ON}.")
        episode, saved = parse_episode(line), parse_episode(before) if before else None
        episode.run = RunRef(id=self._manifest.id, name=self._manifest.name, source_row=_digest(line))
        episode.spent, episode.other_replies = spent_on(saved) if saved else Spent(), None
        reused = [reply for line_of in earlier for reply in _replies_in(line_of(slot))]
        for reply in reused:
            reply.is_reused = True
        self._unfinished.add(episode.id)
        journal = self._journal.open(slot, episode, reused, (saved and saved.other_replies) or [], is_new=False)
        return episode, self._scan(journal, parse_episode(line))

    async def _scan(self, journal: SlotJournal, copy: Episode) -> None:
        episode = journal.episode
        with journal:
            for trace, asked in zip(episode.counted_traces, copy.counted_traces, strict=True):
                if episode.status != "failed" and has_whole_transcript(trace) and trace.dropped is None:
                    await _ask(self._request.scorer, copy, asked, self._pool)
                    self._take_answers(trace, asked)
        self._unfinished.discard(episode.id)

    def _take_answers(self, trace: Trace, asked: Trace) -> None:
        """They belong to no signal of the trace, so a replay leaves them as they are."""
        for key, run in asked.signals.items():
            question = key.partition("/")[2]
            error = next((error for error in asked.errors if error.signal == key), None)
            self._note(question, error)
            for name in run.metrics:
                reason = (run.reasons or {}).get(name) or (error and error.message)
                answer = {"question": question, "reason": reason, "is_quick": (run.seconds or 0) < QUICK_SECONDS}
                trace.metrics[name], trace.info.setdefault(SCANS, {})[name] = asked.metrics[name], answer
                if trace.own_scores:
                    trace.own_scores.metrics[name] = asked.metrics[name]
                if INHERITED in trace.signals and name not in trace.signals[INHERITED].metrics:
                    trace.signals[INHERITED].metrics.append(name)

    def _note(self, question: str, error: Error | None) -> None:
        if error is None:
            self._answered.add(question)
            return
        self._failures[question] += 1
        self._first_failures.setdefault(question, error)
        is_hopeless = question not in self._answered and self._failures[question] >= _FAILURES_BEFORE_ANY_ANSWER
        if (error.type == EndpointError.__name__ or (is_hopeless and not self.reused)) and self._scheduler.unstarted:
            kind = EndpointError if error.type in (EndpointError.__name__, ProviderError.__name__) else ConfigError
            self._scheduler.halt(kind(f"The scan stopped. Mend this, and {_WAY_ON}: {error.message}"))

    def _say_what_failed(self) -> None:
        for question, failures in self._failures.items():
            first = one_line(self._first_failures[question].message, 300)
            text = f"{question} has no answer for {count(failures, 'transcript')}; {_WAY_ON} to ask anew."
            self._scheduler.notify(f"{text} The first: {first}")


def _replies_in(line: bytes | None) -> list[SavedReply]:
    return (parse_episode(line).other_replies or []) if line and b'"other_replies"' in line else []


def _digest(line: bytes) -> str:
    return hashlib.sha256(line).hexdigest()[:16]
