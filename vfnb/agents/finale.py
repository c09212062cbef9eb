"""A flow's `finalize`. Each trace keeps the scores that it had before, so that it can be undone and run again."""

import asyncio
from collections.abc import Awaitable
from typing import Any

from vfnb.agents.flow import Flow, flow_name
from vfnb.agents.stalls import endpoint_stall
from vfnb.records.episode import Episode, settle_episode
from vfnb.records.errors import EnvError, capture_error, owned_by
from vfnb.records.score import as_score
from vfnb.records.state import StateNotSaved
from vfnb.records.task_data import own_copy
from vfnb.records.trace import OwnScores, Reward, SignalRun, Trace, running_signal
from vfnb.scoring.scorer import forget_judge_calls
from vfnb.support.fingerprint import Depth
from vfnb.support.jsonable import jsonable
from vfnb.support.loops import is_being_cancelled
from vfnb.support.threads import call_user, is_async
from vfnb.tasks.selection import AnyTask

_JUDGE_CALLS = "judge_calls"
_OWED = "finalize"
"""The missing reward that keeps a trace unscored until `finalize` has run."""


class FlowFinalizer:
    def __init__(self, flow: Flow) -> None:
        self._flow = flow
        self.version = flow._version("finalize", Depth.EVERYTHING)
        """None if the flow has no `finalize`."""

    async def run(self, task: AnyTask, episode: Episode) -> None:
        """It waits until every trace has its own scores, since it would otherwise compare missing ones."""
        if self.version is None or episode.status == "failed":
            return
        # It works on copies, so that a failure or an abandoned thread leaves no half of its scores behind.
        copies = [_scratch_copy(trace) for trace in episode.traces]
        self.withhold(episode)
        if not all(trace.ok for trace in copies):
            return
        try:
            work = self._call(task, episode.model_copy(update={"traces": list(copies), "ok": True}))
            await within(self._flow.finalize_timeout or None, work, episode)
            outcomes = [_checked_scores(trace) for trace in copies]
        except (Exception, SystemExit, StateNotSaved, asyncio.CancelledError) as error:
            is_stopped = isinstance(error, asyncio.CancelledError) and is_being_cancelled()
            cause = owned_by("outside", EnvError("the run stopped before it finished")) if is_stopped else error
            if isinstance(error, StateNotSaved):
                cause = EnvError(f"it reads state.{error}, which was not saved with the episode")
            episode.errors.append(
                capture_error(cause, EnvError, where=f"{flow_name(self._flow)}.finalize", stage="finalize")
            )
            if is_stopped:
                raise
            return
        finally:
            for trace, scratch in zip(episode.traces, copies, strict=True):
                trace.info |= {key: value for key, value in scratch.info.items() if key == _JUDGE_CALLS}
        for trace, scratch, scores in zip(episode.traces, copies, outcomes, strict=True):
            _give(trace, scores)
            _take_info(trace, scratch.info)
        episode.finalized = self.version
        settle_episode(episode)

    def withhold(self, episode: Episode) -> None:
        """Leave the episode unscored until `run`."""
        if self.version is not None and episode.status != "failed":
            for trace in episode.traces:
                trace.own_scores = _scores(trace)
                trace.rewards, trace.ok = trace.rewards | {_OWED: None}, False
        settle_episode(episode)

    def undo(self, episode: Episode) -> None:
        """Give each trace its own scores back."""
        for trace in episode.traces:
            if trace.own_scores:
                _give(trace, trace.own_scores)
                before = trace.own_scores.info or {}
                trace.info = {
                    key: value for key, value in (trace.info | before).items() if before.get(key, 0) is not None
                }
                forget_judge_calls(trace, _OWED)
                trace.own_scores = None
        episode.errors = [error for error in episode.errors if error.retried or error.stage != "finalize"]
        episode.finalized = None
        episode.is_timeout &= episode.status == "failed"

    async def _call(self, task: AnyTask, episode: Episode) -> None:
        token = running_signal.set(SignalRun(_OWED))
        try:
            result = await call_user(self._flow.finalize, is_async(self._flow.finalize), task, episode)
        finally:
            running_signal.reset(token)
        if result is not None:
            raise EnvError("what it returns is not used; give each score with trace.record_reward(name, value)")


async def within(seconds: float | None, work: Awaitable[None], episode: Episode) -> None:
    """Give a flow's work its deadline."""
    try:
        async with asyncio.timeout(seconds) as deadline:
            await work
    except TimeoutError:
        if not deadline.expired():
            raise
        episode.is_timeout = True
        unfinished = (trace for trace in episode.traces if not trace.timing.scoring.start)
        is_stalled = any(trace.calls and endpoint_stall(trace, seconds or 0) for trace in unfinished)
        raise owned_by("outside" if is_stalled else "unknown", EnvError(f"timed out after {seconds:g} s")) from None


def _scores(trace: Trace) -> OwnScores:
    return OwnScores(rewards=trace.rewards, metrics=trace.metrics, dropped=trace.dropped, ok=trace.ok)


def _give(trace: Trace, scores: OwnScores) -> None:
    trace.rewards, trace.metrics, trace.dropped, trace.ok = scores.rewards, scores.metrics, scores.dropped, scores.ok


def _scratch_copy(trace: Trace) -> Trace:
    rewards = {name: reward and reward.model_copy() for name, reward in trace.rewards.items()}
    return trace.model_copy(update={"rewards": rewards, "metrics": dict(trace.metrics), "info": own_copy(trace.info)})


def _take_info(trace: Trace, info: dict[str, Any]) -> None:
    keys = (trace.info | info).keys() - {_JUDGE_CALLS}
    old = {key: jsonable(trace.info.get(key)) for key in keys}
    if trace.own_scores:
        trace.own_scores.info = {key: old[key] for key in keys if old[key] != jsonable(info.get(key))} or None
    trace.info = info


def _checked_scores(trace: Trace) -> OwnScores:
    for name, reward in trace.rewards.items():
        if reward is not None and not isinstance(reward, Reward):
            raise EnvError(f"trace.rewards[{name!r}] was set by hand; use trace.record_reward({name!r}, value)")
        if reward:
            reward.score, reward.weight = as_score(reward.score), as_score(reward.weight)
    return _scores(trace)
