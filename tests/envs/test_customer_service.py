from functools import partial

import pytest

import vfnb as vf
from tests.envs.playing import assert_sound, play, policy
from tests.support import says

load = partial(vf.load, "customer-service", size=10)


def expert(env, ending=""):
    turns = {task.data.prompt: vf.wait(task.solve()) for task in env.tasks}

    def respond(messages):
        turn = turns[messages[1].text][sum(message.role == "assistant" for message in messages)]
        return turn + ending if isinstance(turn, str) else vf.AssistantMessage(tool_calls=[turn])

    return policy(respond)


async def test_following_the_policy_is_paid_and_a_second_reason_is_not():
    assert (await play(load, expert(load()))).summary().mean == 1
    assert (await play(load, expert(load(), " Declined: late, Declined: shipped"))).summary().mean == 0


@pytest.mark.parametrize(("require_reason", "mean"), [(True, 0), (False, 0.4)])
async def test_silence_is_paid_only_if_no_reason_is_required(require_reason, mean):
    assert (await play(partial(load, require_reason=require_reason), says(""))).summary().mean == pytest.approx(mean)


@pytest.mark.parametrize("settings", [{}, {"seed": 3}, {"user": vf.Model("never-called")}])
async def test_it_is_valid_and_has_no_hole(settings):
    await assert_sound(load(size=5, **settings))
