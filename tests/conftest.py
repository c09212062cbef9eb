import os
import signal
import sys

import pytest
from hypothesis import HealthCheck, settings

from tests.endpoint import Endpoint

os.environ["MPLBACKEND"] = "agg"
# TRL and datasets would otherwise report their use.
os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_UPDATE_DOWNLOAD_COUNTS="0")
# A shell's background job ignores SIGINT, and would pass that on to the commands that tests interrupt.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)
pytest.register_assert_rewrite("tests.support", "tests.kernel")

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def own_folder_and_no_keys(tmp_path, monkeypatch):
    """Runs land in a scratch folder, and no test can reach a real provider with the developer's key."""
    monkeypatch.chdir(tmp_path)
    for name in ("OPENAI_API_KEY", "OPENAI_BASE_URL", "ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1,localhost")


@pytest.fixture(autouse=True)
def no_figures_left_open():
    yield
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        pyplot.close("all")


@pytest.fixture
def bubblewrap():
    # Imported late, so that its asserts are rewritten.
    from tests.support import needs_bubblewrap

    needs_bubblewrap()


@pytest.fixture
def serve():
    """Starts endpoints, and closes them after the test."""
    started = []

    def start(*arguments, **options):
        started.append(Endpoint(*arguments, **options))
        return started[-1]

    yield start
    for endpoint in started:
        endpoint.close()


@pytest.fixture
def brief_back_off(monkeypatch):
    """The same retries, a hundred times as fast."""
    from vfnb.models import connection

    monkeypatch.setattr(connection._jitter, "uniform", lambda low, high: 0.01)
