"""The objects that a flow works with: agents, their interactions, and the episode that they are part of."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

from vfnb.models.journal import slot_journal
from vfnb.models.model import Model, checked_model
from vfnb.records.episode import Episode
from vfnb.records.errors import ConfigError, Error, notify
from vfnb.records.messages import AssistantMessage, Message, UserMessage, parse_messages
from vfnb.records.task_data import RowData, TaskData
from vfnb.records.trace import Reward, Trace, WatchedScores, has_whole_transcript, policy_fault, unwatched
from vfnb.rollout.context import AgentContext, EnvSpec, RunContext
from vfnb.rollout.flows.base import SingleAgent, as_role
from vfnb.rollout.fork import Fork
from vfnb.rollout.grading import Retries, abandon, copy_for_flow
from vfnb.rollout.rescoring import survives_saving
from vfnb.rollout.rollout import AgentTask, Rollout, RolloutOptions
from vfnb.rollout.sandbox import OnScore, SandboxPlan
from vfnb.runtimes.base import Runtime
from vfnb.scoring.scorer import unfinished
from vfnb.scoring.signal import as_signals
from vfnb.support.concurrency import interruptible
from vfnb.support.jsonable import jsonable
from vfnb.support.text import on_offer, one_line, printable
from vfnb.tasks.selection import AnyTask
from vfnb.tasks.task import Task, is_from_env, task_record
from vfnb.tasks.taskset import Taskset


@dataclass(frozen=True, repr=False)
class Segment:
    """What an agent did in one turn of an Interaction: its replies, and the results of the tools that it called."""

    messages: list[Message]
    terminated: bool = False
    """A limit, a stop or a failure ended the attempt, and the agent did not answer."""
    failed: bool = False
    """It ended through no fault of the agent's, such as an outage. The episode is then failed, so nobody has won."""

    @property
    def last_reply(self) -> str:
        """The text of its last message, stripped; empty if there is none."""
        return next((message.text.strip() for message in reversed(self.messages) if message.role == "assistant"), "")

    def __repr__(self) -> str:
        return "<Segment: terminated>" if self.terminated else f"<Segment: '{one_line(self.last_reply, 2000)}'>"


class Interaction:
    """A conversation in which the flow is the agent's user. Get one from `Agent.interaction`.

    Outside an `async with`, as across cells, the first `turn` opens it.
    """

    def __init__(
        self,
        _begin: Callable[[contextlib.AsyncExitStack], Awaitable[tuple["EpisodeContext", Rollout]]],
        _first_messages: Callable[[list[Message]], list[Message]],
        _hide_prompt: bool,
        _is_in_a_cell: bool,
    ) -> None:
        self._begin = _begin
        self._first_messages = _first_messages
        self._hide_prompt = _hide_prompt
        self._is_in_a_cell = _is_in_a_cell
        self._rollout: Rollout | None = None
        self._stack = contextlib.AsyncExitStack()
        self._lock = asyncio.Lock()
        self._has_begun = self._is_over = False

    @property
    def trace(self) -> Trace:
        """The attempt so far, with its `state`; once it is closed, with its rewards."""
        if self._rollout is None:
            raise ConfigError("This interaction has not begun. Enter it with `async with`, or take a turn.")
        return self._rollout.trace

    async def turn(self, message: Any = None) -> Segment:
        """Send text or messages, and let the agent work until it replies. A task's prompt is sent by a bare `turn()`.

        Check `.terminated` on the result: after such a turn, another one raises.
        """
        async with self._opened() as rollout:
            trace = rollout.trace
            if trace.is_completed or self._is_over:
                why = trace.last_error or "a turn was cancelled" if rollout.has_failed else trace.stop_condition
                raise ConfigError(f"The conversation is over ({why}). Stop when a turn's `.terminated` is true.")
            messages = self._to_send(rollout, message)
            if not self._has_begun:
                messages = self._first_messages(messages)
            self._has_begun, before = True, len(trace.nodes)
            if trace.stop_condition is None:
                await self._advance(rollout, messages)
            produced = [
                node.message
                for node in trace.nodes[before:]
                if (node.sampled and not node.is_summary)
                or (node.message.role == "tool" and node.copy_of is None and node.message not in messages)
            ]
            replies = [item for item in produced if isinstance(item, AssistantMessage)]
            # What it said beside a tool call, just before it was stopped, is no answer.
            is_cut_short = bool(replies and replies[-1].tool_calls and trace.stop_condition)
            self._is_over = rollout.has_failed or not replies or is_cut_short
            return Segment([], terminated=True, failed=rollout.has_failed) if self._is_over else Segment(produced)

    async def close(self) -> Trace:
        """End the conversation and score it. Closing it again does nothing."""
        async with self._opened() as rollout:
            if not rollout.trace.is_completed:
                try:
                    await rollout.finish("user_closed")
                finally:
                    await self._release()
                self._episode_context.watch(rollout.trace)
            return rollout.trace

    async def __aenter__(self) -> Self:
        async with self._opened():
            return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        await (self.close() if kind is None else self._release())

    @contextlib.asynccontextmanager
    async def _opened(self) -> AsyncIterator[Rollout]:
        """Its rollout, set up on first use, for one caller at a time."""
        async with self._lock:
            with interruptible() if self._is_in_a_cell else contextlib.nullcontext():
                yield self._rollout or await self._open()

    async def _release(self) -> None:
        """Without `close` before it, the trace stays unfinished and counts as failed."""
        if self._rollout and not self._rollout.trace.is_completed:
            self._episode_context.open_interactions.remove(self)
            await self._rollout.release()
        await self._stack.aclose()

    async def _open(self) -> Rollout:
        try:
            self._episode_context, self._rollout = await self._begin(self._stack)
            self._episode_context.open_interactions.append(self)
            if not await self._rollout.set_up():
                raise SetupFailed(str(self._rollout.trace.last_error))
        except BaseException:
            await self._release()
            raise
        return self._rollout

    async def _advance(self, rollout: Rollout, messages: list[Message]) -> None:
        with self._episode_context.at_work():
            try:
                async with self._episode_context.gate:
                    await rollout.advance(messages)
            except asyncio.CancelledError:
                # The turn is half done, so what there is must not be scored as if it were whole.
                self._is_over = rollout.has_failed = True
                raise

    def _to_send(self, rollout: Rollout, message: Any) -> list[Message]:
        opening = [] if self._has_begun else rollout.opening(with_prompt=not self._hide_prompt)
        if any(item.role != "system" for item in opening):
            if message is not None:
                raise ConfigError(
                    "The task's prompt opens this conversation, so begin with a bare turn(). To open it yourself, "
                    "use agent.interaction(task, hide_prompt=True)."
                )
            return opening
        if isinstance(message, str):
            return [*opening, UserMessage(content=message)]
        if message is None or message == []:
            raise ConfigError("This turn needs a message. A bare turn() only gets the reply to a task's prompt.")
        if isinstance(message, Segment):
            raise ConfigError("turn takes text or messages. To pass a Segment on, send its .last_reply.")
        return [*opening, *parse_messages(message if isinstance(message, list | tuple) else [message])]


class SetupFailed(RuntimeError):
    """The task's setup failed, so there is no conversation. The cause is on the trace."""


class Agent:
    """A model with its tools and limits. A flow gets one for each role; in a cell, make one to try things out.

    A task is a Task, a prompt, a list of messages, or a dict of fields. What goes wrong in an attempt is recorded
    on its trace, not raised. The traces of an Agent that you make yourself are not saved.

    >>> agent = vf.Agent(model, tools=[search], max_turns=5)
    >>> trace = await agent.run("Who wrote Middlemarch?")

    Args:
        rewards: Functions that score its traces, beside a Task's own methods.
        **settings: Those of `vf.Role`, such as `tools`, `system_prompt`, `sampling` and `max_turns`.
    """

    name = "agent"
    trainable = True
    """Whether the traces that it starts from now on count towards the episode's reward."""
    _episode_context: "EpisodeContext | None" = None

    def __init__(self, model: Model, *, rewards: Any = (), **settings: Any) -> None:
        self._model = checked_model(model)
        role = as_role(settings, self.name)
        self._env_spec = EnvSpec(self.name, as_signals(rewards, "reward"), flow=SingleAgent(agent=role))
        RunContext(self._env_spec)  # Raises for a bad tool in the cell that has it.

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "trainable" and self._episode_context:
            self._episode_context.flow_touched.add("trainable")
        super().__setattr__(name, value)

    @property
    def _agent_context(self) -> AgentContext:
        assert self._episode_context is not None
        return self._episode_context.context.agent_context(self.name)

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
        options = RolloutOptions(runtime, on_score and functools.partial(episode_context.call_on_score, on_score))
        with episode_context.at_work():
            trace = await self._rollout(episode_context, agent_task, [], options)
            if not (trace.ok or runtime):
                trace = await self._retry(episode_context, agent_task, trace, options)
        episode_context.watch(trace)
        return trace

    @contextlib.asynccontextmanager
    async def provision(self, task: Any = None) -> AsyncIterator[Runtime]:
        """A sandbox such as this agent would get for the task, to lend to several attempts with `runtime=`."""
        async with contextlib.AsyncExitStack() as stack:
            if self._episode_context is None:
                agent, task = await self._on_its_own(task, stack)
                yield await stack.enter_async_context(agent.provision(task))
                return
            plan = SandboxPlan(self._episode_context.assign(task).task, self._agent_context.role, is_for_agent=True)
            plan.check()
            deployment = plan.deployment(for_grader=False)
            stack.push_async_callback(deployment.stop)
            await deployment.start()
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
        begin = functools.partial(self._begin_interaction, task, RolloutOptions(runtime, is_interaction=True))
        return Interaction(begin, self._first_messages, hide_prompt, self._episode_context is None)

    async def _begin_interaction(
        self, task: Any, options: RolloutOptions, stack: contextlib.AsyncExitStack
    ) -> tuple["EpisodeContext", Rollout]:
        episode_context = self._episode_context
        if episode_context is None:
            agent, task = await self._on_its_own(task, stack)
            return await agent._begin_interaction(task, options, stack)
        return episode_context, self._begin(episode_context, episode_context.assign(task), [], options)

    async def _on_its_own(self, task: Any, stack: contextlib.AsyncExitStack) -> tuple["Agent", Any]:
        """This agent in an episode of its own, which lasts as long as `stack`, and that episode's copy of the task."""
        task, context = as_task(task), RunContext(self._env_spec, self._model)
        context.check_task(task)
        context.check()
        context.watches_versions = slot_journal.get() is None  # Inside an episode, that one's run does.
        await context.open(stack, notify, to_play=True)
        episode_context = EpisodeContext(context, task, Episode(task=task_record(task)))
        return Agents(episode_context)[self.name], episode_context.flow_task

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
            failed_signals = unfinished(trace)
            can_rescore = not options.on_score and agent_task.task_setup.can_finish(trace)
            if not await retries.allow_another(trace.errors):
                break
            if has_whole_transcript(trace) and can_rescore:
                await self._agent_context.grader.regrade(agent_task.task_setup, agent_task.task, trace, failed_signals)
            else:
                abandon(episode_context.episode, trace)
                trace = await self._rollout(episode_context, agent_task, trace.errors, options)
        return trace

    def __repr__(self) -> str:
        model = self._model if self._episode_context is None else self._agent_context.connection
        return printable(f"<Agent {self.name}: {model.name if model else 'no model'}>")


class Agents:
    """An episode's agents, by role: `agents.judge` or `agents["judge"]`."""

    def __init__(self, _episode_context: "EpisodeContext") -> None:
        self._episode_context = _episode_context
        self._made: dict[str, Agent] = {}

    def __getitem__(self, name: str) -> Agent:
        if name not in self._made:
            context = self._episode_context.context
            if context.role_names and name not in context.role_names:
                raise AttributeError(f"The flow has no role {name!r}.{on_offer(name, context.role_names)}")
            # Its model and settings are its role's, so `__init__`, which takes them, is passed over.
            agent = self._made[name] = object.__new__(context.flow._agent_type or Agent)
            trainable = context.setups.role(name).trainable
            vars(agent).update(name=name, trainable=trainable, _episode_context=self._episode_context)
        return self._made[name]

    def __getattr__(self, name: str) -> Agent:
        if name.startswith("_"):
            raise AttributeError(name)
        return self[name]

    def __iter__(self) -> Iterator[Agent]:
        return (self[name] for name in self._episode_context.context.role_names or list(self._made))


class EpisodeContext:
    """One episode while its flow runs: its task, the agents at work, and what the flow does with their scores."""

    def __init__(self, context: RunContext, task: AnyTask, episode: Episode, fork: Fork | None = None) -> None:
        self.context, self.episode = context, episode
        self.flow_task = task if type(context.flow) is SingleAgent else copy_for_flow(task)
        self.open_interactions: list[Interaction] = []
        self.flow_touched: set[str] = set()
        self._weights: list[tuple[Reward, float]] = []
        limit = context.flow.max_concurrent_agents
        self.gate: contextlib.AbstractAsyncContextManager[Any] = (
            asyncio.Semaphore(limit) if limit else contextlib.nullcontext()
        )
        self._task, self._fork = task, fork
        self._workers: list[asyncio.Task[Any] | None] = []
        self._has_ended = False

    def assign(self, given: Any) -> AgentTask:
        """Work out whether a flow's task is the episode's own, a changed copy of it, or one that it made itself."""
        task, setups = as_task(given), self.context.setups
        if task is self.flow_task and task.data is self._task.data:
            return AgentTask(self._task, setups.of(self._task), self.episode.task)
        task = task.with_data()
        record = task_record(task)
        task_setup = setups.of(task, is_outsider=not is_from_env(task))
        if is_from_env(task):
            record.origin = None if record.hash == self.episode.task.hash else "derived"
        else:
            task._check_playable()
            task_setup.check(task.data)
            record.origin = "flow"
            record.config = jsonable(task.config.model_dump(exclude_defaults=True, warnings=False)) or None
        if record.origin and task_setup.scorer.signals:
            record.is_inexact = not survives_saving(task, self._task if is_from_env(task) else None) or None
        return AgentTask(task, task_setup, record)

    def join(self, rollout: Rollout) -> None:
        if self._has_ended:
            raise ConfigError("This agent's episode has ended. A flow must await all that it starts.")
        if self._fork:
            rollout.forked_from = self._fork.follow(len(self.episode.traces), rollout.trace)
        self.episode.traces.append(rollout.trace)

    @contextlib.contextmanager
    def at_work(self) -> Iterator[None]:
        worker = asyncio.current_task()
        self._workers.append(worker)
        try:
            yield
        finally:
            self._workers.remove(worker)

    async def end(self, failure: type[BaseException] | None) -> None:
        """Stop the agents that the flow left at work, and close the interactions that it left open."""
        self._has_ended = True
        if workers := {worker for worker in self._workers if worker}:
            for worker in workers:
                worker.cancel()
            await asyncio.wait(workers)
        for interaction in list(self.open_interactions):
            await interaction.__aexit__(failure)

    def watch(self, trace: Trace) -> None:
        """A scored trace is handed to the flow: notice from now on what that does with its scores."""
        if self.episode.flow_is_running:
            self._weights += [(reward, reward.weight) for reward in unwatched(trace.rewards).values() if reward]
            trace.rewards = WatchedScores("rewards", trace.rewards)
            trace.metrics = WatchedScores("metrics", trace.metrics)

    def call_on_score(self, on_score: OnScore, trace: Trace, runtime: Runtime) -> Awaitable[Any]:
        self.watch(trace)
        return on_score(trace, runtime)

    def stop_watching(self) -> None:
        if any(reward.weight != weight for reward, weight in self._weights):
            self.flow_touched.add("weights")
        for trace in self.episode.traces:
            trace.rewards, trace.metrics = unwatched(trace.rewards), unwatched(trace.metrics)
            if trace.agent.trainable != self.context.setups.role(trace.agent.name).trainable:
                self.flow_touched.add("trainable")
        self.episode.flow_touched = sorted(self.flow_touched)


def as_task(given: Any) -> AnyTask:
    if isinstance(given, Task):
        return given
    if isinstance(given, TaskData):
        return Task(given)
    if isinstance(given, Mapping):
        return Taskset.from_rows([given])[0].with_data(idx=None)
    if given is None or isinstance(given, str | list):
        return Task(RowData(prompt=given))
    hint = " Is an `await` missing?" if hasattr(given, "__await__") else ""
    raise ConfigError(f"A task is a Task, a prompt, a list of messages or a dict, not a {type(given).__name__}.{hint}")
