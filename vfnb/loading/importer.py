"""Finds and imports an environment's module, reading `verifiers.v1` as `vfnb.v1`."""

import ast
import functools
import importlib.util
import itertools
import os
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import cloudpickle

from vfnb.records.errors import ConfigError
from vfnb.support.text import did_you_mean

ROOT_GLOBAL = "__vfnb_root__"

_RESOLVE = "__import__('vfnb.v1.imports', fromlist=['resolve']).resolve"
_IMPORT = re.compile(rb"^[ \t]*(?:from|import)[ \t]+(\w+)", re.MULTILINE)
_IMPORT_OF_V1 = re.compile(rb"^(?:(?:from|import) verifiers\.v1|from verifiers import v1)", re.MULTILINE)
_MOST_FILES = 300


class Rewriter(ast.NodeTransformer):
    """Rewrites a module's imports of verifiers, and of the packages to which `name_of` gives another name."""

    def __init__(self, name_of: Callable[[str], str | None]) -> None:
        self._name_of = name_of
        self._imports_verifiers = False

    def visit_Import(self, node: ast.Import) -> Any:
        return _placed([line for alias in node.names for line in self._import(alias)], node)

    def visit_ImportFrom(self, node: ast.ImportFrom) -> Any:
        top, dot, rest = (node.module or "").partition(".")
        if node.level:
            return [*_placed([ROOT_GLOBAL], node), node]
        if top == "verifiers":
            self._imports_verifiers = True
            return _placed([_from_verifiers(top + dot + rest, alias) for alias in node.names], node)
        if name := self._name_of(top):
            node.module = name + dot + rest
            return [*_placed([ROOT_GLOBAL], node), node]
        return node

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        # In verifiers it is not awaited. Here that would raise nothing, and put a coroutine's repr in a URL.
        if self._imports_verifiers and node.attr == "host_url" and ast.unparse(node.value).endswith("runtime"):
            raise ConfigError(
                f"Line {node.lineno}: verifiers' Runtime.host_url is not supported by vfnb. A harness's URLs already "
                "work inside its sandbox. For another, import vfnb.v1 and await it."
            )
        return self.generic_visit(node)

    def _import(self, alias: ast.alias) -> list[str]:
        top, dot, rest = alias.name.partition(".")
        if top == "verifiers":
            self._imports_verifiers = True
            return [f"{alias.asname or top} = {_RESOLVE}({alias.name if alias.asname else top!r})"]
        name = self._name_of(top)
        if name is None:
            return [f"import {ast.unparse(alias)}"]
        if alias.asname:
            return [ROOT_GLOBAL, f"import {name}{dot}{rest} as {alias.asname}"]
        return [ROOT_GLOBAL, f"{top} = __import__({name + dot + rest!r})"]


def _from_verifiers(module: str, alias: ast.alias) -> str:
    if alias.name == "*":
        return f"{_RESOLVE}({module!r}, 'Task')\nfrom vfnb.v1 import *"
    return f"{alias.asname or alias.name} = {_RESOLVE}({module!r}, {alias.name!r})"


def _placed(lines: list[str], original: ast.stmt) -> list[ast.stmt]:
    """At the original's line, so that a traceback shows what the author wrote."""
    tree = ast.parse("\n".join(lines))
    for node in ast.walk(tree):
        ast.copy_location(node, original)
    return tree.body


@dataclass(frozen=True)
class Root:
    """A package or file whose modules are ours to import. `name` is the one that it has in `sys.modules`."""

    name: str
    path: Path

    def __reduce__(self) -> tuple[Any, ...]:
        # A function that imports as it runs names its Root, so that a worker process learns of it too.
        return _register_all, (self.name, {name: root.path for name, root in _roots.items()})

    def __vfnb_fingerprint__(self) -> None:
        return None


_roots: dict[str, Root] = {}


def import_path(path: Path) -> ModuleType:
    """Run a .py file or a package afresh, so that an edit shows without a kernel restart."""
    root = _root_for(path)
    for name in [name for name in sys.modules if name.partition(".")[0] == root.name]:
        del sys.modules[name]
    importlib.invalidate_caches()
    return importlib.import_module(root.name)


def import_installed(name: str) -> ModuleType | None:
    """An installed top-level module, or None if there is none. What its own import raises passes through."""
    path = location(name)
    if path is None:
        return None
    imported = {found.decode() for text in _sources(path) for found in _IMPORT.findall(text)}
    is_for_verifiers = "verifiers" in imported or any(map(_verifiers_package, imported - {name}))
    return importlib.import_module(_root_for(path).name if is_for_verifiers and name != "vfnb" else name)


def import_loaded(name: str) -> ModuleType | None:
    """As `import_installed`, but a package that was loaded from its folder comes first."""
    loaded = [root.name for root in _roots.values() if root.path.name == name and root.path.is_dir()]
    return importlib.import_module(loaded[-1]) if loaded else import_installed(name)


def import_object(spec: str) -> Any:
    """What `package.module.name`, `package.module:name` or `file.py:name` stands for."""
    place, _, name = spec.rpartition(":" if ":" in spec else ".")
    if not place or name == "py":
        raise ValueError("write it as package.module:name or file.py:name")
    if place.endswith(".py"):
        return getattr(import_path(Path(place).expanduser().resolve()), name)
    top, dot, rest = place.partition(".")
    return getattr(importlib.import_module(getattr(import_loaded(top), "__name__", top) + dot + rest), name)


def _root_for(path: Path) -> Root:
    name = next((root.name for root in _roots.values() if root.path == path), None) or _free_name(path)
    _roots.pop(name, None)  # The latest comes last.
    return _register_all(name, {name: path})


def _free_name(path: Path) -> str:
    """A package's own name, unless a plain `import` could mean another module, or verifiers' copy of this one."""
    stem = re.sub(r"\W", "_", path.stem)
    is_installed_here = location(stem) == path
    is_taken = stem in sys.modules or stem in _roots or (not is_installed_here and importlib.util.find_spec(stem))
    has_verifiers = "verifiers" in sys.modules or importlib.util.find_spec("verifiers")
    if not is_taken and not has_verifiers and (path.is_dir() or is_installed_here):
        return stem
    return next(name for number in itertools.count(1) if (name := f"{stem}_vfnb{number}") not in _roots)


def _register_all(name: str, paths: dict[str, Path]) -> Root:
    _roots.update({key: Root(key, path) for key, path in paths.items()})
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)
    return _roots[name]


def location(name: str) -> Path | None:
    """Where an ordinary import finds it. A folder that we gave the name to does not count, nor a bare directory."""
    if not name.isidentifier():
        return None
    specs = (finder.find_spec(name, None) for finder in sys.meta_path if finder is not _Finder)
    spec = next(filter(None, specs), None)
    if spec is None or not spec.has_location or spec.origin is None:
        return None
    file = Path(spec.origin).resolve()
    return file.parent if file.name == "__init__.py" else file


def _sources(path: Path) -> list[bytes]:
    files = itertools.chain(path.glob("*.py"), path.glob("*/**/*.py")) if path.is_dir() else [path]
    return [
        file.read_bytes() for file in itertools.islice(files, _MOST_FILES) if file.suffix == ".py" and file.is_file()
    ]


def _verifiers_package(name: str) -> Path | None:
    """The place of a dependency that is itself written for verifiers."""
    path = None if name in sys.stdlib_module_names or name in ("vfnb", "verifiers") else location(name)
    return path if path and path.exists() and _imports_v1(path, path.stat().st_mtime_ns) else None


@functools.lru_cache(maxsize=256)
def _imports_v1(path: Path, modified: int) -> bool:
    return any(map(_IMPORT_OF_V1.search, _sources(path)))


class _Finder:
    """The import hook for the modules of those Roots that `load` has been asked for."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None = None, target: ModuleType | None = None) -> ModuleSpec | None:
        root = _roots.get(name.partition(".")[0])
        if root is None:
            return None
        if name == root.name:
            file = root.path / "__init__.py" if root.path.is_dir() else root.path
            spec = importlib.util.spec_from_file_location(name, file) if file.exists() else None
        else:
            spec = PathFinder.find_spec(name, path)
        if spec and spec.origin and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.origin)
        return spec


class _Loader(SourceFileLoader):
    """Runs a module of a Root, with its import statements rewritten."""

    def get_code(self, fullname: str) -> CodeType:
        """The rewritten code. It is never cached, since an ordinary import shares the cache."""
        tree = ast.parse(self.get_data(self.path), self.path)
        tree = ast.fix_missing_locations(Rewriter(self._name_of).visit(tree))
        return compile(tree, self.path, "exec", dont_inherit=True)

    def exec_module(self, module: ModuleType) -> None:
        setattr(module, ROOT_GLOBAL, _roots[self.name.partition(".")[0]])
        # A worker process could not import it by name before it has been told of the root.
        cloudpickle.register_pickle_by_value(module)
        super().exec_module(module)

    def _name_of(self, package: str) -> str | None:
        own = _roots[self.name.partition(".")[0]]
        if package == own.path.stem and (own.path.is_dir() or location(package) == own.path):
            return own.name
        path = _verifiers_package(package)
        return _root_for(path).name if path else None


def module_name(plugin_id: str) -> str:
    """`owner/My-Env@1.0` is the module `my_env`."""
    return plugin_id.rpartition("/")[2].partition("@")[0].replace("-", "_").lower()


def find_module(given: str | os.PathLike[str]) -> tuple[ModuleType, str]:
    """The module, and the id or absolute path that finds it from any directory."""
    from vfnb.envs import BUNDLED

    if not given:
        raise ConfigError(
            f"Name an environment: an installed package, a folder, a .py file, or one of {', '.join(BUNDLED)}. "
            "env.taskset.id is not set."
        )
    text = os.fspath(given) if isinstance(given, os.PathLike) else str(given)
    path, name = Path(text).expanduser(), module_name(text)
    is_path = isinstance(given, os.PathLike) or text.startswith((".", "~")) or text.endswith((".py", "/"))
    is_path = is_path or path.is_absolute() or (len(path.parts) > 1 and path.exists())
    if not is_path:
        # With an owner it is someone's package, whatever we bundle under that name.
        if "/" not in text and name.replace("_", "-") in BUNDLED:
            return importlib.import_module(f"vfnb.envs.{name}"), text
        importlib.invalidate_caches()  # It may have been installed from a cell a moment ago.
        found = location(name)
        # A notebook can import what lies beside it, but a command that is run from elsewhere cannot.
        if found and found.parent != Path.cwd().resolve() and (installed := import_installed(name)):
            return installed, text
        path = found or next(filter(Path.exists, [path, Path(f"{name}.py")]), path)
    if path.exists():
        return import_path(_source(path.resolve())), str(path.resolve())
    if is_path:
        raise ConfigError(f"There is no file or folder {os.path.abspath(path)}.")
    raise ConfigError(
        f"There is no environment {text!r}.{did_you_mean(text, BUNDLED)} The bundled ones are: {', '.join(BUNDLED)}. "
        "For another, install its package, or give the path of its .py file or folder."
    )


def _source(path: Path) -> Path:
    """The .py file or the package, which may lie inside a project's folder."""
    if path.is_file() and path.suffix != ".py":
        raise ConfigError(f"{path} is not a .py file. For a file of tasks, write vf.Env(path, rewards=[...]).")
    path = path.parent if path.name == "__init__.py" else path
    if path.is_file() or (path / "__init__.py").is_file():
        return path
    inits = [*path.glob("*/__init__.py"), *path.glob("src/*/__init__.py")]
    found = [init.parent for init in inits if init.parent.name not in ("tests", "test")]
    found += path.glob(f"{module_name(path.name)}.py")
    found = [item for item in found if item.stem == module_name(path.name)] or found
    if len(found) != 1:
        held = f"several: {', '.join(sorted(item.name for item in found))}" if found else "none"
        raise ConfigError(
            f"Give the folder of one package, with its __init__.py. {path} holds {held}. "
            "For a run use vf.open_run, and for Harbor tasks `harbor --env.taskset.path FOLDER`."
        )
    return found[0]
