"""Read a judge's `GRADE: …`."""

import re
from collections.abc import Mapping

from vfnb.records.errors import ConfigError
from vfnb.records.score import as_score

_MARKER = re.compile(r"(?<![^\W_])grade[*_ ]{0,4}[:：][\s*_`\"'(\[]{0,6}", re.IGNORECASE)
_LINE_OPENING = re.compile(r"[\W_]*(?:(?:my|final|overall) )*", re.IGNORECASE)
_CLOSERS = r"[*_`\"')\]]*"
# What may follow a grade. Any other word makes it prose, as in "GRADE: I think so".
_ENDING = re.compile(rf"{_CLOSERS}(?:[.!]?{_CLOSERS}\s*\Z|[.!,;:]\s|\s+(?:[(–—]|- |because\b|since\b))", re.IGNORECASE)
_DOUBT = re.compile(r"\W*(?:or|maybe|perhaps)\b", re.IGNORECASE)


def checked_grades(grades: object) -> dict[str, float]:
    if not isinstance(grades, Mapping) or len(grades) < 2:
        raise ConfigError(f'Give two or more different grades, as in {{"no": 0, "yes": 1}}, not {grades!r}.')
    try:
        scores = {str(grade).strip(): as_score(score) for grade, score in grades.items()}
    except (TypeError, ValueError) as error:
        raise ConfigError(f"Check the grades: {error}.") from None
    if len({grade.casefold() for grade in scores if grade}) < len(grades):
        raise ConfigError(f"Grades must differ by more than letter case, unlike {list(grades)}.")
    return scores


def grade_in(text: str, grades: Mapping[str, float]) -> float | None:
    """The grade that opens the last line; failing that, all must agree, as one may be quoted from the reply."""
    markers = list(_MARKER.finditer(text))
    last_line = text.rfind("\n") + 1
    closing = [marker for marker in markers if marker.start() >= last_line]
    if closing and _LINE_OPENING.fullmatch(text, last_line, closing[0].start()):
        markers = closing
    else:
        markers = [marker for marker in markers if not text.endswith(tuple("\"'“‘"), 0, marker.start())]
    given = {_opening_grade(text[marker.end() :].partition("\n")[0], grades) for marker in markers}
    return grades[grade] if len(given) == 1 and (grade := given.pop()) else None


def _opening_grade(line: str, grades: Mapping[str, float]) -> str | None:
    for grade in sorted(grades, key=len, reverse=True):
        if line[: len(grade)].casefold() == grade.casefold() and (ending := _ENDING.match(line, len(grade))):
            rest = line[ending.end() :].strip(" .*_`()").casefold()
            is_hedged = _DOUBT.match(rest) or any(rest == other.casefold() for other in grades if other != grade)
            return None if is_hedged else grade
    return None
