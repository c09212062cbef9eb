"""The reward distribution."""

import itertools
import math
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from vfnb.analysis.summary import Summary
from vfnb.support.text import count, figure
from vfnb.views.plots import axes

_MOST_BARS = 12
_BELOW_THE_LEGEND = 0.87


def draw_distribution(ax: Axes | None, rewards: Sequence[float], summary: Summary, name: str, bins: int | None) -> Axes:
    ax = axes.prepare(ax)
    counts = Counter(round(reward, 9) for reward in rewards)
    if not counts:
        axes.say_empty(ax, "No scored episodes")
    elif bins is None and len(counts) <= _MOST_BARS and _can_stand_apart(sorted(counts)):
        _draw_bars(ax, counts)
    else:
        ax.hist(rewards, bins=bins or _bin_edges(rewards, sorted(counts)), color=axes.BLUE, rwidth=0.94)
    if counts:
        axes.count_axis(ax, "y")
        _draw_mean(ax, summary)
    return axes.label(ax, "Reward distribution", coverage(summary), name, "episodes")


def draw_distributions(
    ax: Axes | None, roles: Mapping[str, tuple[Sequence[float], Summary]], name: str, bins: int | None
) -> Axes:
    """Each role's bars side by side."""
    ax = axes.prepare(ax)
    shown = {role: ([round(reward, 9) for reward in item[0]], item[1]) for role, item in roles.items() if item[0]}
    every = [reward for rewards, _ in shown.values() for reward in rewards]
    values, colours = sorted(set(every)), [axes.role_colour(position) for position in range(len(shown))]
    if not shown:
        axes.say_empty(ax, "No scored episodes")
    elif bins is None and len(values) <= _MOST_BARS and _can_stand_apart(values):
        width = _fit_to_values(ax, values) / len(shown)
        for position, (rewards, _) in enumerate(shown.values()):
            counts, shift = Counter(rewards), width * (position - (len(shown) - 1) / 2)
            ax.bar([value + shift for value in counts], list(counts.values()), width, color=colours[position])
    else:
        ax.hist([rewards for rewards, _ in shown.values()], bins=bins or _bin_edges(every, values), color=colours)
    if shown:
        axes.count_axis(ax, "y")
        labels = [f"{role}: {summary.headline}" for role, (_, summary) in shown.items()]
        axes.legend_above(ax, [Patch(color=colour) for colour in colours], labels)
    note = coverage_by_role({role: summary for role, (_, summary) in roles.items()})
    return axes.label(ax, "Reward distribution by role", note, name, "episodes")


def coverage_by_role(summaries: Mapping[str, Summary]) -> str:
    return "; ".join(
        f"{role}: {', '.join(filter(None, [f'{summary.scored:,} scored', summary.left_out]))}"
        for role, summary in summaries.items()
    )


def coverage(summary: Summary) -> str:
    left_out = f"left out: {summary.left_out}" if summary.left_out else "0 unscored"
    caution = summary._caution and f"; the mean could be {summary._caution}"
    return f"{count(summary.scored, 'scored episode')} of {count(summary.tasks, 'task')}; {left_out}{caution}"


def _can_stand_apart(values: list[float]) -> bool:
    return len(values) == 1 or _smallest_gap(values) >= (values[-1] - values[0]) / 25


def _smallest_gap(values: list[float]) -> float:
    return min((after - before for before, after in itertools.pairwise(values)), default=1.0)


def _draw_bars(ax: Axes, counts: Counter[float]) -> None:
    values = sorted(counts)
    bars = ax.bar(values, [counts[value] for value in values], _fit_to_values(ax, values), color=axes.BLUE)
    ax.bar_label(bars, [f"{counts[value]:,}" for value in values], padding=2, fontsize="small")


def _fit_to_values(ax: Axes, values: list[float]) -> float:
    """Returns the width that a value's bars may take."""
    low, high = (0.0, 1.0) if set(values) <= {0.0, 1.0} else (values[0], values[-1])
    span = high - low or 1.0
    ticks = sorted({low, high, *values})
    if _smallest_gap(ticks) >= span / 14:
        ax.set_xticks(ticks, [f"{tick:.4g}" for tick in ticks])
    ax.set_xlim(low - span / 5, high + span / 5)
    return min(0.8 * _smallest_gap(values), span / 5)


def _bin_edges(rewards: Sequence[float], values: list[float]) -> list[float]:
    """On an even grid of values, bins are centred on it, or some would hold two values and others one."""
    wanted = min(40, max(10, round(math.sqrt(len(rewards)))))
    gap, span = _smallest_gap(values), values[-1] - values[0]
    steps = [(value - values[0]) / gap for value in values]
    if span / gap <= 400 and all(abs(step - round(step)) < 1e-4 for step in steps):
        width = gap * max(1, math.ceil(span / gap / 40))
        return [values[0] - gap / 2 + width * index for index in range(math.floor((span + gap / 2) / width) + 2)]
    return [float(edge) for edge in np.linspace(min(rewards), max(rewards), wanted + 1)]


def _draw_mean(ax: Axes, summary: Summary) -> None:
    limits = ax.get_xlim()
    ax.axvline(
        summary.mean, ymax=_BELOW_THE_LEGEND, color=axes.AMBER, linewidth=2, label=f"mean {figure(summary.mean)}"
    )
    low, high = summary.interval
    if not math.isnan(low):
        ax.axvspan(
            low,
            high,
            ymax=_BELOW_THE_LEGEND,
            color=axes.AMBER,
            alpha=0.16,
            linewidth=0,
            label=f"95% interval {figure(low)} to {figure(high)}",
        )
    ax.set_xlim(limits)
    ax.set_ylim(0, ax.get_ylim()[1] * 1.25)
    ax.legend(loc="upper left", ncols=2, fontsize="small", framealpha=0.9, edgecolor="none", borderaxespad=0.2)
