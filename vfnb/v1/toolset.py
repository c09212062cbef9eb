"""verifiers' Toolset. It runs in this process, where verifiers starts a server."""

import contextlib
import copy
import inspect
import itertools
import os
import threading
import warnings
import weakref
from collections.abc import Iterable
from typing import Any, Self

from pydantic import BaseModel
from typing_extensions import TypeVar

from vfnb.records.errors import VfnbWarning
from vfnb.records.state import StateT
from vfnb.tools import toolset
from vfnb.tools.mcp.config import MCPServer, mcp_spec_of
from vfnb.v1.configs import SubprocessConfig
from vfnb.v1.judge import check_endpoints, snake_case
from vfnb.v1.plugins import refusal

_ITEMS_WATCHED = 100


class SharedToolsetConfig(toolset.ToolsetConfig):
    """Settings of a toolset that all rollouts share. With `url`, the MCP server there stands in for it."""

    runtime: SubprocessConfig | dict[str, Any] = SubprocessConfig()
    url: str | None = None


class ToolsetConfig(SharedToolsetConfig):
    """Settings of a toolset that each rollout gets afresh. `colocated` and `service` are not supported."""

    colocated: bool = False
    service: str | None = None


ConfigT = TypeVar("ConfigT", bound=toolset.ToolsetConfig, default=ToolsetConfig)


class _PrefixFromClass:
    """The default `TOOL_PREFIX`: the name of whichever subclass it is read from, in snake case."""

    def __get__(self, instance: object, owner: type) -> str:
        return snake_case(owner.__name__)


class Toolset(toolset.Toolset[ConfigT, StateT]):
    """A class with `@tool` methods, listed by `Task.toolsets` (one for each rollout) or `Taskset.toolsets` (shared).

    The model sees `<prefix>_<tool>`. The prefix is `TOOL_PREFIX`: by default the class's name in snake case, and with
    None there is none.
    """

    TOOL_PREFIX: Any = _PrefixFromClass()
    _IS_NATIVE = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if vars(cls).get("TOOL_PREFIX") == "":
            cls.TOOL_PREFIX = _PrefixFromClass()

    @classmethod
    def run(cls) -> None:
        """Serve the tools over MCP on this machine until interrupted, for a module's main guard. No run needs this."""
        server = MCPServer.serve(cls(cls._checked_config(None)), port=int(os.environ.get("MCP_PORT", "0")))
        with server, contextlib.suppress(KeyboardInterrupt):
            print(server.url, flush=True)
            threading.Event().wait()

    @classmethod
    def _checked_config(cls, config: Any) -> ConfigT:
        return config if isinstance(config, BaseModel) else super()._checked_config(config)  # type: ignore[return-value]

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """As in verifiers, each rollout's is made from the config, so `__init__` may open what cannot be copied."""
        before = _globals_of(type(self))
        fresh = type(self)(copy.deepcopy(self.config, memo))
        weakref.finalize(fresh, _warn_of_changed_globals, type(self), before)
        return fresh


def as_tools(listed: Iterable[Any], *, shared: bool) -> list[Any]:
    return [_checked(item, shared) if isinstance(item, Toolset) else item for item in listed]


def _checked(tools: Toolset[Any, Any], shared: bool) -> Any:
    name, config = type(tools).__name__, tools.config
    is_set = {key: getattr(config, key, None) for key in ("colocated", "service")}
    is_set["runtime"] = dict(getattr(config, "runtime", {})).get("type", "subprocess") != "subprocess"
    for key in filter(is_set.get, is_set):
        raise refusal(f"{name}'s setting `{key}`", "A toolset runs in this process. Serve it yourself and set `url`.")
    if url := getattr(config, "url", None):
        server = MCPServer(url, prefix=tools.TOOL_PREFIX, shared=shared)
        mcp_spec_of(server).is_native = False
        return server
    if hasattr(tools, "register"):
        raise refusal(f"{name}.register", "Mark the methods with @vf.tool, or serve them yourself and set `url`.")
    check_endpoints([config])
    if not shared:
        return tools
    tools = copy.copy(tools)
    # verifiers never tells a shared toolset of a task.
    vars(tools).update(SHARED=True, setup_task=_ignore)
    return tools


async def _ignore(task: Any) -> None:
    pass


def _globals_of(kind: type) -> dict[str, object]:
    """A cheap mark of each global of a class's modules, which changes with it. A notebook's do not count."""
    own = (base for base in kind.__mro__ if issubclass(base, Toolset) and base is not Toolset)
    methods = (inspect.unwrap(item) for base in own for item in vars(base).values() if inspect.isfunction(item))
    scopes = {method.__module__: method.__globals__ for method in methods if method.__module__ != "__main__"}
    return {name: _mark(value) for scope in scopes.values() for name, value in list(scope.items()) if name[:2] != "__"}


def _mark(value: Any) -> object:
    if not isinstance(value, dict | list | set):
        return id(value)
    items = value.values() if isinstance(value, dict) else value
    return id(value), len(value), list(map(id, itertools.islice(items, _ITEMS_WATCHED)))


def _warn_of_changed_globals(kind: type, before: dict[str, object]) -> None:
    now = _globals_of(kind)
    if changed := [name for name, mark in before.items() if now.get(name) != mark]:
        warnings.warn(
            f"The module of {kind.__name__} had its {', '.join(changed)} changed while its tools were in use. "
            "verifiers gives each rollout a process, but here they all share it. Unless it is only a cache, keep it "
            "on self or in self.state.",
            VfnbWarning,
            stacklevel=1,
        )
