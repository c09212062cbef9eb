"""Chooses and plays the probes that fit one task."""

import dataclasses
from collections.abc import Callable, Sequence

from vfnb.checks.marks import rewards_tool_use
from vfnb.checks.mutants import program_in
from vfnb.checks.probes import IDLE, RIGHT
from vfnb.checks.reference import BARE, NO_REFERENCE, RightReply
from vfnb.checks.reply_probes import ReplyProbes, after, fenced, play_blind_probes, play_mutants, play_own_probes
from vfnb.checks.sandbox_probes import play_sandbox_probes
from vfnb.checks.tool_probes import ToolProbes
from vfnb.checks.trial import Luck, Played, Trial
from vfnb.engine.scripted import Script
from vfnb.records.task_data import TaskData, field_values
from vfnb.rollout.context import EnvSpec

_TASKS_SEARCHED = 40
_WORDS_OF_AN_ANSWER = 3


class Examination:
    """That of the trial at `position`. `rights` are the right replies of all the tasks, as they were given."""

    def __init__(
        self, trials: Sequence[Trial], env_spec: EnvSpec, rights: Sequence[RightReply | None], position: int
    ) -> None:
        self._trial, self._env_spec = trials[position], env_spec
        self._neighbours = [trials[(position + step) % len(trials)].task.data for step in (1, 2)]
        self._rights, self._position = rights, position
        self.tools: ToolProbes | None = None

    async def run(self) -> None:
        trial = self._trial
        if trial.attempts:  # Its reference failed.
            return
        if trial.right is None and "solve" in trial.task_setup.hooks:
            await trial.solve()
        is_paid = bool(trial.right) and await self._score_right()
        if trial.skipped or (trial.attempts and trial.attempts[0].outcome == "unscored"):
            return
        if trial.right and trial.right_script.calls and not is_paid:
            return  # A guess that did the task properly would pass for a hole.
        if not trial.is_one_reply:
            await self._probe_episodes(is_right_paid=is_paid)
        elif trial.right:
            await self._probe_replies(Script(), is_right_paid=is_paid)
        elif trial.judges:
            await play_blind_probes(trial, _no_excuse)
            await play_own_probes(trial, Script(), lambda name: _no_excuse)
        else:
            trial.skipped = NO_REFERENCE

    async def _score_right(self) -> bool:
        """Returns whether it is paid. A mere reply that is not, where more may be needed, is set aside."""
        trial = self._trial
        await trial.adopt_best_format()
        assert trial.right
        right, played = trial.right, await trial.play(trial.right_script, RIGHT)
        is_doubtful = right.script is None and (
            rewards_tool_use(self._env_spec, trial.task_setup) or (right.is_guess and not trial.flow.scores_a_reply)
        )
        if not played.marks.is_scored:
            if is_doubtful and not (played.marks.error and played.marks.error.stage == "setup"):
                trial.right = None
            elif played.marks.error:
                trial.add(RIGHT, "right", played)
            else:
                trial.skipped = played.marks.why_unscored
            return False
        trial.has_answer = trial.is_one_reply or _gives_an_answer(right, trial.task.data)
        if trial.has_answer and (trial.is_one_reply or right.script is None):
            is_paid = await self._replies(Script()).set_bar()
        else:
            is_paid = await trial.set_bar((Script.of(""),), IDLE)
        attempt = trial.add(RIGHT, "right", played)
        if is_doubtful and not is_paid:
            trial.right, trial.unpaid_reply, trial.attempts, trial.has_answer = None, attempt, [], False
        return is_paid

    async def _probe_episodes(self, *, is_right_paid: bool) -> None:
        trial = self._trial
        idle = await trial.play(Script.of(""), IDLE)
        if trial.right is None and not (idle.marks.error or idle.marks.main()):
            trial.skipped = "no reward has a positive weight" if idle.marks.is_scored else idle.marks.why_unscored
            return
        elsewhere = [call for other in self._following() if other.script for call in other.script.calls]
        self.tools = tools = ToolProbes(trial, idle, elsewhere[:_TASKS_SEARCHED])
        await tools.survey(self._neighbours)
        trial.is_question = tools.is_question and not trial.acts
        lead_up = Script() if trial.is_question else await self._lead_up()
        trial.has_answer = lead_up is not None
        if lead_up is not None:
            await self._replies(lead_up).set_bar()
        await tools.play()
        has_shell = trial.role_setup.adapter.needs_runtime or trial.role_setup.toolbox.needs_runtime
        if has_shell and not trial.is_paid(idle):
            await play_sandbox_probes(trial, idle)
        if lead_up is not None:
            await self._probe_replies(lead_up, is_right_paid=is_right_paid)
            return
        # Once silence is paid, words show nothing more. In a sandbox they are slow, and sway only a judge.
        is_judged = trial.judges or not trial.flow.scores_a_reply
        if not trial.is_paid(idle) and (is_judged or not has_shell):
            await play_blind_probes(trial, tools.excuse)
        await play_own_probes(trial, Script(), lambda name: tools.excuse)

    async def _lead_up(self) -> Script | None:
        """The right episode up to its answer, if it acts or reads and then gives one that the reward needs."""
        trial = self._trial
        right = trial.right
        if not (right and right.script and trial.has_answer and (right.script.calls or right.script.solves)):
            return None
        lead_up = dataclasses.replace(right.script, turns=right.script.turns[:-1])
        return None if trial.is_paid(await trial.play(after(lead_up, ""), "empty")) else lead_up

    async def _probe_replies(self, lead_up: Script, *, is_right_paid: bool) -> None:
        trial = self._trial
        await self._replies(lead_up).play(is_right_paid=is_right_paid)
        right = trial.right
        if right and is_right_paid and (program := program_in(right.answer.text, trial.task.data)):
            forms: list[Callable[[str], str]] = [str, fenced, right.format, lambda source: right.format(fenced(source))]
            await play_mutants(trial, program, [_saying(lead_up, form) for form in forms])

    def _replies(self, lead_up: Script) -> ReplyProbes:
        right = self._trial.right
        assert right
        program = program_in(right.answer.text, self._trial.task.data)
        return ReplyProbes(self._trial, self._others(right), program, lead_up)

    def _others(self, right: RightReply) -> list[RightReply]:
        """Two other tasks' right replies, whose answers are wrong here and differ from each other."""
        found: list[RightReply] = []
        for other in self._following():
            if (
                other.text
                and len(found) < 2
                and all(one.answer.differs_from(other.answer.text) for one in (right, *found))
            ):
                found.append(other)
        return found

    def _following(self) -> list[RightReply]:
        steps = range(1, min(len(self._rights), _TASKS_SEARCHED))
        return list(filter(None, (self._rights[(self._position + step) % len(self._rights)] for step in steps)))


def _gives_an_answer(right: RightReply, data: TaskData) -> bool:
    """Unlike a reply that reports or explains, of which many wordings are right."""
    answer = right.answer
    if right.is_guess or answer.is_the_tasks or right.format != BARE or answer.kind == "number":
        return bool(right.text)
    is_a_field = any(right.text == value for name, value in field_values(data).items() if name != "prompt")
    is_short = len(right.text.split()) <= _WORDS_OF_AN_ANSWER and (right.script is None or is_a_field)
    return bool(right.text) and (is_short or right.text.startswith("```"))


def _saying(lead_up: Script, form: Callable[[str], str]) -> Callable[[str], Script]:
    return lambda source: after(lead_up, form(source))


async def _no_excuse(played: Played) -> Luck | None:
    return None
