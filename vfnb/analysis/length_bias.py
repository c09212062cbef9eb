"""How much a policy wrote, and how closely length alone puts rewards in order."""

import bisect
import math
import statistics
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from vfnb.analysis import rows
from vfnb.analysis.groups import is_flat
from vfnb.scoring.answers.thinking import thinking_in
from vfnb.store.reader import Row

Point = tuple[float, float]
"""A length and a reward."""


_CHARACTERS_PER_TOKEN = 4


class Lengths(NamedTuple):
    """In characters. The parts are kept because a reward may follow one while the other drowns it in the sum."""

    total: int
    """Reasoning, the text of every turn, and tool calls."""
    reasoning: int
    reply: int


def lengths_of(trace: Row) -> Lengths:
    usage_at = {call["node"]: call.get("usage") or {} for call in trace["calls"] if "node" in call}
    # What the policy wrote counts, not what an intercept put in its place.
    rewrites = reversed(trace.get("response_rewrites", ()))
    originals = {rewrite["node"]: rewrite["original"] for rewrite in rewrites if "original" in rewrite}
    total = reasoning = 0
    for index, node in enumerate(trace["nodes"]):
        if node["sampled"] and "copy_of" not in node:
            said, thought = _message_lengths(originals.get(index, node["message"]), usage_at.get(index, {}))
            total += said + thought
            reasoning += thought
    reply = rows.last_reply(trace) or ""
    return Lengths(total, reasoning, len(reply) - sum(map(len, thinking_in(reply))))


def _message_lengths(message: Row, usage: Row) -> tuple[int, int]:
    """Of what was said, and of what was thought. Reasoning that is hidden or summarised is known by its tokens."""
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
    correlation: float
    """Gini's: 1 if the longer of two always has the higher reward, and -1 if the shorter. Each pair counts by how
    far its rewards differ. Unlike Pearson's or Spearman's, it reaches 1 for a reward of 0 or 1 that few earn."""
    evidence: float
    """About how many independent comparisons it rests on."""


def tracking(groups: Iterable[Sequence[Point]]) -> Tracking:
    """Points are compared only with others of their group."""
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
