"""An Export's HTML repr."""

import os
import shlex

from vfnb.export.report import Export
from vfnb.support.text import count
from vfnb.views import html
from vfnb.views.cards.run import short_path
from vfnb.views.html import tag


def export_page(export: Export) -> str:
    verdict = html.pill("checked", "scored") if export.ok else html.pill("incomplete", "failed")
    variables = (tag("div", tag("code", name), " ", tag("span.dim", use)) for name, use in export.variables.items())
    path = short_path(export.path)
    folder = shlex.quote(os.path.join(os.curdir, path))
    commands = f"pip install /path/to/vfnb {folder}\nvfnb eval {export.name} -m MODEL"
    rows = [
        ("same in a fresh process", export._checked),
        ("needs", ", ".join(["vfnb", *export.dependencies])),
        ("variables", html.join(variables)),
    ]
    card = html.card(
        html.head(export.name, verdict, tag("span.dim", path)),
        *(tag("div.note.failed", problem) for problem in export.problems),
        html.facts(rows),
        *(tag("div.note", note) for note in export.notes),
        html.folded(count(len(export.files), "file"), html.text_block("\n".join(export.files), code=True)),
        html.text_block(commands, code=True) if export.ok else None,
    )
    return html.page(card)
