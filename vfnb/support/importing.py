"""Imports of optional dependencies, and of what a user's setting names. Nothing that a saved run names comes here."""

import hashlib
import importlib
import sys
from pathlib import Path
from types import ModuleType
from typing import Any


def require(module: str, *, extra: str, purpose: str) -> ModuleType:
    """Import `module`, or raise an ImportError that gives the line which installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(
            f"{purpose} needs the {error.name or module} package. "
            f'Install it from your copy of vfnb with: pip install "/path/to/vfnb[{extra}]"'
        ) from error


def import_file(file: Path) -> ModuleType:
    """Run a .py file afresh, so that an edit shows without a kernel restart."""
    import cloudpickle

    file = file.expanduser().resolve()
    module = ModuleType(f"{file.stem}_{hashlib.sha256(bytes(file)).hexdigest()[:8]}")
    module.__file__ = str(file)
    code = compile(file.read_bytes(), file, "exec", dont_inherit=True)
    sys.modules[module.__name__] = module
    exec(code, vars(module))
    # A worker process could not import it by this name.
    cloudpickle.register_pickle_by_value(module)
    return module


def import_object(spec: str) -> Any:
    """What `package.module.name`, `package.module:name` or `file.py:name` stands for."""
    place, _, name = spec.rpartition(":" if ":" in spec else ".")
    if not place or name == "py":
        raise ValueError("write it as package.module:name or file.py:name")
    return getattr(import_file(Path(place)) if place.endswith(".py") else importlib.import_module(place), name)
