"""Runs a sweep's cells side by side, and chooses which of them starts the next episode."""

import asyncio
from collections import Counter

from vfnb.engine.budget import Budget
from vfnb.engine.launch import warn_of_notices
from vfnb.engine.scheduler import STARTS_PER_TURN, Event, Notice, Subscriber
from vfnb.models.connection import EndpointLimit
from vfnb.records.errors import ProviderError
from vfnb.support.concurrency import cells_run
from vfnb.support.text import count
from vfnb.sweeps.budget import SweepBudget
from vfnb.sweeps.launch import CellRun, SweepLaunch, naming


class Dispatcher:
    """Keeps up to `concurrency` episodes in flight at each endpoint, giving each place to the cell that is last.

    Its `subscribers` get the sweep's notices, each once however many cells give it.
    """

    def __init__(self, launch: SweepLaunch, concurrency: int, budget: Budget | None) -> None:
        self.subscribers: list[Subscriber] = [warn_of_notices]
        self.notes: list[str] = []
        self._runs, self._concurrency = launch.runs, concurrency
        self._budget = budget and SweepBudget(budget, launch)
        self._loop = asyncio.get_running_loop()
        self._has_begun = False
        self._refusal: tuple[CellRun, Exception] | None = None
        self._ramp: asyncio.Handle | None = None
        for run in self._runs:
            run.scheduler.dispatch = self._dispatch
            run.scheduler.subscribers.remove(warn_of_notices)
            run.scheduler.subscribers.append(self._pass_on)

    async def run(self) -> None:
        """Returns when every cell has ended. It raises only what kept a cell from opening, before any call."""
        notebook_cells = cells_run()
        try:
            await asyncio.gather(*map(self._run_cell, self._runs), return_exceptions=True)
        finally:
            # An interrupt may cancel a cell before its first step, with its folder still locked.
            for run in self._runs:
                if not run.scheduler.ended.is_set():
                    run.launch.discard()
        if self._refusal:
            run, error = self._refusal
            with naming(run.labels, run.launch.saved.path):
                raise error
        if notebook_cells is not None and notebook_cells == cells_run():
            # The user has waited, so what changed since a cell ended is the other cells' counters and caches.
            for run in {run.labels.env: run for run in self._runs}.values():
                run.source.context.versions.end(is_own=True)
        if failed := [run for run in self._runs if run.scheduler.has_failed]:
            first = f"{failed[0].labels}: {failed[0].launch.manifest.error}"
            warn_of_notices(Notice(f"{len(failed):,} of {count(len(self._runs), 'cell')} failed. {first}"))

    def stop(self) -> None:
        """From any thread."""
        self._loop.call_soon_threadsafe(self._stop_all)

    def _stop_all(self) -> None:
        for run in self._runs:
            run.scheduler.stop()

    async def _run_cell(self, run: CellRun) -> None:
        try:
            await run.scheduler.run()
        except Exception as error:
            # A mistake in the settings stops the sweep while that is free. A dead endpoint fails only its own cells.
            if not (self._has_begun or isinstance(error, ProviderError)):
                self._refusal = self._refusal or (run, error)
                self._stop_all()
        self._dispatch()

    def _dispatch(self) -> None:
        schedulers = (run.scheduler for run in self._runs)
        self._has_begun = self._has_begun or all(one.is_ready or one.ended.is_set() for one in schedulers)
        if self._has_begun and self._ramp is None:
            self._start_some()

    def _start_some(self) -> None:
        self._ramp = None
        for _ in range(STARTS_PER_TURN):
            run = self._next()
            if run is None:
                self._halt_if_stuck()
                return
            run.scheduler.start_next()
        self._ramp = self._loop.call_soon(self._start_some)

    def _next(self) -> CellRun | None:
        in_flight: Counter[EndpointLimit] = Counter()
        for run in self._runs:
            in_flight[run.endpoint] += len(run.scheduler.in_flight)
        waiting = [run for run in self._runs if in_flight[run.endpoint] < self._concurrency and run.scheduler.has_more]
        if self._budget:
            return self._budget.choose(sorted(waiting, key=_progress))
        return min(waiting, key=_progress, default=None)

    def _halt_if_stuck(self) -> None:
        if not self._budget or any(run.scheduler.in_flight for run in self._runs):
            return
        for run in self._runs:
            if run.scheduler.has_more:
                run.scheduler.notify(self._budget.notice())
                run.scheduler.halt()

    def _pass_on(self, event: Event) -> None:
        if type(event) is Notice and event.text not in self.notes:
            self.notes.append(event.text)
            for subscriber in self.subscribers:
                subscriber(event)


def _progress(run: CellRun) -> float:
    """The share of its plan that a cell has started; below 0 while it has episodes to score again."""
    if run.is_rescoring:
        return (run.source.to_play - run.scheduler.unstarted) / run.planned
    return run.started / run.planned
