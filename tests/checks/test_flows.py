import pytest

import vfnb as vf
from tests.support import cell, says

SUMS = [{"prompt": f"What is {n} plus 20?", "answer": n + 20} for n in range(2)]


def game(pays_silence):
    async def play(task, agents):
        async with agents.player.interaction(task) as talk:
            said = (await talk.turn()).last_reply
            talk.trace.record_reward("won", pays_silence or said == "checkmate")

    return vf.Env(SUMS, flow=play)


async def test_a_game_is_probed_with_no_right_episode_and_only_its_noop_check_applies():
    audit = await game(False).audit(progress=False)
    assert audit.ok and set(audit.to_frame().outcome) == {"unpaid"} and "No right episode is known" in repr(audit)
    assert not await game(True).audit(progress=False)
    assert (await game(False).validate(reference=["checkmate"], progress=False)).ok
    validation = await game(False).validate(progress=False)
    assert not validation.ok and validation.to_frame().loc[0, ["gold", "noop"]].tolist() == ["unchecked", "valid"]
    assert (await game(False).validate(only="noop", progress=False)).ok
    assert (await game(True).validate(progress=False)).counts["invalid"] == 2


async def test_best_of_n_is_checked_as_one_attempt_is():
    env = vf.Env(SUMS, rewards=[vf.graders.number], flow=vf.BestOfN(3))
    assert (await env.audit(progress=False)).ok and (await env.validate(progress=False)).ok


DUEL = """
class Duel(vf.Flow):
    left, right = vf.Role(), vf.Role()
    scores_a_reply = True
    weight = 0.1

    async def run(self, task, agents):
        await agents.left.run(task)
        await agents.right.run(task)

    def finalize(self, task, episode):
        for trace in episode.traces:
            trace.record_reward("quiet", not trace.last_reply, weight=self.weight)
"""


async def test_rewards_that_the_flow_adds_are_declared_beyond_the_probes():
    env = vf.Env(SUMS, rewards=[vf.graders.number], flow=cell(DUEL)["Duel"])
    audit, validation = await env.audit(progress=False), await env.validate(progress=False)
    assert audit.ok and "Probes cannot reach those" in repr(audit)
    assert validation.ok and validation.to_frame().noop_reward.tolist() == [0.1, 0.1]
    assert "flow adds" in repr(validation)


@pytest.mark.parametrize(("source", "settings"), [(DUEL, {"weight": 5}), (DUEL.replace("self.weight", "5"), {})])
async def test_a_changed_flow_is_checked_again(source, settings):
    async def resume(flow):
        env = vf.Env(SUMS, rewards=[vf.graders.number], flow=flow)
        return await env.validate(name="v", resume=True, progress=False)

    assert (await resume(cell(DUEL)["Duel"]())).ok
    assert "2 reused" in (await resume(cell(DUEL)["Duel"]()))._repr_html_()
    assert (await resume(cell(source)["Duel"](**settings))).counts["invalid"] == 2


class Shop(vf.Toolset):
    def setup_task(self, task):
        self.state.orders = {"O0": "pending"}

    @vf.tool
    def cancel(self, order: str):
        """Cancel an order."""
        self.state.orders[order] = "cancelled"


class Cancelling(vf.Task):
    def solve(self, state):
        state.orders["O0"] = "cancelled"

    def validate(self, state):
        return "O0" in state.orders


def pending(state):
    return state.get("orders", None) == {"O0": "pending"}


def cancelled(state):
    return state.orders["O0"] == "cancelled"


def conversation(**roles):
    return vf.SimulatedUser(user={"model": says("###DONE###")}, **roles)


@pytest.mark.parametrize(
    "settings",
    [
        {"tools": [Shop]},
        {"tools": [Shop], "flow": conversation()},
        {"flow": conversation(assistant={"tools": [Shop]})},
    ],
)
async def test_every_check_starts_from_the_state_that_the_toolset_sets_up(settings):
    tasks = [Cancelling(vf.TaskData(prompt="Cancel O0"))]
    idle_wins = await vf.Env(tasks, rewards=[pending], **settings).validate(only="noop", progress=False)
    assert idle_wins.counts["invalid"] == 1
    sound = await vf.Env(tasks, rewards=[cancelled], **settings).validate(progress=False)
    assert sound.to_frame().loc[0, ["gold", "noop"]].tolist() == ["valid", "valid"]


class Closed(Shop):
    def setup_task(self, task):
        raise OSError("no database")


class Unprepared(vf.Flow):
    agent = vf.Role()
    scores_a_reply = True

    def setup(self, agents):
        raise OSError("no database")

    async def run(self, task, agents):
        await agents.agent.run(task)


@pytest.mark.parametrize("settings", [{"tools": [Closed]}, {"flow": Unprepared}])
@pytest.mark.parametrize("only", ["setup", "gold", "noop"])
async def test_a_setup_that_fails_a_run_fails_every_check(settings, only):
    env = vf.Env(SUMS, rewards=[vf.graders.number], **settings)
    validation = await env.validate(only=only, progress=False)
    assert validation.counts["error"] == 2 and "no database" in repr(validation)
    assert not await env.audit(n=1, progress=False)


async def test_a_changed_toolset_of_one_role_is_checked_again():
    async def resume(toolset):
        env = vf.Env(SUMS, rewards=[cancelled], flow=conversation(assistant={"tools": [toolset]}))
        return await env.validate(only="noop", name="v", resume=True, progress=False)

    assert (await resume(Shop)).ok
    assert (await resume(Closed)).counts["error"] == 2
