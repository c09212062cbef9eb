"""Inputs near those of the tests that keep to all that those have in common. It runs in the sandbox, for witness.py.

What a task allows is not written down, so an input is taken to be allowed if it has no trait that the tests never show.
"""

from __future__ import annotations

import itertools
import random
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

Arguments = tuple[Any, ...]
TRIES = 2500
FEW = 4  # Fewer values than this say little about their range.
_TOKEN = re.compile(r"[A-Za-z]+|[0-9]+|.", re.DOTALL)
_CLASSES = {"a": "abcdefghijklmnopqrstuvwxyz", "A": "ABCDEFGHIJKLMNOPQRSTUVWXYZ", "9": "0123456789"}
_CLASS_OF = {ord(character): name for name, members in _CLASSES.items() for character in members}


class Domain:
    """What the inputs of one function have in common. A path names a place in them: `.0*` is the first's items.

    A loose domain keeps only to their types, their size and how their lengths relate.
    """

    def __init__(self, known: list[Arguments], constants: list[Any], is_loose: bool = False) -> None:
        self.known, self.constants, self.is_loose, self.random = known, constants, is_loose, random.Random(0)
        self.values: dict[str, list[Any]] = defaultdict(list)
        for path, value in itertools.chain.from_iterable(map(_parts, known)):
            self.values[path].append(value)
        self.traits = {trait for arguments in known for trait in _traits(arguments)}
        self.ranges = {path: self._range(path, values) for path, values in self.values.items()}
        self.alphabets = {path: _alphabet(values, is_loose) for path, values in self.values.items()}
        self.closed = {path for path, values in self.values.items() if _is_closed(values, constants)}

    def near(self, limit: int) -> list[Arguments]:
        """New inputs, each a few edits from a known one."""
        pool = sorted(self.known, key=lambda arguments: len(repr(arguments)))[:20]
        starts, seen = len(pool), set(map(repr, self.known))
        for _ in range(TRIES):
            new = self.random.choice(pool[:starts] if self.random.random() < 0.4 else pool)
            for _ in range(self.random.choice((1, 1, 2, 3))):
                new = self._edited(new, "")
            if repr(new) not in seen and len(pool) < starts + limit and self.allows(new):
                pool.append(new)
            seen.add(repr(new))
        return pool[starts:]

    def allows(self, arguments: Arguments) -> bool:
        for path, value in _parts(arguments):
            size, (low, high) = _size(value), self.ranges.get(path, (1, 0))
            if size is not None and not low <= size <= high:
                return False
            if path in self.closed and value not in self.values[path]:
                return False
            if isinstance(value, str) and value.strip(self.alphabets.get(path, "")):
                return False
        return self.traits.issuperset(_traits(arguments, self.is_loose))

    def _range(self, path: str, values: list[Any]) -> tuple[float, float]:
        sizes = [size for size in map(_size, values) if size is not None] or [0]
        low, high = min(sizes), max(sizes)
        if self.is_loose:
            return -max(high, -low) - 4, max(high, -low) + 4
        if len(self.known) < FEW:
            return min(low, 2) if low >= 0 else 2 * low, high + 4
        return (1, high) if path.endswith("w") else (low, high)

    def _edited(self, value: Any, path: str) -> Any:
        choice, others = self.random.choice, self.values.get(path) or [value]
        if path and (path in self.closed or self.random.random() < 0.1):
            return choice(others)
        if isinstance(value, bool):
            return not value
        if isinstance(value, (int, float)):
            step = choice((1, 1, 2, 3, 10) if isinstance(value, int) else (1, 0.5, 0.1))
            special = choice([one for one in self.constants if type(one) in (int, type(value))] + [0, 1])
            options = (value + step, value - step, -value, value // 2, 2 * value, special, special + choice((-1, 1)))
            return type(value)(round(choice(options), 6))
        if isinstance(value, str):
            if self.random.random() < 0.5:
                return "".join(self._spliced(list(value), list(self.alphabets.get(path, ""))))
            return self._reworded(value, path)
        if isinstance(value, dict):
            items = [item for other in others if isinstance(other, dict) for item in other.items()]
            return dict(self._edited_list(list(value.items()), path, items))
        if isinstance(value, tuple) and value and (len(value) < FEW or not path):
            at = self.random.randrange(len(value))
            return (*value[:at], self._edited(value[at], f"{path}.{at}"), *value[at + 1 :])
        if isinstance(value, (list, tuple, set)):
            return type(value)(self._edited_list(list(value), path, self.values.get(path + "*", [])))
        return value

    def _reworded(self, text: str, path: str) -> str:
        tokens = _TOKEN.findall(text)
        if tokens and self.random.random() < 0.5:
            at = self.random.randrange(len(tokens))
            if re.fullmatch("[0-9]{1,18}", tokens[at]):
                tokens[at] = str(self._edited(int(tokens[at]), path + "n"))
            else:
                tokens[at] = self.random.choice(self.values.get(path + "w") or tokens)
            return "".join(tokens)
        others = [word for other in self.values.get(path, []) if isinstance(other, str) for word in other.split()]
        return " ".join(self._spliced(text.split(" "), others)) if " " in text else "".join(self._spliced(tokens, []))

    def _edited_list(self, items: list[Any], path: str, others: list[Any]) -> list[Any]:
        if items and self.random.random() < 0.5:
            at = self.random.randrange(len(items))
            return [*items[:at], self._edited(items[at], path + "*"), *items[at + 1 :]]
        return self._spliced(items, others)

    def _spliced(self, items: list[Any], others: list[Any]) -> list[Any]:
        start, end = sorted(self.random.randint(0, len(items)) for _ in range(2))
        new = [self.random.choice(source)] if (source := self.random.choice((items, others, others))) else []
        before, middle, after = items[:start], items[start:end], items[end:]
        edits = (middle[1:], new + middle[1:], new + middle, middle[::-1], middle[:2] + middle, middle[:0])
        return self.random.choice([middle, *(before + edit + after for edit in edits)])


def _parts(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Every value inside, with its path. A short tuple is a record, whose fields each have their own."""
    yield path, value
    if isinstance(value, str):
        yield from ((path + "w", word) for word in re.findall("[A-Za-z]+", value))
        yield from ((path + "n", int(digits)) for digits in re.findall("[0-9]{1,18}", value))
    elif isinstance(value, tuple) and (len(value) < FEW or not path):
        for at, field in enumerate(value):
            yield from _parts(field, f"{path}.{at}")
    elif isinstance(value, (list, tuple, set, dict)):
        for item in value.items() if isinstance(value, dict) else value:
            yield from _parts(item, path + "*")


def _size(value: Any) -> float | None:
    return value if isinstance(value, (int, float)) else len(value) if hasattr(value, "__len__") else None


def _alphabet(values: list[Any], is_loose: bool) -> str:
    """The characters that were seen, and all of a class from which many were."""
    seen = set().union(*(value for value in values if isinstance(value, str)))
    whole = [members for members in _CLASSES.values() if len(seen.intersection(members)) > min(6, len(values))]
    return "".join(sorted(seen.union(*whole, "".join(seen).swapcase() + " ab" if is_loose else "")))


def _is_closed(values: list[Any], constants: list[Any]) -> bool:
    """Whether they are words from a fixed list: few are seen only once, or the program names most of them."""
    if not all(isinstance(value, str) for value in values):
        return False
    counts = Counter(values)
    return sum(n == 1 for n in counts.values()) < 0.2 * len(values) or 2 * sum(
        map(constants.__contains__, counts)
    ) > len(counts)


def _traits(arguments: Arguments, is_loose: bool = False) -> Iterator[tuple[Any, ...]]:
    parts = list(_parts(arguments))
    for path, value in parts:
        yield path, type(value)
        if is_loose:
            continue
        if isinstance(value, (int, float)):
            yield from ((path, name) for name, holds in _number_traits(value).items() if holds)
        elif isinstance(value, str) and not path.endswith("w"):
            yield from ((path, trait) for trait in _text_traits(value))
        elif isinstance(value, (list, tuple)) and path:
            yield from ((path, name) for name, holds in _list_traits(list(value)).items() if holds)
    fields = [(path, value) for path, value in parts if re.fullmatch(r"[.\d]+", path)]
    for (path, value), (other_path, other) in itertools.permutations(fields, 2):
        is_nested = path.startswith(other_path) or other_path.startswith(path)
        if is_nested or (is_loose and isinstance(value, (int, float)) and isinstance(other, (int, float))):
            continue
        size, other_size = _size(value), _size(other)
        if size is not None and other_size is not None and size >= other_size:
            yield from [(path, ">=", other_path), (path, ">" if size > other_size else ">=", other_path)]
        if isinstance(other, (list, dict)) and isinstance(value, (int, str)) and value not in other:
            yield path, "not in", other_path


def _number_traits(number: float) -> dict[str, bool]:
    return {"negative": number < 0, "zero": number == 0, "positive": number > 0, "fractional": number % 1 != 0}


def _text_traits(text: str) -> Iterator[Any]:
    shape = text.translate(_CLASS_OF)
    yield from zip([None, *shape], [*shape, None])  # noqa: B905
    yield from (("leading zero",) if re.search(r"(?<![\d.])0\d", text) else ())
    for pair in ("()", "[]", "{}", "<>"):
        depths = [0, *itertools.accumulate(1 if one == pair[0] else -1 for one in text if one in pair)]
        yield from ((f"unbalanced {pair}",) if min(depths) < 0 or depths[-1] else ())
    yield from (("several", mark) for mark in set(shape) - set("aA9 ()[]{}<>") if shape.count(mark) > 1)
    yield from (("no mark",) if text.isalnum() else ())


def _list_traits(items: list[Any]) -> dict[str, bool]:
    rows = [item for item in items if isinstance(item, list)]
    cells = [cell for row in rows for cell in row] if rows else items
    is_ordered = all(isinstance(one, (int, float)) for one in items) or all(isinstance(one, str) for one in items)
    return {
        "empty": not items,
        "repeats": len(set(map(repr, cells))) < len(cells),
        "rises": is_ordered and items != sorted(items, reverse=True),
        "falls": is_ordered and items != sorted(items),
        "gaps": all(isinstance(one, int) for one in cells) and bool(cells) and max(cells) - min(cells) >= len(cells),
        "mixed": len({isinstance(one, (int, float)) or type(one) for one in items}) > 1,
        "ragged": len(set(map(len, rows))) > 1,
        "oblong": any(len(row) != len(rows) for row in rows),
    }
