"""verifiers' Task and Taskset, with their data and configs, and the loading of a taskset by its id."""

import functools
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar, Self, cast

from pydantic import ConfigDict, Field, PrivateAttr, SerializeAsAny, field_validator, model_validator
from typing_extensions import TypeVar

from vfnb.loading.importer import find_module, import_installed, module_name
from vfnb.loading.settings import from_text, read_file
from vfnb.records import task_data
from vfnb.records.config import as_config, generic_argument
from vfnb.records.errors import ConfigError, TaskError
from vfnb.records.state import StateT
from vfnb.records.trace import Trace, has_whole_transcript
from vfnb.rollout.task_setup import signals_for
from vfnb.runtimes.base import Runtime
from vfnb.runtimes.deployment import Deployment, ManagedDeployment
from vfnb.scoring.scorer import Scorer, forget
from vfnb.scoring.signal import signals_of
from vfnb.support.processes import ProcessPool
from vfnb.tasks import task, taskset
from vfnb.tasks.selection import AnyTask, SelectConfig
from vfnb.v1.configs import ScoringConfig
from vfnb.v1.decorators import declare_needs, takes_runtime
from vfnb.v1.judge import JudgeConfig, check_endpoints, resolve_judge_config
from vfnb.v1.plugins import narrowed, refusal, the_one
from vfnb.v1.toolset import as_tools

_USUAL = {"network": task_data.NetworkPolicy(), "artifact_max_bytes": 32 * 2**20}
_SANDBOX_HOOKS = ("stage_verifier", "finalize_services", "runtime_env", "deployment_spec", "grading_task")
_SANDBOX_FIELDS = ("image", "workdir", "agent_user", "artifacts", "skills")


class TaskData(task_data.SandboxData):
    """What a task is made of. Subclass it to add fields. As in verifiers, a value for no field is dropped.

    See `vfnb.SandboxData` for the sandbox's fields. `network` is None where it is open, which is the default.
    """

    model_config = ConfigDict(extra="ignore")

    scoring: ScoringConfig = ScoringConfig()
    resources: task_data.Resources = task_data.Resources()
    artifacts: list[task_data.Artifact] = Field(default_factory=list)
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
        return [resolve_judge_config(entry) for entry in entries] if isinstance(entries, list | tuple) else entries

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        names = [judge.name or judge.id for judge in self.judges]
        if len(set(names)) < len(names):
            raise ValueError(f"two judges have one name ({', '.join(names)}). Give each its own `name`")
        return self


DataT = TypeVar("DataT", bound=task_data.TaskData, default=TaskData)
ConfigT = TypeVar("ConfigT", bound=task.TaskConfig, default=TaskConfig)


class Task(task.Task[DataT, StateT, ConfigT]):
    """`vfnb.Task` with verifiers' further members."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for hook in {"setup", "finalize", "stage_verifier", "validate"}.intersection(vars(cls)):
            declare_needs(vars(cls)[hook])

    def __init__(self, data: DataT, config: ConfigT | None = None) -> None:
        super().__init__(data, task.default_config(type(self), TaskConfig) if config is None else config)  # type: ignore[arg-type]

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
        scorer, pool, record = Scorer(*signals_for(self, None), self), ProcessPool(), trace.task
        forget(trace, list(scorer.signals))
        before, trace.task = len(trace.errors), task.task_record(self)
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
        raise refusal(
            "Task.defer_scoring", "Give the agent a Task with no rewards, and record them in the Env's finalize."
        )

    def _tools(self) -> Iterable[Any]:
        return as_tools(self.toolsets(self.config), shared=False)

    def _check_playable(self) -> None:
        _check_class(cast(Any, type(self)))
        check_endpoints(value for name, value in vars(self).items() if name != "data")


@functools.lru_cache(maxsize=1024)
def _check_class(kind: Any) -> None:
    for name in ("score", "hooks", "plugged_judges", "scoring"):
        if getattr(kind, name, None) is not getattr(Task, name, None):
            raise refusal(f"Overriding {name}, as {kind.__name__} does,", "Write the scoring as @vf.reward methods.")
    check_endpoints(vars(kind).values())


def task_uses_runtime(given: AnyTask) -> bool:
    is_in_data = any(getattr(given.data, name, None) for name in _SANDBOX_FIELDS)
    return is_in_data or given.NEEDS_CONTAINER is True or class_uses_runtime(cast(Any, given.__class__))


@functools.lru_cache(maxsize=1024)
def class_uses_runtime(kind: Any) -> bool:
    """Whether a Task class needs a container, overrides a sandbox's hook, or has a method that takes the runtime."""
    overrides = any(getattr(kind, name) is not getattr(task.Task, name) for name in _SANDBOX_HOOKS)
    hooks = (vars(base).get(name) for base in kind.__mro__ for name in ("setup", "finalize"))
    methods = [*hooks, *signals_of(kind)]
    return kind.NEEDS_CONTAINER is True or overrides or any(map(takes_runtime, methods))


def no_harness_named(what: str, role: str) -> ConfigError:
    """The error for a role that got no shell by default, and then turns out to work in a runtime."""
    return ConfigError(
        f"{what} uses a runtime, which neither the taskset's Task class nor its first task declares, so name the "
        f"harness: set env.{role}.harness.id to 'bash' or 'null'."
    )


class TasksetConfig(taskset.TasksetConfig):
    """A taskset's settings; subclass it to add some. `system_prompt` is a file, whose text replaces each task's own."""

    task: SerializeAsAny[TaskConfig] = TaskConfig()
    system_prompt: Path | None = None

    _source: tuple[str, Any] = PrivateAttr(default=("", None))
    """The module's name and the Taskset class, once `id` has been looked up. It may have been a path."""

    @property
    def name(self) -> str:
        """The same as `id`."""
        return self.id


TaskT = TypeVar("TaskT", bound=AnyTask, default=Task)
TasksetConfigT = TypeVar("TasksetConfigT", bound=TasksetConfig, default=TasksetConfig)


class Taskset(taskset.Taskset[TaskT, TasksetConfigT]):
    """`vfnb.Taskset` with verifiers' further members. Subclass it and write `load`."""

    system_prompt: str | None = None
    _role_without_shell: str | None = None
    """A role that got `null` because no runtime was declared."""

    def __init__(self, config: TasksetConfigT | Mapping[str, Any] | None = None) -> None:
        self.config = as_config(self.config_type(), config, "config")  # type: ignore[assignment]
        if self.config.system_prompt is not None:
            self.system_prompt = read_file(self.config.system_prompt, "system_prompt")

    @classmethod
    def task_type(cls) -> type[AnyTask]:
        """The class in its brackets."""
        return generic_argument(cls, Task)

    @classmethod
    def config_type(cls) -> type[TasksetConfig]:
        """The class in its brackets."""
        return generic_argument(cls, TasksetConfig)

    def select(self, config: SelectConfig | Mapping[str, Any]) -> Self:
        """Include, exclude, shuffle, skip and limit, in that order."""
        return cast(Self, as_config(SelectConfig, config, "select").apply(cast(Any, self)))

    def _numbered(self) -> Iterator[TaskT]:
        for item in super()._numbered():
            if self._role_without_shell and task_uses_runtime(item):
                raise no_harness_named(f"Task {item.data.idx}", self._role_without_shell)
            yield item if self.system_prompt is None else item.with_data(system_prompt=self.system_prompt)

    def _tools(self) -> Iterable[Any]:
        return as_tools(self.toolsets(self.config), shared=True)


def import_taskset(taskset_id: str) -> ModuleType:
    """The module of an installed package, a package's folder or a .py file."""
    return import_installed(module_name(taskset_id)) or find_module(taskset_id)[0]


def task_type(taskset_id: str) -> type[AnyTask]:
    """The Task class of that taskset."""
    return the_one(import_taskset(taskset_id), Taskset).task_type()


def taskset_config_type(taskset_id: str) -> type[TasksetConfig]:
    """The config class of that taskset."""
    return the_one(import_taskset(taskset_id), Taskset).config_type()


def load_taskset(config: TasksetConfig) -> Taskset[Any, Any]:
    """The Taskset that `config.id` names, with that config."""
    kind = taskset_source(config)[1]
    return kind(narrowed(config, kind.config_type()))


def taskset_source(config: TasksetConfig) -> tuple[ModuleType, type[Taskset[Any, Any]]]:
    if not config.id:
        raise ConfigError("Name the taskset: its config has no id.")
    name, kind = config._source
    module = sys.modules.get(name) or import_taskset(config.id)
    return module, kind or the_one(module, Taskset)


def resolve_taskset_config(table: Mapping[str, Any], module: ModuleType | None = None) -> TasksetConfig:
    module = module or import_taskset(table["id"])
    kind = the_one(module, Taskset)
    name = Path(table["id"]).stem if Path(table["id"]).is_absolute() else table["id"]
    config = as_config(kind.config_type(), from_text(kind.config_type(), {**table, "id": name}), name)
    config._source = module.__name__, kind
    return config
