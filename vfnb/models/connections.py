"""The connections that a run's judges share."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from contextvars import ContextVar
from typing import Any

from vfnb.models.connection import Connection
from vfnb.models.model import Model, open_connection


class _Shared:
    def __init__(self, stack: contextlib.AsyncExitStack) -> None:
        self.loop = asyncio.get_running_loop()
        self._stack = stack
        self._opening = asyncio.Lock()
        self.open: dict[Model, Connection] = {}

    async def get(self, model: Model, sampling: dict[str, Any]) -> Connection:
        async with self._opening:
            if model not in self.open:
                self.open[model] = await self._stack.enter_async_context(open_connection(model, (), sampling))
            return self.open[model]


_shared: ContextVar[_Shared | None] = ContextVar("shared_connections", default=None)


@contextlib.asynccontextmanager
async def sharing_connections() -> AsyncIterator[None]:
    """Inside it, `connect` opens each Model once, so that its calls share a pool, a throttle and what was learnt."""
    async with contextlib.AsyncExitStack() as stack:
        stack.callback(_shared.reset, _shared.set(_Shared(stack)))
        yield


def revive_shared() -> None:
    """Try those endpoints again that were given up on. A run does not, but a server outlasts an outage."""
    if shared := _shared.get():
        for connection in shared.open.values():
            connection.fatal = None


@contextlib.asynccontextmanager
async def connect(model: Model, sampling: dict[str, Any]) -> AsyncIterator[Connection]:
    shared = _shared.get()
    # A sync reward may call a judge through vf.wait, which is another loop.
    if shared and shared.loop is asyncio.get_running_loop():
        yield await shared.get(model, sampling)
    else:
        async with open_connection(model, (), sampling) as connection:
            yield connection
