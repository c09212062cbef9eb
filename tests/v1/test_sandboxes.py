"""verifiers' runtimes and harnesses, through its API, its config keys and the command."""

from pathlib import Path

import pytest

import vfnb as vf
from tests.cli.conftest import adds, vfnb  # noqa: F401
from tests.support import Policy, files_in, needs_bubblewrap, says
from tests.test_loading import write
from tests.v1 import script
from tests.v1.peer import PACKAGES
from tests.v1.test_authoring import env_that, package
from vfnb import v1

# ruff: noqa: F811

SAVED = "runs/a/configs/resolved/eval.json"


@pytest.fixture(autouse=True)
def _packages_and_bubblewrap(monkeypatch):
    needs_bubblewrap()
    monkeypatch.syspath_prepend(PACKAGES)


@pytest.fixture
def evaluate(vfnb, serve):
    """Runs the command, then its saved config, which must give the same. Returns the headline traces."""
    url = serve(script.respond).url

    def run(*words):
        vfnb("eval", *words, f"-m policy --client.base-url {url} --run.name a")
        first, again = vf.open_run("runs/a"), vf.open_run(vfnb(f"eval @ {SAVED} --json").json["path"])
        assert (again.config["env"], again.config["vfnb"]) == (first.config["env"], first.config["vfnb"])
        assert [episode.reward for episode in again] == [episode.reward for episode in first]
        return [episode.traces[0] for episode in first]

    return run


@pytest.mark.parametrize(
    ("flags", "scrap"), [("", 1), ("--taskset.isolated --env.agent.runtime.memory 1 --runtime.allow []", 0)]
)
def test_a_task_that_uses_its_runtime_gets_bash_and_is_scored_there_or_apart(evaluate, flags, scrap):
    traces = evaluate("workshop", flags)
    assert [(trace.reward, trace.metrics["scrap"]) for trace in traces] == [(1, scrap), (0, scrap)]
    assert [tool.name for tool in traces[0].tools] == ["bash", "edit"]


def test_a_packages_harness_is_its_default_and_takes_settings(evaluate):
    [trace] = evaluate("errand --env.agent.harness.marks 3")
    assert (trace.last_reply, trace.reward) == ("hello", len("hello!!!"))


def test_a_harnesss_variable_is_not_saved_and_is_given_again(vfnb, serve):
    first = f"eval workshop --harness.env.TEAM hush-hush -m policy --client.base-url {serve(script.respond).url}"
    vfnb(first, "-n 1 --run.name a")
    assert b"hush-hush" not in b"".join(files_in("runs").values())
    assert "as in the first command" in vfnb("eval --resume runs/a", code=2).err
    assert vfnb(first, "-n 2 --resume runs/a --json").json["scored"] == 2


def test_a_harness_of_another_package_is_named_by_its_id():
    assert v1.default_harness_id("errand") == "errand"
    harness = vf.load("workshop", env={"agent": {"harness": {"id": "errand", "marks": "2"}}}).flow.agent.harness
    assert (harness.id, harness.program.config.marks) == ("ErrandHarness", 2)
    with pytest.raises(vf.ConfigError, match="Did you mean 'marks'"):
        vf.load("errand", env={"agent": {"harness": {"mark": 2}}})


@pytest.mark.parametrize(
    ("parts", "harness"),
    [
        ({}, "chat"),
        ({"task": "async def setup(self, trace, runtime): await super().setup(trace, runtime)"}, "chat"),
        ({"task": "async def setup(self, trace): pass"}, "chat"),
        ({"task": "async def validate(self, runtime): return True"}, "chat"),
        ({"data": 'system_prompt="{skills}".format(skills="Add.")'}, "chat"),
        ({"task": "async def setup(self, trace, runtime): await runtime.run([], {})"}, "bash"),
        ({"task": "async def finalize(self, deployment): deployment.target('db')"}, "bash"),
        ({"task": "@vf.reward\n    async def r(self, runtime=None): return bool(runtime)"}, "bash"),
        ({"task": "NEEDS_CONTAINER = True"}, "bash"),
        ({"task": "def runtime_env(self): return {}"}, "bash"),
        ({"data": "workdir='/app'"}, "bash"),
        ({"data": "**json.loads(ROW)", "more": """import json\nROW = '{"workdir": "/app"}'"""}, "bash"),
    ],
)
def test_the_harness_where_none_is_named(parts, harness):
    assert vf.load(package(**parts)).flow.roles["agent"].harness.id == harness
    assert vf.load(package(**parts), env={"agent": {"harness": "null"}}).flow.roles["agent"].harness.id == "chat"


@pytest.mark.parametrize(
    "body",
    [
        "await agents.agent.run(task.with_data(workdir='/app'))",
        "await agents.agent.run(task, on_score=print)",
        "async with agents.agent.provision(task) as box: await agents.agent.run(task, runtime=box)",
        "async with agents.agent.provision(task) as box: await agents.agent.interaction(task, runtime=box).turn()",
    ],
)
async def test_an_env_that_gives_a_runtime_to_an_agent_with_no_shell_asks_for_a_harness(body):
    policy = Policy()
    [episode] = await vf.load(package(more=env_that(body))).run(policy.model, progress=False)
    assert (episode.status, policy.prompts) == ("failed", [])
    assert "set env.agent.harness.id" in episode.last_error.message


async def test_a_runtime_method_that_we_lack_fails_the_episode():
    file = package(task="async def setup(self, runtime): runtime.with_user('a')")
    [episode] = await vf.load(file).run(says("2"), progress=False)
    assert (episode.status, "with_user" in episode.last_error.message) == ("failed", True)


async def test_a_data_set_that_cannot_be_loaded_stops_the_run_and_not_the_loading():
    env = vf.load(package(data="answer=open('absent.txt').read()"))
    with pytest.raises(FileNotFoundError, match="absent"):
        await env.run(says("2"), progress=False)


async def test_a_runtime_that_only_a_later_task_shows_asks_for_a_harness():
    file = package(more="Taskset.load = lambda self: [Task(Data(prompt='a', workdir=at)) for at in (None, '/app')]")
    with pytest.raises(vf.ConfigError, match=r"set env\.agent\.harness\.id"):
        await vf.load(file).run(says("2"), progress=False)


async def test_an_env_lends_one_sandbox_to_two_attempts(serve):
    body = """async with agents.agent.provision(task) as box:
            await box.write("note", b"kept")
            for _ in range(2):
                await agents.agent.run(task.with_data(prompt="Run: cat note; echo again >> note"), runtime=box)"""
    model = vf.Model("policy", base_url=serve(script.respond).url)
    env = vf.load(package(more=env_that(body)), env={"agent": {"harness": "bash"}})
    [episode] = await env.run(model, progress=False)
    assert [trace.last_reply.strip() for trace in episode.traces] == ["kept", "keptagain"]


OWN_STYLE = """
    import vfnb as vf

    async def doubled(runtime):
        return await runtime.read("out") == b"6\\n"

    def load():
        return vf.Env([{"prompt": "Run: echo 6 > out"}], rewards=[doubled])
"""


@pytest.mark.parametrize("named", ["workshop -n 1", "own.py --env.solver.harness.id bash"])
def test_the_agentic_judge(evaluate, named):
    write("own.py", OWN_STYLE)
    keys = "--env.id agentic-judge --env.judge.model inspector --env.score.task-weight 0.5 --env.task.hint Look."
    [trace] = evaluate(named, keys)
    assert {name: item.score * item.weight for name, item in trace.rewards.items()} == {"doubled": 0.5, "judge": 1}
    assert trace.info["judge"]["questions"][0] == "Look."


def test_a_runtime_class_is_named_by_its_path(evaluate):
    source = """
        from vfnb.runtimes.backends.bubblewrap import BubblewrapRuntime

        class Stocked(BubblewrapRuntime):
            async def start(self):
                await super().start()
                await self.write("out", "6\\n")
    """
    write("stocked.py", source), write("own.py", OWN_STYLE.replace("Run: echo 6 > out", "Say: nothing"))
    [trace] = evaluate("own.py --runtime.type custom --runtime.import-path stocked.py:Stocked")
    assert (trace.reward, str(Path("stocked.py").resolve()) in Path(SAVED).read_text()) == (1, True)


def test_verifiers_keys_for_docker_become_ours():
    given = {"type": "docker", "memory": "4", "mounts": {"/data": {"source": ".", "read_only": False}}}
    runtime = vf.load("workshop", env={"agent": {"runtime": given}}).flow.agent.runtime
    assert (runtime.image, runtime.memory, runtime.allow) == ("python:3.11-slim", 4, ["*"])
    assert [dict(mount) for mount in runtime.mounts] == [
        {"source": str(Path.cwd()), "target": "/data", "read_only": False}
    ]


def test_validate_takes_the_same_path_and_another_runtime_takes_no_setting_of_the_first(vfnb):
    write("hosted.toml", 'env.agent.runtime = {type = "prime", region = "us"}')
    found = vfnb("validate workshop @ hosted.toml --only-gold --runtime.type bubblewrap --json").json
    assert found["counts"]["valid"] == 2


def test_debug_runs_a_command_in_each_task_that_is_set_up(vfnb):
    done = vfnb("debug workshop --command", ["cat given; echo oh >&2; test $(cat given) = 3"], "-c 1", code=1)
    assert done.out == "Task 0: passed\n  3\n  ! oh\nTask 1: exit code 1\n  4\n  ! oh\n1 of 2 passed.\n"
    write("look.sh", "#!/bin/sh -e\ncat given")
    [row] = vfnb("debug workshop --select.include.idx 1 --script-path look.sh --json").json["tasks"]
    assert (row["task_idx"], row["reason"], row["stdout"], Path("runs").exists()) == (1, "pass", "4", False)


def test_debug_reports_a_failed_setup_a_timeout_and_a_missing_command(vfnb, adds):
    file = package(task="async def setup(self, runtime): await runtime.read('absent')")
    assert "absent" in vfnb("debug", [file], "--command true --json", code=1).json["tasks"][0]["error"]
    assert "timed out" in vfnb("debug adds.py -n 1 --runtime.command-timeout 0.01 --command", ["sleep 600"], code=1).out
    assert "exactly one of --command and --script-path" in vfnb("debug adds.py", code=2).err
    assert "no prime runtime" in vfnb("debug adds.py --command true --runtime.type prime", code=2).err
