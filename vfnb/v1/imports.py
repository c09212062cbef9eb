"""Imports a package that is written for verifiers, for `vfnb.load`: the names that it gets, and its `vfnb.Env`."""

import sys
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from pydantic import BaseModel

from vfnb import v1
from vfnb.env import Env
from vfnb.loading.importer import import_object
from vfnb.loading.settings import agentic_judge, apply_common
from vfnb.records.errors import ConfigError, describe
from vfnb.rollout.context import RunContext, env_spec_of
from vfnb.rollout.flows.base import Flow, SingleAgent
from vfnb.v1 import env, judge, utils
from vfnb.v1.plugins import ADVICE, exported
from vfnb.v1.task import TaskConfig, Taskset

_SUBMODULES = ("types", "errors", "utils.image", "utils.score")
_OUTSIDE_ALL = {
    env: "AgenticJudgeEnv AgenticJudgeEnvConfig BestOfNEnv BestOfNEnvConfig UserSimEnv UserSimEnvConfig",
    judge: "judge_question judge_response judge_verdict",
    utils: "content_text image_data_url",
}
_HOMES = {name: module for module, names in _OUTSIDE_ALL.items() for name in names.split()}


class UnsupportedImport(ConfigError, ImportError):
    """An import of a part of verifiers that vfnb lacks. A package that can do without may catch the ImportError."""


class _Module:
    """Any other module of verifiers. Its names are those of `vfnb.v1`, wherever verifiers keeps them."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return resolve(self._name, name)


def resolve(module: str, name: str | None = None) -> Any:
    """The module, or with `name`, what `from module import name` gives."""
    path = f"{module}.{name}" if name else module
    if path.split(".")[:2] not in (["verifiers"], ["verifiers", "v1"]):
        raise UnsupportedImport(
            f"{path} belongs to verifiers 0.1, which is not supported by vfnb. Port the package to verifiers.v1."
        )
    if path == "verifiers.v1":
        return v1
    inner = path.removeprefix("verifiers.v1.")
    if inner in _SUBMODULES:
        return sys.modules[f"vfnb.v1.{inner}"]
    if name is None:
        return _Module(path)
    if name in _HOMES:
        return getattr(_HOMES[name], name)
    if name in v1.__all__ or name in ADVICE:
        return getattr(v1, name)
    raise UnsupportedImport(f"{path} is not supported by vfnb. See dir(vfnb.v1) for the names that are.")


def is_for_verifiers(module: ModuleType) -> bool:
    has_own_load = getattr(getattr(module, "load", None), "__module__", "").startswith(module.__name__)
    return not has_own_load and bool(exported(module, Taskset))


def make(module: ModuleType, taskset: dict[str, Any], table: dict[str, Any]) -> tuple[Env, dict[str, Any]]:
    """The Env, and its `env` table with text converted."""
    kind, config = env.configured_env(module, taskset, table)
    settled = _settled(table, config) | {"taskset": _settled(taskset, config.taskset) | {"id": taskset["id"]}}
    config.taskset.task = _with_functions(config.taskset.task)
    theirs = kind(config)
    flow: Flow = theirs
    if kind is env.SingleAgentEnv:
        # The engine knows that in vfnb's own flow only scoring follows the transcript, which an interrupt then keeps.
        flow = SingleAgent(agent=theirs.roles["agent"])
    elif kind is env.AgenticJudgeEnv:
        # Its version then follows the rubric's and the hint's text, and not only their files' names.
        flow = agentic_judge(theirs.roles["solver"], theirs.roles["judge"], config.task, config.score)
    apply_common(flow, env.common_settings(config))
    made = Env(theirs.taskset, flow=flow, name=config.env_id)
    RunContext(env_spec_of(made).for_taskset(made.tasks))  # Raises now for a bad tool or role.
    return made, settled


def _with_functions(config: TaskConfig) -> TaskConfig:
    """The config with each `fn` imported as the package is, since its module may import verifiers too."""
    config = config.model_copy()
    for table in ("rewards", "metrics", "stops"):
        entries = {name: entry.model_copy() for name, entry in getattr(config, table).items()}
        for name, entry in entries.items():
            try:
                entry.fn = import_object(entry.fn) if isinstance(entry.fn, str) else entry.fn
            except Exception as error:
                raise ConfigError(
                    f"task.{table}.{name}.fn, {entry.fn!r}, cannot be imported: {describe(error)}"
                ) from error
        setattr(config, table, entries)
    return config


def _settled(given: Any, read: Any) -> Any:
    """What the user gave, with each plain value as the config read it."""
    if isinstance(given, Mapping) and isinstance(read, BaseModel | Mapping):
        fields = read if isinstance(read, Mapping) else dict(iter(read))
        return {key: _settled(value, fields.get(key, value)) for key, value in given.items()}
    if isinstance(given, list) and isinstance(read, list) and len(given) == len(read):
        return list(map(_settled, given, read))
    return read if isinstance(read, Path | bool | int | float | None) else given
