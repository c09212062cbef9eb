"""Whose fault a failure is: an outage is never the policy's 0, and the policy gains nothing by breaking its grader."""

import asyncio
import math
import socket
import subprocess
import urllib.request
from collections import Counter

import aiohttp
import httpx
import openai
import pytest

import vfnb as vf
import vfnb.v1
from tests.endpoint import completion, in_turn, refusal, tool_call
from tests.rollout.test_sandboxes import ISOLATED, Fix, fix, runs
from tests.support import Policy, calls_tools, resume, says

pytestmark = pytest.mark.filterwarnings("ignore:No (new )?episode finished")


def zero():
    return 0


def look():
    return "seen"


def closed_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"http://127.0.0.1:{probe.getsockname()[1]}"


async def with_aiohttp(url):
    async with aiohttp.ClientSession(raise_for_status=True) as session:
        await session.post(url, json={})


def wrapped(url):
    try:
        urllib.request.urlopen(url, b"{}")
    except OSError as error:
        raise RuntimeError("the search failed") from error


CLIENTS = {
    "urllib": lambda url: urllib.request.urlopen(url, b"{}"),
    "httpx": lambda url: httpx.post(url, json={}, verify=False).raise_for_status(),
    "aiohttp": lambda url: asyncio.run(with_aiohttp(url)),
    "openai": lambda url: openai.OpenAI(base_url=url, api_key="x", max_retries=0).embeddings.create(
        input="", model="m"
    ),
    "wrapped": wrapped,
}


async def searching(search, calls=1, **agent):
    env = vf.Env(["q"], tools=[vf.tool(name="search")(search)], rewards=[zero], agent=agent)
    return await env.run(calls_tools(*[("search", {})] * calls), progress=False)


@pytest.mark.parametrize("client", CLIENTS)
@pytest.mark.parametrize(("status", "outcome"), [(None, "failed"), (503, "failed"), (429, "failed"), (404, "scored")])
async def test_a_tools_backend_that_is_down_fails_the_episode(serve, client, status, outcome):
    url = serve(lambda body: refusal(status)).url if status else closed_port()
    run = await searching(lambda: CLIENTS[client](url))
    assert (run[0].status, run.episodes.tool_errors[0]) == (outcome, 1)
    assert run.errors[["stage", "signal", "owner"]].values[0].tolist() == [
        "tool",
        "search",
        "outside" if outcome == "failed" else "unknown",
    ]


@pytest.mark.parametrize(
    ("raised", "outcome", "in_errors"),
    [
        (TimeoutError(), "failed", 2),
        (httpx.ReadTimeout("slow"), "failed", 2),
        (ExceptionGroup("", [ConnectionResetError()]), "failed", 2),
        (KeyError("pear"), "scored", 1),
        (subprocess.TimeoutExpired("python", 1), "scored", 1),
        (httpx.UnsupportedProtocol("htp"), "scored", 1),
        (vf.ToolError("no such host"), "scored", 0),
    ],
)
async def test_every_exception_of_a_tool_is_recorded(raised, outcome, in_errors):
    def search():
        raise raised

    run = await searching(search)
    [error] = run[0].traces[0].tool_errors
    assert (run[0].status, error.type, len(run.errors)) == (outcome, type(raised).__name__, in_errors)
    assert "tool errors" in run._repr_html_()


@pytest.mark.parametrize(("answers", "outcome"), [("xo", "scored"), ("ox", "failed"), ("xox", "failed")])
async def test_only_a_later_call_gets_past_an_outage(answers, outcome):
    waiting = list(answers)

    def search():
        if waiting.pop(0) == "x":
            raise ConnectionError

    assert (await searching(search, len(answers)))[0].status == outcome


async def test_another_tool_does_not_get_past_it_and_a_resume_plays_the_episode_again():
    class Backend:
        is_up = False

    def search():
        if not Backend.is_up:
            raise ConnectionError("refused")

    env, model = vf.Env(["q"], tools=[search, look], rewards=[zero]), calls_tools(("search", {}), ("look", {}))
    assert "The tool search was down" in (await resume(env, model)).episodes.error[0]
    Backend.is_up = True
    assert (await resume(env, model))[0].status == "scored"


@pytest.mark.parametrize("agent", [{"harness": {"tool_timeout": 0.05}}, {"timeout": {"rollout": 0.5}}])
async def test_a_tool_that_never_answers_is_an_outage(agent):
    async def search():
        await asyncio.sleep(60)

    run = await searching(search, **agent)
    assert (run[0].status, set(run.errors.owner)) == ("failed", {"outside"})


async def test_a_package_for_verifiers_keeps_its_rule():
    class Web(vfnb.v1.Toolset):
        @vf.tool
        def search(self):
            raise ConnectionError

    run = await vf.Env(["q"], tools=[Web], rewards=[zero]).run(calls_tools(("web_search", {})), progress=False)
    assert (run[0].status, run.episodes.tool_errors[0]) == ("scored", 1)


async def silence():
    await asyncio.sleep(60)


async def with_look(endpoint, **agent):
    env = vf.Env(["q"], tools=[look], rewards=[zero], agent=agent)
    return await env.run(vf.Model("m", base_url=endpoint.url), progress=False)


async def test_an_endpoint_that_falls_silent_fails_the_episode(serve):
    run = await with_look(serve(in_turn(tool_call("look", "{}"), silence)), timeout={"rollout": 2})
    assert (run[0].status, list(run.errors.owner)) == ("failed", ["outside"])
    assert "kept it waiting" in run.episodes.error[0]


async def test_a_policy_that_uses_up_its_time_is_scored():
    async def dawdle(messages):
        await asyncio.sleep(0.05)
        return vf.AssistantMessage(tool_calls=[vf.ToolCall(name="look", arguments={})])

    env = vf.Env(["q"], tools=[look], rewards=[zero], agent={"timeout": {"rollout": 2}})
    run = await env.run(vf.Model.from_function(dawdle), progress=False)
    assert (run[0].reward, run.episodes.stop_condition[0], len(run.errors)) == (0, "agent_timeout", 0)


@pytest.mark.usefixtures("brief_back_off")
@pytest.mark.parametrize(
    ("answer", "stop"),
    [
        (lambda: refusal(500, "CUDA out of memory; try a smaller context size"), "agent_completed"),
        (lambda: refusal(503, "No replica has this maximum context length yet"), "agent_completed"),
        (lambda: refusal(408, "The request took too long: input is too long"), "agent_completed"),
        ({"error": {"message": "Worker died; lower the context length", "type": "server_error"}}, "agent_completed"),
        (lambda: refusal(400, "This model's maximum context length is 8 tokens"), "context_length"),
        (lambda: refusal(500, "No.", code="context_length_exceeded"), "context_length"),
        ({"error": {"message": "Your input exceeds the context window of this model"}}, "context_length"),
    ],
)
async def test_a_servers_own_failure_is_no_full_context(serve, answer, stop):
    run = await with_look(serve(in_turn(tool_call("look", "{}"), answer, completion("done"))))
    assert (run[0].status, run.episodes.stop_condition[0]) == ("scored", stop)


async def test_a_reply_past_the_size_limit_scores_zero_and_stays_so():
    env = vf.Env(["q"], rewards={"brief": lambda reply: len(reply) < 9})
    run = await resume(env, says("x" * 16_000_001))
    for each in (run, await env.replay(run, progress=False), await resume(env, says("x"))):
        assert (each[0].reward, "longer than 16,000,000 characters" in each.rewards.reason[0]) == (0, True)


async def test_a_flow_that_the_policy_breaks_is_not_rolled_again_until_it_passes():
    async def game(task, agents):
        trace = await agents.player.run(task)
        trace.record_reward("move", int(trace.last_reply))

    env, tries = vf.Env(["a", "b"], flow=game), Counter()

    def reply(prompt):
        tries[prompt] += 1
        return "pass" if (prompt, tries[prompt]) == ("b", 1) else "1"

    model = Policy(reply).model
    await resume(env, model)
    kept = await resume(env, model)
    assert (list(kept.episodes.status), list(kept.errors.owner), tries["b"]) == (["scored", "failed"], ["unknown"], 1)
    assert "will not be run again" in kept._repr_html_()
    with pytest.warns(vf.VfnbWarning, match="got another try"):
        assert list((await resume(env, model, resume="force")).episodes.reward) == [1, 1]


@pytest.mark.usefixtures("brief_back_off")
@pytest.mark.parametrize(
    ("answer", "owner"),
    [(lambda: refusal(503), "outside"), (lambda: refusal(400, "prompt is too long"), "unknown"), ("Hm.", "unknown")],
)
async def test_a_judge_that_is_down_differs_from_one_that_the_reply_defeats(serve, answer, owner):
    judge = vf.Judge(vf.Model("j", base_url=serve(in_turn(answer)).url), "Good? {reply}")
    run = await vf.Env(["q"], rewards=[judge]).run(says("a"), progress=False)
    assert (run[0].status, list(run.errors.owner)) == ("unscored", [owner])


@pytest.mark.usefixtures("bubblewrap")
class TestInASandbox:
    async def test_a_deleted_artifact_zeroes_only_what_needed_it(self):
        async def tampered(runtime):
            return (await runtime.run(["test", "-e", "/app/answer"])).exit_code

        env = fix(**ISOLATED)
        env.rewards = [vf.reward(lambda: 1, weight=-0.5, name="rude")]
        run = await resume(env, runs("rm -rf /app"))
        assert dict(run.rewards[["name", "value"]].values) == {"passes": 0, "rude": -0.5}
        assert (await resume(env, runs("echo 42 > /app/answer")))[0].reward == -0.5
        assert (await env.replay(run, progress=False))[0].reward == -0.5

        env.rewards = [vf.reward(tampered, weight=-1)]
        dodged = await env.run(runs("rm -rf /app"), progress=False)
        assert (dodged[0].status, set(dodged.errors.owner)) == ("unscored", {"policy", "unknown"})

    class Saving(Fix):
        async def finalize(self, runtime):
            await runtime.write("/app/diff", "x" * 9999)

    @pytest.mark.parametrize("kind", [Fix, Saving])
    @pytest.mark.parametrize("command", ["cat /dev/zero > /tmp/x", "cd /tmp; seq 5000 | xargs touch"])
    async def test_a_disk_that_the_agent_filled_scores_zero(self, kind, command):
        env = fix(kind, agent={"runtime": {"disk": 0.005}})
        run = await resume(env, runs(command))
        assert (run[0].reward, "filled its sandbox's disk" in run.rewards.reason[0]) == (0, True)
        assert (await resume(env, runs("echo 42 > /app/answer")))[0].reward == 0

    async def test_a_command_that_outlasts_the_rollout_is_the_policys(self):
        run = await fix(agent={"timeout": {"rollout": 1}}).run(runs("sleep 60"), progress=False)
        assert (run[0].reward, run.episodes.stop_condition[0]) == (0, "agent_timeout")

    async def test_a_reward_that_the_agent_broke_is_not_rolled_again_even_if_it_is_mended(self):
        def reading(read):
            return vf.Env([vf.Task(vf.SandboxData(prompt="q"))], tools=fix().tools, rewards={"read": read})

        async def strict(runtime):
            return int(await runtime.read("answer"))

        async def mended(runtime):
            return await runtime.read("answer") == b"1\n"

        await resume(reading(strict), runs("echo one > answer"))
        kept = await resume(reading(strict), runs("echo 1 > answer"))
        assert (math.isnan(kept[0].reward), "invalid literal" in kept.episodes.error[0]) == (True, True)
        # Its saved replies rebuild the sandbox, so the model's first answer is what the mended reward gets.
        assert (await resume(reading(mended), runs("echo 1 > answer")))[0].reward == 0
