"""Plots of each task's group of rollouts."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.ticker import MaxNLocator

from vfnb.analysis.groups import pass_chances, scored_by_task
from vfnb.analysis.intervals import mean_of, standard_error, t_interval
from vfnb.analysis.repeats import Outcome
from vfnb.support.text import count
from vfnb.views.plots import axes

_MOST_TASK_LABELS = 30
_MOST_POINTS = 32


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
