"""Everything about an Env that decides how an episode goes, apart from the model."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

from vfnb.agents.config import AgentConfig
from vfnb.agents.flow import Flow, FunctionFlow, SingleAgent, hook_code
from vfnb.agents.kits import EnvAdditions, TaskSetups
from vfnb.agents.role import Role
from vfnb.records.config import overlaid
from vfnb.scoring.plugged import SignalSettings
from vfnb.scoring.signal import Signal
from vfnb.support.fingerprint import Depth, fingerprint
from vfnb.tasks.taskset import Taskset
from vfnb.tools.toolbox import Toolbox


@dataclass
class EnvSpec:
    name: str
    rewards: Sequence[Signal] = ()
    metrics: Sequence[Signal] = ()
    controls: Sequence[Signal] = ()
    tools: Sequence[Any] = ()
    system_prompt: str | None = None
    agent: AgentConfig = field(default_factory=AgentConfig)
    flow: Flow = field(default_factory=SingleAgent)
    settings: SignalSettings = field(default_factory=SignalSettings)
    origin: dict[str, Any] | None = None
    """The config from which `vf.load` made the Env, if it did."""
    toolbox: Toolbox = field(init=False)

    def __post_init__(self) -> None:
        self.toolbox = Toolbox(self.tools)

    def role(self, name: str) -> Role:
        """The flow's own settings for it, over the Env's."""
        return overlaid(overlaid(Role(), self.agent), self.flow.roles.get(name) or Role())

    def setups(self, taskset: Taskset | None, rewards: Sequence[Signal] | None = None) -> TaskSetups:
        """`rewards`, if given, stand in for all others."""
        config = getattr(taskset, "config", None)
        added = EnvAdditions(
            [*self.metrics, *(self.rewards if rewards is None else rewards), *self.controls],
            [*self.tools, *(taskset._tools() if taskset is not None and config else ())],
            self.system_prompt,
            config.task if config else SignalSettings(),
            self.settings,
            replace_rewards=rewards is not None,
        )
        return self.setups_with(added)

    def setups_with(self, added: EnvAdditions) -> TaskSetups:
        own_tools = {name: role.tools for name, role in self.flow.roles.items() if role.tools is not None}
        return TaskSetups(added, {name: Toolbox(tools) for name, tools in own_tools.items()}, self.role)

    def redefinitions(self) -> list[str]:
        """Warnings about functions and classes whose cell was edited and run again after the Env took them."""
        signals = (signal.function for signal in (*self.rewards, *self.metrics, *self.controls))
        flow = hook_code(self.flow, "run") if isinstance(self.flow, FunctionFlow) else type(self.flow)
        return [
            f"{source.__name__} has been defined again since this Env was made, and the Env still has the old one. "
            "Run the cell that makes the Env again."
            for source in (*signals, *self.toolbox.sources, flow)
            if _was_redefined(source)
        ]


def _was_redefined(source: Any) -> bool:
    if not isinstance(source, FunctionType | type) or source.__qualname__ != source.__name__:
        return False
    members = [source] if isinstance(source, FunctionType) else vars(source).values()
    functions = (getattr(member, "__wrapped__", member) if member is not source else member for member in members)
    scope = next((item.__globals__ for item in functions if isinstance(item, FunctionType)), {})
    latest = scope.get(source.__name__)
    latest = latest.function if isinstance(latest, Signal) else latest
    if latest is source or type(latest) is not type(source) or hasattr(latest, "__wrapped__"):
        return False
    return fingerprint(latest, Depth.CODE) != fingerprint(source, Depth.CODE)
