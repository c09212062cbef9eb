"""Reasoning Gym's generated problems, scored by its own scorers: an adapter for a library of single-turn tasks."""

import difflib
from collections.abc import Iterator
from typing import Any

from pydantic import Field

import vfnb as vf
from vfnb.envs.own_random import OwnRandom
from vfnb.support.importing import require

SYSTEM_PROMPT = (
    "Work the problem out, then give the final answer alone in <answer></answer>, in the form that is asked."
)

EVALUATING = frozenset(
    {
        "binary_matrix",
        "countdown",
        "intermediate_integration",
        "n_queens",
        "polynomial_multiplication",
        "puzzle24",
        "simple_integration",
        "spiral_matrix",
        "string_insertion",
    }
)
"""Datasets whose scorers pass the model's answer to `eval`, directly or through SymPy."""


class Problem(vf.TaskData):
    answer: str | None
    """None where any of many answers is right."""
    entry: Any = Field(exclude=True, repr=False)
    """As generated. It is not saved, since JSON would turn its tuples into lists and change some scores."""


def create(name: str, size: int, seed: int, settings: dict[str, Any]) -> Any:
    gym = require("reasoning_gym", extra="reasoning-gym", purpose="The reasoning-gym environment")
    if name not in (names := sorted(gym.factory.DATASETS)):
        close = difflib.get_close_matches(name, names) or names
        raise vf.ConfigError(f"Reasoning Gym has no dataset {name!r}. Try one of: {', '.join(close)}.")
    try:
        return OwnRandom(seed).call(gym.create_dataset, name, size=size, seed=seed, **settings)
    except (TypeError, ValueError, AssertionError) as error:
        known = [key for key in gym.factory.DATASETS[name][1].__dataclass_fields__ if key not in ("size", "seed")]
        raise vf.ConfigError(f"{name} refused its settings: {error}. It has: {', '.join(known)}.") from error


def problems(dataset: Any, seed: int) -> Iterator[Problem]:
    for index in range(len(dataset)):
        entry = OwnRandom(seed + index).call(dataset.__getitem__, index)
        yield Problem(prompt=entry["question"], answer=entry["answer"], entry=entry)


def load(
    *,
    dataset: str = "chain_sum",
    size: int = 100,
    seed: int = 0,
    settings: dict[str, Any] | None = None,
    part_marks: bool = False,
    allow_eval: bool = False,
) -> vf.Env:
    """The reward is 1 if the dataset's own scorer gives full marks to what is in the reply's `<answer>` tag, else 0.

    Args:
        dataset: Its name in Reasoning Gym.
        size: How many problems. They are generated when they are needed.
        seed: Problem i comes from `seed + i`, so keep the seeds of two sets at least `size` apart.
        settings: The dataset's own, such as `{"max_terms": 3}`.
        part_marks: Keep the scorer's marks between 0 and 1. Audit them first: many give 0.8 to 93037 for 3037.
        allow_eval: Accept a dataset whose scorer runs the model's answer as Python, with your permissions.
    """
    if size < 1:
        raise vf.ConfigError(f"size must be 1 or more, not {size}.")
    source = create(dataset, size, seed, settings or {})
    names = {dataset, *getattr(source, "datasets", ())}  # A composite has several.
    if "game_of_life_halting" in names:
        raise vf.ConfigError("Reasoning Gym's scorer for game_of_life_halting pays any answer. Choose another dataset.")
    evaluating = sorted(EVALUATING & names)
    if evaluating and not allow_eval:
        raise vf.ConfigError(
            f"Reasoning Gym scores {evaluating[0]} by running the model's answer as Python, with your permissions. "
            "On a machine where that can do no harm, pass allow_eval=True."
        )

    def score(reply: str, entry: dict[str, Any]) -> float:
        marks = float(source.score_answer(vf.extract.tag(reply, "answer"), entry))
        return 0.0 if marks < 1 - 1e-9 and not part_marks else marks

    # Only a worker process can be stopped in the middle of 9**9**9.
    reward = vf.reward(score, process=bool(evaluating))
    return vf.Env(problems(source, seed), rewards=[reward], system_prompt=SYSTEM_PROMPT, name="reasoning-gym")
