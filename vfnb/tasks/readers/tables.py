"""Tables, as CSV, TSV or xlsx. Each format is read into lines of text, which the same rules make a header and rows."""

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

from vfnb.records.errors import ConfigError, describe
from vfnb.support.importing import require
from vfnb.support.text import count, one_line
from vfnb.tasks.readers.common import MAX_ROWS, Fault, Options, check_shape, check_size, check_unique, choose
from vfnb.tasks.rows import CHAT_START, PROMPT_COLUMNS, field_name, parse_chat, spelling

_SAMPLE_LINES = 50
_LONGEST_NAME = 80

_NUMBER = re.compile(r"-?\d+(\.\d+)?")

_FIELD_LIMIT_LOCK = threading.Lock()

_SIMPLE_FORMAT = re.compile(r"(?P<grouped>#,##)?(?P<digits>0+)(?:\.(?P<decimals>0+))?(?P<percent>%?)")
# How a workbook stores control characters.
_ESCAPE = re.compile(r"_x(00[01][0-9A-Fa-f])_")
_FORMAT_LITERALS = re.compile(r'"[^"]*"|\[[^\]]*\]|\\.')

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
        return any("answer" in cell.lower() for cell in self.cells)

    def names_any(self, names: Collection[str]) -> bool:
        return any(len(cell) <= _LONGEST_NAME and field_name(cell) in names for cell in self.cells)

    @property
    def filled(self) -> list[str]:
        return [cell.strip() for cell in self.cells if cell.strip()]

    def is_apart_from(self, previous: "Line") -> bool:
        return self.number > previous.number + 1 + sum(cell.count("\n") for cell in previous.cells)


def _split_at_header(lines: list[Line], header_row: int | None, wanted: frozenset[str]) -> tuple[Line, list[Line]]:
    """The header, and the lines below it. `wanted` are the field names of the columns that the user asked for."""
    lines = [line for line in lines if line.number >= header_row] if header_row else lines
    if header_row and not (lines and lines[0].number == header_row):
        raise Fault(f"header_row={header_row} is blank or past the end. Lines count from 1, as in an editor.")
    if not lines:
        raise Fault("it has no header and no rows.")
    header = lines[0] if header_row else _find_header(lines[:_SAMPLE_LINES], wanted)
    return header, lines[lines.index(header) + 1 :]


def _find_header(lines: list[Line], wanted: frozenset[str] = frozenset()) -> Line:
    """The header, by its names or else its shape. In doubt it is the first line, since a wrong title loses a row."""
    possible = [line for position, line in enumerate(lines) if _can_follow(line, lines[:position])]
    widest = max((line.extent for line in lines if not _is_comment(line)), default=0)
    # `Text:,Label` and `Exported:,today` have one shape, so only the names that were asked for tell them apart.
    asked_for = [line for line in possible if line.extent > 1 and line.names_any(wanted)]
    prompted = [line for line in possible if line.extent > 1 and line.names_a_prompt]
    surest_first = itertools.chain(
        (line for line in asked_for if not _is_title(line, widest)),
        asked_for,
        # A title may itself be "Question", and a row may be `What is the answer?,question`.
        (line for line in prompted[:1] if line.mentions_an_answer),
        (line for line in prompted if line.names_any({"answer"})),
        (line for line in possible if line.names_a_prompt),
        (line for position, line in enumerate(lines[:-1]) if _has_a_headers_shape(line, lines[:position], widest)),
    )
    return next(surest_first, lines[0])


def _can_follow(line: Line, above: list[Line]) -> bool:
    """Whether the lines above can be titles, if this one has a header's names."""
    if all(map(_is_comment, above)):
        return True
    if line.extent > 1 and all(_is_title(title) or title.extent < line.extent for title in above):
        return True
    is_set_apart = line.is_apart_from(above[-1]) and not any(title.names_a_prompt for title in above)
    return is_set_apart and (line.extent == 1 or line.mentions_an_answer)


def _has_a_headers_shape(line: Line, above: list[Line], table_width: int) -> bool:
    """Whether it is all names, and has only titles, or narrower lines and a gap, above it."""
    # A line of data tends to hold a number or a long text.
    if _is_title(line, table_width) or any(len(cell) > _LONGEST_NAME or cell.isdigit() for cell in line.filled):
        return False
    if all(_is_title(title, table_width) for title in above):
        return line.extent == table_width
    return line.is_apart_from(above[-1]) and all(title.extent < line.extent for title in above)


def _is_title(line: Line, table_width: float = math.inf) -> bool:
    """A line such as `Exported:,today` that is as wide as the table may just as well be its header."""
    has_label = line.cells[0].endswith(":") and not line.filled[-1].endswith(":")
    return line.extent == 1 or _is_comment(line) or (has_label and line.extent < table_width)


def _is_comment(line: Line) -> bool:
    return line.cells[0].startswith("# ") and not line.names_a_prompt


def _table_rows(header: Line, body: Sequence[Line], unit: str) -> list[dict[str, Any]]:
    """`unit` is what the user's editor calls a line."""
    check_shape(len(body), len(header.cells))
    columns = {position: cell.strip() for position, cell in enumerate(header.cells) if cell.strip()}
    if 0 not in columns and _has_labels(body):
        columns = {0: "index"} | columns
    check_unique(map(spelling, columns.values()), f"{unit} {header.number}: two columns of the header")
    names, width = header.filled, header.extent
    unnamed = [position for position in range(1, width) if position not in columns]
    rows = []
    for line in body:
        cells = line.cells + [""] * (width - len(line.cells))
        if names[0] in cells[0] and len(names) > 1 and [cell.lstrip("\ufeff") for cell in line.filled] == names:
            raise Fault(f"{unit} {line.number}: the header appears again, as when files are joined. Delete it.")
        for position in (*unnamed, *range(width, len(cells))):
            if cells[position].strip():
                raise Fault(
                    f"{unit} {line.number}: {one_line(cells[position], 40)!r} is in column {position + 1}, which has "
                    f"no name on {unit} {header.number}. Name the column, delete the value, or pass header_row=."
                )
        rows.append({name: cells[position] for position, name in columns.items()})
    if len(rows) > 2 and _starts_with_units(rows):
        raise Fault(f"{unit} {body[0].number}: it has no prompt, and looks like units or a second header. Delete it.")
    if len(rows) > 2 and re.fullmatch("(?i)(grand )?(totals?|sum):?", body[-1].filled[0]) and _ends_with_a_sum(rows):
        raise Fault(f"{unit} {body[-1].number}: it is the total of the rows above, not a task. Delete it.")
    for name in columns.values():
        _parse_chats(name, rows, body, unit)
    return rows


def _has_labels(body: Sequence[Line]) -> bool:
    """Whether an unnamed first column holds more than the row numbers that pandas and R write."""
    labels = [line.cells[0].strip() for line in body]
    return any(labels) and all(labels != [str(start + n) for n in range(len(labels))] for start in (0, 1))


def _starts_with_units(rows: list[dict[str, str]]) -> bool:
    """Whether the first row has no prompt, and has a word above a column of numbers."""
    prompts = [cell.strip() for name, cell in rows[0].items() if field_name(name) in PROMPT_COLUMNS]
    worded = (name for name, cell in rows[0].items() if cell.strip() and not _numbers(rows[:1], name))
    return bool(prompts) and not any(prompts) and any(_numbers(rows[1:], name) for name in worded)


def _ends_with_a_sum(rows: list[dict[str, str]]) -> bool:
    columns = ((_numbers(rows[-1:], name), _numbers(rows[:-1], name)) for name in rows[0])
    return any(total and any(parts) and math.isclose(total[0], sum(parts), rel_tol=1e-6) for total, parts in columns)


def _numbers(rows: list[dict[str, str]], name: str) -> list[float]:
    cells = [row[name].strip() for row in rows if row[name].strip()]
    return [float(cell) for cell in cells] if all(map(_NUMBER.fullmatch, cells)) else []


def _parse_chats(name: str, rows: list[dict[str, Any]], body: Sequence[Line], unit: str) -> None:
    """Turn a column's cells into messages, if it is called `messages`, or is a prompt column with nothing else."""
    holds_only_chats = field_name(name) in PROMPT_COLUMNS and all(CHAT_START.match(row[name]) for row in rows)
    if holds_only_chats or field_name(name) == "messages":
        for line, row in zip(body, rows, strict=True):
            try:
                row[name] = parse_chat(row[name], name)
            except ConfigError as error:
                raise Fault(f"{unit} {line.number}: {error}") from None


def delimited_rows(text: str, usual_delimiter: str, options: Options, wanted: frozenset[str]) -> list[dict[str, Any]]:
    if re.match(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:', text) and not options.format:
        raise Fault('it holds JSON, not a table. Rename it, or pass format="json".')
    delimiters = options.delimiter or usual_delimiter + ",;\t|".replace(usual_delimiter, "")
    if declared := re.match(r'"?sep=([^\n])"?[,;\t]*(?=\n)', text, re.IGNORECASE):
        text, delimiters = text[declared.end() :], options.delimiter or declared[1]
    with _FIELD_LIMIT_LOCK:
        # The csv module's limit on a cell, 128 KiB, is less than a long prompt and belongs to the whole process.
        usual_limit = csv.field_size_limit(2**31 - 1)
        try:
            rated = (_rate(text, options.header_row, wanted, delimiter=delimiter) for delimiter in delimiters)
            # On a tie, the earlier delimiter.
            _, dialect = max(rated, key=lambda pair: pair[0])
            lines = _parse(text, options.header_row, **dialect)
        finally:
            csv.field_size_limit(usual_limit)
    header, body = _split_at_header(lines, options.header_row, wanted)
    _check_widths(header, body, dialect["delimiter"])
    return _table_rows(header, body, "line")


def _lines(text: str, header_row: int | None, **dialect: Any) -> Iterator[Line]:
    """`dialect` is the csv module's options."""
    source = (match[0] for match in re.finditer(r"[^\n]*\n|[^\n]+", text))
    # What is above a named header need not be valid CSV.
    skipped = len(list(itertools.islice(source, (header_row or 1) - 1)))
    reader = csv.reader(source, **dialect)
    number = skipped + 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield Line(number, cells)
            number = skipped + reader.line_num + 1
    except csv.Error:
        raise Fault(
            f"line {number}: a quote is not closed at the end of its cell. "
            'Put the whole cell in quotes, and write each quote inside it as "".'
        ) from None


def _rate(text: str, header_row: int | None, wanted: frozenset[str], **dialect: Any) -> tuple[Any, dict[str, Any]]:
    """How much the first lines look like a table in this dialect, and the dialect to read it in."""
    lines = list(itertools.islice(_lines(text, header_row, **dialect), _SAMPLE_LINES)) or [Line(header_row or 1, [""])]
    header, body = _split_at_header(lines, header_row, wanted)
    # `question, answer` shows that the space after a delimiter is layout, not part of the value.
    is_spaced = header.extent > 1 and all(cell.startswith(" ") for cell in header.cells[1 : header.extent])
    if is_spaced and "skipinitialspace" not in dialect:
        return _rate(text, header_row, wanted, **dialect, skipinitialspace=True)
    position = lines.index(header)
    fit = sum(line.extent <= header.extent <= len(line.cells) for line in body) / len(body) if body else 0
    is_table = header.extent > 1 and (position == 0 or fit > 0.5 or header.names_a_prompt)
    return (header.names_a_prompt and fit > 0.5, is_table, fit, -position, len(header.cells)), dialect


def _parse(text: str, header_row: int | None, **dialect: Any) -> list[Line]:
    try:
        # It stops only where the table is over the limit wherever its header is, which `_table_rows` reports.
        return list(itertools.islice(_lines(text, header_row, **dialect, strict=True), MAX_ROWS + _SAMPLE_LINES + 1))
    except Fault:
        if dialect["delimiter"] == "\t" and "quoting" not in dialect and _quotes_are_text(text):
            return _parse(text, header_row, **dialect, quoting=csv.QUOTE_NONE)
        raise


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
        if size < width or (size > len(header.cells) and (line.extent > width or may_end_empty)):
            raise Fault(
                f"line {line.number}: it has {count(size, 'cell')}, but the header on line {header.number} has "
                f"{width}. Put a cell that holds {delimiter!r} or a line break in quotes, and write a {delimiter!r} "
                "for each empty cell. If the header or delimiter is another, pass header_row= or delimiter=."
            )


def workbook_rows(data: bytes, options: Options, wanted: frozenset[str]) -> list[dict[str, Any]]:
    openpyxl = require("openpyxl", extra="data", purpose="Reading xlsx")
    try:
        archive = zipfile.ZipFile(io.BytesIO(data))
        check_size(sum(member.file_size for member in archive.infolist()), options.max_bytes)
        # The program that wrote it may have left the formulas for Excel to work out.
        never_calculated = bool(re.search(rb'fullCalcOnLoad="(1|true)"', archive.read("xl/workbook.xml")))
        # openpyxl gives either formulas or their saved results, so it takes two readings to see a missing result.
        values, formulas = (
            openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=data_only, keep_links=False)
            for data_only in (True, False)
        )
        name = choose("sheet", _likely_sheets(values.worksheets, options), options.sheet)
        cells = dict(_cell_rows(values[name], options.max_bytes))
        header, body = _split_at_header(list(_sheet_lines(cells.items())), options.header_row, wanted)
        for number, row in _cell_rows(formulas[name], options.max_bytes):
            if number >= header.number:
                _check_formulas(row, cells[number], never_calculated)
    except Fault:
        raise
    except Exception as error:
        # openpyxl passes on whatever its zip and XML parsers raise.
        raise Fault(f"the workbook is damaged ({one_line(describe(error), 200)}). Save it again.") from error
    for column in itertools.zip_longest(*(cells[line.number][: header.extent] for line in body)):
        _check_column([cell for cell in column if cell is not None and cell.value is not None], options.dates)
    return _table_rows(header, body, f"sheet {name!r}, row")


def _cell_rows(sheet: Any, max_bytes: int) -> Iterator[tuple[int, Any]]:
    # Some programs record a wrong size, beyond which openpyxl would read nothing.
    sheet.reset_dimensions()
    size = 0
    for number, row in enumerate(sheet.iter_rows(), start=1):
        size += len(row) * _BYTES_PER_CELL
        check_size(size, max_bytes)
        check_shape(number)
        if row:
            yield number, row


def _sheet_lines(rows: Iterable[tuple[int, Any]]) -> Iterator[Line]:
    lines = (Line(number, [_cell_text(cell) for cell in row]) for number, row in rows)
    return (line for line in lines if line.extent)


def _likely_sheets(sheets: list[Any], options: Options) -> list[str]:
    """The names of the sheets that could hold the tasks. Any could, if the user has named one."""
    if options.sheet:
        return [sheet.title for sheet in sheets]
    visible = {s.title: _sheet_lines(_cell_rows(s, options.max_bytes)) for s in sheets if s.sheet_state == "visible"}
    tops = {name: list(itertools.islice(lines, _SAMPLE_LINES)) for name, lines in visible.items()}
    tables = [name for name, top in tops.items() if len(top) > 1 and max(line.extent for line in top) > 1]
    prompted = [name for name, top in tops.items() if top and _find_header(top).names_a_prompt]
    return prompted or tables or [name for name, top in tops.items() if top] or [sheets[0].title]


def _check_formulas(formulas: Any, results: Any, never_calculated: bool) -> None:
    for formula, result in zip(formulas, results, strict=True):
        # An empty text is a result. Some libraries save 0 in place of one.
        is_missing = result.value is None and result.data_type != "str"
        if formula.data_type == "f" and (is_missing or (never_calculated and result.value == 0)):
            raise Fault(
                f"sheet {formula.parent.title!r}, cell {formula.coordinate}: the formula has no saved result. "
                "Open the workbook in a spreadsheet and save it, or format the cell as Text."
            )


def _check_column(cells: list[Any], dates: bool) -> None:
    holds_only_dates = all(map(_is_date, cells))
    for cell in cells:
        if cell.data_type == "e":
            raise Fault(
                f"sheet {cell.parent.title!r}, cell {cell.coordinate}: it holds the error {cell.value}. "
                "Correct it, or format the cell as Text and type it again."
            )
        if _is_date(cell) and not dates and not (holds_only_dates and _is_whole_date(cell)):
            raise Fault(
                f"sheet {cell.parent.title!r}, cell {cell.coordinate}: it holds the date or time {_cell_text(cell)}, "
                "which is what Excel makes of text such as 1/2 or 3:4. "
                "Format the column as Text and type it again or, if it is meant, pass dates=True."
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
