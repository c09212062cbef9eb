"""The names, imports and statements of the module that an export writes, and their order."""

import ast
import builtins
import inspect
import itertools
import keyword
import re
import sys
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import Any

import vfnb
from vfnb.engine.source import (
    POSTPONED_ANNOTATIONS,
    Namespace,
    Source,
    codes_in,
    compiled,
    is_library,
    last_name,
    numbered,
)
from vfnb.export.check import EnvDigest
from vfnb.export.files import Package
from vfnb.scoring.signal import Signal
from vfnb.support.fingerprint import use_of


class Module:
    """A module as it is gathered, with one statement for each name. `survey` tells which globals the Env reads."""

    def __init__(self, package: Package, survey: EnvDigest) -> None:
        self._package, self._survey = package, survey
        spaces = [vars(sys.modules["__main__"]), *survey.scopes.values()]
        self.loose = [space for space in spaces if not package.copies(space.get("__name__"))]
        """The globals of cells and scripts, from which what is needed is picked out."""
        self.values: dict[str, Any] = {}
        """What each name stands for."""
        self.names: dict[int, str] = {}
        """By a value's id, the name that stands for it wherever it is held."""
        self.wanted: list[tuple[str, Namespace]] = []
        """The globals that the user's text reads, and that may still have to be bound."""
        self._statements: dict[str, str] = {}

    def is_free(self, name: str, value: Any) -> bool:
        return self.values.get(name, value) is value and self._survey.globals_read.get(name, value) is value

    def claim(self, wish: str, value: Any) -> str:
        """A name like `wish` that means nothing else, here or to the user."""
        stem = re.sub(r"\W+", "_", wish).strip("_")
        for name in numbered(stem if stem.isidentifier() else f"value_{stem}"):
            is_reserved = keyword.iskeyword(name) or hasattr(builtins, name) or name == "settings"
            is_users = any(space.get(name, value) is not value for space in self.loose)
            if self.is_free(name, value) and not is_reserved and not is_users:
                break
        self.values[name] = value
        return name

    def name(self, own_name: str, value: Any) -> str:
        """Give a definition or a global its own name, unless another version of it has that."""
        name = own_name if self.is_free(own_name, value) else self.claim(own_name, value)
        self.values[name] = value
        self.names.setdefault(id(value), name)
        return name

    def add(self, name: str, text: str, namespace: Namespace | None = None) -> None:
        """Add the statement that binds a name. If it is the user's own text, `namespace` has what it refers to."""
        self._statements[name] = text
        if namespace is not None:
            self.wanted += [(other, namespace) for other in names_read(text) if other != name]

    def assign(self, wish: str, value: Any, text: str) -> str:
        name = self.names[id(value)] = self.claim(wish, value)
        self.add(name, f"{name} = {text}")
        return name

    def add_import(self, name: str, module: str, member: str | None = None) -> str:
        line = f"from {module} import {member}" if member else f"import {module}"
        self.add(name, line if name == (member or module) else f"{line} as {name}")
        return name

    def imported(self, value: Any) -> str | None:
        """An expression for a module, or for what a library or helper module offers."""
        if isinstance(value, ModuleType):
            wish = "vf" if value is vfnb else value.__name__.rpartition(".")[2]
            return self.add_import(self.claim(wish, value), value.__name__)
        for module, name in self._homes(value):
            if module and getattr(module, name, None) is value:
                return name if module is builtins else f"{self.imported(module)}.{name}"
        return None

    def _homes(self, value: Any) -> Iterator[tuple[ModuleType | None, str]]:
        """The modules that may offer a value, by the shortest path first, and the name that it would have there."""
        yield vfnb, "SKIP"
        inner = value.function if isinstance(value, Signal) else value
        name, home = (getattr(inner, part, None) if callable(inner) else None for part in ("__name__", "__module__"))
        if isinstance(name, str) and isinstance(home, str) and (is_library(home) or self._package.copies(home)):
            paths = list(itertools.accumulate(home.split("."), "{}.{}".format))
            public = (
                [vfnb, vfnb.graders, vfnb.extract] if paths[0] == "vfnb" else [sys.modules.get(paths[0].lstrip("_"))]
            )
            yield from ((module, name) for module in (*public, *map(sys.modules.get, paths)))
        for space in self._survey.scopes.values() if id(value) in self._survey.seen else ():
            if self._package.copies(space.get("__name__")):
                yield from ((sys.modules.get(space["__name__"]), key) for key in space if space[key] is value)

    def text(self, last: str) -> str:
        """The imports and statements that `last` needs, in an order in which they run, and then that."""
        # A decorator may call a function at once, so what that reads goes first too, unless they need each other.
        reached = _in_order([last], {name: names_read(text) for name, text in self._statements.items()})
        order = _in_order(reached, {name: _read_at_once(text) for name, text in self._statements.items()})
        texts = list(map(self._statements.__getitem__, order))
        imports = {text for text in texts if text.startswith(("import ", "from "))}
        body = "\n\n\n".join(text for text in texts if text not in imports)
        # `import xml` does not bring `xml.dom` with it.
        for chain in set(re.findall(r"(?<![\w.])(?!vfnb\.)\w+(?:\.\w+)+", body)):
            top, *paths = itertools.accumulate(chain.split("."), "{}.{}".format)
            modules = (path for path in paths if getattr(sys.modules.get(path), "__name__", "") == path)
            imports.update(f"import {path}" for path in modules if f"import {top}" in imports)
        lines = sorted(imports, key=lambda line: (line.startswith("from"), line))
        loose = (item for item in self._survey.functions if not self._package.copies(item.__globals__.get("__name__")))
        if any(function.__code__.co_flags & POSTPONED_ANNOTATIONS for function in loose):
            lines.insert(0, "from __future__ import annotations")
        return "\n".join([*lines, "", "", body, ""])


def names_read(text: str) -> list[str]:
    read = list(use_of(compiled(text)).read)
    for node, parent in Source(text).parents.items():
        if isinstance(node, ast.Call) and last_name(node.func) in ("query", "eval") and node.args:
            read += re.findall(r"@([^\W\d]\w*)", ast.unparse(node.args[0]))  # As in a pandas query.
        is_hint = node in (getattr(parent, "annotation", None), getattr(parent, "returns", None))
        if is_hint and "Literal" not in ast.dump(node):
            read += re.findall(r"(?<![\w.])[^\W\d]\w*", ast.unparse(node))  # It may be quoted.
    return read


def _read_at_once(text: str) -> list[str]:
    """The globals that a statement reads as it runs, outside the bodies of its functions."""
    bodies = [code for code in codes_in(compiled(text)) if not code.co_flags & inspect.CO_OPTIMIZED]
    return [name for name in names_read(text) if any(name in code.co_names for code in bodies)]


def _in_order(names: Iterable[str], needs: dict[str, list[str]]) -> Iterator[str]:
    """Each name once, after those that it needs, unless they lead back to it. This uses `needs` up."""
    for name in names:
        if name in needs:
            yield from _in_order(needs.pop(name), needs)
            yield name
