"""Rows for a trainer, in the form that chat templates take."""

import json
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from vfnb.records.errors import ConfigError
from vfnb.records.messages import AssistantMessage, ImageUrlContentPart, Message, Tool, ToolMessage
from vfnb.support.importing import require
from vfnb.support.text import count
from vfnb.views.export import replacing

Row = dict[str, Any]
MESSAGES = "messages"
"""The type of a column that holds a conversation."""
OBJECT = "object"
"""The type of a column that holds a dict of any keys."""


def as_chat(message: Message) -> Row:
    plain: Row = {"role": message.role, "content": message.text}
    if isinstance(message, ToolMessage):
        plain |= {"tool_call_id": message.tool_call_id} | ({"name": message.name} if message.name else {})
    elif isinstance(message, AssistantMessage):
        if message.reasoning_content:
            plain["reasoning_content"] = message.reasoning_content
        if message.tool_calls:
            plain["tool_calls"] = [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": _read(call.arguments)}}
                for call in message.tool_calls
            ]
    return plain


def as_schemas(tools: Sequence[Tool] | None) -> str | None:
    """As JSON text, which TRL reads, and to which Arrow cannot add one tool's parameters as another's nulls."""
    schemas = [{"type": "function", "function": tool.model_dump(exclude={"type"})} for tool in tools or ()]
    return json.dumps(schemas) if schemas else None


def has_images(messages: Iterable[Message]) -> bool:
    parts = (part for message in messages if isinstance(message.content, list) for part in message.content)
    return any(isinstance(part, ImageUrlContentPart) for part in parts)


def as_dataset(rows: Sequence[Row], columns: Mapping[str, str]) -> Any:
    """`columns` gives each one's type: MESSAGES, OBJECT, an Arrow type's name, or that with `[]` for a list."""
    datasets = require("datasets", extra="data", purpose="Making a Dataset")
    if not hasattr(datasets, "Json"):
        raise ImportError(f"Chat messages need datasets 4.7 or later, not {datasets.__version__}. Upgrade it.")

    def feature(kind: str) -> Any:
        item = datasets.Json() if kind in (MESSAGES, OBJECT) else datasets.Value(kind.removesuffix("[]"))
        return datasets.List(item) if kind == MESSAGES or kind.endswith("[]") else item

    def cells(name: str) -> list[Any]:
        if columns[name] == OBJECT:
            return [_exact_json(row[name]) for row in rows]
        return [[*map(_exact_json, row[name])] if columns[name] == MESSAGES else row[name] for row in rows]

    features = datasets.Features({name: feature(kind) for name, kind in columns.items()})
    return datasets.Dataset.from_dict({name: cells(name) for name in columns}, features=features)


def _exact_json(value: Any) -> str:
    """A Dataset's parser reads 0.3 as 0.30000000000000004, which a model would learn to put in its tool calls."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{json.dumps(key)}:{_exact_json(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_exact_json, value)) + "]"
    if not isinstance(value, float):
        return json.dumps(value)
    from pandas.io.json import ujson_loads  # type: ignore[attr-defined]

    forms = "fe" if abs(value) < 1e18 else "e"
    spellings = (f"{value:.{places}{form}}" for form in forms for places in range(1, 18))
    return next((text for text in spellings if float(text) == value == ujson_loads(text)), repr(value))


def _read(arguments: str) -> Any:
    """Templates want an object. What the model wrote stays text if it is not one."""
    try:
        value = json.loads(arguments.strip() or "{}", parse_int=_machine_integer)
        json.dumps(value, allow_nan=False)
    except (ValueError, RecursionError):
        return arguments
    return value if isinstance(value, dict) else arguments


def _machine_integer(digits: str) -> int:
    if abs(value := int(digits)) >= 2**63:
        raise ValueError("a Dataset could not read it back")
    return value


class Samples:
    """Rows for a trainer, from `run.to_sft`, `run.to_preferences` or `run.to_rl_samples`.

    `len(samples)`, `samples[i]` and `for row in samples` give them as dicts.
    """

    def __init__(
        self, kind: str, columns: Mapping[str, str], rows: list[Row], used: int, left_out: Counter[str]
    ) -> None:
        self._kind, self._columns, self._rows = kind, columns, rows
        self.used = used
        """How many traces the rows come from."""
        self.left_out = dict((+left_out).most_common())
        """How many traces gave no row, by reason."""

    def to_dataset(self) -> Any:
        """A `datasets.Dataset`, to pass as a trainer's `train_dataset`."""
        self._check_not_empty()
        return as_dataset(self._rows, self._columns)

    def to_jsonl(self, path: str | os.PathLike[str]) -> Path:
        """Write a row on each line, as `datasets.load_dataset("json", data_files=path)` reads them."""
        self._check_not_empty()
        file = Path(path).expanduser()
        with replacing(file) as draft, draft.open("w", encoding="ascii", newline="\n") as stream:
            stream.writelines(json.dumps(row) + "\n" for row in self._rows)
        return file

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[Row]:
        return iter(self._rows)

    def __getitem__(self, index: int) -> Row:
        return self._rows[index]

    def __repr__(self) -> str:
        return f"<{count(len(self), self._kind)} from {count(self.used, 'trace')}; {self._left_out_in_words}>"

    @property
    def _left_out_in_words(self) -> str:
        reasons = ", ".join(f"{traces:,} {reason}" for reason, traces in self.left_out.items())
        return f"left out: {reasons or 'none'}"

    def _check_not_empty(self) -> None:
        if not self._rows:
            raise ConfigError(f"There are no {self._kind}s. Traces {self._left_out_in_words}.")
