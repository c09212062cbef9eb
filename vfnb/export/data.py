"""Plain data and tables: as a literal if small, else in a file."""

import collections
import contextlib
import io
import json
import math
import pickle
import pprint
import re
import sys
from collections.abc import Set
from pathlib import Path, PurePath
from types import FunctionType
from typing import TYPE_CHECKING, Any

from vfnb.export.layout import call, listed, literal, quoted
from vfnb.export.origins import is_own
from vfnb.export.remarks import Uncarried

if TYPE_CHECKING:
    from vfnb.export.writer import Writer

_LONGEST_LITERAL = 2000
# Python's parser needs a hundred times the memory of the text.
_LONGEST_LITERAL_FILE = 2_000_000
_MOST_ITEMS = 100
_to_json = json.JSONEncoder(ensure_ascii=False).encode
_JSON_SCALARS = (str, int, float, bool, type(None))


def build(writer: "Writer", value: Any, hint: str) -> str | None:
    kind = type(value)
    if kind in (list, tuple, set, frozenset, dict):
        return _stored(writer, value, hint) or _container(writer, value, hint)
    if kind is collections.defaultdict:
        parts = writer.expression(value.default_factory, hint), writer.expression(dict(value), hint)
        return call(writer.expression(kind), *parts)
    if kind in (collections.Counter, collections.OrderedDict):
        return call(writer.expression(kind), writer.expression(dict(value), hint))
    if kind is collections.deque:
        return call(writer.expression(kind), writer.expression(list(value), hint), literal(value.maxlen))
    if kind is range:
        return repr(value)
    if isinstance(value, PurePath):
        name = writer.module.add_import("pathlib", "Path", Path)
        return f"{name}({quoted(str(value))})" if hasattr(value, "exists") else None
    if isinstance(value, re.Pattern):
        module = writer.imported("re")
        flags = " | ".join(f"{module}.{flag.name}" for flag in re.RegexFlag(value.flags & ~re.UNICODE))
        return call(f"{module}.compile", literal(value.pattern), *filter(None, [flags]))
    return _table(writer, value, hint)


def is_json(value: Any, depth: int = 50) -> bool:
    """Whether JSON gives it back with the same types."""
    if type(value) is dict:
        return depth > 0 and all(type(key) is str and is_json(item, depth - 1) for key, item in value.items())
    if type(value) is list:
        return depth > 0 and all(is_json(item, depth - 1) for item in value)
    return type(value) in _JSON_SCALARS and not (type(value) is int and value.bit_length() > 4000)


def holds_shared(value: Any, shared: Set[int], depth: int = 50) -> bool:
    items = value.values() if type(value) is dict else value if type(value) in (list, tuple) and depth else ()
    return any(id(item) in shared or holds_shared(item, shared, depth - 1) for item in items if depth)


def stored_rows(writer: "Writer", rows: list[Any], name: str) -> str | None:
    """In a JSONL file, if they can be."""
    if not is_json(rows) or writer.keys.are_in(rows):
        return None
    text = "".join(f"{_to_json(row)}\n" for row in rows)
    return _read(writer, name, ".jsonl", text)


def _read(writer: "Writer", name: str, suffix: str, content: str | bytes) -> str:
    content = content.encode(errors="backslashreplace") if isinstance(content, str) else content
    return f"{writer.support('stored')}({quoted(writer.contents.store(name, suffix, content))})"


def _stored(writer: "Writer", value: Any, hint: str) -> str | None:
    """Large data goes in the most readable kind of file that gives it back exactly."""
    plain = value if type(value) in (list, dict) else sorted(value, key=repr) if isinstance(value, Set) else list(value)
    text = repr(plain)
    if len(text) <= _LONGEST_LITERAL or holds_shared(value, writer.survey.shared) or writer.keys.are_in(plain):
        return None
    if is_json(plain):
        read = _read(writer, hint, ".json", json.dumps(plain, ensure_ascii=False, indent=1) + "\n")
    elif len(text) <= _LONGEST_LITERAL_FILE and _is_literal(plain):
        read = _read(writer, hint, ".txt", pprint.pformat(plain, width=120, sort_dicts=False) + "\n")
    else:
        with contextlib.suppress(Uncarried):
            return pickled(writer, value, hint) if len(value) > _MOST_ITEMS else None
        return None
    return read if plain is value else f"{type(value).__name__}({read})"


def _is_literal(value: Any) -> bool:
    if type(value) is dict:
        return all(map(_is_literal, value.items()))
    if type(value) in (list, tuple, set):
        return all(map(_is_literal, value))
    return math.isfinite(value) if type(value) is float else type(value) in (*_JSON_SCALARS, bytes)


def _container(writer: "Writer", value: Any, hint: str) -> str:
    if type(value) is dict:
        pairs = (f"{writer.expression(key, hint)}: {writer.expression(item, hint)}" for key, item in value.items())
        return listed("{", pairs, "}")
    items = [writer.expression(item, hint) for item in value]
    if type(value) is list:
        return listed("[", items, "]")
    if type(value) is tuple:
        return f"({items[0]},)" if len(items) == 1 else listed("(", items, ")")
    braces = listed("{", sorted(items), "}") if items else ""
    return braces if braces and type(value) is set else f"{type(value).__name__}({braces})"


def _table(writer: "Writer", value: Any, hint: str) -> str | None:
    numpy, pandas = sys.modules.get("numpy"), sys.modules.get("pandas")
    if numpy and isinstance(value, numpy.number | numpy.bool_ | numpy.str_):
        return f"{writer.imported('numpy')}.{type(value).__name__}({literal(value.item())})"
    if numpy and type(value) is numpy.ndarray and value.dtype.kind in "biufU" and 0 < value.size <= 10_000:
        items = writer.expression(value.tolist(), hint)
        return call(f"{writer.imported('numpy')}.array", items, named={"dtype": quoted(str(value.dtype))})
    if pandas and type(value) is pandas.Timestamp and value.tzinfo is None:
        return f'{writer.imported("pandas")}.Timestamp("{value.isoformat()}").as_unit("{value.unit}")'
    if pandas and type(value) is pandas.DataFrame and value.columns.is_unique:
        keys = [name for name in value.index.names if name is not None and name not in value.columns]
        columns = (value.reset_index() if keys else value).to_dict("list")
        remade = pandas.DataFrame(columns).set_index(keys) if keys else pandas.DataFrame(columns)
        if is_json(columns) and remade.equals(value) and remade.index.names == value.index.names:
            frame = call(f"{writer.imported('pandas')}.DataFrame", writer.expression(columns, hint))
            return f"{frame}.set_index({writer.expression(keys)})" if keys else frame
    return None


class _LibraryPickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, 4)
        self.modules: set[str] = set()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | FunctionType):
            if is_own(value):
                raise pickle.PicklingError(f"it holds your {value.__name__}")
            self.modules.add(value.__module__)
        return NotImplemented


def pickled(writer: "Writer", value: Any, hint: str) -> str:
    """The last resort, for a library's object."""
    kind, file = f"{type(value).__module__.lstrip('_')}.{type(value).__name__}".removeprefix("builtins."), io.BytesIO()
    try:
        (pickler := _LibraryPickler(file)).dump(value)
    except Exception:
        raise Uncarried(f"a {kind} cannot be written down. Make it in a function that the Env calls.") from None
    text = file.getvalue().decode("latin-1")
    if writer.keys.found_in(text) or re.search(r"(?i)api_?key|authorization|password|SecretStr", text[:5000]):
        raise Uncarried(f"this {kind} may hold a key. Make it in a function, from an environment variable.")
    writer.helpers.rewriter.imported |= pickler.modules
    writer.remarks.note(f"`{hint}` ({kind}) is stored as a pickle, which another release of its library may not read.")
    return _read(writer, hint, ".pickle", file.getvalue())
