"""Rows from files and hub data sets. A reader gives every row as it was written, or says what stops it."""

import difflib
import glob
import os
import re
from pathlib import Path
from typing import Any

from vfnb.records.config import as_config
from vfnb.records.errors import ConfigError
from vfnb.support.text import did_you_mean, one_line, printable
from vfnb.tasks.readers.arrow import hub_rows, parquet_rows, saved_dataset_rows
from vfnb.tasks.readers.common import Fault, Options, check_depth, decode, format_of, read_bytes
from vfnb.tasks.readers.json_files import json_rows
from vfnb.tasks.readers.tables import delimited_rows, workbook_rows

_HUB_ID = re.compile(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}", re.ASCII)
# A version, as in `owner/name-v1.0`, is no suffix.
_SUFFIX = re.compile(r"\.[A-Za-z][A-Za-z0-9]{0,7}$")


class MissingFileError(ConfigError, FileNotFoundError):
    """The error for a path at which there is nothing."""


def read_rows(source: str | os.PathLike[str], wanted: frozenset[str], given: dict[str, Any]) -> list[dict[str, Any]]:
    """The rows of a file, a saved data set or a hub id. `Taskset.from_file` explains the options.

    `wanted` are the columns that `prompt=` and `answer=` name, which tell a header from a title.
    """
    if not isinstance(source, str | os.PathLike) or source == "":
        raise ConfigError(f"Give a file's path, not {type(source).__name__ if source else repr(source)}.")
    options = as_config(Options, {name: value for name, value in given.items() if value is not None}, "from_file")
    try:
        rows = _read(source, options, wanted)
        if not rows:
            raise Fault("it has no rows. A table needs a header, such as question,answer, and a row below it.")
        check_depth(rows)
    except Fault as fault:
        raise ConfigError(printable(f"{os.fspath(source)}: {fault}")) from fault.__cause__
    return rows


def _read(source: str | os.PathLike[str], options: Options, wanted: frozenset[str]) -> list[dict[str, Any]]:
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
        return workbook_rows(data, options, wanted)
    text = decode(data, options.encoding, name)
    if kind in ("json", "jsonl"):
        return json_rows(text, lines=kind == "jsonl", split=options.split)
    return delimited_rows(text, "\t" if kind == "tsv" else ",", options, wanted)


def _is_hub_id(source: object) -> bool:
    """Whatever could be a mistyped local path is not, so that its name never reaches the network."""
    if not isinstance(source, str) or not _HUB_ID.fullmatch(source) or _SUFFIX.search(source):
        return False
    owner, name = source.split("/")
    folder = _closest_entry(owner, ".")
    return not os.path.lexists(owner) and not (folder and _closest_entry(name, folder))


def _closest_entry(name: str, folder: str) -> str | None:
    """What the name may be a misspelling of, among the folder's files and folders."""
    entries = {entry.lower(): entry for entry in glob.glob("*", root_dir=folder)}
    same_stem = [entry for entry in entries if entry.partition(".")[0] == name.lower().partition(".")[0]]
    closest = same_stem or difflib.get_close_matches(name.lower(), entries, cutoff=0.75)
    return entries[closest[0]] if closest else None


def _missing_file(source: str, path: Path) -> MissingFileError:
    if "://" in source:
        # An address may hold a token, so it is not repeated.
        return MissingFileError(
            "An address is not read: there is no such file. Download it and give its path, or give a hub id."
        )
    hint = did_you_mean(path.name, glob.glob("*", root_dir=path.parent))
    return MissingFileError(
        f"{one_line(source, 300)}: no such file, seen from {Path.cwd()}.{hint} A prompt goes in a list. "
        'For a data set on the hub, give its owner and name, as in "openai/gsm8k", and pass format="hub".'
    )
