"""The writing of output folders: the lock that runs, validations and prompt searches share, and a run's writer.

No row that a writer has been given is ever destroyed.
"""

import contextlib
import errno
import json
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, Literal

import filelock

from vfnb.records.errors import ConfigError, ResumeError, StorageError
from vfnb.records.trace import new_id
from vfnb.store import layout
from vfnb.store.foreign_folder import Folder
from vfnb.store.images import ImageFolder
from vfnb.store.reader import RowReader
from vfnb.store.source import Sections
from vfnb.support.jsonable import jsonable
from vfnb.support.text import count

Kind = Literal["run", "prompt search", "validation", "sweep"]

_MARKS = {"run": layout.MANIFEST, "prompt search": layout.SEARCH_JOURNAL, "validation": layout.VALIDATION_SETTINGS}
_MARKS |= {"sweep": layout.SWEEP}
_FIXES = {
    errno.ENOSPC: "Free some space",
    errno.EDQUOT: "Free some space",
    errno.EFBIG: "Raise the limit on file size",
    errno.ENOENT: "The folder was moved or deleted during the run. Put it back",
}

_rescued: dict[str, list[bytes]] = {}
"""Rows that the disk would not take, by the id of their run."""


def run_path(output_dir: str | os.PathLike[str], name: str | None, *name_parts: str) -> Path:
    """Where a run goes. With no `name`, one is made up from the parts and the time."""
    if name is None:
        slugs = [re.sub(r"[^\w.+]+", "-", part).strip("-.").lower()[:48] for part in name_parts]
        name = "--".join([*filter(None, slugs), f"{time.strftime('%Y%m%d-%H%M%S')}-{new_id()[:8]}"])
    elif not isinstance(name, str) or name.strip(". ") == "" or re.search(r"[/\\\x00-\x1f]", name):
        raise ConfigError(
            f"name={name!r} must be a plain folder name, with no slash. Choose the place with output_dir."
        )
    return Path(output_dir).expanduser().resolve() / name


def refuse_if_foreign(path: Path, kind: Kind = "run") -> None:
    """All kinds take their names in one output folder, and none may write into another's, or into verifiers' run."""
    held = [name for name, mark in _MARKS.items() if os.path.exists(path / mark)]
    if held and kind not in held:
        raise ResumeError(f"{path} holds a {held[0]}. Give the {kind} another name.")
    if kind == "validation" and ((path / layout.TRACES).exists() or (path / "metadata.json").exists()):
        raise ResumeError(f"{path} holds a run. Give the validation another name.")
    if kind in ("prompt search", "sweep") and not held and any(path.glob("[!.]*")):
        raise ResumeError(f"{path} holds something other than a {kind}. Give the {kind} another name.")
    if kind == "run" and path.exists() and Folder.at(path):
        raise StorageError(
            f"{path} was not written by vfnb, which never changes a run of verifiers'. Choose another name. "
            "vf.open_run reads that run, and env.replay scores it again."
        )


def write_whole(file: Path, content: bytes) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    with _replacing(file) as draft:
        draft.write(content)


def write_json(file: Path, value: Any) -> None:
    write_whole(file, json.dumps(jsonable(value), indent=2, ensure_ascii=False).encode() + b"\n")


class LockedFolder:
    """The folder of a run, a validation or a prompt search, locked from construction until `close`."""

    def __init__(self, path: Path, kind: Kind, way_on: str | None = None) -> None:
        self.path = path
        self._way_on = way_on or f"run again with name={path.name!r} and resume=True"
        self._lock = filelock.FileLock(path / layout.LOCK, thread_local=False)
        with self.explained():
            refuse_if_foreign(path, kind)
            path.mkdir(parents=True, exist_ok=True)
            try:
                self._lock.acquire(timeout=0)
            except filelock.Timeout:
                raise StorageError(
                    f"Another {kind} is writing to {path}, in this process or another. Wait for it, choose another "
                    "name, or stop it, as env.last_run.stop() does a run."
                ) from None

    def close(self) -> None:
        self._lock.release()

    @contextlib.contextmanager
    def explained(self) -> Iterator[None]:
        """Turn an OSError into a StorageError that says what to do."""
        try:
            yield
        except StorageError:
            raise
        except OSError as error:
            raise self._error(error) from None

    def _error(self, error: OSError, rescued: str = "") -> StorageError:
        fix = _FIXES.get(error.errno or 0, "Make the folder writable or choose another output_dir")
        return StorageError(
            f"Cannot write to {self.path}: {error.strerror or error}.{rescued} {fix}, then {self._way_on}."
        )


class RunWriter(LockedFolder):
    """The one writer of a run's folder."""

    def __init__(self, path: Path, way_on: str | None = None) -> None:
        self.unsaved: list[bytes] = []
        """Rows that could not be written."""
        self._fault: OSError | None = None
        self._images = ImageFolder(path)
        self._is_new = not path.exists()
        super().__init__(path, "run", way_on)

    def saved_manifest(self) -> layout.Manifest | None:
        return layout.read_manifest(self.path) if (self.path / layout.MANIFEST).exists() else None

    def begin(self, manifest: layout.Manifest, settings: dict[str, Any], source: Sections) -> None:
        """Save what the run is, and get ready to append."""
        self.manifest = manifest
        if (self.path / layout.IMAGES).exists():
            manifest.format = layout.FORMAT
        with self.explained():
            write_json(self.path / layout.SETTINGS, settings)
            write_json(self.path / layout.SOURCE, source)
            write_json(self.path / layout.MANIFEST, manifest)
            self._file = (self.path / layout.TRACES).open("a+b", buffering=0)
            self._size = self._file.tell()
            _sync_folder(self.path)

    def append(self, row: bytes) -> None:
        """Hand the row to the operating system, so that it outlives this process. If that fails, it is kept."""
        if self._fault is None:
            try:
                line = self._images.without_images(row, self._write_image)
                written = os.write(self._file.fileno(), line)
                while written < len(line):
                    written += os.write(self._file.fileno(), line[written:])
                self._size += written
                return
            except OSError as error:
                self._fault = error
                with contextlib.suppress(OSError):
                    self._file.truncate(self._size)
        self.unsaved.append(row)
        raise self._error(self._fault)

    def _write_image(self, file: Path, data: bytes) -> None:
        file.parent.mkdir(exist_ok=True)  # Which fails, as it should, if the run's folder is gone.
        manifest = getattr(self, "manifest", None) or self.saved_manifest()
        if manifest and manifest.format < layout.FORMAT:
            manifest.format = layout.FORMAT
            write_json(self.path / layout.MANIFEST, manifest)
        write_whole(file, data)

    def sync(self) -> None:
        """Make what was appended outlive a power cut. It may be called from another thread."""
        with self.explained():
            with (self.path / layout.TRACES).open("r+b") as file:
                os.fsync(file.fileno())
            with contextlib.suppress(FileNotFoundError), (self.path / layout.JOURNAL).open("r+b") as file:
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
        traces = self.path / layout.TRACES

        def sort_out(draft: BinaryIO) -> Iterator[bytes]:
            """Copy the kept lines to the draft, and give those to set aside."""
            for offset, line in _lines(traces):
                if offset in kept:
                    draft.write(line)
                elif offset not in parked:
                    yield line

        with self.explained(), _replacing(traces) as draft:
            if parked:
                self.park(line for offset, line in _lines(traces) if offset in parked and offset not in kept)
            _append(self.path / layout.SET_ASIDE, sort_out(draft))
            draft.writelines(self._images.without_images(row, self._write_image) for row in added)
            stop_reading()
        _sync_folder(self.path)

    def park(self, rows: Iterable[bytes]) -> None:
        with self.explained():
            _append(self.path / layout.PARKED, iter(rows))

    def finish(self, *, compact: bool) -> None:
        """Save the manifest and release the lock. `compact` moves superseded rows aside, for verifiers' reader."""
        try:
            with self._file as file:
                # Writes to a deleted file succeed, and vanish when it is closed.
                if os.fstat(file.fileno()).st_nlink == 0:
                    file.seek(0)
                    self.unsaved[:0] = file.readall().splitlines(keepends=True)
                    self._fault = FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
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
                    write_json(self.path / layout.MANIFEST, self.manifest)
            self.close(tidy=self.manifest.state == "failed" and not self.unsaved)

    def close(self, *, tidy: bool = False) -> None:
        """Release the lock. `tidy` removes the folder if this writer made it and it has no replies."""
        super().close()
        paid_for = (self.path / name for name in (layout.TRACES, layout.JOURNAL))
        with contextlib.suppress(OSError):
            if tidy and self._is_new and not any(file.exists() and file.stat().st_size for file in paid_for):
                shutil.rmtree(self.path / "configs", ignore_errors=True)
                for name in (layout.TRACES, layout.MANIFEST, layout.SOURCE, layout.LOCK):
                    (self.path / name).unlink(missing_ok=True)
                self.path.rmdir()

    def _rescue(self) -> str:
        """Keep the unsaved rows for a resume, in memory and in a temporary file. Returns a sentence saying where."""
        if not self.unsaved:
            return ""
        _rescued[self.manifest.id] = list(self.unsaved)
        try:
            with tempfile.NamedTemporaryFile(prefix=_prefix(self.manifest.id), suffix=".jsonl", delete=False) as file:
                file.writelines(self.unsaved)
            where = f"in env.last_run and in {file.name}"
        except OSError:
            where = "in env.last_run, until this process ends"
        return f" {count(len(self.unsaved), 'finished episode')} could not be written and wait {where}."


def rescued_rows(run_id: str) -> list[bytes]:
    """The rescued rows of a run: those that the disk would not take, and that wait for a resume."""
    saved = [line for file in _files(run_id) for line in file.read_bytes().splitlines(keepends=True)]
    return list(dict.fromkeys([*(line for line in saved if line.endswith(b"\n")), *_rescued.get(run_id, ())]))


def release_rescued(run_id: str) -> None:
    _rescued.pop(run_id, None)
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


@contextlib.contextmanager
def _replacing(file: Path) -> Iterator[BinaryIO]:
    """A draft that replaces the file whole, or not at all."""
    draft = file.with_name(f"{file.name}.tmp")
    try:
        with draft.open("wb") as stream:
            yield stream
            _flush_to_disk(stream)
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)


def _append(file: Path, lines: Iterator[bytes]) -> None:
    """Append the lines and sync them. With none, no file is made."""
    if first := next(lines, None):
        with file.open("a+b") as stream:
            stream.seek(max(0, stream.tell() - 1))
            # A crash may have torn the last line, which must not swallow the next.
            stream.write(first if stream.read(1) in (b"", b"\n") else b"\n" + first)
            stream.writelines(lines)
            _flush_to_disk(stream)
        _sync_folder(file.parent)


def _lines(file: Path) -> Iterator[tuple[int, bytes]]:
    offset = 0
    with contextlib.suppress(FileNotFoundError), file.open("rb") as stream:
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
