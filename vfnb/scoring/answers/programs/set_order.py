"""Copies a set so that it iterates in the original's order. It runs in the sandbox, on both sides.

That order is the order of CPython's hash table, which depends on the table's size and on which of two colliding items
came first. So the sender reads both from the table, and the receiver fills one of that size with ordinary set methods.
The two processes are forks of one, so they hash text alike.
"""

import _ctypes

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

SMALLEST_TABLE = 8
LINEAR_PROBES = 9
REMOVED = -1
"""The hash in a slot whose item was removed."""


class Word(_ctypes._SimpleCData):  # type: ignore[type-arg]
    _type_ = "l"


class Filler:
    """Takes up a slot while a table is filled."""

    def __init__(self, slot: int) -> None:
        self.slot = slot

    def __hash__(self) -> int:
        return self.slot


def probes(code: int, size: int) -> "Iterator[int]":
    """The slots that CPython tries for a hash, in order."""
    slot, perturb = code % size, code % 2**64
    while True:
        yield slot
        if slot + LINEAR_PROBES < size:
            yield from range(slot + 1, slot + LINEAR_PROBES + 1)
        perturb >>= 5
        slot = (slot * 5 + 1 + perturb) % size


def layout(value: "Any", items: "tuple[Any, ...]") -> "tuple[Any, ...]":
    """The table's size, where removed items were, and the items in an order of insertion that gives this table."""
    mask, address = (Word * 4).from_address(id(value) + object.__basicsize__)[2:]
    size = mask + 1
    words = (Word * (2 * size)).from_address(address)[:]
    keys, hashes = words[::2], words[1::2]
    by_id = {id(item): item for item in items}
    ordered: list[Any] = []
    removed, visited = [], set()
    # A negative entry stands for a slot whose blockers have all been placed.
    pending = [slot for slot in range(size) if keys[slot] in by_id]
    while pending:
        slot = pending.pop()
        if slot < 0:
            ordered.append(by_id[keys[~slot]])
        elif slot not in visited:
            visited.add(slot)
            if hashes[slot] == REMOVED:
                removed.append(slot)
                continue
            pending.append(~slot)
            for blocker in probes(hashes[slot], size):
                if blocker == slot or not keys[blocker]:
                    break
                pending.append(blocker)
    return (size, tuple(removed), *ordered)


def _batches(size: int, removed: "Any", *items: "Any") -> "tuple[dict[Any, None], list[Any], list[Filler]]":
    """A dict that makes a set take this size when it is added, the items to add after it, and the fillers in both."""
    blockers = [Filler(slot) for slot in removed]
    missing = size // 4 + 1 - len(blockers) - len(items) if size > SMALLEST_TABLE else 0
    padding = [Filler(slot) for slot in range(missing)]
    everything, cut = [*blockers, *items, *padding], size // 2 - 1
    return dict.fromkeys(everything[:cut]), everything[cut:], blockers + padding


def fill_set(value: "set[Any]", described: "tuple[Any, ...]") -> None:
    first, rest, fillers = _batches(*described)
    set.update(value, first, rest)
    for filler in fillers:
        set.remove(value, filler)


def frozen_set(described: "tuple[Any, ...]") -> "frozenset[Any]":
    first, rest, fillers = _batches(*described)
    if not fillers:
        return frozenset().union(first, rest)
    return frozenset(fillers).symmetric_difference([*first, *rest] if rest else first)
