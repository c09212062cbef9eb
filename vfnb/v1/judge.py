"""verifiers' Judge, and its judges `reference` and `rubric`. They keep its settings, placeholders and scores."""

import functools
import json
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any, Generic, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator
from typing_extensions import TypeVar

from vfnb.loading.settings import as_table, from_text, model_from, read_file
from vfnb.models.model import Model, check_keys
from vfnb.records.calls import Request, Response, Usage
from vfnb.records.config import BaseConfig, as_config, generic_argument, merge_sampling
from vfnb.records.errors import ConfigError
from vfnb.records.messages import Message, UserMessage, parse_messages
from vfnb.records.task_data import TaskData
from vfnb.records.trace import Trace
from vfnb.scoring.graders.thinking import without_thinking
from vfnb.scoring.judges import prompts
from vfnb.scoring.judges.builtin import evenly_spaced, read_rubric, weighted_mean, without_description
from vfnb.scoring.judges.judge import NoVerdict, call_judge, filled_in, gather_calls, no_verdict
from vfnb.scoring.signal import Signal
from vfnb.v1.configs import BaseClientConfig, SamplingConfig
from vfnb.v1.decorators import declare_needs
from vfnb.v1.plugins import find_plugin, narrowed
from vfnb.v1.utils import parse_judge_choice

JudgeView = Literal["last_reply", "full_trace"]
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


class JudgeConfig(BaseClientConfig):
    """A judge's model and endpoint, which never default to the policy's. `prompt` is a file that replaces its own."""

    id: str = ""
    name: str = ""
    weight: float = Field(default=1.0, allow_inf_nan=False)
    model: Any = None
    """A model's name at `base_url`, or a `vfnb.Model`."""
    sampling: SamplingConfig = SamplingConfig()
    prompt: Path | None = None

    def signal(self) -> Signal:
        """The reward that it adds to a task."""
        judge = load_judge(self)
        kind = type(judge)
        if kind.score is Judge.score:
            raise ConfigError(f"{kind.__name__} needs `async def score(self, task, trace)` to be listed in judges.")
        declare_needs(kind.score)
        judge.__vfnb_check__()
        # The lowest priority lists it after the task's own rewards.
        return Signal(judge.score, "reward", name=judge.reward_name, weight=judge.config.weight, priority=-(2**31))

    def __vfnb_check__(self) -> None:
        check_keys(_model_of(self))


ParsedT = TypeVar("ParsedT", default=Any)
ConfigT = TypeVar("ConfigT", bound=JudgeConfig, default=JudgeConfig)


class JudgeResponse(BaseModel, Generic[ParsedT]):
    """A judge's text, and what `parse` or the schema made of it."""

    text: str
    parsed: ParsedT | None = None
    usage: Usage | None = None


class Judge(Generic[ParsedT, ConfigT]):
    """A prompt, a model of its own, and a way to read the reply.

    Set `prompt`, write `parse`, and await `evaluate(trace=trace, **fields)` in a reward. With `score`, it can be listed
    in a task's `judges` instead. A reply that cannot be read raises, which leaves the episode unscored.
    """

    prompt: str | None = None
    schema: type[BaseModel] | None = None

    def __init__(self, config: ConfigT | None = None) -> None:
        self.config: ConfigT = config or as_config(generic_argument(type(self), JudgeConfig), None, "config")  # type: ignore[assignment]
        if self.config.prompt is not None:
            self.prompt = read_file(self.config.prompt, "A judge's prompt")

    @property
    def reward_name(self) -> str:
        """The config's `name`, else its `id`, else the class's name in snake case, without `Judge`."""
        own = snake_case(type(self).__name__.removesuffix("Judge"))
        return self.config.name or self.config.id or own or "judge"

    def build_messages(self, **fields: Any) -> str | list[Message]:
        """The prompt with each `{field}` filled in. Other braces stay, and so do those inside a value."""
        if self.prompt is None:
            raise ConfigError(f"{type(self).__name__} needs a `prompt`, or a build_messages of its own.")
        return re.sub(r"\{([^{}]+)\}", lambda match: str(fields.get(match[1], match[0])), self.prompt)

    def parse(self, response: JudgeResponse[ParsedT]) -> ParsedT:
        """By default the filled-in schema, or with no schema the text."""
        return response.parsed if self.schema else response.text  # type: ignore[return-value]

    async def score(self, task: TaskData, trace: Trace) -> float | Mapping[str, float] | None:
        """The reward, where the judge is listed in `judges`."""
        raise NotImplementedError(f"{type(self).__name__} has no score method.")

    async def evaluate(self, *, trace: Trace | None = None, **fields: Any) -> JudgeResponse[ParsedT]:
        """Fill in the prompt, ask, and parse. With `trace`, the call and its cost are recorded there."""
        return await self.complete(self.build_messages(**fields), trace=trace, schema=self.schema, parse=self.parse)

    async def complete(
        self,
        messages: str | list[Message],
        *,
        trace: Trace | None = None,
        schema: type[BaseModel] | None = None,
        parse: Callable[[JudgeResponse[Any]], Any] | None = None,
        **sampling: Any,
    ) -> JudgeResponse[Any]:
        """One call with these messages. `sampling` is laid over the config's."""
        model = _model_of(self.config)
        sent = [UserMessage(content=messages)] if isinstance(messages, str) else parse_messages(messages)
        own = self.config.sampling.model_dump(exclude_none=True)
        shape = {"response_format": schema} if schema else None
        sampling = merge_sampling(model.sampling, own, sampling, shape)
        request = Request(messages=list(sent), sampling=sampling)

        def read(reply: Response) -> Any:
            text = reply.message.text
            parsed = filled_in(schema, text) if schema else None
            return parse(JudgeResponse(text=text, parsed=parsed, usage=reply.usage)) if parse else parsed

        reply, parsed = await call_judge(self.reward_name, model, request, read if schema or parse else None, trace)
        return JudgeResponse(text=reply.message.text, parsed=parsed, usage=reply.usage)

    def __vfnb_check__(self) -> None:
        self.config.__vfnb_check__()

    def __vfnb_fingerprint__(self) -> object:
        """All that can change a verdict."""
        left_out = {"weight", "headers", "headers_from_env", "api_key_var", "timeout", "prompt", "path"}
        settings = {name: value for name, value in self.config if name not in left_out}
        return settings, self.prompt, {name: value for name, value in vars(self).items() if name != "config"}


class ReferenceJudgeConfig(JudgeConfig):
    """A ReferenceJudge's settings.

    `choices` are the verdicts for right and for wrong. With no `question_field`, the question is the prompt.
    """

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
    """A judge that gives 1 if it finds the reply right, else 0. An empty reply scores 0 with no call.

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
    """One question of a rubric.

    `choices` are verdicts from worst to best, or a dict of their scores. A verdict in `drop` drops the trace.
    """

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
        return (evenly_spaced(self.choices) if isinstance(self.choices, list) else self.choices)[choice]

    def render(self) -> str:
        """Its line in the prompt."""
        order = "from worst to best: " if isinstance(self.choices, list) else ""
        others = f"; or else {', '.join(self.drop)}" if self.drop else ""
        return f"- {self.name}: {self.text} ({order}{', '.join(self.choices)}{others})"


class RubricJudgeConfig(JudgeConfig):
    """A RubricJudge's settings.

    `path` is a TOML or JSON file of `criteria`, whose weights `weights` overrides. `max_criteria` is per call.
    """

    id: str = "rubric"
    path: Path
    weights: dict[str, Weight] = Field(default_factory=dict)
    question_field: str = ""
    answer_field: str = ""
    view: JudgeView = "full_trace"
    max_criteria: int | None = Field(default=None, ge=1)
    structured_output: bool = False


class Verdict(BaseModel):
    """A judge's answer for one criterion. As in verifiers, it must give a reason."""

    model_config = ConfigDict(json_schema_extra=without_description)

    name: str
    reason: str
    verdict: str


class Verdicts(BaseModel):
    """A judge's answers for a rubric."""

    model_config = ConfigDict(json_schema_extra=without_description)

    verdicts: list[Verdict]


class RubricJudge(Judge[Verdicts, RubricJudgeConfig]):
    """A judge that gives the weighted mean of the criteria's scores. Each is also the metric `<judge>/<criterion>`.

    The prompt's placeholders are `{question}`, `{response}`, `{criteria}` and `{reference}`.
    """

    prompt = _RUBRIC_PROMPT
    schema = Verdicts

    def __init__(self, config: RubricJudgeConfig | None = None) -> None:
        super().__init__(config)
        path, weights = self.config.path, self.config.weights
        listed = [as_config(Criterion, item, f"A criterion in {path}") for item in read_rubric(path)]
        self.criteria = [item.model_copy(update={"weight": weights.get(item.name, item.weight)}) for item in listed]
        names = {item.name for item in listed}
        if unknown := weights.keys() - names:
            raise ConfigError(f"weights names {', '.join(sorted(unknown))}, but {path} has {', '.join(sorted(names))}.")
        if len(names) < len(listed) or not any(item.weight for item in self.criteria):
            raise ConfigError(f"{path} needs criteria with different names, and at least one with a weight above 0.")

    async def score(self, task: TaskData, trace: Trace) -> float | None:
        size = self.config.max_criteria or len(self.criteria)
        batches = [self.criteria[start : start + size] for start in range(0, len(self.criteria), size)]
        answers = await gather_calls(self._ask(task, trace, batch) for batch in batches)
        given = {name: verdict for answer in answers for name, verdict in answer.items()}
        for item in self.criteria:
            self._record(trace, item, given[item.name])
        if dropping := [f"{item.name}={given[item.name]}" for item in self.criteria if given[item.name] in item.drop]:
            trace.drop(f"{self.reward_name}: {', '.join(dropping)}")
            return None
        return weighted_mean(self.criteria, {item.name: item.score(given[item.name]) for item in self.criteria})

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


def judge_class(judge_id: str) -> type[Judge[Any, Any]]:
    return find_plugin(judge_id, Judge, {"reference": ReferenceJudge, "rubric": RubricJudge})


def import_judge(judge_id: str) -> ModuleType:
    """The module that defines the Judge with this id."""
    return sys.modules[judge_class(judge_id).__module__]


def judge_config_type(judge_id: str) -> type[JudgeConfig]:
    """The config class of that judge."""
    return generic_argument(judge_class(judge_id), JudgeConfig)


def load_judge(config: JudgeConfig) -> Judge[Any, Any]:
    """The Judge that `config.id` names, with that config."""
    return judge_class(config.id)(resolve_judge_config(config))


def resolve_judge_config(entry: Any) -> JudgeConfig:
    judge_id = entry.id if isinstance(entry, JudgeConfig) else as_table(entry, "A judge").get("id")
    if not judge_id:
        raise ConfigError("Each of the judges needs an id: reference, rubric, or a package that exports a Judge.")
    kind = judge_config_type(judge_id)
    if isinstance(entry, JudgeConfig):
        return narrowed(entry, kind)
    return as_config(kind, from_text(kind, entry), judge_id)


def check_endpoints(values: Iterable[Any]) -> None:
    """Raise ConfigError if a judge among them, or in a config among them, has no endpoint or key."""
    for value in values:
        if hasattr(type(value), "__vfnb_check__"):
            value.__vfnb_check__()
        elif isinstance(value, BaseModel):
            check_endpoints(vars(value).values())


def judge_question(task: TaskData, question_field: str) -> str:
    """That field of the task, or with none named its prompt."""
    return task_field(task, question_field) if question_field else task.prompt_text


def judge_response(trace: Trace, view: JudgeView) -> str:
    return trace.last_reply if view == "last_reply" else trace.transcript


def judge_verdict(text: str, choices: Sequence[str]) -> str:
    """As `parse_judge_choice`, but no verdict raises."""
    choice = parse_judge_choice(text, choices)
    if choice is None:
        raise no_verdict(f"the judge said none of {', '.join(choices)}", text)
    return choice


def task_field(task: TaskData, field: str) -> str:
    """A field of the task as text, with the items of a list on lines of their own."""
    value = getattr(task, field, None)
    if value is None:
        raise ValueError(f"The judge needs the task's {field!r}, which is missing. Fill it in, or name another field.")
    return "\n".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


def snake_case(name: str) -> str:
    return re.sub("[A-Z]", lambda letter: f"_{letter[0].lower()}", name).lstrip("_")


def _model_of(config: JudgeConfig) -> Model:
    if isinstance(config.model, Model):
        return config.model
    client = {name: getattr(config, name) for name in BaseClientConfig.model_fields}
    return _shared_model(json.dumps([config.model, client, f"The judge's {type(config).__name__}"], default=str))


@functools.lru_cache(maxsize=64)
def _shared_model(settings: str) -> Model:
    """Rewards often make their judge anew for each call, and a run opens a connection for each Model."""
    return model_from(*json.loads(settings))


def _case(judge: ReferenceJudge | RubricJudge, task: TaskData, trace: Trace) -> dict[str, str]:
    """The question and the response for a prompt. Only in our own prompts is the policy's text fenced in."""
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
