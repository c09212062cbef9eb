"""The `bash` and `python` harnesses."""

import json

import pytest

import vfnb as vf
from tests.support import calls_tools, files_in, read_with_verifiers, resume, says


def env_with(harness, tasks=({"prompt": "Go."},), runtime="subprocess", **options):
    return vf.Env(list(tasks), rewards=[lambda reply: 1], agent={"harness": harness, "runtime": runtime}, **options)


async def trace_of(env, *turns):
    return (await env.run(calls_tools(*turns), progress=False))[0].traces[0]


def results(trace):
    return [message.text for message in trace.tool_messages]


def bash(command):
    return "bash", {"command": command}


def edit(old, new, path="a.txt"):
    return "edit", {"path": path, "old_str": old, "new_str": new}


def python(code):
    return "python", {"code": code}


async def test_bash_runs_commands_and_edits_one_unique_match():
    def hint():
        """Get a hint."""

    env = env_with({"id": "bash", "env": {"WHO": "Ada"}}, system_prompt="Be brief.", tools=[hint])
    trace = await trace_of(
        env,
        bash("printf 'aaa b\\r\\n\\xff' > a.txt"),
        *(edit("aa", "x"), edit("c", "x"), edit("", "x"), edit("b", "c", "absent"), edit("b", "c")),
        bash("cat; head -c 7 a.txt; wc -c < a.txt; echo $WHO >&2; exit 3"),
        bash(f": {'x' * 200_000}; echo long"),
    )
    made, twice, never, empty, absent, edited, shown, long = results(trace)
    assert (made, edited, shown, long) == ("[no output]", "Edited a.txt.", "aaa c\r\n8\nAda\n[exit code 3]", "long\n")
    assert "more than once" in twice
    assert "is not in" in never
    assert "is empty" in empty
    assert "No such file" in absent
    assert [tool.name for tool in trace.tools] == ["bash", "edit", "hint"]
    assert trace.messages[0].text.startswith("You are working in a sandbox.")
    assert trace.messages[0].text.endswith("\n\nBe brief.")
    assert trace.reward == 1


async def test_a_command_that_is_killed_is_told_to_the_model():
    harness = {"id": "bash", "max_tool_result_characters": 1000}
    trace = await trace_of(env_with(harness), bash("yes"), bash("kill -9 $$"), bash("echo on"))
    flood, killed, after = results(trace)
    assert len(flood) <= 1000
    assert "too much output" in flood
    assert "killed" in killed
    assert (after, trace.reward) == ("on\n", 1)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "call"), [("bash", bash("while :; do :; done")), ("python", python("while 1: 0"))])
async def test_an_endless_loop_ends_at_the_tool_timeout(name, call):
    trace = await trace_of(env_with({"id": name, "tool_timeout": 0.1}), call)
    assert "killed after 0.1 seconds" in results(trace)[0]
    assert trace.reward == 1


@pytest.mark.slow
async def test_python_keeps_its_variables_until_it_dies():
    trace = await trace_of(
        env_with({"id": "python", "max_tool_result_characters": 1000}),
        python("import os, sys\nx = 20\nprint('a'); os.system('echo b >&2'); x + 1"),
        *(python("1 / 0"), python("sys.exit(2)"), python("input()"), python("if not os.fork(): pass"), python("x")),
        *(python("print('bye'); os._exit(5)"), python("x"), python("while 1: print('y' * 9999)"), python("'on'")),
    )
    first, raised, exited, asked, _, kept, died, lost, flood, after = results(trace)
    assert (first, kept, after) == ("a\nb\n21\n", "20\n", "'on'\n")
    assert "1 / 0" in raised
    assert "SystemExit" in exited
    assert "EOFError" in asked
    assert died == "bye\n[Python ended with exit code 5, and its variables are lost]"
    assert "NameError" in lost
    assert "too much output" in flood


@pytest.mark.slow
async def test_episodes_do_not_share_an_interpreter():
    model = calls_tools(python("x = globals().get('x', 0) + 1; x"))
    run = await env_with("python").run(model, rollouts=2, progress=False)
    assert [results(episode.traces[0]) for episode in run] == [["1\n"], ["1\n"]]


@pytest.mark.parametrize(("name", "call"), [("bash", bash("true")), ("python", python("1"))])
async def test_a_dead_sandbox_fails_the_trace(name, call):
    async def unplug(runtime):
        await runtime.stop()

    trace = await trace_of(env_with(name, tools=[unplug]), ("unplug", {}), call)
    assert (trace.status, trace.last_error.type) == ("failed", "SandboxError")


@pytest.fixture
def skill(tmp_path):
    folder = tmp_path / "greet"
    (folder / "bin").mkdir(parents=True)
    (folder / "bin/hello").write_text("#!/bin/sh\necho hello")
    (folder / "bin/hello").chmod(0o755)
    (folder / "alias").symlink_to("bin/hello")
    return folder


async def test_skills_are_copied_in(skill, tmp_path):
    (tmp_path / "own").mkdir()
    (tmp_path / "own/SKILL.md").write_text("mine")
    task = vf.Task(vf.SandboxData(prompt="Go.", skills=[str(tmp_path / "own")]))
    env = env_with({"id": "bash", "skills": [skill]}, [task])
    trace = await trace_of(env, bash("cd .harness/skills; greet/alias; cat own/SKILL.md"))
    assert results(trace) == ["hello\nmine"]
    assert "greet, own" in trace.messages[0].text


async def test_a_link_out_of_a_skill_is_refused(skill, tmp_path):
    (tmp_path / "private").write_text("x")
    (skill / "notes").symlink_to(tmp_path / "private")
    with pytest.raises(vf.ConfigError, match="notes is neither a file nor a link to one inside"):
        await trace_of(env_with({"id": "bash", "skills": [skill]}))


@pytest.mark.parametrize(
    ("harness", "complaint"),
    [
        ("bsh", "Did you mean 'bash'"),
        ({"env": {"A": "b"}}, "chat harness has no use for env"),
        ({"id": "bash", "disabled_tools": ["web"]}, "no tool 'web'"),
        ({"id": "bash", "env": {"A B": "c"}}, "variable's name"),
        ({"id": "bash", "forward_env": ["VFNB_NOT_SET"]}, "not set"),
        ({"id": "bash", "skills": ["no-such-folder"]}, "not a folder"),
    ],
)
async def test_bad_settings_are_named(harness, complaint):
    with pytest.raises(vf.ConfigError, match=complaint):
        await trace_of(env_with(harness))


async def test_tools_can_be_left_out():
    for harness in ({"edit": False}, {"disabled_tools": ["edit"]}):
        trace = await trace_of(env_with({"id": "bash", **harness}))
        assert [tool.name for tool in trace.tools] == ["bash"]
        assert "edit" not in trace.messages[0].text
    assert vf.AgentConfig(harness="null").harness.id == "chat"


async def test_a_resume_sees_a_changed_harness_whose_values_are_not_saved(skill):
    def env(token):
        return env_with({"id": "bash", "env": {"TOKEN": token}, "skills": [skill]})

    run = await resume(env("first-value"), says("hi"))
    assert not any(b"first-value" in data for data in files_in(run.path).values())
    assert "first-value" not in repr(env("first-value").agent)
    assert run[0].traces[0].agent.config["harness"].keys() == {"id", "env", "skills"}
    await resume(env("first-value"), says("hi"))
    with pytest.raises(vf.ConfigError, match="harness env"):
        await resume(env("second-value"), says("hi"))
    (skill / "new").write_text("x")
    with pytest.raises(vf.ConfigError, match="harness skills"):
        await resume(env("first-value"), says("hi"))


@pytest.mark.slow
async def test_verifiers_reads_the_record(skill):
    harness = {"id": "bash", "env": {"A": "b"}, "skills": [skill], "disabled_tools": ["edit"], "edit": False}
    run = await env_with(harness).run(calls_tools(bash("true")), progress=False)
    assert run[0].traces[0].id in json.dumps(read_with_verifiers(run.path))
