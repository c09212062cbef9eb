"""CSV and TSV, and the rules by which any table's lines become a header and rows."""

import contextlib
import csv
import math
import re
import threading
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from vfnb.support.text import count, one_line
from vfnb.tasks.readers.common import Fault, Options, check_shape, is_too_deep, too_deep
from vfnb.tasks.rows import PROMPT_COLUMNS, field_name, looks_like_chat, parse_chat, spelling

SAMPLE_LINES = 50
_LONGEST_NAME = 80

_TOTAL = re.compile(r"(grand )?(totals?|sum):?", re.IGNORECASE)
_NUMBER = re.compile(r"-?\d+(\.\d+)?")

_OR_HEADER_ROW = "If the header is elsewhere, pass header_row=."

_DELIMITERS = ",;\t|"
_DECLARATION = re.compile(r'"?sep=([^\n])"?[,;\t]*(?=\n)', re.IGNORECASE)
_TEXT_LINE = re.compile(r"[^\n]*\n|[^\n]+")
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')
_FIELD_LIMIT_LOCK = threading.Lock()


class Line(NamedTuple):
    """A record that is not blank. `number` is where an editor shows its start."""

    number: int
    cells: list[str]

    @property
    def extent(self) -> int:
        """How many cells it has, without the empty ones at its end."""
        return next((end for end in range(len(self.cells), 0, -1) if self.cells[end - 1].strip()), 0)

    @property
    def names_a_prompt(self) -> bool:
        return self.names_any(PROMPT_COLUMNS)

    def names_any(self, names: Collection[str]) -> bool:
        return any(len(cell) <= _LONGEST_NAME and field_name(cell) in names for cell in self.cells)

    @property
    def filled(self) -> list[str]:
        return [cell.strip() for cell in self.cells if cell.strip()]

    def is_apart_from(self, previous: "Line") -> bool:
        return self.number > previous.number + 1 + sum(cell.count("\n") for cell in previous.cells)


def find_header(lines: Sequence[Line], header_row: int | None, wanted: frozenset[str] = frozenset()) -> int:
    """The header's position among the lines. In doubt it is the first, since a wrong title would lose a row.

    `wanted` are the field names of the columns that the user asked for.
    """
    if header_row is not None:
        position = next((position for position, line in enumerate(lines) if line.number == header_row), None)
        if position is None:
            raise Fault(f"header_row={header_row} is blank or past the end. Lines count from 1, as in an editor.")
        return position
    if not lines:
        raise Fault("it has no header and no rows.")
    sample = lines[:SAMPLE_LINES]
    named = _named_header(sample)
    guess = _shaped_header(sample) if named is None else named
    # `Text:,Label` and `Exported:,today` have one shape, so only the names that were asked for tell them apart.
    after_titles = next((position for position, line in enumerate(sample) if not _may_be_title(line)), guess)
    for position in (guess, *range(after_titles + 1)):
        if sample[position].names_any(wanted) and sample[position].extent > 1:
            return position
    return guess


def _named_header(lines: Sequence[Line]) -> int | None:
    """The first line that names a prompt column, if what is above it can be a title."""
    named = [position for position, line in enumerate(lines) if line.names_a_prompt]
    if not named:
        return None
    # A title may itself be "Question".
    position = next((position for position in named if lines[position].extent > 1), named[0])
    if position > named[0] and not _has_name(lines[position], "answer"):
        position = named[0]
    header, above = lines[position], lines[:position]
    if all(_may_be_title(line) or line.extent < header.extent for line in above) and header.extent > 1:
        return position
    is_set_apart = position > 0 and header.is_apart_from(above[-1])
    is_plain = header.extent == 1 or _has_name(header, "answer")
    return position if (is_set_apart and is_plain) or all(map(_is_comment, above)) else None


def _shaped_header(lines: Sequence[Line]) -> int:
    """The first line that is as wide as the table, if only titles, or narrower lines and a gap, are above it."""
    widest = max(line.extent for line in lines)
    for position, line in enumerate(lines[:-1]):
        above = lines[:position]
        if _is_title(line, widest) or not _is_all_names(line):
            continue
        if all(_is_title(title, widest) for title in above) and line.extent == widest:
            return position
        if above and line.is_apart_from(above[-1]) and all(title.extent < line.extent for title in above):
            return position
    first = next((position for position, line in enumerate(lines) if not _is_title(line, widest)), 0)
    return first if _is_all_names(lines[first]) and first < len(lines) - 1 else 0


def _may_be_title(line: Line) -> bool:
    return line.extent == 1 or _is_comment(line) or (line.cells[0].endswith(":") and not line.filled[-1].endswith(":"))


def _is_title(line: Line, table_width: int) -> bool:
    """A line such as `Exported:,today` that is as wide as the table may just as well be its header."""
    return _may_be_title(line) and (line.extent == 1 or _is_comment(line) or line.extent < table_width)


def _is_comment(line: Line) -> bool:
    return line.cells[0].startswith("# ") and not line.names_a_prompt


def _has_name(line: Line, name: str) -> bool:
    return any(name in field_name(cell) for cell in line.cells)


def _is_all_names(line: Line) -> bool:
    """A line of data tends to hold a number or a long text."""
    return all(len(cell) <= _LONGEST_NAME and not cell.isdigit() for cell in line.filled)


def check_stray_lines(header: Line, body: Sequence[Line], unit: str) -> None:
    names = header.filled
    for line in body:
        if names[0] in line.cells[0] and len(names) > 1 and [cell.lstrip("\ufeff") for cell in line.filled] == names:
            raise Fault("the header appears again, as when files are joined. Delete it.", f"{unit} {line.number}")
    if len(body) > 2 and _is_units(header, body[0], body[1:]):
        raise Fault("it has no prompt, and looks like units or a second header. Delete it.", f"{unit} {body[0].number}")
    if len(body) > 2 and _is_total(body[-1], body[:-1]):
        raise Fault("it is the total of the rows above, not a task. Delete it.", f"{unit} {body[-1].number}")


def _is_units(header: Line, first: Line, rest: Sequence[Line]) -> bool:
    prompts = [position for position, name in enumerate(header.cells) if field_name(name) in PROMPT_COLUMNS]
    if not prompts or any(_cell(first, position) for position in prompts):
        return False
    worded = (
        position for position in range(first.extent) if _cell(first, position) and not _numbers([first], position)
    )
    return any(_numbers(rest, position) for position in worded)


def _is_total(last: Line, rest: Sequence[Line]) -> bool:
    if not _TOTAL.fullmatch(last.filled[0]):
        return False
    columns = ((_numbers([last], position), _numbers(rest, position)) for position in range(last.extent))
    return any(total and any(parts) and math.isclose(total[0], sum(parts), rel_tol=1e-6) for total, parts in columns)


def _cell(line: Line, position: int) -> str:
    return line.cells[position].strip() if position < len(line.cells) else ""


def _numbers(lines: Sequence[Line], position: int) -> list[float]:
    """A column's values, if all are numbers."""
    cells = [cell for line in lines if (cell := _cell(line, position))]
    return [float(cell) for cell in cells] if all(map(_NUMBER.fullmatch, cells)) else []


def table_rows(header: Line, body: Sequence[Line], unit: str) -> list[dict[str, Any]]:
    """`unit` is what the user's editor calls a line."""
    columns = _columns(header, body, unit)
    unnamed = [position for position in range(header.extent) if position not in columns and position > 0]
    check_stray_lines(header, body, unit)
    width = header.extent
    rows = []
    for line in body:
        cells = line.cells + [""] * (width - len(line.cells))
        if unnamed or len(cells) > width:
            _check_named(line, [*unnamed, *range(width, len(cells))], header, unit)
        rows.append({name: cells[position] for position, name in columns.items()})
    for name in columns.values():
        if _is_chat_column(name, rows):
            for line, row in zip(body, rows, strict=True):
                row[name] = _chat(row[name], name, f"{unit} {line.number}")
    return rows


def _columns(header: Line, body: Sequence[Line], unit: str) -> dict[int, str]:
    columns = {position: cell.strip() for position, cell in enumerate(header.cells) if cell.strip()}
    if 0 not in columns and _has_labels(body):
        columns = {0: "index"} | columns
    seen: dict[str, str] = {}
    for name in columns.values():
        key = spelling(name)
        if key in seen:
            raise Fault(
                f"two columns have the same name, {one_line(seen[key])!r} and {one_line(name)!r}. "
                f"Rename one. {_OR_HEADER_ROW}",
                f"{unit} {header.number}",
            )
        seen[key] = name
    return columns


def _has_labels(body: Sequence[Line]) -> bool:
    """Whether an unnamed first column holds more than the row numbers that pandas and R write."""
    labels = [line.cells[0].strip() for line in body]
    return any(labels) and all(labels != [str(start + n) for n in range(len(labels))] for start in (0, 1))


def _check_named(line: Line, unnamed: Sequence[int], header: Line, unit: str) -> None:
    for position in unnamed:
        if position < len(line.cells) and line.cells[position].strip():
            raise Fault(
                f"{one_line(line.cells[position], 40)!r} is in column {position + 1}, which has no name in the header "
                f"on {unit} {header.number}. Name the column or delete the value. {_OR_HEADER_ROW}",
                f"{unit} {line.number}",
            )


def _is_chat_column(name: str, rows: Sequence[dict[str, Any]]) -> bool:
    if field_name(name) == "messages":
        return any(looks_like_chat(row[name]) for row in rows)
    return field_name(name) in PROMPT_COLUMNS and all(looks_like_chat(row[name]) for row in rows)


def _chat(text: str, column: str, place: str) -> Any:
    try:
        chat = parse_chat(text) if looks_like_chat(text) else text
    except ValueError as error:
        raise Fault(f"the {column!r} cell {error}", place) from None
    if is_too_deep(chat):
        raise too_deep(place)
    return chat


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
