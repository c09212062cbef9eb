"""A task: frozen data, and the behaviour that goes with it."""

import copy
import functools
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self

from typing_extensions import TypeVar

from vfnb.records.config import as_config, generic_argument
from vfnb.records.errors import ConfigError
from vfnb.records.state import StateT
from vfnb.records.task_data import ScoringPolicy, TaskData, TraceTask, content_hash, field_values, to_json
from vfnb.scoring.plugged import SignalSettings
from vfnb.support.notebook import Shown
from vfnb.support.text import one_line


class TaskConfig(SignalSettings):
    """Settings that a taskset's tasks share. Subclass it to add some; a task reads them as `self.config`.

    `rewards`, `metrics` and `stops` retune, replace or add signals by name, and `judges` adds judges.

    >>> TaskConfig(rewards={"brief": {"weight": 0.5}, "correct": {"fn": "my_rewards.py:strict"}})
    """


DataT = TypeVar("DataT", bound=TaskData, default=TaskData)
TaskConfigT = TypeVar("TaskConfigT", bound=TaskConfig, default=TaskConfig)
TaskT = TypeVar("TaskT", bound="Task[Any, Any, Any]")


@functools.lru_cache(maxsize=1024)
def default_config(task_type: Any, base: Any = TaskConfig) -> Any:
    """The config that the tasks of this class share if they are given none. It is a `base`, or a subclass of that."""
    return as_config(generic_argument(task_type, base), None, f"{task_type.__name__}'s config")


def changes_signals(settings: SignalSettings) -> bool:
    return bool(settings.rewards or settings.metrics or settings.stops or settings.judges)


def _config_for(task_type: Any, config: Any) -> Any:
    """A dict or a plain TaskConfig, which a taskset may hand to any task, becomes the class that the task names."""
    is_plain = type(config) is TaskConfig
    if config is None or (is_plain and not changes_signals(config)):
        return default_config(task_type)
    if not (is_plain or isinstance(config, Mapping)):
        return config
    kind = generic_argument(task_type, TaskConfig)
    return config if isinstance(config, kind) else as_config(kind, dict(config), "config")


class Task(Shown, Generic[DataT, StateT, TaskConfigT]):
    """One problem. Subclass it to add `@vf.reward` and `@vf.metric` methods, and `setup` and `finalize` hooks.

    One Task serves all its rollouts at once, so what belongs to a rollout goes in `trace.state`, not on `self`.

    >>> class SumTask(Task[SumData]):
    ...     @vf.reward
    ...     def correct(self, reply):
    ...         return reply == str(self.data.answer)
    """

    NEEDS_CONTAINER: ClassVar[bool] = False
    """Set it to refuse a runtime that does not isolate."""

    data: DataT
    config: TaskConfigT
    _hash: str | None = None
    _is_from_env = False

    def __init__(self, data: DataT, config: TaskConfigT | Mapping[str, Any] | None = None) -> None:
        if not isinstance(data, TaskData):
            raise ConfigError(f"A Task takes a TaskData, as in vf.TaskData(prompt=…), not {type(data).__name__}.")
        self.data = data
        self.config = _config_for(type(self), config)

    @property
    def hash(self) -> str:
        """A digest of what the author set: not the position, vfnb's defaults or the Env's system prompt."""
        if self._hash is None:
            self._hash = content_hash(to_json(self.data))
        return self._hash

    @property
    def key(self) -> str:
        """The durable id that frames show as `task_key`. Override it to use your own."""
        return self.hash

    async def setup(self, *args: Any, **kwargs: Any) -> Any:
        """Runs before the agent. An override may be sync, and asks for arguments by name, as a reward does."""

    async def finalize(self, *args: Any, **kwargs: Any) -> Any:
        """Runs after the agent and before scoring. An override is written as one of `setup` is."""

    async def stage_verifier(self, *args: Any, **kwargs: Any) -> Any:
        """Runs in the grader's sandbox just before scoring, to put in place what the agent must not see."""

    async def finalize_services(self, *args: Any, **kwargs: Any) -> Any:
        """In isolated scoring, runs once the agent's sandbox has stopped, to read the services, which are `targets`."""

    async def solve(self, *args: Any, **kwargs: Any) -> Any:
        """For `Env.validate` and `Env.audit`: do what a perfect agent would, or return its reply or list of turns."""

    def runtime_env(self) -> Mapping[str, str]:
        """Variables for every command in the sandbox. They are never recorded."""
        return {}

    def deployment_spec(self) -> Any:
        """Services to start beside each attempt's sandbox: a dict of `vf.Service` by name, or a `vf.ComposeSpec`."""
        return None

    def grading_task(self, runtime: Any, *, scoring: ScoringPolicy) -> "Task[Any, Any, Any]":
        """The task whose signals score an attempt, in the grader's sandbox."""
        return self

    async def validate(self, *args: Any, **kwargs: Any) -> Any:
        """For `Env.validate`: whether the task can be solved, after `setup` and with no model. None means unchecked."""

    @classmethod
    def toolsets(cls, config: TaskConfigT) -> Iterable[Any]:
        """Tools that come with these tasks: anything that `Env(tools=...)` takes."""
        return ()

    def with_data(self, **changes: Any) -> Self:
        """A copy with some fields changed. They are not validated."""
        return copy_with(self, self.data.model_copy(update=changes), self._hash if changes.keys() == {"idx"} else None)

    def _tools(self) -> Iterable[Any]:
        return type(self).toolsets(self.config)

    def _check_playable(self) -> None:
        """Raise ConfigError if no new episode can be made of this task. A replay does not ask."""

    def __getitem__(self, name: str) -> Any:
        return self.data[name]

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            fields = field_values(self.__dict__["data"]) if "data" in self.__dict__ else {}
            if name not in fields:
                raise AttributeError(f"{type(self).__name__} has no attribute or field {name!r}")
            return fields[name]

    def __repr__(self) -> str:
        position = "" if self.data.idx is None else f" {self.data.idx}"
        return f"<{type(self).__name__}{position}: '{one_line(self.data.prompt_text)}'>"


def task_record(task: Task[Any, Any, Any]) -> TraceTask:
    return TraceTask(type=type(task).__name__, data=task.data, key=str(task.key), hash=task.hash)


def copy_with(task: TaskT, data: TaskData, known_hash: str | None = None) -> TaskT:
    """A copy with other data. `known_hash`, such as the one that a run saved, stands for that data's own."""
    changed = copy.copy(task)
    changed.data, changed._hash = data, known_hash
    return changed


def is_from_env(task: Task[Any, Any, Any]) -> bool:
    """Whether the Env's signals and tools apply to it: it is the task that a flow was given, or a copy of that."""
    return task._is_from_env


def mark_from_env(task: Task[Any, Any, Any]) -> None:
    task._is_from_env = True
