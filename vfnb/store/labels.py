"""A run's labels, in a file that is only ever appended to. A run shares them with those that were made from it."""

import contextlib
import json
import os
import time
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vfnb.records.errors import StorageError, VfnbError, VfnbWarning
from vfnb.store.saved_run import SavedRun, is_run

FILE = "labels.jsonl"

Label = bool | int | float | str
Draw = tuple[int, int]
"""The seed and the size of a random sample."""


@dataclass
class SavedLabels:
    """The latest label of each episode, by the labels' name and then the episode's id, and the samples drawn."""

    by_name: dict[str, dict[str, Label]] = field(default_factory=dict)
    draws: set[Draw] = field(default_factory=set)

    @classmethod
    def of(cls, run: SavedRun) -> "SavedLabels":
        saved = cls()
        for record in _records(run):
            if "seed" in record:
                saved.draws.add((record["seed"], record["n"]))
            elif record["label"] is None:
                saved.by_name.get(record["name"], {}).pop(record["episode_id"], None)
            else:
                saved.by_name.setdefault(record["name"], {})[record["episode_id"]] = record["label"]
        return saved


def save_labels(run: SavedRun, name: str, labels: dict[str, Label | None], draws: Iterable[Draw]) -> None:
    """They are on the disk when this returns. None takes a label off."""
    now = time.time()
    records: list[dict[str, Any]] = [{"time": now, "seed": seed, "n": n} for seed, n in draws]
    records += [{"time": now, "name": name, "episode_id": id, "label": label} for id, label in labels.items()]
    own, *of_sources = _files(run)
    try:
        _append(own, records)
    except OSError as error:
        raise StorageError(
            f"Cannot save labels in {own}: {error.strerror}. Copy the run to a writable folder."
        ) from None
    for file in of_sources:
        with contextlib.suppress(OSError):
            _append(file, records)


def copy_labels(source: SavedRun, folder: Path) -> None:
    """Give a new run its source's labels, so that it keeps them if either is moved."""
    if not (folder / FILE).exists() and (records := _records(source)):
        _append(folder / FILE, records)


def labels_stamp(run: SavedRun) -> list[int]:
    """Changes whenever the labels may have."""
    return [file.stat().st_size for file in _files(run) if file.exists()]


def _files(run: SavedRun) -> list[Path]:
    """Its own file, and those of the runs that it came from. A run of verifiers' is never written in."""
    files: list[Path] = []
    while (file := run.path.with_name(f"{run.path.name}.{FILE}") if run.foreign else run.path / FILE) not in files:
        files.append(file)
        with contextlib.suppress(VfnbError):
            source = run.manifest().source
            if source and is_run(path := run.path.parent / Path(source).name):
                run = SavedRun(path)
    return files


def _records(run: SavedRun) -> list[dict[str, Any]]:
    lines = dict.fromkeys(line for file in _files(run) if file.exists() for line in file.read_bytes().splitlines())
    return sorted(_parsed(filter(bytes.strip, lines), run), key=lambda record: record["time"])


def _parsed(lines: Iterable[bytes], run: SavedRun) -> Iterator[dict[str, Any]]:
    for line in lines:
        record: Any = None
        with contextlib.suppress(ValueError):
            record = json.loads(line)
        match record:
            case {"time": float(), "seed": int(), "n": int()}:
                yield record
            case {"time": float(), "name": str(), "episode_id": str(), "label": None | int() | float() | str()}:
                yield record
            case _:
                warnings.warn(f"Skipped a damaged line in the {FILE} of {run.path.name}.", VfnbWarning, stacklevel=1)


def _append(file: Path, records: Iterable[dict[str, Any]]) -> None:
    with file.open("a+b") as stream:
        stream.seek(max(0, stream.tell() - 1))
        # A crash may have torn the last line, which must not swallow the next.
        start = "" if stream.read(1) in (b"", b"\n") else "\n"
        stream.write((start + "".join(json.dumps(record) + "\n" for record in records)).encode())
        stream.flush()
        os.fsync(stream.fileno())
