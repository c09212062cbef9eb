"""Settings that are plain data: the base class, retry rules and sampling."""

import functools
import json
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar, cast, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from vfnb.records.errors import ConfigError, Error
from vfnb.support.text import on_offer

T = TypeVar("T")


def generic_argument(kind: type, base: type[T]) -> type[T]:
    """The most specific subclass of `base` among the generic arguments along the MRO; else `base` itself."""
    for ancestor in kind.__mro__:
        for parent in vars(ancestor).get("__orig_bases__", ()):
            for argument in get_args(parent):
                if isinstance(argument, type) and issubclass(argument, base) and argument is not base:
                    return argument
    return base


class BaseConfig(BaseModel):
    """The base of all settings. An unknown key is an error."""

    model_config = ConfigDict(extra="forbid", arbitrary_types_allowed=True)

    @model_validator(mode="before")
    @classmethod
    def _name_unknown_keys(cls, values: Any) -> Any:
        if isinstance(values, dict) and cls.model_config.get("extra") == "forbid":
            known = [field.alias or name for name, field in cls.model_fields.items()]
            for key in values:
                if key not in known and key not in cls.model_fields:
                    raise ValueError(f"{cls.__name__} has no setting {key!r}.{on_offer(key, known)}")
        return values

    def _gives_way_to(self, other: "BaseConfig") -> bool:
        """Whether `other` replaces this config whole, as another harness does."""
        return False

    def __repr__(self) -> str:
        """Only what was set, and no field with `repr=False`, which may hold a key."""
        chosen = (f"{name}={value!r}" for name, value in self.__repr_args__() if name in self.model_fields_set)
        return f"{type(self).__name__}({', '.join(chosen)})"


Config = TypeVar("Config", bound=BaseConfig)


def as_config(kind: type[Config], value: Any, argument: str) -> Config:
    """A config of this class from one, from a dict or from None. `argument` names it in errors."""
    try:
        return value if isinstance(value, kind) else kind.model_validate({} if value is None else value)
    except ValidationError as error:
        raise ConfigError(f"{argument}: {explain(error)}") from None


def read_document(file: Path, label: str) -> Any:
    """The content of a TOML or JSON file. `label`, such as "The rubric", names it in errors."""
    try:
        text = file.read_text(encoding="utf-8-sig")
        return tomllib.loads(text) if file.suffix.lower() == ".toml" else json.loads(text)
    except (OSError, ValueError, RecursionError) as error:
        raise ConfigError(f"{label} {file} cannot be read as TOML or JSON: {error}") from None


def overlaid(under: Config, over: BaseConfig) -> Config:
    if under._gives_way_to(over):
        return cast(Config, over)
    changes = {name: _overlay(getattr(under, name, None), getattr(over, name)) for name in over.model_fields_set}
    return under.model_copy(update=changes)


def _overlay(under: Any, over: Any) -> Any:
    if isinstance(under, BaseConfig) and isinstance(over, BaseConfig):
        return overlaid(under, over)
    return under | over if isinstance(under, dict) and isinstance(over, dict) else over


def explain(error: ValidationError) -> str:
    """pydantic's complaints on one line, without the input values, which may be secret."""
    complaints = []
    for item in error.errors():
        path, message = ".".join(map(str, item["loc"])), item["msg"].removeprefix("Value error, ")
        complaints.append(f"{path}: {message}" if path else message)
    return "; ".join(complaints)


class RetryRule(BaseConfig):
    """How often to retry errors that match every field given.

    >>> RetryRule(type="ProviderError", status_code=[408, "5xx"], message="overloaded", max_retries=5)
    """

    type: str | None = None
    """The error's class name as it is recorded, such as ProviderError or TaskError."""
    status_code: (
        list[Annotated[int, Field(ge=100, le=599)] | Annotated[str, Field(pattern=r"^[1-5](\d\d|xx)$")]] | None
    ) = None
    message: str | None = None
    """A regular expression, searched for in the message."""
    max_retries: int = Field(ge=0)

    @field_validator("status_code", mode="before")
    @classmethod
    def _accept_one(cls, value: Any) -> Any:
        return [value] if isinstance(value, int | str) else value

    @field_validator("message")
    @classmethod
    def _check_pattern(cls, value: str | None) -> str | None:
        try:
            re.compile(value or "")
        except re.error as error:
            raise ValueError(f"not a regular expression: {error}") from None
        return value


def _matches(rule: RetryRule, error: Error) -> bool:
    status = str(error.status_code)
    return (
        rule.type in (None, error.type)
        and (rule.status_code is None or any(str(code) in (status, f"{status[0]}xx") for code in rule.status_code))
        and (rule.message is None or re.search(rule.message, error.message) is not None)
    )


class RetryConfig(BaseConfig):
    """How often to try again. An error takes its first matching rule, else `max_retries`.

    Wherever one is accepted, a number stands for `RetryConfig(max_retries=number)`.
    """

    max_retries: int = Field(default=0, ge=0)
    rules: list[RetryRule] = Field(default_factory=list)

    @model_validator(mode="before")
    @classmethod
    def _accept_number(cls, value: Any) -> Any:
        return {"max_retries": value} if isinstance(value, int) else value


def grant_retry(config: RetryConfig, error: Error, used: dict[int | None, int]) -> bool:
    """Whether the error may be retried; if so, count the retry in `used`. A spent rule does not fall through."""
    rule = rule_for(config, error)
    if used.get(rule, 0) >= (config.max_retries if rule is None else config.rules[rule].max_retries):
        return False
    used[rule] = used.get(rule, 0) + 1
    return True


def rule_for(config: RetryConfig, error: Error) -> int | None:
    return next((position for position, rule in enumerate(config.rules) if _matches(rule, error)), None)


_NOT_SAMPLING = {
    "model": "Name the model in vf.Model(name).",
    "messages": "The messages come from the task.",
    "tools": "Pass functions as vf.Env(..., tools=[...]).",
    "stream": "Use vf.Model(..., stream=True).",
    "n": "Use env.run(..., rollouts=k).",
    "timeout": "Use vf.Model(..., timeout=...).",
    # These may hold a key, and a run saves its sampling settings in clear.
    r"(.*_)?(api_?key|secret(_key)?|secret_access_key|password)|((access|api|auth|bearer|hf|session)_)?token": (
        "Use vf.Model(..., api_key=...)."
    ),
    r"(.*_)?(headers?|cookies?|auth|authorization)": "Use vf.Model(..., headers=...).",
    r"(extra|default)_query|base_url|api_base": "Put it in vf.Model(..., base_url=...).",
}
_NOT_SAMPLING_KEY = re.compile("|".join(_NOT_SAMPLING))


def merge_sampling(*layers: Mapping[str, Any] | None) -> dict[str, Any]:
    """Sampling settings, later layers winning. None removes a key, and `extra_body` is flattened in."""
    merged: dict[str, Any] = {}
    for layer in layers:
        if layer is not None and not isinstance(layer, Mapping):
            raise ConfigError(f'sampling must be a dict such as {{"temperature": 0.7}}, not {type(layer).__name__}.')
        settings = dict(layer or {})
        if not isinstance(extra := settings.pop("extra_body", None) or {}, Mapping):
            raise ConfigError(f"sampling['extra_body'] must be a dict, not {type(extra).__name__}.")
        settings.update(extra)
        if "max_completion_tokens" in settings:
            settings["max_tokens"] = settings.pop("max_completion_tokens")
        merged.update(settings)
    return {key: _sampling_value(key, value) for key, value in merged.items() if value is not None}


@functools.lru_cache(maxsize=64)
def _response_format(schema: type[BaseModel]) -> dict[str, Any]:
    import openai

    strict = openai.pydantic_function_tool(schema)["function"]["parameters"]
    name = re.sub(r"[^\w-]", "_", schema.__name__)
    return {"type": "json_schema", "json_schema": {"name": name, "schema": strict, "strict": True}}


def _sampling_value(key: str, value: Any) -> Any:
    name = str(key).lower().replace("-", "_")
    if _NOT_SAMPLING_KEY.fullmatch(name) and (key, value) != ("n", 1):
        advice = next(text for pattern, text in _NOT_SAMPLING.items() if re.fullmatch(pattern, name))
        raise ConfigError(f"{key!r} is not a sampling setting. {advice}")
    if key == "response_format" and isinstance(value, type) and issubclass(value, BaseModel):
        value = _response_format(value)
    try:
        # A sweep over np.linspace gives numpy scalars.
        value = json.loads(json.dumps(value, allow_nan=False, default=lambda item: item.tolist()))
    except (TypeError, ValueError, AttributeError):
        raise ConfigError(f"sampling[{key!r}] must be a JSON value, not {value!r}.") from None
    if key == "max_tokens" and (type(value) is not int or value < 1):
        raise ConfigError(f"sampling['max_tokens'] must be a whole number above 0, not {value!r}.")
    if key in ("temperature", "top_p") and (type(value) not in (int, float) or value < 0):
        raise ConfigError(f"sampling[{key!r}] must be a number, 0 or more, not {value!r}.")
    return value
