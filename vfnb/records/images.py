"""The images in a task's prompt and fields: finding them, saving them, and reading them back.

A saved image is a content part with the `digest` of its pixels. In a field it has no `image_url` if the prompt holds
the same image, so that a task's data has the bytes once.
"""

import base64
from collections.abc import Callable
from typing import Any

from vfnb.records.messages import (
    Content,
    ImageUrlContentPart,
    Message,
    TextContentPart,
    as_image_part,
    is_content_image,
)
from vfnb.support.images import image_url, is_image, load_image, pixel_digest

SCALARS = frozenset({str, int, float, bool, type(None)})


def images_in(value: Any, is_one: Callable[[Any], bool] = is_content_image) -> list[Any]:
    found: list[Any] = []
    _replace(value, is_one, found.append)
    return found


def _is_plain(value: Any) -> bool:
    """A quick way past most values, since every task's data is searched."""
    return type(value) in SCALARS and not (type(value) is str and value.startswith("data:"))


def prompt_images(prompt: str | list[Message] | None) -> list[ImageUrlContentPart]:
    contents = [getattr(message, "content", None) for message in prompt] if isinstance(prompt, list) else []
    parts = (part for content in contents if isinstance(content, list) for part in content)
    return [part for part in parts if isinstance(part, ImageUrlContentPart)]


def joined(pieces: list[Any]) -> Content:
    """Texts and images as one message's content, which is plain text if there is no image."""
    parts: list[Any] = [""]
    for piece in pieces:
        if isinstance(piece, str):
            parts[-1] += piece
        else:
            parts += [as_image_part(piece), ""]
    if len(parts) == 1:
        return str(parts[0])
    kept = (part for part in parts if not isinstance(part, str) or part.strip())
    return [TextContentPart(text=part.strip()) if isinstance(part, str) else part for part in kept]


def save_images(values: dict[str, Any], prompt: str | list[Message] | None) -> dict[str, Any]:
    digests = {part.image_url.url: part.digest for part in prompt_images(prompt) if part.digest}

    def save(image: Any) -> Any:
        try:
            digest = pixel_digest(image)
            source = {} if digest in digests.values() else {"image_url": {"url": image_url(image)}}
        except (OSError, ValueError):
            return image  # Bytes that only begin like an image. A prompt refuses those.
        saved = {"type": "image_url", **source, "digest": digest}
        if type(image) is dict:
            return saved | {"held_as": "dict", "path": image.get("path")}
        return saved | {"held_as": "bytes"} if isinstance(image, bytes | bytearray) else saved

    saved = {name: value if _is_plain(value) else _replace(value, is_image, save) for name, value in values.items()}
    if digests and "prompt" in values:
        saved["prompt"] = [_with_digests(message, digests) for message in values["prompt"]]
    return saved


def _with_digests(message: Any, digests: dict[str, str]) -> dict[str, Any]:
    saved = dict(message) if isinstance(message, dict) else message.model_dump(exclude_none=True)
    if isinstance(saved.get("content"), list):
        urls = [part.get("image_url", {}).get("url") for part in saved["content"]]
        saved["content"] = [
            part | {"digest": digests[url]} if url in digests else part
            for part, url in zip(saved["content"], urls, strict=True)
        ]
    return saved


def restore_images(saved: dict[str, Any]) -> dict[str, Any]:
    """A task's values, with the saved images of its fields as what they were."""

    def restore(part: dict[str, Any]) -> Any:
        urls = {shown["digest"]: _url_of(shown) for shown in images_in(saved.get("prompt"), _is_saved)}
        try:
            data = base64.b64decode((_url_of(part) or urls[part["digest"]]).partition(",")[2])
            if part.get("held_as") == "dict":
                return {"bytes": data, "path": part.get("path")}
            return data if part.get("held_as") == "bytes" else load_image(data)
        except (OSError, ValueError, KeyError):
            return part  # A damaged record must still open.

    nested = [name for name, value in saved.items() if type(value) in (list, dict) and name != "prompt"]
    return saved | {name: _replace(saved[name], _is_saved, restore) for name in nested}


def without_image_bytes(saved: Any) -> Any:
    """Saved data in which only the digest stands for an image, since one image can be encoded in many ways."""
    return _replace(saved, _is_saved, lambda part: {"type": "image_url", "digest": part["digest"]})


def images_as_labels(value: Any) -> Any:
    """A value or saved data with a short text in place of each image, for showing."""
    return _replace(value, lambda item: _is_saved(item) or is_content_image(item), _label)


def _label(image: Any) -> str:
    return f"[image {image['digest'][:12]}]" if _is_saved(image) else "[image]"


def _is_saved(value: Any) -> bool:
    return type(value) is dict and value.get("type") == "image_url" and type(value.get("digest")) is str


def _url_of(part: dict[str, Any]) -> str:
    source = part.get("image_url")
    return str(source.get("url", "")) if isinstance(source, dict) else ""


def _replace(value: Any, matches: Callable[[Any], bool], replace: Callable[[Any], Any], depth: int = 20) -> Any:
    """The value with what matches replaced, inside lists and dicts too. What holds no match is not copied."""
    if matches(value):
        return replace(value)
    if type(value) not in (list, tuple, dict) or not depth:
        return value
    items = list(value.values() if type(value) is dict else value)
    if all(map(_is_plain, items)):
        return value
    replaced = [item if _is_plain(item) else _replace(item, matches, replace, depth - 1) for item in items]
    if all(new is old for new, old in zip(replaced, items, strict=True)):
        return value
    return dict(zip(value, replaced, strict=True)) if type(value) is dict else replaced
