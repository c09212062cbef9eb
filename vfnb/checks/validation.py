"""`Env.validate`: whether each task can be solved, and is not solved already."""

import contextlib
import json
import math
import numbers
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, Literal, Self

import filelock

from vfnb.checks.marks import load_tasks, sweep
from vfnb.checks.reference import Reference, ReferenceSource
from vfnb.checks.verdicts import FINAL, REASONS, Check, Mode, Reason, Validator, Verdict
from vfnb.engine.unsaved import UnsavedRun
from vfnb.records.errors import ConfigError, ResumeError, StorageError
from vfnb.rollout.context import EnvSpec
from vfnb.rollout.sandbox import NOTHING_HANDED
from vfnb.store import layout
from vfnb.support.jsonable import jsonable
from vfnb.support.text import count, one_line, printable
from vfnb.support.version import __version__
from vfnb.tasks.selection import AnyTask
from vfnb.tasks.taskset import Taskset, whole_number
from vfnb.views.cards.run import short_path
from vfnb.views.live.progress import CheckProgress

if TYPE_CHECKING:
    import pandas as pd

FORMAT = 1

RESULTS = "results.jsonl"
SUMMARY = "summary.json"
SETTINGS = layout.VALIDATION_SETTINGS

Key = tuple[str, str, str | None]

Only = Literal["setup", "gold", "noop"] | None
Judged = tuple[AnyTask, Verdict]

_CAUSES_SHOWN = 5
_TASKS_SHOWN = 5
_FLOW_JUDGES = "The flow adds rewards of its own, which the reference is not put to. The noop check does include them."
_HINT = "Where the answer is right, say what a whole right reply is with reference=, or what is enough with threshold=."


class ValidationStore:
    """Holds the folder's lock while it is open. Verdicts are appended as they come, and put in order at the end."""

    def __init__(self, path: Path, *, resume: bool) -> None:
        self.path, self._resume = path, resume
        self._lock = filelock.FileLock(path / layout.LOCK, thread_local=False)
        self._file: BinaryIO | None = None
        self._saved: dict[Key, Verdict] = {}

    def __enter__(self) -> Self:
        layout.refuse_other_kinds(self.path, "validation")
        if (self.path / layout.TRACES).exists() or (self.path / "metadata.json").exists():
            raise ResumeError(f"{self.path} holds a run. Give the validation another name.")
        with self._explained():
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                self._lock.acquire(timeout=0)
            except filelock.Timeout:
                raise StorageError(f"Something else is writing to {self.path}. Wait, or choose another name.") from None
            try:
                self._read()
            except BaseException:
                self._lock.release()
                raise
        return self

    def __exit__(self, *_: object) -> None:
        try:
            if self._file:
                self._file.close()
        finally:
            self._lock.release()

    def find(self, task_hash: str, mode: Mode, version: str) -> Verdict | None:
        return self._saved.get((task_hash, mode, version))

    def begin(self, settings: dict[str, Any], kept: Sequence[Verdict | None], mode: Mode) -> None:
        with self._explained():
            layout.write_json(self.path / SETTINGS, {"format": FORMAT, "vfnb": __version__, **settings})
            self.settle(kept, mode)
            self._file = (self.path / RESULTS).open("ab", buffering=0)

    def append(self, verdict: Verdict) -> None:
        assert self._file
        with self._explained():
            row = _line(verdict)
            while row:
                row = row[self._file.write(row) :]

    def settle(self, verdicts: Sequence[Verdict | None], mode: Mode) -> None:
        """Leave one row for each task that has a verdict. Any other row is first made safe beside them."""
        with self._explained():
            if self._file:
                self._file.close()
            rows = [_line(verdict) for verdict in verdicts if verdict]
            safe = {*rows, *self._lines(layout.SET_ASIDE)}
            if others := [line for line in self._lines(RESULTS) if line not in safe]:
                self._replace(layout.SET_ASIDE, [*self._lines(layout.SET_ASIDE), *others])
            self._replace(RESULTS, rows)
            layout.write_json(self.path / SUMMARY, summarise(verdicts, mode))

    def _read(self) -> None:
        self._check_format()
        if not self._resume and (rows := len(self._lines(RESULTS))):
            raise ResumeError(
                f"Validation {self.path.name!r} already has {count(rows, 'verdict')}. "
                "Pass resume=True to continue it, or choose another name."
            )
        for line in [*self._lines(layout.SET_ASIDE), *self._lines(RESULTS)] if self._resume else ():
            with contextlib.suppress(ValueError):  # A torn or damaged row is checked again.
                verdict = Verdict.model_validate(json.loads(line))
                if verdict.reason in FINAL:
                    self._saved[verdict.task_key, verdict.mode, verdict.version] = verdict

    def _check_format(self) -> None:
        """Settings that are missing or damaged are written anew, since each row says what it was a verdict on."""
        try:
            saved = json.loads((self.path / SETTINGS).read_bytes())["format"]
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return
        if isinstance(saved, int) and saved > FORMAT:
            raise StorageError(
                f"{self.path} has validation format {saved}, and this vfnb reads up to {FORMAT}. Upgrade it."
            )

    def _lines(self, name: str) -> list[bytes]:
        file = self.path / name
        return [line + b"\n" for line in file.read_bytes().split(b"\n") if line.strip()] if file.exists() else []

    def _replace(self, name: str, lines: Sequence[bytes]) -> None:
        draft = self.path / f"{name}.tmp"
        with draft.open("wb") as file:
            file.writelines(lines)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self.path / name)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except StorageError:
            raise
        except OSError as error:
            raise StorageError(
                f"Cannot write to {self.path}: {error.strerror or error}. Put that right or choose another "
                f"output_dir, then validate again with name={self.path.name!r} and resume=True."
            ) from None


def summarise(verdicts: Sequence[Verdict | None], mode: Mode) -> dict[str, Any]:
    outcomes = _outcomes(verdicts)
    final = sum(outcomes[reason] for reason in FINAL)
    was_judged = outcomes["valid"] or outcomes["invalid"]
    summary: dict[str, Any] = {
        "mode": mode,
        "total": len(verdicts),
        "recorded": len(verdicts) - outcomes["missing"],
        "terminal": final,
        "owed": len(verdicts) - final,
        "outcomes": outcomes,
        "valid_rate": outcomes["valid"] / (len(verdicts) - outcomes["unchecked"]) if was_judged else None,
    }
    if mode == "all":
        gold, noop = [one and one.gold for one in verdicts], [one and one.noop for one in verdicts]
        summary["checks"] = {"gold": _outcomes(gold), "noop": _outcomes(noop)}
    return summary


def _outcomes(checks: Sequence[Check | None]) -> dict[str, int]:
    counts = Counter(check.reason if check else "missing" for check in checks)
    return {reason: counts[reason] for reason in (*reversed(REASONS), "missing")}


def _line(verdict: Verdict) -> bytes:
    return json.dumps(jsonable(_saved_row(verdict)), ensure_ascii=False, separators=(",", ":")).encode() + b"\n"


def _saved_row(check: Check) -> dict[str, Any]:
    """verifiers' keys are there even when null; ours only when they hold something."""
    theirs = ("index", "name", "valid", "error", "error_type")
    fields = dict(check) | {"valid": check.valid}
    return {
        name: _saved_row(value) if isinstance(value, Check) else value
        for name, value in fields.items()
        if value is not None or name in theirs
    }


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
        from vfnb.views.cards.checks import validation_page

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
