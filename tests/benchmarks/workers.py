"""Worker processes and Ray beside one process, on a reward that holds the interpreter's lock.

Run as a module, with the arguments of `one_run` as a JSON list, it makes one run and prints its figures.
"""

import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time
from statistics import median

import vfnb as vf
from tests.benchmarks import stub
from tests.serving.namespaces import ROOT, can_isolate, isolated

LOOPS = 1_000_000


def one_run(executor, episodes, loops, tool_turns, latency):
    from vfnb.support.processes import Channel

    def busy(reply, answer):
        total = 0
        for number in range(loops):
            total += number
        return reply == answer

    def add(a: int, b: int):
        """Add two numbers."""
        return a + b

    async def counted(channel, receive=Channel.receive):
        sizes.append(len(message := await receive(channel)))
        return message

    sizes, Channel.receive = [], counted
    rows = [{"prompt": f"What is {number} + 1?", "answer": str(number + 1)} for number in range(episodes)]
    env = vf.Env(rows, rewards=[busy], tools=[add] if tool_turns else [])
    place = {"in-process": None, "processes": vf.Processes(2), "ray": vf.Ray(workers=2)}[executor]
    with stub.running(tool_turns=tool_turns, latency=latency) as url, tempfile.TemporaryDirectory() as folder:
        model, options = vf.Model("stub", base_url=url), {"progress": False, "output_dir": folder}
        vf.wait(env.run(model, n=1, **options))  # The imports.
        began, cpu = time.time(), time.process_time()
        run = vf.wait(env.run(model, executor=place, concurrency=8 if loops else 64, **options))
        cpu = time.process_time() - cpu
        assert (run.summary().scored, run.summary().mean) == (episodes, 1)
        timings = [episode.traces[0].timing for episode in run]
        row = (run.path / "traces.jsonl").stat().st_size / episodes
    first, last = min(timing.start for timing in timings), max(timing.scoring.end for timing in timings)
    figures = {"rate": episodes / (last - first), "start": first - began, "cpu": 1000 * cpu / episodes}
    return figures | {"received": sum(sizes) / episodes / 1000, "row": row / 1000}


def measure(executor, episodes, loops, tool_turns=0, latency=0):
    command = ["-m", "tests.benchmarks.workers", json.dumps([executor, episodes, loops, tool_turns, latency])]
    if executor == "ray":
        with isolated(*command) as arguments:
            done = subprocess.run(**arguments, capture_output=True, text=True)
    else:
        done = subprocess.run([sys.executable, *command], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def race(bench):
    others = ["processes", "ray"] if importlib.util.find_spec("ray") and can_isolate() else ["processes"]
    if "ray" not in others:
        print("Ray is skipped: it needs the ray package and a network namespace")
    names = ["in-process", *others]
    # More rounds than in other parts, since a core's speed drifts by more than Ray's margin over its target.
    rounds = [{name: measure(name, 160, LOOPS) for name in names} for _ in range(5 * bench.rounds)]

    def medians(figure):
        return {name: median(found[name][figure] for found in rounds) for name in names}

    title = f"A CPU-heavy reward on 2 workers, after start-up, load average {os.getloadavg()[0]:.1f}"
    bench.show(title, medians("rate"), "a second")
    bench.show("Start-up", medians("start"), "s")
    for name in others:
        gains = [found[name]["rate"] / found["in-process"]["rate"] for found in rounds]
        spread = f"{median(gains):.2f}, from {min(gains):.2f} to {max(gains):.2f}"
        bench.judge(f"1.7 / the gain of {name} ({spread})", 1.7 / median(gains), 1)
    # A slow endpoint has every turn sent live as well.
    for title, *case in (("one turn", 3000, 0, 0, 0), ("9 turns of 0.25 s", 256, 0, 8, 0.25)):
        found = measure("processes", *case)
        cpu = {"processes": found["cpu"], "no executor": measure("in-process", *case)["cpu"]}
        bench.show(f"The driver's CPU per episode, {title}", cpu, "ms")
        bench.show("Its bytes", {name: found[name] for name in ("received", "row")}, "kB")


if __name__ == "__main__":
    print(json.dumps(one_run(*json.loads(sys.argv[1]))))
