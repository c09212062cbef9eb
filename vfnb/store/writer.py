"""The one writer of a run directory. No row that it has been given is ever destroyed."""

import contextlib
import errno
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import filelock

from vfnb.records.errors import StorageError
from vfnb.store import layout
from vfnb.store.foreign.folder import Folder
from vfnb.store.layout import Manifest
from vfnb.store.reader import RowReader
from vfnb.support.text import count

_in_memory: dict[str, list[bytes]] = {}

_FIXES = {
    errno.ENOSPC: "Free some space",
    errno.EDQUOT: "Free some space",
    errno.EFBIG: "Raise the limit on file size",
    errno.ENOENT: "The folder was moved or deleted during the run. Put it back",
}


def keep(run_id: str, rows: list[bytes]) -> Path | None:
    """Returns the file that now holds the rows, if the temporary folder had room."""
    _in_memory[run_id] = rows
    try:
        with tempfile.NamedTemporaryFile(prefix=_prefix(run_id), suffix=".jsonl", delete=False) as file:
            file.writelines(rows)
    except OSError:
        return None
    return Path(file.name)


def find(run_id: str) -> list[bytes]:
    saved = [line for file in _files(run_id) for line in file.read_bytes().splitlines(keepends=True)]
    return list(dict.fromkeys([*(line for line in saved if line.endswith(b"\n")), *_in_memory.get(run_id, ())]))


def release(run_id: str) -> None:
    """Call it once the rows are in the run's own files."""
    _in_memory.pop(run_id, None)
    for file in _files(run_id):
        with contextlib.suppress(OSError):
            file.unlink()


def _prefix(run_id: str) -> str:
    return f"vfnb-unsaved-{re.sub(r'[^0-9a-f]', '', run_id)}-"


def _files(run_id: str) -> list[Path]:
    files = Path(tempfile.gettempdir()).glob(f"{_prefix(run_id)}*.jsonl")
    # The folder is shared, so another user could plant rows there.
    own = [file for file in files if not hasattr(os, "getuid") or file.lstat().st_uid == os.getuid()]
    return sorted(own, key=lambda file: file.stat().st_mtime_ns)


def refuse_if_foreign(path: Path) -> None:
    layout.refuse_other_kinds(path, "run")
    if Folder.at(path):
        raise StorageError(
            f"{path} was not written by vfnb, which never changes a run of verifiers'. Choose another name. "
            "vf.open_run reads that run, and env.replay scores it again."
        )


class RunWriter:
    """Holds the directory's lock from construction until `close`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.unsaved: list[bytes] = []
        """Rows that could not be written."""
        self._descriptor: int | None = None
        self._size = 0
        self._fault: OSError | None = None
        self._is_new = not path.exists()
        self._lock = filelock.FileLock(path / layout.LOCK, thread_local=False)
        with self._explained():
            refuse_if_foreign(path)
            path.mkdir(parents=True, exist_ok=True)
            try:
                self._lock.acquire(timeout=0)
            except filelock.Timeout:
                raise StorageError(
                    f"Another run is writing to {path}, in this process or another. Wait for it, stop it "
                    "(env.last_run.stop()), or choose another name. To read it meanwhile, use vf.open_run."
                ) from None

    def saved_manifest(self) -> Manifest | None:
        return layout.read_manifest(self.path) if (self.path / layout.MANIFEST).exists() else None

    def begin(self, manifest: Manifest, settings: dict[str, Any]) -> None:
        """Save what the run is, and get ready to append."""
        self.manifest = manifest
        with self._explained():
            layout.write_json(self.path / layout.SETTINGS, settings)
            layout.write_json(self.path / layout.MANIFEST, manifest)
            flags = os.O_RDWR | os.O_APPEND | os.O_CREAT | getattr(os, "O_BINARY", 0)
            self._descriptor = os.open(self.path / layout.TRACES, flags, 0o666)
            self._size = os.fstat(self._descriptor).st_size
            _sync_folder(self.path)

    def append(self, row: bytes) -> None:
        """Hand the row to the operating system, so that it outlives this process. If that fails, it is kept."""
        assert self._descriptor is not None
        if self._fault is None:
            try:
                written = os.write(self._descriptor, row)
                while written < len(row):
                    written += os.write(self._descriptor, row[written:])
                self._size += written
                return
            except OSError as error:
                self._fault = error
                with contextlib.suppress(OSError):
                    os.ftruncate(self._descriptor, self._size)
        self.unsaved.append(row)
        raise self._error(self._fault)

    def sync(self) -> None:
        """Make what was appended outlive a power cut. It may be called from another thread."""
        with self._explained(), (self.path / layout.TRACES).open("r+b") as file:
            os.fsync(file.fileno())

    def rewrite(
        self,
        kept: Collection[int],
        parked: Collection[int] = (),
        added: Iterable[bytes] = (),
        stop_reading: Callable[[], object] = lambda: None,
    ) -> None:
        """Replace the file with the lines at the `kept` offsets and the `added` rows.

        Every other line is first made safe in the parked or the set-aside file. `stop_reading` is called once
        `added` is used up, since Windows cannot replace a file that is open.
        """
        traces, draft = self.path / layout.TRACES, self.path / f"{layout.TRACES}.tmp"
        with self._explained(), contextlib.ExitStack() as clean_up:
            clean_up.callback(draft.unlink, missing_ok=True)
            aside, park = _Appender(self.path / layout.SET_ASIDE), _Appender(self.path / layout.PARKED)
            with aside, park, draft.open("wb") as current:
                for offset, line in _lines(traces):
                    (current if offset in kept else park if offset in parked else aside).write(line)
                current.writelines(added)
                _flush_to_disk(current)
            stop_reading()
            draft.replace(traces)
            _sync_folder(self.path)

    def park(self, rows: Iterable[bytes]) -> None:
        with self._explained(), _Appender(self.path / layout.PARKED) as file:
            for row in rows:
                file.write(row)

    def finish(self, *, compact: bool) -> None:
        """Save the manifest and release the lock. `compact` moves superseded rows aside, for verifiers' reader."""
        try:
            self._close_rows()
            if self._fault:
                raise self._error(self._fault, self._rescue())
            self.sync()
            if compact:
                self.rewrite({entry.offset for entry in RowReader(self.path / layout.TRACES).entries()})
        except StorageError as error:
            self.manifest.state, self.manifest.error = "failed", str(error)
            raise
        finally:
            with contextlib.suppress(OSError):
                if self.path.is_dir():
                    layout.write_json(self.path / layout.MANIFEST, self.manifest)
            self.close(tidy=self.manifest.state == "failed" and not self.unsaved)

    def close(self, *, tidy: bool = False) -> None:
        """Release the lock. `tidy` removes the folder if this writer made it and it has no rows."""
        self._lock.release()
        traces = self.path / layout.TRACES
        with contextlib.suppress(OSError):
            if tidy and self._is_new and not (traces.exists() and traces.stat().st_size):
                shutil.rmtree(self.path / "configs", ignore_errors=True)
                for name in (layout.TRACES, layout.MANIFEST, layout.LOCK):
                    (self.path / name).unlink(missing_ok=True)
                self.path.rmdir()

    def _close_rows(self) -> None:
        if self._descriptor is None:
            return
        with os.fdopen(self._descriptor, "rb") as file:
            self._descriptor = None
            # Writes to a deleted file succeed, and vanish when it is closed.
            if os.fstat(file.fileno()).st_nlink == 0:
                file.seek(0)
                self.unsaved[:0] = file.readlines()
                self._fault = FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))

    def _rescue(self) -> str:
        if not self.unsaved:
            return ""
        file = keep(self.manifest.id, list(self.unsaved))
        where = f"in env.last_run and in {file}" if file else "in env.last_run, until this process ends"
        return f" {count(len(self.unsaved), 'finished episode')} could not be written and wait {where}."

    def _error(self, error: OSError, rescued: str = "") -> StorageError:
        fix = _FIXES.get(error.errno or 0, "Make the folder writable or choose another output_dir")
        return StorageError(
            f"Cannot write to {self.path}: {error.strerror or error}.{rescued} "
            f"{fix}, then run again with name={self.path.name!r} and resume=True."
        )

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except StorageError:
            raise
        except OSError as error:
            raise self._error(error) from None


class _Appender(contextlib.AbstractContextManager["_Appender"]):
    """Appends to a file that is made only if something is written, and syncs it on the way out."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file: BinaryIO | None = None

    def write(self, line: bytes) -> None:
        if self._file is None:
            self._file = self._path.open("a+b")
            if self._file.tell():
                self._file.seek(-1, os.SEEK_END)
                # A crash may have torn the last line, which must not swallow the next.
                self._file.write(b"" if self._file.read(1) == b"\n" else b"\n")
        self._file.write(line)

    def __exit__(self, *_: object) -> None:
        if self._file:
            with self._file:
                _flush_to_disk(self._file)
            _sync_folder(self._path.parent)


def _lines(file: Path) -> Iterator[tuple[int, bytes]]:
    if not file.exists():
        return
    offset = 0
    with file.open("rb") as stream:
        for line in stream:
            if line.strip():
                yield offset, line if line.endswith(b"\n") else line + b"\n"
            offset += len(line)


def _flush_to_disk(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())


def _sync_folder(path: Path) -> None:
    with contextlib.suppress(OSError):  # Windows and some network file systems cannot.
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
