"""What must hold in a real kernel."""

import asyncio
import importlib.util
import time

import ipykernel
import IPython
import pytest

from tests.endpoint import question_in, solve, tool_call
from tests.kernel import Kernel
from tests.support import until

SETUP = """
import asyncio, re, time
import vfnb as vf
from tests.endpoint import sums

WORDS = {{"yes", "no", "maybe"}}
PATTERN = re.compile(r"\\d+")

def digits(text):
    return PATTERN.findall(text)

def correct(reply, answer):
    return digits(reply) == [answer] and reply not in WORDS and reply not in {{"a", "b", "c"}}

model = vf.Model("m", base_url="{url}")
env = vf.Env(sums({tasks}), rewards=[correct])
"""


@pytest.fixture(scope="module")
def shared_kernel(tmp_path_factory):
    kernel = Kernel(tmp_path_factory.mktemp("kernel"))
    yield kernel
    kernel.close()


@pytest.fixture
def kernel(shared_kernel):
    shared_kernel.listen()
    shared_kernel.outputs.clear()
    return shared_kernel


@pytest.fixture
def fresh_kernel(tmp_path):
    started = []

    def start():
        started.append(Kernel(tmp_path))
        return started[-1]

    yield start
    for kernel in started:
        kernel.close()


async def silent_after_three(body):
    if int(solve(body)) > 3:
        await asyncio.sleep(600)
    return solve(body)


async def slowly(body):
    await asyncio.sleep(0.05)
    return solve(body)


def test_cells_queued_behind_a_blocking_wait_all_run_in_order(kernel, serve):
    kernel.run(SETUP.format(url=serve(slowly).url, tasks=10) + "order = []")
    cells = [
        kernel.send("run = vf.wait(env.run(model, concurrency=2)); order.append(len(run))"),
        kernel.send("async with asyncio.timeout(5):\n    await asyncio.sleep(0.01)\norder.append('timeout')"),
        kernel.send("order.append('last')"),
    ]
    outputs = [kernel.collect(cell) for cell in cells]
    assert [(output.error, output.stderr) for output in outputs] == [("", "")] * 3
    assert kernel.value("order") == "[10, 'timeout', 'last']"


def test_one_model_serves_wait_then_await_then_wait(kernel, serve):
    kernel.run(SETUP.format(url=serve().url, tasks=3))
    cells = ["a = vf.wait(env.run(model))", "b = await env.run(model)", "c = vf.wait(env.run(model))"]
    outputs = [kernel.run(cell) for cell in [*cells, "import gc; gc.collect(); await asyncio.sleep(0.1)"]]
    assert [output.stderr for output in outputs] == [""] * 4
    assert (
        kernel.value("[run.summary().mean for run in (a, b, c)], len({a.path, b.path, c.path})") == "[1.0, 1.0, 1.0] 3"
    )


@pytest.mark.parametrize("cell", ["await env.run(model, concurrency=4)", "vf.wait(env.run(model, concurrency=4))"])
@pytest.mark.parametrize("stuck_in", ["endpoint", "tool"])
def test_an_interrupt_returns_within_a_second_and_keeps_finished_episodes(kernel, serve, cell, stuck_in):
    def call_the_tool_after_three(body):
        return solve(body) if int(solve(body)) <= 3 else tool_call("nap", "{}")

    endpoint = serve(silent_after_three if stuck_in == "endpoint" else call_the_tool_after_three)
    kernel.run(SETUP.format(url=endpoint.url, tasks=50) + "def nap():\n    time.sleep(60)\nenv.tools = [nap]")
    running = kernel.send(cell)
    until(lambda: len(endpoint.bodies) == 7)
    time.sleep(0.3)
    began = time.monotonic()
    kernel.manager.interrupt_kernel()
    output = kernel.collect(running)
    assert time.monotonic() - began < 1
    assert output.error.startswith(("CancelledError", "KeyboardInterrupt"))
    assert output.error.endswith("are in env.last_run.")
    assert kernel.value("env.last_run.state, list(env.last_run.episodes.status)") == f"stopped {['scored'] * 3}"
    assert len(endpoint.bodies) == 7


@pytest.mark.parametrize("cell", ["await env.fork(run[0], model, turn=0)", "await env.debug(model)"])
def test_an_interrupt_ends_a_single_episode_that_waits_on_the_endpoint(kernel, serve, cell):
    async def silent_after_one(body):
        await asyncio.sleep(600 if len(endpoint.bodies) > 1 else 0)
        return solve(body)

    endpoint = serve(silent_after_one)
    kernel.run(SETUP.format(url=endpoint.url, tasks=1) + "run = await env.run(model, progress=False)")
    running = kernel.send(cell)
    until(lambda: len(endpoint.bodies) == 2)
    kernel.manager.interrupt_kernel()
    assert kernel.collect(running).error.startswith(("CancelledError", "KeyboardInterrupt"))


def test_a_background_run_goes_on_under_other_cells_and_fills_its_own_bar(kernel, serve):
    kernel.run(SETUP.format(url=serve(slowly).url, tasks=20))
    first = kernel.run("run = env.start(model, concurrency=1)")
    assert kernel.value("run.state") == "running"
    kernel.run("while run.state == 'running':\n    time.sleep(0.05)")
    messages = kernel.listen()
    shown, script = first.of_type("display_data")
    *_, emptied, final = [message["content"] for message in messages if message["msg_type"] == "update_display_data"]
    assert (final["transient"], emptied["transient"]) == (shown["transient"], script["transient"])
    assert (set(shown["data"]), emptied["data"]["text/html"]) == ({"text/html", "text/plain"}, "")
    assert 'aria-valuenow="100"' in final["data"]["text/html"]
    assert "20 scored" in final["data"]["text/plain"]
    assert any("mean reward so far" in str(message["content"]) for message in messages)


def test_the_stop_button_stops_a_background_run(kernel, serve):
    endpoint = serve(silent_after_three)
    kernel.run(SETUP.format(url=endpoint.url, tasks=20) + "run = env.start(model, concurrency=1)")
    until(lambda: len(endpoint.bodies) == 4)
    kernel.tell(*kernel.panels("stop"), "stop")
    assert kernel.value("(await run).state, len(run)") == "stopped 3"


def test_stop_is_offered_only_where_a_click_can_arrive(kernel, serve):
    endpoint = serve(silent_after_three)
    kernel.run(SETUP.format(url=endpoint.url, tasks=20) + "vf.wait(env.run(model, n=3))")
    assert kernel.panels("stop") == []
    assert "interrupt the kernel" in str(kernel.listen())
    if ipykernel.version_info >= (7, 4):
        running = kernel.send("run = await env.run(model, concurrency=1)")
        until(lambda: len(endpoint.bodies) == 7)
        kernel.tell(*kernel.panels("stop"), "stop")
        assert kernel.collect(running).error == ""
        assert kernel.value("run.state, len(run)") == "stopped 3"


@pytest.mark.slow
def test_a_restarted_kernel_reuses_everything_and_an_edited_helper_scores_again(fresh_kernel, serve):
    endpoint = serve()
    cells = SETUP.format(url=endpoint.url, tasks=4)
    resume = "run = await env.run(model, rollouts=2, name='a', resume=True)"
    first = fresh_kernel()
    first.run(cells + resume)
    rows = first.value("(run.path / 'traces.jsonl').read_bytes()")
    second = fresh_kernel()
    second.run("print('an extra cell')")
    second.run("\n\n# moved down\n" + cells + resume)
    assert second.value("(run.path / 'traces.jsonl').read_bytes()") == rows
    second.run("PATTERN = re.compile('[12]')\n" + resume)
    assert second.value("list(run.tasks.reward)") == "[1.0, 1.0, 0.0, 0.0]"
    assert sorted(map(question_in, endpoint.bodies)) == sorted([f"What is {n} + 1?" for n in range(4)] * 2)


def test_classes_and_a_process_reward_from_cells_just_work(kernel, serve):
    kernel.run(SETUP.format(url=serve().url, tasks=1))
    kernel.run("""
        import os

        class SumData(vf.TaskData):
            answer: str

        class SumTask(vf.Task[SumData]):
            @vf.reward(process=True)
            def elsewhere(self, reply):
                return {"right": correct(reply, self.data.answer), "pid": os.getpid()}

        class Sums(vf.Taskset[SumTask]):
            def load(self):
                return [SumTask(SumData(**row)) for row in sums(2)]

        frame = (await vf.Env(Sums()).run(model)).episodes
    """)
    assert kernel.value("list(frame.reward_right), os.getpid() in set(frame.reward_pid)") == "[1.0, 1.0] False"


@pytest.mark.slow
def test_a_broken_display_never_fails_a_run(fresh_kernel, serve):
    kernel = fresh_kernel()
    kernel.run(SETUP.format(url=serve(slowly).url, tasks=8))
    output = kernel.run("""
        import anywidget
        anywidget.AnyWidget.send_state = lambda self, key: 1 / 0
        run = await env.run(model, concurrency=1)
    """)
    assert output.stderr.count("The progress display failed") == 1
    assert kernel.value("run.summary().scored") == "8"


@pytest.mark.slow
def test_nested_asyncio_is_opt_in_and_refused_where_it_would_break_the_kernel(fresh_kernel):
    kernel = fresh_kernel()
    kernel.run("import asyncio, sys\nimport vfnb as vf\nvf.Env(['a'])\nasync def seven(): return 7")
    assert "running event loop" in kernel.collect(kernel.send("asyncio.run(seven())")).error
    kernel.run("sys.modules['nest_asyncio2'] = None")
    if ipykernel.version_info >= (7,):
        assert "pip install nest-asyncio2" in kernel.collect(kernel.send("vf.allow_nested_asyncio()")).error
    assert importlib.util.find_spec("nest_asyncio2"), "the test extra installs it"
    kernel.run("del sys.modules['nest_asyncio2']\nvf.allow_nested_asyncio()")
    cells = [kernel.send("print(asyncio.run(seven()))"), kernel.send("print('queued')")]
    assert [kernel.collect(cell).stdout for cell in cells] == ["7\n", "queued\n"]


def test_a_saved_traceback_names_the_cell(kernel):
    kernel.run("""
        import json
        import vfnb as vf
        from tests.support import says
        def parsed(reply):
            return json.loads(reply)
        cell_number = len(In) - 1
    """)
    kernel.run("run = await vf.Env([{'prompt': 'a'}], rewards=[parsed]).run(says('no'), progress=False)")
    saved = kernel.value("vf.open_run(run.path).errors.traceback[0]")
    place = f"Cell In[{kernel.value('cell_number')}]"
    if IPython.version_info[0] < 8:  # It has no names for cells, and shows their files in its own tracebacks too.
        place = f'File "{kernel.value("parsed.__code__.co_filename")}"'
    assert f"{place}, line 5, in parsed\n    return json.loads(reply)" in saved
    assert 'decoder.py", line' in saved
