"""An export never harms the user's files."""

from pathlib import Path

import pytest

import vfnb as vf
from tests.support import files_in


def length(reply):
    return len(reply)


def env_of(*prompts):
    return vf.Env(list(prompts), rewards=[length])


def test_only_what_an_export_wrote_is_replaced_and_only_when_asked(no_fresh_process):
    Path("out").mkdir()
    Path("out/notes.txt").write_text("mine")
    export = env_of("one").export("out", name="First-Name")
    assert (export.ok, export.name, export.path) == (True, "first-name", Path("out").resolve())
    Path("out/first_name/mine.py").write_text("mine")
    before = files_in("out")
    with pytest.raises(vf.ConfigError, match="overwrite=True"):
        env_of("two").export("out")
    assert files_in("out") == before

    env_of("two").export("out", name="second-name", overwrite=True)
    assert [task.prompt for task in vf.load("./out").tasks] == ["two"]
    assert list(files_in("out/first_name")) == [Path("out/first_name/mine.py")]
    assert Path("out/notes.txt").read_text() == "mine"

    Path("out/second_name/environment.py").write_text("# edited by hand")
    before = files_in("out")
    with pytest.raises(vf.ConfigError, match=r"second_name/environment\.py, which you wrote or edited"):
        env_of("three").export("out", name="second-name", overwrite=True)
    assert files_in("out") == before


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_project_of_the_users_is_never_replaced(overwrite):
    Path("mine").mkdir()
    Path("mine/pyproject.toml").write_text("mine")
    with pytest.raises(vf.ConfigError, match=r"pyproject\.toml, which you wrote"):
        env_of("?").export("mine", overwrite=overwrite)
    assert files_in("mine") == {Path("mine/pyproject.toml"): b"mine"}


def test_a_link_is_not_followed_out_of_the_folder():
    Path("other").mkdir()
    Path("linked").mkdir()
    Path("linked/linked").symlink_to(Path("other").resolve())
    with pytest.raises(vf.ConfigError, match="which you wrote"):
        env_of("?").export("linked", overwrite=True)
    assert not files_in("other")


@pytest.mark.parametrize(
    ("folder", "words"),
    [
        ("2fast", "cannot name a package"),
        ("my env", "cannot name a package"),
        ("math", "already has a meaning"),
        ("vfnb", "already has a meaning"),
        ("trivia", "bundled environment"),
        ("pandas", "installed library"),
        ("a-file/inside", "is a file"),
        (None, "path of a folder"),
    ],
)
def test_a_bad_folder_or_name_is_refused_before_anything_is_written(folder, words):
    Path("a-file").write_text("")
    with pytest.raises(vf.ConfigError, match=words):
        env_of("?").export(folder)
    assert list(Path().iterdir()) == [Path("a-file")]
