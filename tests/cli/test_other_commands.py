import json
from pathlib import Path

import pytest

import vfnb as vf
from tests.endpoint import solve
from tests.support import Policy, files_in, scripted
from tests.v1.test_authoring import package


@pytest.fixture
def saved(vfnb, at, endpoint):
    endpoint.respond = lambda body: "0" if solve(body) == "1" else solve(body)
    vfnb("eval", at, "-n 4 --run.name a")
    return files_in("runs/a")


def test_replay_scores_again_without_the_model(vfnb, saved, endpoint):
    found = vfnb("replay runs/a --taskset.task.rewards.correct.weight 2 --run.name b --json").json
    assert (found["mean"], found["name"], endpoint.requests, files_in("runs/a")) == (1.5, "b", 4, saved)
    assert vfnb("replay runs/b --json").json["mean"] == 1.5


def test_replay_takes_a_count_of_episodes_and_of_repeats(vfnb, saved):
    run = vf.open_run(vfnb("replay runs/a -n 2 -r 3 --json").json["path"])
    assert (len(run), run.summary().scored, run.summary().mean) == (6, 2, 0.5)


def test_replay_says_when_the_package_has_changed(vfnb, saved, adds):
    adds.write_text(adds.read_text().replace("reply == answer", "reply != answer"))
    done = vfnb("replay runs/a --json")
    assert (done.json["mean"], "the reward correct, or something that it reads, changed" in done.err) == (0.25, True)


def test_replay_does_not_drop_a_reward_that_python_added(vfnb, adds):
    env = vf.load("adds.py")
    env.rewards = [*env.rewards, vf.reward(lambda: 1, name="extra")]
    vf.wait(env.run(Policy().model, name="a", progress=False))
    assert "the reward extra is gone" in vfnb("replay runs/a", code=2).err
    assert len(list(Path("runs").iterdir())) == 1
    assert vfnb("replay runs/a adds.py --json").json["rewards"] == {"correct": 1}


def test_replay_of_an_env_from_cells_needs_an_environment(vfnb):
    assert "Name an environment" in vfnb("replay", [scripted([[1]]).path], code=2).err


def test_replay_with_another_environment_says_so_and_takes_none_of_the_runs_settings(vfnb, at):
    vfnb("eval", at, "--env.taskset.size 2 --run.name a")
    Path("other.toml").write_text('model = "m"\n[env.taskset]\nid = "trivia"')
    for words in ("trivia", "@ other.toml"):
        err = vfnb("replay runs/a", words).err
        assert "made with adds, and you named trivia" in err and "has no setting" not in err
    assert "another environment: size." in vfnb("eval trivia @ runs/a/configs/resolved/eval.json --dry-run").err


def test_replay_can_do_without_a_file_that_is_gone(vfnb, at, endpoint):
    endpoint.respond = lambda body: "yes"
    for name in ("judge.txt", "system.txt"):
        Path(name).write_text("Is {response} right?")
    judges = [{"id": "reference", "model": "j", "base_url": endpoint.url, "prompt": "judge.txt"}]
    keys = ["--taskset.task.judges", json.dumps(judges), "--taskset.system-prompt", "system.txt"]
    vfnb("eval", [package()], at.removeprefix("adds.py"), "--run.name a", keys)
    Path("judge.txt").unlink()
    assert "judge.txt' is none" in vfnb("replay runs/a", code=2).err
    Path("system.txt").unlink()
    assert "system.txt' is none" in vfnb("replay runs/a --taskset.task.judges []", code=2).err
    found = vfnb("replay runs/a --taskset.task.judges [] --taskset.system-prompt None --json").json
    assert (found["rewards"], endpoint.requests) == ({"correct": 0}, 2)


def test_a_word_that_stands_for_no_key_is_not_hidden_in_later_messages(vfnb, adds, endpoint):
    for key in ("none", "k3yx"):
        vf.Model("m", base_url=endpoint.url, api_key=key)
    assert "'[redacted].sh' is none" in vfnb("debug adds.py --script-path k3yx.sh", code=2).err


def test_validate_passes_or_fails_with_its_verdicts(vfnb, adds):
    assert "ok (6 valid)" in vfnb("validate adds.py").out
    adds.write_text(adds.read_text().replace("reply == answer", 'reply == answer != "3"'))
    found = vfnb("validate adds.py -n 4 --json", code=1).json
    assert (found["ok"], [task["verdict"] for task in found["tasks"]]) == (
        False,
        ["valid", "valid", "invalid", "valid"],
    )
    vfnb("validate adds.py --only-noop --run.name v")
    assert "6 reused" in vfnb("validate adds.py --only noop --run.name v --resume").err


def test_the_checks_take_an_evals_config(vfnb, saved):
    found = vfnb("validate @ runs/a/configs/resolved/eval.json --json").json
    assert (found["counts"]["valid"], found["path"], files_in("runs/a")) == (4, None, saved)
    Path("e.toml").write_text(
        'output_dir = "out"\npush = false\nverbose = true\nrich.show_logs = true\ntaskset.id = "adds.py"'
    )
    vfnb("audit @ e.toml")
    assert "no setting --model" in vfnb("audit adds.py -m m", code=2).err


def test_audit_fails_on_a_hole(vfnb, adds):
    assert "no hole found" in vfnb("audit adds.py -n 3").out
    adds.write_text(adds.read_text().replace("reply == answer", 'reply in (answer, "please")'))
    found = vfnb("audit adds.py -n 3 --probes please --json", code=1).json
    assert (found["ok"], len(found["holes"]), found["findings"][0]["level"]) == (False, 1, "hole")


@pytest.mark.parametrize(("flags", "tasks"), [("", 50), ("-n 52", 52), ("-n None", 53)])
@pytest.mark.slow
def test_audit_tries_fifty_tasks_unless_told(vfnb, adds, flags, tasks):
    assert f"on {tasks} tasks" in vfnb("audit adds.py --env.taskset.size 53", flags).out


def test_show_gives_the_numbers_of_the_sdk(vfnb):
    run = scripted([[1, 0, None], [1, "fail", "drop"]], name="a", metrics={"two": lambda: 2})
    found, summary = vfnb("show runs/a --json").json, run.summary()
    assert (found["mean"], tuple(found["interval"])) == (summary.mean, summary.interval)
    assert [found[key] for key in ("scored", "unscored", "failed", "dropped")] == [3, 1, 1, 1]
    assert (found["rewards"], found["metrics"]) == ({"score": run.summary(reward="score").mean}, {"two": 2})
    assert "3 scored, 1 unscored, 1 failed, 1 dropped" in vfnb("show runs/a").out
    assert [row["reward"] for row in vfnb("show runs/a --episodes --json").json][:3] == [1, 0, None]
    assert vfnb("show runs/a --episodes --filter", ["reward < 1"]).out.count("\n") == 2


def test_show_lists_a_folder_and_prints_a_transcript(vfnb, saved):
    assert vfnb("show").out.splitlines()[1].split() == ["a", "finished", "0.750", "4", "4", "m"]
    assert vfnb("show runs --json").json[0]["env"] == "adds"
    assert "[0] user\n    What is 1 + 1?\n[1] assistant\n    2\nreward correct: 1.000" in vfnb("show runs/a -e 1").out
    assert "no episode 4" in vfnb("show runs/a -e 4", code=2).err
    assert "There is no run" in vfnb("show runs/b", code=2).err


def test_show_never_imports_the_environment(vfnb, saved, adds):
    adds.write_text("raise SystemExit")
    assert "Mean reward 0.750" in vfnb("show runs/a").out
