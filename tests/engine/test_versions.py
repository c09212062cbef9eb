"""A run never mixes two versions of anything."""

import asyncio
import contextlib
import random
import shutil
import warnings
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import vfnb as vf
from tests.endpoint import sums
from tests.support import Policy, cell, resume, says, until
from vfnb.support.fingerprint import fingerprint, walking_tables_once

SLOW = "import time\ndef slowly(score):\n    time.sleep(0.06)\n    return score\n"

READS = {
    "regex pattern": ("import regex\nP = regex.compile('q')", "bool(P.match(prompt))", "P = regex.compile('z')"),
    "regex flags": ("import regex\nP = regex.compile('Q', regex.I)", "bool(P.match(prompt))", "P = regex.compile('Q')"),
    "defaultdict": (
        "import collections\nD = collections.defaultdict(lambda: 1)",
        "D[prompt]",
        "D.default_factory = lambda: 0\nD.clear()",
    ),
    "Dataset": (
        "import datasets\nD = datasets.Dataset.from_list([{'v': 1}])",
        "D[0]['v']",
        "D = datasets.Dataset.from_list([{'v': 0}])",
    ),
    "singledispatch": (
        "import functools\n@functools.singledispatch\ndef f(x): return 1",
        "f(prompt)",
        "@f.register\ndef _(x: str): return 0",
    ),
    "setdefault": ("T = {'v': 1}", "T.setdefault('v', 1)", "T['v'] = 0"),
    "attribute of a function": ("def f(): return f.v\nf.v = 1", "f()", "f.v = 0"),
}
UNSEEN = {
    "file": ("import pathlib\nP = pathlib.Path('key')\nP.write_text('1')", "float(P.read_text())", "P.write_text('0')"),
    "variable": ("import os\nos.environ['WEIGHT'] = '1'", "float(os.environ['WEIGHT'])", "os.environ['WEIGHT'] = '0'"),
}


@pytest.mark.parametrize("kind", [*READS, *UNSEEN])
async def test_an_edit_to_what_a_reward_reads_scores_every_episode_again(kind, monkeypatch):
    monkeypatch.setenv("WEIGHT", "")
    data, score, edit = (READS | UNSEEN)[kind]
    # Slow where a digest has to see the edit.
    notebook = cell(f"{SLOW}{data}\ndef score(prompt): return {'slowly' * (kind in READS)}({score})")
    env, policy = vf.Env([f"q{number}" for number in range(4)], rewards=[notebook["score"]]), Policy()
    assert list((await resume(env, policy.model, n=2)).episodes.reward) == [1, 1]
    cell(edit, notebook)
    assert (list((await resume(env, policy.model)).episodes.reward), len(policy.prompts)) == ([0] * 4, 4)


async def test_a_file_in_a_judges_prompt_is_seen_and_an_unchanged_one_costs_no_call():
    model = Policy(lambda prompt: "GRADE: C" if "kind" in prompt else "GRADE: I")
    judge = vf.Judge(model.model, "{rubric} {reply}")

    async def graded(reply):
        return await judge(reply=reply, rubric=Path("rubric").read_text())

    bills = []
    for rubric in ("kind", "kind", "harsh"):
        Path("rubric").write_text(rubric)
        with warnings.catch_warnings(action="error"):
            try:
                run = await resume(vf.Env(sums(2), rewards=[graded]), says(""))
            except vf.ResumeError:
                run = await vf.Env(sums(2), rewards=[graded]).run(says(""), reuse="runs/a")
        bills.append((len(model.prompts), run.summary().mean))
    assert bills == [(2, 1), (2, 1), (4, 0)]


async def test_a_random_reward_keeps_its_scores():
    env = vf.Env(sums(20), rewards=[lambda: random.SystemRandom().random()])
    before = list((await resume(env, says(""))).episodes.reward)
    assert list((await resume(env, says(""))).episodes.reward) == before


async def test_a_reward_that_may_read_what_an_episode_left_is_refused_and_never_zeroed():
    def note(trace):
        """Note."""
        Path(trace.id).touch()

    def noted(trace):
        return Path(trace.id).exists()

    def policy(messages):
        return "done" if len(messages) > 1 else vf.AssistantMessage(tool_calls=[vf.ToolCall(name="note")])

    env, model = vf.Env(["q"], tools=[note], rewards=[noted]), vf.Model.from_function(policy)
    Path((await resume(env, model))[0].traces[0].id).unlink()
    with pytest.raises(vf.ResumeError, match=r"(?s)the reward noted now gives saved episodes other scores.*reuse="):
        await resume(env, model)
    assert (vf.open_run("runs/a")[0].reward, (await env.run(model, reuse="runs/a"))[0].reward) == (1, 1)


async def test_a_task_whose_image_changed_is_another_task():
    def env(colour):
        return vf.Env([{"prompt": "Which?", "image": Image.new("RGB", (4, 4), colour)}], rewards=[lambda: 1])

    policy = Policy()
    first = (await resume(env("red"), policy.model))[0]
    assert ((await resume(env("blue"), policy.model))[0].id != first.id, len(policy.prompts)) == (True, 2)


LOGGING = f"""{SLOW}
import collections
LOG, COUNTS, calls = [], collections.Counter(), 0
def look(): return LOG.append("tool")
def done():
    global calls
    calls += 1
    return False
def score(prompt): return slowly(COUNTS.update([prompt]) or 1)
class Mine(vf.Task):
    def setup(self): LOG.append("setup")
class Noting(vf.Flow):
    async def run(self, task, agents):
        LOG.append("run")
        await agents.agent.run(task)
    def finalize(self, task, episode): LOG.append("finalize")
env = vf.Env([Mine(vf.TaskData(prompt="q"))], tools=[look], stops=[done], rewards=[score], flow=Noting)
"""


@pytest.mark.parametrize("way", ["run", "background", "debug", "validate", "replay"])
def test_what_code_does_to_its_own_counters_and_logs_is_no_edit(way):
    notebook = cell(LOGGING)
    env, model = notebook["env"], says("")
    first = vf.wait(env.start(model, name="a") if way == "background" else resume(env, model))
    others = {"debug": lambda: env.debug(model), "validate": env.validate, "replay": lambda: env.replay(first)}
    vf.wait(others.get(way, lambda: env.run(model))())
    before = notebook["COUNTS"].total(), len(notebook["LOG"])
    vf.wait(resume(env, model))
    restarted = cell(LOGGING)
    vf.wait(resume(restarted["env"], model))
    assert ((notebook["COUNTS"].total(), len(notebook["LOG"])), restarted["LOG"]) == (before, [])


@pytest.mark.parametrize("done_before", [0, 1])
@pytest.mark.parametrize("edit", ["STOCK['jam'] = 2", "K = 2"])
def test_an_edit_during_a_background_run_is_told_from_a_log_and_refuses_the_resume(edit, done_before):
    notebook, go = cell("STOCK, K, LOG = {'jam': 1}, 1, []\ndef look(): return LOG.append(1), STOCK, K"), Path("go")

    def policy(messages):
        if len(messages) == 1:
            return vf.AssistantMessage(tool_calls=[vf.ToolCall(name="look")])
        return str((done_before and "0 +" in messages[0].text) or until(go.exists))

    env, model = vf.Env(sums(2), tools=[notebook["look"]]), vf.Model.from_function(policy)
    name = edit.partition("[")[0].partition(" ")[0]
    with pytest.warns(vf.VfnbWarning, match=f"^{name}, which the tool look reads, changed during the run"):
        run = env.start(model, name="a")
        until(lambda: len(run) == done_before and len(notebook["LOG"]) == 2)
        cell(edit, notebook)
        go.touch()
        vf.wait(run)
    assert "changed during the run" in vf.open_run(run.path)._repr_html_()
    with pytest.raises(vf.ResumeError, match=rf"that look reads changed \(.*{name}"):
        vf.wait(resume(env, model))


async def test_a_latency_and_a_sum_in_another_order_are_no_change():
    notebook = cell("""
import pathlib, time
def look(): return 1
def latency(trace): return round(time.time() - trace.timing.start)
def total(): return sum([0.1, 0.2, 0.3][:: -1 if pathlib.Path("again").exists() else 1])
""")
    env = vf.Env(["q"], tools=[notebook["look"]], rewards=[notebook["total"]], metrics=[notebook["latency"]])
    await resume(env, says(""))
    Path("again").touch()
    await asyncio.sleep(0.6)
    assert list((await resume(env, says(""))).episodes.metric_latency) == [0]


async def test_a_hook_is_compared_even_after_a_resume_that_left_its_tasks_out():
    notebook = cell("K = 1\nclass Mine(vf.Task):\n    def setup(self, state): state.k = K")
    env = vf.Env([vf.Task(vf.TaskData(prompt="a")), notebook["Mine"](vf.TaskData(prompt="b"))])
    for n in (1, 2, 1):
        await resume(env, says(""), n=n)
    notebook["K"] = 2
    with pytest.raises(vf.ResumeError, match=r"Mine\.setup"):
        await resume(env, says(""))


NOTEBOOK = """
import collections, pathlib
STOCK, BONUS, START, SEEN = {"price": 1}, collections.defaultdict(int), 0, collections.Counter()
def price(state):
    "The price."
    SEEN.update(["tool"])
    state.spent += 1
    return STOCK["price"] + state.spent
class Order(vf.Task):
    def setup(self, state): state.spent = START
def worth(reply, state):
    SEEN.update(["reward"])
    return len(reply) + state.spent + BONUS.get("all", 0)
def from_file(reply):
    return float(pathlib.Path("weight").read_text()) * len(reply)
QUESTION, TASKS, ROLLOUTS, WEIGHT = "Long?", 2, 1, 1
def make():
    tasks = [Order(vf.TaskData(prompt=f"order {number}")) for number in range(TASKS)]
    judge = vf.Judge(JUDGE, QUESTION + " {reply}", parse=float)
    return vf.Env(tasks, tools=[price], rewards=[vf.reward(worth, weight=WEIGHT), from_file, judge])
"""
# Each takes a small number, so that a later edit may undo an earlier one.
EDITS = [
    "STOCK['price'] = 10 ** {}",
    "START = {}",
    "BONUS['all'] = {}",
    "pathlib.Path('weight').write_text('{}')",
    "QUESTION = 'Long' + '?' * {}",
    "WEIGHT = {}",
    "TASKS = 1 + {}",
    "ROLLOUTS = 1 + {}",
    "def worth(reply, state): return len(reply) * {}",
    "def price(state):\n    'The price.'\n    return {}",
]


class Models:
    """A policy and a judge whose replies follow from their requests, and that can be made to fail or to stop a run."""

    def __init__(self):
        self.left, self.trouble = None, None
        self.policy = vf.Model.from_function(self._policy, name="policy")

    async def _policy(self, messages):
        if self.left is not None:
            self.left -= 1
            if self.left < 0:
                self.trouble()
        results = [message.text for message in messages if message.role == "tool"]
        return " ".join(results) if len(results) == 3 else vf.AssistantMessage(tool_calls=[vf.ToolCall(name="price")])


@pytest.mark.filterwarnings("ignore::vfnb.VfnbWarning")
@pytest.mark.parametrize("seed", range(40))
async def test_any_edits_stops_and_resumes_end_as_a_fresh_run_would_or_are_refused(seed):
    chance, models, history, name = random.Random(seed), Models(), [], "a"
    judge = vf.Model.from_function(lambda messages: str(len(messages[-1].text)))

    def restarted():
        Path("weight").write_text("1")
        return cell("\n".join([NOTEBOOK, *history]), {"__name__": "__main__", "vf": vf, "JUDGE": judge})

    async def go(**options):
        env = notebook["make"]()
        models.trouble = chance.choice([lambda: env.last_run.stop(), lambda: 1 / 0])
        with contextlib.suppress(vf.EndpointError):
            return await resume(env, models.policy, rollouts=notebook["ROLLOUTS"], concurrency=2, **options)

    notebook = restarted()
    for step in range(8, -1, -1):
        for _ in range(chance.choice([0, 0, 1, 1, 2])):
            history.append(chance.choice(EDITS).format(chance.randrange(3)))
            cell(history[-1], notebook)
        notebook = restarted() if chance.random() < 0.25 else notebook
        models.left = chance.randrange(12) if step and chance.random() < 0.6 else None
        try:
            run = await go(name=name)
        except vf.ResumeError as refusal:
            assert f"reuse='runs/{name}'" in str(refusal)
            run, name = await go(name=f"{name}+", reuse=f"runs/{name}"), f"{name}+"
        if models.left is None:
            shutil.rmtree("runs/fresh", ignore_errors=True)
            columns = ["task_key", "rollout", "status", "reply", "reward"]
            fresh = await go(name="fresh")
            assert run.episodes[columns].values.tolist() == fresh.episodes[columns].values.tolist(), history


TABLES = st.recursive(
    st.integers() | st.text(max_size=2) | st.frozensets(st.integers(), max_size=1),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=1), inner, max_size=3) | st.tuples(inner)
    ),
)


@given(TABLES, TABLES)
def test_a_table_that_is_walked_once_for_many_digests_gives_each_what_it_would_have_had(first, second):
    inner, outer = [first], {"a": second}
    shared = [outer, [inner]]
    values = [[inner, shared], [shared, inner], [outer, outer, shared], shared, [shared, len]]
    with walking_tables_once():
        together = [fingerprint(value) for value in values]
    assert together == [fingerprint(value) for value in values]


async def test_a_task_of_another_class_is_resumed_only_if_its_hooks_are_the_same():
    def env(name, level):
        source = f"import vfnb as vf\nclass {name}(vf.Task):\n  def setup(self, state): state.level = {level}"
        kind = cell(source)[name]
        return vf.Env([kind(vf.TaskData(prompt=text)) for text in "abc"], rewards=[lambda state: state.level])

    policy = Policy()
    await resume(env("First", 1), policy.model, n=1)
    assert list((await resume(env("Renamed", 1), policy.model, n=2)).episodes.reward) == [1, 1]
    with pytest.raises(vf.ResumeError, match=r"now of class Other, which has another setup(?s:.*)reuse="):
        await resume(env("Other", 2), policy.model)
