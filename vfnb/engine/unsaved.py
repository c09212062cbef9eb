"""Episodes that are not saved: for the checks, and for debugging, playing and forking."""

import contextlib
import dataclasses
import numbers
from collections.abc import AsyncIterator, Awaitable, Mapping, Sequence
from typing import Any, Self

from vfnb.models.connection import Connection, FunctionBackend
from vfnb.models.model import Model, sharing_connections
from vfnb.records.config import RetryConfig
from vfnb.records.episode import EnvRef, Episode, settle_episode
from vfnb.records.errors import ConfigError, EnvError, TaskError, notify
from vfnb.records.messages import Message, UserMessage
from vfnb.records.trace import Trace
from vfnb.rollout.agent import Agents, EpisodeContext
from vfnb.rollout.config import stage_seconds
from vfnb.rollout.context import AgentContext, EnvSpec, RunContext
from vfnb.rollout.episode import play
from vfnb.rollout.flows.base import flow_name, has_hook
from vfnb.rollout.fork import Fork
from vfnb.rollout.grading import run_stage
from vfnb.rollout.rollout import AgentTask, Rollout, RolloutOptions
from vfnb.rollout.task_setup import Hook, TaskSetup
from vfnb.runtimes.base import Runtime
from vfnb.runtimes.process import ProgramResult
from vfnb.support.concurrency import call_user, in_thread, interruptible, is_async
from vfnb.support.text import one_line
from vfnb.tasks.selection import AnyTask
from vfnb.tasks.task import task_record
from vfnb.tasks.taskset import Taskset


class UnsavedRun:
    """Makes single episodes of an Env, with no folder and no scheduler."""

    def __init__(self, context: RunContext) -> None:
        self._context = context
        self._said: set[str] = set()
        flow = context.flow
        trainable = (name for name, role in flow.roles.items() if role.trainable)
        self._lead = flow.headline or next(trainable, "agent")

    @classmethod
    def open(
        cls,
        env_spec: EnvSpec,
        taskset: Taskset,
        model: Model | None = None,
        sampling: Mapping[str, Any] | None = None,
        task: AnyTask | None = None,
    ) -> contextlib.AbstractAsyncContextManager[Self]:
        """With no `model`, no agent speaks. The tools of `task` are started now, and checked against the model."""
        context = RunContext(env_spec.for_taskset(taskset), model, sampling)
        if task is not None:
            context.check_task(task)
        context.check()
        return cls(context).opened()

    @contextlib.asynccontextmanager
    async def opened(self) -> AsyncIterator[Self]:
        """Connections and shared tools last as long as this does."""
        async with contextlib.AsyncExitStack() as stack:
            await stack.enter_async_context(sharing_connections())
            await self._context.open(stack, self.warn, to_play=True)
            yield self

    def task_setup(self, task: AnyTask) -> TaskSetup:
        """Raises ConfigError if no episode can be made of the task."""
        self._context.check_task(task)
        return self._context.setups.of(task)

    def begin(self, task: AnyTask, fork: Fork | None = None) -> tuple[Episode, Awaitable[None]]:
        """An episode of the Env's flow, and the work that fills it in."""
        episode = self._episode(task)
        return episode, play(self._context, task, episode, RetryConfig(), fork)

    async def untouched(self, task: AnyTask) -> Episode:
        """An episode in which no agent speaks. The run must have no model."""
        episode, work = self.begin(task)
        await work
        return episode

    async def with_reply(self, task: AnyTask, text: str) -> Episode:
        """One attempt, by the flow's main role, whose only reply is `text`."""
        return await self._scripted(task, text, None)

    async def solved(self, task: AnyTask) -> Episode:
        """One attempt in which the task's own `solve` does the agent's work."""
        return await self._scripted(task, "", self.task_setup(task).hooks["solve"])

    async def shell(self, task: AnyTask, argv: list[str], timeout: float | None) -> ProgramResult:
        """Run a command where the agent would start."""
        rollout = self._rollout(self._context.agent_context(self._lead), task, needs_sandbox=True)
        try:
            if not await self._set_up(rollout, task):
                error = rollout.trace.errors[-1]
                raise TaskError(
                    "\n\n".join(filter(None, [f"The task's setup failed: {error.message}", error.traceback]))
                )
            runtime: Runtime = rollout.trace.deployment.workspace
            return await runtime.run(argv, timeout=timeout)
        finally:
            await rollout.release()

    async def own_check(self, task: AnyTask, validate: bool = True) -> tuple[Trace, bool | None]:
        """Run the task's `setup`, then its own `validate`. What goes wrong is on the trace."""
        agent_context, task_setup = self._context.agent_context(self._lead), self.task_setup(task)
        hook = task_setup.hooks.get("validate") if validate else None
        rollout = self._rollout(agent_context, task, needs_sandbox=bool(hook and hook.arguments.needs_sandbox))
        verdict: bool | None = None

        async def check() -> None:
            nonlocal verdict
            result = await hook.call(rollout.task, rollout.trace) if hook else None
            if result is not None and type(result).__name__ not in ("bool", "bool_"):
                raise TaskError(f"it must return True, False or None, not {one_line(repr(result), 60)}")
            verdict = None if result is None else bool(result)

        try:
            if await self._set_up(rollout, task) and hook:
                seconds = stage_seconds(agent_context.role.timeout, "scoring", task.data)
                await run_stage(rollout.trace, "scoring", seconds, check, TaskError, hook.label)
        finally:
            await rollout.release()
        return rollout.trace, verdict

    def warn(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            notify(text)

    async def _scripted(self, task: AnyTask, text: str, solve: Hook | None) -> Episode:
        async def reply(messages: list[Message]) -> str:
            return text

        async def run_solve() -> None:
            nonlocal text
            result = await solve.call(rollout.task, rollout.trace) if solve else None
            if not isinstance(result, str | None):
                raise TaskError(f"it must return the reply or None, not {one_line(repr(result), 60)}")
            text = result or text

        connection = Connection("scripted", FunctionBackend(reply), RetryConfig(), None, None)
        agent_context = dataclasses.replace(
            self._context.agent_context(self._lead), connection=connection, warn=lambda text: None
        )
        episode = self._episode(task)
        rollout = self._rollout(agent_context, task, needs_sandbox=bool(solve and solve.arguments.needs_sandbox))
        episode.traces.append(rollout.trace)
        seconds = stage_seconds(agent_context.role.timeout, "agent", task.data)
        try:
            is_ready = await self._set_up(rollout, task)
            if is_ready and (
                not solve or await run_stage(rollout.trace, "agent", seconds, run_solve, TaskError, solve.label)
            ):
                await rollout.advance(rollout.opening() or [UserMessage(content="")])
                await rollout.finish("agent_completed")
        finally:
            await rollout.release()
        settle_episode(episode)
        return episode

    async def _set_up(self, rollout: Rollout, task: AnyTask) -> bool:
        """All that comes before an agent's first turn in a run: the flow's `setup`, then the attempt's own."""
        flow = self._context.flow

        async def set_up_flow() -> None:
            await call_user(
                flow.setup, is_async(flow.setup), Agents(EpisodeContext(self._context, task, self._episode(task)))
            )

        if has_hook(flow, "setup") and not await run_stage(
            rollout.trace, "setup", None, set_up_flow, EnvError, flow_name(flow)
        ):
            return False
        return await rollout.set_up()

    def _rollout(self, agent_context: AgentContext, task: AnyTask, *, needs_sandbox: bool) -> Rollout:
        options = RolloutOptions(needs_sandbox=needs_sandbox, is_scripted=True)
        return Rollout(
            agent_context, AgentTask(task, self.task_setup(task), task_record(task)), agent_context.record, [], options
        )

    def _episode(self, task: AnyTask) -> Episode:
        self.task_setup(task)
        return Episode(env=EnvRef(id=self._context.env_spec.name), task=task_record(task))


async def run_in_task(
    env_spec: EnvSpec, taskset: Taskset, i: int, command: str | Sequence[str], timeout: float | None
) -> ProgramResult:
    task = await in_thread(lambda: task_at(taskset, i))
    async with UnsavedRun.open(env_spec, taskset, task=task) as unsaved:
        with interruptible():
            return await unsaved.shell(
                task, ["sh", "-c", command] if isinstance(command, str) else list(command), timeout
            )


def task_at(taskset: Taskset, i: Any) -> AnyTask:
    """It may have to load the tasks."""
    if isinstance(i, bool) or not isinstance(i, numbers.Integral):
        raise ConfigError(f"i is a task's position, such as 0, not {one_line(repr(i), 60)}.")
    try:
        return taskset[int(i)]
    except IndexError as error:
        if str(error).startswith("There is no task"):
            raise ConfigError(str(error)) from None
        raise
