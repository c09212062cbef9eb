"""MATH's competition problems: tasks that need a little preparing, and a grader that knows 0.5 is a half."""

import functools
import re
import warnings
from pathlib import Path

import vfnb as vf

SYSTEM_PROMPT = r"Work the problem out step by step, then give the final answer in \boxed{}."
HUB_IDS = {"test": "HuggingFaceH4/MATH-500", "train": "DigitalLearningGmbH/MATH-lighteval"}


def with_answer(task: vf.Task) -> vf.Task | None:
    """MATH-500 has a column of answers. The full set has only solutions, whose last box is the answer."""
    if getattr(task, "answer", None) not in (None, ""):
        return task
    answer = vf.extract.boxed(getattr(task, "solution", None))
    return task.with_data(answer=answer) if answer else None


def expressions(text: str) -> list[str]:
    """Those between dollar signs, or else the text itself, without spaces and braces."""
    found = re.findall(r"\$+([^$]+)\$", text) or [text]
    return [re.sub(r"[\s{}]|(?<=\\)[dt](?=frac)", "", one).rstrip(".") for one in found]


def correct(reply: str, answer: str, prompt: str, *, require_box: bool) -> vf.Score:
    """An expression that is to be simplified equals its answer, so copying it out must not count."""
    score, box = vf.graders.math(reply, answer, require_box=require_box), vf.extract.boxed(reply)
    if score and box and "$" in prompt and expressions(box) == expressions(prompt) != expressions(str(answer)):
        return vf.Score(0, "it only repeats the problem")
    return score


def load(*, path: str | Path | None = None, split: str | None = None, require_box: bool = True) -> vf.Env:
    """The reward is 1 if the reply's final expression equals the answer, else 0. It needs the `math` extra.

    Args:
        path: A file with the column `problem`, and `answer` or `solution`. Without it, the tasks come from the hub.
        split: On the hub, "test" (the default) for MATH-500, or "train" for MATH's training problems.
        require_box: False also reads a final answer from prose.
    """
    if path is not None:
        found = vf.Taskset.from_file(path, split=split)
    elif (split := split or "test") in HUB_IDS:
        found = vf.Taskset.from_file(HUB_IDS[split], format="hub", split=split)
    else:
        raise vf.ConfigError(f'split must be "test" or "train", not {split!r}.')
    tasks = [task for task in map(with_answer, found) if task is not None]
    if not tasks:
        raise vf.ConfigError(r"No problem has an answer. Add a column `answer`, or `solution` with a \boxed{} in it.")
    if missing := len(found) - len(tasks):
        warnings.warn(
            f"Left out {missing} of {len(found)} problems for having no answer.", vf.VfnbWarning, stacklevel=2
        )
    reward = functools.partial(correct, require_box=require_box)
    return vf.Env(tasks, rewards={"correct": reward}, system_prompt=SYSTEM_PROMPT, name="math")
