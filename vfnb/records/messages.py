"""Chat messages, tool calls and tool definitions."""

import json
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
    field_validator,
    model_validator,
)

from vfnb.records.errors import ConfigError, describe
from vfnb.support.images import image_url, is_data_url, is_image, pixel_digest
from vfnb.support.text import one_line


class TextContentPart(BaseModel):
    """Text inside a message that has several parts."""

    type: Literal["text"] = "text"
    text: str


class ImageUrlSource(BaseModel):
    """Where an image is: a web address or a `data:` URL."""

    url: str
    detail: str | None = None

    def __repr_args__(self) -> Iterable[tuple[str | None, Any]]:
        yield "url", f"{self.url.partition(',')[0]},…" if self.url.startswith("data:") else self.url
        yield "detail", self.detail


class ImageUrlContentPart(BaseModel):
    """An image inside a message."""

    type: Literal["image_url"] = "image_url"
    image_url: ImageUrlSource
    digest: str | None = Field(default=None, exclude=True, repr=False)
    """Of the pixels, where vfnb encoded them. It stands for the image in a task's key, and is never sent."""

    @field_validator("image_url", mode="before")
    @classmethod
    def _accept_bare_url(cls, value: Any) -> Any:
        return {"url": value} if isinstance(value, str) else value

    def __eq__(self, other: object) -> bool:
        # A saved transcript has no digests.
        return isinstance(other, ImageUrlContentPart) and self.image_url == other.image_url


def is_content_image(value: Any) -> bool:
    """Whether a value is sent as an image and not as text: an image, an image part or an image's `data:` URL."""
    return is_data_url(value) if type(value) is str else isinstance(value, ImageUrlContentPart) or is_image(value)


def as_image_part(image: Any) -> ImageUrlContentPart:
    """A part from a PIL image, an image file's bytes, an undecoded `datasets` image, a URL or a part."""
    if isinstance(image, ImageUrlContentPart):
        return image
    if isinstance(image, str) and image.startswith(("data:image/", "http://", "https://")):
        return ImageUrlContentPart(image_url=ImageUrlSource(url=image))
    if not is_image(image):
        raise ConfigError(f"{one_line(repr(image), 60)} is not an image or a URL. Open a file with PIL.Image.open.")
    try:
        return ImageUrlContentPart(image_url=ImageUrlSource(url=image_url(image)), digest=pixel_digest(image))
    except (OSError, ValueError) as error:
        raise ConfigError(f"an image cannot be read ({describe(error)}). Mend it or leave its task out.") from None


def is_image_placeholder(part: Any) -> bool:
    """Whether it is Hugging Face's `{"type": "image"}`, which only marks a place."""
    return isinstance(part, Mapping) and part.get("type") == "image" and _image_named_in(part) is None


def _image_named_in(part: Mapping[str, Any]) -> Any:
    sources = (part.get(key) for key in ("image", "url", "image_url", "path", "source", "base64"))
    return next((source for source in sources if source is not None), None)


def _as_part(value: Any) -> Any:
    """Bare text, a bare image, and Hugging Face's `{"type": "image", "image": …}` are parts too."""
    if is_content_image(value):
        return as_image_part(value)
    if isinstance(value, str):
        return TextContentPart(text=value)
    if is_image_placeholder(value):
        raise ConfigError('{"type": "image"} has no image. Add "image": a PIL image, or give the row an image column.')
    if isinstance(value, Mapping) and value.get("type") == "image":
        return as_image_part(_image_named_in(value))
    return value


ContentPart = Annotated[TextContentPart | ImageUrlContentPart, Field(discriminator="type")]
Content = str | list[Annotated[ContentPart, BeforeValidator(_as_part)]]


class ToolCall(BaseModel):
    """A model's request to run a tool. `arguments` is JSON text; a dict is accepted and encoded.

    >>> ToolCall(name="add", arguments={"a": 1, "b": 2})
    """

    id: str = ""
    type: Literal["function", "custom"] = "function"
    name: str
    arguments: str = "{}"

    @model_validator(mode="before")
    @classmethod
    def _accept_openai_shape(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        if isinstance(value.get("function"), dict):
            value = {"id": value.get("id") or "", **value["function"]}
        arguments = value.get("arguments", "")
        if not isinstance(arguments, str):
            value = {**value, "arguments": json.dumps({} if arguments is None else arguments)}
        return value


class _Message(BaseModel):
    """What the messages of every role have in common."""

    # A transcript is paid for, and a signal that edited it in place would overwrite the only copy.
    model_config = ConfigDict(frozen=True)

    @property
    def text(self) -> str:
        """The content as plain text, without images."""
        content: Content | None = self.__dict__["content"]
        if content is None or isinstance(content, str):
            return content or ""
        return "\n".join(part.text for part in content if isinstance(part, TextContentPart))

    def __getitem__(self, key: str) -> Any:
        """`message["content"]`, for code written against message dicts."""
        return self.__dict__[key]

    def __contains__(self, key: str) -> bool:
        return self.__dict__.get(key) is not None

    def get(self, key: str, default: Any = None) -> Any:
        """`message.get("tool_calls", [])`, for code written against message dicts."""
        value = self.__dict__.get(key)
        return default if value is None else value


class SystemMessage(_Message):
    """Instructions that come before the conversation."""

    role: Literal["system"] = "system"
    content: Content


class UserMessage(_Message):
    """What the user says: text, or a list of text and image parts."""

    role: Literal["user"] = "user"
    content: Content


class AssistantMessage(_Message):
    """What the model says. `provider_state` holds opaque items, such as signed reasoning, for the next turn."""

    role: Literal["assistant"] = "assistant"
    content: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = None
    provider_state: list[dict[str, Any]] | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _join_text_parts(cls, value: Any) -> Any:
        if isinstance(value, list) and all(isinstance(part, dict) and "text" in part for part in value):
            return "".join(str(part["text"]) for part in value)
        return value


class ToolMessage(_Message):
    """The result of one tool call."""

    role: Literal["tool"] = "tool"
    tool_call_id: str
    content: Content
    name: str | None = None


Message = Annotated[SystemMessage | UserMessage | AssistantMessage | ToolMessage, Field(discriminator="role")]

_MESSAGE: TypeAdapter[Message] = TypeAdapter(Message)


class Tool(BaseModel):
    """A tool as the model sees it. `parameters` is a JSON schema."""

    type: str = "function"
    name: str
    description: str = ""
    parameters: dict[str, Any] = Field(default_factory=dict)


def parse_messages(items: Iterable[Any]) -> list[Message]:
    return [_parse_message(item, position) for position, item in enumerate(items)]


def parse_prompt(prompt: Any) -> Any:
    """Messages from a list of them, or from an image, or a list of images and texts, which is one user message."""
    if is_image(prompt):
        prompt = [prompt]
    if not isinstance(prompt, list | tuple):
        return prompt
    if any(map(is_content_image, prompt)):
        prompt = [{"role": "user", "content": [item for item in prompt if item is not None]}]
    return parse_messages(prompt)


def _parse_message(item: Any, position: int) -> Message:
    if isinstance(item, Mapping):
        item = {key: value for key, value in item.items() if value is not None}
        if item.get("role") == "developer":
            item["role"] = "system"
        if is_image(item.get("content")):
            item["content"] = [item["content"]]
    try:
        return _MESSAGE.validate_python(item)
    except ValidationError as error:
        for detail in error.errors():
            if detail["type"] == "value_error":
                raise ConfigError(f"Message {position}: {detail['ctx']['error']}") from None
        raise ConfigError(
            f"Message {position} is not a chat message ({error.errors()[0]['msg']}): {one_line(repr(item))}. "
            'Write it as {"role": "user", "content": "…"}; the roles are system, user, assistant and tool.'
        ) from None
