"""The env server: the object that users hold, its socket, and its growing pool of workers."""

import asyncio
import atexit
import concurrent.futures
import contextlib
import functools
import logging
import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from pydantic import ValidationError

from vfnb.models.model import Model, check_keys, checked_model
from vfnb.records.config import explain
from vfnb.records.errors import ConfigError, VfnbError
from vfnb.rollout.context import EnvSpec, RunContext
from vfnb.serving.pool import GRACE_SECONDS, Job, Message, WorkerPool
from vfnb.serving.protocol import (
    CANCELLED,
    MAX_REQUEST_BYTES,
    Keys,
    RunRequest,
    check_installed,
    checked_address,
    keys_for,
    new_socket,
    pack,
    refusal,
    reply,
    unpack,
    zmq,
)
from vfnb.serving.server_worker import Cargo, Catalogue, NotLoaded, ServerWorker
from vfnb.serving.shipping import Shipment, naming_unpicklable
from vfnb.support.concurrency import HEARTBEAT_SECONDS, in_thread
from vfnb.support.pickling import dump
from vfnb.support.processes import Child, cores
from vfnb.support.text import count, one_line, printable
from vfnb.tasks.task import TaskConfig
from vfnb.tasks.taskset import Taskset, whole_number

# At this size ZeroMQ hangs up, which costs the sender its other requests. Below it we can refuse just the one.
_HANG_UP_BYTES = 8 * MAX_REQUEST_BYTES
_MAX_ID_BYTES = 255
_GOODBYE_MILLISECONDS = 500
_GROW_AT = 0.9

log = logging.getLogger("vfnb.serve")


@dataclass(frozen=True)
class Size:
    """How many workers a server has at least and at most, and how many episodes each has."""

    least: int
    most: int
    multiplex: int
    concurrency: int | None

    @classmethod
    def of(cls, workers: int | None, max_workers: int | None, multiplex: int, concurrency: int | None) -> "Size":
        least = 1 if workers is None else whole_number(workers, "workers", least=1)
        most = (workers or cores()) if max_workers is None else whole_number(max_workers, "max_workers", least=least)
        concurrency = None if concurrency is None else whole_number(concurrency, "concurrency", least=1)
        return cls(least, most, whole_number(multiplex, "multiplex", least=1), concurrency)


class Server:
    """An env server in the background, from `Env.serve`. It lasts until `stop`, or the end of a `with` block."""

    address: str
    """Where it listens, with the port that was chosen if you asked for port 0."""

    def __init__(
        self,
        env_spec: EnvSpec,
        taskset: Taskset,
        models: Sequence[Model],
        address: str,
        secret_var: str | None,
        size: Size,
    ) -> None:
        check_installed()
        address, is_private = checked_address(address)
        keys = keys_for(address, secret_var)
        for model in models:
            check_keys(checked_model(model))
        if not (models or is_private):
            raise ConfigError("A server that other machines can reach must be told which endpoints they may use.")
        self._name, self._catalogue = env_spec.name, Catalogue(taskset)
        self._pool = ElasticPool(self._ship(env_spec.for_taskset(taskset), list(models)), size)
        self._loop, self._stopping = asyncio.new_event_loop(), asyncio.Event()
        started: concurrent.futures.Future[str] = concurrent.futures.Future()
        # On a thread of its own, so that no cell and no other run keeps it from answering.
        self._thread = threading.Thread(target=self._run, args=(address, keys, started), name="vfnb-serve", daemon=True)
        self._thread.start()
        atexit.register(self.stop)
        try:
            while not concurrent.futures.wait([started], HEARTBEAT_SECONDS).done:
                pass
            self.address = started.result()
        except BaseException:
            self.stop()
            raise

    def stop(self) -> None:
        """Cancel the episodes in flight, tell their clients, end the workers and free the address."""
        atexit.unregister(self.stop)
        with contextlib.suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._stopping.set)
        self._thread.join()

    def _ship(self, env_spec: EnvSpec, models: list[Model]) -> Shipment:
        samples, context = self._catalogue.samples, RunContext(env_spec)
        for task in samples:
            context.check_task(task)
        with naming_unpicklable(env_spec, models, samples):
            cargo = Cargo(env_spec, models, samples, self._catalogue.shared)
            return Shipment(cargo, env_spec, models, samples, copies_weights=True)

    def _run(self, address: str, keys: Keys | None, started: "concurrent.futures.Future[str]") -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._serve_until_stopped(address, keys, started))

    async def _serve_until_stopped(
        self, address: str, keys: Keys | None, started: "concurrent.futures.Future[str]"
    ) -> None:
        async with contextlib.AsyncExitStack() as stack:
            stopping = asyncio.create_task(self._stopping.wait())
            try:
                front = Front(self._pool, self._catalogue)
                bound = front.bind(stack, address, keys)
                stack.push_async_callback(self._pool.aclose, GRACE_SECONDS, waits_for_busy=True)
                opening = asyncio.create_task(self._pool.open())
                await asyncio.wait([opening, stopping], return_when=asyncio.FIRST_COMPLETED)
                if stopping.done():
                    return
                opening.result()
            except Exception as error:
                started.set_exception(error)
                return
            stack.callback(asyncio.create_task(front.listen()).cancel)
            started.set_result(bound)
            await stopping

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def __repr__(self) -> str:
        state = count(len(self._pool.workers), "worker") if self._thread.is_alive() else "stopped"
        return printable(f"<Server {self._name} at {self.address}: {state}>")


class Front:
    """The server's socket: it checks each request, finds its task, and submits it to the pool."""

    def __init__(self, pool: "ElasticPool", catalogue: Catalogue) -> None:
        self._pool, self._catalogue = pool, catalogue
        self._open: dict[bytes, dict[bytes, RequestJob | asyncio.Task[None]]] = {}
        """By client and request id, so that no client can touch another's request."""
        self._loading: asyncio.Future[None] | None = None

    def bind(self, stack: contextlib.AsyncExitStack, address: str, keys: Keys | None) -> str:
        """Returns the address, with the port that was chosen."""
        context = zmq.asyncio.Context()
        stack.callback(context.term)
        if keys:
            stack.callback(_admit_only(keys.client_public, context).stop)
        self._socket = socket = new_socket(context, zmq.ROUTER, address)
        stack.callback(socket.close, _GOODBYE_MILLISECONDS)
        socket.router_mandatory, socket.maxmsgsize, socket.rcvhwm = 1, _HANG_UP_BYTES, 1000
        if keys:
            socket.curve_server, socket.curve_secretkey, socket.zap_domain = True, keys.server_secret, b"vfnb"
        try:
            socket.bind(address)
        except zmq.ZMQError as error:
            raise ConfigError(f"Cannot listen at {address}: {zmq.strerror(error.errno)}. Choose another.") from None
        return str(socket.last_endpoint.decode())

    async def listen(self) -> None:
        while True:
            client, request_id, *rest = await self._socket.recv_multipart()
            # A refusal under the id of a request in flight would end that one.
            if len(request_id) <= _MAX_ID_BYTES and request_id not in self._open.get(client, ()):
                try:
                    self._take(client, request_id, rest)
                except Exception as error:
                    self._refuse(client, request_id, error)
            # With frames waiting, receiving never lets the loop turn.
            await asyncio.sleep(0)

    def _take(self, client: bytes, request_id: bytes, rest: list[bytes]) -> None:
        if len(rest) != 2:
            raise ConfigError(f"A request has 3 frames (id, method, payload), not {len(rest) + 1}.")
        method, data = rest[0][:100].decode(errors="replace"), rest[1]
        if len(data) > MAX_REQUEST_BYTES:
            raise ConfigError(f"The request has {len(data):,} bytes, and the limit is {MAX_REQUEST_BYTES:,}.")
        payload = unpack(data)
        if not isinstance(payload, dict):
            raise ConfigError("A request's payload must be a map.")
        if method == "health":
            self._answer(client, request_id, b"reply", reply())
        elif method == "cancel":
            if not isinstance(target := payload.get("request_id"), str):
                raise ConfigError("cancel needs a request_id.")
            self._answer(client, request_id, b"reply", reply(cancelled=self._cancel(client, target.encode())))
        elif method in ("run", "describe"):
            self._submit(client, request_id, method, RunRequest.model_validate(payload))
        else:
            raise ConfigError(f"unknown method {one_line(method)!r}")

    def _submit(self, client: bytes, request_id: bytes, method: str, request: RunRequest) -> None:
        try:
            task = self._catalogue.find(request.task_data, is_exact=request.vfnb is None or request.vfnb.is_exact)
        except NotLoaded:
            waiting = asyncio.create_task(self._submit_once_loaded(client, request_id, method, request))
            self._open.setdefault(client, {})[request_id] = waiting
            return
        body = dump((request.model_copy(update={"task_data": {}}), task), self._place_among_shared)
        job = RequestJob(
            detail=method, body=body, pool=self._pool, answer=functools.partial(self._answer, client, request_id)
        )
        self._open.setdefault(client, {})[request_id] = job
        self._pool.submit(job)

    def _place_among_shared(self, value: Any) -> int | None:
        shared = self._catalogue.shared
        return shared.index(value) if isinstance(value, type | TaskConfig) and value in shared else None

    async def _submit_once_loaded(self, client: bytes, request_id: bytes, method: str, request: RunRequest) -> None:
        if self._loading is None or self._loading.done():
            self._loading = in_thread(self._catalogue.load)
        try:
            await asyncio.shield(self._loading)
            self._submit(client, request_id, method, request)
        except Exception as error:
            self._refuse(client, request_id, error)

    def _cancel(self, client: bytes, request_id: bytes) -> bool:
        held = self._open.get(client, {}).get(request_id)
        if isinstance(held, RequestJob):
            self._pool.cancel(held)
        elif held:
            held.cancel()
            self._answer(client, request_id, b"reply", refusal(CANCELLED))
        return held is not None

    def _refuse(self, client: bytes, request_id: bytes, error: Exception) -> None:
        if isinstance(error, ValidationError):
            error = ConfigError(f"The request is malformed: {explain(error)[:500]}")
        self._answer(client, request_id, b"reply", refusal(error))

    def _answer(self, client: bytes, request_id: bytes, kind: bytes, payload: bytes) -> None:
        held = self._open.get(client, {})
        if kind == b"reply" and request_id in held:
            del held[request_id]
            if not held:
                del self._open[client]
        try:
            self._socket.send_multipart([client, request_id, kind, payload], zmq.NOBLOCK).result()
        except zmq.ZMQError:
            # The client has gone, and its episodes would cost money that nobody sees.
            for other in held:
                asyncio.get_running_loop().call_soon(self._cancel, client, other)


def _admit_only(public_key: bytes, context: Any) -> Any:
    """CURVE by itself lets in anyone who knows the server's public key."""
    from zmq.auth.asyncio import AsyncioAuthenticator

    class OneKey:
        """The check of a client's key."""

        def callback(self, domain: str, key: bytes) -> bool:
            return key == public_key

    authenticator = AsyncioAuthenticator(context)
    authenticator.start()
    authenticator.configure_curve_callback("vfnb", OneKey())
    return authenticator


@dataclass(eq=False, kw_only=True)
class RequestJob(Job):
    """A client's request. `answer` takes a frame's kind and payload, and gets exactly one `reply`."""

    pool: WorkerPool
    answer: Callable[[bytes, bytes], None]
    open_traces: set[str] = field(default_factory=set)

    def update(self, message: Message) -> None:
        trace, is_discarded = message.detail
        if is_discarded:
            self.open_traces.discard(trace)
        else:
            self.open_traces.add(trace)
        self.answer(b"delta", message.body)

    def end(self, message: Message) -> None:
        self.answer(b"reply", message.body)

    def restart(self) -> None:
        while self.open_traces:
            self.answer(b"delta", pack({"trace": self.open_traces.pop(), "discard": True}))

    def fail(self, why: str) -> None:
        self._refuse(f"This episode failed: {why}.", crashed=True)

    def drop(self) -> None:
        if self.pool.is_closing:
            self._refuse("The server is stopping.", is_stopping=True)
        else:
            self._refuse(CANCELLED if self.is_cancelled else f"A worker could not start: {self.pool.fault}")

    def _refuse(self, why: str, **fields: bool) -> None:
        self.restart()
        self.answer(b"reply", refusal(why, **fields))


class ElasticPool(WorkerPool):
    """A server's pool. It adds a worker, up to a limit, whenever they are nine tenths full, and never shrinks."""

    recovers = True

    def __init__(self, shipment: Shipment, limits: Size) -> None:
        super().__init__(shipment, self._start_worker, lambda text, is_warning=True: log.warning("%s", text))
        self._limits, self._is_open = limits, False

    async def open(self) -> None:
        """Raises ConfigError if a worker cannot get ready."""
        self.grow(self._limits.least)
        try:
            await self.wait_for(self.size, None)
        except VfnbError as error:
            raise ConfigError(f"A worker could not start: {error}") from None
        self._is_open = True

    def submit(self, job: Job) -> None:
        super().submit(job)
        limits, jobs = self._limits, len(self.queue) + sum(len(worker.jobs) for worker in self.workers)
        room = self.size * min(limits.multiplex, limits.concurrency or math.inf)
        if self.size < limits.most and jobs >= _GROW_AT * room:
            self.grow(1)

    def jobs_per_worker(self) -> float:
        is_growing = len(self.workers) < self.size and not self.fault
        # A burst waits for the workers that it has started, or the first would get it all.
        return min(self._limits.concurrency or math.inf, self._limits.multiplex if is_growing else math.inf)

    def on_fault(self, error: Exception) -> None:
        if self._is_open:
            log.warning("A worker could not start: %s", error)
        super().on_fault(error)

    async def _start_worker(self) -> Child:
        child = await Child.start(ServerWorker.main, GRACE_SECONDS)
        log.info("Worker %d is starting.", child.process.pid)
        return child
