import re
import sys

import pytest


@pytest.fixture(scope="module")
def browser():
    from tests.browser import chromium

    with chromium() as started:
        yield started


@pytest.fixture(scope="module")
def lab(browser, tmp_path_factory):
    from tests.browser import jupyterlab

    folder = tmp_path_factory.mktemp("lab")
    with jupyterlab(browser, folder, launcher=[sys.executable, "-m", "vfnb", "lab", str(folder)]) as started:
        yield started


@pytest.fixture
def run_cells(lab, request):
    """Runs a notebook of the module's SETUP and these cells. No script on its page may raise."""
    from tests.browser import command

    pages, errors = [], []

    def run(*cells):
        for name in ("go", "put_away"):
            (lab.folder / name).unlink(missing_ok=True)
        name = f"{re.sub(r'[^a-z]', '', request.node.name)}.ipynb"
        lab.write(name, request.module.SETUP, *cells)
        pages.append(page := lab.open(name))
        page.on("pageerror", lambda error: errors.append(error) if "/static/lab/" not in str(error.stack) else None)
        command(page, "notebook:run-all-cells")
        return page

    yield run
    for page in pages:
        page.evaluate("window.jupyterapp.shell.currentWidget.sessionContext.shutdown()")
        page.close()
    assert [error.stack for error in errors] == []
