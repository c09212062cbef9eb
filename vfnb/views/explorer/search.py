"""The explorer's search of saved rows."""

import contextlib
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from vfnb.analysis.rows import metric_reasons, text_of
from vfnb.store.reader import Row, parse_row


class Query:
    """Text to find, in any letter case."""

    def __init__(self, text: str) -> None:
        self._text = text.lower()
        # These characters stand in a row just as they do in its texts, so a line without them need not be parsed.
        self._plain = max(re.findall(r"[a-z0-9 _.,;!?=+*$#%-]*", self._text), key=len).strip().encode()

    def is_in(self, texts: Iterable[str]) -> bool:
        return any(self._text in text.lower() for text in texts)

    def is_in_row(self, line: bytes) -> bool:
        return self._plain in line.lower() and self.is_in(_texts(parse_row(line)))


def texts_of(line: bytes) -> list[str]:
    """All that a search of an episode covers: messages, reasoning, tool calls, reasons and errors."""
    return list(dict.fromkeys(filter(None, _texts(parse_row(line)))))


def _texts(row: Row) -> Iterator[str]:
    for trace in row["traces"]:
        for node in trace["nodes"]:
            message = node["message"]
            text = text_of(message.get("content"))
            yield from (text, message.get("reasoning_content") or "")
            yield from _unescaped(text) if message["role"] == "tool" else ()
            for call in message.get("tool_calls") or ():
                yield f"{call['name']}({call['arguments']})"
                yield from _unescaped(call["arguments"])
        yield from (reward.get("reason") or "" for reward in trace["rewards"].values() if reward)
        yield from (reason or "" for reason in metric_reasons(trace).values())
    for owner in (row, *row["traces"]):
        yield from (f"{error['type']}: {error['message']}" for error in owner["errors"])
    yield row["id"]


def _unescaped(text: str) -> list[str]:
    """The strings in JSON that has escapes, since the viewer shows them as the tool or the model meant them."""
    with contextlib.suppress(ValueError, RecursionError):
        return list(_strings(json.loads(text))) if "\\" in text else []
    return []


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)
