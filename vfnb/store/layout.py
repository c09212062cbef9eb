"""The format of an output folder: the names of its files, and a run's manifest."""

import json
import time
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from vfnb.records.errors import StorageError
from vfnb.records.trace import new_id
from vfnb.support.version import __version__

FORMAT = 2
"""The newest. A run has it only once its rows refer to `images/`, which an older reader would not follow."""

TRACES = "traces.jsonl"
MANIFEST = "vfnb.json"
SETTINGS = "configs/resolved/eval.json"
JOURNAL = "journal.jsonl"
"""The replies of episodes that have no row yet."""
IMAGES = "images"
SOURCE = "source.json"
SET_ASIDE = "set_aside.jsonl"
"""Torn, damaged and superseded lines, byte for byte. Only ever appended to."""
PARKED = "parked.jsonl"
"""Episodes that a resume's selection left out, until one asks for them again. Only ever appended to."""
RESULTS = "results.jsonl"
"""A validation's verdicts, and the rows of a run by verifiers 0.1."""
LOCK = ".lock"
SEARCH_JOURNAL = "search.json"
SWEEP = ".sweep"
"""An empty file that marks a sweep's folder, which holds a run for each cell."""
VALIDATION_SETTINGS = "configs/resolved/validate.json"

RunState = Literal["running", "finished", "stopped", "failed"]


class Manifest(BaseModel):
    """The contents of `vfnb.json`: what a run is, and how far it got."""

    # A resume writes the file again, and must keep what a later release put there.
    model_config = ConfigDict(extra="allow")

    format: int = 1
    vfnb: str = __version__
    """The release that began the run."""
    id: str = Field(default_factory=new_id)
    name: str
    source: str | None = None
    """For a replay, the name of the run that it re-scored."""
    is_resumed: bool = False
    """Whether `Env.run` has gone on with what began as a replay."""
    reuse: str | None = None
    """The path, from this run's folder, of the run whose replies it reuses."""
    tags: dict[str, Any] = Field(default_factory=dict)
    """The user's notes. They are no settings, so a resume never compares them."""
    created: float = Field(default_factory=time.time)
    state: RunState = "running"
    """A killed process leaves `running` behind."""
    planned: int = 0
    repeats: int = 1
    """How many rows each episode has, in a replay that scored it several times."""
    error: str | None = None
    notes: list[str] = Field(default_factory=list)
    """From the latest start."""
    caveats: list[str] = Field(default_factory=list)
    """Ways in which its episodes are unlike each other. They stay for good."""
    edits: dict[str, int] = Field(default_factory=dict)
    """How often each signal was edited in mid-run. It is part of the version, so that a resume scores again."""
    versions: dict[str, str] = Field(default_factory=dict)
    """The version that each digest stands for, of those that the run's code had as it began and ended."""


def read_manifest(path: Path) -> Manifest:
    saved = _read_json(path / MANIFEST)
    if isinstance(saved.get("format"), int) and saved["format"] > FORMAT:
        raise StorageError(f"{path} has run format {saved['format']}, and this vfnb reads up to {FORMAT}. Upgrade it.")
    try:
        return Manifest.model_validate(saved)
    except ValueError:
        raise StorageError(
            f"{path / MANIFEST} is damaged. Delete it; the episodes in {TRACES} open without it."
        ) from None


def read_settings(path: Path) -> dict[str, Any]:
    return _read_json(path / SETTINGS) if (path / SETTINGS).exists() else {}


def _read_json(file: Path) -> dict[str, Any]:
    try:
        return {**json.loads(file.read_bytes())}
    except (ValueError, TypeError):
        raise StorageError(f"{file} is damaged. Delete it; the episodes in {TRACES} open without it.") from None
