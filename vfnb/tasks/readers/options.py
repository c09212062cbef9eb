"""The options of `Taskset.from_file`, and the formats to which each applies."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from vfnb.records.errors import ConfigError
from vfnb.support.text import did_you_mean
from vfnb.tasks.readers.faults import MAX_BYTES, Fault

_APPLICABLE = {
    "csv": ("encoding", "delimiter", "header_row", "max_bytes"),
    "tsv": ("encoding", "delimiter", "header_row", "max_bytes"),
    "json": ("encoding", "split", "max_bytes"),
    "jsonl": ("encoding", "max_bytes"),
    "parquet": ("max_bytes",),
    "xlsx": ("sheet", "header_row", "dates", "max_bytes"),
    "dataset": ("split", "max_bytes"),
    "hub": ("split", "subset", "revision", "max_bytes"),
}
# A saved data set is known by being a folder.
_FORMATS = [kind for kind in _APPLICABLE if kind != "dataset"]


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and value != ""


def _is_positive(value: Any) -> bool:
    return type(value) is int and value > 0


def _is_encoding(value: Any) -> bool:
    try:
        return bool("a".encode(value))
    except (LookupError, TypeError, ValueError):
        return False


_CHECKS: dict[str, tuple[Callable[[Any], bool], str]] = {
    "format": (lambda value: _is_text(value) and value in _FORMATS, f"one of {', '.join(_FORMATS)}"),
    "encoding": (_is_encoding, 'a text encoding such as "cp1251"'),
    "delimiter": (lambda value: _is_text(value) and len(value) == 1 and value not in '"\r\n', "one character"),
    "header_row": (_is_positive, "the header's line number, counted from 1"),
    "sheet": (_is_text, "a sheet's name"),
    "dates": (lambda value: isinstance(value, bool), "True or False"),
    "split": (_is_text, 'a name such as "train"'),
    "subset": (_is_text, 'a name such as "main"'),
    "revision": (_is_text, "a branch, tag or commit"),
    "max_bytes": (_is_positive, "a whole number above 0"),
}


@dataclasses.dataclass(frozen=True)
class Options:
    """None leaves the choice to the reader."""

    format: str | None = None
    encoding: str | None = None
    delimiter: str | None = None
    header_row: int | None = None
    sheet: str | None = None
    dates: bool = False
    split: str | None = None
    subset: str | None = None
    revision: str | None = None
    max_bytes: int = MAX_BYTES
    wanted: frozenset[str] = frozenset()
    """The columns that `prompt=` and `answer=` name, which tell a header from a title."""

    @classmethod
    def parse(cls, given: Mapping[str, Any], wanted: frozenset[str]) -> "Options":
        for name, value in given.items():
            if name not in _CHECKS:
                hint = did_you_mean(name, _CHECKS)
                raise ConfigError(f"There is no option {name}=.{hint} The options are: {', '.join(_CHECKS)}.")
            is_valid, expected = _CHECKS[name]
            if value is not None and not is_valid(value):
                raise ConfigError(f"{name}= must be {expected}, not {value!r}.")
        return cls(**{name: value for name, value in given.items() if value is not None}, wanted=wanted)

    def check_applicable(self, kind: str) -> None:
        for field in dataclasses.fields(self):
            applies = field.name in ("format", "wanted", *_APPLICABLE[kind])
            if not applies and getattr(self, field.name) != field.default:
                raise Fault(f"{field.name}= does not apply to {kind}, which takes: {', '.join(_APPLICABLE[kind])}.")
