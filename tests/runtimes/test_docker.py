"""The docker backend's command lines, against a stand-in for the docker command. This shows nothing of an engine."""

import asyncio
import json
import os

import pytest

from tests.runtimes.parts import SERVE, fetch, mark, sh, site, sleepers
from tests.support import soon
from vfnb.records.errors import ConfigError, SandboxError
from vfnb.runtimes.config import RuntimeConfig
from vfnb.runtimes.process import ProgramResult

# It runs commands on this machine, so it only records the one that kills every process in the container.
FAKE = r"""#!/bin/sh
here=${0%/*}
printf '%s\0' "$@" "--end--" >> "$here/calls"
case "$1 $*" in
    info*) cat "$here/info" ;;
    run*missing-image*) echo "pull access denied" >&2; exit 125 ;;
    run*) echo "$here"; exec cat > /dev/null ;;
    inspect*Running*) [ -e "$here/dead" ] && echo false || echo true ;;
    inspect*) [ -e "$here/offline" ] && echo '{}' || echo '{"bridge": {}}' ;;
    network*) [ -e "$here/stuck" ] || : > "$here/offline" ;;
    exec*" -1 "* | "exec exec "*"--user=0 "*" sh") ;;
    exec*)
        folder=$here
        while [ "$1" != sh ]; do case $1 in --workdir=*) folder=${1#*=} ;; esac; shift; done
        cd "$folder" || exit 126
        exec "$@" ;;
esac
"""
DOCKER = {"MemoryLimit": True, "PidsLimit": True, "CpuCfsQuota": True, "Driver": "overlay2"}
PODMAN = {"host": {"cgroupControllers": ["memory", "pids"]}}


@pytest.fixture
def engine(tmp_path, monkeypatch):
    (tmp_path / "docker").write_text(FAKE)
    (tmp_path / "docker").chmod(0o755)
    (tmp_path / "info").write_text(json.dumps(DOCKER))
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    return tmp_path


def calls(engine, verb):
    made = [call.split("\0")[:-1] for call in (engine / "calls").read_text().split("--end--\0")]
    return [call[1:] for call in made if call[:1] == [verb]]


def container(**settings):
    return RuntimeConfig(type="docker", **settings).make()


async def test_settings_become_options_and_the_container_is_removed(engine):
    (engine / "info").write_text(json.dumps(DOCKER | {"Driver": "zfs"}))
    (engine / "a,b").mkdir()
    settings = {"cpu": 1.5, "memory": 1, "disk": 2, "gpu": 2, "max_processes": 64, "user": "agent"}
    async with container(image="python:3", mounts=[f"{engine}/a,b:/data"], **settings) as runtime:
        await runtime.run(["true"])
    assert calls(engine, "run")[0][:-1] == [
        *["--rm", "--interactive", "--no-healthcheck", f"--name={runtime.name}", "--entrypoint=sh", "--network=bridge"],
        *["--log-driver=none", "--security-opt=no-new-privileges", "--cap-drop=NET_RAW", "--memory=1073741824"],
        *["--memory-swap=1073741824", "--pids-limit=64", "--cpus=1.5", "--gpus=2", "--storage-opt=size=2147483648"],
        *[f'--mount=type=bind,"source={engine}/a,b",target=/data,readonly', "python:3", "-c"],
    ]
    assert calls(engine, "exec")[-1][:4] == ["--workdir=/", "--interactive", "--user=agent", runtime.name]
    assert calls(engine, "rm") == [["--force", "--volumes", runtime.name]]


async def test_variables_arrive_whole_and_on_no_command_line(engine):
    value = "hush 'a'\n\"b\" $HOME \\\n"
    async with container() as runtime:
        result = await sh(runtime, 'printf %s "$TOKEN"; cat', env={"TOKEN": value}, stdin="input")
    assert result == ProgramResult(0, f"{value}input")
    assert "hush" not in (engine / "calls").read_text()


async def test_a_command_that_removes_the_workdir_does_not_end_the_sandbox(engine):
    async with container(workdir=f"{engine}/work") as runtime:
        assert (await sh(runtime, 'rmdir "$PWD"')).exit_code == 0
        assert await sh(runtime, "pwd") == ProgramResult(0, f"{engine}/work\n")
        await sh(runtime, 'rmdir "$PWD"; touch "$PWD"')
        with pytest.raises(SandboxError, match="ran no command"):
            await sh(runtime, "pwd")


async def test_a_share_of_a_core_has_no_more_places_than_docker_takes(engine):
    async with container(cpu=1 / 3):
        assert "--cpus=0.333333333" in calls(engine, "run")[0]


async def test_a_timeout_kills_in_the_container(engine):
    seconds = mark()
    async with container() as runtime:
        assert (await sh(runtime, f"sleep {seconds} & wait", timeout=0.1)).timed_out
        await soon(lambda: not sleepers(seconds))
        assert calls(engine, "exec")[-1][-2] == "KILL"
        await runtime.kill_processes()
    assert calls(engine, "exec")[-1][:2] == ["--workdir=/", "--user=0"] and "-- -1" in calls(engine, "exec")[-1][-2]


async def test_a_dead_container_is_an_error_and_not_an_exit_code(engine):
    async with container() as runtime:
        assert (await sh(runtime, "exit 1")).exit_code == 1
        with pytest.raises(SandboxError, match="container has ended"):
            await sh(runtime, ": > dead; exit 1")


async def test_the_network_is_cut_and_that_is_checked(engine):
    async with container() as runtime:
        (engine / "stuck").touch()
        with pytest.raises(SandboxError, match="still on the network bridge"):
            await runtime.set_network()
        (engine / "stuck").unlink()
        await runtime.set_network()
    assert calls(engine, "network")[-1] == ["disconnect", "--force", "bridge", runtime.name]


@pytest.mark.slow
async def test_relays_carry_the_proxy_and_both_kinds_of_tunnel(engine):
    with site() as allowed, site("ours") as ours:
        async with container(allow=[f"127.0.0.1:{allowed.port}"]) as runtime:
            await runtime.set_network()
            assert await fetch(runtime, allowed.url, no_proxy="", NO_PROXY="") == "hello"
            assert await fetch(runtime, ours.url, no_proxy="", NO_PROXY="") == "403"
            url = await runtime.host_url(ours.url)
            assert url != ours.url and await fetch(runtime, url) == "ours"
            server = await runtime.exec(["python3", "-S", "-c", SERVE])
            port = await runtime.expose(int(await anext(server.stdout)))
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
            writer.write(b"abc")
            writer.write_eof()
            assert await reader.read() == b"ABC"
            writer.close()


async def test_a_container_that_does_not_start_says_why(engine):
    with pytest.raises(SandboxError, match="pull access denied"):
        await container(image="missing-image").start()


async def test_podman_is_kept_from_passing_on_proxy_variables_and_from_reading_keys_in_the_input(engine):
    (engine / "info").write_text(json.dumps(PODMAN))
    async with container() as runtime:
        await runtime.run(["true"])
    assert "--http-proxy=false" in calls(engine, "run")[0]
    assert "--detach-keys=" in calls(engine, "exec")[-1]


@pytest.mark.parametrize(
    ("info", "settings", "complaint"),
    [
        (DOCKER, {"disk": 1}, "cannot enforce disk"),
        (DOCKER | {"MemoryLimit": False}, {}, "cannot enforce memory"),
        (PODMAN, {"cpu": 1}, "cannot enforce cpu"),
        (DOCKER, {"gpu": "H100"}, "GPU by model"),
        (DOCKER, {"image": "--privileged"}, "not an image"),
    ],
)
def test_what_the_engine_cannot_enforce_is_refused(engine, info, settings, complaint):
    (engine / "info").write_text(json.dumps(info))
    with pytest.raises(ConfigError, match=complaint):
        container(**settings)


def test_docker_is_the_default_where_bubblewrap_is_missing(engine, monkeypatch):
    monkeypatch.setattr("vfnb.runtimes.backends.bubblewrap._program", lambda: None)
    assert RuntimeConfig().make().type == "docker"
