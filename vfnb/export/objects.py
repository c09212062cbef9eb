"""Instances of the user's classes, type hints, and the library objects that can be made by a plain call."""

import ast
import dataclasses
import datetime
import decimal
import dis
import enum
import fractions
import functools
import inspect
import logging
import os
import re
import types
import typing
from types import BuiltinFunctionType, MethodType
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel

import vfnb
from vfnb.export.contents import is_users_file
from vfnb.export.layout import call, listed, literal, quoted, table
from vfnb.export.origins import is_own
from vfnb.export.portrait import CACHES
from vfnb.export.remarks import Uncarried
from vfnb.records.config import BaseConfig
from vfnb.rollout.config import HarnessConfig
from vfnb.runtimes.config import Mount
from vfnb.scoring.plugged import MetricConfig, StopConfig
from vfnb.support.fingerprint import slot_names
from vfnb.support.importing import import_object

if TYPE_CHECKING:
    from vfnb.export.writer import Writer

_LOCKS = {"_thread.lock": "threading.Lock", "_thread.RLock": "threading.RLock", "asyncio.locks.Lock": "asyncio.Lock"}


def build(writer: "Writer", value: Any, hint: str) -> str | None:
    kind = type(value)
    if isinstance(value, functools.partial):
        positional = (writer.expression(item, hint) for item in (value.func, *value.args))
        made = call(writer.expression(functools.partial), *positional, named=writer.arguments(value.keywords))
        return writer.definitions.marked(made, vars(value))
    if isinstance(value, MethodType | BuiltinFunctionType) and value.__self__ is not None:
        return f"{writer.expression(value.__self__, hint)}.{value.__name__}"
    if isinstance(value, enum.Enum):
        is_member = value.name in kind.__members__
        return writer.expression(kind) + (f".{value.name}" if is_member else f"({writer.expression(value.value)})")
    if isinstance(value, BaseModel):
        return _model(writer, value)
    if typing.get_origin(value):
        return _hint(writer, value)
    return _instance(writer, value) if is_own(kind) else _library_object(writer, value)


def is_type_hint(value: Any) -> bool:
    return bool(typing.get_origin(value)) or type(value).__module__ in ("typing", "typing_extensions")


def needs_a_kernel(node: ast.AST) -> bool:
    calls = (getattr(part, "id", None) or getattr(part, "attr", None) for part in ast.walk(node))
    return any(isinstance(part, ast.Await) for part in ast.walk(node)) or bool(
        {"get_ipython", "input", "getpass"} & set(calls)
    )


def reads_a_variable(node: ast.AST, value: str) -> bool:
    """Whether it takes this very value from the environment, as the package then should."""
    names = [part.value for part in ast.walk(node) if isinstance(part, ast.Constant) and isinstance(part.value, str)]
    is_read = "environ" in ast.dump(node) or "getenv" in ast.dump(node)
    return (
        is_read
        and not needs_a_kernel(node)
        and any(name.isidentifier() and os.environ.get(name) == value for name in names)
    )


def _hint(writer: "Writer", value: Any) -> str:
    origin, arguments = typing.get_origin(value), typing.get_args(value)
    parts = ["None" if item is type(None) else writer.expression(item) for item in arguments]
    if origin is types.UnionType:
        return " | ".join(parts)
    is_typings = getattr(origin, "__module__", "") == "typing"
    return listed(
        f"{writer.imported('typing')}.{origin.__name__}[" if is_typings else f"{writer.expression(origin)}[", parts, "]"
    )


def _model(writer: "Writer", value: BaseModel) -> str:
    if isinstance(value, HarnessConfig) and value.program is not None:
        return writer.expression(value.program, "harness")
    kind = type(value)
    fields = {name: item for name, item in value if name in value.model_fields_set or _has_changed(value, name)}
    if isinstance(value, MetricConfig | StopConfig) and isinstance(value.fn, str):
        fields["fn"] = import_object(value.fn)
    fields = {getattr(kind.model_fields.get(name), "alias", None) or name: item for name, item in fields.items()}
    texts = {name: writer.expression(item, name) for name, item in fields.items() if not _is_harness_env(value, name)}
    if isinstance(value, HarnessConfig) and value.env:
        texts["env"] = table({key: _hidden(writer, key, item) for key, item in value.env.items()})
    if isinstance(value, Mount) and is_users_file(value.source):
        writer.remarks.problem(f"The mount {value.source} was not copied. Give a path that exists wherever it runs.")
    # Not all of vfnb's settings have a public class, and a dict does for any.
    if isinstance(value, BaseConfig) and kind.__module__.startswith("vfnb.") and kind.__name__ not in vfnb.__all__:
        return table(texts)
    return call(writer.expression(kind), named=texts)


def _is_harness_env(value: BaseModel, name: str) -> bool:
    return isinstance(value, HarnessConfig) and name == "env"


def _hidden(writer: "Writer", name: str, value: str) -> str:
    """A run does not save these values either. One that holds a placeholder is a template, and no key."""
    is_template = not value or re.search(r"\{\w+\}", value)
    return quoted(value) if is_template else writer.from_variable(value, name, f"{name} for the harness")


def _has_changed(value: BaseModel, name: str) -> bool:
    """As a list does that started as its default and was added to."""
    field, held = type(value).model_fields.get(name), getattr(value, name, None)
    is_container = field is not None and type(held) in (list, dict, set)
    return (
        is_container and field is not None and held != field.get_default(call_default_factory=True, validated_data={})
    )


def with_keywords(writer: "Writer", function: str, fields: dict[str, Any], *positional: str) -> str:
    return call(function, *positional, named=writer.arguments(fields))


def _instance(writer: "Writer", value: Any) -> str:
    kind = type(value)
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return with_keywords(writer, writer.expression(kind), value._asdict())
    if any(
        not is_own(base) and base.__module__.partition(".")[0] not in ("vfnb", "abc", "typing")
        for base in kind.__mro__[:-1]
    ):
        raise Uncarried(
            f"an instance of {kind.__name__} keeps its state in a library's class. Give it a name in a cell."
        )
    caches = CACHES if any(base.__module__.startswith("vfnb.") for base in kind.__mro__) else {"__orig_class__"}
    state = {name: item for name, item in getattr(value, "__dict__", {}).items() if name not in caches}
    state |= {name: getattr(value, name) for name in slot_names(kind) if hasattr(value, name)}
    if _takes_its_state(kind, state):
        return with_keywords(writer, writer.expression(kind), state)
    return with_keywords(writer, writer.support("restored"), state, writer.expression(kind))


def _takes_its_state(kind: type, state: dict[str, Any]) -> bool:
    """Whether its constructor does nothing but store its arguments."""
    constructor = kind.__init__  # type: ignore[misc]
    if constructor is object.__init__:
        return not state
    if dataclasses.is_dataclass(kind) and constructor.__code__.co_filename == "<string>":
        return not hasattr(kind, "__post_init__") and state.keys() == {
            item.name for item in dataclasses.fields(kind) if item.init
        }
    if not inspect.isfunction(constructor) or set(list(inspect.signature(constructor).parameters)[1:]) != state.keys():
        return False
    plain = ("LOAD_FAST", "STORE_ATTR", "RESUME", "RETURN", "SWAP", "NOP")
    *steps, last, _ = dis.get_instructions(constructor)
    return all(step.opname.startswith(plain) for step in steps) and last.opname.startswith((*plain, "LOAD_CONST"))


def _library_object(writer: "Writer", value: Any) -> str | None:
    kind = type(value)
    if lock := _LOCKS.get(f"{kind.__module__}.{kind.__name__}"):
        return f"{writer.imported(lock.partition('.')[0])}.{lock.partition('.')[2]}()"
    if kind in (decimal.Decimal, fractions.Fraction):
        return f"{writer.expression(kind)}({quoted(str(value))})"
    if kind in (datetime.date, datetime.timedelta) or (kind is datetime.datetime and value.tzinfo is None):
        return writer.imported("datetime") + repr(value).removeprefix("datetime")
    if kind is logging.Logger:
        return f"{writer.imported('logging')}.getLogger({quoted(value.name)})"
    if kind is types.SimpleNamespace:
        return with_keywords(writer, f"{writer.imported('types')}.SimpleNamespace", vars(value))
    if kind.__module__ == "openai" and kind.__name__ in ("OpenAI", "AsyncOpenAI") and not value._custom_headers:
        key = writer.from_variable(value.api_key, "api_key", "the key of an OpenAI client")
        named = {"base_url": literal(str(value.base_url)), "api_key": key, "max_retries": str(value.max_retries)}
        named |= {"timeout": literal(value.timeout)} if isinstance(value.timeout, int | float) else {}
        return call(writer.expression(kind), named=named)
    return None
