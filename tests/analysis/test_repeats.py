import json
import math

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import vfnb as vf
from tests.endpoint import completion
from tests.support import scripted

FRAMES = ("episodes", "traces", "rewards", "messages", "calls", "errors")


def replayed(run, reward, repeats, **options):
    env = vf.Env(["unrelated"], rewards=reward if isinstance(reward, dict) else {"score": reward})
    return vf.wait(env.replay(run, repeats=repeats, **{"progress": False, "concurrency": 1, **options}))


async def as_written(reply, trace):
    return trace.drop("asked to") if reply == '"drop"' else json.loads(reply)


def judged(verdicts, **options):
    """A replay in which the repeats of task t earn `verdicts[t]`."""
    waiting = [list(group) for group in verdicts]

    async def judge(idx):
        return waiting[idx].pop(0)

    return replayed(scripted([[0]] * len(verdicts)), judge, len(verdicts[0]), **options)


def figures(run, source):
    tables = [
        run.summary(by="level"),
        run.summary(by="agent"),
        run.advantages(normalize=True).drop(columns="episode_id"),
        run.groups().to_frame(),
        run.tasks,
        vf.compare(source, run).tasks,
        run.diagnose().to_frame().drop(columns="episode_ids"),
        run.agreement("level").to_frame(),
    ]
    options = {}, {"missing": 0}, {"cluster": "level"}, {"agent": "agent"}
    numbers = [vars(run.summary(**each)) for each in options], run.pass_at(2), run.pass_all(1), run.diagnose().passed
    return repr([numbers, [table.to_dict() for table in tables]])


@pytest.mark.filterwarnings("ignore:Left out")
@settings(max_examples=8)
@given(
    st.lists(
        st.lists(st.sampled_from([0, 1, 0.1, 0.7, 1 / 3, None, "fail", "drop"]), min_size=3, max_size=3),
        min_size=2,
        max_size=4,
    ),
    st.integers(2, 3),
)
def test_a_deterministic_reward_gives_exactly_the_figures_of_one_repeat(rewards, repeats):
    source = scripted(rewards, fields=[{"level": number % 2} for number in range(len(rewards))])
    once, again = replayed(source, as_written, 1), replayed(source, as_written, repeats)
    assert len(again) == repeats * len(once)
    assert figures(again, source) == figures(once, source)


def test_only_a_run_with_repeats_has_the_column():
    source = scripted([[1, None]])
    run = replayed(source, as_written, 2)
    for name in FRAMES:
        columns = list(getattr(run, name))
        assert (columns[columns.index("rollout") + 1], set(getattr(run, name).repeat)) == ("repeat", {0, 1})
        assert "repeat" not in getattr(source, name)
    assert run.episodes[["rollout", "repeat"]].values.tolist() == [[0, 0], [0, 1], [1, 0], [1, 1]]
    assert list(pd.read_csv(run.filter("repeat == 0").export("first.csv")).repeat) == [0, 0]


def test_scored_repeats_are_averaged_and_the_others_are_shown(capsys):
    run = judged([[1, 0, None], [1, 1, 1], [None, None, None]], progress=True, name="judged")
    summary = run.summary()
    assert (summary.mean, summary.scored, summary.unscored, summary.unscored_repeats, summary.owed) == (
        0.75,
        2,
        1,
        1,
        0,
    )
    assert (run.summary(missing=0).mean, list(run.advantages().reward[:2])) == (0.5, [0.5, 1])
    printed = capsys.readouterr().err
    assert summary.headline in printed
    assert "2 scored (3 repeats each), 1 unscored, 1 unscored repeat" in printed
    assert "2 × " in printed
    for card in (run, summary):
        assert "unscored repeats" in card._repr_html_()
    assert "3 of 3 episodes · 3 repeats each" in run._repr_html_()
    listed = vf.list_runs().set_index("name").loc["judged"]
    assert list(listed[["episodes", "planned", "mean", "repeats", "unscored_repeats"]]) == [3, 3, 0.75, 3, 1]
    assert "2 of 3 episodes (67%) unscored in one repeat or more" in run.diagnose().findings[0].message


def test_repeats_are_averaged_without_a_manifest_and_when_some_are_absent():
    run = judged([[1, 0, 0, 0], [1, 1, 1, 1]])
    (run.path / "vfnb.json").unlink()
    lines = (run.path / "traces.jsonl").read_text().splitlines(keepends=True)
    (run.path / "traces.jsonl").write_text("".join(lines[:5]))
    opened = vf.open_run(run.path)
    assert (opened.summary().mean, opened.summary().scored, "repeat" in opened.episodes) == (0.625, 2, True)
    assert "0.625" in opened._repr_html_()


async def test_a_card_counts_a_transcript_once_and_its_tokens_in_the_run_that_paid(serve):
    reply = completion("a", usage={"prompt_tokens": 30, "completion_tokens": 2}, finish="length")
    env = vf.Env(["q"], rewards=[lambda: 1])
    source = await env.run(vf.Model("m", base_url=serve(lambda request: reply).url))
    run = await env.replay(source, repeats=3)
    assert ("<b>30 / 2</b>" in source._repr_html_(), "tokens in" in run._repr_html_()) == (True, False)
    assert "<b>1</b> <span>truncated" in run._repr_html_()


def test_steadiness_splits_noise_from_real_spread():
    run = judged([[1, 1, 1], [0, 0, 0], [1, 0, 1], [0, 0, 0], [1, None, None]])
    [row] = run.steadiness().to_dict("records")
    within, across = (2 / 3) / 8, 3 * (7**2 + 5**2 + 3**2 + 5**2) / 12**2 / 3
    between = (across - within) / 3
    assert row == pytest.approx(
        {"episodes": 4, "agree": 0.75, "unsteady": 1, "widest": 1, "unscored_repeats": 2}
        | {"within_std": within**0.5, "between_std": between**0.5, "reliability": between / (between + within)}
    )
    assert run.unsteady().episodes[["task_idx", "reward"]].values.tolist() == [[2, 1], [2, 0], [2, 1]]


def test_steadiness_has_a_row_for_each_reward():
    flips = iter([0, 1, 1, 1])
    rewards = {"exact": as_written, "judge": lambda: next(flips), "same": lambda: 0.1}
    run = replayed(scripted([[1], [0]]), rewards, 2)
    table = run.steadiness()
    assert table.agree.to_dict() == {"exact": 1, "judge": 0.5, "same": 1, "(total)": 0.5}
    assert (table.reliability["exact"], math.isnan(table.reliability["same"])) == (1, True)
    assert (len(run.unsteady(reward="exact")), len(run.unsteady(reward="judge"))) == (0, 2)
    with pytest.raises(vf.ConfigError, match="Did you mean 'judge'"):
        run.unsteady(reward="jugde")


@pytest.mark.filterwarnings("ignore:The reward")
async def test_a_score_that_was_carried_over_is_not_called_steady():
    class Hooked(vf.Task):
        async def finalize(self, trace):
            trace.record_reward("hook", 1)

    env = vf.Env([Hooked(vf.TaskData(prompt="q"))], rewards={"fresh": lambda: 1})
    run = await env.replay(await env.run(vf.Model.from_function(lambda messages: "a")), repeats=2)
    assert run.steadiness().episodes.to_dict() == {"hook": 0, "fresh": 1, "(total)": 0}


def test_steadiness_needs_repeats():
    with pytest.raises(vf.ConfigError, match=r"replay\(run, repeats=5\)"):
        scripted([[1]]).steadiness()
