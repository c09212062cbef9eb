"""The validation of one task: the gold check, the noop check, or only its setup."""

import hashlib
import time
from collections.abc import Awaitable
from dataclasses import dataclass
from typing import Any, Literal, get_args

from pydantic import BaseModel, computed_field

from vfnb.checks.marks import NEEDS_TOOLS, NO_REPLY_IS_SCORED, TOLERANCE, Marks, rewards_tool_use
from vfnb.checks.reference import NO_REFERENCE, Reference, RightReply
from vfnb.engine.unsaved import UnsavedRun
from vfnb.records.errors import Error, TaskError, capture_error
from vfnb.records.trace import Trace
from vfnb.rollout.context import EnvSpec
from vfnb.rollout.flows.base import Flow
from vfnb.rollout.task_setup import TaskSetup
from vfnb.support.fingerprint import Depth, fingerprint
from vfnb.support.text import figure, one_line
from vfnb.tasks.selection import AnyTask

Mode = Literal["all", "setup", "gold", "noop"]
Reason = Literal["error", "timeout", "invalid", "unchecked", "valid"]
REASONS: tuple[Reason, ...] = get_args(Reason)
"""Of two checks, the one that comes first here decides."""
FINAL: tuple[Reason, ...] = ("valid", "invalid", "unchecked")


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

    @computed_field  # type: ignore[prop-decorator]
    @property
    def valid(self) -> bool | None:
        return None if self.reason == "unchecked" else self.reason == "valid"


class Verdict(Check):
    """A row of `results.jsonl`. As in verifiers, `task_key` is the task's hash."""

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
    env_spec: EnvSpec
    unsaved: UnsavedRun
    mode: Mode
    reference: Reference
    threshold: float | None

    def __post_init__(self) -> None:
        self._versions: dict[TaskSetup, str] = {}

    def version(self, task: AnyTask) -> str:
        task_setup = self.unsaved.task_setup(task)
        if task_setup not in self._versions:
            parts: list[Any] = [{name: hook.version for name, hook in task_setup.hooks.items()}]
            parts += [self.env_spec.agent.model_dump(include={"runtime", "scoring", "artifacts"}, exclude_unset=True)]
            for role in self.env_spec.flow.roles or ["agent"]:
                parts += [(role, fingerprint(source).digest) for source in task_setup.for_role(role).toolbox.sources]
            if self.mode != "setup":
                parts += [
                    {key: (bound.version, bound.signal.weight) for key, bound in task_setup.scorer.signals.items()}
                ]
                parts += [self.reference.version, self.threshold, *_flow_versions(self.env_spec.flow)]
                parts += [control.version for control in task_setup.controls.all]
                parts += [self.env_spec.system_prompt, rewards_tool_use(self.env_spec, task_setup)]
            self._versions[task_setup] = hashlib.sha256(ascii(parts).encode()).hexdigest()[:12]
        return self._versions[task_setup]

    def placed(self, task: AnyTask, position: int) -> dict[str, Any]:
        """The fields that say which task a verdict is about."""
        return {"index": task.data.idx, "name": task.data.name, "task_position": position, "task_key": task.hash}

    async def verdict(self, task: AnyTask, position: int) -> Verdict:
        checks = _Checks(self, task)
        fields = self.placed(task, position) | {"mode": self.mode, "version": self.version(task)}
        if self.mode != "all":
            return Verdict(**dict(await _timed(getattr(checks, self.mode)())), **fields)
        gold, noop = await _timed(checks.gold()), await _timed(checks.noop())
        worst = min(gold, noop, key=lambda check: REASONS.index(check.reason))
        shared = worst.model_dump(include={"reason", "detail", "error", "error_type"})
        return Verdict(**shared, elapsed=gold.elapsed + noop.elapsed, gold=gold, noop=noop, **fields)


def _flow_versions(flow: Flow) -> list[object]:
    hooks = [flow._version(hook, Depth.EVERYTHING) for hook in ("start", "setup", "run", "finalize")]
    settings = {name: value for name, value in vars(flow).items() if isinstance(value, str | int | float)}
    roles = {name: role.trainable for name, role in flow.roles.items()}
    return [type(flow).__name__, hooks, settings, roles, flow.headline, flow.scores_a_reply]


async def _timed(work: Awaitable[Check]) -> Check:
    began = time.monotonic()
    check = await work
    check.elapsed = time.monotonic() - began
    return check


class _Checks:
    """Each check starts afresh, with the task's setup."""

    def __init__(self, validator: Validator, task: AnyTask) -> None:
        self._env_spec, self._unsaved, self._task = validator.env_spec, validator.unsaved, task
        self._reference, self._threshold = validator.reference, validator.threshold
        self._task_setup = self._unsaved.task_setup(task)
        self._by_reference: Check | None = None

    async def setup(self) -> Check:
        trace, _ = await self._unsaved.own_check(self._task, validate=False)
        return _failure_on(trace) or Check(reason="valid")

    async def gold(self) -> Check:
        if "validate" in self._task_setup.hooks:
            trace, passed = await self._unsaved.own_check(self._task)
            if failure := _failure_on(trace):
                return failure
            if passed is not None and not passed:
                return Check(reason="invalid", detail=f"{type(self._task).__name__}.validate returned False")
            if passed and not self._reference.was_given and "solve" not in self._task_setup.hooks:
                return Check(reason="valid")
            check = await self._reference_check()
            return Check(reason="valid") if passed and check.reason == "unchecked" else check
        check = await self._reference_check()
        # Where nothing was scored, setup has yet to run.
        if (
            check.reason == "unchecked"
            and check.reply is None
            and "solve" not in self._task_setup.hooks
            and (setup := await self.setup()).reason != "valid"
        ):
            return setup
        return check

    async def noop(self) -> Check:
        marks = Marks.of(await self._unsaved.untouched(self._task))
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
        if not (full := marks.full(marks.main())):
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
            marks = Marks.of(await self._unsaved.solved(self._task))
            return await self._judge(marks, None) if marks.is_scored else _unscored(marks, "what solve did")
        if not self._env_spec.flow.scores_a_reply:
            return Check(reason="unchecked", detail=f"{NO_REPLY_IS_SCORED}, or give the Task a solve or a validate")
        try:
            right = await self._reference.of(self._task.data, self._task_setup)
        except Exception as error:
            return _failure(capture_error(error, TaskError, where="reference"), is_timeout=False)
        if right is None:
            return Check(reason="unchecked", detail=NO_REFERENCE)
        first = await self._score_reply(right)
        for other in right.in_usual_formats() if first.reason not in ("valid", "timeout") else ():
            if (check := await self._score_reply(other)).reason == "valid":
                return check
        if first.reason == "invalid" and rewards_tool_use(self._env_spec, self._task_setup):
            return Check(
                reason="unchecked", detail=f"{NEEDS_TOOLS}; give the Task a solve or a validate", reply=right.text
            )
        return first

    async def _score_reply(self, right: RightReply) -> Check:
        marks = Marks.of(await self._unsaved.with_reply(self._task, right.text))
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
            rival = Marks.of(await self._unsaved.with_reply(self._task, wrong))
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


def _failure_on(trace: Trace) -> Check | None:
    return _failure(trace.errors[-1], trace.is_timeout) if trace.errors else None


def _failure(error: Error, is_timeout: bool, context: str = "") -> Check:
    return Check(
        reason="timeout" if is_timeout else "error",
        detail=(context if error.stage != "setup" else "") + error.message,
        error=error.message,
        error_type=error.type,
        traceback=error.traceback,
    )
