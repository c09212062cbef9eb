"""A function as a tool: its schema and arguments, its result as a message's content, and the undoing of a failure."""

import asyncio
import base64
import contextlib
import copy
import functools
import inspect
import io
import json
import operator
import re
import sys
import threading
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from typing import Annotated, Any, cast, get_type_hints

import docstring_parser
from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema

from vfnb.models.dialects.base import plain_name
from vfnb.records.config import explain
from vfnb.records.errors import ConfigError, ToolError
from vfnb.records.images import images_as_labels, images_in
from vfnb.records.messages import Content, ContentPart, ImageUrlContentPart, ImageUrlSource, TextContentPart, Tool
from vfnb.records.state import State
from vfnb.records.task_data import TaskData
from vfnb.records.trace import Trace
from vfnb.runtimes.base import Runtime
from vfnb.support.concurrency import call_user, in_thread, is_async
from vfnb.support.fingerprint import may_await
from vfnb.support.images import file_url, image_url, is_image
from vfnb.support.jsonable import clean_text, jsonable
from vfnb.support.text import keep_ends
from vfnb.tools.toolset import ToolOptions, options_of

_SCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")

MAX_ITEMS = 10_000
"""A state's field that holds more is taken for reference data, which would be slow to go through for every call."""

_ATOMS = frozenset({str, int, float, bool, bytes, tuple, type(None)})
_CONTAINERS = frozenset({dict, list, set, deque, defaultdict, Counter, OrderedDict})

_Saved = dict[int, tuple[Any, list[Any]]]
"""By id: an object, and a shallow copy of each of its `_holders`."""

_INJECTED: dict[str, type] = {"state": State, "task": TaskData, "trace": Trace, "runtime": Runtime}

_PLAIN = frozenset({str, int, float, bool, type(None)})
_MCP_BLOCKS = ("TextContent", "ImageContent", "AudioContent", "EmbeddedResource", "ResourceLink")
# matplotlib's fonts and text layout are shared between figures, and are not safe for threads.
_drawing = threading.Lock()


@dataclass
class LiveTool:
    """A tool that is ready to be called, whether a function, a toolset's method or an MCP server's."""

    definition: Tool
    call: Callable[[str, Trace], Awaitable[Content]]
    """Takes the arguments as JSON. Raises ToolsetError for a fault that is not the call's."""
    is_ordered: bool
    """Whether it may touch something that another call of the same turn does."""
    has_outages: bool
    """False for a package written for verifiers, which counts every error of a tool against the model."""
    timeout: float | None = None
    uses_runtime: bool = False
    probe: Callable[[], Awaitable[None]] | None = None
    """After a timeout, raises ToolsetError if it was not the call that was slow."""


def parse_arguments(arguments: str) -> dict[str, Any]:
    try:
        values = json.loads(arguments) if arguments.strip() else {}
    except (ValueError, RecursionError) as error:
        raise ToolError(f"the arguments are not valid JSON: {error}") from None
    if not isinstance(values, dict):
        raise ToolError("the arguments must be a JSON object")
    return values


class _UntitledSchema(GenerateJsonSchema):
    """A schema generator that gives parameters no titles, which would only repeat their names."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


class FunctionTool:
    """A tool that calls a function, with a schema from its signature and docstring.

    A parameter called `state`, `task`, `trace` or `runtime` is ours to fill, unless annotated otherwise.
    """

    def __init__(
        self, function: Callable[..., Any], options: ToolOptions | None = None, doc: str = "", *, is_native: bool = True
    ) -> None:
        if not callable(function):
            raise ConfigError(f"A tool must be a function, a Toolset or a vf.MCPServer, not {type(function).__name__}.")
        inner = function.func if isinstance(function, functools.partial) else function
        options = options or options_of(function) or options_of(inner) or ToolOptions()
        self.function = function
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
        self._injected = {item.name: item.annotation for item in parameters if is_native and _is_injected(item)}
        self._uses_state = "state" in self._injected or "trace" in self._injected
        uses_runtime = "runtime" in self._injected
        if uses_runtime and not may_await(function):
            raise ConfigError(f"The tool {self.name} uses a sandbox, whose methods must be awaited. Use `async def`.")
        declared = self._injected.get("state", State)
        self.state_type: type[State] = declared if issubclass(declared, State) else State
        self._positional = [item.name for item in parameters if item.kind is item.POSITIONAL_ONLY]
        asked = [item for item in parameters if item.name not in self._injected]
        docstring = docstring_parser.parse(doc or inspect.getdoc(inner) or "")
        self._arguments, schema = self._schema(asked, {item.arg_name: item.description for item in docstring.params})
        self._names = {field: info.alias or field for field, info in self._arguments.model_fields.items()}
        definition = Tool(name=self.name, description=(docstring.description or "").strip(), parameters=schema)
        is_ordered = self._uses_state or uses_runtime or inspect.ismethod(inner) or not inspect.isroutine(inner)
        self.live = LiveTool(definition, self._call, is_ordered, is_native, options.timeout, uses_runtime)

    async def _call(self, arguments: str, trace: Trace) -> Content:
        call = functools.partial(call_user, self.bind(self.function, arguments, trace), self.is_async)
        return await self.undoing(call, trace) if self._uses_state else await as_content(await call())

    async def undoing(self, call: Callable[[], Awaitable[Any]], trace: Trace) -> Content:
        """Make the call, and put the state back as it was unless the call returns."""
        checkpoint = Checkpoint(trace.state)
        try:
            return await as_content(await call())
        except BaseException as error:
            runs_on = isinstance(error, asyncio.CancelledError) and not self.is_async
            trace.state = checkpoint.restore(as_copies=runs_on)
            raise

    def describe(self, code: str, data: str) -> dict[str, Any]:
        """What a resume compares, given the digests of its code and of that with the data that it reads."""
        return self.live.definition.model_dump(exclude={"name", "type"}) | {"code": code, "data": data}

    def bind(self, function: Callable[..., Any], arguments: str, trace: Trace) -> Callable[[], Any]:
        """`function`, which has this tool's signature, with the model's arguments and ours."""
        try:
            checked = self._arguments.model_validate(parse_arguments(arguments))
        except ValidationError as error:
            raise ToolError(explain(error)) from None
        values = {self._names[field]: value for field, value in checked.__dict__.items()}
        runtime = trace.deployment and trace.deployment.workspace
        supplied = {"state": trace.state, "task": trace.task.data, "trace": trace, "runtime": runtime}
        values |= {name: supplied[name] for name in self._injected}
        return functools.partial(function, *[values.pop(name) for name in self._positional], **values)

    def _parameters(self, inner: Callable[..., Any]) -> list[inspect.Parameter]:
        try:
            parameters = inspect.signature(self.function).parameters.values()
            annotated = inner if inspect.isroutine(inner) else type(inner).__call__
            hints = get_type_hints(annotated, include_extras=True)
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
            fields[f"field{position}"] = (Annotated[kind, Field(alias=item.name, **note)], default)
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


def _is_injected(parameter: inspect.Parameter) -> bool:
    kind, annotation = _INJECTED.get(parameter.name), parameter.annotation
    return kind is not None and (
        annotation is parameter.empty or (isinstance(annotation, type) and issubclass(annotation, kind))
    )


def with_items(schema: Any) -> Any:
    """OpenAI refuses an array that has no `items`, which JSON Schema allows and every tuple's schema is."""
    if isinstance(schema, list):
        return [with_items(member) for member in schema]
    if not isinstance(schema, dict):
        return schema
    schema = schema | {key: with_items(schema[key]) for key in _SCHEMAS if key in schema}
    for key in ("properties", "patternProperties", "$defs", "definitions"):
        if isinstance(schema.get(key), dict):
            schema[key] = {name: with_items(member) for name, member in schema[key].items()}
    kind = schema.get("type")
    if "items" not in schema and "array" in (kind if isinstance(kind, list) else [kind]):
        schema["items"] = _later_item(schema)
    return schema


def _later_item(array: dict[str, Any]) -> Any:
    """Some servers read only `items`, so it names a tuple's types. It must not narrow what may follow them."""
    members = array.get("prefixItems") or []
    if not members or array.get("maxItems") != len(members):
        return {}
    distinct = [member for position, member in enumerate(members) if member not in members[:position]]
    return distinct[0] if len(distinct) == 1 else {"anyOf": distinct}


async def as_content(result: Any) -> Content:
    if type(result) in _PLAIN:
        return _as_text(result)
    if _is_a(result, "CallToolResult"):
        return mcp_content(result)
    items = list(result) if isinstance(result, list | tuple) else [result]
    if not any(map(_is_rich, items)):
        images = [image for image in images_in(result) if not isinstance(image, str)]
        if not images:
            return _as_text(result)
        # Images deeper inside follow the JSON, which would otherwise hold their repr.
        items = [images_as_labels(result), *images]
    parts = await in_thread(lambda: [_as_part(item) for item in items])
    return _text_if_no_image(parts) if any(_is_a(item, *_MCP_BLOCKS) for item in items) else parts


MCP_OUTAGE = "vfnb/outage"
"""The key in a result's `_meta` by which a server says that the tool's backend is down."""


def mcp_blocks(content: Content, limit: int = sys.maxsize) -> Iterator[dict[str, Any]]:
    """A tool's result as the content of an MCP `CallToolResult`, with at most `limit` characters in each text."""
    for part in [TextContentPart(text=str(content))] if isinstance(content, str) else content:
        if part.type == "text":
            yield {"type": "text", "text": keep_ends(part.text, limit)}
        elif inline := re.fullmatch(r"data:([^;,]+);base64,(.*)", part.image_url.url, re.DOTALL):
            yield {"type": "image", "mimeType": inline[1], "data": inline[2]}
        else:
            yield {"type": "resource_link", "name": "image", "uri": part.image_url.url}


def mcp_content(result: Any, hide_keys: Callable[[str], str] = str) -> Content:
    """The content of an MCP `CallToolResult`. Raises ToolError if it reports an error."""
    parts = [_mcp_part(block) for block in result.content]
    if not parts and result.structured_content is not None:
        parts = [TextContentPart(text=_as_text(result.structured_content))]
    texts = [part for part in parts if part.type == "text"]
    for part in texts:
        part.text = hide_keys(part.text)
    if result.is_error:
        kind = ConnectionError if (result.meta or {}).get(MCP_OUTAGE) else ToolError
        raise kind("\n".join(part.text for part in texts).removeprefix("Error: "))
    return _text_if_no_image(parts)


def _text_if_no_image(parts: list[ContentPart]) -> Content:
    texts = [part.text for part in parts if part.type == "text"]
    return "\n".join(texts) if len(texts) == len(parts) else parts


def _mcp_part(block: Any) -> ContentPart:
    item = getattr(block, "resource", block)
    if isinstance(getattr(item, "text", None), str):
        return TextContentPart(text=clean_text(item.text))
    encoded = getattr(item, "data", None) or getattr(item, "blob", None)
    if encoded is None:
        return TextContentPart(text=clean_text(str(getattr(item, "uri", ""))))
    with contextlib.suppress(OSError, ValueError):
        data = base64.b64decode(encoded)
        if is_image(data):
            return _as_part(data)
    return TextContentPart(text=f"[{item.mime_type or 'Binary'} content, which cannot be shown]")


def _is_rich(value: Any) -> bool:
    if type(value) in _PLAIN:
        return False
    is_part = isinstance(value, ImageUrlContentPart | TextContentPart)
    return is_part or is_image(value) or _is_a(value, *_MCP_BLOCKS, "Image", "Figure", "Axes")


def _is_a(value: Any, *names: str) -> bool:
    """Whether it is of one of these classes of MCP's or matplotlib's. Told by name, so that neither is imported."""
    named = (kind for kind in type(value).__mro__ if kind.__name__ in names)
    return any(kind.__module__.partition(".")[0] in ("mcp", "mcp_types", "matplotlib") for kind in named)


def _as_part(value: Any) -> ContentPart:
    if isinstance(value, ImageUrlContentPart | TextContentPart):
        return value
    if _is_a(value, "Image"):  # What tools that were written for the MCP SDK's server return.
        return _mcp_part(value.to_image_content())
    if _is_a(value, *_MCP_BLOCKS):
        return _mcp_part(value)
    if _is_a(value, "Figure", "Axes"):
        value = _plot_bytes(value.figure)
    if not is_image(value):
        return TextContentPart(text=_as_text(value))
    as_it_is = file_url(bytes(value)) if isinstance(value, bytes | bytearray) else None
    return ImageUrlContentPart(image_url=ImageUrlSource(url=as_it_is or image_url(value)))


def _plot_bytes(figure: Any) -> bytes:
    file = io.BytesIO()
    with _drawing:
        figure.savefig(file, format="png")
        # pyplot would keep each figure for ever, and a notebook would show them all under the cell.
        if pyplot := sys.modules.get("matplotlib.pyplot"):
            pyplot.close(figure)
    return file.getvalue()


def _as_text(result: Any) -> str:
    if isinstance(result, float):
        return str(result)
    plain = jsonable(result)
    return plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False)


class Checkpoint:
    """A snapshot of an episode's state, from which it is put back after a tool call that fails."""

    def __init__(self, state: State) -> None:
        self._state = state
        contents = [holder.copy() for holder in _holders(state)]
        self._saved: _Saved = {id(state): (state, contents)}
        for field in _changeable(contents):
            self._save(field)

    def restore(self, *, as_copies: bool = False) -> State:
        """The same objects with their old contents, so that whoever else holds one of them still has the state's.

        `as_copies` gives new objects, for when an abandoned thread may go on writing to the old ones.
        """
        twins = {key: copy.copy(value) for key, (value, _) in self._saved.items() if as_copies}
        for key, (value, contents) in self._saved.items():
            for holder, old in zip(_holders(twins.get(key, value)), contents, strict=False):
                if as_copies or _differs(holder, old):
                    holder.clear()
                    if isinstance(old, dict):
                        holder.update({name: twins.get(id(item), item) for name, item in old.items()})
                    elif isinstance(old, set):
                        holder.update(old)
                    else:
                        holder.extend(twins.get(id(item), item) for item in old)
        return cast(State, twins.get(id(self._state), self._state))

    def _save(self, field: Any) -> None:
        found: _Saved = {}
        waiting, size = [field], 0
        while waiting:
            value = waiting.pop()
            if id(value) in found or id(value) in self._saved or not (holders := _holders(value)):
                continue
            size += sum(map(len, holders))
            if size > MAX_ITEMS:
                return
            contents = [holder.copy() for holder in holders]
            found[id(value)] = value, contents
            waiting += _changeable(contents)
        self._saved.update(found)


def _holders(value: Any) -> list[Any]:
    """The containers in which an object keeps its data; none for an object that it is not safe to turn back."""
    kind = type(value)
    if kind in _CONTAINERS:
        return [value]
    if not isinstance(value, State) and kind.__module__.startswith("vfnb."):
        return []
    if isinstance(value, BaseModel):
        holders = (value.__dict__, value.__pydantic_extra__, value.__pydantic_private__)
        return [holder for holder in holders if holder is not None]
    return [vars(value)] if hasattr(kind, "__dataclass_fields__") and hasattr(value, "__dict__") else []


def _changeable(holders: list[Any]) -> list[Any]:
    contents = (holder.values() if isinstance(holder, dict) else holder for holder in holders)
    return [item for items in contents for item in items if type(item) not in _ATOMS]


def _differs(holder: Any, old: Any) -> bool:
    if len(holder) != len(old) or not all(map(operator.is_, holder, old)):
        return True
    return isinstance(old, dict) and not all(map(operator.is_, holder.values(), old.values()))
