"""The renderer of progress in a notebook, and the cell output that it draws in."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from vfnb.support.notebook import running_shell
from vfnb.support.text import printable
from vfnb.views import html
from vfnb.views.html import tag

if TYPE_CHECKING:
    from vfnb.engine.scheduler import RunEnded
    from vfnb.views.live.progress import Progress

_WIDGET = "application/vnd.jupyter.widget-view+json"


class NotebookRenderer:
    """A widget that shows progress. It turns into static HTML when the work ends, so that it survives saving.

    With no `stop` there is no Stop button, and it says to interrupt, then `hint`. If `is_the_result` holds for the
    cell's value, the last card shrinks to a line.
    """

    def __init__(
        self,
        name: str,
        stop: Callable[[], None] | None = None,
        hint: str = "",
        is_the_result: Callable[[object], bool] | None = None,
    ) -> None:
        import ipywidgets

        self._is_the_result = is_the_result
        self._card = ipywidgets.HTML()
        if stop:
            control = ipywidgets.Button(description="Stop", icon="stop", layout={"width": "90px"})
            control.on_click(lambda _: stop())
        else:
            control = ipywidgets.HTML(html.root(tag("div.dim", f"To stop, interrupt the kernel (■). {hint}")))
        self._box = ipywidgets.VBox([ipywidgets.HTML(html.style(), layout={"display": "none"}), self._card, control])
        # Shown at once, since a background run draws from a thread that belongs to no cell.
        self._output = CellOutput()
        view = {"model_id": self._box.model_id, "version_major": 2, "version_minor": 0}
        self._output.show_bundle({_WIDGET: view, "text/plain": printable(f"Running {name}")})

    def draw(self, progress: "Progress") -> None:
        self._card.value = html.root(progress.card())

    def finish(self, progress: "Progress", ending: "RunEnded") -> None:
        self._output.show(html.page(progress.closing_card(ending)), progress.closing_text(ending))
        close_widgets(self._box)
        if self._is_the_result:
            line = f"{ending.state.capitalize()} ({progress.effort()})."
            self._output.give_way(self._is_the_result, html.page(tag("div.dim", line)), line)


class CellOutput:
    """One output, which is replaced as the work goes on, so that a saved notebook keeps the last."""

    def __init__(self) -> None:
        self._handle: Any = None

    def show(self, markup: str, text: str) -> None:
        self.show_bundle({"text/html": markup, "text/plain": text})

    def show_bundle(self, bundle: dict[str, Any]) -> None:
        from IPython.display import DisplayHandle

        if self._handle is None:
            self._handle = DisplayHandle()  # type: ignore[no-untyped-call]
            self._handle.display(bundle, raw=True)
        else:
            self._handle.update(bundle, raw=True)

    def give_way(self, is_the_same: Callable[[object], bool], markup: str = "", text: str = "") -> None:
        """Shrink to this if the cell's value turns out to be what is shown here, which would then be there twice."""
        shell = running_shell()

        def at_the_cells_end(outcome: object) -> None:
            shell.events.unregister("post_run_cell", at_the_cells_end)
            if is_the_same(getattr(outcome, "result", None)):
                self.show(markup, text)

        shell.events.register("post_run_cell", at_the_cells_end)


def close_widgets(widget: Any) -> None:
    """The kernel keeps a widget, and all that its callbacks hold, until it is closed."""
    for child in getattr(widget, "children", ()):
        close_widgets(child)
    for part in (widget.layout, getattr(widget, "style", None), widget):
        if part is not None:
            part.close()
