"""CSV and TSV."""

import contextlib
import csv
import re
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

from vfnb.support.text import count
from vfnb.tasks.readers.faults import Fault, check_shape
from vfnb.tasks.readers.header import SAMPLE_LINES, Line, find_header
from vfnb.tasks.readers.options import Options
from vfnb.tasks.readers.table import table_rows

_DELIMITERS = ",;\t|"
_DECLARATION = re.compile(r'"?sep=([^\n])"?[,;\t]*(?=\n)', re.IGNORECASE)
_TEXT_LINE = re.compile(r"[^\n]*\n|[^\n]+")
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')
_FIELD_LIMIT_LOCK = threading.Lock()


class _Dialect(NamedTuple):
    delimiter: str
    spaced: bool = False
    quoted: bool = True


def delimited_rows(text: str, usual_delimiter: str, options: Options) -> list[dict[str, Any]]:
    if _JSON_START.match(text) and not options.format:
        raise Fault('it holds JSON, not a table. Rename it, or pass format="json".')
    delimiters = options.delimiter or usual_delimiter + _DELIMITERS.replace(usual_delimiter, "")
    if declared := _DECLARATION.match(text):
        text, delimiters = text[declared.end() :], options.delimiter or declared[1]
    with _cells_of_any_size():
        dialect = _detect(text, delimiters, options)
        lines = _parse(text, dialect, options.header_row)
    position = find_header(lines, options.header_row, options.wanted)
    header, body = lines[position], lines[position + 1 :]
    _check_widths(header, body, dialect.delimiter)
    return table_rows(header, body, "line")


@contextlib.contextmanager
def _cells_of_any_size() -> Iterator[None]:
    """The csv module's limit, 128 KiB, is less than a long prompt and belongs to the whole process."""
    with _FIELD_LIMIT_LOCK:
        previous = csv.field_size_limit(2**31 - 1)
        try:
            yield
        finally:
            csv.field_size_limit(previous)


def _lines(text: str, dialect: _Dialect, header_row: int | None, *, strict: bool) -> Iterator[Line]:
    source = (match[0] for match in _TEXT_LINE.finditer(text))
    # What is above a named header need not be valid CSV.
    skipped = sum(1 for _ in zip(range((header_row or 1) - 1), source, strict=False))
    quoting: Any = csv.QUOTE_MINIMAL if dialect.quoted else csv.QUOTE_NONE
    reader = csv.reader(
        source, delimiter=dialect.delimiter, skipinitialspace=dialect.spaced, quoting=quoting, strict=strict
    )
    number = skipped + 1
    try:
        for cells in reader:
            check_shape(0, len(cells) if strict else 0)
            if any(map(str.strip, cells)):
                yield Line(number, cells)
            number = skipped + reader.line_num + 1
    except csv.Error as error:
        fault = "is never closed" if "end of data" in str(error) else "is not closed at the end of its cell"
        raise Fault(
            f'a quote {fault}. Put the whole cell in quotes, and write each quote inside it as "".', f"line {number}"
        ) from None


def _detect(text: str, delimiters: str, options: Options) -> _Dialect:
    """The dialect under which the first lines look most like a table. On a tie, the earlier delimiter."""
    return max((_rate(text, delimiter, options) for delimiter in delimiters), key=lambda rated: rated[0])[1]


def _rate(text: str, delimiter: str, options: Options) -> tuple[tuple[float, ...], _Dialect]:
    dialect, header_row = _Dialect(delimiter), options.header_row
    lines = _sample(text, dialect, header_row)
    position = find_header(lines, header_row, options.wanted)
    header = lines[position]
    # `question, answer` shows that the space after a delimiter is layout, not part of the value.
    if header.extent > 1 and all(cell.startswith(" ") for cell in header.cells[1 : header.extent]):
        dialect = _Dialect(delimiter, spaced=True)
        lines = _sample(text, dialect, header_row)
        position = find_header(lines, header_row, options.wanted)
    header, body = lines[position], lines[position + 1 :]
    fit = sum(_fits(line, header.extent) for line in body) / len(body) if body else 0
    is_table = header.extent > 1 and (position == 0 or fit > 0.5 or header.names_a_prompt)
    return (header.names_a_prompt and fit > 0.5, is_table, fit, -position, len(header.cells)), dialect


def _sample(text: str, dialect: _Dialect, header_row: int | None) -> list[Line]:
    lines = _lines(text, dialect, header_row, strict=False)
    return [line for _, line in zip(range(SAMPLE_LINES), lines, strict=False)] or [Line(header_row or 1, [""])]


def _parse(text: str, dialect: _Dialect, header_row: int | None) -> list[Line]:
    lines: list[Line] = []
    try:
        for line in _lines(text, dialect, header_row, strict=True):
            lines.append(line)
            check_shape(len(lines) - 1)
    except Fault:
        if dialect.quoted and dialect.delimiter == "\t" and _quotes_are_text(text):
            return _parse(text, dialect._replace(quoted=False), header_row)
        raise
    return lines


def _quotes_are_text(text: str) -> bool:
    """Many programs write TSV with no quoting, so a cell may start with a quotation, as in `"Hi" in French?`."""
    cells = re.findall(r'(?<![^\t\n])"[^\t\n]*', text)
    return all(cell.count('"') % 2 == 0 and '""' not in cell for cell in cells)


def _fits(line: Line, width: int) -> bool:
    return len(line.cells) == width or line.extent <= width < len(line.cells)


def _check_widths(header: Line, body: list[Line], delimiter: str) -> None:
    width = header.extent
    # Where the last column may be empty, a spare empty cell can be the sign of a split value.
    may_end_empty = any(len(line.cells) == len(header.cells) and not line.cells[width - 1] for line in body)
    for line in body:
        size = len(line.cells)
        if size < width:
            fix = f"Add a {delimiter!r} for each empty cell, put a cell with a line break in quotes, or delete the line"
        elif size > len(header.cells) and (line.extent > width or may_end_empty):
            fix = f"Put a cell that holds {delimiter!r} in quotes"
        else:
            continue
        raise Fault(
            f"it has {count(size, 'cell')}, but the header on line {header.number} has {width}. {fix}. "
            "If the header or delimiter is another, pass header_row= or delimiter=.",
            f"line {line.number}",
        )
