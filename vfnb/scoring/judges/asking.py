"""One call to a judge's model, with its record."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

from pydantic import BaseModel, ValidationError

from vfnb.models.connections import connect
from vfnb.models.model import Model, check_keys
from vfnb.records.calls import ModelCall, Request, Response
from vfnb.records.config import explain, merge_sampling
from vfnb.records.errors import ConfigError, TaskError
from vfnb.records.messages import Content, Message, SystemMessage, UserMessage
from vfnb.records.trace import Trace, running_signal
from vfnb.scoring.answers import json_values
from vfnb.scoring.answers.thinking import without_thinking
from vfnb.scoring.judges import prompts
from vfnb.support.text import one_line, printable

Filled = TypeVar("Filled", bound=BaseModel)


class NoVerdict(TaskError):
    """The judge's reply cannot be turned into a score."""


class Ruling(NamedTuple):
    verdict: Any
    said: str
    """The judge's reply, without its thinking."""


class Asker:
    """What all judges share: a model of their own, and calls that are kept on a trace."""

    def __init__(self, model: Model, sampling: Mapping[str, Any] | None, name: str) -> None:
        if not isinstance(model, Model):
            raise ConfigError(f'A judge needs a Model of its own, such as vf.Model("gpt-4.1"), not {model!r}.')
        self.model, self.sampling, self.__name__ = model, merge_sampling(model.sampling, sampling), name

    async def _verdict(self, prompt: Content, read: Callable[[str], Any], trace: Trace | None) -> Ruling:
        """What `read` makes of the model's text. None from it raises NoVerdict."""
        messages: list[Message] = [SystemMessage(content=prompts.GUARD), UserMessage(content=prompt)]
        calls: list[ModelCall] = []
        saved = [messages[0], UserMessage(content=_without_images(prompt))]
        record: dict[str, Any] = {"name": self.__name__, "request": {"model": self.model.name, "messages": saved}}
        try:
            async with connect(self.model, self.sampling) as connection:
                response = await connection.complete(Request(messages=messages, sampling=self.sampling), calls)
            record["response"] = {"message": response.message, "usage": response.usage, "parsed": None}
            ruling = _ruling_in(response, read)
            record["response"]["parsed"] = ruling.verdict
            return ruling
        finally:
            if trace:
                signal = running_signal.get()
                trace.info.setdefault("judge_calls", []).append(record | {"version": signal and signal.version})
                trace.extra_usage += [call.usage for call in calls if call.usage]

    def __vfnb_check__(self) -> None:
        check_keys(self.model)

    def __vfnb_fingerprint__(self) -> object:
        return {name: value for name, value in vars(self).items() if name != "__signature__"}

    def __repr__(self) -> str:
        return printable(f"<{type(self).__name__} {self.__name__}, asking {self.model.name}>")


def filled_in(schema: type[Filled], text: str) -> Filled:
    value = json_values.json(text)
    if value is None:
        raise NoVerdict(f"the judge gave no verdict as JSON. {_ending(text)}")
    try:
        return schema.model_validate(value)
    except ValidationError as error:
        raise NoVerdict(f"the judge gave no verdict that fits {schema.__name__}: {explain(error)}") from None


def _without_images(prompt: Content) -> str:
    """The trace has the images already."""
    if isinstance(prompt, str):
        return prompt
    return "\n".join(part.text if part.type == "text" else "[image]" for part in prompt)


def _ruling_in(response: Response, read: Callable[[str], Any]) -> Ruling:
    if response.finish_reason == "length":
        raise NoVerdict("the judge was cut off before it had finished; raise its max_tokens")
    text = without_thinking(response.message.text) or ""
    verdict = read(text)
    if verdict is None:
        raise NoVerdict(f"the judge gave no verdict. {_ending(text)}")
    return Ruling(verdict, text)


def _ending(text: str) -> str:
    return f"It ended: {one_line(text[-200:], 200)!r}"
