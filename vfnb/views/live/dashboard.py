"""The command's full-screen renderer of a run's progress. It is apart because importing rich is slow."""

import contextlib
import itertools
import time
from collections.abc import Iterator, Sequence

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from vfnb.engine.scheduler import RunEnded
from vfnb.records.episode import Episode
from vfnb.records.trace import STATUSES
from vfnb.support.text import duration, figure, one_line
from vfnb.views.live.progress import Progress, RunProgress, latest_message
from vfnb.views.text import usage_in_words

_COLOURS = {"scored": "green", "unscored": "yellow", "failed": "red", "dropped": "blue"}
_EPISODES_SHOWN = 6
_CAUSES_SHOWN = 3
_LOG_LINES = 10
_WIDEST_BAR = 60


class Dashboard:
    """A renderer that fills the terminal, and leaves nothing on it.

    `log` is a live view of the log's last entries, if they are to be shown.
    """

    def __init__(self, log: Sequence[str] | None = None) -> None:
        self._log = log
        self._console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
        self._live = Live(console=self._console, auto_refresh=False, transient=True, vertical_overflow="crop")

    def draw(self, progress: Progress) -> None:
        assert isinstance(progress, RunProgress)
        width, height = self._console.size
        lines = list(self._lines(progress, width, height))[: max(1, height - 1)]
        for line in lines:
            line.truncate(width, overflow="ellipsis")
        self._live.update(Group(*lines))
        self._live.start()
        self._live.refresh()

    def finish(self, progress: Progress, ending: RunEnded) -> None:
        with contextlib.suppress(OSError):  # The terminal may have been closed.
            self._live.stop()

    def _lines(self, progress: RunProgress, width: int, height: int) -> Iterator[Text]:
        head = [*_bar(progress, width), *_results(progress, width), *_causes(progress, width)]
        yield from head
        room = height - len(head) - 1
        log_room = 0 if self._log is None else min(_LOG_LINES + 1, room * 2 // 3)
        yield from _episodes(progress, width, min(_EPISODES_SHOWN + 1, room - log_room))
        if self._log is not None and log_room > 1:
            yield Text("log", "dim")
            yield from (Text(f"  {one_line(entry, width)}") for entry in list(self._log)[1 - log_room :])


def _bar(progress: RunProgress, width: int) -> Iterator[Text]:
    statuses, planned = progress.overview.tally.statuses, max(progress.planned, progress.done, 1)
    counter = f" {progress.done:,}/{progress.planned:,} {100 * progress.done // planned}%"
    cells = max(4, min(_WIDEST_BAR, width - len(f" {planned:,}/{planned:,} 100%")))
    bar, so_far = Text(), 0
    for name in STATUSES:
        so_far += statuses[name]
        bar.append("━" * (cells * so_far // planned - len(bar)), _COLOURS[name])
    yield bar.append("─" * (cells - len(bar)), "dim").append(counter)
    yield from _wrapped(
        [Text(part, "dim") for part in f"{progress.pace()} · {progress.effort()} so far".split(" · ")], width
    )


def _results(progress: RunProgress, width: int) -> Iterator[Text]:
    tally = progress.overview.tally
    counts = (
        Text(f"{tally.statuses[name]:,} {name}", _COLOURS[name])
        for name in STATUSES
        if tally.statuses[name] or name == "scored"
    )
    usage = (Text(part, "dim") for part in usage_in_words(progress.overview))
    yield from _wrapped([Text(f"mean reward {figure(tally.running_mean)}", "bold"), *counts, *usage], width)


def _causes(progress: RunProgress, width: int) -> Iterator[Text]:
    for message, status, episodes in progress.overview.causes[:_CAUSES_SHOWN]:
        yield Text(f"  {episodes:,} × {one_line(message, width)}", _COLOURS.get(status, "yellow"))


def _episodes(progress: RunProgress, width: int, room: int) -> Iterator[Text]:
    if room < 2:
        return
    shown = list(itertools.islice(progress.in_flight.values(), room - 1))
    oldest = ", oldest first" if len(shown) < len(progress.in_flight) else ""
    yield Text(f"{len(progress.in_flight):,} in flight{oldest} · Ctrl-C stops and saves", "dim")
    yield from (_latest_turn(episode, width) for episode in shown)


def _wrapped(parts: list[Text], width: int) -> Iterator[Text]:
    line = Text()
    for part in parts:
        if line and len(line) + len(part) + 3 > width:
            yield line
            line = Text()
        line.append(" · " if line else "", "dim").append(part)
    yield line


def _latest_turn(episode: Episode, width: int) -> Text:
    trace = episode.traces[-1] if episode.traces else None
    label = f"task {episode.task.data.idx}.{episode.rollout}"
    age = duration(max(1.0, time.time() - trace.timing.start)) if trace else ""
    text = latest_message(trace, "scoring" if trace and trace.timing.scoring.start else None)
    return Text().append(f"  {label:<10} {age:>6}  ", "dim").append(one_line(text, width))
