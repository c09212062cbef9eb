"""verifiers' Toolset. It runs in this process, where verifiers starts a server."""

import contextlib
import copy
import os
import threading
import warnings
from collections.abc import Iterable
from typing import Any, Self

from pydantic import BaseModel
from typing_extensions import TypeVar

from vfnb.records.errors import VfnbWarning
from vfnb.records.state import State
from vfnb.support.fingerprint import use_of
from vfnb.tools import toolset
from vfnb.tools.mcp.config import MCPServer, mcp_spec_of
from vfnb.v1.judge import snake_case
from vfnb.v1.needs import check_endpoints, own_functions
from vfnb.v1.runtimes import SubprocessConfig
from vfnb.v1.unsupported import refusal


class SharedToolsetConfig(toolset.ToolsetConfig):
    """Settings of a toolset that all rollouts share. With `url`, the MCP server there stands in for it."""

    runtime: SubprocessConfig | dict[str, Any] = SubprocessConfig()
    url: str | None = None


class ToolsetConfig(SharedToolsetConfig):
    """Settings of a toolset that each rollout gets afresh. `colocated` and `service` are not supported."""

    colocated: bool = False
    service: str | None = None


ConfigT = TypeVar("ConfigT", bound=toolset.ToolsetConfig, default=ToolsetConfig)
StateT = TypeVar("StateT", bound=State, default=State)


class _PrefixFromClass:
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
        return type(self)(copy.deepcopy(self.config, memo))


def as_tools(listed: Iterable[Any], *, shared: bool) -> list[Any]:
    """What a `toolsets` method gave, as an Env takes it."""
    return [_placed(item, shared) if isinstance(item, Toolset) else item for item in listed]


def _placed(tools: Toolset[Any, Any], shared: bool) -> Any:
    name, config = type(tools).__name__, tools.config
    is_elsewhere = dict(getattr(config, "runtime", {})).get("type", "subprocess") != "subprocess"
    for key in ["runtime"] * is_elsewhere + [key for key in ("colocated", "service") if getattr(config, key, None)]:
        raise refusal(f"{name}'s setting `{key}`", "A toolset runs in this process. Serve it yourself and set `url`.")
    if url := getattr(config, "url", None):
        server = MCPServer(url, prefix=tools.TOOL_PREFIX, shared=shared)
        mcp_spec_of(server).is_native = False
        return server
    if hasattr(tools, "register"):
        raise refusal(f"{name}.register", "Mark the methods with @vf.tool, or serve them yourself and set `url`.")
    check_endpoints([config])
    if not shared:
        _warn_of_globals(type(tools))
        return tools
    tools = copy.copy(tools)
    # verifiers never tells a shared toolset of a task.
    vars(tools).update(SHARED=True, setup_task=_ignore)
    return tools


async def _ignore(task: Any) -> None:
    pass


def _warn_of_globals(kind: type) -> None:
    for function in own_functions(kind):
        use = use_of(function.__code__)
        for name in sorted({str(path[0]) for path in use.assigned | use.filled} & function.__globals__.keys()):
            warnings.warn(
                f"{function.__qualname__} changes the module's {name}. verifiers gives each rollout a process, but "
                "here they all share it. Unless it is only a cache, keep it on self or in self.state.",
                VfnbWarning,
                stacklevel=1,
            )
