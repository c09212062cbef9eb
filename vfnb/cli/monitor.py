"""Monitors a run or a replay from the terminal: its display, its log, its report and the exit status."""

import contextlib
import logging
import os
import shlex
import shutil
import sys
import time
from collections import deque
from pathlib import Path
from typing import BinaryIO

from vfnb.cli.console import as_json, echo, reworded, say, stdout_kept_clear, warn
from vfnb.cli.keys import EvalKeys, ReplayKeys
from vfnb.engine.launch import Launch
from vfnb.engine.scheduler import EpisodeAbandoned, EpisodeEnded, Event, Notice, RunEnded, RunStarted
from vfnb.records.episode import Episode
from vfnb.store import layout
from vfnb.support.concurrency import wait
from vfnb.support.keys import redact
from vfnb.support.text import one_line, printable, short_path
from vfnb.support.version import __version__
from vfnb.views.live.progress import LineRenderer, RunProgress, guarded
from vfnb.views.text import run_report
from vfnb.views.words import errors_of, place_of, result_of


class AttemptLog(logging.Handler):
    """The log of one start of a run: its events, and what the environment logs. A fault here never stops the run.

    It listens until `stack` is closed.
    """

    def __init__(self, run: Path, stack: contextlib.ExitStack, *, verbose: bool, echoes: bool) -> None:
        super().__init__()
        self.tail: deque[str] = deque(maxlen=50)
        self._echoes = echoes
        self._file = _open_log(run / "logs", stack)
        root = logging.getLogger()
        self._is_alone = not root.handlers
        if self._is_alone:
            stack.callback(root.setLevel, root.level)
            root.setLevel(logging.DEBUG if verbose else logging.INFO)
        root.addHandler(self)
        stack.callback(root.removeHandler, self)

    def emit(self, record: logging.LogRecord) -> None:
        try:
            text = f"{record.name}: {self.format(record)}"
            self._write(record.levelname, text)
            # Python itself prints these only while no handler is set.
            if record.levelno >= logging.WARNING and self._is_alone and not self._echoes:
                echo(text)
        except Exception:
            self.handleError(record)

    def __call__(self, event: Event) -> None:
        match event:
            case EpisodeEnded():
                self._episode(event.episode)
            case EpisodeAbandoned():
                self._write("WARNING", f"task {place_of(event.episode)}: cut off, and still owed")
            case Notice(is_warning=True):
                self._write("WARNING", event.text)
            case Notice():
                self._write("INFO", event.text)
                # A warning reaches the terminal by itself.
                say(event.text)
            case RunStarted():
                self._write("INFO", f"vfnb {__version__}: {event.owed:,} to do, {len(event.reused):,} reused")
            case RunEnded(error=None):
                self._write("INFO", event.state)
            case RunEnded():
                self._write("ERROR", f"{event.state}: {event.error}")

    def _episode(self, episode: Episode) -> None:
        place, counted = f"task {place_of(episode)}", episode.counted_traces
        reply = f", '{one_line(counted[-1].last_reply, 100)}'" if counted and counted[-1].last_reply else ""
        level = "INFO" if episode.status in ("scored", "dropped") else "WARNING"
        self._write(level, f"{place}: {result_of(episode, 'reward ')}{reply}")
        for error in errors_of(episode):
            retried = " (retried)" if error.retried else ""
            self._write("ERROR", f"{place}: {error}{retried}\n{error.traceback or ''}")

    def _write(self, level: str, text: str) -> None:
        # Indenting keeps text from a model or a server from passing for an entry.
        entry = printable(redact(f"{level:<7} {text.rstrip()}")).replace("\n", "\n    ")
        line = f"{time.strftime('%H:%M:%S')} {entry}"
        self.tail.append(line)
        if self._echoes:
            echo(line)
        if self._file:
            with contextlib.suppress(OSError, ValueError):
                self._file.write(f"{time.strftime('%Y-%m-%d')} {line}\n".encode())


def _open_log(logs: Path, stack: contextlib.ExitStack) -> BinaryIO | None:
    """Begin the file `attempt_N/eval.log`. Call it while the run's lock is held."""
    try:
        earlier = (item.name.removeprefix("attempt_") for item in logs.glob("attempt_*"))
        folder = logs / f"attempt_{1 + max(map(int, filter(str.isdecimal, earlier)), default=0)}"
        folder.mkdir(parents=True)
        with contextlib.suppress(OSError):  # Not every file system has links.
            (logs / "latest").unlink(missing_ok=True)
            (logs / "latest").symlink_to(folder.name, target_is_directory=True)
        return stack.enter_context((folder / "eval.log").open("wb", buffering=0))
    except OSError as error:
        warn(f"There will be no log: {error}")
        return None


def monitor(launch: Launch, keys: EvalKeys | ReplayKeys) -> int:
    """Run it, show it until it ends, and print its report. Returns the exit status."""
    has_dashboard = keys.rich is not None and sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
    shows_logs = keys.verbose or bool(keys.rich and keys.rich.show_logs)

    def display() -> RunProgress:
        if not has_dashboard:
            return RunProgress(launch.saved, LineRenderer())
        from vfnb.views.live.dashboard import Dashboard

        return RunProgress(launch.saved, Dashboard(log.tail if shows_logs else None))

    try:
        with stdout_kept_clear(keys.as_json), contextlib.ExitStack() as stack:
            log = AttemptLog(launch.saved.path, stack, verbose=keys.verbose, echoes=shows_logs and not has_dashboard)
            launch.scheduler.subscribers += [guarded("run", lambda: log), guarded("run", display)]
            wait(launch.scheduler.run())
    finally:
        scored = _report(launch, keys)
    if not scored:
        say("vfnb: nothing was scored.")
    return 0 if scored else 1


def _report(launch: Launch, keys: EvalKeys | ReplayKeys) -> int:
    """Print the results, and return how many episodes were scored."""
    folder = launch.saved.path
    if not (folder / layout.TRACES).exists():
        # A run that failed before its first episode has removed all but the log from its folder.
        if [item.name for item in folder.glob("*")] == ["logs"]:
            shutil.rmtree(folder, ignore_errors=True)
        return 0
    results, text = run_report(launch.saved, with_notes=False)
    print(as_json(results) if keys.as_json else reworded(text), flush=True)
    if isinstance(keys, EvalKeys) and (results["owed"] or results["failed"] or results["unscored"]):
        say(f"To make or score the rest: vfnb eval --resume {shlex.quote(short_path(folder))}")
    return int(results["scored"])
