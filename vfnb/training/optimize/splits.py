"""Divides tasks into train, validation and test, so that none is in two of them."""

import hashlib
import json
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from vfnb.agents.recipe import EnvSpec
from vfnb.engine.plan import Abandoned
from vfnb.records.errors import ConfigError
from vfnb.records.task_data import opening_messages, to_json
from vfnb.support.text import count
from vfnb.tasks.selection import AnyTask
from vfnb.tasks.task import Task
from vfnb.tasks.taskset import Taskset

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
