"""A Toolset at work: what its class declares, and its instance for one rollout or for a run."""

import contextlib
import copy
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from types import FunctionType, MethodType
from typing import Any

from vfnb.records.config import generic_argument
from vfnb.records.errors import ConfigError, ToolsetError, describe
from vfnb.records.messages import Content
from vfnb.records.state import State
from vfnb.records.trace import Trace
from vfnb.support.concurrency import call_user, is_async
from vfnb.support.fingerprint import Depth, fingerprint, reads_parameter, use_of
from vfnb.tools.function import FunctionTool, LiveTool
from vfnb.tools.results import as_content
from vfnb.tools.service import OwnThread, Service
from vfnb.tools.toolset import ToolOptions, Toolset, ToolsetConfig, calling_state, options_of

AnyToolset = Toolset[Any, Any]

_HOOKS = {"setup": (), "setup_task": ("task",), "teardown": ()}


@dataclass(frozen=True)
class Method:
    attribute: str
    tool: FunctionTool
    """Its definition and arguments. Its function is not bound to any toolset that runs."""
    is_ordered: bool


class ToolsetPlan:
    def __init__(self, source: type[AnyToolset] | AnyToolset) -> None:
        self.source = source
        self.kind: type[AnyToolset] = source if isinstance(source, type) else type(source)
        self.name = self.kind.__name__
        self.is_shared = bool(source.SHARED)
        self.state_type = generic_argument(self.kind, State)
        self.hooks = [name for name in _HOOKS if getattr(self.kind, name) is not getattr(Toolset, name)]
        self.methods = [self._method(attribute, options) for attribute, options in self._marked().items()]
        self._class_data = {} if self.is_shared else _class_data(self.kind)
        self.is_quick_to_make = source is self.kind and self.kind.__init__ is Toolset.__init__ and not self._class_data
        self._check()

    def make(self) -> AnyToolset:
        """A toolset to run. The user's own instance is never set up, so that it can be in two runs at once."""
        if isinstance(self.source, type):
            toolset = self.kind()
        else:
            toolset = copy.copy(self.source) if self.is_shared else self._copy(self.source)
        for name, value in self._class_data.items():
            if name not in vars(toolset):
                vars(toolset)[name] = self._copy(value)
        toolset._is_in_use = True
        return toolset

    def try_copying(self) -> None:
        """Raises ConfigError if `make` would, without running any `__init__`."""
        self._copy([self.source, self._class_data])

    def versions(self, method: Method) -> dict[str, str]:
        """Digests of the code and settings behind a tool, and of those and the data that they read."""
        owner = object.__new__(self.kind) if isinstance(self.source, type) else self.source
        members = [getattr(self.kind, name) for name in (method.attribute, "__init__", *self.hooks)]
        own = [member for member in members if member is not Toolset.__init__]
        # A class's own __init__ may give it the settings that have no default.
        has_config = "config" in vars(owner) or not self._needs_config()
        settings = fingerprint(owner.config if has_config else None).digest
        code, data = (
            fingerprint([settings, *(fingerprint(member, depth, owner=owner).digest for member in own)]).digest
            for depth in (Depth.CODE, Depth.EVERYTHING)
        )
        return {"code": code, "data": data}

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
        if not self.kind._IS_NATIVE:
            return {
                name: options for name, options in marked.items() if options_of(inspect.getattr_static(self.kind, name))
            }
        return {name: options for name, options in marked.items() if getattr(self.kind, name) is not None}

    def _method(self, attribute: str, options: ToolOptions) -> Method:
        if hasattr(Toolset, attribute):
            raise ConfigError(
                f"{self.name}.{attribute} cannot be a tool, because every Toolset has a {attribute}. "
                f"Rename the method, and mark it with @vf.tool(name={attribute!r})."
            )
        name = options.name or attribute
        name = f"{self.source.TOOL_PREFIX}_{name}" if self.source.TOOL_PREFIX else name
        overridden = (getattr(base, attribute, None) for base in self.kind.__mro__)
        docstring = next((member.__doc__ for member in overridden if inspect.isroutine(member) and member.__doc__), "")
        tool = FunctionTool(
            self._bound(attribute),
            replace(options, name=name),
            inspect.cleandoc(docstring),
            is_native=self.kind._IS_NATIVE,
        )
        return Method(
            attribute,
            tool,
            tool.uses_state or tool.uses_runtime or _uses_self(inspect.getattr_static(self.kind, attribute)),
        )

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
        code = getattr(inspect.unwrap(self.kind.setup_task), "__code__", None)
        for path in use_of(code).assigned if code and self.is_shared else ():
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


def _uses_self(member: Any) -> bool:
    if not isinstance(member, FunctionType) or not member.__code__.co_argcount:
        return not isinstance(member, staticmethod)
    code = member.__code__
    return "super" in code.co_names or reads_parameter(member, code.co_varnames[0])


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
