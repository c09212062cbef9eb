"""The live displays outside a notebook."""

import sys
import time
from typing import Any

from vfnb.engine.scheduler import RunEnded
from vfnb.store.saved_run import SavedRun
from vfnb.support.text import figure, one_line, printable
from vfnb.views.cards.run import short_path
from vfnb.views.live.display import LiveDisplay

_BAR = "{percentage:3.0f}% |{bar}| {n:,}/{total:,} · {desc}"
_LINE_SECONDS = 10.0


class TerminalDisplay(LiveDisplay):
    def __init__(self, run: SavedRun) -> None:
        super().__init__(run)
        self._bar: Any = None

    def draw(self) -> None:
        if not sys.stderr.isatty() or not (self._bar is not None or self.in_flight):
            return
        if self._bar is None:
            from tqdm import tqdm

            self._bar = tqdm(total=self.planned, bar_format=_BAR, leave=False, dynamic_ncols=True)
        self._bar.n = self.done
        self._bar.set_description_str(_so_far(self))

    def finish(self, ending: RunEnded) -> None:
        if self._bar is not None:
            self._bar.close()
        print(closing_line(self, ending), file=sys.stderr)


class LineDisplay(LiveDisplay):
    """For a log file, or a terminal that should not be redrawn: a line now and then."""

    def __init__(self, run: SavedRun) -> None:
        super().__init__(run)
        self._said_at = time.monotonic()

    def draw(self) -> None:
        if time.monotonic() - self._said_at >= _LINE_SECONDS:
            self._said_at = time.monotonic()
            print(f"{self.done:,}/{self.planned:,} · {_so_far(self)}", file=sys.stderr, flush=True)

    def finish(self, ending: RunEnded) -> None:
        """The command prints its own report."""


def _so_far(display: LiveDisplay) -> str:
    tally = display.overview.tally
    problems = [f"{tally.statuses[name]:,} {name}" for name in ("unscored", "failed") if tally.statuses[name]]
    return " · ".join([f"mean {figure(tally.running_mean)}", *problems, display.pace()])


def closing_line(display: LiveDisplay, ending: RunEnded) -> str:
    summary = display.overview.summary(display.run, display.planned)
    repeats = f" ({display.overview.repeats} repeats each)" if display.overview.repeats > 1 else ""
    results = ", ".join(filter(None, [summary.headline, f"{summary.scored:,} scored{repeats}", summary.left_out]))
    saved = f" Saved in {short_path(display.run.path)}" if display.run.path.exists() else ""
    lines = [
        f"{ending.state.capitalize()} ({display.effort()}): {results}.{saved}",
        *(f"  {episodes:,} × {one_line(message, 200)}" for message, _, episodes in display.overview.causes[:3]),
        *(f"  {note}" for note in display.notes),
    ]
    return printable("\n".join(lines))
