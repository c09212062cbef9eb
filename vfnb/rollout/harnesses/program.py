"""`vf.Harness`: an outside agent program, which reaches its model through the proxy."""

import asyncio
import contextlib
import functools
import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, cast

from typing_extensions import TypeVar

from vfnb.records.config import as_config, generic_argument
from vfnb.records.errors import ConfigError, ContextLengthError, HarnessError, SandboxError, owned_by
from vfnb.records.messages import Message, TextContentPart, UserMessage
from vfnb.records.task_data import TaskData
from vfnb.rollout.config import HarnessConfig, own_folder, skills_of
from vfnb.rollout.proxy.server import serving
from vfnb.rollout.proxy.session import ProxySession
from vfnb.runtimes.base import Runtime
from vfnb.runtimes.process import ProgramResult, with_output
from vfnb.scoring.signal import Arguments
from vfnb.support.concurrency import call_user, is_async
from vfnb.support.fingerprint import Depth, fingerprint
from vfnb.support.jsonable import jsonable
from vfnb.support.text import one_line

if TYPE_CHECKING:
    from vfnb.rollout.rollout import Rollout

ConfigT = TypeVar("ConfigT", bound=HarnessConfig, default=HarnessConfig)

_LAUNCH = ("ctx", "trace", "runtime", "endpoint", "secret", "mcp_urls", "skills", "data")
METHODS = {"setup": ("runtime",), "launch": _LAUNCH, "resume": (*_LAUNCH, "messages"), "cleanup": ("trace", "runtime")}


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

    def _version(self) -> str:
        kind = type(self)
        code = [
            fingerprint(getattr(kind, name), Depth.CONSTANTS, owner=self).digest for name in filter(self._has, METHODS)
        ]
        flags = [getattr(self, name) for name in vars(Harness) if name.isupper()]
        settings = jsonable(self.config.model_dump(exclude=set(HarnessConfig.model_fields)))
        return hashlib.sha256(repr([code, flags, settings]).encode()).hexdigest()[:16]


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
        rollout.clean_ups.append((self._close, "The harness's clean-up"))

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

    async def _close(self) -> None:
        async with self._stack:
            if self._values and (cleanup := self._methods.get("cleanup")):
                await cleanup.call(self._values)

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
        earlier = [_without_state(message) for message in self._trace.messages]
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
        pending = self._session.pending
        if isinstance(pending, ContextLengthError) and self._session.recorder.turns:
            self._trace.stop("context_length")
            return
        if pending:  # Also after exit code 0: many programs print a model's error and call that an end.
            raise pending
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


def _without_state(message: Message) -> Message:
    return message.model_copy(update={"provider_state": None}) if "provider_state" in message else message
