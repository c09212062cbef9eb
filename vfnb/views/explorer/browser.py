"""What both explorers are: filters, a paged list, and a pane for the chosen row."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import ipywidgets as widgets

from vfnb.records.errors import describe
from vfnb.views import html
from vfnb.views.html import Markup, tag

PAGE = 10


def dropdown(options: Sequence[Any], width: int, tooltip: str) -> Any:
    return widgets.Dropdown(options=options, tooltip=tooltip, layout={"width": f"{width}px"})


def search_box(placeholder: str) -> Any:
    return widgets.Text(placeholder=placeholder, layout={"flex": "1 1 170px", "width": "auto"})


class Browser(widgets.VBox):  # type: ignore[misc]
    """Only one page and one detail ever reach the browser, however many rows there are."""

    noun: str
    heading: str

    def __init__(self, filters: Sequence[Any], extras: Sequence[Any]) -> None:
        self._matches: Sequence[int] = ()
        self._page = 0
        self._is_updating = False
        self._glance, self._counter, self._detail = widgets.HTML(), widgets.HTML(), widgets.HTML()
        self._list = widgets.Select(rows=PAGE, layout={"width": "auto"}).add_class("vf-list")
        self._previous, self._next = (
            widgets.Button(icon=f"chevron-{side}", tooltip=tooltip, layout={"width": "36px"})
            for side, tooltip in (("left", "Previous page"), ("right", "Next page"))
        )
        self._previous.on_click(self.guarded(lambda: self._show_page(self._page - 1)))
        self._next.on_click(self.guarded(lambda: self._show_page(self._page + 1)))
        self._list.observe(self.guarded(self.show_detail), "value")
        for control in filters:
            control.observe(self.guarded(self.apply_filters), "value")
        row = {"flex_flow": "row wrap", "align_items": "center"}
        children = [
            widgets.HTML(html.style(), layout={"display": "none"}),
            self._glance,
            widgets.HBox(list(filters), layout=row),
            widgets.HTML(html.root(tag("pre.code.dim.heading", self.heading))),
            self._list,
            widgets.HBox([self._previous, self._next, self._counter, *extras], layout=row),
            self._detail,
        ]
        super().__init__(children, layout={"max_width": "984px"})
        self.add_class("vf-explorer")

    def glance(self) -> Markup:
        raise NotImplementedError

    def find_matches(self) -> Sequence[int]:
        """The positions of the rows that pass the filters, in the order to list them."""
        raise NotImplementedError

    def line(self, position: int) -> str:
        raise NotImplementedError

    def detail(self, position: int) -> Markup:
        raise NotImplementedError

    def redraw(self) -> None:
        self._glance.value = html.root(self.glance())
        self.apply_filters()

    def apply_filters(self) -> None:
        self._matches = self.find_matches()
        self._show_page(0)

    def show_detail(self) -> None:
        position = self._list.value
        self._detail.value = html.root(
            tag("div.dim", "Nothing matches.") if position is None else self.detail(position)
        )

    @contextlib.contextmanager
    def updating(self) -> Iterator[None]:
        """Changes to the controls inside it call no handler."""
        before, self._is_updating = self._is_updating, True
        try:
            yield
        finally:
            self._is_updating = before

    def guarded(self, action: Callable[[], None]) -> Callable[[object], None]:
        """A handler's exception would go only to JupyterLab's log, so it is shown in the pane."""

        def handle(_: object) -> None:
            try:
                if not self._is_updating:
                    action()
            except Exception as error:
                self._detail.value = html.root(tag("div.note.failed", describe(error)))

        return handle

    def _show_page(self, page: int) -> None:
        total = len(self._matches)
        self._page = max(0, min(page, (total - 1) // PAGE))
        start = self._page * PAGE
        shown = [int(position) for position in self._matches[start : start + PAGE]]
        with self.updating():
            self._list.options = [(self.line(position), position) for position in shown]
            self._list.index = 0 if shown else None
        self._previous.disabled, self._next.disabled = start == 0, start + PAGE >= total
        place = f"{start + 1:,}–{start + len(shown):,} of {total:,} {self.noun}" if shown else f"no {self.noun}"
        self._counter.value = html.root(tag("div.dim.counter", place))
        self.show_detail()

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        """With a still picture, for wherever a saved notebook is read without its kernel."""
        lines = "\n".join([self.heading, *(label for label, _ in self._list.options)])
        still = html.page(self.glance(), html.card(html.text_block(lines, code=True)))
        return {**super()._repr_mimebundle_(**options), "text/html": still, "text/plain": repr(self)}

    def __repr__(self) -> str:
        return f"<Explorer of {len(self._matches):,} {self.noun}; run this cell in a notebook to use it>"
