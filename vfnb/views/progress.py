"""Picks a run's live display, and keeps its faults away from the run."""

from collections.abc import Callable

from vfnb.engine.events import Event, Subscriber
from vfnb.engine.job import Scheduler
from vfnb.engine.launch import Launch
from vfnb.store.saved_run import SavedRun
from vfnb.support.loops import caller_is_blocked, kernel_version
from vfnb.views.cell import Guard

_CLICKS_ARRIVE_DURING_AWAIT = (7, 4)


def show_progress(launch: Launch, *, in_background: bool) -> None:
    attach(launch, lambda: _display(launch.saved, launch.scheduler, in_background))


def attach(launch: Launch, make_display: Callable[[], Subscriber]) -> None:
    guard = Guard("run")
    with guard:
        display = make_display()

        def pass_on(event: Event) -> None:
            try:
                display(event)
            except Exception as error:
                guard.report(error)

        launch.scheduler.subscribers.append(pass_on)


def _display(run: SavedRun, scheduler: Scheduler, in_background: bool) -> Subscriber:
    kernel = kernel_version()
    if kernel is None:
        from vfnb.views.terminal import TerminalDisplay

        return TerminalDisplay(run)
    from vfnb.views.widget import WidgetDisplay

    clickable = in_background or (kernel >= _CLICKS_ARRIVE_DURING_AWAIT and not caller_is_blocked.get())
    return WidgetDisplay(run, scheduler.stop if clickable else None, in_background=in_background)
