"""Whose code something is: an installed library's, a helper module's, or loose in cells or a script."""

import importlib.util
import inspect
import site
import sys
import sysconfig
from collections.abc import Mapping
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

_ROOTS = tuple(
    str(Path(folder) / "_")[:-1]
    for folder in (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
)


def is_installed_at(path: str) -> bool:
    return path.startswith(_ROOTS) or not {"site-packages", "dist-packages"}.isdisjoint(Path(path).parts)


def is_library(module_name: str | None) -> bool:
    top = (module_name or "__main__").partition(".")[0]
    if top == "vfnb" or top in sys.builtin_module_names:
        return True
    place = None if top == "__main__" else location(top)
    return is_installed_at(str(place)) if place else top in sys.stdlib_module_names or top.startswith("_cython_")


def location(top: str) -> Path | None:
    """The file or folder of a top-level module, found without importing it."""
    try:
        spec = sys.modules[top].__spec__ if top in sys.modules else importlib.util.find_spec(top)
    except (AttributeError, ImportError, ValueError):
        return None
    if spec is None:
        return None
    if folders := list(spec.submodule_search_locations or ()):
        return Path(folders[0])
    return Path(spec.origin) if spec.origin and spec.has_location else None


def module_of(value: Any) -> str | None:
    """For a function it is where the code is, which `functools.wraps` does not change."""
    if isinstance(value, ModuleType):
        return value.__name__
    return value.__globals__.get("__name__") if isinstance(value, FunctionType) else value.__module__


def is_own(value: Any) -> bool:
    """Whether a function, class or module is the user's."""
    return not is_library(module_of(value))


def is_users_global(name: str, namespace: Mapping[str, Any]) -> bool:
    """Not one that the kernel put there, as it does its own `open`."""
    value = namespace.get(name)
    home = value.__globals__.get("__name__") if isinstance(value, FunctionType) else type(value).__module__
    is_kernels = name in ("open", "exit", "quit", "get_ipython") and (name != "open" or str(home).startswith("IPython"))
    return name in namespace and not is_kernels and not (name.startswith("__") and name.endswith("__"))


def is_helper(module_name: str | None) -> bool:
    """Whether it is a module of the user's that can be copied whole."""
    top = (module_name or "__main__").partition(".")[0]
    return top != "__main__" and not is_library(top) and location(top) is not None


def running_modules() -> set[str]:
    """Those from which the export was called. To copy one whole would export again at each import."""
    names, frame = set(), inspect.currentframe()
    while frame:
        names.add(str(frame.f_globals.get("__name__")))
        frame = frame.f_back
    return names


def namespace_of(value: type | FunctionType) -> Mapping[str, Any]:
    if isinstance(value, FunctionType):
        return value.__globals__
    return getattr(sys.modules.get(value.__module__), "__dict__", {})
