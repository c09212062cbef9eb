"""`run.plot`: each kind of plot is one method of `Plots`, which reads the run and draws it.

To add a kind, write a method that starts with `axes.prepare` and ends with `axes.label`.
"""

import itertools
import math
import re
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from vfnb.analysis import rows
from vfnb.analysis.comparison import Comparison, Side, TaskResult
from vfnb.analysis.groups import pass_chances, scored_by_task
from vfnb.analysis.outcomes import Measure, Outcome, by_role, collated, grouped, planned_episodes
from vfnb.analysis.summary import (
    Summary,
    Tally,
    as_number,
    bounds_in_words,
    counts_in_words,
    interval_in_words,
    mean_of,
    standard_error,
    summaries_by,
    t_interval,
)
from vfnb.records.errors import ConfigError
from vfnb.store.reader import Row, T
from vfnb.store.saved_run import SavedRun
from vfnb.support.text import count, duration, figure, one_line, signed
from vfnb.views import axes
from vfnb.views.curves import draw_curves
from vfnb.views.words import ending_in_words, title_of

By = Literal["agent"] | None

_MOST_LABELLED_BARS = 12
_BELOW_THE_LEGEND = 0.87
_MOST_ROWS = 25
_MOST_TICKS = 6
_MOST_OFF_AXIS = 4
_MOST_TASK_LABELS = 30
_LENGTH_BINS = 8


class Plots:
    """A run's plots: `run.plot()`, or `run.plot.<kind>()`. Each takes `ax=` and returns the Axes.

    The kinds are `components`, `by`, `over`, `heatmap`, `pass_at`, `length`, `stops`, `timing` and `against`.

    Where they are taken, `reward=` picks one named reward, unweighted, `metric=` one metric, `agent=` one role, and
    `by="agent"` shows every role apart.
    """

    def __init__(self, run: SavedRun) -> None:
        self._run = run

    def __call__(
        self,
        *,
        reward: str | None = None,
        metric: str | None = None,
        agent: str | None = None,
        by: By = None,
        bins: int | None = None,
        ax: Axes | None = None,
    ) -> Axes:
        """The reward distribution, with the mean, its interval and what was left out."""
        measure = Measure(reward, agent, metric)
        scores = {role: each.scores(self._run) for role, each in self._split(measure, by).items()}
        summaries = self._summaries(scores, measure.noun)
        shown = {role: summary for role, summary in summaries.items() if summary.scored}
        ax = axes.prepare(ax)
        if shown:
            rewards = [[score.reward for score in scores[role] if score.status == "scored"] for role in shown]
            _draw_histogram(ax, rewards, bins, by)
        if shown and by:
            labels = (f"{role}: {summary.headline}" for role, summary in shown.items())
            axes.legend_above(ax, {text: Patch(color=axes.role_colour(at)) for at, text in enumerate(labels)})
        elif shown:
            _draw_mean(ax, shown[""])
        title = f"{_titled(measure)} distribution" + " by role" * bool(by)
        return axes.label(ax, title, _coverage(summaries, by), measure.label, "episodes")

    def components(self, *, agent: str | None = None, by: By = None, ax: Axes | None = None) -> Axes:
        """Each reward's mean score, unweighted, with its interval."""
        means: dict[object, Summary] = {}
        for role, measure in self._split(Measure(agent=agent), by).items():
            for name, weights in self._weights(measure).items():
                weight = f" (× {max(weights):g})" if len(weights) == 1 and weights != {1} else ""
                summary = Tally(Measure(name, measure.agent).scores(self._run)).summary(self._run.clusters())
                # A failed finalize, or a reward that gives several scores, leaves a mark under a name of its own.
                if weights or not summary.skipped:
                    means[_of(role, f"{name}{weight}")] = summary
        return _draw_means(ax, means, "Reward components", "score before weighting")

    def by(
        self,
        field: str,
        *,
        reward: str | None = None,
        metric: str | None = None,
        agent: str | None = None,
        ax: Axes | None = None,
    ) -> Axes:
        """The mean reward for each value of a task field, or for each role with `"agent"`, with its interval."""
        measure = Measure(reward, agent, metric)
        means: dict[Any, Summary] = summaries_by(self._run, field, measure)
        # Bars for a few values, and a line through the many values of an ordered field.
        ordered = _ordered_values(means) if len(means) > _MOST_ROWS else {}
        if not ordered:
            return _draw_means(ax, means, f"{_titled(measure)} by {field}", measure.label)
        ax = axes.prepare(ax)
        _draw_line_of_means(ax, ordered)
        left_out = sum(summary.unscored + summary.failed + summary.dropped for summary in means.values())
        others = [
            f"{one_line(_name(value), 16)} {figure(means[value].mean)}" for value in means if value not in ordered
        ]
        notes = [
            f"mean and 95% interval for each of {len(ordered):,} values",
            f"{count(left_out, 'episode')} with no score left out" if left_out else "",
            f"off the axis: {', '.join(others)}" if others else "",
        ]
        return axes.label(ax, f"{_titled(measure)} by {field}", "; ".join(filter(None, notes)), field, measure.label)

    def over(
        self,
        field: str,
        *,
        reward: str | Sequence[str] | None = None,
        metric: str | Sequence[str] | None = None,
        agent: str | None = None,
        ax: Axes | None = None,
    ) -> Axes:
        """Curves of mean scores, with their intervals, over an ordered field such as `"step"`.

        By default it draws the total reward, its parts, and the metrics that are on its scale. In a list of rewards,
        `"reward"` is the total.
        """
        return draw_curves(ax, self._run, field, reward, metric, agent)

    def heatmap(
        self, *, reward: str | None = None, metric: str | None = None, agent: str | None = None, ax: Axes | None = None
    ) -> Axes:
        """Every episode's reward, by task and rollout, with the best tasks first."""
        measure = Measure(reward, agent, metric)
        scores = measure.scores(self._run)
        groups, note, x = scored_by_task(scores), _coverage(self._summaries({"": scores}), None), "task"
        rollouts = 1 + max((score.slot.rollout for score in scores), default=0)
        ax = axes.prepare(ax, height=min(4.2, 1.9 + 0.25 * rollouts))
        if any(groups.values()):
            order = sorted(groups, key=lambda task: -mean_of(groups[task]) if groups[task] else math.inf)
            column = {task: position for position, task in enumerate(order)}
            grid, labels = np.full((rollouts, len(order)), np.nan), [""] * len(order)
            for score in scores:
                grid[score.slot.rollout, column[score.slot[:2]]] = score.reward
                labels[column[score.slot[:2]]] = str(score.task_idx)
            _draw_grid(ax, grid, labels, measure.label)
            note += "; amber has no score" if np.isnan(grid).any() else ""
            x = "task_idx, best first" if len(order) <= _MOST_TASK_LABELS else "tasks, best first"
        return axes.label(ax, f"{_titled(measure)} by task and rollout", note, x, "rollout")

    def pass_at(
        self,
        *,
        reward: str | None = None,
        metric: str | None = None,
        agent: str | None = None,
        threshold: float = 1.0,
        ax: Axes | None = None,
    ) -> Axes:
        """pass@k and pass^k, up to the largest k that nine tasks in ten have scored rollouts for."""
        scores = Measure(reward, agent, metric).scores(self._run)
        groups = scored_by_task(score for score in scores if score.status != "skipped")
        sizes = sorted(len(group) for group in groups.values() if group)
        ax, note = axes.prepare(ax), ""
        if sizes:
            largest = sizes[len(sizes) // 10]
            # Every point is over the same tasks, or the curve would bend as tasks fell out of it.
            full = {task: group for task, group in groups.items() if len(group) >= largest}
            clusters = self._run.clusters()
            units = [clusters.get(task, task) for task in full]
            _draw_pass_curves(ax, list(full.values()), units, largest, threshold)
            note = f"right is {threshold:g} or more; 95% intervals over {count(len(set(units)), 'task')}"
            if len(full) < len(groups):
                note += f"; {len(groups) - len(full):,} with under {largest} scored left out"
        return axes.label(ax, "pass@k", note, "k", "share of tasks")

    def length(
        self,
        *,
        reward: str | None = None,
        metric: str | None = None,
        agent: str | None = None,
        by: By = None,
        ax: Axes | None = None,
    ) -> Axes:
        """Reward against output tokens, or against the reply's characters where the model reports no tokens."""
        measure = Measure(reward, agent, metric)
        found = self._read(measure, by, _sizes)
        note = _coverage(self._summaries({role: [score for score, _ in part] for role, part in found.items()}), by)
        scored = {
            role: [(score.reward, *sizes) for score, sizes in part if score.status == "scored"]
            for role, part in found.items()
        }
        has_tokens = not any(math.isnan(tokens) for part in scored.values() for _, tokens, _, _ in part)
        ax, legend = axes.prepare(ax), {}
        for position, role in enumerate(role for role in scored if scored[role]):
            rewards, tokens, characters, cut = (np.array(column) for column in zip(*scored[role], strict=True))
            lengths, colour = tokens if has_tokens else characters, axes.role_colour(position)
            both_vary = np.ptp(lengths) and np.ptp(rewards)
            correlation = f"correlation {np.corrcoef(lengths, rewards)[0, 1]:+.2f}" if both_vary else None
            if by:
                _draw_dots(ax, lengths, rewards, colour, len(lengths))
                label = f"{role}: {correlation or 'no correlation to measure'}"
                legend[label] = _draw_trend(ax, lengths, rewards, colour)
            else:
                for label, chosen, colour in (("episode", ~cut, axes.BLUE), ("truncated", cut, axes.RED)):
                    if chosen.any():
                        legend[label] = _draw_dots(ax, lengths[chosen], rewards[chosen], colour, len(lengths))
                legend["mean"] = _draw_trend(ax, lengths, rewards, axes.AMBER)
                note = "; ".join(filter(None, [correlation, note]))
        if legend:
            axes.legend_above(ax, legend, in_a_row=not by)
        title = f"{_titled(measure)} against length" + ", by role" * bool(by)
        return axes.label(ax, title, note, "output tokens" if has_tokens else "characters in the reply", measure.label)

    def stops(self, *, agent: str | None = None, by: By = None, ax: Axes | None = None) -> Axes:
        """How episodes ended, by status. A last reply that was cut off is told apart from a finished one."""
        endings = [
            (score, _of(role, ending or "(no trace)"))
            for role, part in self._read(Measure(agent=agent), by, _ending).items()
            for score, ending in part
            if ending or score.status != "skipped"
        ]
        episodes = len({score.slot for score, _ in endings})
        totals = dict(Counter(stop for _, stop in endings).most_common(20))
        parts = Counter((stop, score.status) for score, stop in endings)
        ax = axes.prepare(ax, height=1.6 + 0.34 * max(2, len(totals)))
        left = np.zeros(len(totals))
        for status, colour in axes.STATUS_COLOURS.items():
            widths = np.array([parts[stop, status] for stop in totals])
            if widths.any():
                ax.barh(range(len(totals)), widths, 0.6, left=left, color=colour, label=status)
                left += widths
        if totals:
            notes = [f"{total:,} ({total / episodes:.0%})" for total in totals.values()]
            axes.name_rows(ax, [axes.plain(stop, 36) for stop in totals], notes)
            ax.legend(loc="lower right", fontsize="small", framealpha=0.9, edgecolor="none")
            axes.count_axis(ax.xaxis)
        return axes.label(ax, "Stop conditions", count(episodes, "episode"), "episodes", "", if_empty="No episodes")

    def timing(self, *, agent: str | None = None, by: By = None, ax: Axes | None = None) -> Axes:
        """Seconds in setup, model calls, tools and waiting, finalize and scoring."""
        found = self._read(Measure(agent=agent), by, lambda traces: rows.stage_seconds(traces) if traces else {})
        every = collated(
            (_of(role, stage), spent)
            for role, part in found.items()
            for _, seconds in part
            for stage, spent in seconds.items()
        )
        stages = {stage: times for stage, times in every.items() if any(times)}
        ax = axes.prepare(ax, height=1.5 + 0.4 * max(2, len(stages)))
        if stages:
            medians = [float(np.quantile(times, 0.5)) for times in stages.values()]
            axes.bars_with_ranges(ax, medians, [np.quantile(times, [0.05, 0.95]).tolist() for times in stages.values()])
            notes = [
                f"{duration(median)} (longest {duration(max(times))})"
                for median, times in zip(medians, stages.values(), strict=True)
            ]
            axes.name_rows(ax, [axes.plain(stage, 36) for stage in stages], notes)
        episodes = {score.slot for part in found.values() for score, seconds in part if seconds}
        note = f"median and 5th to 95th percentile of {count(len(episodes), 'episode')}"
        return axes.label(ax, "Time per stage", note, "seconds", "", if_empty="No episodes")

    def against(
        self,
        other: Any,
        *,
        reward: str | None = None,
        metric: str | None = None,
        agent: str | None = None,
        ax: Axes | None = None,
    ) -> Axes:
        """Each task's mean reward in this run against that in `other`, as `vf.compare(other, run).plot()`."""
        measure = Measure(reward, agent, metric)
        a, b = (Side(run, measure, "task_key", None, None) for run in (SavedRun.of(other), self._run))
        return Comparison(a, b).plot(ax=ax)

    def _split(self, measure: Measure, by: By) -> dict[str, Measure]:
        """A measure for each role; or the one measure, under an empty name."""
        if by not in (None, "agent"):
            raise ConfigError(f'by must be "agent", not {by!r}. For a task field, use run.plot.by({by!r}).')
        return by_role(self._run, measure) if by else {"": measure}

    def _read(self, measure: Measure, by: By, read: Callable[[list[Row]], T]) -> dict[str, list[tuple[Outcome, T]]]:
        """For each part of the split, its scores beside a reading of its traces."""

        def part(each: Measure) -> list[tuple[Outcome, T]]:
            return each.scores_with(self._run, lambda row: read(rows.traces_of(row, each.agent)))

        return {role: part(each) for role, each in self._split(measure, by).items()}

    def _weights(self, measure: Measure) -> dict[str, set[float]]:
        traces = measure.each_row(
            self._run, lambda row: [item["rewards"] for item in rows.traces_of(row, measure.agent)]
        )
        by_name = collated(item for _, given in traces for rewards in given for item in rewards.items())
        return {name: {reward["weight"] for reward in rewards if reward} for name, rewards in by_name.items()}

    def _summaries(self, scores: Mapping[str, list[Outcome]], of: str = "reward") -> dict[str, Summary]:
        clusters, planned = self._run.clusters(), planned_episodes(self._run)
        return {role: Tally(part, of=of).summary(clusters, planned) for role, part in scores.items()}

    def __repr__(self) -> str:
        kinds = [name for name in vars(type(self)) if not name.startswith("_")]
        return f"<Plots: call run.plot(), or run.plot.<kind>() with {', '.join(kinds)}>"


def _titled(measure: Measure) -> str:
    return measure.metric or "Reward"


def _of(role: str, label: str) -> str:
    return f"{role}: {label}" if role else label


def _coverage(summaries: Mapping[str, Summary], by: By) -> str:
    if by:
        return "; ".join(f"{role}: {counts_in_words(summary)}" for role, summary in summaries.items())
    summary = summaries[""]
    left_out = f"left out: {summary.left_out}" if summary.left_out else "0 unscored"
    caution = bounds_in_words(summary) and f"; the mean could be {bounds_in_words(summary)}"
    return f"{count(summary.scored, 'scored episode')} of {count(summary.tasks, 'task')}; {left_out}{caution}"


# The distribution


def _draw_histogram(ax: Axes, roles: list[list[float]], bins: int | None, by: By) -> None:
    """A bar for each value if they stand well apart or fill a grid, and else bins. The roles stand side by side."""
    counts = [Counter(sorted(round(reward, 9) for reward in rewards)) for rewards in roles]
    values, colours = sorted(set().union(*counts)), [axes.role_colour(position) for position in range(len(roles))]
    # Over a grid, some bins would hold two values and others one.
    steps = (values[-1] - values[0]) / _smallest_gap(values)
    if bins is None and steps <= min(120, max(25, 2 * len(values))):
        width = _fit_to_values(ax, values) / len(roles)
        for position, heights in enumerate(counts):
            shift = width * (position - (len(roles) - 1) / 2)
            bars = ax.bar([value + shift for value in heights], list(heights.values()), width, color=colours[position])
            if not by and len(values) <= _MOST_LABELLED_BARS:
                ax.bar_label(bars, [f"{height:,}" for height in heights.values()], padding=2, fontsize="small")
    else:
        wanted = min(40, max(10, round(math.sqrt(sum(map(len, roles))))))
        ax.hist(roles, bins=bins or wanted, color=colours, rwidth=None if by else 0.94)
    axes.count_axis(ax.yaxis)


def _smallest_gap(values: list[float]) -> float:
    return min((after - before for before, after in itertools.pairwise(values)), default=1.0)


def _fit_to_values(ax: Axes, values: list[float]) -> float:
    """Set the x axis for these values, and return the width that a value's bars may take."""
    low, high = (0.0, 1.0) if set(values) <= {0.0, 1.0} else (values[0], values[-1])
    span = high - low or 1.0
    ticks = sorted({low, high, *values})
    if _smallest_gap(ticks) >= span / 14:
        ax.set_xticks(ticks, [f"{tick:.4g}" for tick in ticks])
    margin = span / (5 if len(values) <= _MOST_LABELLED_BARS else 14)
    ax.set_xlim(low - margin, high + margin)
    return min(0.8 * _smallest_gap(values), span / 5)


def _draw_mean(ax: Axes, summary: Summary) -> None:
    ax.set_xlim(ax.get_xlim())  # So that a wide interval does not stretch the axis.
    ax.axvline(
        summary.mean, ymax=_BELOW_THE_LEGEND, color=axes.AMBER, linewidth=2, label=f"mean {figure(summary.mean)}"
    )
    if not math.isnan(summary.interval[0]):
        ax.axvspan(
            *summary.interval,
            ymax=_BELOW_THE_LEGEND,
            color=axes.AMBER,
            alpha=0.16,
            linewidth=0,
            label=interval_in_words(summary.interval, "95% interval {}"),
        )
    ax.set_ylim(0, ax.get_ylim()[1] * 1.25)
    ax.legend(loc="upper left", ncols=2, fontsize="small", framealpha=0.9, edgecolor="none", borderaxespad=0.2)


# Means by group


def _draw_means(ax: Axes | None, means: Mapping[object, Summary], title: str, x: str) -> Axes:
    shown, note = means, "mean and 95% interval"
    if len(means) > _MOST_ROWS:
        largest = sorted(means, key=lambda name: -means[name].tasks)[:_MOST_ROWS]
        shown = {name: summary for name, summary in means.items() if name in largest}
        note = f"the {_MOST_ROWS} largest of {len(means):,} groups; {note}"
    ax, summaries = axes.prepare(ax, height=1.5 + 0.34 * max(2, len(shown))), shown.values()
    if not all(math.isnan(summary.mean) for summary in summaries):
        axes.bars_with_ranges(ax, [each.mean for each in summaries], [each.interval for each in summaries])
        axes.name_rows(ax, [axes.plain(_name(name), 28) for name in shown], list(map(_mean_in_words, summaries)))
    return axes.label(ax, title, note, x, "")


def _mean_in_words(summary: Summary) -> str:
    if summary.skipped and not summary.tasks:
        return f"no rewards ({summary.left_out})"
    return f"{figure(summary.mean)}  ({count(summary.tasks, 'task')}{summary.left_out and f'; {summary.left_out}'})"


def _name(value: object) -> str:
    return "(none)" if value is None else str(value)


def _ordered_values(means: Mapping[object, Summary]) -> dict[object, Summary]:
    """Those of numbers, or of texts that differ only in their digits, as dates do. Empty unless that is nearly all."""
    kinds = grouped(means, lambda value: "" if as_number(value) is not None else re.sub(r"[0-9]+", "0", repr(value)))
    commonest = max(kinds.values(), key=len)
    return {value: means[value] for value in commonest} if len(means) - len(commonest) <= _MOST_OFF_AXIS else {}


def _draw_line_of_means(ax: Axes, means: Mapping[object, Summary]) -> None:
    numbers = [number for number in map(as_number, means) if number is not None]
    places = numbers or list(range(len(means)))
    lows, highs = zip(*(summary.interval for summary in means.values()), strict=True)
    ax.vlines(places, lows, highs, color=axes.AMBER, linewidth=1, alpha=0.5)
    ax.plot(places, [each.mean for each in means.values()], color=axes.BLUE, marker="o", markersize=3, linewidth=1)
    if not numbers:
        step = math.ceil(len(means) / _MOST_TICKS)
        ax.set_xticks(places[::step], [axes.plain(value, 12) for value in means][::step], fontsize="small")
    ax.yaxis.grid(alpha=0.25)


# A task's rollouts


def _draw_grid(ax: Axes, grid: Any, labels: Sequence[str], name: str) -> None:
    rollouts, tasks = grid.shape
    low, high = float(np.nanmin(grid)), float(np.nanmax(grid))
    if low >= 0 and high <= 1:
        low, high = 0.0, 1.0
    blues = LinearSegmentedColormap.from_list("reward", ["#e3ebf8", axes.BLUE, "#17408f"]).with_extremes(bad=axes.AMBER)
    image = ax.imshow(grid, cmap=blues, vmin=low, vmax=high, aspect="auto", interpolation="nearest")
    ax.figure.colorbar(image, ax=ax, label=axes.plain(name), pad=0.02).outline.set_visible(False)
    ax.yaxis.set_major_locator(MaxNLocator(8, integer=True, min_n_ticks=1))
    if tasks <= _MOST_TASK_LABELS:
        gap = ax.get_facecolor()
        ax.vlines(np.arange(1, tasks) - 0.5, -0.5, rollouts - 0.5, color=gap, linewidth=1.5)
        ax.hlines(np.arange(1, rollouts) - 0.5, -0.5, tasks - 0.5, color=gap, linewidth=min(1.5, 12 / rollouts))
        ax.set_xticks(range(tasks), labels, fontsize="small")
        ax.tick_params(axis="x", labelrotation=90 if tasks * max(map(len, labels)) > 36 else 0)


def _draw_pass_curves(
    ax: Axes, groups: list[list[float]], units: list[Hashable], largest: int, threshold: float
) -> None:
    ks = sorted({round(k) for k in np.linspace(1, largest, min(largest, 32))})
    for every, label, colour in (
        (False, "pass@k: any of k right", axes.BLUE),
        (True, "pass^k: all k right", axes.AMBER),
    ):
        chances = [pass_chances(groups, k, threshold, every=every) for k in ks]
        bounds = np.clip([t_interval(mean_of(item), *standard_error(item, units)) for item in chances], 0, 1)
        ax.plot(ks, list(map(mean_of, chances)), marker="o", markersize=4, color=colour, label=label, clip_on=False)
        ax.fill_between(ks, bounds[:, 0], bounds[:, 1], color=colour, alpha=0.14, linewidth=0)
    ax.set_ylim(0, 1)
    ax.xaxis.set_major_locator(MaxNLocator(10, integer=True, min_n_ticks=1))
    ax.yaxis.grid(alpha=0.25)
    ax.legend(fontsize="small", frameon=False)


# Length and endings


def _sizes(traces: list[Row]) -> tuple[float, int, bool]:
    characters = sum(len(rows.last_reply(trace) or "") for trace in traces)
    return rows.billed(traces)[2], characters, rows.is_truncated(traces)


def _draw_dots(ax: Axes, lengths: Any, rewards: Any, colour: str, total: int) -> Line2D:
    """Draw dots, the fainter the more there are in `total`, and return a solid one for the legend."""
    alpha = max(0.05, min(0.6, 12 / total**0.5))
    ax.scatter(lengths, rewards, s=16, color=colour, alpha=alpha, linewidths=0, rasterized=True)
    ax.yaxis.grid(alpha=0.25)
    return Line2D([], [], color=colour, marker="o", markersize=4, linewidth=0)


def _draw_trend(ax: Axes, lengths: Any, rewards: Any, colour: str) -> Line2D:
    quantiles = np.linspace(0, 1, min(_LENGTH_BINS, 1 + len(lengths) // 10) + 1)[1:-1]
    bins = np.searchsorted(np.quantile(lengths, quantiles), lengths)
    means = [(lengths[bins == index].mean(), rewards[bins == index].mean()) for index in np.unique(bins)]
    return ax.plot(*zip(*means, strict=True), color=colour, marker="o", markersize=4, linewidth=2)[0]


def _ending(traces: list[Row]) -> str | None:
    if not traces:
        return None
    return ending_in_words(traces[-1].get("stop_condition", "(none)"), traces[-1]["is_truncated"])


# Two runs


def draw_comparison(
    ax: Axes | None, comparison: Comparison, sides: Sequence[Side], pairs: list[tuple[TaskResult, TaskResult]]
) -> Axes:
    ax = axes.prepare(ax, height=4.8, width=5.6)
    if pairs:
        _draw_points(ax, Counter((round(old.mean, 9), round(new.mean, 9)) for old, new in pairs))
    interval = interval_in_words(comparison.interval, "95% interval {}; ", signed)
    left_out = count(comparison.only_a + comparison.only_b + comparison.unscored, "task")
    title = f"b − a = {signed(comparison.difference)}"
    note = f"{interval}b wins {comparison.wins:,}, loses {comparison.losses:,}; {left_out} left out"
    a, b = (name if len(name) <= 32 else f"…{name[-31:]}" for name in (title_of(side.run) for side in sides))
    return axes.label(ax, title, note, f"a: {a}", f"b: {b}", if_empty="No task is scored in both runs")


def _draw_points(ax: Axes, points: Counter[tuple[float, float]]) -> None:
    """Tasks on the same spot make one circle, whose area is their number."""
    most, is_sparse = max(points.values()), len(points) <= 40
    colours = [{1: axes.GREEN, 0: axes.GREY, -1: axes.RED}[np.sign(b - a)] for a, b in points]
    areas = [
        (48 if is_sparse else 24) + (min(900, 60 * most) if is_sparse else 200) * (tasks - 1) / most
        for tasks in points.values()
    ]
    ax.scatter([a for a, _ in points], [b for _, b in points], s=areas, c=colours, alpha=0.6, linewidths=0)
    for (point, tasks), area in zip(points.items(), areas, strict=True):
        if is_sparse and tasks > 1:
            ax.annotate(
                f"{tasks:,}", point, (area**0.5 / 2 + 2, 0), textcoords="offset points", va="center", fontsize="small"
            )
    low, high = min(map(min, points)), max(map(max, points))
    margin = 0.14 * (high - low or 1)
    limits = low - margin, high + margin
    ax.plot(limits, limits, color=axes.GREY, linewidth=1, linestyle="--", zorder=0)
    ax.set(xlim=limits, ylim=limits)
