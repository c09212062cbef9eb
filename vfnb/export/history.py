"""Finds the text behind a function, a class or a name, in the kernel's history or a file."""

import ast
import copy
import dataclasses
import functools
import inspect
import linecache
import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any

from pydantic import BaseModel

from vfnb.export.bytecode import POSTPONED_ANNOTATIONS, code_digest, codes_in, compiled, parsed
from vfnb.export.layout import shifted
from vfnb.export.origins import namespace_of
from vfnb.support.fingerprint import enclosed
from vfnb.support.notebook import running_shell

Definition = ast.FunctionDef | ast.AsyncFunctionDef
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_ANONYMOUS: dict[str, type[ast.AST]] = {"<lambda>": ast.Lambda, "<genexpr>": ast.GeneratorExp}


class Source:
    """One cell or file."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.lines = [line.encode(errors="surrogatepass") for line in text.split("\n")]

    @functools.cached_property
    def parents(self) -> dict[ast.AST, ast.AST]:
        """Each node's parent. A cell that does not parse has no nodes."""
        try:
            return {child: node for node in ast.walk(parsed(self.text)) for child in ast.iter_child_nodes(node)}
        except (SyntaxError, ValueError):
            return {}

    def scope_of(self, node: ast.AST) -> ast.AST | None:
        """The function or class that it is in."""
        parent = self.parents.get(node)
        return parent if parent is None or isinstance(parent, _SCOPES) else self.scope_of(parent)


@dataclass(frozen=True)
class Found:
    source: Source
    node: Any

    def text(self, edits: Mapping[Any, str] | None = None, *, decorated: bool = True, name: str | None = None) -> str:
        """A statement with the comments above and beside it, or an expression. `edits` replace nodes in it."""
        node, lines = self.node, list(self.source.lines)
        first, last = node.lineno, node.end_lineno
        is_whole = isinstance(node, ast.stmt) and not lines[first - 1][: node.col_offset].strip()
        rest = lines[last - 1][node.end_col_offset :]
        if not (is_whole and rest.lstrip().startswith(b"#")):
            lines[last - 1] = lines[last - 1][: node.end_col_offset]
        lines = edited(lines[:last], edits or {})
        body = lines[first - 1 :]
        if not is_whole:
            text = b"\n".join([body[0][node.col_offset :], *body[1:]]).decode(errors="surrogatepass")
            return f"({text})" if "\n" in text and isinstance(node, ast.expr) else text
        if name:
            body[0] = re.sub(rb"\b(def|class)\s+[^\s(:\[]+", rb"\1 " + name.encode(), body[0], count=1)
        top = first_line(node)
        above = top - 1
        while above and lines[above - 1].lstrip().startswith(b"#") and not self._ends_in_a_string(above):
            above -= 1
        kept = [*lines[above : top - 1], *(lines[top - 1 : first - 1] if decorated else ()), *body]
        return shifted(b"\n".join(kept).decode(errors="surrogatepass"), -node.col_offset)

    def _ends_in_a_string(self, line: int) -> bool:
        return self.source.lines[line - 1].rstrip().endswith((b'"""', b"'''"))


class History:
    def __init__(self) -> None:
        self._source = functools.cache(Source)

    def code(self, code: CodeType, namespace: Mapping[str, Any]) -> Found | None:
        """The text that compiles to this very code, however often its cell has been edited since."""
        wanted, kind = code_digest(code), _ANONYMOUS.get(code.co_name)
        for source in (self._file(code.co_filename, namespace), *self._sources(namespace)):
            if not kind and code.co_name not in source.text:
                continue
            nodes: list[Any] = [
                node
                for node in source.parents
                if (isinstance(node, kind) if kind else isinstance(node, Definition) and node.name == code.co_name)
            ]
            for node in sorted(nodes, key=lambda node: _distance(node, code)):
                if wanted in _digests(node, code.co_freevars, code.co_flags, code.co_name):
                    return Found(source, node)
        return None

    def kind(self, kind: type) -> Found | None:
        """The class statement that has its methods, and best fits its fields. Among equals, the latest."""
        namespace, methods = namespace_of(kind), methods_of(kind)
        homes = [self._file(method.__code__.co_filename, namespace) for method in methods[:1]]
        free = tuple({name for method in methods for name in method.__code__.co_freevars} - {"__class__"})
        flags = methods[0].__code__.co_flags if methods else 0
        wanted = {code_digest(method.__code__) for method in methods}
        candidates = [
            Found(source, node)
            for source in (*homes, *self._sources(namespace))
            if kind.__name__ in source.text
            for node in reversed(source.parents)
            if isinstance(node, ast.ClassDef) and node.name == kind.__name__ and wanted <= _digests(node, free, flags)
        ]
        return min(candidates, key=lambda found: _misfits(found.node, kind), default=None)

    def agent_task(self, name: str, namespace: Mapping[str, Any]) -> Found | None:
        """The latest `name = …` outside any function."""
        for found in self._top_level(name, namespace):
            node = found.node
            targets = node.targets if isinstance(node, ast.Assign) else [getattr(node, "target", None)]
            is_plain = isinstance(node, ast.Assign | ast.AnnAssign) and node.value and len(targets) == 1
            if is_plain and getattr(targets[0], "id", None) == name:
                return found
            if type(node).__name__ == "TypeAlias" and node.name.id == name:
                return found
        return None

    def import_of(self, name: str, value: Any, namespace: Mapping[str, Any]) -> tuple[str, str] | None:
        """The module and name in a `from … import …` that gave it this value."""
        for found in self._top_level(name, namespace):
            if isinstance(found.node, ast.ImportFrom) and found.node.module and not found.node.level:
                members = getattr(sys.modules.get(found.node.module), "__dict__", {})
                for alias in found.node.names:
                    if (alias.asname or alias.name) == name and members.get(alias.name, self) is value:
                        return found.node.module, alias.name
        return None

    def _top_level(self, name: str, namespace: Mapping[str, Any]) -> Iterator[Found]:
        for source in self._sources(namespace):
            if name in source.text:
                nodes = [node for node in source.parents if isinstance(node, ast.stmt) and not source.scope_of(node)]
                yield from (Found(source, node) for node in sorted(nodes, key=lambda node: -node.lineno))

    def _sources(self, namespace: Mapping[str, Any]) -> Iterator[Source]:
        """The module's file, then the cells from the latest back. The kernel has turned magics into calls."""
        yield self._file(namespace.get("__file__") or "", namespace)
        shell = running_shell()
        if shell is not None and shell.user_global_ns is namespace:
            for cell in reversed(shell.history_manager.input_hist_parsed):
                yield from self._with_magic_bodies(cell, shell)

    def _with_magic_bodies(self, cell: str, shell: Any) -> Iterator[Source]:
        yield (source := self._source(cell))
        for node in source.parents if "_magic(" in cell else ():
            if isinstance(node, ast.Call) and getattr(node.func, "attr", "") in ("run_cell_magic", "run_line_magic"):
                body = getattr(node.args[-1], "value", None) if node.args else None
                if isinstance(body, str) and body.strip():
                    yield from self._with_magic_bodies(shell.transform_cell(body), shell)

    def _file(self, name: str, namespace: Mapping[str, Any]) -> Source:
        return self._source("".join(linecache.getlines(name, dict(namespace)) if name else ()))


def edited(lines: list[bytes], edits: Mapping[Any, str]) -> list[bytes]:
    """With each of these nodes replaced."""
    lines = list(lines)
    for node, new in sorted(edits.items(), key=lambda edit: (-edit[0].lineno, -edit[0].col_offset)):
        start, end = lines[node.lineno - 1][: node.col_offset], lines[node.end_lineno - 1][node.end_col_offset :]
        lines[node.lineno - 1 : node.end_lineno] = [start + new.encode() + end]
    return lines


def first_line(node: Any) -> int:
    """Decorators included."""
    return int(min(item.lineno for item in (node, *getattr(node, "decorator_list", ()))))


def layers(value: Any, depth: int = 6) -> Iterator[Any]:
    """A value, and whatever it wraps as a decorator's result does."""
    yield value
    if not depth or isinstance(value, type):
        return
    parts = ("__wrapped__", "__func__", "func", "fget", "fset", "fdel")
    inner = [getattr(value, part, None) for part in parts if inspect.getattr_static(value, part, None) is not None]
    if isinstance(value, FunctionType):
        inner += enclosed(value).values()
    for item in {id(item): item for item in inner if callable(item) and item is not value}.values():
        yield from layers(item, depth - 1)


def methods_of(kind: type) -> list[FunctionType]:
    """The functions that were written in its body."""
    members = [member for member in vars(kind).values() if hasattr(type(member), "__get__") or callable(member)]
    functions = (layer for member in members for layer in layers(member) if isinstance(layer, FunctionType))
    return [
        function
        for function in functions
        if function.__code__.co_qualname.split(".")[-2:-1] == [kind.__name__] and function.__name__ != "__annotate__"
    ]


def _distance(node: Any, code: CodeType) -> tuple[int, int]:
    """Two lambdas on one line are told apart by where their bodies start."""
    starts = {(line, column) for line, _, column, _ in code.co_positions()}
    is_there = isinstance(node, ast.Lambda) and (node.body.lineno, node.body.col_offset) in starts
    return abs(first_line(node) - code.co_firstlineno), not is_there


def _digests(node: Any, free: tuple[str, ...], flags: int, name: str | None = None) -> set[str]:
    """Of the code in a node, compiled where the names in `free` belong to an outer function."""
    node = copy.deepcopy(node)
    tree: Any = parsed(f"def _({', '.join(free)}): pass")
    tree.body[0].body = [node if isinstance(node, ast.stmt) else ast.copy_location(ast.Expr(node), node)]
    if hasattr(node, "name") and node.name not in free:
        tree.body[0].body.insert(0, ast.Global([node.name]))
    try:
        codes = codes_in(compiled(tree, flags & POSTPONED_ANNOTATIONS))
        return {code_digest(code) for code in codes if name in (None, code.co_name)}
    except (SyntaxError, ValueError):
        return set()


def class_values(kind: type) -> dict[str, Any]:
    """Its own attributes, with the defaults that pydantic and dataclasses take away."""
    values = dict(vars(kind))
    if issubclass(kind, BaseModel):
        values |= {name: field.default for name, field in kind.model_fields.items()}
    elif dataclasses.is_dataclass(kind):
        values |= {field.name: field.default for field in dataclasses.fields(kind)}
    values |= {name: member.value for name, member in getattr(kind, "__members__", {}).items()}
    return values | getattr(kind, "_field_defaults", {})


def _misfits(node: ast.ClassDef, kind: type) -> int:
    values, hints = class_values(kind), inspect.get_annotations(kind)
    written = {
        item.target.id: item
        for item in node.body
        if isinstance(item, ast.AnnAssign) and isinstance(item.target, ast.Name)
    }
    misfits = len(written.keys() ^ hints.keys()) + (
        (ast.get_docstring(node) or "") not in inspect.cleandoc(kind.__doc__ or "")
    )
    for name in written.keys() & hints.keys():
        held = hints[name].__name__ if type(hints[name]) is type else str(hints[name])
        misfits += any(word not in held for word in re.findall(r"\w+(?!\w*\.)", ast.unparse(written[name].annotation)))
    for item in node.body:
        if isinstance(item, ast.Assign | ast.AnnAssign) and item.value:
            name = getattr(item.targets[0] if isinstance(item, ast.Assign) else item.target, "id", "")
            misfits += not is_literal_of(item.value, values.get(name, node))
        elif isinstance(item, Definition):
            misfits += item.name not in values
    return misfits + sum(base.__name__.partition("[")[0] not in ast.dump(node) for base in kind.__bases__)


def is_literal_of(node: ast.expr, value: Any) -> bool:
    """Whether it is a literal that gives this value, with the same types all the way down."""
    try:
        written = ast.literal_eval(node)
    except (ValueError, TypeError, SyntaxError, RecursionError):
        return False
    return type(written) is type(value) and (written == value if type(value) is set else repr(written) == repr(value))
