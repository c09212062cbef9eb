"""Sees a run or a replay through: its display, its log, its report and the exit status."""

import os
import sys
import threading
from collections.abc import Callable
from typing import Any

from vfnb.agents.recipe import EnvSpec
from vfnb.cli.console import print_json, reworded, say, stdout_kept_clear
from vfnb.cli.keys import RunKeys
from vfnb.cli.log import AttemptLog
from vfnb.cli.tables import Table, get
from vfnb.engine.events import Event, Notice, Subscriber
from vfnb.engine.launch import Launch
from vfnb.env import Env
from vfnb.loading import load_config
from vfnb.records.errors import ConfigError, VfnbError
from vfnb.store import layout
from vfnb.support.loops import wait
from vfnb.tasks.taskset import Taskset
from vfnb.views.progress import attach
from vfnb.views.run_text import RunReport
from vfnb.views.terminal import LineDisplay

Prepare = Callable[[EnvSpec, Taskset, threading.Event], Launch]


def load_env(table: Table) -> Env:
    if not get(table, "taskset.id"):
        from vfnb.envs import BUNDLED

        raise ConfigError(
            f"Name an environment: an installed package, a folder, a .py file, or one of {', '.join(BUNDLED)}."
        )
    return load_config(table)


def attend(env: Env, prepare: Prepare, keys: RunKeys, to_go_on: Callable[[str], str] | None = None) -> int:
    """`to_go_on` gives, for the run's folder, the command that makes what is still owed."""
    has_dashboard = keys.rich is not None and sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
    shows_logs = keys.verbose or bool(keys.rich and keys.rich.show_logs)
    log = AttemptLog(verbose=keys.verbose, echoes=shows_logs and not has_dashboard)

    def display(launch: Launch) -> Subscriber:
        if not has_dashboard:
            return LineDisplay(launch.saved)
        from vfnb.views.dashboard import Dashboard

        return Dashboard(launch.saved, log.tail if shows_logs else None)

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
    scored = _report(env, keys, to_go_on)
    if ending:
        raise ending
    if not scored:
        say("vfnb: nothing was scored.")
    return 0 if scored else 1


def _say_notice(event: Event) -> None:
    """Those that are warnings reach the terminal as warnings."""
    if type(event) is Notice and not event.is_warning:
        say(event.text)


def _report(env: Env, keys: RunKeys, to_go_on: Callable[[str], str] | None) -> int:
    run = env.last_run
    if run is None or not (run.path / layout.TRACES).exists():
        return 0
    report = RunReport(run._saved)
    if keys.as_json:
        print_json(report.to_json())
    else:
        print(reworded(report.to_text(with_notes=False)))
    summary = report.summary
    if to_go_on and (summary.owed or summary.failed or summary.unscored):
        sys.stdout.flush()
        say(f"To make or score the rest: {to_go_on(report.place)}")
    return summary.scored
