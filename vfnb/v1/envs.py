"""The Envs `best-of-n`, `user-sim` and `agentic-judge`, with verifiers' settings and metrics."""

import asyncio
import re
from typing import Any

from pydantic import Field

from vfnb.loading.settings import JudgeTaskConfig, ScoreConfig, agentic_judge
from vfnb.records.episode import Episode
from vfnb.rollout.flows import bundled
from vfnb.tasks.selection import AnyTask
from vfnb.v1.configs import AgentConfig, HarnessConfig
from vfnb.v1.env import Env, EnvConfig, SingleAgentEnvConfig
from vfnb.v1.task import Task, TaskData

_GREETING = "Hello! How can I help you today?"


class BestOfNEnvConfig(SingleAgentEnvConfig):
    """`threshold` is the reward that counts as a pass."""

    n: int = Field(default=4, ge=1)
    threshold: float = 1.0


class BestOfNEnv(Env[BestOfNEnvConfig]):
    """`n` attempts at each task; see `vfnb.BestOfN`."""

    scores_a_reply = True
    _judges_attempts = False

    async def run(self, task: AnyTask, agents: Any) -> Any:
        await asyncio.gather(*(agents.agent.run(task) for _ in range(self.config.n)))

    async def finalize(self, task: AnyTask, episode: Episode) -> Any:
        await bundled.BestOfN(self.config.n, threshold=self.config.threshold).finalize(task, episode)


class UserSimEnvConfig(EnvConfig):
    """`persona` is the user's system prompt, with `{scenario}` for the task's prompt and `{done}` for the marker."""

    assistant: AgentConfig = AgentConfig()
    user: AgentConfig = AgentConfig(harness=HarnessConfig(id="null"), max_turns=8)
    persona: str = bundled._PERSONA
    done_marker: str = Field(default="###DONE###", min_length=1)


class UserSimEnv(Env[UserSimEnvConfig]):
    """A model plays the user. Unlike in `vfnb.SimulatedUser`, the assistant's signals see a task with no prompt."""

    headline = "assistant"
    _judges_attempts = False

    async def setup(self, agents: Any) -> Any:
        agents.user.trainable = False

    async def run(self, task: AnyTask, agents: Any) -> Any:
        values = {"scenario": task.data.prompt_text, "done": self.config.done_marker}
        persona = re.sub(r"\{(scenario|done)\}", lambda match: values[match[1]], self.config.persona)
        part, job = Task(TaskData(idx=task.data.idx, system_prompt=persona)), task.with_data(prompt=None)
        async with agents.user.interaction(part) as user, agents.assistant.interaction(job) as chat:
            heard = _GREETING
            while not (said := await user.turn(heard)).terminated and said.last_reply != values["done"]:
                if (answer := await chat.turn(said.last_reply)).terminated:
                    break
                heard = answer.last_reply

    async def finalize(self, task: AnyTask, episode: Episode) -> Any:
        turns = sum(trace.num_turns for trace in episode.by_agent["user"])
        for trace in episode.by_agent["assistant"]:
            trace.record_metric("user_turns", turns)


class AgenticJudgeEnvConfig(EnvConfig):
    """The judge has the run's model unless you name another."""

    solver: AgentConfig = AgentConfig()
    judge: AgentConfig = AgentConfig(harness=HarnessConfig(id="bash"))
    task: JudgeTaskConfig = JudgeTaskConfig()
    score: ScoreConfig = ScoreConfig()


class AgenticJudgeEnv(Env[AgenticJudgeEnvConfig]):
    """An agent inspects the solver's sandbox; see `vfnb.AgenticJudge`."""

    headline = "solver"

    def __init__(self, config: Any = None) -> None:
        super().__init__(config)
        self._flow = agentic_judge(self.roles["solver"], self.roles["judge"], self.config.task, self.config.score)
        self._roles = self._flow.roles

    async def run(self, task: AnyTask, agents: Any) -> Any:
        await self._flow.run(task, agents)

    async def finalize(self, task: AnyTask, episode: Episode) -> Any:
        await self._flow.finalize(task, episode)

    def _default_harness(self) -> Any:
        usual = super()._default_harness()
        return "bash" if usual == "null" else usual
