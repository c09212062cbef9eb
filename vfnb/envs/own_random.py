"""Randomness of one's own, for libraries that draw from the global generators."""

import random
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")

_one_at_a_time = threading.Lock()
_this_thread = threading.local()


def _redirected(module: Any, name: str) -> Callable[..., Any]:
    original = getattr(module, name)

    def draw(*args: Any, **kwargs: Any) -> Any:
        generators = getattr(_this_thread, "generators", None)
        return (getattr(generators[module], name) if generators else original)(*args, **kwargs)

    return draw


class OwnRandom:
    """For one call, the functions of `random` and `numpy.random` use its generators, in the calling thread alone.

    The global generators are never touched, so other threads can go on drawing from them.
    """

    def __init__(self, seed: int) -> None:
        self._generators = {random: random.Random(seed), np.random: np.random.RandomState(seed % 2**32)}

    def call(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        with _one_at_a_time:
            originals = [
                (module, name, getattr(module, name))
                for module, generator in self._generators.items()
                for name in module.__all__
                if hasattr(generator, name)
            ]
            _this_thread.generators = self._generators
            try:
                for module, name, _ in originals:
                    setattr(module, name, _redirected(module, name))
                return function(*args, **kwargs)
            finally:
                _this_thread.generators = None
                for module, name, original in originals:
                    setattr(module, name, original)
