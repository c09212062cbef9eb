"""verifiers' decorators. A function gets only what verifiers would give it, whatever else its parameters are called."""

import inspect
from collections.abc import Callable
from typing import Any

from vfnb.records.errors import ConfigError
from vfnb.scoring import signal
from vfnb.support.fingerprint import reads_parameter
from vfnb.tools import toolset

Function = Callable[..., Any]


def reward(func: Function | None = None, weight: float = 1.0, priority: int = 0, **options: Any) -> Any:
    """Mark a Task's method as a reward. It asks for `task` (the TaskData) and `trace` by name; see `vfnb.reward`."""
    return _marked(func, signal.reward, weight=weight, priority=priority, **options)


def metric(func: Function | None = None, priority: int = 0, **options: Any) -> Any:
    """Mark a Task's method as a metric: as a reward, but no part of the total; see `vfnb.metric`."""
    return _marked(func, signal.metric, priority=priority, **options)


def stop(func: Function | None = None, priority: int = 0, skip_scoring: bool = False) -> Any:
    """Mark a Task's method as a stop. It asks for a Trace, Request or Response by annotation, and returns a bool."""
    return _marked(func, signal.stop, priority=priority, skip_scoring=skip_scoring)


def intercept(func: Function | None = None, priority: int = 0) -> Any:
    """Mark a Task's method as an intercept. It takes a Request or Response, and returns another or None."""
    return _marked(func, signal.intercept, priority=priority)


def tool(func: Function | None = None, name: str | None = None) -> Any:
    """Mark a Toolset's method as a tool. The model sees its signature and docstring."""
    return toolset.tool(name=name) if func is None else toolset.tool(func, name=name)


def _marked(function: Function | None, decorator: Any, **options: Any) -> Any:
    if function is None:
        return lambda decorated: _marked(decorated, decorator, **options)
    if isinstance(function, signal.Signal):
        raise ConfigError(f"{function.name} is a {function.kind} already, and cannot be a {decorator.__name__} too.")
    if decorator in (signal.reward, signal.metric):
        declare_needs(function)
    return decorator(function, **options)


def declare_needs(function: Any) -> None:
    """Make its signature say what it is to be given.

    vfnb would fill an optional `answer` from the task, where verifiers leaves the default. And verifiers always passes
    a runtime, so a function that can do without one would score otherwise here.
    """
    if not inspect.isfunction(function):
        return
    kept = []
    for item in inspect.signature(function).parameters.values():
        if item.name in signal.SANDBOX_NAMES:
            kept.append(item.replace(kind=item.KEYWORD_ONLY, default=item.empty))
        elif item.default is item.empty or item.name in ("task", "trace"):
            kept.append(item)
    function.__signature__ = inspect.Signature(sorted(kept, key=lambda item: item.kind))  # type: ignore[attr-defined]


def takes_runtime(function: Any) -> bool:
    """Whether a hook or a signal has a parameter for the runtime or the deployment, and does something with it."""
    function = getattr(function, "function", function)
    names = (
        signal.SANDBOX_NAMES.intersection(inspect.signature(function).parameters)
        if inspect.isfunction(function)
        else ()
    )
    return any(reads_parameter(function, name, besides_super=True) for name in names)
