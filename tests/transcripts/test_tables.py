import gzip
import html
import json
import math
import tracemalloc

import pandas as pd
import pytest

import vfnb as vf
from tests.shared import shared_file


def chat(question="2 + 2?", reply="4"):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]


def rows():
    return [
        {"task_id": n, "trial": trial, "level": n // 2, "messages": chat(f"{n}?", str(trial)), "reward": trial * 1.0}
        for trial in range(2)
        for n in range(3)
    ]


def lines(items):
    return "".join(json.dumps(item) + "\n" for item in items)


def test_tau_bench_gives_its_published_figures(load):
    run = load(shared_file("data/tau-bench/gpt-4o-airline.json.gz"))
    assert [round(run.pass_all(k), 3) for k in (1, 2, 3, 4)] == [0.420, 0.273, 0.220, 0.200]
    assert (len(run), len(run.tasks), len(run.messages)) == (200, 50, 5308)
    assert sum(len(json.loads(calls)) for calls in run.messages.tool_calls.dropna()) == 1164
    assert run.episodes[["seconds", "input_tokens"]].isna().all(axis=None)
    assert run.episodes.tool_errors.fillna(0).eq(0).all()
    assert run.episodes.tool_errors.isna().sum() == run.messages.query("role == 'tool'").episode_id.nunique()


async def test_a_scan_finds_tau_benchs_hand_offs(load):
    def handed_off(trace):
        calls = (call for message in trace.assistant_messages for call in message.tool_calls or ())
        return any(call.name == "transfer_to_human_agents" for call in calls)

    run = load(shared_file("data/tau-bench/gpt-4o-airline.json.gz"))
    scanned = await run.scan({"handed_off": handed_off}, progress=False)
    assert len(scanned.filter("metric_handed_off == 1")) == 48
    assert scanned.summary().mean == run.summary().mean


FILES = {
    "a.jsonl": lambda: lines(rows()).encode(),
    "a.json": lambda: json.dumps(rows(), indent=1).encode(),
    "lines.json": lambda: lines(rows()).encode(),
    "windows.jsonl": lambda: (lines(rows()) + "\n").replace("\n", "\r\n").encode("utf-8-sig"),
    "a.parquet": lambda: pd.DataFrame(rows()).to_parquet(),
}


@pytest.mark.parametrize("kind", [*FILES, *(f"{name}.gz" for name in FILES), "list", "iterator", "frame", "encoded"])
def test_every_kind_of_source_gives_the_same_run(load, tmp_path, kind):
    encoded = [row | {"messages": json.dumps(row["messages"])} for row in rows()]
    source = {"list": rows(), "iterator": iter(rows()), "frame": pd.DataFrame(rows()), "encoded": encoded}.get(kind)
    if source is None:
        source, data = tmp_path / kind, FILES[kind.removesuffix(".gz")]()
        source.write_bytes(gzip.compress(data) if kind.endswith(".gz") else data)
    run = load(source)
    assert run.episodes[["task_idx", "rollout", "prompt", "reply", "reward", "turns"]].values.tolist() == [
        [n, trial, f"{n}?", str(trial), trial, 1] for n in range(3) for trial in range(2)
    ]
    assert (run[5].task.data["level"], run[5].fields) == (1, {"trial": 1})
    assert run.episodes.episode_id.is_unique


async def test_the_result_is_an_ordinary_run(load, tmp_path):
    source = [row | {"Best Answer": "1", "image": "cat.png", "gap": math.nan, "model": "m"} for row in rows()]
    run = vf.open_run(load(source, name="old").path)
    assert (run.state, run.summary().mean, list(run.summary(by="trial")["mean"])) == ("finished", 0.5, [0, 1])
    assert vf.list_runs(run.path.parent)[["name", "model", "scored"]].values.tolist() == [["old", "m", 6]]
    assert len(run.to_sft()) == 3
    run.diagnose(), run.explore(), run._repr_html_(), run.export(tmp_path / "a.html"), run.export(tmp_path / "a.csv")

    def wrong(reply, best_answer, task_image):
        return 2 * (reply != best_answer and task_image == "cat.png")

    again = await vf.Env(run).replay(run, rewards=[wrong], progress=False)
    assert list(again.episodes.reward) == [2, 0] * 3
    assert again.episodes[["task_key", "trial"]].equals(run.episodes[["task_key", "trial"]])
    with pytest.raises(vf.ResumeError):
        await vf.Env(run).run(vf.Model.from_function(str), name="old", output_dir=run.path.parent, resume=True)
    assert source[0].keys() >= {"messages", "reward"}


def test_a_missing_score_stays_missing(load):
    scores = [{"a": 1, "b": True}, {"a": 1, "b": None}, {"a": math.nan, "b": 0}, {"b": 1}]
    run = load([{"messages": chat()} | score for score in scores], reward=["a", "b"])
    assert list(run.episodes.status) == ["scored", "unscored", "unscored", "unscored"]
    assert (run.summary().mean, list(run.episodes.reward_a.isna())) == (2, [False, False, True, True])
    assert list(load([chat(), chat()]).episodes.status) == ["unscored"] * 2


def test_steps_are_groups_that_pair(load):
    run = load(
        {"step": step, "prompt": f"{n}?", "completion": "…", "reward": step // 50, "rate": 1 / step}
        for step in (1, 50)
        for n in (0, 1, 0, 1)
    )
    assert (list(run.tasks.rollouts), list(run.summary(by="step")["mean"])) == ([2] * 4, [0, 1])
    assert vf.compare(run.filter("step == 1"), run.filter("step == 50")).difference == 1


async def test_a_comparison_pools_a_tasks_steps(load):
    rewards = {"a": [0, 0, 1, 1], "b": [0, 1, 1, None], "c": [1, 1, 1, 1]}
    run = load(
        {"step": step, "prompt": prompt, "completion": f"{step}", "reward": reward}
        for prompt, by_step in rewards.items()
        for step, reward in enumerate(by_step)
    )
    change = vf.compare(run.filter("step < 2"), run.filter("step >= 2"))
    assert (change.tasks.difference.tolist(), change.bounds) == ([1, 0.5, 0], pytest.approx((1 / 3, 0.5)))
    rescored = vf.compare(run, await vf.Env(run).replay(run, rewards=[lambda: 1], progress=False))
    assert (rescored.paired, rescored.difference) == (3, pytest.approx((1 / 2 + 1 / 3) / 3))
    assert "12 episodes" in repr(rescored.explore())
    with pytest.raises(vf.ConfigError, match=r"shares 0 with another\. Give on="):
        vf.compare(run, run, on="step")


def test_a_prompt_that_differs_between_rollouts_is_not_the_tasks(load):
    system = [{"role": "system", "content": "Help."}]
    run = load([{"task_id": 7, "n": n, "messages": system + chat(f"Hi {n}")} for n in (-1, -2)])
    assert (run[0].task.data.prompt, run[0].task.data.system_prompt, run[1].fields) == (None, "Help.", {"n": -2})
    assert run[0].task.hash == run[1].task.hash


def test_examples_in_a_prompt_are_not_sampled_and_a_completion_stays_text(load):
    reply = '[{"role": "user", "content": "4"}]'
    run = load([{"prompt": [*chat(), chat()[0]], "completion": reply}, {"prompt": "JSON?", "completion": reply}])
    assert list(run.messages.sampled) == [False, False, False, True, False, True]
    assert list(run.episodes.reply) == [reply] * 2
    assert load([{"prompt": "?", "completion": "4"}], messages="completion")[0].task.data.prompt == "?"
    assert len(load([{"prompt": name, "messages": chat()} for name in "aab"]).tasks) == 2


@pytest.mark.parametrize(
    ("row", "arguments", "words"),
    [
        ({"text": chat()}, {}, "messages=.*The columns are: text"),
        ({"messages": chat(), "traj": chat()}, {}, "messages='messages' or messages='traj'"),
        ({"messages": chat(), "reward": 1, "score": 1}, {}, "reward='reward' or reward='score'"),
        ({"messages": chat(), "uid": 1}, {}, "task='messages' to group.*uid"),
        ({"messages": chat(), "reward": 1}, {"reward": "rewrd", "task": "messages"}, "'rewrd' is not a column"),
        ({"messages": chat(), "reward": "1"}, {}, "row 0: in 'reward', a score must be a number"),
        ({"messages": chat(), "reward": math.inf}, {}, "row 0: .* must be finite"),
        ({"messages": chat(), "task_id": None}, {}, "row 0: it has no 'task_id'"),
        ({"messages": [{"role": "robot", "content": ""}]}, {}, "row 0: message 0 .*robot"),
        ({"messages": chat()[1:]}, {}, "row 0: no prompt"),
        ({"messages": "hello"}, {}, "row 0: 'messages' holds 'hello'"),
        ({"messages": chat(), "reward": 1}, {"task": "reward"}, "cannot be the reward as well"),
        (3, {}, "row 0: 3 is not a row"),
    ],
)
def test_what_is_unclear_is_refused(load, tmp_path, row, arguments, words):
    with pytest.raises(vf.ConfigError, match=words):
        load([row], **arguments)
    assert not list(tmp_path.glob("runs/*"))


def test_a_score_that_first_comes_late_is_not_passed_over(load):
    source = [{"messages": chat()}] * 500 + [{"messages": chat(), "reward": 1}]
    with pytest.raises(vf.ConfigError, match=r"row 500: .*reward="):
        load(source)
    assert load(source, reward="reward").summary().scored == 1


@pytest.mark.parametrize(
    ("name", "data", "words"),
    [
        ("a.jsonl", lines(rows() * 50).encode() + b'{"task_id": 1,\n', "line 301: it is not valid JSON"),
        ("a.jsonl", lines(rows()).encode() + b'{"task_id": "\xe9"}\n', "line 7: it is not UTF-8"),
        ("a.json", b"[\n" + lines(rows()).encode(), "line 3: it is not valid JSON"),
        ("a.json", json.dumps(rows()).encode()[:-1], "line 1: it is not valid JSON"),
        ("a.jsonl.gz", gzip.compress(lines(rows()).encode())[:-20], "cut short"),
        ("a.parquet", b"PAR1\x15nothing", "Parquet data is damaged"),
        ("a.eval", b"PK\x03\x04nothing", "damaged or cut short"),
        ("a.csv", b"a,b\n1,2\n", "pass the DataFrame"),
        ("a.json", b"", "empty"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_file_names_the_place_and_leaves_no_run(load, tmp_path, name, data, words):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(vf.ConfigError, match=f"{name}: .*{words}"):
        load(tmp_path / name)
    assert not list(tmp_path.glob("runs/*"))
    with pytest.raises(vf.ConfigError, match=r"vf\.import_run"):
        vf.open_run(tmp_path / name)


def test_an_interrupt_leaves_no_run_and_a_name_with_results_is_refused(load, tmp_path):
    def interrupted():
        yield from rows() * 100
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        load(interrupted(), name="one")
    assert not list(tmp_path.glob("runs/*"))
    run = load(rows(), name="one")
    with pytest.raises(vf.ResumeError, match="already has 6 episodes"):
        load(rows()[:1], name="one")
    assert len(vf.open_run(run.path)) == 6


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
def test_a_large_file_is_never_held_whole(load, tmp_path, name):
    load(rows())
    large = [{"messages": chat(f"{n} " + "é" * 10_000), "reward": n} for n in range(700)]
    (tmp_path / name).write_text(lines(large) if name.endswith("l") else json.dumps(large))
    tracemalloc.start()
    try:
        run = load(tmp_path / name)
        assert tracemalloc.get_traced_memory()[1] < (tmp_path / name).stat().st_size / 4
    finally:
        tracemalloc.stop()
    assert list(run.episodes.reward) == list(range(700))


@pytest.mark.parametrize("orient", ["columns", "index", "split", "table"])
@pytest.mark.parametrize("column", ["messages", "traj"])
def test_json_as_pandas_writes_it(load, tmp_path, orient, column):
    frame = pd.DataFrame(rows()).rename(columns={"messages": column}).drop(index=1)
    frame.loc[0, "reward"] = None
    frame.to_json(tmp_path / "frame.json", orient=orient)
    columns = ["task_key", "prompt", "reply", "reward", "trial", "level"]
    assert load(tmp_path / "frame.json").episodes[columns].equals(load(frame).episodes[columns])


@pytest.mark.parametrize(("reply", "fix"), [("007", "dtype={'completion': str}"), ("", 'fill in ""')])
def test_a_reply_that_read_csv_changed_is_refused_with_the_way_to_keep_it(load, tmp_path, reply, fix):
    (tmp_path / "rows.csv").write_text(f"prompt,completion,reward\nWho?,{reply},1\n")
    with pytest.raises(vf.ConfigError, match=fix):
        load(pd.read_csv(tmp_path / "rows.csv"))


async def test_a_grader_can_be_given_a_column_that_is_not_called_answer(load):
    run = load([{"prompt": "2 + 2?", "completion": reply, "Ground Truth": "4"} for reply in "45"])
    with pytest.raises(vf.ConfigError, match=r"lambda reply, ground_truth: vf.graders.exact\(reply, ground_truth\)"):
        vf.Env(run, answer="Ground Truth")
    rewards = [lambda reply, ground_truth: vf.graders.exact(reply, ground_truth)]
    assert (await vf.Env(run).replay(run, rewards=rewards, progress=False)).episodes.reward.tolist() == [1, 0]


def training_rows():
    """Six prompts over 40 steps: two always wrong, two mixed at each step and two always right."""
    return [
        {"step": step, "prompt": f"{n}?", "completion": str(reward), "reward": reward, "half": n % 2}
        for step in range(40)
        for n in range(6)
        for reward in (int(n > 1), int(n > 3))
    ]


async def test_errors_of_a_training_run_are_over_its_prompts(load):
    run = load(training_rows())
    wanted = run.summary(cluster="task_key")
    assert wanted.stderr == pytest.approx(pd.Series([0, 0, 0.5, 0.5, 1, 1]).sem())
    replayed = await vf.Env(run).replay(run, rewards={"same": lambda reply: int(reply)}, progress=False)
    scanned = await replayed.scan({"one": lambda reply: int(reply)}, progress=False)
    for each in (run, replayed, scanned):
        assert each.summary() == vf.compare(each, run).a == wanted
        assert all(f"{end:.3f}" in each._repr_html_() for end in wanted.interval)
    assert scanned.summary(metric="one").interval == wanted.interval
    assert set(vf.list_runs(run.path.parent).stderr) == {wanted.stderr}
    assert run.summary(by="half").equals(run.summary(by="half", cluster="task_key"))
    run.label(dict(zip(run.episodes.episode_id, run.episodes.reward, strict=True)), name="right")
    assert run.summary(labels="right").stderr == pytest.approx(wanted.stderr)
    nothing = await vf.Env(run).replay(run, rewards=[lambda: 0], progress=False)
    assert vf.compare(nothing, run, on="task_idx").stderr == pytest.approx(wanted.stderr)
    band = run.plot.pass_at().collections[0].get_paths()[0].vertices
    assert band[:, 1].min() == pytest.approx(0.5 - 2.5706 * wanted.stderr, abs=1e-3)
    assert run.groups().counts["mixed"] == 80
    assert [[task.prompt for task in each.groups().taskset()] for each in (run, replayed)] == [["2?", "3?"]] * 2


async def test_tasks_of_an_ordinary_run_that_share_a_key_are_still_independent(tmp_path):
    class Keyed(vf.Task):
        key = "same"

    tasks = [Keyed(task.data) for task in vf.Taskset.from_rows([{"prompt": "?", "step": n // 2} for n in range(6)])]
    env = vf.Env(tasks, rewards=[lambda step: step])
    run = await env.run(vf.Model.from_function(str), output_dir=tmp_path, progress=False)
    assert run.summary().stderr == pytest.approx(run.episodes.reward.sem())
    assert len(run.groups().taskset("too_few")) == 6


async def test_a_replay_and_a_scan_can_ask_for_a_column_of_the_episode(load):
    run = source = load(row | {"id": row["trial"], "seen": [row["trial"]]} for row in rows())
    signals = {"sum": lambda trial, level, id, seen: trial + level + id + seen.pop()}
    for _ in range(2):
        run = await vf.Env(run).replay(run, rewards=signals, progress=False)
        assert run.episodes.reward.tolist() == [0, 3, 0, 3, 1, 4]
        for new, old in zip(run, source, strict=True):
            assert (new.task, new.traces[0].task, new.fields) == (old.task, old.task, old.fields)
    assert (await source.scan(signals, progress=False)).episodes.metric_sum.tolist() == [0, 3, 0, 3, 1, 4]
    with pytest.raises(vf.ConfigError, match=r"'trail'.*On offer: .*trial"):
        await vf.Env(run).replay(run, rewards=[lambda trail: trail], progress=False)


@pytest.mark.parametrize("column", ["file", "step"])
def test_the_card_counts_tasks_whose_rollouts_open_differently(load, column):
    source = [
        {"task_id": n, column: part, "messages": chat(f"{n * part}?"), "reward": 1} for part in (1, 5) for n in range(3)
    ]
    card = html.unescape(load(source)._repr_html_())
    assert "In 2 of 3 tasks, rollouts with the same task_id open with different prompts" in card
    assert "task='messages'" in card
    regrouped = load(source, task="messages")
    assert regrouped.tasks.task_key.nunique() == 5
    assert "different prompts" not in regrouped._repr_html_() + load(rows())._repr_html_()


def test_usual_names_match_whatever_their_case_and_spacing(load):
    frame = pd.DataFrame(rows()).rename(columns={"level": "step"})
    spelt = frame.rename(columns={"reward": " Reward", "task_id": "Task ID", "messages": "Messages", "step": "STEP"})
    wanted = load(frame).episodes.drop(columns="episode_id")
    for arguments in ({}, {"messages": "Messages", "task": "Task ID", "reward": "reward"}):
        assert load(spelt, **arguments).episodes.drop(columns="episode_id").equals(wanted)
    assert load(frame.to_dict("records") * 20 + spelt.to_dict("records")).summary().scored == 126
    run = load([{"System": "Help.", "Prompt": "?", "Response": "4", "Score": 1}], reward="Score")
    assert (list(run.messages.role), run.summary(reward="Score").mean) == (["system", "user", "assistant"], 1)
    with pytest.raises(vf.ConfigError, match="'reward' and 'Reward' differ only in case"):
        load(frame.assign(Reward=1))
