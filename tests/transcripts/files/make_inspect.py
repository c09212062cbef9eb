"""Writes `sums.eval` and `sums.json.gz` to the current folder, with inspect-ai 0.3.299 and Pillow and no network."""

import base64
import gzip
import io
import sys
import tempfile
from pathlib import Path

import rich.traceback
from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.model import (
    ChatMessageAssistant,
    ChatMessageUser,
    ContentImage,
    ContentReasoning,
    ContentText,
    ModelOutput,
    ModelUsage,
    get_model,
)
from inspect_ai.scorer import Score, accuracy, match, scorer
from inspect_ai.solver import generate, solver, system_message, use_tools
from inspect_ai.tool import ToolError, tool
from PIL import Image

MODEL = "mockllm/model"

# A traceback would name files of this machine.
sys.tracebacklimit = 0
rich.traceback.walk_tb = lambda _: ()


@tool
def add():
    async def execute(a: int, b: int):
        """Add two numbers.

        Args:
            a: One number.
            b: The other.
        """
        if a < 0:
            raise ToolError("no negative numbers")
        return a + b

    return execute


@solver
def crash():
    async def solve(state, generate):
        if state.sample_id == "crash" and state.epoch == 2:
            raise RuntimeError("the solver broke")
        return state

    return solve


@scorer(metrics=[accuracy()])
def graded():
    async def score(state, target):
        if state.sample_id == "shots" and state.epoch == 2:
            raise RuntimeError("the scorer broke")
        value = {"tool": "C", "image": "P", "shots": "N"}.get(state.sample_id, "I")
        return Score(value=value, explanation=f"graded {value}")

    return score


@scorer(metrics={"brief": [accuracy()], "polite": [accuracy()]})
def style():
    async def score(state, target):
        return Score(value={"brief": True, "polite": 0.25})

    return score


def reply(messages, tools, tool_choice, config):
    last = messages[-1]
    if last.text == "What is 2 + 3?":
        output = ModelOutput.for_tool_call(MODEL, "add", {"a": -2, "b": 3})
    elif last.role == "tool" and last.error:
        output = ModelOutput.for_tool_call(MODEL, "add", {"a": 2, "b": 3})
    elif last.role == "tool":
        thought = ContentReasoning(reasoning="The tool has answered. " * 10)
        output = ModelOutput.from_content(MODEL, [thought, ContentText(text=last.text)])
    else:
        output = ModelOutput.from_content(MODEL, "4", stop_reason="max_tokens" if "colour" in last.text else "stop")
    output.usage = ModelUsage(input_tokens=10, output_tokens=3, total_tokens=18, input_tokens_cache_read=5)
    return output


picture = io.BytesIO()
Image.new("RGB", (40, 40), "red").save(picture, "PNG", compress_level=0)
image = ContentImage(image="data:image/png;base64," + base64.b64encode(picture.getvalue()).decode())
shots = [ChatMessageUser(content="1 + 1?"), ChatMessageAssistant(content="2"), ChatMessageUser(content="2 + 2?")]
samples = [
    Sample("What is 2 + 3?", id="tool", target="5", metadata={"level": 1}),
    Sample([ChatMessageUser(content=[image, ContentText(text="Which colour?")])], id="image", target="red"),
    Sample(shots, id="shots", target="4", metadata={"level": 2}),
    Sample("What is 1 + 3?", id="crash", target="4", metadata={"level": 2}),
]
steps = [system_message("Be brief."), use_tools(add()), crash(), generate()]
task = Task(samples, solver=steps, scorer=[match(), graded(), style()], epochs=2, name="sums")
for kind in ("eval", "json"):
    with tempfile.TemporaryDirectory() as folder:
        model = get_model(MODEL, custom_outputs=reply)
        (log,) = eval(task, model, log_dir=folder, log_format=kind, fail_on_error=False, temperature=0.5)
        data = Path(log.location).read_bytes()
    if kind == "json":
        Path("sums.json.gz").write_bytes(gzip.compress(data, mtime=0))
    else:
        Path("sums.eval").write_bytes(data)
