"""A worker that freezes is replaced, and one that is only busy keeps its episodes."""

import ctypes
import os
import signal
import time

import pytest

import vfnb as vf
from tests.serving.rig import ANY_PORT, remote
from tests.serving.scenes import hold_the_lock, is_alive, pid, workers_of
from tests.support import says, until
from vfnb.rollout.context import RunContext, env_spec_of
from vfnb.serving.pool import freeze_seconds

ONE = vf.Processes(1)
LIMITS = {"timeout": {"rollout": 2, "scoring": 2}}
# With those limits, a worker counts as frozen after 10 seconds.
TOO_LONG = 12


def stop_once(folder):
    if not list(folder.glob("held-*")):
        (folder / f"held-{os.getpid()}").touch()
        os.kill(os.getpid(), signal.SIGSTOP)


@pytest.mark.slow
@pytest.mark.parametrize(("freeze", "where"), [(stop_once, "run"), (hold_the_lock, "run"), (hold_the_lock, "server")])
async def test_a_frozen_worker_is_replaced_and_its_episodes_are_scored(tmp_path, freeze, where):
    def reward(reply):
        freeze(tmp_path)
        return 1

    env, model = vf.Env(["a", "b"], rewards=[reward], metrics=[pid], agent=LIMITS), says("1")
    if where == "run":
        run = await env.run(model, executor=ONE, progress=False)
        assert "A worker died" in (run.path / "vfnb.json").read_text()
    else:
        with env.serve(model, address=ANY_PORT, workers=1) as server:
            run = await remote(env, model, server)
    frozen = int(next(tmp_path.glob("held-*")).name[5:])
    assert [episode.reward for episode in run] == [1, 1]
    assert workers_of(run) - {frozen}
    until(lambda: not is_alive(frozen))


def hold_the_lock_for_long():
    ctypes.PyDLL(None).sleep(TOO_LONG)


class StartsSlowly(vf.SingleAgent):
    def start(self):
        hold_the_lock_for_long()


async def blocks_the_loop(reply):
    time.sleep(TOO_LONG)
    return 1


BUSY = {
    "a reward with no limit": {"rewards": {"slow": lambda reply: hold_the_lock_for_long() or 1}},
    "a blocked loop": {"rewards": [blocks_the_loop], "agent": LIMITS},
    "a slow start": {"rewards": {"one": lambda reply: 1}, "agent": LIMITS, "flow": StartsSlowly},
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::vfnb.VfnbWarning")
@pytest.mark.parametrize("case", BUSY)
async def test_a_busy_worker_is_left_alone(case):
    run = await vf.Env(["a"], **BUSY[case]).run(says("1"), executor=ONE, progress=False)
    assert run[0].reward == 1
    assert "A worker died" not in (run.path / "vfnb.json").read_text()


class SetsUp(vf.Task):
    def setup(self): ...


async def own_flow(task, agents): ...


@pytest.mark.parametrize(
    ("options", "seconds"),
    [
        ({}, 608),
        ({"agent": LIMITS}, 10),
        ({"agent": {"timeout": {"scoring": 2}}}, 608),
        ({"agent": {"timeout": {"scoring": 3600}}}, 3608),
        ({"rewards": [vf.reward(pid, timeout=3600)]}, 3608),
        ({"tasks": [vf.TaskData(prompt="a", timeout={"agent": 5, "scoring": 30})]}, 38),
        ({"agent": LIMITS, "tasks": [SetsUp(vf.TaskData(prompt="a"))]}, 608),
        ({"agent": LIMITS, "flow": own_flow}, 608),
    ],
)
def test_a_worker_may_take_as_long_as_any_stage_may(options, seconds):
    env = vf.Env(**{"tasks": ["a"]} | options)
    assert freeze_seconds(RunContext(env_spec_of(env)), env.tasks[0]) == seconds
