"""The graph of a trace's messages, with their token ids. A conversation is a path from a root."""

import json
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from pydantic import BaseModel, ConfigDict

from vfnb.records.calls import ModelCall, Request, Response
from vfnb.records.errors import ProviderError
from vfnb.records.messages import AssistantMessage, Message, Tool, ToolMessage

# As much as a 32-bit float holds. More digits would only fill the disk.
_DECIMALS = 6
# More tokens than a template writes to open a reply.
_OPENING = 16
# What servers send in place of a logprob that they do not have.
_UNKNOWN = -9999.0


class MessageNode(BaseModel):
    """A message and the index of the one before it. `sampled` is true only for what a model call produced."""

    # Tokens are among the other keys, so that a node without them is no bigger. So is what else verifiers saved.
    model_config = ConfigDict(extra="allow")

    parent: int | None = None
    message: Message
    sampled: bool = False
    timestamp: float = 0.0
    tools: list[Tool] | None = None
    """On a root, the tools that were on offer."""
    is_summary: bool | None = None
    """True for what the model wrote to compact its context, which is no reply to the task."""

    @property
    def token_ids(self) -> list[int]:
        """The tokens that this node adds to its branch; empty if none were recorded."""
        return self._listed("token_ids")

    @property
    def mask(self) -> list[bool]:
        """For each of `token_ids`, whether the model sampled it."""
        return self._listed("mask")

    @property
    def logprobs(self) -> list[float]:
        """One for each sampled token."""
        return self._listed("logprobs")

    @property
    def token_texts(self) -> list[str]:
        """The text of each sampled token. A character that takes several tokens goes with the last."""
        return self._listed("token_texts")

    @property
    def is_quantized(self) -> bool:
        """Whether its tokens are known to come from quantised weights, whose logprobs are not a trainer's."""
        return bool(self.__pydantic_extra__ and self.__pydantic_extra__.get("is_quantized"))

    @property
    def copy_of(self) -> int | None:
        """The node whose message this repeats, on a branch that was forked because its tokens differ."""
        return self.__pydantic_extra__.get("copy_of") if self.__pydantic_extra__ else None

    def _listed(self, key: str) -> list[Any]:
        return (self.__pydantic_extra__ and self.__pydantic_extra__.get(key)) or []


@dataclass(frozen=True)
class Branch:
    """One conversation, from a root to a node with no children, and the calls that produced its replies."""

    nodes: list[MessageNode]
    calls: list[ModelCall]

    @property
    def messages(self) -> list[Message]:
        """The conversation, from the root on."""
        return [node.message for node in self.nodes]

    @property
    def token_ids(self) -> list[int]:
        """Exactly what the model read and wrote, up to its last reply that has tokens."""
        return [token for node in self.nodes for token in node.token_ids]

    @property
    def sampled_mask(self) -> list[bool]:
        """For each of `token_ids`, whether the model sampled it."""
        return [flag for node in self.nodes for flag in node.mask]

    @property
    def logprobs(self) -> list[float]:
        """For each of `token_ids`, its logprob if it was sampled, else 0."""
        spread: list[float] = []
        for node in self.nodes:
            values = iter(node.logprobs)
            spread += [next(values, 0.0) if flag else 0.0 for flag in node.mask]
        return spread

    @property
    def is_quantized(self) -> bool:
        """Whether any of its tokens are known to come from quantised weights."""
        return any(node.is_quantized for node in self.nodes)


def path_to(nodes: Sequence[MessageNode], leaf: int) -> list[int]:
    path = [leaf]
    # Parents precede children; checking that keeps a damaged record from looping for ever.
    while (parent := nodes[path[-1]].parent) is not None and 0 <= parent < path[-1]:
        path.append(parent)
    return path[::-1]


def conversations(nodes: Sequence[MessageNode]) -> list[list[int]]:
    """The node indexes of each branch, as they would be had no difference in tokens forked it."""
    originals = [index if node.copy_of is None else node.copy_of for index, node in enumerate(nodes)]
    parents = {originals[node.parent] for node in nodes if node.parent is not None and 0 <= node.parent < len(nodes)}
    leaves = (index for index, original in enumerate(originals) if index == original and index not in parents)
    return [[originals[index] for index in path_to(nodes, leaf)] for leaf in leaves]


def find_child(
    nodes: Sequence[MessageNode],
    parent: int | None,
    originals: Mapping[Any, int],
    message: Message,
    root_tools: list[Tool] | None,
) -> int | None:
    """The node after `parent`, or after a copy of it, that holds this message. `originals` maps copies to nodes."""
    equal = None
    for index in range(0 if parent is None else parent + 1, len(nodes)):
        node = nodes[index]
        if (node.parent == parent and (parent is not None or (node.tools or None) == root_tools)) or (
            node.parent in originals and originals[node.parent] == parent
        ):
            if node.message is message:
                return index
            if node.copy_of is None and _identity(node.message) == _identity(message):
                equal = index
    return equal


def _identity(message: Message) -> tuple[object, ...]:
    if isinstance(message, AssistantMessage):
        calls = [(call.id, call.name, _parsed(call.arguments)) for call in message.tool_calls or ()]
        return message.role, message.text, message.reasoning_content or "", message.provider_state or [], calls
    return message.role, message.content, message.tool_call_id if isinstance(message, ToolMessage) else None


def _parsed(arguments: str) -> object:
    try:
        return json.loads(arguments)
    except (ValueError, RecursionError):
        return arguments


@dataclass(frozen=True)
class Tokens:
    """One call, as the sampler saw it. `logprobs` and `texts` have an item for each id in `sampled`."""

    prompt: list[int]
    sampled: list[int]
    logprobs: list[float]
    texts: list[str]
    is_quantized: bool = False

    def __post_init__(self) -> None:
        if not len(self.sampled) == len(self.logprobs) == len(self.texts):
            raise ProviderError(f"the reply has {len(self.sampled)} token ids but {len(self.logprobs)} logprobs", 502)
        if not all(type(token) is int and token >= 0 for token in (*self.prompt, *self.sampled)):
            raise ProviderError("the reply has token ids that are not whole numbers from 0 up", 502)
        if not all(type(value) in (int, float) and _UNKNOWN < value < math.inf for value in self.logprobs):
            raise ProviderError("the reply has a token with no real logprob", 502)

    def __deepcopy__(self, _: Any) -> Self:
        return self


@dataclass(frozen=True)
class Past:
    """The stored tokens of a conversation's first `messages` messages. The last `sampled` of them are a reply."""

    token_ids: list[int]
    messages: int
    sampled: int


# Subclasses, so that a call without tokens pays nothing for them.
class TokenRequest(Request):
    """A request to a model that works in tokens, with those of the conversation so far."""

    past: Past


class TokenResponse(Response):
    """A reply with the tokens that the model sampled."""

    tokens: Tokens | None
    """None where the server did not account for every one."""

    @classmethod
    def of(cls, response: Response, tokens: Tokens | None) -> Self:
        return cls(message=response.message, finish_reason=response.finish_reason, usage=response.usage, tokens=tokens)


def with_past(request: Request, nodes: Sequence[MessageNode], leaf: int | None) -> Request:
    """The request, with the tokens that are stored on the way to `leaf`, if there are any."""
    path = [] if leaf is None else [nodes[index] for index in path_to(nodes, leaf)]
    while path and not path[-1].logprobs:
        path.pop()
    if not path:
        return request
    past = Past([token for node in path for token in node.token_ids], len(path), len(path[-1].logprobs))
    return TokenRequest(messages=request.messages, tools=request.tools, sampling=request.sampling, past=past)


def record_sampled(nodes: list[MessageNode], message: AssistantMessage, tokens: Tokens, parent: int | None) -> int:
    """Add a reply after `parent`. Where its prompt parts from the stored tokens, the messages are copied to a fork."""
    path = [] if parent is None else path_to(nodes, parent)
    kept, used = _shared(nodes, path, tokens.prompt)
    parent = path[kept - 1] if kept else None
    for index in path[kept:]:
        node = nodes[index]
        extra: dict[str, Any] = {"copy_of": index if node.copy_of is None else node.copy_of}
        if index == path[-1]:
            # Kept apart from the reply, so that a server which forks at every turn does not store it all each time.
            ids = tokens.prompt[used : max(used, len(tokens.prompt) - _OPENING)]
            extra |= {"token_ids": ids, "mask": [False] * len(ids)}
            used += len(ids)
        nodes.append(MessageNode(parent=parent, message=node.message, timestamp=time.time(), tools=node.tools, **extra))
        parent = len(nodes) - 1
    read = tokens.prompt[used:]
    extra = {
        "token_ids": read + tokens.sampled,
        "mask": [False] * len(read) + [True] * len(tokens.sampled),
        "logprobs": [round(float(value), _DECIMALS) for value in tokens.logprobs],
        "token_texts": tokens.texts,
    }
    if tokens.is_quantized:
        extra["is_quantized"] = True
    nodes.append(MessageNode(parent=parent, message=message, sampled=True, timestamp=time.time(), **extra))
    return len(nodes) - 1


def _shared(nodes: Sequence[MessageNode], path: list[int], prompt: list[int]) -> tuple[int, int]:
    """How many nodes of the path the prompt begins with, and how many tokens those hold."""
    used = 0
    for kept, index in enumerate(path):
        ids = nodes[index].token_ids
        if prompt[used : used + len(ids)] != ids:
            return kept, used
        used += len(ids)
    return len(path), used
