"""Runs a saved run's quick signals again, to find those that read something which changed and that no digest sees.

That is a file, an environment variable, or the inside of a library's object.
"""

import asyncio
import contextlib
import itertools
import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterable

from vfnb.engine.runner import Abandoned
from vfnb.models.journal import SlotJournal, judge_replies
from vfnb.models.model import sharing_connections
from vfnb.records.calls import ModelCall, Request, Response
from vfnb.records.episode import Episode
from vfnb.records.errors import StorageError, TaskError
from vfnb.records.trace import INHERITED, Trace
from vfnb.rollout.context import RunContext
from vfnb.rollout.grading import Grader
from vfnb.rollout.rescoring import agent_tasks
from vfnb.scoring.scorer import BoundSignal, unfinished
from vfnb.support.concurrency import wait
from vfnb.support.processes import ProcessPool
from vfnb.tasks.selection import AnyTask

QUICK_SECONDS = 0.05
"""No hosted model answers in less, so a signal that does has paid for nothing."""
_SLOW_RERUNS = 3
_REPEATS = 12
"""A signal that tosses a coin gives one outcome this often in a row once in 4,000 times."""
_CLOCK_SECONDS = 1.0
_LARGEST_BATCH = 64

SavedEpisode = tuple[AnyTask, Callable[[], Episode]]
Outcomes = dict[tuple[int, str], object]
"""What each signal left, by its trace's position and its key."""


def changed_signals(context: RunContext, episodes: Iterable[SavedEpisode], abandoned: threading.Event) -> set[str]:
    """The keys of the signals that now give a saved episode another score, and that same score every time."""
    signals = (bound for setup in context.setups.all() for bound in setup.scorer.signals.values())
    keys = {bound.key for bound in signals if not (bound.is_ours or bound.arguments.uses_sandbox)}
    if not keys:
        return set()
    with contextlib.closing(ProcessPool()) as pool:
        recheck = _Recheck(context, keys, pool)
        wait(recheck.run(episodes, abandoned))
    if recheck.has_run:
        context.versions.end(is_own=True)
    return recheck.changed


class _SavedOnly(SlotJournal):
    """A journal that lets no call be paid for. `missed` has the digests of those that were asked."""

    def __init__(self, episode: Episode) -> None:
        super().__init__(episode, judge_replies(episode))
        self.has_replies = True
        self.missed: list[str] = []

    async def take(self, model: str, request: Request, calls: list[ModelCall]) -> Response | None:
        if response := await super().take(model, request, calls):
            return response
        self.missed.append(self.digest(model, request))
        raise TaskError("this question was not asked before")


class _Recheck:
    """Tries signals on copies of saved episodes. `keys` are those of which it has no verdict yet."""

    def __init__(self, context: RunContext, keys: set[str], pool: ProcessPool) -> None:
        self._context, self._keys, self._pool = context, keys, pool
        self._slow: Counter[str] = Counter()
        self.changed: set[str] = set()
        self.has_run = False

    async def run(self, episodes: Iterable[SavedEpisode], abandoned: threading.Event) -> None:
        # Batches begin small, since a signal whose cache has been lost may be paying again.
        remaining, size = iter(episodes), 1
        async with sharing_connections():
            while self._keys and (batch := list(itertools.islice(remaining, size))):
                if abandoned.is_set():
                    raise Abandoned
                size = 1 if self._slow.keys() & self._keys else min(2 * size, _LARGEST_BATCH)
                results = await asyncio.gather(*(self._rerun(saved, self._keys) for saved in batch))
                for saved, (old, new) in zip(batch, results, strict=True):
                    for place in new:
                        if place[1] in self._keys and old[place] != new[place]:
                            await self._decide(saved, place, new[place])

    async def _decide(self, saved: SavedEpisode, place: tuple[int, str], outcome: object) -> None:
        """One that differs from each run to the next has not changed: it is random, or counts something."""
        setups = self._context.setups.all()
        has_the_time = any(
            bound.key == place[1] and bound.reaches_state for one in setups for bound in one.scorer.signals.values()
        )
        for repeat in range(_REPEATS):
            # One that reads the clock, as for a latency, shows that only after a while.
            await asyncio.sleep(_CLOCK_SECONDS if has_the_time and repeat == _REPEATS - 1 else 0)
            if (await self._rerun(saved, [place[1]]))[1].get(place, outcome) != outcome:
                break
        else:
            self.changed.add(place[1])
        self._keys.discard(place[1])

    async def _rerun(self, saved: SavedEpisode, keys: Collection[str]) -> tuple[Outcomes, Outcomes]:
        """The saved outcomes and the new. One that raises has none, since it may only lack what a live episode had."""
        old: Outcomes = {}
        new: Outcomes = {}
        try:
            task, episode = saved[0], saved[1]()
        except StorageError:
            return old, new
        journal = _SavedOnly(episode)
        self._context.finalizer.undo(episode)
        for position, (trace, agent_task) in enumerate(agent_tasks(self._context, task, episode)):
            if not (agent_task and trace.timing.scoring.start) or INHERITED in trace.signals:
                continue
            scorer = agent_task.task_setup.scorer
            if outdated := scorer.outdated(trace):
                scorer.mark_outdated(trace, outdated)  # Which brings back the scores of an edit that was undone.
            grader = Grader(self._context.setups.role(trace.agent.name), self._context.setups, self._pool)
            for key in [key for key in keys if key in scorer.signals]:
                if not all(_was_quick(trace, scorer.signals[one]) for one in scorer.with_prerequisites(trace, [key])):
                    continue
                old[position, key], journal.missed, self.has_run = _outcome(trace, key), [], True
                paid = journal.spent.calls
                with journal:
                    await grader.regrade(agent_task.task_setup, agent_task.task, trace, [key])
                if journal.spent.calls > paid:  # From a thread of its own, which no saved reply reaches.
                    self._keys.discard(key)
                elif (trace.signals[key].seconds or 0) > 10 * QUICK_SECONDS:
                    self._slow[key] += 1
                    self._keys -= {key} if self._slow[key] >= _SLOW_RERUNS else set()
                elif journal.missed or key not in unfinished(trace):
                    new[position, key] = sorted(journal.missed) or _outcome(trace, key)
        return old, new


def _was_quick(trace: Trace, bound: BoundSignal) -> bool:
    run = trace.signals.get(bound.key)
    if run is None or bound.key in unfinished(trace) or bound.arguments.uses_sandbox:
        return False
    if any(reward and reward.carried_over for reward in map(trace.rewards.get, run.rewards)):
        return False
    # The first release timed only the whole of scoring, which may have been done again later for one signal.
    seconds = trace.timing.scoring.end - trace.timing.agent.end if run.seconds is None else run.seconds
    return seconds < QUICK_SECONDS


def _outcome(trace: Trace, key: str) -> object:
    run = trace.signals[key]
    rewards = {name: reward.score for name in run.rewards if (reward := trace.rewards.get(name))}
    scores = rewards | {name: score for name in run.metrics if (score := trace.metrics.get(name)) is not None}
    # A sum over a set is rounded otherwise in another process.
    return {name: f"{round(score, 12) + 0.0:.9g}" for name, score in scores.items()}, run.dropped
