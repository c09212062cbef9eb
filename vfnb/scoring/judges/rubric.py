"""A judge that goes through weighted criteria."""

import json
import math
import os
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator

from vfnb.models.model import Model
from vfnb.records.config import BaseConfig, as_config
from vfnb.records.errors import ConfigError
from vfnb.records.score import Score
from vfnb.records.trace import Trace
from vfnb.scoring.judges.asking import NoVerdict
from vfnb.scoring.judges.grades import checked_grades
from vfnb.scoring.judges.judge import Judge

_PROMPT = """\
Grade what a model did against each criterion, on its own.

The request:
{prompt}

What the model did:
{VIEW}

The criteria, each with the verdicts to choose from:
"""


class Criterion(BaseConfig):
    name: str
    text: str
    weight: float = Field(default=1.0, ge=0, allow_inf_nan=False)
    choices: dict[str, float] = Field(default={"no": 0.0, "yes": 1.0})

    @field_validator("choices", mode="before")
    @classmethod
    def _space_evenly(cls, value: Any) -> Any:
        if isinstance(value, list | tuple) and len(set(map(str, value))) == len(value) > 1:
            value = {choice: position / (len(value) - 1) for position, choice in enumerate(value)}
        return checked_grades(value)


class Verdict(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    name: str
    reason: str = ""
    verdict: str


class Verdicts(BaseModel):
    verdicts: list[Verdict]


class RubricJudge(Judge):
    """The weighted mean of the criteria's scores. Each is also recorded as the metric `<name>/<criterion>`.

    >>> RubricJudge(vf.Model("gpt-4.1"), [{"name": "cites", "text": "It names a source.", "weight": 2}])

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
        listed = _read(Path(criteria).expanduser()) if isinstance(criteria, str | os.PathLike) else criteria
        if not isinstance(listed, Sequence) or not all(isinstance(item, Mapping | Criterion) for item in listed):
            raise ConfigError('criteria must be a file, or a list such as [{"name": "true", "text": "It is true."}].')
        self.criteria = [as_config(Criterion, item, f"criterion {position}") for position, item in enumerate(listed)]
        if len({item.name.casefold() for item in self.criteria}) < len(self.criteria) or not any(
            item.weight for item in self.criteria
        ):
            raise ConfigError("A rubric needs criteria with different names, and at least one with a weight above 0.")
        if view not in ("reply", "transcript"):
            raise ConfigError(f'view must be "reply" or "transcript", not {view!r}.')
        lines = [f"- {item.name} ({', '.join(item.choices)}): {item.text}" for item in self.criteria]
        prompt = _PROMPT.replace("VIEW", view) + "\n".join(lines)
        super().__init__(model, prompt, schema=Verdicts, parse=self._scores_in, sampling=sampling, name=name)

    async def _score(self, fields: dict[str, Any], trace: Trace | None) -> Any:
        scores = (await self._ask(fields, trace)).verdict
        if trace:
            trace.record_metrics({f"{self.__name__}/{name}": score for name, score in scores.items()})
        total = math.fsum(item.weight for item in self.criteria)
        earned = math.fsum(item.weight * scores[item.name] for item in self.criteria)
        return Score(earned / total, "\n".join(f"{name}: {score.reason}" for name, score in scores.items()))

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


def _read(file: Path) -> Any:
    try:
        text = file.read_text(encoding="utf-8-sig")
        document = tomllib.loads(text) if file.suffix.lower() == ".toml" else json.loads(text)
    except (OSError, ValueError) as error:
        raise ConfigError(f"The rubric {file} cannot be read: {error}") from None
    criteria = document.get("criteria") if isinstance(document, dict) else document
    if not isinstance(criteria, list):
        raise ConfigError(f"{file} has no list called criteria. In TOML, start each one with [[criteria]].")
    return criteria
