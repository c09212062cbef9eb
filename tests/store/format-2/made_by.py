"""Made the run beside it, which has an image, one row, and a journal with two replies of the second rollout."""

import asyncio
import random

from PIL import Image

import vfnb as vf

ASKED = []


def zoom():
    """Look closer."""
    return "noise"


async def policy(messages):
    ASKED.append(1 + sum(message.role == "assistant" for message in messages))
    if ASKED == [1, 2, 3, 1, 2, 3]:
        env.last_run.stop()
        await asyncio.sleep(60)
    return "noise" if ASKED[-1] == 3 else vf.AssistantMessage(tool_calls=[vf.ToolCall(name="zoom")])


picture = Image.frombytes("RGB", (24, 24), random.Random(0).randbytes(24 * 24 * 3))
rows = [{"prompt": "What is this?", "image": picture, "answer": "noise"}]
env, model = vf.Env(rows, tools=[zoom], rewards=[vf.graders.exact]), vf.Model.from_function(policy, name="policy")


def make():
    vf.wait(env.run(model, rollouts=2, concurrency=1, name="pictures", output_dir="."))
