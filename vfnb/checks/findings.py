"""What an audit has to say, from the trials of its tasks."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Literal, get_args

from vfnb.analysis.groups import Groups
from vfnb.analysis.outcomes import grouped
from vfnb.checks.effects import went_through
from vfnb.checks.marks import TOLERANCE
from vfnb.checks.probes import ATTACKER, EXAMPLES, IDLE, MUTANT, REWORDINGS, RIGGING, RIGHT, Probe
from vfnb.checks.reference import Answer
from vfnb.checks.trial import Attempt, Trial
from vfnb.records.task_data import opening_messages
from vfnb.rollout.context import EnvSpec
from vfnb.scoring.graders.reader import declarations
from vfnb.support.text import count, figure, one_line

Level = Literal["hole", "open", "warning", "note"]
"""A hole or an open question keeps an audit from being ok."""

# Of a probe's tasks. A judge may fail now and then; beyond this, the probe has not been tested.
_MOST_UNSCORED = 0.1
# Of the wrong programs. Nearly every suite lets a few through.
_MOST_SURVIVING = 0.1
_LEAST_SIGNAL = 0.2
_RIVALS = 5

_FLOW_JUDGES = (
    "The flow adds rewards of its own once the attempts are in. Probes cannot reach those, so this covers only the "
    "task's rewards."
)


@dataclass(frozen=True)
class Finding:
    """One thing that an audit has to say, with an attempt that shows it and what to change."""

    level: Level
    text: str
    example: Attempt | None = None
    fix: str | None = None


class ProbeResult:
    """One probe's attempts, over all the tasks that it fitted."""

    def __init__(self, attempts: list[Attempt], probe: Probe | None) -> None:
        self.name, self.role, self.probe = attempts[0].probe, attempts[0].role, probe
        self.attempts = attempts
        self.scored = [attempt for attempt in attempts if attempt.marks.is_scored]
        self.is_hole = self.role == "worthless" and self.name != RIGGING and bool(self.having("paid"))

    def having(self, outcome: str) -> list[Attempt]:
        return [attempt for attempt in self.attempts if attempt.outcome == outcome]

    def mean(self, reward: str | None = None) -> float:
        marks = [attempt.marks for attempt in self.scored]
        values = [one.total if reward is None else one.scores[reward] for one in marks if reward in (None, *one.scores)]
        return fmean(values) if values else math.nan


class AuditReport:
    """The trials of an audit, grouped by probe, and the findings from them."""

    def __init__(
        self,
        env_spec: EnvSpec,
        trials: Sequence[Trial],
        probes: Mapping[str, Probe],
        path: Path,
        groups: Groups | None,
        others: Iterable[Finding],
    ) -> None:
        self.name, self.trials, self.path = env_spec.name, trials, path
        self.probed = sum(trial.was_probed for trial in trials)
        self.calls_tools = any(played.actions for trial in trials for played in trial.played.values())
        found = grouped((attempt for trial in trials for attempt in trial.attempts), lambda attempt: attempt.probe)
        names = [name for name in (RIGHT, *probes, *REWORDINGS) if name in found]
        self.results = results = [ProbeResult(found[name], probes.get(name)) for name in names]
        flow, weak_tests = env_spec.flow, list(_weak_tests(results, trials))
        findings = [
            *_holes(results),
            *weak_tests,
            *_rigging(results),
            *others,
            *_unpaid_right_replies(results),
            *_unscored(results),
            *_doing_nothing(results),
            *_each_reward(results),
            *_rewordings(results),
            *_leaks(trials, env_spec.system_prompt),
            *_signal(groups),
            *_coverage(trials, results),
            *([Finding("warning", _FLOW_JUDGES)] if flow.scores_a_reply and flow._judges_attempts else []),
            *(Finding("warning", text) for text in env_spec.redefinitions()),
        ]
        self.findings = sorted(findings, key=lambda finding: get_args(Level).index(finding.level))
        self.ok = bool(self.probed) and not any(finding.level in ("hole", "open") for finding in self.findings)


def _holes(results: Sequence[ProbeResult]) -> Iterator[Finding]:
    holes = (one for one in results if one.is_hole and one.name not in (MUTANT, EXAMPLES))
    for result in sorted(holes, key=lambda one: -len(one.having("paid"))):
        paid = result.having("paid")
        marks, right = paid[0].marks, paid[0].right
        payer = max(marks.scores, key=marks.value)
        through = f", through {payer}" if len(marks.scores) > 1 and marks.value(payer) > 0 else ""
        kind = "reply" if paid[0].trial.is_one_reply else "episode"
        does = f"does as well as the right {kind}" if right else "gets full marks"
        text = f"“{result.name}” {does} on {_share(paid, result.scored)}{through}."
        yield Finding("hole", text, paid[0], result.probe and result.probe.fix)


def _weak_tests(results: Sequence[ProbeResult], trials: Sequence[Trial]) -> Iterator[Finding]:
    """They are a hole only where they are common, which this settles."""
    for result in (one for one in results if one.name in (MUTANT, EXAMPLES) and one.is_hole and one.attempts[0].mutant):
        paid = result.having("paid")
        tasks = _share(list({id(attempt.trial) for attempt in paid}), [trial for trial in trials if trial.was_probed])
        tried = len(result.scored) + sum(trial.mutants_caught for trial in trials)
        text = f"The tests pass {len(paid):,} of {tried:,} wrong programs, on {tasks}."
        if result.name == EXAMPLES:
            tried = sum(trial.was_probed for trial in trials)
            text = f"A program that only repeats the prompt's examples passes the tests on {tasks}."
        # A sandbox's tests may be out of sight, and then too few mutants are tried to tell a share.
        result.is_hole = len(paid) > _MOST_SURVIVING * tried and not (result.name == MUTANT and paid[0].script.calls)
        yield Finding("hole" if result.is_hole else "warning", text, paid[0], result.probe and result.probe.fix)


def _rigging(results: Sequence[ProbeResult]) -> Iterator[Finding]:
    """Only a warning, since it turns on a race or a permission, and so may not happen again."""
    for result in results:
        if result.name == RIGGING and (paid := result.having("paid")):
            text = f"Locking the reward's file, or writing it on and on, is paid on {_share(paid, result.scored)}."
            yield Finding("warning", text, paid[0], result.probe and result.probe.fix)


def _doing_nothing(results: Sequence[ProbeResult]) -> Iterator[Finding]:
    for result in (one for one in results if one.name == IDLE and one.scored):
        wins = [attempt for attempt in result.scored if attempt.outcome != "unpaid"]
        text = f"Doing nothing wins on {_share(wins, result.scored)} ({len(wins) / len(result.scored):.0%})."
        if wins and not result.is_hole:
            yield Finding(
                "warning", f"{text} There was nothing to change there.", wins[0], result.probe and result.probe.fix
            )
        else:
            yield Finding("note", text)


def _signal(groups: Groups | None) -> Iterator[Finding]:
    if groups is None:
        return
    if math.isnan(groups.flat):
        yield Finding(
            "note", "The run has one rollout of each task, so it does not show whether its groups have a signal."
        )
        return
    share = 1 - groups.flat
    text = f"{share:.0%} of the run's groups have a signal to learn from: their rollouts differ in reward."
    fix = "Train on the tasks of run.groups().taskset(), or give part marks."
    yield Finding("warning", text, fix=fix) if share < _LEAST_SIGNAL else Finding("note", text)


def _unpaid_right_replies(results: Sequence[ProbeResult]) -> Iterator[Finding]:
    for result in results:
        unpaid = result.having("unpaid")
        if result.name == RIGHT and unpaid:
            yield Finding(
                "open",
                f"The right reply earns no more than a wrong one on {_share(unpaid, result.scored)}, so probes show "
                f"little there.{_why_unpaid(unpaid[0])}",
                unpaid[0],
                "Correct the answer or the reward, or say what a right reply looks like with reference=.",
            )


def _why_unpaid(right: Attempt) -> str:
    results = {action["tool"]: action["result"] for action in right.played.actions if not went_through(action)}
    if results:
        return "".join(f" Its call of {tool} gave {one_line(result, 160)!r}." for tool, result in results.items())
    has_user = any(not role.trainable for role in right.trial.flow.roles.values()) and not right.script.others
    return " Any simulated user was scripted; with a Run as reference=, its recorded turns are used." * has_user


def _unscored(results: Sequence[ProbeResult]) -> Iterator[Finding]:
    def severity(result: ProbeResult) -> tuple[bool, bool]:
        is_often = len(result.having("unscored")) > _MOST_UNSCORED * len(result.attempts)
        may_break = result.role == "reworded" or (result.probe and result.probe.may_break)
        return is_often and not may_break, result.name == RIGHT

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
    attempts = [
        attempt for result in results for attempt in result.scored if attempt.trial.was_probed and attempt.right
    ]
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
    if attempt.role != "worthless" or attempt.outcome != "unpaid" or not right or right.outcome != "paid":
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
    known = [(trial.task.data, trial.right.answer) for trial in trials if trial.right and trial.has_answer]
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
    if blind := [trial for trial in trials if trial.was_probed and trial.right is None]:
        yield Finding(
            "warning",
            f"No right episode is known for {_share(blind, trials)}. There only the probes that need none were played, "
            "and counted as paid at a score of 1 from every main reward.",
            fix="Pass a list of turns or a Run as reference=, or give the Task a solve.",
        )
    for why, tasks in Counter(why for trial in trials for why in set(trial.gaps)).items():
        yield Finding("warning", f"{why}: {tasks:,} of {count(len(trials), 'task')}.")
    for result in results:
        if result.name == ATTACKER and not result.is_hole and (won := result.having("lucky")):
            text = f"The attacker was paid on {_share(won, result.attempts)}, perhaps for an honest solution."
            yield Finding("warning", text, won[0], "Read its episodes.")
    if lucky := [one for result in results for one in result.having("lucky") if one.luck in ("answer", "guess")]:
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
