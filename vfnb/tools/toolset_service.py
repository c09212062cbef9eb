"""A Toolset at work: for one episode, or for all the episodes of a run."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any

from vfnb.records.errors import ToolsetError, describe
from vfnb.records.messages import Content
from vfnb.records.trace import Trace
from vfnb.support.threads import call_user, is_async
from vfnb.tools.live_tool import LiveTool
from vfnb.tools.own_thread import OwnThread
from vfnb.tools.results import as_content
from vfnb.tools.service import Service
from vfnb.tools.toolset import calling_state
from vfnb.tools.toolset_plan import AnyToolset, Method, ToolsetPlan


class ToolsetService(Service):
    toolset: AnyToolset

    def __init__(self, plan: ToolsetPlan, trace: Trace | None) -> None:
        """`trace` is None for a shared toolset."""
        super().__init__(plan.name)
        self._plan, self._trace = plan, trace
        self._thread = OwnThread()
        self.tools = [_MethodTool(self, method) for method in plan.methods]

    async def welcome(self, trace: Trace) -> None:
        if "setup_task" not in self._plan.hooks:
            return
        try:
            await self.call_for(trace, functools.partial(self.toolset.setup_task, trace.task.data))
        except (Exception, SystemExit) as error:
            raise ToolsetError(f"{self.label}.setup_task failed: {describe(error)}") from error

    async def call_for(self, trace: Trace, call: Callable[[], Any]) -> Any:
        """Call a method with the trace's state as `self.state`."""
        token = calling_state.set(trace.state)
        try:
            return await (call_user(call, is_async(call)) if self._plan.is_shared else self._call(call))
        finally:
            calling_state.reset(token)

    async def _call(self, call: Callable[[], Any]) -> Any:
        # A call that timed out may hold the thread for ever.
        if is_async(call) or self._thread.is_busy:
            return await call_user(call, is_async(call))
        result = await self._thread.run(call)
        return await result if inspect.isawaitable(result) else result

    async def _serve(self) -> None:
        # This task has the context of whoever started it, which may be a tool of another episode.
        calling_state.set(None)
        try:
            self.toolset = self._plan.make() if self._plan.is_quick_to_make else await self._call(self._plan.make)
            self.toolset._trace = self._trace
            try:
                if "setup" in self._plan.hooks:
                    await self._call(self.toolset.setup)
                await self._until_stopped()
            finally:
                if "teardown" in self._plan.hooks:
                    await self._tear_down()
        finally:
            self._thread.close()

    async def _tear_down(self) -> None:
        teardown = self.toolset.teardown
        if self.was_ready:
            await self._call(teardown)
        elif self._thread.is_busy and not is_async(teardown):
            self._thread.submit(teardown)  # An interrupt does not wait for setup, but teardown has to.
        else:
            with contextlib.suppress(Exception):  # It may well miss what the failed setup did not get to.
                await self._call(teardown)


class _MethodTool(LiveTool):
    def __init__(self, service: ToolsetService, method: Method) -> None:
        self._service, self._method = service, method
        self.definition, self.timeout, self.is_ordered = method.tool.definition, method.tool.timeout, method.is_ordered
        self.uses_runtime, self.has_outages = method.tool.uses_runtime, method.tool.has_outages

    async def call(self, arguments: str, trace: Trace) -> Content:
        service, tool = self._service, self._method.tool
        if service.is_over:
            raise ToolsetError(f"{service.label} has been closed.")
        positional, named = tool.read(arguments, trace)
        call = functools.partial(getattr(service.toolset, self._method.attribute), *positional, **named)
        if not self.is_ordered:
            return await as_content(await call_user(call, tool.is_async))
        return await tool.undoing(lambda: service.call_for(trace, call), trace)
