"""Reduces an object to the call that makes it again.

That is the call which pickle would make, with a few exceptions for readability. vfnb's own objects are reduced to their
public constructors, so that a package holds none of vfnb's insides and still loads in a later release.
"""

import asyncio
import copyreg
import datetime
import enum
import functools
import inspect
import operator
import os
import re
import sys
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from pydantic import BaseModel

import vfnb
from vfnb.export.files import Package, is_users_file
from vfnb.export.source import is_installed_at, is_own
from vfnb.models.model import Model, spec_of
from vfnb.records.config import BaseConfig
from vfnb.records.images import images_in
from vfnb.records.task_data import RowData, TaskData, field_values, to_json
from vfnb.rollout.config import HarnessConfig
from vfnb.rollout.flows.base import Flow, FunctionFlow, hook_code
from vfnb.runtimes.config import Mount
from vfnb.scoring.judges.judge import Asker
from vfnb.scoring.plugged import MetricConfig, StopConfig
from vfnb.scoring.signal import Signal
from vfnb.support.images import is_image
from vfnb.support.importing import import_object
from vfnb.support.pickling import CACHED
from vfnb.tasks.task import Task
from vfnb.tasks.taskset import RowTaskset, Taskset
from vfnb.tools.mcp.config import MCPServer, mcp_spec_of
from vfnb.tools.toolset import ToolOptions

_CACHES = frozenset({"_memo", "_produce", "_made_by", "_bounded", "_steps", "_hash", "_own_state"})
"""Attributes of vfnb's objects that are worked out from the others."""

_LOCKS = {
    type(threading.Lock()): (threading, "Lock"),
    type(threading.RLock()): (threading, "RLock"),
    asyncio.Lock: (asyncio, "Lock"),
}


class Uncarried(Exception):
    """A value cannot go into a package. The message says why."""


class Call:
    """A call that is still to be written. Its function and arguments are live values, or further Calls."""

    def __init__(self, function: Any, /, *arguments: Any, **keywords: Any) -> None:
        self.function, self.arguments, self.keywords = function, arguments, keywords


@dataclass(frozen=True)
class Code:
    """An expression that is written already, or the name of a function in the package's `_support.py`."""

    text: str
    is_support: bool = False


class Rows(list[dict[str, Any]]):
    """Tasks as rows, which go in a JSONL file however few they are."""


def support(function: str) -> Code:
    return Code(function, is_support=True)


def member(owner: Any, name: str) -> Call:
    return Call(getattr, owner, name)


def from_variable(package: Package, secret: str, label: str, purpose: str) -> Call:
    return Call(operator.getitem, member(os, "environ"), package.keys.variable(secret, label, purpose))


def attributes_of(value: Any) -> dict[str, Any]:
    """An object's attributes, without vfnb's caches and what Python notes of where it was made."""
    is_vfnbs = any(base.__module__.startswith("vfnb.") for base in type(value).__mro__)
    skipped = {"__orig_class__", "__module__", *(_CACHES if is_vfnbs else ())}
    return {name: item for name, item in vars(value).items() if name not in skipped}


def pickle_reduction(value: Any) -> list[Any]:
    """Its function, arguments, state, list items and dict items. Raises whatever the object raises."""
    reducer = copyreg.dispatch_table.get(type(value))
    reduced = reducer(value) if reducer else value.__reduce_ex__(4)
    return [reduced, (), None, None, None] if isinstance(reduced, str) else [*reduced, None, None, None][:5]


def reduce(value: Any, package: Package) -> Any:
    """A Call that makes the value, or plainer data that does in its place. None if only a pickle will do."""
    kind = type(value)
    match value:
        case Signal():
            chosen = _changed(value.settings(), Signal(value.function, value.kind).settings())
            # A reward that is listed as a metric keeps its weight, which vf.metric does not take.
            return Call(member(vfnb, "reward" if "weight" in chosen else value.kind), value.function, **chosen)
        case Model():
            return _model(value, package)
        case MCPServer():
            return _server(value, package)
        case FunctionFlow():
            chosen = {"headline": value.headline} if value.headline else {}
            return Call(member(Flow, "from_function"), hook_code(value, "run"), **chosen, **value.roles)
        case Asker() | Flow() if not is_own(kind.__init__):
            return _judge_or_flow(value)
        case RowTaskset():
            return _rows(value, package)
        case Taskset():
            return taskset_call(value) or _instance(value)
        case Task() if _is_plain(value):
            return Call(kind, value.data, *_config(value))
        case vfnb.Toolset() | vfnb.Harness() if _is_plain(value):
            return Call(kind, *_config(value))
        case TaskData():
            return Call(kind, **_row(value))
        case BaseModel():
            return _settings(value, package)
        case functools.partial():
            return marked(Call(functools.partial, value.func, *value.args, **value.keywords), vars(value))
        case enum.Enum() if value.name in kind.__members__:
            return member(kind, value.name)
        case re.Pattern():
            return Call(re.compile, value.pattern, *filter(None, [value.flags & ~re.UNICODE.value]))
        case datetime.date() if kind in (datetime.date, datetime.datetime) and not getattr(value, "tzinfo", None):
            return Call(member(kind, "fromisoformat"), value.isoformat())
        case Path():
            return Call(Path, str(value))
        case _ if kind is CACHED:
            return Call(Call(functools.lru_cache, **value.cache_parameters()), value.__wrapped__)
        case _ if kind in _LOCKS:
            return Call(member(*_LOCKS[kind]))
        case _ if kind.__module__ == "openai" and kind.__name__ in ("OpenAI", "AsyncOpenAI"):
            key = from_variable(package, value.api_key, "api_key", "the key of an OpenAI client")
            chosen = {"timeout": value.timeout} if isinstance(value.timeout, int | float) else {}
            return Call(kind, base_url=str(value.base_url), api_key=key, max_retries=value.max_retries, **chosen)
    return _instance(value)


def _instance(value: Any) -> Call | None:
    """Pickle's own reduction, where it is one that a person would read."""
    kind = type(value)
    try:
        function, arguments, state, items, pairs = pickle_reduction(value)
    except Exception:
        return None
    if items is not None or pairs is not None:
        return None
    if getattr(function, "__name__", "") != "__newobj__":
        is_readable = isinstance(function, type) or function in (getattr, operator.getitem)
        return Call(function, *arguments) if is_readable and state is None else None
    if isinstance(value, tuple) and hasattr(value, "_asdict") and not state:
        return Call(kind, **value._asdict())
    has_plain_state = state is None or (state == getattr(value, "__dict__", None) and not hasattr(kind, "__setstate__"))
    if is_own(kind) and arguments == (kind,) and has_plain_state:
        return Call(support("restored"), kind, **(attributes_of(value) if state else {}))
    return None


def marked(function: Any, attributes: Mapping[str, Any]) -> Any:
    """A callable, with what was set on it after it was made."""
    rest = {name: item for name, item in attributes.items() if not isinstance(item, ToolOptions)}
    if "__wrapped__" in rest:
        wrapped = rest.pop("__wrapped__")
        function = Call(functools.update_wrapper, function, wrapped)
        rest = {name: item for name, item in rest.items() if getattr(wrapped, name, rest) != item}
    if rest:
        function = Call(support("with_attributes"), function, **rest)
    for options in (item for item in attributes.values() if isinstance(item, ToolOptions)):
        function = Call(vfnb.tool, function, **_changed(vars(options), vars(ToolOptions())))
    return function


def _changed(values: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    return {name: values[name] for name, default in defaults.items() if name in values and values[name] != default}


def _defaults(function: Any) -> dict[str, Any]:
    return {name: parameter.default for name, parameter in inspect.signature(function).parameters.items()}


def _settings(value: BaseModel, package: Package) -> Any:
    """A pydantic model, by the fields that were set on it."""
    kind = type(value)
    if isinstance(value, HarnessConfig) and value.program is not None:
        return value.program
    fields = {name: item for name, item in value if name in value.model_fields_set or _was_filled(kind, name, item)}
    if isinstance(value, MetricConfig | StopConfig) and isinstance(value.fn, str):
        fields["fn"] = import_object(value.fn)
    if isinstance(value, HarnessConfig) and value.env:
        # A value that holds a placeholder is a template, and no key.
        private = {name: item for name, item in value.env.items() if item and not re.search(r"\{\w+\}", item)}
        fields["env"] = value.env | _from_variables(package, private, "the harness")
    if isinstance(value, Mount) and is_users_file(value.source):
        package.problems.append(f"The mount {value.source} was not copied. Give a path that exists wherever it runs.")
    fields = {getattr(kind.model_fields.get(name), "alias", None) or name: item for name, item in fields.items()}
    # Not all of vfnb's settings have a public class, and a dict does for any.
    is_private = kind.__module__.startswith("vfnb.") and kind.__name__ not in vfnb.__all__
    return fields if is_private and isinstance(value, BaseConfig) else Call(kind, **fields)


def _was_filled(kind: type[BaseModel], name: str, item: Any) -> bool:
    """Whether a container started as its field's default, and was added to."""
    is_container = type(item) in (list, dict, set)
    return is_container and item != kind.model_fields[name].get_default(call_default_factory=True, validated_data={})


def _from_variables(package: Package, values: Mapping[str, str], owner: str) -> dict[str, Call]:
    return {name: from_variable(package, value, name, f"{name} for {owner}") for name, value in values.items()}


def _url(package: Package, url: str, label: str, owner: str, *, is_private: bool = False) -> Call | str:
    parts = urlsplit(url)
    if is_private or parts.query or "@" in parts.netloc:
        return from_variable(package, url, label, f"the URL of {owner}, which may hold a key")
    return url


def _model(model: Model, package: Package) -> Call:
    spec, kind, owner = spec_of(model), type(model), f"the model {model.name}"
    address, values = spec.address, vars(spec) | {"sampling": model.sampling or None}
    if spec.kind == "function":
        return Call(member(kind, "from_function"), spec.function, **({"name": model.name} if spec.named else {}))
    if spec.kind == "transformers":
        raise Uncarried(f"the weights of {model.name} are in memory. Serve them, and name the server.")
    folder = spec.tokenizer or model.name
    if (spec.kind == "local" or address.dialect == "vllm_tokens") and os.path.isdir(folder):
        what = "model" if spec.kind == "local" else "tokenizer"
        package.problems.append(f"The {what} in {folder} was not copied. Name one on the Hugging Face hub.")
    if spec.kind == "local":
        return Call(member(kind, "local"), model.name, **_changed(values, _defaults(Model.local)))
    purposes = package.keys.purposes
    if not (address.api_key or address.api_key_var or address.base_url or spec.client):
        purposes.setdefault(address.vendor.key_variable, f"the key for {owner}")
        if os.environ.get(address.vendor.url_variable):
            purposes.setdefault(address.vendor.url_variable, f"where {owner} is served")
    for name in filter(None, [address.api_key_var, *address.headers_from_env.values()]):
        purposes.setdefault(name, f"a key or header for {owner}")
    values |= {
        "base_url": address.base_url and _url(package, address.base_url, "base_url", owner),
        "api_key": address.api_key and from_variable(package, address.api_key, "api_key", f"the key for {owner}"),
        "api_key_var": address.api_key_var,
        "headers": _from_variables(package, address.headers, owner) or None,
        "headers_from_env": dict(address.headers_from_env) or None,
        "dialect": address.dialect,
        "retries": spec.retries if spec.retries.model_fields_set else None,
        "requests_per_minute": spec.pace and round(60 / spec.pace.interval, 9),
    }
    return Call(kind, model.name, **_changed(values, _defaults(Model)))


def _server(server: MCPServer, package: Package) -> Call:
    spec = mcp_spec_of(server)
    owner = f"the MCP server {spec.label}"
    target: Any = [
        _command_word(package, before, word, owner)
        for before, word in zip(["", *spec.command], spec.command, strict=False)
    ]
    if server.url:
        has_private_path = urlsplit(server.url).path.rstrip("/") not in ("", "/mcp")
        target = _url(package, server.url, "mcp_url", owner, is_private=has_private_path)
    if spec.cwd is not None:
        package.problems.append(f"The working folder of {owner}, {spec.cwd}, was not copied. Leave cwd= out.")
    values = vars(spec) | {
        "tools": spec.only,
        "headers": _from_variables(package, spec.headers, owner) or None,
        "env": _from_variables(package, spec.env, owner) or None,
    }
    return Call(type(server), target, **_changed(values, _defaults(MCPServer)))


def _command_word(package: Package, before: str, word: str, owner: str) -> Call | str:
    flag, _, value = word.partition("=") if "=" in word else (before, "", word)
    if flag.startswith("-") and re.search(r"key|token|secret|pass|auth", flag) and not value.startswith("-"):
        return from_variable(package, word, flag, f"an argument of {owner}")
    if word == sys.executable:
        return member(sys, "executable")
    if word.endswith(".py") and os.path.isfile(word) and not is_installed_at(os.path.abspath(word)):
        return Call(support("packaged"), package.add_script(word))
    if before and package.add_named(word):
        return Call(support("packaged"), package.moved[word])
    if before == "-m" or not (before or Path(word).name.startswith("python")):
        package.notes.append(f"{word} has to be installed wherever the package runs.")
    return word


def _judge_or_flow(value: Any) -> Call:
    """Its constructor, with those of its attributes that are arguments."""
    kind, values = type(value), dict(vars(value))
    defaults = _defaults(kind)
    if isinstance(value, Asker):
        values |= {"name": value.__name__, "sampling": _own_sampling(value)}
        if values.get("grades") == {"C": 1, "I": 0}:
            del values["grades"]
        if isinstance(value, vfnb.RubricJudge):
            values["view"] = "transcript" if "transcript" in value._fields() else "reply"
        return Call(kind, **_changed(values, defaults))
    if isinstance(value, vfnb.RankedBestOfN):
        judge = value.judge
        values |= {"judge": judge.model, "criterion": judge.criterion, "judge_sampling": _own_sampling(judge)}
        del values["threshold"]
    settings = {name: item for name, item in values.items() if name not in defaults}
    return Call(kind, **_changed(values, defaults), **settings)


def _own_sampling(judge: Asker) -> dict[str, Any] | None:
    under = judge.model.sampling
    over = {key: value for key, value in judge.sampling.items() if under.get(key) != value}
    return over | dict.fromkeys(under.keys() - judge.sampling.keys()) or None


def _is_plain(value: Any) -> bool:
    """Whether a task, taskset, toolset or harness holds only what vfnb's constructor gave it."""
    return not is_own(type(value).__init__) and attributes_of(value).keys() <= {"data", "config"}


def _config(value: Any) -> list[Any]:
    return [value.config] if value.config.model_fields_set else []


def taskset_call(tasks: Any, settings: Code | None = None) -> Call | None:
    """A Taskset's class with its config and selection. `settings` is laid over the config, if that is all it takes."""
    view = tasks._made_by
    if view:
        parent = taskset_call(view.parent, settings) or view.parent
        if view.method in ("include", "exclude"):
            chosen = {key: value for key, value in view.argument.items() if value}
            return Call(member(parent, view.method), **chosen or {"idx": []})
        if view.method == "slice":
            return Call(operator.getitem, parent, view.argument)
        return Call(member(parent, view.method), view.argument)
    if not _is_plain(tasks):
        return None
    chosen = {name: value for name, value in tasks.config if name in tasks.config.model_fields_set}
    if settings:
        return Call(type(tasks), Call(operator.or_, chosen, settings) if chosen else settings)
    return Call(type(tasks), chosen)


def _rows(tasks: RowTaskset, package: Package) -> Call:
    """The selected tasks as they are now, and none of the others."""
    if not tasks.bounded:
        raise Uncarried("endless rows cannot be written down. Yield the tasks from the load() of a Taskset class.")
    held, from_rows = list(tasks), member(Taskset, "from_rows")
    if any(isinstance(task.data, vfnb.SandboxData) and task.data.skills for task in held):
        package.problems.append("The folders in the tasks' skills were not copied. Give them in the harness's skills.")
    kinds = {(type(task), type(task.data), id(task.config), *attributes_of(task)) for task in held}
    if len(kinds) != 1 or not _is_plain(held[0]):
        return Call(from_rows, held)
    first, rows = held[0], Rows(_row(task.data) for task in held)
    if type(first) is Task and type(first.data) is RowData and _load_as_they_are(rows, held):
        return Call(from_rows, rows, prompt="prompt")
    return Call(from_rows, Call(support("tasks_from"), rows, type(first), type(first.data), *_config(first)))


def _row(data: TaskData) -> dict[str, Any]:
    """Its fields, without a None that is the default. Images and chat prompts are as a run saves them."""
    defaults = {name for name, field in type(data).model_fields.items() if field.default is None}
    row = {name: item for name, item in field_values(data).items() if item is not None or name not in defaults}
    row.pop("idx", None)
    as_saved = [name for name, value in row.items() if any(map(is_image, images_in(value)))]
    as_saved += ["prompt"] if isinstance(data.prompt, list) else []
    saved = to_json(data) if as_saved else {}
    return row | {name: saved[name] for name in as_saved if name in saved}


def _load_as_they_are(rows: Rows, held: list[Any]) -> bool:
    """As a row, an image is attached to the prompt again, and a `description` becomes `task_description`."""
    samples = {tuple(row): (row, task) for row, task in zip(rows, held, strict=True)}.values()
    return not any(images_in(field_values(task.data)) for task in held) and all(
        "prompt" in row and Taskset.from_rows([row], prompt="prompt")[0].hash == task.hash for row, task in samples
    )
