"""Separate what a model says from what it thinks."""

import re

_TAG = re.compile(r"<(/?)think(?:ing)?>", re.IGNORECASE)


def without_thinking(text: str | None) -> str | None:
    """The text outside `<think>` and `<thinking>` blocks, stripped; None if nothing is left.

    A closing tag alone ends thinking that began with the text, as some chat templates open the block themselves.
    A block that never closes was cut short, so the result is None.

    >>> without_thinking("<think>41?</think> 42")
    '42'
    """
    if text is None:
        return None
    if not isinstance(text, str):
        raise TypeError(f"Expected the text of a reply, not {type(text).__name__}. Pass a string.")
    said, _, is_cut_short = _split(text)
    return None if is_cut_short else "\n".join(said).strip() or None


def thinking_in(text: str) -> list[str]:
    return _split(text)[1]


def _split(text: str) -> tuple[list[str], list[str], bool]:
    """The parts of a text outside thinking, those inside it, and whether the last block never closes."""
    said: list[str] = []
    thoughts: list[str] = []
    position, is_open = 0, False
    for tag in _TAG.finditer(text):
        closes = bool(tag[1])
        if closes and not is_open:
            thoughts += said
            said = []
        (thoughts if is_open or closes else said).append(text[position : tag.start()])
        position, is_open = tag.end(), not closes
    (thoughts if is_open else said).append(text[position:])
    return said, thoughts, is_open
