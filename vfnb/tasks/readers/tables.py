"""Tables, as CSV, TSV or xlsx. Each format is read into lines of text, which the same rules make a header and rows."""

import contextlib
import csv
import datetime
import io
import itertools
import math
import re
import threading
import zipfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

from vfnb.records.errors import describe
from vfnb.support.importing import require
from vfnb.support.text import count, did_you_mean, one_line
from vfnb.tasks.readers.common import Fault, Options, check_shape, check_size, is_too_deep, too_deep
from vfnb.tasks.rows import PROMPT_COLUMNS, field_name, looks_like_chat, parse_chat, spelling

_SAMPLE_LINES = 50
_LONGEST_NAME = 80

_TOTAL = re.compile(r"(grand )?(totals?|sum):?", re.IGNORECASE)
_NUMBER = re.compile(r"-?\d+(\.\d+)?")

_OR_HEADER_ROW = "If the header is elsewhere, pass header_row=."

_DELIMITERS = ",;\t|"
_DECLARATION = re.compile(r'"?sep=([^\n])"?[,;\t]*(?=\n)', re.IGNORECASE)
_TEXT_LINE = re.compile(r"[^\n]*\n|[^\n]+")
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')
_FIELD_LIMIT_LOCK = threading.Lock()

_SIMPLE_FORMAT = re.compile(r"(?P<grouped>#,##)?(?P<digits>0+)(?:\.(?P<decimals>0+))?(?P<percent>%?)")
# How a workbook stores control characters.
_ESCAPE = re.compile(r"_x(00[01][0-9A-Fa-f])_")
_FORMAT_LITERALS = re.compile(r'"[^"]*"|\[[^\]]*\]|\\.')

_LAST_ROW = 2**20
# The gaps between far-apart cells take no room in the file, but do once it is read.
_BYTES_PER_CELL = 16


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

    @property
    def mentions_an_answer(self) -> bool:
        return any("answer" in field_name(cell) for cell in self.cells)

    def names_any(self, names: Collection[str]) -> bool:
        return any(len(cell) <= _LONGEST_NAME and field_name(cell) in names for cell in self.cells)

    @property
    def filled(self) -> list[str]:
        return [cell.strip() for cell in self.cells if cell.strip()]

    def is_apart_from(self, previous: "Line") -> bool:
        return self.number > previous.number + 1 + sum(cell.count("\n") for cell in previous.cells)


def _find_header(lines: Sequence[Line], header_row: int | None, wanted: frozenset[str] = frozenset()) -> int:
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
    sample = lines[:_SAMPLE_LINES]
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
    if position > named[0] and not lines[position].mentions_an_answer:
        position = named[0]
    header, above = lines[position], lines[:position]
    if all(_may_be_title(line) or line.extent < header.extent for line in above) and header.extent > 1:
        return position
    is_set_apart = position > 0 and header.is_apart_from(above[-1])
    is_plain = header.extent == 1 or header.mentions_an_answer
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


def _is_all_names(line: Line) -> bool:
    """A line of data tends to hold a number or a long text."""
    return all(len(cell) <= _LONGEST_NAME and not cell.isdigit() for cell in line.filled)


def _check_stray_lines(header: Line, body: Sequence[Line], unit: str) -> None:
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
    cells = list(filter(None, (_cell(line, position) for line in lines)))
    return [float(cell) for cell in cells] if all(map(_NUMBER.fullmatch, cells)) else []


def _table_rows(header: Line, body: Sequence[Line], unit: str) -> list[dict[str, Any]]:
    """`unit` is what the user's editor calls a line."""
    columns = _columns(header, body, unit)
    unnamed = [position for position in range(header.extent) if position not in columns and position > 0]
    _check_stray_lines(header, body, unit)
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
    """The way in which a text file separates and quotes its cells."""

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
        # On a tie, the earlier delimiter.
        _, dialect = max((_rate(text, delimiter, options) for delimiter in delimiters), key=lambda rated: rated[0])
        lines = _parse(text, dialect, options.header_row)
    position = _find_header(lines, options.header_row, options.wanted)
    header, body = lines[position], lines[position + 1 :]
    _check_widths(header, body, dialect.delimiter)
    return _table_rows(header, body, "line")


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
    skipped = len(list(itertools.islice(source, (header_row or 1) - 1)))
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


def _rate(text: str, delimiter: str, options: Options) -> tuple[tuple[float, ...], _Dialect]:
    """How much the first lines look like a table with this delimiter."""
    dialect, header_row = _Dialect(delimiter), options.header_row
    lines = _sample(text, dialect, header_row)
    position = _find_header(lines, header_row, options.wanted)
    header = lines[position]
    # `question, answer` shows that the space after a delimiter is layout, not part of the value.
    if header.extent > 1 and all(cell.startswith(" ") for cell in header.cells[1 : header.extent]):
        dialect = _Dialect(delimiter, spaced=True)
        lines = _sample(text, dialect, header_row)
        position = _find_header(lines, header_row, options.wanted)
    header, body = lines[position], lines[position + 1 :]
    fit = sum(line.extent <= header.extent <= len(line.cells) for line in body) / len(body) if body else 0
    is_table = header.extent > 1 and (position == 0 or fit > 0.5 or header.names_a_prompt)
    return (header.names_a_prompt and fit > 0.5, is_table, fit, -position, len(header.cells)), dialect


def _sample(text: str, dialect: _Dialect, header_row: int | None) -> list[Line]:
    lines = _lines(text, dialect, header_row, strict=False)
    return list(itertools.islice(lines, _SAMPLE_LINES)) or [Line(header_row or 1, [""])]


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


def workbook_rows(data: bytes, options: Options) -> list[dict[str, Any]]:
    openpyxl = require("openpyxl", extra="data", purpose="Reading xlsx")
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            check_size(sum(member.file_size for member in archive.infolist()), options.max_bytes)
            # The program that wrote it may have left the formulas for Excel to work out.
            never_calculated = bool(re.search(rb'fullCalcOnLoad="(1|true)"', archive.read("xl/workbook.xml")))
        # openpyxl gives either formulas or their saved results, so it takes two readings to see a missing result.
        values, formulas = (
            openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=data_only, keep_links=False)
            for data_only in (True, False)
        )
        with contextlib.closing(values), contextlib.closing(formulas):
            sheet = _choose_sheet(values.worksheets, options)
            cells = dict(_cell_rows(sheet, options.max_bytes))
            uncalculated = list(_uncalculated(formulas[sheet.title], cells, never_calculated, options.max_bytes))
            lines = list(_sheet_lines(cells.items()))
    except Fault:
        raise
    except Exception as error:
        # openpyxl passes on whatever its zip and XML parsers raise.
        raise Fault(f"the workbook is damaged ({one_line(describe(error), 200)}). Save it again.") from error
    try:
        return _sheet_rows(lines, cells, uncalculated, options)
    except Fault as fault:
        raise Fault(str(fault), f"sheet {sheet.title!r}, {fault.place}".removesuffix(", ")) from None


def _cell_rows(sheet: Any, max_bytes: int) -> Iterator[tuple[int, Any]]:
    # Some programs record a wrong size, beyond which openpyxl would read nothing.
    sheet.reset_dimensions()
    size = 0
    for number, row in enumerate(sheet.iter_rows(), start=1):
        size += len(row) * _BYTES_PER_CELL
        check_size(size, max_bytes)
        if number > _LAST_ROW:
            raise Fault(f"it has more than the {_LAST_ROW:,} rows that a sheet can hold. Save it again.")
        if row:
            yield number, row


def _sheet_lines(rows: Iterable[tuple[int, Any]]) -> Iterator[Line]:
    lines = (Line(number, [_cell_text(cell) for cell in row]) for number, row in rows)
    return (line for line in lines if line.extent)


def _choose_sheet(sheets: list[Any], options: Options) -> Any:
    names = [sheet.title for sheet in sheets]
    if options.sheet is not None:
        if options.sheet not in names:
            hint = did_you_mean(options.sheet, names)
            raise Fault(f"it has no sheet {options.sheet!r}.{hint} Its sheets are: {', '.join(names)}.")
        return sheets[names.index(options.sheet)]
    visible = [sheet for sheet in sheets if sheet.sheet_state == "visible"]
    tops = {s: list(itertools.islice(_sheet_lines(_cell_rows(s, options.max_bytes)), _SAMPLE_LINES)) for s in visible}
    used = [sheet for sheet in visible if tops[sheet]]
    tables = [sheet for sheet in used if len(tops[sheet]) > 1 and max(line.extent for line in tops[sheet]) > 1]
    prompted = [sheet for sheet in used if tops[sheet][_find_header(tops[sheet], None)].names_a_prompt]
    candidates = prompted or tables or used or sheets[:1]
    if len(candidates) > 1:
        raise Fault(f"several sheets could hold the tasks: {', '.join(s.title for s in used)}. Name one with sheet=.")
    return candidates[0]


def _uncalculated(sheet: Any, cells: dict[int, Any], never_calculated: bool, max_bytes: int) -> Iterator[Any]:
    for number, row in _cell_rows(sheet, max_bytes):
        for formula, result in zip(row, cells[number], strict=True):
            # An empty text is a result. Some libraries save 0 in place of one.
            is_missing = result.value is None and result.data_type != "str"
            if formula.data_type == "f" and (is_missing or (never_calculated and result.value == 0)):
                yield formula


def _sheet_rows(
    lines: list[Line], cells: dict[int, Any], uncalculated: list[Any], options: Options
) -> list[dict[str, Any]]:
    position = _find_header(lines, options.header_row, options.wanted)
    header, body = lines[position], lines[position + 1 :]
    for cell in uncalculated:
        if cell.row >= header.number:
            fix = "Open the workbook in a spreadsheet and save it, or format the cell as Text."
            raise Fault(f"the formula has no saved result. {fix}", f"cell {cell.coordinate}")
    for column in itertools.zip_longest(*(cells[line.number][: header.extent] for line in body)):
        _check_column([cell for cell in column if cell is not None and cell.value is not None], options.dates)
    return _table_rows(header, body, "row")


def _check_column(cells: list[Any], dates: bool) -> None:
    holds_only_dates = all(map(_is_date, cells))
    for cell in cells:
        if cell.data_type == "e":
            fix = "Correct it, or format the cell as Text and type it again."
            raise Fault(f"it holds the error {cell.value}. {fix}", f"cell {cell.coordinate}")
        if _is_date(cell) and not dates and not (holds_only_dates and _is_whole_date(cell)):
            raise Fault(
                f"it holds the date or time {_cell_text(cell)}, which is what Excel makes of text such as 1/2 or 3:4. "
                "Format the column as Text and type it again or, if it is meant, pass dates=True.",
                f"cell {cell.coordinate}",
            )


def _cell_text(cell: Any) -> str:
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, str):
        return re.sub(r"\r\n?", "\n", _ESCAPE.sub(lambda match: chr(int(match[1], 16)), value))
    if isinstance(value, bool):
        return "TRUE" if value else "FALSE"
    if isinstance(value, int | float):
        return _number_text(value, cell.number_format or "")
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    return str(value)


def _is_date(cell: Any) -> bool:
    return isinstance(cell.value, datetime.date | datetime.time | datetime.timedelta)


def _is_whole_date(cell: Any) -> bool:
    """Excel shows `1/2` as 2-Jan and `3:4` as 3:04, whereas a date that was meant shows its day and year."""
    shown = _FORMAT_LITERALS.sub("", cell.number_format or "").lower()
    return isinstance(cell.value, datetime.date) and "d" in shown and "y" in shown


def _number_text(value: float, number_format: str) -> str:
    """With the zeros and percent sign that the sheet shows, but never rounded: that would change an answer."""
    # Excel keeps 15 digits; the rest is binary noise.
    number = Decimal(value if isinstance(value, int) else f"{value:.15g}")
    shown = _SIMPLE_FORMAT.fullmatch(number_format)
    if shown is None:
        return f"{number:f}" if -20 < number.adjusted() < 21 else str(number)
    whole, _, decimals = f"{abs(number).scaleb(2 if shown['percent'] else 0):f}".partition(".")
    whole = f"{int(whole):,}" if shown["grouped"] else whole.zfill(len(shown["digits"]))
    decimals = decimals.ljust(len(shown["decimals"] or ""), "0")
    return f"{'-' if number < 0 else ''}{whole}{'.' if decimals else ''}{decimals}{shown['percent']}"
