"""The journal of an episode that is being played: the saved replies that it asks first, and the new ones that it adds.

A reply to the same request is a fair sample, so an episode that is played again pays only from where it differs.
"""

import asyncio
import contextlib
import math
import threading
import time
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, Generic, TypeVar

from pydantic import ValidationError

from vfnb.records.calls import ModelCall, Request, Response, Spent
from vfnb.records.episode import Episode, slot_of
from vfnb.records.graph import TokenResponse, Tokens, path_to
from vfnb.records.messages import AssistantMessage
from vfnb.records.replies import JournalEntry, ReplyMaker, SavedReply, merged
from vfnb.records.trace import Trace
from vfnb.support.concurrency import is_called_from_a_thread

Key = TypeVar("Key", bound=Hashable)

# A reply is written once it is this old, and at most one look later: well within the 0.1 s that a kill may cost.
# Most short episodes end sooner, and then only their row is written.
_OLDEST_SECONDS = 0.055
_LOOK_SECONDS = 0.015
_SECONDS_FOR_ITS_OWNER = 0.02


class SlotJournal:
    """One slot's journal. The model calls that are made inside `with` ask it first, and are added to it.

    They are counted in the episode's `spent`. On leaving, the replies that its traces do not hold go to its
    `other_replies`, so that its row alone has all that was paid for.
    """

    # On the class, since one is made for every episode and most never change these.
    has_replies = False
    replaces = False
    """Whether the next entry is to void the earlier ones."""
    unwritten_since = math.inf
    flusher: "JournalFlusher[Any] | None" = None
    """Is asked, after `absorb`, to write at once what has waited in another process already."""
    _unused: Mapping[str, list[SavedReply]] = {}
    _maker: ReplyMaker | None = None
    _lock = threading.RLock()

    def __init__(self, episode: Episode, saved: Sequence[SavedReply] = (), keeps_unused: bool = False) -> None:
        """`keeps_unused` is for an episode that is only scored again, and so does not ask for all that it has."""
        if episode.spent is None:
            episode.spent = Spent()
        self.episode, self.spent, self.saved, self.keeps_unused = episode, episode.spent, saved, keeps_unused
        if saved:
            self.has_replies, self._unused = True, {reply.request: [] for reply in saved}
            for reply in saved:
                self._unused[reply.request].append(reply)
        self._used: list[SavedReply] = []
        self._unwritten: list[SavedReply] = []
        # Making a SavedReply is put off until one is needed, which for a short episode is never.
        self._new: list[tuple[str, Request, list[ModelCall], ModelCall, Response]] = []

    def __enter__(self) -> None:
        self._token = slot_journal.set(self)
        if self.saved and any(reply.is_reused for reply in self.saved):
            # They are counted again as they are taken.
            self.spent.reused, self.spent.reused_tokens, self.spent.reused_cost = 0, 0, None

    def __exit__(self, *_: object) -> None:
        slot_journal.reset(self._token)
        episode = self.episode
        made = len(self._new) + len(self._used)
        if self.saved or episode.other_replies or (made and (self.keeps_unused or made != _replies_held(episode))):
            keep_replies(episode, self.replies(with_unused=self.keeps_unused or episode.status == "failed"))

    def digest(self, model: str, request: Request) -> str:
        self._maker = self._maker or ReplyMaker()
        return self._maker.digest(model, request.sampling, [*request.tools, *request.messages])

    async def take(self, model: str, request: Request, calls: list[ModelCall]) -> Response | None:
        """A saved reply to this request, with its call added to `calls`. None is given twice.

        Where several agents asked the same, each gets its own, since its later requests follow from that.
        """
        await asyncio.sleep(0)  # Or else a long episode would keep timeouts and interrupts waiting.
        waiting, position = self._unused.get(self.digest(model, request), []), self._position_of(calls)
        if waiting and all(reply.trace != position for reply in waiting):
            await asyncio.sleep(_SECONDS_FOR_ITS_OWNER)
        if not waiting:
            return None
        reply = waiting.pop(next((index for index, one in enumerate(waiting) if one.trace == position), 0))
        response = reply.response({other.id: other for other in self.saved} if reply.tokens else {})
        if response:
            self._used.append(reply)
            calls.append(reply.call.model_copy(update={"node": None}))
            if reply.is_reused:
                self.spent.add_reused(reply.call.usage)
        return response

    def _position_of(self, calls: list[ModelCall]) -> int | None:
        return next((position for position, trace in enumerate(self.episode.traces) if trace.calls is calls), None)

    def add(
        self, model: str, request: Request, calls: list[ModelCall], call: ModelCall, response: Response | None
    ) -> None:
        """Count a call that was answered, and keep its `response` if there is one to keep."""
        # In this order, so that no entry holds a reply that its `spent` lacks.
        self.spent.add_call(call.usage, is_billed=call.endpoint is not None)
        if response:
            self._new.append((model, request, calls, call, response))
        if self.unwritten_since == math.inf:
            self.unwritten_since = time.monotonic()

    def discard(self, calls: Collection[ModelCall] | None = None) -> None:
        """Forget the replies to these calls, or else all replies, before a retry from scratch."""
        times = {_time_of(call) for call in calls or ()}
        with self._lock:
            self._used = [] if calls is None else [one for one in self.replies() if _time_of(one.call) not in times]
            if calls is None:
                self._new.clear()
                self._unused = {}
            self.replaces, self._maker, self.unwritten_since = True, None, 0.0

    def replies(self, *, with_unused: bool = False) -> list[SavedReply]:
        with self._lock:
            while self._new:
                model, request, calls, call, response = self._new[0]
                tokens = response.tokens if type(response) is TokenResponse else None
                maker = self._maker = self._maker or ReplyMaker()
                reply = maker.reply(self.digest(model, request), call, response.message, tokens)
                reply.trace = self._position_of(calls)
                self._used.append(reply)
                self._unwritten.append(reply)
                del self._new[0]
            unused = [reply for waiting in self._unused.values() for reply in list(waiting)] if with_unused else []
            return merged(self._used, unused)

    def flush(self) -> JournalEntry | None:
        """What has not been written yet, if anything. Any thread may ask."""
        if self.unwritten_since == math.inf:
            return None
        with self._lock:
            replaces, self.unwritten_since = self.replaces, math.inf
            replies = self.replies(with_unused=replaces)
            spent = self.spent.copy()
            entry = JournalEntry(spent, replies if replaces else self._unwritten, replaces or None)
            self._unwritten, self.replaces = [], False
            return entry

    def absorb(self, entry: JournalEntry) -> None:
        """Take in an entry of the journal that another process keeps for this slot."""
        with self._lock:
            if entry.replaces:
                self.discard()
            self._used += entry.replies
            self._unwritten += entry.replies
            self.unwritten_since = 0.0
            self.episode.spent = self.spent = entry.spent
        if self.flusher:
            self.flusher.flush(slot_of(self.episode))

    def add_all(self, spent: Spent, replies: Sequence[SavedReply]) -> None:
        """Add the calls that one signal made in another process."""
        with self._lock:
            self.spent.add(spent)
            self._used += replies
            self._unwritten += merged(self.saved, replies)[len(self.saved) :]
            self.unwritten_since = min(self.unwritten_since, time.monotonic() if spent.calls else math.inf)

    def adopt(self) -> None:
        """The episode was filled in from an early copy, so give it the replies and the count that this has of later."""
        self.episode.spent = self.spent = max(self.episode.spent or self.spent, self.spent, key=lambda one: one.calls)
        keep_replies(self.episode, self.replies(with_unused=True))


slot_journal: ContextVar[SlotJournal | None] = ContextVar("slot_journal", default=None)


in_sync_signals: dict[int, SlotJournal | None] = {}
"""The journals of the episodes for which a sync signal is running, in a thread."""


def journal_for_a_stray_call() -> SlotJournal | None:
    """For a call from a thread that such a signal started, which has no context. Its cost must count somewhere."""
    return next(filter(None, list(in_sync_signals.values())), None) if is_called_from_a_thread() else None


class JournalFlusher(Generic[Key]):
    """Hands the new entries of the `open` journals to `write`, from a thread, since user code may block the loop."""

    def __init__(self, write: Callable[[dict[Key, JournalEntry]], None]) -> None:
        self.open: dict[Key, SlotJournal] = {}
        self.lock = threading.RLock()
        self._write = write
        self._stopping = threading.Event()

    def start(self) -> None:
        threading.Thread(target=self._keep_flushing, name="vfnb-journal", daemon=True).start()

    def stop(self) -> None:
        self._stopping.set()

    def flush(self, *keys: Key) -> None:
        """Flush these journals now, or else all."""
        with self.lock:
            journals = {key: self.open[key] for key in keys if key in self.open} if keys else self.open.copy()
            entries = {key: entry for key, journal in journals.items() if (entry := journal.flush())}
            if entries:
                self._write(entries)

    def _keep_flushing(self) -> None:
        # Each waking takes the interpreter from the loop, so it sleeps until some reply can be due.
        wait = _OLDEST_SECONDS
        while not self._stopping.wait(max(wait, _LOOK_SECONDS)):
            now = time.monotonic()
            ages = {key: now - journal.unwritten_since for key, journal in self.open.copy().items()}
            if due := [key for key, age in ages.items() if age >= _OLDEST_SECONDS]:
                self.flush(*due)
            oldest = max([0.0, *(age for age in ages.values() if age < _OLDEST_SECONDS)])
            wait = now + _OLDEST_SECONDS - oldest - time.monotonic()


def replies_of(trace: Trace, model: str = "") -> Iterator[SavedReply]:
    """The replies in a trace's graph, as they were before any intercept. `model` is the digest of its model."""
    maker, nodes = ReplyMaker(), trace.nodes
    originals = {rewrite.node: rewrite.original for rewrite in reversed(trace.response_rewrites)}
    for call in trace.calls:
        if call.node is None or not 0 <= call.node < len(nodes):
            continue
        *before, node = (nodes[index] for index in path_to(nodes, call.node))
        message = originals.get(call.node) or node.message
        if before and isinstance(message, AssistantMessage):
            parts = [*(before[0].tools or ()), *(earlier.message for earlier in before)]
            request = maker.digest(model, call.sampling, parts)
            tokens = None
            if node.token_texts:
                ids, length = [id for one in (*before, node) for id in one.token_ids], len(node.logprobs)
                tokens = Tokens(ids[:-length], ids[-length:], node.logprobs, node.token_texts, node.is_quantized)
            yield maker.reply(request, call, message, tokens)


def judge_replies(episode: Episode) -> list[SavedReply]:
    """The replies that scoring an episode again may ask for: its judges', and its `other_replies`."""
    replies = []
    for trace in episode.traces:
        for record in _judge_records(trace) if trace.info else ():
            with contextlib.suppress(ValidationError, LookupError, TypeError):
                if not (record.get("unread") and _has_failed(trace, record["version"])):
                    message = AssistantMessage.model_validate(record["response"]["message"])
                    replies.append(SavedReply(record["digest"], ModelCall.model_validate(record["call"]), message))
    return replies + (episode.other_replies or [])


def _has_failed(trace: Trace, version: str) -> bool:
    """Whether a signal raised of its own accord, as one does that cannot parse what its judge said."""
    failed = (error.signal for error in trace.errors if error.owner == "unknown" and not error.retried)
    return any(key in trace.signals and trace.signals[key].version == version for key in failed)


def keep_replies(episode: Episode, replies: Sequence[SavedReply]) -> None:
    """Make `other_replies` those of the replies that the episode's traces do not hold."""
    held = {_time_of(call) for trace in episode.traces for call in trace.calls if call.node is not None}
    for trace in episode.traces if replies else ():
        held.update(_time_of(ModelCall.model_validate(record["call"])) for record in _judge_records(trace))
    others = [reply for reply in replies if _time_of(reply.call) not in held]
    episode.other_replies = [replace(one, is_reused=None) for one in others] or None


def _replies_held(episode: Episode) -> int:
    return len([call for trace in episode.traces for call in trace.calls if call.node is not None])


def _judge_records(trace: Trace) -> list[dict[str, Any]]:
    records = trace.info.get("judge_calls")
    return [one for one in records if isinstance(one, dict) and "digest" in one] if isinstance(records, list) else []


def _time_of(call: ModelCall) -> tuple[float, float]:
    return call.time.start, call.time.end
