"""The live display in a notebook. It turns into static HTML when the run ends, so that it survives saving."""

import inspect
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any

import ipywidgets

from vfnb.engine.scheduler import RunEnded
from vfnb.records.episode import Episode
from vfnb.store.saved_run import SavedRun
from vfnb.support.text import count, duration, figure, one_line
from vfnb.views import html
from vfnb.views.cards import run as run_card
from vfnb.views.cards.transcript import place_of
from vfnb.views.html import Markup, tag
from vfnb.views.live.display import CellOutput, LiveDisplay, latest_message
from vfnb.views.live.terminal import closing_line

_EPISODES_SHOWN = 3


class WidgetDisplay(LiveDisplay):
    """`stop` is None where a click could not reach the kernel."""

    def __init__(self, run: SavedRun, stop: Callable[[], None] | None, *, in_background: bool) -> None:
        super().__init__(run)
        self._in_background = in_background
        self._card = ipywidgets.HTML()
        if stop:
            control = ipywidgets.Button(description="Stop", icon="stop", layout={"width": "90px"})
            control.on_click(lambda _: stop())
        else:
            hint = "To stop, interrupt the kernel (■). Finished episodes stay in env.last_run."
            control = ipywidgets.HTML(html.root(tag("div.dim", hint)))
        self._box = ipywidgets.VBox([ipywidgets.HTML(html.style(), layout={"display": "none"}), self._card, control])
        self._output = CellOutput()
        self._output.show_bundle(self._box._repr_mimebundle_() | {"text/plain": f"Running {run.path.name}"})

    def draw(self) -> None:
        overview = self.overview
        self._card.value = html.root(
            html.card(
                run_card.title(self.run.path.name, "running", overview, self.planned, self.pace()),
                run_card.bar(overview, self.planned),
                run_card.numbers(overview, html.stat(figure(overview.tally.running_mean), "mean reward so far")),
                *run_card.causes(overview),
                *(tag("div.note", note) for note in self.notes),
                tag("div", *self._episodes_in_flight()),
            )
        )

    def finish(self, ending: RunEnded) -> None:
        error = None if ending.error is None else str(ending.error)
        body = run_card.outcome(self.run, self.overview, ending.state, self.planned, self.notes, error, self.effort())
        card = html.card(*body, run_card.origin(self.run))
        self._output.show(html.page(card), closing_line(self, ending))
        close_widgets(self._box)
        if not self._in_background:
            line = f"{ending.state.capitalize()} ({self.effort()})."
            self._output.give_way(
                lambda value: inspect.getattr_static(value, "_saved", None) is self.run,
                html.page(tag("div.dim", line)),
                line,
            )

    def _episodes_in_flight(self) -> Iterator[Markup]:
        shown = list(itertools.islice(self.in_flight.values(), _EPISODES_SHOWN))
        yield tag("div.dim", f"{count(len(self.in_flight), 'episode')} in flight; the oldest:" if shown else "\xa0")
        yield from map(_latest_turn, shown)
        # A steady height keeps the Stop button from moving under the pointer.
        yield from [tag("div", "\xa0")] * (_EPISODES_SHOWN - len(shown))


def _latest_turn(episode: Episode) -> Markup:
    trace = episode.traces[-1] if episode.traces else None
    label = f"task {place_of(episode)}"
    if trace:
        label += f", {duration(max(0.0, time.time() - trace.timing.start))}"
    if trace and trace.timing.scoring.start:
        label += ", scoring"
    return tag("div.line", tag("span.dim", f"{label} · "), one_line(latest_message(trace), 160))


def close_widgets(widget: Any) -> None:
    """The kernel keeps a widget, and all that its callbacks hold, until it is closed."""
    for child in getattr(widget, "children", ()):
        close_widgets(child)
    for part in (widget.layout, getattr(widget, "style", None), widget):
        if part is not None:
            part.close()
