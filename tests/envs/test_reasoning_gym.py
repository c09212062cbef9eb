import inspect
import random
import re
from functools import partial

import pytest

import vfnb as vf
from tests.envs.playing import assert_sound, assert_valid, play, policy, rewards
from tests.support import needs_package, resume, says
from vfnb.envs import reasoning_gym
from vfnb.records.episode import to_row

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::SyntaxWarning")]
load = partial(reasoning_gym.load, size=5)


@pytest.fixture(autouse=True)
def installed():
    needs_package("reasoning_gym")


def adds_up(template="<answer>{}</answer>"):
    def respond(messages):
        return template.format(sum(map(int, re.findall(r"-?\d+", messages[-1].text.replace("- ", "-")))))

    return policy(respond)


def knows(env):
    answers = {task.prompt: task.answer for task in env.tasks}
    return policy(lambda messages: f"<answer>{answers[messages[-1].text]}</answer>")


async def test_sums():
    assert rewards(await play(load, adds_up("Adding up.\n<answer>{}</answer>"))) == [[1.0]] * 5
    for loser in (says("<answer>none</answer>"), adds_up("{}"), adds_up("<answer>{}9</answer>")):
        assert rewards(await play(load, loser)) == [[0.0]] * 5
    await assert_sound(load(size=10))


async def test_part_marks_are_the_librarys_and_the_audit_finds_their_hole():
    run = await play(partial(load, part_marks=True), adds_up("<answer>{}9</answer>"))
    assert rewards(run) == [[len(answer) / (len(answer) + 1)] for answer in run.episodes.answer]
    assert list((await load(size=10, part_marks=True).audit(progress=False)).holes) == ["inside a longer number"]


@pytest.mark.parametrize(
    ("dataset", "answer"),
    [("coin_flip", "0"), ("coin_flip", "1e999999999"), ("complex_arithmetic", "nan"), ("prime_factorization", "two")],
)
async def test_an_answer_that_fools_or_breaks_the_scorer_gets_0(dataset, answer):
    problems = partial(load, dataset=dataset, size=3)
    assert rewards(await play(problems, says(f"<answer>{answer}</answer>"))) == [[0.0]] * 3
    assert rewards(await play(problems, knows(problems()))) == [[1.0]] * 3


async def test_an_answer_that_never_finishes_evaluating_gets_0(monkeypatch):
    monkeypatch.setattr(reasoning_gym, "EVAL_SECONDS", 0.2)
    run = await load(dataset="countdown", size=1, allow_eval=True).run(says("<answer>9**9**9</answer>"), progress=False)
    assert rewards(run) == [[0.0]]


def test_the_problems_are_the_librarys_own():
    import reasoning_gym as gym

    theirs = gym.create_dataset("leg_counting", size=5, seed=7, max_animals=4)
    ours = load(dataset="leg_counting", seed=7, settings={"max_animals": 4}).tasks
    assert [(task.prompt, task.answer) for task in ours] == [(entry["question"], entry["answer"]) for entry in theirs]


def test_a_generator_that_uses_the_global_random_is_seeded_and_leaves_it_alone():
    before = random.getstate()
    first, again = ([task.key for task in load(dataset="list_functions").tasks] for _ in range(2))
    assert (first, random.getstate()) == (again, before)


async def test_a_resume_reuses_everything():
    first = await resume(load(), adds_up())
    again = await resume(load(), policy(lambda messages: 1 / 0))
    assert [to_row(episode) for episode in again] == [to_row(episode) for episode in first]


async def test_a_replay_is_never_scored_against_what_json_made_of_an_entry():
    arc = partial(load, dataset="rearc", size=2)
    run = await play(arc, knows(arc()))
    assert rewards(run) == [[1.0]] * 2
    with pytest.raises(vf.ConfigError, match="asks for 'entry'"):
        await arc(seed=100).replay(run, progress=False)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"dataset": "chain_sums"}, "Did you mean 'chain_sum'"),
        ({"settings": {"terms": 3}}, "It has: min_terms"),
        ({"settings": {"min_terms": 0}}, "min_terms must be"),
        ({"size": 0}, "size: .*greater than 0"),
        ({"dataset": "countdown"}, "allow_eval=True"),
        ({"dataset": "game_of_life_halting"}, "pays any answer"),
    ],
)
def test_a_bad_setting(settings, message):
    with pytest.raises(vf.ConfigError, match=message):
        vf.load("reasoning-gym", **settings)


def test_every_scorer_that_evaluates_an_answer_is_known():
    from reasoning_gym.composite import DatasetSpec
    from reasoning_gym.factory import DATASETS

    sources = {name: inspect.getsource(kind.score_answer) for name, (kind, _) in DATASETS.items()}
    evaluates = re.compile(r"\b(eval|exec|parse_expr|sympify)\((?!entry)")
    assert {name for name, source in sources.items() if evaluates.search(source)} == reasoning_gym.EVALUATING
    with pytest.raises(vf.ConfigError, match=r"countdown.*allow_eval"):
        load(dataset="composite", settings={"datasets": [DatasetSpec("countdown", 1.0, {})]})


async def test_an_evaluating_scorer_runs_once_allowed():
    countdown = partial(load, dataset="countdown", size=2, allow_eval=True)
    assert rewards(await play(countdown, knows(countdown()))) == [[1.0]] * 2
    await assert_valid(countdown())
