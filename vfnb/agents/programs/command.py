"""Any agent program, started from a command line with placeholders."""

import json
import math
import re

from vfnb.agents.config import HarnessConfig, harness_variables
from vfnb.agents.programs.base import Harness, ModelContext
from vfnb.agents.skills import own_folder
from vfnb.models.dialects.chat_history import ChatHistory
from vfnb.records.calls import Request
from vfnb.records.errors import ConfigError, HarnessError
from vfnb.records.task_data import TaskData, opening_messages
from vfnb.records.trace import Trace
from vfnb.runtimes.base import ProgramResult, Runtime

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


class Command(Harness):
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
            messages = ChatHistory().encode(Request(messages=opening_messages(data, None)))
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
