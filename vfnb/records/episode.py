"""Everything that one rollout of one task produced."""

import json
import math
from typing import Any, NamedTuple

from pydantic import BaseModel, Field, computed_field

from vfnb.records.calls import Spent, Usage, sum_usage
from vfnb.records.errors import Error, Owner, owner_of_missing_score
from vfnb.records.replies import SavedReply
from vfnb.records.task_data import TraceTask
from vfnb.records.trace import Status, Trace, has_whole_transcript, new_id
from vfnb.support.jsonable import jsonable
from vfnb.support.notebook import Shown
from vfnb.support.text import one_line


class Slot(NamedTuple):
    """The place that one episode fills in a run. Identical tasks differ by `occurrence`."""

    hash: str
    occurrence: int
    rollout: int
    repeat: int = 0


class EnvRef(BaseModel):
    """The Env that made an episode. `id` is its name."""

    id: str = ""


class RunRef(BaseModel):
    """The run that an episode was written to."""

    type: str = "eval"
    id: str
    name: str | None = None
    source_row: str | None = None
    """In a scan, a digest of the row that was scanned."""
    script: str | None = None
    """In an audit, a digest of the turns that were played."""


class Episode(Shown, BaseModel):
    """One rollout of one task, as `run[i]` gives it. `traces` has one for each attempt by an agent.

    `reward` is NaN unless `status` is `scored`; `last_error` then gives the cause, if something failed.

    >>> episode = run[0]
    >>> episode.reward, episode.task.data.prompt, episode.traces[0].last_reply
    """

    id: str = Field(default_factory=new_id)
    env: EnvRef = Field(default_factory=EnvRef)
    run: RunRef | None = None
    task: TraceTask
    occurrence: int = 0
    """Tells identical tasks apart: 0 for the first of them."""
    rollout: int = 0
    repeat: int | None = None
    """Which scoring of the rollout this is, in a replay with `repeats`."""
    fields: dict[str, Any] | None = None
    """Columns that differ between a task's rollouts, in an import or an audit. Frames show them beside the task's."""
    headline: str | None = None
    """The role whose reward is the episode's. None means the mean over the trainable traces."""
    ok: bool = False
    is_timeout: bool = False
    errors: list[Error] = Field(default_factory=list)
    """Failures of the flow, and those of earlier attempts. A trace's failure is on the trace."""
    retry_usage: Usage | None = None
    """What abandoned attempts used."""
    spent: Spent | None = None
    """What its run has paid for this slot, in every start. None in an episode that no run counted."""
    other_replies: list[SavedReply] | None = None
    """Replies that were paid for and that no trace holds, such as those of a judge that was since edited."""
    traces: list[Trace] = Field(default_factory=list)
    """In the order in which they began."""
    finalized: str | None = None
    """The version of the flow's `finalize` that the scores come from."""
    flow_touched: list[str] | None = None
    """What the flow's `run` did after scoring: read `rewards` or `metrics`, set `weights` or `trainable`."""
    flow_is_running: bool = Field(default=False, exclude=True)
    """True only in a live episode whose flow may yet add to it. It is not saved."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def status(self) -> Status:
        """`scored`, `unscored` (transcript whole, score missing), `failed` (no whole transcript) or `dropped`."""
        if not self.ok and _has_failed(self):
            return "failed"
        if len(self.traces) == 1 and self.headline is None:
            return self.traces[0].status
        statuses = {trace.status for trace in self.counted_traces}
        if statuses == {"dropped"}:
            return "dropped"
        return "scored" if statuses - {"dropped"} == {"scored"} else "unscored"

    @computed_field  # type: ignore[prop-decorator]
    @property
    def reward(self) -> float:
        """The headline role's reward, else the mean over the trainable traces; NaN unless scored."""
        if self.ok and len(self.traces) == 1 and self.headline is None:
            return self.traces[0].reward
        rewards = [trace.reward for trace in self.counted_traces if trace.dropped is None]
        return math.fsum(rewards) / len(rewards) if rewards and (self.ok or not _has_failed(self)) else math.nan

    @property
    def counted_traces(self) -> list[Trace]:
        """The traces that make up the episode's reward."""
        if self.headline is not None:
            return [trace for trace in self.traces if trace.agent.name == self.headline]
        return [trace for trace in self.traces if trace.agent.trainable] or self.traces

    @property
    def by_agent(self) -> dict[str, list[Trace]]:
        """Each role's traces."""
        roles: dict[str, list[Trace]] = {}
        for trace in self.traces:
            roles.setdefault(trace.agent.name, []).append(trace)
        return roles

    @property
    def usage(self) -> Usage | None:
        """What its calls were billed, scoring and abandoned attempts included, whichever run paid."""
        calls = [call.usage for trace in self.traces for call in trace.calls]
        return sum_usage([*calls, *(usage for trace in self.traces for usage in trace.extra_usage), self.retry_usage])

    @property
    def num_turns(self) -> int:
        """The model replies of all its traces."""
        return sum(trace.num_turns for trace in self.traces)

    @property
    def num_input_tokens(self) -> int:
        """Summed over its traces, each of which counts its history once. `usage` has what was billed."""
        return sum(trace.num_input_tokens for trace in self.traces)

    @property
    def num_output_tokens(self) -> int:
        """Summed over its traces, without judges and abandoned attempts."""
        return sum(trace.num_output_tokens for trace in self.traces)

    @property
    def num_total_tokens(self) -> int:
        """`num_input_tokens` plus `num_output_tokens`."""
        return self.num_input_tokens + self.num_output_tokens

    @property
    def last_error(self) -> Error | None:
        """The last failure that no retry made good."""
        errors = [*(error for trace in self.traces for error in trace.errors), *self.errors]
        return next((error for error in reversed(errors) if not error.retried), None)

    def __class_getitem__(cls, _: Any) -> Any:
        """verifiers' authors annotate with `Episode[Data, State]`."""
        return cls

    def __repr__(self) -> str:
        outcome = f"reward {self.reward:.4g}" if self.status == "scored" else self.status
        error, counted = self.last_error, self.counted_traces
        detail = str(error) if error else counted[-1].last_reply if counted else ""
        repeat = "" if self.repeat is None else f" repeat {self.repeat}"
        return f"<Episode task {self.task.data.idx} rollout {self.rollout}{repeat}: {outcome}, '{one_line(detail)}'>"


def settle_episode(episode: Episode) -> None:
    episode.ok = bool(episode.traces) and all(trace.ok for trace in episode.traces) and not _flow_failed(episode)


def _has_failed(episode: Episode) -> bool:
    return not episode.traces or _flow_failed(episode) or any(trace.status == "failed" for trace in episode.traces)


def _flow_failed(episode: Episode) -> bool:
    return any(not error.retried and error.stage != "finalize" for error in episode.errors)


def fault_owner(episode: Episode) -> Owner | None:
    """Whose fault it is that a transcript or a score is missing; None if none is, or nothing went wrong."""
    errors = [*episode.errors, *(error for trace in episode.traces if trace.dropped is None for error in trace.errors)]
    return owner_of_missing_score(map(vars, errors), has_failed=episode.status == "failed")


def awaits_only_scoring(episode: Episode) -> bool:
    return (
        not episode.flow_is_running
        and bool(episode.traces)
        and all(has_whole_transcript(item) for item in episode.traces)
    )


def to_row(episode: Episode) -> bytes:
    """One line of `traces.jsonl`."""
    try:
        return episode.__pydantic_serializer__.to_json(episode, exclude_none=True, warnings=False) + b"\n"
    except ValueError:
        # Lone surrogates, or an object that user code put where text belongs.
        plain = jsonable(episode.model_dump(exclude_none=True, warnings=False))
        return json.dumps(plain, ensure_ascii=False, separators=(",", ":")).encode() + b"\n"


def slot_of(episode: Episode) -> Slot:
    return Slot(episode.task.hash or "", episode.occurrence, episode.rollout, episode.repeat or 0)
