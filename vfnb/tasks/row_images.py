"""How the images of a row get into its prompt."""

import mimetypes
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vfnb.records.errors import ConfigError
from vfnb.records.messages import (
    ContentPart,
    Message,
    TextContentPart,
    UserMessage,
    as_image_part,
    is_image_placeholder,
    parse_prompt,
)
from vfnb.records.task_images import images_in, prompt_images

_PLACE_THEM = (
    "Place those that the model is to see with a template, such as prompt={example!r}, or with a function of the row "
    "that returns a list of images and texts."
)


class RowImages:
    """Puts a row's lone image column into a prompt that has not placed images itself."""

    def __init__(self) -> None:
        # Kept across rows: if one has only `image` and the next only `solution`, neither column is the lone one.
        self._columns: dict[Any, None] = {}

    def attach(self, prompt: Any, columns: Mapping[Any, Any], *, is_column: bool) -> Any:
        """`columns` are those that may be attached. A template or function that gave any image has made its choice."""
        found = {column: images_in(value) for column, value in columns.items()}
        found = {column: images for column, images in found.items() if images}
        if isinstance(prompt, list | tuple) and any(map(is_image_placeholder, _parts_of(prompt))):
            return _fill_placeholders(prompt, self._lone(found))
        if not found:
            return prompt
        prompt = parse_prompt(prompt)
        shown = prompt_images(prompt)
        if shown and not is_column:
            return prompt
        if shown:
            known = {part.digest or part.image_url.url for part in shown}
            found = {column: images for column, images in found.items() if not known.issuperset(map(_identity, images))}
        return _before_last_question(prompt, self._lone(found)) if found else prompt

    def _lone(self, found: dict[Any, list[Any]]) -> list[Any]:
        self._columns.update(dict.fromkeys(found))
        if len(self._columns) > 1:
            example = f"{{{next(iter(self._columns))}}} {{question}}"
            names = ", ".join(map(repr, self._columns))
            raise ConfigError(f"several columns hold images: {names}. {_PLACE_THEM.format(example=example)}")
        return next(iter(found.values()), [])


def read_image_files(value: Any) -> Any:
    """An undecoded `datasets` image that has only a path, or a list of them, with the file's bytes filled in."""
    if type(value) is list and value and type(value[0]) is dict:
        return [read_image_files(item) for item in value]
    if type(value) is not dict or value.keys() != {"bytes", "path"} or value["bytes"] is not None:
        return value
    path = str(value["path"])
    if not (mimetypes.guess_type(path)[0] or "").startswith("image/"):
        return value
    try:
        return value | {"bytes": Path(path).read_bytes()}
    except OSError as error:
        raise ConfigError(f"the image {path!r} cannot be read ({error.strerror}). Give a local file.") from None


def _identity(image: Any) -> str:
    part = as_image_part(image)
    return part.digest or part.image_url.url


def _parts_of(messages: Any) -> list[Any]:
    contents = (message.get("content") for message in messages if isinstance(message, Mapping))
    return [part for content in contents if isinstance(content, list) for part in content]


def _fill_placeholders(messages: Any, images: list[Any]) -> list[Any]:
    """Hugging Face's chats mark each image's place with `{"type": "image"}`, and keep the images in a column."""
    places = sum(map(is_image_placeholder, _parts_of(messages)))
    if places != len(images):
        raise ConfigError(
            f'the prompt has {places} of {{"type": "image"}}, but the row\'s image column has {len(images)}. '
            "Give one PIL image for each."
        )
    waiting = iter(images)

    def fill(part: Any) -> Any:
        if not is_image_placeholder(part):
            return part
        image = next(waiting)
        return images[part["index"]] if part.get("index") in range(len(images)) else image

    return [{**item, "content": list(map(fill, item["content"]))} if _parts_of([item]) else item for item in messages]


def _before_last_question(prompt: str | list[Message] | None, images: list[Any]) -> list[Message]:
    """The images go at the start of the last user message, since any earlier ones are examples or history."""
    messages: list[Message] = [UserMessage(content=prompt)] if isinstance(prompt, str) else list(prompt or ())
    if not any(message.role == "user" for message in messages):
        messages.append(UserMessage(content=""))
    position = max(position for position, message in enumerate(messages) if message.role == "user")
    said = messages[position].content or []
    parts: list[ContentPart] = [TextContentPart(text=said)] if isinstance(said, str) else said
    messages[position] = UserMessage(content=[*map(as_image_part, images), *parts])
    return messages
