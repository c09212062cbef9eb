"""Means with their intervals: by reward component, and by task field."""

import math
import re
from collections.abc import Mapping

from matplotlib.axes import Axes

from vfnb.analysis.breakdown import as_number
from vfnb.analysis.summary import Summary
from vfnb.support.text import count, figure, one_line
from vfnb.views.plots import axes

_MOST_ROWS = 25
_MOST_TICKS = 6
_MOST_OFF_AXIS = 4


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
