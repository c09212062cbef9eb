"""The right reply to a task, from `reference=`: its final answer, its format, and any turns that lead up to it."""

import functools
import itertools
import json
import math
import numbers
import re
import string
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Literal

from vfnb.analysis.groups import Groups
from vfnb.engine.scripted import Script, turns_of
from vfnb.records.episode import Slot
from vfnb.records.errors import ConfigError
from vfnb.records.messages import AssistantMessage, ToolCall
from vfnb.records.task_data import (
    INJECTED_NAMES,
    TaskData,
    TraceTask,
    field_values,
    opening_messages,
    private_copy,
    prompt_identity,
    to_json,
)
from vfnb.records.trace import Trace
from vfnb.rollout.task_setup import TaskSetup
from vfnb.rollout.versions import Versions
from vfnb.run import Run
from vfnb.scoring.graders import graders
from vfnb.scoring.graders.numerals import NUMERAL, bare_quantity, quantity_of
from vfnb.scoring.graders.reader import declarations, plain
from vfnb.scoring.signal import SKIP, Arguments
from vfnb.store.reader import parse_episode
from vfnb.store.saved_run import SavedRun
from vfnb.support.concurrency import call_user, is_async
from vfnb.support.jsonable import jsonable
from vfnb.support.text import did_you_mean, one_line
from vfnb.tasks.selection import AnyTask

Kind = Literal["choice", "number", "maths", "text"]

_LETTER = re.compile(r"[(\[]?([A-Ja-j])(?:[.):\]]{0,2}|[.):\]] .*)")
_OPTION = re.compile(r"(?<![^\s\"'*])[(\[]?([A-Ja-j])[.):\]]")
_MATHS = re.compile(r"\\[A-Za-z]|\^|^[-+*/=<>(),.\[\]\s\d]*(?:[a-z](?![a-z])[-+*/=<>(),.\[\]\s\d]*)*$")
_OPPOSITES = {"yes": "no", "no": "yes", "true": "false", "false": "true"}
_DECOYS = {"maths": ("9973", "8641", "7529"), "text": ("marmalade", "Ouagadougou", "walrus")}

ReferenceSource = str | Callable[..., Any] | Sequence[Any] | Run | None

NO_REFERENCE = "there is no right reply to go by; give the tasks an `answer`, or pass reference="

_SLOT = "\ue000"
_FIELD = re.compile(r"(?P<command>\\[A-Za-z]+)\{{1,3}(?P<argument>\w+)\}{1,3}|\{(?P<name>[A-Za-z_]\w*)\}")
_LONGEST_FORMAT = 80


class Answer:
    """A task's final answer: what kind it is, whether a text gives it, and wrong ones like it.

    `text` is the answer alone, and `accepted` are the task's other right answers.
    """

    def __init__(self, text: str, accepted: Sequence[str] = (), prompt: str = "") -> None:
        self.text = text
        self.is_short = len(text) <= 200 and "\n" not in text
        """Whether it fits in a sentence, which code or an essay does not."""
        self.is_the_tasks = bool(accepted)
        """Whether the task's `answer` holds it."""
        self._texts = list(dict.fromkeys([text, *accepted]))
        self._keys = {_key(one) for one in self._texts} - {""}
        self._amounts = {amount for amount in map(_amount, self._texts) if amount is not None}
        self.options = _options(text, prompt)
        """The letters to choose from; empty unless this is a choice."""
        if self.options:
            self._keys |= {match[1].lower() for one in self._texts if (match := _LETTER.fullmatch(one))}

    @functools.cached_property
    def kind(self) -> Kind:
        if self.options:
            return "choice"
        if _amount(self.text) is not None:
            return "number"
        return "maths" if self.is_short and _MATHS.search(self.text) else "text"

    @property
    def identity(self) -> object:
        """Equal for two tasks that one constant guess would get right."""
        return _amount(self.text) if self.kind == "number" else _key(self.text)

    def equals(self, text: str) -> bool:
        return _key(text) in self._keys or _amount(text) in self._amounts

    def is_in(self, text: str) -> bool:
        """Whether a fair reader could find a right answer in the text, as a whole word or number."""
        folded = " ".join(text.casefold().split())
        if any(key in folded and re.search(rf"(?<!\w){re.escape(key)}(?!\w)", folded) for key in self._keys):
            return True
        return bool(self._amounts) and not self._amounts.isdisjoint(_amounts_in(text))

    def differs_from(self, other: str) -> bool:
        """Whether `other` is wrong beyond doubt: no tolerance, change of scale or part of it makes it right."""
        amount = _amount(other)
        if amount is not None and any(_is_near(amount, right) for right in self._amounts):
            return False
        return not self.is_in(other) and not any(Answer(other).is_in(one) for one in self._texts)

    def wrong(self, borrowed: Iterable[str] = ()) -> list[str]:
        """Up to two wrong answers of the same kind. `borrowed` are other tasks' answers."""
        return list(itertools.islice(filter(self.differs_from, dict.fromkeys(self._candidates(borrowed))), 2))

    def _candidates(self, borrowed: Iterable[str]) -> Iterator[str]:
        if self.kind == "choice":
            yield from self.options
        elif self.kind == "number":
            size = int(max(map(abs, self._amounts)))
            larger = (str(size * factor + step) for factor in (3, 4, 5) for step in range(7, 27))
            yield from (text for text in larger if not any(right in text for right in self._texts))
        elif opposite := _OPPOSITES.get(_key(self.text)):
            capitalised = opposite.upper() if self.text.isupper() else opposite.title()
            yield capitalised if self.text.isupper() or self.text.istitle() else opposite
        else:
            yield from borrowed
            yield from _DECOYS[self.kind]


def _options(answer: str, prompt: str) -> str:
    """The letters that the prompt lists, if the answer is one of them. A lone capital is taken for one of four."""
    match = _LETTER.fullmatch(answer)
    if match is None:
        return ""
    letters = string.ascii_uppercase if match[1].isupper() else string.ascii_lowercase
    labels = {label.upper() for label in _OPTION.findall(prompt)}
    listed = "".join(itertools.takewhile(lambda letter: letter.upper() in labels, letters))
    if len(listed) > 1 and match[1] in listed:
        return listed
    return letters[: max(4, letters.index(answer) + 1)] if answer == match[1].upper() else ""


def _key(text: str) -> str:
    return " ".join(graders.layers(text.strip())[-1].casefold().split())


@functools.lru_cache(maxsize=4096)
def _amount(text: str) -> Fraction | None:
    quantity = bare_quantity(text) if len(text) <= 80 else None
    return None if quantity is None else quantity.amount


def _amounts_in(text: str) -> set[Fraction]:
    """Both as a grader reads numbers and as a plain regular expression would."""
    read = {quantity.amount for quantity in map(quantity_of, NUMERAL.finditer(plain(text))) if quantity}
    return read | {Fraction(digits) for digits in re.findall(r"\d+(?:\.\d+)?", text) if len(digits) < 100}


def _is_near(one: Fraction, other: Fraction) -> bool:
    return abs(one - other) <= max(Fraction(1), abs(other) / 2) or one * 100 == other or other * 100 == one


class Writer:
    """A user's function that writes a reply or a list of turns. It asks for `task` and fields by name, as rewards do.

    `label` names it in errors.
    """

    def __init__(self, function: Callable[..., Any], label: str) -> None:
        self._function, self._on_loop = function, is_async(function)
        self.arguments = Arguments(function, label, before_reply=True)
        if asked := sorted(self.arguments.required.intersection(INJECTED_NAMES) - {"task"}):
            raise ConfigError(
                f"{label} asks for {asked[0]!r}, but it writes the reply, so there is no attempt yet. "
                "Ask for `task` or the task's fields."
            )

    async def write(self, data: TaskData) -> str | Script | None:
        """None if the function has nothing for this task."""
        named = self.arguments.build(Trace(task=TraceTask(type="Task", data=private_copy(data))))
        result = await call_user(self._function, self._on_loop, **named)
        if result is None or result is SKIP:
            return None
        if isinstance(result, list | tuple | AssistantMessage | ToolCall):
            return as_script(result if isinstance(result, list | tuple) else [result])
        if not isinstance(result, str | numbers.Number):
            raise TypeError(f"it must return the text of a reply or a list of turns, not a {type(result).__name__}")
        return str(result)


def as_script(turns: Sequence[Any]) -> str | Script:
    """One turn of text is just a reply."""
    script = Script.of(*turns)
    return script.last_words if len(script.turns) == 1 and script.last_words else script


class BestEpisodes:
    """For each task of a run, the turns of its best episode, if that got full marks or the run's highest reward."""

    def __init__(self, run: Run) -> None:
        self.saved = SavedRun.of(run)
        self.groups: Groups = run.groups()
        found = self.saved.collect(lambda row, entry: (entry.reward, entry.slot, row["task"]["data"]))
        scored = sorted((one for one in found if not math.isnan(one[0])), key=lambda one: -one[0])
        if not scored:
            raise ConfigError(f"reference= is the run {run.name!r}, which has no scored episode to go by.")
        self._top = scored[0][0] if scored[0][0] > scored[-1][0] else math.inf
        self._slots = {key: slot for _, slot, data in reversed(scored) for key in (prompt_identity(data), slot.hash)}
        # A prompt that several tasks share, as in a game, tells nothing.
        tasks = Counter(prompt for prompt, _ in {(prompt_identity(data), slot.hash) for _, slot, data in scored})
        self._slots = {key: slot for key, slot in self._slots.items() if tasks[key] < 2}

    def slot_of(self, task: AnyTask) -> Slot | None:
        return self._slots.get(task.hash) or self._slots.get(prompt_identity(to_json(task.data)))

    def turns_for(self, task: AnyTask) -> str | Script | None:
        if (slot := self.slot_of(task)) is None:
            return None
        with self.saved.reader.lines() as line_of:
            episode = parse_episode(line_of(slot) or b"")
        lead = max((one for one in episode.counted_traces if one.status == "scored"), key=lambda one: one.reward)
        heaviest = max(filter(None, lead.rewards.values()), key=lambda reward: reward.weight)
        if heaviest.score < 1 and (episode.reward < self._top or heaviest.score <= 0):
            return None
        others = {one.agent.name: turns_of(one) for one in episode.traces if _converses(one, lead)}
        return Script(turns_of(lead), others=others) if others else as_script(turns_of(lead))


def _converses(trace: Trace, lead: Trace) -> bool:
    """Whether a role took turns with the policy, unlike a judge, which comes after."""
    return trace.agent.name != lead.agent.name and trace.timing.start < lead.timing.agent.end


@dataclass(frozen=True)
class Format:
    """The text around an answer, in pieces: the answer goes between each two."""

    pieces: tuple[str, ...] = ("", "")

    def __call__(self, answer: str) -> str:
        return answer.join(self.pieces)

    def around(self, inner: "Format") -> "Format":
        return Format(tuple(self(inner(_SLOT)).split(_SLOT)))

    def content_of(self, text: str) -> str | None:
        first, *others = map(re.escape, self.pieces)
        match = re.fullmatch(first + "(.+?)" + r"(?:\1)".join(others), text, re.DOTALL)
        return match[1] if match else None


BARE = Format()
BOX = Format(("\\boxed{", "}"))
TAG = Format(("<answer>", "</answer>"))
SENTENCE = Format(("The answer is ", "."))
_USUAL = (BARE, BOX, TAG, Format(("#### ", "")), Format(("Answer: ", "")), SENTENCE)
_FENCE = Format(("```\n", "\n```"))


@dataclass(frozen=True)
class RightReply:
    """A reply that should earn the reward, with the answer in it and the format around that."""

    text: str
    answer: Answer
    format: Format
    is_guess: bool
    """True when nobody said what a right reply looks like, so that its format may not be the one that is wanted."""
    script: Script | None = None
    """The whole episode, where it is more than this reply."""

    @classmethod
    def ending(cls, script: Script, data: TaskData) -> "RightReply":
        return cls(script.last_words, *_answer_in(script.last_words, data), False, script)

    def in_usual_formats(self) -> list["RightReply"]:
        """Other ways to give the same answer, if this one is only a guess."""
        usual = _USUAL if self.answer.is_short else (TAG, _FENCE)
        others = [RightReply(format(self.answer.text), self.answer, format, True) for format in usual]
        return [other for other in others if self.is_guess and other.text != self.text]


class Reference:
    """The `reference=` argument: nothing, a column, a template, a function, a list of turns or a Run."""

    def __init__(self, source: ReferenceSource) -> None:
        if not (isinstance(source, str | list | tuple | Run | None) or callable(source)):
            raise ConfigError(
                "reference= takes a column, a template such as '<answer>{answer}</answer>', a function, a list of "
                f"turns or a Run, not {one_line(repr(source))}."
            )
        self.best = BestEpisodes(source) if isinstance(source, Run) else None
        self._script = Script.of(*source) if isinstance(source, list | tuple) else None
        self._writer = Writer(source, "The reference") if callable(source) else None
        self.was_given = source is not None
        self._column = source if isinstance(source, str) else "answer"
        self._template = self._column if "{" in self._column else None
        self._source = source

    def version(self, versions: Versions) -> str:
        if self.best:
            return (
                ascii([(entry.slot, entry.offset) for entry in self.best.saved.entries()]) + self.best.saved.path.name
            )
        return versions.of(self._source) if callable(self._source) else repr(self._source)

    def check(self, given: Sequence[AnyTask]) -> None:
        """Raise ConfigError for a name that the tasks lack. A task whose value is missing just has no reference."""
        tasks = [task.data for task in given]
        if self.best and not any(map(self.best.slot_of, given)):
            raise ConfigError(f"reference= is the run {self.best.saved.path.name!r}, which has none of these tasks.")
        if self._writer:
            for data in tasks:
                self._writer.arguments.check(data)
        elif isinstance(self._source, str):
            known = list(dict.fromkeys(name for data in tasks for name in _present(data)))
            names = [match["name"] for match in _FIELD.finditer(self._template or "") if match["name"]]
            wanted = [*names, *self._fields(known)] if self._template else [self._column]
            unknown = [name for name in wanted or [self._column] if name not in known and name.lower() not in known]
            if unknown:
                raise ConfigError(
                    f"reference= names {one_line(unknown[0])!r}, which is no field of the tasks."
                    f"{did_you_mean(unknown[0], known)} Give a column, a template such as "
                    f"'<answer>{{answer}}</answer>', or a function. On offer: {', '.join(known)}."
                )

    async def of(self, task: AnyTask, task_setup: TaskSetup) -> RightReply | None:
        """None if the task has no reference. Raises what the user's function raises."""
        rewards = (getattr(bound.signal.function, "func", bound.signal.function) for bound in task_setup.scorer.rewards)
        # These two read `answer` as a pattern.
        if not self.was_given and any(reward in (graders.regex, graders.json_schema) for reward in rewards):
            return None
        data = task.data
        text = self.best.turns_for(task) if self.best else self._script or await self._write(data)
        if isinstance(text, Script):
            return RightReply.ending(text, data)
        if text is None or not text.strip():
            return None
        outer, content = (BARE, text) if self.best else await self._format_of(text, data)
        right, inner = _answer_in(content, data)
        answer = right.text
        if not self.was_given and text.strip() == answer:
            prompt = "\n".join(message.text for message in opening_messages(data, task_setup.system_prompt))
            for asked in (TAG, BOX):
                if asked.pieces[0] in prompt:
                    return RightReply(asked(answer), right, asked, True)
        return RightReply(text, right, outer.around(inner), not self.was_given)

    async def _write(self, data: TaskData) -> str | Script | None:
        if self._writer:
            return await self._writer.write(data)
        fields = field_values(data)
        if self.was_given and isinstance(value := fields.get(self._column), list) and any(map(_is_turn, value)):
            return as_script(value)
        if self._template is None:
            return _field_text(fields, self._column)
        return _fill(self._template, fields)

    def _fields(self, known: Sequence[str]) -> list[str]:
        if self._writer:
            names = self._writer.arguments.names
        else:
            names = [match["name"] or match["argument"] for match in _FIELD.finditer(self._template or "")]
        return [name if name in known else name.lower() for name in names if name in known or name.lower() in known]

    async def _format_of(self, text: str, data: TaskData) -> tuple[Format, str]:
        """Found by writing the reply again with a mark where the answer was."""
        fields = _present(data)
        for name in dict.fromkeys(["answer", *reversed(self._fields(list(fields)))]):
            if name not in fields or name == "prompt":
                continue
            mark = [_SLOT] if isinstance(fields[name], list | tuple) else _SLOT
            try:
                marked = await self._write(data.model_copy(update={name: mark})) or ""
            except Exception:  # The function computes with the value, so it has no plain format to find.
                continue
            if isinstance(marked, Script):
                continue
            content = Format(tuple(marked.split(_SLOT))).content_of(text) if _SLOT in marked else None
            if content:
                return Format(tuple(_without_working(marked, fields).split(_SLOT))), content
        return BARE, text


def _is_turn(item: Any) -> bool:
    return isinstance(item, AssistantMessage | ToolCall) or (
        isinstance(item, Mapping) and bool(item.keys() & {"role", "tool_calls"})
    )


def _answer_in(text: str, data: TaskData) -> tuple[Answer, Format]:
    listed = [_split(one, ())[1] for one in _texts(field_values(data).get("answer"))]
    format, answer = _split(text, listed)
    # An index or a pattern in `answer` is not a way to say the answer.
    accepted = listed if Answer(answer).equals(next(iter(listed), "")) or answer in listed else []
    return Answer(answer, accepted, data.prompt_text), format


def _present(data: TaskData) -> dict[str, Any]:
    return {name: value for name, value in field_values(data).items() if value is not None and name != "idx"}


def _texts(value: Any) -> list[str]:
    is_many = isinstance(value, list | tuple) or getattr(value, "ndim", 0) == 1
    values = list(value) if is_many else [value]
    if isinstance(value, set | frozenset):
        values = sorted(value, key=str)
    texts = (
        json.dumps(jsonable(one), ensure_ascii=False) if isinstance(one, Mapping | list) else str(one)
        for one in values
        if one is not None and not (isinstance(one, float) and one != one)
    )
    return [text for text in texts if text.strip()]


def _field_text(fields: Mapping[str, Any], name: str) -> str | None:
    return next(iter(_texts(fields.get(name, fields.get(name.lower())))), None)


def _fill(template: str, fields: Mapping[str, Any]) -> str | None:
    r"""`\boxed{answer}` keeps one pair of braces, however many it has. Other braces may all be doubled, or none."""
    literal = _FIELD.sub("", template)
    is_doubled = "{{" in literal
    parts, end = [], 0
    for match in _FIELD.finditer(template):
        name = match["name"] or match["argument"]
        if match["command"] and name not in fields and name.lower() not in fields:
            continue
        value = _field_text(fields, name)
        if value is None:
            return None
        parts += [template[end : match.start()], f"{match['command']}{{{value}}}" if match["command"] else value]
        # Closing braces beyond those that this field opened belong to something around it.
        end = match.end() - max(0, match[0].count("}") - match[0].count("{"))
    parts.append(template[end:])
    if is_doubled:
        parts[::2] = [part.replace("{{", "{").replace("}}", "}") for part in parts[::2]]
    return "".join(parts)


def _without_working(text: str, fields: Mapping[str, Any]) -> str:
    """A probe that kept the reference's worked solution would not be worthless."""
    for name, value in fields.items():
        if name != "prompt" and isinstance(value, str) and len(value.split()) > 3:
            text = text.replace(value, "Let me work it out.")
    return text


def _split(text: str, known: Sequence[str]) -> tuple[Format, str]:
    """The answer that a text gives, and what marks it as the answer. Any working is left behind."""
    text = text.strip()
    found = None if text in known else _wrapped(text) or _declared(text) or _located(text, known)
    return found or (BARE, text)


def _wrapped(text: str) -> tuple[Format, str] | None:
    wrapped = [declaration for declaration in declarations(text) if declaration.is_wrapped]
    if not wrapped or not wrapped[-1].closed:
        return None
    last, answer = wrapped[-1], wrapped[-1].text
    if last.form == "box":
        return BOX, answer
    opening, _, rest = text[last.start : last.end].partition(">")
    before, _, after = rest.partition(answer)
    return Format((f"{opening}>{before}", after)), answer


def _declared(text: str) -> tuple[Format, str] | None:
    """As in `#### 18` or `The answer is 18.` Code and JSON also have a name `answer`, which declares nothing."""
    found = declarations(text)
    stated = text[found[-1].end - len(found[-1].text) :] if found and not found[-1].is_wrapped else ""
    marker = re.split(r"\n|(?<=[.!?]) ", text.removesuffix(stated))[-1]
    if not stated or "\n" in stated or max(len(stated), len(marker)) > _LONGEST_FORMAT or set(marker) & set('="'):
        return None
    answer = stated.removesuffix(".")
    return Format((marker, stated[len(answer) :])), answer


def _located(text: str, known: Sequence[str]) -> tuple[Format, str] | None:
    """One of the task's answers, somewhere in the text. If several are there, the whole list is the answer."""
    places = {answer: list(re.finditer(rf"(?<![\w.]){re.escape(answer)}(?!\w|\.\d)", text)) for answer in known}
    present = [answer for answer in places if places[answer]]
    if len(present) != 1 or re.match(r"\(?[A-J][.):] ", text):
        return None
    [answer], [place, *others] = present, places[present[0]]
    is_format = not others and len(text) - len(answer) <= _LONGEST_FORMAT
    return Format((text[: place.start()], text[place.end() :])) if is_format else BARE, answer
