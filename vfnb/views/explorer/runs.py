"""The explorer's rows for a run."""

import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from vfnb.analysis.frames import TABLES
from vfnb.analysis.labels import save
from vfnb.analysis.outcomes import Measure, is_right, planned_episodes, repeats_of, roles_of, unfiltered
from vfnb.analysis.query import FrameCache
from vfnb.analysis.summary import Summary, counts_in_words, summarise
from vfnb.engine.scheduler import Scheduler
from vfnb.records.episode import Episode, Slot, slot_of, to_row
from vfnb.records.errors import ConfigError
from vfnb.store.labels import Label, SavedLabels, labels_stamp
from vfnb.store.reader import Entry, parse_episode
from vfnb.store.saved_run import SavedRun
from vfnb.support.concurrency import collecting_less_often
from vfnb.views.cards.transcript import episode_card
from vfnb.views.cards.transcript import stamp as stamp_of
from vfnb.views.explorer.search import Query, texts_of
from vfnb.views.explorer.source import Columns, Document, Source
from vfnb.views.words import ending_in_words, title_of

_ID = "episode_id"
"""A column with no kind stays in the kernel."""
_EPISODES_SAMPLED = 20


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
        self._keys: dict[str, int] = {}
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
        if self._run.is_imported:
            # As `SavedRun.clusters`, which does not know the episodes in flight.
            columns["key:cluster"] = [self._keys.setdefault(key, len(self._keys)) for key in frame["task_key"]]
        if self._run.only is not None:
            columns["key:listed"] = [int(slot in self._run.only) for slot in slots]
        roles = {}
        for role in self._roles:
            part, its_slots = frames.episodes(role)
            roles[role] = part[["reward", "reply"]].set_axis(pd.Index(its_slots, tupleize_cols=False)).loc[slots]
        cells = episode_columns(frame, {role: part.reset_index(drop=True) for role, part in roles.items()})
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


def episode_columns(frame: pd.DataFrame, roles: dict[str, pd.DataFrame]) -> Columns:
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
        "field:probe": frame.get("probe"),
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
