"""`vf.Toolset`, a class of tools, and `vf.tool`, the decorator that marks one."""

import functools
import math
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from types import FunctionType
from typing import Any, Generic, cast, overload

from typing_extensions import TypeVar

from vfnb.records.config import BaseConfig, as_config, generic_argument
from vfnb.records.errors import ConfigError, ToolsetError
from vfnb.records.state import State
from vfnb.records.trace import Trace

calling_state: ContextVar[State | None] = ContextVar("calling_state", default=None)
"""The state of the episode for which a toolset's method is running."""
setting_up: ContextVar[object] = ContextVar("setting_up", default=None)
"""The shared toolset whose `setup_task` is running."""

_MARK = "_vfnb_tool"


class ToolsetConfig(BaseConfig):
    """A toolset's settings. Subclass it to add some; the toolset reads them as `self.config`."""


ConfigT = TypeVar("ConfigT", bound=ToolsetConfig, default=ToolsetConfig)
StateT = TypeVar("StateT", bound=State, default=State)
FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])


class Toolset(Generic[ConfigT, StateT]):
    """Tools that belong together: a class with `@vf.tool` methods. Pass it, or an instance, in `tools=[...]`.

    Each episode gets a copy of its own, unless `SHARED` is true. What rewards should read goes in `self.state`.

    >>> class Pantry(Toolset[ToolsetConfig, PantryState]):
    ...     @vf.tool
    ...     def count(self, item: str) -> int:
    ...         "Say how many jars of an item are in stock."
    ...         self.state.lookups += 1
    ...         return STOCK[item]
    """

    TOOL_PREFIX: str | None = None
    """With a prefix, the model sees `<prefix>_<tool>`."""
    SHARED: bool = False
    """Whether one copy serves all the episodes of a run, at the same time."""

    _IS_NATIVE = True
    """False for verifiers' rules: an undecorated override is no tool, and the model fills every parameter."""
    _traces: list[Trace] | None = None
    """In a run: the one trace that it belongs to, or none if it is shared."""

    def __init__(self, config: ConfigT | dict[str, Any] | None = None) -> None:
        self.config = self._checked_config(config)

    @functools.cached_property
    def config(self) -> ConfigT:
        """The settings, which are the defaults if a subclass's `__init__` passes on none."""
        return self._checked_config(None)

    @property
    def state(self) -> StateT:
        """The calling episode's state, which rewards get as `state`. Outside a run, the instance has one of its own."""
        state = calling_state.get()
        if state is None and self._traces:
            state = self._traces[0].state
        if state is None and self._traces is not None:
            raise ToolsetError(
                f"{type(self).__name__} is shared, so self.state exists only in a tool or in setup_task, and not in "
                "a thread that one starts. Read it there and pass it on."
            )
        return cast(StateT, self._own_state if state is None else state)

    @state.setter
    def state(self, value: Any) -> None:
        raise ConfigError(
            "A toolset's state belongs to the episode and cannot be replaced. Set its fields, as in "
            "self.state.score = 0, and give it a class with vf.Toolset[vf.ToolsetConfig, MyState]."
        )

    def __setattr__(self, name: str, value: Any) -> None:
        if setting_up.get() is self and name != "state":
            raise ConfigError(
                f"{type(self).__name__} is shared, so self.{name}, which setup_task sets, would be overwritten by "
                f"other episodes. Keep it in self.state.{name}, or remove SHARED."
            )
        super().__setattr__(name, value)

    def setup(self) -> Any:
        """Runs before the first call: once for each episode, or once for the run if shared. Sync or async."""

    def setup_task(self, task: Any) -> Any:
        """Runs after `setup` with the episode's TaskData, once for each episode. Sync or async."""

    def teardown(self) -> Any:
        """Runs before scoring, or at the run's end if shared; also after a failure or an interrupt. Sync or async."""

    @functools.cached_property
    def _own_state(self) -> State:
        return generic_argument(type(self), State)()

    @classmethod
    def _checked_config(cls, config: Any) -> ConfigT:
        given = None if type(config) is ToolsetConfig else config
        return cast(ConfigT, as_config(generic_argument(cls, ToolsetConfig), given, f"{cls.__name__}'s config"))


@dataclass(frozen=True)
class ToolOptions:
    """What `@tool` was given."""

    name: str | None = None
    timeout: float | None = None


def options_of(function: Any) -> ToolOptions | None:
    found = getattr(getattr(function, "__func__", function), _MARK, None)
    return found if isinstance(found, ToolOptions) else None


@overload
def tool(function: FunctionT, /, *, name: str | None = None, timeout: float | None = None) -> FunctionT: ...
@overload
def tool(*, name: str | None = None, timeout: float | None = None) -> Callable[[FunctionT], FunctionT]: ...
def tool(function: Any = None, /, *, name: str | None = None, timeout: float | None = None) -> Any:
    """Mark a Toolset's method as a tool, or give a plain function a name or a timeout. It can still be called.

    `timeout` is in seconds, and replaces the harness's `tool_timeout`; 0 means no limit.

    >>> @vf.tool(name="search", timeout=10)
    ... async def search_pages(query: str) -> list[str]: ...
    """
    if timeout is not None and not (isinstance(timeout, int | float) and 0 <= timeout < math.inf):
        raise ConfigError(f"A tool's timeout is a number of seconds, or 0 for no limit, not {timeout!r}.")
    if function is None:
        return functools.partial(tool, name=name, timeout=timeout)
    if isinstance(function, staticmethod | classmethod):
        return type(function)(tool(function.__func__, name=name, timeout=timeout))
    if not callable(function):
        raise ConfigError(f"vf.tool takes a function, not {function!r}. To name a tool, write @vf.tool(name=...).")
    marked = _twin(function)
    setattr(marked, _MARK, ToolOptions(name, timeout))
    return marked


def _twin(function: Callable[..., Any]) -> Callable[..., Any]:
    """A copy to put the mark on, so that one function can be two tools."""
    if isinstance(function, functools.partial):
        return functools.partial(function.func, *function.args, **function.keywords)
    if not isinstance(function, FunctionType):
        return functools.partial(function)
    twin = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, function.__closure__)
    twin.__kwdefaults__ = function.__kwdefaults__
    functools.update_wrapper(twin, function)
    twin.__dict__ = dict(vars(function))
    return twin
