"""Prompt templates over a row's columns."""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from vfnb.records.errors import ConfigError, describe
from vfnb.records.messages import UserMessage, as_image_part, is_content_image
from vfnb.records.task_images import images_in, joined
from vfnb.support.text import one_line

# A LaTeX command's arguments stay as they are, so that \boxed{answer} never gives the answer away.
_LATEX = r"(?P<latex>\\(?![nt]\{)[A-Za-z]+(?:\{[^{}]*\})+)"
_DOUBLED_STYLE = re.compile(_LATEX + r"|\{\{|\}\}|\{(?P<inside>[^{}\n]+)\}|[{}]")
_PLAIN_STYLE = re.compile(_LATEX + r"|(?<!\{)\{\{[^{}\n]+\}\}|\{(?P<inside>[^{}\n]+)\}")
_FIELD = re.compile(
    r"(?P<name>\w[\w -]*)(?P<path>(?:\.\w+|\[[^\]]+\])*)(?P<quoted>!r)?(?:!s)?"
    r"(?::(?P<spec>(?:.?[<>^])?[-+#\d,_.]*[a-zA-Z%]?))?"
)
_STEP = re.compile(r"\.(\w+)|\[['\"]?([^\]]+?)['\"]?\]")


class _Field(NamedTuple):
    column: Any
    path: tuple[str, ...] = ()
    quoted: bool = False
    spec: str = ""

    def pieces(self, row: Mapping[Any, Any]) -> list[Any]:
        """The value's text, or its images."""
        value = row[self.column]
        for step in self.path:
            value = _step_into(value, step)
        if not images_in(value):
            return [format(repr(value) if self.quoted else value, self.spec)]
        items = [item for item in value if item is not None] if isinstance(value, list | tuple) else [value]
        if not all(map(is_content_image, items)):
            raise ValueError(f"{self.column!r} holds images among other values; name a part, as in {{column.image}}")
        return [as_image_part(item) for item in items]


class Template:
    """`{column}` is filled in. Other braces may all be doubled, as for str.format, or all be left as they are."""

    def __init__(self, text: str, find_column: Callable[[str], Any | None], listing: Callable[[str], str]) -> None:
        self._find, self._listing = find_column, listing
        self._parts = self._parse(text)
        self.columns = [part.column for part in self._parts if isinstance(part, _Field)]
        if not self.columns:
            raise ConfigError(
                f"prompt={one_line(text)!r} is neither a column nor a template such as 'Q: {{text}}'.{listing(text)}"
            )

    def fill(self, row: Mapping[Any, Any], position: int) -> str | list[UserMessage]:
        for column in self.columns:
            value = row.get(column)
            if value is None or (isinstance(value, float) and value != value):
                raise ConfigError(f"Row {position} has no {column!r}, which the prompt template needs.")
        try:
            pieces: list[Any] = []
            for part in self._parts:
                pieces += [part] if isinstance(part, str) else part.pieces(row)
        except (LookupError, AttributeError, TypeError, ValueError) as error:
            raise ConfigError(f"The prompt template does not fit row {position} ({describe(error)}).") from None
        content = joined(pieces)
        return content if isinstance(content, str) else [UserMessage(content=content)]

    def _parse(self, text: str) -> list[str | _Field]:
        doubled = all(match[0] in ("{{", "}}") or self._field(match) for match in _DOUBLED_STYLE.finditer(text))
        parts: list[str | _Field] = []
        end = 0
        for match in (_DOUBLED_STYLE if doubled else _PLAIN_STYLE).finditer(text):
            parts += [text[end : match.start()], self._field(match) or (match[0][0] if doubled else match[0])]
            end = match.end()
        return [*parts, text[end:]]

    def _field(self, match: re.Match[str]) -> _Field | None:
        """None for braces that are text."""
        inside = match["inside"]
        if inside is None:
            return None
        column = self._find(inside)
        if column is not None and str(column) == inside:
            return _Field(column)
        field = _FIELD.fullmatch(inside.strip())
        if field is None:
            return None
        column = self._find(field["name"])
        if column is not None:
            path = tuple(attribute or key for attribute, key in _STEP.findall(field["path"]))
            return _Field(column, path, bool(field["quoted"]), field["spec"] or "")
        is_script = match.string[match.start() - 1 : match.start()] in ("^", "_")
        if is_script or len(field["name"]) == 1 or field["name"][0].isdigit() or field["spec"]:
            return None
        raise ConfigError(f"The prompt template names {match[0]}, which is not a column.{self._listing(field['name'])}")


def _step_into(value: Any, step: str) -> Any:
    if isinstance(value, Mapping):
        return value[int(step) if step.isdigit() and step not in value else step]
    return value[int(step)] if step.removeprefix("-").isdigit() else getattr(value, step)
