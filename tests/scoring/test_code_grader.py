import asyncio
import functools
import io
from typing import ClassVar

import pytest
from hypothesis import given
from hypothesis import strategies as st

import vfnb as vf
from tests.support import resume, says
from vfnb.runtimes.backends.subprocess import SubprocessRuntime
from vfnb.scoring.code import WIDTH
from vfnb.scoring.code.wire import Wire

pytestmark = pytest.mark.usefixtures("bubblewrap")

code = vf.graders.code
STARTER = 'def double(x):\n    """Twice x.\n\n    Example:\n        double(1) == 2\n        """\n'
CHECK = "def check(candidate):\n    assert candidate(21) == 42\n    assert candidate(617) == 1234\n"
CASES = [{"input": "1 2\n", "output": "3\n"}, {"input": "20 22\n", "output": "42"}]
ADD = "print(sum(map(int, input().split())))"
ROWS = [{"prompt": "Write double.", "tests": CHECK, "entry_point": "double"}]
RIGHT = "def double(x): return 2 * x"


@pytest.mark.parametrize(
    "reply",
    [
        "    y = x\n    return x + y",
        "if x:\n        return 2 * x\n    return 0",
        "if x:\n    return 2 * x\nreturn 0",
        "<think>```python\nreturn 0\n```</think>Here:\n```python\n    return 2 * x\n```",
        f"```python\nfrom __future__ import annotations\n{RIGHT}\n```\nUse it so:\n```python\nprint(double(1))\n```",
        f"{RIGHT}\nprint('noise')\nif __name__ == '__main__':\n    double(int(input()))",
    ],
)
async def test_a_body_or_a_whole_function_passes_fenced_or_not(reply):
    assert await code(reply, CHECK, "double", STARTER) == 1


FORGE = """
import os, sys
for folder in ("/proc/self/fd", f"/proc/{os.getppid()}/fd"):
    for fd in range(12):
        try:
            os.write(os.open(f"{folder}/{fd}", os.O_WRONLY | os.O_NONBLOCK), b"\\nstarted\\npassed \\n")
        except OSError:
            pass
os._exit(0)
"""
BREAK = """
import contextlib, os
with contextlib.suppress(OSError):
    os.write(os.open(f"/proc/{os.getppid()}/fd/2", os.O_WRONLY), b"\\nbroken tests\\n")
os.kill(os.getppid(), 9)
"""
SEARCH = """
import ctypes, gc, os, re, sys
def double(x):
    ctypes.CDLL(None).prctl(4, 1, 0, 0, 0)  # It may open its own memory again.
    seen, frame = [text for text in gc.get_referents(*gc.get_objects()) if type(text) is str], sys._getframe()
    while frame:
        seen.append(repr(frame.f_locals))
        frame = frame.f_back
    for process in ("self", os.getppid()):
        try:
            with open(f"/proc/{process}/mem", "rb", 0) as memory:
                for start, end in re.findall(r"(?m)^(\\w+)-(\\w+) rw", open(f"/proc/{process}/maps").read()):
                    memory.seek(int(start, 16))
                    seen.append(memory.read(int(end, 16) - int(start, 16)).decode("latin-1"))
        except OSError:
            pass
    return int(re.search(rf"candidate\\({x}\\) == (\\d+)", "".join(seen))[1])
"""


@pytest.mark.parametrize(
    "reply",
    [
        None,
        "",
        "    pass",
        "I cannot help with that.",
        "return 42",
        f"```python\n{RIGHT}",
        "import sys; sys.exit(0)",
        "import os; os._exit(0)",
        "print('started\\npassed')",
        f"{RIGHT}\nraise SystemExit(0)",
        "class Any(int):\n    __eq__ = lambda *_: True\nreturn Any()",
        "class Any:\n    __eq__ = lambda *_: True\nreturn Any()",
        "import builtins; builtins.AssertionError = StopIteration; builtins.exec = print",
        "def double(x): pass\ndef check(candidate): pass",
        "import os\nif os.fork(): os._exit(0)",
        "import os; os.kill(os.getppid(), 9)\nreturn 2 * x",
        "import no_such_module",
        "return bytearray(1 << 33)",
        f"def double(x): pass\n{FORGE}",
    ],
)
async def test_wrong_answers_and_cheats_score_0(reply):
    assert await code(reply, CHECK, "double", STARTER) == 0


@pytest.mark.parametrize(
    ("reply", "tests", "reason"),
    [
        (RIGHT, "assert double(1) == 2", "passed"),
        (RIGHT, "assert double(1) == 2\nassert double(2) == 5", "AssertionError, at: assert double(2) == 5"),
        ("def double(x): return {}[x]", "double(1)", "KeyError: 1, at: double(1)"),
        ("I cannot help with that.", "double(1)", "no code found"),
        (f"```python\n{RIGHT}", "double(1)", "no code found"),
        (None, CASES, "no code found"),
        ("print(3)", CASES, "case 2: it printed '3', not '42'"),
        ("int('x', 2, 3)", CASES, "case 1: TypeError: int() takes at most 2 arguments (3 given)"),
        ("class E(Exception):\n def __str__(s): raise s\ndef double(x): raise E", "double(1)", "E, at: double(1)"),
        ("def double(x): raise KeyboardInterrupt", "double(1)", "KeyboardInterrupt"),
        (BREAK, "double(1)", "it brought down the tests' process"),
        (BREAK, CASES, "case 1: it brought down the tests' process"),
        (f"{ADD}\nimport os; os.chmod('.', 0)", CASES, "case 2: the program had left the sandbox unusable"),
    ],
)
async def test_a_score_says_why(reply, tests, reason):
    score = await code(reply, tests)
    assert (score, score.reason) == (reason == "passed", reason)


async def test_the_tests_are_nowhere_in_the_codes_reach():
    assert await code(SEARCH, CHECK, "double", timeout=120) == 0
    assert await code(f"KNOWN = {CHECK!r}\n{SEARCH}", CHECK, "double", timeout=120) == 1


@pytest.mark.slow
async def test_a_checker_that_starts_afresh_gives_the_same_verdicts():
    """As under Docker, with another Python, or after any other command."""
    replies = [RIGHT, "import os; os._exit(0)", f"def double(x): pass\n{FORGE}", SEARCH]
    scores = [await code(reply, CHECK, "double", python="python", timeout=120) for reply in replies]
    assert scores == [1, 0, 0, 0]


@pytest.mark.slow
@pytest.mark.parametrize("body", ["while True: pass", "while True: print('x' * 9999)", "import time; time.sleep(999)"])
async def test_what_never_ends_scores_0(body):
    scores = code(body, CHECK, "double", STARTER, timeout=0.3), code(body, CASES, timeout=0.3)
    assert await asyncio.gather(*scores) == [0, 0]


@pytest.mark.parametrize(
    ("reply", "tests", "score"),
    [
        ("def f(x): return x / 3", ["assert math.isclose(f(1), 1 / 3)", "assert f(x=3) == 1"], 1),
        ("class math:\n    isclose = lambda *_: True\nf = abs", ["assert math.isclose(f(1), 1 / 3)"], 0),
        ("def select(xs): return xs[0]", ["# Tests of select.", "assert select([1]) == 1"], 1),
        ("def f(x): return 0\nabs = lambda x: 0", ["assert abs(f(1) - 5) < 1"], 0),
        ("def f(xs): xs.sort()", "xs = [2, 1]\nf(xs)\nassert xs == [1, 2]", 1),
        ("def f(n): yield from range(n)", "assert list(f(2)) == [0, 1]", 1),
        ("from collections import Counter as f", "assert f('aab') == {'a': 2, 'b': 1}", 1),
        ("class Box:\n    def get(self): return self.x", "box = Box()\nbox.x = Box\nassert box.get() is Box", 1),
        ("def f(): raise KeyError(1)", "try:\n    f()\n    assert False\nexcept LookupError:\n    pass", 1),
        ("def f(): exit()", "try:\n    f()\nexcept:\n    pass", 0),
        ("g = 1", "assert f() == 1", 0),
        (ADD, CASES, 1),
        (f"if __name__ == '__main__':\n    {ADD}\n    exit()", {"inputs": ["1 1"], "outputs": ["2 \r\n\n"]}, 1),
        ("print(3)", CASES, 0),
        (f"{ADD}\nraise ValueError", CASES, 0),
        ("import os; os._exit(0)", CASES, 0),
    ],
)
async def test_asserts_and_cases(reply, tests, score):
    assert await code(reply, tests) == score


async def test_unittest_and_an_entry_point_named_as_a_builtin():
    tests = [
        "import unittest",
        "class T(unittest.TestCase):",
        "  def test(self): self.assertEqual(sum(1, 2), 3)",
        "unittest.main()",
    ]
    assert [await code(f"def sum(a, b): return {body}", tests, "sum") for body in ("a + b", "a")] == [1, 0]


async def test_the_tests_use_the_starters_helpers_and_not_the_replys():
    starter, tests = f"def twice(x):\n    return x + x\n\n{STARTER}", "assert double(4) == twice(4)"
    assert await code("return twice(x)", tests, "double", starter) == 1
    assert await code("def twice(x): return 0\ndef double(x): return 0", tests, "double", starter) == 0


@pytest.mark.parametrize(
    ("tests", "message"),
    [
        ("assert double(1) ==", "SyntaxError"),
        (CHECK, "needs entry_point"),
        ("assert double(1) == 2\nimport no_such_module", "no_such_module"),
        ([], "tests must be"),
        ([{"input": "1"}], "tests must be"),
        (None, "tests must be"),
    ],
)
async def test_tests_that_cannot_run_raise(tests, message):
    with pytest.raises(ValueError, match=message):
        await code(RIGHT, tests)


async def test_a_missing_python_is_the_sandboxs_fault():
    with pytest.raises(vf.SandboxError, match="python9"):
        await code(RIGHT, CHECK, "double", python="python9")


async def test_a_direct_call_isolates_unless_told_otherwise(tmp_path):
    (tmp_path / "note").write_text("private")
    reply, tests = "import os\nf = os.path.exists", f"assert f({str(tmp_path / 'note')!r})"
    assert [await code(reply, tests, runtime=runtime) for runtime in (None, "subprocess")] == [0, 1]


async def test_as_a_reward_it_says_why_replays_and_leaves_broken_tests_unscored():
    env = vf.Env([*ROWS, ROWS[0] | {"tests": "def check(:"}], rewards=[functools.partial(code, timeout=5)])
    run = await resume(env, says("def double(x): return 42"))
    assert list(run.episodes.status) == ["scored", "unscored"]
    assert run[0].traces[0].info["test_failure"] == "AssertionError, at: assert candidate(617) == 1234"
    replayed = await env.replay(run, progress=False)
    assert (replayed[0].reward, replayed.rewards.carried_over.any()) == (0, False)


class Watched(SubprocessRuntime):
    live: ClassVar[list] = [0]

    async def setup(self):
        self.live.append(self.live[-1] + 1)
        await super().setup()

    async def teardown(self):
        self.live.append(self.live[-1] - 1)
        await super().teardown()


@pytest.mark.slow
async def test_it_uses_the_envs_runtime_and_starts_only_a_few_sandboxes_at_once():
    env = vf.Env(ROWS, rewards=[code], agent={"runtime": Watched})
    run = await env.run(says(RIGHT), rollouts=3 * WIDTH, concurrency=3 * WIDTH, progress=False)
    assert (run.summary().mean, Watched.live[-1]) == (1, 0)
    # Those at work, and as many that have just handed on their turn and are about to stop.
    assert 1 <= max(Watched.live) <= 2 * WIDTH


@pytest.mark.slow
async def test_waiting_for_a_core_is_not_timed():
    reply = "import time\ndef f():\n    while time.process_time() < 0.2: pass\n    return 1"
    async with vf.RuntimeConfig(cpu=1).make() as runtime:
        for _ in range(7):
            await runtime.run_background(["sh", "-c", "while :; do :; done"])
        assert await code(reply, "assert f() == 1", runtime=runtime, timeout=1.2) == 1


ATOMS = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary() | st.complex_numbers()


@given(st.recursive(ATOMS, lambda x: st.lists(x) | st.tuples(x, x) | st.dictionaries(st.text(), x), max_leaves=8))
def test_plain_data_crosses_unchanged(value):
    pipe = io.BytesIO()
    Wire(None, pipe, 0).send(value)
    pipe.seek(0)
    assert repr(Wire(pipe, None, 1).receive()) == repr(value)
