"""Random samples, labels, and the mean that they correct."""

import math
import shutil

import numpy as np
import pandas as pd
import pytest

import vfnb as vf
from tests.support import scripted
from vfnb.analysis.corrected import estimate


def ids(run):
    return run.episodes.episode_id.tolist()


def rescored(run, **options):
    return vf.wait(vf.Env(run).replay(run, rewards=[lambda idx: idx % 2], progress=False, **options))


def test_a_sample_depends_on_its_seed_alone_and_grows_by_adding():
    run = scripted([[0, 1]] * 50)
    ten = ids(run.sample(10))
    assert (len(ten), ids(vf.open_run(run.path).sample(10)), ids(rescored(run).sample(10))) == (10, ten, ten)
    assert (set(ten) < set(ids(run.sample(11))), ten != ids(run.sample(10, seed=1))) == (True, True)
    assert (len(run.sample(1000)), len(rescored(run, repeats=3).sample(10))) == (100, 30)
    drawn = pd.Series([idx for seed in range(200) for idx in run.sample(10, seed=seed).episodes.task_idx])
    assert 15 <= drawn.value_counts().min() <= drawn.value_counts().max() <= 70
    with pytest.raises(vf.ConfigError, match="n must be a whole number"):
        run.sample(0.1)


def test_labels_are_saved_at_once_and_the_latest_counts():
    run = scripted([[0, 1], [1, 1]])
    first, second, third, _ = ids(run)
    run.label({first: False, second: np.True_, third: "no"})
    run.label(pd.Series({second: 0, third: None}))
    run.label({third: "hack"}, name="kind")
    labels = vf.open_run(run.path).labels
    assert list(labels) == ["episode_id", "task_idx", "rollout", "label", "kind"]
    assert (labels.label.tolist()[:2], labels.kind.tolist()[2]) == ([False, 0], "hack")
    assert ids(run.filter(labels[labels.kind == "hack"])) == [third]
    agreement = run.agreement("label")
    assert (agreement.compared, agreement.accuracy) == (2, 0.5)


@pytest.mark.parametrize(
    ("labels", "message"),
    [({"nope": 1}, "no episode 'nope'"), ([1], "a dict or a Series"), ({0: 1}, "Key the labels by episode_id")],
)
def test_a_bad_label_saves_none(labels, message):
    run = scripted([[0, 1]])
    with pytest.raises(vf.ConfigError, match=message):
        run.label(labels)
    with pytest.raises(vf.ConfigError, match="a bool, a number or text"):
        run.label(dict(zip(ids(run), [1, [2]], strict=True)))
    assert run.labels.empty


def test_labels_follow_their_episodes_into_replays_and_back():
    run = scripted([[0], [1], [1]])
    first, second, third = ids(run)
    run.label({first: 1})
    replay, repeated = rescored(run), rescored(run, repeats=2)
    run.label({second: 1})
    repeated.label({repeated[5].id: 0})
    for each in (run, replay, repeated):
        assert dict(zip(each.labels.episode_id, each.labels.label, strict=True)) == {first: 1, second: 1, third: 0}
    assert repeated.agreement("label").accuracy == pytest.approx(2 / 3)
    assert vf.open_run(shutil.copytree(replay.path, "elsewhere/replay")).labels.episode_id.tolist() == [first]


def test_a_torn_line_costs_only_itself():
    run = scripted([[0, 1]])
    run.label({run[0].id: 1})
    with (run.path / "labels.jsonl").open("a") as file:
        file.write('{"time": 1')
    with pytest.warns(vf.VfnbWarning, match="damaged line"):
        run.label({run[1].id: 0})
        assert run.labels.label.tolist() == [1, 0]


def test_a_name_that_is_both_a_field_and_labels_is_refused():
    run = scripted([[0, 1]], fields=[{"label": 1}])
    run.label({run[0].id: 0})
    with pytest.raises(vf.ConfigError, match="both saved labels and a column"):
        run.agreement("label")


@pytest.fixture
def strict():
    """A run whose reward misses a third of the right answers, and the truth by episode."""
    chance = np.random.default_rng(0)
    truth = chance.random((400, 2)) < chance.beta(2, 1.5, (400, 1))
    rewards = (truth & (chance.random(truth.shape) < 0.67)).astype(int).tolist()
    run = scripted(rewards, fields=[{"half": number % 2} for number in range(400)])
    return run, dict(zip(ids(run), truth.ravel().tolist(), strict=True))


def label(run, truth):
    run.label({episode_id: truth[episode_id] for episode_id in ids(run)})


def test_labels_on_a_random_sample_correct_the_mean_and_show_the_bias(strict):
    run, truth = strict
    sample, true_mean = run.sample(150, seed=4), np.mean(list(truth.values()))
    label(sample, truth)
    corrected, alone = run.summary(labels="label"), sample.summary(labels="label")
    assert run.summary().interval[1] < corrected.interval[0] < true_mean < corrected.interval[1]
    assert np.ptp(corrected.interval) < 0.9 * np.ptp(alone.interval)
    assert corrected.bias == pytest.approx(run.summary().mean - corrected.mean)
    assert corrected.bias_interval[0] < run.summary().mean - true_mean < corrected.bias_interval[1] < 0
    assert (corrected.labelled, corrected.scored, corrected.tasks) == (150, 800, 400)
    assert all("bias" in text for text in (repr(corrected), corrected._repr_html_()))

    # Labels that someone chose to add change nothing.
    label(run.filter("reward == 1 and task_idx < 100"), truth)
    assert run.summary(labels="label") == corrected
    halves = run.summary(labels="label", by="half")
    assert (halves.labelled.sum(), halves["mean"][1]) == (150, run.filter("half == 1").summary(labels="label").mean)
    assert rescored(run).summary(labels="label").labelled == 150
    label(run, truth)
    assert run.summary(labels="label").mean == pytest.approx(true_mean)


def test_labels_that_were_not_drawn_at_random_are_refused(strict):
    run, truth = strict
    with pytest.raises(vf.ConfigError, match="no labels called 'label'"):
        run.summary(labels="label")
    for chosen in (run.filter("task_idx < 60"), run.filter("reward == 0").sample(100)):
        label(chosen, truth)
        with pytest.raises(vf.ConfigError, match="do not cover a random sample"):
            run.summary(labels="label")
    sample = run.sample(100, seed=7)
    label(sample, truth)
    run.label({ids(sample)[50]: None})
    with pytest.raises(vf.ConfigError, match=r"run.sample\(100, seed=7\) still lacks 1 label"):
        run.summary(labels="label")


def test_an_episode_with_no_reward_is_labelled_like_any_other():
    run = scripted([[1, None], [None, None], ["fail", 1]] * 20)
    run.label({episode.id: episode.status == "scored" for episode in run if episode.status != "failed"})
    assert run.summary(labels="label").mean == pytest.approx((0.5 + 0 + 1) / 3)


@pytest.mark.parametrize(
    ("tasks", "rollouts", "size", "reward"),
    [
        (1000, 1, 100, "strict"),
        (1000, 1, 100, "useless"),
        (60, 8, 100, "strict"),
        (60, 8, 100, "useless"),
        (250, 4, 100, "noisy"),
        (250, 4, 50, "graded"),
        (2000, 1, 200, "good"),
    ],
)
def test_the_interval_covers_the_truth_and_is_no_wider_than_that_of_the_labels(tasks, rollouts, size, reward):
    chance, task = np.random.default_rng(1), np.repeat(np.arange(tasks), rollouts).tolist()
    covered, widths = [], []
    for _ in range(1000):
        ease = np.repeat(chance.beta(0.6, 0.4, tasks), rollouts)
        noise = chance.random(len(task))
        truth = ease + chance.normal(0, 0.2, len(task)) if reward == "graded" else chance.random(len(task)) < ease
        rewards = {
            "strict": truth * (noise < 0.7),
            "useless": noise < 0.5,
            "noisy": 10 * truth + 20 * noise,
            "graded": truth + noise / 2,
            "good": np.where(noise < 0.03, 1 - truth, truth),
        }[reward]
        labels = np.where(chance.permutation(len(task)) < size, truth, math.nan)
        found, alone = (estimate(task, each, labels, task) for each in (rewards, np.full(len(task), math.nan)))
        covered.append(found.interval[0] <= 0.6 <= found.interval[1])
        widths.append(np.ptp(found.interval) / np.ptp(alone.interval))
    assert 0.93 <= np.mean(covered) <= 0.97
    assert max(widths) <= 1
    assert np.mean(widths) < (1 if reward == "useless" else 0.97)
