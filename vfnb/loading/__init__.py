"""`vf.load`, which makes an Env from a name or a path and its settings, and the form in which a run saves those."""

import inspect
import math
import os
import re
import sys
from collections.abc import Callable, Mapping
from numbers import Real
from pathlib import Path
from types import ModuleType
from typing import Any, get_type_hints

from vfnb.env import Env
from vfnb.loading.importer import find_module
from vfnb.loading.settings import apply_env_table, as_table, converted, read_file, refuse_unknown
from vfnb.records.config import as_config, overlaid
from vfnb.records.errors import ConfigError
from vfnb.rollout.context import env_spec_of
from vfnb.scoring.plugged import SignalSettings, read_signal_settings
from vfnb.tasks.task import changes_signals
from vfnb.tasks.taskset import as_loaded, as_taskset

_SECRET = re.compile(r"(.*_)?(api_?key|secret|password)|((hf|api|auth|access)_)?token", re.IGNORECASE)
_FILES = re.compile(r"taskset\.(system_prompt|task\.judges\.\d+\.(path|prompt|rubric))|task\.(rubric|hint\.path)")
_FUNCTIONS = re.compile(r"taskset\.task\.(rewards|metrics|stops)\..+\.fn|.+\.runtime\.(import_path|type)")
# A variable of this machine for a grader, or a placeholder for a command.
_REFERENCE = re.compile(r"\$\{\w+\}|\{[a-z_]+\}")


def load(id_or_path: str | os.PathLike[str], /, **config: Any) -> Env:
    """An Env that is bundled, installed as a package, or kept in a .py file or a package's folder.

    The module has `def load(**settings) -> vf.Env`, or is a package written for verifiers, which needs no edit.
    A file or folder is read afresh each time.

    >>> vf.load("trivia")
    >>> vf.load("./my_env", split="test", env={"id": "best-of-n", "n": 3, "agent": {"max_turns": 4}})

    Args:
        **config: The environment's own settings. There are also `system_prompt` (a file), `task` (see
            `vf.TaskConfig`) and `env`: the rest of the `env` table of a `vfnb eval` config.
    """
    if not isinstance(id_or_path, str | os.PathLike):
        raise ConfigError(f"load takes an environment's id or path, not {type(id_or_path).__name__}.")
    if "id" in config:
        raise ConfigError('The id is the first argument of load. To name a flow, write env={"id": "best-of-n"}.')
    table = as_table(config.pop("env", None), "env")
    taskset = as_table(table.get("taskset"), "env.taskset") | config | {"id": id_or_path}
    return load_config(table | {"taskset": taskset})


def load_config(env: Mapping[str, Any]) -> Env:
    table = as_table(env, "env")
    taskset = as_table(table.pop("taskset", None), "env.taskset")
    module, taskset["id"] = find_module(taskset.get("id", ""))
    make = _make
    if "vfnb.v1" in sys.modules:
        from vfnb.v1 import imports

        make = imports.make if imports.is_for_verifiers(module) else _make
    made, settled = make(module, taskset, table)
    made.tasks = as_loaded(as_taskset(made.tasks))
    made._origin = origin_of(settled)
    return made


def _make(module: ModuleType, taskset: dict[str, Any], table: dict[str, Any]) -> tuple[Env, dict[str, Any]]:
    """The Env that a module's `load` returns, and its `env` table with text converted."""
    label, load = taskset["id"], getattr(module, "load", None)
    if not callable(load):
        raise ConfigError(
            f"{label} is not an environment: it has neither `def load(**settings) -> vf.Env` nor, as a package for "
            "verifiers has, a Taskset class in its `__all__`. Port one for verifiers 0.1 (`load_environment`) to v1."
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
    env_spec_of(env)  # Raises now for a bad setting.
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
    return {name: _typed(value, named[name], function) if name in named else value for name, value in settings.items()}


def _typed(value: Any, parameter: inspect.Parameter, function: Callable[..., Any]) -> Any:
    """The value as its annotation's type, else as its default's. Objects pass as they are."""
    if not isinstance(value, str | Real | list | dict | None) or value is parameter.default:
        return value
    # One hint at a time, since another may name what is imported only for a type checker.
    holder = type("Holder", (), {"__annotations__": {"hint": parameter.annotation}})
    scope = getattr(inspect.unwrap(function), "__globals__", {})
    try:
        hint = get_type_hints(holder, scope, scope, include_extras=True)["hint"]
    except (NameError, TypeError, AttributeError):
        hint = parameter.empty
    has_plain_default = type(parameter.default) in (bool, int, float, list, tuple, dict)
    if hint is parameter.empty and isinstance(value, str) and has_plain_default:
        hint = int | float if type(parameter.default) is int else type(parameter.default)
    return value if hint is parameter.empty else converted(value, hint, parameter.name)


def _add_signals(env: Env, task: Any) -> None:
    added = as_config(SignalSettings, as_table(task, "task"), "task")
    if changes_signals(added):
        own = read_signal_settings(env.config)
        merged: dict[str, Any] = {"judges": [*own.judges, *added.judges]}
        for kind in ("rewards", "metrics", "stops"):
            under, over = getattr(own, kind), getattr(added, kind)
            merged[kind] = under | over | {name: overlaid(under[name], over[name]) for name in under.keys() & over}
        env.config = merged


def origin_of(table: Mapping[str, Any]) -> dict[str, Any] | None:
    """An `env` table as a run saves it: JSON, with absolute paths and only the names of headers.

    None if it holds an object, or what may be a key.
    """
    try:
        return dict(_saved(table, ()))
    except ValueError:
        return None


def _saved(value: Any, place: tuple[str, ...]) -> Any:
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        if value and place[-2:] in (("harness", "env"), ("scoring", "env")):
            if all(isinstance(item, str) and _REFERENCE.fullmatch(item) for item in value.values()):
                return dict(value)
            raise ValueError("may be a key")
        if place and place[-1].endswith("headers"):
            return dict.fromkeys(value)
        return {key: _saved(item, (*place, key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_saved(item, (*place, str(position))) for position, item in enumerate(value)]
    if isinstance(value, os.PathLike):
        return os.path.abspath(value)
    if isinstance(value, str):
        return _saved_text(value, place)
    if value is None or type(value) in (bool, int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    raise ValueError("an object")


def _saved_text(text: str, place: tuple[str, ...]) -> str:
    is_named_as_key = _SECRET.fullmatch(place[-1]) and place[-2:-1] != ("headers_from_env",)
    if (text and is_named_as_key) or (place[-1] == "base_url" and re.search(r"[@?]", text)):
        raise ValueError("may be a key")
    dotted = ".".join(place)
    if _FILES.fullmatch(dotted) and os.path.isfile(os.path.expanduser(text)):
        return str(Path(text).expanduser().resolve())
    file, _, name = text.rpartition(":")
    if _FUNCTIONS.fullmatch(dotted) and file.endswith(".py"):
        return f"{Path(file).expanduser().resolve()}:{name}"
    return text
