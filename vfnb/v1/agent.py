"""verifiers' Agent."""

from collections.abc import Callable
from typing import Any

from vfnb.models.model import Model
from vfnb.records.config import as_config, overlaid
from vfnb.records.errors import ConfigError
from vfnb.records.trace import Trace
from vfnb.rollout import agent
from vfnb.rollout.agent import Interaction
from vfnb.rollout.rollout import Rollout
from vfnb.rollout.sandbox import OnScore
from vfnb.runtimes.base import Runtime
from vfnb.tasks.task import Task, is_from_env, mark_from_env
from vfnb.v1.configs import AgentConfig, HarnessConfig
from vfnb.v1.sandbox_use import task_uses_runtime
from vfnb.v1.unsupported import refusal

OnTrace = Callable[[Trace], object]

ARTIFACTS_ADVICE = "Read the files in the Task's finalize, or declare its `artifacts` for isolated scoring."
STEERING_ADVICE = "An agent takes messages only between its turns: send them with `turn`."


class Agent(agent.Agent):
    """`vfnb.Agent`, made from an AgentConfig that names its `model` and `client`. An Env gets one for each role."""

    _on_trace: OnTrace | None = None

    def __init__(self, config: AgentConfig) -> None:
        self._config = as_config(AgentConfig, config, "config")
        role = self._config._role("config")
        if not isinstance(role.model, Model):
            raise ConfigError("An Agent of your own needs a `model` in its config, and a `client` with its base_url.")
        super().__init__(**{name: getattr(role, name) for name in role.model_fields_set})

    @property
    def config(self) -> AgentConfig:
        """Its role's settings, with the name of the model that fills it."""
        if self._episode_context is None:
            return self._config
        own: AgentConfig = getattr(vars(self._episode_context.context.flow)["config"], self.name)
        return own.model_copy(update={"model": self._agent_context.record.config.get("model")})

    async def run(
        self,
        task: Any,
        *,
        runtime: Runtime | None = None,
        on_score: OnScore | None = None,
        on_trace: OnTrace | None = None,
        tools: Any = None,
        collect_artifacts: bool = False,
    ) -> Trace:
        """Attempt the task and score it; see `vfnb.Agent.run`. `on_trace` gets each trace as it begins."""
        if collect_artifacts:
            raise refusal("An Agent's argument `collect_artifacts`", ARTIFACTS_ADVICE)
        telling = self._telling(on_trace, tools)
        return await agent.Agent.run(telling, self._recognised(task), runtime=runtime, on_score=on_score)

    def interaction(
        self,
        task: Any = None,
        *,
        hide_prompt: bool = False,
        runtime: Runtime | None = None,
        on_trace: OnTrace | None = None,
        tools: Any = None,
    ) -> Interaction:
        """A conversation in which you are the user; see `vfnb.Agent.interaction`."""
        telling = self._telling(on_trace, tools)
        chat = agent.Agent.interaction(telling, self._recognised(task), hide_prompt=hide_prompt, runtime=runtime)
        vars(chat).update(send=_refuse_steering, steer=_refuse_steering)
        return chat

    async def __aenter__(self) -> "Agent":
        return self

    async def __aexit__(self, *_: object) -> None:
        pass

    def _telling(self, on_trace: OnTrace | None, tools: Any) -> "Agent":
        if tools:
            raise refusal("An Agent's argument `tools`", "List them in the Task's or the Taskset's `toolsets`.")
        if on_trace is None:
            return self
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _on_trace=on_trace)
        return twin

    def _recognised(self, task: Any) -> Any:
        """A task that is built anew from the episode's class and config is still the Env's, with its shared tools."""
        own = self._episode_context and self._episode_context.lent_task
        if own and isinstance(task, Task) and not is_from_env(task) and type(task) is type(own):
            task = task.with_data()
            if task.config is own.config:
                mark_from_env(task)
        return task

    async def _on_its_own(self, task: Any, stack: Any) -> tuple[agent.Agent, Any]:
        own, config = self, self._config
        if not config._names_harness and isinstance(task, Task) and task_uses_runtime(task):
            own = Agent(overlaid(config, AgentConfig(harness=HarnessConfig(id="bash"))))
        seated, task = await agent.Agent._on_its_own(own, task, stack)
        twin = object.__new__(type(self))
        vars(twin).update(vars(self) | vars(seated))
        return twin, task

    def _begin(self, *args: Any, **kwargs: Any) -> Rollout:
        rollout = super()._begin(*args, **kwargs)
        if self._on_trace:
            self._on_trace(rollout.trace)
        return rollout


def _refuse_steering(*args: Any, **kwargs: Any) -> None:
    raise refusal("Interaction.send or steer", STEERING_ADVICE)


def make_agent(config: AgentConfig) -> Agent:
    """An Agent from its config."""
    return Agent(config)
