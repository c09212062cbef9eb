"""A Toolset in a run: what its class declares, and the service that holds its instance."""

import asyncio
import contextlib
import contextvars
import copy
import dataclasses
import functools
import inspect
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from vfnb.records.config import generic_argument
from vfnb.records.errors import ConfigError, ToolsetError, describe
from vfnb.records.messages import Content
from vfnb.records.state import State
from vfnb.records.trace import Trace
from vfnb.support.concurrency import call_user, is_async
from vfnb.support.fingerprint import Depth, fingerprint, use_of
from vfnb.tools.function import FunctionTool, as_content
from vfnb.tools.service import Service
from vfnb.tools.toolset import ToolOptions, Toolset, ToolsetConfig, calling_state, options_of, setting_up

_HOOKS = {"setup": (), "setup_task": ("task",), "teardown": ()}


class ToolsetPlan:
    """What a Toolset class or instance declares, checked, and the way to make the instance that runs."""

    def __init__(self, source: type[Toolset[Any, Any]] | Toolset[Any, Any]) -> None:
        self.source = source
        self.kind: type[Toolset[Any, Any]] = source if isinstance(source, type) else type(source)
        self.name = self.kind.__name__
        self.shared = bool(source.SHARED)
        self.state_type = generic_argument(self.kind, State)
        self.hooks = [name for name in _HOOKS if getattr(self.kind, name) is not getattr(Toolset, name)]
        self._is_native = self.kind._IS_NATIVE
        # An object to read bound methods from, for which no `__init__` has to run.
        self._owner = object.__new__(self.kind) if isinstance(source, type) else source
        defined = [item for base in reversed(self.kind.__mro__) for item in vars(base).items()]
        self.methods = {name: self._method(name, options) for name, options in self._marked(defined).items()}
        """By attribute: each one's definition and arguments. Its function is not bound to any toolset that runs."""
        # All instances would share these. Capitals mark a constant.
        self._class_data = {
            name: member
            for name, member in dict(defined).items()
            if isinstance(member, list | dict | set) and not (self.shared or name.isupper() or name.startswith("__"))
        }
        self.is_quick_to_make = source is self.kind and self.kind.__init__ is Toolset.__init__ and not self._class_data
        self._check()

    def describe(self) -> dict[str, Any]:
        return {tool.name: tool.describe(*self._digests(attribute)) for attribute, tool in self.methods.items()}

    def make(self, traces: list[Trace]) -> Toolset[Any, Any]:
        """A toolset to run. The user's own instance is never set up, so that it can be in two runs at once."""
        if isinstance(self.source, type):
            toolset = self.kind()
        else:
            toolset = copy.copy(self.source) if self.shared else self._copy(self.source)
        for name, value in self._class_data.items():
            if name not in vars(toolset):
                vars(toolset)[name] = self._copy(value)
        toolset._traces = traces
        return toolset

    def try_copying(self) -> None:
        """Raises ConfigError if `make` would, without running any `__init__`."""
        self._copy([self.source, self._class_data])

    def _digests(self, attribute: str) -> list[str]:
        """Digests of the code and settings behind a tool, and of those and the data that they read."""
        members = [getattr(self.kind, name) for name in (attribute, "__init__", *self.hooks)]
        own = [member for member in members if member is not Toolset.__init__]
        # A class's own __init__ may give it the settings that have no default.
        has_config = "config" in vars(self._owner) or not self._needs_config()
        settings = fingerprint(self._owner.config if has_config else None)
        return [
            fingerprint([settings, *(fingerprint(member, depth, owner=self._owner) for member in own)])
            for depth in (Depth.CODE, Depth.EVERYTHING)
        ]

    def _needs_config(self) -> bool:
        return any(field.is_required() for field in generic_argument(self.kind, ToolsetConfig).model_fields.values())

    def _copy(self, value: Any) -> Any:
        try:
            return copy.deepcopy(value)
        except Exception as error:
            raise ConfigError(
                f"{self.name} cannot be copied for each episode ({describe(error)}). Open connections and locks in "
                "setup(), pass the class and not an instance, or set SHARED = True."
            ) from None

    def _marked(self, defined: list[tuple[str, Any]]) -> dict[str, ToolOptions]:
        """An override of a tool is a tool too, unless it is None. For verifiers, it must be marked again."""
        latest = dict(defined)
        if not self._is_native:
            defined = [(name, member) for name, member in defined if options_of(latest[name])]
        return {
            name: options for name, member in defined if (options := options_of(member)) and latest[name] is not None
        }

    def _method(self, attribute: str, options: ToolOptions) -> FunctionTool:
        if hasattr(Toolset, attribute):
            raise ConfigError(
                f"{self.name}.{attribute} cannot be a tool, because every Toolset has a {attribute}. "
                f"Rename the method, and mark it with @vf.tool(name={attribute!r})."
            )
        name = options.name or attribute
        name = f"{self.source.TOOL_PREFIX}_{name}" if self.source.TOOL_PREFIX else name
        overridden = (getattr(base, attribute, None) for base in self.kind.__mro__)
        docstring = next((member.__doc__ for member in overridden if inspect.isroutine(member) and member.__doc__), "")
        options = ToolOptions(name, options.timeout)
        return FunctionTool(
            getattr(self._owner, attribute), options, inspect.cleandoc(docstring), is_native=self._is_native
        )

    def _check(self) -> None:
        if not self.methods:
            raise ConfigError(f"{self.name} has no tools. Mark its methods with @vf.tool.")
        for hook in self.hooks:
            if not _accepts(getattr(self._owner, hook), *_HOOKS[hook]):
                parameters = ", ".join(("self", *_HOOKS[hook]))
                raise ConfigError(f"{self.name}.{hook} must be written as `def {hook}({parameters})`.")
        lacks_config = self.kind.__init__ is Toolset.__init__ and self._needs_config()
        if isinstance(self.source, type) and (lacks_config or not _accepts(self.kind)):
            raise ConfigError(f"{self.name} takes arguments, so pass an instance: tools=[{self.name}(...)].")
        # The check at run time sees an attribute being set, but not an item inside one.
        code = getattr(inspect.unwrap(self.kind.setup_task), "__code__", None)
        for target in use_of(code).assigned if code and self.shared else ():
            path = target.split(".")
            if path[0] == "self" and len(path) > 1 and path[1] != "state":
                raise ConfigError(
                    f"{self.name} is shared, so self.{path[1]}, which setup_task sets, would be overwritten by other "
                    f"episodes. Keep it in self.state.{path[1]}, or remove SHARED."
                )


def _accepts(function: Callable[..., Any], *arguments: Any) -> bool:
    try:
        inspect.signature(function).bind(*arguments)
    except (TypeError, ValueError):
        return False
    return True


class ToolsetService(Service):
    """A toolset's instance for one rollout or for a run, from `setup` to `teardown`."""

    def __init__(self, plan: ToolsetPlan, trace: Trace | None) -> None:
        super().__init__(plan.name)
        self._plan = plan
        self._traces = [] if plan.shared or trace is None else [trace]
        self._thread = _OwnThread()
        self.tools = [
            dataclasses.replace(tool.live, call=functools.partial(self._call_tool, attribute))
            for attribute, tool in plan.methods.items()
        ]

    async def ready(self, trace: Trace | None) -> None:
        await super().ready(trace)
        if trace is None or "setup_task" not in self._plan.hooks:
            return
        token = setting_up.set(self.toolset if self._plan.shared else None)
        try:
            await self._call_for(trace, functools.partial(self.toolset.setup_task, trace.task.data))
        except (Exception, SystemExit) as error:
            raise ToolsetError(f"{self.label}.setup_task failed: {describe(error)}") from error
        finally:
            setting_up.reset(token)

    async def _call_tool(self, attribute: str, arguments: str, trace: Trace) -> Content:
        if self.is_over:
            raise ToolsetError(f"{self.label} has been closed.")
        tool = self._plan.methods[attribute]
        call = tool.bind(getattr(self.toolset, attribute), arguments, trace)
        if not tool.live.is_ordered:
            return await as_content(await call_user(call, tool.is_async))
        return await tool.undoing(lambda: self._call_for(trace, call), trace)

    async def _call_for(self, trace: Trace, call: Callable[[], Any]) -> Any:
        """Call a method with the trace's state as `self.state`."""
        token = calling_state.set(trace.state)
        try:
            return await (call_user(call, is_async(call)) if self._plan.shared else self._call(call))
        finally:
            calling_state.reset(token)

    async def _call(self, call: Callable[[], Any]) -> Any:
        # A call that timed out may hold the thread for ever.
        if is_async(call) or self._thread.is_busy:
            return await call_user(call, is_async(call))
        result = await asyncio.wrap_future(self._thread.submit(call))
        return await result if inspect.isawaitable(result) else result

    async def _serve(self) -> None:
        # This task has the context of whoever started it, which may be a tool of another episode.
        calling_state.set(None)
        with contextlib.closing(self._thread):
            make = functools.partial(self._plan.make, self._traces)
            self.toolset: Toolset[Any, Any] = make() if self._plan.is_quick_to_make else await self._call(make)
            try:
                if "setup" in self._plan.hooks:
                    await self._call(self.toolset.setup)
                await self._until_stopped()
            finally:
                if "teardown" in self._plan.hooks:
                    await self._tear_down()

    async def _tear_down(self) -> None:
        teardown = self.toolset.teardown
        if self._was_ready:
            await self._call(teardown)
        elif self._thread.is_busy and not is_async(teardown):
            self._thread.submit(teardown)  # An interrupt does not wait for setup, but teardown has to.
        else:
            with contextlib.suppress(Exception):  # It may well miss what the failed setup did not get to.
                await self._call(teardown)


class _OwnThread:
    """The one thread on which a toolset's sync methods run. It is a daemon, since a call may be abandoned."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = queue.SimpleQueue()
        self._last: Future[Any] | None = None

    @property
    def is_busy(self) -> bool:
        return self._last is not None and not self._last.done()

    def submit(self, call: Callable[[], Any]) -> Future[Any]:
        if self._last is None:
            threading.Thread(target=self._serve, name="vfnb-toolset", daemon=True).start()
        self._last = Future()
        self._jobs.put((self._last, functools.partial(contextvars.copy_context().run, call)))
        return self._last

    def close(self) -> None:
        self._jobs.put(None)

    def _serve(self) -> None:
        for future, call in iter(self._jobs.get, None):
            try:
                if future.set_running_or_notify_cancel():
                    future.set_result(call())
            except (StopIteration, SystemExit, KeyboardInterrupt) as error:
                # A future refuses the first, and the others would take the event loop down with them.
                wrapper = RuntimeError(f"the function raised {error!r}")
                wrapper.__cause__ = error
                future.set_exception(wrapper)
            except BaseException as error:
                future.set_exception(error)
