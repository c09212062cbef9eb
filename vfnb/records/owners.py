"""Whose fault a failure is. That decides what statistics, a resume and a trainer do with its episode.

| Owner     | In statistics                          | On resume          | For a trainer            |
|-----------|----------------------------------------|--------------------|--------------------------|
| `policy`  | Scored 0 by the reward that it defeated | Kept               | Its score                |
| `outside` | Left out                               | Taken up again     | No gradient              |
| `unknown` | Left out, and inside the bounds        | Never rolled again | The lowest of its group  |
"""

import errno
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal

Owner = Literal["policy", "outside", "unknown"]

REFUSED_REQUEST = (400, 413, 422)
"""Statuses that are about what was sent, and not about the server."""

_OUTSIDE_TYPES = {"ProviderError", "EndpointError", "ContextLengthError", "SandboxError", "ToolsetError"}
# Each HTTP and database client has classes of its own for these, which share no base with Python's.
_CONNECTION_CLASS = re.compile(r"\w*Connect(ion)?(Error|Failure)|NetworkError|RemoteProtocolError|URLError|gaierror")
_TIMEOUT_CLASS = re.compile(r"\w*Timeout(Error|Exception)?")
_NO_ROUTE = (errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTUNREACH)


def owner_of(error: Mapping[str, Any]) -> Owner:
    """The owner of a saved error. Where none was recorded, it follows from the error's type and stage."""
    if error.get("owner"):
        owner: Owner = error["owner"]
        return owner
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
    """Whether a server could not be reached, or answered that it cannot serve."""
    for cause in _causes(error):
        status = _http_status(cause)
        if status is not None:
            return status >= 500 or status in (408, 429)
        if _is_a(cause, _CONNECTION_CLASS) or (isinstance(cause, OSError) and cause.errno in _NO_ROUTE):
            return True
    return False


def is_timeout(error: BaseException) -> bool:
    return any(_is_a(cause, _TIMEOUT_CLASS) for cause in _causes(error))


def _causes(error: BaseException) -> Iterator[BaseException]:
    """The exception, and all that its traceback would show with it."""
    waiting, seen = [error], set()
    while waiting:
        cause = waiting.pop()
        if id(cause) in seen:
            continue
        seen.add(id(cause))
        yield cause
        earlier = cause.__cause__ if cause.__suppress_context__ else cause.__context__
        if earlier is not None:
            waiting.append(earlier)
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
