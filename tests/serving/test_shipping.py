"""What cannot reach a worker is named before a run's folder is made."""

import functools
import json
import sys
import threading
from pathlib import Path

import pytest

import vfnb as vf
from tests.endpoint import sums
from tests.support import cell, correct, needs_bubblewrap, says
from vfnb.engine.runner import Executor
from vfnb.envs import BUNDLED
from vfnb.models.connection import Pace
from vfnb.serving.executors import ship
from vfnb.serving.shipping import unpack
from vfnb.support.pickling import load


def refusal(env, model=None):
    with pytest.raises(vf.ConfigError) as raised:
        vf.wait(env.run(model or says("1"), executor=vf.Processes(2), progress=False))
    assert not Path("runs").exists()
    return str(raised.value)


def test_each_culprit_is_named_with_the_way_to_it():
    names = cell("""
import sqlite3, threading
db = sqlite3.connect(":memory:")
guards = {"main": threading.Lock()}
def look_up(text): return db.execute("select 1")
def known(reply): return [look_up(word) for word in reply] == []
def search(query: str):
    "Search."
    with guards["main"]: return query
""")
    message = refusal(vf.Env(sums(2), rewards=[correct, names["known"]], tools=[names["search"]]))
    names["db"].close()
    assert "the reward known uses look_up > db, which is a Connection" in message
    assert "the tool search uses guards > main, which is a lock" in message
    assert "correct" not in message


def test_a_closure_and_a_flow_are_looked_into():
    stream = (number for number in range(3))

    async def flow(task, agents):
        next(stream)

    assert "stream, which is a generator" in refusal(vf.Env(sums(2), rewards=[correct], flow=flow))


def test_a_task_is_named_by_its_position():
    class Guarded(vf.Taskset):
        def load(self):
            for number in range(3):
                task = vf.Task(vf.TaskData(prompt=f"{number}"))
                task.guard = threading.Lock() if number == 2 else None
                yield task

    assert "task 2 uses guard, which is a lock" in refusal(vf.Env(Guarded(), rewards=[lambda reply: 1]))


def test_a_data_class_is_blamed_for_what_it_uses_and_not_for_the_locals_beside_it():
    beside, used = threading.Lock(), threading.RLock()

    class Data(vf.TaskData):
        def guard(self):
            return used

    class Tasks(vf.Taskset):
        def load(self):
            return [vf.Task(Data(prompt="a"))]

    with beside:
        assert "task 0 uses data > guard > used, which is a RLock" in refusal(vf.Env(Tasks(), rewards=[lambda: 1]))


def test_what_only_the_notebook_knows_by_name_is_named():
    names = cell("""
class Missing:
    def __reduce__(self): return "MISSING"
MISSING = Missing()
def present(reply): return reply is not MISSING
""")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys.modules["__main__"], "MISSING", names["MISSING"], raising=False)
        assert "the reward present uses MISSING, which is" in refusal(vf.Env(sums(1), rewards=[names["present"]]))


def test_a_cached_helper_is_looked_into():
    guard = threading.Lock()
    helper = functools.cache(lambda text: guard.locked())
    assert "uses helper > guard, which is a lock" in refusal(
        vf.Env(sums(1), rewards={"a": lambda reply: helper(reply)})
    )


class Packed(Exception):
    pass


class OnlyPacks(Executor):
    def _runner(self, order):
        shipment = ship(order)
        cargo = unpack(shipment.private, shipment.cargo, lambda place, rate: Pace(rate), pytest.fail)
        raise Packed([load(task, cargo.shared.__getitem__).hash for task in shipment.tasks.values()])


def assert_it_ships(env):
    with pytest.raises(Packed) as raised:
        vf.wait(env.run(says("1"), n=1, executor=OnlyPacks(), progress=False))
    assert raised.value.args == ([env.tasks[0].hash],)


@pytest.mark.parametrize("name", vf.graders.__all__)
def test_every_grader_ships(name):
    if name == "code":
        needs_bubblewrap()
    assert_it_ships(vf.Env([{"prompt": "a", "answer": "1", "tests": "pass"}], rewards=[getattr(vf.graders, name)]))


ROWS = {
    "gsm8k": {"question": "a", "answer": "#### 1"},
    "math": {"problem": "a", "solution": r"\boxed{1}", "answer": "1"},
    "humaneval": {"task_id": "a", "prompt": "def f():\n", "canonical_solution": "", "entry_point": "f", "test": "pass"},
}
HEAVY = ("reasoning-gym", "textarena")


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * (name in HEAVY)) for name in BUNDLED])
def test_every_bundled_environment_ships(name):
    if name in ("humaneval", "harbor"):
        needs_bubblewrap()
    options = {}
    if name in ROWS:
        Path("rows.jsonl").write_text(json.dumps(ROWS[name]))
        options = {"path": "rows.jsonl"}
    elif name == "harbor":
        files = {"instruction.md": "Do it.", "task.toml": "", "tests/test.sh": "true"}
        for file, text in files.items():
            Path("tasks/one", file).parent.mkdir(parents=True, exist_ok=True)
            Path("tasks/one", file).write_text(text)
        options = {"path": "tasks"}
    assert_it_ships(vf.load(name, **options))


def test_a_client_must_be_given_as_a_function(serve):
    from openai import AsyncOpenAI

    model = vf.Model("m", client=AsyncOpenAI(base_url=serve().url, api_key="sk-never-shown"))
    message = refusal(vf.Env(sums(2), rewards=[correct]), model)
    assert "the model m has a client of your own" in message
    assert "sk-never-shown" not in message


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: vf.Processes(0), "workers"),
        (lambda: vf.Processes("2"), "workers"),
        (lambda: vf.Ray(4), "Is it workers="),
        (lambda: vf.Env(sums(1), rewards=[correct]).start(says("1"), executor=4), r"vf\.Processes\(2\)"),
        (lambda: vf.Env(sums(1), rewards=[correct]).start(says("1"), executor=vf.Processes), r"vf\.Processes\(2\)"),
    ],
)
def test_a_wrong_executor_is_refused(make, words):
    with pytest.raises(vf.ConfigError, match=words):
        make()
