"""Which values are copied between the processes, and how a mutable one is refilled. It runs in the sandbox."""

from _operator import is_

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

FIXED = (int, float, complex, str, bytes, tuple, frozenset)
MUTABLE = (list, dict, set, bytearray)
CONTAINERS = {"collections": ("OrderedDict", "deque", "defaultdict", "Counter"), "array": ("array",)}
VALUES = {
    "builtins": ("complex", "range", "slice"),
    "datetime": ("date", "datetime", "time", "timedelta", "timezone"),
    "decimal": ("Decimal",),
    "fractions": ("Fraction",),
    "pathlib": ("PosixPath", "PurePosixPath"),
    "pathlib._local": ("PosixPath", "PurePosixPath"),
}
"""Made again from the arguments that pickle would use."""
TEXT_VALUES = {
    "ipaddress": ("IPv4Address", "IPv6Address", "IPv4Network", "IPv6Network"),
    "uuid": ("UUID",),
    "zoneinfo": ("ZoneInfo",),
}
"""Made again from their text."""
NAMESPACES = {"types": ("SimpleNamespace",)}
TABLES: "tuple[dict[str, Any], ...]" = (CONTAINERS, VALUES, TEXT_VALUES, NAMESPACES)


def is_in(table: "dict[str, Any]", kind: type) -> bool:
    return kind.__name__ in table.get(kind.__module__, ())


def is_standard(module: str, name: str) -> bool:
    """Whether this class of the standard library is plain data, which each side has for itself."""
    return any(name in table.get(module, ()) for table in TABLES)


def is_numpy(value: "Any") -> bool:
    """Whether it is an array or a scalar whose bytes are all that it holds."""
    return type(value).__module__ == "numpy" and hasattr(value, "tobytes") and value.dtype.kind not in "OVT"


def plain_base(kind: type) -> "Any":
    """The class that holds an instance's content, if that is plain data."""
    for base in kind.__mro__:
        if base in MUTABLE or base in FIXED or (is_in(CONTAINERS, base) and base.__name__ != "Counter"):
            return base
    return None


def fields(value: "Any") -> "dict[str, Any]":
    """An object's attributes, those in slots too, read without running its code."""
    found = {}
    for kind in type(value).__mro__[:-1]:
        if vars(kind).get("__slots__"):
            slots = [item for item in vars(kind).items() if type(item[1]).__name__ == "member_descriptor"]
            for name, slot in slots:
                try:
                    found[name] = slot.__get__(value)
                except AttributeError:
                    continue
    if type(value).__dictoffset__:
        found.update(object.__getattribute__(value, "__dict__"))
    return found


class Twin:
    """A container that has a copy on the other side, with its content when the two last agreed."""

    def __init__(self, value: "Any", base: "Any", turn: int) -> None:
        self.value, self.base, self.used = value, base, turn
        self.seen: tuple[Any, ...] = ()

    def read(self) -> "tuple[Any, ...]":
        if issubclass(self.base, dict):
            return (*self.base.keys(self.value), *self.base.values(self.value))
        return tuple(self.base.__iter__(self.value))

    def write(self, items: "tuple[Any, ...]") -> None:
        self.base.clear(self.value)
        if issubclass(self.base, dict):
            half = len(items) // 2
            for position in range(half):
                self.base.__setitem__(self.value, items[position], items[half + position])
        elif self.base is set:
            from vfnb.scoring.answers.programs.set_order import fill_set

            fill_set(self.value, items)
        else:
            self.base.extend(self.value, items)

    def changes(self) -> "tuple[Any, ...] | None":
        """What the other side has to write, if anything."""
        now = self.read()
        if len(now) == len(self.seen) and all(map(is_, now, self.seen)):
            return None
        self.seen = now
        return self.describe(now)

    def describe(self, items: "tuple[Any, ...]") -> "tuple[Any, ...]":
        if self.base is not set:
            return items
        from vfnb.scoring.answers.programs.set_order import layout

        return layout(self.value, items)


class ObjectTwin(Twin):
    """An instance of a class that both sides have: a count, its attributes' names and values, then any items."""

    def read(self) -> "tuple[Any, ...]":
        held = fields(self.value)
        return (len(held), *held, *held.values(), *(super().read() if self.base else ()))

    def describe(self, items: "tuple[Any, ...]") -> "tuple[Any, ...]":
        end = 1 + 2 * items[0]
        return items[:end] + super().describe(items[end:])

    def write(self, items: "tuple[Any, ...]") -> None:
        count = items[0]
        names = items[1 : 1 + count]
        for name in fields(self.value).keys() - names:
            object.__delattr__(self.value, name)
        for position, name in enumerate(names, start=1 + count):
            if type(getattr(type(self.value), name, None)).__name__ == "member_descriptor":
                object.__setattr__(self.value, name, items[position])
            else:
                object.__getattribute__(self.value, "__dict__")[name] = items[position]
        if self.base:
            super().write(items[1 + 2 * count :])


class ArrayTwin(Twin):
    """An array of numpy's or of the `array` module's, whose content is its bytes."""

    def read(self) -> "tuple[Any, ...]":
        data = (self.base or type(self.value)).tobytes(self.value)
        return self.seen if self.seen == (data,) else (data,)

    def write(self, items: "tuple[Any, ...]") -> None:
        if self.base:
            self.base.__delitem__(self.value, slice(None))
            self.base.frombytes(self.value, items[0])
        else:
            self.value[...] = __import__("numpy").frombuffer(items[0], self.value.dtype).reshape(self.value.shape)
