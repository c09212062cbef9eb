"""Builds the code's version of each thing that `lending.py` describes. It runs in the sandbox."""

import builtins
import marshal

from vfnb.scoring.answers.programs.peer import Function, apparent_class, locate

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from vfnb.scoring.answers.programs.solution import Solution


class Borrower:
    """Has a method for each kind of description."""

    def __init__(self, solution: "Solution") -> None:
        self.solution = solution
        self.proxy_classes: dict[Any, type] = {}

    def build_name(self, path: str) -> "Any":
        return locate(path)

    def build_result(self, function: "Any", args: "Any") -> "Any":
        return function(*args)

    def build_function(self, code: bytes, defaults: "Any", name: str, doc: "Any") -> "Any":
        function = Function(marshal.loads(code), {"__builtins__": builtins, "__name__": "__main__"}, name, defaults)
        function.__doc__ = doc
        return function

    def build_callback(self, parameters: str, is_async: bool, name: str, doc: "Any") -> "Any":
        """A real function, which a decorator can wrap and a class can have as a method."""
        scope = {
            "__name__": "__main__",
            "_call": lambda *args, **named: self.solution.forward(function, "__call__", args, named),
        }
        start, wait = ("async ", "await ") if is_async else ("", "")
        exec(f"{start}def callback({parameters}): return {wait}_call({parameters})", scope)
        function: Any = scope["callback"]
        function.__name__, function.__qualname__, function.__doc__ = name, name, doc
        return function

    def build_proxy(self, module: str, name: str, methods: "Any") -> "Any":
        key = (module, name, methods)
        if key not in self.proxy_classes:
            space = {method: self.forwarder(method) for method in methods}
            space["__class__"] = property(lambda proxy: apparent_class(module, name, type(proxy)))
            self.proxy_classes[key] = type(name, (), space)
        return self.proxy_classes[key]()

    def forwarder(self, method: str) -> "Any":
        return lambda proxy, /, *args, **named: self.solution.forward(proxy, method, args, named)

    def build_class(self, module: str, qualname: str, bases: "Any", slots: "Any") -> "Any":
        """As in one program, a class of the starter's is the code's own, and one of the tests' takes over its name."""
        kind = self.solution.scope.get(qualname) if module == "starter" else None
        if not isinstance(kind, type) or id(kind) in self.solution.shared_classes:
            space = {"__module__": module, "__qualname__": qualname} | ({} if slots is None else {"__slots__": slots})
            kind = type(qualname.rpartition(".")[2], bases, space)
        if qualname.isidentifier():
            self.solution.scope[qualname] = kind
        self.solution.shared_classes.add(id(kind))
        return kind

    def build_members(self, kind: "Any", members: "Any", field_names: "Any") -> None:
        if kind.__module__ == self.solution.module.__name__:
            return
        for name, member in members:
            setattr(kind, name, member)
        if field_names:
            kind.__dataclass_fields__ = __import__("dataclasses").make_dataclass("_", field_names).__dataclass_fields__
