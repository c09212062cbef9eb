"""Arguments by name, for signals and hooks."""

import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

from vfnb.records.errors import ConfigError
from vfnb.records.messages import AssistantMessage
from vfnb.records.task_data import INJECTED_NAMES, TaskData, field_values, own_copy
from vfnb.records.trace import Trace
from vfnb.scoring.answers.thinking import thinking_in
from vfnb.support.code_use import may_await, reads_parameter
from vfnb.support.text import did_you_mean

SANDBOX_NAMES = frozenset({"runtime", "deployment"})

# A column called `image` becomes `task_image`, and one called `reasoning` shares its name with the policy's reasoning.
_OTHER_NAMES = {"image": "task_image", "task_reasoning": "reasoning"}


class Arguments:
    """What one function asks for. `label` names it in errors. The caller fills the first `skip`, and those `given`.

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
            "vfnb.scoring.answers."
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
