"""Rows from files and hub data sets. A reader gives every row as it was written, or says what stops it."""

import difflib
import itertools
import os
import re
from pathlib import Path
from typing import Any

from vfnb.records.errors import ConfigError
from vfnb.support.text import one_line, printable
from vfnb.tasks.readers.arrow import hub_rows, parquet_rows, saved_dataset_rows
from vfnb.tasks.readers.common import Fault, MissingFileError, Options, decode, format_of, read_bytes
from vfnb.tasks.readers.json_files import json_rows
from vfnb.tasks.readers.tables import delimited_rows, workbook_rows

_HUB_ID = re.compile(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}", re.ASCII)
# A version, as in `owner/name-v1.0`, is no suffix.
_SUFFIX = re.compile(r"\.[A-Za-z][A-Za-z0-9]{0,7}$")
_MOST_NEIGHBOURS = 5_000


def read_rows(source: str | os.PathLike[str], wanted: frozenset[str], options: dict[str, Any]) -> list[dict[str, Any]]:
    """The rows of a file, a saved data set or a hub id. `Taskset.from_file` explains the options."""
    if not isinstance(source, str | os.PathLike) or source == "":
        raise ConfigError(f"Give a file's path, not {type(source).__name__ if source else repr(source)}.")
    try:
        rows = _read(source, Options.parse(options, wanted))
        if not rows:
            raise Fault("it has no rows. A table needs a header, such as question,answer, and a row below it.")
    except Fault as fault:
        where = f"{os.fspath(source)}, {fault.place}".removesuffix(", ")
        raise ConfigError(printable(f"{where}: {fault}")) from fault.__cause__
    return rows


def _read(source: str | os.PathLike[str], options: Options) -> list[dict[str, Any]]:
    name = os.fspath(source)
    path = Path(os.path.expanduser(name))
    if options.format == "hub" or (options.format is None and _is_hub_id(source)):
        # `datasets` takes a bare word, such as `json`, for a reader of local files. An address may hold a token.
        if not _HUB_ID.fullmatch(name):
            raise ConfigError('A data set on the hub is named by its owner and name alone, as in "openai/gsm8k".')
        options.check_applicable("hub")
        return hub_rows(name, options)
    if not os.path.exists(path):
        raise _missing_file(name, path)
    if path.is_dir():
        options.check_applicable("dataset")
        return saved_dataset_rows(path, options)
    data = read_bytes(path, options.max_bytes)
    kind = format_of(path, data, options.format)
    options.check_applicable(kind)
    if kind == "parquet":
        return parquet_rows(data, options.max_bytes)
    if kind == "xlsx":
        return workbook_rows(data, options)
    text = decode(data, options.encoding, name)
    if kind in ("json", "jsonl"):
        return json_rows(text, lines=kind == "jsonl", split=options.split)
    return delimited_rows(text, "\t" if kind == "tsv" else ",", options)


def _is_hub_id(source: object) -> bool:
    """Whatever could be a mistyped local path is not, so that its name never reaches the network."""
    if not isinstance(source, str) or not _HUB_ID.fullmatch(source) or _SUFFIX.search(source):
        return False
    return not os.path.lexists(source.partition("/")[0]) and _closest_path(Path(source)) is None


def _missing_file(source: str, path: Path) -> MissingFileError:
    if "://" in source:
        # An address may hold a token, so it is not repeated.
        return MissingFileError(
            "An address is not read: there is no such file. Download it and give its path, or give a hub id."
        )
    message = f"{one_line(source, 300)}: no such file"
    message += "." if path.is_absolute() else f" in {Path.cwd()}."
    if closest := _closest_path(path):
        message += f" Did you mean {str(closest)!r}?"
    if _HUB_ID.fullmatch(source) and not (closest and _SUFFIX.search(source)):
        message += ' For a data set on the hub, pass format="hub".'
    elif re.fullmatch(r"[\w-]+", source) and not closest:
        message += ' A data set on the hub needs its owner too, as in "openai/gsm8k".'
    elif re.search(r"\s", source) and not _SUFFIX.search(source):
        message += " If this is a prompt, put it in a list."
    return MissingFileError(message)


def _closest_path(path: Path) -> Path | None:
    found = Path()
    for part in path.parts:
        name = part if os.path.exists(found / part) else _closest_name(part, found)
        if name is None:
            return None
        found /= name
    return None if found == path else found


def _closest_name(name: str, folder: Path) -> str | None:
    try:
        with os.scandir(folder) as entries:
            names = {entry.name.lower(): entry.name for entry in itertools.islice(entries, _MOST_NEIGHBOURS)}
    except OSError:
        return None
    same_stem = [other for other in sorted(names) if other.partition(".")[0] == name.lower().partition(".")[0]]
    closest = difflib.get_close_matches(name.lower(), same_stem or names, n=1, cutoff=0 if same_stem else 0.75)
    return names[closest[0]] if closest else None
