"""The stages after the agent: the task's `finalize`, then scoring."""

import asyncio
import contextlib
import copy
import time
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass, field

from vfnb.models.connection import back_off
from vfnb.models.journal import slot_journal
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
from vfnb.rollout.sandbox import NOTHING_HANDED, OnScore, SandboxPlan, blame_full_disk
from vfnb.rollout.stalls import AgentClock
from vfnb.rollout.task_setup import TaskSetup, TaskSetups
from vfnb.runtimes.artifacts import Archive, collect, restore
from vfnb.runtimes.deployment import ManagedDeployment
from vfnb.scoring.scorer import Scorer, forget, unfinished
from vfnb.support.concurrency import is_being_cancelled
from vfnb.support.processes import ProcessPool
from vfnb.tasks.selection import AnyTask
from vfnb.tasks.task import Task, mark_from_env

_ARTIFACT_BYTES = 32 * 2**20
_LEFT_OUT_LISTED = 20


async def run_stage(
    trace: Trace,
    stage: Stage,
    seconds: float | None,
    work: Callable[[], Awaitable[object]],
    boundary: type[RolloutError],
    where: str = "",
    clock: AgentClock | None = None,
) -> bool:
    """Time a stage, and record its failure or timeout on the trace. Returns whether it ran to its end.

    A stage that comes in several parts has a `clock`.
    """
    spent = clock.spent if clock else 0.0
    span = getattr(trace.timing, stage)
    if not spent and not (stage == "setup" and span.start):
        span.start = time.time()
    deadline = None if seconds is None else asyncio.timeout(seconds and seconds - spent)
    if clock:
        clock.deadline = deadline
    try:
        async with deadline or contextlib.nullcontext():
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


def abandon(episode: Episode, only: Trace | None = None) -> None:
    """Take one trace off the episode, or else all, for a retry from scratch. What they used is still counted."""
    traces = [only] if only else episode.traces
    if (journal := slot_journal.get()) and (only or journal.episode is episode):
        journal.discard(only.calls if only else None)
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
            policy = scoring_policy(task.data, self.role)
            if policy.skip_on_timeout and trace.stop_condition == "agent_timeout":
                trace.info.setdefault("scoring_skipped", "skip_on_timeout")
            elif policy.skip_on_truncated and trace.is_truncated:
                trace.info.setdefault("scoring_skipped", "skip_on_truncated")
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
        return await SandboxScoring(self, plan, task_setup, task, trace).run(seconds, on_score)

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


class SandboxScoring:
    """The scoring of one rollout in a sandbox: the agent's own, or a fresh one for each try."""

    def __init__(self, grader: Grader, plan: SandboxPlan, task_setup: TaskSetup, task: AnyTask, trace: Trace) -> None:
        self._grader = grader
        self._plan, self._task_setup, self._task, self._trace = plan, task_setup, task, trace
        self._agents: ManagedDeployment | None = trace.deployment
        self._fresh: ManagedDeployment | None = None
        self._archive: Archive | None = None
        self._is_fresh = self._agents is None or plan.scoring.mode == "isolated"

    async def run(self, seconds: float | None, on_score: OnScore | None) -> list[str]:
        scorer, trace, retries = self._task_setup.scorer, self._trace, Retries(self._plan.scoring.retries)
        while True:
            try:
                offline = await scorer.score(self._task, trace, self._grader.pool, seconds, self._prepare)
                if not self._is_fresh and await _forfeit_to_full_disk(trace):
                    offline = await scorer.score(self._task, trace, self._grader.pool, seconds)
                if on_score and trace.ok and not policy_fault(trace):
                    await on_score(trace, trace.deployment.workspace)
            finally:
                if self._fresh:
                    trace.deployment = None
                    await self._fresh.stop()
            failed = unfinished(trace)
            faults = [error for error in trace.errors if error.signal and error.type == SandboxError.__name__]
            # While the agent's files are only in its own sandbox, a second try would not start as the first did.
            if self._agents or not await retries.allow_another(faults):
                return offline
            forget(trace, failed)

    async def _prepare(self) -> tuple[Scorer, AnyTask]:
        """Get the sandbox ready for one try. Returns the task that grades in it, with its scorer."""
        plan, task, trace = self._plan, self._task, self._trace
        if self._agents:
            await self._agents.require_services()
        if self._agents and self._is_fresh:
            self._archive = await self._take_evidence(self._agents)
            self._agents = None
        if self._is_fresh:
            await self._start_afresh()
        elif trace.is_truncated:
            # An agent that was cut short may be in the middle of anything. One that finished keeps its servers.
            await trace.deployment.workspace.kill_processes()
        trace.deployment.workspace.env.update(plan.grader_variables())
        await self._hook("stage_verifier", trace)
        if self._is_fresh or plan.scoring.network:
            await trace.deployment.set_network(plan.network(for_grader=True))
        if type(task).grading_task is Task.grading_task:
            return self._task_setup.scorer, task
        grader = task.grading_task(trace.deployment.workspace, scoring=plan.scoring)
        if type(grader) is not type(task):
            trace.info["graded_by"] = type(grader).__name__
        return self._grader.setups.of(grader, is_outsider=trace.task.origin == "flow").scorer, grader

    async def _take_evidence(self, deployment: ManagedDeployment) -> Archive:
        # Nothing of the agent's may still be writing, or swapping a file for a link, while its files are read.
        await deployment.workspace.kill_processes()
        artifacts = [*(self._plan.needs.artifacts or ()), *self._plan.role.artifacts]
        archive = await collect(deployment.workspace, artifacts, self._plan.needs.artifact_max_bytes or _ARTIFACT_BYTES)
        if archive.left_out:
            self._trace.info["artifacts_left_out"] = archive.left_out[:_LEFT_OUT_LISTED]
        if not (artifacts or any(archive.packed.values()) or "finalize_services" in self._task_setup.hooks):
            self._trace.info["artifacts_warning"] = NOTHING_HANDED
        await deployment.stop_workspace()
        await self._hook("finalize_services", self._trace, targets=deployment.services)
        await deployment.stop()
        return archive

    async def _start_afresh(self) -> None:
        self._trace.deployment = self._fresh = deployment = self._plan.deployment(for_grader=True)
        await deployment.start()
        deployment.workspace.env.update(self._task.runtime_env())
        if (setup := self._task_setup.hooks.get("setup")) and setup.arguments.uses_sandbox:
            # On a blank trace, so that what it does to the state does not reach the one that is scored.
            state = self._task_setup.for_role(self._trace.agent.name).state_type()
            await self._hook("setup", Trace(task=self._trace.task, state=state, deployment=deployment))
        if self._archive:
            await restore(deployment.workspace, self._archive)

    async def _hook(self, name: str, trace: Trace, **given: object) -> None:
        if hook := self._task_setup.hooks.get(name):
            try:
                await hook.call(self._task, trace, **given)
            except RolloutError:
                raise
            except Exception as error:
                raise TaskError(f"{hook.label}: {describe(error)}") from error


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
