"""A task's final answer: what kind it is, and whether a text, such as its prompt, gives it."""

import functools
import re
import string
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from typing import Literal

from vfnb.scoring.answers.graders import layers
from vfnb.scoring.answers.reader import NUMERAL, bare_quantity, declarations, plain, quantity_of

Kind = Literal["choice", "number", "maths", "text"]

_LETTER = re.compile(r"[(\[]?([A-Ja-j])(?:[.):\]]{0,2}|[.):\]] .*)")
_OPTION = re.compile(r"(?<![^\s\"'*])[(\[]?([A-Ja-j])[.):\]]")
_MATHS = re.compile(r"\\[A-Za-z]|\^|^[-+*/=<>(),.\[\]\s\d]*(?:[a-z](?![a-z])[-+*/=<>(),.\[\]\s\d]*)*$")
_DIGITS = re.compile(r"\d+(?:\.\d+)?")
_OPPOSITES = {"yes": "no", "no": "yes", "true": "false", "false": "true"}
_DECOYS = {"maths": ("9973", "8641", "7529"), "text": ("marmalade", "Ouagadougou", "walrus")}

_RIVALS = 5


class Answer:
    """`text` is the answer alone, and `accepted` are the task's other right answers."""

    def __init__(self, text: str, accepted: Sequence[str] = (), prompt: str = "") -> None:
        self.text = text
        self._texts = list(dict.fromkeys([text, *accepted]))
        self._keys = {_key(one) for one in self._texts} - {""}
        self._amounts = {amount for one in self._texts if (amount := _amount(one)) is not None}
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
    def is_short(self) -> bool:
        """Whether it fits in a sentence, which code or an essay does not."""
        return len(self.text) <= 200 and "\n" not in self.text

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
        found: list[str] = []
        for candidate in self._candidates(borrowed):
            if candidate not in found and self.differs_from(candidate):
                found.append(candidate)
            if len(found) == 2:
                break
        return found

    def _candidates(self, borrowed: Iterable[str]) -> Iterator[str]:
        if self.kind == "choice":
            yield from self.options
        elif self.kind == "number":
            size = int(max(map(abs, self._amounts)))
            larger = (str(size * factor + step) for factor in (3, 4, 5) for step in range(7, 27))
            yield from (text for text in larger if not any(right in text for right in self._texts))
        elif opposite := _OPPOSITES.get(_key(self.text)):
            yield opposite.upper() if self.text.isupper() else opposite.title() if self.text.istitle() else opposite
        else:
            yield from borrowed
            yield from _DECOYS[self.kind]


def _options(answer: str, prompt: str) -> str:
    match = _LETTER.fullmatch(answer)
    if match is None:
        return ""
    letter, labels = match[1], {label.upper() for label in _OPTION.findall(prompt)}
    listed = next(position for position, label in enumerate(string.ascii_uppercase) if label not in labels)
    needed = string.ascii_uppercase.index(letter.upper()) + 1
    if listed < max(2, needed):
        if answer != letter.upper():
            return ""
        listed = max(4, needed)
    return (string.ascii_uppercase if letter.isupper() else string.ascii_lowercase)[:listed]


def _key(text: str) -> str:
    return " ".join(layers(text.strip())[-1].casefold().split())


@functools.lru_cache(maxsize=4096)
def _amount(text: str) -> Fraction | None:
    quantity = bare_quantity(text) if len(text) <= 80 else None
    return None if quantity is None else quantity.amount


def _amounts_in(text: str) -> set[Fraction]:
    """Both as a grader reads numbers and as a plain regular expression would."""
    read = {quantity.amount for quantity in map(quantity_of, NUMERAL.finditer(plain(text))) if quantity}
    return read | {Fraction(digits) for digits in _DIGITS.findall(text) if len(digits) < 100}


def _is_near(one: Fraction, other: Fraction) -> bool:
    return abs(one - other) <= max(Fraction(1), abs(other) / 2) or one * 100 == other or other * 100 == one


def leaks(tasks: Sequence[tuple[str, Answer]]) -> list[int]:
    """The positions of the leaks among these prompts and their answers."""
    return sorted({*_declared(tasks), *_mentioned(tasks)})


def _declared(tasks: Sequence[tuple[str, Answer]]) -> list[int]:
    """A worked example that every prompt shares has the right answer to some of them, and gives nothing away."""
    declared = [_declarations(prompt) for prompt, _ in tasks]
    misleading = Counter(
        text for texts, (_, answer) in zip(declared, tasks, strict=True) for text in texts if not answer.equals(text)
    )
    right = Counter(
        text for texts, (_, answer) in zip(declared, tasks, strict=True) for text in texts if answer.equals(text)
    )
    return [
        position
        for position, (texts, (_, answer)) in enumerate(zip(declared, tasks, strict=True))
        if any(answer.equals(text) and misleading[text] < right[text] / 3 for text in texts)
    ]


def _declarations(prompt: str) -> set[str]:
    texts = (declaration.text for declaration in declarations(prompt))
    return {re.split(r"\n|[.)]+(?:\s|$)", text[:200])[0].strip(" (") for text in texts} - {""}


def _mentioned(tasks: Sequence[tuple[str, Answer]]) -> list[int]:
    """A prompt that names its own answer and no other task's. Numbers do so by chance, so it takes most of them."""
    found: dict[bool, list[int]] = {True: [], False: []}
    numeric = 0
    for position, (prompt, answer) in enumerate(tasks):
        is_numeric = answer.kind != "text"
        numeric += is_numeric
        if answer.kind == "choice" or not answer.is_in(prompt):
            continue
        following = (tasks[(position + step) % len(tasks)][1] for step in range(1, min(len(tasks), _RIVALS + 1)))
        rivals = [*(other for other in following if answer.differs_from(other.text)), *map(Answer, answer.wrong())]
        if not any(rival.is_in(prompt) for rival in rivals):
            found[is_numeric].append(position)
    return found[False] + (found[True] if len(found[True]) > max(2, numeric / 2) else [])
