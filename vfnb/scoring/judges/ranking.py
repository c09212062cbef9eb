"""A judge that puts several attempts at one task in order."""

import random
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import BaseModel, ConfigDict

from vfnb.models.model import Model
from vfnb.records.errors import ConfigError
from vfnb.records.score import Score
from vfnb.records.trace import Trace
from vfnb.scoring.answers.thinking import without_thinking
from vfnb.scoring.judges import prompts
from vfnb.scoring.judges.asking import Asker, NoVerdict, filled_in
from vfnb.scoring.judges.prompts import Untrusted

_RANKING_PROMPT = """\
Rank {count} attempts at a request. {criterion} Neither length nor order is a reason.

The request:
{prompt}

{attempts}

End your reply with a JSON object whose one key, "tiers", is a list of tiers from best to worst. A tier is a list of \
the numbers of attempts that are equally good. Name each attempt from 1 to {count} exactly once."""


class Ranking(BaseModel):
    # As text, or true would pass for attempt 1.
    model_config = ConfigDict(coerce_numbers_to_str=True)

    tiers: list[list[str]]


class RankingJudge(Asker):
    """Ranks the attempts at one task in a single call to `model`."""

    def __init__(
        self,
        model: Model,
        *,
        criterion: str = "Prefer those that are more correct and more useful.",
        sampling: Mapping[str, Any] | None = None,
        name: str = "judge",
    ) -> None:
        super().__init__(model, sampling, name)
        self.criterion = criterion

    async def rank(self, traces: Sequence[Trace], seed: str) -> list[Score]:
        """For each trace, the share of its rivals that it beat, a tie counting half.

        `seed` sets the order in which they are shown. The call is recorded on the first trace.
        """
        if len(traces) < 2:
            raise ConfigError(f"A ranking needs at least two attempts, not {len(traces)}.")
        order = random.Random(seed).sample(range(len(traces)), len(traces))
        attempts = "\n\n".join(_attempt(number, traces[index]) for number, index in enumerate(order, 1))
        fields = {"count": len(traces), "criterion": self.criterion, "attempts": attempts}
        prompt = prompts.content(_RANKING_PROMPT, fields | {"prompt": prompts.task_prompt(traces[0].task.data.prompt)})
        shares, said = await self._verdict(prompt, lambda text: _shares(text, order), traces[0])
        return [Score(share, f"As attempt {order.index(index) + 1}: {said}") for index, share in enumerate(shares)]


def _attempt(number: int, trace: Trace) -> str:
    reply = Untrusted(without_thinking(trace.last_reply) or "")
    return prompts.fill("Attempt {number}:\n{reply}", {"number": number, "reply": reply})


def _shares(text: str, order: list[int]) -> list[float]:
    tiers = filled_in(Ranking, text).tiers
    index_of = {str(number): index for number, index in enumerate(order, 1)}
    named = [number for tier in tiers for number in tier]
    if sorted(named) != sorted(index_of):
        raise NoVerdict(f"the judge must name each attempt from 1 to {len(order)} once, but named {named}")
    shares, below = [0.0] * len(order), len(order)
    for tier in tiers:
        below -= len(tier)
        for number in tier:
            shares[index_of[number]] = (below + (len(tier) - 1) / 2) / (len(order) - 1)
    return shares
