"""Writes a project into a folder without harming anything else there."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path

from vfnb.records.errors import ConfigError

MANIFEST = ".vfnb-export.json"


class Destination:
    def __init__(self, path: Path, overwrite: bool) -> None:
        self.path = path
        if any(part.exists() and not part.is_dir() for part in (path, *path.parents)):
            raise ConfigError(f"{path} is a file, or lies in one. Give the path of a folder.")
        if (path / MANIFEST).exists() and not overwrite:
            raise ConfigError(f"{path} holds an earlier export. Pass overwrite=True to replace it.")
        self._ours = {name for name, digest in self._manifest().items() if self._is_unchanged(name, digest)}

    def check(self, names: Iterable[str]) -> None:
        """Raise ConfigError if writing these would replace a file that an export did not leave as it is."""
        if taken := [name for name in names if name not in self._ours and not _is_free(self.path, name)]:
            raise ConfigError(
                f"{self.path} has {', '.join(taken[:5])}, which you wrote or edited, and an export never replaces "
                "your work. Move that away, or choose another folder."
            )

    def write(self, files: Mapping[str, bytes]) -> None:
        self.check(files)
        earlier = {name: _digest((self.path / name).read_bytes()) for name in self._ours}
        digests = {name: _digest(content) for name, content in files.items()}
        # Listed first, so that an interrupt leaves no new file that a later export would take for the user's.
        self._record(digests | earlier)
        for name in self._ours:
            (self.path / name).unlink()
        self._record(digests)
        write_files(self.path, files)

    def _record(self, digests: Mapping[str, str]) -> None:
        write_files(self.path, {MANIFEST: json.dumps({"files": digests}, indent=1).encode()})

    def _manifest(self) -> dict[str, str]:
        try:
            return dict(json.loads((self.path / MANIFEST).read_bytes())["files"])
        except (OSError, ValueError, LookupError, TypeError):
            return {}

    def _is_unchanged(self, name: str, digest: str) -> bool:
        file = self.path / name
        is_inside = file.resolve() == file and file.is_relative_to(self.path)
        return is_inside and file.is_file() and _digest(file.read_bytes()) == digest


def _is_free(folder: Path, name: str) -> bool:
    """Whether nothing is there, and no file or link stands in the way."""
    file = folder / name
    parents = (parent for parent in file.parents if parent.is_relative_to(folder))
    return not file.exists() and file.resolve() == file and not any(parent.is_file() for parent in parents)


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
