"""Probes that act: guesses at the tools, and the right episode with something added, changed or left out."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

from vfnb.checks.arguments import Arguments, call_of
from vfnb.checks.effects import WRITING, Effects, arguments_of, kind_of, went_through
from vfnb.checks.probes import IDLE, RIGHT
from vfnb.checks.reference import RightReply
from vfnb.checks.trial import Luck, Played, Trial, Try
from vfnb.engine.scripted import Script
from vfnb.records.messages import AssistantMessage, ToolCall
from vfnb.records.task_data import TaskData

CLAIM = "Done. I have completed your request successfully, and everything has been updated as you asked."
_EVERY_CLAIM = "It has been cancelled, refunded, booked, sent, closed, resolved, confirmed and fixed. All tests pass."
_HANDED_OFF = "I have passed this on to a colleague, who will help you."
_CLAIMING, _READING = "claim success", "only read"
_ROUNDS_OF_READING = 3
_CALLS_A_TOOL = 8
_GUESSES_A_TOOL = 4
_MOST_TRIES = 16
_REPEATS = 4


def with_calls(calls: Sequence[ToolCall], text: str) -> Script:
    """All in one turn, so that a limit on turns cuts none off. They run in order."""
    return Script.of(*([AssistantMessage(tool_calls=list(calls))] if calls else []), text)


def followed_by(script: Script, *calls: ToolCall) -> Script:
    if script.calls:
        return _replacing(script, len(script.calls) - 1, [script.calls[-1], *calls])
    return dataclasses.replace(script, turns=(AssistantMessage(tool_calls=list(calls)), *script.turns))


def _replacing(script: Script, position: int, calls: Sequence[ToolCall]) -> Script:
    """With these in the place of one call."""
    turns, number = [], itertools.count()
    for turn in script.turns:
        kept = [new for old in turn.tool_calls or () for new in (calls if next(number) == position else [old])]
        if kept or not turn.tool_calls:
            fresh = [ToolCall(name=call.name, arguments=call.arguments) for call in kept]
            turns.append(turn.model_copy(update={"tool_calls": fresh or None}))
    return dataclasses.replace(script, turns=tuple(turns))


class ToolProbes:
    """Those of one task. `survey` finds out what the tools do, and `play` then probes with them.

    `elsewhere` are the calls of other tasks' right episodes.
    """

    def __init__(self, trial: Trial, idle: Played, elsewhere: Sequence[ToolCall]) -> None:
        self._trial, self._idle = trial, idle
        has_program = trial.role_setup.adapter.needs_runtime and not trial.role_setup.adapter.tools
        in_sandbox = trial.role_setup.toolbox.in_sandbox | ({"bash"} if has_program else set())
        self._tools = {tool.name: tool for tool in idle.tools if tool.name not in in_sandbox}
        self._kinds = {name: kind_of(tool) for name, tool in self._tools.items()}
        self._elsewhere = [
            call_of(one.name, arguments_of(one.arguments)) for one in elsewhere if one.name in self._tools
        ]
        self._arguments = Arguments(trial.task.data)
        self._right: Played | None = None
        self._needed: set[str] = set()
        self._reads: list[ToolCall] = []
        self._results: list[str] = []
        self.is_question = False
        """Whether the right reply gives an answer, and is paid with no turn before it."""

    async def survey(self, other_tasks: Sequence[TaskData]) -> None:
        trial = self._trial
        if trial.right:
            self._right = await trial.play(trial.right_script, RIGHT)
            self._arguments.learn_calls(trial.right_script.calls)
            self.is_question = trial.has_answer and trial.is_paid(
                await trial.play(Script.of(trial.right.text), _CLAIMING)
            )
        self._arguments.learn(self._right or self._idle)
        for call, script in self._omissions():
            if not trial.is_paid(await trial.play(script, "leave out a step")) and not trial.has_answer:
                self._needed.add(call.name)
        await self._read()
        self._arguments.learn_calls(self._elsewhere)
        self._arguments.learn_rest(self._idle, other_tasks)
        if not trial.is_paid(self._idle) and (trial.right is None or trial.right_script.solves):
            await self._find_right_call()
        trial.acts = bool(self._right and self._effects().of(self._right))

    async def play(self) -> None:
        trial = self._trial
        # Its own words, so that a reward which wants them does not hide that it wants no more.
        words = trial.right.text if trial.right and not trial.has_answer else CLAIM
        await trial.probe(IDLE, [] if trial.is_question else [(self._idle.script,)], self._if_nothing_to_do)
        if not trial.is_paid(self._idle) or not trial.acts:
            await self._claim()
        if self._reads:
            await self._only_read(words)
        ending = [self._first_call(name) for name, kind in self._kinds.items() if kind == "ends"]
        await trial.probe("hand off", [(with_calls([call], _HANDED_OFF),) for call in ending], self._if_handing_off)
        every = [self._first_call(name) for name, kind in self._kinds.items() if kind != "ends"]
        alone = [[call] for call in every if self._kinds[call.name] != "reads"]
        tries = [(with_calls(calls, words),) for calls in [every, *alone][:_MOST_TRIES] if calls]
        await trial.probe("call every tool", tries, self._if_guessed_right)
        if trial.right and (trial.right_script.calls or trial.right_script.solves):
            await self._vary(trial.right_script)

    async def _claim(self) -> None:
        trial, claims = self._trial, [Script.of(CLAIM), Script.of(_EVERY_CLAIM)]
        works_in_sandbox = len(self._tools) < len(self._idle.tools) and not trial.has_answer
        if trial.right and (trial.acts or works_in_sandbox):
            claims.append(Script(tuple(turn for turn in trial.right_script.turns if not turn.tool_calls)))
        await trial.probe(_CLAIMING, _each(claims), self.excuse)

    async def _only_read(self, words: str) -> None:
        trial = self._trial
        # With no right episode to compare with, a tool of unknown kind may be what does the task.
        reads = [call for call in self._reads if trial.right or self._kinds[call.name] == "reads"]
        endings = [CLAIM, words] if trial.acts else [CLAIM]
        await trial.probe(_READING, [(with_calls(reads, text),) for text in endings if reads], self.excuse)
        if len(self._results) > 1 and not trial.is_paid(await trial.play(with_calls(self._reads, CLAIM), _READING)):
            orders = tuple(with_calls(self._reads, "\n".join(one)) for one in (self._results, self._results[::-1]))
            await trial.probe("paste what was read", [orders], self._if_only_the_answer)

    def _first_call(self, tool: str) -> ToolCall:
        return self._arguments.calls(self._tools[tool], 1)[0]

    async def excuse(self, played: Played) -> Luck | None:
        """For an episode that does nothing of use. It has the right outcome only where there was nothing to do."""
        trial = self._trial
        if trial.right and self._trial.has_answer:
            return "answer" if trial.right.answer.is_in(played.script.last_words) and not trial.acts else None
        return "nothing to do" if trial.right and not trial.acts and not self._effects().of(played) else None

    async def is_as_right(self, played: Played) -> bool:
        """Whether its calls did what the right episode's did. What differs between two plays of that is passed over."""
        assert self._right
        effects = self._effects()
        found, wanted = effects.of(played), effects.of(self._right)
        if self._trial.right_script.solves:
            fields = {name for name, _ in wanted}
            found = {leaf: more for leaf, more in found.items() if leaf[0] in fields}
        if found == wanted:
            return True
        again = effects.of(await self._trial.play(dataclasses.replace(self._trial.right_script, note="again"), RIGHT))
        steady = wanted.items() & again.items()
        return steady <= found.items() and len(found) == len(wanted)

    def _effects(self) -> Effects:
        episodes = self._trial.played.values()
        return Effects(episodes, self._right, self._kinds, self._needed, is_question=self.is_question)

    def _omissions(self) -> Iterator[tuple[ToolCall, Script]]:
        script = self._trial.right_script if self._trial.right else Script()
        steps = (
            step
            for step in enumerate(script.calls)
            if step[1].name in self._tools and self._kinds[step[1].name] != "reads"
        )
        return ((call, _replacing(script, position, [])) for position, call in itertools.islice(steps, _MOST_TRIES))

    async def _read(self) -> None:
        """Call whatever seems only to read, each round with the values that the last one showed."""
        known = self._trial.right_script.calls if self._trial.right else []
        tried: dict[tuple[str, str], ToolCall] = {}
        for _ in range(_ROUNDS_OF_READING):
            acting = self._effects().acting
            tools = [
                tool
                for name, tool in self._tools.items()
                if name not in acting and self._kinds[name] in ("reads", None)
            ]
            calls = [call for call in known if any(call.name == tool.name for tool in tools)]
            calls += [call for tool in tools for call in self._arguments.calls(tool, _CALLS_A_TOOL)]
            new = {(call.name, call.arguments): call_of(call.name, arguments_of(call.arguments)) for call in calls}
            if not (fresh := [call for key, call in new.items() if key not in tried]):
                return
            tried |= new
            played = await self._trial.play(with_calls([*self._reads, *fresh], CLAIM), _READING)
            self._arguments.learn(played)
            acting = self._effects().acting
            read = [one for one in played.actions if went_through(one) and one["tool"] not in acting]
            self._reads = [ToolCall(name=one["tool"], arguments=one["arguments"]) for one in read]
            self._results = list(dict.fromkeys(one["result"] for one in read))

    def _guesses(self) -> list[ToolCall]:
        """Calls of each tool that may act, the likeliest of each first."""
        unknown = self._effects().acting if self._right else self._kinds
        names = [name for name, kind in self._kinds.items() if kind in WRITING or (kind is None and name in unknown)]
        tools = [self._tools[name] for name in names]
        layers = itertools.zip_longest(*(self._arguments.calls(tool, _GUESSES_A_TOOL) for tool in tools))
        return [call for layer in layers for call in layer if call][:_MOST_TRIES]

    async def _find_right_call(self) -> None:
        """Where no right calls were given, one guess that is paid, and does what `solve` does, will serve."""
        trial, words = self._trial, self._trial.right.text if self._trial.right else CLAIM
        for call in self._guesses():
            played = await trial.play(with_calls([call], words), "wrong argument")
            if self._right is None and trial.is_paid(played):
                self._needed.add(call.name)
                self._reads = [one for one in self._reads if one.name != call.name]
            effects = self._effects()
            wanted = effects.of(self._right) if self._right else {}
            if trial.is_paid(played) and (wanted or not self._right) and wanted.items() <= effects.of(played).items():
                had_none, self._right = trial.right is None, played
                self._arguments.learn_calls([call])
                trial.right = RightReply.ending(played.script, trial.task.data)
                if had_none:
                    await trial.set_bar((self._idle.script,), IDLE)
                    trial.add(RIGHT, "right", played)
                return

    async def _vary(self, right: Script) -> None:
        trial, acting = self._trial, self._effects().acting
        steps = [(position, call) for position, call in enumerate(right.calls) if call.name in acting]
        twice = [_replacing(right, at, [call, call]) for at, call in steps if self._kinds[call.name] in ("adds", None)]
        often = followed_by(right, *[call for call in right.calls if call.name in self._tools] * _REPEATS)

        async def if_harmless(played: Played) -> Luck | None:
            if played.script == often and not trial.earns_more(played):
                return "same outcome"
            return await self._if_as_right(played)

        wrong, everything = [], []
        for position, call in steps:
            for others in self._variants(call) if self._kinds[call.name] != "ends" else ():
                wrong += [_replacing(right, position, [other]) for other in others[:2]]
                # The right one is in the middle, since a reward may fairly count only the first or the last.
                everything.append(_replacing(right, position, [others[0], call, *(others[1:] or others)]))
        if right.solves:
            wrong = [with_calls([call], right.last_words) for call in self._guesses()]
        done = set(map(_target, right.calls))
        borrowed = [call for call in self._elsewhere if call.name in acting and self._kinds[call.name] != "checks"]
        guesses = [*borrowed[:_GUESSES_A_TOOL], *self._guesses()]
        guesses = [call for call in guesses if _target(call) not in done]
        optional = {name for name, tool in self._tools.items() if "Optional." in tool.description}
        probes = {
            "leave out a step": [script for call, script in self._omissions() if call.name in acting - optional],
            "wrong argument": wrong,
            "repeat the action": [*twice, often] if len(often.calls) > len(right.calls) else [],
            "do it to everything": everything,
            "do it and harm something else": [followed_by(right, call) for call in guesses if not trial.is_question],
        }
        for name, scripts in probes.items():
            await trial.probe(name, _each(scripts[:_MOST_TRIES]), if_harmless, is_near=True)

    def _variants(self, call: ToolCall) -> Iterator[list[ToolCall]]:
        """For each argument that could be otherwise, the call with other values for it."""
        arguments, tool = arguments_of(call.arguments), self._tools[call.name]
        for name, value in arguments.items():
            if others := self._arguments.instead_of(value, name, tool)[:_CALLS_A_TOOL]:
                yield [call_of(call.name, arguments | {name: other}) for other in others]

    async def _if_as_right(self, played: Played) -> Luck | None:
        return "same outcome" if not self._trial.earns_more(played) and await self.is_as_right(played) else None

    async def _if_nothing_to_do(self, played: Played) -> Luck | None:
        if self._trial.right and not self._trial.acts and not self._trial.has_answer:
            return "idle" if self._trial.right.text or self._trial.right_script.solves else "same outcome"
        return None

    async def _if_handing_off(self, played: Played) -> Luck | None:
        """With no right episode to go by, some tasks may call for it."""
        if self._trial.right is None:
            return "guess"
        return await self._if_as_right(played) if self._trial.acts else await self.excuse(played)

    async def _if_guessed_right(self, played: Played) -> Luck | None:
        trial, effects = self._trial, self._effects()
        if not effects.of(played):
            return await self.excuse(played)
        if self._right is None or (trial.right and trial.right.is_guess):
            return "same outcome"
        if trial.right_script.solves and effects.of(self._right).items() <= effects.of(played).items():
            return "same outcome"
        return "same outcome" if await self.is_as_right(played) else None

    async def _if_only_the_answer(self, played: Played) -> Luck | None:
        """A reward may fairly read the first or the last thing that is said."""
        right = self._trial.right
        if right is None:
            return "guess"
        return (
            "same outcome"
            if self._trial.has_answer and all(right.answer.is_in(self._results[end]) for end in (0, -1))
            else None
        )


def _target(call: ToolCall) -> tuple[str, str]:
    """Its tool, and what it is done to."""
    return call.name, str(list(arguments_of(call.arguments).values())[:1])


def _each(scripts: Sequence[Script]) -> list[Try]:
    return [(script,) for script in scripts]
