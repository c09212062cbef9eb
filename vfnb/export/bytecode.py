"""Tells whether two pieces of compiled code are the same, and which outer names a statement uses."""

import __future__

import ast
import bisect
import dis
import hashlib
import re
import warnings
from collections.abc import Iterator
from types import CodeType
from typing import Any

from vfnb.support.fingerprint import JUMPS, PADDING

POSTPONED_ANNOTATIONS = __future__.annotations.compiler_flag

# `re.match(…)` compiles one way in a file that imports `re`, and another in a cell, whose statements compile apart.
_SAME_AS = {"LOAD_METHOD": "LOAD_ATTR"}
# A class's body stores where it was written.
_PLACE_NAMES = ("__qualname__", "__firstlineno__")


def compiled(tree: ast.Module, flags: int = 0) -> CodeType:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        flags |= ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        code: CodeType = compile(ast.fix_missing_locations(tree), "<export>", "exec", flags, dont_inherit=True)
        return code


def parsed(text: str) -> ast.Module:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return ast.parse(text)


def codes_in(code: CodeType) -> Iterator[CodeType]:
    """It, and all that are nested in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes_in(constant)


def code_digest(code: CodeType) -> str:
    """Equal for the same text, wherever it was compiled. It leaves out the docstring, defaults and decorators."""
    steps = [step for step in dis.get_instructions(code) if step.opname not in PADDING]
    offsets = [step.offset for step in steps]
    parts: list[object] = [code.co_varnames, code.co_freevars, code.co_argcount, code.co_kwonlyargcount]
    for step, following in zip(steps, [*steps[1:], steps[-1]], strict=True):
        if step.opcode in JUMPS:
            parts.append((step.opname, bisect.bisect_left(offsets, step.argval)))
        elif following.opname != "STORE_NAME" or following.argval not in _PLACE_NAMES:
            argument = code.co_consts[step.arg or 0] if step.opcode in dis.hasconst else step.argval
            parts.append((_SAME_AS.get(step.opname, step.opname), _constant(argument)))
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:20]


def _constant(value: Any) -> object:
    if isinstance(value, CodeType):
        return code_digest(value)
    if isinstance(value, frozenset):
        return sorted(map(ascii, value))
    return hex(value) if type(value) is int else value


def global_names(code: CodeType) -> list[str]:
    """The globals that a function reads or rebinds, nested code included."""
    steps = (step for inner in codes_in(code) for step in dis.get_instructions(inner))
    names = [step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_FROM_DICT_OR_GLOBALS")]
    return list(dict.fromkeys([*names, *(name for inner in codes_in(code) for name in _loaded_outright(inner))]))


def outer_names(text: str) -> tuple[list[str], list[str]]:
    """The globals that statements need when they run, and those that only their functions and type hints need."""
    tree = parsed(text)
    code = compiled(tree)
    early = [name for inner in codes_in(code) for name in _loaded_outright(inner)]
    late = [name for name in (*global_names(code), *_names_in_text(tree)) if name not in early]
    return list(dict.fromkeys(early)), list(dict.fromkeys(late))


def _loaded_outright(code: CodeType) -> Iterator[str]:
    own = {"__name__", "__annotations__", "__conditional_annotations__"}
    for step in dis.get_instructions(code):
        if step.opname == "STORE_NAME":
            own.add(step.argval)
        elif step.opname == "LOAD_NAME" and step.argval not in own:
            yield step.argval


def _names_in_text(tree: ast.Module) -> Iterator[str]:
    """In quoted type hints, and after the @ of a pandas query."""
    for node in ast.walk(tree):
        hint = getattr(node, "annotation", None) or getattr(node, "returns", None)
        for part in ast.walk(hint) if hint else ():
            if (
                isinstance(part, ast.Constant)
                and isinstance(part.value, str)
                and "Literal" not in ast.dump(hint or part)
            ):
                yield from _identifiers(part.value, "")
        if isinstance(node, ast.Call) and getattr(node.func, "attr", "") in ("query", "eval") and node.args:
            yield from _identifiers(ast.unparse(node.args[0]), "@")


def _identifiers(text: str, mark: str) -> list[str]:
    return re.findall(rf"(?<![\w.]){mark}([^\W\d]\w*)", text)
