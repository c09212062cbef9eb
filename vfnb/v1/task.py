"""verifiers' TaskData, TaskConfig and Task."""

import functools
from collections.abc import Iterable
from typing import Any, ClassVar, Self, cast

from pydantic import ConfigDict, Field, SerializeAsAny, field_validator, model_validator
from typing_extensions import TypeVar

from vfnb.records import task_data
from vfnb.records.config import as_config, generic_argument
from vfnb.records.errors import ConfigError, TaskError
from vfnb.records.state import State
from vfnb.records.task_data import Artifact, NetworkPolicy, Resources
from vfnb.records.trace import Trace, has_whole_transcript
from vfnb.rollout.task_setup import signals_for
from vfnb.runtimes.base import Runtime
from vfnb.runtimes.deployment import Deployment, ManagedDeployment
from vfnb.scoring.scorer import Scorer, forget
from vfnb.support.processes import ProcessPool
from vfnb.tasks import task
from vfnb.tasks.task import task_record
from vfnb.v1 import needs, sandbox_use
from vfnb.v1.decorators import declare_needs
from vfnb.v1.judge import JudgeConfig, check_judges_of
from vfnb.v1.runtimes import ScoringConfig
from vfnb.v1.toolset import as_tools
from vfnb.v1.unsupported import refusal
from vfnb.v1.utils.score import check_math_is_installed

_USUAL = {"network": NetworkPolicy(), "artifact_max_bytes": 32 * 2**20}


class TaskData(task_data.SandboxData):
    """What a task is made of. Subclass it to add fields. As in verifiers, a value for no field is dropped.

    See `vfnb.SandboxData` for the sandbox's fields. `network` is None where it is open, which is the default.
    """

    model_config = ConfigDict(extra="ignore")

    scoring: ScoringConfig = ScoringConfig()
    resources: Resources = Resources()
    artifacts: list[Artifact] = Field(default_factory=list)
    skills: list[Any] = Field(default_factory=list)

    _KEEPS_SYSTEM_MESSAGE: ClassVar[bool] = True

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        """A field may be called `task` or `state`, since no signal here asks for a field by name."""

    @model_validator(mode="after")
    def _forget_defaults(self) -> Self:
        """A run of verifiers' does not tell a default from a value that equals it, so a task's hash must not."""
        vars(self).update({name: None for name, usual in _USUAL.items() if vars(self)[name] == usual})
        return self


class TaskConfig(task.TaskConfig):
    """Settings that a taskset's tasks share. `judges` lists judges by `id`; see `vfnb.TaskConfig` for the rest."""

    judges: list[SerializeAsAny[JudgeConfig]] = Field(default_factory=list)  # type: ignore[assignment]

    @field_validator("judges", mode="before")
    @classmethod
    def _find_judges(cls, entries: Any) -> Any:
        from vfnb.v1.loaders import resolve_judge_config

        return [resolve_judge_config(entry) for entry in entries] if isinstance(entries, list | tuple) else entries

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        names = [judge.name or judge.id for judge in self.judges]
        if len(set(names)) < len(names):
            raise ValueError(f"two judges have one name ({', '.join(names)}). Give each its own `name`")
        return self


DataT = TypeVar("DataT", bound=task_data.TaskData, default=TaskData)
StateT = TypeVar("StateT", bound=State, default=State)
ConfigT = TypeVar("ConfigT", bound=task.TaskConfig, default=TaskConfig)


class Task(task.Task[DataT, StateT, ConfigT]):
    """`vfnb.Task` with verifiers' further members."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # A hook that only hands its runtime up to ours must not have a sandbox started for that.
        for hook in {"setup", "finalize", "stage_verifier", "validate"}.intersection(vars(cls)):
            declare_needs(vars(cls)[hook], overridden=list(needs.reached(cls, hook)))

    def __init__(self, data: DataT, config: ConfigT | None = None) -> None:
        super().__init__(data, _default_config(type(self)) if config is None else config)  # type: ignore[arg-type]

    @classmethod
    def data_type(cls) -> type[task_data.TaskData]:
        """The class in its brackets."""
        return generic_argument(cls, TaskData)

    @classmethod
    def config_type(cls) -> type[task.TaskConfig]:
        """The class in its brackets."""
        return generic_argument(cls, TaskConfig)

    def with_system_prompt(self, system_prompt: str) -> Self:
        """A copy with another system prompt."""
        return self.with_data(system_prompt=system_prompt)

    async def score(self, trace: Trace, runtime: Runtime | None = None, deployment: Deployment | None = None) -> None:
        """Run this task's signals on the trace, in that sandbox. A failure is recorded, and raised as TaskError."""
        scorer, pool, record = self._scorer(), ProcessPool(), trace.task
        forget(trace, list(scorer.signals))
        before, trace.task = len(trace.errors), task_record(self)
        own = trace.deployment
        if deployment or runtime:
            trace.deployment = deployment or ManagedDeployment.borrowing(cast(Runtime, runtime))
        try:
            await scorer.score(self, trace, pool, None)
        finally:
            trace.task, trace.deployment = record, own
            pool.close()
        for error in trace.errors[before:]:
            raise TaskError(error.message)

    async def rescore(self, trace: Trace) -> None:
        """Clear the trace's scores, and `score` it. To score a whole run again, use `vfnb.Env.replay`."""
        if not has_whole_transcript(trace):
            raise ConfigError(f"This trace has no whole transcript to score: {trace.last_error}")
        forget(trace, list(trace.signals))
        trace.rewards, trace.metrics, trace.extra_usage, trace.dropped = {}, {}, [], None
        trace.info.pop("judge_calls", None)
        await self.score(trace)

    def defer_scoring(self) -> Self:
        """Not supported."""
        raise refusal("Task.defer_scoring", DEFER_ADVICE)

    def _scorer(self) -> Scorer:
        return Scorer(*signals_for(self, None), self)

    def _tools(self) -> Iterable[Any]:
        return as_tools(self.toolsets(self.config), shared=False)

    def _check_playable(self) -> None:
        check_class(cast(Any, type(self)))
        needs.check_endpoints(value for name, value in vars(self).items() if name != "data")


DEFER_ADVICE = "Give the agent a Task with no rewards, and record them in the Env's finalize."


@functools.lru_cache(maxsize=1024)
def _default_config(kind: Any) -> Any:
    return as_config(kind.config_type(), None, f"{kind.__name__}'s config")


@functools.lru_cache(maxsize=1024)
def check_class(kind: Any) -> None:
    """Raise ConfigError for a Task class that cannot be played as its author meant."""
    if sandbox_use.class_uses_runtime(kind):
        sandbox_use.check_runtime_calls(kind)
    for name in ("score", "hooks", "plugged_judges", "scoring"):
        if getattr(kind, name, None) is not getattr(Task, name, None):
            raise refusal(f"Overriding {name}, as {kind.__name__} does,", "Write the scoring as @vf.reward methods.")
    check_judges_of(kind)
    if "verify_boxed_math_answer" in needs.words_in(needs.own_functions(kind)):
        check_math_is_installed()
