"""Signals and judges that a config adds, replaces or retunes."""

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import ConfigDict, Field

from vfnb.records.config import BaseConfig, as_config, read_document
from vfnb.records.errors import ConfigError, describe
from vfnb.scoring.signal import Kind, Signal, make_signal
from vfnb.support.text import on_offer

_MODEL_KEYS = ("base_url", "api_key_var", "headers_from_env", "dialect", "requests_per_minute", "prices", "retries")


class MetricConfig(BaseConfig):
    """An entry of a config's `metrics`: `fn` adds or replaces the metric, and the rest are as for `vf.metric`."""

    fn: str | Callable[..., Any] | None = None
    """A function, or its place: `package.module:name` or `file.py:name`. Unset, the signal is only retuned."""
    priority: int | None = None
    timeout: float | None = Field(default=None, ge=0)
    process: bool | None = None


class RewardConfig(MetricConfig):
    """An entry of a config's `rewards`. A new `fn` keeps the weight of the reward it replaces, unless one is given."""

    weight: float | None = Field(default=None, allow_inf_nan=False)


class StopConfig(BaseConfig):
    """An entry of a config's `stops`: `fn` adds or replaces the stop, and the rest are as for `vf.stop`."""

    fn: str | Callable[..., Any] | None = None
    priority: int | None = None
    skip_scoring: bool | None = None


class JudgeConfig(BaseConfig):
    """An entry of a config's `judges`. Other keys go to the judge's class or, if `model` is a name, to its Model."""

    model_config = ConfigDict(extra="allow")

    id: Literal["judge", "reference", "rubric", "pairwise"]
    model: Any
    name: str | None = None
    weight: float = Field(default=1.0, allow_inf_nan=False)

    def signal(self) -> Signal:
        from vfnb.models.model import Model
        from vfnb.scoring.judges import builtin, judge

        kind: Any = {
            "judge": judge.Judge,
            "reference": builtin.ReferenceJudge,
            "rubric": builtin.RubricJudge,
            "pairwise": builtin.PairwiseJudge,
        }[self.id]
        model, options = self.model, dict(self.model_extra or {})
        if isinstance(model, str):
            model = Model(model, **{key: options.pop(key) for key in _MODEL_KEYS if key in options})
        signature = inspect.signature(kind.__init__)
        known = [*list(signature.parameters)[2:], *_MODEL_KEYS, "weight"]
        for key in options.keys() - signature.parameters.keys():
            raise ConfigError(f"The {self.id} judge has no setting {key!r}.{on_offer(key, known)}")
        try:
            signature.bind(None, model, **options)
        except TypeError as error:
            raise ConfigError(f"The {self.id} judge is {error}.") from None
        return Signal(kind(model, name=self.name or self.id, **options), "reward", weight=self.weight)


class SignalSettings(BaseConfig):
    """The tables of a config that change signals."""

    rewards: dict[str, RewardConfig] = Field(default_factory=dict)
    metrics: dict[str, MetricConfig] = Field(default_factory=dict)
    stops: dict[str, StopConfig] = Field(default_factory=dict)
    judges: list[JudgeConfig] = Field(default_factory=list)


def read_signal_settings(given: Any) -> SignalSettings:
    if isinstance(given, str | os.PathLike):
        given = read_document(Path(given).expanduser(), "The config")
    return as_config(SignalSettings, given, "config")


def plug(
    settings: SignalSettings, methods: Sequence[Signal], functions: Sequence[Signal], *, with_rewards: bool
) -> tuple[list[Signal], list[Signal]]:
    methods, functions = list(methods), list(functions)
    tables: dict[Kind, Mapping[str, MetricConfig | StopConfig]] = {"metric": settings.metrics, "stop": settings.stops}
    if with_rewards:
        tables["reward"] = settings.rewards
        functions += [judge.signal() for judge in settings.judges]
    for kind, table in tables.items():
        for name, entry in table.items():
            _apply(kind, name, entry, methods, functions)
    return methods, functions


def _apply(
    kind: Kind, name: str, entry: MetricConfig | StopConfig, methods: list[Signal], functions: list[Signal]
) -> None:
    known = {signal.name: signal for signal in (*methods, *functions) if signal.kind == kind}
    old = known.get(name)
    chosen = {key: value for key, value in entry if key != "fn" and value is not None}
    if entry.fn is None:
        if old is None:
            raise ConfigError(
                f"The config retunes the {kind} {name!r}, which does not exist.{on_offer(name, known)} "
                "To add it, give fn."
            )
        home = methods if old in methods else functions
        home[home.index(old)] = make_signal(old, kind, **chosen)
        return
    from vfnb.support.importing import import_object

    try:
        function = import_object(entry.fn) if isinstance(entry.fn, str) else entry.fn
    except Exception as error:
        raise ConfigError(
            f"The fn of the {kind} {name!r}, {entry.fn!r}, cannot be imported: {describe(error)}"
        ) from error
    # A new function takes its predecessor's place in the total, but keeps its own needs, such as a process.
    inherited: dict[str, Any] = {"weight": old.weight, "priority": old.priority} if old else {}
    new = make_signal(function, kind, **(inherited | chosen), name=name)
    if old in methods:
        methods.remove(old)
    if old in functions:
        functions[functions.index(old)] = new
    else:
        functions.append(new)
