"""Ways in which a package could score differently that comparing it with the Env would not show."""

import itertools
import os
from collections import Counter
from collections.abc import Iterator
from types import FunctionType

from vfnb.export.contents import Contents, is_users_file
from vfnb.export.paths import POINTED, UNKNOWN, matches
from vfnb.export.writer import Writer
from vfnb.support.fingerprint import use_of
from vfnb.support.version import __version__


def add_cautions(writer: Writer) -> None:
    for label, kind in writer.survey.unchecked.items():
        if kind != "builtins.generator" or label != "the tasks":
            writer.remarks.problem(
                f"The state of {label} (a {kind}) can be neither saved nor compared. "
                "Make and fill it in a function that the Env calls, with functools.cache if once is enough."
            )
    functions = [value for _, value in writer.survey.seen.values() if isinstance(value, FunctionType)]
    _of_state(writer, functions)
    _of_files(writer)
    _of_imports(writer)


def _of_imports(writer: Writer) -> None:
    """A bundled environment's functions, for one, are imported and not copied."""
    ours = {module for module in writer.helpers.rewriter.imported if module.startswith("vfnb.")}
    if private := sorted(module for module in ours if module.split(".")[1] not in ("extract", "graders", "v1")):
        writer.remarks.note(
            f"The code imports {', '.join(private)}, which a release after vfnb {__version__} may change. "
            "Keep to that release, or copy what it uses into the package."
        )


def _of_state(writer: Writer, functions: list[FunctionType]) -> None:
    holders = Counter(id(cell) for function in functions for cell in function.__closure__ or ())
    for function in functions:
        use, code = use_of(function.__code__), function.__code__
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if (name,) in use.assigned and holders[id(cell)] > 1:
                writer.remarks.problem(
                    f"{function.__name__} shares the nonlocal `{name}` with another function, and in the package each "
                    "has its own. Keep it in `state`, or in a dict."
                )
        for name in {str(path[0]) for path in use.assigned | use.filled} & writer.module.statements.keys():
            value = writer.survey.read.get(name)
            if isinstance(value, int | float | list | dict | set) and value:
                writer.remarks.note(f"`{name}` is changed by {function.__name__}, and was carried as it is now.")


def _of_files(writer: Writer) -> None:
    rewriter, contents, survey = writer.helpers.rewriter, writer.contents, writer.survey
    is_unsure = any(UNKNOWN in pattern and not pattern.startswith(POINTED) for pattern in rewriter.used)
    patterns = rewriter.used | (rewriter.mentioned if is_unsure else set())
    lacking = {file for pattern in patterns for file in itertools.islice(_lacking(contents, pattern), 3)}
    in_data = set(filter(is_users_file, (survey.strings - contents.moved.keys()) | survey.task_strings))
    if named := sorted(lacking | in_data if is_unsure else lacking):
        writer.remarks.problem(
            f"The code may open {', '.join(named[:3])}, which could not be copied and pointed to. "
            'Name a file or its folder where it is opened, as in Path("a.txt") or open(f"docs/{name}").'
        )
    elif is_unsure:
        writer.remarks.note("The code opens files by names that it works out as it runs. None of those was copied.")
    elif named := sorted(filter(os.path.isfile, survey.task_strings)):
        writer.remarks.note(
            f"The tasks name files, such as {named[0]}. If the code opens those, it will not find them."
        )


def _lacking(contents: Contents, pattern: str) -> Iterator[str]:
    """What the code finds here, and would not find from the package."""
    for file in matches(pattern):
        is_carried = pattern.startswith(POINTED) and contents.has(file)
        if not is_carried and is_users_file(file) and os.path.basename(file) != "__pycache__":
            yield file
