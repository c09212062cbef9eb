"""A digest of what a function does: its code, and the helpers and values of the user's own that it reads.

File names and line numbers are left out, so that the digest survives a kernel restart and moving a cell.
Installed libraries count by name, and at full depth by version. A function's own counters and caches are part of its
digest, and `as_version` looks past them. Saved runs hold these, so a change to how they are made can refuse a resume.
"""

import bisect
import contextlib
import dis
import enum
import functools
import hashlib
import importlib.util
import inspect
import itertools
import re
import site
import sys
import sysconfig
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence, Set
from contextvars import ContextVar
from dataclasses import dataclass
from os.path import isdir
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple, TypeVar

from pydantic import BaseModel

from vfnb.support.concurrency import cells_run
from vfnb.support.jsonable import stable_repr

Key = TypeVar("Key")

_OUTER_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF")
_CONSTANT_LOADS = ("LOAD_CONST", "LOAD_SMALL_INT")
PADDING = frozenset({"EXTENDED_ARG", "NOP", "NOT_TAKEN", "PUSH_NULL"})
JUMPS = frozenset({*dis.hasjrel, *dis.hasjabs})
_IMPORTERS = ("__import__", "import_module")
_SCALARS = (str, bytes, int, float, complex, type(None), type(...))
_PLAIN = frozenset({*_SCALARS, bool, dict, list, tuple})
_TABLE_DEPTH = 8
# Locks, events, queues, counters and bars change as a run goes, and hold no setting.
_PLUMBING = frozenset({"_thread", "asyncio", "concurrent", "itertools", "logging", "queue", "threading", "tqdm"})
_COUNTED_BY_CODE = ("vfnb.scoring.graders", "vfnb.scoring.code", "vfnb.rollout.flows.bundled", "vfnb.envs")
# Every saved flow's digest names this module, so a move must not read as an edit to the flow.
_MODULE_IN_DIGESTS = {("vfnb", "Role"): "vfnb.agents.role"}
# Nor must an upgrade of vfnb read as an edit to every Toolset. Its judges do count by the release.
_RELEASE_IN_DIGESTS = "0.1.0"
_LIBRARY_ROOTS = tuple(
    str(Path(str(folder)) / "_")[:-1]
    for folder in (
        sysconfig.get_path("stdlib"),
        *site.getsitepackages(),
        site.getusersitepackages(),
        Path(__file__).parents[1],
    )
)

aliases: dict[str, str] = {}
"""The version that a digest stands for, where code was seen to change from the one to the other by itself."""


class Import(NamedTuple):
    """An import that a function makes as it runs."""

    module: str
    """With its leading dots, if it is relative."""
    names: tuple[str, ...] = ()


@dataclass(frozen=True)
class CodeUse:
    """The outer names that a code object reads and writes, and the modules that it imports."""

    read: tuple[str, ...]
    imported: tuple[Import, ...]
    assigned: frozenset[str]
    """The targets of its assignments that outlive a call: `global` and `nonlocal` names, `self.x` and `self.x.y`."""
    shape: str
    """Its own instructions, the same whether it was compiled in a cell or in a file."""


@functools.lru_cache(maxsize=4096)
def use_of(code: CodeType) -> CodeUse:
    """What a code object uses, together with those nested in it."""
    steps = [step for step in dis.get_instructions(code) if step.opname not in PADDING]
    nested = [use_of(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    read = [
        *(step.argval for step in steps if step.opname in _OUTER_LOADS),
        *(name for use in nested for name in use.read),
    ]
    return CodeUse(
        tuple(name for name in dict.fromkeys(read) if name not in code.co_cellvars),
        (*_imports(steps), *(name for use in nested for name in use.imported)),
        frozenset(_assigned(steps)).union(*(use.assigned for use in nested)).difference(code.co_cellvars),
        _shape(code, steps),
    )


def _assigned(steps: Sequence[dis.Instruction]) -> Iterator[str]:
    yield from (step.argval for step in steps if step.opname in ("STORE_GLOBAL", "STORE_DEREF"))
    for step, first, second, third in zip(steps, steps[1:], steps[2:], [*steps[3:], steps[0]], strict=False):
        # Newer Pythons load two names in one instruction.
        loaded = step.argval[-1] if "_FAST_" in step.opname and type(step.argval) is tuple else step.argval
        if loaded != "self" or "LOAD" not in step.opname:
            continue
        if first.opname == "STORE_ATTR":
            yield f"self.{first.argval}"
        elif first.opname == "COPY" and second.opname == "LOAD_ATTR":  # As in `self.calls += 1`.
            yield f"self.{second.argval}"
        elif second.opname == "STORE_ATTR" or (second.opname in _CONSTANT_LOADS and third.opname == "STORE_SUBSCR"):
            yield f"self.{first.argval}.{second.argval}"


def _imports(steps: Sequence[dis.Instruction]) -> Iterator[Import]:
    for first, second, step in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opname == "IMPORT_NAME":
            yield Import("." * first.argval + step.argval, second.argval or ())
        elif second.argval in _IMPORTERS and step.opname == "LOAD_CONST" and isinstance(step.argval, str):
            yield Import(step.argval)


def _shape(code: CodeType, steps: Sequence[dis.Instruction]) -> str:
    """A digest of the instructions. It looks past how `re.match(…)` compiles beside `import re`, and in a cell."""
    place = functools.partial(bisect.bisect_left, [step.offset for step in steps])

    def argument(step: dis.Instruction) -> object:
        return place(step.argval) if step.opcode in JUMPS else step.argval if step.opcode in dis.hasname else step.arg

    parts: list[object] = [(step.opname.replace("LOAD_METHOD", "LOAD_ATTR"), argument(step)) for step in steps]
    handlers = getattr(dis.Bytecode(code), "exception_entries", ())
    parts += [(place(entry.start), place(entry.end), place(entry.target)) for entry in handlers]
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


def enclosed(function: FunctionType) -> dict[str, Any]:
    """What its closure holds, by name."""
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            values[name] = cell.cell_contents
        except ValueError:
            continue
    return values


def reads_parameter(function: Callable[..., Any], name: str, *, besides_super: bool = False) -> bool:
    """False only where the code plainly never looks at it, or with `besides_super`, only hands it to `super()`."""
    code = getattr(_innermost(function), "__code__", None)
    if code is None or name not in code.co_varnames or name in code.co_cellvars:
        return True
    # Newer Pythons load two names in one instruction.
    loads = (step.argval for step in dis.get_instructions(code) if "FAST" in step.opname)
    reads = sum(name in (names if isinstance(names, tuple) else [names]) for names in loads)
    calls_super = "__class__" in code.co_freevars and code.co_name in code.co_names
    return reads > (1 if besides_super and calls_super else 0)


def may_await(function: Callable[..., Any]) -> bool:
    """False for a plain `def`. A lambda or a callable object may hand back what is to be awaited."""
    inner = _innermost(function)
    return not inspect.isroutine(inner) or inspect.iscoroutinefunction(inner) or inner.__name__ == "<lambda>"


def _innermost(function: Callable[..., Any]) -> Any:
    while isinstance(function, functools.partial):
        function = function.func
    return inspect.unwrap(function)


class Depth(enum.IntEnum):
    """How much of what a function reads goes into its digest."""

    CODE = 0
    CONSTANTS = 1
    """Also numbers, text and tuples."""
    EVERYTHING = 2


def fingerprint(function: Any, depth: Depth = Depth.EVERYTHING, *, owner: object = None) -> str:
    """The digest of a function. `owner` is an unbound method's `self`, of which only what the code names counts."""
    return walk(function, depth, owner=owner).digest


def walk(
    root: Any, depth: Depth, packages: Collection[str] = (), owner: object = None, ignored: tuple[type, ...] = ()
) -> "Walk":
    """A finished walk over all that `root` leads to. Its own package counts as the user's, as the `packages` do."""
    return Walk(depth, {_package(root), *packages}, ignored).over(root, owner)


def as_version(digest: str) -> str:
    """The digest that the code had before it changed its own counters, caches and logs."""
    return aliases.get(digest, digest)


def note_own_changes(before: Mapping[Key, str], after: Mapping[Key, str]) -> None:
    """Take what changed between these two sets of digests for the code's own doing, and so for no edit."""
    aliases.update({after[key]: as_version(before[key]) for key in after if before[key] != after[key]})


@contextlib.contextmanager
def own_changes(function: Any) -> Iterator[str]:
    """Gives the function's version, which stays the same if it changes in the block while no cell can run."""
    before, cells = fingerprint(function), cells_run()
    try:
        yield as_version(before)
    finally:
        if cells is not None and cells == cells_run():
            note_own_changes({"": before}, {"": fingerprint(function)})


def installed_packages(values: Iterable[Any]) -> set[str]:
    """Those of other authors that these functions and classes come from, and whose code their digests cover."""
    stranger = Walk(Depth.CODE)
    names = {_package(value) for value in values} - {"", "vfnb", *sys.stdlib_module_names}
    return {name for name in names if name in sys.modules and not stranger.is_own(sys.modules[name])}


def _package(value: Any) -> str:
    while isinstance(value, functools.partial):
        value = value.func
    package = (getattr(value, "__module__", None) or "").partition(".")[0]
    # A grader counts by its code. A judge counts by its settings, not by all of the machinery that it calls.
    return "" if package == "vfnb" and not isinstance(value, FunctionType) else package


def _own_modules(statement: Import, function: FunctionType, packages: Collection[str]) -> list[ModuleType]:
    """What a function imports as it runs, if it is the user's or in one of these packages."""
    try:
        name = importlib.util.resolve_name(statement.module, function.__globals__.get("__package__"))
        top = name.partition(".")[0]
        spec = importlib.util.find_spec(top)
        place = spec and (spec.origin or next(iter(spec.submodule_search_locations or ()), None))
        if top not in packages and (not place or place in ("built-in", "frozen") or place.startswith(_LIBRARY_ROOTS)):
            return []
        # As the statement itself does, this imports any of the names that are submodules. `import a.b` binds `a`.
        return [__import__(name, fromlist=statement.names), sys.modules[name]]
    except Exception:
        return []


class Walk:
    """A walk over code and all the values that it reads, which hashes what it meets. An export's check extends it.

    Names that hold an instance of an `ignored` class are passed over.
    """

    max_nesting = 60

    def __init__(self, depth: Depth, packages: Collection[str] = (), ignored: tuple[type, ...] = ()) -> None:
        self._ignored = ignored
        self.functions: list[FunctionType] = []
        self.depth = depth
        self.packages = packages
        self.hasher = hashlib.sha256()
        self.words: set[str] = set()
        self.imported: set[str] = set()
        self.namespaces: list[Mapping[str, Any]] = []
        self.seen: dict[int, tuple[object, object]] = {}
        self._nesting = 0

    @property
    def digest(self) -> str:
        return self.hasher.hexdigest()[:16]

    def over(self, function: Any, owner: object) -> "Walk":
        if owner is not None:
            self.namespaces += [vars(base) for base in type(owner).__mro__ if self.is_own(base)]
            self.namespaces.append({name: value for name, value in vars(owner).items() if name != "data"})
        self.visit(function)
        self.visit_namespaces()
        return self

    def write(self, *parts: object) -> None:
        self.hasher.update(ascii(parts).encode())

    def is_own(self, value: Any) -> bool:
        """Whether a function, class or module is the user's, or in one of the packages."""
        name = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None) or "__main__"
        package = name.partition(".")[0]
        if package == "vfnb":
            return "vfnb" in self.packages and name.startswith(_COUNTED_BY_CODE)
        if package == "__main__" or package in self.packages:
            return package != "builtins"
        members = getattr(sys.modules.get(name), "__dict__", {})
        # A folder without an __init__.py is a package with no file.
        file = members.get("__file__") or next((path for path in members.get("__path__", ()) if isdir(path)), None)
        return not file.startswith(_LIBRARY_ROOTS) if file else name not in sys.modules

    def visit_namespaces(self) -> None:
        """Modules and `self` count only by the attributes that the code names, which may name more in turn."""
        done: set[tuple[int, str]] = set()
        while fresh := [
            (position, word)
            for position, namespace in enumerate(self.namespaces)
            for word in sorted(self.words.intersection(namespace))
            if (position, word) not in done and not word.startswith("__")
        ]:
            done.update(fresh)
            for position, word in fresh:
                self.visit_named(word, self.namespaces[position][word])

    def visit_named(self, name: str, value: Any) -> None:
        if isinstance(value, self._ignored):
            return
        is_code = callable(value) or isinstance(value, ModuleType | property | classmethod)
        is_constant = isinstance(value, (*_SCALARS, tuple, frozenset, re.Pattern))
        if self.depth >= (Depth.CODE if is_code else Depth.CONSTANTS if is_constant else Depth.EVERYTHING):
            self.write(name)
            self.visit(value)

    def visit(self, value: Any) -> None:
        if type(value) in _SCALARS or type(value) is bool:
            self.write(hex(value) if type(value) is int else value)
        elif id(value) in self.seen:
            self.write("again", self.seen[id(value)][0])
        elif type(value) in (dict, list) and self._nesting < _TABLE_DEPTH and self._write_table(value):
            pass
        elif self._nesting < self.max_nesting:
            # Equal immutable values may or may not be one object, which must not show in the digest.
            if not isinstance(value, tuple | frozenset | CodeType):
                self.seen[id(value)] = (self.next_mark(), value)
            self._nesting += 1
            try:
                self.visit_by_kind(value)
            except Exception:
                self.visit_unreadable(value)
            self._nesting -= 1

    def _write_table(self, value: Any) -> bool:
        """Write plain data as a visit would, from what an earlier one wrote. Returns whether it could."""
        tables = _tables.get()
        if tables is None or isinstance(self, _TableWalk):
            return False
        if id(value) not in tables:
            tables[id(value)] = _TableWalk(value)
        table = tables[id(value)]
        if not table.is_plain or not self.seen.keys().isdisjoint(table.seen):
            return False
        self.hasher.update(table.written)
        self.seen |= {key: (mark, held) for mark, (key, (_, held)) in enumerate(table.seen.items(), len(self.seen))}
        return True

    def next_mark(self) -> object:
        """What stands for the next object in the digest, if it is met again."""
        return len(self.seen)

    def visit_unreadable(self, value: Any) -> None:
        self.write(type(value).__qualname__, stable_repr(value))

    def visit_all(self, values: Iterable[Any]) -> None:
        for value in values:
            self.visit(value)
        self.write("end")

    def visit_by_kind(self, value: Any) -> None:
        if isinstance(value, CodeType):
            self.visit_code(value)
        elif isinstance(value, FunctionType):
            self.visit_function(value)
        elif isinstance(value, BuiltinFunctionType):
            self.write(value.__qualname__)
            if not isinstance(value.__self__, ModuleType):
                self.visit(value.__self__)
        elif isinstance(value, ModuleType | type) and not self.is_own(value):
            self._write_library_name(value)
        elif isinstance(value, ModuleType):
            self.namespaces.append(vars(value))
        elif isinstance(value, type):
            self.visit_class(value)
        elif isinstance(value, MethodType):
            self.visit_all([value.__func__, value.__self__])
        elif isinstance(value, functools.partial):
            self.visit_all([value.func, value.args, value.keywords])
        elif isinstance(value, property):
            self.visit(value.fget)
        elif isinstance(value, functools.cached_property):
            self.visit(value.func)
        elif isinstance(value, staticmethod | classmethod) or "__wrapped__" in getattr(value, "__dict__", ()):
            self.visit(value.__wrapped__)
        else:
            self._visit_data(value)

    def visit_code(self, code: CodeType) -> None:
        self.words.update(code.co_names, (constant for constant in code.co_consts if isinstance(constant, str)))
        arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        self.write(use_of(code).shape, arguments)
        self.visit_all(code.co_consts)

    def visit_function(self, function: FunctionType) -> None:
        held = enclosed(function)
        if not self.is_own(function):
            self._write_library_name(function)
            # A library's decorator or factory may hold the user's function and settings.
            self.visit_all(value for value in held.values() if isinstance(value, (*_SCALARS, FunctionType)))
            return
        self.visit_all([function.__code__, function.__defaults__, function.__kwdefaults__])
        self.functions.append(function)
        use = use_of(function.__code__)
        modules = [module for item in use.imported for module in _own_modules(item, function, self.packages)]
        self.imported.update(module.__name__ for module in modules)
        self.visit_all(modules)
        for name in use.read:
            scope = held if name in function.__code__.co_freevars else function.__globals__
            if name in scope:
                self.visit_named(name, scope[name])
        # Such as the overloads of a `singledispatch`.
        for name, value in list(vars(function).items()):
            if not name.startswith("_"):
                self.visit_named(name, value)

    def visit_class(self, kind: type) -> None:
        self.visit_all(kind.__bases__)
        if issubclass(kind, BaseModel):
            # Fields that only a library's base class declares count as that class does.
            libraries = (base for base in kind.__mro__ if not self.is_own(base))
            theirs = {name for base in libraries for name in getattr(base, "__pydantic_fields__", ())}
            theirs -= inspect.get_annotations(kind).keys()
            self.write({name: _field_text(field) for name, field in kind.model_fields.items() if name not in theirs})
        for name, member in sorted(vars(kind).items()):
            if isinstance(member, FunctionType) or not name.startswith(("__", "_abc_")):
                self.visit_named(name, member)

    def _write_library_name(self, value: Any) -> None:
        module = value.__name__ if isinstance(value, ModuleType) else value.__module__
        package, name = module.partition(".")[0], getattr(value, "__qualname__", module)
        self.write(package, name)
        if self.depth == Depth.EVERYTHING:
            release = str(getattr(sys.modules.get(package), "__dict__", {}).get("__version__"))
            is_pinned = package == "vfnb" and not module.startswith("vfnb.scoring")
            self.write(_MODULE_IN_DIGESTS.get((package, name), module), _RELEASE_IN_DIGESTS if is_pinned else release)

    def _visit_data(self, value: Any) -> None:
        kind = type(value)
        if kind not in (dict, list, tuple):
            self.visit(kind)
        if kind.__module__.partition(".")[0] in _PLUMBING:
            return
        if isinstance(value, dict):
            self.visit_all(itertools.chain.from_iterable(list(value.items())))
            if isinstance(value, defaultdict):
                self.visit(value.default_factory)
        elif isinstance(value, Set):
            self.visit_all(sorted(value, key=stable_repr))
        elif isinstance(value, list | tuple):
            self.visit_all(list(value))
        elif isinstance(value, re.Pattern):
            self.write(value.pattern, value.flags)
        elif hasattr(kind, "__vfnb_fingerprint__"):
            self.visit(value.__vfnb_fingerprint__())
        elif self.depth == Depth.EVERYTHING:
            self._visit_object(value, kind)

    def _visit_object(self, value: Any, kind: type) -> None:
        if isinstance(value, enum.Enum):
            self.visit_all([value.name, value.value])
        elif isinstance(value, BaseModel):
            self.visit_all([value.__dict__, value.__pydantic_extra__])
        # A compiled class may name a module that is none, as `regex.Pattern` does, and so pass for the user's.
        elif self.is_own(kind) and (hasattr(value, "__dict__") or hasattr(kind, "__slots__")):
            names = [name for base in kind.__mro__ for name in vars(base).get("__slots__", ()) if name[:2] != "__"]
            slots = (getattr(value, name, None) for name in names)
            self.visit_all([getattr(value, "__dict__", None), *slots])
        elif isinstance(getattr(value, "_fingerprint", None), str):
            self.write(value._fingerprint)  # A `datasets.Dataset` keeps its own digest, and may not fit in memory.
        elif hasattr(kind, "to_csv"):
            self.write(value.to_csv())
        elif hasattr(kind, "tolist"):
            self.visit(value.tolist())
        elif isinstance(value, Mapping | Sequence) and not isinstance(value, str | range):
            self.visit(dict(value) if isinstance(value, Mapping) else list(value))
        else:
            attributes = getattr(value, "__dict__", {})
            settings = {name: item for name, item in attributes.items() if name[0] != "_" and _is_setting(item)}
            is_client = isinstance(getattr(kind, "base_url", None), property)
            self.write(stable_repr(value), str(value.base_url) if is_client else "")
            self.visit(settings)


class _TableWalk(Walk):
    """What a walk writes of one list or dict. That is the same in any walk if it holds only plain data."""

    max_nesting = Walk.max_nesting - _TABLE_DEPTH

    def __init__(self, table: object) -> None:
        super().__init__(Depth.EVERYTHING)
        self._table, self.written, self.is_plain = table, bytearray(), True
        self.visit(table)

    def write(self, *parts: object) -> None:
        self.written += ascii(parts).encode()

    def visit(self, value: Any) -> None:
        is_usual = type(value) in _PLAIN and id(value) not in self.seen and self._nesting < self.max_nesting
        self.is_plain = self.is_plain and is_usual
        if self.is_plain:
            super().visit(value)


_tables: ContextVar[dict[int, _TableWalk] | None] = ContextVar("tables", default=None)


@contextlib.contextmanager
def walking_tables_once() -> Iterator[None]:
    """For digests that are taken at one moment, of many tools that may all read one large table."""
    token = _tables.set({})
    try:
        yield
    finally:
        _tables.reset(token)


def _field_text(field: Any) -> str:
    """A set's order differs from one process to the next."""
    text, default = stable_repr(field), field.default
    return text.replace(repr(default), repr(sorted(map(stable_repr, default)))) if isinstance(default, Set) else text


def _is_setting(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(isinstance(item, _SCALARS) for item in value)
    return isinstance(value, (*_SCALARS, FunctionType))


class Code(NamedTuple):
    """A function, with its `self` if it is an unbound method."""

    function: Any
    owner: object = None

    def digest(self, depth: Depth = Depth.EVERYTHING) -> str:
        return fingerprint(self.function, depth, owner=self.owner)


class NamedValues(Walk):
    """A walk that does not enter data, and collects by name all that some code reads."""

    def __init__(self, code: Code) -> None:
        super().__init__(Depth.CODE, {_package(code.function)})
        self.values: defaultdict[str, list[Any]] = defaultdict(list)
        self.over(*code)
        self.assigned = {name.removeprefix("self.") for one in self.functions for name in use_of(one.__code__).assigned}

    def visit_named(self, name: str, value: Any) -> None:
        if isinstance(value, FunctionType):
            self.values[name] += value.__code__, value.__defaults__
        elif not (callable(value) or isinstance(value, ModuleType | property | classmethod)):
            self.values[name].append(value)
        super().visit_named(name, value)

    def visit_by_kind(self, value: Any) -> None:
        super().visit_by_kind(value)
        if not isinstance(value, FunctionType | ModuleType | type) and self.is_own(type(value)):
            for name, item in list(getattr(value, "__dict__", {}).items()):
                self.visit_named(name, item)
