"""What the live displays share: the numbers so far, and when to draw them."""

import contextlib
import time
import warnings
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from typing import Any

from vfnb.analysis.overview import Overview
from vfnb.engine.scheduler import (
    EpisodeAbandoned,
    EpisodeEnded,
    EpisodeStarted,
    Event,
    Notice,
    RunEnded,
    RunStarted,
    Tick,
)
from vfnb.records.episode import Episode
from vfnb.records.errors import VfnbWarning, describe
from vfnb.records.messages import AssistantMessage
from vfnb.records.trace import Trace
from vfnb.store.saved_run import SavedRun
from vfnb.support.notebook import running_shell
from vfnb.support.text import duration

_DRAW_SECONDS = 0.5
_RATE_WINDOW_DRAWS = 100


class Guard:
    """Keeps a display's faults away from the work that it shows, and warns of the first."""

    def __init__(self, work: str) -> None:
        self._work = work
        self.has_failed = False

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if isinstance(error, Exception):
            self.report(error)
        return isinstance(error, Exception)

    def report(self, error: Exception) -> None:
        if not self.has_failed:
            self.has_failed = True
            text = f"The progress display failed ({describe(error)}); the {self._work} goes on."
            with contextlib.suppress(Exception):
                warnings.warn(text, VfnbWarning, stacklevel=2)


class CellOutput:
    """One output, which is replaced as the work goes on, so that a saved notebook keeps the last."""

    def __init__(self) -> None:
        self._handle: Any = None

    def show(self, markup: str, text: str) -> None:
        self.show_bundle({"text/html": markup, "text/plain": text})

    def show_bundle(self, bundle: dict[str, Any]) -> None:
        from IPython.display import DisplayHandle

        if self._handle is None:
            self._handle = DisplayHandle()  # type: ignore[no-untyped-call]
            self._handle.display(bundle, raw=True)
        else:
            self._handle.update(bundle, raw=True)

    def give_way(self, is_the_same: Callable[[object], bool], markup: str = "", text: str = "") -> None:
        """Shrink to this if the cell's value turns out to be what is shown here, which would then be there twice."""
        shell = running_shell()

        def at_the_cells_end(outcome: object) -> None:
            shell.events.unregister("post_run_cell", at_the_cells_end)
            if is_the_same(getattr(outcome, "result", None)):
                self.show(markup, text)

        shell.events.register("post_run_cell", at_the_cells_end)


class LiveDisplay(ABC):
    """Draws by the clock and not for each episode, so its cost and traffic do not depend on the run's size."""

    def __init__(self, run: SavedRun) -> None:
        self.run = run
        self.overview = Overview()
        self.planned = 0
        self.reused = 0
        self.in_flight: dict[str, Episode] = {}
        self.notes: list[str] = []
        self._began = self._drawn_at = time.monotonic()
        self._history: deque[tuple[float, int]] = deque(maxlen=_RATE_WINDOW_DRAWS)

    def __call__(self, event: Event) -> None:
        if type(event) is EpisodeStarted:
            self.in_flight[event.episode.id] = event.episode
        elif type(event) is EpisodeEnded:
            del self.in_flight[event.episode.id]
            self.overview.add(event.episode)
        elif type(event) is EpisodeAbandoned:
            del self.in_flight[event.episode.id]
        elif type(event) is Notice:
            self.notes.append(event.text)
        elif type(event) is RunStarted:
            self.overview = Overview(event.reused, self.run.manifest().repeats)
            self.reused, self.planned = self.done, (event.owed + len(event.reused)) // self.overview.repeats
            self._draw_now()
        elif type(event) is Tick and time.monotonic() - self._drawn_at >= _DRAW_SECONDS:
            self._draw_now()
        elif type(event) is RunEnded:
            self.overview.settle()
            self.finish(event)

    @abstractmethod
    def draw(self) -> None: ...

    @abstractmethod
    def finish(self, ending: RunEnded) -> None: ...

    @property
    def done(self) -> int:
        return self.overview.tally.statuses.total()

    def pace(self) -> str:
        """Such as `12.5 a second · 40 s left`."""
        if self.done == self.reused:
            return f"{len(self.in_flight):,} in flight" if self.in_flight else "getting the model ready"
        # Slow episodes may leave the recent window empty.
        since, before = self._history[0] if self._history[0][1] < self.done else (self._began, self.reused)
        rate = (self.done - before) / max(time.monotonic() - since, 1e-9)
        speed = f"{rate:,.{0 if rate >= 100 else 1}f} a second" if rate >= 1 else f"{rate * 60:.2g} a minute"
        return f"{speed} · {duration(max(1.0, (self.planned - self.done) / rate))} left"

    def effort(self) -> str:
        """Such as `40 reused · 12 s`."""
        reused = [f"{self.reused:,} reused"] if self.reused else []
        return " · ".join([*reused, duration(time.monotonic() - self._began)])

    def _draw_now(self) -> None:
        self._drawn_at = time.monotonic()
        if not self._history and self.done > self.reused:
            self._history.append((self._began, self.reused))
        self._history.append((self._drawn_at, self.done))
        self.draw()


def latest_message(trace: Trace | None, label: str | None = None) -> str:
    """What a trace in flight last said or heard, after `label` or else its role; or why its call is being retried."""
    if trace and trace.calls and (error := trace.calls[-1].error):
        return f"retrying: {error.message}"
    if not (trace and trace.nodes):
        return ""
    message = trace.nodes[-1].message
    calls = message.tool_calls or [] if isinstance(message, AssistantMessage) else []
    return f"{label or message.role}: {message.text or ', '.join(f'{call.name}({call.arguments})' for call in calls)}"
