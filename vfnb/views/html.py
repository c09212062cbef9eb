"""HTML built so that text is escaped unless it is marked as markup."""

import functools
import html
import re
from collections.abc import Iterable, Mapping, Sequence
from importlib import resources
from typing import Any

from vfnb.support.text import printable

_EMPTY_ELEMENTS = ("img", "input")
# A notebook that is not trusted drops the style sheet and keeps these, so a card still reads as one.
_INLINE_STYLES = {
    "vf-card": "border:1px solid rgba(128,128,128,0.3);border-radius:8px;padding:10px 14px",
    "vf-stat": "display:inline-block;padding-right:26px",
    "vf-dim": "opacity:0.75",
    "vf-role": "font-weight:600",
}


class Markup(str):
    """HTML that this module built."""


def join(children: Iterable[object]) -> Markup:
    """Children side by side. Text is escaped, and None is left out."""
    escaped = (child if isinstance(child, Markup) else escape(child) for child in children if child is not None)
    return Markup("".join(escaped))


def escape(text: object) -> Markup:
    return Markup(html.escape(printable(str(text).replace("\r\n", "\n"))))


def tag(name: str, *children: object, **attributes: object) -> Markup:
    """`name` may carry classes, as `div.card` does; each gets `vf-` in front."""
    name, *classes = name.split(".")
    if classes:
        attributes["class"] = " ".join(f"vf-{item}" for item in classes)
        attributes.setdefault("style", _INLINE_STYLES.get(f"vf-{classes[0]}"))
    written = "".join(f' {key}="{escape(value)}"' for key, value in attributes.items() if value is not None)
    return Markup(f"<{name}{written}>" if name in _EMPTY_ELEMENTS else f"<{name}{written}>{join(children)}</{name}>")


def text_block(text: str, *, code: bool = False) -> Markup:
    """Text as it was written. A parser drops a newline that follows `<pre>`, so one is supplied."""
    return tag("pre.code" if code else "pre", Markup("\n"), text)


def switch(name: str, label: str) -> Markup:
    """A switch that the style sheet works, with no script. Without the style sheet it is hidden."""
    return tag(f"label.switch.{name}", tag("input", type="checkbox"), tag("span", label), hidden="hidden")


def pill(text: str, kind: str | None = None) -> Markup:
    return tag(f"span.pill.{kind or text}", text)


def stat(value: object, label: str, kind: str | None = None) -> Markup:
    return tag(f"div.stat.{kind}" if kind else "div.stat", tag("b", value), " ", tag("span", label))


def bar(hues: Mapping[str, str], counts: Mapping[Any, float], total: float) -> Markup:
    """A bar in which each count takes its share of `total`, in its hue."""
    shares = {name: counts[name] / total for name in hues if counts.get(name)}
    parts = (tag(f"div.{hues[name]}", style=f"width:{share:.2%}") for name, share in shares.items())
    return tag("div.bar", *parts, role="progressbar", **{"aria-valuenow": round(100 * sum(shares.values()))})


def head(title: str, *rest: object) -> Markup:
    return tag("div.head", tag("b", title), *(join([" ", item]) for item in rest if item is not None))


def folded(label: str, *children: object, is_open: bool = False) -> Markup:
    return tag("details", tag("summary", label), *children, open="" if is_open else None)


def facts(rows: Iterable[tuple[str, object]]) -> Markup:
    """Names beside their values. A row with no value is left out."""
    return tag(
        "table", *(tag("tr", tag("th", name), tag("td", value)) for name, value in rows if value not in (None, ""))
    )


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> Markup:
    """A table in which short cells, such as numbers, never wrap. It scrolls sideways where they do not fit."""
    body = (tag("tr", *(tag("td.wraps" if len(str(cell)) > 24 else "td", cell) for cell in row)) for row in rows)
    heading = tag("thead", tag("tr", *(tag("th", name) for name in header)))
    return tag("div.table", tag("table", heading, tag("tbody", *body)))


def card(*children: object) -> Markup:
    return tag("div.card", *children)


def root(*children: object) -> Markup:
    """The element that the style applies to. Its other classes keep MathJax from typesetting `$…$`."""
    return Markup(f'<div class="vf tex2jax_ignore mathjax_ignore">{join(children)}</div>')


@functools.cache
def browser_file(name: str) -> str:
    return resources.files(__package__).joinpath("browser", name).read_text(encoding="utf-8")


@functools.cache
def style(name: str = "cards") -> Markup:
    """A style sheet without its comments and spacing, since every output carries one."""
    css = re.sub(r"/\*.*?\*/", "", " ".join(browser_file(f"{name}.css").split()))
    return Markup(f"<style>{re.sub(r' ?([{};]) ?|(?<=[:,]) ', lambda found: found[1] or '', css)}</style>")


def page(*children: object) -> str:
    """A whole output, which needs nothing else on the page."""
    return style() + root(*children)


def card_page(*children: object) -> str:
    return page(card(*children))
