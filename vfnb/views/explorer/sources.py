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

import contextlib
import itertools
import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from vfnb.analysis.comparison import Comparison, Side, caution_of, have_same_replies
from vfnb.analysis.frames import TABLES
from vfnb.analysis.labels import save
from vfnb.analysis.outcomes import Measure, is_right, planned_episodes, repeats_of, roles_of, unfiltered
from vfnb.analysis.query import FrameCache
from vfnb.analysis.summary import Summary, counts_in_words, interval_in_words, summarise
from vfnb.engine.scheduler import Scheduler
from vfnb.records.episode import Episode, Slot, slot_of, to_row
from vfnb.records.errors import ConfigError
from vfnb.store.labels import Label, SavedLabels, labels_stamp
from vfnb.store.reader import Entry, parse_episode
from vfnb.store.saved_run import SavedRun
from vfnb.support.concurrency import collecting_less_often
from vfnb.support.text import count, signed
from vfnb.tasks.selection import AnyTask
from vfnb.tasks.taskset import Taskset
from vfnb.views.cards.objects import task_card
from vfnb.views.cards.transcript import episode_card, fields_of
from vfnb.views.cards.transcript import stamp as stamp_of
from vfnb.views.explorer.search import Query, texts_of
from vfnb.views.html import Markup
from vfnb.views.words import ending_in_words, place_of, title_of

Columns = dict[str, Any]

_ID = "episode_id"
"""A column with no kind stays in the kernel."""
_EPISODES_SAMPLED = 20
_BATCH, _BATCH_IF_INFINITE = 20_000, 200
_CHANGES = ("higher in b", "lower in b", "scored in only one")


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


class RunSource(Source):
    """A run's episodes, with those in flight. A filtered view also has the other rollouts of its tasks, unlisted."""

    def __init__(
        self,
        frames: FrameCache,
        state: Callable[[], str],
        scheduler: Scheduler | None,
        view: Callable[[Iterable[Slot] | None], Any],
    ) -> None:
        super().__init__()
        self._frames, self._run, self._read_state, self._scheduler, self._view = (
            frames,
            frames.run,
            state,
            scheduler,
            view,
        )
        self._whole = unfiltered(frames.run)
        self._rows: dict[Slot, int] = {}
        self._slots: list[Slot] = []
        self._tasks: dict[Hashable, int] = {}
        self._seen: dict[Slot, Entry] = {}
        self._in_flight = self._holding([])
        self._stamp: object = None
        self._roles: list[str] = []
        self._labels: dict[str, dict[str, Label]] = {}
        self._labels_stamp: object = None
        self._state = state()
        self._summary: Summary | None = None

    def about(self) -> dict[str, Any]:
        repeats = repeats_of(self._run)
        return {
            "title": title_of(self._run),
            "aside": "a filtered view" * self._run.is_filtered,
            "state": self._state,
            "noun": "repeat" if repeats > 1 else "episode",
            "canLabel": True,
            "planned": planned_episodes(self._run) * repeats,
        }

    def headline(self) -> str:
        if self._summary is None:
            self._summary = summarise(self._run, Measure())
        return f"{self._summary.headline}; {counts_in_words(self._summary)}"

    def refresh(self, more: bool) -> None:
        # In this order, an episode that ends meanwhile is found at least once.
        state = self._read_state()
        is_followed = self._scheduler and state == "running" and not self._run.is_filtered
        episodes = list(self._scheduler.in_flight.values()) if self._scheduler and is_followed else []
        stamp = self._run.reader.stamp(), state, list(map(stamp_of, episodes))
        self._read_labels()
        if stamp == self._stamp:
            return
        with collecting_less_often():
            self._state, self._summary = state, None
            self._roles = self._roles or self._find_roles()
            if self._stamp is None or state != "running":
                self._read_all()
            else:
                self._read_new()
            self._in_flight = self._holding(episodes)
            if episodes:
                self._put(FrameCache(self._in_flight), {"facet:status": "running"}, are_all=False)
                for episode in episodes:
                    self._seen.pop(slot_of(episode), None)
        self._stamp = stamp

    def is_behind(self) -> bool:
        return (self._run.reader.stamp(), self._read_state(), []) != self._stamp or self._labels_stamp != labels_stamp(
            self._run
        )

    def label(self, row: int, name: str, value: Label | None) -> None:
        episode = self.episode(self._rows[self._slots[row]._replace(repeat=0)])
        if episode is None:
            raise ConfigError("That episode is still in flight, so its label was not saved.")
        save(self._run, name, {episode.id: value})

    def _read_labels(self) -> None:
        """Change only the rows whose labels have changed, so that a key press sends one row."""
        if (stamp := labels_stamp(self._run)) == self._labels_stamp:
            return
        before, self._labels, self._labels_stamp = self._labels, SavedLabels.of(self._run).by_name, stamp
        changed = {id for name, given in self._labels.items() for id, _ in given.items() ^ before.get(name, {}).items()}
        if changed and self.version:
            frame = self.frame.assign(**self._label_columns(self.frame[_ID]))
            frame.loc[frame[_ID].isin(changed), "key:version"] = self.version + 1
            self.frame, self.version = frame, self.version + 1

    def _label_columns(self, ids: "pd.Series[Any]") -> Columns:
        return {
            f"label:{name}": ids.astype(object).map(pd.Series(given, dtype=object))
            for name, given in self._labels.items()
        }

    def documents(self, numbers: Iterable[int]) -> Iterator[tuple[int, Document]]:
        for row, line, is_running in self._lines(numbers):
            yield row, Document(episode_card(parse_episode(line), "running" if is_running else None), texts_of(line))

    def search(self, rows: Sequence[int], query: Query) -> Iterable[int]:
        return (row for row, line, _ in self._lines(rows) if query.is_in_row(line))

    def selection(self, rows: Sequence[int] | None) -> Any:
        return self._view(None if rows is None else [self._slots[row] for row in rows])

    def episode(self, document: int) -> Episode | None:
        return next((parse_episode(line) for _, line, is_running in self._lines([document]) if not is_running), None)

    def _lines(self, rows: Iterable[int]) -> Iterator[tuple[int, bytes, bool]]:
        """Each row's line, and whether its episode is in flight."""
        with self._in_flight.reader.lines() as running, self._run.reader.lines() as saved:
            for row in rows:
                live = running(self._slots[row])
                if line := live or saved(self._slots[row]):
                    yield row, line, bool(live)

    def _holding(self, episodes: Sequence[Episode]) -> SavedRun:
        """Episodes in flight as a run in memory, so that they are read as saved ones are."""
        lines = [to_row(episode) for episode in episodes]
        return SavedRun(self._run.path / "in flight", self._run.manifest(), lines)

    def _entries(self) -> list[Entry]:
        if self._run.only is None:
            return self._run.entries()
        tasks = {slot[:2] for slot in self._run.only}
        return [entry for entry in self._whole.entries() if entry.slot[:2] in tasks]

    def _read_all(self) -> None:
        self._seen = {entry.slot: entry for entry in self._entries()}
        frames = FrameCache(self._whole.restricted_to(self._seen)) if self._run.is_filtered else self._frames
        frame, slots = frames.episodes()
        extras = {"facet:group": _groups(frame)} if "repeat" not in frame and self._state != "running" else {}
        if any(entry.status in ("unscored", "failed") for entry in self._seen.values()):
            found = {score.slot: score.bounds for score in Measure().scores(self._run) if score.bounds}
            ends = np.array([found.get(slot, (math.nan, math.nan)) for slot in slots])
            extras |= {"key:low": ends[:, 0], "key:high": ends[:, 1]}
        self._put(frames, extras, are_all=True)

    def _read_new(self) -> None:
        changed = {entry.slot: entry for entry in self._entries() if self._seen.get(entry.slot) != entry}
        if changed:
            self._seen |= changed
            self._put(FrameCache(self._whole.restricted_to(changed)), {}, are_all=False)

    def _put(self, frames: FrameCache, overrides: Columns, *, are_all: bool) -> None:
        frame, slots = frames.episodes()
        self._slots += [slot for slot in slots if slot not in self._rows]
        self._rows.update(zip(self._slots[len(self._rows) :], itertools.count(len(self._rows))))
        columns: Columns = {"key:task": [self._tasks.setdefault(slot[:2], len(self._tasks)) for slot in slots]}
        if self._run.only is not None:
            columns["key:listed"] = [int(slot in self._run.only) for slot in slots]
        roles = {}
        for role in self._roles:
            part, its_slots = frames.episodes(role)
            roles[role] = part[["reward", "reply"]].set_axis(pd.Index(its_slots, tupleize_cols=False)).loc[slots]
        cells = _episode_columns(frame, {role: part.reset_index(drop=True) for role, part in roles.items()})
        if overrides.get("facet:status") == "running":
            cells |= {name: math.nan for name in cells if name.startswith(("score:", "facet:"))}
        # An episode's labels are under the id of its first repeat.
        ids = frame["episode_id"]
        columns[_ID] = (
            ids.groupby([frame["task_idx"], frame["rollout"]]).transform("first") if "repeat" in frame else ids
        )
        cells |= self._label_columns(columns[_ID])
        self.put([self._rows[slot] for slot in slots], columns | cells | overrides, are_all=are_all)

    def _find_roles(self) -> list[str]:
        """Every role, if the first episodes have several. That spares an ordinary run a second reading of its file."""
        whole = (entry.slot for entry in self._run.entries() if entry.status != "failed")
        first = self._run.restricted_to(itertools.islice(whole, _EPISODES_SAMPLED))
        return roles_of(self._run) if len(roles_of(first)) > 1 else []


def _episode_columns(frame: pd.DataFrame, roles: dict[str, pd.DataFrame]) -> Columns:
    """The explorer's columns for a frame of episodes, in the order that they are shown."""
    names = list(frame.columns)
    named = names[names.index("reward") + 1 : names.index("prompt")]
    pairs = zip(frame["stop_condition"].fillna("").tolist(), frame["truncated"].tolist(), strict=True)
    endings = pd.Series(list(pairs), dtype=object)
    columns = {
        "place:task": frame["task_idx"],
        "place:rollout": frame["rollout"],
        "place:repeat": frame.get("repeat"),
        "score:reward": frame["reward"],
        **{f"score:reward of {role}": part["reward"] for role, part in roles.items()},
        **{_named_column(name): frame[name] for name in named},
        "number:turns": frame["turns"],
        "number:tokens": frame["output_tokens"],
        "text:prompt": frame["prompt"],
        "text:reply": frame["reply"],
        **{f"text:reply of {role}": part["reply"] for role, part in roles.items()},
        "facet:status": frame["status"],
        **{f"field:{name}": frame[name] for name in names[names.index("error") :] if name not in TABLES["episodes"]},
        "facet:ending": endings.map({pair: ending_in_words(*pair) or None for pair in set(endings)}),
        "facet:truncated": frame["truncated"].map({True: "yes", False: "no"}),
        "facet:tool errors": frame["tool_errors"],
        "facet:error": frame["error"],
        "number:tokens in": frame["input_tokens"],
        "number:seconds": frame["seconds"].round(2),
        "number:cost": frame.get("cost"),
    }
    return {name: column for name, column in columns.items() if column is not None}


def _groups(frame: pd.DataFrame) -> Any:
    """For each episode, whether its task's rollouts are all right, all wrong or mixed, as in `run.groups()`."""
    rewards = frame["reward"].groupby(frame["task_idx"])
    lowest, highest = (is_right(rewards.transform(end).to_numpy(), 1.0) for end in ("min", "max"))  # type: ignore[arg-type]
    kinds = pd.Series(np.select([lowest, highest], ["always right", "mixed"], "always wrong"))
    return kinds.where(rewards.transform("count") > 1)


def _named_column(name: str) -> str:
    """A reward that is itself called `reward` must not take the total's place."""
    kind, _, rest = name.partition("_")
    return f"metric:{rest}" if kind == "metric" else f"score:{rest}" + " (unweighted)" * (rest == "reward")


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
        columns = pd.DataFrame(_episode_columns(frame, {})).reindex(chosen).reset_index(drop=True)
        missing = math.nan if side.summary.missing is None else side.summary.missing
        columns["facet:status"] = pd.Series([score and score.status for score in scores], dtype=object)
        columns["score:reward"] = [
            math.nan if not score else score.known + missing if score.status in ("unscored", "failed") else score.reward
            for score in scores
        ]
        return columns.astype({"score:reward": float})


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
