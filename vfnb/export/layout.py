"""Lays out generated Python so that it reads as if someone had typed it."""

import contextlib
import io
import itertools
import math
import re
import tokenize
from collections.abc import Iterable, Iterator, Mapping
from keyword import iskeyword
from typing import Any

_WIDTH = 88
_PIECE = re.compile(r"[^\n]{1,80}(?: |\n|$)|[^\n]{1,80}|\n")

SCALARS = (str, bytes, int, float, complex, bool, type(None), type(...))


def listed(start: str, items: Iterable[str], end: str) -> str:
    """On one line if that fits, else an item on each."""
    items = list(items)
    flat = f"{start}{', '.join(items)}{end}"
    if not items or (len(flat) <= _WIDTH and "\n" not in flat):
        return flat
    return "\n".join([start, *(f"{shifted(item, 4)}," for item in items), end])


def call(function: str, *arguments: str, named: dict[str, str] | None = None) -> str:
    named = named or {}
    are_names = all(name.isidentifier() and not iskeyword(name) for name in named)
    keywords = [f"{name}={text}" for name, text in named.items()] if are_names else [f"**{table(named)}"]
    return listed(f"{function}(", [*arguments, *keywords], ")")


def table(texts: Mapping[str, str], *more: str) -> str:
    return listed("{", [*(f"{quoted(key)}: {text}" for key, text in texts.items()), *more], "}")


def import_line(module: str, member: str | None, name: str) -> str:
    line = f"from {module} import {member}" if member else f"import {module}"
    return line if name == (member or module) else f"{line} as {name}"


def numbered(stem: str, form: str = "{}_{}") -> Iterator[str]:
    """Names to try, without end."""
    return (form.format(stem, number) if number > 1 else stem for number in itertools.count(1))


def shifted(text: str, columns: int) -> str:
    """Indented or dedented, except inside strings, whose value that would change."""
    fixed = _lines_inside_strings(text) if re.search(r"\"\"\"|'''|\\\n", text) else set()
    lines = text.split("\n")
    for number, line in enumerate(lines):
        if line and number + 1 not in fixed:
            lines[number] = " " * columns + line if columns >= 0 else re.sub(rf"^[ \t]{{0,{-columns}}}", "", line)
    return "\n".join(lines)


def _lines_inside_strings(text: str) -> set[int]:
    inside: set[int] = set()
    opened = []
    with contextlib.suppress(tokenize.TokenError, SyntaxError):
        for token in tokenize.generate_tokens(io.StringIO(text).readline):
            kind = tokenize.tok_name[token.type]
            if kind.endswith("STRING_START"):
                opened.append(token.start[0])
            elif kind == "STRING" or kind.endswith("STRING_END"):
                inside.update(range((token.start[0] if kind == "STRING" else opened.pop()) + 1, token.end[0] + 1))
    return inside


def literal(value: Any) -> str:
    if isinstance(value, str):
        pieces = _PIECE.findall(value) if len(value) > _WIDTH else [value]
        if len(pieces) == 1 or "".join(pieces) != value:
            return quoted(value)
        return "\n".join(["(", *(f"    {quoted(piece)}" for piece in pieces), ")"])
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    if isinstance(value, complex):
        return f"complex({literal(value.real)}, {literal(value.imag)})"
    return hex(value) if type(value) is int and value.bit_length() > 4000 else repr(value)


def quoted(text: str) -> str:
    if "\\" in text and text.isprintable() and '"' not in text and not text.endswith("\\"):
        return f'r"{text}"'
    plain = repr(text)
    return f'"{plain[1:-1]}"' if '"' not in text else plain
