"""A tool that is ready to be called, whatever lies behind it."""

import json
from abc import ABC, abstractmethod
from typing import Any

from vfnb.records.errors import ToolError
from vfnb.records.messages import Content, Tool
from vfnb.records.trace import Trace


class LiveTool(ABC):
    definition: Tool
    timeout: float | None = None
    """Its own limit, which replaces the harness's; 0 for none."""
    is_ordered: bool
    """Whether it may touch something that another call of the same turn does."""

    uses_runtime = False
    """Whether it works in the agent's sandbox, where it is the policy's commands that take the time."""
    has_outages = True
    """False for a package written for verifiers, which counts every error of a tool against the model."""

    @abstractmethod
    async def call(self, arguments: str, trace: Trace) -> Content:
        """Raises ToolsetError for a fault that is not the call's. Any other exception is told to the model."""

    async def check_after_timeout(self) -> None:  # noqa: B027
        """Raise ToolsetError if it was not the call that was slow."""


def parse_arguments(arguments: str) -> dict[str, Any]:
    try:
        values = json.loads(arguments) if arguments.strip() else {}
    except (ValueError, RecursionError) as error:
        raise ToolError(f"the arguments are not valid JSON: {error}") from None
    if not isinstance(values, dict):
        raise ToolError("the arguments must be a JSON object")
    return values
