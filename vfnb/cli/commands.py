"""The commands that take no config: `show`, `init`, `demo` and `lab`. Each imports what it needs as it runs."""

import argparse
import filecmp
import importlib
import json
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import vfnb as vf
from vfnb.cli.console import as_json, reworded
from vfnb.support.importing import require
from vfnb.support.text import figure, one_line

_DEMO_TASKS, _DEMO_ROLLOUTS = 8, 4


def show(options: argparse.Namespace) -> int:
    """Print a folder of runs, a run, or its episodes. Nothing that a run names is imported."""
    from vfnb.records.episode import to_row
    from vfnb.store.saved_run import is_run, runs_under
    from vfnb.views import text

    path = Path(options.path).expanduser()
    if path.is_dir() and not is_run(path) and any(runs_under(path)):
        if options.episodes or options.episode is not None or options.filter:
            raise vf.ConfigError(f"{path} holds runs. Name one of them.")
        runs = vf.list_runs(path).to_dict("records")
        shown: object = runs if options.json else text.run_lines(runs)
    else:
        run = vf.open_run(path) if options.filter is None else vf.open_run(path).filter(options.filter)
        if options.episode is not None:
            if not -len(run) <= options.episode < len(run):
                raise vf.ConfigError(f"There is no episode {options.episode}: there are {len(run):,}, counted from 0.")
            episode = run[options.episode]
            shown = json.loads(to_row(episode)) if options.json else text.transcript(episode)
        elif options.episodes and options.json:
            shown = json.loads(run.episodes.to_json(orient="records", double_precision=15, default_handler=str))
        elif options.episodes:
            shown = text.episode_lines(run)
        else:
            results, report = text.run_report(run._saved, with_notes=True)
            shown = results if options.json else reworded(report)
    print(as_json(shown) if options.json else shown)
    return 0


def init(options: argparse.Namespace) -> int:
    from vfnb.export.project import module_name, scaffold, write_files

    module = module_name(options.name)
    folder = Path(options.path).expanduser() / module
    if folder.exists() and not (options.force and folder.is_dir()):
        fix = "Pass --force to replace the files that init writes, or choose" if folder.is_dir() else "Choose"
        raise vf.ConfigError(f"{folder} exists. {fix} another name.")
    files = scaffold(module, with_tool=options.add_tool, with_harness=options.add_harness)
    write_files(folder, files)
    place = shlex.quote(str(folder.resolve() if len(folder.parts) == 1 else folder))
    print(f"Made {folder}, with {', '.join(files)}.")
    print(f"Next: edit {module}/environment.py, then\n  vfnb validate {place}\n  vfnb eval {place} -m MODEL -n 5")
    return 0


def demo(options: argparse.Namespace) -> int:
    model = vf.Model.local(sampling={"temperature": 0.7, "max_tokens": 16})
    print(f"Asking {model.name} {_DEMO_TASKS} questions, {_DEMO_ROLLOUTS} times each, on this machine.", flush=True)
    running = vf.load("trivia").run(
        model,
        n=_DEMO_TASKS,
        rollouts=_DEMO_ROLLOUTS,
        concurrency=8,
        output_dir=options.output_dir,
        progress=sys.stderr.isatty(),
    )
    run = vf.wait(running)
    for episode in run:
        if episode.rollout == 0:
            print(f"\n{episode.task.data.prompt_text}")
        error = episode.last_error
        print(f"  {figure(episode.reward):>5}  {one_line(str(error) if error else episode.traces[0].last_reply, 100)}")
    summary = run.summary()
    print(f"\n{summary.headline.capitalize()}; {summary.scored} scored, {summary.left_out or 'none left out'}.")
    print(f"Saved in {run.path}\nNext: `vfnb lab` opens the tour in JupyterLab.")
    return 0 if summary.scored else 1


def lab(options: argparse.Namespace) -> int:
    package = Path(__file__).parents[1]
    # A wheel holds the tour inside the package; a checkout has it beside it.
    source = package / "notebooks" if (package / "notebooks").is_dir() else package.parent / "notebooks"
    notebooks = sorted(file.name for file in source.glob("*.ipynb"))
    options.folder.mkdir(parents=True, exist_ok=True)
    for name in notebooks:
        # One that is there already may hold the user's edits.
        if not (options.folder / name).exists():
            shutil.copyfile(source / name, options.folder / name)
    print(f"The tour is in {options.folder}: {', '.join(notebooks)}", flush=True)
    if options.copy_only or "--copy-only" in options.jupyter:
        return 0
    require("jupyterlab", extra="lab", purpose="vfnb lab")
    _trust([options.folder / name for name in notebooks if filecmp.cmp(source / name, options.folder / name, False)])
    command = [sys.executable, "-m", "jupyterlab", f"--LabApp.default_url=/lab/tree/{notebooks[0]}", *options.jupyter]
    with subprocess.Popen(command, cwd=options.folder) as server:
        # Ctrl-C reaches JupyterLab too, which asks before it shuts down.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, lambda *_: server.terminate())
    return server.returncode


def _trust(notebooks: list[Path]) -> None:
    """Sign notebooks that are just as we ship them, since JupyterLab strips styles and scripts from any other."""
    nbformat = importlib.import_module("nbformat")
    notary = importlib.import_module("nbformat.sign").NotebookNotary()
    for path in notebooks:
        notary.sign(nbformat.read(path, as_version=4))
