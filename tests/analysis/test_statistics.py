import itertools
import math
import random
import statistics

import pytest
from hypothesis import given
from hypothesis import strategies as st

import vfnb as vf
from tests.shared import shared_rows
from tests.support import Policy, scripted
from vfnb.analysis.summary import Tally, standard_error, t_interval, t_quantile

NAN = pytest.approx(math.nan, nan_ok=True)


def close(*values):
    return pytest.approx(list(values), abs=5e-5, nan_ok=True)


@pytest.mark.slow
async def test_the_gsm8k_figures_come_out_to_four_decimals():
    rows = shared_rows("data/gsm8k/model_solutions.jsonl")
    tasks = [{"question": row["question"], "answer": row["ground_truth"]} for row in rows]
    env, systems = vf.Env(tasks, rewards=[vf.graders.number]), ("6b_finetuning", "175b_verification")

    def model(*names):
        waiting = {row["question"]: [row[name]["solution"] for name in names] for row in rows}
        return Policy(lambda prompt: waiting[prompt].pop()).model

    small, large, both = (
        await env.run(model(systems[0])),
        await env.run(model(systems[1])),
        await env.run(model(*systems), rollouts=2),
    )
    comparison = vf.compare(small, large.path)
    assert [small.summary().stderr, large.summary().stderr] == pytest.approx([0.01135, 0.01366], abs=5e-6)
    assert [comparison.difference, comparison.stderr] == pytest.approx([0.34572, 0.01487], abs=5e-6)
    assert (comparison.wins, comparison.losses, len(comparison.tasks)) == (499, 43, 1319)
    assert [both.pass_at(2), both.summary().stderr] == pytest.approx([0.59515, 0.01012], abs=5e-6)


def test_the_mean_is_over_tasks_of_their_scored_rollouts_and_says_what_it_left_out():
    run = scripted([[1, 1, 1], [0, None, "fail"], ["drop", 0.5, 0.5], [None, None, None]])
    summary = run.summary()
    assert [summary.mean, summary.stderr] == close(0.5, 0.5 / math.sqrt(3))
    assert list(summary.interval) == close(0.5 - 1.24207, 0.5 + 1.24207)
    assert (summary.tasks, summary.scored, summary.unscored, summary.failed, summary.dropped) == (3, 6, 4, 1, 1)
    assert "4 unscored, 1 failed, 1 dropped" in repr(summary)
    assert (
        summary.mean == run.tasks.reward.mean() == vf.list_runs("runs")["mean"][0] == run.summary(reward="score").mean
    )
    counted = run.summary(missing=0.0)
    assert (counted.mean, counted.tasks, "4 unscored (as 0)" in repr(counted)) == (0.375, 4, True)


@pytest.mark.parametrize(("right", "interval"), [(0, (0, 0.27753)), (8, (0.49016, 0.94332)), (10, (0.72247, 1))])
def test_a_binary_sample_gets_wilsons_interval(right, interval):
    assert list(scripted([[int(task < right)] for task in range(10)]).summary().interval) == close(*interval)


def test_what_is_undefined_is_nan():
    one, none = scripted([[1, 0]]), scripted([[None], [None]])
    assert [one.summary().mean, one.summary().stderr, *one.summary().interval] == close(0.5, *[math.nan] * 3)
    assert [
        none.summary().mean,
        none.pass_at(1),
        none.groups().mixed,
        vf.compare(none, none).difference,
    ] == [NAN] * 4


def test_repeating_rollouts_does_not_shrink_the_error():
    once, often = (scripted([[task % 2] * rollouts for task in range(10)]).summary() for rollouts in (1, 20))
    assert often.stderr == once.stderr
    assert often.interval[0] <= once.interval[0]


def test_clusters_count_as_one_unit_each():
    run = scripted([[0.1]] * 3 + [[0.9]] * 3, fields=[{"passage": task // 3} for task in range(6)])
    assert [run.summary(cluster="passage").stderr, run.summary().stderr] == close(0.4, 0.17889)


def test_a_summary_by_field_is_in_natural_order_and_keeps_tasks_without_it():
    run = scripted(
        [[1], [0], [None], [1], [0.5]], fields=[{"level": "10"}, {"level": "9"}, {"level": "9"}, {"level": "10"}, {}]
    )
    frame = run.summary(by="level")
    assert (list(frame.index), list(frame["mean"]), list(frame.unscored)) == (["9", "10", None], [0, 1, 0.5], [1, 0, 0])


def test_a_named_reward_is_unweighted_and_counts_where_it_exists():
    run = scripted([[{"a": 1, "b": 0}], [{"a": 0, "b": None}], [{"b": 1}], [None]])
    summary = run.summary(reward="a")
    assert (summary.mean, summary.scored, summary.skipped, summary.unscored) == (0.5, 2, 1, 1)
    assert run.summary(reward="a", missing=0).mean == pytest.approx(1 / 3)
    assert run.summary(agent="agent").mean == run.summary().mean == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reward": "reward_score"}, "no reward 'reward_score'. Did you mean 'score'"),
        ({"agent": "judge"}, "It has: agent"),
        ({"by": "levle"}, "Did you mean 'level'"),
        ({"cluster": "nothing"}, "no field 'nothing'"),
        ({"missing": "zero"}, "must be a number"),
    ],
)
def test_an_unknown_name_is_an_error_not_an_empty_result(options, message):
    with pytest.raises(vf.ConfigError, match=message):
        scripted([[1]], fields=[{"level": 1}]).summary(**options)


@given(
    st.lists(st.lists(st.sampled_from([0, 0.5, 1]), min_size=4, max_size=4), min_size=1, max_size=3), st.integers(1, 4)
)
def test_pass_at_k_is_the_mean_over_every_subset_of_k_rollouts(groups, k):
    run = scripted(groups)
    subsets = [subset for group in groups for subset in itertools.combinations(group, k)]
    assert run.pass_at(k) == pytest.approx(statistics.mean(max(subset) == 1 for subset in subsets))
    assert run.pass_all(k, threshold=0.5) == pytest.approx(statistics.mean(min(subset) >= 0.5 for subset in subsets))


def test_pass_at_says_why_it_is_undefined():
    with pytest.warns(vf.VfnbWarning, match="Left out 2 of 2 tasks, for having fewer than 5 scored rollouts"):
        assert math.isnan(scripted([[1, 0], [0, 0]]).pass_at(5))


def test_pass_at_warns_of_tasks_that_lack_rollouts_and_forgives_rounding():
    with pytest.warns(vf.VfnbWarning, match="Left out 1 of 2 tasks"):
        assert scripted([[0.7 + 0.2 + 0.1, 0], [0, None]]).pass_at(2) == 1


def test_advantages_leave_out_what_an_outage_cost():
    run = scripted([[1, "fail", 0], [0.1, 0.1, 0.1]])
    frame = run.advantages()
    assert list(frame.baseline) == [0.5] * 3 + [0.1] * 3
    assert list(frame.advantage) == [0.5, NAN, -0.5, 0, 0, 0]
    assert list(run.advantages(normalize=True).advantage) == close(0.70711, math.nan, -0.70711, 0, 0, 0)


def test_groups_give_shares_and_the_tasks_back():
    run = scripted([[1, 1], [1, 0], [0, 0.5], [0, 1], [1, None]], fields=[{"pair": (task, 0)} for task in range(5)])
    groups = run.groups()
    assert (groups.always_right, groups.mixed, groups.always_wrong, groups.flat) == (0.25, 0.5, 0.25, 0.25)
    assert list(groups.to_frame().kind) == ["always_right", "mixed", "always_wrong", "mixed", "too_few"]
    assert run.groups(threshold=0.5).mixed == 0.75
    own, reopened = groups.taskset(), vf.open_run(run.path).groups().taskset("mixed")
    assert [(task.data.idx, task.pair) for task in own] == [(1, (1, 0)), (3, (3, 0))]
    assert [task.key for task in reopened] == [task.key for task in own]


def test_compare_pairs_by_task_and_says_what_only_one_side_has():
    a = scripted([[0], [1], [0.5], [None], [1], [1]], name="a", fields=[{"v": 0}] * 5 + [{"v": 1}])
    b = scripted([[1, 1], [1, 0.5], [0.5, 0.5], [1, 1], [1, 1], [0, 0], [0, 0]], name="b", fields=[{"v": 0}] * 7)
    comparison = vf.compare(a, b)
    assert (comparison.wins, comparison.losses, comparison.ties) == (1, 1, 2)
    assert [comparison.difference, comparison.stderr] == close(0.1875, statistics.stdev([1, -0.25, 0, 0]) / 2)
    assert list(comparison.tasks.task_idx) == [0, 1, 2, 4]
    assert "1 task only in a, 2 tasks only in b, 1 task with no score" in comparison._repr_html_()
    assert vf.compare(a, b, missing=0).paired == vf.compare(a, b, on="task_idx").paired == 5
    table = vf.compare(a, b, a)
    assert (list(table.run), list(table.difference), table["mean"][1]) == (
        ["a", "b", "a"],
        [0, 0.1875, 0],
        b.summary().mean,
    )


async def test_two_system_prompts_and_orders_pair_but_reworded_tasks_need_a_field():
    rows = [{"id": number, "text": str(number)} for number in range(4)]

    def run(rows, template="{text}", **env):
        return vf.Env(rows, prompt=template, rewards=[lambda id: int(id)], **env).run(Policy().model)

    first = await run(rows)
    same = vf.compare(first, await run(rows[::-1], system_prompt="Be brief."))
    assert (same.paired, same.ties) == (4, 4)
    reworded = await run(rows[::-1], "Say {text}")
    with pytest.warns(vf.VfnbWarning, match="share no task"):
        assert math.isnan(vf.compare(first, reworded).difference)
    assert vf.compare(first, reworded, on="id").ties == 4


def test_a_field_that_does_not_tell_tasks_apart_cannot_pair_them():
    run = scripted([[1], [0]], fields=[{"level": 1}] * 2)
    with pytest.raises(vf.ConfigError, match="shares 1 with another"):
        vf.compare(run, run, on="level")


@pytest.mark.parametrize(
    ("freedom", "quantile"), [(1, 12.7062), (2, 4.3027), (7, 2.3646), (30, 2.0423), (200, 1.9719), (1000, 1.9623)]
)
def test_students_quantiles_match_the_tables(freedom, quantile):
    assert t_quantile(freedom) == pytest.approx(quantile, abs=5e-5)


# These feed the Tally that `summary` uses directly: thousands of real runs would take minutes.
@pytest.mark.parametrize(
    ("kind", "tasks", "rollouts", "alpha", "beta"),
    [
        ("binary", 20, 1, 1, 1),
        ("binary", 10, 8, 0.5, 0.5),
        ("binary", 30, 8, 0.5, 0.5),
        ("binary", 30, 4, 0.3, 2.7),
        ("binary", 100, 4, 2, 1),
        ("continuous", 10, 4, 2, 2),
        ("continuous", 50, 8, 0.5, 1),
        ("clustered", 60, 2, 1, 1),
    ],
)
def test_intervals_cover_the_truth_about_95_times_in_100_with_correlated_rollouts(kind, tasks, rollouts, alpha, beta):
    dice, covered, trials = random.Random(0), 0, 1500
    per_cluster = 4 if kind == "clustered" else 1
    for _ in range(trials):
        tally, ease = Tally(), [dice.betavariate(alpha, beta) for _ in range(tasks)]
        for task, _ in itertools.product(range(tasks), range(rollouts)):
            chance = ease[task // per_cluster]
            tally.add(
                task, "scored", chance + dice.gauss(0, 0.1) if kind == "continuous" else float(dice.random() < chance)
            )
        low, high = tally.summary(clusters={task: task // per_cluster for task in range(tasks)}).interval
        covered += low <= alpha / (alpha + beta) <= high
    print(f"covered {covered / trials:.3f}")
    assert 0.93 <= covered / trials <= 0.975


def test_the_paired_interval_covers_the_true_difference():
    dice, covered = random.Random(0), 0
    for _ in range(1500):
        eases = [0.9 * dice.betavariate(0.5, 0.5) for _ in range(30)]
        differences = [
            sum((dice.random() < ease + 0.1) - (dice.random() < ease) for _ in range(4)) / 4 for ease in eases
        ]
        low, high = t_interval(statistics.fmean(differences), *standard_error(differences))
        covered += low <= 0.1 <= high
    print(f"covered {covered / 1500:.3f}")
    assert 0.93 <= covered / 1500 <= 0.975
