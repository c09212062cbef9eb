"""Tells an endpoint that is down from a few tasks that it cannot handle."""

from vfnb.records.episode import Slot
from vfnb.records.errors import EndpointError, Error, ProviderError
from vfnb.records.owners import REFUSED_REQUEST

_TASKS_LOST_TO_THE_SERVER = 5
_TASKS_REFUSED_BEFORE_ANY_REPLY = 20


class Breaker:
    """Counts the different tasks that have failed since the endpoint last gave a reply."""

    def __init__(self, *, has_worked: bool) -> None:
        self._has_worked = has_worked
        self._successes = 0
        self._failed_tasks: set[tuple[str, int]] = set()

    def check(self, slot: Slot, error: Error | None, successes: int) -> EndpointError | None:
        if error is None or error.type != ProviderError.__name__ or error.status_code is None:
            return None
        refused = error.status_code in REFUSED_REQUEST
        if refused and (self._has_worked or successes):
            return None
        if successes != self._successes:
            self._successes, self._failed_tasks = successes, set()
        self._failed_tasks.add(slot[:2])
        if len(self._failed_tasks) < (_TASKS_REFUSED_BEFORE_ANY_REPLY if refused else _TASKS_LOST_TO_THE_SERVER):
            return None
        fix = "Check the sampling settings and the dialect." if refused else "Check the server."
        message = f"{len(self._failed_tasks)} tasks in a row failed. The last: {error.message} {fix}"
        return EndpointError(message, error.status_code)
