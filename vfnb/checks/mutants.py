"""Finds weak tests: wrong variants of a reference program that they let through. `witness.py` does the search."""

import ast
import contextlib
import functools
import json
import re
import sys
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from importlib import resources
from typing import Any

from vfnb.records.errors import ConfigError, SandboxError
from vfnb.records.task_data import TaskData, field_values
from vfnb.runtimes.config import RuntimeConfig, backend_of
from vfnb.scoring.code import turn
from vfnb.scoring.code.replies import bound_names, completed, defined, parsed, readings
from vfnb.support.text import one_line

_BOOT = """\
import json, sys
modules, job = json.load(sys.stdin)
for name, source in [("vfnb", ""), *modules]:
    exec(source, vars(sys.modules.setdefault(name, type(sys)(name))))
print(json.dumps(sys.modules[name].main(job)))
"""
_HARMLESS = re.compile(
    r"(__future__|abc|array|bisect|calendar|cmath|collections|copy|dataclasses|datetime|decimal|enum|fractions"
    r"|functools|hashlib|heapq|itertools|json|math|numbers|operator|random|re|sortedcontainers|statistics|string"
    r"|struct|textwrap|typing|unicodedata|base64)(\..*)?"
    r"|sys(\.(stdin|stdout|stderr|exit|maxsize|float_info|setrecursionlimit))?|os(\.(read|fstat))?|io(\.\w+IO)?"
)
_UNSAFE_CALL = re.compile(r"(eval|exec|__import__|open)\((?!0\b)")
_READS_INPUT = re.compile(r"\binput\b *[()]|\bstdin\b|\b(open|read)\(0")
_INPUT_KEYS = ("input", "inputs", "args", "arguments", "stdin", "in")
_OUTPUT_KEYS = ("output", "outputs", "expected", "expected_output", "stdout", "out", "result", "answer")
# How a function may be meant to take a case. The search keeps the forms that the reference passes.
_FORMS = ("{f}(*{0!r}) == {1!r}", "{f}({0!r}) == {1!r}", "{f}(**{0!r}) == {1!r}", "{f}({0}) == {1}", "({0}) == {1}")
_Function = ast.FunctionDef | ast.AsyncFunctionDef


@dataclass(frozen=True)
class Program:
    """A reference solution, with what is known of how it is tested."""

    source: str
    names: tuple[str, ...] = ()
    """What the tests may call, such as `add` or `Solution().add`."""
    is_script: bool = False
    tests: tuple[Any, ...] = ()
    """Suites: Python source, or for a script its inputs and outputs."""
    fixed: tuple[str, ...] = ()
    """The starter's helpers, which are not the reply's to get wrong."""
    prompt: str = ""
    other: str = ""
    """More text in which to look for calls."""

    def stubs(self) -> list[str]:
        """Two programs that define the same functions, and are plainly wrong."""
        return [_stub(self.source, "None", self.is_script), _stub(self.source, "-7919", self.is_script)]


@dataclass(frozen=True)
class Mutant:
    """A wrong program, with an input on which it differs from the reference."""

    probe: str
    source: str
    change: str
    witness: str
    expected: str
    got: str
    new_test: str


@dataclass(frozen=True)
class Search:
    """The mutants with a witness that the known tests let through, the most convincing first."""

    suspects: list[Mutant]
    caught: int = 0
    """Those that fail only because they are ill-typed do not count."""
    problem: str | None = None


def program_in(reply: str, data: TaskData, texts: Sequence[str] = ()) -> Program | None:
    """The Python program in a right reply, if it is one. `texts` may hold more tests."""
    if not re.search(r"\b(?:def|class|lambda|return|yield|print|stdout)\b", reply):
        return None
    fields = {name: value for name, value in field_values(data).items() if name not in TaskData.model_fields}
    starter, entry_point = (
        one if isinstance(one := fields.get(name), str) else "" for name in ("starter", "entry_point")
    )
    if not starter and _functions(parsed(completed(data.prompt_text))):
        starter = data.prompt_text
    if starter and not entry_point:
        entry_point = ["", *_functions(parsed(completed(starter)))][-1]
    given = [fields["tests"]] if "tests" in fields else [one for one in fields.values() if one is not reply]
    setup = [_text(value) for name, value in fields.items() if re.search("test.*(setup|import)", name)]
    others = [text for text in (*map(_text, given), *texts) if text.strip() and text.strip() not in reply]
    suites = [
        "\n".join([*setup, text]) for text in others if re.search("assert|raise|exit", text) and parsed(text).body
    ]
    cases = [found for value in given if (found := _cases(value))] or [_cases(fields)]
    source = _source(reply, entry_point, starter, "\n".join(suites))
    names = _functions(parsed(source))
    is_script = bool(_READS_INPUT.search(source) and re.search("print|write", source))
    is_script &= not (suites and names) or any(isinstance(given, str) for found in cases for given, _ in found)
    if not (names or is_script or defined(source)):
        return None
    if is_script:
        pairs = [[(_text(one), _text(due) or str(due)) for one, due in found] for found in cases if found]
        return Program(source, is_script=True, tests=tuple(pairs), prompt=data.prompt_text)
    names = [name for name in names if name.rpartition(".")[2] == entry_point.rpartition(".")[2]] or names
    suites += [_asserts(found, name, form) for found in cases if found for name in names[-3:] for form in _FORMS]
    fixed = sorted(defined(starter) - {name.partition("(")[0] for name in names})
    return Program(source, tuple(names), False, tuple(suites), tuple(fixed), data.prompt_text, "\n".join(others))


async def search(program: Program, runtime: RuntimeConfig) -> Search:
    """Mutate the program and look for witnesses, all in one fresh sandbox."""
    if risk := _risk(program.source):
        return Search([], problem=f"the reference uses {risk}, so its mutants may not be safe to run")
    job = asdict(program) | {"modules": _modules(program), "ignores_order": _ignores_order(program)}
    try:
        if not backend_of(runtime).isolates:
            return Search([], problem="mutants are run only in a sandbox that isolates")
        async with turn(), runtime.make() as sandbox:
            await sandbox.set_network()
            command, variables = ["python3", "-X", "utf8", "-W", "ignore", "-c", _BOOT], {"PYTHONHASHSEED": "0"}
            result = await sandbox.run(command, variables, stdin=json.dumps([_searcher(), job]), timeout=120)
        found = json.loads(result.stdout)
    except (ConfigError, SandboxError, OSError) as error:
        return Search([], problem=one_line(str(error), 300))
    except ValueError:
        cause = "it ran out of time" if result.timed_out else one_line(result.stderr[-200:], 200)
        return Search([], problem=f"the search failed in the sandbox: {cause}")
    return Search([Mutant(**one) for one in found.pop("suspects", [])], **found)


@functools.cache
def _searcher() -> list[tuple[str, str]]:
    folder = resources.files("vfnb.checks")
    return [(f"vfnb.checks.{name}", (folder / f"{name}.py").read_text("utf-8")) for name in ("inputs", "witness")]


def _source(reply: str, entry_point: str, starter: str, tests: str) -> str:
    """The first reading of the reply that compiles, as one program."""
    for reading in readings(reply, entry_point.partition("(")[0] or None, starter or None, tests or None):
        parts = [part for part, _ in reading]
        if len(parts) > 1 and parts[0] == completed(starter):
            later = defined("\n".join(parts[1:]))
            parts[0] = "\n".join(ast.unparse(one) for one in parsed(parts[0]).body if not bound_names(one) & later)
        with contextlib.suppress(SyntaxError, ValueError, RecursionError), warnings.catch_warnings(action="ignore"):
            compile(source := "\n".join(parts).strip("\n") + "\n", "", "exec", dont_inherit=True)
            return source
    return ""


def _functions(tree: ast.Module) -> list[str]:
    """What can be called with plain data: functions, and the methods of classes that keep no state."""
    names = []
    for node in tree.body:
        if isinstance(node, ast.ClassDef):
            methods = [one.name for one in node.body if isinstance(one, ast.FunctionDef)]
            names += [f"{node.name}().{name}" for name in methods if "__init__" not in methods and name[0] != "_"]
        elif isinstance(node, ast.FunctionDef) or (isinstance(node, ast.Assign) and isinstance(node.value, ast.Lambda)):
            names += sorted(bound_names(node))
    return names


def _text(value: Any) -> str:
    lines = value if isinstance(value, list | tuple) else [value]
    return "\n".join(line for line in lines if isinstance(line, str))


def _cases(value: Any) -> list[tuple[Any, Any]]:
    """Inputs with their outputs, from a list of pairs or of dicts, from a dict of two lists, or from JSON of those."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(value)
    if isinstance(value, Mapping):
        sides = _pair(value)
        return list(zip(*sides, strict=False)) if sides and all(isinstance(one, list) for one in sides) else []
    pairs = [_pair(item) for item in value] if isinstance(value, list | tuple) else []
    return [pair for pair in pairs if pair]


def _pair(item: Any) -> tuple[Any, Any] | None:
    if isinstance(item, Mapping):
        item = [value for keys in (_INPUT_KEYS, _OUTPUT_KEYS) for value in [item[k] for k in keys if k in item][:1]]
    return (item[0], item[1]) if isinstance(item, list | tuple) and len(item) == 2 else None


def _asserts(cases: list[tuple[Any, Any]], name: str, form: str) -> str:
    return "\n".join("assert " + form.format(*case, f=name) for case in cases)


def _modules(program: Program) -> list[str]:
    """The names under which the tests import the program."""
    suites = "" if program.is_script else "\n".join(program.tests)
    imported = set(re.findall(r"^\s*(?:from|import) +([\w.]+)", suites, re.MULTILINE))
    return sorted(one for one in imported if one.partition(".")[0] not in {*sys.stdlib_module_names, "pytest", "numpy"})


def _ignores_order(program: Program) -> bool:
    called = "|".join(["candidate", *map(re.escape, program.names)])
    return bool(re.search(rf"\b(sorted|set|Counter|assertCountEqual)\(\s*({called})\(", program.other))


def _risk(source: str) -> str | None:
    """Something that it uses which reaches beyond its input and output."""
    for node in ast.walk(parsed(source)):
        used = []
        if isinstance(node, ast.Import):
            # Under another name, its attributes would go unchecked.
            used = [one.name + ".*" * bool(one.asname) for one in node.names]
        elif isinstance(node, ast.ImportFrom):
            used = [f"{node.module}.{one.name}" for one in node.names]
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in ("os", "sys", "io"):
            used = [ast.unparse(node)]
        elif isinstance(node, ast.Call) and (call := _UNSAFE_CALL.match(ast.unparse(node))):
            return call[1]
        if risky := [name for name in used if not _HARMLESS.fullmatch(name)]:
            return risky[0].removesuffix(".*")
    return None


def _stub(source: str, value: str, is_script: bool) -> str:
    tree = parsed(source)
    for node in ast.walk(tree):
        if isinstance(node, _Function):
            node.body = ast.parse("pass" if node.name == "__init__" else f"return {value}").body
        elif isinstance(node, ast.Assign) and isinstance(node.value, ast.Lambda):
            node.value.body = ast.Name(value)
    kept: list[ast.stmt] = []
    for node in reversed(tree.body):
        needed = {one.id for other in kept for one in ast.walk(other) if isinstance(one, ast.Name)}
        is_definition = isinstance(node, _Function | ast.ClassDef | ast.Import | ast.ImportFrom)
        if is_definition or isinstance(getattr(node, "value", None), ast.Lambda) or bound_names(node) & needed:
            kept.insert(0, node)
    return "\n".join([*map(ast.unparse, kept), *[f"print({value})"] * is_script]) + "\n"
