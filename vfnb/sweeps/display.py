"""A sweep's card and its text, while it runs and once it has ended."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from vfnb.analysis.comparison import Comparison, caution_of
from vfnb.analysis.overview import Overview
from vfnb.analysis.summary import bounds_in_words, interval_in_words
from vfnb.engine.scheduler import EpisodeEnded, Event, Notice, RunEnded, RunStarted
from vfnb.records.calls import Spent
from vfnb.records.trace import STATUSES
from vfnb.store.layout import RunState
from vfnb.support.text import count, figure, one_line, printable, short_path, signed
from vfnb.sweeps.grid import Labels
from vfnb.sweeps.launch import HOW_TO_RESUME, CellRun, SweepLaunch
from vfnb.sweeps.results import CellResult, has_token_counts
from vfnb.views import html
from vfnb.views.cards.run import savings
from vfnb.views.html import Markup, tag
from vfnb.views.live.progress import Progress, Renderer
from vfnb.views.words import dotted

_HUES: dict[str, str] = {name: name for name in STATUSES}
_LABEL_WIDTH = 36
_NOTES_SHOWN = 6


def short_labels(texts: Iterable[str | None]) -> dict[str | None, str]:
    """A short form of each text. Long prompts often differ only near their ends, and must still be told apart."""
    given = list(dict.fromkeys(filter(None, texts)))
    short = {text: one_line(text, _LABEL_WIDTH) for text in given}
    if len(set(short.values())) < len(given):
        first, last = min(given), max(given)
        alike = next((place for place, letter in enumerate(first) if letter != last[place]), len(first))
        start = first.rfind(" ", 0, alike) + 1
        short = {text: "…" * bool(start) + one_line(text[start:], _LABEL_WIDTH) for text in given}
    if len(set(short.values())) < len(given):
        short = {text: f"{number}: {short[text]}" for number, text in enumerate(given, 1)}
    return dict(short.items())


def cell_names(labels: Sequence[Labels]) -> list[str]:
    """Each cell by the labels in which the cells differ. A lone cell goes by its model."""
    columns = []
    for field, values in zip(Labels._fields, zip(*labels, strict=True), strict=True):
        texts = [value or None for value in values] if field == "sampling" else values
        if len(set(texts)) > 1:
            short = short_labels(texts) | {None: f"default {field.removeprefix('system_')}", "": "no prompt"}
            columns.append([short[text] for text in texts])
    return [dotted(*parts) for parts in zip(*columns, strict=True)] or [one_line(labels[0].model, _LABEL_WIDTH)]


def _table(names: Sequence[str], headings: Sequence[str], cells: Iterable[Sequence[object]]) -> Markup:
    """The labels share one column, so that the figures stay in view in a narrow notebook."""
    return html.table(["cell", *headings], ([name, *rest] for name, rest in zip(names, cells, strict=True)))


def _tokens(spent: Spent) -> str:
    return f"{spent.input_tokens + spent.output_tokens:,}" if has_token_counts(spent) else "–"


def _cost(spent: Spent) -> str:
    cost = spent.whole_cost
    return "unknown" if math.isnan(cost) else f"{cost:,.{2 if cost >= 1 else 4}f}"


def _totals(spent: Spent) -> str:
    tokens = spent.input_tokens + spent.output_tokens
    unpriced = f", without {count(spent.unpriced, 'call')} with no price" if spent.unpriced else ""
    cost = spent.cost is not None and f"cost {_cost(Spent(cost=spent.cost))}{unpriced}"
    return dotted(tokens and count(tokens, "token"), cost)


def _note_tags(notes: Sequence[str], hue: str | None = None) -> list[Markup]:
    shown = [tag(f"div.note.{hue}" if hue else "div.note", one_line(note, 600)) for note in notes]
    if len(shown) <= _NOTES_SHOWN:
        return shown
    return [*shown[:_NOTES_SHOWN], html.folded(f"{len(shown) - _NOTES_SHOWN:,} more", *shown[_NOTES_SHOWN:])]


def _grouped(names: Sequence[str], messages: Sequence[str | None]) -> list[str]:
    """Each message once, after the name of the first cell that has it."""
    lines = []
    for message, times in Counter(filter(None, messages)).items():
        others = f" and {count(times - 1, 'other cell')}" if times > 1 else ""
        lines.append(f"{names[messages.index(message)]}{others}: {message}")
    return lines


class Report:
    """The card and the text of a sweep that has ended."""

    def __init__(self, path: Path, results: Sequence[CellResult], notes: Sequence[str], spent: Spent) -> None:
        self.results, self._path, self._spent = results, path, spent
        self._names = cell_names([result.labels for result in results])
        self._errors = _grouped(self._names, [result.error for result in results])
        self._notes = list(dict.fromkeys([*savings(spent), *notes, *(text for one in results for text in one.caveats)]))
        states = Counter(result.state for result in results)
        self.state: RunState = "stopped" if states["stopped"] else "finished" if states["finished"] else "failed"
        self._failed = f"{count(states['failed'], 'cell')} failed" if 0 < states["failed"] < len(results) else None
        if self.state == "stopped" and not any(HOW_TO_RESUME in note for note in notes):
            self._notes.append(f"To go on, {HOW_TO_RESUME}.")

    def card(self, aside: str | None = None) -> Markup:
        summaries = [result.summary for result in self.results]
        statuses = {name: sum(getattr(summary, name) for summary in summaries) for name in _HUES}
        done = sum(statuses.values())
        planned = done + sum(summary.owed for summary in summaries)
        size = dotted(count(len(summaries), "cell"), f"{done:,} of {count(planned, 'episode')}", aside)
        failed = self._failed and html.pill(self._failed, "failed")
        headings = ["mean reward", "difference", "scored", "tokens", "cost"]
        key = "Ranges are 95% intervals. A difference is paired by task, against the first cell of its environment."
        return html.card(
            html.head(self._path.name, html.pill(self.state), failed, tag("span.right.dim", size)),
            html.bar(_HUES, statuses, planned),
            _table(self._names, headings, map(_result_cells, self.results)),
            *_note_tags(self._errors, "failed"),
            *_note_tags(self._notes),
            tag("div.dim", key),
            tag("div.dim", dotted(_totals(self._spent), f"saved in {short_path(self._path)}")),
        )

    def text(self, aside: str | None = None) -> str:
        head = f"Sweep {self._path.name}, {self.state}" + (f" ({aside})" if aside else "")
        lines = [f"{head}: {dotted(count(len(self.results), 'cell'), self._failed, _totals(self._spent))}"]
        for result, name in zip(self.results, self._names, strict=True):
            summary, comparison = result.summary, result.comparison
            parts = [summary.headline, f"{summary.scored:,} scored", summary.left_out]
            if comparison.paired and not result.is_first:
                difference = signed(comparison.difference) + interval_in_words(comparison.interval, " ({})", signed)
                parts += [f"difference {difference}", _caution(comparison)]
            lines.append(f"{name}: {', '.join(filter(None, parts))}")
        return printable("\n  ".join([*lines, *self._errors, *self._notes, f"Saved in {short_path(self._path)}"]))


def _caution(comparison: Comparison) -> str:
    """The bounds of a difference, if they reach past its interval."""
    (low, high), (least, most) = comparison.interval, comparison.bounds
    return "" if low <= least and most <= high else caution_of(comparison)


def _result_cells(result: CellResult) -> list[object]:
    summary, comparison = result.summary, result.comparison
    mean = _with_details(figure(summary.mean), interval_in_words(summary.interval, "{}"), bounds_in_words(summary))
    difference = tag("span.dim", "baseline")
    if not result.is_first:
        interval = interval_in_words(comparison.interval, "{}", signed)
        pairs = f"over {count(comparison.paired, 'task')}" if 0 < comparison.paired < summary.tasks else ""
        difference = _with_details(signed(comparison.difference), interval, pairs, _caution(comparison))
    failed = html.join([" ", html.pill("failed")]) if result.state == "failed" else None
    scored = _with_details(html.join([f"{summary.scored:,}", failed]), "", summary.left_out)
    return [mean, difference, scored, _tokens(result.spent), _cost(result.spent)]


def _with_details(value: str, interval: str, *details: str) -> Markup:
    lines = (tag("div.dim", detail) for detail in details if detail)
    return html.join([value, tag("div.dim.line", interval) if interval else None, *lines])


class SweepProgress(Progress):
    """The progress of all a sweep's cells, in episodes. It subscribes to each of them."""

    def __init__(self, path: Path, launch: SweepLaunch, renderer: Renderer) -> None:
        super().__init__(path.name, renderer)
        self.report: Report | None = None
        """Shown at the end. After an interrupt there is none, since reading the runs could take long."""
        self._path, self._launch = path, launch
        self._names = cell_names([run.labels for run in launch.runs])
        self._overviews = {run: Overview(run.source.reused) for run in launch.runs}

    def follow(self, event: Event, run: CellRun | None = None, report: Report | None = None) -> None:
        """Take an event of one cell's `run`, or else of the sweep, whose last may come with its `report`."""
        self.report = report
        if run and type(event) is EpisodeEnded:
            self._overviews[run].add(event.episode)
        if run is None or not isinstance(event, RunStarted | RunEnded | Notice):
            self(event)

    @property
    def done(self) -> int:
        return sum(overview.tally.statuses.total() for overview in self._overviews.values())

    def line(self) -> str:
        if self.report:
            return self.report.text(self.effort())
        if self.ending:
            done = f"{self.done:,} of {count(self.planned, 'episode')}"
            return printable(f"Sweep {self.name}, {self.ending.state}: {done}. Saved in {short_path(self._path)}")
        failed = sum(run.scheduler.has_failed for run in self._overviews)
        cells = count(len(self._overviews), "cell") + (f", {failed:,} failed" if failed else "")
        return dotted(cells, _totals(self._launch.spent()), self.pace())

    def card(self) -> Markup:
        if self.report:
            return self.report.card(self.effort())
        runs = self._launch.runs
        statuses = sum((overview.tally.statuses for overview in self._overviews.values()), Counter[str]())
        size = dotted(f"{self.done:,} of {count(self.planned, 'episode')}", None if self.ending else self.pace())
        causes = [run.launch.manifest.error or self._commonest_error(run) for run in runs]
        state = self.ending.state if self.ending else "running"
        return html.card(
            html.head(self.name, html.pill(state), tag("span.right.dim", size)),
            html.bar(_HUES, statuses, self.planned),
            _table(self._names, ["episodes", "mean so far", "tokens", "cost", "state"], map(self._live_cells, runs)),
            *_note_tags(_grouped(self._names, causes), "failed"),
            *_note_tags(self.notes),
            tag("div.dim", dotted(_totals(self._launch.spent()), f"saved in {short_path(self._path)}")),
        )

    def _commonest_error(self, run: CellRun) -> str | None:
        return next((message for message, _, _ in self._overviews[run].causes), None)

    def _live_cells(self, run: CellRun) -> list[object]:
        tally, spent = self._overviews[run].tally, run.source.spent
        problems = (f"{tally.statuses[name]:,} {name}" for name in ("unscored", "failed") if tally.statuses[name])
        episodes = ", ".join([f"{tally.statuses.total():,} of {run.planned:,}", *problems])
        state = html.pill(run.launch.manifest.state)
        return [episodes, figure(tally.running_mean), _tokens(spent), _cost(spent), state]
