"""The chat loop, with tools and instructions for work in a sandbox."""

from typing import Any

from vfnb.agents.coding.interpreter import Interpreter
from vfnb.agents.coding.shell import bash_tool, edit
from vfnb.agents.config import HarnessConfig, harness_variables
from vfnb.agents.drivers import HarnessAdapter, HarnessSession, Setting
from vfnb.agents.harness import ChatSession
from vfnb.agents.skills import own_folder, skills_of
from vfnb.records.errors import ConfigError, HarnessError
from vfnb.records.messages import Message, SystemMessage
from vfnb.runtimes.base import Runtime
from vfnb.tasks.selection import AnyTask

_ENDING = "When you have finished, reply without calling a tool."


class _CodingAdapter(HarnessAdapter):
    needs_runtime = True

    def __init__(self, config: HarnessConfig) -> None:
        super().__init__(config)
        offered = self._offered()
        if unknown := [name for name in config.disabled_tools if name not in offered]:
            raise ConfigError(f"The {config.id} harness has no tool {unknown[0]!r}. It has: {', '.join(offered)}.")
        disabled = [*config.disabled_tools, *([] if config.edit else ["edit"])]
        kept = [entry for name, entry in offered.items() if name not in disabled]
        self.tools = [tool for tool, _ in kept]
        self._briefing = " ".join(["You are working in a sandbox.", *(advice for _, advice in kept), _ENDING])

    async def set_up(self, task: AnyTask, runtime: Runtime) -> None:
        for skill in skills_of(self.config.skills, task.data):
            await skill.copy(runtime, f"{own_folder(runtime)}/skills")

    def session(self, setting: Setting) -> HarnessSession:
        text = self._briefing
        if skills := skills_of(self.config.skills, setting.task.data):
            folder = f"{own_folder(setting.trace.deployment.workspace)}/skills"
            names = ", ".join(skill.name for skill in skills)
            text += f"\n\nThese folders in {folder} hold instructions and files that may help you: {names}."
        return _Briefed(setting, text)

    def _offered(self) -> dict[str, tuple[Any, str]]:
        """Each tool, and what the system prompt says of it."""
        raise NotImplementedError


class BashAdapter(_CodingAdapter):
    unused = ("command", "install")

    def _offered(self) -> dict[str, tuple[Any, str]]:
        return {
            "bash": (bash_tool(self.config), "Use the bash tool to look around and to run commands."),
            "edit": (edit, "Use the edit tool to change part of a file."),
        }


class PythonAdapter(_CodingAdapter):
    unused = ("command", "install", "edit")

    async def set_up(self, task: AnyTask, runtime: Runtime) -> None:
        if (await runtime.run(["sh", "-c", "command -v python3"], harness_variables(self.config))).exit_code:
            raise HarnessError("The python harness needs python3 on the sandbox's PATH.")
        await super().set_up(task, runtime)

    def _offered(self) -> dict[str, tuple[Any, str]]:
        return {"python": (Interpreter(self.config), "Use the python tool to run code.")}


class _Briefed(ChatSession):
    def __init__(self, setting: Setting, briefing: str) -> None:
        super().__init__(setting)
        self._briefing = briefing

    async def carry_on(self, new: list[Message]) -> None:
        if text := self._briefing:
            self._briefing = ""
            if new and new[0].role == "system":
                text, new = f"{text}\n\n{new[0].text}", new[1:]
            new = [SystemMessage(content=text), *new]
        await super().carry_on(new)
