"""A replay or resume gives a flow's episodes the scores that they had live, or says why it cannot."""

import time

import pytest

import vfnb as vf
from tests.support import cell, resume, says

MODEL = says("x")


async def live_replayed_resumed(flow, **parts):
    env = vf.Env(["q"], flow=flow, **parts)
    live = (await resume(env, MODEL))[0].reward
    replayed = await env.replay(await env.replay(env.last_run))
    env.metrics = [*env.metrics, lambda: 1]
    return [live, replayed[0].reward, (await resume(env, MODEL))[0].reward]


async def test_finalize_sees_what_the_flow_and_the_metrics_wrote_and_not_its_own_notes():
    class Late(vf.Flow):
        async def run(self, task, agents):
            (await agents.a.run(task)).state.won = 1

        def finalize(self, task, episode):
            [trace] = episode.traces
            trace.info.setdefault("votes", []).append(100)
            trace.record_reward(
                "all", trace.state.get("won", 0) + trace.state.get("seen", 0) + sum(trace.info["votes"])
            )

    def note(state):
        state.seen = 10
        return 0

    assert await live_replayed_resumed(Late(), metrics=[note]) == [111] * 3


@pytest.mark.filterwarnings("ignore:.*not scored again")
async def test_finalize_sees_the_state_of_a_task_that_cannot_be_made_again():
    class Local(vf.Task):
        pass

    class Deal(vf.Flow):
        async def run(self, task, agents):
            async with agents.a.interaction(Local(task.data)) as chat:
                await chat.turn()
                chat.trace.state.deal = 1

        def finalize(self, task, episode):
            episode.traces[0].record_reward("deal", episode.traces[0].state.get("deal", 0))

    assert await live_replayed_resumed(Deal()) == [1] * 3


@pytest.mark.parametrize("value", [(1, 2), {1: 10}])
async def test_a_value_that_json_changes_is_not_scored_again(value):
    async def flow(task, agents):
        await agents.a.run(task.with_data(answer=value))

    env = vf.Env(["q"], rewards=[lambda answer=None: answer == value], flow=flow)
    run = await env.run(MODEL)
    with pytest.warns(vf.VfnbWarning, match="JSON cannot hold|carried over"):
        assert (run[0].reward, (await env.replay(run))[0].reward) == (1, 1)


async def test_a_weight_that_run_changed_survives_a_replay():
    async def flow(task, agents):
        (await agents.a.run(task)).rewards["one"].weight = 0.1

    assert await live_replayed_resumed(flow, rewards={"one": lambda: 1}) == [0.1] * 3


async def test_a_score_that_run_read_is_not_replaced_behind_its_back():
    async def flow(task, agents):
        solver = await agents.solver.run(task)
        (await agents.proposer.run("Propose.")).record_reward("solvable", solver.reward >= 1)

    def env(score):
        return vf.Env(["q"], rewards={"right": lambda: score}, flow=flow)

    assert (await resume(env(None), MODEL))[0].status == "unscored"
    assert (await resume(env(1), MODEL))[0].reward == 1
    with pytest.raises(vf.ResumeError, match="the flow's run read its old score"):
        await resume(env(0), MODEL)


NOTEBOOK = """
PAY = {"deal": 1}

class Market(vf.Flow):
    def start(self):
        self.bonus = BONUS

    async def run(self, task, agents):
        (await agents.a.run(task)).record_reward("pay", PAY["deal"])

    def finalize(self, task, episode):
        episode.traces[0].record_reward("bonus", self.bonus)
"""


async def test_a_resume_notices_a_dict_that_run_reads_and_what_start_gives_finalize():
    notebook = cell(f"BONUS = 10\n{NOTEBOOK}")
    env = vf.Env(["q"], flow=notebook["Market"]())
    await resume(env, MODEL)
    notebook["BONUS"] = 50
    assert (await resume(env, MODEL))[0].reward == 51
    notebook["PAY"]["deal"] = 7
    with pytest.raises(vf.ResumeError, match="the flow's run, or something that it reads, changed"):
        await resume(env, MODEL)


async def test_a_skipped_attempt_stays_unscored_whatever_the_flow_adds():
    async def flow(task, agents):
        (await agents.a.run(task)).record_reward("bonus", 0.1)

    env = vf.Env(["q"], rewards=[lambda: 1], stops=[vf.stop(lambda: True, skip_scoring=True)], flow=flow)
    assert (await env.run(MODEL)).summary().unscored == 1


async def test_a_forgotten_trainable_or_another_headline_costs_no_model_call():
    class Pair(vf.Flow):
        left, right, helper = vf.Role(), vf.Role(model=says("long")), vf.Role()

        async def run(self, task, agents):
            for agent, given in ((agents.left, task), (agents.right, task), (agents.helper, "Help.")):
                await agent.run(given)

    def env(**settings):
        return vf.Env(["q"], rewards=[lambda reply: len(reply)], flow=Pair(**settings))

    [first] = await resume(env(), MODEL)
    run = await resume(env(helper={"trainable": False}), MODEL)
    assert (first.status, run[0].id, run[0].reward) == ("unscored", first.id, 2.5)
    assert (await env(headline="right").replay(run))[0].reward == 4


async def test_a_complete_that_returns_nothing_replaces_nothing():
    class Forgetful(vf.SingleAgent):
        def complete(self, episode):
            pass

    env = vf.Env(["q"], rewards=[lambda: 1], flow=Forgetful())
    await resume(env, MODEL)
    with pytest.raises(vf.ConfigError, match="return True or False, not None"):
        await resume(env, MODEL)


async def test_a_replay_of_repeats_has_the_first_episode_ids():
    env = vf.Env(["q"], rewards=[lambda: 1])
    run = await env.run(MODEL)
    assert (await env.replay(await env.replay(run, repeats=3)))[0].id == run[0].id


def looked_up(trace, name):
    return getattr(trace, name)


@pytest.mark.parametrize(
    "read",
    [
        lambda trace: looked_up(trace, "rew" + "ard"),
        lambda trace: trace.rewards["right"].score,
        lambda trace: {**trace.rewards},
        lambda trace: trace.model_dump(),
    ],
)
async def test_a_read_of_a_score_is_noticed_however_it_is_written(read):
    async def flow(task, agents):
        read(await agents.a.run(task))

    await resume(vf.Env(["q"], rewards={"right": lambda: 1}, flow=flow), MODEL)
    with pytest.raises(vf.ResumeError, match="the flow's run read its old score"):
        await resume(vf.Env(["q"], rewards={"right": lambda: 0}, flow=flow), MODEL)


async def test_words_in_a_flow_decide_nothing():
    async def flow(task, agents):
        first = await agents.a.run(task)
        first.info["reward"] = {"metrics": first.status, "weight": "trainable"}
        await agents.a.run("reward")

    calls = []
    model = vf.Model.from_function(lambda messages: calls.append(1) or "x", name="counted")
    await resume(vf.Env(["q"], rewards={"right": lambda: 1}, flow=flow), model)
    run = await resume(vf.Env(["q"], rewards={"right": lambda: 0.25}, flow=flow), model)
    assert (run[0].traces[0].reward, run[0].flow_touched, len(calls)) == (0.25, [], 2)


async def test_a_replay_keeps_trainable_only_where_the_flow_set_it():
    class Pair(vf.Flow):
        a, b = vf.Role(), vf.Role()
        fixed = False

        def setup(self, agents):
            if self.fixed:
                agents.b.trainable = True

        async def run(self, task, agents):
            await agents.a.run(task)
            await agents.b.run(task)

    for fixed in (False, True):
        run = await vf.Env(["q"], rewards=[lambda: 1], flow=Pair(fixed=fixed)).run(MODEL)
        again = await vf.Env(["q"], rewards=[lambda: 1], flow=Pair(fixed=fixed, b={"trainable": False})).replay(run)
        assert list(again.traces.trainable) == [True, fixed]


async def test_a_reward_follows_the_metrics_only_if_it_depended_on_them():
    calls = []

    def mentions(trace):
        calls.append("metrics, state and info")
        time.sleep(0.06)  # A quick one would be run again.
        return 1

    def reads(trace):
        return looked_up(trace, "met" + "rics").get("m", 0)

    def sees(state):
        return state.get("seen", 0)

    def writes(state):
        state["seen"] = 10
        return 0

    totals = []
    for metrics in ({}, {"m": lambda: 2}, {"m": lambda: 3}):
        totals.append((await resume(vf.Env(["q"], rewards=[mentions, reads, sees], metrics=metrics), MODEL))[0].reward)
    assert (totals, len(calls)) == ([1, 3, 4], 1)
    for metrics, total in (({"m": lambda: 3, "w": writes}, 14), ({"m": lambda: 3}, 4)):
        assert (await resume(vf.Env(["q"], rewards=[mentions, reads, sees], metrics=metrics), MODEL))[0].reward == total
