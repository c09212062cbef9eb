"""Notebook outputs that are live while their kernel runs, and whole once they are saved.

JupyterLab shows a saved widget as an error, so ours is never displayed: it only carries state and messages. A panel is
two outputs of plain HTML. The first is its saved copy, which needs no script. The second is a script that finds the
widget, draws the live view and hides the copy.
"""

import collections
import functools
import hashlib
import inspect
import re
import sys
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

from vfnb.records.errors import VfnbError, describe
from vfnb.records.trace import new_id
from vfnb.support.concurrency import kernel_version
from vfnb.support.notebook import running_shell
from vfnb.views import html
from vfnb.views.html import Markup, tag

_IMPORT = re.compile(r'^import [^;]* from "\./(\w+)\.js";\n', re.MULTILINE)
_NOT_NEEDED = re.compile(r"^ */\*\*(?:(?!\*/).)*\*/\n|^export |^ +", re.MULTILINE | re.DOTALL)
_FINISHED_KEPT = 20

_finished: collections.deque["Panel"] = collections.deque()
"""A page that was reloaded gets no more updates of an output, and learns how the work ended only from the widget."""


class CellOutput:
    """One output, which is replaced as the work goes on, so that a saved notebook keeps the last."""

    def __init__(self, markup: str, text: str) -> None:
        from IPython.display import display

        self._handle = display(_bundle(markup, text), raw=True, display_id=True)  # type: ignore[no-untyped-call]

    def show(self, markup: str, text: str) -> None:
        self._handle.update(_bundle(markup, text), raw=True)

    def give_way(self, shown: object, markup: str = "", text: str = "") -> None:
        """Shrink to this if the cell's value turns out to be `shown`, or a Run of it, which would be there twice."""
        events = running_shell().events

        def at_the_cells_end(outcome: object) -> None:
            events.unregister("post_run_cell", at_the_cells_end)
            value = getattr(outcome, "result", None)
            if inspect.getattr_static(value, "_saved", value) is shown:
                self.show(markup, text)

        events.register("post_run_cell", at_the_cells_end)


def _bundle(markup: str, text: str) -> dict[str, str]:
    return {"text/html": markup, "text/plain": text}


class Panel:
    """A view that `browser/<view>.js` draws, and its saved copy.

    The browser calls `actions` by name. One that it wants an answer from runs in a thread, and gives bytes.
    """

    def __init__(self, view: str, actions: Mapping[str, Callable[..., Any]]) -> None:
        self.key, self._view, self._actions = new_id(), view, actions
        self.state: dict[str, Any] = {"actions": list(actions)}
        self._copy = "", ""
        self._outputs: list[tuple[CellOutput, CellOutput]] = []
        self._widget: Any = None
        self._is_closed = False

    def show(self) -> None:
        """Add it to the cell that is running."""
        if not kernel_version():
            print(self._copy[1])
            return
        if self._widget is None and not self._is_closed:
            self._widget = _widget_class()(model_id=self.key, key=self.key, state=self.state)
            self._widget.on_msg(lambda _, message, buffers: self.receive(message))
        self._outputs.append((CellOutput(*self._copy), CellOutput(self._script(), "")))
        if self._widget and "google.colab.output" in sys.modules:
            from IPython.display import display

            # Colab gives each cell a frame of its own, which gets only the widgets that are displayed in it.
            display(self._widget)  # type: ignore[no-untyped-call]

    def as_html(self) -> str:
        """Both outputs as one."""
        return self._copy[0] + self._script()

    def draw(self, **changes: Any) -> None:
        """Change the live view's state."""
        self.state = self.state | changes
        if widget := self._widget:
            widget.state = self.state

    def save(self, markup: str, text: str, data: str | None = None) -> None:
        """Replace the saved copy. `data` goes with it, for a view that works without a kernel."""
        self._copy = tag("div", Markup(markup), **{"data-copy": self.key, "data-saved": data}), text
        for copy, _ in self._outputs:
            copy.show(*self._copy)

    def finish(self, markup: str, text: str) -> None:
        """Leave only static HTML."""
        self._actions = {}
        for copy, live in self._outputs:
            live.show("", "")
            copy.show(markup, text)
        _finished.append(self)
        if len(_finished) > _FINISHED_KEPT:
            _finished.popleft().close()

    def give_way(self, shown: object, markup: str, text: str) -> None:
        for copy, _ in self._outputs:
            copy.give_way(shown, markup, text)

    def close(self) -> None:
        """Let the kernel free it. Its outputs go on as they would in a saved notebook."""
        widget, self._widget, self._is_closed = self._widget, None, True
        if widget:
            widget.layout.close()
            widget.close()

    def receive(self, message: Mapping[str, Any]) -> None:
        """Take a message from the browser."""
        if action := self._actions.get(message.get("action", "")):
            call = functools.partial(action, **message["arguments"])
            if "id" in message:
                threading.Thread(target=self._answer, args=(message["id"], call), daemon=True).start()
            else:
                call()

    def _answer(self, request: str, call: Callable[[], bytes]) -> None:
        try:
            message, buffers = {"id": request}, [call()]
        except Exception as error:
            message, buffers = {"id": request, "error": in_words(error)}, []
        if widget := self._widget:
            widget.send(message, buffers)

    def _script(self) -> str:
        element, code = script_of(self._view)
        return f'<{element} data-key="{self.key}"></{element}><script type="module">{code}</script>'


@functools.cache
def script_of(view: str) -> tuple[str, str]:
    """The name of a view's custom element, and its modules joined into one, so that no bundler is needed."""

    def modules(name: str) -> list[str]:
        text = html.browser_file(f"{name}.js")
        return [*(module for other in _IMPORT.findall(text) for module in modules(other)), _IMPORT.sub("", text)]

    code = _NOT_NEEDED.sub("", "".join(dict.fromkeys([*modules("panel"), *modules(view)])))
    sheets = html.style() + html.style("controls") + html.style("explorer") * (view == "explorer")
    # A notebook may hold outputs of several releases.
    element = f"vfnb-{view}-{hashlib.sha256((code + sheets).encode()).hexdigest()[:8]}"
    return element, f"{code}define({element!r}, {view.capitalize()}, {sheets!r});"


@functools.cache
def _widget_class() -> Any:
    import anywidget
    import traitlets

    class PanelWidget(anywidget.AnyWidget):
        """What joins a panel's view to the kernel."""

        _esm = html.browser_file("widget.js")
        key = traitlets.Unicode().tag(sync=True)
        state = traitlets.Dict().tag(sync=True)

    return PanelWidget


def in_words(error: Exception) -> str:
    return str(error) if isinstance(error, VfnbError) else describe(error)


def as_of(advice: str = "") -> Markup:
    """A note for a saved copy of something that had not ended."""
    return tag("div.dim.apart", f"As it stood at {time.strftime('%H:%M:%S on %d %b %Y')}. {advice}")


def on_rerun(action: Callable[[], None]) -> None:
    """Call `action` once, when the cell that is running now starts again and so loses its outputs."""
    shell, cell = running_shell(), _running_cell()

    def before_a_cell(_: object = None) -> None:
        if _running_cell() == cell:
            shell.events.unregister("pre_run_cell", before_a_cell)
            action()

    if cell:
        shell.events.register("pre_run_cell", before_a_cell)


def _running_cell() -> object:
    request = getattr(running_shell(), "parent_header", None) or {}
    return request.get("metadata", {}).get("cellId")
