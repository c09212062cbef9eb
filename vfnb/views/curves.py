"""`run.plot.over`: curves of several scores over an ordered field, such as a training run's steps."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from vfnb.analysis import rows
from vfnb.analysis.outcomes import Measure
from vfnb.analysis.summary import Summary, Tally, as_number, mean_of, natural_order, split_by
from vfnb.store.saved_run import SavedRun
from vfnb.support.text import count
from vfnb.views import axes

Names = str | Sequence[str] | None

_MOST_POINTS = 80
_MOST_TICKS = 8
_MOST_CURVES = len(axes.ROLE_COLOURS)


def draw_curves(ax: Axes | None, run: SavedRun, field: str, reward: Names, metric: Names, agent: str | None) -> Axes:
    is_chosen = reward is not None or metric is not None
    measures = _measures(run, reward, metric, agent)
    parts = {measure: split_by(run, measure, field, None)[0] for measure in measures}
    first = parts[measures[0]]
    values = sorted((value for value in first if value is not None), key=natural_order)
    # A point for each of a thousand steps would show only noise.
    width = math.ceil(len(values) / _MOST_POINTS) or 1
    pools = [values[start : start + width] for start in range(0, len(values), width)]
    clusters = run.clusters()
    curves = {
        measure: [Tally(score for value in pool for score in by_value[value]).summary(clusters) for pool in pools]
        for measure, by_value in parts.items()
    }
    scale = [0, 1, *(point.mean for measure in curves if not measure.metric for point in curves[measure])]
    has_rewards = not measures[0].metric
    off_scale = [one for one in curves if one.metric and has_rewards and not _fits(curves[one], scale)]
    shown = measures if is_chosen else [one for one in measures if one not in off_scale][:_MOST_CURVES]

    ax = axes.prepare(ax, height=3.8, width=7.4)
    places = _places(ax, values, pools)
    right = ax.twinx() if set(shown) & set(off_scale) else ax
    legend = {}
    for position, measure in enumerate(shown):
        label = measure.label + " (right)" * (measure in off_scale)
        legend[label] = _draw(
            right if measure in off_scale else ax, places, curves[measure], axes.role_colour(position)
        )
    if values:
        axes.legend_above(ax, legend, in_a_row=len(legend) <= 4)
    ax.yaxis.grid(alpha=0.25)
    missing = max(sum(point.unscored + point.failed for point in curves[measure]) for measure in shown)
    notes = [
        "mean and 95% interval" + f" of each {width} values" * (width > 1),
        f"up to {count(missing, 'episode')} with no score left out" * bool(missing),
        f"{count(len(first.get(None, ())), 'episode')} with no {field} left out" * (None in first),
        f"not drawn: {', '.join(one.label for one in measures if one not in shown)}" * (len(shown) < len(measures)),
    ]
    subject = "Scores" if shown[1:] else shown[0].name or "Reward"
    return axes.label(ax, f"{subject} over {field}", "; ".join(filter(None, notes)), field, "mean")


def _measures(run: SavedRun, reward: Names, metric: Names, agent: str | None) -> list[Measure]:
    known: dict[str, dict[str, Any]] = {"rewards": {}, "metrics": {}}

    def note_names(row: dict[str, Any], _: object) -> None:
        for kind, names in known.items():
            names.update(rows.named_scores(rows.traces_of(row, agent), kind))

    run.collect(note_names)
    rewards, metrics = ([names] if isinstance(names, str) else list(names or ()) for names in (reward, metric))
    if not (rewards or metrics):
        parts = [Measure(name, agent) for name in known["rewards"]] if len(known["rewards"]) > 1 else []
        return [Measure(None, agent), *(Measure(None, agent, name) for name in known["metrics"]), *parts]
    chosen = [Measure(None if name == "reward" and name not in known["rewards"] else name, agent) for name in rewards]
    return list(dict.fromkeys([*chosen, *(Measure(None, agent, name) for name in metrics)]))


def _fits(curve: list[Summary], scale: list[float]) -> bool:
    return not any(point.mean < np.nanmin(scale) or point.mean > np.nanmax(scale) for point in curve)


def _places(ax: Axes, values: list[Hashable], pools: list[list[Hashable]]) -> list[float]:
    """Numbers stand at their values. Anything else, such as the names of checkpoints, stands in natural order."""
    numbers = {value: number for value in values if (number := as_number(value)) is not None}
    if len(numbers) == len(values):
        ax.xaxis.set_major_locator(MaxNLocator(integer=all(number.is_integer() for number in numbers.values())))
        return [mean_of([numbers[value] for value in pool]) for pool in pools]
    ticks = range(0, len(pools), math.ceil(len(pools) / _MOST_TICKS))
    ax.set_xticks(ticks, [axes.plain(pools[tick][0], 14) for tick in ticks], fontsize="small")
    return list(range(len(pools)))


def _draw(ax: Axes, places: list[float], curve: list[Summary], colour: str) -> Any:
    lows, highs = np.array([point.interval for point in curve]).reshape(-1, 2).T
    ax.fill_between(places, lows, highs, color=colour, alpha=0.14, linewidth=0)
    return ax.plot(places, [point.mean for point in curve], color=colour, marker="o", markersize=3, linewidth=1.5)[0]
