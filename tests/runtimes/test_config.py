import json

import pytest

from tests.runtimes.parts import Folder, config_for
from tests.support import run_python
from vfnb.records.config import as_config
from vfnb.records.errors import ConfigError, SandboxError
from vfnb.records.task_data import NetworkPolicy, Resources
from vfnb.runtimes.base import Runtime
from vfnb.runtimes.config import RuntimeConfig, backend_name, check_runtime, runtime_for_task


def config(value):
    return as_config(RuntimeConfig, value, "runtime")


@pytest.fixture
def only_programs(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr("vfnb.runtimes.backends.bubblewrap._program", lambda: None)


def test_a_name_a_class_or_its_path_stands_for_a_config():
    assert config("subprocess").make().type == "subprocess"
    assert type(config(Folder).make()) is type(config("tests.runtimes.parts:Folder").make()) is Folder


def test_the_default_isolates():
    config_for("bubblewrap")
    assert config(None).make().type == "bubblewrap"
    assert backend_name(config({"image": "python"})) == "docker"


def test_with_no_sandbox_the_error_gives_the_ways_on(only_programs):
    with pytest.raises(ConfigError, match=r'bubblewrap.*Neither docker nor podman.*runtime="subprocess"'):
        check_runtime(config(None))


def test_a_bwrap_that_fails_is_quoted(tmp_path, monkeypatch):
    config_for("bubblewrap")
    monkeypatch.setattr("vfnb.runtimes.backends.bubblewrap._program", lambda: "/bin/false")
    with pytest.raises(ConfigError, match=r"does not work here \(bwrap ended at once\).*user namespaces"):
        check_runtime(config("bubblewrap"))


@pytest.mark.parametrize(
    ("value", "complaint"),
    [
        *[(name, "left to a class of your own") for name in ("prime", "modal", "e2b", "apptainer")],
        ("bubblewarp", "bubblewrap"),
        (dict, "subclass of Runtime"),
        ("json:loads", "not a subclass"),
        ("no_such.module:Box", "Could not import"),
        (Runtime, "spawn"),
        ({"workdir": "app"}, "absolute path"),
        ({"memory": 0}, "greater than 0"),
        ({"allow": ["a.com/path"]}, "not a network rule"),
        ({"allow": ["a.com"], "block": ["b.com"]}, "not both"),
        ({"mounts": ["a:b:c:d"]}, "source"),
        ({"type": "subprocess", "mounts": ["/no/such/path"]}, "does not exist"),
        ({"type": "subprocess", "memory": 1, "image": "python"}, "cannot honour image, memory"),
        ({"type": "subprocess", "allow": []}, "cannot enforce a network policy"),
        ({"type": Folder, "block": ["a.com"]}, "cannot enforce a network policy"),
        ({"type": "bubblewrap", "image": "python"}, "cannot honour image.*docker"),
        ({"type": "bubblewrap", "gpu": "1"}, "cannot honour gpu"),
    ],
)
def test_what_cannot_be_honoured_is_refused(value, complaint):
    with pytest.raises(ConfigError, match=complaint):
        check_runtime(config(value))


@pytest.mark.parametrize(
    ("settings", "complaint"), [({"cpu": 0.5}, "whole cores"), ({"workdir": "/usr/a"}, "read-only")]
)
def test_bubblewrap_refuses_what_it_cannot_give(settings, complaint):
    with pytest.raises(ConfigError, match=complaint):
        check_runtime(config_for("bubblewrap", **settings))


def test_a_tasks_policy_is_checked_too():
    check_runtime(config("subprocess"), NetworkPolicy())
    with pytest.raises(ConfigError, match="cannot enforce"):
        check_runtime(config("subprocess"), NetworkPolicy(block=["a.com"]))


def test_a_class_that_isolates_but_cannot_close_the_network_needs_that_said():
    class Remote(Folder):
        isolates = True

    check_runtime(config({"type": Remote, "allow": ["*"]}))
    with pytest.raises(ConfigError, match="restrict"):
        check_runtime(config(Remote))


def test_a_tasks_image_always_applies_and_the_rest_only_where_nothing_is_set():
    ours = RuntimeConfig(image="ours", workdir="/ours", memory=4, mounts=["/tmp"])
    task = {"image": "theirs", "workdir": "/theirs", "resources": Resources(memory=1, cpu=2), "user": "agent"}
    merged = runtime_for_task(ours, **task)
    assert (merged.image, merged.workdir, merged.memory, merged.cpu, merged.user) == ("theirs", "/ours", 4, 2, "agent")
    assert merged.mounts == ours.mounts and runtime_for_task(ours) == ours
    assert runtime_for_task(RuntimeConfig(), **task).workdir == "/theirs"


def test_a_description_is_json_that_gives_the_same_config():
    described = RuntimeConfig(type=Folder, memory=1, allow=[], mounts=["/tmp:/a:rw"]).model_dump(mode="json")
    assert described["type"] == "tests.runtimes.parts:Folder" and described["allow"] == []
    assert config(json.loads(json.dumps(described))).model_dump(mode="json") == described


async def test_a_setup_that_fails_is_torn_down_once():
    calls = []

    class Broken(Folder):
        async def setup(self):
            raise KeyError("region")

        async def teardown(self):
            calls.append("teardown")

    runtime = config(Broken).make()
    with pytest.raises(SandboxError, match="Broken sandbox could not start: KeyError: 'region'"):
        await runtime.start()
    await runtime.stop()
    assert calls == ["teardown"]


@pytest.mark.slow
def test_the_config_loads_no_backend():
    source = """
import sys, vfnb.runtimes.config
loaded = [name for name in sys.modules if name.startswith(("vfnb.runtimes.backends.", "vfnb.runtimes.supervis"))]
assert not loaded, loaded
"""
    assert run_python(source).returncode == 0
