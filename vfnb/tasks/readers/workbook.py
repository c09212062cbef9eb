"""xlsx workbooks."""

import contextlib
import datetime
import io
import itertools
import re
import zipfile
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from vfnb.records.errors import describe
from vfnb.support.importing import require
from vfnb.support.text import did_you_mean, one_line
from vfnb.tasks.readers.common import Fault, Options, check_size
from vfnb.tasks.readers.tables import SAMPLE_LINES, Line, find_header, table_rows

_SIMPLE_FORMAT = re.compile(r"(?P<grouped>#,##)?(?P<digits>0+)(?:\.(?P<decimals>0+))?(?P<percent>%?)")
# How a workbook stores control characters.
_ESCAPE = re.compile(r"_x(00[01][0-9A-Fa-f])_")
_FORMAT_LITERALS = re.compile(r'"[^"]*"|\[[^\]]*\]|\\.')

_LAST_ROW = 2**20
# The gaps between far-apart cells take no room in the file, but do once it is read.
_BYTES_PER_CELL = 16


def cell_text(cell: Any) -> str:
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


def is_date(cell: Any) -> bool:
    return isinstance(cell.value, datetime.date | datetime.time | datetime.timedelta)


def is_whole_date(cell: Any) -> bool:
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


def workbook_rows(data: bytes, options: Options) -> list[dict[str, Any]]:
    openpyxl = require("openpyxl", extra="data", purpose="Reading xlsx")
    with _reporting_damage():
        never_calculated = _inspect_archive(data, options.max_bytes)
        # openpyxl gives either formulas or their saved results, so it takes two readings to see a missing result.
        values, formulas = (
            openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=data_only, keep_links=False)
            for data_only in (True, False)
        )
        with contextlib.closing(values), contextlib.closing(formulas):
            sheet = _choose_sheet(values.worksheets, options)
            cells = dict(_cell_rows(sheet, options.max_bytes))
            uncalculated = list(_uncalculated(formulas[sheet.title], cells, never_calculated, options.max_bytes))
            lines = list(_lines(iter(cells.items())))
    try:
        return _rows(lines, cells, uncalculated, options)
    except Fault as fault:
        raise Fault(str(fault), f"sheet {sheet.title!r}, {fault.place}".removesuffix(", ")) from None


@contextlib.contextmanager
def _reporting_damage() -> Iterator[None]:
    try:
        yield
    except Fault:
        raise
    except Exception as error:
        # openpyxl passes on whatever its zip and XML parsers raise.
        raise Fault(f"the workbook is damaged ({one_line(describe(error), 200)}). Save it again.") from error


def _inspect_archive(data: bytes, max_bytes: int) -> bool:
    """Check the unpacked size, and tell whether the program that wrote it left the formulas for Excel to work out."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        check_size(sum(member.file_size for member in archive.infolist()), max_bytes)
        return re.search(rb'fullCalcOnLoad="(1|true)"', archive.read("xl/workbook.xml")) is not None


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


def _lines(rows: Iterator[tuple[int, Any]]) -> Iterator[Line]:
    lines = (Line(number, [cell_text(cell) for cell in row]) for number, row in rows)
    return (line for line in lines if line.extent)


def _choose_sheet(sheets: list[Any], options: Options) -> Any:
    names = [sheet.title for sheet in sheets]
    if options.sheet is not None:
        if options.sheet not in names:
            hint = did_you_mean(options.sheet, names)
            raise Fault(f"it has no sheet {options.sheet!r}.{hint} Its sheets are: {', '.join(names)}.")
        return sheets[names.index(options.sheet)]
    visible = [sheet for sheet in sheets if sheet.sheet_state == "visible"]
    tops = {s: list(itertools.islice(_lines(_cell_rows(s, options.max_bytes)), SAMPLE_LINES)) for s in visible}
    used = [sheet for sheet in visible if tops[sheet]]
    tables = [sheet for sheet in used if len(tops[sheet]) > 1 and max(line.extent for line in tops[sheet]) > 1]
    prompted = [sheet for sheet in used if tops[sheet][find_header(tops[sheet], None)].names_a_prompt]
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


def _rows(lines: list[Line], cells: dict[int, Any], uncalculated: list[Any], options: Options) -> list[dict[str, Any]]:
    position = find_header(lines, options.header_row, options.wanted)
    header, body = lines[position], lines[position + 1 :]
    for cell in uncalculated:
        if cell.row >= header.number:
            fix = "Open the workbook in a spreadsheet and save it, or format the cell as Text."
            raise Fault(f"the formula has no saved result. {fix}", f"cell {cell.coordinate}")
    for column in itertools.zip_longest(*(cells[line.number][: header.extent] for line in body)):
        _check_column([cell for cell in column if cell is not None and cell.value is not None], options.dates)
    return table_rows(header, body, "row")


def _check_column(cells: list[Any], dates: bool) -> None:
    holds_only_dates = all(map(is_date, cells))
    for cell in cells:
        if cell.data_type == "e":
            fix = "Correct it, or format the cell as Text and type it again."
            raise Fault(f"it holds the error {cell.value}. {fix}", f"cell {cell.coordinate}")
        if is_date(cell) and not dates and not (holds_only_dates and is_whole_date(cell)):
            raise Fault(
                f"it holds the date or time {cell_text(cell)}, which is what Excel makes of text such as 1/2 or 3:4. "
                "Format the column as Text and type it again or, if it is meant, pass dates=True.",
                f"cell {cell.coordinate}",
            )
