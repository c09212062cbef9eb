"""Rows read one at a time, each with its place, from sources that may not fit in memory. Values are JSON's types."""

import contextlib
import gzip
import io
import json
import re
import sys
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from pydantic_core import from_json

from vfnb.support.images import image_url, is_image
from vfnb.support.importing import require
from vfnb.support.jsonable import jsonable
from vfnb.support.text import one_line
from vfnb.tasks.readers.common import TOO_DEEP, Fault, check_readable, check_unique, suffix_format
from vfnb.tasks.readers.json_files import frame_rows
from vfnb.tasks.rows import readable_rows

Placed = tuple[str, Any]
"""A row's place, such as `line 3`, and the row."""

_CHUNK = 2**20
_BATCH_ROWS = 256
_FRAME_ROWS = 4096
# Longer than any number or word of JSON's, so an error further than this from the end is not from a cut.
_MARGIN = 64
_NOT_SPACE = re.compile(r"[^\s\ufeff]")
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_NOT_JSON_TYPES = re.compile(r"binary|time|date|duration|interval|decimal|extension|map<")
_DECODER = json.JSONDecoder()


@contextlib.contextmanager
def opened(path: Path) -> Iterator[BinaryIO]:
    """The file's content, unpacked if it is gzip."""
    if not path.is_file():
        raise Fault("it is not a regular file. Save the data to one first.")
    try:
        with path.open("rb", buffering=_CHUNK) as file:
            is_packed = file.peek(2).startswith(b"\x1f\x8b")  # type: ignore[attr-defined]
            yield io.BufferedReader(gzip.GzipFile(fileobj=file), _CHUNK) if is_packed else file
    except (OSError, EOFError, zlib.error) as error:
        raise Fault(f"it is unreadable, damaged or cut short ({error}). Copy or download it again.") from None


def head_of(path: Path) -> bytes:
    with opened(path) as file:
        return file.read(4096)


def file_rows(path: Path) -> Iterator[Placed]:
    """The rows of a JSON, JSON Lines or Parquet file."""
    head = head_of(path)
    if not re.match(rb"PAR1|(\xef\xbb\xbf)?\s*[\[{]", head):
        check_readable(head)
        raise Fault("it is not Parquet, nor JSON or JSON Lines in UTF-8. Read it with pandas, and pass the DataFrame.")
    with opened(path) as file:
        if head.startswith(b"PAR1"):
            yield from _parquet_rows(file)
        elif suffix_format(path) == "jsonl":
            yield from _line_rows(file)
        else:
            yield from JsonStream(file).rows()


def object_rows(rows: Any) -> Iterator[Placed]:
    """The rows of a DataFrame, a `datasets` data set or any iterable."""
    batches: Iterable[Any] = [rows]
    if "pandas" in sys.modules and isinstance(rows, sys.modules["pandas"].DataFrame):
        batches = (rows.iloc[start : start + _FRAME_ROWS] for start in range(0, len(rows), _FRAME_ROWS))
    for position, row in enumerate(row for batch in batches for row in readable_rows(batch)):
        yield _plain_row(f"row {position}", row)


def _plain_row(place: str, row: Any) -> Placed:
    try:
        return place, _plain(row)
    except RecursionError:
        raise Fault(f"{place}: {TOO_DEEP}") from None
    except (OSError, ValueError) as error:
        raise Fault(f"{place}: an image cannot be read ({error}). Mend it or leave the row out.") from None


def _plain(value: Any) -> Any:
    """As `jsonable`, except that an image becomes its `data:` URL and an infinity stays one."""
    kind = type(value)
    if kind is float or kind is int or (kind is str and value.isascii()):
        return value
    if kind is list or kind is tuple:
        return [_plain(item) for item in value]
    if is_image(value):
        return image_url(value)
    return {str(_plain(key)): _plain(item) for key, item in value.items()} if kind is dict else jsonable(value)


def _line_rows(file: BinaryIO) -> Iterator[Placed]:
    for number, line in enumerate(file, 1):
        try:
            row = from_json(line, cache_strings="keys")
        except ValueError:
            # A blank line, a byte-order mark or a lone surrogate; or else an error, which this words better.
            stream = JsonStream(io.BytesIO(line.rstrip()), number)
            while stream.peek():
                yield f"line {number}", stream.value()
        else:
            yield f"line {number}", row


class JsonStream:
    """JSON text that is parsed a value at a time. Unlike ijson, it reads the NaN that Python and Inspect write."""

    def __init__(self, file: BinaryIO, line: int = 1) -> None:
        self._file = io.TextIOWrapper(file, "utf-8", "surrogateescape", newline="")
        self._text, self._position, self._line = "", 0, line

    def rows(self) -> Iterator[Placed]:
        """The items of an array, the rows of a frame that pandas saved, or else values that follow each other."""
        number = 0
        while first := self.peek():
            # Several arrays may be joined files, and one whose items are messages is itself a row.
            items = self.items() if first == "[" else iter(frame_rows(self.value()))
            for item in items:
                number += 1
                is_message = first == "[" and type(item) is dict and "role" in item and "content" in item
                yield f"item {number}", [item, *items] if is_message else item

    def items(self) -> Iterator[Any]:
        """The items of the array that comes next."""
        self._take("[")
        mark = self._take("]") if self.peek() == "]" else ","
        while mark == ",":
            yield self.value()
            mark = self._take(",]")

    def keys(self) -> Iterator[str]:
        """The keys of the object that comes next. The caller reads each one's value."""
        mark = self._take("{")
        while mark != "}":
            key = self.value()
            self._take(":")
            yield key
            mark = self._take(",}")

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._position)
            except json.JSONDecodeError as error:
                may_be_cut = error.pos > len(self._text) - _MARGIN or error.msg.startswith("Unterminated")
                if not (may_be_cut and self._read_more()):
                    raise self._fault(error.pos, error.msg) from None
            except (RecursionError, ValueError):
                raise self._fault(self._position, "a value is too deeply nested, or a number too long") from None
            else:
                if end < len(self._text) - _MARGIN or not self._read_more():
                    break
        start, self._position = self._position, end
        return _plain(value) if _SURROGATE.search(self._text, start, end) else value

    def peek(self) -> str:
        """The next character that is not white space; empty at the end."""
        while not (found := _NOT_SPACE.search(self._text, self._position)):
            if not self._read_more():
                return ""
        self._position = found.start()
        return found[0]

    def _take(self, marks: str) -> str:
        mark = self.peek()
        if not mark or mark not in marks:
            raise self._fault(self._position, f"Expecting {' or '.join(map(repr, marks))}")
        self._position += 1
        return mark

    def _read_more(self) -> bool:
        # Doubling, so that a long value is not parsed again for each chunk.
        more = self._file.read(max(_CHUNK, len(self._text) - self._position))
        if more:
            self._line += self._text.count("\n", 0, self._position)
            self._text, self._position = self._text[self._position :] + more, 0
            try:
                self._text.encode()
            except UnicodeEncodeError as error:
                raise Fault(f"{self._place(error.start)}: it is not UTF-8 text. Save the file as UTF-8.") from None
        return bool(more)

    def _place(self, position: int) -> str:
        return "line " + str(self._line + self._text.count("\n", 0, position))

    def _fault(self, position: int, cause: str) -> Fault:
        near = one_line(self._text[max(0, position - 30) : position + 30])
        return Fault(
            f"{self._place(position)}: it is not valid JSON near `{near}` ({cause}). "
            "Mend it there, or copy the file again if it was cut short."
        )


def _parquet_rows(file: BinaryIO) -> Iterator[Placed]:
    arrow = require("pyarrow", extra="data", purpose="Reading Parquet")
    parquet = require("pyarrow.parquet", extra="data", purpose="Reading Parquet")
    position = 0
    try:
        # Without these a whole row group, which may be the whole file, is read at once.
        table = parquet.ParquetFile(file, buffer_size=_CHUNK, pre_buffer=False)
        check_unique(table.schema_arrow.names, "two columns")
        types = {field.name: field.type for field in table.schema_arrow}
        if "int" in str(types.get("__index_level_0__")):
            del types["__index_level_0__"]
        with_json = {name: kind for name, kind in types.items() if "arrow.json" in str(kind)}
        is_plain = not any(_NOT_JSON_TYPES.search(str(kind)) for kind in types.values())
        for batch in table.iter_batches(_BATCH_ROWS, use_threads=False):
            for row in batch.select(list(types)).to_pylist(maps_as_pydicts=None if is_plain else "strict"):
                for name, kind in with_json.items():
                    row[name] = _with_json_parsed(row[name], kind)
                yield (f"row {position}", row) if is_plain else _plain_row(f"row {position}", row)
                position += 1
    except (arrow.ArrowException, ValueError, KeyError, OverflowError) as error:
        cause = one_line(str(error), 200)
        raise Fault(f"row {position}: the Parquet data is damaged or cut short ({cause}). Save it again.") from None


def _with_json_parsed(value: Any, kind: Any, name: str = "") -> Any:
    """`datasets` saves as JSON text whichever part of a column has values of mixed types."""
    if type(value) is str and getattr(kind, "extension_name", None) == "arrow.json":
        parsed = json.loads(value)
        # It leaves text that is valid JSON as it is, and the reply "4" is no number.
        is_parts = type(parsed) is list and parsed and all(type(part) is dict and "type" in part for part in parsed)
        return value if name == "content" and not (is_parts or type(parsed) is str) else parsed
    if type(value) is list and hasattr(kind, "value_type"):
        return [_with_json_parsed(item, kind.value_type) for item in value]
    if type(value) is dict and hasattr(kind, "fields"):
        return {field.name: _with_json_parsed(value[field.name], field.type, field.name) for field in kind.fields}
    return value
