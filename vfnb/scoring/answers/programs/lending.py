"""How the tests' own functions, classes and objects reach the code. It runs in the sandbox, in the tests' process.

What can be imported goes by name, and a plain class is copied. The rest is lent: it stays here, and the code may call
it and use its public attributes. `borrowing.py` makes the other side's version from each description.
"""

import builtins
import marshal
import sys

from vfnb.scoring.answers.programs.peer import ALWAYS, FORWARDED, OWN_MODULES, Function, Module, dunders
from vfnb.scoring.answers.programs.twins import CONTAINERS, NAMESPACES, is_in, plain_base

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from vfnb.scoring.answers.programs.stand_ins import Line

METHODS = FORWARDED | dunders("instancecheck subclasscheck")
READABLE = dunders("name qualname doc")
INTERNALS = ("frame", "code", "traceback", "cell")
"""These lead to the tests' variables and constants."""
ABSTRACT_MODULES = ("abc", "typing", "collections.abc")
NOT_COPIED = dunders("dict weakref slots annotations annotate annotate_func orig_bases parameters") | {"_abc_impl"}
VARIADIC, COROUTINE = 0x0C, 0x80
"""Flags of a code object."""


class Lender:
    """Describes the tests' objects, and knows which of them the code may use."""

    def __init__(self, line: "Line") -> None:
        self.line = line
        self.lent: set[int] = set()

    def check(self, action: str, arguments: "Any") -> None:
        """Raise unless the code may ask for this."""
        if action not in ("call", "step") or id(arguments[0]) not in self.lent:
            raise TypeError("the tests have not handed this over")
        if action == "step":
            return
        _, method, args, _ = arguments
        if type(method) is not str or method not in METHODS or type(args) is not tuple:
            raise TypeError("this cannot be done to an object of the tests'")
        if method in ("__getattr__", "__setattr__", "__delattr__"):
            name = args[0]
            if type(name) is not str or (name.startswith("_") and (method != "__getattr__" or name not in READABLE)):
                raise AttributeError("the private attributes of the tests' objects are out of reach")

    def introduce(self, value: "Any", out: "list[bytes]") -> None:
        kind = type(value)
        if is_in(CONTAINERS, kind) or is_in(NAMESPACES, kind) or issubclass(kind, BaseException):
            self.line.encode_instance(value, out)
        elif can_be_copied(kind):
            self.line.shared_classes.add(id(kind))
            self.line.encode_instance(value, out)
        elif issubclass(kind, type) and can_be_copied(value):
            self.copy_class(value, out)
        else:
            self.line.describe(value, self.description(value), out)

    def copy_class(self, kind: type, out: "list[bytes]") -> None:
        self.line.shared_classes.add(id(kind))
        bases = tuple(base for base in kind.__bases__ if base.__module__ not in ("abc", "typing"))
        members = {name: member for name, member in vars(kind).items() if name not in NOT_COPIED}
        members = {name: member for name, member in members.items() if type(member).__name__ != "member_descriptor"}
        fields = tuple(members.pop("__dataclass_fields__", ()))
        slots = vars(kind).get("__slots__")
        slots = tuple(slots) if isinstance(slots, (list, dict)) else slots
        # The members come second, since they may refer to the class.
        out.append(b"p0\n")
        self.line.describe(kind, ("class", kind.__module__, kind.__qualname__, bases, slots), out)
        self.line.encode_parts(b"d0\n", ("members", kind, tuple(members.items()), fields), out)

    def description(self, value: "Any") -> "tuple[Any, ...]":
        kind = type(value)
        if kind.__name__ in INTERNALS and kind.__module__ == "builtins":
            return ("result", object, ())
        path = importable_name(value)
        if path:
            return ("name", path)
        if kind in (staticmethod, classmethod):
            return ("result", kind, (value.__func__,))
        if kind is property:
            return ("result", kind, (value.fget, value.fset, value.fdel))
        if kind.__name__ == "_tuplegetter":
            return ("result", *value.__reduce__())
        if kind is Function and holds_nothing(value):
            return ("function", marshal.dumps(value.__code__), value.__defaults__, value.__name__, value.__doc__)
        self.lent.add(id(value))
        if kind is Function:
            is_async = bool(value.__code__.co_flags & COROUTINE)
            return ("callback", parameters(value), is_async, value.__name__, value.__doc__)
        methods = ALWAYS | {name for base in kind.__mro__ for name in METHODS.intersection(vars(base))}
        return ("proxy", str(kind.__module__), kind.__name__, tuple(sorted(methods)))


def can_be_copied(kind: type) -> bool:
    """Whether it is a class of the tests' whose instances hold nothing but attributes and plain data."""
    if issubclass(kind, BaseException):
        return not importable_name(kind)
    if kind.__module__ not in OWN_MODULES or type(kind).__name__ not in ("type", "ABCMeta"):
        return False
    others = [base for base in kind.__mro__[:-1] if base.__module__ not in (*OWN_MODULES, *ABSTRACT_MODULES)]
    return all(plain_base(base) is base or is_in(CONTAINERS, base) for base in others)


def importable_name(value: "Any") -> "str | None":
    """The dotted name of a module, or of a class or function that a module holds."""
    kind = type(value)
    if kind is Module:
        return None if value.__name__ in OWN_MODULES else str(value.__name__)
    if kind is Function and value.__globals__.get("__name__") in OWN_MODULES:
        return None
    if not (issubclass(kind, type) or kind in (Function, type(len), type(str.lower), type(str.__add__))):
        return None
    module, qualname = getattr(value, "__objclass__", value).__module__, value.__qualname__
    found = None if module in OWN_MODULES else sys.modules.get(module)
    for name in qualname.split("."):
        found = getattr(found, name, None)
    return f"{module}.{qualname}" if found is value else None


def holds_nothing(function: "Any") -> bool:
    """Whether it has no state and no constant to hide, so that it can run in the code's process, at full speed."""
    if function.__closure__ or function.__kwdefaults__ or vars(function):
        return False
    constants = list(function.__defaults__ or ())
    for instruction in __import__("dis").get_instructions(function):
        name, argument = instruction.opname, instruction.argval
        if name.endswith(("_CONST", "_SMALL_INT")):
            constants.append(argument)
        elif name.endswith("_GLOBAL") and (argument in function.__globals__ or argument not in vars(builtins)):
            return False
    return all(constant is None or (type(constant) in (bool, int) and constant in (0, 1)) for constant in constants)


def parameters(function: "Any") -> str:
    """Its own where they are all required, since code may count them."""
    code = function.__code__
    if function.__defaults__ or code.co_kwonlyargcount or code.co_flags & VARIADIC:
        return "*args, **named"
    return ", ".join(code.co_varnames[: code.co_argcount])
