"""What every runtime does."""

import asyncio
import os
import tracemalloc

import pytest

from tests.runtimes.parts import SERVE, config_for, fetch, mark, sh, site, sleepers
from tests.support import soon
from vfnb.records.errors import ConfigError, SandboxError
from vfnb.runtimes.process import ProgramResult


@pytest.fixture(
    params=[
        "subprocess",
        "bubblewrap",
        *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("own class", "docker")),
    ]
)
def config(request):
    return config_for(request.param, max_output=2_000_000)


@pytest.fixture
async def runtime(config):
    async with config.make() as started:
        yield started


async def line_from(process):
    line = b""
    while not line.endswith(b"\n"):
        line += await anext(process.stdout)
    return line


async def until_true(runtime, condition):
    assert (await sh(runtime, f"until {condition}; do sleep 0.01; done", timeout=60)).exit_code == 0


async def test_a_command_gives_its_code_and_both_streams(runtime):
    assert await sh(runtime, "echo out; echo err >&2; exit 3") == ProgramResult(3, "out\n", "err\n")
    assert (await sh(runtime, "kill -9 $$")).exit_code == 137
    assert (await sh(runtime, r"printf 'a\377'")).stdout == "a\ufffd"
    assert (await sh(runtime, "pwd")).stdout.strip() == runtime.workdir
    missing = await runtime.run(["no-such-program"])
    assert missing.exit_code == 127 and "no-such-program" in missing.stderr


async def test_words_and_variables_arrive_as_they_are(runtime):
    odd = "a b\n'c' \"d\" $HOME `x` \\ é\n"
    runtime.env.update(KEPT="1", OVER="1")
    result = await runtime.run(["sh", "-c", 'printf %s "$KEPT$OVER$ODD$1"', "sh", odd], {"OVER": "2", "ODD": odd})
    assert result.stdout == f"12{odd}{odd}"


async def test_keys_of_this_process_are_not_passed_on(config, monkeypatch):
    for name in ("SOME_API_KEY", "HF_TOKEN", "AWS_SECRET_ACCESS_KEY", "PGPASSWORD"):
        monkeypatch.setenv(name, "hush-hush")
    monkeypatch.setenv("PIP_INDEX_URL", "https://me:hush-hush@index.invalid/simple")
    async with config.make() as runtime:
        shown = (await runtime.run(["env"])).stdout
    assert "PATH=" in shown and "hush-hush" not in shown


async def test_input_larger_than_a_pipe_is_passed_or_dropped(runtime):
    text = "0123456789" * 100_000
    assert (await runtime.run(["cat"], stdin=text)).stdout == text
    assert await runtime.run(["true"], stdin=text) == ProgramResult(0)
    assert await runtime.run(["cat"]) == ProgramResult(0)


async def test_an_endless_loop_ends_at_its_timeout(runtime):
    result = await sh(runtime, "while :; do :; done", timeout=0.05)
    assert (result.timed_out, result.exit_code) == (True, 137)
    assert await runtime.alive()


async def test_endless_output_ends_at_its_limit(runtime):
    result = await runtime.run(["yes"])
    assert (result.truncated, result.timed_out, result.exit_code) == (True, False, 137)
    assert 2_000_000 < len(result.stdout) < 2_000_100


async def test_keeping_less_output_does_not_end_the_command(runtime):
    result = await sh(runtime, "echo first; seq 20000; echo last", max_output=12)
    assert (result.exit_code, result.truncated) == (0, True)
    assert result.stdout.startswith("first\n\n[... 108893 bytes left out") and result.stdout.endswith("\nlast\n")


async def test_commands_at_once_each_get_their_own_result(runtime):
    results = await asyncio.gather(*(sh(runtime, f"echo {n}; exit {n}") for n in range(12)))
    assert results == [ProgramResult(n, f"{n}\n") for n in range(12)]


async def test_files_go_in_and_out(runtime):
    data = os.urandom(600_000)
    await runtime.write("new folder/-data", data)
    assert await runtime.read(f"{runtime.workdir}/new folder/-data", max_bytes=600_000) == data
    await runtime.write("new folder/-data", "é")
    assert (await sh(runtime, "cat 'new folder/-data'")).stdout == "é"
    with pytest.raises(OSError, match="larger than 1 bytes"):
        await runtime.read("new folder/-data", max_bytes=1)
    with pytest.raises(FileNotFoundError):
        await runtime.read("absent")


async def test_what_is_no_regular_file_is_an_error_and_not_a_hang(runtime):
    await sh(runtime, "mkfifo fifo; mkdir folder; ln -s /dev/zero endless")
    for name in ("fifo", "folder", "endless"):
        with pytest.raises(OSError, match="regular file"):
            await runtime.read(name)
        with pytest.raises(OSError, match=name):
            await runtime.write(name, "x")


async def test_a_process_streams_both_ways(runtime):
    process = await runtime.exec(["cat"])
    await process.write(b"ping\n")
    assert await line_from(process) == b"ping\n"
    assert await process.poll() is None
    await process.terminate()
    assert await process.wait() == await process.poll() == 143


async def test_background_work_lasts_until_processes_are_killed(runtime):
    server = await runtime.run_background(["sh", "-c", "echo up >&2; exec sleep 600"], log="logs/server")
    left = await sh(runtime, "(until [ -e go ]; do sleep 0.01; done; echo late; : > went; exec sleep 600) & echo $!")
    await runtime.write("go", "")
    await until_true(runtime, "[ -e went ] && [ -s logs/server ]")
    await runtime.kill_processes()
    assert await server.wait() == 137
    await until_true(runtime, f"! grep -qs '^State:.[^Z]' /proc/{int(left.stdout)}/status")
    assert await runtime.read("logs/server") == b"up\n"


async def test_a_cancelled_command_is_killed(runtime):
    running = asyncio.create_task(sh(runtime, "echo $$ > pid; exec sleep 600"))
    await until_true(runtime, "[ -s pid ]")
    running.cancel()
    await until_true(runtime, "! kill -0 $(cat pid)")
    assert running.cancelled()


async def test_a_server_of_ours_can_be_reached_inside(runtime):
    with site() as server:
        url = await runtime.host_url(f"{server.url}/v1?x=1")
        await runtime.set_network()
        await runtime.kill_processes()
        assert await fetch(runtime, url) == "hello"
    assert server.seen[0][0] == "/v1?x=1"


async def test_a_server_inside_can_be_reached_from_here(runtime):
    port = int(await line_from(await runtime.exec(["python3", "-S", "-c", SERVE])))
    reader, writer = await asyncio.open_connection("127.0.0.1", await runtime.expose(port))
    writer.write(b"abc" * 50_000)
    writer.write_eof()
    assert await reader.read() == b"ABC" * 50_000
    writer.close()


async def test_a_script_without_dependencies_needs_no_uv(runtime):
    script = "# /// script\n# dependencies = []\n# ///\nimport sys; print(sys.argv[1:])"
    assert (await runtime.run_uv_script(script, ["a b"])).stdout == "['a b']\n"


async def test_stop_from_another_task_fails_what_runs_and_leaves_nothing(config):
    runtime, seconds = config.make(), mark()
    await runtime.start()
    running = asyncio.create_task(sh(runtime, f"sleep {seconds} & : > ready; wait"))
    await until_true(runtime, "[ -e ready ]")
    first, second = asyncio.create_task(runtime.stop()), asyncio.create_task(runtime.stop())
    await asyncio.sleep(0)
    first.cancel()
    await second
    for call in (running, runtime.run(["true"]), runtime.read("ready"), runtime.start()):
        with pytest.raises(SandboxError, match="stopped"):
            await call
    assert not await runtime.alive()
    assert runtime.isolates or not os.path.exists(runtime.workdir)
    await soon(lambda: not sleepers(seconds))


async def test_bad_commands_are_explained(runtime):
    for argv, env, complaint in [
        ("ls -l", None, "list of words"),
        ([], None, "list of words"),
        (["echo", 1], None, "must be text"),
        (["echo", "a\0"], None, "null byte"),
        (["true"], {"A=B": "1"}, "variable's name"),
        (["true"], {"A": 1}, "A must be text"),
    ]:
        with pytest.raises(ConfigError, match=complaint):
            await runtime.run(argv, env)


async def test_input_for_a_command_that_has_ended_is_not_kept():
    async with config_for("subprocess").make() as runtime:
        process = await runtime.exec(["true"])
        await process.wait()
        tracemalloc.start()
        try:
            for _ in range(20):
                await process.write(bytes(1_000_000))
            assert tracemalloc.get_traced_memory()[0] < 5_000_000
        finally:
            tracemalloc.stop()
