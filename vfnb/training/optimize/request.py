"""From the arguments of `Env.optimize_prompt` to a search that is ready to start. No model is called."""

import importlib.metadata
import math
import numbers
import os
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vfnb.engine.launch import Resume, RunRequest
from vfnb.engine.saved_config import RECORD
from vfnb.engine.settings import Settings
from vfnb.env import Env
from vfnb.models.model import Model, check_keys, checked_model
from vfnb.records.errors import ConfigError
from vfnb.store import layout
from vfnb.support.extras import require
from vfnb.tasks.selection import AnyTask
from vfnb.tasks.taskset import Taskset, whole_number
from vfnb.training.optimize.splits import Splits, digest, split, starting_prompt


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
        env_spec, taskset = env._env_spec(), env._taskset()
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
    return taskset._view(lambda: tasks, "filter", None, bounded=True)
