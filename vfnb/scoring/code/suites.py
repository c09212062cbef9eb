"""Reads tests that are Python source: what they leave unrun, what they share with the code, and what is refused."""

import ast
import builtins
import re
import sys
from collections import Counter
from typing import Any

from vfnb.records.errors import ConfigError
from vfnb.scoring.code.replies import bound_names, defined, parsed

_BUILTINS = frozenset(vars(builtins))
_TELLING_WORDS = ("def test", "class ", "pytest", "doctest", "patch", "getsource", "warnings", "import ", "sys.")
_TOP_LEVEL = re.compile(r"^(?:(?:async +)?def +(\w+)|(\w+)[\w.]* *[:=,])", re.MULTILINE)
_TEST = re.compile(r"test(?![a-z])|Test")
_IDENTITY = re.compile(r"\b(?:is\s+(?!\s*(?:not\s+)?(?:None|True|False)\b)|assertIs(?:Not)?\(|id\()")
_OWNER = re.compile(r"\b(\w++)\.(?=_?[A-Za-z])")  # "math.pi", but not "select.__doc__" or the end of a sentence
_STREAM = "(?:stdin|stdout|stderr|argv)"
_UNSUPPORTED = re.compile(
    rf"""\b(?:patch(?=\(\s*f?["'](?!sys\.{_STREAM}["'])[\w{{}}]+\.)|patch\.object(?!\(\s*sys, *["']{_STREAM}["'])"""
    r"|patch\.multiple|patch\.dict(?!\(.?os\.environ)|catch_warnings|(?:doctest\.\w+|getsource)(?=\()"
    r"|assert(?:Warns|WarnsRegex|Logs|NoLogs)|pytest\.(?:main|fixture|mark\.(?!asyncio)\w+|warns|deprecated_call))\b"
)
# The settings that are watched, each if the tests have this word.
_SETTINGS = {
    **{f"sys.{name}": name for name in ("stdin", "stdout", "stderr", "argv")},
    "folder": "chdir",
    "variables": "environ",
    "depth": "setrecursionlimit",
}
# Tests may count on the reply to import these, but have to build their classes with their own.
_CLASS_TOOLS = (
    *("abc.ABC", "abc.abstractmethod", "dataclasses.dataclass", "dataclasses.field", "functools.total_ordering"),
    *("enum.Enum", "enum.IntEnum", "enum.auto", "typing.Generic", "typing.NamedTuple", "typing.TypeVar"),
)
_Function = ast.FunctionDef | ast.AsyncFunctionDef


def plan(tests: str, entry_point: str | None, code: str, starter: str) -> dict[str, Any]:
    """What the checker needs to know about the tests. Raises ConfigError for those that it cannot run."""
    mentioned = set(re.findall(r"\w+", code)) - {entry_point, "check"}
    # Parsing takes as long as running most tests.
    is_plain = entry_point and not any(word in tests for word in _TELLING_WORDS)
    is_plain = is_plain and all(map(mentioned.isdisjoint, _TOP_LEVEL.findall(tests)))
    tree, shared, unrun = ast.Module([], []), set[str](), list[str]()
    if not is_plain:
        tree = parsed(tests)
        _refuse_unsupported(tests, tree)
        shared, unrun = _shared_names(tree), _unrun(tree, entry_point)
    records = filter(_is_record, parsed(starter).body if "class " in starter else ())
    settings = [
        *(f"starter.{name}" for record in records for name in bound_names(record) & mentioned),
        *(f"__main__.{name}" for name in sorted(shared & mentioned)),
        *(path for path, word in _SETTINGS.items() if word in tests),
        *(["random", "numpy.random"] if "random" in code and ("seed" in tests or "state(" in tests) else []),
    ]
    imports = [node for node in tree.body if isinstance(node, ast.Import | ast.ImportFrom)]
    tools = {path.partition(".")[2]: path for path in _CLASS_TOOLS} if "class " in tests else {}
    # Tests often count on the reply to import `math`, and must not get a `math` of its making.
    modules = {name: name for name in sys.stdlib_module_names.intersection(_OWNER.findall(tests))}
    shadowed = set() if entry_point else _BUILTINS & defined(code)
    return {
        "unrun": unrun,
        "imports": tuple(
            ast.unparse(node) for node in imports if bound_names(node) & mentioned or node.names[0].name == "*"
        ),
        "libraries": modules | {name: tools[name] for name in tools.keys() & mentioned if name not in defined(code)},
        "settings": settings,
        "runs_starter": "class " in starter or bool(_BUILTINS & defined(starter) - {entry_point}),
        "tested_builtins": {site for site in tested_builtins(tests) if site[0] in shadowed} if shadowed else set(),
        "keeps_identity": any(word in tests for word in (" is ", "assertIs", "id(")) and bool(_IDENTITY.search(tests)),
    }


def _refuse_unsupported(tests: str, tree: ast.Module) -> None:
    """Raise ConfigError for what would not reach the code's process, and so would fail right code."""
    nodes = list(ast.walk(tree))
    imported = {(node.asname or node.name).partition(".")[0] for node in nodes if isinstance(node, ast.alias)}
    stores = [ast.unparse(node) for node in nodes if isinstance(node, ast.Attribute) and type(node.ctx) is ast.Store]
    stores += map(".".join, re.findall(r"""\bsetattr\(([\w.]+), *["']?(\w+)""", tests))
    patched = [path for path in stores if path.partition(".")[0] in (imported | {"sys", "builtins"}) - {"unittest"}]
    for used in _UNSUPPORTED.findall(tests) + [path for path in patched if path not in _SETTINGS]:
        raise ConfigError(
            f"The tests cannot be run: they use {used}, which does not reach the code's process. Pass the code what "
            "it needs as an argument and use plain assertions, or run the tests in a sandbox task."
        )


def _unrun(tree: ast.Module, entry_point: str | None) -> list[str]:
    """The tests that are defined and never called."""
    used = _uses(tree)
    unused = [node for node in tree.body if isinstance(node, _Function | ast.ClassDef) and node.name not in used]
    if not entry_point and any(node.name == "check" for node in unused):
        raise ConfigError("The tests cannot be run: they never call `check`, which needs entry_point.")
    unrun = [node for node in unused if _TEST.match(node.name)]
    for test in [*unrun, *(member for node in unrun if isinstance(node, ast.ClassDef) for member in node.body)]:
        if isinstance(test, _Function) and _TEST.match(test.name) and not test.decorator_list:
            required = [one.arg for one in test.args.args[: len(test.args.args) - len(test.args.defaults)]]
            if set(required) - {"self"}:
                raise ConfigError(f"The tests cannot be run: {test.name} takes a fixture, which is not supported.")
    return [node.name for node in unrun]


def _shared_names(tree: ast.Module) -> set[str]:
    """What the tests define that can give no answer away: record classes, and what they never use themselves."""
    uses, shared, hidden = _uses(tree), set[str](), {"TestCase", "IsolatedAsyncioTestCase"}
    for node in tree.body:
        if isinstance(node, _Function | ast.ClassDef | ast.Assign | ast.AnnAssign):
            bases = {ast.unparse(base).rpartition(".")[2] for base in getattr(node, "bases", ())}
            for name in bound_names(node):
                is_harmless = uses[name] == _uses(node)[name] or _is_record(node)
                is_test = "test" in name.lower() or bases & hidden
                (shared if is_harmless and not is_test and name[0] != "_" else hidden).add(name)
    return shared - hidden


def _is_record(node: ast.stmt) -> bool:
    """Whether it defines a node of a list or tree, an Enum, or a class with only fields and special methods."""
    if not isinstance(node, ast.ClassDef):
        return isinstance(node, ast.Assign) and bool(re.match(r"[\w.]*namedtuple\(", ast.unparse(node.value)))
    if node.name.endswith("Node") or any(ast.unparse(base).endswith(("Enum", "Flag")) for base in node.bases):
        return True
    names = {name for member in node.body if not isinstance(member, ast.AnnAssign) for name in bound_names(member)}
    return all(name.startswith("__") and name != "__call__" for name in names)


def tested_builtins(tests: str) -> set[tuple[str, int]]:
    """Each builtin, with its line, that is called in an assertion that nothing else of the reply's has a part in.

    Such an assertion would be pointless if it meant Python's own, and cannot sway any other.
    """
    tree = parsed(tests)
    imported = {(one.asname or one.name).partition(".")[0] for one in ast.walk(tree) if isinstance(one, ast.alias)}
    neutral, everywhere = _BUILTINS | imported | {"self"}, _uses(tree)
    found = set()
    for part in (tree, *tree.body):
        inside, uses = list(ast.walk(part)), _uses(part)
        stored = {node.id for node in inside if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
        is_closed = uses.keys() - neutral <= stored and all(uses[name] == everywhere[name] for name in stored)
        if is_closed and "assert" in ast.unparse(part):
            simple = [node for node in inside if isinstance(node, ast.Assert | ast.Assign | ast.Expr)]
            called = [node.func for one in simple for node in ast.walk(one) if isinstance(node, ast.Call)]
            found |= {(name.id, name.lineno) for name in called if isinstance(name, ast.Name) and name.id in _BUILTINS}
    return found


def _uses(tree: ast.AST) -> Counter[str]:
    return Counter(node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load))
