"""A sweep's plot: each cell's mean reward against what an episode of it costs."""

import math
from collections.abc import Sequence

import matplotlib
import matplotlib.pyplot as plt
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from vfnb.analysis.summary import bounds_in_words
from vfnb.records.errors import ConfigError
from vfnb.support.text import count, on_offer
from vfnb.sweeps.display import cell_names, short_labels
from vfnb.sweeps.results import CellResult
from vfnb.views import axes
from vfnb.views.words import dotted

_MARKERS = "os^DvP*X<>ph"
_SPREAD_FOR_A_LOG_AXIS = 20


def draw(results: Sequence[CellResult], x: str | None, env: str | None, ax: Axes | None) -> Axes:
    """A panel for each environment, since their rewards are on different scales. Gives the first."""
    envs = list(dict.fromkeys(result.labels.env for result in results))
    if x not in (None, "cost", "tokens"):
        raise ConfigError(f'x must be "cost" or "tokens", not {x!r}.')
    if env is not None and env not in envs:
        raise ConfigError(f"The sweep has no environment {env!r}.{on_offer(env, envs)}")
    envs = envs if env is None else [env]
    if ax is not None and len(envs) > 1:
        raise ConfigError(f"One ax holds one environment. Name it, as in env={envs[0]!r}.")
    results = [result for result in results if result.labels.env in envs]
    x, style = x or _best_measure(results), _Style(results)
    panels = [ax] if ax is not None else _new_panels(len(envs), len(style.legend))
    for name, panel in zip(envs, panels, strict=True):
        _draw_env(axes.prepare(panel), name, [result for result in results if result.labels.env == name], x, style)
    names, handles = [axes.plain(name, 60) for name, _ in style.legend], [handle for _, handle in style.legend]
    if ax is None:
        panels[0].figure.legend(handles, names, loc="outside lower center", ncols=2, fontsize="small", frameon=False)
    else:
        ax.legend(handles, names, ncols=2, fontsize="small", frameon=False)
    return panels[0]


def _new_panels(panels: int, legend_entries: int) -> list[Axes]:
    height = 3.2 * panels + 0.2 * math.ceil(legend_entries / 2)
    figure = plt.figure(figsize=(6.8, height), layout="constrained", FigureClass=axes.ThemedFigure)
    return [figure.add_subplot(panels, 1, row + 1, axes_class=axes.QuietAxes) for row in range(panels)]


def _amount(result: CellResult, x: str) -> float:
    return result.cost_per_episode if x == "cost" else result.tokens_per_episode


def _best_measure(results: Sequence[CellResult]) -> str:
    """Cost, unless more cells can be shown by their tokens."""
    return max(("cost", "tokens"), key=lambda x: sum(not math.isnan(_amount(result, x)) for result in results))


class _Style:
    """A colour for each model, and a marker for each system prompt and sampling."""

    def __init__(self, results: Sequence[CellResult]) -> None:
        models = short_labels(result.labels.model for result in results)
        palette: Sequence[str] = axes.ROLE_COLOURS
        if len(models) > len(palette):
            palette = [to_hex(matplotlib.colormaps["turbo"]((n + 0.5) / len(models))) for n in range(len(models))]
        self.colours = dict(zip(models, palette, strict=False))
        variants = list(dict.fromkeys(result.labels._replace(env="", model="") for result in results))
        self.markers = {one[2:]: _marker(position) for position, one in enumerate(variants)}
        self.legend = [(models[model], _swatch(colour, "o")) for model, colour in self.colours.items()]
        if len(variants) > 1:
            markers = (_swatch(axes.GREY, marker) for marker in self.markers.values())
            # Blanks keep the models in the legend's first column, and the markers in its second.
            self.legend += [("", _swatch("none", ""))] * (len(variants) - len(models))
            self.legend += zip(cell_names(variants), markers, strict=True)
            self.legend += [("", _swatch("none", ""))] * (len(models) - len(variants))


def _marker(position: int) -> str:
    """Beyond the shapes, a number."""
    return _MARKERS[position] if position < len(_MARKERS) else f"${position + 1}$"


def _swatch(colour: str, marker: str) -> Line2D:
    return Line2D([], [], color=colour, marker=marker, linestyle="")


def _draw_env(ax: Axes, env: str, results: Sequence[CellResult], x: str, style: _Style) -> None:
    scored = [result for result in results if not math.isnan(result.summary.mean)]
    shown = [result for result in scored if not math.isnan(_amount(result, x))]
    for result in shown:
        summary, amount, colour = result.summary, _amount(result, x), style.colours[result.labels.model]
        ax.plot([amount, amount], summary.interval, color=colour, alpha=0.45)
        if bounds_in_words(summary):
            ax.plot([amount, amount], summary.bounds, color=colour, alpha=0.45, linestyle=":")
        face = "white" if summary.left_out else colour
        ax.plot(amount, summary.mean, marker=style.markers[result.labels[2:]], color=colour, mfc=face, markersize=7)
    _scale(ax, [_amount(result, x) for result in shown])
    lacking = "price" if x == "cost" else "token counts"
    note = dotted(
        shown and "Bars are 95% intervals",
        any(result.summary.left_out for result in shown) and "hollow: episodes left out",
        any(bounds_in_words(result.summary) for result in shown) and "dotted: with the missing rewards",
        len(scored) < len(results) and f"{count(len(results) - len(scored), 'cell')} with no score not shown",
        len(shown) < len(scored) and f"{count(len(scored) - len(shown), 'cell')} with no {lacking} not shown",
    )
    if_empty = "No cost or tokens to plot against; see the table" if scored else "No scored episodes"
    axes.label(ax, f"{env}: reward against {x}", note, f"{x} per episode", "mean reward", if_empty=if_empty)


def _scale(ax: Axes, amounts: Sequence[float]) -> None:
    if not amounts:
        return
    if max(amounts) > _SPREAD_FOR_A_LOG_AXIS * min(amounts) > 0:
        ax.set_xscale("log")
        ax.xaxis.set_major_locator(LogLocator(subs=(1, 3) if max(amounts) < 1000 * min(amounts) else (1,)))
        ax.xaxis.set_minor_formatter(NullFormatter())
    elif max(amounts):
        ax.set_xlim(-0.03 * max(amounts), 1.08 * max(amounts))
    ax.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.8f}".rstrip("0").rstrip(".")))
    ax.grid(alpha=0.25)
