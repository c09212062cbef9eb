"""Workers score with the user's code and values as the run's process holds them, or not at all."""

import importlib
import os
import signal
import sys
from pathlib import Path

import pytest

import vfnb as vf
from tests.endpoint import sums
from tests.serving.rig import ANY_PORT, remote
from tests.serving.scenes import pid, workers_of
from tests.support import cell, says, soon

pytestmark = pytest.mark.slow

ONE = vf.Processes(1)

MINE = """
import dataclasses, enum, functools, os, sqlite3, threading, time
import vfnb as vf

STARTED, NOTHING, LIMIT, WEIGHTS, SAID = time.time(), object(), 0, {"a": 0}, "0"
db, calls, IN_FILE = sqlite3.connect(":memory:", check_same_thread=False), [], 1

class Kind(enum.Enum):
    A = 1

@dataclasses.dataclass
class Settings:
    bonus = 0
    level: int = 0

class Guarded:
    def __init__(self): self.lock, self.value = threading.Lock(), 0

guarded = Guarded()

class Seen(vf.State):
    words: set[str] = set("abcdefgh")

def counted(function):
    n = 0
    def wrapper():
        nonlocal n
        n += 1
        return function()
    return wrapper

@counted
@functools.cache
def one(): return 1

def helper(): return 0
def unrelated(): return 0
def limit(reply): return LIMIT
def weight(reply): return WEIGHTS["a"]
def bonus(reply): return Settings().bonus
def patched(reply): return helper()
def in_file(reply): return IN_FILE
def default(reply, value=1): return value
def locked(reply): return guarded.value
def policy(messages): return SAID

def honest(reply, given=NOTHING, memo={}):
    calls.append(memo.setdefault(reply, 1))
    return given is NOTHING and STARTED > 0 and Kind.A.value == one() == db.execute("select 1").fetchone()[0]

def note(reply):
    calls.append("noted")
    return len(Seen().words)

@vf.reward
def decorated(reply):
    return LIMIT and "noted" in calls and db.execute("select 1").fetchone()[0]

def look():
    "Look."
    return "old"
"""


@pytest.fixture
def mine(monkeypatch):
    Path("mine.py").write_text(MINE)
    Path("late.py").write_text("VALUE = 0")
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    module = importlib.import_module("mine")
    yield module
    module.db.close()
    for name in ("mine", "late"):
        sys.modules.pop(name, None)


def edit(old, new):
    text = Path("mine.py").read_text()
    assert old in text
    Path("mine.py").write_text(text.replace(old, new))


CELL = """
import functools, typing, pydantic
Score = typing.NewType("Score", int)

@functools.cache
def fibonacci(n): return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

def make():
    class Local(pydantic.BaseModel):
        value: int = 1
        @functools.cached_property
        def same(self): return self.value
    return Local

Local = make()
def cached(reply): return Score(fibonacci(60) == 1548008755920 and Local().same)
def said(reply): return float(reply)

def imports_late(reply):
    import late
    return late.VALUE
"""


async def test_workers_and_servers_get_the_values_that_a_cell_set(mine):
    names = cell(CELL)
    mine.LIMIT = mine.WEIGHTS["a"] = mine.Settings.bonus = importlib.import_module("late").VALUE = 1
    mine.SAID, mine.helper = "1", cell("def helper(): return 1")["helper"]
    edit("[], 1", "[], 0")
    edit("value=1", "value=0")
    edit("def unrelated(): return 0", "def unrelated(): return 5")
    own = [mine.limit, mine.weight, mine.bonus, mine.patched, mine.in_file, mine.default, mine.honest, mine.decorated]
    env = vf.Env(sums(1), rewards=[*own, names["cached"], names["said"], names["imports_late"]], metrics=[mine.note])
    model = vf.Model.from_function(mine.policy)
    runs = [await env.run(model, executor=executor, progress=False) for executor in (None, ONE)]
    with env.serve(model, address=ANY_PORT) as server:
        runs.append(await remote(env, model, server))
    assert [run[0].reward for run in runs] == [11, 11, 11]


@pytest.mark.parametrize(("name", "old"), [("look", '"old"'), ("decorated", '"noted" in calls')])
async def test_code_that_was_edited_after_its_import_is_refused(mine, name, old):
    edit(old, '"new"')
    env = vf.Env(sums(1), rewards=[mine.decorated], tools=[mine.look])
    with pytest.raises(vf.ConfigError, match=rf"other code for mine\.{name} .* reload the module"):
        await env.run(says("1"), executor=ONE, progress=False)


async def test_a_replacement_refuses_code_that_was_edited_during_the_run(mine):
    policy = cell("""
import asyncio
async def policy(messages):
    await asyncio.sleep(600 * (messages[-1].text == "wait"))
    return "1"
""")["policy"]
    env = vf.Env(["go", "wait"], rewards=[mine.patched], metrics=[pid])
    run = env.start(vf.Model.from_function(policy), executor=ONE, progress=False)
    await soon(lambda: len(run), 120)
    edit("def helper(): return 0", "def helper(): return 0.25")
    os.kill(workers_of(run).pop(), signal.SIGKILL)
    with pytest.raises(vf.ConfigError, match=r"other code for mine\.helper"):
        await run
    assert [episode.reward for episode in run] == [0]


async def test_a_changed_value_that_cannot_be_sent_is_named(mine):
    mine.guarded.value = 1
    with pytest.warns(vf.VfnbWarning, match=r"Workers use their own mine\.guarded,"):
        await vf.Env(sums(1), rewards=[mine.locked]).run(says("1"), executor=ONE, progress=False)


LAZY = """
import sqlite3
db = None

def score():
    global db
    db = db or sqlite3.connect(":memory:", check_same_thread=False)
    return db.execute("select 1").fetchone()[0]
"""


async def test_what_a_module_loads_on_first_use_is_each_workers_own(mine, recwarn):
    Path("late.py").write_text(LAZY)
    names = cell("import late\ndef through_its_module(reply): return late.score()")
    env = vf.Env(sums(1), rewards=[names["through_its_module"]])
    runs = [await env.run(says("1"), executor=executor, progress=False) for executor in (None, ONE)]
    names["late"].db.close()
    assert [run[0].reward for run in runs] == [1, 1]
    assert not [str(item.message) for item in recwarn if item.category is vf.VfnbWarning]


async def test_a_value_is_sent_though_other_code_assigns_a_variable_of_its_name(mine):
    Path("late.py").write_text("n = set()\ndef known(reply): return reply in n")
    late = importlib.import_module("late")
    late.n = {"1"}
    run = await vf.Env(sums(1), rewards=[late.known, mine.honest]).run(says("1"), executor=ONE, progress=False)
    assert run[0].reward == 2


async def test_a_module_may_have_a_name_that_is_no_identifier(mine):
    Path("01-rewards.py").write_text("import vfnb as vf\n@vf.reward\ndef one(reply): return 1")
    module = importlib.import_module("01-rewards")
    try:
        run = await vf.Env(sums(1), rewards=[module.one]).run(says("1"), executor=ONE, progress=False)
    finally:
        del sys.modules["01-rewards"]
    assert run[0].reward == 1


async def test_the_code_grader_runs_in_a_worker():
    env = vf.Env([{"prompt": "a", "tests": ["assert double(2) == 4"]}], rewards=[vf.graders.code])
    run = await env.run(says("```python\ndef double(x): return 2 * x\n```"), executor=ONE, progress=False)
    assert run[0].reward == 1
