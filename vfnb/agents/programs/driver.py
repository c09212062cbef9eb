"""A Harness, checked and ready for a run."""

import inspect
from typing import Any

from vfnb.agents.config import HarnessConfig, harness_variables
from vfnb.agents.drivers import HarnessAdapter, HarnessSession, Setting
from vfnb.agents.programs.base import METHODS, Harness
from vfnb.agents.programs.command import Command
from vfnb.agents.programs.mini_swe_agent import MiniSweAgent
from vfnb.agents.programs.talk import Method, ProgramSession, failure_of
from vfnb.agents.skills import own_folder, skills_of
from vfnb.records.errors import ConfigError, HarnessError
from vfnb.runtimes.base import Runtime
from vfnb.support.code_use import may_await, reads_parameter
from vfnb.support.threads import call_user, is_async
from vfnb.tasks.selection import AnyTask

_LAUNCH = ("ctx", "trace", "runtime", "endpoint", "secret", "mcp_urls", "skills", "data")
_OFFERED = {"setup": ("runtime",), "launch": _LAUNCH, "resume": (*_LAUNCH, "messages"), "cleanup": ("trace", "runtime")}
_PRESETS = {"command": Command, "mini-swe-agent": MiniSweAgent}


class ProgramAdapter(HarnessAdapter):
    def __init__(self, config: HarnessConfig) -> None:
        if config.program is None and config.id not in _PRESETS:
            raise ConfigError(f"There is no harness {config.id!r}. Pass its vf.Harness class, given this config.")
        self._harness: Harness = config.program or _PRESETS[config.id](config)
        harness = self._harness
        self.unused = ["compaction", *(["skills"] * (not harness.SUPPORTS_SKILLS))]
        self.unused += [] if config.program else ["edit", "disabled_tools"]
        super().__init__(config)
        if not harness._has("launch"):
            raise ConfigError(f"{config.id} needs a method such as `async def launch(self, endpoint, secret, data)`.")
        self._methods = {name: _method(harness, name) for name in filter(harness._has, METHODS)}
        self.needs_runtime = bool(config.install or harness.SUPPORTS_SKILLS or harness.NEEDS_CONTAINER) or any(
            method.uses_runtime for method in self._methods.values()
        )

    def check_tools(self) -> None:
        if not self._harness.SUPPORTS_MCP:
            fixes = {"command": "Pass {mcp_url} to the program", "mini-swe-agent": 'Use the "bash" harness'}
            fix = fixes.get(self.config.id, "Connect to mcp_urls in launch and set SUPPORTS_MCP = True")
            raise ConfigError(f"The {self.config.id} harness cannot use the agent's tools. {fix}, or leave them out.")

    async def set_up(self, task: AnyTask, runtime: Runtime) -> None:
        if self._harness.NEEDS_CONTAINER and not runtime.isolates:
            raise HarnessError(f"The {self.config.id} harness needs a runtime that isolates, such as bubblewrap.")
        if self.config.install:
            result = await runtime.run(["sh", "-ec", self.config.install], harness_variables(self.config))
            if result.exit_code:
                raise HarnessError(failure_of("The harness's install command", result))
        for skill in skills_of(self.config.skills, task.data):
            await skill.copy(runtime, f"{own_folder(runtime)}/skills")
        if setup := self._methods.get("setup"):
            await setup.call({"runtime": runtime})

    def session(self, setting: Setting) -> HarnessSession:
        # A task that a flow makes itself has not been checked.
        self.check(setting.task)
        if setting.tool_session.definitions:
            self.check_tools()
        if setting.tape:
            raise HarnessError(f"The {self.config.id} harness keeps its own history, so its episodes cannot be forked.")
        return ProgramSession(self._harness, self._methods, setting)


def _method(harness: Harness, name: str) -> Method:
    function, offered, label = getattr(harness, name), _OFFERED[name], f"{type(harness).__name__}.{name}"
    parameters = inspect.signature(function).parameters.values()
    for item in parameters:
        if (
            item.name not in offered
            and item.default is item.empty
            and item.kind not in (item.VAR_KEYWORD, item.VAR_POSITIONAL)
        ):
            raise ConfigError(f"{label} asks for {item.name!r}, but can have only: {', '.join(offered)}.")
    named = [item.name for item in parameters if item.name in offered]
    wanted = offered if any(item.kind is item.VAR_KEYWORD for item in parameters) else named
    uses_runtime = "runtime" in named and reads_parameter(function, "runtime")
    if uses_runtime and not may_await(function):
        raise ConfigError(f"{label} uses a sandbox, whose methods must be awaited. Make it `async def`.")

    async def call(values: dict[str, Any]) -> Any:
        return await call_user(function, is_async(function), **{key: values[key] for key in wanted})

    return Method(call, uses_runtime)
