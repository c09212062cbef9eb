"""The call that makes an object again.

That is the call which pickle would make, with a few exceptions. vfnb's own objects are made by their public
constructors, so that a package holds none of vfnb's insides and still loads in a later release.
"""

import asyncio
import datetime
import functools
import inspect
import os
import re
import sys
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from pydantic import BaseModel

import vfnb as vf
from vfnb.engine.source import Code, Uncarried, is_installed_at, is_own
from vfnb.export.check import attributes_of, pickle_reduction
from vfnb.export.files import is_users_file
from vfnb.models.model import spec_of
from vfnb.records.config import BaseConfig
from vfnb.records.images import images_in
from vfnb.records.task_data import RowData, field_values, to_json
from vfnb.rollout.flows.base import FunctionFlow, hook_code
from vfnb.runtimes.config import Mount
from vfnb.scoring.judges.judge import Asker
from vfnb.scoring.plugged import MetricConfig, StopConfig
from vfnb.scoring.signal import Signal
from vfnb.support.images import is_image
from vfnb.support.importing import import_object
from vfnb.support.pickling import CACHED
from vfnb.tasks.taskset import RowTaskset, view_of
from vfnb.tools.mcp.config import mcp_spec_of
from vfnb.tools.toolset import ToolOptions

if TYPE_CHECKING:
    from vfnb.export.writer import Writer

_LOCKS = {
    type(threading.Lock()): (threading, "Lock"),
    type(threading.RLock()): (threading, "RLock"),
    asyncio.Lock: (asyncio, "Lock"),
}


def constructed(writer: "Writer", value: Any) -> Code | None:
    """A call that makes the object, or plainer data that does in its place. None if only a pickle will do."""
    kind = type(value)
    match value:
        case Signal():
            usual = Signal(value.function, value.kind).settings()
            chosen = {name: item for name, item in value.settings().items() if item != usual[name]}
            # A reward that is listed as a metric keeps its weight, which vf.metric does not take.
            decorator = writer.member(vf, "reward" if "weight" in chosen else value.kind)
            return writer.call(decorator, value.function, **chosen)
        case vf.Model():
            return _model(writer, value)
        case vf.MCPServer():
            return _server(writer, value)
        case FunctionFlow():
            make = writer.member(vf.Flow, "from_function")
            return writer.call(make, hook_code(value, "run"), headline=value.headline, **value.roles)
        case Asker() | vf.Flow() if not is_own(kind.__init__):
            return writer.call(kind, **_arguments_of(value))
        case RowTaskset():
            return _rows(writer, value)
        case vf.Taskset():
            return _taskset(writer, value, can_be_set=value is writer.configurable) or _reduced(writer, value)
        case vf.Task() if _is_plain(value):
            return writer.call(kind, value.data, *_config(value))
        case vf.Toolset() | vf.Harness() if _is_plain(value):
            return writer.call(kind, *_config(value))
        case vf.TaskData():
            return writer.call(kind, **_row(value))
        case BaseModel():
            return _settings(writer, value)
        case functools.partial():
            return marked(writer, writer.call(kind, value.func, *value.args, **value.keywords), vars(value))
        case re.Pattern():
            return writer.call(re.compile, value.pattern, *filter(None, [value.flags & ~re.UNICODE.value]))
        case datetime.date() if kind in (datetime.date, datetime.datetime) and not getattr(value, "tzinfo", None):
            return writer.call(writer.member(kind, "fromisoformat"), value.isoformat())
        case Path():
            return writer.call(Path, str(value))
        case _ if kind is CACHED:
            return writer.call(writer.call(functools.lru_cache, **value.cache_parameters()), value.__wrapped__)
        case _ if kind in _LOCKS:
            return writer.call(writer.member(*_LOCKS[kind]))
        case _ if kind.__module__ == "openai" and kind.__name__ in ("OpenAI", "AsyncOpenAI"):
            chosen = {"api_key": writer.variable(value.api_key, "api_key", "the key of an OpenAI client")}
            chosen |= {"timeout": value.timeout} if isinstance(value.timeout, int | float) else {}
            return writer.call(kind, base_url=str(value.base_url), max_retries=value.max_retries, **chosen)
    return _reduced(writer, value)


def _reduced(writer: "Writer", value: Any) -> Code | None:
    """Pickle's own reduction, where it is one that a person would read."""
    kind = type(value)
    try:
        function, arguments, state, items, pairs = pickle_reduction(value)
    except Exception:
        return None
    if items is not None or pairs is not None:
        return None
    if getattr(function, "__name__", "") != "__newobj__":
        is_readable = isinstance(function, type) or getattr(function, "__name__", "") in ("getattr", "getitem")
        return writer.call(function, *arguments) if is_readable and state is None else None
    if isinstance(value, tuple) and hasattr(value, "_asdict") and not state:
        return writer.call(kind, **value._asdict())
    is_plain = state is None or (state == getattr(value, "__dict__", None) and not hasattr(kind, "__setstate__"))
    if is_own(kind) and arguments == (kind,) and is_plain:
        return writer.support("restored", kind, **(attributes_of(value) if state else {}))
    return None


def _settings(writer: "Writer", value: BaseModel) -> Code:
    """A pydantic model, by the fields that were set on it."""
    kind = type(value)
    fields = {name: item for name, item in value if name in value.model_fields_set or _was_filled(kind, name, item)}
    match value:
        case vf.HarnessConfig() if value.program is not None:
            return writer.expression(value.program)
        case vf.HarnessConfig() if value.env:
            # A value that holds a placeholder is a template, and no key.
            private = {name: item for name, item in value.env.items() if item and not re.search(r"\{\w+\}", item)}
            fields["env"] = value.env | _variables(writer, private, "the harness")
        case MetricConfig(fn=str(name)) | StopConfig(fn=str(name)):
            fields["fn"] = import_object(name)
        case Mount(source=source) if is_users_file(source):
            writer.package.problems.append(
                f"The mount {source} was not copied. Give a path that exists wherever it runs."
            )
    fields = {getattr(kind.model_fields.get(name), "alias", None) or name: item for name, item in fields.items()}
    # Not all of vfnb's settings have a public class, and a dict does for any.
    is_private = kind.__module__.startswith("vfnb.") and kind.__name__ not in vf.__all__
    return writer.expression(fields) if is_private and isinstance(value, BaseConfig) else writer.call(kind, **fields)


def _variables(writer: "Writer", values: Mapping[str, str], owner: str) -> dict[str, Code]:
    return {name: writer.variable(value, name, f"{name} for {owner}") for name, value in values.items()}


def _url(writer: "Writer", url: str, label: str, owner: str, *, is_private: bool = False) -> str:
    parts = urlsplit(url)
    if is_private or parts.query or "@" in parts.netloc:
        return writer.variable(url, label, f"the URL of {owner}, which may hold a key")
    return url


def _model(writer: "Writer", model: vf.Model) -> Code:
    spec, kind, owner = spec_of(model), type(model), f"the model {model.name}"
    address, values = spec.address, vars(spec) | {"sampling": model.sampling or None}
    if spec.kind == "function":
        return writer.call(writer.member(kind, "from_function"), spec.function, name=model.name if spec.named else None)
    if spec.kind == "transformers":
        raise Uncarried(f"the weights of {model.name} are in memory. Serve them, and name the server.")
    folder = spec.tokenizer or model.name
    if (spec.kind == "local" or address.dialect == "vllm_tokens") and os.path.isdir(folder):
        what = "model" if spec.kind == "local" else "tokenizer"
        writer.package.problems.append(f"The {what} in {folder} was not copied. Name one on the Hugging Face hub.")
    if spec.kind == "local":
        return writer.call(writer.member(kind, "local"), model.name, **_given(vf.Model.local, values))
    purposes = writer.package.keys.purposes
    if not (address.api_key or address.api_key_var or address.base_url or spec.client):
        purposes.setdefault(address.vendor.key_variable, f"the key for {owner}")
        if os.environ.get(address.vendor.url_variable):
            purposes.setdefault(address.vendor.url_variable, f"where {owner} is served")
    for name in filter(None, [address.api_key_var, *address.headers_from_env.values()]):
        purposes.setdefault(name, f"a key or header for {owner}")
    values |= {
        "base_url": address.base_url and _url(writer, address.base_url, "base_url", owner),
        "api_key": address.api_key and writer.variable(address.api_key, "api_key", f"the key for {owner}"),
        "api_key_var": address.api_key_var,
        "headers": _variables(writer, address.headers, owner) or None,
        "headers_from_env": dict(address.headers_from_env) or None,
        "dialect": address.chosen_dialect,
        "retries": spec.retries if spec.retries.model_fields_set else None,
        "requests_per_minute": spec.pace and round(60 / spec.pace.interval, 9),
    }
    return writer.call(kind, model.name, **_given(vf.Model, values))


def _server(writer: "Writer", server: vf.MCPServer) -> Code:
    spec = mcp_spec_of(server)
    owner = f"the MCP server {spec.label}"
    pairs = zip(["", *spec.command], spec.command, strict=False)
    target: Any = [_command_word(writer, before, word, owner) for before, word in pairs]
    if server.url:
        has_private_path = urlsplit(server.url).path.rstrip("/") not in ("", "/mcp")
        target = _url(writer, server.url, "mcp_url", owner, is_private=has_private_path)
    if spec.cwd is not None:
        writer.package.problems.append(f"The working folder of {owner}, {spec.cwd}, was not copied. Leave cwd= out.")
    values = vars(spec) | {
        "tools": spec.only,
        "headers": _variables(writer, spec.headers, owner) or None,
        "env": _variables(writer, spec.env, owner) or None,
    }
    return writer.call(type(server), target, **_given(vf.MCPServer, values))


def _command_word(writer: "Writer", before: str, word: str, owner: str) -> str:
    flag, _, value = word.partition("=") if "=" in word else (before, "", word)
    if flag.startswith("-") and re.search(r"key|token|secret|pass|auth", flag) and not value.startswith("-"):
        return writer.variable(word, flag, f"an argument of {owner}")
    if word == sys.executable:
        return writer.member(sys, "executable")
    if word.endswith(".py") and os.path.isfile(word) and not is_installed_at(os.path.abspath(word)):
        return writer.support("packaged", writer.package.add_script(word))
    if before and writer.package.add_named(word):
        return writer.support("packaged", writer.package.moved[word])
    return word


def _taskset(writer: "Writer", tasks: Any, *, can_be_set: bool) -> Code | None:
    """A Taskset's class with its config and selection. If it `can_be_set`, load's settings go over the config."""
    view = view_of(tasks)
    if view:
        parent = _taskset(writer, view.parent, can_be_set=can_be_set) or writer.expression(view.parent)
        if view.method in ("include", "exclude"):
            chosen = {key: value for key, value in view.argument.items() if value}
            return writer.call(writer.member(parent, view.method), **chosen or {"idx": []})
        if view.method == "slice":
            return Code(f"{parent}[{writer.expression(view.argument)}]")
        return writer.call(writer.member(parent, view.method), view.argument)
    if not _is_plain(tasks):
        return None
    config = writer.expression({name: value for name, value in tasks.config if name in tasks.config.model_fields_set})
    return writer.call(type(tasks), Code(f"{config} | settings") if can_be_set else config)


def _rows(writer: "Writer", tasks: RowTaskset) -> Code:
    """The selected tasks as they are now, and none of the others."""
    if not tasks.bounded:
        raise Uncarried("endless rows cannot be written down. Yield the tasks from the load() of a Taskset class.")
    held, from_rows = list(tasks), writer.member(vf.Taskset, "from_rows")
    if any(isinstance(task.data, vf.SandboxData) and task.data.skills for task in held):
        writer.package.problems.append(
            "The folders in the tasks' skills were not copied. Give them in the harness's skills."
        )
    kinds = {(type(task), type(task.data), id(task.config), *attributes_of(task)) for task in held}
    if len(kinds) != 1 or not _is_plain(held[0]):
        return writer.call(from_rows, writer.expression(held, "tasks"))
    first, rows = held[0], [_row(task.data) for task in held]
    written = writer.stored(rows, "tasks", as_rows=True) or writer.container(rows, "tasks")
    if type(first) is vf.Task and type(first.data) is RowData and _load_as_they_are(rows, held):
        return writer.call(from_rows, written, prompt="prompt")
    return writer.call(from_rows, writer.support("tasks_from", written, type(first), type(first.data), *_config(first)))


def marked(writer: "Writer", function: Code, attributes: Mapping[str, Any]) -> Code:
    """A callable, with what was set on it after it was made."""
    rest = {name: item for name, item in attributes.items() if not isinstance(item, ToolOptions)}
    if "__wrapped__" in rest:
        wrapped = rest.pop("__wrapped__")
        function = writer.call(functools.update_wrapper, function, wrapped)
        rest = {name: item for name, item in rest.items() if getattr(wrapped, name, rest) != item}
    if rest:
        function = writer.support("with_attributes", function, **rest)
    for options in (item for item in attributes.values() if isinstance(item, ToolOptions)):
        function = writer.call(vf.tool, function, **_given(ToolOptions, vars(options)))
    return function


def _given(function: Any, values: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the values that are arguments of the function, and differ from their defaults."""
    parameters = inspect.signature(function).parameters
    return {name: values[name] for name in parameters if name in values and values[name] != parameters[name].default}


def _was_filled(kind: type[BaseModel], name: str, item: Any) -> bool:
    """Whether a container started as its field's default, and was added to."""
    is_container = type(item) in (list, dict, set)
    return is_container and item != kind.model_fields[name].get_default(call_default_factory=True, validated_data={})


def _arguments_of(value: Any) -> dict[str, Any]:
    """Those attributes of a judge or a flow that are arguments of its constructor."""
    values = dict(vars(value))
    if isinstance(value, Asker):
        values |= {"name": value.__name__, "sampling": _own_sampling(value)}
        if isinstance(value, vf.RubricJudge):
            values["view"] = "transcript" if "transcript" in value._fields() else "reply"
        return _given(type(value), values)
    if isinstance(value, vf.RankedBestOfN):
        judge = value.judge
        values |= {"judge": judge.model, "criterion": judge.criterion, "judge_sampling": _own_sampling(judge)}
        del values["threshold"]
    declared = inspect.signature(type(value)).parameters
    return _given(type(value), values) | {name: item for name, item in values.items() if name not in declared}


def _own_sampling(judge: Asker) -> dict[str, Any] | None:
    under = judge.model.sampling
    over = {key: value for key, value in judge.sampling.items() if under.get(key) != value}
    return over | dict.fromkeys(under.keys() - judge.sampling.keys()) or None


def _is_plain(value: Any) -> bool:
    """Whether a task, taskset, toolset or harness holds only what vfnb's constructor gave it."""
    return not is_own(type(value).__init__) and attributes_of(value).keys() <= {"data", "config"}


def _config(value: Any) -> list[Any]:
    return [value.config] if value.config.model_fields_set else []


def _row(data: vf.TaskData) -> dict[str, Any]:
    """Its fields, without a None that is the default. Images and chat prompts are as a run saves them."""
    defaults = {name for name, field in type(data).model_fields.items() if field.default is None}
    row = {name: item for name, item in field_values(data).items() if item is not None or name not in defaults}
    row.pop("idx", None)
    as_saved = [name for name, value in row.items() if any(map(is_image, images_in(value)))]
    as_saved += ["prompt"] if isinstance(data.prompt, list) else []
    saved = to_json(data) if as_saved else {}
    return row | {name: saved[name] for name in as_saved if name in saved}


def _load_as_they_are(rows: list[dict[str, Any]], held: list[Any]) -> bool:
    """As a row, an image is attached to the prompt again, and a `description` becomes `task_description`."""
    samples = {tuple(row): (row, task) for row, task in zip(rows, held, strict=True)}.values()
    return not any(images_in(field_values(task.data)) for task in held) and all(
        "prompt" in row and vf.Taskset.from_rows([row], prompt="prompt")[0].hash == task.hash for row, task in samples
    )
