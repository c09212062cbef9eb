import gzip
import os
import subprocess
import sys
from pathlib import Path

import pytest

import vfnb as vf

ROWS = [{"question": "a", "answer": "007"}, {"question": "b", "answer": "4"}]
CSV = b"question,answer\na,007\nb,4\n"


def keys(tasks):
    return [task.key for task in tasks]


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "project/data").mkdir(parents=True)
    (tmp_path / "project/data/tasks.csv").write_bytes(CSV)
    monkeypatch.chdir(tmp_path / "project")


@pytest.fixture
def without_datasets(monkeypatch):
    """Any attempt to reach the hub ends in an ImportError."""
    monkeypatch.setitem(sys.modules, "datasets", None)


@pytest.mark.parametrize("source", ["data/tasks.csv", Path("data/tasks.csv"), "~/tasks.csv"])
def test_an_env_takes_a_path(source, monkeypatch):
    monkeypatch.setenv("HOME", os.path.abspath("data"))
    assert keys(vf.Env(source).tasks) == keys(vf.Taskset.from_rows(ROWS))


@pytest.mark.parametrize("typed", ["data/task.csv", "data/tasks", "data/tasks.jsonl"])
def test_a_mistyped_path_gets_a_suggestion_and_stays_off_the_hub(without_datasets, typed):
    with pytest.raises(FileNotFoundError, match=r"no such file.*Did you mean 'tasks\.csv'") as caught:
        vf.Taskset.from_file(typed)
    assert isinstance(caught.value, vf.ConfigError)


@pytest.mark.parametrize(
    "typed", ["data/other", "dta/tasks", "Data/tasks", "other/x.txt", "./owner/name", Path("owner/name"), "Why? " * 500]
)
def test_what_is_no_hub_id_stays_off_the_hub(without_datasets, typed):
    with pytest.raises(FileNotFoundError, match="no such file"):
        vf.Taskset.from_file(typed)


@pytest.mark.parametrize("folder", ["open_ai", "OpenAI-runs", "openai_"])
def test_an_owner_that_resembles_a_folder_still_goes_to_the_hub(without_datasets, folder):
    Path(folder).mkdir()
    Path(folder, "notes.txt").touch()
    with pytest.raises(ImportError, match="loading it from the hub"):
        vf.Taskset.from_file("openai/gsm8k")


def test_a_row_that_speaks_of_an_answer_is_not_taken_for_the_header():
    Path("acts.csv").write_text("Question:,Label\nWhat is the answer?,question\nShut the door.,order\n")
    tasks = vf.Taskset.from_file("acts.csv")
    assert [(task.prompt, task.label) for task in tasks] == [
        ("What is the answer?", "question"),
        ("Shut the door.", "order"),
    ]


def test_an_address_is_neither_fetched_nor_repeated():
    with pytest.raises(vf.ConfigError, match="Download it") as caught:
        vf.Taskset.from_file("http://127.0.0.1/tasks.csv?token=secret")
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("x.csv", b"", "the file is empty"),
        ("x.parquet", b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "git lfs pull"),
        ("x.xls", b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1", "old .xls"),
        ("x.csv", b"<!DOCTYPE html>\n<html>", "web page"),
        ("x.zip", b"PK\x03\x04" + bytes(40), "zip archive"),
        ("x.xlsx", CSV, 'text data, not xlsx.*format="csv"'),
        ("x.csv", b'{"question": "a", "answer": "b"}\n', 'holds JSON.*format="json"'),
        ("x.txt", CSV, "suffix does not tell"),
        ("x.csv.gz", gzip.compress(CSV)[:-9], "damaged or cut short"),
        ("x.csv", b"question" + b",x" * 20_000, "limit of 20,000 columns"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_file_that_is_not_what_it_seems_is_explained(name, content, message):
    Path(name).write_bytes(content)
    with pytest.raises(vf.ConfigError, match=f"{name}.*{message}"):
        vf.Taskset.from_file(name)


def test_format_overrides_the_suffix():
    Path("x.txt").write_bytes(CSV)
    assert len(vf.Taskset.from_file("x.txt", format="csv")) == 2


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_the_size_limit_counts_unpacked_bytes(pack):
    content = CSV + b"c,1\n" * 500
    Path("x.csv").write_bytes(pack(content))
    assert len(vf.Taskset.from_file("x.csv", max_bytes=len(content))) == 502
    with pytest.raises(vf.ConfigError, match=r"more than the limit .* max_bytes="):
        vf.Taskset.from_file("x.csv", max_bytes=len(content) - 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"delimeter": ";"}, "Did you mean 'delimiter'"),
        ({"sheet": "one"}, "sheet= does not apply to csv"),
        ({"delimiter": ";;"}, "delimiter: .*at most 1 character"),
        ({"encoding": "hex"}, "text encoding"),
        ({"format": "yaml"}, "format: .*'csv', 'tsv'"),
        ({"header_row": 0}, "header_row: .*greater than or equal to 1"),
        ({"header_row": 9}, "past the end"),
    ],
)
def test_a_bad_option_is_explained(options, message):
    with pytest.raises(vf.ConfigError, match=message):
        vf.Taskset.from_file("data/tasks.csv", **options)


def test_a_folder_lists_its_files():
    with pytest.raises(vf.ConfigError, match=r"it is a folder.*tasks\.csv"):
        vf.Taskset.from_file("data")


def test_text_files_need_no_heavy_package():
    Path("x.jsonl").write_text('{"prompt": "a"}')
    script = (
        "import sys, vfnb as vf; vf.Taskset.from_file('data/tasks.csv'); vf.Taskset.from_file('x.jsonl');"
        "print(sorted({'pandas', 'pyarrow', 'openpyxl', 'datasets'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"


def test_a_hub_id_without_the_package_gives_the_install_line(without_datasets):
    with pytest.raises(ImportError, match=r"no file 'owner/name-v1\.0'.*\[data\]"):
        vf.Taskset.from_file("owner/name-v1.0")


@pytest.mark.parametrize(
    ("typed", "hint"),
    [
        ("owner/name.v2", 'pass format="hub"'),
        ("gsm8k", "give its owner and name"),
        ("hf://datasets/a/b", "give a hub id"),
    ],
)
def test_what_may_be_meant_for_the_hub_gets_a_hint(without_datasets, typed, hint):
    with pytest.raises(FileNotFoundError, match=hint):
        vf.Taskset.from_file(typed)


@pytest.mark.parametrize("typed", ["json", "a/b/c", "http://127.0.0.1/a?token=secret"])
def test_only_an_id_goes_to_the_hub(without_datasets, typed):
    with pytest.raises(vf.ConfigError, match="owner and name alone") as caught:
        vf.Taskset.from_file(typed, format="hub")
    assert "secret" not in str(caught.value)


def test_a_dataset_works_in_memory_and_saved():
    datasets = pytest.importorskip("datasets")
    dataset = datasets.Dataset.from_list(ROWS)
    datasets.DatasetDict(train=dataset, test=dataset.select([0])).save_to_disk("saved")
    expected = keys(vf.Taskset.from_rows(ROWS))
    assert keys(vf.Env(dataset).tasks) == expected
    assert keys(vf.Taskset.from_file("saved", split="train")) == expected
    assert keys(vf.Taskset.from_file("saved/test")) == expected[:1]
    with pytest.raises(vf.ConfigError, match="Choose a split"):
        vf.Env(datasets.DatasetDict(train=dataset))
