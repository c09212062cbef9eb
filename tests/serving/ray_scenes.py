"""Runs on Ray, each printing what it saw as JSON. Start it only through `namespaces.isolated`."""

import asyncio
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import vfnb as vf
from tests.endpoint import Endpoint, solve, sums, tool_call
from tests.serving.scenes import hold_the_lock, is_alive, pid, workers_of
from tests.support import correct, python_command, rows_in, until
from vfnb.serving.pool import GRACE_SECONDS

KEY = "sk-for-this-test-only"
HOME = Path.home()
SECONDS = 180


def shell(command):
    return subprocess.run(command, shell=True, check=True, stdout=subprocess.PIPE, text=True).stdout


def rays_processes():
    """The PID namespace holds only what this script started."""
    numbers = (int(path.name) for path in Path("/proc").glob("[0-9]*"))
    return [number for number in numbers if number not in (1, os.getpid()) and is_alive(number)]


def files_with_key():
    return shell(f"grep -rlsF -D skip {KEY} {HOME} || true").split()


def has_failed(run):
    """Raises what ended it, if it has ended."""
    return run._scheduler.ended.is_set() and vf.wait(run)


def where():
    """Where."""
    return os.getpid()


def private_cluster():
    async def respond(body):
        if body["messages"][-1]["role"] == "user":
            return tool_call("where", "{}")
        waiting.add(int(body["messages"][-1]["content"]))
        while not go:
            await asyncio.sleep(0.01)
        return solve(body)

    waiting, go, seen = set(), [], {}
    endpoint = Endpoint(respond)
    os.environ["TEST_KEY"] = KEY
    model = vf.Model("m", base_url=endpoint.url, api_key_var="TEST_KEY", requests_per_minute=60_000)
    metrics = [pid, vf.metric(lambda reply: Path.home() == HOME, name="is_home")]
    env = vf.Env(sums(4), rewards=[correct], metrics=metrics, tools=[where])
    run = env.start(model, executor=vf.Ray(workers=2), rollouts=2, progress=False)
    until(
        lambda: (
            [episode.num_turns for episode in list(run._scheduler.in_flight.values())] == [1] * 8 or has_failed(run)
        ),
        SECONDS,
    )
    until(lambda: endpoint.in_flight == 8)
    seen["listening"] = [line.split()[3].rpartition(":")[0] for line in shell("ss -Hltn").splitlines()]
    seen["files_with_key"] = files_with_key()
    killed, asked = min(waiting), endpoint.requests
    os.kill(killed, signal.SIGKILL)
    until(lambda: endpoint.requests > asked, SECONDS)
    go.append(True)
    vf.wait(run)
    rows = rows_in(run.path / "traces.jsonl")
    until(lambda: not rays_processes())
    counters = [line.split() for line in Path("/proc/net/snmp").read_text().splitlines()[:2]]
    return seen | {
        "rows": sorted((row["task"]["data"]["idx"], row["rollout"], row["reward"]) for row in rows),
        "killed_finished_some": killed in workers_of(run),
        "is_home": bool(run.episodes.metric_is_home.all()),
        "notes": json.loads((run.path / "vfnb.json").read_text())["notes"],
        "sent_with_no_route": int(dict(zip(*counters, strict=True))["OutNoRoutes"]),
        "left": [path.name for path in HOME.glob("vfnb*")],
        "imported_ray": "ray" in sys.modules,
    }


def stopped_and_killed():
    source = """
        import os, pathlib, signal, vfnb as vf
        from tests.serving.scenes import hold_the_lock
        from tests.support import until
        here = pathlib.Path.cwd()
        env = vf.Env(["a"], rewards=[lambda reply: hold_the_lock(here)])
        run = env.start(vf.Model.from_function(lambda messages: "paid"), executor=vf.Ray(workers=1), progress=False)
        until(lambda: list(here.glob("held-*")) or run._scheduler.ended.is_set(), 180)
        run.stop()
        vf.wait(run)
        print(run[0].status, run[0].traces[0].last_reply, flush=True)
        os.kill(os.getpid(), signal.SIGKILL)
    """
    with subprocess.Popen(python_command(source), stdout=subprocess.PIPE, text=True) as parent:
        kept = parent.stdout.readline().split()
    held = int(next(HOME.glob("held-*")).name[5:])
    until(lambda: not is_alive(held) and len(rays_processes()) <= 1)  # The reward's own `sleep` is not Ray's to end.
    return {"kept": kept}


def frozen():
    limits = {"timeout": {"rollout": 2, "scoring": 2}}
    env = vf.Env(["a"], rewards={"one": lambda reply: hold_the_lock(HOME) or 1}, agent=limits)
    run = vf.wait(env.run(vf.Model.from_function(lambda messages: "b"), executor=vf.Ray(workers=1), progress=False))
    return {"reward": run[0].reward, "died": "A worker died" in (run.path / "vfnb.json").read_text()}


def two_nodes():
    other = subprocess.Popen(["unshare", "--net", "sleep", "600"])
    until(lambda: os.readlink(f"/proc/{other.pid}/ns/net") != os.readlink("/proc/self/ns/net"))
    there = f"nsenter --target {other.pid} --net"
    shell(f"ip link add near type veth peer name far netns {other.pid}")
    shell("ip address add 10.99.0.1/24 dev near && ip link set near up")
    shell(f"{there} sh -c 'ip link set lo up && ip address add 10.99.0.2/24 dev far && ip link set far up'")
    os.environ |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "a-token-for-this-test", "RAY_worker_niceness": "0"}
    start = f"{sys.executable} -m ray.scripts.scripts start --num-cpus 1 --object-store-memory 80000000"
    start += " --include-log-monitor false"
    quiet = f">> {HOME}/start.log 2>&1 || {{ cat {HOME}/start.log >&2; false; }}"
    shell(f"{start} --head --node-ip-address 10.99.0.1 --port 6379 --include-dashboard false --no-monitor {quiet}")
    shell(f"{there} {start} --address 10.99.0.1:6379 --node-ip-address 10.99.0.2 {quiet}")

    def interface(reply):
        return "far" in dict(map(reversed, socket.if_nameindex()))

    def reply(messages):
        return str(sum(int(word) for word in messages[-1].text.strip("?").split() if word.isdigit()))

    async def patient(reply, answer):
        """Each node's worker waits for the other's, so that both are seen however slowly one starts."""
        (HOME / f"seen-{interface(reply)}").touch()
        await asyncio.sleep(0 if len(list(HOME.glob("seen-*"))) == 2 else 1)
        return reply == answer

    env, seen = vf.Env(sums(200), rewards=[patient], metrics=[interface]), {}
    for way, address in (("by_address", "10.99.0.1:6379"), ("joined", None)):
        if way == "joined":
            import ray

            ray.init("10.99.0.1:6379", logging_level="ERROR")
        for mark in HOME.glob("seen-*"):
            mark.unlink()
        run = vf.wait(env.run(vf.Model.from_function(reply), executor=vf.Ray(address), concurrency=2, progress=False))
        seen[way] = [run.summary().scored, run.summary().mean, sorted(set(run.episodes.metric_interface))]
    for address in ("10.99.0.1:6379", None):
        try:
            vf.wait(env.run(vf.Model.from_function(reply), executor=vf.Ray(address, options={"no_such": 1})))
        except vf.ConfigError as error:
            seen.setdefault("refused", []).append(str(error).partition(":")[0])
    env = vf.Env(["1"], rewards=[lambda reply: hold_the_lock(HOME)])
    run = env.start(vf.Model.from_function(reply), executor=vf.Ray(workers=1), progress=False)
    until(lambda: list(HOME.glob("held-*")) or has_failed(run), SECONDS)
    began = time.monotonic()
    run.stop()
    seen["stopped"] = [run[0].status, time.monotonic() - began < GRACE_SECONDS - 1]
    until(lambda: ray.available_resources().get("CPU") == 2)
    return seen


if __name__ == "__main__":
    assert len(shell("ip -oneline link show up").splitlines()) == 1, "this is not a loopback-only namespace"
    print(json.dumps(globals()[sys.argv[1]]()))
