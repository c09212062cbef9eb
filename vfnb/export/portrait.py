"""Digests of all that decides how an Env scores, which are equal in two processes only if they would score alike.

`support.fingerprint` will not do: it skips state that a package must hold, and cannot say which part differs.
"""

import contextlib
import enum
import functools
import hashlib
import inspect
import itertools
import os
import re
import sys
import typing
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel

from vfnb.export.bytecode import code_digest, codes_in, global_names
from vfnb.export.layout import SCALARS, numbered
from vfnb.export.origins import is_own, is_users_global
from vfnb.export.states import is_specialised, members_of, of_model, of_server, state_of
from vfnb.models.model import Model
from vfnb.records.images import images_as_labels
from vfnb.records.task_data import field_values
from vfnb.rollout.context import env_spec_of
from vfnb.rollout.task_setup import signals_for
from vfnb.scoring.plugged import SignalSettings
from vfnb.scoring.signal import Signal
from vfnb.support.fingerprint import enclosed, slot_names
from vfnb.tasks.task import Task
from vfnb.tasks.taskset import RowTaskset, Taskset, as_taskset
from vfnb.tools.mcp.config import MCPServer
from vfnb.tools.toolbox import Toolbox

if TYPE_CHECKING:
    from vfnb.env import Env

ENDLESS_SAMPLE = 200
TASKS = "the tasks"
CACHES = frozenset({"_memo", "_produce", "_made_by", "_bounded", "_steps", "_hash", "_own_state", "__orig_class__"})
"""Attributes of vfnb's objects that are worked out from the others."""

_TASK_PARTS = CACHES | {"data", "config"}
_MAY_BE_A_PATH = re.compile(r"(?=.{1,300}$).*[./]\w[\w./-]*")
_PLUMBING = frozenset({"_thread", "asyncio", "concurrent", "contextvars", "_contextvars", "queue", "threading"})
_CLIENTS = frozenset({"anthropic", "httpx", "openai"})


@dataclass
class Translation:
    """What the export changed on purpose, and so what to look past."""

    code: dict[str, str] = field(default_factory=dict)
    paths: dict[str, str] = field(default_factory=dict)
    roots: list[str] = field(default_factory=list)
    """Folders whose files now lie in the package."""


class EnvDigest:
    def __init__(self, translation: Translation | None = None) -> None:
        self.parts: dict[str, str] = {}
        """A digest for each signal, tool, setting and global."""
        self.tasks: list[str] = []
        self.signals: dict[str, dict[str, float]] = {}
        self.tools: list[str] = []
        self.unchecked: dict[str, str] = {}
        """The type of each thing whose state cannot be seen, by the part that holds it."""
        self.read: dict[str, Any] = {}
        self.namespaces: dict[int, Mapping[str, Any]] = {}
        self.words: set[str] = set()
        self.strings: set[str] = set()
        self.task_strings: set[str] = set()
        """Those that may be paths, in the code's values and in the tasks."""
        self._beside = set(os.listdir())
        self.shared: set[int] = set()
        self.seen: dict[int, tuple[str, Any]] = {}
        self._translation = translation or Translation()
        self._globals: dict[tuple[str, object], str] = {}
        self._digests = functools.cache(code_digest)
        self._label, self._hasher, self._count = "", hashlib.sha256(), itertools.count()
        self._inside: set[int] = set()
        self._tracks = True

    def of(self, env: "Env") -> "EnvDigest":
        env_spec, taskset = env_spec_of(env), as_taskset(env.tasks)
        tasks = sample(taskset)
        self.part("the system prompt", env_spec.system_prompt)
        self.part("the agent's settings", env_spec.agent)
        self.part("the flow", env_spec.flow)
        self.part(TASKS, taskset)
        self.tasks = [task.hash for task in tasks]
        env_spec = env_spec.for_taskset(taskset)
        for task in _kinds_of(tasks)[0]:
            methods, functions = signals_for(task, env_spec)
            for signal in (*methods, *functions):
                self.signals.setdefault(signal.kind, {})[signal.name] = signal.weight
                self.part(f"the {signal.kind} {signal.name}", signal)
            self.part("the order of the signals", [signal.name for signal in (*methods, *functions)])
            tools = [*env_spec.all_tools, *task._tools()]
            definitions = Toolbox(tools).definitions
            self.tools = list(dict.fromkeys([*self.tools, *(item.name for item in definitions)]))
            self.part("what the model is told of the tools", [item.model_dump_json() for item in definitions])
            for tool in tools:
                self.part(f"the tool {getattr(tool, '__name__', type(tool).__name__)}", tool)
        return self

    def part(self, label: str, value: Any) -> str:
        label = next(name for name in numbered(label, "{} ({})") if name not in self.parts)
        self.parts[label] = ""
        self.parts[label] = self._apart(label, value)
        return label

    def _apart(self, label: str, value: Any) -> str:
        outer = self._label, self._hasher, self._count
        self._label, self._hasher, self._count = label, hashlib.sha256(), itertools.count()
        try:
            self.visit(value)
            return self._hasher.hexdigest()[:20]
        finally:
            self._label, self._hasher, self._count = outer

    def _write(self, *parts: object) -> None:
        self._hasher.update(ascii(parts).encode())

    @contextlib.contextmanager
    def _tracking(self, is_on: bool) -> Iterator[None]:
        """Whether it counts that two places hold one list. In a library's insides, it does not."""
        was, self._tracks = self._tracks, is_on
        try:
            yield
        finally:
            self._tracks = was

    def visit(self, value: Any) -> None:
        kind = type(value)
        if kind is str or isinstance(value, PurePath):
            self._write(kind.__name__, self._place(os.fspath(value)))
        elif kind in SCALARS:
            self._write(hex(value) if kind is int else value)
        elif id(value) in self.seen:
            self.shared.add(id(value))
            self._write("again", self.seen[id(value)][0])
        elif id(value) in self._inside:
            self._write("itself")
        else:
            if self._has_identity(value):
                self.seen[id(value)] = f"{self._label}/{next(self._count)}", value
            self._inside.add(id(value))
            try:
                self._visit_by_kind(value)
            except Exception:
                if isinstance(value, Taskset):
                    raise
                self.unchecked.setdefault(self._label, f"{kind.__module__}.{kind.__qualname__}")
            self._inside.discard(id(value))

    def _has_identity(self, value: Any) -> bool:
        if isinstance(value, FunctionType | type):
            return is_own(value) and not is_specialised(value)
        if isinstance(
            value, tuple | frozenset | enum.Enum | ModuleType | MethodType | re.Pattern | BuiltinFunctionType
        ):
            return False
        if isinstance(value, Task | Signal | SignalSettings) or typing.get_origin(value):
            return False
        home = type(value).__module__.partition(".")[0]
        return isinstance(value, Model | MCPServer | Taskset) or (self._tracks and home not in ("vfnb", "typing"))

    def _may_be_a_path(self, text: str) -> bool:
        return text.partition("/")[0] in self._beside or bool(_MAY_BE_A_PATH.fullmatch(text))

    def _place(self, text: str) -> str:
        if self._may_be_a_path(text):
            self.strings.add(text)
        if text == sys.executable:
            return "<python>"
        if text in self._translation.paths:
            return f"<package>/{self._translation.paths[text]}"
        for root in self._translation.roots if text.startswith(os.sep) or text[1:3] == ":\\" else ():
            if text == root or text.startswith(root + os.sep):
                return f"<package>{text[len(root) :].replace(os.sep, '/')}"
        return text

    def _all(self, values: Iterable[Any]) -> None:
        for value in values:
            self.visit(value)
        self._write("end")

    def _named(self, values: Mapping[str, Any]) -> None:
        self._all(itertools.chain.from_iterable(sorted(values.items(), key=lambda item: item[0])))

    def _visit_by_kind(self, value: Any) -> None:
        kind = type(value)
        if kind in (list, tuple, dict):
            self._write(kind.__name__)
            self._all(itertools.chain.from_iterable(value.items()) if kind is dict else value)
        elif kind in (set, frozenset):
            self._write(kind.__name__, sorted(self._apart(self._label, item) for item in value))
        elif isinstance(value, FunctionType):
            self._visit_function(value)
        elif typing.get_origin(value) and not isinstance(value, type):
            self._all([typing.get_origin(value), *typing.get_args(value)])
        elif isinstance(value, type):
            self._visit_class(value)
        elif isinstance(value, ModuleType):
            self._write(value.__name__.rpartition(".")[2] if is_own(value) else value.__name__)
        elif isinstance(value, MethodType):
            self._all([value.__func__, value.__self__])
        elif isinstance(value, functools.partial):
            self._all([value.func, *value.args])
            self._named(value.keywords | vars(value))
        elif isinstance(value, property):
            self._all([value.fget, value.fset, value.fdel])
        elif isinstance(value, staticmethod | classmethod | functools.cached_property):
            self._all([kind, getattr(value, "func", None) or value.__func__])  # type: ignore[union-attr]
        elif hasattr(kind, "cache_parameters") or hasattr(kind, "cache_info"):
            self._all(["cache", value.__wrapped__])
        elif isinstance(value, enum.Enum):
            self._all([kind, value.name, value.value])
        else:
            self.visit(kind)
            self._visit_object(value)

    def _visit_function(self, function: FunctionType) -> None:
        code = function.__code__
        if not is_own(function):
            self._write(function.__globals__.get("__name__"), code.co_qualname)
            with self._tracking(False):
                self._named(enclosed(function) if "<locals>" in code.co_qualname else {})
            return
        digest = self._digests(code)
        self._write(
            self._translation.code.get(digest, digest), function.__name__, inspect.cleandoc(function.__doc__ or "")
        )
        self.namespaces[id(function.__globals__)] = namespace = function.__globals__
        self.words.update(name for inner in codes_in(code) for name in (*inner.co_names, *inner.co_varnames))
        with self._tracking(True):
            self._all(function.__defaults__ or ())
            for values in (function.__kwdefaults__ or {}, enclosed(function), vars(function)):
                self._named(values)
            for name in global_names(code):
                if is_users_global(name, namespace) and namespace[name] is not os:
                    self._write(self._global(name, namespace[name]))

    def _global(self, name: str, value: Any) -> str:
        key = name, self._apart("", value) if type(value) in SCALARS else id(value)
        if key not in self._globals:
            self.read.setdefault(name, value)
            self._globals[key] = name
            self.part(f"`{name}`", value)
        return name

    def _visit_class(self, kind: type) -> None:
        if is_specialised(kind):
            generic = kind.__pydantic_generic_metadata__  # type: ignore[attr-defined]
            self._all([generic["origin"], *generic["args"]])
        elif not is_own(kind):
            self._write(kind.__module__, kind.__qualname__)
        else:
            if kind.__module__ in sys.modules:
                self.namespaces[id(vars(sys.modules[kind.__module__]))] = vars(sys.modules[kind.__module__])
            self._write(self.part(f"the class {kind.__name__}", _Body(kind)))

    def _visit_body(self, kind: type) -> None:
        members = members_of(kind)
        with self._tracking(False):
            if issubclass(kind, BaseModel):
                self._named(
                    {
                        name: dict(item.__repr_args__()) | {"annotation": item.annotation}
                        for name, item in kind.model_fields.items()
                    }
                )
                self._named(
                    {name: (item.default, item.default_factory) for name, item in kind.__private_attributes__.items()}
                )
                self.visit(members.pop("model_config", None))
            else:
                self._write(list(inspect.get_annotations(kind)))
        with self._tracking(True):
            self._all(kind.__bases__)
            self._named(members)

    def _visit_object(self, value: Any) -> None:
        kind = type(value)
        home = kind.__module__.partition(".")[0]
        if isinstance(value, _Body):
            self._visit_body(value.kind)
        elif isinstance(value, Taskset):
            self._visit_taskset(value)
        elif isinstance(value, Signal):
            self._all([value.function, value.kind, value.name, *value.settings().items()])
        elif isinstance(value, Model | MCPServer):
            with self._tracking(False):
                self._named(of_model(value) if isinstance(value, Model) else of_server(value))
        elif isinstance(value, BaseModel):
            skipped = SignalSettings.model_fields if isinstance(value, SignalSettings) else ()
            fields = value.__dict__ | (value.__pydantic_extra__ or {}) | (value.__pydantic_private__ or {})
            with self._tracking(self._tracks and is_own(kind)):
                self._named({name: item for name, item in fields.items() if name not in skipped})
        elif home in _CLIENTS and hasattr(value, "base_url"):
            self._write(str(value.base_url), getattr(value, "api_key", None))
        elif home in _PLUMBING:
            self._write(getattr(value, "_value", None))
        elif any(base.__module__.startswith("vfnb.") for base in kind.__mro__) and hasattr(value, "__dict__"):
            with self._tracking(is_own(kind)):
                self._named({name: item for name, item in vars(value).items() if name not in CACHES})
        else:
            self._visit_state(value, home)

    def _visit_taskset(self, taskset: Taskset) -> None:
        self._write(taskset.bounded)
        is_rows = isinstance(taskset, RowTaskset)
        if not is_rows:
            self._named({name: item for name, item in vars(taskset).items() if name not in CACHES})
        tasks = sample(taskset)
        kinds, numbers = _kinds_of(tasks)
        self._write(numbers, [task.key for task in tasks])
        with self._tracking(False):
            self._all(part for task in kinds for part in (type(task), type(task.data), task.config))
            for task in tasks:
                extras = {f".{name}": item for name, item in vars(task).items() if name not in _TASK_PARTS}
                self._visit_fields(field_values(task.data) | extras | ({"idx": None} if is_rows else {}))

    def _visit_fields(self, fields: dict[str, Any]) -> None:
        """Most are text, which goes in at once: there may be a million tasks."""
        others = {name: item for name, item in fields.items() if type(item) not in (str, float, type(None))}
        self._write(sorted(item for item in fields.items() if item[0] not in others))
        self.task_strings.update(item for item in fields.values() if type(item) is str and self._may_be_a_path(item))
        if others:
            # The task's key stands for the pixels of its images.
            self._named(images_as_labels(others))

    def _visit_state(self, value: Any, home: str) -> None:
        if is_own(type(value)) and type(getattr(value, "__dict__", None)) is dict and not isinstance(value, Iterable):
            self._named({name: item for name, item in vars(value).items() if name != "__orig_class__"})
            self._named({name: getattr(value, name, None) for name in slot_names(type(value))})
        else:
            with self._tracking(False):
                self._all(state_of(value, home))


@dataclass(frozen=True)
class _Body:
    kind: type


def sample(taskset: Taskset) -> list[Any]:
    return list(itertools.islice(taskset, None if taskset.bounded else ENDLESS_SAMPLE))


def _kinds_of(tasks: list[Any]) -> tuple[list[Any], list[int]]:
    """The first task with each class and config, and for every task the position of its kind among those."""
    configs = {key: repr(config) for key, config in {id(task.config): task.config for task in tasks}.items()}
    kinds: dict[object, tuple[int, Any]] = {}
    keys = [(type(task), type(task.data), configs[id(task.config)]) for task in tasks]
    numbers = [kinds.setdefault(key, (len(kinds), task))[0] for key, task in zip(keys, tasks, strict=True)]
    return [task for _, task in kinds.values()], numbers
