"""An agent: a model in a harness, which turns a task into a scored trace."""

import contextlib
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, Any

from vfnb.agents.attempt import NO_OPTIONS, AgentTask, Rollout, RolloutOptions
from vfnb.agents.flow import SingleAgent, as_role
from vfnb.agents.grading_box import OnScore
from vfnb.agents.interaction import Interaction
from vfnb.agents.recipe import EnvSpec
from vfnb.agents.retrying import Retries, abandon
from vfnb.agents.sandboxing import SandboxPlan, scoring_policy
from vfnb.agents.seat import AgentContext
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
    from vfnb.agents.scene import EpisodeContext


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
    _episode_context: "EpisodeContext | None" = None
    _agent_context: AgentContext

    def __init__(self, model: Model, *, rewards: Any = (), **settings: Any) -> None:
        self._model = checked_model(model)
        role = as_role(settings, self.name)
        self._env_spec = EnvSpec(self.name, as_signals(rewards, "reward"), flow=SingleAgent(agent=role))
        self._env_spec.setups(None)  # Raises for a bad tool in the cell that has it.

    @classmethod
    def _in(cls, episode_context: "EpisodeContext", agent_context: AgentContext) -> "Agent":
        agent = cls.__new__(cls)
        agent._episode_context, agent._agent_context, agent.name, agent.trainable = (
            episode_context,
            agent_context,
            agent_context.record.name,
            agent_context.record.trainable,
        )
        return agent

    async def run(self, task: Any, *, runtime: Runtime | None = None, on_score: OnScore | None = None) -> Trace:
        """Attempt the task until the model replies with no tool call or something stops it, and score that.

        Args:
            runtime: A sandbox to work in, as from `provision`. It is left running, and the attempt is not retried.
            on_score: `async def on_score(trace, runtime)`, called in the grader's sandbox once the signals are in.
        """
        episode_context = self._episode_context
        if episode_context is None:
            async with contextlib.AsyncExitStack() as stack:
                stack.enter_context(interruptible())
                agent, task = await self._on_its_own(task, stack)
                return await agent.run(task, runtime=runtime, on_score=on_score)
        agent_task = episode_context.assign(task)
        if not agent_task.task.data.prompt:
            raise ConfigError("This task has no prompt. Open the conversation yourself, with agent.interaction(task).")
        options = RolloutOptions(runtime, on_score) if runtime or on_score else NO_OPTIONS
        with episode_context.at_work():
            trace = await self._rollout(episode_context, agent_task, [], options)
            return trace if trace.ok or runtime else await self._retry(episode_context, agent_task, trace, options)

    @contextlib.asynccontextmanager
    async def provision(self, task: Any = None) -> AsyncIterator[Runtime]:
        """A sandbox such as this agent would get for the task, to lend to several attempts with `runtime=`."""
        async with contextlib.AsyncExitStack() as stack:
            agent, task = (self, task) if self._episode_context else await self._on_its_own(task, stack)
            assert agent._episode_context is not None
            task, role = agent._episode_context.assign(task).task, agent._agent_context.role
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
        return Interaction(self, task, RolloutOptions(runtime), hide_prompt)

    async def _on_its_own(self, task: Any, stack: contextlib.AsyncExitStack) -> tuple["Agent", Any]:
        """This agent in a scene of its own, which lasts as long as `stack`, and the task as that scene lends it."""
        from vfnb.agents.scene import lone_episode

        episode_context = await lone_episode(self._env_spec, self._model, task, stack)
        return episode_context.agents[self.name], episode_context.lent_task

    def _first_messages(self, messages: list[Message]) -> list[Message]:
        """What an interaction opens with. A flow's own class of agent may add to it."""
        return messages

    def _begin(
        self, episode_context: "EpisodeContext", agent_task: AgentTask, earlier: list[Error], options: RolloutOptions
    ) -> Rollout:
        record = self._agent_context.record
        if record.trainable != self.trainable:
            record = record.model_copy(update={"trainable": bool(self.trainable)})
        rollout = Rollout(self._agent_context, agent_task, record, earlier, options)
        episode_context.join(rollout)
        return rollout

    async def _rollout(
        self, episode_context: "EpisodeContext", agent_task: AgentTask, earlier: list[Error], options: RolloutOptions
    ) -> Trace:
        rollout = self._begin(episode_context, agent_task, earlier, options)
        try:
            # Scoring is outside the gate, since `on_score` may run another agent.
            async with episode_context.gate:
                if await rollout.set_up():
                    await rollout.advance(rollout.opening())
            await rollout.finish("agent_completed")
        finally:
            await rollout.release()
        return rollout.trace

    async def _retry(
        self, episode_context: "EpisodeContext", agent_task: AgentTask, trace: Trace, options: RolloutOptions
    ) -> Trace:
        retries = Retries(self._agent_context.role.retries)
        while not (trace.ok or policy_fault(trace) or episode_context.context.fatal):
            failed_signals, can_rescore = (
                unfinished(trace),
                not options.on_score and agent_task.task_setup.can_finish(trace),
            )
            if not await retries.allow_another(trace.errors):
                break
            if has_whole_transcript(trace) and can_rescore:
                await self._agent_context.grader.regrade(agent_task.task_setup, agent_task.task, trace, failed_signals)
            else:
                abandon(episode_context.episode, [trace])
                trace = await self._rollout(episode_context, agent_task, trace.errors, options)
        return trace

    def __repr__(self) -> str:
        model = self._model if self._episode_context is None else self._agent_context.connection
        return printable(f"<Agent {self.name}: {model.name if model else 'no model'}>")
