"""Saves tasks as JSON Lines. The file is read back, and takes its name only if it gives the same tasks."""

import ast
import contextlib
import dataclasses
import gzip
import json
import math
import os
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from vfnb.records.errors import ConfigError, StorageError
from vfnb.records.messages import is_content_image
from vfnb.records.task_data import SANDBOX_FIELDS, TaskData, field_values, opening_messages, to_json
from vfnb.support.jsonable import MAX_DEPTH, jsonable
from vfnb.tasks.rows import FRAME_COLUMNS, LITERAL, is_literal
from vfnb.tasks.selection import AnyTask

_EXPORT = "To keep a Task's class too, write a package with env.export(folder)."


def save_tasks(
    tasks: Sequence[AnyTask], location: str | os.PathLike[str], load: Callable[[Path], Iterable[AnyTask]]
) -> Path:
    if not (isinstance(location, str | os.PathLike) and os.fspath(location).lower().endswith((".jsonl", ".jsonl.gz"))):
        raise ConfigError(f"Tasks are saved as .jsonl or .jsonl.gz, not as {location!r}. For a table, use to_frame().")
    if not tasks:
        raise ConfigError("There are no tasks to save: the taskset, or this selection of it, is empty.")
    path = Path(location).expanduser().resolve()
    content = b"".join(json.dumps(_row(task), ensure_ascii=False).encode() + b"\n" for task in tasks)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".vfnb-", dir=path.parent) as folder:
            draft = Path(folder, path.name)
            with draft.open("wb") as file:
                file.write(gzip.compress(content, mtime=0) if path.suffix.lower() == ".gz" else content)
                file.flush()
                os.fsync(file.fileno())
            _check(tasks, draft, load)
            draft.replace(path)
    except OSError as error:
        raise StorageError(f"Cannot write {path}: {error.strerror or error}. Choose another path.") from None
    return path


def _refusal(task: AnyTask, cause: str) -> ConfigError:
    return ConfigError(f"Nothing was saved, because of task {task.data.idx}: {cause}")


def _row(task: AnyTask) -> dict[str, Any]:
    saved = to_json(task.data)
    if task.key != task.hash:
        raise _refusal(task, f"{type(task).__name__} has a key of its own, which a file's task would not. {_EXPORT}")
    if settings := sorted(SANDBOX_FIELDS & saved.keys()):
        raise _refusal(task, f"it sets its sandbox's {settings[0]!r}, which a file may not do. {_EXPORT}")
    row = dict(zip(FRAME_COLUMNS, (task.data.idx, task.key, saved.get("prompt")), strict=True))
    for name, value in field_values(task.data).items():
        if name in ("idx", "prompt") or (value is None and name not in saved):
            continue
        if name not in saved:
            raise _refusal(task, f"{type(task.data).__name__} does not save its field {name!r}. {_EXPORT}")
        column = f"task_{name}" if name in FRAME_COLUMNS else name
        row[column] = saved[name] if name in TaskData.model_fields else _cell(task, name, value, saved[name])
    return row


def _cell(task: AnyTask, name: str, value: Any, saved: Any) -> Any:
    """A reward that compared with a tuple would give a list 0, so what JSON would change is kept as Python text."""
    if _stays_equal(value, saved) and not is_literal(saved):
        return saved
    with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError):
        if jsonable(value) == saved and ast.literal_eval(repr(value)) == value:
            return {LITERAL: repr(value)}
    raise _refusal(
        task,
        f"its field {name!r} ({type(value).__name__}) would come back as another value. Make it text, numbers, "
        "images, or lists and dicts of those.",
    )


def _stays_equal(value: Any, saved: Any, depth: int = MAX_DEPTH) -> bool:
    """Whether the saved form stands for the value. A record may become a dict, and NaN None, as in a frame."""
    if not depth:
        return False
    if is_content_image(value):
        return isinstance(saved, dict) or value == saved
    if isinstance(value, BaseModel) or dataclasses.is_dataclass(value):
        return isinstance(saved, dict)
    if isinstance(value, dict):
        has_its_keys = isinstance(saved, dict) and value.keys() == saved.keys()
        return has_its_keys and all(_stays_equal(item, saved[key], depth - 1) for key, item in value.items())
    if isinstance(value, list):
        has_its_length = isinstance(saved, list) and len(value) == len(saved)
        return has_its_length and all(_stays_equal(*pair, depth - 1) for pair in zip(value, saved, strict=True))
    if saved is None:
        return value is None or (isinstance(value, float) and math.isnan(value))
    return not isinstance(saved, list | dict) and getattr(value, "ndim", 0) == 0 and bool(value == saved)


def _check(tasks: Sequence[AnyTask], draft: Path, load: Callable[[Path], Iterable[AnyTask]]) -> None:
    try:
        loaded = list(load(draft))
    except ConfigError as error:
        cause = str(error).removeprefix(f"{draft}: ")
        raise ConfigError(f"Nothing was saved, because the file would not load: {cause}") from None
    for task, copy in zip(tasks, loaded, strict=True):
        if task.key != copy.key:
            before, after = to_json(task.data), to_json(copy.data)
            name = next((name for name in before if name != "idx" and before[name] != after.get(name)), "prompt")
            raise _refusal(task, f"its field {name!r} would come back changed or renamed, and so its key. Rename it.")
        prompt = task.data.system_prompt
        if prompt and len(opening_messages(task.data, None)) != len(opening_messages(copy.data, None)):
            raise _refusal(task, "its system_prompt would replace its prompt's system message. Join the two.")
