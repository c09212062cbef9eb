"""verifiers' Judge: a prompt, a model of its own, and a way to read the reply."""

import copy
import functools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Generic, Literal

from pydantic import BaseModel, Field
from typing_extensions import TypeVar

from vfnb.loading.settings import model_from, read_file
from vfnb.models.model import Model, check_keys, connect
from vfnb.records.calls import ModelCall, Request, Response, Usage
from vfnb.records.config import as_config, generic_argument, merge_sampling
from vfnb.records.errors import ConfigError
from vfnb.records.messages import UserMessage, parse_messages
from vfnb.records.task_data import TaskData
from vfnb.records.trace import Trace, running_signal
from vfnb.scoring.judges.judge import NoVerdict, filled_in
from vfnb.scoring.signal import Signal
from vfnb.support.text import one_line
from vfnb.v1 import needs
from vfnb.v1.configs import BaseClientConfig, SamplingConfig
from vfnb.v1.decorators import declare_needs
from vfnb.v1.types import Messages
from vfnb.v1.utils.score import parse_judge_choice

JudgeView = Literal["last_reply", "full_trace"]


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
        from vfnb.v1.loaders import load_judge

        return _plugged(load_judge(self))

    def _model(self) -> Model:
        if isinstance(self.model, Model):
            return self.model
        client = {name: getattr(self, name) for name in BaseClientConfig.model_fields}
        return _shared_model(json.dumps([self.model, client, f"The judge's {type(self).__name__}"], default=str))

    def __vfnb_check__(self) -> None:
        check_keys(self._model())


@functools.lru_cache(maxsize=64)
def _shared_model(settings: str) -> Model:
    """Rewards often make their judge anew for each call, and a run opens a connection for each Model."""
    return model_from(*json.loads(settings))


ParsedT = TypeVar("ParsedT", default=Any)
ConfigT = TypeVar("ConfigT", bound=JudgeConfig, default=JudgeConfig)


class JudgeResponse(BaseModel, Generic[ParsedT]):
    """A judge's text, and what `parse` or the schema made of it."""

    text: str
    parsed: ParsedT | None = None
    usage: Usage | None = None


class Judge(Generic[ParsedT, ConfigT]):
    """Set `prompt`, write `parse`, and await `evaluate(trace=trace, **fields)` in a reward.

    With `score`, it can be listed in a task's `judges` instead. A reply that cannot be read raises, which leaves the
    episode unscored.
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

    def build_messages(self, **fields: Any) -> str | Messages:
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
        messages: str | Messages,
        *,
        trace: Trace | None = None,
        schema: type[BaseModel] | None = None,
        parse: Callable[[JudgeResponse[Any]], Any] | None = None,
        **sampling: Any,
    ) -> JudgeResponse[Any]:
        """One call with these messages. `sampling` is laid over the config's."""
        model = self.config._model()
        sent = [UserMessage(content=messages)] if isinstance(messages, str) else parse_messages(messages)
        own = self.config.sampling.model_dump(exclude_none=True)
        shape = {"response_format": _format_of(schema)} if schema else None
        sampling = merge_sampling(model.sampling, own, sampling, shape)
        calls: list[ModelCall] = []
        record: dict[str, Any] = {"name": self.reward_name, "request": {"model": model.name, "messages": sent}}
        try:
            async with connect(model, sampling) as connection:
                reply = await connection.complete(Request(messages=list(sent), sampling=sampling), calls)
            record["response"] = {"message": reply.message, "usage": reply.usage, "parsed": None}
            response = _read(reply, schema, parse)
            record["response"]["parsed"] = response.parsed
            return response
        finally:
            if trace is not None:
                signal = running_signal.get()
                trace.info.setdefault("judge_calls", []).append(record | {"version": signal and signal.version})
                trace.extra_usage += [call.usage for call in calls if call.usage]

    def __vfnb_check__(self) -> None:
        self.config.__vfnb_check__()

    def __vfnb_fingerprint__(self) -> object:
        """All that can change a verdict."""
        left_out = {"weight", "headers", "headers_from_env", "api_key_var", "timeout", "prompt", "path"}
        settings = {name: value for name, value in self.config if name not in left_out}
        return settings, self.prompt, {name: value for name, value in vars(self).items() if name != "config"}


def check_judges_of(kind: type) -> None:
    """Raise ConfigError if a judge that this class's code is seen to use has no endpoint or key."""
    functions = list(needs.own_functions(kind))
    made = [item for item in needs.called_bare(functions) if isinstance(item, type) and issubclass(item, Judge)]
    defaults = [
        generic_argument(item, JudgeConfig).model_construct() for item in made if item.__init__ is Judge.__init__
    ]
    needs.check_endpoints([*needs.globals_read(functions), *vars(kind).values(), *defaults])


def _plugged(judge: Judge[Any, Any]) -> Signal:
    score = type(judge).score
    if score is Judge.score:
        raise ConfigError(f"{type(judge).__name__} needs `async def score(self, task, trace)` to be listed in judges.")
    declare_needs(score)
    judge.__vfnb_check__()
    # The lowest priority lists it after the task's own rewards.
    return Signal(judge.score, "reward", name=judge.reward_name, weight=judge.config.weight, priority=-(2**31))


def _read(reply: Response, schema: type[BaseModel] | None, parse: Any) -> JudgeResponse[Any]:
    if reply.finish_reason == "length" and (schema or parse):
        raise NoVerdict("the judge was cut off before it had finished; raise its max_tokens")
    text = reply.message.text
    response: JudgeResponse[Any] = JudgeResponse(text=text, usage=reply.usage)
    if schema is not None:
        response.parsed = filled_in(schema, text)
    if parse is not None:
        response.parsed = parse(response)
    return response


@functools.lru_cache(maxsize=64)
def _format_of(schema: type[BaseModel]) -> dict[str, Any]:
    strict = _closed(copy.deepcopy(schema.model_json_schema()))
    name = re.sub(r"[^\w-]", "_", schema.__name__)
    return {"type": "json_schema", "json_schema": {"name": name, "schema": strict, "strict": True}}


def _closed(node: Any) -> Any:
    """Strict mode wants every object closed, with all its properties required."""
    for child in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
        _closed(child)
    if isinstance(node, dict) and node.get("type") == "object" and "properties" in node:
        node |= {"additionalProperties": False, "required": list(node["properties"])}
    if isinstance(node, dict) and node.get("default", ...) is None:
        del node["default"]
    return node


def snake_case(name: str) -> str:
    return re.sub("[A-Z]", lambda letter: f"_{letter[0].lower()}", name).lstrip("_")


def task_field(task: TaskData, field: str) -> str:
    """As text, the items of a list on lines of their own."""
    value = getattr(task, field, None)
    if value is None:
        raise ValueError(f"The judge needs the task's {field!r}, which is missing. Fill it in, or name another field.")
    return "\n".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


def judge_question(task: TaskData, question_field: str) -> str:
    """That field of the task, or with none named its prompt."""
    return task_field(task, question_field) if question_field else task.prompt_text


def judge_response(trace: Trace, view: JudgeView) -> str:
    """What a judge is to read of the trace."""
    return trace.last_reply if view == "last_reply" else trace.transcript


def judge_verdict(text: str, choices: Sequence[str]) -> str:
    """As `parse_judge_choice`, but no verdict raises."""
    if (choice := parse_judge_choice(text, choices)) is None:
        raise NoVerdict(f"the judge said none of {', '.join(choices)}. It ended: {one_line(text[-200:], 200)!r}")
    return choice
