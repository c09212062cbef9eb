"""Runs the tour and saves its outputs: `python -m tests.save_notebooks [01 02 ...]`."""

import sys
import tempfile

import nbformat
from nbclient import NotebookClient

from tests.support import ROOT


def is_worth_keeping(output):
    """A stream may hold a path or a download's progress."""
    return any(output.get("data", {}).values())


def save(path):
    notebook = nbformat.read(path, as_version=4)
    metadata = notebook.metadata.copy()
    with tempfile.TemporaryDirectory() as folder:
        NotebookClient(notebook, record_timing=False, store_widget_state=False).execute(cwd=folder)
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = list(filter(is_worth_keeping, cell.outputs))
    notebook.metadata = metadata
    nbformat.write(notebook, path)


if __name__ == "__main__":
    for path in sorted((ROOT / "notebooks").glob("*.ipynb")):
        if path.name.startswith(tuple(sys.argv[1:] or [""])):
            save(path)
