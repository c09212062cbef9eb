"""`reuse=`: the replies of an earlier run, handed out to the slots of a new one."""

import contextlib
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import replace

from vfnb.engine.journal import saved_replies
from vfnb.engine.runner import PreparedRun
from vfnb.engine.settings import RECORD, other_models, saved_model_digest
from vfnb.records.episode import Slot
from vfnb.records.errors import StorageError
from vfnb.records.replies import SavedReply, merged
from vfnb.records.task_data import prompt_identity, to_json
from vfnb.store import layout
from vfnb.store.journal import after_row, read_journal
from vfnb.store.reader import RowReader, parse_episode
from vfnb.store.saved_run import SavedRun


class ReusedRun:
    """An earlier run, with each of its slots matched to at most one of the new run's, so that no reply is shared.

    A task whose other fields were edited gets the slots of one with the same prompt.
    """

    def __init__(self, source: SavedRun, prepared: PreparedRun) -> None:
        self._source, self._record = source, source.settings().get(RECORD, {})
        is_whole = not (source.is_filtered or source.foreign)
        self._journal = read_journal(source.path) if is_whole else {}
        # A later reader's row goes before an earlier one's.
        self._readers = [*[RowReader(source.path / layout.PARKED)] * is_whole, source.reader]
        self.other_models = other_models(self._record, prepared.config[RECORD])
        in_rows = {entry.slot for reader in self._readers for entry in reader.entries() if not entry.slot.repeat}
        unclaimed = (in_rows if source.only is None else in_rows & source.only) | self._journal.keys()
        self._slots = {slot: slot for _, slot in prepared.plan if slot in unclaimed}
        unclaimed -= self._slots.keys()
        if not unclaimed or len(self._slots) == len(prepared.plan):
            return
        by_prompt: defaultdict[tuple[str, int], deque[Slot]] = defaultdict(deque)
        for reader in reversed(self._readers):
            for slot, prompt in reader.collect(lambda row, entry: (entry.slot, prompt_identity(row["task"]["data"]))):
                if slot in unclaimed:
                    unclaimed.remove(slot)
                    by_prompt[prompt, slot.rollout].append(slot)
        for task, slot in (item for item in prepared.plan if item[1] not in self._slots):
            if alike := by_prompt.get((prompt_identity(to_json(task.data)), slot.rollout)):
                self._slots[slot] = alike.popleft()

    @contextlib.contextmanager
    def opened(self) -> Iterator[Callable[[Slot], list[SavedReply]]]:
        """A function that gives the replies for a slot of the new run."""
        with contextlib.ExitStack() as stack:
            snapshots = [stack.enter_context(reader.snapshot()) for reader in self._readers]
            rows = {entry.slot: (entry, line_of) for entries, line_of in snapshots for entry in entries}

            def replies_for(slot: Slot) -> list[SavedReply]:
                theirs, episode = self._slots.get(slot), None
                if theirs is None:
                    return []
                with contextlib.suppress(KeyError, StorageError):
                    entry, line_of = rows[theirs]
                    episode = parse_episode(line_of(entry))
                replies = saved_replies(episode, self._model_of) if episode else []
                if later := after_row(self._journal.get(theirs, []), episode.spent if episode else None):
                    replies = later.replies if later.replaces else merged(replies, later.replies)
                return [replace(one, is_reused=True) for one in replies if one.call.model not in self.other_models]

            yield replies_for

    def _model_of(self, role: str) -> str:
        return saved_model_digest(self._record or self._source.facts(), role)
