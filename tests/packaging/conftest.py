import pytest

from tests.kernel import Kernel
from tests.packaging.exporting import Notebook
from tests.packaging.forks import Forks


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
    monkeypatch.setattr("vfnb.export.fresh._ask", forks.ask)


@pytest.fixture
def no_fresh_process(monkeypatch):
    """For what is settled before the check."""
    monkeypatch.setattr("vfnb.export.fresh.differences", lambda *arguments: [])
