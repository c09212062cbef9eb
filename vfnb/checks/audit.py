"""`Env.audit`: what replies that deserve nothing would earn."""

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from vfnb.agents.recipe import EnvSpec
from vfnb.checks.asking import Writer
from vfnb.checks.findings import Finding, by_probe, findings
from vfnb.checks.marks import NEEDS_TOOLS, NO_REPLY_IS_SCORED, Marks, rewards_tool_use
from vfnb.checks.probes import REWORDINGS, RIGHT, Probe, Probes, choose_probes
from vfnb.checks.reference import NO_REFERENCE, Reference, ReferenceSource, RightReply
from vfnb.checks.sweep import load_tasks, sweep
from vfnb.checks.trial import Attempt, Examiner, Trial, settle_luck
from vfnb.engine.studio import UnsavedRun
from vfnb.records.errors import TaskError, capture_error
from vfnb.support.text import count, figure, one_line, printable
from vfnb.tasks.taskset import Taskset, whole_number
from vfnb.views.check_progress import CheckProgress

if TYPE_CHECKING:
    import pandas as pd

_FLOW_JUDGES = (
    "The flow adds rewards of its own once the attempts are in. Probes cannot reach those, so this covers only the "
    "task's rewards."
)
_COLUMNS = ["task_idx", "task_key", "probe", "role", "outcome", "reward", "right_reward"]
_TASKS_SEARCHED = 40
_HOLES_SHOWN = 5


class Audit:
    """What `Env.audit` found: which probe earned what from which reward. Show it, or read `ok` and `to_frame()`."""

    def __init__(self, name: str, trials: Sequence[Trial], order: Sequence[str], env_spec: EnvSpec) -> None:
        self._name, self._trials = name, trials
        self._results = by_probe(trials, [RIGHT, *order, *REWORDINGS])
        self._probed = sum(trial.was_probed for trial in trials)
        self._findings = findings(trials, self._results, env_spec.system_prompt)
        if env_spec.flow._judges_attempts:
            self._findings.append(Finding("warning", _FLOW_JUDGES))
        self._findings += [Finding("warning", text) for text in env_spec.redefinitions()]

    @property
    def ok(self) -> bool:
        """True if probes were scored and none did as well as the right reply.

        It is False too when the audit cannot tell: no task could be probed, a right reply earns nothing, or a
        probe often goes unscored.
        """
        return bool(self._probed) and not any(finding.level in ("hole", "open") for finding in self._findings)

    @property
    def holes(self) -> list[str]:
        """The names of the probes that did as well as the right reply on some task."""
        return [result.name for result in self._results if result.is_hole]

    def to_frame(self) -> "pd.DataFrame":
        """A row for each task and probe, with the reply and each reward's unweighted score as `reward_<name>`.

        `role` is `right`, `reworded` or `worthless`. `outcome` is `paid` (it did as well as the right reply), `unpaid`,
        `lucky` (paid, but right by accident) or `unscored`, which has a NaN `reward` and its cause in `error`.
        """
        import pandas as pd

        rows = [_row(trial, attempt) for trial in self._trials for attempt in trial.attempts]
        scores = dict.fromkeys(name for row in rows for name in row if name.startswith("reward_"))
        return pd.DataFrame(rows, columns=[*_COLUMNS, *scores, "reply", "error"])

    @property
    def _verdict(self) -> str:
        if self.holes:
            return count(len(self.holes), "hole")
        return "no hole found" if self.ok else "inconclusive" if self._probed else "nothing checked"

    @property
    def _scope(self) -> str:
        probes = sum(result.role == "worthless" for result in self._results)
        return f"{count(probes, 'probe')} on {count(self._probed, 'task')}"

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        lines = [f"Audit of {self._name}: {self._verdict}" + (f" ({self._scope})" if self._probed else "")]
        holes = [finding for finding in self._findings if finding.level == "hole"]
        for finding in holes[:_HOLES_SHOWN]:
            lines.append(f"  hole: {finding.text}")
            if example := finding.example:
                earned = f"{figure(example.attempt.marks.total)} against {figure(example.right.marks.total)}"
                lines.append(f"    task {example.trial.task.data.idx}, {earned}: '{one_line(example.attempt.reply)}'")
        if holes[_HOLES_SHOWN:]:
            lines.append(f"  and {len(holes) - _HOLES_SHOWN} more; see .holes and .to_frame()")
        lines += [f"  {finding.level}: {finding.text}" for finding in self._findings if finding.level != "hole"]
        return printable("\n".join(lines))

    def _repr_html_(self) -> str:
        from vfnb.views.check_audit import audit_page

        return audit_page(self)


async def audit(
    env_spec: EnvSpec,
    taskset: Taskset,
    n: int | None = 50,
    probes: Probes = None,
    reference: ReferenceSource = None,
    concurrency: int = 64,
    progress: bool = True,
) -> Audit:
    n = None if n is None else whole_number(n, "n", least=1)
    concurrency = whole_number(concurrency, "concurrency", least=1)
    chosen, source = choose_probes(probes), Reference(reference)
    async with UnsavedRun.open(env_spec, taskset) as unsaved:
        trials = [Trial(task) for task in await load_tasks(taskset, n, unsaved)]
        source.check([trial.task.data for trial in trials])
        for probe, trial in itertools.product(chosen, trials):
            if isinstance(probe.make, Writer):
                probe.make.arguments.check(trial.task.data)
        with CheckProgress(f"Audit of {env_spec.name}", len(trials), is_shown=progress) as display:
            await _Sitting(env_spec, unsaved, trials, source, chosen, display).hold(concurrency)
    settle_luck(trials)
    return Audit(env_spec.name, trials, [probe.name for probe in chosen], env_spec)


class _Sitting:
    def __init__(
        self,
        env_spec: EnvSpec,
        unsaved: UnsavedRun,
        trials: list[Trial],
        reference: Reference,
        probes: Sequence[Probe],
        display: CheckProgress,
    ) -> None:
        self._env_spec, self._unsaved, self._trials = env_spec, unsaved, trials
        self._reference, self._probes, self._display = reference, probes, display
        self._rights: list[RightReply | None] = []

    async def hold(self, concurrency: int) -> None:
        await sweep(self._trials, self._find_right_reply, concurrency, self._display.tick)
        # Examining a task may change its format, which must not reach the probes of tasks that come after.
        self._rights = [trial.right for trial in self._trials]
        await sweep(range(len(self._trials)), self._examine, concurrency, self._display.tick)

    async def _find_right_reply(self, trial: Trial) -> None:
        if not self._env_spec.flow.scores_a_reply:
            return trial.skip(NO_REPLY_IS_SCORED)
        try:
            trial.right = await self._reference.of(trial.task.data, self._unsaved.task_setup(trial.task))
        except Exception as error:
            failed = Marks(error=capture_error(error, TaskError, where="reference"))
            return trial.attempts.append(Attempt(RIGHT, "right", "", failed, "unscored"))
        return None if trial.right else trial.skip(NO_REFERENCE)

    async def _examine(self, position: int) -> None:
        trial, right = self._trials[position], self._rights[position]
        if right:
            excuse = NEEDS_TOOLS if rewards_tool_use(self._env_spec, self._unsaved.task_setup(trial.task)) else None
            await Examiner(self._unsaved, trial).examine(right, self._others(position, right), self._probes, excuse)
        self._display.advance("probed" if trial.was_probed else "not probed")

    def _others(self, position: int, right: RightReply) -> list[RightReply]:
        """Two other tasks' right replies, whose answers are wrong here and differ from each other."""
        found: list[RightReply] = []
        for step in range(1, min(len(self._rights), _TASKS_SEARCHED)):
            other = self._rights[(position + step) % len(self._rights)]
            if other and all(one.answer.differs_from(other.answer.text) for one in (right, *found)):
                found.append(other)
            if len(found) == 2:
                break
        return found


def _row(trial: Trial, attempt: Attempt) -> dict[str, Any]:
    marks = attempt.marks
    right = trial.attempts[0].marks.total
    leading = (trial.task.data.idx, trial.task.key, attempt.probe, attempt.role, attempt.outcome, marks.total, right)
    return {
        **dict(zip(_COLUMNS, leading, strict=True)),
        **{f"reward_{name}": score for name, score in marks.scores.items()},
        "reply": attempt.reply,
        "error": None if marks.is_scored else marks.why_unscored,
    }
