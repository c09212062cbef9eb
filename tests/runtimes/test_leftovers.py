"""Nothing outlives a local runtime, however it ends."""

import asyncio
import os
import subprocess
import threading

import psutil
import pytest

from tests.runtimes.parts import config_for, mark, sh, sleepers
from tests.support import python_command, soon, until
from vfnb.records.errors import ConfigError, SandboxError

OWNER = """
import asyncio, os, time
from vfnb.runtimes.config import RuntimeConfig

async def main():
    async with RuntimeConfig(type={kind!r}).make() as runtime:
        await runtime.run(["sh", "-c", "setsid sleep {seconds} > /dev/null 2>&1 &"])
        twin = os.fork() if {forks} else -1
        if twin:
            print(runtime.workdir, twin, flush=True)
        time.sleep(600)

asyncio.run(main())
"""


@pytest.fixture(params=["subprocess", "bubblewrap"])
async def config(request):
    config = config_for(request.param)
    async with config.make():
        pass
    await soon(lambda: not supervisors())
    return config


def supervisors():
    forkers = [child for child in psutil.Process().children() if "supervisor.main" in " ".join(words(child))]
    return [process for forker in forkers for process in forker.children(recursive=True)]


def words(process):
    try:
        return process.cmdline()
    except psutil.Error:
        return []


async def test_stop_ends_daemons_and_closes_every_descriptor(config):
    before, seconds = psutil.Process().num_fds(), mark()
    async with config.make() as runtime:
        await sh(runtime, f"mkdir -p a/b; chmod 0 a; setsid sleep {seconds} &")
        await runtime.exec(["cat"])
        await runtime.expose(8000)
        await soon(lambda: sleepers(seconds))
    assert not sleepers(seconds)
    assert runtime.isolates or not os.path.exists(runtime.workdir)
    assert psutil.Process().num_fds() <= before
    await soon(lambda: not supervisors())


async def test_a_cancel_at_any_point_of_the_start_leaves_nothing(config):
    for turns in range(7):
        runtime = config.make()
        starting = asyncio.create_task(runtime.start())
        for _ in range(turns):
            await asyncio.sleep(0 if turns < 4 else 0.001)
        if not starting.cancel():
            await runtime.stop()
        await asyncio.wait([starting])
        assert not await runtime.alive()
        assert runtime.name not in runtime.workdir or not os.path.exists(runtime.workdir)
    await soon(lambda: not supervisors())


async def test_a_stop_during_the_start_fails_the_start(config):
    runtime = config.make()
    starting = asyncio.create_task(runtime.start())
    await asyncio.sleep(0)
    await runtime.stop()
    with pytest.raises(SandboxError, match="stopped"):
        await starting


async def test_a_signal_straight_after_the_start_of_a_command_reaches_only_that_command(config):
    async with config.make() as runtime:
        await runtime.write("kept", "1")
        for _ in range(5):
            process = await runtime.exec(["sleep", "600"])
            await process.terminate()
            assert await process.wait() == 143
        assert await runtime.read("kept") == b"1"


@pytest.mark.slow
async def test_an_impossible_path_or_command_does_not_end_the_sandbox(config):
    async with config.make() as runtime:
        for path in ("\ud800/a", "a/" * 3000 + "b", "a\0", "x" * 300):
            with pytest.raises(OSError):
                await runtime.write(path, "x")
        assert (await runtime.run(["echo", "x" * 3_000_000])).exit_code == 126
        assert (await runtime.run(["true"])).exit_code == 0


async def test_a_sandbox_that_dies_is_an_error_and_not_a_result(config):
    seconds = mark()
    async with config.make() as runtime:
        running = asyncio.create_task(runtime.run(["sleep", seconds]))
        await soon(lambda: sleepers(seconds))
        supervisor = sleepers(seconds)[0].parent()
        supervisor.kill() if runtime.isolates else supervisor.terminate()
        with pytest.raises(SandboxError, match="sandbox failed"):
            await running
        assert not await runtime.alive()
    await soon(lambda: not sleepers(seconds))


def test_a_sandbox_outlasts_the_thread_that_started_it_but_keeps_to_its_loop():
    runtime, loop = config_for("bubblewrap").make(), asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_until_complete, args=(runtime.start(),))
    thread.start()
    thread.join()
    try:
        assert loop.run_until_complete(sh(runtime, "echo here")).stdout == "here\n"
        with pytest.raises(ConfigError, match="event loop"):
            asyncio.run(sh(runtime, "true"))
    finally:
        loop.run_until_complete(runtime.stop())
        loop.close()


@pytest.mark.slow
@pytest.mark.parametrize("forks", [False, True])
def test_nothing_outlives_an_owner_that_is_killed(config, forks):
    seconds = mark()
    source = OWNER.format(kind=config.type, seconds=seconds, forks=forks)
    with subprocess.Popen(python_command(source), stdout=subprocess.PIPE, text=True) as owner:
        try:
            workdir, twin = owner.stdout.readline().split()
            until(lambda: sleepers(seconds))
            family = psutil.Process(owner.pid).children(recursive=True)
        finally:
            owner.kill()
    try:
        until(lambda: not sleepers(seconds) and not any(words(member) for member in family if member.pid != int(twin)))
        assert config.type == "bubblewrap" or not os.path.exists(workdir)
    finally:
        if forks:
            psutil.Process(int(twin)).kill()
