"""A run's saved source: the text of the code that made it, in sections."""

import contextlib
from pathlib import Path

from pydantic import BaseModel, TypeAdapter, ValidationError

from vfnb.store import layout
from vfnb.support.text import printable


class Section(BaseModel):
    """One reward, tool or the like. Its `version` also covers the data that it reads, which `text` may not show."""

    text: str = ""
    version: str | None = None


Sections = dict[str, Section]


def read_sections(path: Path) -> Sections:
    """By title, such as `reward correct`. Empty for a run that has none."""
    with contextlib.suppress(OSError, ValidationError):
        return TypeAdapter(Sections).validate_json((path / layout.SOURCE).read_bytes())
    return {}


class SourceText(str):
    """Text that shows itself as it is, and not in quotes."""

    def __repr__(self) -> str:
        return printable(self) or "''"

    @classmethod
    def of(cls, sections: Sections) -> "SourceText":
        return cls("\n\n\n".join(f"# {title}\n\n{section.text}" for title, section in sections.items()))
