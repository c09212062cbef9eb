"""One outcome for each episode: its reward or why it has none, with a replay's repeats averaged."""

import copy
import json
import math
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

from vfnb.analysis import rows
from vfnb.records.episode import Slot
from vfnb.records.errors import ConfigError, Owner, owner_of_missing_score
from vfnb.store import layout
from vfnb.store.reader import Entry, Row, T
from vfnb.store.saved_run import SavedRun
from vfnb.support.text import on_offer
from vfnb.tasks.rows import field_name

TOTAL = None
"""The key of a trace's whole reward, beside the rewards' names."""

K = TypeVar("K", bound=Hashable)

_PRECEDENCE = ("scored", "failed", "unscored", "dropped", "skipped")


class Parts(NamedTuple):
    """One trace's reward, taken apart."""

    known: float
    """The weighted sum of the rewards that scored."""
    missing: tuple[str | None, ...]
    seen: dict[str | None, float]
    """Each value that it has, under each name by which another trace could be missing it."""


def parts_of(trace: Row, row: Row, measure: "Measure") -> Parts:
    """Take a trace's reward apart. If the measure names one score, only that counts, unweighted."""
    rewards: dict[str, Row | None] = {} if row["status"] == "failed" else trace["rewards"]
    if measure.name is not None:
        score = rows.named_scores([trace], measure.kind).get(measure.name, math.nan)
        is_missing = math.isnan(score) or row["status"] == "failed"
        return Parts(0.0, (TOTAL,), {}) if is_missing else Parts(score, (), {TOTAL: score})
    seen: dict[str | None, float] = {key: _value(reward) for key, reward in rewards.items() if reward}
    known = math.fsum(seen.values())
    missing = tuple(key for key, reward in rewards.items() if not reward)
    for key, signal in trace.get("signals", {}).items():
        # A reward that gives several scores is missing under its own name when it fails.
        own_name = key.partition("/")[2]
        if signal["rewards"] and own_name not in rewards and all(given in seen for given in signal["rewards"]):
            seen[own_name] = math.fsum(seen[given] for given in signal["rewards"])
    if trace["status"] != "scored" or not rewards:
        return Parts(known, missing or (TOTAL,), seen)
    if own := trace.get("own_scores"):
        seen["finalize"] = known - math.fsum(_value(reward) for reward in own["rewards"].values() if reward)
    return Parts(known, (), seen | {TOTAL: known})


def owner_of_missing(traces: list[Row], row: Row) -> Owner | None:
    """Whose fault it is that these traces of a row have no score. One that only waits for another trace has none."""
    has_failed = row["status"] == "failed"
    every = [*row["errors"], *(error for trace in row["traces"] for error in trace["errors"])]
    if has_failed and owner_of_missing_score(every, has_failed=True) == "outside":
        return "outside"
    own = [*row["errors"], *(error for trace in traces if "dropped" not in trace for error in trace["errors"])]
    return owner_of_missing_score(own, has_failed=has_failed)


class Ranges:
    """The lowest and the highest value that each reward has had."""

    def __init__(self, parts: Iterable[Parts]) -> None:
        seen = collated(item for part in parts for item in part.seen.items())
        self._ranges = {name: (min(values), max(values)) for name, values in seen.items()}

    def bounds(self, parts: Sequence[Parts]) -> tuple[float, float]:
        """The least and the most that the mean of these traces could be. NaN where nothing was scored."""
        lows, highs = zip(*map(self._bounds, parts or [Parts(0.0, (TOTAL,), {})]), strict=True)
        return math.fsum(lows) / len(lows), math.fsum(highs) / len(highs)

    def with_bounds(self, score: "Outcome") -> "Outcome":
        return score._replace(bounds=self.bounds(score.parts)) if score.owner == "unknown" else score

    def _bounds(self, part: Parts) -> tuple[float, float]:
        if TOTAL in part.missing or any(name not in self._ranges for name in part.missing):
            return self._ranges.get(TOTAL, (math.nan, math.nan))
        ranges = [self._ranges[name] for name in part.missing]
        return part.known + math.fsum(low for low, _ in ranges), part.known + math.fsum(high for _, high in ranges)


def _value(reward: Row) -> float:
    return float(reward["score"] * reward["weight"])


class Outcome(NamedTuple):
    """What one episode scored under a Measure, or why it has no score."""

    slot: Slot
    task_idx: int
    status: str
    """An episode's status, or `skipped` where the chosen reward or role does not apply."""
    reward: float
    unscored_repeats: int = 0
    """Repeats that gave no score, where others did."""
    parts: tuple[Parts, ...] = ()
    """What each of its traces did and did not score. It may be empty where no score of the run is missing."""
    owner: Owner | None = None
    """Whose fault it is that there is no score."""
    bounds: tuple[float, float] | None = None
    """The least and the most that it could have scored, where the owner is unknown."""

    @property
    def known(self) -> float:
        """The total of those rewards that did score."""
        return math.fsum(part.known for part in self.parts) / len(self.parts) if self.parts else 0.0


def repeats_of(run: SavedRun) -> int:
    if (run.path / layout.MANIFEST).exists():
        return run.manifest().repeats
    return max(run.manifest().repeats, 1 + max((entry.slot.repeat for entry in run.entries()), default=0))


def unfiltered(run: SavedRun) -> SavedRun:
    """The whole run of a view, with the same index."""
    whole = copy.copy(run)
    whole.reader, whole.only = run.reader, None
    return whole


def planned_episodes(run: SavedRun) -> int:
    return run.planned() // run.manifest().repeats


def collated(pairs: Iterable[tuple[K, T]]) -> dict[K, list[T]]:
    groups: dict[K, list[T]] = {}
    for key, value in pairs:
        groups.setdefault(key, []).append(value)
    return groups


def grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    return collated((key(item), item) for item in items)


def average(repeats: Sequence[Outcome]) -> Outcome:
    """One outcome for an episode's repeats: the mean of those that are scored, under the first one's slot."""
    first = repeats[0]
    rewards = [score.reward for score in repeats if score.status == "scored"]
    if not rewards:
        return min(repeats, key=lambda score: _PRECEDENCE.index(score.status))._replace(slot=first.slot)
    parts = tuple(part for score in repeats if score.status == "scored" for part in score.parts)
    return Outcome(first.slot, first.task_idx, "scored", steady_mean(rewards), len(repeats) - len(rewards), parts)


def steady_mean(values: Sequence[float]) -> float:
    """A mean that gives exactly their value for equal values, which a sum and a division do not promise."""
    low = min(values)
    return low + math.fsum(value - low for value in values) / len(values)


def averaged(scores: list[Outcome]) -> list[Outcome]:
    if not any(score.slot.repeat for score in scores):
        return scores
    return [average(group) for group in grouped(scores, lambda score: score.slot[:3]).values()]


@dataclass(frozen=True)
class Measure:
    """What a statistic is of: the total, one `reward` unweighted or one `metric`; of the episode or one `agent`."""

    reward: str | None = None
    agent: str | None = None
    metric: str | None = None

    def __post_init__(self) -> None:
        for kind, given in vars(self).items():
            if not isinstance(given, str | None):
                raise ConfigError(f"{kind}= takes one {kind}'s name as a string, not a {type(given).__name__}.")
        if self.reward is not None and self.metric is not None:
            raise ConfigError("Give reward= or metric=, not both: a statistic is of one score.")

    @property
    def name(self) -> str | None:
        return self.metric if self.reward is None else self.reward

    @property
    def kind(self) -> str:
        """The key of a trace under which the score is."""
        return "rewards" if self.metric is None else "metrics"

    @property
    def noun(self) -> str:
        return self.metric or "reward"

    @property
    def label(self) -> str:
        return (self.name or "reward") + (f" of {self.agent}" if self.agent else "")

    def is_in_index(self, run: SavedRun) -> bool:
        """Whether no row need be read: this is the total reward, and no missing score has to be bounded."""
        return self == Measure() and all(entry.status in ("scored", "dropped") for entry in run.entries())

    def scores(self, run: SavedRun) -> list[Outcome]:
        if self.is_in_index(run):
            return averaged([Outcome(*entry[:4]) for entry in run.entries()])
        return [score for score, _ in self.scores_with(run, lambda row: None)]

    def scores_with(self, run: SavedRun, extract: Callable[[Row], T]) -> list[tuple[Outcome, T]]:
        """Each episode's score beside something from its transcript or task, which must not depend on the scoring."""
        found = self.each_row(run, extract)
        if not any(score.slot.repeat for score, _ in found):
            return found
        groups = grouped(found, lambda item: item[0].slot[:3]).values()
        return [(average([score for score, _ in group]), group[0][1]) for group in groups]

    def each_row(self, run: SavedRun, extract: Callable[[Row], T]) -> list[tuple[Outcome, T]]:
        """As `scores_with`, with repeats kept apart. Raises ConfigError for a name that no episode has."""
        roles: dict[str, None] = {}
        rewards: dict[str, object] = {}
        metrics: dict[str, object] = {}

        def read(row: Row, entry: Entry) -> tuple[Outcome, T]:
            for trace in row["traces"]:
                roles[trace["agent"]["name"]] = None
                rewards.update(trace["rewards"])
                metrics.update(trace["metrics"])
            return self.score(row, entry.slot, entry.task_idx), extract(row)

        found = run.collect(read)
        offered: dict[str, Collection[str]] = {"reward": rewards, "metric": metrics, "agent": roles}
        for kind, known in offered.items():
            wanted = getattr(self, kind)
            if (
                wanted is not None
                and wanted not in known
                and (known or (kind == "metric" and roles) or wanted in metrics)
            ):
                other = "metric" if wanted in metrics else "reward" if wanted in rewards else None
                fix = f" Use {other}={wanted!r}." if other else on_offer(wanted.removeprefix(f"{kind}_"), known)
                raise ConfigError(f"This run has no {kind} {wanted!r}.{fix}")
        if all(score.owner != "unknown" for score, _ in found):
            return found
        ranges = Ranges(part for score, _ in found for part in score.parts)
        return [(ranges.with_bounds(score), extra) for score, extra in found]

    def score(self, row: Row, slot: Slot, task_idx: int, traces: list[Row] | None = None) -> Outcome:
        """The score of a row, or of some of its traces. Its `bounds` are left unset, since they need the other rows."""
        status, reward = self.outcome(row, traces)
        if status in ("dropped", "skipped"):
            return Outcome(slot, task_idx, status, reward)
        chosen = rows.traces_of(row, self.agent) if traces is None else traces
        parts = tuple(parts_of(trace, row, self) for trace in chosen if "dropped" not in trace)
        if status == "scored":
            return Outcome(slot, task_idx, status, reward, 0, parts)
        # An episode's reward may be waiting for a trace that is no part of it.
        owner = owner_of_missing(row["traces"] if traces is None else traces, row)
        if self.metric is not None and status == "unscored":
            owner = "unknown"  # Those that a judge could not read are seldom like the rest.
        return Outcome(slot, task_idx, status, reward, 0, parts, owner)

    def outcome(self, row: Row, traces: list[Row] | None = None) -> tuple[str, float]:
        if traces is None and self.reward is None and self.metric is None and self.agent is None:
            return row["status"], float(row["reward"]) if row["status"] == "scored" else math.nan
        traces = rows.traces_of(row, self.agent) if traces is None else traces
        if traces and self.metric is None and all(rows.trace_status(trace, row) == "skipped" for trace in traces):
            return "skipped", math.nan
        if row["status"] == "failed":
            # Even for a role that finished: the rewards that depend on the others were never given.
            return "failed", math.nan
        kept = [trace for trace in traces if "dropped" not in trace]
        if not kept:
            return "dropped" if traces else "skipped", math.nan
        if self.name is None:
            values = [trace["reward"] if trace["status"] == "scored" else math.nan for trace in kept]
            value: float | None = math.fsum(values) / len(values)
        else:
            value = rows.named_scores(kept, self.kind).get(self.name)
        if value is None:
            # A reward that gives several scores is missing under its own name when it fails, not under theirs.
            return "skipped" if all(trace["ok"] for trace in kept) else "unscored", math.nan
        return "unscored" if math.isnan(value) else "scored", value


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
    found = run.collect(lambda row, _: [trace["agent"]["name"] for trace in row["traces"]])
    return list(dict.fromkeys(role for roles in found for role in roles))


def by_role(run: SavedRun, measure: Measure) -> dict[str, Measure]:
    """The measure for each role, or for the one that it names."""
    roles = roles_of(run) if measure.agent is None else [measure.agent]
    return {role: replace(measure, agent=role) for role in roles}


def is_right(reward: float, threshold: float) -> bool:
    """Whether a reward reaches the threshold, with room for rounding: 0.1 + 0.2 + 0.7 is not quite 1."""
    return reward >= threshold - 1e-9


def scores_with_fields(
    run: SavedRun, measure: Measure, names: Sequence[str | None], extract: Callable[[Row], T]
) -> list[tuple[Outcome, tuple[Sequence[Hashable], T]]]:
    """As `Measure.scores_with`, with those fields of each task too, as values that can be grouped by.

    A name that is None gives None. Raises ConfigError for a field that no task has.
    """
    for name in names:
        if not isinstance(name, str | None):
            raise ConfigError(f"Give the name of one task field, not {name!r}. For several, use run.episodes.groupby.")
    # As a frame's column, and as the column of the file that the tasks came from.
    spellings = [
        () if name is None else (name, name.removeprefix("task_"), field_name(name), f"task_{field_name(name)}")
        for name in names
    ]
    seen: Row = {}

    def read(row: Row) -> tuple[Sequence[Hashable], T]:
        data = {"task_key": row["task"].get("key")} | rows.fields(row) if "task_key" in names else rows.fields(row)
        seen.update(data)
        return tuple([_groupable(data, options) for options in spellings]), extract(row)

    found = measure.scores_with(run, read)
    for name, options in zip(names, spellings, strict=True):
        if name is not None and seen and seen.keys().isdisjoint(options):
            raise ConfigError(f"This run's taskset has no field {name!r}.{on_offer(name, seen)}")
    return found


def _groupable(data: Row, spellings: Sequence[str]) -> Any:
    for name in spellings:
        if name in data:
            value = data[name]
            return json.dumps(value, sort_keys=True, ensure_ascii=False) if isinstance(value, list | dict) else value
    return None
