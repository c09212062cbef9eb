"""The source of a run's episodes: what is owed, within the budget and while the endpoint answers."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable, Generator, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vfnb.engine.resume import ResumeState
from vfnb.engine.runner import Budget, EpisodeRunner, LocalRunner, PreparedRun
from vfnb.engine.scheduler import EpisodeSource, Halt, Scheduler, Work
from vfnb.models.model import Model, sharing_connections
from vfnb.records.episode import EnvRef, Episode, RunRef, Slot, slot_of
from vfnb.records.errors import REFUSED_REQUEST, ConfigError, EndpointError, Error, ProviderError
from vfnb.records.trace import Trace
from vfnb.store import layout
from vfnb.store.saved_run import SavedRun
from vfnb.support.fingerprint import Depth
from vfnb.support.text import count
from vfnb.tasks.selection import AnyTask
from vfnb.tasks.task import task_record

_TASKS_LOST_TO_THE_SERVER = 5
_TASKS_REFUSED_BEFORE_ANY_REPLY = 20

# An endpoint that is down will answer nothing more; one that refuses new calls still owes the ones in flight.
_PATIENCE_WITH_A_DEAD_ENDPOINT = 2.0
_STILL_ANSWERING = (400, 402, 429)


class Breaker:
    """Finds a dead endpoint, by counting the different tasks that have failed since it last gave a reply."""

    def __init__(self, *, has_worked: bool) -> None:
        self._has_worked = has_worked
        self._successes = 0
        self._failed_tasks: set[tuple[str, int]] = set()

    def check(self, slot: Slot, error: Error | None, successes: int) -> EndpointError | None:
        if error is None or error.type != ProviderError.__name__ or error.status_code is None:
            return None
        refused = error.status_code in REFUSED_REQUEST
        if refused and (self._has_worked or successes):
            return None
        if successes != self._successes:
            self._successes, self._failed_tasks = successes, set()
        self._failed_tasks.add(slot[:2])
        if len(self._failed_tasks) < (_TASKS_REFUSED_BEFORE_ANY_REPLY if refused else _TASKS_LOST_TO_THE_SERVER):
            return None
        fix = "Check the sampling settings and the dialect." if refused else "Check the server."
        message = f"{len(self._failed_tasks)} tasks in a row failed. The last: {error.message} {fix}"
        return EndpointError(message, error.status_code)


@dataclass
class NewEpisodes(EpisodeSource):
    """The source of a run's episodes: those that it owes, made by `runner`."""

    prepared: PreparedRun
    runner: EpisodeRunner
    found: ResumeState
    budget: Budget | None
    manifest: layout.Manifest
    path: Path

    def __post_init__(self) -> None:
        self.context, self.plan = self.prepared.context, self.prepared.plan
        self._rescorer = self.runner if self.runner.can_rescore else LocalRunner(self.prepared)
        self.reused = list(self.found.reused.values())
        self.owed = len(self.plan) - len(self.reused)
        self._rescores_unstarted = len(self.found.to_rescore)
        has_worked = bool(self.reused or self.found.to_rescore)
        self._breakers: defaultdict[Model, Breaker] = defaultdict(lambda: Breaker(has_worked=has_worked))
        self._replies: Counter[str] = Counter()
        self._failed = 0
        self._ended = 0

    @contextlib.asynccontextmanager
    async def serving(self, scheduler: Scheduler) -> AsyncIterator[Iterator[Work]]:
        self._scheduler = scheduler
        async with contextlib.AsyncExitStack() as stack:
            await stack.enter_async_context(sharing_connections())
            stack.callback(self._say_what_went_wrong)
            to_play = self.owed > len(self.found.to_rescore)
            if self.found.to_rescore and self._rescorer is not self.runner:
                await self._rescorer.open(stack, scheduler.notify, to_play=False)
            if to_play or (self.owed and self._rescorer is self.runner):
                await self.runner.open(stack, scheduler.notify, to_play=to_play)
            yield stack.enter_context(contextlib.closing(self._work()))

    def admits(self, in_flight: int) -> bool | Halt:
        if self.budget is None or self._rescores_unstarted or self.found.spending.has_room(self.budget, in_flight):
            return True
        if in_flight:
            return False
        used = self.found.spending.in_words(self.budget)
        self._scheduler.notify(
            f"Stopped at the budget, having used {used}. To go on, raise it and {self._how_to_resume}."
        )
        return Halt()

    def review(self, episode: Episode) -> bool:
        if slot_of(episode) in self.found.to_rescore:
            return True
        if self.budget:
            self._count_spending(episode, self.budget)
        self._ended += 1
        self._replies.update(_replies(episode))
        if episode.ok:
            self._explain_missing_rewards(episode)
        if episode.ok or episode.status != "failed":
            return True
        self._failed += 1
        self._last_failure = episode.last_error
        for trace in episode.traces:
            if trace.status == "failed" and self._scheduler.unstarted and not self.runner.fatal:
                self._check_endpoint(slot_of(episode), trace)
        fatal = self.runner.fatal
        if fatal is None:
            return True
        self._halt_for(fatal)
        # Only the endpoint is at fault, so an episode that it never spoke in is simply still owed.
        return any(trace.num_turns for trace in episode.traces)

    def _check_endpoint(self, slot: Slot, trace: Trace) -> None:
        role = trace.agent.name
        model = self.context.role_settings(role)[1]
        if model is None:
            return
        replies = self._replies + Counter(name for live in self._scheduler.in_flight for name in _replies(live))
        successes = sum(n for name, n in replies.items() if self.context.role_settings(name)[1] is model)
        if fatal := self._breakers[model].check(slot, trace.last_error, successes):
            self.runner.give_up(role, fatal)

    def _explain_missing_rewards(self, episode: Episode) -> None:
        for trace in episode.traces:
            if not trace.rewards and trace.agent.trainable and trace.dropped is None and episode.status == "unscored":
                cause = "no reward applied to them. A replay or resume with one scores them"
                if stop := trace.info.get("scoring_skipped"):
                    cause = f"the stop {stop} skips scoring"
                elif len(episode.traces) > 1:
                    cause = (
                        f"no reward applied to the role {trace.agent.name}. If it is only a helper, set trainable=False"
                    )
                self._scheduler.notify(f"Some episodes are unscored because {cause}.", is_warning=False)

    @property
    def _how_to_resume(self) -> str:
        return f"run again with name={self.path.name!r} and resume=True"

    def _halt_for(self, fatal: EndpointError) -> None:
        has_results = self.reused or self._ended > self._failed
        way_on = f" Finished episodes are saved; {self._how_to_resume}." if has_results else ""
        patience = None if fatal.status_code in _STILL_ANSWERING else _PATIENCE_WITH_A_DEAD_ENDPOINT
        self._scheduler.halt(Halt(EndpointError(f"{fatal}{way_on}", fatal.status_code), patience))

    def _count_spending(self, episode: Episode, budget: Budget) -> None:
        usage = episode.usage
        self.found.spending.add(usage)
        if episode.status == "failed" or not any(trace.num_turns for trace in episode.traces):
            return
        if usage is None:
            self._scheduler.halt(Halt(ConfigError("The budget cannot be kept: this model reports no token counts.")))
        elif budget.cost and usage.cost is None:
            fix = 'Give prices per million tokens: vf.Model(..., prices={"input": 0.4, "output": 1.6}).'
            self._scheduler.halt(Halt(ConfigError(f"The budget cannot be kept: this endpoint reports no cost. {fix}")))

    def _say_what_went_wrong(self) -> None:
        if self._failed and self._failed == self._ended and not self.runner.fatal:
            which = "new episode" if self.reused or self.found.to_rescore else "episode"
            self._scheduler.notify(
                f"No {which} finished: {count(self._failed, 'episode')} failed. {self._last_failure}"
            )
        if not isinstance(self.runner, LocalRunner):
            return  # Other runners work on copies, which no cell can change.
        # No cell runs during a run in the foreground, so data that changed then was changed by the run's own tools.
        depth = Depth.EVERYTHING if self._scheduler.is_in_background else Depth.CONSTANTS
        for task_setup in self.context.setups.all():
            for bound in task_setup.scorer.signals.values():
                if bound.was_edited(depth):
                    self.manifest.edits[bound.key] = self.manifest.edits.get(bound.key, 0) + 1
                    self._scheduler.notify(
                        f"Something that the {bound.label} reads was changed during the run, so its scores may "
                        f"come from two versions. To score them all again, {self._how_to_resume}."
                    )

    def _work(self) -> Generator[Work, None, None]:
        if self.found.to_rescore:
            with SavedRun(self.path, self.manifest).snapshot() as (entries, load):
                yield from self._rescores({entry.slot: entry for entry in entries}, load)
        env, run = EnvRef(id=self.context.env_spec.name), RunRef(id=self.manifest.id, name=self.manifest.name)
        for task, slot in self._owed_slots():
            episode = Episode(
                env=env, run=run, task=task_record(task), occurrence=slot.occurrence, rollout=slot.rollout
            )
            yield episode, self.runner.play(task, episode)

    def _rescores(self, entries: dict[Slot, Any], load: Callable[[Any], Episode]) -> Iterator[Work]:
        for task, slot in self.plan:
            if slot in self.found.to_rescore:
                self._rescores_unstarted -= 1
                episode = load(entries[slot])
                yield episode, self._rescorer.rescore(task, episode)

    def _owed_slots(self) -> Iterator[tuple[AnyTask, Slot]]:
        """Those that failed before come last, so that a few hopeless tasks cannot stop the run again and again."""
        found = self.found
        present = {*found.reused, *found.to_rescore, *found.failed}
        yield from (item for item in self.plan if item[1] not in present)
        if found.failed:
            yield from (item for item in self.plan if item[1] in found.failed)


def _replies(episode: Episode) -> list[str]:
    """The role of each call that was answered."""
    return [trace.agent.name for trace in episode.traces for call in trace.calls if call.node is not None]
