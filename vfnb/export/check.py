"""Checks a package: loads it in a fresh process, in an empty folder, and compares its digest with the Env's."""

import copyreg
import dataclasses
import enum
import functools
import hashlib
import importlib
import inspect
import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
import traceback
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePath
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, get_args, get_origin

from pydantic import BaseModel

import vfnb as vf
from vfnb.engine.source import Namespace, code_digest, codes_in, is_installed_at, is_own, is_users_global, namespace_of
from vfnb.export.files import Package
from vfnb.export.project import write_files
from vfnb.models.model import Model, spec_of
from vfnb.records.images import images_as_labels
from vfnb.records.task_data import field_values
from vfnb.rollout.context import env_spec_of
from vfnb.rollout.task_setup import signals_for
from vfnb.scoring.plugged import SignalSettings
from vfnb.scoring.signal import Signal
from vfnb.support.fingerprint import Depth, Walk, enclosed, use_of
from vfnb.support.pickling import CACHED
from vfnb.support.text import one_line
from vfnb.tasks.taskset import RowTaskset, Taskset, as_taskset
from vfnb.tools.mcp.config import MCPServer, mcp_spec_of
from vfnb.tools.toolbox import Toolbox

ENDLESS_SAMPLE = 200

_AT_ONCE = frozenset({str, int, float, bool, type(None)})
_TASKS = "the tasks"
_SECONDS = 600
_MAY_BE_A_PATH = re.compile(r"(?=.{1,300}$).*[./]\w[\w./-]*")
_CLASS_NOISE = re.compile(r"__(?!orig_bases__).*__|_abc_.*|_is_protocol")
_PLUMBING = frozenset({"_thread", "asyncio", "concurrent", "contextvars", "_contextvars", "queue", "threading"})
_CODE = (CodeType, FunctionType, BuiltinFunctionType, MethodType, ModuleType, type, CACHED)
_WITHOUT_IDENTITY = (tuple, frozenset, enum.Enum, re.Pattern, PurePath, vf.Task, Signal, SignalSettings)
# Attributes of vfnb's objects that are worked out from the others.
_CACHES = frozenset({"_memo", "_produce", "_made_by", "_bounded", "_hash", "_own_state"})


class EnvDigest(Walk):
    """Digests of all that decides how an Env scores: one for each signal, tool, class and name that its code reads.

    This is a fingerprint's walk, made stricter. It covers all state, it counts which objects are held in two places,
    and it looks past what the export changed on purpose: `originals` has the earlier digest of edited code, `moved` the
    new place of each path, and `roots` the folders whose files now lie in the package.
    """

    max_nesting = sys.maxsize

    def __init__(
        self,
        env: vf.Env,
        originals: Mapping[str, str] | None = None,
        moved: Mapping[str, str] | None = None,
        roots: Sequence[str] = (),
    ) -> None:
        super().__init__(Depth.EVERYTHING)
        self.parts: dict[str, str] = {}
        self.signals: list[Signal] = []
        self.unreadable: dict[str, str] = {}
        """The type of each thing whose state cannot be seen, by the part that holds it."""
        self.shared: set[int] = set()
        self.possible_paths: set[str] = set()
        self.possible_paths_in_tasks: set[str] = set()
        self.globals_read: dict[str, Any] = {}
        self.scopes: dict[int, Namespace] = {}
        """The globals of its functions and classes, by id."""
        self._originals, self._moved, self._roots = originals or {}, moved or {}, roots
        self._beside = set(os.listdir())
        self._label = ""
        # Whether it counts that two places hold one list. Inside a library's object, it does not.
        self._counts_identity = True
        self._forgotten: dict[int, Any] = {}
        self._numbers: Counter[str] = Counter()
        self.task_hashes = self._visit_env(env)

    def part(self, label: str, value: Any) -> None:
        """Visit a value apart from what holds it, so that a difference can be named."""
        digest = self._digest_of(value, label)
        self.parts[label] = self.parts.get(label, "") + digest

    def _digest_of(self, value: Any, label: str) -> str:
        outer = self._label, self.hasher
        self._label, self.hasher = label, hashlib.sha256()
        self.visit(value)
        digest = self.hasher.hexdigest()[:20]
        self._label, self.hasher = outer
        return digest

    def _visit_env(self, env: vf.Env) -> list[str]:
        spec, taskset = env_spec_of(env), as_taskset(env.tasks)
        tasks = _sample(taskset)
        self.part("the system prompt", spec.system_prompt)
        self.part("the agent's settings", spec.agent)
        self.part("the flow", spec.flow)
        self.part(_TASKS, taskset)
        spec = spec.for_taskset(taskset)
        for task in _kinds_of(tasks)[0]:
            signals = list(itertools.chain(*signals_for(task, spec)))
            self.part("the order of the signals", [signal.name for signal in signals])
            for signal in signals:
                self.signals.append(signal)
                self.part(f"the {signal.kind} {signal.name}", signal)
            tools = [*spec.all_tools, *task._tools()]
            definitions = Toolbox(tools).definitions
            self.part("what the model is told of the tools", [item.model_dump_json() for item in definitions])
            for tool in tools:
                self.part(f"the tool {getattr(tool, '__name__', type(tool).__name__)}", tool)
        return [task.hash for task in tasks]

    def is_own(self, value: Any) -> bool:
        return is_own(value)

    def visit(self, value: Any) -> None:
        if type(value) is str or isinstance(value, PurePath):
            self.write(type(value).__name__, self._portable(os.fspath(value)))
            return
        was_seen, counts_identity = id(value) in self.seen, self._counts_identity
        super().visit(value)
        self._counts_identity = counts_identity  # The visit may have set it for the value's parts.
        if not was_seen and id(value) in self.seen and not self._has_identity(value):
            del self.seen[id(value)]  # It was remembered in case it holds itself.
            self.shared.discard(id(value))
            if self._label != _TASKS:
                self._forgotten[id(value)] = value
        elif was_seen or id(value) in self._forgotten:  # In the latter case a library's object holds it too.
            self.shared.add(id(value))

    def next_mark(self) -> object:
        """Counted within a part, so that a difference in one shows in no other."""
        self._numbers[self._label] += 1
        return self._label, self._numbers[self._label]

    def visit_unreadable(self, value: Any) -> None:
        self.unreadable.setdefault(self._label, f"{type(value).__module__}.{type(value).__qualname__}")

    def visit_named(self, name: str, value: Any) -> None:
        # The export's own edits read `os` and `__file__`.
        if value is not os and is_users_global(name, value):
            self.write(name)
            self.part(f"`{name}`", value)

    def visit_by_kind(self, value: Any) -> None:
        kind = type(value)
        if kind in (list, tuple) and _AT_ONCE.issuperset(map(type, value)):
            self.write(kind.__name__, [self._portable(item) if type(item) is str else _plain(item) for item in value])
        elif kind in (list, tuple, dict):
            self.write(kind.__name__)
            self.visit_all(itertools.chain.from_iterable(value.items()) if kind is dict else value)
        elif kind in (set, frozenset):
            self.write(kind.__name__, sorted(self._digest_of(item, self._label) for item in value))
        elif isinstance(value, MethodType | BuiltinFunctionType) and _is_offered_by_a_library(value):
            self.write(type(value.__self__).__module__, value.__name__)
        elif isinstance(value, (*_CODE, property, functools.cached_property, staticmethod, classmethod)):
            super().visit_by_kind(value)
        elif isinstance(value, Taskset):
            self._visit_tasks(value)
        elif get_origin(value):
            self.visit((get_origin(value), *get_args(value)))
        else:
            self.visit(kind)
            self._counts_identity &= kind in (functools.partial, Signal) or is_own(kind)
            self.visit(self._state(value))

    def visit_code(self, code: CodeType) -> None:
        self.words.update(name for inner in codes_in(code) for name in inner.co_names)
        digest = code_digest(code)
        self.write(self._originals.get(digest, digest))

    def visit_function(self, function: FunctionType) -> None:
        code, namespace = function.__code__, function.__globals__
        self._counts_identity = is_own(function)
        if not is_own(function):
            # A library's decorator takes the name of the user's function, and encloses it with its settings.
            self.visit((namespace.get("__name__"), code.co_qualname, _sorted(enclosed(function))))
            return
        super().visit_function(function)
        self.visit((function.__name__, inspect.cleandoc(function.__doc__ or ""), _sorted(vars(function))))
        self.scopes[id(namespace)] = namespace
        for name in use_of(code).read:
            if name in namespace and name not in code.co_freevars:
                self.globals_read.setdefault(name, namespace[name])

    def visit_class(self, kind: type) -> None:
        generic = vars(kind).get("__pydantic_generic_metadata__", {})
        if generic.get("origin"):
            self.visit((generic["origin"], *generic["args"]))
            return
        self.scopes[id(namespace_of(kind))] = namespace_of(kind)
        self.write(kind.__name__)
        self._counts_identity = False
        self.part(f"the class {kind.__name__}", _docstring_and_fields(kind))
        self._counts_identity = True
        self.part(f"the class {kind.__name__}", (kind.__bases__, _members(kind)))

    def _has_identity(self, value: Any) -> bool:
        if type(value) in (list, dict):
            return self._counts_identity
        if isinstance(value, FunctionType | type):
            return is_own(value) and not vars(value).get("__pydantic_generic_metadata__", {}).get("origin")
        if isinstance(value, (*_WITHOUT_IDENTITY, ModuleType, MethodType, BuiltinFunctionType)):
            return False
        is_library_made = type(value).__module__.partition(".")[0] in ("vfnb", "typing") or get_origin(value)
        return isinstance(value, Model | MCPServer | Taskset) or (self._counts_identity and not is_library_made)

    def _may_be_a_path(self, text: str) -> bool:
        return text.partition("/")[0] in self._beside or bool(_MAY_BE_A_PATH.fullmatch(text))

    def _portable(self, text: str) -> str:
        """The text, or for a path that the export moved, one that is the same in both places."""
        if self._may_be_a_path(text):
            self.possible_paths.add(text)
        if text == sys.executable:
            return "<python>"
        if text in self._moved:
            return f"<package>/{self._moved[text]}"
        for root in self._roots:
            if text == root or text.startswith(root + os.sep):
                return f"<package>{text[len(root) :].replace(os.sep, '/')}"
        return text

    def _state(self, value: Any) -> object:
        """What pickle would save of an object, less what differs between two that behave alike."""
        home = type(value).__module__.partition(".")[0]
        match value:
            case Signal():
                return value.function, value.kind, value.name, _sorted(value.settings())
            case Model():
                spec = spec_of(value)
                pace = spec.pace and round(spec.pace.interval, 9)
                return value.name, value.sampling, _sorted(vars(spec) | {"pace": pace, "weights": None})
            case MCPServer():
                return _sorted({name: item for name, item in vars(mcp_spec_of(value)).items() if name[0] != "_"})
            case BaseModel():
                # The signals that these settings give are compared in their place.
                skipped = SignalSettings.model_fields if isinstance(value, SignalSettings) else ()
                fields = dict(value) | (value.__pydantic_private__ or {})
                return _sorted({name: item for name, item in fields.items() if name not in skipped})
            case functools.partial():
                return value.func, value.args, _sorted(value.keywords), _sorted(attributes_of(value))
            case _ if home in ("anthropic", "httpx", "openai") and hasattr(value, "base_url"):
                headers = getattr(value, "default_headers", None) or value.headers
                return str(value.base_url), [item for item in headers.values() if isinstance(item, str)]
            case _ if home in _PLUMBING:
                return getattr(value, "_value", None)
            case _ if home in ("typing", "typing_extensions", "pydantic_core", "dataclasses"):
                return re.sub(r" at 0x\w+", "", repr(value))
            # A table counts by its values, which do not depend on how they lie in memory.
            case _ if home == "pandas" and hasattr(value, "to_numpy") and hasattr(value, "index"):
                frame = value.to_frame() if value.ndim == 1 else value
                columns = [(name, str(column.dtype), column.tolist()) for name, column in frame.items()]
                return list(frame.index.names), frame.index.tolist(), columns
        function, arguments, state, items, pairs = pickle_reduction(value)
        if state is not None and state is getattr(value, "__dict__", None):
            state = _sorted(attributes_of(value))
        return function, arguments, state, list(items or ()), list(pairs or ())

    def _visit_tasks(self, taskset: Taskset) -> None:
        self.visit(type(taskset))
        self._counts_identity &= is_own(type(taskset))
        tasks, is_rows = _sample(taskset), isinstance(taskset, RowTaskset)
        kinds, numbers = _kinds_of(tasks)
        self.write(taskset.bounded, numbers, [task.key for task in tasks])
        self.visit(None if is_rows else _sorted(attributes_of(taskset)))
        self._counts_identity = False
        self.visit([(type(task), type(task.data), task.config) for task in kinds])
        for task in tasks:
            extras = {f".{name}": item for name, item in attributes_of(task).items() if name not in ("data", "config")}
            self._visit_fields(field_values(task.data) | extras | ({"idx": None} if is_rows else {}))

    def _visit_fields(self, fields: dict[str, Any]) -> None:
        """Most are text or numbers, which go in at once: there may be a million tasks."""
        others = {name: item for name, item in fields.items() if type(item) not in _AT_ONCE}
        self.write(sorted((name, _plain(item)) for name, item in fields.items() if name not in others))
        self.possible_paths_in_tasks.update(
            item for item in fields.values() if type(item) is str and self._may_be_a_path(item)
        )
        if others:
            # The task's key stands for the pixels of its images.
            self.visit_all(_sorted(images_as_labels(others)))


def attributes_of(value: Any) -> dict[str, Any]:
    """An object's attributes, without vfnb's caches and what Python notes of where it was made."""
    is_vfnbs = any(base.__module__.startswith("vfnb.") for base in type(value).__mro__)
    skipped = {"__orig_class__", "__module__", *(_CACHES if is_vfnbs else ())}
    return {name: item for name, item in vars(value).items() if name not in skipped}


def pickle_reduction(value: Any) -> list[Any]:
    """Its function, arguments, state, list items and dict items. Raises whatever the object raises."""
    reducer = copyreg.dispatch_table.get(type(value))
    reduced = reducer(value) if reducer else value.__reduce_ex__(4)
    return [reduced, (), None, None, None] if isinstance(reduced, str) else [*reduced, None, None, None][:5]


def _is_offered_by_a_library(method: Any) -> bool:
    """Whether it is like `random.choice`, whose object is the library's own state and differs in each process."""
    kind = type(method.__self__)
    return getattr(sys.modules.get(kind.__module__), method.__name__, None) is method and not is_own(kind)


def _plain(value: Any) -> Any:
    """A scalar that can be hashed as text. Python refuses to print a very long integer in decimal."""
    return (hex(value),) if type(value) is int else value


def _sorted(values: Mapping[str, Any]) -> tuple[Any, ...]:
    return tuple(part for name in sorted(values) for part in (name, values[name]))


def _docstring_and_fields(kind: type) -> object:
    # A dataclass's own docstring is a signature, which names the module.
    doc = "" if (kind.__doc__ or "").startswith(f"{kind.__name__}(") else inspect.cleandoc(kind.__doc__ or "")
    if issubclass(kind, BaseModel):
        fields = {name: (item.annotation, *item.__repr_args__()) for name, item in kind.model_fields.items()}
        private = {name: (item.default, item.default_factory) for name, item in kind.__private_attributes__.items()}
        return doc, _sorted(fields), _sorted(private), kind.model_config
    declared = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    defaults = [(item.default, item.default_factory, item.init) for item in declared]
    return doc, list(inspect.get_annotations(kind)), defaults, repr(vars(kind).get("__dataclass_params__"))


def _members(kind: type) -> tuple[Any, ...]:
    members = {}
    for name, member in vars(kind).items():
        function = member.__func__ if isinstance(member, staticmethod | classmethod) else member
        is_written = isinstance(function, FunctionType) and function.__code__.co_filename != "<string>"
        is_noise = _CLASS_NOISE.fullmatch(name) or name == "model_config"
        if issubclass(kind, enum.Enum) and re.fullmatch(r"_\w+_", name) and not is_written:
            continue
        if not is_noise or (is_written and is_own(function) and "__annotate" not in function.__name__):
            members[name] = member.value if type(member) is kind and isinstance(member, enum.Enum) else member
    return _sorted(members)


def _sample(taskset: Taskset) -> list[Any]:
    return list(itertools.islice(taskset, None if taskset.bounded else ENDLESS_SAMPLE))


def _kinds_of(tasks: list[Any]) -> tuple[list[Any], list[int]]:
    """The first task with each class and config, and for every task the position of its kind among those."""
    configs = {key: repr(config) for key, config in {id(task.config): task.config for task in tasks}.items()}
    kinds: dict[object, tuple[int, Any]] = {}
    keys = [(type(task), type(task.data), configs[id(task.config)]) for task in tasks]
    numbers = [kinds.setdefault(key, (len(kinds), task))[0] for key, task in zip(keys, tasks, strict=True)]
    return [task for _, task in kinds.values()], numbers


def differences(env: vf.Env, package: Package, name: str, homes: Sequence[Path]) -> list[str]:
    """How the package differs from the Env. `homes` are the folders of the scripts that its code was picked out of."""
    roots = {str(path) for path in (Path.cwd(), *homes, *(root.parent for root in package.helpers.values()))}
    here = EnvDigest(env, {}, package.moved, sorted(roots - {os.sep}, key=len, reverse=True))
    attributes = _visit_helpers(here, [module for module in sys.modules if module.split(".")[0] in package.helpers])
    with tempfile.TemporaryDirectory(prefix="vfnb-export-") as scratch:
        folder = Path(scratch).resolve()
        write_files(folder / name, package.files)
        request = {"root": str(folder / name), "originals": package.originals, "moved": package.moved}
        there = ask_fresh_process(folder, request | {"attributes": attributes}, package.keys.values)
    if "error" in there:
        return [f"The package does not load in a fresh process: {there['error']}"]
    if here.task_hashes != there["tasks"]:
        return [
            "A fresh process loads other tasks, or the same in another order. "
            "Seed whatever is random, or export vf.Env(list(env.tasks), …)."
        ]
    changed = [label for label in here.parts | there["parts"] if here.parts.get(label) != there["parts"].get(label)]
    if changed:
        return [
            f"A fresh process has another version of {', '.join(changed[:8])}{', …' if changed[8:] else ''}. "
            "Restart the kernel, run the cells in order and export again; or mend the package by hand."
        ]
    return []


def _visit_helpers(digest: EnvDigest, modules: list[str]) -> list[tuple[str, str]]:
    """Add the attributes of helper modules that the code names, which must still be as their files make them."""
    done: list[tuple[str, str]] = []
    while True:
        named = ((module, word) for module in modules for word in digest.words.intersection(vars(sys.modules[module])))
        fresh = sorted(pair for pair in named if pair not in done and not pair[1].startswith("__"))
        if not fresh:
            return done
        done += fresh
        for module, word in fresh:
            digest.part(f"`{module}.{word}`", vars(sys.modules[module])[word])


def ask_fresh_process(folder: Path, request: dict[str, Any], variables: Mapping[str, str]) -> dict[str, Any]:
    """What `digest_package` gives in a process that sees only `folder`, vfnb and the installed libraries."""
    empty, answer = folder / "empty folder", folder / "answer.json"
    empty.mkdir()
    paths = [str(folder), *filter(is_installed_at, sys.path), str(Path(__file__).parents[2])]
    try:
        ended = subprocess.run(
            [sys.executable, "-P", "-m", __name__, str(answer)],
            input=json.dumps(request).encode(),
            capture_output=True,
            cwd=empty,
            env={**os.environ, **variables, "PYTHONPATH": os.pathsep.join(paths)},
            timeout=_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return {"error": f"it was still loading after {_SECONDS // 60} minutes."}
    if not answer.exists():
        return {"error": f"it ended with status {ended.returncode}. {ended.stderr.decode(errors='replace')[-300:]}"}
    return dict(json.loads(answer.read_text(encoding="utf-8")))


def digest_package(
    root: str, originals: dict[str, str], moved: dict[str, str], attributes: list[list[str]]
) -> dict[str, Any]:
    name = Path(root).name
    try:
        digest = EnvDigest(importlib.import_module(name).load(), originals, moved, [root])
        for module, word in attributes:
            digest.part(f"`{module}.{word}`", vars(importlib.import_module(f"{name}.{module}")).get(word))
    except Exception as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename.startswith(root)]
        place = "".join(f" ({Path(frame.filename).name}, line {frame.lineno})" for frame in frames[-1:])
        return {"error": one_line(f"{type(error).__name__}: {error}", 2000) + place}
    return {"parts": digest.parts, "tasks": digest.task_hashes}


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps(digest_package(**json.load(sys.stdin))), encoding="utf-8")
