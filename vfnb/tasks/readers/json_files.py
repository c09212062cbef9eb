"""JSON and JSON Lines, in the shapes in which people save them."""

import bisect
import json
import re
from typing import Any

from vfnb.support.text import one_line
from vfnb.tasks.readers.common import TOO_DEEP, Fault, check_shape, check_unique, choose, line_at
from vfnb.tasks.rows import PROMPT_COLUMNS, field_name

# Joined files leave byte-order marks between values.
_VALUE_START = re.compile(r"[^\s\ufeff]")


def json_rows(text: str, *, lines: bool, split: str | None) -> list[dict[str, Any]]:
    """Either suffix may hold either layout: `datasets` writes a value per line to .json files."""
    values = _values(text)
    items = list(values.values())
    document = items[0] if len(items) == 1 else None
    if isinstance(document, dict) and not lines:
        items = _unwrap(document, split)
    elif split is not None:
        raise Fault("it has no splits. Leave split= out.")
    elif isinstance(document, list) and not _is_chat(document):
        items = document
    check_shape(len(items))
    for position, item in enumerate(items):
        if not (isinstance(item, dict | str) or _is_chat(item)):
            place = line_at(text, list(values)[position]) if len(values) > 1 else f"item {position + 1}"
            raise Fault(
                f"{place}: {one_line(repr(item), 60)} is not a row. "
                'Write an object such as {"prompt": "2 + 2?", "answer": "4"}.'
            )
    return [item if isinstance(item, dict) else {"prompt": item} for item in items]


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    if len(value) < len(pairs):
        check_unique((key for key, _ in pairs), "two keys of an object")
    return value


_DECODER = json.JSONDecoder(object_pairs_hook=_object)


def _values(text: str) -> dict[int, Any]:
    values: dict[int, Any] = {}
    end = 0
    while found := _VALUE_START.search(text, end):
        start = found.start()
        try:
            values[start], end = _DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise _syntax_fault(text, start, error) from None
        except RecursionError:
            raise Fault(f"{line_at(text, start)}: {TOO_DEEP}") from None
        except ValueError:
            raise Fault(f"{line_at(text, start)}: a number has too many digits to read. Put it in quotes.") from None
        except Fault as fault:
            raise Fault(f"{_line_of_repeat(text, start)}: {fault}") from None
        check_shape(len(values))
    return values


def _line_of_repeat(text: str, start: int) -> str:
    """The decoder gives no position for a repeated key, so find the shortest stretch of text that has it."""

    def has_repeat(end: int) -> bool:
        try:
            _DECODER.raw_decode(text[start:end])
        except (Fault, ValueError) as error:
            return isinstance(error, Fault)
        return False

    return line_at(text, bisect.bisect(range(len(text)), False, start, key=has_repeat) - 1)


def _syntax_fault(text: str, start: int, error: json.JSONDecodeError) -> Fault:
    position = error.pos
    # A line that was cut short fails only where the next one starts.
    if text.startswith('{"', start) and text[position - 1 : position + 1] in ("\n{", "\n"):
        position = max(start, len(text[:position].rstrip()) - 1)
    line_start = text.rfind("\n", 0, position) + 1
    near = one_line(text[max(line_start, position - 30) : position + 30].partition("\n")[0])
    return Fault(
        f"{line_at(text, position)}: it is not valid JSON near `{near}` ({error.msg}). JSON has straight double "
        "quotes, and no comment, spare comma or line break in a text; from Python, write it with json.dumps. "
        'If the file is a table, pass format="csv".'
    )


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
        return arrays[choose("split", list(arrays), split)]
    if document.keys() - {"index"} == {"columns", "data"}:
        return _from_split_orient(document["columns"], document["data"])
    if document and all(isinstance(value, list) and not _is_chat(value) for value in document.values()):
        return _from_columns(document)
    if document and all(isinstance(value, dict) for value in document.values()):
        return _from_objects(document)
    if _names_a_prompt(document) or not any(isinstance(value, list | dict) for value in document.values()):
        return [document] if document else []
    raise Fault(f"no array of rows is among its keys, {one_line(', '.join(document), 200)}. Save the rows as one.")


def frame_rows(value: Any) -> list[Any]:
    """The rows of an object that pandas' `to_json` wrote. Any other value is one row."""
    if not isinstance(value, dict) or not value:
        return [value]
    if value.keys() == {"schema", "data"} and _is_objects(value["data"]):
        return list(value["data"])
    if value.keys() - {"index"} == {"columns", "data"}:
        return _from_split_orient(value["columns"], value["data"])
    is_table = all(isinstance(part, dict) and "role" not in part for part in value.values())
    return _from_objects(value) if is_table else [value]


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
    is_table = isinstance(names, list) and isinstance(data, list)
    if not (is_table and all(isinstance(values, list) and len(values) == len(names) for values in data)):
        raise Fault('"columns" must be a list of names, and "data" a list of lists with a value for each.')
    check_unique(map(str, names), "two columns")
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
