"""The renderers of progress on stderr: a bar, or a line now and then."""

import sys
import time
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vfnb.engine.scheduler import RunEnded
    from vfnb.views.live.progress import Progress

_BAR = "{percentage:3.0f}% |{bar}| {n:,}/{total:,}{unit} · {desc}"
_LINE_SECONDS = 10.0


class BarRenderer:
    """A bar, if stderr is a terminal, and a few closing words in any case."""

    def __init__(self) -> None:
        self._bar: Any = None

    def draw(self, progress: "Progress") -> None:
        _print_news(progress)
        if self._bar is None and progress.is_under_way and sys.stderr.isatty():
            from tqdm import tqdm

            self._bar = tqdm(
                total=progress.planned, unit=progress.unit, bar_format=_BAR, leave=False, dynamic_ncols=True
            )
        if self._bar is not None:
            self._bar.n = progress.done
            self._bar.set_description_str(progress.line())

    def finish(self, progress: "Progress", ending: "RunEnded") -> None:
        if self._bar is not None:
            self._bar.close()
        _print_news(progress)
        print(progress.closing_text(ending), file=sys.stderr)


class LineRenderer:
    """A line now and then, for a log file or a terminal that should not be redrawn."""

    def __init__(self) -> None:
        self._said_at = time.monotonic()

    def draw(self, progress: "Progress") -> None:
        if time.monotonic() - self._said_at >= _LINE_SECONDS:
            self._said_at = time.monotonic()
            print(f"{progress.done:,}/{progress.planned:,} · {progress.line()}", file=sys.stderr, flush=True)

    def finish(self, progress: "Progress", ending: "RunEnded") -> None:
        """The command prints its own report."""


def _print_news(progress: "Progress") -> None:
    for line in progress.news():
        from tqdm import tqdm

        tqdm.write(line, file=sys.stderr)
