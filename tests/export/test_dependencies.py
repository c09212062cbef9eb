"""What an exported package says that it needs."""

import re

import vfnb as vf
from tests.export.exporting import all_text
from tests.support import needs_package


def test_a_bundled_environment_brings_its_extra_and_a_note_about_its_private_code(no_fresh_process):
    needs_package("textarena")
    env = vf.load("textarena", game="GuessTheNumber-v0")
    env.tasks = env.tasks.take(1)
    export = env.export("my-game")
    assert [line.startswith("textarena") for line in export.dependencies] == [True]
    assert "imports vfnb.envs.textarena, which a release after" in (export.path / "README.md").read_text("utf-8")
    assert vf.Env(["?"]).export("plain").notes == []


def test_a_grader_brings_its_extra_even_if_a_variable_is_called_graders(no_fresh_process, monkeypatch):
    needs_package("math_verify")
    monkeypatch.setattr("__main__.graders", [vf.graders.math], raising=False)
    export = vf.Env([{"prompt": "?", "answer": "1"}], rewards=[vf.graders.math]).export("sums")
    assert [line.startswith("math-verify") for line in export.dependencies] == [True]


def test_every_install_line_names_vfnb_by_its_path(no_fresh_process):
    export = vf.Env(["?"]).export("out")
    text = all_text(export) + export._repr_html_()
    assert sorted(re.findall(r"pip install (.*)", text)) == sorted(["/path/to/vfnb .", "/path/to/vfnb ./out"])
