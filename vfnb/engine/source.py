"""Python source: whose it is, where the text behind a live function or class is, and how new text is laid out."""

import __future__

import ast
import bisect
import dis
import functools
import hashlib
import importlib.util
import inspect
import itertools
import linecache
import math
import re
import site
import sys
import sysconfig
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from vfnb.scoring.code.replies import parsed
from vfnb.support.fingerprint import JUMPS, PADDING, enclosed
from vfnb.support.keys import looks_secret
from vfnb.support.notebook import running_shell

Namespace = Mapping[str, Any]

POSTPONED_ANNOTATIONS = __future__.annotations.compiler_flag
SCALARS = (str, bytes, int, float, complex, bool, type(None), type(...))

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_INSTALL_FOLDERS = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
_WIDTH = 88
_INDENT_OR_TEXT = re.compile(
    r"""
    ^(?=[^\n])(?P<indent>[ \t]*)
    | \#[^\n]*                                  # A comment, whose quotes start no string.
    | (?P<three>'{3}|"{3})(?:\\.|[^\\])*?(?P=three)
    | (?P<one>['"])(?:\\.|[^\\\n])*?(?P=one)
    """,
    re.VERBOSE | re.MULTILINE | re.DOTALL,
)
_NO_SOURCE = "the source of {} was not found. If its file has changed, restart; if exec made it, write it in a cell."


class Uncarried(Exception):
    """A value cannot go into a package. The message says why."""


class Code(str):
    """An expression that is written already."""


# Whose code it is.


def is_installed_at(path: str | Path) -> bool:
    in_this_python = any(map(Path(path).is_relative_to, _INSTALL_FOLDERS))
    return in_this_python or not {"site-packages", "dist-packages"}.isdisjoint(Path(path).parts)


def location(module: str | None) -> Path | None:
    """The file or folder of a module's top-level package, found without importing it. None for cells and scripts."""
    top = (module or "__main__").partition(".")[0]
    try:
        spec = None if top == "__main__" else importlib.util.find_spec(top)
    except (AttributeError, ImportError, ValueError):
        return None
    if spec and spec.submodule_search_locations:
        return Path(next(iter(spec.submodule_search_locations)))
    return Path(spec.origin) if spec and spec.origin and spec.has_location else None


def is_library(module: str | None) -> bool:
    top, place = (module or "").partition(".")[0], location(module)
    if place and top != "vfnb":
        return is_installed_at(place)
    return top == "vfnb" or top in sys.stdlib_module_names or top.startswith("_cython_")


def is_helper(module: str | None) -> bool:
    return location(module) is not None and not is_library(module)


def is_own(value: Any) -> bool:
    if isinstance(value, FunctionType):
        return not is_library(value.__globals__.get("__name__"))  # `functools.wraps` changes `__module__`.
    return not is_library(value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None))


def is_users_global(name: str, value: Any) -> bool:
    """False for what Python or the kernel put there, as IPython does its own `open`."""
    is_kernels_open = name == "open" and not is_own(value)
    return not (is_kernels_open or re.fullmatch(r"__\w+__|exit|quit|get_ipython", name))


def namespace_of(kind: type) -> Namespace:
    return getattr(sys.modules.get(kind.__module__), "__dict__", {})


# Finding the text that made a live object, in the kernel's cells and the user's files.


def compiled(source: str | ast.Module, flags: int = 0) -> Any:
    """Its code, with no warnings: the user saw those when the cell ran."""
    with warnings.catch_warnings(action="ignore"):
        return compile(source, "<export>", "exec", flags | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)


def codes_in(code: CodeType) -> list[CodeType]:
    """It, and all that are nested in it."""
    return [code, *(inner for item in code.co_consts if isinstance(item, CodeType) for inner in codes_in(item))]


def code_digest(code: CodeType) -> str:
    """Equal for the same text wherever it was compiled. A fingerprint is not: a nested class holds its own place."""
    steps = [step for step in dis.get_instructions(code) if step.opname not in PADDING]
    offsets = [step.offset for step in steps]
    parts: list[object] = [code.co_varnames, code.co_freevars, code.co_argcount, code.co_kwonlyargcount]
    for step, following in itertools.pairwise([*steps, steps[-1]]):
        argument = code.co_consts[step.arg or 0] if step.opcode in dis.hasconst else step.argval
        if step.opcode in JUMPS:
            argument = bisect.bisect_left(offsets, step.argval)
        elif isinstance(argument, CodeType):
            argument = code_digest(argument)
        elif isinstance(argument, frozenset):
            argument = sorted(map(ascii, argument))
        if following.opname != "STORE_NAME" or following.argval not in ("__qualname__", "__firstlineno__"):
            # `re.match(…)` compiles one way beside `import re`, and another in a cell.
            parts.append((step.opname.replace("LOAD_METHOD", "LOAD_ATTR"), argument))
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:20]


class Source:
    """The text of one cell or file, and the parent of each of its nodes. A cell that does not parse has none."""

    def __init__(self, text: str) -> None:
        # A node's columns count bytes.
        self.lines = text.encode(errors="surrogatepass").split(b"\n")
        nodes = ast.walk(parsed(text))
        self.parents: dict[Any, Any] = {child: node for node in nodes for child in ast.iter_child_nodes(node)}

    def enclosing(self, node: ast.AST, kinds: Any = _SCOPES) -> Any:
        """The nearest node of these kinds that it is in: by default, its function or class."""
        parent = self.parents.get(node)
        return parent if parent is None or isinstance(parent, kinds) else self.enclosing(parent, kinds)

    def strings(self) -> list[Any]:
        """The string literals and f-strings, without the parts of the latter."""
        return [node for node in self.parents if text_of(node) is not None and not self.enclosing(node, ast.JoinedStr)]

    def is_secret(self, node: ast.AST, text: str) -> bool:
        """Whether the name or place of a literal says that it is a key."""
        parent = self.parents[node]
        is_entry = isinstance(parent, ast.Dict) and node in parent.values
        holder = self.name_of(parent).lower() if is_entry else ""
        if holder.endswith("headers") or holder == "headers_from_env":
            return holder != "headers_from_env"
        return looks_secret(self.name_of(node), text, in_data=is_entry)

    def name_of(self, node: ast.AST) -> str:
        """The name of the variable, keyword, key or parameter whose value it is, or an empty string."""
        match self.parents[node]:
            case ast.Assign([target, *_], value) | ast.AnnAssign(target, _, value) if value is node:
                return last_name(target) or text_of(getattr(target, "slice", None)) or ""
            case ast.Dict(keys, values) if node in values:
                return text_of(keys[values.index(node)]) or ""
            case ast.arguments() as arguments:
                return next((name for name, default in defaults_of(arguments).items() if default is node), "")
            case ast.Call(_, [_, default, *_]) as call if default is node:
                return variable_read_by(call) or ""
            case ast.keyword(name):
                return name or ""
        return ""


@dataclass(frozen=True)
class Found:
    """A definition, assignment or lambda in a Source."""

    source: Source
    node: Any

    def text(self, edits: Mapping[Any, str] | None = None, *, decorated: bool = True, name: str | None = None) -> str:
        """Its text, with the comments above and beside it. `edits` replace nodes in it, and `name` renames it."""
        node, lines = self.node, self.source.lines[: self.node.end_lineno]
        first = node.lineno - 1
        has_own_lines = isinstance(node, ast.stmt) and not lines[first][: node.col_offset].strip()
        if not (has_own_lines and lines[-1][node.end_col_offset :].lstrip().startswith(b"#")):
            lines[-1] = lines[-1][: node.end_col_offset]
        lines = edited(lines, edits or {})
        if not has_own_lines:
            text = b"\n".join(lines[first:])[node.col_offset :].decode(errors="surrogatepass")
            return f"({text})" if "\n" in text and isinstance(node, ast.expr) else text
        if name:
            lines[first] = re.sub(rb"\b(def|class)\s+[^\s(:\[]+", rb"\1 " + name.encode(), lines[first], count=1)
        top = first_line(node) - 1
        comments = list(itertools.takewhile(_is_comment, reversed(lines[:top])))
        kept = [*reversed(comments), *lines[top if decorated else first :]]
        return shifted(b"\n".join(kept).decode(errors="surrogatepass"), -node.col_offset)


def _is_comment(line: bytes) -> bool:
    return line.lstrip().startswith(b"#") and not line.rstrip().endswith((b'"""', b"'''"))


_source = functools.lru_cache(maxsize=256)(Source)


def find_function(function: FunctionType) -> Found:
    """The text that compiles to this very code, however often its cell has been edited since."""
    code = function.__code__
    for source, nodes in _definitions(code.co_name, function.__globals__, [code]):
        # A lambda around the one that is wanted has its code too.
        innermost = [node for node in nodes if node not in map(source.enclosing, nodes)]
        if innermost:
            return Found(source, min(innermost, key=lambda node: abs(first_line(node) - code.co_firstlineno)))
    raise Uncarried(_NO_SOURCE.format(code.co_qualname))


def find_class(kind: type) -> Found:
    """The class statement that has its methods, and best fits its fields. Among equals, the latest."""
    places = _definitions(kind.__name__, namespace_of(kind), [item.__code__ for item in methods_of(kind)])
    found = [Found(source, node) for source, nodes in places for node in nodes if isinstance(node, ast.ClassDef)]
    if not found:
        raise Uncarried(_NO_SOURCE.format(f"the class {kind.__name__}"))
    return min(found, key=lambda item: _misfits(item.node, kind))


def _definitions(name: str, scope: Namespace, codes: list[CodeType]) -> Iterator[tuple[Source, list[Any]]]:
    """In each source, the definitions of this name that give all of this code, the latest first."""
    for source in _sources(name.strip("<>"), scope, codes[:1]):
        nodes = (node for node in reversed(source.parents) if isinstance(node, _SCOPES))
        named = (node for node in nodes if getattr(node, "name", "<lambda>") == name)
        yield source, [node for node in named if _compiles_to(node, codes)]


def find_binding(name: str, namespace: Namespace) -> Found | None:
    """The latest `name = …` or `from … import name` outside any function."""
    for source in _sources(name, namespace):
        outermost = [node for node in source.parents if name in bound_by(node) and not source.enclosing(node)]
        if outermost:
            return Found(source, max(outermost, key=first_line))
    return None


def _sources(word: str, namespace: Namespace, codes: Iterable[CodeType] = ()) -> Iterator[Source]:
    """Where this code was compiled, the module's file, then the cells with this word, from the latest back."""
    for file in filter(None, [*(code.co_filename for code in codes), namespace.get("__file__")]):
        yield _source("".join(linecache.getlines(file, dict(namespace))))
    shell = running_shell()
    if shell is not None and shell.user_global_ns is namespace:
        for cell in (cell for cell in reversed(shell.history_manager.input_hist_parsed) if word in cell):
            yield from _with_magic_bodies(cell, shell)


def _with_magic_bodies(cell: str, shell: Any) -> Iterator[Source]:
    """The kernel has turned `%%time` and its like into calls, with the body as a string."""
    source = _source(cell)
    yield source
    for node in source.parents:
        match node:
            case ast.Call(ast.Attribute(_, "run_cell_magic" | "run_line_magic"), [*_, ast.Constant(str(body))]):
                yield from _with_magic_bodies(shell.transform_cell(body), shell)


def _compiles_to(node: Any, codes: list[CodeType]) -> bool:
    """Whether the node gives all of this code, when compiled inside a function that has the code's free variables."""
    free = {name for code in codes for name in code.co_freevars} - {"__class__"}
    tree: Any = ast.parse(f"def _({', '.join(free)}): pass")
    tree.body[0].body = [node if isinstance(node, ast.stmt) else ast.copy_location(ast.Expr(node), node)]
    if hasattr(node, "name") and node.name not in free:
        tree.body[0].body.insert(0, ast.Global([node.name]))
    try:
        outer = compiled(ast.fix_missing_locations(tree), codes[0].co_flags & POSTPONED_ANNOTATIONS if codes else 0)
    except (SyntaxError, ValueError):
        return False
    return set(map(code_digest, codes)) <= set(map(code_digest, codes_in(outer)))


def _misfits(node: ast.ClassDef, kind: type) -> int:
    """In how many ways a class statement disagrees with a class. Without methods, nothing else tells two apart."""
    fields = getattr(kind, "__pydantic_fields__", None) or getattr(kind, "__dataclass_fields__", {})
    values = dict(vars(kind)) | {name: field.default for name, field in fields.items()}
    values |= {name: member.value for name, member in getattr(kind, "__members__", {}).items()}
    values |= getattr(kind, "_field_defaults", {})
    hints = inspect.get_annotations(kind)
    written = {last_name(item.target): item.annotation for item in node.body if isinstance(item, ast.AnnAssign)}
    misfits = [(ast.get_docstring(node) or "") not in inspect.cleandoc(kind.__doc__ or "")]
    misfits += [base.__name__.partition("[")[0] not in ast.dump(node) for base in kind.__bases__]
    for name in written.keys() & hints.keys():
        held = hints[name].__name__ if type(hints[name]) is type else str(hints[name])
        misfits.append(any(word not in held for word in re.findall(r"\w+(?!\w*\.)", ast.unparse(written[name]))))
    misfits += [not is_literal_of(value, values.get(name, node)) for name, value in assignments_in(node).items()]
    misfits += [item.name not in values for item in node.body if hasattr(item, "name")]
    return sum(misfits) + len(written.keys() ^ hints.keys())


def layers(value: Any, depth: int = 6) -> Iterator[FunctionType]:
    """The functions that a value is or wraps, as a decorator's result does."""
    if not depth or isinstance(value, type):
        return
    parts = ("__wrapped__", "__func__", "func", "fget", "fset", "fdel")
    inner = [getattr(value, part, None) for part in parts if inspect.getattr_static(value, part, None) is not None]
    if isinstance(value, FunctionType):
        yield value
        inner += enclosed(value).values()
    for item in {id(item): item for item in inner if callable(item) and item is not value}.values():
        yield from layers(item, depth - 1)


def methods_of(kind: type) -> list[FunctionType]:
    return [
        function
        for member in vars(kind).values()
        for function in layers(member)
        if function.__code__.co_qualname.split(".")[-2:-1] == [kind.__name__] and function.__name__ != "__annotate__"
    ]


# Reading syntax trees.


def first_line(node: Any) -> int:
    """Its first line, decorators included."""
    return int(min(item.lineno for item in (node, *getattr(node, "decorator_list", ()))))


def last_name(node: ast.AST) -> str:
    """`c` of `a.b.c`. Empty for what is neither a name nor an attribute."""
    return str(getattr(node, "id", None) or getattr(node, "attr", ""))


def text_of(node: ast.AST | None) -> str | None:
    """A string's value, with `{}` for the fields of an f-string."""
    if isinstance(node, ast.JoinedStr):
        return "".join(str(part.value) if isinstance(part, ast.Constant) else "{}" for part in node.values)
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else None


def bound_by(node: Any) -> dict[str, Any]:
    """The names that a simple assignment or a `from` import binds, each with its value or its alias."""
    match node:
        case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
            return {name: value}
        case ast.ImportFrom(_, aliases, 0):
            return {alias.asname or alias.name: alias for alias in aliases}
    return {node.name.id: node.value} if type(node).__name__ == "TypeAlias" else {}


def assignments_in(node: ast.ClassDef) -> dict[str, Any]:
    return {name: value for item in node.body for name, value in bound_by(item).items()}


def defaults_of(arguments: ast.arguments) -> dict[str, ast.expr]:
    positional = zip(reversed([*arguments.posonlyargs, *arguments.args]), reversed(arguments.defaults), strict=False)
    pairs = [*positional, *zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)]
    return {argument.arg: default for argument, default in pairs if default}


def variable_read_by(node: ast.AST) -> str | None:
    """The environment variable that it reads, as `os.environ["NAME"]` does."""
    match node:
        case ast.Subscript(holder, key, ast.Load()) if last_name(holder) == "environ":
            return text_of(key)
        case ast.Call(function, [key, *_]) if ast.unparse(function).endswith(("environ.get", "getenv")):
            return text_of(key)
    return None


def is_literal_of(node: ast.expr, value: Any) -> bool:
    """Whether it is a literal that gives this value, with the same types all the way down."""
    try:
        written = ast.literal_eval(node)
    except (ValueError, TypeError, SyntaxError, RecursionError):
        return False
    return type(written) is type(value) and (written == value if type(value) is set else repr(written) == repr(value))


# Writing text.


def edited(lines: list[bytes], edits: Mapping[Any, str]) -> list[bytes]:
    """A copy of the lines, with each of these nodes replaced."""
    lines = list(lines)
    for node in sorted(edits, key=lambda node: (node.lineno, node.col_offset), reverse=True):
        start, end = lines[node.lineno - 1][: node.col_offset], lines[node.end_lineno - 1][node.end_col_offset :]
        lines[node.lineno - 1 : node.end_lineno] = [start + edits[node].encode() + end]
    return lines


def numbered(stem: str) -> Iterator[str]:
    """Names to try, without end."""
    return (f"{stem}_{number}" if number > 1 else stem for number in itertools.count(1))


def listed(start: str, items: Iterable[str], end: str) -> str:
    """Items between brackets: on one line if that fits, else one on each."""
    items = list(items)
    flat = f"{start}{', '.join(items)}{end}"
    if not items or (len(flat) <= _WIDTH and "\n" not in flat):
        return flat
    return "\n".join([start, *(f"{shifted(item, 4)}," for item in items), end])


def shifted(text: str, columns: int) -> str:
    """Indented or dedented, except inside strings, whose value that would change."""

    def shift(match: re.Match[str]) -> str:
        if match["indent"] is None:
            return match[0]
        return " " * columns + match[0] if columns >= 0 else match[0][-columns:]

    return _INDENT_OR_TEXT.sub(shift, text)


def literal(value: Any) -> str:
    """One of `SCALARS` as source. Long text is split over lines."""
    if isinstance(value, str):
        pieces = re.findall(r"[^\n]{1,80}(?: |\n|$)|[^\n]{1,80}|\n", value) if len(value) > _WIDTH else []
        if len(pieces) < 2:
            return quoted(value)
        return "\n".join(["(", *(f"    {quoted(piece)}" for piece in pieces), ")"])
    if isinstance(value, complex) or (isinstance(value, float) and not math.isfinite(value)):
        return f'{type(value).__name__}("{value}")'
    return hex(value) if type(value) is int and value.bit_length() > 4000 else repr(value)


def quoted(text: str) -> str:
    return repr(text) if '"' in text else f'"{repr(text)[1:-1]}"'
