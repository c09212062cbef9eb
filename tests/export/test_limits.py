"""An export says so whenever its package could score differently."""

import itertools
import os
import random
import socket
import sqlite3
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import vfnb as vf
from tests.export.exporting import all_text, export_incomplete
from tests.support import ROOT, cell


def length(reply):
    return len(reply)


RING = list(range(1000))
RING.append(RING)


def test_a_large_list_that_holds_itself_is_named():
    export = export_incomplete(vf.Env(["?"], rewards={"ring": lambda reply: len(RING)}), "ring")
    assert "`RING`" in export.problems[0]


class Locked:
    def __init__(self):
        self.lock = threading.Lock()

    def __call__(self, reply):
        with self.lock:
            return len(reply)


def test_a_lock_inside_a_reward_is_made_anew():
    export = vf.Env(["?"], rewards={"locked": Locked()}).export("locked")
    assert (export.problems, "threading.Lock()" in all_text(export)) == ([], True)


def test_a_reward_with_no_source_is_named_and_the_package_refuses_to_load():
    hidden = cell("def hidden(reply):\n    return 1")["hidden"]
    export = export_incomplete(vf.Env(["?"], rewards=[length, hidden]), "no-source")
    assert export.problems[0].startswith("The reward hidden could not be carried: the source of hidden was not found")
    assert "INCOMPLETE" in repr(export) and export.problems[0] in (export.path / "README.md").read_text()
    assert "incomplete" in export._repr_html_() and "pip install" not in export._repr_html_()
    with pytest.raises(Exception, match="The reward hidden could not be exported"):
        vf.load(export.path)


class Unseeded(vf.Taskset):
    def load(self):
        return [vf.Task(vf.TaskData(prompt=str(random.SystemRandom().random())))]


class ByFolder(vf.Taskset):
    def load(self):
        tasks = [vf.Task(vf.TaskData(prompt=prompt)) for prompt in "ab"]
        return tasks if Path("marker").exists() else tasks[::-1]


def with_process_id():
    class Stamped(vf.Task):
        STAMP = os.getpid()

        @vf.reward
        def stamp(self, reply):
            return self.STAMP

    return vf.Env([Stamped(vf.TaskData(prompt="?"))])


def counting():
    calls = 0

    def press() -> str:
        """Press it."""
        nonlocal calls
        calls += 1
        return "pressed"

    return vf.Env(["?"], tools=[press], rewards=[lambda reply: calls])


def with_file_named_by_task():
    Path("page.txt").write_text("text")
    return vf.Env([{"prompt": "?", "page": "page.txt"}], rewards=[lambda page: len(Path(page).read_text())])


PAGE_FILE = "page.txt"


def with_file_whose_name_counts():
    Path(PAGE_FILE).write_text("text")
    return vf.Env(["?"], rewards=[lambda reply: PAGE_FILE in reply and len(Path(PAGE_FILE).read_text())])


def with_program():
    Path("check.py").write_text("")
    return vf.Env(["?"], rewards=[lambda reply: subprocess.run([sys.executable, "check.py"]).returncode])


def with_connection():
    connection = sqlite3.connect(":memory:")
    return vf.Env(["?"], rewards=[lambda reply: connection.total_changes])


def with_socket():
    link, other = socket.socketpair()
    link.close(), other.close()
    return vf.Env(["?"], rewards=[lambda reply: link.fileno()])


CASES = {
    "random": (lambda: vf.Env(Unseeded, rewards=[length]), "loads other tasks"),
    "stamp": (with_process_id, "another version of the class Stamped"),
    "nonlocal": (counting, "press shares the nonlocal `calls`"),
    "file": (with_file_named_by_task, "may open page.txt"),
    "file-name": (with_file_whose_name_counts, "may open page.txt"),
    "program": (with_program, "may open check.py"),
    "database": (with_connection, "sqlite3.Connection cannot be written down"),
    "socket": (with_socket, "socket cannot be written down"),
    "endless-rows": (
        lambda: vf.Env(vf.Taskset.from_rows(itertools.repeat("?"), infinite=True), rewards=[length]),
        "Yield the tasks from the load() of a Taskset class",
    ),
    "eval": (lambda: vf.Env(["?"], rewards=[lambda reply: eval(reply)]), "calls eval()"),
    "idx": (
        lambda: vf.Env(vf.Taskset.from_rows(["a", "b"]).skip(1), rewards=[lambda idx: idx]),
        "idx counts from 0 again",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", CASES)
def test_what_would_score_differently_is_named(kind, forked_check):
    make, words = CASES[kind]
    assert words in "\n".join(export_incomplete(make(), f"limit-{kind}").problems)


@pytest.mark.slow
def test_tasks_in_another_order_are_noticed(forked_check):
    env = vf.Env(ByFolder, rewards=[length])
    Path("marker").touch()
    assert [task.prompt for task in env.tasks] == ["a", "b"]
    Path("marker").unlink()
    assert "in another order" in export_incomplete(env, "reordered").problems[0]


def test_an_env_from_a_package_for_verifiers_is_refused_with_the_way_on():
    loaded = vf.load(ROOT / "tests/v1/packages/atlas")
    for env in (loaded, vf.Env(list(loaded.tasks), rewards=[length])):
        with pytest.raises(vf.ConfigError, match=r"atlas, which is written for verifiers.*Share that as it is"):
            env.export("again")
    assert not Path("again").exists()
