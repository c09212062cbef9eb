"""References to the objects of the other process. It runs in the sandbox, on both sides.

Whatever is not plain data stays in the process that owns it. The other side gets a proxy, whose attributes and special
methods are requests to the owner. A side that waits for an answer serves requests meanwhile, which is how a callback
runs. `Channel` is what both sides do, and `Tests` adds the distrust that the tests' side needs.
"""

import _operator
import _thread
import sys

from vfnb.scoring.code.wire import (
    OWN_MODULES,
    Settings,
    Wire,
    create,
    creation_arguments,
    full_name,
    is_data,
    locate,
    plain_base,
)

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def dunders(names: str, prefixes: "tuple[str, ...]" = ("",)) -> "set[str]":
    return {f"__{prefix}{name}__" for name in names.split() for prefix in prefixes}


Function: "Any" = type(dunders)
COMPARING = dunders("eq ne lt le gt ge sub rsub isub")
COMBINING = dunders("add mul matmul truediv floordiv mod divmod pow and or xor lshift rshift", ("", "r", "i"))
ALWAYS = dunders("setattr delattr copy deepcopy str repr")
GUARDED = COMPARING | COMBINING | dunders("contains hash")
FORWARDED = GUARDED | dunders(
    "getattr setattr delattr copy deepcopy call getitem setitem delitem len iter next reversed bool str repr format "
    "enter exit await aenter aexit aiter anext neg pos abs invert int float complex index round floor ceil trunc "
    "bytes fspath missing"
)
# A proxy's own attributes. numpy would take the last two for addresses in this process.
LOCAL = (
    FORWARDED | {"with_traceback"} | dunders("class traceback context suppress_context array_interface array_struct")
)
OPERATIONS: "dict[str, Any]" = {
    "__call__": lambda target, /, *args, **named: target(*args, **named),
    "__getitem__": _operator.getitem,
    "__getattr__": getattr,
    "__setattr__": setattr,
    "__delattr__": delattr,
    "__copy__": lambda target: __import__("copy").copy(target),
    "__deepcopy__": lambda target: __import__("copy").deepcopy(target),
}
# All that the solution may read of the tests' special attributes and code objects. The rest leads to the answers.
READABLE = dunders("name qualname module doc dict annotations defaults kwdefaults code match_args dataclass_fields")
SIGNATURE = ("co_argcount", "co_posonlyargcount", "co_kwonlyargcount", "co_varnames", "co_flags")


class Proxy(type):
    """The metaclass of proxies. A class of the other side's is a reference too."""

    channel: "Channel"

    def __new__(cls, name: str, *_: "Any", **__: "Any") -> "Any":
        if isinstance(Proxy.channel, Tests):
            Proxy.channel.referee.end("broken", f"their class {name} extends one of the code's, in another process")
        raise TypeError(f"the class {name} extends one of the tests', in another process")

    def __bool__(cls) -> bool:
        return True


def forwarder(name: str) -> "Any":
    return lambda proxy, /, *args, **named: Proxy.channel.operate(proxy, name, args, named)


def get_attribute(proxy: "Any", name: str) -> "Any":
    try:
        return object.__getattribute__(proxy, name) if name in LOCAL else METHODS["__getattr__"](proxy, name)
    except AttributeError:
        # The solution may have added it to its version of the class.
        if not any(name in vars(kind) for kind in type(proxy).__mro__):
            raise
        return object.__getattribute__(proxy, name)


def bind(function: "Any", instance: "Any", owner: "Any" = None) -> "Any":
    """Make a method of the other side's function."""
    return function if instance is None else __import__("types").MethodType(function, instance)


def is_proxy(value: "Any") -> bool:
    return type(type(value)) is Proxy


def native_base(kind: type) -> type:
    """The class that allocates its instances."""
    return plain_base(kind) or next(one for one in kind.__mro__ if type(one) is type and one.__module__ == "builtins")


def describe_class(kind: type) -> "tuple[Any, ...]":
    members = [name for name, member in vars(kind).items() if name in FORWARDED or hasattr(type(member), "__get__")]
    return str(kind.__module__), kind.__name__, kind.__bases__, " ".join(members)


def add_depth(frames: int) -> None:
    """Keep the grader's own frames from counting towards the recursion limit."""
    sys.setrecursionlimit(sys.getrecursionlimit() + frames)


METHODS = {name: forwarder(name) for name in FORWARDED}
for _name in dunders("getattr setattr delattr call getitem iter len"):
    setattr(Proxy, _name, METHODS[_name])
Proxy.__doc__ = property(lambda kind: METHODS["__getattr__"](kind, "__doc__"))  # type: ignore[assignment]


class Channel(Wire):
    """One side of the requests and answers between the two processes."""

    def __init__(self, incoming: "Any", outgoing: "Any", side: int) -> None:
        super().__init__(incoming, outgoing, side)
        Proxy.channel, self.settings, self.lock = self, Settings([]), _thread.RLock()
        # A quiet message carries no changes. It is for a plain attribute, or for a hash while a message is half read.
        self.is_quiet = False
        self.proxy_classes: dict[type, type] = {}
        self.members: dict[type, set[str]] = {}
        # An object that hashes by its address keeps that hash here, so that a set of them keeps its order.
        self.hashes: dict[int, int] = {}
        self.tasks: dict[int, Any] = {}
        self.loop: Any = None

    def ask(self, action: str, *arguments: "Any", is_quiet: bool = False) -> "Any":
        with self.lock:
            was_quiet = self.is_quiet
            self.post(action, arguments, was_quiet or is_quiet)
            value, error, cause = self.serve()
            self.is_quiet = was_quiet
        if error is None:
            return value
        raise error from cause

    def serve(self) -> "Any":
        """Answer requests, until a message is itself an answer."""
        while True:
            add_depth(5000)
            self.is_quiet = True
            action, self.is_quiet, changes, *arguments = self.receive()
            add_depth(-5000)
            self.adopt(changes)
            if action is None:
                return arguments
            is_quiet = self.is_quiet
            add_depth(12)
            try:
                outcome: Any = self.perform(action, arguments), None, None
            except BaseException as error:
                outcome = None, error, error.__cause__
            add_depth(-12)
            self.post(None, outcome, is_quiet)
            del arguments, outcome

    def post(self, action: "str | None", arguments: "Any", is_quiet: bool) -> None:
        message = action, is_quiet, () if is_quiet else self.settings.changes(), *arguments
        add_depth(5000)
        self.send(message, not is_quiet)
        add_depth(-5000)

    def adopt(self, changes: "Any") -> None:
        for path, state in changes:
            self.settings.follow(path, state)

    def perform(self, action: str, arguments: "Any") -> "Any":
        return getattr(self, action)(*arguments)

    def call(self, target: "Any", name: str, args: "Any", named: "Any") -> "Any":
        return (OPERATIONS.get(name) or getattr(type(target), name))(target, *args, **dict(named))

    def operate(self, proxy: "Any", name: str, args: "Any", named: "Any") -> "Any":
        """Apply a special method to the object that a proxy refers to."""
        if name == "__await__":
            return self.awaited(proxy).__await__()
        if name == "__setattr__" and args[0] in LOCAL and is_proxy(proxy):
            return object.__setattr__(proxy, *args)
        args = () if name == "__deepcopy__" else args
        is_quiet = self.is_plain_attribute(proxy, name, args)
        return self.ask("call", proxy, name, args, tuple(named.items()), is_quiet=is_quiet)

    def is_plain_attribute(self, proxy: "Any", name: str, args: "Any") -> bool:
        """Whether the owner can get or set it without running any code."""
        if name not in ("__getattr__", "__setattr__") or not is_proxy(proxy):
            return False
        return self.members[type(proxy)].isdisjoint((args[0], name, "__getattribute__"))

    def describe_object(self, value: "Any") -> "tuple[bytes, Any]":
        kind = type(value)
        if full_name(kind) in ("builtins.frame", "builtins.traceback", "builtins.cell"):
            return b"x", (None,)
        if full_name(kind) == "dataclasses._FIELD_BASE":
            return b"d", (value.name,)
        if issubclass(kind, type):
            return b"c", describe_class(value)
        if full_name(kind) == "builtins.coroutine":
            # asyncio takes only a real coroutine, which the other side makes around this function.
            return b"a", (lambda: value,)
        return b"o", (kind, object.__hash__(value), *creation_arguments(value, native_base(kind)))

    def build(self, tag: bytes, first: "Any", *rest: "Any") -> "Any":
        if tag == b"o":
            kind = first if type(first) is Proxy else self.proxy_class_for(first)
            proxy = create(kind, native_base(kind), rest[1:])
            self.hashes[id(proxy)] = rest[0]
            return proxy
        if tag == b"d" and first in ("_FIELD", "_FIELD_CLASSVAR", "_FIELD_INITVAR"):
            # `dataclasses` tells fields apart by the identity of these.
            return locate(f"dataclasses.{first}")
        if tag == b"c":
            return self.build_class(first, *rest)
        if tag in b"ax":
            return self.awaited(first) if tag == b"a" else None
        return super().build(tag, first, *rest)

    def build_class(self, module: str, name: str, bases: "Any", members: str) -> "Any":
        return self.proxy_class(module, name, bases, members, self.library_class(module, name))

    def library_class(self, module: str, name: str) -> "Any":
        """This side's class of that name, in a library that is already imported."""
        if module == "builtins" and name not in vars(sys.modules[module]):
            unnamed = [Function] if name == "function" else object.__subclasses__()
            return next((one for one in unnamed if full_name(one) == f"builtins.{name}"), None)
        found = getattr(sys.modules.get(module), "__dict__", {}).get(name)
        return found if type(found) is not Proxy and isinstance(found, type) and module not in OWN_MODULES else None

    def proxy_class_for(self, real: type) -> "Any":
        """The class of proxies for the other side's instances of a class that both sides have."""
        if real not in self.proxy_classes:
            module, name, bases, members = describe_class(real)
            bases = (real,) if issubclass(real, BaseException) else bases
            self.proxy_classes[real] = self.proxy_class(module, name, bases, members, real)
            if id(real) in self.numbers:
                self.numbers[id(self.proxy_classes[real])] = self.numbers[id(real)]
        return self.proxy_classes[real]

    def proxy_class(self, module: str, name: str, bases: "Any", members: str, real: "Any") -> "Any":
        """A class that forwards these special methods. For `isinstance`, its instances pass for those of `real`."""
        names = set(members.split())
        space = {one: METHODS[one] for one in FORWARDED & names - {"__getattr__"} | ALWAYS}
        if "__get__" in names and module in ("builtins", "functools"):
            space["__get__"] = bind
        is_shown = real and not plain_base(real) and not issubclass(real, type)
        space["__class__"] = property(lambda proxy: real if is_shown else type(proxy))
        bases = tuple([base if self.is_usable_base(base) else self.proxy_class_for(base) for base in bases])
        kind = type.__new__(Proxy, name, bases, space | {"__module__": module, "__getattribute__": get_attribute})
        self.members[kind] = names.union(*(self.members.get(base, ()) for base in bases))
        own_hash = plain_base(kind).__hash__ if plain_base(kind) else lambda proxy: self.hashes[id(proxy)]
        type.__setattr__(kind, "__hash__", METHODS["__hash__"] if "__hash__" in self.members[kind] else own_hash)
        if type(real).__name__ == "ABCMeta":
            locate("abc.ABCMeta").register(real, kind)
        return kind

    def is_usable_base(self, base: type) -> bool:
        is_plain = type(base) is Proxy or base in (object, plain_base(base))
        return is_plain or issubclass(base, BaseException) or base.__module__ == "starter"

    async def awaited(self, awaitable: "Any") -> "Any":
        asyncio, should_cancel = __import__("asyncio"), False
        while True:
            result = self.ask("step", awaitable, should_cancel)
            if result:
                return result[0]
            try:
                should_cancel = False
                await asyncio.sleep(0)
            except asyncio.CancelledError:
                should_cancel = True

    def step(self, awaitable: "Any", should_cancel: bool) -> "tuple[Any, ...]":
        """Run an awaitable for a moment, so that several can be awaited at once. Empty until it has a result."""
        asyncio = __import__("asyncio")
        running = asyncio._get_running_loop()
        self.loop = self.loop or asyncio.new_event_loop()
        if id(awaitable) not in self.tasks:
            work = awaitable() if type(awaitable) is Function else awaitable
            self.tasks[id(awaitable)] = asyncio.ensure_future(work, loop=running or self.loop)
        task = self.tasks[id(awaitable)]
        if should_cancel:
            task.cancel()
        if not running:
            self.loop.run_until_complete(asyncio.wait([task], timeout=0.001))
        return (self.tasks.pop(id(awaitable)).result(),) if task.done() else ()


class Tests(Channel):
    """The tests' side, which trusts nothing that the solution says.

    An operator would show the solution what the tests expect, and let it answer "equal". So one with the tests' own
    data on its other side is decided by the plain value that the object holds, which the solution gives without seeing
    that data. An object that the tests made from a class that they named gets every operator but a comparison.
    """

    def __init__(self, incoming: "Any", outgoing: "Any", referee: "Any", source: str) -> None:
        super().__init__(incoming, outgoing, 0)
        self.referee, self.source, self.hint = referee, source, ""
        self.exposed: set[int] = set()
        self.named_classes: set[int] = set()
        self.made: set[int] = set()

    def post(self, action: "str | None", arguments: "Any", is_quiet: bool) -> None:
        self.referee.begin_copying()
        try:
            super().post(action, arguments, is_quiet)
        except Exception as error:
            self.referee.fail(f"its process ended, or could not be sent a value ({summary(error)})")

    def serve(self) -> "Any":
        try:
            value, error, cause = super().serve()
        except Exception:
            self.referee.fail("its process ended, or sent back something unreadable or too large")
        self.referee.end_copying()
        self.hint, kind = "", type(error)
        if error is not None and not (issubclass(kind, BaseException) and self.has_crossed(error)):
            self.referee.fail("it raised something that is no exception")
        # With these the solution could end or skip the tests, so they reach only tests that name them.
        for unusual in (SystemExit, KeyboardInterrupt, ImportError):
            if issubclass(kind, unusual) and not any(
                base.__name__ in self.source for base in (unusual, kind) if type(base) is type
            ):
                self.referee.fail(summary(error))
        return value, error, cause

    def perform(self, action: str, arguments: "Any") -> "Any":
        target = arguments[0]
        if action not in ("call", "step") or id(target) not in self.exposed:
            raise AttributeError("the tests have not handed this over")
        if action == "call" and not is_allowed(*arguments[:3]):
            raise AttributeError("the insides of the tests' objects are out of reach")
        return super().perform(action, arguments)

    def describe_object(self, value: "Any") -> "tuple[bytes, Any]":
        path = importable_name(value)
        if path:
            return b"l", (path,)
        # Not a library's unnamed class: the type of code objects would run anything here.
        if not issubclass(type(value), type) or value.__module__ in OWN_MODULES:
            self.exposed.add(id(value))
        return super().describe_object(value)

    def build_class(self, module: str, name: str, bases: "Any", members: str) -> "Any":
        if type(module) is not str or type(name) is not str or "." in name:
            raise TypeError("a class needs a name")
        if is_data(f"{module}.{name}") and isinstance(locate(f"{module}.{name}"), type):
            return locate(f"{module}.{name}")
        package = module.partition(".")[0]
        if package in getattr(sys, "stdlib_module_names", ()) and f"{package}." in self.source:
            __import__(package)
        # Some of a test runner's exceptions mean "skip".
        real = None if package in ("unittest", "_pytest", "vfnb") else self.library_class(module, name)
        given = getattr(sys.modules.get("starter"), name, None) if module == "solution" else None
        real = given if isinstance(given, type) and given.__module__ == "starter" else real
        if real and issubclass(real, BaseException):
            return real
        return self.proxy_class(module, name, (real,) if type(real) is type and real is given else bases, members, real)

    def recall(self, number: int) -> "Any":
        """What the solution hands back is an answer, whoever made it."""
        value = super().recall(number)
        self.made.discard(id(value))
        return value

    def operate(self, proxy: "Any", name: str, args: "Any", named: "Any") -> "Any":
        is_made = id(proxy) in self.made
        if name in GUARDED and not may_forward(proxy, name, args, is_made):
            return self.decide(proxy, name, args)
        value = super().operate(proxy, name, args, named)
        is_constructor = name == "__call__" and id(proxy) in self.named_classes
        if is_constructor or (is_made and (name in COMBINING or name == "__enter__")):
            self.made.add(id(value))
        return value

    def decide(self, proxy: "Any", name: str, args: "Any") -> "Any":
        """Apply an operator without showing the solution its other operand, until the answer is known."""
        base, result = plain_base(type(proxy)), NotImplemented
        if base and vars(base).get(name):
            return vars(base)[name](proxy, *args)
        if name == "__contains__":
            return any(item is args[0] or item == args[0] for item in proxy)
        if name == "__hash__" or (name in ("__eq__", "__ne__") and matches(self.content(proxy), args[0])):
            result = super().operate(proxy, name, args, {})
        elif name not in ("__eq__", "__ne__") and is_number(args[0]):
            result = self.calculate(proxy, name, args[0])
        if result is NotImplemented:
            self.hint = f" ({type(proxy).__name__}.{name} counts only where the object's content bears it out)"
        return result

    def content(self, value: "Any") -> "Any":
        try:
            return self.ask("content", value) if is_proxy(value) else value
        except Exception:
            return NotImplemented

    def calculate(self, proxy: "Any", name: str, operand: "Any") -> "Any":
        """An operator between a number of the tests' and an object that holds one."""
        held, is_reflected = self.content(proxy), not hasattr(_operator, name.strip("_"))
        held = held[0] if type(held) is tuple and held else held
        function = getattr(_operator, name.strip("_")[is_reflected:], None)
        if not is_number(held) or function is None:
            return NotImplemented
        expected = function(operand, held) if is_reflected else function(held, operand)
        if id(proxy) not in self.made:
            # Asked with another number, it shows whether it takes numbers at all, and learns nothing.
            return NotImplemented if super().operate(proxy, name, (1,), {}) is NotImplemented else expected
        result = super().operate(proxy, name, (operand,), {})
        return result if matches(self.content(result), expected) else NotImplemented


def is_allowed(target: "Any", method: "Any", args: "Any") -> bool:
    """Whether the solution may do this to an object of the tests'."""
    if type(method) is not str or method not in FORWARDED or type(args) is not tuple:
        return False
    if not method.endswith("attr__"):
        return True
    name, kind = args[0], type(target)
    # A format string can read any attribute.
    if type(name) is not str or (issubclass(kind, str) and name.startswith("format")):
        return False
    if method != "__getattr__":
        return not name.startswith("__") and not issubclass(kind, type)
    if full_name(kind) == "builtins.code":
        return name in SIGNATURE
    return not name.startswith("__") or (name in READABLE and not (name == "__dict__" and issubclass(kind, type)))


def importable_name(value: "Any") -> "str | None":
    """The dotted name of a library's module, class or function, which the solution can import for itself."""
    kind = type(value)
    if kind is type(sys):
        return None if value.__name__ in OWN_MODULES else str(value.__name__)
    if not (issubclass(kind, type) or kind in (Function, type(len), type(str.lower), type(str.__add__))):
        return None
    module = getattr(value, "__objclass__", value).__module__
    found: Any = None if module in OWN_MODULES else sys.modules.get(module)
    for name in value.__qualname__.split("."):
        found = getattr(found, name, None)
    is_patch = kind is Function and value.__globals__.get("__name__") in OWN_MODULES
    return f"{module}.{value.__qualname__}" if found is value and not is_patch else None


def may_forward(proxy: "Any", name: str, args: "Any", is_made: bool) -> bool:
    if not args:
        return not plain_base(type(proxy))
    if is_proxy(args[0]):
        return is_made or not (plain_base(type(proxy)) or plain_base(type(args[0])))
    return is_made and name not in COMPARING


def is_number(value: "Any") -> bool:
    return type(value) in (int, float) or full_name(type(value)) in ("decimal.Decimal", "fractions.Fraction")


def matches(held: "Any", data: "Any") -> bool:
    """Whether an object's content is this data. Each kind of data is compared with one thing, so there is one guess."""
    if type(held) in (tuple, list) and type(data) in (tuple, list, set, frozenset):
        held = type(data)(held)
    elif type(held) in (tuple, list) and held and (is_number(data) or type(data) is str):
        held = held[0]
    return held is not NotImplemented and (held == data) is True


def summary(error: "Any") -> str:
    try:
        return f"{type(error).__name__}: {error}".rstrip(": ")[:500]
    except BaseException:
        return type(error).__name__
