"""`vfnb show`: a run, one of its episodes, or a folder of runs. Nothing that a run names is imported."""

import argparse
import json
from collections.abc import Callable
from pathlib import Path

from vfnb.cli.console import print_json, reworded


def register(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    summary = "print a run's results, an episode's transcript, or a folder of runs"
    parser = add_parser("show", help=summary, description=f"{summary.capitalize()}. It reads verifiers' runs too.")
    parser.add_argument("path", nargs="?", default="runs", help="a run, or a folder of them (default: runs)")
    parts = parser.add_mutually_exclusive_group()
    parts.add_argument("--episodes", action="store_true", help="a line for each episode")
    parts.add_argument("-e", "--episode", type=int, metavar="N", help="the transcript of episode N, counted from 0")
    parser.add_argument("--filter", metavar="QUERY", help='only episodes that match, as in "reward < 1"')
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.set_defaults(handler=show)


def show(options: argparse.Namespace) -> int:
    from vfnb.records.episode import to_row
    from vfnb.records.errors import ConfigError
    from vfnb.run import open_run
    from vfnb.store.saved_run import is_run, runs_under
    from vfnb.views import text

    path = Path(options.path).expanduser()
    if path.is_dir() and not is_run(path) and any(runs_under(path)):
        if options.episodes or options.episode is not None or options.filter:
            raise ConfigError(f"{path} holds runs. Name one of them.")
        return _list(path, options.json)
    run = open_run(path)
    run = run if options.filter is None else run.filter(options.filter)
    if options.episode is not None:
        if not -len(run) <= options.episode < len(run):
            raise ConfigError(f"There is no episode {options.episode}: there are {len(run):,}, counted from 0.")
        episode = run[options.episode]
        print_json(json.loads(to_row(episode))) if options.json else print(text.transcript(episode))
    elif options.episodes and options.json:
        print_json(json.loads(run.episodes.to_json(orient="records", double_precision=15, default_handler=str)))
    elif options.episodes:
        print(text.episode_lines(run))
    else:
        report = text.RunReport(run._saved)
        print_json(report.to_json()) if options.json else print(reworded(report.to_text(with_notes=True)))
    return 0


def _list(folder: Path, as_json: bool) -> int:
    from vfnb.run import list_runs
    from vfnb.views.text import run_lines

    runs = list_runs(folder).to_dict("records")
    print_json(runs) if as_json else print(run_lines(runs))
    return 0
