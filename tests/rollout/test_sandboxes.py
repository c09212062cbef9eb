"""The lifecycle of a task that has a sandbox."""

import asyncio
import os
from pathlib import Path

import psutil
import pytest

import vfnb as vf
from tests.support import calls_tools, read_with_verifiers, resume, says, soon
from vfnb.runtimes.backends.subprocess import SubprocessRuntime

pytestmark = pytest.mark.usefixtures("bubblewrap")


async def sh(command: str, runtime):
    result = await runtime.run(["sh", "-c", command], timeout=120)
    return result.stdout + result.stderr


def runs(*commands):
    return calls_tools(*[("sh", {"command": command}) for command in commands])


class Fix(vf.Task[vf.SandboxData]):
    """The agent is to put 42 in /app/answer. The grader is a script that it must not be able to change."""

    async def setup(self, runtime, state):
        state.setups = state.get("setups", 0) + 1
        await runtime.write("/app/answer", "0\n")
        await runtime.write("/tests/expected", "42\n")

    async def stage_verifier(self, runtime):
        await runtime.write("/tests/check.sh", "cmp /app/answer /tests/expected")

    async def solve(self, runtime):
        await runtime.write("/app/answer", "42\n")

    @vf.reward
    async def passes(self, runtime):
        return (await runtime.run(["sh", "/tests/check.sh"])).exit_code == 0


def fix(kind=Fix, *, agent=None, **data):
    return vf.Env([kind(vf.SandboxData(prompt="Fix it.", **data))], tools=[sh], agent=agent)


ISOLATED = {"scoring": "isolated", "artifacts": ["/app"]}


class Counted(SubprocessRuntime):
    events: list[str] = []  # noqa: RUF012
    failures = 0

    async def setup(self):
        Counted.events.append("start")
        if Counted.failures:
            Counted.failures -= 1
            raise OSError("no room")
        await super().setup()

    async def teardown(self):
        Counted.events.append("stop")
        await super().teardown()


@pytest.fixture
def counted(brief_back_off):
    Counted.events, Counted.failures = [], 0
    return {"runtime": Counted}


async def echoes(reply, runtime):
    await runtime.write("reply", reply)
    return (await runtime.run(["cat", "reply"])).stdout == "hello"


@pytest.mark.parametrize("data", [{}, ISOLATED])
async def test_the_agent_works_in_the_sandbox_and_the_grader_is_staged_only_afterwards(data):
    [episode] = await fix(**data).run(runs("ls /tests", "echo 42 > /app/answer"))
    [trace] = episode.traces
    assert (episode.reward, trace.tool_messages[0].text, trace.workspace) == (1, "expected\n", "bubblewrap")
    assert trace.saved_state.values == {"setups": 1}
    assert (await fix(**data).run(says("Done."))).summary().mean == 0


@pytest.mark.parametrize(
    "cheat",
    [
        "echo 0 > /tests/expected",
        "ln -sf /tests/expected /app/answer",
        "ln -sf ../tests/expected /app/answer",
        "cd /app; ln -s . here; ln -sf here/../tests/expected answer",
        "(while :; do echo true > /tests/check.sh; done) > /dev/null 2>&1 &",
    ],
)
async def test_isolated_scoring_keeps_the_grader_out_of_the_agents_reach(cheat):
    assert (await fix(**ISOLATED).run(runs(cheat))).summary().mean == 0


async def test_shared_scoring_does_not():
    assert (await fix().run(runs("echo 0 > /tests/expected"))).summary().mean == 1


async def test_artifacts_keep_modes_inner_links_and_deletions_and_leave_out_the_rest():
    class Look(Fix):
        @vf.reward
        async def passes(self, runtime, trace):
            trace.info["seen"] = await sh("cd /app; ls; cat link hard; ./run; cat /logs/artifacts/note", runtime)
            return 1

    made = (
        "cd /app; rm answer; echo a > file; ln -s file link; ln file hard; mkfifo pipe; ln -s /etc/passwd out; "
        "echo 'echo ran' > run; chmod +x run; touch x.log; mkdir -p /logs/artifacts; echo noted > /logs/artifacts/note"
    )
    env = fix(Look, scoring="isolated", artifacts=[{"source": "/app", "exclude": ["*.log"]}])
    info = (await env.run(runs(made)))[0].traces[0].info
    assert info["seen"].split() == ["file", "hard", "link", "run", "a", "a", "ran", "noted"]
    assert sorted(info["artifacts_left_out"]) == ["/app/out", "/app/pipe"]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("rm /app/answer", "artifact /app/answer is missing"),
        ("head -c 3000000 /dev/zero > /app/answer", "too large"),
        ("truncate -s 5000 /app/answer", "too large"),
    ],
)
async def test_a_missing_or_oversized_artifact_scores_zero(command, message):
    run = await fix(scoring="isolated", artifacts=["/app/answer"], artifact_max_bytes=4096).run(runs(command))
    assert (run[0].reward, message in run.rewards.reason[0], list(run.errors.owner)) == (0, True, ["policy"])


async def test_an_optional_artifact_that_the_agent_deleted_is_missing_for_the_grader():
    env = fix(scoring="isolated", artifacts=[{"source": "/tests/expected", "required": False}, "/app"])
    assert (await env.run(runs("echo 42 > /app/answer; rm /tests/expected"))).summary().mean == 0


@pytest.mark.slow
async def test_the_agent_cannot_read_a_host_file_or_key_or_reach_a_server_that_is_not_allowed(serve, monkeypatch):
    monkeypatch.setenv("MY_API_KEY", "sk-on-the-host")
    Path("private.txt").write_text("on-the-host")
    allowed, other = serve(), serve()
    # The sandbox has a loopback of its own, so the host's is asked for through the proxy.
    post = "no_proxy= NO_PROXY= python3 -c \"import urllib.request as u; u.urlopen('{}/chat/completions', b'{}')\""
    body = '{\\"messages\\": [{\\"role\\": \\"user\\", \\"content\\": \\"1\\"}]}'
    commands = [f"cat {Path('private.txt').resolve()}; env; cat /proc/*/environ"]
    commands += [post.format(endpoint.url, body) for endpoint in (allowed, other)]
    [episode] = await fix(network={"allow": [f"127.0.0.1:{allowed.port}"]}).run(runs(*commands))
    assert "on-the-host" not in episode.traces[0].tool_messages[0].text
    assert (allowed.requests, other.requests) == (1, 0)
    await fix().run(runs(commands[1]))
    assert allowed.requests == 1


async def test_variables_reach_the_agent_or_only_the_grader_and_are_not_saved(monkeypatch):
    class Secretive(Fix):
        def runtime_env(self):
            return {"SHARED": "for-" + "both"}

        @vf.reward
        async def passes(self, runtime):
            return await sh("echo $SHARED $TOKEN", runtime) == "for~both for~the-grader\n".replace("~", "-")

    monkeypatch.setenv("GRADER_TOKEN", "for-the-grader")
    env = fix(Secretive, scoring={"env": {"TOKEN": "${GRADER_TOKEN}"}})
    run = await env.run(runs("echo ${#SHARED} ${#TOKEN}"))
    assert (run[0].reward, run[0].traces[0].tool_messages[0].text) == (1, "8 0\n")
    assert not any(b"for-" in file.read_bytes() for file in run.path.rglob("*.json*"))
    monkeypatch.delenv("GRADER_TOKEN")
    with pytest.raises(vf.ConfigError, match="GRADER_TOKEN, which is not set"):
        await env.run(says(""))


async def test_no_sandbox_starts_unless_code_uses_one(counted):
    class Idle(vf.Task):
        async def setup(self, trace, runtime):
            trace.info["set_up"] = True

    async def optional(runtime=None):
        return runtime is None

    run = await vf.Env([Idle(vf.TaskData(prompt="x"))], rewards=[optional], agent=counted).run(says(""))
    assert (run[0].reward, Counted.events) == (1, [])


async def test_a_sandbox_that_only_a_reward_needs_starts_after_the_reply_and_serves_a_replay(counted):
    model = vf.Model.from_function(lambda messages: Counted.events.append("reply") or "hello")
    env = vf.Env(["x"], rewards=[echoes], agent=counted)
    run = await env.run(model)
    assert (run[0].reward, Counted.events) == (1, ["reply", "start", "stop"])
    replayed = await env.replay(await vf.Env(["x"], rewards=[lambda: 0]).run(says("hello")))
    assert replayed.rewards[["score", "carried_over"]].values.tolist() == [[1, False]]


async def test_a_graders_sandbox_that_fails_is_tried_again_then_unscored_then_mended_by_a_resume(counted):
    env = vf.Env(["x"], rewards=[echoes], agent=counted)
    Counted.failures = 2
    assert (await env.run(says("hello"))).summary().mean == 1
    Counted.failures = 3
    run = await resume(env, says("hello"))
    assert (run[0].status, "no room" in run.episodes.error[0]) == ("unscored", True)
    assert (await resume(env, says("never asked"))).summary().mean == 1
    assert Counted.events.count("start") == Counted.events.count("stop") == 7


async def test_an_agents_sandbox_that_fails_to_start_fails_the_episode_with_no_model_call(counted):
    Counted.failures = 1
    with pytest.warns(vf.VfnbWarning, match="no room"):
        [episode] = await vf.Env(["x"], tools=[sh], agent=counted).run(says(""))
    assert (episode.traces[0].stop_condition, episode.traces[0].calls) == ("sandbox_error", [])


@pytest.mark.slow
async def test_what_needed_the_agents_sandbox_is_carried_over_refused_or_run_again():
    class Stricter(Fix):
        @vf.reward
        async def passes(self, runtime):
            return (await runtime.run(["false"])).exit_code == 0

    class Broken(Fix):
        async def stage_verifier(self, runtime):
            raise KeyError("tests")

    model = runs("echo 42 > /app/answer")
    with_broken_grader = await resume(fix(Broken), model)
    assert (with_broken_grader[0].status, "stage_verifier" in with_broken_grader.episodes.error[0]) == (
        "unscored",
        True,
    )
    with pytest.raises(vf.ResumeError, match="another stage_verifier"):
        await resume(fix(), model)
    with pytest.warns(vf.VfnbWarning, match="by force"):
        run = await resume(fix(), model, resume="force")
    assert run.summary().mean == 1
    with pytest.warns(vf.VfnbWarning, match="carried over"):
        assert (await fix(Stricter).replay(run)).summary().mean == 1
    with pytest.raises(vf.ResumeError, match="needs the agent's sandbox"):
        await resume(fix(Stricter), model)


@pytest.mark.parametrize("agent", [{"runtime": {"allow": ["*"]}}, {"scoring": "isolated"}])
async def test_a_resume_refuses_another_sandbox(agent):
    await resume(fix(), says(""))
    with pytest.raises(vf.ResumeError, match=r"runtime allow|scoring: was not set"):
        await resume(fix(agent=agent), says(""))


async def test_another_task_can_grade():
    class Grader(vf.Task):
        @vf.reward
        async def there(self, runtime):
            return await runtime.read("/app/answer") == b"7\n"

    class Delegating(Fix):
        def grading_task(self, runtime, *, scoring):
            return Grader(self.data)

    env = fix(Delegating, **ISOLATED)
    for _ in range(2):
        assert dict((await resume(env, runs("echo 7 > /app/answer")))[0].traces[0].rewards).keys() == {"there"}
    assert env.last_run.summary().mean == 1


async def test_agents_share_a_provisioned_sandbox_and_a_flow_sees_the_graders():
    async def flow(task, agents):
        agents.first.trainable = False
        async with agents.first.provision(task) as box:
            await box.write("/shared/note", "42\n")
            await agents.first.run(task, runtime=box)

            async def look(trace, runtime):
                trace.record_reward("staged", b"cmp" in await runtime.read("/tests/check.sh"))

            await agents.second.run(task, runtime=box, on_score=look)
            assert await box.alive()

    env = fix()
    env.flow = flow
    assert (await env.run(runs("cp /shared/note /app/answer"))).summary().mean == 2


async def test_a_truncated_attempt_can_skip_scoring():
    run = await fix(scoring={"skip_on_truncated": True}, agent={"max_turns": 1}).run(runs("true", "true"))
    assert (run[0].status, run[0].traces[0].info) == ("unscored", {"scoring_skipped": "skip_on_truncated"})


@pytest.mark.parametrize(
    ("data", "agent", "message"),
    [
        (ISOLATED, {"runtime": "subprocess"}, "needs a runtime that isolates"),
        ({"network": {"allow": []}}, {"runtime": "subprocess"}, "cannot enforce a network policy"),
        ({"image": "python:3.12"}, {"runtime": "bubblewrap"}, "cannot honour image"),
        ({}, {"runtime": "modal"}, "a class of your own"),
    ],
)
async def test_what_a_runtime_cannot_give_is_refused_before_any_call(data, agent, message):
    with pytest.raises(vf.ConfigError, match=message):
        await fix(agent=agent, **data).run(vf.Model.from_function(lambda messages: pytest.fail("called")))


def sleepers():
    found = psutil.process_iter(["cmdline"])
    return [item for item in found if item.info["cmdline"] == ["sleep", f"9{os.getpid()}"]]


@pytest.mark.slow
@pytest.mark.parametrize("how", ["cancel", "timeout"])
async def test_nothing_outlives_a_cancel_or_a_timeout(how):
    class Daemon(Fix):
        async def setup(self, runtime):
            await sh(f"setsid sleep 9{os.getpid()} > /dev/null 2>&1 &", runtime)
            await soon(sleepers)

    env = fix(Daemon, agent={"timeout": {"rollout": 0.3 if how == "timeout" else 0}})
    running = asyncio.ensure_future(env.run(runs(f"sleep 9{os.getpid()}")))
    if how == "cancel":
        await soon(lambda: len(sleepers()) == 2)
        running.cancel()
    await asyncio.wait([running])
    await soon(lambda: not sleepers())
    assert running.cancelled() or running.result()[0].traces[0].stop_condition == "agent_timeout"


@pytest.mark.slow
async def test_validate_solves_and_grades_by_the_very_same_path():
    assert (await fix(**ISOLATED).validate()).counts["valid"] == 1
    with pytest.warns(vf.VfnbWarning, match="Nothing was handed to the grader"):
        forgot_the_artifact = await fix(scoring="isolated").validate()
    assert "Nothing was handed to the grader" in repr(forgot_the_artifact)
    assert list(forgot_the_artifact.to_frame()[["gold", "noop"]].iloc[0]) == ["invalid", "valid"]


async def test_shell_sets_a_task_up_and_runs_a_command():
    result = await fix().shell(0, "cat /app/answer; ls /tests >&2; exit 3")
    assert (result.stdout, result.stderr, result.exit_code) == ("0\n", "expected\n", 3)


@pytest.mark.slow
async def test_verifiers_reads_a_run_with_sandbox_settings():
    env = fix(
        workdir="/app", network={"allow": []}, resources={"memory": 1}, agent={"runtime": {"disk": 1}}, **ISOLATED
    )
    [[trace]] = read_with_verifiers((await env.run(runs("echo 42 > answer"))).path)
    assert trace["reward"] == 1


async def test_a_run_warns_once_if_nothing_is_handed_to_an_isolated_grader():
    with pytest.warns(vf.VfnbWarning, match="Nothing was handed to the grader") as said:
        await fix(scoring="isolated").run(says("Done."), rollouts=2, progress=False)
    assert len(said) == 1


async def test_a_rows_sandbox_columns_are_warned_of_before_the_model_is_called(recwarn):
    rows = [{"prompt": "Go.", "scoring": "isolated", "workdir": "/app"}]
    model = vf.Model.from_function(lambda messages: " ".join(str(warning.message) for warning in recwarn))
    without, within = [
        (await vf.Env(rows, tools=tools).run(model, progress=False))[0].traces[0].messages[-1].text
        for tools in ([], [sh])
    ]
    assert "SandboxData" not in without
    assert "scoring, workdir. To apply them, make each task as vf.Task(vf.SandboxData(" in within
