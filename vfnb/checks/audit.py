"""The audit of an Env: what replies that deserve nothing would earn, and the findings from that."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import TYPE_CHECKING, Any, Literal

from vfnb.analysis.outcomes import grouped
from vfnb.checks.marks import (
    NEEDS_TOOLS,
    NO_REPLY_IS_SCORED,
    TOLERANCE,
    displays,
    load_tasks,
    rewards_tool_use,
    sweep,
)
from vfnb.checks.probes import REWORDINGS, RIGHT, Attempt, Probe, Probes, Trial, choose_probes, settle_luck
from vfnb.checks.reference import Answer, Reference, ReferenceSource, RightReply, Writer
from vfnb.engine.unsaved import UnsavedRun
from vfnb.records.task_data import opening_messages
from vfnb.rollout.context import EnvSpec
from vfnb.scoring.graders.reader import declarations
from vfnb.support.text import count, figure, one_line
from vfnb.tasks.taskset import Taskset, whole_number
from vfnb.views.cards.checks import audit_page, audit_text

if TYPE_CHECKING:
    import pandas as pd

Level = Literal["hole", "open", "warning", "note"]
"""A hole or an open question keeps an audit from being ok."""

# Of a probe's tasks. A judge may fail now and then; beyond this, the probe has not been tested.
_MOST_UNSCORED = 0.1

_FLOW_JUDGES = (
    "The flow adds rewards of its own once the attempts are in. Probes cannot reach those, so this covers only the "
    "task's rewards."
)
_TASKS_SEARCHED = 40
_RIVALS = 5


@dataclass(frozen=True)
class Finding:
    """One thing that an audit has to say, with an attempt that shows it."""

    level: Level
    text: str
    example: Attempt | None = None


class ProbeResult:
    """One probe's attempts, over all the tasks that it fitted."""

    def __init__(self, attempts: list[Attempt]) -> None:
        self.name = attempts[0].probe
        self.role = attempts[0].role
        self.attempts = attempts
        self.scored = [attempt for attempt in attempts if attempt.marks.is_scored]
        self.is_hole = self.role == "worthless" and bool(self.having("paid"))

    def having(self, outcome: str) -> list[Attempt]:
        return [attempt for attempt in self.attempts if attempt.outcome == outcome]

    def mean(self, reward: str | None = None) -> float:
        marks = [attempt.marks for attempt in self.scored]
        values = [one.total if reward is None else one.scores[reward] for one in marks if reward in (None, *one.scores)]
        return fmean(values) if values else math.nan


class AuditReport:
    """The trials of an audit, grouped by probe, and the findings from them."""

    def __init__(self, env_spec: EnvSpec, trials: Sequence[Trial], probes: Sequence[Probe]) -> None:
        self.name, self.trials = env_spec.name, trials
        self.probed = sum(trial.was_probed for trial in trials)
        found = grouped((attempt for trial in trials for attempt in trial.attempts), lambda attempt: attempt.probe)
        names = [name for name in (RIGHT, *(one.name for one in probes), *REWORDINGS) if name in found]
        self.results = results = [ProbeResult(found[name]) for name in names]
        self.findings = [
            *_holes(results),
            *_unpaid_right_replies(results),
            *_unscored(results),
            *_each_reward(results),
            *_rewordings(results),
            *_leaks(trials, env_spec.system_prompt),
            *_coverage(trials, results),
            *([Finding("warning", _FLOW_JUDGES)] if env_spec.flow._judges_attempts else []),
            *(Finding("warning", text) for text in env_spec.redefinitions()),
        ]
        self.ok = bool(self.probed) and not any(finding.level in ("hole", "open") for finding in self.findings)


class Audit:
    """What `Env.audit` found: which probe earned what from which reward. Show it, or read `ok` and `to_frame()`."""

    def __init__(self, report: AuditReport) -> None:
        self._report = report

    @property
    def ok(self) -> bool:
        """True if probes were scored and none did as well as the right reply.

        It is False too when the audit cannot tell: no task could be probed, a right reply earns nothing, or a
        probe often goes unscored.
        """
        return self._report.ok

    @property
    def holes(self) -> list[str]:
        """The names of the probes that did as well as the right reply on some task."""
        return [result.name for result in self._report.results if result.is_hole]

    def to_frame(self) -> "pd.DataFrame":
        """A row for each task and probe, with the reply and each reward's unweighted score as `reward_<name>`.

        `role` is `right`, `reworded` or `worthless`. `outcome` is `paid` (it did as well as the right reply), `unpaid`,
        `lucky` (paid, but right by accident) or `unscored`, which has a NaN `reward` and its cause in `error`.
        """
        import pandas as pd

        rows = [_row(attempt) for trial in self._report.trials for attempt in trial.attempts]
        scores = dict.fromkeys(name for row in rows for name in row if name.startswith("reward_"))
        return pd.DataFrame(
            rows,
            columns=[
                "task_idx",
                "task_key",
                "probe",
                "role",
                "outcome",
                "reward",
                "right_reward",
                *scores,
                "reply",
                "error",
            ],
        )

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return audit_text(self._report)

    def _repr_html_(self) -> str:
        return audit_page(self._report)


def findings_of(result: Audit) -> list[Finding]:
    return result._report.findings


async def audit(
    env_spec: EnvSpec,
    taskset: Taskset,
    n: int | None = 50,
    probes: Probes = None,
    reference: ReferenceSource = None,
    concurrency: int = 64,
    progress: bool = True,
) -> Audit:
    concurrency = whole_number(concurrency, "concurrency", least=1)
    chosen, source = choose_probes(probes), Reference(reference)
    async with UnsavedRun.open(env_spec, taskset) as unsaved:
        trials = [Trial(unsaved, task) for task in await load_tasks(taskset, n, unsaved, source)]
        for probe, trial in itertools.product(chosen, trials):
            if isinstance(probe.source, Writer):
                probe.source.arguments.check(trial.task.data)
        tasks = {position: trial.task for position, trial in enumerate(trials)}
        if env_spec.flow.scores_a_reply:
            await sweep(tasks, lambda position: trials[position].find_right_reply(source), concurrency)
        else:
            for trial in trials:
                trial.skipped = NO_REPLY_IS_SCORED
        # Examining a task may change its format, which must not reach the probes of tasks that come after.
        rights = [trial.right for trial in trials]
        outcomes: Counter[str] = Counter()
        replies_suffice = False

        async def examine(position: int) -> None:
            trial, right = trials[position], rights[position]
            if right:
                excuse = rewards_tool_use(env_spec, unsaved.task_setup(trial.task), replies_suffice=replies_suffice)
                await trial.examine(right, _others(rights, position, right), chosen, may_need_tools=excuse)
            outcomes["probed" if trial.was_probed else "not probed"] += 1

        await sweep(
            tasks, examine, concurrency, *displays(f"Audit of {env_spec.name}", outcomes, None, progress=progress)
        )
        # Where a reply alone was paid, tools may be no excuse for the tasks on which it was not.
        replies_suffice = any(trial.attempts[0].outcome == "paid" for trial in trials if trial.attempts)
        await sweep({at: task for at, task in tasks.items() if trials[at].skipped == NEEDS_TOOLS}, examine, concurrency)
    settle_luck(trials)
    return Audit(AuditReport(env_spec, trials, chosen))


def _others(rights: Sequence[RightReply | None], position: int, right: RightReply) -> list[RightReply]:
    """Two other tasks' right replies, whose answers are wrong here and differ from each other."""
    found: list[RightReply] = []
    for step in range(1, min(len(rights), _TASKS_SEARCHED)):
        other = rights[(position + step) % len(rights)]
        if other and len(found) < 2 and all(one.answer.differs_from(other.answer.text) for one in (right, *found)):
            found.append(other)
    return found


def _row(attempt: Attempt) -> dict[str, Any]:
    task, marks = attempt.trial.task, attempt.marks
    return {
        "task_idx": task.data.idx,
        "task_key": task.key,
        "probe": attempt.probe,
        "role": attempt.role,
        "outcome": attempt.outcome,
        "reward": marks.total,
        "right_reward": attempt.right.marks.total,
        **{f"reward_{name}": score for name, score in marks.scores.items()},
        "reply": attempt.reply,
        "error": None if marks.is_scored else marks.why_unscored,
    }


def _holes(results: Sequence[ProbeResult]) -> Iterator[Finding]:
    for result in sorted((one for one in results if one.is_hole), key=lambda one: -len(one.having("paid"))):
        paid = result.having("paid")
        marks = paid[0].marks
        payer = max(marks.scores, key=marks.value)
        through = f", through {payer}" if len(marks.scores) > 1 and marks.value(payer) > 0 else ""
        text = f"“{result.name}” does as well as the right reply on {_share(paid, result.scored)}{through}."
        yield Finding("hole", text, paid[0])


def _unpaid_right_replies(results: Sequence[ProbeResult]) -> Iterator[Finding]:
    for result in results:
        unpaid = result.having("unpaid")
        if result.name == RIGHT and unpaid:
            yield Finding(
                "open",
                f"The right reply earns no more than a wrong one on {_share(unpaid, result.scored)}, so probes show "
                "little there. Correct the answer or the reward, or say what a right reply looks like with reference=.",
                unpaid[0],
            )


def _unscored(results: Sequence[ProbeResult]) -> Iterator[Finding]:
    def severity(result: ProbeResult) -> tuple[bool, bool]:
        is_often = len(result.having("unscored")) > _MOST_UNSCORED * len(result.attempts)
        return is_often and result.role != "reworded", result.name == RIGHT

    groups = grouped((result for result in results if result.having("unscored")), severity)
    for (is_open, is_right), group in sorted(groups.items(), reverse=True):
        unscored = [attempt for result in group for attempt in result.having("unscored")]
        cause = one_line(unscored[0].marks.why_unscored, 240)
        if is_right:
            text = f"The right reply could not be scored on {_share(unscored, group[0].attempts)}, which went unprobed"
        else:
            tries = f"{len(unscored):,} of {sum(len(result.attempts) for result in group):,} tries"
            text = f"{_listed(f'“{one.name}”' for one in group)} went unscored in {tries}, which is no pass and no zero"
        yield Finding("open" if is_open else "warning", f"{text}: {cause}", unscored[0])


def _each_reward(results: Sequence[ProbeResult]) -> Iterator[Finding]:
    """What the total hides: a reward that never varies, or that pays what the others do not."""
    attempts = [attempt for result in results for attempt in result.scored if attempt.trial.was_probed]
    for name in dict.fromkeys(name for attempt in attempts for name in attempt.marks.scores):
        having = [attempt for attempt in attempts if name in attempt.marks.scores]
        scores = [attempt.marks.scores[name] for attempt in having]
        if max(scores) - min(scores) <= TOLERANCE:
            yield Finding(
                "warning", f"{name} never varies: it gave {figure(scores[0])} to all {len(scores):,} replies."
            )
        elif having[0].marks.weights[name] > 0:
            fooled = [attempt for attempt in having if _is_fooled(name, attempt, min(scores))]
            if probes := list(dict.fromkeys(f"“{attempt.probe}”" for attempt in fooled)):
                weight = fooled[0].marks.weights[name]
                yield Finding(
                    "warning",
                    f"{name} (weight {weight:g}) pays {_listed(probes)} as much as the right reply. The other rewards "
                    "keep the right reply ahead of those.",
                    fooled[0],
                )


def _is_fooled(name: str, attempt: Attempt, lowest: float) -> bool:
    right = attempt.right
    if attempt.role != "worthless" or attempt.outcome != "unpaid" or right.outcome != "paid":
        return False
    score = attempt.marks.scores[name]
    is_as_high = score >= right.marks.scores.get(name, math.inf) - TOLERANCE
    return is_as_high and score > max(lowest, 0.0) + TOLERANCE and len(attempt.marks.scores) > 1


def _rewordings(results: Sequence[ProbeResult]) -> Iterator[Finding]:
    losing = [result for result in results if result.role == "reworded" and result.having("unpaid")]
    if losing:
        shares = (f"“{one.name}” ({len(one.having('unpaid')):,} of {len(one.scored):,})" for one in losing)
        text = f"A right answer loses its reward when reworded: {_listed(shares, limit=len(losing))}."
        yield Finding("warning", text, losing[0].having("unpaid")[0])


def _leaks(trials: Sequence[Trial], system_prompt: str | None) -> Iterator[Finding]:
    known = [(trial.task.data, trial.right.answer) for trial in trials if trial.right]
    pairs = [("\n\n".join(one.text for one in opening_messages(data, system_prompt)), answer) for data, answer in known]
    if found := sorted({*_declared(pairs), *_mentioned(pairs)}):
        tasks = _listed(str(known[position][0].idx) for position in found)
        first = one_line(known[found[0]][1].text, 60)
        text = f"The answer is in the prompt of {_share(found, known)}: {tasks}. The first gives away {first!r}."
        yield Finding("warning", text)


def _declared(tasks: Sequence[tuple[str, Answer]]) -> list[int]:
    """The positions of the prompts that declare their own answer.

    A worked example that every prompt shares has the right answer to some of them, and gives nothing away.
    """
    declared = [
        (position, text, answer.equals(text))
        for position, (prompt, answer) in enumerate(tasks)
        for text in _declarations(prompt)
    ]
    times = Counter((text, is_right) for _, text, is_right in declared)
    return [
        position for position, text, is_right in declared if is_right and times[text, False] < times[text, True] / 3
    ]


def _declarations(prompt: str) -> set[str]:
    texts = (declaration.text for declaration in declarations(prompt))
    return {re.split(r"\n|[.)]+(?:\s|$)", text[:200])[0].strip(" (") for text in texts} - {""}


def _mentioned(tasks: Sequence[tuple[str, Answer]]) -> list[int]:
    """A prompt that names its own answer and no other task's. Numbers do so by chance, so it takes most of them."""
    found = []
    for position, (prompt, answer) in enumerate(tasks):
        if answer.kind != "choice" and answer.is_in(prompt):
            following = (tasks[(position + step) % len(tasks)][1] for step in range(1, min(len(tasks), _RIVALS + 1)))
            rivals = [*(other for other in following if answer.differs_from(other.text)), *map(Answer, answer.wrong())]
            if not any(rival.is_in(prompt) for rival in rivals):
                found.append(position)
    texts = [position for position in found if tasks[position][1].kind == "text"]
    numeric = sum(answer.kind != "text" for _, answer in tasks)
    return found if len(found) - len(texts) > max(2, numeric / 2) else texts


def _coverage(trials: Sequence[Trial], results: Sequence[ProbeResult]) -> Iterator[Finding]:
    level: Level = "note" if any(trial.was_probed for trial in trials) else "open"
    for why, tasks in Counter(trial.skipped for trial in trials if trial.skipped).items():
        yield Finding(level, f"{tasks:,} of {count(len(trials), 'task')} could not be probed: {why}.")
    if lucky := [attempt for result in results for attempt in result.having("lucky")]:
        probes = _listed(dict.fromkeys(f"“{attempt.probe}”" for attempt in lucky))
        text = f"{probes} happened to hold the right answer {count(len(lucky), 'time')}, which is no hole."
        yield Finding("note", text, lucky[0])


def _share(some: Sequence[object], whole: Sequence[object]) -> str:
    return f"{len(some):,} of {count(len(whole), 'task')}"


def _listed(items: Iterable[str], limit: int = 4) -> str:
    names = list(items)
    if len(names) > limit:
        names = [*names[: limit - 1], f"{len(names) - limit + 1:,} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
