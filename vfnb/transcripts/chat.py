"""Messages in OpenAI's, Anthropic's, Hugging Face's or ShareGPT's form, as the nodes of a saved trace.

They are built as plain dicts, since a model for each message would cost several times the parsing of the file. So
every value's type is checked here. The proxy's parsers would not do: they refuse what cannot be sent on to a model.
"""

import json
from collections.abc import Iterator
from typing import Any

from vfnb.models.dialects.base import Refusal, read_content, text_in
from vfnb.records.messages import Tool, is_image_placeholder
from vfnb.store.reader import BAD_SHAPE, Row
from vfnb.support.images import is_data_url
from vfnb.support.text import one_line
from vfnb.tasks.readers.common import Fault

_PLAIN_ROLES = ("user", "assistant", "system")
_TEXT_TYPES = ("text", "input_text", "output_text")
_MEDIA_TYPES = ("image", "image_url", "input_image", "input_file", "document", "audio", "video")
_THINKING_TYPES = ("thinking", "redacted_thinking")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_REPLY_KEYS = {"role", "content", "type", "tool_calls", "function_call", "refusal"}
_RESULT_KEYS = {"role", "content", "type", "name", "tool_call_id", "tool_use_id", "call_id", "output", "is_error"}
_REPLY_ITEMS = ("reasoning", "function_call")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}


class Chat:
    """One conversation. `extras` has, by node, what a saved message has no place for."""

    __slots__ = ("_images", "extras", "nodes", "replies", "tool_errors")

    def __init__(self, images: Any = None) -> None:
        self.nodes: list[Row] = []
        self.replies: list[int] = []
        """The nodes that the model wrote."""
        self.extras: dict[int, Row] = {}
        self.tool_errors: list[Row] = []
        self._images = iter(images) if type(images) is list else iter([images]) if images else None

    def extend(self, items: list[Any], *, sampled: bool) -> None:
        """Add messages. With `sampled`, the assistant's are the model's own, and not examples in its prompt."""
        follows_item = False
        for position, item in enumerate(items):
            try:
                role, content = item.get("role"), item.get("content")
                if len(item) == 2 and type(content) is str and role in _PLAIN_ROLES and not follows_item:
                    self._add(item, sampled and role == "assistant")
                    continue
                if role is None:
                    item = with_role(item)
                    role = item.get("role")
                # The Responses API gives one reply as several items.
                is_item = role is None and item.get("type") in _REPLY_ITEMS
                if role == "assistant" or is_item:
                    self._add_reply(_as_reply(item) if is_item else item, sampled, goes_on=is_item or follows_item)
                else:
                    self._add_input(item, role)
                follows_item = is_item
            except BAD_SHAPE as error:
                cause = f"it lacks {error}" if type(error) is KeyError else one_line(str(error), 100)
                raise Fault(
                    f"message {position} cannot be read ({cause if type(item) is dict else 'it is not an object'}): "
                    f'{one_line(repr(item))}. Write it as {{"role": "user", "content": "…"}}; the roles are system, '
                    "user, assistant and tool."
                ) from None

    def opening(self) -> tuple[str | None, str | list[Row] | None]:
        """The system prompt, and the rest of what came before the first reply: as text, if it is a lone question."""
        start, end, system = 0, self.replies[0] if self.replies else len(self.nodes), None
        first = self.nodes[0]["message"] if end else {}
        if end and first["role"] == "system" and type(first["content"]) is str:
            start, system = 1, first["content"]
        if end - start == 1:
            question = self.nodes[start]["message"]
            if question["role"] == "user" and type(question["content"]) is str:
                return system, question["content"]
        return system, [node["message"] for node in self.nodes[start:end]] or None

    def _add(self, message: Row, sampled: bool = False) -> None:
        index = len(self.nodes)
        if sampled:
            self.replies.append(index)
        if index:
            self.nodes.append({"parent": index - 1, "message": message, "sampled": sampled, "timestamp": 0})
        else:
            self.nodes.append({"message": message, "sampled": sampled, "timestamp": 0})

    def _keep_others(self, item: Row, read: set[str]) -> None:
        for key in item:
            if key not in read and item[key] not in (None, [], {}):
                self.extras.setdefault(len(self.nodes) - 1, {})[key] = item[key]

    def _keep_part(self, node: int, part: Any) -> None:
        self.extras.setdefault(node, {}).setdefault("content", []).append(part)

    def _add_input(self, item: Row, role: Any) -> None:
        if role in ("tool", "function") or item.get("type") == "function_call_output":
            self._add_result(item)
            return
        if role not in ("user", "system", "developer"):
            raise ValueError("it has no role" if role is None else f"its role is {role!r}")
        role, content = "user" if role == "user" else "system", item["content"]
        if type(content) is list:
            # Anthropic puts the results of tools at the start of a user's message.
            others = []
            for part in content:
                if type(part) is dict and part.get("type") == "tool_result":
                    self._add_result(part)
                else:
                    others.append(part)
            content = others if others or not content else None
        elif content is None:
            content = ""
        if content is not None:
            self._add({"role": role, "content": self._content(content)})
        self._keep_others(item, {"role", "content", "type"})

    def _add_result(self, item: Row) -> None:
        content = item.get("content")
        content = item.get("output") if content is None else content
        if type(content) is not str:
            is_parts = type(content) is list and all(type(part) is dict and _is_part(part) for part in content)
            # Hugging Face's chats hold whatever the tool returned.
            content = "" if content is None else self._content(content) if is_parts else _as_json(content)
        call_id = item.get("tool_call_id") or item.get("tool_use_id") or item.get("call_id") or ""
        message = {"role": "tool", "tool_call_id": _text(call_id), "content": content}
        if name := item.get("name"):
            message["name"] = _text(name)
        self._add(message)
        self._keep_others(item, _RESULT_KEYS)
        if item.get("is_error"):
            calls = (call for node in reversed(self.nodes) for call in node["message"].get("tool_calls", ()))
            name = name or next((call["name"] for call in calls if call["id"] == call_id), "")
            error = {"type": "ToolError", "message": text_in(content), "stage": "tool", "signal": f"tool/{name}"}
            self.tool_errors.append(error)

    def _content(self, content: Any) -> str | list[Row]:
        if type(content) is str:
            return content
        parts = [self._part(part) for part in _listed(content)]
        return parts[0]["text"] if len(parts) == 1 and "text" in parts[0] else parts or ""

    def _part(self, part: Any) -> Row:
        if type(part) is str:
            part = {"type": "image", "url": part} if is_data_url(part) else {"type": "text", "text": part}
        kind = _text(part["type"])
        if kind in _TEXT_TYPES:
            return {"type": "text", "text": _text(part["text"])}
        if kind == "image":
            url = part.get("image") or part.get("url")
            if self._images and is_image_placeholder(part):
                url = next(self._images, None)
            # A path is not followed: the file may name any file of this machine.
            if type(url) is str and url.startswith(("data:", "http://", "https://")):
                part = {"type": "image_url", "image_url": {"url": url, "detail": part.get("detail")}}
        try:
            image = read_content([part])[0]
        except Refusal:
            self._keep_part(len(self.nodes), part)
            return {"type": "text", "text": f"[{kind}]"}
        return image.model_dump(exclude_none=True)  # type: ignore[union-attr]

    def _add_reply(self, item: Row, sampled: bool, *, goes_on: bool) -> None:
        if not (goes_on and self.nodes and self.nodes[-1]["message"]["role"] == "assistant"):
            self._add({"role": "assistant"}, sampled)
        else:
            self.nodes[-1]["message"] = self.nodes[-1]["message"].copy()
        message, content, read = self.nodes[-1]["message"], item.get("content"), _REPLY_KEYS
        if len(item) > 2:
            for key in _REASONING_KEYS:
                if item.get(key) and type(item[key]) is str and item[key] != message.get("reasoning_content"):
                    _append(message, "reasoning_content", item[key], "\n\n")
                    read = read | {key}
        if type(content) is str:
            message["content"] = message.get("content", "") + content
        elif content is not None:
            self._add_blocks(message, _listed(content))
        if item.get("refusal"):
            _append(message, "content", item["refusal"])
        if calls := item.get("tool_calls") or item.get("function_call"):
            message["tool_calls"] = message.get("tool_calls", []) + [_tool_call(call) for call in _listed(calls)]
        self._keep_others(item, read)

    def _add_blocks(self, message: Row, blocks: list[Any]) -> None:
        for block in blocks:
            kind = "text" if type(block) is str else block["type"]
            if kind in _TEXT_TYPES or kind == "refusal":
                text = block if type(block) is str else block["refusal" if kind == "refusal" else "text"]
                _append(message, "content", text)
            elif kind == "tool_use":
                message["tool_calls"] = [*message.get("tool_calls", ()), _tool_call(block)]
            elif kind in _THINKING_TYPES:
                _append(message, "reasoning_content", block.get("thinking") or "", "\n\n")
                if block.get("signature") or block.get("data"):
                    signed = {key: _text(value) for key, value in block.items() if type(value) is str}
                    message["provider_state"] = [*message.get("provider_state", ()), signed]
            else:
                self._keep_part(len(self.nodes) - 1, block)


def with_role(item: Any) -> Any:
    """A ShareGPT message in OpenAI's form. Anything else stays as it is."""
    if type(item) is not dict or type(item.get("from")) is not str or "value" not in item:
        return item
    others = {key: value for key, value in item.items() if key not in ("from", "value")}
    return {"role": _SHAREGPT_ROLES.get(item["from"], item["from"]), "content": item["value"]} | others


def read_tools(tools: Any) -> list[Row] | None:
    """Definitions of tools in any API's form; None for anything else, such as a list of their names."""
    try:
        return list(_tools(json.loads(tools) if type(tools) is str else tools))
    except BAD_SHAPE:
        return None


def _tools(tools: Any) -> Iterator[Row]:
    for tool in _listed(tools):
        tool = tool.get("function") or tool
        schema = tool.get("parameters") or tool.get("input_schema") or {}
        yield vars(Tool(name=tool["name"], description=tool.get("description") or "", parameters=schema))


def _as_reply(item: Row) -> Row:
    if item["type"] == "function_call":
        return {"tool_calls": [item | {"id": item.get("call_id")}]}
    # Open models give their reasoning itself, and OpenAI's a summary of it.
    thoughts = [{"type": "thinking", "thinking": part["text"]} for part in item.get("content") or item["summary"]]
    return {"content": thoughts, "encrypted_content": item.get("encrypted_content")}


def _tool_call(call: Any) -> Row:
    call = json.loads(call) if type(call) is str else call
    inner = call.get("function") or call.get("custom") or call
    arguments = inner.get("arguments")
    arguments = inner.get("input") if arguments is None else arguments
    return {
        "id": _text(call.get("id") or ""),
        "type": "custom" if call.get("type") == "custom" else "function",
        "name": _text(inner["name"]),
        "arguments": arguments if type(arguments) is str else _as_json({} if arguments is None else arguments),
    }


def _is_part(part: Row) -> bool:
    """A tool's own records may have a `type` too."""
    kind = part.get("type")
    return type(part.get("text")) is str if kind in _TEXT_TYPES else kind in _MEDIA_TYPES


def _append(message: Row, key: str, text: Any, gap: str = "") -> None:
    if _text(text):
        message[key] = message[key] + gap + text if key in message else text


def _listed(value: Any) -> list[Any]:
    if type(value) not in (list, dict):
        raise TypeError(f"{one_line(repr(value), 40)} is not a list")
    return value if type(value) is list else [value]


def _text(value: Any) -> str:
    if type(value) is not str:
        raise TypeError(f"{one_line(repr(value), 40)} is not text")
    return value


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
