"""When a failed call is made again, and after how long."""

import random
import time
from dataclasses import dataclass, field

from vfnb.models.backend import StaleConnection, Unreachable
from vfnb.records.config import RetryConfig, grant_retry, rule_for
from vfnb.records.errors import ContextLengthError, EndpointError, Error, ProviderError

# A call is retried more patiently while others succeed: the endpoint is then flaky, not down.
MAX_RETRIES = 20
MAX_RETRIES_IN_AN_OUTAGE = 8
MAX_RETRIES_BEFORE_FIRST_CONTACT = 3
# Long enough for a per-minute limit to reset, twice.
RATE_LIMIT_PATIENCE_SECONDS = 120.0

_FIRST_WAIT_SECONDS = 0.1
_LONGEST_WAIT_SECONDS = 8.0
# Not the module's generator: that would disturb a user's seeded sequence.
_jitter = random.Random()


def back_off(failures: int, first: float = _FIRST_WAIT_SECONDS, longest: float = _LONGEST_WAIT_SECONDS) -> float:
    """Seconds to wait after that many failures in a row."""
    return min(longest, first * 2.0 ** min(failures - 1, 30)) * _jitter.uniform(0.5, 1.5)


def is_transient(error: ProviderError) -> bool:
    return not isinstance(error, ContextLengthError) and is_transient_status(error.status_code or 0)


def is_transient_status(status: int) -> bool:
    return status in (408, 409, 425, 429) or status >= 500


@dataclass
class CallRetries:
    """The retries of one call."""

    config: RetryConfig
    _used: dict[int | None, int] = field(default_factory=dict)
    _failures: int = 0
    _in_a_row: int = 0
    _faults_in_a_row: int = 0
    _outage_began: float = 0.0
    _successes_seen: int = -1
    _met_a_stale_connection: bool = False

    def wait_after(self, error: ProviderError, record: Error, successes: int) -> float | None:
        """Seconds until the next attempt, or None to give up. `successes` counts the endpoint's, by any call."""
        if isinstance(error, StaleConnection) and not self._met_a_stale_connection:
            self._met_a_stale_connection = True
            return 0.0
        if successes != self._successes_seen:
            self._successes_seen, self._outage_began = successes, time.monotonic()
            self._in_a_row = self._faults_in_a_row = 0
        self._in_a_row += 1
        if error.status_code != 429:
            self._failures += 1
            self._faults_in_a_row += 1
        if not self._allowed(error, record, successes):
            return None
        return (error.retry_after or 0.0) + back_off(self._in_a_row)

    def _allowed(self, error: ProviderError, record: Error, successes: int) -> bool:
        if rule_for(self.config, record) is not None:
            return grant_retry(self.config, record, self._used)
        if isinstance(error, EndpointError) or not is_transient(error):
            return False
        if "max_retries" in self.config.model_fields_set:
            return grant_retry(self.config, record, self._used)
        if error.status_code == 429:
            return self._in_a_row <= 3 or time.monotonic() - self._outage_began < RATE_LIMIT_PATIENCE_SECONDS
        never_reached = isinstance(error, Unreachable) and successes == 0
        in_a_row = MAX_RETRIES_BEFORE_FIRST_CONTACT if never_reached else MAX_RETRIES_IN_AN_OUTAGE
        return self._failures <= MAX_RETRIES and self._faults_in_a_row <= in_a_row
