"""A lazy sequence that remembers what it has produced."""

import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Generic

from typing_extensions import TypeVar

T = TypeVar("T")


class Memo(Generic[T]):
    """Runs `produce` once, and only as far as anyone reads. So `tasks[0]` is the task that a run will get."""

    def __init__(self, produce: Callable[[], Iterable[T]]) -> None:
        self._produce = produce
        self._lock = threading.RLock()
        self._source: Iterator[T] | None = None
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
                if self._source is None and not self.complete:
                    self._source = iter(self._produce())
                while self._source is not None and position >= len(self.items):
                    self.items.append(next(self._source))
            except StopIteration:
                self._source, self.complete = None, True
            except BaseException:
                # A generator that raised looks finished from then on, which would pass for a shorter taskset.
                self._source, self.items = None, []
                raise
            return position < len(self.items)
