"""The env server that users hold."""

import asyncio
import atexit
import concurrent.futures
import contextlib
import threading
from collections.abc import Sequence
from typing import Any, Self

from vfnb.agents.cast import RunContext
from vfnb.agents.recipe import EnvSpec
from vfnb.engine.crew import Order
from vfnb.engine.plan import Plan
from vfnb.models.model import Model, check_keys, checked_model
from vfnb.models.throttle import Pace
from vfnb.records.config import RetryConfig
from vfnb.records.errors import ConfigError
from vfnb.serving.catalogue import Catalogue
from vfnb.serving.front import Front
from vfnb.serving.pool import Pool, Size
from vfnb.serving.protocol import Keys, RunRequest, check_installed, checked_address, keys_for
from vfnb.serving.server_worker import Stock
from vfnb.serving.shipping import explain_unpicklable, pack_env
from vfnb.support.loops import HEARTBEAT_SECONDS
from vfnb.support.pickling import dump
from vfnb.support.text import count, printable
from vfnb.tasks.selection import AnyTask
from vfnb.tasks.task import TaskConfig
from vfnb.tasks.taskset import Taskset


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
        samples, context = self._catalogue.samples, RunContext(env_spec, env_spec.setups(taskset))
        for task in samples:
            context.check_task(task)

        def share_of_cap(value: Any) -> tuple[int, float] | None:
            return (id(value), 60.0 / value._interval / workers) if isinstance(value, Pace) else None

        try:
            stock = Stock(env_spec, context.setups.added, models, samples, self._shared)
            return dump(pack_env(stock, context, samples, models, share_of_cap))
        except Exception as error:
            orders = (
                Order(context, Plan(samples, [], 1), model, None, RetryConfig()) for model in models or [Model("none")]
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
