"""What `explore()` returns."""

import base64
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from vfnb.records.episode import Episode
from vfnb.support.concurrency import kernel_version
from vfnb.support.text import count, figure, one_line, printable
from vfnb.views import html
from vfnb.views.explorer.search import Query
from vfnb.views.explorer.snapshot import packed, rows_message, snapshot
from vfnb.views.explorer.sources import Source
from vfnb.views.html import Markup, tag
from vfnb.views.panel import Panel, as_of, on_rerun
from vfnb.views.words import line_end

# In Base64, with the viewer's own code, these make about 1 MB.
NOTEBOOK_BYTES = 700_000
_FIRST_BYTES = 40_000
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
        self._rows = _source.first_selection()
        self._open: int | None = None

    @property
    def selection(self) -> Any:
        """What the viewer lists now, as a view of the Run or the Taskset. In a comparison, it is of the run `b`."""
        return self._source.selection(self._rows)

    @property
    def episode(self) -> Episode | None:
        """The Episode that is open in the viewer. None if there is none, or it is still in flight."""
        return None if self._open is None else self._source.episode(self._open)

    def _ipython_display_(self) -> None:
        if not kernel_version():
            print(repr(self))
            return
        source = self._source
        source.refresh(more=False)
        was_running = source.about().get("state") == "running"

        def send_rows(since: int, more: bool) -> bytes:
            nonlocal was_running
            with source.lock:
                source.refresh(more)
                message = rows_message(source, source.frame[source.frame["key:version"] > since])
            if was_running and message["about"]["state"] != "running":
                was_running = False
                threading.Thread(target=_save, args=(panel, source, NOTEBOOK_BYTES), daemon=True).start()
            return packed(message)

        actions: dict[str, Callable[..., Any]] = {"rows": send_rows, "document": self._send_document}
        panel = Panel("explorer", actions | {"search": self._search, "select": self._select})
        # A small snapshot first, so that the viewer opens at once.
        is_whole = _save(panel, source, _FIRST_BYTES)
        panel.show()
        on_rerun(panel.close)
        if not is_whole:
            _save(panel, source, NOTEBOOK_BYTES)

    def _repr_html_(self) -> str:
        return viewer_html(self._source, NOTEBOOK_BYTES)

    def __repr__(self) -> str:
        return _in_words(self._source)

    def _send_document(self, number: int) -> bytes:
        return packed(next((document.markup for _, document in self._source.documents([number])), ""))

    def _search(self, text: str, since: int) -> bytes:
        frame = self._source.frame
        rows = frame.index[(frame["key:version"] > since) & (frame["key:listed"] == 1)].tolist()
        return packed(list(self._source.search(rows, Query(text))))

    def _select(self, rows: str | None, document: int | None) -> None:
        """`rows` has a bit for each row, in Base64."""
        bits = None if rows is None else np.unpackbits(np.frombuffer(base64.b64decode(rows), np.uint8))
        self._rows, self._open = None if bits is None else np.flatnonzero(bits).tolist(), document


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
