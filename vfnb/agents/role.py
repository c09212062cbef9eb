"""A named place in a flow, and who fills it."""

from typing import Any

from pydantic import field_validator

from vfnb.agents.config import AgentConfig
from vfnb.models.model import Model, checked_model
from vfnb.records.config import merge_sampling


class Role(AgentConfig):
    """One agent of a Flow: its model and prompt, beside the limits of an AgentConfig.

    What it leaves unset comes from the run and the Env.

    >>> class Review(vf.Flow):
    ...     author = vf.Role(max_turns=4)
    ...     critic = vf.Role(model=vf.Model("gpt-4.1"), system_prompt="Find the flaw.", trainable=False)
    """

    model: Model | None = None
    model_name: str | None = None
    """Instead, another model at the run's own endpoint."""
    sampling: dict[str, Any] | None = None
    """Laid over the run's. With a `model` of its own, it is laid over that model's alone."""
    system_prompt: str | None = None
    tools: list[Any] | None = None
    """In place of those that come with the task."""
    trainable: bool = True
    """False leaves its traces out of the episode's reward."""

    @field_validator("model", mode="before")
    @classmethod
    def _check_model(cls, value: Any) -> Any:
        return value if value is None else checked_model(value)

    @field_validator("sampling")
    @classmethod
    def _check_sampling(cls, value: dict[str, Any] | None) -> dict[str, Any] | None:
        merge_sampling(value)
        return value

    def __vfnb_fingerprint__(self) -> object:
        """A resume compares a role's settings one by one, so code that names it need count only whom it asks."""
        return self.model and self.model.name
