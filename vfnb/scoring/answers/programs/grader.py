"""The code grader's side of the sandbox. `checker.py` is the other."""

import ast
import contextlib
import functools
import importlib.util
import marshal
import math
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from vfnb.records.config import as_config
from vfnb.records.errors import ConfigError, SandboxError
from vfnb.records.trace import Score, Trace
from vfnb.runtimes.base import Runtime
from vfnb.runtimes.config import RuntimeConfig
from vfnb.runtimes.supervisor.main import FORKABLE
from vfnb.scoring.answers.programs.reading import completed, defined, has_code, readings
from vfnb.scoring.answers.programs.suites import BUILTINS, plan, tested_builtins
from vfnb.scoring.answers.programs.turns import turn
from vfnb.support.text import one_line

# The checker is read with no buffer, which would take in the tests as well, before the reply's process has been forked.
_BOOT = """\
import marshal, posix, sys, _frozen_importlib_external as machinery
data, size = b"", int(sys.argv.pop())
while len(data) < size:
    data += posix.read(0, size - len(data)) or sys.exit("the checker was cut short")
magic, usual, rare = marshal.loads(data)
if magic and magic != getattr(machinery, "MAGIC_NUMBER", 0):
    posix._exit(86)
for name, program in usual:
    exec(marshal.loads(program) if magic else program, vars(sys.modules.setdefault(name, type(sys)(name))))
"""
_OTHER_VERSION = 86
"""Its exit status when it cannot use this Python's bytecode."""
_USUAL_MODULES = ("twins", "wire", "peer", "solution", "stand_ins", "surroundings", "checker")
"""Compiling these would cost more than the rest of a grade, so they go as bytecode to a Python that can use it."""
_RARE_MODULES = ("borrowing", "lending", "runners", "seeds", "set_order")
"""These go as compressed source, and are compiled when they are imported."""
_other_pythons: set[tuple[str, str | None, str]] = set()
"""The runtimes' types, images and interpreters that have been found to need source."""
_EVERY_PYTHON = 4
"""The version of marshal's format."""


class _NotStarted(SandboxError):
    """The sandbox answers, but the checker did not get as far as running the code."""


class _Case(NamedTuple):
    input: str
    output: str


async def code(
    reply: str | None,
    tests: Any,
    entry_point: str | None = None,
    starter: str | None = None,
    runtime: Runtime | RuntimeConfig | str | None = None,
    trace: Trace | None = None,
    *,
    timeout: float = 10.0,
    python: str = "python3",
) -> Score:
    r"""1 if the reply's Python code passes every test in a sandbox, else 0, with the reason.

    The code is the last fenced block that defines what the tests use, with the imports and helpers of the other blocks,
    or else the whole reply. It runs in another process from the tests. Whatever it does there is scored. Tests that
    cannot run, and a sandbox that cannot start, raise.

    >>> await code("def double(x): return 2 * x", ["assert double(2) == 4"])
    Score(1.0, 'passed')
    >>> await code("print(2 * int(input()))", [{"input": "2\n", "output": "4\n"}])
    Score(1.0, 'passed')

    Args:
        tests: Python source, a list of its lines, or a list of cases with the `input` and `output` of a program.
        entry_point: The function that the reply is to define. A `check` function in the tests is called with it.
        starter: Code that ends with that function's signature. The reply may then be only its body.
        runtime: As a reward, the Env's. In a call, a running sandbox or a config; by default a fresh one that isolates.
        trace: Gets the reason for a 0, as `info["test_failure"]`.
        timeout: Seconds for all the source, or for each case. Waiting for a core does not count.
        python: The interpreter in the sandbox, such as that of a mounted venv.
    """
    if not (isinstance(timeout, int | float) and 0 < timeout < math.inf):
        raise ConfigError(f"timeout must be seconds above 0, not {timeout!r}.")
    suite = _suite(tests)
    entry_point, starter = _given(entry_point, "entry_point"), _given(starter, "starter")
    if (starter or entry_point) and not (isinstance(suite, str) and entry_point and entry_point.isidentifier()):
        raise ValueError("entry_point is a function's name, for tests that are Python source, and starter needs it.")
    found = readings(reply, entry_point, starter, suite if isinstance(suite, str) else None)
    job: dict[str, Any] = {"readings": found, "seconds": float(timeout)}
    async with turn(), contextlib.AsyncExitStack() as stack:
        if not isinstance(runtime, Runtime):
            runtime = await stack.enter_async_context(as_config(RuntimeConfig, runtime, "runtime").make())
            await runtime.set_network()
        if isinstance(suite, str):
            job |= {"tests": suite, "entry_point": entry_point, "starter": completed(starter) if starter else ""}
            failure = await _check_source(runtime, python, job)
        else:
            failure = await _check_cases(runtime, python, job, suite)
    if failure and not has_code(reply):
        failure = "no code found"
    if trace and failure:
        trace.info["test_failure"] = failure
    elif trace:
        trace.info.pop("test_failure", None)
    return Score(0, failure) if failure else Score(1, "passed")


code.__vfnb_turn__ = turn  # type: ignore[attr-defined]


def _given(value: Any, name: str) -> str | None:
    """A frame gives NaN for an empty cell."""
    if isinstance(value, str) or value is None or value != value:
        return str(value) if isinstance(value, str) and value.strip() else None
    raise ValueError(f"{name} must be text, not {one_line(repr(value), 60)}.")


def _suite(tests: Any) -> str | list[_Case]:
    if isinstance(tests, Mapping) and tests.keys() == {"inputs", "outputs"}:
        tests = [{"input": given, "output": due} for given, due in zip(tests["inputs"], tests["outputs"], strict=True)]
    items = list(tests) if isinstance(tests, Iterable) and not isinstance(tests, str | Mapping) else [tests]
    if all(isinstance(item, str) for item in items) and "".join(items).strip():
        return "\n".join(items)
    cases = [(item.get("input"), item.get("output")) if isinstance(item, Mapping) else (None,) for item in items]
    if cases and all(isinstance(part, str) for case in cases for part in case):
        return [_Case(*map(str, case)) for case in cases]
    raise ValueError(
        'tests must be Python source, a list of its lines, or a list such as [{"input": "2", "output": "4"}], '
        f"not {one_line(repr(tests), 80)}."
    )


async def _check_source(runtime: Runtime, python: str, job: dict[str, Any]) -> str | None:
    tests, entry_point = job["tests"], job["entry_point"]
    source = "\n".join(part for part, _ in job["readings"][0])
    shadowed = BUILTINS & defined(source) - defined(job["starter"]) - {entry_point}
    tested = {site for site in tested_builtins(tests) if site[0] in shadowed} if shadowed else set()
    job = job | plan(tests, entry_point, source, job["starter"]) | {"tested_builtins": tested}
    try:
        return (await _check(runtime, python, "function", job))[0]
    except ValueError as error:
        # Or a reply could leave itself unscored, by defining nothing.
        if "never use the reply's code" in str(error) and (sites := tested_builtins(tests)):
            return f"the code does not define {' or '.join(sorted({name for name, _ in sites}))}"
        raise


async def _check_cases(runtime: Runtime, python: str, job: dict[str, Any], cases: list[_Case]) -> str | None:
    for number, case in enumerate(cases, start=1):
        room = 2 * len(case.output.encode()) + (1 << 16)
        try:
            failure, output = await _check(runtime, python, "program", job | {"input": case.input}, room)
        except _NotStarted:
            if number == 1:
                raise
            return f"case {number}: the program had left the sandbox unusable"
        if failure is None and _lines(output) != _lines(case.output):
            failure = f"it printed {one_line(output, 80)!r}, not {one_line(case.output, 80)!r}"
        if failure:
            return f"case {number}: {failure}"
    return None


def _lines(output: str) -> list[str]:
    return [line.rstrip() for line in output.rstrip().split("\n")]


async def _check(
    runtime: Runtime, python: str, kind: str, job: dict[str, Any], room: int = 1 << 16
) -> tuple[str | None, str]:
    """Why the code failed, if it did, and what it printed."""
    interpreter = (runtime.type, runtime.config.image, python)
    as_bytecode = interpreter not in _other_pythons
    checker = _checker(as_bytecode)
    # A whole program has to end as Python does, with its threads joined and its output flushed.
    options = FORKABLE[1:] if kind == "function" else ("-I", "-S", "-X", "utf8", "-c")
    result = await runtime.run(
        [python, *options, _BOOT, kind, str(len(checker))],
        stdin=checker + marshal.dumps(job, _EVERY_PYTHON),
        # The checker keeps the time. This is for one that the code has stopped or starved.
        timeout=20 * job["seconds"] + 10,
        max_output=room,
    )
    if as_bytecode and result.exit_code == _OTHER_VERSION and "started" not in result.stderr:
        _other_pythons.add(interpreter)
        return await _check(runtime, python, kind, job, room)
    said = result.stderr.splitlines()
    verdict, _, reason = (said or [""])[-1].partition(" ")
    if verdict == "broken" and result.exit_code == 0:
        raise ValueError(f"The tests cannot be run: {reason}.")
    if "started" not in said:
        cause = one_line(result.stderr[-300:], 300) or f"status {result.exit_code}"
        raise _NotStarted(f"The tests did not start under {python}, which must be Python 3.9 or later: {cause}")
    if verdict == "passed" and result.exit_code == 0 and not result.truncated:
        return None, result.stdout
    if result.truncated:
        return "it printed far too much", ""
    if verdict == "failed":
        return reason or "it failed", ""
    return "it ran out of time" if result.timed_out else "it brought down the tests' process", ""


@functools.cache
def _checker(as_bytecode: bool) -> bytes:
    """The sandbox's side of the grader, in the form that `_BOOT` reads."""
    sources = {name: Path(__file__).with_name(f"{name}.py").read_bytes() for name in _USUAL_MODULES + _RARE_MODULES}
    # An empty package, for the rare modules to be imported from.
    usual = [
        (__package__, b"__path__ = []"),
        *((f"{__package__}.{name}", sources[name]) for name in _USUAL_MODULES[:-1]),
    ]
    usual.append(("__main__", sources["checker"]))
    if as_bytecode:
        usual = [(name, _bytecode(source)) for name, source in usual]
    rare = {f"{__package__}.{name}": zlib.compress(sources[name]) for name in _RARE_MODULES}
    return marshal.dumps((importlib.util.MAGIC_NUMBER if as_bytecode else None, usual, rare), _EVERY_PYTHON)


def _bytecode(source: bytes) -> bytes:
    """Without annotations or docstrings, since every grade pays for its size."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.arg):
            node.annotation = None
        elif isinstance(node, ast.FunctionDef):
            node.returns = None
    return marshal.dumps(compile(tree, "checker", "exec", dont_inherit=True, optimize=2))
