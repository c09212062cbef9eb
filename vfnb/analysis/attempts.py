"""Scores trace by trace. An episode's mean would hide them: in self-play it is the same whoever wins."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from vfnb.analysis import rows
from vfnb.analysis.length_bias import Lengths, lengths_of
from vfnb.analysis.repeats import by_episode, steady_mean
from vfnb.analysis.scores import Measure
from vfnb.records.episode import Slot
from vfnb.store.reader import Row
from vfnb.store.saved_run import SavedRun

TOTAL = None
"""The key of the weighted sum, beside the rewards' names."""


@dataclass(slots=True)
class Attempt:
    """One trace, with what each of its repeats scored."""

    slot: Slot
    role: str
    scores: dict[str | None, list[float]]
    """NaN where a repeat gave no score."""
    weights: dict[str, float]
    carried_over: set[str]
    lengths: Lengths
    output: int
    """A hash of all that the model wrote."""

    def scored(self, name: str | None) -> list[float]:
        return [score for score in self.scores.get(name, ()) if not math.isnan(score)]

    def mean(self, name: str | None) -> float:
        return steady_mean(scored) if (scored := self.scored(name)) else math.nan


def attempts_of(run: SavedRun, measure: Measure, choose: Callable[[Row], list[Row]]) -> list[Attempt]:
    """The chosen traces of each episode that has a whole transcript."""

    def read(row: Row) -> list[Attempt]:
        slot = Slot(row["task"]["hash"], row["occurrence"], row["rollout"])
        return [] if row["status"] == "failed" else [_attempt(slot, trace, row) for trace in choose(row)]

    attempts = []
    for repeats in by_episode(measure.each_row(run, read), lambda item: item[0].slot):
        for first, *others in zip(*(found for _, found in repeats if found), strict=False):
            for other in others:
                first.weights |= other.weights
                first.carried_over |= other.carried_over
                for name, scores in other.scores.items():
                    first.scores.setdefault(name, []).extend(scores)
            attempts.append(first)
    return attempts


def reward_names(attempts: list[Attempt]) -> list[str]:
    return list(dict.fromkeys(name for attempt in attempts for name in attempt.scores if name is not TOTAL))


def _attempt(slot: Slot, trace: Row, row: Row) -> Attempt:
    given = {name: reward for name, reward in trace["rewards"].items() if reward}
    status, total = Measure().outcome(row, [trace])
    scores: dict[str | None, list[float]] = {TOTAL: [total]} if status in ("scored", "unscored") else {}
    scores.update((name, [score]) for name, score in rows.named_scores([trace], "rewards").items())
    return Attempt(
        slot,
        trace["agent"]["name"],
        scores,
        {name: reward["weight"] for name, reward in given.items()},
        {name for name, reward in given.items() if reward.get("carried_over")},
        lengths_of(trace),
        hash(tuple(_written(node["message"]) for node in trace["nodes"] if node["sampled"])),
    )


def _written(message: Row) -> tuple[object, ...]:
    """Without the ids of tool calls, which differ every time."""
    calls = tuple((call["name"], call["arguments"]) for call in message.get("tool_calls") or ())
    return rows.text_of(message.get("content")), message.get("reasoning_content"), calls
