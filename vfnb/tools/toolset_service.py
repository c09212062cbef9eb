"""A Toolset in a run: what its class declares, and the service that holds its instance."""

import asyncio
import contextlib
import contextvars
import copy
import functools
import inspect
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from types import MethodType
from typing import Any

from vfnb.records.config import generic_argument
from vfnb.records.errors import ConfigError, ToolsetError, describe
from vfnb.records.messages import Content
from vfnb.records.state import State
from vfnb.records.trace import Trace
from vfnb.support.concurrency import call_user, is_async
from vfnb.support.fingerprint import Depth, fingerprint, use_of
from vfnb.tools.function import FunctionTool, LiveTool, as_content
from vfnb.tools.session import Service, ServiceSource
from vfnb.tools.toolset import ToolOptions, Toolset, ToolsetConfig, calling_state, options_of, setting_up

AnyToolset = Toolset[Any, Any]

_HOOKS = {"setup": (), "setup_task": ("task",), "teardown": ()}


class ToolsetPlan(ServiceSource):
    """What a Toolset class or instance declares, checked, and the way to make the instance that runs."""

    def __init__(self, source: type[AnyToolset] | AnyToolset) -> None:
        self.source = source
        self.kind: type[AnyToolset] = source if isinstance(source, type) else type(source)
        self.name = self.kind.__name__
        self.shared = bool(source.SHARED)
        self.state_type = generic_argument(self.kind, State)
        self.hooks = [name for name in _HOOKS if getattr(self.kind, name) is not getattr(Toolset, name)]
        self._is_native = self.kind._IS_NATIVE
        self.methods = {attribute: self._method(attribute, options) for attribute, options in self._marked().items()}
        """By attribute: each one's definition and arguments. Its function is not bound to any toolset that runs."""
        self.known_tools = list(self.methods.values())
        self._class_data = {} if self.shared else _class_data(self.kind)
        self.is_quick_to_make = source is self.kind and self.kind.__init__ is Toolset.__init__ and not self._class_data
        self._check()

    @property
    def key(self) -> int:
        return id(self.source)

    def launch(self, trace: Trace | None, launches: asyncio.Semaphore) -> Service:
        return ToolsetService(self, trace)

    def describe(self) -> dict[str, Any]:
        return {tool.name: tool.describe(*self._digests(attribute)) for attribute, tool in self.methods.items()}

    def make(self, trace: Trace | None) -> AnyToolset:
        """A toolset to run. The user's own instance is never set up, so that it can be in two runs at once."""
        if isinstance(self.source, type):
            toolset = self.kind()
        else:
            toolset = copy.copy(self.source) if self.shared else self._copy(self.source)
        for name, value in self._class_data.items():
            if name not in vars(toolset):
                vars(toolset)[name] = self._copy(value)
        toolset._traces = [] if trace is None else [trace]
        return toolset

    def try_copying(self) -> None:
        """Raises ConfigError if `make` would, without running any `__init__`."""
        self._copy([self.source, self._class_data])

    def _digests(self, attribute: str) -> list[str]:
        """Digests of the code and settings behind a tool, and of those and the data that they read."""
        owner = object.__new__(self.kind) if isinstance(self.source, type) else self.source
        members = [getattr(self.kind, name) for name in (attribute, "__init__", *self.hooks)]
        own = [member for member in members if member is not Toolset.__init__]
        # A class's own __init__ may give it the settings that have no default.
        has_config = "config" in vars(owner) or not self._needs_config()
        settings = fingerprint(owner.config if has_config else None).digest
        return [
            fingerprint([settings, *(fingerprint(member, depth, owner=owner).digest for member in own)]).digest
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

    def _marked(self) -> dict[str, ToolOptions]:
        """An override of a tool is a tool too, unless it is None."""
        members = (item for base in reversed(self.kind.__mro__) for item in vars(base).items())
        marked = {name: options for name, member in members if (options := options_of(member))}
        if not self._is_native:
            return {
                name: options for name, options in marked.items() if options_of(inspect.getattr_static(self.kind, name))
            }
        return {name: options for name, options in marked.items() if getattr(self.kind, name) is not None}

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
        options = replace(options, name=name)
        tool = FunctionTool(self._bound(attribute), options, inspect.cleandoc(docstring), is_native=self._is_native)
        takes_self = not isinstance(inspect.getattr_static(self.kind, attribute), staticmethod)
        tool.is_ordered = takes_self or tool.uses_state or tool.uses_runtime
        return tool

    def _bound(self, attribute: str) -> Callable[..., Any]:
        """The method with a stand-in for `self`, to read its signature from."""
        member: Callable[..., Any] = getattr(self.kind, attribute)
        is_plain = not isinstance(inspect.getattr_static(self.kind, attribute), staticmethod | classmethod)
        return MethodType(member, self.kind) if is_plain and hasattr(member, "__get__") else member

    def _check(self) -> None:
        if not self.methods:
            raise ConfigError(f"{self.name} has no tools. Mark its methods with @vf.tool.")
        for hook in self.hooks:
            if not _accepts(self._bound(hook), *_HOOKS[hook]):
                parameters = ", ".join(("self", *_HOOKS[hook]))
                raise ConfigError(f"{self.name}.{hook} must be written as `def {hook}({parameters})`.")
        lacks_config = self.kind.__init__ is Toolset.__init__ and self._needs_config()
        if isinstance(self.source, type) and (lacks_config or not _accepts(self.kind)):
            raise ConfigError(f"{self.name} takes arguments, so pass an instance: tools=[{self.name}(...)].")
        # The check at run time sees an attribute being set, but not an item inside one.
        code = getattr(inspect.unwrap(self.kind.setup_task), "__code__", None)
        for path in use_of(code).assigned if code and self.shared else ():
            if path[0] == "self" and len(path) > 1 and path[1] != "state":
                raise ConfigError(
                    f"{self.name} is shared, so self.{path[1]}, which setup_task sets, would be overwritten by other "
                    f"episodes. Keep it in self.state.{path[1]}, or remove SHARED."
                )


def _class_data(kind: type) -> dict[str, Any]:
    """Lists, dicts and sets in the class's body, which all instances would share. Capitals mark a constant."""
    members = {name: member for base in reversed(kind.__mro__) for name, member in vars(base).items()}
    return {
        name: member
        for name, member in members.items()
        if isinstance(member, list | dict | set) and not name.isupper() and not name.startswith("__")
    }


def _accepts(function: Callable[..., Any], *arguments: Any) -> bool:
    try:
        inspect.signature(function).bind(*arguments)
    except (TypeError, ValueError):
        return False
    return True


class ToolsetService(Service):
    """A toolset's instance for one rollout or for a run, from `setup` to `teardown`."""

    toolset: AnyToolset

    def __init__(self, plan: ToolsetPlan, trace: Trace | None) -> None:
        """`trace` is None for a shared toolset."""
        super().__init__(plan.name)
        self._plan, self._trace = plan, trace
        self._thread = _OwnThread()
        self.tools = [_MethodTool(self, attribute, tool) for attribute, tool in plan.methods.items()]

    async def welcome(self, trace: Trace) -> None:
        if "setup_task" not in self._plan.hooks:
            return
        token = setting_up.set(self.toolset if self._plan.shared else None)
        try:
            await self.call_for(trace, functools.partial(self.toolset.setup_task, trace.task.data))
        except (Exception, SystemExit) as error:
            raise ToolsetError(f"{self.label}.setup_task failed: {describe(error)}") from error
        finally:
            setting_up.reset(token)

    async def call_for(self, trace: Trace, call: Callable[[], Any]) -> Any:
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
        try:
            make = functools.partial(self._plan.make, self._trace)
            self.toolset = make() if self._plan.is_quick_to_make else await self._call(make)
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
    """A tool that calls a method of a running toolset."""

    def __init__(self, service: ToolsetService, attribute: str, tool: FunctionTool) -> None:
        self._service, self._attribute, self._tool = service, attribute, tool
        self.definition, self.timeout, self.is_ordered = tool.definition, tool.timeout, tool.is_ordered
        self.uses_runtime, self.has_outages = tool.uses_runtime, tool.has_outages

    async def call(self, arguments: str, trace: Trace) -> Content:
        service, tool = self._service, self._tool
        if service.is_over:
            raise ToolsetError(f"{service.label} has been closed.")
        positional, named = tool.read(arguments, trace)
        call = functools.partial(getattr(service.toolset, self._attribute), *positional, **named)
        if not self.is_ordered:
            return await as_content(await call_user(call, tool.is_async))
        return await tool.undoing(lambda: service.call_for(trace, call), trace)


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
        context = contextvars.copy_context()
        self._last = Future()
        self._jobs.put((self._last, lambda: context.run(call)))
        return self._last

    def close(self) -> None:
        self._jobs.put(None)

    def _serve(self) -> None:
        for future, call in iter(self._jobs.get, None):
            if not future.set_running_or_notify_cancel():
                continue
            try:
                future.set_result(call())
            except (StopIteration, SystemExit, KeyboardInterrupt) as error:
                # A future refuses the first, and the others would take the event loop down with them.
                wrapper = RuntimeError(f"the function raised {error!r}")
                wrapper.__cause__ = error
                future.set_exception(wrapper)
            except BaseException as error:
                future.set_exception(error)
