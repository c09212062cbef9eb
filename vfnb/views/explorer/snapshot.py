"""The explorer's data as the browser takes it: gzipped JSON lines, from the kernel or saved with an output.

The first line holds rows, by column. Each column is a list of its distinct values and, for each row, a place in that
list, counted from 1, or 0 for no value. In a snapshot, a line follows for each document.
"""

import gzip
import itertools
import json
import math
import re
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from pydantic_core import to_json

from vfnb.analysis.summary import as_number, t_quantile
from vfnb.support.jsonable import clean_text, jsonable
from vfnb.views import html
from vfnb.views.explorer.source import Source

_LONGEST_CELL = 100
_SHARE_OF_ROWS = 0.4
_ROWS_SAMPLED = 500
# Replies that repeat themselves compress to nothing, and would take minutes to render and all of a page's memory.
_MOST_COMPRESSION = 25
# Rollouts share prompts, tool results and images, which lie too far apart for gzip. So each piece is stored once.
_PIECE_STARTS = re.compile(r'(?=<div class="vf-(?:msg|text)|<img |</pre>)|(?<=<pre class="vf-raw">\n)')
_QUANTILES_SENT = 200


def packed(value: Any) -> bytes:
    return gzip.compress(to_json(value), compresslevel=1)


def rows_message(source: Source, frame: pd.DataFrame) -> dict[str, Any]:
    total = int(source.frame["key:listed"].sum())
    return {
        "about": source.about() | {"total": total, "sides": source.sides},
        "version": source.version,
        "quantiles": [t_quantile(freedom) for freedom in range(1, _QUANTILES_SENT + 1)],
        "rows": frame.index.tolist(),
        "columns": [_encoded(str(name), column) for name, column in frame.items() if ":" in str(name)],
    }


def snapshot(source: Source, most_bytes: int) -> tuple[bytes, bool]:
    """As many of the first rows, and then of their documents, as fit. Also gives whether that is all of them."""
    with source.lock:
        frame = source.frame[source.frame["key:listed"].notna()]
        frame = frame.sort_values([name for name in frame.columns if name.startswith("place:")])
        sample = frame.head(_ROWS_SAMPLED)
        row_bytes = len(packed(rows_message(source, sample))) / max(1, len(sample))
        kept = frame.head(max(1, int(most_bytes * _SHARE_OF_ROWS / row_bytes)))
        is_whole = len(kept) == len(frame)
        # With version 0, a kernel is asked for every row.
        first = rows_message(source, kept) | ({} if is_whole else {"version": 0, "headline": source.headline()})
    compressor = zlib.compressobj(wbits=31)
    data = bytearray(compressor.compress(to_json(first)))
    rendered = 0
    for line, size in _document_lines(source, kept):
        before = compressor.copy()
        part, rendered = compressor.compress(b"\n" + line), rendered + size
        if len(data) + len(part) > most_bytes or rendered > _MOST_COMPRESSION * most_bytes:
            return bytes(data + before.flush()), False
        data += part
    return bytes(data + compressor.flush()), is_whole


def _document_lines(source: Source, frame: pd.DataFrame) -> Iterator[tuple[bytes, int]]:
    """Each with the length of its HTML. A piece is written out the first time, and by its number from then on."""
    numbers: dict[str, int] = {}

    def stored(piece: str) -> str | int:
        if piece in numbers:
            return numbers[piece]
        numbers[piece] = len(numbers)
        return piece

    wanted = (row * source.sides + side for row, side in itertools.product(frame.index.tolist(), range(source.sides)))
    for number, document in source.documents(wanted):
        markup = list(map(stored, _PIECE_STARTS.split(document.markup)))
        yield to_json([number, markup, [stored(html.escape(text)) for text in document.texts]]), len(document.markup)


def passes(name: str, column: "pd.Series[Any]", wanted: dict[str, Any]) -> Any:
    """Which rows pass a filter from the browser, which names values as they were sent. See `Filter` in rows.js."""
    part = _encoded(name, column)
    values = ["", *part["values"]]
    if "values" in wanted:
        verdicts = [value in wanted["values"] for value in values]
    else:
        verdicts = [
            (number := as_number(value)) is not None and wanted["low"] <= number < wanted["high"] for value in values
        ]
    return np.array(verdicts)[part["codes"]]


def _encoded(name: str, column: "pd.Series[Any]") -> dict[str, Any]:
    if column.dtype == object:
        column = pd.Series([_plain(value) for value in column.tolist()], dtype=object)
    codes, distinct = pd.factorize(column if pd.api.types.is_numeric_dtype(column) else column.mask(column == ""))
    values = [_shortened(value, name.startswith("text:reply")) for value in distinct.tolist()]
    kind, _, label = name.partition(":")
    return {"kind": kind, "name": clean_text(label), "values": values, "codes": (codes + 1).tolist()}


def _plain(value: Any) -> Any:
    """A value that can be told apart from others by equality, which takes True for 1 and cannot hash a list."""
    if value is None or value is pd.NA or type(value) in (str, int, float):
        return value
    return str(value) if type(value) is bool else json.dumps(jsonable(value), ensure_ascii=False)


def _shortened(value: Any, keeps_end: bool) -> Any:
    """A reply keeps its end, where its answer is. A number that JavaScript cannot hold becomes text."""
    if type(value) is str:
        if len(value) <= _LONGEST_CELL:
            return value
        return "…" + value[-_LONGEST_CELL:] if keeps_end else value[:_LONGEST_CELL] + "…"
    is_exact = math.isfinite(value) if type(value) is float else type(value) is int and abs(value) < 2**53
    return value if is_exact else str(value)
