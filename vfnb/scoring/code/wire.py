"""Copies plain data and settings between the tests' process and the solution's. It runs in the sandbox, on both sides.

A mutable container is mirrored: each side has a copy, and a message carries the changes, so that aliases and mutation
show as in one process. Nothing here runs code that a message names, since the solution's side may write anything.
"""

import posix
import sys
from _operator import is_

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

MAX_MESSAGE = 1 << 28
IMMUTABLE = (tuple, int, str, float, complex, bytes, frozenset)
MUTABLE = (list, dict, set, bytearray)
# What both sides know by number from the start.
COMMON = (
    None,
    False,
    True,
    NotImplemented,
    ...,
    (),
    "call",
    "__call__",
    object,
    type(None),
    bool,
    range,
    slice,
    *IMMUTABLE,
    *MUTABLE,
)
CONTAINERS = {
    *("collections.OrderedDict", "collections.deque", "collections.defaultdict", "collections.Counter"),
    *("array.array", "numpy.ndarray", "types.SimpleNamespace"),
}
PICKLED = {
    *("builtins.range", "builtins.slice", "decimal.Decimal", "fractions.Fraction"),
    *("datetime.date", "datetime.datetime", "datetime.time", "datetime.timedelta", "datetime.timezone"),
    *("pathlib.PosixPath", "pathlib.PurePosixPath", "pathlib._local.PosixPath", "pathlib._local.PurePosixPath"),
}
PRINTED = {
    *("builtins.complex", "uuid.UUID", "zoneinfo.ZoneInfo"),
    *("ipaddress.IPv4Address", "ipaddress.IPv6Address", "ipaddress.IPv4Network", "ipaddress.IPv6Network"),
}
NUMPY_SCALARS = ("numpy.int", "numpy.uint", "numpy.float", "numpy.complex", "numpy.bool", "numpy.str_")


def full_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__name__}"


def is_data(name: str) -> bool:
    """Whether the library class of this name is plain data, which each side has for itself."""
    return name in CONTAINERS or name in PICKLED or name in PRINTED or name.startswith(NUMPY_SCALARS)


def is_builtin_error(kind: type) -> bool:
    return type(kind) is type and kind.__module__ == "builtins" and issubclass(kind, BaseException)


def plain_base(kind: type) -> "Any":
    """The built-in or library container, text or number that a class extends, or None."""
    return next(
        (one for one in kind.__mro__ if one in IMMUTABLE or one in MUTABLE or full_name(one) in CONTAINERS), None
    )


def creation_arguments(value: "Any", base: "Any") -> "Any":
    """What `create` needs: an immutable value's content, or a container's fixed settings."""
    if base is frozenset:
        return set_layout(value, tuple(frozenset.__iter__(value)))
    if base in IMMUTABLE:
        return base.__getnewargs__(value)
    if hasattr(base, "exceptions"):
        return value.message, value.exceptions
    if base.__name__ == "ndarray":
        return value.shape, value.dtype.str
    return tuple([getattr(value, name) for name in ("default_factory", "maxlen", "typecode") if hasattr(base, name)])


def create(kind: "Any", base: "Any", arguments: "Any") -> "Any":
    """An instance, without running a subclass's constructor."""
    if base is frozenset:
        first, rest, fillers = set_batches(*arguments)
        value = frozenset(fillers).symmetric_difference([*first, *rest] if rest else first)
        value = value if fillers else frozenset().union(first, rest)
        return value if kind is base else base.__new__(kind, value)
    if base.__name__ == "ndarray":
        return __import__("numpy").zeros(*arguments).view(kind)
    value = base.__new__(kind, *arguments)
    if base.__name__ in ("deque", "defaultdict"):
        base.__init__(value, *([()] if base.__name__ == "deque" else []), *arguments)
    return value


class Mirror:
    """A container that has a copy on the other side, with its items when the two last agreed."""

    def __init__(self, value: "Any", base: "Any", turn: int) -> None:
        self.value, self.base, self.last_used = value, base, turn
        self.seen: tuple[Any, ...] = ()
        if base.__name__ == "SimpleNamespace":
            self.value, self.base = object.__getattribute__(value, "__dict__"), dict

    def read(self) -> "tuple[Any, ...]":
        if issubclass(self.base, dict):
            return (*self.base.keys(self.value), *self.base.values(self.value))
        if self.base.__name__ == "ndarray":
            # An array makes its numbers anew each time.
            items = tuple(self.base.tolist(self.base.ravel(self.base.view(self.value, self.base))))
            return self.seen if items == self.seen else items
        return tuple(self.base.__iter__(self.value))

    def write(self, items: "tuple[Any, ...]") -> None:
        value, base, half = self.value, self.base, len(items) // 2
        if base.__name__ == "ndarray":
            base.put(value, range(len(items)), items)
        elif base is set:
            first, rest, fillers = set_batches(*items)
            set.clear(value)
            set.update(value, first, rest)
            for filler in fillers:
                set.remove(value, filler)
        elif issubclass(base, dict):
            base.clear(value)
            for position in range(half):
                base.__setitem__(value, items[position], items[half + position])
        else:
            base.__imul__(value, 0)
            base.extend(value, items)
        self.seen = self.read()


class Wire:
    """One end of the pipes. A value is a letter, a number and a newline, then any content. The ends take turns."""

    def __init__(self, incoming: "Any", outgoing: "Any", side: int) -> None:
        self.incoming, self.outgoing, self.side = incoming, outgoing, side
        self.objects: dict[int, Any] = dict(enumerate(COMMON))
        self.numbers = {id(value): number for number, value in self.objects.items()}
        self.last_number, self.turn = 2 * len(COMMON) + side, 0
        self.mirrors: dict[int, Mirror] = {}
        self.unsent: list[int] = []
        # Whether text, numbers and tuples keep their identity, which costs memory.
        self.keeps_identity = False

    def keep(self, number: int, value: "Any") -> "Any":
        """Number an object, so that it crosses only once. One side's numbers are even, and the other's odd."""
        self.objects[number] = value
        self.numbers.setdefault(id(value), number)
        base = type(value) if type(value) in MUTABLE else plain_base(type(value))
        if base and base not in IMMUTABLE:
            self.mirrors[number] = Mirror(value, base, self.turn)
        return value

    def recall(self, number: int) -> "Any":
        if number in self.mirrors:
            self.mirrors[number].last_used = self.turn
        return self.objects[number]

    def has_crossed(self, value: "Any") -> bool:
        return id(value) in self.numbers

    def send(self, value: "Any", with_changes: bool = True) -> None:
        out: list[bytes] = []
        self.turn += 1
        earlier = list(self.mirrors) if with_changes else []
        self.encode(value, out)
        self.unsent += earlier
        # Items follow the message's value, so neither a cycle nor a long chain needs recursion.
        while self.unsent:
            self.encode_changes(self.unsent.pop(), out)
        for number in earlier:
            # Three references are ours. A large container is kept for a while, in case it is sent again, and one of a
            # subclass for good, since the other side's copy still needs its methods.
            mirror = self.mirrors[number]
            is_idle = self.turn - mirror.last_used > min(len(mirror.seen) // 16, 8)
            if is_idle and sys.getrefcount(mirror.value) <= 3 and type(self.objects[number]) is mirror.base:
                self.forget(number)
                out.append(b"g%x\n" % number)
        data = b"".join(out)
        self.outgoing.write(len(data).to_bytes(8, "big") + data)
        self.outgoing.flush()

    def forget(self, number: int) -> None:
        del self.mirrors[number], self.numbers[id(self.objects.pop(number))]

    def encode_changes(self, number: int, out: "list[bytes]") -> None:
        mirror = self.mirrors[number]
        items = mirror.read()
        if len(items) != len(mirror.seen) or not all(map(is_, items, mirror.seen)):
            mirror.seen = items
            out.append(b"u%x\n" % number)
            self.encode_parts(b"t", set_layout(mirror.value, items) if mirror.base is set else items, out)

    def encode(self, value: "Any", out: "list[bytes]") -> None:
        kind = type(value)
        if id(value) in self.numbers:
            return out.append(b"k%x\n" % self.numbers[id(value)])
        if kind not in IMMUTABLE or self.keeps_identity:
            self.last_number += 2
            self.keep(self.last_number, value)
            out.append(b"n%x\n" % self.last_number)
            if self.last_number in self.mirrors:
                self.unsent.append(self.last_number)
        if kind is tuple:
            return self.encode_parts(b"t", value, out)
        if kind is int:
            return out.append(b"i%x\n" % value)
        if kind is str or kind is float or kind is bytes:
            data = value if kind is bytes else str(value).encode("utf-8", "surrogatepass")
            return out.append(b"%s%x\n%s" % (kind.__name__[0].encode(), len(data), data))
        if kind in MUTABLE:
            return out.append(b"e%x\n" % MUTABLE.index(kind))
        return self.encode_parts(*self.describe(value), out)

    def encode_parts(self, tag: bytes, parts: "Any", out: "list[bytes]") -> None:
        # Most large inputs are lists of integers.
        if tag == b"t" and len(parts) > 2 and type(parts[0]) is int and set(map(type, parts)) == {int}:
            data = b"%x " * len(parts) % parts
            out.append(b"m%x\n%s" % (len(data), data))
        else:
            out.append(b"%s%x\n" % (tag, len(parts)))
            for part in parts:
                self.encode(part, out)

    def describe(self, value: "Any") -> "tuple[bytes, Any]":
        """A letter, and the parts from which `build` makes the other side's version."""
        kind, name = type(value), full_name(type(value))
        if kind is frozenset or name in CONTAINERS:
            return b"p", (kind, *creation_arguments(value, kind))
        if name in PICKLED or is_builtin_error(kind):
            return b"v", (kind, *(creation_arguments(value, kind) or value.__reduce__()[1]))
        if is_data(name):
            return b"v", (kind, str(value) if name in PRINTED else value.item())
        if name.startswith(("builtins.dict_", "builtins.odict_")) and name.endswith(("_keys", "_values", "_items")):
            return b"w", (__import__("gc").get_referents(value)[0], name.rpartition("_")[2])
        return self.describe_object(value)

    def describe_object(self, value: "Any") -> "tuple[bytes, Any]":
        raise NotImplementedError

    def build(self, tag: bytes, first: "Any", *rest: "Any") -> "Any":
        if tag == b"w" and rest[0] in ("keys", "values", "items"):
            return getattr(plain_base(type(first)), rest[0])(first)
        if tag == b"p" and plain_base(first) is first:
            return create(first, first, rest)
        name = full_name(first)
        if tag == b"v" and name not in CONTAINERS and (is_data(name) or is_builtin_error(first)):
            return first(*rest)
        raise ValueError("this is not plain data")

    def receive(self) -> "Any":
        size = int.from_bytes(self.incoming.read(8), "big")
        if not 0 < size <= MAX_MESSAGE:
            raise EOFError
        data = self.incoming.read(size)
        value, at = self.decode(data, 0)
        while at < size:
            at = self.decode(data, at)[1]
        return value

    def decode(self, data: bytes, at: int) -> "tuple[Any, int]":
        end = data.index(b"\n", at)
        tag, number, at = data[at : at + 1], int(data[at + 1 : end], 16), end + 1
        if tag == b"k":
            return COMMON[number] if number < len(COMMON) else self.recall(number), at
        if tag == b"i":
            return number, at
        if tag == b"e":
            return MUTABLE[number](), at
        if tag in ATOMS:
            return ATOMS[tag](data[at : at + number]), at + number
        if tag == b"g":
            self.forget(number)
            return None, at
        parts = []
        for _ in range(1 if tag in {b"u", b"n"} else number):
            part, at = self.decode(data, at)
            parts.append(part)
        if tag == b"u":
            self.mirrors[number].write(part)
            return None, at
        if tag == b"n" and (number in self.objects or number % 2 == self.side):
            raise ValueError("a number is used twice")
        if tag == b"n":
            return self.keep(number, part), at
        return tuple(parts) if tag == b"t" else self.build(tag, *parts), at


ATOMS: "dict[bytes, Any]" = {
    b"b": bytes,
    b"f": float,
    b"s": lambda data: data.decode("utf-8", "surrogatepass"),
    b"m": lambda data: tuple([int(digits, 16) for digits in data.split()]),
}


# A set iterates in the order of CPython's hash table, which depends on the table's size and on which of two colliding
# items came first. The sender reads both from the table, and the receiver fills one of that size with ordinary set
# methods. The two processes are forks of one, so they hash text alike.


class Filler(int):
    """An item that takes up the slot of its number while a table is filled, and equals nothing else."""

    __hash__, __eq__ = int.__hash__, lambda self, other: self is other


def probes(code: int, size: int) -> "Any":
    """The slots that CPython tries for a hash, in order."""
    slot, perturb = code % size, code % 2**64
    while True:
        yield from range(slot, slot + (10 if slot + 9 < size else 1))
        perturb >>= 5
        slot = (slot * 5 + 1 + perturb) % size


def set_layout(value: "Any", items: "tuple[Any, ...]") -> "tuple[Any, ...]":
    """The table's size, the slots of removed items, and the items in an order of insertion that gives this table."""
    word = __import__("ctypes").c_long
    mask, address = (word * 4).from_address(id(value) + object.__basicsize__)[2:]
    words = (word * (2 * mask + 2)).from_address(address)[:]
    keys, hashes, by_id = words[::2], words[1::2], {id(item): item for item in items}
    ordered, visited = [], set()
    # A negative entry stands for a slot whose blockers have all been placed.
    pending = [slot for slot, key in enumerate(keys) if key in by_id]
    while pending:
        slot = pending.pop()
        if slot < 0:
            ordered.append(by_id[keys[~slot]])
        elif slot not in visited and keys[slot]:
            visited.add(slot)
            if keys[slot] in by_id:
                pending += [~slot, *iter(probes(hashes[slot], mask + 1).__next__, slot)]
    return (mask + 1, tuple([slot for slot in visited if keys[slot] not in by_id]), *ordered)


def set_batches(size: int, removed: "Any", *items: "Any") -> "tuple[dict[Any, None], list[Any], list[Filler]]":
    """A dict that makes a set take this size when it is added, the items to add after it, and the fillers in both."""
    blockers = list(map(Filler, removed))
    padding = list(map(Filler, range(size // 4 + 1 - len(blockers) - len(items) if size > 8 else 0)))
    everything, cut = [*blockers, *items, *padding], size // 2 - 1
    return dict.fromkeys(everything[:cut]), everything[cut:], blockers + padding


# Settings are what tests change for the whole process and the solution has to see: a stream such as `sys.stdout`, a
# name that the tests share, or a state such as that of `random`.

OWN_MODULES = ("__main__", "starter")
WORDS = 624  # Both generators are Mersenne Twisters: this many words, and then a position among them.


def locate(path: str) -> "Any":
    """What a dotted name such as `os.path.exists` stands for."""
    first, *rest = path.split(".")
    found = __import__(first)
    for name in rest:
        if type(found) is type(sys) and not hasattr(found, name):
            __import__(f"{found.__name__}.{name}")
        found = getattr(found, name)
    return found


def numpy_state() -> "Any":
    if "numpy.random" not in sys.modules:
        return None
    _, words, position, has_deviate, deviate = locate("numpy.random.get_state")()
    return (*words.tolist(), position), deviate if has_deviate else None


def set_numpy_state(words: "Any", deviate: "float | None") -> None:
    locate("numpy.random.set_state")(("MT19937", words[:WORDS], words[WORDS], deviate is not None, deviate or 0))


def set_variables(*variables: "Any") -> None:
    locate("os.environ").clear()
    locate("os.environ").update(variables)


# For each state, a function that reads it, and one that takes what was read as its arguments.
STATES: "dict[str, Any]" = {
    "random": (lambda: locate("random.getstate")()[1:], lambda *state: locate("random.setstate")((3, *state))),
    "numpy.random": (numpy_state, set_numpy_state),
    "folder": (lambda: (posix.getcwd(),), posix.chdir),
    "variables": (lambda: tuple(locate("os.environ").items()), set_variables),
    "depth": (lambda: (sys.getrecursionlimit(),), lambda limit: sys.setrecursionlimit(max(limit, *read("depth")))),
}


def read(path: str) -> "Any":
    """A setting's value, or `...` for an attribute that is not there."""
    if path in STATES:
        return STATES[path][0]()
    owner, _, name = path.rpartition(".")
    return getattr(sys.modules.get(owner), name, ...)


class Settings:
    """The settings that one side watches, with their values at the start and when the two sides last agreed."""

    def __init__(self, paths: "list[str]") -> None:
        self.original = {path: ... if path.startswith(OWN_MODULES) else read(path) for path in paths}
        self.last: dict[str, Any] = dict(self.original)

    def changes(self) -> "tuple[Any, ...]":
        """Each new value by its path, with `...` for an attribute that is back as it was."""
        changed = []
        for path, last in self.last.items():
            value = self.last[path] = read(path)
            if value != last if path in STATES else value is not last:
                changed.append((path, ... if value is self.original.get(path) else value))
        return tuple(changed)

    def apply(self, path: str, value: "Any") -> None:
        """Take a setting of the tests'. From then on, a generator's draws are reported back."""
        if path in STATES:
            STATES[path][1](*value)
        else:
            original = self.original.setdefault(path, read(path))
            setattr(sys, path.removeprefix("sys."), original if value is ... else value)
        if path.endswith("random"):
            self.last[path] = read(path)

    def follow(self, path: str, state: "Any") -> None:
        """Take the solution's draws from a generator, but not its seed, with which it could choose the inputs."""
        if path not in ("random", "numpy.random"):
            raise ValueError("this is not a generator")
        if is_ahead(self.last[path][0], state[0]):
            STATES[path][1](state[0], None)
        else:
            # One draw, so that seeding it again shows as a change.
            locate(path).random()
        self.last[path] = read(path)


def is_ahead(old: "tuple[int, ...]", new: "tuple[int, ...]") -> bool:
    """Whether draws alone lead from one state to the other."""
    if type(new) is not tuple or set(map(type, new)) != {int} or not 0 <= new[WORDS] <= WORDS:
        return False
    if old[:WORDS] == new[:WORDS]:
        return new[WORDS] >= old[WORDS]
    scratch = locate("random.Random")()
    scratch.setstate((3, old, None))
    blocks = (scratch.getrandbits(32 * WORDS) and scratch.getstate()[1][:WORDS] for _ in range(200))
    return new[:WORDS] in blocks
