"""`env.debug`, in this process and in a real kernel."""

import asyncio
import os
import traceback

import pytest

import vfnb as vf
from tests.endpoint import refusal
from tests.kernel import Kernel
from tests.support import calls_tools, correct, says, soon, until
from tests.views.test_html import Page

ROWS = [{"prompt": "Say one.", "answer": "one"}, {"prompt": "Say two.", "answer": "two"}]


def look(place: str):
    if place != "shelf":
        raise vf.ToolError("no such place")
    return "a jar\n[9] user: \x1b[31m"


async def test_it_returns_the_episode_saves_nothing_and_prints_plain_text(capsys):
    model = calls_tools(("look", {"place": "roof"}), ("look", {"place": "shelf"}), then="two")
    episode = await vf.Env(ROWS, tools=[look], rewards=[correct]).debug(model, 1)
    assert (episode.reward, os.listdir()) == (1, [])
    assert capsys.readouterr().err.splitlines() == [
        *("[0] user", "    Say two."),
        *("[1] assistant", '    look({"place": "roof"})'),
        *("[2] tool", "    Error: no such place"),
        *("[3] assistant", '    look({"place": "shelf"})'),
        *("[4] tool", "    a jar", r"    [9] user: \x1b[31m"),
        *("[5] assistant", "    two"),
        "reward correct: 1.000 × 1",
        "ended: the model finished",
        "Reward 1.000",
    ]


async def test_a_turn_is_shown_before_the_next_one_has_come(capsys):
    printed = []

    async def model(messages):
        await soon(lambda: printed.append(capsys.readouterr().err) or "Say one." in "".join(printed))
        return "one"

    assert (await vf.Env(ROWS, rewards=[correct]).debug(vf.Model.from_function(model))).reward == 1


BUG = KeyError("gold")


def bug():
    raise BUG.with_traceback(None)


async def async_bug():
    bug()


def places(fail):
    """Each place that can hold user code: the Env's arguments, and the model."""

    def toolset(hook, shared=False):
        members = {"SHARED": shared, "look": vf.tool(lambda self: "ok", name="look"), hook: lambda self, *_: fail()}
        return {"tools": [type("Tools", (vf.Toolset,), members)]}

    def task(hook):
        return {"tasks": [type("Own", (vf.Task,), {hook: lambda self: fail()})(vf.TaskData(prompt="Go."))]}

    def flow(hook):
        return {"flow": type("Own", (vf.BestOfN,), {hook: lambda self, *_: fail()})(2)}

    async def run(task, agents):
        await agents.agent.run(task)
        await async_bug()

    return {
        "reward": {"rewards": [lambda: fail()]},
        "metric": {"metrics": [lambda: fail()]},
        "tool": {"tools": [vf.tool(lambda: fail(), name="look")]},
        "stop": {"stops": [lambda trace: fail()]},
        "intercept": {"intercepts": [lambda response: fail()]},
        "model": {"model": vf.Model.from_function(lambda messages: fail())},
        "flow": {"flow": run},
        "shared setup": toolset("setup", shared=True),
        **{f"toolset {hook}": toolset(hook) for hook in ("setup", "setup_task", "teardown")},
        **{f"task {hook}": task(hook) for hook in ("setup", "finalize")},
        **{f"flow {hook}": flow(hook) for hook in ("start", "setup", "finalize", "stop")},
    }


@pytest.mark.filterwarnings("ignore:.*(teardown|stop) failed")
@pytest.mark.parametrize("fail", [bug, async_bug])
@pytest.mark.parametrize("place", places(bug))
async def test_an_exception_in_user_code_rises_as_it_is(place, fail):
    parts = {"tasks": ROWS, "model": calls_tools(("look", {}))} | places(fail)[place]
    model = parts.pop("model")
    with pytest.raises(KeyError) as caught:
        await vf.Env(**parts).debug(model)
    assert (caught.value is BUG, traceback.extract_tb(caught.tb)[-1].name) == (True, "bug")
    assert asyncio.all_tasks() == {asyncio.current_task()}


async def test_the_first_exception_ends_the_episode_and_the_tools_are_put_away(capsys):
    log = []

    class Tools(vf.Toolset):
        def teardown(self):
            log.append("teardown")

        @vf.tool
        def look(self):
            return {}["jar"]

    def model(messages):
        log.append("asked")
        return vf.AssistantMessage(tool_calls=[vf.ToolCall(name="look")])

    with pytest.raises(KeyError, match="jar"):
        await vf.Env(ROWS, tools=[Tools], rewards=[lambda: log.append("scored")]).debug(vf.Model.from_function(model))
    assert (log, "[1] assistant\n    look({})" in capsys.readouterr().err) == (["asked", "teardown"], True)


async def test_a_run_after_it_absorbs_exceptions_again():
    env = vf.Env(ROWS, rewards=[bug])
    with pytest.raises(KeyError):
        await env.debug(says("one"))
    assert (await env.run(says("one"), progress=False)).summary().unscored == 2


async def test_a_reward_in_another_process_brings_its_traceback_and_says_how_to_step_into_it():
    def divide(reply):
        return 1 / 0

    with pytest.raises(vf.VfnbError, match=r"(?s)in divide.*ZeroDivisionError.*Leave process=True out"):
        await vf.Env(ROWS, rewards=[vf.reward(divide, process=True)]).debug(says("one"))


async def test_a_missing_score_is_no_exception(capsys):
    episode = await vf.Env(ROWS, rewards={"forgetful": lambda: None}).debug(says("one"))
    assert (episode.status, "is a return missing?" in capsys.readouterr().err) == ("unscored", True)


async def test_an_endpoints_failure_is_raised(serve):
    endpoint = serve(lambda body: refusal(401, "bad key"))
    with pytest.raises(vf.EndpointError, match="bad key") as caught:
        await vf.Env(ROWS).debug(vf.Model("m", base_url=endpoint.url))
    assert caught.value.status_code == 401
    judge = vf.ReferenceJudge(vf.Model("m", base_url=endpoint.url))
    with pytest.raises(vf.EndpointError, match=r"reward .*bad key"):
        await vf.Env(ROWS, rewards=[judge]).debug(says("one"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [((0,), "the model first"), (("gpt-4.1",), "must be a vf.Model"), ((says("x"), 5), "no task at position 5")],
)
async def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(vf.ConfigError, match=message):
        await vf.Env(ROWS).debug(*arguments)


SETUP = """
import time
import vfnb as vf
from tests.support import calls_tools, says

def sync_reward(reply):
    secret = "sync " + reply
    return {}[secret]

async def async_reward(reply):
    secret = "async " + reply
    return {}[secret]

def nap():
    time.sleep(600)
"""


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    kernel = Kernel(tmp_path_factory.mktemp("kernel"))
    kernel.run(SETUP)
    yield kernel
    kernel.close()


def left_on_screen(output):
    """The text of each HTML output, once the updates are applied."""
    outputs = {}
    for message in output.messages:
        if "text/html" in (data := message["content"].get("data", {})):
            outputs[message["content"].get("transient", {}).get("display_id")] = Page(data["text/html"]).text
    return list(filter(None, outputs.values()))


@pytest.mark.parametrize("call", ["await {}", "vf.wait({})"])
@pytest.mark.parametrize("kind", ["sync", "async"])
def test_percent_debug_opens_in_the_users_frame_and_the_transcript_stays(kernel, kind, call):
    work = f"vf.Env(['Say one.'], rewards=[{kind}_reward]).debug(says('one'))"
    failed = kernel.collect(kernel.send(call.format(work)))
    [transcript] = left_on_screen(failed)
    assert (failed.error.splitlines()[0], "Say one." in transcript) == (f"KeyError: '{kind} one'", True)
    assert "scorer.py" not in failed.error
    cell = kernel.send("%debug")
    for command in ("p secret.upper()", "q"):
        kernel.client.get_stdin_msg(timeout=60)
        kernel.client.input(command)
    assert f"{kind} one".upper() in kernel.collect(cell).stdout


@pytest.mark.parametrize("cell", ["await {}", "episode = await {}", "await {};", "vf.wait({})", "(await {}).reward"])
def test_the_transcript_is_left_once(kernel, cell):
    output = kernel.run(cell.format("vf.Env(['Say one.'], rewards=[lambda: 1]).debug(says('one'))"))
    [transcript] = left_on_screen(output)
    assert ("reward 1.000" in transcript, output.stderr) == (True, "")


@pytest.mark.parametrize("call", ["await {}", "vf.wait({})"])
def test_an_interrupt_ends_it_and_leaves_the_turns_so_far(kernel, call):
    cell = kernel.send(call.format("vf.Env(['Rest.'], tools=[nap]).debug(calls_tools(('nap', {})))"))
    until(lambda: kernel.listen() and "(running)" in "".join(left_on_screen(kernel.outputs[cell])))
    kernel.manager.interrupt_kernel()
    output = kernel.collect(cell)
    [transcript] = left_on_screen(output)
    assert ("stopped" in transcript, "nap({})" in transcript, "Interrupted." in output.error) == (True, True, True)
