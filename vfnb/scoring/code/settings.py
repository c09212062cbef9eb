"""The process-wide settings that tests change and the solution has to see. It runs in the sandbox, on both sides.

A setting is a stream such as `sys.stdout`, a name that the tests share, or a state such as that of `random`.
"""

import posix
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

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
