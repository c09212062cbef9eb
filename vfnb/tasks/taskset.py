"""`vf.Taskset`: a lazy sequence of tasks, and views of it."""

import copy
import dataclasses
import functools
import itertools
import numbers
import operator
import os
import random
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self, cast, overload

from typing_extensions import TypeVar

from vfnb.records.config import BaseConfig, T, as_config, generic_argument
from vfnb.records.errors import ConfigError
from vfnb.records.messages import Message
from vfnb.records.task_data import TaskData, field_values
from vfnb.support.notebook import Shown, view
from vfnb.support.text import count, printable
from vfnb.tasks.rows import FRAME_COLUMNS, PromptSource, RowLayout, as_row, columns_named_by, field_name, readable_rows
from vfnb.tasks.selection import AnyTask, Method, SelectConfig, Selector, Step, View
from vfnb.tasks.task import Task, TaskConfig

if TYPE_CHECKING:
    import pandas as pd

    from vfnb.views.explorer.explorer import Explorer

_SELECT_ORDER = ("include", "exclude", "shuffle", "skip", "limit")


class Memo(Generic[T]):
    """An iterable that runs `produce` once, only as far as it is read. So `tasks[0]` is the task that a run gets."""

    def __init__(self, produce: Callable[[], Iterable[T]]) -> None:
        self._produce = produce
        self._lock = threading.RLock()
        self.source: Iterator[T] | None = None
        self.items: list[T] = []
        self.complete = False

    def __iter__(self) -> Iterator[T]:
        position = 0
        while position < len(self.items) or self._reach(position):
            yield self.items[position]
            position += 1

    def __reduce__(self) -> tuple[object, ...]:
        return Memo, (self._produce,)

    def _reach(self, position: int) -> bool:
        with self._lock:
            try:
                if self.source is None and not self.complete:
                    self.source = iter(self._produce())
                while self.source is not None and position >= len(self.items):
                    self.items.append(next(self.source))
            except StopIteration:
                self.source, self.complete = None, True
            except BaseException:
                # A generator that raised looks finished from then on, which would pass for a shorter taskset.
                self.source, self.items = None, []
                raise
            return position < len(self.items)


class TasksetConfig(BaseConfig):
    """A taskset's settings. Subclass it to add some; `task` is the config to give each task."""

    id: str = ""
    task: TaskConfig = TaskConfig()


TaskT = TypeVar("TaskT", bound=AnyTask, default=AnyTask)
ConfigT = TypeVar("ConfigT", bound=TasksetConfig, default=TasksetConfig)


class Taskset(Shown, Generic[TaskT, ConfigT]):
    """Tasks, loaded lazily and once. Use `from_rows`, `from_frame` or `from_file`, or subclass it and write `load`.

    Selecting gives a new view: `tasks.shuffle(seed=1).take(50)`. A task keeps its `idx`, its position in `load`.
    """

    INFINITE: ClassVar[bool] = False
    """Set it where `load` never ends. Such a taskset needs `take`, or `n=`, before it can be counted or run."""

    _made_by: View | None = None
    _bounded: bool | None = None
    _in_memory = False

    def __init__(self, config: ConfigT | Mapping[str, Any] | None = None) -> None:
        self.config: ConfigT = as_config(generic_argument(type(self), TasksetConfig), config, "config")  # type: ignore[assignment]

    def load(self) -> Iterable[TaskT]:
        """Return or yield the tasks."""
        raise ConfigError(f"{type(self).__name__} has no load(). Write one, or use Taskset.from_rows or from_file.")

    @classmethod
    def toolsets(cls, config: ConfigT) -> Iterable[Any]:
        """Tools that come with the taskset: anything that `Env(tools=...)` takes."""
        return ()

    @staticmethod
    def from_rows(
        rows: Iterable[Any], *, prompt: PromptSource = None, answer: str | None = None, infinite: bool = False
    ) -> "Taskset":
        """Tasks from dicts, bare prompts, or Task objects. An iterator is read lazily; say so if it is `infinite`.

        Args:
            prompt: A column, a template such as `"Translate: {text}"`, or a function of the row. By default, the
                one column called prompt, question, problem, instruction, input or messages. A lone image column is
                attached to it, and `{image}` in a template places one.
            answer: The column that signals get as `answer`.
        """
        return RowTaskset(rows, prompt, answer, infinite=infinite)

    @staticmethod
    def from_frame(df: "pd.DataFrame", *, prompt: PromptSource = None, answer: str | None = None) -> "Taskset":
        """Tasks from a DataFrame's rows; see `from_rows`. A missing value is None, and a named index is a column."""
        return RowTaskset(df, prompt, answer)

    @staticmethod
    def from_file(
        path: str | os.PathLike[str], *, prompt: PromptSource = None, answer: str | None = None, **options: Any
    ) -> "Taskset":
        """Tasks from a file's rows; see `from_rows`. Values in a CSV or a sheet stay text, as they were typed.

        It reads CSV, TSV, JSON, JSONL and gzip of these. With the `data` extra it also reads Parquet, xlsx, a folder
        from `Dataset.save_to_disk`, and a data set on the Hugging Face hub.

        >>> Taskset.from_file("openai/gsm8k", subset="main", split="test")

        Args:
            format: csv, tsv, json, jsonl, parquet, xlsx or hub, where the name does not tell.
            encoding: For text that is not Unicode, whose code page is otherwise guessed, with a warning.
            delimiter: For a table that is not separated by commas, semicolons, tabs or bars.
            header_row: The header's line or row, counted from 1.
            sheet: The name of a workbook's sheet.
            dates: Accept every date and time in a workbook, as ISO text.
            split: Needed where a data set has several, or a JSON object has several arrays.
            subset, revision: A hub data set's config, and its branch, tag or commit.
            max_bytes: The most that the source may hold once unpacked: 1 GiB by default.
        """
        from vfnb.tasks.readers import read_rows

        rows = read_rows(path, columns_named_by(prompt, answer), options)
        return RowTaskset(rows, prompt, answer, name=Path(path).name.partition(".")[0])

    @property
    def name(self) -> str:
        """The config's `id`, such as a file's name without its suffix; else the name of the class."""
        return getattr(getattr(self, "config", None), "id", "") or type(self).__name__

    @property
    def bounded(self) -> bool:
        """Whether it ends."""
        if self._made_by:
            return self._made_by.bounded
        return not self.INFINITE if self._bounded is None else self._bounded

    def include(self, idx: Any = None, *, ids: Any = None, keys: Any = None, names: Any = None) -> Self:
        """Only the tasks that any of the lists names. `idx` takes positions and ranges: `[3, "10:20"]`."""
        selector = Selector(idx, ids, keys, names)
        table = selector.to_table()
        if self.bounded or (selector.names_only_positions and selector.has_open_range):
            return new_view(self, lambda: selector.apply(self, keep=True), "include", table)
        if not selector.names_only_positions:
            self._require_end("Including by id, key or name")
        head = functools.partial(itertools.takewhile, lambda task: task.data.idx <= selector.last_position, self)
        return new_view(self, lambda: selector.apply(head(), keep=True), "include", table, bounded=True)

    def exclude(self, idx: Any = None, *, ids: Any = None, keys: Any = None, names: Any = None) -> Self:
        """All but the tasks that any of the lists names; see `include`."""
        selector = Selector(idx, ids, keys, names)
        if selector.has_open_range:
            self._require_end("Excluding an open range")
        return new_view(self, lambda: selector.apply(self, keep=False), "exclude", selector.to_table())

    def filter(self, predicate: Callable[[TaskT], object]) -> Self:
        """The tasks for which `predicate(task)` is true, as in `tasks.filter(lambda task: task.level > 3)`."""
        if not callable(predicate):
            raise ConfigError("filter takes a function, as in tasks.filter(lambda task: task.level > 3).")
        return new_view(self, lambda: filter(predicate, self), "filter", predicate)

    def shuffle(self, seed: int = 0) -> Self:
        """The same tasks in an order that depends only on `seed`."""
        self._require_end("Shuffling")
        seed = operator.index(seed) if hasattr(seed, "__index__") else seed  # `random` refuses numpy's integers.

        def shuffled() -> list[TaskT]:
            tasks = list(self)
            random.Random(seed).shuffle(tasks)
            return tasks

        return new_view(self, shuffled, "shuffle", seed)

    def skip(self, n: int) -> Self:
        """All but the first `n`."""
        start = whole_number(n, "skip's n", least=0)
        return new_view(self, lambda: itertools.islice(self, start, None), "skip", start)

    def take(self, n: int) -> Self:
        """The first `n`, or all if there are fewer."""
        stop = whole_number(n, "take's n", least=0)
        return new_view(self, lambda: itertools.islice(self, stop), "take", stop, bounded=True)

    def to_frame(self) -> "pd.DataFrame":
        """A row per task: `task_idx`, `task_key`, `prompt`, then the fields. `from_frame` gives the same data back."""
        import pandas as pd

        self._require_end("Making a frame")
        rows = [_frame_row(task) for task in self]
        names = dict.fromkeys(itertools.chain(FRAME_COLUMNS, *rows))
        columns = {name: [row.get(name) for row in rows] for name in names}
        return pd.DataFrame({name: pd.Series(values, dtype=_dtype(values)) for name, values in columns.items()})

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write the tasks to a .jsonl or .jsonl.gz file, from which `from_file` gives the same data and keys.

        A Task's class is not saved. What would not come back the same is refused, and the file is left as it was.
        """
        from vfnb.tasks.saving import save_tasks

        self._require_end("Saving")
        return save_tasks(list(self), path, Taskset.from_file)

    def explore(self) -> "Explorer":
        """A viewer to filter, search and read the tasks, with their lengths, fields and duplicates at a glance.

        It reads 20,000 tasks at a time, or 200 of an infinite taskset.
        """
        return cast("Explorer", view("explorer.explorer.Explorer")(view("explorer.tasks.TaskSource")(self)))

    def __iter__(self) -> Iterator[TaskT]:
        # Remembering an endless stream would take endless memory.
        return iter(self._memo if self.bounded else self._source())

    def __len__(self) -> int:
        self._require_end("len()")
        return len(self._memo.items) if self._memo.complete else sum(1 for _ in self)

    def __bool__(self) -> bool:
        return next(iter(self), None) is not None

    @overload
    def __getitem__(self, index: int) -> TaskT: ...
    @overload
    def __getitem__(self, index: slice) -> Self: ...
    def __getitem__(self, index: int | slice) -> TaskT | Self:
        if isinstance(index, slice):
            return self._slice(index)
        if not hasattr(index, "__index__"):
            raise TypeError(f"Tasks go by position, not by {index!r}. For a column, use tasks.to_frame().")
        position = operator.index(index) + (len(self) if index < 0 else 0)
        if self.bounded and 0 <= position < len(self._memo.items):
            return self._memo.items[position]
        for task in itertools.islice(self, position, None) if position >= 0 else ():
            return task
        raise IndexError(f"There is no task at position {index}: the taskset has {count(len(self), 'task')}.")

    def __repr__(self) -> str:
        return f"<Taskset {printable(self.name)}: {size_in_words(self)}>"

    def _tools(self) -> Iterable[Any]:
        return type(self).toolsets(self.config)

    @property
    def _is_loaded(self) -> bool:
        return self._in_memory or self._memo.complete

    @functools.cached_property
    def _memo(self) -> Memo[TaskT]:
        return Memo(self._source)

    def _source(self) -> Iterable[TaskT]:
        return self._made_by.produce() if self._made_by else self._numbered()

    def _numbered(self) -> Iterator[TaskT]:
        loaded = self.load()
        if not isinstance(loaded, Iterable):
            raise ConfigError(f"{type(self).__name__}.load() must be sync and return or yield tasks, not {loaded!r}.")
        for position, task in enumerate(loaded):
            if not isinstance(task, Task):
                raise ConfigError(
                    f"{type(self).__name__}.load() gave a {type(task).__name__} at position {position}. "
                    "It must give Task objects, as in vf.Task(vf.TaskData(prompt=…))."
                )
            yield task if task.data.idx == position else task.with_data(idx=position)

    def _slice(self, index: slice) -> Self:
        start, stop, step = index.start, index.stop, index.step
        if any(part is not None and part < 0 for part in (start, stop, step)):
            self._require_end("Counting from the end")
            return new_view(self, lambda: list(self)[index], "slice", index)
        view = (self if stop is None else self.take(stop)).skip(start or 0)
        if step in (None, 1):
            return view
        return new_view(view, lambda: itertools.islice(view, 0, None, step), "slice", slice(None, None, step))

    def _require_end(self, action: str) -> None:
        if not self.bounded:
            raise _InfiniteError(f"{action} needs an end, and this taskset is infinite. Call .take(n) first.")


TasksetT = TypeVar("TasksetT", bound=Taskset[Any, Any])


def view_of(taskset: Taskset[Any, Any]) -> View | None:
    return taskset._made_by


def new_view(
    parent: TasksetT, produce: Callable[[], Iterable[Any]], method: Method, argument: Any, bounded: bool = False
) -> TasksetT:
    """A taskset like `parent` with the tasks that `produce` gives. `bounded` says that it ends if `parent` does not."""
    step = "limit" if method == "take" else method, None if method in ("filter", "slice") else argument
    view = View(parent, method, argument, produce, bounded or parent.bounded, (*steps_of(parent), step))
    made = _copy_with(parent, view)
    vars(made).pop("_memo", None)
    return made


def as_loaded(taskset: TasksetT) -> TasksetT:
    """The same tasks, from which later views count as the user's own selection."""
    view = view_of(taskset)
    return _copy_with(taskset, view and dataclasses.replace(view, steps=()))


def _copy_with(taskset: TasksetT, view: View | None) -> TasksetT:
    made = copy.copy(taskset)
    made._made_by = view
    return made


def steps_of(taskset: Taskset[Any, Any]) -> tuple[Step, ...]:
    view = view_of(taskset)
    return view.steps if view else ()


def inexpressible(steps: Iterable[Step]) -> str | None:
    """The name of the first step that a `select` table cannot hold."""
    misfits = (key for key, value in steps if key not in _SELECT_ORDER or (key == "shuffle" and type(value) is not int))
    return next(misfits, None)


def select_table(steps: Iterable[Step]) -> dict[str, Any]:
    """The `select` table that takes these steps, which must be expressible and leave some task."""
    table, reached = SelectConfig().model_dump(), -1
    for key, value in steps:
        limit = table["limit"]
        if key == "limit":
            table["limit"] = value if limit is None else min(limit, value)
        elif key == "skip":
            table |= {"skip": table["skip"] + value, "limit": None if limit is None else limit - value}
        else:
            if _SELECT_ORDER.index(key) <= reached:
                table, reached = SelectConfig().model_dump() | {"within": table}, -1
            table |= {"shuffle": True, "seed": value} if key == "shuffle" else {key: value}
        reached = max(reached, _SELECT_ORDER.index(key))
    return table


def size_in_words(taskset: Taskset[Any, Any]) -> str:
    """Loads nothing, since a repr must be quick."""
    if not taskset.bounded:
        return "infinite"
    return count(len(taskset), "task") if taskset._is_loaded else "loaded on demand"


class _InfiniteError(ConfigError, TypeError):
    """The error for asking an infinite taskset for its end. It is a TypeError too, as `list()` expects of `len()`."""


class RowTaskset(Taskset):
    """A taskset made from rows, a DataFrame or a file."""

    def __init__(
        self, rows: Iterable[Any], prompt: PromptSource, answer: str | None, *, infinite: bool = False, name: str = ""
    ) -> None:
        super().__init__({"id": name or "tasks"})
        rows = readable_rows(rows)
        if isinstance(rows, str | Mapping) or not isinstance(rows, Iterable):
            raise ConfigError(
                f"Tasks must be a Taskset, a list of dicts or prompts, a DataFrame, a Dataset or a file's path, not "
                f'{type(rows).__name__}. Choose a split, as in data["test"], or put a dict of columns in a DataFrame.'
            )
        self._bounded = not infinite
        self._prompt, self._answer = prompt, answer
        self._in_memory = isinstance(rows, list | tuple)
        self._rows: Iterable[Any] = rows if isinstance(rows, Sized) else Memo(functools.partial(_read_once, [rows]))
        if self._in_memory:
            # Built at once, so that a bad row shows in the cell that has it and later edits to the list change nothing.
            self._rows = list(self.load())

    def load(self) -> Iterator[AnyTask]:
        layout = None
        for position, item in enumerate(self._rows):
            if isinstance(item, Task | TaskData):
                yield item if isinstance(item, Task) else Task(item)
                continue
            row = as_row(item, position)
            layout = layout or RowLayout(list(self._columns() if self._in_memory else row), self._prompt, self._answer)
            yield Task(layout.data(row, position))

    def _columns(self) -> Iterable[Any]:
        plain = ((position, item) for position, item in enumerate(self._rows) if not isinstance(item, Task | TaskData))
        return dict.fromkeys(itertools.chain.from_iterable(as_row(item, position) for position, item in plain))


def _read_once(unread: list[Iterable[Any]]) -> Iterable[Any]:
    if not unread:
        raise ConfigError("The iterator behind these tasks raised earlier and cannot be restarted. Make it anew.")
    return unread.pop()


def whole_number(value: Any, name: str, *, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ConfigError(f"{name} must be a whole number, {least} or more, not {value!r}.")
    return int(value)


def _dtype(values: list[Any]) -> type | None:
    """None where pandas' own choice keeps the values as they are. It would make floats of 3 and None, for one."""
    kinds = set(map(type, values))
    return None if kinds <= {str, type(None)} or kinds <= {float, type(None)} or kinds in ({int}, {bool}) else object


def _message_cell(message: Message) -> dict[str, Any]:
    """An image stays a part, which shows without its bytes."""
    cell = message.model_dump(exclude_none=True)
    if isinstance(message.content, list):
        cell["content"] = [part.model_dump() if part.type == "text" else part for part in message.content]
    return cell


def _frame_row(task: AnyTask) -> dict[str, Any]:
    prompt = task.data.prompt
    cell = [_message_cell(message) for message in prompt] if isinstance(prompt, list) else prompt
    row = dict(zip(FRAME_COLUMNS, (task.data.idx, task.key, cell), strict=True))
    for name, value in field_values(task.data).items():
        if name not in ("idx", "prompt") and (value is not None or name not in TaskData.model_fields):
            row[f"task_{name}" if name in row else name] = value
    return row


def as_taskset(tasks: Any, prompt: PromptSource = None, answer: str | None = None) -> Taskset:
    if hasattr(type(tasks), "_saved_tasks"):  # A Run, whose module is above this one.
        if answer is not None:
            name = field_name(str(answer))
            raise ConfigError(
                "A run's tasks keep their saved fields, so leave answer= out. To grade by another field, pass it on: "
                f"rewards=[lambda reply, {name}: vf.graders.exact(reply, {name})]."
            )
        tasks = tasks._saved_tasks()
    if isinstance(tasks, type) and issubclass(tasks, Taskset):
        tasks = tasks()
    if isinstance(tasks, Taskset):
        if prompt is not None or answer is not None:
            raise ConfigError(
                "A Taskset has its prompts and answers already. Give prompt= and answer= where it is made."
            )
        return tasks
    if isinstance(tasks, str | os.PathLike):
        return Taskset.from_file(tasks, prompt=prompt, answer=answer)
    return Taskset.from_rows(tasks, prompt=prompt, answer=answer)
