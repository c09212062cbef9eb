"""One exchange with a model: what goes out, what comes back, and what is saved of it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel, Field

from vfnb.records.errors import Error
from vfnb.records.messages import AssistantMessage, Message, Tool

FinishReason = Literal["stop", "length", "tool_calls"]


# A dataclass, like the other parts that every trace has several of: a model costs five times as much to make.
@dataclass(slots=True)
class Span:
    """A stretch of time in Unix seconds. Zero means not reached."""

    start: float = 0.0
    end: float = 0.0

    @property
    def duration(self) -> float:
        """In seconds; 0 if it has not ended."""
        return max(0.0, self.end - self.start)


class Usage(BaseModel):
    """Tokens and cost of a call. `prompt_tokens` leaves out cache reads; `completion_tokens` includes reasoning."""

    prompt_tokens: int
    completion_tokens: int
    cached_input_tokens: int | None = None
    reasoning_tokens: int | None = None
    cost: float | None = None

    @property
    def input_tokens(self) -> int:
        """All that the model read, cache reads included."""
        return self.prompt_tokens + (self.cached_input_tokens or 0)

    @property
    def output_tokens(self) -> int:
        """All that the model wrote, reasoning included: `completion_tokens`, under the name that frames use."""
        return self.completion_tokens

    @property
    def total_tokens(self) -> int:
        """`input_tokens` plus `output_tokens`."""
        return self.input_tokens + self.completion_tokens


class CacheWriteUsage(Usage):
    """A Usage on its way to being priced, with how many of its `prompt_tokens` the provider wrote to its cache."""

    written: int
    written_for_an_hour: int = 0
    """Of `written`."""


def sum_usage(usages: Iterable[Usage | None]) -> Usage | None:
    """The total. A field is None only if no item reports it, and so is the whole."""
    reported = [usage for usage in usages if usage is not None]
    if len(reported) <= 1:
        return reported[0] if reported else None
    totals: dict[str, Any] = {}
    for usage in reported:
        for name, value in usage.__dict__.items():
            if value is not None:
                totals[name] = totals.get(name, 0) + value
    return Usage(**totals)


@dataclass(slots=True)
class Spent:
    """What was paid for an episode or a run: every call that got a reply, whoever made it and whatever became of it."""

    calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cost: float | None = None
    """Of the calls that have a price."""
    unpriced: int = 0
    """Calls to an endpoint that have none."""
    reused: int = 0
    """Calls that another run's replies spared, which count in nothing above. The next two are what they once took."""
    reused_tokens: int = 0
    reused_cost: float | None = None

    @property
    def whole_cost(self) -> float:
        """NaN unless the cost is all of it."""
        return math.nan if self.unpriced or (self.calls and self.cost is None) else self.cost or 0.0

    def copy(self) -> "Spent":
        copied = Spent()
        copied.add(self)
        return copied

    def add_call(self, usage: Usage | None, *, is_billed: bool) -> None:
        self.calls += 1
        if usage:
            self.input_tokens += usage.prompt_tokens + (usage.cached_input_tokens or 0)
            self.output_tokens += usage.completion_tokens
        if usage and usage.cost is not None:
            self.cost = (self.cost or 0.0) + usage.cost
        else:
            self.unpriced += is_billed

    def add_reused(self, usage: Usage | None) -> None:
        self.reused += 1
        if usage:
            self.add(Spent(reused_tokens=usage.total_tokens, reused_cost=usage.cost))

    def add(self, other: "Spent", times: int = 1) -> None:
        self.calls += times * other.calls
        self.input_tokens += times * other.input_tokens
        self.output_tokens += times * other.output_tokens
        self.unpriced += times * other.unpriced
        self.reused += times * other.reused
        self.reused_tokens += times * other.reused_tokens
        if other.cost is not None:
            self.cost = (self.cost or 0.0) + times * other.cost
        if other.reused_cost is not None:
            self.reused_cost = (self.reused_cost or 0.0) + times * other.reused_cost


class Request(BaseModel):
    """What a model is about to be asked. A stop or an intercept gets it by asking for `request`."""

    messages: list[Message]
    tools: list[Tool] = Field(default_factory=list)
    sampling: dict[str, Any] = Field(default_factory=dict)


class Response(BaseModel):
    """What a model answered. A stop or an intercept gets it by asking for `response`."""

    message: AssistantMessage
    finish_reason: FinishReason | None = None
    usage: Usage | None = None


class ModelCall(BaseModel):
    """One exchange, failed ones included. `node` is the message that it produced."""

    node: int | None = None
    model: str | None = None
    sampling: dict[str, Any] | None = None
    endpoint: str | None = None
    finish_reason: FinishReason | None = None
    usage: Usage | None = None
    time: Span = Field(default_factory=Span)
    error: Error | None = None
