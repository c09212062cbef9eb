"""The core of every judge, which calls a model and reads its reply, and `vf.Judge`, the reward that is built on it."""

import asyncio
import inspect
import json
import re
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from vfnb.models.model import Model, check_keys, connect
from vfnb.records.calls import ModelCall, Request, Response
from vfnb.records.config import explain, merge_sampling
from vfnb.records.errors import ConfigError, ContextLengthError, TaskError
from vfnb.records.images import joined
from vfnb.records.messages import Message, SystemMessage, UserMessage
from vfnb.records.replies import ReplyMaker
from vfnb.records.trace import Forfeit, Score, Trace, checked_number, running_signal
from vfnb.scoring.graders import json_values
from vfnb.scoring.graders.thinking import without_thinking
from vfnb.scoring.judges import prompts
from vfnb.scoring.judges.prompts import Untrusted
from vfnb.support.jsonable import jsonable
from vfnb.support.text import one_line, printable

_MARKER = re.compile(r"(?<![^\W_])grade[*_ ]{0,4}[:：][\s*_`\"'(\[]{0,6}", re.IGNORECASE)
_LINE_OPENING = re.compile(r"[\W_]*(?:(?:my|final|overall) )*", re.IGNORECASE)
_CLOSERS = r"[*_`\"')\]]*"
# What may follow a grade. Any other word makes it prose, as in "GRADE: I think so".
_ENDING = re.compile(rf"{_CLOSERS}(?:[.!]?{_CLOSERS}\s*\Z|[.!,;:]\s|\s+(?:[(–—]|- |because\b|since\b))", re.IGNORECASE)
_DOUBT = re.compile(r"\W*(?:or|maybe|perhaps)\b", re.IGNORECASE)

T = TypeVar("T")
Filled = TypeVar("Filled", bound=BaseModel)


class NoVerdict(TaskError):
    """The judge's reply cannot be turned into a score."""


async def call_judge(
    name: str,
    model: Model,
    request: Request,
    read: Callable[[Response], Any] | None,
    trace: Trace | None,
    saved_messages: list[Message] | None = None,
) -> tuple[Response, Any]:
    """One call to a judge's model: its response, and what `read` makes of that.

    The call and its cost are recorded on the trace, also if it fails. `saved_messages` are recorded in place of those
    that were sent.
    """
    calls: list[ModelCall] = []
    messages, began, signal = saved_messages or request.messages, time.time(), running_signal.get()
    record: dict[str, Any] = {"name": name, "request": {"model": model.name, "messages": messages}}
    try:
        async with connect(model, request.sampling) as connection:
            digest = ReplyMaker().digest(connection.identity, request.sampling, request.messages)
            while True:
                response = await connection.complete(request, calls)
                record["response"] = {"message": response.message, "usage": response.usage, "parsed": None}
                record |= {"digest": digest, "call": calls[-1]} | ({} if read else {"unread": True})
                try:
                    record["response"]["parsed"] = read and _read_whole(response, read)
                    return response, record["response"]["parsed"]
                except Exception:
                    # A saved reply that still gives no verdict is no answer to the question, which is asked anew.
                    if calls[-1].time.start >= began:
                        raise
    finally:
        if signal:
            signal.seconds = (signal.seconds or 0.0) - (time.time() - began)
        if trace is not None:
            trace.info.setdefault("judge_calls", []).append(record | {"version": signal and signal.version})
            # A saved reply from this trace's own earlier scoring is counted there already.
            uncounted = (call for call in calls if not trace.timing.start <= call.time.start < began)
            trace.extra_usage += [call.usage for call in uncounted if call.usage]


def _read_whole(response: Response, read: Callable[[Response], Any]) -> Any:
    if response.finish_reason == "length":
        raise NoVerdict("the judge was cut off before it had finished; raise its max_tokens, unless a filter did it")
    return read(response)


async def gather_calls(calls: Iterable[Awaitable[T]]) -> list[T]:
    """As `asyncio.gather`, but a failure is raised only once all have ended, since each is paid for and recorded."""
    tasks = [asyncio.ensure_future(call) for call in calls]
    await asyncio.gather(*tasks, return_exceptions=True)
    return [task.result() for task in tasks]


def no_verdict(reason: str, text: str) -> NoVerdict:
    return NoVerdict(f"{reason}. It ended: {one_line(text[-200:], 200)!r}")


def filled_in(schema: type[Filled], text: str) -> Filled:
    value = json_values.json(text)
    if value is None:
        raise no_verdict("the judge gave no verdict as JSON", text)
    try:
        return schema.model_validate(value)
    except ValidationError as error:
        raise NoVerdict(f"the judge gave no verdict that fits {schema.__name__}: {explain(error)}") from None


def checked_grades(grades: object) -> dict[str, float]:
    given = grades if isinstance(grades, Mapping) else {}
    scores = {str(grade).strip(): checked_number(given[grade], f"The score for {grade!r}", 1) for grade in given}
    if len({grade.casefold() for grade in scores if grade}) < max(len(given), 2):
        raise ConfigError(
            f'Give two or more different grades, letter case aside, as in {{"no": 0, "yes": 1}}, not {grades!r}.'
        )
    return scores


def grade_in(text: str, grades: Mapping[str, float]) -> float | None:
    """The grade that opens the last line; failing that, all must agree, as one may be quoted from the reply."""
    markers = list(_MARKER.finditer(text))
    last_line = text.rfind("\n") + 1
    closing = [marker for marker in markers if marker.start() >= last_line]
    if closing and _LINE_OPENING.fullmatch(text, last_line, closing[0].start()):
        markers = closing
    else:
        markers = [marker for marker in markers if not text.endswith(tuple("\"'“‘"), 0, marker.start())]
    given = {_opening_grade(text[marker.end() :].partition("\n")[0], grades) for marker in markers}
    return grades.get(given.pop() or "") if len(given) == 1 else None


def _opening_grade(line: str, grades: Mapping[str, float]) -> str | None:
    for grade in sorted(grades, key=len, reverse=True):
        if line[: len(grade)].casefold() == grade.casefold() and (ending := _ENDING.match(line, len(grade))):
            rest = line[ending.end() :].strip(" .*_`()").casefold()
            is_hedged = _DOUBT.match(rest) or any(rest == other.casefold() for other in grades if other != grade)
            return None if is_hedged else grade
    return None


class Asker:
    """The base class of vfnb's judges: a model of their own, its sampling and a name."""

    def __init__(self, model: Model, sampling: Mapping[str, Any] | None, name: str) -> None:
        if not isinstance(model, Model):
            raise ConfigError(f"A judge needs a Model of its own, as vf.Model(name) makes, not {model!r}.")
        self.model, self.sampling, self.__name__ = model, merge_sampling(model.sampling, sampling), name

    async def _verdict(self, prompt: list[Any], read: Callable[[str], Any], trace: Trace | None) -> tuple[Any, str]:
        """What `read` makes of the model's text outside thinking, and that text. None from it raises NoVerdict."""

        def read_verdict(response: Response) -> Any:
            text = without_thinking(response.message.text) or ""
            verdict = read(text)
            if verdict is None:
                raise no_verdict("the judge gave no verdict", text)
            return verdict

        guard = SystemMessage(content=prompts.GUARD)
        request = Request(messages=[guard, UserMessage(content=joined(prompt))], sampling=self.sampling)
        # The trace has the images already.
        saved: list[Message] = [guard, UserMessage(content=prompts.without_images(prompt))]
        response, verdict = await call_judge(self.__name__, self.model, request, read_verdict, trace, saved)
        return verdict, without_thinking(response.message.text) or ""

    def __vfnb_check__(self) -> None:
        check_keys(self.model)

    def __vfnb_fingerprint__(self) -> object:
        return {name: value for name, value in vars(self).items() if name != "__signature__"}

    def __repr__(self) -> str:
        return printable(f"<{type(self).__name__} {self.__name__}, asking {self.model.name}>")


class Judge(Asker):
    """A reward that fills in a prompt, asks `model`, and reads a score from its reply. List it in `rewards=`.

    The prompt's placeholders are `{reply}`, `{reasoning}`, `{transcript}`, `{prompt}` and any task field, each with its
    images. The first three are fenced in, so that the policy's text cannot pass for yours. The score's `reason` is what
    the judge said. A reply with no usable verdict leaves the episode unscored.

    >>> judge = Judge(judge_model, "Is this polite?\\n{reply}", grades={"yes": 1, "no": 0})
    >>> await judge(reply="Thank you.")  # try it

    Args:
        grades: The verdicts to choose from, with their scores. The judge is told to end with `GRADE: <one of them>`.
            By default, C (correct) is 1 and I (incorrect) is 0.
        schema: Instead, a pydantic model for the judge to fill in as JSON. Its `score` is the score, unless `parse`
            is given.
        parse: Turns the judge's text, or the filled-in `schema`, into a score. None means no verdict.
        sampling: Laid over the model's own.
    """

    def __init__(
        self,
        model: Model,
        prompt: str,
        *,
        grades: Mapping[str, float] | None = None,
        schema: type[BaseModel] | None = None,
        parse: Callable[[Any], Any] | None = None,
        sampling: Mapping[str, Any] | None = None,
        name: str = "judge",
    ) -> None:
        super().__init__(model, sampling, name)
        if grades is not None and (schema or parse):
            raise ConfigError("Give a judge grades, or else schema and parse.")
        if schema is not None and not (isinstance(schema, type) and issubclass(schema, BaseModel)):
            raise ConfigError(f"A judge's schema must be a pydantic model class, not {schema!r}.")
        if parse is not None and (not callable(parse) or inspect.iscoroutinefunction(parse)):
            raise ConfigError(f"A judge's parse must be a plain function, not {parse!r}.")
        if schema and not parse and "score" not in schema.model_fields and not hasattr(schema, "score"):
            raise ConfigError(f"{schema.__name__} has no `score`. Add one, or give parse= to turn it into a score.")
        self.prompt, self.schema, self.parse = prompt, schema, parse
        self.grades = None if schema or parse else checked_grades({"C": 1, "I": 0} if grades is None else grades)
        prompts.check(prompt)
        if not {"reply", "reasoning", "transcript"} & set(self._fields()):
            raise ConfigError(
                "A judge's prompt needs {reply} or {transcript} or {reasoning}, or it has nothing to judge."
            )
        fields = [field for field in self._fields() if field not in ("trace", "transcript")]
        parameters = [inspect.Parameter(field, inspect.Parameter.KEYWORD_ONLY) for field in fields]
        optional = inspect.Parameter("trace", inspect.Parameter.KEYWORD_ONLY, default=None)
        self.__signature__ = inspect.Signature([*parameters, optional])

    async def __call__(self, *, trace: Trace | None = None, **fields: Any) -> Any:
        if "reply" in fields:
            fields["reply"] = Untrusted(without_thinking(fields["reply"]) or "")
        if "reasoning" in fields:
            fields["reasoning"] = Untrusted(fields["reasoning"] or "")
        if "transcript" in self._fields() and (trace or "transcript" in fields):
            fields["transcript"] = prompts.transcript(trace.all_messages) if trace else Untrusted(fields["transcript"])
        if trace and "prompt" in fields:
            fields["prompt"] = trace.task.data.prompt or ""
        if "state" in fields:
            fields["state"] = prompts.fenced(fields["state"])
        if absent := [name for name in self._fields() if jsonable(fields.get(name)) is None]:
            raise ValueError(f"The judge needs {absent[0]!r}, which is missing. Give it a value, or drop the task.")
        try:
            return await self._score(fields, trace)
        except ContextLengthError:
            if not self._is_mostly_the_policys(fields, trace):
                raise
            # Unscored, it would pay a policy to write more than its judge can read.
            lowest = min([0.0, *(self.grades or {}).values()])
            raise Forfeit("the policy wrote more than the judge can read", lowest) from None

    def _is_mostly_the_policys(self, fields: Mapping[str, Any], trace: Trace | None) -> bool:
        """Whether the policy's part of the request is longer than the rest, which is the task author's."""
        texts = (prompts.without_images(prompts.field_pieces(name, fields[name])) for name in self._fields())
        whole = len(self.prompt) + sum(map(len, texts))
        written = sum(len(value) for value in fields.values() if isinstance(value, Untrusted))
        if trace and "transcript" in fields:
            written -= len(trace.task.data.prompt_text)
        return 2 * written > whole

    async def _score(self, fields: dict[str, Any], trace: Trace | None) -> Any:
        verdict, said = await self._ask(fields, trace)
        if isinstance(verdict, Mapping):
            return {name: _with_reason(value, said) for name, value in verdict.items()}
        return _with_reason(verdict, said)

    async def _ask(self, fields: Mapping[str, Any], trace: Trace | None) -> tuple[Any, str]:
        return await self._verdict([*prompts.pieces(self.prompt, fields), self._instruction()], self._read, trace)

    def _read(self, text: str) -> Any:
        if self.grades is not None:
            return grade_in(text, self.grades)
        value = filled_in(self.schema, text) if self.schema else text
        verdict = self.parse(value) if self.parse else getattr(value, "score", None)
        return None if isinstance(verdict, Mapping) and not verdict else verdict

    def _instruction(self) -> str:
        if self.grades is not None:
            choices = " or ".join(f"`GRADE: {grade}`" for grade in self.grades)
            return f"\n\nEnd your reply with one line: {choices}."
        if self.schema:
            schema = json.dumps(self.schema.model_json_schema())
            return f"\n\nEnd your reply with a JSON object that fits this schema: {schema}"
        return ""

    def _fields(self) -> list[str]:
        return prompts.placeholders(self.prompt)


def _with_reason(verdict: Any, said: str) -> Any:
    """What is no score, such as `vf.SKIP`, is left for the scorer. A Score from `parse` has its own reason."""
    try:
        return verdict if isinstance(verdict, Score) else Score(verdict, said)
    except (TypeError, ValueError, OverflowError):
        return verdict
