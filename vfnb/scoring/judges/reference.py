"""Judges that hold a reply against another text."""

import asyncio
import keyword
from collections.abc import Mapping
from typing import Any

from vfnb.models.model import Model
from vfnb.records.errors import ConfigError
from vfnb.records.score import Score
from vfnb.records.task_data import INJECTED_NAMES
from vfnb.records.task_images import images_in
from vfnb.records.trace import Trace
from vfnb.scoring.answers.references import references, unreadable
from vfnb.scoring.answers.thinking import without_thinking
from vfnb.scoring.judges.judge import Judge
from vfnb.scoring.judges.prompts import Untrusted

_EMPTY = "the reply is empty"

_REFERENCE_PROMPT = """\
Decide whether a reply gives the right answer to a question.

The question:
{prompt}

The right answer, or a list of which any one will do:
{answer}

The reply:
{reply}

The reply is correct (C) if its final answer means the same as the right one, however it is worded. It is incorrect \
(I) if it gives another answer, none, or several to choose from."""

_PAIRWISE_PROMPT = """\
Decide which of two replies to a request is better. {criterion} Neither length nor order is a reason.

The request:
{prompt}

Reply A:
{first}

Reply B:
{second}"""


class ReferenceJudge(Judge):
    """1 if `model` finds that the reply means the same as the task's `answer`, else 0.

    An empty reply scores 0 with no call. A missing `answer` leaves the episode unscored. A `prompt` of your own is
    written as a `Judge`'s is, and is graded C or I.

    >>> vf.Env(rows, rewards=[ReferenceJudge(vf.Model("gpt-4.1"))])
    """

    def __init__(
        self,
        model: Model,
        prompt: str | None = None,
        *,
        sampling: Mapping[str, Any] | None = None,
        name: str = "reference",
    ) -> None:
        super().__init__(model, _REFERENCE_PROMPT if prompt is None else prompt, sampling=sampling, name=name)
        if set(self._fields()) <= {"prompt", "reply", "reasoning", "transcript"}:
            raise ConfigError("A reference judge's prompt needs {answer}, or the judge never sees the reference.")

    async def _score(self, fields: dict[str, Any], trace: Trace | None) -> Any:
        if "answer" in fields and not images_in(fields["answer"]):
            references(fields["answer"])
        return Score(0, _EMPTY) if fields.get("reply") == "" else await super()._score(fields, trace)


class PairwiseJudge(Judge):
    """How the reply fares against the text in the task field `against`: 1 for a win, 0 for a loss, 0.5 for a tie.

    The judge is asked in both orders and the results are averaged, so one that always prefers the first gives 0.5.
    An empty reply scores 0 with no call. Unless `criterion` says otherwise, the more correct and useful reply wins.

    >>> PairwiseJudge(vf.Model("gpt-4.1"), against="baseline_reply", criterion="Prefer the clearer one.")
    """

    def __init__(
        self,
        model: Model,
        *,
        against: str = "answer",
        criterion: str | None = None,
        sampling: Mapping[str, Any] | None = None,
        name: str = "pairwise",
    ) -> None:
        if against == "reasoning":
            raise ConfigError('For the task\'s field called reasoning, pass against="task_reasoning".')
        if not str(against).isidentifier() or keyword.iskeyword(against) or against in {*INJECTED_NAMES, "prompt"}:
            raise ConfigError(f"against must name the task field that holds the other reply, not {against!r}.")
        self.against = against
        self.criterion = "Prefer the one that is more correct and more useful." if criterion is None else criterion
        super().__init__(model, _PAIRWISE_PROMPT, grades={"A": 1, "B": 0, "TIE": 0.5}, sampling=sampling, name=name)

    async def _score(self, fields: dict[str, Any], trace: Trace | None) -> Any:
        rival, *others = references(fields[self.against])
        if others:
            raise unreadable(fields[self.against], "holds several replies", "Give the one to compare with")
        if not fields["reply"]:
            return Score(0, _EMPTY)
        # Both are fenced alike, so that the judge cannot tell which is the policy's.
        pair = fields["reply"], Untrusted(without_thinking(str(rival)) or "")
        shared = {"prompt": fields["prompt"], "criterion": self.criterion}
        asks = (self._ask(shared | {"first": first, "second": second}, trace) for first, second in (pair, pair[::-1]))
        # Both calls are paid for, so both are waited for and recorded even if one fails.
        rulings: list[Any] = await asyncio.gather(*asks, return_exceptions=True)
        for ruling in rulings:
            if isinstance(ruling, BaseException):
                raise ruling
        as_a, as_b = rulings
        reason = f"With the reply as A: {as_a.said}\n\nWith the reply as B: {as_b.said}"
        return Score((as_a.verdict + 1 - as_b.verdict) / 2, reason)

    def _fields(self) -> list[str]:
        return ["prompt", "reply", self.against]
