"""A rollout: one agent's attempt at one task, from its setup to its scores."""

import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from vfnb.models.connection import ReplyTooLong
from vfnb.records.errors import Error, HarnessError, RolloutError, SandboxError, ToolsetError
from vfnb.records.messages import Message
from vfnb.records.task_data import TraceTask, opening_messages
from vfnb.records.trace import Timing, Trace, TraceAgent, add_history
from vfnb.rollout.config import stage_seconds
from vfnb.rollout.context import AgentContext
from vfnb.rollout.fork import SavedTrace
from vfnb.rollout.grading import TaskCopy, clean_up, run_stage
from vfnb.rollout.harnesses.chat import HarnessSession
from vfnb.rollout.sandbox import OnScore, SandboxPlan, blame_full_disk
from vfnb.rollout.stalls import AgentClock, endpoint_stall, tool_stall
from vfnb.rollout.task_setup import TaskSetup
from vfnb.runtimes.base import Runtime
from vfnb.runtimes.deployment import ManagedDeployment
from vfnb.tasks.selection import AnyTask
from vfnb.tools.toolbox import ToolSession, standing_outage


@dataclass(slots=True)
class AgentTask:
    """A task as a flow gave it to an agent: with the setup that applies to it, and its record on the trace."""

    task: AnyTask
    task_setup: TaskSetup
    record: TraceTask


@dataclass(slots=True)
class RolloutOptions:
    """What a flow or a check may ask of one attempt."""

    runtime: Runtime | None = None
    """A sandbox to borrow, which is left running."""
    on_score: OnScore | None = None
    needs_sandbox: bool = False
    is_interaction: bool = False


class Rollout:
    """One agent's attempt at one task, which it records as `trace`.

    Call `set_up`, then `advance` any number of times, then `finish`, and whatever happened, `release`.
    `earlier` are the errors of the attempts that this one retries.
    """

    def __init__(
        self,
        agent: AgentContext,
        agent_task: AgentTask,
        record: TraceAgent,
        earlier: list[Error],
        options: RolloutOptions,
    ) -> None:
        self.agent = agent
        self.forked_from: SavedTrace | None = None
        self.has_failed = False
        self.task_setup = agent_task.task_setup
        self._role_setup = agent_task.task_setup.for_role(record.name)
        self.adapter = self._role_setup.adapter
        self._data = agent_task.task.data
        self.options = options
        # Plain functions are ready. Toolsets and servers are open from `set_up` until the agent has finished.
        self.tools = self._role_setup.toolbox.tool_session or ToolSession(())
        self.trace = Trace(
            task=agent_task.record,
            agent=record,
            tools=self.tools.definitions,
            state=self._role_setup.state_type(),
            errors=earlier,
            tool_errors=[],
            timing=Timing(start=time.time()),
        )
        self._task_copy = TaskCopy(agent_task.task, self.trace)
        self.task = self._task_copy.task
        self._plan: SandboxPlan | None = None
        for_agent = options.needs_sandbox or options.runtime is not None or self._role_setup.needs_sandbox
        if for_agent or options.on_score or self.task_setup.scores_in_sandbox:
            self._plan = SandboxPlan(self.task, agent.role, is_for_agent=for_agent)
        self._deployment: ManagedDeployment | None = None
        self._session: HarnessSession | None = None
        self.clean_ups: list[tuple[Callable[[], Awaitable[object]], str]] = []
        """What closes each thing that is open, and its name in a warning. They run last to first, before finalize."""
        self.clock = AgentClock()

    def opening(self, *, with_prompt: bool = True) -> list[Message]:
        own = self.agent.role.system_prompt
        data = self._data if with_prompt else self._data.model_copy(update={"prompt": None})
        return opening_messages(data, self.task_setup.system_prompt if own is None else own)

    async def set_up(self) -> bool:
        """Start the sandbox, run the task's `setup` and then the harness's, and open the tools."""
        if self._plan and (warning := self._plan.ignored_columns()):
            self.agent.warn(warning)
        plan = self._plan if self._plan and self._plan.is_for_agent else None
        self.has_failed = not (
            (plan is None or await self._setup_step(lambda: self._start_sandbox(plan), SandboxError))
            and await self.agent.grader.run_hook("setup", self.task_setup, self.task, self.trace)
            and (plan is None or await self._setup_step(lambda: self._set_up_harness(plan), HarnessError))
            and (self._role_setup.toolbox.tool_session or await self._setup_step(self._open_tools, ToolsetError))
        )
        return not self.has_failed

    async def advance(self, messages: list[Message]) -> None:
        """Let the agent work until it has replied. The clock runs only meanwhile."""
        trace, began = self.trace, time.perf_counter()
        seconds = stage_seconds(self.agent.role.timeout, "agent", self._data)
        if not await run_stage(trace, "agent", seconds, lambda: self._say(messages), HarnessError, clock=self.clock):
            await self._take_failure(trace.errors[-1], seconds)
        self.clock.spent += time.perf_counter() - began

    async def finish(self, condition: str) -> None:
        """End the agent's work and score it. `condition` is why it ended, unless something stopped it before."""
        await self._clean_up()
        if not self.has_failed and self.trace.tool_errors and (outage := standing_outage(self.trace)):
            self.has_failed = True
            self.trace.errors.append(outage)
            self.trace.stop("toolset_error", override=True)
        if self.has_failed:
            return
        self.trace.stop(condition)
        await self.agent.grader.grade(self.task_setup, self._task_copy, self.trace, self._plan, self.options.on_score)
        if self._plan and (warning := self.trace.info.get("artifacts_warning")):
            self.agent.warn(warning)

    async def release(self) -> None:
        self._task_copy.end()
        self.trace.is_completed = True
        try:
            await self._clean_up()
        finally:
            if self._deployment:
                self.trace.deployment = None
                await self._deployment.stop()

    async def _take_failure(self, error: Error, seconds: float | None) -> None:
        """Decide whether what ended the agent's stage fails the attempt, or is the policy's to be scored for."""
        trace = self.trace
        if trace.stop_condition == "agent_timeout" and seconds:
            stall = endpoint_stall(trace, seconds)
            stall = stall or tool_stall(trace, seconds, self.tools.waits_on_backend)
            if stall is None:
                # Running out of time is a limit like any other.
                trace.errors.pop()
                return
            error.message, error.owner = f"{error.message}: {stall}", "outside"
        elif trace.stop_condition == ReplyTooLong.stop_condition and trace.agent.trainable:
            error.owner = "policy"
            return
        elif not trace.num_turns:
            error.owner = "outside"
        elif await blame_full_disk(trace, error):
            return
        self.has_failed = True

    async def _setup_step(self, work: Callable[[], Awaitable[None]], boundary: type[RolloutError]) -> bool:
        seconds = stage_seconds(self.agent.role.timeout, "setup", self._data)
        return await run_stage(self.trace, "setup", seconds, work, boundary)

    async def _start_sandbox(self, plan: SandboxPlan) -> None:
        if self.options.runtime:
            deployment = ManagedDeployment.borrowing(self.options.runtime)
        else:
            plan.check()
            deployment = plan.deployment(for_grader=False)
        self.trace.deployment = self._deployment = deployment
        await deployment.start()
        self.trace.workspace = deployment.workspace.type
        deployment.workspace.env.update(self.task.runtime_env())

    async def _set_up_harness(self, plan: SandboxPlan) -> None:
        await self.adapter.set_up(self.task, self.trace.deployment.workspace)
        await self.trace.deployment.set_network(plan.network(for_grader=False))

    async def _open_tools(self) -> None:
        """As part of the setup, so that a rollout that never takes a turn is scored on the same state."""
        self.tools = await self.agent.host.open(self._role_setup.toolbox, self.trace)
        self.clean_ups.append((self.tools.close, "A toolset's teardown"))
        self.trace.tools = self.tools.definitions

    async def _say(self, messages: list[Message]) -> None:
        if self._session is None and self.agent.stand_in:
            self._session = await self.agent.stand_in(self)
        if self.agent.connection is None:
            add_history(self.trace, messages, self.tools.definitions)
            self.trace.stop("untouched")
            return
        if self._session is None:
            self._session = self.adapter.session(self)
        await self._session(messages)

    async def _clean_up(self) -> None:
        self._session = None  # It may hold this rollout, which would then wait for the garbage collector.
        while self.clean_ups:
            await clean_up(*self.clean_ups.pop(), self.agent.warn)
