"""verifiers' Harness."""

import warnings
from typing import Any, Generic

from typing_extensions import TypeVar

from vfnb.loading.settings import from_text, refuse_unknown
from vfnb.records.config import as_config, generic_argument
from vfnb.records.errors import ConfigError, VfnbWarning
from vfnb.records.task_data import TaskData
from vfnb.rollout import config as native
from vfnb.rollout.harnesses import program
from vfnb.scoring.signal import signals_of
from vfnb.support.fingerprint import fingerprint
from vfnb.v1.configs import HarnessConfig
from vfnb.v1.sandbox_use import check_runtime_calls
from vfnb.v1.unsupported import refusal

ConfigT = TypeVar("ConfigT", bound=HarnessConfig, default=HarnessConfig)


class Harness(program.Harness[Any], Generic[ConfigT]):
    """`vfnb.Harness` with verifiers' config and defaults. One in a package's `__all__` is that package's default."""

    NEEDS_CONTAINER = True
    EXECUTES_CODE = True
    SUPPORTS_TOOL_INTERCEPTION = False

    def resolve_text_prompt(self, task: TaskData) -> tuple[str | None, str | None]:
        """As `resolve_prompt`, for a program that takes only text."""
        system, prompt = self.resolve_prompt(task)
        if isinstance(prompt, list):
            raise ConfigError(f"{type(self).__name__} takes a text prompt, and this task's is a list of messages.")
        return system, prompt

    @classmethod
    def _checked_config(cls, config: Any) -> Any:
        kind, label = generic_argument(cls, HarnessConfig), f"{cls.__name__}'s config"
        table = dict(config or {})
        if isinstance(config, HarnessConfig) and not isinstance(config, kind):
            table = {name: table[name] for name in config.model_fields_set}
        refuse_unknown(table, kind.model_fields, label)
        return as_config(kind, from_text(kind, table), label)

    def _as_config(self) -> native.HarnessConfig:
        kind, own = type(self), self.config
        if hasattr(kind, "session"):
            raise refusal(f"{kind.__name__}.session", "Write `launch`, and `resume` for later turns.")
        if own.mcp_header_env:
            raise refusal("A harness's mcp_header_env", "Leave it out.")
        check_runtime_calls(kind)
        if names := [signal.name for signal in signals_of(kind)]:
            warnings.warn(f"A harness's metrics are not run: {', '.join(names)}.", VfnbWarning, stacklevel=1)
        shared = {name: getattr(own, name) for name in ("env", "forward_env", "tool_timeout", "skills")}
        checked = as_config(native.HarnessConfig, shared, f"{kind.__name__}'s config")
        return checked.model_copy(update={"id": kind.__name__, "program": self})

    def _version(self) -> str:
        """A setting of the author's may have the name of one of vfnb's, which the base class leaves out."""
        own = self.config.model_dump(mode="json", exclude={"id", "env", "skills", "tool_timeout"})
        return fingerprint([super()._version(), own]).digest
