"""`env.play`, driven from code and through its controls' Python side. test_play_in_browser.py uses the mouse."""

import asyncio
import enum
import json
import sys
from typing import Literal

import psutil
import pytest
from pydantic import BaseModel

import vfnb as vf
from tests.support import ROOT, calls_tools, correct, run_python, says, soon
from tests.views.test_html import HOSTILE, Page
from vfnb.records.messages import Tool
from vfnb.support.concurrency import background_loop
from vfnb.views.playing import ToolForm

ROWS = [{"prompt": "Count to two.", "answer": "two"}, {"prompt": "Count to three.", "answer": "three"}]


class Count(vf.State):
    total: int = 0


def counter(log):
    class Counter(vf.Toolset[vf.ToolsetConfig, Count]):
        def setup(self):
            log.append("setup")

        def teardown(self):
            log.append("teardown")

        @vf.tool
        def add(self, amount: int):
            """Add to the total."""
            self.state.total += amount
            return self.state.total

    return Counter


@pytest.fixture
def play():
    games = []

    def start(env, *arguments, **options):
        games.append(env.play(*arguments, **options))
        return games[-1]

    yield start
    for game in games:
        game.close()


def state_of(game):
    return game._panel.state


def text_in(game):
    return " ".join([Page(state_of(game)["html"]).text, state_of(game)["problem"]])


def click(game, action, **arguments):
    """Send what the panel's script would."""
    turn = {"turn": state_of(game)["turn"]} if action in ("reply", "call") else {}
    game._panel.receive({"action": action, "arguments": turn | arguments})


async def test_a_person_gets_the_episode_that_a_model_with_the_same_moves_gets(play):
    def no_big_steps(tool_call):
        return "Too much." if json.loads(tool_call.arguments)["amount"] == 9 else None

    parts = {"tools": [counter([])], "intercepts": [no_big_steps], "rewards": [correct, lambda state: state.total]}
    env, moves = vf.Env(ROWS, **parts), [("add", {"amount": amount}) for amount in (2, 9, "x", 1)]
    game = play(env, 1)
    results = [await game.call(*move) for move in moves]
    assert (results[:2], "valid integer" in results[2], results[3], game.episode) == (
        ["2", "Too much."],
        True,
        "3",
        None,
    )
    assert await game.reply("three") is None
    models = (await env.run(calls_tools(*moves, then="three"), progress=False))[1]
    assert (game.episode.reward, game.episode.traces[0].messages) == (4, models.traces[0].messages)
    assert all(part in text_in(game) for part in ("reward 4.000", "blocked by no_big_steps", '{"total": 3}'))
    with pytest.raises(vf.ConfigError, match=r"over. Begin another with restart"):
        await game.reply("more")


async def test_stops_limits_and_errors_end_it_as_they_would_a_run(play):
    env = vf.Env(ROWS, tools=[counter([])], stops={"full": lambda state: state.total > 4}, rewards=[lambda: 1 / 0])
    env.agent = {"max_turns": 2}
    game, endings = play(env), []
    for amounts in ([5], [1, 1]):
        await game.restart()
        for amount in amounts:
            await game.call("add", {"amount": amount})
        endings.append((game.episode.traces[0].stop_condition, game.episode.status))
    assert endings == [("full", "unscored"), ("max_turns", "unscored")]
    assert "ZeroDivisionError" in text_in(game)


async def test_thinking_time_is_not_the_agents_time(play):
    flow = vf.BestOfN(1, episode_timeout=0.001)
    game = play(vf.Env(ROWS, rewards=[correct], agent={"timeout": {"rollout": 0.001}}, flow=flow))
    await asyncio.sleep(0.05)
    await game.reply("two")
    assert (game.episode.reward, flow.episode_timeout) == (1, 0.001)


async def rally(task, agents):
    async with agents.a.interaction(task) as a, agents.b.interaction() as b:
        await a.turn((await b.turn((await a.turn()).last_reply)).last_reply)


async def test_a_mistaken_call_is_refused_and_takes_no_turn(play):
    game = play(vf.Env(ROWS, rewards=[correct]))
    for name, arguments in [(correct, {}), ("add", [1, 2])]:
        with pytest.raises(vf.ConfigError, match="a tool's name and a dict of arguments"):
            await game.call(name, arguments)
    await game.reply("two")
    assert game.episode.num_turns == 1


async def test_with_several_roles_it_says_whose_turn_it_is(play):
    game = play(vf.Env(ROWS, rewards=[correct], flow=rally))
    assert await game.reply("ping") is None
    assert ("your turn as b" in text_in(game), "your turn as b" in repr(game)) == (True, True)
    with pytest.raises(vf.ConfigError, match=r"not the turn of trace 'a'. Waiting for you: 1 \(b\)"):
        await game.reply("out of turn", trace="a")
    await game.reply("pong")
    await game.reply("two")
    assert [message.text for message in game.episode.traces[0].messages] == ["Count to two.", "ping", "pong", "two"]


@pytest.mark.parametrize(("role", "other"), [("b", "a"), ("agent", "a")])
async def test_a_model_plays_the_other_roles_of_a_flow_that_names_none(play, role, other):
    async def relay(task, agents):
        await agents[role].run((await agents[other].run(task)).last_reply)

    game = play(vf.Env(ROWS, flow=relay), role=role, model=says("passed on"))
    await game.reply("mine")
    assert [(trace.agent.config["model"], trace.last_reply) for trace in game.episode.traces] == [
        ("says", "passed on"),
        ("you", "mine"),
    ]


async def test_given_a_model_you_take_the_headline_role_unless_you_name_one(play):
    user = vf.Model.from_function(lambda messages: ["Hi.", "And then?", "###DONE###"][len(messages) // 2 - 1])
    game = play(vf.Env(ROWS, rewards=[correct], flow=vf.SimulatedUser()), model=user)
    assert [await game.reply("one"), await game.reply("two"), game.episode.reward] == ["And then?", None, 1]
    game = play(vf.Env(ROWS, rewards=[correct], flow=vf.SimulatedUser(assistant=says("two"))), role="user")
    assert [await game.reply("Hi."), await game.reply("###DONE###"), game.episode.reward] == ["two", None, 1]


async def test_several_waiting_traces_are_answered_in_any_order(play):
    game = play(vf.Env(ROWS, rewards=[correct], tools=[counter([])], flow=vf.BestOfN(3)))
    assert await game.call("add", {"amount": 7}, trace=2) == "7"
    assert len(state_of(game)["waiting"]) == 3
    await game.reply("two", trace=1)
    click(game, "choose", position=2)
    await soon(lambda: state_of(game)["chosen"] == 2)
    turn = state_of(game)["turn"]
    click(game, "reply", text="last")
    await soon(lambda: len(state_of(game)["waiting"]) == 1)
    click(game, "reply", text="a second click, for a turn that has passed", turn=turn)
    await game.reply("first")
    found = [(trace.last_reply, trace.state.total, trace.metrics["best"]) for trace in game.episode.traces]
    assert found == [("first", 0, 0), ("two", 0, 1), ("last", 7, 0)]


async def test_the_chosen_trace_stays_chosen_however_often_the_board_is_redrawn(play, monkeypatch):
    monkeypatch.setattr("vfnb.views.playing.HEARTBEAT_SECONDS", 0)
    game = play(vf.Env(ROWS, rewards=[correct], tools=[counter([])], flow=vf.BestOfN(2)))
    await soon(lambda: len(state_of(game)["waiting"]) == 2)
    click(game, "choose", position=1)
    for total in range(1, 21):
        assert (await game.call("add", {"amount": 1}, trace=1), state_of(game)["chosen"]) == (str(total), 1)


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Point(BaseModel):
    x: int


async def test_a_tools_form_sends_what_its_schema_asks_for(play):
    def paint(
        code: str,
        coats: int,
        at: Point,
        colour: Colour,
        gloss: bool = False,
        size: Literal[1, 2] | None = None,
        note: str | None = None,
    ):
        return "painted"

    game = play(vf.Env(ROWS, tools=[paint]))
    await soon(lambda: state_of(game)["forms"])
    colour, gloss, size = (dict(field["choices"]) for field in state_of(game)["forms"][0]["fields"] if field["choices"])
    click(
        game, "call", tool=0, values=["12", "3", '{"x": 1}', colour["blue"], gloss["(default: false)"], size["2"], ""]
    )
    await soon(lambda: "painted" in text_in(game))
    await game.reply("Done.")
    asked, _ = game.episode.traces[0].assistant_messages
    sent = {"code": "12", "coats": 3, "at": {"x": 1}, "colour": "blue", "size": 2}
    assert json.loads(asked.tool_calls[0].arguments) == sent


def test_a_tool_that_declares_no_arguments_takes_them_as_json():
    form = ToolForm(Tool(name="anything", description="", parameters={"type": "object"}))
    assert [form.call([text]).arguments for text in ("", '{"name": "PLACE"}')] == ["{}", '{"name": "PLACE"}']


async def test_stopping_restarting_and_closing_leave_nothing_behind():
    log, tasks_before = [], asyncio.all_tasks(background_loop())
    server = vf.MCPServer([sys.executable, str(ROOT / "tests/tools/small_server.py")], env={"PLACE": "attic"})
    game = vf.Env(ROWS, tools=[counter(log), server]).play()
    first = int(await game.call("pid"))
    click(game, "restart", task=state_of(game)["task"] + 1)
    await soon(lambda: "Task 1 your turn" in text_in(game))
    assert (log, psutil.pid_exists(first)) == (["setup", "teardown", "setup"], False)

    assert await game.call("read_env", {"name": "PLACE"}) == "attic"
    click(game, "restart", task=state_of(game)["task"] + 1)
    await soon(lambda: "no task at position 2" in text_in(game))
    second = int(await game.call("pid"))
    click(game, "stop")
    await soon(lambda: "stopped" in text_in(game))
    assert (game.episode, psutil.pid_exists(second)) == (None, False)

    await game.restart(0)
    third = int(await game.call("pid"))
    game.close()
    assert (log, psutil.pid_exists(third)) == (["setup", "teardown"] * 3, False)
    await soon(lambda: asyncio.all_tasks(background_loop()) <= tasks_before)
    with pytest.raises(vf.ConfigError, match="closed"):
        await game.reply("hello")


@pytest.mark.slow
def test_a_script_that_ends_mid_game_puts_its_tools_away():
    source = """
        import vfnb as vf
        class Tools(vf.Toolset):
            def teardown(self): print("put away")
            @vf.tool
            def look(self): return "a room"
        print(vf.wait(vf.Env(["Go."], tools=[Tools]).play().call("look")))
    """
    done = run_python(source)
    assert (done.stdout.splitlines()[-2:], done.stderr) == (["a room", "put away"], "")


async def test_what_keeps_an_episode_from_starting_is_shown_and_raised(play):
    class Index(counter([])):
        SHARED = True

        def setup(self):
            raise OSError("no index")

    game = play(vf.Env(ROWS, tools=[Index]))
    with pytest.raises(vf.ConfigError, match="no index"):
        await game.reply("hello")
    assert "Index could not start: OSError: no index" in text_in(game)


async def test_a_role_that_never_runs_is_pointed_out(play):
    game = play(vf.Env(ROWS, flow=rally), role="c", model=says("x"))
    await soon(lambda: "no turn for you. Its roles: a, b" in text_in(game))


async def test_text_stays_text(play):
    def echo(text: str):
        return text

    echo.__doc__ = HOSTILE
    game = play(vf.Env([{"prompt": HOSTILE, "answer": HOSTILE}], tools=[echo]))
    assert await game.call("echo", {"text": HOSTILE}) == HOSTILE
    markup = state_of(game)["html"]
    assert not {"script", "img"} & {tag for tag, _ in Page(markup).tags}
    assert text_in(game).count("<script>alert(1)</script>") == 6


@pytest.mark.parametrize(
    ("flow", "options", "message"),
    [
        (None, {"i": 2}, "no task at position 2"),
        (None, {"i": says("x")}, "i is a task's position"),
        (None, {"model": says("x")}, "no role is left for model="),
        (vf.SimulatedUser(), {"role": "usr"}, "Did you mean 'user'"),
        (vf.SimulatedUser(), {"role": "user"}, "Nobody plays assistant"),
        (vf.SimulatedUser(), {"model": "gpt-4.1"}, "must be a vf.Model"),
        (vf.BestOfN(agent=says("x")), {}, "Take one with role=: agent"),
        (rally, {"model": says("x")}, "say which is yours"),
        (rally, {"role": "a"}, "Nobody plays the other roles"),
    ],
)
def test_a_mistake_raises_in_the_cell_that_has_it(flow, options, message):
    with pytest.raises(vf.ConfigError, match=message):
        vf.Env(ROWS, flow=flow).play(**options)
