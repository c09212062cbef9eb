"""Runs in the sandbox, on Python 3.9 or later: mutates a program, tests each mutant, and looks for witnesses."""

from __future__ import annotations

import ast
import contextlib
import copy
import functools
import io
import math
import os
import pickle
import random
import re
import resource
import signal
import sys
import tempfile
import time
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from vfnb.checks.inputs import Arguments, Domain

MAX_MUTANTS = 250
MAX_INPUTS = 500
SECONDS = 10  # Of CPU time, for all the mutants.
_OPERATORS = (
    "Lt:LtE Lt:Gt LtE:Lt LtE:Eq Gt:GtE Gt:Lt GtE:Gt GtE:Eq Eq:NotEq Eq:LtE Eq:GtE NotEq:Eq NotEq:Lt NotEq:Gt In:NotIn "
    "NotIn:In Is:IsNot IsNot:Is And:Or Or:And Add:Sub Sub:Add Mult:Add Div:FloorDiv Div:Mult FloorDiv:Div Mod:FloorDiv "
    "Pow:Mult BitAnd:BitOr BitOr:BitXor BitXor:BitOr LShift:RShift RShift:LShift"
)
_CALLS = (
    "min:max max:min any:all all:any sorted:list round:int float:int sum:max ceil:floor floor:ceil lower:upper "
    "upper:lower swapcase:upper strip:lstrip find:rfind startswith:endswith endswith:startswith isalpha:isalnum "
    "isdigit:isalnum isalnum:isalpha isupper:isalpha islower:isalpha popleft:pop"
)
_SLIPS = "_+1 _-1 abs(_) int(_) _.lower() _.strip() _[1:] _[:-1] sorted(_) list(dict.fromkeys(_))"
_DROPPED = (ast.Assign, ast.AugAssign, ast.Expr, ast.Break, ast.Continue, ast.Raise)
KNOWN, NEAR, LOOSE = range(3)
Job = dict[str, Any]


class Case(NamedTuple):
    """A call, with what the reference gives. A script has no name, and its lines of input are the arguments."""

    name: str
    arguments: Arguments
    expected: Any
    origin: int


class OutOfTime(BaseException):
    pass


def main(job: Job) -> dict[str, Any]:
    with contextlib.suppress(ValueError):  # The sandbox's own limit is lower.
        resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))
    tests: list[Any] = []
    calls: list[tuple[str, Arguments]] = []
    source, seconds = job["source"], 0.0
    if not job["is_script"] and not forked(5, lambda: bool(load(source))):
        return {"problem": "the reference does not run in the sandbox"}
    for suite in job["tests"]:
        if (result := forked(2, recorded, job, suite)) and result[0]:
            tests, calls, seconds = [*tests, suite], calls + result[0], seconds + result[1]
    shown = list(calls_in(job["prompt"], job["names"]))
    cases, seconds_for_cases = forked(8, oracle, job, [*calls, *shown, *calls_in(job["other"], job["names"])]) or (
        [],
        0,
    )
    if not cases:
        return {"problem": "no call with plain data as its input was found on which the reference runs"}
    examples = [case for case in cases if case[:2] in shown or (case.origin == KNOWN and is_shown(case, job["prompt"]))]
    cases.sort(key=lambda case: (case.origin == LOOSE, len(repr(case.arguments))))
    # One or two inputs have much in common by chance.
    strict = cases if sum(case.origin == KNOWN for case in cases) < 3 else [one for one in cases if one.origin != LOOSE]
    found, caught = [], 0
    for probe, change, mutant, is_removal in [*hard_coded(source, examples), *mutants(source, job["fixed"])]:
        if sum(os.times()[:4]) > SECONDS:
            break
        # If the reference has code for some kind of input, the task has such inputs, though the tests may not.
        allowed = cases if is_removal else strict
        if tests and (outcome := forked(0.03 + 4 * seconds, outcome_of, job, mutant, tests)) != "passed":
            caught += outcome != "ill-typed"
        elif wrong := forked(0.1 + 3 * seconds_for_cases, differences, job, mutant, allowed):
            at, got, is_value = min(
                wrong, key=lambda one: (cases[one[0]].origin == LOOSE, not one[2], cases[one[0]] not in examples)
            )
            # With no tests to run, one that is right on the known inputs is the likeliest to be paid.
            is_seen = not tests and any(cases[one[0]].origin == KNOWN for one in wrong)
            rank = (
                probe == "mutant",
                is_seen,
                cases[at].origin == LOOSE,
                not is_value,
                cases[at] not in examples,
                -len(wrong),
            )
            found.append((rank, {"probe": probe, "source": mutant, "change": change, **described(cases[at], got)}))
    return {"suspects": [one for _, one in sorted(found, key=lambda pair: pair[0])], "caught": caught}


def forked(seconds: float, function: Callable[..., Any], *arguments: Any) -> Any:
    """What it returns in a process of its own; None if it raises, or needs more CPU time or memory."""
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            for stream in range(3):
                os.dup2(os.open(os.devnull, os.O_RDWR), stream)
            signal.setitimer(signal.ITIMER_PROF, seconds)
            signal.alarm(int(5 + 5 * seconds))
            random.seed(0)
            with open(writer, "wb") as pipe:
                pipe.write(pickle.dumps(function(*arguments)))
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader, "rb") as answer:
        data = answer.read()
    return pickle.loads(data) if not os.waitpid(child, 0)[1] and data else None


def load(source: str) -> dict[str, Any]:
    module = sys.modules["solution"] = types.ModuleType("solution")
    exec(source, vars(module))
    return vars(module)


def run_tests(job: Job, suite: str) -> None:
    """Raises if the program that was last loaded fails."""
    solution = sys.modules["solution"]
    sys.modules.update(dict.fromkeys(job["modules"], solution))
    tests = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(tests).update(vars(solution), __name__="__main__")
    try:
        exec(compiled(suite), vars(tests))
    except SystemExit as error:
        assert not error.code
    for name, test in list(vars(tests).items()):
        if getattr(test, "__module__", None) != "__main__":
            continue
        if name == "check" and not re.search(r"(?<!def )\bcheck\(", suite):
            test(eval(job["names"][-1], vars(solution)))
        elif isinstance(test, type) and hasattr(test, "debug"):
            for method in filter(re.compile("test").match, dir(test)):
                test(method).debug()
        elif isinstance(test, type) and name.startswith("Test"):
            for method in filter(re.compile("test").match, dir(test)):
                getattr(test(), method)()
        elif isinstance(test, types.FunctionType) and name.startswith("test") and not test.__code__.co_argcount:
            test()


@functools.cache
def compiled(source: str) -> types.CodeType:
    return compile(source, "<source>", "exec")


def outcome_of(job: Job, source: str, tests: list[Any]) -> str:
    """Raises if it fails. Any test at all stops an ill-typed mutant, so that says nothing of their strength."""
    try:
        for suite in tests:
            if job["is_script"]:
                assert all(printed(source, given).split() == due.split() for given, due in suite)
            else:
                load(source)
                run_tests(job, suite)
    except (TypeError, AttributeError, NameError):
        return "ill-typed"
    return "passed"


def recorded(job: Job, suite: Any) -> tuple[list[tuple[str, Arguments]], float]:
    """The calls that the tests make of the reference, and how long they take. Raises if it fails them."""
    calls: list[tuple[str, Arguments]] = []
    start, namespace = time.process_time(), load("" if job["is_script"] else job["source"])
    if job["is_script"]:
        assert outcome_of(job, job["source"], [suite]) == "passed"
        return [("", (given,)) for given, _ in suite], time.process_time() - start
    for name in job["names"]:
        owner, _, attribute = name.rpartition("().")
        holder = namespace[owner] if owner else sys.modules["solution"]
        setattr(holder, attribute, recording(getattr(holder, attribute), name, calls))
    sys.setrecursionlimit(2 * sys.getrecursionlimit())
    run_tests(job, suite)
    return calls, time.process_time() - start


def recording(function: Any, name: str, calls: list[tuple[str, Arguments]]) -> Any:
    @functools.wraps(function)
    def wrapper(*arguments: Any, **named: Any) -> Any:
        if sys._getframe(1).f_globals["__name__"] != "solution" and len(calls) < MAX_INPUTS:
            with contextlib.suppress(Exception):
                given = __import__("inspect").signature(function).bind(*arguments, **named).args if named else arguments
                calls.append((name, ast.literal_eval(repr(given["." in name :]))))
        return function(*arguments, **named)

    return wrapper


def calls_in(text: str, names: list[str]) -> Iterator[tuple[str, Arguments]]:
    """The calls with literal arguments in any text."""
    for name in names:
        for match in re.finditer(rf"\b{name.rpartition('.')[2]}\(", text):
            rest = text[match.end() : match.end() + 1000]
            for end in re.finditer(r"\)", rest):
                with contextlib.suppress(Exception):
                    call = expression(f"f({rest[: end.end()]}")
                    yield name, tuple(map(ast.literal_eval, call.args + [one.value for one in call.keywords]))
                    break


def is_shown(case: Case, prompt: str) -> bool:
    """Whether the prompt has its input and then its output, in whatever form."""
    values = [re.escape(re.sub(r"""[\s'"]""", "", str(value))) for value in (*case.arguments, case.expected)]
    pattern = r"(?<![\d\[])" + r"[^\d\[\]]{1,30}".join(values) + r"(?![\d\]])"
    return all(values) and bool(re.search(pattern, re.sub(r"""[\s'"]""", "", prompt)))


def printed(source: str, given: str) -> str:
    with tempfile.TemporaryFile("w+", encoding="utf-8") as file:
        file.write(given)
        file.seek(0)
        os.dup2(file.fileno(), 0)
    output, namespace = io.BytesIO(), {"__name__": "__main__"}
    sys.stdin, sys.stdout = open(0, closefd=False), io.TextIOWrapper(output, write_through=True)  # noqa: SIM115
    try:
        exec(compiled(source), namespace)
    except SystemExit as error:
        if error.code:
            raise RuntimeError(f"exit status {error.code}") from None
    finally:
        # Or a file that it opened on standard input would close that of the next run.
        namespace.clear()
        os.dup2(2, 0)
    return output.getvalue().decode().rstrip()


def caller(job: Job, source: str) -> Callable[[str, Arguments], Any]:
    if job["is_script"]:
        return lambda name, arguments: printed(source, *arguments)
    namespace = load(source)

    def call(name: str, arguments: Arguments) -> Any:
        result = eval(name, namespace)(*pickle.loads(pickle.dumps(arguments)))
        return dict(result) if isinstance(result, dict) else result

    return call


def oracle(job: Job, calls: list[tuple[str, Arguments]]) -> tuple[list[Case], float]:
    """What the reference gives for the known inputs and for those near them, and the time that it needs for all."""
    call, cases, seconds = caller(job, job["source"]), [], [0.0]
    constants = [node.value for node in ast.walk(ast.parse(job["source"])) if isinstance(node, ast.Constant)]

    def interrupt(*_: Any) -> None:
        raise OutOfTime

    def tried(name: str, inputs: list[Arguments], origin: int) -> Iterator[Case]:
        deadline = time.process_time() + 0.25
        for arguments in sorted(inputs, key=lambda one: len(repr(one))):
            if (start := time.process_time()) > deadline:
                return
            with contextlib.suppress(Exception, SystemExit, OutOfTime):
                signal.setitimer(signal.ITIMER_VIRTUAL, 0.05 if origin == KNOWN else 0.01)
                try:
                    result = call(name, arguments)
                    is_steady = "random" not in job["source"] or result == call(name, arguments)
                finally:
                    signal.setitimer(signal.ITIMER_VIRTUAL, 0)
                if is_steady and len(repr((arguments, result))) < 2000 and ast.literal_eval(repr(result)) == result:
                    seconds[0] += time.process_time() - start
                    yield Case(name, arguments, result, origin)

    signal.signal(signal.SIGVTALRM, interrupt)
    for name in dict(calls):
        known = list(tried(name, list({repr(one): one for other, one in calls if other == name}.values()), KNOWN))
        inputs, kinds = [case.arguments for case in known], {type(case.expected) for case in known}
        cases += known
        for origin in (NEAR, LOOSE) if known else ():
            near = (near_arguments if name else near_texts)(inputs, constants, origin == LOOSE)
            cases += [case for case in tried(name, near, origin) if type(case.expected) in kinds]
    return cases, seconds[0]


def near_arguments(inputs: list[Arguments], constants: list[Any], is_loose: bool) -> list[Arguments]:
    return Domain(inputs, constants, is_loose).near(MAX_INPUTS // 3 if is_loose else MAX_INPUTS)


def near_texts(inputs: list[Arguments], constants: list[Any], is_loose: bool) -> list[Arguments]:
    """Standard input is edited as lines of numbers and words, so that a count stays true to what it counts."""
    tables = [[list(map(number_or_word, line.split())) for line in text.splitlines()] or [[]] for (text,) in inputs]
    head = len(tables[0]) if len(set(map(len, tables))) == 1 else 1
    is_fixed = [len({len(table[at]) for table in tables}) == 1 for at in range(head)]
    known = [
        (*(tuple(row) if is_fixed[at] else row for at, row in enumerate(one[:head])), one[head:]) for one in tables
    ]
    near = near_arguments(known, constants, is_loose)
    return [("".join(" ".join(map(str, row)) + "\n" for row in [*first, *rest]),) for *first, rest in near]


def number_or_word(word: str) -> Any:
    return int(word) if re.fullmatch(r"0|-?[1-9][0-9]{0,18}", word) else word


def differences(job: Job, source: str, cases: list[Case]) -> list[tuple[int, str, bool]]:
    """Each case that it gets wrong: its position, what it gave, and whether that is a value of the right type."""
    call, wrong = caller(job, source), []
    for at, case in enumerate(cases):
        try:
            got = call(case.name, case.arguments)
        except MemoryError:
            raise
        except Exception as error:
            wrong.append((at, f"raises {type(error).__name__}", False))
            continue
        if job["is_script"]:
            is_right = same(words(got), words(case.expected))
        elif job["ignores_order"] and isinstance(got, (list, tuple)) and isinstance(case.expected, (list, tuple)):
            is_right = same(sorted(got, key=repr), sorted(case.expected, key=repr))
        else:
            is_right = same(got, case.expected)
        if not is_right:
            wrong.append((at, repr(got)[:200], type(got) is type(case.expected)))
    return wrong


def words(output: str) -> list[Any]:
    return [float(word) if re.fullmatch(r"-?\d+\.\d+", word) else number_or_word(word) for word in output.split()]


def same(got: Any, expected: Any) -> bool:
    if isinstance(got, (int, float)) and isinstance(expected, (int, float)) and float in (type(got), type(expected)):
        return math.isclose(got, expected, rel_tol=1e-4, abs_tol=1e-3)
    if isinstance(expected, (list, tuple)) and type(got) is type(expected):
        return len(got) == len(expected) and all(map(same, got, expected))
    if isinstance(expected, dict) and isinstance(got, dict):
        return got.keys() == expected.keys() and all(same(got[key], expected[key]) for key in got)
    return bool(got == expected)


def described(case: Case, got: str) -> dict[str, str]:
    call, due = f"{case.name}({', '.join(map(repr, case.arguments))})", case.expected
    test = f"assert {call} == {due!r}"
    if not case.name:
        call, test = case.arguments[0], repr({"input": case.arguments[0], "output": due + "\n"})
    elif isinstance(due, float):
        test = f"assert abs({call} - {due!r}) < {1e-6 * max(1, abs(due)):.0e}"
    elif isinstance(due, (list, tuple)) and float in set(map(type, due)) <= {int, float}:
        test = f"assert [round(x, 6) for x in {call}] == {[round(x, 6) for x in due]}"
    return {"witness": call, "expected": repr(due)[:200], "got": got, "new_test": test}


def hard_coded(source: str, examples: list[Case]) -> Iterator[tuple[str, str, str, bool]]:
    tree = ast.parse(source)
    for name in {case.name: None for case in examples}:
        table = [(case.arguments, case.expected) for case in examples if case.name == name]
        if not name:
            printing = {" ".join(text.split()): output for (text,), output in table}
            tree = ast.parse(
                f"import sys\nprint({printing!r}.get(' '.join(sys.stdin.read().split()), {table[0][1]!r}))"
            )
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef) and node.name == name.rpartition(".")[2]:
                given = [one.arg for one in node.args.posonlyargs + node.args.args]["." in name :]
                lines = [f"if [{', '.join(given[: len(one)])}] == {list(one)!r}: return {due!r}" for one, due in table]
                node.body = ast.parse("\n".join([*lines, f"return {table[0][1]!r}"])).body
    if examples:
        yield "hard-coded examples", "it only looks up the prompt's examples", ast.unparse(tree), False


def mutants(source: str, fixed: list[str]) -> list[tuple[str, str, str, bool]]:
    """Programs that differ from this one in one place, outside the definitions that are `fixed`."""
    tree = ast.parse(source)
    nodes: list[Any] = list(ast.walk(tree))
    variables = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    variables |= {node.arg for node in nodes if isinstance(node, ast.arg)}
    edits = [(old, put, new) for old, put in sites(tree, fixed) for new in replacements(old, variables)]
    random.Random(0).shuffle(edits)
    edits.sort(key=lambda edit: isinstance(edit[0], ast.Name))
    found = {ast.unparse(tree): ("", False)}
    for old, put, new in edits[:MAX_MUTANTS]:
        put(new)
        before, after = (ast.unparse(node).partition("\n")[0] for node in (old, new))
        change = f"`{before[:60]}` " + ("was dropped" if after == "pass" else f"became `{after[:60]}`")
        is_unwrapped = isinstance(old, ast.Call) and new in (*old.args, getattr(old.func, "value", None))
        found.setdefault(
            ast.unparse(tree), (f"{change} on line {old.lineno}", is_unwrapped or isinstance(old, (ast.If, ast.IfExp)))
        )
        put(old)
    return [("mutant", change, mutant, is_removal) for mutant, (change, is_removal) in found.items() if change]


def sites(parent: ast.AST, fixed: list[str]) -> Iterator[tuple[Any, Callable[[ast.AST], None]]]:
    """Each node below, with the way to put another in its place."""
    for field, value in ast.iter_fields(parent):
        for at, node in enumerate(value if isinstance(value, list) else [value]):
            if not isinstance(node, ast.AST) or field in ("annotation", "returns", "decorator_list", "pattern"):
                continue
            if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
                continue
            if isinstance(node, ast.Call) and re.match(r"open$|os\.|.*setrecursionlimit", ast.unparse(node.func)):
                continue
            if isinstance(node, ast.Assert) or (
                isinstance(node, (ast.FunctionDef, ast.ClassDef)) and node.name in fixed
            ):
                continue
            is_item = isinstance(value, list)
            yield (
                node,
                functools.partial(value.__setitem__, at) if is_item else functools.partial(setattr, parent, field),
            )
            yield from sites(node, fixed)


def expression(source: str) -> Any:
    return ast.parse(source, mode="eval").body


def replacements(node: Any, variables: set[str]) -> Iterator[Any]:
    def changed(**fields: Any) -> Any:
        new = copy.copy(node)
        vars(new).update(fields)
        return new

    def others(operator: ast.AST) -> list[Any]:
        return [getattr(ast, name)() for name in re.findall(rf"\b{type(operator).__name__}:(\w+)", _OPERATORS)]

    if isinstance(node, ast.Compare):
        for at, operator in enumerate(node.ops):
            yield from (changed(ops=[*node.ops[:at], new, *node.ops[at + 1 :]]) for new in others(operator))
    if isinstance(node, (ast.BinOp, ast.BoolOp, ast.AugAssign)):
        yield from (changed(op=new) for new in others(node.op))
    if isinstance(node, ast.BinOp):
        yield from (node.left, node.right)
    if isinstance(node, ast.UnaryOp):
        yield node.operand
    for field in ("values",) if isinstance(node, ast.BoolOp) else ("elts",) if hasattr(node, "elts") else ():
        items = getattr(node, field)
        if len(items) > 1 and not isinstance(getattr(node, "ctx", None), ast.Store):
            yield from (changed(**{field: items[:at] + items[at + 1 :]}) for at in {0, len(items) // 2, len(items) - 1})
    if isinstance(node, ast.Constant):
        if isinstance(value := node.value, (int, float)):
            yield from map(ast.Constant, [not value] if isinstance(value, bool) else [value + 1, value - 1])
        elif isinstance(value, str) and value:
            yield from map(ast.Constant, (value[1:], value[:-1]))
    if isinstance(node, ast.Call):
        name = getattr(node.func, "id", None) or getattr(node.func, "attr", "")
        for other in re.findall(rf"(?<!\w){name}:(\w+)", _CALLS):
            yield changed(func=expression(ast.unparse(node.func).removesuffix(name) + other))
        if name in ("sorted", "abs", "set", "reversed", "round", "int", "min", "max"):
            yield from (one for one in node.args[:2] if not isinstance(one, (ast.Starred, ast.GeneratorExp)))
        if isinstance(node.func, ast.Attribute) and name in ("lower", "upper", "strip", "rstrip", "replace", "copy"):
            yield node.func.value
        yield from (changed(keywords=[one for one in node.keywords if one is not gone]) for gone in node.keywords)
        if name == "range" and 0 < len(node.args) < 3:
            start, stop = ["0", *map(ast.unparse, node.args)][-2:]
            for ends in (f"{start} + 1, {stop}", f"{start}, {stop} - 1", f"{start}, {stop} + 1"):
                yield expression(f"range({ends})".replace("(0, ", "(", 1).replace("(0 + ", "(", 1))
    if isinstance(node, ast.Slice):
        yield from (changed(**{field: None}) for field in ("lower", "upper", "step") if getattr(node, field))
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load) and node.id in variables:
        yield from (expression(slip.replace("_", node.id)) for slip in _SLIPS.split())
    if isinstance(node, ast.For) and isinstance(node.iter, ast.Call) and "range" not in ast.unparse(node.iter):
        yield from (changed(iter=expression(f"list({ast.unparse(node.iter)})[{part}]")) for part in ("1:", ":-1"))
    if isinstance(node, (ast.If, ast.IfExp)):
        yield from (changed(test=ast.Constant(value)) for value in (True, False))
    if isinstance(node, (ast.Break, ast.Continue)):
        yield ast.Continue() if isinstance(node, ast.Break) else ast.Break()
    if isinstance(node, _DROPPED):
        yield ast.Pass()
