"""`run.export`: a frame as a data file in which model text stays text, or a run as one HTML file."""

import base64
import contextlib
import csv
import functools
import hashlib
import io
import json
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from vfnb.analysis.outcomes import roles_of
from vfnb.analysis.query import FrameCache
from vfnb.records.errors import ConfigError
from vfnb.store import layout
from vfnb.store.saved_run import is_run
from vfnb.support.importing import require
from vfnb.support.jsonable import jsonable
from vfnb.support.text import keep_ends
from vfnb.views import html
from vfnb.views.cards.run import saved_run_card
from vfnb.views.explorer.explorer import viewer_html
from vfnb.views.explorer.runs import RunSource
from vfnb.views.html import Markup, tag
from vfnb.views.panel import script_of
from vfnb.views.plots import Plots
from vfnb.views.words import title_of

_FORMULA_START = re.compile(r"[\t\r]|\s*[=+\-@＝＋－＠]")
_PLAIN_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
_NOT_IN_XML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
# A cell holds 32,767 UTF-16 units, and the note about the cut needs some of them.
_CELL_UNITS = 32_700
_SHEET_ROWS = 1_048_576

REPORT_BYTES = 16_000_000

_HEAD = """<!DOCTYPE html><html lang="en"><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src 'sha256-{digest}'">
<meta name="viewport" content="width=device-width, initial-scale=1">"""


def export(frames: FrameCache, source: Callable[[], RunSource], path: str | os.PathLike[str], table: str) -> Path:
    writers = {".parquet": _write_parquet, ".csv": _write_csv, ".xlsx": _write_xlsx, ".jsonl": _write_jsonl}
    file = Path(path).expanduser()
    suffix = file.suffix.lower()
    if suffix not in (*writers, ".html"):
        raise ConfigError(f"The file's name must end in {', '.join(writers)} or .html, and {file.name!r} does not.")
    with replacing(file) as draft:
        if suffix == ".html":
            draft.write_text(_report(frames, source()), encoding="utf-8", newline="\n")
        else:
            writers[suffix](frames.table(table), draft)
    return file


@contextlib.contextmanager
def replacing(file: Path) -> Iterator[Path]:
    """A draft to write, which takes the file's place only once it is whole."""
    target = file.resolve()
    own_names = layout.TRACES, layout.SET_ASIDE, layout.PARKED, "results.jsonl"
    if target.name.lower() in own_names and is_run(target.parent):
        raise ConfigError(f"{file} is one of a run's own files. Export under another name.")
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.stem}.{os.getpid()}{file.suffix.lower()}")
    try:
        yield draft
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _write_csv(frame: pd.DataFrame, file: Path) -> None:
    """Text that a spreadsheet would take for a formula gets an apostrophe in front."""
    # The byte-order mark tells Excel that this is UTF-8. Quoting all text keeps a semicolon from starting a cell.
    with file.open("w", encoding="utf-8-sig", newline="") as stream:
        writer = csv.writer(stream, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerows([_defused(_flat(cell)) for cell in row] for row in _rows(frame))


def _write_xlsx(frame: pd.DataFrame, file: Path) -> None:
    openpyxl = require("openpyxl", extra="data", purpose="Writing xlsx")
    if len(frame) >= _SHEET_ROWS:
        raise ConfigError(f"A sheet holds {_SHEET_ROWS - 1:,} rows, and this table has {len(frame):,}. Use Parquet.")
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet("run")
    sheet.freeze_panes = "A2"

    def cell_of(value: Any) -> Any:
        # A sheet keeps 15 digits of a number.
        if not isinstance(value, str) and not (type(value) is int and abs(value) >= 10**15):
            return value
        cell = openpyxl.cell.WriteOnlyCell(sheet, _fitted(_NOT_IN_XML.sub("\ufffd", str(value))))
        cell.data_type = "s"
        return cell

    for row in _rows(frame):
        sheet.append([cell_of(_flat(value)) for value in row])
    book.save(file)


def _write_jsonl(frame: pd.DataFrame, file: Path) -> None:
    header, *records = _rows(frame)
    with file.open("w", encoding="utf-8", newline="\n") as stream:
        # ASCII, so that no reader splits a line at U+2028 and no terminal obeys a control character.
        stream.writelines(json.dumps(dict(zip(header, record, strict=True))) + "\n" for record in records)


def _write_parquet(frame: pd.DataFrame, file: Path) -> None:
    """A column of lists, objects or mixed types becomes JSON text."""
    require("pyarrow", extra="data", purpose="Writing Parquet")
    frame = frame.copy()
    for name in frame.columns[frame.dtypes == "object"]:
        values = [_plain(value) for value in frame[name]]
        kinds = {type(value) for value in values} - {type(None)}
        if kinds not in ({str}, {bool}, set()):
            fits = kinds == {int} and all(value is None or abs(value) < 2**63 for value in values)
            as_json = [None if value is None else json.dumps(value, ensure_ascii=False) for value in values]
            frame[name] = pd.Series(values if fits else as_json, dtype="Int64" if fits else object)
    frame.to_parquet(file, index=False)


def _rows(frame: pd.DataFrame) -> list[list[Any]]:
    return [list(frame.columns), *([_plain(cell) for cell in row] for row in frame.itertuples(index=False, name=None))]


def _plain(value: Any) -> Any:
    return None if value is pd.NA else jsonable(value)


def _flat(value: Any) -> Any:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else value


def _defused(value: Any) -> Any:
    is_formula = isinstance(value, str) and _FORMULA_START.match(value) and not _PLAIN_NUMBER.fullmatch(value)
    return f"'{value}" if is_formula else value


def _fitted(text: str) -> str:
    if len(text) <= _CELL_UNITS // 2 or len(text.encode("utf-16-le")) <= 2 * _CELL_UNITS:
        return text
    return keep_ends(text, _CELL_UNITS if max(text) <= "\uffff" else _CELL_UNITS // 2)


def _report(frames: FrameCache, source: RunSource) -> str:
    """The viewer, and below it the run's card, settings and plots. The page lets no script run but the viewer's."""
    run = frames.run
    settings = run.facts()
    facts = [
        ("environment", settings.get("env", {}).get("id")),
        ("sampling", ", ".join(f"{key}={value}" for key, value in settings.get("sampling", {}).items())),
        ("system prompt", settings.get("env", {}).get("system_prompt")),
    ]
    digest = base64.b64encode(hashlib.sha256(script_of("explorer")[1].encode()).digest()).decode()
    viewer = viewer_html(source, REPORT_BYTES)
    below = html.page(
        saved_run_card(run, source.about()["state"], show_path=False),
        tag("h2", "Settings"),
        html.facts(facts),
        tag("h2", "Plots"),
        tag("div.plots", *map(_picture, _worth_drawing(frames))),
    )
    return _HEAD.format(digest=digest) + tag("title", title_of(run)) + html.style("report") + viewer + below


def _worth_drawing(frames: FrameCache) -> Iterator[Callable[..., object]]:
    plots, episodes = Plots(frames.run), frames.table("episodes")
    yield plots
    if len(roles_of(frames.run)) > 1:
        yield functools.partial(plots, by="agent")
    if sum(column.startswith("reward_") for column in episodes.columns) > 1:
        yield plots.components
    if episodes["rollout"].any():
        yield from (plots.heatmap, plots.pass_at)
    yield from (plots.length, plots.stops)


def _picture(draw: Callable[..., object]) -> Markup:
    # Not pyplot's, so that a notebook does not show it.
    canvas = Figure(figsize=(6.4, 3.4), layout="constrained")
    ax = canvas.subplots()
    draw(ax=ax)
    image = io.BytesIO()
    canvas.savefig(image, format="png", dpi=130)
    return tag(
        "img", src=f"data:image/png;base64,{base64.b64encode(image.getvalue()).decode()}", alt=ax.get_title("left")
    )
