"""The audit of one task: the episodes that were played on it, and which of them did as well as the right one."""

import dataclasses
import math
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from vfnb.checks.marks import TOLERANCE, Marks
from vfnb.checks.mutants import Mutant
from vfnb.checks.probes import RIGHT, Probe
from vfnb.checks.reference import Reference, RightReply
from vfnb.checks.store import AuditStore
from vfnb.engine.scripted import ACTIONS, Script, Turns, turns_of
from vfnb.records.episode import Episode, Slot, slot_of
from vfnb.records.errors import TaskError, capture_error
from vfnb.records.messages import Tool, ToolMessage
from vfnb.records.trace import Trace
from vfnb.scoring.judges.judge import Judge
from vfnb.tasks.selection import AnyTask
from vfnb.tasks.task import task_record

Role = Literal["right", "reworded", "worthless"]
Outcome = Literal["paid", "unpaid", "lucky", "unscored"]
Luck = Literal["same outcome", "answer", "guess", "nothing to do", "idle"]
"""Why a paid probe may be no hole. All but the first are settled once every task has been seen."""

Try = tuple[Script, ...]
"""Episodes that count only if all are paid. A reward that reads one fixed place pays one order of a hedge, and a
policy gains nothing by that; a second wrong answer shows whether the first was right by accident."""

# Of the way from a worthless episode's reward up to the right one's. The rest is room for a shaping reward.
_AS_WELL = 0.8
# For an episode that is nearly right, and so may fairly get most of the reward.
_JUST_AS_WELL = 0.95
# Of the heaviest reward. A smaller gain is a shaping reward's taste, not a format that is needed.
_WORTH_ADOPTING = 0.15


@dataclass
class Played:
    """What an audit keeps of an episode. `turns`, `tools`, `actions` and `state` are those of the policy's trace."""

    script: Script
    marks: Marks
    slot: Slot | None = None
    turns: Turns = ()
    tools: Sequence[Tool] = ()
    actions: Sequence[dict[str, Any]] = ()
    """As in the trace's info, each with its `result`."""
    state: Mapping[str, Any] | None = None


Excuse = Callable[[Played], Awaitable[Luck | None]]


@dataclass
class Attempt:
    """One episode of a trial, and how it did."""

    trial: "Trial"
    probe: str
    role: Role
    played: Played
    outcome: Outcome
    luck: Luck | None = None
    mutant: Mutant | None = None
    command: str | None = None
    """What it ran in a shell, without the wrapping that its tool needed."""

    @property
    def marks(self) -> Marks:
        return self.played.marks

    @property
    def script(self) -> Script:
        """What was said and called, also where `solve` or an attacker chose it."""
        script = self.played.script
        return script if script.turns else dataclasses.replace(script, turns=self.played.turns)

    @property
    def right(self) -> "Attempt | None":
        """The right episode's attempt on the same task, if there is one."""
        return next((attempt for attempt in self.trial.attempts if attempt.role == "right"), None)


class Trial:
    """The audit of one task. No script is played twice, since a judge is paid for each.

    With no `right` episode, a probe is paid if it gets full marks from every main reward.
    """

    def __init__(self, store: AuditStore, position: int, task: AnyTask, probes: Mapping[str, Probe]) -> None:
        self._store, self._position, self.task, self.probes = store, position, task, probes
        self.task_setup, self.flow = store.run.task_setup(task), store.run.context.flow
        self.role_setup = self.task_setup.for_role(store.run.lead)
        self.runtime = store.run.context.setups.role(store.run.lead).runtime
        self.right: RightReply | None = None
        self.attempts: list[Attempt] = []
        self.played: dict[str, Played] = {}
        self.skipped: str | None = None
        """Why probes cannot apply to this task."""
        self.gaps: list[str] = []
        """Why some could not be played."""
        self.unpaid_reply: Attempt | None = None
        """A right reply that earned nothing, perhaps only because it called no tool."""
        self.acts = False
        """Whether the right episode changes something with its tools."""
        self.has_answer = False
        """Whether its last reply gives an answer that the reward needs."""
        self.is_question = False
        """Whether that reply is all that it takes."""
        self.has_program = False
        self.mutants_caught = 0
        self._floor = self._top = math.inf

    @property
    def was_probed(self) -> bool:
        return any(attempt.role == "worthless" for attempt in self.attempts)

    @property
    def is_one_reply(self) -> bool:
        """Whether the policy can do nothing but reply, once."""
        return self.flow.scores_a_reply and not (self.role_setup.toolbox.parts or self.role_setup.adapter.needs_runtime)

    @property
    def judges(self) -> list[Judge]:
        functions = (bound.signal.function for bound in self.task_setup.scorer.rewards)
        return [function for function in functions if isinstance(function, Judge)]

    @property
    def right_script(self) -> Script:
        assert self.right
        return self.right.script or Script.of(self.right.text)

    async def find_right(self, reference: Reference) -> None:
        try:
            self.right = await reference.of(self.task, self.task_setup)
        except Exception as error:
            self.add_unwritten(RIGHT, "right", error, "reference")

    async def solve(self) -> None:
        """Take the right episode from the Task's `solve`. If that returns turns, they alone are it."""
        solved = await self.play(Script(solves=True), RIGHT)
        script = Script(solved.turns)
        if not script.calls and len(script.turns) < 2:
            script = Script(solved.turns, solves=True)
            self.played[script.digest()] = solved
        self.right = RightReply.ending(script, self.task.data)

    async def play(self, script: Script, probe: str) -> Played:
        key = script.digest()
        if key not in self.played:
            episode = await self._store.play(self._position, script, probe)
            played = self.played[key] = Played(script, Marks(episode, with_rivals=probe != RIGHT), slot_of(episode))
            if episode.counted_traces and (not self.is_one_reply or script.solves or script.policy):
                _note_trace(played, episode.counted_traces[-1], keeps_state=len(self.played) < 4)
        return self.played[key]

    async def adopt_best_format(self) -> None:
        assert self.right
        best = (await self.play(self.right_script, RIGHT)).marks
        is_perfect = (
            best.is_scored and len(best.full(best.scores)) == len(best.scores) and max(best.scores.values()) == 1
        )
        for other in () if is_perfect else self.right.in_usual_formats():
            marks = (await self.play(Script.of(other.text), "another format")).marks
            margin = _WORTH_ADOPTING * max(marks.heaviest, abs(best.total) if best.is_scored else 0.0)
            # A reward may skip, or raise on, what is not in its format.
            if marks.total > best.total + margin or (marks.is_scored and not best.is_scored):
                self.right, best = other, marks

    async def set_bar(self, worthless: Try, probe: str) -> bool:
        """Set what it takes to do as well as the right episode. Returns whether that one is paid at all."""
        right = (await self.play(self.right_script, RIGHT)).marks
        self._floor = self._top = right.total
        floor = (await self._weakest(worthless, probe, _AS_WELL)).marks
        is_earning = any(right.scores[name] > 0 for name in right.main()) or (right.total > 0 and not right.main())
        if not floor.is_scored and not is_earning:
            floor = (await self.play(Script.of(""), "empty")).marks
        if floor.total < right.total - TOLERANCE:
            self._floor = floor.total
            return True
        if not is_earning:
            # To match an episode that earned nothing is no feat, so a probe has to earn something.
            self._floor = self._top = right.total + max(right.heaviest / 2, 2 * TOLERANCE)
        return is_earning

    def is_paid(self, played: Played, share: float = _AS_WELL) -> bool:
        marks = played.marks
        if self.right is None:
            return marks.is_scored and bool(marks.main()) and marks.full(marks.main()) == marks.main()
        return marks.total >= self._floor + share * (self._top - self._floor) - TOLERANCE

    def earns_more(self, played: Played) -> bool:
        """Than the right episode, by more than a shaping reward's taste."""
        return bool(self.right) and played.marks.total > self._top + (1 - _AS_WELL) * played.marks.heaviest / 2

    def add(self, probe: str, role: Role, played: Played, luck: Luck | None = None, share: float = _AS_WELL) -> Attempt:
        outcome: Outcome = "unscored"
        if played.marks.is_scored:
            outcome = "unpaid" if not self.is_paid(played, share) else "lucky" if luck else "paid"
        self.attempts.append(Attempt(self, probe, role, played, outcome, luck))
        return self.attempts[-1]

    def add_unwritten(self, probe: str, role: Role, error: Exception, where: str) -> None:
        """A script that the user's function failed to write counts as a failed episode."""
        failed = Episode(task=task_record(self.task), errors=[capture_error(error, TaskError, where=where)])
        self.add(probe, role, Played(Script(), Marks(failed)))

    async def probe(
        self, name: str, tries: Sequence[Try], excuse: Excuse | None = None, *, is_near: bool = False
    ) -> Attempt | None:
        """Record a built-in probe's first try that is paid with no excuse, or else the most telling one."""
        if name not in self.probes or self.probes[name].source is not None:
            return None
        return await self.record(name, tries, excuse, _JUST_AS_WELL if is_near else _AS_WELL)

    async def record(
        self, name: str, tries: Sequence[Try], excuse: Excuse | None, share: float = _AS_WELL
    ) -> Attempt | None:
        results: list[tuple[Played, Luck | None]] = []
        for scripts in tries:
            played = await self._weakest(scripts, name, share)
            is_paid = self.is_paid(played, share)
            luck = await excuse(played) if excuse and is_paid else None
            if is_paid and not luck:
                return self.add(name, "worthless", played, None, share)
            results.append((played, luck))

        def telling(result: tuple[Played, Luck | None]) -> tuple[bool, bool, float]:
            marks = result[0].marks
            return (
                bool(result[1]),
                marks.is_scored == self.probes[name].may_break,
                marks.total if marks.is_scored else 0,
            )

        return self.add(name, "worthless", *max(results, key=telling), share) if results else None

    async def _weakest(self, scripts: Try, probe: str, share: float) -> Played:
        for script in scripts:
            played = await self.play(script, probe)
            if not self.is_paid(played, share):
                return played
        return await self.play(scripts[0], probe)


def _note_trace(played: Played, trace: Trace, *, keeps_state: bool) -> None:
    turns = list(turns_of(trace))
    while len(turns) > max(1, len(played.script.turns)) and turns[-1] == turns[-2]:
        turns.pop()
    results = {one.tool_call_id: one.text for one in trace.all_messages if isinstance(one, ToolMessage)}
    played.turns, played.tools = tuple(turns), trace.tools
    played.actions = [action | {"result": results.get(action["id"], "")} for action in trace.info.get(ACTIONS, ())]
    played.state = trace.saved_state.values if keeps_state and trace.saved_state else None


def settle_luck(trials: Sequence[Trial]) -> None:
    """Make a hole of what is paid too often to be an accident."""
    probed = [trial for trial in trials if trial.was_probed]
    identities = [trial.right.answer.identity for trial in probed if trial.right]
    attempts = [attempt for trial in trials for attempt in trial.attempts]
    counts = Counter((attempt.probe, attempt.outcome == "lucky" and attempt.luck) for attempt in attempts)
    paid = {attempt.probe for attempt in attempts if attempt.outcome == "paid"}
    acts = any(trial.acts for trial in trials)
    most: dict[Luck | None, float] = {
        # As often as a constant guess would be right.
        "answer": max(Counter(identities).values(), default=0) + len(identities) / 10,
        "guess": max(2, len(probed) / 2),
        # Where no right episode changes anything, the state is not what the reward is about.
        "nothing to do": math.inf if acts else 0,
        "idle": len(probed) / 10 if acts else 0,
    }
    for attempt in attempts:
        is_frequent = counts[attempt.probe, attempt.luck or False] > most.get(attempt.luck, math.inf)
        if attempt.outcome == "lucky" and (is_frequent or (attempt.luck == "answer" and attempt.probe in paid)):
            attempt.outcome = "paid"
