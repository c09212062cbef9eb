"""The tests' side, in the sandbox: classes and objects that stand in for the reply's.

An operator would show the reply what the tests expect, and let it answer "equal". So one that has the tests' own data
on its other side is decided by the plain value that the object holds, which the reply gives without seeing that data.
An object that the tests made themselves, from a class that they named, gets every operator but a comparison unchecked.
"""

import _operator
import sys

from vfnb.scoring.answers.programs.peer import (
    ALWAYS,
    COMBINING,
    COMPARING,
    FORWARDED,
    OPEN,
    Peer,
    apparent_class,
    dunders,
    is_in_stdlib,
    loaded_class,
    locate,
    summary,
)
from vfnb.scoring.answers.programs.twins import MUTABLE, is_standard, plain_base

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, BinaryIO

    from vfnb.scoring.answers.programs.checker import Referee
    from vfnb.scoring.answers.programs.surroundings import Surroundings

UNUSUAL = (SystemExit, KeyboardInterrupt, ImportError)
"""With these the code could end or skip the tests, so it can raise them only at tests that name them."""


class StandIn(type):
    """The class of the classes that stand in."""

    line: "Line"

    def __new__(cls, name: str, *_: "Any", **__: "Any") -> "Any":
        StandIn.line.referee.end("broken", f"their class {name} extends one of the code's, in another process")

    def __bool__(cls) -> bool:
        return True


def forwarder(name: str) -> "Any":
    def method(self: "Any", /, *args: "Any", **named: "Any") -> "Any":
        return StandIn.line.operate(self, name, args, named)

    return method


def attribute(name: str) -> property:
    return property(lambda self: StandIn.line.operate(self, "__getattr__", (name,), {}))


def bind(function: "Any", instance: "Any", owner: "Any" = None) -> "Any":
    """Makes a method of a function of the code's. Its own `__get__` would be shown the tests' class."""
    return function if instance is None else __import__("types").MethodType(function, instance)


def is_stand_in(value: "Any") -> bool:
    return type(type(value)) is StandIn


def is_number(value: "Any") -> bool:
    return type(value) in (int, float) or type(value).__module__ in ("decimal", "fractions")


METHODS = {name: forwarder(name) for name in FORWARDED}
for _name in dunders("getattr setattr delattr call getitem iter len"):
    setattr(StandIn, _name, METHODS[_name])


class Line(Peer):
    """The tests' way to the reply's process."""

    def __init__(self, referee: "Referee", replies: "BinaryIO", requests: "BinaryIO", tests: str) -> None:
        super().__init__(replies, requests, 0)
        StandIn.line = self
        self.referee, self.tests = referee, tests
        self.surroundings: Surroundings | None = None
        """None until the code has been loaded, which in one program happens before the tests change anything."""
        self.lender: Any = None
        self.open_requests = 0
        self.classes: set[int] = set()
        """The ids of what the tests have named with a capital."""
        self.made: set[int] = set()
        """Of what they got by calling those, until the code hands it back as an answer."""
        self.hint = ""

    def ask(self, action: str, *arguments: "Any") -> "Any":
        with self.lock:
            self.open_requests, self.hint = self.open_requests + 1, ""
            if self.open_requests == 1:
                self.referee.begin_copying()
            try:
                error, value = self.exchange(action, arguments)
            except Exception:
                self.referee.fail("its process ended, or sent back something unreadable or too large")
            self.open_requests -= 1
            if not self.open_requests:
                self.referee.end_copying()
        if error is None:
            self.made.discard(id(value))
            return value
        if not self.may_raise(error):
            self.referee.fail(summary(error))
        raise error

    def may_raise(self, error: "Any") -> bool:
        kind = type(error)
        if not issubclass(kind, BaseException):
            return False
        if not self.came_across(error) or (issubclass(kind, Exception) and not issubclass(kind, UNUSUAL)):
            return True
        real = [base for base in kind.__mro__ if type(base) is type and base not in Exception.__mro__]
        return any(base.__name__ in self.tests for base in real)

    def news(self) -> "Any":
        return self.surroundings.changes(self.open_requests == 1) if self.surroundings else ()

    def hear(self, news: "Any") -> None:
        if self.surroundings:
            for item in news:
                self.surroundings.hear(*item)

    def perform(self, action: str, arguments: "Any") -> "Any":
        if self.lender is None or type(action) is not str or type(arguments) is not tuple:
            raise TypeError("the tests have handed nothing over")
        self.lender.check(action, arguments)
        return self.call(*arguments) if action == "call" else self.step(*arguments)

    def introduce(self, value: "Any", out: "list[bytes]") -> None:
        if self.lender is None:
            from vfnb.scoring.answers.programs.lending import Lender

            self.lender = Lender(self)
        self.lender.introduce(value, out)

    def redirect(self, path: str) -> None:
        """Make a library's function, when it is given an object of the code's, run where that object is."""
        owner, _, name = path.rpartition(".")
        original = locate(path)

        def function(subject: "Any", /, *args: "Any", **named: "Any") -> "Any":
            if is_stand_in(subject) or type(subject) is StandIn:
                return self.ask("apply", path, (subject, *args), tuple(named.items()))
            return original(subject, *args, **named)

        setattr(locate(owner), name, function)

    def operate(self, target: "Any", name: str, args: "Any", named: "Any") -> "Any":
        is_made = id(target) in self.made and name != "__exit__"
        if name == "__setattr__" and isinstance(target, BaseException) and args[0].startswith("__"):
            return BaseException.__setattr__(target, *args)
        if name not in OPEN and not self.may_forward(target, name, args, is_made):
            return self.operate_here(target, name, args)
        value = self.forward(target, name, args, named)
        if name == "__call__":
            is_made = id(target) in self.classes
        if is_made and is_stand_in(value) and (name in COMBINING or name in ("__call__", "__enter__")):
            self.made.add(id(value))
        return value

    def may_forward(self, target: "Any", name: str, args: "Any", is_made: bool) -> bool:
        if not args:
            return not plain_base(type(target))
        if is_stand_in(args[0]):
            return is_made or not (plain_base(type(target)) or plain_base(type(args[0])))
        return is_made and name not in COMPARING

    def operate_here(self, target: "Any", name: str, args: "Any") -> "Any":
        if plain_base(type(target)):
            for kind in type(target).__mro__:
                if type(kind) is not StandIn and vars(kind).get(name):
                    return vars(kind)[name](target, *args)
        if name == "__contains__":
            return any(item is args[0] or item == args[0] for item in target)
        result = NotImplemented
        if name in ("__eq__", "__ne__"):
            if matches(self.content(target), args[0]):
                result = self.forward(target, name, args, {})
        elif is_number(args[0]):
            result = self.calculate(target, name, args[0])
        if result is NotImplemented:
            self.hint = f" ({type(target).__name__}.{name} counts only where the object's content bears it out)"
        return result

    def content(self, value: "Any") -> "Any":
        try:
            return self.ask("content", value) if is_stand_in(value) else value
        except Exception:
            return NotImplemented

    def calculate(self, target: "Any", name: str, operand: "Any") -> "Any":
        """An operator between a number of the tests' and an object that holds one."""
        held, is_reflected = self.content(target), not hasattr(_operator, name.strip("_"))
        if type(held) is tuple and held:
            held = held[0]
        plain = name.strip("_")[is_reflected:]
        function = getattr(_operator, plain, None)
        if not is_number(held) or function is None:
            return NotImplemented
        expected = function(operand, held) if is_reflected else function(held, operand)
        if id(target) not in self.made:
            # Asked with another number, it shows whether it takes numbers at all, and learns nothing.
            return NotImplemented if self.forward(target, name, (1,), {}) is NotImplemented else expected
        result = self.forward(target, name, (operand,), {})
        return result if matches(self.content(result), expected) else NotImplemented

    def recall(self, number: int) -> "Any":
        value = super().recall(number)
        self.made.discard(id(value))
        return value

    def rebuild(self, number: int, kind: "Any", seed: "Any") -> "Any":
        is_error = issubclass(kind, BaseException)
        is_plain = kind in MUTABLE or kind is object or is_standard(kind.__module__, kind.__name__)
        if type(kind) is StandIn:
            seed = (seed[0], ()) if is_error else seed
        elif not (is_error or is_plain or id(kind) in self.shared_classes):
            # A class that the tests have named to the code is real here, but its instance is still the code's.
            kind = self.stand_in_class(kind.__module__, kind.__name__, (), members_of(kind))
        value = super().rebuild(number, kind, seed)
        if kind.__name__ == "coroutine" and kind.__module__ == "builtins":
            return self.as_coroutine(number, value)
        return value

    def build(self, *description: "Any") -> "Any":
        module, name, bases, members = description
        if type(module) is not str or type(name) is not str:
            raise TypeError("a class needs a name")
        if is_standard(module, name):
            return locate(f"{module}.{name}")
        package = module.partition(".")[0]
        if package not in sys.modules and is_in_stdlib(package) and f"{package}." in self.tests:
            __import__(package)
        # Some of a test runner's exceptions mean "skip".
        real = None if package in ("__main__", "unittest", "_pytest", "vfnb") else loaded_class(module, name)
        if real and issubclass(real, Exception if package not in ("builtins", "asyncio") else BaseException):
            return real
        return self.stand_in_class(module, name, bases, members.split())

    def stand_in_class(self, module: str, name: str, bases: "Any", members: "Any") -> "Any":
        # A real abstract or generic class cannot be a base here, so the stand-in takes its methods.
        usable = tuple(
            one for one in bases if type(one) is StandIn or (type(one) is type and one.__module__ != "typing")
        )
        taken = [member for base in bases if base not in usable for member in members_of(base)]
        space = {member: METHODS[member] for member in (*members, *taken, *ALWAYS) if member in METHODS}
        if "__get__" in members and module in ("builtins", "functools"):
            space["__get__"] = bind
        inherited = {member for base in bases for kind in base.__mro__ for member in vars(kind)}
        shared = [kind for base in bases for kind in base.__mro__ if id(kind) in self.shared_classes]
        hidden = inherited.intersection(members).union(*map(vars, shared))
        for member in ("__doc__", "__dict__", *(one for one in hidden if one[0] != "_")):
            space[member] = attribute(member)
        space["__class__"] = property(lambda _: apparent_class(module, name, kind))
        kind = type.__new__(StandIn, name, usable, space | {"__module__": module})
        for base in (*bases, loaded_class(module, name) if is_in_stdlib(module) else None):
            if type(base).__name__ == "ABCMeta":
                locate("abc.ABCMeta").register(base, kind)
        return kind


def members_of(kind: type) -> "list[str]":
    return [member for base in kind.__mro__[:-1] for member in vars(base)]


def matches(held: "Any", data: "Any") -> bool:
    """Whether an object's content is this data. Each kind of data is compared with one thing, so there is one guess."""
    if type(held) in (tuple, list):
        if type(data) in (tuple, list, set, frozenset):
            held = type(data)(held)
        elif held and (is_number(data) or type(data) is str):
            held = held[0]
    return held is not NotImplemented and (held == data) is True
