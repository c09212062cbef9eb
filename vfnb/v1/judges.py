"""The judges `reference` and `rubric`, with verifiers' settings, placeholders and scores."""

import asyncio
import json
import math
import re
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from vfnb.records.config import BaseConfig, as_config
from vfnb.records.errors import ConfigError
from vfnb.records.task_data import TaskData
from vfnb.records.trace import Trace
from vfnb.scoring.answers.thinking import without_thinking
from vfnb.scoring.judges import builtin, prompts
from vfnb.scoring.judges.judge import NoVerdict
from vfnb.v1.judge import (
    Judge,
    JudgeConfig,
    JudgeResponse,
    JudgeView,
    judge_question,
    judge_response,
    judge_verdict,
    task_field,
)

Weight = Annotated[float, Field(ge=0, allow_inf_nan=False)]

_REFERENCE_PROMPT = f"""\
{prompts.GUARD}

The question:
{{question}}

The right answer. Of several lines, any one will do:
{{answer}}

The reply:
{{response}}

Does the reply mean the same as the right answer, however it is worded? Write {{positive}} if it does and \
{{negative}} if it does not, and nothing else."""

_RUBRIC_PROMPT = f"""\
{prompts.GUARD}

The request:
{{question}}
{{reference}}
What the model did:
{{response}}

Grade it against each of these criteria on its own. The verdicts to choose from are in brackets.
{{criteria}}"""

_RUBRIC_FORMAT = """

Write one JSON object, with an entry for each criterion: \
{"verdicts": [{"name": "its name", "reason": "your evidence, briefly", "verdict": "one of its verdicts"}]}"""


class ReferenceJudgeConfig(JudgeConfig):
    """`choices` are the verdicts for right and for wrong. With no `question_field`, the question is the prompt."""

    id: str = "reference"
    answer_field: str = "answer"
    question_field: str = ""
    view: JudgeView = "last_reply"
    choices: tuple[str, str] = ("yes", "no")

    @model_validator(mode="after")
    def _check_choices(self) -> Self:
        if len({choice.upper() for choice in self.choices if choice}) != 2:
            raise ValueError("choices must be two different words")
        return self


class ReferenceJudge(Judge[float, ReferenceJudgeConfig]):
    """1 if the judge finds the reply right, else 0. An empty reply scores 0 with no call.

    The prompt's placeholders are `{question}`, `{answer}`, `{response}`, `{positive}` and `{negative}`.
    """

    prompt = _REFERENCE_PROMPT

    def parse(self, response: JudgeResponse[float]) -> float:
        return 1.0 - self.config.choices.index(judge_verdict(response.text, self.config.choices))

    async def score(self, task: TaskData, trace: Trace) -> float | None:
        fields = dict(zip(("positive", "negative"), self.config.choices, strict=True))
        fields["answer"] = task_field(task, self.config.answer_field)
        if not judge_response(trace, self.config.view).strip():
            return 0.0
        return (await self.evaluate(trace=trace, **fields, **_case(self, task, trace))).parsed


class Criterion(BaseConfig):
    """`choices` are verdicts from worst to best, or a dict of their scores. A verdict in `drop` drops the trace."""

    model_config = ConfigDict(extra="ignore")

    name: str
    text: str
    weight: Weight = 1.0
    choices: list[str] | dict[str, Annotated[float, Field(allow_inf_nan=False)]] = Field(default=["no", "yes"])
    drop: list[str] = Field(default_factory=list)

    @model_validator(mode="after")
    def _check_answers(self) -> Self:
        fewest = 2 if isinstance(self.choices, list) or not self.drop else 1
        if len(self.choices) < fewest or len(set(self.answers)) < len(self.answers):
            raise ValueError("it needs at least two verdicts, all different")
        return self

    @property
    def answers(self) -> list[str]:
        """Every verdict that the judge may give."""
        return list(self.choices) + self.drop

    def score(self, choice: str) -> float:
        """What that verdict earns."""
        scores = self.choices
        return scores.index(choice) / (len(scores) - 1) if isinstance(scores, list) else scores[choice]

    def render(self) -> str:
        """Its line in the prompt."""
        order = "from worst to best: " if isinstance(self.choices, list) else ""
        others = f"; or else {', '.join(self.drop)}" if self.drop else ""
        return f"- {self.name}: {self.text} ({order}{', '.join(self.choices)}{others})"


class RubricJudgeConfig(JudgeConfig):
    """`path` is a TOML or JSON file of `criteria`, whose weights `weights` overrides. `max_criteria` is per call."""

    id: str = "rubric"
    path: Path
    weights: dict[str, Weight] = Field(default_factory=dict)
    question_field: str = ""
    answer_field: str = ""
    view: JudgeView = "full_trace"
    max_criteria: int | None = Field(default=None, ge=1)
    structured_output: bool = False


class Verdict(BaseModel):
    name: str
    reason: str
    verdict: str


class Verdicts(BaseModel):
    verdicts: list[Verdict]


class RubricJudge(Judge[Verdicts, RubricJudgeConfig]):
    """The weighted mean of the criteria's scores. Each is also the metric `<judge>/<criterion>`.

    The prompt's placeholders are `{question}`, `{response}`, `{criteria}` and `{reference}`.
    """

    prompt = _RUBRIC_PROMPT
    schema = Verdicts

    def __init__(self, config: RubricJudgeConfig | None = None) -> None:
        super().__init__(config)
        path, weights = self.config.path, self.config.weights
        listed = [as_config(Criterion, item, f"A criterion in {path}") for item in builtin._read(path)]
        self.criteria = [item.model_copy(update={"weight": weights.get(item.name, item.weight)}) for item in listed]
        names = {item.name for item in listed}
        if unknown := weights.keys() - names:
            raise ConfigError(f"weights names {', '.join(sorted(unknown))}, but {path} has {', '.join(sorted(names))}.")
        if len(names) < len(listed) or not any(item.weight for item in self.criteria):
            raise ConfigError(f"{path} needs criteria with different names, and at least one with a weight above 0.")

    async def score(self, task: TaskData, trace: Trace) -> float | None:
        size = self.config.max_criteria or len(self.criteria)
        batches = [self.criteria[start : start + size] for start in range(0, len(self.criteria), size)]
        given: dict[str, str] = {}
        # Every call is paid for, so each is waited for and recorded even if one fails.
        for result in await asyncio.gather(*(self._ask(task, trace, part) for part in batches), return_exceptions=True):
            if isinstance(result, BaseException):
                raise result
            given |= result
        for item in self.criteria:
            self._record(trace, item, given[item.name])
        if dropping := [f"{item.name}={given[item.name]}" for item in self.criteria if given[item.name] in item.drop]:
            trace.drop(f"{self.reward_name}: {', '.join(dropping)}")
            return None
        earned = math.fsum(item.weight * item.score(given[item.name]) for item in self.criteria)
        return earned / math.fsum(item.weight for item in self.criteria)

    async def _ask(self, task: TaskData, trace: Trace, criteria: list[Criterion]) -> dict[str, str]:
        field = self.config.answer_field
        fields = _case(self, task, trace) | {
            "criteria": "\n".join(item.render() for item in criteria),
            "reference": f"\nA right answer, to compare with:\n{task_field(task, field)}\n" if field else "",
        }
        if self.config.structured_output:
            response = await self.evaluate(trace=trace, **fields)
        else:
            prompt = f"{self.build_messages(**fields)}{_RUBRIC_FORMAT}"
            response = await self.complete(prompt, trace=trace, parse=_first_verdicts)
        verdicts = response.parsed.verdicts if response.parsed else []
        given = {entry.name: entry.verdict for entry in verdicts}
        if len(verdicts) != len(criteria) or any(given.get(item.name) not in item.answers for item in criteria):
            raise NoVerdict(f"the judge must give one allowed verdict for each criterion, and gave {given}")
        return given

    def _record(self, trace: Trace, criterion: Criterion, verdict: str) -> None:
        name = f"{self.reward_name}/{criterion.name}"
        if verdict not in criterion.drop:
            trace.record_metric(name, criterion.score(verdict))
        if criterion.drop or isinstance(criterion.choices, dict):
            trace.record_metrics({f"{name}/{answer}": answer == verdict for answer in criterion.answers})


def _case(judge: ReferenceJudge | RubricJudge, task: TaskData, trace: Trace) -> dict[str, str]:
    """In our own prompts the policy's text is fenced in. Someone else's prompt gets it as verifiers gives it."""
    response = judge_response(trace, judge.config.view)
    if judge.prompt in (_REFERENCE_PROMPT, _RUBRIC_PROMPT):
        response = prompts.shown(prompts.Untrusted(response))
    return {"question": judge_question(task, judge.config.question_field), "response": response}


def _first_verdicts(response: JudgeResponse[Any]) -> Verdicts:
    text = without_thinking(response.text) or ""
    for brace in re.finditer(r"\{", text):
        try:
            value = json.JSONDecoder().raw_decode(text, brace.start())[0]
        except (ValueError, RecursionError):
            continue
        if "verdicts" in value:
            return Verdicts.model_validate(value)
    raise NoVerdict("the judge gave no JSON object with verdicts")
