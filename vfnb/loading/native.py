"""A module in vfnb's own style: `def load(**settings) -> Env`."""

import inspect
import typing
from collections.abc import Callable
from types import ModuleType
from typing import Any

from vfnb.env import Env
from vfnb.loading.flows import apply_env_table
from vfnb.loading.origin import origin_of
from vfnb.loading.tables import as_table, converted, read_file, refuse_unknown
from vfnb.records.config import as_config, overlaid
from vfnb.records.errors import ConfigError
from vfnb.scoring.plugged import SignalSettings


def make(module: ModuleType, taskset: dict[str, Any], table: dict[str, Any]) -> tuple[Env, dict[str, Any]]:
    """The Env, and its `env` table with text converted."""
    label, load = taskset["id"], getattr(module, "load", None)
    if not callable(load):
        if hasattr(module, "load_environment"):
            raise ConfigError(f"{label} is written for verifiers 0.1, which is not supported. Port it to verifiers.v1.")
        raise ConfigError(
            f"{label} is not an environment: it has neither `def load(**settings) -> vf.Env` nor, as a package for "
            "verifiers has, a Taskset class in its `__all__`."
        )
    settings = {key: value for key, value in taskset.items() if key != "id"}
    declared = inspect.signature(load).parameters
    task = None if "task" in declared else settings.pop("task", None)
    prompt_file = None if "system_prompt" in declared else settings.pop("system_prompt", None)
    arguments = _arguments_for(load, settings, label)
    env = load(**arguments)
    if not isinstance(env, Env):
        raise ConfigError(f"load() in {label} must be sync and return a vf.Env, not {type(env).__name__}.")
    if prompt_file not in (None, "None"):
        env.system_prompt = read_file(prompt_file, "system_prompt")
    _add_signals(env, task)
    apply_env_table(env, table)
    env._env_spec()
    savable = {key: value for key, value in arguments.items() if origin_of({key: value}) is not None}
    return env, table | {"taskset": taskset | savable}


def _arguments_for(function: Callable[..., Any], settings: dict[str, Any], label: str) -> dict[str, Any]:
    """The settings, checked against the function's signature and converted to its types."""
    parameters = inspect.signature(function).parameters.values()
    named = {item.name: item for item in parameters if item.kind in (item.KEYWORD_ONLY, item.POSITIONAL_OR_KEYWORD)}
    if not any(item.kind is item.VAR_KEYWORD for item in parameters):
        refuse_unknown(settings, dict.fromkeys([*named, "system_prompt", "task"]), label)
    if missing := [name for name, item in named.items() if item.default is item.empty and name not in settings]:
        raise ConfigError(f"{label} needs a value for: {', '.join(missing)}.")
    return {
        name: _typed(value, _hint(function, named[name]), named[name].default, name) if name in named else value
        for name, value in settings.items()
    }


def _typed(value: Any, hint: Any, default: Any, label: str) -> Any:
    """By the annotation, else by the default's type. Objects pass as they are."""
    if not isinstance(value, str | int | float | list | dict | None) or value is default:
        return value
    if hint is None and isinstance(value, str) and type(default) in (bool, int, float, list, tuple, dict):
        hint = int | float if type(default) is int else type(default)
    return value if hint is None else converted(value, hint, label)


def _hint(function: Callable[..., Any], parameter: inspect.Parameter) -> Any:
    if parameter.annotation is parameter.empty:
        return None
    # One at a time, since another may name what is imported only for a type checker.
    holder = type("Holder", (), {"__annotations__": {"hint": parameter.annotation}})
    scope = getattr(inspect.unwrap(function), "__globals__", {})
    try:
        return typing.get_type_hints(holder, scope, scope, include_extras=True)["hint"]
    except (NameError, TypeError, AttributeError):
        return None


def _add_signals(env: Env, task: Any) -> None:
    added = as_config(SignalSettings, as_table(task, "task"), "task")
    if added._changes_signals:
        own = SignalSettings._read(env.config)
        merged: dict[str, Any] = {"judges": [*own.judges, *added.judges]}
        for kind in ("rewards", "metrics", "stops"):
            under, over = getattr(own, kind), getattr(added, kind)
            merged[kind] = under | over | {name: overlaid(under[name], over[name]) for name in under.keys() & over}
        env.config = merged
