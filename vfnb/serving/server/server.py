"""The env server: its socket, its workers, and the object that users hold."""

import asyncio
import atexit
import concurrent.futures
import contextlib
import functools
import itertools
import logging
import math
import pickle
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from pydantic import ValidationError

from vfnb.engine.runner import Plan, PreparedRun
from vfnb.models.connection import Pace
from vfnb.models.model import Model, check_keys, checked_model
from vfnb.records.config import RetryConfig, explain
from vfnb.records.errors import ConfigError
from vfnb.rollout.context import EnvSpec, RunContext
from vfnb.serving.server import worker as server_worker
from vfnb.serving.server.protocol import (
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
from vfnb.serving.server.worker import Catalogue, NotLoaded, Stock
from vfnb.serving.workers.runner import DEATHS_ALONE, Suspect, room_among
from vfnb.serving.workers.shipping import explain_unpicklable, pack_env
from vfnb.support.concurrency import HEARTBEAT_SECONDS, in_thread
from vfnb.support.pickling import dump
from vfnb.support.processes import Child, cores
from vfnb.support.text import count, one_line, printable
from vfnb.tasks.selection import AnyTask
from vfnb.tasks.task import TaskConfig
from vfnb.tasks.taskset import Taskset, whole_number

# At this size ZeroMQ hangs up, which costs the sender its other requests. Below it we can refuse just the one.
_HANG_UP_BYTES = 8 * MAX_REQUEST_BYTES
_MAX_ID_BYTES = 255
_GOODBYE_MILLISECONDS = 500

log = logging.getLogger("vfnb.serve")

_GROW_AT = 0.9
_GRACE_SECONDS = 5.0
_PAUSE_SECONDS = 1.0


class Front:
    """`wrap` turns a method, a request and its task into what a worker is sent."""

    def __init__(self, pool: "Pool", catalogue: Catalogue, wrap: Callable[[str, RunRequest, AnyTask], bytes]) -> None:
        self._pool, self._catalogue, self._wrap = pool, catalogue, wrap
        self._open: dict[bytes, dict[bytes, Ticket | asyncio.Task[None]]] = {}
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
        if not isinstance(payload := unpack(data), dict):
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
        work = self._wrap(method, request.model_copy(update={"task_data": {}}), task)
        ticket = Ticket(work, functools.partial(self._answer, client, request_id))
        self._open.setdefault(client, {})[request_id] = ticket
        self._pool.submit(ticket)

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
        if isinstance(held, Ticket):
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
        def callback(self, domain: str, key: bytes) -> bool:
            return key == public_key

    authenticator = AsyncioAuthenticator(context)
    authenticator.start()
    authenticator.configure_curve_callback("vfnb", OneKey())
    return authenticator


@dataclass(frozen=True)
class Size:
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


@dataclass(eq=False)
class Ticket(Suspect):
    """One request. `answer` takes a frame's kind and payload, and gets exactly one `reply`."""

    work: bytes
    answer: Callable[[bytes, bytes], None]
    number: int = field(default_factory=itertools.count().__next__)
    open_traces: set[str] = field(default_factory=set)
    is_cancelled: bool = False


@dataclass(eq=False)
class _Worker:
    child: Child
    tickets: dict[int, Ticket] = field(default_factory=dict)
    suspects: set[Ticket] = field(default_factory=set)

    def load(self, ticket: Ticket, limit: float) -> tuple[bool, int]:
        """Whether it is too full for the ticket, and how many it has."""
        return len(self.tickets) >= min(limit, room_among([ticket, *self.suspects])), len(self.tickets)

    def tell(self, *message: Any) -> None:
        self.child.channel.send(pickle.dumps(message))


class Pool:
    """It starts `least` workers, and adds one, up to `most`, whenever they are nine tenths full. It never shrinks."""

    def __init__(self, shipment: bytes, size: Size) -> None:
        self._shipment, self._least, self._most = shipment, size.least, size.most
        self._multiplex, self._concurrency = size.multiplex, size.concurrency
        self._is_failing = False
        self._workers: list[_Worker] = []
        self._keepers: list[asyncio.Task[None]] = []
        self._queue: dict[Ticket, None] = {}
        self._holder: dict[Ticket, _Worker] = {}

    @property
    def pids(self) -> list[int]:
        return [worker.child.pid for worker in self._workers]

    async def open(self) -> None:
        """Raises ConfigError if a worker cannot get ready."""
        starts = [asyncio.get_running_loop().create_future() for _ in range(self._least)]
        self._keepers += (asyncio.create_task(self._keep_one(start)) for start in starts)
        for error in await asyncio.gather(*starts):
            if error:
                raise ConfigError(error)

    async def aclose(self) -> None:
        children = [worker.child for worker in self._workers]
        for keeper in self._keepers:
            keeper.cancel()
        await asyncio.gather(*self._keepers, return_exceptions=True)
        self._refuse_queued(_stopping())
        await asyncio.gather(*(child.wait() for child in children))

    def submit(self, ticket: Ticket) -> None:
        self._queue[ticket] = None
        self._dispatch()
        size = len(self._keepers)
        room = size * min(self._multiplex, self._concurrency or self._multiplex)
        if size < self._most and len(self._queue) + len(self._holder) >= _GROW_AT * room:
            self._keepers.append(asyncio.create_task(self._keep_one(None)))

    def cancel(self, ticket: Ticket) -> None:
        if ticket in self._queue:
            del self._queue[ticket]
            ticket.answer(b"reply", refusal(CANCELLED))
        elif ticket in self._holder and not ticket.is_cancelled:
            ticket.is_cancelled = True
            self._holder[ticket].tell("cancel", ticket.number, None)

    def _dispatch(self) -> None:
        is_growing = len(self._workers) < len(self._keepers) and not self._is_failing
        # A burst waits for the workers that it has started, or the first would get it all.
        limit = min(self._concurrency or math.inf, self._multiplex if is_growing else math.inf)
        free, given = list(self._workers), []
        for ticket in itertools.takewhile(lambda _: free, self._queue):
            worker = min(free, key=lambda worker: worker.load(ticket, limit))
            if worker.load(ticket, limit)[0]:
                free.remove(worker)  # It gets nothing more until it has room for this one.
                continue
            given.append(ticket)
            worker.tickets[ticket.number], self._holder[ticket] = ticket, worker
            if ticket.deaths > 1:
                worker.suspects.add(ticket)
            worker.tell("run", ticket.number, ticket.work)
        for ticket in given:
            del self._queue[ticket]

    async def _keep_one(self, first_start: "asyncio.Future[str | None] | None") -> None:
        while True:
            worker, error = await self._start()
            if first_start and not first_start.done():
                first_start.set_result(error)
            elif error:
                log.warning("%s", error)
            self._is_failing = worker is None
            if worker:
                await self._attend(worker)
                continue
            self._dispatch() if self._workers else self._refuse_queued(refusal(str(error)))
            await asyncio.sleep(_PAUSE_SECONDS)

    async def _start(self) -> tuple[_Worker | None, str | None]:
        try:
            child = await Child.start(server_worker.main)
        except OSError as fault:
            return None, f"A worker could not start: {fault}"
        error = "its process ended"
        try:
            child.channel.send(self._shipment)
            with contextlib.suppress(EOFError):
                error = (await child.channel.receive()).decode()
        finally:
            if error:
                child.close()
        return (None, f"A worker could not start: {error}") if error else (_Worker(child), None)

    async def _attend(self, worker: _Worker) -> None:
        self._workers.append(worker)
        log.info("Worker %d is ready.", worker.child.pid)
        watches = [asyncio.create_task(self._relay(worker)), asyncio.create_task(worker.child.wait())]
        has_died = False
        try:
            self._dispatch()
            await asyncio.wait(watches, return_when=asyncio.FIRST_COMPLETED)
            has_died = True
            log.warning("Worker %d died, and is being replaced.", worker.child.pid)
        finally:
            for watch in watches:
                watch.cancel()
            self._workers.remove(worker)
            worker.child.close(0 if has_died else _GRACE_SECONDS)
            self._take_back(worker, has_died)

    async def _relay(self, worker: _Worker) -> None:
        with contextlib.suppress(EOFError):
            while True:
                number, trace, is_discard, payload = pickle.loads(await worker.child.channel.receive())
                ticket = worker.tickets[number]
                if trace is None:
                    del worker.tickets[number], self._holder[ticket]
                    worker.suspects.discard(ticket)
                    ticket.answer(b"reply", payload)
                    self._dispatch()
                else:
                    (ticket.open_traces.discard if is_discard else ticket.open_traces.add)(trace)
                    ticket.answer(b"delta", payload)

    def _take_back(self, worker: _Worker, has_died: bool) -> None:
        again: dict[Ticket, None] = {}
        for ticket in worker.tickets.values():
            del self._holder[ticket]
            ticket.lose_worker(len(worker.tickets))
            while ticket.open_traces:
                ticket.answer(b"delta", pack({"trace": ticket.open_traces.pop(), "discard": True}))
            if not has_died or ticket.is_cancelled:
                ticket.answer(b"reply", refusal(CANCELLED) if has_died else _stopping())
            elif ticket.is_guilty:
                why = f"This episode killed its worker {DEATHS_ALONE} times, alone on it."
                ticket.answer(b"reply", refusal(why, crashed=True))
            else:
                again[ticket] = None
        self._queue = again | self._queue
        if has_died:
            self._dispatch()

    def _refuse_queued(self, answer: bytes) -> None:
        queue, self._queue = self._queue, {}
        for ticket in queue:
            ticket.answer(b"reply", answer)


def _stopping() -> bytes:
    return refusal("The server is stopping.", is_stopping=True)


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
        self._shared = self._catalogue.shared
        self._pool = Pool(self._stock(env_spec, taskset, list(models), size.most), size)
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

    def _stock(self, env_spec: EnvSpec, taskset: Taskset, models: list[Model], workers: int) -> bytes:
        """Packed once, so that a later worker gets the Env as it was, whatever a cell has changed since."""
        samples, context = self._catalogue.samples, RunContext(env_spec.for_taskset(taskset))
        for task in samples:
            context.check_task(task)

        def share_of_cap(value: Any) -> tuple[int, float] | None:
            return (id(value), 60.0 / value.interval / workers) if isinstance(value, Pace) else None

        try:
            stock = Stock(context.env_spec, models, samples, self._shared)
            return dump(pack_env(stock, context, samples, models, share_of_cap))
        except Exception as error:
            orders = (
                PreparedRun(context, Plan(samples, [], 1), model, None, RetryConfig())
                for model in models or [Model("none")]
            )
            raise ConfigError(max((explain_unpicklable(order, error) for order in orders), key=len)) from None

    def _wrap(self, method: str, request: RunRequest, task: AnyTask) -> bytes:
        def place(value: Any) -> int | None:
            is_shared = isinstance(value, type | TaskConfig) and value in self._shared
            return self._shared.index(value) if is_shared else None

        return dump((method, request, task), place)

    def _run(self, address: str, keys: Keys | None, started: "concurrent.futures.Future[str]") -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._serve_until_stopped(address, keys, started))

    async def _serve_until_stopped(
        self, address: str, keys: Keys | None, started: "concurrent.futures.Future[str]"
    ) -> None:
        async with contextlib.AsyncExitStack() as stack:
            stopping = asyncio.create_task(self._stopping.wait())
            try:
                front = Front(self._pool, self._catalogue, self._wrap)
                bound = front.bind(stack, address, keys)
                stack.push_async_callback(self._pool.aclose)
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
        state = count(len(self._pool.pids), "worker") if self._thread.is_alive() else "stopped"
        return printable(f"<Server {self._name} at {self.address}: {state}>")
