"""Says what to write instead, where Python alone would only say that a call is wrong."""

import functools
import inspect
from collections.abc import Callable, Collection, Coroutine, Generator
from types import CoroutineType, MethodType
from typing import Any, TypeVar, cast

from vfnb.rollout.config import AgentConfig
from vfnb.support.text import did_you_mean

F = TypeVar("F", bound=Callable[..., Any])

_SAMPLING = ("temperature", "top_p", "top_k", "max_tokens", "reasoning_effort", "stop", "seed")
_OTHER_WORDS = {
    **dict.fromkeys(["num_tasks", "num_examples", "limit"], "n"),
    **dict.fromkeys(["num_rollouts", "rollouts_per_example", "epochs"], "rollouts"),
    "max_concurrent": "concurrency",
    "dataset": "tasks",
}


def guided(method: F) -> F:
    """Names the place of an argument that the method does not take, and a missing `await`."""
    taken = list(inspect.signature(method).parameters)[1:]
    is_async = inspect.iscoroutinefunction(method)

    @functools.wraps(method)
    def call(*arguments: Any, **options: Any) -> Any:
        __tracebackhide__ = True
        for name in options:
            if name not in taken:
                raise TypeError(f"{method.__qualname__}() takes no argument {name!r}.{_place_of(name, taken)}")
        result = method(*arguments, **options)
        return _Unawaited(result) if is_async else result

    return cast(F, _AsyncMethod(method, call) if is_async else call)


def _place_of(name: str, taken: Collection[str]) -> str:
    if "arguments" in taken:
        return f" A tool's arguments go in a dict: call(tool, {{{name!r}: ...}})."
    if name in _SAMPLING and "sampling" in taken:
        return f" Pass sampling={{{name!r}: ...}}."
    if name in AgentConfig.model_fields and {"agent", "model"} & set(taken):
        return f" Pass it to vf.Env, as agent={{{name!r}: ...}}."
    if name in ("system_prompt", "rewards", "metrics", "tools"):
        return f" Pass it to vf.Env, or set env.{name} first."
    return did_you_mean(_OTHER_WORDS.get(name, name), taken) or f" It takes: {', '.join(taken)}."


class _AsyncMethod:
    """Has the `async def`'s code and signature, so that `inspect` still knows it for a coroutine function."""

    def __init__(self, method: Callable[..., Any], call: Callable[..., Any]) -> None:
        functools.update_wrapper(self, method)
        self.__func__, self._call = method, call
        self.__code__, self.__globals__ = method.__code__, method.__globals__
        self.__defaults__, self.__kwdefaults__ = method.__defaults__, method.__kwdefaults__

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self.__func__ if instance is None else MethodType(self, instance)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        __tracebackhide__ = True
        return self._call(*arguments, **options)


class _Unawaited(Coroutine[Any, Any, Any]):
    """A coroutine in every way, but for what it says when it is taken for its own result."""

    def __init__(self, work: "CoroutineType[Any, Any, Any]") -> None:
        self._work = work

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """anyio and others accept only what `inspect.iscoroutine` does."""
        return CoroutineType

    def __await__(self) -> Generator[Any, None, Any]:
        return self._work.__await__()

    def send(self, value: Any) -> Any:
        return self._work.send(value)

    def throw(self, *error: Any) -> Any:
        return self._work.throw(*error)

    def close(self) -> None:
        self._work.close()

    def __getattr__(self, name: str) -> Any:
        __tracebackhide__ = True
        if name.startswith(("_", "cr_", "gi_")):
            return getattr(object.__getattribute__(self, "_work"), name)
        raise AttributeError(f"There is no .{name} yet. {self._advice()}")

    def __repr__(self) -> str:
        has_begun = inspect.getcoroutinestate(self._work) != inspect.CORO_CREATED
        return repr(self._work) if has_begun else f"<Nothing has run. {self._advice()}>"

    def _advice(self) -> str:
        return f"Put `await` in front of {self._work.__qualname__}(...), or in a script use vf.wait(...)."
