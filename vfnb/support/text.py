"""The wording of messages, and the hiding of keys in them."""

import functools
import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def count(number: int, noun: str) -> str:
    """`1 task`, `2 tasks`."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def did_you_mean(name: str, options: Iterable[str]) -> str:
    """A sentence, with a space in front, that suggests the closest option; empty if none is close."""
    import difflib

    closest = difflib.get_close_matches(name, list(options), n=1)
    return f" Did you mean {closest[0]!r}?" if closest else ""


def on_offer(name: object, options: Iterable[str]) -> str:
    """What follows "X has no such name.": the closest option, if one is close, and all of them."""
    options = list(options)
    return f"{did_you_mean(str(name), options)} It has: {', '.join(options) or 'none'}."


def printable(text: str) -> str:
    """The text with control characters spelt out, so that a terminal shows them and does not obey them."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def one_line(text: str, width: int = 80) -> str:
    line = printable(" ".join(text[: width * 8].split()))
    return line if len(line) <= width and len(text) <= width * 8 else line[: width - 1] + "…"


def keep_ends(text: str, limit: int) -> str:
    """At most `limit` characters of the text, from its start and end, with a note of what was cut."""
    if len(text) <= limit:
        return text
    head = limit // 2
    return f"{text[:head]}\n[… {len(text) - limit:,} characters cut …]\n{text[head - limit :]}"


def figure(value: float) -> str:
    """A number to about three significant digits, with no exponent at everyday sizes; a dash for NaN."""
    if value != value:
        return "–"
    if value == 0 or 0.01 <= abs(value) < 10:
        return f"{value + 0.0:.3f}"
    return f"{value:,.1f}" if 10 <= abs(value) < 1e9 else f"{value:.3g}"


def signed(value: float) -> str:
    return f"+{figure(value)}" if value > 0 else figure(value)


def duration(seconds: float) -> str:
    """`12 ms`, `0.40 s`, `3 min 20 s`, `2 h 05 min`."""
    if seconds < 0.0995:
        return f"{1000 * seconds:.{1 if seconds < 0.001 else 0}f} ms"
    if seconds < 59.5:
        return f"{seconds:.{2 if seconds < 1 else 1 if seconds < 10 else 0}f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest:02d} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60:02d} min"


def short_path(path: Path) -> str:
    """The path from the working folder, if it is inside it, so that a shared notebook shows no home folder."""
    here = Path().resolve()
    return str(path.relative_to(here) if path.is_relative_to(here) else path)


def missing_attribute(owner: object, name: str, instead: Mapping[str, str]) -> Any:
    """For `__getattr__`, which also runs when a property raises AttributeError; that one must rise as it is."""
    __tracebackhide__ = True
    if name.startswith("_") or hasattr(type(owner), name):
        return object.__getattribute__(owner, name)
    public = [item for item in dir(owner) if not item.startswith("_")]
    fix = f" Use {instead[name]}." if name in instead else did_you_mean(name, public)
    raise AttributeError(f"{type(owner).__name__} has no attribute {name!r}.{fix}")


def explaining_arguments(place_of: Callable[[str, list[str]], str]) -> Callable[[F], F]:
    """A decorator: where a method gets an argument that it does not take, `place_of` says where that belongs."""

    def decorate(method: F) -> F:
        taken = list(inspect.signature(method).parameters)[1:]

        @functools.wraps(method)
        def call(*arguments: Any, **options: Any) -> Any:
            __tracebackhide__ = True
            for name in options:
                if name not in taken:
                    hint = place_of(name, taken) or did_you_mean(name, taken) or f" It takes: {', '.join(taken)}."
                    raise TypeError(f"{method.__qualname__}() takes no argument {name!r}.{hint}")
            return method(*arguments, **options)

        @functools.wraps(method)
        async def call_async(*arguments: Any, **options: Any) -> Any:
            __tracebackhide__ = True
            return await call(*arguments, **options)

        return cast(F, call_async if inspect.iscoroutinefunction(method) else call)

    return decorate
