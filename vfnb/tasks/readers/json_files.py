"""JSON and JSON Lines, in the shapes in which people save them."""

import collections
import json
import re
from typing import Any

from vfnb.support.text import one_line
from vfnb.tasks.readers.common import MAX_DEPTH, Fault, check_shape, choose_split, is_too_deep, line_at, too_deep
from vfnb.tasks.rows import PROMPT_COLUMNS, field_name

# Joined files leave byte-order marks between values.
_VALUE_START = re.compile(r"[^\s\ufeff]")


def json_rows(text: str, *, lines: bool, split: str | None) -> list[dict[str, Any]]:
    """Either suffix may hold either layout: `datasets` writes a value per line to .json files."""
    items, starts = _values(text)
    document = items[0] if len(items) == 1 else None
    if isinstance(document, dict) and not lines:
        items, starts = _unwrap(document, split), []
    elif split is not None:
        raise Fault("it has no splits. Leave split= out.")
    elif isinstance(document, list) and not _is_chat(document):
        items, starts = document, []
    check_shape(len(items))
    for position, item in enumerate(items):
        if not (isinstance(item, dict | str) or _is_chat(item)):
            fix = 'Write an object such as {"prompt": "2 + 2?", "answer": "4"}.'
            place = line_at(text, starts[position]) if starts else f"item {position + 1}"
            raise Fault(f"{one_line(repr(item), 60)} is not a row. {fix}", place)
    return [item if isinstance(item, dict) else {"prompt": item} for item in items]


def _values(text: str) -> tuple[list[Any], list[int]]:
    """The values in the text, and the position at which each starts."""
    decoder = json.JSONDecoder(object_pairs_hook=_object)
    values, starts, end = [], [], 0
    while found := _VALUE_START.search(text, end):
        start = found.start()
        value, end = _decode(decoder, text, start)
        if text.count("[", start, end) + text.count("{", start, end) > MAX_DEPTH and is_too_deep(value):
            raise too_deep(line_at(text, start))
        values.append(value)
        starts.append(start)
        check_shape(len(values))
    return values, starts


def _decode(decoder: json.JSONDecoder, text: str, start: int) -> tuple[Any, int]:
    try:
        return decoder.raw_decode(text, start)
    except json.JSONDecodeError as error:
        raise _syntax_fault(text, start, error) from None
    except RecursionError:
        raise too_deep(line_at(text, start)) from None
    except _RepeatedKeyError as error:
        raise Fault(f"an object has the key {error} twice. Delete one.", _line_of_repeat(text, start)) from None
    except ValueError:
        raise Fault("a number has too many digits to read. Put it in quotes.", line_at(text, start)) from None


class _RepeatedKeyError(Exception):
    """A key that an object has twice, of which `json` would keep only the last value."""


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    if len(value) < len(pairs):
        key, _ = collections.Counter(key for key, _ in pairs).most_common(1)[0]
        raise _RepeatedKeyError(repr(one_line(key)))
    return value


def _line_of_repeat(text: str, start: int) -> str:
    """The decoder gives no position for it, so find the shortest stretch of text that has the repeat."""
    decoder = json.JSONDecoder(object_pairs_hook=_object)
    low, high = start, len(text)
    while text.find("\n", low, high - 1) != -1:
        middle = (low + high) // 2
        try:
            decoder.raw_decode(text[start:middle])
        except _RepeatedKeyError:
            high = middle
        except ValueError:
            low = middle
    return line_at(text, high - 1)


def _syntax_fault(text: str, start: int, error: json.JSONDecodeError) -> Fault:
    position = error.pos
    # A line that was cut short fails only where the next one starts.
    if text.startswith('{"', start) and text[position - 1 : position + 1] in ("\n{", "\n"):
        position = max(start, len(text[:position].rstrip()) - 1)
    line_start = text.rfind("\n", 0, position) + 1
    near = one_line(text[max(line_start, position - 30) : position + 30].partition("\n")[0])
    cause = error.msg.removesuffix(" at").removesuffix(" starting")
    return Fault(f"it is not valid JSON ({cause}) near `{near}`. {_advice(text, error.pos)}", line_at(text, position))


def _advice(text: str, position: int) -> str:
    rest = text[position : position + 8]
    if not rest.strip() or rest.startswith("\n"):
        return "The line or file ends inside a value: complete it, and write a line break in a text as \\n."
    if rest.startswith(("'", "“", "None", "True", "False")):
        return "JSON needs straight double quotes, and null, true and false: write the file with json.dumps."
    if rest.startswith(("/", "#")):
        return "JSON has no comments: delete it."
    if rest.startswith(",") or (rest.startswith(("]", "}")) and text[:position].rstrip().endswith(",")):
        return "Delete the spare comma."
    return "Fix or delete it." if position else 'If the file is a table, pass format="csv".'


def _is_objects(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, dict) for item in value)


def _is_chat(value: Any) -> bool:
    return _is_objects(value) and all("role" in item for item in value) and value[0].keys() <= {"role", "content"}


def _names_a_prompt(names: Any) -> bool:
    return any(field_name(name) in PROMPT_COLUMNS for name in names)


def _unwrap(document: dict[str, Any], split: str | None) -> list[Any]:
    arrays: dict[str, list[Any]] = {
        key: value for key, value in document.items() if _is_objects(value) and not _is_chat(value)
    }
    if split is not None or (arrays and _wraps_rows(document, arrays)):
        return arrays[choose_split(list(arrays), split)]
    if document.keys() - {"index"} == {"columns", "data"}:
        return _from_split_orient(document["columns"], document["data"])
    if document and all(isinstance(value, list) and not _is_chat(value) for value in document.values()):
        return _from_columns(document)
    if document and all(isinstance(value, dict) for value in document.values()):
        return _from_objects(document)
    if _names_a_prompt(document) or not any(isinstance(value, list | dict) for value in document.values()):
        return [document] if document else []
    raise Fault(f"no array of rows is among its keys, {one_line(', '.join(document), 200)}. Save the rows as one.")


def _wraps_rows(document: dict[str, Any], arrays: dict[str, list[Any]]) -> bool:
    """Arrays of objects may instead be columns, as in {"text": ["a"], "info": [{"n": 1}]}, or one row's values."""
    prompted = [key for key, array in arrays.items() if _names_a_prompt(array[0])]
    sizes = {len(value) if isinstance(value, list) else None for value in document.values()}
    could_be_columns = len(sizes) == 1 and len(arrays) < len(document)
    if not _names_a_prompt(document.keys() - arrays.keys()):
        return bool(prompted) or not could_be_columns
    if prompted and not could_be_columns:
        raise Fault(f'it could be one row, or hold rows. Pass format="jsonl" for the one, or split="{prompted[0]}".')
    return False


def _from_columns(columns: dict[str, list[Any]]) -> list[Any]:
    if len({len(values) for values in columns.values()}) > 1:
        sizes = one_line(", ".join(f"{name} has {len(values)}" for name, values in columns.items()), 200)
        raise Fault(f"its columns differ in length: {sizes}. Fill the gaps with null.")
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


def _from_split_orient(names: Any, data: Any) -> list[Any]:
    if not (isinstance(names, list) and isinstance(data, list) and len(set(map(str, names))) == len(names)):
        raise Fault('"columns" must be a list of different names, and "data" a list of rows.')
    for number, values in enumerate(data, start=1):
        if not isinstance(values, list) or len(values) != len(names):
            raise Fault(f"it must be a list of {len(names)} values, one for each column.", f"item {number}")
    return [dict(zip(map(str, names), values, strict=True)) for values in data]


def _from_objects(document: dict[str, dict[str, Any]]) -> list[Any]:
    """Either {column: {label: value}}, which pandas writes by default, or {label: row}."""
    labels = list(dict.fromkeys(label for value in document.values() for label in value))
    outer_numbered, inner_numbered = all(map(str.isdigit, document)), all(map(str.isdigit, labels))
    by_column = _names_a_prompt(document) or (inner_numbered and not outer_numbered)
    by_row = _names_a_prompt(labels) or (outer_numbered and not inner_numbered)
    if by_column == by_row:
        raise Fault('its keys could be columns or rows. Save an array of objects: to_json(orient="records") does.')
    if by_column:
        check_shape(len(labels), len(document))
        document = {label: {name: values.get(label) for name, values in document.items()} for label in labels}
    if list(document) == [str(n) for n in range(len(document))] or (by_column and inner_numbered):
        return list(document.values())
    return [row if "id" in map(field_name, row) else {"id": label} | row for label, row in document.items()]
