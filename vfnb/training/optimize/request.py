"""From the arguments of `Env.optimize_prompt` to a search that is ready to start. No model is called."""

import hashlib
import importlib.metadata
import json
import math
import numbers
import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vfnb.engine.launch import Resume, RunRequest
from vfnb.engine.runner import Abandoned
from vfnb.engine.settings import RECORD, Settings
from vfnb.env import Env
from vfnb.models.model import Model, check_keys, checked_model
from vfnb.records.errors import ConfigError
from vfnb.records.task_data import opening_messages, to_json
from vfnb.rollout.context import EnvSpec, env_spec_of
from vfnb.store import layout
from vfnb.support.importing import require
from vfnb.support.text import count
from vfnb.tasks.selection import AnyTask
from vfnb.tasks.task import Task
from vfnb.tasks.taskset import Taskset, as_taskset, new_view, whole_number

_MOST_BY_DEFAULT = {"test": 50, "val": 30, "train": 100}
_READ_OF_AN_ENDLESS_TASKSET = 1000
_LABELS = ("idx", "id", "name", "system_prompt")


@dataclass
class Splits:
    tasks: dict[str, list[AnyTask]]
    repeats: int
    """Tasks that were left out for being the same as another."""

    @property
    def all(self) -> list[AnyTask]:
        return [task for tasks in self.tasks.values() for task in tasks]


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def split(
    taskset: Taskset, env_spec: EnvSpec, asked: dict[str, int | None], seed: int, abandoned: threading.Event
) -> Splits:
    """The draw depends on what the tasks say and on `seed`, and not on their order."""
    enough = max(_READ_OF_AN_ENDLESS_TASKSET, 2 * sum(size or 0 for size in asked.values()))
    tasks = []
    for task in taskset if taskset.bounded else taskset.take(enough):
        if abandoned.is_set():
            raise Abandoned
        tasks.append(task)
    distinct = _distinct(tasks, _wording)
    is_one_question = env_spec.flow.scores_a_reply and not env_spec.tools and all(type(task) is Task for task in tasks)
    # A game or a repository may give every task the same opening, and hold the difference in a field.
    if not is_one_question and len(by_fields := _distinct(tasks, _fields)) > 2 * len(distinct):
        distinct = by_fields
    drawn = [distinct[key] for key in sorted(distinct, key=lambda key: digest([seed, key]))]
    found, start = {}, 0
    for name, size in _sizes(asked, len(drawn), len(tasks)).items():
        found[name], start = drawn[start : start + size], start + size
    return Splits(found, len(tasks) - len(drawn))


def starting_prompt(env_spec: EnvSpec, tasks: Iterable[AnyTask]) -> str:
    if env_spec.system_prompt is not None:
        return env_spec.system_prompt
    openings = (opening_messages(task.data, None)[:1] for task in tasks)
    own = {first[0].text if first and first[0].role == "system" else "" for first in openings}
    if len(own) > 1:
        raise ConfigError(
            f"The tasks have {len(own):,} different system prompts, and the search puts one in place of them all. "
            "If that is what you want, give the one to start from as env.system_prompt."
        )
    return own.pop()


def _distinct(tasks: list[AnyTask], identity: Callable[[AnyTask], str]) -> dict[str, AnyTask]:
    found: dict[str, AnyTask] = {}
    for task in tasks:
        found.setdefault(identity(task), task)
    return found


def _wording(task: AnyTask) -> str:
    """Letter case and spacing aside."""
    said = (message.content for message in opening_messages(task.data, None) if message.role != "system")
    return digest([" ".join(item.casefold().split()) if isinstance(item, str) else repr(item) for item in said])


def _fields(task: AnyTask) -> str:
    return digest({name: value for name, value in to_json(task.data).items() if name not in _LABELS})


def _sizes(asked: dict[str, int | None], distinct: int, total: int) -> dict[str, int]:
    """Those that were not given share what is left."""
    sizes = {name: asked[name] or 0 for name in _MOST_BY_DEFAULT}
    unset = [name for name, size in sizes.items() if not size]
    if (needed := sum(sizes.values()) + len(unset)) > distinct:
        repeats = f", once {count(total - distinct, 'repeat')} are left out" if total > distinct else ""
        raise ConfigError(
            f"The train, validation and test splits need {needed:,} different tasks, and there are only "
            f"{distinct:,}{repeats}. Add tasks, or lower num_train, num_val or num_test."
        )
    for position, name in enumerate(unset):
        sizes[name] = min(_MOST_BY_DEFAULT[name], (distinct - sum(sizes.values())) // (len(unset) - position))
    return sizes


@dataclass
class Prepared:
    path: Path
    prompt: str
    splits: Splits
    batch_size: int
    shape: dict[str, Any]
    settings: Settings


@dataclass(kw_only=True)
class SearchRequest:
    model: Model
    reflection_model: Model
    max_rollouts: int
    num_train: int | None
    num_val: int | None
    num_test: int | None
    batch_size: int
    max_reward: float | None
    reflection_columns: str | Sequence[str] | None
    seed: int
    concurrency: int
    sampling: Mapping[str, Any] | None
    name: str | None
    output_dir: str | os.PathLike[str]
    resume: Resume

    def __post_init__(self) -> None:
        self._run = RunRequest(
            self.model, None, 1, self.concurrency, self.sampling, self.name, self.output_dir, self.resume, None, None
        )
        try:
            checked_model(self.reflection_model)
        except ConfigError as error:
            raise ConfigError(f"reflection_{error}") from None
        self.max_rollouts = whole_number(self.max_rollouts, "max_rollouts", least=1)
        self.batch_size = whole_number(self.batch_size, "batch_size", least=1)
        self.seed = whole_number(self.seed, "seed", least=0)
        asked = {"train": self.num_train, "val": self.num_val, "test": self.num_test}
        self._sizes = {key: None if n is None else whole_number(n, f"num_{key}", least=1) for key, n in asked.items()}
        if self.max_reward is not None:
            if not isinstance(self.max_reward, numbers.Real) or not math.isfinite(self.max_reward):
                raise ConfigError(f"max_reward must be a number, or None, not {self.max_reward!r}.")
            self.max_reward = float(self.max_reward)
        columns: Any = self.reflection_columns
        self.columns = None if columns is None else list(columns) if isinstance(columns, list | tuple) else [columns]
        if not all(isinstance(column, str) for column in self.columns or ()):
            raise ConfigError(f'reflection_columns takes names, as in ["answer", "hint"], not {columns!r}.')

    def prepare(self, env: Env, abandoned: threading.Event) -> Prepared:
        require("gepa", extra="optimize", purpose="A prompt search")
        check_keys(self.reflection_model)
        env_spec, taskset = env_spec_of(env), as_taskset(env.tasks)
        splits = split(taskset, env_spec, self._sizes, self.seed, abandoned)
        prompt = starting_prompt(env_spec, splits.all)
        resolved = self._run.resolve(env_spec, subset(taskset, splits.all), abandoned)
        if all(env_spec.role(name).system_prompt is not None for name in resolved.context.role_names or ["agent"]):
            raise ConfigError(
                "Every role of the flow has a system_prompt of its own, so the Env's would change nothing. "
                "Move the one to improve from its role to env.system_prompt."
            )
        batch_size = min(self.batch_size, len(splits.tasks["train"]))
        val, test = len(splits.tasks["val"]), len(splits.tasks["test"])
        if (least := 2 * (batch_size + val + test)) > self.max_rollouts:
            raise ConfigError(
                f"max_rollouts is {self.max_rollouts:,}, and trying one new prompt takes {least:,}: it and the "
                f"starting prompt each get {batch_size:,} train, {val:,} validation and {test:,} test tasks. "
                "Raise max_rollouts, or lower num_val or num_test."
            )
        shape = {
            "the starting prompt": prompt,
            "the tasks or their split": digest({key: [t.hash for t in tasks] for key, tasks in splits.tasks.items()}),
            "seed": self.seed,
            "batch_size": batch_size,
            "max_reward": self.max_reward,
            "the version of gepa": importlib.metadata.version("gepa"),
        }
        path = layout.run_path(self.output_dir, self.name, env_spec.name, "optimize")
        return Prepared(path, prompt, splits, batch_size, shape, resolved.config[RECORD])


def subset(taskset: Taskset, tasks: list[AnyTask]) -> Taskset:
    """It keeps the taskset's tools and config."""
    return new_view(taskset, lambda: tasks, "filter", None, bounded=True)
