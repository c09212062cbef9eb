"""From an id to the Taskset, Env, Harness or Judge class that its module exports."""

import sys
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from pydantic import BaseModel

from vfnb.loading.importer import find_module, import_installed, import_loaded, module_name
from vfnb.loading.settings import as_table, from_text
from vfnb.records.config import as_config, generic_argument
from vfnb.records.errors import ConfigError
from vfnb.rollout.config import HARNESSES
from vfnb.support.text import did_you_mean
from vfnb.tasks.selection import AnyTask
from vfnb.v1 import sandbox_use
from vfnb.v1.configs import HarnessConfig
from vfnb.v1.env import Env, EnvConfig, SingleAgentEnv
from vfnb.v1.envs import AgenticJudgeEnv, BestOfNEnv, UserSimEnv
from vfnb.v1.harness import Harness
from vfnb.v1.judge import Judge, JudgeConfig
from vfnb.v1.judges import ReferenceJudge, RubricJudge
from vfnb.v1.taskset import Taskset, TasksetConfig
from vfnb.v1.unsupported import ADVICE, refusal

T = TypeVar("T")

_ENVS: dict[str, Any] = {
    "single-agent": SingleAgentEnv,
    "best-of-n": BestOfNEnv,
    "user-sim": UserSimEnv,
    "agentic-judge": AgenticJudgeEnv,
}
_JUDGES: dict[str, Any] = {"reference": ReferenceJudge, "rubric": RubricJudge}
_HARNESSES = ("null", *HARNESSES)
_PROGRAMS = (
    "browser-use claude-code codex deepseek hermes-agent kimi-code openclaw opencode pi prime-agent rlm terminus-2"
)
_LACKING = {
    "decision": ADVICE["DecisionJudge"],
    "best-of-n-judge": "See vfnb.RankedBestOfN, and the Env agentic-judge.",
    **dict.fromkeys(_PROGRAMS.split(), "Run the program with the harness's `command` and `install`, or use `bash`."),
}


def import_taskset(taskset_id: str) -> ModuleType:
    """The module of an installed package, a package's folder or a .py file."""
    return import_installed(module_name(taskset_id)) or find_module(taskset_id)[0]


def import_environment(env_id: str) -> ModuleType:
    """The module that defines the Env with this id."""
    return sys.modules[_plugin(env_id, Env, _ENVS).__module__]


def import_judge(judge_id: str) -> ModuleType:
    """The module that defines the Judge with this id."""
    return sys.modules[_plugin(judge_id, Judge, _JUDGES).__module__]


def load_taskset(config: TasksetConfig) -> Taskset[Any, Any]:
    """The Taskset that `config.id` names, with that config."""
    if not config.id:
        raise ConfigError("Name the taskset: its config has no id.")
    kind = config._taskset_type or _the_one(import_taskset(config.id), Taskset)
    return kind(_narrowed(config, kind.config_type()))  # type: ignore[no-any-return]


def load_environment(config: EnvConfig) -> Env[Any]:
    """The Env that the config names. To run one, use `vfnb.load`."""
    own = config.taskset._taskset_type
    module = sys.modules[own.__module__.partition(".")[0]] if own else import_taskset(config.taskset.id)
    kind = env_class(module, config.id)
    return kind(_narrowed(config, kind.config_type()))


def load_judge(config: JudgeConfig) -> Judge[Any, Any]:
    """The Judge that `config.id` names, with that config."""
    return _plugin(config.id, Judge, _JUDGES)(resolve_judge_config(config))


def environment_class(taskset_id: str, env_id: str = "") -> type[Env[Any]]:
    """The Env that `env_id` names, else the one that the taskset's package exports, else SingleAgentEnv."""
    return _plugin(env_id, Env, _ENVS) if env_id else env_class(import_taskset(taskset_id), "")


def task_type(taskset_id: str) -> type[AnyTask]:
    """The Task class of that taskset."""
    return _the_one(import_taskset(taskset_id), Taskset).task_type()


def taskset_config_type(taskset_id: str) -> type[TasksetConfig]:
    """The config class of that taskset."""
    return _the_one(import_taskset(taskset_id), Taskset).config_type()


def env_config_type(taskset_id: str, env_id: str = "") -> type[EnvConfig]:
    """The config class of `environment_class`."""
    return environment_class(taskset_id, env_id).config_type()


def judge_config_type(judge_id: str) -> type[JudgeConfig]:
    """The config class of that judge."""
    return generic_argument(_plugin(judge_id, Judge, _JUDGES), JudgeConfig)


def harness_config_type(harness_id: str) -> type[HarnessConfig]:
    """The config class of that harness."""
    return HarnessConfig if harness_id in _HARNESSES else generic_argument(harness_class(harness_id), HarnessConfig)


def import_harness(harness_id: str) -> ModuleType:
    """The module that defines a package's Harness."""
    return sys.modules[harness_class(harness_id).__module__]


def load_harness(config: HarnessConfig) -> Harness[Any]:
    """The Harness of the package that `config.id` names, with that config."""
    return harness_class(config.id)(config)


def default_harness_id(taskset_id: str) -> str:
    """The taskset's id if its package exports a Harness, else `bash` if its tasks use a runtime, else `null`."""
    found = default_harness(resolve_taskset_config({"id": taskset_id})) if taskset_id else "null"
    return found if isinstance(found, str) else taskset_id


def default_agent_harness(taskset_id: str) -> HarnessConfig:
    """The config of that harness."""
    name = default_harness_id(taskset_id)
    return harness_config_type(name)(id=name)


def harness_class(harness_id: str) -> type[Harness[Any]]:
    if harness_id in _HARNESSES:
        raise ConfigError(f"The harness {harness_id!r} is built in, and has no class. Name it in a role's config.")
    return _plugin(harness_id, Harness, dict.fromkeys(_HARNESSES, Harness))


def default_harness(config: TasksetConfig, *envs: type) -> Any:
    """An id or a Harness class. It reads only code, so that no dataset is loaded for it."""
    kind = config._taskset_type or (config.id and _the_one(import_taskset(config.id), Taskset))
    if not kind:
        return "bash" if sandbox_use.code_uses_runtime(envs) else "null"
    module = sys.modules.get(config._module_name) or import_taskset(config.id)
    if exported(module, Harness):
        return _the_one(module, Harness)
    plugged = [entry.fn for table in (config.task.rewards, config.task.metrics) for entry in table.values()]
    is_used = (
        sandbox_use.class_uses_runtime(kind.task_type())
        or sandbox_use.code_uses_runtime([kind, *envs])
        or any(map(sandbox_use.function_uses_runtime, plugged))
    )
    return "bash" if is_used else "null"


def resolve_env_config(data: Mapping[str, Any] | EnvConfig | None) -> EnvConfig:
    """An `env` table, checked against the config classes of the Env and the taskset that it names."""
    if isinstance(data, EnvConfig):
        return data
    table = as_table(data, "env")
    taskset = as_table(table.get("taskset"), "env.taskset")
    if not taskset.get("id"):
        raise ConfigError("Name the environment: env.taskset.id is not set.")
    return configured_env(import_taskset(taskset["id"]), taskset, table)[1]


def configured_env(module: ModuleType, taskset: Mapping[str, Any], table: dict[str, Any]) -> tuple[Any, EnvConfig]:
    kind = env_class(module, table.get("id") or "")
    values = {key: value for key, value in table.items() if key != "taskset" and (key != "id" or value)}
    values = from_text(kind.config_type(), values) | {"taskset": resolve_taskset_config(taskset, module)}
    return kind, as_config(kind.config_type(), values, "env")


def resolve_taskset_config(table: Mapping[str, Any], module: ModuleType | None = None) -> TasksetConfig:
    module = module or import_taskset(table["id"])
    kind = _the_one(module, Taskset)
    name = Path(table["id"]).stem if Path(table["id"]).is_absolute() else table["id"]
    config = as_config(kind.config_type(), from_text(kind.config_type(), {**table, "id": name}), name)
    config._taskset_type, config._module_name = kind, module.__name__
    return config


def resolve_judge_config(entry: Any) -> JudgeConfig:
    judge_id = entry.id if isinstance(entry, JudgeConfig) else as_table(entry, "A judge").get("id")
    if not judge_id:
        raise ConfigError(f"Each of the judges needs an id: {', '.join(_JUDGES)}, or a package that exports a Judge.")
    kind = judge_config_type(judge_id)
    return (
        _narrowed(entry, kind) if isinstance(entry, JudgeConfig) else as_config(kind, from_text(kind, entry), judge_id)
    )


def env_class(module: ModuleType, env_id: str) -> type[Env[Any]]:
    if env_id:
        return _plugin(env_id, Env, _ENVS)
    return _the_one(module, Env) if exported(module, Env) else SingleAgentEnv


def exported(module: ModuleType, base: type[T]) -> list[type[T]]:
    """The subclasses in its `__all__`; with none, those that it defines."""
    own = (name for name, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__)
    values = [getattr(module, name) for name in getattr(module, "__all__", None) or list(own)]
    found = (value for value in values if isinstance(value, type) and issubclass(value, base) and value is not base)
    return list(dict.fromkeys(found))


def _the_one(module: ModuleType, base: type[T]) -> type[T]:
    found = exported(module, base)
    if len(found) != 1:
        names = ", ".join(kind.__name__ for kind in found) or "none"
        raise ConfigError(f"The __all__ of {module.__file__} must hold one {base.__name__} class, and holds {names}.")
    return found[0]


def _plugin(plugin_id: str, base: type[T], built_in: Mapping[str, type[T]]) -> type[T]:
    name = module_name(plugin_id).replace("_", "-")
    if name in built_in:
        return built_in[name]
    if name in _LACKING:
        raise refusal(f"The {base.__name__} {plugin_id!r}", _LACKING[name])
    module = import_loaded(module_name(plugin_id))
    if module is None:
        raise ConfigError(
            f"There is no {base.__name__} {plugin_id!r}.{did_you_mean(name, built_in)} The built-in ones are: "
            f"{', '.join(built_in)}. For another, install its package."
        )
    return _the_one(module, base)


def _narrowed(config: BaseModel, kind: Any) -> Any:
    """A config of the base class, as the plugin's own."""
    if isinstance(config, kind):
        return config
    return as_config(kind, {name: getattr(config, name) for name in config.model_fields_set}, kind.__name__)
