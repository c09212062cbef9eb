"""What lower layers need of IPython: its shell, tracebacks that name cells, and rich reprs."""

import importlib
import os
import re
import sys
from collections.abc import Callable
from types import TracebackType
from typing import Any, cast

_FILE = re.compile(r'File "([^"\n]+)"(?=, line \d)')


def running_shell() -> Any:
    """None outside IPython, and while another thread is still importing it."""
    get_ipython = getattr(sys.modules.get("IPython"), "get_ipython", None)
    return get_ipython() if get_ipython else None


def with_cells_named(traceback: str) -> str:
    """`Cell In[3]`, in place of the temporary file name under which the kernel compiled that cell."""
    compiler = getattr(running_shell(), "compile", None)
    label = getattr(compiler, "format_code_name", lambda name: None)
    return _FILE.sub(lambda found: " ".join(label(found[1]) or [found[0]]), traceback)


def users_part(error: BaseException) -> list[str]:
    """IPython's traceback with the user's frames alone. `%debug` still has them all."""
    shell = running_shell()
    shown = type(error).__new__(type(error))
    shown.args = (str(error),)
    if error.__cause__ and _users_frames(error.__cause__.__traceback__):
        shown.__cause__ = error.__cause__
    frames = _users_frames(error.__traceback__)
    return list(shell.InteractiveTB.structured_traceback(type(error), shown, frames, tb_offset=0))


def first_users_frame(entry: TracebackType | None) -> TracebackType | None:
    while entry and not _is_users(entry):
        entry = entry.tb_next
    return entry


def _users_frames(entry: TracebackType | None) -> TracebackType | None:
    kept = []
    while entry:
        kept += [entry] if _is_users(entry) else []
        entry = entry.tb_next
    chain = None
    for item in reversed(kept):
        chain = TracebackType(chain, item.tb_frame, item.tb_lasti, item.tb_lineno)
    return chain


def _is_users(entry: TracebackType) -> bool:
    top = str(entry.tb_frame.f_globals.get("__name__")).partition(".")[0]
    is_standard = entry.tb_frame.f_code.co_filename.startswith(("<frozen", os.path.dirname(os.__file__)))
    return top not in ("vfnb", "IPython", "pydantic") and not (is_standard and top in sys.stdlib_module_names)


def view(name: str) -> Callable[..., Any]:
    """A function of `vfnb.views`, such as `cards.objects.to_html`, for an object that shows itself.

    Views are above the objects that they draw and import heavy packages, so they are looked up only when one is used.
    """
    module, _, function = name.rpartition(".")
    return cast(Callable[..., Any], getattr(importlib.import_module(f"vfnb.views.{module}"), function))


class Shown:
    """Gives a notebook the HTML that `vfnb.views` holds for this object's class."""

    __slots__ = ()

    def _repr_html_(self) -> str | None:
        return cast(str, view("cards.objects.to_html")(self))

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(repr(self))

    def __str__(self) -> str:
        return repr(self)
