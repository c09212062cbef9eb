"""Selections of tasks: by position, id, key or name, and as the `select` table of a config."""

import operator
import warnings
from collections.abc import Iterable, Iterator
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

_ORDER = ("include", "exclude", "shuffle", "skip", "limit")


@dataclass(frozen=True, repr=False, eq=False)
class View:
    """The call that made a taskset of another. For include and exclude, `argument` is a dict of keywords."""

    parent: Iterable[AnyTask]
    method: Method
    argument: Any

    @property
    def step(self) -> Step:
        key = "limit" if self.method == "take" else self.method
        return key, None if self.method in ("filter", "slice") else self.argument


class Selector:
    """A task matches if any of the four lists names it."""

    def __init__(self, idx: Any, ids: Any, keys: Any, names: Any) -> None:
        entries = [entry for item in _listed(idx) for entry in _positions(item)]
        self._ranges = [entry for entry in entries if isinstance(entry, range)]
        self._wanted: dict[str, set[Any]] = {
            "idx": {entry for entry in entries if isinstance(entry, int)},
            "id": {str(item) for item in _listed(ids)},
            "key": {str(item) for item in _listed(keys)},
            "name": {str(item) for item in _listed(names)},
        }
        if idx is None and ids is None and keys is None and names is None:
            raise ConfigError("Name the tasks with idx=, ids=, keys= or names=.")

    @property
    def end(self) -> int | None:
        """The first position beyond every match, if that is known."""
        if any(self._wanted[field] for field in ("id", "key", "name")) or self.has_open_range:
            return None
        return max([0, *(span[-1] + 1 for span in self._ranges), *(idx + 1 for idx in self._wanted["idx"])])

    @property
    def names_only_positions(self) -> bool:
        return not any(self._wanted[field] for field in ("id", "key", "name"))

    @property
    def has_open_range(self) -> bool:
        return any(span.stop == _OPEN_END for span in self._ranges)

    def to_table(self) -> dict[str, list[Any]]:
        """The arguments that make it again, as JSON."""
        spans = [f"{span.start}:{'' if span.stop == _OPEN_END else span.stop}:{span.step}" for span in self._ranges]
        named = {f"{field}s": sorted(self._wanted[field]) for field in ("id", "key", "name")}
        return {"idx": [*sorted(self._wanted["idx"]), *(span.removesuffix(":1") for span in spans)], **named}

    def apply(self, tasks: Iterable[AnyTask], *, keep: bool) -> Iterator[AnyTask]:
        """The tasks that match, or those that do not. Warns at the end of entries that matched nothing."""
        unmatched = {(field, value) for field, values in self._wanted.items() for value in values}
        for task in tasks:
            values = ((field, task.key if field == "key" else getattr(task.data, field)) for field in self._used)
            hits = [(field, value) for field, value in values if value in self._wanted[field]]
            unmatched.difference_update(hits)
            if keep == (bool(hits) or any(task.data.idx in span for span in self._ranges)):
                yield task
        if unmatched:
            listed = ", ".join(f"{field} {value!r}" for field, value in sorted(unmatched, key=str)[:5])
            warnings.warn(f"No task has {listed}{', …' if len(unmatched) > 5 else '.'}", VfnbWarning, stacklevel=2)

    @property
    def _used(self) -> list[str]:
        return [field for field, values in self._wanted.items() if values]


def _listed(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str | range) else [value]


def _positions(item: Any) -> list[int | range]:
    try:
        if isinstance(item, str):
            return [_checked(_parse(part)) for part in item.split(",")]
        return [_checked(item if isinstance(item, slice | range) else _whole_number(item))]
    except (TypeError, ValueError):
        raise ConfigError(
            f"idx cannot hold {item!r}. It takes positions from 0 up, and ranges that are not empty: 3, '0:10', '5:'."
        ) from None


def _whole_number(item: Any) -> int:
    if isinstance(item, bool):
        raise TypeError
    return operator.index(item)


def _parse(text: str) -> int | slice:
    return slice(*(int(part) if part.strip() else None for part in text.split(":"))) if ":" in text else int(text)


def _checked(entry: int | slice | range) -> int | range:
    if not isinstance(entry, int):
        stop, step = _OPEN_END if entry.stop is None else entry.stop, 1 if entry.step is None else entry.step
        entry = range(entry.start or 0, stop, step)
    if entry < 0 if isinstance(entry, int) else not entry or entry.start < 0 or entry.step < 0:
        raise ValueError
    return entry


class TaskList(BaseConfig):
    idx: list[int | str] = Field(default_factory=list)
    ids: list[int | str] = Field(default_factory=list)
    keys: list[str] = Field(default_factory=list)
    names: list[int | str] = Field(default_factory=list)

    @field_validator("*", mode="before")
    @classmethod
    def _accept_one(cls, value: Any) -> Any:
        return [] if value is None else value if isinstance(value, list) else [value]

    def __bool__(self) -> bool:
        return any(entries for _, entries in self)


class SelectConfig(BaseConfig):
    """Its keys apply in the order in which they stand here."""

    within: "SelectConfig | None" = None
    """A selection to make first, for a chain such as `take(100).shuffle().take(20)`."""
    include: TaskList = TaskList()
    exclude: TaskList = TaskList()
    shuffle: bool = False
    seed: int = 0
    skip: int = Field(default=0, ge=0)
    limit: int | None = Field(default=None, ge=1)

    def apply(self, tasks: "Taskset") -> "Taskset":
        tasks = self.within.apply(tasks) if self.within else tasks
        tasks = tasks.include(**self.include.model_dump()) if self.include else tasks
        tasks = tasks.exclude(**self.exclude.model_dump()) if self.exclude else tasks
        tasks = tasks.shuffle(self.seed) if self.shuffle else tasks
        tasks = tasks.skip(self.skip) if self.skip else tasks
        return tasks if self.limit is None else tasks.take(self.limit)


def inexpressible(steps: Iterable[Step]) -> str | None:
    """The name of the first step that a table cannot hold."""
    for key, value in steps:
        if key not in _ORDER or (key == "shuffle" and type(value) is not int):
            return key
    return None


def select_table(steps: Iterable[Step]) -> dict[str, Any]:
    """The table that takes these steps, which must be expressible and leave some task."""
    table, reached = SelectConfig().model_dump(), -1
    for key, value in steps:
        if key in ("skip", "limit"):
            _narrow(table, key, value)
        else:
            if _ORDER.index(key) <= reached:
                table, reached = SelectConfig().model_dump() | {"within": table}, -1
            table |= {"shuffle": True, "seed": value} if key == "shuffle" else {key: value}
        reached = max(reached, _ORDER.index(key))
    return table


def _narrow(table: dict[str, Any], key: str, number: int) -> None:
    limit = table["limit"]
    if key == "limit":
        table["limit"] = number if limit is None else min(limit, number)
    else:
        table |= {"skip": table["skip"] + number, "limit": None if limit is None else limit - number}
