"""`run.plot`."""

import math
from collections.abc import Callable
from typing import Any, Literal, TypeVar

from matplotlib.axes import Axes

from vfnb.analysis import rows
from vfnb.analysis.comparison import Comparison, Side
from vfnb.analysis.outcomes import Measure, Outcome, by_role, planned_episodes
from vfnb.analysis.summary import Summary, Tally, summaries_by
from vfnb.records.errors import ConfigError
from vfnb.store.reader import Row
from vfnb.store.saved_run import SavedRun
from vfnb.views.plots import draw
from vfnb.views.plots.draw import coverage, coverage_by_role, draw_by, draw_distribution, draw_distributions, draw_means

T = TypeVar("T")
By = Literal["agent"] | None


class Plots:
    """A run's plots: `run.plot()`, or `run.plot.<kind>()`. Each takes `ax=` and returns the Axes.

    The kinds are `components`, `by`, `heatmap`, `pass_at`, `length`, `stops`, `timing` and `against`.

    Where they are taken, `reward=` picks one named reward, unweighted, `agent=` one role, and `by="agent"` shows
    every role apart.
    """

    def __init__(self, run: SavedRun) -> None:
        self._run = run

    def __call__(
        self,
        *,
        reward: str | None = None,
        agent: str | None = None,
        by: By = None,
        bins: int | None = None,
        ax: Axes | None = None,
    ) -> Axes:
        """The reward distribution, with the mean, its interval and what was left out."""
        measure, parts = Measure(reward, agent), {}
        for role, each in self._split(measure, by).items():
            scores = each.scores(self._run)
            parts[role] = [score.reward for score in scores if score.status == "scored"], self._summary(scores)
        if by:
            return draw_distributions(ax, parts, measure.label, bins)
        return draw_distribution(ax, *parts[""], measure.label, bins)

    def components(self, *, agent: str | None = None, by: By = None, ax: Axes | None = None) -> Axes:
        """Each reward's mean score, unweighted, with its interval."""
        means: dict[object, Summary] = {}
        for role, measure in self._split(Measure(agent=agent), by).items():
            for name, weights in self._weights(measure).items():
                weight = f" (× {max(weights):g})" if len(weights) == 1 and weights != {1} else ""
                summary = Tally(Measure(name, measure.agent).scores(self._run)).summary()
                # A failed finalize, or a reward that gives several scores, leaves a mark under a name of its own.
                if weights or not summary.skipped:
                    means[_of(role, f"{name}{weight}")] = summary
        return draw_means(ax, means, "Reward components", "score before weighting")

    def by(self, field: str, *, reward: str | None = None, agent: str | None = None, ax: Axes | None = None) -> Axes:
        """The mean reward for each value of a task field, or for each role with `"agent"`, with its interval."""
        measure = Measure(reward, agent)
        means: dict[Any, Summary] = summaries_by(self._run, field, measure)
        return draw_by(ax, means, field, measure.label)

    def heatmap(self, *, reward: str | None = None, agent: str | None = None, ax: Axes | None = None) -> Axes:
        """Every episode's reward, by task and rollout, with the best tasks first."""
        measure = Measure(reward, agent)
        scores = measure.scores(self._run)
        return draw.draw_heatmap(ax, scores, measure.label, coverage(self._summary(scores)))

    def pass_at(
        self, *, reward: str | None = None, agent: str | None = None, threshold: float = 1.0, ax: Axes | None = None
    ) -> Axes:
        """pass@k and pass^k, up to the largest k that nine tasks in ten have scored rollouts for."""
        return draw.draw_pass_curve(ax, Measure(reward, agent).scores(self._run), threshold)

    def length(
        self, *, reward: str | None = None, agent: str | None = None, by: By = None, ax: Axes | None = None
    ) -> Axes:
        """Reward against output tokens, or against the reply's characters where the model reports no tokens."""
        measure = Measure(reward, agent)
        found = self._read(measure, by, _sizes)
        scored = {
            role: [(score.reward, *sizes) for score, sizes in part if score.status == "scored"]
            for role, part in found.items()
        }
        has_tokens = not any(math.isnan(tokens) for part in scored.values() for _, tokens, _, _ in part)
        points = {
            role: [(tokens if has_tokens else characters, value, cut) for value, tokens, characters, cut in part]
            for role, part in scored.items()
        }
        unit = "output tokens" if has_tokens else "characters in the reply"
        summaries = {role: self._summary([score for score, _ in part]) for role, part in found.items()}
        if by:
            return draw.draw_lengths(ax, points, unit, measure.label, coverage_by_role(summaries))
        return draw.draw_length(ax, points[""], unit, measure.label, coverage(summaries[""]))

    def stops(self, *, agent: str | None = None, by: By = None, ax: Axes | None = None) -> Axes:
        """How episodes ended, by status. A last reply that was cut off is told apart from a finished one."""
        found = self._read(Measure(agent=agent), by, _ending)
        endings = [
            (score.slot, _of(role, ending or "(no trace)"), score.status)
            for role, part in found.items()
            for score, ending in part
            if ending or score.status != "skipped"
        ]
        return draw.draw_stops(ax, [item[1:] for item in endings], len({item[0] for item in endings}))

    def timing(self, *, agent: str | None = None, by: By = None, ax: Axes | None = None) -> Axes:
        """Seconds in setup, model calls, tools and waiting, finalize and scoring."""
        found = self._read(Measure(agent=agent), by, lambda traces: rows.stage_seconds(traces) if traces else {})
        stages: dict[str, list[float]] = {}
        for role, part in found.items():
            for name, spent in (item for _, seconds in part for item in seconds.items()):
                stages.setdefault(_of(role, name), []).append(spent)
        episodes = {score.slot for part in found.values() for score, seconds in part if seconds}
        return draw.draw_timing(ax, stages, len(episodes))

    def against(
        self, other: Any, *, reward: str | None = None, agent: str | None = None, ax: Axes | None = None
    ) -> Axes:
        """Each task's mean reward in this run against that in `other`, as `vf.compare(other, run).plot()`."""
        measure = Measure(reward, agent)
        sides = (Side(run, measure, "task_key", None, None) for run in (SavedRun.of(other), self._run))
        return Comparison(next(sides), next(sides), measure.label).plot(ax=ax)

    def _split(self, measure: Measure, by: By) -> dict[str, Measure]:
        """By role; or the one measure, under an empty name."""
        if by not in (None, "agent"):
            raise ConfigError(f'by must be "agent", not {by!r}. For a task field, use run.plot.by({by!r}).')
        return by_role(self._run, measure) if by else {"": measure}

    def _read(self, measure: Measure, by: By, read: Callable[[list[Row]], T]) -> dict[str, list[tuple[Outcome, T]]]:
        """For each part of the split, its scores beside a reading of its traces."""

        def part(each: Measure) -> list[tuple[Outcome, T]]:
            return each.scores_with(self._run, lambda row: read(rows.traces_of(row, each.agent)))

        return {role: part(each) for role, each in self._split(measure, by).items()}

    def _weights(self, measure: Measure) -> dict[str, set[float]]:
        found: dict[str, set[float]] = {}
        traces = measure.each_row(
            self._run, lambda row: [item["rewards"] for item in rows.traces_of(row, measure.agent)]
        )
        for name, reward in (item for _, given in traces for rewards in given for item in rewards.items()):
            found.setdefault(name, set()).update([reward["weight"]] if reward else ())
        return found

    def _summary(self, scores: list[Outcome]) -> Summary:
        return Tally(scores).summary(planned_episodes(self._run))

    def __repr__(self) -> str:
        kinds = [name for name in vars(type(self)) if not name.startswith("_")]
        return f"<Plots: call run.plot(), or run.plot.<kind>() with {', '.join(kinds)}>"


def _of(role: str, label: str) -> str:
    return f"{role}: {label}" if role else label


def _sizes(traces: list[Row]) -> tuple[float, int, bool]:
    characters = sum(len(rows.last_reply(trace) or "") for trace in traces)
    return rows.billed(traces)[2], characters, any(trace["is_truncated"] for trace in traces)


def _ending(traces: list[Row]) -> str | None:
    if not traces:
        return None
    stop: str = traces[-1].get("stop_condition", "(none)")
    return "reply cut off" if stop == "agent_completed" and traces[-1]["is_truncated"] else stop
