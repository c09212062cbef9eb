"""HumanEval's functions: the code grader finds its tests, entry point and starter among the task's fields."""

import functools
from pathlib import Path

from pydantic import PositiveFloat

import vfnb as vf

SYSTEM_PROMPT = "Complete the Python function. Reply with the whole function in one fenced code block."


def as_row(task: vf.Task) -> dict[str, str | None]:
    if missing := [column for column in ("test", "entry_point") if not getattr(task, column, None)]:
        raise vf.ConfigError(f"Problem {task.data.idx} has no {missing[0]}. Each needs prompt, test and entry_point.")
    starter, body = task.data.prompt_text, getattr(task, "canonical_solution", None)
    return {
        "name": getattr(task, "task_id", None),
        "prompt": starter,
        "answer": f"```python\n{body.rstrip()}\n```" if body else None,
        "tests": task["test"],
        "entry_point": task["entry_point"],
        "starter": starter,
    }


def load(*, path: str | Path | None = None, timeout: PositiveFloat = 10.0) -> vf.Env:
    """The reward is 1 if the reply's function, or its body, passes the problem's tests in a sandbox, else 0.

    Args:
        path: A file with the columns `prompt`, `test`, `entry_point` and, for the checks, `canonical_solution`.
            Without it, openai/openai_humaneval comes from the hub.
        timeout: Seconds for one problem's tests.
    """
    if path is None:
        found = vf.Taskset.from_file("openai/openai_humaneval", prompt="prompt", format="hub", split="test")
    else:
        found = vf.Taskset.from_file(path, prompt="prompt")
    passes = functools.partial(vf.graders.code, timeout=timeout)
    rows = [as_row(task) for task in found]
    return vf.Env(rows, rewards={"passes": passes}, system_prompt=SYSTEM_PROMPT, name="humaneval")
