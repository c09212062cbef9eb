"""Parquet files, and data sets that the `datasets` package loads."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vfnb.records.errors import describe
from vfnb.support.importing import require
from vfnb.support.text import one_line
from vfnb.tasks.readers.common import Fault, Options, check_shape, check_size, check_unique, choose

# Small, because a value that is stored once and repeated shows its size only when it is read.
_BATCH_ROWS = 256

_LOG_IN = "log in with `hf auth login`, or set HF_TOKEN"
# By their words, since `datasets` raises one class for the first three and plain built-in ones for the rest.
_ADVICE = {
    "is a gated dataset": f"Accept its terms on its page there, and {_LOG_IN}.",
    "Revision '": "Check revision=.",
    "DatasetNotFoundError": f"There is no such file either, so check the id. For a private data set, {_LOG_IN}.",
    "Couldn't find cache": "The hub is out of reach, so only a subset= that was loaded before can be read.",
    "Config name is missing|BuilderConfig '|configurations in the cache": "Name one with subset=.",
    "ConnectionError": "It is not in the cache either. Check the network, HF_HUB_OFFLINE and HF_ENDPOINT.",
    "scripts are no longer supported": "Download its data, and give the file's path.",
}


def parquet_rows(data: bytes, max_bytes: int) -> list[dict[str, Any]]:
    arrow = require("pyarrow", extra="data", purpose="Reading Parquet")
    parquet = require("pyarrow.parquet", extra="data", purpose="Reading Parquet")
    rows: list[dict[str, Any]] = []
    try:
        file = parquet.ParquetFile(arrow.BufferReader(data))
        metadata, schema = file.metadata, file.schema_arrow
        check_shape(metadata.num_rows, metadata.num_columns)
        check_size(sum(metadata.row_group(n).total_byte_size for n in range(metadata.num_row_groups)), max_bytes)
        check_unique(schema.names, "two columns")
        # All but the row labels that pandas saves for a frame that was filtered or shuffled.
        names = [field.name for field in schema if field.name != "__index_level_0__" or "int" not in str(field.type)]
        size = 0
        for batch in file.iter_batches(_BATCH_ROWS):
            size += batch.nbytes
            check_size(size, max_bytes)
            rows += batch.select(names).to_pylist(maps_as_pydicts="strict")
    except (arrow.ArrowException, OSError, ValueError, KeyError, OverflowError) as error:
        raise Fault(f"the Parquet data is damaged or cut short ({one_line(str(error), 200)}). Save it again.") from None
    return rows


def hub_rows(name: str, options: Options) -> list[dict[str, Any]]:
    datasets = require("datasets", extra="data", purpose=f"There is no file {name!r}, and loading it from the hub")
    if os.path.isdir(name):
        raise Fault("a folder here has that name, and would be read in place of the hub's data set. Name a file in it.")
    with _explained():
        builder = datasets.load_dataset_builder(name, options.subset, revision=options.revision)
    if any(kind.__name__ == "Cache" for kind in type(builder).__mro__):
        _check_cached_copy(builder, options)
    split = options.split
    # Chosen before the download, which takes in every split. Slices and sums are left to `datasets`.
    if split is None or not re.search(r"^all$|[\[+]", split):
        split = choose("split", [str(name) for name in builder.config.data_files or builder.info.splits], split)
    with _explained():
        builder.download_and_prepare()
        dataset = builder.as_dataset(split=split)
    return _dataset_rows(dataset, options)


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # The package and its HTTP client share no base class of errors.
        cause = describe(error)
        advice = next((advice for words, advice in _ADVICE.items() if re.search(words, cause)), "")
        cause = one_line(re.split(r"\n(?:Example of usage|Please specify)", cause)[0], 2000)
        raise Fault(f"it could not be loaded from the hub ({cause}). {advice}".rstrip()) from error


def _check_cached_copy(builder: Any, options: Options) -> None:
    """When the hub does not answer, `datasets` takes its latest copy, whichever revision or config that is."""
    revision, subset = options.revision, builder.config.name
    if revision not in (None, "main") and not builder.hash.startswith(revision):
        raise Fault(
            f"the hub did not give revision {revision!r}. The latest copy in the cache is that of {builder.hash}. "
            "Check the network, or name that commit with revision=."
        )
    if options.subset is None and subset != "default":
        raise Fault(
            f"the hub is out of reach, and the cache holds {subset!r}, which may not be the default. "
            f"Check the network, or pass subset={subset!r}."
        )


def saved_dataset_rows(folder: Path, options: Options) -> list[dict[str, Any]]:
    if not any((folder / name).is_file() for name in ("state.json", "dataset_dict.json")):
        names = one_line(", ".join(sorted(path.name for path in folder.glob("[!.]*"))), 200) or "nothing"
        raise Fault(f"it is a folder, and not one from Dataset.save_to_disk. Name a file in it; it holds {names}.")
    datasets = require("datasets", extra="data", purpose="Reading a saved data set")
    try:
        loaded = datasets.load_from_disk(str(folder.resolve()))
    except Exception as error:
        raise Fault(f"the data set is damaged ({one_line(describe(error), 200)}). Save it again.") from error
    if isinstance(loaded, dict):
        loaded = loaded[choose("split", list(loaded), options.split)]
    elif options.split is not None:
        raise Fault("it has no splits. Leave split= out.")
    return _dataset_rows(loaded, options)


def _dataset_rows(dataset: Any, options: Options) -> list[dict[str, Any]]:
    check_shape(len(dataset))
    check_size(dataset.data.nbytes * len(dataset) // max(dataset.data.num_rows, 1), options.max_bytes)
    return list(dataset.with_format(None))
