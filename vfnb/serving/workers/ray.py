"""A run's workers as Ray actors, and the bridge process that carries their messages."""

import asyncio
import contextlib
import enum
import importlib
import importlib.util
import itertools
import math
import os
import pickle
import secrets
import socket
import struct
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import cloudpickle

from vfnb.records.errors import ConfigError, VfnbError, describe
from vfnb.serving.workers.runner import Link, WorkerLauncher
from vfnb.serving.workers.worker import work
from vfnb.support.concurrency import background_loop, is_being_cancelled
from vfnb.support.importing import require
from vfnb.support.processes import Channel, Child
from vfnb.support.text import one_line, redact

_ENVELOPE = struct.Struct("<BI")
_CLEAN_UP_SECONDS = 5.0
_NEVER_RAN = "The actor never ran"
# Ray puts an argument of over 100 kB in its object store, which can spill to disk.
_INLINE_BYTES = 64_000
# Ray's sockets go under it, and a socket's whole path may have about 100 characters.
_LONGEST_FOLDER = 24
_PRIVATE_CLUSTER = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Whatever its name says, this is the switch by which Ray on any system keeps to the loopback address.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # Or else any user of this machine could run code as you.
    "RAY_AUTH_MODE": "token",
    # Ray lowers its workers' priority, so that on a busy machine they hardly run.
    "RAY_worker_niceness": "0",
}

_SHUT_DOWN_SECONDS = 20.0


class Op(enum.IntEnum):
    START = 0
    MESSAGE = 1
    END = 2


def address_to(op: Op, number: int, message: bytes = b"") -> bytes:
    return _ENVELOPE.pack(op, number) + message


def open_envelope(envelope: bytes) -> tuple[Op, int, bytes]:
    op, number = _ENVELOPE.unpack_from(envelope)
    return Op(op), number, envelope[_ENVELOPE.size :]


class _Mailbox:
    def __init__(self) -> None:
        self._items: list[bytes | None] = []
        self._filled, self.ended = asyncio.Event(), asyncio.Event()

    def put(self, item: bytes | None) -> None:
        """None is the end."""
        self._items.append(item)
        self._filled.set()
        if item is None:
            self.ended.set()

    async def take_all(self) -> list[bytes | None]:
        await self._filled.wait()
        self._filled.clear()
        items, self._items = self._items, []
        return items


class _ActorLine:
    def __init__(self) -> None:
        self.inbox: asyncio.Queue[bytes | None] = asyncio.Queue()
        self.outbox = _Mailbox()
        self.delivered = asyncio.Event()
        """For what is in the outbox now."""
        self.send = self.outbox.put

    async def drain(self) -> None:
        await self.delivered.wait()

    async def receive(self) -> bytes:
        if (message := await self.inbox.get()) is None:
            raise EOFError
        return message


class EpisodeWorker:
    """The actor."""

    def __init__(self, home: str | None) -> None:
        if home is not None:
            os.environ["HOME"] = home
        self._line, self._on_its_way = _ActorLine(), asyncio.Event()
        self._hello = bytearray()

    async def greet(self, part: bytes, is_last: bool) -> None:
        """The first message comes in small parts, since the keys are in it."""
        self._hello += part
        if is_last:
            self._line.inbox.put_nowait(bytes(self._hello))
            self._life = asyncio.create_task(work(self._line))
            self._life.add_done_callback(lambda _: self._line.send(None))

    async def put(self, messages: list[bytes | None]) -> None:
        for message in messages:
            self._line.inbox.put_nowait(message)

    async def take(self) -> list[bytes | None]:
        """The call itself says that the last batch has arrived."""
        self._on_its_way.set()
        messages = await self._line.outbox.take_all()
        self._on_its_way, self._line.delivered = self._line.delivered, asyncio.Event()
        return messages


async def main(channel: Channel) -> None:
    """In a process of its own."""
    address, workers, options = pickle.loads(await channel.receive())
    with contextlib.ExitStack() as stack:
        try:
            home = stack.enter_context(_cluster(address, workers, options))
        except Exception as error:
            what = f"join the Ray cluster at {address}" if address else "start Ray"
            channel.send(address_to(Op.END, 0, redact(f"Could not {what}: {describe(error)}").encode()))
        else:
            await _carry(channel, workers, options, home)


async def serve_over(end: socket.socket) -> None:
    """In a process that the user has joined to a cluster."""
    with contextlib.closing(await Channel.over(end)) as channel:
        _, workers, options = pickle.loads(await channel.receive())
        await _carry(channel, workers, options, None)
        await channel.drain()


@contextlib.contextmanager
def _cluster(address: str | None, workers: int | None, options: dict[str, Any]) -> Iterator[str | None]:
    """Gives the home that workers must go back to, if Ray was started with another."""
    with contextlib.ExitStack() as stack:
        settings: dict[str, Any] = {"address": address, "logging_level": "ERROR"}
        home = None
        # Under `uv run`, Ray would upload the working folder, runs and all, and start the workers in a copy of it.
        os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
        if address in (None, "local"):
            parent = None if len(tempfile.gettempdir()) < _LONGEST_FOLDER else "/tmp"
            scratch = tempfile.TemporaryDirectory(prefix="vfnb", dir=parent, ignore_cleanup_errors=True)
            home, folder = str(Path.home()), stack.enter_context(scratch)
            (token := Path(folder, "token")).write_text(secrets.token_hex(32), "ascii")
            os.environ["RAY_AUTH_TOKEN_PATH"] = str(token)
            # Without this file Ray asks the clouds' metadata addresses where it is, even with its statistics off.
            Path(folder, "ray_bootstrap_config.yaml").write_text("{}\n", "ascii")
            os.environ.update(_PRIVATE_CLUSTER, HOME=folder, PYTHONPATH=os.pathsep.join(map(os.path.abspath, sys.path)))
            settings |= {"address": "local", "include_dashboard": False, "_temp_dir": folder}
            # With a TPU in the machine, counting it would ask Google's metadata address.
            settings |= {"resources": {"TPU": 0}}
            if workers:
                settings["num_cpus"] = max(1, math.ceil(workers * options.get("num_cpus", 1)))
        ray = importlib.import_module("ray")
        stack.callback(ray.shutdown)
        ray.init(**settings)
        yield home


async def _carry(channel: Channel, workers: int | None, options: dict[str, Any], home: str | None) -> None:
    ray = importlib.import_module("ray")
    options = {"num_cpus": 1, **options, "max_restarts": 0, "max_task_retries": 0, "lifetime": None}
    try:
        kind = ray.remote(EpisodeWorker).options(**options)
    except (ValueError, TypeError) as error:
        channel.send(address_to(Op.END, 0, f"Ray refuses the options: {error}".encode()))
        return
    size = workers or max(1, int(ray.cluster_resources().get("CPU", 1) / (options["num_cpus"] or 1)))
    channel.send(address_to(Op.START, size))
    mailboxes: dict[int, _Mailbox] = {}
    attendants: list[asyncio.Task[None]] = []
    with contextlib.suppress(EOFError):
        while True:
            op, number, message = open_envelope(await channel.receive())
            if op is Op.START:
                mailboxes[number] = _Mailbox()
                attendants.append(asyncio.create_task(_attend(kind.remote(home), number, mailboxes[number], channel)))
            elif op is Op.MESSAGE and number in mailboxes:
                mailboxes[number].put(message)
            elif mailbox := mailboxes.pop(number, None):
                mailbox.put(None)
    for mailbox in mailboxes.values():
        mailbox.put(None)
    await asyncio.gather(*attendants, return_exceptions=True)


async def _attend(actor: Any, number: int, mailbox: _Mailbox, channel: Channel) -> None:
    has_started = False

    async def deliver() -> None:
        """One call at a time, since an async actor may take calls out of order."""
        nonlocal has_started
        hello, *messages = await mailbox.take_all()
        if hello is None:
            return
        for start in range(0, len(hello), _INLINE_BYTES):
            end = start + _INLINE_BYTES
            await actor.greet.remote(hello[start:end], end >= len(hello))
        has_started = True
        while True:
            await actor.put.remote(messages or await mailbox.take_all())
            messages = []

    async def collect() -> None:
        while True:
            for message in await actor.take.remote():
                if message is None:
                    return
                channel.send(address_to(Op.MESSAGE, number, message))

    async def give_notice() -> None:
        await mailbox.ended.wait()
        await asyncio.sleep(_CLEAN_UP_SECONDS if has_started else 0)

    chores = [asyncio.create_task(chore()) for chore in (collect, deliver, give_notice)]
    try:
        await asyncio.wait(chores, return_when=asyncio.FIRST_COMPLETED)
        errors = [error for chore in chores if chore.done() and (error := chore.exception())]
        channel.send(address_to(Op.END, number, _cause(errors[0]).encode() if errors else b"it ended"))
    finally:
        for chore in chores:
            chore.cancel()
        importlib.import_module("ray").kill(actor)


def _cause(error: BaseException) -> str:
    """Without the ids in Ray's message, which would make each death a notice of its own."""
    # The cause comes last, unless Ray adds that the actor never ran.
    lines = [line for line in str(error).splitlines() if line.strip() and not line.startswith(("\t", _NEVER_RAN))]
    return redact(f"Ray: {one_line(lines[-1] if lines else type(error).__name__, 200)}")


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
            asyncio.run_coroutine_threadsafe(serve_over(theirs), background_loop())
            self._channel = await Channel.over(ours)
            stack.callback(self._channel.close)
        else:
            child = await Child.start(main)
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
