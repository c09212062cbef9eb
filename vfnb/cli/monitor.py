"""Monitors a run or a replay from the terminal: its display, its log, its report and the exit status."""

import contextlib
import logging
import os
import re
import shlex
import shutil
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any, TextIO

from vfnb.cli.console import as_json, echo, reworded, say, stdout_kept_clear, warn
from vfnb.cli.keys import EvalKeys, ReplayKeys
from vfnb.engine.launch import Launch
from vfnb.engine.scheduler import EpisodeAbandoned, EpisodeEnded, Event, Notice, RunEnded, RunStarted, Subscriber, Tick
from vfnb.env import Env
from vfnb.records.episode import Episode
from vfnb.records.errors import VfnbError
from vfnb.rollout.context import EnvSpec
from vfnb.store import layout
from vfnb.support.concurrency import wait
from vfnb.support.text import figure, one_line, printable, redact
from vfnb.support.version import __version__
from vfnb.tasks.taskset import Taskset
from vfnb.views.live.progress import RunProgress, attach
from vfnb.views.live.terminal import LineRenderer
from vfnb.views.text import RunReport

_TAIL_LINES = 50

Prepare = Callable[[EnvSpec, Taskset, threading.Event], Launch]


class AttemptLog(logging.Handler):
    """The log of one start of a run: its events, and what the environment logs. A fault here never stops the run."""

    def __init__(self, *, verbose: bool, echoes: bool) -> None:
        super().__init__()
        self.tail: deque[str] = deque(maxlen=_TAIL_LINES)
        self._verbose, self._echoes = verbose, echoes
        self._file: TextIO | None = None
        self._run: Path | None = None
        self._root_level = logging.WARNING
        self._is_alone = False

    def open(self, run: Path) -> None:
        """Begin the file `logs/attempt_N/eval.log`. Call it while the run's lock is held."""
        self._run, logs = run, run / "logs"
        try:
            earlier = (re.fullmatch(r"attempt_(\d+)", item.name) for item in logs.glob("attempt_*"))
            folder = logs / f"attempt_{1 + max((int(match[1]) for match in earlier if match), default=0)}"
            folder.mkdir(parents=True)
            self._file = (folder / "eval.log").open("w", encoding="utf-8")
            with contextlib.suppress(OSError):  # Not every file system has links.
                (logs / "latest").unlink(missing_ok=True)
                (logs / "latest").symlink_to(folder.name, target_is_directory=True)
        except OSError as error:
            warn(f"There will be no log: {error}")
        root = logging.getLogger()
        self._root_level, self._is_alone = root.level, not root.handlers
        if self._is_alone:
            root.setLevel(logging.DEBUG if self._verbose else logging.INFO)
        root.addHandler(self)

    def close(self) -> None:
        run, self._run = self._run, None
        if run:
            logging.getLogger().removeHandler(self)
            logging.getLogger().setLevel(self._root_level)
        with contextlib.suppress(OSError):
            file, self._file = self._file, None
            if file:
                file.close()
            # A run that failed before its first episode removes its folder.
            if run and not (run / layout.MANIFEST).exists() and [item.name for item in run.iterdir()] == ["logs"]:
                shutil.rmtree(run)
        super().close()

    def emit(self, record: logging.LogRecord) -> None:
        try:
            text = f"{record.name}: {self.format(record)}"
        except Exception:
            self.handleError(record)
            return
        self._write(record.levelname, text)
        # Python itself prints these only while no handler is set.
        if record.levelno >= logging.WARNING and self._is_alone and not self._echoes:
            echo(text)

    def __call__(self, event: Event) -> None:
        if type(event) is EpisodeEnded:
            self._episode(event.episode)
        elif type(event) is EpisodeAbandoned:
            self._write("WARNING", f"{_place(event.episode)}: cut off, and still owed")
        elif type(event) is Notice:
            self._write("WARNING" if event.is_warning else "INFO", event.text)
        elif type(event) is RunStarted:
            self._write("INFO", f"vfnb {__version__}: {event.owed:,} to do, {len(event.reused):,} reused")
        elif type(event) is RunEnded:
            cause = f": {event.error}" if event.error else ""
            self._write("ERROR" if cause else "INFO", f"{event.state}{cause}")
        elif type(event) is Tick and self._file:
            with contextlib.suppress(OSError, ValueError):
                self._file.flush()

    def _episode(self, episode: Episode) -> None:
        status, counted = episode.status, episode.counted_traces
        outcome = f"reward {figure(episode.reward)}" if status == "scored" else status
        reply = f", '{one_line(counted[-1].last_reply, 100)}'" if counted and counted[-1].last_reply else ""
        self._write("INFO" if status in ("scored", "dropped") else "WARNING", f"{_place(episode)}: {outcome}{reply}")
        for error in (*(error for trace in episode.traces for error in trace.errors), *episode.errors):
            retried = " (retried)" if error.retried else ""
            self._write("ERROR", f"{_place(episode)}: {error}{retried}", error.traceback)

    def _write(self, level: str, text: str, details: str | None = None) -> None:
        # Indenting keeps text from a model or a server from passing for an entry.
        entry = printable(redact(f"{level:<7} {text}")).replace("\n", "\n    ")
        self.tail.append(f"{time.strftime('%H:%M:%S')} {entry}")
        more = printable(redact(f"\n{details.rstrip()}")).replace("\n", "\n    ") if details else ""
        if self._echoes:
            echo(self.tail[-1] + more)
        if file := self._file:
            with contextlib.suppress(OSError, ValueError):
                file.write(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {entry}{more}\n")


def _place(episode: Episode) -> str:
    return f"task {episode.task.data.idx}, rollout {episode.rollout}"


def monitor(env: Env, prepare: Prepare, keys: EvalKeys | ReplayKeys) -> int:
    """Start the run, show it until it ends, and print its report. Returns the exit status."""
    has_dashboard = keys.rich is not None and sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
    shows_logs = keys.verbose or bool(keys.rich and keys.rich.show_logs)
    log = AttemptLog(verbose=keys.verbose, echoes=shows_logs and not has_dashboard)

    def display(launch: Launch) -> Subscriber:
        if not has_dashboard:
            return RunProgress(launch.saved, LineRenderer())
        from vfnb.views.live.dashboard import Dashboard

        return RunProgress(launch.saved, Dashboard(log.tail if shows_logs else None))

    def watched(*arguments: Any) -> Launch:
        launch = prepare(*arguments)
        log.open(launch.saved.path)
        attach(launch, lambda: log)
        attach(launch, lambda: _say_notice)
        attach(launch, lambda: display(launch))
        return launch

    ending: BaseException | None = None
    env.last_run = None
    try:
        with stdout_kept_clear(keys.as_json):
            wait(env._await(watched, progress=False))
    except (KeyboardInterrupt, VfnbError) as raised:
        ending = raised
    finally:
        log.close()
    scored = _report(env, keys)
    if ending:
        raise ending
    if not scored:
        say("vfnb: nothing was scored.")
    return 0 if scored else 1


def _say_notice(event: Event) -> None:
    """Print a notice, unless it is a warning, which reaches the terminal anyway."""
    if type(event) is Notice and not event.is_warning:
        say(event.text)


def _report(env: Env, keys: EvalKeys | ReplayKeys) -> int:
    """Print the results, and return how many episodes were scored."""
    run = env.last_run
    if run is None or not (run.path / layout.TRACES).exists():
        return 0
    report = RunReport(run._saved)
    print(as_json(report.to_json()) if keys.as_json else reworded(report.to_text(with_notes=False)), flush=True)
    summary = report.summary
    if isinstance(keys, EvalKeys) and (summary.owed or summary.failed or summary.unscored):
        say(f"To make or score the rest: vfnb eval --resume {shlex.quote(report.place)}")
    return summary.scored
