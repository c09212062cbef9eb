"""A cap on what a run spends, and the rule by which episodes start under it."""

import math
from typing import Protocol, Self

from pydantic import Field, model_validator

from vfnb.engine.journal import Journal
from vfnb.records.calls import Spent
from vfnb.records.config import BaseConfig
from vfnb.records.episode import Episode
from vfnb.records.errors import ConfigError

Amounts = tuple[float, float]
"""Tokens and cost."""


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


class Haltable(Protocol):
    """What a budget stops, such as a scheduler."""

    def notify(self, text: str) -> None: ...

    def halt(self, error: Exception | None = None) -> None: ...


class BudgetKeeper:
    """Lets episodes start while the average one fits a budget, and then halts the scheduler.

    With `knows_earlier`, the average begins as that of the run's earlier starts. With `may_be_free`, one episode is
    tried even if the budget is used up. With `allows_free`, a run of only function and local models goes on,
    as in a sweep. `way_on` says how to resume.
    """

    def __init__(
        self,
        budget: Budget,
        journal: Journal,
        scheduler: Haltable,
        way_on: str,
        *,
        knows_earlier: bool = False,
        may_be_free: bool = False,
        allows_free: bool = False,
    ) -> None:
        self._may_be_free, self._allows_free = may_be_free, allows_free
        self._budget, self._used, self._scheduler, self._way_on = budget, journal.spent, scheduler, way_on
        self._seen, self._episodes = Spent(), 0
        if knows_earlier:
            self._seen.add(journal.spent)
            self._episodes = journal.slots_paid_for

    def admits(self, in_flight: int) -> bool:
        if self._has_room(in_flight):
            return True
        if not in_flight:
            used = used_in_words(self._budget, self._used)
            self._scheduler.notify(f"Stopped at the budget, having used {used}. To go on, raise it and {self._way_on}.")
            self._scheduler.halt()
        return False

    def count(self, episode: Episode, paid: Spent) -> None:
        """See what an episode has just paid for. What cannot be counted halts the run."""
        if paid.calls or paid.reused or episode.status != "failed":
            self._seen.add(paid)
            self._episodes += 1
        is_free = self._allows_free and not paid.unpriced and paid.cost is None
        if episode.status == "failed" or not paid.calls or is_free:
            return
        if not _tokens(paid):
            self._scheduler.halt(ConfigError("The budget cannot be kept: this model reports no token counts."))
        elif self._budget.cost and (paid.unpriced or paid.cost is None):
            cause = "the endpoint of the model, a role or a judge reports no cost"
            fix = 'Give prices per million tokens: vf.Model(..., prices={"input": 0.4, "output": 1.6}).'
            self._scheduler.halt(ConfigError(f"The budget cannot be kept: {cause}. {fix}"))

    def average(self) -> Amounts | None:
        """What an episode pays; None while nothing shows that."""
        if not self._episodes or self._lacks_prices():
            return None
        tokens, cost = self._sizes()
        return tokens / self._episodes, cost / self._episodes

    def trusts_average(self, in_flight: int) -> bool:
        """The average is trusted only for a few times as many episodes as it rests on."""
        return in_flight < 4 * self._episodes

    def _has_room(self, in_flight: int) -> bool:
        if not self._seen.calls or self._lacks_prices():
            # Nothing shows yet what an episode will pay.
            if not self._may_be_free and is_used_up(self._budget, self._used):
                return False
            if self._seen.calls or not in_flight:
                return not in_flight
        tokens, cost = self._sizes()
        share = (in_flight + 1) / max(1, self._episodes)
        return fits(self._budget, self._used, (tokens * share, cost * share)) and self.trusts_average(in_flight)

    def _lacks_prices(self) -> bool:
        return bool(self._budget.cost and self._seen.unpriced and self._seen.cost is None)

    def _sizes(self) -> Amounts:
        """The next episode may find no saved replies, so those count at what they once cost."""
        seen = self._seen
        return _tokens(seen) + seen.reused_tokens, _cost(seen) + (seen.reused_cost or 0)


def is_used_up(budget: Budget, used: Spent) -> bool:
    return _tokens(used) >= (budget.tokens or math.inf) or _cost(used) >= (budget.cost or math.inf)


def fits(budget: Budget, used: Spent, more: Amounts) -> bool:
    caps = zip((budget.tokens, budget.cost), (_tokens(used), _cost(used)), more, strict=True)
    return all(not (cap and extra) or paid + extra <= cap * (1 + 1e-9) for cap, paid, extra in caps)


def used_in_words(budget: Budget, used: Spent) -> str:
    tokens = [f"{_tokens(used):,} of {budget.tokens:,} tokens"] if budget.tokens else []
    return " and ".join(tokens + ([f"a cost of {_cost(used):.4g} of {budget.cost:g}"] if budget.cost else []))


def _tokens(spent: Spent) -> int:
    return spent.input_tokens + spent.output_tokens


def _cost(spent: Spent) -> float:
    """Calls from before there were prices count at the average of the rest."""
    return (spent.cost or 0.0) * spent.calls / max(1, spent.calls - spent.unpriced)
