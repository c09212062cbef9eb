"""One measurement, in a process of its own: `python clients.py NAME JSON_OPTIONS` prints its figures as JSON.

Every client does the same work and is checked for the right answers. A small untimed run comes first, so that
imports are not counted.
"""

import asyncio
import json
import resource
import sys
import time

ADD = {
    "type": "function",
    "function": {
        "name": "add",
        "description": "Add two numbers.",
        "parameters": {
            "type": "object",
            "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}},
            "required": ["a", "b"],
        },
    },
}


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


def correct(reply, answer):
    return reply == answer


def rows(count):
    return [{"prompt": f"What is {number} + 7?", "answer": str(number + 7)} for number in range(count)]


def cpu_seconds():
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


class Timer:
    def __enter__(self):
        self.cpu, self.wall = cpu_seconds(), time.perf_counter()
        return self

    def __exit__(self, *_):
        self.cpu, self.wall = cpu_seconds() - self.cpu, time.perf_counter() - self.wall

    def figures(self):
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
        return {"cpu": self.cpu, "wall": self.wall, "megabytes": peak * 2**20 / 1e6}


async def bare_loop(ask, episodes, concurrency, tools):
    """`ask(messages, extra)` gives the reply as a dict. Nothing is recorded."""
    pending, extra = iter(rows(episodes)), {"tools": [ADD]} if tools else {}

    async def work():
        for row in pending:
            messages = [{"role": "user", "content": row["prompt"]}]
            while (reply := await ask(messages, extra)).get("tool_calls"):
                [call] = reply["tool_calls"]
                result = add(**json.loads(call["function"]["arguments"]))
                messages += [reply, {"role": "tool", "tool_call_id": call["id"], "content": str(result)}]
            assert correct(reply["content"], row["answer"])

    await asyncio.gather(*(work() for _ in range(concurrency)))


async def floor(url, episodes, concurrency, tools=False):
    import aiohttp

    async def ask(messages, extra):
        async with session.post(
            f"{url}/chat/completions", json={"model": "stub", "messages": messages, **extra}
        ) as answer:
            return (await answer.json())["choices"][0]["message"]

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        await bare_loop(ask, episodes, concurrency, tools)


async def baseline(url, episodes, concurrency, tools=False):
    import openai

    async def ask(messages, extra):
        reply = (await client.chat.completions.create(model="stub", messages=messages, **extra)).choices[0].message
        calls = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.function.name, "arguments": call.function.arguments},
            }
            for call in reply.tool_calls or ()
        ]
        return {"role": "assistant", "content": reply.content, "tool_calls": calls}

    async with openai.AsyncOpenAI(base_url=url, api_key="stub") as client:
        await bare_loop(ask, episodes, concurrency, tools)


async def vfnb(url, episodes, concurrency, tools=False, **options):
    import vfnb as vf

    env = vf.Env(rows(episodes), rewards=[correct], tools=[add] if tools else [])
    run = await env.run(vf.Model("stub", base_url=url), concurrency=concurrency, **options)
    return env, run


def check(run, episodes):
    summary = run.summary()
    assert (summary.scored, summary.mean) == (episodes, 1), summary


async def measure_loop(client, url, episodes, concurrency, tools=False, **options):
    await client(url, 4, 4, tools, **options)
    with Timer() as timer:
        made = await client(url, episodes, concurrency, tools, **options)
    if made:
        check(made[1], episodes)
    return timer.figures()


async def measure_scale(url, episodes):
    await vfnb(url, 4, 4)
    with Timer() as timer:
        _, run = await vfnb(url, episodes, 64, name=str(episodes))
        check(run, episodes)
    return timer.figures()


async def measure_replay(url, episodes):
    env, run = await vfnb(url, episodes, 64)
    with Timer() as timer:
        replayed = await env.replay(run)
    check(replayed, episodes)
    return timer.figures()


async def measure_reading(path):
    from pydantic_core import from_json

    import vfnb as vf

    vf.Env(["imports pandas"]).tasks.to_frame()
    open_run = vf.open_run
    with Timer() as plain, open(f"{path}/traces.jsonl", "rb") as file:
        fastest = [from_json(line)["reward"] for line in file]
    with Timer() as standard, open(f"{path}/traces.jsonl", "rb") as file:
        rewards = [json.loads(line)["reward"] for line in file]
    with Timer() as ours:
        frame = open_run(path).episodes
    assert frame.reward.sum() == sum(rewards) == sum(fastest)
    return {"from_json": plain.wall, "json": standard.wall, "frame": ours.wall}


async def measure_row(url):
    _, run = await vfnb(url, 1, 1, tools=True)
    return {"bytes": (run.path / "traces.jsonl").stat().st_size, "turns": run[0].traces[0].num_turns}


MEASUREMENTS = {
    "floor": lambda **options: measure_loop(floor, **options),
    "baseline": lambda **options: measure_loop(baseline, **options),
    "vfnb": lambda **options: measure_loop(vfnb, **options),
    "scale": measure_scale,
    "replay": measure_replay,
    "reading": measure_reading,
    "row": measure_row,
}

if __name__ == "__main__":
    print(json.dumps(asyncio.run(MEASUREMENTS[sys.argv[1]](**json.loads(sys.argv[2])))))
