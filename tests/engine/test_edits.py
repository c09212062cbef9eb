"""Editing, mutating and keeping scratch between and during runs never gives a wrong score or a second bill."""

import asyncio
import sys
import types

import pytest

import vfnb as vf
from tests.endpoint import sums
from tests.support import Policy, calls_tools, cell, correct, resume, says, until
from vfnb.support.fingerprint import fingerprint


async def test_state_that_a_metric_writes_is_there_when_a_reward_is_scored_again():
    def env(source):
        notebook = cell(f"def parse(reply, state):\n state.parsed = {source}\n return 1")
        return vf.Env(
            sums(2), metrics=[notebook["parse"]], rewards={"score": lambda state: state.get("parsed", 0) * scale}
        )

    scale = None
    run = await resume(env("float(reply)"), says("3"))
    scale = 2
    assert (await env("float(reply)").replay(run, only="unscored")).summary().mean == 6
    assert (await resume(env("float(reply)"), says("3"))).summary().mean == 6
    assert (await resume(env("-float(reply)"), says("3"))).summary().mean == -6


async def test_task_data_that_one_rollout_changes_reaches_no_other_and_no_record():
    class Data(vf.TaskData):
        items: list[int]

    class Shelf(vf.Task[Data]):
        def setup(self, state):
            state.items = self.data.items

        @vf.reward
        def left(self, state, task):
            return len(state.items) * 10 + len(task.items) + 0 * self.data.items.pop()

    def take(state):
        return state.items.pop()

    env = vf.Env([Shelf(Data(prompt="q", items=[1, 2, 3]))], tools=[take])
    run = await env.run(calls_tools(("take", {})), rollouts=3, concurrency=1)
    assert list(run.episodes.reward) == list((await env.replay(run, concurrency=1)).episodes.reward) == [23] * 3
    assert [episode.traces[0].task.data.items for episode in run] == [env.tasks[0].data.items] * 3 == [[1, 2, 3]] * 3


async def test_a_signal_cannot_overwrite_the_transcript():
    def tidy(trace):
        trace.messages[-1].content = "x"

    run = await vf.Env(sums(1), rewards=[correct], metrics=[tidy]).run(says("1"))
    assert (run[0].reward, run.episodes.reply[0], "frozen" in run.errors.message[0]) == (1, "1", True)


JUDGES = {
    "counter": "N = 0\ndef judge(prompt):\n global N\n N += 1\n return ask(LIMIT)",
    "lazy client": "client = None\ndef judge():\n global client\n client = client or object()\n return ask(LIMIT)",
    "cache": "SEEN = {}\ndef judge(prompt, reply):\n SEEN[prompt, reply] = ask(LIMIT)\n return SEEN[prompt, reply]",
    "helper's log": "LOG = []\ndef note(): LOG.append(1)\ndef judge():\n len(LOG), note()\n return ask(LIMIT)",
    "key beside a setting": """
S = {'calls': 0, 'limit': LIMIT}
def judge():
 S['calls'] += 10
 return ask(S['limit'])
""",
    "Counter": """
N = __import__('collections').Counter()
def judge(prompt):
 N.update([prompt])
 return ask(LIMIT)
""",
    "table with defaults": """
T = {'limit': LIMIT}
def judge(prompt):
 T.setdefault(prompt, 0)
 return ask(T['limit'])
""",
    "list cell": "S = [0, LIMIT]\ndef judge():\n S[0] = S[0] + 1\n return ask(S[1])",
    "closure": """
def make(limit, n=0):
 def judge():
  nonlocal n
  n += 1
  return ask(limit)
 return judge
judge = make(LIMIT)
""",
    "object": """
class Judge:
    def __init__(self):
        self.calls, self.cache = 0, {}
        self.set_limit(LIMIT * 1)
    def set_limit(self, limit): self.limit = limit
    def __call__(self, prompt, state):
        self.calls += 1
        state.limit = self.limit
        self.cache[prompt] = ask(self.limit)
        return self.cache[prompt]
judge = Judge()
""",
}
# Slow, as a paid call is. A resume runs a quick reward again.
ASK = """
import time
def ask(limit):
 time.sleep(0.06)
 with open('bill', 'a') as bill:
  bill.write('x')
 return limit
"""


@pytest.mark.parametrize("kind", JUDGES)
async def test_a_judges_own_counters_and_caches_are_no_edit_but_its_settings_are(kind, tmp_path):
    async def bill_and_mean(notebook):
        run = await resume(vf.Env(sums(2), rewards=[notebook["judge"]]), says(""))
        return len((tmp_path / "bill").read_text()), run.summary().mean

    notebook, restarted, edited = (cell(f"LIMIT = {limit}\n{ASK}{JUDGES[kind]}") for limit in (1, 1, 5))
    assert [await bill_and_mean(item) for item in (notebook, notebook, restarted, edited)] == [(2, 1)] * 3 + [(4, 5)]


def test_the_code_graders_version_does_not_depend_on_where_it_is_installed(monkeypatch):
    before = fingerprint(vf.graders.code)
    monkeypatch.setattr("vfnb.scoring.code.__file__", "/elsewhere/__init__.py")
    assert fingerprint(vf.graders.code) == before


async def test_a_setting_changed_through_a_setter_is_an_edit():
    judge = cell(f"LIMIT = 1\n{ASK}{JUDGES['object']}")["judge"]
    await resume(vf.Env(sums(2), rewards=[judge]), says(""))
    judge.set_limit(3)
    assert (await resume(vf.Env(sums(2), rewards=[judge]), says(""))).summary().mean == 3


async def test_a_judges_client_counts_by_where_it_points():
    def env(port):
        source = f"import openai\nclient = openai.OpenAI(base_url='http://127.0.0.1:{port}', api_key='k')"
        return vf.Env(sums(2), rewards=[cell(f"{source}\ndef judge(): return client.base_url.port")["judge"]])

    await resume(env(1), says(""), n=1)
    assert list((await resume(env(2), says(""))).episodes.reward) == [2, 2]


async def test_a_new_weight_or_an_undone_mistake_costs_no_call(tmp_path):
    async def mean(body, weight):
        judge = cell(f"{ASK}def judge(): return {body}")["judge"]
        return (await resume(vf.Env(sums(2), rewards=[vf.reward(judge, weight=weight)]), says(""))).summary().mean

    means = [await mean(*step) for step in [("ask(2)", 1), ("ask(2)", 3), ("aks(2)", 3), ("ask(2)", 5)]]
    assert (means, (tmp_path / "bill").read_text()) == (pytest.approx([2, 6, float("nan"), 10], nan_ok=True), "xx")


def test_data_edited_during_a_background_run_is_scored_again_even_if_the_edit_is_undone():
    notebook, go = cell("TABLE = {'v': 0}\ndef score(): return TABLE['v']"), []

    async def reply(prompt):
        while prompt != "What is 0 + 1?" and not go:
            await asyncio.sleep(0.01)
        return ""

    env, model = vf.Env(sums(2), rewards=[notebook["score"]]), Policy(reply).model
    with pytest.warns(vf.VfnbWarning, match="changed during the run"):
        run = env.start(model, name="a")
        until(lambda: len(run) == 1)
        notebook["TABLE"]["v"] = 1
        go.append(True)
        vf.wait(run)
    assert (list(run.episodes.reward), "changed during the run" in vf.open_run(run.path)._repr_html_()) == (
        [0, 1],
        True,
    )
    notebook["TABLE"]["v"] = 0
    assert list(vf.wait(resume(env, model)).episodes.reward) == [0, 0]


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        ("STOCK['jam'] = 7", "that look reads"),
        ("def check(): return 2", "Mine.finalize"),
        ("VARIABLES['A'] = 'b'", "Mine.runtime_env"),
        ("Mine.setup = lambda self: None", "Mine.setup is new"),
    ],
)
async def test_a_change_to_what_a_tool_or_hook_reads_is_refused_and_its_replies_can_be_reused(edit, cause):
    notebook = cell("""
STOCK, VARIABLES = {"jam": 1}, {}
def look(): return STOCK["jam"]
def check(): return 1
class Mine(vf.Task):
    def finalize(self, state): state.ok = check()
    def runtime_env(self): return VARIABLES
""")
    env, policy = vf.Env([notebook["Mine"](vf.TaskData(prompt="q"))], tools=[notebook["look"]]), Policy()
    await resume(env, policy.model)
    cell(edit, notebook)
    with pytest.raises(vf.ResumeError, match=rf"(?s){cause}.*reuse='runs/a'"):
        await resume(env, policy.model, rollouts=2)
    assert (len(await env.run(policy.model, rollouts=2, reuse="runs/a")), len(policy.prompts)) == (2, 2)


async def test_a_reward_defined_again_after_the_env_was_made_is_a_warning():
    notebook = cell("def score(): return 0")
    env = vf.Env(sums(1), rewards=[notebook["score"]])
    cell("def score(): return 1", notebook)
    with pytest.warns(vf.VfnbWarning, match="score has been defined again"):
        await env.run(says(""))


async def test_replies_can_be_scored_against_corrected_rows_and_that_run_resumed():
    policy, wrong = Policy(), [row | {"answer": "?"} for row in sums(3)]
    run = await vf.Env(wrong, rewards=[correct]).run(policy.model, rollouts=2)
    env = vf.Env([row | {"topic": "sums"} for row in sums(4)][::-1], rewards=[correct])
    corrected = await env.replay(run, tasks="current", name="a")
    assert (corrected.summary().mean, set(corrected.episodes.topic)) == (1, {"sums"})
    assert (len(await resume(env, policy.model, rollouts=2)), len(policy.prompts)) == (8, 8)
    for rows, fault in (
        (sums(2), "no task with its prompt"),
        ([*sums(3), sums(1)[0] | {"answer": "2"}], "share its prompt"),
    ):
        with pytest.raises(vf.ConfigError, match=fault):
            await vf.Env(rows, rewards=[correct]).replay(run, tasks="current")


async def test_a_replay_of_a_stopped_run_still_says_what_was_not_run():
    async def stop_at_once():
        env.last_run.stop()
        return 1

    env = vf.Env(sums(3), rewards=[stop_at_once])
    assert (await env.replay(await env.run(says(""), concurrency=1), rewards=[correct])).summary().owed == 2


async def test_comparing_a_resumed_run_with_its_earlier_self_warns():
    before, after = [
        await resume(vf.Env(sums(2), rewards={"score": lambda value=value: value}), says("")) for value in (0, 1)
    ]
    with pytest.warns(vf.VfnbWarning, match="Both sides are the folder"):
        vf.compare(before, after)


async def test_a_reward_is_the_same_in_a_cell_and_in_a_file():
    source = "def digits(reply):\n    CALLS.append(time.sleep(0.06))\n    return len(re.findall('[0-9]', reply))"
    in_cell = cell(source, cell("import re, time\nCALLS = []"))
    in_file = cell(f"import re, time\nCALLS = []\n{source}")
    for namespace in (in_cell, in_file):
        await resume(vf.Env(["q"], rewards=[namespace["digits"]]), vf.Model.from_function(lambda _: "12", name="m"))
    assert (in_cell["CALLS"], in_file["CALLS"]) == ([None], [])


USES_A_LIBRARY = """
class Notes(vf.State):
    seen: int = 0
def look(): return library.answer(), Notes().seen
def done(): return bool(library.answer())
"""


async def test_upgrading_vfnb_is_no_edit_but_upgrading_a_tools_library_is(monkeypatch):
    library = types.ModuleType("library")
    vars(library).update(__version__="1.0", answer=int)
    monkeypatch.setitem(sys.modules, "library", library)
    notebook = cell(USES_A_LIBRARY, {"__name__": "__main__", "vf": vf, "library": library})
    env = vf.Env(["q"], tools=[notebook["look"]], stops=[notebook["done"]])
    await resume(env, says(""))
    monkeypatch.setattr(vf, "__version__", "99.0")
    assert len(await resume(env, says(""), rollouts=2)) == 2
    monkeypatch.setattr(library, "__version__", "99.0")
    with pytest.raises(vf.ResumeError, match="a library that look reads changed"):
        await resume(env, says(""))
    cell(USES_A_LIBRARY.replace("int = 0", "int = 1"), notebook)
    with pytest.raises(vf.ResumeError, match="the code of look changed"):
        await resume(vf.Env(["q"], tools=[notebook["look"]], stops=[notebook["done"]]), says(""))


async def test_a_resume_on_another_python_is_refused_if_code_shapes_its_transcripts(monkeypatch):
    plain, with_a_tool = vf.Env(["q"]), vf.Env(["q"], tools=[cell("def look(): return 1")["look"]])
    await resume(plain, says(""), name="plain")
    await resume(with_a_tool, says(""))
    monkeypatch.setattr("vfnb.engine.settings._PYTHON", "3.99")
    assert len(await resume(plain, says(""), name="plain", rollouts=2)) == 2
    with pytest.raises(vf.ResumeError, match=r"now 3\.99, and code cannot be compared"):
        await resume(with_a_tool, says(""))
