"""Scores trace by trace: how closely they follow length, and how steady they are over a replay's repeats."""

import bisect
import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import pandas as pd

from vfnb.analysis import rows
from vfnb.analysis.groups import is_flat
from vfnb.analysis.outcomes import TOTAL, Measure, grouped, repeats_of, steady_mean
from vfnb.records.episode import Slot
from vfnb.records.errors import ConfigError
from vfnb.scoring.graders.thinking import thinking_in
from vfnb.store.reader import Row
from vfnb.store.saved_run import SavedRun

METRIC = "metric/"
"""Begins a metric's key among an attempt's scores, since a reward may have the same name."""

_CHARACTERS_PER_TOKEN = 4

_COLUMNS = ["episodes", "agree", "unsteady", "within_std", "between_std", "reliability", "widest", "unscored_repeats"]


class Lengths:
    """How many characters the policy wrote. A reward may follow one part while the other drowns it in the total."""

    def __init__(self, trace: Row) -> None:
        usage_at = {call["node"]: call.get("usage") or {} for call in trace["calls"] if "node" in call}
        # What the policy wrote counts, not what an intercept put in its place.
        rewrites = reversed(trace.get("response_rewrites", ()))
        originals = {rewrite["node"]: rewrite["original"] for rewrite in rewrites if "original" in rewrite}
        self.total = 0
        """Reasoning, the text of every turn, and tool calls."""
        self.reasoning = 0
        for index, node in enumerate(trace["nodes"]):
            if node["sampled"] and "copy_of" not in node:
                said, thought = _message_lengths(originals.get(index, node["message"]), usage_at.get(index, {}))
                self.total += said + thought
                self.reasoning += thought
        reply = rows.last_reply(trace) or ""
        self.reply = len(reply) - sum(map(len, thinking_in(reply)))


def _message_lengths(message: Row, usage: Row) -> tuple[int, int]:
    """The lengths of what was said and thought. Reasoning that is hidden or summarised is known by its tokens."""
    text = rows.text_of(message.get("content"))
    inline = sum(map(len, thinking_in(text)))
    said = (
        len(text) - inline + sum(len(call["name"]) + len(call["arguments"]) for call in message.get("tool_calls") or ())
    )
    shown = inline + len(message.get("reasoning_content") or "")
    # Where the endpoint does not count reasoning apart, tokens that outnumber the characters can only be that.
    tokens = usage.get("reasoning_tokens") or usage.get("completion_tokens", 0) - said - shown
    return said, max(shown, _CHARACTERS_PER_TOKEN * tokens)


class Tracking(NamedTuple):
    """How closely a reward follows length."""

    correlation: float
    """Gini's: 1 if the longer of two always has the higher reward, and -1 if the shorter. Each pair counts by how
    far its rewards differ. Unlike Pearson's or Spearman's, it reaches 1 for a reward of 0 or 1 that few earn."""
    evidence: float
    """About how many independent comparisons it rests on."""


def tracking(groups: Iterable[Sequence[tuple[float, float]]]) -> Tracking:
    """Measure how a reward follows length. Each (length, reward) is compared only with the others of its group."""
    explained = possible = 0.0
    gaps: list[float] = []
    for group in groups:
        lengths, rewards = [length for length, _ in group], [reward for _, reward in group]
        if len(group) > 1 and not is_flat(rewards):
            middle = statistics.median_low(rewards)
            centred = [reward - middle for reward in rewards]
            explained += _ordered_by(lengths, centred)
            possible += _ordered_by(rewards, centred)
            gaps += map(abs, centred)
    if not gaps:
        return Tracking(math.nan, 0.0)
    if math.isclose(abs(explained), possible):
        # With no exception at all, the small gaps tell as much as the large ones.
        return Tracking(explained / possible, sum(map(bool, gaps)))
    largest = max(gaps)
    evidence = math.fsum(gap / largest for gap in gaps) ** 2 / math.fsum((gap / largest) ** 2 for gap in gaps)
    return Tracking(explained / possible, evidence)


def _ordered_by(keys: Sequence[float], rewards: Sequence[float]) -> float:
    """The lead in reward of the one with the larger key, summed over pairs and divided by the group's size."""
    ordered = sorted(keys)
    leads = (bisect.bisect_left(ordered, key) + bisect.bisect_right(ordered, key) - len(keys) for key in keys)
    return math.fsum(lead * reward for lead, reward in zip(leads, rewards, strict=True)) / len(keys)


class Attempt:
    """One trace, with what each of its repeats scored."""

    def __init__(self, slot: Slot, trace: Row, row: Row, metric: str | None) -> None:
        self.slot = slot
        self.role: str = trace["agent"]["name"]
        status, total = Measure().outcome(row, [trace])
        self.scores: dict[str | None, list[float]] = {TOTAL: [total]} if status in ("scored", "unscored") else {}
        """NaN where a repeat gave no score."""
        self.scores.update((name, [score]) for name, score in rows.named_scores([trace], "rewards").items())
        if metric in trace["metrics"] and "dropped" not in trace:
            self.scores[f"{METRIC}{metric}"] = [rows.named_scores([trace], "metrics")[metric or ""]]
        given = {name: reward for name, reward in trace["rewards"].items() if reward}
        self.weights: dict[str, float] = {name: reward["weight"] for name, reward in given.items()}
        self.carried_over = {name for name, reward in given.items() if reward.get("carried_over")}
        self.lengths = Lengths(trace)
        self.output = hash(tuple(_written(node["message"]) for node in trace["nodes"] if node["sampled"]))
        """A hash of all that the model wrote."""

    def scored(self, name: str | None) -> list[float]:
        return [score for score in self.scores.get(name, ()) if not math.isnan(score)]

    def mean(self, name: str | None) -> float:
        return steady_mean(self.scored(name) or [math.nan])


def attempts_of(run: SavedRun, measure: Measure, choose: Callable[[Row], list[Row]]) -> list[Attempt]:

    def read(row: Row) -> list[Attempt]:
        slot = Slot(row["task"]["hash"], row["occurrence"], row["rollout"])
        return [] if row["status"] == "failed" else [Attempt(slot, trace, row, measure.metric) for trace in choose(row)]

    attempts = []
    for repeats in grouped(measure.each_row(run, read), lambda item: item[0].slot[:3]).values():
        for first, *others in zip(*(found for _, found in repeats if found), strict=False):
            for other in others:
                first.weights |= other.weights
                first.carried_over |= other.carried_over
                for name, scores in other.scores.items():
                    first.scores.setdefault(name, []).extend(scores)
            attempts.append(first)
    return attempts


def key_of(measure: Measure) -> str | None:
    return measure.reward if measure.metric is None else f"{METRIC}{measure.metric}"


def reward_names(attempts: list[Attempt]) -> list[str]:
    return list(dict.fromkeys(name for attempt in attempts for name in attempt.scores if name is not TOTAL))


def _written(message: Row) -> tuple[object, ...]:
    """What a message holds, without the ids of tool calls, which differ every time."""
    calls = tuple((call["name"], call["arguments"]) for call in message.get("tool_calls") or ())
    return rows.text_of(message.get("content")), message.get("reasoning_content"), calls


def steadiness(run: SavedRun, agent: str | None) -> pd.DataFrame:
    attempts = _attempts(run, Measure(agent=agent))
    names: list[str | None] = [*reward_names(attempts)]
    names += [TOTAL] * (len(names) > 1)
    index = pd.Index(["(total)" if name is TOTAL else name for name in names], name="reward")
    return pd.DataFrame([_cells(attempts, name) for name in names], index=index, columns=_COLUMNS)


def unsteady_slots(run: SavedRun, measure: Measure) -> list[Slot]:
    """Every repeat of the episodes on which that reward, or else any, did not always give the same score."""
    attempts = _attempts(run, measure)
    names: Sequence[str | None] = reward_names(attempts) if measure.name is None else [key_of(measure)]
    episodes = {attempt.slot[:3] for attempt in attempts if any(_disagrees(attempt, name) for name in names)}
    return [entry.slot for entry in run.entries() if entry.slot[:3] in episodes]


def _attempts(run: SavedRun, measure: Measure) -> list[Attempt]:
    if repeats_of(run) < 2:
        raise ConfigError("Each episode of this run was scored once. Make one with `await env.replay(run, repeats=5)`.")
    return attempts_of(run, measure, lambda row: rows.traces_of(row, measure.agent))


def _disagrees(attempt: Attempt, name: str | None) -> bool:
    return not is_flat(attempt.scored(name) or [0.0])


def _cells(attempts: list[Attempt], name: str | None) -> tuple[float, ...]:
    # A score that was carried over is a copy, and would look perfectly steady.
    fresh = (item for item in attempts if not (item.carried_over if name is TOTAL else name in item.carried_over))
    compared = [attempt for attempt in fresh if len(attempt.scored(name)) > 1]
    episodes = len({attempt.slot for attempt in compared})
    unsteady = len({attempt.slot for attempt in compared if _disagrees(attempt, name)})
    groups = [attempt.scored(name) for attempt in compared]
    within, between = _variances(groups)
    return (
        episodes,
        1 - unsteady / episodes if episodes else math.nan,
        unsteady,
        math.sqrt(within),
        math.sqrt(between),
        between / (between + within) if between + within else math.nan,
        max((max(group) - min(group) for group in groups), default=math.nan),
        sum(math.isnan(score) for attempt in attempts for score in attempt.scores.get(name, ())),
    )


def _variances(groups: list[list[float]]) -> tuple[float, float]:
    """The variance within and between groups. By one-way analysis of variance, the second leaves out the first."""
    means, size = [steady_mean(group) for group in groups], sum(map(len, groups))
    squares = math.fsum((score - mean) ** 2 for group, mean in zip(groups, means, strict=True) for score in group)
    within = squares / ((size - len(groups)) or math.nan)
    if len(groups) < 2:
        return within, math.nan
    centre, freedom = steady_mean([score for group in groups for score in group]), len(groups) - 1
    across = math.fsum(len(group) * (mean - centre) ** 2 for group, mean in zip(groups, means, strict=True)) / freedom
    typical_size = (size - sum(len(group) ** 2 for group in groups) / size) / freedom
    return within, max(0.0, (across - within) / typical_size)
