"""A run's journal file, which holds the replies of the episodes that have no row yet, and what they have cost."""

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from pydantic import TypeAdapter, ValidationError

from vfnb.records.calls import Spent, Usage
from vfnb.records.episode import Episode, Slot
from vfnb.records.replies import JournalEntry, as_json, joined
from vfnb.store import layout
from vfnb.store.reader import Entry, Row, RowReader
from vfnb.store.saved_run import SavedRun
from vfnb.store.writer import write_whole

# The file is written afresh once it holds this much that rows have superseded, and no less than it has to keep.
_STALE_BYTES = 8 * 2**20


@dataclass
class _Line:
    """A line of the file."""

    slot: Slot
    entry: JournalEntry


_LINE, _SPENT = TypeAdapter(_Line), TypeAdapter(Spent)

Entries = dict[Slot, list[JournalEntry]]


def read_journal(path: Path) -> Entries:
    """Each slot's entries, oldest first. A line that a kill has torn is passed over."""
    entries: Entries = {}
    with contextlib.suppress(FileNotFoundError), (path / layout.JOURNAL).open("rb") as lines:
        for text in lines:
            with contextlib.suppress(ValidationError):
                line = _LINE.validate_json(text)
                entries.setdefault(line.slot, []).append(line.entry)
    return entries


def after_row(entries: list[JournalEntry], spent: Spent | None) -> JournalEntry | None:
    """As one entry, those that a slot's row does not supersede. `spent` is that row's, if it has one."""
    later = [entry for entry in entries if spent is None or entry.spent.calls > spent.calls]
    return joined(later) if later else None


class JournalFile:
    """The writer of the file, which begins it with these entries. It is for one thread at a time.

    There is no file while there is nothing to keep. Its methods raise OSError.
    """

    def __init__(self, path: Path, entries: dict[Slot, JournalEntry]) -> None:
        self._path = path / layout.JOURNAL
        self._lines = {slot: [_line(slot, entry)] for slot, entry in entries.items()}
        self._file: BinaryIO | None = None
        self._size = self._stale = 0
        self.is_unsynced = False
        self.compact()

    def append(self, entries: dict[Slot, JournalEntry]) -> None:
        if self._stale > max(_STALE_BYTES, self._size - self._stale):
            self.compact()
        lines = [_line(slot, entry) for slot, entry in entries.items()]
        for slot, line in zip(entries, lines, strict=True):
            self._lines.setdefault(slot, []).append(line)
        self._file = self._file or self._path.open("ab")
        self._size += self._file.write(b"".join(lines))
        self._file.flush()
        self.is_unsynced = True

    def supersede(self, slot: Slot) -> None:
        """The slot's row has been written."""
        if self._lines and slot in self._lines:
            self._stale += sum(map(len, self._lines.pop(slot)))

    def compact(self) -> None:
        """Close the file, and leave in it only what no row holds."""
        file, self._file = self._file, None
        if file:
            with contextlib.suppress(OSError):  # What it could not take is written again below.
                file.close()
        content = b"".join(line for lines in self._lines.values() for line in lines)
        if not content:
            self._path.unlink(missing_ok=True)
        elif self._path.parent.is_dir():
            write_whole(self._path, content)
        self._size, self._stale = len(content), 0


def _line(slot: Slot, entry: JournalEntry) -> bytes:
    return as_json({"slot": slot, "entry": entry}) + b"\n"


@dataclass
class Spending:
    """What a saved run has spent on each slot, and the journal's `entries` that no row supersedes."""

    slots: dict[Slot, Spent]
    entries: dict[Slot, JournalEntry]

    @classmethod
    def of(cls, run: SavedRun, rows: Iterable[tuple[Slot, Spent]] | None = None) -> "Spending":
        """`rows` spares a pass over the run, for a caller that has made one. A view has only its own rows."""
        is_whole = not (run.is_filtered or run.foreign)
        journal = read_journal(run.path) if is_whole else {}
        parked = RowReader(run.path / layout.PARKED).collect(slot_and_spent) if is_whole else []
        slots = dict(parked) | dict(run.collect(slot_and_spent) if rows is None else rows)
        later = {slot: entry for slot in journal if (entry := after_row(journal[slot], slots.get(slot)))}
        return cls(slots | {slot: entry.spent for slot, entry in later.items()}, later)

    def total(self) -> Spent:
        total = Spent()
        for spent in self.slots.values():
            total.add(spent)
        return total


def slot_and_spent(row: Row, entry: Entry) -> tuple[Slot, Spent]:
    return entry.slot, _spent_in(row)


def spent_on(episode: Episode) -> Spent:
    bulk: Any = {"task": True, "traces": {"__all__": {"task", "nodes", "info"}}}
    return episode.spent or _spent_in(episode.model_dump(exclude=bulk, exclude_none=True, warnings=False))


def _spent_in(row: Row) -> Spent:
    """A row of verifiers', or of the first release, has no `spent`, so its calls are added up."""
    if "spent" in row:
        return _SPENT.validate_python(row["spent"])
    spent = Spent()
    usages = [row["retry_usage"]] if "retry_usage" in row else []
    for trace in row["traces"]:
        # The further repeats of a replay only copy the first one's calls.
        calls = () if row.get("repeat") else trace["calls"]
        usages += [call.get("usage") for call in calls if "node" in call or "usage" in call]
        usages += trace.get("extra_usage", ())
    for usage in usages:
        spent.add_call(usage and Usage.model_validate(usage), is_billed=usage is not None)
    return spent
