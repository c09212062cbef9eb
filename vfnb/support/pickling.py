"""Pickling for another process: cloudpickle, with references to objects that travel apart."""

import functools
import importlib
import io
import pickle
import sys
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any, NewType

import cloudpickle

CACHED = type(functools.cache(len))


class _Packer(cloudpickle.Pickler):  # type: ignore[misc]
    """A cloudpickle pickler that also handles what it would send by a name that only this process knows."""

    copies_decorated = False

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is CACHED and not _has_a_name(value):
            return _cache, (value.__wrapped__, value.cache_parameters())
        if kind is functools.cached_property:
            return kind, (value.func,), {"attrname": value.attrname}
        if kind is NewType and not _has_a_name(value):
            return kind, (value.__name__, value.__supertype__), vars(value)
        # A copy would have globals of its own, and not see what the rest of its module writes.
        is_decorated = kind is FunctionType and name_of(value)[1] != value.__qualname__
        if is_decorated and not self.copies_decorated and _has_a_name(value):
            return _imported, name_of(value)
        reduced = super().reducer_override(value)
        if reduced is NotImplemented:
            has_own_way = (
                any("__reduce__" in vars(base) for base in kind.__mro__[:-1]) and kind not in self.dispatch_table
            )
            if has_own_way and getattr(value, "__module__", None) == "__main__":
                reduced = value.__reduce_ex__(self.proto)
            if isinstance(reduced, str):
                raise pickle.PicklingError(f"{reduced} is pickled by its name, which only this process knows")
        # A pydantic class that was defined in a function holds all its locals, which a complete one has no use for.
        elif isinstance(value, type) and getattr(value, "__pydantic_complete__", False):
            for members in reduced[2][:1] if len(reduced) > 2 else ():
                members["__pydantic_parent_namespace__"] = None
        return reduced


def dump(value: Any, refer: Callable[[Any], Any] | None = None, *, copies_decorated: bool = False) -> bytes:
    """Pickle a value. Where `refer` gives a part a key, the key goes in its place, for `load`'s `find`.

    `copies_decorated` sends a module's decorated functions by value, to a process whose modules nobody checks.
    """
    # A subclass, since Python 3.13.0 does not let an instance have its own hook.
    kind = type("_Packer", (_Packer,), {"persistent_id": staticmethod(refer)}) if refer else _Packer
    packer = kind(file := io.BytesIO())
    packer.copies_decorated = copies_decorated
    packer.dump(value)
    return file.getvalue()


def load(packed: bytes, find: Callable[[Any], Any]) -> Any:
    kind = type("_Unpacker", (pickle.Unpickler,), {"persistent_load": staticmethod(find)})
    return kind(io.BytesIO(packed)).load()


def at(module: str, path: str) -> Any:
    """What has this dotted name in a module that is already imported, or None."""
    names = filter(None, path.split("."))
    return functools.reduce(lambda holder, name: getattr(holder, name, None), names, sys.modules.get(module))


def name_of(value: ModuleType | FunctionType | type) -> tuple[str, str]:
    """Its module and its dotted name there, as `at` takes them."""
    if isinstance(value, ModuleType):
        return value.__name__, ""
    module, path = value.__module__ or "__main__", getattr(value, "__qualname__", "<unknown>")
    # A decorator such as `vf.reward` takes the function's name, and keeps it as `function`.
    is_kept = isinstance(value, FunctionType) and getattr(at(module, path), "__dict__", {}).get("function") is value
    return module, f"{path}.function" if is_kept else path


def goes_by_value(module: str) -> bool:
    return module.partition(".")[0] in ("__main__", *cloudpickle.list_registry_pickle_by_value())


def _has_a_name(value: Any) -> bool:
    module, path = name_of(value)
    return not goes_by_value(module) and at(module, path) is value


def _imported(module: str, path: str) -> Any:
    return functools.reduce(getattr, path.split("."), importlib.import_module(module))


def _cache(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)
