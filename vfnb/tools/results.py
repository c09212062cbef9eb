"""What a tool returned, as the text and images of a message."""

import base64
import io
import json
import sys
import threading
from collections.abc import Callable
from typing import Any

from vfnb.records.errors import ToolError
from vfnb.records.images import images_as_labels, images_in
from vfnb.records.messages import Content, ContentPart, ImageUrlContentPart, ImageUrlSource, TextContentPart
from vfnb.support.concurrency import in_thread
from vfnb.support.images import file_url, image_url, is_image
from vfnb.support.jsonable import clean_text, jsonable

_PLAIN = frozenset({str, int, float, bool, type(None)})
_MCP_BLOCKS = ("TextContent", "ImageContent", "AudioContent", "EmbeddedResource", "ResourceLink")
# matplotlib's fonts and text layout are shared between figures, and are not safe for threads.
_drawing = threading.Lock()


async def as_content(result: Any) -> Content:
    if type(result) in _PLAIN:
        return _as_text(result)
    if _is_mcp(result, "CallToolResult"):
        return mcp_content(result)
    items = list(result) if isinstance(result, list | tuple) else [result]
    if not any(map(_is_rich, items)):
        if all(isinstance(image, str) for image in images_in(result)):
            return _as_text(result)
        # Images deeper inside follow the JSON, which would otherwise hold their repr.
        items = [images_as_labels(result), *(image for image in images_in(result) if not isinstance(image, str))]
    parts = await in_thread(lambda: [_as_part(item) for item in items])
    return _text_if_no_image(parts) if any(_is_mcp(item, *_MCP_BLOCKS) for item in items) else parts


def mcp_content(result: Any, hide_keys: Callable[[str], str] = str) -> Content:
    """The content of an MCP `CallToolResult`. Raises ToolError if it reports an error."""
    parts = [_mcp_part(block) for block in result.content]
    if not parts and result.structured_content is not None:
        parts = [TextContentPart(text=_as_text(result.structured_content))]
    texts = [part for part in parts if part.type == "text"]
    for part in texts:
        part.text = hide_keys(part.text)
    if result.is_error:
        raise ToolError("\n".join(part.text for part in texts).removeprefix("Error: "))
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
    try:
        data = base64.b64decode(encoded)
        if is_image(data):
            return _as_part(data)
    except (OSError, ValueError):
        pass
    return TextContentPart(text=f"[{item.mime_type or 'Binary'} content, which cannot be shown]")


def _is_rich(value: Any) -> bool:
    if type(value) in _PLAIN:
        return False
    is_part = isinstance(value, ImageUrlContentPart | TextContentPart) or _is_mcp(value, *_MCP_BLOCKS)
    return is_part or is_image(value) or _is_plot(value) or _is_mcp_image(value)


def _is_mcp(value: Any, *names: str) -> bool:
    return any(_is_a(value, module, name) for module in ("mcp.types", "mcp_types") for name in names)


def _is_mcp_image(value: Any) -> bool:
    """The `Image` that tools written for the MCP SDK's server return."""
    return type(value).__module__.startswith("mcp.") and hasattr(value, "to_image_content")


def _is_plot(value: Any) -> bool:
    return _is_a(value, "matplotlib.figure", "Figure") or _is_a(value, "matplotlib.axes", "Axes")


def _is_a(value: Any, module: str, name: str) -> bool:
    """Nothing can be an instance of a class that has not been imported."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _as_part(value: Any) -> ContentPart:
    if isinstance(value, ImageUrlContentPart | TextContentPart):
        return value
    if _is_mcp_image(value):
        return _mcp_part(value.to_image_content())
    if _is_mcp(value, *_MCP_BLOCKS):
        return _mcp_part(value)
    if _is_plot(value):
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
    if type(result) is str:
        return clean_text(result)
    if isinstance(result, float):
        return str(result)
    plain = jsonable(result)
    return plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False)
