"""Picks the live display of a run or a check, and keeps its faults away from the work."""

import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

from vfnb.engine.launch import Launch
from vfnb.engine.scheduler import Event, Scheduler, Subscriber
from vfnb.store.saved_run import SavedRun
from vfnb.support.concurrency import caller_is_blocked, kernel_version
from vfnb.support.text import count, duration, printable
from vfnb.views import html
from vfnb.views.html import Markup, tag
from vfnb.views.live.display import CellOutput, Guard

_CLICKS_ARRIVE_DURING_AWAIT = (7, 4)

HUES = {
    "valid": "scored",
    "probed": "running",
    "unchecked": "dropped",
    "not probed": "dropped",
    "invalid": "failed",
    "timeout": "unscored",
    "error": "unscored",
}

_DRAW_SECONDS = 0.5
_BAR = "{percentage:3.0f}% |{bar}| {n:,}/{total:,} · {desc}"


def show_progress(launch: Launch, *, in_background: bool) -> None:
    attach(launch, lambda: _display(launch.saved, launch.scheduler, in_background))


def attach(launch: Launch, make_display: Callable[[], Subscriber]) -> None:
    guard = Guard("run")
    with guard:
        display = make_display()

        def pass_on(event: Event) -> None:
            try:
                display(event)
            except Exception as error:
                guard.report(error)

        launch.scheduler.subscribers.append(pass_on)


def _display(run: SavedRun, scheduler: Scheduler, in_background: bool) -> Subscriber:
    kernel = kernel_version()
    if kernel is None:
        from vfnb.views.live.terminal import TerminalDisplay

        return TerminalDisplay(run)
    from vfnb.views.live.widget import WidgetDisplay

    clickable = in_background or (kernel >= _CLICKS_ARRIVE_DURING_AWAIT and not caller_is_blocked.get())
    return WidgetDisplay(run, scheduler.stop if clickable else None, in_background=in_background)


def outcome_bar(counts: Mapping[str, int], total: int) -> Markup:
    shares = (
        tag(f"div.{hue}", style=f"width:{counts[name] / total:.2%}") for name, hue in HUES.items() if counts.get(name)
    )
    return tag("div.bar", *shares)


class CheckProgress:
    """`reused` are the outcomes that a resume kept."""

    def __init__(
        self, title: str, total: int, *, is_shown: bool, reused: Iterable[str] = (), saved_in: str | None = None
    ) -> None:
        self._title, self._total, self._saved_in, self._is_shown = title, total, saved_in, is_shown
        self._counts = Counter(reused)
        self._reused = self._counts.total()
        self._began = self._drawn_at = time.monotonic()
        self._guard = Guard("check")
        self._output: CellOutput | None = None
        self._bar: Any = None

    def __enter__(self) -> Self:
        if self._is_shown:
            with self._guard:
                self._open()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._is_shown and not self._guard.has_failed:
            with self._guard:
                self._close(has_finished=kind is None)

    def advance(self, outcome: str) -> None:
        self._counts[outcome] += 1

    def tick(self) -> None:
        if self._is_shown and not self._guard.has_failed and time.monotonic() - self._drawn_at >= _DRAW_SECONDS:
            self._drawn_at = time.monotonic()
            with self._guard:
                self._draw()

    def _open(self) -> None:
        if kernel_version() is not None:
            self._output = CellOutput()
            self._draw()
        elif sys.stderr.isatty():
            from tqdm import tqdm

            self._bar = tqdm(total=self._total, initial=self._reused, bar_format=_BAR, leave=False, dynamic_ncols=True)

    def _draw(self) -> None:
        if self._output is not None:
            self._output.show(*self._card())
        elif self._bar is not None:
            self._bar.n = self._counts.total()
            self._bar.set_description_str(" · ".join(filter(None, [self._tally(), self._time_left()])))

    def _close(self, *, has_finished: bool) -> None:
        tasks = count(self._total, "task")
        done = tasks if has_finished else f"stopped after {self._counts.total():,} of {tasks}"
        reused = f", {self._reused:,} reused" if self._reused else ""
        saved = f" Saved in {self._saved_in}" if self._saved_in else ""
        line = printable(f"{self._title}: {done}{reused}, in {duration(time.monotonic() - self._began)}.{saved}")
        if self._output is not None:
            self._output.show(html.page(tag("div.dim", line)), line)
            return
        if self._bar is not None:
            self._bar.close()
        print(line, file=sys.stderr)

    def _card(self) -> tuple[str, str]:
        done = f"{self._counts.total():,} of {count(self._total, 'task')}"
        aside = tag("span.right.dim", " · ".join(filter(None, [done, self._time_left()])))
        card = html.card(
            html.head(self._title, html.pill("running"), aside),
            outcome_bar(self._counts, self._total),
            tag("div.dim", self._tally() or "starting", " · to stop, interrupt the kernel (■)"),
        )
        return html.page(card), printable(f"{self._title}: {done}")

    def _tally(self) -> str:
        return ", ".join(f"{self._counts[name]:,} {name}" for name in HUES if self._counts[name])

    def _time_left(self) -> str:
        done = self._counts.total()
        if done == self._reused:
            return ""
        seconds = (time.monotonic() - self._began) * (self._total - done) / (done - self._reused)
        return f"{duration(max(1.0, seconds))} left"
