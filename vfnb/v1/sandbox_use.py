"""Whether a package's tasks use a runtime, which decides the harness where it names none."""

import functools
from collections.abc import Iterable
from typing import Any

from vfnb.scoring.signal import SANDBOX_NAMES, signals_of
from vfnb.tasks.task import Task
from vfnb.v1 import needs
from vfnb.v1.unsupported import refusal

_OVERRIDES = ("stage_verifier", "finalize_services", "runtime_env", "deployment_spec", "grading_task")
_FIELDS = ("image", "workdir", "agent_user", "artifacts", "skills")
_WORDS = {"provision", "on_score=", *(f"{name}=" for name in _FIELDS)}
_LACKING = {
    "host_url": "It is a coroutine here, and the URLs that a harness gets already work inside its sandbox.",
    "with_env": "Pass the variables to each command, or set them in runtime.env.",
    "with_user": "Set the task's agent_user.",
}


def task_uses_runtime(task: Any) -> bool:
    is_declared = any(getattr(task.data, name, None) for name in _FIELDS)
    return is_declared or task.NEEDS_CONTAINER is True or class_uses_runtime(task.__class__)


@functools.lru_cache(maxsize=1024)
def class_uses_runtime(kind: Any) -> bool:
    if kind.NEEDS_CONTAINER is True or any(getattr(kind, name) is not getattr(Task, name) for name in _OVERRIDES):
        return True
    fields = kind.data_type().model_fields if hasattr(kind, "data_type") else {}
    if any(fields[name].default_factory is None and fields[name].default for name in fields.keys() & _FIELDS):
        return True
    hooks = [function for hook in ("setup", "finalize") for function in needs.reached(kind, hook)]
    return any(map(function_uses_runtime, [*hooks, *(signal.function for signal in signals_of(kind))]))


def function_uses_runtime(function: Any) -> bool:
    return any(needs.uses(function, name) for name in SANDBOX_NAMES)


def code_uses_runtime(kinds: Iterable[type]) -> bool:
    """For a Taskset or an Env: whether its methods name such a Task class, set such a field, or lend a sandbox."""
    functions = [function for kind in kinds for function in needs.own_functions(kind)]
    read = needs.globals_read(functions)
    named: list[Any] = [item for item in read if isinstance(item, type) and issubclass(item, Task)]
    return bool(needs.words_in(functions) & _WORDS) or any(map(class_uses_runtime, named))


def check_runtime_calls(kind: type) -> None:
    """Raise ConfigError if its methods call what verifiers' Runtime has, and ours lacks."""
    for word in sorted(needs.words_in(needs.own_functions(kind)) & _LACKING.keys()):
        raise refusal(f"Runtime.{word}, which {kind.__name__} uses,", _LACKING[word])
