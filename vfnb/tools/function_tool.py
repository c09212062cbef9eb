"""A plain function as a tool: its schema from the signature and docstring, its arguments checked."""

import asyncio
import functools
import inspect
import typing
from collections.abc import Awaitable, Callable
from typing import Any

import docstring_parser
from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema

from vfnb.models.dialects.call_names import plain_name
from vfnb.records.config import explain
from vfnb.records.errors import ConfigError, ToolError
from vfnb.records.messages import Content, Tool
from vfnb.records.state import State
from vfnb.records.task_data import TaskData
from vfnb.records.trace import Trace
from vfnb.runtimes.base import Runtime
from vfnb.support.code_use import may_await
from vfnb.support.threads import call_user, is_async
from vfnb.tools.checkpoint import Checkpoint
from vfnb.tools.live_tool import LiveTool, parse_arguments
from vfnb.tools.results import as_content
from vfnb.tools.schema import with_items
from vfnb.tools.toolset import ToolOptions, options_of

_INJECTED: dict[str, type] = {"state": State, "task": TaskData, "trace": Trace, "runtime": Runtime}


class _UntitledSchema(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


class FunctionTool(LiveTool):
    """A parameter called `state`, `task`, `trace` or `runtime` is ours to fill, unless annotated otherwise."""

    def __init__(
        self, function: Callable[..., Any], options: ToolOptions | None = None, doc: str = "", *, is_native: bool = True
    ) -> None:
        if not callable(function):
            raise ConfigError(f"A tool must be a function, a Toolset or a vf.MCPServer, not {type(function).__name__}.")
        inner = function.func if isinstance(function, functools.partial) else function
        options = options or options_of(function) or options_of(inner) or ToolOptions()
        self.function = function
        self.timeout, self.has_outages = options.timeout, is_native
        self.name: str = getattr(inner, "__name__", type(inner).__name__) if options.name is None else options.name
        if not isinstance(self.name, str) or self.name != plain_name(self.name):
            raise ConfigError(
                f"{self.name!r} cannot be a tool's name, which is up to 64 ASCII letters, digits, _ and -. "
                "Define it with def, or name it with vf.tool(name=...)."
            )
        self.is_async = is_async(function)
        # What a partial has bound is the author's setting, not the model's to change.
        bound = function.keywords if isinstance(function, functools.partial) else {}
        parameters = [item for item in self._parameters(inner) if item.name not in bound]
        self._injected = [item.name for item in parameters if is_native and _is_injected(item)]
        self.uses_state = "state" in self._injected or "trace" in self._injected
        self.uses_runtime = "runtime" in self._injected
        if self.uses_runtime and not may_await(function):
            raise ConfigError(f"The tool {self.name} uses a sandbox, whose methods must be awaited. Use `async def`.")
        self.is_ordered = (
            self.uses_state or self.uses_runtime or inspect.ismethod(inner) or not inspect.isroutine(inner)
        )
        declared = [item.annotation for item in parameters if item.name == "state" and "state" in self._injected]
        self.state_types: list[type[State]] = [kind for kind in declared if issubclass(kind, State)]
        self._positional = [item.name for item in parameters if item.kind is item.POSITIONAL_ONLY]
        docstring = docstring_parser.parse(doc or inspect.getdoc(inner) or "")
        described = {item.arg_name: item.description for item in docstring.params}
        self._arguments, schema = self._schema(
            [item for item in parameters if item.name not in self._injected], described
        )
        self._names = {field: info.alias or field for field, info in self._arguments.model_fields.items()}
        self.definition = Tool(name=self.name, description=(docstring.description or "").strip(), parameters=schema)

    async def call(self, arguments: str, trace: Trace) -> Content:
        positional, named = self.read(arguments, trace)
        if not self.uses_state:
            return await as_content(await call_user(self.function, self.is_async, *positional, **named))
        return await self.undoing(lambda: call_user(self.function, self.is_async, *positional, **named), trace)

    async def undoing(self, call: Callable[[], Awaitable[Any]], trace: Trace) -> Content:
        """Make the call, and put the state back as it was unless the call returns."""
        checkpoint = Checkpoint(trace.state)
        try:
            return await as_content(await call())
        except BaseException as error:
            runs_on = isinstance(error, asyncio.CancelledError) and not self.is_async
            trace.state = checkpoint.rebuild() if runs_on else checkpoint.restore()
            raise

    def read(self, arguments: str, trace: Trace) -> tuple[list[Any], dict[str, Any]]:
        """The function's positional and named arguments."""
        try:
            checked = self._arguments.model_validate(parse_arguments(arguments))
        except ValidationError as error:
            raise ToolError(explain(error)) from None
        values = {self._names[field]: value for field, value in checked.__dict__.items()}
        for name in self._injected:
            values[name] = _supplied(name, trace)
        return [values.pop(name) for name in self._positional], values

    def _parameters(self, inner: Callable[..., Any]) -> list[inspect.Parameter]:
        try:
            parameters = inspect.signature(self.function).parameters.values()
            annotated = inner if inspect.isroutine(inner) else type(inner).__call__
            hints = typing.get_type_hints(annotated, include_extras=True)
        except (NameError, TypeError, ValueError) as error:
            raise ConfigError(f"The signature of tool {self.name} cannot be read: {error}.") from None
        named = (item for item in parameters if item.kind not in (item.VAR_POSITIONAL, item.VAR_KEYWORD))
        return [item.replace(annotation=hints.get(item.name, item.annotation)) for item in named]

    def _schema(
        self, parameters: list[inspect.Parameter], described: dict[str, str | None]
    ) -> tuple[type[BaseModel], dict[str, Any]]:
        fields: dict[str, Any] = {}
        for position, item in enumerate(parameters):
            note: dict[str, Any] = {"description": described[item.name]} if described.get(item.name) else {}
            # The alias lets a parameter be called `json` or `schema`, as pydantic's own methods are.
            kind = Any if item.annotation is item.empty else item.annotation
            default = ... if item.default is item.empty else item.default
            fields[f"field{position}"] = (typing.Annotated[kind, Field(alias=item.name, **note)], default)
        try:
            model = create_model(self.name, __config__=ConfigDict(extra="forbid"), **fields)
            schema = model.model_json_schema(schema_generator=_UntitledSchema)
        except PydanticUserError as error:
            raise ConfigError(
                f"Tool {self.name} has a parameter that JSON cannot supply: {str(error).split('. ')[0]}. "
                "Use str, numbers, bool, lists, dicts or pydantic models, or bind it with functools.partial."
            ) from None
        del schema["title"]
        return model, with_items(schema)


def _supplied(name: str, trace: Trace) -> Any:
    if name == "runtime":
        return trace.deployment and trace.deployment.workspace
    return trace.state if name == "state" else trace.task.data if name == "task" else trace


def _is_injected(parameter: inspect.Parameter) -> bool:
    kind, annotation = _INJECTED.get(parameter.name), parameter.annotation
    return kind is not None and (
        annotation is parameter.empty or (isinstance(annotation, type) and issubclass(annotation, kind))
    )
