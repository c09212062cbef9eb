import json
import re
import subprocess

import pytest

from tests.support import needs_package, python_command
from tests.tasks.hub import NEW, OLD

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def ask(tmp_path_factory):
    """Gives the prompts or the error's message, and the data files that were downloaded."""
    needs_package("datasets")
    folder = tmp_path_factory.mktemp("hub")
    (folder / "local/clone").mkdir(parents=True)
    command = python_command("from tests.tasks.hub import main; main()")
    with subprocess.Popen(command, cwd=folder, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as reader:

        def ask(path, **options):
            print(json.dumps({"path": path, **options}), file=reader.stdin, flush=True)
            return json.loads(reader.stdout.readline())

        yield ask


@pytest.mark.parametrize(
    ("path", "options", "message"),
    [
        ("owner/two", {}, "owner/two: it has several splits: train, test"),
        ("owner/two", {"split": "tests"}, "Did you mean 'test'"),
        ("owner/configs", {}, r"'easy', 'hard'\]\)\. Name one with subset="),
        ("owner/configs", {"subset": "x"}, "'x' not found.*'hard'.*subset="),
        ("owner/one", {"revision": "v9"}, "Check revision="),
        ("owner/none", {}, "check the id.*HF_TOKEN"),
        ("owner/gated", {}, "Accept its terms.*HF_TOKEN"),
        ("owner/script", {}, "Download its data"),
        ("owner/other", {"offline": True}, "not in the cache.*HF_HUB_OFFLINE"),
        ("local/clone", {"format": "hub"}, "a folder here has that name"),
    ],
)
def test_a_mistake_is_explained_before_any_download(ask, path, options, message):
    error, downloads = ask(path, **options)
    assert re.search(message, error) and not downloads


@pytest.mark.parametrize(
    ("split", "prompts"), [("test", "c"), ("train[:1]", "a"), ("test+train", "cab"), ("all", "abc")]
)
def test_a_split_is_read_online_and_then_offline(ask, split, prompts):
    assert ask("owner/two", split=split)[0] == ask("owner/two", split=split, offline=True)[0] == list(prompts)


def test_a_subset_is_never_swapped_for_another_in_the_cache(ask):
    assert ask("owner/configs", subset="hard")[0] == ["hard"]
    assert "was loaded before" in ask("owner/configs", subset="easy", offline=True)[0]
    assert "pass subset='hard'" in ask("owner/configs", offline=True)[0]


def test_a_revision_is_never_swapped_for_another_in_the_cache(ask):
    assert ask("owner/one", revision="v1")[0] == ask("owner/one", revision=OLD, offline=True)[0] == ["old"]
    assert "did not give revision" in ask("owner/one", revision=NEW, offline=True)[0]
    assert ask("owner/one", offline=True)[0] == ["old"]
    assert ask("owner/one")[0] == ["new"]
