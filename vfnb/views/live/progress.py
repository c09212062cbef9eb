"""The progress of a run, a check or a prompt search: one model, which follows events and feeds a renderer."""

import contextlib
import inspect
import itertools
import time
import warnings
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from vfnb.analysis.overview import Overview
from vfnb.engine.launch import Launch
from vfnb.engine.scheduler import (
    EpisodeAbandoned,
    EpisodeEnded,
    EpisodeStarted,
    Event,
    Notice,
    RunEnded,
    RunStarted,
    Subscriber,
    Tick,
)
from vfnb.records.episode import Episode
from vfnb.records.errors import VfnbWarning, describe
from vfnb.records.messages import AssistantMessage
from vfnb.records.trace import Trace
from vfnb.store.saved_run import SavedRun
from vfnb.support.concurrency import caller_is_blocked, kernel_version
from vfnb.support.text import count, duration, figure, one_line, printable
from vfnb.views import html
from vfnb.views.cards import prompt_search as search_card
from vfnb.views.cards import run as run_card
from vfnb.views.cards.checks import HUES, outcome_bar
from vfnb.views.cards.transcript import place_of
from vfnb.views.html import Markup, tag
from vfnb.views.live.notebook import NotebookRenderer
from vfnb.views.live.terminal import BarRenderer

if TYPE_CHECKING:
    from vfnb.training.prompt_search import SearchState

DRAW_SECONDS = 0.5
_RATE_WINDOW_DRAWS = 100
_EPISODES_SHOWN = 3
_CLICKS_ARRIVE_DURING_AWAIT = (7, 4)


class Renderer(Protocol):
    """A place where progress is shown."""

    def draw(self, progress: "Progress") -> None: ...
    def finish(self, progress: "Progress", ending: RunEnded) -> None: ...


class Progress(ABC):
    """How far some work has got. It is a subscriber, and a subclass puts its kind of work into words.

    It draws by the clock and not for each episode, so its cost and traffic do not depend on the size of the work.
    """

    idle_text = "starting"
    unit = ""
    """What follows the count in a terminal's bar."""

    def __init__(self, name: str, renderer: Renderer) -> None:
        self.name, self._renderer = name, renderer
        self.planned = self.reused = 0
        self.in_flight: dict[str, Episode] = {}
        self.notes: list[str] = []
        self._began = self._drawn_at = time.monotonic()
        self._history: deque[tuple[float, int]] = deque(maxlen=_RATE_WINDOW_DRAWS)

    def __call__(self, event: Event) -> None:
        if type(event) is EpisodeStarted:
            self.in_flight[event.episode.id] = event.episode
        elif type(event) is EpisodeEnded:
            del self.in_flight[event.episode.id]
            self._count(event.episode)
        elif type(event) is EpisodeAbandoned:
            del self.in_flight[event.episode.id]
        elif type(event) is Notice:
            self.notes.append(event.text)
        elif type(event) is RunStarted:
            self._start(event)
            self._draw()
        elif type(event) is Tick and time.monotonic() - self._drawn_at >= DRAW_SECONDS:
            self._draw()
        elif type(event) is RunEnded:
            self._finish(event)

    @property
    @abstractmethod
    def done(self) -> int: ...

    @abstractmethod
    def line(self) -> str:
        """The results so far, to go beside a terminal's bar."""

    @abstractmethod
    def card(self) -> Markup:
        """The results so far, for a notebook."""

    @abstractmethod
    def closing_text(self, ending: RunEnded) -> str: ...

    def closing_card(self, ending: RunEnded) -> Markup:
        return tag("div.dim", self.closing_text(ending))

    def news(self) -> list[str]:
        """Lines for a terminal to print above its bar. Each is given once."""
        return []

    @property
    def is_under_way(self) -> bool:
        """Whether a terminal's bar may appear."""
        return True

    def pace(self) -> str:
        """Such as `12.5 a second · 40 s left`."""
        if self.done == self.reused:
            return f"{len(self.in_flight):,} in flight" if self.in_flight else self.idle_text
        # Slow episodes may leave the recent window empty.
        since, before = self._history[0] if self._history[0][1] < self.done else (self._began, self.reused)
        rate = (self.done - before) / max(time.monotonic() - since, 1e-9)
        speed = f"{rate:,.{0 if rate >= 100 else 1}f} a second" if rate >= 1 else f"{rate * 60:.2g} a minute"
        return f"{speed} · {duration(max(1.0, (self.planned - self.done) / rate))} left"

    def effort(self) -> str:
        """Such as `40 reused · 12 s`."""
        reused = [f"{self.reused:,} reused"] if self.reused else []
        return " · ".join([*reused, duration(time.monotonic() - self._began)])

    def _start(self, event: RunStarted) -> None:
        self.reused, self.planned = self.done, self.done + event.owed

    def _count(self, episode: Episode) -> None:  # noqa: B027
        """Only a run's results are in its episodes."""

    def _draw(self) -> None:
        self._drawn_at = time.monotonic()
        self._history.append((self._drawn_at, self.done))
        self._renderer.draw(self)

    def _finish(self, ending: RunEnded) -> None:
        self._renderer.finish(self, ending)


class RunProgress(Progress):
    """The progress of a run or a replay, in episodes."""

    idle_text = "getting the model ready"

    def __init__(self, run: SavedRun, renderer: Renderer) -> None:
        super().__init__(run.path.name, renderer)
        self.run, self.overview = run, Overview()

    @property
    def done(self) -> int:
        return self.overview.tally.statuses.total()

    @property
    def is_under_way(self) -> bool:
        # Until then, a model that is being downloaded has the terminal.
        return bool(self.in_flight)

    def line(self) -> str:
        tally = self.overview.tally
        problems = [f"{tally.statuses[name]:,} {name}" for name in ("unscored", "failed") if tally.statuses[name]]
        return " · ".join([f"mean {figure(tally.running_mean)}", *problems, self.pace()])

    def card(self) -> Markup:
        overview = self.overview
        return html.card(
            run_card.title(self.name, "running", overview, self.planned, self.pace()),
            run_card.bar(overview, self.planned),
            run_card.numbers(overview, html.stat(figure(overview.tally.running_mean), "mean reward so far")),
            *run_card.causes(overview),
            *(tag("div.note", note) for note in self.notes),
            tag("div", *self._episodes_in_flight()),
        )

    def closing_text(self, ending: RunEnded) -> str:
        summary = self.overview.summary(self.run, self.planned)
        repeats = f" ({self.overview.repeats} repeats each)" if self.overview.repeats > 1 else ""
        results = ", ".join(filter(None, [summary.headline, f"{summary.scored:,} scored{repeats}", summary.left_out]))
        lines = [
            f"{ending.state.capitalize()} ({self.effort()}): {results}.{_saved_in(self.run.path)}",
            *(f"  {episodes:,} × {one_line(message, 200)}" for message, _, episodes in self.overview.causes[:3]),
            *(f"  {note}" for note in self.notes),
        ]
        return printable("\n".join(lines))

    def closing_card(self, ending: RunEnded) -> Markup:
        error = None if ending.error is None else str(ending.error)
        body = run_card.outcome(self.run, self.overview, ending.state, self.planned, self.notes, error, self.effort())
        return html.card(*body, run_card.origin(self.run))

    def _start(self, event: RunStarted) -> None:
        self.overview = Overview(event.reused, self.run.manifest().repeats)
        self.reused, self.planned = self.done, (event.owed + len(event.reused)) // self.overview.repeats

    def _count(self, episode: Episode) -> None:
        self.overview.add(episode)

    def _finish(self, ending: RunEnded) -> None:
        self.overview.settle()
        super()._finish(ending)

    def _episodes_in_flight(self) -> Iterator[Markup]:
        shown = list(itertools.islice(self.in_flight.values(), _EPISODES_SHOWN))
        yield tag("div.dim", f"{count(len(self.in_flight), 'episode')} in flight; the oldest:" if shown else "\xa0")
        yield from map(_latest_turn, shown)
        # A steady height keeps the Stop button from moving under the pointer.
        yield from [tag("div", "\xa0")] * (_EPISODES_SHOWN - len(shown))


class CheckProgress(Progress):
    """The progress of an audit or a validation, in tasks. The check keeps `outcomes` up to date."""

    def __init__(self, name: str, outcomes: Counter[str], path: Path | None, renderer: Renderer) -> None:
        super().__init__(name, renderer)
        self._outcomes, self._path = outcomes, path

    @property
    def done(self) -> int:
        return self._outcomes.total()

    def line(self) -> str:
        tally = (f"{self._outcomes[name]:,} {name}" for name in HUES if self._outcomes[name])
        return " · ".join([*tally, self.pace()])

    def card(self) -> Markup:
        done = tag("span.right.dim", f"{self.done:,} of {count(self.planned, 'task')}")
        head = html.head(self.name, html.pill("running"), done)
        return html.card(head, outcome_bar(self._outcomes, self.planned), tag("div.dim", self.line()))

    def closing_text(self, ending: RunEnded) -> str:
        stopped = "" if ending.state == "finished" else f"stopped after {self.done:,} of "
        reused = f", {self.reused:,} reused" if self.reused else ""
        done = f"{stopped}{count(self.planned, 'task')}{reused}, in {duration(time.monotonic() - self._began)}"
        return printable(f"{self.name}: {done}.{_saved_in(self._path)}")


class SearchProgress(Progress):
    """The progress of a prompt search, in rollouts."""

    unit = " rollouts"

    def __init__(self, search: "SearchState", renderer: Renderer) -> None:
        super().__init__(search.path.name, renderer)
        self._search, self._reported = search, 0

    @property
    def done(self) -> int:
        return min(self._search.rollouts, self._search.max_rollouts)

    def line(self) -> str:
        return self._search.activity

    def news(self) -> list[str]:
        decided = [item for item in self._search.candidates[self._reported :] if item.status != "pending"]
        self._reported += len(decided)
        return [search_card.candidate_line(item) for item in decided]

    def card(self) -> Markup:
        return search_card.card(self._search, self.effort())

    def closing_text(self, ending: RunEnded) -> str:
        return printable(search_card.headline(self._search))

    def closing_card(self, ending: RunEnded) -> Markup:
        return self.card()


class Guard:
    """A context manager that keeps a display's faults away from the work that it shows, and warns of the first."""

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


def guarded(work: str, make: Callable[[], Subscriber]) -> Subscriber:
    """The subscriber that `make` gives, behind a Guard."""
    guard, subscribers = Guard(work), []
    with guard:
        subscribers.append(make())

    def pass_on(event: Event) -> None:
        # A `with` for each event of each episode would cost more.
        try:
            for subscriber in subscribers:
                subscriber(event)
        except Exception as error:
            guard.report(error)

    return pass_on


def attach(launch: Launch, make: Callable[[], Subscriber]) -> None:
    launch.scheduler.subscribers.append(guarded("run", make))


def plain_renderer(name: str) -> Renderer:
    """For work that only an interrupt can stop."""
    return NotebookRenderer(name) if kernel_version() else BarRenderer()


def show_progress(launch: Launch, *, in_background: bool) -> None:
    """Show a run, in a notebook with a Stop button if a click can reach the kernel."""

    run = launch.saved

    def is_this_run(value: object) -> bool:
        return inspect.getattr_static(value, "_saved", None) is run

    def renderer() -> Renderer:
        kernel = kernel_version()
        if kernel is None:
            return BarRenderer()
        is_clickable = in_background or (kernel >= _CLICKS_ARRIVE_DURING_AWAIT and not caller_is_blocked.get())
        return NotebookRenderer(
            run.path.name,
            stop=launch.scheduler.stop if is_clickable else None,
            hint="Finished episodes stay in env.last_run.",
            is_the_result=None if in_background else is_this_run,
        )

    attach(launch, lambda: RunProgress(run, renderer()))


def latest_message(trace: Trace | None, label: str | None = None) -> str:
    """What a trace in flight last said or heard, after `label` or else its role; or why its call is being retried."""
    error = trace.calls[-1].error if trace and trace.calls else None
    if error:
        return f"retrying: {error.message}"
    if not (trace and trace.nodes):
        return ""
    message = trace.nodes[-1].message
    calls = message.tool_calls or [] if isinstance(message, AssistantMessage) else []
    return f"{label or message.role}: {message.text or ', '.join(f'{call.name}({call.arguments})' for call in calls)}"


def _latest_turn(episode: Episode) -> Markup:
    trace = episode.traces[-1] if episode.traces else None
    label = f"task {place_of(episode)}"
    if trace:
        label += f", {duration(max(0.0, time.time() - trace.timing.start))}"
    if trace and trace.timing.scoring.start:
        label += ", scoring"
    return tag("div.line", tag("span.dim", f"{label} · "), one_line(latest_message(trace), 160))


def _saved_in(path: Path | None) -> str:
    return f" Saved in {run_card.short_path(path)}" if path and path.exists() else ""
