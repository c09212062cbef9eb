"""The `command` harness, which starts any agent program from a command line, and its presets."""

import json
import math
import re
from pathlib import Path
from typing import TYPE_CHECKING

import yaml

from vfnb.models.dialects import chat_completions
from vfnb.records.calls import Request
from vfnb.records.errors import ConfigError, HarnessError
from vfnb.records.task_data import TaskData, opening_messages
from vfnb.records.trace import Trace
from vfnb.rollout.config import HarnessConfig, copy_skills, harness_variables, own_folder
from vfnb.rollout.harnesses.chat import HarnessAdapter, HarnessSession
from vfnb.rollout.harnesses.program import METHODS, Harness, Method, ModelContext, ProgramSession, failure_of
from vfnb.runtimes.base import Runtime
from vfnb.runtimes.process import ProgramResult
from vfnb.tasks.selection import AnyTask

if TYPE_CHECKING:
    from vfnb.rollout.rollout import Rollout

KEPT_OUTPUT = 20_000

_NAMES = "prompt|prompt_file|system_prompt|messages_file|endpoint|secret|model|mcp_url|skills|workdir"
_PLACEHOLDER = re.compile(rf"(?<!\$)\{{({_NAMES})\}}")
_USUAL_VARIABLES = {
    "OPENAI_BASE_URL": "{endpoint}",
    "OPENAI_API_BASE": "{endpoint}",
    "OPENAI_API_KEY": "{secret}",
    "ANTHROPIC_BASE_URL": "{endpoint}",
    "ANTHROPIC_API_KEY": "{secret}",
}
_MAX_WORD_BYTES = 128 * 1024 - 256

_MODULE = "minisweagent.run.mini"
_SCRIPT = f"""\
# /// script
# requires-python = ">=3.10"
# dependencies = ["mini-swe-agent==2.4.6"]
# ///
import runpy

runpy.run_module("{_MODULE}", run_name="__main__")
"""
_VARIABLES = {
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "MSWEA_CONFIGURED": "true",
    "MSWEA_COST_TRACKING": "ignore_errors",
    "MSWEA_SILENT_STARTUP": "1",
    # The run's own connection has made whatever retries are worth making.
    "MSWEA_MODEL_RETRY_STOP_AFTER_ATTEMPT": "1",
}
_NO_LIMIT_SECONDS = 7 * 24 * 3600


class Command(Harness):
    """The `command` harness: any program, given by its command line."""

    def __init__(self, config: HarnessConfig) -> None:
        super().__init__(config)
        if not config.command:
            raise ConfigError('The command harness needs a command, as in {"command": ["my-agent", "{prompt}"]}.')
        self._used = {name for text in [*config.command, *config.env.values()] for name in _PLACEHOLDER.findall(text)}
        self.APPENDS_SYSTEM_PROMPT = bool(self._used & {"system_prompt", "messages_file"})
        self.SUPPORTS_RESUME = "messages_file" in self._used
        self.SUPPORTS_MCP = "mcp_url" in self._used
        self.SUPPORTS_SKILLS = "skills" in self._used

    async def launch(
        self,
        ctx: ModelContext,
        trace: Trace,
        runtime: Runtime,
        endpoint: str,
        secret: str,
        mcp_urls: dict[str, str],
        skills: str | None,
        data: TaskData,
    ) -> ProgramResult:
        stem = f"{own_folder(runtime)}/{trace.id}"
        values = {
            "prompt": data.prompt[-1].text if self.SUPPORTS_RESUME and isinstance(data.prompt, list) else text_of(data),
            "prompt_file": f"{stem}.txt",
            "system_prompt": data.system_prompt or "",
            "messages_file": f"{stem}.json",
            "endpoint": endpoint,
            "secret": secret,
            "model": ctx.model,
            "mcp_url": mcp_urls.get("tools", ""),
            "skills": skills or "",
            "workdir": runtime.workdir,
        }
        if "prompt_file" in self._used:
            await runtime.write(values["prompt_file"], values["prompt"])
        if "messages_file" in self._used:
            messages = chat_completions.Client().encode_messages(Request(messages=opening_messages(data, None)))
            await runtime.write(values["messages_file"], json.dumps(messages))
        argv = [_filled(word, values) for word in self.config.command or ()]
        env = {name: _filled(text, values) for name, text in _USUAL_VARIABLES.items()} | harness_variables(self.config)
        env |= {name: _filled(text, values) for name, text in self.config.env.items()}
        stdin = None if self._used & {"prompt", "prompt_file", "messages_file"} else values["prompt"]
        return await runtime.run(argv, env, stdin=stdin, timeout=math.inf, max_output=KEPT_OUTPUT)


def text_of(data: TaskData) -> str:
    if not isinstance(data.prompt, str):
        raise HarnessError(
            "This program takes its prompt as plain text, but the task's has images or several messages. A command "
            "can read those from {messages_file}."
        )
    return data.prompt


def _filled(template: str, values: dict[str, str]) -> str:
    """In one pass, so that a prompt which holds a placeholder stays as it is."""
    text = _PLACEHOLDER.sub(lambda match: values[match[1]], template)
    if "\0" in text or len(text.encode()) > _MAX_WORD_BYTES:
        raise HarnessError("The prompt does not fit in an argument or a variable. Use {prompt_file}.")
    return text


class MiniSweAgent(Harness):
    """The `mini-swe-agent` harness."""

    async def setup(self, runtime: Runtime) -> None:
        await self._program(runtime)

    async def launch(self, trace: Trace, runtime: Runtime, endpoint: str, secret: str, data: TaskData) -> ProgramResult:
        folder = f"{own_folder(runtime)}/{trace.id}"
        settings = {
            "run": {"task": text_of(data)},
            "environment": {"timeout": math.ceil(self.config.tool_timeout) or _NO_LIMIT_SECONDS},
            # One name for every model, since litellm picks routes and parameters by it.
            "model": {"model_name": "openai/policy", "model_kwargs": {"api_base": endpoint, "api_key": secret}},
        }
        await runtime.write(f"{folder}/run.yaml", yaml.safe_dump(settings))
        argv = [*await self._program(runtime), "-y", "--exit-immediately", "--cost-limit", "0"]
        argv += [] if {"-c", "--config"} & set(argv[1:]) else ["-c", "mini.yaml"]
        argv += ["-c", f"{folder}/run.yaml", "-o", f"{folder}/trajectory.json"]
        env = _VARIABLES | {"MSWEA_GLOBAL_CONFIG_DIR": folder} | harness_variables(self.config)
        return await runtime.run(argv, env, timeout=math.inf, max_output=KEPT_OUTPUT)

    async def _program(self, runtime: Runtime) -> list[str]:
        if self.config.command:
            return self.config.command
        for mount in runtime.config.mounts:
            if Path(mount.source, "bin", "mini").is_file():
                # Not bin/mini itself, which names the folder that the venv was made in.
                return [f"{mount.target}/bin/python", "-I", "-m", _MODULE]
        if not (await runtime.run(["sh", "-c", "command -v mini"], harness_variables(self.config))).exit_code:
            return ["mini"]
        return await runtime.prepare_uv_script(_SCRIPT, harness_variables(self.config), activate=False)


_PRESETS = {"command": Command, "mini-swe-agent": MiniSweAgent}


class ProgramAdapter(HarnessAdapter):
    """Runs a `vf.Harness` as a role's harness."""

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
        self._methods = {name: Method(harness, name) for name in filter(harness._has, METHODS)}
        self.needs_runtime = bool(config.install or harness.SUPPORTS_SKILLS or harness.NEEDS_CONTAINER) or any(
            method.uses_runtime for method in self._methods.values()
        )

    def check_tools(self) -> None:
        if not self._harness.SUPPORTS_MCP:
            raise ConfigError(
                f"The {self.config.id} harness cannot use the agent's tools. Pass {{mcp_url}} to a command; in a "
                'vf.Harness, connect to mcp_urls and set SUPPORTS_MCP = True; or use the "bash" harness.'
            )

    async def set_up(self, task: AnyTask, runtime: Runtime) -> None:
        if self._harness.NEEDS_CONTAINER and not runtime.isolates:
            raise HarnessError(f"The {self.config.id} harness needs a runtime that isolates, such as bubblewrap.")
        if self.config.install:
            result = await runtime.run(["sh", "-ec", self.config.install], harness_variables(self.config))
            if result.exit_code:
                raise HarnessError(failure_of("The harness's install command", result))
        await copy_skills(self.config, task.data, runtime)
        if setup := self._methods.get("setup"):
            await setup.call({"runtime": runtime})

    def session(self, rollout: "Rollout") -> HarnessSession:
        # A task that a flow makes itself has not been checked.
        self.check(rollout.task)
        if rollout.tools.definitions:
            self.check_tools()
        if rollout.saved_replies:
            raise HarnessError(f"The {self.config.id} harness keeps its own history, so its episodes cannot be forked.")
        return ProgramSession(self._harness, self._methods, rollout).carry_on
