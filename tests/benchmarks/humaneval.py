"""HumanEval through `env.run` under bubblewrap, beside the same programs as bare subprocesses.

Two more contestants run the bare programs through `runtime.run`, to show what a sandbox and a command in it cost.
"""

import asyncio
import itertools
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import vfnb as vf
from tests.shared import SHARED
from vfnb.runtimes.backends import bubblewrap
from vfnb.scoring.code import WIDTH

DATA = SHARED / "data/humaneval/HumanEval.jsonl.gz"


def missing():
    return bubblewrap.problem() if DATA.exists() else f"{DATA} is not there"


def race(folder, rounds):
    """Wall seconds for each, by round. All use the Python that the sandbox has."""
    env = vf.load("humaneval", path=DATA)
    problems = list(vf.Taskset.from_file(DATA, prompt="prompt"))
    replies = {task.data.prompt_text: task["answer"] for task in env.tasks}
    model = vf.Model.from_function(lambda messages: replies[messages[-1].text])
    python = shutil.which("python3", path=bubblewrap._SYSTEM_PATH) or shutil.which("python3")

    def program(task):
        return f"{task.prompt}{task.canonical_solution}\n{task.test}\ncheck({task.entry_point})\n"

    def one(task):
        file = Path(folder, f"program_{task.data.idx}.py")
        file.write_text(program(task))
        return subprocess.run([python, file], capture_output=True, env={}).returncode == 0

    def bare():
        with ThreadPoolExecutor(WIDTH) as pool:
            return sum(pool.map(one, problems))

    def vfnb():
        return vf.wait(env.run(model, output_dir=folder, progress=False)).summary().mean * len(problems)

    async def in_sandboxes(size):
        waiting, codes = iter(problems), []

        async def work():
            for first in waiting:
                async with vf.RuntimeConfig(type="bubblewrap").make() as runtime:
                    for task in itertools.chain([first], itertools.islice(waiting, size - 1)):
                        await runtime.write("main.py", program(task))
                        codes.append((await runtime.run([python, "main.py"])).exit_code)

        await asyncio.gather(*(work() for _ in range(WIDTH)))
        return codes.count(0)

    def timed(contestant):
        began = time.perf_counter()
        assert contestant() == 164
        return time.perf_counter() - began

    vf.wait(env.run(model, n=2, output_dir=folder, progress=False))  # Imports are not timed.
    contestants = {
        "bare": bare,
        "vfnb": vfnb,
        "a sandbox each": lambda: asyncio.run(in_sandboxes(1)),
        "sandboxes kept": lambda: asyncio.run(in_sandboxes(len(problems))),
    }
    orders = [list(contestants), list(reversed(contestants))] * rounds
    return [{name: timed(contestants[name]) for name in order} for order in orders[:rounds]]
