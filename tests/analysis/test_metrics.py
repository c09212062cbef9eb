"""`metric=`, curves over a field, bands of difficulty and suspect tasks."""

import json
import random

import pytest

import vfnb as vf
from tests.support import says, scripted
from tests.views.test_plots import words

SCORES = [[1, 0, 1], [0, 0, None], [1, 1, 1], [0.5, 1, 0], [0, 1, "fail"], [0, 0, 0]]


@pytest.fixture
def twins():
    """Two runs with the same scores: one has them as a reward, and the other as a metric beside another reward."""
    fields = [{"level": number % 2, "is_good": number % 3 == 0} for number in range(len(SCORES))]
    run = scripted(SCORES, fields=fields)
    env = vf.Env(run, rewards={"other": lambda: 7}, metrics={"score": lambda reply: json.loads(reply)})
    return run, vf.wait(env.replay(run, progress=False))


@pytest.mark.filterwarnings("ignore:Left out")
@pytest.mark.parametrize(
    "result",
    [
        lambda run, **of: (lambda found: (found.mean, found.interval, found.bounds, found.left_out))(run.summary(**of)),
        lambda run, **of: run.summary(by="level", missing=0, **of).to_csv(),
        lambda run, **of: (run.pass_at(2, **of), run.pass_all(2, **of)),
        lambda run, **of: run.advantages(**of).to_csv(),
        lambda run, **of: run.groups(**of).counts,
        lambda run, **of: run.agreement("is_good", **of).kappa,
        lambda run, **of: vf.compare(run.filter("rollout == 0"), run.filter("rollout == 1"), **of).difference,
        lambda run, **of: [row["completion"] for row in run.to_sft(**of)],
        lambda run, **of: [row["chosen"] for row in run.to_preferences(**of)],
        lambda run, **of: [row["advantage"] for row in run.to_rl_samples(**of)],
        lambda run, **of: [line.partition("score")[2] for line in run.diagnose(**of).passed if "constant" in line],
    ],
)
def test_a_metric_gives_what_a_reward_with_its_values_gives(twins, result):
    assert result(twins[1], metric="score") == result(twins[0], reward="score")


def test_a_metric_is_called_by_its_name(twins):
    run = twins[1]
    assert run.summary(metric="score").headline.startswith("mean score 0.444")
    assert "score distribution" in words(run.plot(metric="score"))
    for plot in (run.plot.heatmap, run.plot.pass_at, run.plot.length):
        assert plot(metric="score").has_data()
    assert "score by level" in words(run.plot.by("level", metric="score"))
    assert (list(run.metrics)[-3:], "0.444 " in run._repr_html_().replace("</b>", "")) == (
        ["name", "value", "reason"],
        True,
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metric": "scor"}, "no metric 'scor'. Did you mean 'score'"),
        ({"metric": "other"}, "Use reward='other'"),
        ({"reward": "score"}, "Use metric='score'"),
        ({"reward": "other", "metric": "score"}, "not both"),
    ],
)
def test_a_wrong_name_is_refused(twins, options, message):
    with pytest.raises(vf.ConfigError, match=message):
        twins[1].summary(**options)
    with pytest.raises(vf.ConfigError, match="no metric 'score'"):
        twins[0].summary(metric="score")


def over_steps(steps):
    rows = [{"prompt": f"{step} {number}", "step": step} for step in steps for number in range(3)]
    metrics = {"late": lambda idx: idx >= len(rows) / 2, "length": lambda idx: 100 + idx}
    return vf.wait(vf.Env(rows, rewards=[lambda idx: idx % 3 / 2], metrics=metrics).run(says("x"), progress=False))


def test_over_draws_several_scores_with_their_intervals():
    run = over_steps(["10", "2", "1", "30"])
    ax = run.plot.over("step")
    assert [line.get_xydata().tolist() for line in ax.lines] == [
        [[1, 0.5], [2, 0.5], [10, 0.5], [30, 0.5]],
        [[1, 1], [2, 0], [10, 0], [30, 1]],
    ]
    band = ax.collections[0].get_paths()[0].vertices[:, 1]
    assert (band.min(), band.max()) == pytest.approx(tuple(run.summary(by="step").loc["1", ["low", "high"]]))
    assert "not drawn: length" in words(ax)
    ax = run.plot.over("step", reward="reward", metric=["length"])
    assert (len(ax.lines), len(ax.figure.axes), "length (right)" in words(ax)) == (1, 2, True)
    with pytest.raises(vf.ConfigError, match="no field 'steps'"):
        run.plot.over("steps")


def test_over_pools_many_steps_and_orders_names():
    assert len(over_steps(range(200)).plot.over("step", metric="late").lines[0].get_xdata()) == 67
    ax = over_steps(["ckpt-10", "ckpt-9"]).plot.over("step")
    assert [label.get_text() for label in ax.get_xticklabels()] == ["ckpt-9", "ckpt-10"]


def test_a_band_of_difficulty_includes_its_ends():
    groups = scripted([[1] * right + [0] * (5 - right) for right in range(6)] + [[1, *[None] * 4]]).groups()
    assert [task.data.idx for task in groups.taskset(low=0.2, high=0.8)] == [1, 2, 3, 4]
    assert [[task.data.idx for task in groups.taskset(**band)] for band in ({"high": 0.3}, {"low": 0.9})] == [
        [0, 1],
        [5],
    ]
    with pytest.raises(vf.ConfigError, match=r"such as 0\.2 and 0\.8"):
        groups.taskset(low=20, high=80)


def sums_with_wrong_references(name, skill, rollouts):
    """The references of tasks 3 and 17 are off by one. When the model is lost, it often says 0."""
    chance = random.Random(name)

    def reply(messages):
        total = sum(map(int, messages[-1].text.split("+")))
        said = total if chance.random() < skill else chance.choice([0, 0, total + chance.randint(2, 50)])
        return f"Adding up, with check number {chance.random()}, the answer is {said:,}."

    rows = [{"prompt": f"{n}+1000", "answer": str(n + 1000 + (n in (3, 17)))} for n in range(40)]
    rewards = [vf.graders.number, vf.reward(lambda: 0.5, weight=-1, name="cost")]
    return vf.wait(
        vf.Env(rows, rewards=rewards).run(vf.Model.from_function(reply, name=name), rollouts=rollouts, progress=False)
    )


def test_tasks_on_which_rollouts_or_models_agree_on_another_answer_come_first():
    for runs in ([("a", 0.7, 8)], [("a", 1, 1), ("b", 0.9, 1), ("c", 0.6, 1)]):
        frame = vf.suspect_tasks(*(sums_with_wrong_references(*run) for run in runs))
        assert list(frame)[:3] == ["task_key", "suspicion", "agreed_answer"]
        assert sorted(zip(frame.task_idx[:2], frame.answer[:2], strict=True)) == [(3, "1004"), (17, "1018")]
        assert sorted(frame.agreed_answer[:2].str.replace(",", "")) == ["1003", "1017"]
        assert frame.suspicion.between(0, 1).all()


def test_copies_of_one_reply_and_rewards_of_your_own():
    env = vf.Env([{"prompt": "?", "answer": "Lima"}], rewards=[lambda reply, answer: answer in reply])
    copies = vf.wait(
        env.run(says("After much thought, and then some more, the answer is Quito"), rollouts=4, progress=False)
    )
    assert vf.suspect_tasks(copies, copies).empty
    bare = vf.wait(env.run(says("Quito"), rollouts=4, progress=False))
    assert vf.suspect_tasks(bare).agreed_answer.tolist() == ["Quito"]


def test_an_import_of_several_models_counts_as_their_separate_runs():
    rows = [{"prompt": "?", "completion": "Quito", "reward": 0, "target": "Lima", "model": model} for model in "ab"]
    together = vf.suspect_tasks(vf.import_run(rows))
    assert together.equals(vf.suspect_tasks(*(vf.import_run([row]) for row in rows)))
    assert together.answer.tolist() == ["Lima"]


def test_diagnose_mentions_them():
    run = sums_with_wrong_references("a", 1, 4)
    [finding] = (finding for finding in run.diagnose(reward="number").findings if finding.check == "suspect_tasks")
    assert ("In 2 tasks" in finding.message, set(finding.episodes.task_idx)) == (True, {3, 17})
