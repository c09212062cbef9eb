"""A file that the code uses is carried or named, however its path is put together."""

import runpy
import shutil
from pathlib import Path

import pytest

import vfnb as vf
from tests.export.exporting import assert_same_scores, export_incomplete, scores
from vfnb.cli.main import main

HEAD = """
import glob, os, tempfile
from pathlib import Path
FOLDER, PREFIX, BRACES, PERCENT = "data/", "data/page_", "data/{}.txt", "./data/%s.txt"
def size(file): return len(Path(file).read_text())
"""
CARRIED = [
    'len(open("data/" + name + ".txt").read())',
    'len(open("./data//" + name + ".txt").read())',
    'len(open(FOLDER + name + ".txt").read())',
    'len(open(f"{FOLDER}{name}.txt").read())',
    'len(open(f"./data/{name}.txt").read())',
    'len(open("data/page_" + name + ".txt").read())',
    'len(open(PREFIX + name + ".txt").read())',
    'len(open("data/%s.txt" % name).read())',
    'len(open("data/{}.txt".format(name)).read())',
    "os.path.exists(BRACES.format(name))",
    "os.path.isfile(PERCENT % name)",
    'Path(f"data/{name}.txt").exists()',
    '(Path("data") / f"{name}.txt").exists()',
    'Path("words.txt").exists()',
    '(Path.cwd() / "words.txt").exists()',
    '(Path(".") / "data" / f"{name}.txt").is_file()',
    'os.path.getsize(os.path.join(os.getcwd(), "words.txt"))',
    'sum(len(open(file).read()) for file in glob.glob("data/*.txt"))',
    'len(glob.glob("./data/[ab].txt"))',
    'len(list(Path("data").glob("*.txt")))',
    'len(os.listdir("data/"))',
    'os.path.exists("../outer/" + name + ".txt")',
    'not (Path(tempfile.mkdtemp(dir=".")) / "words.txt").exists()',
]
NAMED = {
    'os.path.exists("top_%s.txt" % name)': "top_a.txt",
    'os.path.exists("top_{}.txt".format(name))': "top_a.txt",
    'Path(f"top_{name}.txt").exists()': "top_a.txt",
    'Path(name).with_suffix(".md").exists()': "a.md",
    'size(name + ".md")': "a.md",
    'size("data/%s.txt" % name)': "data/a.txt",
    'len(glob.glob("*.md"))': "a.md",
    'len(list(Path.cwd().glob("*.md")))': "a.md",
    'len(list(Path().rglob("b.*")))': "data/b.txt",
    "len(os.listdir())": "may open",
    'os.path.exists(f"{os.getcwd()}/words.txt")': "words.txt",
    'os.path.exists("/".join(["data", name + ".txt"]))': "data",
    '(Path("data") / "../words.txt").exists()': "words.txt",
    'Path("words.txt").exists() + size("words.txt")': "words.txt",
    'len(list(Path(__file__).parent.glob("*.md")))': "a.md",
    'os.path.isdir("empty")': "empty is empty",
    'len(list(os.walk("linked")))': "is a link to a folder",
}


@pytest.fixture(autouse=True)
def beside_files(tmp_path, monkeypatch):
    names = ["data/a.txt", "data/b.txt", "data/page_a.txt", "words.txt", "top_a.txt", "a.md", "../outer/a.txt"]
    for folder in ("home/data", "home/empty", "home/linked", "outer"):
        (tmp_path / folder).mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "home")
    Path("linked/inner").symlink_to(tmp_path / "outer")
    for name in names:
        Path(name).write_text(name)


def env_of(*expressions, rows=({"prompt": "?", "name": "a"},), more=""):
    functions = [f"def reward_{number}(name): return {text}" for number, text in enumerate(expressions)]
    Path("script.py").write_text("\n".join([HEAD, more, *functions]))
    made = runpy.run_path(str(Path("script.py").resolve()), run_name="__main__")
    return vf.Env(list(rows), rewards=[made[f"reward_{number}"] for number in range(len(expressions))])


@pytest.mark.slow
def test_a_path_that_starts_with_a_known_file_or_folder_is_carried(tmp_path, monkeypatch, forked_check):
    env = env_of(*CARRIED)
    export, theirs = env.export(tmp_path / "carried"), scores(env)
    assert export.ok, export
    assert all(theirs[0][-1].values())
    monkeypatch.chdir(tmp_path)
    shutil.rmtree("home"), shutil.rmtree("outer")
    assert_same_scores(scores(vf.load(export.path)), theirs)


@pytest.mark.parametrize("expression", NAMED)
def test_any_other_file_that_the_code_would_find_is_named(expression, no_fresh_process):
    assert NAMED[expression] in "\n".join(export_incomplete(env_of(expression), "../named").problems)


@pytest.mark.parametrize("name", ["words.txt", "data", "data/"])
def test_a_file_that_a_task_names_is_named_even_if_it_is_also_carried(name, no_fresh_process):
    env = env_of("Path(name).exists()", 'Path("words.txt").exists()', rows=[{"prompt": "?", "name": name}])
    assert f"may open {name}," in export_incomplete(env, "../named").problems[0]


def test_files_that_the_code_only_writes_or_speaks_of_are_no_fault(no_fresh_process):
    env = env_of('open("top_%s.txt" % name, "w").write("x")', 'name.endswith(".md") + ("words.txt" == name)')
    assert env.export("../writes").ok


def test_a_resume_with_a_reward_whose_path_was_edited_needs_force(no_fresh_process, serve, capsys):
    env, endpoint = env_of('Path("words.txt").exists()'), serve(lambda body: "hello")
    vf.wait(env.run(vf.Model("m", base_url=endpoint.url), name="a"))
    words = ["eval", str(env.export("../resumed").path), "--resume", "runs/a", "--no-rich"]
    assert main(words) != 0
    assert "reward_0" in (said := capsys.readouterr().err) and "--force" in said
    assert main([*words, "--force"]) == 0
    assert (vf.open_run("runs/a")[0].reward, endpoint.requests) == (1, 1)
    assert Path("runs/a/set_aside.jsonl").exists()
