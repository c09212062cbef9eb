import itertools
import json
import math

import pandas as pd
import pytest

import vfnb as vf
from tests.analysis.flows import duel, duel_env
from tests.support import says, scripted


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return duel(output_dir=tmp_path_factory.mktemp("runs"))


def test_traces_has_a_row_for_each_role_with_its_own_status(run):
    traces = run.traces
    assert list(traces) == [
        *["episode_id", "trace_id", "agent", "task_idx", "rollout", "trainable", "episode_status", "status", "reward"],
        *["reward_won", "reward_finalize", "reply", "turns", "input_tokens", "output_tokens", "seconds"],
        *["stop_condition", "truncated", "tool_errors", "error"],
    ]
    assert traces[["agent", "trainable", "status", "reply", "turns"]][:3].values.tolist() == [
        ["referee", False, "skipped", "Begin.", 1],
        ["left", True, "scored", "I am left.", 1],
        ["right", True, "scored", "I am right.", 1],
    ]
    assert list(traces.reward[1:3]) == [1, 0]
    broken = traces[traces.episode_status == "failed"].set_index("agent")
    assert list(broken.error.notna()) == [False, False, True]
    assert (broken.reply["left"], broken.status["right"]) == ("I am left.", "failed")
    assert set(traces.trace_id) == set(run.messages.trace_id) >= set(run.rewards.trace_id)
    assert list(run.errors.agent.fillna("the flow")) == ["right", "the flow"]
    assert len(pd.read_parquet(run.export("traces.parquet", table="traces"))) == 18
    assert list(run.filter(traces.query("agent == 'right' and reward == 1")).episodes.task_idx) == [3]


def test_traces_of_a_single_agent_match_its_episodes():
    run = scripted([[1, None], ["fail", "drop"]], metrics={"m": lambda: 2})
    shared = [name for name in run.traces if name in run.episodes]
    pd.testing.assert_frame_equal(run.traces[shared], run.episodes[shared])
    assert (len(run.filter("reward > 1").traces), "metric_m" in shared) == (0, True)


def test_a_summary_by_role_skips_a_role_that_is_owed_no_reward(run):
    table = run.summary(by="agent")
    assert table[["scored", "unscored", "failed", "skipped"]].T.to_dict("list") == {
        "referee": [0, 0, 0, 6],
        "left": [4, 1, 1, 0],
        "right": [4, 1, 1, 0],
    }
    assert (run.summary().mean, *table["mean"][1:]) == (0.5, 0.75, 0.25)
    assert list(run.summary(by="agent", missing=0, reward="won")["mean"]) == pytest.approx(
        [math.nan, 0.5, 1 / 6], nan_ok=True
    )
    assert list(run.summary(by="agent", agent="left").index) == ["left"]


def test_the_card_and_the_report_show_each_role(run):
    for page in (run._repr_html_(), run.export("report.html").read_text()):
        assert "<td>left</td><td>0.750</td>" in page
        assert "no rewards" in page
    assert "<th>role</th>" not in scripted([[1]])._repr_html_()


def test_runs_are_compared_role_by_role(run):
    other = duel(["left", "left", "right", "right"])
    differences = [vf.compare(run, other, on="id", agent=role).difference for role in (None, "left", "right")]
    assert differences == [0, -0.25, 0.25]
    assert run.agreement([1, 1, 0, 0, 0, 0], agent="left").accuracy == 0.75


def test_a_zero_sum_game_is_diagnosed_by_role_and_not_by_its_constant_mean():
    assert duel(["left", "right"] * 4).diagnose().ok
    findings = duel(["left"] * 8).diagnose().findings
    assert [(item.check, item.agent, item.figure) for item in findings] == [
        ("constant", "left", 1),
        ("constant", "right", 0),
    ]


async def test_best_of_n_is_diagnosed_by_its_attempts():
    lengths = itertools.cycle([50, 90, 70])
    env = vf.Env(list("abcdef"), rewards={"wordy": lambda reply: len(reply)}, flow=vf.BestOfN(3))

    async def model(messages):
        return "x" * next(lengths)

    run = await env.run(vf.Model.from_function(model), concurrency=1)
    assert (len(run.traces), run.summary().mean, run.traces.metric_best.sum()) == (18, 70, 6)
    [finding] = run.diagnose().findings
    assert "+1.00 within tasks" in finding.message


async def test_a_simulated_user_is_no_fault():
    user = vf.Model.from_function(lambda messages: "Help." if len(messages) < 3 else "###DONE###")
    env = vf.Env(["a", "b"], rewards={"polite": lambda idx: idx}, flow=vf.SimulatedUser(user={"model": user}))
    run = await env.run(says("Done."))
    assert run.summary(by="agent")[["scored", "skipped"]].T.to_dict("list") == {"user": [0, 2], "assistant": [2, 0]}
    assert (list(run.episodes.reply), run.diagnose().ok, run.diagnose(agent="user").ok) == (["Done."] * 2, True, False)


async def test_a_ranking_that_flips_is_unsteady_though_the_episodes_mean_is_not(run):
    winners = itertools.cycle(["left", "right"])

    class Fickle(vf.Flow):
        async def run(self, task, agents): ...

        async def finalize(self, task, episode):
            winner = next(winners)
            for trace in episode.traces[1:]:
                trace.record_reward("won", trace.agent.name == winner)

    whole = run.filter("status == 'scored'")
    fickle = await vf.Env(duel_env().tasks, flow=Fickle()).replay(whole, repeats=2, concurrency=1)
    assert (set(fickle.episodes.reward), fickle.steadiness().agree["won"], len(fickle.unsteady())) == ({0.5}, 0, 8)
    steady = await duel_env().replay(run, repeats=2)
    pd.testing.assert_frame_equal(steady.summary(by="agent"), run.summary(by="agent"))


def test_a_summary_of_the_context_is_not_the_reply():
    run = scripted([[1]])
    row = json.loads((run.path / "traces.jsonl").read_text())
    summary = {"parent": 1, "message": {"role": "assistant", "content": "So far."}, "sampled": True, "is_summary": True}
    row["traces"][0]["nodes"].append(summary)
    (run.path / "traces.jsonl").write_text(json.dumps(row) + "\n")
    assert run.episodes.reply[0] == run.traces.reply[0] == run[0].traces[0].last_reply == "1"
