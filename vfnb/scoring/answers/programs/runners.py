"""Runs the test functions, classes and cases that the tests only define. It runs in the sandbox."""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from vfnb.scoring.answers.programs.checker import Referee


def run_pytest(fail: "Any") -> None:
    """It reads no file, since the code could have written one."""
    pytest = __import__("pytest")

    class Tests(pytest.Module):  # type: ignore[name-defined,misc]
        def _getobj(self) -> "Any":
            return sys.modules["__main__"]

    class Plugin:
        def pytest_collection(self, session: "Any") -> bool:
            module = Tests.from_parent(session, path=__import__("pathlib").Path("/dev/null"))
            session.items = list(session.genitems(module))
            session.testscollected = len(session.items)
            return True

        def pytest_exception_interact(self, call: "Any") -> None:
            fail(call.excinfo.value)

    options = [
        "-c",
        "/dev/null",
        "--noconftest",
        "--assert=plain",
        "--capture=sys",
        "--tb=no",
        "-p",
        "no:cacheprovider",
    ]
    status = sys.modules["_pytest.config"].main([*options, "/dev/null"], [Plugin()])
    if status:
        raise AssertionError(f"pytest ended with status {int(status)}")


def watch_unittest(fail: "Any", referee: "Referee") -> "list[Any]":
    """A case that fails ends the grade, however it was run. Returns a list that gains each case that starts."""
    result, ran = __import__("unittest").TestResult, []
    start = result.startTest

    def started(self: "Any", test: "Any") -> None:
        ran.append(test.id())
        start(self, test)

    result.startTest = started
    result.addError = result.addFailure = result.addSubTest = lambda *given: given[-1] and fail(given[-1][1])
    result.addUnexpectedSuccess = lambda _, test: referee.fail(f"{test} was expected to fail")
    return ran


def run_other_cases(ran: "list[Any]") -> None:
    unittest = sys.modules["unittest"]
    classes = unittest.TestLoader().loadTestsFromModule(sys.modules["__main__"])
    unittest.TestSuite(case for cases in classes for case in cases if case.id() not in ran).run(unittest.TestResult())


def run_test(test: "Any") -> None:
    """As pytest would, for a function or a class with no fixtures."""
    if not isinstance(test, type):
        result = test()
        if hasattr(result, "__await__"):
            __import__("asyncio").run(result)
    elif not hasattr(test, "failureException"):
        call_if_there(test, "setup_class", test)
        for name in dict.fromkeys(name for kind in test.__mro__ for name in vars(kind)):
            if name.startswith("test") and callable(method := getattr(case := test(), name)):
                call_if_there(case, "setup_method", method)
                run_test(method)
                call_if_there(case, "teardown_method", method)


def call_if_there(owner: "Any", name: str, argument: "Any") -> None:
    if hook := getattr(owner, name, None):
        hook(*[argument][: hook.__code__.co_argcount - hasattr(hook, "__self__")])
