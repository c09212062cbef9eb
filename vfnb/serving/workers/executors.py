"""The executors that users hold: worker processes and Ray."""

import asyncio
import contextlib
import signal
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from vfnb.engine.runner import EpisodeRunner, Executor, PreparedRun
from vfnb.records.errors import ConfigError
from vfnb.serving.workers.ray import RayLauncher
from vfnb.serving.workers.runner import Link, WorkerLauncher, WorkerRunner
from vfnb.serving.workers.worker import work
from vfnb.support.process_worker import kill_with_children
from vfnb.support.processes import Child, cores
from vfnb.tasks.taskset import whole_number

_CLEAN_UP_SECONDS = 5.0


@dataclass(frozen=True)
class Processes(Executor):
    """Makes a run's episodes in worker processes on this machine: by default, one for each core.

    It pays when rewards or tools keep a core busy. Each worker gets its own copy of the Env and of all that its
    functions use, so what they change stays there. `concurrency` and rate limits hold for the whole run.

    >>> run = await env.run(model, executor=vf.Processes(4))
    """

    workers: int | None = None

    def __post_init__(self) -> None:
        _check_workers(self.workers)

    def _runner(self, order: PreparedRun) -> EpisodeRunner:
        return WorkerRunner(order, _ThisMachine(self.workers or cores()))


@dataclass(frozen=True)
class Ray(Executor):
    """Makes a run's episodes in Ray actors, which Ray places. Otherwise as `vf.Processes`. Needs the `ray` extra.

    >>> run = await env.run(model, executor=vf.Ray("10.0.0.1:6379", workers=32), concurrency=1024)

    Args:
        address: An existing cluster's. By default, the one that you have joined with `ray.init`, else the one in
            RAY_ADDRESS, else a private one on this machine that lasts for the run.
        workers: By default, one for each of the cluster's CPUs.
        options: Ray's actor options for each worker, such as `{"num_cpus": 4}`.
    """

    address: str | None = None
    workers: int | None = field(default=None, kw_only=True)
    options: Mapping[str, Any] | None = field(default=None, kw_only=True, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.address, str | None):
            raise ConfigError(f'address must be text such as "10.0.0.1:6379", not {self.address!r}. Is it workers=?')
        _check_workers(self.workers)

    def _runner(self, order: PreparedRun) -> EpisodeRunner:
        return WorkerRunner(order, RayLauncher(self.address, self.workers, self.options or {}))


def _check_workers(workers: int | None) -> None:
    if workers is not None:
        whole_number(workers, "workers", least=1)


class _ThisMachine(WorkerLauncher):
    def __init__(self, workers: int) -> None:
        self._workers = workers

    async def open(self, stack: contextlib.AsyncExitStack, most: int) -> int:
        return min(self._workers, most)

    async def start(self) -> Link:
        return _ProcessLink(await Child.start(work))


class _ProcessLink:
    def __init__(self, child: Child) -> None:
        self._child = child
        self.send, self.drain = child.channel.send, child.channel.drain
        self._exit = asyncio.create_task(self._watch())

    async def _watch(self) -> int:
        status = await self._child.wait()
        # What it forked would hold its channel open.
        kill_with_children(self._child.pid)
        return status

    async def receive(self) -> bytes:
        try:
            return await self._child.channel.receive()
        except EOFError:
            await asyncio.wait([self._exit], timeout=1)
            kill_with_children(self._child.pid)
            status = await self._exit
            raise EOFError(f"exit status {status}" if status >= 0 else signal.Signals(-status).name) from None

    def close(self) -> None:
        self._exit.cancel()
        self._child.close(_CLEAN_UP_SECONDS)
