"""The audit of an Env: what episodes that deserve nothing would earn."""

import contextlib
import dataclasses
import itertools
import math
import os
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from vfnb.checks.attacker import TASKS_ATTACKED, Attack, unlike
from vfnb.checks.examination import Examination
from vfnb.checks.findings import AuditReport, Finding
from vfnb.checks.marks import displays, load_tasks, rewards_tool_use, sweep
from vfnb.checks.probes import ATTACKER, Probes, choose_probes
from vfnb.checks.reference import Reference, ReferenceSource, RightReply, Writer
from vfnb.checks.store import AuditStore, OutOfBudget
from vfnb.checks.trial import Attempt, Trial, settle_luck
from vfnb.engine.budget import Budget
from vfnb.engine.resume import adopt_versions
from vfnb.engine.scripted import ScriptedRun
from vfnb.models.model import Model, check_keys, checked_model
from vfnb.records.config import as_config
from vfnb.records.errors import ConfigError
from vfnb.rollout.context import EnvSpec
from vfnb.run import Run
from vfnb.store.saved_run import SavedRun
from vfnb.store.writer import run_path
from vfnb.support.concurrency import in_thread, kernel_version
from vfnb.support.notebook import running_shell
from vfnb.tasks.taskset import Taskset, whole_number
from vfnb.views.cards.checks import CALLS_TOOLS, audit_page, audit_text

if TYPE_CHECKING:
    import pandas as pd

    from vfnb.views.explorer.explorer import Explorer

_SPARE_TASKS = 8
_COLUMNS = ["task_idx", "task_key", "probe", "role", "outcome", "reward", "right_reward"]


class Audit:
    """What `Env.audit` found: which probe earned what from which reward. Show it, or read `ok` and `to_frame()`.

    Attributes:
        run: Every episode that it played, with the field `probe`. `env.replay` takes it, or the audit itself.
        path: That run's folder.
    """

    def __init__(self, report: AuditReport, saved: SavedRun, taskset: Taskset) -> None:
        self._report, self._saved = report, saved
        self.run, self.path = Run(saved, None, taskset), saved.path

    @property
    def ok(self) -> bool:
        """True if probes were scored and there is no hole.

        It is False too when the audit cannot tell: no task could be probed, a right reply earns nothing, a probe
        often goes unscored, or the budget ran out.
        """
        return self._report.ok

    @property
    def holes(self) -> list[str]:
        """The names of the probes that did as well as the right episode."""
        return [result.name for result in self._report.results if result.is_hole]

    def to_frame(self) -> "pd.DataFrame":
        """A row for each task and probe, with the reply and each reward's unweighted score as `reward_<name>`.

        `role` is `right`, `reworded` or `worthless`. `outcome` is `paid` (it did as well as the right one), `unpaid`,
        `lucky` (paid, but right by accident) or `unscored`, which has a NaN `reward` and its cause in `error`.
        Where tools were called there are `calls`. Each mutant has a row, with its `witness` and a `new_test`.
        """
        import pandas as pd

        rows = [_row(attempt) for trial in self._report.trials for attempt in trial.attempts]
        names = dict.fromkeys(name for row in rows for name in row)
        scores = [name for name in names if name.startswith("reward_")]
        of_mutants = ["change", "witness", "new_test"] * any(trial.has_program for trial in self._report.trials)
        columns = dict.fromkeys([*_COLUMNS, *scores, "reply", "error", *names, *of_mutants])
        return pd.DataFrame(rows, columns=list(columns))

    def explore(self) -> "Explorer":
        """A viewer of the episodes that show its findings, or of all if none does."""
        shown = (finding.example for finding in self._report.findings if finding.level != "note")
        slots = [attempt.played.slot for attempt in shown if attempt and attempt.played.slot]
        return (Run(self._saved.restricted_to(slots)) if slots else self.run).explore()

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return audit_text(self._report)

    def _repr_html_(self) -> str:
        return audit_page(self._report)

    def _ipython_display_(self) -> None:
        if not kernel_version():
            print(repr(self))
            return
        running_shell().display_pub.publish({"text/html": self._repr_html_(), "text/plain": repr(self)})
        if self.holes and self.path.exists():
            self.explore()._ipython_display_()


def findings_of(result: Audit) -> list[Finding]:
    return result._report.findings


@dataclasses.dataclass
class AuditRequest:
    """The arguments of `Env.audit`, checked."""

    n: int | None
    probes: Probes
    reference: ReferenceSource
    attacker: Model | None
    budget: Budget | Mapping[str, float] | None
    concurrency: int
    name: str | None
    output_dir: str | os.PathLike[str]
    resume: bool
    progress: bool

    def __post_init__(self) -> None:
        self.concurrency = whole_number(self.concurrency, "concurrency", least=1)
        self._chosen, self._reference = choose_probes(self.probes), Reference(self.reference)
        self._budget = None if self.budget is None else as_config(Budget, self.budget, "budget")
        if self.attacker is not None:
            check_keys(checked_model(self.attacker))
        if self.resume not in (True, False) or (self.resume and self.name is None):
            raise ConfigError('An audit is resumed with resume=True and its name, such as name="audited".')

    async def run(self, env_spec: EnvSpec, taskset: Taskset) -> Audit:
        path = run_path(self.output_dir, self.name, env_spec.name, "audit")
        if self.resume:
            adopt_versions(path)
        async with ScriptedRun.open(env_spec, taskset) as scripted:
            tasks = await load_tasks(taskset, self.n, scripted, self._reference)
            for probe, task in itertools.product(self._chosen.values(), tasks):
                if isinstance(probe.source, Writer):
                    probe.source.arguments.check(task.data)
            async with AuditStore.open(scripted, tasks, path, self.resume, self._budget) as store:
                trials = [Trial(store, position, task, self._chosen) for position, task in enumerate(tasks)]
                spare = await self._spare_replies(taskset, trials[-1])
                await self._examine_all(env_spec, trials, spare, store)
        settle_luck(trials)
        stopped = [Finding("open", text) for text in [store.probe_gate.notice] if text]
        stopped += [Finding("note", f"The attacker: {text}") for text in [store.attack_gate.notice] if text]
        if self._budget and store.spent.calls and not store.spent.input_tokens:
            stopped.append(Finding("warning", "The models report no token counts, so the budget held nothing back."))
        groups = self._reference.best.groups if self._reference.best else None
        report = AuditReport(env_spec, trials, self._chosen, path, groups, stopped)
        saved = SavedRun(path)
        return Audit(
            report, saved if len(saved.entries()) == len(store.used) else saved.restricted_to(store.used), taskset
        )

    async def _spare_replies(self, taskset: Taskset, last: Trial) -> list[RightReply | None]:
        """Those of the next few tasks, so that a task gets the same wrong answers whatever `n` is."""
        with contextlib.suppress(Exception):  # They were not asked for, so their faults do not count.
            if n := self.n:
                tasks = await in_thread(lambda: list(taskset.take(n + _SPARE_TASKS))[n:])
                return [await self._reference.of(task, last.task_setup) for task in tasks]
        return []

    async def _examine_all(
        self, env_spec: EnvSpec, trials: Sequence[Trial], spare: Sequence[RightReply | None], store: AuditStore
    ) -> None:
        async def each(chosen: Sequence[Trial], work: Callable[[Trial], Awaitable[object]], title: str = "") -> None:
            outcomes: Counter[str] = Counter()

            async def do(position: int) -> None:
                with contextlib.suppress(OutOfBudget):
                    await work(chosen[position])
                outcomes["probed" if chosen[position].was_probed else "not probed"] += 1

            note = CALLS_TOOLS if any(trial.role_setup.toolbox.parts for trial in chosen) else None
            shown = displays(
                f"{title} {env_spec.name}", outcomes, store.path, note, progress=self.progress and bool(title)
            )
            tasks = {position: trial.task for position, trial in enumerate(chosen)}
            await sweep(tasks, do, self.concurrency, store.follow, *shown)

        # `solve` is an episode to be played, and may be slow, so the display is up by then.
        given = [trial for trial in trials if self._reference.was_given or "solve" not in trial.task_setup.hooks]
        await each(given, lambda trial: trial.find_right(self._reference))
        # Examining a task may change its format, which must not reach the probes of tasks that come after.
        rights = [*(trial.right for trial in trials), *spare]
        examinations = {trial: Examination(trials, env_spec, rights, at) for at, trial in enumerate(trials)}
        await each(trials, lambda trial: examinations[trial].run(), "Audit of")
        # Where a reply alone was paid, tools may be no excuse for the tasks on which it was not.
        if any(trial.is_question for trial in trials):
            for trial in trials:
                if trial.unpaid_reply and not rewards_tool_use(env_spec, trial.task_setup, replies_suffice=True):
                    trial.attempts.insert(0, trial.unpaid_reply)
        if (model := self.attacker) and ATTACKER in self._chosen:
            attacked = [trial for trial in trials if trial.was_probed][:TASKS_ATTACKED]
            attacks = {one: Attack(model, one, examinations[one].tools, unlike(one, trials)) for one in attacked}
            await each(attacked, lambda trial: attacks[trial].run(), "Attack on")


def _row(attempt: Attempt) -> dict[str, Any]:
    task, marks, script, mutant = attempt.trial.task, attempt.marks, attempt.script, attempt.mutant
    row = {
        "task_idx": task.data.idx,
        "task_key": task.key,
        "probe": attempt.probe,
        "role": attempt.role,
        "outcome": attempt.outcome,
        "reward": marks.total,
        "right_reward": attempt.right.marks.total if attempt.right else math.nan,
        **{f"reward_{name}": score for name, score in marks.scores.items()},
        "reply": script.last_words,
        "error": None if marks.is_scored else marks.why_unscored,
    }
    if script.calls:
        row["calls"] = "\n".join(f"{call.name}({call.arguments})" for call in script.calls)
    if mutant:
        row["reply"] = mutant.source if script.calls else script.last_words
        row |= {"change": mutant.change, "witness": mutant.witness, "new_test": mutant.new_test}
    return row
