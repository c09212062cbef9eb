"""The reply's side, in the sandbox: it runs the code, and does what the tests ask of it."""

import _io
import builtins
import posix
import sys

from vfnb.scoring.answers.programs.peer import Module, Peer, locate
from vfnb.scoring.answers.programs.twins import fields, is_standard

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, BinaryIO

    Reading = list[tuple[str, bool]]

LAZY_ANNOTATIONS = 0x1000000
"""The compiler's flag for `from __future__ import annotations`."""


def allow_depth(limit: int) -> None:
    """The grader's own frames do not count."""
    frame: Any = sys._getframe()
    while frame:
        limit, frame = limit + 1, frame.f_back
    sys.setrecursionlimit(limit + 2)


def new_module(name: str) -> "Any":
    module = sys.modules[name] = Module(name)
    sys.modules.setdefault("__main__", Module("__main__"))
    return module


def load(readings: "list[Reading]", module: "Any") -> None:
    """Run the first reading of the reply that compiles. Each source in it comes with whether it has to succeed."""
    errors = []
    for reading in readings:
        try:
            programs = compiled(reading)
        except SyntaxError as error:
            errors.append(error)
            continue
        if any("multiprocessing" in source or "ProcessPool" in source for source, _ in reading):
            module.__file__ = saved(reading)
        allow_depth(sys.getrecursionlimit())
        for program, is_required in programs:
            try:
                exec(program, vars(module))
            except BaseException:
                if is_required:
                    raise
        return
    raise errors[0]


def compiled(reading: "Reading") -> "list[tuple[Any, bool]]":
    programs, flags = [], 0
    for source, is_required in reading:
        try:
            program = compile(source, "solution.py", "exec", flags)
        except SyntaxError:
            if is_required:
                raise
            continue
        programs.append((program, is_required))
        flags = program.co_flags & LAZY_ANNOTATIONS
    return programs


def saved(reading: "Reading") -> str:
    """A worker that is spawned reads the program again, from its file."""
    folder = f"{posix.getcwd()}/.solution-{posix.urandom(8).hex()}"
    posix.mkdir(folder)
    sys.path.append(folder)
    path = f"{folder}/solution.py"
    with open(path, "w", encoding="utf-8") as file:
        file.writelines(f"try: exec({source!r})\nexcept Exception: pass\n" for source, _ in reading)
    return path


class Solution(Peer):
    """The code's module, and its way to the tests' process."""

    def __init__(self, requests: "BinaryIO", replies: "BinaryIO") -> None:
        super().__init__(requests, replies, 1)
        self.module = new_module("solution")
        self.scope = vars(self.module)
        self.captured: dict[str, Any] = {}
        self.originals: dict[str, Any] = {}
        self.seeds: Any = None
        self.borrower: Any = None

    def serve(self) -> None:
        # The code's other threads may call the tests only while those are waiting for an answer.
        self.lock.acquire()
        while True:
            action, arguments, is_mid_message = self.take()
            self.is_mid_message = is_mid_message
            self.lock.release()
            outcome = self.outcome(action, arguments)
            self.lock.acquire()
            self.post(None, outcome)

    def perform(self, action: str, arguments: "Any") -> "Any":
        return getattr(self, action)(*arguments)

    def start(self, readings: "Any", imports: "Any", names: "Any", keeps_identity: bool) -> None:
        """Run the code, which can use what the tests import."""
        self.keeps_identity = keeps_identity
        imported: dict[str, Any] = {}
        for statement in imports:
            try:
                exec(statement, imported)
            except ImportError:
                continue
        self.scope.update({name: value for name, value in imported.items() if name not in vars(builtins)})
        self.scope.update(names)
        load(readings, self.module)

    def find(self, name: str) -> "Any":
        if name not in self.scope:
            raise NameError(f"the code does not define {name}")
        return self.scope[name]

    def apply(self, path: str, args: "Any", named: "Any") -> "Any":
        return locate(path)(*args, **dict(named))

    def content(self, value: "Any") -> "Any":
        """The plain value that an object holds, as far as can be told without knowing what it is compared with."""
        kind, held = type(value), tuple(fields(value).values())
        for method in ("__index__", "__float__", "__int__"):
            if hasattr(kind, method):
                return getattr(value, method)()
        if hasattr(kind, "keys"):
            return dict(value)
        if len(held) == 1 and isinstance(held[0], str):
            return held[0]
        if hasattr(kind, "__iter__") and not hasattr(kind, "__next__"):
            return tuple(value)
        return held[0] if len(held) == 1 else held

    def news(self) -> "Any":
        if not (self.captured or self.seeds):
            return ()
        printed = [("printed", name, stream.getvalue()) for name, stream in self.captured.items() if stream.tell()]
        for _, name, _ in printed:
            self.captured[name].seek(0)
            self.captured[name].truncate()
        drawn = self.seeds.changes(self.seeds.known) if self.seeds else []
        return (*printed, *(("drawn", *change) for change in drawn))

    def hear(self, news: "Any") -> None:
        for what, *details in news:
            getattr(self, what)(*details)

    def define(self, name: str, value: "Any") -> None:
        self.scope[name] = value

    def limit_depth(self, limit: int) -> None:
        allow_depth(limit + 1)

    def set_folder(self, path: str) -> None:
        posix.chdir(path)

    def set_variables(self, variables: "Any") -> None:
        environ = locate("os.environ")
        environ.clear()
        environ.update(variables)

    def capture(self, stream: str, is_redirected: bool) -> None:
        if is_redirected:
            self.captured[stream] = _io.StringIO()
            self.replace(f"sys.{stream}", self.captured[stream])
        else:
            del self.captured[stream]
            self.restore(f"sys.{stream}")

    def replace(self, path: str, value: "Any") -> None:
        owner, _, name = path.rpartition(".")
        self.originals.setdefault(path, vars(locate(owner)).get(name))
        setattr(locate(owner), name, value)

    def restore(self, path: str) -> None:
        owner, _, name = path.rpartition(".")
        original = self.originals.pop(path)
        if original is None:
            delattr(locate(owner), name)
        else:
            setattr(locate(owner), name, original)

    def seed(self, module: str, state: "Any") -> None:
        from vfnb.scoring.answers.programs.seeds import Seeds

        self.seeds = self.seeds or Seeds()
        self.seeds.adopt(module, state)

    def introduce(self, value: "Any", out: "list[bytes]") -> None:
        if not issubclass(type(value), type):
            self.encode_instance(value, out)
            return
        module, name = str(value.__module__), value.__name__
        members = " ".join(member for member in vars(value) if type(member) is str)
        shape = ((), "") if is_standard(module, name) else (value.__bases__, members)
        self.describe(value, (module, name, *shape), out)

    def assemble(self, tag: bytes, number: int, parts: "Any") -> "Any":
        value = super().assemble(tag, number, parts)
        if tag == b"d" and parts[:3] == ("proxy", "builtins", "coroutine"):
            return self.as_coroutine(number, value)
        return value

    def build(self, *description: "Any") -> "Any":
        if self.borrower is None:
            from vfnb.scoring.answers.programs.borrowing import Borrower

            self.borrower = Borrower(self)
        return getattr(self.borrower, f"build_{description[0]}")(*description[1:])
