"""Keeps the two processes' `random` and `numpy.random` in step. It runs in the sandbox."""

import random
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

WORDS = 624
"""Both are Mersenne Twisters: this many words, and then a position among them."""
MAX_BLOCKS = 200


class Seeds:
    """One side's generators, by module, and their states when the two sides last agreed."""

    def __init__(self) -> None:
        self.known: dict[str, Any] = {}

    def changes(self, modules: "Any") -> "list[tuple[str, Any]]":
        states = [(module, read(module)) for module in modules if module in sys.modules]
        changed = [(module, state) for module, state in states if state != self.known.get(module)]
        self.known.update(changed)
        return changed

    def adopt(self, module: str, state: "Any") -> None:
        write(module, *state)
        self.known[module] = read(module)

    def follow(self, module: str, state: "Any") -> None:
        """Take over the code's draws, but not its seed, with which it could choose the tests' inputs."""
        words = self.known[module][0]
        if is_ahead(words, state[0]):
            self.adopt(module, (state[0], None))
            return
        # One draw, so that seeding it again will show as a change.
        sys.modules[module].random()
        self.known[module] = read(module)


def read(module: str) -> "tuple[tuple[int, ...], float | None]":
    """The words, and the normal deviate that is kept for the next draw."""
    if module == "random":
        return random.getstate()[1:]
    _, words, position, has_deviate, deviate = sys.modules[module].get_state()
    return (*words.tolist(), position), deviate if has_deviate else None


def write(module: str, words: "tuple[int, ...]", deviate: "float | None") -> None:
    if module == "random":
        random.setstate((3, words, deviate))
    else:
        __import__(module).random.set_state(("MT19937", words[:WORDS], words[WORDS], deviate is not None, deviate or 0))


def is_ahead(old: "tuple[int, ...]", new: "tuple[int, ...]") -> bool:
    if type(new) is not tuple or any(type(word) is not int for word in new) or not 0 <= new[WORDS] <= WORDS:
        return False
    if old[:WORDS] == new[:WORDS]:
        return new[WORDS] >= old[WORDS]
    scratch = random.Random()
    scratch.setstate((3, old, None))
    for _ in range(MAX_BLOCKS):
        scratch.getrandbits(32 * WORDS)
        if scratch.getstate()[1][:WORDS] == new[:WORDS]:
            return True
    return False
