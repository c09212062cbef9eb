"""A run's workers as Ray actors, reached through one bridge."""

import asyncio
import contextlib
import importlib.util
import itertools
import os
import socket
import sys
from collections.abc import Mapping
from typing import Any

import cloudpickle

from vfnb.records.errors import ConfigError, VfnbError, describe
from vfnb.serving import ray_bridge
from vfnb.serving.ray_bridge import Op, address_to, open_envelope
from vfnb.serving.worker_crew import Link, WorkerLauncher
from vfnb.support.children import Channel, Child
from vfnb.support.extras import require
from vfnb.support.loops import background_loop, is_being_cancelled

_SHUT_DOWN_SECONDS = 20.0


class RayLauncher(WorkerLauncher):
    """Ray sets signal handlers and hooks in its driver, so the bridge is a process of its own unless the user has
    already made this one a driver."""

    def __init__(self, address: str | None, workers: int | None, options: Mapping[str, Any]) -> None:
        if importlib.util.find_spec("ray") is None:
            require("ray", extra="ray", purpose="vf.Ray")
        self._is_joined = address is None and "ray" in sys.modules and sys.modules["ray"].is_initialized()
        address = address or os.environ.get("RAY_ADDRESS") or None
        try:
            self._wish = cloudpickle.dumps((address, workers, dict(options)))
        except Exception as error:
            raise ConfigError(f"options must be a dict of Ray's actor options: {describe(error)}") from None
        self._inboxes: dict[int, asyncio.Queue[tuple[Op, bytes]]] = {}
        self._numbers = itertools.count()
        self._is_lost = False

    async def open(self, stack: contextlib.AsyncExitStack, most: int) -> int:
        if self._is_joined:
            ours, theirs = socket.socketpair()
            asyncio.run_coroutine_threadsafe(ray_bridge.serve_over(theirs), background_loop())
            self._channel = await Channel.over(ours)
            stack.callback(self._channel.close)
        else:
            child = await Child.start(ray_bridge.main)
            self._channel = child.channel
            stack.push_async_callback(_shut_down, child)
        self._channel.send(self._wish)
        try:
            op, size, text = open_envelope(await self._channel.receive())
        except EOFError:
            raise VfnbError("Ray ended its process as it started. What it printed gives the cause.") from None
        if op is Op.END:
            raise ConfigError(text.decode())
        stack.callback(asyncio.create_task(self._sort()).cancel)
        return min(size, most)

    async def start(self) -> Link:
        if self._is_lost:
            raise VfnbError("The connection to Ray is lost. Finished episodes are saved, and a resume makes the rest.")
        number = next(self._numbers)
        self._channel.send(address_to(Op.START, number))
        return _ActorLink(self._channel, number, self._inboxes.setdefault(number, asyncio.Queue()))

    async def _sort(self) -> None:
        with contextlib.suppress(EOFError):
            while True:
                op, number, message = open_envelope(await self._channel.receive())
                self._inboxes[number].put_nowait((op, message))
        self._is_lost = True
        for inbox in self._inboxes.values():
            inbox.put_nowait((Op.END, b"the connection to Ray was lost"))


async def _shut_down(child: Child) -> None:
    child.close(_SHUT_DOWN_SECONDS)
    # A script that ended now would kill the bridge before it had cleared its folder away.
    if not is_being_cancelled():
        await child.wait()


class _ActorLink:
    def __init__(self, channel: Channel, number: int, inbox: asyncio.Queue[tuple[Op, bytes]]) -> None:
        self._channel, self._number, self._inbox = channel, number, inbox
        self.drain = channel.drain

    def send(self, message: bytes) -> None:
        self._channel.send(address_to(Op.MESSAGE, self._number, message))

    async def receive(self) -> bytes:
        op, message = await self._inbox.get()
        if op is Op.END:
            raise EOFError(message.decode())
        return message

    def close(self) -> None:
        self._channel.send(address_to(Op.END, self._number))
