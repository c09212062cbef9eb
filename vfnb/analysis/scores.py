"""One number for each episode: its reward, one named reward, or one role's."""

import json
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from vfnb.analysis import rows
from vfnb.analysis.missing import Ranges, owner_of_missing, parts_of
from vfnb.analysis.repeats import Outcome, averaged, averaged_with
from vfnb.records.episode import Slot
from vfnb.records.errors import ConfigError
from vfnb.store.reader import Entry, Row
from vfnb.store.saved_run import SavedRun
from vfnb.support.text import did_you_mean
from vfnb.tasks.rows import field_name

T = TypeVar("T")


@dataclass(frozen=True)
class Measure:
    """`reward` names one reward, taken unweighted; `agent` names one role."""

    reward: str | None = None
    agent: str | None = None

    def __post_init__(self) -> None:
        for kind, given in (("reward", self.reward), ("agent", self.agent)):
            if not isinstance(given, str | None):
                name = getattr(given, "name", None) or getattr(given, "__name__", None)
                fix = f" Pass {kind}={name!r}." if isinstance(name, str) and name.isidentifier() else ""
                raise ConfigError(f"{kind}= takes one {kind}'s name as a string, not a {type(given).__name__}.{fix}")

    @property
    def label(self) -> str:
        return (self.reward or "reward") + (f" of {self.agent}" if self.agent else "")

    def scores(self, run: SavedRun) -> list[Outcome]:
        """A score for each episode, its repeats averaged."""
        if self.reward is None and self.agent is None and not lacks_scores(run):
            return averaged([Outcome(*entry[:4]) for entry in run.entries()])
        return [score for score, _ in self.scores_with(run, lambda row: None)]

    def scores_with(self, run: SavedRun, extract: Callable[[Row], T]) -> list[tuple[Outcome, T]]:
        """Each episode's score beside something from its transcript or task."""
        return averaged_with(self.each_row(run, extract))

    def each_row(self, run: SavedRun, extract: Callable[[Row], T]) -> list[tuple[Outcome, T]]:
        """As `scores_with`, with repeats kept apart. Raises ConfigError for a name that no episode has."""
        roles: dict[str, None] = {}
        names: dict[str, None] = {}

        def read(row: Row, entry: Entry) -> tuple[Outcome, T]:
            for trace in row["traces"]:
                roles[trace["agent"]["name"]] = None
                names.update(dict.fromkeys(trace["rewards"]))
            return self.score(row, entry.slot, entry.task_idx), extract(row)

        found = run.collect(read)
        for kind, wanted, known in (("reward", self.reward, names), ("agent", self.agent, roles)):
            if wanted is not None and wanted not in known and known:
                hint = did_you_mean(wanted.removeprefix("reward_"), known)
                raise ConfigError(f"This run has no {kind} {wanted!r}.{hint} It has: {', '.join(known)}.")
        if all(score.owner != "unknown" for score, _ in found):
            return found
        ranges = Ranges(part for score, _ in found for part in score.parts)
        return [
            (score._replace(bounds=ranges.bounds(score.parts)) if score.owner == "unknown" else score, extra)
            for score, extra in found
        ]

    def score(self, row: Row, slot: Slot, task_idx: int, traces: list[Row] | None = None) -> Outcome:
        """The score of a row, or of some of its traces. Its `bounds` are left unset, since they need the other rows."""
        status, reward = self.outcome(row, traces)
        if status in ("dropped", "skipped"):
            return Outcome(slot, task_idx, status, reward)
        chosen = rows.traces_of(row, self.agent) if traces is None else traces
        parts = tuple(parts_of(trace, row, self.reward) for trace in chosen if "dropped" not in trace)
        if status == "scored":
            return Outcome(slot, task_idx, status, reward, 0, parts)
        # An episode's reward may be waiting for a trace that is no part of it.
        involved = row["traces"] if traces is None else traces
        owner = owner_of_missing([trace for trace in involved if "dropped" not in trace], row)
        return Outcome(slot, task_idx, status, reward, 0, parts, owner)

    def outcome(self, row: Row, traces: list[Row] | None = None) -> tuple[str, float]:
        """The status and reward of a row, or of some of its traces."""
        if traces is None and self.reward is None and self.agent is None:
            return row["status"], float(row["reward"]) if row["status"] == "scored" else math.nan
        traces = rows.traces_of(row, self.agent) if traces is None else traces
        if traces and all(rows.trace_status(trace, row) == "skipped" for trace in traces):
            return "skipped", math.nan
        if row["status"] == "failed":
            # Even for a role that finished: the rewards that depend on the others were never given.
            return "failed", math.nan
        kept = [trace for trace in traces if "dropped" not in trace]
        if not kept:
            return "dropped" if traces else "skipped", math.nan
        if self.reward is None:
            values = [trace["reward"] if trace["status"] == "scored" else math.nan for trace in kept]
            value: float | None = math.fsum(values) / len(values)
        else:
            value = rows.named_scores(kept, "rewards").get(self.reward)
        if value is None:
            # A reward that gives several scores is missing under its own name when it fails, not under theirs.
            return "skipped" if all(trace["ok"] for trace in kept) else "unscored", math.nan
        return "unscored" if math.isnan(value) else "scored", value


def lacks_scores(run: SavedRun) -> bool:
    return any(entry.status in ("unscored", "failed") for entry in run.entries())


def training_rewards(group: Sequence[Outcome]) -> list[float]:
    """What each rollout of a group is trained on. NaN means no gradient.

    One whose score is missing for an unknown cause gets the group's lowest, so that breaking a reward never pays.
    It gets less if the rewards that did score already put it lower, so that it cannot escape a penalty either.
    """
    lowest = min((score.reward for score in group if score.status == "scored"), default=None)
    if lowest is None or all(score.owner != "unknown" for score in group):
        return [score.reward for score in group]
    ranges = Ranges(part for score in group for part in score.parts)
    return [min(lowest, ranges.bounds(score.parts)[0]) if score.owner == "unknown" else score.reward for score in group]


def roles_of(run: SavedRun) -> list[str]:
    """In order of first appearance."""
    return list(dict.fromkeys(role for roles in run.collect(lambda row, _: rows.roles(row)) for role in roles))


def by_role(run: SavedRun, measure: Measure) -> dict[str, Measure]:
    """The measure for each role, or for the one that it names."""
    roles = roles_of(run) if measure.agent is None else [measure.agent]
    return {role: Measure(measure.reward, role) for role in roles}


def is_right(reward: float, threshold: float) -> bool:
    """With room for rounding, since weights such as 0.1, 0.2 and 0.7 do not quite add up to 1."""
    return reward >= threshold - 1e-9


class TaskField:
    """Reads one field of each row's task, as a value that can be grouped by."""

    def __init__(self, name: str) -> None:
        if not isinstance(name, str):
            raise ConfigError(f"Give the name of one task field, not {name!r}. For several, use run.episodes.groupby.")
        self._name = name
        # As a frame's column, and as the column of the file that the tasks came from.
        self._spellings = name, name.removeprefix("task_"), field_name(name), f"task_{field_name(name)}"
        self._seen: dict[str, None] = {}

    def __call__(self, row: Row) -> Hashable:
        data = (
            row["task"]["data"] | {"key": row["task"].get("key")} if self._name == "task_key" else row["task"]["data"]
        )
        self._seen.update(dict.fromkeys(data))
        value: Any = next((data[name] for name in self._spellings if name in data), None)
        return json.dumps(value, sort_keys=True, ensure_ascii=False) if isinstance(value, list | dict) else value

    def check(self) -> None:
        """Call it after the rows have been read."""
        if self._seen and self._seen.keys().isdisjoint(self._spellings):
            hint = did_you_mean(self._name, self._seen)
            raise ConfigError(f"The tasks have no field {self._name!r}.{hint} They have: {', '.join(self._seen)}.")
