"""Runs on real Ray clusters, in network namespaces with no way out."""

import json
import subprocess

import pytest

from tests.serving.namespaces import can_isolate, isolated
from tests.support import needs, needs_package

pytestmark = [pytest.mark.slow, pytest.mark.timeout(420)]


def scene(name):
    needs_package("ray")
    needs(can_isolate(), "Ray is started only in a network namespace, which needs unshare, nsenter and iproute2")
    with isolated("-m", "tests.serving.ray_scenes", name) as arguments:
        done = subprocess.run(**arguments, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def test_a_private_cluster_loses_nothing_with_a_worker_and_keeps_to_itself():
    seen = scene("private_cluster")
    assert seen["rows"] == [[task, rollout, 1] for task in range(4) for rollout in range(2)]
    assert not seen["killed_finished_some"]
    assert any("A worker died" in note for note in seen["notes"])
    assert seen["is_home"]
    assert not seen["imported_ray"]
    assert seen["files_with_key"] == seen["left"] == []
    assert set(seen["listening"]) <= {"127.0.0.1", "[::ffff:127.0.0.1]", "[::1]"}
    assert seen["sent_with_no_route"] == 0


def test_a_stop_keeps_a_whole_transcript_and_the_cluster_dies_with_its_parent():
    assert scene("stopped_and_killed") == {"kept": ["unscored", "paid"]}


def test_a_frozen_actor_is_replaced():
    assert scene("frozen") == {"reward": 1, "died": True}


def test_two_nodes_finish_a_run_and_a_stop_there_frees_a_hung_worker():
    assert scene("two_nodes") == {
        "by_address": [200, 1, [0, 1]],
        "joined": [200, 1, [0, 1]],
        "refused": ["Ray refuses the options"] * 2,
        "stopped": ["unscored", True],
    }
