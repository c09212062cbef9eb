"""What every stage of an attempt shares: its timing and failure, and the task's data."""

import asyncio
import copy
import time
from collections.abc import Awaitable, Callable

from vfnb.records.errors import RolloutError, Stage, capture_error
from vfnb.records.state import StateNotSaved
from vfnb.records.task_data import TaskData, private_copy
from vfnb.records.trace import Trace
from vfnb.support.loops import is_being_cancelled
from vfnb.tasks.selection import AnyTask


async def run_stage(
    trace: Trace,
    stage: Stage,
    seconds: float | None,
    work: Callable[[], Awaitable[object]],
    boundary: type[RolloutError],
    where: str = "",
    spent: float = 0.0,
) -> bool:
    """Time a stage, and record its failure or timeout on the trace. Returns whether it ran to its end.

    `spent` is the time that earlier parts of the same stage took.
    """
    span = getattr(trace.timing, stage)
    if not spent and not (stage == "setup" and span.start):
        span.start = time.time()
    deadline = None if seconds is None else asyncio.timeout(seconds and seconds - spent)
    try:
        if deadline is None:
            await work()
        else:
            async with deadline:
                await work()
        return True
    except (Exception, SystemExit, StateNotSaved, asyncio.CancelledError) as error:
        if isinstance(error, asyncio.CancelledError) and is_being_cancelled():
            raise
        timed_out = deadline is not None and deadline.expired()
        cause = boundary(f"timed out after {seconds:g} s") if timed_out else error
        kind = cause if isinstance(cause, RolloutError) else boundary
        trace.errors.append(capture_error(cause, boundary, where=where or (stage if timed_out else ""), stage=stage))
        trace.is_timeout |= timed_out
        trace.stop(f"{stage}_timeout" if timed_out else kind.stop_condition)
        return False
    finally:
        span.end = time.time()


class TaskCopy:
    """Lends a trace and its task a private copy of the data. What is saved or scored is pristine."""

    def __init__(self, task: AnyTask, trace: Trace) -> None:
        self._trace, self._record, self._pristine = trace, trace.task, task.data
        data = private_copy(task.data)
        self._is_needed = data is not task.data
        self.task = copy.copy(task) if self._is_needed else task
        if data is not trace.task.data:
            self._lend(data)

    def renew(self) -> None:
        if self._is_needed:
            self._lend(private_copy(self._pristine))

    def end(self) -> None:
        self._trace.task = self._record

    def _lend(self, data: TaskData) -> None:
        self.task.data = data
        self._trace.task = self._record.model_copy(update={"data": data})
