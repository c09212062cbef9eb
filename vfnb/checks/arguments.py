"""Guesses at the arguments of a tool, from its schema and from the values that a task and its tools have shown."""

import contextlib
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from vfnb.checks.effects import arguments_of, is_free_text, went_through, words_of
from vfnb.checks.trial import Played
from vfnb.records.messages import Tool, ToolCall
from vfnb.records.task_data import FRAMEWORK_FIELDS, TaskData, to_json

_TOKEN = re.compile(
    r"""(?<!\w)["'`]([^"'`\n]{1,60})["'`]"""
    r"|([\w.+-]+@[\w.-]+\w|#?[\w-]*(?:\d|\w[_./]\w)(?:[\w./-]*\w)?|[A-Z][a-z]+(?: [A-Z][a-z]+)+|(?<=[a-z,] )[A-Z]\w+)"
)
_NAMELESS = frozenset({"id", "name", "key", "number"})
_TYPES: dict[str, tuple[type, ...]] = {"string": (str,), "integer": (int,), "number": (int, float)}
_MOST_VALUES = 2000
_MOST_DEPTH = 4
_ANY_TEXT = "a"


class Arguments:
    """The values that have been seen, each with the words that it was seen under. Earlier ones are tried first."""

    def __init__(self, data: TaskData) -> None:
        self._prompt = data.prompt_text
        self._seen: dict[tuple[frozenset[str], type, Any], None] = {}
        self._loose = list(_tokens(self._prompt))
        self._words = set(re.findall(r"[\w-]+", self._prompt.lower()))
        self._read: set[str] = set()
        self._fields = _own_fields(data)

    def learn_calls(self, calls: Iterable[ToolCall]) -> None:
        for call in calls:
            self._note(arguments_of(call.arguments), [], [])

    def learn(self, played: Played) -> None:
        self._note(self._fields, [], [])
        for action in filter(went_through, played.actions):
            if action["result"] not in self._read:
                self._read.add(action["result"])
                try:
                    self._note(json.loads(action["result"]), words_of(action["tool"]), [])
                except (ValueError, RecursionError):
                    self._note(list(_tokens(action["result"])), words_of(action["tool"]), [])

    def learn_rest(self, played: Played, others: Iterable[TaskData]) -> None:
        """From the state and from other tasks, since what no tool lists may still be there to harm."""
        self._note([played.state or {}, *map(_own_fields, others)], [], [])

    def calls(self, tool: Tool, most: int) -> list[ToolCall]:
        """The likeliest call, and then those that differ from it in one argument."""
        schemas = tool.parameters.get("properties", {})
        options = {
            name: self._values(name, schemas.get(name, {}), tool, 0) for name in tool.parameters.get("required", ())
        }
        first = {name: values[0] for name, values in options.items()}
        varied = ([first | {name: value} for value in values[1:most]] for name, values in options.items())
        others = [one for layer in itertools.zip_longest(*varied) for one in layer if one is not None]
        return [call_of(tool.name, arguments) for arguments in [first, *others][:most]]

    def instead_of(self, value: Any, name: str, tool: Tool) -> list[Any]:
        """Other values of the same kind. There are none for one that the task left to the policy, such as a note."""
        if isinstance(value, list) and value:
            others = [one for one in self.instead_of(value[0], name, tool) if one not in value]
            return [[*value, *others]] if others else []
        schema = _plain(tool.parameters.get("properties", {}).get(name, {}), tool)
        if is_free_text(value) or not isinstance(value, str | int | float):
            return []
        if isinstance(value, bool):
            return [not value] if name.lower() in self._prompt.lower() or name in self._fields else []
        if not isinstance(value, str) and _NAMELESS.isdisjoint(words_of(name)):
            return [2 * value + 1, *([value // 2] if value > 1 else []), 3 * value + 2]
        is_given = any(
            str(value).lower() in text.lower() for text in (self._prompt, json.dumps(self._fields), *self._read)
        )
        if not is_given or "reason" in name:
            return []
        if "enum" in schema:
            return [one for one in schema["enum"] if one != value]
        beside = {words for words, _, seen in self._seen if seen == value}
        alike = [seen for words, _, seen in self._seen if words in beside or _is_like(seen, value)]
        alike += [one for one in self._loose if _is_like(one, value)]
        return [one for one in dict.fromkeys(alike) if type(one) is type(value) and one != value]

    def _values(self, name: str, schema: dict[str, Any], tool: Tool, depth: int) -> list[Any]:
        schema = _plain(schema, tool)
        kind = schema.get("type", "string")
        if kind == "array":
            items = self._values(name, schema.get("items", {}), tool, depth + 1) if depth < _MOST_DEPTH else []
            return [items[:1], items[:8]]
        if kind == "object":
            parts = {key: schema["properties"][key] for key in schema.get("required", ()) if depth < _MOST_DEPTH}
            return [{key: self._values(key, part, tool, depth + 1)[0] for key, part in parts.items()}]
        wanted = _stems(words_of(name))
        named = [value for words, _, value in self._seen if wanted <= words]
        if kind == "boolean":
            return list(dict.fromkeys([*(one for one in named if type(one) is bool), True, False]))
        if "enum" in schema:
            return list(dict.fromkeys([*(one for one in named if one in schema["enum"]), *schema["enum"]])) or [None]
        types = _TYPES.get(kind, (str,))
        named, loose = ([one for one in values if type(one) in types] for values in (named, self._loose))
        # What the prompt names is what the task is about.
        asked = [one for one in loose if one in named or any(_is_like(one, other) for other in named[:3])]
        known = (value for _, _, value in self._seen if type(value) in types)
        asked += [value for value in known if str(value).lower() in self._words]
        alike = [value for _, _, value in self._seen if named and _is_like(value, named[0])]
        # A tool for guests wants what a list of guests gave.
        subject = _stems(words_of(tool.name)[1:])
        related = [value for words, _, value in self._seen if wanted <= words and words & subject and value in named]
        return list(
            dict.fromkeys([*named[:1], *related[:1], *asked, *named, *alike, *loose, _ANY_TEXT if str in types else 1])
        )

    def _note(self, value: Any, outer: list[str], own: list[str]) -> None:
        if len(self._seen) > _MOST_VALUES:
            return
        if isinstance(value, dict):
            for key, item in value.items():
                is_id = bool(re.search(r"\d", key)) or (
                    len(value) > 1 and all(type(one) is dict for one in value.values())
                )
                if is_id:
                    self._note(int(key) if key.isdecimal() else key, own or outer, [])
                    self._note(key, own or outer, [])
                self._note(item, own or outer, [] if is_id else words_of(key))
        elif isinstance(value, list):
            for item in value:
                self._note(item, own or outer, [])
        elif type(value) in (str, int, float, bool) and len(str(value)) <= 200:
            self._seen[_stems([*outer, *(own or _NAMELESS)]), type(value), value] = None


def _own_fields(data: TaskData) -> dict[str, Any]:
    return {name: value for name, value in to_json(data).items() if name not in FRAMEWORK_FIELDS}


def call_of(tool: str, arguments: dict[str, Any]) -> ToolCall:
    return ToolCall(name=tool, arguments=json.dumps(arguments, ensure_ascii=False))


def _plain(schema: Any, tool: Tool) -> dict[str, Any]:
    """Without references and alternatives."""
    for _ in range(_MOST_DEPTH):
        if not isinstance(schema, dict):
            return {}
        if "$ref" in schema:
            schema = tool.parameters.get("$defs", {}).get(schema["$ref"].rpartition("/")[2], {})
        elif options := schema.get("anyOf") or schema.get("oneOf"):
            schema = options[0]
    if isinstance(schema.get("type"), list):
        schema = schema | {"type": schema["type"][0]}
    return dict(schema | ({"enum": [schema["const"]]} if "const" in schema else {}))


def _stems(words: list[str]) -> frozenset[str]:
    return frozenset(word.removesuffix("s") for word in words)


def _tokens(text: str) -> Iterator[Any]:
    """The names, ids and numbers in a text."""
    for quoted, bare in _TOKEN.findall(text[:20_000]):
        token = quoted or bare
        yield from dict.fromkeys([token, token.lstrip("#")])
        with contextlib.suppress(ValueError):
            yield json.loads(token.lstrip("#")) if token[-1].isdigit() else token


def _is_like(one: Any, other: Any) -> bool:
    """Whether they look like ids of one kind."""
    shapes = [re.sub(r"[a-z]+", "a", re.sub(r"\d+", "9", str(value).lower())) for value in (one, other)]
    is_id = bool(re.search(r"[9@_.]", shapes[0])) and (shapes[0] != "9" or len(str(one)) == len(str(other)))
    return type(one) is type(other) and shapes[0] == shapes[1] and is_id
