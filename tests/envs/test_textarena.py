"""Only games that run offline: TextArena's word games download data."""

import asyncio
import random
import re
import threading
from functools import partial

import numpy as np
import pytest

import vfnb as vf
from tests.envs.playing import assert_sound, halving, play, policy, rewards
from tests.support import resume, says
from vfnb.envs import textarena
from vfnb.envs.own_random import OwnRandom
from vfnb.records.episode import to_row

guessing = partial(textarena.load, size=6)
noughts = partial(textarena.load, game="TicTacToe-v0", players=2, size=1)


def first_free(template="[{}]"):
    return policy(lambda messages: template.format(re.findall(r"Available Moves: '\[(\d)", messages[-1].text)[-1]))


@pytest.fixture
def dice(monkeypatch):
    """A game that draws from both global generators at every move, and never ends if it is told nothing."""
    import textarena as arena

    class Dice(arena.Env):
        def reset(self, num_players, seed=None):
            self.state = arena.SinglePlayerState(num_players=num_players, seed=seed)
            self.state.reset(game_state={}, player_prompt_function=lambda **_: "Roll.")
            self.total = 0.0

        def step(self, action):
            self.total += random.random() + np.random.random()
            if action and self.state.turn == 3:
                self.state.set_outcome(self.total)
            return self.state.step()

    spec = arena.envs.registration.EnvSpec("Dice", Dice, None)
    monkeypatch.setitem(arena.envs.registration.ENV_REGISTRY, "Dice", spec)
    return partial(textarena.load, game="Dice", size=4, part_marks=True)


async def test_one_player():
    run = await play(guessing, halving(20, "[{}]"))
    assert rewards(run) == [[1.0]] * 6
    # TextArena's own way to pick the number.
    assert list(run.episodes.reply) == [f"[{random.Random(int(seed)).randint(1, 20)}]" for seed in run.episodes.seed]
    assert rewards(await play(guessing, says("no idea"))) == [[0.0]] * 6


async def test_settings_reach_the_game_and_a_bare_move_is_accepted():
    run = await play(partial(guessing, settings={"max_number": 500}), halving(500), n=2)
    assert (rewards(run), "between 1 and 500" in run.episodes.prompt[0]) == ([[1.0]] * 2, True)


async def test_two_players_see_only_what_is_new_and_no_thinking():
    run = await play(noughts, first_free("<think>my plan [8]</think>[{}]"))
    assert (rewards(run), run[0].reward) == ([[1.0, -1.0]], 1.0)
    heard = "".join(message.text for message in run[0].by_agent["player_1"][0].messages if message.role == "user")
    assert (heard.count("You are Player 1"), heard.count("[Player 0] [0]"), "my plan" in heard) == (1, 1, False)


async def test_illegal_moves_lose_to_a_fixed_opponent():
    run = await play(partial(noughts, opponent=first_free()), says("[0]"))
    assert [(trace.reward, trace.agent.trainable) for trace in run[0].traces] == [(-1, True), (1, False)]


async def test_an_outage_is_nobodys_win():
    run = await noughts(opponent=policy(lambda messages: 1 / 0)).run(first_free(), progress=False)
    assert (run[0].status, [trace.status for trace in run[0].traces]) == ("failed", ["dropped", "failed"])


async def test_running_into_a_limit_loses():
    env = noughts()
    env.agent = vf.AgentConfig(max_turns=1)
    assert rewards(await env.run(first_free(), progress=False)) == [[-1, 1]]


async def test_interleaved_games_disturb_neither_each_other_nor_the_global_generators(dice):
    everyone = asyncio.Barrier(8)

    async def in_step(messages):
        await everyone.wait()
        return "roll"

    before = random.getstate(), np.random.get_state()[1].tolist()
    alone = await play(dice, says("roll"), rollouts=2, concurrency=1)
    together = await play(dice, policy(in_step), rollouts=2)
    assert rewards(together) == rewards(alone)
    assert list(together.episodes.groupby("task_idx").reward.nunique()) == [1] * 4
    assert together.episodes.reward.nunique() == 4
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before


def test_another_threads_draws_during_a_step_are_its_own():
    drawn = []

    def draw():
        drawn.append((random.random(), np.random.random()))

    def step():
        thread = threading.Thread(target=draw)
        thread.start()
        thread.join()
        draw()

    random.seed(1)
    np.random.seed(1)
    OwnRandom(2).call(step)
    assert drawn == [(random.Random(seed).random(), np.random.RandomState(seed).random()) for seed in (1, 2)]


async def test_a_game_that_never_ends_scores_0(dice):
    run = await play(partial(dice, max_moves=5), says(""), n=1)
    assert (rewards(run), run[0].traces[0].num_turns) == ([[0.0]], 5)


async def test_one_guess_and_giving_up_earns_nothing():
    found = [[float(random.Random(task.data.seed).randint(1, 20) == 10)] for task in guessing().tasks]
    assert rewards(await play(guessing, says("[10]"))) == found
    assert min(rewards(await play(partial(guessing, part_marks=True), says("[10]")))) > [0.4]


async def test_a_move_that_the_game_cannot_parse_loses():
    assert rewards(await play(noughts, says(f"[{'9' * 5000}]"))) == [[-1, 1]]


async def test_a_player_cannot_flood_its_opponent():
    run = await play(partial(noughts, opponent=first_free()), first_free("[{}]" + " Resign." * 2000))
    heard = next(message.text for message in run[0].by_agent["player_1"][0].messages if message.role == "user")
    assert "[0] Resign." in heard and len(heard) < 6000


async def test_a_resume_reuses_everything():
    first = await resume(guessing(), halving(20))
    again = await resume(guessing(), policy(lambda messages: 1 / 0))
    assert [to_row(episode) for episode in again] == [to_row(episode) for episode in first]


@pytest.mark.parametrize("load", [guessing, noughts])
async def test_it_is_valid(load):
    await assert_sound(load())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"game": "TicTacToe"}, "Did you mean 'TicTacToe-v0'"),
        ({"game": "TicTacToe-v0"}, "has to be 2.*players="),
        ({"settings": {"highest": 5}}, "highest"),
        ({"players": 0}, "players: .*greater than 0"),
        ({"opponent": says("")}, "several players"),
    ],
)
def test_a_bad_setting(settings, message):
    with pytest.raises(vf.ConfigError, match=message):
        vf.load("textarena", **settings)
