"""The explorer's rows for a taskset."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from vfnb.support.text import count
from vfnb.tasks.selection import AnyTask
from vfnb.tasks.taskset import Taskset
from vfnb.views.cards.objects import task_card
from vfnb.views.cards.transcript import fields_of
from vfnb.views.explorer.search import Query
from vfnb.views.explorer.source import Document, Source

_BATCH, _BATCH_IF_INFINITE = 20_000, 200


class TaskSource(Source):
    """A taskset, which is read a batch at a time. Tasks with the same prompt stand beside each other."""

    def __init__(self, taskset: Taskset) -> None:
        super().__init__()
        self._taskset, self._unread = taskset, iter(taskset)
        self._tasks: list[AnyTask] = []
        self._fields: list[dict[str, str]] = []
        self._is_complete = False

    def about(self) -> dict[str, Any]:
        aside = "an infinite taskset" * (not self._taskset.bounded)
        return {"title": self._taskset.name, "aside": aside, "noun": "task", "hasMore": not self._is_complete}

    def headline(self) -> str:
        return count(len(self._tasks), "task") + " read so far" * (not self._is_complete)

    def refresh(self, more: bool) -> None:
        if self._is_complete or (self.version and not more):
            return
        wanted = _BATCH if self._taskset.bounded else _BATCH_IF_INFINITE
        try:
            batch = list(itertools.islice(self._unread, wanted))
        except BaseException:
            # An iterator that has raised would look finished.
            self._unread = itertools.islice(self._taskset, len(self._tasks), None)
            raise
        self._fields += [fields_of(task.data) for task in batch]
        self._tasks += batch
        self._is_complete = len(batch) < wanted
        prompts = [task.data.prompt_text for task in self._tasks]
        wordings = pd.Series(list(map(_wording, self._tasks)), dtype=object)
        fields = pd.DataFrame(self._fields, dtype=object).replace({"": None})
        columns = {
            "key:task": pd.factorize(wordings)[0],
            "place:task": [task.data.idx for task in self._tasks],
            "metric:prompt length": list(map(len, prompts)),
            "text:prompt": prompts,
            **{f"field:{name}": column for name, column in fields.items()},
            "facet:prompts": np.select(
                [wordings == "", wordings.duplicated(keep=False)], ["empty", "duplicate"], "unique"
            ),
        }
        self.put(range(len(self._tasks)), columns, are_all=True)

    def documents(self, numbers: Iterable[int]) -> Iterator[tuple[int, Document]]:
        return ((row, Document(task_card(self._tasks[row]), self._texts(row))) for row in numbers)

    def search(self, rows: Sequence[int], query: Query) -> Iterable[int]:
        return (row for row in rows if query.is_in(self._texts(row)))

    def selection(self, rows: Sequence[int] | None) -> Any:
        if rows is None and self._is_complete:
            return self._taskset
        chosen = self._tasks if rows is None else [self._tasks[row] for row in rows]
        return self._taskset.include(idx=[task.data.idx for task in chosen])

    def _texts(self, row: int) -> list[str]:
        return [self._tasks[row].data.prompt_text, *self._fields[row].values()]


def _wording(task: AnyTask) -> str:
    """The same for prompts that differ only in letter case and spacing, and empty for one with no text or image."""
    whole = task.data.prompt if isinstance(task.data.prompt, str) else task.data.model_dump_json(include={"prompt"})
    return " ".join(whole.casefold().split()) if task.data.prompt_text.strip() or '"image_url"' in whole else ""
