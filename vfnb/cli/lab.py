"""`vfnb lab`: the tour notebooks, open in JupyterLab."""

import argparse
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from vfnb.support.importing import require


def register(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    parser = add_parser("lab", help="copy the tour notebooks to a folder and open JupyterLab")
    parser.add_argument("folder", nargs="?", default="vfnb-tour", type=Path, help="default: vfnb-tour")
    parser.add_argument("jupyter", nargs=argparse.REMAINDER, help="after the folder, options for JupyterLab")
    parser.add_argument("--copy-only", action="store_true", help="do not start JupyterLab")
    parser.set_defaults(handler=lab)


def lab(options: argparse.Namespace) -> int:
    notebooks = copy_tour(options.folder)
    print(f"The tour is in {options.folder}: {', '.join(notebooks)}", flush=True)
    if options.copy_only or "--copy-only" in options.jupyter:
        return 0
    require("jupyterlab", extra="lab", purpose="vfnb lab")
    command = [sys.executable, "-m", "jupyterlab", f"--LabApp.default_url=/lab/tree/{notebooks[0]}", *options.jupyter]
    with subprocess.Popen(command, cwd=options.folder) as server:
        # Ctrl-C reaches JupyterLab too, which asks before it shuts down.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, lambda *_: server.terminate())
    return server.returncode


def copy_tour(folder: Path) -> list[str]:
    """A notebook that is there already may hold the user's edits, so it stays."""
    package = Path(__file__).parents[1]
    # A wheel holds the tour inside the package; a checkout has it beside it.
    source = package / "notebooks" if (package / "notebooks").is_dir() else package.parent / "notebooks"
    folder.mkdir(parents=True, exist_ok=True)
    notebooks = sorted(source.glob("*.ipynb"))
    for notebook in notebooks:
        if not (folder / notebook.name).exists():
            shutil.copyfile(notebook, folder / notebook.name)
    return [notebook.name for notebook in notebooks]
