"""Saved replies: what a run keeps of each model call, under a digest of its request, so as not to pay for it twice."""

import functools
import hashlib
import itertools
import json
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel, TypeAdapter
from pydantic_core import to_json

from vfnb.records.calls import ModelCall, Response, Spent
from vfnb.records.graph import TokenResponse, Tokens
from vfnb.records.messages import AssistantMessage, Message, Tool
from vfnb.support.jsonable import jsonable


class SavedTokens(BaseModel):
    """A reply's tokens. Its prompt begins with `shared` ids of the reply `after`, which are not saved again."""

    after: str | None = None
    shared: int = 0
    prompt: list[int]
    sampled: list[int]
    logprobs: list[float]
    texts: list[str]
    is_quantized: bool = False


@dataclass(slots=True)
class SavedReply:
    """A reply as the model gave it, with its call. `request` is the digest of what was asked, and of which model."""

    request: str
    call: ModelCall
    message: AssistantMessage
    tokens: SavedTokens | None = None
    trace: int | None = None
    """The position, in its episode, of the trace that asked."""
    is_reused: bool | None = None
    """True if another run paid for it."""

    @property
    def id(self) -> str:
        """Tells apart several replies to one request."""
        return f"{self.request}:{self.call.time.start}:{self.call.time.end}"

    def response(self, others: Mapping[str, "SavedReply"]) -> Response | None:
        """None if its tokens go on from a reply that is not among the `others`, which are by id."""
        response = Response(message=self.message, finish_reason=self.call.finish_reason, usage=self.call.usage)
        if self.tokens is None:
            return response
        chain = [self.tokens]
        while after := chain[-1].after:
            earlier = others[after].tokens if after in others else None
            if earlier is None or len(chain) > len(others):
                return None
            chain.append(earlier)
        ids: list[int] = []
        for part in reversed(chain):
            ids[part.shared :] = part.prompt + part.sampled
        own = self.tokens
        prompt = ids[: len(ids) - len(own.sampled)]
        return TokenResponse.of(response, Tokens(prompt, own.sampled, own.logprobs, own.texts, own.is_quantized))


@dataclass(slots=True)
class JournalEntry:
    """A slot's new replies, and all that the slot has spent so far. With `replaces`, it has no other replies."""

    spent: Spent
    replies: list[SavedReply] = field(default_factory=list)
    replaces: bool | None = None


class ReplyMaker:
    """Makes the SavedReplies of one episode.

    Each request repeats the one before, so a message is hashed once, and tokens are saved from where they differ.
    """

    def __init__(self) -> None:
        self._digests: dict[int, tuple[object, bytes]] = {}
        self._last: tuple[str | None, list[int]] = None, []

    def digest(self, model: str, sampling: Mapping[str, Any] | None, parts: Iterable[Message | Tool]) -> str:
        """`model` is a `Connection.identity`. `parts` are the request's tools, and then its messages."""
        known = self._digests
        digests = [(known.get(id(part)) or self._digest_of(part))[1] for part in parts]
        settings = json.dumps(jsonable(sampling), sort_keys=True) if sampling else ""
        return hashlib.sha256(f"{model}{settings}".encode() + b"".join(digests)).hexdigest()[:32]

    def reply(self, request: str, call: ModelCall, message: AssistantMessage, tokens: Tokens | None) -> SavedReply:
        reply = SavedReply(request, call, message)
        if tokens:
            after, ids = self._last
            differences = itertools.compress(itertools.count(), map(operator.ne, ids, tokens.prompt))
            shared = next(differences, min(len(ids), len(tokens.prompt)))
            rest = vars(tokens) | {"prompt": tokens.prompt[shared:]}
            reply.tokens = SavedTokens(after=after if shared else None, shared=shared, **rest)
            self._last = reply.id, tokens.prompt + tokens.sampled
        return reply

    def _digest_of(self, part: Message | Tool) -> tuple[object, bytes]:
        # Holding the part keeps its id from being used again.
        found = self._digests[id(part)] = part, hashlib.sha256(as_json(part)).digest()
        return found


def as_json(record: Any) -> bytes:
    """A record as it is saved: on one line, and without its empty fields."""
    try:
        return to_json(record, exclude_none=True, inf_nan_mode="null")
    except ValueError:
        # Lone surrogates, or an object that user code put where text belongs.
        return to_json(jsonable(record))


def merged(*sources: Sequence[SavedReply]) -> list[SavedReply]:
    """The replies of each source in turn, but for those that an earlier source has."""
    replies: list[SavedReply] = []
    for source in filter(None, sources):
        known = {reply.id for reply in replies}
        replies += [reply for reply in source if reply.id not in known] if known else source
    return replies


def joined(entries: Iterable[JournalEntry]) -> JournalEntry:
    """One entry in place of these, which are oldest first."""
    whole = JournalEntry(Spent())
    for entry in entries:
        if entry.replaces:
            whole.replies, whole.replaces = [], True
        whole.spent = entry.spent
        whole.replies += entry.replies
    return whole


def read_entry(text: bytes | str) -> JournalEntry:
    """Raises ValueError for what is none."""
    return _entry_type().validate_json(text)


@functools.cache
def _entry_type() -> TypeAdapter[JournalEntry]:
    return TypeAdapter(JournalEntry)
