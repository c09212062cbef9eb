"""The totals that a run's card and its live displays show, in memory that does not grow with its episodes' size."""

import dataclasses
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from vfnb.analysis import rows
from vfnb.analysis.outcomes import Measure, Outcome, average, by_role, repeats_of
from vfnb.analysis.summary import Summary, Tally, summarise
from vfnb.records.calls import Spent
from vfnb.records.episode import Episode, Slot, slot_of
from vfnb.store.journal import Spending, slot_and_spent
from vfnb.store.reader import Entry, Row
from vfnb.store.saved_run import SavedRun

_MOST_CAUSES = 50
_VARIES = " (and the like)"


class Overview:
    """Counts, tokens, rewards and causes of errors, of a saved run or added up as its episodes end.

    An episode counts once all its `repeats` are in, or at `settle`.
    """

    def __init__(self, entries: Iterable[Entry] = (), repeats: int = 1) -> None:
        self.repeats = repeats
        self.tally = Tally()
        self.roles: dict[str, Tally] = {}
        """Each role's totals, for a saved run in which several took part."""
        self.metrics: defaultdict[str, Tally] = defaultdict(Tally)
        """Each metric's totals, for a saved run that was scored once."""
        self.rewards: Counter[float] = Counter()
        """Episodes by reward, which is rounded so that there are few different ones."""
        self._causes: dict[str, tuple[str, str, int]] = {}
        self.failed_calls = self.tool_errors = self.truncated = 0
        self.spent = Spent()
        self._waiting: defaultdict[tuple[str, int, int], list[tuple[Outcome, str | None]]] = defaultdict(list)
        for entry in entries:
            self._take(entry.slot, entry.status, entry.reward, "")

    @classmethod
    def of(cls, run: SavedRun) -> "Overview":
        overview = cls(repeats=repeats_of(run))
        overview.add_saved(run)
        return overview

    def add_saved(self, run: SavedRun) -> None:
        roles: set[str] = set()
        metrics: dict[Slot, dict[str, tuple[str, float]]] = {}

        def glance(row: Row, entry: Entry) -> tuple[Entry, str | None, bool, int, int, tuple[Slot, Spent]]:
            traces = row["traces"]
            roles.update(trace["agent"]["name"] for trace in traces)
            truncated = rows.is_truncated(rows.counted_traces(row))
            if any(trace["metrics"] for trace in traces):
                metrics[entry.slot] = metric_outcomes(row)
            failed = sum("error" in call for trace in traces for call in trace["calls"])
            tool_errors = sum(len(trace.get("tool_errors", ())) for trace in traces)
            return entry, rows.standing_error(row), truncated, failed, tool_errors, slot_and_spent(row, entry)

        found = run.collect(glance)
        self.spent = Spending.of(run, (glanced[-1] for glanced in found)).total()
        for entry, error, truncated, failed, tool_errors, _ in found:
            if entry.slot[:3] not in self._waiting:
                self.truncated += truncated
                self.failed_calls += failed
                self.tool_errors += tool_errors
            self._take(entry.slot, entry.status, entry.reward, error)
        self.settle()
        for entry, *_ in found if metrics and self.repeats == 1 else ():
            self.add_metrics(entry.slot, metrics.get(entry.slot, {}))
        if len(roles) > 1:
            self.roles = {role: Tally(each.scores(run)) for role, each in by_role(run, Measure()).items()}

    def add(self, episode: Episode) -> None:
        """Count an episode that has just ended. This runs for each one of a live run, so it avoids needless work."""
        slot = slot_of(episode)
        lone = episode.traces[0] if len(episode.traces) == 1 else None
        if not self._waiting or slot[:3] not in self._waiting:
            self.truncated += lone.is_truncated if lone else any(trace.is_truncated for trace in episode.counted_traces)
            for trace in episode.traces:
                self.tool_errors += len(trace.tool_errors or ())
                for call in trace.calls:
                    self.failed_calls += call.error is not None
        error = None if lone and not lone.errors and not episode.errors else episode.last_error
        self._take(slot, episode.status, episode.reward, str(error) if error else None)

    def add_metrics(self, slot: Slot, outcomes: dict[str, tuple[str, float]]) -> None:
        for name, outcome in outcomes.items():
            self.metrics[name].add(slot[:2], *outcome)

    @property
    def causes(self) -> list[tuple[str, str, int]]:
        """Each error's message, its episode's status and a count, the commonest first."""
        return sorted(self._causes.values(), key=lambda cause: -cause[2])

    def summary(self, run: SavedRun, planned: int) -> Summary:
        """The summary of a run that has ended. One with a missing score is read again, to find the bounds."""
        summary = self.tally.summary(run.clusters(), planned)
        if not (summary.unscored or summary.failed):
            return summary
        return dataclasses.replace(summary, bounds=summarise(run, Measure()).bounds)

    def settle(self) -> None:
        """Count the episodes whose other repeats will not come."""
        while self._waiting:
            self._count_repeats(self._waiting.popitem()[1])

    def _take(self, slot: Slot, status: str, reward: float, cause: str | None) -> None:
        """`cause` is None where no error stands, and empty where the row was not read."""
        if cause is None and status == "unscored":
            cause = "No reward applied."
        if self.repeats == 1:
            self._count(slot, status, reward)
            if cause:
                self._note_cause(cause, status)
            return
        self._waiting[slot[:3]].append((Outcome(slot, 0, status, reward), cause))
        if len(self._waiting[slot[:3]]) >= self.repeats:
            self._count_repeats(self._waiting.pop(slot[:3]))

    def _count_repeats(self, repeats: Sequence[tuple[Outcome, str | None]]) -> None:
        score = average([each for each, _ in repeats])
        self._count(score.slot, score.status, score.reward)
        self.tally.unscored_repeats += score.unscored_repeats
        causes = {_kind_of(error): (error, each.status) for each, error in repeats if error}
        for error, status in causes.values():
            self._note_cause(error, status)

    def _count(self, slot: Slot, status: str, reward: float) -> None:
        self.tally.add(slot[:2], status, reward)
        if status == "scored":
            self.rewards[reward if reward in self.rewards else float(f"{reward:.3g}")] += 1

    def _note_cause(self, message: str, status: str) -> None:
        key = _kind_of(message)
        if key not in self._causes and len(self._causes) >= _MOST_CAUSES:
            key = message = "Other errors."
        first, first_status, episodes = self._causes.get(key, (message, status, 0))
        if message != first and not first.endswith(_VARIES):
            first += _VARIES
        self._causes[key] = first, first_status, episodes + 1


def metric_outcomes(row: Row) -> dict[str, tuple[str, float]]:
    """Each metric's status and value, as `Measure.outcome` gives them."""
    values = rows.named_scores(rows.counted_traces(row), "metrics") if row["status"] != "failed" else {}
    return {name: ("unscored" if math.isnan(value) else "scored", value) for name, value in values.items()}


def _kind_of(message: str) -> str:
    return re.sub(r"\d+|'[^']*'$", "", message[:200])
