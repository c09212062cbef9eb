"""How values pass between the tests' process and the reply's. It runs in the sandbox, on both sides.

A mutable value has a twin on the other side, and each message brings the twins up to date, so aliases and changes
show as in one process. Nothing here runs code that a message names, since the reply's side may write anything.
"""

import sys

from vfnb.scoring.answers.programs.twins import (
    FIXED,
    MUTABLE,
    NAMESPACES,
    TEXT_VALUES,
    VALUES,
    ArrayTwin,
    ObjectTwin,
    Twin,
    is_in,
    is_numpy,
    plain_base,
)

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, BinaryIO

MAX_MESSAGE = 1 << 28
COMMON = (None, False, True, NotImplemented, ..., object, type(None), bool, range, slice, *FIXED, *MUTABLE)
VIEWS = {f"{kind}_{part}": part for kind in ("dict", "odict") for part in ("keys", "values", "items")}
EXCEPTION_FIELDS = ("__cause__", "filename", "args")


class Wire:
    """One end. Each value is a letter, a number and a newline, then any content. The two ends take turns."""

    def __init__(self, incoming: "BinaryIO", outgoing: "BinaryIO", side: int) -> None:
        self.incoming, self.outgoing, self.side = incoming, outgoing, side
        self.objects: dict[int, Any] = dict(enumerate(COMMON))
        self.numbers = {id(value): number for number, value in self.objects.items()}
        self.last_number, self.turn = 2 * len(COMMON) + side, 0
        self.twins: dict[int, Twin] = {}
        self.unsent: list[int] = []
        self.shared_classes: set[int] = set()
        """The ids of the tests' classes that both sides have. Their instances are twins."""
        self.keeps_identity = False
        """Whether text, numbers and tuples keep their identity, which costs memory."""
        self.is_mid_message = False
        """Hashing a key can ask a question while a message is read, and the twins are then half filled."""

    def introduce(self, value: "Any", out: "list[bytes]") -> None:
        """Encode a class, or an object that is not plain data, for the first time."""
        raise NotImplementedError

    def build(self, *description: "Any") -> "Any":
        """This side's version of what the other has passed to `describe`."""
        raise NotImplementedError

    def recall(self, number: int) -> "Any":
        if number in self.twins:
            self.twins[number].used = self.turn
        return self.objects[number]

    def keep(self, number: int, value: "Any") -> "Any":
        self.objects[number], self.numbers[id(value)] = value, number
        return value

    def number(self, value: "Any") -> int:
        """One side's numbers are even, and the other's odd."""
        self.last_number += 2
        self.keep(self.last_number, value)
        return self.last_number

    def came_across(self, value: "Any") -> bool:
        return self.numbers.get(id(value), self.side) % 2 != self.side

    def send(self, value: "Any") -> None:
        out: list[bytes] = []
        self.turn += 1
        earlier = [] if self.is_mid_message else list(self.twins)
        self.encode(value, out)
        self.unsent += earlier
        while self.unsent:
            self.update(self.unsent.pop(), out)
        self.forget_unused(earlier, out)
        data = b"".join(out)
        self.outgoing.write(len(data).to_bytes(8, "big") + data)
        self.outgoing.flush()

    def update(self, number: int, out: "list[bytes]") -> None:
        changes = self.twins[number].changes()
        if changes is not None:
            out.append(b"u%x\n" % number)
            self.encode(changes, out)

    def forget_unused(self, numbers: "list[int]", out: "list[bytes]") -> None:
        while numbers:
            number = numbers.pop()
            twin = self.twins.get(number)
            # Three references are ours. A large one is kept for a while, in case it is sent again.
            if twin and sys.getrefcount(twin.value) <= 3 and self.turn - twin.used > min(len(twin.seen) // 16, 8):
                numbers.extend(filter(None, map(self.numbers.get, map(id, twin.seen))))
                self.forget(number)
                out.append(b"g%x\n" % number)

    def forget(self, number: int) -> None:
        del self.twins[number], self.numbers[id(self.objects.pop(number))]

    def receive(self) -> "Any":
        size = int.from_bytes(self.incoming.read(8), "big")
        if not 0 < size <= MAX_MESSAGE:
            raise EOFError
        data = self.incoming.read(size)
        was_mid_message, self.is_mid_message = self.is_mid_message, True
        value, at = self.decode(data, 0)
        while at < size:
            at = self.decode(data, at)[1]
        self.is_mid_message = was_mid_message
        return value

    def encode(self, value: "Any", out: "list[bytes]") -> None:
        kind = type(value)
        if kind is int and not self.keeps_identity:
            out.append(b"i%x\n" % value)
        elif id(value) in self.numbers:
            number = self.numbers[id(value)]
            if number in self.twins:
                self.twins[number].used = self.turn
            out.append(b"k%x\n" % number)
        elif kind is tuple and not self.keeps_identity:
            self.encode_tuple(value, out)
        elif kind is str or kind in FIXED:
            self.encode_fixed(value, out)
        elif kind is list or kind in MUTABLE:
            self.encode_instance(value, out)
        else:
            self.encode_other(value, out)

    def encode_tuple(self, items: "tuple[Any, ...]", out: "list[bytes]") -> None:
        # Most large inputs are lists of integers.
        if len(items) > 3 and set(map(type, items)) == {int}:
            data = b"%x " * len(items) % items
            out.append(b"m%x\n%s" % (len(data), data))
        else:
            self.encode_parts(b"", items, out)

    def encode_fixed(self, value: "Any", out: "list[bytes]") -> None:
        kind = type(value)
        if self.keeps_identity:
            out.append(b"n0\n")
        if kind is tuple:
            self.encode_parts(b"", value, out)
        elif kind is int:
            out.append(b"i%x\n" % value)
        elif kind is bytes:
            out.append(b"b%x\n%s" % (len(value), value))
        elif kind is str or kind is float:
            data = (value if kind is str else value.hex()).encode("utf-8", "surrogatepass")
            out.append(b"%s%x\n%s" % (b"s" if kind is str else b"f", len(data), data))
        elif kind is complex:
            self.encode_parts(b"v0\n", (complex, (value.real, value.imag)), out)
        else:
            from vfnb.scoring.answers.programs.set_order import layout

            self.encode_parts(b"z0\n", layout(value, tuple(value)), out)
        if self.keeps_identity:
            out.append(b"i%x\n" % self.number(value))

    def encode_other(self, value: "Any", out: "list[bytes]") -> None:
        kind = type(value)
        if is_in(VALUES, kind):
            self.encode_parts(b"v0\n", (kind, value.__reduce__()[1]), out)
        elif is_in(TEXT_VALUES, kind):
            self.encode_parts(b"v0\n", (kind, (str(value),)), out)
        elif kind.__name__ in VIEWS and kind.__module__ == "builtins":
            self.encode_parts(b"w0\n", (kind.__name__, __import__("gc").get_referents(value)[0]), out)
        elif not is_numpy(value):
            self.introduce(value, out)
        elif hasattr(value, "__setitem__"):
            number = self.number(value)
            self.twins[number] = ArrayTwin(value, None, self.turn)
            self.twins[number].seen = (value.tobytes(),)
            self.encode_parts(b"a%x\n" % number, (value.dtype.str, value.shape, *self.twins[number].seen), out)
        else:
            self.encode_parts(b"a0\n", (value.dtype.str, (), value.tobytes()), out)

    def encode_parts(self, head: bytes, parts: "tuple[Any, ...]", out: "list[bytes]") -> None:
        out.append(b"%st%x\n" % (head, len(parts)))
        for part in parts:
            self.encode(part, out)

    def describe(self, value: "Any", description: "tuple[Any, ...]", out: "list[bytes]") -> None:
        self.encode_parts(b"d%x\n" % self.number(value), description, out)

    def encode_instance(self, value: "Any", out: "list[bytes]") -> None:
        kind: Any = type(value)
        number = self.number(value)
        twin = self.add_twin(number, value)
        # Content follows the message's value, so a long chain needs no recursion. But a key is hashed on arrival.
        is_key = type(twin) is ObjectTwin and kind.__hash__ not in (None, object.__hash__)
        if is_key:
            out.append(b"p0\n")
        self.encode_parts(b"o%x\n" % number, (kind, seed_of(value)), out)
        if is_key:
            self.update(number, out)
        elif twin:
            self.unsent.append(number)

    def add_twin(self, number: int, value: "Any") -> "Twin | None":
        if type(value) in MUTABLE:
            return self.twins.setdefault(number, Twin(value, type(value), self.turn))
        if issubclass(type(value), BaseException):
            return None
        kind = type(value)
        base = plain_base(kind)
        if base in FIXED:
            base = None
        if base and base.__name__ == "array":
            self.twins[number] = ArrayTwin(value, base, self.turn)
        elif id(kind) in self.shared_classes or is_in(NAMESPACES, kind):
            self.twins[number] = ObjectTwin(value, base, self.turn)
        elif base:
            self.twins[number] = Twin(value, base, self.turn)
        return self.twins.get(number)

    def decode(self, data: bytes, at: int) -> "tuple[Any, int]":
        end = data.index(b"\n", at)
        tag, number, at = data[at : at + 1], int(data[at + 1 : end], 16), end + 1
        if tag == b"i":
            return number, at
        if tag == b"k":
            return self.recall(number), at
        if tag == b"t":
            items = []
            for _ in range(number):
                item, at = self.decode(data, at)
                items.append(item)
            return tuple(items), at
        if tag == b"m":
            return tuple([int(digits, 16) for digits in data[at : at + number].split()]), at + number
        if tag in b"sbf":
            raw = data[at : at + number]
            text: Any = raw if tag == b"b" else raw.decode("utf-8", "surrogatepass")
            return float.fromhex(text) if tag == b"f" else text, at + len(raw)
        if tag == b"g":
            self.forget(number)
            return None, at
        parts, at = self.decode(data, at)
        if tag == b"u":
            twin = self.twins[number]
            twin.write(parts)
            twin.seen = twin.read()
            return None, at
        if tag == b"p":  # A value, and then what completes it.
            return parts, self.decode(data, at)[1]
        if tag == b"n":  # A value, and then its number.
            number, at = self.decode(data, at)
        if number and (number in self.objects or number % 2 == self.side):
            raise ValueError("a number is used twice")
        value = parts if tag == b"n" else self.assemble(tag, number, parts)
        return self.keep(number, value) if number else value, at

    def assemble(self, tag: bytes, number: int, parts: "Any") -> "Any":
        if tag == b"o":
            return self.rebuild(number, *parts)
        if tag == b"d":
            return self.build(*parts)
        if tag == b"w":
            return getattr(plain_base(type(parts[1])), VIEWS[parts[0]])(parts[1])
        if tag == b"v" and (is_in(VALUES, parts[0]) or is_in(TEXT_VALUES, parts[0])):
            return parts[0](*parts[1])
        if tag == b"z":
            from vfnb.scoring.answers.programs.set_order import frozen_set

            return frozen_set(parts)
        dtype, shape, data = parts
        numpy = __import__("numpy")
        array = numpy.frombuffer(data, dtype).reshape(shape).copy() if data else numpy.zeros(shape, dtype)
        if not number:
            return array[()]
        self.twins[number] = ArrayTwin(array, None, self.turn)
        self.twins[number].seen = (data,)
        return array

    def rebuild(self, number: int, kind: "Any", seed: "Any") -> "Any":
        value = rebuild_error(kind, *seed) if issubclass(kind, BaseException) else from_seed(kind, seed)
        self.add_twin(number, value)
        return value


def seed_of(value: "Any") -> "Any":
    """What has to be known when its copy is created."""
    if type(value) in MUTABLE:
        return None
    if issubclass(type(value), BaseException):
        known = {**vars(value), "filename": getattr(value, "filename", None), "__cause__": value.__cause__}
        is_group = any(kind.__name__ == "BaseExceptionGroup" for kind in type(value).__mro__)
        args = (value.message, value.exceptions) if is_group else value.args
        return args, tuple(item for item in known.items() if item[1] is not None and item[1] is not value)
    base = plain_base(type(value))
    if base in FIXED:
        return (frozenset(frozenset.__iter__(value)),) if base is frozenset else base.__getnewargs__(value)
    for name in ("default_factory", "maxlen", "typecode"):
        if hasattr(base, name):
            return getattr(base, name).__get__(value)
    return None


def from_seed(kind: "Any", seed: "Any") -> "Any":
    if kind in MUTABLE:
        return kind()
    base = plain_base(kind)
    if base is None:
        return kind() if is_in(NAMESPACES, kind) else object.__new__(kind)
    if base in FIXED:
        return base.__new__(kind, *seed)
    if base.__name__ == "array":
        return base.__new__(kind, seed)
    value = base.__new__(kind)
    if base.__name__ == "deque":
        base.__init__(value, (), seed)
    elif base.__name__ == "defaultdict":
        base.__init__(value, seed)
    return value


def rebuild_error(kind: "Any", args: "Any", attributes: "Any") -> "Any":
    """Without its own `__init__`, which need not take its `args`."""
    base: Any = next(base for base in kind.__mro__ if base.__module__ == "builtins" and type(base) is type)
    error = base.__new__(kind, *args)
    try:  # noqa: SIM105
        base.__init__(error, *args)
    except TypeError:
        pass
    for name, value in (*attributes, ("args", args)):
        if name in EXCEPTION_FIELDS or not (name.startswith("_") or hasattr(kind, name)):
            BaseException.__setattr__(error, name, value)
    return error
