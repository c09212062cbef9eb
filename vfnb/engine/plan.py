"""Which episodes a run is to have, with every check that can be made before a model is called."""

import threading
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from vfnb.agents.cast import RunContext
from vfnb.records.episode import Slot
from vfnb.records.errors import ConfigError
from vfnb.tasks.selection import AnyTask
from vfnb.tasks.taskset import Taskset


class Abandoned(Exception):
    """The caller was interrupted while the run was being prepared."""


@dataclass
class Plan:
    tasks: list[AnyTask]
    occurrences: list[int]
    rollouts: int

    def __len__(self) -> int:
        return len(self.tasks) * self.rollouts

    def __iter__(self) -> Iterator[tuple[AnyTask, Slot]]:
        """Task by task, so that a run that is stopped early has whole groups."""
        for task, occurrence in zip(self.tasks, self.occurrences, strict=True):
            for rollout in range(self.rollouts):
                yield task, Slot(task.hash, occurrence, rollout)


def make_plan(taskset: Taskset, n: int | None, rollouts: int, context: RunContext, abandoned: threading.Event) -> Plan:
    if n is None and not taskset.bounded:
        raise ConfigError("The taskset is infinite. Say how many tasks to run, with n=.")
    plan = Plan([], [], rollouts)
    seen: Counter[str] = Counter()
    for task in taskset if n is None else taskset.take(n):
        if abandoned.is_set():
            raise Abandoned
        _check_task(task, context)
        plan.tasks.append(task)
        plan.occurrences.append(seen[task.hash])
        seen[task.hash] += 1
    if not plan.tasks:
        raise ConfigError("There are no tasks to run: the taskset, or this selection of it, is empty.")
    return plan


def _check_task(task: AnyTask, context: RunContext) -> None:
    prompt = task.data.prompt
    # Another flow may open the conversation itself.
    if context.flow.scores_a_reply and not (prompt.strip() if isinstance(prompt, str) else prompt):
        raise ConfigError(
            f"Task {task.data.idx} has an empty prompt. Fill it in, or leave such tasks out with "
            "env.tasks = env.tasks.filter(lambda task: task.data.prompt_text.strip())."
        )
    context.check_task(task)
