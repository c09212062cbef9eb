"""Runs in real worker processes."""

import asyncio
import itertools
import os
import signal
import subprocess
import threading
import time
from pathlib import Path

import pytest

import vfnb as vf
from tests.endpoint import completion, question_in, refusal, solve, sums, tool_call
from tests.kernel import Kernel
from tests.serving.scenes import hold_the_lock, is_alive, pid, workers_of
from tests.support import Policy, cell, correct, files_in, python_command, resume, rows_in, says, until
from vfnb.rollout.context import env_spec_of

pytestmark = pytest.mark.slow

ONE, TWO = vf.Processes(1), vf.Processes(2)
KEY = "sk-for-this-test-only"


def run(env, model, executor=TWO, **options):
    return vf.wait(env.run(model, executor=executor, progress=False, **options))


def without_chance(value):
    if isinstance(value, dict):
        chance = {"id", "run", "timing", "time", "timestamp"}
        return {key: without_chance(item) for key, item in value.items() if key not in chance}
    return list(map(without_chance, value)) if isinstance(value, list) else value


def slots(run):
    return sorted((row["task"]["data"]["idx"], row["rollout"]) for row in rows_in(run.path / "traces.jsonl"))


CELL = """
from vfnb import SKIP
seen = {}

class Data(vf.TaskData):
    pair: tuple[int, int]

class Tally(vf.State):
    calls: int = 0

class Adder(vf.Toolset):
    @vf.tool
    def add(self, a: int, b: int, state: Tally):
        "Add."
        state.calls += 1
        seen[a] = a + b
        return a + b

class Sum(vf.Task[Data, Tally]):
    @vf.reward
    def right(self, reply, state):
        return reply == str(seen[self.data.pair[0]]) and state.calls == 1

    @vf.reward
    def never(self, reply):
        return SKIP

class Sums(vf.Taskset):
    def load(self):
        return [Sum(Data(prompt=f"{n} 1", pair=(n, 1))) for n in range(4)]

def model(messages):
    if messages[-1].role == "tool":
        return messages[-1].text
    a, b = map(int, messages[-1].text.split())
    return vf.AssistantMessage(tool_calls=[vf.ToolCall(id="c", name=TOOL, arguments={"a": a, "b": b})])

class Twice(vf.Flow):
    async def run(self, task, agents):
        await agents.agent.run(task)
        await agents.agent.run(task)

    def finalize(self, task, episode):
        episode.traces[0].record_reward("first", 1)
"""


@pytest.mark.parametrize("flow", [None, "Twice"])
def test_an_env_from_a_cell_saves_the_rows_that_it_would_in_process(flow):
    names = cell(CELL)
    env = vf.Env(names["Sums"](), tools=[names["Adder"]], flow=names.get(flow))
    names["TOOL"] = env_spec_of(env).toolbox.definitions[0].name
    model = vf.Model.from_function(names["model"], name="m")
    there, here = run(env, model, ONE, rollouts=2, name="a"), run(env, model, None, rollouts=2)
    assert there.summary().mean == (1.5 if flow else 1)
    rows = [[without_chance(episode.model_dump(mode="json")) for episode in made] for made in (there, here)]
    assert rows[0] == rows[1]


def test_a_resume_keeps_what_workers_made_and_rescores_in_them(serve):
    endpoint = serve()
    model, env = vf.Model("m", base_url=endpoint.url), vf.Env(sums(6), rewards=[correct], metrics=[pid])
    first = run(env, model, name="a")
    assert len(workers_of(first) - {os.getpid()}) == 2
    until(lambda: not any(map(is_alive, workers_of(first))))
    env.metrics = []  # A resume would find that this one gives other values here, and score again.
    vf.wait(resume(env, model))
    before = (first.path / "traces.jsonl").read_bytes()
    vf.wait(resume(env, model))
    assert (first.path / "traces.jsonl").read_bytes() == before
    env.rewards = [correct, vf.reward(lambda reply: os.getpid(), name="where")]
    again = vf.wait(resume(env, model, executor=ONE))
    assert (endpoint.requests, again.summary().scored) == (6, 6)
    assert os.getpid() not in set(again.episodes.reward_where)


def test_a_killed_worker_is_replaced_and_each_episode_is_recorded_once(serve):
    async def respond(body):
        if body["messages"][-1]["role"] == "user":
            return tool_call("where", "{}")
        waiting.add(int(body["messages"][-1]["content"]))
        while not go:
            await asyncio.sleep(0.01)
        return solve(body)

    def where():
        """Where."""
        return os.getpid()

    waiting, go = set(), []
    endpoint = serve(respond)
    env = vf.Env(sums(4), rewards=[correct], tools=[where])
    live = env.start(vf.Model("m", base_url=endpoint.url), executor=ONE, rollouts=2, progress=False)
    # The turns so far can be seen from here.
    until(
        lambda: (
            [episode.num_turns for episode in list(live._scheduler.in_flight.values())] == [1] * 8
            and endpoint.in_flight == 8
        )
    )
    os.kill(*waiting, signal.SIGKILL)
    until(lambda: len(waiting) == 2)
    go.append(True)
    vf.wait(live)
    assert slots(live) == list(itertools.product(range(4), range(2)))
    assert (live.summary().scored, live.summary().mean) == (8, 1)
    # The first turn's reply is not bought again.
    assert {(episode.usage.total_tokens, episode.spent.calls) for episode in live} == {(30, 2)}
    assert "A worker died (SIGKILL)" in (live.path / "vfnb.json").read_text()


def test_an_episode_that_kills_its_workers_fails_alone():
    async def fragile(reply, answer):
        if answer == "2":
            os._exit(7)
        await asyncio.sleep(0.05)
        return reply == answer

    with pytest.warns(vf.VfnbWarning, match="killed its worker"):
        made = run(vf.Env(sums(6), rewards=[fragile]), Policy().model, ONE)
    assert list(made.episodes.status) == ["scored", "failed", *["scored"] * 4]
    assert "exit status 7" in made[1].last_error.message
    assert made[1].traces[0].last_reply == "2"


@pytest.mark.parametrize("place", ["reward", "finalize"])
def test_a_stop_keeps_a_whole_transcript_though_its_worker_hangs(serve, tmp_path, place):
    def score(reply, answer):
        if place == "reward":
            hold_the_lock(tmp_path)
        return reply == answer

    class Flow(vf.Flow):
        async def run(self, task, agents):
            await agents.agent.run(task)

        def finalize(self, task, episode):
            hold_the_lock(tmp_path)

    endpoint = serve()
    model = vf.Model("m", base_url=endpoint.url)
    env = vf.Env(sums(1), rewards=[score], flow=Flow if place == "finalize" else None)
    live = env.start(model, executor=ONE, name="a", progress=False)
    until(lambda: list(tmp_path.glob("held-*")))
    live.stop()
    assert [(episode.status, episode.traces[0].last_reply) for episode in live] == [("unscored", "1")]
    assert vf.wait(resume(env, model)).summary().mean == 1
    assert endpoint.requests == 1
    until(lambda: not is_alive(int(next(tmp_path.glob("held-*")).name[5:])))


def test_workers_die_with_a_killed_parent_even_inside_c(tmp_path):
    source = """
        import pathlib, vfnb as vf
        from tests.serving.scenes import hold_the_lock
        env = vf.Env(["a"], rewards=[lambda reply: hold_the_lock(pathlib.Path.cwd())])
        vf.wait(env.run(vf.Model.from_function(lambda messages: "x"), executor=vf.Processes(1), progress=False))
    """
    with subprocess.Popen(python_command(source)) as parent:
        try:
            until(lambda: list(tmp_path.glob("held-*")), 60)
        finally:
            parent.kill()
    until(lambda: not is_alive(int(next(tmp_path.glob("held-*")).name[5:])))


def test_a_rate_limit_and_a_budget_are_the_whole_runs_and_no_key_is_saved(serve, monkeypatch):
    from vfnb.models.connection import Pace

    async def turn(pace, real=Pace.turn):
        await real(pace)
        turns.append(time.monotonic())

    turns = []
    monkeypatch.setattr(Pace, "turn", turn)
    endpoint = serve(lambda body: refusal(400, f"bad {KEY}") if "1 +" in question_in(body) else completion(solve(body)))
    model = vf.Model("m", base_url=endpoint.url, api_key=KEY, requests_per_minute=3000)
    with pytest.warns(vf.VfnbWarning, match="Stopped at the budget"):
        made = run(vf.Env(sums(50), rewards=[correct], metrics=[pid]), model, budget={"tokens": 150})
    assert (made.summary().scored, made.summary().failed, len(workers_of(made))) == (10, 1, 2)
    assert len(turns) == endpoint.requests == 11
    assert turns[-1] - turns[0] >= 0.15
    assert endpoint.headers[0]["authorization"] == f"Bearer {KEY}"
    assert not any(KEY.encode() in content for content in files_in(made.path).values())


@pytest.mark.parametrize(("status", "words"), [(401, "401"), (500, "tasks in a row failed")])
def test_a_dead_endpoint_halts_the_run(serve, status, words):
    endpoint = serve(lambda body: refusal(status))
    model = vf.Model("m", base_url=endpoint.url, retries=0)
    with pytest.raises(vf.EndpointError, match=words):
        run(vf.Env(sums(200), rewards=[correct]), model, ONE, concurrency=4)
    assert endpoint.requests < 20


def test_each_worker_starts_and_stops_the_flow_and_its_notices_arrive(tmp_path):
    beside = threading.Lock()  # A class that is defined here must not take it along.

    class Notes(vf.State):
        count: int = 0

    class Flow(vf.Flow):
        def start(self):
            assert Notes().count == 0
            (tmp_path / f"started-{os.getpid()}").touch()

        async def run(self, task, agents):
            await agents.agent.run(task)

        def stop(self):
            raise OSError("busy")

    with beside, pytest.warns(vf.VfnbWarning, match="stop failed: OSError: busy"):
        run(vf.Env(sums(4), rewards=[correct], flow=Flow), says("1"))
    assert len(list(tmp_path.glob("started-*"))) == 2


@pytest.mark.parametrize(("start", "words"), [(lambda: 1 / 0, "ZeroDivision"), (lambda: os._exit(3), "exit status 3")])
def test_a_worker_that_cannot_start_ends_the_run_before_any_call(serve, start, words):
    class Flow(vf.SingleAgent):
        def start(self):
            start()

    endpoint = serve()
    with pytest.raises(vf.VfnbError, match=words):
        run(vf.Env(sums(4), rewards=[correct], flow=Flow), vf.Model("m", base_url=endpoint.url), ONE)
    assert endpoint.requests == 0


def test_a_loaded_file_and_a_client_factory_travel(serve):
    Path("mine.py").write_text(
        "import vfnb as vf\n"
        "def right(reply, answer): return reply == answer\n"
        "rewards = [right, vf.reward(right, name='b', process=True)]\n"
        "def load(): return vf.Env([{'prompt': '1 + 1', 'answer': '2'}], rewards=rewards)\n"
    )

    def client(url=serve().url):  # noqa: B008
        from openai import AsyncOpenAI

        return AsyncOpenAI(base_url=url, api_key="none")

    assert run(vf.load("mine.py"), vf.Model("m", client=client), ONE).summary().mean == 2


def test_an_interrupt_in_a_kernel_keeps_what_had_finished(tmp_path):
    kernel = Kernel(tmp_path)
    try:
        kernel.run("""
            import asyncio, pathlib, vfnb as vf
            async def model(messages):
                if messages[-1].text == "slow":
                    await asyncio.sleep(600)
                return "ok"
            def fine(reply): return reply == "ok"
            env, model = vf.Env(["a", "slow", "b"], rewards=[fine]), vf.Model.from_function(model)
        """)
        waiting = kernel.send("await env.run(model, executor=vf.Processes(1), name='a')")
        traces = tmp_path / "runs/a/traces.jsonl"
        until(lambda: traces.exists() and traces.read_bytes().count(b"\n") == 2, 60)
        kernel.manager.interrupt_kernel()
        assert "CancelledError" in kernel.collect(waiting).error
        assert kernel.value("env.last_run.summary().scored, len(env.last_run)") == "2 2"
    finally:
        kernel.close()
