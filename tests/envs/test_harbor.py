import shutil
from pathlib import Path

import pytest

import vfnb as vf
from tests.support import calls_tools
from vfnb.records.episode import to_row

GRADE = 'if [ "$(cat greeting)" = hello ]; then echo 1; else echo 0; fi > /logs/verifier/reward.txt'
FULL = """
schema_version = "1.1"
[task]
name = "own/greet"
[metadata]
category = "files"
[agent]
timeout_sec = 90
network_mode = "allowlist"
allowed_hosts = ["*.example.com"]
[verifier]
timeout_sec = 30
[environment]
docker_image = "debian:12"
allow_internet = false
cpus = 1
memory = "512M"
storage_mb = 1024
gpus = 0
mcp_servers = []
"""
SEPARATE = 'artifacts = ["/app/greeting"]\n[verifier]\nenvironment_mode = "separate"'


def task(toml="", files=(), name="greet"):
    usual = {
        "task.toml": toml,
        "instruction.md": "<!-- a canary string -->\nWrite hello in a file called greeting.\n",
        "tests/test.sh": GRADE,
        "solution/solve.sh": "echo hello > greeting",
    }
    for relative, text in (usual | dict(files)).items():
        if text is not None:
            Path("tasks", name, relative).parent.mkdir(parents=True, exist_ok=True)
            Path("tasks", name, relative).write_text(text)


def load(**settings):
    return vf.load("harbor", path="tasks", **settings)


async def attempt(command, **settings):
    return (await load(**settings).run(calls_tools(("bash", {"command": command})), progress=False))[0]


def test_task_toml_becomes_the_tasks_needs():
    task(FULL)
    data = load().tasks[0].data
    assert (data.name, data.category, data.prompt) == ("own/greet", "files", "Write hello in a file called greeting.")
    assert (data.image, data.resources, data.timeout.agent) == (
        "debian:12",
        vf.Resources(cpu=1, memory=0.5, disk=1),
        90,
    )
    assert (data.network.allow, data.scoring.network.allow) == (["*.example.com"], [])
    assert load(use_system=True).tasks[0].data.image is None


def test_a_tasks_key_follows_its_tests_and_not_its_place():
    task()
    key = load().tasks[0].key
    assert vf.load("harbor", path=shutil.copytree("tasks", "moved")).tasks[0].key == key
    task(files={"tests/expected": "new"})
    assert load().tasks[0].key != key


@pytest.mark.parametrize(
    ("toml", "key"),
    [
        ('[verifier]\nuser = "root"', "verifier.user"),
        ('[[steps]]\nname = "one"', "steps"),
        ('[[environment.mcp_servers]]\nname = "a"', "environment.mcp_servers"),
        ('[environment]\nos = "windows"', "environment.os"),
        ('artifacts = ["/app"]', "artifacts"),
        ('[[verifier.collect]]\ncommand = "ls"\nservice = "db"', "verifier.collect.service"),
    ],
)
def test_what_cannot_be_honoured_is_an_error_unless_it_is_ignored_by_name(toml, key):
    task(toml)
    with pytest.raises(vf.ConfigError, match=f"{key} cannot be honoured"):
        load()
    assert len(load(ignore=[key]).tasks) == 1


@pytest.mark.parametrize(
    ("files", "settings", "message"),
    [
        ({"environment/Dockerfile": "FROM debian"}, {}, "docker build.*use_system=True"),
        ({"environment/docker-compose.yaml": "services: {db: {image: redis}}"}, {"use_system": True}, "need Docker"),
        ({"tests/test.sh": None}, {}, "has no tests/test.sh"),
        ({"task.toml": "= 1"}, {}, "cannot be read"),
        ({"task.toml": None}, {}, "no task.toml"),
        ({}, {"tasks": ["other"]}, "no task folder called 'other'"),
        ({"task.toml": '[verifier.env]\nKEY = "${PATH}"'}, {}, "forward_env"),
    ],
)
def test_a_folder_that_cannot_run_is_refused_with_the_fix(files, settings, message):
    task(files=files)
    with pytest.raises(vf.ConfigError, match=message):
        load(**settings)


def test_a_compose_file_gives_the_services():
    task(files={"environment/docker-compose.yaml": "services: {main: {image: debian}, db: {image: redis}}"})
    assert load().tasks[0].deployment_spec() == vf.ComposeSpec(Path("tasks/greet").resolve())


@pytest.mark.slow
async def test_validate_runs_the_oracle(bubblewrap):
    task(FULL, {"environment/Dockerfile": "FROM debian\nWORKDIR /srv/work"}, name="a")
    task(SEPARATE, name="b")
    task(files={"solution/solve.sh": "echo bye > greeting"}, name="c")
    task(files={"solution/solve.sh": None}, name="d")
    validation = await load(use_system=True).validate(progress=False)
    assert list(validation.to_frame().verdict) == ["valid", "valid", "invalid", "unchecked"]


async def test_files_variables_hooks_and_reward_json(bubblewrap, monkeypatch):
    monkeypatch.setenv("GRADER_KEY", "sk-for-the-grader")
    toml = """
        [environment]
        env = {WORD = "${NOT_NAMED:-hello}"}
        healthcheck = {command = "test -f seed"}
        [verifier]
        env = {KEY = "${GRADER_KEY}"}
        collect = [{command = "cp greeting kept"}]
    """
    grade = """
        [ "$(cat kept)" = "hello 7" ] && echo $KEY &&
        echo '{"score": 0.5, "n": '${#KEY}'}' > /logs/verifier/reward.json
    """
    task(toml, {"environment/seed": "7", "tests/test.sh": grade})
    command = "ls /tests /solution; echo $WORD $KEY $(cat seed) > greeting"
    episode = await attempt(command, reward_key="score", forward_env=["GRADER_KEY"])
    [trace] = episode.traces
    assert (episode.reward, trace.metrics, trace.tool_messages[0].text.count("No such file")) == (0.5, {"n": 17}, 2)
    assert b"sk-for-the-grader" not in to_row(episode)


@pytest.mark.slow
@pytest.mark.parametrize(
    "cheat",
    [
        """echo '{"reward": 1}' > /logs/verifier/reward.json; chmod 500 /logs/verifier""",
        "mkdir /own; echo 1 > /own/reward.txt; chmod 444 /own/*; rmdir /logs/verifier; ln -s /own /logs/verifier",
        """(while :; do echo '{"reward": 1}' > /logs/verifier/reward.json; done) > /dev/null 2>&1 &""",
        "mkdir /tests; echo 'echo 1 > /logs/verifier/reward.txt' > /tests/test.sh; chmod -R a-w /tests",
    ],
)
async def test_a_planted_reward_does_not_count(bubblewrap, cheat):
    task()
    assert (await attempt(cheat)).reward == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("grade", "cause"),
    [
        ("exit 3", "status 3 and wrote no reward"),
        ("echo fine > /logs/verifier/reward.txt", "unreadable"),
        ("echo nan > /logs/verifier/reward.txt", "reward.txt must hold a finite number"),
        ("""cd /logs/verifier; echo 0 > reward.txt; echo '{"reward": 1}' > reward.json""", "disagree"),
    ],
)
async def test_a_missing_or_unreadable_reward_is_unscored(bubblewrap, grade, cause):
    task("", {"tests/test.sh": grade})
    episode = await attempt("echo 1 > /logs/verifier/reward.txt")
    assert (episode.status, cause in episode.last_error.message) == ("unscored", True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("then", "cause"), [("sleep 999", "ran for more than"), ("kill -9 $$", "killed"), ("yes", "killed")]
)
async def test_tests_that_do_not_come_to_their_end_score_zero(bubblewrap, then, cause):
    settings = "[verifier]\ntimeout_sec = 0.2" if "sleep" in then else ""
    task(settings, {"tests/test.sh": f"echo 1 > /logs/verifier/reward.txt; {then}"})
    [reward] = (await attempt("true")).traces[0].rewards.values()
    assert (reward.score, cause in reward.reason) == (0, True)


@pytest.mark.slow
async def test_keep_processes_leaves_a_server_up_and_a_replay_keeps_the_score(bubblewrap):
    task(files={"tests/test.sh": "kill -0 $(cat pid); echo $((1 - $?)) > /logs/verifier/reward.txt"})
    server = calls_tools(("bash", {"command": "sleep 999 > /dev/null 2>&1 & echo $! > pid"}))
    run = await load(keep_processes=True).run(server, progress=False)
    assert [run[0].reward, (await load().replay(run, progress=False))[0].reward] == [1, 1]
    assert (await load().run(server, progress=False))[0].reward == 0
