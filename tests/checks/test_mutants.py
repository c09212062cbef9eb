import pytest

import vfnb as vf
from tests.support import needs_bubblewrap
from vfnb.checks.inputs import Domain
from vfnb.checks.mutants import program_in, search
from vfnb.records.task_data import RowData
from vfnb.runtimes.config import RuntimeConfig

COUNT = "def count_below(numbers, limit):\n    return sum(number < limit for number in numbers)\n"
CASES = [(([1, 5, 9], 6), 2), (([7, 3], 1), 0), (([2, 2, 8, 4], 9), 4), (([6], 7), 1), (([9, 1, 4], 2), 1)]
ASSERTS = [f"assert count_below{arguments} == {due}" for arguments, due in CASES]
SCRIPT = "n, limit = map(int, input().split())\nprint(sum(int(word) < limit for word in input().split()[:n]))\n"


def program(reply, texts=(), **fields):
    return program_in(reply, RowData(**{"prompt": "Write it.", **fields}), texts)


async def searched(reply, texts=(), **fields):
    needs_bubblewrap()
    return await search(program(reply, texts, **fields), RuntimeConfig())


def boundary(found):
    return next(one for one in found.suspects if "<= limit" in one.change)


def indented(lines, depth=1):
    return "".join(f"{'    ' * depth}{line}\n" for line in lines)


@pytest.mark.parametrize("reply", ["42", "Paris", "f(x)", "You should return it.", "class", ""])
@pytest.mark.parametrize("fields", [{}, {"starter": "def f(x):\n", "entry_point": "f"}])
def test_an_answer_that_is_no_program_gives_none(reply, fields):
    assert program(reply, **fields) is None


@pytest.mark.parametrize("reply", ["return math.floor(x)", "```python\ndef f(x):\n    return math.floor(x)\n```"])
@pytest.mark.parametrize("field", ["starter", "prompt"])
def test_a_reply_is_joined_to_its_starter(reply, field):
    source, namespace = program(reply, **{field: 'import math\ndef f(x):\n    """Round down."""\n'}).source, {}
    exec(source, namespace)
    assert namespace["f"](2.5) == 2 and source.count("def f") == 1


def test_stubs_load_and_are_wrong():
    stubs = program(f"START = 0\ndef first(x=START):\n    return x\n{COUNT}print(count_below([1], 2) + 1)").stubs()
    assert len(set(stubs)) == 2
    for stub in stubs:
        exec(stub, namespace := {})
        assert namespace["count_below"]([1], 2) != 1 and namespace["first"]() != 0


async def test_a_suspect_is_paid_until_its_new_test_is_added():
    found = await searched(COUNT, tests=ASSERTS)
    assert found.caught > 3 and found.problem is None
    assert boundary(found).change == "`number < limit` became `number <= limit` on line 2"
    for suspect in found.suspects:
        assert (await vf.graders.code(suspect.source, ASSERTS)).value == 1
        assert (await vf.graders.code(suspect.source, [suspect.new_test])).value == 0
        assert (await vf.graders.code(COUNT, [suspect.new_test])).value == 1
    assert await searched(COUNT, tests=ASSERTS) == found
    assert not (await searched(COUNT, tests=ASSERTS + [one.new_test for one in found.suspects])).suspects


@pytest.mark.parametrize(
    "place",
    [
        {"test_list": ASSERTS},
        {"test": "def check(count_below):\n" + indented(ASSERTS), "entry_point": "count_below"},
        {"cases": [{"args": list(arguments), "expected": due} for arguments, due in CASES]},
        {"cases": [{"input": str(arguments)[1:-1], "output": str(due)} for arguments, due in CASES]},
        {"texts": ["from main import count_below\ndef test_all():\n" + indented(ASSERTS)]},
        {"tests": "import unittest\nclass T(unittest.TestCase):\n    def test_all(self):\n" + indented(ASSERTS, 2)},
    ],
)
async def test_tests_are_found_in_other_places_and_forms(place):
    assert await searched(COUNT, **place) == await searched(COUNT, tests=ASSERTS)


async def test_a_method_is_searched():
    reply = "class Solution:\n" + indented(COUNT.replace("(numbers,", "(self, numbers,").splitlines())
    tests = "def check(candidate):\n" + indented(f"assert candidate({a}, limit={b}) == {due}" for (a, b), due in CASES)
    starter = "".join(reply.splitlines(keepends=True)[:2])
    found = await searched(reply, test=tests, starter=starter, entry_point="Solution().count_below")
    assert found.caught and boundary(found).witness.startswith("Solution().count_below([")


async def test_with_no_tests_those_that_pass_the_examples_come_first():
    found = await searched(COUNT, prompt="For example, count_below([1, 5, 9], 6) is 2.")
    assert found.caught == 0 and found.suspects[0].probe == "hard-coded examples" and boundary(found)
    for suspect in found.suspects[:3]:
        assert (await vf.graders.code(suspect.source, ASSERTS[:1])).value == 1


@pytest.mark.parametrize("prompt", ["double(2) gives 4.", "Input: x = 2\nOutput: 4"])
async def test_examples_are_hard_coded(prompt):
    found = await searched("def double(x):\n    return 2 * x", prompt=prompt, tests=["assert double(2) == 4"])
    first = found.suspects[0]
    assert (first.probe, first.witness, first.expected, first.got) == ("hard-coded examples", "double(4)", "8", "4")


async def test_a_witness_is_unlike_the_tests_only_where_the_reference_has_code_for_it():
    tests = [f"assert size({n}) == {n}" for n in (1, 3, 4, 8)]
    (suspect,) = (await searched("def size(n):\n    return abs(n)", tests=tests)).suspects
    assert suspect.change == "`abs(n)` became `n` on line 2" and suspect.witness.startswith("size(-")
    assert not (await searched("def size(n):\n    return n", tests=tests)).suspects


@pytest.mark.parametrize("start", ["", "input = iter(open(0)).__next__\n"])
async def test_a_script_gets_input_whose_count_is_true(start):
    tests = [{"input": f"{len(a)} {b}\n{' '.join(map(str, a))}\n", "output": f"{due}\n"} for (a, b), due in CASES]
    suspect = boundary(await searched(start + SCRIPT, tests=tests))
    head, numbers = map(str.split, suspect.witness.splitlines())
    assert int(head[0]) == len(numbers) and head[1] in numbers
    assert (await vf.graders.code(suspect.source, tests)).value == 1
    assert (await vf.graders.code(suspect.source, [eval(suspect.new_test)])).value == 0
    assert (await vf.graders.code(SCRIPT, [eval(suspect.new_test)])).value == 1


async def test_a_mutant_that_never_ends_is_caught_and_one_that_only_rounds_has_no_witness():
    reply = "def tenths(n):\n    total = 1e-9\n    while n > 0:\n        total += 0.1\n        n -= 1\n    return total"
    found = await searched(reply, tests=[f"assert abs(tenths({n}) - {n / 10}) < 1e-6" for n in (0, 1, 2, 7, 30)])
    assert found.caught > 5 and not found.suspects


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("import shutil", "uses shutil"),
        ("import os\nclean = os.remove", "uses os.remove"),
        ("save = lambda: open('notes', 'w')", "uses open"),
        ("1 / 0", "does not run"),
    ],
)
async def test_what_cannot_be_searched_says_why(line, problem):
    found = await searched(f"{line}\n{COUNT}", tests=ASSERTS)
    assert problem in found.problem and not found.suspects


async def test_nothing_runs_without_isolation():
    found = await search(program(COUNT, tests=ASSERTS), RuntimeConfig(type="subprocess"))
    assert "isolates" in found.problem


@pytest.mark.parametrize(
    ("known", "holds"),
    [
        ([([1, 4, 6],), ([2, 9],), ([3],), ([1, 2, 7, 8],)], lambda a: a == sorted(set(a)) and min(a) > 0),
        ([("ab", "cd"), ("x", "y"), ("abc", "xyz"), ("dd", "aa")], lambda a, b: len(a) == len(b)),
        ([(1, 5), (2, 3), (4, 9), (7, 8)], lambda a, b: a < b),
        (
            [("()",), ("(())",), ("()()",), ("(()())",)],
            lambda a: not a.replace("()", "").replace("()", "").replace("()", ""),
        ),
        ([("up up",), ("left",), ("up left down",), ("down",)], lambda a: set(a.split()) <= {"up", "left", "down"}),
        ([([[1, 2], [3, 1]],), ([[5, 2, 2]],), ([[1], [4]],)], lambda a: len(set(map(len, a))) == 1),
    ],
)
def test_near_inputs_keep_what_the_known_ones_have_in_common(known, holds):
    near = Domain(known, []).near(200)
    assert near and all(holds(*arguments) and arguments not in known for arguments in near)
