import functools

import pytest

import vfnb as vf


@pytest.fixture
def load(tmp_path):
    """`vf.import_run`, into the test's own folder."""
    return functools.partial(vf.import_run, output_dir=tmp_path / "runs")
