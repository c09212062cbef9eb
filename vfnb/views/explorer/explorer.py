"""What `explore()` returns."""

import base64
import contextlib
import threading
from collections.abc import Callable
from typing import Any

import pandas as pd

from vfnb.records.episode import Episode
from vfnb.records.errors import VfnbError
from vfnb.support.concurrency import kernel_version
from vfnb.support.notebook import running_shell
from vfnb.support.text import count, figure, one_line, printable
from vfnb.views import html
from vfnb.views.explorer.search import Query
from vfnb.views.explorer.snapshot import packed, passes, rows_message, snapshot
from vfnb.views.explorer.source import Source
from vfnb.views.html import Markup, tag
from vfnb.views.panel import Panel, as_of, on_rerun
from vfnb.views.words import line_end

# In Base64, with the viewer's own code, these make about 1 MB.
NOTEBOOK_BYTES = 700_000
_FIRST_BYTES = 40_000
_SAVE_AFTER_SECONDS = 1.5
_STATIC_ROWS = 20
_STATIC_COLUMNS = 7


class Explorer:
    """A viewer of episodes or tasks. Show it in a cell, and filter, sort, search and read with the mouse and keys.

    >>> explorer = run.explore()
    >>> explorer
    >>> explorer.selection.summary()  # in a later cell
    """

    def __init__(self, _source: Source) -> None:
        self._source = _source
        _source.refresh(more=False)
        self._choice: dict[str, Any] = {"filters": _source.about().get("filters", {}), "text": "", "open": []}
        self._panel: Panel | None = None
        self._cells_showing = self._saved_version = 0
        self._saving: threading.Timer | None = None

    @property
    def selection(self) -> Any:
        """What passes the viewer's filters and search, as a view of the Run or Taskset. In a comparison, of `b`."""
        source, filters, text = self._source, self._choice["filters"], self._choice["text"]
        with source.lock:
            source.refresh(more=False)
            frame = source.frame[source.frame["key:listed"] == 1]
        for name, wanted in filters.items():
            frame = frame[passes(name, frame[name], wanted)] if name in frame else frame
        rows = frame.index.tolist()
        return source.selection(sorted(source.search(rows, Query(text))) if text else rows if filters else None)

    @property
    def episode(self) -> Episode | None:
        """The Episode that is open in the viewer. None if there is none, or it is still in flight."""
        if not (opened := self._choice["open"]):
            return None
        with self._source.lock:
            self._source.refresh(more=False)
        return self._source.episode(opened[-1 if self._source.sides > 1 else 0])

    def _ipython_display_(self) -> None:
        if not kernel_version():
            print(repr(self))
            return
        if self._panel is None:
            actions: dict[str, Callable[..., Any]] = {"rows": self._send_rows, "document": self._send_document}
            self._panel = Panel(
                "explorer", actions | {"search": self._search, "choose": self._choose, "label": self._label}
            )
            self._panel.draw(choice=self._choice, cells=0)
            running_shell().events.register("post_run_cell", self._after_a_cell)
        with self._source.lock:
            self._source.refresh(more=False)
        # A small snapshot first, so that the viewer opens at once.
        is_whole = self._save(_FIRST_BYTES)
        self._panel.show()
        self._cells_showing += 1
        on_rerun(self._leave_a_cell)
        if not is_whole:
            self._save(NOTEBOOK_BYTES)

    def _repr_html_(self) -> str:
        return viewer_html(self._source, NOTEBOOK_BYTES)

    def __repr__(self) -> str:
        return _in_words(self._source)

    def _save(self, most_bytes: int) -> bool:
        self._saved_version = self._source.version
        return self._panel is not None and _save(self._panel, self._source, most_bytes)

    def _after_a_cell(self, _: object = None) -> None:
        """The cell may have resumed the run, or labelled it."""
        with contextlib.suppress(VfnbError, OSError):
            if self._panel and self._source.is_behind():
                self._panel.draw(cells=self._panel.state["cells"] + 1)

    def _leave_a_cell(self) -> None:
        self._cells_showing -= 1
        if self._panel and not self._cells_showing:
            running_shell().events.unregister("post_run_cell", self._after_a_cell)
            self._panel.close()
            self._panel = None

    def _send_rows(self, since: int, more: bool) -> bytes:
        source = self._source
        with source.lock:
            source.refresh(more)
            message = rows_message(source, source.frame[source.frame["key:version"] > since])
            if source.version != self._saved_version and message["about"].get("state") != "running" and message["rows"]:
                # Someone who is labelling changes it every few seconds, so a pause is waited for.
                if self._saving:
                    self._saving.cancel()
                self._saving = threading.Timer(_SAVE_AFTER_SECONDS, self._save, [NOTEBOOK_BYTES])
                self._saving.daemon = True
                self._saving.start()
        return packed(message)

    def _send_document(self, number: int) -> bytes:
        return packed(next((document.markup for _, document in self._source.documents([number])), ""))

    def _search(self, text: str, since: int) -> bytes:
        frame = self._source.frame
        rows = frame.index[(frame["key:version"] > since) & (frame["key:listed"] == 1)].tolist()
        return packed(list(self._source.search(rows, Query(text))))

    def _choose(self, choice: dict[str, Any]) -> None:
        """See `Choice` in rows.js."""
        self._choice = choice
        if self._panel:
            self._panel.draw(choice=choice)

    def _label(self, row: int, name: str, value: int | None) -> bytes:
        self._source.label(row, name, value)
        return packed(None)


def viewer_html(source: Source, most_bytes: int) -> str:
    """The viewer with a snapshot, and no kernel to ask."""
    panel = Panel("explorer", {})
    source.refresh(more=False)
    _save(panel, source, most_bytes)
    return panel.as_html()


def _save(panel: Panel, source: Source, most_bytes: int) -> bool:
    data, is_whole = snapshot(source, most_bytes)
    panel.save(html.page(*_static_table(source)), _in_words(source), base64.b64encode(data).decode())
    return is_whole


def _in_words(source: Source) -> str:
    about = source.about()
    size = count(int(source.frame["key:listed"].sum()), about["noun"])
    return printable(f"<Explorer of {about['title']}: {size}; show it in a notebook to use it>")


def _static_table(source: Source) -> list[Markup | None]:
    """The first rows, for where no script runs."""
    about, listed = source.about(), source.frame[source.frame["key:listed"] == 1]
    names = [str(name) for name in listed]
    first = listed.sort_values([name for name in names if name.startswith("place:")]).head(_STATIC_ROWS)
    scores = [name for name in names if name.startswith(("place:", "score:", "change:"))][: 2 + source.sides * 2 - 1]
    texts = [name for name in names if name.startswith(("text:", "field:"))]
    shown = [*scores, *texts][:_STATIC_COLUMNS]
    cells = ([_cell(name, row) for name in shown] for _, row in first.astype(object).iterrows())
    size = count(len(listed), about["noun"])
    size = f"The first {len(first)} of {size}" if len(first) < len(listed) else size
    card = html.card(
        html.head(about["title"], tag("span.dim", about["aside"])),
        tag("div", source.headline()),
        html.table([name.partition(":")[2] for name in shown], cells),
        tag("div.dim", f"{size}. To filter, search and read them, trust the notebook or allow scripts."),
    )
    return [card, as_of() if about.get("state") == "running" else None]


def _cell(name: str, row: "pd.Series[Any]") -> str:
    value = row[name]
    if value is None or value is pd.NA or value != value:
        return str(row["facet:status"]) if name == "score:reward" else ""
    if name.startswith(("score:", "change:")):
        return figure(value)
    return line_end(value, 70) if name.startswith("text:reply") else one_line(str(value), 70)
