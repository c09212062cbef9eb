"""The record of one rollout: one agent's attempt at one task, with its scores."""

import math
import numbers
import os
import random
import time
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BaseModel, Field, PlainSerializer, computed_field

from vfnb.records.calls import ModelCall, Span, Usage, sum_usage
from vfnb.records.errors import ConfigError, Error, Stage, TaskError, savable
from vfnb.records.graph import Branch, MessageNode, find_child, path_to
from vfnb.records.messages import AssistantMessage, Message, Tool, ToolCall, ToolMessage
from vfnb.records.state import SavedState, State
from vfnb.records.task_data import TraceTask
from vfnb.support.jsonable import jsonable
from vfnb.support.notebook import Shown
from vfnb.support.text import count, one_line

Status = Literal["scored", "unscored", "failed", "dropped"]
STATUSES: tuple[Status, ...] = get_args(Status)
INHERITED = "verifiers"
"""The key in `signals` for scores that verifiers gave, whose signals are not known."""
SCANS = "scans"
"""The key in `info` for the metrics that scans added, each with its `question` and `reason`."""
TIMED_STAGES: tuple[Stage, ...] = ("setup", "agent", "finalize", "scoring")
LIMITS = ("max_turns", "max_input_tokens", "max_output_tokens", "max_total_tokens", "max_turn_tokens")
"""An agent's settings of these names are also the stop conditions of reaching them."""
TRUNCATING_STOPS = frozenset({"agent_timeout", "compaction_failed", "context_length", "reply_too_long", *LIMITS})


class Score(float):
    """A score that says why. A reward or metric may return it, and `run.rewards` shows its `reason`.

    It is a float, so it compares and adds as one. Arithmetic gives a plain float, without the reason.

    >>> def brief(reply): return vf.Score(len(reply) < 400, f"{len(reply)} characters")
    """

    __slots__ = ("reason",)
    reason: str

    def __new__(cls, value: float, reason: str) -> Self:
        score = super().__new__(cls, as_score(value))
        score.reason = str(reason)
        return score

    @property
    def value(self) -> float:
        """The number alone."""
        return float(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Score, (self.value, self.reason)

    def __str__(self) -> str:
        return str(self.value)

    def __repr__(self) -> str:
        return f"Score({self.value}, {self.reason!r})"


class Forfeit(TaskError):
    """Raised where the policy's own work defeats a signal. A reward gets `score`, and a penalty is left missing."""

    def __init__(self, reason: str, lowest: float = 0.0) -> None:
        super().__init__(reason)
        self.score = Score(lowest, reason)


def reason_of(value: object) -> str | None:
    return savable(value.reason) if isinstance(value, Score) else None


def as_score(value: Any) -> float:
    """A number or bool as a finite float. Anything else raises, numeric text included."""
    if type(value) not in (float, int, bool):
        if getattr(value, "shape", None) == () and hasattr(value, "item"):
            value = value.item()
        if not isinstance(value, numbers.Number) or isinstance(value, complex):
            raise TypeError(f"a score must be a number or a bool, not {one_line(repr(value), 60)}")
    score = float(value)
    # Beyond this a weighted sum or a variance could overflow, and a row with an infinite reward cannot be saved.
    if not -1e100 <= score <= 1e100:
        raise ValueError(f"a score must be {'within ±1e100' if math.isfinite(score) else 'finite'}, not {score}")
    return score


def checked_number(value: Any, name: str, example: float) -> float:
    """An argument as a finite number. Raises ConfigError for anything else."""
    try:
        return as_score(value)
    except (TypeError, ValueError):
        raise ConfigError(f"{name} must be a number, such as {example}, not {value!r}.") from None


# A generator of its own, which a user's `random.seed` cannot make repeat. os.urandom costs a system call for each id.
_ids = random.Random()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_ids.seed)


def new_id() -> str:
    return _ids.randbytes(16).hex()


class Reward(BaseModel):
    """One named score and its weight in the total."""

    score: float = Field(allow_inf_nan=False)
    weight: float = Field(default=1.0, allow_inf_nan=False)
    reason: str | None = None
    """Why, if the reward returned a `vf.Score`."""
    carried_over: bool | None = None
    """True when a replay kept this score because it could not be worked out again."""

    @property
    def value(self) -> float:
        """What it adds to the total: the score times the weight."""
        return self.score * self.weight


@dataclass(slots=True)
class SignalRun:
    """Which version of a signal ran on a trace and what it left there, so that a resume can redo just that."""

    version: str
    weight: float = 1.0
    rewards: list[str] = field(default_factory=list)
    metrics: list[str] = field(default_factory=list)
    dropped: bool | None = None
    reasons: dict[str, str] | None = None
    """Those of its metrics. A reward holds its own."""
    inputs: str | None = None
    """For a reward that read a metric or what one wrote: the version of the metrics, taken together."""
    seconds: float | None = None
    """How long it took, apart from waiting for judges. A resume checks a quick one by running it again."""
    wrote_state: bool | None = None
    """For a metric that could: whether the metrics changed the trace's `state` or `info`."""

    def note_reason(self, metric: str, value: object) -> None:
        if reason := reason_of(value):
            self.reasons = (self.reasons or {}) | {metric: reason}


class EarlierScores(BaseModel):
    """What an earlier version of a signal gave. They count for nothing, unless that version comes back."""

    run: SignalRun
    rewards: dict[str, Reward | None]
    metrics: dict[str, float | None]
    dropped: str | None = None


class OwnScores(BaseModel):
    """A trace's scores as they stood before the flow's `finalize`, so that it can be run again."""

    rewards: dict[str, Reward | None]
    metrics: dict[str, float | None]
    dropped: str | None = None
    ok: bool
    info: dict[str, Any] | None = None
    """What was under each key of `info` that it changed; None where there was nothing."""


class Rewrite(BaseModel):
    """An intercept changed the message at `node`, or the tool call that it answers."""

    handler: str
    node: int
    blocked: bool | None = None
    """True when the tool was not run."""
    ran: ToolCall | None = None
    """What was run in place of the model's call."""
    original: AssistantMessage | None = None
    """What the model had said."""


running_signal: ContextVar[SignalRun | None] = ContextVar("running_signal", default=None)
scores_read: ContextVar[set[str] | None] = ContextVar("scores_read", default=None)
"""Where WatchedScores report a read by the flow or the signal that is running."""


def _reporting(method: Any) -> Any:
    def read(self: "WatchedScores", *arguments: Any) -> Any:
        if (kinds := scores_read.get()) is not None:
            kinds.add(self.kind)
        return method(self, *arguments)

    return read


class WatchedScores(dict[str, Any]):
    """A trace's `rewards` or `metrics` that report being read, so that a resume knows what depended on them."""

    def __init__(self, kind: Literal["rewards", "metrics"], scores: dict[str, Any]) -> None:
        super().__init__(dict.items(scores))
        self.kind = kind

    __getitem__, __contains__, __iter__, __or__, __repr__ = map(
        _reporting, (dict.__getitem__, dict.__contains__, dict.__iter__, dict.__or__, dict.__repr__)
    )
    get, values, items, copy = map(_reporting, (dict.get, dict.values, dict.items, dict.copy))

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self.copy(),)


def unwatched(scores: dict[str, Any]) -> dict[str, Any]:
    return dict(dict.items(scores))


@dataclass(slots=True)
class Timing:
    """When the trace began, and the span of each stage."""

    start: float = 0.0
    setup: Span = field(default_factory=Span)
    agent: Span = field(default_factory=Span)
    finalize: Span = field(default_factory=Span)
    scoring: Span = field(default_factory=Span)


class TraceAgent(BaseModel):
    """Who made a trace: the role, and its settings as they were resolved."""

    config: dict[str, Any] = Field(default_factory=dict)
    name: str = "agent"
    trainable: bool = True
    model_digest: str | None = None
    """Of all that makes its model the one that it is, by which its replies are reused."""


class Trace(Shown, BaseModel):
    """One agent's attempt at one task. A reward, hook or tool gets it by asking for `trace`.

    `messages` is the conversation and `last_reply` its answer. `status` and `reward` say how it went; `rewards`,
    `metrics`, `stop_condition` and `errors` say why. `calls` has each model call, and `info` takes notes of your own.

    >>> trace = run[0].traces[0]
    >>> trace.reward, trace.rewards["correct"].score, trace.last_reply
    """

    version: int = 1
    id: str = Field(default_factory=new_id)
    task: TraceTask
    agent: TraceAgent = Field(default_factory=TraceAgent)
    tools: list[Tool] = Field(default_factory=list)
    nodes: list[MessageNode] = Field(default_factory=list)
    calls: list[ModelCall] = Field(default_factory=list)
    rewards: dict[str, Reward | None] = Field(default_factory=dict)
    """None marks a reward that was expected and not produced."""
    metrics: dict[str, float | None] = Field(default_factory=dict)
    signals: dict[str, SignalRun] = Field(default_factory=dict)
    earlier_scores: dict[str, EarlierScores] | None = None
    own_scores: OwnScores | None = None
    request_rewrites: list[Rewrite] = Field(default_factory=list)
    response_rewrites: list[Rewrite] = Field(default_factory=list)
    info: Annotated[dict[str, Any], PlainSerializer(lambda info: info and jsonable(info))] = Field(default_factory=dict)
    """Free notes, saved as their nearest JSON."""
    state: State = Field(default_factory=State, exclude=True)
    deployment: Any = Field(default=None, exclude=True)
    """Its sandboxes, while it has any."""
    saved_state: SavedState | None = None
    final_state: SavedState | None = None
    """The state as the flow left it, where that is not as scoring found it."""
    extra_usage: list[Usage] = Field(default_factory=list)
    """Calls made for scoring, which the token counts leave out."""
    root_reply: str | None = None
    """The main agent's answer, where sub-agents share the trace."""
    mm_token_type_id_map: dict[str, int] | None = None
    """Which token ids stand for an image or a video, in a trace that verifiers made."""
    workspace: str | None = None
    """The type of the sandbox that the agent worked in. What was in it cannot be scored again."""
    is_completed: bool = False
    ok: bool = False
    stop_condition: str | None = None
    is_timeout: bool = False
    errors: list[Error] = Field(default_factory=list)
    """Oldest first, retried attempts included: judge success by `status`, not by this being empty."""
    tool_errors: list[Error] | None = None
    """One for each tool call that gave an error, whoever was at fault. None in a record that does not keep them."""
    dropped: str | None = None
    timing: Timing = Field(default_factory=Timing)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def status(self) -> Status:
        """`scored`, `unscored` (transcript whole, score missing), `failed` (no whole transcript) or `dropped`."""
        if self.dropped is not None:
            return "dropped"
        if self.ok:
            # Past WatchedScores, since knowing that a score is there is not reading it.
            is_whole = self.rewards and all(dict.values(self.rewards)) and "scoring_skipped" not in self.info
            return "scored" if is_whole else "unscored"
        return "unscored" if has_whole_transcript(self) else "failed"

    @computed_field  # type: ignore[prop-decorator]
    @property
    def reward(self) -> float:
        """The weighted sum of the rewards; NaN unless the trace is scored."""
        total = math.fsum([reward.score * reward.weight for reward in self.rewards.values() if reward])
        return total if self.status == "scored" else math.nan

    @computed_field  # type: ignore[prop-decorator]
    @property
    def is_truncated(self) -> bool:
        """Whether a limit ended the attempt, or cut its last reply."""
        if self.stop_condition in TRUNCATING_STOPS:
            return True
        for call in reversed(self.calls):
            if call.node is not None:
                return call.finish_reason == "length"
        return False

    @property
    def messages(self) -> list[Message]:
        """The conversation on the last branch."""
        return [self.nodes[i].message for i in path_to(self.nodes, len(self.nodes) - 1)] if self.nodes else []

    @property
    def all_messages(self) -> list[Message]:
        """Every message in the order that it came, those from before a compaction included."""
        return [node.message for node in self.nodes if node.copy_of is None]

    @property
    def branches(self) -> list[Branch]:
        """Each conversation. There are several after a compaction, or where a program edited its history."""
        parents = {node.parent for node in self.nodes}
        call_at = {call.node: call for call in self.calls}
        paths = (path_to(self.nodes, index) for index in range(len(self.nodes)) if index not in parents)
        return [Branch([self.nodes[i] for i in path], [call_at[i] for i in path if i in call_at]) for path in paths]

    @property
    def assistant_messages(self) -> list[AssistantMessage]:
        """What the model wrote, leaving out compaction's summaries and assistant text that the prompt supplied."""
        written = (node.message for node in self.nodes if node.sampled and not node.is_summary)
        return [message for message in written if isinstance(message, AssistantMessage)]

    @property
    def tool_messages(self) -> list[ToolMessage]:
        """The results of tool calls, on every branch, in the order that they came."""
        return [node.message for node in self.nodes if isinstance(node.message, ToolMessage) and node.copy_of is None]

    @property
    def is_quantized(self) -> bool:
        """Whether any of its tokens are known to come from quantised weights."""
        return any(node.is_quantized for node in self.nodes)

    @property
    def last_reply(self) -> str:
        """The text of the model's last message, stripped; empty if there is none."""
        if self.root_reply is not None:
            return self.root_reply.strip()
        for node in reversed(self.nodes):
            if node.sampled and not node.is_summary:
                return node.message.text.strip()
        return ""

    @property
    def num_turns(self) -> int:
        """How many replies the model wrote, compaction's summaries included."""
        return sum(node.sampled for node in self.nodes)

    @property
    def usage(self) -> Usage | None:
        """Tokens and cost as billed, summed over the calls; None if the model reported none."""
        return sum_usage(call.usage for call in self.calls)

    @property
    def num_input_tokens(self) -> int:
        """Tokens that the model was given, counting history once and not again with each turn."""
        new_input: dict[int | None, int] = {}
        for branch in self.branches:
            before = 0
            for call in branch.calls:
                if call.usage:
                    new_input[call.node] = max(0, call.usage.input_tokens - before)
                    before = call.usage.total_tokens
        return sum(new_input.values())

    @property
    def num_output_tokens(self) -> int:
        """Tokens that the model wrote, reasoning included; 0 if it reported none."""
        return sum(call.usage.completion_tokens for call in self.calls if call.usage)

    @property
    def num_total_tokens(self) -> int:
        """`num_input_tokens` plus `num_output_tokens`. `usage` has what was billed."""
        return self.num_input_tokens + self.num_output_tokens

    @property
    def last_error(self) -> Error | None:
        """The latest of `errors`, even if a retry made it good; None if there are none."""
        return self.errors[-1] if self.errors else None

    @property
    def has_error(self) -> bool:
        """`not ok`: the attempt failed, a reward is missing, or scoring has not ended yet."""
        return not self.ok

    @property
    def is_dropped(self) -> bool:
        """Whether `drop` was called. The reason is in `dropped`."""
        return self.dropped is not None

    @property
    def num_branches(self) -> int:
        """How many `branches` there are."""
        return len(self.branches)

    @property
    def last_message(self) -> Message:
        """The latest message, of any role. Raises ValueError if there is none."""
        if not self.nodes:
            raise ValueError("This trace has no messages.")
        return self.nodes[-1].message

    @property
    def transcript(self) -> str:
        """The last branch as plain text, without reasoning."""
        return "\n\n".join(map(_as_block, self.messages))

    def record_reward(self, name: str, value: float, weight: float = 1.0) -> None:
        """Add a reward from a hook or a flow, or replace one that they added. `value` is a finite number or a bool."""
        signal = running_signal.get()
        if signal is None and any(name in run.rewards for run in self.signals.values()):
            raise ValueError(f"{name!r} is a reward's own score, which a replay would put back. Use another name.")
        self.rewards[str(name)] = Reward(score=as_score(value), weight=weight, reason=reason_of(value))
        if signal:
            signal.rewards.append(str(name))

    def record_metric(self, name: str, value: float) -> None:
        """Add a metric from a hook, a tool or a signal."""
        self.metrics[str(name)] = as_score(value)
        if signal := running_signal.get():
            signal.metrics.append(str(name))
            signal.note_reason(str(name), value)

    def record_metrics(self, metrics: Mapping[str, float]) -> None:
        """`record_metric` for each name and value."""
        for name, value in metrics.items():
            self.record_metric(name, value)

    def stop(self, condition: str, override: bool = False) -> None:
        """End the attempt before its next model call. The first condition stands, unless `override`."""
        if override or self.stop_condition is None:
            self.stop_condition = str(condition)

    def drop(self, reason: str) -> None:
        """Leave this trace out of every mean."""
        self.dropped = str(reason)
        if signal := running_signal.get():
            signal.dropped = True

    def __class_getitem__(cls, _: Any) -> Any:
        """verifiers' authors annotate with `Trace[Data, State]`."""
        return cls

    def __repr__(self) -> str:
        outcome = f"reward {self.reward:.4g}" if self.status == "scored" else self.status
        return f"<Trace {self.agent.name}: {outcome}, {count(self.num_turns, 'turn')}, '{one_line(self.last_reply)}'>"


def add_message(trace: Trace, message: Message, *, sampled: bool = False, parent: int | None = None) -> int:
    """Add a message after `parent`, or else to the end of the last branch. Returns its node."""
    if parent is None and trace.nodes:
        parent = len(trace.nodes) - 1
    trace.nodes.append(MessageNode(parent=parent, message=message, sampled=sampled, timestamp=time.time()))
    return len(trace.nodes) - 1


def add_history(trace: Trace, messages: Sequence[Message], tools: Sequence[Tool] = ()) -> int | None:
    """Put a conversation in the graph, forking where it differs from what is there. Returns its last node."""
    parent: int | None = None
    root_tools = list(tools) or None
    originals = {i: n.copy_of for i, n in enumerate(trace.nodes) if n.__pydantic_extra__ and n.copy_of is not None}
    for message in messages:
        child = find_child(trace.nodes, parent, originals, message, root_tools)
        if child is None:
            child = len(trace.nodes)
            node_tools = root_tools if parent is None else None
            trace.nodes.append(MessageNode(parent=parent, message=message, timestamp=time.time(), tools=node_tools))
        parent = child
    return parent


def policy_fault(trace: Trace) -> Error | None:
    """What the policy did that keeps rewards from being worked out."""
    return next((error for error in trace.errors if error.owner == "policy" and not error.retried), None)


def has_whole_transcript(trace: Trace) -> bool:
    return trace.ok or bool(trace.timing.finalize.start or trace.timing.scoring.start)


def _as_block(message: Message) -> str:
    name = f" {message.name}" if isinstance(message, ToolMessage) and message.name else ""
    calls = message.tool_calls or () if isinstance(message, AssistantMessage) else ()
    asked = (f"[tool_call {call.name}({call.arguments})]" for call in calls)
    return "\n".join(filter(None, [f"[{message.role}{name}]", message.text, *asked]))
