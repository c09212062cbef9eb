"""From a source to the reader for its format."""

import os
from pathlib import Path
from typing import Any

from vfnb.records.errors import ConfigError
from vfnb.tasks.readers.content import format_of, read_bytes
from vfnb.tasks.readers.decoding import decode
from vfnb.tasks.readers.delimited import delimited_rows
from vfnb.tasks.readers.faults import Fault
from vfnb.tasks.readers.hub import hub_rows, saved_dataset_rows
from vfnb.tasks.readers.json_shapes import json_rows
from vfnb.tasks.readers.locate import check_hub_id, is_hub_id, missing_file
from vfnb.tasks.readers.options import Options
from vfnb.tasks.readers.parquet import parquet_rows
from vfnb.tasks.readers.workbook import workbook_rows


def read_rows(source: str | os.PathLike[str], wanted: frozenset[str], options: dict[str, Any]) -> list[dict[str, Any]]:
    """The rows of a file, a saved data set or a hub id. `Taskset.from_file` explains the options."""
    if not isinstance(source, str | os.PathLike) or source == "":
        raise ConfigError(f"Give a file's path, not {type(source).__name__ if source else repr(source)}.")
    try:
        rows = _read(source, Options.parse(options, wanted))
        if not rows:
            raise Fault("it has no rows. A table needs a header, such as question,answer, and a row below it.")
    except Fault as fault:
        raise fault.naming(os.fspath(source)) from fault.__cause__
    return rows


def _read(source: str | os.PathLike[str], options: Options) -> list[dict[str, Any]]:
    name = os.fspath(source)
    path = Path(os.path.expanduser(name))
    if options.format == "hub" or (options.format is None and is_hub_id(source)):
        check_hub_id(name)
        options.check_applicable("hub")
        return hub_rows(name, options)
    if not os.path.exists(path):
        raise missing_file(name, path)
    if path.is_dir():
        options.check_applicable("dataset")
        return saved_dataset_rows(path, options)
    return _read_file(path, options)


def _read_file(path: Path, options: Options) -> list[dict[str, Any]]:
    data = read_bytes(path, options.max_bytes)
    kind = format_of(path, data, options.format)
    options.check_applicable(kind)
    if kind == "parquet":
        return parquet_rows(data, options.max_bytes)
    if kind == "xlsx":
        return workbook_rows(data, options)
    text = decode(data, options.encoding)
    if kind in ("json", "jsonl"):
        return json_rows(text, lines=kind == "jsonl", split=options.split)
    return delimited_rows(text, "\t" if kind == "tsv" else ",", options)
