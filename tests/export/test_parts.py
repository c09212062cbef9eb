"""Each kind of thing that an Env can hold, defined here as a script would define it."""

import asyncio
import collections
import contextlib
import dataclasses
import enum
import functools
import itertools
import json
import random
import subprocess
import sys
import threading
import types
import typing
from pathlib import Path
from random import randrange
from typing import Literal

import httpx
import numpy as np
import pandas as pd
import pytest
from pydantic import BaseModel

import vfnb as vf
from tests.export.exporting import (
    SCORES,
    assert_same_scores,
    export_faithfully,
    export_incomplete,
    scores,
    source_of,
)
from tests.support import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("forked_check")]

ROWS = [{"prompt": "?" * number, "answer": str(number % 4)} for number in range(1, 7)]


def length(reply):
    return len(reply)


class Level(enum.Enum):
    EASY = 1
    HARD = 2


class SumData(vf.TaskData):
    answer: int
    level: Level = Level.EASY


class SumTaskConfig(vf.TaskConfig):
    bonus: float = 0


class SumTask(vf.Task[SumData, vf.State, SumTaskConfig]):
    @vf.reward
    def right(self, reply):
        return reply.endswith(str(self.data.answer % 4)) * self.data.level.value + self.config.bonus


class SumConfig(vf.TasksetConfig):
    size: int = 10
    task: SumTaskConfig = SumTaskConfig()


class Sums(vf.Taskset[SumTask, SumConfig]):
    def load(self):
        rng = random.Random(0)
        for _ in range(self.config.size):
            yield SumTask(SumData(prompt=str(number := rng.randrange(999)), answer=number), self.config.task)


class Endless(vf.Taskset[SumTask]):
    INFINITE = True

    def load(self):
        return (SumTask(SumData(prompt=str(number), answer=number)) for number in itertools.count())


def stream(start):
    for number in itertools.count(start):
        yield {"text": str(number)}


def from_file():
    Path("rows.csv").write_text("Question,Best Answer,description\nOne?,1,a\nTwo?,2,b\n")
    return vf.Taskset.from_file("rows.csv", prompt="Say: {Question}", answer="Best Answer")


TASKS = {
    "file": from_file,
    "frame": lambda: pd.DataFrame({"prompt": ["a", "b"], "day": pd.to_datetime(["2020-01-01", None]), "x": [1, None]}),
    "chat": lambda: [{"messages": [{"role": "system", "content": "s"}, {"role": "user", "content": "u"}], "id": 1}],
    "tuples": lambda: [{"prompt": f"task {number}", "pair": (number, {number})} for number in range(200)],
    "odd-text": lambda: ["line\u2028break \x85 \"'''\\", "é😀"],
    "listed": lambda: [SumTask(SumData(prompt="?" * n, answer=n, level=Level.HARD)) for n in (1, 2)],
    "mixed": lambda: [SumTask(SumData(prompt="?", answer=1), SumTaskConfig(bonus=2)), vf.TaskData(prompt="plain")],
    "selected-rows": lambda: vf.Taskset.from_rows(ROWS).shuffle(1).take(3),
    "selected": lambda: Sums({"size": 30}).exclude([1]).shuffle(3).filter(lambda task: task.answer > 50)[1:9:2],
    "endless": Endless,
    "endless-part": lambda: Endless().include("3:9"),
    "streamed-rows": lambda: vf.Taskset.from_rows(stream(4), prompt="text", infinite=True).take(5),
}


@pytest.mark.parametrize("kind", TASKS)
def test_tasks_of_each_kind_are_the_same_in_the_package(kind):
    env = vf.Env(TASKS[kind](), rewards=[length])
    loaded = vf.load(export_faithfully(env, f"tasks-{kind}").path)
    assert [task.hash for task in loaded.tasks.take(300)] == [task.hash for task in env.tasks.take(300)]


def test_a_tasksets_config_stays_open_to_settings():
    export = export_faithfully(vf.Env(Sums({"size": 7, "task": {"bonus": 0.5}})), "configured")
    assert len(vf.load(export.path).tasks) == 7
    assert len(vf.load(export.path, size=3).tasks) == 3


def test_tasks_that_were_left_out_of_a_selection_stay_out_of_the_package():
    rows = vf.Taskset.from_rows(["held out", "kept"]).skip(1)
    export = export_faithfully(vf.Env(rows, rewards=[length]), "kept-only")
    assert (export.path / "kept_only/_data/tasks.jsonl").read_text() == '{"prompt": "kept"}\n'
    assert "counts from 0 again" in export.notes[0]


class Duel(vf.Flow):
    left = vf.Role()
    right = vf.Role(model=vf.Model.from_function(lambda messages: "right"), system_prompt="Argue.")
    bonus = 1

    async def run(self, task, agents):
        await asyncio.gather(agents.left.run(task), agents.right.run(task))

    def finalize(self, task, episode):
        for trace in episode.traces:
            trace.record_reward("bonus", self.bonus)


async def twice(task, agents):
    async with agents.solver.interaction(task) as chat:
        await chat.turn()
        await chat.turn("Again.")


def says(text):
    return vf.Model.from_function(lambda messages: text)


FLOWS = {
    "class": lambda: Duel,
    "instance": lambda: Duel(bonus=3, left={"max_turns": 2}),
    "function": lambda: twice,
    "roles": lambda: vf.Flow.from_function(twice, headline="solver", solver={"system_prompt": "Hi", "max_turns": 3}),
    "best": lambda: vf.BestOfN(2, threshold=0.5),
    "ranked": lambda: vf.RankedBestOfN(says('{"tiers": [[1, 2]]}'), 2, criterion="Be kind.", judge_weight=0.3),
}


@pytest.mark.parametrize("kind", FLOWS)
def test_flows_of_each_kind_play_the_same(kind):
    export_faithfully(vf.Env(ROWS, rewards=[length], flow=FLOWS[kind]()), f"flow-{kind}")


class Tone(vf.HarnessConfig):
    opening: str = "Well,"


class AskOnce(vf.Harness[Tone]):
    async def launch(self, endpoint, secret, data):
        async with httpx.AsyncClient(trust_env=False) as client:
            body = {"model": "any", "messages": [{"role": "user", "content": f"{self.config.opening} {data.prompt}"}]}
            await client.post(f"{endpoint}/chat/completions", json=body, headers={"Authorization": f"Bearer {secret}"})


def test_a_harness_class_is_carried_with_its_config():
    env = vf.Env(ROWS, rewards=[length], agent={"harness": AskOnce({"opening": "Listen:"})})
    assert "Listen:" in scores(vf.load(export_faithfully(env, "own-harness").path))[0][2]


def test_a_sandboxs_settings_are_carried_without_the_values_of_its_variables(monkeypatch):
    harness = {"command": ["agent", "{prompt}"], "env": {"LEVEL": "loud", "KEY": "{secret}"}}
    tasks = [vf.SandboxData(prompt="?", workdir="/app", artifacts=["/app/main.py"])]
    env = vf.Env(tasks, rewards=[length], agent={"harness": harness, "runtime": {"type": "subprocess", "cpu": 1}})
    export = env.export("sandboxed")
    assert export.ok and list(export.variables) == ["SANDBOXED_LEVEL"] and "loud" not in source_of(export)
    monkeypatch.setenv("SANDBOXED_LEVEL", "loud")
    assert vf.load(export.path).agent == env.agent


class Verdict(BaseModel):
    score: float


class Strict(vf.Judge):
    def __init__(self, model):
        super().__init__(model, "Strictly: {reply}", name="strict")


def test_judges_keep_their_prompts_models_and_settings():
    criteria = [{"name": "a", "text": "It is true.", "choices": ["bad", "fair", "good"]}]
    rewards = [
        vf.ReferenceJudge(says("GRADE: C"), sampling={"temperature": 0}),
        vf.PairwiseJudge(says("GRADE: TIE"), criterion="Prefer the kinder."),
        vf.RubricJudge(says('{"verdicts": [{"name": "a", "verdict": "fair"}]}'), criteria, view="transcript"),
        vf.Judge(says('{"score": 0.25}'), "{reply}", schema=Verdict, name="typed"),
        vf.Judge(says("7"), "{reply}", parse=lambda text: int(text) / 10, name="parsed"),
        Strict(says("GRADE: I")),
    ]
    export_faithfully(vf.Env(ROWS, rewards=rewards), "judged")


def test_a_models_token_settings_are_carried_and_a_tokenizers_folder_is_named():
    def env_with(**settings):
        model = vf.Model("m", base_url="http://127.0.0.1:9/v1", **settings)
        return vf.Env(ROWS, rewards=[vf.Judge(model, "{reply}")])

    export = env_with(tokens=True).export("with-tokens")
    assert export.ok and "tokens=True" in source_of(export)
    Path("vocabulary").mkdir()
    export = export_incomplete(env_with(dialect="vllm_tokens", tokenizer="vocabulary"), "own-tokenizer")
    assert export.problems == ["The tokenizer in vocabulary was not copied. Name one on the Hugging Face hub."]


Point = collections.namedtuple("Point", "x y")
ORIGIN = Point(1, 2)
TABLE = pd.DataFrame({"word": ["alpha", "so"], "worth": [1.5, 2.5]}).set_index("word")
DATED = pd.DataFrame({"day": pd.to_datetime(["2020-01-01"])})
WEIGHTS = np.array([0.5, 0.25], dtype="float32")
LARGE = {f"word {number}": number for number in range(500)}
PAIRS = {(number, number): number for number in range(500)}
GROUPS = collections.defaultdict(list, {"a": [Level.HARD]})
LOCK = threading.Lock()


@functools.cache
def fibonacci(number):
    return number if number < 2 else fibonacci(number - 1) + fibonacci(number - 2)


def from_data(reply):
    with LOCK:
        parts = [ORIGIN.y, TABLE.worth["so"], DATED.day[0].year, WEIGHTS[1], LARGE["word 7"], PAIRS[3, 3]]
        return float(sum(parts) + GROUPS["a"][0].value + fibonacci(len(reply) % 9))


@dataclasses.dataclass
class Band:
    low: int

    def __call__(self, reply):
        return len(reply) - self.low


class Lexicon:
    def __init__(self, words):
        self.words = {word.lower() for word in words}

    def hits(self, reply):
        return len(self.words & set(reply.split()))


def halved(function):
    @functools.wraps(function)
    def wrapper(**arguments):
        return function(**arguments) / 2

    return wrapper


@halved
def half_length(reply):
    return len(reply)


def test_tables_objects_and_wrapped_functions_are_carried():
    rewards = [from_data, Band(3), Lexicon(["ALPHA"]).hits, half_length, vf.reward(length, process=True)]
    export = export_faithfully(vf.Env(ROWS, rewards=rewards), "with-data")
    assert "@halved\ndef half_length" in source_of(export) and "restored(Band, low=3)" in source_of(export)
    assert export.dependencies == [f"numpy>={np.__version__}", f"pandas>={pd.__version__}"]
    assert json.loads((export.path / "with_data/_data/large.json").read_text()) == LARGE


Item = typing.TypeVar("Item")
SEEN = []


class Tally(dict, typing.Generic[Item]):
    def worth(self):
        return len(self["seen"]) * self["level"].value + self["extra"]("four")


TALLY = Tally(seen=SEEN, level=Level.HARD, extra=length)


def tallied(reply):
    SEEN.append(reply)
    return TALLY.worth()


def test_a_pickle_refers_to_the_packages_definitions_and_to_what_else_holds_its_parts():
    export = export_faithfully(vf.Env(ROWS, rewards=[tallied]), "pickled")
    assert 'TALLY = stored("tally.pickle", Tally, SEEN, Level, length)' in source_of(export)
    assert any("`TALLY`" in note and "pickle" in note for note in export.notes)


EDGE = {"weight": 2}
GRAPH = types.SimpleNamespace(ways=[{"weight": 1}] * 2, edge=EDGE)
GRAPH.whole = GRAPH.ways[0]["graph"] = GRAPH


@contextlib.contextmanager
def heavier():
    EDGE["weight"] += 1
    yield


def weight(reply):
    before = GRAPH.whole.edge["weight"]
    with heavier():
        return GRAPH.edge["weight"] - before


def test_a_librarys_object_is_pickled_whole_but_for_what_the_code_also_holds():
    export = export_faithfully(vf.Env(ROWS, rewards=[weight]), "whole")
    assert 'GRAPH = stored("graph.pickle", EDGE)' in source_of(export)


def test_a_function_that_draws_from_the_global_generator_is_imported_without_its_state():
    export = export_faithfully(vf.Env(ROWS, rewards=[lambda reply: randrange(1, 2)]), "drawing")
    assert "from random import randrange" in source_of(export)


class Meter:
    def __init__(self):
        self.presses = 0

    def pressed(self, reply):
        self.presses += 1
        return 0

    def read(self, reply):
        return self.presses


def test_two_rewards_of_one_object_still_share_it():
    meter = Meter()
    export = export_faithfully(vf.Env(ROWS, rewards=[meter.pressed, meter.read]), "one-meter")
    assert source_of(export).count("restored(Meter") == 1


def make_shop(options):
    basket = []

    def pick(choice: Literal[tuple(options)] = options[0]) -> str:
        """Put one in the basket."""
        basket.append(choice)
        return choice

    def picked(reply):
        return len(basket)

    return pick, picked


@vf.intercept
def shout(tool_result):
    return tool_result.text.upper()


def test_a_tool_and_a_reward_from_one_factory_still_share_their_list():
    pick, picked = make_shop(["fig", "plum"])
    env = vf.Env(ROWS, rewards=[picked], tools=[vf.tool(pick, name="choose", timeout=5)], intercepts=[shout])
    assert sorted(row[3] for row in scores(vf.load(export_faithfully(env, "shared-list").path))) == [1, 2, 3, 4]


def test_a_config_file_and_the_function_that_it_names_are_carried():
    Path("extra.py").write_text("BONUS = 2\n\ndef bonus(reply):\n    return BONUS\n")
    Path("config.toml").write_text('[rewards.bonus]\nfn = "extra.py:bonus"\nweight = 0.5\n')
    assert "def bonus" in source_of(export_faithfully(vf.Env(ROWS, config="config.toml"), "from-config"))


def test_an_mcp_servers_script_and_files_are_carried(monkeypatch):
    pytest.importorskip("mcp")
    Path("stock.txt").write_text("12")
    Path("unit.py").write_text("UNIT = 'jars'\n")
    Path("server.py").write_text(
        "import os\nimport vfnb as vf\nfrom unit import UNIT\n\n"
        "def stock() -> str:\n    'Count them.'\n    return open('stock.txt').read() + UNIT + os.environ['SHELF']\n\n"
        "vf.MCPServer.serve_stdio([stock])\n"
    )
    env = vf.Env(ROWS, rewards=[length], tools=[vf.MCPServer([sys.executable, "server.py"], env={"SHELF": "top"})])
    export, theirs = env.export("served"), scores(env)
    assert export.ok and "SERVED_SHELF" in export.variables and "mcp" in str([export.dependencies, export.notes])
    for name in ("stock.txt", "unit.py", "server.py"):
        Path(name).unlink()
    monkeypatch.setenv("SERVED_SHELF", "top")
    assert_same_scores(scores(vf.load(export.path)), theirs)
    assert "12jarstop" in theirs[0][2]


def test_a_plain_script_exports_with_the_files_beside_it(tmp_path):
    (home := tmp_path / "home").mkdir()
    (home / "pages").mkdir()
    (home / "pages/1.txt").write_text("page one")
    (home / "make.py").write_text(
        f"""
import json
from pathlib import Path
import vfnb as vf

PAGES = Path(__file__).parent / "pages"

def page(reply):
    return len((PAGES / "1.txt").read_text()) + len((Path(__file__).parent / "pages" / "1.txt").read_text())
{SCORES}
if __name__ == "__main__":
    env = vf.Env(["?"], rewards=[page])
    assert env.export("scripted").ok
    print(json.dumps(scores(env)))
"""
    )
    done = subprocess.run([sys.executable, "make.py"], cwd=home, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (home / "pages/1.txt").unlink()
    assert_same_scores(scores(vf.load(home / "scripted")), json.loads(done.stdout))
    assert str(ROOT) not in (home / "scripted/scripted/environment.py").read_text()
