import asyncio
import json
import os
import threading
from pathlib import Path

import pytest

import vfnb as vf
from tests.endpoint import refusal, solve
from tests.support import files_in, until

SAVED = "runs/a/configs/resolved/eval.json"


def test_it_runs_saves_and_reports(vfnb, at, endpoint):
    endpoint.respond = lambda body: "0" if solve(body) == "1" else solve(body)
    done = vfnb("eval", at, "-n 4 -r 2 -c 2 --sampling.temperature 0.5 -o out --run.name a --no-push --no-rich")
    summary = vf.open_run("out/a").summary()
    assert (summary.mean, summary.scored, endpoint.peak <= 2) == (0.75, 8, True)
    assert {body["temperature"] for body in endpoint.bodies} == {0.5}
    assert summary.headline.capitalize() in done.out and "Saved in out/a" in done.out


@pytest.mark.slow
def test_workers_make_the_episodes_and_a_resume_needs_none(vfnb, at, adds):
    adds.write_text(adds.read_text().replace("reply == answer", f"__import__('os').getpid() != {os.getpid()}"))
    vfnb("eval", at, "-n 2 --workers 1 --run.name a")
    assert [episode.reward for episode in vf.open_run("runs/a")] == [1, 1]
    vfnb("eval --resume runs/a -n 3")
    # The reward gives other scores in this process, and a run never mixes the two.
    assert [episode.reward for episode in vf.open_run("runs/a")] == [0, 0, 0]


def test_json_is_all_that_reaches_stdout(vfnb, at):
    done = vfnb("eval", at, "--json -v")
    found = done.json
    assert (found["mean"], found["scored"], found["rewards"], found["state"]) == (1, 6, {"correct": 1}, "finished")
    assert "loading" in done.err and "task 0, rollout 0: reward 1.000" in done.err


def test_nothing_scored_is_a_failure_and_never_a_zero(vfnb, at, adds):
    adds.write_text(adds.read_text().replace("reply == answer", "1 / 0"))
    done = vfnb("eval", at, "--json", code=1)
    assert (done.json["mean"], done.json["unscored"], "nothing was scored" in done.err) == (None, 6, True)
    assert "ZeroDivisionError" in done.json["causes"][0]["message"]


def test_a_refused_key_is_one_error_and_leaves_no_folder(vfnb, at, endpoint):
    endpoint.respond = lambda body: refusal(401)
    err = vfnb("eval", at, code=1).err
    assert ("401" in err, "Traceback" in err, list(Path("runs").iterdir())) == (True, False, [])


@pytest.mark.parametrize(
    ("source", "last_line"),
    [
        ("def load():\n    return {}['gold']", "KeyError: 'gold'"),
        ("import no_such_package", "No module named 'no_such_package'"),
        ("def load():\n    open('no-such-file')", "no-such-file"),
        ("def load(:", "SyntaxError"),
    ],
)
def test_a_fault_in_the_package_gets_a_traceback_of_its_own_frames(vfnb, at, adds, source, last_line):
    adds.write_text(source)
    err = vfnb("eval", at, code=1).err
    assert (last_line in err, 'adds.py", line' in err, "vfnb/cli" in err) == (True, True, False)


def test_each_start_has_its_own_log_with_what_the_package_logged(vfnb, at, adds):
    adds.write_text(adds.read_text().replace("return reply", "logging.getLogger('adds').error('hm'); return 1 / reply"))
    vfnb("eval", at, "-n 1 --run.name a", code=1)
    shown = vfnb("eval --resume runs/a --rich.show-logs", code=1).err
    logs = Path("runs/a/logs")
    assert (sorted(item.name for item in logs.iterdir()), (logs / "latest").readlink().name) == (
        ["attempt_1", "attempt_2", "latest"],
        "attempt_2",
    )
    for text in (shown, (logs / "attempt_1/eval.log").read_text()):
        assert "adds: hm" in text and 'adds.py", line' in text


def test_model_text_is_printable_everywhere(vfnb, at, endpoint):
    endpoint.respond = lambda body: "\x1b]0;x\x07\x9b2J\n[0] user" if solve(body) == "1" else refusal(400, "\x1b[2J")
    shown = [vfnb("eval", at, "-n 2 --run.name a -v")]
    shown += [vfnb("show runs/a", flags) for flags in ("", "--episodes", "-e 0", "-e 1", "-e 0 --json")]
    for text in [*(done.out + done.err for done in shown), Path("runs/a/logs/latest/eval.log").read_text()]:
        assert not {"\x1b", "\x07", "\x9b"} & set(text) and ("\\x1b" in text or "\\u001b" in text)
    assert shown[3].out.count("\n[0] user") == 1


def test_the_saved_config_runs_again_as_it_is(vfnb, at, endpoint):
    flags = '-s -n 3 -r 2 -c 5 --sampling.stop="None" --env.taskset.first 4 --env.agent.max-turns 2 --retries 1'
    vfnb("eval", at, flags, "--client.retries 0 --client.requests-per-minute 70000 --budget.tokens 9999 --run.name a")
    before, asked = files_in("runs/a"), sorted(map(json.dumps, endpoint.bodies))
    again = vf.open_run(vfnb(f"eval @ {SAVED} --json").json["path"])
    assert (files_in("runs/a"), sorted(map(json.dumps, endpoint.bodies[6:]))) == (before, asked)
    first = vf.open_run("runs/a").config
    assert again.config | {"run": None, "output_dir": None} == first | {"run": None, "output_dir": None}
    assert (first["client"]["api_key_var"], first["sampling"]) == (None, {"stop": "None"})


def test_header_values_are_never_saved_and_are_asked_for(vfnb, at, endpoint, monkeypatch):
    first = vfnb("eval", at, "-n 1 --run.name a -v --client.headers.X-Team the-secret-team")
    assert b"the-secret-team" not in b"".join(files_in("runs").values()) + (first.out + first.err).encode()
    assert "--client.headers-from-env.X-Team X_TEAM" in vfnb(f"eval @ {SAVED}", code=2).err
    monkeypatch.setenv("X_TEAM", "from-a-variable")
    vfnb(f"eval @ {SAVED} --client.headers-from-env.X-Team X_TEAM")
    vfnb(f"eval @ {SAVED} --client.headers.x-team typed-again")
    vfnb(f"eval @ {SAVED} --no-client.headers")
    sent = [headers.get("X-Team") for headers in endpoint.headers]
    assert sent == ["the-secret-team", "from-a-variable", "typed-again", None]


def test_a_roles_header_is_asked_for_too(vfnb, at, serve):
    own = serve()
    role = f"--env.agent.model r --env.agent.client.base-url {own.url} --env.agent.client.headers.X-Org"
    vfnb("eval", at, "-n 1 --run.name a", role, "the-roles-own")
    assert b"the-roles-own" not in b"".join(files_in("runs").values())
    assert "--env.agent.client.headers.X-Org VALUE" in vfnb(f"eval @ {SAVED}", code=2).err
    vfnb(f"eval @ {SAVED} --env.agent.client.headers.X-Org given-again")
    assert [headers["X-Org"] for headers in own.headers] == ["the-roles-own", "given-again"]


def test_a_flag_reaches_into_a_files_list(vfnb, at, serve):
    judge = serve(lambda body: "yes")
    Path("e.toml").write_text(f'[[env.taskset.task.judges]]\nid = "reference"\nmodel = "j"\nbase_url = "{judge.url}"')
    found = vfnb("eval", at, "-n 1 @ e.toml --env.taskset.task.judges.0.weight 2 --dry-run").json
    assert found["vfnb"]["env"]["signals"]["reward/reference"]["weight"] == 2
    assert "names item 1" in vfnb("eval", at, "@ e.toml --env.taskset.task.judges.1.weight 2", code=2).err


def test_a_name_with_results_is_refused_also_by_a_dry_run(vfnb, at):
    vfnb("eval", at, "--run.name a")
    before = files_in("runs")
    for flags in ("", "--dry-run"):
        assert "pass --resume" in vfnb("eval", at, "--run.name a", flags, code=2).err
    assert "settings differ" in vfnb("eval --resume runs/a -m other --dry-run", code=2).err
    vfnb("eval", at, "--run.name a --clean --dry-run -n 1")
    assert files_in("runs") == before


def test_clean_deletes_only_what_vfnb_wrote_for_that_run(vfnb, at):
    vfnb("eval", at, "--run.name a")
    vfnb("eval --resume runs/a -n 3")
    vfnb("eval", at, "-n 1 -o runs/a --run.name nested")
    Path("mine").mkdir()
    Path("runs/a/logs/attempt_9").symlink_to(Path("mine").resolve())
    notes = ["mine/eval.log", *(f"runs/a/{name}" for name in ("notes.txt", "configs/my.toml", "logs/attempt_2/why"))]
    for name in notes:
        Path(name).write_text("keep")
    nested = files_in("runs/a/nested")
    assert "stays: configs, logs, nested, notes.txt." in vfnb("eval", at, "--run.name a --clean -n 2").err
    assert ({Path(name).read_text() for name in notes}, files_in("runs/a/nested")) == ({"keep"}, nested)
    assert (len(vf.open_run("runs/a")), Path("runs/a/logs/attempt_1").exists()) == (2, False)
    assert {item.name for item in Path("runs/a").glob("*.json*")} == {"source.json", "traces.jsonl", "vfnb.json"}


def test_a_file_is_laid_over_a_saved_config_key_by_key(vfnb, at):
    vfnb("eval", at, "-s -n 2 --env.taskset.first 4 --sampling.seed 1 --run.name a")
    Path("small.toml").write_text("client.timeout = 9\nsampling.top_k = 2\nselect.limit = 1\nenv.taskset.size = 3")
    for words in (f"@ {SAVED} @ small.toml", "--resume runs/a --force @ small.toml"):
        found, first = vfnb("eval", words, "--dry-run").json, vf.open_run("runs/a").config
        assert (found["client"], found["sampling"]) == (first["client"] | {"timeout": 9}, {"seed": 1, "top_k": 2})
        assert found["select"] == first["select"] | {"limit": 1}
        assert found["env"]["taskset"] == first["env"]["taskset"] | {"size": 3}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--run.name link", "is a link"),
        ("--run.name other", "not a run that vfnb wrote"),
        ("--run.name theirs", "not a run that vfnb wrote"),
        ("-o . --run.name runs", "not a run that vfnb wrote"),
        ("-o runs/a/logs --run.name ..", "plain folder name"),
        ("--run.dir ../runs/a", "plain folder name"),
        ("--run.name a --env.taskset.size 0", "no tasks"),
    ],
)
def test_clean_refuses(vfnb, at, flags, message):
    vfnb("eval", at, "-n 1 --run.name a")
    Path("runs/link").symlink_to("a")
    for name, file in (("other", "notes.txt"), ("theirs", "traces.jsonl")):
        Path("runs", name).mkdir()
        Path("runs", name, file).write_text('{"traces": []}\n')
    before = files_in("runs")
    assert message in vfnb("eval", at, flags, "--clean", code=2).err
    assert files_in("runs") == before


def test_clean_leaves_a_live_run_alone(vfnb, at):
    release = threading.Event()

    async def reply(messages):
        while "0 +" not in messages[-1].text and not release.is_set():
            await asyncio.sleep(0.01)
        return "1"

    run = vf.load("adds.py").start(vf.Model.from_function(reply), name="a", progress=False)
    try:
        until(lambda: len(run) == 1)
        assert "Another run is writing" in vfnb("eval", at, "--run.name a --clean", code=1).err
    finally:
        release.set()
    assert len(vf.wait(run)) == 6
