"""From a sweep's cells to runs that are ready to start. Every cell is checked before any folder is changed."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vfnb.engine.launch import Launch, NewEpisodes, RunRequest
from vfnb.engine.resume import adopt_versions
from vfnb.engine.runner import Abandoned, PreparedRun
from vfnb.models.connection import EndpointLimit
from vfnb.records.calls import Spent
from vfnb.records.errors import ConfigError, StorageError
from vfnb.store import layout
from vfnb.store.journal import Spending
from vfnb.store.saved_run import SavedRun, is_run, runs_under
from vfnb.store.writer import refuse_if_foreign
from vfnb.support.text import short_path
from vfnb.sweeps.grid import Cell, Labels

HOW_TO_RESUME = "run the sweep again"


class CellRun:
    """A cell's run, with its folder locked. Cells with the same `endpoint` share its places."""

    def __init__(self, labels: Labels, endpoint: EndpointLimit, launch: Launch) -> None:
        assert isinstance(launch.source, NewEpisodes)
        self.labels, self.endpoint, self.launch = labels, endpoint, launch
        self.scheduler, self.source = launch.scheduler, launch.source
        self.planned = len(self.source.plan)
        self.source.how_to_resume = HOW_TO_RESUME

    @property
    def started(self) -> int:
        """How many of its episodes have a transcript, or are making one."""
        return self.planned - min(self.scheduler.unstarted, self.source.to_play)

    @property
    def is_rescoring(self) -> bool:
        """Whether its next episode is only to be scored again. Those come first."""
        return self.scheduler.unstarted > self.source.to_play


@dataclass
class SweepLaunch:
    """A sweep that is ready to start."""

    runs: list[CellRun] = field(default_factory=list)
    spent_elsewhere: Spent = field(default_factory=Spent)
    """On cells of earlier starts that this one leaves out."""

    def discard(self) -> None:
        for run in self.runs:
            run.launch.discard()

    def spent(self) -> Spent:
        """All that the sweep has paid for, but for the episodes in flight."""
        total = self.spent_elsewhere.copy()
        for run in self.runs:
            total.add(run.source.spent)
        return total


def prepare(
    path: Path, cells: Sequence[tuple[Cell, RunRequest, EndpointLimit]], reuse: Any, abandoned: threading.Event
) -> SweepLaunch:
    """Check every cell, then take their folders. No model is called. `reuse` is an earlier sweep's path, or a run."""
    refuse_if_foreign(path, "sweep")
    present = {cell.folder for cell, _, _ in cells}
    left_out = [saved for saved in _runs_in(path) if saved.path.name not in present]
    earlier = [*_reusable(reuse), *left_out]
    # Cells share their code, and only the last one to end has seen what became of its counters and caches.
    for folder in present:
        adopt_versions(path / folder)
    prepared_runs = []
    for cell, request, _ in cells:
        with naming(cell.labels, path / cell.folder):
            prepared = request.resolve(cell.env_spec, cell.tasks, abandoned)
            request.check_folder(prepared)
        if reuse is not None or not is_run(prepared.path):
            request.reuse = reuse if isinstance(reuse, SavedRun) else _predecessor(cell, prepared, earlier)
        prepared_runs.append(prepared)
    _mark(path)
    launch = SweepLaunch()
    for saved in left_out:
        launch.spent_elsewhere.add(Spending.of(saved).total())
    with contextlib.ExitStack() as if_refused:
        if_refused.callback(launch.discard)
        for (cell, request, endpoint), prepared in zip(cells, prepared_runs, strict=True):
            if abandoned.is_set():
                raise Abandoned
            with naming(cell.labels, prepared.path):
                launch.runs.append(CellRun(cell.labels, endpoint, request.launch(prepared, abandoned)))
        if_refused.pop_all()
    return launch


@contextlib.contextmanager
def naming(labels: Labels, folder: Path) -> Iterator[None]:
    """Say which cell a refusal is about. Where it offers the cell's folder for `reuse=`, offer the sweep's."""
    try:
        yield
    except ConfigError as error:
        text = str(error).replace(f"reuse={short_path(folder)!r}", f"reuse={short_path(folder.parent)!r}")
        error.args = (f"In the cell {labels}: {text}",)
        raise


def _mark(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
        (path / layout.SWEEP).touch()
    except OSError as error:
        raise StorageError(f"Cannot write to {path}: {error.strerror}. Choose another name or output_dir.") from None


def _runs_in(folder: Path) -> list[SavedRun]:
    """Its cells. Their scans and replays lie beside them, and are no part of the sweep."""
    runs = map(SavedRun, runs_under(folder, depth=1) if folder.is_dir() else ())
    return [run for run in runs if run.manifest().source is None]


def _reusable(reuse: Any) -> list[SavedRun]:
    return _runs_in(reuse) if isinstance(reuse, Path) else []


def _predecessor(cell: Cell, prepared: PreparedRun, earlier: list[SavedRun]) -> SavedRun | None:
    """The run to take replies from: this cell in another sweep, or under its environment's former name."""
    alike = [saved for saved in earlier if saved.path.name.endswith(cell.digest)]
    if same := next((saved for saved in alike if saved.path.name == cell.folder), None):
        return same
    planned = {task.hash for task in prepared.plan.tasks} if alike else set()
    shared = {saved: sum(entry.slot.hash in planned for entry in saved.entries()) for saved in alike}
    return max((saved for saved in alike if shared[saved]), key=shared.__getitem__, default=None)
