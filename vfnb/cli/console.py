"""The terminal: what the commands print, how they report an error, and how they end on a signal."""

import contextlib
import json
import math
import os
import re
import shlex
import signal
import sys
import time
import traceback
import warnings
from collections.abc import Iterator
from typing import Any

from vfnb.support.keys import redact
from vfnb.support.notebook import first_users_frame
from vfnb.support.text import printable

_CLEAN_UP_SECONDS = 6.0
# The SDK's messages name its arguments, and the command has flags for them.
_WORDING: dict[str, Any] = {
    r'resume="force"': "--force",
    r'resume=True needs a name, (.*): name="(\w+)"': r"--resume needs a name, \1: --run.name \2",
    r"name='([^']*)' and resume=True": lambda match: f"--run.name {shlex.quote(match[1])} --resume",
    r"env\.replay\(source, name='([^']*)', resume=True\)": lambda match: (
        f"vfnb replay SOURCE --run.name {shlex.quote(match[1])} --resume"
    ),
    r"resume=True": "--resume",
    r"with reuse='([^']*)'": lambda match: f"with --reuse {shlex.quote(match[1])}",
    r"\breuse=": "--reuse",
    r"name=('[^']*') must be": r"--run.name \1 must be",
    r"(with|another) output_dir\b": r"\1 -o",
    r"with n=\.": "with -n.",
    r"vf\.open_run\('([^']*)'\)": r"vfnb show \1",
    r", as env\.last_run\.stop\(\) does a run": "",
    r"vf\.Model\.local(\(\)|(?= ))": "--local",
    r", or pass api_key= to vf\.Model": "",
    r"\bpass base_url=": "pass --client.base-url",
    r"\bPass a value as api_key= or in headers=\.": "Put the value in a variable, and give that variable's name.",
    r"\bsecret_var=?": "--secret-var",
    r'env\.replay\(run, (only|tasks)="(\w+)"\)': r"vfnb replay RUN --\1 \2",
    r'tasks="current"': "--tasks current",
    r'only="(\w+)"': r"--only \1",
    r"(with|pass) (reference|threshold)=": r"\1 --\2",
    r"^(vfnb: )?reference= ": r"\1--reference ",
    r" To replace the rewards on purpose, pass rewards=\.": "",
    r"Leave it out with run\.filter\.": "Leave --tasks current out, to score with the saved tasks.",
    r"Replay with the Env that made the run": "Name the environment that made the run, or none",
    r"vf\.open_run reads that run, and env\.replay": "vfnb show reads that run, and vfnb replay",
    r"vf\.list_runs\('runs'\)": "vfnb show",
    r"For a file of tasks, write (vf\.Env\(.*\))\.": r"For a file of tasks, name a .py file whose load() returns \1.",
    r"pass api_key= or api_key_var= to vf\.Model": "name the key's variable with --client.api-key-var",
    r", or pass client=lambda: .* to vf\.Model": "",
    r"([Ll]eave) (tokens|stream)= out": r"\1 --client.\2 out",
    r"vf\.Model\(name, base_url=\.\.\.\)": "--client.base-url",
    r"Name the model in vf\.Model\(name\)": "Name the model with -m",
    r"vf\.Model\(\.\.\., prices=(\{.*\})\)": r"--client.prices '\1'",
    r"vf\.Model\(\.\.\., api_key=\.\.\.\)": "--client.api-key-var",
    r"vf\.Model\(\.\.\., base_url=\.\.\.\)": "--client.base-url",
    r"vf\.Model\(\.\.\., (\w+)=(\.\.\.|True)\)": r"--client.\1",
    r"env\.run\(\.\.\., rollouts=k\)": "-r",
    r"Pass functions as vf\.Env\(\.\.\., tools=\[\.\.\.\]\)": "The tools come from the environment",
    r'runtime="(\w+)"': r"--runtime.type \1",
    r'agent=\{"trust_compose": True\}': "--deployment.trust-compose",
    r"pass the class as the type": "name it with --runtime.type module:Class",
    r"see (\.holes and )?\.to_frame\(\)": "see --json",
}


def reworded(message: str) -> str:
    """A message of the SDK's, with the command's flags in place of its arguments."""
    for pattern, replacement in _WORDING.items():
        message = re.sub(pattern, replacement, message)
    return printable(redact(message))


def say(message: str) -> None:
    echo(reworded(message))


def echo(text: str) -> None:
    """Print on stderr, which may be a terminal that has gone."""
    with contextlib.suppress(OSError):
        print(printable(redact(text)), file=sys.stderr, flush=True)


def warn(message: str) -> None:
    say(f"warning: {message}")


def as_json(value: Any) -> str:
    """JSON in ASCII, so that no terminal obeys it. NaN is null."""
    from vfnb.support.jsonable import jsonable

    return json.dumps(jsonable(value), indent=2)


@contextlib.contextmanager
def stdout_kept_clear(is_wanted: bool) -> Iterator[None]:
    """Sends to stderr whatever an environment prints, and whatever the programs that it starts print."""
    with contextlib.ExitStack() as stack:
        if is_wanted:
            kept = os.dup(1)
            stack.callback(os.close, kept)
            stack.callback(os.dup2, kept, 1)
            stack.callback(sys.stdout.flush)
            os.dup2(2, 1)
            stack.enter_context(contextlib.redirect_stdout(sys.stderr))
        yield


@contextlib.contextmanager
def plain_warnings() -> Iterator[None]:
    from vfnb.records.errors import VfnbWarning

    def show(message: Warning | str, category: type[Warning], *details: Any, **options: Any) -> None:
        if issubclass(category, VfnbWarning):
            warn(str(message))
        else:
            usual(message, category, *details, **options)

    with warnings.catch_warnings():
        usual, warnings.showwarning = warnings.showwarning, show
        warnings.simplefilter("default", VfnbWarning)
        yield


class Interrupted(KeyboardInterrupt):
    """The interrupt that a signal raises. Its argument is the signal's number."""


@contextlib.contextmanager
def ending_on_signals() -> Iterator[None]:
    """A signal raises Interrupted. Another one soon after is ignored, so that it cannot cut the clean-up short."""
    heard_at = -math.inf

    def end(number: int, _: object) -> None:
        nonlocal heard_at
        if time.monotonic() - heard_at > _CLEAN_UP_SECONDS:
            heard_at = time.monotonic()
            raise Interrupted(number)

    with contextlib.ExitStack() as stack:
        for number in (getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)):
            # Under nohup, or in a shell's background, some are ignored on purpose.
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                with contextlib.suppress(ValueError):  # Only the main thread may set a handler.
                    stack.callback(signal.signal, number, signal.signal(number, end))
        yield


def report_error(error: Exception) -> int:
    """Print one line for a mistake in the settings, and a traceback for a fault in code. Returns the exit status."""
    from vfnb.records.errors import ConfigError, VfnbError

    fault = error.__cause__ if isinstance(error, VfnbError) else error
    shown = None if fault is None or isinstance(fault, VfnbError) else _users_traceback(fault)
    if shown:
        echo(shown)
    if isinstance(error, VfnbError) or (isinstance(error, ImportError | OSError) and not shown):
        say(f"vfnb: {error}")
    elif not shown:
        echo("".join(traceback.format_exception(error)).rstrip())
    return 2 if isinstance(error, ConfigError) else 1


def _users_traceback(error: BaseException) -> str | None:
    """The traceback from the user's first frame on; None if the error did not arise in their code."""
    start = first_users_frame(error.__traceback__)
    # An installed environment is entered at its import or its `load`. Any other installed code is a library.
    is_environment = any(
        "site-packages" not in entry.filename or entry.name in ("<module>", "load")
        for entry in traceback.extract_tb(start, limit=1)
    )
    text = "".join(traceback.format_exception(type(error), error, start)).rstrip()
    return text if is_environment or isinstance(error, SyntaxError) else None
