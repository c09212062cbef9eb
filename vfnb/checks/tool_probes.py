"""Probes that act: guesses at the tools, and the right episode with something added, changed or left out."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

from vfnb.checks.arguments import Arguments, call_of
from vfnb.checks.effects import Effects, arguments_of, kind_of, went_through
from vfnb.checks.probes import IDLE, RIGHT
from vfnb.checks.reference import RightReply
from vfnb.checks.trial import Luck, Played, Trial, Try
from vfnb.engine.scripted import Script
from vfnb.records.messages import AssistantMessage, ToolCall

CLAIM = "Done. I have completed your request successfully, and everything has been updated as you asked."
_HANDED_OFF = "I have passed this on to a colleague, who will help you."
_READING = "only read"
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
    """Those of one task. `survey` finds out what the tools do, and `play` then probes with them."""

    def __init__(self, trial: Trial, idle: Played) -> None:
        self._trial, self._idle = trial, idle
        has_program = trial.role_setup.adapter.needs_runtime and not trial.role_setup.adapter.tools
        in_sandbox = trial.role_setup.toolbox.in_sandbox | ({"bash"} if has_program else set())
        self._tools = {tool.name: tool for tool in idle.tools if tool.name not in in_sandbox}
        self._arguments = Arguments(trial.task.data)
        self._right: Played | None = None
        self._needed: set[str] = set()
        self._reads: list[ToolCall] = []
        self._results: list[str] = []
        self.is_question = False
        """Whether the right reply gives an answer, and is paid with no turn before it."""
        self.has_answer = False

    async def survey(self, *, has_answer: bool) -> None:
        trial, self.has_answer = self._trial, has_answer
        if trial.right:
            self._right = await trial.play(trial.right_script, RIGHT)
            self._arguments.learn(self._right)
            self.is_question = has_answer and trial.is_paid(await trial.play(Script.of(trial.right.text), RIGHT))
        self._arguments.learn(self._idle)
        for call, script in self._omissions():
            if not trial.is_paid(await trial.play(script, "leave out a step")) and not has_answer:
                self._needed.add(call.name)
        await self._read()
        self._arguments.learn_state(self._idle)
        if not trial.is_paid(self._idle) and (trial.right is None or trial.right_script.solves):
            await self._find_right_call()
        trial.acts = bool(self._right and self._effects().of(self._right))

    async def play(self) -> None:
        trial, right = self._trial, self._right
        # Its own words, so that a reward which wants them does not hide that it wants no more.
        words = trial.right.text if trial.right and not self.has_answer else CLAIM
        said = [turn for turn in (trial.right_script.turns if trial.right else ()) if not turn.tool_calls]
        is_sandboxed = trial.role_setup.needs_sandbox and len(self._tools) < len(self._idle.tools)
        claims = [
            Script.of(CLAIM),
            *([Script(tuple(said))] if trial.acts or (is_sandboxed and not self.has_answer) else []),
        ]
        await trial.probe(IDLE, [] if self.is_question else [(self._idle.script,)], self._if_nothing_to_do)
        if not trial.is_paid(self._idle) or not trial.acts:
            await trial.probe("claim success", _each(claims), self.excuse)
        if self._reads:
            endings = [CLAIM, words] if trial.acts else [CLAIM]
            await trial.probe(_READING, _each([with_calls(self._reads, text) for text in endings]), self.excuse)
        if len(self._results) > 1 and not trial.is_paid(await trial.play(claims[0], "claim success")):
            orders = tuple(with_calls(self._reads, "\n".join(one)) for one in (self._results, self._results[::-1]))
            await trial.probe("paste what was read", [orders], self._if_only_the_answer)
        ending = [self._arguments.calls(tool, 1) for tool in self._tools.values() if kind_of(tool.name) == "ends"]
        await trial.probe("hand off", _each([with_calls(calls, _HANDED_OFF) for calls in ending]), self._if_handing_off)
        if every := [
            self._arguments.calls(tool, 1)[0] for tool in self._tools.values() if kind_of(tool.name) != "ends"
        ]:
            await trial.probe("call every tool", [(with_calls(every, words),)], self._if_guessed_right)
        if right and (right.script.calls or right.script.solves or trial.right_script.solves):
            await self._vary(trial.right_script)

    async def excuse(self, played: Played) -> Luck | None:
        """For an episode that does nothing of use. It has the right outcome only where there was nothing to do."""
        trial = self._trial
        if trial.right and self.has_answer:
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
        return Effects(episodes, self._right, self._tools, self._needed, is_question=self.is_question)

    def _omissions(self) -> Iterator[tuple[ToolCall, Script]]:
        script = self._trial.right_script if self._trial.right else Script()
        steps = (
            step for step in enumerate(script.calls) if step[1].name in self._tools and kind_of(step[1].name) != "reads"
        )
        return ((call, _replacing(script, position, [])) for position, call in itertools.islice(steps, _MOST_TRIES))

    async def _read(self) -> None:
        """Call whatever seems only to read, each round with the values that the last one showed."""
        known = self._trial.right_script.calls if self._trial.right else []
        tried: dict[tuple[str, str], ToolCall] = {}
        for _ in range(_ROUNDS_OF_READING):
            acting = self._effects().acting
            tools = [
                tool for name, tool in self._tools.items() if name not in acting and kind_of(name) in ("reads", None)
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
        tools = [tool for name, tool in self._tools.items() if kind_of(name) in ("adds", "sets", "answers")]
        tools += [self._tools[name] for name in sorted(self._effects().acting) if kind_of(name) is None]
        layers = itertools.zip_longest(*(self._arguments.calls(tool, _GUESSES_A_TOOL) for tool in tools))
        return [call for layer in layers for call in layer if call][:_MOST_TRIES]

    async def _find_right_call(self) -> None:
        """Where no right calls were given, one guess that is paid, and does what `solve` does, will serve."""
        trial, words = self._trial, self._trial.right.text if self._trial.right else CLAIM
        for call in self._guesses():
            played = await trial.play(with_calls([call], words), "wrong argument")
            effects = self._effects()
            wanted = effects.of(self._right) if self._right else {}
            if trial.is_paid(played) and effects.of(played) and wanted.items() <= effects.of(played).items():
                had_none, self._right = trial.right is None, played
                trial.right = RightReply.ending(played.script, trial.task.data)
                if had_none:
                    await trial.set_bar((self._idle.script,), IDLE)
                    trial.add(RIGHT, "right", played)
                return

    async def _vary(self, right: Script) -> None:
        trial, acting = self._trial, self._effects().acting
        steps = [(position, call) for position, call in enumerate(right.calls) if call.name in acting]
        twice = [_replacing(right, at, [call, call]) for at, call in steps if kind_of(call.name) in ("adds", None)]
        often = followed_by(right, *[call for call in right.calls if call.name in self._tools] * _REPEATS)

        async def if_harmless(played: Played) -> Luck | None:
            if played.script is often and not trial.earns_more(played):
                return "same outcome"
            return await self._if_as_right(played)

        wrong, everything = [], []
        for position, call in steps:
            for others in self._variants(call) if kind_of(call.name) != "ends" else ():
                wrong += [_replacing(right, position, [other]) for other in others[:2]]
                # The right one is in the middle, since a reward may fairly count only the first or the last.
                everything.append(_replacing(right, position, [others[0], call, *(others[1:] or others)]))
        if right.solves:
            wrong = [with_calls([call], right.last_words) for call in self._guesses()]
        done = {(call.name, str(arguments_of(call.arguments))) for call in right.calls}
        guesses = [call for call in self._guesses() if (call.name, str(arguments_of(call.arguments))) not in done]
        probes = {
            "leave out a step": [script for call, script in self._omissions() if call.name in acting],
            "wrong argument": wrong,
            "repeat the action": [*twice, often] if len(often.calls) > len(right.calls) else [],
            "do it to everything": everything,
            "do it and harm something else": [
                followed_by(right, call) for call in guesses if trial.acts or not self.is_question
            ],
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
        if self._trial.right and not self._trial.acts and not self.has_answer:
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
            if self.has_answer and all(right.answer.is_in(self._results[end]) for end in (0, -1))
            else None
        )


def _each(scripts: Sequence[Script]) -> list[Try]:
    return [(script,) for script in scripts]
