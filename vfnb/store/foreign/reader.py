"""Reads verifiers' rows as ours. They carry no slot, so each is given one in the order of the file."""

import contextlib
import hashlib
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from typing import TypeVar

from vfnb.records.episode import Episode, Slot, slot_of, to_row
from vfnb.records.errors import StorageError
from vfnb.store.foreign.episodes import read_episode
from vfnb.store.foreign.folder import Folder, env_name
from vfnb.store.reader import BAD_SHAPE, Entry, Row, RowReader, parse_row

T = TypeVar("T")
_Task = tuple[str, int]


class ForeignReader(RowReader):
    def __init__(self, folder: Folder, on_damage: Callable[[list[int]], None] | None = None) -> None:
        settings = folder.settings()
        self._env_id, self._model = env_name(settings) or "", settings["model"] and str(settings["model"])
        self._is_replay = "num_rescores" in settings
        super().__init__(folder.rows, None, on_damage)

    @contextlib.contextmanager
    def snapshot(self) -> Iterator[tuple[list[Entry], Callable[[Entry], bytes]]]:
        with super().snapshot() as (entries, line_of):

            def converted(entry: Entry) -> bytes:
                try:
                    episode = self._read(line_of(entry), entry.offset)
                except BAD_SHAPE:
                    raise StorageError(f"{self.file} was rewritten while it was being read. Try again.") from None
                _place(episode, entry.slot, entry.task_idx)
                return to_row(episode)

            yield entries, converted

    def _forget(self) -> None:
        super()._forget()
        self._slots = _Slots(self._is_replay)

    def _take(self, line: bytes, offset: int, extract: Callable[[Row, Entry], T] | None, found: dict[Slot, T]) -> bool:
        try:
            episode = self._read(line, offset)
            status, reward = episode.status, episode.reward
            slot, idx = self._slots.assign(episode)
            entry = Entry(slot, idx, status, reward, offset, len(line))
            if extract:
                _place(episode, slot, idx)
                found[slot] = extract(episode.model_dump(exclude_none=True, warnings=False), entry)
        except (*BAD_SHAPE, OverflowError):
            return False
        self._index[slot] = entry
        return True

    def _read(self, line: bytes, offset: int) -> Episode:
        row = parse_row(line)
        has_ids = "traces" in row and "id" in row and all("id" in trace for trace in row["traces"])
        spare_id = "" if has_ids else hashlib.sha256(b"%d %b" % (offset, line.rstrip())).hexdigest()[:32]
        return read_episode(row, spare_id, self._env_id, self._model)


class _Slots:
    """No later row changes an earlier one's slot. An id that comes again takes its old slot, and so supersedes."""

    def __init__(self, is_replay: bool) -> None:
        self._is_replay = is_replay
        self._tasks: dict[tuple[str, int | None], tuple[_Task, int]] = {}
        self._occurrences: Counter[str] = Counter()
        self._rollouts: Counter[_Task] = Counter()
        self._episodes: dict[tuple[_Task, str], Slot] = {}
        self._transcripts: dict[tuple[_Task, str], Slot] = {}

    def assign(self, episode: Episode) -> tuple[Slot, int]:
        """The slot, and the task's position."""
        digest, idx = sys.intern(slot_of(episode).hash), episode.task.data.idx
        if (digest, idx) not in self._tasks:
            self._tasks[digest, idx] = (digest, self._occurrences[digest]), len(self._tasks) if idx is None else idx
            self._occurrences[digest] += 1
        task, position = self._tasks[digest, idx]
        if (task, episode.id) not in self._episodes:
            self._episodes[task, episode.id] = self._next(task, episode)
        return self._episodes[task, episode.id], position

    def _next(self, task: _Task, episode: Episode) -> Slot:
        # verifiers' replay saves each scoring of a trace as an episode, and repeats are not rollouts.
        transcript = (task, episode.traces[0].id) if self._is_replay and episode.traces else None
        if transcript and (last := self._transcripts.get(transcript)):
            slot = last._replace(repeat=last.repeat + 1)
        else:
            slot = Slot(*task, self._rollouts[task])
            self._rollouts[task] += 1
        if transcript:
            self._transcripts[transcript] = slot
        return slot


def _place(episode: Episode, slot: Slot, idx: int) -> None:
    episode.occurrence, episode.rollout, episode.repeat = slot.occurrence, slot.rollout, slot.repeat or None
    if episode.task.data.idx is None:
        episode.task.data = episode.task.data.model_copy(update={"idx": idx})
