"""What a function's bytecode reads from outside, imports, and writes to."""

import bisect
import dis
import functools
import hashlib
import inspect
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any, NamedTuple

NamePath = tuple[Hashable, ...]
"""A name, then the attributes and constant keys after it, as in `stats["calls"]` or `self.calls`."""

_OUTER_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
PADDING = frozenset({"EXTENDED_ARG", "NOP", "NOT_TAKEN", "PUSH_NULL"})
JUMPS = frozenset({*dis.hasjrel, *dis.hasjabs})
_NAMED = frozenset(dis.hasname)
_IMPORTERS = ("__import__", "import_module")
_GROWING_METHODS = frozenset({"add", "append", "appendleft", "extend", "setdefault"})


class Import(NamedTuple):
    module: str
    """With its leading dots, if it is relative."""
    names: tuple[str, ...] = ()


@dataclass(frozen=True)
class CodeUse:
    read: tuple[str, ...]
    imported: tuple[Import, ...]
    assigned: frozenset[NamePath]
    filled: frozenset[NamePath]
    """Containers that it adds to, or stores in under a key that varies: logs and caches."""
    shape: str
    """Its own instructions, the same whether it was compiled in a cell or in a file."""


@functools.lru_cache(maxsize=4096)
def use_of(code: CodeType) -> CodeUse:
    """For a code object together with those nested in it."""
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
    """`re.match(…)` compiles one way beside `import re`, and another in a cell, whose statements compile apart."""
    steps = [step for step in steps if step.opname not in PADDING]
    place = functools.partial(bisect.bisect_left, [step.offset for step in steps])

    def argument(step: dis.Instruction) -> object:
        return place(step.argval) if step.opcode in JUMPS else step.argval if step.opcode in _NAMED else step.arg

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


def slot_names(kind: type) -> list[str]:
    return [name for base in kind.__mro__ for name in vars(base).get("__slots__", ()) if name[:2] != "__"]


def reads_parameter(function: Callable[..., Any], name: str) -> bool:
    """False only where the code plainly never looks at it."""
    code = getattr(_innermost(function), "__code__", None)
    if code is None or name not in code.co_varnames or name in code.co_cellvars:
        return True
    # Newer Pythons load two names in one instruction.
    loads = (step.argval for step in dis.get_instructions(code) if "FAST" in step.opname)
    return any(name in (names if isinstance(names, tuple) else [names]) for names in loads)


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
