"""Finds the code in a reply, and the ways in which it may continue a starter.

The blocks that define what is tested are the solution, and run whole. The other blocks give it their imports,
definitions and setup, but not their examples of use, and an error in them does not count.
"""

import ast
import builtins
import re
import textwrap
import warnings
from collections.abc import Iterator
from typing import NamedTuple

from vfnb.scoring.answers.fences import find_blocks
from vfnb.scoring.answers.thinking import without_thinking

Reading = list[tuple[str, bool]]
"""Sources to run in turn, each with whether it has to succeed."""

_DEFINITION = re.compile(r"^(?:(?:def|async[ \t]+def|class)[ \t]+(\w++)|(\w++)[ \t]*=[ \t]*lambda\b)", re.MULTILINE)
_READS_INPUT = re.compile(r"\binput\(|\bstdin\b|\bopen\(0")
_OUTPUT = frozenset({"print", "stdout", "write"})
_INPUT = frozenset({"input", "stdin", "open"})
_Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
_Import = ast.Import | ast.ImportFrom


class _Statement(NamedTuple):
    source: str
    binds: set[str]
    reads: set[str]
    """The global names that it reads."""
    attributes: set[str]
    is_definition: bool
    """An import counts as one."""
    returns: bool


class _Block(NamedTuple):
    source: str
    is_labelled: bool
    statements: list[_Statement]


def readings(reply: str | None, entry_point: str | None, starter: str | None, tests: str | None) -> list[Reading]:
    """The sandbox runs the first that compiles. Without `tests` the reply is a whole program."""
    parts = _parts(reply, entry_point, tests)
    whole = [(textwrap.dedent(source), is_required) for source, is_required in parts]
    if not starter:
        return [whole]
    if any(entry_point in defined(source) for source, _ in whole):
        return [[(completed(starter), True), *whole]]
    position = next(position for position, (_, is_required) in enumerate(parts) if is_required)
    source, indent = parts[position][0], _body_indent(starter)
    # A reply is stripped, so a body with no fence has lost its first line's indentation.
    bodies = [source if source.startswith(indent) else indent + source, textwrap.indent(whole[position][0], indent)]
    before, after = whole[:position], whole[position + 1 :]
    if before:
        before.insert(0, (completed(starter), True))
    return [[*before, (f"{starter.rstrip()}\n{body}\n", True), *after] for body in bodies]


def completed(starter: str) -> str:
    """So that it compiles even if it ends with a bare signature."""
    return f"{starter.rstrip()}\n{_body_indent(starter)}pass\n"


def has_code(reply: str | None) -> bool:
    """Whether it has a block that may be Python, or is Python itself."""
    said = without_thinking(reply) or ""
    blocks = list(find_blocks(said))
    if blocks:
        return any(block.source and block.language in ("python", "") for block in blocks)
    return bool(said) and bool(defined(said) or parsed(said) or parsed(f"if 1:\n    {said}"))


def _parts(reply: str | None, entry_point: str | None, tests: str | None) -> Reading:
    said = without_thinking(reply) or ""
    fenced = list(find_blocks(said))
    if not fenced:
        # Its own indentation, where no thinking had to be taken out.
        return [(reply.strip("\r\n") if reply and reply.strip() == said else said, True)]
    found = [(block.source or "", bool(block.language)) for block in fenced if block.language in ("python", "")]
    if len(found) < 2:
        return [(found[0][0] if found else "", True)]
    blocks = [_Block(source, is_labelled, _statements(source)) for source, is_labelled in found]
    if tests is None:
        return _assembled(blocks, _program(blocks), set(_INPUT | _OUTPUT))
    wanted = {entry_point} if entry_point else set(re.findall(r"(?<![.\w])\w+", tests)) - defined(tests)
    tested = {name for block in blocks for name in wanted & defined(textwrap.dedent(block.source))}
    return _assembled(blocks, _solution(blocks, tested), tested or wanted - vars(builtins).keys())


def _by_preference(blocks: list[_Block]) -> list[int]:
    """From the last to the first, and those labelled as Python before the rest."""
    return sorted(range(len(blocks)), key=lambda position: (blocks[position].is_labelled, position), reverse=True)


def _solution(blocks: list[_Block], tested: set[str]) -> set[int]:
    """The last block to define each tested name. Failing that, the last that is a function's body, or the last."""
    chosen, missing, order = set(), set(tested), _by_preference(blocks)
    for position in order:
        names = defined(textwrap.dedent(blocks[position].source))
        if missing & names:
            chosen.add(position)
            missing -= names
    bodies = [position for position in order if any(one.returns for one in blocks[position].statements)]
    return chosen or {(bodies or order)[0]}


def _program(blocks: list[_Block]) -> set[int]:
    """The last block that reads input, and if that prints nothing, the blocks after it up to one that does."""
    order = _by_preference(blocks)
    first = next((position for position in order if _READS_INPUT.search(blocks[position].source)), order[0])
    printers = _reaching(blocks, set(_OUTPUT))
    chosen = set()
    for position in range(first, len(blocks)):
        statements = blocks[position].statements
        if position == first or statements:
            chosen.add(position)
        if any(not one.is_definition and printers & (one.reads | one.attributes) for one in statements):
            return chosen
    return {first}


def _assembled(blocks: list[_Block], chosen: set[int], tested: set[str]) -> Reading:
    users, needed, last = _reaching(blocks, tested), _needed(blocks, chosen), max(chosen)
    reading = []
    for position, block in enumerate(blocks):
        if position in chosen:
            reading.append((block.source, True))
            continue
        for one in block.statements:
            is_setup = position < last and users.isdisjoint(one.reads | one.attributes)
            if one.is_definition or is_setup or id(one) in needed:
                reading.append((one.source, False))
    return reading


def _reaching(blocks: list[_Block], names: set[str]) -> set[str]:
    """These names, and those of whatever is defined with their help, and so on."""
    users: dict[str, list[_Statement]] = {}
    for block in blocks:
        for one in block.statements:
            for name in one.reads | one.attributes:
                users.setdefault(name, []).append(one)
    found, pending = set(names), list(names)
    while pending:
        for one in users.pop(pending.pop(), []):
            pending.extend(one.binds - found)
            found |= one.binds
    return found


def _needed(blocks: list[_Block], chosen: set[int]) -> set[int]:
    """The ids of the statements, in the last block to have any, that bind what the solution reads but does not bind."""
    binders: dict[str, list[_Statement]] = {}
    for block in blocks:
        own: dict[str, list[_Statement]] = {}
        for one in block.statements:
            for name in one.binds:
                own.setdefault(name, []).append(one)
        binders |= own
    solution = [one for position in chosen for one in blocks[position].statements]
    for name in vars(builtins).keys() | {name for one in solution for name in one.binds}:
        binders.pop(name, None)
    found: set[int] = set()
    pending = solution
    while pending:
        for name in pending.pop().reads:
            new = [one for one in binders.pop(name, []) if id(one) not in found]
            found.update(map(id, new))
            pending.extend(new)
    return found


def _statements(source: str) -> list[_Statement]:
    """Empty for a block that is not Python."""
    tree = parsed(textwrap.dedent(source))
    try:
        return [_statement(node) for node in tree.body] if tree else []
    except (RecursionError, ValueError):
        return []


def _statement(node: ast.stmt) -> _Statement:
    nodes, is_definition = list(ast.walk(node)), isinstance(node, _Definition | _Import)
    reads = {one.id for one in nodes if isinstance(one, ast.Name) and isinstance(one.ctx, ast.Load)}
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        local = {one.id for one in nodes if isinstance(one, ast.Name) and isinstance(one.ctx, ast.Store)}
        local |= {one.arg for one in nodes if isinstance(one, ast.arg)}
        reads -= local - {name for one in nodes if isinstance(one, ast.Global) for name in one.names}
    attributes = {one.attr for one in nodes if isinstance(one, ast.Attribute)} & (_INPUT | _OUTPUT)
    returns = any(isinstance(one, ast.Return | ast.Yield | ast.YieldFrom) for one in _in_scope(node))
    return _Statement(ast.unparse(node), bound_names(node), reads, attributes, is_definition, returns)


def _in_scope(node: ast.AST) -> Iterator[ast.AST]:
    """It and its descendants, but not those in a function, a class or a comprehension."""
    pending = [node]
    while pending:
        one = pending.pop()
        yield one
        if not isinstance(one, _Definition | ast.Lambda | ast.comprehension):
            pending.extend(ast.iter_child_nodes(one))


def bound_names(node: ast.stmt) -> set[str]:
    """The names that a statement defines, imports or assigns."""
    names = set()
    for one in _in_scope(node):
        if isinstance(one, _Definition):
            names.add(one.name)
        elif isinstance(one, ast.alias):
            names.add((one.asname or one.name).partition(".")[0])
        elif isinstance(one, ast.Name) and isinstance(one.ctx, ast.Store):
            names.add(one.id)
    return names


def parsed(source: str) -> ast.Module | None:
    """None if it is not Python, or is nested too deeply to read."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def defined(source: str) -> set[str]:
    """The functions and classes at its top level."""
    return {name or assigned for name, assigned in _DEFINITION.findall(source)}


def _body_indent(starter: str) -> str:
    last = starter.rstrip().rpartition("\n")[2]
    margin = last[: len(last) - len(last.lstrip())]
    if last.endswith(":"):
        return margin + "    "
    # The last line may be deep inside a docstring, so the first one after the signature decides.
    opened = re.findall(r"^[ \t]*def\b.*?:[ \t]*\n\s*?^([ \t]+)\S", starter, re.MULTILINE | re.DOTALL)
    return str(opened[-1]) if opened and margin else margin
