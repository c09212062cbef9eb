"""Plugins, which are the classes that a package exports, and refusals of the parts of verifiers that vfnb lacks."""

from collections.abc import Mapping
from types import ModuleType
from typing import Any

from pydantic import BaseModel

from vfnb.loading.importer import import_loaded, module_name
from vfnb.records.config import Config, T, as_config
from vfnb.records.errors import ConfigError
from vfnb.support.text import did_you_mean

_ADVICE = {
    "A hosted runtime is left to a class of your own: subclass vfnb.Runtime, and name it with CustomRuntimeConfig.": (
        "PrimeConfig PrimeVolume"
    ),
    'Declare the task\'s `artifacts`, with ScoringConfig(mode="isolated").': "collect grade_submission restore",
    "Do it with the runtime's own `run` and `read`.": (
        "PATCH_CAP_BYTES RuntimeInfo capture_patch read_answer_file_or_last_reply resolve_head"
    ),
    "Write a Harness with `launch` and `resume`, or run the program with the harness's `command`.": (
        "ACPConfig ACPHarness ACPInfo ACPTurn ACP_SEMANTIC_EDGES_METADATA_KEY HarnessSession ParentLink "
        "SemanticEdge SemanticEdgeSet"
    ),
    "Run an environment with `await vfnb.load(id).run(vfnb.Model(...))`.": (
        "Client ModelContext SelectCLIConfig merge_defaults narrowed_env_annotation resolve_client resolve_env_field"
    ),
    "Serve an environment with `vfnb serve`, or `vfnb.load(id).serve()`.": (
        "ElasticPoolConfig ServeConfig StaticPoolConfig pool_serve_kwargs"
    ),
    'Write EvalClientConfig(type="train"), or vfnb.Model(..., dialect="vllm_tokens").': "TrainClientConfig",
    "It asks a hosted service. Use ReferenceJudge, RubricJudge or a Judge of your own.": (
        "DecisionJudge DecisionJudgeConfig"
    ),
    "vfnb's records have no such part. Read a run with vfnb.open_run; see help(vfnb.Trace).": (
        "AgentSpan EvalWorkInfo GroupInfo PolicyEvent PolicySpan SamplingMask TimeSplit TopLogprobs TrainRunInfo "
        "TrainWorkInfo TurnTokens VersionInfo WorkInfo"
    ),
}
ADVICE = {name: advice for advice, names in _ADVICE.items() for name in names.split()}
_PROGRAMS = (
    "browser-use claude-code codex deepseek hermes-agent kimi-code openclaw opencode pi prime-agent rlm terminus-2"
)
_LACKING = {
    "decision": ADVICE["DecisionJudge"],
    "best-of-n-judge": "See vfnb.RankedBestOfN, and the Env agentic-judge.",
    **dict.fromkeys(_PROGRAMS.split(), "Run the program with the harness's `command` and `install`, or use `bash`."),
}


def exported(module: ModuleType, base: type[T]) -> list[type[T]]:
    """The subclasses in its `__all__`; with none, those that it defines."""
    own = (name for name, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__)
    values = [getattr(module, name) for name in getattr(module, "__all__", None) or list(own)]
    found = (value for value in values if isinstance(value, type) and issubclass(value, base) and value is not base)
    return list(dict.fromkeys(found))


def the_one(module: ModuleType, base: type[T]) -> type[T]:
    found = exported(module, base)
    if len(found) != 1:
        names = ", ".join(kind.__name__ for kind in found) or "none"
        raise ConfigError(f"The __all__ of {module.__file__} must hold one {base.__name__} class, and holds {names}.")
    return found[0]


def find_plugin(plugin_id: str, base: type[T], built_in: Mapping[str, type[T]]) -> type[T]:
    """The built-in class with this id, else the one that the package of that name exports."""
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
    return the_one(module, base)


def narrowed(config: BaseModel, kind: type[Config]) -> Config:
    """A config of the base class, as the plugin's own."""
    if isinstance(config, kind):
        return config
    return as_config(kind, {name: getattr(config, name) for name in config.model_fields_set}, kind.__name__)


def refusal(what: str, advice: str) -> ConfigError:
    return ConfigError(f"{what} is not supported by vfnb. {advice}")


class StandIn:
    """A name of verifiers that vfnb lacks. `Client | None` and `ACPHarness[Config]` evaluate, and any use raises."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise refusal(f"verifiers.v1.{type(self).__name__}", ADVICE[type(self).__name__])

    def __init_subclass__(cls, **options: Any) -> None:
        for base in cls.__bases__:
            if StandIn in base.__bases__:
                raise refusal(
                    f"verifiers.v1.{base.__name__}, which {cls.__name__} derives from,", ADVICE[base.__name__]
                )

    def __class_getitem__(cls, arguments: Any) -> type:
        return cls


def stand_in(name: str) -> type:
    if name.isupper():
        raise refusal(f"verifiers.v1.{name}", ADVICE[name])
    return type(name, (StandIn,), {"__doc__": f"Not supported by vfnb. {ADVICE[name]}", "__module__": "vfnb.v1"})
