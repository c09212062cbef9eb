"""The statements of the generated module: their names, their imports, and an order in which they run."""

import builtins
import keyword
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from vfnb.export.bytecode import outer_names
from vfnb.export.layout import import_line, numbered
from vfnb.export.origins import is_helper


@dataclass(frozen=True)
class Statement:
    text: str
    early: Sequence[str]
    """The names that must be bound before it runs."""
    late: Sequence[str]


class Module:
    """`read` has the globals that the user's functions read, whose names must keep their values."""

    def __init__(self, read: Mapping[str, Any], namespaces: Sequence[Mapping[str, Any]]) -> None:
        self.claimed: dict[str, Any] = {}
        self.imports: dict[str, str] = {}
        self.statements: dict[str, Statement] = {}
        self.postpones_annotations = False
        self._read, self._namespaces = read, namespaces

    def is_free(self, name: str, value: Any) -> bool:
        return self.claimed.get(name, value) is value and self._read.get(name, value) is value

    def claim(self, wish: str, value: Any) -> str:
        """A name like `wish` that means nothing else, here or to the user."""
        stem = re.sub(r"\W+", "_", wish).strip("_") or "value"
        names = numbered(stem if stem.isidentifier() else f"value_{stem}")
        name = next(name for name in names if self._is_unused(name, value))
        self.claimed[name] = value
        return name

    def add_import(self, module: str, member: str | None, value: Any, wish: str = "") -> str:
        """Returns the name under which it is at hand."""
        name = self.claim(wish or member or module.rpartition(".")[2], value)
        self.imports[name] = import_line(module, member, name)
        return name

    def _is_unused(self, name: str, value: Any) -> bool:
        is_reserved = keyword.iskeyword(name) or hasattr(builtins, name) or name in ("settings", "tasks")
        is_theirs = any(namespace.get(name, value) is not value for namespace in self._namespaces)
        return self.is_free(name, value) and not is_reserved and not is_theirs

    def add(self, name: str, text: str) -> None:
        self.statements[name] = Statement(text, *outer_names(text))

    def render(self, docstring: str, last: str) -> str:
        """All that the statement `last` needs, and then that."""
        order: list[str] = []
        self._place(last, order, [])
        for name in self._reached(last):
            self._place(name, order, [])
        order = [*(name for name in order if name != last), last]
        texts = [self.statements[name].text for name in order]
        body = "".join(text + _gap(text, following) for text, following in zip(texts, [*texts[1:], None], strict=True))
        used = {name for item in order for name in (*self.statements[item].early, *self.statements[item].late)}
        lines = {line for name in used & self.imports.keys() for line in self._import_lines(name, body)}
        lines |= {"from __future__ import annotations"} if self.postpones_annotations else set()
        lines = _merged(lines)
        groups = [sorted((line for line in lines if _group(line) == group), key=_import_order) for group in range(4)]
        head = "\n\n".join([f'"""{docstring}"""', *("\n".join(group) for group in groups if group)])
        return head + ("\n\n\n" if _is_block(texts[0]) else "\n\n") + body

    def _import_lines(self, name: str, body: str) -> list[str]:
        """`import xml` does not bring `xml.dom` with it."""
        lines = [self.imports[name]]
        if lines == [f"import {name}"]:
            for chain in set(re.findall(rf"(?<![\w.]){name}(?:\.\w+)+", body)):
                parts = chain.split(".")
                dotted = (".".join(parts[:end]) for end in range(len(parts), 1, -1))
                found = (item for item in dotted if getattr(sys.modules.get(item), "__name__", "") == item)
                lines += [f"import {item}" for item in list(found)[:1] if name != "vfnb"]
        return lines

    def _place(self, name: str, order: list[str], waiting: list[str]) -> None:
        """A decorator or constructor may call a function at once, so what that reads goes first too, if it can."""
        if name not in order and name not in waiting and name in self.statements:
            statement, waiting = self.statements[name], [*waiting, name]
            for other in statement.early:
                self._place(other, order, waiting)
            for other in statement.late:
                if self._reached(other, early_only=True).keys().isdisjoint(waiting):
                    self._place(other, order, waiting)
            order.append(name)

    def _reached(self, name: str, *, early_only: bool = False) -> dict[str, None]:
        found: dict[str, None] = {}
        queue = [name]
        for item in queue:
            if item in self.statements and item not in found:
                found[item] = None
                queue += [*self.statements[item].early, *(() if early_only else self.statements[item].late)]
        return found


def _merged(lines: set[str]) -> set[str]:
    names: dict[str, list[str]] = {}
    for line in sorted(lines):
        start, _, name = line.partition(" import ")
        names.setdefault(start, []).append(name)
    return {f"{start} import {', '.join(items)}" if items[0] else start for start, items in names.items()}


def _is_block(text: str) -> bool:
    return bool(re.search(r"^(async def|def|class) ", text, re.MULTILINE))


def _gap(text: str, following: str | None) -> str:
    if following is not None and (_is_block(text) or _is_block(following)):
        return "\n\n\n"
    return "\n\n" if following is not None and "\n" in text + following else "\n"


def _group(line: str) -> int:
    top = line.split()[1].partition(".")[0]
    return 0 if top == "__future__" else 3 if not top or is_helper(top) else 1 if top in sys.stdlib_module_names else 2


def _import_order(line: str) -> tuple[bool, str]:
    return line.startswith("from"), line.lower()
