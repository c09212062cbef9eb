import pytest

from tests.export.exporting import Notebook
from tests.export.forks import Forks
from tests.kernel import Kernel


@pytest.fixture(scope="package")
def kernel(tmp_path_factory):
    kernel = Kernel(tmp_path_factory.mktemp("kernel"))
    yield kernel
    kernel.close()


@pytest.fixture
def notebook(kernel, tmp_path):
    (folder := tmp_path / "notebook").mkdir()
    yield Notebook(kernel, folder)
    kernel.run(f"__import__('os').chdir({str(tmp_path)!r})")
    kernel.run("get_ipython().compile.reset_compiler_flags(); get_ipython().reset(new_session=True)")


@pytest.fixture(scope="package")
def forks():
    forks = Forks()
    yield forks
    forks.close()


@pytest.fixture
def forked_check(forks, monkeypatch):
    monkeypatch.setattr("vfnb.export.check.ask_fresh_process", forks.ask)


@pytest.fixture
def no_fresh_process(monkeypatch):
    """For what is settled before the check."""
    monkeypatch.setattr("vfnb.export.check.differences", lambda *arguments: [])
