"""Loads a package in a fresh process, in an empty folder, and compares it with the Env."""

import dataclasses
import importlib
import json
import os
import subprocess
import sys
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import vfnb
from vfnb.export.origins import is_installed_at
from vfnb.export.portrait import TASKS, EnvDigest, Translation
from vfnb.support.text import count, one_line

if TYPE_CHECKING:
    from vfnb.export.writer import Writer

_SECONDS = 600


def differences(env: "vfnb.Env", writer: "Writer", folder: Path, package: str) -> list[str]:
    """`folder` is a scratch folder that holds the package."""
    moved, helpers = writer.contents.moved, writer.helpers
    homes = [Path(file).parent for space in writer.namespaces if (file := space.get("__file__"))]
    roots = {str(path) for path in (Path.cwd(), *homes, *(root.parent for root in helpers.roots.values()))}
    here = EnvDigest(Translation({}, moved, sorted(roots - {os.sep}, key=len, reverse=True))).of(env)
    attributes = _helpers_attributes(here, helpers.loaded())
    code = Translation(helpers.rewriter.originals, moved, [str(folder / package)])
    request = {"package": package, "translation": dataclasses.asdict(code), "attributes": attributes}
    there = _ask(folder, request, writer.keys.values)
    if "error" in there:
        return [f"The package does not load in a fresh process: {there['error']}"]
    found = [*_task_differences(here.tasks, there["tasks"])]
    changed = [label for label, digest in here.parts.items() if there["parts"].get(label) != digest]
    changed = [label for label in changed if not (found and label == TASKS)]
    changed = changed or [label for label in there["parts"] if label not in here.parts and not found]
    if changed:
        found.append(
            f"A fresh process has another version of {', '.join(changed[:8])}{', …' if changed[8:] else ''}. "
            "Restart the kernel, run the cells in order and export again; or mend the package by hand."
        )
    return found


def _helpers_attributes(portrait: EnvDigest, modules: list[str]) -> list[tuple[str, str]]:
    """A helper module is copied from its file, so what the code uses of it must still be as the file makes it."""
    done: list[tuple[str, str]] = []
    while fresh := [
        (module, word)
        for module in modules
        for word in sorted(portrait.words.intersection(vars(sys.modules[module])))
        if (module, word) not in done and not word.startswith("__")
    ]:
        done += fresh
        for module, word in fresh:
            portrait.part(f"`{module}.{word}`", vars(sys.modules[module])[word])
    return done


def _task_differences(here: list[str], there: list[str]) -> list[str]:
    if here == there:
        return []
    if len(here) != len(there):
        fault = f"{count(len(there), 'task')}, not {len(here):,}"
    elif sorted(here) == sorted(there):
        fault = "the tasks in another order"
    else:
        fault = f"other tasks, from position {next(at for at, key in enumerate(here) if key != there[at])} on"
    return [f"A fresh process loads {fault}. Seed whatever is random, or export vf.Env(list(env.tasks), …)."]


def _ask(folder: Path, request: dict[str, Any], variables: Mapping[str, str]) -> dict[str, Any]:
    (elsewhere := folder / "empty folder").mkdir()
    answer = folder / "answer.json"
    paths = [str(folder), *filter(is_installed_at, sys.path), str(Path(vfnb.__file__).parents[1])]
    try:
        ended = subprocess.run(
            [sys.executable, "-P", "-m", __name__, str(answer)],
            input=json.dumps(request).encode(),
            capture_output=True,
            cwd=elsewhere,
            env={**os.environ, **variables, "PYTHONPATH": os.pathsep.join(paths)},
            timeout=_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return {"error": f"it was still loading after {_SECONDS // 60} minutes."}
    if not answer.exists():
        return {"error": f"it ended with status {ended.returncode}. {ended.stderr.decode(errors='replace')[-300:]}"}
    return dict(json.loads(answer.read_text(encoding="utf-8")))


def _portray(package: str, translation: dict[str, Any], attributes: list[list[str]]) -> dict[str, Any]:
    try:
        portrait = EnvDigest(Translation(**translation)).of(importlib.import_module(package).load())
        for module, word in attributes:
            portrait.part(f"`{module}.{word}`", vars(importlib.import_module(f"{package}.{module}")).get(word))
    except Exception as error:
        root = translation["roots"][0]
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename.startswith(root)]
        place = "".join(f" ({Path(frame.filename).name}, line {frame.lineno})" for frame in frames[-1:])
        return {"error": one_line(f"{type(error).__name__}: {error}", 2000) + place}
    return {"parts": portrait.parts, "tasks": portrait.tasks}


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps(_portray(**json.load(sys.stdin))), encoding="utf-8")
