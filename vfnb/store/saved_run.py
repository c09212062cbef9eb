"""A run directory, opened for reading. Nothing that it names is ever imported or executed."""

import contextlib
import copy
import functools
import os
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from vfnb.records.episode import Episode, Slot
from vfnb.records.errors import ConfigError, StorageError, VfnbWarning
from vfnb.store import layout
from vfnb.store.foreign_folder import Folder, env_name
from vfnb.store.foreign_rows import ForeignReader
from vfnb.store.reader import Entry, Row, RowReader, T, parse_episode, parse_row
from vfnb.support.concurrency import collecting_less_often
from vfnb.support.text import count


@dataclass(eq=False)
class SavedRun:
    """A run's folder, ours or verifiers', opened for reading.

    `writers_manifest` and `unsaved` are the writer's own, where this process is writing the run. A view has
    `only` some slots.
    """

    path: Path
    writers_manifest: layout.Manifest | None = None
    unsaved: list[bytes] | None = None
    only: frozenset[Slot] | None = None

    @functools.cached_property
    def foreign(self) -> Folder | None:
        """Set where verifiers wrote the run."""
        return None if self.writers_manifest else Folder.at(self.path)

    @functools.cached_property
    def reader(self) -> RowReader:
        if self.foreign:
            return ForeignReader(self.foreign, self._warn_of_damage)
        return RowReader(self.path / layout.TRACES, self.unsaved, self._warn_of_damage)

    @classmethod
    def open(cls, location: str | os.PathLike[str]) -> Self:
        path = Path(location).expanduser().resolve()
        path = path.parent if path.name in (layout.TRACES, layout.RESULTS) else path
        if path.is_file():
            raise ConfigError(
                f"{path} is not a run's folder. For transcripts, Inspect's logs or TRL's completions, "
                f"vf.import_run({os.fspath(location)!r}) makes a run of them."
            )
        if not is_run(path):
            raise ConfigError(
                f"There is no run at {path}. Give a run's own folder, such as 'runs/baseline': vf.list_runs('runs') "
                "lists them. The verdicts of a validation are no run, and pandas.read_json reads their "
                f"{layout.RESULTS}. vf.import_run makes a run of a file of transcripts."
            )
        run = cls(path)
        if (path / layout.MANIFEST).exists():
            run.manifest()
        elif run.reader.is_unreadable():
            raise StorageError(
                f"{path} was not written by vfnb, nor by a release of verifiers that it can read. "
                "vf.import_run makes a run of a file of transcripts."
            )
        return run

    @classmethod
    def of(cls, run_or_path: Any) -> "SavedRun":
        if isinstance(saved := getattr(run_or_path, "_saved", None), SavedRun):
            return saved
        if isinstance(run_or_path, str | os.PathLike):
            return cls.open(run_or_path)
        hint = " Is an `await` missing?" if hasattr(run_or_path, "__await__") else ""
        raise ConfigError(f"Expected a Run or the path of its folder, not a {type(run_or_path).__name__}.{hint}")

    def planned(self) -> int:
        """How many episodes the run is to have; 0 for a filtered view, which owes none."""
        return 0 if self.is_filtered else self.manifest().planned

    def manifest(self) -> layout.Manifest:
        if self.foreign:
            return self.foreign.manifest(self.reader.entries())
        if (self.path / layout.MANIFEST).exists():
            saved = layout.read_manifest(self.path)
            # A full disk may have kept the writer from saving how the run ended.
            is_behind = self.writers_manifest and self.writers_manifest.state == "failed" and saved.state == "running"
            return self.writers_manifest if self.writers_manifest and is_behind else saved
        return self.writers_manifest or layout.Manifest(name=self.path.name, state="stopped")

    def settings(self) -> dict[str, Any]:
        return self.foreign.settings() if self.foreign else layout.read_settings(self.path)

    def facts(self) -> dict[str, Any]:
        """The config, with what vfnb worked out laid over it."""
        settings = self.settings()
        if self.foreign:
            return settings | {"env": settings["env"] | {"id": env_name(settings)}}
        return settings | dict(settings.get("vfnb", {}))

    @property
    def is_imported(self) -> bool:
        """Also true of an import's scans and replays."""
        return not self.foreign and bool(self.facts().get("imported"))

    def clusters(self) -> dict[tuple[str, int], Hashable]:
        """The independent unit of each task that may not be one itself. Errors are taken over these by default.

        An import makes a task of a prompt at each training step, and gives them all one key.
        """
        keys = self.reader.task_keys()
        if not (keys and self.is_imported):
            return {}
        return {(digest, 0): (key, 0) for digest, key in keys.items()}

    @property
    def is_filtered(self) -> bool:
        return self.only is not None

    def restricted_to(self, slots: Iterable[Slot]) -> Self:
        view = copy.copy(self)
        view.only = frozenset(slots)
        return view

    def entries(self) -> list[Entry]:
        return self._selected(self.reader.entries())

    def collect(self, extract: Callable[[Row, Entry], T]) -> list[T]:
        """`extract` of each row. A view reads only its own."""
        if self.only is None:
            return self.reader.collect(extract)
        with self.reader.snapshot() as (entries, line_of), collecting_less_often():
            return [extract(parse_row(line_of(entry)), entry) for entry in self._selected(entries)]

    @contextlib.contextmanager
    def snapshot(self) -> Iterator[tuple[list[Entry], Callable[[Entry], Episode]]]:
        """The entries as they are now, and a function that loads one's episode."""
        with self.reader.snapshot() as (entries, line_of):
            yield self._selected(entries), lambda entry: parse_episode(line_of(entry))

    def _selected(self, entries: list[Entry]) -> list[Entry]:
        return entries if self.only is None else [entry for entry in entries if entry.slot in self.only]

    def _warn_of_damage(self, lines: list[int]) -> None:
        warnings.warn(describe_damage(self.path, lines), VfnbWarning, stacklevel=2)


def describe_damage(path: Path, lines: list[int]) -> str:
    listed = ", ".join(map(str, lines[:10])) + (", …" if len(lines) > 10 else "")
    foreign = Folder.at(path)
    file = foreign.rows.name if foreign else layout.TRACES
    remedy = f" A resume makes what is missing again, and keeps the damaged bytes in {layout.SET_ASIDE}."
    skipped = f"Skipped {count(len(lines), 'damaged row')} of {path.name}/{file}, at line {listed}."
    return skipped if foreign else skipped + remedy


def is_run(path: Path) -> bool:
    return (path / layout.TRACES).is_file() or Folder.at(path) is not None


def runs_under(folder: Path, depth: int = 3) -> Iterator[Path]:
    """Older releases of verifiers put a run as deep as `outputs/evals/<env>--<model>/<id>`."""
    for path in sorted(folder.iterdir()):
        with contextlib.suppress(OSError):
            if is_run(path):
                yield path
            elif depth > 1 and path.is_dir() and not path.name.startswith("."):
                yield from runs_under(path, depth - 1)
