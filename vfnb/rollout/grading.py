"""The stages after the agent: the task's `finalize`, then scoring."""

import asyncio
import copy
import time
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass, field

from vfnb.models.connection import back_off
from vfnb.records.calls import sum_usage
from vfnb.records.config import RetryConfig, grant_retry
from vfnb.records.episode import Episode
from vfnb.records.errors import (
    Error,
    RolloutError,
    SandboxError,
    Stage,
    TaskError,
    capture_error,
    describe,
    note_user_error,
)
from vfnb.records.state import StateNotSaved, restore_state, save_state
from vfnb.records.task_data import TaskData, private_copy
from vfnb.records.trace import Trace, policy_fault
from vfnb.rollout.config import Role, scoring_policy, stage_seconds
from vfnb.rollout.sandbox import GradingSandbox, OnScore, SandboxPlan, blame_full_disk
from vfnb.rollout.task_setup import TaskSetup, TaskSetups
from vfnb.scoring.scorer import Scorer, forget, unfinished
from vfnb.support.concurrency import is_being_cancelled
from vfnb.support.processes import ProcessPool
from vfnb.tasks.selection import AnyTask
from vfnb.tasks.task import Task, mark_from_env


async def run_stage(
    trace: Trace,
    stage: Stage,
    seconds: float | None,
    work: Callable[[], Awaitable[object]],
    boundary: type[RolloutError],
    where: str = "",
    spent: float = 0.0,
) -> bool:
    """Time a stage, and record its failure or timeout on the trace. Returns whether it ran to its end.

    `spent` is the time that earlier parts of the same stage took.
    """
    span = getattr(trace.timing, stage)
    if not spent and not (stage == "setup" and span.start):
        span.start = time.time()
    deadline = None if seconds is None else asyncio.timeout(seconds and seconds - spent)
    try:
        if deadline is None:
            await work()
        else:
            async with deadline:
                await work()
        return True
    except (Exception, SystemExit, StateNotSaved, asyncio.CancelledError) as error:
        if isinstance(error, asyncio.CancelledError) and is_being_cancelled():
            raise
        timed_out = deadline is not None and deadline.expired()
        cause = boundary(f"timed out after {seconds:g} s") if timed_out else error
        kind = cause if isinstance(cause, RolloutError) else boundary
        trace.errors.append(capture_error(cause, boundary, where=where or (stage if timed_out else ""), stage=stage))
        trace.is_timeout |= timed_out
        trace.stop(f"{stage}_timeout" if timed_out else kind.stop_condition)
        return False
    finally:
        span.end = time.time()


async def clean_up(close: Callable[[], Awaitable[object]], what: str, warn: Callable[[str], None]) -> None:
    """A failure is only a warning: the transcripts are paid for, and are no worse for it."""
    try:
        await close()
    except Exception as error:
        note_user_error(error.__cause__ or error)
        warn(f"{what} failed: {describe(error)}")


class TaskCopy:
    """A private copy of a task's data for one rollout, so that what it changes is neither saved nor scored."""

    def __init__(self, task: AnyTask, trace: Trace) -> None:
        self._trace, self._record, self._pristine = trace, trace.task, task.data
        data = private_copy(task.data)
        self._is_needed = data is not task.data
        self.task = copy.copy(task) if self._is_needed else task
        if data is not trace.task.data:
            self._use(data)

    def renew(self) -> None:
        if self._is_needed:
            self._use(private_copy(self._pristine))

    def end(self) -> None:
        self._trace.task = self._record

    def _use(self, data: TaskData) -> None:
        self.task.data = data
        self._trace.task = self._record.model_copy(update={"data": data})


def copy_for_flow(task: AnyTask) -> AnyTask:
    """A copy of an Env's task for one episode's flow, so that nothing that it changes reaches another."""
    own = copy.copy(task)
    own.data = private_copy(task.data)
    mark_from_env(own)
    return own


@dataclass
class Retries:
    """Counts the retries of one episode, rollout or scoring against their rules."""

    _config: RetryConfig
    _used: dict[int | None, int] = field(default_factory=dict)

    async def allow_another(self, errors: list[Error]) -> bool:
        """If any of the errors may be retried, wait, mark them all as retried and return True."""
        standing = [error for error in errors if not error.retried]
        if not any(grant_retry(self._config, error, self._used) for error in standing):
            return False
        await asyncio.sleep(back_off(sum(self._used.values()), first=0.5, longest=30.0))
        for error in standing:
            error.retried = True
        return True


def abandon(episode: Episode, traces: list[Trace]) -> None:
    """Take traces off the episode, keeping count of what they used."""
    used = (usage for trace in traces for usage in (trace.usage, *trace.extra_usage))
    episode.retry_usage = sum_usage([episode.retry_usage, *used])
    episode.traces = [trace for trace in episode.traces if not any(trace is other for other in traces)]


@dataclass
class Grader:
    """Runs the hooks and the scoring of one role's rollouts."""

    role: Role
    setups: TaskSetups
    pool: ProcessPool

    async def run_hook(self, name: Stage, task_setup: TaskSetup, task: AnyTask, trace: Trace) -> bool:
        hook = task_setup.hooks.get(name)
        if hook is None:
            return True
        seconds = stage_seconds(self.role.timeout, name, task.data)
        return await run_stage(trace, name, seconds, lambda: hook.call(task, trace), TaskError, hook.label)

    async def grade(
        self,
        task_setup: TaskSetup,
        task_copy: TaskCopy,
        trace: Trace,
        plan: SandboxPlan | None,
        on_score: OnScore | None = None,
    ) -> list[str]:
        """Finalize, unless that is done, and run the signals that are due. Returns those that need a live episode."""
        task = task_copy.task
        if not trace.timing.scoring.start:
            if "finalize" in task_setup.hooks:
                # If finalize fails halfway, a later attempt must start from the state that this one had.
                trace.saved_state = save_state(trace.state)
                is_finalized = await self.run_hook("finalize", task_setup, task, trace)
                if not (is_finalized or await blame_full_disk(trace, trace.errors[-1])):
                    return []
            trace.saved_state = save_state(trace.state)
            self._note_skipping(task, trace)
        if "scoring_skipped" in trace.info:
            trace.timing.scoring.start = trace.timing.scoring.end = time.time()
            trace.rewards, trace.ok = {}, True
            return []
        task_copy.renew()
        seconds = stage_seconds(self.role.timeout, "scoring", task.data)
        is_due = task_setup.scores_in_sandbox and task_setup.scorer.is_sandbox_due(trace)
        wants_sandbox = on_score or is_due or (trace.deployment and task_setup.scorer.signals)
        if plan is None or not wants_sandbox or policy_fault(trace):
            return await task_setup.scorer.score(task, trace, self.pool, seconds)
        return await self._score_in_sandbox(
            GradingSandbox(plan, task_setup, task, trace), plan, task_setup, task, trace, on_score
        )

    async def regrade(self, task_setup: TaskSetup, task: AnyTask, trace: Trace, keys: Collection[str]) -> list[str]:
        """Run these signals again on a saved trace; see `grade`."""
        if trace.workspace and not trace.timing.scoring.start and task_setup.finalizes_in_sandbox:
            return []
        forget(trace, task_setup.scorer.with_prerequisites(trace, keys))
        if trace.errors or trace.is_timeout:
            trace.errors = [
                error for error in trace.errors if error.retried or error.stage != "finalize" or error.owner == "policy"
            ]
            trace.is_timeout = trace.stop_condition == "agent_timeout"
        trace.state = restore_state(task_setup.for_role(trace.agent.name).state_type, trace.saved_state)
        task_copy = TaskCopy(task, trace)
        plan = None
        # A fresh sandbox will do only if the agent had none, whose files would be missing from it.
        if task_setup.scores_in_sandbox and not trace.workspace:
            plan = SandboxPlan(task, self.role, is_for_agent=False)
        try:
            return await self.grade(task_setup, task_copy, trace, plan)
        finally:
            task_copy.end()

    def _note_skipping(self, task: AnyTask, trace: Trace) -> None:
        policy = scoring_policy(task.data, self.role)
        if policy.skip_on_timeout and trace.stop_condition == "agent_timeout":
            trace.info.setdefault("scoring_skipped", "skip_on_timeout")
        elif policy.skip_on_truncated and trace.is_truncated:
            trace.info.setdefault("scoring_skipped", "skip_on_truncated")

    async def _score_in_sandbox(
        self,
        box: GradingSandbox,
        plan: SandboxPlan,
        task_setup: TaskSetup,
        task: AnyTask,
        trace: Trace,
        on_score: OnScore | None,
    ) -> list[str]:
        seconds, retries = stage_seconds(self.role.timeout, "scoring", task.data), Retries(plan.scoring.retries)

        async def prepare() -> tuple[Scorer, AnyTask]:
            await box.open()
            if type(task).grading_task is Task.grading_task:
                return task_setup.scorer, task
            grader = task.grading_task(trace.deployment.workspace, scoring=plan.scoring)
            if type(grader) is not type(task):
                trace.info["graded_by"] = type(grader).__name__
            is_own = trace.task.origin != "flow"
            return (self.setups.of(grader) if is_own else self.setups.of_outsider(grader)).scorer, grader

        while True:
            try:
                offline = await task_setup.scorer.score(task, trace, self.pool, seconds, prepare)
                if not box.is_fresh and await _forfeit_to_full_disk(trace):
                    offline = await task_setup.scorer.score(task, trace, self.pool, seconds)
                if on_score and trace.ok and not policy_fault(trace):
                    await on_score(trace, trace.deployment.workspace)
            finally:
                await box.close()
            failed = unfinished(trace)
            faults = [error for error in trace.errors if error.signal and error.type == SandboxError.__name__]
            if not (box.can_try_again and await retries.allow_another(faults)):
                return offline
            forget(trace, failed)


async def _forfeit_to_full_disk(trace: Trace) -> bool:
    """If signals failed because the agent filled its disk, put that fault in the place of their errors."""
    failures = [error for error in trace.errors if error.signal and not error.retried]
    if not failures:
        return False
    fault = failures[0].model_copy(update={"signal": None})
    if not await blame_full_disk(trace, fault):
        return False
    forget(trace, unfinished(trace))
    trace.errors.append(fault)
    return True
