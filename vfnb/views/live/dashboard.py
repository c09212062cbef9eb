"""The command's full-screen renderer of a run's progress. It is apart because importing rich is slow."""

import contextlib
from collections.abc import Iterator, Sequence

from rich.console import Console
from rich.live import Live
from rich.text import Text

from vfnb.support.text import figure, one_line
from vfnb.views.cards.run import cause_lines, usage
from vfnb.views.live.progress import Progress, RunProgress

_COLOURS = {"scored": "green", "unscored": "yellow", "failed": "red", "dropped": "blue"}
_EPISODES_SHOWN = 6


class Dashboard:
    """A renderer that fills the terminal, and leaves nothing on it.

    `log` is a live view of the log's last entries, if they are to be shown.
    """

    def __init__(self, log: Sequence[str] | None = None) -> None:
        self._log = log
        self._console = Console(stderr=True, markup=False, emoji=False, highlight=False)
        self._live = Live(console=self._console, auto_refresh=False, transient=True, vertical_overflow="crop")

    def __call__(self, progress: Progress) -> None:
        assert isinstance(progress, RunProgress)
        if progress.ending:
            with contextlib.suppress(OSError):  # The terminal may have been closed.
                self._live.stop()
            return
        width, height = self._console.size
        lines = list(self._lines(progress, width, height))[: max(1, height - 1)]
        self._live.start()
        self._live.update(Text("\n", no_wrap=True, overflow="ellipsis").join(lines), refresh=True)

    def _lines(self, progress: RunProgress, width: int, height: int) -> Iterator[Text]:
        tally = progress.overview.tally
        counts = (Text(f"{tally.statuses[name]:,} {name}", _COLOURS[name]) for name in _COLOURS if tally.statuses[name])
        extras = (Text(f"{value} {label}", "dim") for value, label in usage(progress.overview))
        results = [Text(f"mean reward {figure(tally.running_mean)}", "bold"), *counts, *extras]
        yield _bar(progress, width)
        yield from Text(f"{progress.pace()} · {progress.effort()} so far", "dim").wrap(self._console, width)
        yield from Text.assemble((" · ", "dim")).join(results).wrap(self._console, width)
        for line, hue in cause_lines(progress.overview).items():
            yield Text(f"  {line}", _COLOURS.get(hue, "dim"))
        yield Text(f"{len(progress.in_flight):,} in flight, oldest first · Ctrl-C stops and saves", "dim")
        # Both lists shrink on a low terminal.
        for episode, age, text in progress.oldest(min(_EPISODES_SHOWN, height // 4)):
            label = f"task {episode.task.data.idx}.{episode.rollout}"
            yield Text.assemble((f"  {label:<10} {age:>6}  ", "dim"), one_line(text, width))
        if self._log:
            yield Text("log", "dim")
            yield from (Text(f"  {one_line(entry, width)}") for entry in list(self._log)[-(height // 3) :])


def _bar(progress: RunProgress, width: int) -> Text:
    planned = max(progress.planned, progress.done, 1)
    counter = f" {progress.done:,}/{progress.planned:,} {100 * progress.done // planned}%"
    cells = max(4, min(60, width - len(f" {planned:,}/{planned:,} 100%")))
    bar, so_far = Text(), 0
    for name, colour in _COLOURS.items():
        so_far += progress.overview.tally.statuses[name]
        bar.append("━" * (cells * so_far // planned - len(bar)), colour)
    return bar.append("─" * (cells - len(bar)), "dim").append(counter)
