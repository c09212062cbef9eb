"""The only edits made to the user's text: keys become variables, and paths and imports point into the package."""

import ast
import os
import posixpath
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from vfnb.export.bytecode import code_digest, codes_in, compiled, parsed
from vfnb.export.contents import Contents, exists, is_users_file
from vfnb.export.history import Source, edited, first_line
from vfnb.export.keys import Keys, looks_secret
from vfnb.export.layout import quoted
from vfnb.export.origins import is_helper
from vfnb.export.paths import POINTED, UNKNOWN, Paths, fixed_folder, last_name, matches, only_writes
from vfnb.export.remarks import Remarks

_PATH_NAME = re.compile(r"(.*_)?(path|file|filename|dir|directory|folder|root|criteria)")
_LIKE_A_PATH = re.compile(r"[\w.~-]+/\S*|\S*\.[A-Za-z]\w{0,7}")
_BLANK = "<<{}>>"


class Rewriter:
    """`take_helper` says whether an imported module is the user's, and sees to it that it is copied if so."""

    def __init__(self, keys: Keys, contents: Contents, remarks: Remarks, take_helper: Callable[[str], bool]) -> None:
        self.keys, self.contents, self.remarks, self.take_helper = keys, contents, remarks, take_helper
        self.originals: dict[str, str] = {}
        """The digest that edited code had, by the one that it has now."""
        self.imported: set[str] = set()
        self.used: set[str] = set()
        """The patterns of the files that the code reads or looks for."""
        self.mentioned: set[str] = set()
        """Those of other strings, which it may hand to such code."""

    def rewrite(self, text: str, place: str, file: Path | None, *, is_script: bool = False) -> str:
        """`place` is the file's path inside the package, and `file` what its `__file__` was."""
        source = Source(text)
        edit = _Edit(self, source, place, file, is_script)
        lines = edited(source.lines, dict(edit.all()))
        result = self.keys.hidden(b"\n".join(lines).decode(errors="surrogatepass"))
        if edit.needs_os:
            result = _with_os(result)
        if result != text:
            self._pair(text, result)
        return result

    def _pair(self, old: str, new: str) -> None:
        try:
            before, after = (list(codes_in(compiled(parsed(text)))) for text in (old, new))
        except SyntaxError:
            return  # The fresh process will say where.
        if len(before) == len(after):
            self.originals |= {code_digest(now): code_digest(was) for was, now in zip(before, after, strict=True)}


class _Edit:
    def __init__(self, rewriter: Rewriter, source: Source, place: str, file: Path | None, is_script: bool) -> None:
        self.rewriter, self.source, self.place, self.is_script = rewriter, source, place, is_script
        self.paths = Paths(source, str(file or ""))
        self.keys, self.contents, self.remarks = rewriter.keys, rewriter.contents, rewriter.remarks
        self.needs_os = False
        nodes = list(source.parents)
        self.home = file.parent if file and any(last_name(node) == "__file__" for node in nodes) else None
        self.read_names = {node.id for node in nodes if isinstance(node, ast.Name) and self.paths.starts_a_path(node)}
        self.shown_names = {last_name(node) for node in nodes if self._is_used_as_text(node)} - {""}

    def all(self) -> Iterator[tuple[Any, str]]:
        nodes = list(self.source.parents)
        texts = [node for node in nodes if _text_of(node) is not None and not self._is_in_f_string(node)]
        for node in filter(self._is_named_as_secret, texts):
            self._variable(_text_of(node) or "", self._name_of(node))
        for node in texts:
            if new := self._without_keys(node) or self._relocated(node):
                self._use_os(node)
                yield node, new
        for node in texts:
            self._note_mention(node)
        for node in nodes:
            if isinstance(node, ast.Import | ast.ImportFrom) and (new := self._import(node)):
                yield node, new
            elif isinstance(node, ast.Constant) and isinstance(node.value, bytes) and node.value.isascii():
                if looks_secret(name := self._name_of(node), node.value.decode()):
                    self._use_os(node)
                    yield node, f"{self._variable(node.value.decode(), name)}.encode()"
            elif isinstance(node, ast.Call):
                self._look_at_call(node)
            if variable := _variable_read(node):
                state = "set" if variable in os.environ else "not set"
                self.keys.purposes.setdefault(variable, f"the code reads it, and it was {state} at the export")

    def _note_mention(self, node: ast.AST) -> None:
        pattern, parent = self.paths.around(node), self.source.parents[node]
        is_key = isinstance(parent, ast.Subscript | ast.Compare | ast.Expr) or node in getattr(parent, "keys", ())
        while isinstance(parent, ast.keyword | ast.List | ast.Tuple):
            parent = self.source.parents[parent]
        if isinstance(parent, ast.Call) and only_writes(parent):
            return
        if _LIKE_A_PATH.fullmatch(pattern.removeprefix(POINTED)) or (is_users_file(pattern) and not is_key):
            # Any call that is handed the name of a file may open it.
            is_handed = isinstance(parent, ast.Call) and "." in pattern and is_users_file(pattern)
            (self.rewriter.used if is_handed else self.rewriter.mentioned).add(pattern)

    def _without_keys(self, node: Any) -> str | None:
        name, text = self._name_of(node), _text_of(node) or ""
        if self._is_named_as_secret(node) or (isinstance(node, ast.Constant) and self.keys.is_one(text)):
            return self._variable(text, name)
        written = ast.unparse(node)
        found = self.keys.found_in(written if isinstance(node, ast.JoinedStr) else text)
        if not found or isinstance(self.source.parents[node], ast.Expr):
            return None
        if isinstance(node, ast.Constant):
            pieces = re.split(f"({'|'.join(map(re.escape, found))})", text)
            parts = [self._variable(piece, name) if piece in found else quoted(piece) for piece in pieces if piece]
            return parts[0] if len(parts) == 1 else f"({' + '.join(parts)})"
        for number, value in enumerate(found):
            blank = _BLANK.format(number)
            written = f'{written.replace(value, blank)}.replace("{blank}", {self._variable(value, name)})'
        return written

    def _variable(self, value: str, name: str) -> str:
        purpose = f"{f'the value of {name}' if name else 'a key in the code'}, which was not written into the package"
        return f'os.environ["{self.keys.variable(value, name or "key", purpose)}"]'

    def _is_named_as_secret(self, node: Any) -> bool:
        if not isinstance(node, ast.Constant) or not isinstance(node.value, str) or not node.value:
            return False
        parent = self.source.parents[node]
        if isinstance(parent, ast.Dict) and node in parent.values:
            holder = self._name_of(parent).lower()
            if holder.endswith("headers") or holder == "headers_from_env":
                return holder != "headers_from_env"
        return looks_secret(self._name_of(node), node.value, in_data=isinstance(parent, ast.Dict))

    def _name_of(self, node: ast.AST) -> str:
        """That of the variable, keyword, key or parameter whose value it is."""
        parent: Any = self.source.parents[node]
        if isinstance(parent, ast.Assign | ast.AnnAssign) and parent.value is node:
            target = parent.targets[0] if isinstance(parent, ast.Assign) else parent.target
            key = getattr(getattr(target, "slice", None), "value", None)
            return str(getattr(target, "id", None) or getattr(target, "attr", None) or key or "")
        if isinstance(parent, ast.Dict) and node in parent.values:
            return str(getattr(parent.keys[parent.values.index(node)], "value", ""))
        if isinstance(parent, ast.arguments):
            positional = reversed([*parent.posonlyargs, *parent.args])
            pairs: list[tuple[Any, ast.arg]] = [*zip(reversed(parent.defaults), positional, strict=False)]
            pairs += zip(parent.kw_defaults, parent.kwonlyargs, strict=True)
            return next((str(argument.arg) for default, argument in pairs if default is node), "")
        if isinstance(parent, ast.Call) and parent.args[1:2] == [node]:
            return _variable_read(parent) or ""
        return str(parent.arg or "") if isinstance(parent, ast.keyword) else ""

    def _relocated(self, node: Any) -> str | None:
        text, whole = _text_of(node) or "", self.paths.whole(node)
        is_path = self.paths.starts_a_path(node)
        if self.home and self._copy_beside(self.home, self._known_part(node, self.home)) and not is_path:
            return None
        name = self._name_of(whole)
        is_named = name in self.read_names or bool(_PATH_NAME.fullmatch(name.lower()))
        is_named = is_named and name not in self.shown_names and not isinstance(self.source.parents[whole], ast.Dict)
        given = self._known_part(node, Path()) if is_path or is_named else ""
        if not (place := self.contents.carry(given)):
            return None
        self.paths.pointed.add(node)
        self.contents.moved[text] = place + text[len(given) :]
        rest = quoted(self.contents.moved[text])
        if isinstance(node, ast.JoinedStr):
            first = ast.Constant(place + (_text_of(node.values[0]) or "")[len(given) :])
            rest = ast.unparse(ast.JoinedStr([first, *node.values[1:]]))
        depth = self.place.count("/") + 1
        return f"os.path.join({'os.path.dirname(' * depth}__file__{')' * depth}, {rest})"

    def _known_part(self, node: ast.AST, folder: Path) -> str:
        """The file or folder that a string starts with. What follows it, if only a slash, has to stay as it is."""
        text = _text_of(node) or ""
        if isinstance(node, ast.Constant) and exists(str(folder / os.path.expanduser(text.replace("\0", " ")))):
            return text.rstrip("/")
        is_whole = self.paths.whole(node) is node and self.paths.starts_a_path(node)
        pattern = self.paths.pattern(node) + ("" if is_whole else UNKNOWN)
        is_found = (given := fixed_folder(text)) and any(matches(str(folder / os.path.expanduser(pattern))))
        return given if is_found or (is_whole and pattern != text) else ""

    def _copy_beside(self, home: Path, given: str) -> bool:
        place = posixpath.normpath(posixpath.join(posixpath.dirname(self.place), given))
        if not given.strip("./") or os.path.isabs(given) or place.startswith("..") or not exists(str(home / given)):
            return False
        self.contents.copy(home / given, place)
        return True

    def _is_used_as_text(self, node: ast.AST) -> bool:
        """To move a file whose name is also compared or shown would change the result."""
        parent = self.source.parents[node]
        if isinstance(parent, ast.Compare):
            return not isinstance(parent.ops[0], ast.Is | ast.IsNot)
        return isinstance(parent, ast.FormattedValue | ast.Return) and not self.paths.starts_a_path(node)

    def _is_in_f_string(self, node: ast.AST) -> bool:
        parent = self.source.parents.get(node)
        return parent is not None and (isinstance(parent, ast.JoinedStr) or self._is_in_f_string(parent))

    def _use_os(self, node: ast.AST) -> None:
        self.needs_os = True
        scope = self.source.scope_of(node)
        for inner in ast.walk(scope) if scope else ():
            is_stored = isinstance(inner, ast.Name) and inner.id == "os" and isinstance(inner.ctx, ast.Store)
            if is_stored or (isinstance(inner, ast.arg) and inner.arg == "os"):
                self.remarks.problem(f"{getattr(scope, 'name', 'A lambda')} has a variable called os. Rename it.")

    def _import(self, node: ast.Import | ast.ImportFrom) -> str | None:
        if isinstance(node, ast.ImportFrom) and node.level:
            return None
        modules = [alias.name for alias in node.names] if isinstance(node, ast.Import) else [node.module or ""]
        own = [module for module in modules if self.rewriter.take_helper(module)]
        if not self._is_optional(node):
            self.rewriter.imported.update(module for module in modules if module not in own)
        if not own or self.is_script:
            return None
        dots = "." * (self.place.count("/") + 1)
        if isinstance(node, ast.ImportFrom):
            return f"from {dots}{node.module} import {', '.join(map(ast.unparse, node.names))}"
        return "; ".join(
            _relative(alias, dots) if alias.name in own else f"import {ast.unparse(alias)}" for alias in node.names
        )

    def _is_optional(self, node: ast.AST) -> bool:
        return "TYPE_CHECKING" in ast.dump(getattr(self.source.parents[node], "test", node))

    def _look_at_call(self, node: ast.Call) -> None:
        function = ast.unparse(node.func)
        scope = getattr(self.source.scope_of(node), "name", "The code")
        sees_globals = function == "globals" or (
            function in ("eval", "exec") and len(node.args) == 1 and not node.keywords
        )
        if sees_globals and self.place == "environment.py":
            fix = (
                "Use a dict of your own"
                if function == "globals"
                else f'Give it those that it needs: {function}(text, {{"math": math}})'
            )
            self.remarks.problem(f"{scope} calls {function}(), which sees names that the package may lack. {fix}.")
        elif function.endswith(("import_module", "__import__")) and node.args and is_helper(_text_of(node.args[0])):
            self.remarks.problem(f"{scope} imports a module of yours by its name as text. Use an import statement.")
        elif function == "get_ipython":
            self.remarks.problem(f"{scope} uses a magic or a ! command, which only a kernel has. Use plain Python.")
        elif (pattern := self.paths.used_by(node)) is not None:
            self.rewriter.used.add(pattern)


def _text_of(node: ast.AST) -> str | None:
    """A string's value, with `{}` for the fields of an f-string."""
    if isinstance(node, ast.JoinedStr):
        return "".join(str(part.value) if isinstance(part, ast.Constant) else "{}" for part in node.values)
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else None


def _variable_read(node: ast.AST) -> str | None:
    if (
        isinstance(node, ast.Subscript)
        and isinstance(node.ctx, ast.Load)
        and ast.unparse(node.value).endswith("environ")
    ):
        return _text_of(node.slice)
    if isinstance(node, ast.Call) and node.args and ast.unparse(node.func).endswith(("environ.get", "getenv")):
        return _text_of(node.args[0])
    return None


def _relative(alias: ast.alias, dots: str) -> str:
    package, _, last = alias.name.rpartition(".")
    if alias.asname or not package:
        return f"from {dots}{package} import {ast.unparse(ast.alias(last, alias.asname))}"
    return f"from {dots}{package} import {last} as _{last}; from {dots} import {package.partition('.')[0]}"


def _with_os(text: str) -> str:
    try:
        body = parsed(text).body
    except SyntaxError:
        return text
    if any(ast.unparse(node) == "import os" for node in body if isinstance(node, ast.Import)):
        return text
    body = body[_text_of(getattr(body[0], "value", body[0])) is not None and isinstance(body[0], ast.Expr) :]
    first = next(node for node in body if not _goes_before_os(node))
    earlier = body[: body.index(first)]
    line = earlier[-1].end_lineno if earlier else first_line(first) - 1
    lines = text.split("\n")
    return "\n".join([*lines[:line], "import os", *lines[line:]])


def _goes_before_os(node: ast.stmt) -> bool:
    if isinstance(node, ast.Import):
        return node.names[0].name < "os" and node.names[0].name in sys.stdlib_module_names
    return isinstance(node, ast.ImportFrom) and node.module == "__future__"
