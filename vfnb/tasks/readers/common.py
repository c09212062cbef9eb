"""What all readers share: their options, limits and errors, and a file's bytes as text."""

import dataclasses
import gzip
import io
import os
import re
import warnings
import zlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import chardet

from vfnb.records.errors import ConfigError, VfnbWarning
from vfnb.support.text import did_you_mean, one_line, printable

MAX_BYTES = 2**30
MAX_ROWS = 5_000_000
MAX_COLUMNS = 20_000
# Below the depth at which a saved run cuts a value short.
MAX_DEPTH = 64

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


_SUFFIXES = {
    ".csv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
    ".json": "json",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".jsonlines": "jsonl",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".xlsx": "xlsx",
    ".xlsm": "xlsx",
}
_UNREADABLE = {
    rb"version https://git-lfs": "it is a Git LFS pointer, not the data. Fetch the data with `git lfs pull`.",
    rb"\xd0\xcf\x11\xe0": "it is an old .xls workbook, or has a password. Save it as .xlsx without one, or as CSV.",
    rb"PK\x03\x04.{26}mimetype": "it is an OpenDocument file. Save it as .xlsx or CSV.",
    rb"BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf": "it is compressed, but not with gzip. Unpack it first.",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|\?xml)": "it is a web page or XML, not the data. Download the raw file.",
}
_BINARY = {rb"PK\x03\x04": "xlsx", rb"PAR1[\x00-\x08\x15-\x1f]": "parquet"}

_UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
# Windows' commonest. With more to choose from, chardet is more often wrong about a short file.
_CODE_PAGES = ("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp932", "cp949", "gb18030", "big5")
_NAME_IT = 'Save it as UTF-8, or name its encoding, as in encoding="cp1252", "cp1251", "mac_roman" or "shift_jis".'


class MissingFileError(ConfigError, FileNotFoundError):
    """The error for a path at which there is nothing."""


class Fault(Exception):
    """What is wrong with a source, and how to fix it. `read_rows` adds the source's name."""

    def __init__(self, message: str, place: str = "") -> None:
        super().__init__(message)
        self.place = place


def check_size(size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise Fault(f"it holds more than the limit of {max_bytes:,} bytes. Split it, or raise max_bytes=.")


def check_shape(rows: int, columns: int = 0) -> None:
    if rows > MAX_ROWS:
        raise Fault(f"it has more than the limit of {MAX_ROWS:,} rows. Split it, or stream it to Taskset.from_rows.")
    if columns > MAX_COLUMNS:
        raise Fault(f"it has more than the limit of {MAX_COLUMNS:,} columns. Is delimiter= or format= needed?")


def too_deep(place: str = "") -> Fault:
    return Fault(f"a value is nested deeper than the limit of {MAX_DEPTH} levels. Flatten it.", place)


def is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        containers = [item for item in level if isinstance(item, dict | list | tuple)]
        if not containers:
            return False
        level = [child for item in containers for child in (item.values() if isinstance(item, dict) else item)]
    return True


def choose_split(names: Sequence[str], split: str | None) -> str:
    """There is no default among several: training on a test split is a mistake that nothing would show."""
    listing = one_line(", ".join(names), 300) or "none"
    if split is None and len(names) != 1:
        raise Fault(f"it has several splits: {listing}. Name one with split=.")
    if split is not None and split not in names:
        raise Fault(f"it has no split {split!r}.{did_you_mean(split, names)} Its splits are: {listing}.")
    return split or names[0]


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
    """The options of `Taskset.from_file`. None leaves the choice to the reader."""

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


def read_bytes(path: Path, max_bytes: int) -> bytes:
    """The content, unpacked if it is gzip. The suffix does not decide: browsers unpack a file and keep its name."""
    if not path.is_file():
        raise Fault("it is not a regular file. Save the data to one first.")
    try:
        check_size(path.stat().st_size, max_bytes)
        data = path.read_bytes()
    except OSError as error:
        raise Fault(f"it cannot be read ({error.strerror}).") from None
    return _gunzip(data, max_bytes) if data.startswith(b"\x1f\x8b") else data


def format_of(path: Path, data: bytes, asked: str | None) -> str:
    if not data:
        raise Fault("the file is empty.")
    for start, complaint in _UNREADABLE.items():
        if re.match(start, data, re.DOTALL):
            raise Fault(complaint)
    named = asked or _SUFFIXES.get(os.path.splitext(path.name.lower().removesuffix(".gz"))[1])
    found = next((kind for start, kind in _BINARY.items() if re.match(start, data)), None)
    if found == "xlsx" and b"xl/workbook" not in data:
        raise Fault("it is a zip archive, or a workbook that was cut short. Unpack it, or save it again.")
    if found and named not in (None, found):
        raise Fault(f'it holds {found} data, not {named}. Rename it, or pass format="{found}".')
    if named in _BINARY.values() and not found:
        raise Fault(f'it does not hold {named} data. Rename it, or name its format, as in format="csv".')
    kind = named or found
    if kind is None:
        raise Fault('its suffix does not tell the format. Pass format="csv", "tsv", "json" or "jsonl".')
    return kind


def _gunzip(data: bytes, max_bytes: int) -> bytes:
    try:
        with gzip.GzipFile(fileobj=io.BytesIO(data)) as stream:
            # Seeking keeps nothing, so a file that is over the limit costs no memory.
            check_size(stream.seek(max_bytes + 1), max_bytes)
        return gzip.decompress(data)
    except (OSError, EOFError, zlib.error) as error:
        raise Fault(f"the gzip data is damaged or cut short ({error}). Copy or download it again.") from None


def decode(data: bytes, encoding: str | None, source: str) -> str:
    """The text without its byte-order mark or a code fence around it, and with every line ending as a newline."""
    codec = (
        encoding
        or chardet.detect(
            data,
            include_encodings=_UNICODE + _CODE_PAGES,
            max_bytes=len(data),
            compat_names=False,
            no_match_encoding=None,
        )["encoding"]
        or "utf-8"
    )
    try:
        text = data.decode(codec)
    except UnicodeDecodeError as error:
        before = data[: error.start].decode(codec, "replace")
        raise Fault(f"it is not {codec} text. {_NAME_IT}", line_at(before, len(before))) from None
    if encoding is None and codec not in _UNICODE and not text.isascii():
        # A file does not say which code page it is in, and a wrong guess would change prompts and answers unseen.
        example = one_line(next(line for line in text.split("\n") if not line.isascii()), 200)
        message = f'{source} is not Unicode, and was read as {codec}: "{example}". If that is wrong: {_NAME_IT}'
        warnings.warn(printable(message), VfnbWarning, stacklevel=5)
    if "\r" in text:
        # Python's csv module doubles the carriage return on Windows unless the file is opened with newline="".
        text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    if "\0" in text:
        raise Fault(
            f"it holds a NUL byte, so it is damaged or is not text. {_NAME_IT}", line_at(text, text.index("\0"))
        )
    text = text.lstrip("\ufeff").removesuffix("\x1a")
    # Text that was copied from a chat or a README. Its line numbers stay.
    opening = re.match(r"```\w*(?=\n)", text)
    return text[opening.end() :].rstrip()[:-3] if opening and text.rstrip().endswith("\n```") else text


def line_at(text: str, position: int) -> str:
    return "line " + str(text.count("\n", 0, position) + 1)
