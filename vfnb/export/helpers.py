"""Copies the user's own modules and scripts into the package."""

import io
import os
import sys
import tokenize
from pathlib import Path

from vfnb.export.contents import Contents, files_under
from vfnb.export.keys import Keys
from vfnb.export.origins import is_helper, location, running_modules
from vfnb.export.remarks import Remarks
from vfnb.export.rewriting import Rewriter

_GENERATED = ("environment", "_support", "_data", "_scripts", "_elsewhere", "load")


class Helpers:
    def __init__(self, keys: Keys, contents: Contents, remarks: Remarks) -> None:
        self.rewriter = Rewriter(keys, contents, remarks, self._take)
        self.roots: dict[str, Path] = {}
        """The file or folder of each top-level module that was taken."""
        self._contents, self._remarks = contents, remarks
        self._running = running_modules()
        self._script_folders: list[tuple[Path, str]] = []

    def holds(self, module_name: str | None) -> bool:
        """Whether the module is copied whole. From any other of the user's, what is needed is picked out."""
        return module_name not in self._running and is_helper(module_name)

    def loaded(self) -> list[str]:
        return sorted(name for name in list(sys.modules) if name.partition(".")[0] in self.roots)

    def script(self, file: Path) -> str:
        """Copy a file that is run as a program, with the modules beside it that it imports. Returns its place."""
        folder = f"_scripts/{file.stem}"
        self._script_folders.append((file.parent, folder))
        self._copy_source(file, f"{folder}/{file.name}")
        self._script_folders.pop()
        return f"{folder}/{file.name}"

    def _take(self, module_name: str) -> bool:
        top = module_name.partition(".")[0]
        if self._script_folders:
            home, folder = self._script_folders[-1]
            beside = next((path for path in (home / f"{top}.py", home / top) if path.exists()), None)
            if beside:
                self._copy_tree(beside, f"{folder}/{beside.name}")
            return beside is not None
        if top == "__main__" or (top in _GENERATED and is_helper(top)):
            self._remarks.problem(
                f"The code imports {top}, a name that means something else in the package. Rename it."
            )
            return False
        if top not in self.roots and is_helper(top) and (root := location(top)):
            self.roots[top] = root
            self._copy_tree(root, top if root.is_dir() else f"{top}{root.suffix}")
        return top in self.roots

    def _copy_tree(self, root: Path, place: str) -> None:
        is_package = (root / "__init__.py").is_file()
        for file in files_under(root):
            inside = Path(place, file.relative_to(root)).as_posix()
            if file.suffix == ".py":
                self._copy_source(file, inside)
            elif is_package:
                self._contents.copy(file, inside)

    def _copy_source(self, file: Path, place: str) -> None:
        files = self._contents.files
        if place not in files:
            files[place] = data = file.read_bytes()
            self._contents.taken.add(os.path.abspath(file))
            encoding = tokenize.detect_encoding(io.BytesIO(data).readline)[0]
            text = data.decode(encoding).replace("\r\n", "\n")
            is_script = bool(self._script_folders)
            files[place] = self.rewriter.rewrite(text, place, file, is_script=is_script).encode(encoding)
