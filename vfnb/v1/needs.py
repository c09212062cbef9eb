"""Finds, before a model is paid, what a package's code needs and will not get."""

import dis
import inspect
import itertools
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType
from typing import Any

from pydantic import BaseModel

from vfnb.support.fingerprint import use_of


def uses(function: Any, parameter: str) -> bool:
    """Whether it does more with the parameter than pass it on to the method that it overrides."""
    code = code_of(function)
    if code is None or parameter not in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]:
        return False
    steps = list(dis.get_instructions(code))
    # Newer Pythons load two names in one instruction.
    loads = [step.argval for step in steps if "LOAD_FAST" in step.opname]
    count = sum(names.count(parameter) if isinstance(names, tuple) else names == parameter for names in loads)
    passed_up = sum(step.opname.startswith("LOAD") and step.argval == code.co_name for step in steps)
    return parameter in code.co_cellvars or count > (passed_up if "super" in code.co_names else 0)


def code_of(function: Any) -> CodeType | None:
    code = getattr(inspect.unwrap(getattr(function, "__func__", function)), "__code__", None)
    return code if isinstance(code, CodeType) else None


def reached(kind: type, name: str) -> Iterator[Any]:
    """The method, and those that it overrides for as long as each calls `super()`."""
    for method in (vars(base)[name] for base in kind.__mro__ if name in vars(base)):
        yield method
        code = code_of(method)
        if code is None or name not in code.co_names:
            return


def own_functions(kind: type) -> Iterator[FunctionType]:
    """The methods that the author wrote, inherited ones included."""
    for base in kind.__mro__:
        if not base.__module__.startswith(("vfnb.", "typing", "builtins")):
            members = (inspect.unwrap(getattr(member, "__func__", member)) for member in vars(base).values())
            yield from (member for member in members if isinstance(member, FunctionType))


def words_in(functions: Iterable[FunctionType]) -> set[str]:
    """The globals and attributes that they name, and as `name=` the keywords that they pass."""
    codes, words = [function.__code__ for function in functions], set[str]()
    for code in codes:
        words.update(code.co_names)
        # A call's keywords are constants, in a tuple.
        words.update(f"{name}=" for names in code.co_consts if isinstance(names, tuple) for name in names)
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return words


def globals_read(functions: Iterable[FunctionType]) -> Iterator[Any]:
    for function in functions:
        scope = function.__globals__
        yield from (scope[name] for name in use_of(function.__code__).read if name in scope)


def called_bare(functions: Iterable[FunctionType]) -> Iterator[Any]:
    """The globals that they call with no arguments."""
    for function in functions:
        steps = (step for step in dis.get_instructions(function) if step.opname not in ("PRECALL", "PUSH_NULL"))
        for first, second in itertools.pairwise(steps):
            if (first.opname, second.opname, second.arg) == ("LOAD_GLOBAL", "CALL", 0):
                yield function.__globals__.get(first.argval)


def check_endpoints(values: Iterable[Any]) -> None:
    """Raise ConfigError if a judge among them, or in a config among them, has no endpoint or key."""
    for value in values:
        if hasattr(type(value), "__vfnb_check__"):
            value.__vfnb_check__()
        elif isinstance(value, BaseModel):
            check_endpoints(vars(value).values())
