"""`reuse=`: the replies of an earlier run, handed out to the slots of a new one."""

import contextlib
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import replace

from vfnb.engine.journal import saved_replies
from vfnb.engine.runner import PreparedRun
from vfnb.engine.settings import RECORD, saved_model_digest
from vfnb.records.episode import Slot
from vfnb.records.errors import StorageError
from vfnb.records.replies import SavedReply, merged
from vfnb.records.task_data import prompt_identity, to_json
from vfnb.store.journal import after_row, read_journal
from vfnb.store.saved_run import SavedRun


class ReusedRun:
    """An earlier run, with each of its slots matched to at most one of the new run's, so that no reply is shared.

    A task whose other fields were edited gets the slots of one with the same prompt.
    """

    def __init__(self, source: SavedRun, prepared: PreparedRun) -> None:
        self.source = source
        self._record = source.settings().get(RECORD, {})
        self._journal = {} if source.is_filtered else read_journal(source.path)
        before, now = self._record.get("functions", {}), prepared.config[RECORD]["functions"]
        self.edited_models = {name for name in before.keys() & now.keys() if before[name] != now[name]}
        """Function models that have no name of their own, and read other values now."""
        unclaimed = {entry.slot for entry in source.entries() if not entry.slot.repeat} | self._journal.keys()
        self._slots = {slot: slot for _, slot in prepared.plan if slot in unclaimed}
        unclaimed -= self._slots.keys()
        if not unclaimed or len(self._slots) == len(prepared.plan):
            return
        by_prompt: defaultdict[tuple[str, int], deque[Slot]] = defaultdict(deque)
        others = source.restricted_to(unclaimed)
        for slot, prompt in others.collect(lambda row, entry: (entry.slot, prompt_identity(row["task"]["data"]))):
            by_prompt[prompt, slot.rollout].append(slot)
        for task, slot in prepared.plan:
            if slot not in self._slots and (
                alike := by_prompt.get((prompt_identity(to_json(task.data)), slot.rollout))
            ):
                self._slots[slot] = alike.popleft()

    @contextlib.contextmanager
    def opened(self) -> Iterator[Callable[[Slot], list[SavedReply]]]:
        """A function that gives the replies for a slot of the new run."""
        with self.source.snapshot() as (entries, load):
            rows = {entry.slot: entry for entry in entries}

            def replies_for(slot: Slot) -> list[SavedReply]:
                theirs, episode = self._slots.get(slot), None
                with contextlib.suppress(KeyError, StorageError):
                    episode = theirs and load(rows[theirs])
                replies = saved_replies(episode, self._model_of) if episode else []
                if theirs and (later := after_row(self._journal.get(theirs, []), episode.spent if episode else None)):
                    replies = later.replies if later.replaces else merged(replies, later.replies)
                return [replace(one, is_reused=True) for one in replies if one.call.model not in self.edited_models]

            yield replies_for

    def _model_of(self, role: str) -> str:
        return saved_model_digest(self._record or self.source.facts(), role)
