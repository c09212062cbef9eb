"""Makes a `vfnb.Env` of a package that is written for verifiers."""

from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from pydantic import BaseModel

from vfnb.env import Env
from vfnb.loading.importer import import_object
from vfnb.loading.settings import apply_common
from vfnb.records.errors import ConfigError, describe
from vfnb.rollout.context import RunContext, env_spec_of
from vfnb.rollout.flows.base import Flow, SingleAgent
from vfnb.v1.env import SingleAgentEnv
from vfnb.v1.envs import AgenticJudgeEnv
from vfnb.v1.loaders import configured_env, exported
from vfnb.v1.task import TaskConfig
from vfnb.v1.taskset import Taskset


def is_for_verifiers(module: ModuleType) -> bool:
    has_own_load = getattr(getattr(module, "load", None), "__module__", "").startswith(module.__name__)
    return not has_own_load and bool(exported(module, Taskset))


def make(module: ModuleType, taskset: dict[str, Any], table: dict[str, Any]) -> tuple[Env, dict[str, Any]]:
    """The Env, and its `env` table with text converted."""
    kind, config = configured_env(module, taskset, table)
    settled = _settled(table, config) | {"taskset": _settled(taskset, config.taskset) | {"id": taskset["id"]}}
    config.taskset.task = _with_functions(config.taskset.task)
    theirs = kind(config)
    flow: Flow = theirs
    if kind is SingleAgentEnv:
        # Of our own, the engine knows that only scoring follows the transcript, which an interrupt then keeps.
        flow = SingleAgent(agent=theirs.roles["agent"])
        apply_common(flow, theirs._common_settings())
    elif kind is AgenticJudgeEnv:
        # Its version then follows the rubric's and the hint's text, and not only their files' names.
        flow = theirs._flow
        apply_common(flow, theirs._common_settings())
    env = Env(theirs.taskset, flow=flow, name=config.env_id)
    RunContext(env_spec_of(env).for_taskset(env.tasks))
    return env, settled


def _with_functions(config: TaskConfig) -> TaskConfig:
    """A plugged function's module may import verifiers too, or be part of the package."""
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
