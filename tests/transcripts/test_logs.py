"""Files that Inspect and TRL wrote. The scripts that made them are beside them."""

import gzip
import json
import math
from pathlib import Path

import pandas as pd
import pytest

import vfnb as vf

FILES = Path(__file__).parent / "files"


def inspect_log():
    return json.loads(gzip.decompress((FILES / "sums.json.gz").read_bytes()))


@pytest.mark.parametrize("name", ["sums.eval", "sums.json.gz"])
async def test_an_inspect_log(load, name):
    run = load(FILES / name)
    frame, episodes = run.episodes.set_index(["id", "epoch"]), {(e.task.data.id, e.rollout): e for e in run}
    assert run.summary().mean == inspect_log()["results"]["scores"][0]["metrics"]["accuracy"]["value"] == 0.75
    assert (run.config["model"], run.config["sampling"]) == ("mockllm/model", {"temperature": 0.5})
    assert frame.metric_graded.xs(1, level="epoch").to_dict() == {"tool": 1, "image": 0.5, "shots": 0, "crash": 0}
    tool = frame.loc["tool", 1][["turns", "input_tokens", "output_tokens", "tool_errors", "target", "level"]]
    assert (list(tool), frame.metric_style_polite["tool", 1]) == ([3, 45, 9, 1, "5", 1], 0.25)
    assert (frame.turns["shots", 1], frame.truncated["image", 1], frame.status["crash", 2]) == (1, True, "failed")
    assert frame.error["crash", 2] == "RuntimeError: 'the solver broke'"
    (trace,) = episodes["tool", 0].traces
    assert trace.messages[-1].reasoning_content.startswith("The tool has answered.")
    assert (trace.tool_messages[0].text, trace.tools[0].name) == ("Error: no negative numbers", "add")
    assert episodes["image", 0].traces[0].messages[1].content[0].image_url.url.startswith("data:image/png")
    for episode in run:
        assert episode.status == frame.status[episode.task.data.id, episode.rollout + 1]

    def right(reply, target):
        return reply == target

    again = await vf.Env(run).replay(run, rewards=[right], progress=False)
    assert (again.summary().mean, again.summary().failed) == (0.75, 1)


def test_another_of_inspects_scorers_is_missing_where_it_broke(load):
    run = load(FILES / "sums.eval", reward="graded")
    assert (run.summary().mean, run.summary().unscored, run.rewards.reason[0]) == (0.375, 1, "graded C")
    with pytest.raises(vf.ConfigError, match=r"no score 'style'.*style_brief"):
        load(FILES / "sums.eval", reward="style")


def test_a_value_that_is_no_number_is_missing(load, tmp_path):
    log = inspect_log() | {"status": "cancelled", "results": None}
    log["samples"] = [sample for sample in log["samples"] if sample["epoch"] == 1]
    for sample, value in zip(log["samples"], [math.nan, "maybe", [1], "0.5"], strict=True):
        sample["scores"]["match"]["value"] = value
    (tmp_path / "log.json").write_text(json.dumps(log))
    run = load(tmp_path / "log.json")
    assert (run.summary().scored, run.summary().mean) == (1, 0.5)
    assert "cancelled" in run._repr_html_()


def completions(name):
    return pd.concat(map(pd.read_parquet, sorted((FILES / name).iterdir())), ignore_index=True)


def weights(run):
    return run.rewards.groupby("name").weight.first().to_dict()


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("trl-plain", {"length": 1, "has_a": 1}),
        ("trl-weighted", {"length": 0.5, "has_a": 2, "only_first": 1}),
        ("trl-scaled", {"length": 0.25, "has_a": 3}),
        ("trl-batch", {"length": 0.25, "has_a": 3}),
        ("trl-reused", {"length": 1}),
    ],
)
def test_trls_total_is_what_it_trained_on(load, name, expected):
    run, logged = load(FILES / name), completions(name)
    assert weights(run) == weights(load(iter(logged.to_dict("records")))) == expected
    assert list(run.episodes.reward) == list((logged[list(expected)] * pd.Series(expected)).sum(axis=1))
    assert set(run.tasks.rollouts) == {4}
    assert list(run.summary(by="step").index) == sorted(set(logged.step))
    assert ("repeat the completions" in run._repr_html_()) == (name == "trl-reused")
    vf.compare(run.filter("step == 1"), run.filter("step == 3"))


def test_a_logged_total_is_not_counted_twice(load):
    logged = completions("trl-plain")
    assert weights(load(logged.assign(reward=logged.length + logged.has_a))) == {"length": 1, "has_a": 1}
    assert weights(load(logged.rename(columns={"length": "reward"}))) == {"reward": 1, "has_a": 1}


def test_a_total_that_the_advantages_do_not_show_must_be_named(load):
    logged = completions("trl-plain")
    with pytest.raises(vf.ConfigError, match="same with and without 'answer'"):
        load(logged.assign(answer=42.0))
    assert weights(load(logged.assign(answer=42.0), reward=["length", "has_a"])) == {"length": 1, "has_a": 1}
    with pytest.raises(vf.ConfigError, match="no weighted sum"):
        load(logged.drop(columns="has_a"))
    assert "not what TRL trained on" in load(logged, reward="has_a")._repr_html_()


def test_groups_that_share_a_prompt_still_show_the_total(load):
    run = load(completions("trl-scaled").assign(prompt="Describe the image."))
    assert weights(run) == {"length": 0.25, "has_a": 3}
