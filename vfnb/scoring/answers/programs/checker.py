"""A program that runs in the sandbox, under `python3 -I -S`.

It forks the reply's process before it reads the tests, so they are never in that process's memory, and makes itself
undumpable, so that its own memory and pipes are closed to it. `peer.py` is how the two talk.
Starting Python is most of a grade's cost, so it imports only built-in modules.

On standard error it writes `started` just before the reply's code first runs, and at the end `passed`, or `failed` or
`broken` and the reason.
"""

import _signal  # type: ignore[import-not-found]
import builtins
import marshal
import posix
import sys
from time import monotonic, process_time

from vfnb.scoring.answers.programs.peer import Module, summary
from vfnb.scoring.answers.programs.solution import Solution, allow_depth, load, new_module
from vfnb.scoring.answers.programs.stand_ins import Line
from vfnb.scoring.answers.programs.surroundings import Surroundings

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

open_file = open
"""The tests may patch `open` and the `time` module while the clock ticks."""
TICK = 0.05
COPYING = 10
"""Passing values may take this many times the time limit, beside it."""


class Packages:
    """Adds site-packages to the path when an import first finds nothing without it."""

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        sys.meta_path.remove(self)
        __import__("site").main()
        return next(filter(None, (finder.find_spec(name, path) for finder in sys.meta_path)), None)


class RareModules:
    """Imports the checker's other modules, from their compressed source."""

    def __init__(self, sources: "dict[str, bytes]") -> None:
        self.sources = sources

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        return sys.modules["_frozen_importlib"].ModuleSpec(name, self) if name in self.sources else None

    def create_module(self, spec: "Any") -> None:
        return None

    def exec_module(self, module: "Any") -> None:
        exec(__import__("zlib").decompress(self.sources[module.__name__]), vars(module))


class Referee:
    """Keeps the time and gives the verdict."""

    def __init__(self, child: int, seconds: float) -> None:
        self.child, self.seconds, self.has_started = child, seconds, False
        self.waited: dict[object, float] = {}
        self.began, self.copied = monotonic(), 0.0
        self.copying_since: float | None = None
        _signal.signal(_signal.SIGALRM, self.tick)
        _signal.setitimer(_signal.ITIMER_REAL, TICK, TICK)

    def clock(self) -> float:
        """It stands still while either process waits for a core."""
        for process in ("self", self.child):
            try:
                with open_file(f"/proc/{process}/schedstat", "rb", buffering=0) as file:
                    self.waited[process] = int(file.read(100).split()[1]) / 1e9
            except OSError:
                continue
        return monotonic() - sum(self.waited.values())

    def begin_copying(self) -> None:
        self.copying_since = process_time()

    def end_copying(self) -> None:
        self.copied, self.copying_since = self.copying(), None

    def copying(self) -> float:
        """The reply's process does as much as this one, and cannot be trusted to say so."""
        since = self.copying_since
        return self.copied + (0 if since is None else 2 * (process_time() - since))

    def tick(self, *_: object) -> None:
        copying = self.copying()
        if copying > COPYING * self.seconds:
            self.fail(f"it ran out of time: passing values to and from it took {COPYING * self.seconds:g} s")
        if self.clock() - self.began - copying > self.seconds:
            self.fail(f"it ran out of time after {self.seconds:g} s")

    def start(self) -> None:
        self.has_started = True
        posix.write(2, b"\nstarted\n")

    def fail(self, reason: str) -> "NoReturn":
        self.end("failed" if self.has_started else "broken", reason)

    def end(self, verdict: str, reason: str = "") -> "NoReturn":
        """It leaves at once, since the tests could catch an exception."""
        _signal.setitimer(_signal.ITIMER_REAL, 0)
        if self.child:
            posix.kill(self.child, _signal.SIGKILL)
        posix.write(2, f"{verdict} {' '.join(reason[:2000].split())}\n".encode(errors="replace"))
        posix._exit(0)


class Names(dict):  # type: ignore[type-arg]
    """The tests' builtins. A name that is not theirs, the starter's or Python's is the reply's."""

    def __init__(self, line: Line, job: "dict[str, Any]", scope: "dict[str, Any]") -> None:
        super().__init__(vars(builtins))
        self.line, self.job, self.scope, self.starter = line, job, scope, job["starter"]
        self.surroundings = Surroundings(job, scope, self)
        self.pop(job["entry_point"], None)
        for name, _ in job["tested_builtins"]:
            self.pop(name, None)
        patched = {path[len("builtins.") :] for path in job["patch_targets"] if path.startswith("builtins.")}
        for name in patched:
            self.pop(name, None)
        hides_builtin = any(rest.partition("(")[0] in self for rest in self.starter.split("def ")[1:])
        if hides_builtin or (self.starter and job["shared_names"]):
            self.run_starter()

    def run_starter(self) -> None:
        """Put off until the tests need it, since its imports can take longer than they do."""
        scope = {"__builtins__": self, "__name__": "starter"}
        source, self.starter = self.starter, ""
        try:
            exec(compile(source, "starter.py", "exec"), scope)
        except Exception as error:
            self.line.referee.end("broken", f"the starter raises {type(error).__name__}: {error}")
        scope.pop(self.job["entry_point"], None)
        self.update(scope)

    def __missing__(self, name: str) -> "Any":
        if name != self.job["entry_point"] and name in vars(builtins):
            frame = sys._getframe(1)
            if frame.f_code.co_filename != "tests.py" or (name, frame.f_lineno) not in self.job["tested_builtins"]:
                return vars(builtins)[name]
        if self.starter and name != self.job["entry_point"]:
            self.run_starter()
            return self[name]
        # Tests often count on the reply to import `math`, and must not get a `math` of its making.
        is_module = name in getattr(sys, "stdlib_module_names", ("math", "re", "sys"))
        if is_module and f"{name}." in self.job["tests"] and name != self.job["entry_point"]:
            return __import__(name)
        if name in self.job["class_tools"]:
            return getattr(__import__(self.job["class_tools"][name]), name)
        value = self.find(name)
        if name[0].isupper():
            self.line.classes.add(id(value))
        return value

    def find(self, name: str) -> "Any":
        with self.line.lock:
            if not self.line.referee.has_started:
                self.load_code()
        return self.line.ask("find", name)

    def load_code(self) -> None:
        """Put off until the tests need it, so that what fails before then is known to be their own fault."""
        line, job = self.line, self.job
        line.referee.start()
        line.keeps_identity = job["keeps_identity"]
        readings, names = tuple(map(tuple, job["readings"])), tuple(self.surroundings.shared(self.scope).items())
        try:
            line.ask("start", readings, tuple(job["imports"]), names, line.keeps_identity)
        except BaseException as error:
            line.referee.fail(summary(error))
        line.surroundings = self.surroundings


def run_tests(line: Line, job: "dict[str, Any]") -> "NoReturn":
    referee, entry_point = line.referee, job["entry_point"]
    scope = vars(sys.modules.setdefault("__main__", Module("__main__")))
    names = scope["__builtins__"] = Names(line, job, scope)
    scope["__file__"] = "/dev/null"

    def fail(error: BaseException) -> "NoReturn":
        place = failed_line(error, job["tests"])
        is_ours = not line.came_across(error)
        if is_ours and isinstance(error, ModuleNotFoundError) and "import" in (place or "import"):
            referee.end("broken", f"{error} in the sandbox")
        if is_ours and type(error).__name__ == "FixtureLookupError":
            referee.end("broken", f"pytest has no fixture {error.argname}")  # type: ignore[attr-defined]
        hint = line.hint
        referee.fail(summary(error) + (place and f", at: {place}") + hint)

    def attempt(work: "Any") -> None:
        try:
            work()
        except BaseException as error:
            if not isinstance(error, SystemExit) or line.came_across(error) or error.code:
                fail(error)

    if job["needs_pytest"] or job["unrun"] or "unittest" in job["tests"]:
        from vfnb.scoring.answers.programs.runners import run_other_cases, run_pytest, run_test, watch_unittest
    for path in job["introspection"]:
        line.redirect(path)
    if job["needs_pytest"]:
        # It is run below, on the tests that are in memory.
        attempt(lambda: setattr(__import__("pytest"), "main", lambda *_, **__: 0))
    ran = watch_unittest(fail, referee) if "unittest" in job["tests"] else None
    attempt(lambda: exec(compile(job["tests"], "tests.py", "exec"), scope))
    if entry_point and "check" in scope:
        attempt(lambda: scope["check"](names[entry_point]))
    if job["needs_pytest"]:
        attempt(lambda: run_pytest(fail))
    else:
        for name in job["unrun"]:
            attempt(lambda name=name: run_test(scope[name]))
        if ran is not None:
            attempt(lambda: run_other_cases(ran))
    if not referee.has_started:
        referee.end("broken", "they never use the reply's code; a `check` function needs entry_point")
    referee.end("passed")


def failed_line(error: BaseException, tests: str) -> str:
    """The innermost line of the tests that it passed through."""
    place, frame = "", error.__traceback__
    while frame:
        if frame.tb_frame.f_code.co_filename == "tests.py":
            place = "".join(tests.split("\n")[frame.tb_lineno - 1 : frame.tb_lineno])[:300]
        frame = frame.tb_next
    return place


def set_dumpable(is_dumpable: bool) -> None:
    """Other processes of this user can open a process's memory and files only while it is dumpable."""
    if sys.platform != "linux":
        return
    # ctypes itself takes as long to import as Python does to start.
    c = __import__("_ctypes")
    if c.call_function(c.dlsym(c.dlopen(None), "prctl"), (4, int(is_dumpable))):
        raise OSError("the tests' process could not be made undumpable")


def silence(*fds: int) -> None:
    null = posix.open("/dev/null", posix.O_RDWR)
    for fd in fds:
        posix.dup2(null, fd)
    posix.close(null)


def check_function() -> None:
    set_dumpable(False)
    (heard, asked), (answers, answered) = posix.pipe(), posix.pipe()
    child = posix.fork()
    if not child:
        try:
            silence(0, 1, 2)
            posix.close(asked)
            posix.close(answers)
            with open(heard, "rb") as requests, open(answered, "wb") as replies:
                Solution(requests, replies).serve()
        finally:
            posix._exit(0)
    posix.close(heard)
    posix.close(answered)
    job = marshal.loads(sys.stdin.buffer.read())
    silence(1)
    sys.stderr = sys.stdout
    with open(asked, "wb") as requests, open(answers, "rb") as replies:
        allow_depth(sys.getrecursionlimit() + 4)
        run_tests(Line(Referee(child, job["seconds"]), replies, requests, job["tests"]), job)


def check_program() -> None:
    """The expected output never enters the sandbox."""
    job = marshal.loads(sys.stdin.buffer.read())
    # A file and not a pipe, since fast readers ask for its size.
    name = f".input-{posix.urandom(8).hex()}"
    with open(name, "wb+") as file:
        posix.unlink(name)
        file.write(job["input"].encode())
        file.seek(0)
        posix.dup2(file.fileno(), 0)
    set_dumpable(False)
    (wait, go), (errors, report) = posix.pipe(), posix.pipe()
    child = posix.fork()
    if not child:
        silence(2)
        set_dumpable(True)  # Or it could not open /dev/stdin.
        posix.read(wait, 1)
        sys.stdin = open(0, encoding="utf-8", closefd=False)  # noqa: SIM115
        sys.excepthook = lambda _, error, __: posix.write(report, summary(error).encode(errors="replace"))
        load(job["readings"], new_module("__main__"))
        return
    referee = Referee(child, job["seconds"])
    referee.start()
    posix.write(go, b".")
    status = posix.waitpid(child, 0)[1]
    referee.child = 0
    if status:
        referee.fail(last_words(errors) or f"it ended with status {posix.waitstatus_to_exitcode(status)}")
    referee.end("passed")


def last_words(errors: int) -> str:
    """The exception that ended the program, if one did."""
    posix.set_blocking(errors, False)
    try:
        return posix.read(errors, 2000).decode(errors="replace")
    except BlockingIOError:
        return ""


if __name__ == "__main__":
    # The code under test gets a `__main__` of its own, and this one must outlive the swap.
    own = sys.modules.pop("__main__")
    _signal.signal(_signal.SIGINT, _signal.SIG_DFL)
    # The command that loads the checker has left their sources here.
    sys.meta_path += [RareModules(own.rare), Packages()]
    vars(builtins).update(exit=sys.exit, quit=sys.exit)
    (check_program if sys.argv.pop() == "program" else check_function)()
