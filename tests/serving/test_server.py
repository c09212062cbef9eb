"""The env server, over real sockets. The workers' code runs in this process; see test_server_pool.py."""

import os
import sys
import threading

import msgpack
import pytest
from pydantic import Field

import vfnb as vf
from tests.endpoint import refusal, sums, tool_call
from tests.serving.rig import HELD, ONE, Bare, remote, run_request
from tests.serving.rig import gate as gate
from tests.serving.rig import start as start
from tests.support import correct, until
from vfnb import v1
from vfnb.models.connection import Pace
from vfnb.serving import protocol
from vfnb.serving import server as front


def test_it_answers_health_and_runs_a_task_that_it_has_never_seen(start, serve):
    endpoint, (server, bare) = serve(), start()
    assert bare.ask("health", {}) == {"success": True, "error": None}
    row = bare.run({"prompt": "40 + 2?", "answer": "42"}, endpoint.url, "step-7", {"temperature": 0.5})
    assert (row["reward"], row["traces"][0]["calls"][0]["model"]) == (1, "step-7")
    assert (endpoint.bodies[0]["temperature"], "max_tokens" in endpoint.bodies[0]) == (0.5, False)
    assert "answer" in bare.refusal({"prompt": "It lacks a field."}, endpoint.url)
    assert repr(server) == f"<Server tasks at {server.address}: 1 worker>"


def test_a_cancel_ends_the_model_call_and_the_run_still_replies(start, gate):
    server, bare = start()
    held, stranger = bare.send("run", run_request(HELD, gate.url)), Bare(server.address)
    bare.until(lambda: held in bare.deltas)
    until(lambda: gate.held)
    assert stranger.ask("cancel", {"request_id": held})["cancelled"] is False
    stranger.close()
    assert bare.ask("cancel", {"request_id": held})["cancelled"] is True
    assert bare.reply(held) == {"success": False, "error": "Cancelled: rollout aborted"}
    until(lambda: not gate.endpoint.in_flight)
    assert bare.ask("cancel", {"request_id": held})["cancelled"] is False


def test_the_episodes_of_a_client_that_has_gone_are_cancelled(start, serve):
    def again():
        """Go on."""

    endpoint = serve(lambda body: tool_call("again", "{}"))
    server, _ = start(vf.Env(["go"], tools=[again], agent={"max_turns": 10**6}))
    leaver = Bare(server.address)
    leaver.send("run", run_request({"prompt": "go"}, endpoint.url))
    until(lambda: endpoint.requests)
    leaver.close()
    until(lambda: not server._pool.workers[0].jobs)


def test_bad_frames_harm_no_other_request(start, gate, monkeypatch):
    monkeypatch.setattr(front, "MAX_REQUEST_BYTES", 200_000)
    _, bare = start()
    held = bare.send("run", run_request(HELD, gate.url))
    until(lambda: gate.held)
    cases = {
        "3 frames": [[], [b"run"], [b"run", b"\x80", b"more"]],
        "not valid msgpack": [
            [b"run", data] for data in (b"", b"\xc1", b"\x91" * 10**5, b"\xdd\xff\xff\xff\xff", b"\x81\x90\0")
        ],
        "must be a map": [[b"run", b"\x01"]],
        "task_data: Field required": [[b"run", b"\x80"]],
        "unknown method": [[b"\xff\xfe", b"\x80"]],
        "needs a request_id": [[b"cancel", b"\x80"]],
        "the limit is 200,000": [[b"run", msgpack.packb(run_request({"prompt": "x" * 200_000}, gate.url))]],
        "malformed: prompt": [[b"run", msgpack.packb(run_request({"prompt": 5}, gate.url))]],
    }
    for number, (message, frames) in enumerate((text, item) for text, items in cases.items() for item in items):
        bare.socket.send_multipart([b"bad%d" % number, *frames])
        assert message in bare.reply(f"bad{number}")["error"]
        bare.socket.send_multipart([held.encode(), *frames])
    assert bare.ask("health", {})["success"]
    gate.is_open = True
    assert bare.episode(held)["reward"] == 1


def test_an_unscored_trace_is_dropped_so_that_no_trainer_takes_it_for_a_zero(start, serve):
    _, bare = start(vf.Env(sums(1), rewards={"unsure": lambda reply: vf.SKIP}))
    assert bare.run(ONE, serve().url)["traces"][0]["dropped"].startswith("unscored")


def test_a_dead_endpoint_is_tried_afresh_by_the_next_request(start, serve):
    answers = [refusal(401), "2"]
    endpoint, (_, bare) = serve(lambda body: answers.pop(0)), start()
    assert [bare.run(ONE, endpoint.url)["status"] for _ in range(2)] == ["failed", "scored"]


def test_so_is_a_judges(start, serve):
    answers = [refusal(401), "GRADE: C"]
    judge = vf.ReferenceJudge(vf.Model("judge", base_url=serve(lambda body: answers.pop(0)).url))
    url, (_, bare) = serve().url, start(vf.Env(sums(1), rewards=[judge]))
    assert [bare.run(ONE, url)["status"] for _ in range(2)] == ["unscored", "scored"]


def test_a_shared_toolset_starts_once_for_all_the_models_of_a_training_run(start, serve):
    class Counter(vf.Toolset):
        SHARED = True

        def setup(self):
            with open("starts", "a") as file:
                file.write("x")

        @vf.tool
        def count(self):
            """Count."""

    endpoint, (_, bare) = serve(), start(vf.Env(sums(1), rewards=[correct], tools=[Counter()]))
    assert [bare.run(ONE, endpoint.url, f"step-{step % 7}")["reward"] for step in range(9)] == [1] * 9
    assert [body["model"] for body in endpoint.bodies] == [f"step-{step % 7}" for step in range(9)]
    assert os.path.getsize("starts") == 1


def test_concurrency_holds_back_requests_which_can_be_cancelled_meanwhile(start, gate):
    _, bare = start(workers=1, concurrency=2)
    names = [bare.send("run", run_request(HELD, gate.url)) for _ in range(4)]
    until(lambda: gate.held == 2)
    assert bare.ask("cancel", {"request_id": names[3]})["cancelled"]
    gate.is_open = True
    assert [bare.reply(name)["success"] for name in names] == [True, True, True, False]
    assert (gate.endpoint.peak, gate.endpoint.requests) == (2, 3)


def test_a_rate_limit_is_the_whole_servers(start, serve, monkeypatch):
    async def turn(pace, real=Pace.turn):
        await real(pace)
        paces.append(pace)

    paces, endpoint = [], serve()
    monkeypatch.setattr(Pace, "turn", turn)
    _, bare = start(None, vf.Model("m", base_url=endpoint.url, requests_per_minute=3000), workers=2)
    names = [bare.send("run", run_request(ONE, endpoint.url)) for _ in range(4)]
    assert [bare.episode(name)["reward"] for name in names] == [1] * 4
    assert (len(paces), len(set(paces)), paces[0].interval) == (4, 1, 0.02)


def test_an_elastic_pool_grows_at_nine_tenths_up_to_its_limit(start, gate):
    server, bare = start(max_workers=3, multiplex=10)
    for total, workers in ((8, 1), (9, 2), (17, 2), (18, 3), (40, 3)):
        for _ in range(total - gate.held):
            bare.send("run", run_request(HELD, gate.url))
        until(lambda: gate.held == total and len(server._pool.workers) == workers)  # noqa: B023
        assert server._pool.size == workers
    assert sorted(len(worker.jobs) for worker in server._pool.workers) == [13, 13, 14]


def test_stopping_answers_what_is_in_flight_and_frees_the_address(start, gate):
    server, bare = start()
    held = bare.send("run", run_request(HELD, gate.url))
    until(lambda: gate.held)
    with pytest.raises(vf.ConfigError, match="Cannot listen at"):
        start(address=server.address)
    server.stop()
    assert "stopping" in bare.reply(held)["error"]
    assert repr(server).endswith("stopped>")


def test_what_cannot_reach_a_worker_or_start_there_is_named(start):
    class Broken(vf.Toolset):
        SHARED = True

        def setup(self):
            raise KeyError("no index")

        @vf.tool
        def look(self):
            """Look."""

    lock = threading.Lock()
    with pytest.raises(vf.ConfigError, match="the reward guarded uses lock"):
        start(vf.Env(sums(1), rewards={"guarded": lambda reply: lock.locked()}))
    with pytest.raises(vf.ConfigError, match=r"could not start.*no index"):
        start(vf.Env(sums(1), tools=[Broken()]))


class Hidden(vf.TaskData):
    pair: object = Field(exclude=True)


class Strict(vf.Task):
    @vf.reward
    def is_tuple(self, pair):
        return pair == (1, 2)


class Sum(v1.TaskData):
    answer: int


class SumTask(v1.Task[Sum]):
    @v1.reward
    async def right(self, trace):
        return float(int(trace.last_reply) == self.data.answer)


class Sums(v1.Taskset[SumTask]):
    def load(self):
        open("loaded", "w").close()
        yield SumTask(Sum(prompt="3 + 3", answer=6, workdir="/app"))


class TestTasks:
    def test_its_own_tasks_keep_their_classes_and_what_json_would_change(self, start, serve):
        tasks = [Strict(Hidden(prompt="1", pair=(1, 2))), {"prompt": "2", "pair": (1, 2)}]
        url, (_, bare) = serve().url, start(vf.Env(tasks, rewards={"half": lambda pair: (pair == (1, 2)) / 2}))
        assert bare.run({"prompt": "1"}, url)["reward"] == 1.5
        assert bare.run({"prompt": "2", "pair": [1, 2]}, url)["reward"] == 0.5
        assert "several classes" in bare.refusal({"prompt": "3"}, url)
        assert "an excluded field" in start(vf.Env(tasks[:1]))[1].refusal({"prompt": "3"}, url)

    async def test_a_task_that_json_changes_is_not_made_from_its_data(self, start, serve):
        def is_tuple(pair):
            return pair == (1, 2)

        server, _ = start(vf.Env([{"prompt": "1", "pair": (1, 2)}], rewards=[is_tuple]))
        env = vf.Env([{"prompt": "another", "pair": (1, 2)}], rewards=[is_tuple])
        with pytest.raises(vf.ConfigError, match="JSON changes"):
            await remote(env, vf.Model("m", base_url=serve().url), server)

    def test_a_taskset_written_for_verifiers_is_not_loaded(self, start, serve):
        url, (_, bare) = serve().url, start(vf.Env(Sums()))
        assert bare.run(ONE | {"network": {"allow": ["*"], "block": []}, "image": None}, url)["reward"] == 1
        assert not os.path.exists("loaded")
        assert bare.run({"prompt": "3 + 3", "answer": 6, "workdir": "/app"}, url)["reward"] == 1
        assert "not one of the server's own" in bare.refusal(ONE | {"workdir": "/etc"}, url)

    def test_a_request_that_is_cancelled_while_they_load_is_never_played(self, start, serve):
        class Slow(v1.Taskset[SumTask]):
            def load(self):
                until(lambda: os.path.exists("go"))
                yield SumTask(Sum(prompt="3 + 3", answer=6, workdir="/app"))

        endpoint, (_, bare) = serve(), start(vf.Env(Slow()))
        request = run_request({"prompt": "3 + 3", "answer": 6, "workdir": "/app"}, endpoint.url)
        cancelled, kept = bare.send("run", request), bare.send("run", request)
        assert bare.ask("cancel", {"request_id": cancelled})["cancelled"]
        open("go", "w").close()
        assert bare.reply(cancelled) == {"success": False, "error": protocol.CANCELLED}
        assert (bare.episode(kept)["reward"], endpoint.requests) == (1, 1)


def test_without_the_extra_the_line_that_installs_it_is_given(monkeypatch):
    monkeypatch.setitem(sys.modules, "msgpack", None)
    monkeypatch.setattr(protocol, "msgpack", protocol._Extra("msgpack"))
    with pytest.raises(ImportError, match=r"\[serve\]"):
        vf.Remote("ipc://nobody")
