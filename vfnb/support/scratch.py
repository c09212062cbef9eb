"""The counters, caches and logs that a function keeps for itself. They change as it runs, and are no edit to it."""

from collections import deque
from collections.abc import Hashable, Iterable
from types import FunctionType
from typing import Any

from vfnb.support.code_use import NamePath, use_of

Place = tuple[int, Hashable]
"""The id of a dict, list or closure cell, and a key in it."""


def scratch_places(functions: Iterable[FunctionType], instances: Iterable[object]) -> set[Place]:
    """Where these functions write: among their globals, in their closures, and on those `instances` that are `self`."""
    places: set[Place | None] = set()
    instances = list(instances)
    for function in functions:
        use = use_of(function.__code__)
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        for path in use.assigned | use.filled:
            is_filled, root = path not in use.assigned, str(path[0])
            if root == "self":
                owners = (item for item in instances if _is_method(function, type(item)))
                places.update(
                    _follow(getattr(item, "__dict__", {}), path[1:], is_filled) for item in owners if path[1:]
                )
            elif root in cells:
                holder = {root: cells[root].cell_contents} if "empty>" not in repr(cells[root]) else {}
                place = _follow(holder, path, is_filled)
                places.add((id(cells[root]), root) if place and not path[1:] else place)
            else:
                places.add(_follow(function.__globals__, path, is_filled))
    return {place for place in places if place}


def _is_method(function: FunctionType, kind: type) -> bool:
    return any(function.__qualname__.startswith(f"{base.__qualname__}.") for base in kind.__mro__)


def _follow(holder: Any, path: NamePath, is_filled: bool) -> Place | None:
    try:
        for step in path[:-1]:
            value = holder[step]
            holder = value if isinstance(value, dict | list) else vars(value)
        # `numpy.add` fills nothing.
        if is_filled and not isinstance(holder[path[-1]], dict | list | set | deque):
            return None
    except (LookupError, TypeError):
        return None
    return id(holder), path[-1]
