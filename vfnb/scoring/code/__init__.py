"""The code grader, which runs a reply's Python against tests in a sandbox. `checker.py` is what runs there."""

import asyncio
import contextlib
import contextvars
import functools
import importlib.util
import marshal
import math
import weakref
import zlib
from collections.abc import AsyncIterator, Iterable, Mapping
from importlib import resources
from typing import Any

from vfnb.records.config import as_config
from vfnb.records.errors import ConfigError, SandboxError
from vfnb.records.trace import Score, Trace
from vfnb.runtimes.base import Runtime
from vfnb.runtimes.config import RuntimeConfig
from vfnb.runtimes.supervisor.main import FORKABLE
from vfnb.scoring.code.replies import completed, has_code, readings
from vfnb.scoring.code.suites import plan, tested_builtins
from vfnb.support.processes import cores
from vfnb.support.text import one_line

# The checker is read with no buffer, which would take in the tests as well, before the reply's process has been forked.
_BOOT = """\
import gc, marshal, posix, sys, _frozen_importlib_external as machinery
gc.disable()
rest = data = memoryview(bytearray(int(sys.argv.pop())))
while rest:
    rest = rest[posix.readv(0, [rest]) or sys.exit("the checker was cut short") :]
magic, programs, source = marshal.loads(data)
if magic != getattr(machinery, "MAGIC_NUMBER", 0):
    programs = __import__("zlib").decompress(source)
for name, program in marshal.loads(programs):
    exec(program, vars(sys.modules.setdefault(name, type(sys)(name))))
"""
_MARSHAL_VERSION = 4  # One that every Python reads.
# How many programs are graded at once: one more than the cores, so that none is idle between two sandboxes.
WIDTH = cores() + 1
_gates: weakref.WeakValueDictionary[object, asyncio.Semaphore] = weakref.WeakValueDictionary()
_has_turn = contextvars.ContextVar("has_turn", default=False)


class _NotStarted(SandboxError):
    """The sandbox answers, but the checker did not get as far as running the code."""


@contextlib.asynccontextmanager
async def turn() -> AsyncIterator[None]:
    """Wait until fewer than `WIDTH` programs are being graded, unless the caller has done so."""
    gate = _gates.setdefault(asyncio.get_running_loop(), asyncio.Semaphore(WIDTH))
    async with contextlib.nullcontext() if _has_turn.get() else gate:
        token = _has_turn.set(True)
        try:
            yield
        finally:
            _has_turn.reset(token)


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
    job: dict[str, Any] = {"readings": tuple(map(tuple, found)), "seconds": float(timeout)}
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
    """An optional field's text. None if it is blank, or the NaN that a frame gives for an empty cell."""
    if isinstance(value, str) or value is None or value != value:
        return str(value) if isinstance(value, str) and value.strip() else None
    raise ValueError(f"{name} must be text, not {one_line(repr(value), 60)}.")


def _suite(tests: Any) -> str | list[tuple[str, str]]:
    if isinstance(tests, Mapping) and tests.keys() == {"inputs", "outputs"}:
        tests = [{"input": given, "output": due} for given, due in zip(tests["inputs"], tests["outputs"], strict=True)]
    items = list(tests) if isinstance(tests, Iterable) and not isinstance(tests, str | Mapping) else [tests]
    if all(isinstance(item, str) for item in items) and "".join(items).strip():
        return "\n".join(items)
    cases = [(item.get("input"), item.get("output")) if isinstance(item, Mapping) else (None,) for item in items]
    if cases and all(isinstance(part, str) for case in cases for part in case):
        return [(str(case[0]), str(case[-1])) for case in cases]
    raise ValueError(
        'tests must be Python source, a list of its lines, or a list such as [{"input": "2", "output": "4"}], '
        f"not {one_line(repr(tests), 80)}."
    )


async def _check_source(runtime: Runtime, python: str, job: dict[str, Any]) -> str | None:
    source = "\n".join(part for part, _ in job["readings"][0])
    job = job | plan(job["tests"], job["entry_point"], source, job["starter"])
    try:
        return (await _check(runtime, python, "function", job))[0]
    except ConfigError as error:
        # Or a reply could leave itself unscored, by defining nothing.
        sites = tested_builtins(job["tests"])
        if "never use the reply's code" in str(error) and sites:
            return f"the code does not define {' or '.join(sorted({name for name, _ in sites}))}"
        raise


async def _check_cases(runtime: Runtime, python: str, job: dict[str, Any], cases: list[tuple[str, str]]) -> str | None:
    for number, (given, expected) in enumerate(cases, start=1):
        room = 2 * len(expected.encode()) + (1 << 16)
        try:
            failure, output = await _check(runtime, python, "program", job | {"input": given}, room)
        except _NotStarted:
            if number == 1:
                raise
            return f"case {number}: the program had left the sandbox unusable"
        if failure is None and _lines(output) != _lines(expected):
            failure = f"it printed {one_line(output, 80)!r}, not {one_line(expected, 80)!r}"
        if failure:
            return f"case {number}: {failure}"
    return None


def _lines(output: str) -> list[str]:
    return [line.rstrip() for line in output.rstrip().split("\n")]


async def _check(
    runtime: Runtime, python: str, kind: str, job: dict[str, Any], room: int = 1 << 16
) -> tuple[str | None, str]:
    """Why the code failed, if it did, and what it printed."""
    checker = _checker()
    # A whole program has to end as Python does, with its threads joined and its output flushed.
    options = FORKABLE[1:] if kind == "function" else ("-I", "-S", "-X", "utf8", "-c")
    result = await runtime.run(
        [python, *options, _BOOT, kind, str(len(checker))],
        stdin=checker + marshal.dumps(job, _MARSHAL_VERSION),
        # The checker keeps the time. This is for one that the code has stopped or starved.
        timeout=20 * job["seconds"] + 10,
        max_output=room,
    )
    said = result.stderr.splitlines()
    verdict, _, reason = (said or [""])[-1].partition(" ")
    if verdict == "broken" and result.exit_code == 0:
        raise ConfigError(f"The tests cannot be run: {reason}.")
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
def _checker() -> bytes:
    """The sandbox's side of the grader, as source and as bytecode. Compiling it would cost more than a grade."""
    files = {f"{__name__}.wire": "wire.py", f"{__name__}.references": "references.py", "__main__": "checker.py"}
    sources = [(name, resources.files(__name__).joinpath(file).read_bytes()) for name, file in files.items()]
    bytecode = [(name, compile(source, "checker", "exec", dont_inherit=True, optimize=2)) for name, source in sources]
    programs, source = (marshal.dumps(modules, _MARSHAL_VERSION) for modules in (bytecode, sources))
    return marshal.dumps((importlib.util.MAGIC_NUMBER, programs, zlib.compress(source)), _MARSHAL_VERSION)
