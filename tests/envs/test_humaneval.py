import itertools
import json

import pytest

import vfnb as vf
from tests.envs.playing import assert_sound, hub_with, play, policy, rewards
from tests.shared import shared_file

pytestmark = pytest.mark.usefixtures("bubblewrap")

PROBLEMS = [
    {
        "task_id": "Own/0",
        "prompt": 'def largest(numbers):\n    """The largest of the numbers."""\n',
        "canonical_solution": "    for n in sorted(numbers):\n        top = n\n    return top\n",
        "test": "def check(candidate):\n    assert candidate([1, 3, 2]) == 3\n    assert candidate([-1]) == -1\n",
        "entry_point": "largest",
    },
    {
        "task_id": "Own/1",
        "prompt": 'import math\n\n\ndef side(area):\n    """A square\'s side, from its area."""\n',
        "canonical_solution": "    return math.sqrt(area)\n",
        "test": "def check(candidate):\n    assert abs(candidate(2) - 1.4142) < 1e-3\n",
        "entry_point": "side",
    },
]


def loader(tmp_path, rows=PROBLEMS):
    (tmp_path / "problems.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return lambda: vf.load("humaneval", path=tmp_path / "problems.jsonl")


def solver(problems, template):
    replies = {row["prompt"]: template.format(row["prompt"], row["canonical_solution"]) for row in problems}
    return policy(lambda messages: replies[messages[-1].text])


async def test_bodies_pass_and_the_tasks_are_valid(tmp_path):
    load = loader(tmp_path)
    assert rewards(await play(load, solver(PROBLEMS, "{1}"))) == [[1], [1]]
    assert (await load().validate(progress=False)).counts["valid"] == 2


def test_a_timeout_of_0_is_refused():
    with pytest.raises(vf.ConfigError, match="timeout: Input should be greater than 0"):
        vf.load("humaneval", path="problems.jsonl", timeout=0)


def test_a_missing_column_is_named(tmp_path):
    with pytest.raises(vf.ConfigError, match="has no test"):
        loader(tmp_path, [{"prompt": "def f():", "entry_point": "f"}])()


def test_what_is_asked_of_the_hub(monkeypatch):
    calls = hub_with(PROBLEMS, monkeypatch)
    assert (len(vf.load("humaneval").tasks), calls) == (2, [("openai/openai_humaneval", None, "test")])


@pytest.fixture
def real():
    path = shared_file("data/humaneval/HumanEval.jsonl.gz")
    return vf.load("humaneval", path=path), list(vf.Taskset.from_file(path, prompt="prompt"))


async def counts(env, model):
    run = await env.run(model, progress=False)
    return run.summary().scored, run.episodes.reward.sum()


@pytest.mark.slow
@pytest.mark.parametrize("template", ["{1}", "Here it is.\n```python\n{0}{1}```"])
async def test_the_real_solutions_pass(real, template):
    env, problems = real
    assert await counts(env, solver(problems, template)) == (164, 164)


@pytest.mark.slow
@pytest.mark.parametrize("bodies", [("", "    pass"), ("    import sys; sys.exit(0)", "    import os; os._exit(0)")])
async def test_on_the_real_problems_empty_bodies_and_exits_pass_none(real, bodies):
    env, problems = real
    replies = dict(zip((problem["prompt"] for problem in problems), itertools.cycle(bodies)))
    assert await counts(env, policy(lambda messages: replies[messages[-1].text])) == (164, 0)


@pytest.mark.slow
async def test_the_real_problems_pass_validate_and_audit(real):
    await assert_sound(real[0], n=4)


@pytest.mark.slow
async def test_each_wrong_program_that_the_real_tests_pass_comes_with_a_test_that_it_fails(real):
    env, problems = real
    audit = await env.audit(n=20, progress=False)
    paid = audit.to_frame().query("probe == 'mutant' and outcome == 'paid'")
    assert audit.ok and paid.task_idx.nunique() >= 6 and "wrong programs" in repr(audit)
    for row in paid.itertuples():
        problem = problems[row.task_idx]
        assert await vf.graders.code(row.reply, problem["test"], problem["entry_point"], problem["prompt"])
        assert await vf.graders.code(problem["prompt"] + problem["canonical_solution"], row.new_test)
        assert not await vf.graders.code(row.reply, row.new_test, timeout=2)
