"""Transcripts that other tools wrote, made into a run."""

import contextlib
import functools
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from vfnb.engine.resume import SavedEpisodes
from vfnb.records.episode import RunRef
from vfnb.records.errors import ConfigError, ResumeError
from vfnb.run import Run
from vfnb.store import layout
from vfnb.store.saved_run import SavedRun, is_run
from vfnb.store.writer import RunWriter, run_path
from vfnb.support.concurrency import collecting_less_often
from vfnb.support.text import did_you_mean, one_line, printable
from vfnb.tasks.readers import MissingFileError
from vfnb.tasks.readers.common import Fault
from vfnb.tasks.readers.streams import file_rows, head_of, object_rows
from vfnb.transcripts import inspect_logs, trl
from vfnb.transcripts.episodes import Source, Spool
from vfnb.transcripts.tables import Columns, read_table

__all__ = ["import_run"]


def import_run(
    source: str | os.PathLike[str] | Iterable[Any],
    *,
    messages: str | Sequence[str] | None = None,
    reward: str | Sequence[str] | None = None,
    task: str | None = None,
    name: str | None = None,
    output_dir: str | os.PathLike[str] = "runs",
) -> Run:
    """Make a run of transcripts from elsewhere. Nothing in them is executed or fetched.

    A column with one value in each task becomes a task field, and any other a field of the episode. A `step` column
    keeps each training step's rollouts apart. A missing score stays missing.

    >>> run = vf.import_run("transcripts.jsonl.gz", messages="traj", reward="reward", task="task_id")

    Args:
        source: Rows, a DataFrame, or a JSON, JSONL or Parquet file of OpenAI- or Anthropic-style messages, gzipped or
            not; an Inspect `.eval` or `.json` log; or a file or folder of TRL's logged completions.
        messages: The column of messages, or several to join, as in `["prompt", "completion"]`. This and the next two
            can be left out where just one column has a usual name.
        reward: The column of scores, or several, which are added up. In an Inspect log, the scorers.
        task: The column that names the task. Give the column of messages to group by the prompt.
    """
    if not isinstance(task, str | None):
        raise ConfigError(f'task= takes the name of one column, such as "task_id", not {one_line(repr(task))}.')
    columns = Columns(_names(messages, "messages"), _names(reward, "reward"), task)
    try:
        with collecting_less_often():
            found = _read(source, columns)
            path = run_path(output_dir, name, found.name, "import")
            with _new_run(path) as writer:
                _write(found, writer, os.fspath(output_dir))
    except Fault as fault:
        label = os.fspath(source) if isinstance(source, str | os.PathLike) else "The source"
        raise ConfigError(printable(f"{label}: {fault}")) from None
    return Run(SavedRun.open(path))


def _names(given: Any, argument: str) -> list[str] | None:
    names = [given] if isinstance(given, str) else given
    if names is None:
        return None
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise ConfigError(f"{argument}= takes the name of a column, or a list of them, not {one_line(repr(given))}.")
    return list(dict.fromkeys(names))


def _read(source: Any, columns: Columns) -> Source:
    if not isinstance(source, str | os.PathLike):
        if isinstance(source, Mapping | bytes | Run) or not isinstance(source, Iterable):
            kind = type(source).__name__
            raise ConfigError(f"import_run takes a file's path, a DataFrame or a list of rows, not a {kind}.")
        return read_table("rows", functools.partial(object_rows, source), columns, once=isinstance(source, Iterator))
    path = Path(source).expanduser()
    if "://" in os.fspath(source):
        # An address may hold a token, so it is not repeated.
        raise MissingFileError("An address is not read. Download the file and give its path.")
    if not path.exists():
        hint = did_you_mean(path.name, [other.name for other in path.parent.glob("*")])
        raise MissingFileError(f"{one_line(os.fspath(source), 300)}: no such file, seen from {Path.cwd()}.{hint}")
    if path.is_dir():
        if is_run(path):
            raise Fault("it is a run already. Open it with vf.open_run.")
        return read_table(path.resolve().name, functools.partial(trl.folder_rows, path), columns)
    head = head_of(path)
    if not inspect_logs.is_log(path, head):
        return read_table(path.name.partition(".")[0], functools.partial(file_rows, path), columns)
    if columns.messages or columns.task:
        raise Fault("an Inspect log says where its messages and tasks are. Leave out messages= and task=.")
    return inspect_logs.read_log(path, head, columns.reward)


@contextlib.contextmanager
def _new_run(path: Path) -> Iterator[RunWriter]:
    """A locked folder that has no results, and is left with none if the import fails."""
    with contextlib.ExitStack() as stack:
        writer = RunWriter(path, "import again")
        stack.callback(writer.close, tidy=True)
        SavedEpisodes(writer, writer.saved_manifest() or layout.Manifest(name=path.name)).refuse_if_any(
            "choose another name"
        )
        if (path / layout.JOURNAL).exists():
            raise ResumeError(f"Run {path.name!r} has replies that were paid for. Choose another name.")
        had_images = (path / layout.IMAGES).exists()
        try:
            yield writer
        except BaseException:
            (path / layout.TRACES).unlink(missing_ok=True)
            if not had_images:
                shutil.rmtree(path / layout.IMAGES, ignore_errors=True)
            raise


def _write(source: Source, writer: RunWriter, output_dir: str) -> None:
    manifest = layout.Manifest(name=writer.path.name, state="finished")
    # Beside the run, since the system's temporary folder may be in memory.
    with writer.explained(), tempfile.TemporaryFile(dir=writer.path) as file:
        spool = Spool(file)
        spool.fill(source)
        if not spool.size:
            raise Fault("it has no samples. Inspect leaves them out with log_samples=False.")
        writer.rewrite(kept=(), added=spool.rows(source.name, RunRef(id=manifest.id, name=manifest.name)))
    manifest.planned, manifest.caveats = spool.size, source.caveats
    place = {"env": {"id": source.name}, "output_dir": output_dir, "run": {"name": manifest.name}}
    writer.begin(manifest, source.settings | place | {"vfnb": {"imported": True}}, {})
    writer.finish(compact=False)
