"""From a kernel, through an install in a fresh venv, to `vfnb eval`."""

import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import vfnb as vf
from tests.endpoint import question_in, tool_call
from tests.support import ROOT, needs_uv

CELLS = [
    """
    import re
    from slugs import slug
    from yaml import safe_load

    NUMBER = re.compile(r"\\d+")
    STOCK = {}
    for number, item in enumerate(["figs", "plums", "pears", "limes"]):
        STOCK[item] = 3 * number + 1
    """,
    """
    class Looks(vf.State):
        count: int = 0

    def stock(item: str, state: Looks) -> int:
        "Count an item."
        state.count += 1
        return STOCK[slug(item)]

    @vf.reward(weight=2)
    def correct(reply, answer):
        return NUMBER.findall(reply) == [answer]

    def polite(reply):
        with open("manners.yaml") as file:
            return sum(worth for word, worth in safe_load(file).items() if word in reply)
    """,
    """
    rows = [{"prompt": item.upper(), "answer": str(count)} for item, count in STOCK.items()]
    rewards = [correct, polite, vf.reward(lambda state: state.count, name="looks", weight=0.125)]
    env = vf.Env(rows, rewards=rewards, tools=[stock])
    """,
]


def shopkeeper(body):
    item, last = question_in(body), body["messages"][-1]
    if item == "FIGS":
        return "Sorry, 99."
    return f"{last['content']}, please" if last["role"] == "tool" else tool_call("stock", f'{{"item": "{item}"}}')


def rewards_in(run):
    table = run.rewards.sort_values(["task_idx", "name"])
    return table[["task_idx", "name", "score", "weight"]].values.tolist()


def command(*words, cwd):
    variables = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "VIRTUAL_ENV")}
    done = subprocess.run(
        words, cwd=cwd, env=variables | {"UV_PYTHON_DOWNLOADS": "never"}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_an_env_from_a_kernel_installs_in_a_fresh_venv_and_earns_the_same_rewards(notebook, serve, tmp_path):
    uv = needs_uv()
    endpoint = serve(shopkeeper)
    notebook.write("slugs.py", "def slug(text):\n    return text.strip().lower()\n")
    notebook.write("manners.yaml", "please: 0.5\nSorry: 0.25\n")
    notebook.run(*CELLS, f"run = await env.run(vf.Model('m', base_url={endpoint.url!r}), progress=False)")
    theirs = vf.open_run(notebook.value("run.path.resolve()"))
    expected, keys = rewards_in(theirs), theirs.episodes.task_key.tolist()
    assert theirs.episodes.reward.tolist() == [0.25, 2.625, 2.625, 2.625]

    export = notebook.export("fruit-stock")
    assert export.ok, export
    project = Path(shutil.move(export.path, tmp_path / "project"))
    shutil.rmtree(notebook.folder)
    (tmp_path / ".gitignore").write_text("*.jsonl\n*.yaml\n")
    dependencies = tomllib.loads((project / "pyproject.toml").read_text())["project"]["dependencies"]
    assert [line.partition(">=")[0].lower() for line in dependencies] == ["pyyaml"]

    # Built from a copy, so that nothing is left in the checkout.
    (copy := tmp_path / "copy-of-vfnb").mkdir()
    shutil.copytree(ROOT / "vfnb", copy / "vfnb", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, copy)
    (empty := tmp_path / "empty").mkdir()
    programs = tmp_path / "venv" / "bin"
    command(uv, "venv", "-p", sys.executable, programs.parent, cwd=empty)
    command(uv, "pip", "install", "-p", programs / "python", copy, project, "pytest", cwd=empty)
    assert "2 passed" in command(programs / "pytest", cwd=project)
    shutil.rmtree(project)
    shutil.rmtree(copy)

    flags = ["-m", "m", "--client.base-url", endpoint.url, "--run.name", "again", "-o", "out", "--no-rich"]
    command(programs / "vfnb", "eval", "fruit-stock", *flags, cwd=empty)
    ours = vf.open_run(next(empty.rglob("traces.jsonl")).parent)
    assert rewards_in(ours) == expected and ours.episodes.task_key.tolist() == keys
