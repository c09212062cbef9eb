"""vfnb beside the floor, the baseline and its peers: `python -m tests.benchmarks [PART ...]`.

Contestants take turns, and each figure is the median of its rounds. Exits with 1 if a target is missed.
"""

import argparse
import json
import os
import platform
import resource
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from tests.benchmarks import explorer, humaneval, importing, rivals, stub, workers
from tests.benchmarks.clients import Timer
from tests.kernel import Kernel

HEAVY = ("pandas", "matplotlib", "ipywidgets", "openai")


class Bench:
    def __init__(self, folder, rounds, with_peers):
        self.folder, self.rounds, self.with_peers = folder, rounds, with_peers
        self.missed = []

    def measure(self, name, **options):
        command = [sys.executable, Path(__file__).with_name("clients.py"), name, json.dumps(options)]
        done = subprocess.run(command, cwd=self.folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def race(self, names, figure, **options):
        rounds = [{name: self.measure(name, **options)[figure] for name in names} for _ in range(self.rounds)]
        return {name: median(found[name] for found in rounds) for name in names}

    def judge(self, label, value, target):
        self.missed += [label] * (value > target)
        print(f"  {label}: {value:.2f} (target {target}){'  MISSED' if value > target else ''}", flush=True)

    def show(self, title, figures, unit):
        print(f"{title}\n  " + ", ".join(f"{name} {value:,.2f} {unit}" for name, value in figures.items()), flush=True)

    def cost_per_episode(self, title, episodes, tool_turns, target):
        with stub.running(tool_turns=tool_turns) as url:
            tools = tool_turns > 0
            cpu = self.race(
                ("floor", "baseline", "vfnb"), "cpu", url=url, episodes=episodes, concurrency=64, tools=tools
            )
            cpu = {name: seconds / episodes for name, seconds in cpu.items()}
            if self.with_peers and rivals.INSPECT:
                cpu["inspect-ai"] = rivals.cpu_per_episode(rivals.inspect, url, episodes // 10, tools)
            if self.with_peers and rivals.VERIFIERS:
                cpu["verifiers"] = rivals.cpu_per_episode(rivals.verifiers, url, 8, tools)
        self.show(title, {name: 1000 * seconds for name, seconds in cpu.items()}, "ms")
        self.judge("vfnb / baseline", cpu["vfnb"] / cpu["baseline"], target)

    def w1(self):
        self.cost_per_episode("W1: CPU per episode, one turn", 5000, 0, 0.5)

    def w2(self):
        self.cost_per_episode("W2: CPU per episode, 8 tool turns and an answer", 640, 8, 0.33)

    def w3(self):
        with stub.running(latency=1) as url:
            wall = self.race(("floor", "baseline", "vfnb"), "wall", url=url, episodes=3000, concurrency=1000)
        self.show("W3: wall time of 3,000 episodes, 1 s latency, concurrency 1,000", wall, "s")
        self.judge("vfnb / floor", wall["vfnb"] / wall["floor"], 1.25)

    def sweep(self):
        with stub.running(latency=0.1) as url:
            rates = {
                f"at {width}": 20
                * width
                / self.measure("vfnb", url=url, episodes=20 * width, concurrency=width)["wall"]
                for width in (16, 128, 512)
            }
        self.show("Throughput by concurrency, 100 ms latency", rates, "a second")
        low, middle, high = rates.values()
        self.judge("worst step, narrower / wider", max(low / middle, middle / high), 1)

    def widget(self):
        kernel = Kernel(self.folder)

        def run(url, episodes, progress):
            cell = f"print((await measure_loop(vfnb, {url!r}, {episodes}, 64, progress={progress})))"
            output = kernel.run(cell)
            sizes = [
                len(json.dumps(content))
                for kind in ("comm_msg", "update_display_data")
                for content in output.of_type(kind)
            ]
            figures = json.loads(output.stdout.replace("'", '"'))
            return 1000 * figures["cpu"] / episodes, sum(sizes) / figures["wall"] / 1000

        try:
            with stub.running() as url:
                kernel.run("from tests.benchmarks.clients import measure_loop, vfnb")
                # Which goes first alternates, so that a drift in the machine's speed favours neither.
                orders = [(False, True), (True, False)] * 2 * self.rounds
                rounds = [{shown: run(url, 3000, shown) for shown in order} for order in orders]
                pairs = [(found[False], found[True]) for found in rounds]
                _, long_traffic = run(url, 30_000, True)
        finally:
            kernel.close()
        cpu = {"off": median(off[0] for off, _ in pairs), "on": median(on[0] for _, on in pairs)}
        self.show("The live widget in a kernel: CPU per episode", cpu, "ms")
        self.judge("on / off", median(on[0] / off[0] for off, on in pairs), 1.1)
        traffic = {"3,000 episodes": median(on[1] for _, on in pairs), "30,000": long_traffic}
        self.show("Its traffic", traffic, "kB a second")
        self.judge("long run / short run", long_traffic / traffic["3,000 episodes"], 1.1)

    def replay(self):
        with stub.running() as url:
            run = {"url": url, "episodes": 5000}
            pairs = [
                (self.measure("vfnb", **run, concurrency=64), self.measure("replay", **run)) for _ in range(self.rounds)
            ]
        cpu = {
            "W1": median(one["cpu"] for one, _ in pairs) / 5,
            "replay": median(other["cpu"] for _, other in pairs) / 5,
        }
        self.show("Replay: CPU per episode", cpu, "ms")
        self.judge("replay / W1", cpu["replay"] / cpu["W1"], 0.5)

    def scale(self):
        with stub.running() as url:
            before, large = (self.measure("scale", url=url, episodes=episodes) for episodes in (20_000, 200_000))
            after = self.measure("scale", url=url, episodes=20_001)
        small = (before["wall"] + after["wall"]) / 2
        self.show("A run and then summary(): wall time", {"20,000 episodes": small, "200,000": large["wall"]}, "s")
        self.judge("200,000 / 20,000", large["wall"] / small, 11)
        self.judge("peak MB at 200,000", large["megabytes"], 500)

    def explorer(self):
        explorer.race(self)

    def transcripts(self):
        importing.race(self)

    def reading(self):
        with stub.running() as url, tempfile.TemporaryDirectory() as folder:
            self.measure("vfnb", url=url, episodes=20_000, concurrency=64, output_dir=folder)
            path = max(Path(folder).iterdir(), key=lambda run: (run / "traces.jsonl").stat().st_size)
            rounds = [self.measure("reading", path=str(path)) for _ in range(self.rounds)]
        wall = {name: median(found[name] for found in rounds) for name in rounds[0]}
        self.show("open_run(p).episodes on 20,000 episodes, beside one pass of each JSON parser", wall, "s")
        self.judge("frame / the faster pass", wall["frame"] / min(wall["from_json"], wall["json"]), 3)

    def rows(self):
        sizes = {}
        for turns in (100, 200):
            with stub.running(tool_turns=turns - 1) as url:
                sizes[f"{turns} turns"] = self.measure("row", url=url)["bytes"] / 1000
        self.show("A saved row", sizes, "kB")
        self.judge("200 turns / 100 turns", sizes["200 turns"] / sizes["100 turns"], 2.05)

    def imports(self):
        ours = "import sys, vfnb as vf; vf.Env([{'prompt': 'q', 'answer': '1'}], rewards=[vf.graders.exact])"
        commands = {"vfnb": [sys.executable, "-c", f"{ours}; assert not set({HEAVY}) & set(sys.modules)"]}
        if rivals.VERIFIERS:
            # Its import is lazy, as ours is, so the names that the smallest taskset needs are asked for.
            commands["verifiers"] = [rivals.VERIFIERS, "-c", "from verifiers.v1 import Task, Taskset, reward"]
        rounds = [{name: _wall_time(command) for name, command in commands.items()} for _ in range(1 + 2 * self.rounds)]
        wall = {name: median(found[name] for found in rounds[1:]) for name in commands}
        self.show(f"Start Python, import, and (vfnb) build an Env; none of {', '.join(HEAVY)} loaded", wall, "s")
        if rivals.VERIFIERS:
            self.judge("vfnb / verifiers", wall["vfnb"] / wall["verifiers"], 0.4)

    def workers(self):
        workers.race(self)

    def humaneval(self):
        if reason := humaneval.missing():
            print(f"HumanEval is skipped: {reason}")
            return
        rounds = humaneval.race(self.folder, 2 * self.rounds)
        wall = {name: median(found[name] for found in rounds) for name in rounds[0]}
        title = f"HumanEval's 164 solutions, {humaneval.WIDTH} at once, load average {os.getloadavg()[0]:.1f}"
        self.show(title, wall, "s")
        self.judge("vfnb / bare", median(found["vfnb"] / found["bare"] for found in rounds), 1.5)


def _wall_time(command):
    with Timer() as timer:
        subprocess.run(command, check=True)
    return timer.wall


PARTS = (
    "w1",
    "w2",
    "w3",
    "sweep",
    "widget",
    "replay",
    "reading",
    "scale",
    "explorer",
    "transcripts",
    "rows",
    "imports",
    "humaneval",
    "workers",
)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; default: all")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument(
        "--prepare-verifiers", action="store_true", help="let it install its harness's packages, and exit"
    )
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(unknown)}")
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ["no_proxy"] = "127.0.0.1"
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 4096), hard))
    if options.prepare_verifiers:
        with stub.running() as url:
            rivals.verifiers(url, 1, tools=True, install=True)
        return 0
    print(f"Python {platform.python_version()} on {platform.system()} {platform.machine()}, {os.cpu_count()} cores")
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(folder, options.rounds, not options.no_peers)
        for part in options.parts or PARTS:
            getattr(bench, part)()
    return int(bool(bench.missed))


if __name__ == "__main__":
    sys.exit(main())
