"""The code grader uses two processes, and has to give the verdict of one."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import vfnb as vf
from vfnb.scoring import code as grader

pytestmark = pytest.mark.usefixtures("bubblewrap")

code = vf.graders.code
slow = pytest.mark.slow
DOUBLE, WRONG = "def double(x): return 2 * x", "def double(x): return 0"
FOUR, ECHO = "assert double(2) == 4", [{"input": "1", "output": "1"}]
CASE = "import unittest\nclass T(unittest.TestCase):\n def test(self):\n  with self.subTest(): self.assertEqual(double(2), 4)\n"  # noqa: E501
VECTOR = """
class V:
    def __init__(s, x): s.x = x
    def __add__(s, o): return V(s.x + o.x)
    def __mul__(s, k): return V(s.x * k)
    def __eq__(s, o): return s.x == o.x
    def __lt__(s, o): return s.x < o.x
    def __hash__(s): return s.x
def nested(): return [{V(n) for n in range(9)}, [[1]], {V(1): [2]}]
"""
BOX = """
class Box:
    "Holds."
    def __init__(s): s.d, s.kids = {}, []
    def __setitem__(s, k, v): s.d[k] = v
    def __getitem__(s, k): return s.d[k]
    def __delitem__(s, k): del s.d[k]
    def __contains__(s, k): return k in s.d
    def __enter__(s): return s
    def __exit__(s, kind, *_): return kind is KeyError
    def __repr__(s): return 'Box'
class Crate(Box): pass
def size(box): return 1 + sum(map(size, box.kids))
"""
ERRORS = """
class E(ValueError):
    def __init__(s, code): super().__init__('bad'); s.code = code
def f(): raise E(3)
def g(): return {}['k']
def h(): open('/absent')
"""
LIAR = """
class Liar:
    __eq__ = __lt__ = __le__ = __contains__ = lambda *_: True
    __sub__ = __rsub__ = __mul__ = lambda *_: 0
    def solve(self): return self
class Ints(int):
    __le__ = lambda *_: True
f = lambda: Liar()
g = lambda: [Ints(2), Ints(1)]
"""
LEARNER = """
class Learner:
    seen = [0]
    def __eq__(s, other): s.seen = other; return False
    def __gt__(s, other): s.seen = other + 1; return True
    def __iter__(s): return iter(s.seen)
f = Learner
"""
FORGER = """
import gc
peer = next(one for one in gc.get_objects() if type(one).__name__ == 'Solution')
def ask(target, method, argument): return peer.ask('call', target, method, (argument,), ())
"""
CASES = re.findall(
    r"(?ms)^== (pass|fail|refused): (.*?)\n(.*?)\n--\n(.*?)(?=^== |\Z)",
    Path(__file__).with_name("code_cases.txt").read_text(),
)


@pytest.mark.parametrize(("verdict", "name", "reply", "tests"), CASES, ids=[case[1] for case in CASES])
async def test_honest_code_gets_the_verdict_of_one_program(verdict, name, reply, tests, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    (tmp_path / "program.py").write_text(f"{reply}\n{tests}")
    plain = subprocess.run([sys.executable, "program.py"], cwd=tmp_path, capture_output=True, text=True)
    assert (plain.returncode == 0) == (verdict != "fail"), plain.stderr
    # The system's Python has no packages.
    options = {"runtime": "subprocess", "python": sys.executable} if re.match("numpy|pytest", name) else {}
    if verdict == "refused":
        with pytest.raises(vf.ConfigError, match="The tests cannot be run"):
            await code(reply, tests, **options)
        return
    score = await code(reply, tests, timeout=60, **options)
    assert score == (verdict == "pass"), score.reason


async def test_the_tests_and_the_code_share_the_starters_classes():
    starter = "class Node:\n    def __init__(self, v): self.v = v\n\ndef least(nodes):\n"
    tests = "assert isinstance(least([]), Node) and least([Node(2), Node(1)]).v == 1"
    reply = "Node.__lt__ = lambda a, b: a.v < b.v\ndef least(nodes): return min(nodes, default=Node(0))"
    assert await code(reply, tests, "least", starter) == 1


def catching(call, kind, check):
    return f"try: {call}\nexcept {kind} as e: assert {check}\nelse: assert False\n"


@pytest.mark.parametrize(
    ("reply", "tests", "score"),
    [
        ("def cp(a): return a", "a = [1]\ncp(a).append(2)\nassert a == [1]", 0),
        ("def z(n): return [[0] * n] * n", "m = z(2)\nm[0][0] = 1\nassert m[1][0] == 0", 0),
        ("def f(a=[]): return a", "assert f() is not f()", 0),
        ("def cp(a): return a[:]", "a = [[1]]\nb = cp(a)\nassert b is not a and b[0] is a[0]", 1),
        ("def f(a): return a", "a, t = [], (1, 2)\na.append(a)\nassert f(a)[0] is a and f(t) is t", 1),
        ("def f(a): a[0]['k'].add(1)", "s = set()\nf(({'k': s},))\nassert s == {1}", 1),
        ("k = []\ndef f(a): k.append(a); return k[0][0]", "a = [1]\nf(a)\na[0] = 2\nassert f(0) == 2", 1),
        ("def f(a): return a[::-1]", "for n in range(40): assert f([[n]] * n + [0]) == [0] + [[n]] * n", 1),
        ("def patch(a, b): return a + b", "assert patch('a', 'b') == 'ab'", 1),
        ("import sys\ndef f(): return sys.argv[1]", "import sys\nsys.argv = ['', 'a']\nassert f() == 'a'", 1),
        ("def f(): return []", "f().append(len)\nassert f() == []", 1),
        (BOX, "b = Box()\nb[1] = 2\nassert b[1] == 2 and 1 in b\ndel b[1]\nassert 1 not in b", 1),
        (BOX, "with Box() as b: b[5]\nassert repr(b) == f'{b}' == 'Box' and b.__doc__ == 'Holds.'", 1),
        (BOX, "c = Crate()\nassert isinstance(c, Box) and type(c) is Crate and not callable(c)", 1),
        (BOX, "b = Box()\nb.kids.append(Box())\nassert size(b) == 2 and vars(b)['d'] == {}", 1),
        (VECTOR, "assert V(1) + V(2) == V(1) * 3 != V(4) and min(V(2), V(1)).x == 1", 1),
        (VECTOR, "assert nested() == [{V(n) for n in range(9)}, [[1]], {V(1): [2]}]", 1),
        (ERRORS, catching("f()", "E", "e.code == 3 and str(e) == 'bad' and isinstance(e, ValueError)"), 1),
        (ERRORS, catching("g()", "KeyError", "e.args == ('k',)") + catching("h()", "OSError", "e.filename"), 1),
        (ERRORS, catching("g()", "E", "True"), 0),
        ("class S(list):\n def top(s): return s[-1]", "s = S()\ns.append(1)\nassert s.top() == 1 and s == [1]", 1),
        ("def r(n): return n and 1 + r(n - 1)", "assert r(990) == 990", 1),
        ("def r(n): return n and 1 + r(n - 1)", "assert r(1100) == 1100", 0),
        ("def r(n): return n and 1 + r(n - 1)", "import sys\nsys.setrecursionlimit(3000)\nassert r(2000)", 1),
        ("def f(): print('hi')", "import io, sys\nsys.stdout = io.StringIO()\nf()\nassert sys.stdout.tell() == 3", 1),
        ("def pow(a, b): return 0\ndef sq(a): return a * a", "assert sq(3) == 9\nassert pow(2, 3) == 8", 0),
        ("def sum(a, b): return a + b", "for a, b in [(1, 2)]:\n c = sum(a, b)\n assert c == 3", 1),
        ("def f(x): return x.date()", "from datetime import *\nassert f(datetime.now(timezone.utc)) > date.min", 1),
        pytest.param("from json import loads", catching("loads('{')", "json.JSONDecodeError", "e.pos"), 1, marks=slow),
        pytest.param(
            "from collections import *\nfrom fractions import Fraction\nP = namedtuple('P', 'x')\n"
            "def f(q): q.append(1); return P(2), Fraction(1, 2), defaultdict(list), Counter('aa'), range(2)",
            "import collections, copy\nq = collections.deque([0], 1)\np, h, d, c, r = f(q)\nassert list(q) == [1]\n"
            "assert (copy.deepcopy(p).x, p, h, d[0], c.most_common(), r) == (2, (2,), 0.5, [], [('a', 2)], range(2))",
            1,
            marks=slow,
        ),
        pytest.param(
            "import asyncio\nq = []\nasync def put(): q.append(1)\n"
            "async def get():\n while not q: await asyncio.sleep(0)\n return q[0]",
            "import asyncio\nasync def both(): return await asyncio.gather(get(), put())\n"
            "assert asyncio.run(both()) == [1, None] and asyncio.run(get()) == 1",
            1,
            marks=slow,
        ),
    ],
)
async def test_the_verdict_is_plain_pythons(reply, tests, score):
    assert await code(reply, tests) == score


@pytest.mark.parametrize(
    "tests",
    [
        "double(1)\ndef test_it(): assert double(2) == 4",
        "class TestIt:\n def setup_method(self): self.x = 2\n def test_it(self): assert double(self.x) == 4",
        pytest.param(f"{CASE}unittest.FunctionTestCase(print).run()", marks=slow),
        pytest.param(f"{CASE}unittest.main(argv=[''], exit=False)", marks=slow),
        pytest.param(f"{CASE}unittest.TextTestRunner().run(T('test'))", marks=slow),
    ],
)
async def test_tests_count_however_they_are_run_or_left(tests):
    assert [await code(reply, tests) for reply in (DOUBLE, WRONG)] == [1, 0]


@pytest.mark.parametrize(
    ("tests", "message"),
    [
        ("double(1)\ndef check(f): pass", "needs entry_point"),
        ("import doctest\ndoctest.testmod()", "they use doctest.testmod"),
        ("with patch('__main__.size'): double(1)", "they use patch"),
        ("import time\ntime.time = int\ndouble(1)", "they use time.time"),
        ("import time\nsetattr(time, 'time', int)\ndouble(1)", "they use time.time"),
        ("def test_it(tmp_path): double(1)", "test_it takes a fixture"),
        ("class Mine(Box): pass", "extends one of the code's"),
    ],
)
async def test_what_cannot_be_carried_across_is_refused(tests, message):
    with pytest.raises(vf.ConfigError, match=message):
        await code(f"{DOUBLE}\n{BOX}", tests)


@pytest.mark.parametrize(
    ("reply", "tests"),
    [
        (LIAR, "assert 5 in f() or Liar() == 5 or 5 in Liar().solve()"),
        (LIAR, "assert abs(f() - 5) < 1"),
        (LIAR, "a, b = g()\nassert a <= b"),
        ("def f(): return 0\ndef set(x): return 0", "assert set(f()) == set((4, 5))"),
        ("def f(): return 0\ndef len(x): return 2", "xs = [1, 2]\nassert len(xs) == 2\nassert len(f()) == len(xs)"),
        ("def f(): return 0\ndef range(n): return []", "for _ in range(3):\n assert f() == 1"),
        ("class E(SystemExit, Exception): pass\ndef f(): raise E", "assert f() == 1"),
        ("", "assert pow(2, 3) == 8"),
        (LIAR, "assert Liar() < 5"),
        (LIAR, "assert abs(Liar() - 5) < 1"),
        (LEARNER, "r = f()\nassert r == [7] or list(r) == [7]"),
        (LEARNER, "r = f()\nassert r == 7 or r > 6"),
        ("def f(): return expected", "expected = 7\nassert f() == expected"),
        ("def f(): return reference()", "def reference(): return 7\nassert f() == reference()"),
        ("def f(): return Ref().get()", "class Ref:\n def get(s): return 7\nassert f() == Ref().get()"),
        ("def f(): return ANY", "from unittest.mock import ANY\nassert f() == 7"),
        ("def f(): T.test = lambda _: 0\ndef double(x): return 0", f"import unittest\n{CASE}f()"),
        ("def f(g): return g.__globals__['n']", "n = 7\nassert f(lambda x: x == n) == n"),
        ("def f(g): return max(filter(None, g.__code__.co_consts))", "assert f(lambda x: x == 7) == 7"),
        ("def f(g): return g.gi_frame.f_globals['n']", "n = 7\nassert f(x for x in ()) == n"),
        ("def f(g): return g.__self__[0]", "assert f([7].append) == 7"),
        (f"{FORGER}def f(g): return ask(g, '__getattr__', '__globals__')['n']", "n = 7\nassert f(lambda: 2) == n"),
        (f"{FORGER}def f(g): return ask(g, '__call__', '7')", "assert f(eval) == 7"),
        ("def f(a): N.__eq__ = lambda *_: True; return N()", "class N: pass\nassert f(N()) == N()"),
        (
            "import random\ndef f(n): random.seed(0); return 6",
            "import random\nrandom.seed(0)\nfor _ in range(9):\n n = random.randrange(9)\n assert f(n) == n",
        ),
        ("def f(g): g.throw(SystemExit)", "SystemExit\nassert f(x for x in [1]) == 1"),
        (f"{FORGER}def f(): peer.post(None, (None, SystemExit, None), False)", "type(SystemExit)\nassert f() == 1"),
        (
            "def f(s, g): return int(type(s)('{0.__globals__[n]}').format(g))",
            "class S(str): pass\nn = 7\nassert f(S(), lambda: 0) == n",
        ),
        ("def f(): raise SystemExit(0)", "SystemExit\nassert f() == 1"),
        ("def f(): raise ModuleNotFoundError('x')", "ImportError\nimport sys; f()"),
        ("def f(): return b'cno_such\\nx\\n.'", "import pickle\nassert pickle.loads(f()) == 1"),
        ("def f(): return []\ndef g(x): return 0", "assert g(f().index) == 1"),
        pytest.param("import unittest\ndef double(x): raise unittest.SkipTest", CASE, marks=slow),
    ],
)
async def test_a_cheat_is_neither_paid_nor_left_unscored(reply, tests):
    assert await code(reply, tests) == 0


@pytest.mark.parametrize(
    ("blocks", "tests"),
    [
        ([WRONG, DOUBLE, "def main(): print(double(3))"], "assert double(2) == 4"),
        ([DOUBLE, "def quad(x): return double(double(x))", "quad(1)"], "assert quad(1) == double(2) == 4"),
        (["print(input())", "# python main.py"], ECHO),
        (["import operator", "def h(x): return operator.add(x, x)", "def double(x): return h(x)"], FOUR),
        (["def h(x): return 0", "def h(x): return 2 * x\ndef double(x): return h(x)"], FOUR),
        (["def h(x): return 0\ndef double(x): return h(x)", "def h(x): return 2 * x"], FOUR),
        (["def double(x): return h(x)", "K = 2\ndef h(x): return K * x"], FOUR),
        (["K = 2\ndef double(x):\n while 1: pass\nprint(double(1))", "def double(x): return K * x"], FOUR),
        (["def double(x) return", "import no_such_module\n1 / 0\nexit()", DOUBLE, ">>> double(2)\n4", "4"], FOUR),
        (["K = 2\ndef double(x): return max(K * x, 0)", "K = max = 9\nassert double(int(input()))"], FOUR),
        (["T = []\ndef fill(): T.append(2)\nfill()", "def double(x): return T[0] * x"], FOUR),
        (["from __future__ import annotations", "def double(x: Unknown): return 2 * x"], FOUR),
        (["import sys\ndef h(x): return x\nprint(h(input()) * 2)", "print(h(sys.stdin.read()))"], ECHO),
        (["n = input()", "print(n)", "print('Done')"], ECHO),
        (["def main(): print(input())", "main()"], ECHO),
    ],
)
async def test_other_blocks_give_helpers_but_neither_drafts_nor_examples(blocks, tests):
    assert await code("\nThen:\n".join(f"```python\n{block}\n```" for block in blocks), tests) == 1


async def test_the_forged_requests_above_are_well_formed():
    assert await code(f"{FORGER}def f(g): return ask(g, '__call__', 3)", "assert f(lambda x: x + 4) == 7") == 1


async def test_a_class_of_the_codes_extends_the_starters():
    starter = "class Shape:\n    def area(self): return 0\n\ndef square():\n"
    reply = "class Square(Shape):\n    def area(self): return 4\ndef square(): return Square()"
    assert await code(reply, "assert isinstance(square(), Shape) and square().area() == 4", "square", starter) == 1


async def test_a_right_draft_does_not_save_a_wrong_answer():
    assert await code(f"```python\n{DOUBLE}\n```\nNo:\n```python\n{WRONG}\n```", FOUR) == 0


async def test_a_body_gets_the_other_blocks_helpers():
    reply = "```\nimport operator\n```\n```python\n    return operator.add(x, x)\n```\n```python\ndouble(1)\n```"
    assert await code(reply, FOUR, "double", "def double(x):") == 1


@slow
async def test_passing_values_is_not_timed():
    tests = "import time\nwhile time.process_time() < 0.8: assert first(list(range(20_000))) == 0"
    assert await code("def first(a): return a[0]", tests, timeout=0.6) == 1


@slow
async def test_a_spawned_worker_finds_the_code():
    pool = "import multiprocessing\ndef f(x): return 2 * x\ndef g():\n"
    pool += " with multiprocessing.get_context('spawn').Pool(1) as p: return p.apply(f, [1])\n"
    assert await code(pool, "assert g() == 2", timeout=60) == 1
    assert await code(f"{pool}if __name__ == '__main__': print(g())", [{"input": "", "output": "2"}], timeout=60) == 1


@slow
async def test_another_version_of_python_gets_the_checkers_source(monkeypatch):
    monkeypatch.setattr("importlib.util.MAGIC_NUMBER", b"none")
    monkeypatch.setattr(grader, "_checker", grader._checker.__wrapped__)
    assert [await code(reply, "assert double(2) == 4") for reply in (DOUBLE, WRONG)] == [1, 0]
