"""The keys that each command takes, their checking, and the Model and Env that they stand for."""

import getpass
import os
import re
import sys
from collections.abc import Iterator
from typing import Literal, TypeVar, get_args

from pydantic import BaseModel, Field, ValidationError

from vfnb.cli.console import warn
from vfnb.cli.sources import MISSING, Key, SavedConfig, Sources, Table, flag, has, merged, tables_in
from vfnb.engine.budget import Budget
from vfnb.engine.settings import digest_of
from vfnb.env import Env
from vfnb.loading import load_config
from vfnb.loading.settings import ClientConfig
from vfnb.models.address import Address
from vfnb.models.model import Model, is_claude
from vfnb.records.config import BaseConfig, RetryConfig, as_config
from vfnb.records.errors import ConfigError
from vfnb.support.keys import remember
from vfnb.support.text import did_you_mean, printable
from vfnb.tasks.selection import SelectConfig
from vfnb.tasks.taskset import Taskset

KeysT = TypeVar("KeysT", bound=BaseConfig)

_WAYS = "--client.base-url http://localhost:8000/v1 names a server, and --local runs a small model here with no key"

_ELSEWHERE = {
    "api_key": " A key is never a setting: put it in a variable, and name that with --client.api-key-var.",
    "temperature": " Did you mean '--sampling.temperature'?",
    "max_tokens": " Did you mean '--sampling.max-tokens'?",
    "top_p": " Did you mean '--sampling.top-p'?",
    "max_turns": " Did you mean '--env.agent.max-turns'?",
    "system_prompt": " Did you mean '--env.taskset.system-prompt'?",
    "env_args": " An environment's own settings are --env.taskset.NAME VALUE.",
    "concurrency": " Did you mean '--max-concurrent'?",
    "n": " Did you mean '-n'?",
    "num_examples": " Did you mean '-n'?",
}


class ClientKeys(ClientConfig):
    """A command's `client` table, which may also mean a local model or a vendor's own API."""

    def model(self, name: str | None) -> Model:
        if self.type == "local":
            if self.base_url or self.api_key_var or self.headers or self.headers_from_env:
                raise ConfigError("--local runs the model on this machine, so it takes no base URL, key or header.")
            tokens = self.tokens is not False
            return Model.local(name, tokens=tokens) if name else Model.local(tokens=tokens)
        if not name:
            raise ConfigError(f"Name the model with -m NAME; there is no default. {_WAYS}.")
        if self.base_url is None:
            self._check_the_vendor_is_meant(name)
        variable = self.key_variable
        # Anything else may be the key itself, which no message may repeat.
        if variable and variable.isidentifier() and variable.isupper() and not os.environ.get(variable):
            raise ConfigError(
                f"client.api_key_var names {variable}, which is not set. Set it, or pass --client.api-key-var None "
                "if the server needs no key."
            )
        if self.type == "train" and self.renderer not in (None, "auto", {"name": "auto"}):
            warn("client.renderer has no effect: prompts are made with the tokenizer's chat template.")
        if self.timeout.without_effect():
            warn("client.timeout's connect, write and pool have no effect; read is the limit on silence.")
        return self.remote_model(name)

    def _check_the_vendor_is_meant(self, name: str) -> None:
        """A config written for verifiers leaves the URL out to mean its own host, whose key must not go elsewhere."""
        if self.type == "train" or self.dialect == "vllm_tokens":
            raise ConfigError("The train client needs --client.base-url: the address of a vLLM server.")
        vendor = Address(self.dialect, is_for_claude=is_claude(name)).vendor.url_variable.removesuffix("_BASE_URL")
        if self.api_key_var not in (None, f"{vendor}_API_KEY") or self.headers or self.headers_from_env:
            raise ConfigError("A key variable or header needs --client.base-url, to say where it may be sent.")
        if not os.environ.get(f"{vendor}_BASE_URL") and ("/" in name or not os.environ.get(f"{vendor}_API_KEY")):
            own = "" if "/" in name else f" For {vendor.title().replace('ai', 'AI')}'s own API, set {vendor}_API_KEY."
            raise ConfigError(f"Say where {name} is served; there is no default. {_WAYS}.{own}")


class Progress(BaseConfig):
    """A display with no settings, which `--no-rich` switches off."""


class RichConfig(BaseConfig):
    """The dashboard's settings."""

    show_logs: bool = False


class RunConfig(BaseConfig):
    """The `run` table."""

    name: str | None = None


class FirstEpisodes(BaseConfig):
    """A replay's `select` table."""

    limit: int | None = Field(default=None, ge=1)


class CommonKeys(BaseConfig):
    """The keys of every command that works through an environment's tasks."""

    env: Table = Field(default_factory=dict)
    select: SelectConfig = SelectConfig()
    max_concurrent: int = Field(default=64, ge=1)
    as_json: bool = Field(default=False, alias="json")


class PolicyKeys(CommonKeys):
    """The keys of the commands that call a policy and save what it does."""

    model: str | None = None
    client: ClientKeys = ClientKeys()
    sampling: Table = Field(default_factory=dict)
    output_dir: str = "runs"
    run: RunConfig = RunConfig()
    resume: bool = False
    force: bool = False
    dry_run: bool = False

    @property
    def resume_mode(self) -> bool | Literal["force"]:
        return "force" if self.resume and self.force else self.resume


class EvalKeys(PolicyKeys):
    """The keys of `vfnb eval`."""

    num_rollouts: int = Field(default=1, ge=1)
    workers: int | None = Field(default=None, ge=1)
    retries: RetryConfig = RetryConfig()
    budget: Budget | None = None
    reuse: str | None = None
    clean: bool = False
    rich: RichConfig | None = RichConfig()
    verbose: bool = False


class ReplayKeys(CommonKeys):
    """The keys of `vfnb replay`."""

    select: FirstEpisodes = FirstEpisodes()  # type: ignore[assignment]
    repeats: int = Field(default=1, ge=1)
    only: Literal["all", "unscored"] = "all"
    tasks: Literal["saved", "current"] = "saved"
    budget: Budget | None = None
    resume: bool = False
    output_dir: str | None = None
    run: RunConfig = RunConfig()
    rich: RichConfig | None = RichConfig()
    verbose: bool = False


def checked(kind: type[KeysT], table: Table, flags: Table | None = None) -> KeysT:
    """A command's keys, with missing header values asked for. No message repeats a value, which may be a secret.

    Given the `flags`, it leaves out those of eval's keys that came from a config and that this command does not take.
    """
    for_eval = () if flags is None else _keys_of(EvalKeys, ())
    known = _known_values(kind, table, (), kind, {key for key in for_eval if not has(flags, ".".join(key))})
    for place, inner in tables_in(known):
        for key in (key for key, value in inner.items() if value is MISSING):
            raise ConfigError(f"{flag(*place, key)} needs a value.")
        if isinstance(inner.get("headers"), dict):
            _fill_in_headers(place, inner)
    try:
        return kind.model_validate(known)
    except ValidationError as error:
        first = error.errors()[0]
        names = {part for key in _keys_of(kind, ()) for part in key}
        place = tuple(str(part) for part in first["loc"] if part in names)
        raise ConfigError(f"{flag(*place)}: {first['msg'].removeprefix('Value error, ')}.") from None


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


def _known_values(kind: type[BaseModel], table: Table, place: Key, root: type[BaseModel], ignored: set[Key]) -> Table:
    """The table without its nulls, which mean the default, except in `rich`. An unknown key is refused."""
    fields, kept = _fields(kind), {}
    for name, value in table.items():
        if (inner := fields.get(name)) and isinstance(value, dict):
            kept[name] = _known_values(inner, value, (*place, name), root, ignored)
        elif name in fields and (value is not None or name == "rich"):
            kept[name] = value
        elif name not in fields and (*place, name) not in ignored:
            given = flag(*place, name)
            hint = _ELSEWHERE.get(name) or did_you_mean(given, (flag(*key) for key in _keys_of(root, ())))
            raise ConfigError(f"There is no setting {given}.{hint or ' See --help.'}")
    return kept


def _fill_in_headers(place: Key, owner: Table) -> None:
    headers, from_env = owner["headers"], owner.get("headers_from_env")
    given = {name: value for name, value in headers.items() if value is not None}
    supplied = {name.lower() for name in (*given, *(from_env if isinstance(from_env, dict) else ()))}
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


def load_selected(keys: CommonKeys, sources: Sources) -> Env:
    env = load_config(keys.env)
    env.tasks = selected(env.tasks, keys.select, sources)
    return env


def selected(loaded: Taskset, select: SelectConfig, sources: Sources, *others: SavedConfig) -> Taskset:
    """The selected tasks. A package that was exported from a run's Env holds its selection, which is not made again."""
    for saved in filter(None, [sources.saved, *others]) if has(sources.given, "env.taskset.id") else ():
        if is_selected_already(saved, loaded):
            saved.table["select"] = {"limit": saved.table["select"].get("limit")}
            if saved is sources.saved:
                select = checked(EvalKeys, {"select": merged(saved.table, sources.given)["select"]}).select
    return select.apply(loaded)


def is_selected_already(saved: SavedConfig, loaded: Taskset) -> bool:
    """Whether the run's tasks are the first of these, and its selection would give others."""
    table, digest, size = saved.table.get("select"), saved.record.get("tasks"), saved.record.get("num_tasks")
    if not table or not size or digest_of(loaded.take(size)) != digest:
        return False
    again = as_config(SelectConfig, table, "select").apply(loaded)
    return again.bounded and digest_of(again) != digest
