"""A cap on what a run spends, and the rule by which episodes start under it."""

import math
from typing import Self

from pydantic import Field, model_validator

from vfnb.engine.journal import Journal
from vfnb.engine.scheduler import Scheduler
from vfnb.records.calls import Spent
from vfnb.records.config import BaseConfig
from vfnb.records.episode import Episode
from vfnb.records.errors import ConfigError


class Budget(BaseConfig):
    """A cap on a run's billed tokens or cost: its judges' and other roles' too, and those from before a resume.

    No episode starts unless the average one would still fit, and none is cut off. So the cap can be passed by
    as much as the last episodes exceed the average. A dict works too.

    >>> await env.run(model, budget=Budget(cost=5.00))
    """

    tokens: int | None = Field(default=None, gt=0)
    cost: float | None = Field(default=None, gt=0)
    """Every endpoint must then report its cost, or have `vf.Model(..., prices=...)`."""

    @model_validator(mode="after")
    def _has_a_cap(self) -> Self:
        if self.tokens is None and self.cost is None:
            raise ValueError("give tokens or cost")
        return self


class BudgetKeeper:
    """Lets episodes start while the average one fits a budget, and then halts the scheduler.

    With `knows_earlier`, the average begins as that of the run's earlier starts. With `may_be_free`, one episode is
    tried even if the budget is used up. `way_on` says how to resume.
    """

    def __init__(
        self,
        budget: Budget,
        journal: Journal,
        scheduler: Scheduler,
        way_on: str,
        *,
        knows_earlier: bool = False,
        may_be_free: bool = False,
    ) -> None:
        self._may_be_free = may_be_free
        self._budget, self._used, self._scheduler, self._way_on = budget, journal.spent, scheduler, way_on
        self._seen, self._episodes = Spent(), 0
        if knows_earlier:
            self._seen.add(journal.spent)
            self._episodes = journal.slots_paid_for

    def admits(self, in_flight: int) -> bool:
        if self._has_room(in_flight):
            return True
        if not in_flight:
            used = self._in_words()
            self._scheduler.notify(f"Stopped at the budget, having used {used}. To go on, raise it and {self._way_on}.")
            self._scheduler.halt()
        return False

    def count(self, episode: Episode, paid: Spent) -> None:
        """See what an episode has just paid for. What cannot be counted halts the run."""
        if paid.calls or paid.reused or episode.status != "failed":
            self._seen.add(paid)
            self._episodes += 1
        if episode.status == "failed" or not paid.calls:
            return
        if not _tokens(paid):
            self._scheduler.halt(ConfigError("The budget cannot be kept: this model reports no token counts."))
        elif self._budget.cost and (paid.unpriced or paid.cost is None):
            cause = "the endpoint of the model, a role or a judge reports no cost"
            fix = 'Give prices per million tokens: vf.Model(..., prices={"input": 0.4, "output": 1.6}).'
            self._scheduler.halt(ConfigError(f"The budget cannot be kept: {cause}. {fix}"))

    def _has_room(self, in_flight: int) -> bool:
        """The average is trusted only for a few times as many episodes as it rests on."""
        seen, budget = self._seen, self._budget
        caps = [(budget.tokens or math.inf, _tokens(self._used)), (budget.cost or math.inf, _cost(self._used))]
        if not seen.calls or (budget.cost and seen.unpriced and seen.cost is None):
            # Nothing shows yet what an episode will pay.
            if not (self._may_be_free or all(used < cap for cap, used in caps)):
                return False
            if seen.calls or not in_flight:
                return not in_flight
        # The next one may find no saved replies, so those count at what they once cost.
        sizes = _tokens(seen) + seen.reused_tokens, _cost(seen) + (seen.reused_cost or 0)
        share = (in_flight + 1) / max(1, self._episodes)
        fits = all(
            not size or used + size * share <= cap * (1 + 1e-9) for (cap, used), size in zip(caps, sizes, strict=True)
        )
        return fits and in_flight < 4 * self._episodes

    def _in_words(self) -> str:
        budget, used = self._budget, self._used
        tokens = [f"{_tokens(used):,} of {budget.tokens:,} tokens"] if budget.tokens else []
        return " and ".join(tokens + ([f"a cost of {_cost(used):.4g} of {budget.cost:g}"] if budget.cost else []))


def _tokens(spent: Spent) -> int:
    return spent.input_tokens + spent.output_tokens


def _cost(spent: Spent) -> float:
    """Calls from before there were prices count at the average of the rest."""
    return (spent.cost or 0.0) * spent.calls / max(1, spent.calls - spent.unpriced)
