"""A run's journal: it gives each episode the replies that are saved for its slot, and counts what the run spends."""

import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path

from vfnb.models.journal import JournalFlusher, SlotJournal, judge_replies, replies_of
from vfnb.records.calls import Spent
from vfnb.records.episode import Episode, Slot
from vfnb.records.replies import JournalEntry, SavedReply, merged
from vfnb.store.journal import JournalFile, Spending


class Journal:
    """The journals of a run's episodes in flight, and the file that they are written to.

    `spent` is all that the run has paid for, in this start and in earlier ones, but for the episodes in flight.
    """

    def __init__(self, path: Path, before: Spending) -> None:
        self.spent, self.earlier = before.total(), before.entries
        self.slots_paid_for = sum(bool(spent.calls or spent.reused) for spent in before.slots.values())
        self.on_close: Callable[[Episode, Spent], None] | None = None
        """Gets each episode that has ended, with what it has paid for in this start."""
        self.file = JournalFile(path, before.entries)
        self.fault: OSError | None = None
        self._flusher: JournalFlusher[Slot] = JournalFlusher(self._write)
        self._opened: dict[int, tuple[Slot, Spent | None]] = {}
        """By the id of each episode in flight: its slot, and what that had spent before."""
        self.start = self._flusher.start

    def open(
        self,
        slot: Slot,
        episode: Episode,
        reused: Sequence[SavedReply],
        in_row: Sequence[SavedReply],
        *,
        is_new: bool,
        from_scratch: bool = False,
    ) -> SlotJournal:
        """The journal for playing an episode, or else for scoring it again. Its `spent` is what its row had spent.

        It offers the replies that are `reused` from another run, those in its own row, and those written since.
        """
        saved = merged(reused, in_row) if reused or in_row else []
        if self.earlier and (entry := self.earlier.pop(slot, None)):
            episode.spent = entry.spent.copy()
            saved = entry.replies if entry.replaces else merged(saved, entry.replies)
            # What was written since its row was already another try.
            from_scratch &= not entry.replaces
        journal = SlotJournal(episode, () if from_scratch else saved, not is_new)
        journal.replaces, journal.flusher = from_scratch, self._flusher
        is_first = not (journal.spent.calls or journal.spent.reused)
        self._opened[id(episode)] = slot, None if is_first else journal.spent.copy()
        self._flusher.open[slot] = journal
        return journal

    def close(self, episode: Episode, *, has_row: bool) -> None:
        slot, before = self._opened.pop(id(episode))
        with self._flusher.lock:
            if has_row:
                self.file.supersede(slot)
            else:
                self._flusher.flush(slot)
            journal = self._flusher.open.pop(slot)
        paid = episode.spent or journal.spent
        if before:
            paid = paid.copy()
            paid.add(before, -1)
        self.spent.add(paid)
        if self.on_close:
            self.on_close(episode, paid)

    def end(self) -> None:
        self._flusher.stop()
        with self._flusher.lock, contextlib.suppress(OSError):  # What was appended is still there.
            self._flusher.flush()
            self._flusher.open.clear()
            self.file.compact()

    def _write(self, entries: dict[Slot, JournalEntry]) -> None:
        try:
            self.file.append(entries)
        except OSError as error:
            self.fault = error


def saved_replies(episode: Episode, model_of: Callable[[str], str]) -> list[SavedReply]:
    """All that a row holds. `model_of` gives the digest of a role's model, for a trace that was saved without it."""
    replies = []
    for position, trace in enumerate(episode.traces):
        for reply in replies_of(trace, trace.agent.model_digest or model_of(trace.agent.name)):
            reply.trace = position
            replies.append(reply)
    return replies + judge_replies(episode)
