"""Reads tests that are Python source: what they leave unrun, what they share with the code, and what is refused."""

import ast
import builtins
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from vfnb.scoring.answers.programs.reading import bound_names, defined, parsed

BUILTINS = frozenset(vars(builtins))

_WORTH_READING = re.compile(
    r"(?:def|class)\s+[tT]est|pytest|doctest|patch|builtins|inspect|dataclasses|setattr|\.\w+ = "
)
_TOP_LEVEL = re.compile(r"^(?:(?:async +def|def|class) +(\w+)|(\w+) *[:=,]|(?:import|from) )", re.MULTILINE)
_TEST = re.compile(r"test(?![a-z])|Test")
_IDENTITY = re.compile(r"\bis\s+(?!\s*(?:not\s+)?(?:None|True|False)\b)|\bassertIs(?:Not)?\(|\bid\(")
_REPLACERS = re.compile(r"(?:\w+\.)*(?:patch(?:\.object|\.dict)?|setattr)")
_UNSEEN = re.compile(r"(?:__main__|\{__name__\}|sys\.modules)")
_INTROSPECTION = {
    "asyncio": "iscoroutinefunction",
    "dataclasses": "asdict astuple fields is_dataclass replace",
    "inspect": "getdoc isabstract isasyncgenfunction iscoroutinefunction isgeneratorfunction signature",
}
"""Functions that have to run in the process of the object that they look into."""
_CLASS_TOOLS = {
    "abc": "ABC abstractmethod",
    "dataclasses": "dataclass field",
    "enum": "Enum IntEnum auto",
    "functools": "total_ordering",
    "typing": "Generic NamedTuple TypeVar",
}
"""Tests may count on the reply to import these, but have to build their classes with their own."""
_Function = ast.FunctionDef | ast.AsyncFunctionDef


def plan(tests: str, entry_point: str | None, code: str, starter: str) -> dict[str, Any]:
    """What the checker needs to know about the tests. Raises ValueError for those that it cannot run."""
    mentioned = set(re.findall(r"\w+", code)) - {entry_point, "check"}
    may_share = any(not any(names) or mentioned.intersection(names) for names in _TOP_LEVEL.findall(tests))
    is_worth_reading = may_share or _WORTH_READING.search(tests) or (not entry_point and "def check" in tests)
    tree = _parsed(tests if is_worth_reading else "")
    nodes = list(ast.walk(tree))
    calls = {ast.unparse(node.func) for node in nodes if isinstance(node, ast.Call)}
    _refuse_unsupported(nodes, calls)
    unrun = _unrun(tree, entry_point)
    records = filter(_is_record, _parsed(starter if "class " in starter else "").body)
    shared = _shared_names(tree).union(*map(bound_names, records))
    is_seeded = ("seed" in tests or "state(" in tests) and "random" in code
    return {
        "unrun": [test.name for test in unrun],
        "needs_pytest": "pytest.main" in calls or any(map(_needs_pytest, unrun)),
        "imports": _imports(tree, mentioned),
        "class_tools": _class_tools(mentioned - defined(code)) if "class " in tests else {},
        "shared_names": sorted(shared & mentioned),
        "patch_targets": sorted(_patch_targets(nodes) - {"sys.stdout", "sys.stderr"}),
        "introspection": _introspection(tests + code, calls),
        "generators": ["random", "numpy.random"] if is_seeded else [],
        "keeps_identity": bool(_IDENTITY.search(tests)),
    }


def _unrun(tree: ast.Module, entry_point: str | None) -> list[_Function | ast.ClassDef]:
    """The tests that are defined and never called."""
    used = _names(tree)
    unused = [node for node in tree.body if isinstance(node, _Function | ast.ClassDef) and node.name not in used]
    if not entry_point and any(node.name == "check" for node in unused):
        raise ValueError("The tests cannot be run: they never call `check`, which needs entry_point.")
    return [node for node in unused if _TEST.match(node.name)]


def _needs_pytest(node: _Function | ast.ClassDef) -> bool:
    """Whether it has a mark or asks for a fixture."""
    marks = [ast.unparse(decorator) for decorator in node.decorator_list]
    if any("pytest" in mark and "asyncio" not in mark for mark in marks):
        return True
    if isinstance(node, ast.ClassDef):
        methods = [one for one in node.body if isinstance(one, _Function)]
        return not node.bases and any(
            _needs_pytest(one) for one in methods if _TEST.match(one.name) or one.decorator_list
        )
    required = [argument.arg for argument in node.args.args[: len(node.args.args) - len(node.args.defaults)]]
    return bool(set(required) - {"self", "cls"}) and all("asyncio" in mark for mark in marks)


def _imports(tree: ast.Module, mentioned: set[str]) -> list[str]:
    """The tests' imports that the code may be counting on."""
    found = []
    for node in tree.body:
        is_future = isinstance(node, ast.ImportFrom) and node.module == "__future__"
        is_import = isinstance(node, ast.Import | ast.ImportFrom) and not is_future
        if is_import and bound_names(node) & (mentioned | {"*"}):
            found.append(ast.unparse(node))
    return found


def _class_tools(mentioned: set[str]) -> dict[str, str]:
    return {name: module for module, names in _CLASS_TOOLS.items() for name in names.split() if name in mentioned}


def _shared_names(tree: ast.Module) -> set[str]:
    """What the tests define that can give no answer away: record classes, and what they never use themselves."""
    uses = _uses(tree)
    shared: set[str] = set()
    hidden = {"TestCase", "IsolatedAsyncioTestCase"}
    for node in tree.body:
        if not isinstance(node, _Function | ast.ClassDef | ast.Assign | ast.AnnAssign):
            continue
        bases = {ast.unparse(base).rpartition(".")[2] for base in getattr(node, "bases", ())}
        own_uses = _uses(node)
        for name in bound_names(node):
            is_harmless = uses[name] == own_uses[name] or _is_record(node)
            is_test = "test" in name.lower() or bases & hidden
            (shared if is_harmless and not is_test and name[0] != "_" else hidden).add(name)
    return shared - hidden


def _uses(tree: ast.AST) -> Counter[str]:
    return Counter(node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load))


def _is_record(node: ast.stmt) -> bool:
    """Whether it defines a node of a list or tree, an Enum, or a class with only fields and special methods."""
    if isinstance(node, ast.Assign) and isinstance(node.value, ast.Call):
        return ast.unparse(node.value.func).endswith("namedtuple")
    if not isinstance(node, ast.ClassDef):
        return False
    if node.name.endswith("Node") or any(ast.unparse(base).endswith(("Enum", "Flag")) for base in node.bases):
        return True
    names = {name for member in node.body if not isinstance(member, ast.AnnAssign) for name in bound_names(member)}
    return all(name.startswith("__") and name != "__call__" for name in names)


def _patch_targets(nodes: list[ast.AST]) -> set[str]:
    """The dotted names of what the tests may replace in modules that the code uses too."""
    origins: dict[str, str] = {}
    for node in nodes:
        if isinstance(node, ast.Import):
            origins |= {alias.asname: alias.name for alias in node.names if alias.asname}
            origins |= {name: name for name in bound_names(node) - origins.keys()}
        elif isinstance(node, ast.ImportFrom):
            origins |= {alias.asname or alias.name: f"{node.module}.{alias.name}" for alias in node.names}
    found = set()
    for target, is_text in filter(None, map(_replaced, nodes)):
        first, _, rest = target.partition(".")
        if rest and (is_text or first in origins or first in ("sys", "builtins")):
            found.add(target if is_text else f"{origins.get(first, first)}.{rest}")
    return {target for target in found if all(part.isidentifier() for part in target.split("."))}


def _replaced(node: ast.AST) -> tuple[str, bool] | None:
    """The attribute that this assigns or patches, and whether it is named by a string."""
    if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
        return ast.unparse(node), False
    if not (isinstance(node, ast.Call) and node.args and _REPLACERS.fullmatch(ast.unparse(node.func))):
        return None
    first, *rest = node.args
    if isinstance(first, ast.Constant | ast.JoinedStr):
        return ast.unparse(first).removeprefix("f").strip("'\""), True
    name = rest[0].value if rest and isinstance(rest[0], ast.Constant) else ""
    return f"{ast.unparse(first)}.{name!s}", False


def _introspection(source: str, calls: set[str]) -> list[str]:
    called = {call.rpartition(".")[2] for call in calls}
    modules = [module for module in _INTROSPECTION if module in source]
    return [f"{module}.{name}" for module in modules for name in _INTROSPECTION[module].split() if name in called]


def _refuse_unsupported(nodes: list[ast.AST], calls: set[str]) -> None:
    for call in sorted(calls):
        if call.startswith("doctest.") or call.rpartition(".")[2] == "getsource":
            raise ValueError(f"The tests cannot be run: {call} cannot read the code, which is in another process.")
    for target, _ in filter(None, map(_replaced, nodes)):
        if _UNSEEN.match(target):
            raise ValueError(f"The tests cannot be run: they replace {target}, which the code would not see.")


def tested_builtins(tests: str) -> set[tuple[str, int]]:
    """Each builtin, with its line, in an assertion that nothing else of the reply's has any part in.

    Such an assertion would be pointless if it meant Python's own, and cannot sway any other.
    """
    tree = _parsed(tests)
    nodes = list(ast.walk(tree))
    modules = {(node.asname or node.name).partition(".")[0] for node in nodes if isinstance(node, ast.alias)}
    neutral = BUILTINS | modules | {"self"}
    stored = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    foreign = (_names(tree) - stored) | {node.arg for node in nodes if isinstance(node, ast.arg)}
    parts = list(_parts(tree))
    for part, is_simple in parts:
        if not is_simple or any(isinstance(node, ast.Attribute) and _is_state(node) for node in ast.walk(part)):
            foreign |= _names(part) | {f"line {part.lineno}"}
    groups = [(_names(part) - neutral) | {f"line {part.lineno}"} for part, _ in parts]
    asserted = {f"line {part.lineno}" for part, _ in parts if _is_assertion(part)}
    own = _spread(asserted, groups) - _spread(foreign - neutral, groups)
    calls = [node for part, _ in parts if f"line {part.lineno}" in own for node in ast.walk(part)]
    called = [node.func for node in calls if isinstance(node, ast.Call) and isinstance(node.func, ast.Name)]
    return {(name.id, name.lineno) for name in called if name.id in BUILTINS}


def _parsed(tests: str) -> ast.Module:
    """The sandbox's Python has the last word on what does not parse here."""
    return parsed(tests) or ast.Module([], [])


def _names(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}


def _parts(tree: ast.AST) -> Iterator[tuple[ast.stmt | ast.expr, bool]]:
    """Simple statements and the heads of others, and whether each has no say in what runs next."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Assert | ast.Assign | ast.Expr):
            yield node, True
        elif isinstance(node, ast.For):
            head = ast.Tuple([node.target, node.iter], lineno=node.lineno)
            yield head, not any(isinstance(part, ast.Call) for part in ast.walk(head))
        elif isinstance(node, ast.stmt):
            yield from ((part, False) for part in ast.iter_child_nodes(node) if isinstance(part, ast.expr))
        elif isinstance(node, ast.withitem):
            yield from ((part, False) for part in (node.context_expr, node.optional_vars) if part)


def _is_state(node: ast.Attribute) -> bool:
    return ast.unparse(node.value) == "self" and not node.attr.startswith("assert")


def _is_assertion(node: ast.AST) -> bool:
    return isinstance(node, ast.Assert) or ast.unparse(node).startswith("self.assert")


def _spread(names: set[str], groups: list[set[str]]) -> set[str]:
    """These, and whatever shares a statement with them, and so on."""
    while more := set().union(*(group for group in groups if not names.isdisjoint(group))) - names:
        names = names | more
    return names
