"""The files of the package: what was generated, and the user's data, laid out as it is beside the notebook."""

import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from vfnb.export.keys import Keys, looks_secret
from vfnb.export.layout import numbered
from vfnb.export.remarks import Remarks

_MOST_BYTES = 200 * 2**20
_PRIVATE_FILE = re.compile(r"^\.|secret|credential|api.?key|^id_[a-z0-9]+$|\.(env|pem|key|p12)$|^(key|token)(\.txt)?$")
_SETTING = re.compile(r"""([\w-]+)["']?\s*[:=]\s*["']?([^\s"',]+)""")
_SYSTEM_FOLDERS = ("/bin/", "/dev/", "/etc/", "/lib/", "/opt/", "/proc/", "/sys/", "/usr/", "/var/run/")


class Contents:
    def __init__(self, keys: Keys, remarks: Remarks) -> None:
        self.files: dict[str, bytes] = {}
        """By path inside the package."""
        self.moved: dict[str, str] = {}
        """The path inside the package, for each path that the user's code gave."""
        self.taken: set[str] = set()
        """The files and folders that were copied, or named as left out."""
        self._keys, self._remarks = keys, remarks

    def store(self, name: str, suffix: str, data: bytes) -> str:
        """Add a generated file to `_data/`, and return its name there."""
        stem = re.sub(r"\W+", "_", name.lower()).strip("_") or "values"
        chosen = next(name + suffix for name in numbered(stem) if f"_data/{name}{suffix}" not in self.files)
        self.files[f"_data/{chosen}"] = data
        return chosen

    def place_for(self, given: str) -> str | None:
        """Where a file or folder would go, if it exists and is the user's own."""
        if not given.strip("./~") or "\n" in given or not exists(given):
            return None
        path = Path(os.path.abspath(os.path.expanduser(given)))
        if path.is_relative_to(Path.cwd()) and path != Path.cwd():
            return path.relative_to(Path.cwd()).as_posix()
        is_shared = str(path).startswith(_SYSTEM_FOLDERS) or (
            path.is_dir() and os.path.isabs(os.path.expanduser(given))
        )
        if is_shared or Path.cwd().is_relative_to(path):
            self._remarks.note(f"{given} was not copied. It has to exist wherever the package runs.")
            return None
        return f"_elsewhere/{path.parent.name}/{path.name}"

    def carry(self, given: str) -> str | None:
        """Copy a file or folder that the code names, and return where it went."""
        place = self.moved.get(given) or self.place_for(given)
        if place and given not in self.moved:
            self.moved[given] = place
            self.copy(Path(given).expanduser(), place)
            self._remarks.note(f"The code reads {Path(place).name} from inside the package now, by its full path.")
        return place

    def copy(self, path: Path, place: str) -> None:
        total = 0
        self.taken.add(os.path.abspath(path))
        self._name_what_is_skipped(path)
        for file in files_under(path):
            total += file.stat().st_size
            if total > _MOST_BYTES:
                self._remarks.problem(f"{path} is over {_MOST_BYTES >> 20} MB. Copy it into the package as {place}.")
                return
            data = file.read_bytes()
            if _PRIVATE_FILE.search(file.name.lower()) or self._holds_a_key(data):
                self._remarks.problem(
                    f"{file} was left out, since it seems to hold a key. Have the code read that from an environment "
                    "variable, or copy the file by hand if it holds none."
                )
            else:
                self.files.setdefault(Path(place, file.relative_to(path)).as_posix(), data)

    def has(self, given: str) -> bool:
        path = Path(os.path.abspath(given))
        return not self.taken.isdisjoint(map(str, (path, *path.parents)))

    def _name_what_is_skipped(self, path: Path) -> None:
        for folder, folders, names in os.walk(path):
            hidden = [name for name in (*folders, *names) if name[0] == "."]
            folders[:] = filter(_is_copied, folders)
            for name in sorted(hidden):
                self._remarks.note(f"{Path(folder, name)} is hidden, and was not copied.")
            for link in filter(os.path.islink, (Path(folder, name) for name in folders)):
                self._remarks.problem(f"{link} is a link to a folder, and was not copied. Put the folder in its place.")
            if not folders and not any(map(_is_copied, names)):
                self._remarks.problem(f"{folder} is empty, and a package holds no empty folder. Put a file in it.")

    def _holds_a_key(self, data: bytes) -> bool:
        text = data.decode("latin-1")
        named = (looks_secret(name, value, in_data=True) for name, value in _SETTING.findall(text[:20_000]))
        return bool(self._keys.found_in(text)) or any(named)


def exists(given: str) -> bool:
    return len(given) < 1000 and os.path.exists(os.path.expanduser(given))


def is_users_file(text: str) -> bool:
    """Whether it names a file that is no part of the system, or a folder beside the notebook."""
    if not text.strip("./~") or not exists(text) or text == sys.executable:
        return False
    if text.startswith(_SYSTEM_FOLDERS) and not Path(text).is_relative_to(Path.cwd()):
        return False
    return os.path.isfile(os.path.expanduser(text)) or not os.path.isabs(text)


def _is_copied(name: str) -> bool:
    return name[0] != "." and name != "__pycache__"


def files_under(path: Path) -> Iterator[Path]:
    """The file itself, or those in a folder, without hidden ones and caches."""
    if path.is_file():
        yield path
    for folder, folders, names in os.walk(path):
        folders[:] = sorted(filter(_is_copied, folders))
        yield from (Path(folder, name) for name in sorted(names) if name[0] != "." and Path(folder, name).is_file())
