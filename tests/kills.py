"""Kills runs at random moments, resumes them to their end, and checks what that lost.

`python -m tests.kills` makes 200 kills over every kind of run, and prints the age of the oldest reply that any lost.
"""

import asyncio
import contextlib
import itertools
import math
import os
import random
import re
import signal
import subprocess
import tempfile
import time
from collections import Counter
from pathlib import Path

import vfnb as vf
from tests.endpoint import Endpoint, completion
from tests.support import python_command, rows_in

TASKS = {"single-turn": 600, "30-turn": 16, "multi-agent": 64}
CALLS = {"single-turn": 2, "30-turn": 31, "multi-agent": 10}
ROLLOUTS = 2
PRICE = 0.25

SCRIPT = """
import asyncio, vfnb as vf
kind, url, folder, tasks, workers = {arguments!r}
model = vf.Model("m", base_url=url)
judge = vf.Judge(vf.Model("judge", base_url=url), "Is this good? {{reply}}")

def look(state):
    "Look."
    state.looks = state.get("looks", 0) + 1
    return state.looks

def looked(state):
    return state.get("looks", 0)

async def debate(task, agents):
    async def converse():
        async with agents.a.interaction(task) as a, agents.b.interaction() as b:
            said = await a.turn()
            for _ in range(2):
                said = await a.turn((await b.turn(said.last_reply)).last_reply)
    await asyncio.gather(converse(), agents.a.run(task), agents.a.run(task))

parts = {{
    "single-turn": dict(rewards=[judge]),
    "30-turn": dict(tools=[look], rewards=[looked]),
    "multi-agent": dict(flow=vf.Flow.from_function(debate, a={{}}, b={{"trainable": False}}), rewards=[judge]),
}}
env = vf.Env([f"task {{number}}" for number in range(tasks)], **parts[kind])
executor = vf.Processes(2) if workers else None
place = dict(name="a", output_dir=folder, resume=True)
vf.wait(env.run(model, rollouts=2, concurrency=16, progress=False, executor=executor, **place))
"""


def kill_until_done(kind, folder, seed, *, workers, most_kills, tasks=None):
    """Returns how many kills there were, and the age at its kill of the oldest reply that was lost."""
    chance, served, kills, tasks = random.Random(seed), [], [], tasks or TASKS[kind]

    async def respond(body):
        await asyncio.sleep(chance.uniform(0.01, 0.06))
        served.append(time.monotonic())
        # Every reply is unlike any other, so that the rows show which were kept.
        text, usage = f"reply{len(served) - 1}.", {"prompt_tokens": 10, "completion_tokens": 5, "cost": PRICE}
        if body.get("tools") and sum(message["role"] == "tool" for message in body["messages"]) < 30:
            call = {"id": text, "type": "function", "function": {"name": "look", "arguments": "{}"}}
            return completion(text, tool_calls=[call], finish="tool_calls", usage=usage)
        return completion(f"{text}\nGRADE: C" if body["model"] == "judge" else text, usage=usage)

    with contextlib.closing(Endpoint(respond)) as endpoint:
        command = python_command(SCRIPT.format(arguments=(kind, endpoint.url, str(folder), tasks, workers)))
        while True:
            before = len(served)
            with subprocess.Popen(command, start_new_session=True) as process:
                while len(served) == before and process.poll() is None:
                    time.sleep(0.005)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    assert process.wait(chance.uniform(0, 0.45) if len(kills) < most_kills else 120) == 0
                    break
                kills.append(time.monotonic())
                send = chance.choice([os.kill, os.killpg])
                send(process.pid, chance.choice([signal.SIGKILL, signal.SIGTERM, signal.SIGHUP]))
            while endpoint.in_flight:  # Workers that outlived their driver end by themselves.
                time.sleep(0.01)
            time.sleep(0.1 if workers else 0)
            kills[-1] = kills[-1], time.monotonic()

    run = vf.open_run(Path(folder, "a"))
    rows = rows_in(run.path / "traces.jsonl")
    texts = [
        *(
            node["message"]["content"]
            for row in rows
            for one in row["traces"]
            for node in one["nodes"]
            if node["sampled"]
        ),
        *(
            call["response"]["message"]["content"]
            for row in rows
            for one in row["traces"]
            for call in one["info"].get("judge_calls", ())
        ),
    ]
    kept = Counter(int(re.match(r"reply(\d+)", text)[1]) for text in texts)
    assert (len(rows), len(run), run.state) == (tasks * ROLLOUTS, tasks * ROLLOUTS, "finished")
    assert set(run.episodes.reward) == {30 if kind == "30-turn" else 1}
    assert (len(kept), set(kept.values())) == (tasks * ROLLOUTS * CALLS[kind], {1})
    assert len(kept) * PRICE <= run.cost <= len(served) * PRICE
    assert not (run.path / "journal.jsonl").exists()
    lost = (when for number, when in enumerate(served) if number not in kept)
    ages = (next((kill - when for kill, quiet in kills if when <= quiet), math.inf) for when in lost)
    return len(kills), max(ages, default=0.0)


def main(wanted=200):
    total, oldest = Counter(), Counter()
    for seed, (kind, workers) in enumerate(itertools.cycle(itertools.product(TASKS, (False, True)))):
        if total.total() >= wanted and seed % (2 * len(TASKS)) == 0:
            break
        with tempfile.TemporaryDirectory() as folder:
            kills, age = kill_until_done(kind, folder, seed, workers=workers, most_kills=12)
        total[kind, workers] += kills
        oldest[kind, workers] = max(oldest[kind, workers], age)
    for (kind, workers), kills in total.items():
        place = "in 2 workers" if workers else "in one process"
        print(f"{kind}, {place}: {kills} kills; the oldest lost reply was {oldest[kind, workers]:.3f} s old")


if __name__ == "__main__":
    main()
