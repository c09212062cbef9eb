"""Selections of tasks: by position, id, key or name, and as the `select` table of a config."""

import contextlib
import operator
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field, field_validator

from vfnb.records.config import BaseConfig
from vfnb.records.errors import ConfigError, VfnbWarning
from vfnb.tasks.task import Task

if TYPE_CHECKING:
    from vfnb.tasks.taskset import Taskset

_OPEN_END = 2**62

AnyTask = Task[Any, Any, Any]
Step = tuple[str, Any]
"""One view of a taskset: its key in a `select` table, and the value."""
Method = Literal["include", "exclude", "filter", "shuffle", "skip", "take", "slice"]


@dataclass(frozen=True, repr=False, eq=False)
class View:
    """A taskset's derivation from another: the call that made it, and what it yields.

    For include and exclude, `argument` is a dict of keywords.
    """

    parent: Iterable[AnyTask]
    method: Method
    argument: Any
    produce: Callable[[], Iterable[Any]]
    bounded: bool
    steps: tuple[Step, ...]
    """All that were taken since the taskset was loaded, which a run saves as its `select` table."""


class Selector:
    """The tasks that `include` or `exclude` names. A task matches if any of the four lists has it."""

    def __init__(self, idx: Any, ids: Any, keys: Any, names: Any) -> None:
        items = (item.split(",") if isinstance(item, str) else [item] for item in _listed(idx))
        entries = [_position(part) for parts in items for part in parts]
        self._ranges = [entry for entry in entries if isinstance(entry, range)]
        self._wanted: dict[str, set[Any]] = {
            "idx": {entry for entry in entries if isinstance(entry, int)},
            "id": {str(item) for item in _listed(ids)},
            "key": {str(item) for item in _listed(keys)},
            "name": {str(item) for item in _listed(names)},
        }
        if idx is None and ids is None and keys is None and names is None:
            raise ConfigError("Name the tasks with idx=, ids=, keys= or names=.")
        self.names_only_positions = not any(self._wanted[field] for field in ("id", "key", "name"))
        self.has_open_range = any(span.stop == _OPEN_END for span in self._ranges)
        self.last_position = max([-1, *(span[-1] for span in self._ranges), *self._wanted["idx"]])

    def to_table(self) -> dict[str, list[Any]]:
        """The arguments that make it again, as JSON."""
        spans = [f"{span.start}:{'' if span.stop == _OPEN_END else span.stop}:{span.step}" for span in self._ranges]
        named = {f"{field}s": sorted(self._wanted[field]) for field in ("id", "key", "name")}
        return {"idx": [*sorted(self._wanted["idx"]), *(span.removesuffix(":1") for span in spans)], **named}

    def apply(self, tasks: Iterable[AnyTask], *, keep: bool) -> Iterator[AnyTask]:
        """The tasks that match, or those that do not. Warns at the end of entries that matched nothing."""
        unmatched = {(field, value) for field, values in self._wanted.items() for value in values}
        used = [field for field, values in self._wanted.items() if values]
        for task in tasks:
            values = ((field, task.key if field == "key" else getattr(task.data, field)) for field in used)
            hits = [(field, value) for field, value in values if value in self._wanted[field]]
            unmatched.difference_update(hits)
            if keep == (bool(hits) or any(task.data.idx in span for span in self._ranges)):
                yield task
        if unmatched:
            listed = ", ".join(f"{field} {value!r}" for field, value in sorted(unmatched, key=str)[:5])
            warnings.warn(f"No task has {listed}{', …' if len(unmatched) > 5 else '.'}", VfnbWarning, stacklevel=2)


def _listed(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str | range | dict) else [value]


def _position(item: Any) -> int | range:
    with contextlib.suppress(TypeError, ValueError):
        entry = item
        if isinstance(item, str):
            entry = slice(*(int(end) if end.strip() else None for end in item.split(":"))) if ":" in item else int(item)
        if isinstance(entry, slice | range):
            stop, step = _OPEN_END if entry.stop is None else entry.stop, 1 if entry.step is None else entry.step
            span = range(entry.start or 0, stop, step)
            if span and span.start >= 0 and span.step > 0:
                return span
        elif not isinstance(entry, bool) and operator.index(entry) >= 0:
            return operator.index(entry)
    raise ConfigError(
        f"idx cannot hold {item!r}. It takes positions from 0 up, and ranges that are not empty: 3, '0:10', '5:'."
    )


class TaskMatchConfig(BaseConfig):
    """A set of tasks, by position (`3`, `"10:20"`), id, key or name: the `include` or `exclude` of a selection."""

    idx: list[int | str] = Field(default_factory=list)
    ids: list[int | str] = Field(default_factory=list)
    keys: list[str] = Field(default_factory=list)
    names: list[int | str] = Field(default_factory=list)

    _accept_one = field_validator("*", mode="before")(_listed)

    @property
    def empty(self) -> bool:
        """Whether it names no task, so that a selection passes over it."""
        return not any(entries for _, entries in self)


class SelectConfig(BaseConfig):
    """The `select` table of a config. Its keys apply in the order in which they stand here."""

    within: "SelectConfig | None" = None
    """A selection to make first, for a chain such as `take(100).shuffle().take(20)`."""
    include: TaskMatchConfig = TaskMatchConfig()
    exclude: TaskMatchConfig = TaskMatchConfig()
    shuffle: bool = False
    seed: int = 0
    skip: int = Field(default=0, ge=0)
    limit: int | None = Field(default=None, ge=1)

    def apply(self, tasks: "Taskset") -> "Taskset":
        """The view of the tasks that this selects."""
        tasks = self.within.apply(tasks) if self.within else tasks
        tasks = tasks if self.include.empty else tasks.include(**self.include.model_dump())
        tasks = tasks if self.exclude.empty else tasks.exclude(**self.exclude.model_dump())
        tasks = tasks.shuffle(self.seed) if self.shuffle else tasks
        tasks = tasks.skip(self.skip) if self.skip else tasks
        return tasks if self.limit is None else tasks.take(self.limit)
