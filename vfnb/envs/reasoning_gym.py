"""Reasoning Gym's generated problems, scored by its own scorers: an adapter for a library of single-turn tasks."""

import contextlib
import re
import signal
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

from pydantic import Field, PositiveInt

import vfnb as vf
from vfnb.envs.own_random import OwnRandom
from vfnb.support.importing import require
from vfnb.support.text import on_offer

SYSTEM_PROMPT = (
    "Work the problem out, then give the final answer alone in <answer></answer>, in the form that is asked."
)

# Datasets whose scorers pass the model's answer to `eval`, directly or through SymPy.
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
EVAL_SECONDS = 10
# NaN gets full marks from some scorers, and a huge exponent stalls others.
NOT_FINITE = re.compile(r"(?<![a-z])nan[ij]?(?![a-z])|\de[+-]?[\d_]{4}", re.IGNORECASE)


class Problem(vf.TaskData):
    """A generated problem. Its `answer` is None where any of many is right."""

    answer: str | None
    # It is not saved, since JSON would turn its tuples into lists and change some scores.
    entry: Any = Field(exclude=True, repr=False)


def create(name: str, size: int, seed: int, settings: dict[str, Any]) -> Any:
    gym = require("reasoning_gym", extra="reasoning-gym", purpose="The reasoning-gym environment")
    if name not in (names := sorted(gym.factory.DATASETS)):
        raise vf.ConfigError(f"Reasoning Gym has no dataset {name!r}.{on_offer(name, names)}")
    try:
        return OwnRandom(seed).call(gym.create_dataset, name, size=size, seed=seed, **settings)
    except (TypeError, ValueError, AssertionError) as error:
        known = [key for key in gym.factory.DATASETS[name][1].__dataclass_fields__ if key not in ("size", "seed")]
        raise vf.ConfigError(f"{name} refused its settings: {error}. It has: {', '.join(known)}.") from error


def problems(dataset: Any, seed: int) -> Iterator[Problem]:
    for index in range(len(dataset)):
        entry = OwnRandom(seed + index).call(dataset.__getitem__, index)
        yield Problem(prompt=entry["question"], answer=entry["answer"], entry=entry)


def marks_for(dataset: Any, answer: str | None, entry: dict[str, Any]) -> float:
    marks = float(dataset.score_answer(answer, entry))
    # This scorer gives full marks to any prefix of the probability, such as 0.
    if marks >= 1 and entry["metadata"].get("source_dataset") == "coin_flip":
        return float(abs(Fraction(str(answer).replace(",", "")) - Fraction(entry["answer"])) <= 1e-4)
    return marks


@contextlib.contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """For the main thread of a worker process. It counts the time spent computing."""

    def stop(*_: object) -> None:
        raise TimeoutError(f"it took more than {seconds:g} s")

    previous = signal.signal(signal.SIGPROF, stop)
    # It repeats, since scorers catch every exception and may try again.
    signal.setitimer(signal.ITIMER_PROF, seconds, 0.5)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, previous)


def load(
    *,
    dataset: str = "chain_sum",
    size: PositiveInt = 100,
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

    seconds = EVAL_SECONDS if evaluating else None

    def score(reply: str, entry: dict[str, Any]) -> vf.Score:
        answer = vf.extract.tag(reply, "answer")
        if answer is None:
            return vf.Score(0, "no <answer> tag")
        if NOT_FINITE.search(answer) and not NOT_FINITE.search(str(entry["answer"])):
            return vf.Score(0, "the answer is not a finite number")
        try:
            with time_limit(seconds) if seconds else contextlib.nullcontext():
                marks = marks_for(source, answer, entry)
        except (Exception, SystemExit) as error:
            # It is the answer's fault, unless the scorer raises on the reference too.
            source.score_answer(entry["answer"], entry)
            return vf.Score(0, f"the scorer could not read the answer: {type(error).__name__}")
        return vf.Score(marks if part_marks or marks >= 1 - 1e-9 else 0, f"the scorer gave {marks:g}")

    # Only a worker process can be stopped in the middle of 9**9**9.
    reward = vf.reward(score, process=bool(evaluating))
    return vf.Env(problems(source, seed), rewards=[reward], system_prompt=SYSTEM_PROMPT, name="reasoning-gym")
