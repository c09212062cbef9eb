"""Find JSON among other text."""

import math
import re
from json import loads
from typing import Any

from vfnb.scoring.answers.reader import NoAnswer
from vfnb.scoring.answers.thinking import without_thinking

# Brackets that begin as JSON does, unlike those of `\frac{1}{2}`, `[0, 1)`, `x[0]` or a Markdown link.
_OPENER = re.compile(
    r"""\{\s*+(?:["'}]|\w++\s*+:)"""
    r"""|(?<![\w\]\\])\[(?:[\s,\d.eE+-]|true|false|null)*(?:["\[\]{]|\Z)"""
)
_TOKEN = re.compile(r'"[^"\\]*+(?:\\.[^"\\]*+)*"?|[\[\]{}]', re.DOTALL)
_CITATION = re.compile(r"\[\d{1,3}(?:, ?\d{1,3})*+\]")
_OR_BEFORE = re.compile(r"\b(?:or|either|otherwise|alternatively)(?: maybe| perhaps)?[\s,:]*(?:```\w*\s*)?\Z", re.I)
_OR_AFTER = re.compile(r"[\s,.;(`]{0,8}(?:or|maybe|perhaps|possibly)\b", re.I)
_STEP = {"[": 1, "{": 1, "]": -1, "}": -1}
_MAX_DEPTH = 200


def json(text: str | None) -> Any:
    """The last top-level JSON object or array outside thinking, parsed; None if there is none.

    It may be fenced or stand among prose, and a citation such as `[1]` after it is passed over. If it is malformed,
    cut short, repeats a key or is nested over 200 deep, the result is None: never a part of it, nor an earlier draft.
    `{}` and `[]` are answers, so test with `is None`.

    >>> json('Here it is: {"sizes": [1, 2]}. Anything else?')
    {'sizes': [1, 2]}
    """
    said = without_thinking(text) or ""
    span = _last_span(said)
    return next(iter(_parsed(said[slice(*span)])), None) if span else None


def offered(text: str | None) -> Any:
    """The value that a reply is or ends in. Raises NoAnswer if there is none, or it is one of several alternatives."""
    said = without_thinking(text) or ""
    if not said.startswith(("{", "[")) and (scalar := _parsed(said)):
        return scalar[0]
    start, end = _last_span(said) or (0, 0)
    values = _parsed(said[start:end])
    if not values:
        raise NoAnswer("the reply's last JSON is missing, malformed or repeats a key")
    if _OR_BEFORE.search(said[max(start - 40, 0) : start]) or _OR_AFTER.match(said, end):
        raise NoAnswer("the reply's last JSON is one of several alternatives")
    return values[0]


def _last_span(text: str) -> tuple[int, int] | None:
    span, position = None, 0
    while opener := _OPENER.search(text, position):
        end = _end(text, opener.start())
        if end is None:
            return None
        if span is None or not _is_citation(text, opener.start(), end, after_object=text[span[0]] == "{"):
            span = opener.start(), end
        position = end
    return span


def _is_citation(text: str, start: int, end: int, *, after_object: bool) -> bool:
    """Whether this is a `[1]` in a line of prose. `[1, 2]` could also be a new draft of an array."""
    is_alone = text[start - 1] == "\n" and text[end : end + 1] in ("", "\n")
    return bool(_CITATION.fullmatch(text, start, end)) and not is_alone and (after_object or "," not in text[start:end])


def _parsed(text: str) -> list[Any]:
    try:
        return [loads(text, parse_constant=_finite, parse_float=_finite, object_pairs_hook=_without_repeats)]
    except (ValueError, RecursionError):
        return []


def _end(text: str, start: int) -> int | None:
    depth = 0
    for token in _TOKEN.finditer(text, start):
        depth += _STEP.get(token[0], 0)
        if depth == 0:
            return token.end()
        if depth > _MAX_DEPTH:
            break
    return None


def _finite(numeral: str) -> float:
    if not math.isfinite(value := float(numeral)):
        raise ValueError(f"{numeral} is not a finite number")
    return value


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(value := dict(pairs)) < len(pairs):
        raise ValueError("a key has two values")
    return value
