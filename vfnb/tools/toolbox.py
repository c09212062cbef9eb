"""The tools that an agent is given, checked but not started."""

import functools
from collections.abc import Iterable
from typing import Any

from vfnb.records.errors import ConfigError
from vfnb.records.state import State, combine_states
from vfnb.support.fingerprint import Depth, fingerprint
from vfnb.tools.bench import ToolSession, repeated_name
from vfnb.tools.function_tool import FunctionTool
from vfnb.tools.mcp_client import MCPServer
from vfnb.tools.toolset import Toolset, options_of
from vfnb.tools.toolset_plan import ToolsetPlan

Part = FunctionTool | ToolsetPlan | MCPServer


class Toolbox:
    """`items` are functions, Toolset classes or instances, and MCP servers."""

    def __init__(self, items: Iterable[Any]) -> None:
        self.parts = [_part(item) for item in items]
        functions = [part for part in self.parts if isinstance(part, FunctionTool)]
        plans = [part for part in self.parts if isinstance(part, ToolsetPlan)]
        known = [tool for part in self.parts for tool in _known_tools(part)]
        self.definitions = [tool.definition for tool in known]
        """Those that are known without asking a server."""
        if repeated := repeated_name(self.definitions):
            raise ConfigError(f"Two tools are called {repeated!r}. Rename one, or give its toolset a TOOL_PREFIX.")
        self.sources: list[Any] = [*(tool.function for tool in functions), *(plan.kind for plan in plans)]
        declared = [*(plan.state_type for plan in plans), *(kind for tool in known for kind in tool.state_types)]
        self.state_types = [kind for kind in dict.fromkeys(declared) if kind is not State]
        combine_states(self.state_types)
        self.needs_runtime = any(tool.uses_runtime for tool in known)
        self.tool_session = ToolSession(functions) if len(functions) == len(self.parts) else None
        """Plain functions keep nothing for an episode, so one bench serves them all."""

    def describe(self) -> dict[str, dict[str, Any]]:
        """What a resume compares: by tool, and by server for the tools that only a server knows."""
        described = {}
        for part in self.parts:
            if isinstance(part, FunctionTool):
                code, data = (fingerprint(part.function, depth).digest for depth in (Depth.CODE, Depth.EVERYTHING))
                described[part.name] = _described(part, {"code": code, "data": data})
            elif isinstance(part, ToolsetPlan):
                described |= {
                    method.tool.name: _described(method.tool, part.versions(method)) for method in part.methods
                }
        servers = (part for part in self.parts if isinstance(part, MCPServer))
        return described | {f"MCP server {number}": server._describe() for number, server in enumerate(servers, 1)}


def _part(item: Any) -> Part:
    if isinstance(item, MCPServer):
        return item
    if isinstance(item, Toolset) or (isinstance(item, type) and issubclass(item, Toolset)):
        return ToolsetPlan(item)
    owner = getattr(item.func if isinstance(item, functools.partial) else item, "__self__", None)
    if isinstance(owner, Toolset):
        raise ConfigError(f"Pass the whole {type(owner).__name__} as a tool, not a method, so that it gets set up.")
    kind = item if isinstance(item, type) else type(item)
    if any(map(options_of, vars(kind).values())) and (kind is item or not callable(item)):
        raise ConfigError(f"{kind.__name__} has @vf.tool methods, so write it as class {kind.__name__}(vf.Toolset).")
    return FunctionTool(item)


def _known_tools(part: Part) -> list[FunctionTool]:
    if isinstance(part, ToolsetPlan):
        return [method.tool for method in part.methods]
    return [part] if isinstance(part, FunctionTool) else []


def _described(tool: FunctionTool, versions: dict[str, str]) -> dict[str, Any]:
    return tool.definition.model_dump(exclude={"name", "type"}) | versions
