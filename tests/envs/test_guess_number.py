from functools import partial

import pytest

import vfnb as vf
from tests.envs.playing import assert_sound, halving, play, rewards
from tests.llama_server import downloaded_model
from tests.support import says
from vfnb.envs import guess_number

load = partial(guess_number.load, size=8)


async def test_halving_always_wins():
    run = await play(partial(load, size=12), halving(100, "I guess {}."))
    assert (rewards(run), run.episodes.turns.max()) == ([[1.0]] * 12, 7)
    assert list(run.episodes.reply) == [f"I guess {secret}." for secret in run.episodes.secret]


@pytest.mark.parametrize(
    ("reply", "unreadable"), [("0", 0), ("", 7), ("2.5", 7), (", ".join(map(str, range(1, 101))), 7), ("9" * 90, 0)]
)
async def test_what_must_lose(reply, unreadable):
    run = await play(load, says(reply), n=2)
    assert (rewards(run), set(run.episodes.turns)) == ([[0.0]] * 2, {7})
    assert set(run.episodes.metric_unreadable) == {unreadable}


async def test_a_limit_ends_the_game_and_it_is_scored():
    env = load()
    env.agent = vf.AgentConfig(max_turns=2)
    run = await env.run(says("0"), n=1, progress=False)
    assert (rewards(run), list(run.episodes.stop_condition)) == ([[0.0]], ["max_turns"])


@pytest.mark.parametrize("high", [1, 8, 100])
async def test_it_is_valid(high):
    await assert_sound(load(high=high, size=20))


async def test_validation_sees_too_few_guesses():
    frame = (await load(high=3, max_guesses=1, size=20).validate(progress=False)).to_frame()
    assert list(frame.verdict == "valid") == [task.secret == 2 for task in load(high=3, size=20).tasks]


def test_the_secrets_follow_the_seed_and_the_prompt_does_not():
    first, again, other = (load(seed=seed).tasks.to_frame() for seed in (0, 0, 1))
    assert (first.equals(again), first.secret.equals(other.secret), first.prompt.nunique()) == (True, False, 1)


@pytest.mark.parametrize("name", ["size", "high", "max_guesses"])
def test_a_bad_setting(name):
    with pytest.raises(vf.ConfigError, match=f"{name}: .*greater than 0"):
        vf.load("guess-number", **{name: 0})


@pytest.mark.slow
async def test_on_the_local_model():
    downloaded_model()
    model = vf.Model.local(sampling={"temperature": 0.7, "max_tokens": 16})
    run = await play(partial(load, high=4, max_guesses=4), model)
    assert (len(run), run.episodes.turns.max(), run.episodes.output_tokens.min() > 0) == (8, 4, True)
    for episode in run:
        guesses = [vf.extract.number(message.text) for message in episode.traces[0].assistant_messages]
        assert episode.reward == (episode.task.data.secret in guesses)
