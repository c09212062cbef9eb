"""What made a run, as text to save with it: the Env's code and the settings that it reads, packages and the commit."""

import ast
import contextlib
import functools
import os
import platform
import re
import subprocess
import sys
from collections.abc import Iterator, Mapping
from dataclasses import is_dataclass
from types import FunctionType, ModuleType
from typing import Any

from pydantic import BaseModel

from vfnb.engine.source import SCALARS, Found, Uncarried, find_class, find_function, text_of
from vfnb.models.model import Model
from vfnb.rollout.context import RunContext
from vfnb.rollout.flows.base import Flow, FunctionFlow, SingleAgent, hook_code
from vfnb.store.source import Section, Sections
from vfnb.support.fingerprint import Depth, Walk
from vfnb.support.jsonable import clean_text, stable_repr
from vfnb.support.keys import HIDDEN, looks_secret, without_keys
from vfnb.support.text import count, keep_ends

_LONGEST_TEXT = 20_000
_MOST_ITEMS = 50
# A whole string of this kind may be a key under any name, and a reader loses little without it.
_LONG_TOKEN = re.compile(r"""(?<=["'])(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z0-9]{32,}(?=["'])""")
_GIT_SECONDS = 2.0
_GIT_STATUS = ("git", "--no-optional-locks", "-c", "core.fsmonitor=", "status", "--porcelain=v2", "--branch", "-uno")
SCORING = ("reward ", "metric ", "packages", "git")
"""How the titles begin of the sections that a replay has of its own."""


def sections_of(context: RunContext, *, only_scoring: bool = False) -> Sections:
    sections: Sections = {}
    packages = {"vfnb"}
    for title, code, owner, version in _parts(context):
        if title not in sections and (title.startswith(SCORING) or not only_scoring):
            reader = _Reader(code, owner)
            sections[title] = Section(text=reader.text, version=version)
            packages |= reader.libraries
    packages -= sys.stdlib_module_names
    releases = {name: getattr(sys.modules.get(name), "__dict__", {}).get("__version__") for name in sorted(packages)}
    lines = [f"{name} {release}" for name, release in releases.items() if isinstance(release, str)]
    sections["packages"] = Section(text="\n".join([f"Python {platform.python_version()}", *lines]))
    return sections | ({"git": Section(text=commit)} if (commit := _commit()) else {})


def _parts(context: RunContext) -> Iterator[tuple[str, Any, object, str | None]]:
    """Each one's title, its code, the `self` of that if it is a method, and its version."""
    versions, flow = context.versions, context.flow
    data, hooks = versions.table("tool data"), versions.table("hooks")
    for setup in context.setups.all():
        for bound in setup.scorer.signals.values():
            yield bound.label, bound.signal.function, bound.owner, bound.version
        for control in setup.controls.all:
            yield control.label, control.signal.function, None, hooks.get(control.label.replace(" ", "/", 1))
        for hook in setup.hooks.values():
            yield f"hook {hook.label}", hook.code.function, None, hooks.get(f"hook/{hook.label}")
    for toolbox in [*(setup.toolbox for setup in context.setups.all()), *context.setups.role_tools.values()]:
        for source, names in toolbox.names_by_source():
            yield f"tool {', '.join(names)}", source, None, "".join(data.get(f"tool/{name}", "") for name in names)
    if type(flow) is not SingleAgent:
        version = "".join(filter(None, [*map(versions.table("more").get, ("flow/setup", "flow/run"))]))
        code = hook_code(flow, "run") if isinstance(flow, FunctionFlow) else flow
        yield "flow", code, None, version + (context.finalizer.version or "")


class _Reader(Walk):
    """A walk over some code that writes down, in `text`, each definition of the user's and each value that it names."""

    def __init__(self, code: Any, owner: object) -> None:
        inner = getattr(code, "func", code)
        super().__init__(Depth.CODE, {str(getattr(inner, "__module__", "")).partition(".")[0]} - {"vfnb"})
        self.libraries: set[str] = set()
        self._root, self._depth = inner, 0
        self._definitions: dict[str, None] = {}
        self._values: dict[str, None] = {}
        self.over(code, owner)
        pieces = [*self._definitions, "\n".join(self._values)]
        self.text = _LONG_TOKEN.sub(HIDDEN, without_keys(clean_text("\n\n".join(filter(None, pieces)))))

    def is_own(self, value: Any) -> bool:
        """Not so a method that a library has generated or wrapped, as for a dataclass."""
        if not isinstance(value, FunctionType):
            return super().is_own(value)
        home = sys.modules.get(value.__globals__.get("__name__", ""))
        is_generated = "__create_fn__" in value.__code__.co_qualname
        return super().is_own(value) and not is_generated and (home is None or super().is_own(home))

    def visit_named(self, name: str, value: Any) -> None:
        if callable(value) or isinstance(value, ModuleType | property | classmethod):
            self.visit(value)
        elif not self._depth:  # A class's own text has its values.
            self._values[f"{name} = {_literal(name, value)}"] = None
            self.visit(type(value))

    def visit_by_kind(self, value: Any) -> None:
        is_definition = isinstance(value, FunctionType | type)
        if isinstance(value, ModuleType) or (is_definition and not self.is_own(value)):
            module = value.__name__ if isinstance(value, ModuleType) else str(value.__module__)
            self.libraries.add(module.partition(".")[0])
            if isinstance(value, FunctionType):
                self.visit(getattr(value, "__wrapped__", None))
            if value is self._root and is_definition:
                self._definitions[f"{module.partition('.')[0]}'s {value.__qualname__}"] = None
        elif is_definition:
            self._define(value)
        elif isinstance(value, functools.partial):
            self._write_settings(dict(enumerate(value.args)) | value.keywords)
        elif isinstance(value, Flow) or (callable(value) and not isinstance(value, Model) and _has_settings(value)):
            self._definitions[f"a {type(value).__name__}"] = None
            self._write_settings({name: item for name, item in vars(value).items() if not name.startswith("_")})
        super().visit_by_kind(value)

    def visit_class(self, kind: type) -> None:
        self._depth += 1
        try:
            super().visit_class(kind)
        finally:
            self._depth -= 1

    def visit_function(self, function: FunctionType) -> None:
        depth, self._depth = self._depth, 0
        try:
            super().visit_function(function)
        finally:
            self._depth = depth

    def _write_settings(self, settings: Mapping[Any, Any]) -> None:
        self._values |= dict.fromkeys(f"{name} = {_literal(str(name), value)}" for name, value in settings.items())

    def _define(self, value: Any) -> None:
        try:
            text = _without_secrets(find_class(value) if isinstance(value, type) else find_function(value))
        except Uncarried:
            text = f"# The source of {value.__qualname__} was not found: exec made it, or its file has changed."
        # A method is there already if its class is.
        if not (self._depth and any(text.splitlines()[-1].strip() in other for other in self._definitions)):
            self._definitions[text] = None


def _has_settings(value: Any) -> bool:
    return hasattr(value, "__dict__") and not hasattr(value, "__wrapped__") and not hasattr(value, "__func__")


def _without_secrets(found: Found) -> str:
    literals = (node for node in ast.walk(found.node) if isinstance(node, ast.Constant))
    secrets = (node for node in literals if (text := text_of(node)) and found.source.is_secret(node, text))
    return found.text({node: f'"{HIDDEN}"' for node in secrets if not found.source.enclosing(node, ast.JoinedStr)})


def _literal(name: str, value: Any) -> str:
    """A small plain value as Python. Any other is only named, since its repr may be huge or hold a key."""
    shown = _shown(name, value, 3)
    if isinstance(shown, str) and "\n" in shown:
        return f'"""{shown}"""'
    return stable_repr(shown)


class _Named(str):
    """Stands for a value that is not shown."""

    def __repr__(self) -> str:
        return str(self)


def _shown(name: str, value: Any, depth: int) -> Any:
    if isinstance(value, str | bytes):
        text = value if isinstance(value, str) else value.decode("latin-1")
        return HIDDEN if looks_secret(name, text) else keep_ends(text, _LONGEST_TEXT)
    if isinstance(value, SCALARS):
        return value
    if isinstance(value, Model | re.Pattern | os.PathLike):
        return _Named(stable_repr(value))
    if depth and (isinstance(value, BaseModel) or (is_dataclass(type(value)) and hasattr(value, "__dict__"))):
        fields = (f"{key}={stable_repr(_shown(key, item, depth - 1))}" for key, item in vars(value).items())
        return _Named(f"{type(value).__name__}({', '.join(fields)})")
    if not isinstance(value, dict | list | tuple | set | frozenset):
        return _Named(f"<{getattr(value, '__qualname__', type(value).__name__)}>")
    if not depth or len(value) > _MOST_ITEMS or name.lower().endswith("headers"):
        return _Named(f"<{type(value).__name__} of {count(len(value), 'item')}>")
    if isinstance(value, dict):
        return {_shown("", key, 1): _shown(str(key), item, depth - 1) for key, item in list(value.items())}
    items = sorted(value, key=stable_repr) if isinstance(value, set | frozenset) else list(value)
    # As in API_KEYS = [...].
    return [_shown(name.rstrip("sS"), item, depth - 1) for item in items]


def _commit() -> str | None:
    """That of the working folder."""
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        status = subprocess.run(_GIT_STATUS, capture_output=True, timeout=_GIT_SECONDS, check=False).stdout
        if commit := re.match(rb"# branch\.oid ([0-9a-f]+)", status):
            is_edited = any(not line.startswith(b"#") for line in status.splitlines())
            return commit[1].decode() + (", with changes that are not committed" if is_edited else "")
    return None
