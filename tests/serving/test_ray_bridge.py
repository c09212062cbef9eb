"""What Ray is asked for, with a stand-in that starts nothing. test_ray.py has the real one."""

import asyncio
import contextlib
import importlib.machinery
import os
import pickle
import socket
import sys
from types import SimpleNamespace

import pytest

from tests.serving.rig import channel_over
from vfnb.serving import ray as ray_bridge
from vfnb.serving.pool import Message
from vfnb.serving.ray import EpisodeWorker, RayLauncher

RAYS_LARGEST_INLINE_ARGUMENT = 100 * 1024


@pytest.fixture(autouse=True)
def ray(monkeypatch):
    fake = SimpleNamespace(__spec__=importlib.machinery.ModuleSpec("ray", None), is_initialized=bool, shutdown=bool)
    fake.init = lambda **settings: vars(fake).update(settings=settings, variables=dict(os.environ))
    fake.kill = lambda actor: None
    monkeypatch.setitem(sys.modules, "ray", fake)
    monkeypatch.setattr(os, "environ", {name: value for name, value in os.environ.items() if name[:4] != "RAY_"})
    return fake


def test_an_empty_ray_address_means_a_private_cluster(ray, tmp_path):
    os.environ["RAY_ADDRESS"] = ""
    with ray_bridge._cluster(*pickle.loads(RayLauncher(print, None, 1, {})._request)[1:], str(tmp_path)):
        assert (ray.settings["address"], ray.variables["RAY_AUTH_MODE"]) == ("local", "token")


@pytest.mark.parametrize("address", [None, "auto"])
def test_the_working_folder_is_not_uploaded_under_uv_run(ray, address, tmp_path):
    with ray_bridge._cluster(address, 1, {}, str(tmp_path)):
        assert ray.variables["RAY_ENABLE_UV_RUN_RUNTIME_ENV"] == "0"


@pytest.mark.parametrize("size", [1, ray_bridge._INLINE_BYTES, 300_000])
async def test_the_message_with_the_keys_never_goes_through_the_object_store(size):
    async def echo(line):
        for _ in range(2):
            line.send(await line.receive())

    class Handle:
        def __getattr__(self, method):
            def remote(*arguments):
                sizes.append(len(pickle.dumps(arguments)))
                return getattr(actor, method)(*arguments)

            return SimpleNamespace(remote=remote)

    actor, sizes, hello = EpisodeWorker(echo, None), [], os.urandom(size)
    ours, theirs = [await channel_over(end) for end in socket.socketpair()]
    with contextlib.closing(ours):
        ours.send(hello)
        ours.send(b"cargo")
        relay = asyncio.create_task(ray_bridge._relay(Handle, theirs))
        assert [await ours.receive() for _ in range(2)] == [hello, b"cargo"]
        assert pickle.loads(await ours.receive()) == Message("died", 0, "it ended")
        await relay
    assert max(sizes) < RAYS_LARGEST_INLINE_ARGUMENT


def test_an_actor_that_never_ran_is_reported_by_its_cause():
    lines = ["The actor died.", "\tactor_id: 5f", "No such module.", "The actor never ran - it was cancelled."]
    assert ray_bridge._cause(RuntimeError("\n".join(lines))) == "Ray: No such module."
