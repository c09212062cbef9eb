"""The files inside a package: generated data, and copies of the user's modules and of the files that they open.

Source is edited on its way in, and only so: keys become variables, and paths and imports point into the package.
"""

import ast
import contextlib
import glob
import importlib.util
import itertools
import os
import posixpath
import re
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vfnb.engine.source import (
    Source,
    code_digest,
    codes_in,
    compiled,
    edited,
    first_line,
    is_helper,
    last_name,
    location,
    numbered,
    quoted,
    text_of,
)
from vfnb.export.keys import Keys

_MOST_BYTES = 200 * 2**20
_GENERATED = ("environment", "_support", "_data", "_scripts", "_elsewhere", "load")
_PRIVATE_FILE = re.compile(r"^\.|secret|credential|api.?key|^id_[a-z0-9]+$|\.(env|pem|key|p12)$|^(key|token)(\.txt)?$")
_SYSTEM_FOLDERS = ("/bin/", "/dev/", "/etc/", "/lib/", "/opt/", "/proc/", "/sys/", "/usr/", "/var/run/")

_UNKNOWN = "\1"
"""In a path's pattern, a part that is known only as the code runs."""
_POINTED = "\0"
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
_PATH_NAME = re.compile(r"(.*_)?(path|file|filename|dir|directory|folder|root|criteria)")
_LIKE_A_PATH = re.compile(r"[\w.~-]+/\S*|\S*\.[A-Za-z]\w{0,7}")


class Package:
    """A package's files as they are gathered, with what the user has to be told about them."""

    def __init__(self, name: str) -> None:
        self.keys = Keys(name)
        self.files: dict[str, bytes] = {}
        """By path inside the package."""
        self.problems: list[str] = []
        self.notes: list[str] = []
        self.moved: dict[str, str] = {}
        """The path inside the package, for each path that the user's code gave."""
        self.helpers: dict[str, Path] = {}
        """The file or folder of each top-level module that was copied."""
        self.imported: set[str] = set()
        """The other modules that the code needs."""
        self.originals: dict[str, str] = {}
        """The digest that edited code had, by the one that it has now."""
        self._taken: set[Path] = set()
        self._opened: set[str] = set()
        self._mentioned: set[str] = set()
        self._running = {frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None)}

    def copies(self, module: str | None) -> bool:
        """Whether a module is copied whole. One that called the export is not: it would export again at each import."""
        return module not in self._running and is_helper(module)

    def add_data(self, name: str, suffix: str, content: bytes) -> str:
        stem = re.sub(r"\W+", "_", name.lower()).strip("_") or "values"
        chosen = next(name + suffix for name in numbered(stem) if f"_data/{name}{suffix}" not in self.files)
        self.files[f"_data/{chosen}"] = content
        return chosen

    def add_named(self, given: str) -> str | None:
        """Copy a file or folder that the code names, if it exists and is the user's own. Returns where it went."""
        if given in self.moved or not given.strip("./~") or not _exists(given):
            return self.moved.get(given)
        written, here = Path(given).expanduser(), Path.cwd()
        path = Path(os.path.abspath(written))
        is_shared = str(path).startswith(_SYSTEM_FOLDERS) or (path.is_dir() and written.is_absolute())
        if here in path.parents:
            place = path.relative_to(here).as_posix()
        elif is_shared or here.is_relative_to(path):
            self.notes.append(f"{given} was not copied. It has to exist wherever the package runs.")
            return None
        else:
            place = f"_elsewhere/{path.parent.name}/{path.name}"
        self.moved[given] = place
        self.copy(written, place)
        return place

    def copy(self, path: Path, place: str) -> None:
        """Copy a file or folder of data, and name whatever is left out."""
        self._taken.add(Path(os.path.abspath(path)))
        files = [path]
        for folder, folders, names in os.walk(path):
            files += [Path(folder, name) for name in sorted(names) if _is_copied(name)]
            hidden = sorted(name for name in (*folders, *names) if name[0] == ".")
            self.notes += [f"{Path(folder, name)} is hidden, and was not copied." for name in hidden]
            folders[:] = filter(_is_copied, folders)
            for link in filter(os.path.islink, (Path(folder, name) for name in folders)):
                self.problems.append(f"{link} is a link to a folder, and was not copied. Put the folder in its place.")
            if not folders and not any(map(_is_copied, names)):
                self.problems.append(f"{folder} is empty, and a package holds no empty folder. Put a file in it.")
        files = list(filter(Path.is_file, files))
        if sum(file.stat().st_size for file in files) > _MOST_BYTES:
            self.problems.append(f"{path} is over {_MOST_BYTES >> 20} MB. Copy it into the package as {place}.")
            return
        for file in files:
            content = file.read_bytes()
            if _PRIVATE_FILE.search(file.name.lower()) or self.keys.are_in_file(content):
                self.problems.append(
                    f"{file} was left out, since it seems to hold a key. Have the code read that from an environment "
                    "variable, or copy the file by hand if it holds none."
                )
            else:
                self.files.setdefault(Path(place, file.relative_to(path)).as_posix(), content)

    def add_script(self, given: str) -> str:
        """Copy a file that is run as a program, with the modules beside it that it imports. Returns where it went."""
        file = Path(given).resolve()
        self.moved[given] = f"_scripts/{file.stem}/{file.name}"
        self._copy_code(file, self.moved[given], script=file)
        return self.moved[given]

    def add_source(self, text: str, place: str, file: Path | None, script: Path | None = None) -> None:
        """Add a module, with all that it imports and opens. `file` was its `__file__`; `script` imports it, if any."""
        self.files[place] = b""  # A module that it imports may import it in turn.
        source = Source(text)
        edits = self.keys.edits(source)
        paths = _Paths(source, file)
        for node in source.strings():
            if node not in edits and (new := self._relocated(node, paths, place)):
                edits[node] = new
        needs_os = bool(edits)
        if needs_os and any(name == "os" for _, name in paths.bound):
            self.problems.append(f"{place} has a variable called os, which hides the module. Rename it.")
        self._look_for_paths(paths)
        for node in source.parents:
            if isinstance(node, ast.Call):
                self._look_for_hidden_names(node, source, place)
            elif isinstance(node, ast.Import | ast.ImportFrom) and (new := self._import(node, source, place, script)):
                edits[node] = new
        result = self.keys.redacted(b"\n".join(edited(source.lines, edits)).decode(errors="surrogatepass"))
        result = _with_os(result) if needs_os else result
        # It is written as UTF-8, whatever the original declared.
        result = re.sub(r"\A((?:#.*\n)?#.*coding[:=]\s*)[-\w.]+", r"\1utf-8", result)
        self.files[place] = result.encode(errors="backslashreplace")
        with contextlib.suppress(SyntaxError, ValueError):  # The fresh process will say what is wrong.
            pairs = list(zip(codes_in(compiled(text)), codes_in(compiled(result)), strict=True))
            self.originals |= {code_digest(now): code_digest(was) for was, now in pairs}

    def name_missing_files(self, strings: set[str], task_strings: set[str]) -> None:
        """Name the files that the code may find here and not from the package. The strings are the Env's values."""
        is_unsure = any(_UNKNOWN in pattern and not pattern.startswith(_POINTED) for pattern in self._opened)
        patterns = self._opened | self._mentioned if is_unsure else self._opened
        missing = {file for pattern in patterns for file in itertools.islice(self._missing(pattern), 3)}
        if is_unsure:
            missing.update(filter(is_users_file, (strings - self.moved.keys()) | task_strings))
        if missing:
            self.problems.append(
                f"The code may open {', '.join(sorted(missing)[:3])}, which could not be copied and pointed to. "
                'Name a file or its folder where it is opened, as in Path("a.txt") or open(f"docs/{name}").'
            )
        elif is_unsure:
            self.notes.append("The code opens files by names that it works out as it runs. None of those was copied.")
        elif file := min(filter(os.path.isfile, task_strings), default=None):
            self.notes.append(f"The tasks name files, such as {file}. If the code opens those, it will not find them.")

    def _missing(self, pattern: str) -> Iterator[str]:
        for file in _matches(pattern):
            path = Path(os.path.abspath(file))
            is_carried = pattern.startswith(_POINTED) and not self._taken.isdisjoint([path, *path.parents])
            if not is_carried and is_users_file(file) and path.name != "__pycache__":
                yield file

    def _copy_code(self, root: Path, place: str, script: Path | None) -> None:
        files = [file for file in (root, *sorted(root.rglob("*"))) if file.is_file()]
        for file in (file for file in files if all(map(_is_copied, file.relative_to(root).parts))):
            inside = Path(place, file.relative_to(root)).as_posix()
            if file.suffix == ".py" and inside not in self.files:
                self._taken.add(Path(os.path.abspath(file)))
                self.add_source(importlib.util.decode_source(file.read_bytes()), inside, file, script)
            elif file.suffix != ".py" and (root / "__init__.py").is_file():
                self.copy(file, inside)

    def _take_module(self, module: str, script: Path | None) -> bool:
        """Copy a module if it is the user's, and say whether it was."""
        top = module.partition(".")[0]
        if script:
            beside = [path for path in (script.with_name(f"{top}.py"), script.parent / top) if path.exists()]
            if beside:
                self._copy_code(beside[0], f"_scripts/{script.stem}/{beside[0].name}", script)
            return bool(beside)
        if top == "__main__" or (top in _GENERATED and is_helper(top)):
            self.problems.append(f"The code imports {top}, a name that means something else in the package. Rename it.")
        elif top not in self.helpers and is_helper(top) and (root := location(top)):
            self.helpers[top] = root
            self._copy_code(root, top if root.is_dir() else top + root.suffix, None)
        return top in self.helpers

    def _import(self, node: Any, source: Source, place: str, script: Path | None) -> str | None:
        """An import of the user's modules as a relative one. A script finds them beside itself as it is."""
        if getattr(node, "level", 0):
            return None
        modules = [alias.name for alias in node.names] if isinstance(node, ast.Import) else [node.module]
        own = [module for module in modules if self._take_module(module, script)]
        if last_name(getattr(source.parents[node], "test", node)) != "TYPE_CHECKING":
            self.imported.update(module for module in modules if module not in own)
        if not own or script:
            return None
        dots = "." * (place.count("/") + 1)
        if isinstance(node, ast.ImportFrom):
            return f"from {dots}{node.module} import {', '.join(map(ast.unparse, node.names))}"
        return "; ".join(
            _relative(alias, dots) if alias.name in own else f"import {ast.unparse(alias)}" for alias in node.names
        )

    def _relocated(self, node: Any, paths: "_Paths", place: str) -> str | None:
        """Copy what a string names. Returns an expression for its path in the package, if it is used as a path."""
        if paths.home:
            given = paths.known_part(node, paths.home)
            beside = posixpath.normpath(posixpath.join(posixpath.dirname(place), given))
            is_inside = given.strip("./") and not os.path.isabs(given) and not beside.startswith("..")
            if is_inside and _exists(str(paths.home / given)):
                self.copy(paths.home / given, beside)
                if not paths.starts_a_path(node):
                    return None
        given = paths.known_part(node, Path()) if paths.starts_a_path(node) or paths.is_named_as_path(node) else ""
        target = self.add_named(given)
        if target is None:
            return None
        paths.pointed.add(node)
        text = text_of(node) or ""
        self.moved[text] = target + text[len(given) :]
        rest = quoted(self.moved[text])
        if isinstance(node, ast.JoinedStr):
            first = ast.Constant(target + (text_of(node.values[0]) or "")[len(given) :])
            rest = ast.unparse(ast.JoinedStr([first, *node.values[1:]]))
        depth = place.count("/") + 1
        return f"os.path.join({'os.path.dirname(' * depth}__file__{')' * depth}, {rest})"

    def _look_for_paths(self, paths: "_Paths") -> None:
        """Gather the patterns of the files that the code opens, and of strings that it may hand to such code."""
        parents = paths.source.parents
        self._opened.update(filter(None, (paths.opened_by(node) for node in parents if isinstance(node, ast.Call))))
        for node in paths.source.strings():
            pattern, parent = paths.around(node), parents[node]
            is_key = isinstance(parent, ast.Subscript | ast.Compare | ast.Expr) or node in getattr(parent, "keys", ())
            while isinstance(parent, ast.keyword | ast.List | ast.Tuple):
                parent = parents[parent]
            is_path = _LIKE_A_PATH.fullmatch(pattern.removeprefix(_POINTED)) or (is_users_file(pattern) and not is_key)
            if is_path and not _only_writes(parent):
                # Any call that is handed the name of a file may open it.
                is_handed = isinstance(parent, ast.Call) and "." in pattern and is_users_file(pattern)
                (self._opened if is_handed else self._mentioned).add(pattern)

    def _look_for_hidden_names(self, call: ast.Call, source: Source, place: str) -> None:
        """Name the calls that reach globals or modules which no statement names, and which the package may so lack."""
        function, scope = ast.unparse(call.func), getattr(source.enclosing(call), "name", "The code")
        sees_globals = function == "globals" or (function in ("eval", "exec") and len(call.args + call.keywords) == 1)
        if sees_globals and place == "environment.py":
            self.problems.append(
                f"{scope} calls {function}(), which sees names that the package may lack. "
                'Use a dict of your own, as in eval(text, {"math": math}).'
            )
        elif function.endswith(("import_module", "__import__")) and call.args and is_helper(text_of(call.args[0])):
            self.problems.append(f"{scope} imports a module of yours by its name as text. Use an import statement.")
        elif function == "get_ipython":
            self.problems.append(f"{scope} uses a magic or a ! command, which only a kernel has. Use plain Python.")


class _Paths:
    """The paths in one module's text, as patterns of the files that they may name. `file` was its `__file__`."""

    def __init__(self, source: Source, file: Path | None) -> None:
        self.source, self._parents, self._file = source, source.parents, file
        self.home = file.parent if file and "__file__" in map(last_name, source.parents) else None
        self.pointed: set[ast.AST] = set()
        """The strings that were made to lead into the package."""
        self.bound: dict[tuple[Any, str], list[Any]] = {}
        for node, parent in source.parents.items():
            if isinstance(node, ast.arg) or (isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)):
                is_assignment = isinstance(parent, ast.Assign | ast.AnnAssign)
                value = parent.value if is_assignment else getattr(parent, "iter", None)
                name = node.arg if isinstance(node, ast.arg) else node.id
                self.bound.setdefault((source.enclosing(node), name), []).append(value)
        names = [node for node in source.parents if last_name(node)]
        self._path_names = {node.id for node in names if isinstance(node, ast.Name) and self.starts_a_path(node)}
        self._text_names = {last_name(node) for node in names if self._is_used_as_text(node)}

    def starts_a_path(self, node: ast.AST) -> bool:
        """Whether an absolute path in its place would name the same file."""
        node = self._whole(node)
        parent = self._parents[node]
        if isinstance(parent, ast.BinOp) and isinstance(parent.op, ast.Div):
            return parent.right is node and self._pattern(parent.left) == "."
        if not isinstance(parent, ast.Call) or _only_writes(parent):
            return False
        function, name = ast.unparse(parent.func), last_name(parent.func)
        if _JOINS.fullmatch(function) and parent.args[1:2] == [node]:
            return self._pattern(parent.args[0]) == "."
        is_path_call = _JOINS.fullmatch(function) or re.fullmatch(r"(.*\.)?path\.\w+|(glob\.)?i?glob", function)
        return parent.args[:1] == [node] and bool(is_path_call or _READS.fullmatch(name) or _LISTS.fullmatch(name))

    def is_named_as_path(self, node: ast.AST) -> bool:
        """Whether a string goes to a variable or argument that is a path, and that is never compared or shown."""
        whole = self._whole(node)
        name = self.source.name_of(whole)
        is_path = name in self._path_names or bool(_PATH_NAME.fullmatch(name.lower()))
        return is_path and name not in self._text_names and not isinstance(self._parents[whole], ast.Dict)

    def known_part(self, node: ast.AST, folder: Path) -> str:
        """The file or folder that a string starts with. What follows it, if only a slash, has to stay as it is."""
        text = text_of(node) or ""
        if isinstance(node, ast.Constant) and _exists(str(folder / os.path.expanduser(text.replace("\0", " ")))):
            return text.rstrip("/")
        is_whole = self._whole(node) is node and self.starts_a_path(node)
        pattern = self._pattern(node) + ("" if is_whole else _UNKNOWN)
        given = posixpath.dirname(re.split(r"[*?[{%]", text)[0])
        is_found = given and any(_matches(str(folder / os.path.expanduser(pattern))))
        return given if is_found or (is_whole and pattern != text) else ""

    def opened_by(self, call: ast.Call) -> str | None:
        """The pattern of the files that a call reads or looks for. None if it is no such call."""
        function, name = ast.unparse(call.func), last_name(call.func)
        if _NOT_FILES.fullmatch(function) or _only_writes(call):
            return None
        if _GLOBS.fullmatch(name):
            return self._pattern(call)
        if not (_LISTS.fullmatch(name) or _READS.fullmatch(name)):
            return _UNKNOWN if _RUNS.fullmatch(function) else None
        arguments = [*call.args, *(item.value for item in call.keywords)]
        subject = self._pattern(getattr(call.func, "value", None))
        if subject == _UNKNOWN and arguments:
            subject = self._pattern(arguments[0])
        if _LISTS.fullmatch(name):
            return _joined("." if function.startswith("os.") and not arguments else subject, "*")
        return subject

    def around(self, node: ast.AST) -> str:
        """The pattern of the longest path that it is a part of."""
        parent = self._parents[node]
        function = ast.unparse(parent.func) if isinstance(parent, ast.Call) else ""
        is_part = isinstance(parent, ast.BinOp) or _JOINS.fullmatch(function) or function.endswith(("glob", "joinpath"))
        return self.around(parent) if is_part else self._pattern(node)

    def _whole(self, node: ast.AST) -> ast.AST:
        """The longest text that starts with it, as `"docs/%s" % name + ".txt"` does with its first string."""
        parent = self._parents[node]
        if isinstance(parent, ast.BinOp) and isinstance(parent.op, ast.Add | ast.Mod) and parent.left is node:
            return self._whole(parent)
        above: Any = self._parents.get(parent)
        is_first_field = isinstance(parent, ast.FormattedValue) and above.values[0] is parent
        is_formatted = getattr(parent, "attr", "") == "format" and isinstance(above, ast.Call)
        return self._whole(above) if is_first_field or is_formatted else node

    def _is_used_as_text(self, node: ast.AST) -> bool:
        parent = self._parents[node]
        if isinstance(parent, ast.Compare):
            return not isinstance(parent.ops[0], ast.Is | ast.IsNot)
        return isinstance(parent, ast.FormattedValue | ast.Return) and not self.starts_a_path(node)

    def _pattern(self, node: Any, depth: int = 20) -> str:
        def of(part: Any) -> str:
            return self._pattern(part, depth - 1) if depth else _UNKNOWN

        start = _POINTED if node in self.pointed else ""
        match node:
            case ast.Constant(str(text)):
                return start + _FIELD.sub(_UNKNOWN, text.replace(_POINTED, _UNKNOWN))
            case ast.JoinedStr(values):
                return start + "".join(map(of, values))
            case ast.FormattedValue(inner) | ast.BinOp(inner, ast.Mod()):
                return of(inner)
            case ast.BinOp(left, ast.Add(), right):
                return of(left) + of(right)
            case ast.BinOp(left, ast.Div(), right):
                return _joined(of(left), of(right))
            case ast.Attribute(inner, "parent"):
                return posixpath.dirname(of(inner)) or _UNKNOWN
            case ast.Name("__file__") if self._file:
                return f"{_POINTED}{self._file}"
            case ast.Name(name):
                bound = self.bound.get((self.source.enclosing(node), name)) or self.bound.get((None, name), [])
                return of(bound[0]) if len(bound) == 1 else _UNKNOWN
            case ast.Call(function, arguments):
                return _pattern_of_call(function, of(getattr(function, "value", None)), list(map(of, arguments)))
        return _UNKNOWN


def _pattern_of_call(function: ast.expr, owner: str, arguments: list[str]) -> str:
    written, name = ast.unparse(function), last_name(function)
    subject = arguments[0] if owner == _UNKNOWN and arguments and name != "format" else owner
    if name in ("cwd", "getcwd", "home"):
        return "~" if name == "home" else "."
    if _JOINS.fullmatch(written) or re.fullmatch(r"(glob\.)?i?glob", written):
        return _joined(".", *arguments)
    if name == "joinpath" or _GLOBS.fullmatch(name):
        return _joined(owner, *["**"] * (name == "rglob"), *arguments)
    if name == "with_suffix":
        return posixpath.splitext(owner)[0] + "".join(arguments)
    if name == "dirname":
        return posixpath.dirname(subject) or _UNKNOWN
    return subject if _KEEPS.fullmatch(name) else _UNKNOWN


def _joined(*parts: str) -> str:
    whole = parts[0]
    for part in parts[1:]:
        whole = part if part.startswith(_POINTED) or whole == "." else posixpath.join(whole, part)
    return whole


def _matches(pattern: str) -> Iterator[str]:
    """The files that fit a pattern now. Nothing, if too little of it is known to tell."""
    text = pattern.removeprefix(_POINTED).replace(_POINTED, "")
    is_vague = re.match(rf"{_UNKNOWN}+/|[{_UNKNOWN}./]*{_UNKNOWN}[{_UNKNOWN}./]*$|/?$|/[{_UNKNOWN}*]", text)
    if not is_vague and len(text) < 1000 and "\n" not in text:
        yield from glob.iglob(os.path.expanduser(re.sub(f"{_UNKNOWN}+", "*", text)), recursive=True)


def _only_writes(node: ast.AST) -> bool:
    if not isinstance(node, ast.Call) or last_name(node.func) != "open":
        return False
    is_method = isinstance(node.func, ast.Attribute) and len(node.args) == 1
    modes = [*node.args[0 if is_method else 1 : 2], *(item.value for item in node.keywords if item.arg == "mode")]
    return any(re.fullmatch(r"[wax][bt+]*(:\w+)?", text_of(mode) or "") for mode in modes)


def _relative(alias: ast.alias, dots: str) -> str:
    package, _, last = alias.name.rpartition(".")
    if alias.asname or not package:
        return f"from {dots}{package} import {ast.unparse(ast.alias(last, alias.asname))}"
    return f"from {dots}{package} import {last} as _{last}; from {dots} import {package.partition('.')[0]}"


def _with_os(text: str) -> str:
    """The module with `import os` after its docstring and `__future__` imports, unless it has one."""
    body = {node: ast.unparse(node) for node, parent in Source(text).parents.items() if isinstance(parent, ast.Module)}
    starts = [first_line(node) for node in body if not body[node].startswith(("'", '"', "from __future__ "))]
    lines = text.split("\n")
    if starts and "import os" not in body.values():
        lines.insert(starts[0] - 1, "import os")
    return "\n".join(lines)


def is_users_file(text: str) -> bool:
    """Whether it names a file that is no part of the system, or a folder beside the notebook."""
    if not text.strip("./~") or not _exists(text) or text == sys.executable:
        return False
    is_systems = text.startswith(_SYSTEM_FOLDERS) and not Path(text).is_relative_to(Path.cwd())
    return not is_systems and (os.path.isfile(os.path.expanduser(text)) or not os.path.isabs(text))


def _exists(given: str) -> bool:
    return len(given) < 1000 and os.path.exists(os.path.expanduser(given))


def _is_copied(name: str) -> bool:
    return name[0] != "." and name != "__pycache__"
