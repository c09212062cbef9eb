"""Finds the code in a reply, and the ways in which it may continue a starter.

The blocks that define what is tested are the solution, and run whole. The other blocks give it their imports,
definitions and setup, but not their examples of use, and an error in them does not count.
"""

import ast
import builtins
import itertools
import re
import symtable
import textwrap
import warnings
from typing import NamedTuple

from vfnb.scoring.graders.fences import find_blocks
from vfnb.scoring.graders.thinking import without_thinking

Reading = list[tuple[str, bool]]
"""Sources to run in turn, each with whether it has to succeed."""

_DEFINITION = re.compile(r"^(?:(?:def|async[ \t]+def|class)[ \t]+(\w++)|(\w++)[ \t]*=[ \t]*lambda\b)", re.MULTILINE)
_READS_INPUT = re.compile(r"\binput\(|\bstdin\b|\bopen\(0")
_RETURN = re.compile(r"^\s*(?:return|yield)\b", re.MULTILINE)
_OUTPUT = frozenset({"print", "stdout", "write"})
_INPUT = frozenset({"input", "stdin", "open"})
_Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.Import | ast.ImportFrom


class _Statement(NamedTuple):
    """A top-level statement, with the global names that it binds and reads. An import counts as a definition."""

    source: str
    binds: set[str]
    reads: set[str]
    is_definition: bool


def readings(reply: str | None, entry_point: str | None, starter: str | None, tests: str | None) -> list[Reading]:
    """The ways to run a reply; the sandbox takes the first that compiles. Without `tests` it is a whole program."""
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
    """The starter with `pass` after it, so that it compiles even if it ends with a bare signature."""
    return f"{starter.rstrip()}\n{_body_indent(starter)}pass\n"


def has_code(reply: str | None) -> bool:
    """Whether it has a block that may be Python, or is Python itself."""
    said = without_thinking(reply) or ""
    blocks = list(find_blocks(said))
    if blocks:
        return any(block.source and block.language in ("python", "") for block in blocks)
    return bool(defined(said) or parsed(said).body or parsed(f"if 1:\n    {said}").body)


def _parts(reply: str | None, entry_point: str | None, tests: str | None) -> Reading:
    said = without_thinking(reply) or ""
    fenced = list(find_blocks(said))
    if not fenced:
        # Its own indentation, where no thinking had to be taken out.
        return [(reply.strip("\r\n") if reply and reply.strip() == said else said, True)]
    found = [block for block in fenced if block.language in ("python", "")]
    sources = [block.source or "" for block in found]
    if len(found) < 2:
        return [("".join(sources), True)]
    blocks = [_statements(source) for source in sources]
    # From the last to the first, and those labelled as Python before the rest.
    order = sorted(range(len(found)), key=lambda position: (found[position].language, position), reverse=True)
    if tests is None:
        return _assembled(sources, blocks, _program(sources, blocks, order), set(_INPUT | _OUTPUT))
    wanted = {entry_point} if entry_point else set(re.findall(r"(?<![.\w])\w+", tests)) - defined(tests)
    # The last block to define each tested name. Failing that, the last that is a function's body, or the last.
    owners = {name: at for at in reversed(order) for name in wanted & defined(textwrap.dedent(sources[at]))}
    bodies = [at for at in order if any(not one.is_definition and _RETURN.search(one.source) for one in blocks[at])]
    chosen = set(owners.values()) or {(bodies or order)[0]}
    return _assembled(sources, blocks, chosen, set(owners) or wanted - vars(builtins).keys())


def _program(sources: list[str], blocks: list[list[_Statement]], order: list[int]) -> set[int]:
    """The last block that reads input, and if that prints nothing, the blocks after it up to one that does."""
    first = next((position for position in order if _READS_INPUT.search(sources[position])), order[0])
    printers = _reaching(blocks, set(_OUTPUT))
    for last in range(first, len(blocks)):
        if any(not one.is_definition and printers & one.reads for one in blocks[last]):
            return {position for position in range(first, last + 1) if blocks[position]}
    return {first}


def _assembled(sources: list[str], blocks: list[list[_Statement]], chosen: set[int], tested: set[str]) -> Reading:
    """The chosen blocks, with the others' definitions, their earlier setup, and what binds a missing name."""
    users, solution = _reaching(blocks, tested), [one for position in chosen for one in blocks[position]]
    bound = set(vars(builtins)).union(*(one.binds for one in solution))
    needed = set[str]().union(*(one.reads for one in solution))
    reading: Reading = []
    for position, block in reversed(list(enumerate(blocks))):
        if position in chosen:
            reading.append((sources[position], True))
            continue
        for one in reversed(block):
            is_setup = position < max(chosen) and users.isdisjoint(one.reads)
            if one.is_definition or is_setup or one.binds & needed - bound:
                reading.append((one.source, False))
                needed |= one.reads
        bound.update(*(one.binds & needed for one in block))
    return reading[::-1]


def _reaching(blocks: list[list[_Statement]], names: set[str]) -> set[str]:
    """These names, and those of whatever is defined with their help, and so on."""
    users: dict[str, set[str]] = {}
    for one in itertools.chain(*blocks):
        for name in one.reads:
            users.setdefault(name, set()).update(one.binds)
    found = list(names)
    for name in found:
        found.extend(users.pop(name, ()))
    return set(found)


def _statements(source: str) -> list[_Statement]:
    try:
        return [_statement(node) for node in parsed(textwrap.dedent(source)).body]
    except (RecursionError, ValueError):
        return []


def _statement(node: ast.stmt) -> _Statement:
    reads = {one.attr for one in ast.walk(node) if isinstance(one, ast.Attribute)} & (_INPUT | _OUTPUT)
    tables = [_symbols(node)]
    for table in tables:
        tables.extend(table.get_children())
        reads |= {one.get_name() for one in table.get_symbols() if one.is_referenced() and one.is_global()}
    return _Statement(ast.unparse(node), bound_names(node), reads, isinstance(node, _Definition))


def bound_names(node: ast.stmt) -> set[str]:
    return {one.get_name() for one in _symbols(node).get_symbols() if one.is_assigned() or one.is_imported()}


def _symbols(node: ast.stmt) -> symtable.SymbolTable:
    try:
        with warnings.catch_warnings(action="ignore"):
            return symtable.symtable(ast.unparse(node), "", "exec")
    except (SyntaxError, MemoryError):
        return symtable.symtable("", "", "exec")


def parsed(source: str) -> ast.Module:
    """Empty if it is nested too deeply or is not Python here. The sandbox's Python has the last word on that."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return ast.Module([], [])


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
