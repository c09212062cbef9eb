"""The drawing of each kind of plot."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from vfnb.analysis.comparison import Comparison, signed
from vfnb.analysis.groups import pass_chances, scored_by_task
from vfnb.analysis.outcomes import Outcome
from vfnb.analysis.summary import Summary, as_number, mean_of, standard_error, t_interval
from vfnb.support.text import count, duration, figure, one_line
from vfnb.views.plots import axes

_MOST_BARS = 12
_BELOW_THE_LEGEND = 0.87

_MOST_ROWS = 25
_MOST_TICKS = 6
_MOST_OFF_AXIS = 4

_MOST_TASK_LABELS = 30
_MOST_POINTS = 32

_LENGTH_BINS = 8

_MOST_LABELLED_POINTS = 40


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


def draw_by(ax: Axes | None, rows: Mapping[object, Summary], field: str, measure: str) -> Axes:
    """Bars for a few values, and a line through the many values of an ordered field."""
    ordered = _ordered_values(rows) if len(rows) > _MOST_ROWS else []
    if not ordered:
        return draw_means(ax, rows, f"Reward by {field}", measure)
    ax = axes.prepare(ax)
    numbers = [number for number in map(as_number, ordered) if number is not None]
    places = numbers or list(range(len(ordered)))
    lows, highs = zip(*(rows[value].interval for value in ordered), strict=True)
    ax.vlines(places, lows, highs, color=axes.AMBER, linewidth=1, alpha=0.5)
    ax.plot(places, [rows[value].mean for value in ordered], color=axes.BLUE, marker="o", markersize=3, linewidth=1)
    if not numbers:
        step = math.ceil(len(ordered) / _MOST_TICKS)
        ax.set_xticks(places[::step], [axes.plain(value, 12) for value in ordered[::step]], fontsize="small")
    ax.yaxis.grid(alpha=0.25)
    note = f"mean and 95% interval for each of {len(ordered):,} values"
    left_out = sum(summary.unscored + summary.failed + summary.dropped for summary in rows.values())
    note += f"; {count(left_out, 'episode')} with no score left out" if left_out else ""
    placed = set(ordered)
    others = [f"{_name(value)} {figure(rows[value].mean)}" for value in rows if value not in placed]
    note += f"; off the axis: {', '.join(others)}" if others else ""
    return axes.label(ax, f"Reward by {field}", note, field, measure)


def _ordered_values(rows: Mapping[object, Summary]) -> list[object]:
    """Numbers, or texts that differ only in their digits, as dates do. Empty unless nearly all are of one kind."""
    kinds: dict[str, list[object]] = {}
    for value in rows:
        kind = "" if as_number(value) is not None else re.sub(r"[0-9]+", "0", repr(value))
        kinds.setdefault(kind, []).append(value)
    commonest = max(kinds.values(), key=len)
    return commonest if len(rows) - len(commonest) <= _MOST_OFF_AXIS else []


def _name(value: object) -> str:
    return one_line("(none)" if value is None else str(value), 16)


def draw_means(ax: Axes | None, rows: Mapping[object, Summary], title: str, x: str) -> Axes:
    shown, note = list(rows.items()), "mean and 95% interval"
    if len(shown) > _MOST_ROWS:
        largest = {id(summary) for _, summary in sorted(shown, key=lambda row: -row[1].tasks)[:_MOST_ROWS]}
        shown = [row for row in shown if id(row[1]) in largest]
        note = f"the {_MOST_ROWS} largest of {len(rows):,} groups; {note}"
    ax = axes.prepare(ax, height=1.5 + 0.34 * max(2, len(shown)))
    if all(math.isnan(summary.mean) for _, summary in shown):
        axes.say_empty(ax, "No scored episodes")
        return axes.label(ax, title, note, x, "")
    places = range(len(shown))
    ax.barh(places, [summary.mean for _, summary in shown], 0.6, color=axes.BLUE, alpha=0.85)
    for place, (_, summary) in enumerate(shown):
        ax.plot(summary.interval, [place, place], color=axes.AMBER, linewidth=2, marker="|", markeredgewidth=2)
        left_out = f"; {summary.left_out}" if summary.left_out else ""
        text = f"{figure(summary.mean)}  ({count(summary.tasks, 'task')}{left_out})"
        text = f"no rewards ({summary.left_out})" if summary.skipped and not summary.tasks else text
        axes.margin_note(ax, place, text)
    ax.set_yticks(places, [axes.plain("(none)" if name is None else name, 28) for name, _ in shown])
    ax.set_ylim(len(shown) - 0.5, -0.5)
    ax.xaxis.grid(alpha=0.25)
    return axes.label(ax, title, note, x, "")


def draw_heatmap(ax: Axes | None, scores: Sequence[Outcome], name: str, note: str) -> Axes:
    groups = scored_by_task(scores)
    rollouts = 1 + max((score.slot.rollout for score in scores), default=0)
    ax = axes.prepare(ax, height=min(4.2, 1.9 + 0.25 * rollouts))
    if not any(groups.values()):
        axes.say_empty(ax, "No scored episodes")
        return axes.label(ax, "Reward by task and rollout", note, "task", "rollout")
    order = sorted(groups, key=lambda task: -mean_of(groups[task]) if groups[task] else math.inf)
    column = {task: position for position, task in enumerate(order)}
    grid = np.full((rollouts, len(order)), np.nan)
    labels = {}
    for score in scores:
        grid[score.slot.rollout, column[score.slot[:2]]] = score.reward
        labels[column[score.slot[:2]]] = str(score.task_idx)
    low, high = float(np.nanmin(grid)), float(np.nanmax(grid))
    low, high = (0.0, 1.0) if low >= 0 and high <= 1 else (low, high)
    colours = LinearSegmentedColormap.from_list("reward", ["#e3ebf8", axes.BLUE, "#17408f"]).with_extremes(
        bad=axes.AMBER
    )
    image = ax.imshow(grid, cmap=colours, vmin=low, vmax=high, aspect="auto", interpolation="nearest")
    ax.figure.colorbar(image, ax=ax, label=axes.plain(name), pad=0.02).outline.set_visible(False)
    ax.yaxis.set_major_locator(MaxNLocator(8, integer=True, min_n_ticks=1))
    is_small = len(order) <= _MOST_TASK_LABELS
    if is_small:
        ax.vlines(np.arange(1, len(order)) - 0.5, -0.5, rollouts - 0.5, color=ax.get_facecolor(), linewidth=1.5)
        ax.hlines(
            np.arange(1, rollouts) - 0.5,
            -0.5,
            len(order) - 0.5,
            color=ax.get_facecolor(),
            linewidth=min(1.5, 12 / rollouts),
        )
        ax.set_xticks(range(len(order)), [labels[position] for position in range(len(order))], fontsize="small")
        ax.tick_params(axis="x", labelrotation=90 if len(order) * max(map(len, labels.values())) > 36 else 0)
    note += "; amber has no score" if np.isnan(grid).any() else ""
    x = "task_idx, best first" if is_small else "tasks, best first"
    return axes.label(ax, "Reward by task and rollout", note, x, "rollout")


def draw_pass_curve(ax: Axes | None, scores: Sequence[Outcome], threshold: float) -> Axes:
    """Every point is over the same tasks, or the curve would bend as tasks fell out of it."""
    ax = axes.prepare(ax)
    groups = list(scored_by_task(score for score in scores if score.status != "skipped").values())
    sizes = sorted(len(group) for group in groups if group)
    if not sizes:
        axes.say_empty(ax, "No scored episodes")
        return axes.label(ax, "pass@k", "", "k", "share of tasks")
    largest = sizes[len(sizes) // 10]
    full = [group for group in groups if len(group) >= largest]
    ks = sorted({round(k) for k in np.linspace(1, largest, min(largest, _MOST_POINTS))})
    for every, label, colour in (
        (False, "pass@k: any of k right", axes.BLUE),
        (True, "pass^k: all k right", axes.AMBER),
    ):
        chances = [pass_chances(full, k, threshold, every=every) for k in ks]
        bounds = np.clip([t_interval(mean_of(item), *standard_error(item)) for item in chances], 0, 1)
        ax.plot(
            ks, [mean_of(item) for item in chances], marker="o", markersize=4, color=colour, label=label, clip_on=False
        )
        ax.fill_between(ks, bounds[:, 0], bounds[:, 1], color=colour, alpha=0.14, linewidth=0)
    ax.set_ylim(0, 1)
    ax.xaxis.set_major_locator(MaxNLocator(10, integer=True, min_n_ticks=1))
    ax.yaxis.grid(alpha=0.25)
    ax.legend(fontsize="small", frameon=False)
    left_out = f"; {len(groups) - len(full):,} with under {largest} scored left out" if len(full) < len(groups) else ""
    note = f"right is {threshold:g} or more; 95% intervals over {count(len(full), 'task')}{left_out}"
    return axes.label(ax, "pass@k", note, "k", "share of tasks")


def draw_length(ax: Axes | None, points: Sequence[tuple[float, float, bool]], unit: str, name: str, note: str) -> Axes:
    """`points` are length, reward, and whether the episode was truncated."""
    ax = axes.prepare(ax)
    if not points:
        axes.say_empty(ax, "No scored episodes")
        return axes.label(ax, "Reward against length", note, unit, name)
    lengths, rewards, cut = (np.array(column) for column in zip(*points, strict=True))
    for chosen, colour, label in ((~cut, axes.BLUE, "episode"), (cut, axes.RED, "truncated")):
        if chosen.any():
            ax.scatter(lengths[chosen], rewards[chosen], color=colour, label=label, **_dots(len(points)))
    _draw_trend(ax, lengths, rewards, axes.AMBER)
    note = "; ".join(filter(None, [_correlation(lengths, rewards), note]))
    ax.yaxis.grid(alpha=0.25)
    low, high = ax.get_ylim()
    ax.set_ylim(low, high + 0.18 * (high - low))
    for handle in ax.legend(
        loc="upper left",
        ncols=3,
        fontsize="small",
        frameon=False,
        borderaxespad=0,
        columnspacing=0.8,
        handletextpad=0.3,
    ).legend_handles:
        if handle:
            handle.set_alpha(1)
    return axes.label(ax, "Reward against length", note, unit, name)


def draw_lengths(
    ax: Axes | None, roles: Mapping[str, Sequence[tuple[float, float, bool]]], unit: str, name: str, note: str
) -> Axes:
    """As `draw_length`, with a colour for each role."""
    ax = axes.prepare(ax)
    lines, labels = [], []
    for position, (role, points) in enumerate(item for item in roles.items() if item[1]):
        lengths, rewards, _ = (np.array(column) for column in zip(*points, strict=True))
        ax.scatter(lengths, rewards, color=axes.role_colour(position), **_dots(len(points)))
        lines.append(_draw_trend(ax, lengths, rewards, axes.role_colour(position)))
        labels.append(f"{role}: {_correlation(lengths, rewards) or 'no correlation to measure'}")
    if lines:
        ax.yaxis.grid(alpha=0.25)
        axes.legend_above(ax, lines, labels)
    else:
        axes.say_empty(ax, "No scored episodes")
    return axes.label(ax, "Reward against length, by role", note, unit, name)


def _dots(points: int) -> dict[str, Any]:
    return {"s": 16, "alpha": max(0.05, min(0.6, 12 / points**0.5)), "linewidths": 0, "rasterized": True}


def _draw_trend(ax: Axes, lengths: Any, rewards: Any, colour: str) -> Line2D:
    quantiles = np.linspace(0, 1, min(_LENGTH_BINS, 1 + len(lengths) // 10) + 1)[1:-1]
    bins = np.searchsorted(np.quantile(lengths, quantiles), lengths)
    means = [(lengths[bins == index].mean(), rewards[bins == index].mean()) for index in np.unique(bins)]
    return ax.plot(*zip(*means, strict=True), color=colour, marker="o", markersize=4, linewidth=2, label="mean")[0]


def _correlation(lengths: Any, rewards: Any) -> str | None:
    return f"correlation {np.corrcoef(lengths, rewards)[0, 1]:+.2f}" if np.ptp(lengths) and np.ptp(rewards) else None


def draw_stops(ax: Axes | None, endings: Sequence[tuple[str, str]], episodes: int) -> Axes:
    """`endings` are the stop condition and status of each episode, or of each role in each."""
    totals, parts = Counter(stop for stop, _ in endings).most_common(20), Counter(endings)
    ax = axes.prepare(ax, height=1.6 + 0.34 * max(2, len(totals)))
    left = np.zeros(len(totals))
    for status, colour in axes.STATUS_COLOURS.items():
        widths = np.array([parts[stop, status] for stop, _ in totals])
        if widths.any():
            ax.barh(range(len(totals)), widths, 0.6, left=left, color=colour, label=status)
            left += widths
    for place, (_, total) in enumerate(totals):
        text = f"{total:,} ({total / episodes:.0%})"
        axes.margin_note(ax, place, text)
    if totals:
        ax.set_yticks(range(len(totals)), [axes.plain(stop, 36) for stop, _ in totals])
        ax.set_ylim(len(totals) - 0.5, -0.5)
        ax.legend(loc="lower right", fontsize="small", framealpha=0.9, edgecolor="none")
        axes.count_axis(ax, "x")
    else:
        axes.say_empty(ax, "No episodes")
    return axes.label(ax, "Stop conditions", count(episodes, "episode"), "episodes", "")


def draw_timing(ax: Axes | None, seconds: Mapping[str, Sequence[float]], episodes: int) -> Axes:
    stages = {stage: times for stage, times in seconds.items() if any(times)}
    ax = axes.prepare(ax, height=1.5 + 0.4 * max(2, len(stages)))
    for place, times in enumerate(stages.values()):
        low, middle, high = np.quantile(times, [0.05, 0.5, 0.95])
        ax.barh(place, middle, 0.6, color=axes.BLUE, alpha=0.85)
        ax.plot([low, high], [place, place], color=axes.AMBER, linewidth=2, marker="|", markeredgewidth=2)
        text = f"{duration(middle)} (longest {duration(max(times))})"
        axes.margin_note(ax, place, text)
    if stages:
        ax.set_yticks(range(len(stages)), [axes.plain(stage, 36) for stage in stages])
        ax.set_ylim(len(stages) - 0.5, -0.5)
        ax.xaxis.grid(alpha=0.25)
    else:
        axes.say_empty(ax, "No episodes")
    note = f"median and 5th to 95th percentile of {count(episodes, 'episode')}"
    return axes.label(ax, "Time per stage", note, "seconds", "")


def draw_versus(ax: Axes | None, comparison: Comparison) -> Axes:
    ax = axes.prepare(ax, height=4.8, width=5.6)
    points = Counter((round(old.mean, 9), round(new.mean, 9)) for old, new in comparison._pairs)
    if points:
        _draw_points(ax, points)
    else:
        axes.say_empty(ax, "No task is scored in both runs")
    low, high = map(signed, comparison.interval)
    left_out = count(comparison.only_a + comparison.only_b + comparison.unscored, "task")
    title = f"b − a = {signed(comparison.difference)}"
    note = f"95% interval {low} to {high}; b wins {comparison.wins:,}, loses {comparison.losses:,}; {left_out} left out"
    a, b = (
        f"{side}: {name if len(name) <= 32 else '…' + name[-31:]}"
        for side, name in zip("ab", comparison.names, strict=True)
    )
    return axes.label(ax, title, note, a, b)


def _draw_points(ax: Axes, points: Counter[tuple[float, float]]) -> None:
    """Tasks on the same spot make one circle, whose area is their number."""
    most, is_sparse = max(points.values()), len(points) <= _MOST_LABELLED_POINTS
    colours = [axes.GREEN if b > a else axes.RED if b < a else axes.GREY for a, b in points]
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
