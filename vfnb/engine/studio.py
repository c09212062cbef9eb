"""Single episodes that are not saved: for the checks, and for debugging, playing and forking."""

import contextlib
import dataclasses
import numbers
from collections.abc import AsyncIterator, Awaitable, Mapping, Sequence
from typing import Any, Self

from vfnb.agents.attempt import Assignment, Attempt, Extras
from vfnb.agents.cast import Cast
from vfnb.agents.config import stage_seconds
from vfnb.agents.flow import flow_name, has_hook
from vfnb.agents.kits import Hook, Kit
from vfnb.agents.play import play
from vfnb.agents.recipe import Recipe
from vfnb.agents.scene import Scene
from vfnb.agents.seat import Seat
from vfnb.agents.stages import run_stage
from vfnb.agents.tape import Fork
from vfnb.models.connection import Connection
from vfnb.models.connections import sharing_connections
from vfnb.models.function import FunctionBackend
from vfnb.models.model import Model
from vfnb.records.config import RetryConfig
from vfnb.records.episode import EnvRef, Episode, settle_episode
from vfnb.records.errors import ConfigError, EnvError, TaskError, notify
from vfnb.records.messages import Message, UserMessage
from vfnb.records.trace import Trace
from vfnb.runtimes.base import ProgramResult, Runtime
from vfnb.support.loops import interruptible
from vfnb.support.text import one_line
from vfnb.support.threads import call_user, in_thread, is_async
from vfnb.tasks.selection import AnyTask
from vfnb.tasks.task import task_record
from vfnb.tasks.taskset import Taskset


class Studio:
    def __init__(self, cast: Cast) -> None:
        self._cast = cast
        self._said: set[str] = set()
        flow = cast.flow
        trainable = (name for name, role in flow.roles.items() if role.trainable)
        self._lead = flow.headline or next(trainable, "agent")

    @classmethod
    def open(
        cls,
        recipe: Recipe,
        taskset: Taskset,
        model: Model | None = None,
        sampling: Mapping[str, Any] | None = None,
        task: AnyTask | None = None,
    ) -> contextlib.AbstractAsyncContextManager[Self]:
        """With no `model`, no agent speaks. The tools of `task` are started now, and checked against the model."""
        cast = Cast(recipe, recipe.kits(taskset), model, sampling)
        if task is not None:
            cast.check_task(task)
        cast.check()
        return cls(cast).at_work()

    @contextlib.asynccontextmanager
    async def at_work(self) -> AsyncIterator[Self]:
        """Connections and shared tools last as long as this does."""
        async with contextlib.AsyncExitStack() as stack:
            await stack.enter_async_context(sharing_connections())
            await self._cast.open(stack, self.warn, to_play=True)
            yield self

    def kit(self, task: AnyTask) -> Kit:
        """Raises ConfigError if no episode can be made of the task."""
        self._cast.check_task(task)
        return self._cast.kits.of(task)

    def begin(self, task: AnyTask, fork: Fork | None = None) -> tuple[Episode, Awaitable[None]]:
        """An episode of the Env's flow, and the work that fills it in."""
        episode = self._episode(task)
        return episode, play(self._cast, task, episode, RetryConfig(), fork)

    async def untouched(self, task: AnyTask) -> Episode:
        """The episode of a studio that has no model."""
        episode, work = self.begin(task)
        await work
        return episode

    async def with_reply(self, task: AnyTask, text: str) -> Episode:
        """One attempt, by the flow's main role, whose only reply is `text`."""
        return await self._scripted(task, text, None)

    async def solved(self, task: AnyTask) -> Episode:
        """One attempt in which the task's own `solve` does the agent's work."""
        return await self._scripted(task, "", self.kit(task).hooks["solve"])

    async def shell(self, task: AnyTask, argv: list[str], timeout: float | None) -> ProgramResult:
        """Run a command where the agent would start."""
        attempt = self._attempt(self._cast.seat(self._lead), task, needs_sandbox=True)
        try:
            if not await self._set_up(attempt, task):
                error = attempt.trace.errors[-1]
                raise TaskError(
                    "\n\n".join(filter(None, [f"The task's setup failed: {error.message}", error.traceback]))
                )
            runtime: Runtime = attempt.trace.deployment.workspace
            return await runtime.run(argv, timeout=timeout)
        finally:
            await attempt.release()

    async def own_check(self, task: AnyTask, validate: bool = True) -> tuple[Trace, bool | None]:
        """Run the task's `setup`, then its own `validate`. What goes wrong is on the trace."""
        seat, kit = self._cast.seat(self._lead), self.kit(task)
        hook = kit.hooks.get("validate") if validate else None
        attempt = self._attempt(seat, task, needs_sandbox=bool(hook and hook.arguments.needs_sandbox))
        verdict: bool | None = None

        async def check() -> None:
            nonlocal verdict
            result = await hook.call(attempt.task, attempt.trace) if hook else None
            if result is not None and type(result).__name__ not in ("bool", "bool_"):
                raise TaskError(f"it must return True, False or None, not {one_line(repr(result), 60)}")
            verdict = None if result is None else bool(result)

        try:
            if await self._set_up(attempt, task) and hook:
                seconds = stage_seconds(seat.role.timeout, "scoring", task.data)
                await run_stage(attempt.trace, "scoring", seconds, check, TaskError, hook.label)
        finally:
            await attempt.release()
        return attempt.trace, verdict

    def warn(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            notify(text)

    async def _scripted(self, task: AnyTask, text: str, solve: Hook | None) -> Episode:
        async def reply(messages: list[Message]) -> str:
            return text

        async def run_solve() -> None:
            nonlocal text
            result = await solve.call(attempt.task, attempt.trace) if solve else None
            if not isinstance(result, str | None):
                raise TaskError(f"it must return the reply or None, not {one_line(repr(result), 60)}")
            text = result or text

        connection = Connection("scripted", FunctionBackend(reply), RetryConfig(), None, None)
        seat = dataclasses.replace(self._cast.seat(self._lead), connection=connection, warn=lambda text: None)
        episode = self._episode(task)
        attempt = self._attempt(seat, task, needs_sandbox=bool(solve and solve.arguments.needs_sandbox))
        episode.traces.append(attempt.trace)
        seconds = stage_seconds(seat.role.timeout, "agent", task.data)
        try:
            is_ready = await self._set_up(attempt, task)
            if is_ready and (
                not solve or await run_stage(attempt.trace, "agent", seconds, run_solve, TaskError, solve.label)
            ):
                await attempt.advance(attempt.opening() or [UserMessage(content="")])
                await attempt.finish("agent_completed")
        finally:
            await attempt.release()
        settle_episode(episode)
        return episode

    async def _set_up(self, attempt: Attempt, task: AnyTask) -> bool:
        """All that comes before an agent's first turn in a run: the flow's `setup`, then the attempt's own."""
        flow = self._cast.flow

        async def set_up_flow() -> None:
            await call_user(flow.setup, is_async(flow.setup), Scene(self._cast, task, self._episode(task)).agents)

        if has_hook(flow, "setup") and not await run_stage(
            attempt.trace, "setup", None, set_up_flow, EnvError, flow_name(flow)
        ):
            return False
        return await attempt.set_up()

    def _attempt(self, seat: Seat, task: AnyTask, *, needs_sandbox: bool) -> Attempt:
        extras = Extras(needs_sandbox=needs_sandbox, is_scripted=True)
        return Attempt(seat, Assignment(task, self.kit(task), task_record(task)), seat.record, [], extras)

    def _episode(self, task: AnyTask) -> Episode:
        self.kit(task)
        return Episode(env=EnvRef(id=self._cast.recipe.name), task=task_record(task))


async def run_in_task(
    recipe: Recipe, taskset: Taskset, i: int, command: str | Sequence[str], timeout: float | None
) -> ProgramResult:
    task = await in_thread(lambda: task_at(taskset, i))
    async with Studio.open(recipe, taskset, task=task) as studio:
        with interruptible():
            return await studio.shell(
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
