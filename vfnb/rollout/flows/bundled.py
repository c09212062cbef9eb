"""Ready-made flows.

Saved runs hold a digest of each `run` method here, so an edit to one refuses the resume of every earlier run.
"""

import asyncio
import re
from collections.abc import Mapping
from typing import Any

from vfnb.models.model import Model
from vfnb.records.episode import Episode, slot_of
from vfnb.records.errors import ConfigError
from vfnb.records.images import joined, prompt_images
from vfnb.records.messages import Message, UserMessage
from vfnb.records.task_data import RowData
from vfnb.records.trace import checked_number
from vfnb.rollout.agent import Agent, Agents
from vfnb.rollout.config import Role
from vfnb.rollout.flows.base import Flow
from vfnb.scoring.judges.builtin import RankingJudge
from vfnb.tasks.selection import AnyTask
from vfnb.tasks.taskset import whole_number

_PERSONA = """\
You are a person who is talking to an assistant. This is your situation:

{scenario}

Write only your own next message. Keep it short, and give details only when you are asked for them. Once you have what \
you came for, or it is clear that you will not get it, write {done} and nothing else."""


class BestOfN(Flow):
    """`n` attempts at each task, at once. The episode's reward is their mean.

    Each gets the metrics `best` (1 for the highest reward, ties included) and `pass_at_n` (1 if any reached
    `threshold`).

    Args:
        **settings: `agent=` changes the role; see `vf.Flow`.
    """

    agent = Role()
    scores_a_reply = True
    _judges_attempts = False

    def __init__(self, n: int = 4, *, threshold: float = 1.0, **settings: Any) -> None:
        super().__init__(**settings)
        self.n, self.threshold = whole_number(n, "n", least=1), checked_number(threshold, "threshold", 1)

    async def run(self, task: AnyTask, agents: "Agents") -> Any:
        await asyncio.gather(*(agents.agent.run(task) for _ in range(self.n)))

    async def finalize(self, task: AnyTask, episode: Episode) -> Any:
        scored = [trace for trace in episode.traces if trace.status == "scored"]
        top = max((trace.reward for trace in scored), default=0.0)
        for trace in scored:
            trace.record_metrics({"best": trace.reward == top, "pass_at_n": top >= self.threshold - 1e-9})


class RankedBestOfN(BestOfN):
    """`n` attempts, which `judge` ranks, shuffled and unnamed.

    Each gets the reward `judge`: the share of its rivals that it beat, a tie counting half.

    >>> vf.Env(rows, flow=vf.RankedBestOfN(judge_model, n=4, criterion="Prefer the clearest."))

    Args:
        task_weight: Multiplies the weights of the Env's own rewards, whose sum is kept as the metric `task_reward`.
        judge_sampling: Laid over the judge model's own.
    """

    _judges_attempts = True

    def __init__(
        self,
        judge: Model,
        n: int = 4,
        *,
        criterion: str | None = None,
        judge_weight: float = 1.0,
        task_weight: float = 1.0,
        judge_sampling: Mapping[str, Any] | None = None,
        **settings: Any,
    ) -> None:
        super().__init__(whole_number(n, "n", least=2), **settings)
        self.judge = RankingJudge(judge, sampling=judge_sampling, **({"criterion": criterion} if criterion else {}))
        self.judge_weight, self.task_weight = (
            checked_number(judge_weight, "judge_weight", 1),
            checked_number(task_weight, "task_weight", 1),
        )

    async def finalize(self, task: AnyTask, episode: Episode) -> Any:
        rivals = [trace for trace in episode.traces if trace.dropped is None and "scoring_skipped" not in trace.info]
        if len(rivals) < 2:
            for trace in rivals:
                trace.drop("it has no rival to be ranked against")
            return
        # The order follows from the slot, so that the same attempts in another run make the same question.
        for trace, share in zip(rivals, await self.judge.rank(rivals, str(tuple(slot_of(episode)))), strict=True):
            if trace.rewards:
                trace.record_metric("task_reward", trace.reward)
            for reward in filter(None, trace.rewards.values()):
                reward.weight *= self.task_weight
            trace.record_reward("judge", share, self.judge_weight)
        await super().finalize(task, episode)

    def _check_keys(self) -> None:
        self.judge.__vfnb_check__()


class _AgentWithImages(Agent):
    """Shows a simulated user the scenario's images with the greeting, since a system prompt cannot hold them."""

    def _first_messages(self, messages: list[Message]) -> list[Message]:
        assert self._episode_context is not None
        images = prompt_images(self._episode_context.flow_task.data.prompt) if self.name == "user" else []
        return [*messages[:-1], UserMessage(content=joined([*images, messages[-1].text]))] if images else messages


class SimulatedUser(Flow):
    """A model plays the user, and the `assistant` is scored. The task's prompt is the user's situation.

    The assistant does not see that prompt. The two talk until the user writes `done_marker` and nothing else, or one
    of them reaches a limit; the user has 8 turns. The assistant gets the metric `user_turns`.

    >>> vf.Env(rows, rewards=[booked], tools=[book], flow=vf.SimulatedUser(user={"model": user_model}))

    Args:
        persona: The user's system prompt, with `{scenario}` for the task's prompt and `{done}` for the marker.
        **settings: `assistant=` and `user=` change the roles; see `vf.Flow`.
    """

    assistant = Role()
    user = Role(max_turns=8, trainable=False)
    headline = "assistant"
    _agent_type = _AgentWithImages

    def __init__(
        self,
        *,
        persona: str = _PERSONA,
        done_marker: str = "###DONE###",
        greeting: str = "Hello. How can I help?",
        **settings: Any,
    ) -> None:
        super().__init__(**settings)
        if "{scenario}" not in persona:
            raise ConfigError("persona needs {scenario}, or the user would not know the task.")
        if self.user.system_prompt is not None:
            raise ConfigError("The simulated user's system prompt is made from persona=. Set that instead.")
        self.persona, self.done_marker, self.greeting = persona, done_marker, greeting

    async def run(self, task: AnyTask, agents: "Agents") -> Any:
        values = {"scenario": task.data.prompt_text, "done": self.done_marker}
        part = RowData(system_prompt=re.sub(r"\{(scenario|done)\}", lambda match: values[match[1]], self.persona))
        async with agents.user.interaction(part) as user, agents.assistant.interaction(task, hide_prompt=True) as chat:
            heard, turns = self.greeting, 0
            while not (said := await user.turn(heard)).terminated and said.last_reply != self.done_marker:
                turns += 1
                if (answer := await chat.turn(said.last_reply)).terminated:
                    break
                heard = answer.last_reply
            chat.trace.record_metric("user_turns", turns)
            if said.last_reply == self.done_marker and not turns:
                chat.trace.drop("the simulated user left before the assistant could speak")
