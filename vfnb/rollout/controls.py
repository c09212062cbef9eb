"""Stops and intercepts, ready to run."""

import inspect
from dataclasses import dataclass
from typing import Any

from vfnb.records.calls import Request, Response
from vfnb.records.errors import ConfigError, TaskError, describe
from vfnb.records.messages import AssistantMessage, Message, ToolCall, ToolMessage, UserMessage
from vfnb.records.trace import Rewrite, Trace
from vfnb.scoring.signal import Arguments, Signal
from vfnb.support.concurrency import call_user, is_async
from vfnb.support.fingerprint import Code, Depth
from vfnb.support.text import one_line

_SUBJECTS = {"Request": "request", "Response": "response", "ToolCall": "tool_call", "ToolMessage": "tool_result"}


class Control:
    """A stop or an intercept. Its `subject` is what it looks at: one of the values of `_SUBJECTS`, or `trace`."""

    def __init__(self, signal: Signal, owner: object | None) -> None:
        self.signal = signal
        self.label = f"{signal.kind} {signal.name}"
        self._is_method = owner is not None and signal.takes_self
        self._on_loop = is_async(signal.function)
        self.code = Code(signal.function, owner if self._is_method else None)
        parameters = inspect.signature(signal.function).parameters.values()
        self._given = {item.name: meaning for item in parameters if (meaning := _meaning(item))}
        self.arguments = Arguments(signal.function, f"The {self.label}", skip=self._is_method, given=self._given)
        subjects = [meaning for meaning in self._given.values() if meaning != "trace"]
        allowed = ["request", "response"] if signal.kind == "stop" else list(_SUBJECTS.values())
        if len(subjects) > 1 or not set(subjects) <= set(allowed) or (signal.kind == "intercept" and not subjects):
            amount = "at most" if signal.kind == "stop" else "exactly"
            raise ConfigError(f"The {self.label} must ask for {amount} one of: {', '.join(allowed)}.")
        self.subject = subjects[0] if subjects else "trace"

    def code_digest(self) -> str:
        """Without the containers that it reads."""
        return self.code.digest(Depth.CONSTANTS) + ("+skip_scoring" if self.signal.skip_scoring else "")

    async def call(self, task: object, trace: Trace, subject: object) -> Any:
        named = {name: trace if meaning == "trace" else subject for name, meaning in self._given.items()}
        positional = (task,) if self._is_method else ()
        try:
            result = await call_user(
                self.signal.function, self._on_loop, *positional, **self.arguments.build(trace), **named
            )
        except Exception as error:
            raise self.fault(describe(error)) from error
        # An intercept that returns nothing may have changed its subject in place.
        return subject if result is None and self.signal.kind == "intercept" else result

    def fault(self, text: str) -> TaskError:
        return TaskError(f"{self.label}: {text}")

    def wrong_return(self, result: object, expected: str) -> TaskError:
        return self.fault(f"it must return {expected}, not {one_line(repr(result), 60)}")


def _meaning(parameter: inspect.Parameter) -> str | None:
    annotation = parameter.annotation
    if annotation is parameter.empty:
        return parameter.name if parameter.name in _SUBJECTS.values() else None
    # By name, since the annotation may be text that cannot be evaluated, and a Trace may have generic arguments.
    text = annotation if isinstance(annotation, str) else getattr(annotation, "__name__", "")
    name = text.partition("[")[0].strip("'\"").rpartition(".")[2]
    return "trace" if name == "Trace" else _SUBJECTS.get(name)


@dataclass
class Controls:
    """The stops and intercepts of one class of task. Each method records on the trace what it changed."""

    all: list[Control]

    async def stops(self, task: object, trace: Trace, kind: str, subject: object = None) -> bool:
        """Whether the attempt is over, once the stops that look at this kind of thing have been tested."""
        for stop in self._of("stop", kind):
            if trace.stop_condition is not None:
                break
            verdict = await stop.call(task, trace, subject)
            if type(verdict).__name__ not in ("bool", "bool_"):
                raise stop.wrong_return(verdict, "True or False")
            if verdict and trace.stop_condition is None:
                trace.stop(stop.signal.name)
                if stop.signal.skip_scoring:
                    trace.info["scoring_skipped"] = stop.signal.name
        return trace.stop_condition is not None

    async def rewrite_request(self, task: object, trace: Trace, request: Request, new: int) -> list[Message]:
        """The request's last `new` messages, which are not in the graph yet, as the intercepts leave them."""
        start = len(request.messages) - new
        for intercept in self._of("intercept", "request"):
            before, request = request, await _edited(intercept, task, trace, request, start)
            for offset, pair in enumerate(zip(before.messages[start:], request.messages[start:], strict=True)):
                if pair[0] != pair[1]:
                    trace.request_rewrites.append(
                        Rewrite(handler=intercept.signal.name, node=len(trace.nodes) + offset)
                    )
        return request.messages[start:]

    async def rewrite_response(self, task: object, trace: Trace, response: Response) -> Response:
        for intercept in self._of("intercept", "response"):
            result = await intercept.call(task, trace, response.model_copy(deep=True))
            message = result.message if isinstance(result, Response) else result
            if message == response.message or (message == response.message.text and not response.message.tool_calls):
                continue
            message = AssistantMessage(content=message) if isinstance(message, str) else message
            if not isinstance(message, AssistantMessage) or message != AssistantMessage(content=message.content):
                raise intercept.wrong_return(result, "None, or a reply of plain text with no tool calls or reasoning")
            rewrite = Rewrite(handler=intercept.signal.name, node=len(trace.nodes), original=response.message)
            trace.response_rewrites.append(rewrite)
            response = Response(message=message, finish_reason="stop", usage=response.usage)
        return response

    async def gate(
        self, task: object, trace: Trace, request: Request, call: ToolCall, node: int
    ) -> ToolCall | ToolMessage:
        """The call to run, or the result that stands in for it. `node` is where its result will be."""
        empty = ToolMessage(tool_call_id=call.id, name=call.name, content="")
        probe = request.model_copy(update={"messages": [*request.messages, empty]})
        for intercept in self._of("intercept", "request"):
            result = (await _edited(intercept, task, trace, probe, len(request.messages))).messages[-1]
            if isinstance(result, ToolMessage) and result != empty:
                trace.request_rewrites.append(Rewrite(handler=intercept.signal.name, node=node, blocked=True))
                return result
        for intercept in self._of("intercept", "tool_call"):
            verdict = await intercept.call(task, trace, call.model_copy())
            if isinstance(verdict, str):
                trace.request_rewrites.append(Rewrite(handler=intercept.signal.name, node=node, blocked=True))
                return empty.model_copy(update={"content": verdict})
            if not isinstance(verdict, ToolCall):
                raise intercept.wrong_return(verdict, "None, a vf.ToolCall to run instead, or text to block it with")
            # Checked afresh, since `model_copy` and assignment let a dict stand as the arguments.
            if (changed := ToolCall.model_validate(dict(verdict) | {"id": call.id})) != call:
                trace.request_rewrites.append(Rewrite(handler=intercept.signal.name, node=node, ran=changed))
                call = changed
        return call

    async def rewrite_result(self, task: object, trace: Trace, message: ToolMessage, node: int) -> ToolMessage:
        for intercept in self._of("intercept", "tool_result"):
            result = await intercept.call(task, trace, message)
            if not isinstance(result, str | ToolMessage):
                raise intercept.wrong_return(result, "None, text or a vf.ToolMessage")
            content = result.content if isinstance(result, ToolMessage) else result
            if content != message.content:
                trace.request_rewrites.append(Rewrite(handler=intercept.signal.name, node=node))
                message = ToolMessage(tool_call_id=message.tool_call_id, name=message.name, content=content)
        return message

    def _of(self, kind: str, subject: str) -> list[Control]:
        return [control for control in self.all if control.signal.kind == kind and control.subject == subject]


async def _edited(intercept: Control, task: object, trace: Trace, request: Request, start: int) -> Request:
    """What a request intercept makes of the request. Only messages from `start` on may change."""
    own_copy = Request(messages=request.messages, tools=request.tools, sampling=request.sampling)
    result = await intercept.call(task, trace, own_copy)
    if not isinstance(result, Request):
        raise intercept.wrong_return(result, "None or a vf.Request")
    if (len(result.messages), result.tools, result.sampling) != (
        len(request.messages),
        request.tools,
        request.sampling,
    ):
        raise intercept.fault("it may not add or remove messages, nor change the tools or the sampling")
    for position, (old, new) in enumerate(zip(request.messages, result.messages, strict=True)):
        if old is new or old == new:
            continue
        if position < start or not isinstance(old, UserMessage | ToolMessage):
            raise intercept.fault(f"it changed message {position}, but may change only new user and tool messages")
        if type(new) is not type(old) or dict(new) | {"content": None} != dict(old) | {"content": None}:
            raise intercept.fault(f"it may change only the content of message {position}")
        if not isinstance(new.content, str | list):
            raise intercept.fault(f"the content of message {position} must be text or a list of parts")
    return result
