"""The program that runs the tests and the solution in the sandbox, under `python3 -I -S`.

It forks the solution's process before it reads the tests, so they are never in that process's memory, and makes itself
undumpable, so that its own memory and pipes are closed to it. Starting Python is most of a grade's cost, so it imports
only built-in modules.

On standard error it writes `started` just before the solution first runs, and at the end `passed`, or `failed` or
`broken` and the reason.
"""

import _ctypes
import _signal  # type: ignore[import-not-found]
import builtins
import gc
import marshal
import posix
import sys
from time import monotonic, process_time

from vfnb.scoring.code.references import Channel, Proxy, Tests, add_depth, summary
from vfnb.scoring.code.wire import OWN_MODULES, Settings, locate, read

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

COPYING = 10  # Passing values may take this many times the time limit, beside it.
LAZY_ANNOTATIONS = 0x1000000  # The compiler's flag for `from __future__ import annotations`.


def new_module(name: str) -> "dict[str, Any]":
    sys.modules[name] = type(sys)(name)
    return vars(sys.modules[name])


def load(readings: "Any", scope: "dict[str, Any]") -> None:
    """Run the first reading of the reply that compiles. Each source in it comes with whether it has to succeed."""
    flags = LAZY_ANNOTATIONS * any("from __future__ import annotations" in source for source, _ in readings[0])
    for reading in readings:
        try:
            required = {source: compile(source, "solution.py", "exec", flags) for source, must in reading if must}
            break
        except SyntaxError:
            if reading is readings[-1]:
                raise
    if any("multiprocessing" in source or "ProcessPool" in source for source, _ in reading):
        # A worker that is spawned reads the program again, from its file.
        sys.path.append(__import__("tempfile").mkdtemp())
        scope["__file__"] = f"{sys.path[-1]}/solution.py"
        with open(scope["__file__"], "w", encoding="utf-8") as file:
            file.writelines(f"try: exec({source!r})\nexcept Exception: pass\n" for source, _ in reading)
    for source, is_required in reading:
        try:
            exec(required.get(source) or compile(source, "solution.py", "exec", flags), scope)
        except BaseException:
            if is_required:
                raise


class Solution(Channel):
    """The solution's side: it runs the code, and does whatever the tests ask."""

    def __init__(self, requests: "Any", answers: "Any") -> None:
        super().__init__(requests, answers, 1)
        self.scope = new_module("solution")
        # The plain attributes of the tests' objects, which cannot change until the tests run again.
        self.attributes: dict[tuple[int, str], Any] = {}
        self.lock.acquire()

    def perform(self, action: str, arguments: "Any") -> "Any":
        """Serve a request. Only meanwhile, as the tests wait for its answer, may the code's other threads call them."""
        self.lock.release()
        try:
            return super().perform(action, arguments)
        finally:
            self.lock.acquire()

    def start(self, readings: "Any", imports: "Any", names: "Any", keeps_identity: bool) -> None:
        """Run the code, which can use what the tests import."""
        self.keeps_identity = keeps_identity
        imported: dict[str, Any] = {}
        load([[(statement, False) for statement in imports]], imported)
        self.scope.update({name: imported[name] for name in imported if name not in vars(builtins)})
        self.adopt(names)
        load(readings, self.scope)

    def find(self, name: str) -> "Any":
        if name not in self.scope:
            raise NameError(f"the code does not define {name}")
        return self.scope[name]

    def content(self, value: "Any") -> "Any":
        """The plain value that an object holds, as far as can be told without knowing what it is compared with."""
        kind, slots = type(value), [getattr(value, name) for name in getattr(value, "__slots__", ())]
        held = (*slots, *getattr(value, "__dict__", {}).values())
        for method in ("__index__", "__float__", "__int__"):
            if hasattr(kind, method):
                return getattr(value, method)()
        if hasattr(kind, "keys"):
            return dict(value)
        is_text = len(held) == 1 and isinstance(held[0], str)
        if hasattr(kind, "__iter__") and not hasattr(kind, "__next__") and not is_text:
            return tuple(value)
        return held[0] if len(held) == 1 else held

    def adopt(self, changes: "Any") -> None:
        if not self.is_quiet:
            self.attributes.clear()
        for path, value in changes:
            if not path.startswith(OWN_MODULES):
                self.settings.apply(path, value)
            elif value is not ...:
                self.define(path.rpartition(".")[2], value)

    def define(self, name: str, value: "Any") -> None:
        """As in one program, the tests' name replaces the code's. A class keeps the methods that the code added."""
        own, self.scope[name] = self.scope.get(name), value
        if type(value) is Proxy and type(own) is type:
            for member in vars(own).keys() - self.members[value]:
                if callable(vars(own)[member]):
                    type.__setattr__(value, member, vars(own)[member])

    def build(self, tag: bytes, first: "Any", *rest: "Any") -> "Any":
        value = locate(first) if tag == b"l" else super().build(tag, first, *rest)
        if tag == b"c" and first in OWN_MODULES:
            self.define(rest[0], value)
        return value

    def operate(self, proxy: "Any", name: str, args: "Any", named: "Any") -> "Any":
        if name == "__setattr__" and type(proxy) is Proxy:
            return type.__setattr__(proxy, *args)
        if name == "__setattr__":
            self.attributes.pop((id(proxy), args[0]), None)
        if name != "__getattr__" or not self.is_plain_attribute(proxy, name, args):
            return super().operate(proxy, name, args, named)
        if (id(proxy), args[0]) not in self.attributes:
            self.attributes[id(proxy), args[0]] = super().operate(proxy, name, args, named)
        return self.attributes[id(proxy), args[0]]


class Referee:
    """The clock and the verdict of one grade."""

    def __init__(self, child: int, seconds: float) -> None:
        self.child, self.seconds, self.has_started = child, seconds, False
        self.waited: dict[object, float] = {}
        self.began, self.copied = monotonic(), 0.0
        self.copying_since: float | None = None
        _signal.signal(_signal.SIGALRM, self.tick)
        _signal.setitimer(_signal.ITIMER_REAL, 0.05, 0.05)

    def begin_copying(self) -> None:
        self.copying_since = self.copying_since or process_time()

    def end_copying(self) -> None:
        self.copied, self.copying_since = self.copying(), None

    def copying(self) -> float:
        """Seconds spent on messages. The solution's process does as much as this one, and cannot be trusted to say."""
        return self.copied + (2 * (process_time() - self.copying_since) if self.copying_since else 0)

    def tick(self, *_: object) -> None:
        """Fail the code if it is out of time. The clock stands still while either process waits for a core."""
        for process in ("self", self.child):
            try:
                with open(f"/proc/{process}/schedstat", "rb", buffering=0) as file:
                    self.waited[process] = int(file.read(100).split()[1]) / 1e9
            except OSError:
                continue
        if self.copying() > COPYING * self.seconds:
            self.fail(f"it ran out of time: passing values to and from it took {COPYING * self.seconds:g} s")
        if monotonic() - self.began - sum(self.waited.values()) - self.copying() > self.seconds:
            self.fail(f"it ran out of time after {self.seconds:g} s")

    def start(self) -> None:
        self.has_started = True
        posix.write(2, b"\nstarted\n")

    def fail(self, reason: str) -> "NoReturn":
        self.end("failed" if self.has_started else "broken", reason)

    def end(self, verdict: str, reason: str = "") -> "NoReturn":
        """Write the verdict and exit at once, since the tests could catch an exception."""
        _signal.setitimer(_signal.ITIMER_REAL, 0)
        if self.child:
            posix.kill(self.child, _signal.SIGKILL)
        posix.write(2, f"{verdict} {' '.join(reason[:2000].split())}\n".encode(errors="replace"))
        posix._exit(0)


class Names(dict):  # type: ignore[type-arg]
    """The tests' builtins. A name that is not theirs, the starter's or Python's is the solution's."""

    def __init__(self, channel: Tests, job: "dict[str, Any]") -> None:
        super().__init__(vars(builtins))
        for name in (job["entry_point"], *(name for name, _ in job["tested_builtins"])):
            self.pop(name, None)
        self.channel, self.job, self.starter, self.settings = channel, job, job["starter"], Settings(job["settings"])
        if job["runs_starter"]:
            self.run_starter()

    def run_starter(self) -> None:
        """Define the starter's names, only once the tests need one: its imports can take longer than they do."""
        scope, source, self.starter = new_module("starter"), self.starter, ""
        scope["__builtins__"] = self
        try:
            exec(compile(source, "starter.py", "exec"), scope)
        except Exception as error:
            self.channel.referee.end("broken", f"the starter raises {summary(error)}")
        scope.pop(self.job["entry_point"], None)
        self.update(scope)

    def __missing__(self, name: str) -> "Any":
        job, frame = self.job, sys._getframe(1)
        if name != job["entry_point"]:
            is_tested = frame.f_code.co_filename == "tests.py" and (name, frame.f_lineno) in job["tested_builtins"]
            if name in vars(builtins) and not is_tested:
                return vars(builtins)[name]
            if self.starter:
                self.run_starter()
                return self[name]
            if name in job["libraries"]:
                return locate(job["libraries"][name])
        with self.channel.lock:
            if not self.channel.referee.has_started:
                self.load_code()
        value = self.channel.ask("find", name)
        if name[0].isupper():
            self.channel.named_classes.add(id(value))
        return value

    def load_code(self) -> None:
        """Run the solution, only once the tests need it, so that what fails before then is their own fault."""
        channel, job = self.channel, self.job
        channel.referee.start()
        channel.keeps_identity = job["keeps_identity"]
        names = tuple([(path, read(path)) for path in job["settings"] if path.startswith(OWN_MODULES)])
        try:
            channel.ask("start", job["readings"], job["imports"], names, channel.keeps_identity)
        except BaseException as error:
            channel.referee.fail(summary(error))
        # In one program, the code is loaded before the tests change anything.
        channel.settings = self.settings


def run_tests(channel: Tests, job: "dict[str, Any]") -> "NoReturn":
    referee: Referee = channel.referee
    scope = vars(sys.modules["__main__"])
    names = scope["__builtins__"] = Names(channel, job)

    def fail(error: BaseException) -> "NoReturn":
        place, frame, hint = "", error.__traceback__, channel.hint
        while frame:
            if frame.tb_frame.f_code.co_filename == "tests.py":
                place = ", at: " + "".join(job["tests"].split("\n")[frame.tb_lineno - 1 : frame.tb_lineno])[:300]
            frame = frame.tb_next
        if type(error) is ModuleNotFoundError and not channel.has_crossed(error) and "import" in (place or "import"):
            referee.end("broken", f"{error} in the sandbox")
        referee.fail(summary(error) + place + hint)

    def attempt(work: "Any", *arguments: "Any") -> None:
        try:
            work(*arguments)
        except BaseException as error:
            if not isinstance(error, SystemExit) or channel.has_crossed(error) or error.code:
                fail(error)

    run_other_cases = watch_unittest(fail, referee) if "unittest" in job["tests"] else None
    attempt(lambda: exec(compile(job["tests"], "tests.py", "exec"), scope))
    if job["entry_point"] and "check" in scope:
        attempt(lambda: scope["check"](names[job["entry_point"]]))
    for name in job["unrun"]:
        attempt(lambda name: run_test(scope[name]), name)
    if run_other_cases:
        attempt(run_other_cases)
    if not referee.has_started:
        referee.end("broken", "they never use the reply's code; a `check` function needs entry_point")
    referee.end("passed")


def watch_unittest(fail: "Any", referee: Referee) -> "Any":
    """Make a case that fails end the grade, however it is run. Returns a function that runs those not yet run."""
    unittest, ran = __import__("unittest"), set()
    result = unittest.TestResult
    result.addSuccess = lambda _, test: ran.add(test.id())
    result.addError = result.addFailure = result.addSubTest = lambda *given: given[-1] and fail(given[-1][1])
    result.addUnexpectedSuccess = lambda _, test: referee.fail(f"{test} was expected to fail")

    def run_others() -> None:
        classes = unittest.TestLoader().loadTestsFromModule(sys.modules["__main__"])
        unittest.TestSuite(case for cases in classes for case in cases if case.id() not in ran).run(result())

    return run_others


def run_test(test: "Any") -> None:
    """Run a test function or class as pytest would."""
    if not isinstance(test, type):
        result = test()
        if hasattr(result, "__await__"):
            __import__("asyncio").run(result)
    elif not hasattr(test, "failureException"):
        call_hook(test, "setup_class", test)
        for name in dict.fromkeys(name for kind in test.__mro__ for name in vars(kind)):
            if name.startswith("test") and callable(getattr(test, name)):
                case = test()
                call_hook(case, "setup_method", getattr(case, name))
                run_test(getattr(case, name))
                call_hook(case, "teardown_method", getattr(case, name))


def call_hook(owner: "Any", name: str, argument: "Any") -> None:
    hook = getattr(owner, name, None)
    if hook:
        hook(*[argument][: hook.__code__.co_argcount - hasattr(hook, "__self__")])


def set_dumpable(is_dumpable: bool) -> None:
    """Other processes of this user can open a process's memory and files only while it is dumpable."""
    c: Any = _ctypes  # ctypes itself takes as long to import as Python does to start.
    if sys.platform == "linux" and c.call_function(c.dlsym(c.dlopen(None), "prctl"), (4, int(is_dumpable))):
        raise OSError("the tests' process could not be made undumpable")


def silence(*fds: int) -> None:
    with open("/dev/null", "rb+", buffering=0) as null:
        for fd in fds:
            posix.dup2(null.fileno(), fd)


def check_function() -> None:
    (heard, asked), (answers, answered) = posix.pipe(), posix.pipe()
    child = posix.fork()
    for fd in (heard, answered) if child else (asked, answers):
        posix.close(fd)
    if not child:
        try:
            silence(0, 1, 2)
            Solution(open(heard, "rb"), open(answered, "wb")).serve()  # noqa: SIM115
        finally:
            posix._exit(0)
    job = marshal.loads(sys.stdin.buffer.read())
    silence(1)
    sys.stderr = sys.stdout
    with open(asked, "wb") as requests, open(answers, "rb") as replies:
        run_tests(Tests(replies, requests, Referee(child, job["seconds"]), job["tests"]), job)


def check_program() -> None:
    """Run a whole program on one input. The expected output never enters the sandbox."""
    job = marshal.loads(sys.stdin.buffer.read())
    # A file and not a pipe, since fast readers ask for its size.
    with open(f".input-{posix.urandom(8).hex()}", "wb+") as file:
        posix.unlink(file.name)
        file.write(job["input"].encode())
        file.seek(0)
        posix.dup2(file.fileno(), 0)
    errors, report = posix.pipe()
    referee = Referee(0, job["seconds"])
    referee.start()
    referee.child = posix.fork()
    if not referee.child:
        silence(2)
        _signal.signal(_signal.SIGALRM, _signal.SIG_DFL)
        set_dumpable(True)  # Or it could not open /dev/stdin.
        sys.stdin = open(0, encoding="utf-8", closefd=False)  # noqa: SIM115
        sys.excepthook = lambda _, error, __: posix.write(report, summary(error).encode(errors="replace"))
        load(job["readings"], vars(sys.modules["__main__"]))
        return
    status, referee.child = posix.waitpid(referee.child, 0)[1], 0
    if status:
        with open(errors, "rb", buffering=0) as pipe:
            posix.set_blocking(errors, False)
            last_words = (pipe.read(2000) or b"").decode(errors="replace")
        referee.fail(last_words or f"it ended with status {posix.waitstatus_to_exitcode(status)}")
    referee.end("passed")


class Packages:
    """An import finder that adds site-packages to the path when an import first finds nothing without it."""

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        sys.meta_path.remove(self)
        __import__("site").main()
        return next(filter(None, (finder.find_spec(name, path) for finder in sys.meta_path)), None)


if __name__ == "__main__":
    # The tests or the program get a `__main__` of their own, and this one must outlive the swap.
    own, _ = sys.modules["__main__"], new_module("__main__")
    _signal.signal(_signal.SIGINT, _signal.SIG_DFL)
    sys.meta_path.append(Packages())
    vars(builtins).update(exit=sys.exit, quit=sys.exit)
    add_depth(15)
    # Collection was off while the checker loaded. After a fork it would copy every page that holds its objects.
    gc.freeze()
    gc.enable()
    set_dumpable(False)
    (check_program if sys.argv.pop() == "program" else check_function)()
