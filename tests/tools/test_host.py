"""What flows and interactions rely on: several toolboxes in one run, and a trace spread over several tasks."""

import asyncio

import pytest

import vfnb as vf
from tests.tools.test_mcp import SMALL, is_gone
from vfnb.records.task_data import TraceTask
from vfnb.tools.toolbox import Toolbox, ToolHost


def new_trace():
    return vf.Trace(task=TraceTask(type="Task", data=vf.TaskData(prompt="q")))


async def test_what_is_shared_starts_once_for_all_toolboxes_and_outlasts_a_cancelled_episode():
    log, began, go_on = [], asyncio.Event(), asyncio.Event()

    class Index(vf.Toolset):
        SHARED = True

        async def setup(self):
            log.append("setup")
            began.set()
            await go_on.wait()

        @vf.tool
        def search(self): ...

    host = ToolHost()
    first, second = (asyncio.create_task(host.open(Toolbox([Index]), new_trace())) for _ in range(2))
    await began.wait()
    first.cancel()
    go_on.set()
    assert ([tool.name for tool in (await second).definitions], log) == (["search"], ["setup"])
    await host.aclose()


async def test_each_step_may_come_from_another_task_and_the_host_ends_what_was_left_open():
    host, trace, toolbox = ToolHost(), new_trace(), Toolbox([vf.MCPServer(SMALL, shared=False)])

    async def pid_of(bench):
        return (await bench.answer([vf.ToolCall(name="pid")], trace, None, 100, True))[0].content

    closed, left = [await asyncio.create_task(host.open(toolbox, trace)) for _ in range(2)]
    pids = await asyncio.gather(pid_of(closed), pid_of(left))
    await asyncio.create_task(closed.close())
    assert list(map(is_gone, pids)) == [True, False]
    await asyncio.create_task(host.aclose())
    assert is_gone(pids[1])
    for late in (pid_of(left), host.open(toolbox, trace)):
        with pytest.raises(vf.ToolsetError):
            await late


@pytest.mark.parametrize(("parallel", "expected"), [(True, "aabb"), (False, "abab")])
async def test_calls_overlap_only_when_parallel(parallel, expected):
    log = []

    async def step():
        log.append("a")
        await asyncio.sleep(0)
        log.append("b")

    trace = new_trace()
    bench = await ToolHost().open(Toolbox([step]), trace)
    await bench.answer([vf.ToolCall(name="step")] * 2, trace, None, 100, parallel)
    assert "".join(log) == expected
