"""The validation of an Env: whether each task can be solved, and is not solved already.

From the top: the checks of one task, the folder that saves verdicts, the result, and `validate` itself.
"""

import contextlib
import hashlib
import json
import os
import re
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args

from pydantic import BaseModel

from vfnb.checks.marks import (
    TOLERANCE,
    Marks,
    displays,
    load_tasks,
    rewards_tool_use,
    sweep,
)
from vfnb.checks.reference import NO_REFERENCE, Reference, ReferenceSource, RightReply
from vfnb.engine.scripted import Script, ScriptedRun
from vfnb.records.errors import ConfigError, Error, ResumeError, StorageError, TaskError, capture_error
from vfnb.records.trace import checked_number
from vfnb.rollout.context import EnvSpec
from vfnb.rollout.flows.base import Flow
from vfnb.rollout.sandbox import NOTHING_HANDED
from vfnb.rollout.task_setup import TaskSetup
from vfnb.store import layout
from vfnb.store.writer import LockedFolder, run_path, write_json, write_whole
from vfnb.support.fingerprint import Depth, as_version
from vfnb.support.jsonable import jsonable
from vfnb.support.text import count, figure, one_line
from vfnb.support.version import __version__
from vfnb.tasks.selection import AnyTask
from vfnb.tasks.taskset import Taskset, whole_number
from vfnb.views.cards.checks import validation_page, validation_text

if TYPE_CHECKING:
    import pandas as pd

Mode = Literal["all", "setup", "gold", "noop"]
Reason = Literal["error", "timeout", "invalid", "unchecked", "valid"]
REASONS: tuple[Reason, ...] = get_args(Reason)
"""Of two checks, the one that comes first here decides."""
FINAL: tuple[Reason, ...] = ("valid", "invalid", "unchecked")


FORMAT = 1


_WAYS_TO_CHECK = "give the Task a solve or a validate, or pass a list of turns as reference="
_NEEDS_SOLVE = f"the reward looks at what the tools did, which a reply alone cannot show; {_WAYS_TO_CHECK}"
_NO_REPLY_IS_SCORED = (
    f"a single reply is not what this flow scores, as in a game (if it is, set scores_a_reply); {_WAYS_TO_CHECK}"
)
_FLOW_JUDGES = "The flow adds rewards of its own, which the reference is not put to. The noop check does include them."
_HINT = "Where the answer is right, say what a whole right reply is with reference=, or what is enough with threshold=."


class Check(BaseModel):
    """The outcome of one check, under verifiers' names."""

    reason: Reason
    detail: str | None = None
    """Why, in words."""
    elapsed: float = 0.0
    error: str | None = None
    error_type: str | None = None
    traceback: str | None = None
    reward: float | None = None
    rewards: dict[str, float] | None = None
    reply: str | None = None


class Verdict(Check):
    """The outcome of a task's checks, and a row of `results.jsonl`. As in verifiers, `task_key` is the task's hash."""

    index: int | None = None
    name: str | None = None
    mode: Mode
    task_position: int
    task_key: str
    version: str | None = None
    """Of everything but the task's data that the verdict depends on."""
    gold: Check | None = None
    noop: Check | None = None

    def part(self, mode: Mode) -> Check | None:
        return self if self.mode == mode else {"gold": self.gold, "noop": self.noop}.get(mode)


@dataclass
class Validator:
    """The checks of one validation, which give a task its verdict."""

    env_spec: EnvSpec
    unsaved: ScriptedRun
    mode: Mode
    reference: Reference
    threshold: float | None
    replies_suffice: bool = False
    """Whether a reply alone has been paid on some task."""
    _versions: dict[TaskSetup, str] = field(default_factory=dict)

    def version(self, task: AnyTask) -> str:
        task_setup, versions = self.unsaved.task_setup(task), self.unsaved.versions
        if task_setup not in self._versions:
            parts: list[Any] = [{name: as_version(hook.code.digest()) for name, hook in task_setup.hooks.items()}]
            parts += [self.env_spec.agent.model_dump(include={"runtime", "scoring", "artifacts"}, exclude_unset=True)]
            for role in self.env_spec.flow.roles or ["agent"]:
                parts += [(role, versions.of(source)) for source in task_setup.for_role(role).toolbox.sources]
            if self.mode != "setup":
                parts += [
                    {key: (bound.version, bound.signal.weight) for key, bound in task_setup.scorer.signals.items()}
                ]
                parts += [self.reference.version(versions), self.threshold, *_flow_versions(self.env_spec.flow)]
                parts += [as_version(control.code_digest()) for control in task_setup.controls.all]
                parts += [self.env_spec.system_prompt, rewards_tool_use(self.env_spec, task_setup)]
            self._versions[task_setup] = hashlib.sha256(ascii(parts).encode()).hexdigest()[:12]
        return self._versions[task_setup]

    def may_need_tools(self, task: AnyTask) -> bool:
        return rewards_tool_use(self.env_spec, self.unsaved.task_setup(task), replies_suffice=self.replies_suffice)

    def placed(self, task: AnyTask, position: int) -> dict[str, Any]:
        return {"index": task.data.idx, "name": task.data.name, "task_position": position, "task_key": task.hash}

    async def verdict(self, task: AnyTask, position: int) -> Verdict:
        checks = _Checks(self, task)
        fields = self.placed(task, position) | {"mode": self.mode, "version": self.version(task)}
        if self.mode != "all":
            return Verdict(**dict(await checks.timed(self.mode)), **fields)
        gold, noop = await checks.timed("gold"), await checks.timed("noop")
        worst = min(gold, noop, key=lambda check: REASONS.index(check.reason))
        shared = worst.model_dump(include={"reason", "detail", "error", "error_type"})
        return Verdict(**shared, elapsed=gold.elapsed + noop.elapsed, gold=gold, noop=noop, **fields)


def _flow_versions(flow: Flow) -> list[object]:
    digests = (flow._version(hook, Depth.EVERYTHING) for hook in ("start", "setup", "run", "finalize"))
    hooks = [digest and as_version(digest) for digest in digests]
    settings = {name: value for name, value in vars(flow).items() if isinstance(value, str | int | float)}
    roles = {name: role.trainable for name, role in flow.roles.items()}
    return [type(flow).__name__, hooks, settings, roles, flow.headline, flow.scores_a_reply]


class _Checks:
    """The gold, noop and setup checks of one task. Each starts afresh, with the task's setup."""

    def __init__(self, validator: Validator, task: AnyTask) -> None:
        self._validator, self._unsaved, self._task = validator, validator.unsaved, task
        self._reference, self._threshold = validator.reference, validator.threshold
        self._task_setup = self._unsaved.task_setup(task)
        self._by_reference: Check | None = None

    async def timed(self, mode: Mode) -> Check:
        began = time.monotonic()
        check: Check = await getattr(self, mode)()
        return check.model_copy(update={"elapsed": time.monotonic() - began})

    async def setup(self) -> Check:
        trace, _ = await self._unsaved.own_check(self._task, validate=False)
        return _failure(trace.errors[-1], trace.is_timeout) if trace.errors else Check(reason="valid")

    async def gold(self) -> Check:
        if "validate" in self._task_setup.hooks:
            trace, passed = await self._unsaved.own_check(self._task)
            if trace.errors:
                return _failure(trace.errors[-1], trace.is_timeout)
            if passed is False:
                return Check(reason="invalid", detail=f"{type(self._task).__name__}.validate returned False")
            if passed and not self._reference.was_given and "solve" not in self._task_setup.hooks:
                return Check(reason="valid")
            check = await self._reference_check()
            return Check(reason="valid") if passed and check.reason == "unchecked" else check
        check = await self._reference_check()
        # Where nothing was scored, setup has yet to run.
        if check.reason == "unchecked" and check.reply is None and "solve" not in self._task_setup.hooks:
            setup = await self.setup()
            return check if setup.reason == "valid" else setup
        return check

    async def noop(self) -> Check:
        marks = Marks(await self._unsaved.untouched(self._task))
        if not marks.is_scored:
            return _unscored(marks, "an untouched attempt")
        if self._threshold is not None:
            earned = f"{figure(marks.total)}, which reaches the threshold of {self._threshold:g}"
            is_paid = marks.total >= self._threshold - TOLERANCE
        elif not marks.main():
            return _scored("unchecked", marks, "no reward has a positive weight; pass threshold=")
        else:
            full = await self._unearned_full_marks(marks)
            earned, is_paid = marks.listed(full), bool(full)
        return _scored("invalid", marks, f"an untouched attempt earns {earned}") if is_paid else _scored("valid", marks)

    async def _unearned_full_marks(self, marks: Marks) -> list[str]:
        """The main rewards that pay an untouched attempt in full, unless a right reply is still well ahead."""
        full = marks.full(marks.main())
        if not full:
            return []
        right = (await self._reference_check()).reward
        if right is not None:
            return full if right < marks.total + marks.heaviest / 2 else []
        # A main reward may skip an empty reply, which does not promote a shaping one.
        return marks.full(marks.main(bound.signal.weight for bound in self._task_setup.scorer.rewards))

    async def _reference_check(self) -> Check:
        if self._by_reference is None:
            self._by_reference = await self._score_reference()
        return self._by_reference

    async def _score_reference(self) -> Check:
        if "solve" in self._task_setup.hooks and not self._reference.was_given:
            return await self._score_solve()
        try:
            right = await self._reference.of(self._task, self._task_setup)
        except Exception as error:
            return _failure(capture_error(error, TaskError, where="reference"), is_timeout=False)
        if right and right.script:
            marks = Marks(await self._unsaved.play(self._task, right.script))
            return await self._judge(marks, None) if marks.is_scored else _unscored(marks, "the reference")
        if not self._validator.env_spec.flow.scores_a_reply:
            return Check(reason="unchecked", detail=_NO_REPLY_IS_SCORED)
        if right is None:
            return Check(reason="unchecked", detail=NO_REFERENCE)
        first = await self._score_reply(right)
        for other in right.in_usual_formats() if first.reason not in ("valid", "timeout") else ():
            check = await self._score_reply(other)
            if check.reason == "valid":
                return check
        if first.reason == "invalid" and self._validator.may_need_tools(self._task):
            return Check(reason="unchecked", detail=_NEEDS_SOLVE, reply=right.text)
        return first

    async def _score_solve(self) -> Check:
        episode = await self._unsaved.attempt(self._task, Script(solves=True))
        marks, has_spoken = Marks(episode), episode.traces[0].last_reply or episode.num_turns > 1
        # What it says may have to pass through the flow, as a game's moves do.
        if has_spoken and not self._validator.env_spec.flow.scores_a_reply and not marks.full(marks.main()):
            marks = Marks(await self._unsaved.play(self._task, Script(solves=True)))
        return await self._judge(marks, None) if marks.is_scored else _unscored(marks, "what solve did")

    async def _score_reply(self, right: RightReply) -> Check:
        marks = Marks(await self._unsaved.attempt(self._task, Script.of(right.text)))
        check = await self._judge(marks, right) if marks.is_scored else _unscored(marks, "the reference")
        check.reply = right.text
        return check

    async def _judge(self, marks: Marks, right: RightReply | None) -> Check:
        if self._threshold is not None:
            if marks.total >= self._threshold - TOLERANCE:
                return _scored("valid", marks)
            earned = f"{figure(marks.total)}, short of the threshold of {self._threshold:g}"
            return _scored("invalid", marks, f"the reference earns {earned}")
        main = marks.main()
        if not main:
            return _scored("unchecked", marks, "no reward has a positive weight; pass threshold=")
        full = marks.full(main)
        if full and full != main:
            # One may be a penalty, or a format that any reply can meet. What a wrong answer loses tells them apart.
            wrong = next(map(right.format, right.answer.wrong()), "") if right else ""
            rival = Marks(await self._unsaved.attempt(self._task, Script.of(wrong)))
            if rival.error:
                return _unscored(rival, f"the wrong answer {one_line(wrong, 40)!r}, scored for comparison,")
            full = [name for name in full if rival.scores.get(name, 0.0) < marks.scores[name]]
        if full:
            return _scored("valid", marks)
        short = [name for name in main if not marks.full([name])]
        return _scored("invalid", marks, f"the reference earns only {marks.listed(short)}")


def _scored(reason: Reason, marks: Marks, detail: str | None = None) -> Check:
    return Check(reason=reason, detail=detail, reward=marks.total, rewards=marks.scores)


def _unscored(marks: Marks, what: str) -> Check:
    if marks.error is None:
        return Check(reason="unchecked", detail=f"{what} has no score: {marks.why_unscored}")
    return _failure(marks.error, marks.is_timeout, f"{what} could not be scored: ")


def _failure(error: Error, is_timeout: bool, context: str = "") -> Check:
    return Check(
        reason="timeout" if is_timeout else "error",
        detail=(context if error.stage != "setup" else "") + error.message,
        error=error.message,
        error_type=error.type,
        traceback=error.traceback,
    )


class ValidationStore(LockedFolder):
    """A validation's folder. Verdicts are appended as they come, and put in order at the end."""

    def begin(self, validator: Validator, tasks: Sequence[AnyTask], *, resume: bool) -> list[Verdict | None]:
        """Save the settings. Returns, for each task, the saved verdict that still holds."""
        with self.explained():
            saved = self._read(resume=resume)
            kept = []
            for position, task in enumerate(tasks):
                verdict = saved.get((task.hash, validator.mode, validator.version(task)))
                kept.append(verdict and verdict.model_copy(update=validator.placed(task, position)))
            settings = {"format": FORMAT, "vfnb": __version__, "taskset": {"id": validator.env_spec.name}}
            settings |= {"mode": validator.mode, "num_tasks": len(tasks), "threshold": validator.threshold}
            write_json(self.path / layout.VALIDATION_SETTINGS, settings)
        self.settle(kept, validator.mode)
        return kept

    def append(self, verdict: Verdict) -> None:
        with self.explained(), (self.path / layout.RESULTS).open("ab") as file:
            file.write(_line(verdict))

    def settle(self, verdicts: Sequence[Verdict | None], mode: Mode) -> None:
        """Leave one row for each task that has a verdict. Any other row is first made safe beside them."""
        with self.explained():
            rows, aside = [_line(verdict) for verdict in verdicts if verdict], self._lines(layout.SET_ASIDE)
            safe = {*rows, *aside}
            if others := [line for line in self._lines(layout.RESULTS) if line not in safe]:
                write_whole(self.path / layout.SET_ASIDE, b"".join(aside + others))
            write_whole(self.path / layout.RESULTS, b"".join(rows))
            write_json(self.path / "summary.json", summarise(verdicts, mode))

    def _read(self, *, resume: bool) -> dict[tuple[str, Mode, str | None], Verdict]:
        # Settings that are missing or damaged are written anew, since each row says what it was a verdict on.
        with contextlib.suppress(FileNotFoundError, ValueError, KeyError, TypeError):
            number = json.loads((self.path / layout.VALIDATION_SETTINGS).read_bytes())["format"]
            if number > FORMAT:
                raise StorageError(
                    f"{self.path} has validation format {number}, and this vfnb reads up to {FORMAT}. Upgrade it."
                )
        rows = self._lines(layout.RESULTS)
        if rows and not resume:
            raise ResumeError(
                f"Validation {self.path.name!r} already has {count(len(rows), 'verdict')}. "
                "Pass resume=True to continue it, or choose another name."
            )
        verdicts = []
        for line in self._lines(layout.SET_ASIDE) + rows if resume else ():
            with contextlib.suppress(ValueError):  # A torn or damaged row is checked again.
                verdicts.append(Verdict.model_validate(json.loads(line)))
        return {(one.task_key, one.mode, one.version): one for one in verdicts if one.reason in FINAL}

    def _lines(self, name: str) -> list[bytes]:
        file = self.path / name
        return [line + b"\n" for line in file.read_bytes().split(b"\n") if line.strip()] if file.exists() else []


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
    fields = dict(check) | {"valid": None if check.reason == "unchecked" else check.reason == "valid"}
    return {
        name: _saved_row(value) if isinstance(value, Check) else value
        for name, value in fields.items()
        if value is not None or name in theirs
    }


class ValidationReport:
    """The verdicts of a validation, with what there is to say about them."""

    def __init__(
        self,
        validator: Validator,
        tasks: Sequence[AnyTask],
        verdicts: Sequence[Verdict | None],
        reused: int,
        path: Path | None,
    ) -> None:
        self.name = validator.env_spec.name
        self.mode = validator.mode
        self.reused = reused
        self.path = path
        self.judged = [(task, verdict) for task, verdict in zip(tasks, verdicts, strict=True) if verdict]
        self.counts = {reason: number for reason, number in _outcomes(verdicts).items() if reason != "missing"}
        self.ok = self.counts["valid"] > 0 and self.counts["valid"] + self.counts["unchecked"] == len(self.judged)
        self.notes = [
            *([_FLOW_JUDGES] if validator.env_spec.flow._judges_attempts and self.mode in ("all", "gold") else []),
            *([NOTHING_HANDED] if NOTHING_HANDED in validator.unsaved.notes else []),
            *validator.env_spec.redefinitions(),
            *([_HINT] if _replies_found(verdicts, "invalid") else []),
        ]

    def causes(self) -> list[tuple[Reason, list[tuple[AnyTask, Check]]]]:
        """The checks that were not valid, grouped by a cause that is the same but for its values. Worst first."""
        groups: dict[tuple[Reason, str], list[tuple[AnyTask, Check]]] = {}
        for task, verdict in self.judged:
            parts = [part for part in (verdict.gold, verdict.noop) if part] or [verdict]
            # One fault often ends both checks.
            distinct = {part.error or part.detail: part for part in reversed(parts) if part.reason != "valid"}
            for check in reversed(distinct.values()):
                cause = re.sub(r"'[^']*'|[\d.]+", "", check.detail or "")
                groups.setdefault((check.reason, cause), []).append((task, check))
        ranked = sorted(groups.items(), key=lambda group: (REASONS.index(group[0][0]), -len(group[1])))
        return [(reason, members) for (reason, _), members in ranked]


class Validation:
    """What `Env.validate` found: a verdict for each task. Show it, or read `ok` and `to_frame()`.

    `path` is the folder that holds the verdicts, or None if the validation was given no name.
    """

    def __init__(self, report: ValidationReport) -> None:
        self._report, self.path = report, report.path

    @property
    def ok(self) -> bool:
        """True if some task is valid, and none is invalid, failed or timed out. Unchecked tasks count neither way."""
        return self._report.ok

    @property
    def counts(self) -> dict[str, int]:
        """How many tasks are `valid`, `unchecked`, `invalid`, `timeout` and `error`."""
        return dict(self._report.counts)

    def to_frame(self) -> "pd.DataFrame":
        """A row for each task: its `verdict` and the `detail` of why, then each check's verdict and reward.

        >>> bad = validation.to_frame().query("verdict == 'invalid'")
        """
        import pandas as pd

        rows = [_row(task, verdict) for task, verdict in self._report.judged]
        return pd.DataFrame(rows).astype({"gold_reward": float, "noop_reward": float})

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return validation_text(self._report)

    def _repr_html_(self) -> str:
        return validation_page(self._report)


async def validate(
    env_spec: EnvSpec,
    taskset: Taskset,
    n: int | None = None,
    only: Literal["setup", "gold", "noop"] | None = None,
    reference: ReferenceSource = None,
    threshold: float | None = None,
    concurrency: int = 64,
    name: str | None = None,
    output_dir: str | os.PathLike[str] = "runs",
    resume: bool = False,
    progress: bool = True,
) -> Validation:
    if only not in (None, "setup", "gold", "noop"):
        raise ConfigError(f'only must be "setup", "gold" or "noop", or None for gold and noop, not {only!r}.')
    if resume not in (True, False) or (resume and name is None):
        raise ConfigError(
            'resume must be True or False, and True needs a name to find the verdicts by: name="checked".'
        )
    threshold = None if threshold is None else checked_number(threshold, "threshold", 1.0)
    concurrency = whole_number(concurrency, "concurrency", least=1)
    source = Reference(reference)
    path = None if name is None else run_path(output_dir, name)
    async with ScriptedRun.open(env_spec, taskset) as unsaved, contextlib.AsyncExitStack() as stack:
        tasks = await load_tasks(taskset, n, unsaved, source)
        validator = Validator(env_spec, unsaved, only or "all", source, threshold)
        verdicts: list[Verdict | None] = [None] * len(tasks)
        store = stack.enter_context(contextlib.closing(ValidationStore(path, "validation"))) if path else None
        if store:
            verdicts = store.begin(validator, tasks, resume=resume)
            stack.callback(store.settle, verdicts, validator.mode)
        reused = sum(verdict is not None for verdict in verdicts)
        await _fill_in(verdicts, tasks, validator, store, concurrency, progress)
    return Validation(ValidationReport(validator, tasks, verdicts, reused, path))


async def _fill_in(
    verdicts: list[Verdict | None],
    tasks: Sequence[AnyTask],
    validator: Validator,
    store: ValidationStore | None,
    concurrency: int,
    progress: bool,
) -> None:
    outcomes: Counter[str] = Counter(verdict.reason for verdict in verdicts if verdict)

    async def check(position: int) -> None:
        verdicts[position] = verdict = await validator.verdict(tasks[position], position)
        if store:
            store.append(verdict)
        outcomes[verdict.reason] += 1

    shown = displays(
        f"Validation of {validator.env_spec.name}", outcomes, store.path if store else None, progress=progress
    )
    await sweep({at: task for at, task in enumerate(tasks) if not verdicts[at]}, check, concurrency, *shown)
    # Where a reply alone was paid, tools may be no excuse for the tasks on which it was not.
    validator.replies_suffice = bool(_replies_found(verdicts, "valid"))
    excused = {
        at: tasks[at] for at, gold in _replies_found(verdicts, "unchecked").items() if gold.detail == _NEEDS_SOLVE
    }
    await sweep({at: task for at, task in excused.items() if not validator.may_need_tools(task)}, check, concurrency)


def _replies_found(verdicts: Sequence[Verdict | None], reason: Reason) -> dict[int, Check]:
    """By position, the gold checks that scored a right reply and came out so."""
    golds = (verdict and verdict.part("gold") for verdict in verdicts)
    return {at: gold for at, gold in enumerate(golds) if gold and gold.reply and gold.reason == reason}


def _row(task: AnyTask, verdict: Verdict) -> dict[str, Any]:
    gold, noop = verdict.part("gold"), verdict.part("noop")
    return {
        "task_idx": task.data.idx,
        "task_key": task.key,
        "verdict": verdict.reason,
        "detail": verdict.detail,
        "gold": gold and gold.reason,
        "gold_reward": gold and gold.reward,
        "noop": noop and noop.reason,
        "noop_reward": noop and noop.reward,
        "reference": gold and gold.reply,
        "prompt": task.data.prompt_text,
        "seconds": verdict.elapsed,
    }
