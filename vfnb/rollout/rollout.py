"""A rollout: one agent's attempt at one task, from its setup to its scores."""

import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from vfnb.models.connection import ReplyTooLong
from vfnb.records.errors import Error, HarnessError, RolloutError, SandboxError, ToolsetError, describe, note_user_error
from vfnb.records.messages import Message
from vfnb.records.task_data import TraceTask, opening_messages
from vfnb.records.trace import Timing, Trace, TraceAgent, add_history
from vfnb.rollout.config import stage_seconds
from vfnb.rollout.context import AgentContext
from vfnb.rollout.fork import Tape
from vfnb.rollout.grading import TaskCopy, run_stage
from vfnb.rollout.harnesses.chat import ChatSession, HarnessSession, Setting
from vfnb.rollout.sandbox import OnScore, SandboxPlan, blame_full_disk, plan_sandbox
from vfnb.rollout.stalls import endpoint_stall, tool_stall
from vfnb.rollout.task_setup import TaskSetup
from vfnb.runtimes.base import Runtime
from vfnb.runtimes.deployment import Deployment
from vfnb.tasks.selection import AnyTask
from vfnb.tools.session import ToolSession, standing_outage


@dataclass(slots=True)
class AgentTask:
    task: AnyTask
    task_setup: TaskSetup
    record: TraceTask


@dataclass(frozen=True, slots=True)
class RolloutOptions:
    """What a flow or a check may ask of one attempt."""

    runtime: Runtime | None = None
    """A sandbox to borrow, which is left running."""
    on_score: OnScore | None = None
    needs_sandbox: bool = False
    is_scripted: bool = False
    """Its one reply is given, so no agent program is launched to ask for it."""


NO_OPTIONS = RolloutOptions()


class Rollout:
    """Call `set_up`, `advance` any number of times, `finish`, and whatever happened, `release`."""

    def __init__(
        self,
        agent_context: AgentContext,
        agent_task: AgentTask,
        agent: TraceAgent,
        earlier: list[Error],
        options: RolloutOptions = NO_OPTIONS,
    ) -> None:
        self._agent_context, self._task_setup, self._data, self._options = (
            agent_context,
            agent_task.task_setup,
            agent_task.task.data,
            options,
        )
        self._equipment = self._task_setup.for_role(agent.name)
        self.trace = Trace(
            task=agent_task.record,
            agent=agent,
            state=self._equipment.state_type(),
            errors=earlier,
            tool_errors=[],
            timing=Timing(start=time.time()),
        )
        self.tape: Tape | None = None
        self.has_failed = False
        self._loan = TaskCopy(agent_task.task, self.trace)
        for_agent, for_scoring = options.needs_sandbox or options.runtime is not None, options.on_score is not None
        self._plan = plan_sandbox(
            self._task_setup, self.task, agent_context.role, agent.name, for_agent=for_agent, for_scoring=for_scoring
        )
        self._deployment: Deployment | None = None
        self._tool_session: ToolSession | None = None
        self._session: HarnessSession | None = None
        self._spent = 0.0

    @property
    def task(self) -> AnyTask:
        """With this attempt's own copy of the data."""
        return self._loan.task

    def opening(self, *, with_prompt: bool = True) -> list[Message]:
        own = self._agent_context.role.system_prompt
        data = self._data if with_prompt else self._data.model_copy(update={"prompt": None})
        return opening_messages(data, self._task_setup.system_prompt if own is None else own)

    async def set_up(self) -> bool:
        if self._plan and (warning := self._plan.ignored_columns()):
            self._agent_context.warn(warning)
        plan = self._plan if self._plan and self._plan.is_for_agent else None
        self.has_failed = not (
            (plan is None or await self._setup_step(lambda: self._boot(plan), SandboxError))
            and await self._agent_context.grader.run_hook("setup", self._task_setup, self.task, self.trace)
            and (plan is None or await self._setup_step(lambda: self._hand_over(plan), HarnessError))
            and await self._setup_step(self._open_tools, ToolsetError)
        )
        return not self.has_failed

    async def advance(self, messages: list[Message]) -> None:
        """Let the agent work until it has replied. The clock runs only meanwhile."""
        trace, began = self.trace, time.perf_counter()
        seconds = stage_seconds(self._agent_context.role.timeout, "agent", self._data)
        if not await run_stage(trace, "agent", seconds, lambda: self._say(messages), HarnessError, spent=self._spent):
            await self._take_failure(trace.errors[-1], seconds)
        self._spent += time.perf_counter() - began

    async def finish(self, condition: str) -> None:
        """`condition` is why it ended, unless something stopped it before."""
        await self._end_talk()
        if not self.has_failed and (outage := standing_outage(self.trace)):
            self.has_failed = True
            self.trace.errors.append(outage)
            self.trace.stop("toolset_error", override=True)
        if not self.has_failed:
            self.trace.stop(condition)
            await self._agent_context.grader.grade(
                self._task_setup, self._loan, self.trace, self._plan, self._options.on_score
            )
            if self._plan and (warning := self.trace.info.get("artifacts_warning")):
                self._agent_context.warn(warning)

    async def release(self) -> None:
        self._loan.end()
        self.trace.is_completed = True
        try:
            await self._end_talk()
        finally:
            if self._deployment:
                self.trace.deployment = None
                await self._deployment._stop()

    async def _take_failure(self, error: Error, seconds: float | None) -> None:
        """Decide whether what ended the agent's stage fails the attempt, or is the policy's to be scored for."""
        trace = self.trace
        is_too_long = trace.stop_condition == ReplyTooLong.stop_condition and trace.agent.trainable
        if trace.stop_condition == "agent_timeout" and seconds:
            stall = endpoint_stall(trace, seconds)
            if stall is None and self._tool_session:
                stall = tool_stall(trace, seconds, self._tool_session.waits_on_backend)
            if stall is None:
                # Running out of time is a limit like any other.
                trace.errors.pop()
                return
            error.message, error.owner = f"{error.message}: {stall}", "outside"
        elif is_too_long:
            error.owner = "policy"
            return
        elif not trace.num_turns:
            error.owner = "outside"
        elif await blame_full_disk(trace, error):
            return
        self.has_failed = True

    async def _setup_step(self, work: Callable[[], Awaitable[None]], boundary: type[RolloutError]) -> bool:
        return await run_stage(
            self.trace, "setup", stage_seconds(self._agent_context.role.timeout, "setup", self._data), work, boundary
        )

    async def _boot(self, plan: SandboxPlan) -> None:
        if borrowed := self._options.runtime:
            deployment = Deployment._borrowing(borrowed)
        else:
            plan.check()
            deployment = plan.deployment(for_grader=False)
        self.trace.deployment = self._deployment = deployment
        await deployment._start()
        self.trace.workspace = deployment.workspace.type
        deployment.workspace.env.update(self.task.runtime_env())

    async def _hand_over(self, plan: SandboxPlan) -> None:
        await self._equipment.adapter.set_up(self.task, self.trace.deployment.workspace)
        await self.trace.deployment._set_network(plan.network(for_grader=False))

    async def _open_tools(self) -> None:
        """As part of the setup, so that an attempt that never takes a turn is scored on the same state."""
        self._tool_session = await self._agent_context.host.open(self._equipment.toolbox, self.trace)
        self.trace.tools = self._tool_session.definitions

    async def _say(self, messages: list[Message]) -> None:
        if self._session is None:
            agent_context, trace, tool_session = self._agent_context, self.trace, self._tool_session
            assert tool_session is not None
            if agent_context.connection is None:
                add_history(trace, messages, tool_session.definitions)
                trace.stop("untouched")
                return
            setting = Setting(
                agent_context,
                agent_context.connection,
                trace,
                self.task,
                self._task_setup.controls,
                tool_session,
                self.tape,
            )
            self._session = (
                ChatSession(setting) if self._options.is_scripted else self._equipment.adapter.session(setting)
            )
        await self._session.carry_on(messages)

    async def _end_talk(self) -> None:
        session, tool_session, self._session, self._tool_session = self._session, self._tool_session, None, None
        if session:
            await self._quietly(session.aclose(), "The harness's clean-up")
        if tool_session:
            await self._quietly(tool_session.close(), "A toolset's teardown")

    async def _quietly(self, closing: Awaitable[None], what: str) -> None:
        """The transcript is paid for, and is no worse for a failure here."""
        try:
            await closing
        except Exception as error:
            note_user_error(error.__cause__ or error)
            self._agent_context.warn(f"{what} failed: {describe(error)}")
