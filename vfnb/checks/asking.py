"""A function of the user's that writes a reply for a task."""

import numbers
from collections.abc import Callable
from typing import Any

from vfnb.records.errors import ConfigError
from vfnb.records.task_data import TaskData, TraceTask, private_copy
from vfnb.records.trace import Trace
from vfnb.scoring.arguments import Arguments
from vfnb.scoring.signal import SKIP
from vfnb.support.threads import call_user, is_async

_OF_AN_ATTEMPT = frozenset({"reply", "trace", "state", "runtime", "deployment"})


class Writer:
    """It asks for `task` and the task's fields by name, as a reward does. `label` names it in errors."""

    def __init__(self, function: Callable[..., Any], label: str) -> None:
        self._function, self._on_loop = function, is_async(function)
        self.arguments = Arguments(function, label, before_reply=True)
        if asked := sorted(self.arguments.required & _OF_AN_ATTEMPT):
            raise ConfigError(
                f"{label} asks for {asked[0]!r}, but it writes the reply, so there is no attempt yet. "
                "Ask for `task` or the task's fields."
            )

    async def write(self, data: TaskData) -> str | None:
        """None if the function has nothing for this task."""
        named = self.arguments.build(Trace(task=TraceTask(type="Task", data=private_copy(data))))
        result = await call_user(self._function, self._on_loop, **named)
        if result is None or result is SKIP:
            return None
        if not isinstance(result, str | numbers.Number):
            raise TypeError(f"it must return the text of a reply, not a {type(result).__name__}")
        return str(result)
