"""What an attempt earned, reduced to the numbers that checks compare."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from statistics import fmean

from vfnb.agents.kits import TaskSetup
from vfnb.agents.recipe import EnvSpec
from vfnb.records.episode import Episode
from vfnb.records.errors import Error
from vfnb.support.text import figure

TOLERANCE = 1e-9
NO_REPLY_IS_SCORED = "a single reply is not what this flow scores, as in a game (if it is, set scores_a_reply)"
NEEDS_TOOLS = "the reward looks at what the tools did, which a reply alone cannot show"


@dataclass(frozen=True)
class Marks:
    total: float = math.nan
    """NaN unless the attempt was scored."""
    scores: dict[str, float] = field(default_factory=dict)
    weights: dict[str, float] = field(default_factory=dict)
    error: Error | None = None
    is_timeout: bool = False
    dropped: str | None = None

    @classmethod
    def of(cls, episode: Episode) -> "Marks":
        scores: defaultdict[str, list[float]] = defaultdict(list)
        weights = {}
        for trace in episode.counted_traces:
            for name, reward in trace.rewards.items():
                if reward and trace.dropped is None:
                    scores[name].append(reward.score)
                    weights[name] = reward.weight
        means = {name: fmean(values) for name, values in scores.items()}
        if episode.status == "scored":
            return cls(episode.reward, means, weights)
        errors = [*(error for trace in episode.traces for error in trace.errors), *episode.errors]
        # A metric that fails costs no score.
        causes = [error for error in errors if not error.retried and not (error.signal or "").startswith("metric/")]
        is_timeout = episode.is_timeout or any(trace.is_timeout for trace in episode.traces)
        dropped = next((trace.dropped for trace in episode.traces if trace.dropped is not None), None)
        error = causes[-1] if causes and episode.status != "dropped" else None
        return cls(math.nan, means, weights, error, is_timeout, dropped)

    @property
    def is_scored(self) -> bool:
        return not math.isnan(self.total)

    @property
    def why_unscored(self) -> str:
        if self.error:
            return self.error.message
        return "no reward applied" if self.dropped is None else f"it was dropped: {self.dropped}"

    @property
    def heaviest(self) -> float:
        return max([0.0, *self.weights.values()])

    def main(self, other_weights: Iterable[float] = ()) -> list[str]:
        """The rewards that weigh more than half as much as the heaviest. The others only shape."""
        heaviest = max([self.heaviest, *other_weights])
        return [name for name, weight in self.weights.items() if weight > heaviest / 2]

    def full(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if self.scores[name] >= 1 - TOLERANCE]

    def value(self, name: str) -> float:
        """What a reward adds to the total."""
        return self.scores.get(name, 0.0) * self.weights.get(name, 0.0)

    def listed(self, names: Iterable[str]) -> str:
        return ", ".join(f"{figure(self.scores[name])} from {name}" for name in names)


def rewards_tool_use(env_spec: EnvSpec, task_setup: TaskSetup) -> bool:
    """Whether a right reply might go unpaid only because no tool was called."""
    signs = {"state", "tool_messages", "tool_calls", "num_turns", "runtime"}
    has_tools = any(task_setup.for_role(role).toolbox.sources for role in env_spec.flow.roles or ["agent"])
    return has_tools and any(signs & bound.words for bound in task_setup.scorer.signals.values())
