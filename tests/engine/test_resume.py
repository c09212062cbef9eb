import functools
import itertools
import math
import sys
import time
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import vfnb as vf
from tests.endpoint import sums
from tests.support import Policy, calls_tools, cell, correct, files_in, read_with_verifiers, resume, rows_in, says

TRACES = Path("runs/a/traces.jsonl")
SET_ASIDE = Path("runs/a/set_aside.jsonl")


async def test_a_name_with_results_is_refused_with_the_ways_on():
    env = vf.Env(sums(2))
    await env.run(says(""), name="a")
    before = files_in("runs")
    with pytest.raises(vf.ResumeError, match=r"already has 2 episodes.*resume=True.*another name.*open_run"):
        await env.run(says(""), name="a")
    assert files_in("runs") == before


async def test_the_same_cell_can_be_run_again_and_again():
    env, policy = vf.Env(sums(3), rewards=[correct]), Policy()
    await resume(env, policy.model)
    before = TRACES.read_bytes()
    run = await resume(env, policy.model)
    assert (len(policy.prompts), TRACES.read_bytes(), run.state, SET_ASIDE.exists()) == (3, before, "finished", False)


async def test_more_tasks_more_rollouts_and_other_concurrency_run_only_what_is_new():
    env, policy = vf.Env(sums(5), rewards=[correct]), Policy()
    first = set((await resume(env, policy.model, n=2)).episodes.episode_id)
    run = await resume(env, policy.model, rollouts=2, concurrency=3)
    assert (len(policy.prompts), len(run)) == (10, 10)
    assert first < set(run.episodes.episode_id)


@pytest.mark.parametrize("cut", [0.5, 0.999])
async def test_three_rows_and_a_torn_one_keep_three_and_run_two(cut):
    env = vf.Env(sums(5), rewards=[correct])
    await resume(env, Policy().model, concurrency=1)
    lines = TRACES.read_bytes().splitlines(keepends=True)
    torn = lines[3][: int(cut * len(lines[3]))]
    TRACES.write_bytes(b"".join(lines[:3]) + torn)
    assert len(vf.open_run("runs/a")) == 3
    policy = Policy()
    run = await resume(env, policy.model)
    assert (policy.prompts, run.summary().scored) == (["What is 3 + 1?", "What is 4 + 1?"], 5)
    assert TRACES.read_bytes().startswith(b"".join(lines[:3]))
    assert SET_ASIDE.read_bytes() == torn + b"\n"
    [theirs] = read_with_verifiers(run.path)
    assert sorted((trace["reply"], trace["reward"]) for trace in theirs) == [(str(n), 1.0) for n in range(1, 6)]


async def test_a_whole_last_row_without_its_newline_is_kept():
    env, policy = vf.Env(sums(3), rewards=[correct]), Policy()
    await resume(env, policy.model, n=2)
    TRACES.write_bytes(TRACES.read_bytes().rstrip())
    await resume(env, policy.model)
    assert (len(policy.prompts), len(rows_in(TRACES))) == (3, 3)


async def test_another_shuffle_reuses_only_tasks_with_the_same_content_and_parks_the_rest():
    tasks, policy = vf.Taskset.from_rows(sums(10)), Policy()
    first, second = (tasks.shuffle(seed).take(5) for seed in (0, 1))
    await resume(vf.Env(first, rewards=[correct]), policy.model)
    run = await resume(vf.Env(second, rewards=[correct]), policy.model)
    assert sorted(policy.prompts) == sorted({task.prompt for task in [*first, *second]})
    assert (set(run.episodes.prompt), run.summary().mean) == ({task.prompt for task in second}, 1)
    assert "parked.jsonl" in run._repr_html_()
    await resume(vf.Env(tasks, rewards=[correct]), policy.model)
    assert sorted(policy.prompts) == sorted(task.prompt for task in tasks)


async def test_reordered_rows_are_reused_at_their_new_positions_and_an_edited_one_runs_again():
    rows, policy = sums(3), Policy()
    await resume(vf.Env(rows, rewards=[correct]), policy.model)
    rows = [rows[2], rows[1] | {"answer": "other"}, rows[0]]
    with pytest.warns(vf.VfnbWarning, match="1 task will be run again"):
        frame = (await resume(vf.Env(rows, rewards=[correct]), policy.model)).episodes
    assert policy.prompts[3:] == ["What is 1 + 1?"]
    assert frame[["task_idx", "answer", "reward"]].values.tolist() == [[0, "3", 1], [1, "other", 0], [2, "1", 1]]


async def test_identical_tasks_are_each_owed_their_own_rollouts():
    policy = Policy()
    await resume(vf.Env(["1", "1"]), policy.model, rollouts=2)
    run = await resume(vf.Env(["1", "1", "1"]), policy.model, rollouts=2)
    assert (len(policy.prompts), len(run), len(run.tasks)) == (6, 6, 3)


async def test_failed_episodes_run_again_and_their_rows_are_set_aside():
    env, policy = vf.Env(sums(3), rewards=[correct]), Policy({"What is 0 + 1?": "1"}.__getitem__)
    failed = set((await resume(env, policy.model)).episodes.query("status == 'failed'").episode_id)
    policy = Policy()
    run = await resume(env, policy.model)
    assert (len(policy.prompts), run.summary().scored, len(rows_in(TRACES))) == (2, 3, 3)
    assert {row["id"] for row in rows_in(SET_ASIDE)} == failed


async def test_a_reward_that_raised_is_fixed_and_resumed_with_no_model_call():
    policy = Policy()
    broken = cell("def right(reply, answer): return {}[answer]")["right"]
    assert (await resume(vf.Env(sums(3), rewards=[broken]), policy.model)).summary().unscored == 3
    fixed = cell("def right(reply, answer): return reply == answer")["right"]
    run = await resume(vf.Env(sums(3), rewards=[fixed]), policy.model)
    assert (len(policy.prompts), run.summary().scored, run.summary().mean, len(run.errors)) == (3, 3, 1, 0)
    assert [row["ok"] for row in rows_in(TRACES)] == [True] * 3


async def test_only_the_signals_that_failed_or_changed_run_again():
    calls, outage = [], Path("outage")

    def judge(answer):
        calls.append("judge")
        time.sleep(0.06)  # A quick one would be run again.
        return 1

    def flaky(answer):
        calls.append("flaky")
        time.sleep(0.06)
        return None if outage.exists() and answer == "1" else 1

    outage.touch()
    await resume(vf.Env(sums(3), rewards=[judge, flaky]), says(""))
    outage.unlink()
    run = await resume(vf.Env(sums(3), rewards=[judge, flaky], metrics=[lambda reply: len(reply)]), says(""))
    assert (Counter(calls), run.summary().mean) == ({"judge": 3, "flaky": 4}, 2)
    assert list(run.episodes.metric_lambda) == [0, 0, 0]


BASE = """
import functools, math, re, dataclasses
import numpy as np, pandas as pd
LIMIT, TABLE, PATTERN = 1, {"a": [1]}, re.compile("x")
ARRAY, FRAME = np.ones(2000), pd.DataFrame({"a": [1] * 200})
def inner(): return 1
def helper(scale=1): return inner() * scale
@functools.lru_cache
def cached(): return 1
@dataclasses.dataclass
class Scale:
    factor: int = 1
    def apply(self): return self.factor
SCALE = Scale()
def make(k): return lambda: k
closure = make(1)
bound = functools.partial(max, 1)
def score():
    plain = LIMIT * TABLE["a"][0] * helper() * cached() * SCALE.apply() * closure() * bound(0)
    return plain * len(PATTERN.pattern) * ARRAY.max() * sum(FRAME.a.max() for _ in [0])
"""


@pytest.mark.parametrize(
    "edit",
    [
        "def score(): return 2",
        "LIMIT = 2",
        "TABLE['a'][0] = 2",
        "PATTERN = re.compile('xy')",
        "ARRAY[1000] = 2",
        "FRAME.loc[100, 'a'] = 2",
        "def inner(): return 2",
        "def helper(scale=2): return inner() * scale",
        "@functools.lru_cache\ndef cached(): return 2",
        "SCALE.factor = 2",
        "Scale.apply = lambda self: 2",
        "closure = make(2)",
        "bound = functools.partial(max, 2)",
        "score = vf.reward(score, weight=2)",
    ],
)
async def test_any_change_to_what_a_reward_reads_scores_every_episode_again(edit):
    policy, notebook = Policy(), cell(BASE)
    await resume(vf.Env(sums(2), rewards=[notebook["score"]]), policy.model)
    run = await resume(vf.Env(sums(3), rewards=[cell(edit, notebook)["score"]]), policy.model)
    assert (list(run.episodes.reward), len(policy.prompts)) == ([2, 2, 2], 3)


async def test_the_same_cells_run_afresh_score_nothing_again():
    await resume(vf.Env(sums(2), rewards=[cell(BASE)["score"]]), says(""))
    await resume(vf.Env(sums(2), rewards=[cell("\n\nUNRELATED = 5\n" + BASE)["score"]]), says(""))
    assert not SET_ASIDE.exists()


@pytest.mark.parametrize(
    "source",
    [
        "import my_helpers\ndef score(): return my_helpers.value()",
        "def score():\n from my_helpers import value\n return value()",
    ],
)
async def test_a_helper_in_the_users_own_module_counts(monkeypatch, tmp_path, source):
    monkeypatch.delitem(sys.modules, "my_helpers", raising=False)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "my_helpers.py").write_text("LIMIT = 1\ndef value(): return LIMIT\n")
    notebook = cell(source)
    env = vf.Env(sums(1), rewards=[notebook["score"]])
    await resume(env, says(""))
    sys.modules["my_helpers"].LIMIT = 2
    assert (await resume(env, says(""))).summary().mean == 2


@pytest.mark.parametrize(("body", "scale"), [("self.config.scale * 2", 1), ("self.config.scale", 2)])
async def test_a_reward_method_counts_its_helpers_and_config(body, scale):
    def env(body, scale):
        source = f"""
class Config(vf.TaskConfig):
    scale: int = 1
class Mine(vf.Task[vf.TaskData, vf.State, Config]):
    def helper(self): return {body}
    @vf.reward
    def score(self): return self.helper()
task = Mine(vf.TaskData(prompt="q"), Config(scale={scale}))
"""
        return vf.Env([cell(source)["task"]])

    await resume(env("self.config.scale", 1), says(""))
    assert (await resume(env(body, scale), says(""))).summary().mean == 2


async def test_a_reward_that_reads_a_metric_follows_it_and_a_removed_reward_goes():
    def env(value, *others):
        return vf.Env(sums(1), rewards=[lambda trace: trace.metrics["m"], *others], metrics={"m": lambda: value})

    await resume(env(1, correct), says("1"))
    run = await resume(env(5), says("1"))
    assert run.rewards[["name", "score"]].values.tolist() == [["lambda", 5]]


async def test_a_resume_that_stops_halfway_through_scoring_never_mixes_versions():
    await resume(vf.Env(sums(6), rewards={"score": lambda: 1}), says(""))

    async def second_version():
        env.last_run.stop()
        return 2

    env = vf.Env(sums(6), rewards={"score": second_version})
    await resume(env, says(""), concurrency=1)
    rewards = list(vf.open_run("runs/a").episodes.reward)
    assert rewards[0] == 2
    assert all(math.isnan(reward) for reward in rewards[1:])
    assert len(rows_in(TRACES)) == 6


def test_a_constant_edited_during_a_run_is_reported():
    notebook = cell("LIMIT = 1\ndef score(): return LIMIT")
    policy = Policy(lambda prompt: notebook.update(LIMIT=len(policy.prompts)) or "")
    env = vf.Env(sums(2), rewards=[notebook["score"]])
    with pytest.warns(vf.VfnbWarning, match="changed during the run"):
        vf.wait(env.start(policy.model, name="a", concurrency=1))
    assert list(vf.wait(resume(env, policy.model)).episodes.reward) == [2, 2]


async def test_a_changed_reward_that_needs_unsaved_state_is_refused_and_nothing_changes():
    def open_box(state):
        state.box = object()

    def env(value):
        return vf.Env(["q"], tools=[open_box], rewards={"score": lambda state: value * bool(state.box)})

    model = calls_tools(("open_box", {}))
    await resume(env(1), model)
    before = files_in("runs")
    with pytest.raises(vf.ResumeError, match=r"cannot be scored again.*state\.box"):
        await resume(env(2), model)
    assert files_in("runs") == before


def add(a: int, b: int):
    return a + b


@pytest.mark.parametrize(
    ("env_change", "model_change", "listed"),
    [
        ({}, {"name": "other"}, 'model: was "m", now "other"'),
        ({}, {"sampling": {"temperature": 0.5}}, "sampling temperature: was not set, now 0.5"),
        ({"system_prompt": "Be brief."}, {}, "system prompt"),
        ({"tools": []}, {}, "tools: were add, now none"),
        ({"tools": [cell("def add(a: int, b: int): return a - b")["add"]]}, {}, "the code of add changed"),
        ({"tools": [functools.partial(add, b=1)]}, {}, "parameters"),
        ({"agent": {"max_turns": 3}}, {}, "limit max_turns"),
        ({"agent": {"timeout": {"rollout": 9}}}, {}, "limit timeout.rollout"),
        ({"agent": {"harness": {"tool_timeout": 9}}}, {}, "harness tool_timeout"),
    ],
)
async def test_other_settings_are_refused_by_listing_what_differs(serve, env_change, model_change, listed):
    endpoint = serve()
    await resume(vf.Env(sums(2), tools=[add]), vf.Model("m", base_url=endpoint.url), n=1)
    before = files_in("runs")
    env = vf.Env(sums(2), **{"tools": [add], **env_change})
    model = vf.Model(**{"name": "m", "base_url": endpoint.url, **model_change})
    with pytest.raises(vf.ResumeError, match=listed):
        await resume(env, model)
    assert (files_in("runs"), len(endpoint.bodies)) == (before, 1)
    with pytest.warns(vf.VfnbWarning, match="by force"):
        await resume(env, model, resume="force")
    assert "by force" in (await resume(env, model))._repr_html_()


async def test_another_function_is_another_model_unless_it_is_named():
    env = vf.Env(sums(2))
    await resume(env, vf.Model.from_function(lambda messages: "a"), n=1)
    with pytest.raises(vf.ResumeError, match="function's code changed"):
        await resume(env, vf.Model.from_function(lambda messages: "b"))
    assert len(await resume(env, vf.Model.from_function(lambda messages: "b", name="lambda"))) == 2


async def test_a_moved_server_other_retries_and_a_longer_scoring_timeout_are_allowed(serve):
    await resume(vf.Env(sums(2)), vf.Model("m", base_url=serve().url), n=1)
    env = vf.Env(sums(2), agent={"retries": 1, "timeout": {"scoring": 99}})
    run = await resume(env, vf.Model("m", base_url=serve().url, api_key="another-key", retries=1))
    assert (len(run), "earlier episodes came from" in run._repr_html_()) == (2, True)


selections = st.tuples(st.lists(st.integers(0, 4), min_size=1, max_size=6), st.integers(1, 3), st.integers(1, 2))
folders = itertools.count()


@pytest.mark.slow
@given(st.lists(selections, min_size=2, max_size=4))
def test_any_sequence_of_resumes_pays_once_for_each_slot_and_loses_no_episode(steps):
    policy, name, slots, ids = Policy(), f"run{next(folders)}", set(), set()
    for numbers, rollouts, weight in steps:
        env = vf.Env([sums(5)[number] for number in numbers], rewards=[vf.reward(correct, weight=weight)])
        run = vf.wait(resume(env, policy.model, name=name, rollouts=rollouts))
        owed = [(n, numbers[:i].count(n), rollout) for i, n in enumerate(numbers) for rollout in range(rollouts)]
        slots.update(owed)
        ids.update(episode.id for episode in run)
        assert [(int(episode.task.data.answer) - 1, episode.reward) for episode in run] == [
            (n, weight) for n, _, _ in owed
        ]
        assert len(policy.prompts) == len(slots) == len(ids)
        assert len(rows_in(run.path / "traces.jsonl")) == len(owed)
        assert {row["id"] for file in run.path.glob("*.jsonl") for row in rows_in(file)} == ids
