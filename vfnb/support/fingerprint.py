"""A digest of what a function does: its code, and the helpers and values of the user's own that it reads.

File names and line numbers are left out, so that the digest survives a kernel restart and moving a cell.
Installed libraries count by name, and at full depth by version. What the function itself writes to is left out; see
`scratch_places`. Saved runs hold these digests, so a change to how they are made can get a resume refused.
"""

import bisect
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
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from os.path import isdir
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from pydantic import BaseModel

from vfnb.support.jsonable import stable_repr

NamePath = tuple[Hashable, ...]
"""A name, then the attributes and constant keys after it, as in `stats["calls"]` or `self.calls`."""

_OUTER_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
PADDING = frozenset({"EXTENDED_ARG", "NOP", "NOT_TAKEN", "PUSH_NULL"})
JUMPS = frozenset({*dis.hasjrel, *dis.hasjabs})
_IMPORTERS = ("__import__", "import_module")
_GROWING_METHODS = frozenset({"add", "append", "appendleft", "extend", "setdefault"})


Place = tuple[int, Hashable]
"""The id of a dict, list or closure cell, and a key in it."""

_SCALARS = (str, bytes, int, float, complex, type(None), type(...))
# Locks, events, queues, counters and bars change as a run goes, and hold no setting.
_PLUMBING = frozenset({"_thread", "asyncio", "concurrent", "itertools", "logging", "queue", "threading", "tqdm"})
_COUNTED_BY_CODE = ("vfnb.scoring.graders", "vfnb.scoring.code", "vfnb.rollout.flows.bundled", "vfnb.envs")
# Every saved flow's digest names this module, so a move must not read as an edit to the flow.
_MODULE_IN_DIGESTS = {("vfnb", "Role"): "vfnb.agents.role"}
_LIBRARY_ROOTS = tuple(
    str(Path(str(folder)) / "_")[:-1]
    for folder in (
        sysconfig.get_path("stdlib"),
        *site.getsitepackages(),
        site.getusersitepackages(),
        Path(__file__).parents[1],
    )
)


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
    assigned: frozenset[NamePath]
    filled: frozenset[NamePath]
    """Containers that it adds to, or stores in under a key that varies: logs and caches."""
    shape: str
    """Its own instructions, the same whether it was compiled in a cell or in a file."""


@functools.lru_cache(maxsize=4096)
def use_of(code: CodeType) -> CodeUse:
    """What a code object uses, together with those nested in it."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    nested = [use_of(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    writes = list(_writes(list(_one_load_each(steps))))
    assigned = {path for path, is_filled in writes if not is_filled}.union(*(use.assigned for use in nested))
    filled = {path for path, is_filled in writes if is_filled}.union(*(use.filled for use in nested))
    read = [
        *(step.argval for step in steps if step.opname in _OUTER_LOADS),
        *(name for use in nested for name in use.read),
    ]
    local = set(code.co_cellvars) - {"self"}
    return CodeUse(
        tuple(name for name in dict.fromkeys(read) if name not in code.co_cellvars),
        (*_imports(steps), *(name for use in nested for name in use.imported)),
        frozenset(path for path in assigned if path[0] not in local),
        frozenset(path for path in filled if path[0] not in local),
        _shape(code, steps),
    )


def _imports(steps: Sequence[dis.Instruction]) -> Iterator[Import]:
    steps = [step for step in steps if step.opname not in PADDING]
    for first, second, step in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opname == "IMPORT_NAME":
            yield Import("." * first.argval + step.argval, second.argval or ())
        elif second.argval in _IMPORTERS and step.opname == "LOAD_CONST" and isinstance(step.argval, str):
            yield Import(step.argval)


def _shape(code: CodeType, steps: Sequence[dis.Instruction]) -> str:
    """A digest of the instructions. It looks past how `re.match(…)` compiles beside `import re`, and in a cell."""
    steps = [step for step in steps if step.opname not in PADDING]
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


def _one_load_each(steps: Sequence[dis.Instruction]) -> Iterator[dis.Instruction]:
    """Python 3.13 joins two steps on local names into one, and the second loses its place in the source."""
    for step, following in zip(steps, [*steps[1:], steps[-1]], strict=True):
        if "_FAST_" in step.opname and "_LOAD_FAST" in step.opname:
            first, second = step.argval
            yield step._replace(argval=first)
            yield step._replace(opname="LOAD_FAST", argval=second, positions=following.positions)
        else:
            yield step


def _writes(steps: Sequence[dis.Instruction]) -> Iterator[tuple[NamePath, bool]]:
    for position, step in enumerate(steps):
        if step.opname in ("STORE_GLOBAL", "STORE_DEREF") and step.argval != "self":
            yield (step.argval,), False
        elif step.opname in _ATTRIBUTE_LOADS and step.argval in _GROWING_METHODS:
            if path := _target(steps, position)[0]:
                yield path, True
        elif step.opname in ("STORE_ATTR", "STORE_SUBSCR"):
            path, is_exact = _target(steps, position)
            if path:
                yield (*path, step.argval) if is_exact and step.opname == "STORE_ATTR" else path, not is_exact


def _target(steps: Sequence[dis.Instruction], position: int) -> tuple[NamePath, bool]:
    """The path that the expression at `position` starts with, and whether no varying key follows it.

    The parts of `a.b["c"]` all start at the same place in the source, which is how its root is found.
    """
    start = _start(steps[position])
    roots = (at for at in range(position - 1, -1, -1) if _start(steps[at]) == start and _root_name(steps[at]))
    root = next(roots, None) if start[1] is not None else None
    if root is None:
        return (), False
    path: list[Hashable] = [_root_name(steps[root])]
    at = root + 1
    while at < position:
        step, following = steps[at], steps[at + 1]
        if step.opname in _ATTRIBUTE_LOADS or (
            step.opname in ("LOAD_CONST", "LOAD_SMALL_INT") and _start(following) == start
        ):
            path.append(step.argval)
        elif step.opname == "COPY":
            break  # What follows is the right-hand side of `+=`.
        elif _start(step) != start:
            return tuple(path), False
        at += 1
    return tuple(path), True


def _root_name(step: dis.Instruction) -> str | None:
    is_self = step.opname.startswith("LOAD_FAST") and step.argval == "self"
    return step.argval if is_self or step.opname in _OUTER_LOADS else None


def _start(step: dis.Instruction) -> tuple[int | None, int | None]:
    return (step.positions.lineno, step.positions.col_offset) if step.positions else (None, None)


def scratch_places(functions: Iterable[FunctionType], instances: Iterable[object]) -> set[Place]:
    """Where these functions write: among their globals, in their closures, and on those `instances` that are `self`."""
    places: set[Place | None] = set()
    instances = list(instances)
    for function in functions:
        use = use_of(function.__code__)
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        for path in use.assigned | use.filled:
            is_filled, root = path not in use.assigned, str(path[0])
            if root == "self":
                owners = (item for item in instances if _is_method(function, type(item)))
                places.update(
                    _follow(getattr(item, "__dict__", {}), path[1:], is_filled) for item in owners if path[1:]
                )
            elif root in cells:
                holder = {root: cells[root].cell_contents} if "empty>" not in repr(cells[root]) else {}
                place = _follow(holder, path, is_filled)
                places.add((id(cells[root]), root) if place and not path[1:] else place)
            else:
                places.add(_follow(function.__globals__, path, is_filled))
    return {place for place in places if place}


def _is_method(function: FunctionType, kind: type) -> bool:
    return any(function.__qualname__.startswith(f"{base.__qualname__}.") for base in kind.__mro__)


def _follow(holder: Any, path: NamePath, is_filled: bool) -> Place | None:
    try:
        for step in path[:-1]:
            value = holder[step]
            holder = value if isinstance(value, dict | list) else vars(value)
        # `numpy.add` fills nothing.
        if is_filled and not isinstance(holder[path[-1]], dict | list | set | deque):
            return None
    except (LookupError, TypeError):
        return None
    return id(holder), path[-1]


class Depth(enum.IntEnum):
    """How much of what a function reads goes into its digest."""

    CODE = 0
    CONSTANTS = 1
    """Also numbers, text and tuples."""
    EVERYTHING = 2


def fingerprint(function: Any, depth: Depth = Depth.EVERYTHING, *, owner: object = None) -> str:
    """The digest of a function. `owner` is an unbound method's `self`, of which only what the code names counts."""
    return walk(function, depth, owner=owner).hasher.hexdigest()[:16]


def walk(root: Any, depth: Depth, packages: Collection[str] = (), owner: object = None) -> "Walk":
    """A finished walk over all that `root` leads to. Its own package counts as the user's, as the `packages` do."""
    packages = {_package(root), *packages}
    # The first walk follows only the methods that are called, so that a setter or a constructor marks no scratch.
    survey = Walk(Depth.EVERYTHING, packages, None).over(root, owner)
    return Walk(depth, packages, scratch_places(survey.functions, survey.instances)).over(root, owner)


def installed_packages(values: Iterable[Any]) -> set[str]:
    """Those of other authors that these functions and classes come from, and whose code their digests cover."""
    stranger = Walk(Depth.CODE, (), None)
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

    `scratch` has the places that the code writes to, which are left out. With None, the walk is a survey: it hashes
    nothing, and finds the functions and instances from which those places are worked out.
    """

    max_nesting = 60

    def __init__(self, depth: Depth, packages: Collection[str], scratch: set[Place] | None) -> None:
        self.is_survey = scratch is None
        self.scratch = scratch or set()
        self.functions: list[FunctionType] = []
        self.instances: list[object] = []
        self.depth = depth
        self.packages = packages
        self.hasher = hashlib.sha256()
        self.words: set[str] = set()
        self.imported: set[str] = set()
        self.namespaces: list[Mapping[str, Any]] = []
        self.seen: dict[int, tuple[object, object]] = {}
        self._nesting = 0

    def over(self, function: Any, owner: object) -> "Walk":
        if owner is not None:
            self.instances.append(owner)
            self.namespaces += [vars(base) for base in type(owner).__mro__ if self.is_own(base)]
            self.namespaces.append({name: value for name, value in self.settled(vars(owner)) if name != "data"})
        self.visit(function)
        self.visit_namespaces()
        return self

    def settled(self, holder: Mapping[Any, Any] | list[Any] | tuple[Any, ...]) -> list[tuple[Any, Any]]:
        """Its keys and values, without the function's own scratch."""
        items = list(holder.items() if isinstance(holder, Mapping) else enumerate(holder))
        return [item for item in items if (id(holder), item[0]) not in self.scratch] if self.scratch else items

    def write(self, *parts: object) -> None:
        if not self.is_survey:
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
                if (id(self.namespaces[position]), word) not in self.scratch:
                    self.visit_named(word, self.namespaces[position][word])

    def visit_named(self, name: str, value: Any) -> None:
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
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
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
            scope, holder = (held, cells[name]) if name in cells else (function.__globals__, function.__globals__)
            if name in scope and (id(holder), name) not in self.scratch:
                self.visit_named(name, scope[name])

    def visit_class(self, kind: type) -> None:
        self.visit_all(kind.__bases__)
        if self.is_survey:
            self.namespaces.append(vars(kind))
            self.visit(vars(kind).get("__call__"))
            return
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
        # A change at a lower depth gets a resume refused, which upgrading a library, vfnb included, must not.
        if self.depth == Depth.EVERYTHING:
            self.write(
                _MODULE_IN_DIGESTS.get((package, name), module),
                str(getattr(sys.modules.get(package), "__dict__", {}).get("__version__")),
            )

    def _visit_data(self, value: Any) -> None:
        kind = type(value)
        if kind not in (dict, list, tuple):
            self.visit(kind)
        if kind.__module__.partition(".")[0] in _PLUMBING:
            return
        if isinstance(value, dict):
            self.visit_all(itertools.chain.from_iterable(self.settled(value)))
        elif isinstance(value, Set):
            self.visit_all(sorted(value, key=stable_repr))
        elif isinstance(value, list | tuple):
            self.visit_all(item for _, item in self.settled(value))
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
        elif self.is_own(kind):
            self.instances.append(value)
            names = [name for base in kind.__mro__ for name in vars(base).get("__slots__", ()) if name[:2] != "__"]
            slots = (getattr(value, name, None) for name in names)
            self.visit_all([getattr(value, "__dict__", None), *slots])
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


def _field_text(field: Any) -> str:
    """A set's order differs from one process to the next."""
    text, default = stable_repr(field), field.default
    return text.replace(repr(default), repr(sorted(map(stable_repr, default)))) if isinstance(default, Set) else text


def _is_setting(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(isinstance(item, _SCALARS) for item in value)
    return isinstance(value, (*_SCALARS, FunctionType))
