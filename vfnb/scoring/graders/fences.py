"""Find fenced code blocks."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from vfnb.scoring.graders.thinking import without_thinking

_OPENER = re.compile(r"(?P<indent>[ \t]*+)(?P<fence>`{3,}+|~{3,}+)[ \t]*+(?P<language>[\w+#-]*+)[^`]*+")
# Models also open a block at the end of a line of text, as in "<answer>```python".
_LATE_OPENER = re.compile(r"(?P<indent>)[^`]*+(?P<fence>`{3,}+)(?P<language>[\w+#-]++)\s*+")
_CLOSER = re.compile(r"(?P<indent>[ \t]*+)(?P<fence>`{3,}+|~{3,}+)\s*+(?:</\w+>\s*+)?")
_ALIASES = {
    "py": "python",
    "python3": "python",
    "js": "javascript",
    "ts": "typescript",
    "sh": "bash",
    "shell": "bash",
    "c++": "cpp",
    "c#": "csharp",
    "rs": "rust",
    "golang": "go",
    "yml": "yaml",
}


class _Block(NamedTuple):
    """One fenced block of a reply."""

    language: str
    source: str | None


def code(text: str | None, language: str | None = None) -> str | None:
    r"""The content of the last fenced code block outside thinking; None if there is none.

    With `language`, the last block so labelled (`py` is `python`, and so on), or failing that the last with no label.
    The fence's own indentation is removed. If that block is empty or never closes, the result is None.

    >>> code("```python\nprint(1)\n```\nIt prints:\n```\n1\n```", "python")
    'print(1)'
    """
    blocks = list(find_blocks(without_thinking(text) or ""))
    if language:
        wanted = _canonical(language)
        blocks = [b for b in blocks if b.language == wanted] or [b for b in blocks if not b.language]
    return blocks[-1].source if blocks else None


def find_blocks(text: str) -> Iterator[_Block]:
    lines = iter(text.replace("\r\n", "\n").split("\n"))
    for line in lines:
        if opener := _OPENER.fullmatch(line) or _LATE_OPENER.fullmatch(line):
            yield _Block(_canonical(opener["language"]), _source(lines, opener["fence"], len(opener["indent"])))


def _source(lines: Iterator[str], fence: str, indent: int) -> str | None:
    body: list[str] = []
    for line in lines:
        closer = _CLOSER.fullmatch(line)
        # A fence indented further belongs to the code, as in a docstring.
        if closer and closer["fence"].startswith(fence) and len(closer["indent"]) < indent + 4:
            source = "\n".join(body)
            return source if source.strip() else None
        body.append(line[:indent].lstrip(" \t") + line[indent:])
    return None


def _canonical(language: str) -> str:
    return _ALIASES.get(language.lower(), language.lower())
