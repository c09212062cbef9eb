"""One budget for all the cells of a sweep, spent so that they get equally far."""

import functools
from collections.abc import Iterable

from vfnb.engine.budget import Amounts, Budget, BudgetKeeper, fits, is_used_up, used_in_words
from vfnb.records.calls import Spent
from vfnb.records.episode import Episode, slot_of
from vfnb.sweeps.launch import HOW_TO_RESUME, CellRun, SweepLaunch


class SweepBudget:
    """Lets a cell start an episode only if the budget would also bring every other cell that far.

    So a fast endpoint runs ahead while there is plenty, and all go in step as the budget runs out.
    """

    def __init__(self, budget: Budget, launch: SweepLaunch) -> None:
        self._budget, self._launch = budget, launch
        self._playing: dict[CellRun, BudgetKeeper] = {}
        self._rescoring: dict[CellRun, BudgetKeeper] = {}
        self._tried: set[CellRun] = set()
        """The cells in which an episode has ended. If that showed no price, nobody waits for another."""
        for run in launch.runs:
            journal = run.source.journal
            keeper = functools.partial(BudgetKeeper, budget, journal, run.scheduler, HOW_TO_RESUME, allows_free=True)
            self._playing[run], self._rescoring[run] = keeper(knows_earlier=True), keeper()
            journal.on_close = functools.partial(self._count, run)

    def choose(self, waiting: Iterable[CellRun]) -> CellRun | None:
        """The first of these cells that may start an episode. They come in order of progress."""
        for run in waiting:
            keeper, in_flight = self._keeper(run), len(run.scheduler.in_flight)
            if in_flight and not (keeper.average() and keeper.trusts_average(in_flight)):
                continue
            if self._admits(run):
                return run
            if keeper.average() and not run.is_rescoring and all(map(self._is_known, self._launch.runs)):
                break  # Those after it would need more still.
        return None

    def notice(self) -> str:
        used = used_in_words(self._budget, self._launch.spent())
        return f"Stopped at the budget, having used {used} in all. To go on, raise it and {HOW_TO_RESUME}."

    def _count(self, run: CellRun, episode: Episode, paid: Spent) -> None:
        if slot_of(episode) in run.source.found.to_rescore:
            self._rescoring[run].count(episode, paid)
        else:
            self._playing[run].count(episode, paid)
            self._tried.add(run)

    def _keeper(self, run: CellRun) -> BudgetKeeper:
        return (self._rescoring if run.is_rescoring else self._playing)[run]

    def _is_known(self, run: CellRun) -> bool:
        return bool(run in self._tried or not run.scheduler.has_more or self._playing[run].average())

    def _admits(self, run: CellRun) -> bool:
        runs, used, own = self._launch.runs, self._launch.spent(), self._keeper(run).average()
        if run.is_rescoring and (own == (0, 0) if own else not run.source.found.has_judges):
            return True
        if own is None and is_used_up(self._budget, used):
            return False
        averages = {other: self._playing[other].average() for other in runs}
        known = [average for average in averages.values() if average]
        if not known:
            # Nothing shows yet what any episode will pay, so one goes alone.
            return not any(other.scheduler.in_flight for other in runs)
        highest = max(tokens for tokens, _ in known), max(cost for _, cost in known)
        needs: list[tuple[int, Amounts]] = []
        for other in runs:
            behind = 0 if other is run or run.is_rescoring else _episodes_behind(other, run)
            if behind and own and not self._is_known(other):
                return False
            under_way = len(other.scheduler.in_flight) + (other is run)
            needs.append((_with_margin(under_way), self._keeper(other).average() or highest))
            needs.append((_with_margin(behind), averages[other] or highest))
        more = sum(times * size[0] for times, size in needs), sum(times * size[1] for times, size in needs)
        return fits(self._budget, used, more)


def _with_margin(episodes: int) -> int:
    """Each after the first counts twice, since an average that rests on a few episodes may yet rise."""
    return max(0, 2 * episodes - 1)


def _episodes_behind(run: CellRun, leader: CellRun) -> int:
    """How many episodes `run` must start, to be as far through its plan as `leader` will be after its next."""
    level = leader.started * run.planned // leader.planned + 1
    return max(0, level - run.started) if run.scheduler.has_more else 0
