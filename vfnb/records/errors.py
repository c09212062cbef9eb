"""Exceptions, and the record that one leaves on a trace.

VfnbError
├── ConfigError         a bad argument, file or setting; raised before any model call
│   └── ResumeError     a run's name is taken, or its saved settings differ
├── StorageError        a run directory cannot be read or written
└── RolloutError        ends one trace, and is recorded on it
    ├── ProviderError       a model call failed
    │   ├── ContextLengthError  the conversation no longer fits
    │   └── EndpointError       no further call can succeed, so the run stops
    ├── TaskError           a task's hook or signal failed
    ├── HarnessError        the agent's loop failed
    ├── ToolsetError        a toolset or tool server could not start, or died
    ├── SandboxError        a sandbox could not start, or died
    └── EnvError            the flow failed
"""

import errno
import re
import traceback as tracebacks
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, Literal, TypeVar, cast

from pydantic import BaseModel

from vfnb.support.jsonable import clean_text
from vfnb.support.keys import redact, without_keys
from vfnb.support.notebook import first_users_frame, users_part, with_cells_named
from vfnb.support.text import keep_ends, printable

Owner = Literal["policy", "outside", "unknown"]

REFUSED_REQUEST = (400, 413, 422)
"""Statuses that are about what was sent, and not about the server."""

_OUTSIDE_TYPES = {"ProviderError", "EndpointError", "ContextLengthError", "SandboxError", "ToolsetError"}
# Each HTTP and database client has classes of its own for these, which share no base with Python's.
_CONNECTION_CLASS = re.compile(r"\w*Connect(ion)?(Error|Failure)|NetworkError|RemoteProtocolError|URLError|gaierror")
_TIMEOUT_CLASS = re.compile(r"\w*Timeout(Error|Exception)?")
_NO_ROUTE = (errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTUNREACH)

Stage = Literal["setup", "agent", "finalize", "scoring", "flow", "tool"]
Failure = TypeVar("Failure", bound="RolloutError")


def owner_of(error: Mapping[str, Any]) -> Owner:
    """The owner of a saved error. Where none was recorded, it follows from the error's type and stage."""
    if error.get("owner"):
        return cast(Owner, error["owner"])
    stage = error.get("stage")
    if stage in ("scoring", "finalize") and error.get("status_code") in REFUSED_REQUEST:
        # The judge is up. What the policy wrote may be what it refused.
        return "unknown"
    return "outside" if stage == "setup" or error["type"] in _OUTSIDE_TYPES else "unknown"


def owner_of_missing_score(errors: Iterable[Mapping[str, Any]], *, has_failed: bool) -> Owner | None:
    """Why a trace or an episode has no score. None if nothing went wrong, as when no reward applied."""
    standing = (error for error in errors if not error.get("retried"))
    owners = {owner_of(error) for error in standing if not (error.get("signal") or "").startswith("metric/")}
    # An outage that ends an attempt often makes its flow raise too. Rewards fail independently of each other.
    order: tuple[Owner, ...] = ("outside", "unknown") if has_failed else ("unknown", "outside")
    return next((owner for owner in order if owner in owners), None)


def is_connection_error(error: BaseException) -> bool:
    """Whether a server could not be reached, or answered that it will not serve us, whatever we ask."""
    for cause in _causes(error):
        status = _http_status(cause)
        if status is not None:
            return status >= 500 or status in (401, 402, 407, 408, 429)
        if _is_a(cause, _CONNECTION_CLASS) or (isinstance(cause, OSError) and cause.errno in _NO_ROUTE):
            return True
    return False


def is_timeout(error: BaseException) -> bool:
    return any(_is_a(cause, _TIMEOUT_CLASS) for cause in _causes(error))


def _causes(error: BaseException) -> Iterator[BaseException]:
    """The exception, and all that its traceback would show with it."""
    waiting: list[BaseException | None] = [error]
    seen = set()
    while waiting:
        cause = waiting.pop()
        if cause is None or id(cause) in seen:
            continue
        seen.add(id(cause))
        yield cause
        waiting.append(cause.__cause__ if cause.__suppress_context__ else cause.__context__)
        if isinstance(cause, BaseExceptionGroup):
            waiting += cause.exceptions


def _is_a(error: BaseException, name: re.Pattern[str]) -> bool:
    return any(name.fullmatch(kind.__name__) for kind in type(error).__mro__)


def _http_status(error: BaseException) -> int | None:
    for holder in (error, getattr(error, "response", None)):
        for name in ("status_code", "status"):
            status = getattr(holder, name, None)
            if isinstance(status, int) and 400 <= status < 600:
                return status
    return None


class VfnbWarning(UserWarning):
    """Something that changes how a result should be read."""


def notify(text: str) -> None:
    """Warn from work that no line of the user's started, where a place in vfnb's source would say nothing."""
    warnings.warn_explicit(printable(text), VfnbWarning, "vfnb", 0, module="vfnb", registry=None)


class VfnbError(Exception):
    """The base of every exception that vfnb raises on purpose."""

    def _render_traceback_(self) -> list[str]:
        """IPython asks for this. The message says what to do, and vfnb's own frames would push it off the screen."""
        return users_part(self)


class ConfigError(VfnbError, ValueError):
    """A bad argument, file or setting."""


class ResumeError(ConfigError):
    """A run's name already has results, or they were made with other settings."""


class StorageError(VfnbError, OSError):
    """A run directory cannot be read or written."""


class RolloutError(VfnbError):
    """A failure that ends one trace and is recorded on it."""

    stop_condition = "error"
    owner: Owner | None = None
    """Whose fault it is, where that does not follow from its class and stage."""


class ProviderError(RolloutError):
    """A model call failed. `status_code` is the server's, or 502 (malformed), 503 (connection) or 504 (timeout)."""

    stop_condition = "provider_error"
    should_retry: bool | None = None
    """The server's `x-should-retry` header, which outranks the status."""

    def __init__(self, message: str, status_code: int | None = None, retry_after: float | None = None) -> None:
        super().__init__(redact(message))
        self.status_code = status_code
        self.retry_after = retry_after


class ContextLengthError(ProviderError):
    """The conversation no longer fits the model's context window."""


class EndpointError(ProviderError):
    """No further call can succeed: a wrong key or model, a spent quota, a server that is down."""


class TaskError(RolloutError):
    """A task's hook, reward or metric failed."""

    stop_condition = "task_error"


class HarnessError(RolloutError):
    """The agent's loop failed."""

    stop_condition = "harness_error"


class ToolsetError(RolloutError):
    """A toolset or tool server could not start, or died."""

    stop_condition = "toolset_error"


class SandboxError(RolloutError):
    """A sandbox could not start, or died."""

    stop_condition = "sandbox_error"


class EnvError(RolloutError):
    """The flow that runs the agents failed."""


def owned_by(owner: Owner, error: Failure) -> Failure:
    error.owner = owner
    return error


class ToolError(Exception):
    """Raise it in a tool to tell the model that its call was wrong. Unlike other exceptions, `Env.debug` lets it be."""


on_user_error: ContextVar[Callable[[BaseException], None] | None] = ContextVar("on_user_error", default=None)


def note_user_error(error: BaseException) -> None:
    """Show a debugger, if one is listening, an exception that user code raised and vfnb is about to absorb."""
    if (listener := on_user_error.get()) and isinstance(error, Exception):
        listener(error)


class Error(BaseModel):
    """A failure as it is saved: the boundary that it crossed, its text and the traceback through the user's code."""

    type: str
    message: str
    status_code: int | None = None
    traceback: str | None = None
    stage: Stage | None = None
    signal: str | None = None
    """The reward, metric or tool that failed, if one did, as in `reward/correct`."""
    owner: Owner | None = None
    """Whose fault it was: `policy`, `outside` or `unknown`. None in a record that names no owner."""
    retried: bool | None = None
    """True when the attempt that this ended was made again."""

    def __str__(self) -> str:
        return f"{self.type}: {self.message}"


def capture_error(
    error: BaseException,
    boundary: type[RolloutError],
    *,
    where: str = "",
    stage: Stage | None = None,
    signal: str | None = None,
) -> Error:
    """Record an exception. One that is not yet a RolloutError is labelled with the boundary that it crossed."""
    typed = isinstance(error, RolloutError)
    text = without_keys(str(error)) if typed else describe(error)
    origin = error.__cause__ if typed else error
    if origin and not isinstance(error, ProviderError):
        note_user_error(origin)
    record = Error(
        type=_recorded_name(type(error)) if typed else boundary.__name__,
        message=savable(f"{where}: {text}" if where else text),
        status_code=error.status_code if isinstance(error, ProviderError) else None,
        traceback=savable(user_traceback(origin), limit=20_000) if origin else None,
        stage=stage,
        signal=signal,
    )
    if isinstance(error, RolloutError) and error.owner and stage != "setup":
        record.owner = error.owner
    else:
        record.owner = "outside" if origin and is_connection_error(origin) else owner_of(vars(record))
    return record


def describe(error: BaseException) -> str:
    """`KeyError: 'gold'`, with no key in it."""
    try:
        text = without_keys(str(error))
    except Exception:
        text = ""
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def user_traceback(error: BaseException) -> str:
    frame = first_users_frame(error.__traceback__)
    lines = tracebacks.format_exception(type(error), error, frame or error.__traceback__)
    return without_keys(with_cells_named("".join(lines)))


def _recorded_name(kind: type) -> str:
    """A private subclass is recorded as the public class that it refines."""
    return next(base.__name__ for base in kind.__mro__ if base.__module__ == __name__ or "vfnb." not in base.__module__)


def savable(text: str, limit: int = 4_000) -> str:
    """Text as it may be saved: valid Unicode, with no key in it, and of bounded length."""
    return keep_ends(redact(clean_text(text)), limit)
