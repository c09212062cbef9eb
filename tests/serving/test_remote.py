"""vf.Remote, and the connection under it."""

import asyncio
import os

import msgpack
import pytest
import zmq.asyncio

import vfnb as vf
from tests.endpoint import refusal, solve, sums, tool_call
from tests.serving.rig import ANY_PORT, HELD, ONE, remote
from tests.serving.rig import gate as gate
from tests.serving.rig import start as start
from tests.support import cell, correct, rows_in, soon
from vfnb.models.model import spec_of
from vfnb.rollout.context import RunContext, env_spec_of
from vfnb.serving import remote as client
from vfnb.serving.protocol import BrokenStream
from vfnb.serving.remote import connect

VARYING = {"id", "run", "time", "timing", "timestamp"}


def comparable(run):
    def bare(value):
        if isinstance(value, dict):
            return {key: bare(item) for key, item in value.items() if key not in VARYING}
        return list(map(bare, value)) if isinstance(value, list) else value

    rows = bare(rows_in(run.path / "traces.jsonl"))
    return sorted(rows, key=lambda row: (row["task"]["data"]["idx"], row["rollout"]))


class TestRemote:
    async def test_a_run_saves_what_it_would_in_process(self, start, serve):
        def double(number: int, state):
            """Twice the number."""
            state["calls"] = state.get("calls", 0) + 1
            return 2 * number

        def respond(body):
            return solve(body) if body["messages"][1:] else tool_call("double", '{"number": 4}')

        rewards = {"correct": correct, "unsure": lambda answer: None if answer == "3" else 0.25}
        env = vf.Env(sums(3), rewards=rewards, tools=[double], flow=vf.BestOfN(2))
        prices = {"input": 1, "output": 2}
        model = vf.Model("m", base_url=serve(respond).url, sampling={"temperature": 0.3}, prices=prices)
        server, _ = start(env, vf.Model("other", base_url=spec_of(model).address.url(), sampling={"top_p": 0.1}))
        options = {"rollouts": 2, "sampling": {"max_tokens": 9}}
        here, there = await env.run(model, progress=False, **options), await remote(env, model, server, **options)
        assert comparable(there) == comparable(here)
        assert [episode.status for episode in there].count("scored") == 4

    @pytest.mark.parametrize(
        ("change", "line"),
        [
            ("MARK = 2", "the reward mark, or something that it reads, changed"),
            ("weight = 3", "the weight of the reward mark: was 3, now 1"),
            ("prompt = 'Be brief.'", "system prompt"),
            ("def same(messages): return 'other'", "its model same is another of that name"),
            ("SAID = '2'", "the function of the model same, or something that it reads, changed"),
        ],
    )
    async def test_another_env_is_refused_before_anything_is_made(self, start, change, line):
        source = """
MARK, SAID, weight, prompt = 1, "1", 1, None
def mark(reply): return MARK
def same(messages): return SAID
{}
env = vf.Env(["a"], rewards=[vf.reward(mark, weight=weight)], system_prompt=prompt)
model = vf.Model.from_function(same)"""
        theirs, ours = cell(source.format("")), cell(source.format(change))
        server, _ = start(theirs["env"], theirs["model"])
        with pytest.raises(vf.ConfigError, match=line):
            await remote(ours["env"], ours["model"], server)
        assert not os.path.exists("runs")
        assert (await remote(theirs["env"], theirs["model"], server))[0].reward == 1

    @pytest.mark.parametrize("whose", ["run", "role"])
    async def test_a_named_function_model_must_read_the_same_values(self, start, whose):
        names = cell("""
said_by_run = said_by_role = "1"
model = vf.Model.from_function(lambda messages: said_by_run, name="policy")
other = vf.Role(model=vf.Model.from_function(lambda messages: said_by_role, name="other"))
async def play(task, agents): await agents.other.run(task)
env = vf.Env(["a"], rewards={"one": lambda reply: 1}, flow=vf.Flow.from_function(play, other=other))""")
        server, _ = start(names["env"], names["model"])
        names[f"said_by_{whose}"] = "2"
        with pytest.raises(vf.ConfigError, match=r"the function of .* or something that it reads, changed"):
            await remote(names["env"], names["model"], server)

    async def test_a_server_or_its_address_is_no_executor(self, start):
        env = vf.Env(sums(1), rewards=[correct])
        server, _ = start(env)
        for wrong in (server, server.address):
            with pytest.raises(vf.ConfigError, match=r"vf\.Remote\(server\.address\)"):
                await env.run(vf.Model.from_function(str), executor=wrong)

    async def test_a_score_from_another_version_is_not_saved(self, start, serve):
        """As when one worker has started after a module was edited."""
        env = vf.Env(sums(1), rewards=[correct])
        server, _ = start(env)
        relay = server._pool.submit

        def submit(job):
            answer, version = (
                job.answer,
                RunContext(env_spec_of(env)).setups.of(env.tasks[0]).scorer.signals["reward/correct"].version,
            )
            job.answer = lambda kind, data: answer(
                kind, data.replace(version.encode(), b"x" * 12) if kind == b"delta" else data
            )
            relay(job)

        server._pool.submit = submit
        with pytest.raises(vf.ConfigError, match="another version of the reward correct"):
            await remote(env, vf.Model("m", base_url=serve().url), server)
        assert len(env.last_run) == 0

    async def test_turns_show_live_and_a_stop_cancels_them_there(self, start, gate):
        env, model = vf.Env([ONE, HELD], rewards=[correct]), vf.Model("m", base_url=gate.url)
        server, _ = start(env)
        run = env.start(model, executor=vf.Remote(server.address), name="a", progress=False)

        def shown():
            return [
                message.text
                for item in list(run._scheduler.in_flight.values())
                for trace in item.traces
                for message in trace.messages
            ]

        await soon(lambda: len(run) == 1 and gate.held and shown() == [HELD["prompt"]])
        await asyncio.to_thread(run.stop)
        await soon(lambda: not gate.endpoint.in_flight)
        gate.is_open = True
        assert [episode.reward for episode in await remote(env, model, server, name="a", resume=True)] == [1, 1]
        assert gate.endpoint.requests == 3

    async def test_a_stop_during_scoring_keeps_the_transcript(self, start, serve, monkeypatch):
        monkeypatch.setattr("vfnb.serving.remote._LAST_WORD_SECONDS", 30)
        monkeypatch.setattr("vfnb.engine.scheduler.SCORING_GRACE_SECONDS", 30)

        async def slow(reply):
            open("scoring", "w").close()
            while not os.path.exists("go"):
                await asyncio.sleep(0.01)
            return 1

        endpoint, env = serve(), vf.Env([ONE], rewards=[slow])
        model, (server, _) = vf.Model("m", base_url=endpoint.url), start(env)
        run = env.start(model, executor=vf.Remote(server.address), name="a", progress=False)
        await soon(lambda: os.path.exists("scoring"))
        await asyncio.to_thread(run.stop)
        assert (run[0].status, run[0].traces[0].last_reply) == ("unscored", "2")
        open("go", "w").close()
        assert (await remote(env, model, server, name="a", resume=True))[0].reward == 1
        assert endpoint.requests == 1

    async def test_a_wrong_key_halts_the_run(self, start, serve):
        env, endpoint = vf.Env(sums(50), rewards=[correct]), serve(lambda body: refusal(401))
        with pytest.raises(vf.EndpointError):
            await remote(env, vf.Model("m", base_url=endpoint.url), start(env)[0], concurrency=2)
        assert endpoint.requests <= 2

    async def test_a_server_that_stops_leaves_its_episodes_owed(self, start, gate):
        env = vf.Env([HELD], rewards=[correct])
        server, _ = start(env)
        running = asyncio.ensure_future(remote(env, vf.Model("m", base_url=gate.url), server))
        await soon(lambda: gate.held)
        await asyncio.to_thread(server.stop)
        with pytest.raises(ConnectionError, match="a resume makes the rest"):
            await running
        assert len(env.last_run) == 0

    async def test_no_server_is_said_so(self, monkeypatch):
        monkeypatch.setattr(client, "CONNECT_SECONDS", 0.05)
        with pytest.raises(vf.ConfigError, match="No env server answers"):
            await vf.Env(["a"]).run(vf.Model.from_function(str), executor=vf.Remote("ipc://nobody"))


class TestConnection:
    """Against a socket that sends what each test tells it to."""

    @pytest.fixture
    async def ends(self):
        context = zmq.asyncio.Context()
        router = context.socket(zmq.ROUTER)
        router.bind(ANY_PORT)
        async with connect(router.last_endpoint.decode()) as connection:

            async def asked(on_delta):
                asking = asyncio.ensure_future(connection.ask("run", {}, on_delta))
                peer, name, *_ = await router.recv_multipart()
                return asking, lambda *frames: router.send_multipart([peer, name, *frames])

            yield asked, router
        context.destroy(0)

    async def test_deltas_are_delivered_in_order(self, ends):
        seen = []
        asking, send = await ends[0](lambda delta: seen.append(delta["n"]))
        for number in range(600):
            await send(b"delta", msgpack.packb({"n": number, "pad": "x" * (number % 2) * 5000}))
        await send(b"reply", msgpack.packb({"success": True}))
        await asking
        assert seen == list(range(600))

    async def test_nothing_is_delivered_after_a_cancel(self, ends):
        (asked, router), seen = ends, []
        (cancelled, send), (other, send_other) = await asked(seen.append), await asked(None)
        await send(b"delta", b"\x80")
        cancelled.cancel()
        assert (await router.recv_multipart())[2] == b"cancel"
        await send(b"delta", b"\x80")
        await send_other(b"reply", b"\x80")
        await other
        assert not seen

    @pytest.mark.parametrize("frames", [[], [b"delta", b"\xc1"], [b"what", b"\x80"], [b"reply", b"\x01"]])
    async def test_a_bad_frame_fails_only_its_own_request(self, ends, frames):
        (hit, send), (other, send_other) = await ends[0](print), await ends[0](print)
        await send(*frames)
        await send_other(b"reply", b"\x80")
        assert await other == {}
        with pytest.raises(BrokenStream):
            await hit

    async def test_a_server_that_vanishes_fails_what_is_in_flight(self, ends):
        asking, _ = await ends[0](None)
        ends[1].close(0)
        with pytest.raises(ConnectionError, match="was lost"):
            await asking
