"""What of a class or an object counts in a portrait."""

import dataclasses
import enum
import inspect
import os
import re
from collections.abc import Iterator
from types import FunctionType, GeneratorType
from typing import Any

from vfnb.export.origins import is_own
from vfnb.models.model import Model, spec_of
from vfnb.tools.mcp.config import MCPServer, mcp_spec_of

_CLASS_NOISE = re.compile(r"__(?!orig_bases__|doc__).*__|_abc_.*|_is_protocol")


def members_of(kind: type) -> dict[str, Any]:
    members = {
        name: member
        for name, member in vars(kind).items()
        if _is_written_method(member) or not _CLASS_NOISE.fullmatch(name)
    }
    if dataclasses.is_dataclass(kind):
        # Its docstring may be a signature, which names the module.
        members["__doc__"] = "" if (kind.__doc__ or "").startswith(f"{kind.__name__}(") else kind.__doc__
        members |= {item.name: (item.default, item.default_factory, item.init) for item in dataclasses.fields(kind)}
        members["__dataclass_params__"] = repr(vars(kind).get("__dataclass_params__"))
    members["__doc__"] = inspect.cleandoc(members.get("__doc__") or "")
    if issubclass(kind, enum.Enum):
        members = {name: member for name, member in members.items() if not re.fullmatch(r"_\w+_", name)}
    return members


def is_specialised(kind: Any) -> bool:
    return bool(vars(kind).get("__pydantic_generic_metadata__", {}).get("origin"))


def _is_written_method(member: Any) -> bool:
    function = getattr(member, "__func__", member) if isinstance(member, staticmethod | classmethod) else member
    is_written = isinstance(function, FunctionType) and function.__code__.co_filename != "<string>"
    return is_written and is_own(function) and "__annotate" not in function.__name__


def state_of(value: Any, home: str) -> list[Any]:
    """What pickle would save, or for a table its values, which do not depend on how they lie in memory."""
    if home == "pandas" and hasattr(value, "to_numpy") and hasattr(value, "index"):
        frame = value.to_frame() if value.ndim == 1 else value
        columns = [(name, str(column.dtype), column.tolist()) for name, column in frame.items()]
        return [list(frame.index.names), frame.index.tolist(), columns]
    if home == "numpy" and hasattr(value, "shape"):
        return [str(value.dtype), value.shape, value.tolist() if value.dtype.hasobject else value.tobytes()]
    if isinstance(value, re.Pattern):
        return [value.pattern, value.flags]
    if home in ("typing", "typing_extensions", "pydantic_core", "dataclasses"):
        return [re.sub(r" at 0x\w+", "", repr(value))]
    if isinstance(value, GeneratorType):
        raise TypeError("A generator's state cannot be read.")
    reduced = value.__reduce_ex__(4)
    if isinstance(reduced, str):
        return [reduced]
    return [list(part) if isinstance(part, Iterator) else part for part in reduced]


def of_model(model: Model) -> dict[str, Any]:
    spec = spec_of(model)
    address = spec.address
    headers = dict(address.headers) | {name: os.environ.get(held) for name, held in address.headers_from_env.items()}
    key = os.environ.get(address.api_key_var) if address.api_key_var else address.api_key
    pace = spec.pace and round(spec.pace.interval, 9)
    place = address.dialect, address.base_url, key, sorted(headers.items())
    return vars(model) | {"_spec": vars(spec) | {"address": place, "pace": pace, "weights": None}}


def of_server(server: MCPServer) -> dict[str, Any]:
    return {name: value for name, value in vars(mcp_spec_of(server)).items() if name not in ("_keys", "_private")}
