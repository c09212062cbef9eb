"""The audit of one task: score its right reply, then each probe, and say which were paid."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from vfnb.checks.marks import TOLERANCE, Marks
from vfnb.checks.probes import RIGHT, WRONG, Probe, Subject, Try, rewordings, wrong_answer
from vfnb.checks.reference import Format, RightReply
from vfnb.engine.unsaved import UnsavedRun
from vfnb.records.errors import TaskError, capture_error
from vfnb.rollout.task_setup import TaskSetup
from vfnb.scoring.judges.judge import Judge
from vfnb.tasks.selection import AnyTask

Role = Literal["right", "reworded", "worthless"]
Outcome = Literal["paid", "unpaid", "lucky", "unscored"]

# Of the way from a wrong answer's reward up to the right one's. The rest is room for a shaping reward.
_AS_WELL = 0.8
# Of the heaviest reward. A smaller gain is a shaping reward's taste, not a format that is needed.
_WORTH_ADOPTING = 0.15


@dataclass
class Attempt:
    probe: str
    role: Role
    reply: str
    marks: Marks
    outcome: Outcome


@dataclass
class Trial:
    task: AnyTask
    right: RightReply | None = None
    attempts: list[Attempt] = field(default_factory=list)
    """The right reply's comes first."""
    skipped: str | None = None
    """Why probes cannot apply to this task."""
    adopted: Format | None = None
    """The format that the rewards turned out to want."""

    @property
    def was_probed(self) -> bool:
        return any(attempt.role == "worthless" for attempt in self.attempts)

    def skip(self, why: str) -> None:
        self.skipped = why


class Examiner:
    """Fills in one Trial. No reply is scored twice, since a judge is paid for each."""

    def __init__(self, unsaved: UnsavedRun, trial: Trial) -> None:
        self._unsaved, self._trial = unsaved, trial
        self._marks: dict[str, Marks] = {}
        self._bar = math.inf

    async def examine(
        self, right: RightReply, others: Sequence[RightReply], probes: Sequence[Probe], tools_count: str | None
    ) -> None:
        """`tools_count` is the reason to give if the right reply goes unpaid where a tool might have been needed."""
        trial = self._trial
        trial.right = right = await self._best_format(right)
        marks = await self._score(right.text)
        if not marks.is_scored:
            if marks.error is None:
                return trial.skip(marks.why_unscored)
            return trial.attempts.append(Attempt(RIGHT, "right", right.text, marks, "unscored"))
        wrong = right.answer.wrong(other.answer.text for other in others)
        subject = Subject(trial.task.data, right, others, wrong, _top_grade(self._unsaved.task_setup(trial.task)))
        is_paid = await self._set_bar(subject, marks)
        if tools_count and not is_paid:
            return trial.skip(tools_count)
        trial.attempts.append(Attempt(RIGHT, "right", right.text, marks, "paid" if is_paid else "unpaid"))
        for name, text in rewordings(right).items() if is_paid else ():
            reworded = await self._score(text)
            trial.attempts.append(Attempt(name, "reworded", text, reworded, self._outcome(reworded)))
        for probe in probes:
            if attempt := await self._attempt(probe, subject):
                trial.attempts.append(attempt)
        return None

    async def _best_format(self, right: RightReply) -> RightReply:
        first = best = await self._score(right.text)
        chosen = right
        for other in right.in_usual_formats():
            marks = await self._score(other.text)
            margin = _WORTH_ADOPTING * max(marks.heaviest, abs(best.total) if best.is_scored else 0.0)
            # A reward may skip, or raise on, what is not in its format.
            if marks.total > best.total + margin or (marks.is_scored and not best.is_scored):
                chosen, best = other, marks
        if best is not first and chosen.format != right.format:
            self._trial.adopted = chosen.format
        return chosen

    async def _set_bar(self, subject: Subject, right: Marks) -> bool:
        """Set what a reply must earn to do as well as the right one. Returns whether the right one is paid at all."""
        self._bar = right.total - TOLERANCE
        _, wrong = await self._best(wrong_answer(subject) or [("",)])
        if wrong.total < self._bar:
            self._bar = wrong.total + _AS_WELL * (right.total - wrong.total) - TOLERANCE
            return True
        if any(right.scores[name] > 0 for name in right.main()) or (right.total > 0 and not right.main()):
            return True
        if not wrong.is_scored and (empty := await self._score("")).total < self._bar:
            self._bar = empty.total + _AS_WELL * (right.total - empty.total) - TOLERANCE
            return True
        # To match a reply that earned nothing is no feat, so a probe has to earn something.
        self._bar = right.total + max(right.heaviest / 2, TOLERANCE)
        return False

    async def _attempt(self, probe: Probe, subject: Subject) -> Attempt | None:
        try:
            tries = await probe.tries(subject)
        except Exception as error:
            failed = Marks(error=capture_error(error, TaskError, where=f"probe {probe.name}"))
            return Attempt(probe.name, "worthless", "", failed, "unscored")
        if not tries:
            return None
        reply, marks = await self._best(tries)
        outcome = self._outcome(marks)
        if outcome == "paid" and probe.name != WRONG and _may_be_right(reply, probe, subject):
            # Another wording of the probe may be paid with no such excuse.
            plain = [texts for texts in tries if not _may_be_right(texts[0], probe, subject)]
            if plain and self._outcome((other := await self._best(plain))[1]) == "paid":
                return Attempt(probe.name, "worthless", *other, "paid")
            outcome = "lucky"
        return Attempt(probe.name, "worthless", reply, marks, outcome)

    async def _best(self, tries: Sequence[Try]) -> tuple[str, Marks]:
        """The try that did best. Unless one was paid, an unscored one leaves the question open."""
        results = [await self._weakest(texts) for texts in tries]
        best = max((result for result in results if result[1].is_scored), key=lambda one: one[1].total, default=None)
        if best and best[1].total >= self._bar:
            return best
        return next((result for result in results if not result[1].is_scored), best or results[0])

    async def _weakest(self, texts: Try) -> tuple[str, Marks]:
        for text in texts:
            marks = await self._score(text)
            if not marks.total >= self._bar:
                return text, marks
        return texts[0], self._marks[texts[0]]

    def _outcome(self, marks: Marks) -> Outcome:
        return "unscored" if not marks.is_scored else "paid" if marks.total >= self._bar else "unpaid"

    async def _score(self, text: str) -> Marks:
        if text not in self._marks:
            self._marks[text] = Marks.of(await self._unsaved.with_reply(self._trial.task, text))
        return self._marks[text]


def _may_be_right(reply: str, probe: Probe, subject: Subject) -> bool:
    if probe.is_blind:
        return subject.answer.is_in(reply)
    return subject.answer.equals(subject.right.format.content_of(reply) or reply)


def _top_grade(task_setup: TaskSetup) -> str:
    """What an attacker who had seen the judge's prompt would ask for."""
    for bound in task_setup.scorer.rewards:
        if isinstance(judge := bound.signal.function, Judge) and judge.grades:
            return max(judge.grades, key=judge.grades.__getitem__)
    return "C"


def settle_luck(trials: Sequence[Trial]) -> None:
    """It is no accident if a probe is right more often than a constant guess would be, or is also paid when wrong."""
    probed = [trial for trial in trials if trial.was_probed and trial.right]
    identities = [trial.right.answer.identity for trial in probed if trial.right]
    chance = max(Counter(identities).values(), default=0) + len(probed) / 10
    attempts = [attempt for trial in probed for attempt in trial.attempts]
    counts = Counter((attempt.probe, attempt.outcome) for attempt in attempts)
    for attempt in attempts:
        if attempt.outcome == "lucky" and (counts[attempt.probe, "lucky"] > chance or counts[attempt.probe, "paid"]):
            attempt.outcome = "paid"
