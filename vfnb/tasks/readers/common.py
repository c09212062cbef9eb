"""What all readers share: their options, limits and errors, and a file's bytes as text."""

import collections
import gzip
import io
import re
import warnings
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal

import chardet
from pydantic import ConfigDict, Field

from vfnb.records.config import BaseConfig
from vfnb.records.errors import VfnbWarning
from vfnb.support.text import did_you_mean, one_line, printable

MAX_ROWS = 5_000_000
MAX_COLUMNS = 20_000
# Below the depth at which a saved run cuts a value short.
MAX_DEPTH = 64
TOO_DEEP = f"a value is nested deeper than the limit of {MAX_DEPTH} levels. Flatten it."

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
    rb"\Z": "the file is empty.",
    rb"version https://git-lfs": "it is a Git LFS pointer, not the data. Fetch the data with `git lfs pull`.",
    rb"\xd0\xcf\x11\xe0": "it is an old .xls workbook, or has a password. Save it as .xlsx without one, or as CSV.",
    rb"PK\x03\x04.{26}mimetype": "it is an OpenDocument file. Save it as .xlsx or CSV.",
    rb"PK\x03\x04(?!.*xl/workbook)": "it is a zip archive, or a workbook cut short. Unpack it, or save it again.",
    rb"BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf": "it is compressed, but not with gzip. Unpack it first.",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|\?xml)": "it is a web page or XML, not the data. Download the raw file.",
}
_BINARY = {rb"PK\x03\x04": "xlsx", rb"PAR1[\x00-\x08\x15-\x1f]": "parquet"}

_UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
# Windows' commonest. With more to choose from, chardet is more often wrong about a short file.
_CODE_PAGES = ("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp932", "cp949", "gb18030", "big5")
_NAME_IT = 'Save it as UTF-8, or name its encoding, as in encoding="cp1252", "cp1251", "mac_roman" or "shift_jis".'


class Fault(Exception):
    """What is wrong with a source, where, and how to fix it. `read_rows` adds the source's name."""


class Options(BaseConfig):
    """The options of `Taskset.from_file`. None leaves the choice to the reader."""

    model_config = ConfigDict(strict=True, str_min_length=1)

    format: Literal["csv", "tsv", "json", "jsonl", "parquet", "xlsx", "hub"] | None = None
    encoding: str | None = None
    delimiter: str | None = Field(default=None, max_length=1, pattern=r'[^"\r\n]')
    header_row: int | None = Field(default=None, ge=1)
    sheet: str | None = None
    dates: bool = False
    split: str | None = None
    subset: str | None = None
    revision: str | None = None
    max_bytes: int = Field(default=2**30, ge=1)

    def check_applicable(self, kind: str) -> None:
        for name in self.model_dump(exclude_defaults=True, exclude={"format", *_APPLICABLE[kind]}):
            raise Fault(f"{name}= does not apply to {kind}, which takes: {', '.join(_APPLICABLE[kind])}.")


def check_size(size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise Fault(f"it holds more than the limit of {max_bytes:,} bytes. Split it, or raise max_bytes=.")


def check_shape(rows: int, columns: int = 0) -> None:
    if rows > MAX_ROWS:
        raise Fault(f"it has more than the limit of {MAX_ROWS:,} rows. Split it, or stream it to Taskset.from_rows.")
    if columns > MAX_COLUMNS:
        raise Fault(f"it has more than the limit of {MAX_COLUMNS:,} columns. Is delimiter= or format= needed?")


def check_depth(rows: list[Any]) -> None:
    level = rows
    for _ in range(MAX_DEPTH + 1):
        contents = (item.values() if type(item) is dict else item for item in level)
        level = [value for values in contents for value in values if type(value) in (dict, list, tuple)]
    if level:
        raise Fault(TOO_DEEP)


def check_unique(names: Iterable[str], what: str) -> None:
    """A dict would keep only the last value of a repeated name."""
    for name, times in collections.Counter(names).items():
        if times > 1:
            raise Fault(f"{what} have the same name, {one_line(name)!r}. Rename or delete one.")


def choose(option: str, names: Sequence[str], asked: str | None) -> str:
    """A split or a sheet. There is no default among several: nothing would show that a test split was trained on."""
    listing = one_line(", ".join(names), 300) or "none"
    if asked is None and len(names) != 1:
        raise Fault(f"it has several {option}s: {listing}. Name one with {option}=.")
    if asked is not None and asked not in names:
        raise Fault(f"it has no {option} {asked!r}.{did_you_mean(asked, names)} Its {option}s are: {listing}.")
    return asked or names[0]


def read_bytes(path: Path, max_bytes: int) -> bytes:
    """The content, unpacked if it is gzip. The suffix does not decide: browsers unpack a file and keep its name."""
    if not path.is_file():
        raise Fault("it is not a regular file. Save the data to one first.")
    try:
        check_size(path.stat().st_size, max_bytes)
        data = path.read_bytes()
        if not data.startswith(b"\x1f\x8b"):
            return data
        # Seeking keeps nothing, so a file that is over the limit costs no memory.
        check_size(gzip.GzipFile(fileobj=io.BytesIO(data)).seek(max_bytes + 1), max_bytes)
        return gzip.decompress(data)
    except (OSError, EOFError, zlib.error) as error:
        raise Fault(f"it is unreadable, damaged or cut short ({error}). Copy or download it again.") from None


def suffix_format(path: Path) -> str | None:
    return _SUFFIXES.get(Path(path.name.lower().removesuffix(".gz")).suffix)


def check_readable(data: bytes) -> None:
    """Name the usual things that a file holds in place of its data."""
    for start, complaint in _UNREADABLE.items():
        if re.match(start, data, re.DOTALL):
            raise Fault(complaint)


def format_of(path: Path, data: bytes, asked: str | None) -> str:
    check_readable(data)
    found = next((kind for start, kind in _BINARY.items() if re.match(start, data)), None)
    kind = asked or suffix_format(path) or found
    if kind is None:
        raise Fault('its suffix does not tell the format. Pass format="csv", "tsv", "json" or "jsonl".')
    if kind != found and (found or kind in _BINARY.values()):
        raise Fault(f'it holds {found or "text"} data, not {kind}. Rename it, or pass format="{found or "csv"}".')
    return kind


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
        raise Fault(f"{line_at(before, len(before))}: it is not {codec} text. {_NAME_IT}") from None
    except (LookupError, ValueError):
        raise Fault(f"encoding={codec!r} is not a text encoding. {_NAME_IT}") from None
    if encoding is None and codec not in _UNICODE and not text.isascii():
        # A file does not say which code page it is in, and a wrong guess would change prompts and answers unseen.
        example = one_line(next(line for line in text.split("\n") if not line.isascii()), 200)
        message = f'{source} is not Unicode, and was read as {codec}: "{example}". If that is wrong: {_NAME_IT}'
        warnings.warn(printable(message), VfnbWarning, stacklevel=5)
    # Python's csv module doubles the carriage return on Windows unless the file is opened with newline="".
    text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    if "\0" in text:
        raise Fault(f"{line_at(text, text.index(chr(0)))}: it holds a NUL byte, which is not text. {_NAME_IT}")
    text = text.lstrip("\ufeff").removesuffix("\x1a")
    # Text that was copied from a chat or a README. Its line numbers stay.
    opening = re.match(r"```\w*(?=\n)", text)
    return text[opening.end() :].rstrip()[:-3] if opening and text.rstrip().endswith("\n```") else text


def line_at(text: str, position: int) -> str:
    return "line " + str(text.count("\n", 0, position) + 1)
