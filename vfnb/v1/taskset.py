"""verifiers' Taskset."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

from pydantic import PrivateAttr, SerializeAsAny, ValidationError
from typing_extensions import TypeVar

from vfnb.loading.settings import read_file
from vfnb.records.config import as_config, explain, generic_argument
from vfnb.records.errors import ConfigError
from vfnb.tasks import taskset
from vfnb.tasks.selection import AnyTask
from vfnb.v1.configs import SelectConfig
from vfnb.v1.sandbox_use import task_uses_runtime
from vfnb.v1.task import Task, TaskConfig
from vfnb.v1.toolset import as_tools


class TasksetConfig(taskset.TasksetConfig):
    """A taskset's settings; subclass it to add some. `system_prompt` is a file, whose text replaces each task's own."""

    task: SerializeAsAny[TaskConfig] = TaskConfig()
    system_prompt: Path | None = None

    _taskset_type: Any = PrivateAttr(default=None)
    """What `id` was found to stand for."""
    _module_name: str = PrivateAttr(default="")

    @property
    def name(self) -> str:
        """The same as `id`."""
        return self.id


TaskT = TypeVar("TaskT", bound=AnyTask, default=Task)
ConfigT = TypeVar("ConfigT", bound=TasksetConfig, default=TasksetConfig)


class Taskset(taskset.Taskset[TaskT, ConfigT]):
    """`vfnb.Taskset` with verifiers' further members. Subclass it and write `load`."""

    system_prompt: str | None = None
    _role_without_shell: str | None = None
    """A role that got `null` because the code showed no use of a runtime."""

    def __init__(self, config: ConfigT | Mapping[str, Any] | None = None) -> None:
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
        chosen, view = as_config(SelectConfig, config, "select"), self
        view = view if chosen.include.empty else view.include(**vars(chosen.include))
        view = view if chosen.exclude.empty else view.exclude(**vars(chosen.exclude))
        view = (view.shuffle(chosen.seed) if chosen.shuffle else view).skip(chosen.skip)
        return view if chosen.limit is None else view.take(chosen.limit)

    def _numbered(self) -> Iterator[TaskT]:
        try:
            for task in super()._numbered():
                if self._role_without_shell and task_uses_runtime(task):
                    raise ConfigError(
                        f"Task {task.data.idx} uses a runtime, which {type(self).__name__}'s code did not show, so "
                        f"name its harness: set env.{self._role_without_shell}.harness.id to 'bash' or 'null'."
                    )
                yield task if self.system_prompt is None else task.with_data(system_prompt=self.system_prompt)
        except ValidationError as error:
            raise ConfigError(f"{type(self).__name__}.load(): {error.title}: {explain(error)}") from error

    def _tools(self) -> Iterable[Any]:
        return as_tools(self.toolsets(self.config), shared=True)
