"""The keys that each command takes, and the Model and Env that they stand for."""

import difflib
import getpass
import os
import re
import sys
from collections.abc import Iterator
from typing import Any, Literal, TypeVar, get_args

from pydantic import BaseModel, Field, ValidationError, field_validator

from vfnb.cli.console import warn
from vfnb.cli.sources import MISSING, Key, SavedConfig, Sources, Table, flag, has, merged, tables_in
from vfnb.engine.runner import Budget
from vfnb.engine.settings import digest_of, env_differences
from vfnb.models.connection import Prices
from vfnb.models.dialects import DialectName
from vfnb.models.model import Model
from vfnb.records.config import BaseConfig, RetryConfig, as_config
from vfnb.records.errors import ConfigError, ResumeError
from vfnb.support.text import count, printable, remember
from vfnb.tasks.selection import SelectConfig
from vfnb.tasks.taskset import Taskset

# verifiers saves these two in every config, whether or not the user chose them.
_THEIR_DEFAULT_KEY = "PRIME_API_KEY"
_CONNECT_SECONDS = 30.0
_PASSED_ON = {
    *("base_url", "api_key_var", "headers", "headers_from_env", "dialect"),
    *("stream", "retries", "requests_per_minute", "prices", "tokens", "tokenizer"),
}
_WAYS = "--client.base-url http://localhost:8000/v1 names a server, and --local runs a small model here with no key"

_ELSEWHERE = {
    "api_key": " A key is never a setting: put it in a variable, and name that with --client.api-key-var.",
    "temperature": " Did you mean --sampling.temperature?",
    "max_tokens": " Did you mean --sampling.max-tokens?",
    "top_p": " Did you mean --sampling.top-p?",
    "max_turns": " Did you mean --env.agent.max-turns?",
    "system_prompt": " Did you mean --env.taskset.system-prompt?",
    "env_args": " An environment's own settings are --env.taskset.NAME VALUE.",
    "concurrency": " Did you mean --max-concurrent?",
    "n": " Did you mean -n?",
    "num_examples": " Did you mean -n?",
}


class Timeouts(BaseConfig):
    read: float | None = Field(default=None, ge=0)
    connect: float | None = None
    write: float | None = None
    pool: float | None = None


class ClientConfig(BaseConfig):
    type: Literal["eval", "local", "train"] = "eval"
    base_url: str | None = None
    api_key_var: str | None = None
    headers: dict[str, str] = Field(default_factory=dict)
    headers_from_env: dict[str, str] = Field(default_factory=dict)
    dialect: DialectName = "chat_completions"
    stream: bool = False
    timeout: Timeouts = Timeouts()
    retries: RetryConfig = RetryConfig()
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

    @field_validator("retries", mode="before")
    @classmethod
    def _accept_count(cls, value: Any) -> Any:
        return {"max_retries": value} if isinstance(value, str) else value

    def model(self, name: str | None) -> Model:
        if self.type == "train":
            if self.renderer not in (None, "auto", {"name": "auto"}):
                warn("client.renderer has no effect: prompts are made with the tokenizer's chat template.")
            self.dialect, self.tokenizer = "vllm_tokens", self.tokenizer or self.renderer_model_name
        return self._local(name) if self.type == "local" else self._endpoint(name)

    def _local(self, name: str | None) -> Model:
        if self.base_url or self.api_key_var or self.headers or self.headers_from_env:
            raise ConfigError("--local runs the model on this machine, so it takes no base URL, key or header.")
        tokens = self.tokens is not False
        return Model.local(name, tokens=tokens) if name else Model.local(tokens=tokens)

    def _endpoint(self, name: str | None) -> Model:
        if not name:
            raise ConfigError(f"Name the model with -m NAME; there is no default. {_WAYS}.")
        if self.base_url is None and self.dialect == "vllm_tokens":
            raise ConfigError("The train client needs --client.base-url: the address of a vLLM server.")
        if self.base_url is None:
            self._check_the_vendor_is_meant(name)
        if self.api_key_var == _THEIR_DEFAULT_KEY and not os.environ.get(_THEIR_DEFAULT_KEY):
            self.api_key_var = None
        if self.api_key_var and self.api_key_var.isidentifier() and self.api_key_var.isupper():
            _check_is_set(self.api_key_var)
        timeout = self.timeout
        if timeout.connect not in (None, _CONNECT_SECONDS) or timeout.write or timeout.pool:
            warn("client.timeout's connect, write and pool have no effect; read is the limit on silence.")
        options = {key: value for key, value in self if key in _PASSED_ON and value is not None}
        return Model(name, **(options if timeout.read is None else options | {"timeout": timeout.read}))

    def _check_the_vendor_is_meant(self, name: str) -> None:
        """A config written for verifiers leaves the URL out to mean its own host, whose key must not go elsewhere."""
        vendor = "ANTHROPIC" if self.dialect == "anthropic_messages" else "OPENAI"
        if self.api_key_var not in (None, f"{vendor}_API_KEY") or self.headers or self.headers_from_env:
            raise ConfigError("A key variable or header needs --client.base-url, to say where it may be sent.")
        if not os.environ.get(f"{vendor}_BASE_URL") and ("/" in name or not os.environ.get(f"{vendor}_API_KEY")):
            own = "" if "/" in name else f" For {vendor.title().replace('ai', 'AI')}'s own API, set {vendor}_API_KEY."
            raise ConfigError(f"Say where {name} is served; there is no default. {_WAYS}.{own}")


def _check_is_set(variable: str) -> None:
    if not os.environ.get(variable):
        raise ConfigError(
            f"client.api_key_var names {variable}, which is not set. Set it, or pass --client.api-key-var None "
            "if the server needs no key."
        )


class Progress(BaseConfig):
    """A display with no settings, which `--no-rich` switches off."""


class RichConfig(BaseConfig):
    show_logs: bool = False


class RunConfig(BaseConfig):
    name: str | None = None


class CommonKeys(BaseConfig):
    env: Table = Field(default_factory=dict)
    max_concurrent: int = Field(default=64, ge=1)
    as_json: bool = Field(default=False, alias="json")


class RunKeys(CommonKeys):
    """Those of the commands that make a run."""

    run: RunConfig = RunConfig()
    rich: RichConfig | None = RichConfig()
    verbose: bool = False


class EvalKeys(RunKeys):
    select: SelectConfig = SelectConfig()
    model: str | None = None
    client: ClientConfig = ClientConfig()
    sampling: Table = Field(default_factory=dict)
    num_rollouts: int = Field(default=1, ge=1)
    workers: int | None = Field(default=None, ge=1)
    retries: RetryConfig = RetryConfig()
    budget: Budget | None = None
    output_dir: str = "runs"
    resume: bool = False
    force: bool = False
    clean: bool = False
    dry_run: bool = False


class FirstEpisodes(BaseConfig):
    limit: int | None = Field(default=None, ge=1)


class ReplayKeys(RunKeys):
    select: FirstEpisodes = FirstEpisodes()
    repeats: int = Field(default=1, ge=1)
    only: Literal["all", "unscored"] = "all"
    tasks: Literal["saved", "current"] = "saved"
    output_dir: str | None = None


class ValidateKeys(CommonKeys):
    select: SelectConfig = SelectConfig()
    only: Literal["setup", "gold", "noop"] | None = None
    reference: str | None = None
    threshold: float | None = None
    output_dir: str = "runs"
    run: RunConfig = RunConfig()
    resume: bool = False
    rich: Progress | None = Progress()


class AuditKeys(CommonKeys):
    select: SelectConfig = SelectConfig()
    reference: str | None = None
    probes: str | list[str] | dict[str, str | None] | None = None
    rich: Progress | None = Progress()


class DebugKeys(CommonKeys):
    select: SelectConfig = SelectConfig()
    max_concurrent: int = Field(default=8, ge=1)
    command: str | None = None
    script_path: str | None = None


KeysT = TypeVar("KeysT", bound=BaseConfig)


def checked(kind: type[KeysT], table: Table) -> KeysT:
    """No message repeats a value, which may be a secret."""
    _refuse_unknown(kind, table, (), kind)
    for place, inner in tables_in(table):
        if key := next((key for key, value in inner.items() if value is MISSING), None):
            raise ConfigError(f"{flag(*place, key)} needs a value.")
    try:
        return kind.model_validate(_without_nulls(kind, table))
    except ValidationError as error:
        first = error.errors()[0]
        known = {part for key in _keys_of(kind, ()) for part in key}
        place = tuple(str(part) for part in first["loc"] if part in known)
        raise ConfigError(f"{flag(*place)}: {first['msg'].removeprefix('Value error, ')}.") from None


def only_for_eval(kind: type[BaseModel]) -> set[str]:
    """The dotted keys that `eval` takes and this command does not."""
    return {".".join(key) for key in {*_keys_of(EvalKeys, ())} - {*_keys_of(kind, ())}}


def _fields(kind: type[BaseModel]) -> dict[str, type[BaseModel] | None]:
    """Each key, with the class of its table if it is one."""
    fields = {}
    for name, field in kind.model_fields.items():
        options = [field.annotation, *(get_args(field.annotation) if field.default_factory is None else ())]
        tables = (option for option in options if isinstance(option, type) and issubclass(option, BaseModel))
        fields[field.alias or name] = next(tables, None)
    return fields


def _keys_of(kind: type[BaseModel], place: Key) -> Iterator[Key]:
    for name, inner in _fields(kind).items():
        yield *place, name
        if inner and inner is not kind:
            yield from _keys_of(inner, (*place, name))


def _refuse_unknown(kind: type[BaseModel], table: Table, place: Key, root: type[BaseModel]) -> None:
    fields = _fields(kind)
    for name, value in table.items():
        if name not in fields:
            raise ConfigError(f"There is no setting {flag(*place, name)}.{_hint(name, place, list(fields), root)}")
        if (inner := fields[name]) and isinstance(value, dict):
            _refuse_unknown(inner, value, (*place, name), root)


def _hint(name: str, place: Key, siblings: list[str], root: type[BaseModel]) -> str:
    if name in _ELSEWHERE and (root is EvalKeys or "sampling" not in _ELSEWHERE[name]):
        return _ELSEWHERE[name]
    everything = sorted(_keys_of(root, ()), key=len)
    if elsewhere := next((key for key in everything if key[-1] == name), None):
        return f" Did you mean {flag(*elsewhere)}?"
    for options in ({key: (*place, key) for key in siblings}, {key[-1]: key for key in reversed(everything)}):
        for closest in difflib.get_close_matches(name, options, n=1):
            return f" Did you mean {flag(*options[closest])}?"
    return " See --help."


def _without_nulls(kind: type[BaseModel], table: Table) -> dict[str, Any]:
    """Null means the default, except where it switches something off."""
    fields, kept = _fields(kind), {}
    for name, value in table.items():
        if (inner := fields[name]) and isinstance(value, dict):
            kept[name] = _without_nulls(inner, value)
        elif value is not None or name == "rich":
            kept[name] = value
    return kept


def fill_in_headers(table: Table) -> None:
    for place, owner in tables_in(table):
        if isinstance(headers := owner.get("headers"), dict):
            from_env = owner.get("headers_from_env")
            supplied = {name.lower() for name in from_env} if isinstance(from_env, dict) else set()
            given = {name: value for name, value in headers.items() if value is not None}
            supplied |= {name.lower() for name in given}
            owner["headers"] = given | {name: _ask(place, name) for name in headers if name.lower() not in supplied}
            remember(*(value for value in owner["headers"].values() if isinstance(value, str)))


def _ask(place: tuple[str, ...], name: str) -> str:
    if sys.stdin and sys.stdin.isatty() and sys.stderr.isatty():
        try:
            if value := getpass.getpass(printable(f"Value of the header {name} for {'.'.join(place)}: ")):
                return value
        except EOFError:
            print(file=sys.stderr)
    variable = re.sub(r"\W", "_", name).upper()
    raise ConfigError(
        f"The config names the header {name}, whose value is never saved. Put it in a variable and pass "
        f"{flag(*place, 'headers_from_env')}.{name} {variable}, or pass {flag(*place, 'headers')}.{name} VALUE."
    )


def selected(loaded: Taskset, select: SelectConfig, sources: Sources, *others: SavedConfig) -> Taskset:
    """A package that was exported from the run's Env holds the run's selection already, so that is not made again."""
    for saved in filter(None, [sources.saved, *others]) if has(sources.given, "env.taskset.id") else ():
        if is_selected_already(saved, loaded):
            saved.table["select"] = {"limit": saved.table["select"].get("limit")}
            if saved is sources.saved:
                table = merged(saved.table, sources.given)
                select = checked(EvalKeys, {"select": table["select"]}).select
    return select.apply(loaded)


def is_selected_already(saved: SavedConfig, loaded: Taskset) -> bool:
    """Whether the run's tasks are the first of these, and its selection would give others."""
    table, digest, size = saved.table.get("select"), saved.record.get("tasks"), saved.record.get("num_tasks")
    if not table or not size or digest_of(loaded.take(size)) != digest:
        return False
    again = as_config(SelectConfig, table, "select").apply(loaded)
    return again.bounded and digest_of(again) != digest


def check_likeness(
    saved: SavedConfig, now: Table, loaded: Taskset, given: Table, *, resumes: bool, force: bool
) -> None:
    """An Env may be changed in Python after it is loaded, and no config shows that. What it then does differs.

    A run that the command started can differ only by an edit to its package or settings, which the user means.
    """
    record = saved.record
    changes = env_differences(record, now) if not saved.is_whole and "model" in record else []
    if _has_other_tasks(saved, now, loaded, given, resumes):
        changes.append(
            f"the tasks differ: it had {record['num_tasks']:,}, and this is {count(now['num_tasks'], 'task')}"
        )
    if not changes:
        return
    listed = "".join(f"\n  {change}" for change in changes)
    if force or saved.is_whole or (not resumes and "env" in given):
        warn(f"This is not the same as {saved.label.replace('Run', 'run', 1)}:{listed}")
        return
    raise ResumeError(
        f"{saved.label} cannot be rebuilt as it was, so nothing was changed:"
        f"{listed}\nEither its Env was changed in Python, or its package has been edited since. "
        "Go on where it was started, or pass --force to use the environment as it loads now."
    )


def _has_other_tasks(saved: SavedConfig, now: Table, loaded: Taskset, given: Table, resumes: bool) -> bool:
    # Where a package stands in for an Env from Python, the same tasks are expected of it.
    stands_in = has(given, "env.taskset.id") and not saved.is_whole
    if saved.record.get("tasks") in (None, now["tasks"]) or (not resumes and "env" in given and not stands_in):
        return False
    if "select" not in given:
        return True
    if saved.table.get("select") is None:
        return resumes
    # Another selection is asked for, which is sound if the old one still gives the old tasks.
    before = as_config(SelectConfig, saved.table["select"], "select").apply(loaded)
    return not before.bounded or digest_of(before) != saved.record["tasks"]
