"""The progress of a run, a check or a prompt search, and the renderers that show it in a notebook or a terminal."""

import contextlib
import functools
import itertools
import sys
import time
import warnings
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, ParamSpec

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
    Tick,
)
from vfnb.records.episode import Episode
from vfnb.records.errors import VfnbWarning, describe
from vfnb.store.saved_run import SavedRun
from vfnb.support.concurrency import caller_is_blocked, kernel_version
from vfnb.support.text import count, duration, figure, one_line, printable, short_path
from vfnb.views import html
from vfnb.views.cards import prompt_search as search_card
from vfnb.views.cards.checks import HUES
from vfnb.views.cards.run import cause_lines, run_card, savings
from vfnb.views.html import Markup, tag
from vfnb.views.panel import Panel, as_of, on_rerun
from vfnb.views.words import dotted, message_text, place_of, title_of

if TYPE_CHECKING:
    from vfnb.training.prompt_search import SearchState

P = ParamSpec("P")
Renderer = Callable[["Progress"], None]
"""Called twice a second, and once more when the work has ended."""

DRAW_SECONDS = 0.5
_SAVE_SECONDS = 2.0
_LINE_SECONDS = 10.0
_RATE_WINDOW_DRAWS = 100
_EPISODES_SHOWN = 3
_CLICKS_ARRIVE_DURING_AWAIT = (7, 4)
_BAR = "{percentage:3.0f}% |{bar}| {n:,}/{total:,}{unit} · {desc}"


class Progress(ABC):
    """How far some work has got. It is a subscriber, and a subclass puts its kind of work into words.

    It draws by the clock and not for each episode, so its cost and traffic do not depend on the size of the work.
    `unit` follows the count in a terminal's bar.
    """

    unit = ""

    def __init__(self, name: str, renderer: Renderer) -> None:
        self.name, self._renderer = name, renderer
        self.planned = self.reused = 0
        self.in_flight: dict[str, Episode] = {}
        self.notes: list[str] = []
        self.ending: RunEnded | None = None
        self._began = self._drawn_at = time.monotonic()
        self._history: deque[tuple[float, int]] = deque(maxlen=_RATE_WINDOW_DRAWS)

    def __call__(self, event: Event) -> None:
        match event:
            case EpisodeStarted():
                self.in_flight[event.episode.id] = event.episode
            case EpisodeEnded() | EpisodeAbandoned():
                del self.in_flight[event.episode.id]
            case Notice():
                self.notes.append(event.text)
            case RunStarted():
                self.reused, self.planned = self.done, self.done + event.owed
                self._draw()
            case Tick() if time.monotonic() - self._drawn_at >= DRAW_SECONDS:
                self._draw()
            case RunEnded():
                self.ending = event
                self._draw()

    @property
    @abstractmethod
    def done(self) -> int: ...

    @abstractmethod
    def line(self) -> str:
        """The results as text: a line to go beside a terminal's bar or, once the work has ended, the closing words."""

    @abstractmethod
    def card(self) -> Markup:
        """The results for a notebook."""

    def news(self) -> list[str]:
        """Lines for a terminal to print above its bar. Each is given once."""
        return []

    def pace(self) -> str:
        """Such as `12.5 a second · 40 s left`."""
        if self.done == self.reused:
            return f"{len(self.in_flight):,} in flight" if self.in_flight else "getting ready"
        # Slow episodes may leave the recent window empty.
        since, before = self._history[0] if self._history[0][1] < self.done else (self._began, self.reused)
        rate = (self.done - before) / max(time.monotonic() - since, 1e-9)
        speed = f"{rate:,.{0 if rate >= 100 else 1}f} a second" if rate >= 1 else f"{rate * 60:.2g} a minute"
        return f"{speed} · {duration(max(1.0, (self.planned - self.done) / rate))} left"

    def effort(self) -> str:
        """Such as `40 reused · 12 s`."""
        return dotted(self.reused and f"{self.reused:,} reused", duration(time.monotonic() - self._began))

    def _draw(self) -> None:
        self._drawn_at = time.monotonic()
        self._history.append((self._drawn_at, self.done))
        self._renderer(self)


class RunProgress(Progress):
    """The progress of a run or a replay, in episodes."""

    def __init__(self, run: SavedRun, renderer: Renderer) -> None:
        super().__init__(title_of(run), renderer)
        self._run, self.overview = run, Overview()

    def __call__(self, event: Event) -> None:
        match event:
            case EpisodeEnded():
                self.overview.add(event.episode)
            case RunStarted():
                self.overview = Overview(event.reused, self._run.manifest().repeats)
                self.overview.spent = event.spent
                # The scheduler counts each repeat, and the display counts episodes.
                event = RunStarted(
                    (event.owed + len(event.reused)) // self.overview.repeats - self.done, (), event.spent
                )
            case RunEnded():
                self.overview.settle()
        super().__call__(event)

    @property
    def done(self) -> int:
        return self.overview.tally.statuses.total()

    def line(self) -> str:
        tally = self.overview.tally
        if not self.ending:
            problems = [f"{tally.statuses[name]:,} {name}" for name in ("unscored", "failed") if tally.statuses[name]]
            return " · ".join([f"mean {figure(tally.running_mean)}", *problems, self.pace()])
        summary = self.overview.summary(self._run, self.planned)
        repeats = f" ({self.overview.repeats} repeats each)" if self.overview.repeats > 1 else ""
        results = ", ".join(filter(None, [summary.headline, f"{summary.scored:,} scored{repeats}", summary.left_out]))
        head = f"{self.ending.state.capitalize()} ({self.effort()}): {results}.{_saved_in(self._run.path)}"
        return printable("\n  ".join([head, *savings(self.overview.spent), *cause_lines(self.overview), *self.notes]))

    def card(self) -> Markup:
        card = functools.partial(run_card, self._run, self.overview, self.planned, self.notes)
        if self.ending:
            return card(self.ending.state, aside=self.effort(), error=self.ending.error)
        rows = [
            tag("div.line", tag("span.dim", f"task {place_of(episode)}, {age} · "), one_line(text, 160))
            for episode, age, text in self.oldest(_EPISODES_SHOWN)
        ]
        heading = f"{count(len(self.in_flight), 'episode')} in flight; the oldest:" if rows else "\xa0"
        # A steady height keeps the Stop button from moving under the pointer.
        padding = [tag("div", "\xa0")] * (_EPISODES_SHOWN - len(rows))
        return card("running", aside=self.pace(), in_flight=tag("div", tag("div.dim", heading), *rows, *padding))

    def oldest(self, most: int) -> list[tuple[Episode, str, str]]:
        """The oldest episodes in flight, each with its age and what it is doing."""
        return [(episode, *_latest_turn(episode)) for episode in itertools.islice(self.in_flight.values(), most)]


class CheckProgress(Progress):
    """The progress of an audit or a validation, in tasks. The check keeps `outcomes` up to date."""

    def __init__(
        self, name: str, outcomes: Counter[str], path: Path | None, note: str | None, renderer: Renderer
    ) -> None:
        super().__init__(name, renderer)
        self._outcomes, self._path, self._note = outcomes, path, note
        self._unsaid = [note] if note else []

    def news(self) -> list[str]:
        lines, self._unsaid = self._unsaid, []
        return lines

    @property
    def done(self) -> int:
        return self._outcomes.total()

    def line(self) -> str:
        if not self.ending:
            tally = (f"{self._outcomes[name]:,} {name}" for name in HUES if self._outcomes[name])
            return " · ".join([*tally, self.pace()])
        stopped = "" if self.ending.state == "finished" else f"stopped after {self.done:,} of "
        reused = f", {self.reused:,} reused" if self.reused else ""
        done = f"{stopped}{count(self.planned, 'task')}{reused}, in {duration(time.monotonic() - self._began)}"
        return printable(f"{self.name}: {done}.{_saved_in(self._path)}")

    def card(self) -> Markup:
        line = tag("div.dim", self.line())
        if self.ending:
            return line
        done = tag("span.right.dim", f"{self.done:,} of {count(self.planned, 'task')}")
        bar = html.bar(HUES, self._outcomes, self.planned)
        return html.card(
            html.head(self.name, html.pill("running"), done), bar, line, self._note and tag("div.note", self._note)
        )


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
        return printable(search_card.headline(self._search)) if self.ending else self._search.activity

    def card(self) -> Markup:
        return search_card.card(self._search, self.effort())

    def news(self) -> list[str]:
        decided = [item for item in self._search.candidates[self._reported :] if item.status != "pending"]
        self._reported += len(decided)
        return [search_card.candidate_line(item) for item in decided]


def _latest_turn(episode: Episode) -> tuple[str, str]:
    if not episode.traces:
        return "", ""
    trace = episode.traces[-1]
    age = duration(max(0.0, time.time() - trace.timing.start))
    if trace.calls and trace.calls[-1].error:
        return age, f"retrying: {trace.calls[-1].error.message}"
    if not trace.nodes:
        return age, ""
    message = trace.nodes[-1].message
    return age, f"{'scoring' if trace.timing.scoring.start else message.role}: {message_text(message)}"


def _saved_in(path: Path | None) -> str:
    return f" Saved in {short_path(path)}" if path and path.exists() else ""


class NotebookRenderer:
    """A live card, which turns into static HTML when the work ends.

    With no `stop` there is no Stop button, and it says to interrupt, then `hint`. If the cell's value is `result`, or
    a Run of it, the last card shrinks to a line.
    """

    def __init__(self, name: str, stop: Callable[[], None] | None, hint: str, result: object) -> None:
        self._result, self._saved_at = result, -_SAVE_SECONDS
        self._advice = None if stop else tag("div.dim", f"To stop, interrupt the kernel (■). {hint}")
        self._panel = Panel("progress", {"stop": stop} if stop else {})
        self._panel.save(
            html.page(html.card(html.head(name, html.pill("starting", "running"))), as_of()), printable(name)
        )
        # Shown at once, since a background run draws from a thread that belongs to no cell.
        self._panel.show()

    def show_again(self) -> None:
        """Running its cell again clears the card of a background run, which would then go on spending unseen."""
        if not self._panel.state.get("isOver"):
            self._panel.show()
            on_rerun(self.show_again)

    def __call__(self, progress: Progress) -> None:
        card = progress.card()
        self._panel.draw(html=html.root(card, None if progress.ending else self._advice), isOver=bool(progress.ending))
        if progress.ending:
            self._panel.finish(html.page(card), progress.line())
            if self._result is not None:
                line = f"{progress.ending.state.capitalize()} ({progress.effort()})."
                self._panel.give_way(self._result, html.page(tag("div.dim", line)), line)
        elif time.monotonic() - self._saved_at >= _SAVE_SECONDS:
            self._saved_at = time.monotonic()
            self._panel.save(html.page(card, as_of()), printable(f"{progress.name}: {progress.line()}"))


class BarRenderer:
    """A bar, if stderr is a terminal, and a few closing words in any case."""

    _bar: Any = None

    def __call__(self, progress: Progress) -> None:
        for line in progress.news():
            from tqdm import tqdm

            tqdm.write(line, file=sys.stderr)
        if progress.ending:
            if self._bar is not None:
                self._bar.close()
            print(progress.line(), file=sys.stderr)
        # Until a run has an episode in flight, a model that is being downloaded has the terminal.
        elif sys.stderr.isatty() and (progress.in_flight or not isinstance(progress, RunProgress)):
            from tqdm import tqdm

            if self._bar is None:
                self._bar = tqdm(
                    total=progress.planned, unit=progress.unit, bar_format=_BAR, leave=False, dynamic_ncols=True
                )
            self._bar.n = progress.done
            self._bar.set_description_str(progress.line())


class LineRenderer:
    """A line now and then, for a log file or a terminal that should not be redrawn."""

    def __init__(self) -> None:
        self._said_at = time.monotonic()

    def __call__(self, progress: Progress) -> None:
        if time.monotonic() - self._said_at >= _LINE_SECONDS and not progress.ending:
            self._said_at = time.monotonic()
            print(f"{progress.done:,}/{progress.planned:,} · {progress.line()}", file=sys.stderr, flush=True)


def guarded(work: str, make: Callable[[], Callable[P, None]]) -> Callable[P, None]:
    """The display that `make` gives, with its faults kept away from the work that it shows. The first is a warning."""
    has_failed = False

    def attempt(action: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        nonlocal has_failed
        try:
            return action(*arguments, **options)
        except Exception as error:
            if not has_failed:
                has_failed = True
                text = f"The progress display failed ({describe(error)}); the {work} goes on."
                with contextlib.suppress(Exception):
                    warnings.warn(text, VfnbWarning, stacklevel=2)

    return functools.partial(attempt, attempt(make) or (lambda *_, **__: None))


def plain_renderer(
    name: str, stop: Callable[[], None] | None = None, hint: str = "", result: object = None
) -> Renderer:
    return NotebookRenderer(name, stop, hint, result) if kernel_version() else BarRenderer()


def clicks_arrive() -> bool:
    """Whether a click on Stop reaches the kernel while this task is awaited."""
    return (kernel_version() or ()) >= _CLICKS_ARRIVE_DURING_AWAIT and not caller_is_blocked.get()


def show_progress(
    launch: Launch,
    *,
    in_background: bool,
    kind: type[RunProgress] = RunProgress,
    hint: str = "Finished episodes stay in env.last_run.",
) -> None:
    """Show a run, in a notebook with a Stop button if a click can reach the kernel."""

    def make() -> RunProgress:
        stop = launch.scheduler.stop if in_background or clicks_arrive() else None
        renderer = plain_renderer(title_of(launch.saved), stop, hint, None if in_background else launch.saved)
        if in_background and isinstance(renderer, NotebookRenderer):
            on_rerun(renderer.show_again)
        return kind(launch.saved, renderer)

    launch.scheduler.subscribers.append(guarded("run", make))
