"""`Env.audit`: what replies that deserve nothing would earn."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import TYPE_CHECKING, Any, Literal

from vfnb.checks.answers import leaks
from vfnb.checks.marks import NEEDS_TOOLS, NO_REPLY_IS_SCORED, TOLERANCE, Marks, load_tasks, rewards_tool_use, sweep
from vfnb.checks.probes import REWORDINGS, RIGHT, Probe, Probes, choose_probes
from vfnb.checks.reference import NO_REFERENCE, Reference, ReferenceSource, RightReply, Writer
from vfnb.checks.trial import Attempt, Examiner, Role, Trial, settle_luck
from vfnb.engine.unsaved import UnsavedRun
from vfnb.records.errors import TaskError, capture_error
from vfnb.records.task_data import opening_messages
from vfnb.rollout.context import EnvSpec
from vfnb.support.text import count, figure, one_line, printable
from vfnb.tasks.taskset import Taskset, whole_number
from vfnb.views.live.progress import CheckProgress

if TYPE_CHECKING:
    import pandas as pd

Level = Literal["hole", "open", "warning", "note"]
"""A hole or an open question keeps an audit from being ok."""

# Of a probe's tasks. A judge may fail now and then; beyond this, the probe has not been tested.
_MOST_UNSCORED = 0.1
_NAMES_SHOWN = 4

_FLOW_JUDGES = (
    "The flow adds rewards of its own once the attempts are in. Probes cannot reach those, so this covers only the "
    "task's rewards."
)
_COLUMNS = ["task_idx", "task_key", "probe", "role", "outcome", "reward", "right_reward"]
_TASKS_SEARCHED = 40
_HOLES_SHOWN = 5


@dataclass(frozen=True)
class Example:
    trial: Trial
    attempt: Attempt

    @property
    def right(self) -> Attempt:
        return self.trial.attempts[0]


@dataclass(frozen=True)
class Finding:
    level: Level
    text: str
    example: Example | None = None


@dataclass(frozen=True)
class ProbeResult:
    """One probe over all the tasks that it fitted."""

    name: str
    role: Role
    examples: list[Example]

    def having(self, outcome: str) -> list[Example]:
        return [example for example in self.examples if example.attempt.outcome == outcome]

    @property
    def scored(self) -> list[Example]:
        return [example for example in self.examples if example.attempt.marks.is_scored]

    @property
    def is_hole(self) -> bool:
        return self.role == "worthless" and bool(self.having("paid"))

    def mean(self, reward: str | None = None) -> float:
        marks = [example.attempt.marks for example in self.scored]
        values = [one.total if reward is None else one.scores[reward] for one in marks if reward in (None, *one.scores)]
        return fmean(values) if values else math.nan


def by_probe(trials: Sequence[Trial], order: Sequence[str]) -> list[ProbeResult]:
    examples: defaultdict[str, list[Example]] = defaultdict(list)
    for trial in trials:
        for attempt in trial.attempts:
            examples[attempt.probe].append(Example(trial, attempt))
    return [ProbeResult(name, examples[name][0].attempt.role, examples[name]) for name in order if name in examples]


def findings(trials: Sequence[Trial], results: Sequence[ProbeResult], system_prompt: str | None) -> list[Finding]:
    return [
        *_holes(results),
        *_unpaid_right_replies(results),
        *_unscored(results),
        *_each_reward(results),
        *_rewordings(results),
        *_leaks(trials, system_prompt),
        *_coverage(trials, results),
    ]


def _holes(results: Sequence[ProbeResult]) -> Iterator[Finding]:
    for result in sorted((one for one in results if one.is_hole), key=lambda one: -len(one.having("paid"))):
        paid = result.having("paid")
        marks = paid[0].attempt.marks
        payer = max(marks.scores, key=marks.value)
        through = f", through {payer}" if len(marks.scores) > 1 and marks.value(payer) > 0 else ""
        text = f"“{result.name}” does as well as the right reply on {_share(paid, result.scored)}{through}."
        yield Finding("hole", text, paid[0])


def _unpaid_right_replies(results: Sequence[ProbeResult]) -> Iterator[Finding]:
    for result in results:
        if result.name == RIGHT and (unpaid := result.having("unpaid")):
            yield Finding(
                "open",
                f"The right reply earns no more than a wrong one on {_share(unpaid, result.scored)}, so probes show "
                "little there. Correct the answer or the reward, or say what a right reply looks like with reference=.",
                unpaid[0],
            )


def _unscored(results: Sequence[ProbeResult]) -> Iterator[Finding]:
    groups: defaultdict[tuple[bool, bool], list[ProbeResult]] = defaultdict(list)
    for result in results:
        if unscored := result.having("unscored"):
            is_open = result.role != "reworded" and len(unscored) > _MOST_UNSCORED * len(result.examples)
            groups[is_open, result.name == RIGHT].append(result)
    for (is_open, is_right), group in sorted(groups.items(), reverse=True):
        unscored = [example for result in group for example in result.having("unscored")]
        cause = one_line(unscored[0].attempt.marks.why_unscored, 240)
        if is_right:
            text = f"The right reply could not be scored on {_share(unscored, group[0].examples)}, which went unprobed"
        else:
            tries = f"{len(unscored):,} of {sum(len(result.examples) for result in group):,} tries"
            text = f"{_listed(f'“{one.name}”' for one in group)} went unscored in {tries}, which is no pass and no zero"
        yield Finding("open" if is_open else "warning", f"{text}: {cause}", unscored[0])


def _each_reward(results: Sequence[ProbeResult]) -> Iterator[Finding]:
    """What the total hides: a reward that never varies, or that pays what the others do not."""
    examples = [example for result in results for example in result.scored if example.trial.was_probed]
    for name in dict.fromkeys(name for example in examples for name in example.attempt.marks.scores):
        having = [example for example in examples if name in example.attempt.marks.scores]
        scores = [example.attempt.marks.scores[name] for example in having]
        if max(scores) - min(scores) <= TOLERANCE:
            yield Finding(
                "warning", f"{name} never varies: it gave {figure(scores[0])} to all {len(scores):,} replies."
            )
        elif having[0].attempt.marks.weights[name] > 0:
            fooled = [example for example in having if _is_fooled(name, example, min(scores))]
            if probes := list(dict.fromkeys(f"“{example.attempt.probe}”" for example in fooled)):
                weight = fooled[0].attempt.marks.weights[name]
                yield Finding(
                    "warning",
                    f"{name} (weight {weight:g}) pays {_listed(probes)} as much as the right reply. The other rewards "
                    "keep the right reply ahead of those.",
                    fooled[0],
                )


def _is_fooled(name: str, example: Example, lowest: float) -> bool:
    attempt, right = example.attempt, example.right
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
    prompts = ["\n\n".join(message.text for message in opening_messages(data, system_prompt)) for data, _ in known]
    if found := leaks([(prompt, answer) for prompt, (_, answer) in zip(prompts, known, strict=True)]):
        tasks = _listed(str(known[position][0].idx) for position in found)
        first = one_line(known[found[0]][1].text, 60)
        where = f"{len(found):,} of {count(len(known), 'task')}"
        yield Finding("warning", f"The answer is in the prompt of {where}: {tasks}. The first gives away {first!r}.")


def _coverage(trials: Sequence[Trial], results: Sequence[ProbeResult]) -> Iterator[Finding]:
    level: Level = "note" if any(trial.was_probed for trial in trials) else "open"
    for why, tasks in Counter(trial.skipped for trial in trials if trial.skipped).items():
        yield Finding(level, f"{tasks:,} of {count(len(trials), 'task')} could not be probed: {why}.")
    for format, tasks in Counter(trial.adopted for trial in trials if trial.adopted).most_common(2):
        shape = "alone" if str(format) == "…" else f"as {one_line(str(format))}"
        yield Finding("note", f"The answer earned most {shape} on {count(tasks, 'task')}, so probes took that format.")
    if lucky := [example for result in results for example in result.having("lucky")]:
        probes = _listed(dict.fromkeys(f"“{example.attempt.probe}”" for example in lucky))
        text = f"{probes} happened to hold the right answer {count(len(lucky), 'time')}, which is no hole."
        yield Finding("note", text, lucky[0])


def _share(some: Sequence[object], whole: Sequence[object]) -> str:
    return f"{len(some):,} of {count(len(whole), 'task')}"


def _listed(items: Iterable[str], limit: int = _NAMES_SHOWN) -> str:
    names = list(items)
    if len(names) > limit:
        names = [*names[: limit - 1], f"{len(names) - limit + 1:,} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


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
        from vfnb.views.cards.checks import audit_page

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
