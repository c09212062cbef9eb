"""Scores again a trace that verifiers made. It names its scores, but not the signals behind them, and has no state."""

import functools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NoReturn

from vfnb.records.state import State, StateNotSaved
from vfnb.records.trace import INHERITED, Reward, SignalRun, Trace
from vfnb.rollout.context import RunContext
from vfnb.rollout.flows.base import SingleAgent
from vfnb.rollout.grading import TaskCopy
from vfnb.rollout.rollout import AgentTask
from vfnb.scoring.scorer import BoundSignal, forget
from vfnb.store.foreign_rows import WEIGHTS_FOLDED_IN
from vfnb.support.text import count

_CHANGED = ("rewards", "metrics", "signals", "errors", "info")


@dataclass
class Inheritance:
    """Scores verifiers' traces again, carrying over what cannot be worked out.

    `plugged` names the rewards that the source's config added. `carried` counts traces by reward.
    """

    context: RunContext
    plugged: set[str]
    carried: Counter[str]
    _left_out: Counter[str] = field(default_factory=Counter)
    _carried_metrics: Counter[str] = field(default_factory=Counter)

    def notices(self) -> Iterator[str]:
        for name, traces in self._carried_metrics.items():
            yield f"The metric {name} was not worked out again for {count(traces, 'trace')}: old values carried over."
        if self._left_out:
            yield (
                f"This Env does not give {', '.join(self._left_out)}, which the source has: left out of the total. "
                "To replace the rewards on purpose, pass rewards=."
            )

    def hide_state(self, agent_task: AgentTask, trace: Trace) -> None:
        """Any use of it raises, since a default would pass for what the rollout did."""
        state = agent_task.task_setup.for_role(trace.agent.name).state_type.model_construct()
        state.__dict__.clear()
        object.__setattr__(state, "__class__", _unknown(type(state)))
        trace.state = state

    async def rescore(self, agent_task: AgentTask, trace: Trace, *, only_missing: bool) -> None:
        self.hide_state(agent_task, trace)
        lacks_sandbox = not trace.timing.scoring.start and agent_task.task_setup.finalizes_in_sandbox
        if "scoring_skipped" in trace.info or lacks_sandbox:
            return
        scorer = agent_task.task_setup.scorer
        old = trace.model_copy(update={name: getattr(trace, name).copy() for name in _CHANGED})
        missing = {name for name, reward in old.rewards.items() if reward is None}
        mends = only_missing and bool(missing) and missing <= {bound.signal.name for bound in scorer.rewards}
        _clear(trace, old, {bound.signal.name for bound in scorer.metrics})
        spared = [bound for bound in scorer.signals.values() if mends and _old_score(old, bound) is not None]
        for bound in spared:
            trace.signals[bound.key] = SignalRun(bound.version, bound.signal.weight)
        task_copy = TaskCopy(agent_task.task, trace)
        try:
            offline = await self.context.agent_context(trace.agent.name).grader.grade(
                agent_task.task_setup, task_copy, trace, plan=None
            )
        finally:
            task_copy.end()
            trace.saved_state = None
        self._carry(agent_task, trace, old, [*spared, *(scorer.signals[key] for key in offline)], mends=mends)

    def _carry(self, agent_task: AgentTask, trace: Trace, old: Trace, idle: list[BoundSignal], *, mends: bool) -> None:
        """Give back the old scores of the signals that did not run, and those that came from something else."""
        scorer, theirs = agent_task.task_setup.scorer, trace.signals[INHERITED]
        is_its_package = type(agent_task.task).__name__ == trace.task.type != "Task"
        named = {bound.signal.name for bound in scorer.rewards} | trace.rewards.keys()
        unclaimed = [name for name in old.signals[INHERITED].rewards if name not in named]
        fresh_metrics = {name for key, run in trace.signals.items() if key != INHERITED for name in run.metrics}
        theirs.metrics = [name for name in theirs.metrics if name not in fresh_metrics]
        keeps_all = mends or self._has_other_source(agent_task, trace, old, is_its_package)
        for bound in idle:
            is_reward, name = bound.signal.kind == "reward", bound.signal.name
            # A method that gave a dict left its scores under other names.
            others = set(unclaimed) - self.plugged if is_reward else theirs.metrics
            if _old_score(old, bound) is not None:
                _excuse(trace, bound)
                self._carry_signal(trace, old, bound)
            elif is_reward and name in old.rewards:
                trace.dropped, theirs.dropped = old.dropped, old.signals[INHERITED].dropped
            elif is_its_package and bound.signal.takes_self and others:
                _excuse(trace, bound)
                keeps_all |= is_reward
                self._carried_metrics.update(() if is_reward else [name])
        is_replaced = self._is_replaced(trace)
        for name in unclaimed:
            if keeps_all or (name in self.plugged and is_its_package and not is_replaced):
                self._carry_reward(trace, name, old.rewards[name])
            elif not is_replaced:
                self._left_out[name] += 1
        if trace.timing.scoring.start:
            scorer.settle(trace)
            _restore_context(trace, old)

    def _carry_signal(self, trace: Trace, old: Trace, bound: BoundSignal) -> None:
        name = bound.signal.name
        if bound.signal.kind == "metric":
            trace.metrics[name] = old.metrics[name]
            trace.signals[INHERITED].metrics.append(name)
            self._carried_metrics[name] += 1
        elif reward := old.rewards[name]:
            weight = reward.weight if old.signals[INHERITED].version == WEIGHTS_FOLDED_IN else bound.signal.weight
            self._carry_reward(trace, name, Reward(score=reward.score, weight=weight))

    def _carry_reward(self, trace: Trace, name: str, reward: Reward | None) -> None:
        trace.rewards[name] = reward and Reward(score=reward.score, weight=reward.weight, carried_over=True)
        trace.signals[INHERITED].rewards.append(name)
        self.carried.update([name] if reward else [])

    def _is_replaced(self, trace: Trace) -> bool:
        return self.context.env_spec.replace_rewards and trace.task.origin != "flow"

    def _has_other_source(self, agent_task: AgentTask, trace: Trace, old: Trace, is_its_package: bool) -> bool:
        """Whether a reward that no signal gives comes from this Env's hooks or flow, and is not a renamed one."""
        if self._is_replaced(trace) or self.context.flow._judges_attempts:
            return False
        if not agent_task.task_setup.scorer.rewards:
            return True
        task_setup, saved_names = agent_task.task_setup, old.signals[INHERITED].rewards
        has_own_code = bool(task_setup.hooks) or type(self.context.flow) is not SingleAgent
        has_new_name = any(name not in saved_names for name in trace.rewards)
        return is_its_package and has_own_code and not has_new_name


def _old_score(old: Trace, bound: BoundSignal) -> Reward | float | None:
    return (old.rewards if bound.signal.kind == "reward" else old.metrics).get(bound.signal.name)


def _clear(trace: Trace, old: Trace, due_metrics: set[str]) -> None:
    """Take every reward off, so that none can be doubled. Other metrics stay, since a reward may read them."""
    theirs = old.signals[INHERITED]
    forget(trace, list(trace.signals))
    trace.rewards, trace.errors = {}, [error for error in trace.errors if error.retried]
    trace.metrics = {name: old.metrics[name] for name in theirs.metrics if name not in due_metrics}
    trace.signals[INHERITED] = SignalRun(theirs.version, metrics=list(trace.metrics))
    trace.is_timeout = trace.stop_condition == "agent_timeout"
    trace.info.pop("judge_calls", None)


def _excuse(trace: Trace, bound: BoundSignal) -> None:
    forget(trace, [bound.key])
    trace.signals[bound.key] = SignalRun(bound.version, bound.signal.weight)


def _restore_context(trace: Trace, old: Trace) -> None:
    """What went with the rewards that were carried over: their judges' calls, and why they are not all there."""
    theirs = trace.signals[INHERITED]
    saved_calls = old.info.get("judge_calls")
    calls = [call for call in saved_calls or () if isinstance(call, dict) and call.get("name") in theirs.rewards]
    if calls:
        trace.info["judge_calls"] = [*calls, *trace.info.get("judge_calls", ())]
    # Some releases saved no null for a reward that failed, so the others may be only a part of the total.
    is_partial = theirs.rewards and not old.ok and all(old.rewards.values())
    if is_partial or any(trace.rewards[name] is None for name in theirs.rewards):
        trace.errors += [error for error in old.errors if not error.retried]
        trace.dropped, theirs.dropped = old.dropped, old.signals[INHERITED].dropped
        trace.ok = trace.dropped is not None


@functools.lru_cache(maxsize=64)
def _unknown(kind: type[State]) -> type[State]:
    def refuse(self: State, name: str = "…", *_: Any) -> NoReturn:
        raise StateNotSaved(name)

    def __getattribute__(self: State, name: str) -> Any:
        return object.__getattribute__(self, name) if name.startswith("__") else refuse(self, name)

    uses = dict.fromkeys(["__getitem__", "__setitem__", "__setattr__", "__contains__", "__iter__"], refuse)
    return type(kind.__name__, (kind,), {**uses, "__getattribute__": __getattribute__, "__module__": kind.__module__})
