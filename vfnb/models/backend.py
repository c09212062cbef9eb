"""What every kind of model implements."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from vfnb.records.calls import Request, Response
from vfnb.records.errors import ProviderError
from vfnb.records.messages import Tool


class Unreachable(ProviderError):
    """No connection could be made."""


class StaleConnection(ProviderError):
    """The server was closing a kept connection, and so most likely never read the request."""


class ReplyTooLong(ProviderError):
    """The model wrote more than can be kept."""

    stop_condition = "reply_too_long"


class Crowded(ProviderError):
    """The server dropped the request because of the others that it was working on."""


class Backend(ABC):
    """One run's link to a model. It is opened, used and closed on one event loop."""

    endpoint: str | None = None
    """The route that calls go to, if they go over HTTP."""
    max_in_flight: int | None = None
    """How many calls the open-file limit allows at once, where it matters."""
    extends_tokens = False
    """Whether it can go on from a conversation's stored tokens, which it is then given in a TokenRequest."""

    async def open(self, tools: Sequence[Tool], sampling: dict[str, Any]) -> None:  # noqa: B027
        """Get ready, and raise ConfigError if requests with these tools or settings could not be honoured."""

    @abstractmethod
    async def complete(self, request: Request) -> Response:
        """Make one attempt. Failure is a ProviderError; retrying is the caller's job."""

    async def aclose(self) -> None:  # noqa: B027
        """Release what `open` took."""
