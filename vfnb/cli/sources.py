"""Where a command's settings come from: flags, config files and a run's saved config, which are merged in layers."""

import copy
import functools
import json
import os
import re
import tomllib
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlsplit

from vfnb.cli.console import warn
from vfnb.engine.settings import RECORD
from vfnb.loading.importer import module_name
from vfnb.loading.settings import json_or_text
from vfnb.records.errors import ConfigError
from vfnb.store import layout

Table = dict[str, Any]
Key = tuple[str, ...]

MISSING = ...
"""The value of a flag that was given none, until it is known whether there is such a flag."""

_SHORT = {
    "-m": "model",
    "-n": "select.limit",
    "-r": "num_rollouts",
    "-c": "max_concurrent",
    "-o": "output_dir",
    "-s": "select.shuffle",
    "-v": "verbose",
}
_SWITCHES = {
    *("clean", "dry_run", "force", "json", "local", "push", "rich", "server", "shuffle", "verbose"),
    *("client.stream", "rich.show_logs", "select.shuffle", "only_gold", "only_noop", "only_setup"),
    *("client.tokens", "deployment.trust_compose"),
}
_OPTIONAL_TABLES = {"budget", "client", "compaction", "headers", "headers_from_env", "prices", "sampling", "select"}
# Their keys are the user's own names, in which a dash is a dash.
_VERBATIM_TABLES = {"headers", "headers_from_env", "extra_headers", "mcp_header_env", "logit_bias"}
_TRUTH = {"true": True, "false": False}
_FLAG = re.compile(r"--[A-Za-z][\w.-]*(=.*)?|-[A-Za-z]([=\d].*)?", re.DOTALL)

_MOVED = {
    "group_size": "num_rollouts",
    "rollouts_per_example": "num_rollouts",
    "num_tasks": "select.limit",
    "shuffle": "select.shuffle",
    "taskset": "env.taskset",
    "harness": "env.agent.harness",
    "runtime": "env.{role}.runtime",
    "deployment": "env.{role}.deployment",
    "timeout": "env.{role}.timeout",
}
_SHORTHANDS = {
    "local": ("client.type", "local"),
    "only_gold": ("only", "gold"),
    "only_noop": ("only", "noop"),
    "only_setup": ("only", "setup"),
}
_OFF = (None, False, "false", "False")
_HOSTED = {
    "push": "push uploads results to verifiers' hosted service, and vfnb uploads nothing. Pass --no-push.",
    "run.attach": "run.attach names a hosted run, and vfnb uploads nothing. Pass --run.attach None.",
    "serve.address": (
        "serve.address names a server to make the episodes, which only vf.Remote does, in Python. "
        "Pass --serve.address None to make them here."
    ),
}

_CREDENTIALS = ("api_key_var", "headers", "headers_from_env")
_TO_FILL = {
    "env": "Name an environment that can be imported (env.export makes one)",
    "select": "Choose the same ones with --select.include.idx, or all with --no-select",
    "model": "Name a model with -m",
}


@dataclass
class SavedConfig:
    """A config that a run of vfnb's saved."""

    table: Table
    record: Table
    is_implied: bool = False
    """Whether it is there for a resume, and was not named with @."""

    @classmethod
    def of(cls, content: Table, folder: Path | None) -> Self | None:
        if not isinstance(content.get(RECORD), dict):
            return None
        table = {key: value for key, value in content.items() if key != RECORD}
        if folder:
            # The run may have been moved, and a relative output_dir was relative to another working folder.
            table |= {"output_dir": str(folder.parent), "run": {"name": folder.name}}
        return cls(respelt(table), content[RECORD])

    @classmethod
    def in_run(cls, folder: Path) -> Self | None:
        return cls.of(layout.read_settings(folder), folder) if (folder / layout.SETTINGS).is_file() else None

    @property
    def is_whole(self) -> bool:
        """Whether its `env` table is sure to be all that made the Env."""
        return bool(self.record.get("by_command")) and "env" not in self.record.get("unsaved", {})

    @property
    def label(self) -> str:
        return f"Run {get(self.table, 'run.name')!r}"


@dataclass
class Sources:
    """The layers of a command's settings.

    Flags win over files, later files over earlier ones, and all of them over a run's saved config. `run` is the word
    before the environment, for a command that takes one.
    """

    run: str | None
    flags: Table
    files: list[Table] = field(default_factory=list)
    saved: SavedConfig | None = None
    verifiers_run: Path | None = None
    """A run of verifiers' whose own config is among the files."""

    @classmethod
    def read(cls, arguments: Sequence[str], role: str = "agent", *, takes_run: bool = False) -> Self:
        names, files, flags = _parse(arguments)
        run = names.pop(0) if takes_run and names else None
        sources = cls(run, merged(_environment(names), *(respelt(layer, role) for layer in flags)))
        for path, content in files:
            folder = _run_holding(path.absolute())
            if saved := SavedConfig.of(content, folder):
                sources.saved = saved
                continue
            sources.verifiers_run = folder or sources.verifiers_run
            if folder and path.name == "config.toml" and isinstance(content.get("output_dir"), str):
                # In those releases it named the run's own folder.
                content["output_dir"] = str(Path(content["output_dir"]).parent)
            sources.files.append(respelt(content, role))
        return sources

    def keep_only(self, *keys: str) -> None:
        """Take nothing but these keys from an eval's config, such as not its model or its folder."""
        for layer in (*self.files, self.saved.table if self.saved else {}):
            if not layer.keys().isdisjoint({"model", "client", "sampling", "num_rollouts"}):
                for key in layer.keys() - keys:
                    del layer[key]

    @property
    def given(self) -> Table:
        return merged(*self.files, self.flags)

    def table(self) -> Table:
        saved = dict(self.saved.table) if self.saved else {}
        if self.saved and "env" in saved:
            saved["env"] = self._still_meant(saved["env"], self.saved)
        table: Table = {}
        for layer in (saved, *self.files, self.flags):
            table = merged(_without_replaced(_without_old_endpoint(layer, table), layer), layer)
        return copy.deepcopy(_without_hosted(table))

    def names_another(self, env: Any) -> bool:
        ids = get(env, "taskset.id"), get(self.given, "env.taskset.id")
        return all(ids) and short_name(ids[0]) != short_name(ids[1])

    def _still_meant(self, env: Any, saved: SavedConfig) -> Any:
        """The part of a saved `env` table that is not overruled as a whole."""
        is_other = self.names_another(env)
        if has(merged(*self.files), "env.taskset.id") and (is_other or saved.is_implied):
            # The file is the whole of it: a judge that was deleted there must not come back from the run's config.
            return {}
        if not is_other or (saved.is_whole and self.given.get("resume")):
            return env
        if own := [key for key in env["taskset"] if key != "id" and not has(self.given, f"env.taskset.{key}")]:
            name = short_name(env["taskset"]["id"])
            warn(f"The saved settings of {name} are left out, since you named another environment: {', '.join(own)}.")
        return env | {"taskset": {}}

    def require(self, keys: Iterable[str] | None = None) -> None:
        """Refuse a saved config that lacks a key, or one of these keys, which the user has not given either."""
        gaps = self.saved.record.get("unsaved", {}) if self.saved else {}
        ways = _TO_FILL
        if self.saved and self.saved.record.get("by_command") and "env" in gaps:
            gaps = gaps | {"env": "a setting of its environment may be a secret, so none was saved"}
            ways = ways | {"env": "Give the environment and its settings again, as in the first command"}
        lines = [
            f"\n  {why[:1].upper()}{why[1:]}. {ways.get(key) or f'Pass {flag(key)}'}."
            for key, why in gaps.items()
            if (keys is None or key in keys) and not _fills(self.given, key)
        ]
        if self.saved and lines:
            raise ConfigError(
                f"{self.saved.label} cannot be rebuilt from its config, so nothing was changed:{''.join(lines)}"
            )


def _environment(names: list[str]) -> Table:
    """The layer for the one word that may stand by itself."""
    if names[1:]:
        raise ConfigError(
            f"There are {len(names)} words that no flag takes, and only the environment stands by itself. "
            "Is a flag's dash, an @ or a quote missing?"
        )
    if names and is_config_name(names[0]):
        raise ConfigError(f"A config file needs an @ in front: @ {names[0]}")
    return {"env": {"taskset": {"id": names[0]}}} if names else {}


def short_name(env_id: Any) -> str:
    """An environment's name, which is the same for a package's id, its folder and its file."""
    path = Path(os.path.abspath(str(env_id)))
    return module_name(path.parent.name if path.name == "__init__.py" else path.name.removesuffix(".py"))


def holds_dry_run(folder: Path) -> bool:
    return [item.name for item in folder.iterdir()] == ["configs"] and (folder / layout.SETTINGS).is_file()


def _fills(given: Table, key: str) -> bool:
    if key.startswith("client.") or key == "model":
        return has(given, key) or get(given, "client.type") == "local"
    if key == "select":
        # `-n 5` alone would be five other tasks.
        return given.get("select", True) is None or has(given, "select.include") or has(given, "select.exclude")
    return has(given, "env.taskset.id" if key == "env" else key)


def _run_holding(file: Path) -> Path | None:
    for place in (layout.SETTINGS, "configs/eval.json", "config.toml"):
        if file.match(place):
            folder = file.parents[place.count("/")]
            return folder if (folder / layout.TRACES).is_file() or holds_dry_run(folder) else None
    return None


def _without_old_endpoint(layer: Table, under: Table) -> Table:
    """What lies under a layer, less whatever belongs to an endpoint that the layer replaces."""
    client, url = under.get("client"), get(layer, "client.base_url")
    if not isinstance(client, dict):
        return under
    was_local = client.get("type") == "local"
    if (get(layer, "client.type") == "local" and not was_local) or (url and was_local):
        return under | {"client": {}}
    if not url or not client.get("base_url") or _host(url) == _host(client["base_url"]):
        return under
    if withheld := [key for key in _CREDENTIALS if client.get(key) and not has(layer, f"client.{key}")]:
        warn(
            f"The config's {' and '.join(withheld)} went with another host, so it is left out. To send it, pass it too."
        )
    return under | {"client": {key: value for key, value in client.items() if key not in _CREDENTIALS}}


def _without_replaced(under: Table, layer: Table) -> Table:
    """Another runtime or harness takes none of the settings of the one that it replaces."""
    kept = dict(under)
    for key in under.keys() & layer.keys():
        old, new = under[key], layer[key]
        if isinstance(old, dict) and isinstance(new, dict):
            name = {"runtime": "type", "harness": "id"}.get(key)
            is_replaced = name and old.get(name) and new.get(name) not in (None, old[name])
            kept[key] = {} if is_replaced else _without_replaced(old, new)
    return kept


def _host(url: Any) -> str | None:
    try:
        return urlsplit(str(url).strip()).hostname
    except ValueError:
        return None


# Flags and files


def _parse(arguments: Sequence[str]) -> tuple[list[str], list[tuple[Path, Table]], list[Table]]:
    """The words that stand by themselves, the config files, and a table for each flag."""
    names: list[str] = []
    files, flags, rest = [], [], deque(arguments)
    while rest:
        word = rest.popleft()
        if word.startswith("@"):
            path = Path(word[1:]).expanduser() if word[1:] else _path_after_at(rest)
            table = _read_config(path)
            if not isinstance(table, dict):
                raise ConfigError(f'{path} must hold a table of settings, such as model = "my-model".')
            files.append((path, table))
        elif _FLAG.fullmatch(word):
            flags.append(_flag(word, rest, is_greedy=bool(names or files)))
        elif word.startswith("-"):
            raise ConfigError(f"{word.partition('=')[0]} is not a flag. Write --key value, or one letter, as in -n 5.")
        else:
            names.append(word)
    return names, files, flags


def _flag(word: str, rest: deque[str], *, is_greedy: bool) -> Table:
    if word.startswith("--"):
        name, equals, text = word[2:].partition("=")
    elif word[:2] in _SHORT:
        name, equals, text = _SHORT[word[:2]], word[2:], word[2:].removeprefix("=")
    else:
        raise ConfigError(f"There is no flag {word[:2]}. The short ones are {' '.join(_SHORT)}; see --help.")
    key = _key(name)
    if equals:
        return nested(key, _value(key, text))
    negated = _negated(key)
    # After a switch, as in `--resume @ eval.toml`, the file is a config of its own.
    takes_table = name == "rich" or not (".".join(key) in (*_SWITCHES, "resume") or negated)
    if rest and rest[0] == "@" and takes_table:
        rest.popleft()
        return nested(key, _read_config(_path_after_at(rest)))
    if negated and not (key[0] in ("env", "taskset") and _has_value(rest)):
        return nested(negated, None if negated[-1] in _OPTIONAL_TABLES else False)
    if ".".join(key) in _SWITCHES:
        return nested(key, _TRUTH[rest.popleft().lower()] if rest and rest[0].lower() in _TRUTH else True)
    values = [_value(key, rest.popleft())] if _has_value(rest) else []
    # Until the environment has been named, the next word may be its id.
    while is_greedy and key[0] in ("env", "taskset", "select", "probes", "runtime") and _has_value(rest):
        values.append(_value(key, rest.popleft()))
    if not values:
        return nested(key, True if key[0] in ("env", "taskset", "sampling", "resume") else MISSING)
    return nested(key, values if values[1:] else values[0])


def _key(name: str) -> Key:
    parts: list[str] = []
    for part in name.split("."):
        if not part:
            raise ConfigError(f"--{name} is not a flag: a dot must stand between two names.")
        parts.append(part if parts and parts[-1] in _VERBATIM_TABLES else part.replace("-", "_"))
    return tuple(parts)


def _negated(key: Key) -> Key | None:
    """The key that a flag switches off, as both `--no-rich.show-logs` and `--rich.no-show-logs` do."""
    if key[0].startswith("no_"):
        return key[0][3:], *key[1:]
    return (*key[:-1], key[-1][3:]) if key[-1].startswith("no_") and key[0] != "sampling" else None


def _has_value(rest: deque[str]) -> bool:
    if not rest or rest[0] == "@" or _FLAG.fullmatch(rest[0]):
        return False
    return not (rest[0].startswith("@") and is_config_name(rest[0]))


def _path_after_at(rest: deque[str]) -> Path:
    if not rest or _FLAG.fullmatch(rest[0]):
        raise ConfigError("@ needs a file after it, as in: @ eval.toml")
    return Path(rest.popleft()).expanduser()


def _value(key: Key, text: str) -> Any:
    """A flag's value. Text stays text, for the setting's type to convert, unless it is a list or a table."""
    if key[-2:-1] == ("headers",):
        return text
    if key == ("resume",) and text.lower() in _TRUTH:
        return _TRUTH[text.lower()]
    if "sampling" in key[:-1] or text == "None" or text.lstrip().startswith(("[", "{")):
        return json_or_text(text)
    return text


def is_config_name(name: str) -> bool:
    return name.lower().endswith((".toml", ".json", ".yaml", ".yml"))


def _read_config(path: Path) -> Any:
    """A config file's content. The text `None` is null, which TOML cannot write otherwise."""
    reader: Any = {".toml": tomllib.loads, ".json": json.loads, ".yaml": _yaml, ".yml": _yaml}.get(path.suffix.lower())
    if reader is None:
        raise ConfigError(f"{path} must be a .toml, .json or .yaml file. A run's config is {layout.SETTINGS}.")
    try:
        content = reader(path.read_text(encoding="utf-8-sig"))
        # A config that a run saved has real nulls, so in it "None" is text.
        return content if isinstance(content, dict) and "vfnb" in content else _with_nulls(content)
    except OSError as error:
        raise ConfigError(f"The config {path} cannot be read: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid {path.suffix[1:].upper()}: {error}") from None


def _yaml(text: str) -> Any:
    import yaml

    try:
        content = yaml.safe_load(text)
    except yaml.MarkedYAMLError as error:
        # Its own message quotes the line, which may hold a header's value.
        raise ValueError(f"{error.problem} (at line {error.problem_mark and error.problem_mark.line + 1})") from None
    except yaml.YAMLError as error:
        raise ValueError(str(error)) from None
    return {} if content is None else content


def _with_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): None if item == "None" else _with_nulls(item) for key, item in value.items()}
    return [_with_nulls(item) for item in value] if isinstance(value, list) else value


# verifiers' keys


def respelt(layer: Table, role: str = "agent") -> Table:
    """The layer with each alias replaced by its key. `role` gets a top-level `runtime`, `deployment` and `timeout`."""
    layer = dict(layer)
    if isinstance(layer.get("timeout"), dict):
        layer["timeout"] = {stage: seconds for stage, seconds in layer["timeout"].items() if seconds is not None}
    moved = {old: new.format(role=role) for old, new in _MOVED.items() if old in layer}
    parts = [nested(tuple(new.split(".")), layer.pop(old)) for old, new in moved.items()]
    for old, (new, value) in _SHORTHANDS.items():
        if layer.pop(old, None) not in _OFF:
            parts.append(nested(tuple(new.split(".")), value))
    if "rich" in layer and not isinstance(layer["rich"], dict):
        layer["rich"] = None if layer["rich"] in _OFF else {}
    if isinstance(run := layer.get("run"), dict):
        # A run's name is its folder's.
        layer["run"] = {key: value for key, value in run.items() if key != "dir"}
        parts += [{"run": {"name": run["dir"]}}] if run.get("dir") else []
    if isinstance(layer.get("sampling"), dict):
        layer["sampling"] = _flat_sampling(layer["sampling"])
    if isinstance(layer.get("retries"), int | str):
        layer["retries"] = {"max_retries": layer["retries"]}
    return merged(layer, *parts)


def _flat_sampling(sampling: Table) -> Table:
    """Sampling settings without aliases, so that a later layer's `max_tokens` wins over an earlier one's alias."""
    flat = dict(sampling)
    if isinstance(flat.get("extra_body"), dict):
        flat |= flat.pop("extra_body")
    if (cap := flat.pop("max_completion_tokens", None)) is not None:
        flat["max_tokens"] = cap
    return flat


def _without_hosted(table: Table) -> Table:
    """Refuses what needs verifiers' services, and takes out what only tunes its workers, which decides no result."""
    for key, refusal in _HOSTED.items():
        if get(table, key) not in (*_OFF, ""):
            raise ConfigError(refusal)
    kept = {key: value for key, value in table.items() if key not in ("push", "serve", "server")}
    if isinstance(run := table.get("run"), dict):
        kept["run"] = {key: value for key, value in run.items() if key != "attach"}
    return kept


# Tables


def nested(key: Key, value: Any) -> Table:
    return {key[0]: nested(key[1:], value) if key[1:] else value}


def merged(*layers: Table) -> Table:
    """Later layers win. Tables merge key by key, and a number reaches into a list, as in `judges.0.weight`."""
    return functools.reduce(_over, layers, {})


def _over(under: Any, over: Any) -> Any:
    if not isinstance(over, dict):
        return over
    if isinstance(under, list) and over and all(key.isdecimal() for key in over):
        last = max(map(int, over))
        if last >= len(under):
            raise ConfigError(f"A flag names item {last} of a list that has {len(under)}. They count from 0.")
        return [_over(item, over[str(at)]) if str(at) in over else item for at, item in enumerate(under)]
    under = under if isinstance(under, dict) else {}
    return under | {key: _over(under.get(key), value) for key, value in over.items()}


def has(table: Any, dotted: str) -> bool:
    absent = object()
    return get(table, dotted, absent) is not absent


def get(table: Any, dotted: str, default: Any = None) -> Any:
    for key in dotted.split("."):
        if not isinstance(table, dict) or key not in table:
            return default
        table = table[key]
    return table


def tables_in(value: Any, place: Key = ()) -> Iterator[tuple[Key, Table]]:
    """Every table, however deep, with its place."""
    if isinstance(value, dict):
        yield place, value
    if isinstance(value, dict | list):
        for key, item in list(value.items() if isinstance(value, dict) else enumerate(value)):
            yield from tables_in(item, (*place, str(key)))


def flag(*key: str) -> str:
    return "--" + ".".join(key).replace("_", "-")
