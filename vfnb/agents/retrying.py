"""The retries of one agent or one episode."""

import asyncio

from vfnb.models.retries import back_off
from vfnb.records.calls import sum_usage
from vfnb.records.config import RetryConfig, grant_retry
from vfnb.records.episode import Episode
from vfnb.records.errors import Error
from vfnb.records.trace import Trace


class Retries:
    def __init__(self, config: RetryConfig) -> None:
        self._config = config
        self._used: dict[int | None, int] = {}

    async def allow_another(self, errors: list[Error]) -> bool:
        """If any of the errors may be retried, wait, mark them all as retried and return True."""
        standing = [error for error in errors if not error.retried]
        if not any(grant_retry(self._config, error, self._used) for error in standing):
            return False
        await asyncio.sleep(back_off(sum(self._used.values()), first=0.5, longest=30.0))
        for error in standing:
            error.retried = True
        return True


def abandon(episode: Episode, traces: list[Trace]) -> None:
    """Take traces off the episode, keeping count of what they used."""
    used = (usage for trace in traces for usage in (trace.usage, *trace.extra_usage))
    episode.retry_usage = sum_usage([episode.retry_usage, *used])
    episode.traces = [trace for trace in episode.traces if not any(trace is other for other in traces)]
