"""A role as one run fills it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from vfnb.agents.grading import Grader
from vfnb.agents.role import Role
from vfnb.models.connection import Connection
from vfnb.records.trace import TraceAgent
from vfnb.tools.host import ToolHost


@dataclass
class AgentContext:
    """With no `connection`, its agents never speak."""

    role: Role
    connection: Connection | None
    sampling: dict[str, Any]
    record: TraceAgent
    grader: Grader
    host: ToolHost
    warn: Callable[[str], None]
