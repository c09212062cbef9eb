"""What the author of a harness writes."""

import functools
import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, cast

from typing_extensions import TypeVar

from vfnb.agents.config import HarnessConfig
from vfnb.records.config import as_config
from vfnb.records.messages import Message
from vfnb.records.task_data import TaskData
from vfnb.support.fingerprint import Depth, fingerprint
from vfnb.support.generics import generic_argument
from vfnb.support.jsonable import jsonable

ConfigT = TypeVar("ConfigT", bound=HarnessConfig, default=HarnessConfig)

METHODS = ("setup", "launch", "resume", "cleanup")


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
