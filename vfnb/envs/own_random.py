"""Seeded random state for libraries that draw from the global generators."""

import functools
import random
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")


class _Redirection:
    """A lock whose holder gets scratch generators behind the functions of `random` and `numpy.random`.

    The global generators are never touched, so other threads can go on drawing from them.
    """

    def __init__(self) -> None:
        self.lock, self.holder = threading.Lock(), 0
        self.generators: dict[Any, Any] = {random: random.Random(), np.random: np.random.RandomState()}
        self.originals: dict[tuple[Any, str], Any] = {}

    def __enter__(self) -> None:
        self.lock.acquire()
        self.holder = threading.get_ident()
        for module, generator in self.generators.items():
            for name in filter(functools.partial(hasattr, generator), module.__all__):
                original = self.originals[module, name] = getattr(module, name)
                setattr(module, name, functools.partial(self.draw, getattr(generator, name), original))

    def draw(self, own: Any, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        return (own if self.holder == threading.get_ident() else original)(*args, **kwargs)

    def __exit__(self, *_: object) -> None:
        for (module, name), original in self.originals.items():
            setattr(module, name, original)
        self.holder = 0
        self.lock.release()


_one_at_a_time = _Redirection()


class OwnRandom:
    """A seeded state that `random` and `numpy.random` draw from during a call, in the calling thread alone.

    Saved `textarena` runs hold a digest of these methods, so an edit to them gets a resume refused.
    """

    def __init__(self, seed: int) -> None:
        self._states: Any = random.Random(seed).getstate(), np.random.RandomState(seed % 2**32).get_state()

    def call(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        with _one_at_a_time:
            self._swap()
            try:
                return function(*args, **kwargs)
            finally:
                self._swap()

    def _swap(self) -> None:
        (python, numpy), self._states = self._states, (random.getstate(), np.random.get_state())
        random.setstate(python)
        np.random.set_state(numpy)
