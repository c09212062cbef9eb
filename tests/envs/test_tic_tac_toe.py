import re
from collections import Counter
from functools import partial

import numpy as np
import pytest

import vfnb as vf
from tests.endpoint import refusal
from tests.envs.playing import assert_sound, play, policy, rewards
from tests.support import says
from vfnb.envs import tic_tac_toe

load = partial(tic_tac_toe.load, size=1, opening_marks=0)


def moves(x, o):
    """Each side's replies, in order."""
    return policy(lambda messages: (x if "You are X" in messages[-1].text else o)[len(messages) // 2 - 1])


first_free = policy(lambda messages: re.search(r"\d", messages[-1].text)[0])


@pytest.mark.parametrize(
    ("x", "o", "outcome"),
    [
        ("123", "45", [1, -1]),
        ("129", "456", [-1, 1]),
        ("13489", "2567", [0, 0]),
        ("12679", "3458", [0, 0]),
        ("12693", "4578", [1, -1]),
        ("5", "5", [1, -1]),
        ("55", "1", [-1, 1]),
        ("0", "", [-1, 1]),
        (["I take square 5."], ["1 or 2"], [1, -1]),
        ([""], [], [-1, 1]),
    ],
)
async def test_outcomes(x, o, outcome):
    run = await play(load, moves(x, o))
    assert (rewards(run), run[0].reward) == ([outcome], outcome[0])
    assert [(trace.agent.name, trace.num_turns) for trace in run[0].traces] == [("x", len(x)), ("o", len(o))]


@pytest.mark.slow
def test_the_rules_give_the_known_number_of_games_of_each_kind():
    endings = Counter()

    def explore(made):
        if ending := tic_tac_toe.result(made):
            endings[ending] += 1
            return
        for square in set(range(1, 10)) - set(made):
            explore([*made, square])

    explore([5])
    assert endings == {"x": 15648, "o": 5616, "draw": 4608}


async def test_games_from_openings_are_zero_sum_and_all_legal():
    run = await play(partial(load, size=20, opening_marks=2), first_free)
    assert {tuple(pair) for pair in rewards(run)} - {(0, 0)} == {(1, -1), (-1, 1)}
    assert run.summary(agent="o").mean == pytest.approx(-run.summary().mean)
    for episode in run:
        made = episode.traces[0].saved_state.values["moves"]
        assert (made[:4], len(set(made))) == (episode.task.data.opening, len(made))


async def test_a_fixed_opponent_is_not_trained():
    run = await play(partial(load, opponent=says("pass")), first_free)
    assert [(trace.reward, trace.agent.trainable) for trace in run[0].traces] == [(1, True), (-1, False)]


async def test_an_outage_is_nobodys_win():
    run = await load(opponent=policy(lambda messages: 1 / 0)).run(first_free, progress=False)
    assert (run[0].status, [trace.status for trace in run[0].traces]) == ("failed", ["dropped", "failed"])


async def test_running_into_a_limit_loses():
    env = load()
    env.agent = vf.AgentConfig(max_turns=1)
    assert rewards(await env.run(first_free, progress=False)) == [[-1, 1]]


async def test_a_full_context_loses_and_is_no_outage(serve):
    full = refusal(400, "This model's maximum context length is 8 tokens.")
    endpoint = serve(lambda body: "5" if len(body["messages"]) == 2 else full)
    run = await load(opponent=vf.Model("m", base_url=endpoint.url)).run(first_free, progress=False)
    assert (rewards(run), run[0].traces[1].stop_condition) == ([[1, -1]], "context_length")


@pytest.mark.parametrize("opening_marks", [0, 1, 2])
async def test_it_is_valid(opening_marks):
    await assert_sound(load(size=5, opening_marks=opening_marks))


@pytest.mark.parametrize(("name", "value"), [("size", 0), ("size", np.int64(0)), ("opening_marks", 3)])
def test_a_bad_setting(name, value):
    with pytest.raises(vf.ConfigError, match=f"{name}: Input should be"):
        vf.load("tic-tac-toe", **{name: value})
