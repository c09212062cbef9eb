"""The sandbox in which a trace is scored: the agent's own, or a fresh one that gets only the declared artifacts."""

import errno
import os
from collections.abc import Awaitable, Callable
from typing import Any

from vfnb.agents.kits import TaskSetup
from vfnb.agents.sandboxing import SandboxPlan
from vfnb.records.errors import Error, RolloutError, SandboxError, TaskError, describe
from vfnb.records.trace import Trace
from vfnb.runtimes.artifacts import Archive, collect, restore
from vfnb.runtimes.base import Runtime
from vfnb.runtimes.deployment import Deployment
from vfnb.tasks.selection import AnyTask

OnScore = Callable[[Trace, Runtime], Awaitable[Any]]

NOTHING_HANDED = (
    "Nothing was handed to the grader: scoring is isolated, so it starts in a fresh sandbox, and no artifacts are "
    "declared. Name the agent's files, as in artifacts=[\"/app\"], on the task's SandboxData or the agent."
)

_LEFT_OUT_LISTED = 20
_LEAST_FREE_BYTES = 2**16


async def blame_full_disk(trace: Trace, error: Error) -> bool:
    """Make an error the policy's, if it came about in the agent's sandbox and that has no room left."""
    runtime: Runtime | None = trace.deployment and trace.deployment.workspace
    # A sandbox with no limit of its own shares this machine's disk, which anything may have filled.
    if error.owner != "unknown" or runtime is None or not (runtime.type == "bubblewrap" or runtime.config.disk):
        return False
    if os.strerror(errno.ENOSPC) not in error.message:
        try:
            free = await runtime.run(["stat", "-f", "-c", "%a %S %d", "/"], timeout=30)
            blocks, block_size, inodes = map(int, free.stdout.split())
        except (SandboxError, ValueError):
            return False
        if inodes and blocks * block_size >= _LEAST_FREE_BYTES:
            return False
    error.owner, error.message = "policy", f"the agent filled its sandbox's disk ({error.message})"
    return True


class GradingSandbox:
    """`task` is the attempt's own copy. Call `open` for each try, and `close` after it whatever happened."""

    def __init__(self, plan: SandboxPlan, task_setup: TaskSetup, task: AnyTask, trace: Trace) -> None:
        self._plan, self._task_setup, self._task, self._trace = plan, task_setup, task, trace
        self._agents: Deployment | None = trace.deployment
        self._fresh: Deployment | None = None
        self._archive: Archive | None = None
        self.is_fresh = self._agents is None or plan.scoring.mode == "isolated"

    @property
    def can_try_again(self) -> bool:
        return self.is_fresh and (self._agents is None or self._archive is not None)

    async def open(self) -> None:
        plan, trace = self._plan, self._trace
        if self._agents and self._archive is None:
            await self._agents._require_services()
        if self._agents and self.is_fresh and self._archive is None:
            self._archive = await self._take_evidence(self._agents)
        if self.is_fresh:
            await self._start_afresh()
        elif trace.is_truncated:
            # An agent that was cut short may be in the middle of anything. One that finished keeps its servers.
            await trace.deployment.workspace.kill_processes()
        trace.deployment.workspace.env.update(plan.grader_variables())
        await self._hook("stage_verifier", trace)
        if self.is_fresh or plan.scoring.network:
            await trace.deployment._set_network(plan.network(for_grader=True))

    async def close(self) -> None:
        fresh, self._fresh = self._fresh, None
        if fresh:
            self._trace.deployment = None
            await fresh._stop()

    async def _take_evidence(self, deployment: Deployment) -> Archive:
        # Nothing of the agent's may still be writing, or swapping a file for a link, while its files are read.
        await deployment.workspace.kill_processes()
        archive = await collect(deployment.workspace, self._plan.artifacts, self._plan.artifact_bytes)
        if archive.left_out:
            self._trace.info["artifacts_left_out"] = archive.left_out[:_LEFT_OUT_LISTED]
        if not (self._plan.artifacts or any(archive.packed.values()) or "finalize_services" in self._task_setup.hooks):
            self._trace.info["artifacts_warning"] = NOTHING_HANDED
        await deployment._stop_workspace()
        await self._hook("finalize_services", self._trace, targets=deployment.services)
        await deployment._stop()
        return archive

    async def _start_afresh(self) -> None:
        self._trace.deployment = self._fresh = deployment = self._plan.deployment(for_grader=True)
        await deployment._start()
        deployment.workspace.env.update(self._task.runtime_env())
        if (setup := self._task_setup.hooks.get("setup")) and setup.arguments.uses_sandbox:
            # On a blank trace, so that what it does to the state does not reach the one that is scored.
            state = self._task_setup.for_role(self._trace.agent.name).state_type()
            await self._hook("setup", Trace(task=self._trace.task, state=state, deployment=deployment))
        if self._archive:
            await restore(deployment.workspace, self._archive)

    async def _hook(self, name: str, trace: Trace, **given: Any) -> None:
        if hook := self._task_setup.hooks.get(name):
            try:
                await hook.call(self._task, trace, **given)
            except RolloutError:
                raise
            except Exception as error:
                raise TaskError(f"{hook.label}: {describe(error)}") from error
