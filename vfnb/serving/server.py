"""The env server: the object that users hold, its socket, and its requests as jobs of a worker pool."""

import asyncio
import atexit
import contextlib
import functools
import logging
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from pydantic import ValidationError

from vfnb.models.model import Model, check_keys, checked_model
from vfnb.records.config import explain
from vfnb.records.errors import ConfigError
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
    zmq_asyncio,
)
from vfnb.serving.server_worker import Catalogue, ServerWorker, digests_of
from vfnb.serving.shipping import Cargo, Shipment
from vfnb.support.processes import Child, cores
from vfnb.support.text import count, one_line, printable
from vfnb.tasks.taskset import Taskset, whole_number

# At this size ZeroMQ hangs up, which costs the sender its other requests. Below it we can refuse just the one.
_HANG_UP_BYTES = 8 * MAX_REQUEST_BYTES
_MAX_ID_BYTES = 255
_GOODBYE_MILLISECONDS = 500

Origin = tuple[bytes, bytes]
"""A client and its id for a request, so that no client can touch another's request."""

log = logging.getLogger("vfnb.serve")


class Server(contextlib.AbstractContextManager["Server"]):
    """An env server in the background, from `Env.serve`. It lasts until `stop`, or the end of a `with` block."""

    def __init__(
        self,
        env_spec: EnvSpec,
        taskset: Taskset,
        models: Sequence[Model],
        address: str,
        secret_var: str | None,
        workers: int | None,
        max_workers: int | None,
        multiplex: int,
        concurrency: int | None,
    ) -> None:
        least = 1 if workers is None else whole_number(workers, "workers", least=1)
        most = (workers or cores()) if max_workers is None else whole_number(max_workers, "max_workers", least=least)
        multiplex = whole_number(multiplex, "multiplex", least=1)
        limit = None if concurrency is None else whole_number(concurrency, "concurrency", least=1)
        check_installed()
        address, is_private = checked_address(address)
        keys = keys_for(address, secret_var)
        for model in models:
            check_keys(checked_model(model))
        if not (models or is_private):
            raise ConfigError("A server that other machines can reach must be told which endpoints they may use.")
        self._name = env_spec.name
        context = RunContext(env_spec.for_taskset(taskset))
        catalogue = Catalogue(taskset, context)
        for task in catalogue.samples:
            context.check_task(task)
        cargo = Cargo(context.env_spec, list(models), catalogue.samples, dict(enumerate(catalogue.shared)))
        shipment = Shipment(cargo, copies_weights=True)
        self._pool = WorkerPool(shipment, _start_worker, _log, most=most, multiplex=multiplex, concurrency=limit)
        self._pool.settings["digests"] = [digests_of(context.env_spec, task) for task in catalogue.samples]
        self.address = ""
        """Where it listens, with the port that was chosen if you asked for port 0."""
        self._loop = asyncio.new_event_loop()
        self._serving = self._loop.create_task(self._serve(Front(self._pool, catalogue), address, keys, least))
        # On a thread of its own, so that no cell and no other run keeps it from answering.
        self._thread = threading.Thread(target=self._run, name="vfnb-serve", daemon=True)
        self._thread.start()
        atexit.register(self.stop)
        try:
            while not (self.address or self._serving.done()):
                time.sleep(0.01)
            if self._serving.done():
                self._serving.result()
        except BaseException:
            self.stop()
            raise

    def stop(self) -> None:
        """Cancel the episodes in flight, tell their clients, end the workers and free the address."""
        atexit.unregister(self.stop)
        with contextlib.suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._serving.cancel)
        self._thread.join()

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(asyncio.wait([self._serving]))

    async def _serve(self, front: "Front", address: str, keys: Keys | None, workers: int) -> None:
        async with contextlib.AsyncExitStack() as stack:
            bound = front.bind(stack, address, keys)
            stack.push_async_callback(self._pool.aclose, waits_for_busy=True)
            self._pool.grow(workers)
            await self._pool.wait_for(workers)
            self._pool.recovers = True
            self.address = bound
            await front.listen()

    def __exit__(self, *_: object) -> None:
        self.stop()

    def __repr__(self) -> str:
        state = count(len(self._pool.workers), "worker") if self._thread.is_alive() else "stopped"
        return printable(f"<Server {self._name} at {self.address}: {state}>")


async def _start_worker() -> Child:
    child = await Child.start(ServerWorker.main, GRACE_SECONDS)
    log.info("Worker %d is starting.", child.process.pid)
    return child


def _log(text: str, is_warning: bool = True) -> None:
    log.warning("%s", text)


class Front:
    """The server's socket: it checks each request, finds its task, and submits it to the pool."""

    def __init__(self, pool: WorkerPool, catalogue: Catalogue) -> None:
        self._pool, self._catalogue = pool, catalogue
        self._open: dict[Origin, RequestJob] = {}

    def bind(self, stack: contextlib.AsyncExitStack, address: str, keys: Keys | None) -> str:
        context = stack.enter_context(zmq_asyncio.Context())
        self._socket = socket = new_socket(context, zmq.ROUTER, address)
        stack.callback(socket.close, _GOODBYE_MILLISECONDS)
        socket.router_mandatory, socket.maxmsgsize, socket.rcvhwm = 1, _HANG_UP_BYTES, 1000
        if keys:
            stack.callback(_admit_only(keys.client_public, context).stop)
            socket.curve_server, socket.curve_secretkey, socket.zap_domain = True, keys.server_secret, b"vfnb"
        try:
            socket.bind(address)
        except zmq.ZMQError as error:
            raise ConfigError(f"Cannot listen at {address}: {zmq.strerror(error.errno)}. Choose another.") from None
        return str(socket.last_endpoint.decode())

    async def listen(self) -> None:
        async with asyncio.TaskGroup() as requests:
            while True:
                client, request_id, *rest = await self._socket.recv_multipart()
                # A refusal under the id of a request in flight would end that one.
                if len(request_id) <= _MAX_ID_BYTES and (client, request_id) not in self._open:
                    requests.create_task(self._take((client, request_id), rest))
                # So that this request is open before the next is read. With frames waiting, receiving never yields.
                await asyncio.sleep(0)

    async def _take(self, origin: Origin, rest: list[bytes]) -> None:
        answer = functools.partial(self._answer, origin)
        try:
            method, payload = _read(rest)
            if method == "health":
                answer(b"reply", reply())
            elif method == "cancel":
                if job := self._open.get((origin[0], payload["request_id"].encode())):
                    self._pool.cancel(job)
                answer(b"reply", reply(cancelled=job is not None))
            else:
                job = self._open[origin] = RequestJob(detail=(method, []), body=b"", pool=self._pool, answer=answer)
                job.body = await self._catalogue.pack(RunRequest.model_validate(payload))
                if job.is_cancelled:  # While the tasks were being loaded.
                    raise ConfigError(CANCELLED)
                self._pool.submit(job)
        except ValidationError as error:
            answer(b"reply", refusal(f"The request is malformed: {explain(error)[:500]}"))
        except Exception as error:
            answer(b"reply", refusal(error))

    def _answer(self, origin: Origin, kind: bytes, payload: bytes) -> None:
        if kind == b"reply":
            self._open.pop(origin, None)
        try:
            self._socket.send_multipart([*origin, kind, payload], zmq.NOBLOCK).result()
        except zmq.ZMQError:
            # The client has gone, and its episodes would cost money that nobody sees.
            for (client, _), job in self._open.items():
                if client == origin[0] and not job.is_cancelled:
                    asyncio.get_running_loop().call_soon(self._pool.cancel, job)


def _read(frames: list[bytes]) -> tuple[str, dict[str, Any]]:
    if len(frames) != 2:
        raise ConfigError(f"A request has 3 frames (id, method, payload), not {len(frames) + 1}.")
    method, data = frames[0][:100].decode(errors="replace"), frames[1]
    if method not in ("health", "cancel", "run", "describe"):
        raise ConfigError(f"unknown method {one_line(method)!r}")
    if len(data) > MAX_REQUEST_BYTES:
        raise ConfigError(f"The request has {len(data):,} bytes, and the limit is {MAX_REQUEST_BYTES:,}.")
    payload = unpack(data)
    if not isinstance(payload, dict):
        raise ConfigError("A request's payload must be a map.")
    if method == "cancel" and not isinstance(payload.get("request_id"), str):
        raise ConfigError("cancel needs a request_id.")
    return method, payload


def _admit_only(public_key: bytes, context: Any) -> Any:
    """CURVE by itself lets in anyone who knows the server's public key."""
    from zmq.auth.asyncio import AsyncioAuthenticator

    authenticator = AsyncioAuthenticator(context)
    authenticator.start()
    authenticator.certs["vfnb"] = {public_key: True}
    return authenticator


@dataclass(eq=False, kw_only=True)
class RequestJob(Job):
    """A client's request. `answer` takes a frame's kind and payload, and gets exactly one `reply`."""

    pool: WorkerPool
    answer: Callable[[bytes, bytes], None]
    traces: set[str] = field(default_factory=set)

    def update(self, message: Message) -> None:
        if message.kind == "journal":
            self.answer(b"journal", message.body)
            self.detail[1].append(message.body)  # For the next worker, should this one die.
        else:
            self.traces.add(message.detail)
            self.answer(b"delta", message.body)

    def restart(self) -> None:
        while self.traces:
            self.answer(b"delta", pack({"trace": self.traces.pop(), "discard": True}))

    def end(self, message: Message) -> None:
        if message.kind != "ended":
            self.restart()
        self.answer(b"reply", message.body or self._refusal(message.detail))

    def _refusal(self, failure: str | None) -> bytes:
        if failure:
            return refusal(f"This episode failed: {failure}.", crashed=True)
        if self.pool.is_closing:
            return refusal("The server is stopping.", is_stopping=True)
        return refusal(CANCELLED if self.is_cancelled else f"A worker could not start: {self.pool.fault}")
