"""Signals (rewards, metrics, stops and intercepts), and the arguments that they ask for by name."""

import enum
import functools
import inspect
import math
import numbers
from collections.abc import Callable, Collection, Iterable, Mapping
from types import MethodType
from typing import Any, Literal, overload

from vfnb.records.errors import ConfigError
from vfnb.records.messages import AssistantMessage
from vfnb.records.task_data import INJECTED_NAMES, TaskData, field_values, own_copy
from vfnb.records.trace import Trace
from vfnb.scoring.graders.thinking import thinking_in
from vfnb.support.fingerprint import may_await, reads_parameter
from vfnb.support.text import did_you_mean

SANDBOX_NAMES = frozenset({"runtime", "deployment"})

# A column called `image` becomes `task_image`, and one called `reasoning` shares its name with the policy's reasoning.
_OTHER_NAMES = {"image": "task_image", "task_reasoning": "reasoning"}

Kind = Literal["reward", "metric", "stop", "intercept"]
Function = Callable[..., Any]

DEFAULT_PROCESS_TIMEOUT = 60.0


class Arguments:
    """The arguments that one function asks for. `label` names it in errors.

    The caller fills the first `skip`, and those `given`.
    For a function that runs `before_reply`, `reasoning` can only be a field of the task.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        label: str,
        skip: int = 0,
        given: Collection[str] = (),
        *,
        before_reply: bool = False,
    ) -> None:
        try:
            parameters = list(inspect.signature(function).parameters.values())[skip:]
        except (TypeError, ValueError) as error:
            if isinstance(function, functools.partial) and isinstance(error.__cause__, TypeError):
                raise ConfigError(f"{label} {error.__cause__}. Check what functools.partial is given.") from None
            raise ConfigError(f"{label} has no signature to read. Wrap it, as in lambda reply: len(reply).") from None
        if positional := [item.name for item in parameters if item.kind is item.POSITIONAL_ONLY]:
            raise ConfigError(f"{label} takes {positional[0]!r} only by position. Wrap it, as in lambda reply: …")
        self._label, self._before_reply = label, before_reply
        self._bound = {*given, *(function.keywords if isinstance(function, functools.partial) else ())}
        self.takes_all = any(item.kind is item.VAR_KEYWORD for item in parameters)
        named = [item for item in parameters if item.kind in (item.POSITIONAL_OR_KEYWORD, item.KEYWORD_ONLY)]
        # A built-in grader's options are the author's to set: a column called `tolerance` must not change them.
        is_grader = str(getattr(getattr(function, "func", function), "__module__", "")).startswith(
            ("vfnb.scoring.graders.", "vfnb.scoring.code")
        )
        options = {item.name for item in named if is_grader and item.kind is item.KEYWORD_ONLY}
        self.names = [item.name for item in named if item.name not in self._bound | options]
        self.required = frozenset(item.name for item in named if item.default is item.empty) - self._bound
        self._wants_reasoning = "reasoning" in self.names and not before_reply
        used = {name for name in SANDBOX_NAMES.intersection(self.names) if reads_parameter(function, name)}
        self.uses_sandbox = bool(used)
        self.turn = getattr(getattr(function, "func", function), "__vfnb_turn__", None) if used else None
        """For a grader that keeps a core busy: gives a context manager that waits for one."""
        self.needs_sandbox = bool(used & self.required or self.turn)
        """One is started for it. If the parameter has a default, it gets a sandbox only where there is one anyway."""
        if self.needs_sandbox and not may_await(function):
            raise ConfigError(f"{label} uses a sandbox, whose methods must be awaited. Make it `async def`.")

    def check(self, data: TaskData) -> None:
        """Raise ConfigError if this task cannot supply a required name."""
        fields = field_values(data)
        self._check_reasoning(fields)
        for name in self.required:
            is_supplied = name in INJECTED_NAMES or (name == "reasoning" and self._wants_reasoning)
            if not is_supplied and _field_called(name, fields) is None:
                raise ConfigError(self._missing(name, data, fields))

    def build(self, trace: Trace) -> dict[str, Any]:
        data = trace.task.data
        fields = field_values(data)
        names: Collection[str] = self.names
        if self.takes_all:
            names = {*names, *INJECTED_NAMES, *fields} - SANDBOX_NAMES.difference(names) - self._bound
        values = {}
        for name in names:
            if name in _GETTERS:
                values[name] = _GETTERS[name](trace)
                continue
            field = _field_called(name, fields)
            if field is not None:
                values[name] = own_copy(fields[field])
        if self._wants_reasoning:
            self._check_reasoning(fields)
            values["reasoning"] = reasoning_of(trace)
        return values

    def _check_reasoning(self, fields: Mapping[str, Any]) -> None:
        if self._wants_reasoning and "reasoning" in fields:
            raise ConfigError(
                f"{self._label} asks for 'reasoning', which could be the policy's reasoning or the task's field of "
                "that name. For the field, ask for 'task_reasoning'. For the policy's, give the column another name."
            )

    def _missing(self, name: str, data: TaskData, fields: Mapping[str, Any]) -> str:
        own = [field for field, value in fields.items() if value is not None or field not in TaskData.model_fields]
        offered = [*(item for item in INJECTED_NAMES if item not in SANDBOX_NAMES), *own]
        offered += [] if "reasoning" in own or self._before_reply else ["reasoning"]
        hint = _HINTS.get(name) or did_you_mean(name, offered) or _FALLBACK_HINTS.get(name, "")
        task = f"task {data.idx}" if data.idx else "the task"
        return f"{self._label} asks for {name!r}, which {task} does not supply.{hint} On offer: {', '.join(offered)}."


def _field_called(name: str, fields: Mapping[str, Any]) -> str | None:
    if name in fields:
        return name
    # Column names are lower-cased, so a parameter may still be spelt as the file's header was.
    name = name.lower()
    name = name if name in fields else _OTHER_NAMES.get(name, name)
    return name if name in fields else None


def reasoning_of(trace: Trace) -> str:
    """All that the policy thought, turn by turn: its `reasoning_content`, and its text inside `<think>` tags."""
    # What the policy wrote counts, not what an intercept put in its place.
    originals = {rewrite.node: rewrite.original for rewrite in reversed(trace.response_rewrites) if rewrite.original}
    thoughts: list[str] = []
    for index, node in enumerate(trace.nodes):
        message = originals.get(index, node.message)
        if node.sampled and node.copy_of is None and isinstance(message, AssistantMessage):
            thoughts += [message.reasoning_content or "", *thinking_in(message.text)]
    return "\n\n".join(thought.strip() for thought in thoughts if thought.strip())


_GETTERS: dict[str, Callable[[Trace], Any]] = {
    "reply": lambda trace: trace.last_reply,
    "trace": lambda trace: trace,
    "task": lambda trace: trace.task.data,
    "state": lambda trace: trace.state,
    "runtime": lambda trace: trace.deployment and trace.deployment.workspace,
    "deployment": lambda trace: trace.deployment,
}
_HINTS = dict.fromkeys(["completion", "response", "output"], " The model's text is called 'reply'.") | dict.fromkeys(
    ["question", "problem", "instruction", "input"], " The prompt's column is called 'prompt'."
)
_FALLBACK_HINTS = {"answer": ' Name its column with vf.Env(..., answer="column").'}


class _Skip(enum.Enum):
    """The type of `vf.SKIP`."""

    SKIP = "SKIP"

    def __repr__(self) -> str:
        return "vf.SKIP"


SKIP = _Skip.SKIP
"""Return this from a signal that does not apply to a task. It is stored as an absent key, not as a missing score."""


class Signal:
    """A reward, metric, stop or intercept with its settings. It can still be called as the function that it wraps."""

    def __init__(
        self,
        function: Function,
        kind: Kind,
        *,
        name: str | None = None,
        weight: float = 1.0,
        priority: int = 0,
        timeout: float | None = None,
        process: bool = False,
        skip_scoring: bool = False,
    ) -> None:
        if isinstance(function, staticmethod):
            function = function.__func__
        _check(function, kind, weight, priority, timeout)
        inner = function.func if isinstance(function, functools.partial) else function
        self.__wrapped__ = self.function = function
        self.__doc__ = inner.__doc__
        self.kind = kind
        self.name: str = name or str(getattr(inner, "__name__", type(inner).__name__)).strip("<>")
        self.is_named = name is not None
        self.weight = float(weight)
        self.priority = priority
        self.timeout = (DEFAULT_PROCESS_TIMEOUT if timeout is None and process else timeout) or None
        self.process = process
        self.skip_scoring = skip_scoring

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None or not self.takes_self else MethodType(self.function, instance)

    @functools.cached_property
    def takes_self(self) -> bool:
        try:
            return next(iter(inspect.signature(self.function).parameters), None) == "self"
        except ValueError:  # `Arguments` says what is wrong with it.
            return False

    def settings(self) -> dict[str, Any]:
        timeout = self.timeout or (0 if self.process else None)
        chosen = {"weight": self.weight, "priority": self.priority, "timeout": timeout, "process": self.process}
        return chosen | {"name": self.name if self.is_named else None, "skip_scoring": self.skip_scoring}

    def __repr__(self) -> str:
        weight = f", weight {self.weight:g}" if self.kind == "reward" else ""
        return f"<{self.kind} {self.name}{weight}>"


def _check(function: object, kind: Kind, weight: object, priority: object, timeout: object) -> None:
    if not callable(function):
        raise ConfigError(
            f"Each {kind} must be a function, not {function!r}. Pass the function itself, without calling it; "
            f"settings go by name, as in vf.{kind}(fn, priority=1)."
        )
    if isinstance(function, type):
        raise ConfigError(f"{function.__name__} is a class. Pass an instance, as in {function.__name__}(...).")
    if not isinstance(weight, numbers.Real) or not math.isfinite(weight):
        raise ConfigError(f"A reward's weight must be a finite number, not {weight!r}.")
    if not isinstance(priority, numbers.Real):
        raise ConfigError(f"A {kind}'s priority must be a number, not {priority!r}.")
    if timeout is not None and not (isinstance(timeout, numbers.Real) and float(timeout) >= 0):
        raise ConfigError(f"A {kind}'s timeout must be seconds, or 0 for none, not {timeout!r}.")


def make_signal(function: Function, kind: Kind, **settings: Any) -> Signal:
    """If `function` is a Signal already, it keeps those of its settings that are not given."""
    if isinstance(function, Signal):
        return Signal(function.function, kind, **(function.settings() | settings))
    return Signal(function, kind, **settings)


def _make(function: Function | None, kind: Kind, **given: Any) -> Any:
    if function is None:
        return lambda decorated: _make(decorated, kind, **given)
    return make_signal(function, kind, **{key: value for key, value in given.items() if value is not None})


@overload
def reward(
    fn: Function,
    /,
    *,
    weight: float = ...,
    name: str = ...,
    priority: int = ...,
    timeout: float = ...,
    process: bool = ...,
) -> Signal: ...
@overload
def reward(
    *, weight: float = ..., name: str = ..., priority: int = ..., timeout: float = ..., process: bool = ...
) -> Callable[[Function], Signal]: ...
def reward(
    fn: Function | None = None,
    /,
    *,
    weight: float | None = None,
    name: str | None = None,
    priority: int | None = None,
    timeout: float | None = None,
    process: bool | None = None,
) -> Any:
    """Make a reward of a function or Task method, sync or async. An episode's reward is the weighted sum.

    The function asks for arguments by name: `reply`, `trace`, `task`, `state`, or any task field. It returns a
    number, a bool, a dict of them, or `vf.SKIP`. If it raises, times out, or returns None or NaN, the episode
    is unscored, never zero.

    >>> vf.reward(brief, weight=0.1)
    >>> @vf.reward(process=True, timeout=5)
    ... def passes(reply, tests): ...

    Args:
        weight: 1 unless given. Each key of a dict result gets it.
        priority: Higher priorities are listed first.
        timeout: Seconds, from when the work starts. None by default; 60 with `process`; 0 means none.
        process: Run in a worker process, where the timeout kills the work. A thread can only be abandoned.
    """
    return _make(fn, "reward", weight=weight, name=name, priority=priority, timeout=timeout, process=process)


@overload
def metric(
    fn: Function, /, *, name: str = ..., priority: int = ..., timeout: float = ..., process: bool = ...
) -> Signal: ...
@overload
def metric(
    *, name: str = ..., priority: int = ..., timeout: float = ..., process: bool = ...
) -> Callable[[Function], Signal]: ...
def metric(
    fn: Function | None = None,
    /,
    *,
    name: str | None = None,
    priority: int | None = None,
    timeout: float | None = None,
    process: bool | None = None,
) -> Any:
    """Make a metric: like `vf.reward`, but recorded without counting towards the reward.

    Metrics run before rewards. One that fails is missing, and the episode is still scored.
    """
    return _make(fn, "metric", name=name, priority=priority, timeout=timeout, process=process)


@overload
def stop(fn: Function, /, *, name: str = ..., priority: int = ..., skip_scoring: bool = ...) -> Signal: ...
@overload
def stop(*, name: str = ..., priority: int = ..., skip_scoring: bool = ...) -> Callable[[Function], Signal]: ...
def stop(
    fn: Function | None = None,
    /,
    *,
    name: str | None = None,
    priority: int | None = None,
    skip_scoring: bool | None = None,
) -> Any:
    """Make a stop of a function or Task method: returning True ends the attempt, with its name as the condition.

    It asks for arguments as a reward does, and is tested before each model call. One that asks for `request` sees
    what is about to be sent; one that asks for `response` is tested after each reply, before its tools run.

    >>> @vf.stop
    ... def solved(state): return state.get("solved", False)

    Args:
        priority: Higher priorities are tested first.
        skip_scoring: Leave an attempt that it ends unscored.
    """
    return _make(fn, "stop", name=name, priority=priority, skip_scoring=skip_scoring)


@overload
def intercept(fn: Function, /, *, name: str = ..., priority: int = ...) -> Signal: ...
@overload
def intercept(*, name: str = ..., priority: int = ...) -> Callable[[Function], Signal]: ...
def intercept(fn: Function | None = None, /, *, name: str | None = None, priority: int | None = None) -> Any:
    """Make an intercept of a function or Task method. It returns a replacement, or None for no change.

    It asks for one of these, by name or by annotation, and for anything that a reward can ask for:

    - `tool_call` (ToolCall): return another call to run instead, or text to block it and tell the model that.
    - `tool_result` (ToolMessage): return the text or message that the model is to see.
    - `response` (Response): return the text, or a Response, that stands in for the model's reply.
    - `request` (Request): return one whose new user or tool messages are changed.

    >>> @vf.intercept
    ... def no_deleting(tool_call):
    ...     return "Not allowed." if tool_call.name == "delete" else None

    Each change is recorded in `trace.request_rewrites` or `trace.response_rewrites`.
    """
    return _make(fn, "intercept", name=name, priority=priority)


def as_signals(given: Any, kind: Kind) -> list[Signal]:
    """Signals from one function, a list of them, or a dict of them by name."""
    if isinstance(given, dict):
        return [make_signal(function, kind, name=str(name)) for name, function in given.items()]
    items = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    signals = [_as_signal(item, kind) for item in items]
    lambdas = [position for position, signal in enumerate(signals) if signal.name == "lambda" and not signal.is_named]
    for number, position in enumerate(lambdas[1:], start=2):
        signals[position] = make_signal(signals[position], kind, name=f"lambda_{number}")
    return signals


def _as_signal(item: Any, kind: Kind) -> Signal:
    if not isinstance(item, Signal):
        return Signal(item, kind)
    if item.kind != kind and not {item.kind, kind} <= {"reward", "metric"}:
        raise ConfigError(f"{item.name} was made with vf.{item.kind}, so it goes in {item.kind}s=, not in {kind}s=.")
    return item if item.kind == kind else make_signal(item, kind)


def by_priority(methods: Iterable[Signal], functions: Iterable[Signal], task: object) -> list[tuple[Signal, object]]:
    """The signals, highest priority first. A method comes with its task, and a function with None."""
    signals = [*((signal, task) for signal in methods), *((signal, None) for signal in functions)]
    return sorted(signals, key=lambda pair: -pair[0].priority)


def signals_of(kind: type) -> list[Signal]:
    """The decorated methods of a class. An undecorated override switches an inherited one off."""
    members = {name: inspect.getattr_static(kind, name) for name in dir(kind)}
    unwrapped = {name: getattr(member, "__func__", member) for name, member in members.items()}
    found = [
        signal if signal.is_named or signal.name == name else make_signal(signal, signal.kind, name=name)
        for name, signal in unwrapped.items()
        if isinstance(signal, Signal)
    ]
    return sorted(found, key=lambda signal: signal.name)
