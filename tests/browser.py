"""Real JupyterLab on loopback, in a real Chromium."""

import contextlib
import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import textwrap
import urllib.request

import nbformat
from playwright.sync_api import expect, sync_playwright

from tests.support import ROOT, needs, until

expect.set_options(timeout=60_000)

# JupyterLab would otherwise ask the internet for news, updates and extensions.
STAY_LOCAL = [
    "--LabApp.news_url=None",
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    "--LabApp.extension_manager=readonly",
]
QUIET_BROWSER = [
    "--disable-background-networking",
    "--disable-quic",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextlib.contextmanager
def chromium():
    found = os.environ.get("VFNB_CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
    needs(found, "no chromium on PATH, and VFNB_CHROMIUM does not name one")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=found, args=QUIET_BROWSER)


class Lab:
    def __init__(self, browser, folder, url, token):
        self.browser, self.folder, self.url, self.token = browser, folder, url, token

    def write(self, name, *sources):
        cells = [nbformat.v4.new_code_cell(textwrap.dedent(source).strip()) for source in sources]
        kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"}}
        nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), self.folder / name)

    def open(self, name, height=1400):
        page = self.browser.new_page(viewport={"width": 1200, "height": height})
        page.goto(f"{self.url}/doc/workspaces/{secrets.token_hex(4)}/tree/{name}?token={self.token}")
        wait_until_idle(page)
        return page


KERNEL = "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel"


def wait_until_idle(page):
    page.wait_for_function(f"{KERNEL}?.status === 'idle'", timeout=90_000)


def in_kernel(page, expression):
    """What the expression prints, as a later cell would see it."""
    script = f"""async code => {{
        let text = "";
        const future = {KERNEL}.requestExecute({{code}});
        future.onIOPub = ({{content}}) => {{ text += content.text ?? content.evalue ?? "" }};
        await future.done;
        return text;
    }}"""
    return page.evaluate(script, f"print({expression})").strip()


def run_again(page, cell):
    page.evaluate("cell => { window.jupyterapp.shell.currentWidget.content.activeCellIndex = cell }", cell)
    command(page, "notebook:run-cell")


def save(page):
    page.evaluate("window.jupyterapp.shell.currentWidget.context.save()")


def restart(page):
    page.evaluate("window.jupyterapp.shell.currentWidget.sessionContext.restartKernel()")


def reload(page):
    page.reload()
    wait_until_idle(page)


def command(page, name):
    page.evaluate("name => { window.jupyterapp.commands.execute(name) }", name)


def output_of(page, cell):
    return page.locator(".jp-Notebook .jp-Cell").nth(cell).locator(".jp-OutputArea")


def view_of(page, cell):
    """A cell's live view, without the saved copy that it hides."""
    return output_of(page, cell).locator("[data-key] > .vf")


@contextlib.contextmanager
def jupyterlab(browser, folder, theme="JupyterLab Light", launcher=None):
    """`launcher` is the command that starts it, to which JupyterLab's options are added."""
    settings = {
        "apputils-extension/themes": {"theme": theme},
        "apputils-extension/notification": {"fetchNews": "false"},
        "notebook-extension/tracker": {"windowingMode": "none"},
    }
    for plugin, values in settings.items():
        file = folder / ".settings" / "@jupyterlab" / f"{plugin}.jupyterlab-settings"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(values))
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port, token = probe.getsockname()[1], secrets.token_hex(16)
    options = ["--no-browser", "--allow-root", "--expose-app-in-browser", "--ip=127.0.0.1", f"--port={port}"]
    variables = {name: value for name, value in os.environ.items() if name != "MPLBACKEND"} | {
        "JUPYTERLAB_SETTINGS_DIR": str(folder / ".settings"),
        "JUPYTERLAB_WORKSPACES_DIR": str(folder / ".workspaces"),
        "JUPYTER_DATA_DIR": str(folder / ".data"),
        "JUPYTER_TOKEN": token,
        "PYTHONPATH": str(ROOT),
    }
    start = [*(launcher or [sys.executable, "-m", "jupyterlab"]), *options, *STAY_LOCAL]
    with (folder / ".log").open("w") as log:
        server = subprocess.Popen(start, cwd=folder, env=variables, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
    try:
        url = f"http://127.0.0.1:{port}"
        until(lambda: _answers(f"{url}/api"), 90)
        yield Lab(browser, folder, url, token)
    finally:
        server.terminate()
        server.wait(30)


def _answers(url):
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=2):
            return True
    except OSError:
        return False
