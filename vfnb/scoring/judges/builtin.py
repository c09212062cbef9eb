"""The ready-made judges: against a reference, pairwise, by a rubric, and ranking."""

import keyword
import math
import os
import random
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator

from vfnb.models.model import Model
from vfnb.records.config import BaseConfig, as_config, read_document
from vfnb.records.errors import ConfigError
from vfnb.records.images import images_in
from vfnb.records.task_data import INJECTED_NAMES
from vfnb.records.trace import Score, Trace
from vfnb.scoring.graders.reader import references, unreadable
from vfnb.scoring.graders.thinking import without_thinking
from vfnb.scoring.judges import prompts
from vfnb.scoring.judges.judge import Asker, Judge, NoVerdict, checked_grades, filled_in, gather_calls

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

_RUBRIC_PROMPT = """\
Grade what a model did against each criterion, on its own.

The request:
{prompt}

What the model did:
{VIEW}

The criteria, each with the verdicts to choose from:
"""

_RANKING_PROMPT = """\
Rank {count} attempts at a request. {criterion} Neither length nor order is a reason.

The request:
{prompt}

{attempts}

End your reply with a JSON object whose one key, "tiers", is a list of tiers from best to worst. A tier is a list of \
the numbers of attempts that are equally good. Name each attempt from 1 to {count} exactly once."""


class ReferenceJudge(Judge):
    """1 if `model` finds that the reply means the same as the task's `answer`, else 0.

    An empty reply scores 0 with no call. A missing `answer` leaves the episode unscored. A `prompt` of your own is
    written as a `Judge`'s is, and is graded C or I.

    >>> vf.Env(rows, rewards=[ReferenceJudge(judge_model)])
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

    >>> PairwiseJudge(judge_model, against="baseline_reply", criterion="Prefer the clearer one.")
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
        reserved = {*INJECTED_NAMES, "prompt", "reasoning"}
        if not str(against).isidentifier() or keyword.iskeyword(against) or against in reserved:
            raise ConfigError(
                f"against must name the task field that holds the other reply, not {against!r}. A column called "
                "reasoning is task_reasoning."
            )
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
        pair = fields["reply"], prompts.Untrusted(without_thinking(str(rival)) or "")
        shared = {"prompt": fields["prompt"], "criterion": self.criterion}
        asks = (self._ask(shared | {"first": first, "second": second}, trace) for first, second in (pair, pair[::-1]))
        (as_a, said_as_a), (as_b, said_as_b) = await gather_calls(asks)
        return Score((as_a + 1 - as_b) / 2, f"With the reply as A: {said_as_a}\n\nWith the reply as B: {said_as_b}")

    def _fields(self) -> list[str]:
        return ["prompt", "reply", self.against]


class Criterion(BaseConfig):
    """One question of a rubric. `choices` are its verdicts, with their scores."""

    name: str
    text: str
    weight: float = Field(default=1.0, ge=0, allow_inf_nan=False)
    choices: dict[str, float] = Field(default={"no": 0.0, "yes": 1.0})

    @field_validator("choices", mode="before")
    @classmethod
    def _space_evenly(cls, value: Any) -> Any:
        if isinstance(value, list | tuple) and len(set(map(str, value))) == len(value) > 1:
            value = evenly_spaced(value)
        return checked_grades(value)


def without_description(schema: dict[str, Any]) -> None:
    """Keeps a model's docstring out of the JSON schema, which a judge reads."""
    del schema["description"]


class Verdict(BaseModel):
    """A judge's answer for one criterion."""

    model_config = ConfigDict(coerce_numbers_to_str=True, json_schema_extra=without_description)

    name: str
    reason: str = ""
    verdict: str


class Verdicts(BaseModel):
    """A judge's answers for a whole rubric."""

    model_config = ConfigDict(json_schema_extra=without_description)

    verdicts: list[Verdict]


class RubricJudge(Judge):
    """The weighted mean of the criteria's scores. Each is also recorded as the metric `<name>/<criterion>`.

    >>> RubricJudge(judge_model, [{"name": "cites", "text": "It names a source.", "weight": 2}])

    Args:
        criteria: A list, or a TOML or JSON file with one called `criteria`. Each has `name` and `text`, and may have
            `weight` and `choices`: verdicts from worst to best (no and yes by default), or a dict of their scores.
            A `text` may hold a task field, such as `{answer}`.
        view: What the judge reads: the last `reply`, or the whole `transcript` with its tool calls.
    """

    def __init__(
        self,
        model: Model,
        criteria: Sequence[Mapping[str, Any]] | str | os.PathLike[str],
        *,
        view: Literal["reply", "transcript"] = "reply",
        sampling: Mapping[str, Any] | None = None,
        name: str = "rubric",
    ) -> None:
        listed = read_rubric(Path(criteria).expanduser()) if isinstance(criteria, str | os.PathLike) else criteria
        if not isinstance(listed, Sequence) or not all(isinstance(item, Mapping | Criterion) for item in listed):
            raise ConfigError('criteria must be a file, or a list such as [{"name": "true", "text": "It is true."}].')
        self.criteria = [as_config(Criterion, item, f"criterion {position}") for position, item in enumerate(listed)]
        names = {item.name.casefold() for item in self.criteria}
        if len(names) < len(self.criteria) or not any(item.weight for item in self.criteria):
            raise ConfigError("A rubric needs criteria with different names, and at least one with a weight above 0.")
        if view not in ("reply", "transcript"):
            raise ConfigError(f'view must be "reply" or "transcript", not {view!r}.')
        lines = [f"- {item.name} ({', '.join(item.choices)}): {item.text}" for item in self.criteria]
        prompt = _RUBRIC_PROMPT.replace("VIEW", view) + "\n".join(lines)
        super().__init__(model, prompt, schema=Verdicts, parse=self._scores_in, sampling=sampling, name=name)

    async def _score(self, fields: dict[str, Any], trace: Trace | None) -> Any:
        scores, _ = await self._ask(fields, trace)
        if trace:
            trace.record_metrics({f"{self.__name__}/{name}": score for name, score in scores.items()})
        reasons = "\n".join(f"{name}: {score.reason}" for name, score in scores.items())
        return Score(weighted_mean(self.criteria, scores), reasons)

    def _scores_in(self, filled: Verdicts) -> dict[str, Score]:
        scores = {}
        for item in self.criteria:
            entries = [entry for entry in filled.verdicts if entry.name.casefold() == item.name.casefold()]
            given = [entry.verdict.strip().casefold() for entry in entries]
            allowed = {choice.casefold(): score for choice, score in item.choices.items()}
            if len(given) != 1 or given[0] not in allowed:
                raise NoVerdict(
                    f"the judge gave {given or 'no verdict'} for {item.name!r}, not one of {list(item.choices)}"
                )
            reason = f"{entries[0].verdict.strip()}. {entries[0].reason}"
            scores[item.name] = Score(allowed[given[0]], reason.strip())
        return scores


def evenly_spaced(choices: Sequence[str]) -> dict[str, float]:
    return {choice: position / (len(choices) - 1) for position, choice in enumerate(choices)}


def weighted_mean(criteria: Sequence[Any], scores: Mapping[str, float]) -> float:
    return math.fsum(item.weight * scores[item.name] for item in criteria) / math.fsum(item.weight for item in criteria)


def read_rubric(file: Path) -> list[Any]:
    document = read_document(file, "The rubric")
    criteria = document.get("criteria") if isinstance(document, dict) else document
    if not isinstance(criteria, list):
        raise ConfigError(f"{file} has no list called criteria. In TOML, start each one with [[criteria]].")
    return criteria


class Ranking(BaseModel):
    """A judge's order of the attempts, as tiers of their numbers from best to worst."""

    # As text, or true would pass for attempt 1.
    model_config = ConfigDict(coerce_numbers_to_str=True)

    tiers: list[list[str]]


class RankingJudge(Asker):
    """A judge that ranks the attempts at one task, in a single call to `model`."""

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
        """For each of two or more traces, the share of its rivals that it beat, a tie counting half.

        `seed` sets the order in which they are shown. The call is recorded on the first trace.
        """
        order = random.Random(seed).sample(range(len(traces)), len(traces))
        replies = (
            prompts.shown(prompts.Untrusted(without_thinking(traces[index].last_reply) or "")) for index in order
        )
        attempts = "\n\n".join(f"Attempt {number}:\n{reply}" for number, reply in enumerate(replies, 1))
        fields = {"count": len(traces), "criterion": self.criterion, "attempts": attempts}
        prompt = prompts.pieces(_RANKING_PROMPT, fields | {"prompt": traces[0].task.data.prompt})
        numbers = [str(order.index(index) + 1) for index in range(len(traces))]
        shares, said = await self._verdict(prompt, lambda text: _shares(text, numbers), traces[0])
        return [Score(share, f"As attempt {number}: {said}") for number, share in zip(numbers, shares, strict=True)]


def _shares(text: str, numbers: list[str]) -> list[float]:
    tiers = filled_in(Ranking, text).tiers
    named = [number for tier in tiers for number in tier]
    if sorted(named) != sorted(numbers):
        raise NoVerdict(f"the judge must name each attempt from 1 to {len(numbers)} once, but named {named}")
    # Each has the mean of its tier's places, which count from 0.
    places = {number: named.index(tier[0]) + (len(tier) - 1) / 2 for tier in tiers for number in tier}
    return [(len(numbers) - 1 - places[number]) / (len(numbers) - 1) for number in numbers]
