"""What the explorer lists: the rows of a run, a comparison or a taskset, and the document that each row opens.

A column is named `kind:name`. The kind tells the browser how to treat it:

| Kind | Columns |
|---|---|
| `key` | Never shown. Rows with one `task` belong together. `listed` is 0 for a row that only stands beside others. |
| `place` | Give the default order |
| `score` | In colour, with a mean. The first is the main one. |
| `metric`, `change` | The same, in colours that do not say good or bad |
| `number` | With a histogram |
| `text` | Only shown and sorted |
| `label` | What a person gave it |
| `facet`, `field` | Also offered as filters; a `field` only if its values repeat or are numbers |
"""

import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import pandas as pd

from vfnb.records.episode import Episode
from vfnb.store.labels import Label
from vfnb.views.explorer.search import Query
from vfnb.views.html import Markup

Columns = dict[str, Any]


class Document(NamedTuple):
    """What a row opens, and the texts that a search of it covers."""

    markup: Markup
    texts: list[str]


class Source(ABC):
    """Rows that keep their numbers as they change. Each has the `version` in which it last did."""

    sides = 1
    """How many documents a row has. Document `row * sides + side` is that side's."""

    def __init__(self) -> None:
        self.frame, self.version = pd.DataFrame({"key:version": [], "key:listed": []}), 0
        self.lock = threading.RLock()

    @abstractmethod
    def about(self) -> dict[str, Any]:
        """What the viewer says of the whole; see `About` in rows.js."""

    @abstractmethod
    def refresh(self, more: bool) -> None:
        """Bring the rows up to date. `more` asks for the next batch of tasks."""

    @abstractmethod
    def documents(self, numbers: Iterable[int]) -> Iterator[tuple[int, Document]]:
        """Those of them that exist."""

    @abstractmethod
    def search(self, rows: Sequence[int], query: Query) -> Iterable[int]: ...

    @abstractmethod
    def selection(self, rows: Sequence[int] | None) -> Any:
        """What `Explorer.selection` gives. None means that the viewer has no filter."""

    @abstractmethod
    def headline(self) -> str:
        """The result over all rows, for where only some are at hand."""

    def episode(self, document: int) -> Episode | None:
        return None

    def is_behind(self) -> bool:
        """Whether a refresh would find something new."""
        return False

    def label(self, row: int, name: str, value: Label | None) -> None:
        raise NotImplementedError

    def put(self, rows: Sequence[int], columns: Columns, *, are_all: bool) -> None:
        """Add or replace rows. If they `are_all`, the others are gone."""
        new = pd.DataFrame({"key:listed": 1} | columns, index=pd.RangeIndex(len(rows))).set_axis(
            pd.Index(rows, dtype=int)
        )
        new["key:version"] = self.version + 1
        rest = self.frame[~self.frame.index.isin(new.index)]
        if are_all:
            rest = pd.DataFrame({"key:version": self.version + 1}, index=rest.index)
        self.frame = pd.concat([new, rest]) if len(rest) else new
        self.version += 1
