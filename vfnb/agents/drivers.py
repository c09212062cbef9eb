"""What an attempt needs of a harness."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from vfnb.agents.config import HarnessConfig, harness_variables
from vfnb.agents.skills import skills_of
from vfnb.records.errors import ConfigError

if TYPE_CHECKING:
    from vfnb.agents.controls import Controls
    from vfnb.agents.seat import AgentContext
    from vfnb.agents.tape import Tape
    from vfnb.models.connection import Connection
    from vfnb.records.messages import Message
    from vfnb.records.trace import Trace
    from vfnb.runtimes.base import Runtime
    from vfnb.tasks.selection import AnyTask
    from vfnb.tools.bench import ToolSession


@dataclass(slots=True)
class Setting:
    """All that one trace's talk works with. Its sandbox, if it has one, is `trace.deployment.workspace`."""

    agent_context: "AgentContext"
    connection: "Connection"
    trace: "Trace"
    task: "AnyTask"
    controls: "Controls"
    tool_session: "ToolSession"
    tape: "Tape | None"


class HarnessSession(Protocol):
    async def carry_on(self, new: "list[Message]") -> None:
        """Give the agent these messages, the opening ones first, and let it work until it has replied or is stopped."""

    async def aclose(self) -> None:
        """Called before finalize, and also after a failure or a cancel."""


class HarnessAdapter:
    """One role's harness, for a whole run."""

    needs_runtime = False
    """Whether it needs a sandbox even if none of its `tools` asks for `runtime`."""
    tools: Sequence[Any] = ()
    """Added to the task's."""
    unused: Sequence[str] = ("edit", "disabled_tools", "skills", "env", "forward_env", "command", "install")
    """Settings that it would have to ignore."""

    def __init__(self, config: HarnessConfig) -> None:
        self.config = config
        usual = HarnessConfig()
        if given := [name for name in self.unused if getattr(config, name) != getattr(usual, name)]:
            raise ConfigError(f"The {config.id} harness has no use for {', '.join(given)}. Leave that out.")

    def check(self, task: "AnyTask") -> None:
        """Raise ConfigError before any model call."""
        skills = skills_of(self.config.skills, task.data)
        if skills and "skills" in self.unused:
            raise ConfigError(f'The task has skills, which the {self.config.id} harness cannot use. Try "bash".')
        for skill in skills:
            skill.files()
        harness_variables(self.config)

    def check_tools(self) -> None:
        """Called if the agent has tools. Raise ConfigError if they could not reach it."""

    async def set_up(self, task: "AnyTask", runtime: "Runtime") -> None:
        """After the task's setup, while the network is still open."""

    def session(self, setting: Setting) -> HarnessSession:
        from vfnb.agents.harness import ChatSession

        return ChatSession(setting)


def adapter_of(config: HarnessConfig) -> HarnessAdapter:
    if config.program is None and config.id == "chat":
        return HarnessAdapter(config)
    from vfnb.agents.coding.driver import BashAdapter, PythonAdapter
    from vfnb.agents.programs.driver import ProgramAdapter

    if config.program is None and config.id in ("bash", "python"):
        return BashAdapter(config) if config.id == "bash" else PythonAdapter(config)
    return ProgramAdapter(config)
