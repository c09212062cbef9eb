"""Which of a table's first lines is the header."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from vfnb.tasks.readers.faults import Fault
from vfnb.tasks.rows import PROMPT_COLUMNS, field_name

SAMPLE_LINES = 50
_LONGEST_NAME = 80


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
