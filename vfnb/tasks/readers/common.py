"""What all readers share: their options, limits and errors, and a file's bytes as text."""

import codecs
import dataclasses
import gzip
import io
import os
import re
import zlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from vfnb.records.errors import ConfigError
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


# UTF-32's little-endian mark starts with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_NAME_IT = 'Save it as UTF-8, or name its encoding, as in encoding="cp1252", "cp1251", "mac_roman" or "shift_jis".'
_SAMPLE = 1_000_000
# What other code pages look like as Windows-1252: long accented runs, and capitals or symbols inside words.
_NOT_WESTERN = re.compile(r"[^\x00-\x7f]{4,}|(?<=[a-z])[À-ÖØ-ÞŠŽŸŒ]|(?<=[A-Za-z])[‚ƒ„†‡ˆ‰‹›˜¡-¬¯³¶¸¹¼-¿](?=[a-z])")
_UTF8_PAIR = re.compile(rb"[\xc2\xc3][\xa1-\xbf]|\xe2[\x80-\xbf]{2}|\xf0\x9f[\x80-\xbf]{2}")


class MissingFileError(ConfigError, FileNotFoundError):
    """There is nothing at the path."""


class Fault(Exception):
    """What is wrong with a source, and how to fix it. `read_rows` adds the source's name."""

    def __init__(self, message: str, place: str = "") -> None:
        super().__init__(message)
        self.place = place

    def naming(self, source: str) -> ConfigError:
        return ConfigError(printable(f"{source}, {self.place}: {self}" if self.place else f"{source}: {self}"))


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
    if kind := named or found:
        return kind
    raise Fault('its suffix does not tell the format. Pass format="csv", "tsv", "json" or "jsonl".')


def _gunzip(data: bytes, max_bytes: int) -> bytes:
    try:
        with gzip.GzipFile(fileobj=io.BytesIO(data)) as stream:
            # Seeking keeps nothing, so a file that is over the limit costs no memory.
            check_size(stream.seek(max_bytes + 1), max_bytes)
        return gzip.decompress(data)
    except (OSError, EOFError, zlib.error) as error:
        raise Fault(f"the gzip data is damaged or cut short ({error}). Copy or download it again.") from None


def decode(data: bytes, encoding: str | None) -> str:
    """The text without its byte-order mark, and with every line ending as a newline."""
    encoding = encoding or _evident_encoding(data)
    try:
        text = data.decode(encoding or "utf-8")
    except UnicodeDecodeError as error:
        text = _as_western(data, error, encoding)
    if "\r" in text:
        # Python's csv module doubles the carriage return on Windows unless the file is opened with newline="".
        text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    if "\0" in text:
        raise Fault(
            f"it holds a NUL byte, so it is damaged or is not text. {_NAME_IT}", line_at(text, text.index("\0"))
        )
    return _unfenced(text.lstrip("\ufeff").removesuffix("\x1a"))


def _unfenced(text: str) -> str:
    """Text that was copied from a chat or a README, without its code fence. Line numbers stay."""
    opening = re.match(r"```\w*(?=\n)", text)
    return text[opening.end() :].rstrip()[:-3] if opening and text.rstrip().endswith("\n```") else text


def line_at(text: str, position: int) -> str:
    return "line " + str(text.count("\n", 0, position) + 1)


def _evident_encoding(data: bytes) -> str | None:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return encoding
    if re.match(rb"(?:[^\0]\0){2}", data):
        return "utf-16-le"
    return "utf-16-be" if re.match(rb"(?:\0[^\0]){2}", data) else None


def _as_western(data: bytes, error: UnicodeDecodeError, encoding: str | None) -> str:
    """Any bytes decode as Windows-1252, so it is accepted only where the result reads as Western text."""
    if encoding is None and error.reason != "unexpected end of data" and _UTF8_PAIR.search(data):
        complaint = "most of the file is UTF-8, but this line is not. Retype it, and save the file as UTF-8."
    else:
        complaint = f"it is not {encoding or 'UTF-8'} text. {_NAME_IT}"
    if encoding is None and not _UTF8_PAIR.search(data):
        text = data.decode("cp1252", "replace")
        if "\ufffd" not in text and _reads_as_western(text[max(0, error.start - 1) :][:_SAMPLE]):
            return text
    before = data[: error.start].decode(encoding or "utf-8", "replace")
    raise Fault(complaint, line_at(before, len(before)))


def _reads_as_western(text: str) -> bool:
    odd = sum(map(len, _NOT_WESTERN.findall(text)))
    return odd * 5 <= len(text) - len(text.encode("ascii", "ignore"))
