"""The explorer's rows for a comparison."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from vfnb.analysis.comparison import Comparison, Side, caution_of, have_same_replies
from vfnb.analysis.query import FrameCache
from vfnb.analysis.summary import interval_in_words
from vfnb.records.episode import Episode, Slot
from vfnb.store.reader import parse_episode
from vfnb.support.text import count, signed
from vfnb.views.cards.transcript import episode_card
from vfnb.views.explorer.runs import episode_columns
from vfnb.views.explorer.search import Query, texts_of
from vfnb.views.explorer.source import Document, Source
from vfnb.views.words import place_of, title_of

_CHANGES = ("higher in b", "lower in b", "scored in only one")


class ComparisonSource(Source):
    """A row for each rollout of a task in either run, with its score in both."""

    sides = 2

    def __init__(self, comparison: Comparison, a: Side, b: Side, view: Callable[[Iterable[Slot]], Any]) -> None:
        super().__init__()
        self._comparison, self._sides, self._view = comparison, (a, b), view
        self._is_rescored = have_same_replies(a, b)
        scores = [{side.place_of(score): score for score in side.scores} for side in (a, b)]
        self._keys = list(scores[0] | scores[1])
        self._scores = [[found.get(key) for key in self._keys] for found in scores]

    def about(self) -> dict[str, Any]:
        caution = caution_of(self._comparison)
        a, b = (title_of(side.run) for side in self._sides)
        return {
            "title": "Comparison",
            "aside": f"a: {a} · b: {b}",
            "noun": "episode" if self._is_rescored else "pair",
            "note": caution and f"Over all tasks, b − a could be {caution}.",
            "isRescored": self._is_rescored,
            "filters": {"facet:change": {"values": self._first_changes}} if self._first_changes else {},
        }

    def headline(self) -> str:
        comparison = self._comparison
        interval = interval_in_words(comparison.interval, show=signed)
        return f"b − a = {signed(comparison.difference)}{interval} over {count(comparison.paired, 'task')}"

    def refresh(self, more: bool) -> None:
        if self.version:
            return
        a, b = (self._columns_of(side) for side in range(2))
        tasks = self._sides[1].tasks | self._sides[0].tasks
        results = [tasks[pair] for pair, _ in self._keys]
        difference = (b["score:reward"] - a["score:reward"]).round(9)
        has_one = a["score:reward"].isna() != b["score:reward"].isna()
        change = np.select(
            [a["facet:status"].isna(), b["facet:status"].isna(), difference > 0, difference < 0, has_one],
            ["only in b", "only in a", *_CHANGES],
            "the same",
        )
        self._first_changes = [name for name in _CHANGES if self._is_rescored and name in change]
        columns = {
            "key:task": pd.factorize(pd.Series([pair for pair, _ in self._keys], dtype=object))[0],
            "key:cluster": pd.factorize(pd.Series([result.cluster for result in results], dtype=object))[0],
            "place:task": [result.task_idx for result in results],
            "place:rollout": [rollout for _, rollout in self._keys],
            "score:a": a["score:reward"],
            "score:b": b["score:reward"],
            "change:b − a": difference,
            "facet:change": change,
        }
        either = b.combine_first(a)
        columns["text:prompt"] = either["text:prompt"]
        for name in ("text:reply", "number:turns", "number:tokens"):
            columns |= {name: either[name]} if self._is_rescored else {f"{name} in a": a[name], f"{name} in b": b[name]}
        columns |= {"facet:status in a": a["facet:status"], "facet:status in b": b["facet:status"]}
        columns |= {name: either[name] for name in dict.fromkeys([*a, *b]) if str(name).startswith("field:")}
        self.put(range(len(self._keys)), columns, are_all=True)

    def documents(self, numbers: Iterable[int]) -> Iterator[tuple[int, Document]]:
        for number, line in self._lines(numbers):
            episode = parse_episode(line)
            title = f"{'ab'[number % 2]} · Task {place_of(episode)}"
            yield number, Document(episode_card(episode, None, title), texts_of(line))

    def search(self, rows: Sequence[int], query: Query) -> Iterable[int]:
        numbers = (2 * row + side for row in rows for side in range(2))
        return {number // 2 for number, line in self._lines(numbers) if query.is_in_row(line)}

    def selection(self, rows: Sequence[int] | None) -> Any:
        side, scores = self._sides[1], self._scores[1]
        chosen = {score.slot[:3] for score in (scores if rows is None else [scores[row] for row in rows]) if score}
        return self._view(entry.slot for entry in side.run.entries() if entry.slot[:3] in chosen)

    def episode(self, document: int) -> Episode | None:
        return next((parse_episode(line) for _, line in self._lines([document])), None)

    def _lines(self, numbers: Iterable[int]) -> Iterator[tuple[int, bytes]]:
        with contextlib.ExitStack() as stack:
            readers = [stack.enter_context(side.run.reader.lines()) for side in self._sides]
            for number in numbers:
                score = self._scores[number % 2][number // 2]
                if score and (line := readers[number % 2](score.slot)):
                    yield number, line

    def _columns_of(self, position: int) -> pd.DataFrame:
        """One run's columns, a row for each pair, with the score that the comparison used."""
        side, scores = self._sides[position], self._scores[position]
        frame, slots = FrameCache(side.run).episodes(side.measure.agent)
        rows = {slot: row for row, slot in enumerate(slots)}
        chosen = [rows.get(score.slot, -1) if score else -1 for score in scores]
        columns = pd.DataFrame(episode_columns(frame, {})).reindex(chosen).reset_index(drop=True)
        missing = math.nan if side.summary.missing is None else side.summary.missing
        columns["facet:status"] = pd.Series([score and score.status for score in scores], dtype=object)
        columns["score:reward"] = [
            math.nan if not score else score.known + missing if score.status in ("unscored", "failed") else score.reward
            for score in scores
        ]
        return columns.astype({"score:reward": float})
