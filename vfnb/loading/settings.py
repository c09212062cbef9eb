"""The translation of a config's tables, which may hold text and verifiers' keys, into vfnb's objects.

`vf.load`, `vfnb.v1` and the command all read models, roles, sandboxes and flows through it.
"""

import contextlib
import copy
import inspect
import json
import os
import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveFloat,
    PydanticUserError,
    TypeAdapter,
    ValidationError,
    field_validator,
)

from vfnb.env import Env
from vfnb.models.connection import Prices
from vfnb.models.dialects import DialectName
from vfnb.models.model import Model
from vfnb.records.config import BaseConfig, RetryConfig, as_config, explain, overlaid
from vfnb.records.errors import ConfigError
from vfnb.rollout.config import Role
from vfnb.rollout.context import env_spec_of
from vfnb.rollout.flows.agentic_judge import AgenticJudge
from vfnb.rollout.flows.base import Flow, FunctionFlow, SingleAgent, as_flow, flow_name
from vfnb.rollout.flows.bundled import BestOfN, SimulatedUser
from vfnb.runtimes.config import RuntimeConfig
from vfnb.support.text import did_you_mean, on_offer, one_line

EVERY_ROLE = "*"
"""In an `env` table, settings that are laid over each role's."""
COMMON_KEYS = ("id", "taskset", "timeout", "retries", "max_concurrent_agents", "interception")
"""The keys of an `env` table that do not depend on its flow."""

_LENIENT = ConfigDict(arbitrary_types_allowed=True, coerce_numbers_to_str=True)
_CLIENT_KEYS = ("base_url", "api_key_var", "headers", "headers_from_env", "timeout", "type")
_IDLE_IN_HARNESS = ("env", "forward_env", "mcp_header_env", "disabled_tools", "skills", "search")
_LISTS = ("allow", "block", "mounts", "forward_env", "disabled_tools", "skills", "command")
_FLOWS: dict[str, type[Flow]] = {"best-of-n": BestOfN, "user-sim": SimulatedUser, "agentic-judge": AgenticJudge}
_MODEL_OPTIONS = {
    *("base_url", "api_key_var", "headers", "headers_from_env", "dialect"),
    *("stream", "retries", "requests_per_minute", "prices", "tokens", "tokenizer"),
}
# verifiers saves these in every config, whether or not the user chose them.
_USUAL_KEY = "PRIME_API_KEY"
_USUAL_CONNECT_SECONDS = 30.0
_USUAL_POOL = {"type": "elastic", "multiplex": 32}


def as_table(value: Any, label: str) -> dict[str, Any]:
    if isinstance(value, str):
        value = converted(value, dict[str, Any] | None, label, else_text=True)
    if value is not None and not isinstance(value, Mapping):
        raise ConfigError(f"{label} must be a table of settings (a dict), not {type(value).__name__}.")
    return dict(value or {})


def without_nulls(value: Any, label: str) -> dict[str, Any]:
    """The table without its nulls, which a flag or a TOML file writes as the text `None`."""
    items = as_table(value, label).items()
    return {key: item for key, item in items if item is not None and not (isinstance(item, str) and item == "None")}


def refuse_unknown(keys: Iterable[str], known: Collection[str], label: str) -> None:
    for key in keys:
        if key not in known:
            raise ConfigError(f"{label} has no setting {key!r}.{on_offer(key, known)}")


def converted(value: Any, annotation: Any, label: str, *, else_text: bool = False) -> Any:
    """The value as that type. Text may also be the JSON of one, or `None`."""
    try:
        adapter = TypeAdapter(tuple[annotation], config=_LENIENT)
    except PydanticUserError:
        return value
    readings = [value]
    if isinstance(value, str):
        readings = [None, value] if value == "None" else [value]
        with contextlib.suppress(ValueError):
            readings.append(json.loads(value))
    complaints = []
    for reading in readings:
        try:
            return adapter.validate_python((reading,))[0]
        except ValidationError as error:
            complaints.append(explain(error).removeprefix("0: ").removeprefix("0."))
    if else_text:
        return value
    raise ConfigError(f"{label}: {complaints[0]}.")


def from_text(kind: type[BaseModel], table: Mapping[str, Any]) -> dict[str, Any]:
    """The table with its text converted to the fields' types. What does not fit is left for `kind` to refuse."""
    read = dict(table)
    for name in read.keys() & kind.model_fields.keys():
        annotation = kind.model_fields[name].annotation
        inner: Any = next((item for item in (annotation, *get_args(annotation)) if _is_model(item)), None)
        if inner and isinstance(read[name], str):
            read[name] = converted(read[name], dict[str, Any] | list[Any] | None, name, else_text=True)
        if inner and isinstance(read[name], Mapping) and get_origin(annotation) is not dict:
            read[name] = from_text(inner, read[name])
        elif not inner and isinstance(read[name], str | int | float):
            read[name] = converted(read[name], annotation, name, else_text=True)
    return read


def _is_model(annotation: Any) -> bool:
    return isinstance(annotation, type) and get_origin(annotation) is None and issubclass(annotation, BaseModel)


def read_file(path: Any, label: str) -> str:
    try:
        return Path(path).expanduser().read_text(encoding="utf-8")
    except (OSError, ValueError, TypeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise ConfigError(
            f"{label} is the path of a text file, and {one_line(str(path), 500)!r} is none: {reason}."
        ) from None


def json_or_text(text: str) -> Any:
    """The value of a setting that has no declared type, such as a server's own sampling key."""
    spelt = {"True": "true", "False": "false", "None": "null"}.get(text, text)
    try:
        return json.loads(f"0{spelt}" if re.fullmatch(r"\.\d+", spelt) else spelt)
    except (ValueError, RecursionError):
        return text


def retries_from(value: Any, label: str) -> RetryConfig:
    if isinstance(value, dict):
        # Older releases saved these two, and empty they select nothing.
        value = {key: item for key, item in value.items() if item or key not in ("include", "exclude")}
        value = from_text(RetryConfig, without_nulls(value, label))
    return as_config(RetryConfig, converted(value, int, label) if isinstance(value, str) else value, label)


Retries = Annotated[RetryConfig, BeforeValidator(lambda value: retries_from(value, "retries"))]


class Timeouts(BaseConfig):
    """A client's time limits, in seconds. Only `read`, the limit on silence, has an effect."""

    read: float | None = Field(default=None, ge=0)
    connect: float | None = None
    write: float | None = None
    pool: float | None = None

    def without_effect(self) -> list[str]:
        chosen = {"connect": self.connect not in (None, _USUAL_CONNECT_SECONDS), "write": self.write, "pool": self.pool}
        return [name for name, value in chosen.items() if value]


class ClientConfig(BaseConfig):
    """A `client` table: the endpoint at which a model is served."""

    type: Literal["eval", "local", "train"] = "eval"
    base_url: str | None = None
    api_key_var: str | None = None
    headers: dict[str, str] = Field(default_factory=dict)
    headers_from_env: dict[str, str] = Field(default_factory=dict)
    dialect: DialectName | None = None
    stream: bool = False
    timeout: Timeouts = Timeouts()
    retries: Retries = RetryConfig()
    requests_per_minute: float | None = None
    prices: Prices | None = None
    tokens: bool | None = None
    tokenizer: str | None = None
    # These three are of verifiers' train client.
    renderer: Any = None
    renderer_model_name: str | None = None
    multiplex: Any = None

    @field_validator("timeout", mode="before")
    @classmethod
    def _accept_seconds(cls, value: Any) -> Any:
        return value if isinstance(value, dict) else {"read": value}

    @property
    def key_variable(self) -> str | None:
        """`api_key_var`, unless that is verifiers' default and is not set."""
        is_unused = self.api_key_var == _USUAL_KEY and not os.environ.get(_USUAL_KEY)
        return None if is_unused else self.api_key_var

    def remote_model(self, name: str) -> Model:
        options = {key: value for key, value in self if key in _MODEL_OPTIONS}
        options |= {"api_key_var": self.key_variable, "timeout": self.timeout.read}
        if self.type == "train":
            options |= {"dialect": "vllm_tokens", "tokenizer": self.tokenizer or self.renderer_model_name}
        return Model(name, **{key: value for key, value in options.items() if value is not None})


def model_from(name: Any, client: Any, label: str, dialect: Any = "auto") -> Model:
    """A role's or a judge's own model. Where verifiers falls back on its vendor's endpoint, this raises."""
    table = without_nulls(client, label)
    if table.get("type", "eval") not in ("eval", "train"):
        raise ConfigError(f'{label}.type may be "eval", a chat endpoint, or "train", and not {table["type"]!r}.')
    refuse_unknown(
        table, [*_CLIENT_KEYS, "renderer_model_name"] if table.get("type") == "train" else _CLIENT_KEYS, label
    )
    if not (table.get("base_url") and name and isinstance(name, str)):
        raise ConfigError(
            f"{label} needs a base_url, and api_key_var if that takes a key: there is no default endpoint. "
            f"It needs `model` set too: the name of the model at {label}.base_url."
        )
    table |= {key: as_table(table.get(key), f"{label}.{key}") for key in ("headers", "headers_from_env")}
    if missing := [header for header, text in table["headers"].items() if text is None]:
        raise ConfigError(f"{label}.headers: values are never saved. Give the value of {', '.join(missing)} again.")
    table["timeout"] = without_nulls(table.get("timeout"), f"{label}.timeout")
    config = as_config(ClientConfig, table if dialect == "auto" else table | {"dialect": dialect}, label)
    for key in config.timeout.without_effect():
        raise ConfigError(f"{label}.timeout.{key} is not supported. There is only `read`: seconds of silence.")
    return config.remote_model(name)


def role_from(value: Any, label: str) -> Role:
    if isinstance(value, Role | Model):
        return value if isinstance(value, Role) else Role(model=value)
    table = without_nulls(value, label)
    refuse_unknown(table, [*Role.model_fields, "client", "deployment", "network_notice"], label)
    table.update(_sandbox(table, label))
    dialect = "auto"
    if isinstance(table.get("harness"), Mapping):
        harness = _with_lists(without_nulls(table["harness"], f"{label}.harness"))
        dialect = harness.pop("dialect", dialect)
        # verifiers saves these empty where nobody set them.
        table["harness"] = {key: item for key, item in harness.items() if item or key not in _IDLE_IN_HARNESS}
    if "client" in table:
        table["model"] = model_from(table.get("model"), table.pop("client"), f"{label}.client", dialect)
    elif dialect not in ("auto", "chat_completions"):
        raise ConfigError(f"{label}.harness.dialect: set the dialect on the model, or give this role a client.")
    elif isinstance(table.get("model"), str):
        table["model_name"] = table.pop("model")
    if "retries" in table:
        table["retries"] = retries_from(table["retries"], f"{label}.retries")
    if "timeout" in table:
        table["timeout"] = without_nulls(table["timeout"], f"{label}.timeout")
    if "sampling" in table:
        items = as_table(table["sampling"], f"{label}.sampling").items()
        table["sampling"] = {key: json_or_text(item) if isinstance(item, str) else item for key, item in items}
    return as_config(Role, from_text(Role, table), label)


def _sandbox(table: dict[str, Any], label: str) -> dict[str, Any]:
    """Takes verifiers' keys about the sandbox out of the table, and gives ours."""
    if converted(table.pop("network_notice", True), bool, f"{label}.network_notice") is not True:
        raise ConfigError(f"{label}.network_notice cannot be switched off. Leave it out.")
    deployment = without_nulls(table.pop("deployment", None), f"{label}.deployment")
    refuse_unknown(deployment, ["mode", "trust_compose"], f"{label}.deployment")
    if deployment.pop("mode", "colocated") != "colocated":
        raise ConfigError(f"{label}.deployment.mode can only be 'colocated'.")
    for key in ("runtime", "scoring"):
        settings = without_nulls(table.pop(key), f"{label}.{key}") if isinstance(table.get(key), Mapping) else None
        if settings:
            deployment[key] = settings
    if "runtime" in deployment:
        deployment["runtime"] = runtime_from(deployment["runtime"], f"{label}.runtime")
    if own := deployment.get("scoring", {}).get("runtime"):
        deployment["scoring"]["runtime"] = runtime_from(own, f"{label}.scoring.runtime")
    return deployment


def runtime_from(value: Any, label: str) -> dict[str, Any]:
    table = _with_lists(without_nulls(value, label))
    path = table.pop("import_path", None)
    if (table.get("type") == "custom") != bool(path):
        raise ConfigError(f'{label}: type = "custom" and import_path, such as "my_module:MyRuntime", go together.')
    if path:
        table["type"] = path
    file, _, name = table["type"].rpartition(":") if isinstance(table.get("type"), str) else ("", "", "")
    if file.endswith(".py"):
        # A run records it, and a resume must find the same from its saved config.
        table["type"] = f"{Path(file).expanduser().resolve()}:{name}"
    # First by itself, since a hosted runtime has keys of its own, and its name is the thing to report.
    as_config(RuntimeConfig, {"type": table.get("type")}, label)
    if isinstance(mounts := table.get("mounts"), Mapping):
        table["mounts"] = [as_table(mount, f"{label}.mounts") | {"target": at} for at, mount in mounts.items()]
    return table


def _with_lists(table: dict[str, Any]) -> dict[str, Any]:
    """The table with its list settings as lists, since a flag with one value gives text."""
    texts = {key: table[key] for key in _LISTS if isinstance(table.get(key), str)}
    read = {key: converted(text, list[Any], key, else_text=True) for key, text in texts.items()}
    return table | {key: [item] if isinstance(item, str) else item for key, item in read.items()}


def apply_env_table(env: Env, table: dict[str, Any]) -> None:
    own = without_nulls({key: value for key, value in table.items() if key not in COMMON_KEYS}, "env")
    before = as_flow(env.flow)
    flow_id = table.get("id")
    kind = _named_flow(flow_id, before) if flow_id else None
    for_all = own.pop(EVERY_ROLE, None)
    if kind is AgenticJudge:
        env.flow = before = _agentic_judge_over(before, own)
        kind, own = None, {}
    flow = kind() if kind else copy.copy(before)
    settings = _settings_of(flow)
    refuse_unknown(own, [*flow.roles, *settings, *COMMON_KEYS], "env")
    values = {name: converted(own[name], settings[name], f"env.{name}") for name in own.keys() & settings}
    if kind:
        # Through the constructor, which checks them.
        flow = kind(**values, **{flow.headline or "agent": before.roles["agent"]})
    else:
        vars(flow).update(values)
    for name in own.keys() - settings:
        _set_role(flow, name, role_from(own[name], f"env.{name}"))
    if for_all and not flow.roles:
        env.agent = overlaid(env_spec_of(env).agent, role_from(for_all, "env.agent"))
    for name in flow.roles if for_all else ():
        _set_role(flow, name, role_from(for_all, f"env.{name}"))
    apply_common(flow, table)
    if kind or vars(flow) != vars(before):
        env.flow = flow


def apply_common(flow: Flow, table: dict[str, Any]) -> None:
    if "max_concurrent_agents" in table:
        limit = table["max_concurrent_agents"]
        flow.max_concurrent_agents = converted(limit, int | None, "env.max_concurrent_agents")
    timeouts = without_nulls(table.get("timeout"), "env.timeout")
    refuse_unknown(timeouts, ["episode", "finalize"], "env.timeout")
    for stage, text in timeouts.items():
        setattr(flow, f"{stage}_timeout", converted(text, PositiveFloat | None, f"env.timeout.{stage}"))
    if table.get("retries") is not None:
        flow._retries = retries_from(table["retries"], "env.retries")
    for key, value in without_nulls(table.get("interception"), "env.interception").items():
        if str(value) != str(_USUAL_POOL.get(key)):
            raise ConfigError(f"env.interception.{key} is not supported: the proxy has no settings. Leave it out.")


def _named_flow(flow_id: Any, own: Flow) -> type[Flow] | None:
    """The flow class that `env.id` names; None where the Env has that flow already."""
    if flow_id not in _FLOWS:
        raise ConfigError(f"env.id may be {', '.join(_FLOWS)}, not {flow_id!r}.{did_you_mean(str(flow_id), _FLOWS)}")
    if type(own) is _FLOWS[flow_id]:
        return None
    if type(own) is not SingleAgent:
        raise ConfigError(
            f"env.id={flow_id} would replace this environment's own flow, {flow_name(own)}. Leave it unset."
        )
    return _FLOWS[flow_id]


def _settings_of(flow: Flow) -> dict[str, Any]:
    members = inspect.getmembers_static(flow, lambda value: type(value) in (bool, int, float, str))
    return {name: type(value) for name, value in members if name[0] != "_" and not hasattr(Flow, name)}


def _set_role(flow: Flow, name: str, changes: Role) -> None:
    role = flow.roles[name]
    if changes.model or changes.model_name:
        role = role.model_copy(update={"model": None, "model_name": None})
    role = overlaid(role, changes)
    if isinstance(flow, FunctionFlow):
        flow._roles = flow._roles | {name: role}
    else:
        setattr(flow, name, role)


class JudgeTaskConfig(BaseConfig):
    """What an agentic judge is asked. `hint` is text, a Path or `{"path": ...}`; `rubric` is a file of criteria."""

    prompt: Any = None
    hint: str | Path | dict[str, Any] | None = None
    rubric: Path | None = None
    include_hidden_reasoning: bool = False


class ScoreConfig(BaseConfig):
    """The weight of the judge's verdict, and a factor for those of the task's own rewards."""

    task_weight: float = 0.0
    judge_weight: float = 1.0


def agentic_judge(solver: Role, judge: Role, task: JudgeTaskConfig, score: ScoreConfig) -> AgenticJudge:
    """The flow `agentic-judge`. A judge with no model of its own gets the run's."""
    if task.prompt is not None or task.include_hidden_reasoning:
        raise ConfigError(
            "env.task.prompt and env.task.include_hidden_reasoning are not supported: the judge never sees reasoning. "
            "Put what it should know in env.task.hint."
        )
    hint = task.hint.get("path", "") if isinstance(task.hint, Mapping) else task.hint
    hint = read_file(hint, "env.task.hint.path") if isinstance(task.hint, Mapping | Path) else hint
    # It works in the solver's sandbox, so its own settings for one are never used.
    judge = judge.model_copy(update={"runtime": solver.runtime})
    # The constructor wants a Model, for a rubric that only reads verdicts and never calls it.
    standing_in = judge.model_copy(update={"model": judge.model or Model.from_function(_never_asked)})
    criteria = [] if task.rubric is None else [task.rubric]
    flow = AgenticJudge(standing_in, *criteria, hint=str(hint or ""), solver=solver, **dict(score))
    flow.judge = flow.judge.model_copy(update={"model": judge.model})
    return flow


def _never_asked(messages: object) -> str:
    raise AssertionError("An agentic judge's rubric asks no model.")


def _agentic_judge_over(before: Flow, own: dict[str, Any]) -> Flow:
    refuse_unknown(own, ["solver", "judge", "task", "score", *COMMON_KEYS], "env")
    solver, judge = (role_from(own.get(name), f"env.{name}") for name in ("solver", "judge"))
    task = as_config(JudgeTaskConfig, from_text(JudgeTaskConfig, as_table(own.get("task"), "env.task")), "env.task")
    score = as_config(ScoreConfig, without_nulls(own.get("score"), "env.score"), "env.score")
    return agentic_judge(overlaid(before.roles["agent"], solver), judge, task, score)
