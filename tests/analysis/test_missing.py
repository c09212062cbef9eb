"""What statistics and trainers make of a missing score."""

import itertools
import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

import vfnb as vf
from tests.support import scripted

NAN = pytest.approx(math.nan, nan_ok=True)


def part(name):
    async def reward(reply):
        value = json.loads(reply)[name]
        if value == "down":
            raise ConnectionError
        return value

    return reward


def run_of(groups, **options):
    """Each rollout is a pair: what `correct` gives, and what `rude`, a penalty, gives."""
    waiting = {f"task {number}": list(group) for number, group in enumerate(groups)}

    async def model(messages):
        return json.dumps(dict(zip(("correct", "rude"), waiting[messages[-1].text].pop(0), strict=True)))

    rewards = {"correct": part("correct"), "rude": vf.reward(part("rude"), weight=-1)}
    env = vf.Env([{"prompt": prompt, "odd": i % 2} for i, prompt in enumerate(waiting)], rewards=rewards, **options)
    rollouts = 1 if options else len(groups[0])
    return vf.wait(env.run(vf.Model.from_function(model), rollouts=rollouts, concurrency=1, progress=False))


def test_bounds_put_each_missing_reward_at_its_extremes_and_keep_the_others():
    run = run_of([[(1, 0)], [(0, 0)], [(None, 1)], [(1, None)]])
    assert (run.summary().mean, run.summary().bounds) == (0.5, ((1 + 0 - 1 + 0) / 4, (1 + 0 + 0 + 1) / 4))
    assert run.summary(reward="correct").bounds == (0.5, 0.75)
    assert run.summary(missing=0).mean == (1 + 0 - 1 + 1) / 4
    assert run.summary(by="odd")[["bound_low", "bound_high"]].values.tolist() == [[0, 0.5], [0, 0.5]]
    assert vf.open_run(run.path).summary(cluster="odd").bounds == run.summary().bounds


def test_an_outage_a_drop_and_a_whole_run_widen_nothing():
    for run in (
        scripted([[1], [0], ["fail"], ["drop"]]),
        scripted([[1], [0]]),
        run_of([[(1, 0)], [(0, 0)], [("down", 1)]]),
    ):
        assert run.summary().bounds == (0.5, 0.5)
    assert scripted([[None]]).summary().bounds == (NAN, NAN)


def test_a_reward_that_gives_several_scores_is_bounded_as_one():
    run = scripted([[{"a": 1, "b": 1}], [{"a": 0, "b": 1}], [None], [{"a": 0, "b": None}]])
    assert run.summary().bounds == ((2 + 1 + 1 + 1) / 4, (2 + 1 + 2 + 1) / 4)


def test_attempts_that_only_wait_for_a_broken_one_keep_their_scores_and_are_not_punished():
    run = run_of([[(1, 0), (0, 0)], [(1, 0), (None, 0)]], flow=vf.BestOfN(2))
    assert run.summary().bounds == (0.5, 0.75)
    assert run.to_rl_samples().left_out == {"unscored": 2}


SCORES = st.sampled_from([0, 0.5, 1, None])


@given(st.lists(st.lists(st.tuples(SCORES, SCORES), min_size=2, max_size=2), min_size=1, max_size=2))
def test_bounds_are_the_extremes_of_every_way_to_fill_the_gaps_and_a_gap_never_pays(groups):
    groups = [[(0, 0), (1, 1)], *groups]
    run, rollouts = run_of(groups), [pair for group in groups for pair in group]
    options = [[0, 1] if score is None else [score] for pair in rollouts for score in pair]
    means = [(sum(filled[::2]) - sum(filled[1::2])) / len(rollouts) for filled in itertools.product(*options)]
    assert run.summary().bounds == pytest.approx((min(means), max(means)))
    for _, group in run.advantages().groupby("task_idx"):
        assert not (group.advantage[group.status != "scored"] > group.advantage.min()).any()


def test_cards_show_the_bounds_only_where_they_reach_past_the_interval():
    few, many = (scripted([[1], [0]] * 20 + [[None]] * gaps) for gaps in (1, 40))
    for shown in (lambda run: run._repr_html_(), lambda run: run.summary()._repr_html_(), repr):
        assert ("missing rewards" in shown(few), "0.250 to 0.750" in shown(many)) == (False, True)


def test_compare_names_no_winner_that_the_missing_rewards_could_overturn():
    honest = scripted([[1, 0]] * 20)
    dodger = vf.compare(honest, scripted([[1, 0]] + [[1, None]] * 19))
    assert (dodger.interval[0] > 0, dodger.bounds) == (True, (0, 0.475))
    assert "could overturn" in dodger._repr_html_() and "is ahead" not in dodger._repr_html_()
    better = scripted([[1, 0], [1, None]] + [[1, 1]] * 18)
    assert "b is ahead" in vf.compare(honest, better)._repr_html_()
    assert "a is ahead" in vf.compare(better, honest)._repr_html_()
    assert vf.compare(honest, better, honest).difference_bound_low.tolist() == [0, 0.45, 0]


def test_bounds_that_cover_tasks_which_the_difference_leaves_out_say_so():
    a = scripted([[1, 0]] * 8)
    comparison = vf.compare(a, scripted([[1, 1]] * 4 + [[None, None]] * 3 + [["fail", "fail"]]))
    assert (comparison.difference, comparison.unscored) == (0.5, 4)
    assert comparison.bounds == pytest.approx((0.5 / 7, 0.5))
    for shown in (repr(comparison), comparison._repr_html_()):
        assert "with the missing rewards, counting 3 tasks that the difference leaves out" in shown
    assert "leaves out" not in repr(vf.compare(a, scripted([[1, None]] * 8)))


def test_a_trainer_gets_the_lowest_for_a_broken_reward_and_nothing_for_an_outage():
    run = run_of([[(1, 0), (0, 0), (None, 0), ("down", 0)], [(1, 0), (0, 0), (None, 1), (1, 0)], [(None, 0)] * 4])
    assert list(run.advantages().reward) == [1, 0, 0, NAN, 1, 0, -1, 1, *[NAN] * 4]
    samples = run.to_rl_samples()
    assert ([row["reward"] for row in samples], samples.left_out) == ([1, 0, 0, 1, 0, -1, 1], {"unscored": 5})
    assert [row["rejected_reward"] for row in run.to_preferences()] == [0, -1]
    assert [row["reward"] for row in run.to_sft(best=None, threshold=None)] == [1, 0, 1, 1, 0]


async def test_a_run_that_scored_only_when_right_does_not_win_by_it():
    rows = [{"prompt": f"q{i}", "answer": 4} for i in range(20)]
    env = vf.Env(rows, rewards=[lambda reply, answer: int(reply) == answer])

    def saying(*replies):
        upcoming = itertools.cycle(replies)
        return vf.Model.from_function(lambda messages: next(upcoming))

    a = await env.run(saying("4", "4", "4", "5"), rollouts=2, concurrency=1)
    b = await env.run(saying("4", "dunno"), rollouts=2, concurrency=1)
    comparison = vf.compare(a, b)
    assert (comparison.difference, comparison.bounds) == (0.25, (-0.25, 0.25))
    assert "is ahead" not in comparison._repr_html_()
