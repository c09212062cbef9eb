"""Services beside the workspace, under bubblewrap."""

import asyncio
import secrets
import subprocess
from pathlib import Path

import psutil
import pytest

import vfnb as vf
from tests.support import calls_tools, python_command, soon, until
from vfnb.runtimes.deployment import ManagedDeployment

pytestmark = pytest.mark.usefixtures("bubblewrap")

LEDGER = """
import socket
server = socket.create_server(("127.0.0.1", 7000))
while True:
    with server.accept()[0] as client:
        if entry := client.recv(100):
            if entry == b"crash":
                raise SystemExit("the ledger broke")
            with open("entries", "ab") as file:
                file.write(entry)
            client.sendall(open("entries", "rb").read())
"""


def ledger(**settings):
    files = {"ledger.py": LEDGER, "entries": b""}
    return vf.Service(**{"command": "exec python3 -S ledger.py", "files": files, "ports": [7000]} | settings)


def send(entry, port=7000):
    return f"exec 3<>/dev/tcp/127.0.0.1/{port} && printf {entry} >&3 && cat <&3"


async def bash(command: str, runtime):
    result = await runtime.run(["bash", "-c", command], timeout=120)
    return result.stdout + result.stderr


def runs(*commands):
    return calls_tools(*[("bash", {"command": command}) for command in commands])


def deployment(**services):
    return ManagedDeployment(vf.RuntimeConfig(), services)


def marked(mark):
    return [it for it in psutil.process_iter(["cmdline"]) if (it.info["cmdline"] or [""])[0] == mark]


def sleeper(mark, **settings):
    return vf.Service(command=["bash", "-c", f"exec -a {mark} sleep 600"], **settings)


class Pay(vf.Task[vf.SandboxData]):
    def deployment_spec(self):
        return {"ledger": ledger()}

    async def solve(self, runtime):
        await bash(send("paid"), runtime)

    async def finalize_services(self, trace, targets):
        trace.info["entries"] = (await targets["ledger"].read("entries")).decode()
        trace.info["workspace_alive"] = await trace.deployment.workspace.alive()

    @vf.reward
    async def paid(self, trace, deployment):
        if "entries" in trace.info:
            assert not deployment.services
            return trace.info["entries"] == "paid"
        return await deployment.target("ledger").read("entries") == b"paid"


def pay(kind=Pay, *, agent=None, **data):
    return vf.Env([kind(vf.SandboxData(prompt="Pay.", **data))], tools=[bash], agent=agent)


@pytest.mark.parametrize("scoring", ["shared", "isolated"])
async def test_the_reward_reads_what_the_agent_did_to_a_service(scoring):
    env = pay(scoring=scoring)
    honest = await env.run(runs(send("paid", "$LEDGER_SERVICE_PORT")), progress=False)
    forged = await env.run(runs("ls; printf paid > entries"), progress=False)
    assert [run.episodes.reward[0] for run in (honest, forged)] == [1, 0]
    assert [message.text for message in forged[0].traces[0].messages if message.role == "tool"] == [""]
    assert honest[0].traces[0].info.get("workspace_alive") is {"shared": None, "isolated": False}[scoring]


@pytest.mark.slow
@pytest.mark.parametrize("scoring", ["shared", "isolated"])
async def test_validation_takes_the_same_path(scoring):
    class Wrong(Pay):
        async def solve(self, runtime):
            await bash(send("owed"), runtime)

    assert (await pay(scoring=scoring).validate()).ok
    assert not (await pay(Wrong, scoring=scoring).validate()).ok


@pytest.mark.slow
async def test_attempts_that_run_at_once_each_have_their_own_on_the_same_port():
    together = asyncio.Barrier(5)

    class Together(Pay):
        async def setup(self):
            await together.wait()

        async def finalize(self):
            await together.wait()

    run = await pay(Together).run(runs(send("paid")), rollouts=5, progress=False)
    assert run.episodes.reward.tolist() == [1] * 5


@pytest.mark.slow
@pytest.mark.parametrize("scoring", ["shared", "isolated"])
async def test_a_service_that_dies_during_the_attempt_leaves_it_unscored(scoring):
    class Fragile(Pay):
        async def finalize(self, deployment):
            await deployment._group._processes["ledger"].wait()

    class Expected(Fragile):
        def deployment_spec(self):
            return {"ledger": ledger(may_exit=True)}

    row = (await pay(Fragile, scoring=scoring).run(runs(send("crash")), progress=False)).episodes.iloc[0]
    assert row.status == "unscored"
    assert "'ledger': It exited with 1 during the attempt" in row.error
    assert "the ledger broke" in row.error
    assert (await pay(Expected, scoring=scoring).run(runs(send("crash")), progress=False)).episodes.reward[0] == 0


@pytest.mark.slow
async def test_only_declared_ports_cross_and_services_reach_each_other(tmp_path):
    (source := tmp_path / "note").write_text("copied")
    files = {"ledger.py": LEDGER.replace("7000", "7001")}
    hidden = ledger(files=files, ports=[], ready=["bash", "-c", send("x", 7001)], env={"WORD": "mine"})
    client = vf.Service(command="sleep 600", ready=["bash", "-c", send("hello")], files={"/data/note": source})
    boxes = deployment(ledger=ledger(), hidden=hidden, client=client)
    await boxes.start()
    try:
        await boxes.set_network(None)
        await boxes.workspace.kill_processes()
        assert await bash(send("!"), boxes.workspace) == "hello!"
        assert "refused" in await bash(send("x", 7001), boxes.workspace)
        assert [await bash("echo $WORD", box) for box in (boxes.workspace, boxes.target("hidden"))] == ["\n", "mine\n"]
        assert await boxes.target("client").read("/data/note") == b"copied"
        with pytest.raises(vf.ConfigError, match=r"no service 'legder'.*ledger"):
            boxes.target("legder")
    finally:
        await boxes.stop()


async def test_a_service_obeys_the_policy_after_setup():
    async def answer(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.0 200 OK\r\n\r\n")
        writer.close()

    async with await asyncio.start_server(answer, "127.0.0.1") as server:
        address = f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
        fetch = send(f"'GET http://{address}/ HTTP/1.0\\r\\n\\r\\n'", "${http_proxy##*:}")
        boxes = deployment(idle=vf.Service(command="sleep 600", runtime={"allow": [address]}))
        await boxes.start()
        try:
            assert " 200 " in await bash(fetch, boxes.target("idle"))
            # As a flow does with a sandbox from agent.provision.
            borrowed = ManagedDeployment.borrowing(boxes.workspace)
            await borrowed.set_network(vf.NetworkPolicy(allow=[]))
            await borrowed.stop()
            assert " 403 " in await bash(fetch, borrowed.target("idle"))
        finally:
            await boxes.stop()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("service", "complaint"),
    [
        ({"command": "seq 9999; echo no disk >&2; exit 3", "ports": [7000]}, r"(?s)with 3 before.*9999\nno disk$"),
        ({"command": "sleep 600 &", "ready": "false"}, "must stay in the foreground"),
        ({"command": ["no-such-program"], "ports": [7000]}, r"(?s)with 127 before.*no-such-program"),
        ({"command": "sleep 600", "ports": [7000], "ready_timeout": 0.1}, "nothing listens on 127.0.0.1:7000"),
        ({"command": "sleep 600", "ready": "sleep 600", "ready_timeout": 0.1}, "check did not end"),
        ({"command": "sleep 600", "files": {"/usr/x": ""}}, "/usr/x"),
    ],
)
async def test_a_failed_start_says_why_and_leaves_nothing(service, complaint):
    mark = secrets.token_hex(8)
    with pytest.raises(vf.SandboxError, match=complaint) as caught:
        await deployment(first=sleeper(mark), second=service).start()
    assert str(caught.value).startswith("The service 'second'")
    assert len(str(caught.value)) < 2200
    assert not marked(mark)


@pytest.mark.slow
async def test_a_service_that_cannot_start_fails_the_episode():
    class Broken(Pay):
        def deployment_spec(self):
            return {"ledger": ledger(command="echo bad config; exit 2")}

    row = (await pay(Broken).run(runs(), progress=False)).episodes.iloc[0]
    assert (row.status, row.stop_condition) == ("failed", "sandbox_error")
    assert "bad config" in row.error


async def test_a_cancel_while_it_waits_leaves_nothing():
    mark = secrets.token_hex(8)
    starting = asyncio.create_task(deployment(slow=sleeper(mark, ready="false", ready_timeout=600)).start())
    await soon(lambda: marked(mark))
    starting.cancel()
    with pytest.raises(asyncio.CancelledError):
        await starting
    await soon(lambda: not marked(mark))


@pytest.mark.slow
def test_nothing_outlives_a_killed_process():
    mark = secrets.token_hex(8)
    source = f"""
        import asyncio, vfnb as vf
        from vfnb.runtimes.deployment import ManagedDeployment
        service = vf.Service(command={sleeper(mark).command}, ready="false", ready_timeout=600)
        asyncio.run(ManagedDeployment(vf.RuntimeConfig(), dict(slow=service)).start())
    """
    with subprocess.Popen(python_command(source)) as host:
        try:
            until(lambda: marked(mark), 120)
        finally:
            host.kill()
    until(lambda: not marked(mark))


@pytest.mark.parametrize(
    ("spec", "complaint"),
    [
        ([ledger()], "must return a dict"),
        ({"a": ledger(), "b": ledger()}, "both take the port 7000"),
        ({"a-b": ledger(ports=[]), "a_b": ledger()}, "A_B_SERVICE_PORT"),
        ({"My ledger": ledger()}, "cannot name a service"),
        ({"a": {"command": "x", "port": 7000}}, "no setting 'port'"),
        ({"a": {"command": "x", "ports": [80]}}, "1024"),
        ({"a": {"command": []}}, "command"),
        ({"a": ledger(files={"x": Path("absent")})}, "absent is not a file"),
        ({"a": ledger(runtime="subprocess")}, "'a': Services need a runtime that isolates"),
    ],
)
def test_a_bad_spec_is_refused(spec, complaint):
    with pytest.raises(vf.ConfigError, match=complaint):
        ManagedDeployment(vf.RuntimeConfig(), spec).check(None)


async def test_a_runtime_that_does_not_isolate_is_refused_before_the_run():
    with pytest.raises(vf.ConfigError, match="Services need a runtime that isolates"):
        await pay(agent={"runtime": "subprocess"}).run(runs(), progress=False)
