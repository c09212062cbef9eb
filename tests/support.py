"""Small things that many tests need."""

import asyncio
import functools
import importlib.util
import json
import os
import re
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

import vfnb as vf
from vfnb.runtimes.backends import bubblewrap
from vfnb.runtimes.backends.bubblewrap import find_uv

ROOT = Path(__file__).parents[1]


class Policy:
    """A scripted model that adds up the numbers in the prompt and remembers what it was asked."""

    def __init__(self, reply=None):
        self.prompts = []
        self.reply = reply or (lambda prompt: str(sum(map(int, re.findall(r"\d+", prompt)))))
        self.model = vf.Model.from_function(self._answer, name="policy")

    async def _answer(self, messages):
        prompt = next(message.text for message in messages if message.role == "user")
        self.prompts.append(prompt)
        reply = self.reply(prompt)
        return await reply if asyncio.iscoroutine(reply) else reply


def says(text):
    return vf.Model.from_function(lambda messages: text, name="says")


def calls_tools(*turns, then="done"):
    """A model that makes one (name, arguments) call in each turn, and then answers."""

    def respond(messages):
        turn = sum(message.role == "assistant" for message in messages)
        if turn >= len(turns):
            return then
        return vf.AssistantMessage(tool_calls=[vf.ToolCall(name=turns[turn][0], arguments=turns[turn][1])])

    return vf.Model.from_function(respond, name="caller")


def correct(reply, answer):
    return reply == answer


def rows_in(file):
    return [json.loads(line) for line in Path(file).read_bytes().split(b"\n") if line]


def files_in(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)


async def soon(condition, seconds=30):
    await asyncio.to_thread(until, condition, seconds)


def python_command(source):
    return [sys.executable, "-c", f"import sys; sys.path.append({str(ROOT)!r})\n{textwrap.dedent(source)}"]


def run_python(source, **options):
    done = subprocess.run(python_command(source), capture_output=True, text=True, timeout=120, **options)
    assert done.returncode == 0, done.stderr
    return done


def needs(found, reason):
    """Skips where an optional part is absent, except in CI, which installs them all."""
    if not found:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)
    return found


def needs_package(name):
    """For those that take long to install, which the `test` extra leaves out."""
    return needs(importlib.util.find_spec(name), f"{name} is not installed")


def needs_bubblewrap():
    needs(not bubblewrap.problem(), f"bubblewrap does not work here: {bubblewrap.problem()}")


def needs_uv():
    return needs(find_uv(), "uv is not installed")


@functools.cache
def _verifiers_reader():
    """Kept between tests, because verifiers takes seconds to import. It ends when its input does."""
    python = needs(os.environ.get("VFNB_VERIFIERS_PYTHON"), "VFNB_VERIFIERS_PYTHON does not name verifiers' Python")
    command = [python, "-I", Path(__file__).with_name("verifiers_reader.py")]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd=ROOT)


def read_with_verifiers(*folders):
    """Each run as the real verifiers reads it."""
    reader = _verifiers_reader()
    print(json.dumps([str(Path(folder).resolve()) for folder in folders]), file=reader.stdin, flush=True)
    if not (answer := reader.stdout.readline()):
        _verifiers_reader.cache_clear()
        pytest.fail("verifiers could not read the run; see the captured stderr")
    return json.loads(answer)


def scripted(rewards, *, fields=None, metrics=(), **options):
    """A run in which rollout r of task t earns `rewards[t][r]`; None is unscored, and "fail" and "drop" do that."""
    waiting = {f"task {number}": list(group) for number, group in enumerate(rewards)}

    async def model(messages):
        outcome = waiting[messages[-1].text].pop(0)
        return 1 / 0 if outcome == "fail" else json.dumps(outcome)

    async def score(reply, trace):
        return trace.drop("asked to") if reply == '"drop"' else json.loads(reply)

    rows = [{"prompt": prompt, **(fields[number] if fields else {})} for number, prompt in enumerate(waiting)]
    env = vf.Env(rows, rewards=[score], metrics=metrics)
    return vf.wait(env.run(vf.Model.from_function(model), rollouts=len(rewards[0]), progress=False, **options))


def resume(env, model, **options):
    return env.run(model, **{"name": "a", "resume": True, "progress": False, **options})


def cell(source, namespace=None):
    """Run source as a notebook would."""
    namespace = {"__name__": "__main__", "vf": vf} if namespace is None else namespace
    exec(source, namespace)
    return namespace
