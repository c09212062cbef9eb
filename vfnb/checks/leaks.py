"""Finds the tasks whose prompt gives their answer away."""

import re
from collections import Counter
from collections.abc import Sequence

from vfnb.checks.answers import Answer
from vfnb.scoring.answers.reader import declarations

_RIVALS = 5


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
