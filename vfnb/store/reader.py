"""The reader of a run's rows. It reads `traces.jsonl` while that grows, too, and never holds it in memory."""

import contextlib
import functools
import json
import math
import os
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeVar

from pydantic_core import from_json

from vfnb.records.episode import Episode, Slot
from vfnb.records.errors import StorageError
from vfnb.records.trace import STATUSES, Status
from vfnb.store.images import ImageFolder
from vfnb.support.concurrency import collecting_less_often
from vfnb.support.jsonable import jsonable

T = TypeVar("T")
Row = dict[str, Any]

_STATUSES: dict[str, Status] = {status: status for status in STATUSES}
BAD_SHAPE = (ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError)


class Entry(NamedTuple):
    """An episode's place in the index: where its row is, and enough about it to count and order it."""

    slot: Slot
    task_idx: int
    status: Status
    reward: float
    offset: int
    """Negative for a row that is only in memory: -1 is the first of those."""
    length: int


class RowReader:
    """An index of the current row of each slot; a later row supersedes an earlier one.

    `unsaved` rows follow the file's.
    """

    def __init__(
        self, file: Path, unsaved: list[bytes] | None = None, on_damage: Callable[[list[int]], None] | None = None
    ) -> None:
        self.file, self._images = file, ImageFolder(file.parent)
        self._reported: list[int] = []
        self._unsaved = [] if unsaved is None else unsaved
        self._on_damage = on_damage
        self._lock = threading.RLock()
        self._forget()

    def stamp(self) -> object:
        """Changes whenever the rows may have."""
        with self._open() as stream:
            return self._stamp_of(stream)

    def entries(self) -> list[Entry]:
        """In order of task, then rollout."""
        with self.snapshot() as (entries, _):
            return entries

    def task_keys(self) -> dict[str, str]:
        """By its hash, the key of each task that has another."""
        with self._lock, self.snapshot():
            return dict(self._keys)

    @contextlib.contextmanager
    def snapshot(self) -> Iterator[tuple[list[Entry], Callable[[Entry], bytes]]]:
        """The entries, and a function that reads one's line. Both stay valid if a resume replaces the file."""
        with self._open() as stream:
            with self._lock:
                if self._stamp != self._stamp_of(stream):
                    self._scan(stream, None)
                entries = self._ordered
            yield entries, functools.partial(self._line_of, stream)

    @contextlib.contextmanager
    def lines(self) -> Iterator[Callable[[Slot], bytes | None]]:
        """A function that reads a slot's line, if it has one. As a snapshot, it stays valid."""
        with contextlib.ExitStack() as stack:
            with self._lock:
                line_of, index = stack.enter_context(self.snapshot())[1], self._index
            yield lambda slot: line_of(index[slot]) if slot in index else None

    def collect(self, extract: Callable[[Row, Entry], T]) -> list[T]:
        """`extract` of each current row, in order, in one pass that keeps no row alive."""
        with self._open() as stream, self._lock, collecting_less_often():
            self._forget()
            found = self._scan(stream, extract)
            return [found[entry.slot] for entry in self._ordered]

    def is_unreadable(self) -> bool:
        """Whether there are whole lines, and not one is a row. It stops at the first that is. Ask before reading."""
        with self._open() as stream:
            verdicts = (self._take(line, 0, None, {}) for line in stream if line.strip() and line.endswith(b"\n"))
            return not (next(verdicts, True) or any(verdicts))

    def _open(self) -> BinaryIO:
        try:
            return self.file.open("rb", buffering=2**16)
        except FileNotFoundError:
            return open(os.devnull, "rb")

    def _line_of(self, stream: BinaryIO, entry: Entry) -> bytes:
        if entry.offset < 0:
            return self._unsaved[-entry.offset - 1]
        stream.seek(entry.offset)
        return self._images.with_images(stream.read(entry.length))

    def _stamp_of(self, stream: BinaryIO) -> tuple[int, ...]:
        status = os.fstat(stream.fileno())
        return status.st_ino, status.st_size, status.st_mtime_ns, len(self._unsaved)

    def _forget(self) -> None:
        self._index: dict[Slot, Entry] = {}
        self._keys: dict[str, str] = {}
        self._end = self._lines = 0
        self._last_line = b""
        self.damaged_lines: list[int] = []
        self._stamp: tuple[int, ...] = ()

    def _scan(self, stream: BinaryIO, extract: Callable[[Row, Entry], T] | None) -> dict[Slot, T]:
        stamp = self._stamp_of(stream)
        stream.seek(self._end - len(self._last_line))
        is_same_file = stamp[:1] == self._stamp[:1] and stream.read(len(self._last_line)) == self._last_line
        if not (is_same_file and stream.read(1)):
            self._forget()
        stream.seek(self._end)
        found: dict[Slot, T] = {}
        for line in stream:
            whole = line.endswith(b"\n")
            # With no newline, the line is torn or still being written: it is read again next time.
            if not self._take(line, self._end, extract, found) and whole and line.strip():
                self.damaged_lines.append(self._lines + 1)
            if not whole:
                break
            self._end, self._lines, self._last_line = self._end + len(line), self._lines + 1, line
        for position, line in enumerate(self._unsaved):
            self._take(line, -position - 1, extract, found)
        self._ordered: list[Entry] = sorted(self._index.values(), key=lambda entry: (entry.task_idx, entry.slot))
        self._stamp = stamp
        if self._on_damage and self.damaged_lines and self.damaged_lines != self._reported:
            self._reported = list(self.damaged_lines)
            self._on_damage(self._reported)
        return found

    def _take(self, line: bytes, offset: int, extract: Callable[[Row, Entry], T] | None, found: dict[Slot, T]) -> bool:
        """Index one line, and put its `extract` in `found`. Returns whether it is a row."""
        try:
            entry, row = self._parse(line, offset, extract is not None)
            if extract:
                found[entry.slot] = extract(row, entry)
        except BAD_SHAPE:
            return False
        self._index[entry.slot] = entry
        return True

    def _parse(self, line: bytes, offset: int, needs_row: bool) -> tuple[Entry, Row]:
        """Raises one of BAD_SHAPE for a line that is no row."""
        row = parse_row(self._images.with_images(line) if needs_row else line)
        task, status = row["task"], _STATUSES[row["status"]]
        slot = Slot(sys.intern(task["hash"]), row["occurrence"], row["rollout"], row.get("repeat", 0))
        idx = task["data"].get("idx", 0)
        if not type(slot.occurrence) is type(slot.rollout) is type(slot.repeat) is type(idx) is int:
            raise ValueError
        for trace in row["traces"]:
            if not (type(trace["nodes"]) is type(trace["calls"]) is list and type(trace["rewards"]) is dict):
                raise ValueError
        reward = float(row["reward"]) if status == "scored" else math.nan
        if (key := task.get("key")) != slot.hash and type(key) is str:
            self._keys[slot.hash] = key
        return Entry(slot, idx, status, reward, offset, len(line)), row


def parse_row(line: bytes) -> Any:
    try:
        return from_json(line, cache_strings="keys")
    except ValueError:
        # A byte-order mark or an escaped lone surrogate, left by another program.
        return jsonable(json.loads(line))


def parse_episode(line: bytes) -> Episode:
    try:
        try:
            return Episode.model_validate_json(line)
        except ValueError:
            return Episode.model_validate(parse_row(line))
    except ValueError as error:
        raise StorageError(f"A saved episode is damaged; resume the run to make it again. {error}") from None
