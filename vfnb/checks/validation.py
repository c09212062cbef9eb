"""`Env.validate`: whether each task can be solved, and is not solved already."""

import contextlib
import math
import numbers
import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from vfnb.agents.grading_box import NOTHING_HANDED
from vfnb.agents.recipe import EnvSpec
from vfnb.checks.ledger import ValidationStore
from vfnb.checks.reference import Reference, ReferenceSource
from vfnb.checks.sweep import load_tasks, sweep
from vfnb.checks.verdicts import REASONS, Check, Mode, Reason, Validator, Verdict
from vfnb.engine.studio import UnsavedRun
from vfnb.records.errors import ConfigError
from vfnb.store import layout
from vfnb.support.text import count, one_line, printable
from vfnb.tasks.selection import AnyTask
from vfnb.tasks.taskset import Taskset, whole_number
from vfnb.views.check_progress import CheckProgress
from vfnb.views.run_card import short_path

if TYPE_CHECKING:
    import pandas as pd

Only = Literal["setup", "gold", "noop"] | None
Judged = tuple[AnyTask, Verdict]

_CAUSES_SHOWN = 5
_TASKS_SHOWN = 5
_FLOW_JUDGES = "The flow adds rewards of its own, which the reference is not put to. The noop check does include them."
_HINT = "Where the answer is right, say what a whole right reply is with reference=, or what is enough with threshold=."


class Validation:
    """What `Env.validate` found: a verdict for each task. Show it, or read `ok` and `to_frame()`.

    `path` is the folder that holds the verdicts, or None if the validation was given no name.
    """

    def __init__(
        self, name: str, mode: Mode, judged: Sequence[Judged], reused: int, notes: Sequence[str], path: Path | None
    ) -> None:
        self._name, self._mode, self._judged, self._reused = name, mode, judged, reused
        self.path = path
        self._notes = list(notes)
        if any((gold := verdict.part("gold")) and gold.reason == "invalid" and gold.reply for _, verdict in judged):
            self._notes.append(_HINT)

    @property
    def ok(self) -> bool:
        """True if some task is valid, and none is invalid, failed or timed out. Unchecked tasks count neither way."""
        counts = self.counts
        return counts["valid"] > 0 and counts["valid"] + counts["unchecked"] == len(self._judged)

    @property
    def counts(self) -> dict[str, int]:
        """How many tasks are `valid`, `unchecked`, `invalid`, `timeout` and `error`."""
        counts = Counter(verdict.reason for _, verdict in self._judged)
        return {reason: counts[reason] for reason in reversed(REASONS)}

    def to_frame(self) -> "pd.DataFrame":
        """A row for each task: its `verdict` and the `detail` of why, then each check's verdict and reward.

        >>> bad = validation.to_frame().query("verdict == 'invalid'")
        """
        import pandas as pd

        return pd.DataFrame([_row(task, verdict) for task, verdict in self._judged])

    @property
    def _verdict(self) -> str:
        counts = self.counts
        if counts["unchecked"] == len(self._judged):
            return "no task confirmed"
        return "ok" if self.ok else "not ok"

    def _causes(self) -> list[tuple[Reason, list[tuple[AnyTask, Check]]]]:
        """The checks that were not valid, grouped by a cause that is the same but for its values. Worst first."""
        groups: dict[tuple[Reason, str], list[tuple[AnyTask, Check]]] = {}
        for task, verdict in self._judged:
            parts = [part for part in (verdict.gold, verdict.noop) if part] or [verdict]
            # One fault often ends both checks.
            distinct = {part.error or part.detail: part for part in reversed(parts) if part.reason != "valid"}
            for check in reversed(distinct.values()):
                cause = re.sub(r"'[^']*'|[\d.]+", "", check.detail or "")
                groups.setdefault((check.reason, cause), []).append((task, check))
        ranked = sorted(groups.items(), key=lambda group: (REASONS.index(group[0][0]), -len(group[1])))
        return [(reason, members) for (reason, _), members in ranked]

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        counts = ", ".join(f"{tasks:,} {reason}" for reason, tasks in self.counts.items() if tasks)
        only = "" if self._mode == "all" else f", {self._mode} only"
        lines = [f"Validation of {self._name}{only}: {self._verdict} ({counts})"]
        causes = self._causes()
        for reason, members in causes[:_CAUSES_SHOWN]:
            tasks = ", ".join(str(task.data.idx) for task, _ in members[:_TASKS_SHOWN])
            where = f"{count(len(members), 'task')} ({tasks}{', …' if members[_TASKS_SHOWN:] else ''})"
            lines.append(f"  {reason}, {where}: {one_line(members[0][1].detail or '', 240)}")
        if causes[_CAUSES_SHOWN:]:
            lines.append(f"  and {count(len(causes) - _CAUSES_SHOWN, 'other cause')}; see .to_frame()")
        return printable("\n".join([*lines, *(f"  {note}" for note in self._notes)]))

    def _repr_html_(self) -> str:
        from vfnb.views.check_validation import validation_page

        return validation_page(self)


async def validate(
    env_spec: EnvSpec,
    taskset: Taskset,
    n: int | None = None,
    only: Only = None,
    reference: ReferenceSource = None,
    threshold: float | None = None,
    concurrency: int = 64,
    name: str | None = None,
    output_dir: str | os.PathLike[str] = "runs",
    resume: bool = False,
    progress: bool = True,
) -> Validation:
    _check_arguments(only, threshold, name, resume)
    n = None if n is None else whole_number(n, "n", least=1)
    concurrency = whole_number(concurrency, "concurrency", least=1)
    source = Reference(reference)
    store = None if name is None else ValidationStore(layout.run_path(output_dir, name), resume=resume)
    async with UnsavedRun.open(env_spec, taskset) as unsaved:
        tasks = await load_tasks(taskset, n, unsaved)
        source.check([task.data for task in tasks])
        validator = Validator(env_spec, unsaved, only or "all", source, None if threshold is None else float(threshold))
        with store or contextlib.nullcontext():
            verdicts = [_reused(store, validator, task, position) for position, task in enumerate(tasks)]
            reused = sum(verdict is not None for verdict in verdicts)
            await _fill_in(verdicts, tasks, validator, store, concurrency, progress)
    notes = [
        *([_FLOW_JUDGES] if env_spec.flow._judges_attempts and only in (None, "gold") else []),
        *([NOTHING_HANDED] if NOTHING_HANDED in unsaved._said else []),
        *env_spec.redefinitions(),
    ]
    judged = [(task, verdict) for task, verdict in zip(tasks, verdicts, strict=True) if verdict]
    return Validation(env_spec.name, validator.mode, judged, reused, notes, store.path if store else None)


async def _fill_in(
    verdicts: list[Verdict | None],
    tasks: Sequence[AnyTask],
    validator: Validator,
    store: ValidationStore | None,
    concurrency: int,
    progress: bool,
) -> None:
    async def check(position: int) -> None:
        verdicts[position] = verdict = await validator.verdict(tasks[position], position)
        if store:
            store.append(verdict)
        display.advance(verdict.reason)

    if store:
        settings = {"mode": validator.mode, "num_tasks": len(tasks), "threshold": validator.threshold}
        store.begin({"taskset": {"id": validator.env_spec.name}, **settings}, verdicts, validator.mode)
    display = CheckProgress(
        f"Validation of {validator.env_spec.name}",
        len(tasks),
        is_shown=progress,
        reused=[verdict.reason for verdict in verdicts if verdict],
        saved_in=short_path(store.path) if store else None,
    )
    owed = [position for position, verdict in enumerate(verdicts) if verdict is None]
    with display:
        try:
            await sweep(owed, check, concurrency, display.tick)
        finally:
            if store:
                store.settle(verdicts, validator.mode)


def _reused(store: ValidationStore | None, validator: Validator, task: AnyTask, position: int) -> Verdict | None:
    saved = store.find(task.hash, validator.mode, validator.version(task)) if store else None
    return saved and saved.model_copy(update=validator.placed(task, position))


def _check_arguments(only: object, threshold: object, name: object, resume: object) -> None:
    if only not in (None, "setup", "gold", "noop"):
        raise ConfigError(f'only must be "setup", "gold" or "noop", or None for gold and noop, not {only!r}.')
    is_number = isinstance(threshold, numbers.Real) and not isinstance(threshold, bool) and math.isfinite(threshold)
    if threshold is not None and not is_number:
        raise ConfigError(f"threshold must be the total reward that counts as solved, such as 1.0, not {threshold!r}.")
    if resume not in (True, False):
        raise ConfigError(f"resume must be True or False, not {resume!r}. The validation goes in name=.")
    if resume and name is None:
        raise ConfigError('resume=True needs a name, by which to find the verdicts again: name="checked".')


def _row(task: AnyTask, verdict: Verdict) -> dict[str, Any]:
    row: dict[str, Any] = {"task_idx": task.data.idx, "task_key": task.key, "verdict": verdict.reason}
    row["detail"] = verdict.detail
    modes: tuple[Mode, ...] = ("gold", "noop")
    for mode in modes:
        check = verdict.part(mode)
        row[mode] = check and check.reason
        row[f"{mode}_reward"] = math.nan if check is None or check.reward is None else check.reward
    gold = verdict.part("gold")
    return row | {"reference": gold and gold.reply, "prompt": task.data.prompt_text, "seconds": verdict.elapsed}
