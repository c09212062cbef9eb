"""Finds the keys and passwords in what is exported, and puts an environment variable in the place of each."""

import ast
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

from vfnb.engine.source import Source, numbered, quoted, text_of, variable_read_by
from vfnb.support.keys import SHAPES, looks_secret, remembered

# A shorter value is hidden only where its name or place gives it away, since it may be an ordinary word.
_UNMISTAKABLE = 10
_SHORTEST = 6
_READ = re.compile(r"""(^\w+ = (?:\w+\()?)?os\.environ\[["'](\w+)["']\]""", re.MULTILINE)


def holds_a_key(value: Any) -> bool:
    """Whether a dict or a named tuple has a field that would become a variable if it stood in source."""
    fields = value._asdict() if isinstance(value, tuple) and hasattr(value, "_asdict") else value
    for name, item in fields.items() if isinstance(fields, dict) else ():
        text = item.decode("latin-1") if isinstance(item, bytes) else item
        are_headers = isinstance(item, dict) and item and str(name).lower().endswith("headers")
        if are_headers or (isinstance(text, str) and looks_secret(str(name), text)):
            return True
    return False


class Keys:
    """The secrets that an export knows of, and the environment variables that its package reads."""

    def __init__(self, package: str) -> None:
        self.values: dict[str, str] = {}
        """By variable. The fresh process gets them in its environment."""
        self.purposes: dict[str, str] = {}
        self._prefix = package.upper()
        held = [value for name, value in os.environ.items() if looks_secret(name, value)]
        self._known = {value for value in (*remembered(), *held) if len(value) >= _UNMISTAKABLE}

    def variable(self, value: str, label: str, purpose: str) -> str:
        """The variable that holds it already, or else a new one named after `label`."""
        token = re.sub(r"^(Bearer|Basic|Token) ", "", value)
        self._known.update(item for item in (value, token) if len(item) >= _UNMISTAKABLE)
        holders = [*self.values.items()] if len(value) >= _SHORTEST else []
        holders += os.environ.items() if len(value) >= _UNMISTAKABLE else ()
        name = next((name for name, held in holders if held == value and name.isidentifier()), None)
        if name is None:
            stem = f"{self._prefix}_{re.sub(r'[^A-Za-z0-9]+', '_', label).strip('_').upper()}"[:56]
            name = next(name for name in numbered(stem) if self.values.get(name, value) == value)
        self.values[name] = value
        self.purposes.setdefault(name, purpose)
        return name

    def required_by(self, sources: Iterable[str]) -> dict[str, str]:
        """The purpose of each variable without which this code would end in a KeyError."""
        reads = [read for text in sources for read in _READ.findall(text)]
        names = {name for assignment, name in reads if assignment or name in self.values}
        return {name: purpose for name, purpose in self.purposes.items() if name in names}

    def found_in(self, text: str) -> list[str]:
        """The secrets in a text, the longest first."""
        found = {value for value in self._known if value in text} | set(SHAPES.findall(text))
        return sorted(found, key=lambda value: (-len(value), value))

    def are_in(self, value: Any) -> bool:
        if isinstance(value, Mapping):
            named = (looks_secret(str(key), item, in_data=True) for key, item in value.items() if type(item) is str)
            return any(named) or self.are_in([*value, *value.values()])
        if isinstance(value, list | tuple | set | frozenset):
            return any(map(self.are_in, value))
        return isinstance(value, str) and len(value) >= _UNMISTAKABLE and bool(self.found_in(value))

    def are_in_file(self, content: bytes) -> bool:
        text = content.decode("latin-1")
        settings = re.findall(r"""([\w-]+)["']?\s*[:=]\s*["']?([^\s"',]+)""", text[:20_000])
        return bool(self.found_in(text)) or any(looks_secret(name, value, in_data=True) for name, value in settings)

    def redacted(self, text: str) -> str:
        for value in self.found_in(text):
            text = text.replace(value, "[redacted]")
        return text

    def edits(self, source: Source) -> dict[Any, str]:
        """The literals that hold a secret, each with an expression that reads it from `os.environ` instead."""
        edits = {}
        strings = source.strings()
        blobs = [node for node in source.parents if isinstance(node, ast.Constant) and type(node.value) is bytes]
        # Those that a name gives away go first, so that they are known inside other text.
        for node in (*strings, *blobs):
            value = getattr(node, "value", "")  # An f-string has none.
            text, suffix = (value.decode("latin-1"), '.encode("latin-1")') if type(value) is bytes else (value, "")
            if text and source.is_secret(node, text):
                edits[node] = self._read(text, source.name_of(node)) + suffix
        for node in strings:
            is_docstring = isinstance(source.parents[node], ast.Expr)
            if node not in edits and not is_docstring and (new := self._without_keys(node, source.name_of(node))):
                edits[node] = new
        for name in filter(None, map(variable_read_by, source.parents)):
            state = "set" if name in os.environ else "not set"
            self.purposes.setdefault(name, f"the code reads it, and it was {state} at the export")
        return edits

    def _without_keys(self, node: Any, name: str) -> str | None:
        text = text_of(node) or ""
        if isinstance(node, ast.JoinedStr):
            written = ast.unparse(node)
            found = self.found_in(written)
            for number, value in enumerate(found):
                blank = f"<<{number}>>"
                written = f'{written.replace(value, blank)}.replace("{blank}", {self._read(value, name)})'
            return written if found else None
        found = [text] if len(text) >= _SHORTEST and text in self.values.values() else self.found_in(text)
        if not found:
            return None
        pieces = re.split(f"({'|'.join(map(re.escape, found))})", text)
        parts = [self._read(piece, name) if piece in found else quoted(piece) for piece in pieces if piece]
        return parts[0] if len(parts) == 1 else f"({' + '.join(parts)})"

    def _read(self, value: str, name: str) -> str:
        what = f"the value of {name}" if name else "a key in the code"
        variable = self.variable(value, name or "key", f"{what}, which was not written into the package")
        return f'os.environ["{variable}"]'
