"""An agent: a model in a harness, which turns a task into a scored trace."""

import contextlib
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, Any

from vfnb.agents.attempt import NO_EXTRAS, Assignment, Attempt, Extras
from vfnb.agents.flow import SingleAgent, as_role
from vfnb.agents.grading_box import OnScore
from vfnb.agents.interaction import Interaction
from vfnb.agents.recipe import Recipe
from vfnb.agents.retrying import Retries, abandon
from vfnb.agents.sandboxing import SandboxPlan, scoring_policy
from vfnb.agents.seat import Seat
from vfnb.models.model import Model, checked_model
from vfnb.records.errors import ConfigError, Error
from vfnb.records.messages import Message
from vfnb.records.trace import Trace, has_whole_transcript, policy_fault
from vfnb.runtimes.base import Runtime
from vfnb.scoring.scorer import unfinished
from vfnb.scoring.signal import as_signals
from vfnb.support.loops import interruptible
from vfnb.support.text import printable

if TYPE_CHECKING:
    from vfnb.agents.scene import Scene


class Agent:
    """A model with its tools and limits. A flow gets one for each role; in a cell, make one to try things out.

    A task is a Task, a prompt, a list of messages, or a dict of fields. What goes wrong in an attempt is recorded
    on its trace, not raised. The traces of an Agent that you make yourself are not saved.

    >>> agent = vf.Agent(vf.Model("gpt-4.1-mini"), tools=[search], max_turns=5)
    >>> trace = await agent.run("Who wrote Middlemarch?")

    Args:
        rewards: Functions that score its traces, beside a Task's own methods.
        **settings: Those of `vf.Role`, such as `tools`, `system_prompt`, `sampling` and `max_turns`.
    """

    name = "agent"
    trainable = True
    """Whether the traces that it starts from now on count towards the episode's reward."""
    _scene: "Scene | None" = None
    _seat: Seat

    def __init__(self, model: Model, *, rewards: Any = (), **settings: Any) -> None:
        self._model = checked_model(model)
        role = as_role(settings, self.name)
        self._recipe = Recipe(self.name, as_signals(rewards, "reward"), flow=SingleAgent(agent=role))
        self._recipe.kits(None)  # Raises for a bad tool in the cell that has it.

    @classmethod
    def _in(cls, scene: "Scene", seat: Seat) -> "Agent":
        agent = cls.__new__(cls)
        agent._scene, agent._seat, agent.name, agent.trainable = scene, seat, seat.record.name, seat.record.trainable
        return agent

    async def run(self, task: Any, *, runtime: Runtime | None = None, on_score: OnScore | None = None) -> Trace:
        """Attempt the task until the model replies with no tool call or something stops it, and score that.

        Args:
            runtime: A sandbox to work in, as from `provision`. It is left running, and the attempt is not retried.
            on_score: `async def on_score(trace, runtime)`, called in the grader's sandbox once the signals are in.
        """
        scene = self._scene
        if scene is None:
            async with contextlib.AsyncExitStack() as stack:
                stack.enter_context(interruptible())
                agent, task = await self._on_its_own(task, stack)
                return await agent.run(task, runtime=runtime, on_score=on_score)
        assignment = scene.assign(task)
        if not assignment.task.data.prompt:
            raise ConfigError("This task has no prompt. Open the conversation yourself, with agent.interaction(task).")
        extras = Extras(runtime, on_score) if runtime or on_score else NO_EXTRAS
        with scene.at_work():
            trace = await self._attempt(scene, assignment, [], extras)
            return trace if trace.ok or runtime else await self._retry(scene, assignment, trace, extras)

    @contextlib.asynccontextmanager
    async def provision(self, task: Any = None) -> AsyncIterator[Runtime]:
        """A sandbox such as this agent would get for the task, to lend to several attempts with `runtime=`."""
        async with contextlib.AsyncExitStack() as stack:
            agent, task = (self, task) if self._scene else await self._on_its_own(task, stack)
            assert agent._scene is not None
            task, role = agent._scene.assign(task).task, agent._seat.role
            plan = SandboxPlan(task, role, scoring_policy(task.data, role), is_for_agent=True)
            plan.check()
            deployment = plan.deployment(for_grader=False)
            stack.push_async_callback(deployment._stop)
            await deployment._start()
            yield deployment.workspace

    def interaction(
        self, task: Any = None, *, hide_prompt: bool = False, runtime: Runtime | None = None
    ) -> Interaction:
        """A conversation in which you are the user. Leaving the block, or `close`, ends it and scores it.

        >>> async with agent.interaction(task) as chat:
        ...     first = await chat.turn()  # the reply to the task's prompt
        ...     second = await chat.turn("Are you sure?")
        >>> chat.trace.reward

        Args:
            task: With none, or one that has no prompt, the first turn brings the first message.
            hide_prompt: Do not send the task's prompt. Its signals still see it.
            runtime: As for `run`.
        """
        return Interaction(self, task, Extras(runtime), hide_prompt)

    async def _on_its_own(self, task: Any, stack: contextlib.AsyncExitStack) -> tuple["Agent", Any]:
        """This agent in a scene of its own, which lasts as long as `stack`, and the task as that scene lends it."""
        from vfnb.agents.scene import lone_scene

        scene = await lone_scene(self._recipe, self._model, task, stack)
        return scene.agents[self.name], scene.lent_task

    def _first_messages(self, messages: list[Message]) -> list[Message]:
        """What an interaction opens with. A flow's own class of agent may add to it."""
        return messages

    def _begin(self, scene: "Scene", assignment: Assignment, earlier: list[Error], extras: Extras) -> Attempt:
        record = self._seat.record
        if record.trainable != self.trainable:
            record = record.model_copy(update={"trainable": bool(self.trainable)})
        attempt = Attempt(self._seat, assignment, record, earlier, extras)
        scene.join(attempt)
        return attempt

    async def _attempt(self, scene: "Scene", assignment: Assignment, earlier: list[Error], extras: Extras) -> Trace:
        attempt = self._begin(scene, assignment, earlier, extras)
        try:
            # Scoring is outside the gate, since `on_score` may run another agent.
            async with scene.gate:
                if await attempt.set_up():
                    await attempt.advance(attempt.opening())
            await attempt.finish("agent_completed")
        finally:
            await attempt.release()
        return attempt.trace

    async def _retry(self, scene: "Scene", assignment: Assignment, trace: Trace, extras: Extras) -> Trace:
        retries = Retries(self._seat.role.retries)
        while not (trace.ok or policy_fault(trace) or scene.cast.fatal):
            failed_signals, can_rescore = unfinished(trace), not extras.on_score and assignment.kit.can_finish(trace)
            if not await retries.allow_another(trace.errors):
                break
            if has_whole_transcript(trace) and can_rescore:
                await self._seat.grading.regrade(assignment.kit, assignment.task, trace, failed_signals)
            else:
                abandon(scene.episode, [trace])
                trace = await self._attempt(scene, assignment, trace.errors, extras)
        return trace

    def __repr__(self) -> str:
        model = self._model if self._scene is None else self._seat.connection
        return printable(f"<Agent {self.name}: {model.name if model else 'no model'}>")
