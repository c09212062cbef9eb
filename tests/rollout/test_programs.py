"""Harnesses of the user's own, commands, and mini-swe-agent."""

import asyncio
import contextlib
import json
import os
import sys
from pathlib import Path

import aiohttp
import psutil
import pytest

import vfnb as vf
from tests.endpoint import completion, in_turn, tool_call
from tests.rollout.test_proxy import KEY, adder, served, texts
from tests.support import calls_tools, cell, files_in, needs, read_with_verifiers, resume, says, soon

# A whole agent program: `ask(text, ...)` takes one turn.
PROGRAM = """
import http.client, json, os, sys
def ask(*said):
    link = http.client.HTTPConnection(os.environ["OPENAI_BASE_URL"].split("/")[2])
    messages = [item if isinstance(item, dict) else {"role": "user", "content": item} for item in said]
    headers = {"x-api-key": os.environ["OPENAI_API_KEY"]}
    link.request("POST", "/v1/chat/completions", json.dumps({"messages": messages}), headers)
    return json.load(link.getresponse())
"""


def command(source, *arguments, python=sys.executable, **settings):
    return {"command": [python, "-S", "-c", PROGRAM + source, *arguments], **settings}


def env_with(harness, prompt="Go.", runtime="subprocess", agent=None, rewards=(lambda reply: 1,), **options):
    agent = {"harness": harness, "runtime": runtime, **(agent or {})}
    return vf.Env([{"prompt": prompt}], rewards=list(rewards), agent=agent, **options)


async def trace_of(env, model=None):
    return (await env.run(model or says("hi"), progress=False))[0].traces[0]


async def ask(endpoint, secret, prompt):
    said = [vf.UserMessage(content=prompt)] if isinstance(prompt, str) else prompt
    body = {"messages": [message.model_dump(exclude_none=True) for message in said]}
    async with aiohttp.ClientSession(headers={"x-api-key": secret}) as http:
        (await http.post(f"{endpoint}/chat/completions", json=body)).close()


class Once(vf.Harness):
    async def launch(self, ctx, trace, runtime, endpoint, secret, mcp_urls, data):
        await ask(endpoint, secret, self.resolve_prompt(data)[1])


async def test_a_loop_that_only_calls_the_endpoint_gets_no_sandbox():
    trace = await trace_of(env_with(Once, system_prompt="Be brief."))
    assert (texts(trace), trace.workspace, trace.reward) == ([["Be brief.\n\nGo.", "hi"]], None, 1)
    assert trace.agent.config["harness"]["id"] == "Once"


async def test_a_harness_is_set_up_launched_and_cleaned_up_before_scoring():
    class Settings(vf.HarnessConfig):
        word: str = "usual"

    class Filing(vf.Harness[Settings]):
        IN_PROCESS = APPENDS_SYSTEM_PROMPT = True

        async def setup(self, runtime):
            await runtime.write("note", self.config.word)

        async def launch(self, ctx, runtime, endpoint, secret, data):
            await ask(endpoint, secret, f"{(await runtime.read('note')).decode()} {ctx.model} {data.system_prompt}")

        async def cleanup(self, runtime):
            await runtime.write("note", "clean")

    async def is_clean(runtime):
        return await runtime.read("note") == b"clean"

    trace = await trace_of(env_with(Filing({"word": "mine"}), system_prompt="S", rewards=[is_clean]))
    assert (texts(trace), trace.reward) == ([["mine says S", "hi"]], 1)


async def test_a_resume_sees_that_a_harness_from_a_cell_has_changed():
    def env(words):
        source = (
            f"class Mine(vf.Harness):\n async def launch(s, endpoint, secret): await ask(endpoint, secret, {words!r})"
        )
        return env_with(cell(source, {"__name__": "__main__", "vf": vf, "ask": ask})["Mine"])

    await resume(env("a"), says("hi"))
    await resume(env("a"), says("hi"))
    with pytest.raises(vf.ConfigError, match="harness program"):
        await resume(env("b"), says("hi"))


class Silent(vf.Harness):
    def launch(self):
        pass


class Exiting(vf.Harness):
    async def launch(self):
        sys.exit(3)


class Wordy(vf.Harness):
    async def launch(self):
        return "the answer"


@pytest.mark.parametrize(
    ("harness", "complaint"),
    [
        (Silent, "ended without a reply from the model"),
        (Exiting, "SystemExit: 3"),
        (Wordy, "must return a ProgramResult or None"),
        ({"command": ["sh", "-c", "echo no key >&2"]}, "at its endpoint. The end of its output:\nno key"),
        ({"command": ["no-such-program"]}, "exit code 127"),
        ({"command": ["true"], "install": "echo offline >&2; false; true"}, "install command ended with exit code 1"),
        (command("ask('a'); sys.exit('x' * 9000 + 'the end')"), "xthe end"),
    ],
)
async def test_a_program_that_goes_wrong_fails_its_trace(harness, complaint):
    trace = await trace_of(env_with(harness))
    assert (trace.status, trace.last_error.type) == ("failed", "HarnessError")
    assert complaint in trace.last_error.message


class Greedy(vf.Harness):
    async def launch(self, model):
        pass


@pytest.mark.parametrize(
    ("harness", "complaint"),
    [
        (vf.Harness, "needs a method"),
        (Greedy, "asks for 'model'"),
        ("command", "needs a command"),
        ({"command": ["x"], "compaction": {}}, "no use for compaction"),
        ({"command": ["x"], "skills": ["."]}, "no use for skills"),
        (Once, "set SUPPORTS_MCP"),
        ({"command": ["x"]}, "Pass {mcp_url}"),
    ],
)
async def test_what_cannot_work_is_refused_before_any_call(harness, complaint):
    with pytest.raises(vf.ConfigError, match=complaint):
        await trace_of(env_with(harness, tools=[os.getcwd]))


async def test_a_command_is_given_its_placeholders_and_none_of_it_is_saved(tmp_path):
    (tmp_path / "tip").mkdir()
    (tmp_path / "tip/SKILL.md").write_text("a tip")
    source = (
        "ask(*sys.argv[1:4], open(sys.argv[4]).read(), open(sys.argv[5]).read(), os.environ['WHO'], os.environ['M'])"
    )
    arguments = "{prompt}", "{system_prompt}", "{other} ${model}", "{prompt_file}", "{skills}/tip/SKILL.md", "a-token"
    harness = command(source, *arguments, env={"WHO": "me", "M": "{model}"}, skills=[tmp_path / "tip"])
    run = await env_with(harness, "Say {secret}.", system_prompt="S").run(says("hi"), progress=False)
    assert texts(run[0].traces[0]) == [
        ["Say {secret}.", "S", "{other} ${model}", "Say {secret}.", "a tip", "me", "says", "hi"]
    ]
    assert not any(b"a-token" in data for data in files_in(run.path).values())


@pytest.mark.slow
async def test_a_limit_ends_the_program():
    source = "while True: ask(str(os.getpid()), sys.stdin.read())"
    trace = await trace_of(env_with(command(source), agent={"max_turns": 2}))
    pid, prompt, _ = texts(trace)[0]
    assert (prompt, trace.stop_condition, trace.num_turns, trace.reward) == ("Go.", "max_turns", 2, 1)
    await soon(lambda: not psutil.pid_exists(int(pid)))


@pytest.mark.slow
async def test_an_interrupt_ends_the_program():
    pids = asyncio.Queue()

    async def model(messages):
        pids.put_nowait(int(messages[0].text))
        await asyncio.Event().wait()

    env = env_with(command("ask(str(os.getpid())); __import__('time').sleep(999)"))
    running = asyncio.ensure_future(env.run(vf.Model.from_function(model), progress=False))
    pid = await pids.get()
    running.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await running
    await soon(lambda: not psutil.pid_exists(pid))


async def test_a_dead_sandbox_is_not_blamed_on_the_program():
    class Unplugged(vf.Harness):
        async def launch(self, runtime):
            await runtime.stop()
            return vf.ProgramResult(1)

    assert (await trace_of(env_with(Unplugged))).last_error.type == "SandboxError"


class Relaunched(Once):
    SUPPORTS_RESUME = True


class Resuming(Once):
    async def resume(self, trace, endpoint, secret, messages):
        await ask(endpoint, secret, [*trace.messages, *messages])


@pytest.mark.slow
@pytest.mark.parametrize(
    "harness", [Relaunched, Resuming, command("ask(*json.load(open(sys.argv[1])))", "{messages_file}"), Once]
)
async def test_a_conversation_goes_on_or_is_refused(harness):
    def model(messages):
        return vf.AssistantMessage(content=str(len(messages)), provider_state=[{"type": "signed"}])

    agent = vf.Agent(vf.Model.from_function(model), harness=harness, runtime="subprocess", max_turns=2)
    async with agent.interaction("Go.") as chat:
        first, second = await chat.turn(), await chat.turn("More.")
        assert second.terminated or (await chat.turn("Again.")).terminated
    assert first.last_reply == "1"
    if harness is Once:
        assert second.failed
        assert "cannot take a second turn" in chat.trace.last_error.message
    else:
        assert (texts(chat.trace), chat.trace.stop_condition) == ([["Go.", "1", "More.", "3"]], "max_turns")


async def test_debug_and_play_work_and_fork_is_refused():
    class Broken(vf.Harness):
        async def launch(self):
            raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        await env_with(Broken).debug(says("hi"))
    env = env_with(Once)
    game = env.play(0)
    await game.reply("by hand")
    assert texts(game.episode.traces[0]) == [["Go.", "by hand"]]
    forked = await env.fork(game.episode, says("hi"), turn=0)
    assert "cannot be forked" in forked.traces[0].last_error.message


async def test_a_program_in_the_sandbox_finds_no_real_key(bubblewrap, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    search = "env; cat /proc/[0-9]*/environ; find . /tmp ~ -type f -exec cat {} +"
    harness = command(f"ask(os.popen({search!r}).read())", "{prompt_file}", python="python3")
    with served(lambda body: "hi") as (model, endpoint):
        trace = await trace_of(env_with(harness, "the prompt", "bubblewrap"), model)
    found = endpoint.bodies[0]["messages"][0]["content"]
    assert "OPENAI_API_KEY=sk-" in found
    assert "the prompt" in found
    assert KEY not in found
    assert (endpoint.headers[0]["Authorization"], trace.reward) == (f"Bearer {KEY}", 1)


@pytest.mark.slow
async def test_the_official_sdks_work_from_inside_the_sandbox(bubblewrap):
    program = Path(__file__).with_name("programs.py")
    runtime = {"type": "bubblewrap", "mounts": [sys.prefix, f"{program}:/opt/agent.py"]}
    harness = {"command": [sys.executable, "/opt/agent.py"]}
    if sys.pycache_prefix:  # Compiling both SDKs takes longer than all the rest.
        runtime["mounts"].append(sys.pycache_prefix)
        harness["env"] = {"PYTHONPYCACHEPREFIX": sys.pycache_prefix}
    trace = await trace_of(env_with(harness, "Go.", runtime), vf.Model.from_function(adder))
    assert trace.errors == []
    assert [branch[2:] for branch in texts(trace)] == [["Adding.", "3", "7", "3 and 7"]] * 6
    assert (trace.num_turns, len(trace.calls)) == (12, 12)


@pytest.fixture
def with_mini(bubblewrap):
    venv = needs(os.environ.get("VFNB_MINI_SWE_AGENT"), "VFNB_MINI_SWE_AGENT does not name mini-swe-agent's venv")
    return {"type": "bubblewrap", "mounts": [f"{venv}:/opt/mini"], "allow": []}


async def wrote_it(runtime):
    return await runtime.read("answer.txt") == b"42\n"


@pytest.mark.slow
async def test_mini_swe_agent_solves_a_task(with_mini):
    write = tool_call("bash", json.dumps({"command": "echo 42 | tee answer.txt"}), reasoning_content="Write it.")
    submit = tool_call("bash", json.dumps({"command": "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"}), id="call_2")
    env = env_with("mini-swe-agent", "Write 42 to answer.txt {{ é: 🙂", with_mini, rewards=[wrote_it])
    with served(in_turn(write, completion("I forgot the tool."), submit)) as (model, endpoint):
        run = await env.run(model, sampling={"temperature": 0.3}, progress=False)
    trace = run[0].traces[0]
    assert (trace.errors, trace.reward, trace.stop_condition, trace.num_turns) == ([], 1, "agent_completed", 3)
    # It leaves a reply that has no tool call out of its history.
    assert [[message.role for message in branch.messages[2:]] for branch in trace.branches] == [
        ["assistant", "tool", "assistant"],
        ["assistant", "tool", "user", "assistant"],
    ]
    assert "Write 42 to answer.txt {{ é: 🙂" in trace.messages[1].text
    assert json.loads(trace.tool_messages[0].text)["output"] == "42\n"
    assert [(body["model"], body["temperature"]) for body in endpoint.bodies] == [("m", 0.3)] * 3
    assert endpoint.bodies[2]["messages"][2]["reasoning_content"] == "Write it."
    [[read]] = read_with_verifiers(run.path)
    assert (read["reward"], read["turns"], read["branches"]) == (1, 3, 2)


@pytest.mark.slow
async def test_mini_swe_agent_is_ended_at_a_limit_and_scored(with_mini):
    model = calls_tools(*[("bash", {"command": "echo 42 > answer.txt"})] * 9)
    trace = await trace_of(env_with("mini-swe-agent", "Go.", with_mini, {"max_turns": 2}, [wrote_it]), model)
    assert (trace.stop_condition, trace.num_turns, trace.num_branches, trace.reward) == ("max_turns", 2, 1, 1)
