"""The look that all plots share, and how a figure shows in a notebook."""

import base64
import textwrap
from collections.abc import Mapping, Sequence

import matplotlib.pyplot as plt
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from vfnb.support.notebook import running_shell
from vfnb.support.text import one_line
from vfnb.views.html import tag

# The kernel cannot know the theme, so the page turns the picture over: white becomes JupyterLab's dark
# background, and each hue is kept.
_STYLE = (
    '<style>:is(body[data-jp-theme-light="false"], body.vscode-dark) img.vf-plot '
    "{ filter: invert(93.3%) hue-rotate(180deg); }</style>"
)

BLUE, GREEN, AMBER, RED, GREY = "#3b82f6", "#1f9d55", "#d08700", "#e5484d", "#8b949e"
STATUS_COLOURS = {"scored": BLUE, "unscored": AMBER, "failed": RED, "dropped": GREY, "skipped": "#c3c9d0"}
ROLE_COLOURS = (BLUE, AMBER, GREEN, "#9a6ef0", RED, GREY)
_CHARACTERS_PER_INCH = 16


class ThemedFigure(Figure):
    """A figure whose picture follows the notebook's light or dark theme."""

    def _repr_html_(self) -> str | None:
        shell = running_shell()
        is_white = min(to_rgb(self.get_facecolor())) > 0.9
        # The notebook's own formatter, so that its settings hold. It gives None where they ask for SVG.
        made = shell.display_formatter.formatters["image/png"](self) if shell and is_white else None
        if made is None:
            return super()._repr_html_()
        picture, size = made if isinstance(made, tuple) else (made, {})
        encoded = picture if isinstance(picture, str) else base64.b64encode(picture).decode()
        title = self.axes[0].get_title("left") if self.axes else None
        return _STYLE + tag("img.plot", src=f"data:image/png;base64,{encoded}", width=size.get("width"), alt=title)


class QuietAxes(Axes):
    """Axes that show in a notebook as their figure, once, and with no line of text."""

    def _ipython_display_(self) -> None:
        """Show the figure, unless it is still open: pyplot then shows it as the cell ends."""
        from IPython.display import display

        manager = self.figure.canvas.manager
        if manager is None or manager.num not in plt.get_fignums():
            display(self.figure)  # type: ignore[no-untyped-call]


def prepare(ax: Axes | None, height: float = 3.4, width: float = 6.8) -> Axes:
    """The axes that were given, or new ones, in the common style. Every plot starts with it."""
    if ax is None:
        figure = plt.figure(figsize=(width, height), layout="constrained", FigureClass=ThemedFigure)
        ax = figure.add_subplot(axes_class=QuietAxes)
    ax.spines[["top", "right"]].set_visible(False)
    ax.set_axisbelow(True)
    return ax


def plain(text: object, width: int = 40) -> str:
    """A label that matplotlib shows as it is, and does not parse for `$…$`."""
    return one_line(str(text), width).replace("$", r"\$")


def label(ax: Axes, title: str, note: str, x: str, y: str, *, if_empty: str = "No scored episodes") -> Axes:
    """Write the title, the axes' names, and a `note` that says what was left out. Every plot ends with it."""
    if not ax.has_data():
        ax.text(0.5, 0.5, if_empty, transform=ax.transAxes, ha="center", va="center", alpha=0.6)
        ax.set(xticks=[], yticks=[])
    # Text wider than the axes would make a constrained layout shrink them, so it is wrapped and kept out of that.
    characters = max(30, round(ax.get_position().width * ax.figure.bbox.width / ax.figure.dpi * _CHARACTERS_PER_INCH))
    lines = textwrap.wrap(plain(note, 160), characters)
    ax.set_title(plain(title, 90), loc="left", fontsize="medium", fontweight="bold", pad=8 + 11 * len(lines))
    text = ax.annotate("\n".join(lines), (0, 1), (0, 6), "axes fraction", "offset points", fontsize="small", alpha=0.75)
    for artist in filter(None, (text, ax.get_legend())):
        artist.set_in_layout(False)
    ax.set(xlabel=plain(x, 60), ylabel=plain(y, 60))
    return ax


def role_colour(position: int) -> str:
    return ROLE_COLOURS[position % len(ROLE_COLOURS)]


def legend_above(ax: Axes, entries: Mapping[str, Artist], *, in_a_row: bool = False) -> None:
    """A legend in room made at the top. Labels are passed, or one that starts with an underscore would be hidden."""
    low, high = ax.get_ylim()
    ax.set_ylim(low, high + (0.18 if in_a_row else 0.06 + 0.1 * len(entries)) * (high - low))
    ax.legend(
        entries.values(),
        [plain(text, 90) for text in entries],
        loc="upper left",
        ncols=len(entries) if in_a_row else 1,
        fontsize="small",
        frameon=False,
        borderaxespad=0,
        labelspacing=0.25,
        columnspacing=0.8,
    )


def count_axis(axis: Axis) -> None:
    axis.set_major_locator(MaxNLocator(6, integer=True))
    axis.grid(alpha=0.25)


def name_rows(ax: Axes, names: Sequence[str], notes: Sequence[str]) -> None:
    """Put each horizontal bar's name on its left and its note on its right, with the first at the top."""
    for row, note in enumerate(notes):
        ax.annotate(note, (1, row), (6, 0), ("axes fraction", "data"), "offset points", va="center", fontsize="small")
    ax.set_yticks(range(len(names)), names)
    ax.set_ylim(len(names) - 0.5, -0.5)


def bars_with_ranges(ax: Axes, values: Sequence[float], ranges: Sequence[Sequence[float]]) -> None:
    ax.barh(range(len(values)), values, 0.6, color=BLUE, alpha=0.85)
    for row, ends in enumerate(ranges):
        ax.plot(ends, [row, row], color=AMBER, linewidth=2, marker="|", markeredgewidth=2)
    ax.xaxis.grid(alpha=0.25)
