"""The env server with real worker processes, from a kernel, and across a real network."""

import os
import shutil
import signal
import subprocess
import textwrap

import pytest

import vfnb as vf
from tests.endpoint import solve, sums
from tests.kernel import Kernel
from tests.serving.rig import ANY_PORT, Bare, Gate, run_request
from tests.support import correct, needs, python_command, soon, until
from vfnb.serving.protocol import unpack

pytestmark = pytest.mark.slow


def pids(server):
    return [worker.channel.process.pid for worker in server._pool.workers]


def test_a_killed_worker_is_replaced_and_its_requests_run_again(serve):
    gate = Gate(solve)
    endpoint = serve(gate.respond)
    with vf.Env(sums(1), rewards=[correct]).serve(address=ANY_PORT, workers=2) as server:
        bare = Bare(server.address)
        names = [bare.send("run", run_request({"prompt": "wait 1 + 1", "answer": "2"}, endpoint.url)) for _ in range(4)]
        bare.until(lambda: len(bare.deltas) == 4)
        until(lambda: gate.held == 4)
        victim = pids(server)[0]
        os.kill(victim, signal.SIGKILL)
        until(lambda: gate.held == 6 and len(pids(server)) == 2 and victim not in pids(server), 120)
        gate.is_open = True
        episodes = [bare.episode(name) for name in names]
        bare.close()
    assert [(episode["reward"], len(episode["traces"])) for episode in episodes] == [(1, 1)] * 4
    assert sum("discard" in unpack(data) for name in names for data in bare.deltas[name]) == 2
    assert endpoint.requests == 6


async def test_an_episode_that_kills_its_worker_fails_and_those_beside_it_do_not(serve):
    def deadly(reply):
        return os._exit(3) if reply == "1" else 1

    killer, others = {"prompt": "1 + 0"}, [{"prompt": f"wait: {n} + 1"} for n in (1, 2)]
    gate = Gate(solve)

    async def respond(body):
        """The others are in flight at the first two deaths."""
        if "wait" not in str(body["messages"]):
            deaths.append(1)
            await soon(lambda: gate.held >= 2 * min(len(deaths), 2))
        return await gate.respond(body)

    deaths = []
    endpoint, env = serve(respond), vf.Env([killer, *others], rewards=[deadly])
    with env.serve(address=ANY_PORT, workers=1) as server:
        run = env.start(vf.Model("m", base_url=endpoint.url), executor=vf.Remote(server.address), progress=False)
        await soon(lambda: gate.held > 4, 120)
        gate.is_open = True
        await run
    assert [episode.status for episode in run] == ["failed", "scored", "scored"]
    assert "killed its worker 2 times, alone on it" in str(run[0].last_error)
    assert len(deaths) == 4


def test_a_kernel_serves_what_its_cells_define_and_refuses_after_an_edit(tmp_path):
    kernel = Kernel(tmp_path)
    try:
        kernel.run("""
            import re, vfnb as vf
            BONUS, DIGITS = {"right": 2.0}, re.compile(r"\\d+")
            class Sum(vf.TaskData):
                answer: int
            class SumTask(vf.Task[Sum]):
                @vf.reward
                def right(self, reply):
                    return BONUS["right"] * (int(DIGITS.search(reply)[0]) == self.data.answer)
            def hint(topic: str):
                "A hint."
                return "add"
            env = vf.Env([SumTask(Sum(prompt=f"{n}", answer=1)) for n in range(3)], tools=[hint], flow=vf.BestOfN(2))
            model = vf.Model.from_function(lambda messages: messages[-1].text)
            server = env.serve(model, address="tcp://127.0.0.1:0")
            there = await env.run(model, executor=vf.Remote(server.address))
            here = await env.run(model, progress=False)
        """)
        assert kernel.value("[sorted(episode.reward for episode in run) for run in (here, there)]") == str(
            [[0.0, 0.0, 2.0]] * 2
        )
        refused = kernel.collect(
            kernel.send("BONUS['right'] = 5.0\nawait env.run(model, executor=vf.Remote(server.address))")
        )
        assert "the reward right, or something that it reads, changed" in refused.error
        assert "stopped" in kernel.value("server.stop() or server")
    finally:
        kernel.close()


def test_curve_carries_a_run_on_an_address_that_is_not_loopback():
    """The address exists only inside a network namespace of this test's own."""
    can_unshare = shutil.which("unshare") and not subprocess.run(["unshare", "-rn", "true"]).returncode
    needs(can_unshare, "there is no unshare, or it may not make a network namespace")
    source = """
        import fcntl, socket, struct, vfnb as vf
        SET_FLAGS, SET_ADDRESS, UP = 0x8914, 0x8916, 0x41
        with socket.socket() as handle:
            fcntl.ioctl(handle, SET_FLAGS, struct.pack("16sH22x", b"lo", UP))
            alias = struct.pack("16sHH4s16x", b"lo:1", socket.AF_INET, 0, socket.inet_aton("192.0.2.7"))
            fcntl.ioctl(handle, SET_ADDRESS, alias)
        env, model = vf.Env(["a"], rewards={"one": lambda reply: 1}), vf.Model.from_function(lambda messages: "b")
        with env.serve(model, address="tcp://192.0.2.7:0", secret_var="RIGHT") as server:
            remote = vf.Remote(server.address, secret_var="RIGHT")
            print(vf.wait(env.run(model, executor=remote, progress=False))[0].reward)
            try:
                vf.wait(env.run(model, executor=vf.Remote(server.address, secret_var="WRONG")))
            except vf.ConfigError as error:
                print(error)
    """
    secrets = {"RIGHT": "r" * 32, "WRONG": "w" * 32}
    command = ["unshare", "-rn", *python_command(textwrap.dedent(source))]
    done = subprocess.run(command, capture_output=True, text=True, timeout=150, env=os.environ | secrets)
    assert done.stdout.startswith("1.0\nThe server at tcp://192.0.2.7:"), done.stderr
    assert "refused the connection" in done.stdout
