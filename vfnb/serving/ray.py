"""Workers as Ray actors, and the bridge that gives a pool an ordinary channel to each.

The bridge listens on a socket file. For each connection it starts an actor, and carries messages between the two.
"""

import asyncio
import contextlib
import functools
import importlib.util
import math
import os
import pickle
import secrets
import sys
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import cloudpickle

from vfnb.records.errors import ConfigError, VfnbError, describe
from vfnb.serving.pool import GRACE_SECONDS, Launch, Message
from vfnb.support.concurrency import is_being_cancelled
from vfnb.support.importing import require
from vfnb.support.keys import redact
from vfnb.support.processes import BUFFER_BYTES, Channel, Child
from vfnb.support.text import one_line

WorkerMain = Callable[[Channel], Awaitable[None]]
Mailbox = asyncio.Queue[bytes | None]
"""Messages on their way. None is the end."""

_SHUT_DOWN_SECONDS = 20.0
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


class RayLauncher:
    """Starts a run's workers as actors that run `main`.

    Ray sets signal handlers and hooks in its driver, so the bridge is a process of its own, unless the user has
    already made this process a driver.
    """

    def __init__(self, main: WorkerMain, address: str | None, workers: int | None, options: Mapping[str, Any]) -> None:
        if importlib.util.find_spec("ray") is None:
            require("ray", extra="ray", purpose="vf.Ray")
        self._is_joined = address is None and "ray" in sys.modules and sys.modules["ray"].is_initialized()
        address = address or os.environ.get("RAY_ADDRESS") or None
        try:
            self._request = cloudpickle.dumps((main, address, workers, dict(options)))
        except Exception as error:
            raise ConfigError(f"options must be a dict of Ray's actor options: {describe(error)}") from None

    async def open(self, stack: contextlib.AsyncExitStack) -> tuple[int, Launch]:
        """Start the bridge, for as long as `stack` lasts. Returns how many workers to start, and what starts one."""
        if self._is_joined:
            return await stack.enter_async_context(_bridge(self._request, is_joined=True))
        control = await Child.start(_run_bridge, _SHUT_DOWN_SECONDS)
        stack.push_async_callback(_shut_down, control)
        control.send(self._request)
        try:
            answer: tuple[int, Launch] | ConfigError = pickle.loads(await control.receive())
        except EOFError:
            raise VfnbError("Ray ended its process as it started. What it printed gives the cause.") from None
        if isinstance(answer, ConfigError):
            raise answer
        return answer


async def _start_worker(path: str) -> Channel:
    try:
        return Channel(*await asyncio.open_unix_connection(path, limit=BUFFER_BYTES))
    except OSError:
        raise VfnbError("The connection to Ray is lost. A resume makes the episodes that are not yet saved.") from None


async def _shut_down(child: Child) -> None:
    child.close()
    # A script that ended now would kill the bridge before it had cleared its folder away.
    if not is_being_cancelled():
        await asyncio.shield(child.ended)


async def _run_bridge(control: Channel) -> None:
    """The program of the bridge's process, which lasts until the launcher closes `control`."""
    try:
        async with _bridge(await control.receive(), is_joined=False) as answer:
            control.send(pickle.dumps(answer))
            with contextlib.suppress(EOFError):
                await control.receive()
    except ConfigError as error:
        control.send(pickle.dumps(error))


@contextlib.asynccontextmanager
async def _bridge(request: bytes, *, is_joined: bool) -> AsyncIterator[tuple[int, Launch]]:
    main, address, workers, options = pickle.loads(request)
    parent = None if len(tempfile.gettempdir()) < _LONGEST_FOLDER else "/tmp"
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="vfnb", dir=parent, ignore_cleanup_errors=True))
        problem = f"Could not join the Ray cluster at {address}" if address else "Could not start Ray"
        try:
            home = None if is_joined else stack.enter_context(_cluster(address, workers, options, folder))
            problem, ray = "Ray refuses the options", importlib.import_module("ray")
            options = {"num_cpus": 1, **options, "max_restarts": 0, "max_task_retries": 0, "lifetime": None}
            start_actor = functools.partial(ray.remote(EpisodeWorker).options(**options).remote, main, home)
        except Exception as error:
            raise ConfigError(redact(f"{problem}: {describe(error)}")) from None
        relays: list[asyncio.Task[None]] = []

        def connected(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            relays.append(asyncio.create_task(_relay(start_actor, Channel(reader, writer))))

        path = os.path.join(folder, "bridge")
        size = workers or max(1, int(ray.cluster_resources().get("CPU", 1) / (options["num_cpus"] or 1)))
        server = await asyncio.start_unix_server(connected, path, limit=BUFFER_BYTES, backlog=size + 100)
        with contextlib.closing(server):
            yield size, functools.partial(_start_worker, path)
        # A stop does not get here, and so waits for no busy worker. Its relay ends it after the grace.
        await asyncio.gather(*relays, return_exceptions=True)


@contextlib.contextmanager
def _cluster(address: str | None, workers: int | None, options: dict[str, Any], folder: str) -> Iterator[str | None]:
    """Join a cluster, or start a private one in `folder`. Gives the home that workers must then go back to."""
    settings: dict[str, Any] = {"address": address, "logging_level": "ERROR"}
    home = None
    # Under `uv run`, Ray would upload the working folder, runs and all, and start the workers in a copy of it.
    os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
    if address in (None, "local"):
        home, token = str(Path.home()), Path(folder, "token")
        token.write_text(secrets.token_hex(32), "ascii")
        os.environ["RAY_AUTH_TOKEN_PATH"] = str(token)
        # Without this file Ray asks the clouds' metadata addresses where it is, even with its statistics off.
        Path(folder, "ray_bootstrap_config.yaml").write_text("{}\n", "ascii")
        os.environ.update(_PRIVATE_CLUSTER, HOME=folder, PYTHONPATH=os.pathsep.join(map(os.path.abspath, sys.path)))
        # With a TPU in the machine, counting it would ask Google's metadata address.
        settings |= {"address": "local", "include_dashboard": False, "_temp_dir": folder, "resources": {"TPU": 0}}
        if workers:
            settings["num_cpus"] = max(1, math.ceil(workers * options.get("num_cpus", 1)))
    ray = importlib.import_module("ray")
    try:
        ray.init(**settings)
        yield home
    finally:
        ray.shutdown()


async def _relay(start_actor: Callable[[], Any], channel: Channel) -> None:
    """Carry one worker's messages, in batches, until the actor ends or the pool closes the channel."""
    mailbox: Mailbox = asyncio.Queue()
    has_started = False

    async def read() -> None:
        with contextlib.suppress(EOFError):
            while True:
                mailbox.put_nowait(await channel.receive())
        mailbox.put_nowait(None)
        await asyncio.sleep(GRACE_SECONDS if has_started else 0)

    async def deliver() -> None:
        """One call at a time, since an async actor may take calls out of order."""
        nonlocal has_started
        hello = await mailbox.get() or b""
        for start in range(0, len(hello), _INLINE_BYTES):
            end = start + _INLINE_BYTES
            await actor.greet.remote(hello[start:end], end >= len(hello))
        has_started = True
        while True:
            await actor.put.remote(await _take_all(mailbox))

    async def collect() -> None:
        while True:
            for message in await actor.take.remote():
                if message is None:
                    return
                channel.send(message)

    with contextlib.closing(channel):
        actor = start_actor()
        tasks = [asyncio.create_task(work()) for work in (collect, deliver, read)]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            errors = [error for task in tasks if task.done() and (error := task.exception())]
            channel.send(pickle.dumps(Message("died", 0, _cause(errors[0]) if errors else "it ended")))
            await channel.drain()
        finally:
            for task in tasks:
                task.cancel()
            importlib.import_module("ray").kill(actor)


def _cause(error: BaseException) -> str:
    """Why an actor died, without the ids in Ray's message, which would make each death a notice of its own."""
    # The cause comes last, unless Ray adds that the actor never ran.
    lines = [line for line in str(error).splitlines() if line.strip() and not line.startswith(("\t", _NEVER_RAN))]
    return redact(f"Ray: {one_line(lines[-1] if lines else type(error).__name__, 200)}")


async def _take_all(mailbox: Mailbox) -> list[bytes | None]:
    first = await mailbox.get()
    return [first, *(mailbox.get_nowait() for _ in range(mailbox.qsize()))]


class EpisodeWorker(Channel):
    """The Ray actor that runs one worker, and is that worker's channel. The relay calls `greet`, `put` and `take`."""

    def __init__(self, main: WorkerMain, home: str | None) -> None:
        if home is not None:
            os.environ["HOME"] = home
        self._main, self._hello = main, bytearray()
        self._inbox: Mailbox = asyncio.Queue()
        self._outbox: Mailbox = asyncio.Queue()
        # Each is set once its batch has arrived: what is in the outbox now, and what was taken last.
        self._next_batch, self._last_batch = asyncio.Event(), asyncio.Event()

    async def greet(self, part: bytes, is_last: bool) -> None:
        """The first message comes in small parts, since the keys are in it."""
        self._hello += part
        if is_last:
            self._inbox.put_nowait(bytes(self._hello))
            self._life = asyncio.ensure_future(self._main(self))
            self._life.add_done_callback(lambda _: self._outbox.put_nowait(None))

    async def put(self, messages: list[bytes | None]) -> None:
        for message in messages:
            self._inbox.put_nowait(message)

    async def take(self) -> list[bytes | None]:
        """The call itself says that the last batch has arrived."""
        self._last_batch.set()
        messages = await _take_all(self._outbox)
        self._last_batch, self._next_batch = self._next_batch, asyncio.Event()
        return messages

    def send(self, message: bytes) -> None:
        self._outbox.put_nowait(message)

    async def drain(self) -> None:
        await self._next_batch.wait()

    async def receive(self) -> bytes:
        if (message := await self._inbox.get()) is None:
            raise EOFError
        return message
