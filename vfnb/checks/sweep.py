"""Goes over an Env's tasks, many at once, and winds down promptly on an interrupt."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

from vfnb.engine.studio import UnsavedRun
from vfnb.records.errors import ConfigError
from vfnb.support.loops import HEARTBEAT_SECONDS
from vfnb.support.threads import in_thread
from vfnb.tasks.selection import AnyTask
from vfnb.tasks.taskset import Taskset

T = TypeVar("T")

_CANCEL_SECONDS = 0.4


async def load_tasks(taskset: Taskset, n: int | None, unsaved: UnsavedRun) -> list[AnyTask]:
    """The first `n` tasks, each known to supply what its signals and hooks ask for."""
    if n is None and not taskset.bounded:
        raise ConfigError("The taskset is infinite. Say how many tasks to check, with n=.")
    tasks: list[AnyTask] = []
    abandoned = threading.Event()

    def load() -> None:
        for task in taskset if n is None else taskset.take(n):
            if abandoned.is_set():
                return
            unsaved.task_setup(task)
            tasks.append(task)

    try:
        await _watch([in_thread(load)], lambda: None)
    finally:
        abandoned.set()
    if not tasks:
        raise ConfigError("There are no tasks to check: the taskset, or this selection of it, is empty.")
    return tasks


async def sweep(
    items: Iterable[T], work: Callable[[T], Awaitable[None]], concurrency: int, tick: Callable[[], None]
) -> None:
    """Do the work for each item. The first exception stops the rest, and is raised."""
    queued = list(items)
    waiting = iter(queued)

    async def worker() -> None:
        for item in waiting:
            await work(item)
            # Work that never waits would otherwise keep an interrupt and the display out.
            await asyncio.sleep(0)

    await _watch([asyncio.create_task(worker()) for _ in range(min(concurrency, len(queued)))], tick)


async def _watch(workers: Iterable["asyncio.Future[None]"], tick: Callable[[], None]) -> None:
    pending = set(workers)
    try:
        while pending:
            done, pending = await asyncio.wait(pending, timeout=HEARTBEAT_SECONDS, return_when=asyncio.FIRST_EXCEPTION)
            if errors := [error for worker in done if (error := worker.exception())]:
                raise errors[0]
            tick()
    except asyncio.CancelledError as interrupt:
        # IPython prints this in place of a traceback that says nothing.
        vars(interrupt)["_render_traceback_"] = lambda: ["Interrupted."]
        raise
    finally:
        for worker in pending:
            worker.cancel()
        if pending:
            await asyncio.wait(pending, timeout=_CANCEL_SECONDS)
