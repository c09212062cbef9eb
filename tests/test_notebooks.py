import importlib.util
import json
import shutil
import subprocess
import sys

import pytest

from tests.llama_server import downloaded_model
from tests.support import ROOT, needs, needs_bubblewrap

each_notebook = pytest.mark.parametrize(
    "notebook", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda path: path.stem
)


@pytest.mark.slow
@pytest.mark.timeout(600)
@each_notebook
def test_it_runs_under_nbval(notebook, tmp_path, monkeypatch):
    """On a copy, so that it finds no earlier run and leaves nothing behind."""
    source = notebook.read_text(encoding="utf-8")
    if "from trl" in source:
        needs(all(map(importlib.util.find_spec, ["torch", "trl"])), "torch and trl are not installed")
    if "Model.local" in source or "from_pretrained" in source:
        downloaded_model()
    if "bubblewrap" in source:
        needs_bubblewrap()
    monkeypatch.delenv("MPLBACKEND")
    monkeypatch.setenv("VFNB_SHORT", "1")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    command = ["-p", "nbval.plugin", "--nbval-lax", "--nbval-current-env", "-q", shutil.copy(notebook, tmp_path)]
    done = subprocess.run([sys.executable, "-m", "pytest", *command], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:]


@each_notebook
def test_it_is_saved_with_outputs_that_need_no_kernel(notebook):
    cells = [cell for cell in json.loads(notebook.read_text(encoding="utf-8"))["cells"] if cell["cell_type"] == "code"]
    outputs = [output for cell in cells for output in cell["outputs"]]
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
    assert len(outputs) >= len(cells) / 2
    assert not any(output["output_type"] in ("error", "stream") for output in outputs)
    for shown in (output["data"] for output in outputs):
        assert not any("widget" in kind for kind in shown)
