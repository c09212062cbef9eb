"""Works out from the text of the code which files it may use, as patterns."""

import ast
import glob
import os
import posixpath
import re
from collections.abc import Iterator
from typing import Any

from vfnb.export.history import Source

UNKNOWN = "\1"
"""In a pattern, a part that is known only as the code runs."""
POINTED = "\0"
"""Starts a pattern that leads into the package, wherever that lies."""

_FIELD = re.compile(r"\{[^{}]*\}|%(\(\w+\))?[-0-9.]*[sdirf]")
_READS = re.compile(
    r"open|load|loadtxt|genfromtxt|from_?file|load_from_disk|load_workbook|read_\w+|imread|ZipFile|connect"
    r"|l?exists|is_?file|is_?dir|l?stat|getsize|getmtime|access|copy(file|tree|2)"
)
_LISTS = re.compile(r"listdir|scandir|iterdir|walk")
_GLOBS = re.compile(r"[ir]?glob")
_JOINS = re.compile(r"(\w+\.)?(Pure)?(Posix)?Path|(os\.)?path\.join")
_KEEPS = re.compile(r"str|sorted|list|next|fspath|abspath|realpath|normpath|resolve|absolute|expanduser|format")
_NOT_FILES = re.compile(r"(json|pickle|yaml|toml\w*)\.load|ast\.walk")
_RUNS = re.compile(r"subprocess\.\w+|os\.(system|popen)")


class Paths:
    """`file` is what `__file__` was."""

    def __init__(self, source: Source, file: str) -> None:
        self.pointed: set[ast.AST] = set()
        """The strings that were made to lead into the package."""
        self._source, self._parents, self._file = source, source.parents, file
        self._bound: dict[tuple[ast.AST | None, str], list[ast.AST | None]] = {}
        for node, parent in self._parents.items():
            if isinstance(node, ast.arg):
                self._bound.setdefault((source.scope_of(node), node.arg), []).append(None)
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                is_whole = isinstance(parent, ast.Assign | ast.AnnAssign | ast.For | ast.comprehension)
                value = getattr(parent, "value", None) or getattr(parent, "iter", None) if is_whole else None
                self._bound.setdefault((source.scope_of(node), node.id), []).append(value)

    def whole(self, node: ast.AST) -> ast.AST:
        """The longest text that starts with it, as `"docs/%s" % name + ".txt"` does with its first string."""
        parent: Any = self._parents[node]
        if isinstance(parent, ast.BinOp) and isinstance(parent.op, ast.Add | ast.Mod) and parent.left is node:
            return self.whole(parent)
        above: Any = self._parents.get(parent)
        is_first_field = isinstance(parent, ast.FormattedValue) and above.values[0] is parent
        is_formatted = getattr(parent, "attr", "") == "format" and isinstance(above, ast.Call)
        return self.whole(above) if is_first_field or is_formatted else node

    def starts_a_path(self, node: ast.AST) -> bool:
        """Whether an absolute path in its place would name the same file."""
        node = self.whole(node)
        parent = self._parents[node]
        if isinstance(parent, ast.BinOp) and isinstance(parent.op, ast.Div):
            return parent.right is node and self.pattern(parent.left) == "."
        if not isinstance(parent, ast.Call) or only_writes(parent):
            return False
        function, name = ast.unparse(parent.func), last_name(parent.func)
        if _JOINS.fullmatch(function) and parent.args[1:2] == [node]:
            return self.pattern(parent.args[0]) == "."
        is_path_call = _JOINS.fullmatch(function) or re.fullmatch(r"(.*\.)?path\.\w+|(glob\.)?i?glob", function)
        return parent.args[:1] == [node] and bool(is_path_call or _READS.fullmatch(name) or _LISTS.fullmatch(name))

    def used_by(self, call: ast.Call) -> str | None:
        """The pattern of the files that it reads or looks for. None if it is no such call."""
        function, name = ast.unparse(call.func), last_name(call.func)
        if _NOT_FILES.fullmatch(function) or only_writes(call):
            return None
        if _LISTS.fullmatch(name):
            return _joined("." if function.startswith("os.") and not call.args else self._subject(call), "*")
        if _GLOBS.fullmatch(name):
            return self.pattern(call)
        return self._subject(call) if _READS.fullmatch(name) else UNKNOWN if _RUNS.fullmatch(function) else None

    def around(self, node: ast.AST) -> str:
        """The pattern of the longest path that it is a part of."""
        parent = self._parents[node]
        function = ast.unparse(parent.func) if isinstance(parent, ast.Call) else ""
        if isinstance(parent, ast.BinOp) or _JOINS.fullmatch(function) or function.endswith(("glob", "joinpath")):
            return self.around(parent)
        return self.pattern(node)

    def pattern(self, node: Any, depth: int = 20) -> str:
        def of(*parts: Any) -> Iterator[str]:
            return (self.pattern(part, depth - 1) if depth else UNKNOWN for part in parts)

        start = POINTED * (node in self.pointed)
        match node:
            case ast.Constant(str(text)):
                return start + _FIELD.sub(UNKNOWN, text.replace(POINTED, UNKNOWN))
            case ast.JoinedStr(values):
                return start + "".join(of(*values))
            case ast.FormattedValue(inner) | ast.BinOp(inner, ast.Mod()):
                return "".join(of(inner))
            case ast.BinOp(left, ast.Add(), right):
                return "".join(of(left, right))
            case ast.BinOp(left, ast.Div(), right):
                return _joined(*of(left, right))
            case ast.Attribute(inner, "parent"):
                return posixpath.dirname("".join(of(inner))) or UNKNOWN
            case ast.Name("__file__") if self._file:
                return POINTED + self._file
            case ast.Name(name):
                bound = self._bound.get((self._source.scope_of(node), name)) or self._bound.get((None, name), [])
                return "".join(of(bound[0])) if len(bound) == 1 else UNKNOWN
            case ast.Call(function, arguments):
                return _called(function, "".join(of(getattr(function, "value", None))), list(of(*arguments)))
        return UNKNOWN

    def _subject(self, call: ast.Call) -> str:
        owner = self.pattern(getattr(call.func, "value", None))
        arguments = [*call.args, *(item.value for item in call.keywords)]
        return self.pattern(arguments[0]) if owner == UNKNOWN and arguments else owner


def _called(function: ast.expr, owner: str, arguments: list[str]) -> str:
    written, name = ast.unparse(function), last_name(function)
    subject = arguments[0] if owner == UNKNOWN and arguments and name != "format" else owner
    if name in ("cwd", "getcwd", "home"):
        return "~" if name == "home" else "."
    if _JOINS.fullmatch(written) or re.fullmatch(r"(glob\.)?i?glob", written):
        return _joined(".", *arguments)
    if name == "joinpath" or _GLOBS.fullmatch(name):
        return _joined(owner, *["**"] * (name == "rglob"), *arguments)
    if name == "with_suffix":
        return posixpath.splitext(owner)[0] + "".join(arguments)
    if name == "dirname":
        return posixpath.dirname(subject) or UNKNOWN
    return subject if _KEEPS.fullmatch(name) else UNKNOWN


def _joined(*parts: str) -> str:
    whole = parts[0]
    for part in parts[1:]:
        whole = part if part.startswith(POINTED) or whole == "." else posixpath.join(whole, part)
    return whole


def matches(pattern: str) -> Iterator[str]:
    """What fits it now. Nothing, if too little of it is known to tell."""
    text = pattern.removeprefix(POINTED).replace(POINTED, "")
    is_vague = re.match(rf"{UNKNOWN}+/|[{UNKNOWN}./]*{UNKNOWN}[{UNKNOWN}./]*$|/?$|/[{UNKNOWN}*]", text)
    if not is_vague and len(text) < 1000 and "\n" not in text:
        yield from glob.iglob(os.path.expanduser(re.sub(f"{UNKNOWN}+", "*", text)), recursive=True)


def fixed_folder(text: str) -> str:
    """The folder before the first field or wildcard."""
    return posixpath.dirname(re.split(r"[*?[{%]", text)[0])


def last_name(node: ast.AST) -> str:
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else ""


def only_writes(node: ast.Call) -> bool:
    is_method = isinstance(node.func, ast.Attribute) and len(node.args) == 1
    modes = [*node.args[not is_method : 2], *(item.value for item in node.keywords if item.arg == "mode")]
    written = (str(getattr(mode, "value", "")) for mode in modes)
    return last_name(node.func) == "open" and any(re.fullmatch(r"[wax][bt+]*(:\w+)?", mode) for mode in written)
