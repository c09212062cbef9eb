"""Calls between the tests' process and the reply's. It runs in the sandbox, on both sides.

A side that waits for an answer serves the other's requests meanwhile, which is how a callback runs.
"""

import _thread
import sys

from vfnb.scoring.answers.programs.twins import plain_base
from vfnb.scoring.answers.programs.wire import Wire

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, BinaryIO

Module = type(sys)
Function: "Any" = type(lambda: None)
OWN_MODULES = ("__main__", "starter")
"""Where the tests' own classes and functions come from."""
CALL_FRAMES = 12
"""The grader's own frames in one call across."""
MESSAGE_FRAMES = 5000
"""Room for deeply nested tuples."""


def dunders(names: str, prefixes: "tuple[str, ...]" = ("",)) -> "set[str]":
    return {f"__{prefix}{name}__" for name in names.split() for prefix in prefixes}


ALWAYS = dunders("getattr setattr delattr copy deepcopy")
OPEN = ALWAYS | dunders(
    "call getitem setitem delitem len iter next reversed bool str repr format enter exit aenter aexit aiter anext "
    "neg pos abs invert int float complex index round floor ceil trunc bytes fspath"
)
COMPARING = dunders("eq ne lt le gt ge sub rsub isub")
COMBINING = dunders("add mul matmul truediv floordiv mod divmod pow and or xor lshift rshift", ("", "r", "i"))
FORWARDED = OPEN | COMPARING | COMBINING | dunders("contains hash await")


def loaded_class(module: str, name: str) -> "Any":
    """The class of this name in a module that is already imported, or None."""
    found = vars(sys.modules[module]).get(name) if module in sys.modules else None
    return found if issubclass(type(found), type) else None


def apparent_class(module: str, name: str, default: type) -> type:
    """What a stand-in for an instance of the standard library's gives as its `__class__`, for `isinstance`."""
    found = loaded_class(module, name) if is_in_stdlib(module) else None
    if found is None and module == "builtins":
        # Generators, functions and iterators have no name there.
        found = next((one for one in object.__subclasses__() if (one.__module__, one.__name__) == (module, name)), None)
    return found if found and not plain_base(found) and not issubclass(found, type) else default


def is_in_stdlib(module: str) -> bool:
    return module.partition(".")[0] in getattr(sys, "stdlib_module_names", ("builtins", "collections", "re"))


def locate(path: str) -> "Any":
    """What a dotted name such as `os.path.exists` stands for."""
    first, *rest = path.split(".")
    found = __import__(first)
    for name in rest:
        if type(found) is Module and not hasattr(found, name):
            __import__(f"{found.__name__}.{name}")
        found = getattr(found, name)
    return found


def summary(error: "Any") -> str:
    try:
        return f"{type(error).__name__}: {error}".rstrip(": ")[:500]
    except BaseException:
        return type(error).__name__


def add_depth(frames: int) -> None:
    sys.setrecursionlimit(sys.getrecursionlimit() + frames)


class Peer(Wire):
    """One side of the conversation."""

    def __init__(self, incoming: "BinaryIO", outgoing: "BinaryIO", side: int) -> None:
        super().__init__(incoming, outgoing, side)
        self.lock = _thread.RLock()
        self.loop: Any = None
        self.tasks: dict[int, Any] = {}
        self.awaitables: list[Any] = []

    def news(self) -> "Any":
        """What has changed around the code, to go with the next message."""
        raise NotImplementedError

    def hear(self, news: "Any") -> None:
        raise NotImplementedError

    def perform(self, action: str, arguments: "Any") -> "Any":
        """Do what the other side has asked."""
        raise NotImplementedError

    def ask(self, action: str, *arguments: "Any") -> "Any":
        with self.lock:
            error, value = self.exchange(action, arguments)
        if error is not None:
            raise error
        return value

    def exchange(self, action: str, arguments: "Any") -> "Any":
        """What the other side raised, and what it returned."""
        self.post(action, arguments)
        while True:
            action, arguments, is_mid_message = self.take()
            if action is None:
                return arguments
            was_mid_message, self.is_mid_message = self.is_mid_message, is_mid_message
            add_depth(CALL_FRAMES)
            self.post(None, self.outcome(action, arguments))
            add_depth(-CALL_FRAMES)
            self.is_mid_message = was_mid_message

    def post(self, action: "str | None", arguments: "Any") -> None:
        """With no action, it is an answer."""
        news = () if self.is_mid_message else self.news()
        add_depth(MESSAGE_FRAMES)
        self.send((action, arguments, self.is_mid_message, news))
        add_depth(-MESSAGE_FRAMES)

    def take(self) -> "Any":
        add_depth(MESSAGE_FRAMES)
        action, arguments, is_mid_message, news = self.receive()
        add_depth(-MESSAGE_FRAMES)
        if news:
            self.hear(news)
        return action, arguments, is_mid_message

    def outcome(self, action: str, arguments: "Any") -> "Any":
        try:
            return None, self.perform(action, arguments)
        except BaseException as error:
            return error, None

    def forward(self, target: "Any", name: str, args: "Any", named: "Any") -> "Any":
        """Apply a special method to an object of the other side's."""
        if name == "__await__":
            return self.awaited(target).__await__()
        if name in ("__exit__", "__aexit__"):
            args = (*args[:2], None)  # A traceback leads to every variable.
        elif name == "__deepcopy__":
            args = ()
        return self.ask("call", target, name, args, tuple(named.items()))

    def call(self, target: "Any", method: str, args: "Any", named: "Any") -> "Any":
        if method == "__call__":
            return target(*args, **dict(named))
        if method == "__getitem__":
            return target[args[0]]
        if method in ("__copy__", "__deepcopy__"):
            return getattr(__import__("copy"), method.strip("_"))(target)
        if method in ("__getattr__", "__setattr__", "__delattr__"):
            return {"g": getattr, "s": setattr, "d": delattr}[method[2]](target, *args)  # type: ignore[operator]
        for kind in type(target).__mro__:
            if vars(kind).get(method) is not None:
                return vars(kind)[method].__get__(target, type(target))(*args)
        raise TypeError(f"{type(target).__name__} has no {method}")

    def as_coroutine(self, number: int, awaitable: "Any") -> "Any":
        """A real coroutine, as asyncio requires, which goes by the same number as the other side's."""
        self.awaitables.append(awaitable)
        self.numbers[id(awaitable)] = number
        return self.awaited(awaitable)

    async def awaited(self, awaitable: "Any") -> "Any":
        asyncio, should_cancel = __import__("asyncio"), False
        while True:
            is_done, result = self.ask("step", awaitable, should_cancel)
            if is_done and result is NotImplemented:
                raise asyncio.CancelledError
            if is_done:
                return result
            try:
                should_cancel = False
                await asyncio.sleep(0)
            except asyncio.CancelledError:
                should_cancel = True

    def step(self, awaitable: "Any", should_cancel: bool) -> "tuple[bool, Any]":
        """Run it for only a moment, so that several can be awaited at once. If cancelled, it gives NotImplemented."""
        asyncio = __import__("asyncio")
        running = asyncio._get_running_loop()
        if id(awaitable) not in self.tasks:
            self.loop = self.loop or asyncio.new_event_loop()
            self.tasks[id(awaitable)] = asyncio.ensure_future(awaitable, loop=running or self.loop)
        task = self.tasks[id(awaitable)]
        if should_cancel:
            task.cancel()
        if not running:
            self.loop.run_until_complete(asyncio.wait([task], timeout=0.001))
        if not task.done():
            return False, None
        del self.tasks[id(awaitable)]
        return True, NotImplemented if task.cancelled() else task.result()
