"""Harnesses that run an agent program, whose model is behind the proxy: `vf.Harness`, `command` and the presets."""

import asyncio
import contextlib
import functools
import hashlib
import json
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, cast

import yaml
from typing_extensions import TypeVar

from vfnb.models.dialects import chat_completions
from vfnb.records.calls import Request
from vfnb.records.config import as_config, generic_argument
from vfnb.records.errors import ConfigError, ContextLengthError, HarnessError, SandboxError, owned_by
from vfnb.records.messages import Message, TextContentPart, UserMessage
from vfnb.records.task_data import TaskData, opening_messages
from vfnb.records.trace import Trace
from vfnb.rollout.config import HarnessConfig, copy_skills, harness_variables, own_folder, skills_of
from vfnb.rollout.harnesses.chat import HarnessAdapter, HarnessSession
from vfnb.rollout.proxy.server import serving
from vfnb.rollout.proxy.session import ProxySession
from vfnb.runtimes.base import Runtime
from vfnb.runtimes.process import ProgramResult, with_output
from vfnb.scoring.signal import Arguments
from vfnb.support.concurrency import call_user, is_async
from vfnb.support.fingerprint import Depth, fingerprint
from vfnb.support.jsonable import jsonable
from vfnb.support.text import one_line
from vfnb.tasks.selection import AnyTask

if TYPE_CHECKING:
    from vfnb.rollout.rollout import Rollout

ConfigT = TypeVar("ConfigT", bound=HarnessConfig, default=HarnessConfig)

_LAUNCH = ("ctx", "trace", "runtime", "endpoint", "secret", "mcp_urls", "skills", "data")
METHODS = {"setup": ("runtime",), "launch": _LAUNCH, "resume": (*_LAUNCH, "messages"), "cleanup": ("trace", "runtime")}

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

_MINI_MODULE = "minisweagent.run.mini"
_MINI_SCRIPT = f"""\
# /// script
# requires-python = ">=3.10"
# dependencies = ["mini-swe-agent==2.4.6"]
# ///
import runpy

runpy.run_module("{_MINI_MODULE}", run_name="__main__")
"""
_MINI_VARIABLES = {
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "MSWEA_CONFIGURED": "true",
    "MSWEA_COST_TRACKING": "ignore_errors",
    "MSWEA_SILENT_STARTUP": "1",
    # The run's own connection has made whatever retries are worth making.
    "MSWEA_MODEL_RETRY_STOP_AFTER_ATTEMPT": "1",
}
_NO_LIMIT_SECONDS = 7 * 24 * 3600


@dataclass(frozen=True)
class ModelContext:
    """The run's model, which answers whatever name a request gives, and its sampling."""

    model: str
    sampling: dict[str, Any]


class Harness(Generic[ConfigT]):
    """An agent loop of your own, or a way to start an agent program. Pass it as `agent={"harness": MyHarness}`.

    All of its model calls go to `endpoint`, with `secret` as the key, and the trace is built from them. One instance
    serves every episode, so keep nothing of an episode on `self`.

    >>> class AskOnce(Harness):
    ...     async def launch(self, endpoint, secret, data):
    ...         async with openai.AsyncOpenAI(base_url=endpoint, api_key=secret) as client:
    ...             await client.responses.create(model="any", input=data.prompt)

    `launch` asks by name for any of `ctx`, `trace`, `runtime`, `endpoint`, `secret`, `mcp_urls`, `skills` and `data`.
    It gets a sandbox only if it uses `runtime`. It returns the program's ProgramResult, or None.
    """

    APPENDS_SYSTEM_PROMPT: bool = False
    """Whether it uses `data.system_prompt`. If not, that is put before the text of `data.prompt`."""
    SUPPORTS_MCP: bool = False
    """Whether it offers the model the tools at `mcp_urls`. If not, an Env that has tools is refused."""
    SUPPORTS_RESUME: bool = False
    """Whether a conversation can go on by another `launch`, with all of its messages as `data.prompt`."""
    SUPPORTS_SKILLS: bool = False
    """Whether it uses `skills`, the folder in the sandbox to which they are copied."""
    NEEDS_CONTAINER: bool = False
    """Whether to refuse a runtime that does not isolate."""
    IN_PROCESS: bool = False
    """Set it if `launch` uses a sandbox but calls the model from this process. The URLs are then this machine's."""

    def __init__(self, config: ConfigT | dict[str, Any] | None = None) -> None:
        self.config = self._checked_config(config)

    @functools.cached_property
    def config(self) -> ConfigT:
        """The settings. To add some, subclass HarnessConfig and write `Harness[MyConfig]`."""
        return self._checked_config(None)

    if TYPE_CHECKING:  # An override asks for whichever arguments it needs.
        setup: Callable[..., Any]
        launch: Callable[..., Any]
        resume: Callable[..., Any]
        cleanup: Callable[..., Any]
    else:

        async def setup(self, runtime):
            """Install the program, after the task's setup and while the network is still open."""

        async def launch(self, ctx, trace, runtime, endpoint, secret, mcp_urls, data):
            """Run the agent to its end. After a stop or a limit it is cancelled, and the trace is scored."""
            raise NotImplementedError

        async def resume(self, ctx, trace, runtime, endpoint, secret, mcp_urls, data, messages):
            """Go on with the user's new `messages`, in an interaction. Write this, or set SUPPORTS_RESUME."""
            raise NotImplementedError

        async def cleanup(self, trace, runtime):
            """Runs before scoring if `launch` ran, also after a failure or an interrupt."""

    def resolve_prompt(self, data: TaskData) -> tuple[str | None, str | list[Message] | None]:
        """The system prompt and the prompt of the `data` that `launch` was given."""
        return data.system_prompt, data.prompt

    @classmethod
    def _checked_config(cls, config: Any) -> ConfigT:
        return cast(ConfigT, as_config(generic_argument(cls, HarnessConfig), config, f"{cls.__name__}'s config"))

    def _has(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(Harness, method)

    def _as_config(self) -> HarnessConfig:
        return self.config.model_copy(update={"id": type(self).__name__, "program": self})

    def _version(self, depth: Depth = Depth.CONSTANTS) -> str:
        kind = type(self)
        code = [fingerprint(getattr(kind, name), depth, owner=self) for name in filter(self._has, METHODS)]
        flags = [getattr(self, name) for name in vars(Harness) if name.isupper()]
        settings = jsonable(self.config.model_dump(exclude=set(HarnessConfig.model_fields)))
        return hashlib.sha256(repr([code, flags, settings]).encode()).hexdigest()[:16]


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
        env = _MINI_VARIABLES | {"MSWEA_GLOBAL_CONFIG_DIR": folder} | harness_variables(self.config)
        return await runtime.run(argv, env, timeout=math.inf, max_output=KEPT_OUTPUT)

    async def _program(self, runtime: Runtime) -> list[str]:
        if self.config.command:
            return self.config.command
        for mount in runtime.config.mounts:
            if Path(mount.source, "bin", "mini").is_file():
                # Not bin/mini itself, which names the folder that the venv was made in.
                return [f"{mount.target}/bin/python", "-I", "-m", _MINI_MODULE]
        if not (await runtime.run(["sh", "-c", "command -v mini"], harness_variables(self.config))).exit_code:
            return ["mini"]
        return await runtime.prepare_uv_script(_MINI_SCRIPT, harness_variables(self.config), activate=False)


_PRESETS = {"command": Command, "mini-swe-agent": MiniSweAgent}


class ProgramAdapter(HarnessAdapter):
    """Runs a `vf.Harness` as a role's harness."""

    def __init__(self, config: HarnessConfig) -> None:
        if config.program is None and config.id not in _PRESETS:
            raise ConfigError(f"There is no harness {config.id!r}. Pass its vf.Harness class, given this config.")
        self._harness: Harness = config.program or _PRESETS[config.id](config)
        self.unused = ["compaction", *(["skills"] * (not self._harness.SUPPORTS_SKILLS))]
        self.unused += [] if config.program else ["edit", "disabled_tools"]
        super().__init__(config)
        if not self._harness._has("launch"):
            raise ConfigError(f"{config.id} needs a method such as `async def launch(self, endpoint, secret, data)`.")
        self._methods = {name: Method(self._harness, name) for name in filter(self._harness._has, METHODS)}
        uses_runtime = any(method.uses_runtime for method in self._methods.values())
        self.needs_runtime = uses_runtime or bool(
            config.install or self._harness.SUPPORTS_SKILLS or self._harness.NEEDS_CONTAINER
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
        if rollout.forked_from:
            raise HarnessError(f"The {self.config.id} harness keeps its own history, so its episodes cannot be forked.")
        return ProgramSession(self._harness, self._methods, rollout).carry_on


class Method:
    """One of a Harness's methods, ready to call with the values that it asks for."""

    def __init__(self, harness: Harness, name: str) -> None:
        self._function = getattr(harness, name)
        label = f"{type(harness).__name__}.{name}"
        arguments = Arguments(self._function, label)
        if unknown := arguments.required.difference(METHODS[name]):
            raise ConfigError(f"{label} asks for {min(unknown)!r}, but can have only: {', '.join(METHODS[name])}.")
        self._wanted = [key for key in METHODS[name] if arguments.takes_all or key in arguments.names]
        self.uses_runtime = arguments.uses_sandbox

    async def call(self, values: dict[str, Any]) -> Any:
        return await call_user(self._function, is_async(self._function), **{key: values[key] for key in self._wanted})


class ProgramSession:
    """One rollout of an agent program: starts it, serves its model calls, and judges how it ended."""

    def __init__(self, harness: Harness, methods: dict[str, Method], rollout: "Rollout") -> None:
        self._harness, self._methods, self._rollout = harness, methods, rollout
        self._trace, self._name = rollout.trace, rollout.agent.role.harness.id
        self._runtime: Runtime | None = self._trace.deployment and self._trace.deployment.workspace
        self._session = ProxySession(rollout)
        self._stack = contextlib.AsyncExitStack()
        self._system: str | None = None
        self._values: dict[str, Any] = {}
        rollout.clean_ups.append((self._stack.aclose, "The harness's clean-up"))

    async def carry_on(self, new: list[Message]) -> None:
        session = self._session
        if not self._values:
            method, values = await self._begin(new)
        elif await session.recorder.is_over():
            return
        else:
            method, values = self._go_on(new)
        turns = session.recorder.turns
        launch = await session.serve(_contained(method, values))
        if self._trace.stop_condition is None:
            await self._judge(launch, has_spoken=session.recorder.turns > turns)

    async def _begin(self, opening: list[Message]) -> tuple[Method, dict[str, Any]]:
        rollout, runtime, secret, launch = self._rollout, self._runtime, self._session.secret, self._methods["launch"]
        origin = await self._stack.enter_async_context(serving(self._session))
        if runtime and launch.uses_runtime and not self._harness.IN_PROCESS:
            origin = await runtime.host_url(origin)
        has_skills = skills_of(self._harness.config.skills, rollout.task.data)
        self._values = {
            "ctx": ModelContext(self._session.recorder.connection.name, dict(rollout.agent.sampling)),
            "trace": self._trace,
            "runtime": runtime,
            "endpoint": f"{origin}/v1",
            "secret": secret,
            "mcp_urls": {"tools": f"{origin}/mcp/{secret}"} if rollout.tools.definitions else {},
            "skills": f"{own_folder(runtime)}/skills" if runtime and has_skills else None,
        }
        if cleanup := self._methods.get("cleanup"):
            self._stack.push_async_callback(cleanup.call, self._values)
        if opening[0].role == "system":
            self._system, opening = opening[0].text, opening[1:]
        if self._system and not self._harness.APPENDS_SYSTEM_PROMPT:
            opening, self._system = _prefixed(self._system, opening), None
        self._values["data"] = self._data(opening)
        return launch, self._values

    def _go_on(self, new: list[Message]) -> tuple[Method, dict[str, Any]]:
        if resume := self._methods.get("resume"):
            return resume, self._values | {"messages": new}
        if not self._harness.SUPPORTS_RESUME:
            raise HarnessError(
                f"The {self._name} harness cannot take a second turn of a conversation. A command needs "
                "{messages_file} for that, and a vf.Harness needs `resume` or SUPPORTS_RESUME."
            )
        earlier = [
            message.model_copy(update={"provider_state": None}) if "provider_state" in message else message
            for message in self._trace.messages
        ]
        # The program will put its own system prompt first again.
        while earlier and earlier[0].role == "system":
            del earlier[0]
        return self._methods["launch"], self._values | {"data": self._data([*earlier, *new])}

    def _data(self, messages: list[Message]) -> TaskData:
        is_text = len(messages) == 1 and messages[0].role == "user" and isinstance(messages[0].content, str)
        prompt = messages[0].content if is_text else messages
        data: TaskData = self._rollout.task.data
        return data.model_copy(update={"prompt": prompt, "system_prompt": self._system})

    async def _judge(self, launch: "asyncio.Task[Any]", *, has_spoken: bool) -> None:
        """Raise unless the transcript is whole."""
        if isinstance(self._session.pending, ContextLengthError) and self._session.recorder.turns:
            self._trace.stop("context_length")
            return
        if self._session.pending:  # Also after exit code 0: many programs print a model's error and call that an end.
            raise self._session.pending
        if launch.cancelled():
            raise HarnessError(f"Something that the {self._name} harness was waiting for was cancelled.")
        result = launch.result()
        if isinstance(result, BaseException):
            raise result
        if not isinstance(result, ProgramResult | None):
            raise HarnessError(f"launch must return a ProgramResult or None, not {one_line(repr(result), 60)}")
        if result and result.exit_code:
            if self._runtime and not await self._runtime.alive():
                raise owned_by("unknown", SandboxError("The sandbox died while the agent program ran."))
            raise HarnessError(failure_of(f"The {self._name} harness", result))
        if not has_spoken:
            silent = f"The {self._name} harness ended without a reply from the model at its endpoint."
            raise HarnessError(with_output(silent, result.stderr.strip() or result.stdout) if result else silent)


async def _contained(method: Method, values: dict[str, Any]) -> Any:
    """Its result or its exception. A SystemExit that left a task would end the event loop."""
    try:
        return await method.call(values)
    except (Exception, SystemExit) as error:
        return error


def failure_of(what: str, result: ProgramResult) -> str:
    how = "ran out of time" if result.timed_out else f"ended with exit code {result.exit_code}"
    why = " (it was killed, perhaps for too much memory or output)" * (result.exit_code == 137 and not result.timed_out)
    return with_output(f"{what} {how}{why}.", result.stderr.strip() or result.stdout)


def _prefixed(text: str, messages: list[Message]) -> list[Message]:
    if not (messages and isinstance(first := messages[0], UserMessage)):
        return [UserMessage(content=text), *messages]
    old = first.content
    content = f"{text}\n\n{old}" if isinstance(old, str) else [TextContentPart(text=text), *old]
    return [UserMessage(content=content), *messages[1:]]
